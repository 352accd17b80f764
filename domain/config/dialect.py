"""Validation of the dialect overrides in the config and in plugins. Imported only if there are any."""

from collections.abc import Collection, Mapping
from typing import Any, Final, Literal, cast, get_args, get_origin, get_type_hints

from ..model import MODALITIES
from ..suggest import suggest_names
from ..transforms.schemas import SCHEMA_RULES
from ..wire.dialect import DialectOverrides
from .parse import ConfigError, KeyPath, make_misspelling_error, make_type_error

_DIALECT_FIELD_TYPES: Final = get_type_hints(DialectOverrides)
_ALLOWED_ITEMS_BY_FIELD: Final[Mapping[str, Collection[str]]] = {
    **dict.fromkeys(("modalities", "result_modalities"), MODALITIES),
    "url_modalities": MODALITIES | {"other"},
    **dict.fromkeys(("schema_rules", "output_rules"), SCHEMA_RULES),
}
# The length of a generated tool call id, which replaces an id longer than `id_length`.
_MIN_TOOL_CALL_ID_LENGTH: Final = 14


def parse_dialect_overrides(values: Mapping[str, Any], key_path: KeyPath = ()) -> DialectOverrides:
    """Convert `values` to the field types of `Dialect`. Raise `ConfigError` for an invalid key or value."""
    overrides = {}
    for name, value in values.items():
        path = (*key_path, str(name))
        if name not in _DIALECT_FIELD_TYPES:
            if suggestions := suggest_names(str(name), _DIALECT_FIELD_TYPES):
                raise make_misspelling_error(str(name), suggestions[0], key_path)
            raise ConfigError(
                f"is not a dialect field. The fields are {', '.join(_DIALECT_FIELD_TYPES)}.", path
            )
        overrides[name] = _parse_field(name, value, path)
    return cast(DialectOverrides, overrides)


def _parse_field(name: str, value: Any, path: KeyPath) -> Any:
    field_type = _DIALECT_FIELD_TYPES[name]
    origin = get_origin(field_type)
    if origin in (frozenset, tuple):
        # A tuple field is ordered, so it does not accept a set.
        if not isinstance(value, (list, tuple) if origin is tuple else (list, tuple, set, frozenset)):
            raise make_type_error("a list", value, path)
        for index, item in enumerate(value):
            _validate_string(item, _ALLOWED_ITEMS_BY_FIELD.get(name, ()), (*path, index))
        return origin(value)
    if field_type is bool:
        if not isinstance(value, bool):
            raise make_type_error("a boolean (true or false)", value, path)
    elif field_type is int:
        minimum = _MIN_TOOL_CALL_ID_LENGTH if name == "id_length" else 0
        if type(value) is not int or value < minimum:
            raise ConfigError(f"must be an integer >= {minimum}, got {value!r:.40}.", path)
    elif value is not None or type(None) not in get_args(field_type):
        _validate_string(value, get_args(field_type) if origin is Literal else (), path)
    return value


def _validate_string(value: object, choices: Collection[str], path: KeyPath) -> None:
    """Raise `ConfigError` unless `value` is a non-empty string and, if `choices` is not empty, in it."""
    if not isinstance(value, str):
        raise make_type_error("a string", value, path)
    if choices and value not in choices:
        raise ConfigError(f"must be one of {', '.join(sorted(choices))}, got {value!r:.40}.", path)
    if not value:
        raise ConfigError("must not be empty.", path)
