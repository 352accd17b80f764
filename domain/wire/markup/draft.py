"""A `Draft` that scans its text for reasoning tags and tool call markup."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from ...changes import Change
from ...events import FinishReason, TextStart
from ...messages import AssistantMessage, Origin, Reasoning, ToolCall
from ..draft import REASONING_IN_TAGS, Draft, ReasoningBlock, TextBlock, parse_arguments
from .calls import MarkupCall, ToolSchemas, select_call_formats
from .scanner import THINK_TAGS, MarkupScanner

# The families whose chat template may end the prompt with `<think>`.
_IMPLICIT_OPENER_FAMILY_PATTERN: Final = (
    r"minimax|deepseek|qwq|qwen|glm|nemotron|exaone|olmo|step-?3|think|\br1\b"
)


class _ScannedBlock(TextBlock):
    """The text block that a decoder writes to. It records the raw text, and passes it to the scanner."""

    __slots__ = ("_draft", "output_block")

    def __init__(self, draft: MarkupDraft) -> None:
        super().__init__(draft.events, "")
        self._draft = draft
        self.output_block: TextBlock | None = None

    def add(self, text: str) -> None:
        if text and not self.is_closed:
            self._fragments.append(text)
            self._draft.scan_text(self, text)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._draft.flush_text(self)

    def to_part(self) -> None:
        return None


class MarkupDraft(Draft):
    """A `Draft` that parses the markup of the model `model_name`, for the tools in `schemas`.

    `reads_reasoning` enables reasoning tags. The other arguments are those of `Draft`. Recovered calls
    are emitted when the reply is complete, since a later `</think>` can turn them into reasoning.
    """

    def __init__(
        self,
        id_seed: str,
        repair: Callable[[ToolCall], ToolCall],
        output_limit: int | None,
        alternatives: bool,
        *,
        model_name: str,
        schemas: ToolSchemas,
        reads_reasoning: bool,
    ) -> None:
        super().__init__(id_seed, repair, output_limit, alternatives)
        self._scanner = MarkupScanner(
            self,
            select_call_formats(model_name) if schemas else (),
            schemas,
            reads_reasoning=reads_reasoning,
            allows_implicit_opener=reads_reasoning
            and bool(re.search(_IMPLICIT_OPENER_FAMILY_PATTERN, model_name)),
        )
        self._current_source_block = _ScannedBlock(self)
        self._source_blocks: list[_ScannedBlock] = []
        self._reasoning_block: TextBlock | None = None

    def open_text(self) -> TextBlock:
        """Open a text block, which is scanned unless the scanner is finished."""
        if self._scanner.is_finished:
            return super().open_text()
        block = _ScannedBlock(self)
        self._append_item(block)
        self._source_blocks.append(block)
        return block

    def open_reasoning(self) -> TextBlock:
        """Open a reasoning block. The server separates reasoning itself, so any later tag is literal text."""
        block = super().open_reasoning()
        self._scanner.disable_reasoning()
        return block

    def scan_text(self, source_block: _ScannedBlock, text: str) -> None:
        """Scan `text`, a fragment of `source_block`."""
        self._current_source_block = source_block
        self._scanner.scan_fragment(text)
        if (
            self._current_text_block is source_block
            and source_block.output_block is not None
            and self._scanner.is_finished
        ):
            self._current_text_block = source_block.output_block  # Later deltas bypass the scanner.

    def flush_text(self, source_block: _ScannedBlock) -> None:
        """Emit the buffered text of `source_block`, and close its blocks."""
        self._current_source_block = source_block
        self._scanner.flush_buffer()
        self._close_reasoning()
        if source_block.output_block is not None:
            source_block.output_block.close()

    def add_text(self, text: str) -> None:
        """Append reply text."""
        if self._current_source_block.output_block is None:
            self._close_reasoning()
            self._current_source_block.output_block = TextBlock(
                self.events, f"text-{len(self._items) - 1}{self.block_id_suffix}"
            )
            self._items.append(self._current_source_block.output_block)
        self._current_source_block.output_block.add(text)

    def add_reasoning(self, text: str, opener: str) -> None:
        """Append reasoning of the block that `opener` started."""
        if self._reasoning_block is None or self._reasoning_block.is_closed:
            self._reasoning_block = ReasoningBlock(
                self.events, f"reasoning-{len(self._items) - 1}{self.block_id_suffix}"
            )
            self._reasoning_block.native = {
                "field": REASONING_IN_TAGS,
                "tags": [opener, THINK_TAGS[opener]],
            }
            self._items.append(self._reasoning_block)
        self._reasoning_block.add(text)

    def replace_text_with_reasoning(self, reasoning: str) -> None:
        """Replace the preceding text with `reasoning`. Already delivered events are not repeated."""
        block, self._current_source_block.output_block = self._current_source_block.output_block, None
        is_delivered = block is not None and TextStart(block.id) not in self.events
        if block is not None:
            block.close()
            self._items[self._items.index(block)] = _ScannedBlock(self)  # Keeps later block ids unique.
            if not is_delivered:
                self.events[:] = [event for event in self.events if getattr(event, "id", None) != block.id]
        if not reasoning.strip():
            return
        if is_delivered:
            self._items.append(
                Reasoning(reasoning, {"field": REASONING_IN_TAGS, "tags": ["<think>", "</think>"]})
            )
        else:
            self.add_reasoning(reasoning, "<think>")

    def complete(self) -> FinishReason:
        """Emit the recovered calls, close the open blocks, and return the finish reason."""
        self._close_source_blocks()
        if self._scanner.open_think_tag and not (self.stopped_short or self._calls):
            self._restore_unclosed_block()
        native_calls = [(block.name, block.text) for block in self._calls.values()]
        for call in self._scanner.calls:
            # Some servers parse a call without removing its markup from the text.
            if not any(_is_same_call(call, name, arguments) for name, arguments in native_calls):
                block = self.open_call(call.id, call.name)
                block.add(call.arguments)
                block.close()
                self.changes += (Change("markup-tool-call", f"Parsed a call to {call.name} from the text."),)
        return super().complete()

    def abort(self) -> None:
        """Emit the buffered text, and close the open blocks after a stream failure."""
        self._close_source_blocks()
        super().abort()

    def to_message(self, origin: Origin) -> AssistantMessage:
        """Return the received blocks as a message from `origin`."""
        for source_block in self._source_blocks:
            if source_block.output_block is not None and source_block.native:
                source_block.output_block.native = source_block.native
        return super().to_message(origin)

    def _close_source_blocks(self) -> None:
        for source_block in self._source_blocks:
            source_block.close()

    def _close_reasoning(self) -> None:
        if self._reasoning_block is not None:
            self._reasoning_block.close()

    def _restore_unclosed_block(self) -> None:
        """Convert the reasoning back to text: in a complete reply, an unclosed tag is literal text."""
        text = self._scanner.open_think_tag
        if self._reasoning_block is not None:
            text += self._reasoning_block.text
            self._items.remove(self._reasoning_block)
        super().open_text().add(text)


def _is_same_call(call: MarkupCall, native_name: str, native_arguments: str) -> bool:
    with suppress(ValueError):
        return call.name == native_name and parse_arguments(call.arguments) == parse_arguments(
            native_arguments or "{}"
        )
    return False
