"""The non-streaming mode of each protocol: its request, its events and its header timeout."""

import json

import attrs
import pytest

import modelport as mp
from modelport.adapters.plugins.fixed import FixedPlugins
from modelport.domain.model import Timeouts
from modelport.domain.wire.codec import get_builtin_codec
from modelport.domain.wire.streaming import compute_header_timeout
from modelport.testing import record, replay
from tests.support.calls import CALL_FUNCTIONS, ScriptedTransport, get_request_body, make_custom_layer

TEXT_BLOCKS = [{"type": "text", "text": "Hello"}]
OUTPUT_ITEM = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello"}]}
# For each protocol: the path, and a response body.
NON_STREAMING_CASES = {
    "openai-chat": (
        "/chat/completions",
        {"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]},
    ),
    "openai-responses": ("/responses", {"status": "completed", "output": [OUTPUT_ITEM]}),
    "anthropic-messages": ("/messages", {"content": TEXT_BLOCKS, "stop_reason": "end_turn"}),
    "gemini": (
        "/models/m:generateContent",
        {"candidates": [{"content": {"parts": [{"text": "Hello"}]}, "finishReason": "STOP"}]},
    ),
    "bedrock-converse": (
        "/model/m/converse",
        {"output": {"message": {"content": [{"text": "Hello"}]}}, "stopReason": "end_turn"},
    ),
    "cohere-chat": ("/chat", {"message": {"content": TEXT_BLOCKS}, "finish_reason": "COMPLETE"}),
}


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
@pytest.mark.parametrize("protocol", NON_STREAMING_CASES)
def test_non_streaming_reply_emits_stream_events(call_client, protocol):
    path, response = NON_STREAMING_CASES[protocol]
    transport = ScriptedTransport(response)
    events, result = call_client(make_custom_layer(protocol, transport), mp.Request("Hi", stream=False))
    assert str(transport.requests[0].url).endswith(path)
    assert not transport.bodies[0].get("stream")
    assert "stream_options" not in transport.bodies[0]
    assert (mp.unwrap(result).text, mp.unwrap(result).finish) == ("Hello", "stop")
    expected_types = ["step-start", "text-start", "text-delta", "text-end", "step-finish", "finish"]
    assert [event.type for event in events] == expected_types


def test_non_streaming_exchange_is_recorded_and_replayed(tmp_path):
    path, request = tmp_path / "recording.json", mp.Request("Hi", stream=False)
    with mp.LLM(
        record(path, make_custom_layer(transport=ScriptedTransport(NON_STREAMING_CASES["openai-chat"][1])))
    ) as llm:
        mp.unwrap(llm.generate(request))
    with mp.LLM(replay(path, make_custom_layer(transport=ScriptedTransport()))) as llm:
        assert mp.unwrap(llm.generate(request)).text == "Hello"


def test_stream_option_false_selects_non_streaming_request():
    body = get_request_body(make_custom_layer(), mp.Request("Hi", options={"stream": False}))
    assert body["stream"] is False
    assert "stream_options" not in body


def test_vertex_claude_uses_raw_predict():
    provider = {"options": {"accessToken": "test-token", "project": "demo"}, "models": {"claude-test": {}}}
    layer = mp.layers.isolated(
        {"provider": {"google-vertex-anthropic": provider}}, transport=ScriptedTransport()
    )
    with mp.LLM(layer, model="google-vertex-anthropic/claude-test") as llm:
        http_request = mp.unwrap(llm.prepare(mp.Request("Hi", stream=False)))
    assert http_request.url.endswith("/models/claude-test:rawPredict")
    assert json.loads(http_request.body)["stream"] is False


def test_stream_only_codec_streams_and_reports_change():
    codec = attrs.evolve(get_builtin_codec("openai-chat"), supports_non_streaming=False)
    layer = attrs.evolve(
        make_custom_layer(transport=ScriptedTransport()),
        plugins=FixedPlugins((mp.Plugin(name="stream-only", codecs=(codec,)),)),
    )
    with mp.LLM(layer) as llm:
        http_request = mp.unwrap(llm.prepare(mp.Request("Hi", stream=False)))
    assert json.loads(http_request.body)["stream"] is True
    assert "stream-only" in [change.rule for change in http_request.changes]


def test_non_boolean_stream_is_rejected():
    with mp.LLM(make_custom_layer(transport=ScriptedTransport())) as llm:
        assert "stream must be" in llm.prepare(mp.Request("Hi", stream="no")).failure().message


@pytest.mark.parametrize(
    ("chunk_timeout_s", "stream", "expected_timeout_s"),
    [(20, True, 10), (20, False, 70), (None, False, None)],
)
def test_header_timeout_includes_generation_time_if_not_streaming(
    chunk_timeout_s, stream, expected_timeout_s
):
    assert (
        compute_header_timeout(Timeouts(header_s=10, chunk_s=chunk_timeout_s), stream) == expected_timeout_s
    )
