"""The clients that the module's functions use: one blocking and one async, on the same layer."""

from typing import Any

from ...layers.client import Client
from ..chat import ReasoningStore
lazy from ...layers.asynchronous import AsyncLLM
lazy from ...layers.blocking import LLM


class ClientPair:
    """A client, and its blocking or async counterpart, which is created on first use."""

    def __init__(self, source_client: Client | None) -> None:
        self.reasoning_store = ReasoningStore()
        self._source_client = source_client
        self._clients: dict[type[Client], Any] = {}

    def get_client[T: (LLM, AsyncLLM)](self, client_class: type[T]) -> T:
        """Return the client of `client_class`."""
        client: T | None = self._clients.get(client_class)
        return client or self._clients.setdefault(
            client_class, _convert_client(self._source_client, client_class)
        )


def _convert_client[T: (LLM, AsyncLLM)](source_client: Client | None, client_class: type[T]) -> T:
    if source_client is None:
        return client_class()
    if isinstance(source_client, client_class):
        return source_client
    if source_client._parent is None:
        return client_class(source_client.layer, source_client.session.model)
    api_key, base_url, model = source_client._options
    return _convert_client(source_client._parent, client_class).with_options(
        api_key=api_key, base_url=base_url, model=model
    )


_current_clients = ClientPair(None)


def set_client(llm: LLM | AsyncLLM | None) -> None:
    """Select the client for all later calls, both blocking and async.

    Args:
        llm: An `LLM` or `AsyncLLM`. A client of the other class is created with the same layer and
            options. `None` restores the default, a client on `layers.live()`.

    Raises:
        TypeError: `llm` is not a client.
    """
    global _current_clients
    if not isinstance(llm, Client | None):
        raise TypeError(f"`llm` must be a modelport.LLM or AsyncLLM, got {type(llm).__name__}.")
    _current_clients = ClientPair(llm)


def get_clients() -> ClientPair:
    """Return the clients that `set_client` selected."""
    return _current_clients
