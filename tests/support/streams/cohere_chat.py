"""Sample Cohere Chat streams, and request validation against the SDK's types."""

import inspect
import json
from functools import cache

CONTENT_TYPE = "text/event-stream"
SAMPLE_USAGE = {
    "billed_units": {"input_tokens": 4, "output_tokens": 5},
    "tokens": {"input_tokens": 12, "output_tokens": 7},
    "cached_tokens": 2,
}


def encode_reply(*, text=(), reasoning=(), calls=()):
    """Encode one complete stream. `calls` contains `(id, name, argument fragments)` tuples."""
    empty_message = {"role": "assistant", "content": [], "tool_plan": "", "tool_calls": [], "citations": []}
    events = [{"id": "chat-1", "type": "message-start", "delta": {"message": empty_message}}]
    blocks = [
        (block_type, fragments)
        for block_type, fragments in [("thinking", reasoning), ("text", text)]
        if fragments
    ]
    for index, (block_type, fragments) in enumerate(blocks):
        events.append(make_event("content-start", index, content={"type": block_type, block_type: ""}))
        events += [
            make_event("content-delta", index, content={block_type: fragment}) for fragment in fragments
        ]
        events.append({"type": "content-end", "index": index})
    for index, (call_id, name, fragments) in enumerate(calls):
        initial_call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        events.append(make_event("tool-call-start", index, tool_calls=initial_call))
        events += [
            make_event("tool-call-delta", index, tool_calls={"function": {"arguments": fragment}})
            for fragment in fragments
        ]
        events.append({"type": "tool-call-end", "index": index})
    end_delta = {"finish_reason": "TOOL_CALL" if calls else "COMPLETE", "usage": SAMPLE_USAGE}
    events.append({"type": "message-end", "delta": end_delta})
    frames = [
        f"event: {event['type']}\ndata: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events
    ]
    return [frame.encode() for frame in [*frames, "data: [DONE]\n\n"]]


def make_event(event_type, index=0, **message_fields):
    """Return an event of `event_type` whose message delta contains `message_fields`."""
    return {"type": event_type, "index": index, "delta": {"message": message_fields}}


def validate_request(body):
    """Validate `body` against the SDK's types, rejecting unknown keys at any depth."""
    assert body["stream"] is True
    assert body["model"]
    assert body["messages"]
    assert body.get("tool_choice") in (None, "REQUIRED", "NONE")
    for name, value in body.items():
        if name != "stream":
            _get_type_adapter(name).validate_python(value, extra="forbid")


@cache
def _get_type_adapter(name):
    from cohere.v2.client import V2Client
    from pydantic import TypeAdapter

    return TypeAdapter(inspect.signature(V2Client.chat_stream).parameters[name].annotation)
