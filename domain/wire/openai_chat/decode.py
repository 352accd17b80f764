"""Chat Completions response decoding, streaming and non-streaming."""

from contextlib import suppress
from functools import partial
from typing import Any, Final

from msgspec import Struct, field

from ...events import FinishReason
from ...jsontext import (
    JsonTracker,
    as_json_text,
    as_object,
    as_objects,
    as_text,
    decode_json,
    is_error_value,
    make_decoder,
    repair_surrogates,
)
from ...jsonvalue import JsonDict
from ...usage import Usage
from ..draft import CallBlock, Draft
from ..fields import parse_file_url
from ..openai_usage import parse_reported_cost, parse_usage
from ..parser import handle_control_frame, handle_unknown_json


class _JsonObjectScanner:
    """Detects the end of a JSON object that arrives in fragments. Each character is scanned at most once."""

    __slots__ = ("_is_closed", "_is_valid", "_pending_fragments", "_tracker")

    def __init__(self) -> None:
        self._pending_fragments: list[str] = []
        self._tracker = JsonTracker()
        self._is_closed = False
        self._is_valid = False

    def add_fragment(self, fragment: str) -> None:
        """Queue `fragment`. Most streams never call `is_complete`, so nothing is scanned here."""
        self._pending_fragments.append(fragment)

    def is_complete(self, block: CallBlock) -> bool:
        """Return whether the fragments, which `block` also contains, are exactly one valid JSON object."""
        text = "".join(self._pending_fragments)
        self._pending_fragments.clear()
        if self._is_closed:
            self._is_valid = self._is_valid and not text.strip()
        elif self._tracker.scan_text(text, 0, len(text), stop_after_value=True) is not None:
            self._is_closed = True
            with suppress(ValueError):
                decode_json(block.text)
                self._is_valid = True
        return self._is_valid


class _OpenCall(Struct):
    block: CallBlock
    wire_id: str | None
    last_fragment: str = ""
    scanner: _JsonObjectScanner = field(default_factory=_JsonObjectScanner)
    # The last fragment, while each fragment has started with the previous one. Otherwise `None`.
    cumulative_text: str | None = ""
    is_ambiguous: bool = False

    def remove_repeated_prefix(self, fragment: str) -> str:
        """Return the new part of `fragment`. Some servers repeat all earlier arguments in each fragment."""
        previous_text = self.cumulative_text
        if previous_text is None or not fragment:
            return fragment
        if not (fragment.startswith(previous_text) and fragment.startswith("{")):
            self.cumulative_text = None
            return fragment
        self.cumulative_text = fragment
        if self.is_ambiguous:
            self.is_ambiguous, self.scanner = False, _JsonObjectScanner()
            self.block.replace_arguments(previous_text)
            self.scanner.add_fragment(previous_text)
        elif previous_text.rstrip().endswith((":", "[", ",")) and self.block.fragment_count == 1:
            # `{"a":` and `{"a":1}` may also begin a nested object. The next fragment disambiguates.
            self.is_ambiguous = True
            return fragment
        return fragment[len(previous_text) :]

    def add_name_fragment(self, fragment: str) -> None:
        """Add a name fragment. Servers send a name once, incrementally or cumulatively."""
        block, fragment = self.block, repair_surrogates(fragment)
        block.set_name(fragment)
        block.name = fragment if fragment.startswith(block.name) else block.name + fragment

    def is_complete(self) -> bool:
        return self.scanner.is_complete(self.block)


class ToolCallReader:
    """Parser of tool calls. Calls may interleave, so all remain open until the response ends."""

    __slots__ = ("_calls_by_id", "_calls_by_index", "_draft")

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._calls_by_index: dict[Any, _OpenCall] = {}
        self._calls_by_id: dict[tuple[Any, str], _OpenCall] = {}

    def read_fragments(self, fragments: object, *, is_complete_message: bool) -> None:
        """Read the `tool_calls` of a delta or of a complete message."""
        if not isinstance(fragments, list) or not all(isinstance(fragment, dict) for fragment in fragments):
            raise ValueError(f"`tool_calls` must be a list of objects, got {fragments!r:.60}.")
        for fragment in fragments:
            if fragment.get("type") != "custom":
                self._read_fragment(fragment, is_complete_message)

    def _read_fragment(self, fragment: JsonDict, is_complete_message: bool) -> None:
        function = fragment.get("function") or {}
        if not isinstance(function, dict):
            raise ValueError(f"A tool call's `function` must be an object, got {type(function).__name__}.")
        index = fragment.get("index") if isinstance(fragment.get("index"), (int, str)) else None
        wire_id = str(fragment["id"]) if fragment.get("id") else None
        name, arguments = as_text(function.get("name")), as_json_text(function.get("arguments"))
        call = None if is_complete_message else self._find_continued_call(index, wire_id, name, arguments)
        if call is None:
            if not (wire_id or name or arguments):
                return
            call = _OpenCall(self._draft.open_call(wire_id, name), wire_id)
        elif name and arguments.startswith("{") and call.is_complete() and arguments == call.block.text:
            arguments = ""  # A duplicate of the complete call.
        self._calls_by_index[index] = self._calls_by_index[None] = call
        if wire_id:
            self._calls_by_id[index, wire_id] = self._calls_by_id[None, wire_id] = call
            call.wire_id = call.wire_id or wire_id
        if name:
            call.add_name_fragment(name)
        if call.cumulative_text is not None:
            arguments = call.remove_repeated_prefix(arguments)
        call.block.add(arguments)
        call.scanner.add_fragment(arguments)
        call.last_fragment = arguments if arguments.strip() else call.last_fragment
        if extra_content := fragment.get("extra_content"):
            call.block.native["extra_content"] = extra_content

    def _find_continued_call(
        self, index: object, wire_id: str | None, name: str, arguments: str
    ) -> _OpenCall | None:
        """Return the call that a fragment continues, or `None` if it starts a new call."""
        call_with_id = self._calls_by_id.get((index, wire_id)) if wire_id else None
        call = call_with_id or self._calls_by_index.get(index)
        if call is None and not (wire_id or name):
            # A new index with neither id nor name: some servers count fragments, not calls.
            last_call = self._calls_by_index.get(None)
            return last_call if last_call and last_call.block.name and not last_call.is_complete() else None
        if call is None or not call.block.name:
            return None if call and wire_id and call.wire_id not in (None, wire_id) else call
        if wire_id and call_with_id is None and call.wire_id is not None:
            # A new id starts a new call, unless the server generates an id for each fragment.
            return call if not name and call.last_fragment and not call.is_complete() else None
        if name and name != call.block.name:
            # Until its arguments begin, a call that has an id may still receive name fragments.
            return call if call.wire_id and not call.last_fragment else None
        # The same name after complete arguments starts a second call, unless its id identifies it as the
        # first call, either duplicated or following a placeholder.
        has_no_identity = index is None and wire_id is None
        starts_new_call = (
            name
            and (arguments.lstrip().startswith("{") or (has_no_identity and not arguments))
            and call.is_complete()
        )
        return (
            None if starts_new_call and not (call_with_id and call.block.text in (arguments, "{}")) else call
        )


REASONING_IN_CONTENT: Final = "content"
REASONING_TEXT_FIELDS: Final = ("reasoning_content", "reasoning", "reasoning_text")
# Lists of signed entries, from OpenRouter and LiteLLM.
_SIGNED_LIST_FIELDS: Final = ("reasoning_details", "thinking_blocks")
_UNFRAGMENTED_FIELDS: Final = ("reasoning_opaque", "encrypted_content", "extra_content")
OPAQUE_REASONING_FIELDS: Final = _SIGNED_LIST_FIELDS + _UNFRAGMENTED_FIELDS
_ENTRY_TEXT_KEYS: Final = ("text", "summary", "thinking")


class ReasoningReader:
    """Parser of reasoning. It emits text once, even if several fields repeat it, and stores opaque fields."""

    __slots__ = ("_draft", "_entries_by_field")

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._entries_by_field: dict[str, list[tuple[JsonDict, list[str]]]] = {}

    def read_delta(self, delta: JsonDict) -> None:
        """Read the reasoning fields of a delta or of a complete message."""
        has_emitted_text = False
        for field_name in REASONING_TEXT_FIELDS:
            if (text := delta.get(field_name)) and isinstance(text, str):
                self.emit_text(text, field_name)
                has_emitted_text = True
                break
        for field_name in OPAQUE_REASONING_FIELDS:
            if not (value := delta.get(field_name)):
                continue
            if field_name in _UNFRAGMENTED_FIELDS:
                self._draft.native[field_name] = value
            elif isinstance(value, list):
                reasoning_text = "".join(
                    [
                        self._merge_fragment(field_name, fragment)
                        for fragment in value
                        if isinstance(fragment, dict)
                    ]
                )
                if reasoning_text and not has_emitted_text:
                    self.emit_text(reasoning_text, None)
                    has_emitted_text = True

    def emit_text(self, text: str, field_name: str | None) -> None:
        """Emit reasoning text that arrived in `field_name`."""
        block = self._draft.running_reasoning()
        if field_name is not None:
            block.native["field"] = field_name
        block.add(text)

    def store_signed_entries(self) -> None:
        """Store the signed lists. An interrupted reply stores none: its last entry has no signature."""
        for field_name, entries in self._entries_by_field.items():
            self._draft.native[field_name] = [
                {**entry, key: "".join(text_fragments)} if (key := _find_text_key(entry)) else entry
                for entry, text_fragments in entries
            ]

    def _merge_fragment(self, field_name: str, fragment: JsonDict) -> str:
        """Merge `fragment` into its entry, whose signature covers all fragments, and return its text."""
        entries = self._entries_by_field.setdefault(field_name, [])
        key = _find_text_key(fragment)
        reasoning_text: str = fragment[key] if key else ""
        if entries and _is_continuation(entries[-1][0], fragment):
            entries[-1][0].update({name: value for name, value in fragment.items() if value or name == key})
            entries[-1][1].append(reasoning_text)
        else:
            entries.append((dict(fragment), [reasoning_text]))
        return reasoning_text


def _find_text_key(entry: JsonDict) -> str | None:
    return next((key for key in _ENTRY_TEXT_KEYS if isinstance(entry.get(key), str)), None)


def _is_continuation(entry: JsonDict, fragment: dict[str, Any]) -> bool:
    is_same_entry = all(entry.get(key) == fragment.get(key) for key in ("type", "index"))
    return is_same_entry and "data" not in fragment and not entry.get("signature")


_FINISH_REASONS: Final[dict[str, FinishReason]] = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence"], "stop"),
    **dict.fromkeys(["length", "max_tokens", "model_length", "model_context_window_exceeded"], "length"),
    **dict.fromkeys(["tool_calls", "tool_use", "function_call"], "tool-calls"),
    **dict.fromkeys(["content_filter", "sensitive", "refusal", "safety"], "content-filter"),
}
# Finish reasons with which the server aborts a response.
_ABORT_REASONS: Final = frozenset({"error", "network_error", "insufficient_system_resource", "abort"})
_REASONING_FIELDS: Final = frozenset(REASONING_TEXT_FIELDS + OPAQUE_REASONING_FIELDS)
_ZERO_USAGE: Final = Usage()
_EXTRA_CONTENT_FIELDS: Final = frozenset({"refusal", "images", "annotations", "executed_tools"})


class _CompletionChoice(Struct, gc=False):
    delta: dict[str, Any] | None = None
    message: dict[str, Any] | None = None
    finish_reason: Any = None
    index: Any = 0
    usage: Any = None
    error: Any = None


class _CompletionChunk(Struct, gc=False):
    choices: list[_CompletionChoice] | None = None
    usage: Any = None
    error: Any = None


def _add_executed_tools(parsed_usage: Usage, usage: JsonDict, native_fields: JsonDict) -> Usage:
    """Return `parsed_usage` with the tools that the provider executed, which may arrive after `usage`."""
    tools = native_fields.get("executed_tools")
    return parse_usage(usage, parsed_usage.service_tier, as_objects(tools)) if tools else parsed_usage


class _ChunkMetadata(Struct, gc=False):
    """The fields that are parsed only from chunks without a plain delta."""

    id: Any = None
    x_groq: Any = None
    service_tier: Any = None
    citations: Any = None
    copilot_usage: Any = None
    base_resp: Any = None
    message: Any = None


_parse_chunk: Final = make_decoder(_CompletionChunk)
_parse_chunk_metadata: Final = make_decoder(_ChunkMetadata)


class ChatDecoder:
    """Chat decoder. It reads the first choice, and ignores its `index` unless several were requested.

    Some servers use that field as a chunk counter.
    """

    __slots__ = ("_call_reader", "_draft", "_is_other_protocol", "_reasoning_reader")

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._reasoning_reader = ReasoningReader(draft)
        self._call_reader = ToolCallReader(draft)
        self._is_other_protocol = False

    def frame(self, name: bytes, data: bytes) -> None:
        """Decode one stream chunk from its event `name` and JSON `data`."""
        draft = self._draft
        try:
            chunk = _parse_chunk(data)
        except ValueError:
            if not handle_control_frame(
                draft,
                name,
                data,
                known_types=(),
                is_recognized=not (self._is_other_protocol and draft.is_empty),
            ):
                raise
            if draft.ended:
                self._reasoning_reader.store_signed_entries()
            return
        if chunk.choices and chunk.usage is None and chunk.error is None:
            choice = chunk.choices[0]
            delta = choice.delta
            if delta and choice.finish_reason is None and not choice.index:
                text = delta.get("content")
                if len(delta) == 1 and text and type(text) is str:
                    draft.running_text().add(text)
                elif not self._read_delta(delta, is_complete_message=False):
                    draft.keep_alive_count += 1
                return
        self._read_chunk(chunk, name, data, is_complete_message=False)

    def whole(self, body: bytes) -> None:
        """Decode `body`, a non-streaming completion."""
        chunk = _parse_chunk(body)
        self._read_chunk(chunk, b"", body, is_complete_message=True)
        if not chunk.choices and self._draft.failure is None:
            raise ValueError("The response has no `choices`.")
        if chunk.choices and not self._draft.alternatives:
            # Copilot returns the text and each tool call of one reply as separate choices.
            for choice in chunk.choices[1:]:
                if choice.message and choice.message.get("tool_calls"):
                    self._read_choice(choice, body, is_complete_message=True)
        self._reasoning_reader.store_signed_entries()

    def _read_chunk(
        self, chunk: _CompletionChunk, name: bytes, data: bytes, *, is_complete_message: bool
    ) -> None:
        draft, metadata = self._draft, _parse_chunk_metadata(data)
        choice = next(
            (candidate for candidate in chunk.choices or () if not (candidate.index and draft.alternatives)),
            None,
        )
        usage = chunk.usage or as_object(metadata.x_groq).get("usage") or (choice and choice.usage)
        # Some servers send zero counts in every chunk except one.
        if (
            isinstance(usage, dict)
            and (parsed_usage := parse_usage(usage, metadata.service_tier)) != _ZERO_USAGE
        ):
            draft.usage = partial(_add_executed_tools, parsed_usage, usage, draft.native)
        if (cost := parse_reported_cost(as_object(usage), metadata.copilot_usage)) is not None:
            draft.cost = cost
        draft.response_id = draft.response_id or as_text(metadata.id) or None
        if metadata.citations:
            draft.native["citations"] = metadata.citations
        if is_error_value(chunk.error) or _has_error(metadata, is_complete_message and choice is None):
            draft.failure = data
        elif choice is not None:
            self._read_choice(choice, data, is_complete_message)
        elif not usage:
            self._is_other_protocol = chunk.choices is None and draft.finish is None
            handle_unknown_json(draft, name, data)

    def _read_choice(self, choice: _CompletionChoice, data: bytes, is_complete_message: bool) -> None:
        draft = self._draft
        # A stream may repeat the complete message at its end, or consist of one chunk with it.
        message = choice.message if is_complete_message or (choice.delta is None and draft.is_empty) else None
        has_content = self._read_delta(message or choice.delta or {}, is_complete_message=message is not None)
        finish_reason = as_text(choice.finish_reason).lower()
        if is_error_value(choice.error) or finish_reason in _ABORT_REASONS:
            draft.failure = data
        elif finish_reason not in ("", "null"):  # Alibaba sends the string "null".
            draft.finish = _FINISH_REASONS.get(finish_reason.partition(":")[0], "other")
            self._is_other_protocol = False
            self._reasoning_reader.store_signed_entries()
        elif not has_content:
            draft.keep_alive_count += 1

    def _read_delta(self, delta: JsonDict, *, is_complete_message: bool) -> bool:
        """Read `delta`, and return `False` if it is empty."""
        present_fields = {name for name, value in delta.items() if value}
        if not _REASONING_FIELDS.isdisjoint(present_fields):
            self._reasoning_reader.read_delta(delta)
        if "content" in present_fields:
            self._read_content(delta["content"])
        if not _EXTRA_CONTENT_FIELDS.isdisjoint(present_fields):
            self._read_extra_content(delta)
        if "tool_calls" in present_fields:
            self._call_reader.read_fragments(delta["tool_calls"], is_complete_message=is_complete_message)
        elif "function_call" in present_fields:
            self._call_reader.read_fragments(
                [{"function": delta["function_call"]}], is_complete_message=is_complete_message
            )
        return bool(present_fields - {"role"})

    def _read_content(self, content: object) -> None:
        if isinstance(content, str):
            self._draft.running_text().add(content)
            return
        if not isinstance(content, list):
            raise ValueError(f"`content` must be a string or a list of parts, got {type(content).__name__}.")
        for part in as_objects(content):
            if thinking := part.get("thinking"):
                fragments = [as_text(fragment.get("text")) for fragment in as_objects(thinking)]
                self._reasoning_reader.emit_text(
                    as_text(thinking) or "".join(fragments), REASONING_IN_CONTENT
                )
            elif part.get("type") == "reasoning":  # Databricks.
                self._reasoning_reader.emit_text(
                    "".join(
                        as_text(summary_part.get("text")) for summary_part in as_objects(part.get("summary"))
                    ),
                    None,
                )
            elif text := as_text(part.get("text")):
                self._draft.running_text().add(text)

    def _read_extra_content(self, delta: JsonDict) -> None:
        draft = self._draft
        if text := as_text(delta.get("refusal")):
            draft.refused = True
            draft.running_text().add(text)
        for image in as_objects(delta.get("images")):
            if file := parse_file_url(as_text(as_object(image.get("image_url")).get("url")), "image/png"):
                draft.add(file)
        for name in ("annotations", "executed_tools"):
            if entries := as_objects(delta.get(name)):
                draft.native.setdefault(name, []).extend(entries)


def _has_error(metadata: _ChunkMetadata, has_no_choice: bool) -> bool:
    """Return whether `metadata` has MiniMax's error status, or a gateway's bare error message."""
    return bool(
        as_object(metadata.base_resp).get("status_code") or (has_no_choice and as_text(metadata.message))
    )
