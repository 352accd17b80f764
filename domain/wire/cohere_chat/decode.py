"""Cohere Chat response decoding, streaming and non-streaming."""

from collections.abc import Callable, Mapping
from typing import Any, Final

from msgspec import Struct

from ...events import FinishReason
from ...jsontext import (
    NotObject,
    as_count,
    as_json_text,
    as_list,
    as_object,
    as_objects,
    as_text,
    decode_json,
    encode_json,
    expect_text,
    make_decoder,
)
from ...jsonvalue import JsonObject
from ...usage import Usage
from ..draft import CallBlock, Draft, TextBlock
from ..parser import KEEP_ALIVE_EVENT_TYPES, handle_control_frame, handle_unknown_json


class MessageDelta(Struct, gc=False):
    """A message delta. Each field contains one object, where a complete message has a list."""

    content: Any = None
    tool_plan: Any = None
    tool_calls: Any = None
    citations: Any = None


class EventPayload(Struct, gc=False):
    """An event's payload. Only `message-end` has the fields after `message`."""

    message: MessageDelta | NotObject = None
    finish_reason: Any = None
    usage: Any = None
    error: Any = None


class StreamEvent(Struct, gc=False):
    """Any event of a stream. An error has `message` instead of `type`."""

    type: Any = None
    index: Any = None
    delta: EventPayload | NotObject = None
    id: Any = None
    message: Any = None


parse_event: Final = make_decoder(StreamEvent)


_FINISH_REASONS: Final[Mapping[str, FinishReason]] = {
    "COMPLETE": "stop",
    "STOP_SEQUENCE": "stop",
    "TOOL_CALL": "tool-calls",
    "MAX_TOKENS": "length",
    "ERROR_LIMIT": "length",
    "ERROR_TOXIC": "content-filter",
    "ERROR": "error",
    "TIMEOUT": "error",
}
_EMPTY_MESSAGE_DELTA: Final = MessageDelta()


class CohereDecoder:
    """Cohere decoder. Thinking and the tool plan are both reasoning; `native` marks a plan for replay."""

    __slots__ = (
        "_calls_by_index",
        "_draft",
        "_is_protocol_recognized",
        "_latest_call",
        "_plan_block",
        "_text_block",
    )

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._calls_by_index: dict[int | None, CallBlock] = {}
        self._latest_call: CallBlock | None = None
        self._plan_block: TextBlock | None = None
        self._text_block: TextBlock | None = None
        self._is_protocol_recognized = False

    def frame(self, name: bytes, data: bytes) -> None:
        """Decode one stream event from its `name` and JSON `data`."""
        try:
            event = parse_event(data)
        except ValueError:
            if handle_control_frame(
                self._draft,
                name,
                data,
                known_types=_EVENT_HANDLERS,
                is_recognized=self._is_protocol_recognized,
            ):
                return
            raise
        delta = event.delta
        message = delta.message if type(delta) is EventPayload else None
        if type(message) is not MessageDelta:
            message = _EMPTY_MESSAGE_DELTA
        if (
            event.type == "content-delta"
            and type(content := message.content) is dict
            and self._is_protocol_recognized
        ):
            self._add_content(content)
        else:
            self._dispatch_event(as_text(event.type) or name.decode("utf-8", "replace"), event, message, data)

    def whole(self, body: bytes) -> None:
        """Decode `body`, a non-streaming response."""
        response = as_object(decode_json(body))
        message = response.get("message")
        if not isinstance(message, dict) and "finish_reason" not in response:
            if not (message or response.get("error")):
                raise ValueError("The body has no `message`, so it is not from Cohere's Chat API.")
            self._draft.failure = body
            return
        self._draft.response_id = as_text(response.get("id")) or None
        self._read_message(as_object(message))
        self._finalize_response(response.get("finish_reason"), response.get("usage"), response.get("error"))

    def _read_message(self, message: JsonObject) -> None:
        content = message.get("content")
        for part in [{"text": content}] if isinstance(content, str) else as_objects(content):
            self._start_content(part)
            self._end_content()
        self._add_plan_text(message.get("tool_plan"))
        for call in as_objects(message.get("tool_calls")):
            self._start_call(None, call).close()
        self._add_citations(message.get("citations"))

    def _dispatch_event(
        self, event_type: str, event: StreamEvent, message: MessageDelta, data: bytes
    ) -> None:
        if (handler := _EVENT_HANDLERS.get(event_type)) is not None:
            self._is_protocol_recognized = True
            handler(self, event, message)
        elif event_type == "error" or (not event_type and event.message):
            self._draft.failure = data
        elif event_type in KEEP_ALIVE_EVENT_TYPES:
            handle_unknown_json(self._draft, b"", data)

    def _start_message(self, event: StreamEvent, _message: MessageDelta) -> None:
        self._draft.response_id = as_text(event.id) or None

    def _start_content(self, content: JsonObject) -> None:
        self._end_content()
        if content.get("type") in (None, "text", "thinking"):
            self._add_content(content)
        else:
            self._draft.keep(content)

    def _add_content(self, content: JsonObject) -> None:
        if thinking := content.get("thinking"):
            if self._plan_block is not None:
                self._plan_block.close()
            self._text_block = self._draft.running_reasoning()
            self._text_block.add(expect_text(thinking))
        if text := content.get("text"):
            self._text_block = self._draft.running_text()
            self._text_block.add(text if type(text) is str else expect_text(text))

    def _end_content(self) -> None:
        if self._text_block is not None:
            self._text_block.close()

    def _add_plan_text(self, text: object) -> None:
        if not text:
            return
        if self._plan_block is None or self._plan_block.is_closed:
            self._end_content()
            self._plan_block = self._draft.running_reasoning()
            self._plan_block.native["tool_plan"] = True
        self._plan_block.add(expect_text(text))

    def _start_call(self, index: int | None, call: JsonObject) -> CallBlock:
        function = as_object(call.get("function"))
        block = self._draft.open_call(as_text(call.get("id")), as_text(function.get("name")))
        self._calls_by_index[index] = self._latest_call = block
        block.add(as_json_text(function.get("arguments")))
        return block

    def _find_call(self, event: StreamEvent) -> CallBlock | None:
        index = _get_block_index(event)
        return self._latest_call if index is None else self._calls_by_index.get(index)

    def _add_arguments(self, event: StreamEvent, message: MessageDelta) -> None:
        call = _unwrap_object(message.tool_calls)
        if (block := self._find_call(event)) is None:
            self._start_call(_get_block_index(event), call)
            return
        function = as_object(call.get("function"))
        block.set_name(as_text(function.get("name")))
        block.add(as_json_text(function.get("arguments")))

    def _end_call(self, event: StreamEvent, _message: MessageDelta) -> None:
        if (block := self._find_call(event)) is not None:
            block.close()

    def _add_citations(self, citations: object) -> None:
        for citation in as_objects(as_list(citations)):
            self._draft.native.setdefault("citations", []).append(citation)

    def _end_message(self, event: StreamEvent, _message: MessageDelta) -> None:
        delta = event.delta if isinstance(event.delta, EventPayload) else EventPayload()
        self._finalize_response(delta.finish_reason, delta.usage, delta.error)

    def _finalize_response(self, wire_reason: object, usage: object, error: object) -> None:
        draft = self._draft
        if usage_fields := as_object(usage):
            draft.usage = _parse_usage(usage_fields)
        finish_reason = _FINISH_REASONS.get(as_text(wire_reason).upper(), "other") if wire_reason else "stop"
        if error and finish_reason not in ("length", "content-filter"):
            draft.failure = encode_json({"error": {"message": error, "code": as_text(wire_reason)}})
        else:
            draft.finish, draft.ended = finish_reason, True


def _parse_usage(usage: JsonObject) -> Usage:
    # `billed_units` excludes Cohere's preamble, which still counts toward the context window.
    billed_units = as_object(usage.get("billed_units"))
    token_counts = as_object(usage.get("tokens")) or billed_units
    billed_usage = Usage(
        as_count(billed_units.get("input_tokens")), as_count(billed_units.get("output_tokens"))
    )
    return Usage(
        as_count(token_counts.get("input_tokens")),
        as_count(token_counts.get("output_tokens")),
        as_count(token_counts.get("reasoning_tokens")),
        as_count(usage.get("cached_tokens")),
        iterations=(billed_usage,) if billed_usage.input else (),
    )


def _get_block_index(event: StreamEvent) -> int | None:
    return event.index if isinstance(event.index, int) else None


def _unwrap_object(value: object) -> JsonObject:
    """Return `value` as an object. Some servers wrap it in a one-item list."""
    return as_object(value[0] if isinstance(value, list) and value else value)


_EVENT_HANDLERS: Final[Mapping[str, Callable[[CohereDecoder, StreamEvent, MessageDelta], Any]]] = {
    "message-start": CohereDecoder._start_message,
    "content-start": lambda self, _, message: self._start_content(_unwrap_object(message.content)),
    "content-delta": lambda self, _, message: self._add_content(_unwrap_object(message.content)),
    "content-end": lambda self, _, __: self._end_content(),
    "tool-plan-delta": lambda self, _, message: self._add_plan_text(message.tool_plan),
    "tool-call-start": lambda self, event, message: self._start_call(
        _get_block_index(event), _unwrap_object(message.tool_calls)
    ),
    "tool-call-delta": CohereDecoder._add_arguments,
    "tool-call-end": CohereDecoder._end_call,
    "citation-start": lambda self, _, message: self._add_citations(message.citations),
    "message-end": CohereDecoder._end_message,
}
