import asyncio
import dataclasses
import datetime
import enum
import functools
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypeAliasType,
    TypedDict,
    TypeVar,
)

import attrs
import msgspec
import pydantic
import pytest

import modelport as mp
from modelport.adapters.schemas import JsonSchemaCompiler
from modelport.domain.tools.functions import tool
from modelport.domain.tools.results import to_result_parts

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@attrs.frozen
class Point:
    x: int
    _y: int = 0


@dataclasses.dataclass
class Tree:
    name: str
    children: list["Tree"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Cat:
    kind: Literal["cat"]


@dataclasses.dataclass
class Dog:
    kind: Literal["dog"]


@dataclasses.dataclass
class Box(Generic[T]):  # noqa: UP046 - users still write this form
    item: T


class Filter(TypedDict):
    colour: Colour
    limit: "NotRequired[int]"


class Pair(NamedTuple):
    colour: Colour
    count: int = 1


class Address(pydantic.BaseModel):
    start_date: datetime.date


class Person(pydantic.BaseModel, strict=True):
    home: Address


class Directory(pydantic.BaseModel):
    subdirectories: list["Directory"] = []


@pydantic.dataclasses.dataclass
class Page:
    size: int = pydantic.Field(default=10, ge=1)


class Span(msgspec.Struct):
    start: int


def make_echo_tool(annotation):
    def echo_value(value):
        return value

    echo_value.__annotations__ = {"value": annotation}
    return tool(echo_value)


def get_validation_error(declared_tool, arguments):
    return JsonSchemaCompiler().compile(declared_tool.schema).unwrap()(arguments)


def test_schema_is_derived_from_signature_and_docstring():
    def search_index(query: str, limit: int = 10, colour: Colour = Colour.RED, *args, **kwargs):
        """Search the index.

        Args:
            query: What to look
                for.

        Returns:
            The hits.
        """

    declared_tool = tool(search_index)
    assert (declared_tool.name, declared_tool.description) == ("search_index", "Search the index.")
    assert declared_tool.schema == {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "What to look for."},
            "limit": {"type": "integer", "default": 10},
            "colour": {"type": "string", "enum": ["red", "blue"], "default": "red"},
        },
        "required": ["query"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    "docstring_section", [":param path: The file.", "Parameters\n----------\npath : str\n    The file."]
)
def test_sphinx_and_numpy_parameter_descriptions_are_parsed(docstring_section):
    def read_file(path: str): ...

    read_file.__doc__ = f"Read.\n\n{docstring_section}"
    assert tool(read_file).description == "Read."
    assert tool(read_file).schema["properties"]["path"]["description"] == "The file."


@pytest.mark.parametrize(
    ("annotation", "input_value", "expected"),
    [
        (Colour, "blue", Colour.BLUE),
        (Literal[1, True, "a"], True, True),
        (Colour | None, None, None),
        (int, 2.0, 2),
        (float, 2, 2.0),
        (list[Colour], ["red"], [Colour.RED]),
        (set[int], [1], {1}),
        (tuple[int, Colour], [1, "red"], (1, Colour.RED)),
        (tuple[int, ...], [1, 2], (1, 2)),
        (dict[int, Colour], {"1": "red"}, {1: Colour.RED}),
        (Point, {"x": 1, "y": 2}, Point(1, 2)),
        (Tree, {"name": "a", "children": [{"name": "b"}]}, Tree("a", [Tree("b")])),
        (list[Cat | Dog], [{"kind": "dog"}, {"kind": "cat"}], [Dog("dog"), Cat("cat")]),
        (Box[Box[Colour]], {"item": {"item": "red"}}, Box(Box(Colour.RED))),
        (Filter, {"colour": "red"}, {"colour": Colour.RED}),
        (Pair, {"colour": "red"}, Pair(Colour.RED, 1)),
        (
            list[Person],
            [{"home": {"start_date": "2020-01-02"}}],
            [Person(home=Address(start_date="2020-01-02"))],
        ),
        (Directory, {"subdirectories": [{}]}, Directory(subdirectories=[Directory()])),
        (Page, {}, Page(10)),
        (TypeAliasType("Colours", list[Colour]), ["red"], [Colour.RED]),
        (Span, {"start": 1}, Span(1)),
        (Path, "a/b", Path("a/b")),
        (datetime.date, "2020-01-02", datetime.date(2020, 1, 2)),
        (Decimal, "1.10", Decimal("1.10")),
        (NewType("Name", str), "a", "a"),
        (Any, {"a": [1]}, {"a": [1]}),
        ("list[Colour]", ["red"], [Colour.RED]),
    ],
)
def test_argument_validates_and_converts_to_annotated_type(annotation, input_value, expected):
    declared_tool = make_echo_tool(annotation)
    assert get_validation_error(declared_tool, {"value": input_value}) is None
    actual = declared_tool.execute(value=input_value)
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("annotation", "input_value"),
    [
        (Colour, "green"),
        (Point, {"x": 1, "z": 2}),
        (Tree, {"name": "a", "children": [{}]}),
        (Person, {"home": {}}),
        (tuple[int, str], ["a", 1]),
        (Annotated[int, pydantic.Field(ge=1)], 0),
        (Annotated[list[int], msgspec.Meta(max_length=1)], [1, 2]),
    ],
)
def test_schema_rejects_values_invalid_for_type(annotation, input_value):
    assert "value" in get_validation_error(make_echo_tool(annotation), {"value": input_value})


def test_factory_default_is_omitted_from_schema():
    declared_tool = make_echo_tool(attrs.make_class("Counter", {"count": attrs.field(type=int, factory=int)}))
    assert declared_tool.schema["properties"]["value"]["properties"] == {"count": {"type": "integer"}}


def test_annotated_string_becomes_description():
    assert (
        make_echo_tool(Annotated[int, "How many."]).schema["properties"]["value"]["description"]
        == "How many."
    )


def test_models_with_equal_names_have_separate_definitions():
    other_model = pydantic.create_model("Other", home=(pydantic.create_model("Address", zip=(int, ...)), ...))
    declared_tool = make_echo_tool(tuple[Person, other_model])
    assert (
        get_validation_error(
            declared_tool, {"value": [{"home": {"start_date": "2020-01-02"}}, {"home": {"zip": 1}}]}
        )
        is None
    )


def test_tool_accepts_methods_partials_decorated_functions_and_callables():
    class PriceLookup:
        """Return the price of an item."""

        def __call__(self, item: str, /, count: int = 2):
            return item * count

        async def order_item(self, item: Colour):
            return item

    def query_database(database: "Unknown", token: "Unknown", text: str) -> "Unknown":  # noqa: F821
        """Query the database."""
        return database, token, text

    partial_tool = tool(functools.partial(query_database, "db", token="secret"))
    assert (partial_tool.name, partial_tool.description) == ("query_database", "Query the database.")
    assert list(partial_tool.schema["properties"]) == ["text"]
    assert partial_tool.execute(text="q") == ("db", "secret", "q")
    assert asyncio.run(tool(PriceLookup().order_item).execute(item="red")) is Colour.RED
    assert list(tool(functools.cache(PriceLookup().order_item)).schema["properties"]) == ["item"]
    lookup_tool = tool(PriceLookup())
    assert (lookup_tool.name, lookup_tool.description, lookup_tool.execute(item="a")) == (
        "PriceLookup",
        "Return the price of an item.",
        "aa",
    )


@pytest.mark.parametrize(
    ("annotation", "expected_message"), [(Callable[[], int], "`value`"), ("Missing", "Missing")]
)
def test_non_json_type_error_includes_type(annotation, expected_message):
    with pytest.raises(mp.InvalidRequest, match=f"'echo_value' cannot be a tool.*{expected_message}"):
        make_echo_tool(annotation)


def test_pydantic_field_default_is_rejected():
    def count_items(limit: int = pydantic.Field(3)): ...

    with pytest.raises(mp.InvalidRequest, match="Annotated"):
        tool(count_items)


IMAGE_FILE = mp.File(b"png", "image/png")


@pytest.mark.parametrize(
    ("tool_result", "expected_parts"),
    [
        ("é", ("é",)),
        (b"text", ("text",)),
        (None, ("null",)),
        (["a", "b"], ('["a","b"]',)),
        (["See:", IMAGE_FILE, {"n": 1}], ("See:", IMAGE_FILE, '{"n":1}')),
        ({1: Colour.RED, "at": Path("a")}, ('{"1":"red","at":"a"}',)),
        (
            [Tree("a"), Address(start_date="2020-01-02")],
            ('[{"name":"a","children":[]},{"start_date":"2020-01-02"}]',),
        ),
        (iter([1, 2]), ("[1,2]",)),
        ({"cut": "\ud83d"}, ('{"cut":"\ufffd"}',)),
    ],
)
def test_result_converts_to_text_files_or_json(tool_result, expected_parts):
    assert to_result_parts(tool_result) == expected_parts
