"""Translation of the portable settings `reasoning`, `stop`, `seed` and `cache` for one model."""

from collections.abc import Mapping
from typing import Final

from attrs import evolve

from ..changes import Change
from ..ids import ANTHROPIC_MESSAGES, BEDROCK_CONVERSE, COHERE_CHAT, GEMINI_PROTOCOL, OPENAI_CHAT
from ..jsontext import as_object
from ..jsonvalue import EMPTY_OBJECT, JsonObject
from ..request import Settings, check_stop_sequences
from .family import ModelFeatures, ModelMatcher
from .profile import NOVA_2_MATCHER, ModelProfile

_LEVEL_RANKS: Final = {"minimal": 1, "low": 2, "medium": 3, "high": 4, "thinking": 4, "xhigh": 5, "max": 6}
# The maximum count of stop sequences, from each API reference. Messages documents no maximum.
_MAX_STOP_SEQUENCE_COUNTS: Final[Mapping[str, int]] = {
    OPENAI_CHAT: 4,
    BEDROCK_CONVERSE: 4,
    GEMINI_PROTOCOL: 5,
    COHERE_CHAT: 5,
    ANTHROPIC_MESSAGES: 1024,
}


def _make_reasoning_chat_matcher(provider_prefix: str, *names: str) -> ModelMatcher:
    return ModelMatcher(
        protocols=(OPENAI_CHAT,),
        names=names,
        predicate=lambda features: (
            features.has_reasoning and features.model.provider_id.startswith(provider_prefix)
        ),
    )


_THINKING_DISABLED_OPTIONS: Final[JsonObject] = {"thinking": {"type": "disabled"}, "reasoningEffort": None}
# The options that disable reasoning for models that have a toggle in the catalog and no `none` variant.
_REASONING_DISABLING_RULES: Final[tuple[tuple[ModelMatcher, JsonObject], ...]] = (
    (NOVA_2_MATCHER, EMPTY_OBJECT),
    (_make_reasoning_chat_matcher("deepseek", "deepseek-v4", "deepseek-flash"), _THINKING_DISABLED_OPTIONS),
    (_make_reasoning_chat_matcher("moonshotai", "kimi-k2.5", "kimi-k2.6"), _THINKING_DISABLED_OPTIONS),
    (_make_reasoning_chat_matcher("alibaba", "qwen3.5", "qwen3.6"), {"enableThinking": False}),
)


def select_reasoning_options(profile: ModelProfile, level: str, changes: list[Change]) -> JsonObject:
    """Return the options of the model's level that is nearest to `level`. A tie selects the higher one.

    Without a `none` variant, `none` applies over `defaults.small_settings`, which minimizes reasoning.
    """
    model = profile.features.model
    if level in model.variants:
        return model.variants[level]
    if level == "none":
        for matcher, options in _REASONING_DISABLING_RULES:
            if matcher.matches_model(profile.features):
                return options
        if not _can_disable_reasoning(profile):
            detail = f"{model.ref} has no reasoning level 'none', so its lowest setting is used."
            changes.append(Change("reasoning-level", detail))
        return EMPTY_OBJECT
    level_names = [name for name in model.variants if name in _LEVEL_RANKS]
    if not level_names:
        changes.append(Change("reasoning-level", f"Dropped reasoning={level!r}: {model.ref} has no levels."))
        return EMPTY_OBJECT
    rank = _LEVEL_RANKS[level]
    nearest_level = min(level_names, key=lambda name: (abs(_LEVEL_RANKS[name] - rank), -_LEVEL_RANKS[name]))
    detail = f"reasoning changed from {level!r} to {nearest_level!r}, the nearest level of {model.ref}."
    changes.append(Change("reasoning-level", detail))
    return model.variants[nearest_level]


def _can_disable_reasoning(profile: ModelProfile) -> bool:
    features = profile.features
    if features.claude_version:
        return features.claude_version < (5, 0)
    options = profile.defaults.small_settings.options
    return (
        not features.has_reasoning
        or as_object(options.get("thinkingConfig")).get("thinkingBudget") == 0
        or as_object(options.get("thinking")).get("type") == "disabled"
    )


def resolve_stop_sequences(features: ModelFeatures, settings: Settings, changes: list[Change]) -> Settings:
    """Move `stopSequences` to `client_stop` if the server would reject it. Raises `InvalidRequest`."""
    options = dict(settings.options)
    stop_option = options.pop("stopSequences")
    sequences = tuple(stop_option) if isinstance(stop_option, (list, tuple)) else (stop_option,)
    check_stop_sequences(sequences)
    if not sequences:
        return evolve(settings, options=options)
    if _supports_stop_sequences(features, sequences):
        return evolve(settings, options={**options, "stopSequences": sequences})
    detail = f"The client applies the stop sequences, because {features.model.ref} does not accept them."
    changes.append(Change("client-stop", detail))
    return evolve(settings, options=options, client_stop=sequences)


def _supports_stop_sequences(features: ModelFeatures, sequences: tuple[str, ...]) -> bool:
    if len(sequences) > _MAX_STOP_SEQUENCE_COUNTS.get(features.protocol, 0):
        return False
    if features.claude_version or features.protocol == ANTHROPIC_MESSAGES:
        return not any(sequence.isspace() for sequence in sequences)
    # OpenAI's and xAI's reasoning models reject `stop`.
    return not (features.is_openai_reasoning or ("grok" in features.name and features.has_reasoning))


def rename_seed_option(features: ModelFeatures, settings: Settings) -> Settings:
    """Rename `seed` to `random_seed` for Mistral's API, which rejects unknown fields."""
    if features.package != "mistral":
        return settings
    options = {"random_seed" if name == "seed" else name: value for name, value in settings.options.items()}
    return evolve(settings, options=options)


def remove_gateway_caching(options: JsonObject) -> JsonObject:
    """Remove the option with which Vercel's gateway adds cache markers itself."""
    namespaces = as_object(options["providerOptions"])
    if "caching" not in (gateway := as_object(namespaces.get("gateway"))):
        return options
    other_fields = {name: value for name, value in gateway.items() if name != "caching"}
    return {**options, "providerOptions": {**namespaces, "gateway": other_fields}}
