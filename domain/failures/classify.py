"""Classification of an error response into a typed error."""

import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Final

from ..errors import APIError, ContextOverflow, ModelportError, ProviderError
from ..http import is_secret_name, mask_secrets, mask_url
from ..jsontext import repair_surrogates
from ..jsonvalue import EMPTY_OBJECT, FrozenDict
from ..model import Route
from .error_body import ErrorBody, parse_error_body, parse_retry_delay
from .overflow import is_context_overflow_error
from .transient import (
    MAX_ERROR_BYTES,
    LimitKind,
    detect_limit_kind,
    infer_status,
    is_transient,
    is_transient_404,
)

_REQUEST_ID_HEADERS: Final = (
    "x-request-id",
    "request-id",
    "x-amzn-requestid",
    "apim-request-id",
    "x-ms-request-id",
    "x-github-request-id",
    "x-generation-id",
    "mistral-correlation-id",
    "x-debug-trace-id",
    "x-litellm-call-id",
)


def get_request_id(headers: Mapping[str, str]) -> str | None:
    """Return the provider's request id from `headers`, or `None`."""
    for name in _REQUEST_ID_HEADERS:
        if name in headers:
            return headers[name]
    return None


def get_rate_limit_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    """Return the rate limit headers, under the provider's own names."""
    rate_limit_headers = {
        name: value
        for name, value in headers.items()
        if "ratelimit" in name or "rate-limit" in name or name.startswith("retry-after")
    }
    return FrozenDict(rate_limit_headers) if rate_limit_headers else EMPTY_OBJECT


_MAX_MESSAGE_CHARS: Final = 1500
_UNPRINTABLE_PATTERN: Final = r"\x1b\[[0-9;]{0,20}[A-Za-z]|[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
# Content that occurs only in a replayed assistant turn.
_REPLAYED_CONTENT_PATTERN: Final = (
    r"signature|encrypted[ _]content|(?:thinking|reasoning)[`'\"]?[ _](?:block|item|detail|content)"
    r"|redacted_thinking|property 'reasoning'|compaction (?:blob|item|block)|\b(?:rs|srvtoolu)_"
    r"|container(?:_id|[ _](?:has )?expired)"
)
_REJECTION_PATTERN: Final = (
    r"invalid|not valid|corrupt|(?:not|n't) be (?:verified|decrypted|parsed|modified)"
    r"|(?:not|n't) (?:decrypt|match)"
    r"|(?:failed|unable) to (?:verify|decrypt|decode|parse)|mismatch|expired|decoding failed"
)


def classify_error(
    status: int,
    headers: Mapping[str, str],
    body: bytes,
    *,
    route: Route,
    url: str,
    now: float,
    secrets: Sequence[str] = (),
) -> ProviderError:
    """Return the typed error for a response. `status` is 200 inside a stream. `now` is Unix time."""
    text = _decode_error_body(body)
    error_body = parse_error_body(text, headers)
    implied_status = infer_status(status, error_body)
    delay_s = parse_retry_delay(headers, error_body, now)
    limit_kind = detect_limit_kind(implied_status, error_body, delay_s)
    is_context_overflow = limit_kind is None and is_context_overflow_error(implied_status, error_body)
    masked_url = mask_secrets(mask_url(url), secrets)
    server_message = _to_single_line(mask_secrets(error_body.message or ", ".join(error_body.codes), secrets))
    hint = (
        ""
        if is_context_overflow or limit_kind
        else _build_hint(implied_status, error_body, route, masked_url)
    )
    masked_headers = {
        name: mask_secrets(value, secrets) for name, value in headers.items() if not is_secret_name(name)
    }
    body_request_id = error_body.fields.get("request_id") or error_body.fields.get("requestId")
    return (ContextOverflow if is_context_overflow else APIError)(
        message=_format_message(route, status, server_message, hint),
        status=status,
        retryable=not is_context_overflow and _is_retryable(status, headers, error_body, limit_kind, route),
        body=mask_secrets(text, secrets),
        headers=FrozenDict(masked_headers),
        url=masked_url,
        code=_to_single_line(mask_secrets(error_body.codes[0], secrets)) if error_body.codes else None,
        request_id=get_request_id(masked_headers)
        or (body_request_id and _to_single_line(mask_secrets(body_request_id, secrets))),
        retry_after_s=delay_s,
    )


def is_reasoning_rejection(error: ModelportError) -> bool:
    """Return whether `error` is a rejection of replayed reasoning or native blocks."""
    if not isinstance(error, APIError) or error.status in (None, 401, 403, 429):
        return False
    error_body = parse_error_body(error.body, error.headers)
    text = (
        f"{error_body.normalized_text} ; {' '.join(code for code in error_body.codes if 'encrypted' in code)}"
    )
    # A gateway may report an upstream rejection as its own failure.
    return bool(
        re.search(_REPLAYED_CONTENT_PATTERN, text)
        and (not error.retryable or re.search(_REJECTION_PATTERN, text))
    )


def _is_retryable(
    status: int, headers: Mapping[str, str], error_body: ErrorBody, limit_kind: LimitKind | None, route: Route
) -> bool:
    if limit_kind in (LimitKind.QUOTA_EXHAUSTED, LimitKind.REQUEST_TOO_LARGE):
        return False
    # `x-should-retry` is ignored for an in-stream error, because the headers precede that error.
    should_retry = headers.get("x-should-retry", "").strip().lower() if status >= 300 else ""
    if should_retry in ("true", "false"):
        return should_retry == "true"
    if status == 404:
        return route.provider.id.startswith("openai") and is_transient_404(error_body)
    implied_status = infer_status(status, error_body)
    return (limit_kind is LimitKind.RATE_LIMIT and implied_status != 401) or is_transient(
        implied_status, error_body
    )


def _decode_error_body(body: bytes) -> str:
    text = body[:MAX_ERROR_BYTES].decode("utf-8-sig", "replace")
    prefix = text[:400]
    if "\x00" in prefix or prefix.count("\ufffd") > len(prefix) / 5:
        return f"({len(body)} bytes that are not text)"
    # Truncation may split an echoed key, and a partial key would not be masked.
    return text[:-4096] if len(body) >= MAX_ERROR_BYTES else text


def _to_single_line(text: str) -> str:
    line = " ".join(
        re.sub(_UNPRINTABLE_PATTERN, " ", repair_surrogates(text[: 4 * _MAX_MESSAGE_CHARS])).split()
    )
    return line if len(line) <= _MAX_MESSAGE_CHARS else line[:_MAX_MESSAGE_CHARS] + "…"


def _format_message(route: Route, status: int, server_message: str, hint: str) -> str:
    error_source = f"HTTP {status}" if status >= 300 else "error in the response"
    reason_phrase = next(
        (http_status.phrase for http_status in HTTPStatus if http_status == status >= 300),
        "Unknown error",
    )
    server_message = server_message or reason_phrase
    punctuation = "." if hint and server_message[-1] not in ".!?" else ""
    return f"{route.model.ref} ({error_source}): {server_message}{punctuation} {hint}".rstrip()


def _build_hint(status: int | None, error_body: ErrorBody, route: Route, url: str) -> str:
    provider = route.provider
    if status in (401, 403) and error_body.is_html:
        return (
            f"A gateway or proxy blocked the request to {url}. Check its login, the network and the baseURL."
        )
    if status == 401:
        key_sources = ", ".join((*provider.env, "options.apiKey"))
        return (
            f"Check the credential for {provider.id} ({key_sources} or a stored login). It was sent to {url}"
        )
    if status == 403:
        return f"Check that the credential for {provider.id} may use this model, at {url}"
    if status in (404, 405):
        return f"Check the model id {route.wire_id!r} and the baseURL. The request URL was {url}"
    if status is not None and 300 <= status < 400:
        return f"The redirect from {url} was not followed. Set baseURL to the final address."
    return ""
