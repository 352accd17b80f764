import json
import struct

import pytest
from botocore.eventstream import EventStreamBuffer

from modelport.domain.wire.bedrock_converse.eventstream import EventStreamParser
from modelport.domain.wire.sse import MAX_EVENT_BYTES
from tests.support.streams.bedrock_converse import (
    encode_event,
    encode_frame,
    encode_header,
    encode_prelude,
    encode_reply,
)

# One header of each type that is not a string.
NON_STRING_HEADERS = b"".join(
    b"\x01" + bytes([ord("a") + type_code, type_code]) + value
    for type_code, value in [
        *[(0, b""), (1, b""), (2, b"\x07"), (3, b"\x00\x07"), (4, bytes(4)), (5, bytes(8))],
        *[(6, b"\x00\x02hi"), (8, bytes(8)), (9, bytes(16))],
    ]
)
SAMPLE_FRAMES = [
    encode_frame(NON_STRING_HEADERS + encode_header(":event-type", "new"), b""),
    *encode_reply(reasoning=["Hm"], text=["é", "\n\n"], calls=[("a", "read", ["{", "}"])]),
    encode_frame(b"", b"bare"),
]
SAMPLE_BODY = b"".join(SAMPLE_FRAMES)


def parse_frames(body, chunk_bytes=1 << 30):
    parser = EventStreamParser()
    frames = [
        frame
        for offset in range(0, len(body), chunk_bytes)
        for frame in parser.feed(body[offset : offset + chunk_bytes])
    ]
    return frames + parser.flush()


@pytest.mark.parametrize("chunk_bytes", [1, 2, 5, 11, 12, 13, 61, 200, 1 << 30])
def test_frames_match_botocore_at_any_chunk_size(chunk_bytes):
    sdk_buffer = EventStreamBuffer()
    sdk_buffer.add_data(SAMPLE_BODY)
    assert parse_frames(SAMPLE_BODY, chunk_bytes) == [
        (sdk_frame.headers.get(":event-type", "").encode(), sdk_frame.payload) for sdk_frame in sdk_buffer
    ]


def test_bit_flip_at_any_offset_raises_checksum_error():
    body = b"".join(SAMPLE_FRAMES[1:3])
    for offset in range(len(body)):
        with pytest.raises(ValueError, match="checksum"):
            parse_frames(body[:offset] + bytes([body[offset] ^ 0x10]) + body[offset + 1 :])


def test_body_truncated_inside_frame_raises_value_error():
    for prefix_length in range(1, len(SAMPLE_FRAMES[2])):
        with pytest.raises(ValueError, match="ended with a truncated event"):
            parse_frames(SAMPLE_FRAMES[1] + SAMPLE_FRAMES[2][:prefix_length])


def test_valid_frames_are_yielded_before_corrupt_frame():
    parser = EventStreamParser()
    assert [name for name, _ in parser.feed(SAMPLE_FRAMES[1] + b"<html>Bad gateway</html>")] == [
        b"messageStart"
    ]
    with pytest.raises(ValueError, match="not an AWS event stream"):
        parser.feed(SAMPLE_FRAMES[2])


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (encode_prelude(MAX_EVENT_BYTES + 1, 0), "exceeds the limit"),
        (encode_prelude(0, 0), "header length exceeds"),
        (encode_prelude(20, 5), "header length exceeds"),
        (encode_frame(b"\x01a\x63", b""), "unknown type"),
        (encode_frame(b"\x09a", b""), "truncated header"),
        (encode_frame(b"\x01a\x07" + struct.pack(">H", 9) + b"x", b""), "truncated header"),
    ],
)
def test_invalid_lengths_and_headers_are_rejected_immediately(body, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        EventStreamParser().feed(body)


def test_large_frame_is_reassembled_from_small_reads():
    payload = b"x" * (32 << 20)
    assert parse_frames(encode_frame(encode_header(":event-type", "big"), payload), 1024) == [
        (b"big", payload)
    ]


UNMODELLED_ERROR_HEADERS = encode_header(":message-type", "error") + encode_header(":error-code", "Internal")


@pytest.mark.parametrize(
    ("body", "expected_type", "expected_message"),
    [
        (
            encode_event("throttlingException", {"message": "Slow."}, "exception"),
            "throttlingException",
            "Slow.",
        ),
        (encode_event("validationException", {"Message": "Bad."}), "validationException", "Bad."),
        (
            encode_frame(UNMODELLED_ERROR_HEADERS + encode_header(":error-message", "Oops."), b""),
            "Internal",
            "Oops.",
        ),
        (encode_frame(UNMODELLED_ERROR_HEADERS, b"plain text"), "Internal", "plain text"),
    ],
)
def test_exception_becomes_error_frame_with_type_and_message(body, expected_type, expected_message):
    for name, payload in parse_frames(body + body):
        assert (name, json.loads(payload)) == (
            b"error",
            {"error": {"type": expected_type, "message": expected_message}},
        )
    assert len(parse_frames(body + body)) == 2
