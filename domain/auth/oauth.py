"""The OAuth 2.0 client side: requests, responses, redirects and config (RFC 6749, RFC 7636)."""

import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Mapping
from hashlib import sha256
from hmac import compare_digest
from typing import Any, Final
from urllib.parse import parse_qsl, quote_plus, urlencode, urlsplit

from attrs import field, frozen
from returns.result import Failure, Result, Success

from ..config.parse import ConfigError, format_key_path, make_type_error, normalize_key, reject_misspelling
from ..errors import InitError
from ..http import HttpRequest
from ..ids import ProviderID
from ..jsontext import as_object, as_text, decode_json
from ..jsonvalue import EMPTY_OBJECT, JsonDict, JsonObject
from ..providers.urls import is_loopback
from ..version import USER_AGENT
from .keys import is_valid_header_value
from .tokens import parse_positive_number, sanitize_server_message

_URL_PATTERN: Final = (
    r"(?i)https?://(?:[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|\[[0-9a-f:]+\])(?::(\d{1,5}))?(?:[/?][!-~]*)?"
)


def is_http_url(url: str) -> bool:
    """Return whether `url` is an HTTP(S) URL with no user info and no character that needs escaping."""
    match = re.fullmatch(_URL_PATTERN, url, re.ASCII)
    return match is not None and int(match[1] or 1) in range(1, 65536)


def is_secure_url(url: str) -> bool:
    """Return whether `url` uses HTTPS or a loopback host."""
    return is_http_url(url) and (url.lower().startswith("https://") or is_loopback(url))


def get_origin(url: str) -> str:
    """Return the scheme, host and port of `url`."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.lower()}"


def parse_site_url(host_or_url: str) -> str | None:
    """Normalize `host_or_url` to a URL with no query or trailing slash. Return `None` if it is invalid."""
    url = re.split(r"[?#]", host_or_url.strip())[0]
    url = url if "://" in url else f"https://{url}"
    return get_origin(url) + urlsplit(url).path.rstrip("/") if is_http_url(url) else None


JSON_REQUEST_HEADERS: Final = {"accept": "application/json", "user-agent": USER_AGENT}
_SECRET_FIELD_NAMES: Final = ("code", "code_verifier", "device_code", "refresh_token")


@frozen(kw_only=True)
class OAuthClient:
    """A registered OAuth application. `params` are added to the authorization request."""

    client_id: str
    token_url: str
    authorization_url: str = ""
    device_url: str = ""
    redirect_uri: str = "http://127.0.0.1/callback"
    scope: str = ""
    client_secret: str = field(default="", repr=False)
    params: Mapping[str, str] = field(default=EMPTY_OBJECT, repr=False)

    @property
    def stored_fields(self) -> dict[str, str]:
        """The fields stored with a login, because only the same client and issuer can refresh it."""
        return {"issuer": get_origin(self.token_url), "clientId": self.client_id}

    @property
    def authorization_params(self) -> dict[str, str]:
        """The parameters of the authorization request."""
        return {**self.params, **({"scope": self.scope} if self.scope else {})}


@frozen
class OAuthResponse:
    """An OAuth response. `fields` is its JSON object, or empty. `secrets` are masked in `error_message`."""

    status: int
    fields: JsonObject = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @property
    def error(self) -> str:
        """The OAuth error code. GitHub sends one with status 200."""
        return as_text(self.fields.get("error"))

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        is_unavailable = self.error in ("temporarily_unavailable", "server_error")
        return is_unavailable or self.status in (408, 429) or self.status >= 500

    @property
    def error_message(self) -> str:
        """The server's error message, sanitized for display."""
        parts = (self.error, *(as_text(self.fields.get(name)) for name in ("error_description", "message")))
        message = sanitize_server_message(": ".join(filter(None, parts)), self.secrets).rstrip(".")
        return f"HTTP {self.status}, {message or 'with no error message'}"


def parse_oauth_response(status: int, body: bytes, request: HttpRequest) -> OAuthResponse:
    """Parse the `status` and JSON `body` of the response to `request`. Other bodies have no fields."""
    try:
        return OAuthResponse(status, as_object(decode_json(body)), request.secrets)
    except ValueError:
        return OAuthResponse(status, EMPTY_OBJECT, request.secrets)


def build_form_request(client: OAuthClient, url: str, fields: Mapping[str, str]) -> HttpRequest:
    """Build a form POST. A client secret uses HTTP Basic, which RFC 6749 requires servers to support."""
    headers = {**JSON_REQUEST_HEADERS, "content-type": "application/x-www-form-urlencoded"}
    secrets = [fields[name] for name in _SECRET_FIELD_NAMES if name in fields]
    if client.client_secret:
        credential_pair = ":".join(
            quote_plus(part, errors="replace") for part in (client.client_id, client.client_secret)
        )
        encoded_credentials = b64encode(credential_pair.encode()).decode()
        headers["authorization"] = f"Basic {encoded_credentials}"
        secrets += (client.client_secret, encoded_credentials)
    body = urlencode({**fields, "client_id": client.client_id}, errors="replace").encode()
    return HttpRequest(url, headers, body, secrets=tuple(secrets))


def extract_token_fields(response: OAuthResponse, now: float) -> JsonDict | None:
    """Return the token fields to store, or `None` without an access token. `now` is in epoch seconds."""
    access_token, refresh_token = (
        response.fields.get("access_token"),
        as_text(response.fields.get("refresh_token")),
    )
    if response.status >= 300 or not is_valid_header_value(access_token):
        return None
    lifetime_s = parse_positive_number(response.fields.get("expires_in"))
    return {
        **({"refresh": refresh_token} if refresh_token else {}),
        "access": access_token,
        "expires": int((now + lifetime_s) * 1000) if lifetime_s else 0,
    }


def build_authorization_url(client: OAuthClient, redirect_uri: str, state: str, code_verifier: str) -> str:
    """Return the authorization URL, with the PKCE challenge that is derived from `code_verifier`."""
    query = {
        **client.authorization_params,
        "response_type": "code",
        "client_id": client.client_id,
        "redirect_uri": redirect_uri,
        "state": state,
        "code_challenge": urlsafe_b64encode(sha256(code_verifier.encode()).digest()).rstrip(b"=").decode(),
        "code_challenge_method": "S256",
    }
    url = client.authorization_url
    return f"{url}{'&' if '?' in url else '?'}{urlencode(query, errors='replace')}"


def get_listen_address(redirect_uri: str) -> tuple[str, int] | None:
    """Return the host and port (0 for any) of a loopback `redirect_uri`, else `None`."""
    if not (redirect_uri.startswith("http://") and is_http_url(redirect_uri) and is_loopback(redirect_uri)):
        return None
    parts = urlsplit(redirect_uri)
    return parts.hostname or "", parts.port or 0


def add_default_port(redirect_uri: str, port: int) -> str:
    """Return `redirect_uri` with `port`, unless it already specifies one."""
    parts = urlsplit(redirect_uri)
    return redirect_uri if parts.port else parts._replace(netloc=f"{parts.netloc}:{port}").geturl()


def parse_redirect(redirect_url: str, state: str) -> Mapping[str, str] | None:
    """Return the query of `redirect_url` if it has a code or error and matches `state`, else `None`."""
    query = dict(parse_qsl(redirect_url.partition("?")[2].partition("#")[0]))
    is_state_valid = compare_digest(query.get("state", "").encode(errors="replace"), state.encode())
    return query if is_state_valid and ("code" in query or "error" in query) else None


def parse_pasted_code(pasted_text: str, state: str) -> Mapping[str, str] | None:
    """Parse a pasted code, `code#state` or redirect URL into the result of `parse_redirect`."""
    if "?" in pasted_text:
        return parse_redirect(pasted_text, state)
    code, _, pasted_state = pasted_text.partition("#")
    return {"code": code} if pasted_state in ("", state) else None


_FIELD_NAME_BY_CONFIG_KEY: Final = {
    "clientId": "client_id",
    "clientSecret": "client_secret",
    "scope": "scope",
    "tokenURL": "token_url",
    "authorizationURL": "authorization_url",
    "deviceAuthorizationURL": "device_url",
    "redirectURI": "redirect_uri",
    "params": "params",
}
_FIELD_NAME_BY_NORMALIZED_KEY: Final = {
    normalize_key(key): name for key, name in _FIELD_NAME_BY_CONFIG_KEY.items()
} | {"scopes": "scope"}
_REQUIRED_CONFIG_KEYS: Final = ("clientId", "tokenURL")


def parse_oauth_client(
    provider: ProviderID, section: JsonObject, **defaults: str
) -> Result[OAuthClient, InitError]:
    """Parse the `oauth` config `section`. `defaults` are a built-in provider's field values."""
    try:
        fields: JsonDict = {name: value for name, value in defaults.items() if value} | _parse_client_fields(
            section
        )
        for key in _REQUIRED_CONFIG_KEYS:
            if _FIELD_NAME_BY_CONFIG_KEY[key] not in fields:
                raise ConfigError(
                    "is missing. Register an OAuth application with the provider, and set it.", (key,)
                )
        if "authorization_url" not in fields and "device_url" not in fields:
            raise ConfigError('needs "authorizationURL", "deviceAuthorizationURL" or both.')
    except ConfigError as error:
        key_path = format_key_path(("provider", provider, "oauth", *error.key_path))
        return Failure(InitError(f"In the config, {key_path} {error.detail}"))
    return Success(OAuthClient(**fields))


def _parse_client_fields(section: JsonObject) -> JsonDict:
    fields = {}
    for config_key, value in section.items():
        if (field_name := _FIELD_NAME_BY_NORMALIZED_KEY.get(normalize_key(config_key))) is None:
            reject_misspelling(config_key, _FIELD_NAME_BY_CONFIG_KEY)
            raise ConfigError(
                f"is not a known key. Use {', '.join(_FIELD_NAME_BY_CONFIG_KEY)}.", (config_key,)
            )
        if value is not None and (parsed_value := _parse_client_field(field_name, value, config_key)):
            fields[field_name] = parsed_value
    return fields


def _parse_client_field(field_name: str, value: Any, config_key: str) -> Any:
    if field_name == "params":
        if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
            raise ConfigError("must be an object whose values are strings.", (config_key,))
        return value
    if field_name == "scope" and isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    if not isinstance(value, str):
        raise make_type_error("a string", value, (config_key,))
    if (
        (stripped_value := value.strip())
        and field_name.endswith("_url")
        and not is_secure_url(stripped_value)
    ):
        raise ConfigError("must be an https:// URL, or an http:// URL with a loopback host.", (config_key,))
    return stripped_value
