"""Conversion of a tool's return value or exception to content for the model."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from ..http import mask_free_text
from ..jsontext import encode_json
from ..messages import File, Text, UserPart


def to_result_parts(value: Any) -> tuple[str | UserPart, ...]:
    """Return text and files unchanged, and other values as JSON. Raises `TypeError` if not serializable."""
    if isinstance(value, (str, Text, File)):
        return (value,)
    if isinstance(value, (list, tuple)) and any(isinstance(item, (Text, File)) for item in value):
        return tuple([*to_result_parts(item) for item in value])
    if isinstance(value, (bytes, bytearray)):
        return (_decode_bytes(value),)
    return (encode_json(to_json_value(value)).decode(),)


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. Raises `TypeError` if it is not serializable."""
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_to_builtin)


def format_exception(error: BaseException, secrets: Iterable[str] = ()) -> str:
    """Format an exception's class and message, with credentials and `secrets` masked."""
    return mask_free_text(f"{type(error).__name__}: {error}".removesuffix(": "), secrets)


def _decode_bytes(content: bytes | bytearray) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise TypeError("these bytes are not text, so they need a File with their media type") from None


def _to_builtin(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "__fspath__"):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__iter__"):
        return list(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
