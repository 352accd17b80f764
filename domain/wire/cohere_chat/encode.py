"""Cohere Chat request encoding."""

from typing import Any, Final

from ...changes import Change
from ...jsontext import as_list, decode_json, encode_json
from ...jsonvalue import JsonDict, JsonObject
from ...messages import AssistantMessage, Native, Reasoning, Text, ToolCall, UserMessage, UserPart, join_text
from ...tools.tool import Tool
from ..codec import Exchange, WireCall, omit_none
from ..dialect import Dialect
from ..fields import DROP_ASSISTANT_FILE_CHANGE, map_options, to_file_url

_DROP_TRAILING_REASONING_CHANGE: Final = Change(
    "drop-lone-reasoning", "Dropped reasoning that is followed by neither text nor a tool call."
)
_SPLIT_TEXT_FROM_CALLS_CHANGE: Final = Change(
    "split-text-from-calls", "Moved the text of a turn with tool calls to a separate turn before them."
)


def encode_exchange(exchange: Exchange, _dialect: Dialect, changes: list[Change]) -> list[JsonDict]:
    """Encode the assistant turn, its tool results, then the user messages."""
    messages = [] if exchange.assistant is None else _encode_assistant_turns(exchange.assistant, changes)
    for result in exchange.answers:
        messages.append(
            {
                "role": "tool",
                "tool_call_id": result.call.id,
                "content": join_text(result.get_parts_with_error_prefix(), "\n"),
            }
        )
    messages += [_encode_user_message(message) for message in exchange.users]
    return messages


def _encode_user_message(message: UserMessage) -> JsonDict:
    first_part = message.parts[0]
    if len(message.parts) == 1 and isinstance(first_part, Text):
        return {"role": "user", "content": first_part.text}
    return {"role": "user", "content": [_encode_user_part(part) for part in message.parts]}


def _encode_user_part(part: UserPart) -> JsonDict:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": to_file_url(part)}}


def _encode_assistant_turns(message: AssistantMessage, changes: list[Change]) -> list[JsonDict]:
    """Encode `message`. Its text is a separate turn, because Cohere rejects a turn with text and calls."""
    content_parts: list[JsonDict] = []
    thinking_blocks: list[JsonDict] = []
    calls: list[JsonDict] = []
    plan_text = ""
    for part in message.parts:
        match part:
            case Text():
                content_parts.append({"type": "text", "text": part.text})
            case Native():
                content_parts.append(dict(part.block))
            case Reasoning() if part.native.get("tool_plan"):
                plan_text += part.text
            case Reasoning():
                thinking_blocks.append({"type": "thinking", "thinking": part.text})
            case ToolCall():
                function = {"name": part.name, "arguments": encode_json(part.input).decode()}
                calls.append({"id": part.id, "type": "function", "function": function})
            case _:
                changes.append(DROP_ASSISTANT_FILE_CHANGE)
    if calls:
        turns = [omit_none(role="assistant", content=content_parts)] if content_parts else []
        turns.append(
            omit_none(
                role="assistant",
                content=thinking_blocks or None,
                tool_plan=plan_text or None,
                tool_calls=calls,
            )
        )
    else:
        turns = (
            [omit_none(role="assistant", content=thinking_blocks + content_parts)] if content_parts else []
        )
        if plan_text or (thinking_blocks and not content_parts):
            changes.append(_DROP_TRAILING_REASONING_CHANGE)
    if len(turns) > 1:
        changes.append(_SPLIT_TEXT_FROM_CALLS_CHANGE)
    if turns and "citations" in message.native:
        turns[0]["citations"] = message.native["citations"]
    return turns


_OPTION_PATHS: Final = {
    "citationOptions": "citation_options",
    "frequencyPenalty": "frequency_penalty",
    "presencePenalty": "presence_penalty",
    "safetyMode": "safety_mode",
    "stopSequences": "stop_sequences",
    "strictTools": "strict_tools",
    "thinking": None,
    "tools": None,
}
_NARROW_TOOLS_CHANGE: Final = Change(
    "narrow-tools",
    "Cohere has no named tool choice, so only that tool was declared, with a required call.",
)


def encode_tool(tool: Tool, _dialect: Dialect, _options: JsonObject) -> JsonDict:
    """Encode `tool` as a function declaration."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def encode_body(call: WireCall) -> JsonDict:
    """Encode the request body."""
    settings, schema = call.settings, call.output_schema
    tools, tool_choice = _encode_tools(call)
    body = omit_none(
        model=call.model_id,
        messages=[*[{"role": "system", "content": text} for text in call.system], *call.turns],
        tools=tools or None,
        tool_choice=tool_choice if tools else None,
        response_format=None if schema is None else {"type": "json_object", "json_schema": schema},
        max_tokens=settings.max_output_tokens,
        temperature=settings.temperature,
        p=_clamp_setting("top_p", settings.top_p, 0.01, 0.99, call.changes),
        k=_clamp_setting("top_k", settings.top_k, 0, 500, call.changes),
        thinking=_encode_thinking_option(settings.options.get("thinking")),
        stream=call.stream,
    )
    return map_options(body, settings.options, _OPTION_PATHS)


def _encode_tools(call: WireCall) -> tuple[list[Any], str | None]:
    tool_choice = call.tool_choice
    if tool_choice in (None, "auto", "required", "none"):
        wire_choice = None if tool_choice is None or tool_choice == "auto" else tool_choice.upper()
        return [*call.tools, *as_list(call.settings.options.get("tools"))], wire_choice
    declarations = decode_json(encode_json(call.tools))
    if len(declarations) > 1:
        call.changes.append(_NARROW_TOOLS_CHANGE)
    return [tool for tool in declarations if tool["function"]["name"] == tool_choice], "REQUIRED"


def _encode_thinking_option(option: Any) -> Any:
    if not isinstance(option, dict):
        return option
    wire_fields = {"token_budget" if name == "tokenBudget" else name: value for name, value in option.items()}
    return {"type": "enabled", **wire_fields}


def _clamp_setting[N: (int, float)](
    setting_name: str, value: N | None, minimum: N, maximum: N, changes: list[Change]
) -> N | None:
    if value is None or minimum <= value <= maximum:
        return value
    changes.append(
        Change("clamp-sampling", f"Cohere requires {setting_name} from {minimum} to {maximum}, got {value}.")
    )
    return min(max(value, minimum), maximum)
