"""The Vercel AI SDK's UI message stream, which `useChat` reads."""

from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from typing import Any, Final, overload

from ..domain import events
from ..domain.errors import Aborted, ModelportError
from ..domain.jsonvalue import JsonDict
from ..domain.messages import INVALID_TOOL_NAME, ToolCall
from ..layers.streams import AsyncStream, Stream
from .ui_stream import (
    SSE_HEADERS,
    ErrorFormatter,
    build_compaction_record,
    encode_sse,
    format_public_error,
    format_tool_error,
    get_json_result,
)

# The response headers of the protocol.
HEADERS: Final = {"content-type": "text/event-stream", **SSE_HEADERS, "x-vercel-ai-ui-message-stream": "v1"}


@overload
def encode_stream(stream: Stream[Any], *, format_error: ErrorFormatter = ...) -> Generator[str]: ...
@overload
def encode_stream(stream: AsyncStream[Any], *, format_error: ErrorFormatter = ...) -> AsyncGenerator[str]: ...
def encode_stream(
    stream: Stream[Any] | AsyncStream[Any], *, format_error: ErrorFormatter = format_public_error
) -> Generator[str] | AsyncGenerator[str]:
    """Encode a stream as a UI message stream. A failed call ends it with an `error` chunk.

    Args:
        stream: The result of `llm.stream`. It is closed when the generator ends or is closed.
        format_error: Returns the browser's message for a failed call or a tool's exception. The default
            omits the error's text.

    Returns:
        A generator of SSE frames, which is async if `stream` is.

    Raises:
        InvalidRequest: `stream` is not a stream.
    """
    return encode_sse(stream, _UiMessageEncoder(format_error))


class _UiMessageEncoder:
    terminator_frames: tuple[str, ...] = ("data: [DONE]\n\n",)

    def __init__(self, format_error: ErrorFormatter) -> None:
        self._format_error = format_error
        self._is_step_open = False
        self._finish_reason = "other"

    def encode_start(self) -> Iterator[JsonDict]:
        yield {"type": "start"}

    def encode_event(self, event: events.Event) -> Iterator[JsonDict]:
        match event:
            case events.TextDelta() | events.ReasoningDelta():
                yield {"type": event.type, "id": event.id, "delta": event.text}
            case events.TextStart() | events.TextEnd() | events.ReasoningStart() | events.ReasoningEnd():
                yield {"type": event.type, "id": event.id}
            case events.StepStart():
                yield from self._finish_step()
                self._is_step_open = True
                yield {"type": "start-step"}
            case events.StepRestart():
                yield {"type": "reset-step"}
            case events.Compacted():
                yield {"type": "data-compaction", "data": build_compaction_record(event), "transient": True}
            case events.Finish():
                self._finish_reason = event.reason
            case _:
                yield from self._encode_tool_event(event)

    def encode_success(self, deferred_calls: Sequence[ToolCall]) -> Iterator[JsonDict]:
        for call in deferred_calls:
            yield {"type": "tool-approval-request", "approvalId": call.id, "toolCallId": call.id}
        yield from self._finish_step()
        yield {"type": "finish", "finishReason": self._finish_reason}

    def encode_failure(self, error: ModelportError) -> Iterator[JsonDict]:
        if isinstance(error, Aborted):
            yield {"type": "abort"}
        else:
            yield {"type": "error", "errorText": self._format_error(error)}

    def _finish_step(self) -> Iterator[JsonDict]:
        """End the open step. In this protocol a step includes its tool results, which follow `StepFinish`."""
        if self._is_step_open:
            self._is_step_open = False
            yield {"type": "finish-step"}

    def _encode_tool_event(self, event: events.Event) -> Iterator[JsonDict]:
        match event:
            case events.ToolInputStart():
                yield {"type": "tool-input-start", "toolCallId": event.id, "toolName": event.name}
            case events.ToolInputDelta():
                yield {"type": "tool-input-delta", "toolCallId": event.id, "inputTextDelta": event.text}
            case ToolCall() if event.name == INVALID_TOOL_NAME:
                yield {
                    "type": "tool-input-error",
                    "toolCallId": event.id,
                    "toolName": event.input.get("tool", event.name),
                    "input": event.raw_input or event.attempt,
                    "errorText": event.input.get("error", ""),
                }
            case ToolCall():
                yield {
                    "type": "tool-input-available",
                    "toolCallId": event.id,
                    "toolName": event.name,
                    "input": event.input,
                    "providerExecuted": event.provider_executed,
                }
            case events.ToolResult():
                yield {
                    "type": "tool-output-available",
                    "toolCallId": event.id,
                    "output": get_json_result(event),
                    "providerExecuted": event.provider_executed,
                }
            case events.ToolError():
                message = format_tool_error(event, self._format_error)
                yield {"type": "tool-output-error", "toolCallId": event.id, "errorText": message}
