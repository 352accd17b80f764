"""Server-sent events: incremental parsing from bytes, and encoding."""

import re
from codecs import BOM_UTF8
from typing import Final

from ..jsontext import encode_json

# An event's name, which may be empty, and its data.
type Frame = tuple[bytes, bytes]

MAX_EVENT_BYTES: Final = 128 * 1024 * 1024
DONE_EVENT: Final = b"data: [DONE]\n\n"
_CARRIAGE_RETURN_BYTE: Final = ord("\r")  # `in` finds an int several times as fast as a one-byte `bytes`.
# Nearly every event is one data line, with an optional event line before it. At the first other event, the
# second alternative matches the remaining bytes, and yields a last frame with no data.
_SIMPLE_EVENT_PATTERN: Final = re.compile(rb"(?:event: ?+(.*+)\n)?+data: ?+(.++)\n\n|(?s:.++)")


class SizeLimitError(ValueError):
    """A response exceeds a size limit. The same request would exceed it again, so it is not retried."""


class SseParser:
    """Linear-time SSE framer. It splits on CR and LF only, which preserves U+2028 and split characters."""

    __slots__ = ("_buffer", "_buffered_bytes", "_is_after_cr", "_is_started")

    def __init__(self) -> None:
        self._buffer: list[bytes] = []
        self._buffered_bytes = 0
        self._is_after_cr = False
        self._is_started = False

    def feed(self, chunk: bytes) -> list[Frame]:
        """Return the events that `chunk` completes."""
        if self._is_after_cr or _CARRIAGE_RETURN_BYTE in chunk:
            chunk = self._normalize_newlines(chunk)
        buffer = self._buffer
        if chunk.rfind(b"\n\n") < 0 and not (buffer and chunk[:1] == b"\n" == buffer[-1][-1:]):
            self._append_to_buffer(chunk)
            return []
        if buffer:
            chunk = b"".join([*buffer, chunk])
            buffer.clear()
            self._buffered_bytes = 0
        if not self._is_started:
            self._is_started = True
            chunk = chunk.removeprefix(BOM_UTF8)
        end_index = chunk.rfind(b"\n\n") + 2
        if end_index < len(chunk):
            self._append_to_buffer(chunk[end_index:])
        frames: list[Frame] = _SIMPLE_EVENT_PATTERN.findall(chunk, 0, end_index)
        if frames[-1][1]:
            return frames
        return [*_parse_event(event_bytes) for event_bytes in chunk[:end_index].split(b"\n\n")]

    def flush(self) -> list[Frame]:
        """Return a final event without a terminating blank line, which some servers send."""
        return self.feed(b"\n\n\n") if self._buffer else []

    def _normalize_newlines(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        if self._is_after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._is_after_cr = chunk.endswith(b"\r")
        # `splitlines` is faster than `replace`. The sentinel byte preserves a trailing newline.
        return b"\n".join((chunk + b".").splitlines())[:-1]

    def _append_to_buffer(self, remainder: bytes) -> None:
        if remainder:
            self._buffer.append(remainder)
            self._buffered_bytes += len(remainder)
            if self._buffered_bytes > MAX_EVENT_BYTES:
                raise SizeLimitError(f"One event exceeds the limit of {MAX_EVENT_BYTES >> 20} MB.")


def _parse_event(event_bytes: bytes) -> list[Frame]:
    event_name, data_lines = b"", []
    for line in event_bytes.split(b"\n"):
        field_name, _, field_value = line.partition(b":")
        if field_name == b"data":
            data_lines.append(field_value.removeprefix(b" "))
        elif field_name == b"event":
            event_name = field_value.removeprefix(b" ")
        elif field_name == b"error":  # llama.cpp reports a mid-stream error in a non-standard field.
            event_name = field_name
            data_lines.append(field_value)
    # Gemini terminates a failed stream with an unframed JSON body.
    if not data_lines and event_bytes.lstrip().startswith(b"{") and b'"error"' in event_bytes:
        return [(b"error", event_bytes)]
    return [(event_name, b"\n".join(data_lines))] if data_lines else []


def encode_data_event(value: object) -> bytes:
    """Encode `value` as the JSON data of one unnamed event."""
    return b"data: %b\n\n" % encode_json(value)
