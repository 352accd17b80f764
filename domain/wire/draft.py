"""The mutable reply that every decoder writes to. It enforces the ordering rules of the event stream."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, Final

from ..changes import Change
from ..errors import InvalidRequest
from ..events import (
    Event,
    FinishReason,
    ReasoningDelta,
    ReasoningEnd,
    ReasoningStart,
    TextDelta,
    TextEnd,
    TextStart,
    ToolInputDelta,
    ToolInputEnd,
    ToolInputStart,
    ToolResult,
)
from ..jsontext import decode_finite_json, repair_json_surrogates, repair_surrogates
from ..jsonvalue import JsonDict, JsonObject, freeze_object, freeze_value
from ..messages import AssistantMessage, Native, Origin, Part, Reasoning, Text, ToolCall, invalidate_call
from ..usage import Usage

# The `native["field"]` value of reasoning that arrived between tags in the text.
REASONING_IN_TAGS: Final = "tags"


class Block:
    """Incrementally received text. A decoder stores the fields required for replay in `native`."""

    __slots__ = ("_events", "_fragments", "_high_surrogate", "id", "is_closed", "is_started", "native")

    def __init__(self, events: list[Event], block_id: str) -> None:
        self._events = events
        self._fragments: list[str] = []
        self._high_surrogate = ""
        self.id = block_id
        self.native: JsonDict = {}
        self.is_started = False
        self.is_closed = False

    @property
    def text(self) -> str:
        """The concatenation of the received fragments."""
        return "".join(self._fragments)

    @property
    def has_text(self) -> bool:
        """Whether any fragment has arrived. Unlike `text`, this runs in constant time."""
        return bool(self._fragments)

    @property
    def fragment_count(self) -> int:
        """The number of received fragments."""
        return len(self._fragments)

    def close(self) -> None:
        """End the block. Later calls have no effect."""
        raise NotImplementedError

    def to_part(self) -> Part | None:
        """Return the message part for this block, or `None`."""
        raise NotImplementedError

    def _join_surrogates(self, text: str) -> str:
        """Buffer a trailing high surrogate until the next fragment supplies the low surrogate."""
        text, self._high_surrogate = self._high_surrogate + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._high_surrogate = text[:-1], text[-1]
        return repair_surrogates(text)


class TextBlock(Block):
    """Reply text. The block starts at its first character, so an empty block emits no events."""

    __slots__ = ()
    _make_start_event: Callable[[str], Event] = TextStart
    _make_delta_event: Callable[[str, str], Event] = TextDelta
    _make_end_event: Callable[[str], Event] = TextEnd
    _make_part: Callable[[str, JsonObject], Part] = Text

    def add(self, text: str) -> None:
        """Append a text fragment, and emit its delta event."""
        if self._high_surrogate or not text.isascii():
            text = self._join_surrogates(text)
        if text and not self.is_closed:
            if not self.is_started:
                self.is_started = True
                self._events.append(self._make_start_event(self.id))
            self._fragments.append(text)
            self._events.append(self._make_delta_event(self.id, text))

    def close(self) -> None:
        """End the block. Later calls have no effect."""
        if self._high_surrogate:
            self._high_surrogate = ""
            self.add("\ufffd")
        if self.is_started and not self.is_closed:
            self._events.append(self._make_end_event(self.id))
        self.is_closed = True

    def to_part(self) -> Part | None:
        """Return the text part with its native fields, or `None` if both are empty."""
        return (
            self._make_part(self.text, repair_json_surrogates(self.native))
            if self._fragments or self.native
            else None
        )


class ReasoningBlock(TextBlock):
    """Reasoning text."""

    __slots__ = ()
    _make_start_event = ReasoningStart
    _make_delta_event = ReasoningDelta
    _make_end_event = ReasoningEnd
    _make_part = Reasoning


class CallBlock(Block):
    """A tool call. Its events are deferred until its name is set, which may follow the first arguments."""

    __slots__ = ("_call", "_repair_call", "name", "provider_executed")

    def __init__(
        self, events: list[Event], call_id: str, repair_call: Callable[[ToolCall], ToolCall]
    ) -> None:
        super().__init__(events, call_id)
        self._repair_call = repair_call
        self._call: ToolCall | None = None
        self.name = ""
        self.provider_executed = False

    def set_name(self, name: str) -> None:
        """Set the call's `name`, and emit its start event and any deferred deltas."""
        if name and not self.is_started:
            self.is_started = True
            self.name = repair_surrogates(name)
            self._events.append(ToolInputStart(self.id, self.name))
            self._events += [ToolInputDelta(self.id, self.name, fragment) for fragment in self._fragments]

    def add(self, text: str) -> None:
        """Append a fragment of the arguments' JSON text."""
        if self._high_surrogate or not text.isascii():
            text = self._join_surrogates(text)
        if text and not self.is_closed:
            self._fragments.append(text)
            if self.is_started:
                self._events.append(ToolInputDelta(self.id, self.name, text))

    def replace_arguments(self, arguments_json: str) -> None:
        """Replace the arguments with `arguments_json`, without emitting an event."""
        if not self.is_closed:
            self._fragments[:] = [repair_surrogates(arguments_json)]

    def close(self) -> None:
        """Mark the arguments as complete, and emit the call unless they are blank."""
        if not self.is_closed:
            self._end_input()
            # If the arguments are blank, only later content distinguishes an empty call from a truncated one.
            if any(fragment.strip() for fragment in self._fragments):
                self._emit_call(self._parse_call(is_truncated=False))

    def finalize_call(self, *, is_truncated: bool) -> None:
        """Emit the call if `close` has not. If `is_truncated`, blank arguments are invalid."""
        if not self.is_closed:
            self._end_input()
        if self._call is None:
            self._emit_call(self._parse_call(is_truncated=is_truncated))

    def emit_invalid_call(self) -> None:
        """Emit an unconfirmed call as invalid after a stream failure, so that it is not executed."""
        if not self.is_closed:
            self._end_input()
        if self._call is None:
            self._emit_call(
                invalidate_call(self._build_call({}), "The reply broke off before this call was complete.")
            )

    def to_part(self) -> Part | None:
        """Return the call if the client executes it, otherwise `None`."""
        call = self._call
        if call is None or self.provider_executed:
            return None
        return ToolCall(
            call.id,
            call.name,
            call.input,
            False,
            repair_json_surrogates(self.native),
            call.attempt,
            call.raw_input,
        )

    def _end_input(self) -> None:
        self.set_name("unknown")
        self.is_closed = True
        self._events.append(ToolInputEnd(self.id, self.name))

    def _emit_call(self, call: ToolCall) -> None:
        self._call = call
        self._events.append(call)

    def _build_call(self, arguments: JsonObject) -> ToolCall:
        return ToolCall(self.id, self.name, arguments, self.provider_executed, self.native)

    def _parse_call(self, *, is_truncated: bool) -> ToolCall:
        arguments_json = self.text.strip()
        try:
            call = self._build_call(parse_arguments(arguments_json) if arguments_json or is_truncated else {})
        except (ValueError, InvalidRequest) as error:
            reason = "were cut off by the output limit" if is_truncated else f"are not a JSON object: {error}"
            return invalidate_call(self._build_call({}), f"The arguments {reason}.", arguments_json)
        return call if self.provider_executed else self._repair_call(call)


def parse_arguments(arguments_json: str) -> JsonObject:
    """Parse a call's arguments. Raises `ValueError` unless `arguments_json` is a JSON object."""
    # Some servers stream the placeholder `{}` before the actual arguments.
    parsed_value = decode_finite_json(
        arguments_json[2:] if arguments_json.startswith("{}{") else arguments_json
    )
    if isinstance(parsed_value, str):  # Some models write the object as a JSON string.
        parsed_value = decode_finite_json(parsed_value.strip() or "{}")
    if parsed_value is None:
        return {}
    if not isinstance(parsed_value, dict):
        raise ValueError(f"got {type(parsed_value).__name__}")
    arguments = freeze_object(parsed_value)
    return (
        repair_json_surrogates(arguments)
        if "\\ud" in arguments_json or "\\uD" in arguments_json
        else arguments
    )


def _return_call_unchanged(call: ToolCall) -> ToolCall:
    return call


class Draft:
    """The reply that a decoder builds: its blocks in order, and the events that they emit.

    A decoder sets `finish`, `usage`, `cost` (reported by the provider, in USD), `response_id` and `native`
    as it parses them, and `ended` at the protocol's end marker. A body that ends with neither `finish` nor
    `ended` is truncated. `failure` is the JSON of an in-stream error. `refused` marks the text as a
    refusal. `output_limit` (tokens) and `alternatives` (several choices) are copied from the request.
    """

    def __init__(
        self,
        id_seed: str = "",
        repair: Callable[[ToolCall], ToolCall] = _return_call_unchanged,
        output_limit: int | None = None,
        alternatives: bool = False,
    ) -> None:
        self._id_seed = id_seed
        self._repair_call = repair
        self._items: list[Block | Part] = []
        self._calls: dict[str, CallBlock] = {}
        self._pending_calls: list[CallBlock] = []
        self._current_text_block: TextBlock | None = None
        self.output_limit = output_limit
        self.alternatives = alternatives
        # Makes the ids of text and reasoning blocks unique among the steps and restarts of a run.
        self.block_id_suffix = ""
        self.events: list[Event] = []
        self.finish: FinishReason | None = None
        self._usage: Usage | Callable[[], Usage] | None = None
        self.cost: Decimal | None = None
        self.response_id: str | None = None
        self.native: JsonDict = {}
        self.changes: tuple[Change, ...] = ()
        self.ended = False
        self.refused = False
        self.failure: bytes | None = None
        # The number of keep-alive frames, which do not count as progress.
        self.keep_alive_count = 0

    @property
    def usage(self) -> Usage | None:
        """The latest token counts. A protocol that repeats them in every frame may set a lazy callable."""
        return self._usage() if callable(self._usage) else self._usage

    @usage.setter
    def usage(self, usage: Usage | Callable[[], Usage] | None) -> None:
        self._usage = usage

    @property
    def is_empty(self) -> bool:
        """Whether no block has been opened."""
        return not self._items

    @property
    def char_count(self) -> int:
        """The total length of the blocks, including the arguments of unfinished calls."""
        return sum([len(item.text) for item in self._items if isinstance(item, Block)])

    @property
    def provider_tool_names(self) -> list[str]:
        """The names of the tools that the provider has started to execute."""
        return [call.name for call in self._calls.values() if call.provider_executed]

    @property
    def stopped_short(self) -> bool:
        """Whether the finish reason means that the last block may be truncated."""
        return self.finish in ("length", "content-filter", "error")

    def open_text(self) -> TextBlock:
        """Open a text block, for protocols with explicit block boundaries."""
        block = TextBlock(self.events, f"text-{len(self._items)}{self.block_id_suffix}")
        self._append_item(block)
        return block

    def open_reasoning(self) -> TextBlock:
        """Open a reasoning block."""
        block = ReasoningBlock(self.events, f"reasoning-{len(self._items)}{self.block_id_suffix}")
        self._append_item(block)
        return block

    def open_call(
        self, call_id: str | None, name: str | None, *, provider_executed: bool = False
    ) -> CallBlock:
        """Open a tool call. A missing or duplicate `call_id` is replaced.

        If `provider_executed`, the call only emits events. Pass its block to `keep` to replay it.
        """
        call_id = repair_surrogates(call_id or "")
        if not call_id or call_id in self._calls:
            call_id = f"call_{self._id_seed}{len(self._items)}"
        block = CallBlock(self.events, call_id, self._repair_call)
        block.provider_executed = provider_executed
        self._append_item(block)
        self._calls[call_id] = block
        self._pending_calls.append(block)
        block.set_name(name or "")
        return block

    def running_text(self) -> TextBlock:
        """Return the current text block, for protocols without block ends. Any other block closes it."""
        block = self._current_text_block
        if block is None or type(block) is ReasoningBlock or block.is_closed:
            block = self._current_text_block = self.open_text()
        return block

    def running_reasoning(self) -> TextBlock:
        """Return the current reasoning block, as `running_text` does for text."""
        block = self._current_text_block
        if block is None or type(block) is not ReasoningBlock or block.is_closed:
            block = self._current_text_block = self.open_reasoning()
        return block

    def add(self, part: Part) -> None:
        """Append a complete part, such as a generated image, to the message. It emits no event."""
        self._append_item(part)

    def keep(self, block: JsonObject) -> None:
        """Append `block`, of an unmodelled type, to the message. It is replayed only to its origin."""
        self._append_item(Native(repair_json_surrogates(block)))

    def provider_result(self, call_id: str, result: Any, name: str = "unknown") -> None:
        """Emit `result` for the provider-executed call `call_id`. `name` applies if that id is unknown."""
        self._finalize_pending_calls()
        call = self._calls.get(call_id)
        self.events.append(ToolResult(call_id, call.name if call else name, freeze_value(result), True))

    def take_events(self) -> list[Event]:
        """Return and clear the pending events."""
        events = self.events[:]
        self.events.clear()
        return events

    def complete(self) -> FinishReason:
        """Close the open blocks of a complete reply, and return its finish reason."""
        if self.refused and self.finish in (None, "stop"):
            self.finish = "content-filter"
        for item in self._items:
            if isinstance(item, CallBlock):
                item.finalize_call(is_truncated=self.stopped_short)
            elif isinstance(item, Block):
                item.close()
        if self.finish in (None, "stop", "tool-calls", "other"):
            if any(not call.provider_executed for call in self._calls.values()):
                return "tool-calls"
            return "other" if self.finish == "other" else "stop"
        return self.finish

    def abort(self) -> None:
        """Close the open blocks after a stream failure."""
        for item in self._items:
            if isinstance(item, CallBlock):
                item.emit_invalid_call()
            elif isinstance(item, Block):
                item.close()

    def to_message(self, origin: Origin) -> AssistantMessage:
        """Return the received blocks as a message from `origin`."""
        parts = (item.to_part() if isinstance(item, Block) else item for item in self._items)
        return AssistantMessage(
            [part for part in parts if part is not None], origin, repair_json_surrogates(self.native)
        )

    def _append_item(self, item: Block | Part) -> None:
        if self._current_text_block is not None:
            self._current_text_block.close()
            self._current_text_block = None
        self._finalize_pending_calls()
        self._items.append(item)

    def _finalize_pending_calls(self) -> None:
        """Finalize the closed calls with blank arguments: later content proves that they are complete."""
        while self._pending_calls and self._pending_calls[-1].is_closed:
            self._pending_calls.pop().finalize_call(is_truncated=False)
