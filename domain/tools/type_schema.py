"""JSON Schema generation for Python types, and conversion of JSON values to those types."""

from annotationlib import ForwardRef
from collections import abc, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import InitVar
from enum import Enum
from functools import partial
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Final,
    Literal,
    LiteralString,
    Never,
    NotRequired,
    ReadOnly,
    Required,
    TypeAliasType,
    TypeVar,
    get_args,
    get_origin,
)

import msgspec
from attrs import NOTHING, frozen

from ..jsontext import encode_json
from ..jsonvalue import JsonDict, thaw
from .introspection import (
    Member,
    get_fallback_type,
    get_record_members,
    get_type_arguments,
    is_record,
    substitute_type_variables,
)
from .json_schema import iter_references
from .results import to_json_value

type ValueBuilder = Callable[[Any], Any]


def _require_type(value: Any, type_hint: type) -> Any:
    if not isinstance(value, type_hint):
        raise ValueError(f"expected {type_hint.__name__}, but got {type(value).__name__}")
    return value


def build_scalar(type_hint: Any, value: Any) -> Any:
    """Convert `value` with msgspec. As in JSON Schema, `2.0` is an integer."""
    is_integral = type_hint is int and isinstance(value, float) and value.is_integer()
    return msgspec.convert(int(value) if is_integral else value, type_hint)


def build_string_instance(cls: type, value: Any) -> Any:
    """Construct `cls` from one string, as for a path."""
    return cls(_require_type(value, str))


def build_pydantic_model(cls: Any, value: Any) -> Any:
    """Validate a pydantic model in JSON mode, which accepts dates and enums even for a strict model."""
    return cls.model_validate_json(encode_json(value))


def build_choice(options: Sequence[tuple[Any, Any]], value: Any) -> Any:
    """Return the option whose JSON form is `value`."""
    for json_value, option in options:
        if json_value == value and isinstance(json_value, bool) == isinstance(value, bool):
            return option
    raise ValueError(f"{value!r:.80} is not one of the choices")


def build_union(builders: Sequence[ValueBuilder], value: Any) -> Any:
    """Return the result of the first builder that accepts `value`."""
    error_messages = []
    for build in builders:
        try:
            return build(value)
        except (ValueError, TypeError) as error:
            error_messages.append(str(error)[:300])
    raise ValueError("; ".join(error_messages))


def build_collection(
    constructor: Callable[[Iterable[Any]], Any], build_item: ValueBuilder, value: Any
) -> Any:
    """Build a list, set or tuple, converting each item of `value` with `build_item`."""
    return constructor([build_item(item_value) for item_value in _require_type(value, list)])


def build_fixed_tuple(item_builders: Sequence[ValueBuilder], value: Any) -> tuple[Any, ...]:
    """Build a tuple with a type for each index."""
    return tuple(
        [
            build_item(item_value)
            for build_item, item_value in zip(item_builders, _require_type(value, list), strict=True)
        ]
    )


def build_mapping(
    constructor: Callable[[Any], Any], build_key: ValueBuilder, build_item: ValueBuilder, value: Any
) -> Any:
    """Build a mapping. JSON keys are strings, so a numeric key is parsed from its string."""
    key_builders = (build_key, lambda text: build_key(msgspec.json.decode(text)))
    return constructor(
        {
            build_union(key_builders, name): build_item(item_value)
            for name, item_value in _require_type(value, dict).items()
        }
    )


def build_keywords(
    member_builders: Mapping[str, ValueBuilder],
    required_names: Collection[str],
    build_extra_value: ValueBuilder | None,
    value: Any,
) -> JsonDict:
    """Build the keyword arguments of a function or record. `build_extra_value` builds the extra keys."""
    unknown_names = [name for name in _require_type(value, dict) if name not in member_builders]
    if unknown_names and build_extra_value:
        member_builders = {**member_builders, **dict.fromkeys(unknown_names, build_extra_value)}
    elif unknown_names:
        raise ValueError(f"{unknown_names[0]!r:.80} is not expected")
    if missing_names := [name for name in required_names if name not in value]:
        raise ValueError(f"{missing_names[0]!r} is required")
    # Scalars are converted first, so that a mismatched union member fails on its tag before any recursion.
    names = sorted(value, key=lambda name: isinstance(value[name], (dict, list)))
    built_values = {name: member_builders[name](value[name]) for name in names}
    return {name: built_values[name] for name in value}


_JSON_TYPE_BY_PYTHON_TYPE: Final = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    NoneType: "null",
}
_COLLECTION_CONSTRUCTORS: Final[Mapping[Any, Callable[[Iterable[Any]], Any]]] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    **{collection_type: collection_type for collection_type in (frozenset, tuple, deque)},
}
_MAPPING_CONSTRUCTORS: Final[Mapping[Any, Callable[[Any], Any]]] = {
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), dict),
    frozendict: frozendict,
}
# msgspec, pydantic and annotated-types agree on these attribute names.
_CONSTRAINT_KEYWORDS: Final = {
    "description": "description",
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
    "min_length": "minLength",
    "max_length": "maxLength",
}
_DEFS_PREFIX: Final = "#/$defs/"


@frozen
class TypeSchema:
    """A JSON `schema`, and the function `build` that converts a valid value to the Python type."""

    schema: JsonDict
    build: ValueBuilder


class SchemaGenerator:
    """The generator of one schema. Raises `TypeError` or `NameError` for a type with no JSON form.

    Records are inlined, for compatibility with small models. Only a recursive type uses `$defs`.
    """

    def __init__(self) -> None:
        self._definitions: JsonDict = {}
        self._named_schemas: dict[Any, TypeSchema] = {}
        self._pending_definition_names: dict[Any, str | None] = {}

    def build_document(self, type_schema: TypeSchema) -> JsonDict:
        """Return the complete schema with `type_schema` at its root."""
        root = dict(type_schema.schema)
        if "$ref" in root:
            root = {**self._definitions[root.pop("$ref").removeprefix(_DEFS_PREFIX)], **root}
        return {**root, "$defs": self._definitions} if self._definitions else root

    def generate_object_schema(
        self, members: Sequence[Member], extra_schema: TypeSchema | None = None
    ) -> TypeSchema:
        """Return an object schema of `members` and `extra_schema`. Its builder returns keyword arguments."""
        type_schemas = {member.name: self._generate_member_schema(member) for member in members}
        required_names = [member.name for member in members if member.is_required]
        properties = {name: type_schema.schema for name, type_schema in type_schemas.items()}
        schema = {"type": "object", "properties": properties, "required": required_names}
        builders = {name: type_schema.build for name, type_schema in type_schemas.items()}
        build = partial(
            build_keywords, builders, required_names, extra_schema.build if extra_schema else None
        )
        return TypeSchema(
            {**schema, "additionalProperties": (extra_schema.schema or True) if extra_schema else False},
            build,
        )

    def generate_schema(self, type_hint: Any) -> TypeSchema:
        """Return the schema and builder of the type `type_hint`."""
        type_hint = _unwrap_type(type_hint)
        origin, arguments = get_origin(type_hint) or type_hint, get_args(type_hint)
        if type_hint is Any or type_hint is object:
            return TypeSchema({}, thaw)
        if origin is Annotated:
            return _apply_annotations(self.generate_schema(arguments[0]), arguments[1:])
        if origin is Literal or (isinstance(type_hint, type) and issubclass(type_hint, Enum)):
            return _generate_enum_schema(_list_literal_values(type_hint) if arguments else tuple(type_hint))
        if origin is UnionType:
            # A sentinel represents an omitted argument, so it is excluded from the schema.
            type_schemas = [
                self.generate_schema(argument) for argument in arguments if not isinstance(argument, sentinel)
            ]
            builders = [type_schema.build for type_schema in type_schemas]
            union_schema = TypeSchema(
                {"anyOf": [type_schema.schema for type_schema in type_schemas]},
                partial(build_union, builders),
            )
            return type_schemas[0] if len(type_schemas) == 1 else union_schema
        if origin in _COLLECTION_CONSTRUCTORS or origin in _MAPPING_CONSTRUCTORS:
            return self._generate_container_schema(origin, arguments)
        if is_record(origin) or isinstance(origin, TypeAliasType):
            return self._generate_named_schema(type_hint, origin)
        if hasattr(type_hint, "model_json_schema"):
            return TypeSchema(
                self._hoist_definitions(type_hint.model_json_schema()),
                partial(build_pydantic_model, type_hint),
            )
        return self._generate_scalar_schema(type_hint)

    def _generate_member_schema(self, member: Member) -> TypeSchema:
        try:
            type_schema = self.generate_schema(member.annotation)
        except TypeError as error:
            raise TypeError(f"in `{member.name}`, {error}") from None
        schema = dict(type_schema.schema)
        if member.description:
            schema.setdefault("description", member.description)
        if member.default is not NOTHING and isinstance(member.default, (str, int, float, Enum)):
            with suppress(TypeError, ValueError):
                type_schema.build(default := to_json_value(member.default))
                schema["default"] = default
        return TypeSchema(schema, type_schema.build)

    def _generate_container_schema(self, origin: Any, arguments: tuple[Any, ...]) -> TypeSchema:
        if origin in _MAPPING_CONSTRUCTORS:
            key_schema, value_schema = map(self.generate_schema, arguments or (Any, Any))
            schema: JsonDict = {"type": "object", "additionalProperties": value_schema.schema or True}
            return TypeSchema(
                schema,
                partial(build_mapping, _MAPPING_CONSTRUCTORS[origin], key_schema.build, value_schema.build),
            )
        if origin is tuple and arguments and arguments[-1] is not ...:
            element_type_schemas = [self.generate_schema(argument) for argument in arguments]
            schemas = [type_schema.schema for type_schema in element_type_schemas]
            is_homogeneous = all(element_schema == schemas[0] for element_schema in schemas)
            item_keywords = (
                {"items": schemas[0]}
                if is_homogeneous
                else {"prefixItems": schemas, "items": {"anyOf": schemas}}
            )
            schema = {
                "type": "array",
                **item_keywords,
                "minItems": len(element_type_schemas),
                "maxItems": len(element_type_schemas),
            }
            return TypeSchema(
                schema,
                partial(build_fixed_tuple, [type_schema.build for type_schema in element_type_schemas]),
            )
        item_schema = self.generate_schema(arguments[0] if arguments else Any)
        build = partial(build_collection, _COLLECTION_CONSTRUCTORS[origin], item_schema.build)
        return TypeSchema({"type": "array", "items": item_schema.schema}, build)

    def _generate_named_schema(self, type_hint: Any, origin: Any) -> TypeSchema:
        """Generate the schema of a record class or type alias, either of which can be recursive."""
        # Union equality ignores member order, but conversion depends on it.
        key = (type_hint, repr(type_hint))
        if key in self._pending_definition_names:
            name = self._pending_definition_names[key] or self._add_definition(origin.__name__, {})
            self._pending_definition_names[key] = name
            return TypeSchema(
                {"$ref": _DEFS_PREFIX + name}, lambda value: self._named_schemas[key].build(value)
            )
        if key not in self._named_schemas:
            self._pending_definition_names[key] = None
            is_alias = isinstance(origin, TypeAliasType)
            type_schema = (
                self.generate_schema(
                    substitute_type_variables(origin.__value__, get_type_arguments(type_hint))
                )
                if is_alias
                else self._generate_record_schema(type_hint, origin)
            )
            if definition_name := self._pending_definition_names.pop(key):
                self._definitions[definition_name] = type_schema.schema
                type_schema = TypeSchema({"$ref": _DEFS_PREFIX + definition_name}, type_schema.build)
            self._named_schemas[key] = type_schema
        return self._named_schemas[key]

    def _generate_record_schema(self, type_hint: Any, cls: type) -> TypeSchema:
        summary, members, extra_type = get_record_members(type_hint)
        type_schema = self.generate_object_schema(
            members, None if extra_type is Never else self.generate_schema(extra_type)
        )
        schema = {"description": summary, **type_schema.schema} if summary else type_schema.schema
        return TypeSchema(schema, lambda value: cls(**type_schema.build(value)))

    def _generate_scalar_schema(self, type_hint: Any) -> TypeSchema:
        if hasattr(type_hint, "__fspath__"):
            return TypeSchema({"type": "string"}, partial(build_string_instance, type_hint))
        if type_hint in _JSON_TYPE_BY_PYTHON_TYPE:
            return TypeSchema(
                {"type": _JSON_TYPE_BY_PYTHON_TYPE[type_hint]}, partial(build_scalar, type_hint)
            )
        try:
            schema = msgspec.json.schema(type_hint)
        except TypeError:
            raise TypeError(
                f"the type {getattr(type_hint, '__name__', type_hint)!s:.80} has no JSON form"
            ) from None
        return TypeSchema(self._hoist_definitions(schema), partial(build_scalar, type_hint))

    def _hoist_definitions(self, schema: JsonDict) -> JsonDict:
        """Move another library's `$defs` to the root, under unused names."""
        nodes = list(iter_references(schema))
        new_name_by_old_name = {
            name: self._add_definition(name, definition)
            for name, definition in schema.pop("$defs", {}).items()
        }
        for node in nodes:
            name = node["$ref"].removeprefix(_DEFS_PREFIX)
            node["$ref"] = (
                _DEFS_PREFIX + new_name_by_old_name[name] if name in new_name_by_old_name else node["$ref"]
            )
        return schema

    def _add_definition(self, name: str, schema: JsonDict) -> str:
        while name in self._definitions:
            name += "_"
        self._definitions[name] = schema
        return name


def _unwrap_type(type_hint: Any) -> Any:
    if get_origin(type_hint) in (Required, NotRequired, ReadOnly, Final):
        return _unwrap_type(get_args(type_hint)[0])
    if isinstance(type_hint, TypeVar):
        return _unwrap_type(get_fallback_type(type_hint))
    if isinstance(type_hint, ForwardRef):
        return _unwrap_type(type_hint.evaluate())
    if isinstance(type_hint, InitVar):
        return _unwrap_type(type_hint.type)
    if hasattr(type_hint, "__supertype__"):
        return _unwrap_type(type_hint.__supertype__)
    if type_hint is LiteralString:
        return str
    return NoneType if type_hint is None else type_hint


def _list_literal_values(type_hint: Any) -> list[Any]:
    """Return the values of a `Literal`, expanding nested aliases."""
    if isinstance(type_hint, TypeAliasType):
        return _list_literal_values(type_hint.__value__)
    return [*_list_literal_values(argument) for argument in get_args(type_hint)] or [
        None if type_hint is NoneType else type_hint
    ]


def _generate_enum_schema(options: Sequence[Any]) -> TypeSchema:
    values = [to_json_value(option) for option in options]
    json_types = {_JSON_TYPE_BY_PYTHON_TYPE.get(type(value)) for value in values}
    type_keyword = {"type": json_types.pop()} if len(json_types) == 1 and None not in json_types else {}
    return TypeSchema(
        {**type_keyword, "enum": values}, partial(build_choice, list(zip(values, options, strict=True)))
    )


def _apply_annotations(type_schema: TypeSchema, annotations: Iterable[Any]) -> TypeSchema:
    """Apply `Annotated` metadata: a string is a description, and a constraint object sets limits."""
    schema = dict(type_schema.schema)
    is_array = "array" in [branch.get("type") for branch in schema.get("anyOf", [schema])]
    for annotation in [
        entry
        for outer_annotation in annotations
        for entry in (outer_annotation, *getattr(outer_annotation, "metadata", ()))
    ]:
        if isinstance(annotation, str):
            schema["description"] = annotation
        for attribute, keyword in _CONSTRAINT_KEYWORDS.items():
            if isinstance(value := getattr(annotation, attribute, None), (str, int, float)):
                schema[keyword.replace("Length", "Items") if is_array else keyword] = value
    return TypeSchema(schema, type_schema.build)
