"""Token caching and refresh, in memory and across processes."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Final, Protocol

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.auth.keys import is_valid_header_value
from ...domain.auth.tokens import (
    AccessToken,
    can_refresh,
    format_login_hint,
    get_token_audience,
    parse_access_token,
)
from ...domain.errors import AuthError, ModelportError, returns_result, unwrap
from ...domain.http import HttpRequest
from ...domain.ids import ProviderID
from ...domain.jsonvalue import JsonObject
from ...domain.request import Request
from ..background import run_shielded
from ..plugin import LoaderContext
from ..services import AuthEntries, Clock, Log, Runtime
from .authorizers import BuiltinAuthorizer, CallLimits, add_credential, build_key_headers
lazy from .methods import refresh_login

# The argument is the token that the server has just rejected, if any.
type TokenRefresher = Callable[[AccessToken | None], Awaitable[Result[AccessToken, ModelportError]]]

_REFRESH_RETRY_DELAY_S: Final = 30.0


class TokenSource(Protocol):
    """A source of access tokens that expire or rotate."""

    async def get_token(self, limits: CallLimits | None = None) -> Result[AccessToken, ModelportError]:
        """Return a token that is currently valid."""

    async def replace_token(self, http_request: HttpRequest, limits: CallLimits | None = None) -> bool:
        """Return whether a different token is available after `http_request` was rejected."""


class TokenCache:
    """A cache of one `AccessToken`, refreshed at `refresh_at`. Concurrent callers share one refresh."""

    def __init__(
        self,
        refresh_token: TokenRefresher,
        runtime: Runtime,
        clock: Clock,
        log: Log,
        initial_token: AccessToken | None = None,
    ) -> None:
        self._refresh_token = refresh_token
        self._runtime = runtime
        self._clock = clock
        self._log = log
        self._lock = runtime.create_lock()
        self._token = initial_token
        self._rejected_token: AccessToken | None = None
        self._last_refresh_result: Result[AccessToken, ModelportError] | None = None
        self._is_refreshing = False

    async def get_token(self, limits: CallLimits | None = None) -> Result[AccessToken, ModelportError]:
        """Return the token. During an early refresh, other callers receive the unexpired cached token."""
        token = self._token
        if token is not None and self._clock.time() < (
            token.expires_at if self._is_refreshing else token.refresh_at
        ):
            return Success(token)
        return await self._run_shielded_refresh(self._rejected_token, limits)

    async def replace_token(self, http_request: HttpRequest, limits: CallLimits | None = None) -> bool:
        """Refresh the token that `http_request` used, unless another call already has."""
        token = self._token
        is_current = token is not None and token.token in http_request.secrets
        token_result = await (
            self._run_shielded_refresh(token, limits) if is_current else self.get_token(limits)
        )
        return is_successful(token_result) and token_result.unwrap().token not in http_request.secrets

    async def _run_shielded_refresh(
        self, rejected_token: AccessToken | None, limits: CallLimits | None
    ) -> Result[AccessToken, ModelportError]:
        """Refresh in a separate job, so that an aborted caller cannot lose a single-use refresh token."""
        refresh_job = partial(self._run_shared_refresh, self._last_refresh_result, rejected_token)
        abort, deadline = limits or (None, None)
        timeout_s = None if deadline is None else max(deadline - self._clock.monotonic(), 0)
        return await run_shielded(self._runtime, refresh_job, abort, timeout_s, "refreshing the credential")

    async def _run_shared_refresh(
        self, previous_result: object, rejected_token: AccessToken | None
    ) -> Result[AccessToken, ModelportError]:
        # This job serves every caller, so it does not inherit the limits of the call that started it.
        async with self._lock:
            if self._last_refresh_result is None or self._last_refresh_result is previous_result:
                self._is_refreshing = True
                try:
                    self._last_refresh_result = self._store_refresh_result(
                        await self._refresh_token(rejected_token), rejected_token
                    )
                finally:
                    self._is_refreshing = False
            return self._last_refresh_result

    def _store_refresh_result(
        self, refresh_result: Result[AccessToken, ModelportError], rejected_token: AccessToken | None
    ) -> Result[AccessToken, ModelportError]:
        if is_successful(refresh_result):
            self._token, self._rejected_token = refresh_result.unwrap(), None
            return refresh_result
        error, token, now = refresh_result.failure(), self._token, self._clock.time()
        self._log.warning("credential not renewed", reason=str(error))
        if token is not None and now < token.expires_at and (rejected_token is None or error.retryable):
            self._token = evolve(token, refresh_at=min(now + _REFRESH_RETRY_DELAY_S, token.expires_at))
            return Success(self._token)
        self._token, self._rejected_token = None, rejected_token
        return Failure(error)


class TokenAuthorizer(BuiltinAuthorizer):
    """An authorizer that sends the token of `source` in `header_names`, and replaces it after a 401."""

    def __init__(self, source: TokenSource, header_names: tuple[str, ...] = ("authorization",)) -> None:
        self._source = source
        self._header_names = header_names

    async def authorize(
        self, http: HttpRequest, request: Request[Any], limits: CallLimits | None = None
    ) -> Result[HttpRequest, ModelportError]:
        """Return `http` with a valid token."""
        return (await self._source.get_token(limits)).map(
            lambda token: self.apply_token(http, token, request)
        )

    async def recover(
        self, sent: HttpRequest, error: ModelportError, limits: CallLimits | None = None
    ) -> bool:
        """Return whether `error` is a 401 and a different token is available."""
        return error.status == 401 and await self._source.replace_token(sent, limits)

    def apply_token(
        self, http_request: HttpRequest, token: AccessToken, request: Request[Any]
    ) -> HttpRequest:
        """Return `http_request` with `token` in its headers."""
        return add_credential(
            http_request,
            {**token.headers, **build_key_headers(token.token, *self._header_names)},
            token.secrets,
        )


_LOCK_TIMEOUT_S: Final = 90.0
_LOCK_POLL_INTERVAL_S: Final = 0.02
_SAVE_RETRY_DELAY_S: Final = 5.0


def build_stored_token_source(context: LoaderContext) -> TokenCache:
    """Return the cache for the stored login. It rereads the store only on expiry or rejection."""
    entry, services = context.credential.login, context.services
    token = parse_access_token(entry)
    initial_token = token if is_valid_header_value(token.token) else None
    cache = TokenCache(
        _StoredLoginRefresher(context).refresh_token,
        services.runtime,
        services.clock,
        services.log,
        initial_token,
    )
    shared_cache: TokenCache = context.shared.setdefault(f"login {get_token_audience(entry)}", cache)
    return shared_cache


class _StoredLoginRefresher:
    """A stored login, refreshed with double-checked locking across processes. It never removes an entry."""

    def __init__(self, context: LoaderContext) -> None:
        self._context = context
        self._services = context.services
        self._provider = context.route.provider.id
        # The consumed refresh token that is still in the store, and the entry that it was exchanged for.
        self._unsaved_refresh: tuple[str, JsonObject] | None = None

    @returns_result
    async def refresh_token(self, rejected_token: AccessToken | None) -> AccessToken:
        """Return the stored token, after refreshing it if it is stale or equal to `rejected_token`."""
        entry = await self._save_and_load_entry()
        if self._is_stale(entry, rejected_token):
            release_lock = await self._acquire_lock()
            with self._services.refreshes.track_refresh():
                try:
                    entry = await self._refresh_entry(rejected_token)
                finally:
                    release_lock()
        return self._parse_valid_token(entry)

    def _is_stale(self, entry: JsonObject, rejected_token: AccessToken | None) -> bool:
        token = parse_access_token(entry)
        is_invalid = not token.token or (rejected_token is not None and rejected_token.token == token.token)
        return can_refresh(entry) and (is_invalid or self._services.clock.time() >= token.refresh_at)

    async def _refresh_entry(self, rejected_token: AccessToken | None) -> JsonObject:
        entry = await self._save_and_load_entry()
        if not self._is_stale(entry, rejected_token):
            return entry
        refreshed_entry = unwrap(await refresh_login(self._context, entry))
        self._services.log.info("login.refresh", provider=self._provider)
        self._unsaved_refresh = (
            self._unsaved_refresh[0] if self._unsaved_refresh else entry["refresh"],
            refreshed_entry,
        )
        return await self._save_and_load_entry()

    async def _save_and_load_entry(self) -> JsonObject:
        """Save any unsaved refresh and return the stored entry, or the unsaved one if the write fails."""
        services = self._services
        if (unsaved_refresh := self._unsaved_refresh) is not None:
            update_entries = partial(_replace_refreshed_entry, self._provider, *unsaved_refresh)
            save_result = await services.runtime.blocking(lambda: services.auth.update(update_entries))
            if not is_successful(save_result):
                services.log.warning(
                    "login not saved", provider=self._provider, reason=str(save_result.failure())
                )
                return unsaved_refresh[1]
            self._unsaved_refresh = None
        entry = unwrap(await services.runtime.blocking(services.auth.entries)).get(self._provider)
        if not isinstance(entry, Mapping):
            raise self._make_error("was removed")
        if get_token_audience(entry) != get_token_audience(self._context.credential.login):
            reason = "was replaced by a login of another type or server. Create a new client"
            raise AuthError(f"The stored login of {self._provider!r} {reason}.")
        return entry

    async def _acquire_lock(self) -> Callable[[], None]:
        services = self._services
        deadline = services.clock.monotonic() + _LOCK_TIMEOUT_S
        while services.clock.monotonic() < deadline:
            lock_result = await services.runtime.blocking(lambda: services.auth.claim(self._provider))
            if (release_lock := unwrap(lock_result)) is not None:
                return release_lock
            await services.runtime.wait(_LOCK_POLL_INTERVAL_S)
        message = (
            f"Another process has been refreshing the login of {self._provider!r} for "
            f"{_LOCK_TIMEOUT_S:g} s. Resume or terminate that process."
        )
        raise AuthError(message, retryable=True)

    def _parse_valid_token(self, entry: JsonObject) -> AccessToken:
        token, now = parse_access_token(entry), self._services.clock.time()
        if not is_valid_header_value(token.token):
            raise self._make_error("contains no valid token")
        if now >= token.expires_at:
            raise self._make_error("has expired")
        return (
            evolve(token, refresh_at=min(token.refresh_at, now + _SAVE_RETRY_DELAY_S))
            if self._unsaved_refresh
            else token
        )

    def _make_error(self, reason: str) -> AuthError:
        provider = self._provider
        return AuthError(f"The stored login of {provider!r} {reason}. {format_login_hint(provider)}")


def _replace_refreshed_entry(
    provider: ProviderID, consumed_token: str, refreshed_entry: JsonObject, entries: AuthEntries
) -> AuthEntries:
    """Return `entries` with the refreshed entry, unless a logout or login occurred during the refresh."""
    stored_entry = entries.get(provider)
    is_unchanged = isinstance(stored_entry, Mapping) and stored_entry.get("refresh") == consumed_token
    return {**entries, provider: refreshed_entry} if is_unchanged else entries
