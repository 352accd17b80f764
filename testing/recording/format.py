"""The recording file format. Format 1 is frozen: any change needs a new format number."""

import json
import re
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any, Final, Literal

import msgspec
from attrs import asdict, field, frozen

from ...domain.errors import InitError
from ...domain.jsontext import decode_json
from ...domain.jsonvalue import JsonDict

FORMAT_VERSION: Final = 1
_FORMAT_NAME: Final = "modelport-recording"
_EMPTY_VALUES: Final = (None, "", ())
FILE_HEADER: Final = (
    f'{{\n  "kind": "{_FORMAT_NAME}",\n  "format": {FORMAT_VERSION},\n  "exchanges": ['.encode()
)


@frozen
class RecordedRequest:
    """A request without its headers. `body` is its JSON, or else its text."""

    method: str
    url: str
    body: Any = None


@frozen
class RecordedResponse:
    """A response. A text body is stored as `lines`, with line terminators, and a binary body as `base64`."""

    status: int
    headers: dict[str, str] = field(factory=dict)
    lines: tuple[str, ...] = ()
    base64: str = ""

    def __attrs_post_init__(self) -> None:
        b64decode(self.base64, validate=True)

    @property
    def chunks(self) -> list[bytes]:
        """The body, split into chunks."""
        return [chunk for chunk in (*map(str.encode, self.lines), b64decode(self.base64)) if chunk]


def build_recorded_response(status: int, headers: dict[str, str], body: bytes) -> RecordedResponse:
    """Return a `RecordedResponse` with `body` as `lines` if it is UTF-8 text, otherwise as `base64`."""
    try:
        if b"\0" not in body:
            return RecordedResponse(
                status, headers, tuple(re.findall(r"[^\n]*\n[\r\n]*|[^\n]+", body.decode()))
            )
    except UnicodeDecodeError:
        pass
    return RecordedResponse(status, headers, base64=b64encode(body).decode())


@frozen
class Interruption:
    """The reason that an exchange ended early. `left` means that the client stopped reading."""

    cause: Literal["timeout", "connection", "left"]
    message: str = ""
    retryable: bool = False


@frozen
class RecordedExchange:
    """A request, its response if one started, and the interruption in `cut` if it ended early."""

    request: RecordedRequest
    response: RecordedResponse | None = None
    cut: Interruption | None = None


@frozen
class Recording:
    """A recording. `env` and `logins` configure providers for replay, with URL settings and masked keys."""

    exchanges: tuple[RecordedExchange, ...]
    env: dict[str, str] = field(factory=dict)
    logins: dict[str, JsonDict] = field(factory=dict)


def encode_exchange(exchange: RecordedExchange) -> bytes:
    """Encode `exchange` as indented JSON, for readable diffs."""
    exchange_fields = asdict(
        exchange, filter=lambda field, value: field.name == "body" or value not in _EMPTY_VALUES
    )
    return f"\n    {_encode_indented_json(exchange_fields, depth=2)}".encode(errors="backslashreplace")


def encode_trailer(env: dict[str, str], logins: dict[str, JsonDict]) -> bytes:
    """Encode the fields after the exchanges. They are last because each exchange can change them."""
    trailer_json = _encode_indented_json({"env": env, "logins": logins}, depth=0).removeprefix("{")
    return f"\n  ],{trailer_json}\n".encode(errors="backslashreplace")


def _encode_indented_json(value: Any, depth: int) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False).replace("\n", "\n" + "  " * depth)


def read_recording(path: Path) -> Recording:
    """Load the recording at `path`. Raises `InitError` if it is unreadable or invalid."""
    hint = "Create it with modelport.testing.record."
    try:
        document = decode_json(path.read_bytes())
        if not isinstance(document, dict) or document.get("kind") != _FORMAT_NAME:
            raise InitError(f"{path} is not a modelport recording. {hint}")
        if (version := document.get("format")) != FORMAT_VERSION:
            version_mismatch = f"is in format {version!r:.20}, but this release reads format {FORMAT_VERSION}"
            raise InitError(
                f"The recording {path} {version_mismatch}. Upgrade modelport, or record it again."
            )
        return msgspec.convert(document, Recording)
    except OSError as error:
        raise InitError(f"The recording {path} cannot be read: {error.strerror}. {hint}") from None
    except ValueError as error:
        raise InitError(f"The recording {path} is corrupt: {error}. Record it again.") from None
