"""Schema rewrites, each for a JSON Schema construct that some provider rejects."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any, Final

from ...jsonvalue import JsonDict, JsonObject
from .tree import (
    DEFINITION_KEYWORDS,
    UNION_KEYWORDS,
    append_description,
    build_any_of,
    flatten_combinators,
    get_branches,
    get_keyword_list,
    get_properties,
    get_required_names,
    get_types,
    inline_refs,
    is_local_pointer,
    list_nodes,
    make_recursive_rule,
    move_to_description,
    resolve_reference,
)

_KEYWORDS_REJECTED_AT_ROOT: Final = ("enum", "const", "not")
_CLAUDE_KEYWORDS: Final = frozenset(
    {
        *("type", "properties", "required", "additionalProperties", "items", "enum", "const"),
        *("anyOf", "allOf", "$ref", "title", "description", *DEFINITION_KEYWORDS),
    }
)
_CLAUDE_STRING_FORMATS: Final = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "uri", "ipv4", "ipv6", "uuid"),
)
# Metadata keywords, which do not constrain a value.
_METADATA_KEYWORDS: Final = ("$schema", "$id", "$comment", "discriminator")
_LOOKAROUND_PATTERN: Final = re.compile(r"\(\?<?[=!]")
# llama.cpp converts an anchored pattern to a grammar, without `(?` groups, lazy quantifiers or class escapes.
_GRAMMAR_COMPATIBLE_PATTERN: Final = re.compile(
    r"\^(?:(?!\(\?|[*+?}]\?)[^\\^$]|(?<=\[)\^|\\[.\[\]()|{}*+?^$])*\$"
)


def ensure_object_root(schema: JsonObject) -> JsonObject:
    """Make the root one object with no combinator, as Claude, OpenAI and Gemini require for tools."""
    if not schema.keys().isdisjoint(("$ref", "allOf", *UNION_KEYWORDS)):
        schema = flatten_combinators(inline_refs(schema, keep_unexpanded_refs=True))
    elif schema.get("type") == "object" and schema.keys().isdisjoint(_KEYWORDS_REJECTED_AT_ROOT):
        return schema
    root = {**schema, "type": "object"}
    root.pop("$ref", None)
    move_to_description(root, [key for key in _KEYWORDS_REJECTED_AT_ROOT if key in root])
    return root


def to_draft_2020(node: JsonDict) -> JsonDict:
    """Convert older keywords to draft 2020-12, against which Claude and OpenAI validate schemas."""
    if isinstance(node.get("items"), list):
        if prefix_items := node.pop("items"):
            node["prefixItems"] = prefix_items
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for exclusive_keyword, bound_keyword in (
        ("exclusiveMinimum", "minimum"),
        ("exclusiveMaximum", "maximum"),
    ):
        if (
            isinstance(node.get(exclusive_keyword), bool)
            and node.pop(exclusive_keyword)
            and bound_keyword in node
        ):
            node[exclusive_keyword] = node.pop(bound_keyword)
    if "required" in node and not isinstance(node["required"], list):
        del node["required"]
    return node


def remove_lookaround(node: JsonDict) -> JsonDict:
    """Move a pattern with lookaround, which OpenAI rejects, to the description."""
    if isinstance(pattern := node.get("pattern"), str) and _LOOKAROUND_PATTERN.search(pattern):
        move_to_description(node, ["pattern"])
    if isinstance(patterns := node.get("patternProperties"), dict) and any(
        map(_LOOKAROUND_PATTERN.search, patterns)
    ):
        move_to_description(
            node, [key for key in ("patternProperties", "additionalProperties") if key in node]
        )
    return node


def adapt_for_grammar(node: JsonDict) -> JsonDict:
    """Move a pattern that llama.cpp cannot convert to a grammar to the description."""
    if isinstance(pattern := node.get("pattern"), str) and not _GRAMMAR_COMPATIBLE_PATTERN.fullmatch(pattern):
        move_to_description(node, ["pattern"])
    return node


def add_missing_keywords(node: JsonDict) -> JsonDict:
    """Add `properties` to an object and `items` to an array, which OpenAI requires."""
    types = get_types(node)
    if "object" in types and "properties" not in node:
        node["properties"] = {}
    return _ensure_items_schema(node) if "array" in types else node


def _ensure_items_schema(node: JsonDict) -> JsonDict:
    if not isinstance(node.get("items"), dict):
        if node.get("items") is False:
            node.setdefault("maxItems", len(get_keyword_list(node, "prefixItems")))
        node["items"] = {"description": "Any JSON value."}
    return node


def flatten_tuple_items(node: JsonDict) -> JsonDict:
    """Convert a tuple to an array of the union of its item schemas, and describe their order."""
    if "prefixItems" not in node:
        return node
    item_schemas = get_branches(node, "prefixItems")
    del node["prefixItems"]
    if item_schemas:
        item_order = ", ".join("/".join(get_types(item_schema)) or "any" for item_schema in item_schemas)
        append_description(node, f"Starts with these items, in order: {item_order}.")
        additional_items = node.get("items")
        if additional_items is False:
            node.setdefault("maxItems", len(item_schemas))
        has_constraints = isinstance(additional_items, dict) and additional_items.keys() - {"description"}
        node["items"] = build_any_of(
            [*item_schemas, additional_items] if has_constraints else list(item_schemas)
        )
    return node


def adapt_for_moonshot(node: JsonDict) -> JsonDict:
    """Remove tuples and the siblings of `$ref`, which Moonshot rejects."""
    if isinstance(node.get("$ref"), str):
        return {key: node[key] for key in ("$ref", *DEFINITION_KEYWORDS) if key in node}
    return flatten_tuple_items(node)


def _simplify_keywords(node: JsonDict) -> None:
    """Remove metadata keywords, and convert `oneOf` to `anyOf` for constrained decoding."""
    for key in _METADATA_KEYWORDS:
        node.pop(key, None)
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")


def adapt_for_gemini(node: JsonDict) -> JsonDict:
    """Adapt `node` for Gemini, which rejects undeclared required names, ignores `const` and needs `items`."""
    _simplify_keywords(node)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    types = get_types(node)
    if types and "object" not in types:
        node.pop("properties", None)
        node.pop("required", None)
    # A bare `required`, as in a branch, refers to its parent's properties.
    if (types or "properties" in node) and not get_properties(node).keys() >= set(get_required_names(node)):
        set_required_properties(node, get_required_names(node))
    return _ensure_items_schema(node) if "array" in types else node


def set_required_properties(node: JsonDict, required_names: list[str]) -> None:
    """Set `required` to the `required_names` that `node` declares, and describe the other names."""
    properties, required_names = get_properties(node), list(dict.fromkeys(required_names))
    node.pop("required", None)
    if declared_names := [name for name in required_names if name in properties]:
        node["required"] = declared_names
    if undeclared_names := [name for name in required_names if name not in properties]:
        append_description(node, f"Also required: {', '.join(undeclared_names)}.")


def adapt_for_claude_output(node: JsonDict) -> JsonDict:
    """Forbid additional properties and move bounds to the description, for Claude's structured output."""
    node = flatten_tuple_items(node)
    _simplify_keywords(node)
    if "object" in get_types(node) or "properties" in node:
        node |= {"properties": get_properties(node), "additionalProperties": False}
    is_supported_by_keyword = {
        "format": node.get("format") in _CLAUDE_STRING_FORMATS,
        "minItems": node.get("minItems") in (0, 1),
    }
    move_to_description(
        node, [key for key in node if key not in _CLAUDE_KEYWORDS and not is_supported_by_keyword.get(key)]
    )
    return node


def _iter_references(schema: JsonObject) -> Iterator[str]:
    for node in list_nodes(schema):
        if isinstance(reference := node.get("$ref"), str) and reference.startswith("#"):
            yield reference


def _find_reference_target(schema: JsonObject, reference: str) -> Any:
    if is_local_pointer(reference):
        return resolve_reference(schema, reference)
    anchor_nodes = (
        node
        for node in list_nodes(schema)
        if node.get("$anchor") == reference[1:] or node.get("$id") == reference
    )
    return next(anchor_nodes, None)


def has_unresolved_reference(schema: JsonObject) -> bool:
    """Return whether a local `$ref` of `schema` has no target."""
    return any(
        _find_reference_target(schema, reference) is None for reference in set(_iter_references(schema))
    )


def hoist_reference_targets(schema: JsonObject) -> JsonObject:
    """Return an equivalent schema in which each local `$ref` is `#` or names an entry of the root `$defs`."""
    root_definitions = schema.get("$defs")
    existing_definitions: JsonObject = root_definitions if isinstance(root_definitions, dict) else {}
    unused_names = (name for index in count(1) if (name := f"ref{index}") not in existing_definitions)
    names_by_reference: dict[str, str] = {}
    pending_targets: list[tuple[str, Any]] = []

    def redirect_reference(node: JsonDict) -> JsonDict:
        node.pop("$anchor", None)
        reference = node.get("$ref")
        if (
            not isinstance(reference, str)
            or reference == "#"
            or reference.removeprefix("#/$defs/") in existing_definitions
        ):
            return node
        if (
            reference not in names_by_reference
            and (target := _find_reference_target(schema, reference)) is not None
        ):
            names_by_reference[reference] = next(unused_names)
            pending_targets.append((names_by_reference[reference], target))
        return (
            node | {"$ref": f"#/$defs/{names_by_reference[reference]}"}
            if reference in names_by_reference
            else node
        )

    redirect_references = make_recursive_rule(redirect_reference)
    root, hoisted_definitions = redirect_references(schema), {}
    while pending_targets:
        name, target = pending_targets.pop()
        hoisted_definitions[name] = redirect_references(target) if isinstance(target, dict) else target
    return (
        root | {"$defs": (root["$defs"] if existing_definitions else {}) | hoisted_definitions}
        if hoisted_definitions
        else schema
    )
