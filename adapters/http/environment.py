"""Proxy and TLS settings from environment variables."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit
lazy from ipaddress import ip_address, ip_network
lazy from socket import inet_aton

lazy import certifi

from ...domain.errors import InitError
from ...domain.jsonvalue import RedactedStruct
from .url import ParsedUrl, parse_url

_DEFAULT_PROXY_PORTS = {
    "http": 80,
    "https": 443,
    "socks4": 1080,
    "socks4a": 1080,
    "socks5": 1080,
    "socks5h": 1080,
}


class Proxy(RedactedStruct, frozen=True):
    """A proxy read from the environment `variable`. `userinfo` contains the credentials that `url` omits."""

    variable: str
    url: str
    userinfo: str


def select_proxy(target_url: ParsedUrl, env: Mapping[str, str]) -> Proxy | None:
    """Return the proxy for `target_url`, or `None`. Raise `InitError` if the proxy URL is invalid.

    Precedence is `NO_PROXY`, the scheme's variable, then `ALL_PROXY`. Loopback hosts are never proxied.
    """
    variable, proxy_url = _read_proxy_variable(f"{target_url.scheme}_proxy", env)
    if not proxy_url:
        variable, proxy_url = _read_proxy_variable("all_proxy", env)
    no_proxy_entries = _read_proxy_variable("no_proxy", env)[1].lower().replace(",", " ").split()
    if (
        not proxy_url
        or _is_loopback(target_url.host)
        or any(_matches_no_proxy_entry(entry, target_url) for entry in no_proxy_entries)
    ):
        return None
    scheme, _, authority = proxy_url.partition("://") if "://" in proxy_url else ("http", "", proxy_url)
    # Split manually: passwords often contain an unencoded `/`, `#` or `@`.
    userinfo, _, address = authority.rpartition("@")
    parsed_proxy_url = parse_url(f"{scheme}://{address}")
    if (
        parsed_proxy_url is None
        or parsed_proxy_url.scheme not in _DEFAULT_PROXY_PORTS
        or not userinfo.isprintable()
    ):
        raise InitError(
            f"{variable} must be a proxy URL: http://host:port, https://host:port or socks5://host:port."
        )
    host = f"[{parsed_proxy_url.host}]" if ":" in parsed_proxy_url.host else parsed_proxy_url.host
    port = parsed_proxy_url.port or _DEFAULT_PROXY_PORTS[parsed_proxy_url.scheme]
    return Proxy(variable, f"{parsed_proxy_url.scheme}://{host}:{port}", userinfo)


def _is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback or unspecified address or name, without a DNS lookup."""
    host = host.rstrip(".")
    if f".{host}".endswith(".localhost"):
        return True
    try:
        # Like libcurl, `inet_aton` also accepts short IPv4 forms such as `127.1`.
        address = ip_address(host if ":" in host else inet_aton(host))
    except ValueError, OSError:
        return False
    return address.is_loopback or address.is_unspecified


def _read_proxy_variable(name: str, env: Mapping[str, str]) -> tuple[str, str]:
    # Under CGI, a client's `Proxy` header arrives as HTTP_PROXY.
    if name not in env and not (name == "http_proxy" and "REQUEST_METHOD" in env):
        name = name.upper()
    return name, env.get(name, "").strip()


def _matches_no_proxy_entry(entry: str, target_url: ParsedUrl) -> bool:
    """Match a `NO_PROXY` entry: `*`, a network, or an address or domain suffix with an optional port."""
    if entry == "*":
        return True
    try:
        network = ip_network(entry, strict=False)
        return ip_address(target_url.host) in network
    except ValueError:
        pass
    try:
        url_parts = urlsplit(entry if "://" in entry else f"//{entry}")
        domain, port = (url_parts.hostname or "").lstrip("*").strip("."), url_parts.port
    except ValueError:
        return False
    return port in (None, target_url.port) and f".{target_url.host.rstrip('.')}".endswith(f".{domain}")


CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
CLIENT_CERT_VARIABLE = "MODELPORT_CLIENT_CERT"
CLIENT_KEY_VARIABLE = "MODELPORT_CLIENT_KEY"
KEY_PASSWORD_VARIABLE = "MODELPORT_CLIENT_KEY_PASSWORD"

_SYSTEM_CA_DIRECTORY = "/etc/ssl/certs"
_ISRG_ROOT_X1_FILE_NAME = "4042bcee.0"


class TlsSettings(RedactedStruct, frozen=True):
    """Paths to PEM files. `ca_directory` is in OpenSSL's hashed layout."""

    ca_file: str | None
    ca_directory: str | None
    client_cert: str | None
    client_key: str | None
    password: str


def read_tls_settings(env: Mapping[str, str]) -> TlsSettings:
    """Read the TLS settings. Raise `InitError` for a missing file: a fallback would trust other CAs."""
    bundle_variable = next((name for name in CA_VARIABLES if env.get(name)), "")
    path_variables = (bundle_variable, CLIENT_CERT_VARIABLE, CLIENT_KEY_VARIABLE)
    paths = {name: os.path.expanduser(env[name]) for name in path_variables if env.get(name)}
    for name, path in paths.items():
        if not os.path.exists(path):
            raise InitError(
                f"{name} must be the path of a PEM file, but the file does not exist. Correct or unset it."
            )
    if CLIENT_KEY_VARIABLE in paths and CLIENT_CERT_VARIABLE not in paths:
        raise InitError(
            f"{CLIENT_KEY_VARIABLE} requires a client certificate. Set {CLIENT_CERT_VARIABLE} too."
        )
    ca_file, ca_directory = paths.get(bundle_variable), env.get("SSL_CERT_DIR") or None
    if ca_file and os.path.isdir(ca_file):
        ca_file, ca_directory = None, ca_file
    if not (ca_file or ca_directory):
        ca_file, ca_directory = _find_default_ca_paths()
    password = env.get(KEY_PASSWORD_VARIABLE, "")
    return TlsSettings(
        ca_file, ca_directory, paths.get(CLIENT_CERT_VARIABLE), paths.get(CLIENT_KEY_VARIABLE), password
    )


def _find_default_ca_paths() -> tuple[str | None, str | None]:
    """Return the CA file and directory. Prefer a hashed directory: each new pool parses a bundle in full."""
    if os.path.exists(os.path.join(_SYSTEM_CA_DIRECTORY, _ISRG_ROOT_X1_FILE_NAME)):
        return None, _SYSTEM_CA_DIRECTORY
    return certifi.where(), None
