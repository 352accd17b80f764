"""Sample Converse streams, and request validation against botocore's service model."""

import json
import re
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from zlib import crc32

CONTENT_TYPE = "application/vnd.amazon.eventstream"
REASONING_SIGNATURE = "RXAwQ0NrZ0lDeEFCR0FJcVFPV1BCNi9Q"
_PADDING_ALPHABET = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"


def encode_header(name: str, value: str) -> bytes:
    return bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value.encode())) + value.encode()


def encode_prelude(frame_bytes: int, header_bytes: int) -> bytes:
    lengths = struct.pack(">II", frame_bytes, header_bytes)
    return lengths + struct.pack(">I", crc32(lengths))


def encode_frame(headers: bytes, payload: bytes) -> bytes:
    message = encode_prelude(len(headers) + len(payload) + 16, len(headers)) + headers + payload
    return message + struct.pack(">I", crc32(message))


def encode_event(name: str, payload: dict, message_type: str = "event") -> bytes:
    """Encode one event frame. With `message_type="exception"`, `name` is the exception's type."""
    headers = encode_header(f":{message_type}-type", name) + encode_header(
        ":content-type", "application/json"
    )
    return encode_frame(
        headers + encode_header(":message-type", message_type),
        json.dumps(payload, separators=(",", ":")).encode(),
    )


def encode_block(index: int, *deltas: dict, start_fields: dict | None = None) -> list[bytes]:
    """Encode the frames of the block at `index`. Bedrock pads each delta to a variable length."""
    index_field = {"contentBlockIndex": index}
    frames = (
        [encode_event("contentBlockStart", {**index_field, "start": start_fields})] if start_fields else []
    )
    for delta_index, delta in enumerate(deltas):
        frames.append(
            encode_event(
                "contentBlockDelta",
                {**index_field, "delta": delta, "p": _PADDING_ALPHABET[: 4 + delta_index * 7 % 58]},
            )
        )
    return [*frames, encode_event("contentBlockStop", index_field)]


def encode_final_events(stop_reason: str = "end_turn", **usage: int) -> list[bytes]:
    token_counts = {"inputTokens": 12, "outputTokens": 5, **usage}
    token_counts["totalTokens"] = sum(token_counts.values())
    metadata = {"metrics": {"latencyMs": 522}, "usage": token_counts}
    return [encode_event("messageStop", {"stopReason": stop_reason}), encode_event("metadata", metadata)]


def encode_reply(
    *,
    text: Sequence[str] = (),
    reasoning: Sequence[str] = (),
    calls: Sequence[tuple[str, str, Sequence[str]]] = (),
) -> list[bytes]:
    """Encode one complete stream."""
    blocks: list[tuple[dict | None, list[dict]]] = []
    if reasoning:
        reasoning_deltas = [
            *({"text": fragment} for fragment in reasoning),
            {"signature": REASONING_SIGNATURE},
        ]
        blocks.append((None, [{"reasoningContent": delta} for delta in reasoning_deltas]))
    if text:
        blocks.append((None, [{"text": fragment} for fragment in text]))
    for call_id, name, fragments in calls:
        start_fields = {"toolUse": {"toolUseId": call_id, "name": name}}
        blocks.append((start_fields, [{"toolUse": {"input": fragment}} for fragment in fragments]))
    frames = [encode_event("messageStart", {"role": "assistant"})]
    for index, (start_fields, deltas) in enumerate(blocks):
        frames += encode_block(index, *deltas, start_fields=start_fields)
    delta_count = sum(len(deltas) for _, deltas in blocks)
    return frames + encode_final_events("tool_use" if calls else "end_turn", outputTokens=delta_count)


@cache
def _load_request_shape():
    import botocore.session

    service_model = botocore.session.get_session().get_service_model("bedrock-runtime")
    return service_model.operation_model("ConverseStream").input_shape


def validate_request(body: dict) -> None:
    """Validate `body` with botocore, and against the enum, length and pattern constraints that it skips."""
    from botocore.validate import validate_parameters

    validate_parameters({"modelId": "m", **body}, _load_request_shape())
    for shape, value in _iter_leaves(_load_request_shape(), body):
        constraints = shape.metadata
        assert value in constraints.get("enum", [value]), f"{value!r} is not a {shape.name}"
        if isinstance(value, str) and shape.type_name == "string":
            assert len(value) <= constraints.get("max", len(value)), (
                f"{shape.name} exceeds its maximum length"
            )
            assert re.fullmatch(constraints.get("pattern", "(?s:.*)"), value), (
                f"{value!r} is not a {shape.name}"
            )
    roles = [turn["role"] for turn in body["messages"]]
    assert roles == [("user", "assistant")[index % 2] for index in range(len(roles))], (
        f"roles must alternate, got {roles}"
    )


def _iter_leaves(shape, value) -> Iterator[tuple]:
    if shape.type_name == "list":
        for item in value:
            yield from _iter_leaves(shape.member, item)
    elif shape.type_name != "structure":
        yield shape, value
    elif not shape.is_document_type:
        for name, child in value.items():
            yield from _iter_leaves(shape.members[name], child)
