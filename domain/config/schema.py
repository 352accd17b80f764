"""The schema of a config document and its validation. This module is imported only if there is a config."""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from inspect import signature
from math import inf
from typing import Any, Final, NewType, Union, get_args, get_origin, get_type_hints

from msgspec import Struct
from msgspec.structs import replace

from ..catalog.entries import ModalitiesEntry, ModelEntry
from ..errors import InvalidRequest
from ..ids import ModelID
from ..jsonvalue import JsonDict, JsonObject
from ..model import MODALITIES
from ..tools.permissions import PERMISSION_ACTIONS, Rule, as_rules
from .parse import (
    ConfigError,
    KeyPath,
    make_misspelling_error,
    make_type_error,
    normalize_key,
    reject_misspelling,
)
from .records import ProviderCommonFields
lazy from .dialect import parse_dialect_overrides

_URL_PATTERN: Final = re.compile(r"[A-Za-z][\w+.-]*://[^\s/]\S*|\$\{\w+\}\S*")


def validate_url(value: Any) -> str | None:
    """Return the URL, or `None` if it is empty. Raise `ConfigError` if it is malformed."""
    if not isinstance(value, str):
        raise make_type_error("a URL string", value)
    if (url := value.strip()) and not _URL_PATTERN.fullmatch(url):
        raise ConfigError('must be an absolute URL with no spaces, such as "http://localhost:8080/v1".')
    return url or None


def _is_key_source(value: Any) -> bool:
    return callable(value) or (isinstance(value, dict) and "command" in value)


def _validate_api_keys(value: Any) -> Any:
    if _is_key_source(value):
        return value
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, list) and all(isinstance(key, str) or _is_key_source(key) for key in value):
        return [key for key in map(_validate_api_keys, value) if key] or None
    raise make_type_error('a string, a function, {"command": ...} or a list of these', value)


def _validate_headers(value: Any) -> Any:
    if not isinstance(value, dict):
        raise make_type_error("an object of names and values", value)
    for name, header_value in value.items():
        if not isinstance(header_value, str):
            raise make_type_error("a string", header_value, (name,))
    return value


def _validate_body_fields(value: Any) -> Any:
    if not isinstance(value, dict):
        raise make_type_error("an object of request body fields", value)
    return value


def _validate_milliseconds(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{0,15}\s*", value):
        return int(value) if value.strip() else None
    if value is False or (type(value) in (int, float) and 0 <= value < inf):
        return value
    expected_description = "a number of milliseconds >= 0, such as 60000, or false for no limit"
    if type(value) in (int, float):
        raise ConfigError(f"must be {expected_description}, got {value!r:.40}.")
    raise make_type_error(expected_description, value)


OPTION_VALIDATORS: Final[dict[str, Callable[[Any], Any]]] = {
    "apiKey": _validate_api_keys,
    "authToken": _validate_api_keys,
    "baseURL": validate_url,
    "headers": _validate_headers,
    "extraBody": _validate_body_fields,
    "timeout": _validate_milliseconds,
    "connectTimeout": _validate_milliseconds,
    "headerTimeout": _validate_milliseconds,
    "chunkTimeout": _validate_milliseconds,
}
# Other libraries' names for `baseURL`. Ignoring one would send a proxy's traffic to the vendor.
OPTION_ALIASES: Final = dict.fromkeys(("url", "apibase", "apiurl"), "baseURL")


def validate_options(options: JsonObject) -> JsonDict:
    """Validate the known `options` and omit empty ones, so that they do not override an earlier document."""
    validated_options: JsonDict = {}
    for key, value in options.items():
        if key not in OPTION_VALIDATORS:
            if (intended_key := OPTION_ALIASES.get(normalize_key(key))) and intended_key not in options:
                raise make_misspelling_error(key, intended_key, ("options",))
            reject_misspelling(key, OPTION_VALIDATORS, ("options",))
            validated_options[key] = value
            continue
        try:
            if value is not None and (validated_value := OPTION_VALIDATORS[key](value)) is not None:
                validated_options[key] = validated_value
        except ConfigError as error:
            raise error.prepend_key_path("options", key) from None
    return validated_options


_Permission = NewType("_Permission", tuple[Rule, ...])
_ToolSwitches = NewType("_ToolSwitches", tuple[Rule, ...])


class TopLevelConfig(Struct, frozen=True):
    """The top-level keys that modelport reads, except `provider`. `None` is unset."""

    model: str | None = None
    small_model: str | None = None
    enabled_providers: tuple[str, ...] | None = None
    disabled_providers: tuple[str, ...] | None = None
    plugin: tuple[str, ...] | None = None
    install_plugins: bool | None = None
    permission: _Permission | None = None
    tools: _ToolSwitches | None = None


class ProviderSection(ProviderCommonFields, frozen=True):
    """One entry under `provider`, in one document."""

    blacklist: tuple[str, ...] | None = None
    models: dict[ModelID, ModelEntry] | None = None
    options: dict[str, Any] | None = None
    oauth: dict[str, Any] | None = None


# Ignoring one of these keys outside `options` would send the call to the wrong host, or with the wrong key.
_MISPLACED_OPTION_KEYS: Final = (
    {normalize_key(key): key for key in OPTION_VALIDATORS} | OPTION_ALIASES | {"key": "apiKey"}
)
# In a model entry, these keys would be ignored or sent in the request body.
_PROVIDER_ONLY_KEYS: Final = frozenset({"baseurl", "apibase", "apikey"})
# A quoted `{env:...}` produces a string.
_NUMERAL_PATTERN: Final = re.compile(r"\s*[0-9]+(\.[0-9]+)?\s*")
_MAX_NUMERIC_VALUE: Final = 2**63
_MODEL_STATUSES: Final = ("active", "beta", "alpha", "deprecated")


def structure_config[T](value: Any, target_type: type[T]) -> T:
    """Convert `value` to `target_type`. Raise the first `ConfigError`."""
    structured_value: T = _structure_value(value, target_type)
    return structured_value


def structure_provider_section(value: Any) -> ProviderSection:
    """Convert one provider's entry. Raise the first `ConfigError`."""
    for key in value if isinstance(value, dict) else ():
        if option := _MISPLACED_OPTION_KEYS.get(normalize_key(key)):
            raise ConfigError(f'belongs inside "options", as "{option}".', (key,))
    section = structure_config(value, ProviderSection)
    if section.dialect:
        parse_dialect_overrides(section.dialect, ("dialect",))
    for model_id, model_entry in (section.models or {}).items():
        if model_entry.dialect:
            parse_dialect_overrides(model_entry.dialect, ("models", model_id, "dialect"))
        _reject_provider_options(value["models"][model_id], ("models", model_id))
        _reject_provider_options(model_entry.options or {}, ("models", model_id, "options"))
        _validate_enumerations(model_entry, ("models", model_id))
    options = validate_options(section.options or {})
    try:
        api = validate_url(section.api or "")
    except ConfigError as error:
        if "baseURL" not in options:
            raise error.prepend_key_path("api") from None
        api = None  # `baseURL` takes precedence, so OpenCode accepts any text here.
    return replace(section, api=api, options=options)


def _reject_provider_options(keys: Iterable[str], key_path: KeyPath) -> None:
    for key in keys:
        if normalize_key(key) in _PROVIDER_ONLY_KEYS:
            option = _MISPLACED_OPTION_KEYS[normalize_key(key)]
            raise ConfigError(f'belongs in the provider\'s own "options", as "{option}".', (*key_path, key))


def _validate_enumerations(model_entry: ModelEntry, key_path: KeyPath) -> None:
    """Validate `status` and `modalities`. A misspelled modality would drop those files from requests."""
    if model_entry.status not in (None, *_MODEL_STATUSES):
        raise ConfigError(f"must be one of {', '.join(_MODEL_STATUSES)}.", (*key_path, "status"))
    modalities = model_entry.modalities or ModalitiesEntry()
    for direction, modality_names in (("input", modalities.input), ("output", modalities.output)):
        if not MODALITIES.issuperset(modality_names or ()):
            raise ConfigError(
                f"may list only {', '.join(sorted(MODALITIES))}.", (*key_path, "modalities", direction)
            )


def _require_type(
    allowed_types: tuple[type, ...], expected_description: str, value: Any, _target_type: Any = None
) -> Any:
    if not isinstance(value, allowed_types):
        raise make_type_error(expected_description, value)
    return value


def _structure_number(value: Any, target_type: type) -> Any:
    if isinstance(value, str) and _NUMERAL_PATTERN.fullmatch(value):
        value = float(value)
    if type(value) not in (int, float):
        raise make_type_error("a number", value)
    if not 0 <= value < _MAX_NUMERIC_VALUE or (target_type is int and value != int(value)):
        raise ConfigError(f"must be {'an integer' if target_type is int else 'a number'} >= 0.")
    return target_type(value)


def _parse_permission(value: Any, _target_type: Any = None) -> tuple[Rule, ...]:
    _validate_actions(value, ())
    try:
        return as_rules(value)
    except InvalidRequest as error:
        raise ConfigError(f"is invalid. {error}") from None


def _validate_actions(value: Any, path: KeyPath) -> None:
    if isinstance(value, dict) and len(path) < 2:
        for key, child in value.items():
            _validate_actions(child, (*path, key))
    elif value not in PERMISSION_ACTIONS:
        raise ConfigError('must be "allow", "ask" or "deny".', path)


def _parse_tool_switches(value: Any, _target_type: Any) -> tuple[Rule, ...]:
    enabled_by_tool = structure_config(value, dict[str, bool])
    return _parse_permission(
        {name: "allow" if is_enabled else "deny" for name, is_enabled in enabled_by_tool.items()}
    )


def _structure_value(value: Any, target_type: Any) -> Any:
    if hook := _STRUCTURE_HOOKS.get(target_type):
        return hook(value, target_type)
    origin, arguments = get_origin(target_type), get_args(target_type)
    if origin is Union:  # Each union without a hook is `T | None`.
        return None if value is None else _structure_value(value, arguments[0])
    if origin is dict:
        return {
            _structure_child(key, key, str): _structure_child(key, child, arguments[1])
            for key, child in _require_type((dict,), "an object", value).items()
        }
    if origin in (tuple, list):
        items = enumerate(_require_type((list,), "a list", value))
        return origin([_structure_child(index, item, arguments[0]) for index, item in items])
    return _structure_record(_require_type((dict,), "an object", value), target_type)


def _structure_child(key: str | int, value: Any, target_type: Any) -> Any:
    try:
        return _structure_value(value, target_type)
    except ConfigError as error:
        raise error.prepend_key_path(key) from None


def _structure_record(values: JsonDict, record_type: type) -> Any:
    field_types, required_names = _inspect_fields(record_type)
    for key in values:
        if key not in field_types:
            reject_misspelling(key, field_types)
    arguments = {}
    for name, field_type in field_types.items():
        if name in values:
            arguments[name] = _structure_child(name, values[name], field_type)
        elif name in required_names:
            raise ConfigError("is missing or has the wrong type.", (name,))
    return record_type(**arguments)


@cache
def _inspect_fields(record_type: type) -> tuple[dict[str, Any], list[str]]:
    """Return the type of each field of `record_type`, and the names of the required fields."""
    parameters = signature(record_type).parameters.values()
    return get_type_hints(record_type), [
        parameter.name for parameter in parameters if parameter.default is parameter.empty
    ]


_MODEL_FIELD_TYPES: Final = get_type_hints(ModelEntry)
_STRUCTURE_HOOKS: Final[dict[Any, Callable[[Any, Any], Any]]] = {
    Any: lambda value, _: value,
    str: partial(_require_type, (str,), "a string"),
    bool: partial(_require_type, (bool,), "a boolean (true or false)"),
    int: _structure_number,
    float: _structure_number,
    _Permission: _parse_permission,
    _ToolSwitches: _parse_tool_switches,
    _MODEL_FIELD_TYPES["interleaved"]: partial(
        _require_type, (bool, str, dict, type(None)), 'true, false or {"field": "reasoning_content"}'
    ),
    # Modes belong to the catalog, and older files have `true` here.
    _MODEL_FIELD_TYPES["experimental"]: lambda *_: None,
}
