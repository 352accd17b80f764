"""GitHub Copilot's loader, login and model discovery."""

from typing import Any, Final

from attrs import evolve, frozen
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.auth.keys import is_valid_header_value
from ...domain.auth.oauth import JSON_REQUEST_HEADERS, OAuthClient, OAuthResponse, parse_oauth_client
from ...domain.auth.prompts import Choice, Prompt, When
from ...domain.auth.tokens import AccessToken, compute_refresh_time, format_login_hint, parse_positive_number
from ...domain.catalog.index import Catalog
from ...domain.errors import APIError, AuthError, ModelportError, returns_result, unwrap
from ...domain.http import HttpRequest
from ...domain.ids import ProviderID
from ...domain.jsontext import as_text
from ...domain.jsonvalue import JsonObject
from ...domain.providers.copilot import (
    API_VERSION_HEADERS,
    EDITOR_HEADERS,
    PUBLIC_API_URL,
    CopilotHosts,
    build_account_catalog,
    build_call_headers,
    build_copilot_route,
    needs_token_exchange,
    parse_account_api_url,
    parse_hosts,
    replace_origin,
)
from ...domain.request import Request
from ..auth.authorizers import (
    BuiltinAuthorizer,
    CallLimits,
    add_credential,
    authorize_request,
    build_key_authorizer,
    recover_credential,
)
from ..auth.method import LoginContext, LoginMethod
from ..auth.oauth import build_oauth_method, fetch_json_authorized, start_device_login
from ..auth.refresh import TokenAuthorizer, TokenCache, build_stored_token_source
from ..plugin import Authorizer, Loaded, LoaderContext

_ACCOUNT_LOOKUP_TIMEOUT_S: Final = 5.0
_TOKEN_EXCHANGE_TIMEOUT_S: Final = 30.0
_LOOKUP_RETRY_DELAY_S: Final = 60.0
_DEFAULT_TOKEN_LIFETIME_S: Final = 1800.0


def _resolve_hosts(provider: ProviderID, enterprise_url: object) -> Result[CopilotHosts, ModelportError]:
    if (hosts := parse_hosts(as_text(enterprise_url))) is not None:
        return Success(hosts)
    return Failure(
        AuthError(
            f"The stored `enterpriseUrl` must be a domain or an https:// URL. {format_login_hint(provider)}"
        )
    )


def _build_oauth_client(
    context: LoginContext, entry: JsonObject
) -> Result[tuple[OAuthClient, JsonObject], ModelportError]:
    hosts_result = _resolve_hosts(context.provider, (entry or context.inputs).get("enterpriseUrl"))
    if not is_successful(hosts_result):
        return Failure(hosts_result.failure())
    hosts = hosts_result.unwrap()
    return parse_oauth_client(
        context.provider,
        context.oauth,
        client_id=as_text(entry.get("clientId")),
        scope="read:user",
        device_url=f"{hosts.site_url}/login/device/code",
        token_url=f"{hosts.site_url}/login/oauth/access_token",
    ).map(lambda client: (client, hosts.login_fields))


_DEVICE_LOGIN_METHOD: Final = build_oauth_method(
    "Device code",
    start_device_login,
    _build_oauth_client,
    (
        Prompt(
            "deploymentType",
            "Where is your GitHub account?",
            (
                Choice("github.com", "GitHub.com"),
                Choice("enterprise", "GitHub Enterprise", "your own domain"),
            ),
            default="github.com",
        ),
        Prompt(
            "enterpriseUrl",
            "Your company's GitHub domain",
            placeholder="company.ghe.com",
            when=When("deploymentType", "enterprise"),
            validate=lambda text: None if parse_hosts(text) else "Enter a domain or an https:// URL.",
        ),
    ),
)


class _AccountHostAuthorizer(TokenAuthorizer):
    """An authorizer that sends each request to the API host that the account reports."""

    def apply_token(
        self, http_request: HttpRequest, token: AccessToken, request: Request[Any]
    ) -> HttpRequest:
        return super().apply_token(replace_origin(http_request, token.base_url), token, request)


def build_login_authorizer(context: LoaderContext) -> Result[Authorizer, ModelportError]:
    """Return the authorizer for a stored OAuth login. A configured base URL takes precedence."""
    login = context.credential.login

    def build_authorizer(hosts: CopilotHosts) -> Authorizer:
        services = context.services
        token_cache = TokenCache(
            _CopilotTokenSource(context, hosts).refresh_token, services.runtime, services.clock, services.log
        )
        token_cache = context.shared.setdefault(f"copilot token {hosts.site_url}", token_cache)
        return TokenAuthorizer(token_cache) if context.own_url else _AccountHostAuthorizer(token_cache)

    return _resolve_hosts(context.route.provider.id, login.get("enterpriseUrl")).map(build_authorizer)


class _CopilotTokenSource:
    def __init__(self, context: LoaderContext, hosts: CopilotHosts) -> None:
        self._clock = context.services.clock
        self._http = context.services.http
        self._provider = context.route.provider.id
        self._github_token_source = build_stored_token_source(context)
        self._rest_api_url = hosts.rest_api_url
        self._api_base_url = hosts.copilot_api_url

    async def refresh_token(self, _rejected_token: AccessToken | None) -> Result[AccessToken, ModelportError]:
        """Return a new Copilot token. If GitHub also rejects the GitHub token, that is refreshed first."""
        github_token_result = await self._github_token_source.get_token()
        if not is_successful(github_token_result):
            return github_token_result
        if needs_token_exchange(github_token_result.unwrap().token):
            response_result = await self._fetch_internal_api("v2/token", _TOKEN_EXCHANGE_TIMEOUT_S)
            # 404 means that this OAuth app does not need the exchange.
            if not is_successful(response_result) or response_result.unwrap().status != 404:
                return response_result.bind(self._parse_exchange_response)
        return await self._get_direct_token()

    def _parse_exchange_response(self, response: OAuthResponse) -> Result[AccessToken, ModelportError]:
        token, now = as_text(response.fields.get("token")), self._clock.time()
        if response.status != 200 or not is_valid_header_value(token):
            hint = (
                format_login_hint(self._provider)
                if response.status == 401
                else "Check the account's subscription."
            )
            message = f"GitHub returned no Copilot token: {response.error_message}. {hint}"
            return Failure(AuthError(message, response.status, retryable=response.is_transient))
        # `refresh_in` is relative, so it is unaffected by clock skew.
        lifetime_s = parse_positive_number(response.fields.get("refresh_in")) or parse_positive_number(
            (parse_positive_number(response.fields.get("expires_at")) or 0) - now
        )
        expires_at = now + (lifetime_s or _DEFAULT_TOKEN_LIFETIME_S)
        self._api_base_url = parse_account_api_url(response.fields) or self._api_base_url
        return Success(
            AccessToken(
                token,
                (token, *response.secrets),
                compute_refresh_time(now, expires_at),
                expires_at,
                EDITOR_HEADERS,
                self._api_base_url,
            )
        )

    async def _get_direct_token(self) -> Result[AccessToken, ModelportError]:
        """Return the GitHub token itself, with the last known host if the account lookup fails."""
        response = (await self._fetch_internal_api("user", _ACCOUNT_LOOKUP_TIMEOUT_S)).value_or(None)
        self._api_base_url = (response and parse_account_api_url(response.fields)) or self._api_base_url
        should_retry = response is None or response.is_transient
        next_lookup_at = self._clock.time() + (
            _LOOKUP_RETRY_DELAY_S if should_retry else _DEFAULT_TOKEN_LIFETIME_S
        )
        github_token_result = await self._github_token_source.get_token()
        return github_token_result.map(
            lambda token: evolve(
                token, refresh_at=min(token.refresh_at, next_lookup_at), base_url=self._api_base_url
            )
        )

    async def _fetch_internal_api(self, path: str, timeout_s: float) -> Result[OAuthResponse, ModelportError]:
        request = HttpRequest(
            f"{self._rest_api_url}/copilot_internal/{path}",
            JSON_REQUEST_HEADERS | EDITOR_HEADERS,
            method="GET",
        )
        return await fetch_json_authorized(
            TokenAuthorizer(self._github_token_source), self._http, request, timeout_s
        )


LOGIN_METHODS: Final = (_DEVICE_LOGIN_METHOD, LoginMethod("Token"))

_DISCOVERY_TIMEOUT_S: Final = 5.0


@frozen
class CopilotAuthorizer(BuiltinAuthorizer):
    """An authorizer wrapper that adds Copilot's initiator and vision headers."""

    inner_authorizer: Authorizer
    protocol: str

    async def authorize(
        self, http: HttpRequest, request: Request[Any], limits: CallLimits | None = None
    ) -> Result[HttpRequest, ModelportError]:
        """Add the headers that the caller did not set, then delegate to `inner_authorizer`."""
        annotated_request = add_credential(http, build_call_headers(request, http.body, self.protocol), ())
        return await authorize_request(self.inner_authorizer, annotated_request, request, limits)

    async def recover(
        self, sent: HttpRequest, error: ModelportError, limits: CallLimits | None = None
    ) -> bool:
        """Delegate to `inner_authorizer`."""
        return await recover_credential(self.inner_authorizer, sent, error, limits)


async def load_copilot(context: LoaderContext) -> Result[Loaded, ModelportError]:
    """Route the model. An API key is sent unchanged as a bearer token, for every protocol."""
    route, credential = build_copilot_route(context.route), context.credential
    if credential.key is not None:
        authorizer_result = build_key_authorizer(credential.key, ("authorization",), context)
    elif credential.login:
        authorizer_result = build_login_authorizer(context)
    else:
        return Success(Loaded(route))
    return authorizer_result.map(
        lambda authorizer: Loaded(route, CopilotAuthorizer(authorizer, route.protocol))
    )


@returns_result
async def discover_copilot_models(context: LoaderContext, base_catalog: Catalog) -> Catalog:
    """Return the catalog of the models that the logged-in account may use."""
    authorizer = unwrap(build_login_authorizer(context))
    base_url = context.route.base_url.rstrip("/") if context.own_url else PUBLIC_API_URL
    headers = {**JSON_REQUEST_HEADERS, **API_VERSION_HEADERS, **context.route.headers}
    request = HttpRequest(f"{base_url}/models", headers, method="GET")
    response = unwrap(
        await fetch_json_authorized(authorizer, context.services.http, request, _DISCOVERY_TIMEOUT_S)
    )
    catalog = build_account_catalog(response.fields.get("data"), context.route.provider.id, base_catalog)
    if catalog is None:
        hint = "Retry later." if response.is_transient else "Check the account's subscription."
        message = f"Copilot listed no model for this account ({response.error_message}). {hint}"
        raise APIError(message, response.status, retryable=response.is_transient)
    return catalog
