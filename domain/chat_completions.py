"""The translation to and from Chat Completions: requests, replies, chunks, usage and errors."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from .errors import (
    APIError,
    AuthError,
    ContextOverflow,
    InitError,
    InvalidRequest,
    ModelNotFound,
    ModelportError,
    ProviderError,
    Timeout,
    unwrap,
)
from .events import Event, ReasoningDelta, TextDelta, ToolInputDelta, ToolInputStart
from .failures.transient import is_rate_limit, is_spent_quota
from .jsontext import encode_lossless
from .jsonvalue import JsonDict, JsonObject, freeze_object
from .messages import Message, ToolCall
from .reply import Reply
from .request import Request
from .storage.openai import (
    export_call,
    export_images,
    export_opaque_fields,
    from_openai,
    has_opaque_data,
    to_openai,
)
from .tools.tool import Tool, parse_tool_dict
lazy from .tools.provider_tools import WebSearchOptions

_REQUEST_FIELDS: Final = {
    "temperature": "temperature",
    "top_p": "top_p",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "stop": "stop",
    "seed": "seed",
    "reasoning_effort": "reasoning",
}
# Each requires response data that a `Reply` lacks. Maps a field to its disabling value and an error hint.
_UNSUPPORTED_FIELDS: Final[Mapping[str, tuple[object, str]]] = {
    "n": (1, "Send one request for each choice."),
    "logprobs": (False, "Remove it."),
    "top_logprobs": (0, "Remove it."),
    "audio": (None, "Audio output is not available."),
    "modalities": (["text"], "Only text output is available."),
    "functions": ([], "Use `tools`."),
    "function_call": (None, "Use `tool_choice`."),
}
# Other providers reject these, or define them differently.
_OPENAI_ONLY_FIELDS: Final = frozenset({"metadata", "moderation", "prompt_cache_options"})
_HANDLED_FIELDS: Final = frozenset(
    {
        "model",
        "messages",
        "tools",
        "tool_choice",
        "response_format",
        "stream",
        "stream_options",
    }
)
_FINISH_REASONS: Final = {"length": "length", "tool-calls": "tool_calls", "content-filter": "content_filter"}
_OPENAI_MODEL_PATTERN: Final = re.compile(r"(?:gpt-(?!oss)|chatgpt-|o\d|ft:|text-embedding-)[^/]*")
# These models use a search tool instead of `web_search_options`, which OpenAI's search models accept.
_SEARCH_TOOL_MODEL_PATTERN: Final = re.compile(
    r"(?:anthropic|google|google-vertex)/|openai/(?:gpt-|o\d)(?!.*-search)"
)
_PORTABLE_PROPERTY_PATTERN: Final = re.compile(r"[\w.-]{1,64}", re.ASCII)


def qualify_model_name(model_name: Any) -> Any:
    """Prefix an unqualified OpenAI `model_name` with `openai/`. Return `None` for the name `default`."""
    if model_name == "default":
        return None
    return (
        f"openai/{model_name}"
        if isinstance(model_name, str) and _OPENAI_MODEL_PATTERN.fullmatch(model_name)
        else model_name
    )


def parse_chat_request(
    body: JsonObject, restore_messages: Callable[[Sequence[Message]], Sequence[Message]] = tuple
) -> Request[Any]:
    """Convert the Chat Completions parameters in `body`. An unknown parameter becomes an option.

    `restore_messages` may add the reasoning that a framework dropped. Raise `InvalidRequest` for a malformed
    or unsupported parameter.
    """
    request_fields: dict[str, Any] = {}
    options: JsonDict = {}
    for name, value in body.items():
        if value is None or name in _HANDLED_FIELDS:
            continue
        if name in _UNSUPPORTED_FIELDS:
            disabled_value, hint = _UNSUPPORTED_FIELDS[name]
            if value != disabled_value:
                raise InvalidRequest(f"`{name}` is not supported, got {value!r:.50}. {hint}")
        elif name in _REQUEST_FIELDS:
            request_fields[_REQUEST_FIELDS[name]] = value
        elif name in _OPENAI_ONLY_FIELDS:
            options.setdefault("openai", {})[name] = value
        else:
            options["textVerbosity" if name == "verbosity" else name] = value
    tools, tool_choice = _parse_tools(body.get("tools") or (), body.get("tool_choice"))
    provider_tools = []
    if "web_search_options" in options and _SEARCH_TOOL_MODEL_PATTERN.match(str(body.get("model"))):
        provider_tools.append(_parse_search_options(options.pop("web_search_options")))
    return Request(
        restore_messages(_parse_messages(body.get("messages"))),
        model=body.get("model") or None,
        tools=[*tools, *provider_tools],
        tool_choice=tool_choice,
        output=_parse_response_format(body.get("response_format")),
        options=options,
        validate=False,
        **request_fields,
    )


def _parse_messages(messages: Any) -> Sequence[Message]:
    if not isinstance(messages, (list, tuple)):
        raise InvalidRequest(f"`messages` must be a list, got {type(messages).__name__}.")
    return unwrap(from_openai(messages))


def _parse_search_options(options: Any) -> Tool:
    if isinstance(options, Mapping) and options.keys() <= {"user_location", "search_context_size"}:
        match options.get("user_location"):
            case None:
                return WebSearchOptions(**options)
            case {"approximate": Mapping() as location}:
                user_location = freeze_object({**location, "type": "approximate"})
                return WebSearchOptions(**{**options, "user_location": user_location})
    raise InvalidRequest(
        "`web_search_options` must be an object with only `search_context_size` and "
        f"`user_location.approximate`, got {options!r:.100}."
    )


def _parse_tool_list(declarations: Any, parameter_name: str) -> list[Tool]:
    if not (
        isinstance(declarations, (list, tuple))
        and all(isinstance(declaration, Mapping) for declaration in declarations)
    ):
        raise InvalidRequest(f"`{parameter_name}` must be a list of objects, got {declarations!r:.100}.")
    return [parse_tool_dict(declaration) for declaration in declarations]


def _parse_tools(declarations: Any, tool_choice: Any) -> tuple[list[Tool], str | None]:
    tools = _parse_tool_list(declarations, "tools")
    match tool_choice:
        case None | str():
            # Frameworks also send these values without tools, where they have no effect.
            return tools, None if tool_choice in ("auto", "none") and not tools else tool_choice
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return tools, name
        case {"allowed_tools": {"mode": str(mode), "tools": list(allowed_tools)}}:
            allowed_names = {
                tool.name for tool in _parse_tool_list(allowed_tools, "tool_choice.allowed_tools.tools")
            }
            return [tool for tool in tools if tool.name in allowed_names], mode
    raise InvalidRequest(
        f"`tool_choice` must be auto, none, required or a function, got {tool_choice!r:.100}."
    )


def _parse_response_format(response_format: Any) -> JsonObject | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema} as definition}:
            # Every protocol sends `schema.description`, but only OpenAI's accept `json_schema.description`.
            description, schema_description = definition.get("description"), schema.get("description")
            if description in (None, "", schema_description):
                return schema
            return {**schema, "description": f"{description}\n\n{schema_description or ''}".strip()}
        case {"type": "json_object"}:
            return {"type": "object", "additionalProperties": True}
    raise InvalidRequest(
        f"`response_format` must be of type text, json_object or json_schema, got {response_format!r:.100}."
    )


def build_usage(reply: Reply[Any]) -> JsonDict:
    """Return the `usage` object of `reply`, with its `cost` in USD if that is known."""
    usage = reply.usage
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        "cost": None if reply.cost is None else float(reply.cost),
    }


def get_finish_reason(reply: Reply[Any]) -> str:
    """Return the `finish_reason` of `reply`. Raise `APIError` if the provider ended it with an error."""
    if reply.finish == "error":
        raise APIError(
            f"{reply.model.ref} ended its reply with an error, such as a malformed tool call.",
            502,
            partial=reply,
            usage=reply.usage,
            cost=reply.cost,
        )
    return _FINISH_REASONS.get(reply.finish, "tool_calls" if reply.tool_calls else "stop")


def _export_annotations(reply: Reply[Any]) -> JsonDict:
    """Return the `annotations` field for the web citations of `reply`. An unknown span is `(0, 0)`."""
    if not has_opaque_data(reply.message):
        return {}
    annotations = [
        {
            "type": "url_citation",
            "url_citation": {
                "url": citation.url,
                "title": citation.title or "",
                "start_index": citation.start or 0,
                "end_index": citation.end or 0,
            },
        }
        for citation in reply.citations
        if citation.url
    ]
    return {"annotations": annotations} if annotations else {}


def build_completion(reply: Reply[Any], completion_id: str, created_at: int) -> JsonDict:
    """Return `reply` as a `chat.completion`. `completion_id` is used if the provider sent no id."""
    finish_reason = get_finish_reason(reply)
    [message] = to_openai([reply.message])
    if reply.output is not None:
        message["content"] = encode_lossless(reply.output)
    elif not isinstance(message["content"], str | None):
        message["content"] = reply.text
    message |= _export_annotations(reply)
    if finish_reason == "content_filter":
        message.pop("tool_calls", None)  # A framework would execute the calls of the incomplete turn.
    return {
        "id": reply.response_id or completion_id,
        "object": "chat.completion",
        "created": created_at,
        "model": reply.model.id,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason, "logprobs": None}],
        "usage": build_usage(reply),
    }


class ChunkEncoder:
    """Converts the events of one stream to the deltas and chunks of Chat Completions."""

    def __init__(self, request: Request[Any], completion_id: str, created_at: int) -> None:
        model_id = (request.model or "").partition("/")[2]
        self._envelope = {
            "id": completion_id,
            "object": "chat.completion.chunk",
            "created": created_at,
            "model": model_id,
        }
        self._pending_role_field: JsonDict = {"role": "assistant"}
        # The index and partial name of each started call by id, and the ids with streamed arguments.
        self._started_calls: dict[str, tuple[int, str]] = {}
        self._streamed_call_ids: set[str] = set()
        # A property name that is aliased for the provider is restored only in the complete call.
        self._streamed_tool_names = {
            tool.name
            for tool in request.tools
            if isinstance(tool, Tool) and _has_portable_property_names(tool.schema)
        }

    def encode_event(self, event: Event) -> JsonDict | None:
        """Return the chunk for `event`, or `None` if it has none."""
        delta: JsonDict | None = None
        if type(event) is TextDelta:
            delta = {"content": event.text}
        elif type(event) is ReasoningDelta:
            delta = {"reasoning_content": event.text}
        elif call := self._encode_call(event):
            delta = {"tool_calls": [call]}
        return delta and self._build_chunk(delta)

    def encode_end(self, reply: Reply[Any], include_usage: bool) -> list[JsonDict]:
        """Return the last chunks: opaque data, images, citations and finish reason, then the usage."""
        self._envelope["model"] = reply.model.id
        delta = (
            export_opaque_fields(reply.message) | export_images(reply.message) | _export_annotations(reply)
        )
        chunks = [self._build_chunk(delta, get_finish_reason(reply))]
        return (
            [*chunks, {**self._envelope, "choices": [], "usage": build_usage(reply)}]
            if include_usage
            else chunks
        )

    def _build_chunk(self, delta: JsonDict, finish_reason: str | None = None) -> JsonDict:
        if self._pending_role_field:
            delta, self._pending_role_field = self._pending_role_field | delta, {}
        return {**self._envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    def _encode_call(self, event: Event) -> JsonDict | None:
        if type(event) is ToolInputStart and event.name in self._streamed_tool_names:
            return self._start_call(event.id, event.name, "")
        if type(event) is ToolInputDelta and event.id in self._started_calls:
            self._streamed_call_ids.add(event.id)
            return {"index": self._started_calls[event.id][0], "function": {"arguments": event.text}}
        if type(event) is not ToolCall or event.provider_executed:
            return None
        function = export_call(event)["function"]
        if event.id not in self._started_calls:
            return self._start_call(event.id, function["name"], function["arguments"])
        index, started_name = self._started_calls[event.id]
        remaining_fields = {
            "name": function["name"].removeprefix(started_name),
            "arguments": "" if event.id in self._streamed_call_ids else function["arguments"],
        }
        remaining_fields = {name: text for name, text in remaining_fields.items() if text}
        return {"index": index, "function": remaining_fields} if remaining_fields else None

    def _start_call(self, call_id: str, name: str, arguments: str) -> JsonDict:
        index, _ = self._started_calls[call_id] = (len(self._started_calls), name)
        return {
            "index": index,
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }


def _has_portable_property_names(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return not isinstance(schema, list) or all(map(_has_portable_property_names, schema))
    properties = schema.get("properties")
    property_names = properties if isinstance(properties, Mapping) else ()
    return all(map(_PORTABLE_PROPERTY_PATTERN.fullmatch, property_names)) and all(
        map(_has_portable_property_names, schema.values())
    )


def build_error(error: ModelportError) -> tuple[int, JsonDict]:
    """Return the HTTP status and the error body with which OpenAI would report `error`."""
    status, code = _get_status_and_code(error)
    error_type = "invalid_request_error" if status < 500 and status != 429 else "api_error"
    return status, {"error": {"message": str(error), "type": error_type, "param": None, "code": code}}


def _get_status_and_code(error: ModelportError) -> tuple[int, str]:
    match error:
        case ContextOverflow():
            return 400, "context_length_exceeded"
        case ModelNotFound():
            return 404, "model_not_found"
        case AuthError():
            return 401, "invalid_api_key"
        case InvalidRequest() | InitError():
            return 400, error.kind
        case Timeout():
            return 408, "timeout"
        case _ if is_spent_quota(error):
            return 429, "insufficient_quota"
        case _ if is_rate_limit(error):
            return 429, "rate_limit_exceeded"
    status = error.status if error.status is not None and error.status >= 400 else 500
    return status, (isinstance(error, ProviderError) and error.code) or error.kind
