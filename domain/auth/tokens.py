"""Access tokens, the entries of `auth.json`, keys from functions and commands, and login errors."""

import shlex
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from math import inf
from typing import Any, Final, Literal

from attrs import field, frozen
from returns.result import Failure, Result, Success

from ..errors import AuthError
from ..http import mask_secrets
from ..ids import ProviderID
from ..jsontext import as_object, as_text, decode_json
from ..jsonvalue import EMPTY_OBJECT, JsonDict, JsonObject
from .keys import is_valid_header_value, normalize_api_key

_REFRESH_MARGIN_S: Final = 300.0


@frozen
class AccessToken:
    """A `token` with its extra `headers`. `secrets` contains it and the credentials that it derives from.

    `refresh_at` and `expires_at` are seconds since the epoch, because the monotonic clock stops during
    system suspend. `base_url` is the token's API host, if it specifies one.
    """

    token: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    refresh_at: float = inf
    expires_at: float = inf
    headers: Mapping[str, str] = field(default=EMPTY_OBJECT, repr=False)
    base_url: str = ""


def compute_refresh_time(issued_at: float, expires_at: float) -> float:
    """Return `expires_at` minus `_REFRESH_MARGIN_S` or a fifth of the lifetime, whichever is smaller."""
    return expires_at - min(_REFRESH_MARGIN_S, max(expires_at - issued_at, 0) / 5)


def parse_positive_number(value: Any) -> float | None:
    """Parse `value`, a number or a numeric string. Return `None` unless it is finite and greater than 0."""
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return number if 0 < number < 1e15 and value is not True else None


def build_key_entry(key: str, metadata: Mapping[str, str]) -> JsonDict:
    """Return the `auth.json` entry for the API key `key`, with `metadata` unless it is empty."""
    return {"type": "api", "key": key, **({"metadata": dict(metadata)} if metadata else {})}


def build_login_entry(fields: JsonObject, now: float) -> JsonDict | None:
    """Return the `auth.json` entry for `fields`: OAuth with `access`, an API key with `key`, else `None`."""
    if is_valid_header_value(fields.get("access")):
        return {"refresh": "", "expires": 0, **fields, "type": "oauth", "issued": int(now * 1000)}
    return {**fields, "type": "api"} if is_valid_header_value(fields.get("key")) else None


def get_entry_token(entry: JsonObject) -> str:
    """Return the entry's API key or access token."""
    return normalize_api_key(as_text(entry.get("key" if entry.get("type") == "api" else "access")))


def can_refresh(entry: JsonObject) -> bool:
    """Return whether `entry` has a refresh token. OpenCode copies a non-expiring `access` to `refresh`."""
    return entry.get("type") == "oauth" and as_text(entry.get("refresh")) not in ("", entry.get("access"))


def get_expiry_time(entry: JsonObject) -> float:
    """Return the expiry in seconds since the epoch. `expires` is in milliseconds, and 0 means never."""
    return (parse_positive_number(entry.get("expires")) or inf) / 1000


def parse_access_token(entry: JsonObject) -> AccessToken:
    """Return the entry's token and expiry. modelport adds the `issued` field to compute the lifetime."""
    token, expires_at = get_entry_token(entry), get_expiry_time(entry)
    refresh_at = (
        compute_refresh_time((parse_positive_number(entry.get("issued")) or 0) / 1000, expires_at)
        if can_refresh(entry)
        else expires_at
    )
    return AccessToken(
        token, tuple(filter(None, (token, as_text(entry.get("refresh"))))), refresh_at, expires_at
    )


def get_token_audience(entry: JsonObject) -> tuple[Any, ...]:
    """Return the fields that determine the host and header that receive the entry's token."""
    field_names = ("metadata",) if entry.get("type") == "api" else ("type", "enterpriseUrl", "issuer")
    return tuple(entry.get(name) or None for name in field_names)


def is_key_entry(entry: object) -> bool:
    """Return whether `entry` contains a valid API key."""
    return as_object(entry).get("type") == "api" and is_valid_header_value(get_entry_token(as_object(entry)))


def describe_credential_type(entry: object, now: float) -> str:
    """Describe the credential type of `entry`, and whether it has expired at `now`. No secret is included."""
    fields = as_object(entry)
    if fields.get("type") != "oauth":
        return "API key" if is_key_entry(entry) else "unknown kind"
    if can_refresh(fields):
        return "OAuth, refreshed as needed"
    return "OAuth" if now < get_expiry_time(fields) else "OAuth, expired"


_DEFAULT_KEY_TTL_MS: Final = 300_000
_KEY_FIELD_NAMES: Final = ("key", "token", "access_token", "accessToken")
_EXPIRY_FIELD_NAMES: Final = ("expires_at", "expires_on")
_INVALID_KEY_MESSAGE: Final = "returned no key, or one with a line break or a character that is not ASCII"


@frozen
class KeyCommand:
    """A key command's `arguments`, and `ttl_s`, the key's lifetime if the output specifies none."""

    arguments: tuple[str, ...] = field(repr=False)
    ttl_s: float


def parse_key_command(section: JsonObject) -> Result[KeyCommand, str]:
    """Parse the config `section` of a key command. A failure is the predicate of an error message."""
    command, ttl_ms = section.get("command"), parse_positive_number(section.get("ttl", _DEFAULT_KEY_TTL_MS))
    if unknown_keys := sorted(section.keys() - {"command", "ttl"}):
        return Failure(f'has the key {unknown_keys[0]!r:.60}, but supports only "command" and "ttl"')
    if ttl_ms is None:
        return Failure(f'requires a "ttl" in milliseconds, greater than 0, got {section["ttl"]!r:.40}')
    try:
        arguments = shlex.split(command) if isinstance(command, str) else command
    except ValueError:
        return Failure("has an unclosed quote")
    if not (
        isinstance(arguments, list) and arguments and all(isinstance(argument, str) for argument in arguments)
    ):
        return Failure('requires a "command": a program and its arguments, as a string or a list')
    return Success(KeyCommand(tuple(arguments), ttl_ms / 1000))


def parse_command_output(output: bytes, ttl_s: float, now: float) -> Result[AccessToken, str]:
    """Parse `output`: a plain key, or JSON with a key and its expiry. `ttl_s` is the default lifetime."""
    output_text = normalize_api_key(output.decode(errors="replace"))
    if not output_text.startswith("{"):
        return _build_access_token(output_text, now, now + ttl_s)
    try:
        fields = as_object(decode_json(output_text))
    except ValueError:
        return Failure("printed invalid JSON")
    key = next((fields[name] for name in _KEY_FIELD_NAMES if name in fields), None)
    expires_at = next(
        filter(None, (_parse_timestamp(fields.get(name)) for name in _EXPIRY_FIELD_NAMES)), None
    )
    return _build_access_token(
        key, now, expires_at or now + (parse_positive_number(fields.get("expires_in")) or ttl_s)
    )


def parse_function_result(function_result: Any, now: float) -> Result[AccessToken, str]:
    """Parse a key function's result: a key for one attempt, or `(key, lifetime in seconds)`."""
    if not (isinstance(function_result, tuple) and len(function_result) == 2):
        return _build_access_token(function_result, now, now)
    key, lifetime_s = function_result
    lifetime_s = lifetime_s.total_seconds() if isinstance(lifetime_s, timedelta) else lifetime_s
    if not isinstance(lifetime_s, (int, float)):
        return Failure(
            f"returned a lifetime that is not a number of seconds, but {type(lifetime_s).__name__}"
        )
    return _build_access_token(
        key, now, inf if lifetime_s == inf else now + (parse_positive_number(lifetime_s) or 0)
    )


def _build_access_token(key: Any, now: float, expires_at: float) -> Result[AccessToken, str]:
    key = normalize_api_key(key) if isinstance(key, str) else key
    return (
        Success(AccessToken(key, (key,), compute_refresh_time(now, expires_at), expires_at))
        if is_valid_header_value(key)
        else Failure(_INVALID_KEY_MESSAGE)
    )


def _parse_timestamp(value: Any) -> float | None:
    """Parse seconds or milliseconds since the epoch, or an ISO 8601 time with a zone, to seconds."""
    if (number := parse_positive_number(value)) is not None:
        return number / 1000 if number > 1e11 else number
    try:
        timestamp = datetime.fromisoformat(value)
    except TypeError, ValueError:
        return None
    return timestamp.timestamp() if timestamp.tzinfo else None


type LoginFailureReason = Literal["denied", "expired", "abandoned", "failed"]

_MAX_SERVER_MESSAGE_LENGTH: Final = 300
_DESCRIPTION_BY_REASON: Final = {
    "denied": "was denied",
    "expired": "timed out",
    "abandoned": "was cancelled, replaced by a later one, or has already ended",
    "failed": "failed",
}


@frozen
class LoginFailed(AuthError):
    """A login that stored nothing. `reason` is `denied`, `expired`, `abandoned` or `failed`."""

    reason: LoginFailureReason = "failed"


def make_login_error(provider: ProviderID, reason: LoginFailureReason, detail: str = "") -> LoginFailed:
    """Return the error for a login that failed for `reason`. `detail` must already be sanitized."""
    cause = f": {detail.rstrip('.')}" if detail else ""
    return LoginFailed(
        f"The login to {provider!r} {_DESCRIPTION_BY_REASON[reason]}{cause}. {format_login_hint(provider)}",
        reason=reason,
    )


def format_login_hint(provider: ProviderID) -> str:
    """Return the hint for a missing or invalid login."""
    return f"Run `modelport auth login {provider}`."


def _replace_unprintable_characters(text: str) -> str:
    """Replace the unprintable characters in `text`, such as terminal escapes, with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def sanitize_server_message(message: str, secrets: Iterable[str] = ()) -> str:
    """Return a server's `message` truncated, printable and with `secrets` masked."""
    return _replace_unprintable_characters(
        mask_secrets(message[:100_000], secrets)[:_MAX_SERVER_MESSAGE_LENGTH]
    ).strip()
