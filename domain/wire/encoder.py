"""Request encoding: the system prompt, the cached tool declarations and the history, in one body."""

from collections.abc import Mapping
from typing import Any, Final
from urllib.parse import urlencode

from attrs import evolve
from msgspec import Raw, Struct
from msgspec.structs import replace

from ..changes import Change
from ..http import HttpRequest
from ..jsontext import as_list, encode_json
from ..jsonvalue import EMPTY_OBJECT, FrozenDict, JsonDict, JsonObject, merge_objects
from ..lru import LruCache
from ..messages import Message, SystemMessage, Text
from ..model import Route
from ..request import Request, Settings
from ..tools.tool import DUMMY_TOOL, CachedTool, Tool
from ..transforms.images import limit_image_count
from .codec import EncodingContext, WireCall
from .fields import build_breakpoint, build_request_headers
from .history_encoder import HistoryEncoder
lazy from ..transforms.family import get_match_name, parse_claude_version
lazy from ..transforms.schemas import rewrite_schema
lazy from ..transforms.schemas.aliases import ALIAS_RULE_NAME, alias_history, build_aliases
lazy from .cache_markers import resolve_cache_markers

# Encoding or signing a body of this size blocks for milliseconds, so it runs in a worker thread.
LARGE_BODY_BYTES: Final = 2 * 1024 * 1024
_MAX_CACHED_TOOLSETS: Final = 64
_MAX_TOOL_CACHE_BYTES: Final = 32 * 1024 * 1024


class ToolDeclarations(Struct, frozen=True):
    """The items of a body's tool array. The reference to `tools` prevents its `id` from being reused."""

    tools: tuple[Tool, ...] = ()
    items: tuple[Raw, ...] = ()
    changes: tuple[Change, ...] = ()
    # By tool name: the alias of each property name that the provider rejects.
    aliases: Mapping[str, Mapping[str, str]] = EMPTY_OBJECT
    has_breakpoints: bool = False


_EMPTY_DECLARATIONS: Final = ToolDeclarations()
_DROP_TOOL_BREAKPOINT_CHANGE: Final = Change(
    "cache-breakpoint", "Dropped the cache breakpoint of a tool: this model does not support it on tools."
)


class ToolEncoder:
    """Tool encoder with an LRU cache, keyed by the identity of the tools tuple."""

    def __init__(self) -> None:
        self._cache: LruCache[ToolDeclarations] = LruCache(_MAX_CACHED_TOOLSETS, _MAX_TOOL_CACHE_BYTES)

    def encode_tools(
        self, tools: tuple[Tool, ...], context: EncodingContext, options: JsonObject
    ) -> ToolDeclarations:
        """Return the cached or newly encoded declarations of `tools`. Raises `InvalidRequest`."""
        if not tools:
            return _EMPTY_DECLARATIONS
        boolean_options = FrozenDict(
            {name: value for name, value in options.items() if isinstance(value, bool)}
        )
        cache_key = (context, id(tools), boolean_options)
        if cached_declarations := self._cache.get_value(cache_key):
            return cached_declarations
        declarations = _encode_declarations(tools, context, boolean_options)
        # The entry retains each schema twice: in `tools` and as JSON.
        return self._cache.put_value(cache_key, declarations, 2 * sum(map(len, declarations.items)))


def _encode_declarations(
    tools: tuple[Tool, ...], context: EncodingContext, boolean_options: JsonObject
) -> ToolDeclarations:
    changes, items, aliases = [], [], {}
    for tool in tools:
        schema = rewrite_schema(tool.schema, context.dialect.schema_rules)
        if schema != tool.schema:
            changes.append(
                Change("rewrite-tool-schema", f"Rewrote the schema of {tool.name} for this model.")
            )
            if ALIAS_RULE_NAME in context.dialect.schema_rules and (
                property_aliases := build_aliases(tool.schema)
            ):
                aliases[tool.name] = property_aliases
            tool = evolve(tool, schema=schema)
        items.append(context.codec.encode_tool(tool, context.dialect, boolean_options))
        if type(tool) is CachedTool:
            _add_tool_breakpoint(items, tool.cache, context, changes)
    encoded_items = (Raw(encode_json(items, changes)[1:-1]),)
    return ToolDeclarations(tools, encoded_items, tuple(changes), aliases, CachedTool in map(type, tools))


def _add_tool_breakpoint(
    items: list[JsonDict], cache_setting: bool | str, context: EncodingContext, changes: list[Change]
) -> None:
    """Add a cache marker to the last of `items`. On Bedrock it is a separate item, for Claude only."""
    marker_key = context.dialect.cache_marker
    if marker_key == "cachePoint":
        if "claude" in get_match_name(context.route.model):
            items.append({marker_key: build_breakpoint(cache_setting, "default")})
        else:
            changes.append(_DROP_TOOL_BREAKPOINT_CHANGE)
    elif marker_key:
        items[-1][marker_key] = build_breakpoint(cache_setting)


_MARKED_SYSTEM_PROMPT_COUNT: Final = 2
_DROP_CACHE_SETTING_CHANGE: Final = Change(
    "cache-breakpoint", "Dropped the cache setting: this model has no cache markers."
)
_DUMMY_TOOLS: Final = (DUMMY_TOOL,)
_ADD_DUMMY_TOOL_CHANGE: Final = Change(
    "add-dummy-tool", "Added a placeholder tool: this provider requires one if the history has tool calls."
)
_JOIN_SYSTEM_CHANGE: Final = Change("join-system", "Joined the system messages: this model accepts only one.")
_REWRITE_OUTPUT_SCHEMA_CHANGE: Final = Change(
    "rewrite-output-schema", "Rewrote the output schema for this model."
)


class ResolvedRequest(Struct, frozen=True):
    """A request after its hooks, tool filter and defaults."""

    request: Request[Any]
    system: tuple[str, ...]
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    tool_choice: str | None
    output_schema: JsonObject | None
    settings: Settings
    headers: Mapping[str, str]
    stream: bool = True


class RequestEncoder:
    """One client's encoder, with its bounded caches."""

    def __init__(self) -> None:
        self._history_encoder = HistoryEncoder()
        self._tool_encoder = ToolEncoder()

    def is_large_history(self, messages: tuple[Message, ...], context: EncodingContext) -> bool:
        """Return whether `messages` exceed `LARGE_BODY_BYTES`, so that encoding would block an event loop."""
        return self._history_encoder.estimate_size_bytes(messages, context) > LARGE_BODY_BYTES

    def encode_request(
        self, resolved_request: ResolvedRequest, context: EncodingContext, changes: list[Change]
    ) -> HttpRequest:
        """Encode the HTTP request, without its credential. Raises `InvalidRequest`."""
        route, codec, dialect, options = (
            context.route,
            context.codec,
            context.dialect,
            resolved_request.settings.options,
        )
        cache_setting = resolved_request.request.cache
        if options.get("cacheControl") is False:
            cache_setting, options = (
                False,
                {name: value for name, value in options.items() if name != "cacheControl"},
            )
            resolved_request = replace(
                resolved_request, settings=evolve(resolved_request.settings, options=options)
            )
        should_add_markers = (
            dialect.cache_marker is not None
            and cache_setting is not False
            and not _has_cache_markers(options)
        )
        messages, tools = resolved_request.messages, resolved_request.tools
        if (
            not dialect.named_choice
            and len(tools) > 1
            and resolved_request.tool_choice not in ("auto", "none", "required")
        ):
            tools = tuple(tool for tool in tools if tool.name == resolved_request.tool_choice) or tools
        declarations = self._tool_encoder.encode_tools(tools, context, options)
        if declarations.aliases:
            messages = alias_history(messages, declarations.aliases)
        if dialect.max_images:
            messages = limit_image_count(messages, dialect, changes)
        history = self._history_encoder.encode_history(
            messages, context, should_add_markers=should_add_markers
        )
        changes += history.changes
        if not tools and history.has_calls and dialect.dummy_tool:
            changes.append(_ADD_DUMMY_TOOL_CHANGE)
            tools = _DUMMY_TOOLS
            declarations = self._tool_encoder.encode_tools(tools, context, options)
        changes += declarations.changes
        system_prompts = _normalize_system(resolved_request.system, dialect.single_system, changes)
        breakpoints = _locate_system_breakpoints(resolved_request, system_prompts)
        call = WireCall(
            route.wire_id,
            dialect,
            system_prompts,
            history.turns,
            declarations.items,
            resolved_request.tool_choice if resolved_request.tools or "tools" in options else None,
            resolved_request.settings,
            _adapt_output_schema(resolved_request.output_schema, dialect.output_rules, changes),
            _MARKED_SYSTEM_PROMPT_COUNT if should_add_markers else 0,
            changes,
            len(tools) == 1,
            history.open_turn,
            stream=resolved_request.stream,
            system_breakpoints=breakpoints if dialect.cache_marker else {},
        )
        body = codec.encode_body(call)
        if route.body:
            body = {key: value for key, value in merge_objects(body, route.body).items() if value is not None}
        body_json = encode_json(body, changes)
        if history.has_breakpoints or declarations.has_breakpoints or breakpoints or cache_setting == "1h":
            if dialect.cache_marker is None:
                changes.append(_DROP_CACHE_SETTING_CHANGE)
            else:
                body_json = resolve_cache_markers(
                    body_json, cache_setting, _supports_long_ttl(context), changes
                )
        headers = build_request_headers(
            route, resolved_request.request, codec.headers(call), resolved_request.headers
        )
        path = route.path if call.stream else route.non_streaming_path or route.path
        url = build_url(route, codec.path(call) if path is None else path)
        return HttpRequest(url, headers, body_json, tuple(dict.fromkeys(changes)))


def _locate_system_breakpoints(
    resolved_request: ResolvedRequest, system_prompts: tuple[str, ...]
) -> dict[int, bool | str]:
    """Map indexes of `system_prompts` to cache settings. Text that a hook rewrote maps to the last index."""
    request = resolved_request.request
    breakpoints: dict[int, bool | str] = {}
    leading_system_count = len(request.messages) - len(resolved_request.messages)
    for entry in (*request.system, *request.messages[:leading_system_count]):
        if isinstance(entry, (Text, SystemMessage)) and entry.cache and system_prompts:
            indexes = (index for index, text in enumerate(system_prompts) if entry.text in text)
            breakpoints[next(indexes, len(system_prompts) - 1)] = entry.cache
    return breakpoints


def _supports_long_ttl(context: EncodingContext) -> bool:
    """Return whether markers accept a `ttl`. On Bedrock, only Claude 4.5 and later do."""
    if context.dialect.cache_marker != "cachePoint":
        return True
    return (parse_claude_version(get_match_name(context.route.model)) or (0, 0)) >= (4, 5)


def _has_cache_markers(options: JsonObject) -> bool:
    """Return whether `options` set cache markers. The API rejects a fifth marker, and a 1h TTL after 5m."""
    if options.get("cacheControl") is not None or "cache_control" in options:
        return True
    return any(isinstance(tool, dict) and "cache_control" in tool for tool in as_list(options.get("tools")))


def _normalize_system(entries: tuple[str, ...], should_merge: bool, changes: list[Change]) -> tuple[str, ...]:
    system_prompts = tuple([entry for entry in entries if entry and not entry.isspace()])
    if should_merge and len(system_prompts) > 1:
        changes.append(_JOIN_SYSTEM_CHANGE)
        return ("\n\n".join(system_prompts),)
    return system_prompts


def _adapt_output_schema(
    schema: JsonObject | None, rewrite_rules: tuple[str, ...], changes: list[Change]
) -> JsonObject | None:
    if schema is None:
        return None
    adapted_schema = rewrite_schema(schema, rewrite_rules)
    if adapted_schema != schema:
        changes.append(_REWRITE_OUTPUT_SCHEMA_CHANGE)
    return adapted_schema


def build_url(route: Route, path: str) -> str:
    """Return the URL of `path` on `route`, with the route's query."""
    url = route.base_url + path
    return f"{url}{'&' if '?' in url else '?'}{urlencode(route.query)}" if route.query else url
