"""Tests of the FastAPI agent example, served by uvicorn."""

import json
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import pytest
import uvicorn

from examples.fastapi_agent import INTERRUPTED_MESSAGE, ChatStore, Turn, build_demo_layer, create_app
from modelport.testing import HttpError, ScriptedModel
from tests.support.calls import make_custom_layer
from tests.support.server import STALL_STEP, Server, respond_with_chunks, respond_with_raw_bytes, wait_until
from tests.support.streams import openai_chat

PROMPT_REQUEST_BODY = {"revision": 0, "prompt": "Refund order 7."}


@contextmanager
def start_backend(directory, layer=None, **options):
    app = create_app(directory / "chats.sqlite", layer or build_demo_layer(), **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=url, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def parse_chunks_by_type(response):
    frames = response.text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]
    return {chunk["type"]: chunk for chunk in (json.loads(frame.removeprefix("data: ")) for frame in frames)}


def create_pending_approval(directory):
    with start_backend(directory) as client:
        return parse_chunks_by_type(client.post("/chats/a", json=PROMPT_REQUEST_BODY))[
            "tool-approval-request"
        ]["approvalId"]


@pytest.mark.parametrize(("is_approved", "expected_order_ids"), [(True, [7]), (False, [])])
def test_decision_after_restart_applies_once(tmp_path, is_approved, expected_order_ids):
    refunded_order_ids = []

    def refund_order(order_id: int) -> str:
        """Refund an order."""
        refunded_order_ids.append(order_id)
        return "Refunded."

    call_id = create_pending_approval(tmp_path)
    request_body = {"revision": 1, "approvals": {call_id: is_approved}}
    with start_backend(tmp_path, tools=[refund_order]) as client, ThreadPoolExecutor(4) as pool:
        assert [call["id"] for call in client.get("/chats/a").json()["pending"]] == [call_id]
        assert client.post("/chats/a", json={**request_body, "approvals": {"other": True}}).status_code == 422
        responses = list(pool.map(lambda _: client.post("/chats/a", json=request_body), range(4)))
        responses.sort(key=lambda response: response.status_code)
        assert [response.status_code for response in responses] == [200, 409, 409, 409]
        assert parse_chunks_by_type(responses[0])["text-delta"]["delta"] == "The request is complete."
    with start_backend(tmp_path, tools=[refund_order]) as client:
        assert client.post("/chats/a", json=request_body).status_code == 409
        assert client.get("/chats/a").json() == {"revision": 2, "pending": []}
    assert refunded_order_ids == expected_order_ids


def test_interrupted_turn_has_no_pending_call(tmp_path):
    call_id = create_pending_approval(tmp_path)
    with closing(sqlite3.connect(tmp_path / "chats.sqlite", autocommit=True)) as database:
        ChatStore(database).begin_turn("a", Turn(revision=1, approvals={call_id: True}))
        revision, history, pending_calls = ChatStore(database).load_chat("a")
    assert (revision, history[-1].text, pending_calls) == (2, INTERRUPTED_MESSAGE, [])


def test_failure_ends_stream_and_logs_details(tmp_path, caplog):
    with start_backend(tmp_path, ScriptedModel(HttpError(400, "Cluster 7 is down.")).layer()) as client:
        response = client.post("/chats/a", json=PROMPT_REQUEST_BODY)
    assert "error" in parse_chunks_by_type(response)
    assert "Cluster 7" in caplog.text and "Cluster 7" not in response.text


@pytest.mark.parametrize(
    "script",
    [
        respond_with_chunks(*openai_chat.encode_reply(text=["First"])[:2], STALL_STEP),
        respond_with_raw_bytes(STALL_STEP),
    ],
    ids=["mid-stream", "no headers"],
)
def test_client_disconnect_closes_stalled_provider_connection(tmp_path, script, caplog):
    with (
        Server(script) as provider_server,
        start_backend(tmp_path, make_custom_layer(baseURL=provider_server.url)) as client,
    ):
        with client.stream("POST", "/chats/a", json=PROMPT_REQUEST_BODY):
            wait_until(lambda: provider_server.requests)
            assert len(provider_server.open_connections) == 1
        assert wait_until(lambda: not provider_server.open_connections)
    assert (len(provider_server.requests), caplog.text) == (1, "")
