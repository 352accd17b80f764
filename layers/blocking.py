"""The blocking client."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Self

from returns.result import Result

from ..adapters.http.client import BlockingHttp
from ..adapters.runtime.threads import ThreadRuntime
from ..adapters.runtime.workers import run_sync
from ..domain.errors import ModelportError
from ..domain.http import HttpRequest
from ..domain.ids import ModelRef, ProviderID
from ..domain.model import Model, Provider
from ..domain.reply import Reply, Run
from ..domain.request import RequestLike, as_request
from ..effects.abort import Abort
from ..effects.prepare import prepare_authorized_request
from ..effects.source import Approve
from .batches import BlockingBatches
from .layer import Layer
from .logins import BlockingLogins
from .streams import Stream
lazy from ..domain.providers.selection import ModelQuery


class LLM(BlockingBatches, BlockingLogins):
    """Calls any model. One client is safe across threads and forks, and keeps its connections open.

    `layer` is `layers.live()` by default. `model` answers the requests that name none.
    """

    def __init__(self, layer: Layer | None = None, model: str | None = None) -> None:
        super().__init__(layer, model, ThreadRuntime(), BlockingHttp)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort the open calls, wait for the cleanup of async tools, and close the connections."""
        run_sync(self._close())

    def stream[T = Any](
        self,
        request: RequestLike[T],
        max_steps: int | None = None,
        *,
        approve: Approve | None = None,
        max_cost: Decimal | float | None = None,
        abort: Abort | None = None,
    ) -> Stream[T]:
        """The reply as events. With `max_steps` it is the tool loop of `run`."""
        open_source = self._opener(as_request(request), max_steps, approve, max_cost)
        return Stream(open_source, abort, self._get_close_signal(), self.session.services.runtime)

    def generate[T = Any](
        self, request: RequestLike[T], *, abort: Abort | None = None
    ) -> Result[Reply[T], ModelportError]:
        """The whole reply. It streams underneath, so the stall limits apply."""
        return self.stream(request, abort=abort).result()

    def run[T = Any](
        self,
        request: RequestLike[T],
        max_steps: int = 20,
        *,
        approve: Approve | None = None,
        max_cost: Decimal | float | None = None,
        abort: Abort | None = None,
    ) -> Result[Run[T], ModelportError]:
        """Call the model and run its tools, until it answers or a limit is reached.

        `approve` decides the calls whose permission is `ask`. `max_cost` is in USD.
        """
        return self.stream(request, max_steps, approve=approve, max_cost=max_cost, abort=abort).run()

    def prepare(self, request: RequestLike[Any]) -> Result[HttpRequest, ModelportError]:
        """The exact request, with each change made to it. Nothing is sent to the model."""
        return run_sync(prepare_authorized_request(self.session, as_request(request)))

    def model(self, name: str) -> Result[Model, ModelportError]:
        """The model named `provider/model`."""
        return run_sync(self.session.registry.get_model(name))

    def default_model(self) -> Result[Model, ModelportError]:
        """The model that answers a request which names none."""
        return run_sync(self.session.get_default_model())

    def small_model(self, provider: str | None = None) -> Result[Model, ModelportError]:
        """A cheap model, for titles and summaries."""
        return run_sync(self.session.registry.get_small_model(provider))

    def providers(self) -> Result[Mapping[ProviderID, Provider], ModelportError]:
        """The providers that have a credential or need none."""
        return run_sync(self.session.registry.list_providers())

    def search(self, query: ModelQuery) -> Result[tuple[Model, ...], ModelportError]:
        """The models that match `query`."""
        return run_sync(self.session.registry.search(query))

    def recent_models(self) -> Result[tuple[ModelRef, ...], ModelportError]:
        """The recent list, newest first."""
        return run_sync(self.session.registry.list_recent())

    def remember(self, name: str) -> Result[None, ModelportError]:
        """Put a model at the head of the recent list, from which the default is chosen."""
        return run_sync(self.session.registry.remember(name))
