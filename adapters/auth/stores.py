"""Login stores: `auth.json`, which all of the user's processes share, and memory."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from threading import Lock
from typing import Any, Final
from zlib import crc32

from returns.pipeline import is_successful
from returns.result import Failure, Result, Success
lazy from filelock import FileLock, Timeout

from ...domain.errors import InitError
from ...effects.services import AuthEntries
from ..files import get_xdg_directory, lock_file, write_atomically

_MAX_FILE_BYTES: Final = 16 * 1024 * 1024
_LOCK_TIMEOUT_S: Final = 60.0


class FileAuthStore:
    """`auth.json` in the data directory of `application`. Writes are atomic, so reads need no lock."""

    def __init__(self, env: Mapping[str, str], application: str = "modelport") -> None:
        self._env = env
        self._application = application

    @property
    def path(self) -> Path:
        """The file's path. It is not stored, so an unpickled copy uses the `HOME` of its own process."""
        return get_xdg_directory("data", self._env, self._application) / "auth.json"

    def __repr__(self) -> str:
        return f"FileAuthStore({str(self.path)!r})"

    def entries(self) -> Result[AuthEntries, InitError]:
        """Return all entries. A missing or blank file has none."""
        try:
            with self.path.open("rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
        except FileNotFoundError, NotADirectoryError:
            return Success({})
        except OSError as error:
            return Failure(self._make_access_error("read", error))
        return _parse_entries(content).alt(
            lambda reason: InitError(
                f"The stored logins in {self.path} cannot be read: the file {reason}. It was not modified. "
                "Repair it, or rename it and log in again."
            )
        )

    def update(self, change: Callable[[AuthEntries], AuthEntries]) -> Result[AuthEntries, InitError]:
        """Store `change(entries)` and return the old entries. Never overwrite a file with invalid JSON."""
        path = self._resolve_path()
        try:
            with lock_file(path, _LOCK_TIMEOUT_S):
                previous_entries = self.entries()
                if (
                    is_successful(previous_entries)
                    and (updated_entries := change(previous_entries.unwrap())) != previous_entries.unwrap()
                ):
                    # A killed writer leaves its temporary file, which contains secrets.
                    for temporary_path in path.parent.glob(f"{path.name}.{'[0-9a-f]' * 12}.tmp"):
                        temporary_path.unlink(missing_ok=True)
                    write_atomically(path, json.dumps(updated_entries, indent=2).encode() + b"\n")
                return previous_entries
        except OSError as error:
            return Failure(self._make_access_error("written", error))

    def claim(self, provider: str) -> Result[Callable[[], None] | None, InitError]:
        """Acquire the refresh lock of `provider`. Return its release function, or `None` if it is in use.

        It is separate from the file's lock, so a slow refresh delays no write. Process exit releases it.
        """
        path = self._resolve_path()
        lock_file_name = f"{path.name}.{crc32(provider.encode(errors='replace')):08x}.lock"
        lock = FileLock(path.with_name(lock_file_name), timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            return Success(None)
        except OSError as error:
            return Failure(self._make_access_error("locked", error))
        return Success(lock.release)

    def _resolve_path(self) -> Path:
        """Return the path with symlinks resolved, so that two links to one file share its locks."""
        return Path(os.path.realpath(self.path))

    def _make_access_error(self, operation: str, error: OSError) -> InitError:
        reason = error.strerror or f"timed out after {_LOCK_TIMEOUT_S:g} s waiting for the file lock"
        return InitError(
            f"The stored logins in {self.path} cannot be {operation}: {reason}. "
            "Check the file and its directory."
        )


def _parse_entries(content: bytes) -> Result[AuthEntries, str]:
    if len(content) > _MAX_FILE_BYTES:
        return Failure(f"is larger than {_MAX_FILE_BYTES >> 20} MB")
    try:
        # From bytes, `json` also reads a byte-order mark and UTF-16, as Windows editors save.
        entries = json.loads(content) if content.strip(b" \t\r\n\xef\xbb\xbf") else {}
    except json.JSONDecodeError as error:
        return Failure(f"is not JSON at line {error.lineno}, column {error.colno}")
    except ValueError, RecursionError:
        return Failure("is not JSON")
    return Success(entries) if isinstance(entries, dict) else Failure("is not a JSON object")


class MemoryAuthStore:
    """An in-memory login store that starts with `initial_entries`. A pickled copy is independent."""

    def __init__(self, initial_entries: AuthEntries | None = None) -> None:
        self._entries = dict(initial_entries or {})
        self._write_lock = Lock()
        self._refresh_locks: dict[str, Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryAuthStore, (self._entries,)

    def entries(self) -> Result[AuthEntries, InitError]:
        """Return all entries."""
        return Success(dict(self._entries))

    def update(self, change: Callable[[AuthEntries], AuthEntries]) -> Result[AuthEntries, InitError]:
        """Replace the entries with `change(entries)` and return the old ones."""
        with self._write_lock:
            previous_entries = self._entries
            self._entries = dict(change(previous_entries))
        return Success(previous_entries)

    def claim(self, provider: str) -> Result[Callable[[], None] | None, InitError]:
        """Acquire the refresh lock of `provider`. Return its release function, or `None` if it is in use."""
        lock = self._refresh_locks.setdefault(provider, Lock())
        return Success(lock.release if lock.acquire(blocking=False) else None)
