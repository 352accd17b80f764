"""Aliases for the property names that Claude rejects, in schemas, arguments and histories."""

import re
from collections.abc import Mapping
from typing import Any, Final
lazy from zlib import crc32

from attrs import evolve

from ...jsonvalue import JsonDict, JsonObject
from ...messages import AssistantMessage, Message, Part, ToolCall
from .tree import append_description, format_value, get_properties, list_nodes, make_recursive_rule

ALIAS_RULE_NAME: Final = "alias-properties"
_VALID_NAME_PATTERN: Final = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_INVALID_CHARS_PATTERN: Final = re.compile(r"[^a-zA-Z0-9_.-]+")


def build_aliases(schema: JsonObject) -> dict[str, str]:
    """Return an alias for each invalid property name in `schema`. A checksum keeps the aliases distinct."""
    return {
        name: f"{_INVALID_CHARS_PATTERN.sub('_', name).strip('_')[:55]}_{crc32(ascii(name).encode()):08x}"
        for node in list_nodes(schema)
        for name in get_properties(node)
        if isinstance(name, str) and not _VALID_NAME_PATTERN.fullmatch(name)
    }


def rename_keys(value: Any, aliases: Mapping[str, str]) -> Any:
    """Return `value` with its keys replaced by `aliases` at each depth, unless the new key already exists."""
    if isinstance(value, list):
        return [rename_keys(item, aliases) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key if aliases.get(key, key) in value else aliases[key]: rename_keys(member, aliases)
        for key, member in value.items()
    }


def alias_properties(schema: JsonObject) -> JsonObject:
    """Replace each invalid property name with its alias, and state the name in the description."""
    aliases = build_aliases(schema)

    def rename_properties(node: JsonDict) -> JsonDict:
        if properties := get_properties(node):
            node["properties"] = renamed_properties = {}
            for name, child in properties.items():
                if name in aliases and isinstance(child, dict):
                    append_description(child, f"The parameter {format_value(name)}.")
                renamed_properties[aliases.get(name, name)] = child
        if isinstance(required_names := node.get("required"), list):
            node["required"] = [
                aliases.get(name, name) if isinstance(name, str) else name for name in required_names
            ]
        for key in node.keys() & {"const", "enum", "default", "examples"}:
            node[key] = rename_keys(node[key], aliases)
        return node

    return make_recursive_rule(rename_properties)(schema) if aliases else schema


def alias_history(
    messages: tuple[Message, ...], aliases_by_tool: Mapping[str, Mapping[str, str]]
) -> tuple[Message, ...]:
    """Return `messages` with the aliases applied to the arguments of past calls."""

    def alias_call_arguments(part: Part) -> Part:
        if type(part) is ToolCall and (aliases := aliases_by_tool.get(part.name)):
            return evolve(part, input=rename_keys(part.input, aliases))
        return part

    return tuple(
        evolve(message, parts=tuple(map(alias_call_arguments, message.parts)))
        if type(message) is AssistantMessage
        and any(call.name in aliases_by_tool for call in message.tool_calls)
        else message
        for message in messages
    )
