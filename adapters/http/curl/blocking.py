"""The default HTTP backend of `LLM`."""

import os
import select
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Final
lazy import socket

import pycurl
from returns.result import Failure, Result

from ....domain.errors import InitError, InvalidRequest, ModelportError
from ....domain.http import HttpRequest
from ....effects.abort import Abort
from ....effects.services import HttpResponse
from ...runtime.workers import PROCESS_STATE
from ..errors import make_connect_error
from ..url import ParsedUrl
from .handle import (
    NO_HANDLE_MESSAGE,
    ConnectionOptions,
    ConnectionOptionsCache,
    EasyHandle,
    close_multis,
    pop_callback_exception,
)
from .transfer import WRONG_CONTEXT_MESSAGE, ReadBatcher, Transfer, register_pool_for_fork


class WakeupSocket:
    """A socket pair that interrupts `select()`. It remains readable after `send_wakeup`.

    A client's streams share one instance, to save descriptors. `send_wakeup` wakes all of them, and those
    that were not cancelled continue with a new instance.
    """

    def __init__(self) -> None:
        self._reader, self._writer = sockets = socket.socketpair()
        self._generation = PROCESS_STATE.generation
        self._is_notified = False
        for pair_socket in sockets:
            weakref.finalize(self, pair_socket.close).atexit = False

    @property
    def is_notified(self) -> bool:
        """Whether `send_wakeup` was called, or the socket was inherited from a parent process."""
        return self._is_notified or self._generation != PROCESS_STATE.generation

    def fileno(self) -> int:
        return self._reader.fileno()

    def send_wakeup(self) -> None:
        """Make the socket readable. Safe from any thread, a signal handler or a finalizer."""
        if not self.is_notified:
            self._is_notified = True
            with suppress(OSError):
                self._writer.send(b"!")


# The permit count of `CURL_SEMAPHORE`. If it is much lower, one CPU-bound thread delays every stream.
MAX_THREADS: Final = 64


class CurlSemaphore:
    """A semaphore that limits the number of threads inside libcurl.

    Such a thread releases and reacquires the GIL several times per read. A thread that waits for the GIL
    wakes every 5 ms, so a thousand of them saturate the CPU, whereas threads blocked here sleep.
    No permit is acquired during a network wait, so the number of concurrent streams is not limited.
    """

    def __init__(self, permit_count: int, timeout_s: float) -> None:
        self._permit_count = permit_count
        self._timeout_s = timeout_s
        self.reset_permits()

    def reset_permits(self) -> None:
        """Restore all permits."""
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(self._permit_count):
            self._permits.put(None)

    def __enter__(self) -> None:
        try:
            self._permits.get(True, self._timeout_s)
        except Empty:  # A thread may never release its permit, such as a daemon thread at exit.
            return

    def __exit__(self, *_exception: object) -> None:
        if self._permits.qsize() < self._permit_count:
            self._permits.put(None)


# With a short `timeout_s`, all waiting threads would bypass the semaphore at peak load.
CURL_SEMAPHORE = CurlSemaphore(MAX_THREADS, timeout_s=30.0)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=CURL_SEMAPHORE.reset_permits)


MAX_POOLED_CONNECTIONS = 8

_POLLIN_MASK: Final = getattr(select, "POLLIN", 1)
_POLLOUT_MASK: Final = getattr(select, "POLLOUT", 4)
_POLL_EVENT_MASKS = {
    pycurl.POLL_IN: _POLLIN_MASK,
    pycurl.POLL_OUT: _POLLOUT_MASK,
    pycurl.POLL_INOUT: _POLLIN_MASK | _POLLOUT_MASK,
}


class SelectPoller:
    """The interface of `select.poll` for Windows, which has only `select`."""

    def __init__(self) -> None:
        self._events_by_fd: dict[int, int] = {}

    def register(self, fd: int, events: int) -> None:
        self._events_by_fd[fd] = events

    def unregister(self, fd: int) -> None:
        del self._events_by_fd[fd]

    def poll(self, timeout_ms: float) -> list[tuple[int, int]]:
        reader_fds = [fd for fd, events in self._events_by_fd.items() if events & _POLLIN_MASK]
        writer_fds = [fd for fd, events in self._events_by_fd.items() if events & _POLLOUT_MASK]
        # Windows reports a failed connect as an exceptional condition.
        ready_lists = select.select(reader_fds, writer_fds, writer_fds, timeout_ms / 1000)
        return [(fd, self._events_by_fd[fd]) for fd in {*fds for fds in ready_lists}]


class BlockingMulti:
    """A multi handle that pools connections between transfers. It reads only during `poll_transfer`."""

    def __init__(self) -> None:
        self.handle = EasyHandle()
        self.generation = PROCESS_STATE.generation
        # `poll` needs no descriptor of its own and has no FD_SETSIZE limit.
        self._poller: SelectPoller = getattr(select, "poll", SelectPoller)()
        self._socket_fds: set[int] = set()
        self._wakeup_socket: WakeupSocket | None = None
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_MAXCONNECTS, MAX_POOLED_CONNECTIONS)
        self._multi.setopt(
            pycurl.M_SOCKETFUNCTION, partial(_on_socket_change, self._poller, self._socket_fds)
        )
        register_pool_for_fork(self)

    def start_transfer(self) -> None:
        self._multi.add_handle(self.handle.curl)

    def restart_transfer(self) -> None:
        """Resend the request on a new connection."""
        self._remove_handle()
        self.handle.require_new_connection()
        self.start_transfer()

    def set_wakeup_socket(self, wakeup_socket: WakeupSocket | None) -> None:
        """Register `wakeup_socket` with the poller, replacing the previous wakeup socket."""
        previous_socket, self._wakeup_socket = self._wakeup_socket, None
        if previous_socket is not None:
            self._poller.unregister(previous_socket.fileno())
        if wakeup_socket is not None:
            self._poller.register(wakeup_socket.fileno(), _POLLIN_MASK)
            self._wakeup_socket = wakeup_socket

    def poll_transfer(self, wait_s: float) -> tuple[int, str] | None:
        """Wait up to `wait_s` for events and process them. Return libcurl's result if the transfer ended."""
        multi = self._multi
        timeout_ms = multi.timeout()
        if timeout_ms >= 0:
            wait_s = min(wait_s, timeout_ms / 1000)
        socket_fds, ready_fds = self._socket_fds, None
        if timeout_ms and (socket_fds or self._wakeup_socket):
            ready_fds = [fd for fd, _ in self._poller.poll(wait_s * 1000) if fd in socket_fds]
        elif timeout_ms:
            time.sleep(wait_s)
        try:
            with CURL_SEMAPHORE:
                for fd in ready_fds or (pycurl.SOCKET_TIMEOUT,):
                    running_count = multi.socket_action(fd, 0)[1]
        except pycurl.error:
            self._raise_callback_exception()
            raise
        if running_count:
            return None
        self._raise_callback_exception()
        failed_results = multi.info_read()[2]
        return failed_results[0][1:] if failed_results else (pycurl.E_OK, "")

    def stop_transfer(self) -> None:
        """End the transfer. Its connection is pooled if it finished, and closed otherwise."""
        self._remove_handle()
        self.handle.clear_request_body()
        self.set_wakeup_socket(None)

    def _remove_handle(self) -> None:
        try:
            self._multi.remove_handle(self.handle.curl)
        finally:
            self._raise_callback_exception()

    def _raise_callback_exception(self) -> None:
        if (error := pop_callback_exception(self._multi)) is not None:
            raise error from None


def close_blocking_multis(multis: Iterable[BlockingMulti]) -> None:
    """Close each of `multis` that this process created."""
    own_multis = [multi for multi in multis if multi.generation == PROCESS_STATE.generation]
    for multi in own_multis:
        multi.handle.curl.close()
    close_multis(multi._multi for multi in own_multis)


def _on_socket_change(
    poller: SelectPoller, socket_fds: set[int], action: int, fd: int, multi: object, _: object
) -> None:
    """Update `poller` for `fd`. `pop_callback_exception` reads `multi` from this frame."""
    if action in _POLL_EVENT_MASKS:
        poller.register(fd, _POLL_EVENT_MASKS[action])
        socket_fds.add(fd)
    elif fd in socket_fds:
        socket_fds.remove(fd)
        poller.unregister(fd)


MAX_IDLE_MULTIS = 64
# The polling interval for an abort when there is no wakeup socket.
ABORT_POLL_INTERVAL_S = 0.04
# Keeps a timeout within the range of the system's timers.
_MAX_WAIT_S = 60.0
_SIGNAL_POLL_INTERVAL_S = 0.5


def _get_main_thread_max_wait_s() -> float:
    """Return the interval at which the main thread polls for signals that do not interrupt a wait.

    These are all signals on Windows, and otherwise those that another thread received. A process with one
    thread does not poll, because each wakeup costs about a fifth of a request's CPU.
    """
    if os.name == "nt":
        return ABORT_POLL_INTERVAL_S
    return _SIGNAL_POLL_INTERVAL_S if threading.active_count() > 1 else _MAX_WAIT_S


class BlockingCurlBackend:
    """A backend with one `BlockingMulti` per transfer, so threads share no libcurl state."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.transfers: set[_BlockingTransfer] = set()
        self._options_cache = ConnectionOptionsCache(env)
        self._idle_multis: list[BlockingMulti] = []
        self._is_closed = False
        self._wakeup_socket: WakeupSocket | None = None
        weakref.finalize(self, close_blocking_multis, _drain_multis(self._idle_multis)).atexit = False

    async def send_request(
        self, target_url: ParsedUrl, request: HttpRequest, timeout_s: float | None, abort: Abort | None
    ) -> Result[HttpResponse, ModelportError]:
        try:
            options = self._options_cache.get_options(target_url)
            multi = self._acquire_multi()
        except InitError as error:
            return Failure(error.with_traceback(None))  # Its frames reference the environment.
        except pycurl.error:
            return Failure(make_connect_error(target_url, NO_HANDLE_MESSAGE))
        return _BlockingTransfer(self, multi, options, target_url, abort).send_request(request, timeout_s)

    async def aclose(self) -> None:
        self._is_closed = True
        for transfer in self.transfers.copy():
            transfer.cancel_transfer()
        self._wakeup_socket = None
        close_blocking_multis(_drain_multis(self._idle_multis))

    def get_wakeup_socket(self) -> WakeupSocket | None:
        """Return an unnotified wakeup socket. Polling for aborts in 1,000 threads would saturate a core."""
        wakeup_socket = self._wakeup_socket
        if wakeup_socket is None or wakeup_socket.is_notified:
            try:
                wakeup_socket = self._wakeup_socket = WakeupSocket()
            except OSError:  # Out of descriptors. An open stream falls back to polling.
                return None
        return wakeup_socket

    def release_multi(self, multi: BlockingMulti) -> None:
        if self._is_closed or len(self._idle_multis) >= MAX_IDLE_MULTIS:
            close_blocking_multis([multi])
        else:
            self._idle_multis.append(multi)

    def _acquire_multi(self) -> BlockingMulti:
        while True:
            try:
                multi = self._idle_multis.pop()
            except IndexError:
                return BlockingMulti()
            if multi.generation == PROCESS_STATE.generation:
                return multi


def _drain_multis(multis: list[BlockingMulti]) -> Iterator[BlockingMulti]:
    """Pop each of `multis`, which other threads may also pop from."""
    with suppress(IndexError):
        while True:
            yield multis.pop()


class _BlockingTransfer(Transfer):
    """A transfer whose multi is guarded by `_lock`. On cancellation, the lock's owner releases the multi."""

    def __init__(
        self,
        backend: BlockingCurlBackend,
        multi: BlockingMulti,
        options: ConnectionOptions,
        target_url: ParsedUrl,
        abort: Abort | None,
    ) -> None:
        super().__init__(multi.handle, options, target_url, abort)
        self._backend = backend
        self._multi = multi
        self._lock = threading.Lock()
        # A batched read sleeps on this lock. `cancel_transfer` releases it, which is signal-safe.
        self._sleep_lock = threading.Lock()
        self._is_corrupted = False
        self._main_thread_id = threading.main_thread().ident
        self._wakeup_socket: WakeupSocket | None = None

    def send_request(
        self, request: HttpRequest, timeout_s: float | None
    ) -> Result[HttpResponse, ModelportError]:
        self._handle.set_request(
            self._options, self._target_url, request, self._header_lines.append, self._chunks.append
        )
        self._multi.start_transfer()
        self._backend.transfers.add(self)
        if self._abort is not None:
            self._abort.subscribe(self.cancel_transfer)
        self._wait_for_data(timeout_s)
        return self._build_response()

    async def read(self, timeout_s: float | None) -> Result[bytes, ModelportError]:
        if self._multi.generation != PROCESS_STATE.generation and not self.is_done:
            return Failure(InvalidRequest(WRONG_CONTEXT_MESSAGE))
        if not self._chunks and not self.is_done:
            self._wait_for_data(timeout_s)
        return self._pop_data()

    def cancel_transfer(self) -> None:
        self._is_cancelled = True
        if self.is_done or self._multi.generation != PROCESS_STATE.generation:
            return
        if self._lock.acquire(False):
            try:
                self._end_transfer()
            finally:
                self._lock.release()
            return
        with suppress(RuntimeError):  # No batched read has acquired it.
            self._sleep_lock.release()
        if (wakeup_socket := self._wakeup_socket) is not None:
            wakeup_socket.send_wakeup()

    def close(self) -> None:
        self.cancel_transfer()

    def _wait_for_data(self, timeout_s: float | None) -> None:
        """Block until the headers are complete or, after that, until body data arrives."""
        try:
            with self._lock:
                self._poll_until_data(timeout_s)
        except BaseException:
            # A signal handler may have raised inside a libcurl callback.
            self._is_cancelled = self._is_corrupted = True
            raise
        finally:
            if self._is_cancelled:
                self.cancel_transfer()

    def _poll_until_data(self, timeout_s: float | None) -> None:
        multi, is_reading_body = self._multi, self._response_head is not None
        remaining_s = inf if timeout_s is None else max(timeout_s, 0)
        deadline = monotonic() + remaining_s
        if self.batcher is not None and self.batcher.start_batch(timeout_s):
            self._read_batch(self.batcher)
            if self._chunks:
                return
            remaining_s = max(deadline - monotonic(), 0)
        is_main_thread = threading.get_ident() == self._main_thread_id
        max_wait_s = _get_main_thread_max_wait_s() if is_main_thread else _MAX_WAIT_S
        while not self.is_done:
            # Set `_wakeup_socket` before reading `_is_cancelled`. `cancel_transfer` uses the reverse order,
            # so no abort is missed.
            if (wakeup_socket := self._wakeup_socket) is None or wakeup_socket.is_notified:
                wakeup_socket = self._wakeup_socket = self._backend.get_wakeup_socket()
                multi.set_wakeup_socket(wakeup_socket)
            if self._is_cancelled:
                return
            curl_result = multi.poll_transfer(
                min(remaining_s, max_wait_s if wakeup_socket else ABORT_POLL_INTERVAL_S)
            )
            if curl_result is not None:
                self.on_result(*curl_result)
            elif self._chunks if is_reading_body else self._try_parse_headers():
                return
            elif (remaining_s := deadline - monotonic()) <= 0:
                self._fail_with_timeout(timeout_s)

    def _read_batch(self, batcher: ReadBatcher) -> None:
        self._sleep_lock.acquire(False)
        while not self._is_cancelled:
            self._sleep_lock.acquire(timeout=batcher.interval_s)
            if not self._poll_batch(batcher):
                return

    def _receive_available_data(self) -> None:
        if (curl_result := self._multi.poll_transfer(0)) is not None:
            self.on_result(*curl_result)

    def _resend_request(self) -> None:
        self._multi.restart_transfer()

    def _release_handle(self) -> None:
        self._backend.transfers.discard(self)
        self._wakeup_socket = None
        if self._is_corrupted:
            # After a failed callback, libcurl's error would replace the caller's exception.
            with suppress(pycurl.error):
                self._multi.stop_transfer()
            close_blocking_multis([self._multi])
        else:
            self._multi.stop_transfer()
            self._backend.release_multi(self._multi)
