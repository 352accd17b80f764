"""Default sampling values, default options and setting constraints, by protocol and model family."""

from typing import Final

from ..ids import ANTHROPIC_MESSAGES, BEDROCK_CONVERSE, GEMINI_PROTOCOL, OPENAI_CHAT, OPENAI_RESPONSES
from ..jsonvalue import JsonObject
from ..request import Settings
from ..wire.fields import ENCRYPTED_REASONING_FIELD
from .family import (
    MESSAGES_PROTOCOLS,
    RESPONSES_PROTOCOLS,
    ModelMatcher,
    contains_any,
    has_fixed_temperature,
    is_reasoning_gemini_2_5,
    is_reasoning_gemini_3,
    make_min_claude_version_predicate,
    needs_medium_effort,
    supports_reasoning,
)

_GEMINI_NAMES_WITH_SAMPLING_DEFAULTS: Final = (
    "gemini-2.5",
    "gemini-3-flash",
    "gemini-3-pro",
    "gemini-3.1",
    "gemini-3.5-flash",
)

# The first matching rule applies. These are the values that each model's vendor recommends.
SAMPLING_DEFAULTS: Final = (
    (ModelMatcher(names=("claude",)), Settings()),
    (ModelMatcher(names=("qwen",)), Settings(0.55, 1.0)),
    (
        ModelMatcher(names=_GEMINI_NAMES_WITH_SAMPLING_DEFAULTS, excluded_names=("3.5-flash-lite",)),
        Settings(1.0, 0.95, 64),
    ),
    (ModelMatcher(names=("gemini", "glm-4.6", "glm-4.7", "north-mini-code")), Settings(1.0)),
    (ModelMatcher(names=("minimax-m2.", "minimax-m21", "minimax-m25")), Settings(1.0, 0.95, 40)),
    (ModelMatcher(names=("minimax-m2",)), Settings(1.0, 0.95, 20)),
    (ModelMatcher(names=("kimi-k2.5", "kimi-k2p5", "kimi-k2-5")), Settings(1.0, 0.95)),
    (
        ModelMatcher(
            names=("kimi-k2",),
            predicate=lambda features: contains_any(features.name, "thinking", "k2.", "k2p"),
        ),
        Settings(1.0),
    ),
    (ModelMatcher(names=("kimi-k2",)), Settings(0.6)),
    (ModelMatcher(names=("deepseek-v4-flash-0731", "deepseek-v4-flash:0731")), Settings(top_p=0.95)),
)

# Chat has no `top_k`, and a strict server rejects one.
TOP_K_MATCHERS: Final = (ModelMatcher(protocols=(GEMINI_PROTOCOL, ANTHROPIC_MESSAGES)),)

# Every matching rule applies, also to small calls.
BASE_OPTIONS: Final[tuple[tuple[ModelMatcher, JsonObject], ...]] = (
    (ModelMatcher(protocols=RESPONSES_PROTOCOLS), {"store": False}),
    (
        ModelMatcher(protocols=RESPONSES_PROTOCOLS, predicate=supports_reasoning),
        {"include": [ENCRYPTED_REASONING_FIELD]},
    ),
    (ModelMatcher(protocols=MESSAGES_PROTOCOLS, excluded_names=("claude",)), {"toolStreaming": False}),
)


# Every matching rule applies, except to small calls.
THINKING_OPTIONS: Final[tuple[tuple[ModelMatcher, JsonObject], ...]] = (
    (
        ModelMatcher(protocols=(OPENAI_CHAT, OPENAI_RESPONSES), predicate=needs_medium_effort),
        {"reasoningEffort": "medium"},
    ),
    (
        ModelMatcher(protocols=(GEMINI_PROTOCOL,), predicate=supports_reasoning),
        {"thinkingConfig": {"includeThoughts": True}},
    ),
    (
        ModelMatcher(protocols=(GEMINI_PROTOCOL,), predicate=is_reasoning_gemini_3),
        {"thinkingConfig": {"thinkingLevel": "high"}},
    ),
    (ModelMatcher(protocols=MESSAGES_PROTOCOLS, names=("minimax-m3",)), {"thinking": {"type": "adaptive"}}),
    (
        ModelMatcher(
            protocols=MESSAGES_PROTOCOLS, names=("kimi", "k2p", "moonshot"), predicate=supports_reasoning
        ),
        {"thinking": {"type": "adaptive", "display": "summarized"}, "effort": "high"},
    ),
    (
        ModelMatcher(protocols=MESSAGES_PROTOCOLS, predicate=make_min_claude_version_predicate(5, 1)),
        {"thinking": {"type": "adaptive"}},
    ),
    (
        ModelMatcher(protocols=(BEDROCK_CONVERSE,), predicate=make_min_claude_version_predicate(5, 1)),
        {"reasoningConfig": {"type": "adaptive"}},
    ),
)


# Options that minimize thinking in a small call, if no variant does. The first matching rule applies.
SMALL_CALL_OPTIONS: Final[tuple[tuple[ModelMatcher, JsonObject], ...]] = (
    # The Pro model cannot disable thinking, and its minimum budget is 128.
    (
        ModelMatcher(protocols=(GEMINI_PROTOCOL,), names=("pro",), predicate=is_reasoning_gemini_2_5),
        {"thinkingConfig": {"thinkingBudget": 128}},
    ),
    (
        ModelMatcher(
            protocols=(GEMINI_PROTOCOL,), excluded_names=("image",), predicate=is_reasoning_gemini_2_5
        ),
        {"thinkingConfig": {"thinkingBudget": 0}},
    ),
)


# Models that reject any sampling value. A config-defined model has only the capabilities that it declares,
# so a missing `temperature` capability is not a sufficient condition.
SAMPLING_REJECTION_MATCHERS: Final = (
    # Converse returns a ValidationException, at any effort. Source: pydantic-ai's Bedrock provider.
    ModelMatcher(protocols=(BEDROCK_CONVERSE,), names=("grok", "gpt-"), excluded_names=("gpt-oss",)),
    ModelMatcher(
        predicate=lambda features: (
            make_min_claude_version_predicate(4, 7)(features) and has_fixed_temperature(features)
        )
    ),
)

# Models whose thinking cannot be disabled, and that reject any forced tool.
FORCED_TOOL_REJECTION_MATCHERS: Final = (
    ModelMatcher(names=("claude-fable", "claude-mythos")),
    ModelMatcher(excluded_names=("haiku",), predicate=make_min_claude_version_predicate(5, 1)),
)
