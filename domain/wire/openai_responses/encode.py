"""Responses request encoding."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Final

from ...changes import Change
from ...jsontext import as_list, as_text, encode_json
from ...jsonvalue import JsonDict, JsonObject
from ...messages import AssistantMessage, File, Native, Part, Reasoning, Text, ToolCall, UserPart
from ...tools.tool import Tool
from ..codec import Exchange, ToolCallResult, WireCall, omit_none
from ..dialect import Dialect
from ..fields import (
    DROP_ASSISTANT_FILE_CHANGE,
    ENCRYPTED_REASONING_FIELD,
    IMAGE_DETAIL_KEY,
    is_strict_compatible,
    map_options,
    to_file_url,
)
from .builtin_tools import (
    ID_REQUIRED_ITEM_TYPES,
    build_not_executed_item,
    get_call_id,
    get_result_call_id,
    is_client_call,
)

_DROP_UNREPLAYABLE_REASONING_CHANGE: Final = Change(
    "drop-unreplayable-reasoning", "Dropped reasoning that cannot be replayed: it has no encrypted content."
)
_DROP_TRAILING_REASONING_CHANGE: Final = Change(
    "drop-lone-reasoning", "Dropped a trailing reasoning item, which the API rejects."
)
_MOVE_TEXT_BEFORE_CALLS_CHANGE: Final = Change(
    "move-text-before-calls", "Text after a tool call was moved before the calls."
)


def encode_assistant_items(
    message: AssistantMessage, dialect: Dialect, changes: list[Change]
) -> list[JsonDict]:
    """Encode one turn as new items, with all of its ids or, by default, with none.

    The API looks up stored ids, and rejects a message or call whose id is paired with absent reasoning.
    """
    drop_changes: list[Change] = []
    items = [
        item
        for part in message.parts
        if (item := _encode_assistant_item(part, dialect, drop_changes)) is not None
    ]
    if all(item.get("type") in ("message", "function_call") for item in items):
        items = _move_calls_to_end(items, changes)
        should_include_ids = dialect.stored_items
    else:
        items = _resolve_builtin_calls(items, changes, drop_changes)
        should_include_ids = dialect.stored_items or any(_is_id_required(item) for item in items)
    while items and items[-1].get("type") == "reasoning":
        items.pop()
        drop_changes.append(_DROP_TRAILING_REASONING_CHANGE)
    changes += dict.fromkeys(drop_changes)
    if should_include_ids and not drop_changes:
        return _merge_messages(items)
    replayable_items = [item for item in items if not _is_stored_reasoning_reference(item)]
    changes += [_DROP_UNREPLAYABLE_REASONING_CHANGE] * (len(items) - len(replayable_items))
    return [_flatten_text_content(_remove_optional_id(item)) for item in replayable_items]


def _encode_assistant_item(part: Part, dialect: Dialect, drop_changes: list[Change]) -> JsonDict | None:
    match part:
        case Text():
            return _encode_message(part)
        case ToolCall():
            arguments = encode_json(part.input).decode()
            fields = {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": arguments}
            return {**part.native, **fields}
        case Reasoning():
            return (
                None
                if part.native.get("more")
                else _encode_reasoning(part.native.get("item"), dialect, drop_changes)
            )
        case Native():
            return dict(part.block)
        case File() if "item" in part.native:
            return {**part.native["item"], "result": part.data}
    drop_changes.append(DROP_ASSISTANT_FILE_CHANGE)
    return None


def _encode_message(text_part: Text) -> JsonDict:
    native_fields = text_part.native
    if native_fields.get("refusal"):
        part = {"type": "refusal", "refusal": text_part.text}
    else:
        part = {
            "type": "output_text",
            "text": text_part.text,
            "annotations": native_fields.get("annotations", []),
        }
    identity_fields = {name: native_fields[name] for name in ("id", "phase") if name in native_fields}
    return {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [part],
        **identity_fields,
    }


def _encode_reasoning(
    item: JsonObject | None, dialect: Dialect, drop_changes: list[Change]
) -> JsonDict | None:
    if item is None or not (_has_replayable_content(item) or (dialect.stored_items and item.get("id"))):
        drop_changes.append(_DROP_UNREPLAYABLE_REASONING_CHANGE)
        return None
    return {"summary": [], **{name: value for name, value in item.items() if value and name != "status"}}


def _has_replayable_content(reasoning_item: JsonObject) -> bool:
    """Return whether `reasoning_item` has encrypted content, or the plaintext that DeepSeek requires."""
    return bool(reasoning_item.get("encrypted_content") or reasoning_item.get("content"))


def _is_stored_reasoning_reference(item: JsonObject) -> bool:
    """Return whether `item` only refers to stored reasoning, which requires the turn's ids."""
    return item.get("type") == "reasoning" and not _has_replayable_content(item)


def _move_calls_to_end(items: list[JsonDict], changes: list[Change]) -> list[JsonDict]:
    """Move calls last. Servers that convert to Chat reject a message between a call and its result."""
    sorted_items = sorted(items, key=lambda item: item["type"] == "function_call")
    if sorted_items != items:
        changes.append(_MOVE_TEXT_BEFORE_CALLS_CHANGE)
    return sorted_items


def _resolve_builtin_calls(
    items: list[JsonDict], changes: list[Change], drop_changes: list[Change]
) -> list[JsonDict]:
    """Decline or drop each built-in tool call without a result, which the API would reject."""
    result_ids = {get_result_call_id(item) for item in items}
    retained_items: list[JsonDict] = []
    declined_results: list[JsonDict] = []
    for item in items:
        if not is_client_call(item) or get_call_id(item) in result_ids:
            retained_items.append(item)
        elif (declined_result := build_not_executed_item(item)) is not None:
            retained_items.append(item)
            declined_results.append(declined_result)
            changes.append(
                Change("answer-built-in-call", f"Marked a {item['type']} without a result as not executed.")
            )
        else:
            drop_changes.append(Change("drop-built-in-call", f"Dropped a {item['type']} without a result."))
    return retained_items + declined_results


def _is_id_required(item: JsonObject) -> bool:
    return as_text(item.get("type")) in ID_REQUIRED_ITEM_TYPES


def _remove_optional_id(item: JsonDict) -> JsonDict:
    # Servers that send plaintext reasoning do not resolve ids, and vLLM requires the id.
    is_plaintext = item.get("type") == "reasoning" and "encrypted_content" not in item
    if not (is_plaintext or _is_id_required(item)):
        item.pop("id", None)
    return item


def _flatten_text_content(item: JsonDict) -> JsonDict:
    """Convert plain text content to a string, the only form without an id that every server accepts."""
    match item:
        case {"type": "message", "content": [{"type": "output_text", "text": text, "annotations": []}]}:
            item["content"] = text
            item.pop("status", None)
    return item


def _merge_messages(items: list[JsonDict]) -> list[JsonDict]:
    """Merge the parts of each message, because an id may appear only once."""
    merged_items: list[JsonDict] = []
    for message_id, consecutive_items in groupby(
        items, lambda item: item.get("type") == "message" and item.get("id")
    ):
        group = list(consecutive_items)
        if message_id:
            merged_items.append({**group[0], "content": [*item["content"] for item in group]})
        else:
            merged_items += [_flatten_text_content(item) for item in group]
    return merged_items


def encode_exchange(exchange: Exchange, dialect: Dialect, changes: list[Change]) -> list[JsonDict]:
    """Encode the assistant items, their tool results, then the user messages."""
    items = [] if exchange.assistant is None else encode_assistant_items(exchange.assistant, dialect, changes)
    items += [_encode_tool_result(result) for result in exchange.answers]
    items += [
        {"type": "message", "role": "user", "content": _encode_content(user_message.parts)}
        for user_message in exchange.users
    ]
    return items


def _encode_tool_result(result: ToolCallResult) -> JsonDict:
    parts = result.get_parts_with_error_prefix()
    texts = [part.text for part in parts if isinstance(part, Text)]
    output = "\n".join(texts) if len(texts) == len(parts) else _encode_content(parts)
    item: JsonDict = {"type": "function_call_output", "call_id": result.call.id, "output": output}
    # The result of a hosted program's call resumes that program only if it includes `caller`.
    if "caller" in result.call.native:
        item["caller"] = result.call.native["caller"]
    return item


def _encode_content(parts: Sequence[UserPart]) -> list[JsonDict]:
    return [_encode_user_part(part) for part in parts]


def _encode_user_part(part: UserPart) -> JsonDict:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.modality == "image":
        detail = part.native.get(IMAGE_DETAIL_KEY, "auto")
        return {"type": "input_image", "image_url": to_file_url(part), "detail": detail}
    if isinstance(part.data, str):
        return {"type": "input_file", "file_url": part.data}
    # The API rejects inline data without a name.
    name = part.name or f"file.{part.media_type.partition('/')[2]}"
    return {"type": "input_file", "filename": name, "file_data": to_file_url(part)}


_OPTION_PATHS: Final = {
    "reasoningEffort": "reasoning.effort",
    "reasoningSummary": "reasoning.summary",
    "reasoningMode": "reasoning.mode",
    "reasoningContext": "reasoning.context",
    "textVerbosity": "text.verbosity",
    "contextManagement": "context_management",
    "maxToolCalls": "max_tool_calls",
    "parallelToolCalls": "parallel_tool_calls",
    "previousResponseId": "previous_response_id",
    "promptCacheKey": "prompt_cache_key",
    "promptCacheOptions": "prompt_cache_options",
    "promptCacheRetention": "prompt_cache_retention",
    "safetyIdentifier": "safety_identifier",
    "serviceTier": "service_tier",
    "topLogprobs": "top_logprobs",
    "store": "store",
    "include": None,
    "instructions": None,
    "strictJsonSchema": None,
    "tools": None,
}
_DROP_TOP_K_CHANGE: Final = Change("drop-top-k", "The Responses API has no top_k.")


def encode_tool(tool: Tool, _dialect: Dialect, _options: JsonObject) -> JsonDict:
    """Encode `tool`. `strict` defaults to true in this API, which makes optional arguments required."""
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.schema,
        "strict": tool.strict and is_strict_compatible(tool.schema),
    }


def encode_body(call: WireCall) -> JsonDict:
    """Encode the request body, with `store: false` unless the options override it."""
    settings, dialect = call.settings, call.dialect
    options = settings.options
    if settings.top_k is not None:
        call.changes.append(_DROP_TOP_K_CHANGE)
    system = () if dialect.system_in_instructions else call.system
    system_items = [{"type": "message", "role": dialect.system_role, "content": text} for text in system]
    tools = [*call.tools, *as_list(options.get("tools"))]
    body = omit_none(
        model=call.model_id,
        instructions=_build_instructions(call),
        input=[*system_items, *call.turns],
        tools=tools or None,
        tool_choice=_encode_tool_choice(call) if tools else None,
        text=_encode_text_format(call),
        max_output_tokens=settings.max_output_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        include=_build_include_fields(call) or None,
        store=False,
        stream=call.stream,
    )
    return map_options(body, options, _OPTION_PATHS)


def _build_instructions(call: WireCall) -> Any:
    instructions_option = call.settings.options.get("instructions")
    if not call.dialect.system_in_instructions:
        return instructions_option
    # ChatGPT's backend requires the field, even if it is empty.
    return "\n".join([str(instructions_option), *call.system] if instructions_option else call.system)


def _build_include_fields(call: WireCall) -> list[Any]:
    """Return the `include` option, plus encrypted reasoning for a reasoning model unless `store` is set."""
    options = call.settings.options
    include_fields = as_list(options.get("include"))
    if (
        call.dialect.reasoning_model
        and not options.get("store")
        and ENCRYPTED_REASONING_FIELD not in include_fields
    ):
        return [*include_fields, ENCRYPTED_REASONING_FIELD]
    return include_fields


def _encode_tool_choice(call: WireCall) -> str | JsonDict | None:
    if call.tool_choice == "required":
        return call.dialect.required_choice
    if call.tool_choice in (None, "auto", "none"):
        return call.tool_choice
    return {"type": "function", "name": call.tool_choice}


def _encode_text_format(call: WireCall) -> JsonDict | None:
    schema = call.output_schema
    if schema is None:
        return None
    is_strict = call.settings.options.get("strictJsonSchema") is not False and is_strict_compatible(schema)
    return {"format": {"type": "json_schema", "name": "output", "schema": schema, "strict": is_strict}}
