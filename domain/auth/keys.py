"""Normalization and validation of pasted API keys."""

import re
from typing import Final

_DESCRIPTION_BY_WRAPPER_PATTERN: Final = {
    r"(?i:bearer)\s.*": "the word `Bearer`",
    r"(?:export\s+)?[A-Z][A-Z0-9]*_[A-Z0-9_]+\s*=[^=].*": "a variable's name",
    r"([\"']).*\1": "its quotes",
}


def normalize_api_key(key: str) -> str:
    """Strip surrounding whitespace and a byte-order mark from `key`."""
    return key.strip().lstrip("\ufeff").strip()


def is_valid_header_value(value: object) -> bool:
    """Return whether `value` is a non-empty, printable ASCII string."""
    return isinstance(value, str) and bool(value) and value.isascii() and value.isprintable()


def find_key_wrapper(key: str) -> str | None:
    """Describe any extra text copied with `key` from a header, a `.env` file or source code."""
    for pattern, description in _DESCRIPTION_BY_WRAPPER_PATTERN.items():
        if re.fullmatch(pattern, key):
            return description
    return None
