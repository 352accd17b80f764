"""Model families and versions, and the rule types that match on them."""

import re
from collections.abc import Callable
from typing import Final

from attrs import field, frozen
from msgspec import Struct

from ..ids import ANTHROPIC_MESSAGES, BEDROCK_CONVERSE, OPENAI_CHAT, OPENAI_RESPONSES
from ..jsonvalue import EMPTY_OBJECT, JsonObject
from ..model import Model, Route
from ..record import Record
from ..request import Settings
from ..wire.dialect import DialectOverrides

type Version = tuple[int, int]

# Values for `ModelMatcher.protocols`, which rules concatenate.
CHAT_PROTOCOLS: Final = (OPENAI_CHAT,)
RESPONSES_PROTOCOLS: Final = (OPENAI_RESPONSES,)
MESSAGES_PROTOCOLS: Final = (ANTHROPIC_MESSAGES,)
BEDROCK_PROTOCOLS: Final = (BEDROCK_CONVERSE,)

OPENROUTER_PACKAGE: Final = "@openrouter/ai-sdk-provider"
COMPATIBLE_PACKAGE: Final = "openai-compatible"
# The version assumed for a Claude id without one, such as `claude-opus-latest`.
DEFAULT_CLAUDE_VERSION: Final[Version] = (5, 0)

_FAMILY_NAME_PATTERN: Final = re.compile(
    r"claude|gpt|gem[im]|deepseek|qwen|kimi|stral|glm|grok|llama|minimax|nova"
)
# A minor version has one or two digits. A longer number is a date, as in `claude-sonnet-4-20250514`.
_CLAUDE_VERSION_PATTERN: Final = re.compile(
    r"(?:claude|opus|sonnet|haiku|fable|mythos)-+(\d)(?:[.-]?(\d{1,2}))?(?!\d)"
)
_GPT_VERSION_PATTERN: Final = re.compile(r"gpt-?(\d)(?:[.-]?(\d)(?![\db]))?(?!\d)")
_O_SERIES_PATTERN: Final = re.compile(r"(?:^|[/ .])(?:o[1-9](?![^- ])|codex-mini|gpt-daybreak)")
_GEMINI_VERSION_PATTERN: Final = re.compile(r"gemini-(\d)(?:[.-](\d)(?!\d))?")


def get_match_name(model: Model) -> str:
    """Return the lower-case wire id, plus the local id and family if it is a deployment name or an ARN."""
    wire_id = model.api.id.lower()
    return wire_id if _FAMILY_NAME_PATTERN.search(wire_id) else f"{wire_id} {model.id} {model.family}".lower()


def contains_any(text: str, *substrings: str) -> bool:
    """Return whether `text` contains any of `substrings`."""
    return any(map(text.__contains__, substrings))


def _parse_version(pattern: re.Pattern[str], model_name: str) -> Version | None:
    version_match = pattern.search(model_name)
    return (int(version_match[1]), int(version_match[2] or 0)) if version_match else None


def parse_claude_version(model_name: str) -> Version | None:
    """Return the version of a Claude model, or `None` for any other model."""
    return (
        (_parse_version(_CLAUDE_VERSION_PATTERN, model_name) or DEFAULT_CLAUDE_VERSION)
        if "claude" in model_name
        else None
    )


def parse_gpt_version(model_name: str) -> Version:
    """Return the version of a numbered GPT model, or `(0, 0)`."""
    return _parse_version(_GPT_VERSION_PATTERN, model_name) or (0, 0)


def parse_gemini_version(model_name: str) -> Version:
    """Return the version of a Gemini model, or `(0, 0)`. An alias such as `gemini-flash-latest` is 3.0."""
    return (
        (_parse_version(_GEMINI_VERSION_PATTERN, model_name) or (3, 0)) if "gemini" in model_name else (0, 0)
    )


class ModelFeatures(Struct, frozen=True):
    """The model attributes that rules match on.

    `is_openai_reasoning` is true for an o-series model, and for a reasoning GPT of version 5 or later.
    """

    model: Model
    name: str
    protocol: str
    package: str
    claude_version: Version | None
    is_openai_reasoning: bool

    @property
    def has_reasoning(self) -> bool:
        """Whether the model supports reasoning."""
        return self.model.capabilities.reasoning or self.is_openai_reasoning


def build_features(route: Route) -> ModelFeatures:
    """Return the features of the route's model."""
    model = route.model
    name = get_match_name(model)
    has_reasoning_name = (parse_gpt_version(name) >= (5, 0) and "gpt-5-chat" not in name) or bool(
        _O_SERIES_PATTERN.search(name)
    )
    # A model defined only in the config has no release date, and its capabilities are only defaults.
    is_openai_reasoning = has_reasoning_name and (model.capabilities.reasoning or not model.release_date)
    return ModelFeatures(
        model, name, route.protocol, route.package, parse_claude_version(name), is_openai_reasoning
    )


class ModelMatcher(Struct, frozen=True, kw_only=True):
    """The condition of a rule. Each field that is set must match, by any one of its entries.

    The model's name must contain a substring from `names`, and none from `excluded_names`.
    """

    protocols: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    excluded_names: tuple[str, ...] = ()
    predicate: Callable[[ModelFeatures], object] | None = None

    def matches_model(self, features: ModelFeatures) -> bool:
        """Return whether `features` satisfies the condition."""
        return (
            (not self.protocols or features.protocol in self.protocols)
            and (not self.names or contains_any(features.name, *self.names))
            and not contains_any(features.name, *self.excluded_names)
            and (self.predicate is None or bool(self.predicate(features)))
        )


@frozen(eq=False, repr=False)
class ModelRule(Record):
    """A provider's or package's overrides for the models that `matcher` selects (default: all).

    These rules apply after the protocol and family rules, and a later rule takes precedence.
    """

    matcher: ModelMatcher = field(factory=ModelMatcher)
    dialect: DialectOverrides | None = field(default=None, kw_only=True)
    sampling: Settings | None = field(default=None, kw_only=True)
    # Default options for every call, and for all but small calls. `None` removes an earlier rule's option.
    options: JsonObject = field(default=EMPTY_OBJECT, kw_only=True)
    thinking_options: JsonObject = field(default=EMPTY_OBJECT, kw_only=True)
    # The options that minimize thinking in a small call, for a model without a low-effort variant.
    small_options: JsonObject = field(default=EMPTY_OBJECT, kw_only=True)
    supports_top_k: bool = field(default=False, kw_only=True)
    supports_cache_key: bool = field(default=False, kw_only=True)
    rejects_sampling: bool = field(default=False, kw_only=True)
    # Thinking is enabled by default, and the host rejects a forced tool unless it is disabled.
    rejects_forced_tool_while_thinking: bool = field(default=False, kw_only=True)


def supports_reasoning(features: ModelFeatures) -> bool:
    """Return whether the model supports reasoning."""
    return features.has_reasoning


def supports_structured_output(features: ModelFeatures) -> bool:
    """Return whether the catalog lists structured output for the model."""
    return features.model.capabilities.structured_output


def has_fixed_temperature(features: ModelFeatures) -> bool:
    """Return whether the model lacks the `temperature` capability."""
    return not features.model.capabilities.temperature


def is_openai_reasoning_model(features: ModelFeatures) -> bool:
    """Return whether the model is one of OpenAI's reasoning models."""
    return features.is_openai_reasoning


def needs_medium_effort(features: ModelFeatures) -> bool:
    """Return whether to default to `medium` effort. GPT-5.1 and later reason only if an effort is sent."""
    variants = features.model.variants
    return (
        features.is_openai_reasoning
        and parse_gpt_version(features.name)[0] == 5
        and "gpt-5-pro" not in features.name
        and (not variants or "medium" in variants)
    )


def is_gemini_3_or_later(features: ModelFeatures) -> bool:
    """Return whether the model is a Gemini of version 3 or later."""
    return parse_gemini_version(features.name) >= (3, 0)


def is_reasoning_gemini_3(features: ModelFeatures) -> bool:
    """Return whether the model is a Gemini 3 that can reason."""
    return features.has_reasoning and "gemini-3" in features.name


def is_reasoning_gemini_2_5(features: ModelFeatures) -> bool:
    """Return whether the model is a Gemini 2.5 that can reason."""
    return features.has_reasoning and parse_gemini_version(features.name) == (2, 5)


def make_min_claude_version_predicate(major: int, minor: int) -> Callable[[ModelFeatures], bool]:
    """Return a predicate that matches Claude models of version `major.minor` or later."""
    return lambda features: features.claude_version is not None and features.claude_version >= (major, minor)
