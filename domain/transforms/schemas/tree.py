"""JSON Schema traversal, reference inlining and schema combination."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final
from urllib.parse import unquote

from ...jsonvalue import JsonDict, JsonObject

DEFINITION_KEYWORDS: Final = ("$defs", "definitions")
UNION_KEYWORDS: Final = ("anyOf", "oneOf")
SCHEMA_MAP_KEYWORDS: Final = frozenset(
    {"properties", "patternProperties", "dependentSchemas", *DEFINITION_KEYWORDS}
)
SUBSCHEMA_KEYWORDS: Final = frozenset(
    {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
        *("additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("allOf", "not", "if", "then", "else", *UNION_KEYWORDS),
    }
)


def map_children(node: JsonObject, transform: Callable[[JsonObject], Any]) -> JsonDict:
    """Return a copy of `node` with `transform` applied to each direct subschema, except boolean ones."""
    node_copy = dict(node)
    for key, value in node.items():
        if key in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            node_copy[key] = children_by_name = dict(value)
            for name, child in value.items():
                if isinstance(child, dict):
                    children_by_name[name] = transform(child)
        elif key in SUBSCHEMA_KEYWORDS:
            if isinstance(value, dict):
                node_copy[key] = transform(value)
            elif isinstance(value, list):
                node_copy[key] = [transform(child) if isinstance(child, dict) else child for child in value]
    return node_copy


def make_recursive_rule(transform: Callable[[JsonDict], JsonDict]) -> Callable[[JsonObject], JsonDict]:
    """Return a rule that applies `transform` to a copy of each node, children first."""

    def apply_rule(node: JsonObject) -> JsonDict:
        return transform(map_children(node, apply_rule))

    return apply_rule


def list_nodes(schema: JsonObject) -> list[JsonObject]:
    """Return `schema` and each of its subschemas, except boolean ones. References are not followed."""
    nodes = [schema]
    for node in nodes:
        map_children(node, nodes.append)
    return nodes


def is_local_pointer(ref: str) -> bool:
    """Return whether `ref` is a JSON pointer into its own document."""
    return ref == "#" or ref.startswith("#/")


def resolve_reference(root: JsonObject, ref: str) -> Any:
    """Return the target of `ref` in `root`, or `None`."""
    node: Any = root if is_local_pointer(ref) else None
    for segment in unquote(ref).split("/")[1:]:
        if isinstance(node, list):
            node = (
                node[int(segment)]
                if segment.isdecimal() and len(segment) < 9 and int(segment) < len(node)
                else None
            )
        else:
            node = node.get(segment.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def get_types(node: JsonObject) -> list[str]:
    """Return the types that `node` declares."""
    declared_type = node.get("type")
    if isinstance(declared_type, list):
        return deduplicate_values([type_name for type_name in declared_type if isinstance(type_name, str)])
    return [declared_type] if isinstance(declared_type, str) else []


def get_keyword_list(node: JsonObject, keyword: str) -> list[Any]:
    """Return the list at `keyword`, or an empty list."""
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def get_properties(node: JsonObject) -> JsonObject:
    """Return the properties of `node`, or an empty dict."""
    value = node.get("properties")
    return value if isinstance(value, dict) else {}


def get_required_names(node: JsonObject) -> list[str]:
    """Return the required property names of `node`."""
    return [name for name in get_keyword_list(node, "required") if isinstance(name, str)]


def get_branches(node: JsonObject, keyword: str) -> list[JsonObject]:
    """Return the subschemas at `keyword`, with `true` as the empty schema and without `false`."""
    return [
        {} if branch is True else branch
        for branch in get_keyword_list(node, keyword)
        if branch is True or isinstance(branch, dict)
    ]


def deduplicate_values(values: list[Any]) -> list[Any]:
    """Return `values` without duplicates, in order."""
    return list({repr(value): value for value in values}.values()) if len(values) > 1 else values


def build_any_of(schemas: list[Any]) -> Any:
    """Return the union of `schemas`."""
    alternatives = deduplicate_values(schemas)
    return alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}


def format_value(value: Any) -> str:
    """Format `value` as JSON for a description."""
    return json.dumps(value, ensure_ascii=False, default=str)


def append_description(node: JsonDict, text: str) -> None:
    """Append `text` to the description, for a constraint that the provider's schema cannot express."""
    description = node.get("description")
    node["description"] = f"{description}\n{text}" if description and isinstance(description, str) else text


def move_to_description(node: JsonDict, keywords: list[str]) -> None:
    """Remove the keywords `keywords` from `node`, and append them with their values to its description."""
    if keywords:
        append_description(
            node, ", ".join(f"{keyword}: {format_value(node.pop(keyword))}" for keyword in keywords)
        )


_LOWER_BOUND_KEYWORDS: Final = frozenset(
    {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
)
_UPPER_BOUND_KEYWORDS: Final = frozenset(
    {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
)


def intersect_schemas(*schemas: JsonObject) -> JsonDict:
    """Return the intersection of `schemas`. If two keywords conflict, the later takes precedence."""
    intersection: JsonDict = {}
    properties: dict[str, list[Any]] = {}
    required_names: dict[str, None] = {}
    for schema in schemas:
        for key, value in schema.items():
            intersection[key] = (
                _intersect_keyword(key, intersection[key], value) if key in intersection else value
            )
        for name, child in get_properties(schema).items():
            properties.setdefault(name, []).append(child)
        required_names |= dict.fromkeys(get_required_names(schema))
    if properties:
        intersection["properties"] = {
            name: _intersect_subschemas(children) for name, children in properties.items()
        }
    if required_names:
        intersection["required"] = list(required_names)
    return intersection


def _intersect_subschemas(schemas: list[Any]) -> Any:
    if len(schemas) == 1:
        return schemas[0]
    return (
        False
        if False in schemas
        else intersect_schemas(*[schema for schema in schemas if isinstance(schema, dict)])
    )


def _intersect_keyword(keyword: str, first_value: Any, second_value: Any) -> Any:
    if isinstance(first_value, (int, float)) and isinstance(second_value, (int, float)):
        if keyword in _LOWER_BOUND_KEYWORDS:
            return max(first_value, second_value)
        return min(first_value, second_value) if keyword in _UPPER_BOUND_KEYWORDS else second_value
    if keyword == "type":
        return (
            _intersect_types(get_types({"type": first_value}), get_types({"type": second_value}))
            or second_value
        )
    if isinstance(first_value, list) and isinstance(second_value, list):
        if keyword == "enum":
            allowed_reprs = set(map(repr, second_value))
            return [value for value in first_value if repr(value) in allowed_reprs] or second_value
        return first_value + second_value if keyword == "allOf" else second_value
    return (
        _intersect_subschemas([first_value, second_value])
        if keyword == "items" and isinstance(second_value, dict)
        else second_value
    )


def _intersect_types(first_types: list[str], second_types: list[str]) -> str | list[str]:
    common_types = [type_name for type_name in first_types if type_name in second_types]
    if not common_types and {"integer", "number"} <= {*first_types, *second_types}:
        return "integer"
    return common_types[0] if len(common_types) == 1 else common_types


def flatten_all_of(node: JsonObject) -> JsonDict:
    """Return `node` with its `allOf` merged into it."""
    sibling_keywords = {key: value for key, value in node.items() if key != "allOf"}
    branches = get_branches(node, "allOf")
    return (
        intersect_schemas(*map(flatten_all_of, branches), sibling_keywords) if branches else sibling_keywords
    )


def flatten_combinators(node: JsonObject) -> JsonDict:
    """Merge the combinators of `node` into one object schema, whose description lists the alternatives."""
    flattened_schema = {
        key: value for key, value in node.items() if key != "allOf" and key not in UNION_KEYWORDS
    }
    if branches := get_branches(node, "allOf"):
        flattened_schema = intersect_schemas(*map(flatten_combinators, branches), flattened_schema)
    for key in UNION_KEYWORDS:
        object_branches = [
            branch for branch in get_branches(node, key) if "object" in (get_types(branch) or ["object"])
        ]
        if alternatives := [flatten_combinators(branch) for branch in object_branches]:
            flattened_schema = intersect_schemas(
                _merge_alternatives(alternatives, get_properties(flattened_schema)), flattened_schema
            )
            _describe_alternatives(flattened_schema, alternatives)
    return flattened_schema


def _merge_alternatives(alternatives: list[JsonDict], declared_properties: JsonObject) -> JsonDict:
    if len(alternatives) == 1:
        return alternatives[0]
    schemas_by_property: dict[str, list[Any]] = {}
    for alternative in alternatives:
        for name, child in get_properties(alternative).items():
            schemas_by_property.setdefault(name, []).append(child)
    common_required_names = set.intersection(
        *[set(get_required_names(alternative)) for alternative in alternatives]
    )
    return intersect_schemas(
        {
            # A constraint of only some choices on a property of the parent does not apply to the others.
            "properties": {
                name: build_any_of(children)
                for name, children in schemas_by_property.items()
                if name not in declared_properties or len(children) == len(alternatives)
            },
            **(
                {
                    "required": [
                        name for name in get_required_names(alternatives[0]) if name in common_required_names
                    ]
                }
                if common_required_names
                else {}
            ),
        }
    )


def _describe_alternatives(node: JsonDict, alternatives: list[JsonDict]) -> None:
    field_sets = deduplicate_values([_format_field_set(alternative) for alternative in alternatives])
    if len(field_sets) > 1:
        append_description(node, f"Give one of these sets of fields: {' or '.join(field_sets)}.")


def _format_field_set(alternative: JsonObject) -> str:
    properties, required_names = get_properties(alternative), set(get_required_names(alternative))
    names = []
    for name in {**properties, **dict.fromkeys(get_required_names(alternative))}:
        child = properties.get(name)
        const_suffix = f"={child['const']}" if isinstance(child, dict) and "const" in child else ""
        names.append(f"{name}{'' if name in required_names else '?'}{const_suffix}")
    return f"({', '.join(names)})"


# The maximum number of nodes that inlining adds to one schema. Providers reject far smaller schemas.
MAX_ADDED_NODES: Final = 5_000
_MAX_NESTED_REFS: Final = 24
_MAX_SCHEMA_DEPTH: Final = 48
_CHARACTERS_PER_NODE: Final = 200
_DEFINITION_PREFIXES: Final = tuple(f"#/{key}/" for key in DEFINITION_KEYWORDS)


class _NodeLimitError(Exception):
    """The expansion exceeded `MAX_ADDED_NODES`."""


def inline_refs(schema: JsonObject, *, keep_unexpanded_refs: bool = False) -> JsonDict:
    """Inline references to the greatest uniform depth that adds at most `MAX_ADDED_NODES` nodes.

    A reference that is cyclic or exceeds that depth is replaced by its target's `type`. With
    `keep_unexpanded_refs`, such a reference and the definitions are preserved.
    """
    with suppress(_NodeLimitError):
        return _ReferenceInliner(schema, _MAX_NESTED_REFS, keep_unexpanded_refs).expand_root()
    expanded_schema = _ReferenceInliner(schema, 0, keep_unexpanded_refs).expand_root()
    with suppress(_NodeLimitError):
        for nesting_depth in range(1, _MAX_NESTED_REFS):
            expanded_schema = _ReferenceInliner(schema, nesting_depth, keep_unexpanded_refs).expand_root()
    return expanded_schema


def _compute_node_weight(node: JsonObject) -> int:
    """Return how many nodes `node` counts as in `MAX_ADDED_NODES`: several for a long description or enum."""
    node_count = 1
    for value in node.values():
        if isinstance(value, str):
            node_count += len(value) // _CHARACTERS_PER_NODE
        elif isinstance(value, (list, dict)):
            node_count += len(value) // 16
    return node_count


class _ReferenceInliner:
    """One inlining attempt, which follows at most `nesting_depth` levels of references."""

    def __init__(self, root: JsonObject, nesting_depth: int, keep_unexpanded_refs: bool) -> None:
        self._root = root
        self._nesting_depth = nesting_depth
        self._keep_unexpanded_refs = keep_unexpanded_refs
        self._active_target_ids: list[int] = []
        self._depth = 0
        self._added_node_count = 0
        self._has_unexpanded_refs = False

    def expand_root(self) -> JsonDict:
        expanded_schema = self._expand_node(self._root)
        if self._has_unexpanded_refs:
            expanded_schema |= {key: self._root[key] for key in DEFINITION_KEYWORDS if key in self._root}
        return expanded_schema

    def _expand_node(self, node: JsonObject) -> JsonDict:
        if self._active_target_ids:
            self._added_node_count += _compute_node_weight(node)
            if self._added_node_count > MAX_ADDED_NODES:
                raise _NodeLimitError
        if "$defs" in node or "definitions" in node:
            node = {key: value for key, value in node.items() if key not in DEFINITION_KEYWORDS}
        self._depth += 1
        node_copy = map_children(node, self._expand_node)
        ref = node_copy.pop("$ref", None)
        if isinstance(ref, str):
            node_copy = self._follow_reference(ref, node_copy)
        self._depth -= 1
        return node_copy

    def _follow_reference(self, ref: str, siblings: JsonDict) -> JsonDict:
        target = resolve_reference(self._root, ref)
        if not isinstance(target, dict):
            return siblings
        is_cyclic = target is self._root or id(target) in self._active_target_ids
        if (
            is_cyclic
            or len(self._active_target_ids) >= self._nesting_depth
            or self._depth > _MAX_SCHEMA_DEPTH
        ):
            return self._truncate_reference(ref, target, siblings)
        self._active_target_ids.append(id(target))
        expanded_schema = self._expand_node(target)
        self._active_target_ids.pop()
        return intersect_schemas(expanded_schema, siblings) if siblings else expanded_schema

    def _truncate_reference(self, ref: str, target: JsonObject, siblings: JsonDict) -> JsonDict:
        if self._keep_unexpanded_refs and (ref == "#" or ref.startswith(_DEFINITION_PREFIXES)):
            self._has_unexpanded_refs = True
            return {"$ref": ref, **siblings}
        type_name = target.get("type", "object" if "properties" in target else None)
        stub = siblings if type_name is None else {"type": type_name, **siblings}
        target_name = "the whole input" if ref == "#" else ref.rpartition("/")[2]
        append_description(stub, f"Has the same form as {target_name}.")
        return stub
