"""Azure OpenAI and Microsoft Foundry: a resource, a deployment, and a key or an Entra token."""

from typing import Final

from attrs import evolve
from returns.result import Result, Success

from ...domain.errors import ModelportError
from ...domain.ids import ANTHROPIC_MESSAGES, OPENAI_CHAT, OPENAI_RESPONSES
from ...domain.providers.azure import AZURE_DOMAINS, build_azure_route
from ...domain.providers.packages import get_provider_spec
from ...domain.providers.urls import is_https_url_in_domains
from ..auth.cloud import get_cloud_credentials, load_with_cloud_credentials
from ..auth.refresh import TokenAuthorizer
from ..plugin import Loaded, LoaderContext

# The environment variables for the resource name and the URL, and the resource's parent domain.
_DEFAULT_RESOURCE_SETTINGS: Final = ("AZURE_RESOURCE_NAME", "AZURE_OPENAI_ENDPOINT", "openai.azure.com")
_RESOURCE_SETTINGS_BY_PROVIDER: Final = {
    "azure-cognitive-services": (
        "AZURE_COGNITIVE_SERVICES_RESOURCE_NAME",
        "AZURE_COGNITIVE_SERVICES_ENDPOINT",
        "cognitiveservices.azure.com",
    )
}


async def load_azure(context: LoaderContext) -> Result[Loaded, ModelportError]:
    """Build the URL from the resource name or the configured URL, and select the credential."""
    route, options = context.route, context.options
    name_variable, url_variable, domain = _RESOURCE_SETTINGS_BY_PROVIDER.get(
        route.provider.id, _DEFAULT_RESOURCE_SETTINGS
    )
    # Only the catalog's provider reads these variables, so no other provider's key is sent to that resource.
    env = context.services.env if get_provider_spec(route.provider.id).supports_cloud_credentials else {}
    resource_name = context.setting("resourceName") or env.get(name_variable, "").strip()
    url = route.base_url or f"https://${{{name_variable}}}.{domain}"
    if not context.own_url and (not resource_name or is_https_url_in_domains(resource_name, AZURE_DOMAINS)):
        url = resource_name or env.get(url_variable, "").strip() or url
    use_chat_completions = options.get("useCompletionUrls") and route.protocol == OPENAI_RESPONSES
    route = build_azure_route(
        evolve(route, base_url=url, protocol=OPENAI_CHAT if use_chat_completions else route.protocol),
        api_version=context.setting("apiVersion"),
        use_deployment_url=bool(options.get("useDeploymentBasedUrls")),
    )
    key_header = "x-api-key" if route.protocol == ANTHROPIC_MESSAGES else "api-key"
    load_result = Loaded(route, key_headers=(key_header,), variables={name_variable: resource_name})
    if context.credential.key or (not resource_name and f"${{{name_variable}}}" in route.base_url):
        return Success(load_result)
    return await load_with_cloud_credentials(
        context, load_result, AZURE_DOMAINS, lambda: _load_with_entra(context, load_result)
    )


async def _load_with_entra(context: LoaderContext, load_result: Loaded) -> Result[Loaded, ModelportError]:
    audience = "ai" if load_result.route.protocol == ANTHROPIC_MESSAGES else "cognitiveservices"
    scope = context.setting("scope") or f"https://{audience}.azure.com/.default"
    cloud = context.services.cloud
    cache_result = await get_cloud_credentials(context, scope, lambda: cloud.azure(scope))
    return cache_result.map(lambda cache: evolve(load_result, authorizer=TokenAuthorizer(cache.token_cache)))
