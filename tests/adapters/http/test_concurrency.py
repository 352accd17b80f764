import asyncio
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelport.adapters.http.client import AsyncHttp
from modelport.domain.errors import InvalidRequest
from modelport.domain.http import HttpRequest
from modelport.effects.abort import Abort
from modelport.effects.fetch import fetch_response
from tests.support.backends import LOOP_FACTORIES, HttpTestClient
from tests.support.server import (
    DISCONNECT_STEP,
    STALL_STEP,
    Server,
    respond_with_body,
    respond_with_chunks,
    wait_until,
)

requires_posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="Requires fork and /dev/fd")


def echo_body(exchange):
    respond_with_chunks(exchange.body)(exchange)


def make_barrier_echo_handler(request_count):
    """Return a handler that responds only after `request_count` requests are open."""
    barrier = threading.Barrier(request_count, timeout=20)
    return lambda exchange: (barrier.wait(), echo_body(exchange))


def count_fds_and_threads():
    gc.collect()
    return len(os.listdir("/dev/fd")), threading.active_count()


def test_threads_share_service_concurrently_without_mixing_responses():
    bodies = [b"%d" % index for index in range(40)] * 2
    with (
        Server(make_barrier_echo_handler(40)) as server,
        HttpTestClient("blocking") as client,
        ThreadPoolExecutor(40) as pool,
    ):
        assert (
            list(
                pool.map(lambda body: client.fetch_response(server.url, 30, body=body).unwrap().body, bodies)
            )
            == bodies
        )


def test_stream_can_be_read_from_another_thread():
    with (
        Server(respond_with_chunks(0.02, b"a")) as server,
        HttpTestClient("blocking") as client,
        ThreadPoolExecutor(1) as pool,
    ):
        response = pool.submit(client.send_request, server.url).result().unwrap()
        assert client.read_chunk(response).unwrap() == b"a"


@pytest.mark.parametrize("client_kind", [client_kind for client_kind, loop in LOOP_FACTORIES.items() if loop])
def test_tasks_share_service_concurrently_without_mixing_responses(client_kind):
    bodies = [b"%d" % index for index in range(110)]

    async def send_concurrent_requests(http, url):
        return await asyncio.gather(*(fetch_response(http, HttpRequest(url, body=body)) for body in bodies))

    with Server(make_barrier_echo_handler(110)) as server, HttpTestClient(client_kind) as client:
        assert [
            result.unwrap().body for result in client.run(send_concurrent_requests(client.http, server.url))
        ] == bodies


@requires_posix
@pytest.mark.filterwarnings("error")
def test_unclosed_service_is_reused_across_loops_and_threads_without_leaks():
    with Server(echo_body) as server:
        baseline_counts = count_fds_and_threads()
        http = AsyncHttp()

        def send_body(body, http=http):
            return asyncio.run(fetch_response(http, HttpRequest(server.url, body=body))).unwrap().body

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(send_body, [b"a", b"b"] * 20)) == [b"a", b"b"] * 20
        assert send_body(b"c") == b"c"
        assert wait_until(lambda: len(server.open_connections) == 1)
        del http, send_body
        assert wait_until(lambda: count_fds_and_threads() <= baseline_counts)


def test_stream_from_closed_event_loop_returns_error():
    http = AsyncHttp()
    with Server(respond_with_chunks(STALL_STEP)) as server:
        response = asyncio.run(http.send(HttpRequest(server.url), timeout_s=5)).unwrap()
        assert isinstance(asyncio.run(response.read(5)).failure(), InvalidRequest)
        asyncio.run(response.aclose())
        assert wait_until(lambda: not server.open_connections)


FORK_SCRIPT = """
import asyncio, os, sys
from modelport.domain.http import HttpRequest
from modelport.effects.fetch import fetch_response
from tests.support.backends import HttpTestClient

client_kind, url, ca_file = sys.argv[1:]
client = HttpTestClient(client_kind, {"SSL_CERT_FILE": ca_file})
pending_response = client.send_request(url).unwrap()
client.fetch_response(url, body=b"before").unwrap()
if not os.fork():
    run_coroutine = asyncio.run if client.loop else client.run
    print(type(run_coroutine(pending_response.read(5)).failure()).__name__)
    print(run_coroutine(fetch_response(client.http, HttpRequest(url, body=b"child"))).unwrap().body.decode())
    run_coroutine(pending_response.aclose())
    run_coroutine(client.http.aclose())
    sys.exit()
os.wait()
print(client.fetch_response(url, body=b"after").unwrap().body.decode())
print(client.read_chunk(pending_response).unwrap().decode())
"""


@requires_posix
@pytest.mark.parametrize("client_kind", ["blocking", "async"])
def test_forked_child_does_not_use_or_close_parent_connections(
    client_kind, certificate_authority, pytestconfig
):
    last_request_event = threading.Event()
    scripts = (
        respond_with_chunks(last_request_event, b"slow"),
        echo_body,
        echo_body,
        lambda exchange: (echo_body(exchange), last_request_event.set()),
    )
    with Server(*scripts, tls=certificate_authority.make_server_context()) as server:
        command = [
            sys.executable,
            "-c",
            FORK_SCRIPT,
            client_kind,
            server.url,
            certificate_authority.env["SSL_CERT_FILE"],
        ]
        process = subprocess.run(
            command, capture_output=True, text=True, cwd=pytestconfig.rootpath, timeout=60
        )
    assert (process.stdout.split(), process.stderr) == (["InvalidRequest", "child", "after", "slow"], "")
    _, pre_fork_socket, child_socket, post_fork_socket = (request.socket for request in server.requests)
    assert pre_fork_socket is post_fork_socket
    assert child_socket is not pre_fork_socket


@requires_posix
def test_calls_leak_no_resources_for_any_outcome(client_kind):
    scripts = {
        "/success": respond_with_chunks(b"a"),
        "/error": respond_with_body(b"no", 500),
        "/truncated": respond_with_chunks(b"a", DISCONNECT_STEP),
    }
    shared_abort = Abort()

    def send_request_per_outcome(client, url):
        for path in scripts:
            client.fetch_response(url + path, abort=shared_abort)
        client.send_request(url, abort=shared_abort).unwrap()
        client.run(client.send_request(url, abort=shared_abort).unwrap().aclose())
        abort = Abort()
        response = client.send_request(url, abort=abort).unwrap()
        abort.abort()
        client.read_chunk(response).failure()
        client.read_chunk(client.send_request(url, abort=shared_abort).unwrap(), 0).failure()

    with Server(
        lambda exchange: scripts.get(exchange.path, respond_with_chunks(STALL_STEP))(exchange)
    ) as server:
        baseline_counts = count_fds_and_threads()
        with HttpTestClient(client_kind) as client:
            object_counts = []
            for _ in range(2):
                for _ in range(25):
                    send_request_per_outcome(client, server.url)
                assert wait_until(lambda: len(server.open_connections) <= 2)
                server.requests.clear()
                gc.collect()
                object_counts.append(len(gc.get_objects()))
            assert object_counts[1] - object_counts[0] < 100
            assert not (client.loop and asyncio.all_tasks(client.loop))
        assert wait_until(lambda: count_fds_and_threads() <= baseline_counts)
