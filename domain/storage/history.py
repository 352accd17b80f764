"""History serialization: versioned, lossless and deterministic."""

from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, Final

from attrs import NOTHING, fields
from returns.result import Failure, Result, Success
lazy from cattrs import Converter
lazy from cattrs.gen import make_dict_unstructure_fn, override

from ..errors import InvalidRequest
from ..jsontext import decode_json, encode_lossless
from ..jsonvalue import JsonDict, JsonObject
from ..messages import (
    AssistantMessage,
    File,
    Message,
    Native,
    Origin,
    Part,
    Reasoning,
    SystemMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    UserPart,
    check_message_iterable,
)
lazy from ..text_encoding import decode_text

FORMAT_VERSION: Final = 1
_FORMAT_NAME: Final = "modelport-history"


def dumps(messages: Iterable[Message]) -> str:
    """Serialize `messages` to JSON text for `loads`, including signatures and files.

    Raises `InvalidRequest` if an item is not a message.
    """
    check_message_iterable(messages)
    stored_messages = []
    for message in messages:
        if not isinstance(message, Message):
            raise InvalidRequest(f"dumps expects messages, got {type(message).__name__}.")
        stored_messages.append(_get_converter().unstructure(message, Message))
    return encode_lossless({"kind": _FORMAT_NAME, "format": FORMAT_VERSION, "messages": stored_messages})


def loads(text: str | bytes) -> Result[tuple[Message, ...], InvalidRequest]:
    """Parse `text` from `dumps`. Return `Success` with the messages, or `Failure(InvalidRequest)`."""
    if not isinstance(text, (str, bytes, bytearray)):
        return Failure(InvalidRequest(f"loads expects the text from dumps(), got {type(text).__name__}."))
    try:
        text = text if isinstance(text, str) else decode_text(text, "The stored history")
    except InvalidRequest as error:
        return Failure(error.with_traceback(None))
    try:
        document = decode_json(text.removeprefix("\ufeff"))
    except ValueError as error:
        return Failure(InvalidRequest(f"The stored history is corrupt. It is not JSON: {error}"))
    if not isinstance(document, dict) or document.get("kind") != _FORMAT_NAME:
        error_message = (
            "This is not a history that dumps() wrote. For OpenAI-style messages, use from_openai()."
        )
        return Failure(InvalidRequest(error_message))
    version = document.get("format")
    if type(version) is int and version > FORMAT_VERSION:
        error_message = (
            f"The history is in format {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade modelport."
        )
        return Failure(InvalidRequest(error_message))
    if version != FORMAT_VERSION or not isinstance(document.get("messages"), list):
        return Failure(
            InvalidRequest("The stored history is corrupt: its format or its messages are missing.")
        )
    return _structure_messages(document["messages"])


def _structure_messages(stored_messages: list[Any]) -> Result[tuple[Message, ...], InvalidRequest]:
    messages: list[Message] = []
    for message_number, entry in enumerate(stored_messages, 1):
        try:
            messages.append(_structure_tagged_record(entry, "role", _MESSAGE_CLASSES))
        except (KeyError, TypeError, ValueError, InvalidRequest) as error:
            error_message = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
            return Failure(
                InvalidRequest(
                    f"The stored history is corrupt at message {message_number}: {error_message:.200}"
                )
            )
    return Success(tuple(messages))


_PART_CLASSES: Final = {
    "text": Text,
    "reasoning": Reasoning,
    "file": File,
    "tool-call": ToolCall,
    "native": Native,
}
_MESSAGE_CLASSES: Final = {
    record_type.role: record_type
    for record_type in (SystemMessage, UserMessage, AssistantMessage, ToolResultMessage)
}


def _structure_tagged_record(stored_value: Any, tag_key: str, type_by_tag: Mapping[Any, type]) -> Any:
    """Build the record whose class `tag_key` selects. This removes `tag_key` from `stored_value`."""
    if type(stored_value) is not dict:
        raise _make_type_error(stored_value, dict)
    return _structure_record(stored_value, type_by_tag[stored_value.pop(tag_key)])


def _structure_record(stored_value: JsonDict, record_type: type) -> Any:
    """Build a `record_type`, reusing `stored_value` as its arguments. Reject a wrong key or type."""
    for name, value in stored_value.items():
        expected_type = _STORED_TYPE_BY_FIELD.get(name)
        if type(value) is expected_type:
            continue
        if name in _STRUCTURE_HOOK_BY_FIELD:
            stored_value[name] = _STRUCTURE_HOOK_BY_FIELD[name](value)
        elif expected_type and not (value is None and record_type is File and name == "name"):
            raise _make_type_error(value, expected_type)
    try:
        return record_type(**stored_value)
    except TypeError:
        defaults = {attribute.name: attribute.default for attribute in fields(record_type)}
        if unknown_keys := stored_value.keys() - defaults:
            raise ValueError(
                f"{record_type.__name__} has no field {', '.join(sorted(unknown_keys))}"
            ) from None
        raise KeyError(
            *[name for name in defaults if defaults[name] is NOTHING and name not in stored_value]
        ) from None


def _structure_parts(stored_value: Any) -> list[Part]:
    return [
        _structure_tagged_record(part, "type", _PART_CLASSES) for part in _require_type(stored_value, list)
    ]


def _structure_origin(stored_value: Any) -> Any:
    return None if stored_value is None else _structure_record(_require_type(stored_value, dict), Origin)


def _structure_file_data(stored_value: Any) -> Any:
    if "url" in _require_type(stored_value, dict):
        return _require_type(stored_value["url"], str)
    return b64decode(stored_value["base64"], validate=True)


def _require_type(value: Any, expected_type: type) -> Any:
    if type(value) is not expected_type:
        raise _make_type_error(value, expected_type)
    return value


def _make_type_error(value: Any, expected_type: type) -> TypeError:
    return TypeError(f"expected {expected_type.__name__}, got {type(value).__name__}")


_STRUCTURE_HOOK_BY_FIELD: Final[Mapping[str, Callable[[Any], Any]]] = {
    "parts": _structure_parts,
    "origin": _structure_origin,
    "data": _structure_file_data,
}
# The JSON type of each scalar or object field. A field name has the same type in every record.
_STORED_TYPE_BY_FIELD: Final = {
    attribute.name: stored_type
    for record_type in (*_PART_CLASSES.values(), *_MESSAGE_CLASSES.values(), Origin)
    for attribute in fields(record_type)
    if (
        stored_type := dict
        if attribute.type is JsonObject
        else getattr(attribute.type, "__supertype__", attribute.type)
    )
    in (str, bool, dict)
}


@cache
def _get_converter() -> Converter:
    """Return the converter that writes records in their stored form."""
    converter = Converter()
    converter.register_unstructure_hook_func(
        lambda record_type: record_type == JsonObject, lambda value: value
    )
    converter.register_unstructure_hook_func(
        lambda record_type: record_type == bytes | str, _unstructure_file_data
    )
    _register_tagged_union(converter, "type", _PART_CLASSES, (Part, UserPart))
    _register_tagged_union(converter, "role", _MESSAGE_CLASSES, (Message,))
    return converter


def _unstructure_file_data(file_data: bytes | str) -> JsonDict:
    """Return the stored form of `file_data`. The JSON encoder writes `bytes` as base64."""
    return {"url": file_data} if isinstance(file_data, str) else {"base64": file_data}


def _register_tagged_union(
    converter: Converter, tag_key: str, type_by_tag: dict[Any, Any], unions: tuple[Any, ...]
) -> None:
    unstructure_hooks = {
        record_type: (
            name,
            make_dict_unstructure_fn(
                record_type, converter, _cattrs_omit_if_default=True, raw_input=override(omit=True)
            ),
        )
        for name, record_type in type_by_tag.items()
    }

    def unstructure_record(record: Any) -> JsonDict:
        name, unstructure_hook = unstructure_hooks[type(record)]
        return {tag_key: name, **unstructure_hook(record)}

    converter.register_unstructure_hook_func(lambda record_type: record_type in unions, unstructure_record)
