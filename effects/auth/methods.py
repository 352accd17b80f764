"""A provider's login methods: its plugin's, else those that its config declares and the API key method."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Final

from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.auth.oauth import OAuthClient, get_origin, parse_oauth_client
from ...domain.auth.prompts import Prompt
from ...domain.auth.tokens import build_login_entry, format_login_hint
from ...domain.errors import AuthError, InitError, ModelportError, returns_result, unwrap
from ...domain.ids import ProviderID
from ...domain.jsontext import decode_json, encode_json
from ...domain.jsonvalue import EMPTY_OBJECT, JsonObject
from ..plugin import LoaderContext
from .method import LoginContext, LoginFieldsResult, LoginMethod, run_login_step
from .oauth import build_oauth_method, start_browser_login, start_device_login


def _build_configured_client(
    context: LoginContext, _entry: JsonObject
) -> Result[tuple[OAuthClient, JsonObject], InitError]:
    return parse_oauth_client(context.provider, context.oauth).map(lambda client: (client, EMPTY_OBJECT))


API_KEY_LOGIN_METHOD: Final = LoginMethod("API key")
_RESOURCE_NAME_PROMPT: Final = Prompt(
    "resourceName", "Resource name (leave empty if it is set elsewhere)", default=""
)
# Key methods with prompts. As a plugin's `logins`, they would override the flows that a config declares.
_KEY_METHODS_BY_PROVIDER: Final = dict.fromkeys(
    ("azure", "azure-cognitive-services"), LoginMethod("API key", (_RESOURCE_NAME_PROMPT,))
)
_BROWSER_LOGIN_METHOD: Final = build_oauth_method("Browser", start_browser_login, _build_configured_client)
_DEVICE_LOGIN_METHOD: Final = build_oauth_method("Device code", start_device_login, _build_configured_client)


def resolve_login_methods(
    provider: ProviderID, plugin_methods: Sequence[Any], oauth_config: JsonObject
) -> Result[tuple[LoginMethod, ...], ModelportError]:
    """Return the provider's login methods in order of preference."""
    for method in plugin_methods:
        if not isinstance(method, LoginMethod):
            message = f"Each item of `Plugin.logins[{provider!r}]` must be a LoginMethod"
            return Failure(InitError(f"{message}, got {type(method).__name__}. Update the plugin."))
    key_method = _KEY_METHODS_BY_PROVIDER.get(provider, API_KEY_LOGIN_METHOD)
    if plugin_methods or not oauth_config:
        return Success(tuple(plugin_methods) or (key_method,))
    return parse_oauth_client(provider, oauth_config).map(
        lambda client: (
            *([_BROWSER_LOGIN_METHOD] if client.authorization_url else []),
            *([_DEVICE_LOGIN_METHOD] if client.device_url else []),
            key_method,
        )
    )


def validate_login_entry(provider: ProviderID, now: float, fields: JsonObject) -> LoginFieldsResult:
    """Convert the `fields` that a login method returned to an entry of the auth store."""
    try:
        entry = build_login_entry(decode_json(encode_json(dict(fields))), now)
    except ModelportError:
        entry = None
    if entry is None:
        expected_text = "JSON with a `key` or an `access` token"
        return Failure(
            AuthError(f"The login method of {provider!r} returned no {expected_text}. Update its plugin.")
        )
    return Success(entry)


@returns_result
async def refresh_login(context: LoaderContext, entry: JsonObject) -> JsonObject:
    """Return `entry` refreshed by the provider's first login method that supports it."""
    provider = context.route.provider.id
    methods = unwrap(resolve_login_methods(provider, context.logins, context.oauth))
    refresh = next((method.refresh for method in methods if method.refresh), None)
    if refresh is None:
        raise AuthError(f"The login of {provider!r} cannot be refreshed. {format_login_hint(provider)}")
    login_context = LoginContext(provider, context.options, context.oauth, context.services)
    changed_fields = unwrap(await run_login_step(provider, partial(refresh, login_context, entry), Mapping))
    now = context.services.clock.time()
    return unwrap(validate_login_entry(provider, now, {**entry, "expires": 0, **changed_fields}))


def check_issuer(context: LoaderContext) -> Result[None, ModelportError]:
    """Check the stored login's issuer, because two projects may use one provider id for different servers."""
    provider, issuer = context.route.provider.id, context.credential.login.get("issuer")
    if context.logins or not context.oauth:
        return Success(None)
    client_result = parse_oauth_client(provider, context.oauth)
    if is_successful(client_result) and issuer not in (None, get_origin(client_result.unwrap().token_url)):
        message = (
            f"The stored login of {provider!r} is from another server than the config's `oauth.tokenURL`."
        )
        return Failure(AuthError(f"{message} {format_login_hint(provider)}"))
    return client_result.map(lambda _: None)
