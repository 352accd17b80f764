"""Dropped connections, connect timeouts, descriptor exhaustion, signals, forks and pending DNS lookups."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import threading

import httpx
import pytest

import modelport as mp
from modelport.adapters.http.curl import asynchronous, blocking, handle
from modelport.domain.errors import APIError, Timeout
from tests.support.backends import HttpTestClient
from tests.support.server import (
    DISCONNECT_STEP,
    STALL_STEP,
    Server,
    respond_with_body,
    respond_with_chunks,
    respond_with_raw_bytes,
    wait_until,
)

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="Requires fork or rlimits.")


@pytest.fixture
def run_script(pytestconfig):
    def run_source(source, *arguments, env=None):
        command = [sys.executable, "-c", source, *arguments]
        process = subprocess.run(
            command, capture_output=True, text=True, cwd=pytestconfig.rootpath, timeout=30, env=env
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.splitlines()

    return run_source


@pytest.fixture
def stalled_url():
    """Return an https URL whose TCP handshake completes and whose TLS handshake never does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"https://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("client_kind", ["async", "async-without-readers"])
@pytest.mark.parametrize("is_resend_successful", [True, False])
def test_dropped_post_is_resent_once_on_a_new_connection(client, is_resend_successful):
    pool_size, release_event = 8, threading.Event()
    resend_script = (
        respond_with_body(b"ok") if is_resend_successful else respond_with_raw_bytes(DISCONNECT_STEP)
    )
    with Server(
        *[respond_with_chunks(release_event, b"a")] * pool_size,
        respond_with_raw_bytes(DISCONNECT_STEP),
        resend_script,
    ) as server:
        responses = [client.send_request(server.url).unwrap() for _ in range(pool_size)]
        release_event.set()
        for response in responses:
            while client.read_chunk(response).unwrap():
                pass
        result = client.fetch_response(server.url, body=b"billed")
    pooled_sockets = [request.socket for request in server.requests[:pool_size]]
    received_copies = [
        (request.body, request.socket in pooled_sockets) for request in server.requests[pool_size:]
    ]
    assert received_copies == [(b"billed", True), (b"billed", False)]
    assert result.unwrap().body == b"ok" if is_resend_successful else result.failure().retryable


def test_post_dropped_on_a_new_connection_is_not_resent(client):
    with Server(respond_with_raw_bytes(DISCONNECT_STEP)) as server:
        assert isinstance(client.fetch_response(server.url).failure(), APIError)
    assert len(server.requests) == 1


@pytest.mark.parametrize("backend", ["libcurl", "httpx"])
@pytest.mark.parametrize("is_async", [False, True])
def test_connect_timeout_limits_the_tls_handshake(stalled_url, backend, is_async):
    options = {"baseURL": stalled_url, "apiKey": "key", "connectTimeout": 100}
    config = {"provider": {"mock": {"protocol": "openai-chat", "options": options, "models": {"chat": {}}}}}
    transport_type = httpx.AsyncHTTPTransport if is_async else httpx.HTTPTransport
    layer = mp.layers.isolated(config, transport=transport_type() if backend == "httpx" else None)
    request = mp.Request("Hello", model="mock/chat", retries=0, timeout_s=30)

    async def generate_reply_async():
        async with mp.AsyncLLM(layer) as llm:
            return await llm.generate(request)

    with mp.LLM(layer) as llm:
        error = (asyncio.run(generate_reply_async()) if is_async else llm.generate(request)).failure()
    assert isinstance(error, Timeout)
    assert error.retryable
    assert "after 0.1 s connecting" in str(error)
    assert "connectTimeout" in str(error)
    assert "headerTimeout" not in str(error)


def test_connect_timeout_does_not_limit_the_response(client):
    with Server(respond_with_raw_bytes(0.6, b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")) as server:
        assert client.fetch_response(server.url, connect_timeout_s=0.4).unwrap().body == b"ok"


def test_request_has_a_default_connect_timeout():
    timeouts = {}

    def record_timeouts(request):
        timeouts.update(request.extensions["timeout"])
        return httpx.Response(200)

    with HttpTestClient("blocking", transport=httpx.MockTransport(record_timeouts)) as client:
        client.send_request("https://model.test", timeout_s=300).unwrap()
    assert (timeouts["connect"], timeouts["read"]) == (10, 300)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("callback_name", ["on_send", "on_new_socket"])
def test_exception_in_a_transfer_callback_propagates(client, monkeypatch, callback_name):
    def raise_timeout_error(*_):
        raise TimeoutError("alarm")

    with Server(respond_with_body(b"ok")) as server:
        with monkeypatch.context() as patch:
            patch.setattr(handle._ResendGuard, callback_name, raise_timeout_error)
            with pytest.raises(TimeoutError, match="alarm"):
                client.fetch_response(server.url)
        assert client.fetch_response(server.url).unwrap().body == b"ok"
    assert len(server.requests) == 1


@pytest.mark.parametrize("failing_event", [blocking.pycurl.POLL_IN, blocking.pycurl.POLL_REMOVE])
def test_exception_in_the_socket_callback_propagates(client, monkeypatch, failing_event):
    """A signal handler can raise on entry to any Python callback that libcurl calls."""
    callback_owner = asynchronous.AsyncMulti if client.loop else blocking
    original_callback, pending_errors = callback_owner._on_socket_change, [TimeoutError("alarm")]

    def raise_on_socket_event(*arguments):
        event, _, multi, _ = arguments[-4:]
        if multi and event == failing_event and pending_errors:
            raise pending_errors.pop()
        original_callback(*arguments)

    monkeypatch.setattr(callback_owner, "_on_socket_change", raise_on_socket_event)
    with Server(respond_with_chunks(0.05, b"ok")) as server:
        with pytest.raises(TimeoutError, match="alarm"):
            client.fetch_response(server.url)
        assert client.fetch_response(server.url).unwrap().body == b"ok"


@requires_posix
@pytest.mark.parametrize("backend", ["libcurl", "httpx"])
@pytest.mark.parametrize("client_kind", ["blocking", "async"])
def test_closed_response_disconnects_while_a_child_has_its_descriptor(client_kind, backend):
    transport_type = httpx.HTTPTransport if client_kind == "blocking" else httpx.AsyncHTTPTransport
    transport = transport_type() if backend == "httpx" else None
    with (
        Server(respond_with_chunks(b"a", STALL_STEP)) as server,
        HttpTestClient(client_kind, transport=transport) as client,
    ):
        response = client.send_request(server.url).unwrap()
        assert client.read_chunk(response).unwrap() == b"a"
        descriptors = [int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")]
        inherited_descriptors = [descriptor for descriptor in descriptors if descriptor > 2]
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=inherited_descriptors):
            client.run(response.aclose())
            assert wait_until(lambda: not server.open_connections)


EXHAUST_DESCRIPTORS_SCRIPT = """
import contextlib, os, resource, sys
from tests.support.backends import HttpTestClient

client_kind, url, ca_file = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for free_count in range(10):
    with HttpTestClient(client_kind, {"SSL_CERT_FILE": ca_file}) as client:
        descriptors = []
        with contextlib.suppress(OSError):
            while True:
                descriptors.append(os.dup(1))
        for _ in range(free_count):
            os.close(descriptors.pop())
        print(client.fetch_response(url).map(lambda _: "ok").alt(lambda error: (error.retryable, str(error))))
        for descriptor in descriptors:
            os.close(descriptor)
"""


@requires_posix
@pytest.mark.parametrize("client_kind", ["blocking", "async"])
def test_descriptor_exhaustion_is_a_retryable_error(client_kind, certificate_authority, run_script):
    with Server(respond_with_body(), tls=certificate_authority.make_server_context()) as server:
        lines = run_script(
            EXHAUST_DESCRIPTORS_SCRIPT, client_kind, server.url, certificate_authority.env["SSL_CERT_FILE"]
        )
    errors = [line for line in lines if line != "<Success: ok>"]
    assert 0 < len(errors) < len(lines)
    assert all("(True," in error and "file descriptors" in error for error in errors), errors


NO_DESCRIPTORS_SCRIPT = """
import resource, sys
import modelport as mp

options = {"baseURL": sys.argv[1], "apiKey": "key"}
config = {"provider": {"mock": {"protocol": "openai-chat", "options": options, "models": {"chat": {}}}}}
request = mp.Request("Hello", model="mock/chat", retries=0)
with mp.LLM(mp.layers.isolated(config)) as llm:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    error = llm.generate(request).failure()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    print(error.retryable, "file descriptors" in str(error), llm.generate(request).failure().status)
"""


@requires_posix
def test_first_call_without_descriptors_fails_and_next_call_is_sent(run_script):
    with Server(respond_with_body(status=500)) as server:
        assert run_script(NO_DESCRIPTORS_SCRIPT, server.url) == ["True True 500"]


# A `getaddrinfo` replacement that sends no query and never returns, so waiting for it hangs the script.
BLOCKING_RESOLVER_SOURCE = """
#include <unistd.h>
int lookup_count;
int getaddrinfo(void *name, void *service, void *hints, void *result) { lookup_count++; for (;;) pause(); }
"""
CLOSE_DURING_LOOKUP_SCRIPT = """
import ctypes, sys, threading
from modelport.effects.abort import Abort
from tests.support.backends import HttpTestClient

lookup_count = ctypes.c_int.in_dll(ctypes.CDLL(None), "lookup_count")
with HttpTestClient(sys.argv[1]) as client:
    print(client.fetch_response("http://first.invalid", connect_timeout_s=0.3).failure().__class__.__name__)
    abort = Abort()
    threading.Timer(0.1, abort.abort).start()
    print(client.fetch_response("http://second.invalid", None, abort).failure().__class__.__name__)
unclosed_client = HttpTestClient(sys.argv[1])
print(unclosed_client.fetch_response("http://third.invalid", 0.1).failure().__class__.__name__)
del unclosed_client.http
unclosed_client.sleep_in_loop(0.01)
print(lookup_count.value > 0)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="Requires LD_PRELOAD and cc.")
@pytest.mark.parametrize("client_kind", ["blocking", "async"])
def test_timeout_abort_and_close_do_not_wait_for_a_dns_lookup(client_kind, tmp_path, run_script):
    library_path = tmp_path / "resolver.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library_path, "-"]
    subprocess.run(command, input=BLOCKING_RESOLVER_SOURCE, text=True, check=True)
    lines = run_script(
        CLOSE_DURING_LOOKUP_SCRIPT, client_kind, env={**os.environ, "LD_PRELOAD": str(library_path)}
    )
    assert lines == ["Timeout", "Aborted", "Timeout", "True"]
