"""Messages response decoding, streaming and non-streaming."""

from functools import partial
from typing import Any, Final

from attrs import evolve
from msgspec import Struct

from ...events import FinishReason
from ...jsontext import as_count, as_object, as_objects, as_text, decode_json, encode_json, make_decoder
from ...jsonvalue import JsonDict
from ...usage import Usage, parse_service_tier
from ..draft import CallBlock, Draft, TextBlock
from ..openai_usage import parse_reported_cost
from ..parser import handle_control_frame, handle_unknown_json

_CALL_FIELD_NAMES: Final = frozenset({"type", "id", "name", "input"})


class TextBlockParser:
    """Parser of a text or thinking block."""

    __slots__ = ("block",)

    def __init__(self, block: TextBlock) -> None:
        self.block = block

    def read_delta(self, delta: JsonDict) -> None:
        """Read `delta`, or the same fields of the block's start event."""
        native_fields = self.block.native
        self.block.add(as_text(delta.get("text")) or as_text(delta.get("thinking")))
        if signature := as_text(delta.get("signature")):
            native_fields["signature"] = native_fields.get("signature", "") + signature
        if redacted_data := as_text(delta.get("data")):
            native_fields["data"] = redacted_data
        if citations := as_objects(delta.get("citations")) or as_objects([delta.get("citation")]):
            native_fields.setdefault("citations", []).extend(citations)

    def close(self) -> None:
        """Close the block."""
        self.block.close()


class ToolUseBlockParser:
    """Parser of a client-executed or provider-executed tool call."""

    __slots__ = ("_draft", "_start_fields", "block")

    def __init__(self, draft: Draft, start_fields: JsonDict) -> None:
        self._draft = draft
        self._start_fields = start_fields
        is_provider_executed = start_fields["type"] != "tool_use"
        self.block: CallBlock = draft.open_call(
            as_text(start_fields.get("id")),
            as_text(start_fields.get("name")),
            provider_executed=is_provider_executed,
        )
        self.block.native |= {
            name: value for name, value in start_fields.items() if value and name not in _CALL_FIELD_NAMES
        }
        if self.block.native.get("caller") == {"type": "direct"}:  # The default.
            del self.block.native["caller"]

    def read_delta(self, delta: JsonDict) -> None:
        """Append the argument fragment in `delta`."""
        self.block.add(as_text(delta.get("partial_json")))

    def close(self) -> None:
        """Close the call. If no delta had arguments, use the `input` of the start event."""
        if not self.block.text.strip() and self._start_fields.get("input"):
            self.block.add(encode_json(self._start_fields["input"]).decode())
        self.block.close()
        if self.block.provider_executed:
            try:
                arguments = decode_json(self.block.text or "{}")
            except ValueError:
                return  # Truncated arguments cannot be replayed.
            self._draft.keep({**self._start_fields, "input": arguments})


class UnknownBlockParser:
    """Parser of an unmodelled block, such as a search result or a compaction. It is stored for replay."""

    __slots__ = ("_draft", "_fragments", "_start_fields")

    def __init__(self, draft: Draft, start_fields: JsonDict) -> None:
        self._draft = draft
        self._start_fields = start_fields
        self._fragments: dict[str, list[str]] = {}

    def read_delta(self, delta: JsonDict) -> None:
        """Append each string in `delta` to its field. Other values replace the field."""
        for name, value in delta.items():
            if name != "type" and isinstance(value, str):
                self._fragments.setdefault(name, [as_text(self._start_fields.get(name))]).append(value)
            elif name != "type" and value is not None:
                self._start_fields[name] = value

    def close(self) -> None:
        """Store the block, and emit its tool result if it has one."""
        block = self._start_fields | {name: "".join(fragments) for name, fragments in self._fragments.items()}
        if call_id := as_text(block.get("tool_use_id")):
            self._draft.provider_result(call_id, block.get("content"))
        self._draft.keep(block)


def create_block_parser(
    draft: Draft, start_fields: JsonDict
) -> TextBlockParser | ToolUseBlockParser | UnknownBlockParser:
    """Return the parser for the block whose start event contains `start_fields`."""
    block_type = start_fields.get("type")
    if not isinstance(block_type, str):
        raise ValueError(f"A content block's `type` must be a string, got {type(block_type).__name__}.")
    if block_type.endswith("tool_use"):
        return ToolUseBlockParser(draft, start_fields)
    if block_type not in ("text", "thinking", "redacted_thinking"):
        return UnknownBlockParser(draft, start_fields)
    parser = TextBlockParser(draft.open_text() if block_type == "text" else draft.open_reasoning())
    parser.read_delta(start_fields)
    return parser


_FINISH_REASONS: Final[dict[str, FinishReason]] = {
    **dict.fromkeys(["end_turn", "stop_sequence", "pause_turn"], "stop"),
    **dict.fromkeys(["max_tokens", "model_context_window_exceeded"], "length"),
    "tool_use": "tool-calls",
    "refusal": "content-filter",
    # The anthropic SDK's `Message.stop_reason` specifies that such a response is discarded, with its calls.
    "schema_enforcement_failed": "error",
}
_KNOWN_EVENT_TYPES: Final = ("message_start", "message_delta", "content_block_start", "content_block_delta")
_MESSAGE_ITERATION_TYPES: Final = ("message", "fallback_message")
_INPUT_TOKEN_FIELD_NAMES: Final = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_BLOCK_TYPE_BY_DELTA_TYPE: Final = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
}


class _StreamEvent(Struct, gc=False):
    type: Any = None
    index: Any = None
    delta: Any = None
    content_block: Any = None
    message: Any = None
    usage: Any = None
    copilot_usage: Any = None


_parse_event: Final = make_decoder(_StreamEvent)
_parse_document: Final = make_decoder(dict[str, Any])


class MessagesDecoder:
    """Messages decoder. It tracks open blocks by index."""

    __slots__ = ("_block_parsers", "_draft", "_usage")

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._block_parsers: dict[int | None, TextBlockParser | ToolUseBlockParser | UnknownBlockParser] = {}
        self._usage: JsonDict = {}

    def frame(self, name: bytes, data: bytes) -> None:
        """Decode one stream event from its `name` and JSON `data`."""
        try:
            event = _parse_event(data)
        except ValueError:
            if handle_control_frame(
                self._draft,
                name,
                data,
                known_types=_KNOWN_EVENT_TYPES,
                is_recognized=self._draft.finish is not None,
            ):
                return
            raise
        index = event.index if type(event.index) is int else None
        if event.type != "content_block_delta":
            self._dispatch_event(event, index, name, data)
            return
        parser, delta = self._block_parsers.get(index), event.delta
        if type(delta) is not dict:
            raise ValueError(f"An event's `delta` must be an object, got {type(delta).__name__}.")
        if type(parser) is TextBlockParser and (text := delta.get("text")) and type(text) is str:
            parser.block.add(text)
        elif not any(value for key, value in delta.items() if key != "type"):
            self._draft.keep_alive_count += 1
        elif parser is not None:
            parser.read_delta(delta)
        elif not self._block_parsers and (
            block_type := _BLOCK_TYPE_BY_DELTA_TYPE.get(as_text(delta.get("type")))
        ):
            # Some gateways omit `content_block_start`.
            self._block_parsers[index] = create_block_parser(self._draft, {**delta, "type": block_type})
        elif any(delta.get(name) for name in ("text", "thinking", "partial_json")):
            raise ValueError(f"A delta has `index` {index}, but no block is open at that index.")

    def whole(self, body: bytes) -> None:
        """Decode `body`, a non-streaming message."""
        message = _parse_document(body)
        if message.get("error") or message.get("type") == "error":
            self._draft.failure = body
        elif isinstance(message.get("content"), list):
            self._read_message(message)
        else:
            raise ValueError("The response has no `content` list.")

    def _dispatch_event(self, event: _StreamEvent, index: int | None, name: bytes, data: bytes) -> None:
        draft, event_type = self._draft, event.type
        if event_type == "content_block_start":
            self._close_block(index)
            self._block_parsers[index] = create_block_parser(draft, dict(as_object(event.content_block)))
        elif event_type == "content_block_stop":
            self._close_block(index)
        elif event_type == "message_start":
            self._start_message(dict(as_object(event.message)))
        elif event_type == "message_delta":
            self._read_stop_reason_and_usage(
                {**as_object(event.delta), "usage": event.usage, "copilot_usage": event.copilot_usage}
            )
        elif event_type == "message_stop":
            for open_index in () if draft.stopped_short else list(self._block_parsers):
                self._close_block(open_index)
            draft.ended = True
        else:
            handle_unknown_json(draft, name, data)

    def _start_message(self, message: JsonDict) -> None:
        draft = self._draft
        if draft.response_id is None or draft.is_empty:
            self._read_message(message)
        elif message.get("id") != draft.response_id:
            raise ValueError("A second `message_start` arrived before `message_stop`.")

    def _close_block(self, index: int | None) -> None:
        if (parser := self._block_parsers.pop(index, None)) is not None:
            parser.close()

    def _read_message(self, message: JsonDict) -> None:
        self._draft.response_id = as_text(message.get("id")) or None
        self._read_stop_reason_and_usage(message)
        blocks = as_objects(message.get("content"))
        # A truncated call's `input` is a valid but incomplete object.
        if self._draft.stopped_short and blocks and blocks[-1].get("type") == "tool_use":
            blocks[-1]["input"] = None
        for block in blocks:
            create_block_parser(self._draft, dict(block)).close()

    def _read_stop_reason_and_usage(self, fields: JsonDict) -> None:
        draft = self._draft
        if stop_reason := as_text(fields.get("stop_reason")):
            draft.finish = _FINISH_REASONS.get(stop_reason, "other")
        if stop_reason == "pause_turn":
            draft.native["paused"] = True
        if fields.get("container"):
            draft.native["container"] = fields["container"]
        if usage := as_object(fields.get("usage")):
            # The counts are cumulative. A gateway may send zeros for input counts that it reported earlier.
            has_input_counts = any(usage.get(name) for name in _INPUT_TOKEN_FIELD_NAMES)
            self._usage |= {
                name: count
                for name, count in usage.items()
                if count or (has_input_counts and count is not None)
            }
            draft.usage = partial(_sum_usage, self._usage, "container" in draft.native)
        if (cost := parse_reported_cost(self._usage, fields.get("copilot_usage"))) is not None:
            draft.cost = cost


def _sum_usage(usage_fields: JsonDict, has_container: bool) -> Usage:
    """Sum `usage_fields`, including compactions. The tokens of other models are only in `iterations`."""
    usage = _parse_usage(usage_fields)
    # Code execution is not billed with web search or web fetch, which use it to filter their results.
    if has_container and not usage.details.keys() & {"web_search", "web_fetch"}:
        usage = evolve(usage, details={"code_execution": 1, **usage.details})
    iterations = as_objects(usage_fields.get("iterations"))
    if not iterations:
        return usage
    message_iterations = [
        iteration for iteration in iterations if iteration.get("type") in _MESSAGE_ITERATION_TYPES
    ]
    last_usage = _parse_usage(message_iterations[-1]) if message_iterations else usage
    # A compaction runs on the response's own model and tier.
    inherited_fields = {name: usage_fields.get(name) for name in ("service_tier", "speed", "inference_geo")}
    extra_usages = [
        _parse_usage(inherited_fields | iteration if iteration.get("type") == "compaction" else iteration)
        for iteration in iterations
        if iteration.get("type") not in _MESSAGE_ITERATION_TYPES
    ]
    compaction_usages = [
        _parse_usage(iteration) for iteration in iterations if iteration.get("type") == "compaction"
    ]
    if message_iterations and message_iterations[-1]["type"] == "fallback_message":
        usage = evolve(usage, model=last_usage.model)
        extra_usages += [
            _parse_usage(iteration)
            for iteration in message_iterations
            if iteration["type"] == "message" and iteration.get("output_tokens")
        ]
    return evolve(
        sum(compaction_usages, usage),
        service_tier=usage.service_tier,
        region=usage.region,
        context=last_usage.input + last_usage.output,
        iterations=(*extra_usages, usage) if extra_usages or usage.model else (),
    )


def _parse_usage(usage_fields: Any) -> Usage:
    cache_read_tokens, cache_write_tokens = (
        as_count(usage_fields.get("cache_read_input_tokens")),
        as_count(usage_fields.get("cache_creation_input_tokens")),
    )
    reasoning_tokens = as_count(as_object(usage_fields.get("output_tokens_details")).get("thinking_tokens"))
    input_tokens = as_count(usage_fields.get("input_tokens")) + cache_read_tokens + cache_write_tokens
    tool_counts = as_object(usage_fields.get("server_tool_use"))
    details = {name.removesuffix("_requests"): as_count(count) for name, count in tool_counts.items()}
    details.pop("tool_search", None)  # It is billed as tokens only.
    details["cache_write_1h"] = as_count(
        as_object(usage_fields.get("cache_creation")).get("ephemeral_1h_input_tokens")
    )
    # Fast mode reports the standard tier, so `speed` selects the price.
    tier, speed = (
        parse_service_tier(usage_fields.get("service_tier")),
        parse_service_tier(usage_fields.get("speed")),
    )
    return Usage(
        input_tokens,
        as_count(usage_fields.get("output_tokens")),
        reasoning_tokens,
        cache_read_tokens,
        cache_write_tokens,
        details=details,
        service_tier=speed if tier in (None, "standard") else tier,
        region=as_text(usage_fields.get("inference_geo")) or None,
        model=as_text(usage_fields.get("model")) or None,
    )
