"""A blocking or async httpx transport as an HTTP backend."""

import asyncio
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import httpx
from returns.result import Failure, Result, Success

from ...domain.errors import Aborted, InitError, InvalidRequest, ModelportError
from ...domain.http import HttpRequest, mask_secrets
from ...effects.abort import Abort
from ...effects.services import HttpResponse
from ..runtime.tasks import call_on_loop
from ..runtime.workers import PROCESS_STATE
from .client import DRAIN_TIMEOUT_S
from .errors import (
    is_out_of_descriptors,
    make_connect_error,
    make_connect_timeout_error,
    make_descriptor_error,
    make_header_timeout_error,
    make_read_error,
    make_read_timeout_error,
)
from .url import ParsedUrl

TRANSPORT_ERRORS = (httpx.RequestError, httpx.InvalidURL, httpx.StreamError, OSError, ModelportError)


def to_httpx_request(target_url: ParsedUrl, request: HttpRequest, timeout_s: float | None) -> httpx.Request:
    """Convert `request` to an `httpx.Request`, with its timeouts in the `timeout` extension."""
    timeouts: dict[str, float | None] = dict.fromkeys(("read", "write", "pool"), timeout_s)
    timeouts["connect"] = _get_connect_timeout_s(request, timeout_s)
    return httpx.Request(
        request.method,
        target_url.url,
        headers=request.headers,
        content=request.body,
        extensions={"timeout": timeouts},
    )


def _get_connect_timeout_s(request: HttpRequest, timeout_s: float | None) -> float | None:
    return min(
        (candidate_s for candidate_s in (request.connect_timeout_s, timeout_s) if candidate_s is not None),
        default=None,
    )


def make_transport_type_error(transport: object, client_name: str, expected_type: str) -> InitError:
    """Return the error for a sync transport or body used with the async client, or the reverse."""
    return InitError(
        f"`transport` of {client_name} must be an {expected_type} whose response streams match the client "
        f"(sync or async), got {type(transport).__name__}. "
        "Pass such a transport, or use the other client class."
    )


def to_modelport_error(
    error: Exception,
    target_url: ParsedUrl,
    request: HttpRequest,
    timeout_s: float | None,
    *,
    is_reading: bool,
) -> ModelportError:
    """Convert one of `TRANSPORT_ERRORS` to a `ModelportError`."""
    if isinstance(error, ModelportError):
        return error
    if isinstance(error, httpx.ConnectTimeout) and _get_connect_timeout_s(request, timeout_s) != timeout_s:
        return make_connect_timeout_error(target_url, request.connect_timeout_s)
    if isinstance(error, httpx.TimeoutException | TimeoutError):
        return (make_read_timeout_error if is_reading else make_header_timeout_error)(target_url, timeout_s)
    cause = mask_secrets(str(error) or type(error).__name__, request.secrets)
    if isinstance(error, httpx.InvalidURL | httpx.UnsupportedProtocol | httpx.LocalProtocolError):
        return InvalidRequest(
            f"The transport rejected the request to {target_url.name}: {type(error).__name__}."
        )
    if isinstance(error, httpx.ConnectError) and is_out_of_descriptors():
        return make_descriptor_error(target_url)
    if any(isinstance(chained_error, ssl.SSLCertVerificationError) for chained_error in _iter_causes(error)):
        return make_connect_error(target_url, cause, retryable=False)
    return make_read_error(target_url, cause) if is_reading else make_connect_error(target_url, cause)


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


class _HttpxResponse:
    """The base class of httpx responses. It stores a read error, so a later read does not report EOF."""

    def __init__(
        self, response: httpx.Response, target_url: ParsedUrl, request: HttpRequest, abort: Abort
    ) -> None:
        self.status = response.status_code
        self.headers = dict(response.headers.items())
        self._stream: Any = response.stream
        self._body_stream: Any = response.stream
        if response.is_stream_consumed:
            # httpx has already decompressed a body that it has read.
            self.headers.pop("content-encoding", None)
            self._body_stream = httpx.ByteStream(response.content)
        self._target_url = target_url
        self._generation = PROCESS_STATE.generation
        # Set only while this response owns the connection: HTTP/2 multiplexes it, and EOF releases it.
        is_exclusive = (
            response.extensions.get("http_version") == b"HTTP/1.1" and not response.is_stream_consumed
        )
        self._network_stream: Any = response.extensions.get("network_stream") if is_exclusive else None
        self._request = request
        self._abort = abort
        self._error: ModelportError | None = None

    @property
    def _is_readable(self) -> bool:
        return self._error is None and not self._abort.aborted

    def _shut_down_socket(self) -> None:
        """Shut down an unfinished body's socket: a close sends no FIN while a forked child has a copy."""
        if (
            network_stream := self._network_stream
        ) is not None and self._generation == PROCESS_STATE.generation:
            # uvloop's socket wrapper rejects `shutdown` with a TypeError.
            with suppress(OSError, TypeError):
                if (connection := network_stream.get_extra_info("socket")) is not None:
                    connection.shutdown(socket.SHUT_RDWR)

    def _store_error(self, error: Exception, timeout_s: float | None) -> None:
        self._error = to_modelport_error(error, self._target_url, self._request, timeout_s, is_reading=True)

    def _build_read_result(self, chunk: bytes) -> Result[bytes, ModelportError]:
        if self._abort.aborted:
            return Failure(Aborted())
        if not chunk:
            self._network_stream = None
        return Success(chunk) if self._error is None else Failure(self._error)


class BlockingHttpxBackend:
    """A backend over a sync transport, which enforces the timeouts. An abort cannot interrupt its read."""

    def __init__(self, transport: Any, *, owns_transport: bool) -> None:
        self._transport = transport
        self._owns_transport = owns_transport

    async def send_request(
        self, target_url: ParsedUrl, request: HttpRequest, timeout_s: float | None, abort: Abort | None
    ) -> Result[HttpResponse, ModelportError]:
        if hasattr(self._transport, "handle_request"):
            try:
                httpx_request = to_httpx_request(target_url, request, timeout_s)
                response = self._transport.handle_request(httpx_request)
            except TRANSPORT_ERRORS as error:
                is_aborted = abort is not None and abort.aborted
                return Failure(
                    Aborted()
                    if is_aborted
                    else to_modelport_error(error, target_url, request, timeout_s, is_reading=False)
                )
            if isinstance(response, httpx.Response) and hasattr(response.stream, "__iter__"):
                return Success(
                    _BlockingResponse(
                        response, httpx_request.extensions["timeout"], target_url, request, abort or Abort()
                    )
                )
            if hasattr(response, "cr_code"):  # The coroutine of a `MockTransport`'s async handler.
                response.close()
        return Failure(make_transport_type_error(self._transport, "LLM", "httpx.BaseTransport"))

    async def aclose(self) -> None:
        if self._owns_transport:
            self._transport.close()


class _BlockingResponse(_HttpxResponse):
    def __init__(
        self,
        response: httpx.Response,
        timeouts: dict[str, float | None],
        target_url: ParsedUrl,
        request: HttpRequest,
        abort: Abort,
    ) -> None:
        super().__init__(response, target_url, request, abort)
        self._chunks: Iterator[bytes] = iter(self._body_stream)
        self._timeouts = timeouts

    async def read(self, timeout_s: float | None) -> Result[bytes, ModelportError]:
        self._timeouts["read"] = timeout_s
        chunk = b""
        if self._is_readable:
            try:
                chunk = next(filter(None, self._chunks), b"")
            except TRANSPORT_ERRORS as error:
                self._store_error(error, timeout_s)
        return self._build_read_result(chunk)

    async def aclose(self, *, finished: bool = False) -> None:
        stream, self._stream = self._stream, None
        if stream is None:
            return
        try:
            if finished:
                await self._drain_body()
        finally:
            self._error = self._error or Aborted()
            self._shut_down_socket()
            with suppress(*TRANSPORT_ERRORS):
                stream.close()

    async def _drain_body(self) -> None:
        """Read to EOF, because httpcore reuses an HTTP/1.1 connection only after that.

        Its read timeout is fixed when the body starts, so only a socket shutdown can bound this wait.
        """
        if self._network_stream is None:
            return
        shutdown_timer = threading.Timer(DRAIN_TIMEOUT_S, self._shut_down_socket)
        shutdown_timer.start()
        try:
            await self.read(DRAIN_TIMEOUT_S)
        finally:
            shutdown_timer.cancel()


class AsyncHttpxBackend:
    """A backend over an async transport. A timeout or an abort cancels the pending await."""

    def __init__(self, transport: Any, *, owns_transport: bool) -> None:
        self._transport = transport
        self._owns_transport = owns_transport

    async def send_request(
        self, target_url: ParsedUrl, request: HttpRequest, timeout_s: float | None, abort: Abort | None
    ) -> Result[HttpResponse, ModelportError]:
        if hasattr(self._transport, "handle_async_request"):
            abort = abort or Abort()
            try:
                httpx_request = to_httpx_request(target_url, request, timeout_s)
                response = await _await_with_timeout(
                    self._transport.handle_async_request(httpx_request), timeout_s, abort
                )
            except TRANSPORT_ERRORS as error:
                return Failure(
                    Aborted()
                    if abort.aborted
                    else to_modelport_error(error, target_url, request, timeout_s, is_reading=False)
                )
            if isinstance(response, httpx.Response) and hasattr(response.stream, "__aiter__"):
                # httpcore would apply one read timeout to the entire body. `read` applies one per call.
                httpx_request.extensions["timeout"]["read"] = None
                return Success(_AsyncResponse(response, target_url, request, abort))
        return Failure(make_transport_type_error(self._transport, "AsyncLLM", "httpx.AsyncBaseTransport"))

    async def aclose(self) -> None:
        if self._owns_transport:
            await self._transport.aclose()


class _AsyncResponse(_HttpxResponse):
    def __init__(
        self, response: httpx.Response, target_url: ParsedUrl, request: HttpRequest, abort: Abort
    ) -> None:
        super().__init__(response, target_url, request, abort)
        self._chunks: AsyncIterator[bytes] = aiter(self._body_stream)

    async def read(self, timeout_s: float | None) -> Result[bytes, ModelportError]:
        chunk = b""
        if self._is_readable:
            try:
                chunk = await _await_with_timeout(self._read_next_chunk(), timeout_s, self._abort)
            except TRANSPORT_ERRORS as error:
                self._store_error(error, timeout_s)
        return self._build_read_result(chunk)

    async def aclose(self, *, finished: bool = False) -> None:
        stream, self._stream = self._stream, None
        if stream is None:
            return
        try:
            if finished:
                await self.read(DRAIN_TIMEOUT_S)
        finally:
            self._error = self._error or Aborted()
            self._shut_down_socket()
            with suppress(*TRANSPORT_ERRORS):
                await stream.aclose()

    async def _read_next_chunk(self) -> bytes:
        async for chunk in self._chunks:
            if chunk:
                return chunk
        return b""


async def _await_with_timeout[T](awaitable: Awaitable[T], timeout_s: float | None, abort: Abort) -> T:
    """Await `awaitable`. Raise `TimeoutError` after `timeout_s` or on an abort."""
    is_waiting = True

    def expire_timeout() -> None:
        if is_waiting and not timeout_context.expired():
            timeout_context.reschedule(0)

    abort_listener = partial(call_on_loop, asyncio.get_running_loop(), expire_timeout)
    async with asyncio.timeout(timeout_s) as timeout_context:
        abort.subscribe(abort_listener)
        try:
            return await awaitable
        finally:
            is_waiting = False
            abort.unsubscribe(abort_listener)
