import asyncio
import gc

import httpx
import pytest

import modelport as mp
from tests.support.calls import (
    SSE_HEADERS,
    ChunkStream,
    ScriptedTransport,
    make_custom_layer,
    parametrize_clients,
)
from tests.support.server import STALL_STEP, Server, respond_with_chunks, wait_until
from tests.support.streams.openai_chat import encode_reply

REPLY_FRAMES = encode_reply(text=["Hel", "lo"])


def make_layer_with_body(body):
    return make_custom_layer(
        transport=ScriptedTransport(httpx.Response(200, headers=SSE_HEADERS, stream=body))
    )


@parametrize_clients
def test_text_reply_emits_step_text_and_finish_events_in_order(call_client):
    events, result = call_client(make_layer_with_body(ChunkStream(REPLY_FRAMES)))
    usage = mp.Usage(12, 7)
    assert events == [
        mp.StepStart(0),
        mp.TextStart("text-0"),
        mp.TextDelta("text-0", "Hel"),
        mp.TextDelta("text-0", "lo"),
        mp.TextEnd("text-0"),
        mp.StepFinish(0, "stop", usage),
        mp.Finish("stop", usage),
    ]
    assert (result.unwrap().text, str(result.unwrap().model.ref)) == ("Hello", "custom/m")


def test_delta_is_yielded_before_next_read():
    frames = iter(REPLY_FRAMES)
    assert next(mp.LLM(make_layer_with_body(ChunkStream(frames))).stream("Hi").text()) == "Hel"
    assert list(frames) == REPLY_FRAMES[2:]


def test_resumed_iteration_loses_no_events():
    with mp.LLM(make_layer_with_body(ChunkStream([b"".join(REPLY_FRAMES)]))).stream("Hi") as stream:
        assert next(stream.text()) == "Hel"
        assert list(stream.text()) == ["lo"]
        assert stream.messages == (mp.user("Hi"), mp.unwrap(stream.result()).message)


def test_early_exit_closes_connection_and_preserves_partial_reply():
    body = ChunkStream(REPLY_FRAMES)
    with mp.LLM(make_layer_with_body(body)).stream("Hi") as stream:
        next(stream.text())
    error = stream.result().failure()
    assert (body.is_closed, type(error), error.partial.text) == (True, mp.Aborted, "Hel")
    assert error.messages == (mp.user("Hi"), error.partial.message)


def test_garbage_collected_stream_closes_connection():
    body = ChunkStream(REPLY_FRAMES)
    next(mp.LLM(make_layer_with_body(body)).stream("Hi").text())
    gc.collect()
    assert body.is_closed


def test_task_cancellation_closes_connection():
    async def cancel_during_read(server):
        async with mp.AsyncLLM(make_custom_layer(baseURL=server.url)) as llm:
            stream = llm.stream("Hi")
            assert await anext(stream.text()) == "Hel"
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(stream.result(), 0.05)
            assert wait_until(lambda: not server.open_connections)
            return (await stream.result()).failure()

    with Server(respond_with_chunks(*REPLY_FRAMES[:2], STALL_STEP)) as server:
        assert asyncio.run(cancel_during_read(server)).partial.text == "Hel"


@parametrize_clients
def test_abort_before_call_sends_no_request(call_client):
    transport, abort = ScriptedTransport(b"".join(REPLY_FRAMES)), mp.Abort()
    abort.abort()
    events, result = call_client(make_custom_layer(transport=transport), abort=abort)
    assert (events, result.failure().kind, transport.requests) == ([], "aborted", [])


def test_stream_abort_does_not_propagate_to_shared_signal():
    shared_abort = mp.Abort()
    stream = mp.LLM(make_layer_with_body(ChunkStream(REPLY_FRAMES))).stream("Hi", abort=shared_abort)
    next(stream.text())
    stream.abort()
    with pytest.raises(mp.Aborted):
        list(stream)
    assert not shared_abort.aborted


def test_tool_call_received_before_failure_has_result_in_history():
    frames = encode_reply(calls=[("c1", "read", ["{}"])])[:3]
    error = (
        mp.LLM(make_layer_with_body(ChunkStream([*frames, httpx.ReadError("reset")])))
        .generate("Hi")
        .failure()
    )
    assert [message.role for message in error.messages] == ["user", "assistant", "tool"]
    assert error.partial.tool_calls[0].name == "invalid"


@parametrize_clients
@pytest.mark.parametrize(
    ("request_", "expected_message"),
    [
        (mp.Request([]), "no messages"),
        (mp.Request(" "), "blank"),
        (mp.Request([{"role": "user", "content": "Hi"}]), "from_openai"),
        (mp.Request("Hi", model="claude"), "provider/model"),
        (mp.Request("Hi", fallbacks=["claude"]), "provider/model"),
        (mp.Request("Hi", retries=-1), "retries"),
        (mp.Request("Hi", timeout_s=float("nan")), "timeout_s"),
        (mp.Request("Hi", system=[1]), "strings"),
        (mp.Request("Hi", headers={"x": 1}), "header"),
        (mp.Request("Hi", options={"x": object()}), "JSON"),
    ],
)
def test_invalid_input_returns_typed_error_before_request(call_client, request_, expected_message):
    transport = ScriptedTransport(b"".join(REPLY_FRAMES))
    error = call_client(make_custom_layer(transport=transport), request_)[1].failure()
    assert isinstance(error, mp.InvalidRequest | mp.ModelNotFound)
    assert expected_message in str(error)
    assert transport.requests == []
