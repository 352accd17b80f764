"""Base URLs: the environment variables that set them, template expansion, parsing and host checks."""

import re
from collections.abc import Callable, Mapping
from typing import Final
from urllib.parse import parse_qsl, quote, unquote, urlsplit
lazy from base64 import b64encode

from returns.result import Failure, Result, Success

from ..catalog.entries import ProviderEntry
from ..jsonvalue import RedactedStruct
from .credentials import GENERAL_PURPOSE_VARIABLES
from .packages import SPECS, get_provider_spec

VARIABLE_PATTERN: Final = re.compile(r"\$\{(\w+)\}")
LOCAL_SCHEME: Final = "local"
_HOST_NAME_PATTERN: Final = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_UNSAFE_CHARACTER_PATTERN: Final = re.compile(r"[\x00-\x20\x7f\\]")
# The suffixes of a full endpoint URL, which are removed because the codec appends them.
_ENDPOINT_SUFFIXES: Final = ("/chat/completions", "/responses", "/messages")


class BaseUrl(RedactedStruct, frozen=True):
    """A URL with no query or password. `basic_authorization` is the header value for its password, if any."""

    url: str
    query: Mapping[str, str]
    basic_authorization: str | None


def expand_url_template(template: str, get_variable: Callable[[str], str | None]) -> Result[str, str]:
    """Replace each `${VAR}`. A value is escaped, so it cannot terminate its host name or path segment."""
    url, offset = "", 0
    for match in VARIABLE_PATTERN.finditer(template):
        url += template[offset : match.start()]
        offset = match.end()
        variable_name, value = match[1], (get_variable(match[1]) or "").strip()
        if not value:
            return Failure(f"its URL requires {variable_name}, which is not set. Set that variable")
        escaped_value = _escape_url_value(value, url, template[offset:])
        if escaped_value is None:
            return Failure(
                f"{variable_name} must be a valid host name or path segment for its position in the URL"
            )
        url += escaped_value
    return Success(url + template[offset:])


def _escape_url_value(value: str, url_prefix: str, url_suffix: str) -> str | None:
    if not url_prefix:
        return value.rstrip("/")
    if "/" in url_prefix.partition("://")[2]:
        return None if value in (".", "..") else quote(value, safe="")
    if url_prefix.endswith("://") and url_suffix[:1] in ("", "/"):
        # The value is the entire host, which provider consoles display as a URL.
        value = value.removeprefix(url_prefix).rstrip("/")
        host, colon, port = value.partition(":")
        return value if _HOST_NAME_PATTERN.fullmatch(host) and (not colon or port.isdecimal()) else None
    return value if _HOST_NAME_PATTERN.fullmatch(value) else None


def parse_base_url(raw_url: str) -> Result[BaseUrl, str]:
    """Validate and split a base URL. A failure does not quote it, as it may contain a secret."""
    raw_url = raw_url.strip()
    try:
        url_parts = urlsplit(raw_url)
        is_valid = (
            url_parts.scheme in ("http", "https", LOCAL_SCHEME) and url_parts.hostname and url_parts.port != 0
        )
    except ValueError:
        is_valid = False
    if not is_valid or _UNSAFE_CHARACTER_PATTERN.search(raw_url):
        return Failure("its base URL must have the form http(s)://host[:port][/path]")
    path = url_parts.path.rstrip("/")
    path = next((path.removesuffix(suffix) for suffix in _ENDPOINT_SUFFIXES if path.endswith(suffix)), path)
    userinfo, _, host = url_parts.netloc.rpartition("@")
    basic_authorization = None
    if userinfo:
        username, _, password = userinfo.partition(":")
        basic_authorization = (
            "Basic " + b64encode(f"{unquote(username)}:{unquote(password)}".encode(errors="replace")).decode()
        )
    path = quote(path, safe="/%:@!$&'()*+,;=", errors="replace")
    query = dict(parse_qsl(url_parts.query, keep_blank_values=True))
    return Success(BaseUrl(f"{url_parts.scheme}://{host}{path}", query, basic_authorization))


def append_api_version(base_url: str, default_url: str) -> str:
    """Append the API version of `default_url` to the path of `base_url`, unless it has one."""
    url, separator, query = base_url.strip().partition("?")
    url = url.rstrip("/")
    if re.search(r"/v\d+\w*$", url) or url.endswith(_ENDPOINT_SUFFIXES):
        return base_url
    return f"{url}/{default_url.rpartition('/')[2]}{separator}{query}"


def is_loopback(url: str) -> bool:
    """Return whether the host of `url` is a loopback address."""
    return re.match(r"https?://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)", url, re.IGNORECASE) is not None


def is_https_url_in_domains(url: str, domains: tuple[str, ...]) -> bool:
    """Return whether `url` is HTTPS and its host is one of `domains` or a subdomain of one."""
    match = re.match(r"https://([\w.${}-]+)(:443)?([/?]|$)", url.strip().lower())
    return match is not None and any(f".{match[1]}".endswith(f".{domain}") for domain in domains)


_UNVERSIONED_VARIABLES: Final = frozenset(*spec.unversioned_url_variables for spec in SPECS.values())


def list_url_variables(entry: ProviderEntry) -> tuple[str, ...]:
    """Return the variables that set the provider's base URL, in order of precedence.

    By convention, `ACME_BASE_URL` and `ACME_API_BASE` accompany `ACME_API_KEY`, and LiteLLM reads
    `<ID>_API_BASE`. A general-purpose key has no such pair: `WANDB_BASE_URL` is the tracking server.
    """
    if (variables := get_provider_spec(entry.id).url_variables) is not None:
        return variables
    keys = (name for name in entry.env if name.endswith("_API_KEY") and name not in GENERAL_PURPOSE_VARIABLES)
    names = [key.removesuffix("API_KEY") + suffix for key in keys for suffix in ("BASE_URL", "API_BASE")]
    return tuple(dict.fromkeys([*names, re.sub(r"\W", "_", entry.id.upper()) + "_API_BASE"]))


def read_url_variable(entry: ProviderEntry, default_url: str, env: Mapping[str, str]) -> str:
    """Return the base URL that `env` sets for the provider, or an empty string."""
    variable_name = _find_set_variable(list_url_variables(entry), env)
    if variable_name is None:
        return ""
    url = env[variable_name].strip()
    if default_url.startswith(f"{url.rstrip('/')}/"):
        return default_url
    if normalize_url := get_provider_spec(entry.id).url_normalizers.get(variable_name):
        url = normalize_url(url)
    return append_api_version(url, default_url) if variable_name in _UNVERSIONED_VARIABLES else url


def find_unsupported_url_variable(provider_id: str, env: Mapping[str, str]) -> str | None:
    """Return a variable in `env` that redirects the provider in another client but cannot be applied here."""
    return _find_set_variable(get_provider_spec(provider_id).unsupported_url_variables, env)


def _find_set_variable(names: tuple[str, ...], env: Mapping[str, str]) -> str | None:
    return next((name for name in names if env.get(name, "").strip()), None)
