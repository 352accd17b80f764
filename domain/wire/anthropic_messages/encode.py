"""Messages request encoding."""

from collections.abc import Mapping
from typing import Final

from ...changes import Change
from ...jsontext import as_list, as_object
from ...jsonvalue import JsonDict, JsonObject
from ...messages import AssistantMessage, Native, Part, Reasoning, Text, ToolCall, UserPart
from ...tools.tool import Tool
from ..codec import Exchange, ToolCallResult, WireCall, omit_none
from ..dialect import Dialect
from ..fields import EPHEMERAL_MARKER, build_breakpoint, find_breakpoint, map_options

_THINKING_BLOCK_TYPES: Final = ("thinking", "redacted_thinking")
_DROP_UNSIGNED_REASONING_CHANGE: Final = Change(
    "drop-unsigned-reasoning", "Dropped a thinking block that is truncated or has no signature."
)
_DROP_UNFINISHED_CALL_CHANGE: Final = Change(
    "drop-unfinished-search", "Dropped a provider-executed tool call that has no result."
)


def encode_exchange(exchange: Exchange, dialect: Dialect, changes: list[Change]) -> list[JsonDict]:
    """Encode the assistant turn, then one user turn with the tool results first."""
    turns = []
    if exchange.assistant is not None:
        is_open_turn = not exchange.users
        turns.append(
            {
                "role": "assistant",
                "content": _encode_assistant_blocks(exchange.assistant, is_open_turn, dialect, changes),
            }
        )
    user_blocks = [
        _add_breakpoint(_encode_tool_result(result), find_breakpoint(result.parts), dialect)
        for result in exchange.answers
    ]
    user_blocks += [
        _add_breakpoint(_encode_user_block(part), find_breakpoint((part,)), dialect)
        for message in exchange.users
        for part in message.parts
    ]
    return [*turns, {"role": "user", "content": user_blocks}] if user_blocks else turns


def add_cache_marker(turn: JsonDict, _dialect: Dialect) -> None:
    """Add a cache marker to the last block of `turn` that supports one, which excludes thinking blocks."""
    for block in reversed(turn["content"]):
        if block.get("type") in ("text", "tool_use", "tool_result", "image", "document"):
            block.setdefault("cache_control", EPHEMERAL_MARKER)
            return


def _add_breakpoint(block: JsonDict, cache_setting: bool | str, dialect: Dialect) -> JsonDict:
    if cache_setting and dialect.cache_marker:
        block["cache_control"] = build_breakpoint(cache_setting)
    return block


def _encode_user_block(part: UserPart) -> JsonDict:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part.data, str):
        source: JsonDict = {"type": "url", "url": part.data}
    else:
        source = {"type": "base64", "media_type": part.media_type, "data": part.data}
    if part.modality == "pdf":
        return omit_none(type="document", source=source, title=part.name)
    return {"type": part.modality, "source": source}


def _encode_tool_result(result: ToolCallResult) -> JsonDict:
    first_part = result.parts[0]
    is_single_part = len(result.parts) == 1
    content = (
        first_part.text
        if is_single_part and isinstance(first_part, Text)
        else [_encode_user_block(part) for part in result.parts]
    )
    block: JsonDict = {"type": "tool_result", "tool_use_id": result.call.id, "content": content}
    if result.is_error:
        block["is_error"] = True
    return block


def _encode_assistant_blocks(
    turn: AssistantMessage, is_open_turn: bool, dialect: Dialect, changes: list[Change]
) -> list[JsonDict]:
    """Encode `turn`. Unless `is_open_turn`, drop provider-executed calls that have no result."""
    blocks = [block for part in turn.parts if (block := _encode_block(part, dialect, changes))]
    if not is_open_turn and turn.origin is not None:
        blocks = _drop_unfinished_calls(blocks, changes)
    while blocks and blocks[-1].get("type") in _THINKING_BLOCK_TYPES:  # A turn may not end with thinking.
        changes.append(_DROP_UNSIGNED_REASONING_CHANGE)
        blocks.pop()
    return blocks or [{"type": "text", "text": "(No text.)"}]


def _drop_unfinished_calls(blocks: list[JsonDict], changes: list[Change]) -> list[JsonDict]:
    result_ids = {block.get("tool_use_id") for block in blocks}
    retained_blocks = [
        block
        for block in blocks
        if not str(block.get("type")).endswith("_tool_use") or block.get("id") in result_ids
    ]
    if len(retained_blocks) < len(blocks):
        changes.append(_DROP_UNFINISHED_CALL_CHANGE)
        for block in retained_blocks:  # `caller` must not refer to a dropped call.
            if "caller" in block and as_object(block["caller"]).get("tool_id") not in result_ids:
                del block["caller"]
    return retained_blocks


def _encode_block(part: Part, dialect: Dialect, changes: list[Change]) -> JsonDict | None:
    if isinstance(part, Text):
        block = {"type": "text", "text": part.text, **part.native}
        return _add_breakpoint(block, part.cache, dialect) if part.text.strip() else None
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.input, **part.native}
    if isinstance(part, Reasoning):
        return _encode_thinking_block(part, dialect, changes)
    return dict(part.block) if isinstance(part, Native) else None


def _encode_thinking_block(part: Reasoning, dialect: Dialect, changes: list[Change]) -> JsonDict | None:
    if "data" in part.native:
        return {"type": "redacted_thinking", "data": part.native["data"]}
    signature = part.native.get("signature", "")
    # Some other vendors' models generate no signature, but still require their thinking to be replayed.
    if signature or dialect.reasoning_field is not None:
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    changes.append(_DROP_UNSIGNED_REASONING_CHANGE)
    return None


_VERSION_HEADERS: Final = {"anthropic-version": "2023-06-01"}
_OPTION_PATHS: Final = {
    "effort": "output_config.effort",
    "cacheControl": "cache_control",
    "contextManagement": "context_management",
    "mcpServers": "mcp_servers",
    "serviceTier": "service_tier",
    "inferenceGeo": "inference_geo",
    "stopSequences": "stop_sequences",
    # `encode_body`, `encode_tool` and `build_headers` handle these.
    **dict.fromkeys(["thinking", "toolStreaming", "anthropicBeta", "disableParallelToolUse", "tools"]),
}
_DEFAULT_THINKING_BUDGET_TOKENS: Final = 1024


def encode_tool(tool: Tool, _dialect: Dialect, options: JsonObject) -> JsonDict:
    """Encode `tool`. Without eager streaming, long arguments arrive in one delta after a long pause."""
    declaration: JsonDict = {"name": tool.name, "description": tool.description, "input_schema": tool.schema}
    if options.get("toolStreaming", True):
        declaration["eager_input_streaming"] = True
    return declaration


def build_headers(call: WireCall) -> Mapping[str, str]:
    """Return the API version header, and the beta header from the `anthropicBeta` option."""
    beta_features = call.settings.options.get("anthropicBeta")
    if not beta_features:
        return _VERSION_HEADERS
    return {
        **_VERSION_HEADERS,
        "anthropic-beta": beta_features
        if isinstance(beta_features, str)
        else ",".join(map(str, beta_features)),
    }


def encode_body(call: WireCall) -> JsonDict:
    """Encode the request body."""
    settings, options = call.settings, call.settings.options
    system_blocks: list[JsonDict] = [{"type": "text", "text": text} for text in call.system]
    for block in system_blocks[: call.marked_system]:
        block["cache_control"] = EPHEMERAL_MARKER
    for index, cache_setting in call.system_breakpoints.items():
        _add_breakpoint(system_blocks[index], cache_setting, call.dialect)
    tools = [*call.tools, *as_list(options.get("tools"))]
    schema = call.output_schema
    body = omit_none(
        model=call.model_id,
        max_tokens=settings.max_output_tokens,
        stream=call.stream,
        temperature=settings.temperature,
        top_p=settings.top_p,
        top_k=settings.top_k,
        thinking=_encode_thinking_option(options.get("thinking")),
        system=system_blocks or None,
        tools=tools or None,
        tool_choice=_encode_tool_choice(call.tool_choice, options) if tools else None,
        output_config=None if schema is None else {"format": {"type": "json_schema", "schema": schema}},
        container=_encode_container(call) if call.open_turn else None,
        messages=call.turns,
    )
    return map_options(body, options, _OPTION_PATHS)


def _encode_container(call: WireCall) -> object:
    """Return the container id of the open turn's paused code. Later turns omit it, because it expires."""
    container_id = as_object(call.open_turn.get("container")).get("id")
    return (
        {"id": container_id}
        if container_id and isinstance(call.settings.options.get("container"), dict)
        else container_id
    )


def _encode_thinking_option(option: object) -> object:
    if not isinstance(option, dict):
        return option
    thinking = {"budget_tokens" if name == "budgetTokens" else name: value for name, value in option.items()}
    if thinking.get("type") == "enabled":
        thinking.setdefault("budget_tokens", _DEFAULT_THINKING_BUDGET_TOKENS)
    else:
        thinking.pop("budget_tokens", None)
    return thinking


def _encode_tool_choice(tool_choice: str | None, options: JsonObject) -> JsonDict | None:
    is_parallel_disabled = options.get("disableParallelToolUse")
    if tool_choice == "none":
        return {"type": "none"}
    if tool_choice is None and not is_parallel_disabled:
        return None
    choice_type = {None: "auto", "auto": "auto", "required": "any"}.get(tool_choice, "tool")
    return omit_none(
        type=choice_type,
        name=tool_choice if choice_type == "tool" else None,
        disable_parallel_tool_use=is_parallel_disabled,
    )
