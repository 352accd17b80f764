"""One libcurl transfer: its state, the schedule of its batched reads, and its response."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping
from math import inf
from time import monotonic
from typing import Any, Final
lazy import ctypes

import pycurl
from returns.result import Failure, Result, Success

from ....domain.errors import Aborted, ModelportError
from ....effects.abort import Abort
from ....effects.services import HttpResponse
from ..client import DRAIN_TIMEOUT_S
from ..errors import make_connect_error, make_header_timeout_error, make_read_timeout_error
from ..url import ParsedUrl
from .handle import ConnectionOptions, EasyHandle

# The first reads are not delayed, so that a reply of a few chunks has no added latency.
_IMMEDIATE_READ_COUNT: Final = 3
# The polling interval is the added latency. These constants limit it to 25 ms, or 2% of the call's duration.
_MIN_POLL_INTERVAL_S: Final = 0.023
_POLL_INTERVAL_FRACTION: Final = 0.018
_MAX_BATCH_DURATION_S: Final = 1.0
# After a poll of this size, the next is not delayed: a full socket buffer would slow the server.
LARGE_POLL_BYTES: Final = 32 * 1024


class ReadBatcher:
    """The scheduler of a transfer's socket polls, and of the batches that it returns for parsing.

    A wakeup costs more CPU than parsing a delta, so the socket is polled at intervals. A batch ends when a
    poll receives no data, or after `_MAX_BATCH_DURATION_S`. `elapsed_s` is the time since the call started.
    """

    __slots__ = ("_batch_deadline", "_immediate_read_count", "_started_at", "interval_s")

    def __init__(self, elapsed_s: float) -> None:
        self._started_at = monotonic() - elapsed_s
        self._immediate_read_count = _IMMEDIATE_READ_COUNT
        self._batch_deadline = 0.0
        self.interval_s = 0.0

    def start_batch(self, timeout_s: float | None) -> bool:
        """Start a batch that ends within `timeout_s`. Return `False` if this read must not be delayed."""
        if self._immediate_read_count:
            self._immediate_read_count -= 1
            return False
        now = monotonic()
        max_batch_s = min(_MAX_BATCH_DURATION_S, inf if timeout_s is None else timeout_s / 2)
        self._batch_deadline = now + max_batch_s
        self.interval_s = min(
            max(_MIN_POLL_INTERVAL_S, (now - self._started_at) * _POLL_INTERVAL_FRACTION), max_batch_s
        )
        return True

    def record_poll(self, byte_count: int) -> bool:
        """Record a poll that received `byte_count` bytes, and return whether the batch continues."""
        if byte_count >= LARGE_POLL_BYTES:
            self._immediate_read_count = _IMMEDIATE_READ_COUNT
            return False
        return byte_count > 0 and monotonic() < self._batch_deadline


# libcurl reads a limited number of TLS records for each call, so one poll may need several calls.
_MAX_CALLS_PER_POLL = 64
WRONG_CONTEXT_MESSAGE = (
    "A stream can be read only in the process and the event loop that opened it. Start a new call."
)


class Transfer(ABC):
    """The received data and the result of one request. A subclass implements its backend's waits."""

    def __init__(
        self, handle: EasyHandle, options: ConnectionOptions, target_url: ParsedUrl, abort: Abort | None
    ) -> None:
        self.is_done = False
        self.batcher: ReadBatcher | None = None
        self._handle = handle
        self._options = options
        self._target_url = target_url
        self._abort = abort
        self._is_cancelled = False
        self._is_running = True  # Until libcurl reports a result.
        self._header_lines: list[bytes] = []
        self._chunks: list[bytes] = []
        self._response_head: tuple[int, dict[str, str]] | None = None
        self._error: ModelportError | None = None

    @abstractmethod
    async def read(self, timeout_s: float | None) -> Result[bytes, ModelportError]: ...

    @abstractmethod
    def close(self) -> None:
        """End the transfer immediately. Not safe in a signal handler or a finalizer."""

    @abstractmethod
    def cancel_transfer(self) -> None:
        """Request the end of the transfer. Safe from any thread, a signal handler or a finalizer."""

    @abstractmethod
    def _release_handle(self) -> None:
        """Return the handle to its pool."""

    @abstractmethod
    def _resend_request(self) -> None:
        """Resend the request on a new connection."""

    @abstractmethod
    def _receive_available_data(self) -> None:
        """Run libcurl once, without waiting."""

    def on_result(self, result_code: int, error_message: str) -> None:
        """End the transfer with libcurl's `result_code` and `error_message`, or resend its request."""
        # The handle rejected a resend on a pooled connection.
        if result_code == pycurl.E_ABORTED_BY_CALLBACK:
            self._resend_request()
            return
        self._is_running = False
        has_headers = self._try_parse_headers()
        self._end_transfer(
            self._handle.convert_error(
                result_code, error_message, self._options, self._target_url, is_reading=has_headers
            )
            if result_code
            else None
        )

    def _poll_batch(self, batcher: ReadBatcher) -> bool:
        """Buffer the data that has arrived, and return whether the batch continues."""
        chunks = self._chunks
        byte_count = 0
        for _ in range(_MAX_CALLS_PER_POLL):
            chunk_count = len(chunks)
            if not self.is_done:
                self._receive_available_data()
            byte_count += sum(map(len, chunks[chunk_count:]))
            if len(chunks) == chunk_count or byte_count >= LARGE_POLL_BYTES:
                break
        return not (self.is_done or self._is_cancelled) and batcher.record_poll(byte_count)

    def _fail_with_timeout(self, timeout_s: float | None) -> None:
        self._end_transfer(
            (make_read_timeout_error if self._response_head else make_header_timeout_error)(
                self._target_url, timeout_s
            )
        )

    def _end_transfer(self, error: ModelportError | None = None) -> None:
        if self.is_done:
            return
        self._error = error
        self.is_done = True
        if self._abort is not None:
            self._abort.unsubscribe(self.cancel_transfer)
        if self._is_running:
            self._handle.shut_down_socket()
        self._release_handle()

    def _try_parse_headers(self) -> bool:
        """Parse the buffered header lines, if not yet parsed, and return whether they are complete."""
        if self._response_head is None and self._header_lines:
            self._response_head = self._handle.parse_headers(self._header_lines)
        return self._response_head is not None

    def _build_response(self) -> Result[HttpResponse, ModelportError]:
        if self._is_cancelled:
            return Failure(Aborted())
        if self._response_head is None:
            return Failure(
                self._error or make_connect_error(self._target_url, "the response headers are truncated")
            )
        return Success(_CurlResponse(self, *self._response_head))

    def _pop_data(self) -> Result[bytes, ModelportError]:
        """Return the buffered data. Precedence is an abort, then buffered data, then an error.

        A batch is returned even after an abort, because it belongs to the partial reply.
        """
        if self._is_cancelled or (self._abort is not None and self._abort.aborted):
            batcher, self.batcher = self.batcher, None
            if batcher is None or not self._chunks:
                return Failure(Aborted())
        if not self._chunks and self._error is not None:
            return Failure(self._error)
        buffered_bytes = b"".join(self._chunks)
        self._chunks.clear()
        return Success(buffered_bytes)


class _CurlResponse:
    """A response that only the caller references, so garbage collection releases its connection."""

    __slots__ = ("_transfer", "headers", "status")

    def __init__(self, transfer: Transfer, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self.headers = headers
        self._transfer = transfer

    def read(self, timeout_s: float | None) -> Coroutine[Any, Any, Result[bytes, ModelportError]]:
        return self._transfer.read(timeout_s)

    def batch_reads(self, elapsed_s: float) -> None:
        self._transfer.batcher = ReadBatcher(elapsed_s)

    async def aclose(self, *, finished: bool = False) -> None:
        transfer = self._transfer
        transfer.batcher = None
        if finished and self.headers.get("connection") != "close":
            # At most three reads: unread data, a trailing marker and EOF.
            for _ in range(3):
                if not transfer.is_done:
                    await transfer.read(DRAIN_TIMEOUT_S)
        transfer.close()

    def __del__(self) -> None:
        if not self._transfer.is_done:
            self._transfer.cancel_transfer()


_CONNECTION_POOLS: weakref.WeakSet[object] = weakref.WeakSet()


def register_pool_for_fork(pool: object) -> None:
    """Leak `pool` in a forked child: freeing it would make libcurl shut down the parent's TLS sessions."""
    _CONNECTION_POOLS.add(pool)


def _leak_pools() -> None:
    for pool in list(_CONNECTION_POOLS):
        # A leaked reference also survives interpreter finalization.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    _CONNECTION_POOLS.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_pools)
