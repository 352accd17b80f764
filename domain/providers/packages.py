"""One `ProviderSpec` for each provider or package that requires settings beyond its catalog entry.

The catalog identifies each model's API by an npm package. A key of `SPECS` is a provider id, a package name,
or both, and is matched exactly. Rules by protocol or model family are in `domain/transforms`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Final, Literal

from attrs import field, frozen
from msgspec import Struct

from ..ids import (
    ANTHROPIC_MESSAGES,
    BEDROCK_CONVERSE,
    COHERE_CHAT,
    GEMINI_PROTOCOL,
    OPENAI_CHAT,
    OPENAI_RESPONSES,
)
from ..jsonvalue import EMPTY_OBJECT, freeze_object
from ..record import Record
from ..request import Settings
from ..transforms.family import (
    CHAT_PROTOCOLS,
    COMPATIBLE_PACKAGE,
    OPENROUTER_PACKAGE,
    ModelMatcher,
    ModelRule,
    has_fixed_temperature,
    is_gemini_3_or_later,
    is_openai_reasoning_model,
    is_reasoning_gemini_2_5,
    is_reasoning_gemini_3,
    needs_medium_effort,
    parse_gpt_version,
    supports_reasoning,
    supports_structured_output,
)
from ..wire.dialect import DialectOverrides

# The keys of the tables in `domain/transforms/variants.py`.
type ReasoningFormatName = Literal[
    "chat",
    "responses",
    "messages",
    "gemini",
    "bedrock",
    "openrouter",
    "gateway",
    "copilot",
    "gitlab",
    "alibaba",
    "cohere",
    "none",
]
type ReasoningLevelsName = Literal[
    "none",
    "compatible",
    "openai",
    "messages",
    "gemini",
    "bedrock",
    "openrouter",
    "cloudflare",
    "gateway",
    "copilot",
    "groq",
    "mistral",
]

KEY_HEADERS: Final = frozenset(
    {"authorization", "x-api-key", "api-key", "x-goog-api-key", "cf-aig-authorization"}
)


@frozen(eq=False, repr=False)
class Package(Record):
    """How to call the models that the catalog assigns to one npm package.

    `protocol` is the wire protocol (default: OpenAI Chat), and `url` the default base URL. `key_header` is
    the header that contains the API key; the default, `authorization`, sends a bearer token. `headers` are
    added to every request. `loader` names the loader for providers that have none of their own.
    """

    protocol: str = OPENAI_CHAT
    url: str = ""
    key_header: str = "authorization"
    headers: Mapping[str, str] = field(default=EMPTY_OBJECT, converter=freeze_object)
    loader: str | None = None


class ProviderSpec(Struct, frozen=True, kw_only=True):
    """The settings of one provider or package. The defaults are for one with a single key variable."""

    # These fields apply to each model whose package is the entry's key, on any provider.
    package: Package | None = None
    package_rules: tuple[ModelRule, ...] = ()
    # Keys under which callers may nest options, besides the package name and the provider id.
    option_namespaces: tuple[str, ...] = ()
    # How a variant encodes its effort or budget, and which variants exist if the catalog lists none.
    reasoning_format: ReasoningFormatName = "chat"
    reasoning_levels: ReasoningLevelsName = "none"
    # Whether the `reasoningEffort` option is sent as `reasoning.effort`.
    nests_effort: bool = False

    # Dialect overrides by host name suffix. They apply to any provider whose base URL is on that host.
    host_dialects: Mapping[str, DialectOverrides] = EMPTY_OBJECT

    # The remaining fields apply to the provider whose id is the entry's key.
    rules: tuple[ModelRule, ...] = ()
    # Other provider ids to which only `rules` apply: regions, subscription plans, similar servers.
    related_ids: tuple[str, ...] = ()
    headers: Mapping[str, str] = EMPTY_OBJECT
    # Header name -> (option, environment variable), for headers that contain a setting.
    setting_headers: Mapping[str, tuple[str, str]] = EMPTY_OBJECT
    # Variables that contain an API key, read after those that the catalog lists.
    extra_key_variables: tuple[str, ...] = ()
    # The key variable that is sent as a bearer token, regardless of `Package.key_header`.
    bearer_variable: str | None = None
    # The only package whose models accept an API key. The others require cloud credentials.
    key_package: str | None = None
    # Whether a cloud SDK's credential chain can replace an API key.
    supports_cloud_credentials: bool = False
    # Sets of variables that configure a cloud credential. Each complete set makes the provider available.
    cloud_variables: tuple[tuple[str, ...], ...] = ()
    # Whether the key variable is common for other purposes, and so is used only when a model is named.
    has_generic_key_variable: bool = False
    # The API key for the provider's free models.
    public_key: str | None = None
    # How to get a credential other than from the key variables, for error messages.
    hint: str = ""
    # Base URL variables: the vendor SDK's, then LiteLLM's. `None` derives them from the key variables.
    url_variables: tuple[str, ...] | None = None
    # Base URL variables whose value omits the API version, because the defining client appends it.
    unversioned_url_variables: tuple[str, ...] = ()
    # Variable name -> function that converts its value to a base URL.
    url_normalizers: Mapping[str, Callable[[str], str]] = EMPTY_OBJECT
    # Variables to which other clients append a different path, so that they cannot be used as a `baseURL`.
    unsupported_url_variables: tuple[str, ...] = ()


def _expand_ollama_host(host: str) -> str:
    """Convert `host[:port]` to a URL. The server reads the same variable, so it may be a bind address."""
    host = re.sub(r"^(\w+://)?(0\.0\.0\.0|(?=:))", r"\g<1>127.0.0.1", host)
    return host if "://" in host else f"http://{host}" + ("" if re.search(r":\d+(/|$)", host) else ":11434")


def _append_openai_path(url: str) -> str:
    return url if re.search(r"/(openai|v1)\b", url.partition("://")[2]) else f"{url.rstrip('/')}/openai"


PLAIN_SCHEMA_RULES: Final = ("object-root", "draft-2020", "fill-gaps", "no-lookaround")
GRAMMAR_SCHEMA_OVERRIDES: Final[DialectOverrides] = {
    "schema_rules": (*PLAIN_SCHEMA_RULES, "grammar-patterns"),
    "output_rules": (*PLAIN_SCHEMA_RULES[1:], "grammar-patterns"),
}
MOONSHOT_SCHEMA_OVERRIDES: Final[DialectOverrides] = {"schema_rules": (*PLAIN_SCHEMA_RULES, "moonshot")}
MISTRAL_HISTORY_OVERRIDES: Final[DialectOverrides] = {
    "id_format": "alnum9",
    "assistant_after_results": True,
    "single_system": True,
}
_MISTRAL_DIALECT: Final[DialectOverrides] = {
    **MISTRAL_HISTORY_OVERRIDES,
    "required_choice": "any",
    # Source: `DocumentURLChunk` in Mistral's SDK. A `file` part returns 422.
    "document_part": "document_url",
    "stream_usage": False,
    "max_images": 8,
}
_OPENAI_DIALECT: Final[DialectOverrides] = {
    "output_limit_field": "max_completion_tokens",
    "loose_tools": True,
}

_CHAT_MATCHER: Final = ModelMatcher(protocols=CHAT_PROTOCOLS)
_RESPONSES_MATCHER: Final = ModelMatcher(protocols=(OPENAI_RESPONSES,))
_CLAUDE_CHAT_MATCHER: Final = ModelMatcher(protocols=CHAT_PROTOCOLS, names=("claude",))
_REASONING_CHAT_MATCHER: Final = ModelMatcher(protocols=CHAT_PROTOCOLS, predicate=supports_reasoning)
_OPENAI_REASONING_MATCHER: Final = ModelMatcher(predicate=is_openai_reasoning_model)

_CACHE_KEY_RULE: Final = ModelRule(supports_cache_key=True)
_NO_STORE_RULE: Final = ModelRule(_CHAT_MATCHER, options={"store": False})
_NO_DEFAULT_EFFORT_RULE: Final = ModelRule(thinking_options={"reasoningEffort": None})
# The server reports usage without `stream_options`.
_IMPLICIT_USAGE_RULE: Final = ModelRule(dialect={"stream_usage": False})
# The API has its own reasoning field, and rejects or ignores `reasoning_content`.
_NO_REASONING_CONTENT_RULE: Final = ModelRule(_CHAT_MATCHER, dialect={"reasoning_field": None})
# The catalog lists this JSON mode as structured output, but it accepts no schema.
_NO_NATIVE_OUTPUT_RULE: Final = ModelRule(dialect={"native_output": False})
# An open model's chat template may reject a second system message.
_SINGLE_SYSTEM_RULE: Final = ModelRule(dialect={"single_system": True})
# LM Studio rejects a named `tool_choice`, and llama.cpp ignores it. Both convert schemas to grammars.
_GRAMMAR_SERVER_RULE: Final = ModelRule(dialect={**GRAMMAR_SCHEMA_OVERRIDES, "named_choice": False})
_CLAUDE_CACHE_CONTROL_RULE: Final = ModelRule(_CLAUDE_CHAT_MATCHER, dialect={"cache_marker": "cache_control"})
_DEVELOPER_ROLE_RULE: Final = ModelRule(_OPENAI_REASONING_MATCHER, dialect={"system_role": "developer"})
_RESULT_FILES_RULE: Final = ModelRule(
    _RESPONSES_MATCHER, dialect={"result_modalities": frozenset({"image", "pdf"})}
)
_OUTPUT_WITH_TOOLS_RULE: Final = ModelRule(
    ModelMatcher(excluded_names=("claude",), predicate=supports_structured_output),
    dialect={"native_output_with_tools": True},
)
_REASONING_SUMMARY_RULE: Final = ModelRule(
    ModelMatcher(protocols=(OPENAI_RESPONSES,), predicate=needs_medium_effort),
    thinking_options={"reasoningSummary": "auto"},
)
_NO_FORCED_TOOL_WHILE_THINKING_RULE: Final = ModelRule(
    _REASONING_CHAT_MATCHER, rejects_forced_tool_while_thinking=True
)
_DEEPSEEK_FLASH_SAMPLING_RULE: Final = ModelRule(
    ModelMatcher(names=("deepseek-v4-flash",)), sampling=Settings(top_p=0.95)
)
_OPENAI_API_RULES: Final = (
    ModelRule(dialect=_OPENAI_DIALECT),
    ModelRule(_CHAT_MATCHER, dialect={"url_modalities": frozenset({"image"})}),
    # From GPT-5.5 on, the Chat endpoint rejects an effort together with tools.
    ModelRule(
        ModelMatcher(
            protocols=CHAT_PROTOCOLS, predicate=lambda features: parse_gpt_version(features.name) >= (5, 5)
        ),
        thinking_options={"reasoningEffort": None},
    ),
    _DEVELOPER_ROLE_RULE,
    _OUTPUT_WITH_TOOLS_RULE,
    _REASONING_SUMMARY_RULE,
)
_ROUTER_RULES: Final = (
    _NO_DEFAULT_EFFORT_RULE,
    ModelRule(_CHAT_MATCHER, options={"usage": {"include": True}}),
    ModelRule(
        ModelMatcher(protocols=CHAT_PROTOCOLS, predicate=is_reasoning_gemini_3),
        thinking_options={"reasoning": {"effort": "high"}},
    ),
    ModelRule(
        ModelMatcher(excluded_names=("pro",), predicate=is_reasoning_gemini_2_5),
        small_options={"reasoning": {"enabled": False}},
    ),
)
_ZAI_RULES: Final = (
    # Source: Z.AI's chat completion reference, which allows only `auto`.
    ModelRule(_CHAT_MATCHER, dialect={"strictest_tool_choice": "auto"}),
    _NO_NATIVE_OUTPUT_RULE,
    ModelRule(
        ModelMatcher(
            protocols=CHAT_PROTOCOLS,
            predicate=lambda features: features.has_reasoning and features.package == COMPATIBLE_PACKAGE,
        ),
        thinking_options={"thinking": {"type": "enabled", "clear_thinking": False}},
        small_options={"thinking": {"type": "disabled"}},
    ),
)

_CLIENT_NAME: Final = "modelport"
_TITLE_HEADERS: Final = {"x-title": _CLIENT_NAME}
_ENTRA_HINT: Final = "sign in to Microsoft Entra, as with `az login`"
_VERTEX_HINT: Final = "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"
_VERTEX_CREDENTIAL_VARIABLES: Final = (("GOOGLE_APPLICATION_CREDENTIALS",),)
_VERTEX_URL_VARIABLES: Final = (
    "GOOGLE_VERTEX_BASE_URL",
    "ANTHROPIC_VERTEX_BASE_URL",
    "VERTEXAI_API_BASE",
    "VERTEX_API_BASE",
)
_GEMINI_URL_VARIABLES: Final = ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE")
_COHERE_URL_VARIABLES: Final = ("CO_API_URL", "COHERE_BASE_URL", "COHERE_API_BASE")

SPECS: Final[Mapping[str, ProviderSpec]] = {
    COMPATIBLE_PACKAGE: ProviderSpec(
        package=Package(),
        option_namespaces=("openaiCompatible",),
        reasoning_levels="compatible",
        package_rules=(
            ModelRule(
                ModelMatcher(protocols=CHAT_PROTOCOLS, predicate=is_gemini_3_or_later),
                dialect={"sign_calls": True},
            ),
            ModelRule(
                ModelMatcher(protocols=CHAT_PROTOCOLS, names=("deepseek", "kimi")),
                dialect={"reasoning_field": "reasoning_content"},
            ),
            ModelRule(
                ModelMatcher(protocols=CHAT_PROTOCOLS, names=("claude", "anthropic")),
                dialect={"cache_marker": "cache_control", "cache_on": "message"},
            ),
        ),
    ),
    # Model vendors.
    "openai": ProviderSpec(
        package=Package(OPENAI_RESPONSES, "https://api.openai.com/v1"),
        package_rules=(*_OPENAI_API_RULES, _CACHE_KEY_RULE, _NO_STORE_RULE),
        reasoning_format="responses",
        reasoning_levels="openai",
        host_dialects={"api.openai.com": _OPENAI_DIALECT, "chatgpt.com": {"system_in_instructions": True}},
        rules=(_RESULT_FILES_RULE,),
        setting_headers={
            "openai-organization": ("organization", "OPENAI_ORG_ID"),
            "openai-project": ("project", "OPENAI_PROJECT_ID"),
        },
    ),
    "anthropic": ProviderSpec(
        package=Package(ANTHROPIC_MESSAGES, "https://api.anthropic.com/v1", "x-api-key"),
        reasoning_format="messages",
        reasoning_levels="messages",
        rules=(
            ModelRule(
                ModelMatcher(
                    protocols=(ANTHROPIC_MESSAGES,), names=("claude",), predicate=supports_structured_output
                ),
                dialect={"native_output": True, "native_output_with_tools": True},
            ),
        ),
        headers={"anthropic-beta": "interleaved-thinking-2025-05-14,fine-grained-tool-streaming-2025-05-14"},
        extra_key_variables=("ANTHROPIC_AUTH_TOKEN",),
        bearer_variable="ANTHROPIC_AUTH_TOKEN",
        unversioned_url_variables=("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
    ),
    "google": ProviderSpec(
        package=Package(
            GEMINI_PROTOCOL, "https://generativelanguage.googleapis.com/v1beta", "x-goog-api-key"
        ),
        reasoning_format="gemini",
        reasoning_levels="gemini",
        rules=(
            # The model that now serves this id rejects a budget of 0. Source: pydantic/pydantic-ai#14032.
            ModelRule(
                ModelMatcher(predicate=lambda features: features.name == "gemini-2.5-flash"),
                small_options={"thinkingConfig": {"thinkingBudget": 128}},
            ),
        ),
        url_variables=_GEMINI_URL_VARIABLES,
        unversioned_url_variables=_GEMINI_URL_VARIABLES,
    ),
    "xai": ProviderSpec(
        package=Package(OPENAI_RESPONSES, "https://api.x.ai/v1"),
        package_rules=(
            _CACHE_KEY_RULE,
            _OUTPUT_WITH_TOOLS_RULE,
            ModelRule(dialect={"output_limit_field": "max_completion_tokens"}),
        ),
        reasoning_levels="compatible",
    ),
    "mistral": ProviderSpec(
        package=Package(url="https://api.mistral.ai/v1"),
        package_rules=(_CACHE_KEY_RULE, _NO_REASONING_CONTENT_RULE, ModelRule(dialect=_MISTRAL_DIALECT)),
        reasoning_levels="mistral",
        host_dialects={".mistral.ai": _MISTRAL_DIALECT},
        unversioned_url_variables=("MISTRAL_API_BASE",),
    ),
    "cohere": ProviderSpec(
        package=Package(COHERE_CHAT, "https://api.cohere.com/v2"),
        reasoning_format="cohere",
        url_variables=_COHERE_URL_VARIABLES,
        unversioned_url_variables=_COHERE_URL_VARIABLES,
        url_normalizers={"COHERE_API_BASE": lambda url: url.removesuffix("/chat")},
    ),
    "perplexity": ProviderSpec(
        package=Package(url="https://api.perplexity.ai"),
        package_rules=(_IMPLICIT_USAGE_RULE, ModelRule(dialect={"merge_user_turns": True})),
        reasoning_format="none",
    ),
    "alibaba": ProviderSpec(
        package=Package(url="https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
        package_rules=(ModelRule(_CHAT_MATCHER, dialect={"cache_marker": "cache_control"}),),
        reasoning_format="alibaba",
        rules=(
            _NO_NATIVE_OUTPUT_RULE,
            # The excluded models have thinking disabled by default.
            # Sources: Alibaba's thinking guide, and QwenLM/qwen-code#7659.
            ModelRule(
                ModelMatcher(
                    protocols=CHAT_PROTOCOLS,
                    excluded_names=("qwen-plus", "qwen-flash", "qwen-turbo", "qwen3-max", "qwen3-vl-plus"),
                    predicate=supports_reasoning,
                ),
                rejects_forced_tool_while_thinking=True,
            ),
        ),
        related_ids=(
            "alibaba-cn",
            "alibaba-coding-plan",
            "alibaba-coding-plan-cn",
            "alibaba-token-plan",
            "alibaba-token-plan-cn",
        ),
    ),
    "alibaba-cn": ProviderSpec(
        rules=(
            ModelRule(
                ModelMatcher(
                    protocols=CHAT_PROTOCOLS,
                    excluded_names=("kimi-k2-thinking",),
                    predicate=supports_reasoning,
                ),
                thinking_options={"enableThinking": True},
            ),
        )
    ),
    "deepseek": ProviderSpec(
        rules=(_NO_NATIVE_OUTPUT_RULE, _DEEPSEEK_FLASH_SAMPLING_RULE, _NO_FORCED_TOOL_WHILE_THINKING_RULE)
    ),
    "moonshotai": ProviderSpec(
        rules=(
            ModelRule(dialect=MOONSHOT_SCHEMA_OVERRIDES),
            ModelRule(
                ModelMatcher(
                    predicate=lambda features: features.has_reasoning and has_fixed_temperature(features)
                ),
                rejects_sampling=True,
            ),
            # While thinking, only K3 accepts `required`, and none accepts a tool's name.
            # Source: UKGovernmentBEIS/inspect_ai#5152.
            ModelRule(
                ModelMatcher(
                    protocols=CHAT_PROTOCOLS, excluded_names=("kimi-k3",), predicate=supports_reasoning
                ),
                rejects_forced_tool_while_thinking=True,
            ),
            ModelRule(ModelMatcher(names=("kimi-k3",)), dialect={"strictest_tool_choice": "required"}),
        ),
        related_ids=("moonshotai-cn",),
    ),
    "minimax": ProviderSpec(
        rules=(_NO_NATIVE_OUTPUT_RULE,),
        related_ids=("minimax-cn", "minimax-coding-plan", "minimax-cn-coding-plan"),
    ),
    "zai": ProviderSpec(rules=_ZAI_RULES, related_ids=("zai-coding-plan",)),
    "zhipuai": ProviderSpec(rules=_ZAI_RULES, related_ids=("zhipuai-coding-plan",)),
    # Cloud platforms.
    "azure": ProviderSpec(
        package=Package(OPENAI_RESPONSES, key_header="api-key", loader="azure"),
        package_rules=(*_OPENAI_API_RULES, _CACHE_KEY_RULE, _NO_STORE_RULE),
        option_namespaces=("openai",),
        reasoning_format="responses",
        reasoning_levels="openai",
        # OpenAI's reasoning models reject `max_tokens`, which Azure forwards on every package.
        rules=(ModelRule(_OPENAI_REASONING_MATCHER, dialect=_OPENAI_DIALECT), _RESULT_FILES_RULE),
        related_ids=("azure-cognitive-services",),
        extra_key_variables=("AZURE_OPENAI_API_KEY",),
        supports_cloud_credentials=True,
        hint=_ENTRA_HINT,
        url_variables=("AZURE_API_BASE",),
        unsupported_url_variables=("ANTHROPIC_FOUNDRY_BASE_URL",),
    ),
    "azure-cognitive-services": ProviderSpec(
        supports_cloud_credentials=True, hint=_ENTRA_HINT, url_variables=("AZURE_AI_API_BASE",)
    ),
    "google-vertex": ProviderSpec(
        package=Package(GEMINI_PROTOCOL, key_header="x-goog-api-key", loader="google-vertex"),
        option_namespaces=("google", "vertex"),
        reasoning_format="gemini",
        reasoning_levels="gemini",
        extra_key_variables=("GOOGLE_VERTEX_API_KEY",),
        key_package="google-vertex",
        supports_cloud_credentials=True,
        cloud_variables=_VERTEX_CREDENTIAL_VARIABLES,
        hint=_VERTEX_HINT,
        unsupported_url_variables=_VERTEX_URL_VARIABLES,
    ),
    "google-vertex/anthropic": ProviderSpec(
        package=Package(ANTHROPIC_MESSAGES, loader="google-vertex"),
        package_rules=(ModelRule(dialect={"url_schemes": frozenset()}, options={"toolStreaming": False}),),
        option_namespaces=("anthropic",),
        reasoning_format="messages",
        reasoning_levels="messages",
    ),
    "google-vertex-anthropic": ProviderSpec(
        supports_cloud_credentials=True,
        cloud_variables=_VERTEX_CREDENTIAL_VARIABLES,
        hint=_VERTEX_HINT,
        unsupported_url_variables=_VERTEX_URL_VARIABLES,
    ),
    "amazon-bedrock": ProviderSpec(
        package=Package(BEDROCK_CONVERSE, loader="amazon-bedrock"),
        option_namespaces=("bedrock",),
        reasoning_format="bedrock",
        reasoning_levels="bedrock",
        supports_cloud_credentials=True,
        cloud_variables=(
            ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
            ("AWS_PROFILE",),
            ("AWS_WEB_IDENTITY_TOKEN_FILE",),
            ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI",),
        ),
        hint="set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
        url_variables=(
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
            "AWS_BEDROCK_RUNTIME_ENDPOINT",
            "ANTHROPIC_BEDROCK_BASE_URL",
        ),
        unsupported_url_variables=(
            "AWS_BEDROCK_BASE_URL",
            "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
            "BEDROCK_MANTLE_API_BASE",
        ),
    ),
    "amazon-bedrock/mantle": ProviderSpec(
        package=Package(OPENAI_RESPONSES, loader="amazon-bedrock"),
        package_rules=_OPENAI_API_RULES,
        option_namespaces=("openai",),
        reasoning_format="responses",
        reasoning_levels="openai",
    ),
    "cloudflare-workers-ai": ProviderSpec(
        rules=(ModelRule(dialect={"string_content": True}),),
        unsupported_url_variables=("CLOUDFLARE_API_BASE",),
    ),
    "snowflake-cortex": ProviderSpec(
        rules=(ModelRule(dialect={"output_limit_field": "max_completion_tokens"}),),
        extra_key_variables=("SNOWFLAKE_CORTEX_TOKEN",),
        unsupported_url_variables=("SNOWFLAKE_API_BASE",),
    ),
    # Inference hosts.
    "groq": ProviderSpec(
        package=Package(url="https://api.groq.com/openai/v1"),
        package_rules=(_IMPLICIT_USAGE_RULE, _NO_REASONING_CONTENT_RULE),
        reasoning_levels="groq",
        host_dialects={"api.groq.com": {"max_images": 5, "max_image_bytes": 3 << 20}},
        unversioned_url_variables=("GROQ_BASE_URL",),
        url_normalizers={"GROQ_BASE_URL": _append_openai_path},
    ),
    "cerebras": ProviderSpec(
        package=Package(url="https://api.cerebras.ai/v1"),
        package_rules=(_CACHE_KEY_RULE, _IMPLICIT_USAGE_RULE, _NO_REASONING_CONTENT_RULE),
        reasoning_levels="compatible",
        headers={"x-cerebras-3rd-party-integration": _CLIENT_NAME},
        unversioned_url_variables=("CEREBRAS_BASE_URL",),
    ),
    "deepinfra": ProviderSpec(
        package=Package(url="https://api.deepinfra.com/v1/openai"),
        package_rules=(_CACHE_KEY_RULE,),
        reasoning_levels="compatible",
    ),
    "togetherai": ProviderSpec(
        package=Package(url="https://api.together.xyz/v1"),
        # Source: pydantic-ai's Together provider.
        rules=(ModelRule(ModelMatcher(names=("deepseek-v4",)), rejects_forced_tool_while_thinking=True),),
        reasoning_levels="compatible",
        url_variables=(
            "TOGETHER_BASE_URL",
            "TOGETHER_AI_API_BASE",
            "TOGETHERAI_API_BASE",
            "TOGETHER_API_BASE",
        ),
    ),
    "venice-ai-sdk-provider": ProviderSpec(
        package=Package(url="https://api.venice.ai/api/v1"),
        package_rules=(
            _CACHE_KEY_RULE,
            _CLAUDE_CACHE_CONTROL_RULE,
            ModelRule(
                ModelMatcher(predicate=supports_reasoning),
                small_options={"veniceParameters": {"disableThinking": True}},
            ),
        ),
        option_namespaces=("venice",),
        reasoning_levels="compatible",
    ),
    "baseten": ProviderSpec(
        rules=(ModelRule(_CHAT_MATCHER, thinking_options={"chat_template_args": {"enable_thinking": True}}),)
    ),
    "nvidia": ProviderSpec(
        headers={**_TITLE_HEADERS, "x-billing-invoke-origin": _CLIENT_NAME},
        url_variables=("NVIDIA_BASE_URL", "NVIDIA_NIM_API_BASE", "NVIDIA_API_BASE"),
    ),
    "huggingface": ProviderSpec(url_variables=("HF_API_BASE", "HUGGINGFACE_API_BASE")),
    "aimlapi": ProviderSpec(url_variables=("AIMLAPI_BASE_URL", "AIML_API_BASE", "AIMLAPI_API_BASE")),
    "tencent-tokenhub": ProviderSpec(
        url_variables=("TENCENT_TOKENHUB_BASE_URL", "TENCENT_API_BASE", "TENCENT_TOKENHUB_API_BASE")
    ),
    "fireworks-ai": ProviderSpec(),
    "@saladtechnologies-oss/ai-sdk-provider": ProviderSpec(package=Package(url="https://ai.salad.cloud/v1")),
    # Gateways and subscriptions.
    OPENROUTER_PACKAGE: ProviderSpec(
        package=Package(url="https://openrouter.ai/api/v1"),
        package_rules=(
            *_ROUTER_RULES,
            _IMPLICIT_USAGE_RULE,
            _NO_REASONING_CONTENT_RULE,
            _CLAUDE_CACHE_CONTROL_RULE,
            ModelRule(supports_top_k=True),
        ),
        option_namespaces=("openrouter",),
        reasoning_format="openrouter",
        reasoning_levels="openrouter",
        nests_effort=True,
    ),
    "openrouter": ProviderSpec(headers=_TITLE_HEADERS),
    "gateway": ProviderSpec(
        package=Package(url="https://ai-gateway.vercel.sh/v1"),
        package_rules=(
            _NO_DEFAULT_EFFORT_RULE,
            _NO_REASONING_CONTENT_RULE,
            ModelRule(_CHAT_MATCHER, options={"providerOptions": {"gateway": {"caching": "auto"}}}),
        ),
        reasoning_format="gateway",
        reasoning_levels="gateway",
        nests_effort=True,
    ),
    # The package is v0's API. The provider is Vercel's AI Gateway, whose package is `gateway`.
    "vercel": ProviderSpec(
        package=Package(url="https://api.v0.dev/v1"),
        headers=_TITLE_HEADERS,
        url_variables=("AI_GATEWAY_BASE_URL", "VERCEL_AI_GATEWAY_API_BASE"),
    ),
    "github-copilot": ProviderSpec(
        package=Package(url="https://api.githubcopilot.com", loader="github-copilot"),
        package_rules=(
            _IMPLICIT_USAGE_RULE,
            _NO_REASONING_CONTENT_RULE,
            _DEVELOPER_ROLE_RULE,
            _REASONING_SUMMARY_RULE,
            ModelRule(_RESPONSES_MATCHER, dialect={"loose_tools": True}),
        ),
        option_namespaces=("copilot",),
        reasoning_format="copilot",
        reasoning_levels="copilot",
        rules=(
            ModelRule(dialect={"dummy_tool": True, "sign_calls": False}),
            ModelRule(
                _CLAUDE_CHAT_MATCHER, dialect={"cache_marker": "copilot_cache_control", "cache_on": "message"}
            ),
            ModelRule(ModelMatcher(protocols=(ANTHROPIC_MESSAGES,)), options={"toolStreaming": False}),
        ),
        related_ids=("github-copilot-enterprise",),
        has_generic_key_variable=True,
    ),
    "gitlab-ai-provider": ProviderSpec(
        package=Package(ANTHROPIC_MESSAGES, loader="gitlab"),
        option_namespaces=("gitlab",),
        reasoning_format="gitlab",
    ),
    # GITLAB_API_BASE is the URL of the REST API.
    "gitlab": ProviderSpec(url_variables=()),
    "ai-gateway-provider": ProviderSpec(
        package=Package(loader="cloudflare-ai-gateway"), reasoning_levels="cloudflare"
    ),
    "cloudflare-ai-gateway": ProviderSpec(extra_key_variables=("CF_AIG_TOKEN",)),
    "opencode": ProviderSpec(
        rules=(
            _DEEPSEEK_FLASH_SAMPLING_RULE,
            ModelRule(
                ModelMatcher(names=("gpt-5",), excluded_names=("gpt-5-chat",)), supports_cache_key=True
            ),
            ModelRule(
                ModelMatcher(protocols=CHAT_PROTOCOLS, names=("kimi-k2-thinking", "glm-4.6")),
                thinking_options={"chat_template_args": {"enable_thinking": True}},
            ),
        ),
        related_ids=("opencode-go",),
        public_key="public",
    ),
    "@llmgateway/ai-sdk-provider": ProviderSpec(package_rules=_ROUTER_RULES),
    "llmgateway": ProviderSpec(headers={**_TITLE_HEADERS, "x-source": _CLIENT_NAME}),
    "zenmux": ProviderSpec(headers=_TITLE_HEADERS),
    "kilo": ProviderSpec(headers=_TITLE_HEADERS),
    # NEON_AI_GATEWAY_BASE_URL is part of the catalog's URL template.
    "neon": ProviderSpec(url_variables=()),
    "litellm": ProviderSpec(),
    "@aihubmix/ai-sdk-provider": ProviderSpec(package=Package(url="https://aihubmix.com/v1")),
    "merge-gateway-ai-sdk-provider": ProviderSpec(
        package=Package(url="https://api-gateway.merge.dev/v1/ai-sdk")
    ),
    # Local servers.
    "local": ProviderSpec(rules=(_SINGLE_SYSTEM_RULE, ModelRule(dialect={"merge_user_turns": True}))),
    "ollama": ProviderSpec(
        url_variables=("OLLAMA_BASE_URL", "OLLAMA_API_BASE", "OLLAMA_HOST"),
        unversioned_url_variables=("OLLAMA_BASE_URL", "OLLAMA_API_BASE", "OLLAMA_HOST"),
        url_normalizers={"OLLAMA_HOST": _expand_ollama_host},
        rules=(_SINGLE_SYSTEM_RULE,),
        related_ids=("ollama-cloud",),
    ),
    "lmstudio": ProviderSpec(
        url_variables=("LMSTUDIO_BASE_URL", "LM_STUDIO_API_BASE", "LMSTUDIO_API_BASE"),
        rules=(
            _SINGLE_SYSTEM_RULE,
            _GRAMMAR_SERVER_RULE,
        ),
        related_ids=("atomic-chat", "localai", "vllm", "sglang"),
    ),
    "llama.cpp": ProviderSpec(
        rules=(
            _SINGLE_SYSTEM_RULE,
            _GRAMMAR_SERVER_RULE,
        ),
        related_ids=("llama", "llamacpp", "llama-cpp", "llama-server", "llama-swap", "llamafile"),
    ),
    "@qvac/ai-sdk-provider": ProviderSpec(package=Package(url="http://127.0.0.1:11435/v1")),
}
_DEFAULT_SPEC: Final = ProviderSpec()

PACKAGES_BY_NAME: Final[Mapping[str, Package]] = {
    name: spec.package for name, spec in SPECS.items() if spec.package
}
# Options nested under one of these keys are for that provider only, so an empty entry also has an effect.
OPTION_NAMESPACES: Final = frozenset(SPECS).union(*(spec.option_namespaces for spec in SPECS.values()))

# The package that supplies the key header for a config entry that sets `protocol` and no `npm`.
DEFAULT_PACKAGE_BY_PROTOCOL: Final[Mapping[str, str]] = {
    OPENAI_CHAT: COMPATIBLE_PACKAGE,
    OPENAI_RESPONSES: "openai",
    ANTHROPIC_MESSAGES: "anthropic",
    GEMINI_PROTOCOL: "google",
    BEDROCK_CONVERSE: "amazon-bedrock",
    COHERE_CHAT: "cohere",
}


def normalize_package_name(npm: str) -> str:
    """Return the npm name without the `@ai-sdk/` prefix or a version."""
    name = npm.strip().removeprefix("@ai-sdk/")
    return name[:1] + name[1:].partition("@")[0]


def get_provider_spec(name: str) -> ProviderSpec:
    """Return the spec for a provider id or a normalized package name, or the default spec."""
    return SPECS.get(name, _DEFAULT_SPEC)


def list_spec_rules(package: str, provider_id: str) -> tuple[ModelRule, ...]:
    """Return the rules of the package, of related providers and of the provider, in increasing precedence."""
    related_rules = (*spec.rules for spec in SPECS.values() if provider_id in spec.related_ids)
    return (*get_provider_spec(package).package_rules, *related_rules, *get_provider_spec(provider_id).rules)


def get_host_dialect(host: str) -> DialectOverrides:
    """Return the dialect overrides for the host name of a base URL."""
    for spec in SPECS.values():
        for suffix, dialect_overrides in spec.host_dialects.items():
            if host.endswith(suffix):
                return dialect_overrides
    return {}
