"""Properties of schema rewrites, and of settings on every kind of route."""

import json

import jsonschema_rs
from google.genai.types import Schema
from hypothesis import given, strategies as st

import modelport as mp
from modelport.domain.jsonvalue import freeze_value
from modelport.domain.providers.packages import PACKAGES_BY_NAME
from modelport.domain.transforms.profile import build_profile
from modelport.domain.transforms.schemas import rewrite_schema
from modelport.domain.transforms.settings import resolve_conflicts, resolve_settings
from tests.support.routes import make_route

MODEL_IDS = [
    "m",
    "claude-haiku-4-5",
    "claude-opus-5-5",
    "gpt-5.2",
    "gemini-2.5-pro",
    "gemini-3-pro",
    "kimi-k2",
    "qwen3",
]
ALL_DIALECTS = [
    build_profile(make_route(package, wire_id)).dialect
    for package in PACKAGES_BY_NAME
    for wire_id in MODEL_IDS
]
TOOL_SCHEMA_RULE_SETS = sorted({dialect.schema_rules for dialect in ALL_DIALECTS})
ALL_SCHEMA_RULE_SETS = sorted({*TOOL_SCHEMA_RULE_SETS, *(dialect.output_rules for dialect in ALL_DIALECTS)})

PROPERTY_NAME_STRATEGY = st.sampled_from(["a", "b", "type", "$ref", "items"])
SCALAR_STRATEGY = st.sampled_from([None, True, 0, 1, 2.5, "", "a"])
JSON_TYPE_STRATEGY = st.sampled_from(["string", "integer", "number", "boolean", "null", "object", "array"])
JSON_VALUE_STRATEGY = st.recursive(
    SCALAR_STRATEGY,
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(PROPERTY_NAME_STRATEGY, children, max_size=2)
    ),
    max_leaves=3,
)
LEAF_KEYWORD_STRATEGIES = {
    "type": JSON_TYPE_STRATEGY | st.lists(JSON_TYPE_STRATEGY, min_size=1, max_size=3, unique=True),
    "enum": st.lists(SCALAR_STRATEGY, min_size=1, max_size=3, unique_by=repr),
    "const": SCALAR_STRATEGY,
    "minimum": st.just(1),
    "exclusiveMaximum": st.just(2),
    "format": st.sampled_from(["uri", "date-time"]),
    "description": st.just("d"),
    "required": st.lists(PROPERTY_NAME_STRATEGY, max_size=2, unique=True),
}


def make_node_strategy(keywords):
    entries = st.one_of([st.tuples(st.just(key), value) for key, value in keywords.items()])
    return st.lists(entries, max_size=4).map(dict)


def make_schema_strategy(leaf_strategy):
    def make_parent_strategy(children):
        schema_lists = st.lists(children, min_size=1, max_size=3)
        nested_keywords = {
            "properties": st.dictionaries(PROPERTY_NAME_STRATEGY, children, max_size=3),
            "items": children,
            "additionalProperties": children | st.booleans(),
            **dict.fromkeys(["prefixItems", "anyOf", "oneOf", "allOf"], schema_lists),
        }
        return st.tuples(
            make_node_strategy(LEAF_KEYWORD_STRATEGIES), make_node_strategy(nested_keywords)
        ).map(lambda pair: pair[0] | pair[1])

    return st.recursive(leaf_strategy, make_parent_strategy, max_leaves=6)


REFERENCE_STRATEGY = st.sampled_from(["#", "#/$defs/x", "#/$defs/y"]).map(lambda ref: {"$ref": ref})
SCHEMA_WITH_REFERENCES_STRATEGY = make_schema_strategy(
    make_node_strategy(LEAF_KEYWORD_STRATEGIES) | REFERENCE_STRATEGY
)
SCHEMA_DOCUMENT_STRATEGY = st.builds(
    lambda root, x_schema, y_schema: freeze_value({**root, "$defs": {"x": x_schema, "y": y_schema}}),
    SCHEMA_WITH_REFERENCES_STRATEGY,
    SCHEMA_WITH_REFERENCES_STRATEGY,
    SCHEMA_WITH_REFERENCES_STRATEGY,
)


@given(SCHEMA_DOCUMENT_STRATEGY)
def test_schema_rewrite_is_idempotent_and_does_not_mutate_input(schema):
    original_json = json.dumps(schema)
    for rules in ALL_SCHEMA_RULE_SETS:
        rewritten_schema = freeze_value(rewrite_schema(schema, rules))
        assert rewrite_schema(rewritten_schema, rules) == rewritten_schema
    assert json.dumps(schema) == original_json


@given(SCHEMA_DOCUMENT_STRATEGY)
def test_rewritten_tool_schema_is_valid_object_schema(schema):
    for rules in TOOL_SCHEMA_RULE_SETS:
        rewritten_schema = rewrite_schema(schema, rules)
        assert rewritten_schema["type"] == "object"
        assert rewritten_schema.keys().isdisjoint(["anyOf", "oneOf", "allOf", "enum", "$ref"])
        assert jsonschema_rs.meta.is_valid(json.loads(json.dumps(rewritten_schema)))


@given(SCHEMA_DOCUMENT_STRATEGY)
def test_google_sdk_type_accepts_gemini_subset(schema):
    pending_nodes = [Schema.model_validate(rewrite_schema(schema, ("gemini-subset",)))]
    for node in pending_nodes:
        assert (node.ref, node.defs, node.additional_properties) == (None, None, None)
        assert node.model_fields_set == {"any_of"} if node.any_of else node.type
        assert bool(node.items) == (node.type == "ARRAY")
        assert set(node.required or ()) <= set(node.properties or ())
        assert not node.enum or node.type == "STRING"
        pending_nodes += [
            *(node.any_of or ()),
            *(node.properties or {}).values(),
            *filter(None, [node.items]),
        ]


@given(
    make_schema_strategy(make_node_strategy(LEAF_KEYWORD_STRATEGIES)),
    st.lists(
        st.dictionaries(PROPERTY_NAME_STRATEGY, JSON_VALUE_STRATEGY, max_size=3), min_size=5, max_size=5
    ),
)
def test_rewrite_preserves_argument_validity(schema, argument_samples):
    # Flattening a root union merges the field schemas of its alternatives, so root unions are excluded.
    root = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf", "allOf")}
    # The Gemini subset is not JSON Schema, and Moonshot's subset does not support tuples.
    for rules in [rules for rules in TOOL_SCHEMA_RULE_SETS if not {"gemini-subset", "moonshot"} & set(rules)]:
        for root_schema in (root, {"type": "object", "properties": {"a": schema}}):
            rewritten_schema = json.loads(json.dumps(rewrite_schema(root_schema, rules)))
            original_validator, rewritten_validator = (
                jsonschema_rs.validator_for(root_schema),
                jsonschema_rs.validator_for(rewritten_schema),
            )
            assert [
                sample
                for sample in argument_samples
                if original_validator.is_valid(sample) and not rewritten_validator.is_valid(sample)
            ] == []


ROUTE_STRATEGY = st.builds(
    make_route,
    st.sampled_from(sorted(PACKAGES_BY_NAME)),
    st.sampled_from(MODEL_IDS),
    limit=st.sampled_from([(0, 0), (8192, 8192), (200_000, 2000), (200_000, 64_000)]),
    temperature=st.booleans(),
)


@given(ROUTE_STRATEGY, st.data())
def test_resolved_settings_are_valid_for_model_and_changes_are_reported(route, data_source):
    request = mp.Request(
        "Hi",
        variant=data_source.draw(st.sampled_from([None, *route.model.variants])),
        temperature=data_source.draw(st.none() | st.floats(0, 2)),
        top_p=data_source.draw(st.none() | st.floats(0, 1)),
        max_output_tokens=data_source.draw(st.none() | st.integers(1, 100_000)),
    )
    requested_choice, changes = data_source.draw(st.sampled_from([None, "required", "none"])), []
    settings, resolved_choice = resolve_conflicts(
        build_profile(route),
        mp.unwrap(resolve_settings(route, build_profile(route), request, changes)),
        requested_choice,
        changes,
    )
    change_rules, output_limit = {change.rule for change in changes}, settings.max_output_tokens
    assert resolved_choice == requested_choice or "forced-tool" in change_rules
    assert request.temperature in (None, settings.temperature) or "sampling" in change_rules
    assert request.top_p in (None, settings.top_p) or "sampling" in change_rules
    assert not (output_limit and route.model.limit.output) or output_limit <= route.model.limit.output
    thinking_options = settings.options.get("thinking") or settings.options.get("reasoningConfig") or {}
    if "budgetTokens" in thinking_options and route.protocol in ("anthropic-messages", "bedrock-converse"):
        assert 1024 <= thinking_options["budgetTokens"] < output_limit
