"""Converse request encoding."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, Final
from urllib.parse import quote

from msgspec import Raw

from ...changes import Change
from ...jsontext import as_list, encode_json
from ...jsonvalue import EMPTY_OBJECT, JsonDict, JsonObject, freeze_value, merge_objects
from ...messages import AssistantMessage, File, Native, Part, Reasoning, Text, ToolCall, UserPart
from ...tools.tool import DUMMY_TOOL, Tool
from ..codec import Exchange, ToolCallResult, WireCall, omit_none
from ..dialect import OFFICE_FORMATS, Dialect
from ..fields import build_breakpoint, find_breakpoint, get_wire_fields, map_options, report_dropped_file

_BLOCK_FORMAT_BY_MEDIA_TYPE: Final[Mapping[str, tuple[str, str]]] = {
    **{f"image/{name}": ("image", name) for name in ("png", "jpeg", "gif", "webp")},
    **{f"video/{name}": ("video", name) for name in ("mp4", "webm", "mpeg", "mpg", "mov", "flv", "wmv")},
    "video/quicktime": ("video", "mov"),
    "video/matroska": ("video", "mkv"),
    "video/x-matroska": ("video", "mkv"),
    "video/x-flv": ("video", "flv"),
    "video/x-ms-wmv": ("video", "wmv"),
    "video/3gpp": ("video", "three_gp"),
    **{
        f"audio/{prefix}{name}": ("audio", name)
        for name in ("mp3", "opus", "wav", "aac", "flac", "mp4", "ogg", "m4a", "pcm", "webm")
        for prefix in ("", "x-")
    },
    "audio/mpeg": ("audio", "mp3"),
    "audio/wave": ("audio", "wav"),
    "audio/x-matroska": ("audio", "mka"),
    "application/pdf": ("document", "pdf"),
    **{media_type: ("document", name) for media_type, name in OFFICE_FORMATS.items()},
}
_INVALID_NAME_CHARACTERS_PATTERN: Final = re.compile(r"[^A-Za-z0-9()\[\]-]+")
# Bedrock accepts 200 characters. The remainder is reserved for a numeric suffix.
_MAX_DOCUMENT_NAME_LENGTH: Final = 180
# Turns are encoded separately and cached, but names must be unique in the request. So each name follows a
# tab, which is valid there and occurs nowhere else in compact JSON, and is located without parsing.
_NAME_MARKER_BYTE: Final = b"\t"
_MARKED_NAME_PATTERN: Final = re.compile(rb'\t"([^"]*)"')
_DROP_DOCUMENT_BREAKPOINT_CHANGE: Final = Change(
    "cache-breakpoint", "Dropped the cache breakpoint of a document: on Bedrock, set it on the text after it."
)
_DOCUMENT_NAME_CHANGE: Final = Change(
    "document-name", "Changed a document's name to one that Bedrock accepts."
)


def encode_file(file: File, changes: list[Change]) -> JsonDict:
    """Encode `file`, or a text placeholder if Bedrock does not support its format."""
    block_format = _BLOCK_FORMAT_BY_MEDIA_TYPE.get(file.media_type)
    if block_format is None:
        return {"text": report_dropped_file(file, "Bedrock does not take this format", changes)}
    if isinstance(file.data, bytes):
        source: JsonDict = {"bytes": file.data}
    else:
        source = {"s3Location": {"uri": f"s3://{file.data[5:]}"}}
    block_type, file_format = block_format
    fields: JsonDict = {"format": file_format, "source": source}
    if block_type == "document":
        # `native` may contain `citations` or `context`.
        fields = {
            **get_wire_fields(file),
            **fields,
            "name": Raw(b'%b"%b"' % (_NAME_MARKER_BYTE, _sanitize_document_name(file, changes).encode())),
        }
    return {block_type: fields}


def deduplicate_document_names(turns_json: bytes, changes: list[Change]) -> bytes:
    """Add a numeric suffix to each duplicate document name in `turns_json`. The first one is unchanged."""
    if _NAME_MARKER_BYTE not in turns_json:
        return turns_json
    count_by_name: dict[bytes, int] = {}

    def make_name_unique(match: re.Match[bytes]) -> bytes:
        name = original_name = match[1]
        while name.lower() in count_by_name:
            count_by_name[original_name.lower()] += 1
            name = b"%b (%d)" % (original_name, count_by_name[original_name.lower()])
        count_by_name[name.lower()] = 1
        if name != original_name and _DOCUMENT_NAME_CHANGE not in changes:
            changes.append(_DOCUMENT_NAME_CHANGE)
        return b'"%b"' % name

    return _MARKED_NAME_PATTERN.sub(make_name_unique, turns_json)


def _sanitize_document_name(file: File, changes: list[Change]) -> str:
    """Return the file name reduced to letters, digits, hyphens, brackets and single spaces."""
    unaccented_name = "".join(
        [
            character
            for character in unicodedata.normalize("NFKD", file.name or "")
            if not unicodedata.combining(character)
        ]
    )
    name = (
        _INVALID_NAME_CHARACTERS_PATTERN.sub(" ", unaccented_name)[:_MAX_DOCUMENT_NAME_LENGTH].strip()
        or "document"
    )
    if file.name and name != file.name:
        changes.append(_DOCUMENT_NAME_CHANGE)
    return name


CACHE_POINT_BLOCK: Final[JsonObject] = freeze_value({"cachePoint": {"type": "default"}})
# Vendors whose models reject `status` in a tool result.
_VENDORS_WITHOUT_RESULT_STATUS: Final = frozenset({"writer"})

_DROP_UNSIGNED_REASONING_CHANGE: Final = Change(
    "drop-unsigned-reasoning", "Bedrock rejects reasoning that has no signature."
)
_DROP_BLANK_TEXT_CHANGE: Final = Change("drop-blank-text", "Bedrock rejects blank text.")
_DROP_INCOMPLETE_CALL_CHANGE: Final = Change(
    "drop-unanswered-server-call", "Dropped a provider-executed tool call that has no result."
)
_FILL_EMPTY_TURN_CHANGE: Final = Change(
    "fill-empty-turn", "Added placeholder text to an assistant turn that has no encodable content."
)
_CAPTION_DOCUMENTS_CHANGE: Final = Change(
    "caption-documents", "Added a text block: Bedrock requires one in a message with a document."
)


def encode_exchange(exchange: Exchange, dialect: Dialect, changes: list[Change]) -> list[JsonDict]:
    """Encode the assistant turn, then a single user turn, because roles must alternate."""
    turns: list[JsonDict] = []
    if exchange.assistant is not None:
        blocks = _encode_assistant_blocks(exchange.assistant, dialect, changes)
        turns.append({"role": "assistant", "content": blocks})
    user_blocks = [
        *_encode_user_part(part, dialect, changes) for message in exchange.users for part in message.parts
    ]
    if any("document" in block for block in user_blocks) and not any(
        "text" in block for block in user_blocks
    ):
        user_blocks.insert(0, {"text": "See the attached document."})
        changes.append(_CAPTION_DOCUMENTS_CHANGE)
    if (
        content := [
            *(
                _encode_tool_result(tool_result, dialect, changes),
                *_encode_breakpoint(tool_result.parts, dialect),
            )
            for tool_result in exchange.answers
        ]
        + user_blocks
    ):
        turns.append({"role": "user", "content": content})
    return turns


def add_cache_marker(turn: JsonDict, _dialect: Dialect) -> None:
    """Insert a cache point at the last index of `turn` that does not follow a document or reasoning."""
    content = turn["content"]
    index = len(content)
    while index and ("document" in content[index - 1] or "reasoningContent" in content[index - 1]):
        index -= 1
    if index and "cachePoint" not in content[index - 1]:
        content.insert(index, CACHE_POINT_BLOCK)


def _encode_breakpoint(parts: tuple[Part, ...], dialect: Dialect) -> tuple[JsonDict, ...]:
    cache_setting = dialect.cache_marker and find_breakpoint(parts)
    return ({"cachePoint": build_breakpoint(cache_setting, "default")},) if cache_setting else ()


def _encode_user_part(part: UserPart, dialect: Dialect, changes: list[Change]) -> tuple[JsonDict, ...]:
    """Return the block of `part`, followed by its cache point."""
    block, cache_points = _encode_user_block(part, changes), _encode_breakpoint((part,), dialect)
    if cache_points and "document" in block:
        changes.append(_DROP_DOCUMENT_BREAKPOINT_CHANGE)
        return (block,)
    return (block, *cache_points)


def _encode_user_block(part: UserPart, changes: list[Change]) -> JsonDict:
    return {"text": part.text} if isinstance(part, Text) else encode_file(part, changes)


def _encode_tool_result(tool_result: ToolCallResult, dialect: Dialect, changes: list[Change]) -> JsonDict:
    has_status = dialect.vendor not in _VENDORS_WITHOUT_RESULT_STATUS
    content = [
        _encode_user_block(part, changes)
        for part in (tool_result.parts if has_status else tool_result.get_parts_with_error_prefix())
    ]
    result: JsonDict = {"toolUseId": tool_result.call.id, "content": content}
    if tool_result.is_error and has_status:
        result["status"] = "error"
    return {"toolResult": result}


def _encode_assistant_blocks(
    message: AssistantMessage, dialect: Dialect, changes: list[Change]
) -> list[JsonObject]:
    result_ids = [_get_tool_use_id(part, "toolResult") for part in message.parts if isinstance(part, Native)]
    blocks: list[JsonObject] = []
    for part in message.parts:
        if (
            isinstance(part, Native)
            and "toolUse" in part.block
            and _get_tool_use_id(part, "toolUse") not in result_ids
        ):
            changes.append(_DROP_INCOMPLETE_CALL_CHANGE)
        elif part_blocks := _encode_assistant_part(part, changes):
            blocks += (*part_blocks, *_encode_breakpoint((part,), dialect))
    if not blocks:
        changes.append(_FILL_EMPTY_TURN_CHANGE)
    return blocks or [{"text": "(no answer)"}]


def _get_tool_use_id(part: Native, block_type: str) -> object:
    fields = part.block.get(block_type)
    return fields.get("toolUseId") if isinstance(fields, dict) else None


def _encode_assistant_part(part: Part, changes: list[Change]) -> list[JsonObject]:
    if isinstance(part, Text):
        return _encode_text(part, changes)
    if isinstance(part, ToolCall):
        return [{"toolUse": {"toolUseId": part.id, "name": part.name, "input": part.input}}]
    if isinstance(part, Reasoning):
        return _encode_reasoning(part, changes)
    return [encode_file(part, changes) if isinstance(part, File) else part.block]


def _encode_text(part: Text, changes: list[Change]) -> list[JsonObject]:
    if not part.text.strip():
        changes.append(_DROP_BLANK_TEXT_CHANGE)
        return []
    if citations := part.native.get("citations"):
        return [{"citationsContent": {"content": [{"text": part.text}], "citations": citations}}]
    return [{"text": part.text}]


def _encode_reasoning(part: Reasoning, changes: list[Change]) -> list[JsonObject]:
    blocks: list[JsonObject] = []
    if signature := part.native.get("signature"):
        blocks.append({"reasoningContent": {"reasoningText": {"text": part.text, "signature": signature}}})
    if redacted_content := part.native.get("redactedContent"):
        blocks.append({"reasoningContent": {"redactedContent": redacted_content}})
    if not blocks:
        changes.append(_DROP_UNSIGNED_REASONING_CHANGE)
    return blocks


_MODEL_FIELDS_KEY: Final = "additionalModelRequestFields"
_OPTION_PATHS: Final[Mapping[str, str | None]] = {
    "anthropicBeta": f"{_MODEL_FIELDS_KEY}.anthropic_beta",
    "stopSequences": "inferenceConfig.stopSequences",
    "reasoningConfig": None,
    "tools": None,
}
_MIN_THINKING_BUDGET_TOKENS: Final = 1024


def apply_options(body: JsonDict, call: WireCall) -> JsonDict:
    """Add `top_k`, reasoning and the other options. Options in wire format take precedence."""
    options, vendor = call.settings.options, call.dialect.vendor
    model_fields: JsonDict = {}
    if (top_k := call.settings.top_k) is not None:
        if vendor in _TOP_K_ENCODERS:
            model_fields = _TOP_K_ENCODERS[vendor](top_k)
        else:
            call.changes.append(Change("drop-top-k", "Bedrock has no field for this model's top_k."))
    if isinstance(reasoning_config := options.get("reasoningConfig"), dict):
        model_fields = merge_objects(model_fields, _encode_reasoning_config(reasoning_config, call))
        if vendor == "amazon" and reasoning_config.get("maxReasoningEffort") == "high":
            # Sources: UKGovernmentBEIS/inspect_ai#3767 and maximhq/bifrost#1116.
            dropped_fields = {**body.pop("inferenceConfig", {}), **model_fields.pop("inferenceConfig", {})}
            call.changes.extend(
                Change("drop-option", f"Omitted {name}={value}: Nova rejects it at effort high.")
                for name, value in dropped_fields.items()
            )
    elif reasoning_config is not None:
        call.changes.append(
            Change(
                "drop-option", f"`reasoningConfig` must be an object, got {type(reasoning_config).__name__}."
            )
        )
    if model_fields:
        body[_MODEL_FIELDS_KEY] = model_fields
    if isinstance(tier := options.get("serviceTier"), str):
        options = {**options, "serviceTier": {"type": tier}}
    return map_options(body, options, _OPTION_PATHS)


def _encode_claude_reasoning(reasoning_config: JsonObject) -> JsonDict:
    budget_tokens, effort = reasoning_config.get("budgetTokens"), reasoning_config.get("maxReasoningEffort")
    thinking_type = reasoning_config.get("type") or ("enabled" if budget_tokens else None)
    thinking = {
        name: value
        for name, value in reasoning_config.items()
        if name not in ("budgetTokens", "maxReasoningEffort")
    }
    if thinking_type == "enabled" and (budget_tokens or not effort):
        thinking.update(type=thinking_type, budget_tokens=budget_tokens or _MIN_THINKING_BUDGET_TOKENS)
    elif thinking_type in ("enabled", None):
        thinking = {}  # An effort without a budget does not enable thinking.
    return omit_none(thinking=thinking or None, output_config={"effort": effort} if effort else None)


def _encode_reasoning_config(reasoning_config: JsonObject, call: WireCall) -> JsonDict:
    """Translate the `reasoningConfig` option to the fields that the model reads."""
    if call.dialect.vendor == "anthropic":
        return _encode_claude_reasoning(reasoning_config)
    if reasoning_config.get("budgetTokens") is not None:
        call.changes.append(
            Change("drop-option", "On Bedrock only Claude supports reasoningConfig.budgetTokens.")
        )
    effort = reasoning_config.get("maxReasoningEffort")
    if (effort_path := call.dialect.effort_field) is None:
        return omit_none(
            reasoningConfig=omit_none(type=reasoning_config.get("type"), maxReasoningEffort=effort) or None
        )
    return {} if effort is None else map_options({}, {"effort": effort}, {"effort": effort_path})


_TOP_K_ENCODERS: Final[Mapping[str | None, Callable[[int], JsonDict]]] = {
    "anthropic": lambda top_k: {"top_k": top_k},
    "amazon": lambda top_k: {"inferenceConfig": {"topK": top_k}},
}


_OMIT_TOOLS_CHANGE: Final = Change(
    "tool-choice-none", "Omitted the tools: Bedrock has no tool choice `none`."
)
_ADD_DUMMY_TOOL_CHANGE: Final = Change(
    "add-dummy-tool", "Added a placeholder tool: Bedrock requires one if the history has tool calls."
)


def build_path(call: WireCall) -> str:
    """Return the request path. `model_id` is percent-encoded, because an ARN has colons and a slash."""
    operation = "converse-stream" if call.stream else "converse"
    return f"/model/{quote(call.model_id, safe='')}/{operation}"


def encode_tool(tool: Tool, _dialect: Dialect, _options: JsonObject) -> JsonDict:
    """Encode `tool`. A blank description is omitted, because Bedrock rejects it."""
    description = tool.description if tool.description.strip() else None
    return {"toolSpec": omit_none(name=tool.name, description=description, inputSchema={"json": tool.schema})}


def encode_body(call: WireCall) -> JsonDict:
    """Encode the request body. The `tools` option adds built-in tools, such as `{"systemTool": ...}`."""
    settings = call.settings
    turns_json = deduplicate_document_names(b",".join(call.turns), call.changes)
    inference_config = omit_none(
        maxTokens=settings.max_output_tokens, temperature=settings.temperature, topP=settings.top_p
    )
    body = omit_none(
        system=_encode_system(call) or None,
        messages=[Raw(turns_json)] if turns_json else [],
        inferenceConfig=inference_config or None,
        toolConfig=_encode_tool_config(call, turns_json),
        outputConfig=None if call.output_schema is None else _encode_output_config(call.output_schema),
    )
    return apply_options(body, call)


def _encode_system(call: WireCall) -> list[JsonObject]:
    blocks: list[JsonObject] = []
    for index, text in enumerate(call.system):
        blocks.append({"text": text})
        if cache_setting := call.system_breakpoints.get(index):
            blocks.append({"cachePoint": build_breakpoint(cache_setting, "default")})
        elif index < call.marked_system:
            blocks.append(CACHE_POINT_BLOCK)
    return blocks


def _encode_tool_config(call: WireCall, turns_json: bytes) -> JsonDict | None:
    tool_choice = call.tool_choice
    tools: list[Any] = [*call.tools, *as_list(call.settings.options.get("tools"))]
    if tools and tool_choice == "none":
        call.changes.append(_OMIT_TOOLS_CHANGE)
    elif tools and tool_choice in (None, "auto"):
        return {"tools": tools}  # `auto` is the default, and some models reject `toolChoice`.
    elif tools:
        return {
            "tools": tools,
            "toolChoice": {"any": {}} if tool_choice == "required" else {"tool": {"name": tool_choice}},
        }
    if b'{"toolUse":{' not in turns_json:
        return None
    call.changes.append(_ADD_DUMMY_TOOL_CHANGE)
    return {"tools": [encode_tool(DUMMY_TOOL, call.dialect, EMPTY_OBJECT)]}


def _encode_output_config(schema: JsonObject) -> JsonDict:
    """Encode `outputConfig`, which contains `schema` as a JSON string."""
    definition = {"name": "output", "schema": encode_json(schema).decode()}
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": definition}}}
