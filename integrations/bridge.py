"""Execution of a `ChatCall` from sync or async code, on either client class."""

import asyncio
import contextvars
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, cached_property
from typing import Any, Self

from attrs import evolve

from ..adapters.runtime.tasks import BackgroundEventLoop
from ..adapters.runtime.workers import PROCESS_STATE
from ..domain.chat_completions import qualify_model_name
from ..domain.errors import Aborted, Timeout, unwrap
from ..domain.jsonvalue import JsonDict
from ..effects.abort import Abort
from ..layers.asynchronous import AsyncLLM
from ..layers.blocking import LLM
from .chat import ChatCall, get_reasoning_store


class ReadWatchdog:
    """Triggers `abort` when one read of a stream exceeds `timeout_s`. Enter this context for each read."""

    def __init__(self, timeout_s: float | None) -> None:
        self.abort = Abort()
        self._timeout_s = timeout_s
        self._read_started_at: float | None = None
        self._has_expired = False
        self._closed_event = threading.Event()
        if timeout_s is not None:
            threading.Thread(target=self._monitor_read_duration, args=[timeout_s], daemon=True).start()

    def _monitor_read_duration(self, timeout_s: float) -> None:
        remaining_s = timeout_s
        while not self._closed_event.wait(remaining_s):
            started_at = self._read_started_at
            remaining_s = timeout_s if started_at is None else started_at + timeout_s - time.monotonic()
            if remaining_s <= 0:
                self._has_expired = True
                self.abort.abort()
                return

    def __enter__(self) -> None:
        self._read_started_at = time.monotonic()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._read_started_at = None
        if error is not None:
            self.close()
        if isinstance(error, Aborted) and self._has_expired:
            raise Timeout(
                f"Timed out after {self._timeout_s} s while waiting for the next chunk. Increase `timeout`."
            ) from error

    def close(self) -> None:
        """Stop the timer and abort a read that is in progress."""
        self._closed_event.set()
        self.abort.abort()


class ChunkReader:
    """An iterator over the chunks of `call`. `timeout_s` limits each read, and `close` is thread-safe."""

    def __init__(self, call: ChatCall, llm: LLM | AsyncLLM, timeout_s: float | None) -> None:
        self._watchdog = ReadWatchdog(timeout_s)
        self._chunks = (
            call.iter_chunks(llm, self._watchdog.abort)
            if isinstance(llm, LLM)
            else _iterate_on_background_loop(call.iter_chunks_async(llm, self._watchdog.abort))
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> JsonDict:
        with self._watchdog:
            return next(self._chunks)

    def close(self) -> None:
        """Close the connection."""
        self._watchdog.close()
        if not self._chunks.gi_running:  # type: ignore[attr-defined]
            self._chunks.close()


class AsyncChunkReader:
    """The async counterpart of `ChunkReader`."""

    def __init__(self, call: ChatCall, llm: LLM | AsyncLLM, timeout_s: float | None) -> None:
        self._watchdog = ReadWatchdog(timeout_s)
        abort = self._watchdog.abort
        self._chunks = (
            call.iter_chunks_async(llm, abort)
            if isinstance(llm, AsyncLLM)
            else _iterate_in_thread(call.iter_chunks(llm, abort), abort)
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> JsonDict:
        with self._watchdog:
            return await anext(self._chunks)

    async def aclose(self) -> None:
        """Close the connection."""
        self._watchdog.close()
        if not self._chunks.ag_running:  # type: ignore[attr-defined]
            await self._chunks.aclose()


@cache
def _get_background_loop(_process_generation: int) -> BackgroundEventLoop:
    return BackgroundEventLoop()


def _run_on_background_loop[T](awaitable: Awaitable[T]) -> T:
    return _get_background_loop(PROCESS_STATE.generation).run_awaitable(awaitable)


async def _get_running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def _iterate_on_background_loop(chunks: AsyncGenerator[JsonDict]) -> Generator[JsonDict]:
    loop = _run_on_background_loop(_get_running_loop())
    try:
        while chunk := _run_on_background_loop(anext(chunks, None)):
            yield chunk
    except GeneratorExit:
        # This does not block, because the garbage collector can close this generator on the loop's thread.
        asyncio.run_coroutine_threadsafe(chunks.aclose(), loop)
        raise


class _CallThread:
    """A dedicated thread for one call, because a shared pool would limit the number of concurrent calls."""

    def __init__(self, abort: Abort) -> None:
        self._abort = abort
        self._context = contextvars.copy_context()
        self._executor = ThreadPoolExecutor(1, "modelport-bridge")

    def submit_function[T](self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._executor.submit(self._context.run, function, *arguments))

    def close(self, finalizer: Callable[[], object] = lambda: None) -> None:
        self._abort.abort()
        self._executor.submit(self._context.run, finalizer)
        self._executor.shutdown(wait=False)


async def _iterate_in_thread(chunks: Generator[JsonDict], abort: Abort) -> AsyncGenerator[JsonDict]:
    thread = _CallThread(abort)
    try:
        while chunk := await thread.submit_function(next, chunks, None):
            yield chunk
    finally:
        thread.close(chunks.close)


class FrameworkClient:
    """The client of a framework's model: the caller's `llm`, or else `live()` clients created on first use.

    `client_options` are the arguments of `with_options`. Raises `TypeError` if `llm` is not a client.
    """

    def __init__(self, llm: LLM | AsyncLLM | None, **client_options: str | None) -> None:
        if not isinstance(llm, LLM | AsyncLLM | None):
            raise TypeError(f"`llm` must be a modelport.LLM, an AsyncLLM or None, got {type(llm).__name__}.")
        self._llm, self._client_options = llm, client_options

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    @cached_property
    def sync_llm(self) -> LLM | AsyncLLM:
        """The client for calls from sync code."""
        return self._apply_client_options(self._llm or LLM())

    @cached_property
    def async_llm(self) -> LLM | AsyncLLM:
        """The client for calls from async code."""
        return self._apply_client_options(self._llm or AsyncLLM())

    def _apply_client_options(self, llm: LLM | AsyncLLM) -> LLM | AsyncLLM:
        return llm.with_options(**self._client_options) if self._client_options else llm

    def create_call(self, body: JsonDict, **request_fields: Any) -> ChatCall:
        """Return the call for `body`. Each of `request_fields` that is not `None` is set on its `Request`."""
        body = {**body, "model": qualify_model_name(body["model"]), "stream_options": {"include_usage": True}}
        call = ChatCall(body, get_reasoning_store(self._llm or self))
        if fields := {name: value for name, value in request_fields.items() if value is not None}:
            call.request = evolve(call.request, **fields)
        return call

    def create_completion(self, call: ChatCall) -> JsonDict:
        """Return the `chat.completion` of `call`."""
        llm = self.sync_llm
        return (
            call.create_completion(llm)
            if isinstance(llm, LLM)
            else _run_on_background_loop(call.create_completion_async(llm))
        )

    async def create_completion_async(self, call: ChatCall) -> JsonDict:
        """Return the `chat.completion` of `call`. Cancelling the task closes the connection."""
        llm, abort = self.async_llm, Abort()
        if isinstance(llm, AsyncLLM):
            return await call.create_completion_async(llm)
        with closing(_CallThread(abort)) as thread:
            return await thread.submit_function(call.create_completion, llm, abort)

    async def count_tokens_async(self, call: ChatCall) -> int:
        """Return the number of input tokens of `call`."""
        llm, abort = self.async_llm, Abort()
        if isinstance(llm, AsyncLLM):
            return unwrap(await llm.count_tokens(call.request)).input
        with closing(_CallThread(abort)) as thread:
            return unwrap(
                await thread.submit_function(lambda: llm.count_tokens(call.request, abort=abort))
            ).input

    def open_stream(self, call: ChatCall) -> ChunkReader:
        """Return a reader of the chunks of `call`. As in vendor SDKs, `timeout_s` applies to each read."""
        return ChunkReader(call, self.sync_llm, _pop_timeout_s(call))

    def open_async_stream(self, call: ChatCall) -> AsyncChunkReader:
        """Return an async reader of the chunks of `call`. `timeout_s` applies to each read."""
        return AsyncChunkReader(call, self.async_llm, _pop_timeout_s(call))


def _pop_timeout_s(call: ChatCall) -> float | None:
    timeout_s = call.request.timeout_s
    call.request = evolve(call.request, timeout_s=None)
    return timeout_s
