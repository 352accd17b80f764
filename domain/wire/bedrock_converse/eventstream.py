"""AWS's binary event stream, parsed incrementally from bytes.

A frame is a prelude (its own length, its headers' length, and a CRC-32 of those two), the headers, the
payload, and a CRC-32 of all preceding bytes.
"""

from struct import Struct
from typing import Final
from zlib import crc32

from ...jsontext import decode_json, encode_json
from ...jsonvalue import JsonDict
from ..sse import MAX_EVENT_BYTES, Frame, SizeLimitError

_unpack_prelude: Final = Struct(">III").unpack_from
_unpack_checksum: Final = Struct(">I").unpack_from
_PRELUDE_BYTES: Final = 12
_FRAME_OVERHEAD_BYTES: Final = 16
_MAX_HEADER_BYTES: Final = 128 * 1024
# The size of a header's value, by type code. Bytes (6) and strings (7) have a length prefix.
_VALUE_BYTES_BY_TYPE_CODE: Final = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class EventStreamParser:
    """Linear-time framer. An event is named by its type, and an exception is named `error`."""

    __slots__ = ("_buffer", "_last_event_name", "_last_headers", "_missing_bytes")

    def __init__(self) -> None:
        self._buffer: list[bytes] = []
        # The number of bytes still required before the buffer is parsed again.
        self._missing_bytes = 0
        # The last event's headers and name. Consecutive deltas repeat them.
        self._last_headers: bytes | None = None
        self._last_event_name = b""

    def feed(self, chunk: bytes) -> list[Frame]:
        """Return the frames that `chunk` completes. An error after valid frames raises on the next call."""
        if buffer := self._buffer:
            buffer.append(chunk)
            self._missing_bytes -= len(chunk)
            if self._missing_bytes > 0:
                return []
            chunk = b"".join(buffer)
            buffer.clear()
        frames: list[Frame] = []
        offset, chunk_bytes, required_bytes = 0, len(chunk), _PRELUDE_BYTES
        try:
            while chunk_bytes - offset >= _PRELUDE_BYTES:
                frame_bytes, header_bytes, expected_checksum = _unpack_prelude(chunk, offset)
                if crc32(chunk[offset : offset + 8]) != expected_checksum:
                    raise ValueError("The body is not an AWS event stream: a prelude's checksum is invalid.")
                if header_bytes > _MAX_HEADER_BYTES or not (
                    header_bytes + _FRAME_OVERHEAD_BYTES <= frame_bytes <= MAX_EVENT_BYTES
                ):
                    raise _make_length_error(frame_bytes)
                checksum_offset = offset + frame_bytes - 4
                if checksum_offset + 4 > chunk_bytes:
                    required_bytes = frame_bytes
                    break
                if crc32(chunk[offset:checksum_offset]) != _unpack_checksum(chunk, checksum_offset)[0]:
                    raise ValueError(
                        "An event is corrupt: its CRC-32 checksum does not match its headers and payload."
                    )
                payload_offset = offset + _PRELUDE_BYTES + header_bytes
                headers, payload = (
                    chunk[offset + _PRELUDE_BYTES : payload_offset],
                    chunk[payload_offset:checksum_offset],
                )
                has_same_headers = headers == self._last_headers
                frames.append(
                    (self._last_event_name, payload)
                    if has_same_headers
                    else self._build_frame(headers, payload)
                )
                offset = checksum_offset + 4
        except ValueError:
            if not frames:
                raise
        if offset < chunk_bytes:
            buffer.append(chunk[offset:])
            self._missing_bytes = required_bytes - (chunk_bytes - offset)
        return frames

    def flush(self) -> list[Frame]:
        """Return no frames. Raise `ValueError` if a truncated or corrupt frame is buffered."""
        if self._buffer:
            self.feed(b"")
            raise ValueError("The stream ended with a truncated event.")
        return []

    def _build_frame(self, raw_headers: bytes, payload: bytes) -> Frame:
        headers = _parse_headers(raw_headers)
        name = headers.get(b":event-type", b"")
        if headers.get(b":message-type") in (b"exception", b"error") or name.endswith(b"Exception"):
            error_type = headers.get(b":exception-type") or headers.get(b":error-code") or name
            return b"error", _build_error_body(error_type, headers.get(b":error-message", b""), payload)
        self._last_headers, self._last_event_name = raw_headers, name
        return name, payload


def _make_length_error(frame_bytes: int) -> ValueError:
    if frame_bytes > MAX_EVENT_BYTES:
        return SizeLimitError(f"One event exceeds the limit of {MAX_EVENT_BYTES >> 20} MB.")
    return ValueError(f"An event's header length exceeds its {frame_bytes} bytes or the AWS limit of 128 KB.")


def _parse_headers(raw_headers: bytes) -> dict[bytes, bytes]:
    headers, offset = {}, 0
    while offset < len(raw_headers):
        type_offset = offset + 1 + raw_headers[offset]
        type_code = raw_headers[type_offset] if type_offset < len(raw_headers) else -1
        value_offset = type_offset + 1
        if type_code in (6, 7):
            value_bytes, value_offset = (
                int.from_bytes(raw_headers[value_offset : value_offset + 2]),
                value_offset + 2,
            )
        else:
            value_bytes = _VALUE_BYTES_BY_TYPE_CODE.get(type_code, len(raw_headers))
        if value_offset + value_bytes > len(raw_headers):
            raise ValueError("An event has a truncated header, or a header of an unknown type.")
        headers[raw_headers[offset + 1 : type_offset]] = raw_headers[
            value_offset : value_offset + value_bytes
        ]
        offset = value_offset + value_bytes
    return headers


def _build_error_body(error_type: bytes, header_message: bytes, payload: bytes) -> bytes:
    """Build an error body from `payload` and the exception type, which is only in a header."""
    try:
        payload_value = decode_json(payload)
    except ValueError:
        payload_value = None
    error_fields: JsonDict = payload_value if isinstance(payload_value, dict) else {}
    error_fields["type"] = error_type.decode(errors="replace")
    error_message = (
        error_fields.get("message")
        or error_fields.pop("Message", None)
        or (header_message or payload).decode(errors="replace")
    )
    return encode_json({"error": {**error_fields, "message": error_message or error_fields["type"]}})
