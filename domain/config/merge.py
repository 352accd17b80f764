"""Validation and merging of config documents. This module is imported only if there is a config."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import asdict, replace
from returns.result import Failure, Result, Success

from ..catalog.models import overlay_entry
from ..errors import InitError
from ..ids import ProviderID
from .parse import (
    URL_SETTING_PATTERN,
    ConfigDocument,
    ConfigError,
    KeyPath,
    ReferenceResolver,
    make_type_error,
    reject_misspelling,
)
from .records import Config, ProviderConfig
from .schema import ProviderSection, TopLevelConfig, structure_config, structure_provider_section

_TOP_LEVEL_KEYS: Final = TopLevelConfig.__struct_fields__
# OpenCode's `mode` is listed so that it is not reported as a misspelling of `model`.
_KNOWN_KEYS: Final = (*_TOP_LEVEL_KEYS, "provider", "mode")
_API_KEY_OPTIONS: Final = ("apiKey", "authToken")


class _ParsedSection(Struct, frozen=True):
    """One provider's section in one config document."""

    section: ProviderSection
    is_from_code: bool
    unset_key_variables: tuple[str, ...]
    # For each URL setting, its references that are unset or empty.
    url_settings: Mapping[KeyPath, tuple[str, ...]]


def merge_documents(documents: Sequence[ConfigDocument], env: Mapping[str, str]) -> Result[Config, InitError]:
    """Merge `documents` by key; later ones override. Lists are replaced, except plugins and tool rules."""
    top_level_configs: list[TopLevelConfig] = []
    sections_by_provider: dict[ProviderID, list[_ParsedSection | InitError]] = {}
    for document in documents:
        try:
            top_level_configs.append(_parse_top_level(document, env))
            sections = _get_provider_sections(document.content.get("provider"))
        except ConfigError as error:
            return Failure(document.make_error(error))
        for name, raw_section in sections.items():
            sections_by_provider.setdefault(ProviderID(name), []).append(
                _parse_section(document, name, raw_section, env)
            )
    plugins = tuple(
        dict.fromkeys(
            name for top_level_config in top_level_configs for name in top_level_config.plugin or ()
        )
    )
    rules: dict[str, Any] = {
        key: tuple(
            rule for top_level_config in top_level_configs for rule in getattr(top_level_config, key) or ()
        )
        for key in ("permission", "tools")
    }
    top_level_config = replace(
        reduce(overlay_entry, top_level_configs, TopLevelConfig()), plugin=plugins, **rules
    )
    return Success(
        Config(
            **_get_non_empty_fields(top_level_config),
            provider={
                name: _merge_sections(parsed_sections)
                for name, parsed_sections in sections_by_provider.items()
            },
            mcp_documents=tuple(document for document in documents if document.content.get("mcp")),
        )
    )


def _get_non_empty_fields(record: Any) -> dict[str, Any]:
    return {key: value for key, value in asdict(record).items() if value not in (None, "")}


def _parse_top_level(document: ConfigDocument, env: Mapping[str, str]) -> TopLevelConfig:
    document_data = document.content
    if not isinstance(document_data, Mapping):
        raise make_type_error('an object, such as {"model": "openai/gpt-5"}', document_data)
    for key in document_data:
        if isinstance(key, str) and key not in _KNOWN_KEYS:
            reject_misspelling(key, _KNOWN_KEYS[:-1])
    values = {key: document_data[key] for key in _TOP_LEVEL_KEYS if key in document_data}
    if isinstance(plugins := values.get("plugin"), list):
        # OpenCode also accepts [name, options], whose options are for JavaScript.
        values["plugin"] = [
            plugin[0] if isinstance(plugin, list) and plugin else plugin for plugin in plugins
        ]
    substituted_value = ReferenceResolver(env, document.read_file).substitute_references(values, ())
    return structure_config(
        {key: value for key, value in substituted_value.items() if value != ""}, TopLevelConfig
    )


def _get_provider_sections(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise make_type_error("an object with one key per provider", value, ("provider",))
    if not all(isinstance(name, str) for name in value or ()):
        raise ConfigError("has a key that is not a string. Put the key in quotes.", ("provider",))
    return value or {}


def _parse_section(
    document: ConfigDocument, provider_id: str, raw_section: Any, env: Mapping[str, str]
) -> _ParsedSection | InitError:
    key_path, resolver = ("provider", provider_id), ReferenceResolver(env, document.read_file)
    if "/" in provider_id or not provider_id or provider_id != provider_id.strip():
        error_message = (
            "is not a valid provider id: it must be non-empty, with no slash or surrounding space."
        )
        return document.make_error(ConfigError(error_message, key_path))
    try:
        substituted_value = resolver.substitute_references(raw_section, key_path)
    except ConfigError as error:
        return document.make_error(error)
    try:
        section = structure_provider_section(substituted_value)
    except ConfigError as error:
        unset_variables = (
            resolver.list_unset_variables((*key_path, *error.key_path)) if error.key_path else ()
        )
        hint = f" It uses {', '.join(unset_variables)}, which is not set." if unset_variables else ""
        return document.make_error(ConfigError(error.detail + hint, (*key_path, *error.key_path)))
    unset_variables = tuple(
        *resolver.list_unset_variables((*key_path, "options", key)) for key in _API_KEY_OPTIONS
    )
    url_settings = {
        path: (
            *resolver.list_unset_variables((*key_path, *path)),
            *resolver.empty_files.get((*key_path, *path), ()),
        )
        for path in _list_url_paths(raw_section)
    }
    return _ParsedSection(section, document.text is None, unset_variables, url_settings)


def _list_url_paths(section: Any, path: KeyPath = ()) -> list[KeyPath]:
    """Return the paths of the URL settings in a provider's entry, before substitution."""
    paths: list[KeyPath] = []
    for name, value in section.items() if isinstance(section, Mapping) else ():
        if isinstance(value, str) and value and re.fullmatch(URL_SETTING_PATTERN, name):
            paths.append((*path, name))
        elif name != "headers":
            paths += _list_url_paths(value, (*path, name))
    return paths


def _merge_sections(parsed_sections: Sequence[_ParsedSection | InitError]) -> ProviderConfig:
    merged_section, has_key_precedence = ProviderSection(), False
    unset_variables: tuple[str, ...] = ()
    url_settings: dict[KeyPath, tuple[str, ...]] = {}
    for parsed_section in parsed_sections:
        if isinstance(parsed_section, InitError):
            return ProviderConfig(error=parsed_section)
        merged_section = overlay_entry(merged_section, parsed_section.section)
        if ("options", "baseURL") in parsed_section.url_settings:
            url_settings.pop(("api",), None)
        url_settings |= parsed_section.url_settings
        has_custom_url = bool(ProviderConfig(**_get_non_empty_fields(merged_section)).own_url)
        if _has_api_key(parsed_section.section):
            has_key_precedence, unset_variables = parsed_section.is_from_code or has_custom_url, ()
        elif parsed_section.unset_key_variables and not _has_api_key(merged_section):
            has_key_precedence, unset_variables = has_custom_url, parsed_section.unset_key_variables
    unset_url_variables = tuple(dict.fromkeys(name for names in url_settings.values() for name in names))
    return ProviderConfig(
        **_get_non_empty_fields(merged_section),
        has_key_precedence=has_key_precedence,
        unset_key_variables=unset_variables,
        unset_url_variables=unset_url_variables,
    )


def _has_api_key(section: ProviderSection) -> bool:
    return any(key in (section.options or ()) for key in _API_KEY_OPTIONS)
