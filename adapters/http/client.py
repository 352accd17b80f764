"""The Http service of both clients: validation, backend selection, redirects and decompression."""

import threading
import zlib
from abc import ABC, abstractmethod
from binascii import b2a_base64
from collections.abc import Callable, Mapping
from typing import Any, Protocol
from urllib.parse import unquote_to_bytes, urljoin

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...domain.errors import Aborted, APIError, InvalidRequest, ModelportError
from ...domain.http import HttpRequest, is_descriptor_error
from ...effects.abort import Abort
from ...effects.services import HttpResponse
from .errors import make_descriptor_error, make_read_error
from .url import DEFAULT_PORTS, ParsedUrl, parse_url, validate_headers
lazy from .curl.asynchronous import AsyncCurlBackend
lazy from .curl.blocking import BlockingCurlBackend
lazy from .httpx_backend import AsyncHttpxBackend, BlockingHttpxBackend

MAX_READ_BYTES = 1024 * 1024

_GZIP_OR_ZLIB_WBITS = 32 + zlib.MAX_WBITS
_CONTENT_ENCODINGS = frozenset({"gzip", "x-gzip", "deflate", "br", "zstd", "compress"})


def decompress_response(response: HttpResponse, target_url: ParsedUrl) -> HttpResponse:
    """Wrap `response` in a decoder for each compression format in its `content-encoding` header."""
    for encoding in reversed(response.headers["content-encoding"].lower().split(",")[-4:]):
        if encoding.strip() in _CONTENT_ENCODINGS:
            response = _DecompressedResponse(response, encoding.strip(), target_url)
    return response


class _DecompressedResponse:
    """A decompressing response. Reads return at most `MAX_READ_BYTES`, to bound a decompression bomb."""

    def __init__(self, response: HttpResponse, encoding: str, target_url: ParsedUrl) -> None:
        self.status = response.status
        self.headers = response.headers
        self._response = response
        self._encoding = encoding
        self._target_url = target_url
        self._inflater: zlib._Decompress | None = None
        self._compressed_bytes = b""
        self._has_more_output = False

    async def read(self, timeout_s: float | None) -> Result[bytes, ModelportError]:
        while True:
            if not self._compressed_bytes and not self._has_more_output:
                read_result = await self._response.read(timeout_s)
                if not is_successful(read_result):
                    return read_result
                if not read_result.unwrap():
                    is_complete = self._inflater is None or self._inflater.eof
                    return (
                        read_result
                        if is_complete
                        else Failure(make_read_error(self._target_url, "its compressed data is truncated"))
                    )
                self._compressed_bytes = read_result.unwrap()
            try:
                if decompressed_bytes := self._decompress_chunk():
                    return Success(decompressed_bytes)
            except zlib.error:
                message = (
                    f"Could not decode the {self._encoding} response from {self._target_url.name}. "
                    "Expected valid gzip or deflate data. Check the accept-encoding header, if it is set."
                )
                return Failure(APIError(message, status=self.status))

    def batch_reads(self, elapsed_s: float) -> None:
        if hasattr(self._response, "batch_reads"):
            self._response.batch_reads(elapsed_s)

    async def aclose(self, *, finished: bool = False) -> None:
        await self._response.aclose(finished=finished)

    def _decompress_chunk(self) -> bytes:
        if self._inflater is None or self._inflater.eof:
            # Some servers send "deflate" with no zlib header, whose low four bits are always 8.
            is_raw_deflate = self._encoding == "deflate" and self._compressed_bytes[0] & 0x0F != 8
            self._inflater = zlib.decompressobj(-zlib.MAX_WBITS if is_raw_deflate else _GZIP_OR_ZLIB_WBITS)
        inflater = self._inflater
        decompressed_bytes = inflater.decompress(self._compressed_bytes, MAX_READ_BYTES)
        self._compressed_bytes = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        self._has_more_output = len(decompressed_bytes) == MAX_READ_BYTES and not inflater.eof
        return decompressed_bytes


MAX_REDIRECT_COUNT = 5
# The timeout for EOF after a stream's end marker. Reading to EOF makes the connection reusable.
DRAIN_TIMEOUT_S = 0.025

_REDIRECT_STATUSES = frozenset({301, 302, 303, 307, 308})


class HttpBackend(Protocol):
    """A backend that sends one validated request, without following redirects or decompressing."""

    async def send_request(
        self, target_url: ParsedUrl, request: HttpRequest, timeout_s: float | None, abort: Abort | None
    ) -> Result[HttpResponse, ModelportError]: ...

    async def aclose(self) -> None: ...


class HttpClient(ABC):
    """The base Http service. `transport` is an httpx transport; `mounts` maps URL schemes to factories."""

    def __init__(
        self,
        transport: Any = None,
        env: Mapping[str, str] | None = None,
        mounts: Mapping[str, Callable[[], Any]] | None = None,
    ) -> None:
        self._transport = transport
        self._env = {} if env is None else env
        self._mounts = mounts or {}
        self._backends: dict[str, HttpBackend] = {}
        self._build_lock = threading.Lock()

    @abstractmethod
    def _create_default_backend(self) -> HttpBackend: ...

    @abstractmethod
    def _create_httpx_backend(self, transport: Any, *, owns_transport: bool) -> HttpBackend: ...

    async def send(
        self, request: HttpRequest, *, timeout_s: float | None, abort: Abort | None = None
    ) -> Result[HttpResponse, ModelportError]:
        target_url = parse_url(request.url)
        if target_url is None or not (
            target_url.scheme in DEFAULT_PORTS or target_url.scheme in self._mounts
        ):
            message = "The URL is not valid. Set baseURL in the format https://host/path or http://host:port."
            return Failure(InvalidRequest(message))
        try:
            headers = validate_headers(request.headers)
        except InvalidRequest as error:
            return Failure(error.with_traceback(None))  # Its frames reference the header values.
        if target_url.userinfo:
            basic_credentials = b2a_base64(unquote_to_bytes(target_url.userinfo), newline=False).decode()
            headers = {"authorization": f"Basic {basic_credentials}", **headers}
        if headers is not request.headers:
            request = evolve(request, headers=headers)

        for _ in range(MAX_REDIRECT_COUNT + 1):
            if abort is not None and abort.aborted:
                return Failure(Aborted())
            try:
                backend = self._backends.get(target_url.scheme) or self._build_backend(target_url.scheme)
                result = await backend.send_request(target_url, request, timeout_s, abort)
            except OSError as error:  # A lazy import and an event loop's selector need descriptors too.
                if not is_descriptor_error(error):
                    raise
                return Failure(make_descriptor_error(target_url))
            if not is_successful(result):
                return result
            response = result.unwrap()
            if response.status not in _REDIRECT_STATUSES:
                is_encoded = "content-encoding" in response.headers
                return Success(decompress_response(response, target_url)) if is_encoded else result
            await response.aclose()
            try:
                target_url = _resolve_redirect(target_url, request.method, response)
            except APIError as error:
                return Failure(error.with_traceback(None))
        message = (
            f"{target_url.name} redirected the request more than {MAX_REDIRECT_COUNT} times. Check baseURL."
        )
        return Failure(APIError(message, status=response.status))

    async def aclose(self) -> None:
        backends, self._backends = self._backends, {}
        for backend in set(backends.values()):
            await backend.aclose()

    def _build_backend(self, scheme: str) -> HttpBackend:
        with self._build_lock:
            if scheme in self._backends:
                return self._backends[scheme]
            if scheme in self._mounts:
                backend = self._backends[scheme] = self._create_httpx_backend(
                    self._mounts[scheme](), owns_transport=True
                )
                return backend
            transport = self._transport
            backend = (
                self._create_default_backend()
                if transport is None
                else self._create_httpx_backend(transport, owns_transport=False)
            )
            self._backends.update(dict.fromkeys(DEFAULT_PORTS.keys() - self._mounts.keys(), backend))
            return backend


def _resolve_redirect(target_url: ParsedUrl, method: str, response: HttpResponse) -> ParsedUrl:
    """Return the redirect's URL. Raise `APIError` if it changes the origin or would drop a POST body."""
    location = response.headers.get("location")
    try:
        redirect_url = parse_url(urljoin(target_url.url, location)) if location else None
    except ValueError:
        redirect_url = None
    if redirect_url is None:
        reason = "with no valid location"
    elif redirect_url.origin != target_url.origin:
        reason = f"to another origin, {redirect_url.origin}, where credentials are not sent"
    elif response.status < 307 and method != "GET":
        reason = "that would drop the request's body"
    else:
        return redirect_url
    message = f"{target_url.name} responded with a redirect ({response.status}) {reason}."
    raise APIError(f"{message} Set baseURL to the final URL.", status=response.status)


class BlockingHttp(HttpClient):
    """The Http service of `LLM`. It never suspends, and imports its backend on the first send."""

    def _create_default_backend(self) -> HttpBackend:
        return BlockingCurlBackend(self._env)

    def _create_httpx_backend(self, transport: Any, *, owns_transport: bool) -> HttpBackend:
        return BlockingHttpxBackend(transport, owns_transport=owns_transport)


class AsyncHttp(HttpClient):
    """The Http service of `AsyncLLM`, for any number of loops. It imports its backend on the first send."""

    def _create_default_backend(self) -> HttpBackend:
        return AsyncCurlBackend(self._env)

    def _create_httpx_backend(self, transport: Any, *, owns_transport: bool) -> HttpBackend:
        return AsyncHttpxBackend(transport, owns_transport=owns_transport)
