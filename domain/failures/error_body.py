"""Error bodies of any structure, parsed into one record, and the retry delay that they specify."""

import re
from collections.abc import Mapping
from datetime import UTC
from typing import Any, Final
lazy from email.utils import parsedate_to_datetime
lazy from html import unescape

from msgspec import Struct, field

from ..jsontext import decode_json

_MAX_NESTING_DEPTH: Final = 12
_MAX_VISITED_VALUES: Final = 200
_MAX_NORMALIZED_CHARS: Final = 4000

_MESSAGE_KEYS: Final = (
    *("message", "Message", "msg", "status_msg", "error_description", "error_message", "errorMessage"),
    *("error_msg", "originalMessage"),
)
# Only these keys are traversed, since other fields may echo the request.
_WRAPPER_KEYS: Final = (
    *("error", "Error", "errors", "response", "detail", "details", "metadata", "raw", "innererror"),
    *("inner_error", "base_resp", "delta", "choices", "data", "body", "cause", "violations"),
)
_CODE_KEYS: Final = (
    *("code", "Code", "error_code", "errorCode", "type", "__type", "error_type", "status", "status_code"),
    *("statusCode", "http_status_code", "originalStatusCode", "reason", "quotaId"),
)
_RETRY_DELAY_FIELDS: Final = (
    "retryDelay",
    "retry_after",
    "retry_after_seconds",
    "resets_in_seconds",
    "quotaResetDelay",
)
_GENERIC_CODES: Final = frozenset({"", "error", "failed", "response.failed", "None", "null", "about:blank"})
_GENERIC_MESSAGES: Final = frozenset({"provider returned error", "error", "unknown error"})
# A validation error quotes the rejected value, which is the user's text.
_ECHOED_INPUT_PATTERN: Final = r"""['"]input['"]: ?['"\[{]|input_value=|failed_generation|"messages": ?\["""


class ErrorBody(Struct, frozen=True):
    """A parsed error response.

    `message` is for display, and `normalized_text` is lower case, for matching. `codes` lists each code and
    type, outermost first. `status` is an HTTP status that the body names, the innermost if several.
    """

    message: str = ""
    normalized_text: str = ""
    codes: tuple[str, ...] = ()
    status: int | None = None
    fields: dict[str, str] = field(default_factory=dict)
    is_html: bool = False

    @property
    def labels(self) -> str:
        """The codes split into lower-case words, so that message patterns match `ThrottlingException`."""
        split_codes = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.-]", " ", " ; ".join(self.codes))
        return split_codes.lower()


def parse_error_body(text: str, headers: Mapping[str, str]) -> ErrorBody:
    """Parse an error response. Bedrock sends its error code in a header."""
    text = text.strip()
    if _is_html(text):
        title = _parse_html_title(text)
        return ErrorBody(title, title.lower(), is_html=True)
    visitor = _ErrorBodyVisitor()
    visitor.add_code(headers.get("x-amzn-errortype", "").partition(":")[0])
    visitor.visit_value(text, 0)
    messages = list(dict.fromkeys(filter(None, visitor.messages)))
    informative_messages = [
        message for message in messages if message.lower() not in _GENERIC_MESSAGES
    ] or messages
    normalized_text = " ; ".join(
        re.split(_ECHOED_INPUT_PATTERN, message[:_MAX_NORMALIZED_CHARS], maxsplit=1)[0]
        for message in informative_messages
    )
    normalized_text = " ".join(normalized_text[:_MAX_NORMALIZED_CHARS].lower().split())
    return ErrorBody(
        ": ".join(informative_messages),
        normalized_text,
        tuple(dict.fromkeys(visitor.codes)),
        visitor.status,
        visitor.fields,
    )


class _ErrorBodyVisitor(Struct):
    messages: list[str] = field(default_factory=list)
    codes: list[str] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    status: int | None = None
    visited_count: int = 0

    def visit_value(self, value: Any, depth: int) -> None:
        self.visited_count += 1
        if depth > _MAX_NESTING_DEPTH or self.visited_count > _MAX_VISITED_VALUES:
            return
        if isinstance(value, str):
            self._visit_text(value.strip(), depth)
        elif isinstance(value, dict):
            self._visit_object(value, depth)
        elif isinstance(value, list):
            for item in value[:20]:
                self.visit_value(item, depth + 1)

    def add_code(self, value: object) -> None:
        code = str(value)[:100].rpartition("#")[2] if type(value) in (str, int) else ""
        if re.fullmatch(r"[45][0-9][0-9]", code):
            self.status = int(code)
        elif code not in _GENERIC_CODES:
            self.codes.append(code)

    def _visit_object(self, value: dict[str, Any], depth: int) -> None:
        for name in _CODE_KEYS:
            self.add_code(value.get(name))
        for name in ("request_id", "requestId", "param", *_RETRY_DELAY_FIELDS):
            if type(value.get(name)) in (str, int, float):
                self.fields.setdefault(name, str(value[name])[:200])
        if isinstance(value.get("loc"), list) and isinstance(value.get("msg"), str):
            key_path = ".".join(str(segment) for segment in value["loc"] if isinstance(segment, (str, int)))
            self.messages.append(f"{key_path}: {value['msg']}")
            return
        # Bedrock's stream uses the exception name as the key.
        exception_names = [name for name in value if name.endswith("Exception")][:1]
        for name in exception_names:
            self.add_code(name)
        message_count = len(self.messages)
        for name in (*_MESSAGE_KEYS, *_WRAPPER_KEYS, *exception_names):
            if value.get(name):
                self.visit_value(value[name], depth + 1)
        if len(self.messages) == message_count and "title" in value:
            self.visit_value(value["title"], depth + 1)
        # Some servers send the error description in `param`.
        if isinstance(value.get("param"), str) and " " in value["param"]:
            self.messages.append(value["param"])

    def _visit_text(self, text: str, depth: int) -> None:
        """Parse a message. A gateway may embed the upstream JSON body in it, with surrounding text."""
        message_count, code_count = len(self.messages), len(self.codes)
        self.visit_value(_parse_embedded_json(text), depth + 1)
        if len(self.messages) > message_count:
            # The prefix may name the upstream provider, or be the only description of the cause.
            prefix = "" if text.startswith("[") else text.partition("{")[0].removeprefix("data:")
            self.messages[message_count:message_count] = [prefix.removesuffix("b'").strip(" :-\n")]
        elif not (len(self.codes) > code_count and text.startswith(("{", "["))):
            html_match = re.search(r"(?i)<!doctype html|<html", text)
            self.messages.append(text[: html_match.start()] + _parse_html_title(text) if html_match else text)


def _parse_embedded_json(text: str) -> Any:
    start = 0 if text.startswith("[") and text.endswith("]") else text.find("{")
    if start < 0 or re.search(_ECHOED_INPUT_PATTERN, text[:start]):
        return None
    candidate = text[start : text.rfind("]" if text[start] == "[" else "}") + 1]
    try:
        return decode_json(candidate)
    except ValueError:
        return None


def _is_html(text: str) -> bool:
    return text.startswith("<") and bool(re.search(r"(?i)<(?:!doctype|html|head|body|h1|\?xml)", text[:500]))


def _parse_html_title(html_text: str) -> str:
    for tag in ("title", "h1", "message"):
        if tag_match := re.search(rf"(?i)<{tag}\b[^<>]{{0,200}}>([^<]{{1,300}})<", html_text):
            return " ".join(unescape(tag_match[1]).replace("<", " ").split())
    return ""


_SECONDS_BY_UNIT: Final = {"s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_DURATION_PATTERN: Final = (
    r"([0-9]{1,12}(?:\.[0-9]{1,12})?) ?"
    r"(ms|milliseconds?|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)(?![a-z])"
)
_RETRY_HINT_PATTERN: Final = (
    r"(?:(?:again|retry(?:ing)?|resets?|available) (?:in|after)|wait(?: for)?):? (?:about |~)?"
    rf"((?:{_DURATION_PATTERN},? ?(?:and )?){{1,4}})"
)


def parse_retry_delay(headers: Mapping[str, str], error_body: ErrorBody, now: float) -> float | None:
    """Return the retry delay in seconds from the headers, else the body's fields, else its message."""
    for name in ("retry-after-ms", "x-ms-retry-after-ms"):
        if (milliseconds := _parse_number(headers.get(name, ""))) is not None:
            return milliseconds / 1000
    if (seconds := _parse_retry_after(headers, now)) is not None:
        return seconds
    return _parse_body_delay(error_body)


def _parse_body_delay(error_body: ErrorBody) -> float | None:
    """Parse a delay field such as Gemini's `RetryInfo`, or a phrase such as "try again in 1m2.5s"."""
    for name in _RETRY_DELAY_FIELDS:
        if (seconds := parse_duration(error_body.fields.get(name, ""))) is not None:
            return seconds
    hint = re.search(_RETRY_HINT_PATTERN, error_body.normalized_text)
    return parse_duration(hint[1]) if hint else None


def _parse_retry_after(headers: Mapping[str, str], now: float) -> float | None:
    value = headers.get("retry-after", "")[:100]
    if (retry_timestamp := _parse_http_date(value)) is None:
        # A header that two proxies both set arrives as a list.
        return parse_duration(value.partition(",")[0])
    # The server's `Date` header, if present, cancels clock skew.
    remaining_s = retry_timestamp - (_parse_http_date(headers.get("date", "")[:100]) or now)
    return remaining_s if remaining_s >= 0 else None


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return min(number, 1e12) if number >= 0 else None


def parse_duration(text: str) -> float | None:
    """Return the seconds in a number or a duration such as `1m2.5s`, or `None`."""
    components = re.findall(_DURATION_PATTERN, text)
    if not components or text.startswith("-") or _parse_number(text) is not None:
        return _parse_number(text)
    return sum(float(amount) * _get_unit_seconds(unit) for amount, unit in components)


def _get_unit_seconds(unit: str) -> float:
    return 0.001 if unit == "ms" or unit.startswith("milli") else _SECONDS_BY_UNIT[unit[0]]


def _parse_http_date(text: str) -> float | None:
    if ":" not in text:
        return None
    try:
        parsed_datetime = parsedate_to_datetime(text)
    except ValueError, OverflowError:
        return None
    return parsed_datetime.replace(tzinfo=parsed_datetime.tzinfo or UTC).timestamp()
