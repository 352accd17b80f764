"""Validates JSON against a vendor SDK's TypedDicts, rejecting unknown keys at any depth."""

from functools import cache
from types import UnionType
from typing import Annotated, Literal, Required, Union, get_args, get_origin, get_type_hints


@cache
def _get_cached_type_hints(expected_type):
    return get_type_hints(expected_type, include_extras=True)


def validate_value(value, expected_type, path):
    """Validate `value` eagerly. Pydantic validates `Iterable` fields lazily, so it accepts any items."""
    origin, type_arguments = get_origin(expected_type), get_args(expected_type)
    if origin in (Required, Annotated):
        validate_value(value, type_arguments[0], path)
    elif origin in (Union, UnionType):
        _validate_union(value, type_arguments, path)
    elif origin is Literal:
        assert value in type_arguments, f"{path}: {value!r} is not one of {type_arguments}"
    elif hasattr(expected_type, "__required_keys__"):
        _validate_fields(value, _get_cached_type_hints(expected_type), path)
    elif origin is dict:
        assert isinstance(value, dict), f"{path} must be an object, got {value!r}"
    elif origin is not None:
        assert isinstance(value, list), f"{path} must be a list, got {value!r}"
        for index, item in enumerate(value):
            validate_value(item, type_arguments[0], f"{path}[{index}]")
    else:
        assert isinstance(value, (int, float) if expected_type is float else expected_type), (
            f"{path} must be {expected_type}, got {value!r}"
        )


def _validate_fields(value, field_types, path):
    assert isinstance(value, dict), f"{path} must be an object, got {value!r}"
    required_keys = {name for name, hint in field_types.items() if get_origin(hint) is Required}
    assert required_keys <= value.keys(), f"{path} lacks {required_keys - value.keys()}"
    assert value.keys() <= field_types.keys(), f"{path} has unknown keys {value.keys() - field_types.keys()}"
    for name, item in value.items():
        validate_value(item, field_types[name], f"{path}.{name}")


def _validate_union(value, member_types, path):
    error_messages = []
    for expected_type in member_types:
        try:
            return validate_value(value, expected_type, path)
        except AssertionError as error:
            error_messages.append(str(error))
    raise AssertionError(max(error_messages, key=lambda message: len(message.split()[0])))
