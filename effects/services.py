"""The service protocols, and the records that bundle them."""

# attrs reads each annotation, which would load the lazy imports.
from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Any, Protocol

from attrs import field, frozen
from returns.result import Result

from ..domain.catalog.index import Catalog
from ..domain.config.records import Config
from ..domain.errors import AuthError, InitError, ModelportError
from ..domain.events import ToolError
from ..domain.http import HttpRequest
from ..domain.ids import ModelRef
from ..domain.jsonvalue import EMPTY_OBJECT, JsonObject
from ..domain.model import Model, Route
from ..domain.record import Record
from ..domain.reply import Reply, Run
from ..domain.request import Hooks, Request, Settings
from .abort import Abort, Signal
lazy from ..domain.client_limits import ClientLimits
lazy from .plugin import Plugin


def _to_hooks_tuple(hooks: Iterable[Hooks]) -> tuple[Hooks, ...]:
    hook_sets = tuple(hooks) if isinstance(hooks, Iterable) else None
    if hook_sets is None or not all(isinstance(hook_set, Hooks) for hook_set in hook_sets):
        actual_text = type(hooks).__name__ if hook_sets is None else repr(hook_sets)
        raise TypeError(f"`Layer.hooks` must be a list of Hooks, got {actual_text:.80}.")
    return hook_sets


@frozen(kw_only=True, eq=False, repr=False)
class StaticServices(Record):
    """The services that own no connection and depend on no runtime. All are picklable."""

    config: ConfigSource
    catalog: CatalogSource
    recent: RecentModels
    env: Mapping[str, str] = field(repr=False)
    auth: AuthStore
    commands: Commands
    listeners: Listeners
    cloud: CloudCredentials
    plugins: PluginSource
    schemas: Schemas
    clock: Clock
    random: Random
    log: Log
    hooks: tuple[Hooks, ...] = field(default=(), converter=_to_hooks_tuple)
    base_prompt: Callable[[Model], str] | None = None
    tracer: Tracer | None = None
    limits: ClientLimits | None = None
    # Whether `generate` sends what `stream` sends, so that one recording or script serves both.
    prefers_streaming: bool = False


class RefreshTracker:
    """A service that tracks the login refreshes in progress, so that closing a client can wait for them."""

    def __init__(self) -> None:
        self._completions: set[Signal] = set()

    @contextmanager
    def track_refresh(self) -> Iterator[None]:
        """Register a refresh for the duration of the `with` block."""
        self._completions.add(completion := Signal())
        try:
            yield
        finally:
            self._completions.discard(completion)
            completion.set()

    def list_pending(self) -> list[Signal]:
        """Return the completion signal of each refresh in progress."""
        return list(self._completions)


@frozen(kw_only=True, eq=False, repr=False)
class Services(StaticServices):
    """One client's services: the static ones, plus its `runtime`, `http` and `refreshes`."""

    runtime: Runtime
    http: Http
    refreshes: RefreshTracker = field(factory=RefreshTracker, repr=False)


type AuthEntries = Mapping[str, Any]


class AuthStore(Protocol):
    """Entries in the format of OpenCode's `auth.json`, by provider. Its methods block."""

    def entries(self) -> Result[AuthEntries, InitError]:
        """Return every entry, including those of unknown types."""

    def update(self, change: Callable[[AuthEntries], AuthEntries]) -> Result[AuthEntries, InitError]:
        """Atomically replace the entries with `change(entries)`, and return the previous ones."""

    def claim(self, provider: str) -> Result[Callable[[], None] | None, InitError]:
        """Try to lock this login for a refresh. Return the release function, or `None` if it is locked."""


class Listener(Protocol):
    """A web server on loopback that waits for one request."""

    @property
    def port(self) -> int:
        """The bound TCP port."""

    def close(self) -> None:
        """Release the port. Thread-safe and idempotent."""


class Listeners(Protocol):
    """A factory of loopback listeners for OAuth redirects."""

    def listen(
        self, host: str, port: int, accept: Callable[[str], bool], lifetime_s: float
    ) -> Result[Listener, AuthError]:
        """Pass each GET target to `accept` until it returns true or `lifetime_s` ends.

        If `port` is 0, an ephemeral port is used.
        """


class Commands(Protocol):
    """A subprocess runner. Its method blocks."""

    def output(self, arguments: Sequence[str], timeout_s: float) -> Result[bytes, str]:
        """Return the program's stdout, or a failure reason that contains none of its output."""


class ConfigSource(Protocol):
    """The source of the user's configuration."""

    def load(self) -> Result[Config, InitError]:
        """Return the merged config. An error in one provider's entry is stored in that entry's `error`."""


class CatalogSource(Protocol):
    """The source of the catalog of providers and models."""

    def load(self) -> Catalog:
        """Return the most recent available catalog, or an empty one."""


class RecentModels(Protocol):
    """The store of recently selected models."""

    def load(self) -> tuple[ModelRef, ...]:
        """Return the models, newest first. An unreadable list is returned as empty."""

    def remember(self, model: ModelRef) -> Result[None, InitError]:
        """Move `model` to the front of the list."""


@frozen(eq=False, repr=False)
class TemporaryCredential(Record):
    """A credential that is valid for `lifetime_s` seconds.

    `secrets` is one bearer token; or for AWS the secret key, the access key id and any session token.
    """

    secrets: tuple[str, ...] = field(repr=False)
    lifetime_s: float


@frozen(eq=False, repr=False)
class CredentialProvider(Record):
    """A source of temporary credentials, with its default `region` or `project` and its extra `headers`.

    `renew` blocks. Its argument is true if the last credential was rejected, so caches must be bypassed.
    """

    renew: Callable[[bool], Result[TemporaryCredential, ModelportError]]
    region: str | None = None
    project: str | None = None
    headers: Mapping[str, str] = EMPTY_OBJECT


class CloudCredentials(Protocol):
    """Cloud SDK credentials. Methods block, and fail with `InitError` (missing extra) or `AuthError`."""

    def aws(self, profile: str | None) -> Result[CredentialProvider, ModelportError]:
        """Return the provider for the AWS credential chain, using `profile` if it is set."""

    def google(self, key_file: str | None) -> Result[CredentialProvider, ModelportError]:
        """Return the provider for `key_file`, or else for Google's Application Default Credentials."""

    def azure(self, scope: str) -> Result[CredentialProvider, ModelportError]:
        """Return the provider for Microsoft Entra ID's default chain, with tokens for `scope`."""


class HttpResponse(Protocol):
    """A response with an unread body. Header names are lowercase.

    It may also have a method `batch_reads(elapsed_s)`, after which `read` may delay data to save CPU.
    """

    @property
    def status(self) -> int:
        """The HTTP status code."""

    @property
    def headers(self) -> Mapping[str, str]:
        """The response headers, with lowercase names."""

    async def read(self, timeout_s: float | None) -> Result[bytes, ModelportError]:
        """Return the next decompressed bytes, waiting up to `timeout_s` for them. `b""` means EOF."""

    async def aclose(self, *, finished: bool = False) -> None:
        """Release the connection. `finished` is true if all content was read, so that it can be reused."""


class Http(Protocol):
    """An HTTP client. It fails with `Aborted`, `Timeout` or `APIError`, and never redirects cross-origin."""

    async def send(
        self, request: HttpRequest, *, timeout_s: float | None, abort: Abort | None = None
    ) -> Result[HttpResponse, ModelportError]:
        """Wait up to `timeout_s` for the headers. `abort` also covers the response's reads."""

    async def aclose(self) -> None:
        """Close the resources that this service created."""


@frozen(eq=False, repr=False)
class InstalledPlugins(Record):
    """The loaded plugins and the load errors. `local_model` is true if the `local` extra is installed."""

    plugins: tuple[Plugin, ...] = ()
    errors: tuple[InitError, ...] = ()
    local_model: bool = False


class PluginSource(Protocol):
    """The source of installed plugins. Its method blocks."""

    def load(self, packages: Sequence[str] = ()) -> InstalledPlugins:
        """Install the missing packages in `packages`, then return the installed plugins."""


class JobGroup[T](Protocol):
    """A group of concurrent jobs, whose results are collected in completion order."""

    def start_job(self, job: Callable[[], Awaitable[T]]) -> None:
        """Start `job`."""

    async def wait_for_job(self, abort: Abort | None = None, timeout_s: float | None = None) -> list[T]:
        """Wait for a result and return all ready ones, or none on abort or timeout. Job errors propagate."""

    async def aclose(self) -> None:
        """Cancel the cancellable jobs, without waiting for the others."""


class Runtime(Protocol):
    """The concurrency primitives. Under `LLM` they block and never suspend."""

    async def blocking[T](self, work: Callable[[], T]) -> T:
        """Run the blocking function `work`, in a worker thread if there is an event loop."""

    async def call_function(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a user's function, sync or async, without blocking an event loop.

        A `CancelledError` that originates in `function` is raised as a `ModelportError`.
        """

    async def call_tool(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function`, which has side effects, in a job. Neither exit nor `aclose` interrupts it."""

    async def gather_results[T](self, jobs: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
        """Run `jobs` concurrently, and return their results in order."""

    def create_job_group(self, limit: int) -> JobGroup[Any]:
        """Return a group that runs at most `limit` jobs at a time."""

    async def wait(self, seconds: float, abort: Abort | None = None) -> None:
        """Sleep for `seconds`, or until `abort` is signalled."""

    def get_mutex(self) -> AbstractContextManager[object]:
        """Return this process's reentrant lock, for short sections that never `await`."""

    def create_lock(self) -> AbstractAsyncContextManager[object]:
        """Return a lock that can be held across an `await`, and works across threads and event loops."""

    async def aclose(self) -> None:
        """Cancel the running async tools, wait for their cleanup, and stop the workers."""


# Returns the validation error for a value, as a message for the model, or `None`.
type SchemaValidator = Callable[[Any], str | None]


class Schemas(Protocol):
    """A JSON Schema compiler that fetches no remote references."""

    def compile(self, schema: JsonObject) -> Result[SchemaValidator, str]:
        """Return a validator for `schema`, or the reason that it does not compile."""


class CallSpan(Protocol):
    """The tracing span of one model call, including its retries."""

    def end(self, outcome: Result[Reply[Any], ModelportError]) -> None:
        """End the span, and record `outcome` on it."""


class ToolSpan(Protocol):
    """The tracing span of one tool call. Until it ends, it is the parent of the tool's own spans."""

    def end(self, error: BaseException | ToolError | None) -> None:
        """End the span, and record `error` on it unless that is `None`."""


class RunSpan(Protocol):
    """The tracing span of one tool loop."""

    def as_parent(self) -> AbstractContextManager[object]:
        """Return a context manager in which new spans are children of this one."""

    def end(self, outcome: Result[Run[Any], ModelportError]) -> None:
        """End the span, and record `outcome` on it."""


class Tracer(Protocol):
    """A factory of tracing spans."""

    def run(self, request: Request[Any]) -> RunSpan:
        """Open the span for the tool loop of `request`."""

    def call(self, request: Request[Any], route: Route, settings: Settings) -> CallSpan:
        """Open the span for a model call of `request` on `route`, with the resolved `settings`."""

    def tool(self, name: str, call_id: str) -> ToolSpan:
        """Open the span for the call `call_id` of the tool `name`."""


class Clock(Protocol):
    """The wall clock and the monotonic clock."""

    def time(self) -> float:
        """Return the seconds since the epoch."""

    def monotonic(self) -> float:
        """Return the seconds since an arbitrary origin."""

    async def sleep(self, seconds: float, runtime: Runtime, abort: Abort | None = None) -> None:
        """Sleep for `seconds`, or until `abort` is signalled."""


class Random(Protocol):
    """A random number generator."""

    def fraction(self) -> float:
        """Return a number in [0, 1), for backoff jitter."""

    def token(self, size: int) -> str:
        """Return `size` cryptographically random bytes, as hex."""


class Log(Protocol):
    """A structured logger. Callers pass no secret and no message content."""

    def debug(self, event: str, **fields: object) -> None:
        """Log `event` with `fields` at the DEBUG level."""

    def info(self, event: str, **fields: object) -> None:
        """Log `event` with `fields` at the INFO level."""

    def warning(self, event: str, **fields: object) -> None:
        """Log `event` with `fields` at the WARNING level."""
