"""A wrapper of the client's `Http` service that writes each finished exchange to a file."""

import os
from bisect import bisect
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any, Final

from attrs import evolve, frozen
from returns.pipeline import is_successful
from returns.result import Result, Success

from ...adapters.catalog.sources import FixedCatalog
from ...adapters.files import write_atomically
from ...domain.errors import Aborted, InitError, ModelportError, Timeout
from ...domain.http import HttpRequest, mask_secrets
from ...domain.ids import ProviderID
from ...domain.providers.credentials import list_environment_secrets
from ...domain.request import HookContext, Hooks
from ...effects.abort import Abort
from ...effects.services import Http, HttpResponse, Services
from ...layers.layer import Layer, live
from .format import FILE_HEADER, Interruption, RecordedExchange, encode_exchange, encode_trailer
from .redact import (
    find_body_secrets,
    find_header_secrets,
    find_login_secrets,
    find_request_secrets,
    redact_request,
    redact_response,
)
from .replay import build_recorded_login, select_recorded_env


class RecordingWriter:
    """A writer that stores exchanges in request order, regardless of completion order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._request_indexes: list[int] = []
        self._encoded_exchanges: list[bytes] = []
        self._trailer_size_bytes = 0
        # The file size after this writer's last write, or `None` if that write failed.
        self._file_size_bytes: int | None = None

    def insert_exchange(self, request_index: int, encoded_exchange: bytes, trailer: bytes) -> None:
        """Insert `encoded_exchange` in `request_index` order, or raise `InitError`.

        A file that another writer modified is rewritten.
        """
        insertion_index = bisect(self._request_indexes, request_index)
        shifted_bytes = b"".join(
            [b"," + later_exchange for later_exchange in self._encoded_exchanges[insertion_index:]]
        )
        self._request_indexes.insert(insertion_index, request_index)
        self._encoded_exchanges.insert(insertion_index, encoded_exchange)
        file_size_bytes, self._file_size_bytes = self._file_size_bytes, None
        try:
            if (
                insertion_index
                and file_size_bytes
                and self._path.is_file()
                and self._path.stat().st_size == file_size_bytes
            ):
                with self._path.open("r+b") as file:
                    file.seek(file_size_bytes - self._trailer_size_bytes - len(shifted_bytes))
                    file.write(b"," + encoded_exchange + shifted_bytes + trailer)
                    file.truncate()
            else:
                write_atomically(self._path, (FILE_HEADER, b",".join(self._encoded_exchanges), trailer))
            self._file_size_bytes, self._trailer_size_bytes = self._path.stat().st_size, len(trailer)
        except OSError as error:
            raise InitError(f"The recording {self._path} cannot be written: {error.strerror}.") from None


_CALLER_CLOSE_INTERRUPTION: Final = Interruption("left")
# One lock for all recordings, so that a layer is picklable.
_WRITE_LOCK: Final = RLock()


def record(path: str | os.PathLike[str], layer: Layer | None = None) -> Layer:
    """Return `layer` with every exchange written to `path`, with secrets redacted. The file is replaced.

    `layer` defaults to the live layer with the bundled catalog, which `replay` also uses.
    """
    layer = layer or evolve(live(refresh=False), catalog=FixedCatalog())
    recorder = _Recorder(Path(path).absolute(), layer)
    hooks = (*layer.hooks, Hooks(headers=recorder.register_provider))
    return evolve(
        layer, hooks=hooks, prefers_streaming=True, wrap_http=partial(_wrap_http, recorder, layer.wrap_http)
    )


class _Recorder:
    """The state of a recording: the secrets to redact, and the provider settings that replay needs."""

    def __init__(self, path: Path, layer: Layer) -> None:
        self._writer = RecordingWriter(path)
        self._auth_store = layer.auth
        self._env = layer.env
        self._secrets = list_environment_secrets(layer.env)
        self._request_count = 0
        self._provider_ids: dict[ProviderID, None] = {}
        self._sent_secrets: set[str] = set()
        self._recorded_env: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the collected secrets."""
        return vars(self) | {"_secrets": set(), "_sent_secrets": set()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _secrets=list_environment_secrets(state["_env"]))

    def register_provider(self, context: HookContext, headers: Mapping[str, str]) -> Mapping[str, str]:
        with _WRITE_LOCK:
            self._provider_ids[context.provider.id] = None
        return headers

    def reserve_request_index(self, request: HttpRequest) -> int:
        with _WRITE_LOCK:
            self._sent_secrets.update(request.secrets)
            self._request_count += 1
            return self._request_count

    def write_exchange(
        self,
        index: int,
        request: HttpRequest,
        response: HttpResponse | None,
        body: bytes,
        interruption: Interruption | None,
    ) -> None:
        with _WRITE_LOCK:
            entries = self._auth_store.entries().value_or({})
            self._secrets.update(self._sent_secrets, *map(find_login_secrets, entries.values()))
            headers = response.headers if response else {}
            self._secrets.update(find_body_secrets(body, headers))
            # Each response may set a new cookie. Accumulating them would slow every later exchange.
            secrets = self._secrets | find_request_secrets(request) | find_header_secrets(headers)
            recorded_request = redact_request(request, secrets)
            recorded_response = None
            if response is not None:
                recorded_response = redact_response(
                    response.status, response.headers, body, secrets, is_truncated=bool(interruption)
                )
            interruption = interruption and evolve(
                interruption, message=mask_secrets(interruption.message, secrets)
            )
            self._recorded_env |= select_recorded_env(self._env, request.secrets, recorded_request.url)
            logins = {
                name: build_recorded_login(name, entries.get(name), self._sent_secrets)
                for name in self._provider_ids
            }
            trailer = encode_trailer(
                self._recorded_env, {name: login for name, login in logins.items() if login}
            )
            self._writer.insert_exchange(
                index,
                encode_exchange(RecordedExchange(recorded_request, recorded_response, interruption)),
                trailer,
            )


def _wrap_http(
    recorder: _Recorder, wrap_base_http: Callable[[Services], Http] | None, services: Services
) -> Http:
    return _RecordingHttp(recorder, wrap_base_http(services) if wrap_base_http else services.http)


@frozen
class _RecordingHttp:
    recorder: _Recorder
    base_http: Http

    async def send(
        self, request: HttpRequest, *, timeout_s: float | None, abort: Abort | None = None
    ) -> Result[HttpResponse, ModelportError]:
        write_exchange = partial(
            self.recorder.write_exchange, self.recorder.reserve_request_index(request), request
        )
        send_result = await self.base_http.send(request, timeout_s=timeout_s, abort=abort)
        if is_successful(send_result):
            return Success(_RecordingResponse(send_result.unwrap(), write_exchange))
        write_exchange(None, b"", _build_interruption(send_result.failure()))
        return send_result

    async def aclose(self) -> None:
        await self.base_http.aclose()


class _RecordingResponse:
    def __init__(
        self,
        base_response: HttpResponse,
        write_exchange: Callable[[HttpResponse, bytes, Interruption | None], None],
    ) -> None:
        self.status = base_response.status
        self.headers = base_response.headers
        self._base_response = base_response
        self._write_exchange: Callable[[HttpResponse, bytes, Interruption | None], None] | None = (
            write_exchange
        )
        self._body = bytearray()
        self._interruption: Interruption | None = _CALLER_CLOSE_INTERRUPTION

    async def read(self, timeout_s: float | None) -> Result[bytes, ModelportError]:
        read_result = await self._base_response.read(timeout_s)
        if not is_successful(read_result):
            self._interruption = _build_interruption(read_result.failure())
        elif chunk := read_result.unwrap():
            self._body += chunk
        else:
            self._interruption = None
        return read_result

    async def aclose(self, *, finished: bool = False) -> None:
        write_exchange, self._write_exchange = self._write_exchange, None
        try:
            if write_exchange is not None:
                write_exchange(
                    self,
                    bytes(self._body),
                    None
                    if finished and self._interruption is _CALLER_CLOSE_INTERRUPTION
                    else self._interruption,
                )
        finally:
            await self._base_response.aclose(finished=finished)


def _build_interruption(error: ModelportError) -> Interruption:
    if isinstance(error, Aborted):
        return _CALLER_CLOSE_INTERRUPTION
    return Interruption(
        "timeout" if isinstance(error, Timeout) else "connection", str(error), error.retryable
    )
