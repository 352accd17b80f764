"""Lossless conversion of a model's values to the JSON types that a schema requires."""

import json
import re
from decimal import Decimal
from itertools import islice, product
from typing import Any, Final

from ..jsonvalue import JsonDict, JsonObject
from ..transforms.schemas.tree import (
    UNION_KEYWORDS,
    get_branches,
    get_keyword_list,
    get_properties,
    get_required_names,
    get_types,
    resolve_reference,
)

# One disjunct of a schema: nodes whose own keywords must all accept the value.
type _Alternative = tuple[JsonObject, ...]

_MAX_ALTERNATIVE_COUNT: Final = 1024
_PYTHON_TYPE_BY_JSON_TYPE: Final[dict[str, type]] = {
    "object": dict,
    "array": list,
    "string": str,
    "boolean": bool,
    "null": type(None),
}
_PYTHON_BOOLEANS: Final = {"True": True, "False": False}


def coerce_value(value: Any, schema: JsonObject) -> Any:
    """Return `value` with each part that `schema` rejects converted, where that loses no information.

    A part that `schema` accepts is unchanged. The result still needs validation, as bounds are not checked.
    """
    try:
        return _SchemaCoercer(schema).convert_value(value, [schema])[0]
    except RecursionError:
        return value


def _parse_exact_float(text: str) -> float:
    number = float(text)
    if Decimal(repr(number)) != Decimal(text):
        raise ValueError(f"{text} cannot be represented exactly as a float.")
    return number


def _build_unique_object(pairs: list[tuple[str, Any]]) -> JsonDict:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("An object has a duplicate key.")
    return members


def _reject_constant(text: str) -> None:
    raise ValueError(f"{text} is not JSON.")


def _list_conversions(value: Any) -> list[Any]:
    """Return the values of other JSON types that contain the same information as `value`."""
    if not isinstance(value, str):
        return []
    if value in _PYTHON_BOOLEANS:
        return [_PYTHON_BOOLEANS[value]]
    try:
        decoded_value = json.loads(
            value,
            parse_float=_parse_exact_float,
            parse_constant=_reject_constant,
            object_pairs_hook=_build_unique_object,
        )
    except ValueError, ArithmeticError:
        return []
    if type(decoded_value) is float and decoded_value.is_integer():
        return [int(Decimal(value.strip()))]
    return [] if isinstance(decoded_value, str) else [decoded_value]


def _has_type(value: Any, type_name: str) -> bool:
    if type_name in _PYTHON_TYPE_BY_JSON_TYPE:
        return isinstance(value, _PYTHON_TYPE_BY_JSON_TYPE[type_name])
    return type(value) in (int, float) and (type_name != "integer" or value % 1 == 0)


def _accepts_value(node: JsonObject, value: Any) -> bool:
    """Return whether the `type`, `enum` and `const` of `node` accept `value`."""
    if (types := get_types(node)) and not any(_has_type(value, type_name) for type_name in types):
        return False
    allowed_values = [node["const"]] if "const" in node else get_keyword_list(node, "enum")
    return not allowed_values or any(
        allowed_value == value and isinstance(allowed_value, bool) == isinstance(value, bool)
        for allowed_value in allowed_values
    )


def _select_member_schemas(node: JsonObject, name: str) -> list[Any]:
    properties = get_properties(node)
    if name in properties:
        return [properties[name]]
    if not isinstance(patterns := node.get("patternProperties"), dict):
        return [node.get("additionalProperties")]
    # Only a literal prefix is matched here, since Python's regular expressions differ from ECMAScript's.
    return [
        child
        for pattern, child in patterns.items()
        if re.fullmatch(r"\^[A-Za-z0-9_-]*", pattern) and name.startswith(pattern[1:])
    ]


def _select_item_schema(node: JsonObject, index: int) -> Any:
    is_legacy = isinstance(node.get("items"), list)
    prefix_schemas = get_keyword_list(node, "items" if is_legacy else "prefixItems")
    return (
        prefix_schemas[index]
        if index < len(prefix_schemas)
        else node.get("additionalItems" if is_legacy else "items")
    )


class _SchemaCoercer:
    """The state of one coercion. Each method returns the value, and whether it now matches the schema."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._alternatives: dict[int, list[_Alternative]] = {}
        # Memoization makes recursive unions linear. An entry retains its input, so that the id is not reused.
        self._results: dict[tuple[int, ...], tuple[Any, tuple[Any, bool]]] = {}

    def convert_value(self, value: Any, schemas: list[Any]) -> tuple[Any, bool]:
        key = (id(value), *map(id, schemas))
        if key not in self._results:
            self._results[key] = (value, self._select_conversion(value, self._combine_schemas(schemas)))
        return self._results[key][1]

    def _combine_schemas(self, schemas: list[Any]) -> list[_Alternative]:
        return _multiply_alternatives([self._list_alternatives(schema) for schema in schemas])

    def _list_alternatives(self, node: Any) -> list[_Alternative]:
        if not isinstance(node, dict):
            return [] if node is False else [()]
        if id(node) not in self._alternatives:
            self._alternatives[id(node)] = [()]  # Terminates a reference cycle.
            parts = list(get_keyword_list(node, "allOf"))
            if isinstance(reference := node.get("$ref"), str):
                parts.append(resolve_reference(self._root, reference))
            factors: list[list[_Alternative]] = [[(node,)], *map(self._list_alternatives, parts)]
            factors += [
                [*self._list_alternatives(branch or True) for branch in branches]
                for key in UNION_KEYWORDS
                if (branches := get_branches(node, key))
            ]
            self._alternatives[id(node)] = _multiply_alternatives(factors)
        return self._alternatives[id(node)]

    def _select_conversion(self, value: Any, alternatives: list[_Alternative]) -> tuple[Any, bool]:
        direct_match = self._match_alternatives(value, alternatives)
        if direct_match is not None:
            return direct_match
        for converted_value in _list_conversions(value):
            if (converted_match := self._match_alternatives(converted_value, alternatives)) is not None:
                return converted_match
        return value, False

    def _match_alternatives(self, value: Any, alternatives: list[_Alternative]) -> tuple[Any, bool] | None:
        """Return the best result among the `alternatives` that accept the type of `value`, or `None`."""
        results = []
        for nodes in alternatives:
            if all(_accepts_value(node, value) for node in nodes):
                converted_value, is_match = self._convert_children(value, nodes)
                if is_match and converted_value is value:
                    return value, True
                results.append((converted_value, is_match))
        return max(results, key=lambda result: result[1], default=None)

    def _convert_children(self, value: Any, nodes: _Alternative) -> tuple[Any, bool]:
        if isinstance(value, dict):
            return self._convert_members(value, nodes)
        if not isinstance(value, list):
            return value, True
        results = [
            self.convert_value(item, [_select_item_schema(node, index) for node in nodes])
            for index, item in enumerate(value)
        ]
        is_unchanged = all(result[0] is item for result, item in zip(results, value, strict=True))
        return value if is_unchanged else [item for item, _ in results], all(
            is_match for _, is_match in results
        )

    def _convert_members(self, value: JsonObject, nodes: _Alternative) -> tuple[Any, bool]:
        required_names = {name for node in nodes for name in get_required_names(node)}
        members, is_match = {}, required_names <= value.keys()
        for name, member in value.items():
            schemas = [*_select_member_schemas(node, name) for node in nodes]
            converted_value, is_member_match = self.convert_value(member, schemas)
            is_omittable_null = member is None and not is_member_match and name not in required_names
            if not (is_omittable_null and any(name in get_properties(node) for node in nodes)):
                members[name] = converted_value
                is_match = is_match and is_member_match
        is_unchanged = len(members) == len(value) and all(members[name] is value[name] for name in value)
        return value if is_unchanged else members, is_match


def _multiply_alternatives(factors: list[list[_Alternative]]) -> list[_Alternative]:
    """Return the Cartesian product of `factors`, or no constraint if it exceeds `_MAX_ALTERNATIVE_COUNT`."""
    combinations = list(islice(product(*factors), _MAX_ALTERNATIVE_COUNT + 1))
    if len(combinations) > _MAX_ALTERNATIVE_COUNT:
        return [()]
    return [
        tuple({id(node): node for nodes in combination for node in nodes}.values())
        for combination in combinations
    ]
