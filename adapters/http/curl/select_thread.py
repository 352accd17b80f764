"""Socket readiness for a loop that has no `add_reader`, such as the default one on Windows."""

import asyncio
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from ...runtime.tasks import call_on_loop
from ...runtime.workers import spawn_thread

# Windows selects on at most 512 sockets at a time.
_MAX_SOCKETS_PER_SELECT = 500
_SELECT_TIMEOUT_S = 0.002


class SelectThread:
    """A thread that calls `select` on a snapshot of the sockets. The loop dispatches its results."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._read_callbacks: dict[int, Callable[[], object]] = {}
        self._write_callbacks: dict[int, Callable[[], object]] = {}
        self._snapshots: SimpleQueue[tuple[list[int], list[int]] | None] = SimpleQueue()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._snapshots.put(([], []))
        spawn_thread(self._run_select_loop)

    def add_reader(self, fd: int, callback: Callable[[int], object], argument: int, /) -> None:
        self._read_callbacks[fd] = partial(callback, argument)
        self._wake_thread()

    def add_writer(self, fd: int, callback: Callable[[int], object], argument: int, /) -> None:
        self._write_callbacks[fd] = partial(callback, argument)
        self._wake_thread()

    def remove_reader(self, fd: int, /) -> None:
        self._read_callbacks.pop(fd, None)
        self._wake_thread()

    def remove_writer(self, fd: int, /) -> None:
        self._write_callbacks.pop(fd, None)
        self._wake_thread()

    def close(self) -> None:
        self._snapshots.put(None)
        self._wakeup_writer.close()

    def _wake_thread(self) -> None:
        with suppress(OSError):
            self._wakeup_writer.send(b"!")

    def _run_select_loop(self) -> None:
        with self._wakeup_reader:
            while snapshot := self._snapshots.get():
                readable_fds, writable_fds = _select_sockets(
                    [self._wakeup_reader.fileno(), *snapshot[0]], snapshot[1]
                )
                if self._wakeup_reader.fileno() in readable_fds:
                    self._wakeup_reader.recv(4096)
                call_on_loop(self._loop, partial(self._dispatch_events, readable_fds, writable_fds))

    def _dispatch_events(self, readable_fds: list[int], writable_fds: list[int]) -> None:
        try:
            for ready_fds, callbacks in (
                (readable_fds, self._read_callbacks),
                (writable_fds, self._write_callbacks),
            ):
                for fd in ready_fds:
                    if fd in callbacks:
                        callbacks[fd]()
        finally:
            self._snapshots.put((list(self._read_callbacks), list(self._write_callbacks)))


def _select_sockets(reader_fds: list[int], writer_fds: list[int]) -> tuple[list[int], list[int]]:
    batch_offsets = range(0, max(len(reader_fds), len(writer_fds)), _MAX_SOCKETS_PER_SELECT)
    readable_fds: list[int] = []
    writable_fds: list[int] = []
    # A socket may have been closed since the snapshot. The next snapshot omits it.
    with suppress(OSError):
        for offset in batch_offsets:
            reader_batch, writer_batch = (
                reader_fds[offset : offset + _MAX_SOCKETS_PER_SELECT],
                writer_fds[offset : offset + _MAX_SOCKETS_PER_SELECT],
            )
            ready_lists = select.select(
                reader_batch,
                writer_batch,
                writer_batch,
                _SELECT_TIMEOUT_S if len(batch_offsets) > 1 else None,
            )
            readable_fds += ready_lists[0]
            # Windows reports a failed connect as an exceptional condition.
            writable_fds += ready_lists[1] + ready_lists[2]
    return readable_fds, writable_fds
