"""Sample OpenAI Responses streams, and request validation against the SDK's types."""

import json

from ..sdk_types import validate_value

CONTENT_TYPE = "text/event-stream"
REASONING_SIGNATURE = "gAAAAAB-encrypted-reasoning"
SAMPLE_USAGE = {
    "input_tokens": 12,
    "input_tokens_details": {"cached_tokens": 2},
    "output_tokens": 7,
    "output_tokens_details": {"reasoning_tokens": 3},
    "total_tokens": 19,
}


def encode_reply(*, text=(), reasoning=(), calls=()):
    """Encode one complete stream. `calls` contains `(id, name, argument fragments)` tuples."""
    items = [_make_reasoning_events(reasoning)] if reasoning else []
    items += [_make_message_events(text)] if text else []
    items += [_make_call_events(call_index, *call) for call_index, call in enumerate(calls)]
    response = {
        "id": "resp_1",
        "object": "response",
        "created_at": 1767225600,
        "model": "m",
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": None,
    }
    events = [("created", {"response": response}), ("in_progress", {"response": response})]
    for index, (initial_item, content_events, completed_item) in enumerate(items):
        events.append(("output_item.added", {"output_index": index, "item": initial_item}))
        events += [
            (name, {"item_id": completed_item["id"], "output_index": index, **event_fields})
            for name, event_fields in content_events
        ]
        events.append(("output_item.done", {"output_index": index, "item": completed_item}))
    final_response = {
        **response,
        "status": "completed",
        "output": [item[2] for item in items],
        "usage": SAMPLE_USAGE,
    }
    events.append(("completed", {"response": final_response}))
    return [
        _encode_frame(f"response.{name}", sequence_number, event_fields)
        for sequence_number, (name, event_fields) in enumerate(events)
    ]


def _encode_frame(event_type, sequence_number, event_fields):
    payload = json.dumps(
        {"type": event_type, "sequence_number": sequence_number, **event_fields}, separators=(",", ":")
    )
    return f"event: {event_type}\ndata: {payload}\n\n".encode()


def _make_reasoning_events(fragments):
    index_field = {"summary_index": 0}
    part = {"type": "summary_text", "text": "".join(fragments)}
    initial_item = {"id": "rs_1", "type": "reasoning", "summary": []}
    content_events = [
        ("reasoning_summary_part.added", {**index_field, "part": {**part, "text": ""}}),
        *[("reasoning_summary_text.delta", {**index_field, "delta": fragment}) for fragment in fragments],
        ("reasoning_summary_text.done", {**index_field, "text": part["text"]}),
        ("reasoning_summary_part.done", {**index_field, "part": part}),
    ]
    return (
        initial_item,
        content_events,
        {**initial_item, "summary": [part], "encrypted_content": REASONING_SIGNATURE},
    )


def _make_message_events(fragments):
    index_field = {"content_index": 0}
    part = {"type": "output_text", "annotations": [], "logprobs": [], "text": "".join(fragments)}
    initial_item = {
        "id": "msg_1",
        "type": "message",
        "status": "in_progress",
        "content": [],
        "role": "assistant",
    }
    extra_fields = {"logprobs": [], "obfuscation": "k3Xq9"}
    content_events = [
        ("content_part.added", {**index_field, "part": {**part, "text": ""}}),
        *[
            ("output_text.delta", {**index_field, "delta": fragment, **extra_fields})
            for fragment in fragments
        ],
        ("output_text.done", {**index_field, "text": part["text"], "logprobs": []}),
        ("content_part.done", {**index_field, "part": part}),
    ]
    return initial_item, content_events, {**initial_item, "status": "completed", "content": [part]}


def _make_call_events(call_index, call_id, name, fragments):
    arguments = "".join(fragments)
    initial_item = {"id": f"fc_{call_index}", "type": "function_call", "call_id": call_id, "name": name}
    content_events = [
        *[("function_call_arguments.delta", {"delta": fragment}) for fragment in fragments],
        ("function_call_arguments.done", {"arguments": arguments}),
    ]
    completed_item = {**initial_item, "status": "completed", "arguments": arguments}
    return {**initial_item, "status": "in_progress", "arguments": ""}, content_events, completed_item


def validate_request(body):
    """Validate `body` against the SDK's types, rejecting unknown keys at any depth.

    The types require an `id` on three items for which the API does not, when `store` is false.
    """
    items = [{"id": "unstored", **item} if _is_id_optional(item) else item for item in body["input"]]
    validate_value({**body, "input": items}, _load_request_type(), "body")


def _is_id_optional(item):
    is_output_message = item.get("role") == "assistant" and isinstance(item["content"], list)
    return is_output_message or item.get("type") in ("reasoning", "web_search_call")


def _load_request_type():
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    return ResponseCreateParamsStreaming
