"""Parsing of a response body, a stream or one JSON document, into a `Draft`."""

from collections.abc import Container
from typing import Final

from ..jsontext import MIN_NESTING_CHECK_BYTES, as_object, check_json_depth, decode_json, is_error_value
from .codec import Codec
from .draft import Draft
from .sse import MAX_EVENT_BYTES, Frame, SizeLimitError

# The decompressed body with its framing. A stream of 128,000 one-token events is about 40 MB.
MAX_REPLY_BYTES: Final = 256 * 1024 * 1024
_BODY_PREFIX_BYTES: Final = 8192
# An event stream starts with a field or a comment, and a binary stream with a length.
_STREAM_PREFIXES: Final = (b"data", b"event", b"id:", b"retry:", b":", b"\0")


class ResponseParser:
    """Incremental body parser. Its methods raise `ValueError` for a malformed or oversized body."""

    __slots__ = (
        "_decoder",
        "_draft",
        "_frame_count",
        "_framer",
        "_json_buffer",
        "_received_bytes",
        "body_prefix",
    )

    def __init__(self, codec: Codec, draft: Draft, content_type: str) -> None:
        self._draft = draft
        self._decoder = codec.decoder(draft)
        self._framer = codec.framer()
        is_json = content_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))
        self._json_buffer = bytearray() if is_json else None
        self._received_bytes = 0
        self._frame_count = 0
        # The first bytes of the body, for the error message if it contains no frame.
        self.body_prefix = b""

    @property
    def is_stream(self) -> bool:
        """Whether `body_prefix` could start a stream, rather than an HTML page or other text."""
        return self._json_buffer is None and (
            self._frame_count > 0
            or self.body_prefix.lstrip().startswith(_STREAM_PREFIXES)
            or not self.body_prefix.strip()
        )

    def parse_chunk(self, chunk: bytes) -> bool:
        """Parse `chunk`. Return `False` if it contained only keep-alives."""
        self._received_bytes += len(chunk)
        if self._received_bytes > MAX_REPLY_BYTES:
            raise SizeLimitError(f"The stream exceeds the limit of {MAX_REPLY_BYTES >> 20} MB.")
        if not self._frame_count:
            chunk = self._detect_format(chunk)
        if self._json_buffer is not None:
            self._json_buffer += chunk
            if len(self._json_buffer) > MAX_EVENT_BYTES:
                raise SizeLimitError(f"The body exceeds the limit of {MAX_EVENT_BYTES >> 20} MB.")
            return not chunk.isspace()
        frames = self._framer.feed(chunk)
        previous_keep_alive_count = self._draft.keep_alive_count
        self._decode_frames(frames)
        return len(frames) > self._draft.keep_alive_count - previous_keep_alive_count

    def parse_remainder(self) -> None:
        """Parse the buffered bytes at the end of the body."""
        if self._json_buffer is None:
            self._decode_frames(self._framer.flush())
        elif self._json_buffer.strip():
            body = bytes(self._json_buffer)
            check_json_depth(body)
            self._decoder.whole(body)
            self._draft.ended = True

    def _detect_format(self, chunk: bytes) -> bytes:
        """Detect the body format from its first bytes, because proxies send incorrect content types."""
        self.body_prefix += chunk[: _BODY_PREFIX_BYTES - len(self.body_prefix)]
        stripped_prefix = self.body_prefix.lstrip()
        if self._json_buffer is None and stripped_prefix.startswith((b"{", b"[")):
            self._json_buffer = bytearray()
        elif self._json_buffer is not None and stripped_prefix.startswith(_STREAM_PREFIXES):
            chunk, self._json_buffer = bytes(self._json_buffer) + chunk, None
        return chunk

    def _decode_frames(self, frames: list[Frame]) -> None:
        draft, decode_frame = self._draft, self._decoder.frame
        self._frame_count += len(frames)
        for name, data in frames:
            if name == b"error":
                draft.failure = data
            elif data:
                if len(data) > MIN_NESTING_CHECK_BYTES:
                    check_json_depth(data)
                decode_frame(name, data)
            else:
                draft.keep_alive_count += 1
            if draft.ended or draft.failure is not None:
                return


KEEP_ALIVE_EVENT_TYPES: Final = frozenset({"", "ping", "keepalive", "keep_alive", "keep-alive", "heartbeat"})


def handle_control_frame(
    draft: Draft, name: bytes, data: bytes, *, known_types: Container[str], is_recognized: bool
) -> bool:
    """Handle a frame whose data is not an event's JSON. Return `False` if the stream is malformed.

    `known_types` contains the protocol's event names. `is_recognized` is true once one has been received.
    """
    data, event_type = data.strip(), name.decode("utf-8", "replace")
    if data == b"[DONE]":
        if not is_recognized:
            raise ValueError("The stream has no event of this protocol. Check the provider's `protocol`.")
        draft.ended = True
        return True
    is_keep_alive = (
        data[:16].strip(b'"').decode("utf-8", "replace").lower() in KEEP_ALIVE_EVENT_TYPES or data == b"null"
    )
    if not is_keep_alive and (event_type in ("", "message") or event_type in known_types):
        return False
    draft.keep_alive_count += 1
    return True


def handle_unknown_json(draft: Draft, name: bytes, data: bytes) -> None:
    """Record JSON `data` that matches no event as a gateway's error, or else as a keep-alive."""
    fields = as_object(decode_json(data))
    event_type = fields.get("type") or fields.get("object")
    has_error_code = fields.get("code") not in (None, 0, 200) and (fields.get("message") or fields.get("msg"))
    is_untyped = not event_type and name in (b"", b"message")
    if event_type == "error" or (
        is_untyped and (has_error_code or fields.get("detail") or is_error_value(fields.get("error")))
    ):
        draft.failure = data
    else:
        draft.keep_alive_count += 1
