"""Thread-safe, one-shot signals: `Abort` for cancellation and `Signal` for wakeup and completion."""

from collections.abc import Callable

from ..domain.errors import InvalidRequest


class Abort:
    """A cancellation signal for every call that receives it as `abort=`. `abort()` sets `aborted`."""

    __slots__ = ("_listeners", "aborted")

    def __init__(self) -> None:
        self.aborted = False
        self._listeners: dict[Callable[[], object], None] = {}

    def abort(self) -> None:
        """Cancel the calls. This is idempotent, and safe from any thread and from a signal handler."""
        self.aborted = True
        for listener in self._listeners.copy():
            listener()

    def subscribe(self, listener: Callable[[], object]) -> None:
        """Call `listener` on the aborting thread, or immediately if already aborted. It may run twice."""
        self._listeners[listener] = None
        if self.aborted:
            listener()

    def unsubscribe(self, listener: Callable[[], object]) -> None:
        """Remove `listener`, if it is subscribed."""
        self._listeners.pop(listener, None)


class Signal(Abort):
    """A wakeup or completion notification. `Runtime.wait` and `Clock.sleep` return once it is set."""

    __slots__ = ()

    def set(self) -> None:
        """Notify the waiters. The signal cannot be reset."""
        self.abort()


class LinkedAbort(Abort):
    """One operation's abort signal. While it is linked, `close_signal` and `caller_abort` trigger it."""

    __slots__ = ("_parent_signals",)

    def __init__(self, close_signal: Abort, caller_abort: Abort | None) -> None:
        super().__init__()
        self._parent_signals = (close_signal,) if caller_abort is None else (close_signal, caller_abort)

    def link_parents(self) -> None:
        """Subscribe to the parent signals. If one is already aborted, this aborts immediately."""
        for signal in self._parent_signals:
            signal.subscribe(self.abort)

    def unlink_parents(self) -> None:
        """Unsubscribe from the parent signals, which outlive the operation."""
        for signal in self._parent_signals:
            signal.unsubscribe(self.abort)


def check_abort(abort: object) -> None:
    """Raise `InvalidRequest` if `abort` is neither `None` nor an `Abort`, such as a `threading.Event`."""
    if abort is not None and not isinstance(abort, Abort):
        raise InvalidRequest(f"`abort` must be a modelport.Abort, got {type(abort).__name__}.")
