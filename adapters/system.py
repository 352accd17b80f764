"""The system clock, randomness, log, command runner and loopback listeners."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from threading import Thread
from time import monotonic
from typing import IO, Any, Final
lazy import logging
lazy from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

from msgspec import Struct
from returns.result import Failure, Result, Success
lazy import structlog

from ..domain.errors import AuthError
from ..effects.abort import Abort
from ..effects.services import Listener, Runtime
lazy from .auth.callback_server import CallbackServer


class ProcessEnvironment(dict[str, str]):
    """A snapshot of `os.environ`. Its pickle has no values: the unpickling process reads its own."""

    def __init__(self) -> None:
        super().__init__(os.environ)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class SystemClock(Struct, frozen=True):
    """The system clock."""

    def time(self) -> float:
        """Return the seconds since the epoch."""
        return time.time()

    def monotonic(self) -> float:
        """Return monotonic seconds from an arbitrary origin."""
        return time.monotonic()

    async def sleep(self, seconds: float, runtime: Runtime, abort: Abort | None = None) -> None:
        """Sleep for `seconds`, or until `abort` is triggered."""
        await runtime.wait(seconds, abort)


class SystemRandom(Struct, frozen=True):
    """Random values from the kernel, so that forked workers do not share retry jitter."""

    def fraction(self) -> float:
        """Return a random float in [0, 1)."""
        return int.from_bytes(os.urandom(4)) / 2**32

    def token(self, size: int) -> str:
        """Return `size` cryptographically random bytes as hex."""
        return os.urandom(size).hex()


class StructLog(Struct, frozen=True):
    """structlog events on the standard logger `modelport`. Nothing is emitted until logging is configured.

    A program that has not imported `logging` has no handler, so this class does not import it either.
    """

    def debug(self, event: str, **fields: object) -> None:
        """Log `event` with `fields` at level DEBUG."""
        if "logging" in sys.modules and _get_logger().isEnabledFor(logging.DEBUG):
            _emit_event("debug", event, fields)

    def info(self, event: str, **fields: object) -> None:
        """Log `event` with `fields` at level INFO."""
        if "logging" in sys.modules and _get_logger().isEnabledFor(logging.INFO):
            _emit_event("info", event, fields)

    def warning(self, event: str, **fields: object) -> None:
        """Log `event` with `fields` at level WARNING."""
        if "logging" in sys.modules and _get_logger().isEnabledFor(logging.WARNING):
            _emit_event("warning", event, fields)


@cache
def _get_logger() -> logging.Logger:
    return logging.getLogger("modelport")


def _emit_event(level: str, event: str, fields: dict[str, object]) -> None:
    # With no handler, `logging.lastResort` would print warnings on stderr.
    if not _get_logger().hasHandlers():
        return
    logger = structlog.wrap_logger(_get_logger()) if structlog.is_configured() else _get_plain_logger()
    getattr(logger, level)(event, **fields)


@cache
def _get_plain_logger() -> Any:
    """Return a key-value logger. structlog's default colours and timestamp conflict with `logging`."""
    renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
    return structlog.wrap_logger(
        _get_logger(), processors=[structlog.contextvars.merge_contextvars, renderer]
    )


_MAX_OUTPUT_BYTES: Final = 1024 * 1024


class SubprocessRunner:
    """A subprocess runner that uses the environment `env` and no shell, and discards standard error."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env

    def output(self, arguments: Sequence[str], timeout_s: float) -> Result[bytes, str]:
        """Return the command's standard output if it exits with status 0 within `timeout_s`."""
        deadline = monotonic() + timeout_s
        try:
            process = Popen(arguments, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL, env=self._env)
        except (OSError, ValueError) as error:
            return Failure(f"could not be started ({getattr(error, 'strerror', 'a null character')})")
        stdout_chunks: list[bytes] = []
        # `communicate` has no size limit.
        reader_thread = Thread(target=_read_pipe, args=(process.stdout, stdout_chunks), daemon=True)
        try:
            reader_thread.start()
            reader_thread.join(timeout_s)
            if stdout_chunks and len(stdout_chunks[0]) > _MAX_OUTPUT_BYTES:
                return Failure(f"printed more than {_MAX_OUTPUT_BYTES >> 20} MB")
            with suppress(TimeoutExpired):
                if exit_status := process.wait(max(deadline - monotonic(), 0)):
                    return Failure(f"ended with status {exit_status}")
                if stdout_chunks:
                    return Success(stdout_chunks[0])
            return Failure(f"did not finish in {timeout_s:g} s")
        finally:
            process.kill()
            process.wait()


def _read_pipe(pipe: IO[bytes], stdout_chunks: list[bytes]) -> None:
    with pipe:
        stdout_chunks.append(pipe.read(_MAX_OUTPUT_BYTES + 1))


class LoopbackListenerFactory:
    """A factory of listeners that bind only to loopback, regardless of `host`."""

    def listen(
        self, host: str, port: int, accept: Callable[[str], bool], lifetime_s: float
    ) -> Result[Listener, AuthError]:
        """Start a listener on `port` and return it."""
        try:
            return Success(CallbackServer("::1" if host == "::1" else "127.0.0.1", port, accept, lifetime_s))
        except OSError as error:
            return Failure(
                AuthError(
                    f"The login cannot listen on port {port}: {error.strerror}. Stop the program that uses "
                    "it, or register another port and set it in `oauth.redirectURI`."
                )
            )
