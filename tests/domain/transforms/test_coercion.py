"""Lossless coercion of arguments and structured output."""

import pytest
from hypothesis import given, strategies as st
from jsonschema_rs import is_valid

from modelport.domain.tools.coercion import coerce_value

INTEGER_SCHEMA, STRING_SCHEMA = {"type": "integer"}, {"type": "string"}
TREE_SCHEMA = {"type": "object", "properties": {"size": INTEGER_SCHEMA, "children": {"items": {"$ref": "#"}}}}
TAGGED_UNION_SCHEMA = {
    "oneOf": [
        {"properties": {"kind": {"const": "label"}, "value": STRING_SCHEMA}},
        {"properties": {"kind": {"const": "count"}, "value": INTEGER_SCHEMA}},
    ]
}


@pytest.mark.parametrize(
    ("value", "schema", "expected"),
    [
        ("10", INTEGER_SCHEMA, 10),
        ("10.0", INTEGER_SCHEMA, 10),
        ("false", {"type": "boolean"}, False),
        ("2", {"enum": [1, 2]}, 2),
        ("null", {"type": ["integer", "null"]}, None),
        ('["1", 2]', {"type": "array", "items": INTEGER_SCHEMA}, [1, 2]),
        (["1", "2"], {"prefixItems": [STRING_SCHEMA, INTEGER_SCHEMA]}, ["1", 2]),
        ({"size": None, "children": [{"size": "3"}]}, TREE_SCHEMA, {"children": [{"size": 3}]}),
        ({"kind": "count", "value": "3"}, TAGGED_UNION_SCHEMA, {"kind": "count", "value": 3}),
        ({"a": "1"}, {"additionalProperties": {"allOf": [INTEGER_SCHEMA]}}, {"a": 1}),
    ],
)
def test_value_that_fails_validation_is_coerced(value, schema, expected):
    assert repr(coerce_value(value, schema)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "schema"),
    [
        *((text, INTEGER_SCHEMA) for text in ("007", "1.5", "true", "", "1_000")),
        *((text, {"type": "number"}) for text in ("NaN", "1e999", "0.12345678901234567890123")),
        ('{"a": 1, "a": 2}', {"type": "object"}),
        (42, STRING_SCHEMA),
        ({"size": None}, {**TREE_SCHEMA, "required": ["size"]}),
        ("[" * 100_000, {"type": "array"}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_lossy_conversion_is_not_applied(value, schema):
    assert coerce_value(value, schema) is value


PROPERTY_NAME_STRATEGY = st.sampled_from("ab")
SCALAR_STRATEGY = st.sampled_from([None, True, 1, 1.0, 2.5, "1", "true", "null", "[1]", '{"a": 1}'])
JSON_VALUE_STRATEGY = st.recursive(
    SCALAR_STRATEGY,
    lambda child_strategy: (
        st.lists(child_strategy, max_size=2) | st.dictionaries(PROPERTY_NAME_STRATEGY, child_strategy)
    ),
)
JSON_TYPE_STRATEGY = st.sampled_from(["object", "array", "string", "integer", "number", "boolean", "null"])
SCHEMA_STRATEGY = st.recursive(
    st.fixed_dictionaries({"type": st.lists(JSON_TYPE_STRATEGY, min_size=1, unique=True)})
    | st.fixed_dictionaries({"enum": st.lists(SCALAR_STRATEGY, min_size=1)}),
    lambda child_strategy: (
        st.fixed_dictionaries(
            {"properties": st.dictionaries(PROPERTY_NAME_STRATEGY, child_strategy)},
            optional={"items": child_strategy},
        )
        | st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(child_strategy, min_size=1, max_size=3)
        )
    ),
    max_leaves=8,
)


@given(SCHEMA_STRATEGY, st.lists(JSON_VALUE_STRATEGY, min_size=5, max_size=10))
def test_valid_value_is_never_changed(schema, values):
    for value in values:
        assert coerce_value(value, schema) is value or not is_valid(schema, value)
