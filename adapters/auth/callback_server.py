"""The loopback HTTP server that receives an OAuth redirect."""

import os
import socket
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Event, Thread
from time import monotonic
from typing import Any, Final

_SUCCESS_PAGE: Final = b"modelport received the authorization response. You can close this tab."
_ERROR_PAGE: Final = b"This request does not match the pending modelport login."


class CallbackServer(ThreadingTCPServer):
    """A server with one thread per connection, because browsers open additional idle connections."""

    daemon_threads = True
    # On Windows, `SO_REUSEADDR` allows another process to bind the same port.
    allow_reuse_address = os.name == "posix"
    timeout = 0.02

    def __init__(
        self, host: str, port: int, accept_redirect: Callable[[str], bool], lifetime_s: float
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _RedirectHandler)
        self.port: int = self.server_address[1]
        self.accept_redirect = accept_redirect
        self.stop_event = Event()
        self._thread = Thread(target=self._serve_requests, args=(monotonic() + lifetime_s,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the server and release the port."""
        self.stop_event.set()
        self._thread.join()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore the error: a client that disconnects does not affect the login."""

    def _serve_requests(self, deadline: float) -> None:
        with self:
            while not self.stop_event.is_set() and monotonic() < deadline:
                self.handle_request()


class _RedirectHandler(BaseHTTPRequestHandler):
    """A request handler whose responses are constant text."""

    server: CallbackServer
    timeout = 5

    def do_GET(self) -> None:
        if self.server.stop_event.is_set() or not self.server.accept_redirect(self.path):
            self.send_error(404)
            return
        self.server.stop_event.set()
        self._send_page(200, _SUCCESS_PAGE)

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self._send_page(code, _ERROR_PAGE)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because the request line contains the authorization code."""

    def _send_page(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-type", "text/plain; charset=utf-8")
        self.send_header("content-length", str(len(body)))
        self.send_header("cache-control", "no-store")
        self.end_headers()
        self.wfile.write(body)
