import gzip
import socket
import threading
import zlib

import pytest

from modelport.domain.errors import APIError, InvalidRequest
from tests.support.server import (
    DISCONNECT_STEP,
    STALL_STEP,
    Server,
    respond_with_body,
    respond_with_chunks,
    respond_with_raw_bytes,
    wait_until,
)

OK_HANDLER = respond_with_body(b"ok")


def test_request_sends_no_extra_headers(client):
    body = bytes(range(256)) * 8000
    with Server(respond_with_body(b"ok", 201, {"X-Id": "a", "x-id": "b", "set-cookie": "s=1"})) as server:
        for _ in range(2):
            headers = {"X-Key": " k ", "x-empty": "", "content-length": "1"}
            response = client.fetch_response(
                f"{server.url}/a b/é/../c%2Fd?q=1#frag", headers=headers, body=body
            ).unwrap()
    received_request = server.requests[1]
    assert (response.status, response.body, response.headers["x-id"]) == (201, b"ok", "a, b")
    assert (received_request.method, received_request.path, received_request.body) == (
        "POST",
        "/a%20b/%C3%A9/../c%2Fd?q=1",
        body,
    )
    assert received_request.headers == {
        "host": f"127.0.0.1:{server.port}",
        "accept": "*/*",
        "user-agent": "modelport",
        "x-key": "k",
        "x-empty": "",
        "content-length": str(len(body)),
    }


def test_request_state_does_not_leak_to_next_request(client):
    sent_requests = [
        ("POST", b"a"),
        ("GET", b""),
        ("PUT", b"b"),
        ("POST", b""),
        ("DELETE", b""),
        ("POST", b"c"),
    ]
    with Server(OK_HANDLER) as server:
        for method, body in sent_requests:
            assert client.fetch_response(server.url, method=method, body=body).unwrap().body == b"ok"
    assert [
        (received_request.method, received_request.body) for received_request in server.requests
    ] == sent_requests
    assert "content-length" not in server.requests[1].headers
    assert server.connection_count == 1


def test_url_credentials_become_basic_auth(client):
    with Server(OK_HANDLER) as server:
        client.fetch_response(server.url.replace("//", "//me:p%40ss@")).unwrap()
    assert server.requests[0].headers["authorization"] == "Basic bWU6cEBzcw=="


def test_bytes_are_delivered_without_buffering(client):
    send_events = [threading.Event(), threading.Event()]
    with Server(respond_with_chunks(send_events[0], b"a", send_events[1], b"b")) as server:
        response = client.send_request(server.url).unwrap()
        for send_event, expected in zip(send_events, (b"a", b"b"), strict=True):
            send_event.set()
            assert client.read_chunk(response).unwrap() == expected
        assert client.read_chunk(response).unwrap() == b""


def test_slow_reader_applies_backpressure_without_data_loss(client):
    chunks = [bytes([index]) * 250_000 for index in range(160)]
    send_complete_event = threading.Event()
    with Server(
        lambda exchange: (respond_with_chunks(*chunks)(exchange), send_complete_event.set())
    ) as server:
        response = client.send_request(server.url).unwrap()
        client.sleep_in_loop(0.15)
        assert not send_complete_event.is_set()
        read_chunks = list(iter(lambda: client.read_chunk(response).unwrap(), b""))
    assert b"".join(read_chunks) == b"".join(chunks)
    assert max(map(len, read_chunks)) < 2_000_000


def test_interim_responses_and_trailers_are_ignored(client):
    response_head = b"HTTP/1.1 200 OK\r\nx-final: 1\r\ntransfer-encoding: chunked\r\n\r\n"
    interim_response = b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\n"
    with Server(
        respond_with_raw_bytes(
            interim_response,
            0.01,
            response_head[:22],
            0.01,
            response_head[22:] + b"2\r\nok\r\n0\r\nx-late: 1\r\n\r\n",
        )
    ) as server:
        response = client.fetch_response(server.url).unwrap()
    assert (response.status, response.body) == (200, b"ok")
    assert response.headers == {"x-final": "1", "transfer-encoding": "chunked"}


@pytest.mark.parametrize(
    "script",
    [
        respond_with_chunks(b"half", DISCONNECT_STEP),
        respond_with_raw_bytes(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf", DISCONNECT_STEP),
    ],
)
def test_truncated_body_returns_partial_data_then_error(client, script):
    with Server(script) as server:
        response = client.send_request(server.url).unwrap()
        assert client.read_chunk(response).unwrap() == b"half"
        errors = [client.read_chunk(response).failure() for _ in range(2)]
    assert all(error.retryable and "before the response was complete" in str(error) for error in errors)


@pytest.mark.parametrize(
    "response_bytes", [b"", b"HTTP/1.1 200 OK\r\nx-truncated: 1\r\n", b"SSH-2.0-OpenSSH\r\n"]
)
def test_incomplete_response_head_error_includes_host(client, response_bytes):
    with Server(respond_with_raw_bytes(response_bytes, DISCONNECT_STEP)) as server:
        error = client.send_request(server.url).failure()
    assert isinstance(error, APIError)
    assert f"127.0.0.1:{server.port}" in str(error)


def test_connection_refused_error_includes_host_and_cause(client):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        error = client.send_request(f"http://me:secret@{address}/v1?key=secret").failure()
    assert str(error) == f"The connection to {address} failed: Connection refused."
    assert error.retryable


def test_connection_is_reused_after_stream_end_marker(client):
    with Server(respond_with_chunks(b"[DONE]", 0.002)) as server:
        for _ in range(10):
            response = client.send_request(server.url).unwrap()
            assert client.read_chunk(response).unwrap() == b"[DONE]"
            client.run(response.aclose(finished=True))
    assert server.connection_count < 5


@pytest.mark.parametrize("is_finished", [False, True])
def test_closing_unfinished_stream_closes_connection(client, is_finished):
    with Server(respond_with_chunks(b"a", STALL_STEP)) as server:
        response = client.send_request(server.url).unwrap()
        client.run(response.aclose(finished=is_finished))
        assert wait_until(lambda: not server.open_connections)


def test_dropped_keepalive_connection_is_replaced(client):
    with Server(OK_HANDLER, OK_HANDLER, respond_with_raw_bytes(DISCONNECT_STEP), OK_HANDLER) as server:
        client.fetch_response(server.url).unwrap()
        server.close_connections()
        assert [client.fetch_response(server.url).unwrap().body for _ in range(2)] == [b"ok", b"ok"]
    assert server.connection_count == 3


@pytest.mark.parametrize("status", [307, 308])
def test_same_origin_redirect_preserves_body_and_key(client, status):
    with Server(respond_with_body(b"", status, {"location": "../new"}), OK_HANDLER) as server:
        assert (
            client.fetch_response(f"{server.url}/v1/old", headers={"x-key": "k"}, body=b"hi").unwrap().body
            == b"ok"
        )
    redirected_request = server.requests[1]
    assert (
        redirected_request.method,
        redirected_request.path,
        redirected_request.body,
        redirected_request.headers["x-key"],
    ) == ("POST", "/new", b"hi", "k")


def test_cross_origin_redirect_is_not_followed(client):
    with (
        Server(OK_HANDLER) as other_server,
        Server(respond_with_body(b"", 307, {"location": f"{other_server.url}/?t=secret"})) as server,
    ):
        error = client.fetch_response(server.url, headers={"x-key": "k"}).failure()
    assert (other_server.connection_count, error.status, error.retryable) == (0, 307, False)
    assert other_server.url in str(error)
    assert "secret" not in str(error)


@pytest.mark.parametrize(
    ("status", "headers", "reason"),
    [(302, {"location": "/b"}, "drop"), (307, {}, "no valid"), (308, {"location": "/"}, "more than 5")],
)
def test_unsupported_redirects_return_errors(client, status, headers, reason):
    with Server(respond_with_body(b"", status, headers)) as server:
        assert reason in str(client.fetch_response(server.url).failure())


@pytest.mark.parametrize(
    "value", ["secret\r\nx-more: 1", "secret\n", "secret\0", "secret\u200b", "sécret", 5]
)
def test_invalid_header_value_is_rejected_without_leak(client, value):
    with Server(OK_HANDLER) as server:
        error = client.send_request(server.url, headers={"x-key": value}).failure()
    assert isinstance(error, InvalidRequest)
    assert "'x-key'" in str(error)
    assert "cret" not in str(error)
    assert server.connection_count == 0


@pytest.mark.parametrize(
    "url",
    [
        "",
        "secret/v1",
        "http://",
        "http://[::1",
        "http://127.0.0.1:secret",
        "http://a b/",
        "other://127.0.0.1/",
    ],
)
def test_malformed_url_is_rejected_without_leak(client, url):
    error = client.send_request(url).failure()
    assert isinstance(error, InvalidRequest)
    assert "secret" not in str(error)


@pytest.mark.parametrize(
    ("encoding", "encoded_body"),
    [
        ("gzip", gzip.compress(b"hello")),
        ("GZIP", gzip.compress(b"he") + gzip.compress(b"llo")),
        ("deflate", zlib.compress(b"hello")),
        ("deflate", zlib.compress(b"hello", wbits=-15)),
        ("deflate, gzip", gzip.compress(zlib.compress(b"hello"))),
        ("identity", b"hello"),
    ],
    ids=range(6),
)
def test_compressed_body_is_decoded(client, encoding, encoded_body):
    with Server(
        respond_with_chunks(encoded_body[:1], 0.002, encoded_body[1:], headers={"content-encoding": encoding})
    ) as server:
        assert client.fetch_response(server.url).unwrap().body == b"hello"


@pytest.mark.parametrize(
    ("encoding", "encoded_body"), [("gzip", gzip.compress(b"hello")[:-4]), ("br", b"hello")], ids=str
)
def test_truncated_or_unknown_compression_returns_error(client, encoding, encoded_body):
    with Server(respond_with_body(encoded_body, headers={"content-encoding": encoding})) as server:
        assert isinstance(client.fetch_response(server.url).failure(), APIError)
