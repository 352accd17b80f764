"""The standard OAuth flows: authorization code with PKCE, device code and refresh."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Final

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.auth.oauth import (
    OAuthClient,
    OAuthResponse,
    add_default_port,
    build_authorization_url,
    build_form_request,
    extract_token_fields,
    get_listen_address,
    get_origin,
    is_http_url,
    parse_oauth_response,
    parse_pasted_code,
    parse_redirect,
)
from ...domain.auth.prompts import Prompt
from ...domain.auth.tokens import (
    LoginFailureReason,
    format_login_hint,
    make_login_error,
    parse_positive_number,
    sanitize_server_message,
)
from ...domain.errors import Aborted, APIError, AuthError, ModelportError, returns_result, unwrap
from ...domain.http import HttpRequest
from ...domain.jsontext import as_text
from ...domain.jsonvalue import EMPTY_OBJECT, JsonObject
from ...domain.request import Request
from ..abort import Abort, Signal
from ..fetch import fetch_response
from ..plugin import Authorizer
from ..services import Http
from .method import Authorization, LoginContext, LoginFieldsResult, LoginMethod

_REQUEST_TIMEOUT_S: Final = 30.0


async def fetch_json(
    http: Http, request: HttpRequest, abort: Abort | None = None, timeout_s: float = _REQUEST_TIMEOUT_S
) -> Result[OAuthResponse, ModelportError]:
    """Send `request` and return the parsed response, whatever its status."""
    response_result = await fetch_response(http, request, timeout_s, abort)
    if is_successful(response_result):
        return Success(
            parse_oauth_response(response_result.unwrap().status, response_result.unwrap().body, request)
        )
    error = response_result.failure()
    if isinstance(error, Aborted):
        return Failure(error)
    detail = sanitize_server_message(str(error), request.secrets)
    message = f"The request to the login server {get_origin(request.url)} failed: {detail}"
    return Failure(AuthError(message, retryable=error.retryable))


@returns_result
async def fetch_json_authorized(
    authorizer: Authorizer, http: Http, request: HttpRequest, timeout_s: float = _REQUEST_TIMEOUT_S
) -> OAuthResponse:
    """Call `fetch_json` with a credential. After a 401, refresh the credential and retry once."""
    for is_last_attempt in (False, True):
        authorized_request = unwrap(await authorizer.authorize(request, Request(())))
        response = unwrap(await fetch_json(http, authorized_request, timeout_s=timeout_s))
        if (
            is_last_attempt
            or response.status != 401
            or not await authorizer.recover(authorized_request, APIError("Unauthorized", 401))
        ):
            break
    return response


@returns_result
async def refresh_tokens(client: OAuthClient, context: LoginContext, entry: JsonObject) -> JsonObject:
    """Exchange the entry's refresh token, using the client id that it was issued to."""
    services, provider = context.services, context.provider
    client = evolve(client, client_id=as_text(entry.get("clientId")) or client.client_id)
    form = {"grant_type": "refresh_token", "refresh_token": entry["refresh"]}
    request = build_form_request(client, client.token_url, form)
    response = unwrap(
        await fetch_json(
            services.http, evolve(request, secrets=(*request.secrets, as_text(entry.get("access"))))
        )
    )
    if (fields := extract_token_fields(response, services.clock.time())) is not None:
        return fields
    hint = "It remains stored. Retry later." if response.is_transient else format_login_hint(provider)
    message = f"The login of {provider!r} could not be refreshed: {response.error_message}. {hint}"
    raise AuthError(message, response.status, retryable=response.is_transient)


_BROWSER_LOGIN_TIMEOUT_S: Final = 600.0


@returns_result
async def start_browser_login(client: OAuthClient, context: LoginContext) -> Authorization:
    """Start the authorization code flow, with a listener if the redirect URI is on loopback."""
    flow = _AuthorizationCodeFlow(client, context)
    if (address := get_listen_address(client.redirect_uri)) is None:
        instructions = "Approve the login, then paste the code or the address that the browser shows."
        return Authorization(flow.url, "code", instructions, flow.finish_login, flow.stop)
    listener = unwrap(
        context.services.listeners.listen(*address, flow.accept_redirect, _BROWSER_LOGIN_TIMEOUT_S)
    )
    flow.stop.subscribe(listener.close)
    flow.redirect_uri = add_default_port(client.redirect_uri, listener.port)
    instructions = "Approve the login in a browser on this machine."
    return Authorization(flow.url, "auto", instructions, flow.finish_login, flow.stop)


class _AuthorizationCodeFlow:
    def __init__(self, client: OAuthClient, context: LoginContext) -> None:
        services = context.services
        self._client = client
        self._context = context
        self._state = services.random.token(32)
        self._verifier = services.random.token(32)
        self._deadline = services.clock.monotonic() + _BROWSER_LOGIN_TIMEOUT_S
        self._query: Mapping[str, str] | None = None
        self._wakeup = Signal()
        self.redirect_uri = client.redirect_uri
        self.stop = Abort()
        self.stop.subscribe(self._wakeup.set)

    @property
    def url(self) -> str:
        return build_authorization_url(self._client, self.redirect_uri, self._state, self._verifier)

    def accept_redirect(self, request_target: str) -> bool:
        """Record the redirect `request_target` if its state matches. Runs on the listener's threads."""
        query = parse_redirect(request_target, self._state)
        if query is not None:
            self._query = self._query or query
            self._wakeup.set()
        return query is not None

    async def finish_login(self, pasted_text: str | None) -> LoginFieldsResult:
        services, provider = self._context.services, self._context.provider
        if pasted_text:
            query = parse_pasted_code(pasted_text, self._state)
            if query is None:
                return Failure(
                    make_login_error(
                        provider, "failed", "the pasted `code` does not match this login's state"
                    )
                )
        else:
            remaining_s = max(self._deadline - services.clock.monotonic(), 0)
            await services.clock.sleep(remaining_s, services.runtime, self._wakeup)
            if (query := self._query) is None:
                return Failure(make_login_error(provider, "abandoned" if self.stop.aborted else "expired"))
        if error := query.get("error"):
            detail = sanitize_server_message(f"{error} {query.get('error_description', '')}")
            return Failure(
                make_login_error(provider, "denied" if error == "access_denied" else "failed", detail)
            )
        return await self._exchange_code(query["code"])

    @returns_result
    async def _exchange_code(self, code: str) -> JsonObject:
        services, client = self._context.services, self._client
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": self.redirect_uri,
            "code_verifier": self._verifier,
        }
        response = unwrap(
            await fetch_json(services.http, build_form_request(client, client.token_url, form), self.stop)
        )
        if (fields := extract_token_fields(response, services.clock.time())) is None:
            raise make_login_error(self._context.provider, "failed", response.error_message)
        return fields


_DEVICE_GRANT_TYPE: Final = "urn:ietf:params:oauth:grant-type:device_code"
_DEFAULT_POLL_INTERVAL_S: Final = 5.0
_MAX_BACKOFF_S: Final = 60.0
_DEVICE_CODE_LIFETIME_S: Final = 900.0
_FAILURE_REASONS_BY_ERROR_CODE: Final[dict[str, LoginFailureReason]] = {
    "access_denied": "denied",
    "authorization_declined": "denied",
    "expired_token": "expired",
    "token_expired": "expired",
}


@returns_result
async def start_device_login(client: OAuthClient, context: LoginContext) -> Authorization:
    """Start the device flow (RFC 8628) by requesting a device code."""
    response = unwrap(
        await fetch_json(
            context.services.http, build_form_request(client, client.device_url, client.authorization_params)
        )
    )
    fields = response.fields
    # Google names this field `verification_url`.
    url = as_text(fields.get("verification_uri") or fields.get("verification_url"))
    user_code = sanitize_server_message(as_text(fields.get("user_code")))
    if not (response.status < 300 and as_text(fields.get("device_code")) and user_code and is_http_url(url)):
        detail = f"the server returned no device code ({response.error_message}). Check the client id"
        raise make_login_error(context.provider, "failed", detail)
    deadline = context.services.clock.time() + (
        parse_positive_number(fields.get("expires_in")) or _DEVICE_CODE_LIFETIME_S
    )
    stop_signal = Abort()
    finish_login = partial(_poll_for_token, client, context, response, deadline, stop_signal)
    return Authorization(url, "auto", f"Enter the code {user_code}", finish_login, stop_signal, user_code)


async def _poll_for_token(
    client: OAuthClient,
    context: LoginContext,
    device_response: OAuthResponse,
    deadline: float,
    stop_signal: Abort,
    _code: str | None,
) -> LoginFieldsResult:
    services, clock = context.services, context.services.clock
    form = {"grant_type": _DEVICE_GRANT_TYPE, "device_code": device_response.fields["device_code"]}
    request = build_form_request(client, client.token_url, form)
    interval_s = parse_positive_number(device_response.fields.get("interval")) or _DEFAULT_POLL_INTERVAL_S
    while (remaining_s := deadline - clock.time()) > 0:
        await clock.sleep(min(interval_s, remaining_s), services.runtime, stop_signal)
        if stop_signal.aborted:
            return Failure(make_login_error(context.provider, "abandoned"))
        response = (await fetch_json(services.http, request, stop_signal)).value_or(None)
        if response is not None and (fields := extract_token_fields(response, clock.time())) is not None:
            return Success(fields)
        if (next_interval_s := _compute_poll_interval(response, interval_s)) is not None:
            interval_s = next_interval_s
        elif response is not None:
            return Failure(
                make_login_error(
                    context.provider,
                    _FAILURE_REASONS_BY_ERROR_CODE.get(response.error, "failed"),
                    response.error_message,
                )
            )
    return Failure(make_login_error(context.provider, "expired"))


def _compute_poll_interval(response: OAuthResponse | None, interval_s: float) -> float | None:
    """Return the next polling interval in seconds (RFC 8628, 3.5), or `None` to stop polling.

    `response` is `None` after a network error.
    """
    if response is not None and response.error == "slow_down":
        return max(
            interval_s + _DEFAULT_POLL_INTERVAL_S, parse_positive_number(response.fields.get("interval")) or 0
        )
    if response is not None and response.error == "authorization_pending":
        return interval_s
    if response is None or response.is_transient:
        return max(interval_s, min(interval_s * 2, _MAX_BACKOFF_S))
    return None


type LoginFlow = Callable[[OAuthClient, LoginContext], Awaitable[Result[Authorization, ModelportError]]]
# Returns the client for a stored entry (empty for a new login), and the extra fields to store.
type ClientFactory = Callable[
    [LoginContext, JsonObject], Result[tuple[OAuthClient, JsonObject], ModelportError]
]


def build_oauth_method(
    label: str, flow: LoginFlow, build_client: ClientFactory, prompts: Sequence[Prompt] = ()
) -> LoginMethod:
    """Return a login method that runs `flow` and refreshes tokens according to RFC 6749."""

    @returns_result
    async def start_flow(context: LoginContext) -> Authorization:
        client, extra_fields = unwrap(build_client(context, EMPTY_OBJECT))
        return _add_stored_fields(
            {**client.stored_fields, **extra_fields}, unwrap(await flow(client, context))
        )

    @returns_result
    async def refresh_entry(context: LoginContext, entry: JsonObject) -> JsonObject:
        client, _ = unwrap(build_client(context, entry))
        return unwrap(await refresh_tokens(client, context, entry))

    return LoginMethod(label, prompts, start_flow, refresh_entry)


def _add_stored_fields(extra_fields: JsonObject, authorization: Authorization) -> Authorization:
    async def finish_login(code: str | None) -> LoginFieldsResult:
        return (await authorization.finish(code)).map(lambda fields: {**fields, **extra_fields})

    return evolve(authorization, finish=finish_login)
