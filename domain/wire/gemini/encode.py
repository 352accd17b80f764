"""Gemini request encoding."""

from collections.abc import Mapping
from typing import Any, Final
from urllib.parse import quote

from ...changes import Change
from ...jsontext import as_list
from ...jsonvalue import JsonDict, JsonObject
from ...messages import AssistantMessage, File, Native, Part, Reasoning, Text, ToolCall, join_text
from ...tools.tool import Tool
from ..codec import Exchange, ToolCallResult, WireCall, omit_none
from ..dialect import Dialect
from ..fields import SKIP_SIGNATURE_CHANGE, SKIP_THOUGHT_SIGNATURE, get_wire_fields, map_options
from .decode import SIGNATURE_FIELD


def encode_exchange(exchange: Exchange, dialect: Dialect, changes: list[Change]) -> list[JsonDict]:
    """Encode the model turn, one turn of tool results, and one turn of user content.

    The last two are separate: Vertex rejects text after a result, and some models return no output.
    """
    turns: list[JsonDict] = []
    if exchange.assistant is not None:
        turns.append({"role": "model", "parts": _encode_model_parts(exchange.assistant, dialect, changes)})
    if exchange.answers:
        turns.append({"role": "user", "parts": [_encode_tool_result(result) for result in exchange.answers]})
    if exchange.users:
        parts = [_encode_part(part) for message in exchange.users for part in message.parts]
        turns.append({"role": "user", "parts": parts})
    return turns


def _encode_model_parts(message: AssistantMessage, dialect: Dialect, changes: list[Change]) -> list[JsonDict]:
    parts = [_encode_part(part) for part in message.parts]
    if dialect.sign_calls:
        # Only the current turn is validated, but marking every step leaves the cached prefix unchanged.
        first_call = next((part for part in parts if "functionCall" in part), None)
        if first_call is not None and not first_call.get(SIGNATURE_FIELD):
            first_call[SIGNATURE_FIELD] = SKIP_THOUGHT_SIGNATURE
            changes.append(SKIP_SIGNATURE_CHANGE)
    return parts


def _encode_part(part: Part) -> JsonDict:
    if isinstance(part, Native):
        return dict(part.block)
    if isinstance(part, Text):
        encoded_part: JsonDict = {"text": part.text}
    elif isinstance(part, ToolCall):
        encoded_part = {"functionCall": {**_encode_call_identity(part), "args": part.input}}
    elif isinstance(part, Reasoning):
        encoded_part = {"text": part.text, "thought": True}
    else:
        return _encode_file(part) | get_wire_fields(part)
    if SIGNATURE_FIELD in part.native:
        encoded_part[SIGNATURE_FIELD] = part.native[SIGNATURE_FIELD]
    return encoded_part


def _encode_call_identity(call: ToolCall) -> JsonDict:
    """Return the call's name, and its id if the model generated it: some Vertex versions reject `id`."""
    return {"id": call.id, "name": call.name} if "id" in call.native else {"name": call.name}


def _encode_tool_result(result: ToolCallResult) -> JsonDict:
    text = join_text(result.parts, "\n")
    function_response = {
        **_encode_call_identity(result.call),
        "response": {"error" if result.is_error else "output": text},
    }
    if files := [_encode_file(part) for part in result.parts if isinstance(part, File)]:
        function_response["parts"] = files
    return {"functionResponse": function_response}


def _encode_file(file: File) -> JsonDict:
    if isinstance(file.data, bytes):
        return {"inlineData": {"mimeType": file.media_type, "data": file.data}}
    return {"fileData": {"mimeType": file.media_type, "fileUri": file.data}}


_GENERATION_OPTION_NAMES: Final = (
    "audioTimestamp",
    "candidateCount",
    "enableEnhancedCivicAnswers",
    "frequencyPenalty",
    "imageConfig",
    "logprobs",
    "maxOutputTokens",
    "mediaResolution",
    "presencePenalty",
    "responseJsonSchema",
    "responseLogprobs",
    "responseMimeType",
    "responseModalities",
    "responseSchema",
    "routingConfig",
    "seed",
    "speechConfig",
    "stopSequences",
    "temperature",
    "thinkingConfig",
    "topK",
    "topP",
)
_OPTION_PATHS: Final[Mapping[str, str | None]] = {
    **{name: f"generationConfig.{name}" for name in _GENERATION_OPTION_NAMES},
    "includeServerSideToolInvocations": "toolConfig.includeServerSideToolInvocations",
    "retrievalConfig": "toolConfig.retrievalConfig",
    "streamFunctionCallArguments": "toolConfig.functionCallingConfig.streamFunctionCallArguments",
    "tools": None,
}
_TOOL_CHOICE_MODES: Final = {"auto": "AUTO", "required": "ANY", "none": "NONE"}


def build_path(call: WireCall) -> str:
    """Return the request path. `model_id` may include its collection, as in the API's model list."""
    collection, _, name = call.model_id.partition("/")
    if not name or collection not in ("models", "tunedModels"):
        collection, name = "models", call.model_id
    method = "streamGenerateContent?alt=sse" if call.stream else "generateContent"
    return f"/{collection}/{quote(name, safe='@')}:{method}"


def encode_tool(tool: Tool, _dialect: Dialect, _options: JsonObject) -> JsonDict:
    """Encode `tool` with `parametersJsonSchema`, because `parameters` accepts only an OpenAPI subset."""
    return {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.schema}


def encode_body(call: WireCall) -> JsonDict:
    """Encode the request body. The `tools` option adds built-in tools, such as `{"googleSearch": {}}`."""
    settings = call.settings
    generation_config = omit_none(
        maxOutputTokens=settings.max_output_tokens,
        temperature=settings.temperature,
        topP=settings.top_p,
        topK=settings.top_k,
    )
    if call.output_schema is not None:
        generation_config.update(responseMimeType="application/json", responseJsonSchema=call.output_schema)
    body: JsonDict = {"contents": call.turns}
    if call.system:
        body["systemInstruction"] = {"parts": [{"text": text} for text in call.system]}
    if tools := _encode_tools(call):
        body["tools"] = tools
    if call.tools and call.tool_choice is not None:
        body["toolConfig"] = {"functionCallingConfig": _encode_tool_choice(call.tool_choice)}
    if generation_config:
        body["generationConfig"] = generation_config
    return map_options(body, settings.options, _OPTION_PATHS)


def _encode_tools(call: WireCall) -> list[Any]:
    declarations = [{"functionDeclarations": call.tools}] if call.tools else []
    return [*declarations, *as_list(call.settings.options.get("tools"))]


def _encode_tool_choice(tool_choice: str) -> JsonDict:
    return (
        {"mode": _TOOL_CHOICE_MODES[tool_choice]}
        if tool_choice in _TOOL_CHOICE_MODES
        else {"mode": "ANY", "allowedFunctionNames": [tool_choice]}
    )
