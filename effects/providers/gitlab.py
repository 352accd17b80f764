"""GitLab Duo's loader and logins."""

from collections.abc import Mapping
from functools import partial
from typing import Final

from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.auth.oauth import OAuthClient, parse_oauth_client
from ...domain.auth.prompts import Prompt
from ...domain.auth.tokens import AccessToken, format_login_hint
from ...domain.errors import AuthError, InitError, ModelportError, returns_result, unwrap
from ...domain.http import HttpRequest
from ...domain.jsontext import as_text
from ...domain.jsonvalue import JsonObject
from ...domain.model import Route
from ...domain.providers.credentials import format_missing_key_message
from ...domain.providers.gitlab import (
    AI_GATEWAY_URL,
    DEFAULT_INSTANCE_URL,
    build_access_request,
    build_gitlab_route,
    get_stored_instance_url,
    is_expired_token_message,
    parse_gateway_token,
    parse_instance_url,
)
from ..auth.authorizers import CallLimits, build_key_authorizer
from ..auth.method import LoginContext, LoginMethod
from ..auth.oauth import build_oauth_method, fetch_json_authorized, start_browser_login
from ..auth.refresh import TokenAuthorizer, TokenCache
from ..plugin import Authorizer, Loaded, LoaderContext

_INSTANCE_URL_HINT: Final = "Use a host name or an https:// URL."
_INSTANCE_PROMPT: Final = Prompt(
    "instanceUrl",
    "Your GitLab instance (empty for the configured one, else gitlab.com)",
    placeholder="gitlab.example.com",
    default="",
    validate=lambda text: None if parse_instance_url(text) else _INSTANCE_URL_HINT,
)


def resolve_instance_url(
    credential_url: str, options: JsonObject, env: Mapping[str, str]
) -> Result[str, ModelportError]:
    """Return the instance URL: `credential_url`, else `instanceUrl`, `baseURL` or the environment's."""
    candidate_urls = (
        credential_url,
        options.get("instanceUrl"),
        options.get("baseURL"),
        env.get("GITLAB_INSTANCE_URL", "").strip(),
    )
    if url := parse_instance_url(str(next(filter(None, candidate_urls), DEFAULT_INSTANCE_URL))):
        return Success(url)
    sources = "the login's instance, the option `instanceUrl`, or GITLAB_INSTANCE_URL"
    return Failure(InitError(f"The GitLab instance URL is invalid ({sources}). {_INSTANCE_URL_HINT}"))


def _build_oauth_client(
    context: LoginContext, entry: JsonObject
) -> Result[tuple[OAuthClient, JsonObject], ModelportError]:
    env = context.services.env
    instance_result = resolve_instance_url(
        get_stored_instance_url(entry) or context.inputs.get("instanceUrl", ""), context.options, env
    )
    if not is_successful(instance_result):
        return Failure(instance_result.failure())
    instance_url = instance_result.unwrap()
    return parse_oauth_client(
        context.provider,
        context.oauth,
        client_id=as_text(entry.get("clientId")) or env.get("GITLAB_OAUTH_CLIENT_ID", "").strip(),
        scope="api",
        authorization_url=f"{instance_url}/oauth/authorize",
        token_url=f"{instance_url}/oauth/token",
        redirect_uri="http://127.0.0.1:8080/callback",
    ).map(lambda client: (client, {"enterpriseUrl": instance_url}))


def _build_key_metadata(context: LoginContext) -> Result[Mapping[str, str], ModelportError]:
    instance_result = resolve_instance_url(
        context.inputs.get("instanceUrl", ""), context.options, context.services.env
    )
    return instance_result.map(lambda instance_url: {"instanceUrl": instance_url})


_BROWSER_LOGIN_METHOD: Final = build_oauth_method(
    "Browser", start_browser_login, _build_oauth_client, (_INSTANCE_PROMPT,)
)
_TOKEN_LOGIN_METHOD: Final = LoginMethod(
    "Personal access token", (_INSTANCE_PROMPT,), metadata=_build_key_metadata
)


LOGIN_METHODS: Final = (_BROWSER_LOGIN_METHOD, _TOKEN_LOGIN_METHOD)


class _DirectAccessAuthorizer(TokenAuthorizer):
    """An authorizer that also refreshes on an expired-token message, but not twice in succession."""

    _replacement_token = ""

    async def recover(
        self, sent: HttpRequest, error: ModelportError, limits: CallLimits | None = None
    ) -> bool:
        if error.status == 401 or not is_expired_token_message(str(error)):
            return await super().recover(sent, error, limits)
        if self._replacement_token in sent.secrets or not await self._source.replace_token(sent, limits):
            return False
        self._replacement_token = (
            (await self._source.get_token(limits)).map(lambda access_token: access_token.token).value_or("")
        )
        return True


@returns_result
async def load_gitlab(context: LoaderContext) -> Loaded:
    """Return the route and authorizer of the model in `context`.

    The token exchange runs on the first request, once for all the provider's models.
    """
    credential, services = context.credential, context.services
    if credential.key is None and not credential.login:
        raise AuthError(format_missing_key_message(context.route.provider.id, context.key_variables))
    route = unwrap(_build_route(context))
    instance_url = unwrap(
        resolve_instance_url(get_stored_instance_url(credential.login), context.options, services.env)
    )
    user_authorizer = unwrap(build_key_authorizer(credential.key, ("authorization",), context))
    token_cache = TokenCache(
        partial(_exchange_token, context, instance_url, user_authorizer),
        services.runtime,
        services.clock,
        services.log,
    )
    token_cache = context.shared.setdefault(f"access {instance_url}", token_cache)
    return Loaded(route, _DirectAccessAuthorizer(token_cache))


def _build_route(context: LoaderContext) -> Result[Route, ModelportError]:
    model, options = context.route.model, context.options
    for option_name, value_type, expected_text in (
        ("featureFlags", bool, "true or false"),
        ("aiGatewayHeaders", str, "strings"),
    ):
        option_values = options.get(option_name) or {}
        if not isinstance(option_values, dict) or not all(
            isinstance(value, value_type) for value in option_values.values()
        ):
            key_path = f"provider.{model.provider_id}.options.{option_name}"
            return Failure(
                InitError(f"In the config, {key_path} must be an object whose values are {expected_text}.")
            )
    headers = {name.lower(): value for name, value in (options.get("aiGatewayHeaders") or {}).items()}
    gateway_url = context.setting("aiGatewayUrl", "GITLAB_AI_GATEWAY_URL") or AI_GATEWAY_URL
    if (route := build_gitlab_route(context.route, gateway_url.rstrip("/"), headers)) is None:
        return Failure(InitError(f"GitLab's gateway has no route for {model.ref}. Use a `duo-chat-` model."))
    return Success(route)


@returns_result
async def _exchange_token(
    context: LoaderContext,
    instance_url: str,
    user_authorizer: Authorizer,
    _rejected_token: AccessToken | None,
) -> AccessToken:
    services = context.services
    request = build_access_request(instance_url, context.options.get("featureFlags") or {})
    response = unwrap(await fetch_json_authorized(user_authorizer, services.http, request))
    if (access_token := parse_gateway_token(response, services.clock.time())) is not None:
        return access_token
    hints = {
        401: f"Check that this instance issued the token. {format_login_hint(context.route.provider.id)}",
        403: "The account needs GitLab Duo, and its token needs the scope `api`.",
    }
    hint = "Retry later." if response.is_transient else hints.get(response.status, "Check the instance URL.")
    message = f"{instance_url} granted no access to GitLab Duo: {response.error_message}. {hint}"
    raise AuthError(message, response.status, retryable=response.is_transient)
