"""The JSON form of a stream event."""

from typing import Any, Final

from attrs import fields

from .errors import InvalidRequest
from .events import Event
from .jsontext import decode_json, encode_json
from .jsonvalue import JsonDict
from .usage import Usage, build_usage_record
lazy from .tools.results import to_json_value

_OMITTED_FIELDS: Final = frozenset({"native", "attempt", "error"})


def to_json(event: Event) -> JsonDict:
    """Return the `type` and fields of `event` as a dict of plain JSON values.

    A cost is a number in USD, and a tool's result is converted as it is for the model. Opaque provider data
    and exception objects are omitted.

    Raises:
        InvalidRequest: `event` is not a stream event, or contains a value that has no JSON form.
    """
    if not isinstance(event, Event):
        raise InvalidRequest(f"`event` must be a stream event, got {type(event).__name__}.")
    record: JsonDict = {"type": event.type}
    for field in fields(type(event)):
        if field.name not in _OMITTED_FIELDS:
            record[field.name] = _convert_field(field.name, getattr(event, field.name))
    plain_record: JsonDict = decode_json(encode_json(record))
    return plain_record


def _convert_field(name: str, value: Any) -> Any:
    if name != "result":
        return build_usage_record(value) if isinstance(value, Usage) else value
    try:
        return value.decode() if isinstance(value, (bytes, bytearray)) else to_json_value(value)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The tool's `result` cannot be written as JSON: {error}") from None
