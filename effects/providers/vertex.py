"""Google Vertex AI: Gemini, Claude and the other publishers, with Application Default Credentials."""

import re
from typing import Final
from urllib.parse import quote

from attrs import evolve
from returns.result import Failure, Result, Success

from ...domain.errors import InitError, ModelportError, returns_result, unwrap
from ...domain.ids import ANTHROPIC_MESSAGES, GEMINI_PROTOCOL
from ...domain.model import Route
from ...domain.transforms.family import contains_any, get_match_name, parse_gemini_version
from ..auth.authorizers import build_key_authorizer
from ..auth.cloud import get_cloud_credentials, load_with_cloud_credentials
from ..auth.refresh import TokenAuthorizer
from ..plugin import Loaded, LoaderContext

_API_HOST: Final = "aiplatform.googleapis.com"
_LOCATION_PATH: Final = "projects/${GOOGLE_VERTEX_PROJECT}/locations/${GOOGLE_VERTEX_LOCATION}"
_GEMINI_URL: Final = f"https://${{GOOGLE_VERTEX_ENDPOINT}}/v1beta1/{_LOCATION_PATH}/publishers/google"
_CLAUDE_URL: Final = f"https://${{GOOGLE_VERTEX_ENDPOINT}}/v1/{_LOCATION_PATH}/publishers/anthropic/models"
# An API key is bound to a project, so this URL has no project segment.
_EXPRESS_URL: Final = f"https://{_API_HOST}/v1/publishers/google"
_PROJECT_VARIABLES: Final = ("GOOGLE_VERTEX_PROJECT", "GOOGLE_CLOUD_PROJECT", "GCP_PROJECT", "GCLOUD_PROJECT")
_LOCATION_VARIABLES: Final = ("GOOGLE_VERTEX_LOCATION", "GOOGLE_CLOUD_LOCATION", "VERTEX_LOCATION")


async def load_vertex(context: LoaderContext) -> Result[Loaded, ModelportError]:
    """Select the host and publisher path, then an access token, an API key or the ambient credentials."""
    route, key = context.route, context.credential.key
    load_result = Loaded(_build_publisher_route(route), variables=_resolve_url_variables(context))
    if not re.fullmatch(r"[a-z0-9-]+", load_result.variables["GOOGLE_VERTEX_LOCATION"]):
        message = (
            "The option `location` or GOOGLE_VERTEX_LOCATION must be a name such as us-central1 or global."
        )
        return Failure(InitError(message))
    if token := context.setting("accessToken"):
        authorizer_result = build_key_authorizer(token, ("authorization",), context)
        return authorizer_result.map(lambda authorizer: evolve(load_result, authorizer=authorizer))
    if key and route.protocol == GEMINI_PROTOCOL:
        return Success(evolve(load_result, route=evolve(route, base_url=route.base_url or _EXPRESS_URL)))
    if key and context.own_url:
        return Success(load_result)
    if route.protocol != GEMINI_PROTOCOL:
        # API keys are valid only for Gemini, so the error message must not suggest one.
        context = evolve(context, key_variables=())
    return await load_with_cloud_credentials(
        context,
        load_result,
        ("googleapis.com",),
        lambda: _load_with_default_credentials(context, load_result),
    )


@returns_result
async def _load_with_default_credentials(context: LoaderContext, load_result: Loaded) -> Loaded:
    key_file = context.setting("keyFile", "GOOGLE_APPLICATION_CREDENTIALS")
    cloud = context.services.cloud
    cache = unwrap(await get_cloud_credentials(context, "google", lambda: cloud.google(key_file)))
    variables = _resolve_url_variables(context, cache.credential_provider.project)
    return Loaded(load_result.route, TokenAuthorizer(cache.token_cache), variables=variables)


def _select_default_location(route: Route) -> str:
    """Return us-central1, or `global` for a model that us-central1 does not serve.

    Sources: google-genai's default location, and `supported_regions` in LiteLLM's model table.
    """
    model_name = get_match_name(route.model)
    is_global = (
        route.protocol == ANTHROPIC_MESSAGES
        or (parse_gemini_version(model_name) >= (3, 0) and "embedding" not in model_name)
        or contains_any(
            model_name, "grok", "glm-", "qwen", "muse-", "gemma-4", "deepseek-v3.2", "deepseek-v4"
        )
    )
    return "global" if is_global else "us-central1"


def _resolve_url_variables(context: LoaderContext, project: str | None = None) -> dict[str, str]:
    default_location = _select_default_location(context.route)
    location = (context.setting("location", *_LOCATION_VARIABLES) or default_location).lower()
    hosts = {
        "global": _API_HOST,
        "us": "aiplatform.us.rep.googleapis.com",
        "eu": "aiplatform.eu.rep.googleapis.com",
    }
    return {
        "GOOGLE_VERTEX_PROJECT": context.setting("project", *_PROJECT_VARIABLES) or project or "",
        "GOOGLE_VERTEX_LOCATION": location,
        "GOOGLE_VERTEX_ENDPOINT": hosts.get(location, f"{location}-{_API_HOST}"),
    }


def _build_publisher_route(route: Route) -> Route:
    """Return `route` with the publisher's URL, path and body fields. Claude and Mistral use `rawPredict`."""
    url = route.base_url.rstrip("/")
    collection_path = "/models" if url.endswith("/publishers/anthropic") else ""
    resource_path = f"{collection_path}/{quote(route.wire_id, safe='@')}"
    raw_predict_route = evolve(
        route, path=f"{resource_path}:streamRawPredict", non_streaming_path=f"{resource_path}:rawPredict"
    )
    if route.protocol == ANTHROPIC_MESSAGES:
        body = {"model": None, "anthropic_version": "vertex-2023-10-16"}
        return evolve(raw_predict_route, base_url=url or _CLAUDE_URL, body=body)
    if url.endswith("/publishers/mistralai/models"):
        return evolve(raw_predict_route, wire_id=route.wire_id.partition("@")[0])
    return evolve(route, base_url=url or _GEMINI_URL)
