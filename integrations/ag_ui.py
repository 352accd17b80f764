"""The event stream of AG-UI, the Agent-User Interaction protocol."""

from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from typing import Any, Final, TypedDict, Unpack, overload
from uuid import uuid4

from ..domain import events
from ..domain.errors import ModelportError
from ..domain.jsontext import encode_json
from ..domain.jsonvalue import JsonDict
from ..domain.messages import ToolCall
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
HEADERS: Final = {"content-type": "text/event-stream", **SSE_HEADERS}


class _EncoderOptions(TypedDict, total=False):
    thread_id: str | None
    run_id: str | None
    messages: Sequence[Mapping[str, Any]] | None
    format_error: ErrorFormatter


@overload
def encode_stream(stream: Stream[Any], **options: Unpack[_EncoderOptions]) -> Generator[str]: ...
@overload
def encode_stream(stream: AsyncStream[Any], **options: Unpack[_EncoderOptions]) -> AsyncGenerator[str]: ...
def encode_stream(
    stream: Stream[Any] | AsyncStream[Any], **options: Unpack[_EncoderOptions]
) -> Generator[str] | AsyncGenerator[str]:
    """Encode a stream as one AG-UI run. A failed call ends it with `RUN_ERROR`.

    Args:
        stream: The result of `llm.stream`. It is closed when the generator ends or is closed.
        **options: `thread_id`, `run_id` and `messages` are those of the client's `RunAgentInput`, as JSON.
            The ids are random by default. With `messages`, a `StepRestart` removes the failed attempt from
            the client through `MESSAGES_SNAPSHOT`. `format_error` returns the browser's message for a failed
            call or a tool's exception; the default omits the error's text.

    Returns:
        A generator of SSE frames, which is async if `stream` is.

    Raises:
        InvalidRequest: `stream` is not a stream.
    """
    return encode_sse(stream, _AgUiRunEncoder(**options))


class _AgUiRunEncoder:
    terminator_frames: tuple[str, ...] = ()

    def __init__(
        self,
        thread_id: str | None = None,
        run_id: str | None = None,
        messages: Sequence[Mapping[str, Any]] | None = None,
        format_error: ErrorFormatter = format_public_error,
    ) -> None:
        self._run_fields = {"threadId": thread_id or str(uuid4()), "runId": run_id or str(uuid4())}
        self._id_prefix = uuid4().hex  # A message id must be unique within the thread.
        self._input_messages = messages
        self._format_error = format_error
        self._step_name: str | None = None
        self._step_start_index = 0
        # The assistant message that receives the step's tool calls.
        self._parent_message: JsonDict | None = None
        # This run's messages. Streamed text is a list of fragments, which a snapshot joins.
        self._messages: list[JsonDict] = []
        self._message_by_open_block_id: dict[str, JsonDict] = {}
        self._fragments_by_open_call_id: dict[str, list[str]] = {}
        self._pending_call_ids: dict[str, None] = {}
        self._message_count = 0

    def encode_start(self) -> Iterator[JsonDict]:
        yield {"type": "RUN_STARTED", **self._run_fields}

    def encode_event(self, event: events.Event) -> Iterator[JsonDict]:
        match event:
            case events.TextDelta() | events.ReasoningDelta():
                message = self._message_by_open_block_id[event.id]
                message["content"].append(event.text)
                event_type_prefix = "TEXT" if isinstance(event, events.TextDelta) else "REASONING"
                yield {
                    "type": f"{event_type_prefix}_MESSAGE_CONTENT",
                    "messageId": message["id"],
                    "delta": event.text,
                }
            case events.TextStart():
                message = self._parent_message = self._message_by_open_block_id[event.id] = self._add_message(
                    "assistant"
                )
                yield {"type": "TEXT_MESSAGE_START", "messageId": message["id"], "role": "assistant"}
            case events.ReasoningStart():
                message = self._message_by_open_block_id[event.id] = self._add_message("reasoning")
                yield {"type": "REASONING_START", "messageId": message["id"]}
                yield {"type": "REASONING_MESSAGE_START", "messageId": message["id"], "role": "reasoning"}
            case events.TextEnd() | events.ReasoningEnd():
                yield from self._end_block(event.id)
            case events.StepStart():
                yield from self._finish_step()
                self._step_name, self._step_start_index = f"step-{event.index}", len(self._messages)
                yield {"type": "STEP_STARTED", "stepName": self._step_name}
            case events.StepRestart():
                yield from self._restart_step()
            case events.Compacted():
                yield {"type": "CUSTOM", "name": event.type, "value": build_compaction_record(event)}
            case _:
                yield from self._encode_tool_event(event)

    def encode_success(self, deferred_calls: Sequence[ToolCall]) -> Iterator[JsonDict]:
        yield from self._finish_step()
        outcome: JsonDict = {"type": "success"}
        if deferred_calls:
            interrupts = [
                {"id": call.id, "reason": "tool_call", "toolCallId": call.id} for call in deferred_calls
            ]
            outcome = {"type": "interrupt", "interrupts": interrupts}
        elif self._pending_call_ids:
            outcome["pendingToolCallIds"] = list(self._pending_call_ids)
        yield {"type": "RUN_FINISHED", **self._run_fields, "outcome": outcome}

    def encode_failure(self, error: ModelportError) -> Iterator[JsonDict]:
        yield from self._finish_step()
        yield {"type": "RUN_ERROR", "message": self._format_error(error), "code": error.kind}

    def _add_message(self, role: str) -> JsonDict:
        self._message_count += 1
        self._messages.append({"id": f"{self._id_prefix}-{self._message_count}", "role": role, "content": []})
        return self._messages[-1]

    def _end_block(self, block_id: str) -> Iterator[JsonDict]:
        message = self._message_by_open_block_id.pop(block_id)
        is_text = message["role"] == "assistant"
        for event_type in ["TEXT_MESSAGE_END"] if is_text else ["REASONING_MESSAGE_END", "REASONING_END"]:
            yield {"type": event_type, "messageId": message["id"]}

    def _end_attempt(self) -> Iterator[JsonDict]:
        for block_id in list(self._message_by_open_block_id):
            yield from self._end_block(block_id)
        for call_id in self._fragments_by_open_call_id:
            yield {"type": "TOOL_CALL_END", "toolCallId": call_id}
        self._fragments_by_open_call_id, self._parent_message = {}, None

    def _finish_step(self) -> Iterator[JsonDict]:
        yield from self._end_attempt()
        if self._step_name is not None:
            yield {"type": "STEP_FINISHED", "stepName": self._step_name}
            self._step_name = None

    def _restart_step(self) -> Iterator[JsonDict]:
        yield from self._end_attempt()
        discarded_ids = [message["id"] for message in self._messages[self._step_start_index :]]
        del self._messages[self._step_start_index :]
        self._pending_call_ids.clear()
        yield {"type": "CUSTOM", "name": "step-restart", "value": {"messageIds": discarded_ids}}
        if self._input_messages is not None:
            messages = [*map(dict, self._input_messages), *map(_join_fragments, self._messages)]
            yield {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def _encode_tool_event(self, event: events.Event) -> Iterator[JsonDict]:
        match event:
            case events.ToolInputStart():
                yield self._start_call(event.id, event.name)
            case events.ToolInputDelta():
                yield self._add_arguments(event.id, event.text)
            case ToolCall():
                if event.id not in self._fragments_by_open_call_id:
                    yield self._start_call(event.id, event.name)
                if not self._fragments_by_open_call_id[event.id]:
                    yield self._add_arguments(event.id, encode_json(event.input).decode())
                del self._fragments_by_open_call_id[event.id]
                if not event.provider_executed:
                    self._pending_call_ids[event.id] = None
                yield {"type": "TOOL_CALL_END", "toolCallId": event.id}
            case events.ToolResult():
                result = get_json_result(event)
                yield self._add_result(
                    event.id, result if isinstance(result, str) else encode_json(result).decode()
                )
            case events.ToolError():
                yield self._add_result(event.id, format_tool_error(event, self._format_error))

    def _start_call(self, call_id: str, tool_name: str) -> JsonDict:
        parent_message = self._parent_message = self._parent_message or self._add_message("assistant")
        fragments = self._fragments_by_open_call_id[call_id] = []
        parent_message.setdefault("toolCalls", []).append((call_id, tool_name, fragments))
        fields = {"toolCallId": call_id, "toolCallName": tool_name, "parentMessageId": parent_message["id"]}
        return {"type": "TOOL_CALL_START", **fields}

    def _add_arguments(self, call_id: str, fragment: str) -> JsonDict:
        self._fragments_by_open_call_id[call_id].append(fragment)
        return {"type": "TOOL_CALL_ARGS", "toolCallId": call_id, "delta": fragment}

    def _add_result(self, call_id: str, content: str) -> JsonDict:
        self._pending_call_ids.pop(call_id, None)
        message = self._add_message("tool")
        message |= {"toolCallId": call_id, "content": [content]}
        fields = {"messageId": message["id"], "toolCallId": call_id, "content": content, "role": "tool"}
        return {"type": "TOOL_CALL_RESULT", **fields}


def _join_fragments(message: JsonDict) -> JsonDict:
    """Return `message` with the fragments of its content and of its tool call arguments joined."""
    protocol_message = {**message, "content": "".join(message["content"])}
    if calls := message.get("toolCalls"):
        protocol_message["toolCalls"] = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": "".join(fragments)}}
            for call_id, name, fragments in calls
        ]
    return protocol_message
