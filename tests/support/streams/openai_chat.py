"""Sample OpenAI Chat streams, and request validation against the SDK's types."""

from ..calls import encode_sse
from ..sdk_types import validate_value

CONTENT_TYPE = "text/event-stream"
SAMPLE_USAGE = {
    "prompt_tokens": 12,
    "completion_tokens": 7,
    "total_tokens": 19,
    "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 0, "audio_tokens": 0},
}
CHUNK_ENVELOPE = {
    "id": "chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG",
    "object": "chat.completion.chunk",
    "created": 1767600000,
    "model": "m",
    "service_tier": "default",
    "system_fingerprint": "fp_44709d6fcb",
}


def make_chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    return {**CHUNK_ENVELOPE, "choices": [choice], "usage": None}


def encode_reply(*, text=(), reasoning=(), calls=()):
    deltas = [{"role": "assistant", "content": "", "refusal": None}]
    deltas += [{"reasoning_content": fragment} for fragment in reasoning]
    deltas += [{"content": fragment} for fragment in text]
    for index, (call_id, name, fragments) in enumerate(calls):
        first_fragment = {
            "index": index,
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": ""},
        }
        deltas.append({"tool_calls": [first_fragment]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]} for fragment in fragments
        ]
    final_events = [
        make_chunk({}, "tool_calls" if calls else "stop"),
        {**CHUNK_ENVELOPE, "choices": [], "usage": SAMPLE_USAGE},
        "[DONE]",
    ]
    return [encode_sse(event) for event in [*map(make_chunk, deltas), *final_events]]


def validate_request(body):
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Params

    validate_value(body, Params, "body")
