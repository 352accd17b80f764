"""A scripted HTTP/1.1 server on loopback, for tests that need real sockets.

with Server(respond_with_chunks(b"data: 1\n\n", 0.05, b"data: 2\n\n")) as server:
    ...  # POST to server.url, then read server.requests
"""

import contextlib
import json
import socket
import socketserver
import threading
import time
from dataclasses import dataclass, field

SSE_HEADERS = {"content-type": "text/event-stream"}
STALL_STEP = "send nothing until the client disconnects"
DISCONNECT_STEP = "close the connection here"


@dataclass
class Exchange:
    """A request and its connection. A script is a function that accepts an `Exchange`."""

    method: str
    path: str
    headers: dict
    body: bytes = field(repr=False)
    socket: socket.socket

    @property
    def json(self):
        return json.loads(self.body)

    def write_bytes(self, payload):
        self.socket.sendall(payload)

    def write_headers(self, status, headers):
        lines = [f"HTTP/1.1 {status} Scripted", *(f"{name}: {value}" for name, value in headers.items())]
        self.write_bytes("\r\n".join([*lines, "", ""]).encode("latin-1"))

    def run_step(self, step):
        """Run `step`: a delay in seconds, an event to wait for, `STALL_STEP` or `DISCONNECT_STEP`."""
        if isinstance(step, threading.Event):
            step.wait(30)
        elif isinstance(step, str):
            while step == STALL_STEP and self.socket.recv(65536):
                pass
            raise ConnectionAbortedError
        else:
            time.sleep(step)


def respond_with_chunks(*steps, status=200, headers=SSE_HEADERS):
    """Return a script that sends each bytes step as one chunk, and passes others to `Exchange.run_step`."""

    def send_response(exchange):
        exchange.write_headers(status, {**headers, "transfer-encoding": "chunked"})
        for step in steps:
            if isinstance(step, bytes):
                exchange.write_bytes(b"%x\r\n%b\r\n" % (len(step), step))
            else:
                exchange.run_step(step)
        exchange.write_bytes(b"0\r\n\r\n")

    return send_response


def respond_with_body(body=b"", status=200, headers=None):
    """Return a script that sends `body` with a Content-Length. A non-bytes body is encoded as JSON."""
    type_header = {} if isinstance(body, bytes) else {"content-type": "application/json"}
    body_bytes = body if isinstance(body, bytes) else json.dumps(body).encode()

    def send_response(exchange):
        exchange.write_headers(status, {**type_header, **(headers or {}), "content-length": len(body_bytes)})
        exchange.write_bytes(body_bytes)

    return send_response


def respond_with_raw_bytes(*steps):
    """Return a script that sends bytes without headers. With only `STALL_STEP`, it never responds."""

    def send_response(exchange):
        for step in steps:
            (exchange.write_bytes if isinstance(step, bytes) else exchange.run_step)(step)

    return send_response


def wait_until(condition, timeout_s=5):
    """Return `True` once `condition()` is true. Raise `TimeoutError` after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() >= deadline:
            raise TimeoutError(f"`condition()` was still false after timeout_s={timeout_s}.")
        time.sleep(0.005)
    return True


class Server(socketserver.ThreadingTCPServer):
    """A server that runs `scripts` in order and repeats the last. `tls` is a server `ssl.SSLContext`.

    `requests` lists each `Exchange`, `connection_count` is the number of accepted connections, and
    `open_connections` contains the sockets that are not closed.
    """

    daemon_threads = True
    request_queue_size = 4096

    def __init__(self, *scripts, tls=None):
        super().__init__(("127.0.0.1", 0), None)
        self.scripts = scripts
        self.tls = tls
        self.requests = []
        self.connection_count = 0
        self.open_connections = set()
        self.port = self.server_address[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.close_connections()
        self.server_close()

    def close_connections(self):
        """Shut down every open connection, simulating a server's idle timeout."""
        for connection in self.open_connections.copy():
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def verify_request(self, request, client_address):
        self.connection_count += 1
        return True

    def finish_request(self, request, client_address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError, ValueError):
            connection = self.tls.wrap_socket(request, server_side=True) if self.tls else request
            self.open_connections.add(connection)
            try:
                with connection, connection.makefile("rb") as reader:
                    while line := reader.readline():
                        self._handle_exchange(_read_request(line, reader, connection))
            finally:
                self.open_connections.discard(connection)

    def _handle_exchange(self, exchange):
        with self._lock:
            send_response = self.scripts[min(len(self.requests), len(self.scripts) - 1)]
            self.requests.append(exchange)
        send_response(exchange)


def _read_request(request_line, reader, connection):
    method, path, _ = request_line.decode("latin-1").split(" ")
    headers = {}
    while header_line := reader.readline().strip():
        name, _, value = header_line.decode("latin-1").partition(":")
        headers[name.lower()] = value.strip()
    return Exchange(method, path, headers, reader.read(int(headers.get("content-length", 0))), connection)
