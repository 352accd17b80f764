"""Tools whose annotations are deferred, lazy, or use recent `typing` features."""

import dataclasses
import enum
import functools
import json
from typing import (
    TYPE_CHECKING,
    Annotated,
    ClassVar,
    Literal,
    LiteralString,
    NotRequired,
    ReadOnly,
    TypedDict,
    TypeVar,
)
lazy from decimal import Decimal

import msgspec
import pydantic
import pytest
lazy from no_such_library import UninstalledType

import modelport as mp
from modelport.adapters.schemas import JsonSchemaCompiler

if TYPE_CHECKING:
    from sqlite3 import Connection

UNSET_SENTINEL = sentinel("UNSET")


class Colour(enum.Enum):
    RED = "red"


def get_value_schema(function):
    return mp.tool(function).schema["properties"]["value"]


def test_lazy_import_and_forward_reference_resolve():
    def get_price(amount: Decimal, item: Item):
        return amount, item

    @dataclasses.dataclass
    class Item:
        name: str

    assert mp.tool(get_price).execute(amount="1.10", item={"name": "a"}) == (Decimal("1.10"), Item("a"))


def test_non_schema_annotations_may_be_unresolved():
    @dataclasses.dataclass
    class Query:
        text: str
        pool: ClassVar[Connection]
        active_connection: Connection | None = dataclasses.field(init=False, default=None)

    def run_query(connection: Connection, value: Query) -> UninstalledType:
        return connection, value

    declared_tool = mp.tool(functools.partial(run_query, "db"))
    assert list(declared_tool.schema["properties"]["value"]["properties"]) == ["text"]
    assert declared_tool.execute(value={"text": "a"}) == ("db", Query("a"))


@dataclasses.dataclass
class ConnectionGroup:
    connections: list[Connection]


def accept_unresolved_parameter(value: Connection): ...
def accept_unresolved_field(value: ConnectionGroup): ...
def accept_uninstalled_type(value: UninstalledType): ...


@pytest.mark.parametrize(
    ("function", "expected_name"),
    [
        (accept_unresolved_parameter, "Connection"),
        (accept_unresolved_field, "Connection"),
        (accept_uninstalled_type, "no_such_library"),
    ],
)
def test_schema_annotations_must_resolve(function, expected_name):
    with pytest.raises(mp.InvalidRequest, match=expected_name):
        mp.tool(function)


def test_sentinel_default_marks_omitted_argument():
    def update_value(
        value: int | UNSET_SENTINEL = UNSET_SENTINEL, note: str | UNSET_SENTINEL | None = UNSET_SENTINEL
    ):
        return value, note

    declared_tool = mp.tool(update_value)
    assert declared_tool.schema["properties"] == {
        "value": {"type": "integer"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    }
    assert declared_tool.execute(note=None) == (UNSET_SENTINEL, None)


def test_readonly_keys_preserve_type_and_requiredness():
    class Paint(TypedDict):
        colour: ReadOnly[Colour]
        name: "ReadOnly[NotRequired[LiteralString]]"

    def echo_value(value: Paint):
        return value

    assert get_value_schema(echo_value)["required"] == ["colour"]
    assert get_value_schema(echo_value)["properties"]["name"] == {"type": "string"}
    assert mp.tool(echo_value).execute(value={"colour": "red"}) == {"colour": Colour.RED}


def test_extra_items_are_in_schema_and_converted():
    class Palette(TypedDict, extra_items=Colour):
        name: str

    def echo_palette(value: Palette):
        return value

    assert get_value_schema(echo_palette)["additionalProperties"] == {"type": "string", "enum": ["red"]}
    assert mp.tool(echo_palette).execute(value={"name": "a", "b": "red"}) == {"name": "a", "b": Colour.RED}


def test_omitted_type_argument_uses_default():
    @dataclasses.dataclass
    class Box[T = Colour]:
        item: T = dataclasses.field(doc="The contained item.")

    def unpack_boxes(value: Box, text_box: Box[str]):
        return value.item, text_box.item

    assert get_value_schema(unpack_boxes)["properties"]["item"]["description"] == "The contained item."
    assert mp.tool(unpack_boxes).execute(value={"item": "red"}, text_box={"item": "red"}) == (
        Colour.RED,
        "red",
    )


def test_frozendict_argument_is_converted_with_values():
    def echo_value(value: frozendict[str, Colour]):
        return value

    actual = mp.tool(echo_value).execute(value={"door": "red"})
    assert (actual, type(actual)) == ({"door": Colour.RED}, frozendict)


@dataclasses.dataclass
class Page[T]:
    items: list[T]


@dataclasses.dataclass
class ColourPage(Page[Colour]): ...


@dataclasses.dataclass
class IndirectColourPage(ColourPage): ...


@dataclasses.dataclass
class NestedPage[T](Page[list[T]]):
    first_item: T


class ExtraItemsDict[T](TypedDict, extra_items=T):
    first_item: T


class ColourExtraItemsDict(ExtraItemsDict[Colour]): ...


class StringAnnotatedDict[T](TypedDict):
    first_item: "T"


class ColourStringAnnotatedDict(StringAnnotatedDict[Colour]): ...


@dataclasses.dataclass
class RedeclaredPage(Page[str]):
    items: list[Colour]


class ForwardExtraItemsDict(TypedDict, extra_items="Colour"): ...


class GenericStruct[T](msgspec.Struct):
    item: T


class GenericModel[T](pydantic.BaseModel):
    item: T


@dataclasses.dataclass
class ThirdPartyFields[T]:
    struct: GenericStruct[T]
    models: Annotated[list[GenericModel[T]] | None, "Some."]


type Tree[T] = T | list[Tree[T]]
type OptionalLiteral = Literal["a"] | None
RED_COLOUR = Colour.RED


@pytest.mark.parametrize(
    ("annotation", "input_value", "expected"),
    [
        (ColourPage, {"items": ["red"]}, ColourPage([RED_COLOUR])),
        (IndirectColourPage, {"items": ["red"]}, IndirectColourPage([RED_COLOUR])),
        (
            NestedPage[Colour],
            {"items": [["red"]], "first_item": "red"},
            NestedPage([[RED_COLOUR]], RED_COLOUR),
        ),
        (
            ColourExtraItemsDict,
            {"first_item": "red", "extra_key": "red"},
            {"first_item": RED_COLOUR, "extra_key": RED_COLOUR},
        ),
        (ColourStringAnnotatedDict, {"first_item": "red"}, {"first_item": RED_COLOUR}),
        (RedeclaredPage, {"items": ["red"]}, RedeclaredPage([RED_COLOUR])),
        (ForwardExtraItemsDict, {"extra_key": "red"}, {"extra_key": RED_COLOUR}),
        (
            ThirdPartyFields[Colour],
            {"struct": {"item": "red"}, "models": [{"item": "red"}]},
            ThirdPartyFields(GenericStruct(RED_COLOUR), [GenericModel(item=RED_COLOUR)]),
        ),
        (Tree[Colour], ["red", ["red"]], [RED_COLOUR, [RED_COLOUR]]),
        (TypeVar("Bound", bound=Colour), "red", RED_COLOUR),
        (TypeVar("Either", int, Colour), "red", RED_COLOUR),
        (Literal[OptionalLiteral, RED_COLOUR], "red", RED_COLOUR),
    ],
)
def test_type_argument_applies_to_schema_and_value(annotation, input_value, expected):
    def echo_value(value: annotation):
        return value

    declared_tool = mp.tool(echo_value)
    validate_arguments = JsonSchemaCompiler().compile(declared_tool.schema).unwrap()
    assert validate_arguments({"value": input_value}) is None
    assert (
        validate_arguments({"value": json.loads(json.dumps(input_value).replace("red", "junk"))}) is not None
    )
    assert declared_tool.execute(value=input_value) == expected


def test_string_annotation_resolves_method_and_class_type_parameters():
    class BoundedContainer[T: Colour]:
        def put_item[N: int](self, value: "T", count: "N"):
            return value, count

    assert mp.tool(BoundedContainer().put_item).execute(value="red", count=1) == (RED_COLOUR, 1)
