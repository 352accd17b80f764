"""Large replies: linear work below the size limits, and a typed error above them."""

import gzip
import json

import httpx
import pytest

import modelport as mp
from modelport.domain.wire import parser
from modelport.domain.wire.openai_chat import decode as chat_decoder
from tests.support.calls import ScriptedTransport, encode_sse, make_custom_layer


def generate_reply(transport):
    with mp.LLM(make_custom_layer(transport=transport)) as llm:
        return llm.generate(mp.Request("Go.", tools=[mp.Tool("save", "", {"type": "object"})]))


@pytest.mark.parametrize("changing_field", ["id", "index"])
@pytest.mark.parametrize("fragment_length", [1, 2, 7])
def test_argument_fragments_are_not_parsed_repeatedly(monkeypatch, changing_field, fragment_length):
    arguments = {"rows": [{"text": '}\\"}{\\'}] * 50}
    text = json.dumps(arguments)
    fragments = [{"index": 0, "id": "first", "function": {"name": "save"}}] + [
        {"index": 0, "function": {"arguments": text[offset : offset + fragment_length]}}
        | ({changing_field: offset} if offset else {})
        for offset in range(0, len(text), fragment_length)
    ]
    parsed_texts = []
    monkeypatch.setattr(
        chat_decoder, "decode_json", lambda text: parsed_texts.append(text) or json.loads(text)
    )
    chunks = [{"choices": [{"delta": {"tool_calls": [fragment]}}]} for fragment in fragments]
    (call,) = mp.unwrap(generate_reply(ScriptedTransport(encode_sse(*chunks, "[DONE]")))).tool_calls
    assert mp.thaw(call.input) == arguments
    assert len(parsed_texts) <= 1


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_reply_over_size_limit_fails_without_retry(monkeypatch, is_streamed, is_compressed):
    monkeypatch.setattr(parser, "MAX_REPLY_BYTES" if is_streamed else "MAX_EVENT_BYTES", 1 << 20)
    if is_streamed:
        body = encode_sse(*[{"choices": [{"delta": {"content": "a" * 1000}}]}] * 2000, "[DONE]")
    else:
        body = json.dumps({"choices": [{"message": {"content": "a" * 2_000_000}}]}).encode()
    headers = {"content-encoding": "gzip"} if is_compressed else {}
    content = gzip.compress(body) if is_compressed else body
    transport = ScriptedTransport(lambda: httpx.Response(200, headers=headers, content=iter([content])))
    error = generate_reply(transport).failure()
    assert (type(error), error.retryable, len(transport.requests)) == (mp.APIError, False, 1)
    assert "exceeds the limit of 1 MB" in str(error)
