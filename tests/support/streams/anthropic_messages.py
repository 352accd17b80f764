"""Sample Anthropic Messages streams, and request validation against the SDK's types."""

from ..calls import encode_sse
from ..sdk_types import validate_value

CONTENT_TYPE = "text/event-stream"
REASONING_SIGNATURE = "EqQBCgIYAhIM1gbcDa9GJwZA2b3hGgxBdjrkzLoky3dl1pkiMOYds"
MESSAGE_START_EVENT = {
    "type": "message_start",
    "message": {
        "id": "msg_01XFDUDYJgAACzvnptvVoYEL",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {
            "input_tokens": 12,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
            "output_tokens": 1,
        },
    },
}


def encode_frames(blocks, stop_reason="end_turn"):
    """Encode `blocks`, pairs of a start payload and its deltas, as a stream that ends with `stop_reason`."""
    events = [MESSAGE_START_EVENT, {"type": "ping"}]
    for index, (start_fields, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start_fields})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop_fields = {"stop_reason": stop_reason, "stop_sequence": None}
    events += [
        {"type": "message_delta", "delta": stop_fields, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    ]
    return [encode_sse(event, include_event_names=True) for event in events]


def encode_reply(*, text=(), reasoning=(), calls=()):
    blocks = []
    if reasoning:
        deltas = [{"type": "thinking_delta", "thinking": fragment} for fragment in reasoning]
        deltas.append({"type": "signature_delta", "signature": REASONING_SIGNATURE})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if text:
        blocks.append(
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": fragment} for fragment in text])
        )
    for call_id, name, fragments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": fragment} for fragment in fragments]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    return encode_frames(blocks, "tool_use" if calls else "end_turn")


def validate_request(body):
    from anthropic.types.message_create_params import MessageCreateParamsStreaming as Params

    validate_value(body, Params, "body")
