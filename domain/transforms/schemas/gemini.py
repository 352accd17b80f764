"""Conversion to the OpenAPI 3.0 subset that Gemini accepts through a gateway. It rejects other keywords."""

from collections.abc import Mapping
from math import ceil, floor, isfinite
from typing import Any, Final

from ...jsonvalue import JsonDict, JsonObject
from .rewrites import flatten_tuple_items, set_required_properties, to_draft_2020
from .tree import (
    UNION_KEYWORDS,
    append_description,
    deduplicate_values,
    flatten_all_of,
    flatten_combinators,
    format_value,
    get_branches,
    get_keyword_list,
    get_properties,
    get_required_names,
    get_types,
    inline_refs,
    intersect_schemas,
)

_NUMERIC_KEYWORDS: Final = ("minimum", "maximum")
# The bound keywords that are preserved for each type.
_BOUND_KEYWORDS: Final[Mapping[str, tuple[str, ...]]] = {
    "object": ("minProperties", "maxProperties"),
    "array": ("minItems", "maxItems"),
    "string": ("minLength", "maxLength"),
    "number": _NUMERIC_KEYWORDS,
    "integer": _NUMERIC_KEYWORDS,
    "boolean": (),
    "null": (),
}
_DESCRIBED_NUMERIC_KEYWORDS: Final = ("exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Each type's keywords that can only be stated in the description.
_DESCRIBED_KEYWORDS: Final[Mapping[str, tuple[str, ...]]] = {
    "object": ("additionalProperties", "patternProperties", "propertyNames", "dependentRequired"),
    "array": ("uniqueItems", "contains"),
    "string": ("format",),
    "number": _DESCRIBED_NUMERIC_KEYWORDS,
    "integer": _DESCRIBED_NUMERIC_KEYWORDS,
}
_TYPE_IMPLYING_KEYWORDS: Final[Mapping[str, tuple[str, ...]]] = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": (*_NUMERIC_KEYWORDS, *_DESCRIBED_NUMERIC_KEYWORDS),
}
_JSON_TYPES: Final[Mapping[type, str]] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}
_NON_ARRAY_TYPES: Final = ("string", "number", "boolean", "object")


def to_gemini_subset(schema: JsonObject) -> JsonDict:
    """Inline references and convert each node. Types are preserved, so arguments are valid for `schema`."""
    return _convert_schema(inline_refs(schema))


def _convert_schema(schema: Any) -> JsonDict:
    node = flatten_tuple_items(to_draft_2020(flatten_all_of(schema))) if isinstance(schema, dict) else {}
    alternatives = _list_alternatives(node)
    non_null_alternatives = [alternative for alternative in alternatives if alternative["type"] != "null"]
    if not non_null_alternatives:
        return {**alternatives[0], "type": "string", "nullable": True}
    if len(non_null_alternatives) < len(alternatives) or node.get("nullable") is True:
        non_null_alternatives[0]["nullable"] = True
    non_null_alternatives = (
        deduplicate_values([dict(sorted(alternative.items())) for alternative in non_null_alternatives])
        if len(non_null_alternatives) > 1
        else non_null_alternatives
    )
    # Vertex rejects any other field beside `anyOf`.
    return non_null_alternatives[0] if len(non_null_alternatives) == 1 else {"anyOf": non_null_alternatives}


def _list_alternatives(node: JsonDict) -> list[JsonDict]:
    """Return `node` as a list of alternatives, each of one type."""
    union_keyword = next((key for key in UNION_KEYWORDS if get_branches(node, key)), None)
    if union_keyword and "properties" in node:
        node = flatten_combinators(node)
    elif union_keyword and "items" not in node:
        return _list_branch_alternatives(node, union_keyword)
    allowed_values = [node["const"]] if "const" in node else get_keyword_list(node, "enum")
    type_names = [
        type_name for type_name in map(str.lower, get_types(node)) if type_name in _BOUND_KEYWORDS
    ] or _infer_types(node, allowed_values)
    if not type_names:
        return _list_any_type_alternatives(node)
    allowed_types = [
        type_name
        for type_name in type_names
        if not allowed_values or _filter_values_by_type(allowed_values, type_name)
    ] or type_names
    return [
        _build_typed_schema(node, type_name, _filter_values_by_type(allowed_values, type_name))
        for type_name in allowed_types
    ]


def _list_branch_alternatives(node: JsonDict, union_keyword: str) -> list[JsonDict]:
    shared_keywords = {key: value for key, value in node.items() if key not in UNION_KEYWORDS}
    alternatives: list[JsonDict] = []
    for branch in get_branches(node, union_keyword):
        merged_schema = intersect_schemas(shared_keywords, flatten_all_of(branch))
        if (
            "description" in shared_keywords
            and merged_schema["description"] != shared_keywords["description"]
        ):
            merged_schema["description"] = f"{shared_keywords['description']}\n{merged_schema['description']}"
        branch_alternatives = _list_alternatives(flatten_tuple_items(to_draft_2020(merged_schema)))
        if merged_schema.get("nullable") is True and "nullable" in branch:
            branch_alternatives[0]["nullable"] = True
        alternatives += branch_alternatives
    return alternatives


def _get_json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value)) or ("array" if isinstance(value, list) else "object")


def _filter_values_by_type(allowed_values: list[Any], type_name: str) -> list[Any]:
    type_names = ("integer", "number") if type_name in ("integer", "number") else (type_name,)
    return [value for value in allowed_values if _get_json_type(value) in type_names]


def _infer_types(node: JsonObject, allowed_values: list[Any]) -> list[str]:
    if allowed_values:
        type_names = list(dict.fromkeys(map(_get_json_type, allowed_values)))
        return [type_name for type_name in type_names if type_name != "integer" or "number" not in type_names]
    return [
        type_name for type_name, keys in _TYPE_IMPLYING_KEYWORDS.items() if not node.keys().isdisjoint(keys)
    ]


def _list_any_type_alternatives(node: JsonObject) -> list[JsonDict]:
    """Return one alternative per JSON type, because Gemini requires a type on every node."""
    non_array_schemas: list[JsonDict] = [{"type": type_name} for type_name in _NON_ARRAY_TYPES]
    item_schema = {"anyOf": [{"type": type_name} for type_name in _NON_ARRAY_TYPES]}
    non_array_schemas[0] = {**_build_typed_schema(node, "string", []), "nullable": True}
    return [*non_array_schemas, {"type": "array", "items": item_schema}]


def _is_finite_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and isfinite(value))


def _build_typed_schema(node: JsonObject, type_name: str, allowed_values: list[Any]) -> JsonDict:
    alternative: JsonDict = {"type": type_name}
    for key in ("title", "description", *(("pattern",) if type_name == "string" else ())):
        if isinstance(node.get(key), str):
            alternative[key] = node[key]
    if node.get("default") is not None:
        alternative["default"] = node["default"]
    for key in _BOUND_KEYWORDS[type_name]:
        if _is_finite_number(node.get(key)):
            alternative[key] = node[key] if key in _NUMERIC_KEYWORDS else int(node[key])
    _describe_unsupported_keywords(alternative, node, type_name)
    _add_allowed_values(alternative, allowed_values)
    if type_name == "object":
        _add_properties(alternative, node)
    elif type_name == "array":
        alternative["items"] = _convert_schema(node.get("items"))
    return alternative


def _describe_unsupported_keywords(alternative: JsonDict, node: JsonObject, type_name: str) -> None:
    described_keywords = {key: node[key] for key in _DESCRIBED_KEYWORDS.get(type_name, ()) if key in node}
    if described_keywords.get("format") in ("date-time", "enum"):
        alternative["format"] = described_keywords.pop("format")
    if not isinstance(described_keywords.get("additionalProperties", {}), dict):
        del described_keywords["additionalProperties"]
    if type_name == "integer":
        if _is_finite_number(described_keywords.get("exclusiveMinimum")):
            minimum = floor(described_keywords.pop("exclusiveMinimum")) + 1
            alternative["minimum"] = max(minimum, alternative.get("minimum", minimum))
        if _is_finite_number(described_keywords.get("exclusiveMaximum")):
            maximum = ceil(described_keywords.pop("exclusiveMaximum")) - 1
            alternative["maximum"] = min(maximum, alternative.get("maximum", maximum))
    if described_keywords:
        append_description(
            alternative,
            ", ".join(f"{key}: {format_value(value)}" for key, value in described_keywords.items()),
        )


def _add_allowed_values(alternative: JsonDict, allowed_values: list[Any]) -> None:
    """Add `allowed_values` as an `enum` if all are non-empty strings, otherwise to the description."""
    if not allowed_values:
        return
    if alternative["type"] == "string" and all(allowed_values):
        alternative["enum"] = list(allowed_values)
        return
    append_description(alternative, f"Allowed values: {', '.join(map(format_value, allowed_values))}.")
    if all(map(_is_finite_number, allowed_values)):
        alternative |= {"minimum": min(allowed_values), "maximum": max(allowed_values)}


def _add_properties(alternative: JsonDict, node: JsonObject) -> None:
    properties = {
        name: _convert_schema(child) for name, child in get_properties(node).items() if child is not False
    }
    if properties:
        alternative["properties"] = properties
    set_required_properties(alternative, get_required_names(node))
    if property_order := [
        name for name in get_keyword_list(node, "propertyOrdering") if isinstance(name, str)
    ]:
        alternative["propertyOrdering"] = property_order
