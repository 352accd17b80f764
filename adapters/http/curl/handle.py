"""libcurl's easy and multi handles and their options, shared by both backends."""

import _thread
import os
import socket
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import ceil, inf
from time import monotonic

import pycurl
from attrs import field, frozen

from ....domain.errors import InitError, InvalidRequest, ModelportError
from ....domain.http import HttpRequest
from ..environment import (
    CA_VARIABLES,
    CLIENT_CERT_VARIABLE,
    CLIENT_KEY_VARIABLE,
    KEY_PASSWORD_VARIABLE,
    Proxy,
    TlsSettings,
    read_tls_settings,
    select_proxy,
)
from ..errors import (
    is_out_of_descriptors,
    make_certificate_error,
    make_connect_error,
    make_connect_timeout_error,
    make_descriptor_error,
    make_read_error,
)
from ..url import ParsedUrl

type CurlOptions = tuple[tuple[int, int | bytes | None], ...]

MAX_CACHED_ORIGINS = 256

_BASE_OPTIONS: CurlOptions = (
    (pycurl.NOSIGNAL, 1),
    (pycurl.USERAGENT, b"modelport"),
    # One connection per stream: closing it stops generation, and a slow reader blocks no other stream.
    (pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1),
    (pycurl.PATH_AS_IS, 1),
    (pycurl.TCP_KEEPALIVE, 1),
    (pycurl.BUFFERSIZE, 64 * 1024),
    # If these two options are unset, libcurl reads them from the process environment.
    (pycurl.PROXY, b""),
    (pycurl.NOPROXY, b""),
)


@frozen
class ConnectionOptions:
    """The libcurl options for one origin. An option whose value is `None` is cleared."""

    options: CurlOptions = field(repr=False)
    proxy: Proxy | None


class ConnectionOptionsCache:
    """A cache of `ConnectionOptions`, so that the environment is read once per origin."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._options_by_origin: dict[str, ConnectionOptions] = {}

    def get_options(self, target_url: ParsedUrl) -> ConnectionOptions:
        options = self._options_by_origin.get(target_url.origin) or _build_connection_options(
            target_url, self._env
        )
        if len(self._options_by_origin) > MAX_CACHED_ORIGINS:
            self._options_by_origin.clear()
        self._options_by_origin[target_url.origin] = options
        return options


def _build_connection_options(target_url: ParsedUrl, env: Mapping[str, str]) -> ConnectionOptions:
    proxy = select_proxy(target_url, env)
    options = _BASE_OPTIONS
    if proxy:
        options += (
            (pycurl.PROXY, proxy.url.encode()),
            (pycurl.PROXYUSERPWD, proxy.userinfo.encode() or None),
        )
    if target_url.scheme == "https" or (proxy and proxy.url.startswith("https:")):
        tls_settings = read_tls_settings(env)
        options += _build_tls_options(tls_settings)
    return ConnectionOptions(options, proxy)


def _build_tls_options(tls_settings: TlsSettings) -> CurlOptions:
    ca_file, ca_directory = (
        os.fsencode(path) if path else None for path in (tls_settings.ca_file, tls_settings.ca_directory)
    )
    client_cert_options = (
        (pycurl.SSLCERT, tls_settings.client_cert),
        (pycurl.SSLKEY, tls_settings.client_key),
    )
    return (
        (pycurl.CAINFO, ca_file),
        (pycurl.CAPATH, ca_directory),
        (pycurl.PROXY_CAINFO, ca_file),
        (pycurl.PROXY_CAPATH, ca_directory),
        *((option, os.fsencode(path)) for option, path in client_cert_options if path),
        # If the password is unset, OpenSSL prompts for one on the terminal.
        (pycurl.KEYPASSWD, os.fsencode(tls_settings.password)),
    )


type DataCallback = Callable[[bytes], int | None]

NO_HANDLE_MESSAGE = (
    "libcurl could not start a transfer. The process may be out of file descriptors: see ulimit -n"
)

# libcurl treats 0 as its default of 300 s, so this value means no timeout.
_MAX_TIMEOUT_MS = 2**31 - 1
_NON_HTTP_RESPONSE_CODES = (pycurl.E_UNSUPPORTED_PROTOCOL, pycurl.E_FTP_WEIRD_SERVER_REPLY)
_TLS_FILE_ERROR_MESSAGES = {
    pycurl.E_SSL_CACERT_BADFILE: f"Could not load the trusted roots. Check {', '.join(CA_VARIABLES)}",
    pycurl.E_SSL_CERTPROBLEM: (
        f"Could not load {CLIENT_CERT_VARIABLE} with {CLIENT_KEY_VARIABLE} and {KEY_PASSWORD_VARIABLE}"
    ),
}
# Hints for permanent TLS errors, by substring of OpenSSL's message.
_TLS_HINTS = {
    "alert certificate required": f"Set {CLIENT_CERT_VARIABLE} and {CLIENT_KEY_VARIABLE}",
    "alert unknown ca": f"The server does not trust {CLIENT_CERT_VARIABLE}",
    "alert bad certificate": f"The server rejected {CLIENT_CERT_VARIABLE}",
    "wrong version number": "The server does not support TLS: try http://",
}


class _ResendGuard:
    """Callbacks that prevent libcurl from resending a request on a pooled connection.

    When a pooled connection closes before the response, libcurl resends on up to five others, and a provider
    can bill each copy. It never resends after a failure on a new connection.
    """

    __slots__ = ("can_send", "has_sent")

    def __init__(self) -> None:
        self.can_send = True
        self.has_sent = False

    def on_new_socket(self, *_: object) -> int:
        self.can_send = True
        return pycurl.SOCKOPT_OK

    def on_send(self, *_: object) -> int:
        if not self.can_send:
            return pycurl.PREREQFUNC_ABORT
        self.can_send, self.has_sent = False, True
        return pycurl.PREREQFUNC_OK


class EasyHandle:
    """A reusable easy handle. Redirects, cookies, `.netrc` and content decoding are disabled by default."""

    __slots__ = ("_connect_timeout_s", "_options", "_resend_guard", "curl")

    def __init__(self) -> None:
        # pytest-recording replaces `Curl` with a proxy that a multi rejects. `duphandle` returns a `Curl`.
        self.curl = pycurl.Curl().duphandle()
        self._options: ConnectionOptions | None = None
        self._resend_guard = _ResendGuard()
        self._connect_timeout_s: float | None = None

    def set_request(
        self,
        options: ConnectionOptions,
        target_url: ParsedUrl,
        request: HttpRequest,
        on_header_line: DataCallback,
        on_body_chunk: DataCallback,
    ) -> None:
        """Set the libcurl options for `request`."""
        setopt, guard = self.curl.setopt, self._resend_guard
        guard.can_send, guard.has_sent = True, False
        if options is not self._options:
            self.curl.reset()
            for option, value in options.options:
                if value is not None:
                    setopt(option, value)
                else:
                    # A TLS backend that lacks an option (Schannel lacks CAPATH) also fails to clear it.
                    with suppress(pycurl.error):
                        self.curl.unsetopt(option)
            setopt(pycurl.SOCKOPTFUNCTION, guard.on_new_socket)
            setopt(pycurl.PREREQFUNCTION, guard.on_send)
            self._options = options
        self._connect_timeout_s = request.connect_timeout_s
        timeout_ms = min((request.connect_timeout_s or inf) * 1000, _MAX_TIMEOUT_MS)
        setopt(pycurl.CONNECTTIMEOUT_MS, ceil(timeout_ms))
        # In libcurl, "name;" sends an empty header and "name:" removes a default header.
        header_lines = [
            f"{name}: {value}" if value else f"{name};" for name, value in request.headers.items()
        ]
        header_lines.append("expect:")
        if "content-type" not in request.headers:
            header_lines.append("content-type:")
        setopt(pycurl.HTTPHEADER, header_lines)
        setopt(pycurl.URL, target_url.url)
        setopt(pycurl.HEADERFUNCTION, on_header_line)
        setopt(pycurl.WRITEFUNCTION, on_body_chunk)
        if request.body or request.method == "POST":
            setopt(pycurl.POSTFIELDS, request.body)
        else:
            setopt(pycurl.NOBODY if request.method == "HEAD" else pycurl.HTTPGET, 1)
        if request.method != "POST":
            setopt(pycurl.CUSTOMREQUEST, request.method)
            self._options = None  # Forces `curl.reset()` before the next request.

    def require_new_connection(self) -> None:
        """Configure the current request for its single resend, which bypasses the connection pool."""
        self.curl.setopt(pycurl.FRESH_CONNECT, 1)
        self._options = None  # Forces `curl.reset()` before the next request.

    def shut_down_socket(self) -> None:
        """Shut down the socket of an unfinished transfer.

        Closing the descriptor sends no FIN while a forked child has a copy, so generation would continue.
        """
        # Before the first send, ACTIVESOCKET can be the previous request's pooled connection.
        if self._resend_guard.has_sent and (descriptor := self.curl.getinfo(pycurl.ACTIVESOCKET)) >= 0:
            with suppress(OSError):
                connection = socket.socket(fileno=descriptor)
                try:
                    connection.shutdown(socket.SHUT_RDWR)
                finally:
                    connection.detach()

    def clear_request_body(self) -> None:
        """Release the request body, which can be large."""
        self.curl.setopt(pycurl.POSTFIELDS, b"")

    def parse_headers(self, header_lines: list[bytes]) -> tuple[int, dict[str, str]] | None:
        """Return the final status and headers, or `None` if incomplete. Skip 1xx and CONNECT responses."""
        status = self.curl.getinfo(pycurl.RESPONSE_CODE)
        if status < 200:
            return None
        header_text = b"".join(header_lines).decode("latin-1")
        headers: dict[str, str] = {}
        for line in header_text[header_text.rfind("\nHTTP/") + 1 :].split("\n")[1:-1]:
            if line in ("\r", ""):
                return status, headers
            name, _, value = line.partition(":")
            name = name.lower()
            headers[name] = f"{headers[name]}, {value.strip()}" if name in headers else value.strip()
        return None

    def convert_error(
        self,
        result_code: int,
        error_message: str,
        options: ConnectionOptions,
        target_url: ParsedUrl,
        *,
        is_reading: bool,
    ) -> ModelportError:
        """Convert a libcurl error to a `ModelportError`. `error_message` contains no path or header."""
        if is_reading:
            return make_read_error(target_url, error_message)
        proxy_suffix = (
            f" (through the proxy {options.proxy.url}, from {options.proxy.variable})"
            if options.proxy
            else ""
        )
        if result_code == pycurl.E_OPERATION_TIMEDOUT and not self._resend_guard.has_sent:
            return make_connect_timeout_error(target_url, self._connect_timeout_s, proxy_suffix)
        if not self._resend_guard.has_sent and is_out_of_descriptors():
            return make_descriptor_error(target_url)
        if "private key" in error_message.lower():  # libcurl reports this as `E_BAD_FUNCTION_ARGUMENT`.
            result_code = pycurl.E_SSL_CERTPROBLEM
        if result_code in _TLS_FILE_ERROR_MESSAGES:
            return InitError(f"{_TLS_FILE_ERROR_MESSAGES[result_code]} ({error_message}).")
        if result_code == pycurl.E_URL_MALFORMAT:
            return InvalidRequest(f"The URL is not valid ({error_message}). Check baseURL.")
        if result_code == pycurl.E_COULDNT_CONNECT and (errno := self.curl.getinfo(pycurl.OS_ERRNO)):
            error_message = os.strerror(errno)
        error_message += proxy_suffix
        if result_code == pycurl.E_PEER_FAILED_VERIFICATION:
            return make_certificate_error(target_url, error_message)
        for substring, hint in _TLS_HINTS.items():
            if substring in error_message:
                return make_connect_error(target_url, f"{error_message}. {hint}", retryable=False)
        is_permanent = (
            result_code in _NON_HTTP_RESPONSE_CODES or 400 <= self.curl.getinfo(pycurl.HTTP_CONNECTCODE) < 408
        )
        return make_connect_error(target_url, error_message, retryable=not is_permanent)


# The timeout of `close_multis`. A close with no pending DNS lookup completes well within it.
CLOSE_TIMEOUT_S = 0.05


def close_multis(multis: Iterable[pycurl.CurlMulti]) -> None:
    """Close each of `multis` on a new thread, and wait up to `CLOSE_TIMEOUT_S` for all of them.

    libcurl joins its resolver threads on close, and `getaddrinfo` cannot be interrupted.
    `_thread` acquires no lock, so this is safe in a finalizer or a signal handler.
    """
    locks = []
    for multi in multis:
        lock = _thread.allocate_lock()
        lock.acquire()
        # If no thread can start, as at interpreter shutdown, deallocation closes `multi`.
        with suppress(RuntimeError):
            _thread.start_new_thread(_close_multi, (multi, lock))
            locks.append(lock)
    deadline = monotonic() + CLOSE_TIMEOUT_S
    for lock in locks:
        lock.acquire(timeout=max(deadline - monotonic(), 0))


def _close_multi(multi: pycurl.CurlMulti, lock: _thread.LockType) -> None:
    try:
        multi.close()
    finally:
        lock.release()


def pop_callback_exception(multi: pycurl.CurlMulti) -> BaseException | None:
    """Return the exception that the socket callback of `multi` raised, or `None`. It makes `multi` unusable.

    A signal handler can raise on entry to the callback, outside any `try` block. pycurl passes that exception
    to `PyErr_Print`, which stores it in `sys.last_exc`. The callback must name its third parameter `multi`.
    """
    error: BaseException | None = getattr(sys, "last_exc", None)
    traceback = None if error is None else error.__traceback__
    if traceback is None or traceback.tb_frame.f_locals.get("multi") is not multi:
        return None
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    return error
