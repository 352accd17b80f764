"""A model's profile: the result of applying the dialect and setting rules to its route."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Final

from msgspec import Struct

from ..changes import Change
from ..ids import ANTHROPIC_MESSAGES, BEDROCK_CONVERSE, OPENAI_CHAT, OPENAI_RESPONSES
from ..jsonvalue import EMPTY_OBJECT, JsonObject, freeze_object, merge_objects
from ..model import Route
from ..providers.packages import list_spec_rules
from ..request import Settings
from ..wire.dialect import Dialect, DialectOverrides
from . import setting_rules as rules
from .dialect_rules import build_dialect
from .family import ModelFeatures, ModelMatcher, ModelRule, build_features
from .options import overlay_options, select_model_options

MAX_DEFAULT_OUTPUT_TOKENS: Final = 32_000
_LOW_EFFORT_VARIANTS: Final = ("none", "minimal", "low")
NOVA_2_MATCHER: Final = ModelMatcher(protocols=(BEDROCK_CONVERSE,), names=("nova-2",))


class ModelDefaults(Struct, frozen=True):
    """Default settings and setting constraints. The `Settings` are for an empty request."""

    standard_settings: Settings
    small_settings: Settings
    option_changes: tuple[Change, ...]
    limit_changes: tuple[Change, ...]
    supports_cache_key: bool
    rejects_sampling: bool
    rejects_forced_tool_while_thinking: bool
    rejects_forced_tool: bool


class ModelProfile(Struct, frozen=True):
    """The features, dialect and defaults that the rules determine for one model on one route."""

    features: ModelFeatures
    dialect: Dialect
    defaults: ModelDefaults
    # The fields of `dialect` that a plugin or the config sets.
    configured_dialect_fields: frozenset[str] = frozenset()


def build_profile(route: Route, user_overrides: Sequence[DialectOverrides] = ()) -> ModelProfile:
    """Apply the rules to `route`, and then `user_overrides`, which plugins and the config supply."""
    features = build_features(route)
    spec_rules = [
        rule
        for rule in list_spec_rules(route.package, route.model.provider_id)
        if rule.matcher.matches_model(features)
    ]
    defaults = _build_defaults(features, spec_rules)
    provider_overrides: list[DialectOverrides] = [
        {"stored_items": defaults.standard_settings.options.get("store") is True},
        *(rule.dialect for rule in spec_rules if rule.dialect),
    ]
    return ModelProfile(
        features,
        build_dialect(route, features, provider_overrides, user_overrides),
        defaults,
        frozenset(name for layer in user_overrides for name in layer),
    )


def _matches_any_matcher(matchers: Iterable[ModelMatcher], features: ModelFeatures) -> bool:
    return any(matcher.matches_model(features) for matcher in matchers)


def _select_matching_values[T](table: Iterable[tuple[ModelMatcher, T]], features: ModelFeatures) -> list[T]:
    return [value for matcher, value in table if matcher.matches_model(features)]


def _merge_option_layers(*layers: JsonObject) -> JsonObject:
    return reduce(overlay_options, layers, EMPTY_OBJECT)


def _build_defaults(features: ModelFeatures, spec_rules: Sequence[ModelRule]) -> ModelDefaults:
    model = features.model
    sampling_defaults, *_ = (
        *(rule.sampling for rule in reversed(spec_rules) if rule.sampling is not None),
        *_select_matching_values(rules.SAMPLING_DEFAULTS, features),
        Settings(),
    )
    rejects_sampling = _matches_any_matcher(rules.SAMPLING_REJECTION_MATCHERS, features) or any(
        rule.rejects_sampling for rule in spec_rules
    )
    supports_top_k = _matches_any_matcher(rules.TOP_K_MATCHERS, features) or any(
        rule.supports_top_k for rule in spec_rules
    )
    output_limit, limit_changes = _compute_default_output_limit(features)
    option_changes: list[Change] = []
    model_options = select_model_options(model.options, features, option_changes)
    base_options = _merge_option_layers(
        *_select_matching_values(rules.BASE_OPTIONS, features), *(rule.options for rule in spec_rules)
    )
    thinking_options = _merge_option_layers(
        *_select_matching_values(rules.THINKING_OPTIONS, features),
        *(rule.thinking_options for rule in spec_rules),
    )

    def build_settings(reasoning_options: JsonObject) -> Settings:
        return Settings(
            sampling_defaults.temperature if model.capabilities.temperature else None,
            None if rejects_sampling else sampling_defaults.top_p,
            sampling_defaults.top_k if supports_top_k else None,
            output_limit,
            freeze_object(overlay_options(merge_objects(base_options, reasoning_options), model_options)),
        )

    return ModelDefaults(
        standard_settings=build_settings(thinking_options),
        small_settings=build_settings(_select_small_call_options(features, spec_rules)),
        option_changes=tuple(option_changes),
        limit_changes=limit_changes,
        supports_cache_key=features.protocol in (OPENAI_CHAT, OPENAI_RESPONSES)
        and any(rule.supports_cache_key for rule in spec_rules),
        rejects_sampling=rejects_sampling,
        rejects_forced_tool_while_thinking=any(
            rule.rejects_forced_tool_while_thinking for rule in spec_rules
        ),
        rejects_forced_tool=_matches_any_matcher(rules.FORCED_TOOL_REJECTION_MATCHERS, features),
    )


def _compute_default_output_limit(features: ModelFeatures) -> tuple[int | None, tuple[Change, ...]]:
    limit = features.model.limit
    output_tokens = min(limit.output, MAX_DEFAULT_OUTPUT_TOKENS)
    # Servers reject a request if the prompt plus the output limit exceeds the context window.
    if not limit.context or output_tokens * 4 <= limit.context * 3:
        return output_tokens or None, ()
    sent_limit_tokens = limit.context // 2 if features.protocol == ANTHROPIC_MESSAGES else None
    detail = (
        f"The model's output limit of {output_tokens} exceeds 75% of its context window of "
        f"{limit.context} tokens, so {sent_limit_tokens or 'none'} is sent."
    )
    return sent_limit_tokens, (Change("output-limit", detail),)


def _select_small_call_options(features: ModelFeatures, spec_rules: Sequence[ModelRule]) -> JsonObject:
    """Return the options that minimize thinking."""
    variants = features.model.variants
    variant_name = next(
        (variant_name for variant_name in _LOW_EFFORT_VARIANTS if variant_name in variants), None
    )
    if variant_name is None:
        spec_options = (rule.small_options for rule in reversed(spec_rules) if rule.small_options)
        return (*spec_options, *_select_matching_values(rules.SMALL_CALL_OPTIONS, features), EMPTY_OBJECT)[0]
    if features.claude_version and variant_name != "none":
        # Claude's lowest variant enables thinking, so only its effort is used.
        return {key: value for key, value in variants[variant_name].items() if key == "effort"}
    if NOVA_2_MATCHER.matches_model(features) and variant_name != "none":
        return EMPTY_OBJECT  # Reasoning is disabled by default, and the lowest variant enables it.
    options = select_model_options(variants[variant_name], features, [])
    return {key: value for key, value in options.items() if key != "reasoningSummary"}
