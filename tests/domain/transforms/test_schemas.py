import json

import pytest
from google.genai.types import Schema

from modelport.domain.jsonvalue import freeze_value
from modelport.domain.transforms.schemas import SCHEMA_RULES, rewrite_schema

STRING_SCHEMA, INTEGER_SCHEMA = {"type": "string"}, {"type": "integer"}
TREE_SCHEMA = {
    "$ref": "#/$defs/Node",
    "$defs": {
        "Node": {
            "type": "object",
            "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/Node"}}},
        }
    },
}


def apply_schema_rules(schema, *rules):
    return rewrite_schema(freeze_value(schema), rules)


def make_object_schema(**properties):
    return {"type": "object", "properties": properties}


def test_root_union_is_merged_into_single_object():
    move_schema = {**make_object_schema(op={"const": "move"}, to=STRING_SCHEMA), "required": ["op", "to"]}
    wait_schema = {**make_object_schema(op={"const": "wait"}, s=INTEGER_SCHEMA), "required": ["op"]}
    schema = {"oneOf": [{"$ref": "#/$defs/move"}, wait_schema], "$defs": {"move": move_schema}}
    assert apply_schema_rules(schema, "object-root") == {
        **make_object_schema(
            op={"anyOf": [{"const": "move"}, {"const": "wait"}]}, to=STRING_SCHEMA, s=INTEGER_SCHEMA
        ),
        "required": ["op"],
        "description": "Give one of these sets of fields: (op=move, to) or (op=wait, s?).",
    }


def test_root_all_of_preserves_all_constraints():
    first_schema = {**make_object_schema(n={"type": "number", "minimum": 1}), "required": ["n"]}
    second_schema = {
        **make_object_schema(n={"type": "integer", "minimum": 0}, s=STRING_SCHEMA),
        "required": ["s"],
    }
    assert apply_schema_rules({"allOf": [first_schema, second_schema]}, "object-root") == {
        **make_object_schema(n={"type": "integer", "minimum": 1}, s=STRING_SCHEMA),
        "required": ["n", "s"],
    }


def test_recursive_root_is_preserved_when_refs_are_supported():
    assert apply_schema_rules(TREE_SCHEMA, "object-root") == {
        **TREE_SCHEMA["$defs"]["Node"],
        "$defs": TREE_SCHEMA["$defs"],
    }


def test_cycle_is_replaced_with_description_when_refs_are_unsupported():
    items = apply_schema_rules(TREE_SCHEMA, "inline-refs")["properties"]["children"]["items"]
    assert items == {"type": "object", "description": "Has the same form as Node."}


def test_older_drafts_are_upgraded_losslessly():
    pair_schema = {"type": "array", "items": [STRING_SCHEMA, INTEGER_SCHEMA], "additionalItems": False}
    legacy_schema = make_object_schema(
        pair=pair_schema, n={"minimum": 0, "exclusiveMinimum": True, "required": True}
    )
    assert apply_schema_rules(legacy_schema, "draft-2020") == make_object_schema(
        pair={"type": "array", "prefixItems": [STRING_SCHEMA, INTEGER_SCHEMA], "items": False},
        n={"exclusiveMinimum": 0},
    )


def test_missing_items_and_properties_are_added_and_bounds_preserved():
    schema = make_object_schema(tags={"type": "array", "maxItems": 3}, extra={"type": ["object", "null"]})
    assert apply_schema_rules(schema, "fill-gaps") == make_object_schema(
        tags={"type": "array", "maxItems": 3, "items": {"description": "Any JSON value."}},
        extra={"type": ["object", "null"], "properties": {}},
    )


def test_moonshot_rule_removes_ref_siblings_and_tuples():
    schema = make_object_schema(
        at={"$ref": "#", "description": "d"}, pair={"prefixItems": [INTEGER_SCHEMA, STRING_SCHEMA]}
    )
    properties = apply_schema_rules(schema, "moonshot")["properties"]
    assert properties["at"] == {"$ref": "#"}
    assert properties["pair"]["items"] == {"anyOf": [INTEGER_SCHEMA, STRING_SCHEMA]}


def test_claude_output_forbids_additional_properties_and_describes_bounds():
    assert apply_schema_rules(
        make_object_schema(n={**INTEGER_SCHEMA, "minimum": 1, "description": "Age"}), "claude-output"
    ) == {
        **make_object_schema(n={**INTEGER_SCHEMA, "description": "Age\nminimum: 1"}),
        "additionalProperties": False,
    }


def test_gemini_requires_only_declared_names_and_keeps_integer_enums():
    level_schema = {"enum": [1, 2], **INTEGER_SCHEMA}
    schema = {
        **make_object_schema(level=level_schema, kind={"const": "a"}),
        "required": ["level", "missing"],
        "$schema": "x",
    }
    assert apply_schema_rules(schema, "gemini-json") == {
        **make_object_schema(level=level_schema, kind={"enum": ["a"]}),
        "required": ["level"],
        "description": "Also required: missing.",
    }


@pytest.mark.parametrize(
    ("input_schema", "expected_schema"),
    [
        (
            {"enum": [1, 3], **INTEGER_SCHEMA},
            {**INTEGER_SCHEMA, "minimum": 1, "maximum": 3, "description": "Allowed values: 1, 3."},
        ),
        ({"const": "a"}, {**STRING_SCHEMA, "enum": ["a"]}),
        ({"enum": ["a", None]}, {**STRING_SCHEMA, "enum": ["a"], "nullable": True}),
        ({"enum": ["", "a"]}, {**STRING_SCHEMA, "description": 'Allowed values: "", "a".'}),
        ({"type": ["string", "null"]}, {**STRING_SCHEMA, "nullable": True}),
        (
            {"anyOf": [INTEGER_SCHEMA, {"type": "null"}], "description": "d"},
            {**INTEGER_SCHEMA, "description": "d", "nullable": True},
        ),
        (
            {"type": ["string", "integer"], "minimum": 2},
            {"anyOf": [STRING_SCHEMA, {**INTEGER_SCHEMA, "minimum": 2}]},
        ),
        ({**INTEGER_SCHEMA, "exclusiveMinimum": 0}, {**INTEGER_SCHEMA, "minimum": 1}),
        (
            {**STRING_SCHEMA, "format": "uri", "required": ["x"]},
            {**STRING_SCHEMA, "description": 'format: "uri"'},
        ),
        ({"allOf": [STRING_SCHEMA, {"maxLength": 2}]}, {**STRING_SCHEMA, "maxLength": 2}),
        (
            {**make_object_schema(a=STRING_SCHEMA, b=False), "additionalProperties": False},
            make_object_schema(a=STRING_SCHEMA),
        ),
    ],
)
def test_gemini_subset_preserves_value_types(input_schema, expected_schema):
    schema = apply_schema_rules(make_object_schema(x=input_schema), "gemini-subset")
    assert schema == make_object_schema(x=expected_schema)
    assert list(Schema.model_validate(schema).properties) == ["x"]


@pytest.mark.parametrize("rule", sorted(SCHEMA_RULES.keys() - {"alias-properties"}))
def test_keyword_like_names_and_values_are_unchanged(rule):
    names = ["type", "$ref", "$defs", "definitions", "items", "const", "anyOf", "required", "properties"]
    schema = {**make_object_schema(**dict.fromkeys(names, STRING_SCHEMA)), "required": names}
    rewritten_schema = apply_schema_rules(schema, rule)
    assert (rewritten_schema["properties"], rewritten_schema["required"]) == (schema["properties"], names)
    default = {"type": "array", "$ref": "#/x", "const": 1}
    if rule != "claude-output":
        assert apply_schema_rules({**make_object_schema(), "default": default}, rule)["default"] == default


def test_escaped_and_arbitrary_json_pointers_resolve():
    schema = make_object_schema(
        a={"anyOf": [STRING_SCHEMA]}, b={"$ref": "#/properties/a/anyOf/0"}, c={"$ref": "#/$defs/x~1y%20z"}
    )
    properties = apply_schema_rules({**schema, "$defs": {"x/y z": INTEGER_SCHEMA}}, "inline-refs")[
        "properties"
    ]
    assert (properties["b"], properties["c"]) == (STRING_SCHEMA, INTEGER_SCHEMA)


@pytest.mark.parametrize("ref", ["https://example.invalid/s.json", "#/$defs/missing", "#/properties/9", "#a"])
def test_dangling_ref_accepts_any_value(ref):
    assert apply_schema_rules(
        make_object_schema(x={"$ref": ref, "title": "t"}), "inline-refs"
    ) == make_object_schema(x={"title": "t"})


@pytest.mark.parametrize("rule", ["object-root", "inline-refs", "gemini-subset"])
@pytest.mark.parametrize("keyword", ["properties", "allOf", "anyOf"])
def test_exponential_ref_expansion_is_bounded(rule, keyword):
    def make_level_schema(index):
        references = [{"$ref": f"#/$defs/{index + 1}"}] * 2
        return {keyword: dict(zip("ab", references, strict=True)) if keyword == "properties" else references}

    schema = {
        "$ref": "#/$defs/0",
        "$defs": {
            **{str(index): make_level_schema(index) for index in range(60)},
            "60": make_object_schema(z=STRING_SCHEMA),
        },
    }
    assert len(json.dumps(apply_schema_rules(schema, rule))) < 1_000_000


def test_truncated_expansion_inlines_siblings_to_equal_depth():
    wide_schema = make_object_schema(**{f"p{index}": {"$ref": "#/$defs/leaf"} for index in range(100)})
    schema = make_object_schema(**{f"w{index}": {"$ref": "#/$defs/wide"} for index in range(30)})
    rewritten_schema = apply_schema_rules(
        {
            **schema,
            "$defs": {"wide": wide_schema, "leaf": make_object_schema(a=STRING_SCHEMA, b=STRING_SCHEMA)},
        },
        "inline-refs",
    )
    assert rewritten_schema["properties"]["w0"] == rewritten_schema["properties"]["w29"]
    assert len(rewritten_schema["properties"]["w29"]["properties"]) == 100


@pytest.mark.parametrize("rule", SCHEMA_RULES)
def test_max_depth_schema_is_rewritten(rule):
    schema = STRING_SCHEMA
    for _ in range(190):
        schema = {"type": "array", "items": schema}
    assert json.dumps(apply_schema_rules(make_object_schema(x=schema), rule)).count('"array"') == 190


def test_gemini_branch_may_require_parent_properties():
    branches = [{"required": ["a"]}, {"required": ["b"]}]
    parent_schema = make_object_schema(a=STRING_SCHEMA, b=STRING_SCHEMA)
    assert apply_schema_rules({**parent_schema, "oneOf": branches}, "gemini-json") == {
        **parent_schema,
        "anyOf": branches,
    }
