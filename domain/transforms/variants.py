"""A model's reasoning variants: named sets of options, such as `low` and `high`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from msgspec import Struct

from ..jsonvalue import JsonDict, JsonObject
from ..model import Model
from ..providers.packages import (
    ReasoningFormatName,
    ReasoningLevelsName,
    get_provider_spec,
    normalize_package_name,
)
from ..wire.fields import ENCRYPTED_REASONING_FIELD
from .family import (
    COMPATIBLE_PACKAGE,
    OPENROUTER_PACKAGE,
    contains_any,
    get_match_name,
    parse_claude_version,
    parse_gemini_version,
    parse_gpt_version,
)

HIGH_BUDGET_TOKENS: Final = 16_000
MAX_BUDGET_TOKENS: Final = 31_999


class ReasoningFormat(Struct, frozen=True):
    """Encoders of reasoning controls, which also receive the model's name. `None` means unsupported."""

    encode_effort: Callable[[str, str, Model], JsonDict] | None = None
    encode_budget: Callable[[int, str], JsonDict | None] | None = None
    disabling_options: JsonObject | None = None
    enabling_options: JsonObject | None = None


def compute_high_budget(model: Model) -> int:
    """Return the token budget of the `high` variant, at most half of the model's output limit."""
    return min(HIGH_BUDGET_TOKENS, model.limit.output // 2 - 1) if model.limit.output else HIGH_BUDGET_TOKENS


def compute_max_budget(model: Model) -> int:
    """Return the token budget of the `max` variant."""
    return min(MAX_BUDGET_TOKENS, model.limit.output - 1) if model.limit.output else MAX_BUDGET_TOKENS


def _build_thinking_option(model_name: str, model: Model) -> JsonDict:
    version = parse_claude_version(model_name)
    if contains_any(model_name, "kimi", "k2p") or (version and version >= (4, 7)):
        # Claude 4.7 and later omit thinking from the response unless a summary is requested.
        return {"type": "adaptive", "display": "summarized"}
    if version == (4, 6):
        return {"type": "adaptive"}
    if version == (4, 5) and "opus" in model_name:
        return {"type": "enabled", "budgetTokens": compute_high_budget(model)}
    return {}


def _encode_chat_effort(effort: str, _model_name: str, _model: Model) -> JsonDict:
    return {"reasoningEffort": effort}


def _encode_responses_effort(effort: str, _model_name: str, _model: Model) -> JsonDict:
    return {"reasoningEffort": effort, "reasoningSummary": "auto", "include": [ENCRYPTED_REASONING_FIELD]}


def _encode_messages_effort(effort: str, model_name: str, model: Model) -> JsonDict:
    thinking = _build_thinking_option(model_name, model)
    return {"thinking": thinking, "effort": effort} if thinking else {"effort": effort}


def _encode_bedrock_effort(effort: str, model_name: str, model: Model) -> JsonDict:
    thinking = _build_thinking_option(model_name, model) if "claude" in model_name else {}
    return {"reasoningConfig": {"type": "enabled", **thinking, "maxReasoningEffort": effort}}


def _encode_copilot_effort(effort: str, model_name: str, model: Model) -> JsonDict:
    return (_encode_responses_effort if "gpt" in model_name else _encode_chat_effort)(
        effort, model_name, model
    )


def _encode_gitlab_effort(effort: str, model_name: str, model: Model) -> JsonDict:
    return (_encode_messages_effort if "claude" in model_name else _encode_chat_effort)(
        effort, model_name, model
    )


def _encode_gemini_effort(effort: str, _model_name: str, _model: Model) -> JsonDict:
    return {"thinkingConfig": {"includeThoughts": True, "thinkingLevel": effort}}


def _encode_nested_effort(effort: str, _model_name: str, _model: Model) -> JsonDict:
    return {"reasoning": {"effort": effort}}


def _encode_gateway_budget(budget_tokens: int, model_name: str) -> JsonDict | None:
    supports_budget = "claude" in model_name or parse_gemini_version(model_name) == (2, 5)
    return {"reasoning": {"enabled": True, "max_tokens": budget_tokens}} if supports_budget else None


_CHAT_FORMAT: Final = ReasoningFormat(_encode_chat_effort)
_MESSAGES_FORMAT: Final = ReasoningFormat(
    _encode_messages_effort,
    lambda budget_tokens, _: {"thinking": {"type": "enabled", "budgetTokens": budget_tokens}},
)
_GEMINI_FORMAT: Final = ReasoningFormat(
    _encode_gemini_effort,
    lambda budget_tokens, _: {"thinkingConfig": {"includeThoughts": True, "thinkingBudget": budget_tokens}},
)

_REASONING_FORMATS: Final[Mapping[ReasoningFormatName, ReasoningFormat]] = {
    "chat": _CHAT_FORMAT,
    "responses": ReasoningFormat(_encode_responses_effort),
    "messages": _MESSAGES_FORMAT,
    "gemini": _GEMINI_FORMAT,
    "bedrock": ReasoningFormat(
        _encode_bedrock_effort,
        lambda budget_tokens, _: {"reasoningConfig": {"type": "enabled", "budgetTokens": budget_tokens}},
    ),
    "openrouter": ReasoningFormat(
        _encode_nested_effort, lambda budget_tokens, _: {"reasoning": {"max_tokens": budget_tokens}}
    ),
    "gateway": ReasoningFormat(_encode_nested_effort, _encode_gateway_budget),
    "copilot": ReasoningFormat(_encode_copilot_effort),
    "gitlab": ReasoningFormat(_encode_gitlab_effort),
    "alibaba": ReasoningFormat(
        encode_budget=lambda budget_tokens, _: {"enableThinking": True, "thinkingBudget": budget_tokens},
        disabling_options={"enableThinking": False},
        enabling_options={"enableThinking": True},
    ),
    "cohere": ReasoningFormat(
        encode_budget=lambda budget_tokens, _: {
            "thinking": {"type": "enabled", "tokenBudget": budget_tokens}
        },
        disabling_options={"thinking": {"type": "disabled"}},
        enabling_options={"thinking": {"type": "enabled"}},
    ),
    "none": ReasoningFormat(),
}


# The names of efforts, or thinking budgets by variant name.
type ReasoningLevels = tuple[str, ...] | dict[str, int]

_STANDARD_EFFORTS: Final = ("low", "medium", "high")
_ALL_EFFORTS: Final = ("none", "minimal", *_STANDARD_EFFORTS, "xhigh")
_NONE_EFFORT_RELEASE_DATE: Final = "2025-11-13"
_XHIGH_EFFORT_RELEASE_DATE: Final = "2025-12-04"
_FIXED_REASONING_MODELS: Final = (
    *("deepseek-chat", "deepseek-reasoner", "deepseek-r1", "deepseek-v3"),
    *("minimax", "glm", "kimi", "k2p", "qwen", "big-pickle"),
)
_MISTRAL_REASONING_MODELS: Final = ("small-2603", "small-latest", "medium-3.5", "medium-2604")


def _infer_gpt5_levels(model_name: str) -> tuple[str, ...] | None:
    version = parse_gpt_version(model_name)
    if version < (5, 0):
        return None
    if "-chat" in model_name:
        return ("medium",) if version > (5, 0) else ()
    if "-pro" in model_name:
        return ("medium", "high", "xhigh") if version > (5, 0) else ("high",)
    if "codex" in model_name and version < (5, 3):
        return (
            (*_STANDARD_EFFORTS, "xhigh")
            if version == (5, 2) or "codex-max" in model_name
            else _STANDARD_EFFORTS
        )
    if version == (5, 0):
        return None
    return ("none", *_STANDARD_EFFORTS) if version == (5, 1) else ("none", *_STANDARD_EFFORTS, "xhigh")


def _infer_openai_levels(model_name: str, model: Model) -> ReasoningLevels:
    if "deep-research" in model_name:
        return ("medium",)
    if "o1-mini" in model_name:
        return ()
    if (gpt5_levels := _infer_gpt5_levels(model_name)) is not None:
        return gpt5_levels
    is_supported_by_effort = {
        "none": model.release_date >= _NONE_EFFORT_RELEASE_DATE,
        "minimal": parse_gpt_version(model_name) == (5, 0),
        "xhigh": model.release_date >= _XHIGH_EFFORT_RELEASE_DATE,
    }
    return tuple(effort for effort in _ALL_EFFORTS if is_supported_by_effort.get(effort, True))


def _infer_router_levels(model_name: str, _model: Model) -> ReasoningLevels:
    gpt5_levels = _infer_gpt5_levels(model_name)
    return _ALL_EFFORTS if gpt5_levels is None else gpt5_levels


def _infer_messages_levels(model_name: str, model: Model) -> ReasoningLevels:
    version = parse_claude_version(model_name) or (0, 0)
    if version >= (4, 7):
        return (*_STANDARD_EFFORTS, "xhigh", "max")
    if version == (4, 6):
        return (*_STANDARD_EFFORTS, "max")
    if version == (4, 5) and "opus" in model_name:
        return _STANDARD_EFFORTS
    return {"high": compute_high_budget(model), "max": compute_max_budget(model)}


def _infer_gemini_levels(model_name: str, _model: Model) -> ReasoningLevels:
    if parse_gemini_version(model_name) == (2, 5):
        return {"high": HIGH_BUDGET_TOKENS, "max": 32_768 if "pro" in model_name else 24_576}
    if contains_any(model_name, "gemma", "flash-image"):
        return ("minimal", "high")
    if "gemini-3" not in model_name:
        return ("low", "high")
    if "pro-image" in model_name:
        return ("high",)
    return ("minimal", *_STANDARD_EFFORTS) if "flash" in model_name else _STANDARD_EFFORTS


def _infer_gateway_levels(model_name: str, model: Model) -> ReasoningLevels:
    if "claude" in model_name:
        return _infer_messages_levels(model_name, model)
    if model_name.startswith("google/"):
        return (
            _infer_gemini_levels(model_name, model)
            if parse_gemini_version(model_name) == (2, 5)
            else ("low", "high")
        )
    return _infer_router_levels(model_name, model)


def _infer_copilot_levels(model_name: str, model: Model) -> ReasoningLevels:
    if "gemini" in model_name:
        return ()
    version = parse_gpt_version(model_name)
    supports_xhigh = version >= (5, 2) or (
        version >= (5, 0) and model.release_date >= _XHIGH_EFFORT_RELEASE_DATE
    )
    return (*_STANDARD_EFFORTS, "xhigh") if supports_xhigh or "codex-max" in model_name else _STANDARD_EFFORTS


def _infer_compatible_levels(model_name: str, _model: Model) -> ReasoningLevels:
    return (*_STANDARD_EFFORTS, "max") if "deepseek-v4" in model_name else _STANDARD_EFFORTS


_LEVEL_INFERENCE_FUNCTIONS: Final[Mapping[ReasoningLevelsName, Callable[[str, Model], ReasoningLevels]]] = {
    "none": lambda _model_name, _model: (),
    "openai": _infer_openai_levels,
    "messages": _infer_messages_levels,
    "gemini": _infer_gemini_levels,
    "compatible": _infer_compatible_levels,
    "bedrock": lambda model_name, model: (
        _infer_messages_levels(model_name, model) if "claude" in model_name else _STANDARD_EFFORTS
    ),
    "openrouter": lambda model_name, model: (
        _infer_router_levels(model_name, model)
        if contains_any(model_name, "gpt", "openai/")
        else _STANDARD_EFFORTS
    ),
    "cloudflare": lambda model_name, model: (
        _infer_openai_levels(model_name, model) if "openai/" in model_name else _STANDARD_EFFORTS
    ),
    "gateway": _infer_gateway_levels,
    "copilot": _infer_copilot_levels,
    "groq": lambda _model_name, _model: ("none", *_STANDARD_EFFORTS),
    "mistral": lambda model_name, _model: (
        ("high",) if contains_any(model_name, *_MISTRAL_REASONING_MODELS) else ()
    ),
}


def infer_reasoning_levels(model_name: str, package: str, model: Model) -> ReasoningLevels:
    """Return the reasoning levels for a model whose catalog entry lists none."""
    levels_name = get_provider_spec(package).reasoning_levels
    if contains_any(model_name, "glm-5.2", "glm-5-2", "glm-5p2") and package in (
        OPENROUTER_PACKAGE,
        COMPATIBLE_PACKAGE,
        "anthropic",
    ):
        return ("high", "xhigh" if package == OPENROUTER_PACKAGE else "max")
    if contains_any(model_name, "kimi", "k2p") and levels_name == "messages":
        return (*_STANDARD_EFFORTS, "xhigh", "max")
    if contains_any(model.id.lower(), *_FIXED_REASONING_MODELS):
        return ()
    if "grok-3-mini" in model_name:
        return ("low", "high")
    return _LEVEL_INFERENCE_FUNCTIONS[levels_name](model_name, model)


def build_variants(model: Model, reasoning_options: Sequence[Any] | None) -> dict[str, JsonObject]:
    """Return the variants that the catalog's `reasoning_options` describe, or else the inferred ones.

    An empty list means that reasoning is not configurable. Entries of an unknown type are skipped.
    """
    if not reasoning_options and (reasoning_options is not None or not model.capabilities.reasoning):
        return {}
    model_name, package = get_match_name(model), normalize_package_name(model.api.npm)
    reasoning_format = _REASONING_FORMATS[get_provider_spec(package).reasoning_format]
    controls = {
        str(control.get("type")): control
        for control in reasoning_options or ()
        if isinstance(control, Mapping)
    }
    if "effort" in controls:
        return _encode_levels(_parse_efforts(controls["effort"]), reasoning_format, model_name, model)
    catalog_variants = _build_budget_and_toggle_variants(controls, reasoning_format, model_name, model)
    if catalog_variants or not model.capabilities.reasoning:
        return catalog_variants
    if "minimax-m3" in model_name and package in ("anthropic", COMPATIBLE_PACKAGE):
        return {"none": {"thinking": {"type": "disabled"}}, "thinking": {"thinking": {"type": "adaptive"}}}
    return _encode_levels(
        infer_reasoning_levels(model_name, package, model), reasoning_format, model_name, model
    )


def _parse_efforts(control: JsonObject) -> ReasoningLevels:
    values = control.get("values")
    effort_values = values if isinstance(values, (list, tuple)) else ()
    return tuple(value or "none" for value in effort_values if value is None or isinstance(value, str))


def _parse_budgets(control: JsonObject, model: Model) -> ReasoningLevels:
    min_tokens, max_tokens = control.get("min"), control.get("max")
    max_budget = (
        min(int(max_tokens), compute_max_budget(model))
        if isinstance(max_tokens, (int, float))
        else compute_max_budget(model)
    )
    high_budget = max((max_budget + 1) // 2, int(min_tokens) if isinstance(min_tokens, (int, float)) else 0)
    return {"high": min(high_budget, max_budget), "max": max_budget}


def _build_budget_and_toggle_variants(
    controls: Mapping[str, JsonObject], reasoning_format: ReasoningFormat, model_name: str, model: Model
) -> dict[str, JsonObject]:
    budget_control = controls.get("budget_tokens")
    variants = (
        {}
        if budget_control is None
        else _encode_levels(_parse_budgets(budget_control, model), reasoning_format, model_name, model)
    )
    if "toggle" in controls and reasoning_format.disabling_options and reasoning_format.enabling_options:
        return {
            "none": reasoning_format.disabling_options,
            "high": reasoning_format.enabling_options,
            **variants,
        }
    return variants


def _encode_levels(
    levels: ReasoningLevels, reasoning_format: ReasoningFormat, model_name: str, model: Model
) -> dict[str, JsonObject]:
    if isinstance(levels, tuple):
        return (
            {level: reasoning_format.encode_effort(level, model_name, model) for level in levels}
            if reasoning_format.encode_effort
            else {}
        )
    return {
        level: options
        for level, budget_tokens in levels.items()
        if budget_tokens > 0
        and reasoning_format.encode_budget
        and (options := reasoning_format.encode_budget(budget_tokens, model_name))
    }
