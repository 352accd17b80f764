"""A fake clock and a deterministic random source."""

import time
from bisect import insort
from collections.abc import Callable
from itertools import count
from operator import itemgetter
from threading import RLock
from typing import Final

from ..effects.abort import Abort
from ..effects.services import Runtime

# One lock for all clocks, so that a clock is picklable.
_ADVANCE_LOCK: Final = RLock()
_TOKEN_COUNTER: Final = count(1)


class FakeClock:
    """A clock that advances instantly instead of sleeping. `sleeps` lists the durations, in seconds.

    `now` is the start time in seconds since the epoch, by default the current time.
    """

    def __init__(self, now: float | None = None) -> None:
        self._start_time_s = time.time() if now is None else now
        self._elapsed_s = 0.0
        self._timers: list[tuple[float, Callable[[], object]]] = []
        self.sleeps: list[float] = []

    def time(self) -> float:
        """Return the seconds since the epoch."""
        return self._start_time_s + self._elapsed_s

    def monotonic(self) -> float:
        """Return the seconds elapsed since the clock was created."""
        return self._elapsed_s

    def advance(self, seconds: float) -> None:
        """Advance the clock by `seconds`, running the actions that become due."""
        self._run_timers_until(self._elapsed_s + _validate_duration(seconds), None)

    def advance_to(self, seconds: float) -> None:
        """Advance the clock until `monotonic()` is at least `seconds`."""
        self._run_timers_until(_validate_duration(seconds), None)

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        """Schedule `action`, such as `abort.abort`, to run once the clock has advanced by `seconds`."""
        with _ADVANCE_LOCK:
            insort(self._timers, (self._elapsed_s + _validate_duration(seconds), action), key=itemgetter(0))

    async def sleep(self, seconds: float, runtime: Runtime, abort: Abort | None = None) -> None:
        """Yield to other tasks, then advance by `seconds` or until an action triggers `abort`."""
        self.sleeps.append(seconds)
        deadline_s = self._elapsed_s + seconds
        await runtime.wait(0, abort)
        self._run_timers_until(deadline_s, abort)

    def _run_timers_until(self, deadline_s: float, abort: Abort | None) -> None:
        while not (abort and abort.aborted):
            with _ADVANCE_LOCK:
                is_timer_due = bool(self._timers) and self._timers[0][0] <= deadline_s
                next_time_s, action = self._timers.pop(0) if is_timer_due else (deadline_s, None)
                self._elapsed_s = max(self._elapsed_s, next_time_s)
            if action is None:
                return
            action()


def _validate_duration(seconds: float) -> float:
    if not seconds >= 0:
        raise ValueError(f"`seconds` must be >= 0, got {seconds!r}.")
    return seconds


class NoJitter:
    """A deterministic random source: backoff has no jitter, and tokens are unique but predictable."""

    def fraction(self) -> float:
        """Return 0."""
        return 0.0

    def token(self, size: int) -> str:
        """Return the next counter value as `size` bytes of hex."""
        return f"{next(_TOKEN_COUNTER):0{2 * size}x}"
