"""JSON Schema rewrites that make a schema valid for a provider, with minimal semantic change."""

from collections.abc import Callable, Mapping
from typing import Final

from ...jsonvalue import JsonObject
from .aliases import ALIAS_RULE_NAME, alias_properties
from .gemini import to_gemini_subset
from .rewrites import (
    adapt_for_claude_output,
    adapt_for_gemini,
    adapt_for_grammar,
    adapt_for_moonshot,
    add_missing_keywords,
    ensure_object_root,
    has_unresolved_reference,
    hoist_reference_targets,
    remove_lookaround,
    to_draft_2020,
)
from .tree import inline_refs, make_recursive_rule

SCHEMA_RULES: Final[Mapping[str, Callable[[JsonObject], JsonObject]]] = {
    "object-root": ensure_object_root,
    "draft-2020": make_recursive_rule(to_draft_2020),
    "fill-gaps": make_recursive_rule(add_missing_keywords),
    "moonshot": make_recursive_rule(adapt_for_moonshot),
    "claude-output": make_recursive_rule(adapt_for_claude_output),
    "no-lookaround": make_recursive_rule(remove_lookaround),
    "grammar-patterns": make_recursive_rule(adapt_for_grammar),
    ALIAS_RULE_NAME: alias_properties,
    "inline-refs": inline_refs,
    "gemini-json": make_recursive_rule(adapt_for_gemini),
    "gemini-subset": to_gemini_subset,
}


def rewrite_schema(schema: JsonObject, rule_names: tuple[str, ...]) -> JsonObject:
    """Apply `rule_names` in order. `schema` is not mutated, and the result may share parts with it."""
    rewritten_schema = _apply_rules(schema, rule_names)
    if rewritten_schema != schema and has_unresolved_reference(rewritten_schema):
        return _apply_rules(hoist_reference_targets(schema), rule_names)
    return rewritten_schema


def _apply_rules(schema: JsonObject, rule_names: tuple[str, ...]) -> JsonObject:
    for rule_name in rule_names:
        schema = SCHEMA_RULES[rule_name](schema)
    return schema
