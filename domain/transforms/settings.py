"""A call's sampling values, output limit and options: defaults before hooks, conflict resolution after."""

from math import inf
from typing import Any, Final
lazy from hashlib import sha256

from attrs import evolve
from returns.result import Failure, Result, Success

from ..changes import Change
from ..errors import InvalidRequest
from ..ids import ANTHROPIC_MESSAGES, GEMINI_PROTOCOL, OPENAI_CHAT, OPENAI_RESPONSES
from ..jsonvalue import EMPTY_OBJECT, JsonObject
from ..model import Model, Route
from ..request import Agent, Request, Settings
from ..wire.fields import ENCRYPTED_REASONING_FIELD
from . import options as thinking
from .family import ModelFeatures
from .options import overlay_options, select_model_options
from .profile import MAX_DEFAULT_OUTPUT_TOKENS, ModelProfile
lazy from .portable import (
    remove_gateway_caching,
    rename_seed_option,
    resolve_stop_sequences,
    select_reasoning_options,
)

_DEFAULT_AGENT: Final = Agent()
_NUMERIC_OPTION_NAMES: Final = frozenset(
    {"temperature", "topP", "topK", "maxOutputTokens", "max_completion_tokens"}
)
# OpenAI rejects a longer cache key.
_MAX_CACHE_KEY_LENGTH: Final = 64


def resolve_settings(
    route: Route, profile: ModelProfile, request: Request[Any], changes: list[Change]
) -> Result[Settings, InvalidRequest]:
    """Merge, in increasing precedence: defaults, model options, agent, variant and request."""
    base_settings = profile.defaults.small_settings if request.small else profile.defaults.standard_settings
    agent = request.agent or _DEFAULT_AGENT
    variant = _select_variant(route.model, request, changes)
    if isinstance(variant, InvalidRequest):
        return Failure(variant)
    if request.reasoning is not None and variant is not EMPTY_OBJECT:
        detail = f"Dropped reasoning={request.reasoning!r}: variant takes precedence."
        changes.append(Change("reasoning-level", detail))
    elif request.reasoning is not None:
        variant = select_reasoning_options(profile, request.reasoning, changes)
        if request.reasoning == "none":
            base_settings = profile.defaults.small_settings
    changes += profile.defaults.option_changes
    options = _add_cache_key(base_settings.options, request.session_id, route, profile)
    for layer in (agent.options, variant, request.options, _build_portable_options(request)):
        if layer:
            options = overlay_options(options, select_model_options(layer, profile.features, changes))
    if request.cache is False and "providerOptions" in options:
        options = remove_gateway_caching(options)
    if not _NUMERIC_OPTION_NAMES.isdisjoint(options):
        base_settings = _extract_numeric_options(base_settings, options)
        options = base_settings.options
    if (
        request.max_output_tokens is None
        and base_settings.max_output_tokens == profile.defaults.standard_settings.max_output_tokens
    ):
        changes += profile.defaults.limit_changes
    settings = Settings(
        _select_sampling_value(request.temperature, agent.temperature, base_settings.temperature),
        _select_sampling_value(request.top_p, agent.top_p, base_settings.top_p),
        base_settings.top_k,
        base_settings.max_output_tokens if request.max_output_tokens is None else request.max_output_tokens,
        options,
    )
    return check_settings(settings)


def _build_portable_options(request: Request[Any]) -> JsonObject:
    options: dict[str, Any] = {} if request.seed is None else {"seed": request.seed}
    if request.stop:
        options["stopSequences"] = request.stop
    return options


def _extract_numeric_options(base_settings: Settings, merged_options: JsonObject) -> Settings:
    """Move numeric options into `Settings` fields. As options, they would overwrite the request's values."""
    options = dict(merged_options)
    # OpenAI rejects this field together with `max_tokens`.
    output_limit = None if "max_completion_tokens" in options else base_settings.max_output_tokens
    return Settings(
        options.pop("temperature", base_settings.temperature),
        options.pop("topP", base_settings.top_p),
        options.pop("topK", base_settings.top_k),
        options.pop("maxOutputTokens", output_limit),
        options,
    )


def check_settings(settings: Settings) -> Result[Settings, InvalidRequest]:
    """Return `settings`, or `InvalidRequest` for a value outside the range that any provider accepts."""
    temperature, top_p = settings.temperature, settings.top_p
    if temperature is not None and not (_is_number(temperature) and 0 <= temperature < inf):
        return _make_range_failure("temperature", temperature, "a number >= 0")
    if top_p is not None and not (_is_number(top_p) and 0 <= top_p <= 1):
        return _make_range_failure("top_p", top_p, "a number from 0 to 1")
    # Some servers accept 0 or -1 for "no limit".
    if settings.top_k is not None and not _is_integer(settings.top_k, minimum=-1):
        return _make_range_failure("top_k", settings.top_k, "an integer >= -1")
    if settings.max_output_tokens is not None and not _is_integer(settings.max_output_tokens, minimum=1):
        return _make_range_failure("max_output_tokens", settings.max_output_tokens, "an integer >= 1")
    return Success(settings)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _is_integer(value: object, minimum: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and minimum <= value < 1 << 63


def _make_range_failure(field_name: str, value: object, expected: str) -> Result[Settings, InvalidRequest]:
    message = f"`{field_name}` must be {expected}, or None for the default, got {value!r:.40}."
    return Failure(InvalidRequest(message))


def _select_sampling_value(
    request_value: float | None, agent_value: float | None, default: float | None
) -> float | None:
    if request_value is not None:
        return request_value
    return default if agent_value is None else agent_value


def _select_variant(
    model: Model, request: Request[Any], changes: list[Change]
) -> JsonObject | InvalidRequest:
    variant_name = request.variant
    if variant_name is None:
        return EMPTY_OBJECT
    if request.small:
        changes.append(Change("small-call", f"A small call does not use the variant {variant_name!r:.80}."))
        return EMPTY_OBJECT
    if isinstance(variant_name, str) and variant_name in model.variants:
        return model.variants[variant_name]
    hint = (
        f"Choose one of: {', '.join(model.variants)}."
        if model.variants
        else "It has none, so omit `variant`."
    )
    return InvalidRequest(f"{model.ref} has no variant {variant_name!r:.80}. {hint}")


def _add_cache_key(
    options: JsonObject, session_id: str | None, route: Route, profile: ModelProfile
) -> JsonObject:
    if not session_id or route.protocol not in (OPENAI_CHAT, OPENAI_RESPONSES):
        return options
    if not route.provider.options.get("setCacheKey", profile.defaults.supports_cache_key):
        return options
    cache_key = str(session_id)
    if len(cache_key) > _MAX_CACHE_KEY_LENGTH:
        cache_key = sha256(cache_key.encode(errors="replace")).hexdigest()
    return {"promptCacheKey": cache_key, **options}


_MIN_RESPONSES_OUTPUT_TOKENS: Final = 16
_LEGACY_CLAUDE_OUTPUT_TOKENS: Final = 4096
_SAMPLING_FIELDS: Final = ("temperature", "top_p", "top_k")
_UNFORCED_TOOL_CHOICES: Final = (None, "auto", "none")
_MIN_THINKING_TOP_P: Final = 0.95


def resolve_conflicts(
    profile: ModelProfile,
    settings: Settings,
    tool_choice: str | None,
    changes: list[Change],
    is_soft_choice: bool = False,
) -> tuple[Settings, str | None]:
    """Return the settings and the tool choice to send.

    `is_soft_choice` means that `tool_choice` only serves structured output, so thinking takes precedence.
    """
    features = profile.features
    if tool_choice not in _UNFORCED_TOOL_CHOICES:
        settings, tool_choice = _resolve_forced_tool(profile, settings, tool_choice, changes, is_soft_choice)
    settings = _clamp_output_limit(features, settings, changes)
    if features.protocol in thinking.BUDGET_OPTION_BY_PROTOCOL:
        settings = _add_thinking_budget(features, settings, changes)
    elif features.protocol == OPENAI_RESPONSES:
        settings = _keep_encrypted_reasoning(features, settings)
    elif features.protocol == GEMINI_PROTOCOL:
        settings = _drop_include_thoughts(settings)
    if settings.temperature is not None or settings.top_p is not None or settings.top_k is not None:
        settings = _clamp_temperature(
            features, _drop_rejected_sampling_fields(profile, settings, changes), changes
        )
    if "seed" in settings.options:
        settings = rename_seed_option(features, settings)
    if "stopSequences" in settings.options:
        settings = resolve_stop_sequences(features, settings, changes)
    return settings, tool_choice


def _resolve_forced_tool(
    profile: ModelProfile,
    settings: Settings,
    tool_choice: str | None,
    changes: list[Change],
    is_soft_choice: bool,
) -> tuple[Settings, str | None]:
    """Disable thinking where possible, because callers rely on a forced call; otherwise use `auto`."""
    options, claude_version = settings.options, profile.features.claude_version
    thinking_type = thinking.get_thinking_type(options)
    uses_budget = thinking_type == "enabled" or (
        claude_version is not None and claude_version < (4, 6) and thinking.is_thinking_enabled(options)
    )
    has_budget_conflict = claude_version is not None and uses_budget
    if has_budget_conflict and not is_soft_choice and not profile.defaults.rejects_forced_tool:
        changes.append(Change("forced-tool", "Disabled thinking: Claude rejects it with a forced tool."))
        return evolve(settings, options=thinking.remove_thinking_options(options)), tool_choice
    thinking_toggle = options.get("enableThinking", options.get("enable_thinking"))
    is_disabled = (
        thinking_type == "disabled"
        or thinking_toggle is False
        or thinking.get_reasoning_effort(options) == "none"
    )
    is_thinking = (
        profile.defaults.rejects_forced_tool_while_thinking and not is_disabled
    ) or thinking_toggle is True
    if has_budget_conflict or is_thinking or profile.defaults.rejects_forced_tool:
        changes.append(
            Change("forced-tool", "tool_choice is auto: this model rejects a forced tool while thinking.")
        )
        return settings, "auto"
    strictest_choice = profile.dialect.strictest_tool_choice
    if strictest_choice in ("named", tool_choice):
        return settings, tool_choice
    changes.append(
        Change("forced-tool", f"tool_choice is {strictest_choice}: this model rejects {tool_choice!r:.80}.")
    )
    return settings, strictest_choice


def _clamp_output_limit(features: ModelFeatures, settings: Settings, changes: list[Change]) -> Settings:
    requested_tokens, max_tokens = settings.max_output_tokens, features.model.limit.output
    if requested_tokens is None:
        is_required = features.protocol == ANTHROPIC_MESSAGES
        return (
            evolve(settings, max_output_tokens=_compute_fallback_output_limit(features))
            if is_required
            else settings
        )
    if 0 < max_tokens < requested_tokens:
        sent_tokens, reason = max_tokens, "the model's limit"
    elif requested_tokens < _MIN_RESPONSES_OUTPUT_TOKENS and features.protocol == OPENAI_RESPONSES:
        sent_tokens, reason = _MIN_RESPONSES_OUTPUT_TOKENS, "the Responses API's minimum"
    else:
        return settings
    changes.append(
        Change(
            "output-limit", f"max_output_tokens changed from {requested_tokens} to {sent_tokens}, {reason}."
        )
    )
    return evolve(settings, max_output_tokens=sent_tokens)


def _compute_fallback_output_limit(features: ModelFeatures) -> int:
    """Return the output limit in tokens for a request that must have one and specifies none."""
    limit = features.model.limit
    default_limit = (
        _LEGACY_CLAUDE_OUTPUT_TOKENS
        if features.claude_version and features.claude_version < (3, 7)
        else MAX_DEFAULT_OUTPUT_TOKENS
    )
    return min(
        limit.output or default_limit,
        limit.context // 2 or MAX_DEFAULT_OUTPUT_TOKENS,
        MAX_DEFAULT_OUTPUT_TOKENS,
    )


def _add_thinking_budget(features: ModelFeatures, settings: Settings, changes: list[Change]) -> Settings:
    """Add the thinking budget (at least 1,024) to the output limit, which includes it and must exceed it."""
    options, option_name = settings.options, thinking.BUDGET_OPTION_BY_PROTOCOL[features.protocol]
    requested_tokens = thinking.get_thinking_budget(options, option_name)
    if requested_tokens is None:
        return settings
    response_tokens = settings.max_output_tokens or _compute_fallback_output_limit(features)
    budget_tokens = max(requested_tokens, thinking.MIN_BUDGET_TOKENS)
    total_tokens = min(
        response_tokens + budget_tokens, features.model.limit.output or response_tokens + budget_tokens
    )
    if budget_tokens >= total_tokens:
        budget_tokens = max(
            total_tokens - min(response_tokens, total_tokens // 2), thinking.MIN_BUDGET_TOKENS
        )
    if budget_tokens >= total_tokens:
        changes.append(
            Change(
                "thinking-budget",
                f"Disabled thinking: the output limit of {total_tokens} does not exceed the minimum budget.",
            )
        )
        return evolve(settings, options=thinking.remove_thinking_options(options))
    if budget_tokens != requested_tokens:
        detail = (
            f"The thinking budget changed from {requested_tokens} to {budget_tokens}: "
            f"it must be from 1024 to {total_tokens - 1}."
        )
        changes.append(Change("thinking-budget", detail))
    if options[option_name].get("budgetTokens") != budget_tokens:
        options = thinking.replace_thinking_budget(options, option_name, budget_tokens)
    return evolve(settings, max_output_tokens=total_tokens, options=options)


def _keep_encrypted_reasoning(features: ModelFeatures, settings: Settings) -> Settings:
    """Extend the caller's `include`, because unstored reasoning can be resent only in encrypted form."""
    options = settings.options
    include = options.get("include")
    if not include or not isinstance(include, list) or ENCRYPTED_REASONING_FIELD in include:
        return settings
    if options.get("store") is not False or not features.has_reasoning:
        return settings
    return evolve(settings, options={**options, "include": [*include, ENCRYPTED_REASONING_FIELD]})


def _drop_include_thoughts(settings: Settings) -> Settings:
    """Remove `includeThoughts` if thinking is disabled, because Vertex rejects it."""
    thinking_config = settings.options.get("thinkingConfig")
    if not isinstance(thinking_config, dict) or thinking_config.get("thinkingBudget") != 0:
        return settings
    other_fields = {key: value for key, value in thinking_config.items() if key != "includeThoughts"}
    return evolve(settings, options={**settings.options, "thinkingConfig": other_fields})


def _list_rejected_sampling_fields(profile: ModelProfile, settings: Settings) -> tuple[tuple[str, ...], str]:
    """Return the names of the sampling values that the model would reject, and the reason."""
    features = profile.features
    if profile.defaults.rejects_sampling:
        return _SAMPLING_FIELDS, "this model accepts no sampling values"
    if features.is_openai_reasoning:
        effort = thinking.get_reasoning_effort(settings.options)
        is_reasoning_disabled = effort == "none" or (
            effort is None and features.model.capabilities.temperature
        )
        return (
            () if is_reasoning_disabled else _SAMPLING_FIELDS,
            "this model accepts no sampling values while it reasons",
        )
    if features.claude_version is None:
        return (), ""
    if thinking.is_thinking_enabled(settings.options):
        is_top_p_accepted = settings.temperature != 1 and (settings.top_p or 0) >= _MIN_THINKING_TOP_P
        is_accepted_by_field = {"temperature": settings.temperature == 1, "top_p": is_top_p_accepted}
        return tuple(
            name for name in _SAMPLING_FIELDS if not is_accepted_by_field.get(name)
        ), "Claude rejects it while reasoning is on"
    has_conflict = settings.temperature is not None and features.claude_version >= (4, 1)
    return ("top_p",) if has_conflict else (), "Claude accepts temperature or top_p, not both"


def _drop_rejected_sampling_fields(
    profile: ModelProfile, settings: Settings, changes: list[Change]
) -> Settings:
    field_names, reason = _list_rejected_sampling_fields(profile, settings)
    dropped_fields: dict[str, Any] = {
        name: None for name in field_names if getattr(settings, name) is not None
    }
    changes += [
        Change("sampling", f"Omitted {name}={getattr(settings, name)}: {reason}.") for name in dropped_fields
    ]
    return evolve(settings, **dropped_fields) if dropped_fields else settings


def _clamp_temperature(features: ModelFeatures, settings: Settings, changes: list[Change]) -> Settings:
    if (settings.temperature or 0) <= 1 or not (
        features.claude_version or features.protocol in thinking.BUDGET_OPTION_BY_PROTOCOL
    ):
        return settings
    changes.append(Change("sampling", f"temperature changed from {settings.temperature} to 1, the maximum."))
    return evolve(settings, temperature=1.0)
