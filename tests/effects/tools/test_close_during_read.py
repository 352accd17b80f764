"""Closing a tool loop while another thread is blocked in a read."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

import modelport as mp
from modelport.layers import streams
from modelport.testing import Call, ScriptedModel
from tests.support.calls import encode_sse
from tests.support.turns import make_custom_layer


def test_step_is_recorded_once_if_read_returns_after_close(monkeypatch):
    monkeypatch.setattr(streams, "_READER_TIMEOUT_S", 0.01)
    blocked_event, release_event = threading.Event(), threading.Event()

    def generate_body():
        yield encode_sse({"choices": [{"index": 0, "delta": {"content": "Hi"}}]}).partition(b"data: [DONE]")[
            0
        ]
        blocked_event.set()
        release_event.wait(10)

    headers = {"content-type": "text/event-stream"}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, headers=headers, content=generate_body()))
    with mp.LLM(make_custom_layer(transport=transport)) as llm, ThreadPoolExecutor() as pool:
        stream = llm.stream("Go.", max_steps=2)
        future = pool.submit(stream.run)
        assert blocked_event.wait(10)
        stream.close()
        release_event.set()
        error = future.result().failure()
    assert (type(error), [message.text for message in stream.messages]) == (mp.Aborted, ["Go.", "Hi"])


def test_run_stays_aborted_if_stop_when_returns_after_close(monkeypatch):
    monkeypatch.setattr(streams, "_READER_TIMEOUT_S", 0.01)
    blocked_event, release_event = threading.Event(), threading.Event()

    def get_time() -> str:
        return "12:00"

    def wait_for_release(_state):
        blocked_event.set()
        return release_event.wait(10)

    with mp.LLM(ScriptedModel(then=Call("get_time")).layer()) as llm, ThreadPoolExecutor() as pool:
        stream = llm.stream(mp.Request("Go.", tools=[get_time]), max_steps=2, stop_when=wait_for_release)
        future = pool.submit(stream.run)
        assert blocked_event.wait(10)
        stream.close()
        release_event.set()
        assert isinstance(future.result().failure(), mp.Aborted)
