"""Validation of a request's URL and headers, before any backend receives them."""

import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote, urlsplit

from ...domain.errors import InvalidRequest
from ...domain.jsonvalue import RedactedStruct

DEFAULT_PORTS = {"http": 80, "https": 443}

_HTTP_TOKEN_PATTERN = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f]")
_HOST_PATTERN = re.compile(r"[a-z0-9_.\-]+|[0-9a-f:.]+(%[\w.\-]+)?")
_SAFE_PATH_CHARACTERS = "%/:@!$&'()*+,;=?[]~"
# The backend sets the framing headers. A caller's value could only conflict with them.
_FRAMING_HEADERS = frozenset({"content-length", "transfer-encoding", "expect"})


class ParsedUrl(RedactedStruct, frozen=True):
    """A validated URL. `userinfo` is stored separately, still percent-encoded."""

    scheme: str
    host: str
    port: int | None
    origin: str
    url: str
    userinfo: str

    @property
    def name(self) -> str:
        """The host and port, which are the only URL components that error messages include."""
        return self.origin.partition("://")[2]


@lru_cache(maxsize=256)
def parse_url(url: str) -> ParsedUrl | None:
    """Parse `url`, or return `None` if it is malformed."""
    url = url.strip()
    try:
        url_parts = urlsplit(url)
        host, port = url_parts.hostname or "", url_parts.port
        if not host.isascii():
            host = host.encode("idna").decode()
        path = quote(
            url_parts.path + (f"?{url_parts.query}" if url_parts.query else ""), safe=_SAFE_PATH_CHARACTERS
        )
    except ValueError:
        return None
    if (
        _CONTROL_CHARACTER_PATTERN.search(url)
        or not url_parts.scheme
        or not _HOST_PATTERN.fullmatch(host)
        or port == 0
    ):
        return None
    default_port = DEFAULT_PORTS.get(url_parts.scheme)
    origin = f"{url_parts.scheme}://{f'[{host}]' if ':' in host else host}"
    if port not in (None, default_port):
        origin += f":{port}"
    full_url = origin + (path if path.startswith("/") else f"/{path}")
    return ParsedUrl(
        url_parts.scheme, host, port or default_port, origin, full_url, url_parts.netloc.rpartition("@")[0]
    )


def validate_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    """Return the normalized headers. Raise an `InvalidRequest` that omits the value, which may be secret."""
    for name, value in headers.items():
        if not (
            _is_normalized_header_name(name)
            and type(value) is str
            and value.isascii()
            and value.isprintable()
        ):
            return _normalize_headers(headers)
        if value != value.strip():
            return _normalize_headers(headers)
    return headers


@lru_cache(maxsize=256)
def _is_normalized_header_name(name: str) -> bool:
    return _is_http_token(name) and name == name.lower() and name not in _FRAMING_HEADERS


def _is_http_token(name: object) -> bool:
    return isinstance(name, str) and _HTTP_TOKEN_PATTERN.fullmatch(name) is not None


def _normalize_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    normalized_headers = {}
    for name, value in headers.items():
        if not _is_http_token(name):
            raise InvalidRequest("A header name is not a valid HTTP token. Use letters, digits and hyphens.")
        if not (isinstance(value, str) and value.isascii() and value.replace("\t", " ").isprintable()):
            raise InvalidRequest(
                f"The value of the header {name!r} is not one line of ASCII text. "
                "Remove any line break, control character or non-ASCII character."
            )
        if name.lower() not in _FRAMING_HEADERS:
            normalized_headers[name.lower()] = value.strip()
    return normalized_headers
