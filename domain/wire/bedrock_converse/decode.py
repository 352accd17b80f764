"""Converse responses: the events of `ConverseStream`, or the one document of `Converse`."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping
from typing import Any, Final

from attrs import evolve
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
    expect_text,
    make_decoder,
    repair_json_surrogates,
)
from ...jsonvalue import JsonDict
from ...messages import File, ToolCall
from ...usage import Usage, parse_service_tier
from ..draft import CallBlock, Draft, TextBlock

type BlockIndex = int | None

_SERVER_TOOL_USE_TYPE: Final = "server_tool_use"
# The `Usage.details` key of each system tool. Converse's `usage` does not count their invocations.
_USAGE_KEY_BY_SYSTEM_TOOL: Final = {"nova_grounding": "web_search", "nova_code_interpreter": "code_execution"}


class _OpenBlock:
    """The accumulated state of one block index."""

    __slots__ = ("block_type", "call", "fragments", "reasoning", "start_fields", "text")

    def __init__(self, block_type: str, start_fields: JsonDict) -> None:
        # The type and fields of the block's start event, if it had one.
        self.block_type = block_type
        self.start_fields = start_fields
        self.text: TextBlock | None = None
        self.reasoning: TextBlock | None = None
        self.call: CallBlock | None = None
        # The deltas that emit no events, by type. They are processed when the block ends.
        self.fragments: dict[str, list[Any]] = {}

    def buffer_fragment(self, block_type: str, fragment: Any) -> None:
        self.fragments.setdefault(block_type, []).append(fragment)


class ContentBlockReader:
    """Parser of content blocks. Only calls, results and images have a start event."""

    __slots__ = ("_draft", "_open_blocks", "tool_counts")

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._open_blocks: dict[BlockIndex, _OpenBlock] = {}
        self.tool_counts: dict[str, int] = {}

    def open_block(self, index: BlockIndex, start_fields: JsonDict) -> None:
        """Open the block at `index` from the fields of its start event."""
        self.close_block(index)
        member_names = [
            block_type for block_type, value in start_fields.items() if value and isinstance(value, dict)
        ]
        block_type = next(
            (block_type for block_type in member_names if block_type in _BLOCK_SPLITTERS),
            member_names[0] if member_names else "",
        )
        block = self._open_blocks[index] = _OpenBlock(
            block_type, start_fields[block_type] if block_type else {}
        )
        if block_type == "toolUse":
            tool_use = block.start_fields
            is_provider_executed = tool_use.get("type") == _SERVER_TOOL_USE_TYPE
            call_id, name = as_text(tool_use.get("toolUseId")), as_text(tool_use.get("name"))
            block.call = self._draft.open_call(call_id, name, provider_executed=is_provider_executed)
            if is_provider_executed:
                usage_key = _USAGE_KEY_BY_SYSTEM_TOOL.get(name, "system_tool")
                self.tool_counts[usage_key] = self.tool_counts.get(usage_key, 0) + 1

    def read_delta(self, index: BlockIndex, delta: JsonDict) -> None:
        """Append `delta` to the block at `index`."""
        block = self._open_blocks.get(index)
        if block is None:
            block = self._open_blocks[index] = _OpenBlock("", {})
        text = delta.get("text")
        if type(text) is str and block.text is not None and len(delta) == 1:
            block.text.add(text)
            return
        for block_type, value in delta.items():
            if value is not None:
                self._add_delta(block, block_type, value)

    def close_block(self, index: BlockIndex) -> None:
        """Close the block at `index`, if it is open."""
        if (block := self._open_blocks.pop(index, None)) is not None:
            self._close_text_blocks(block)
            if block.call is not None:
                self._close_call(block.call, block.start_fields)
            elif block.block_type:
                self._close_buffered_block(
                    block.block_type, block.start_fields, block.fragments.get(block.block_type, [])
                )

    def close_remaining_blocks(self) -> None:
        """Close the blocks that had no stop event, except calls, which `Draft` finalizes by finish reason."""
        for index, block in list(self._open_blocks.items()):
            if block.call is None:
                self.close_block(index)

    def read_block(self, block: JsonDict) -> None:
        """Decode a complete block by converting it to the equivalent stream events."""
        block_type = next(
            (block_type for block_type in _BLOCK_SPLITTERS if block.get(block_type) is not None), None
        )
        if block_type is None:
            self._draft.keep(block)
            return
        start_fields, deltas = _BLOCK_SPLITTERS[block_type](
            block[block_type] if block_type == "text" else as_object(block[block_type])
        )
        self.open_block(None, start_fields)
        for delta in deltas:
            self.read_delta(None, delta)
        self.close_block(None)

    def _add_delta(self, block: _OpenBlock, block_type: str, delta_payload: Any) -> None:
        if block_type == "text":
            block.text = block.text or self._draft.open_text()
            block.text.add(expect_text(delta_payload))
        elif block_type == "toolUse":
            block.call = block.call or self._draft.open_call(None, None)
            block.call.add(as_json_text(as_object(delta_payload).get("input")))
        elif block_type == "reasoningContent":
            block.reasoning = block.reasoning or self._draft.open_reasoning()
            for name, fragment in as_object(delta_payload).items():
                if name == "text" and fragment is not None:
                    block.reasoning.add(expect_text(fragment))
                elif fragment and name in ("signature", "redactedContent"):
                    block.buffer_fragment(name, expect_text(fragment))
        else:
            block.buffer_fragment(block_type, delta_payload)

    def _close_text_blocks(self, block: _OpenBlock) -> None:
        fragments = block.fragments
        if block.reasoning is not None:
            if "signature" in fragments:
                block.reasoning.native["signature"] = "".join(map(expect_text, fragments["signature"]))
            if "redactedContent" in fragments:
                block.reasoning.native["redactedContent"] = _join_base64(fragments["redactedContent"])
            block.reasoning.close()
        if block.text is not None:
            block.text.close()
        if citations := as_objects(fragments.get("citation")):
            # A grounded reply may have web citations and no `toolUse` block.
            if any(as_object(citation.get("location")).get("web") for citation in citations):
                self.tool_counts.setdefault("web_search", 1)
            if block.text is not None and block.text.is_started:
                block.text.native["citations"] = citations
            else:
                self._draft.keep({"citationsContent": {"citations": citations}})

    def _close_call(self, call: CallBlock, tool_use: JsonDict) -> None:
        call.close()
        if call.provider_executed:
            call.finalize_call(is_truncated=False)
            last_event = self._draft.events[-1]
            if isinstance(last_event, ToolCall) and last_event.provider_executed:
                self._draft.keep({"toolUse": {**tool_use, "input": last_event.input}})

    def _close_buffered_block(self, block_type: str, start_fields: JsonDict, fragments: list[Any]) -> None:
        if block_type == "toolResult":
            content = [*as_list(fragment) for fragment in fragments]
            self._draft.keep({block_type: {**start_fields, "content": content}})
            self._draft.provider_result(
                as_text(start_fields.get("toolUseId")), repair_json_surrogates(content)
            )
            return
        base64_fragments = [
            as_object(as_object(fragment).get("source")).get("bytes") for fragment in fragments
        ]
        if (
            block_type == "image"
            and base64_fragments
            and all(base64_fragments)
            and as_text(start_fields.get("format")).isalnum()
        ):
            content_bytes = b"".join([a2b_base64(expect_text(fragment)) for fragment in base64_fragments])
            self._draft.add(File(content_bytes, f"image/{start_fields['format']}"))
        else:
            self._draft.keep({block_type: _merge_fragments([start_fields, *fragments])})


type _StartAndDeltas = tuple[JsonDict, list[JsonDict]]


def _split_text_block(text: Any) -> _StartAndDeltas:
    return {}, [{"text": text}]


def _split_call_block(tool_use: JsonDict) -> _StartAndDeltas:
    return {"toolUse": tool_use}, [{"toolUse": {"input": tool_use.get("input")}}]


def _split_reasoning_block(content: JsonDict) -> _StartAndDeltas:
    return {}, [{"reasoningContent": {**content, **as_object(content.get("reasoningText"))}}]


def _split_citations_block(citations_block: JsonDict) -> _StartAndDeltas:
    texts = [{"text": item.get("text")} for item in as_objects(citations_block.get("content"))]
    return {}, texts + [{"citation": citation} for citation in as_objects(citations_block.get("citations"))]


def _split_result_block(result: JsonDict) -> _StartAndDeltas:
    return {"toolResult": result}, [{"toolResult": result.get("content")}]


def _split_image_block(image: JsonDict) -> _StartAndDeltas:
    return {"image": {"format": image.get("format")}}, [{"image": {**image, "format": None}}]


_BLOCK_SPLITTERS: Final = {
    "text": _split_text_block,
    "toolUse": _split_call_block,
    "reasoningContent": _split_reasoning_block,
    "citationsContent": _split_citations_block,
    "toolResult": _split_result_block,
    "image": _split_image_block,
}


def _merge_fragments(fragments: list[Any]) -> JsonDict:
    """Merge `fragments` of an unmodelled block: concatenate strings, and otherwise use the last value."""
    values_by_field: dict[str, list[Any]] = {}
    for fragment in fragments:
        for name, value in as_object(fragment).items():
            if value is not None:
                values_by_field.setdefault(name, []).append(value)
    return {
        name: "".join(field_values)
        if all(isinstance(value, str) for value in field_values)
        else field_values[-1]
        for name, field_values in values_by_field.items()
    }


def _join_base64(fragments: list[Any]) -> str:
    """Concatenate base64 fragments, each of which has its own padding."""
    if len(fragments) == 1:
        return expect_text(fragments[0])
    return b2a_base64(
        b"".join([a2b_base64(expect_text(fragment)) for fragment in fragments]), newline=False
    ).decode()


class BlockEvent(Struct, rename="camel", gc=False):
    """A block's start, delta or stop event. The payload is a dict, because its type may be unknown."""

    content_block_index: int | None = None
    delta: dict[str, Any] | None = None
    start: dict[str, Any] | None = None


class ConverseUsage(Struct, rename="camel", gc=False):
    """Token counts. `input_tokens` excludes cached tokens, whose fields have two names."""

    input_tokens: Any = None
    output_tokens: Any = None
    cache_read_input_tokens: Any = None
    cache_write_input_tokens: Any = None
    cache_read_input_token_count: Any = None
    cache_write_input_token_count: Any = None
    cache_details: Any = None


class StreamSummary(Struct, rename="camel"):
    """The payload of a `messageStop` or `metadata` event."""

    stop_reason: Any = None
    usage: ConverseUsage | NotObject = None
    service_tier: Any = None
    trace: Any = None


class ConverseMessage(Struct):
    """The assistant's turn."""

    content: list[dict[str, Any] | None] | None = None


class ConverseOutput(Struct):
    """The content of a non-streaming response."""

    message: ConverseMessage | None = None


class ConverseResponse(
    StreamSummary, rename={"error_type": "__type", "capitalized_message": "Message", "coral_output": "Output"}
):
    """A non-streaming response or an error. For an unknown path, AWS returns 200 with `Output`."""

    output: ConverseOutput | None = None
    message: Any = None
    capitalized_message: Any = None
    error: Any = None
    error_type: Any = None
    coral_output: Any = None


_FINISH_REASONS: Final[Mapping[str, FinishReason]] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "pause_turn": "stop",
    "tool_use": "tool-calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "content-filter",
    "content_filtered": "content-filter",
    "refusal": "content-filter",
    "malformed_model_output": "error",
    "malformed_tool_use": "error",
}

_parse_block_event: Final = make_decoder(BlockEvent)
_parse_summary: Final = make_decoder(StreamSummary)
_parse_response: Final = make_decoder(ConverseResponse)


class ConverseDecoder:
    """Converse decoder. A guardrail or router `trace` is stored in the message's `native`."""

    __slots__ = ("_content_reader", "_draft")

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._content_reader = ContentBlockReader(draft)

    def frame(self, name: bytes, data: bytes) -> None:
        """Decode one stream event. The reply ends with `messageStop` and `metadata`, in either order."""
        if name == b"contentBlockDelta":
            event = _parse_block_event(data)
            if event.delta:
                self._content_reader.read_delta(event.content_block_index, event.delta)
        elif name == b"contentBlockStart":
            event = _parse_block_event(data)
            self._content_reader.open_block(event.content_block_index, event.start or {})
        elif name == b"contentBlockStop":
            self._content_reader.close_block(_parse_block_event(data).content_block_index)
        elif name == b"messageStop":
            self._read_summary(_parse_summary(data))
            self._content_reader.close_remaining_blocks()
            self._add_tool_counts()
            self._draft.finish = self._draft.finish or "stop"
            self._draft.ended = self._draft.usage is not None
        elif name == b"metadata":
            self._read_summary(_parse_summary(data))
            self._add_tool_counts()
            self._draft.ended = self._draft.finish is not None
        elif name != b"messageStart":
            self._draft.keep_alive_count += 1

    def whole(self, body: bytes) -> None:
        """Decode a non-streaming response."""
        response = _parse_response(body)
        message = response.output.message if response.output else None
        if message is None and not response.stop_reason:
            if not (
                response.message
                or response.capitalized_message
                or response.error
                or response.error_type
                or response.coral_output
            ):
                raise ValueError("The body has no `output`, so it is not a Converse response.")
            self._draft.failure = body
            return
        self._read_summary(response)
        blocks = list(filter(None, (message and message.content) or ()))
        # A truncated call's `input` is a valid but incomplete object.
        if self._draft.stopped_short and blocks and isinstance(tool_use := blocks[-1].get("toolUse"), dict):
            tool_use["input"] = None
        for block in blocks:
            self._content_reader.read_block(block)
        self._add_tool_counts()

    def _add_tool_counts(self) -> None:
        usage, tool_counts = self._draft.usage, self._content_reader.tool_counts
        if usage is not None and tool_counts:
            self._draft.usage = evolve(usage, details={**usage.details, **tool_counts})

    def _read_summary(self, summary: StreamSummary) -> None:
        draft, token_counts = self._draft, summary.usage
        if summary.stop_reason:
            draft.finish = _FINISH_REASONS.get(str(summary.stop_reason), "other")
        if summary.trace:
            draft.native["trace"] = summary.trace
        if isinstance(token_counts, ConverseUsage):
            cache_read_tokens = as_count(
                token_counts.cache_read_input_tokens or token_counts.cache_read_input_token_count
            )
            cache_write_tokens = as_count(
                token_counts.cache_write_input_tokens or token_counts.cache_write_input_token_count
            )
            input_tokens = as_count(token_counts.input_tokens) + cache_read_tokens + cache_write_tokens
            long_ttl_details = [
                detail for detail in as_objects(token_counts.cache_details) if detail.get("ttl") == "1h"
            ]
            details = {
                "cache_write_1h": sum(as_count(detail.get("inputTokens")) for detail in long_ttl_details)
            }
            tier = parse_service_tier(as_object(summary.service_tier).get("type"))
            draft.usage = Usage(
                input_tokens,
                as_count(token_counts.output_tokens),
                0,
                cache_read_tokens,
                cache_write_tokens,
                details=details,
                service_tier=tier,
            )
