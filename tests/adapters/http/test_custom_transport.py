import asyncio
import gzip
import threading

import httpx
import pytest

from modelport.domain.errors import Aborted, APIError, InitError, Timeout
from modelport.effects.abort import Abort
from modelport.effects.fetch import read_body
from tests.support.backends import HttpTestClient
from tests.support.calls import ScriptedTransport, make_stream_response
from tests.support.server import STALL_STEP, Server, respond_with_chunks

BASE_URL = "http://127.0.0.1:9/v1"
GZIP_HEADERS = {"content-encoding": "gzip"}


@pytest.fixture(params=["blocking", "async"])
def client_kind(request):
    return request.param


class ClosableTransport(ScriptedTransport):
    is_closed = False

    def close(self):
        self.is_closed = True

    async def aclose(self):
        self.close()


def test_custom_transport_receives_request_and_is_not_closed(client_kind):
    response = make_stream_response(b"a", b"", b"b")
    transport = ClosableTransport(response)
    with HttpTestClient(client_kind, transport=transport) as client:
        assert (
            client.fetch_response(BASE_URL, timeout_s=7, headers={"x-key": "k"}, body=b"hi").unwrap().body
            == b"ab"
        )
    (received_request,) = transport.requests
    assert (received_request.url, received_request.headers["x-key"], received_request.content) == (
        BASE_URL,
        "k",
        b"hi",
    )
    assert received_request.extensions["timeout"]["connect"] == 7
    assert (response.stream.is_closed, transport.is_closed) == (True, False)


def test_mount_is_created_lazily_and_closed_with_service(client_kind):
    created_transports = []
    mounts = {
        "local": lambda: created_transports.append(ClosableTransport(b"local")) or created_transports[-1]
    }
    with HttpTestClient(client_kind, transport=ScriptedTransport(b"remote"), mounts=mounts) as client:
        assert (client.fetch_response(BASE_URL).unwrap().body, created_transports) == (b"remote", [])
        assert [client.fetch_response("local://model/v1").unwrap().body for _ in range(2)] == [b"local"] * 2
    assert [transport.is_closed for transport in created_transports] == [True]


def test_sync_async_transport_mismatch_returns_init_error(client_kind):
    mismatched_transport = httpx.AsyncBaseTransport() if client_kind == "blocking" else httpx.BaseTransport()
    with HttpTestClient(client_kind, transport=mismatched_transport) as client:
        error = client.send_request(BASE_URL).failure()
    assert isinstance(error, InitError)
    assert type(mismatched_transport).__name__ in str(error)


@pytest.mark.parametrize(
    ("raised_error", "expected"),
    [
        (httpx.ReadTimeout(""), Timeout),
        (httpx.ReadError("reset for secret-key-1234"), APIError),
        (OSError(), APIError),
    ],
)
def test_transport_exceptions_become_typed_errors_with_host(client_kind, raised_error, expected):
    def raise_transport_error(_):
        raise raised_error

    for transport in (
        httpx.MockTransport(raise_transport_error),
        ScriptedTransport(make_stream_response(b"a", raised_error)),
    ):
        with HttpTestClient(client_kind, transport=transport) as client:
            error = client.fetch_response(BASE_URL, secrets=("secret-key-1234",)).failure()
        assert (type(error), error.retryable) == (expected, True)
        assert "127.0.0.1:9" in str(error)
        assert "secret-key-1234" not in str(error)


def test_body_decoded_by_httpx_is_not_decoded_again(client_kind):
    with HttpTestClient(
        client_kind,
        transport=ScriptedTransport(httpx.Response(200, headers=GZIP_HEADERS, content=gzip.compress(b"hi"))),
    ) as client:
        assert client.fetch_response(BASE_URL).unwrap().body == b"hi"


def test_decompression_bomb_is_rejected_with_bounded_reads(client_kind):
    compressed_body = gzip.compress(bytes(8_000_000)) * 1000
    with HttpTestClient(
        client_kind,
        transport=httpx.MockTransport(lambda _: make_stream_response(compressed_body, headers=GZIP_HEADERS)),
    ) as client:
        response = client.send_request(BASE_URL).unwrap()
        assert client.read_chunk(response).unwrap() == bytes(1024 * 1024)
        assert client.run(read_body(response, 10, 1)).unwrap() == bytes(10)
        assert "exceeds the limit of 64 MB" in str(client.fetch_response(BASE_URL).failure())


def test_abort_applies_on_next_read(client_kind):
    abort = Abort()
    with HttpTestClient(client_kind, transport=ScriptedTransport(make_stream_response(b"a", b"b"))) as client:
        response = client.send_request(BASE_URL, abort=abort).unwrap()
        assert client.read_chunk(response).unwrap() == b"a"
        abort.abort()
        assert isinstance(client.read_chunk(response).failure(), Aborted)


@pytest.mark.parametrize("is_body_stalled", [False, True])
def test_stalled_async_transport_times_out_or_aborts(is_body_stalled):
    async def generate_stalled_body():
        yield await asyncio.sleep(60)

    async def return_stalled_response(_):
        return (
            httpx.Response(200, content=generate_stalled_body())
            if is_body_stalled
            else await asyncio.sleep(60)
        )

    abort = Abort()
    with HttpTestClient("async", transport=httpx.MockTransport(return_stalled_response)) as client:
        assert isinstance(client.fetch_response(BASE_URL, timeout_s=0.02).failure(), Timeout)
        threading.Timer(0.02, abort.abort).start()
        assert isinstance(client.fetch_response(BASE_URL, timeout_s=None, abort=abort).failure(), Aborted)


def test_httpx_transports_reuse_connection_unless_body_is_unfinished(client_kind):
    transport = (httpx.HTTPTransport if client_kind == "blocking" else httpx.AsyncHTTPTransport)(verify=False)
    with (
        Server(respond_with_chunks(b"[DONE]", STALL_STEP), respond_with_chunks(b"[DONE]")) as server,
        HttpTestClient(client_kind, transport=transport) as client,
    ):
        for _ in range(10):
            response = client.send_request(server.url, None).unwrap()
            assert client.read_chunk(response, None).unwrap() == b"[DONE]"
            client.run(response.aclose(finished=True))
        client.run(transport.aclose()) if client.loop else transport.close()
    assert server.connection_count < 5
