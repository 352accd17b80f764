"""The default HTTP backend of `AsyncLLM`."""

import asyncio
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from typing import Any, Protocol

import pycurl
from returns.result import Failure, Result

from ....domain.errors import InitError, InvalidRequest, ModelportError
from ....domain.http import HttpRequest
from ....effects.abort import Abort
from ....effects.services import HttpResponse
from ...runtime.tasks import call_on_loop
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
lazy from .select_thread import SelectThread

MAX_IDLE_CONNECTIONS = 100


class ActiveTransfer(Protocol):
    """The interface of a transfer that `AsyncMulti` uses. `deadline` is in `loop.time()` seconds."""

    deadline: float

    def on_result(self, result_code: int, error_message: str) -> None: ...

    def on_timeout(self) -> None: ...

    def set_exception(self, error: BaseException) -> None: ...

    def close(self) -> None: ...


class DeadlineTimer:
    """One timer for many deadlines. Only an earlier deadline reschedules it; others cost one comparison."""

    def __init__(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
        self._loop = loop
        self._callback = callback
        self._deadline = inf
        self._timer: asyncio.TimerHandle | None = None

    def schedule_callback(self, deadline: float) -> None:
        if deadline < self._deadline:
            self.cancel_timer()
            self._deadline, self._timer = deadline, self._loop.call_at(deadline, self._on_timer)

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._deadline, self._timer = inf, None

    def _on_timer(self) -> None:
        self._deadline, self._timer = inf, None
        self._callback()


class AsyncMulti:
    """A multi handle, used only on its event loop's thread. Idle connections are not watched by the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.generation = PROCESS_STATE.generation
        self.transfers: dict[pycurl.Curl, ActiveTransfer] = {}
        self.deadline_timer = DeadlineTimer(loop, self._expire_transfers)
        self._curl_timer = DeadlineTimer(loop, self.process_events)
        self._idle_handles: list[EasyHandle] = []
        self._events_by_socket: dict[int, int] = {}
        # The events that libcurl waits for on each socket that `suspend_socket` removed from the watcher.
        self._suspended_sockets: dict[int, int] = {}
        self._watcher: Any = loop
        self._multi = pycurl.CurlMulti()
        self._multi.setopt(pycurl.M_SOCKETFUNCTION, self._on_socket_change)
        register_pool_for_fork(self)

    def acquire_handle(self) -> EasyHandle:
        return self._idle_handles.pop() if self._idle_handles else EasyHandle()

    def start_transfer(self, handle: EasyHandle, transfer: ActiveTransfer) -> None:
        self._multi.add_handle(handle.curl)
        self.transfers[handle.curl] = transfer
        # libcurl's limit counts busy connections too, and only ever closes idle ones.
        self._multi.setopt(pycurl.M_MAXCONNECTS, len(self.transfers) + MAX_IDLE_CONNECTIONS)
        self.process_events()

    def restart_transfer(self, handle: EasyHandle) -> None:
        """Resend the request of `handle` on a new connection, at the next `process_events` call."""
        self._multi.remove_handle(handle.curl)
        handle.require_new_connection()
        self._multi.add_handle(handle.curl)

    def stop_transfer(self, handle: EasyHandle) -> None:
        """Remove `handle`. Its connection is pooled if the transfer finished, and closed otherwise."""
        transfer = self.transfers.pop(handle.curl)
        with suppress(pycurl.error):  # It fails only after a failed socket callback.
            self._multi.remove_handle(handle.curl)
        if (error := pop_callback_exception(self._multi)) is not None:
            transfer.set_exception(error)
            self._fail_all_transfers(error)
            return
        self._multi.setopt(pycurl.M_MAXCONNECTS, len(self.transfers) + MAX_IDLE_CONNECTIONS)
        if len(self._idle_handles) < MAX_IDLE_CONNECTIONS:
            handle.clear_request_body()
            self._idle_handles.append(handle)
        else:
            handle.curl.close()

    def suspend_socket(self, fd: int) -> None:
        """Stop watching `fd`, until `resume_socket` is called or libcurl changes its events."""
        if events := self._events_by_socket.get(fd):
            self._on_socket_change(pycurl.POLL_REMOVE, fd, self._multi, None)
            self._suspended_sockets[fd] = events

    def resume_socket(self, fd: int) -> None:
        if events := self._suspended_sockets.get(fd):
            self._on_socket_change(events, fd, self._multi, None)

    def process_events(self, fd: int = pycurl.SOCKET_TIMEOUT) -> None:
        """Run libcurl for the ready socket `fd` and for its expired timers."""
        try:
            if self._multi.socket_action(fd, 0)[1] < len(self.transfers):
                self._dispatch_results()
            if self._watcher is not None and (timeout_ms := self._multi.timeout()) >= 0:
                self._curl_timer.schedule_callback(self.loop.time() + timeout_ms / 1000)
        except BaseException as error:
            # A signal handler raised `error` inside libcurl. Pass it to the readers: the loop only logs it.
            has_transfers = bool(self.transfers)
            self._fail_all_transfers(pop_callback_exception(self._multi) or error)
            if not (has_transfers and isinstance(error, Exception)):
                raise

    def _dispatch_results(self) -> None:
        _, successful_handles, failed_results = self._multi.info_read()
        for curl, result_code, error_message in [
            *((curl, pycurl.E_OK, "") for curl in successful_handles),
            *failed_results,
        ]:
            if (transfer := self.transfers.get(curl)) is not None:
                transfer.on_result(result_code, error_message)

    def _fail_all_transfers(self, error: BaseException) -> None:
        """Raise `error` in the reader of each transfer, and close this multi so that it is replaced."""
        if isinstance(error, Exception):
            for transfer in self.transfers.values():
                transfer.set_exception(error)
        self.close()
        self.generation = -1

    def close(self) -> None:
        """Close all transfers and handles. Call it on the loop's thread, or when the loop is stopped."""
        for transfer in list(self.transfers.values()):
            transfer.close()
        self.deadline_timer.cancel_timer()
        self._curl_timer.cancel_timer()
        for fd in list(self._events_by_socket):
            self._on_socket_change(pycurl.POLL_REMOVE, fd, self._multi, None)
        while self._idle_handles:
            self._idle_handles.pop().curl.close()
        watcher, self._watcher = self._watcher, None
        close_multis([self._multi] if watcher is not None else [])
        if watcher is not self.loop and watcher is not None:
            watcher.close()

    def call_threadsafe(self, callback: Callable[[], None]) -> None:
        """Run `callback` on the loop's thread. Safe from any thread, a signal handler or a finalizer."""
        if self.generation != PROCESS_STATE.generation:
            return
        if self.loop.is_closed():
            callback()
        else:
            call_on_loop(self.loop, callback)

    def _expire_transfers(self) -> None:
        now = self.loop.time()
        for transfer in [transfer for transfer in self.transfers.values() if transfer.deadline <= now]:
            transfer.on_timeout()
        self.deadline_timer.schedule_callback(
            min((transfer.deadline for transfer in self.transfers.values()), default=inf)
        )

    def _on_socket_change(self, action: int, fd: int, multi: object, _: object) -> None:
        """Update the watcher for `fd`. `pop_callback_exception` reads `multi` from this frame."""
        if self._watcher is None or self.loop.is_closed():
            return
        events = 0 if action == pycurl.POLL_REMOVE else action
        old_events = self._events_by_socket.pop(fd, 0)
        self._suspended_sockets.pop(fd, None)
        try:
            self._update_watcher(fd, old_events, events)
        except NotImplementedError:
            self._watcher = SelectThread(self.loop)
            self._update_watcher(fd, old_events, events)
        if events:
            self._events_by_socket[fd] = events

    def _update_watcher(self, fd: int, old_events: int, events: int) -> None:
        added_events, removed_events = events & ~old_events, old_events & ~events
        if added_events & pycurl.POLL_IN:
            self._watcher.add_reader(fd, self.process_events, fd)
        if added_events & pycurl.POLL_OUT:
            self._watcher.add_writer(fd, self.process_events, fd)
        if removed_events & pycurl.POLL_IN:
            self._watcher.remove_reader(fd)
        if removed_events & pycurl.POLL_OUT:
            self._watcher.remove_writer(fd)


MAX_UNREAD_BYTES = 256 * 1024
MAX_IDLE_LOOPS = 8

type MultisByLoop = dict[asyncio.AbstractEventLoop, AsyncMulti]


class AsyncCurlBackend:
    """A backend with one `AsyncMulti` per event loop. Creating one closes the multis of closed loops."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._options_cache = ConnectionOptionsCache(env)
        self._multis: MultisByLoop = {}
        weakref.finalize(self, _close_all_multis, self._multis).atexit = False

    async def send_request(
        self, target_url: ParsedUrl, request: HttpRequest, timeout_s: float | None, abort: Abort | None
    ) -> Result[HttpResponse, ModelportError]:
        try:
            options = self._options_cache.get_options(target_url)
            transfer = _AsyncTransfer(self, self._get_multi(), options, target_url, abort)
        except InitError as error:
            return Failure(error.with_traceback(None))  # Its frames reference the environment.
        except pycurl.error:
            return Failure(make_connect_error(target_url, NO_HANDLE_MESSAGE))
        return await transfer.send_request(request, timeout_s)

    async def aclose(self) -> None:
        multi = self._multis.pop(asyncio.get_running_loop(), None)
        if multi is not None and multi.generation == PROCESS_STATE.generation:
            multi.close()
        _close_all_multis(self._multis)

    def _get_multi(self) -> AsyncMulti:
        loop = asyncio.get_running_loop()
        multi = self._multis.get(loop)
        if multi is None or multi.generation != PROCESS_STATE.generation:
            for existing_multi in self._multis.copy().values():
                is_idle = not (existing_multi.loop.is_running() or existing_multi.transfers)
                if existing_multi.loop.is_closed() or (is_idle and len(self._multis) > MAX_IDLE_LOOPS):
                    _close_loop_multi(self._multis, existing_multi.loop)
            multi = self._multis[loop] = AsyncMulti(loop)
        return multi


def _close_all_multis(multis: MultisByLoop) -> None:
    for loop in multis.copy():
        _close_loop_multi(multis, loop)


def _close_loop_multi(multis: MultisByLoop, loop: asyncio.AbstractEventLoop) -> None:
    if multi := multis.pop(loop, None):
        multi.call_threadsafe(multi.close)


class _AsyncTransfer(Transfer):
    """A transfer that buffers incoming data, and pauses libcurl above `MAX_UNREAD_BYTES`."""

    def __init__(
        self,
        backend: AsyncCurlBackend,
        multi: AsyncMulti,
        options: ConnectionOptions,
        target_url: ParsedUrl,
        abort: Abort | None,
    ) -> None:
        super().__init__(multi.acquire_handle(), options, target_url, abort)
        self.deadline = inf
        self._backend: AsyncCurlBackend | None = (
            backend  # Prevents the backend's finalizer from closing `multi`.
        )
        self._multi = multi
        self._unread_byte_count = 0
        self._is_paused = False
        self._batch_timer: asyncio.TimerHandle | None = None
        self._exception: BaseException | None = None
        self._timeout_s: float | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def send_request(
        self, request: HttpRequest, timeout_s: float | None
    ) -> Result[HttpResponse, ModelportError]:
        self._handle.set_request(
            self._options, self._target_url, request, self._on_header_line, self._on_body_chunk
        )
        try:
            self._multi.start_transfer(self._handle, self)
            if self._abort is not None and not self.is_done:
                self._abort.subscribe(self.cancel_transfer)
            self._set_deadline(timeout_s)
            while not self.is_done and not self._try_parse_headers():
                self._waiter = self._multi.loop.create_future()
                await self._waiter
        except BaseException:
            self.close()
            raise
        self.deadline = inf
        if self._exception is not None:
            raise self._exception
        return self._build_response()

    async def read(self, timeout_s: float | None) -> Result[bytes, ModelportError]:
        chunks, multi = self._chunks, self._multi
        if not chunks and not self.is_done:
            if multi.loop is not asyncio.get_running_loop() or multi.generation != PROCESS_STATE.generation:
                return Failure(InvalidRequest(WRONG_CONTEXT_MESSAGE))
            self._set_deadline(timeout_s)
            try:
                if self._is_paused:
                    self._resume_reading()
                elif self.batcher is not None and self.batcher.start_batch(timeout_s):
                    await self._read_batch(self.batcher)
                while not chunks and not self.is_done:
                    self._waiter = multi.loop.create_future()
                    await self._waiter
            except BaseException:
                self.close()
                raise
            self.deadline = inf
        self._unread_byte_count = 0
        if self._exception is not None:
            raise self._exception
        return self._pop_data()

    def on_timeout(self) -> None:
        # If the event loop was blocked, data can arrive in the same iteration in which the deadline expires.
        if self._batch_timer is not None:
            self._receive_available_data()
        if self._chunks or (self._response_head is None and self._try_parse_headers()):
            self.deadline = inf
        else:
            self._fail_with_timeout(self._timeout_s)

    def set_exception(self, error: BaseException) -> None:
        self._exception = error
        if not self._multi.loop.is_closed():
            self._wake_reader()

    def close(self) -> None:
        self._is_cancelled = True
        if not self.is_done:
            if (
                self._multi.generation == PROCESS_STATE.generation
                and asyncio._get_running_loop() is self._multi.loop
            ):
                self._end_transfer()
            else:
                self.cancel_transfer()

    def cancel_transfer(self) -> None:
        self._is_cancelled = True
        self._multi.call_threadsafe(self._end_transfer)

    def _set_deadline(self, timeout_s: float | None) -> None:
        if timeout_s is not None:
            self._timeout_s = timeout_s
            self.deadline = self._multi.loop.time() + timeout_s
            self._multi.deadline_timer.schedule_callback(self.deadline)

    async def _read_batch(self, batcher: ReadBatcher) -> None:
        """Poll the socket from a timer, instead of watching it, until the batch ends."""
        multi, fd = self._multi, self._handle.curl.getinfo(pycurl.ACTIVESOCKET)
        multi.suspend_socket(fd)
        self._waiter = multi.loop.create_future()
        self._batch_timer = multi.loop.call_later(batcher.interval_s, self._on_batch_timer, batcher)
        try:
            await self._waiter
        finally:
            self._batch_timer.cancel()
            self._batch_timer = None
            if not self.is_done:
                multi.resume_socket(fd)

    def _on_batch_timer(self, batcher: ReadBatcher) -> None:
        if self._poll_batch(batcher):
            self._batch_timer = self._multi.loop.call_later(batcher.interval_s, self._on_batch_timer, batcher)
        else:
            self._wake_reader()

    def _receive_available_data(self) -> None:
        self._multi.process_events(self._handle.curl.getinfo(pycurl.ACTIVESOCKET))

    def _resume_reading(self) -> None:
        self._is_paused = False
        try:
            self._handle.curl.pause(pycurl.PAUSE_CONT)
        except pycurl.error as error:
            self.on_result(*error.args)
        self._multi.process_events()

    def _on_header_line(self, line: bytes) -> None:
        self._header_lines.append(line)
        if len(line) <= 2:
            self._wake_reader()

    def _on_body_chunk(self, chunk: bytes) -> int | None:
        if self._unread_byte_count > MAX_UNREAD_BYTES:
            self._is_paused = True
            return pycurl.WRITEFUNC_PAUSE
        if not self._unread_byte_count and self._batch_timer is None:
            self._wake_reader()
        if chunk:
            self._unread_byte_count += len(chunk)
            self._chunks.append(chunk)
        return None

    def _wake_reader(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _resend_request(self) -> None:
        self._multi.restart_transfer(self._handle)

    def _release_handle(self) -> None:
        if not self._multi.loop.is_closed():
            self._wake_reader()
        self._multi.stop_transfer(self._handle)
        self._backend = None
