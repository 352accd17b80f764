"""Dynamic API keys: functions, commands and rotation over several keys."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.auth.tokens import AccessToken, parse_command_output, parse_function_result, parse_key_command
from ...domain.errors import Aborted, AuthError, InitError, ModelportError, Timeout
from ...domain.failures.transient import is_rate_limit, is_spent_quota
from ...domain.http import HttpRequest
from ...domain.ids import ProviderID
from ...domain.jsonvalue import JsonObject
from ...domain.lru import LruCache
from ...domain.request import Request
from ..plugin import Authorizer, LoaderContext
from ..services import Clock, Commands, Log, Runtime
from .authorizers import (
    BuiltinAuthorizer,
    CallLimits,
    authorize_request,
    build_fixed_authorizer,
    recover_credential,
)
from .refresh import TokenAuthorizer, TokenCache, TokenSource, build_stored_token_source
lazy from .methods import check_issuer


def build_dynamic_authorizer(
    key: Any, header_names: tuple[str, ...], context: LoaderContext
) -> Result[Authorizer, ModelportError]:
    """Return the authorizer for a stored login, a key function, a key command or a list of keys."""
    login = context.credential.login
    if login.get("type") == "api":
        return Success(TokenAuthorizer(build_stored_token_source(context), header_names))
    if login:
        return check_issuer(context).map(lambda _: TokenAuthorizer(build_stored_token_source(context)))
    authorizers = []
    for index, single_key in enumerate(key if isinstance(key, tuple) else (key,)):
        authorizer_result = _build_single_key_authorizer(single_key, index, header_names, context)
        if not is_successful(authorizer_result):
            return Failure(authorizer_result.failure())
        authorizers.append(authorizer_result.unwrap())
    if len(authorizers) == 1:
        return Success(authorizers[0])
    return Success(
        KeyRotator(authorizers, context.route.provider.id, context.services.clock, context.services.log)
    )


def _build_single_key_authorizer(
    key: Any, index: int, header_names: tuple[str, ...], context: LoaderContext
) -> Result[Authorizer, ModelportError]:
    provider, services = context.route.provider.id, context.services
    if isinstance(key, str):
        return build_fixed_authorizer(key, provider, header_names)
    source_result: Result[TokenSource, ModelportError] = (
        build_command_key_source(
            key, provider, services.commands, services.runtime, services.clock, services.log
        )
        if isinstance(key, Mapping)
        else Success(FunctionKeySource(key, provider, services.runtime, services.clock, services.log))
    )
    return source_result.map(
        lambda token_source: TokenAuthorizer(
            context.shared.setdefault(f"key {index}", token_source), header_names
        )
    )


_COMMAND_TIMEOUT_S: Final = 60.0


class FunctionKeySource:
    """A token source that calls an `apiKey` function. A key is cached only if it has a lifetime."""

    def __init__(
        self, function: Callable[..., Any], provider: ProviderID, runtime: Runtime, clock: Clock, log: Log
    ) -> None:
        self._function = function
        self._provider = provider
        self._runtime = runtime
        self._clock = clock
        self._log = log
        self._first_call_lock = runtime.create_lock()
        self._was_called = False
        self._cache: TokenCache | None = None

    async def get_token(self, limits: CallLimits | None = None) -> Result[AccessToken, ModelportError]:
        """Return the key. Callers wait for the first result, which determines whether it is cacheable."""
        if not self._was_called:
            async with self._first_call_lock:
                if not self._was_called:
                    return await self._fetch_and_cache_key()
        return await (self._cache.get_token(limits) if self._cache else self._fetch_and_cache_key())

    async def replace_token(self, http_request: HttpRequest, limits: CallLimits | None = None) -> bool:
        """Return whether the cached key was replaced by a different one."""
        return self._cache is not None and await self._cache.replace_token(http_request, limits)

    async def _fetch_and_cache_key(self) -> Result[AccessToken, ModelportError]:
        result = await self._fetch_key(None)
        if is_successful(result) and result.unwrap().expires_at > self._clock.time():
            self._cache = TokenCache(self._fetch_key, self._runtime, self._clock, self._log, result.unwrap())
        self._was_called = True
        return result

    async def _fetch_key(self, _rejected_token: AccessToken | None) -> Result[AccessToken, ModelportError]:
        now = self._clock.time()
        try:
            token_result = parse_function_result(await self._runtime.call_function(self._function), now)
        except Exception as error:  # User code: the exception's message may contain a key.
            token_result = Failure(f"raised {type(error).__name__}")
        return token_result.alt(
            lambda reason: AuthError(f"The `apiKey` function of {self._provider!r} {reason}.")
        )


def build_command_key_source(
    command_config: JsonObject,
    provider: ProviderID,
    commands: Commands,
    runtime: Runtime,
    clock: Clock,
    log: Log,
) -> Result[TokenSource, ModelportError]:
    """Return a token cache that runs the command in `command_config` when a key is first needed."""
    command_result = parse_key_command(command_config)
    if not is_successful(command_result):
        return Failure(
            InitError(f"In the config, provider.{provider}.options.apiKey {command_result.failure()}.")
        )
    command = command_result.unwrap()

    async def run_command(_rejected_token: AccessToken | None) -> Result[AccessToken, ModelportError]:
        now = clock.time()
        output_result = await runtime.blocking(lambda: commands.output(command.arguments, _COMMAND_TIMEOUT_S))
        return output_result.bind(lambda stdout: parse_command_output(stdout, command.ttl_s, now)).alt(
            lambda reason: AuthError(
                f"The `apiKey` command of {provider!r} {reason}. Run it in a terminal to diagnose the error: "
                "its output and arguments may contain secrets, so they are omitted."
            )
        )

    return Success(TokenCache(run_command, runtime, clock, log))


_SHORT_COOLDOWN_S: Final = 60.0
_LONG_COOLDOWN_S: Final = 3600.0
_MIN_COOLDOWN_S: Final = 1.0
_MAX_TRACKED_SECRETS: Final = 1024


class KeyRotator(BuiltinAuthorizer):
    """An authorizer that uses one key, to preserve the prompt cache, until that key enters a cooldown.

    Each model has its own rotator, because rate limits are per model.
    """

    def __init__(
        self, authorizers: Sequence[Authorizer], provider: ProviderID, clock: Clock, log: Log
    ) -> None:
        self._authorizers = authorizers
        self._provider = provider
        self._clock = clock
        self._log = log
        self._cooldown_end_times = [0.0] * len(authorizers)
        # A function or command returns many secrets, and calls with older ones may still be in flight.
        self._key_index_by_secret: LruCache[int] = LruCache(_MAX_TRACKED_SECRETS)
        self._last_401_by_index: dict[int, tuple[tuple[str, ...], float]] = {}
        self._current_index = 0

    async def authorize(
        self, http: HttpRequest, request: Request[Any], limits: CallLimits | None = None
    ) -> Result[HttpRequest, ModelportError]:
        """Return `http` with the current key. A key whose function or command fails enters a cooldown."""
        for _ in self._authorizers:
            index = self._current_index
            request_result = await authorize_request(self._authorizers[index], http, request, limits)
            if is_successful(request_result):
                self._key_index_by_secret.put_value(request_result.unwrap().secrets, index)
                break
            if isinstance(request_result.failure(), (Aborted, Timeout)) or not self._start_cooldown(
                index, _SHORT_COOLDOWN_S
            ):
                break
        return request_result

    async def recover(
        self, sent: HttpRequest, error: ModelportError, limits: CallLimits | None = None
    ) -> bool:
        """Return whether another key is available. If none is, the normal backoff applies."""
        # Concurrent calls all fail on the same key, and must advance the rotation only once.
        index = self._key_index_by_secret.get_value(sent.secrets)
        index = self._current_index if index is None else index
        is_repeated = error.status == 401 and self._record_auth_failure(index, sent)
        if not is_repeated and await recover_credential(self._authorizers[index], sent, error, limits):
            return True
        cooldown_s = _get_cooldown_s(error)
        return cooldown_s is not None and self._start_cooldown(index, cooldown_s)

    def _record_auth_failure(self, index: int, http_request: HttpRequest) -> bool:
        """Record a 401, and return whether another secret from the same source had one recently."""
        now = self._clock.time()
        secrets, previous_time = self._last_401_by_index.get(index, (http_request.secrets, now))
        self._last_401_by_index[index] = (http_request.secrets, now)
        return secrets != http_request.secrets and now - previous_time < _SHORT_COOLDOWN_S

    def _start_cooldown(self, index: int, cooldown_s: float) -> bool:
        now, cooldown_end_times, key_count = (
            self._clock.time(),
            self._cooldown_end_times,
            len(self._authorizers),
        )
        cooldown_end_times[index] = now + cooldown_s
        indexes = ((self._current_index + offset) % key_count for offset in range(key_count))
        self._current_index = min(indexes, key=lambda key_index: max(cooldown_end_times[key_index], now))
        self._log.info("key.rest", provider=self._provider, position=index + 1, seconds=cooldown_s)
        return cooldown_end_times[self._current_index] <= now


def _get_cooldown_s(error: ModelportError) -> float | None:
    retry_after_s = getattr(error, "retry_after_s", None)
    if error.status == 401 or is_spent_quota(error):
        return retry_after_s or _LONG_COOLDOWN_S
    if is_rate_limit(error):
        return _SHORT_COOLDOWN_S if retry_after_s is None else max(retry_after_s, _MIN_COOLDOWN_S)
    return None
