"""Worker threads, fork detection, and the synchronous runner of shared coroutines."""

import contextvars
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, cast

from msgspec import Struct


class Outcome[T](Struct, frozen=True):
    """A return value or an exception, passed to the thread that waits for it."""

    value: T | None = None
    error: BaseException | None = None

    def get_value(self) -> T:
        if self.error is not None:
            raise self.error
        return cast(T, self.value)


def capture_outcome[T](function: Callable[[], T]) -> Outcome[T]:
    """Call `function` and return its result or exception as an `Outcome`."""
    try:
        return Outcome(function())
    except BaseException as error:
        return Outcome(error=error)


def spawn_thread(function: Callable[[], object], *, daemon: bool = True) -> None:
    """Run `function` in the caller's context on a new thread. Exit does not wait for a `daemon`."""
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(function,), name="modelport-worker", daemon=daemon).start()


@contextmanager
def delay_exit() -> Iterator[None]:
    """Keep the process alive until the block ends, even if the block runs on a daemon thread."""
    with (lock := threading.Lock()):
        spawn_thread(lock.acquire, daemon=False)
        yield


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends on this thread, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as stop_iteration:
        result: T = stop_iteration.value
        return result
    coroutine.close()
    raise RuntimeError("A service of the blocking client waited on an event loop. Use AsyncLLM with it.")


class _ProcessState:
    """Per-process state. `generation` differs between a process and each of its forked descendants.

    `mutex` is replaced in a forked child, where a thread that held it does not exist.
    """

    generation = 0
    mutex = threading.RLock()

    def on_fork(self) -> None:
        self.generation += 1
        self.mutex = threading.RLock()


PROCESS_STATE = _ProcessState()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROCESS_STATE.on_fork)
