"""The base class of `LLM` and `AsyncLLM`."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, Self
from weakref import WeakSet

from attrs import evolve, fields

from ..adapters.runtime.workers import PROCESS_STATE
from ..domain.providers.urls import LOCAL_SCHEME
from ..domain.request import RequestLike, as_request
from ..effects.abort import Abort
from ..effects.recovery import ConsumerCapabilities
from ..effects.services import Http, Runtime, Services, StaticServices
from ..effects.session import Session
from ..effects.source import EventSource, open_source
from .layer import Layer, live
from .streams import BaseStream
lazy from ..adapters.local.transport import LocalTransport
lazy from ..domain.client_limits import ClientLimits
lazy from ..domain.providers.overrides import parse_overrides
lazy from ..domain.tools.steps import RunOptions

_LOGIN_REFRESH_TIMEOUT_S = 10.0


class _CloseSignal(Abort):
    """A client's close signal. Aborting it also aborts those of the clients that were derived from it."""

    def __init__(self, parent: _CloseSignal | None) -> None:
        super().__init__()
        self._parent = parent
        # Weak, because a client that is derived for each request is rarely closed.
        self._children: WeakSet[_CloseSignal] = WeakSet()
        if parent is not None:
            parent._children.add(self)

    def abort(self) -> None:
        super().abort()
        for child in list(self._children):
            child.abort()


class Client:
    """The base class of both clients: a layer with its own runtime, connection pool and caches."""

    def __init__(
        self,
        layer: Layer | None,
        model: str | None,
        limits: ClientLimits | None,
        runtime: Runtime,
        make_http: Callable[[Any, Mapping[str, str], Mapping[str, Callable[[], Any]]], Http],
    ) -> None:
        if not isinstance(layer, Layer | None):
            raise TypeError(
                f"`layer` must be a Layer, got {type(layer).__name__}. To select a model, pass model=."
            )
        layer = layer or live()
        if limits is not None:
            if not isinstance(limits, ClientLimits):
                raise TypeError(f"`limits` must be a ClientLimits, got {type(limits).__name__}.")
            layer = evolve(layer, limits=limits)
        self.layer = layer
        static_services = {field.name: getattr(layer, field.name) for field in fields(StaticServices)}
        # Not a partial, which would load httpx for every client.
        mounts = {LOCAL_SCHEME: lambda: LocalTransport(layer.env)}
        services = Services(
            **static_services, runtime=runtime, http=make_http(layer.transport, layer.env, mounts)
        )
        if layer.wrap_http is not None:
            services = evolve(services, http=layer.wrap_http(services))
        self.session = Session(services, model)
        self._close_signals_by_generation: dict[int, _CloseSignal] = {}
        self._parent: Client | None = None
        self._options: tuple[str | None, str | None, str | None] = (None, None, None)

    def with_options(
        self, *, api_key: str | None = None, base_url: str | None = None, model: str | None = None
    ) -> Self:
        """Return a client with another key, URL or default model. It is cheap enough to call per request.

        It shares this client's connections and limits, and need not be closed. Closing it aborts only its
        own calls.

        Args:
            api_key: The API key for the provider of `model`, and no other. Default: this client's.
            base_url: The base URL for that provider. With it, an unknown provider id is an
                OpenAI-compatible server. Default: this client's.
            model: The `provider/model` for requests that set none. Default: this client's, or the config's.

        Returns:
            A client of the same class.

        Raises:
            InvalidRequest: `api_key` is empty, or `base_url` or `model` is malformed.
        """
        model = self.session.model if model is None else model
        client = object.__new__(type(self))
        vars(client).update(vars(self))
        client.session = copy(self.session)
        client.session.model = model
        if overrides := parse_overrides(api_key, base_url, model):
            client.session.registry = self.session.registry.derive_registry(overrides)
        client._close_signals_by_generation, client._parent, client._options = (
            {},
            self,
            (api_key, base_url, model),
        )
        return client

    def _get_close_signal(self) -> _CloseSignal:
        """Return the signal that the next `close` aborts. A forked child process has its own."""
        signals = self._close_signals_by_generation
        signal = signals.get(PROCESS_STATE.generation)
        if signal is not None and not signal.aborted:
            return signal
        if signal is not None:  # The parent was closed.
            signals.pop(PROCESS_STATE.generation, None)
        parent_signal = self._parent._get_close_signal() if self._parent else None
        return signals.setdefault(PROCESS_STATE.generation, _CloseSignal(parent_signal))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._parent is not None:
            return _derive_client, (self._parent, *self._options)
        return type(self), (self.layer, self.session.model)

    def _open_stream[S: BaseStream[Any]](
        self,
        stream_class: type[S],
        request: RequestLike[Any],
        max_steps: int | None,
        options: RunOptions,
        abort: Abort | None,
        consumer: ConsumerCapabilities,
    ) -> S:
        parsed_request = as_request(request)

        def open_event_source(abort: Abort, consumer: ConsumerCapabilities) -> EventSource:
            return open_source(self.session, parsed_request, abort, max_steps, options, consumer=consumer)

        return stream_class(
            open_event_source, consumer, abort, self._get_close_signal(), self.session.services.runtime
        )

    async def _close_client(self) -> None:
        if close_signal := self._close_signals_by_generation.pop(PROCESS_STATE.generation, None):
            close_signal.abort()
        if self._parent is not None:  # The parent owns the connections and the runtime.
            return
        for login in list(self.session.pending_logins.values()):
            login.cancel()
        for completion in self.session.services.refreshes.list_pending():
            # Disconnecting now would lose a refresh token that the server has already rotated.
            await self.session.services.runtime.wait(_LOGIN_REFRESH_TIMEOUT_S, completion)
        try:
            # The runtime closes first, because a tool's cleanup may use the client.
            await self.session.services.runtime.aclose()
        finally:
            await self.session.services.http.aclose()


def _derive_client(parent: Client, api_key: str | None, base_url: str | None, model: str | None) -> Client:
    return parent.with_options(api_key=api_key, base_url=base_url, model=model)
