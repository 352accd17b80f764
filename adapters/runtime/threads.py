"""The threaded implementation of the Runtime service, for `LLM`."""

import contextvars
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any
lazy import asyncio

from ...effects.abort import Abort
from .workers import PROCESS_STATE, Outcome, capture_outcome, delay_exit, run_sync, spawn_thread
lazy from .tasks import BackgroundEventLoop, build_cancellation_error

_MAX_GATHER_THREADS = 32

# How long an idle worker thread waits for another job before it exits.
_IDLE_TIMEOUT_S = 0.05


class ThreadRuntime:
    """The threaded runtime, which never suspends. Each job group has its own pool, so nesting is safe."""

    def __init__(self) -> None:
        self._background_loops: dict[int, BackgroundEventLoop] = {}

    async def blocking[T](self, work: Callable[[], T]) -> T:
        """Call `work` on the current thread and return its result."""
        return work()

    async def call_function(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function`. If it returns an awaitable, await that on the background event loop."""
        try:
            result = function(*args, **kwargs)
            if not isinstance(result, Awaitable):
                return result
            return self._background_loops.setdefault(
                PROCESS_STATE.generation, BackgroundEventLoop()
            ).run_awaitable(result)
        except asyncio.CancelledError as error:
            raise build_cancellation_error() from error

    async def call_tool(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with delay_exit():
            return await self.call_function(function, *args, **kwargs)

    async def gather_results[T](self, jobs: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
        """Run `jobs` concurrently and return their results in input order."""
        if len(jobs) < 2:
            return [await job() for job in jobs]
        job_group: ThreadJobGroup[tuple[int, T]] = ThreadJobGroup(_MAX_GATHER_THREADS)
        results: dict[int, T] = {}
        try:
            for index, job in enumerate(jobs):
                job_group.start_job(partial(_await_with_index, index, job))
            while len(results) < len(jobs):
                results.update(await job_group.wait_for_job())
        finally:
            await job_group.aclose()
        return [results[index] for index in range(len(jobs))]

    def create_job_group(self, limit: int) -> ThreadJobGroup[Any]:
        return ThreadJobGroup(limit)

    async def wait(self, seconds: float, abort: Abort | None = None) -> None:
        """Sleep for `seconds`, or until `abort` is triggered."""
        _wait_for_wakeup(SimpleQueue(), seconds, abort)

    def get_mutex(self) -> AbstractContextManager[object]:
        return PROCESS_STATE.mutex

    def create_lock(self) -> AbstractAsyncContextManager[object]:
        """Return a new fork-safe thread lock."""
        return _ThreadLock()

    async def aclose(self) -> None:
        background_loop = self._background_loops.pop(PROCESS_STATE.generation, None)
        if background_loop is not None:
            background_loop.close()


class ThreadJobGroup[T]:
    """A job group with at most `limit` threads. A thread exits after `_IDLE_TIMEOUT_S` without a job."""

    def __init__(self, limit: int) -> None:
        self._idle_thread_count = 0
        self._free_slot_count = max(limit, 1)
        self._lock = threading.Lock()
        self._job_added_condition = threading.Condition(self._lock)
        self._queued_jobs: deque[Callable[[], T]] = deque()
        self._outcomes: deque[Outcome[T]] = deque()
        self._wakeup_queue: SimpleQueue[None] = SimpleQueue()

    def start_job(self, job: Callable[[], Awaitable[T]]) -> None:
        """Start `job`, or queue it if the concurrency limit is reached."""
        with self._lock:
            self._queued_jobs.append(partial(contextvars.copy_context().run, _run_job, job))
            if len(self._queued_jobs) <= self._idle_thread_count:
                self._job_added_condition.notify()
                return
            if not self._free_slot_count:
                return
            self._free_slot_count -= 1
        spawn_thread(self._run_worker)

    async def wait_for_job(self, abort: Abort | None = None, timeout_s: float | None = None) -> list[T]:
        deadline = None if timeout_s is None else monotonic() + timeout_s
        while not self._wakeup_queue.empty():
            self._wakeup_queue.get()
        while not self._outcomes and not (abort and abort.aborted):
            if not _wait_for_wakeup(
                self._wakeup_queue, None if deadline is None else deadline - monotonic(), abort
            ):
                break
        return [self._outcomes.popleft().get_value() for _ in range(len(self._outcomes))]

    async def aclose(self) -> None:
        with self._lock:
            self._queued_jobs.clear()
            self._job_added_condition.notify_all()

    def _run_worker(self) -> None:
        while True:
            with self._lock:
                # A batch starts its next job immediately after reading this result.
                if not self._queued_jobs:
                    self._idle_thread_count += 1
                    self._job_added_condition.wait(_IDLE_TIMEOUT_S)
                    self._idle_thread_count -= 1
                if not self._queued_jobs:
                    self._free_slot_count += 1
                    return
                job = self._queued_jobs.popleft()
            self._outcomes.append(capture_outcome(job))
            self._wakeup_queue.put(None)


class _ThreadLock:
    """A lock that is recreated in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self._locks_by_generation: dict[int, threading.Lock] = {}

    async def __aenter__(self) -> None:
        self._locks_by_generation.setdefault(PROCESS_STATE.generation, threading.Lock()).acquire()

    async def __aexit__(self, *_: object) -> None:
        with suppress(KeyError):
            self._locks_by_generation[PROCESS_STATE.generation].release()


def _run_job[T](job: Callable[[], Awaitable[T]]) -> T:
    async def await_job() -> T:
        return await job()

    return run_sync(await_job())


async def _await_with_index[T](index: int, job: Callable[[], Awaitable[T]]) -> tuple[int, T]:
    return index, await job()


def _wait_for_wakeup(wakeup_queue: SimpleQueue[None], timeout_s: float | None, abort: Abort | None) -> bool:
    """Wait for an item in `wakeup_queue` or for `abort`. Return `False` if `timeout_s` elapses first.

    Unlike `Event.set`, `SimpleQueue.put` is safe in a signal handler.
    """
    abort_listener = partial(wakeup_queue.put, None)
    if abort:
        abort.subscribe(abort_listener)
    try:
        wakeup_queue.get(timeout=None if timeout_s is None else min(max(timeout_s, 0), threading.TIMEOUT_MAX))
    except Empty:
        return False
    finally:
        if abort:
            abort.unsubscribe(abort_listener)
    return True
