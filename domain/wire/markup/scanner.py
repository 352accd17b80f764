"""Incremental separation of reply text into reasoning, text and tool calls, in linear time."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Final, Protocol

from ...jsontext import JsonTracker
from .calls import CallFormat, MarkupCall, ToolSchemas

_MARKDOWN_TOKEN_PATTERN: Final = re.compile(r"`+|~+|\n|[^`~\n]+")


class MarkdownCodeTracker:
    """Tracks whether the end of the scanned text is inside a code fence or a code span."""

    def __init__(self) -> None:
        self._marker = ""
        self._marker_length = 0
        self._is_line_blank = True
        self._fence = ""
        self._span_length = 0

    def add_text(self, text: str) -> None:
        """Update the fence and span state with `text`."""
        for token in _MARKDOWN_TOKEN_PATTERN.findall(text):
            if token[0] != self._marker:
                self.end_marker()
            if token[0] in "`~":
                self._marker = token[0]
                self._marker_length += len(token)
            elif token == "\n":
                if self._span_length >= 3:  # A fence that opens after other text on its line.
                    self._fence = "`" * self._span_length
                self._is_line_blank, self._span_length = True, 0
            elif not token.isspace():
                self._is_line_blank = False

    @property
    def is_in_code(self) -> bool:
        """Whether the text up to the last ended marker is inside a code fence or a code span."""
        return bool(self._fence or self._span_length)

    def end_marker(self) -> None:
        """Apply the pending sequence of backticks or tildes, since the next character is not part of it."""
        if not self._marker:
            return
        marker_sequence = self._marker * self._marker_length
        if self._fence:
            if self._is_line_blank and marker_sequence.startswith(self._fence):
                self._fence = ""
        elif self._is_line_blank and len(marker_sequence) >= 3:
            self._fence = marker_sequence
        elif self._marker == "`" and self._span_length in (0, len(marker_sequence)):
            self._span_length = len(marker_sequence) - self._span_length
        self._marker, self._marker_length, self._is_line_blank = "", 0, False


THINK_TAGS: Final[Mapping[str, str]] = {
    "<think>": "</think>",
    "◁think▷": "◁/think▷",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<thought>": "</thought>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
_THINK_CLOSING_TAG: Final = "</think>"
_TOOL_CALL_CLOSING_TAG: Final = "</tool_call>"
_WHITESPACE_PATTERN: Final = re.compile(r"\s*")


class ScannerSink(Protocol):
    """The receiver of a scanner's output."""

    def add_text(self, text: str) -> None:
        """Append reply text."""

    def add_reasoning(self, text: str, opener: str) -> None:
        """Append reasoning of the block that `opener` started."""

    def replace_text_with_reasoning(self, reasoning: str) -> None:
        """Replace all preceding text, which was the content of a block whose opening tag is in the prompt."""


def _find_partial_tag(text: str, start_index: int, tags: Iterable[str]) -> int:
    """Return the index from which the end of `text` could begin one of `tags`, or else `len(text)`."""
    first_index = len(text)
    for tag in tags:
        index = text.find(tag[0], max(start_index, len(text) - len(tag) + 1))
        while index >= 0 and not tag.startswith(text[index:]):
            index = text.find(tag[0], index + 1)
        first_index = min(first_index, index) if index >= 0 else first_index
    return first_index


class MarkupScanner:
    """A state machine over text fragments, whose output does not depend on their boundaries.

    Each state reads from an index, and returns the index at which it stopped. If it neither advances nor
    changes the state, the remainder is an incomplete tag, and is buffered until the next fragment.
    """

    def __init__(
        self,
        sink: ScannerSink,
        formats: Iterable[CallFormat],
        schemas: ToolSchemas,
        *,
        reads_reasoning: bool,
        allows_implicit_opener: bool,
    ) -> None:
        self._sink = sink
        self._formats_by_opener = {call_format.opener: call_format for call_format in formats}
        self._schemas = schemas
        self._state: Callable[[str, int], int] = (
            self._read_leading_tag if reads_reasoning else self._read_text
        )
        self._remainder = ""
        self._is_final = False
        # Leading whitespace, or the body of the current call.
        self._buffer: list[str] = []
        # All scanned input, while it may still be a reasoning block whose opening tag is in the prompt.
        self._scanned_fragments: list[str] | None = [] if allows_implicit_opener else None
        self._previous_character = ""
        self._code_tracker = MarkdownCodeTracker()
        self._json_tracker = JsonTracker()
        self._current_format: CallFormat | None = None
        self._has_json_body = False
        self._has_reasoning = False
        self._tags = (
            *self._formats_by_opener,
            *(("<think>", _THINK_CLOSING_TAG) if allows_implicit_opener else ()),
        )
        self._tag_pattern = re.compile("|".join(map(re.escape, self._tags)) or "(?!)")
        self.open_think_tag = ""
        self.calls: list[MarkupCall] = []

    @property
    def is_finished(self) -> bool:
        """Whether all further input is plain text."""
        is_idle = self._state == self._read_text and not self._remainder
        return is_idle and not self._formats_by_opener and self._scanned_fragments is None

    def disable_reasoning(self) -> None:
        """Treat all later reasoning tags as text."""
        self._scanned_fragments = None
        if self._state == self._read_leading_tag:
            self._emit_text(self._drain_buffer())
            self._state = self._read_text

    def scan_fragment(self, fragment: str) -> None:
        """Scan `fragment`, and buffer a trailing incomplete tag."""
        text, index = self._remainder + fragment, 0
        while index < len(text):
            state, start_index = self._state, index
            index = state(text, index)
            if index == start_index and state == self._state:
                break
        self._remainder = text[index:]

    def flush_buffer(self) -> None:
        """Emit all buffered input, at the end of a text block."""
        self._is_final = True
        self.scan_fragment("")
        if self._current_format is not None:
            self._end_call(self._current_format, "", can_parse=not self._current_format.requires_closer)
        elif self._state == self._read_leading_tag:
            self._emit_text(self._drain_buffer())
        self._is_final = False

    def _drain_buffer(self) -> str:
        text = "".join(self._buffer)
        self._buffer.clear()
        return text

    def _buffer_whitespace(self, text: str, index: int) -> int:
        end_index = _skip_whitespace(text, index)
        self._buffer.append(text[index:end_index])
        return end_index

    def _is_incomplete_tag(self, text: str, index: int, tags: Iterable[str]) -> bool:
        """Return whether `text[index:]` is a proper prefix of one of `tags`, and more input may follow."""
        remaining_length = len(text) - index
        return not self._is_final and any(
            remaining_length < len(tag) and tag.startswith(text[index:]) for tag in tags
        )

    def _find_emittable_end(self, text: str, index: int, tags: Iterable[str]) -> int:
        return len(text) if self._is_final else _find_partial_tag(text, index, tags)

    def _emit_text(self, text: str) -> None:
        if text:
            self._code_tracker.add_text(text)
            self._previous_character = text[-1]
            if self._scanned_fragments is not None:
                self._scanned_fragments.append(text)
            self._sink.add_text(text)

    def _read_leading_tag(self, text: str, index: int) -> int:
        index = self._buffer_whitespace(text, index)
        if opener := next((tag for tag in THINK_TAGS if text.startswith(tag, index)), None):
            self._buffer.clear()
            self.open_think_tag, self._scanned_fragments, self._state = opener, None, self._read_reasoning
            return index + len(opener)
        if not self._is_incomplete_tag(text, index, THINK_TAGS):
            self._emit_text(self._drain_buffer())
            self._state = self._read_text
        return index

    def _emit_reasoning(self, text: str) -> None:
        self._buffer.append(text)
        self._previous_character = text[-1:] or self._previous_character
        # A block of only whitespace means that thinking is disabled.
        if self._has_reasoning or text.strip():
            self._has_reasoning = True
            self._sink.add_reasoning(self._drain_buffer(), self.open_think_tag)

    def _read_reasoning(self, text: str, index: int) -> int:
        closer = THINK_TAGS[self.open_think_tag]
        start_index = text.find(closer, index)
        if start_index != index:
            end_index = start_index if start_index >= 0 else self._find_emittable_end(text, index, (closer,))
            self._emit_reasoning(text[index:end_index])
            return end_index
        end_index = start_index + len(closer)
        if self._previous_character == "`":
            if end_index == len(text) and not self._is_final:
                return index
            if text.startswith("`", end_index):
                self._emit_reasoning(closer)
                return end_index
        self._buffer.clear()
        self.open_think_tag, self._state = "", self._skip_separator
        return end_index

    def _skip_separator(self, text: str, index: int) -> int:
        """Skip the whitespace after reasoning or a call, and the closer of an omitted `<tool_call>`."""
        index = _skip_whitespace(text, index)
        closers = (_TOOL_CALL_CLOSING_TAG,) if self.calls else ()
        if text.startswith(closers, index):
            return index + len(_TOOL_CALL_CLOSING_TAG)
        if index < len(text) and not self._is_incomplete_tag(text, index, closers):
            self._state = self._read_text
        return index

    def _read_text(self, text: str, index: int) -> int:
        match = self._tag_pattern.search(text, index)
        end_index = match.start() if match else self._find_emittable_end(text, index, self._tags)
        self._emit_text(text[index:end_index])
        if end_index == len(text):
            return end_index
        self._code_tracker.end_marker()
        if match is None:
            if self._code_tracker.is_in_code:
                self._emit_text(text[end_index:])
                return len(text)
            return end_index
        tag = match[0]
        if self._code_tracker.is_in_code:
            self._emit_text(tag)
        elif tag in self._formats_by_opener:
            self._current_format, self._state = self._formats_by_opener[tag], self._read_call_prefix
        elif tag == _THINK_CLOSING_TAG and self._scanned_fragments is not None and not self._is_after_quote():
            self._sink.replace_text_with_reasoning("".join(self._scanned_fragments))
            self.calls.clear()
            self._scanned_fragments, self._state = None, self._skip_separator
        else:
            if tag != _THINK_CLOSING_TAG:  # The next closing tag matches this literal opening tag.
                self._scanned_fragments = None
            self._emit_text(tag)
        return match.end()

    def _is_after_quote(self) -> bool:
        return self._previous_character in (" ", '"', "'", "(", "*", "“")

    def _read_call_prefix(self, text: str, index: int) -> int:
        assert self._current_format is not None
        index = self._buffer_whitespace(text, index)
        prefixes = {
            prefix.replace("%s", name) for prefix in self._current_format.prefixes for name in self._schemas
        }
        if text.startswith(tuple(prefixes), index):
            self._has_json_body = text[index] == "{" or not self._current_format.closer
            self._json_tracker, self._state = JsonTracker(), self._read_call_body
        elif not self._is_incomplete_tag(text, index, prefixes):
            self._end_call(self._current_format, "", can_parse=False)
        return index

    def _read_call_body(self, text: str, index: int) -> int:
        assert self._current_format is not None
        closer = self._current_format.closer
        if not closer:
            value_end_index = self._json_tracker.scan_text(text, index, len(text), stop_after_value=True)
            self._buffer.append(text[index:value_end_index])
            if value_end_index is not None:
                self._end_call(self._current_format, "", can_parse=True)
            return value_end_index or len(text)
        start_index = text.find(closer, index)
        end_index = start_index if start_index >= 0 else self._find_emittable_end(text, index, (closer,))
        self._buffer.append(text[index:end_index])
        if self._has_json_body:
            self._json_tracker.scan_text(text, index, end_index, stop_after_value=False)
        if start_index < 0:
            return end_index
        if self._json_tracker.is_in_string:
            self._buffer.append(closer)
        else:
            self._end_call(self._current_format, closer, can_parse=True)
        return end_index + len(closer)

    def _end_call(self, call_format: CallFormat, closer: str, *, can_parse: bool) -> None:
        body, self._current_format = self._drain_buffer(), None
        try:
            calls = call_format.parse_body(body, self._schemas) if can_parse else []
        except ValueError, RecursionError:
            calls = []
        markup = call_format.opener + body + closer
        if calls and all(call.name in self._schemas for call in calls):
            self.calls += calls
            self._previous_character, self._state = "", self._skip_separator
            if self._scanned_fragments is not None:
                self._scanned_fragments.append(markup)
        else:
            self._emit_text(markup)
            self._state = self._read_text


def _skip_whitespace(text: str, index: int) -> int:
    match = _WHITESPACE_PATTERN.match(text, index)
    return match.end() if match else index
