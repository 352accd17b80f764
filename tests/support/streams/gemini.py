"""Sample Gemini streams, and request validation against the SDK's types."""

import json
from collections.abc import Sequence

CONTENT_TYPE = "text/event-stream"
REASONING_SIGNATURE = "RXFzRkNxZ0ZBYjQrOXZ2dEFGNW44N2xC"
_PROMPT_TOKEN_COUNT = 12


def encode_event(chunk: dict) -> bytes:
    return b"data: %b\r\n\r\n" % json.dumps(chunk).encode()


def make_chunk(*parts: dict, usage: dict | None = None, **candidate_fields) -> dict:
    """Return a response with `parts`. Keywords such as `finishReason` are set on its candidate."""
    return {
        "candidates": [{"content": {"parts": list(parts), "role": "model"}, "index": 0, **candidate_fields}],
        **({"usageMetadata": usage} if usage else {}),
        "modelVersion": "gemini-2.5-flash",
        "responseId": "kP1TaZ7vMqWrz7IPl9aE0Qc",
    }


def encode_reply(
    *,
    text: Sequence[str] = (),
    reasoning: Sequence[str] = (),
    calls: Sequence[tuple[str, str, Sequence[str]]] = (),
) -> list[bytes]:
    """Encode one complete stream. Gemini sends a call in one part, so its fragments must form an object."""
    parts: list[dict] = [{"text": fragment, "thought": True} for fragment in reasoning]
    parts += [{"text": fragment} for fragment in text]
    for call_index, (call_id, name, fragments) in enumerate(calls):
        call = {"id": call_id, "name": name, "args": json.loads("".join(fragments) or "{}")}
        parts.append(
            {"functionCall": call, **({} if call_index else {"thoughtSignature": REASONING_SIGNATURE})}
        )
    frames = [
        encode_event(make_chunk(part, usage=_make_usage(sent_part_count, len(reasoning))))
        for sent_part_count, part in enumerate(parts, 1)
    ]
    last_part = {"text": ""} if calls else {"text": "", "thoughtSignature": REASONING_SIGNATURE}
    return [
        *frames,
        encode_event(
            make_chunk(last_part, usage=_make_usage(len(parts), len(reasoning)), finishReason="STOP")
        ),
    ]


def _make_usage(sent_part_count: int, reasoning_part_count: int) -> dict:
    """Return usage that counts one token per part sent."""
    return {
        "promptTokenCount": _PROMPT_TOKEN_COUNT,
        "candidatesTokenCount": max(sent_part_count - reasoning_part_count, 0),
        "totalTokenCount": _PROMPT_TOKEN_COUNT + sent_part_count,
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": _PROMPT_TOKEN_COUNT}],
        "thoughtsTokenCount": min(sent_part_count, reasoning_part_count),
    }


def validate_request(body: dict) -> None:
    """Validate `body` against google-genai's types, which reject unknown fields."""
    from google.genai import types

    remaining_fields = dict(body)
    contents, generation_config = (
        remaining_fields.pop("contents"),
        remaining_fields.pop("generationConfig", {}),
    )
    assert contents, "contents is empty"
    for content in contents:
        assert content["role"] in ("user", "model") and content["parts"], f"invalid turn: {content!r:.200}"
        types.Content.model_validate_json(json.dumps(content))
    # The SDK has one flat type for the top level and `generationConfig`.
    top_level_generation_fields = {
        field.alias for field in types.GenerationConfig.model_fields.values()
    } & remaining_fields.keys()
    assert not top_level_generation_fields, f"{top_level_generation_fields} must be in generationConfig"
    if "systemInstruction" in remaining_fields:
        types.Content.model_validate_json(json.dumps(remaining_fields.pop("systemInstruction")))
    for tool in remaining_fields.pop("tools", ()):
        types.Tool.model_validate_json(json.dumps(tool))
    types.GenerateContentConfig.model_validate({**remaining_fields, **generation_config})
