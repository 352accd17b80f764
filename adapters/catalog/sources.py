"""Catalog sources: the bundled snapshot, the cache, the network or a fixed value."""

import os
import threading
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Final

from attrs import field, frozen
from returns.result import Failure, Result, Success

from ...domain.catalog.index import (
    Catalog,
    PackedCatalog,
    build_catalog,
    pack_catalog,
    parse_catalog,
    unpack_catalog,
)
from ...domain.catalog.refresh import restrict_refresh
from ...domain.config.records import is_flag_enabled
from ...domain.errors import InitError, InvalidRequest
from ...domain.jsonvalue import RedactedStruct
from ...domain.record import Record
from ..files import get_xdg_directory, write_atomically
from ..system import StructLog

CATALOG_URL: Final = "https://models.dev/api.json"
MAX_CATALOG_BYTES: Final = 128 * 1024 * 1024
_READ_TIMEOUT_S: Final = 10.0
_TOTAL_TIMEOUT_S: Final = 60.0

# A child forked while the refresh thread imports a module would deadlock on that module's import lock.
IMPORT_LOCK: Final = threading.Lock()
if os.name == "posix":
    os.register_at_fork(
        before=IMPORT_LOCK.acquire, after_in_parent=IMPORT_LOCK.release, after_in_child=IMPORT_LOCK.release
    )


def download_catalog(url: str) -> bytes:
    """Return the body at `url`. Raise an `OSError` that omits the URL, which may contain a password."""
    with IMPORT_LOCK:
        import httpx
    body, deadline = bytearray(), time.monotonic() + _TOTAL_TIMEOUT_S
    try:
        with IMPORT_LOCK:
            client = httpx.Client(timeout=_READ_TIMEOUT_S, headers={"user-agent": "modelport"})
        with client, client.stream("GET", url) as response:
            if response.status_code != 200:
                raise OSError(f"Expected HTTP 200, got status {response.status_code}.")
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_CATALOG_BYTES or time.monotonic() > deadline:
                    raise OSError(
                        f"The download exceeded {_TOTAL_TIMEOUT_S:.0f} s or {MAX_CATALOG_BYTES >> 20} MB."
                    )
    # httpx raises the last two for a proxy that it cannot use.
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, ImportError) as error:
        raise OSError(f"The request failed ({type(error).__name__}).") from None
    return body.take_bytes()


SNAPSHOT_PATH: Final = Path(__file__).with_name("snapshot.bin")


def read_packed_catalog(path: Path) -> PackedCatalog | None:
    """Return the catalog at `path`, or `None` if it is missing or corrupt. Cached until the file changes."""
    try:
        file_stat = path.stat()
        return _read_file_version(path, file_stat.st_ino, file_stat.st_mtime_ns, file_stat.st_size)
    except OSError:
        return None


@lru_cache(4)
def _read_file_version(path: Path, *_file_version: int) -> PackedCatalog | None:
    return unpack_catalog(path.read_bytes())


def load_bundled_catalog() -> Catalog:
    """Return the catalog from the bundled snapshot."""
    packed_catalog = read_packed_catalog(SNAPSHOT_PATH)
    return packed_catalog.catalog if packed_catalog else build_catalog({})


# Keyed by process too: a forked child inherits this dict but not the threads, and so starts its own.
_REFRESH_THREADS: Final[dict[tuple[int, Path], threading.Thread]] = {}
# Version 1 did not set `added_by_refresh`, so its files are not read.
_CACHE_VERSION: Final = 2
_MAX_CACHE_AGE_S: Final = 30 * 24 * 3600


@frozen(eq=False, repr=False)
class LiveCatalog(Record):
    """The newer of the cached and the bundled catalog. A daemon thread refreshes the cache for later clients.

    If `refresh` is true (the default), that thread starts after `delay_s` seconds, to avoid slowing the first
    call, and refreshes the cache every `interval_s` seconds. `snapshot` is the bundled catalog's path.
    """

    env: Mapping[str, str] = field(repr=False)
    refresh: bool = True
    interval_s: float = 3600.0
    delay_s: float = 2.0
    snapshot: Path = SNAPSHOT_PATH

    @property
    def cache(self) -> Path:
        """The cache file's path. It differs per snapshot, so an upgrade never uses an older one's hosts."""
        snapshot = read_packed_catalog(self.snapshot)
        cache_key = f"{_CACHE_VERSION} {snapshot and snapshot.made_at} {self._url}".encode()
        return get_xdg_directory("cache", self.env) / f"catalog-{zlib.crc32(cache_key):08x}.bin"

    def load(self) -> Catalog:
        """Return the catalog. Block on the network only if neither file can be read."""
        catalog = self._load_stored_catalog()
        if self.refresh and not is_flag_enabled(self.env, "MODELPORT_DISABLE_MODELS_FETCH"):
            if not catalog.providers:
                catalog = self._refresh_catalog().value_or(catalog)
            self._start_refresh_thread()
        return catalog

    def refresh_now(self) -> Result[Catalog, InitError]:
        """Download the catalog and write the cache, regardless of `refresh` and the environment."""
        cache_path, stored_catalog = self.cache, self._load_stored_catalog()
        try:
            downloaded_catalog = parse_catalog(download_catalog(self._url))
            provider_entries = (
                restrict_refresh(downloaded_catalog, stored_catalog)
                if stored_catalog.providers
                else downloaded_catalog.decode_all()
            )
            write_atomically(cache_path, pack_catalog(provider_entries, time.time()))
        except (OSError, ValueError, RecursionError) as error:
            hint = (
                "The stored catalog is still used. Check the network, and MODELPORT_MODELS_URL if it is set."
            )
            return Failure(InitError(f"The catalog was not refreshed: {str(error).rstrip('.')}. {hint}"))
        _remove_stale_caches(cache_path.parent)
        return Success(self._load_stored_catalog())

    @property
    def _url(self) -> str:
        url = self.env.get("MODELPORT_MODELS_URL", "").strip() or CATALOG_URL
        return url if ".json" in url else f"{url.rstrip('/')}/api.json"

    def _load_stored_catalog(self) -> Catalog:
        packed_catalogs = [
            packed_catalog
            for path in (self.snapshot, self.cache)
            if (packed_catalog := read_packed_catalog(path))
        ]
        return (
            max(packed_catalogs, key=lambda packed_catalog: packed_catalog.made_at).catalog
            if packed_catalogs
            else build_catalog({})
        )

    def _refresh_catalog(self) -> Result[Catalog, InitError]:
        return self.refresh_now().alt(_log_refresh_error)

    def _start_refresh_thread(self) -> None:
        thread_key = (os.getpid(), self.cache)
        if thread_key not in _REFRESH_THREADS:
            thread = threading.Thread(target=self._run_refresh_loop, name="modelport-catalog", daemon=True)
            if _REFRESH_THREADS.setdefault(thread_key, thread) is thread:
                # Starting a thread fails during shutdown, and above the system's thread limit.
                with suppress(RuntimeError):
                    thread.start()

    def _run_refresh_loop(self) -> None:
        time.sleep(self.delay_s)
        while True:
            cached_catalog = read_packed_catalog(self.cache)
            age_s = time.time() - cached_catalog.made_at if cached_catalog else self.interval_s
            if not 0 <= age_s < self.interval_s:
                self._refresh_catalog()
                age_s = 0
            time.sleep(self.interval_s - age_s)


def _log_refresh_error(error: InitError) -> InitError:
    with IMPORT_LOCK:
        StructLog().info("catalog.refresh_failed", reason=error.message)
    return error


def _remove_stale_caches(directory: Path) -> None:
    """Delete the cache files of earlier versions, and temporary files left by an interrupted write."""
    with suppress(OSError):
        for path in directory.glob("catalog-*.bin*"):
            if time.time() - path.stat().st_mtime > _MAX_CACHE_AGE_S:
                path.unlink()


class FixedCatalog(RedactedStruct, frozen=True):
    """A constant catalog. `data` has the schema of models.dev's `api.json`; `None` selects the snapshot."""

    data: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.data, Mapping | None):
            raise InvalidRequest(
                f"catalog= must be a dict in the schema of api.json, got {type(self.data).__name__}. "
                "For a file, pass json.loads(path.read_text())."
            )

    def load(self) -> Catalog:
        """Return the catalog without its invalid entries."""
        return load_bundled_catalog() if self.data is None else build_catalog(self.data)
