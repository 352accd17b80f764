"""The async client."""

from collections.abc import AsyncIterable, Iterable, Mapping
from operator import itemgetter
from typing import Any, Self, Unpack

from returns.result import Result

from ..adapters.http.client import AsyncHttp
from ..adapters.runtime.tasks import TaskRuntime
from ..domain.errors import ModelportError
from ..domain.http import HttpRequest
from ..domain.ids import ModelRef, ProviderID
from ..domain.model import Model, Provider
from ..domain.reply import Reply, Run
from ..domain.request import RequestLike, as_request
from ..effects.abort import Abort
from ..effects.prepare import prepare_authorized_request
from ..effects.recovery import ConsumerCapabilities
from .batches import AsyncBatch, open_batch
from .client import Client
from .layer import Layer
from .streams import AsyncStream
lazy from ..domain.batch import BatchItem
lazy from ..domain.client_limits import ClientLimits
lazy from ..domain.providers.selection import ModelQuery
lazy from ..domain.providers.state import ProviderStatus
lazy from ..domain.tools.steps import RunOptions
lazy from ..domain.wire.embeddings import Embeddings
lazy from ..domain.wire.token_count import TokenCount
lazy from ..effects.auth.logins import (
    complete_login,
    import_keys,
    list_login_methods,
    list_logins,
    remove_login,
    set_key,
    start_login,
)
lazy from ..effects.auth.method import Authorization, LoginMethod
lazy from ..effects.operations import count_request_tokens, embed_texts
lazy from ..effects.services import AuthEntries


class AsyncLLM(Client):
    """`LLM` for asyncio. One client may serve several event loops.

    `layer` provides the services (default `layers.live()`). `model` is the `provider/model` for requests
    that set none (default: from the config or the recent list). `limits` caps the concurrency, rate and
    cost of all calls (default: none).
    """

    def __init__(
        self, layer: Layer | None = None, model: str | None = None, *, limits: ClientLimits | None = None
    ) -> None:
        super().__init__(layer, model, limits, TaskRuntime(), AsyncHttp)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self._close_client()

    async def aclose(self) -> None:
        """Abort the calls in progress, wait for the cleanup of async tools, and close the connections."""
        await self._close_client()

    def stream[T = Any](
        self,
        request: RequestLike[T],
        max_steps: int | None = None,
        *,
        restart: bool = False,
        abort: Abort | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncStream[T]:
        """Return the events of `request` as a stream. It is sent when the first event is read.

        With `max_steps` (default `None`: one step) the stream runs the tool loop; `options` are then the
        `RunOptions`. `abort` cancels the call from any thread. Do not await this method.
        With `restart` (default `False`), a step that fails after content is retried after a `StepRestart`.
        """
        return self._open_stream(
            AsyncStream, request, max_steps, options, abort, ConsumerCapabilities(accepts_restart=restart)
        )

    async def generate[T = Any](
        self, request: RequestLike[T], *, abort: Abort | None = None
    ) -> Result[Reply[T], ModelportError]:
        """Send `request` and return `Success(Reply)` or `Failure(ModelportError)`.

        The response is streamed internally, unless the output limit is at most 2,048 tokens and there is no
        `abort`. `abort` cancels the call from any thread.
        """
        consumer = ConsumerCapabilities(reads_events=False, has_abort=abort is not None)
        return await self._open_stream(AsyncStream, request, None, {}, abort, consumer).result()

    async def run[T = Any](
        self,
        request: RequestLike[T],
        max_steps: int = 20,
        *,
        abort: Abort | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[Run[T], ModelportError]:
        """Run the tool loop for `request` and return `Success(Run)` or `Failure(ModelportError)`.

        The loop ends when the model calls no tool, or after `max_steps` model calls (default 20). `options`
        are the `RunOptions`: `approve`, `approvals`, `max_cost`, `prepare_step`, `stop_when`,
        `on_tool_result` and `compaction`. `abort` cancels the run from any thread.
        """
        consumer = ConsumerCapabilities(reads_events=False, has_abort=abort is not None)
        return await self._open_stream(AsyncStream, request, max_steps, options, abort, consumer).run()

    async def embed(
        self,
        texts: str | Iterable[str],
        model: str | None = None,
        *,
        dimensions: int | None = None,
        input_type: str | None = None,
        timeout_s: float | None = None,
        retries: int = 2,
        options: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        abort: Abort | None = None,
    ) -> Result[Embeddings, ModelportError]:
        """Return one vector for each text. The texts are split into concurrent requests.

        Args:
            texts: One non-empty string, or any number of them.
            model: The embedding model, as `provider/model`. Default: the client's `model`.
            dimensions: The length of each vector. Default: the model's.
            input_type: `document`, `query`, `classification`, `clustering` or the provider's own value, for
                models that distinguish them. Default: none, or `document` where one is required.
            timeout_s: The timeout of each request with its retries, in seconds. Default: the provider's.
            retries: The maximum retry count of each request. Default: 2.
            options: Provider-specific fields, merged over each request body. Default: none.
            headers: Extra HTTP headers of each request. Default: none.
            abort: Cancels the call from any thread. Default: none.

        Returns:
            `Success(Embeddings)`, or `Failure(ModelportError)` with the `usage` and `cost` already billed.
            The error is `InvalidRequest` for an invalid argument or a protocol without embeddings.
        """
        return await embed_texts(
            self.session,
            texts,
            model,
            dimensions=dimensions,
            input_type=input_type,
            timeout_s=timeout_s,
            retries=retries,
            options=options,
            headers=headers,
            abort=abort,
            close_signal=self._get_close_signal(),
        )

    async def count_tokens(
        self, request: RequestLike[Any], *, abort: Abort | None = None
    ) -> Result[TokenCount, ModelportError]:
        """Count the input tokens of `request` at the provider's endpoint, or estimate them if it has none.

        Args:
            request: The request, history or string. Its `retries` and `timeout_s` apply; `fallbacks` do not.
            abort: Cancels the call from any thread. Default: none.

        Returns:
            `Success(TokenCount)`, or `Failure(ModelportError)` with the error types of `generate`.
        """
        return await count_request_tokens(self.session, as_request(request), abort, self._get_close_signal())

    async def prepare(self, request: RequestLike[Any]) -> Result[HttpRequest, ModelportError]:
        """Return the `HttpRequest` for `request`, with its `changes`, without sending it to the model."""
        return await prepare_authorized_request(self.session, as_request(request))

    async def model(self, name: str) -> Result[Model, ModelportError]:
        """Return the model with the `name` `provider/model`, or `Failure(ModelNotFound)`."""
        return await self.session.registry.get_model(name)

    async def default_model(self) -> Result[Model, ModelportError]:
        """Return the model that is used when `Request.model` is `None`."""
        return await self.session.get_default_model()

    async def small_model(self, provider: str | None = None) -> Result[Model, ModelportError]:
        """Return a low-cost model for titles and summaries, from `provider` if that is set."""
        return await self.session.registry.get_small_model(provider)

    async def providers(self) -> Result[Mapping[ProviderID, Provider], ModelportError]:
        """Return the providers that have a credential or require none, by id."""
        return await self.session.registry.list_providers()

    async def search(self, query: ModelQuery) -> Result[tuple[Model, ...], ModelportError]:
        """Return the models that match `query`."""
        return await self.session.registry.find_models(query)

    async def recent_models(self) -> Result[tuple[ModelRef, ...], ModelportError]:
        """Return the recently used models, newest first."""
        return await self.session.registry.list_recent_models()

    async def remember(self, name: str) -> Result[None, ModelportError]:
        """Move the model `name` to the front of the recent list, from which the default is selected."""
        return await self.session.registry.record_recent_model(name)

    def map[T = Any](
        self,
        requests: Iterable[BatchItem[T]] | AsyncIterable[BatchItem[T]],
        *,
        concurrency: int = 8,
        progress: bool | int = False,
        abort: Abort | None = None,
    ) -> AsyncBatch[Result[Reply[T], ModelportError]]:
        """Send `requests` concurrently and yield one `Result` for each, in input order.

        The input is read lazily. At most `concurrency` calls (default 8) are in progress, and fewer after a
        rate limit. An item that is an error or a `Failure` is its own result. `progress=True` shows a
        progress bar on standard error; an integer also sets its total. `abort` cancels the batch. Raise
        `InvalidRequest` for an invalid argument. Do not await this method. `requests` may be an async
        iterable.
        """
        return AsyncBatch(
            open_batch(self, requests, concurrency, progress, abort, is_ordered=True, is_async=True),
            itemgetter(1),
        )

    def map_as_completed[T = Any](
        self,
        requests: Iterable[BatchItem[T]] | AsyncIterable[BatchItem[T]],
        *,
        concurrency: int = 8,
        progress: bool | int = False,
        abort: Abort | None = None,
    ) -> AsyncBatch[tuple[int, Result[Reply[T], ModelportError]]]:
        """Yield `(index, Result)` pairs in completion order. The parameters are those of `map`."""
        return AsyncBatch(
            open_batch(self, requests, concurrency, progress, abort, is_ordered=False, is_async=True), tuple
        )

    async def login_methods(self, provider: str) -> Result[tuple[LoginMethod, ...], ModelportError]:
        """Return the login methods of `provider`, in order of preference."""
        return await list_login_methods(self.session, provider)

    async def authorize(
        self, provider: str, method: int = 0, inputs: Mapping[str, str] | None = None
    ) -> Result[Authorization, ModelportError]:
        """Start a login to `provider` and return the `Authorization` to pass to `callback`.

        `method` is an index into `login_methods` (default 0). `inputs` has the values for its prompts.
        """
        return await start_login(self.session, provider, method, inputs)

    async def callback(
        self, authorization: Authorization, code: str | None = None, *, abort: Abort | None = None
    ) -> Result[None, ModelportError]:
        """Complete `authorization` and store the credential.

        Submit `code` if the method requires one; otherwise wait for the user. `abort` cancels the wait.
        """
        return await complete_login(self.session, authorization, code, abort=abort)

    async def set_key(
        self, provider: str, key: str, inputs: Mapping[str, str] | None = None
    ) -> Result[None, ModelportError]:
        """Store the API `key` of `provider`. `inputs` has the values for the provider's prompts."""
        return await set_key(self.session, provider, key, inputs)

    async def logout(self, provider: str) -> Result[bool, ModelportError]:
        """Remove the stored login of `provider`, and return whether one existed."""
        return await remove_login(self.session, provider)

    async def list_all_providers(self) -> Result[Mapping[ProviderID, Provider], ModelportError]:
        """Return the providers that the config allows, with or without a credential, by id."""
        return await self.session.list_all_providers()

    async def list_provider_statuses(self) -> Result[tuple[ProviderStatus, ...], ModelportError]:
        """Return the status of each known provider: its credential source, or its missing configuration."""
        return await self.session.registry.list_statuses()

    async def resolve_provider_id(self, name: str) -> Result[ProviderID, ModelportError]:
        """Return the provider id for `name` (case-insensitive), or `Failure(ModelNotFound)`."""
        return await self.session.resolve_provider_id(name)

    async def list_logins(self) -> Result[Mapping[str, tuple[str, str]], ModelportError]:
        """Return, by provider, the type of its stored login and the reason that it is unused, if any."""
        return await list_logins(self.session)

    async def import_keys(
        self, entries: AuthEntries, *, replace: bool = False
    ) -> Result[Mapping[str, str], ModelportError]:
        """Store the API keys among `entries`, and return the outcome for each provider.

        `entries` has the schema of `auth.json`. `replace` (default `False`) overwrites existing logins.
        """
        return await import_keys(self.session, entries, replace=replace)
