"""Replay of the responses in a recording, without network access."""

import json
import os
import re
from collections import ChainMap, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Final, cast
from urllib.parse import parse_qsl, urlsplit

from attrs import evolve, frozen
from returns.result import Result, Success

from ...adapters.auth.stores import MemoryAuthStore
from ...adapters.catalog.sources import LiveCatalog
from ...adapters.recent import MemoryRecentStore
from ...domain.auth.tokens import build_key_entry
from ...domain.errors import APIError, ModelportError, Timeout
from ...domain.http import SECRET_MASK, HttpRequest, mask_secrets
from ...domain.ids import ProviderID
from ...domain.jsonvalue import JsonDict
from ...domain.providers.credentials import is_secret_variable, list_environment_secrets
from ...domain.providers.packages import get_provider_spec
from ...domain.providers.urls import is_loopback
from ...effects.abort import Abort
from ...effects.services import CredentialProvider, HttpResponse, Services, TemporaryCredential
from ...layers.layer import Layer, isolated
from ..clock import FakeClock, NoJitter
from ..playback import PlaybackItem, PlaybackResponse
from .format import Interruption, RecordedExchange, RecordedRequest, RecordedResponse, read_recording
from .redact import find_login_secrets, find_request_secrets, redact_request, redact_stored_request

# Every value of a request, by key path, such as `body.messages[0].role`.
type LeafValues = Mapping[str, str]

# These are derived from the session id, which usually differs between runs.
_DEFAULT_IGNORED_FIELDS: Final = ("prompt_cache_key", "promptCacheKey", "session_id")
_CALL_ID_FIELDS: Final = frozenset({"id", "call_id", "tool_call_id", "tool_use_id", "toolUseId"})
_TOOL_ARGUMENTS_PATH_PATTERN: Final = re.compile(r"\]\.(?:toolUse\.)?input\.|\.functionCall\.args\.")
_MAX_REPORTED_DIFFERENCES: Final = 5
_EXCERPT_CHARS: Final = 100
_EXCERPT_CONTEXT_CHARS: Final = 30


def flatten_request(request: RecordedRequest, ignored_fields: Collection[str]) -> LeafValues:
    """Flatten `request` for comparison, normalizing loopback ports, key order and call ids."""
    url = urlsplit(request.url)
    host = url.hostname if is_loopback(request.url) else url.netloc
    fields = {
        "method": request.method,
        "url": f"{url.scheme}://{host}{url.path}",
        "query": {name: value for name, value in parse_qsl(url.query) if value != SECRET_MASK},
        "body": request.body,
    }
    call_numbers: dict[str, int] = {}
    return {key_path[1:]: value for key_path, value in _iter_leaves(fields, "", ignored_fields, call_numbers)}


def _iter_leaves(
    value: Any, key_path: str, ignored_fields: Collection[str], call_numbers: dict[str, int]
) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and (value or key_path == ".query"):
        for name in sorted(value.keys() - ignored_fields):
            child = value[name]
            if (
                name in _CALL_ID_FIELDS
                and isinstance(child, str)
                and not _TOOL_ARGUMENTS_PATH_PATTERN.search(f"{key_path}.")
            ):
                # If the provider omits a call id, the client generates a random one.
                child = f"id {call_numbers.setdefault(child, len(call_numbers) + 1)}"
            yield from _iter_leaves(child, f"{key_path}.{name}", ignored_fields, call_numbers)
    elif isinstance(value, list) and value:
        for index, child in enumerate(value):
            yield from _iter_leaves(child, f"{key_path}[{index}]", ignored_fields, call_numbers)
    else:
        yield key_path, json.dumps(value, ensure_ascii=False)


def find_differences(recorded_leaves: LeafValues, sent_leaves: LeafValues) -> list[str]:
    """Return the key paths at which `recorded_leaves` and `sent_leaves` differ."""
    return [
        key_path
        for key_path in {**sent_leaves, **recorded_leaves}
        if recorded_leaves.get(key_path) != sent_leaves.get(key_path)
    ]


def format_differences(recorded_leaves: LeafValues, sent_leaves: LeafValues) -> str:
    """Format up to `_MAX_REPORTED_DIFFERENCES` differences, one per paragraph."""
    key_paths = find_differences(recorded_leaves, sent_leaves)
    lines = []
    for key_path in key_paths[:_MAX_REPORTED_DIFFERENCES]:
        recorded_value, sent_value = (
            recorded_leaves.get(key_path, "(absent)"),
            sent_leaves.get(key_path, "(absent)"),
        )
        common_prefix_length = next(
            (
                index
                for index, (recorded_char, sent_char) in enumerate(
                    zip(recorded_value, sent_value, strict=False)
                )
                if recorded_char != sent_char
            ),
            0,
        )
        start = max(0, common_prefix_length - _EXCERPT_CONTEXT_CHARS)
        lines += [
            f"  {key_path}",
            f"    recorded: {_format_excerpt(recorded_value, start)}",
            f"    sent:     {_format_excerpt(sent_value, start)}",
        ]
    omitted_count = len(key_paths) - _MAX_REPORTED_DIFFERENCES
    return "\n".join([*lines, f"  and {omitted_count} more"] if omitted_count > 0 else lines)


def _format_excerpt(text: str, start: int) -> str:
    end = start + _EXCERPT_CHARS
    return f"{'…' if start else ''}{text[start:end]}{'…' if len(text) > end else ''}"


_URL_VARIABLE_PATTERN: Final = re.compile(
    r"_(URL|API_BASE|BEDROCK_RUNTIME|HOST|ENDPOINT|REGION|LOCATION|PROJECT|(ACCOUNT|GATEWAY)_ID|RESOURCE_NAME)$"
)
# The fields of a login that determine its request URLs.
_ENDPOINT_FIELDS: Final = ("type", "enterpriseUrl", "issuer", "metadata")


def select_recorded_env(env: Mapping[str, str], sent_secrets: Collection[str], url: str) -> dict[str, str]:
    """Return masks for the variables with a key in `sent_secrets`, and the settings in the redacted `url`."""
    values = {name: value.strip().strip("\"'") for name, value in env.items() if value.strip().rstrip("/")}
    masked_variables = {
        name: SECRET_MASK
        for name, value in values.items()
        if value in sent_secrets and is_secret_variable(name)
    }
    return masked_variables | {
        name: value
        for name, value in values.items()
        if _URL_VARIABLE_PATTERN.search(name) and value.rstrip("/") in url
    }


def build_recorded_login(provider: ProviderID, entry: Any, sent_secrets: Collection[str]) -> JsonDict | None:
    """Return a non-expiring login of the same type as `entry`, or `None` for a cloud provider."""
    secrets = find_login_secrets(entry)
    if secrets.isdisjoint(sent_secrets):
        return (
            None
            if get_provider_spec(provider).supports_cloud_credentials
            else build_key_entry(SECRET_MASK, {})
        )
    endpoint_fields = {
        name: _remove_secrets(entry[name], secrets) for name in _ENDPOINT_FIELDS if name in entry
    }
    token_fields = (
        {"key": SECRET_MASK}
        if entry.get("type") == "api"
        else {"access": SECRET_MASK, "refresh": SECRET_MASK, "expires": 0}
    )
    return endpoint_fields | token_fields


def _remove_secrets(value: Any, secrets: Collection[str]) -> Any:
    if isinstance(value, Mapping):
        return {name: _remove_secrets(child, secrets) for name, child in value.items()}
    return mask_secrets(str(value), secrets)


def _get_masked_credential(_was_rejected: bool) -> Result[TemporaryCredential, ModelportError]:
    return Success(TemporaryCredential((SECRET_MASK, SECRET_MASK), inf))


@frozen
class MaskedCloudCredentials:
    """A `CloudCredentials` service that returns masked credentials for every cloud."""

    def aws(self, profile: str | None) -> Result[CredentialProvider, ModelportError]:
        return Success(CredentialProvider(_get_masked_credential))

    def google(self, key_file: str | None) -> Result[CredentialProvider, ModelportError]:
        return Success(CredentialProvider(_get_masked_credential))

    def azure(self, scope: str) -> Result[CredentialProvider, ModelportError]:
        return Success(CredentialProvider(_get_masked_credential))


class ReplayMismatch(AssertionError):
    """No recorded exchange matches a request. It is raised, so that no retry or fallback can suppress it."""


def replay(path: str | os.PathLike[str], layer: Layer | None = None, *, ignore: Iterable[str] = ()) -> Layer:
    """Return `layer` (default: isolated) serving the recording at `path`, with no key, network or delay.

    Each exchange is used once. `ignore` names JSON fields and query parameters that need not match.
    Raises `InitError` if the file is unreadable or invalid.
    """
    layer, recording = layer or isolated(), read_recording(Path(path))
    ignored_fields = {*_DEFAULT_IGNORED_FIELDS, *([ignore] if isinstance(ignore, str) else ignore)}
    exchange_queue = _ExchangeQueue(Path(path), recording.exchanges, ignored_fields, layer.env)
    catalog = layer.catalog
    return evolve(
        layer,
        catalog=evolve(catalog, refresh=False) if isinstance(catalog, LiveCatalog) else catalog,
        recent=MemoryRecentStore(),
        env=ChainMap(dict(recording.env), cast("dict[str, str]", layer.env)),
        # A replayed token refresh must never overwrite a real login with masks.
        auth=MemoryAuthStore(recording.logins),
        cloud=MaskedCloudCredentials(),
        clock=layer.clock if isinstance(layer.clock, FakeClock) else FakeClock(),
        random=NoJitter(),
        prefers_streaming=True,
        wrap_http=partial(_ReplayHttp, exchange_queue),
    )


class _ExchangeQueue:
    """The unused exchanges, by request. Equal requests receive their responses in recorded order."""

    def __init__(
        self,
        path: Path,
        exchanges: tuple[RecordedExchange, ...],
        ignored_fields: set[str],
        env: Mapping[str, str],
    ) -> None:
        self.path = path
        self._ignored_fields = ignored_fields
        self._env = env
        self._flattened_requests = [
            flatten_request(redact_stored_request(exchange.request), ignored_fields) for exchange in exchanges
        ]
        self._unused_exchanges: dict[frozenset[tuple[str, str]], deque[RecordedExchange]] = {}
        for leaves, exchange in zip(self._flattened_requests, exchanges, strict=True):
            self._unused_exchanges.setdefault(frozenset(leaves.items()), deque()).append(exchange)

    def pop_exchange(self, request: HttpRequest) -> RecordedExchange:
        secrets = list_environment_secrets(self._env) | find_request_secrets(request)
        sent_leaves = flatten_request(redact_request(request, secrets), self._ignored_fields)
        try:
            return self._unused_exchanges[frozenset(sent_leaves.items())].popleft()
        except KeyError, IndexError:
            reason = self._describe_mismatch(sent_leaves)
            message = f"{self.path} has no response for {request.method} {sent_leaves['url']}. {reason}"
            hint = "If the change is intended, record it again. If a field varies, name it in ignore=."
            raise ReplayMismatch(f"{message}\n{hint}") from None

    def _describe_mismatch(self, sent_leaves: LeafValues) -> str:
        if recorded_count := self._flattened_requests.count(sent_leaves):
            return f"The request was sent more often than it was recorded ({recorded_count})."
        unused_requests = [
            leaves for leaves in self._flattened_requests if self._unused_exchanges[frozenset(leaves.items())]
        ]
        nearest_request = min(
            unused_requests or self._flattened_requests,
            key=lambda leaves: len(find_differences(leaves, sent_leaves)),
            default=None,
        )
        if nearest_request is None:
            return "It contains no exchange."
        exchange_number = self._flattened_requests.index(nearest_request) + 1
        exhaustion_note = "" if unused_requests else "Every exchange has been replayed. "
        differences = format_differences(nearest_request, sent_leaves)
        return f"{exhaustion_note}The nearest is exchange {exchange_number}, which differs at:\n{differences}"


@frozen
class _ReplayHttp:
    exchange_queue: _ExchangeQueue
    services: Services

    async def send(
        self, request: HttpRequest, *, timeout_s: float | None, abort: Abort | None = None
    ) -> Result[HttpResponse, ModelportError]:
        exchange = self.exchange_queue.pop_exchange(request)
        response = exchange.response or RecordedResponse(0)
        playback_items = [
            *response.chunks,
            *([self._build_interruption_error(exchange.cut)] if exchange.cut else []),
        ]
        playback = PlaybackResponse(response.status, response.headers, playback_items, self.services, abort)
        return Success(playback) if exchange.response else await playback.wait_for_headers(timeout_s)

    async def aclose(self) -> None:
        """Do nothing: there are no connections."""

    def _build_interruption_error(self, interruption: Interruption) -> PlaybackItem:
        if interruption.cause == "left":
            reason = "is truncated, because the recording client stopped reading. Record it again."
            return ReplayMismatch(f"This response in {self.exchange_queue.path} {reason}")
        return (Timeout if interruption.cause == "timeout" else APIError)(
            interruption.message, retryable=interruption.retryable
        )
