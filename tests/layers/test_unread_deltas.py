"""Calls that consume no deltas: non-streaming requests for short replies, and batched reads otherwise."""

import asyncio
import json
import threading

import attrs
import httpx
import pytest

import modelport as mp
from modelport.adapters.plugins.fixed import FixedPlugins
from modelport.domain.wire.codec import get_builtin_codec
from modelport.testing import record, replay
from tests.support.backends import LOOP_FACTORIES
from tests.support.calls import ScriptedTransport, encode_sse, get_request_body, make_custom_layer
from tests.support.server import DISCONNECT_STEP, STALL_STEP, Server, respond_with_chunks

NON_STREAMING_BODY = {"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]}
STREAM_END_FRAMES = encode_sse({"choices": [{"delta": {}, "finish_reason": "stop"}]}, "[DONE]")
SHORT_REPLY_REQUEST = mp.Request("Hi", max_output_tokens=1000)
DELTA_TEXTS = [f" w{index}" for index in range(60)]


def encode_delta(text):
    return encode_sse({"choices": [{"delta": {"content": text}}]})


STREAMING_BODY = encode_delta("Hello") + STREAM_END_FRAMES
DELAYED_DELTA_STEPS = [step for word in DELTA_TEXTS for step in (encode_delta(word), 0.002)]


def call_client_method(loop_name, layer, method_name, *arguments, **options):
    """Call `method_name` on the blocking or async client. `loop_name` is a key of `LOOP_FACTORIES`."""
    if LOOP_FACTORIES[loop_name] is None:
        with mp.LLM(layer) as llm:
            result = getattr(llm, method_name)(*arguments, **options)
            return next(result) if method_name == "map" else result

    async def call_async_method():
        async with mp.AsyncLLM(layer) as llm:
            result = getattr(llm, method_name)(*arguments, **options)
            return await (anext(result) if method_name == "map" else result)

    return asyncio.run(call_async_method(), loop_factory=LOOP_FACTORIES[loop_name])


@pytest.mark.parametrize("loop_name", ["blocking", "async"])
@pytest.mark.parametrize("method_name", ["generate", "run", "map"])
@pytest.mark.parametrize("has_abort", [False, True])
def test_short_reply_streams_only_with_abort(loop_name, method_name, has_abort):
    transport = ScriptedTransport(STREAMING_BODY if has_abort else NON_STREAMING_BODY)
    argument = [SHORT_REPLY_REQUEST] if method_name == "map" else SHORT_REPLY_REQUEST
    abort = mp.Abort() if has_abort else None
    result = mp.unwrap(
        call_client_method(
            loop_name, make_custom_layer(transport=transport), method_name, argument, abort=abort
        )
    )
    assert (result.reply if method_name == "run" else result).text == "Hello"
    assert transport.bodies[0]["stream"] is has_abort


@pytest.mark.parametrize(
    ("protocol", "fields", "options"),
    [
        ("openai-chat", {"max_output_tokens": None}, {}),
        ("openai-chat", {"max_output_tokens": 2049}, {}),
        ("openai-chat", {"stream": True}, {}),
        ("openai-chat", {}, {"chunkTimeout": 5000}),
        ("openai-chat", {}, {"headerTimeout": 5000}),
        ("openai-chat", {}, {"extraBody": {"stream_options": {"include_usage": True}}}),
        ("openai-chat", {"options": {"enableThinking": True}}, {}),
        ("openai-responses", {"stop": ["END"]}, {}),
        ("anthropic-messages", {"options": {"mcpServers": [{"name": "files"}]}}, {}),
    ],
)
def test_request_that_requires_streaming_is_streamed(protocol, fields, options):
    transport = ScriptedTransport(STREAMING_BODY)
    request = mp.Request("Hi", retries=0, **{"max_output_tokens": 1000, **fields})
    call_client_method("blocking", make_custom_layer(protocol, transport, **options), "generate", request)
    assert transport.bodies[0]["stream"] is True


def test_prepare_returns_streaming_request():
    assert get_request_body(make_custom_layer(), SHORT_REPLY_REQUEST)["stream"] is True


def test_event_stream_is_accepted_for_non_streaming_request():
    layer = make_custom_layer(transport=ScriptedTransport(STREAMING_BODY))
    assert mp.unwrap(call_client_method("blocking", layer, "generate", SHORT_REPLY_REQUEST)).text == "Hello"


@pytest.mark.parametrize(
    "message",
    [
        "This model only support stream mode, please enable the stream parameter to access the model.",
        "parameter.enable_thinking must be set to false for non-streaming calls",
        "Stream must be set to true",
        "current user api does not support http call",
    ],
)
def test_rejected_non_streaming_request_is_corrected_once(message):
    transport = ScriptedTransport(httpx.Response(400, json={"error": {"message": message}}), STREAMING_BODY)
    with mp.LLM(make_custom_layer(transport=transport)) as llm:
        assert [mp.unwrap(llm.generate(SHORT_REPLY_REQUEST)).text for _ in range(2)] == ["Hello", "Hello"]
    assert [body["stream"] for body in transport.bodies] == [False, True, True]


def test_streaming_correction_preserves_default_named_in_error():
    message = "parameter.reasoning_effort only support stream call"
    transport = ScriptedTransport(httpx.Response(400, json={"error": {"message": message}}), STREAMING_BODY)
    layer = make_custom_layer(transport=transport, model_id="gpt-5")
    assert mp.unwrap(call_client_method("blocking", layer, "generate", SHORT_REPLY_REQUEST)).text == "Hello"
    sent_fields = [(body["stream"], body.get("reasoning_effort")) for body in transport.bodies]
    assert sent_fields == [(False, "medium"), (True, "medium")]


def test_derived_codec_streams_by_default():
    codec = attrs.evolve(get_builtin_codec("openai-chat"), path=lambda _call: "/stream")
    transport = ScriptedTransport(STREAMING_BODY)
    plugins = FixedPlugins((mp.Plugin(name="derived", codecs=(codec,)),))
    layer = attrs.evolve(make_custom_layer(transport=transport), plugins=plugins)
    assert mp.unwrap(call_client_method("blocking", layer, "generate", SHORT_REPLY_REQUEST)).text == "Hello"
    assert transport.bodies[0]["stream"] is True


def test_tool_calls_in_separate_choices_are_read():
    calls = [{"id": name, "function": {"name": "get_time", "arguments": "{}"}} for name in ("c1", "c2")]
    messages = [{"content": "Hello"}, *({"tool_calls": [call]} for call in calls)]
    response_body = {"choices": [{"message": message, "finish_reason": "tool_calls"} for message in messages]}
    layer = make_custom_layer(transport=ScriptedTransport(response_body))
    tool = mp.tool(lambda: "12:00", name="get_time", description="Get the time.")
    reply = mp.unwrap(
        call_client_method("blocking", layer, "generate", attrs.evolve(SHORT_REPLY_REQUEST, tools=[tool]))
    )
    assert (reply.text, [call.id for call in reply.tool_calls]) == ("Hello", ["c1", "c2"])


def test_generate_replays_recorded_stream(tmp_path):
    path = tmp_path / "recording.json"
    with mp.LLM(record(path, make_custom_layer(transport=ScriptedTransport(STREAMING_BODY)))) as llm:
        mp.unwrap(llm.stream(SHORT_REPLY_REQUEST).result())
        mp.unwrap(llm.generate(SHORT_REPLY_REQUEST))
    assert "false" not in json.dumps(
        [exchange["request"] for exchange in json.loads(path.read_text())["exchanges"]]
    )
    with mp.LLM(replay(path, make_custom_layer())) as llm:
        assert [mp.unwrap(llm.generate(SHORT_REPLY_REQUEST)).text for _ in range(2)] == ["Hello", "Hello"]


@pytest.mark.parametrize("loop_name", LOOP_FACTORIES)
def test_batched_reads_return_complete_reply_and_reuse_connection(loop_name):
    call = {"index": 0, "id": "call_1", "function": {"name": "get_time", "arguments": "{}"}}
    tool_call = encode_sse({"choices": [{"delta": {"tool_calls": [call]}}]})
    scripts = (
        respond_with_chunks(*DELAYED_DELTA_STEPS, tool_call, STREAM_END_FRAMES),
        respond_with_chunks(*DELAYED_DELTA_STEPS, STREAM_END_FRAMES),
    )
    request = mp.Request("Hi", tools=[mp.tool(lambda: "12:00", name="get_time", description="Get the time.")])
    with Server(*scripts) as server:
        run = mp.unwrap(call_client_method(loop_name, make_custom_layer(baseURL=server.url), "run", request))
    assert run.reply.text == "".join(DELTA_TEXTS)
    assert (len(server.requests), server.connection_count) == (2, 1)


@pytest.mark.parametrize("loop_name", LOOP_FACTORIES)
@pytest.mark.parametrize(
    ("last_step", "error_class"), [(STALL_STEP, mp.Timeout), (DISCONNECT_STEP, mp.APIError)]
)
def test_failure_after_batched_reads_preserves_partial_reply(loop_name, last_step, error_class):
    with Server(respond_with_chunks(*DELAYED_DELTA_STEPS, last_step)) as server:
        layer = make_custom_layer(baseURL=server.url, chunkTimeout=500)
        error = call_client_method(loop_name, layer, "generate", mp.Request("Hi", retries=0)).failure()
    assert type(error) is error_class
    assert error.partial.text == "".join(DELTA_TEXTS)


@pytest.mark.parametrize("loop_name", LOOP_FACTORIES)
def test_abort_during_batched_read_preserves_received_deltas(loop_name):
    abort = mp.Abort()

    def send_response(exchange):
        threading.Timer(0.7, abort.abort).start()
        respond_with_chunks(*DELAYED_DELTA_STEPS, *[encode_delta("."), 0.002] * 10_000)(exchange)

    with Server(send_response) as server:
        error = call_client_method(
            loop_name, make_custom_layer(baseURL=server.url), "generate", "Hi", abort=abort
        ).failure()
    assert isinstance(error, mp.Aborted)
    assert error.partial.text.startswith("".join(DELTA_TEXTS[:20]))
