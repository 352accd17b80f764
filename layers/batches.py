"""The result iterators of `map` and `map_as_completed`."""

from collections.abc import AsyncIterable, Callable, Sized
from functools import partial
from typing import Any, Self
lazy import asyncio

from attrs import evolve

from ..adapters.runtime.workers import run_sync
from ..domain.http import is_descriptor_error
from ..effects.abort import Abort, check_abort
from ..effects.retry import build_descriptor_error
from .client import Client
lazy from ..adapters.progress import ProgressBar
lazy from ..domain.batch import check_batch
lazy from ..effects.batch import BatchRun, IndexedOutcome, make_input_iterator


class Batch[R]:
    """An iterator of batch results. The first read starts the requests, and `close` aborts them."""

    def __init__(self, batch_run: BatchRun, convert_outcome: Callable[[IndexedOutcome], Any]) -> None:
        self._batch_run = batch_run
        self._convert_outcome: Callable[[IndexedOutcome], R] = convert_outcome

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        result = run_sync(self._batch_run.wait_for_result())
        if result is None:
            raise StopIteration
        return self._convert_outcome(result)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._batch_run.abort_calls()

    def close(self) -> None:
        """Abort the calls in progress, and stop reading the input."""
        run_sync(self._batch_run.aclose())


class AsyncBatch[R]:
    """The async iterator of batch results: `Batch` for `async for` and `async with`."""

    def __init__(self, batch_run: BatchRun, convert_outcome: Callable[[IndexedOutcome], Any]) -> None:
        self._batch_run = batch_run
        self._convert_outcome: Callable[[IndexedOutcome], R] = convert_outcome
        self._loop: asyncio.AbstractEventLoop | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
        result = await self._batch_run.wait_for_result()
        if result is None:
            self._loop = None
            raise StopAsyncIteration
        return self._convert_outcome(result)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        batch_run, loop = self._batch_run, self._loop
        batch_run.abort_calls()
        if loop is not None and loop.is_running():
            loop.call_soon_threadsafe(lambda: loop.create_task(batch_run.aclose()))

    async def aclose(self) -> None:
        """Abort the calls in progress, and stop reading the input."""
        self._loop = None
        await self._batch_run.aclose()


def open_batch(
    client: Client,
    items: Any,
    concurrency: int,
    progress: bool | int,
    abort: Abort | None,
    *,
    is_ordered: bool,
    is_async: bool = False,
) -> BatchRun:
    """Validate the arguments of `map` and return its `BatchRun`. Raise `InvalidRequest` if one is invalid."""
    try:
        check_batch(items, concurrency, progress, accepts_async=is_async)
        check_abort(abort)
        input_iterator = make_input_iterator(
            items if is_async and isinstance(items, AsyncIterable) else iter(items)
        )
        if is_async:  # The runtime prevents the iterator's `CancelledError` from cancelling the reader.
            input_iterator = evolve(
                input_iterator,
                read_item=partial(client.session.services.runtime.call_function, input_iterator.read_item),
            )
        progress_bar = None
        if progress:
            item_count = len(items) if isinstance(items, Sized) else None
            progress_bar = ProgressBar(item_count if progress is True else progress)
        return BatchRun(
            client.session,
            input_iterator,
            concurrency,
            is_ordered=is_ordered,
            progress_observer=progress_bar,
            abort=abort,
            close_signal=client._get_close_signal(),
        )
    except OSError as error:  # The batch modules are lazy imports.
        if not is_descriptor_error(error):
            raise
        raise build_descriptor_error() from error
