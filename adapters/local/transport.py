"""An httpx transport whose replies are generated on a worker thread."""

import asyncio
import atexit
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, Final

import httpx

from ...domain.errors import Aborted, APIError, ContextOverflow, InvalidRequest, ModelportError
from ...domain.jsonvalue import JsonDict
from ...domain.wire.codec import omit_none
from ...domain.wire.sse import DONE_EVENT, encode_data_event
from ..runtime.tasks import call_on_loop
from .chat import build_engine_arguments, parse_chat_request
from .engine import load_model

KEEP_ALIVE_FRAME: Final = b":\n\n"
# Keep-alives extend the chunk timeout only up to a limit that a download can exceed. A usage event resets it.
_LOADING_FRAME: Final = b'data: {"choices":[],"usage":{"prompt_tokens":0,"completion_tokens":0}}\n\n'


def encode_frame(chunk: Any) -> bytes:
    """Encode a mistral.rs chunk as a server-sent event."""
    choice, usage = chunk.choices[0], chunk.usage
    delta = omit_none(
        content=choice.delta.content or None,
        reasoning_content=choice.delta.reasoning_content or None,
        tool_calls=[_encode_tool_call(call) for call in choice.delta.tool_calls or ()] or None,
    )
    token_counts = usage and {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
    }
    return encode_data_event(
        omit_none(choices=[omit_none(delta=delta, finish_reason=choice.finish_reason)], usage=token_counts)
    )


def _encode_tool_call(call: Any) -> JsonDict:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def generate_frames(body: bytes, env: Mapping[str, str], stop_event: threading.Event) -> Generator[bytes]:
    """Yield the reply's frames, the first once the model is loaded. Closing this stops generation."""
    chat_request = parse_chat_request(body)
    model = load_model(chat_request.model, env, stop_event)
    yield KEEP_ALIVE_FRAME
    arguments = build_engine_arguments(chat_request, template_has_tools=model.template_has_tools)
    has_started = False
    try:
        for chunk in model.stream_chunks(arguments):
            has_started = True
            yield encode_frame(chunk)
    except GeneratorExit:
        raise
    except BaseException as error:  # A panic in the engine is not an `Exception`.
        raise _convert_engine_error(error, f"local/{chat_request.model}", has_started=has_started) from None
    yield DONE_EVENT


def _convert_engine_error(error: BaseException, model_ref: str, *, has_started: bool) -> ModelportError:
    message = f"{error!s:.500}"
    if message.startswith("Prompt sequence length is greater"):
        return ContextOverflow(f"{model_ref}: {message.partition(',')[0]} tokens. Shorten the history.")
    if not has_started and isinstance(error, ValueError | TypeError | OverflowError):
        return InvalidRequest(f"{model_ref} rejected the request: {message}")
    return APIError(f"{model_ref} failed: {message}")


# A blocking client checks its abort signal and its deadline only between reads.
_KEEP_ALIVE_INTERVAL_S: Final = 0.1
_EXIT_TIMEOUT_S: Final = 3.0

type FrameGenerator = Callable[[bytes, Mapping[str, str], threading.Event], Generator[bytes]]

_active_streams: dict[_FrameStream, LocalTransport] = {}


class LocalTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """A transport that returns headers immediately, so the header timeout does not apply to a download.

    Reading the body raises `ModelportError` on failure.
    """

    def __init__(self, env: Mapping[str, str], frame_generator: FrameGenerator = generate_frames) -> None:
        self._env = env
        self._generate_frames = frame_generator

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        stop_event = threading.Event()
        frame_stream = _FrameStream(self._generate_frames(request.content, self._env, stop_event), stop_event)
        _active_streams[frame_stream] = self
        frame_stream.worker_thread.start()
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, stream=frame_stream)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return self.handle_request(request)

    def close(self) -> None:
        """Stop this client's streams, without unloading the model."""
        for frame_stream, owner in _active_streams.copy().items():
            if owner is self:
                frame_stream.close()

    async def aclose(self) -> None:
        self.close()


@atexit.register
def _stop_workers() -> None:
    """Stop the workers. A thread that returns from mistral.rs during shutdown crashes the process."""
    frame_streams, deadline = list(_active_streams), time.monotonic() + _EXIT_TIMEOUT_S
    for frame_stream in frame_streams:
        frame_stream.close()
    for frame_stream in frame_streams:
        if frame_stream.worker_thread.is_alive():
            frame_stream.worker_thread.join(max(0.0, deadline - time.monotonic()))


class _FrameStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A queue of frames from the worker thread to the reader, bounded by the model's context length."""

    def __init__(self, frames: Generator[bytes], stop_event: threading.Event) -> None:
        self.worker_thread = threading.Thread(
            target=self._produce_frames, args=(frames,), name="modelport-local", daemon=True
        )
        self._stop_event = stop_event
        self._frames: deque[bytes] = deque()
        self._notify_reader: Callable[[], object] = lambda: None
        self._idle_frame = _LOADING_FRAME
        self._error: BaseException | None = None
        self._is_finished = False

    def _produce_frames(self, frames: Generator[bytes]) -> None:
        try:
            with closing(frames):
                for frame in frames:
                    if self._stop_event.is_set():
                        raise Aborted("The client was closed.")
                    self._idle_frame = KEEP_ALIVE_FRAME
                    self._frames.append(frame)
                    self._notify_reader()
        except BaseException as error:  # The reader raises it.
            self._error = error
        self._is_finished = True
        del _active_streams[self]
        self._notify_reader()

    def __iter__(self) -> Iterator[bytes]:
        frame_event = threading.Event()
        self._notify_reader = frame_event.set
        while self._has_more_frames():
            if not self._frames:
                frame_event.wait(_KEEP_ALIVE_INTERVAL_S)
            frame_event.clear()
            yield self._pop_frames()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        frame_event = asyncio.Event()
        self._notify_reader = partial(call_on_loop, asyncio.get_running_loop(), frame_event.set)
        while self._has_more_frames():
            if not self._frames:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_KEEP_ALIVE_INTERVAL_S):
                        await frame_event.wait()
            frame_event.clear()
            yield self._pop_frames()

    def close(self) -> None:
        self._stop_event.set()

    async def aclose(self) -> None:
        self.close()

    def _has_more_frames(self) -> bool:
        if not self._is_finished or self._frames:
            return True
        if self._error is not None:
            raise self._error
        return False

    def _pop_frames(self) -> bytes:
        return b"".join(self._frames.popleft() for _ in range(len(self._frames))) or self._idle_frame
