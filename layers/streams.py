"""The event streams that `LLM.stream` and `AsyncLLM.stream` return."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Final, Self
lazy import asyncio

from returns.result import Result

from ..adapters.runtime.workers import run_sync
from ..domain.errors import InvalidRequest, ModelportError, unwrap
from ..domain.events import Event, TextDelta
from ..domain.messages import Message, ToolCall, UserMessage, user
from ..domain.reply import Reply, Run
from ..effects.abort import Abort, LinkedAbort, Signal, check_abort
from ..effects.recovery import ConsumerCapabilities
from ..effects.services import Runtime
from ..effects.source import EventSource
lazy from ..domain.partial_output import PartialOutputReader

# A reader that is blocked in a hook or in a user's transport cannot be interrupted by an abort.
_READER_TIMEOUT_S: Final = 1.0
_MISSING_OUTPUT_MESSAGE: Final = (
    "`partial_output` requires a request with `output`. Use `text` for plain text."
)


class BaseStream[T = Any]:
    """The base class of both streams. No request is sent until the first event is read."""

    def __init__(
        self,
        open_source: Callable[[Abort, ConsumerCapabilities], EventSource],
        consumer: ConsumerCapabilities,
        caller_abort: Abort | None,
        close_signal: Abort,
        runtime: Runtime,
    ) -> None:
        self._abort = LinkedAbort(close_signal, caller_abort)
        self._runtime = runtime
        self._is_reading = False
        self._reader_exit_signal: Signal | None = None
        self._event_buffer: Iterator[Event] = iter(())
        self._is_abort_linked = False
        check_abort(caller_abort)
        self._consumer = consumer
        self._source = open_source(self._abort, consumer)

    @property
    def messages(self) -> tuple[Message, ...]:
        """The message history so far, which is valid as the `messages` of another request."""
        return self._source.messages

    @property
    def deferred_calls(self) -> tuple[ToolCall, ...]:
        """The calls that wait for `approvals` after the end: `run.pending` without the caller's own tools."""
        return getattr(self._source, "deferred_calls", ())

    def abort(self) -> None:
        """Cancel the call, from any thread. It then fails with `Aborted`, which has the partial reply."""
        self._abort.abort()

    def send(self, message: str | UserMessage) -> None:
        """Queue a user `message` for the next step of a tool loop, from any thread.

        The loop runs another step for it, even after a final reply. If a limit ends the run first, it is
        the last of `messages`. Raises `InvalidRequest` if the stream has ended or has no `max_steps`.
        """
        if not isinstance(message, (str, UserMessage)):
            raise InvalidRequest(f"`message` must be a str or a UserMessage, got {type(message).__name__}.")
        queue_message = getattr(self._source, "send", None)
        if not (queue_message and queue_message(user(message) if isinstance(message, str) else message)):
            raise InvalidRequest(
                "The message was not queued: `send` requires a running stream with `max_steps`."
            )

    async def _fill_buffer(self) -> bool:
        if not self._is_abort_linked:
            self._link_abort()
        self._is_reading = True
        try:
            events = await self._source.next_events()
            if self._reader_exit_signal is not None:
                await self._source.aclose()
        except BaseException:
            self._unlink_abort()
            raise
        finally:
            self._is_reading = False
            if self._reader_exit_signal is not None:
                self._reader_exit_signal.set()
        self._event_buffer = iter(events)
        if not events:
            self._unlink_abort()
        return bool(events)

    async def _read_result(self) -> Result[Reply[T], ModelportError]:
        while await self._fill_buffer():
            pass
        return self._get_outcome()

    async def _read_run(self) -> Result[Run[T], ModelportError]:
        result = await self._read_result()
        run: Result[Run[T], ModelportError] | None = getattr(self._source, "run", None)
        if run is not None:
            return run
        return result.map(lambda reply: Run(reply, self.messages, reply.usage, reply.cost))

    async def _close_source(self) -> None:
        self._unlink_abort()
        if self._is_reading:
            # Another thread or task is reading. It closes the source, so no step is recorded twice.
            exit_signal = self._reader_exit_signal = self._reader_exit_signal or Signal()
            self._abort.abort()
            await self._runtime.wait(_READER_TIMEOUT_S, exit_signal)
        is_unfinished = self._source.outcome is None
        await self._source.aclose()
        if is_unfinished:
            self._abort.abort()

    def _read_partial_output(self, reader: PartialOutputReader, event: Event) -> Iterable[Any]:
        if not hasattr(self._source, "output_spec"):
            raise InvalidRequest(_MISSING_OUTPUT_MESSAGE)
        spec = self._source.output_spec
        return () if spec is None else reader.read_event(event, spec.is_wrapped)

    def _finish_partial_output(self, reader: PartialOutputReader) -> Iterable[Any]:
        if getattr(self._source, "output_spec", None) is None:
            raise InvalidRequest(_MISSING_OUTPUT_MESSAGE)
        return reader.read_final_text(unwrap(self._get_outcome()).text)

    def _get_outcome(self) -> Result[Reply[T], ModelportError]:
        outcome = self._source.outcome
        assert outcome is not None
        return outcome

    def _link_abort(self) -> None:
        self._is_abort_linked = True
        self._abort.link_parents()

    def _unlink_abort(self) -> None:
        self._is_abort_linked = False
        self._abort.unlink_parents()


class Stream[T = Any](BaseStream[T]):
    """The events of one call. Iteration raises the typed error on failure. Exiting `with` closes it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._is_abort_linked:
            self.close()

    def __iter__(self) -> Iterator[Event]:
        yield from self._event_buffer
        while run_sync(self._fill_buffer()):
            yield from self._event_buffer
        unwrap(self._get_outcome())

    def text(self) -> Iterator[str]:
        """Yield the text of each `TextDelta`. Raise the `ModelportError` if the call fails."""
        self._consumer.reads_text_only = True
        return self._iter_text()

    def _iter_text(self) -> Iterator[str]:
        # It does not wrap `__iter__`, because a second generator would add to the cost of each delta.
        while True:
            for event in self._event_buffer:
                if type(event) is TextDelta:
                    yield event.text
            if not run_sync(self._fill_buffer()):
                unwrap(self._get_outcome())
                return

    def partial_output(self) -> Iterator[Any]:
        """Yield the structured output so far, as plain JSON values that are not yet validated.

        Values share their completed parts, so treat them as read-only. The last is the complete document.
        Raise the `ModelportError` if the call fails, and `InvalidRequest` if the request has no `output`.
        """
        reader = PartialOutputReader()
        for event in self:
            yield from self._read_partial_output(reader, event)
        yield from self._finish_partial_output(reader)

    def result(self) -> Result[Reply[T], ModelportError]:
        """Consume the remaining events and return `Success(Reply)` or `Failure(ModelportError)`."""
        return run_sync(self._read_result())

    def run(self) -> Result[Run[T], ModelportError]:
        """Consume the remaining events and return `Success(Run)` or `Failure(ModelportError)`."""
        return run_sync(self._read_run())

    def close(self) -> None:
        """Close the connection, aborting the call if it is unfinished."""
        run_sync(self._close_source())


class AsyncStream[T = Any](BaseStream[T]):
    """The async event stream of one call: `Stream` for `async with` and `async for`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self._close_source()

    def __del__(self) -> None:
        if self._is_abort_linked:
            self._unlink_abort()
            source, loop = self._source, self._loop
            if loop.is_running():
                loop.call_soon_threadsafe(lambda: loop.create_task(source.aclose()))

    def _link_abort(self) -> None:
        self._loop = asyncio.get_running_loop()
        super()._link_abort()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        for event in self._event_buffer:
            return event
        if await self._fill_buffer():
            return next(self._event_buffer)
        unwrap(self._get_outcome())
        raise StopAsyncIteration

    async def text(self) -> AsyncIterator[str]:
        """Yield the text of each `TextDelta`. Raise the `ModelportError` if the call fails."""
        self._consumer.reads_text_only = True
        while True:
            for event in self._event_buffer:
                if type(event) is TextDelta:
                    yield event.text
            if not await self._fill_buffer():
                unwrap(self._get_outcome())
                return

    async def partial_output(self) -> AsyncIterator[Any]:
        """Yield the structured output so far, as plain JSON values that are not yet validated.

        Values share their completed parts, so treat them as read-only. The last is the complete document.
        Raise the `ModelportError` if the call fails, and `InvalidRequest` if the request has no `output`.
        """
        reader = PartialOutputReader()
        async for event in self:
            for value in self._read_partial_output(reader, event):
                yield value
        for value in self._finish_partial_output(reader):
            yield value

    async def result(self) -> Result[Reply[T], ModelportError]:
        """Consume the remaining events and return `Success(Reply)` or `Failure(ModelportError)`."""
        return await self._read_result()

    async def run(self) -> Result[Run[T], ModelportError]:
        """Consume the remaining events and return `Success(Run)` or `Failure(ModelportError)`."""
        return await self._read_run()

    async def aclose(self) -> None:
        """Close the connection, aborting the call if it is unfinished."""
        await self._close_source()
