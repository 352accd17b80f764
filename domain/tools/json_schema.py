"""JSON Schema traversal and structural checks that need no validator."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

from ..jsonvalue import JsonDict, JsonObject, thaw
from ..transforms.schemas.tree import (
    SCHEMA_MAP_KEYWORDS,
    SUBSCHEMA_KEYWORDS,
    UNION_KEYWORDS,
    get_required_names,
    is_local_pointer,
    resolve_reference,
)

_JSON_TYPES: Final = ("object", "array", "string", "number", "integer", "boolean", "null")
_LIST_KEYWORDS: Final = (*UNION_KEYWORDS, "allOf", "prefixItems", "enum")
_IDENTIFIER_PREFIXES: Final = {"$id": "", "$anchor": "#", "$dynamicAnchor": "#"}


def _is_valid_type_keyword(value: Any) -> bool:
    return all(name in _JSON_TYPES for name in (value if isinstance(value, list) else [value]))


def _is_valid_required_keyword(value: Any) -> bool:
    """Return whether `value` is a list of names, or the Draft 3 boolean that some servers still send."""
    return isinstance(value, bool) or (
        isinstance(value, list) and all(isinstance(name, str) for name in value)
    )


_KEYWORD_VALIDATORS: Final[Mapping[str, tuple[Callable[[Any], bool], str]]] = {
    "type": (_is_valid_type_keyword, f"one of {', '.join(_JSON_TYPES)}"),
    "required": (_is_valid_required_keyword, "a list of property names"),
    "$ref": (lambda value: isinstance(value, str), "a string"),
    **dict.fromkeys(SCHEMA_MAP_KEYWORDS, (lambda value: isinstance(value, dict), "a dict of schemas")),
    **dict.fromkeys(_LIST_KEYWORDS, (lambda value: isinstance(value, list), "a list")),
}


def iter_subschemas(schema: Any, path: str = "#") -> Iterator[tuple[str, Any]]:
    """Yield `schema` and each subschema with its path. References are not followed."""
    yield path, schema
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            for name, child in value.items():
                yield from iter_subschemas(child, f"{path}/{key}/{name}")
        elif key in SUBSCHEMA_KEYWORDS and isinstance(value, list):
            for index, child in enumerate(value):
                yield from iter_subschemas(child, f"{path}/{key}/{index}")
        elif key in SUBSCHEMA_KEYWORDS:
            yield from iter_subschemas(value, f"{path}/{key}")


def iter_references(schema: Any) -> Iterator[JsonDict]:
    """Yield each subschema that has a `$ref`."""
    return (node for _, node in iter_subschemas(schema) if isinstance(node, dict) and "$ref" in node)


def find_schema_error(schema: Any) -> str | None:
    """Return why `schema` is not a valid JSON Schema, or `None` if it is."""
    if not isinstance(schema, dict):
        return f"it must be a dict, got {type(schema).__name__}"
    nodes = list(iter_subschemas(schema))
    identifiers = {
        f"{prefix}{node[key]}"
        for _, node in nodes
        if isinstance(node, dict)
        for key, prefix in _IDENTIFIER_PREFIXES.items()
        if key in node
    }
    for path, node in nodes:
        if not isinstance(node, (dict, bool)):
            return f"{path} must be a schema, such as {{'type': 'string'}}, got {node!r:.80}"
        for key, value in node.items() if isinstance(node, dict) else ():
            if key in _KEYWORD_VALIDATORS and not _KEYWORD_VALIDATORS[key][0](value):
                return f"{path}/{key} must be {_KEYWORD_VALIDATORS[key][1]}, got {value!r:.80}"
            if key == "$ref" and not _is_local_reference(value, schema, identifiers):
                return f"{path} refers to {value!r:.200}, which is not in the schema. Nothing is fetched"
    return None


def _is_local_reference(reference: str, root: JsonObject, identifiers: set[str]) -> bool:
    if is_local_pointer(reference):
        return resolve_reference(root, reference) is not None
    return reference in identifiers or reference.partition("#")[0] in identifiers


def drop_invalid_keywords(schema: JsonObject, can_compile: Callable[[JsonObject], bool]) -> JsonDict:
    """Return a copy of `schema` without each scalar keyword that `can_compile` rejects in isolation."""
    schema_copy: JsonDict = thaw(schema)
    for node in [node for _, node in iter_subschemas(schema_copy) if isinstance(node, dict)]:
        for key, value in list(node.items()):
            is_independent = not (key.startswith("$") or isinstance(value, (dict, list)))
            if is_independent and not can_compile({key: value}):
                del node[key]
    return schema_copy


def simplify_schema(schema: Any) -> JsonDict:
    """Reduce a well-formed schema to its types, property names and enums, which always compile."""
    if not isinstance(schema, dict):
        return {}
    simplified_schema = {key: schema[key] for key in ("type", "enum") if schema.get(key)}
    simplified_schema["required"] = sorted(set(get_required_names(schema)))
    simplified_schema["properties"] = {
        name: simplify_schema(child) for name, child in schema.get("properties", {}).items()
    }
    if "items" in schema and "prefixItems" not in schema:
        simplified_schema["items"] = simplify_schema(schema["items"])
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        simplified_schema["additionalProperties"] = False
    return simplified_schema
