"""Conversation files, and the locking of output files."""

import os
import stat
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Final

from returns.pipeline import is_successful

from ..adapters.files import lock_file, write_atomically
from ..domain.errors import InvalidRequest, ModelportError
from ..domain.messages import Message
from ..domain.storage.history import dumps, loads
from ..domain.text_encoding import decode_text
from .output import print_diagnostic

_PRIVATE_FILE_MODE: Final = 0o600


@contextmanager
def lock_output_file(file_name: str, on_locked: Callable[[], None]) -> Generator[Path]:
    """Lock the file `file_name` exclusively. If it is already locked, call `on_locked` and wait."""
    path = Path(os.path.realpath(file_name))
    if (path.exists() or os.path.exists(file_name)) and not path.is_file():
        raise InvalidRequest(f"{file_name!r} is not a regular file, so it cannot be written and read again.")
    if not path.parent.is_dir():
        raise InvalidRequest(f"Cannot write {file_name}: there is no directory {path.parent}.")
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise InvalidRequest(f"Cannot write {file_name}: it or its directory is read-only.")
    # The lock file is deleted on exit, so it is not named NAME.lock, which can be a user's file.
    lock_target = path.with_name(f".{path.name}.modelport")
    with ExitStack() as exit_stack:
        try:
            lock_path = exit_stack.enter_context(lock_file(lock_target, timeout_s=0))
        except TimeoutError:
            on_locked()
            lock_path = exit_stack.enter_context(lock_file(lock_target, timeout_s=-1))
        try:
            yield path
        finally:
            # Delete the lock file while it is locked. The next run creates a new one.
            with suppress(OSError):
                lock_path.unlink()


def lock_conversation(file_name: str) -> AbstractContextManager[Path]:
    """Lock the conversation file `file_name`. If another process has locked it, print a notice and wait."""
    return lock_output_file(file_name, lambda: print_diagnostic(f"Waiting for another run on {file_name}."))


def get_file_mode(path: Path) -> int:
    """Return the permission bits to preserve when `path` is replaced. A new file is private."""
    return stat.S_IMODE(path.stat().st_mode) if path.exists() else _PRIVATE_FILE_MODE


def open_private_file(name: str, flags: int) -> int:
    """Open `name` as an `opener` of `open`, so that a new file is readable only by its owner."""
    return os.open(name, flags, _PRIVATE_FILE_MODE)


def load_conversation(path: Path) -> tuple[Message, ...]:
    """Load the messages in `path`, or `()` if it is missing or empty. Raise `InvalidRequest` if invalid."""
    try:
        file_bytes = path.read_bytes() if path.is_file() else b""
        text = decode_text(file_bytes, f"The conversation {path}")
    except OSError as error:
        raise InvalidRequest(f"Cannot read the conversation {path}: {error}.") from None
    if not text.strip():
        return ()
    load_result = loads(text)
    if not is_successful(load_result):
        raise InvalidRequest(f"Cannot continue {path}, which is unchanged. {load_result.failure()}")
    return load_result.unwrap()


def derive_session_id(path: Path) -> str:
    """Return a stable session id for prompt caching that does not reveal `path` to the provider."""
    return blake2b(os.fsencode(os.path.realpath(path)), digest_size=16).hexdigest()


def save_conversation(path: Path, messages: Sequence[Message]) -> None:
    """Replace `path` atomically with `messages`."""
    try:
        write_atomically(path, [dumps(messages).encode(), b"\n"], get_file_mode(path))
    except OSError as error:
        raise ModelportError(f"This turn was not saved, and {path} is unchanged: {error.strerror}.") from None
