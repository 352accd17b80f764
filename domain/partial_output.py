"""Incremental parsing of structured output, in time linear in the length of the text."""

import re
from collections.abc import Iterable
from typing import Any, Final

from .events import Event, StepRestart, StepStart, TextDelta, TextStart
from .jsontext import decode_finite_json, repair_surrogates
from .jsonvalue import MAX_JSON_DEPTH, thaw
from .output import WRAPPER_PROPERTY_NAME, iter_json_documents

_MISSING_VALUE: Final[Any] = object()
_TOKEN_PATTERN: Final = re.compile(r'[\s,:]*+(?:([\[\]{}"])|([^\s,:\[\]{}"]++))?')
_STRING_CONTENT_PATTERN: Final = re.compile(r'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+')
_MAX_ESCAPE_CHARS: Final = 6
_MAX_SCALAR_CHARS: Final = 5000
# A snapshot copies the open containers and the open string. Its cost is in container entries.
_CHARS_PER_ENTRY: Final = 16
_MAX_UNTHROTTLED_ENTRY_COUNT: Final = 1024
_ENTRIES_PER_INPUT_CHAR: Final = 16


class JsonPrefixParser:
    """Parses the first JSON document of a text that arrives in fragments.

    The document starts at one of the characters in `opening_chars`. After invalid JSON, the search restarts.
    """

    def __init__(self, opening_chars: str) -> None:
        self._opener_pattern = re.compile(f"[{re.escape(opening_chars)}]")
        self.change_count = 0
        self._remainder = ""  # An incomplete escape, number or literal.
        self._reset_state()

    @property
    def is_complete(self) -> bool:
        """Whether the document has ended."""
        return self._document is not _MISSING_VALUE

    @property
    def snapshot_cost(self) -> int:
        """The number of container entries that `build_snapshot` copies, or the equivalent for a string."""
        return sum(map(len, self._containers)) + self._string_length // _CHARS_PER_ENTRY

    def parse_fragment(self, fragment: str) -> None:
        """Parse the next `fragment` of the text."""
        text, self._remainder, index = self._remainder + fragment, "", 0
        while index < len(text) and not self.is_complete:
            if not self._containers and self._string_fragments is None:
                if (opener_match := self._opener_pattern.search(text, index)) is None:
                    return
                index = opener_match.start()
            try:
                index = (self._read_token if self._string_fragments is None else self._read_string)(
                    text, index
                )
            except ValueError:
                self._reset_state()
                index += 1

    def build_snapshot(self) -> Any:
        """Return the partial value, or `_MISSING_VALUE`. Snapshots share their completed values."""
        value = self._document
        if self._string_fragments is not None and not self._is_key_expected():
            self._string_fragments[:] = ["".join(self._string_fragments)]
            value = self._string_fragments[0]
            value = repair_surrogates(value[:-1] if "\ud800" <= value[-1:] <= "\udbff" else value)
        for container, key in zip(reversed(self._containers), reversed(self._keys), strict=True):
            if value is _MISSING_VALUE:
                value = container.copy()
            else:
                value = [*container, value] if isinstance(container, list) else {**container, key: value}
        return value

    def _reset_state(self) -> None:
        self._containers: list[Any] = []
        self._keys: list[str | None] = []  # For each container, the key whose value is being read.
        self._string_fragments: list[str] | None = None
        self._string_length = 0
        self._remainder = ""
        self._document = _MISSING_VALUE

    def _is_key_expected(self) -> bool:
        return bool(self._containers) and isinstance(self._containers[-1], dict) and self._keys[-1] is None

    def _read_token(self, text: str, index: int) -> int:
        match = _TOKEN_PATTERN.match(text, index)
        assert match is not None
        punctuation, scalar = match.groups()
        if punctuation == '"':
            self._string_fragments = []
        elif punctuation in ("]", "}"):
            self._keys.pop()
            self._add_value(self._containers.pop())
        elif (punctuation or scalar) and self._is_key_expected():
            raise ValueError(f"Expected an object key, got {punctuation or scalar!r:.40}.")
        elif (punctuation or scalar) and len(self._containers) > MAX_JSON_DEPTH:
            raise ValueError(f"The nesting depth exceeds {MAX_JSON_DEPTH}.")
        elif punctuation:
            self._containers.append([] if punctuation == "[" else {})
            self._keys.append(None)
            self.change_count += 1
        elif scalar and match.end() == len(text) and len(scalar) < _MAX_SCALAR_CHARS:
            self._remainder = scalar
        elif scalar:
            self._add_value(decode_finite_json(scalar))
        return match.end()

    def _read_string(self, text: str, index: int) -> int:
        match = _STRING_CONTENT_PATTERN.match(text, index)
        assert match is not None and self._string_fragments is not None
        content, end = match[0], match.end()
        if content:
            self._string_fragments.append(decode_finite_json(f'"{content}"') if "\\" in content else content)
            self._string_length += len(content)
            self.change_count += not self._is_key_expected()
        if text[end : end + 1] != '"':
            if len(text) - end >= _MAX_ESCAPE_CHARS:
                raise ValueError("Invalid escape sequence.")
            self._remainder = text[end:]
            return len(text)
        value, self._string_fragments, self._string_length = (
            repair_surrogates("".join(self._string_fragments)),
            None,
            0,
        )
        if self._is_key_expected():
            self._keys[-1] = value
        else:
            self._add_value(value)
        return end + 1

    def _add_value(self, value: Any) -> None:
        self.change_count += 1
        if not self._containers:
            self._document = value
        elif isinstance(container := self._containers[-1], list):
            container.append(value)
        else:
            container[self._keys[-1]], self._keys[-1] = value, None


class PartialOutputReader:
    """Converts events to snapshots of the structured output.

    A large snapshot is delayed until enough input has arrived to amortize its cost.
    """

    def __init__(self) -> None:
        self._parser: JsonPrefixParser | None = None
        self._change_count = 0
        self._char_count = 0  # Since the last snapshot.
        self._is_wrapped = False
        self._last_value = _MISSING_VALUE

    def read_event(self, event: Event, is_wrapped: bool) -> Iterable[Any]:
        """Return at most one snapshot. `is_wrapped` is that of the step's `OutputSpec`."""
        parser = self._parser
        if type(event) is TextDelta:
            if parser is None:
                parser = self._parser = JsonPrefixParser("{[" if is_wrapped else "{")
                self._change_count, self._is_wrapped = 0, is_wrapped
            parser.parse_fragment(event.text)
            self._char_count += len(event.text)
            if (
                parser.snapshot_cost
                <= _MAX_UNTHROTTLED_ENTRY_COUNT + _ENTRIES_PER_INPUT_CHAR * self._char_count
            ):
                return self._emit_snapshot()
        elif type(event) in (StepStart, StepRestart) or (
            type(event) is TextStart and parser is not None and parser.is_complete
        ):
            self._parser = None
        return ()

    def _emit_snapshot(self) -> Iterable[Any]:
        """Return the current snapshot, unless it is the same as the previous one."""
        parser = self._parser
        if parser is None or parser.change_count == self._change_count:
            return ()
        self._change_count, self._char_count = parser.change_count, 0
        return self._emit_value(parser.build_snapshot())

    def read_final_text(self, text: str) -> Iterable[Any]:
        """Return the document in the final reply's `text`, unless it is the same as the previous snapshot."""
        for document in iter_json_documents(text):
            return self._emit_value(thaw(document))
        return self._emit_snapshot()

    def _emit_value(self, value: Any) -> Iterable[Any]:
        if self._is_wrapped and isinstance(value, dict) and value.keys() <= {WRAPPER_PROPERTY_NAME}:
            value = value.get(WRAPPER_PROPERTY_NAME, _MISSING_VALUE)
        if value is _MISSING_VALUE or value == self._last_value:
            return ()
        self._last_value = value
        return (value,)
