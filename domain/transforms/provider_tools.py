"""Translates `WebSearch` and `CodeExecution` to each provider's request options."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from attrs import evolve, frozen

from ..changes import Change
from ..errors import InvalidRequest
from ..ids import ANTHROPIC_MESSAGES, BEDROCK_CONVERSE, GEMINI_PROTOCOL, OPENAI_CHAT, OPENAI_RESPONSES
from ..jsonvalue import EMPTY_OBJECT, JsonDict, JsonObject
from ..model import Route
from ..tools.provider_tools import ProviderTool, WebSearch
from ..wire.dialect import Dialect
from .family import OPENROUTER_PACKAGE, ModelFeatures, ModelMatcher, build_features, is_gemini_3_or_later

_SEARCH_SETTING_NAMES: Final = (
    "allowed_domains",
    "blocked_domains",
    "max_uses",
    "user_location",
    "search_context_size",
)
_UNFORCED_TOOL_CHANGE: Final = Change(
    "forced-tool", "tool_choice is auto: this provider cannot force its own tools."
)


@frozen(kw_only=True)
class ToolFormat:
    """The request options that enable one provider's tools. `None` means that it has no such tool."""

    web_search: JsonObject | None = None
    code_execution: JsonObject | None = None
    # The key path of each supported `WebSearch` setting. A first key of `tool` is the tool's declaration.
    setting_paths: Mapping[str, str] = EMPTY_OBJECT
    # The prefix of a blocked domain, for a provider that has one list for allowed and blocked domains.
    blocked_domain_prefix: str = ""
    shared_options: JsonObject = EMPTY_OBJECT
    allows_function_tools: bool = True
    supports_required_choice: bool = False


def _build_tool_options(**declaration: Any) -> JsonObject:
    return {"tools": [declaration]}


def _make_provider_predicate(*names: str) -> Callable[[ModelFeatures], bool]:
    """Return a predicate that is true if the route's package or provider id is one of `names`."""
    return lambda features: features.package in names or features.model.provider_id in names


_OPENAI_FORMAT: Final = ToolFormat(
    web_search=_build_tool_options(type="web_search"),
    code_execution={
        **_build_tool_options(type="code_interpreter", container={"type": "auto"}),
        "include": ["code_interpreter_call.outputs"],
    },
    setting_paths={
        "allowed_domains": "tool.filters.allowed_domains",
        "blocked_domains": "tool.filters.blocked_domains",
        "max_uses": "maxToolCalls",
        "user_location": "tool.user_location",
        "search_context_size": "tool.search_context_size",
    },
    supports_required_choice=True,
)
_CLAUDE_FORMAT: Final = ToolFormat(
    web_search=_build_tool_options(type="web_search_20250305", name="web_search"),
    code_execution=_build_tool_options(type="code_execution_20250825", name="code_execution"),
    setting_paths={name: f"tool.{name}" for name in _SEARCH_SETTING_NAMES if name != "search_context_size"},
    supports_required_choice=True,
)
_GEMINI_FORMAT: Final = ToolFormat(
    web_search=_build_tool_options(googleSearch={}), code_execution=_build_tool_options(codeExecution={})
)
_VERTEX_GEMINI_FORMAT: Final = evolve(
    _GEMINI_FORMAT, setting_paths={"blocked_domains": "tool.googleSearch.excludeDomains"}
)
_NOVA_FORMAT: Final = ToolFormat(
    web_search=_build_tool_options(systemTool={"name": "nova_grounding"}),
    code_execution=_build_tool_options(systemTool={"name": "nova_code_interpreter"}),
)
_is_vertex: Final = _make_provider_predicate("google-vertex", "google-vertex/anthropic")
_is_groq: Final = _make_provider_predicate("groq")
_is_bedrock: Final = _make_provider_predicate("amazon-bedrock")

# The first matching rule applies.
_TOOL_FORMAT_RULES: Final[tuple[tuple[ModelMatcher, ToolFormat], ...]] = (
    (
        ModelMatcher(
            protocols=(OPENAI_CHAT, OPENAI_RESPONSES),
            predicate=_make_provider_predicate(OPENROUTER_PACKAGE, "openrouter"),
        ),
        ToolFormat(
            web_search=_build_tool_options(type="openrouter:web_search"),
            setting_paths={
                "allowed_domains": "tool.parameters.allowed_domains",
                "blocked_domains": "tool.parameters.excluded_domains",
                "max_uses": "tool.parameters.max_uses",
            },
        ),
    ),
    (
        ModelMatcher(protocols=(OPENAI_RESPONSES,), predicate=_make_provider_predicate("xai")),
        ToolFormat(
            web_search=_build_tool_options(type="web_search"),
            code_execution=_build_tool_options(type="code_interpreter"),
            setting_paths={
                "allowed_domains": "tool.filters.allowed_domains",
                "blocked_domains": "tool.filters.excluded_domains",
            },
            supports_required_choice=True,
        ),
    ),
    (
        ModelMatcher(protocols=(OPENAI_RESPONSES,), predicate=_make_provider_predicate("openai", "azure")),
        _OPENAI_FORMAT,
    ),
    (ModelMatcher(protocols=(ANTHROPIC_MESSAGES,), predicate=_is_bedrock), ToolFormat()),
    (
        ModelMatcher(protocols=(ANTHROPIC_MESSAGES,), names=("claude",), predicate=_is_vertex),
        evolve(_CLAUDE_FORMAT, code_execution=None),
    ),
    (ModelMatcher(protocols=(ANTHROPIC_MESSAGES,), names=("claude",)), _CLAUDE_FORMAT),
    (
        ModelMatcher(
            protocols=(GEMINI_PROTOCOL,),
            predicate=lambda features: _is_vertex(features) and is_gemini_3_or_later(features),
        ),
        _VERTEX_GEMINI_FORMAT,
    ),
    (
        ModelMatcher(protocols=(GEMINI_PROTOCOL,), names=("gemini",), predicate=_is_vertex),
        evolve(_VERTEX_GEMINI_FORMAT, allows_function_tools=False),
    ),
    (
        ModelMatcher(protocols=(GEMINI_PROTOCOL,), predicate=is_gemini_3_or_later),
        evolve(_GEMINI_FORMAT, shared_options={"includeServerSideToolInvocations": True}),
    ),
    (
        ModelMatcher(protocols=(GEMINI_PROTOCOL,), names=("gemini",)),
        evolve(_GEMINI_FORMAT, allows_function_tools=False),
    ),
    (ModelMatcher(protocols=(BEDROCK_CONVERSE,), names=("nova-2",)), _NOVA_FORMAT),
    (
        ModelMatcher(protocols=(BEDROCK_CONVERSE,), names=("nova-premier",)),
        evolve(_NOVA_FORMAT, code_execution=None),
    ),
    (
        ModelMatcher(protocols=(OPENAI_CHAT,), names=("gpt-oss",), predicate=_is_groq),
        ToolFormat(
            web_search=_build_tool_options(type="browser_search"),
            code_execution=_build_tool_options(type="code_interpreter"),
            supports_required_choice=True,
        ),
    ),
    (
        ModelMatcher(protocols=(OPENAI_CHAT,), names=("compound",), predicate=_is_groq),
        ToolFormat(
            web_search={"compound_custom": {"tools": {"enabled_tools": ["web_search"]}}},
            code_execution={"compound_custom": {"tools": {"enabled_tools": ["code_interpreter"]}}},
            setting_paths={
                "allowed_domains": "search_settings.include_domains",
                "blocked_domains": "search_settings.exclude_domains",
            },
            allows_function_tools=False,
        ),
    ),
    (
        ModelMatcher(protocols=(OPENAI_CHAT,), predicate=_make_provider_predicate("perplexity")),
        ToolFormat(
            web_search={},  # Sonar models search by default.
            setting_paths=dict.fromkeys(("allowed_domains", "blocked_domains"), "search_domain_filter"),
            blocked_domain_prefix="-",
            allows_function_tools=False,
        ),
    ),
    (
        ModelMatcher(protocols=(OPENAI_CHAT,), names=("-search-preview", "-search-api")),
        ToolFormat(web_search={"web_search_options": {}}, allows_function_tools=False),
    ),
    # The testing kit's own model accepts both tools.
    (ModelMatcher(predicate=_make_provider_predicate("scripted")), _CLAUDE_FORMAT),
)


def select_tool_format(route: Route, tools: Sequence[ProviderTool], has_function_tools: bool) -> ToolFormat:
    """Return the format for `route`. Raises `InvalidRequest` if its model cannot use `tools`."""
    features = build_features(route)
    tool_format = next(
        (
            candidate_format
            for matcher, candidate_format in _TOOL_FORMAT_RULES
            if matcher.matches_model(features)
        ),
        ToolFormat(),
    )
    for tool in tools:
        label = f"{type(tool).__name__}()"
        if getattr(tool_format, tool.name) is None:
            raise InvalidRequest(
                f"{route.model.ref} does not support {label} over {route.protocol}. Use a model that does, "
                "or replace it in `tools` with a function."
            )
        if has_function_tools and not tool_format.allows_function_tools:
            raise InvalidRequest(
                f"{route.model.ref} does not support {label} together with function tools. Use another "
                "model, or send separate requests."
            )
    return tool_format


def restrict_output_modes(dialect: Dialect, tool_format: ToolFormat) -> Dialect:
    """Return `dialect` with only the structured output modes that work together with the provider's tools."""
    return evolve(
        dialect,
        native_output=dialect.native_output_with_tools,
        takes_tools=dialect.takes_tools and tool_format.allows_function_tools,
    )


def adapt_tool_choice(choice: str | None, tool_format: ToolFormat, changes: list[Change]) -> str | None:
    """Return the `tool_choice` of a request that has no function tools."""
    if choice == "required" and not tool_format.supports_required_choice:
        changes.append(_UNFORCED_TOOL_CHANGE)
        return None
    return choice


def add_tool_options(
    options: JsonObject, tools: Sequence[ProviderTool], tool_format: ToolFormat, changes: list[Change]
) -> JsonObject:
    """Return `options` plus those that enable `tools`. A value in `options` takes precedence."""
    added_options = tool_format.shared_options
    for tool in tools:
        tool_options = getattr(tool_format, tool.name)
        if isinstance(tool, WebSearch):
            tool_options = _apply_search_settings(tool, tool_format, len(tools) > 1, changes)
        added_options = _merge_options(added_options, tool_options)
    return _merge_options(added_options, options)


def _apply_search_settings(
    search: WebSearch, tool_format: ToolFormat, has_other_tools: bool, changes: list[Change]
) -> JsonObject:
    options = tool_format.web_search or {}
    for setting_name in _SEARCH_SETTING_NAMES:
        value: Any = getattr(search, setting_name, None)
        if not value:
            continue
        key_path = tool_format.setting_paths.get(setting_name)
        # `max_tool_calls` would also limit code execution.
        if key_path is None or (key_path == "maxToolCalls" and has_other_tools):
            changes.append(
                Change("drop-tool-setting", f"Dropped WebSearch.{setting_name}: it has no equivalent.")
            )
            continue
        if isinstance(value, tuple):
            prefix = tool_format.blocked_domain_prefix if setting_name == "blocked_domains" else ""
            value = [prefix + domain for domain in value]
        for key in reversed(key_path.split(".")):
            value = {key: value}
        if "tool" in value:
            options = {**options, "tools": [_merge_options(options["tools"][0], value["tool"])]}
        else:
            options = _merge_options(options, value)
    return options


def _merge_options(base: JsonObject, overrides: JsonObject) -> JsonDict:
    """Merge objects recursively, and concatenate lists without duplicates."""
    merged_options = dict(base)
    for key, value in overrides.items():
        base_value = merged_options.get(key)
        if isinstance(base_value, Mapping) and isinstance(value, Mapping):
            value = _merge_options(base_value, value)
        elif isinstance(base_value, list) and isinstance(value, list):
            value = [*base_value, *(item for item in value if item not in base_value)]
        merged_options[key] = value
    return merged_options
