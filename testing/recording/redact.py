"""Detection and redaction of the secrets in recorded exchanges."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from struct import pack, unpack_from
from typing import Any, Final
from urllib.parse import parse_qsl
from zlib import crc32

from ...domain.http import SECRET_MASK, HttpRequest, find_urls, is_secret_name, mask_secrets, mask_url
from ...domain.jsontext import decode_json
from ...domain.providers.credentials import MIN_SECRET_LENGTH
from .format import RecordedRequest, RecordedResponse, build_recorded_response

_OAUTH_SECRET_FIELDS: Final = frozenset({"device_code", "code_verifier", "assertion"})
_NON_SECRET_NAME_PATTERN: Final = re.compile(r"(?i)cache_?key$|page_?token$|_ur[il]$|_endpoint$")
# Inside arrays, `key`, `signature` and `code` are conversation content, so only these names are credentials.
_CREDENTIAL_NAME_PATTERN: Final = re.compile(r"(?i)(authorization|cookie|secret|password|api[-_]?key|token)$")


def find_request_secrets(request: HttpRequest) -> set[str]:
    """Return the secrets that `request` lists, and those in its headers, query and token exchange fields."""
    secret_header_values = [value for name, value in request.headers.items() if is_secret_name(name)]
    body = parse_request_body(request)
    is_grant = isinstance(body, dict) and "grant_type" in body
    return {*filter(None, request.secrets)} | _select_maskable_values(
        [
            *secret_header_values,
            *(value.rpartition(" ")[2] for value in secret_header_values),
            *_find_field_secrets(dict(parse_qsl(request.url.partition("?")[2])), is_code_secret=True),
            *_find_field_secrets(body, is_code_secret=is_grant),
            *find_nested_secrets(body),
        ]
    )


def find_body_secrets(body: bytes, headers: Mapping[str, str]) -> set[str]:
    """Return the tokens in a response body."""
    document = _parse_document(body, headers.get("content-type", ""))
    return _select_maskable_values(_find_field_secrets(document, is_code_secret=False)) | find_nested_secrets(
        document
    )


def find_nested_secrets(document: Any) -> set[str]:
    """Find credentials at any depth of `document`, arrays included: in fields, `headers` and URLs."""
    values: list[str] = []
    stack = [("", document, False)]
    while stack:
        name, value, is_header = stack.pop()
        if isinstance(value, list):
            stack += [(name, child, is_header) for child in value]
        elif isinstance(value, Mapping):
            # In an object with `logprob`, `token` is a fragment of the reply text.
            if "logprob" not in value:
                stack += [(key, child, name.lower().endswith("headers")) for key, child in value.items()]
        elif isinstance(value, str):
            if _is_redacted_name(name) and (is_header or _CREDENTIAL_NAME_PATTERN.search(name)):
                values += [value, re.sub(r"(?i)^(bearer|basic|token) ", "", value)]
            values += [secret for url in find_urls(value) for secret in _find_url_secrets(url)]
    return _select_maskable_values(values)


def _find_url_secrets(url: str) -> list[str]:
    """Find the password and credential parameters of `url`, without decoding them."""
    parameters = re.findall(r"[?&]([\w-]++)=([^&#\\)]++)", url)
    secrets = [value for name, value in parameters if name != "code" and _is_redacted_name(name)]
    return [*secrets, *re.findall(r"^://[^/:]*+:([^/]+)@", url)]


def find_header_secrets(headers: Mapping[str, str]) -> set[str]:
    """Return the cookies and tokens in response `headers`."""
    return _select_maskable_values(_find_field_secrets(headers, is_code_secret=False))


def find_login_secrets(entry: Any) -> set[str]:
    """Return the tokens in the stored login `entry`."""
    fields = entry if isinstance(entry, Mapping) else {}
    return _select_maskable_values(
        [*_find_field_secrets(fields, is_code_secret=False), fields.get("access"), fields.get("refresh")]
    )


def parse_request_body(request: HttpRequest) -> Any:
    """Parse the body of `request` as JSON, form fields or text."""
    return _parse_document(request.body, request.headers.get("content-type", ""))


def _parse_document(body: bytes, content_type: str) -> Any:
    if "x-www-form-urlencoded" in content_type.lower():
        return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
    try:
        return decode_json(body)
    except ValueError:
        return body.decode(errors="replace")


def _find_field_secrets(document: Any, *, is_code_secret: bool) -> Iterator[Any]:
    """Yield the secret fields of `document`, skipping arrays, whose signatures replay requires.

    `is_code_secret` applies to the field `code`: a secret in an OAuth grant, and an error code elsewhere.
    """
    for name, value in document.items() if isinstance(document, Mapping) else ():
        if isinstance(value, Mapping):
            yield from _find_field_secrets(value, is_code_secret=is_code_secret)
        elif name in _OAUTH_SECRET_FIELDS or (is_code_secret if name == "code" else _is_redacted_name(name)):
            yield value


def _is_redacted_name(name: str) -> bool:
    return is_secret_name(name) and not _NON_SECRET_NAME_PATTERN.search(name)


def _select_maskable_values(values: Any) -> set[str]:
    return {
        value.strip()
        for value in values
        if isinstance(value, str) and len(value.strip()) >= MIN_SECRET_LENGTH
    }


# These headers identify the account, or describe the transfer encoding rather than the stored body.
_DROPPED_HEADER_PATTERN: Final = re.compile(
    r"organization|project|account|^content-(length|encoding)$|^transfer-encoding$"
)
# The fields in which the six protocols stream a text in fragments.
_DELTA_PATTERN: Final = re.compile(
    r'"(text|content|delta|thinking|reasoning|reasoning_content|partial_json|arguments|input|tool_plan)"'
    r'\s*:\s*"((?:[^"\\]++|\\.)*+)"'
)
_LONG_WORD_PATTERN: Final = re.compile(r"(?:\\.|(?P<word>[\w.-]{20,}))")
_MIN_SECRET_PREFIX_CHARS: Final = 8
_AWS_PRELUDE_BYTES: Final = 12
_AWS_CHECKSUM_BYTES: Final = 4


def redact_request(request: HttpRequest, secrets: Collection[str]) -> RecordedRequest:
    """Return `request` with `secrets` masked and its headers omitted."""
    return RecordedRequest(
        request.method,
        mask_secrets(mask_url(request.url), secrets),
        _mask_value(parse_request_body(request), secrets),
    )


def redact_stored_request(request: RecordedRequest) -> RecordedRequest:
    """Redact `request` by the current rules, so that a recording with an unmasked token still matches."""
    secrets = find_nested_secrets(request.body)
    return (
        RecordedRequest(request.method, request.url, _mask_value(request.body, secrets))
        if secrets
        else request
    )


def _mask_value(value: Any, secrets: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {_mask_value(name, secrets): _mask_value(child, secrets) for name, child in value.items()}
    if isinstance(value, list):
        return [_mask_value(child, secrets) for child in value]
    return mask_secrets(value, secrets) if isinstance(value, str) else value


def redact_response(
    status: int, headers: Mapping[str, str], body: bytes, secrets: Collection[str], *, is_truncated: bool
) -> RecordedResponse:
    """Mask `secrets` in the unchunked `body`. If `is_truncated` is set, it may end in a partial secret."""
    redacted_headers = {
        name: mask_secrets(mask_url(value) if name == "location" else value, secrets)
        for name, value in headers.items()
        if not is_secret_name(name) and not _DROPPED_HEADER_PATTERN.search(name)
    }
    frames, trailing_bytes = _split_aws_frames(body)
    texts = [
        chunk.decode(errors="surrogateescape")
        for chunk in (*(payload for _, payload in frames), trailing_bytes)
    ]
    texts = _mask_across_deltas(
        [mask_secrets(text, secrets) for text in texts], secrets, is_truncated=is_truncated
    )
    if is_truncated and (prefix_length := _measure_partial_secret(texts[-1], secrets)):
        texts[-1] = texts[-1][:-prefix_length] + SECRET_MASK
    *payloads, trailing_bytes = [text.encode(errors="surrogateescape") for text in texts]
    encoded_frames = [
        _encode_aws_frame(header_bytes, payload)
        for (header_bytes, _), payload in zip(frames, payloads, strict=True)
    ]
    return build_recorded_response(status, redacted_headers, b"".join([*encoded_frames, trailing_bytes]))


def _mask_across_deltas(texts: list[str], secrets: Collection[str], *, is_truncated: bool) -> list[str]:
    """Mask the secrets that a model streams across several deltas."""
    fragments_by_field: defaultdict[str, list[str]] = defaultdict(list)
    for match in (match for text in texts for match in _DELTA_PATTERN.finditer(text)):
        fragments_by_field[match[1]].append(match[2])
    masked_fragments_by_field = {
        name: iter(_mask_fragments(fragments, secrets, is_truncated=is_truncated))
        for name, fragments in fragments_by_field.items()
    }

    def replace_match(match: re.Match[str]) -> str:
        return f'{match[0][: match.start(2) - match.start()]}{next(masked_fragments_by_field[match[1]])}"'

    return [_DELTA_PATTERN.sub(replace_match, text) for text in texts]


def _mask_fragments(fragments: list[str], secrets: Collection[str], *, is_truncated: bool) -> list[str]:
    """Replace each secret with one mask, in the fragment where it starts."""
    joined_text = "".join(fragments)
    escaped_secrets = {
        json.dumps(secret)[1:-1] for secret in secrets if len(secret) >= _MIN_SECRET_PREFIX_CHARS
    }
    spans = [match.span() for text in escaped_secrets for match in re.finditer(re.escape(text), joined_text)]
    spans += [
        match.span()
        for match in _LONG_WORD_PATTERN.finditer(joined_text)
        if mask_secrets(match["word"] or "").startswith(SECRET_MASK)
    ]
    if is_truncated and (prefix_length := _measure_partial_secret(joined_text, secrets)):
        spans.append((len(joined_text) - prefix_length, len(joined_text)))
    if not spans:
        return fragments
    characters = list(joined_text)
    for start, end in sorted(spans, reverse=True):
        characters[start:end] = [SECRET_MASK, *[""] * (end - start - 1)]
    masked_fragments, offset = [], 0
    for fragment in fragments:
        masked_fragments.append("".join(characters[offset : offset + len(fragment)]))
        offset += len(fragment)
    return masked_fragments


def _measure_partial_secret(text: str, secrets: Collection[str]) -> int:
    """Return the length of the longest secret prefix that is a suffix of `text`."""
    prefixes = (
        secret[:prefix_length]
        for secret in secrets
        for prefix_length in range(_MIN_SECRET_PREFIX_CHARS, len(secret))
    )
    return max((len(prefix) for prefix in prefixes if text.endswith(prefix)), default=0)


def _split_aws_frames(body: bytes) -> tuple[list[tuple[bytes, bytes]], bytes]:
    """Split an AWS event stream into each event's headers and payload, and the trailing bytes."""
    frames, offset = [], 0
    while len(body) - offset >= _AWS_PRELUDE_BYTES:
        frame_size_bytes, header_size_bytes, checksum = unpack_from(">III", body, offset)
        start, end = (
            offset + _AWS_PRELUDE_BYTES + header_size_bytes,
            offset + frame_size_bytes - _AWS_CHECKSUM_BYTES,
        )
        has_valid_prelude = crc32(body[offset : offset + 8]) == checksum and start <= end
        if not (
            has_valid_prelude and pack(">I", crc32(body[offset:end])) == body[end : offset + frame_size_bytes]
        ):
            break
        frames.append((body[offset + _AWS_PRELUDE_BYTES : start], body[start:end]))
        offset += frame_size_bytes
    return frames, body[offset:]


def _encode_aws_frame(header_bytes: bytes, payload: bytes) -> bytes:
    encoded_sizes = pack(
        ">II", _AWS_PRELUDE_BYTES + len(header_bytes) + len(payload) + _AWS_CHECKSUM_BYTES, len(header_bytes)
    )
    frame = encoded_sizes + pack(">I", crc32(encoded_sizes)) + header_bytes + payload
    return frame + pack(">I", crc32(frame))
