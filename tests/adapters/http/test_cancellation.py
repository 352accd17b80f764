import asyncio
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelport.adapters.http.client import AsyncHttp
from modelport.domain.errors import Aborted, Timeout
from modelport.domain.http import HttpRequest
from modelport.effects.abort import Abort
from modelport.effects.fetch import fetch_response
from tests.support.backends import HttpTestClient
from tests.support.server import (
    STALL_STEP,
    Server,
    respond_with_body,
    respond_with_chunks,
    respond_with_raw_bytes,
    wait_until,
)

parametrize_stall_phase = pytest.mark.parametrize(
    "stall_handler",
    [respond_with_raw_bytes(STALL_STEP), respond_with_chunks(b"a", STALL_STEP)],
    ids=["headers", "body"],
)


@parametrize_stall_phase
def test_stall_times_out_and_closes_connection(client, stall_handler):
    with Server(stall_handler) as server:
        error = client.fetch_response(server.url, timeout_s=0.08).failure()
        assert wait_until(lambda: not server.open_connections)
    assert isinstance(error, Timeout)
    assert error.retryable
    assert "0.08 s" in str(error)


def test_timeout_applies_per_read(client):
    with Server(respond_with_chunks(*[b"a", 0.05] * 6)) as server:
        response = client.send_request(server.url, timeout_s=0.25).unwrap()
        first_chunk = client.read_chunk(response, 0.25).unwrap()
        client.sleep_in_loop(0.3)
        assert (
            first_chunk + b"".join(iter(lambda: client.read_chunk(response, 0.25).unwrap(), b"")) == b"a" * 6
        )


@parametrize_stall_phase
def test_cross_thread_abort_interrupts_stall_on_reused_tls_connection(
    client_kind, certificate_authority, stall_handler
):
    abort = Abort()

    def schedule_abort_and_stall(exchange):
        threading.Timer(0.03, abort.abort).start()
        stall_handler(exchange)

    with (
        Server(
            respond_with_body(), schedule_abort_and_stall, tls=certificate_authority.make_server_context()
        ) as server,
        HttpTestClient(client_kind, certificate_authority.env) as client,
    ):
        client.fetch_response(server.url).unwrap()
        start_time = time.monotonic()
        assert isinstance(client.fetch_response(server.url, timeout_s=None, abort=abort).failure(), Aborted)
        assert time.monotonic() - start_time < 1
        assert wait_until(lambda: not server.open_connections)
    assert server.connection_count == 1


def test_abort_closes_idle_stream(client):
    abort = Abort()
    with Server(respond_with_chunks(b"a", STALL_STEP)) as server:
        response = client.send_request(server.url, abort=abort).unwrap()
        abort.abort()
        client.sleep_in_loop(0.01)
        assert wait_until(lambda: not server.open_connections)
        assert isinstance(client.read_chunk(response).failure(), Aborted)
        assert isinstance(client.send_request(server.url, abort=abort).failure(), Aborted)
    assert len(server.requests) == 1


def test_garbage_collected_response_closes_connection(client):
    with Server(respond_with_chunks(b"a", STALL_STEP)) as server:
        client.send_request(server.url, abort=Abort()).unwrap()
        client.sleep_in_loop(0.01)
        assert wait_until(lambda: not server.open_connections)


def test_service_close_ends_open_streams_and_allows_reuse(client):
    with Server(respond_with_chunks(STALL_STEP), respond_with_body(b"ok")) as server:
        response = client.send_request(server.url).unwrap()
        client.run(client.http.aclose())
        assert wait_until(lambda: not server.open_connections)
        assert isinstance(client.read_chunk(response).failure(), Aborted)
        assert client.fetch_response(server.url).unwrap().body == b"ok"


@parametrize_stall_phase
def test_task_cancellation_closes_connection(stall_handler):
    async def cancel_request(server):
        http = AsyncHttp()
        task = asyncio.create_task(fetch_response(http, HttpRequest(server.url)))
        await asyncio.to_thread(wait_until, lambda: server.requests)
        await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return wait_until(lambda: not server.open_connections)

    with Server(stall_handler) as server:
        assert asyncio.run(cancel_request(server))


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="Requires POSIX signals")
@parametrize_stall_phase
def test_keyboard_interrupt_propagates_and_closes_connection(stall_handler):
    def schedule_sigint_and_stall(exchange):
        threading.Timer(0.03, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        stall_handler(exchange)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        Server(schedule_sigint_and_stall, respond_with_body(b"ok")) as server,
        HttpTestClient("blocking") as client,
    ):
        with pytest.raises(KeyboardInterrupt):
            client.fetch_response(server.url)
        signal.signal(signal.SIGINT, previous_handler)
        assert wait_until(lambda: not server.open_connections)
        assert client.fetch_response(server.url).unwrap().body == b"ok"


@parametrize_stall_phase
def test_abort_interrupts_only_its_own_request(stall_handler):
    resume_event, aborts = threading.Event(), [Abort(), Abort()]
    with (
        Server(respond_with_chunks(b"a", resume_event, b"b"), stall_handler) as server,
        HttpTestClient("blocking") as client,
        ThreadPoolExecutor(3) as executor,
    ):
        unaborted_fetch = executor.submit(client.fetch_response, server.url, None)
        for request_count, abort in enumerate(aborts, 1):
            assert wait_until(lambda request_count=request_count: len(server.requests) == request_count)
            stalled_fetch = executor.submit(client.fetch_response, server.url, None, abort)
            assert wait_until(lambda request_count=request_count: len(server.requests) == request_count + 1)
            client.sleep_in_loop(0.05)
            abort.abort()
            assert isinstance(stalled_fetch.result(1).failure(), Aborted)
        resume_event.set()
        assert unaborted_fetch.result(5).unwrap().body == b"ab"


@pytest.mark.skipif(sys.platform != "linux", reason="Requires RUSAGE_THREAD.")
def test_worker_thread_does_not_poll_during_stall():
    import resource

    def count_wakeups(client, response):
        initial_switch_count = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        assert isinstance(client.read_chunk(response, 1).failure(), Timeout)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - initial_switch_count

    with (
        Server(respond_with_chunks(STALL_STEP)) as server,
        HttpTestClient("blocking") as client,
        ThreadPoolExecutor(1) as executor,
    ):
        assert executor.submit(count_wakeups, client, client.send_request(server.url).unwrap()).result() < 20


COUNT_WAKEUPS_SCRIPT = """
import resource, sys
from tests.support.backends import HttpTestClient

with HttpTestClient("blocking") as client:
    response = client.send_request(sys.argv[1]).unwrap()
    initial_switch_count = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    error = client.read_chunk(response, 3).failure()
    print(type(error).__name__, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - initial_switch_count)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Requires RUSAGE_THREAD.")
def test_single_threaded_process_does_not_poll_during_stall(pytestconfig):
    with Server(respond_with_chunks(STALL_STEP)) as server:
        command = [sys.executable, "-c", COUNT_WAKEUPS_SCRIPT, server.url]
        error_name, wakeup_count = subprocess.check_output(
            command, cwd=pytestconfig.rootpath, text=True
        ).split()
    assert error_name == "Timeout" and int(wakeup_count) < 5


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="Requires POSIX signals")
def test_signal_received_by_another_thread_interrupts_a_stalled_read():
    with Server(respond_with_chunks(STALL_STEP)) as server, HttpTestClient("blocking") as client:
        response = client.send_request(server.url).unwrap()
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            client.read_chunk(response, None)
        wait_until(lambda: not server.open_connections)
