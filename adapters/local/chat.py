"""Conversion of a Chat Completions body to the arguments of a mistral.rs request."""

from typing import Any, Final

import msgspec

from ...domain.errors import InvalidRequest
from ...domain.jsontext import encode_json
from ...domain.jsonvalue import JsonDict
from ...domain.wire.codec import omit_none

_TOOL_INSTRUCTIONS: Final = (
    'To call a tool, reply with only {"name": "<tool>", "arguments": {...}}. These are the tools:\n'
)
# A small model can emit whitespace indefinitely if allowed. Unsupported keywords are validated later.
_GRAMMAR_OPTIONS: Final = {"x-guidance": {"whitespace_flexible": False, "lenient": True}}


class _SamplingOptions(msgspec.Struct, kw_only=True):
    """The sampling fields that mistral.rs accepts under the same names."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None


class ChatRequest(_SamplingOptions, kw_only=True, forbid_unknown_fields=True):
    """The supported fields of a Chat Completions request."""

    model: str
    messages: list[JsonDict]
    stream: bool = True
    stream_options: Any = None
    stop: str | list[str] | None = None
    tools: list[JsonDict] = []
    tool_choice: str | JsonDict = "auto"
    response_format: JsonDict = {}


def parse_chat_request(body: bytes) -> ChatRequest:
    """Parse `body`. Raise `InvalidRequest` for an option or content that mistral.rs does not support."""
    try:
        chat_request = msgspec.json.decode(body, type=ChatRequest)
    except msgspec.DecodeError as error:
        option_names = ", ".join((*_SamplingOptions.__struct_fields__, "stop"))
        message = (
            f"The local model does not support this request: {error!s:.200}. Its options are {option_names}."
        )
        raise InvalidRequest(message) from None
    if not all(isinstance(message.get("content") or "", str) for message in chat_request.messages):
        raise InvalidRequest("The local model supports only text. Remove the files, or use another provider.")
    if not all("function" in tool for tool in chat_request.tools):
        raise InvalidRequest("The local model has no provider-executed tools. Remove the option `tools`.")
    return chat_request


def build_engine_arguments(chat_request: ChatRequest, *, template_has_tools: bool) -> JsonDict:
    """Build the mistral.rs arguments. If the chat template has no tool support, encode tools as text."""
    tools = [] if chat_request.tool_choice == "none" else chat_request.tools
    messages = [
        _to_template_message(message) if template_has_tools else _to_text_message(message)
        for message in chat_request.messages
    ]
    if tools and not template_has_tools:
        instructions = _TOOL_INSTRUCTIONS + "\n".join(_to_json(tool["function"]) for tool in tools)
        messages.insert(0, {"role": "system", "content": instructions})
    schema = _build_forced_call_schema(tools, chat_request.tool_choice) or _get_output_schema(
        chat_request.response_format
    )
    return omit_none(
        **{name: getattr(chat_request, name) for name in _SamplingOptions.__struct_fields__},
        messages=_merge_system_messages(messages),
        stop_seqs=[chat_request.stop] if isinstance(chat_request.stop, str) else chat_request.stop,
        tool_schemas=[_to_json(tool) for tool in tools] or None,
        grammar=schema and _to_json(schema | _GRAMMAR_OPTIONS),
        grammar_type=schema and "json_schema",
    )


def _to_template_message(message: JsonDict) -> JsonDict:
    return message | {"content": message.get("content") or ""}


def _to_text_message(message: JsonDict) -> JsonDict:
    text = message.get("content") or ""
    if message["role"] == "tool":
        return {"role": "user", "content": f"Tool result: {text}"}
    encoded_calls = [
        f'{{"name": {_to_json(call["function"]["name"])}, "arguments": {call["function"]["arguments"]}}}'
        for call in message.get("tool_calls", ())
    ]
    return {"role": message["role"], "content": "\n".join(filter(None, (text, *encoded_calls)))}


def _merge_system_messages(messages: list[JsonDict]) -> list[JsonDict]:
    """Merge the system messages, because many templates ignore or reject a second one."""
    system_prompts = [message["content"] for message in messages if message["role"] == "system"]
    conversation_messages = [message for message in messages if message["role"] != "system"]
    return (
        [{"role": "system", "content": "\n\n".join(system_prompts)}, *conversation_messages]
        if system_prompts
        else conversation_messages
    )


def _build_forced_call_schema(tools: list[JsonDict], tool_choice: str | JsonDict) -> JsonDict | None:
    """Return the schema of a forced tool call. mistral.rs can force a call only by constrained decoding."""
    if not tools or tool_choice == "auto":
        return None
    forced_tool_name = tool_choice["function"]["name"] if isinstance(tool_choice, dict) else None
    functions = [tool["function"] for tool in tools if forced_tool_name in (None, tool["function"]["name"])]
    return {"anyOf": [_build_call_schema(function, index) for index, function in enumerate(functions)]}


def _build_call_schema(function: JsonDict, index: int) -> JsonDict:
    # Rewrite each `$ref` to the schema's new JSON pointer.
    pointer = b"#/anyOf/%d/properties/arguments" % index
    schema = msgspec.json.decode(
        encode_json(function["parameters"]).replace(b'"$ref":"#', b'"$ref":"' + pointer)
    )
    object_constraints = {"additionalProperties": False} if "properties" in schema else {}
    return {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": object_constraints | schema},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def _get_output_schema(response_format: JsonDict) -> JsonDict | None:
    if response_format.get("type") == "json_object":
        return {"type": "object"}
    schema: JsonDict | None = response_format.get("json_schema", {}).get("schema")
    return schema


def _to_json(value: object) -> str:
    return encode_json(value).decode()
