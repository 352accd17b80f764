"""Exit statuses, error reporting and signal handling."""

import os
import signal
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Final, NoReturn

import click

from .output import print_diagnostic
lazy from ..domain.errors import ModelportError
lazy from ..domain.failures.transient import is_spent_quota

EXIT_FAILURE: Final = 1
EXIT_INVALID_INPUT: Final = 2
EXIT_AUTH_FAILURE: Final = 3
EXIT_MODEL_NOT_FOUND: Final = 4
EXIT_CONTEXT_OVERFLOW: Final = 5
EXIT_TRANSIENT_FAILURE: Final = 6
EXIT_INIT_ERROR: Final = 7
# A shell reports termination by a signal as this base plus the signal number.
EXIT_SIGNAL_BASE: Final = 128
EXIT_INTERRUPTED: Final = 130
EXIT_BROKEN_PIPE: Final = 141

_EXIT_STATUS_BY_ERROR_KIND: Final = {
    "invalid_request": EXIT_INVALID_INPUT,
    "auth_error": EXIT_AUTH_FAILURE,
    "model_not_found": EXIT_MODEL_NOT_FOUND,
    "context_overflow": EXIT_CONTEXT_OVERFLOW,
    "init_error": EXIT_INIT_ERROR,
    "aborted": EXIT_INTERRUPTED,
}
_STOP_SIGNALS: Final = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def get_exit_status(error: ModelportError) -> int:
    """Return the exit status for `error`."""
    if error.kind in _EXIT_STATUS_BY_ERROR_KIND:
        return _EXIT_STATUS_BY_ERROR_KIND[error.kind]
    if error.status in (401, 403) or is_spent_quota(error):
        return EXIT_AUTH_FAILURE
    if error.status == 404:
        return EXIT_MODEL_NOT_FOUND
    return EXIT_TRANSIENT_FAILURE if error.retryable else EXIT_FAILURE


def report_error(error: BaseException) -> int:
    """Print `error` and return its exit status. An unexpected error is a bug, and is re-raised."""
    if isinstance(error, (KeyboardInterrupt, click.Abort)):
        return EXIT_INTERRUPTED
    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        print_diagnostic(error.format_message())
        return error.exit_code
    if isinstance(error, click.ClickException):
        context = getattr(error, "ctx", None)
        print_diagnostic(
            f"Error: {error.format_message()}"
            + (f"\nSee `{context.command_path} --help`." if context else "")
        )
        return error.exit_code
    if isinstance(error, OSError):
        print_diagnostic(
            f"Error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}."
        )
        return EXIT_FAILURE
    if not isinstance(error, ModelportError):
        raise error
    print_diagnostic(f"Error: {error}")
    return get_exit_status(error)


def exit_process(status: int) -> NoReturn:
    """Exit. After Ctrl-C at a terminal, terminate by SIGINT so that the shell stops its loop or script."""
    if status == EXIT_INTERRUPTED and os.name == "posix" and any(map(os.isatty, (0, 1, 2))):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(status)


@contextmanager
def handle_stop_signals(handler: Callable[[int], object]) -> Generator[None]:
    """Call `handler` on SIGINT, SIGTERM or SIGHUP, unless the signal is ignored, as under nohup."""
    previous_handlers = {}
    with suppress(ValueError):  # Only the main thread can set signal handlers.
        for signal_number in _STOP_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                previous_handlers[signal_number] = signal.signal(
                    signal_number, lambda received_signal, _frame: handler(received_signal)
                )
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


def exit_on_signal(signal_number: int) -> NoReturn:
    """Exit for signal `signal_number`, running every `finally` block."""
    raise (
        KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(EXIT_SIGNAL_BASE + signal_number)
    )


def raise_on_signals() -> AbstractContextManager[None]:
    """Make SIGTERM and SIGHUP unwind the stack, as SIGINT does."""
    return handle_stop_signals(exit_on_signal)


@contextmanager
def defer_signals() -> Generator[None]:
    """Defer stop signals until the block exits."""
    received_signals: list[int] = []
    with handle_stop_signals(received_signals.append):
        yield
    if received_signals:
        exit_on_signal(received_signals[0])
