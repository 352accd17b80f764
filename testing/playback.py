"""An in-memory response that honors timeouts and aborts."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from math import inf
from typing import Final

from attrs import field, frozen
from attrs.validators import ge
from returns.result import Failure, Result, Success

from ..domain.errors import Aborted, ModelportError, Timeout
from ..effects.abort import Abort
from ..effects.services import HttpResponse, Services

_MAX_WAIT_S: Final = 86_400.0


@frozen
class Stall:
    """A step that sends nothing for `seconds`, or indefinitely. A shorter timeout causes `Timeout`."""

    seconds: float = field(default=inf, validator=ge(0))


# An `AssertionError` is a test failure, and is raised. Any other error is returned as the call's result.
type PlaybackItem = bytes | Stall | ModelportError | AssertionError


class PlaybackResponse:
    """A response that returns one chunk per read. `on_close` is called once."""

    def __init__(
        self,
        status: int,
        headers: Mapping[str, str],
        playback_items: Iterable[PlaybackItem],
        services: Services,
        abort: Abort | None,
        on_close: Callable[[], object] | None = None,
    ) -> None:
        self.status = status
        self.headers = headers
        self._playback_items = deque(playback_items)
        self._services = services
        self._abort = abort or Abort()
        self._on_close = on_close

    async def wait_for_headers(self, timeout_s: float | None) -> Result[HttpResponse, ModelportError]:
        """Wait up to `timeout_s` for the headers, processing the items that precede the first bytes."""
        has_headers = False
        try:
            error = await self._wait_for_bytes(timeout_s)
            has_headers = error is None
        finally:
            if not has_headers:
                await self.aclose()
        return Success(self) if error is None else Failure(error)

    async def read(self, timeout_s: float | None) -> Result[bytes, ModelportError]:
        if (error := await self._wait_for_bytes(timeout_s)) is not None:
            return Failure(error)
        playback_item = self._playback_items.popleft() if self._playback_items else b""
        assert isinstance(playback_item, bytes)
        return Success(playback_item)

    async def aclose(self, *, finished: bool = False) -> None:
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            on_close()

    async def _wait_for_bytes(self, timeout_s: float | None) -> ModelportError | None:
        remaining_s = inf if timeout_s is None else timeout_s
        while not self._abort.aborted:
            playback_item = self._playback_items[0] if self._playback_items else b""
            if isinstance(playback_item, AssertionError):
                raise playback_item
            if not isinstance(playback_item, Stall):
                return None if isinstance(playback_item, bytes) else playback_item
            await self._simulate_stall(min(playback_item.seconds, remaining_s))
            if playback_item.seconds > remaining_s and not self._abort.aborted:
                return Timeout(f"Timed out after {timeout_s:g} s of a scripted stall.", retryable=True)
            remaining_s -= playback_item.seconds
            self._playback_items.popleft()
        return Aborted()

    async def _simulate_stall(self, duration_s: float) -> None:
        clock, runtime = self._services.clock, self._services.runtime
        await clock.sleep(_MAX_WAIT_S if duration_s == inf else duration_s, runtime, self._abort)
        # With no timeout, only an external abort ends the stall, and a fake clock cannot advance to it.
        while duration_s == inf and not self._abort.aborted:
            await runtime.wait(_MAX_WAIT_S, self._abort)
