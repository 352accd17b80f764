"""Chat Completions request encoding."""

from typing import Any, Final

from ...changes import Change
from ...jsontext import as_list, encode_json
from ...jsonvalue import JsonDict, JsonObject
from ...messages import AssistantMessage, File, Reasoning, Text, ToolCall, UserPart, join_text
from ...tools.tool import Tool
from ..codec import Exchange, ToolCallResult, WireCall, omit_none
from ..dialect import Dialect
from ..draft import REASONING_IN_TAGS
from ..fields import (
    EPHEMERAL_MARKER,
    IMAGE_DETAIL_KEY,
    SKIP_SIGNATURE_CHANGE,
    SKIP_THOUGHT_SIGNATURE,
    build_breakpoint,
    find_breakpoint,
    is_strict_compatible,
    map_options,
    to_file_url,
)
from .decode import OPAQUE_REASONING_FIELDS, REASONING_IN_CONTENT

_SKIP_SIGNATURE_CONTENT: Final = {"google": {"thought_signature": SKIP_THOUGHT_SIGNATURE}}
_AUDIO_FORMATS: Final = {"audio/mpeg": "mp3", "audio/x-wav": "wav", "audio/wave": "wav"}


def encode_exchange(exchange: Exchange, dialect: Dialect, changes: list[Change]) -> list[JsonDict]:
    """Encode the assistant message, one message per tool result, then the user messages."""
    messages = [_encode_assistant_message(exchange.assistant, dialect, changes)] if exchange.assistant else []
    messages += [_encode_tool_result(result, dialect) for result in exchange.answers]
    if dialect.cache_marker:
        source_parts = [exchange.assistant.parts] if exchange.assistant else []
        source_parts += [result.parts for result in exchange.answers]
        for message, parts in zip(messages, source_parts, strict=True):
            if cache_setting := find_breakpoint(parts):
                add_cache_marker(message, dialect, build_breakpoint(cache_setting))
    return messages + [
        {"role": "user", "content": _encode_user_content(user_message.parts, dialect)}
        for user_message in exchange.users
    ]


def add_cache_marker(message: JsonDict, dialect: Dialect, marker: JsonObject = EPHEMERAL_MARKER) -> None:
    """Add `marker` to `message`, its last part or its last call, as `dialect.cache_on` specifies."""
    if isinstance(message["content"], str) and dialect.cache_on == "part":
        message["content"] = [{"type": "text", "text": message["content"]}]
    blocks = message["content"] if isinstance(message["content"], list) else message.get("tool_calls")
    (blocks[-1] if blocks else message).setdefault(str(dialect.cache_marker), marker)


def _encode_user_content(parts: tuple[UserPart, ...], dialect: Dialect) -> str | list[JsonDict]:
    """Encode `parts`, as separate blocks if one has a breakpoint."""
    if not (dialect.cache_marker and find_breakpoint(parts)):
        return _encode_content(parts, dialect)
    blocks: list[JsonDict] = []
    for part in parts:
        blocks.append(
            {"type": "text", "text": part.text} if isinstance(part, Text) else _encode_file(part, dialect)
        )
        if cache_setting := find_breakpoint((part,)):
            blocks[-1][dialect.cache_marker] = build_breakpoint(cache_setting)
    return blocks


def _encode_content(parts: tuple[UserPart, ...], dialect: Dialect) -> str | list[JsonDict]:
    """Encode `parts`. Text-only content becomes one string, the only form that many servers accept."""
    if len(parts) == 1 and type(parts[0]) is Text:
        return parts[0].text
    if all(type(part) is Text for part in parts):
        return join_text(parts, "\n\n")
    return [
        {"type": "text", "text": part.text} if isinstance(part, Text) else _encode_file(part, dialect)
        for part in parts
    ]


def _encode_file(file: File, dialect: Dialect) -> JsonDict:
    if file.modality == "audio":
        audio_format = _AUDIO_FORMATS.get(file.media_type) or file.media_type.partition("/")[2]
        return {"type": "input_audio", "input_audio": {"data": file.data, "format": audio_format}}
    if file.modality not in ("image", "video"):
        if dialect.document_part == "document_url":
            return {"type": "document_url", "document_url": to_file_url(file)}
        return {
            "type": "file",
            "file": {"filename": file.name or "document.pdf", "file_data": to_file_url(file)},
        }
    part_type = f"{file.modality}_url"
    detail = {"detail": file.native[IMAGE_DETAIL_KEY]} if IMAGE_DETAIL_KEY in file.native else {}
    return {"type": part_type, part_type: {"url": to_file_url(file), **detail}}


def _encode_tool_result(result: ToolCallResult, dialect: Dialect) -> JsonDict:
    return {
        "role": "tool",
        "tool_call_id": result.call.id,
        "content": _encode_content(result.get_parts_with_error_prefix(), dialect),
    }


def _split_assistant_parts(
    turn: AssistantMessage, dialect: Dialect
) -> tuple[str, list[JsonDict], list[JsonDict], Reasoning | None]:
    """Return the text, the encoded calls, the encoded images and the first reasoning part of `turn`."""
    texts, calls, images = [], [], []
    first_reasoning: Reasoning | None = None
    for part in turn.parts:
        if type(part) is Text:
            texts.append(part.text)
        elif type(part) is ToolCall:
            calls.append(_encode_tool_call(part))
        elif type(part) is Reasoning:
            first_reasoning = first_reasoning or part
        elif type(part) is File and part.modality == "image":
            images.append(_encode_file(part, dialect))
    return "".join(texts), calls, images, first_reasoning


def _encode_assistant_message(turn: AssistantMessage, dialect: Dialect, changes: list[Change]) -> JsonDict:
    text, calls, images, first_reasoning = _split_assistant_parts(turn, dialect)
    empty_content = "" if dialect.string_content else None
    message: JsonDict = {
        "role": "assistant",
        "content": text or (empty_content if calls else "(No text.)"),
    }
    if calls:
        message["tool_calls"] = calls
    if turn.native:
        message |= {name: turn.native[name] for name in OPAQUE_REASONING_FIELDS if name in turn.native}
    if images:
        message["images"] = images
    if first_reasoning is not None and first_reasoning.native.get("field") == REASONING_IN_TAGS:
        opener, closer = first_reasoning.native["tags"]
        message["content"] = f"{opener}{turn.reasoning}{closer}" + (turn.text and f"\n\n{turn.text}")
        if dialect.reasoning_field is not None:
            message[dialect.reasoning_field] = ""
    elif dialect.reasoning_field is not None:
        message[dialect.reasoning_field] = turn.reasoning
    elif first_reasoning is not None and "reasoning_details" not in message:
        _replay_reasoning(turn, first_reasoning.native.get("field"), message)
    if (
        dialect.sign_calls
        and calls
        and "extra_content" not in calls[0]
        and "reasoning_details" not in message
    ):
        changes.append(SKIP_SIGNATURE_CHANGE)
        calls[0]["extra_content"] = _SKIP_SIGNATURE_CONTENT
    return message


def _replay_reasoning(turn: AssistantMessage, field_name: Any, message: JsonDict) -> None:
    """Add the reasoning to `message`, in the `field_name` in which it was received."""
    if field_name == REASONING_IN_CONTENT:
        thinking: JsonObject = {"type": "thinking", "thinking": [{"type": "text", "text": turn.reasoning}]}
        message["content"] = [thinking, *([{"type": "text", "text": turn.text}] if turn.text else [])]
    elif field_name and (field_name != "reasoning_text" or "reasoning_opaque" in message):
        # Copilot accepts `reasoning_text` only together with `reasoning_opaque`.
        message[field_name] = turn.reasoning


def _encode_tool_call(call: ToolCall) -> JsonDict:
    function = {"name": call.name, "arguments": encode_json(call.input).decode()}
    return {"id": call.id, "type": "function", "function": function, **call.native}


_OPTION_PATHS: Final = {
    "reasoningEffort": "reasoning_effort",
    "reasoningFormat": "reasoning_format",
    "textVerbosity": "verbosity",
    "promptCacheKey": "prompt_cache_key",
    "promptCacheRetention": "prompt_cache_retention",
    "cacheControl": "cache_control",
    "enableThinking": "enable_thinking",
    "thinkingBudget": "thinking_budget",
    "serviceTier": "service_tier",
    "safetyIdentifier": "safety_identifier",
    "parallelToolCalls": "parallel_tool_calls",
    "stopSequences": "stop",
    "frequencyPenalty": "frequency_penalty",
    "presencePenalty": "presence_penalty",
    "logitBias": "logit_bias",
    "veniceParameters": "venice_parameters",
    # Chat has no field for these, or `encode_body` handles them.
    **dict.fromkeys(["reasoningSummary", "include", "toolStreaming", "tools"]),
}


def encode_tool(tool: Tool, dialect: Dialect, _options: JsonObject) -> JsonDict:
    """Encode `tool` as a function declaration."""
    function: JsonDict = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    if tool.strict and is_strict_compatible(tool.schema):
        function["strict"] = True
    elif dialect.loose_tools:
        function["strict"] = False
    return {"type": "function", "function": function}


def encode_body(call: WireCall) -> JsonDict:
    """Encode the request body."""
    dialect, settings = call.dialect, call.settings
    system_messages = [{"role": dialect.system_role, "content": text} for text in call.system]
    for index, cache_setting in call.system_breakpoints.items():
        add_cache_marker(system_messages[index], dialect, build_breakpoint(cache_setting))
    for message in system_messages[: call.marked_system]:
        add_cache_marker(message, dialect)
    body = omit_none(
        model=call.model_id,
        messages=[*system_messages, *call.turns],
        stream=call.stream,
        stream_options={"include_usage": True} if call.stream and dialect.stream_usage else None,
        temperature=settings.temperature,
        top_p=settings.top_p,
        top_k=settings.top_k,
        tools=[*call.tools, *as_list(settings.options.get("tools"))] or None,
        tool_choice=_encode_tool_choice(call),
        response_format=_encode_response_format(call.output_schema),
    )
    if settings.max_output_tokens is not None:
        body[dialect.output_limit_field] = settings.max_output_tokens
    body = map_options(body, settings.options, _OPTION_PATHS)
    if not call.stream:
        body.pop("stream_options", None)  # OpenAI rejects it without a stream.
    if "tools" not in body:
        body.pop("parallel_tool_calls", None)  # OpenAI rejects it without tools.
    return body


def _encode_tool_choice(call: WireCall) -> str | JsonDict | None:
    tool_choice = call.tool_choice
    if tool_choice in (None, "auto", "none"):
        return tool_choice
    # llama.cpp ignores a named choice, and with one tool `required` is equivalent.
    if tool_choice == "required" or (call.single_tool and "tools" not in call.settings.options):
        return call.dialect.required_choice
    return {"type": "function", "function": {"name": tool_choice}}


def _encode_response_format(schema: JsonObject | None) -> JsonDict | None:
    if schema is None:
        return None
    return {
        "type": "json_schema",
        "json_schema": {"name": "output", "schema": schema, "strict": is_strict_compatible(schema)},
    }
