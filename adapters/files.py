"""XDG directories, atomic writes and file locks."""

import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Final, Literal

lazy from filelock import FileLock

type DirectoryKind = Literal["config", "data", "cache", "state"]

_XDG_DEFAULTS: Final = {
    "config": ".config",
    "data": ".local/share",
    "cache": ".cache",
    "state": ".local/state",
}


def get_home_directory(env: Mapping[str, str]) -> Path:
    """Return the user's home directory."""
    return Path(env.get("HOME") or os.path.expanduser("~"))


def expand_home(path: str, env: Mapping[str, str]) -> Path:
    """Return `path` with a leading `~/` expanded to the home directory."""
    return get_home_directory(env) / path[2:] if path == "~" or path.startswith(("~/", "~\\")) else Path(path)


def get_xdg_directory(kind: DirectoryKind, env: Mapping[str, str], application: str = "modelport") -> Path:
    """Return an XDG directory without creating it. Like OpenCode, use XDG on every platform."""
    base_directory = env.get(f"XDG_{kind.upper()}_HOME", "")
    # The XDG specification requires ignoring a relative path.
    return (
        Path(base_directory)
        if os.path.isabs(base_directory)
        else get_home_directory(env) / _XDG_DEFAULTS[kind]
    ) / application


def write_atomically(path: Path, content: bytes | Iterable[bytes], mode: int = 0o600) -> None:
    """Replace `path` with `content`, creating its directory and following a symlink. Raise `OSError`."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_file(path: Path, timeout_s: float = 10.0) -> Generator[Path]:
    """Lock `path` against other threads and processes, and yield the lock file's path.

    Raise `OSError` on failure, including after `timeout_s` seconds.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(lock_path := path.with_name(f"{path.name}.lock"), timeout=timeout_s):
        yield lock_path
