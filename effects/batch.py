"""One batch: read the input, run a bounded number of calls concurrently, and return their results."""

from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Final, Protocol

from attrs import frozen
from returns.pipeline import is_successful
from returns.result import Failure, Result

from ..domain.batch import to_batch_request
from ..domain.errors import Aborted, ModelportError
from ..domain.reply import Reply
from ..domain.request import Request
from ..domain.tools.results import format_exception
from .abort import Abort, LinkedAbort
from .recovery import ConsumerCapabilities
from .session import Session
from .source import open_source

END_OF_INPUT = sentinel("END_OF_INPUT")


@frozen
class InputIterator:
    """The input of a batch. `read_item` returns the next item, or `END_OF_INPUT`.

    If `is_async` is true, it is read concurrently with the calls. Otherwise it is read on the caller's
    thread, which a database cursor requires.
    """

    read_item: Callable[[], Awaitable[object]]
    is_async: bool


def make_input_iterator(items: Iterator[object] | AsyncIterable[object]) -> InputIterator:
    """Wrap `items` without reading any of them."""
    if not isinstance(items, Iterator):
        async_iterator = aiter(items)

        async def read_item_async() -> object:
            return await anext(async_iterator, END_OF_INPUT)

        return InputIterator(read_item_async, is_async=True)

    async def read_item() -> object:
        return next(items, END_OF_INPUT)

    return InputIterator(read_item, is_async=False)


type Outcome = Result[Reply[Any], ModelportError]
type IndexedOutcome = tuple[int, Outcome]

# The number of results, per unit of concurrency, that may be buffered behind a slow item.
LOOKAHEAD_COUNT: Final = 64
_SLOW_READ_THRESHOLD_S: Final = 0.05


class ProgressObserver(Protocol):
    """An observer that receives each outcome in completion order."""

    def record_outcome(self, outcome: Outcome) -> None: ...

    def close(self) -> None: ...


class BatchRun:
    """The state of a batch. Only the reader mutates it: each job returns a callback that the reader runs."""

    def __init__(
        self,
        session: Session,
        input_iterator: InputIterator,
        concurrency: int,
        *,
        is_ordered: bool,
        progress_observer: ProgressObserver | None,
        abort: Abort | None,
        close_signal: Abort,
    ) -> None:
        self._session = session
        self._input_iterator = input_iterator
        self._concurrency = concurrency
        self._is_ordered = is_ordered
        self._progress_observer = progress_observer
        self._close_signal = close_signal
        self._abort = LinkedAbort(close_signal, abort)
        self._consumer = ConsumerCapabilities(reads_events=False, has_abort=abort is not None)
        self._job_group = session.services.runtime.create_job_group(concurrency + 1)
        self._reorder_buffer: dict[int, Outcome] = {}
        self._ready_results: deque[IndexedOutcome] = deque()
        self._read_count = self._next_ordered_index = self._running_count = 0
        self._is_reading = self._is_input_slow = self._is_input_exhausted = self._is_closed = False
        self._input_error: Exception | None = None
        self._abort.link_parents()

    async def wait_for_result(self) -> IndexedOutcome | None:
        """Return the next result, or `None` at the end. An input error is raised after the last result."""
        try:
            result = None if self._is_closed else await self._advance_to_next_result()
        except BaseException:
            await self.aclose()
            raise
        if result is None:
            error, self._input_error = self._input_error, None
            if self._close_signal.aborted and not (self._is_input_exhausted or self._is_closed):
                error = Aborted(
                    f"The client was closed after the batch had read {self._read_count} items. "
                    "Read all results before closing the client."
                )
            await self.aclose()
            if error is not None:
                raise error
        return result

    def abort_calls(self) -> None:
        """Abort the calls and return no more results. This is thread-safe."""
        self._is_closed = True
        self._input_error = None
        self._abort.abort()
        self._abort.unlink_parents()
        if self._progress_observer is not None:
            self._progress_observer.close()

    async def aclose(self) -> None:
        """Call `abort_calls`, and cancel any pending read of the input."""
        self.abort_calls()
        await self._job_group.aclose()

    async def _advance_to_next_result(self) -> IndexedOutcome | None:
        while not self._is_closed:
            # Calls start before a result is returned, so that they run while the reader processes it.
            if self._can_read_input() and not (self._ready_results and self._is_input_slow):
                await self._read_input()
                if self._is_input_slow and self._running_count:
                    self._run_callbacks(await self._job_group.wait_for_job(timeout_s=0))
            elif self._ready_results:
                return self._ready_results.popleft()
            elif self._running_count:
                self._run_callbacks(await self._job_group.wait_for_job())
            elif self._is_reading and not self._abort.aborted:
                self._run_callbacks(await self._job_group.wait_for_job(self._abort))
            else:
                break
        return None

    def _can_read_input(self) -> bool:
        return (
            not (self._is_input_exhausted or self._is_reading or self._abort.aborted)
            and self._running_count < self._concurrency
            and len(self._ready_results) <= self._concurrency
            and len(self._reorder_buffer) < self._concurrency * LOOKAHEAD_COUNT
        )

    async def _read_input(self) -> None:
        if self._input_iterator.is_async:
            self._is_reading = True
            self._job_group.start_job(self._read_item)
            return
        get_monotonic_time = self._session.services.clock.monotonic
        started_at = get_monotonic_time()
        self._run_callbacks([await self._read_item()])
        self._is_input_slow = get_monotonic_time() - started_at > _SLOW_READ_THRESHOLD_S

    async def _read_item(self) -> Callable[[], None]:
        try:
            return partial(self._start_item, await self._input_iterator.read_item())
        except Exception as error:
            return partial(self._start_item, END_OF_INPUT, error)

    def _run_callbacks(self, callbacks: list[Callable[[], None]]) -> None:
        for callback in callbacks:
            callback()

    def _start_item(self, item: object, error: Exception | None = None) -> None:
        self._is_reading = False
        if item is END_OF_INPUT:
            self._is_input_exhausted, self._input_error = True, error
            return
        index = self._read_count
        self._read_count += 1
        self._running_count += 1
        request_result = to_batch_request(item)
        if is_successful(request_result):
            self._job_group.start_job(partial(self._run_item, index, request_result.unwrap()))
        else:
            self._finish_item(index, Failure(request_result.failure()))

    async def _run_item(self, index: int, request: Request[Any]) -> Callable[[], None]:
        try:
            outcome = await self._send_request(request)
        except Exception as error:  # An exception in one item must not discard the other results.
            failure = ModelportError(f"The batch item raised an exception. {format_exception(error)}")
            failure.__cause__ = error
            outcome = Failure(failure)
        return partial(self._finish_item, index, outcome)

    async def _send_request(self, request: Request[Any]) -> Outcome:
        source = open_source(self._session, request, self._abort, is_batch_item=True, consumer=self._consumer)
        while await source.next_events():
            pass
        assert source.outcome is not None
        return source.outcome

    def _finish_item(self, index: int, outcome: Outcome) -> None:
        self._running_count -= 1
        if self._progress_observer is not None:
            self._progress_observer.record_outcome(outcome)
        if not self._is_ordered:
            self._ready_results.append((index, outcome))
            return
        self._reorder_buffer[index] = outcome
        while self._next_ordered_index in self._reorder_buffer:
            self._ready_results.append(
                (self._next_ordered_index, self._reorder_buffer.pop(self._next_ordered_index))
            )
            self._next_ordered_index += 1
