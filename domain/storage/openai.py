"""Histories as OpenAI-style message dicts, for code written for LiteLLM or the OpenAI SDK."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Final
lazy import mimetypes
lazy from urllib.parse import urlsplit

import msgspec
from attrs import evolve
from returns.result import Failure, Result, Success

from ..errors import InvalidRequest, unwrap
from ..jsontext import encode_lossless
from ..jsonvalue import JsonDict, JsonObject
from ..messages import (
    INVALID_TOOL_NAME,
    UNKNOWN_CLAUDE_ORIGIN,
    AssistantMessage,
    File,
    Message,
    Native,
    Part,
    Reasoning,
    SystemMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    UserPart,
    check_message_iterable,
    invalidate_call,
    join_text,
    require_text,
)
from ..tools.tool import parse_cache_control
from ..wire.codec import Exchange, ToolCallResult
from ..wire.dialect import Dialect
from ..wire.draft import parse_arguments
from ..wire.fields import FILE_BREAKPOINT_KEY, IMAGE_DETAIL_KEY, find_breakpoint, parse_file_url
from ..wire.openai_chat.encode import encode_exchange
lazy from .history import dumps, loads

_DEFAULT_DIALECT = Dialect()
_ASSISTANT_FIELDS: Final = ("tool_calls", "function_call", "refusal", "audio", "images")
_DEFAULT_MEDIA_TYPES: Final = {"image_url": "image/jpeg", "video_url": "video/mp4", "file": "application/pdf"}
# LiteLLM defines this field, so frameworks that support it keep its value.
OPAQUE_FIELD_NAME: Final = "provider_specific_fields"
_THINKING_FIELDS: Final = frozenset({"signature", "data", "redactedContent"})
_THINKING_BLOCK_TYPES: Final = ("thinking", "redacted_thinking")


def to_openai(messages: Iterable[Message]) -> list[JsonDict]:
    """Convert `messages` to OpenAI-style dicts, from which `from_openai` restores signed reasoning too.

    Raises `InvalidRequest` for an audio URL, which the format cannot represent.
    """
    check_message_iterable(messages)
    message_dicts: list[JsonDict] = msgspec.to_builtins([_export_message(message) for message in messages])
    return message_dicts


def _export_message(message: Message) -> JsonDict:
    if not isinstance(message, Message):
        raise InvalidRequest(f"to_openai expects messages, got {type(message).__name__}.")
    if isinstance(message, SystemMessage):
        return {"role": "system", "content": _export_content([Text(message.text, cache=message.cache)])}
    if isinstance(message, UserMessage):
        return {"role": "user", "content": _export_content(message.parts)}
    if isinstance(message, ToolResultMessage):
        parts = ToolCallResult(
            ToolCall(message.call_id, ""), message.parts, message.is_error
        ).get_parts_with_error_prefix()
        return {"role": "tool", "tool_call_id": message.call_id, "content": _export_content(parts)}
    return _export_assistant_message(message)


def _export_assistant_message(message: AssistantMessage) -> JsonDict:
    parts: list[UserPart] = [Text(message.text, cache=find_breakpoint(message.parts))] if message.text else []
    parts += [part for part in message.parts if isinstance(part, File) and part.modality != "image"]
    optional_fields = {
        "tool_calls": [export_call(call) for call in message.tool_calls],
        **export_images(message),
        "reasoning_content": message.reasoning,
        **export_opaque_fields(message),
    }
    return {
        "role": "assistant",
        "content": _export_content(parts) or (None if message.tool_calls else ""),
        **{name: value for name, value in optional_fields.items() if value},
    }


def export_images(message: AssistantMessage) -> JsonDict:
    """Return the `images` field for the generated images of `message`, or `{}` if it has none."""
    images = [part for part in message.parts if isinstance(part, File) and part.modality == "image"]
    return {"images": _export_content(images)} if images else {}


def has_opaque_data(message: AssistantMessage) -> bool:
    """Return whether `message` has reasoning or `native` fields that are valid only for its `origin`."""
    return message.origin is not None and bool(
        message.native or any(isinstance(part, (Native, Reasoning)) or part.native for part in message.parts)
    )


def export_opaque_fields(message: AssistantMessage) -> JsonDict:
    """Return the fields that contain the opaque data of `message`: modelport's, and LiteLLM's for Claude."""
    if not has_opaque_data(message):
        return {}
    blocks = [
        {"type": "redacted_thinking", "data": redacted_data}
        if (redacted_data := part.native.get("data") or part.native.get("redactedContent"))
        else {"type": "thinking", "thinking": part.text, "signature": part.native["signature"]}
        for part in message.parts
        if isinstance(part, Reasoning) and not _THINKING_FIELDS.isdisjoint(part.native)
    ]
    return {
        OPAQUE_FIELD_NAME: {"modelport": dumps([message])},
        **({"thinking_blocks": blocks} if blocks else {}),
    }


def restore_opaque_data(message: AssistantMessage, original_message: AssistantMessage) -> AssistantMessage:
    """Return `message`, which a framework may have edited, with the opaque data of `original_message`."""
    calls_by_id = {call.id: call for call in original_message.tool_calls}
    has_same_calls = list(map(export_call, message.tool_calls)) == list(
        map(export_call, calls_by_id.values())
    )
    if has_same_calls and message.text == original_message.text and not find_breakpoint(message.parts):
        return original_message
    parts: list[Part] = [part for part in original_message.parts if isinstance(part, Reasoning)]
    for part in message.parts:
        if isinstance(part, ToolCall) and part.id in calls_by_id:
            parts.append(evolve(part, native=calls_by_id[part.id].native))
        elif not isinstance(part, Reasoning):
            parts.append(part)
    return AssistantMessage(parts, original_message.origin, original_message.native)


def export_call(call: ToolCall) -> JsonDict:
    """Return `call` as an item of `tool_calls`. An invalid call has its original name and arguments."""
    name, arguments = call.name, call.input
    if name == INVALID_TOOL_NAME and isinstance(arguments.get("tool"), str):
        name, arguments = arguments["tool"], call.attempt
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": name, "arguments": call.raw_input or encode_lossless(arguments)},
    }


def _export_block(part: UserPart) -> Any:
    block = _encode_parts([part])[0] if isinstance(part, File) else {"type": "text", "text": part.text}
    if cache := find_breakpoint((part,)):
        block["cache_control"] = (
            {"type": "ephemeral"} if cache is True else {"type": "ephemeral", "ttl": cache}
        )
    return block


def _export_content(parts: Sequence[UserPart]) -> Any:
    return [_export_block(part) for part in parts] if find_breakpoint(parts) else _encode_parts(parts)


def _encode_parts(parts: Sequence[UserPart]) -> Any:
    message = UserMessage([_prepare_file(part) if isinstance(part, File) else part for part in parts])
    return encode_exchange(Exchange(None, (), (message,)), _DEFAULT_DIALECT, [])[0]["content"]


def _prepare_file(file: File) -> File:
    """Reject an audio URL, and name a document by its media type, since the format requires a filename."""
    if file.modality == "audio" and isinstance(file.data, str):
        raise InvalidRequest(
            "to_openai cannot write an audio URL, since `input_audio.data` is base64. "
            "Download the audio and pass its bytes to File, or store the history with dumps()."
        )
    if file.name is None and file.modality in ("text", "other"):
        return evolve(file, name=f"document{mimetypes.guess_extension(file.media_type) or ''}")
    return file


def from_openai(messages: Iterable[Mapping[str, Any]]) -> Result[tuple[Message, ...], InvalidRequest]:
    """Convert OpenAI-style dicts or SDK objects. Return `Success(messages)` or `Failure(InvalidRequest)`."""
    if not isinstance(messages, Iterable):
        return Failure(InvalidRequest(f"`messages` must be a list of dicts, got {type(messages).__name__}."))
    imported_messages: list[Message] = []
    call_breakpoint: bool | str = False
    for message_number, message in enumerate(messages, 1):
        try:
            fields = message.model_dump() if hasattr(message, "model_dump") else message
            if not isinstance(fields, Mapping):
                raise TypeError(f"expected a dict, got {type(fields).__name__}")
            imported_messages += _import_message(fields, parse_cache_control(fields) or call_breakpoint)
            call_breakpoint = "tool_calls" in fields and _find_call_breakpoint(fields)
        except (KeyError, TypeError, ValueError, AttributeError, InvalidRequest) as error:
            error_message = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            return Failure(
                InvalidRequest(f"Message {message_number} is not an OpenAI-style message: {error_message}.")
            )
    return Success(tuple(imported_messages))


def _find_call_breakpoint(message: JsonObject) -> bool | str:
    """Return the breakpoint on the tool calls of `message`. `ToolCall` has none, so it moves to a result."""
    calls = message["tool_calls"] or ()
    marked_objects = calls if message.get("content") else (*calls, message)
    return next(filter(None, map(parse_cache_control, marked_objects)), False)


def _import_message(message: JsonObject, cache: bool | str) -> Sequence[Message]:
    """Convert `message`, with the breakpoint `cache` at its end. Only a system message can be split."""
    role = str(message["role"]).strip().lower()
    if role == "assistant":
        return (_import_assistant_message(message, cache),)
    if role not in ("system", "developer", "user", "tool", "function"):
        raise ValueError(f"its role is {role!r:.40}, not system, user, assistant or tool")
    if field_name := next(filter(message.get, _ASSISTANT_FIELDS), None):
        raise ValueError(f"it has `{field_name}`, which requires the role 'assistant', not {role!r}")
    parts = _add_breakpoint(_import_parts(message.get("content")), cache)
    if role in ("tool", "function"):
        call_id = message["tool_call_id" if role == "tool" else "name"]
        return (ToolResultMessage(call_id, parts, message.get("is_error") is True),)
    parts = _prepend_participant_name(parts, message.get("name"))
    if role == "user":
        return (UserMessage(parts),)
    if any(isinstance(part, File) for part in parts):
        raise ValueError(f"a {role} message contains only text. Move its file to a user message")
    # Each breakpoint ends a message, so that later text, which may vary, is not in its cached prefix.
    split_indexes = [index for index, part in enumerate(parts[:-1], 1) if find_breakpoint((part,))]
    return [
        SystemMessage(join_text(parts[start:end], "\n"), cache=find_breakpoint(parts[start:end]))
        for start, end in pairwise([0, *split_indexes, len(parts)])
    ]


def _import_assistant_message(message: JsonObject, cache: bool | str) -> AssistantMessage:
    content, thinking_blocks = message.get("content"), []
    if isinstance(content, (list, tuple)):
        thinking_blocks = [part for part in content if _is_thinking_block(part)]
        content = [part for part in content if not _is_thinking_block(part)]
    # Servers repeat the same reasoning in several of these fields.
    reasoning = (
        message.get("reasoning_content")
        or message.get("reasoning")
        or message.get("reasoning_text")
        or _join_reasoning(
            thinking_blocks or message.get("thinking_blocks") or message.get("reasoning_details")
        )
    )
    signed_parts = _import_signed_blocks(thinking_blocks or message.get("thinking_blocks") or ())
    reasoning_parts: list[Part] = signed_parts or ([Reasoning(reasoning)] if reasoning else [])
    parts = [
        *_add_breakpoint(_import_parts(content), cache),
        *_import_parts(message.get("refusal")),
        *_import_parts(message.get("images")),
    ]
    if audio := message.get("audio"):
        parts += _import_audio(audio)
    calls = []
    for call in message.get("tool_calls") or ():
        if call.get("type") not in (None, "function"):
            raise ValueError(f"a tool call's type is {call['type']!r:.40}, not function")
        calls.append(_import_call(call["id"], call["function"]))
    if function := message.get("function_call"):
        calls.append(_import_call(function["name"], function))
    imported_message = AssistantMessage(
        [*reasoning_parts, *_prepend_participant_name(parts, message.get("name") if parts else None), *calls],
        UNKNOWN_CLAUDE_ORIGIN if signed_parts else None,
    )
    if stored_history := (message.get(OPAQUE_FIELD_NAME) or {}).get("modelport"):
        [original_message] = unwrap(loads(stored_history))
        if not isinstance(original_message, AssistantMessage):
            raise ValueError(f"its `{OPAQUE_FIELD_NAME}` has another role's message")
        return restore_opaque_data(imported_message, original_message)
    return imported_message


def _import_signed_blocks(blocks: Iterable[JsonObject]) -> list[Part]:
    """Return Claude's signed thinking blocks, with the native fields of both Messages and Converse."""
    return [
        Reasoning("", {"data": require_text(block["data"]), "redactedContent": block["data"]})
        if block.get("data")
        else Reasoning(block.get("thinking") or "", {"signature": require_text(block["signature"])})
        for block in blocks
        if block.get("data") or block.get("signature")
    ]


def _is_thinking_block(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _THINKING_BLOCK_TYPES


def _join_reasoning(blocks: Sequence[JsonObject] | None) -> str:
    """Join the readable text of thinking blocks. Mistral nests it in a list of text blocks."""
    block_contents = [
        block.get("thinking") or block.get("text") or block.get("summary") for block in blocks or ()
    ]
    return "".join(
        [
            block_content if isinstance(block_content, str) else _join_reasoning(block_content)
            for block_content in block_contents
        ]
    )


def _import_audio(audio: JsonObject) -> list[UserPart]:
    """Return the transcript and the data of an audio reply. The reply does not state its format."""
    parts = _import_parts(audio.get("transcript"))
    if audio.get("data"):
        parts.append(_import_part({"type": "input_audio", "input_audio": {"format": "wav", **audio}}))
    if not parts:
        raise ValueError("its `audio` has only an id, which only OpenAI can resolve. Add its `transcript`")
    return parts


def _prepend_participant_name(parts: list[UserPart], name: str | None) -> list[UserPart]:
    """Prepend `name` to the text of `parts`, since only one protocol has a participant name field."""
    if not name:
        return parts
    if parts and isinstance(first_part := parts[0], Text):
        return [evolve(first_part, text=f"{require_text(name)}: {first_part.text}"), *parts[1:]]
    return [Text(f"{require_text(name)}:"), *parts]


def _add_breakpoint(parts: list[UserPart], cache: bool | str) -> list[UserPart]:
    """Return `parts` with the breakpoint `cache`, if it is set, on the last one."""
    if not (cache and parts):
        return parts
    if isinstance(last_part := parts[-1], Text):
        return [*parts[:-1], evolve(last_part, cache=cache)]
    return [*parts[:-1], evolve(last_part, native={**last_part.native, FILE_BREAKPOINT_KEY: cache})]


def _import_parts(content: Any) -> list[UserPart]:
    if isinstance(content, (list, tuple)):
        return [Text(part) if isinstance(part, str) else _import_part(part) for part in content]
    return [] if content is None or content == "" else [Text(content)]


def _import_part(part: JsonObject) -> UserPart:
    part_type = part["type"]
    if part_type in ("text", "refusal"):
        return Text(part[part_type], cache=parse_cache_control(part))
    [file] = _add_breakpoint([_import_file_part(part)], parse_cache_control(part))
    return file


def _import_file_part(part: JsonObject) -> File:
    part_type = part["type"]
    if part_type == "input_audio":
        subtype = "mpeg" if part[part_type]["format"] == "mp3" else part[part_type]["format"]
        return _import_file(f"data:audio/{subtype};base64,{part[part_type]['data']}", "audio/wav")
    if part_type not in _DEFAULT_MEDIA_TYPES:
        raise ValueError(
            f"a part's type is {part_type!r:.40}, not text, image_url, input_audio, video_url or file"
        )
    fields = {"url": part[part_type]} if isinstance(part[part_type], str) else part[part_type]
    # LiteLLM accepts a URL in `file_id`, and a media type in `format`.
    url = require_text(fields.get("file_data") or fields["file_id"] if part_type == "file" else fields["url"])
    if part_type == "file" and not fields.get("file_data") and "://" not in url:
        raise ValueError("a `file_id` refers to one provider's storage. Pass the content as `file_data`")
    name = fields.get("filename")
    file = _import_file(url, fields.get("format") or _infer_media_type(part_type, url, name), name)
    detail = fields.get("detail") if file.modality == "image" else None
    return file if detail in (None, "auto") else evolve(file, native={IMAGE_DETAIL_KEY: require_text(detail)})


def _infer_media_type(part_type: str, url: str, name: str | None) -> str:
    """Return the media type of the file's extension if it matches `part_type`, or else the default."""
    path = name or ("" if url[:5].lower() == "data:" else urlsplit(url).path)
    media_type = (mimetypes.guess_file_type(path)[0] if path else None) or ""
    is_compatible = part_type == "file" or media_type.startswith(part_type.removesuffix("_url"))
    return media_type if media_type and is_compatible else _DEFAULT_MEDIA_TYPES[part_type]


def _import_file(url: str, media_type: str, name: str | None = None) -> File:
    file = parse_file_url(url, media_type, name)
    if file is None:
        raise ValueError("a file is neither a remote URL nor a valid data: URL")
    return file


def _import_call(call_id: str, function: JsonObject) -> ToolCall:
    call = ToolCall(call_id, function["name"])
    arguments = function.get("arguments") or {}
    try:
        return evolve(call, input=parse_arguments(arguments) if isinstance(arguments, str) else arguments)
    except ValueError as error:
        return invalidate_call(call, f"The arguments are not a JSON object: {error}.", str(arguments))
