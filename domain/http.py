"""An HTTP request, and the masking of the credentials in it."""

import errno
import json
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Final
from urllib.parse import quote, unquote

from attrs import evolve, field, frozen

from .changes import Change
from .record import Record

SECRET_MASK: Final = "***"

# Common placeholder keys for local servers. They are not masked, because they also occur in message text.
_PLACEHOLDER_KEYS: Final = frozenset({"ollama", "none", "empty", "dummy", "public", "local", "test", "null"})
_SECRET_NAME_PATTERN: Final = (
    r"(?i)authorization|cookie|secret|passw|credential|signature|api_?key"
    r"|(?:^|[-_])(?:key|auth|sig|jwt|token)$|[a-z](?-i:Key|Token)$|[-_]assertion$|^code$"
)
# Known API key formats. A gateway's error can contain its upstream key, which is not in `secrets`.
_API_KEY_PATTERN: Final = (
    r"\b(?:(?:sk-|gsk_|xai-|pplx-|csk-|nvapi-|hf_|gh[opsu]_|github_pat_)(?=[\w-]{0,64}[A-Z\d])[\w-]{20,}"
    r"|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|(?<=Bearer )[\w.~+/=-]{20,})"
)
_URL_PATTERN: Final = r"""://[^\s"'<>]++"""
# A password with an unescaped `/` or `?`. If it starts with digits, `user:123/` resembles `host:port/`. It is
# then a password if a host follows the `@`, unless `localhost` or an IP address precedes the colon.
_UNESCAPED_USERINFO_PATTERN: Final = (
    r"^([^/]*//)(?!(?:localhost|\d+(?:\.\d+){3}):\d*[/?#])[^/?@:\[]*:"
    r"(?:(?!\d*[/?#])|(?=[^@]*@(?!cf/|hf/|v\d)(?:[A-Za-z\[]|\d+(?:\.\d+){3})))[^/?@]*[/?][^@]*@"
)
_AUTHORIZATION_PATTERN: Final = (
    r"(?i)(\bbearer |authorization\W{1,5}(?:basic|token) )(?=[\w.~+/=-]*?[\d_.=-]\w|\w{16})[\w.~+/=-]{8,}"
)
_SECRET_ASSIGNMENT_PATTERN: Final = (
    r"(?i)((?:api[-_]?key|secret|passw(?:or)?d|(?<=;)pwd|accountkey|(?:access|auth|refresh)[-_]?token)"
    r"""(?:=["']?|["']: ?["']))[^\s"'&,;)]{4,}"""
)


def mask_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask each of `secrets`, including JSON- and URL-escaped forms, and any text that resembles a key."""
    escaped_secrets = {*_list_escaped_forms(secret.strip()) for secret in secrets}
    for escaped_secret in sorted(escaped_secrets, key=len, reverse=True):
        if len(escaped_secret) >= 8:
            text = text.replace(escaped_secret, SECRET_MASK)
        else:
            text = re.sub(rf"(?<!\w){re.escape(escaped_secret)}(?!\w)", SECRET_MASK, text)
    return re.sub(_API_KEY_PATTERN, SECRET_MASK, text)


def _list_escaped_forms(secret: str) -> set[str]:
    if len(secret) < 4 or secret.lower() in _PLACEHOLDER_KEYS:
        return set()
    json_escaped_secret = json.dumps(secret)[1:-1]
    url_encoded_forms = {quote(secret, safe=safe_chars, errors="replace") for safe_chars in ("", "/")}
    return {secret, json_escaped_secret, json_escaped_secret.replace("/", "\\/"), *url_encoded_forms}


def is_secret_name(name: str) -> bool:
    """Return whether a header or query parameter called `name` contains a credential."""
    return re.search(_SECRET_NAME_PATTERN, name) is not None


def mask_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `headers` with credentials and cookies masked."""
    return {
        name: SECRET_MASK if is_secret_name(name) else mask_secrets(value) for name, value in headers.items()
    }


def mask_url(url: str) -> str:
    """Mask the user, password and query credentials of `url`, which need not be valid."""
    address, separator, query = re.sub(_UNESCAPED_USERINFO_PATTERN, rf"\1{SECRET_MASK}@", url).partition("?")
    address = re.sub(r"^([^/]*//)[^/]*@", rf"\1{SECRET_MASK}@", address)
    return mask_secrets(address + separator + "&".join(map(_mask_parameter, query.split("&"))))


def _mask_parameter(query_parameter: str) -> str:
    name, _, value = query_parameter.partition("=")
    return f"{name}={SECRET_MASK}" if value and is_secret_name(unquote(name)) else query_parameter


def mask_free_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask as `mask_secrets` does, and also URL credentials, bearer tokens and `password=` values."""
    text = re.sub(_URL_PATTERN, lambda match: mask_url(match[0]), mask_secrets(text, secrets))
    return re.sub(
        _SECRET_ASSIGNMENT_PATTERN,
        rf"\1{SECRET_MASK}",
        re.sub(_AUTHORIZATION_PATTERN, rf"\1{SECRET_MASK}", text),
    )


def find_urls(text: str) -> list[str]:
    """Return the URLs in `text`, each starting at its `://`."""
    return re.findall(_URL_PATTERN, text)


def mask_fields(value: Any, name: str = "") -> Any:
    """Return a copy of the JSON `value` of the field `name`, with every credential masked."""
    if not isinstance(value, (bool, int, float)) and (is_secret_name(name) or name == "accessKeyId"):
        return SECRET_MASK
    if isinstance(value, Mapping):
        return {key: mask_fields(child, key) for key, child in value.items()}
    if isinstance(value, str):
        return mask_url(value) if "://" in value else mask_secrets(value)
    return [mask_fields(child) for child in value] if isinstance(value, list) else value


DEFAULT_CONNECT_TIMEOUT_S: Final = 10.0
OUT_OF_DESCRIPTORS_MESSAGE: Final = (
    "the process is out of file descriptors (too many open files). "
    "Increase `ulimit -n` or reduce the concurrency."
)


@frozen(eq=False, repr=False)
class HttpRequest(Record):
    """An encoded HTTP request: `method` (default `POST`), `url`, lower-case `headers` and `body` bytes.

    `changes` lists what the transforms changed. `secrets` lists the credentials to mask in output.
    `connect_timeout_s` (seconds, default 10, `None` to disable) covers DNS and the TCP and TLS handshakes.
    """

    url: str = field(repr=lambda url: repr(mask_url(url)))
    headers: Mapping[str, str] = field(factory=dict, repr=lambda headers: f"<{', '.join(headers)}>")
    body: bytes = field(default=b"", repr=lambda body: f"<{len(body)} bytes>")
    changes: tuple[Change, ...] = ()
    method: str = "POST"
    secrets: tuple[str, ...] = field(default=(), repr=False)
    connect_timeout_s: float | None = field(default=DEFAULT_CONNECT_TIMEOUT_S, repr=False, kw_only=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the request with masked credentials in `url` and `headers`, and without `secrets`."""
        headers = {
            name: mask_secrets(value, self.secrets) for name, value in mask_headers(self.headers).items()
        }
        create_request = partial(HttpRequest, connect_timeout_s=self.connect_timeout_s)
        return create_request, (mask_url(self.url), headers, self.body, self.changes, self.method)

    def __copy__(self) -> HttpRequest:
        """Return a copy that keeps the credentials, which `__reduce__` would mask."""
        return evolve(self)

    def __deepcopy__(self, _memo: object) -> HttpRequest:
        return evolve(self, headers=dict(self.headers))


def is_descriptor_error(error: BaseException) -> bool:
    """Return whether `error` is `EMFILE` or `ENFILE`."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
