"""Behaviour that is common to every decoder."""

import json
from itertools import permutations

import pytest

import modelport as mp
from tests.support.calls import (
    ScriptedTransport,
    call_sync,
    encode_sse,
    make_custom_layer,
    make_stream_response,
)
from tests.support.protocols import STREAM_MODULES
from tests.support.streams.openai_chat import make_chunk

TOOL_REQUEST = mp.Request("Hi", tools=[mp.Tool("write", "Writes.", {"type": "object"})], retries=0)


def decode_result(protocol, response):
    return call_sync(make_custom_layer(protocol, ScriptedTransport(response)), TOOL_REQUEST)[1]


@pytest.mark.parametrize("protocol", STREAM_MODULES)
def test_stream_with_json_content_type_is_decoded(protocol):
    body = b"".join(STREAM_MODULES[protocol].encode_reply(text=["Hel", "lo"]))
    response = make_stream_response(body[:2], body[2:], headers={"content-type": "application/json"})
    assert mp.unwrap(decode_result(protocol, response)).text == "Hello"


@pytest.mark.parametrize(
    ("protocol", "refusal_event", "end_event"),
    [
        ("openai-chat", make_chunk({"refusal": "No."}), make_chunk({}, "stop")),
        (
            "openai-responses",
            {"type": "response.refusal.delta", "delta": "No."},
            {"type": "response.completed"},
        ),
    ],
)
def test_refusal_maps_to_content_filter_and_requires_stream_end(protocol, refusal_event, end_event):
    reply = mp.unwrap(decode_result(protocol, encode_sse(refusal_event, end_event)))
    assert (reply.text, reply.finish) == ("No.", "content-filter")
    assert decode_result(protocol, encode_sse(refusal_event)).failure().partial.text == "No."


def make_messages_body(stop_reason):
    calls = [
        {"type": "tool_use", "id": call_id, "name": "write", "input": {"path": call_id}} for call_id in "ab"
    ]
    return {"content": calls, "stop_reason": stop_reason}


def make_converse_body(stop_reason):
    calls = [
        {"toolUse": {"toolUseId": call_id, "name": "write", "input": {"path": call_id}}} for call_id in "ab"
    ]
    return {"output": {"message": {"content": calls}}, "stopReason": stop_reason}


@pytest.mark.parametrize(
    ("stop_reason", "expected_last_name"), [("max_tokens", "invalid"), ("tool_use", "write")]
)
@pytest.mark.parametrize(
    ("protocol", "make_body"),
    [("anthropic-messages", make_messages_body), ("bedrock-converse", make_converse_body)],
)
def test_truncated_call_in_json_response_is_invalid(protocol, make_body, stop_reason, expected_last_name):
    assert [call.name for call in mp.unwrap(decode_result(protocol, make_body(stop_reason))).tool_calls] == [
        "write",
        expected_last_name,
    ]


def test_truncated_gemini_stream_preserves_latest_usage():
    def make_usage_chunk(output_tokens):
        counts = {"promptTokenCount": 5, "candidatesTokenCount": output_tokens}
        return {"candidates": [{"content": {"parts": [{"text": "a"}]}}], "usageMetadata": counts}

    assert decode_result(
        "gemini", encode_sse(*map(make_usage_chunk, [1, 2, 3]))
    ).failure().partial.usage == mp.Usage(5, 3)


def test_json_response_without_content_type_is_decoded():
    response = make_stream_response(b"\n", json.dumps(make_messages_body("tool_use")).encode(), headers={})
    assert [call.id for call in mp.unwrap(decode_result("anthropic-messages", response)).tool_calls] == [
        "a",
        "b",
    ]


def test_json_response_with_malformed_block_fails():
    document = {"content": [{"type": "text", "text": "a"}, {}], "stop_reason": "end_turn", "usage": {"x": 1}}
    assert decode_result("anthropic-messages", document).failure().partial.text == "a"


@pytest.mark.parametrize("protocol", [name for name in STREAM_MODULES if name != "bedrock-converse"])
@pytest.mark.parametrize(
    ("event", "should_fail"),
    [
        ({"type": "error", "message": "Upstream died"}, True),
        ({"code": 500, "msg": "Upstream died"}, True),
        ({"detail": "Upstream died"}, True),
        ({"type": "notice", "code": 7, "message": "Queued", "detail": "Third in line"}, False),
    ],
)
def test_gateway_error_fails_stream_but_notice_does_not(protocol, event, should_fail):
    first_frame, *remaining_frames = STREAM_MODULES[protocol].encode_reply(text=["Hel", "lo"])
    result = decode_result(protocol, b"".join([first_frame, encode_sse(event), *remaining_frames]))
    assert "): Upstream died" in str(result.failure()) if should_fail else result.unwrap().text == "Hello"


@pytest.mark.parametrize(("protocol", "server_protocol"), list(permutations(STREAM_MODULES, 2)))
def test_stream_of_other_protocol_returns_api_error(protocol, server_protocol):
    assert (
        decode_result(protocol, b"".join(STREAM_MODULES[server_protocol].encode_reply(text=["Hi"])))
        .failure()
        .kind
        == "api_error"
    )
