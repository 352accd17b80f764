"""JSON Schema validation, by jsonschema-rs."""

from functools import partial
from itertools import islice
from typing import Any, Final

from msgspec import Struct
from returns.result import Failure, Result, Success
lazy from jsonschema_rs import ReferencingError, ValidationError, Validator, validator_for

from ..domain.jsonvalue import JsonObject, thaw
from ..effects.services import SchemaValidator

_MAX_ERROR_COUNT: Final = 5
_MAX_MESSAGE_CHARS: Final = 400


class JsonSchemaCompiler(Struct, frozen=True):
    """A JSON Schema compiler that resolves only internal `$ref`s and does not validate `format`."""

    def compile(self, schema: JsonObject) -> Result[SchemaValidator, str]:
        """Return a validation function for `schema`, or the reason that `schema` is invalid."""
        try:
            validator = validator_for(thaw(schema), validate_formats=False, offline=True)
        except (ValueError, ReferencingError) as error:
            return Failure(_truncate_message(str(error).partition("\n")[0]))
        return Success(partial(_validate_value, validator))


def _validate_value(validator: Validator, value: Any) -> str | None:
    try:
        if validator.is_valid(value):
            return None
        return "; ".join(map(_format_error, islice(validator.iter_errors(value), _MAX_ERROR_COUNT)))
    except ValueError as error:  # jsonschema-rs cannot represent `value` as JSON.
        return _truncate_message(str(error))


def _format_error(error: ValidationError) -> str:
    path = ".".join(map(str, error.instance_path))
    return _truncate_message(f"{path}: {error.message}" if path else error.message)


def _truncate_message(message: str) -> str:
    """Truncate the middle of `message` to `_MAX_MESSAGE_CHARS`. Its end names the violated rule."""
    half_length = _MAX_MESSAGE_CHARS // 2
    return (
        message
        if len(message) <= _MAX_MESSAGE_CHARS
        else f"{message[:half_length]} ... {message[-half_length:]}"
    )
