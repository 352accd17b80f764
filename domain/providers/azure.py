"""Azure's URL forms: a resource's root, its v1 API, or one deployment's full URL."""

from typing import Final
from urllib.parse import parse_qsl, quote

from attrs import evolve

from ..ids import ANTHROPIC_MESSAGES, OPENAI_CHAT
from ..model import Route
from .urls import is_https_url_in_domains

AZURE_DOMAINS: Final = ("azure.com", "azure.us", "azure.cn", "api.cognitive.microsoft.com")
_DEPLOYMENT_API_VERSION: Final = "2024-10-21"
_MODELS_API_VERSION: Final = "2024-05-01-preview"


def build_azure_route(route: Route, *, api_version: str | None, use_deployment_url: bool) -> Route:
    """Return `route` with the path and `api-version` that its form of URL requires."""
    url, _, query = route.base_url.strip().partition("?")
    url = url.rstrip("/")
    query_parameters = dict(parse_qsl(query))
    version = api_version or query_parameters.get("api-version")
    is_azure_host = is_https_url_in_domains(url, AZURE_DOMAINS)
    scheme, _, host_and_path = url.partition("://")
    host, _, path = host_and_path.partition("/")
    if route.protocol == ANTHROPIC_MESSAGES:
        return (
            evolve(route, base_url=f"{scheme}://{host}/anthropic/v1") if is_azure_host or not path else route
        )
    if path.startswith("api/projects/") and "/openai" not in path:
        url += "/openai"
    url = url if path else f"{url}/openai"
    root_url, deployment_separator, deployment_path = url.partition("/deployments/")
    # The v1 API rejects a dated version. With a dated version, Chat is served only at a deployment's URL.
    has_dated_version = version is not None and version[:1].isdecimal() and url.endswith("/openai")
    if deployment_separator or use_deployment_url or (has_dated_version and route.protocol == OPENAI_CHAT):
        # A deployment's URL serves only Chat. A model's own `id` names another deployment.
        is_renamed = route.wire_id != route.model.id
        deployment_name = (
            deployment_path.partition("/")[0]
            if deployment_separator and not is_renamed
            else quote(route.wire_id, safe="")
        )
        url = f"{root_url.removesuffix('/v1')}/deployments/{deployment_name}"
        route, version = evolve(route, protocol=OPENAI_CHAT), version or _DEPLOYMENT_API_VERSION
    elif url.endswith("/openai") and not has_dated_version:
        url += "/v1"
    elif url.endswith("/chat/completions"):
        route = evolve(route, protocol=OPENAI_CHAT)
    if version is None and is_azure_host:
        version = _MODELS_API_VERSION if path.startswith("models") else "v1"
    return evolve(
        route, base_url=url, query={**query_parameters, **({"api-version": version} if version else {})}
    )
