"""The asyncio implementation of the Runtime service, for `AsyncLLM`."""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Final
from weakref import WeakSet

from ...domain.errors import ModelportError
from ...effects.abort import Abort
from .workers import PROCESS_STATE, Outcome, capture_outcome, spawn_thread


def call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Schedule `callback` on `loop` from any thread. Do nothing if `loop` is closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)


def resolve_future(future: asyncio.Future[None]) -> None:
    """Resolve `future` unless it is done. Call it on the future's own loop."""
    if not future.done():
        future.set_result(None)


def resolve_future_threadsafe(future: asyncio.Future[None]) -> None:
    """Resolve `future` from any thread."""
    call_on_loop(future.get_loop(), partial(resolve_future, future))


async def wait_for_future(future: asyncio.Future[None], timeout_s: float | None, abort: Abort | None) -> None:
    """Wait until `future` is resolved, `timeout_s` elapses or `abort` is triggered."""
    timer = None if timeout_s is None else future.get_loop().call_later(timeout_s, resolve_future, future)
    listener = partial(resolve_future_threadsafe, future)
    if abort:
        abort.subscribe(listener)
    try:
        await future
    finally:
        if timer:
            timer.cancel()
        if abort:
            abort.unsubscribe(listener)


# How long closing a client waits for the `finally` blocks of the async tools that it cancels.
CLEANUP_TIMEOUT_S: Final = 30.0


def build_cancellation_error() -> ModelportError:
    """Return the error that replaces a `CancelledError`, so that none reaches an uncancelled caller."""
    return ModelportError(
        "A tool, callback or input iterator raised CancelledError, but the call was not cancelled. "
        "Check whether it awaits a cancelled task or future."
    )


class TaskRuntime:
    """The asyncio runtime. It stores no event loop, so one client can be used on many.

    Blocking work runs on a new thread, because the loop's executor is small, shared with DNS lookups,
    and joined at exit.
    """

    def __init__(self) -> None:
        self._tool_tasks: set[asyncio.Task[Any]] = set()
        self._cancelled_tasks: WeakSet[asyncio.Task[Any]] = WeakSet()

    async def blocking[T](self, work: Callable[[], T], *, daemon: bool = True) -> T:
        """Call `work` on a new thread and return its result. Exit does not wait for a `daemon` thread."""
        future = asyncio.get_running_loop().create_future()
        outcomes: list[Outcome[T]] = []

        def run_worker() -> None:
            outcomes.append(capture_outcome(work))
            resolve_future_threadsafe(future)

        spawn_thread(run_worker, daemon=daemon)
        await future
        return outcomes.pop().get_value()

    async def call_function(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Await `function` if it is a coroutine function, else call it on a new thread."""
        try:
            return await self._invoke_function(partial(function, *args, **kwargs), daemon=True)
        except asyncio.CancelledError as error:
            if _get_current_task().cancelling():
                raise
            raise build_cancellation_error() from error

    async def call_tool(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._tool_tasks.add(task := _get_current_task())
        try:
            return await self._invoke_function(partial(function, *args, **kwargs), daemon=False)
        except asyncio.CancelledError as error:
            if task in self._cancelled_tasks:
                raise
            raise build_cancellation_error() from error
        finally:
            self._tool_tasks.discard(task)

    async def _invoke_function(self, function: Callable[[], Any], *, daemon: bool) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function()
        result = await self.blocking(function, daemon=daemon)
        return await result if isinstance(result, Awaitable) else result

    async def gather_results[T](self, jobs: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
        """Run `jobs` concurrently and return their results in input order."""
        if len(jobs) < 2:
            return [await job() for job in jobs]
        tasks = [asyncio.create_task(_await_job(job)) for job in jobs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def create_job_group(self, limit: int) -> TaskJobGroup[Any]:
        return TaskJobGroup(limit, self._cancelled_tasks)

    async def wait(self, seconds: float, abort: Abort | None = None) -> None:
        """Sleep for `seconds`, or until `abort` is triggered."""
        await wait_for_future(asyncio.get_running_loop().create_future(), seconds, abort)

    def get_mutex(self) -> AbstractContextManager[object]:
        return PROCESS_STATE.mutex

    def create_lock(self) -> AbstractAsyncContextManager[object]:
        """Return a new lock that tasks on different event loops can share."""
        return _TaskLock()

    async def aclose(self) -> None:
        current_task = _get_current_task()
        for task in self._tool_tasks - {current_task}:
            call_on_loop(task.get_loop(), partial(_cancel_task, task, self._cancelled_tasks))
        pending_tasks = [
            task
            for task in {*self._tool_tasks.copy(), *self._cancelled_tasks}
            if task is not current_task and task.get_loop() is current_task.get_loop() and not task.done()
        ]
        if pending_tasks:
            await asyncio.wait(pending_tasks, timeout=CLEANUP_TIMEOUT_S)


class TaskJobGroup[T]:
    """A job group that runs at most `limit` tasks and queues the other jobs."""

    def __init__(self, limit: int, cancelled_tasks: WeakSet[asyncio.Task[Any]]) -> None:
        self._cancelled_tasks = cancelled_tasks
        self._max_task_count = max(limit, 1)
        self._queued_jobs: deque[tuple[Callable[[], Awaitable[T]], contextvars.Context]] = deque()
        self._running_tasks: set[asyncio.Task[T]] = set()
        self._outcomes: deque[Outcome[T]] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def start_job(self, job: Callable[[], Awaitable[T]]) -> None:
        """Start `job`, or queue it if the concurrency limit is reached."""
        self._queued_jobs.append((job, contextvars.copy_context()))
        self._start_queued_jobs()

    async def wait_for_job(self, abort: Abort | None = None, timeout_s: float | None = None) -> list[T]:
        self._start_queued_jobs()
        if not self._outcomes:
            self._waiter = asyncio.get_running_loop().create_future()
            await wait_for_future(self._waiter, timeout_s, abort)
        return [self._outcomes.popleft().get_value() for _ in range(len(self._outcomes))]

    async def aclose(self) -> None:
        self._queued_jobs.clear()
        for task in self._running_tasks:
            _cancel_task(task, self._cancelled_tasks)
        if self._waiter is not None:
            resolve_future(self._waiter)
        if self._running_tasks:
            # Yield for one loop iteration, in which the cancelled jobs release their connections.
            await asyncio.sleep(0)

    def _start_queued_jobs(self) -> None:
        while self._queued_jobs and len(self._running_tasks) < self._max_task_count:
            job, context = self._queued_jobs.popleft()
            task = asyncio.create_task(_await_job(job), context=context)
            self._running_tasks.add(task)
            task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[T]) -> None:
        self._running_tasks.discard(task)
        if not task.cancelled():
            self._outcomes.append(capture_outcome(task.result))
        elif task not in self._cancelled_tasks:
            self._outcomes.append(Outcome(error=build_cancellation_error()))
        if self._waiter is not None:
            resolve_future(self._waiter)
        if not task.cancelling():  # The loop may be shutting down.
            self._start_queued_jobs()


class _TaskLock:
    """A cross-loop lock. It never blocks a thread: a task that cannot acquire it awaits the next release."""

    def __init__(self) -> None:
        self._locks_by_generation: dict[int, threading.Lock] = {}
        self._waiters: deque[asyncio.Future[None]] = deque()

    async def __aenter__(self) -> None:
        lock = self._locks_by_generation.setdefault(PROCESS_STATE.generation, threading.Lock())
        while not lock.acquire(blocking=False):
            future = asyncio.get_running_loop().create_future()
            self._waiters.append(future)
            if lock.locked():
                await future

    async def __aexit__(self, *_: object) -> None:
        with suppress(KeyError):
            self._locks_by_generation[PROCESS_STATE.generation].release()
        with suppress(IndexError):
            for _count in range(len(self._waiters)):
                resolve_future_threadsafe(self._waiters.popleft())


def _get_current_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task


def _cancel_task(task: asyncio.Task[Any], cancelled_tasks: WeakSet[asyncio.Task[Any]]) -> None:
    """Cancel `task` once. A second `cancel()` would interrupt the cleanup that the first one started."""
    if task not in cancelled_tasks:
        cancelled_tasks.add(task)
        task.cancel()


async def _await_job[T](job: Callable[[], Awaitable[T]]) -> T:
    return await job()


_IS_ON_BACKGROUND_LOOP = contextvars.ContextVar("modelport_is_on_background_loop", default=False)


class BackgroundEventLoop:
    """An event loop on a dedicated thread. Calls share it, so an async tool can reuse a session or a lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop_event: threading.Event

    def run_awaitable[T](self, awaitable: Awaitable[T]) -> T:
        """Block until `awaitable` ends. If the wait is interrupted, cancel it."""
        if not _IS_ON_BACKGROUND_LOOP.get():
            return self._run_on_loop(awaitable)
        # An async tool called the blocking client, which blocks the shared loop until this returns.
        nested_loop = BackgroundEventLoop()
        try:
            return nested_loop._run_on_loop(awaitable)
        finally:
            nested_loop.close()

    def close(self) -> None:
        """Cancel the running tasks, wait for their cleanup, and end the thread."""
        with self._lock:
            if self._loop is None:
                return
            self._loop, stop_event = None, self._stop_event
            self._stop_loop()
        if not _IS_ON_BACKGROUND_LOOP.get():  # An async tool would wait for itself.
            stop_event.wait(CLEANUP_TIMEOUT_S)

    def _run_on_loop[T](self, awaitable: Awaitable[T]) -> T:
        outcome_queue: SimpleQueue[Outcome[T]] = SimpleQueue()
        with self._lock:
            task_future = asyncio.run_coroutine_threadsafe(
                _enqueue_outcome(awaitable, outcome_queue), self._start_loop()
            )
        # A task that is cancelled before its first step never enters `_enqueue_outcome`.
        task_future.add_done_callback(lambda _: outcome_queue.put(Outcome(error=asyncio.CancelledError())))
        try:
            outcome = outcome_queue.get()
        except BaseException:
            task_future.cancel()
            raise
        return outcome.get_value()

    def _start_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            loop = self._loop = asyncio.new_event_loop()
            stop_event = self._stop_event = threading.Event()
            self._stop_loop = weakref.finalize(self, call_on_loop, loop, loop.stop)
            self._stop_loop.atexit = False
            spawn_thread(lambda: _run_event_loop(loop, stop_event))
        return self._loop


def _run_event_loop(loop: asyncio.AbstractEventLoop, stop_event: threading.Event) -> None:
    try:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.get_loop().run_forever()
    finally:
        stop_event.set()


async def _enqueue_outcome[T](awaitable: Awaitable[T], outcome_queue: SimpleQueue[Outcome[T]]) -> None:
    _IS_ON_BACKGROUND_LOOP.set(True)
    try:
        outcome_queue.put(Outcome(await awaitable))
    except BaseException as error:  # Propagate `SystemExit` to the caller; here it would stop the loop.
        outcome_queue.put(Outcome(error=error))
