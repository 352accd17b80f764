"""Dialect rules by protocol and model family. All matching rules apply, and later ones take precedence."""

from collections.abc import Iterable
from typing import Final
from urllib.parse import urlsplit

from ..ids import (
    ANTHROPIC_MESSAGES,
    BEDROCK_CONVERSE,
    COHERE_CHAT,
    GEMINI_PROTOCOL,
    OPENAI_CHAT,
    OPENAI_RESPONSES,
)
from ..model import MODALITIES, Route
from ..providers.packages import (
    GRAMMAR_SCHEMA_OVERRIDES,
    MISTRAL_HISTORY_OVERRIDES,
    MOONSHOT_SCHEMA_OVERRIDES,
    PLAIN_SCHEMA_RULES,
    get_host_dialect,
)
from ..wire.dialect import IMAGE_TYPES, OFFICE_FORMATS, Dialect, DialectOverrides
from .family import (
    BEDROCK_PROTOCOLS,
    CHAT_PROTOCOLS,
    COMPATIBLE_PACKAGE,
    MESSAGES_PROTOCOLS,
    RESPONSES_PROTOCOLS,
    ModelFeatures,
    ModelMatcher,
    is_gemini_3_or_later,
    is_openai_reasoning_model,
    make_min_claude_version_predicate,
    supports_reasoning,
    supports_structured_output,
)

_CLAUDE_NAMES: Final = ("claude",)
_MISTRAL_NAMES: Final = (
    "mistral",
    "devstral",
    "codestral",
    "pixtral",
    "mixtral",
    "ministral",
    "magistral",
    "voxtral",
)
_IMAGE_MODALITIES: Final = frozenset({"image"})
_IMAGE_AND_PDF_MODALITIES: Final = frozenset({"image", "pdf"})
# Text files are inlined as text, which every model supports.
_MEDIA_MODALITIES: Final = MODALITIES - {"text"}
_GEMINI_SCHEMA_OVERRIDES: Final[DialectOverrides] = {
    "schema_rules": ("object-root", "inline-refs", "draft-2020", "gemini-json"),
    "output_rules": ("inline-refs", "draft-2020", "gemini-json"),
}
# A proxy passes the schema to Gemini's older field, which accepts only a subset of OpenAPI.
_PROXIED_GEMINI_SCHEMA_OVERRIDES: Final[DialectOverrides] = {
    "schema_rules": ("object-root", "gemini-subset"),
    "output_rules": ("gemini-subset",),
}
_GEMINI_FILE_OVERRIDES: Final[DialectOverrides] = {
    "media_types": IMAGE_TYPES | {"image/heic", "image/heif"},
    "url_schemes": frozenset({"http", "https", "gs"}),
}
_BEDROCK_FILE_OVERRIDES: Final[DialectOverrides] = {
    "media_types": IMAGE_TYPES.union(OFFICE_FORMATS),
    "url_schemes": frozenset({"s3"}),
}
# From Claude's vision guide. Its byte limits apply to base64, which has 4 characters for 3 bytes.
_CLAUDE_IMAGE_LIMITS: Final[DialectOverrides] = {
    "max_image_bytes": (10 << 20) * 3 // 4,
    "max_image_pixels": 8000,
    "max_images": 100,
    "max_pixels_with_many_images": 2000,
}
_SINGLE_SYSTEM_MESSAGE_FAMILIES: Final = (
    "qwen",
    "qwq",
    "gemma",
    "llama",
    "minimax",
    "nemotron",
    "ornith",
    "smollm",
    "gguf",
)


def _has_interleaved_reasoning(features: ModelFeatures) -> bool:
    return features.model.capabilities.interleaved == "reasoning_content"


def _supports_bedrock_caching(features: ModelFeatures) -> bool:
    """Return whether Bedrock accepts a cache point. It rejects one for Claude models that predate caching."""
    return make_min_claude_version_predicate(3, 7)(features) or "3-5-haiku" in features.name


_DIALECT_RULES: Final[tuple[tuple[ModelMatcher, DialectOverrides], ...]] = (
    # Protocols.
    (
        ModelMatcher(),
        {
            "modalities": _MEDIA_MODALITIES,
            "schema_rules": PLAIN_SCHEMA_RULES,
            "output_rules": PLAIN_SCHEMA_RULES[1:],
        },
    ),
    (
        ModelMatcher(protocols=RESPONSES_PROTOCOLS),
        {"modalities": _IMAGE_AND_PDF_MODALITIES, "id_length": 64},
    ),
    (
        ModelMatcher(protocols=(ANTHROPIC_MESSAGES, BEDROCK_CONVERSE)),
        {
            "id_format": "word",
            "id_length": 64,
            "schema_rules": ("object-root", "draft-2020", "alias-properties"),
            "output_rules": ("draft-2020", "claude-output"),
        },
    ),
    (
        ModelMatcher(protocols=MESSAGES_PROTOCOLS),
        {"modalities": _IMAGE_AND_PDF_MODALITIES, "cache_marker": "cache_control"},
    ),
    (ModelMatcher(protocols=BEDROCK_PROTOCOLS), {"dummy_tool": True}),
    (ModelMatcher(protocols=(GEMINI_PROTOCOL,)), {"id_length": 256, **_GEMINI_SCHEMA_OVERRIDES}),
    (ModelMatcher(protocols=(COHERE_CHAT,)), {"modalities": _IMAGE_MODALITIES, "id_length": 256}),
    # A model that only the config defines may be on llama.cpp, under any provider id.
    (
        ModelMatcher(
            protocols=CHAT_PROTOCOLS + RESPONSES_PROTOCOLS + MESSAGES_PROTOCOLS,
            excluded_names=_CLAUDE_NAMES,
            predicate=lambda features: not (features.model.release_date or features.is_openai_reasoning),
        ),
        GRAMMAR_SCHEMA_OVERRIDES,
    ),
    # Model families, on any host.
    (
        ModelMatcher(protocols=CHAT_PROTOCOLS + RESPONSES_PROTOCOLS, names=_CLAUDE_NAMES),
        {"schema_rules": (*PLAIN_SCHEMA_RULES, "alias-properties")},
    ),
    # A gateway may forward the body unchanged, and OpenAI rejects `max_tokens` for these models.
    (
        ModelMatcher(
            protocols=CHAT_PROTOCOLS,
            predicate=lambda features: (
                features.is_openai_reasoning and features.package == COMPATIBLE_PACKAGE
            ),
        ),
        {"output_limit_field": "max_completion_tokens"},
    ),
    (ModelMatcher(protocols=CHAT_PROTOCOLS, names=("@cf/",)), {"string_content": True}),
    (ModelMatcher(names=("gpt", "openai")), {"vendor": "openai"}),
    (ModelMatcher(predicate=is_openai_reasoning_model), {"vendor": "openai", "reasoning_model": True}),
    (ModelMatcher(names=_CLAUDE_NAMES), {"vendor": "anthropic", "id_format": "word"}),
    (ModelMatcher(protocols=BEDROCK_PROTOCOLS, names=("nova",)), {"vendor": "amazon"}),
    (ModelMatcher(protocols=BEDROCK_PROTOCOLS, names=("palmyra",)), {"vendor": "writer"}),
    (ModelMatcher(names=_MISTRAL_NAMES), MISTRAL_HISTORY_OVERRIDES),
    (ModelMatcher(names=("gemma", "llama-2", "llama2", *_MISTRAL_NAMES)), {"merge_user_turns": True}),
    (
        ModelMatcher(protocols=CHAT_PROTOCOLS + RESPONSES_PROTOCOLS + MESSAGES_PROTOCOLS, names=("gemini",)),
        _PROXIED_GEMINI_SCHEMA_OVERRIDES,
    ),
    (ModelMatcher(protocols=(GEMINI_PROTOCOL,), predicate=is_gemini_3_or_later), {"sign_calls": True}),
    # LiteLLM embeds Gemini's thought signature in the tool call id.
    (ModelMatcher(protocols=CHAT_PROTOCOLS, names=("gemini",)), {"id_length": 1 << 20}),
    # Kimi's call ids contain the tool's name, and its tool calling degrades if they are rewritten.
    (ModelMatcher(protocols=CHAT_PROTOCOLS, names=("kimi",)), {"id_length": 256}),
    (ModelMatcher(names=("kimi",)), MOONSHOT_SCHEMA_OVERRIDES),
    (
        ModelMatcher(protocols=CHAT_PROTOCOLS, predicate=_has_interleaved_reasoning),
        {"reasoning_field": "reasoning_content"},
    ),
    (
        ModelMatcher(protocols=MESSAGES_PROTOCOLS, names=("deepseek", "kimi", "minimax", "glm")),
        {"reasoning_field": "thinking"},
    ),
    # An open model's chat template may reject a second system message.
    (
        ModelMatcher(protocols=CHAT_PROTOCOLS + RESPONSES_PROTOCOLS, names=_SINGLE_SYSTEM_MESSAGE_FAMILIES),
        {"single_system": True},
    ),
    # These reject a Converse turn that contains both tool results and text.
    (
        ModelMatcher(protocols=BEDROCK_PROTOCOLS, names=("llama", "command", "jamba", "palmyra")),
        {"assistant_after_results": True},
    ),
    # Media types and URLs.
    (ModelMatcher(protocols=(GEMINI_PROTOCOL,)), _GEMINI_FILE_OVERRIDES),
    (ModelMatcher(protocols=CHAT_PROTOCOLS, names=("gemini",)), _GEMINI_FILE_OVERRIDES),
    (ModelMatcher(protocols=BEDROCK_PROTOCOLS), _BEDROCK_FILE_OVERRIDES),
    (ModelMatcher(protocols=CHAT_PROTOCOLS), {"url_modalities": _IMAGE_AND_PDF_MODALITIES | {"video"}}),
    # Image limits.
    (ModelMatcher(names=_CLAUDE_NAMES), _CLAUDE_IMAGE_LIMITS),
    (
        ModelMatcher(names=_CLAUDE_NAMES, predicate=lambda features: features.model.limit.context > 200_000),
        {"max_images": 600},
    ),
    (
        ModelMatcher(
            names=_CLAUDE_NAMES, predicate=lambda features: features.model.provider_id != "anthropic"
        ),
        {"max_image_bytes": (5 << 20) * 3 // 4, "max_images": 100},
    ),
    (
        ModelMatcher(protocols=BEDROCK_PROTOCOLS),
        {"max_image_bytes": (5 << 20) * 3 // 4, "max_image_pixels": 8000},
    ),
    # xAI returns 400 for a GIF, also through routers. Source: pydantic-ai's Grok profile.
    (
        ModelMatcher(protocols=CHAT_PROTOCOLS + RESPONSES_PROTOCOLS, names=("grok",)),
        {"media_types": IMAGE_TYPES - {"image/gif"}},
    ),
    # Converse accepts video only for Amazon's models, and no document for GPT.
    # Source: pydantic-ai's Bedrock provider, which cites live calls and AWS's model cards.
    (
        ModelMatcher(protocols=BEDROCK_PROTOCOLS, excluded_names=("amazon", "nova", "arn:")),
        {"modalities": _MEDIA_MODALITIES - {"video"}},
    ),
    (
        ModelMatcher(protocols=BEDROCK_PROTOCOLS, predicate=is_openai_reasoning_model),
        {"modalities": _IMAGE_MODALITIES},
    ),
    # Files in tool results.
    (
        ModelMatcher(protocols=MESSAGES_PROTOCOLS, names=_CLAUDE_NAMES),
        {"result_modalities": _IMAGE_AND_PDF_MODALITIES},
    ),
    (
        ModelMatcher(protocols=BEDROCK_PROTOCOLS, names=_CLAUDE_NAMES),
        {"result_modalities": _IMAGE_AND_PDF_MODALITIES},
    ),
    # Nova rejects a binary document in a tool result. Source: pydantic-ai's Bedrock provider.
    (ModelMatcher(protocols=BEDROCK_PROTOCOLS, names=("nova",)), {"result_modalities": _IMAGE_MODALITIES}),
    # A function response accepts only PNG, JPEG and WebP images. Source: Gemini's function calling guide.
    (
        ModelMatcher(protocols=(GEMINI_PROTOCOL,)),
        {"result_excluded_types": frozenset({"image/gif", "image/heic", "image/heif"})},
    ),
    (
        ModelMatcher(protocols=(GEMINI_PROTOCOL,), predicate=is_gemini_3_or_later),
        {"result_modalities": _IMAGE_AND_PDF_MODALITIES},
    ),
    # Cache markers.
    (
        ModelMatcher(protocols=BEDROCK_PROTOCOLS, predicate=_supports_bedrock_caching),
        {"cache_marker": "cachePoint"},
    ),
    # Tool choice. Sources: botocore's `ToolChoice` documentation, and strands-agents/harness-sdk#1241.
    (
        ModelMatcher(
            protocols=BEDROCK_PROTOCOLS,
            names=("llama", "command", "jamba", "palmyra", "deepseek.r1", *_MISTRAL_NAMES),
        ),
        {"strictest_tool_choice": "auto"},
    ),
    (
        ModelMatcher(protocols=BEDROCK_PROTOCOLS, names=("mistral-large",)),
        {"strictest_tool_choice": "required"},
    ),
    # Streaming. Source: `supports_native_streaming` in LiteLLM's model table.
    (
        ModelMatcher(protocols=RESPONSES_PROTOCOLS, names=("gpt-5-pro", "o1-pro")),
        {"streams_by_default": False},
    ),
    # Structured output. Source of Claude's limits: Anthropic's guide, "Schema complexity limits".
    (ModelMatcher(names=_CLAUDE_NAMES), {"limits_output_properties": True}),
    (
        ModelMatcher(
            protocols=(OPENAI_CHAT, OPENAI_RESPONSES, COHERE_CHAT),
            excluded_names=_CLAUDE_NAMES,
            predicate=supports_structured_output,
        ),
        {"native_output": True},
    ),
    (
        ModelMatcher(protocols=(GEMINI_PROTOCOL,), names=("gemini",), excluded_names=("image", "tts")),
        {"native_output": True},
    ),
    (
        ModelMatcher(
            protocols=(GEMINI_PROTOCOL,), excluded_names=("image", "tts"), predicate=is_gemini_3_or_later
        ),
        {"native_output_with_tools": True},
    ),
    # Reasoning.
    (ModelMatcher(protocols=RESPONSES_PROTOCOLS, predicate=supports_reasoning), {"reasoning_model": True}),
    # On Converse, `reasoningConfig` is a field of Nova only. An ARN may not identify its model.
    # Sources: anomalyco/opencode#48195, and pydantic-ai's Bedrock provider.
    (
        ModelMatcher(protocols=BEDROCK_PROTOCOLS, excluded_names=("amazon", "nova", "arn:")),
        {"effort_field": "reasoning_effort"},
    ),
    (ModelMatcher(protocols=BEDROCK_PROTOCOLS, names=("gpt", "grok")), {"effort_field": "reasoning.effort"}),
    (ModelMatcher(protocols=BEDROCK_PROTOCOLS, names=("gpt-oss",)), {"effort_field": "reasoning_effort"}),
    (ModelMatcher(protocols=BEDROCK_PROTOCOLS, names=("qwen",)), {"effort_field": "reasoning_config"}),
)


def build_dialect(
    route: Route,
    features: ModelFeatures,
    provider_overrides: Iterable[DialectOverrides],
    user_overrides: Iterable[DialectOverrides],
) -> Dialect:
    """Return the route's dialect.

    In increasing precedence: the protocol and family rules, `provider_overrides`, the base URL's host,
    the provider's options, and `user_overrides`.
    """
    capabilities = route.model.capabilities
    dialect_fields: DialectOverrides = {"takes_tools": capabilities.toolcall}
    for overrides in (
        *(overrides for matcher, overrides in _DIALECT_RULES if matcher.matches_model(features)),
        *provider_overrides,
        get_host_dialect(urlsplit(route.base_url).hostname or ""),
        _read_option_overrides(route),
        *user_overrides,
    ):
        dialect_fields.update(overrides)
    modalities = frozenset(
        modality for modality in dialect_fields["modalities"] if modality in capabilities.input
    )
    dialect_fields["modalities"] = modalities
    dialect_fields["result_modalities"] = modalities.intersection(dialect_fields.get("result_modalities", ()))
    return Dialect(**dialect_fields)


def _read_option_overrides(route: Route) -> DialectOverrides:
    """Return the overrides for a LiteLLM proxy and for the `includeUsage` option."""
    options = route.provider.options
    dialect_fields: DialectOverrides = {}
    if options.get("litellmProxy") is True or "litellm" in f"{route.provider.id} {route.base_url}".lower():
        dialect_fields["dummy_tool"] = True
    if isinstance(options.get("includeUsage"), bool):
        dialect_fields["stream_usage"] = options["includeUsage"]
    return dialect_fields
