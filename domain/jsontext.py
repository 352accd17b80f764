"""JSON encoding and decoding with msgspec, incremental scanning, and tolerant accessors for fields."""

import json
import re
from collections.abc import Callable
from itertools import accumulate
from math import isfinite
from typing import Any, Final

import msgspec

from .changes import Change
from .errors import InvalidRequest
from .jsonvalue import EMPTY_OBJECT, MAX_JSON_DEPTH, JsonDict, JsonObject

_JSON_ENCODER: Final = msgspec.json.Encoder(decimal_format="number")
_JSON_TOKEN_PATTERN: Final = re.compile(r'["\\{}\[\]]')
_SURROGATE_CHANGE: Final = Change(
    "replace-lone-surrogates", "Each lone surrogate in the text was replaced with U+FFFD."
)


def repair_surrogates(text: str) -> str:
    """Join surrogate pairs in `text`, and replace each lone surrogate with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def repair_json_surrogates(value: Any) -> Any:
    """Apply `repair_surrogates` to every string in a JSON value."""
    if isinstance(value, str):
        return repair_surrogates(value)
    if isinstance(value, dict):
        return {repair_json_surrogates(key): repair_json_surrogates(child) for key, child in value.items()}
    if isinstance(value, (list, tuple)):
        return [repair_json_surrogates(child) for child in value]
    return value


def encode_json(value: Any, changes: list[Change] | None = None) -> bytes:
    """Encode `value` as compact JSON, with `bytes` as base64. Raises `InvalidRequest` if not serializable."""
    try:
        try:
            return _JSON_ENCODER.encode(value)
        except UnicodeEncodeError:
            if changes is not None:
                changes.append(_SURROGATE_CHANGE)
            return _JSON_ENCODER.encode(repair_json_surrogates(value))
    except (TypeError, RecursionError) as error:
        raise InvalidRequest(f"A value cannot be written as JSON: {error}") from None


def encode_lossless(value: Any) -> str:
    """Encode `value` as compact JSON for storage, preserving lone surrogates as escapes."""
    try:
        return _JSON_ENCODER.encode(value).decode()
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":"), default=msgspec.to_builtins)
    except TypeError as error:
        raise InvalidRequest(f"A value cannot be written as JSON: {error}") from None


def make_decoder[T](
    target_type: type[T], parse_number: Callable[[str], float] = float
) -> Callable[[bytes | str], T]:
    """Return a function that decodes JSON text to `target_type`, and raises `ValueError` for invalid input.

    `parse_number` parses floats, NaN and infinities, which some servers send as log probabilities.
    """
    decode_strict_json = msgspec.json.Decoder(target_type, strict=False).decode

    def decode_document(json_text: bytes | str) -> T:
        try:
            return decode_strict_json(json_text)
        except msgspec.ValidationError:
            raise
        except RecursionError:
            raise ValueError("The JSON is nested too deeply.") from None
        except ValueError:
            return msgspec.convert(_decode_malformed_json(json_text, parse_number), target_type, strict=False)

    return decode_document


def _decode_malformed_json(json_text: bytes | str, parse_number: Callable[[str], float]) -> Any:
    """Decode JSON that has split surrogate pairs, truncated UTF-8 or raw newlines in strings."""
    text = json_text if isinstance(json_text, str) else json_text.decode("utf-8-sig", "replace")
    try:
        return json.loads(text, strict=False, parse_float=parse_number, parse_constant=parse_number)
    except RecursionError:
        raise ValueError("The JSON is nested too deeply.") from None


def _parse_finite_float(text: str) -> float:
    if not isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


decode_json: Final[Callable[[bytes | str], Any]] = make_decoder(object)
# For model-generated values, which are used and replayed. NaN would be re-encoded as null.
decode_finite_json: Final[Callable[[bytes | str], Any]] = make_decoder(object, _parse_finite_float)


# In a union with a Struct, this accepts any value that is not an object.
type NotObject = str | float | bool | list[Any] | None


def as_text(value: object) -> str:
    """Return `value` if it is a string, otherwise an empty string."""
    return value if isinstance(value, str) else ""


def expect_text(value: object) -> str:
    """Return `value`. Raises `ValueError` if it is not a string, so that content is never silently lost."""
    if not isinstance(value, str):
        raise ValueError(f"The text of a content block must be a str, got {type(value).__name__}.")
    return value


def as_object(value: object) -> JsonObject:
    """Return `value` if it is a dict, otherwise an empty object."""
    return value if isinstance(value, dict) else EMPTY_OBJECT


def as_objects(value: object) -> list[JsonDict]:
    """Return the dicts in the list `value`."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_list(value: object) -> list[Any]:
    """Return a list unchanged, `[]` for `None`, and `[value]` for any other value."""
    return value if isinstance(value, list) else [] if value is None else [value]


def as_count(value: object) -> int:
    """Return a token count, which some servers send as a float or a string. An invalid value is 0."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 19 else 0
    return int(value) if isinstance(value, (int, float)) and 0 < value < 2**63 else 0


def as_json_text(value: object) -> str:
    """Return tool call arguments as JSON text. Some servers send an object instead."""
    if value is None or isinstance(value, str):
        return value or ""
    return encode_json(value).decode()


def is_error_value(value: object) -> bool:
    """Return whether an `error` field is non-empty. Some servers send one with empty fields on success."""
    return any(value.values()) if isinstance(value, dict) else bool(value)


# A document below this size in bytes cannot exceed `MAX_JSON_DEPTH`.
MIN_NESTING_CHECK_BYTES: Final = 2 * MAX_JSON_DEPTH
_STRING_PATTERN: Final = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NON_BRACKET_BYTES: Final = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_DELTA_BY_BRACKET: Final = dict(zip(b"[]{}", (1, -1, 1, -1), strict=True))


def check_json_depth(json_text: bytes) -> None:
    """Raise `ValueError` if `json_text` is nested more than `MAX_JSON_DEPTH` levels deep."""
    if json_text.count(b"[") + json_text.count(b"{") > MAX_JSON_DEPTH:
        brackets = _STRING_PATTERN.sub(b"", json_text).translate(None, _NON_BRACKET_BYTES)
        if any(map(MAX_JSON_DEPTH.__lt__, accumulate(map(_DEPTH_DELTA_BY_BRACKET.__getitem__, brackets)))):
            raise ValueError(f"Its JSON is nested more than {MAX_JSON_DEPTH} levels deep.")


class JsonTracker:
    """Tracks the strings and the nesting of JSON that arrives in fragments, possibly after other text."""

    def __init__(self) -> None:
        self.is_in_string = False
        self._depth = 0
        self._has_object = False
        self._escaped_index = -1

    def scan_text(self, text: str, start_index: int, end_index: int, *, stop_after_value: bool) -> int | None:
        """Advance over `text[start_index:end_index]`.

        If `stop_after_value`, return the index after the first value, or `None` if it is incomplete.
        Brackets without an object, such as `[ARGS]`, are not a value.
        """
        for match in _JSON_TOKEN_PATTERN.finditer(text, start_index, end_index):
            if match.start() - start_index == self._escaped_index:
                continue
            if match[0] == "\\":
                self._escaped_index = match.end() - start_index
            elif match[0] == '"':
                self.is_in_string = not self.is_in_string
            elif not self.is_in_string:
                self._depth += 1 if match[0] in "{[" else -1
                self._has_object |= match[0] == "{"
                if stop_after_value and self._has_object and self._depth <= 0:
                    return match.end()
        self._escaped_index -= end_index - start_index
        return None
