"""Shared code of the browser protocols: sync and async stream iteration, SSE framing and error messages."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from typing import Any, Final, Protocol

from ..domain.errors import InvalidRequest, ModelportError
from ..domain.event_json import to_json
from ..domain.events import Compacted, Event, ToolError
from ..domain.jsonvalue import JsonDict
from ..domain.messages import ToolCall
from ..domain.wire.sse import encode_data_event
from ..layers.streams import AsyncStream, Stream

type ErrorFormatter = Callable[[BaseException], str]

SSE_HEADERS: Final = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class UiStreamEncoder(Protocol):
    """Translates one stream to the JSON objects of a protocol."""

    terminator_frames: tuple[str, ...]

    def encode_start(self) -> Iterable[JsonDict]: ...

    def encode_event(self, event: Event) -> Iterable[JsonDict]: ...

    def encode_success(self, deferred_calls: Sequence[ToolCall]) -> Iterable[JsonDict]: ...

    def encode_failure(self, error: ModelportError) -> Iterable[JsonDict]: ...


def format_public_error(error: BaseException) -> str:
    """Return a message without the text of `error`, which may identify the provider, an account or a file."""
    if isinstance(error, ModelportError):
        return f"The request failed ({error.kind})."
    return "The tool failed."


def format_tool_error(event: ToolError, format_error: ErrorFormatter) -> str:
    """Return the browser's message for `event`. `format_error` is applied only if `event.error` is set."""
    return event.message if event.error is None else format_error(event.error)


def build_compaction_record(event: Compacted) -> JsonDict:
    """Return the token counts of `event`, omitting its summary and cost."""
    return {"tokensBefore": event.tokens_before, "tokensAfter": event.tokens_after}


def get_json_result(event: Event) -> Any:
    """Return the `result` of a `ToolResult` as a JSON value."""
    return to_json(event)["result"]


def encode_sse(
    stream: Stream[Any] | AsyncStream[Any], encoder: UiStreamEncoder
) -> Generator[str] | AsyncGenerator[str]:
    """Return a generator of SSE frames, which is async if `stream` is, and closes `stream` when it ends."""
    if isinstance(stream, AsyncStream):
        return _encode_async_stream(stream, encoder)
    if isinstance(stream, Stream):
        return _encode_sync_stream(stream, encoder)
    raise InvalidRequest(f"`stream` must be the result of `llm.stream`, got {type(stream).__name__}.")


def _format_frames(records: Iterable[JsonDict]) -> list[str]:
    return [encode_data_event(record).decode() for record in records]


def _encode_sync_stream(stream: Stream[Any], encoder: UiStreamEncoder) -> Generator[str]:
    with stream:
        yield from _format_frames(encoder.encode_start())
        try:
            for event in stream:
                yield from _format_frames(encoder.encode_event(event))
            final_records = encoder.encode_success(stream.deferred_calls)
        except ModelportError as error:
            final_records = encoder.encode_failure(error)
    yield from (*_format_frames(final_records), *encoder.terminator_frames)


async def _encode_async_stream(stream: AsyncStream[Any], encoder: UiStreamEncoder) -> AsyncGenerator[str]:
    async with stream:
        for frame in _format_frames(encoder.encode_start()):
            yield frame
        try:
            async for event in stream:
                for frame in _format_frames(encoder.encode_event(event)):
                    yield frame
            final_records = encoder.encode_success(stream.deferred_calls)
        except ModelportError as error:
            final_records = encoder.encode_failure(error)
    for frame in (*_format_frames(final_records), *encoder.terminator_frames):
        yield frame
