"""Selection and merging of the caller's options, and accessors for the thinking options."""

from collections.abc import Mapping
from typing import Any, Final

from ..changes import Change
from ..ids import (
    ANTHROPIC_MESSAGES,
    BEDROCK_CONVERSE,
    COHERE_CHAT,
    GEMINI_PROTOCOL,
    OPENAI_CHAT,
    OPENAI_RESPONSES,
)
from ..jsonvalue import JsonDict, JsonObject, merge_objects
from ..providers.packages import OPTION_NAMESPACES, get_provider_spec
from .family import ModelFeatures

_OPENAI_PROTOCOLS: Final = (OPENAI_CHAT, OPENAI_RESPONSES)
_CLAUDE_PROTOCOLS: Final = (ANTHROPIC_MESSAGES, BEDROCK_CONVERSE)
_BUILT_IN_PROTOCOLS: Final = frozenset({*_OPENAI_PROTOCOLS, *_CLAUDE_PROTOCOLS, GEMINI_PROTOCOL, COHERE_CHAT})
# The protocols that support each option. Any other protocol would reject it as an unknown field.
_PROTOCOLS_BY_OPTION: Final[Mapping[str, tuple[str, ...]]] = {
    **dict.fromkeys(
        ("reasoningEffort", "textVerbosity", "promptCacheKey", "parallelToolCalls"), _OPENAI_PROTOCOLS
    ),
    **dict.fromkeys(
        ("reasoningSummary", "reasoningMode", "reasoningContext", "include"), (OPENAI_RESPONSES,)
    ),
    **dict.fromkeys(("enableThinking", "thinkingBudget", "veniceParameters"), (OPENAI_CHAT,)),
    **dict.fromkeys(("effort", "toolStreaming"), (ANTHROPIC_MESSAGES,)),
    "contextManagement": (ANTHROPIC_MESSAGES, OPENAI_RESPONSES),
    **dict.fromkeys(("thinkingConfig", "safetySettings"), (GEMINI_PROTOCOL,)),
    **dict.fromkeys(("reasoningConfig", "additionalModelRequestFields"), (BEDROCK_CONVERSE,)),
    **dict.fromkeys(("disableParallelToolUse", "mcpServers", "inferenceGeo"), (ANTHROPIC_MESSAGES,)),
    **dict.fromkeys(("reasoningFormat", "logitBias"), (OPENAI_CHAT,)),
    **dict.fromkeys(("promptCacheRetention", "safetyIdentifier"), _OPENAI_PROTOCOLS),
    **dict.fromkeys(("frequencyPenalty", "presencePenalty"), (OPENAI_CHAT, GEMINI_PROTOCOL, COHERE_CHAT)),
    "anthropicBeta": _CLAUDE_PROTOCOLS,
    "seed": (OPENAI_CHAT, GEMINI_PROTOCOL, COHERE_CHAT),
    **dict.fromkeys(("user", "top_logprobs", "stream_options"), _OPENAI_PROTOCOLS),
    **dict.fromkeys(("n", "max_completion_tokens", "prediction", "web_search_options"), (OPENAI_CHAT,)),
    "response_format": (OPENAI_CHAT, COHERE_CHAT),
    "logprobs": (OPENAI_CHAT, GEMINI_PROTOCOL, COHERE_CHAT),
    "thinking": (ANTHROPIC_MESSAGES, OPENAI_CHAT, COHERE_CHAT),
    "cacheControl": (ANTHROPIC_MESSAGES, OPENAI_CHAT),
    "serviceTier": (*_OPENAI_PROTOCOLS, *_CLAUDE_PROTOCOLS, GEMINI_PROTOCOL),
    "store": (*_OPENAI_PROTOCOLS, GEMINI_PROTOCOL),
}
# Wire names of standard options. They replace the default, and are translated for other protocols.
_OPTION_ALIASES: Final[Mapping[str, str]] = {
    "reasoning_effort": "reasoningEffort",
    "prompt_cache_key": "promptCacheKey",
    "enable_thinking": "enableThinking",
    "top_k": "topK",
    **dict.fromkeys(("stop", "stop_sequences"), "stopSequences"),
    "frequency_penalty": "frequencyPenalty",
    "presence_penalty": "presencePenalty",
    "logit_bias": "logitBias",
    "parallel_tool_calls": "parallelToolCalls",
    "service_tier": "serviceTier",
    "safety_identifier": "safetyIdentifier",
    "prompt_cache_retention": "promptCacheRetention",
    "top_p": "topP",
    **dict.fromkeys(("max_tokens", "maxTokens", "max_output_tokens"), "maxOutputTokens"),
}
# Within each option, providers accept only one of these fields.
_EXCLUSIVE_FIELDS: Final[Mapping[str, frozenset[str]]] = {
    "thinkingConfig": frozenset({"thinkingLevel", "thinkingBudget"}),
    "reasoning": frozenset({"effort", "max_tokens", "enabled"}),
}


def select_model_options(
    caller_options: JsonObject, features: ModelFeatures, changes: list[Change]
) -> JsonDict:
    """Return the options for this model: top-level ones, then those under its package or provider name."""
    provider_id = features.model.provider_id
    namespaces = (
        *get_provider_spec(features.package).option_namespaces,
        features.package,
        provider_id.partition(".")[0],
        provider_id,
    )
    top_level_options: JsonDict = {}
    for name, value in caller_options.items():
        if not isinstance(value, dict) or not (name in namespaces or name in OPTION_NAMESPACES):
            top_level_options[name] = value
        elif name not in namespaces:
            changes.append(
                Change(
                    "foreign-option", f"Omitted the options under {name!r}: the provider is {provider_id}."
                )
            )
    options = _adapt_options_to_protocol(top_level_options, features, changes)
    for namespace in dict.fromkeys(namespaces):
        if isinstance(nested_options := caller_options.get(namespace), dict):
            # Vercel's gateway reads its routing options from `providerOptions`.
            is_routing = namespace == "gateway" == features.package
            layer = (
                {"providerOptions": {namespace: nested_options}}
                if is_routing
                else _adapt_options_to_protocol(nested_options, features, changes)
            )
            options = merge_objects(options, layer)
    return options


def _adapt_options_to_protocol(
    caller_options: JsonObject, features: ModelFeatures, changes: list[Change]
) -> JsonDict:
    options: JsonDict = {}
    protocol, variants = features.protocol, features.model.variants
    for caller_option_name, value in caller_options.items():
        option_name = _OPTION_ALIASES.get(caller_option_name, caller_option_name)
        if option_name == "max_completion_tokens" and protocol != OPENAI_CHAT:
            option_name = "maxOutputTokens"
        elif (
            option_name == "parallelToolCalls" and protocol == ANTHROPIC_MESSAGES and isinstance(value, bool)
        ):
            option_name, value = "disableParallelToolUse", not value or None
        elif option_name == "logprobs" and protocol == GEMINI_PROTOCOL and isinstance(value, bool):
            option_name = "responseLogprobs"
        if option_name == "reasoningEffort" and value and get_provider_spec(features.package).nests_effort:
            # These APIs reject two effort fields, and their defaults and variants use this one.
            options = merge_objects({"reasoning": {"effort": value}}, options)
        elif (
            protocol in _PROTOCOLS_BY_OPTION.get(option_name, _BUILT_IN_PROTOCOLS)
            or protocol not in _BUILT_IN_PROTOCOLS
        ):
            options[option_name] = value
        elif (
            option_name == "reasoningEffort"
            and isinstance(value, str)
            and _is_protocol_specific_variant(variants.get(value))
        ):
            options = merge_objects(variants[value], options)
            changes.append(
                Change("foreign-option", f"{caller_option_name} was converted to the variant {value!r}.")
            )
        elif value is not None:
            changes.append(
                Change("foreign-option", f"Omitted {caller_option_name}, which {protocol} does not support.")
            )
    return options


def _is_protocol_specific_variant(variant: JsonObject | None) -> bool:
    return variant is not None and "reasoningEffort" not in variant


def overlay_options(base: JsonObject, override: JsonObject) -> JsonDict:
    """Merge `override` into `base`. `None` removes an option, and an exclusive field replaces the others."""
    options = dict(base)
    for option_name, value in override.items():
        base_value = options.get(option_name)
        if value is None:
            options.pop(option_name, None)
        elif isinstance(value, dict) and isinstance(base_value, dict):
            options[option_name] = merge_objects(
                _drop_conflicting_fields(option_name, base_value, value), value
            )
        else:
            options[option_name] = value
    return options


def _drop_conflicting_fields(
    option_name: str, base_options: JsonObject, override: Mapping[str, Any]
) -> JsonObject:
    if "type" in override and override["type"] != base_options.get("type"):
        return {}
    exclusive_fields = _EXCLUSIVE_FIELDS.get(option_name, frozenset())
    if exclusive_fields.isdisjoint(override):
        return base_options
    return {key: value for key, value in base_options.items() if key not in exclusive_fields}


MIN_BUDGET_TOKENS: Final = 1024
# The protocols whose output limit includes the thinking budget, and the option that contains it.
BUDGET_OPTION_BY_PROTOCOL: Final[Mapping[str, str]] = {
    ANTHROPIC_MESSAGES: "thinking",
    BEDROCK_CONVERSE: "reasoningConfig",
}
_THINKING_OPTION_NAMES: Final = ("thinking", "reasoningConfig", "reasoning", "reasoningEffort")


def _get_nested_field(options: JsonObject, option_name: str, key: str) -> Any:
    option = options.get(option_name)
    return option.get(key) if isinstance(option, dict) else None


def get_thinking_type(options: JsonObject) -> Any:
    """Return the thinking type in `options`: `enabled`, `adaptive`, `disabled` or `None`."""
    return _get_nested_field(options, "thinking", "type") or _get_nested_field(
        options, "reasoningConfig", "type"
    )


def get_reasoning_effort(options: JsonObject) -> Any:
    """Return the reasoning effort from the Chat and Responses options."""
    return _get_nested_field(options, "reasoning", "effort") or options.get("reasoningEffort")


def is_thinking_enabled(options: JsonObject) -> bool:
    """Return whether `options` enables thinking."""
    if thinking_type := get_thinking_type(options):
        return bool(thinking_type != "disabled")
    is_requested = _get_nested_field(options, "reasoning", "max_tokens") or _get_nested_field(
        options, "reasoning", "enabled"
    )
    return bool(is_requested) or get_reasoning_effort(options) not in (None, "none")


def remove_thinking_options(options: JsonObject) -> JsonObject:
    """Return `options` without the options that enable thinking."""
    return {
        option_name: value
        for option_name, value in options.items()
        if option_name not in _THINKING_OPTION_NAMES
    }


def get_thinking_budget(options: JsonObject, option_name: str) -> int | None:
    """Return the thinking budget in tokens from `option_name`, or `None` if it uses no budget."""
    if _get_nested_field(options, option_name, "type") != "enabled":
        return None
    budget_tokens = options[option_name].get("budgetTokens", options[option_name].get("budget_tokens"))
    if budget_tokens is None:
        return None if "maxReasoningEffort" in options[option_name] else MIN_BUDGET_TOKENS
    return budget_tokens if isinstance(budget_tokens, int) else None


def replace_thinking_budget(options: JsonObject, option_name: str, budget_tokens: int) -> JsonObject:
    """Return `options` with the thinking budget of `option_name` set to `budget_tokens`."""
    other_fields = {key: value for key, value in options[option_name].items() if key != "budget_tokens"}
    return {**options, option_name: {**other_fields, "budgetTokens": budget_tokens}}
