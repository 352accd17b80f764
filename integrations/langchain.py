"""A LangChain chat model that calls a modelport client."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager
from operator import itemgetter
from typing import Any, Final, Literal

from ..domain.chat_completions import build_error, qualify_model_name
from ..domain.errors import Aborted, APIError, ContextOverflow, InvalidRequest, ModelportError, Timeout
from ..domain.extras import format_install_command
from ..domain.jsonvalue import JsonDict
from ..domain.reply import Reply
from ..layers.asynchronous import AsyncLLM
from ..layers.blocking import LLM
from .bridge import FrameworkClient
from .chat import ChatCall

try:
    from langchain_core import exceptions
    from langchain_core.language_models import BaseChatModel, LanguageModelInput
    from langchain_core.messages import (
        AIMessage,
        AIMessageChunk,
        BaseMessage,
        ChatMessage,
        FunctionMessage,
        SystemMessage,
        ToolMessage,
        UsageMetadata,
    )
    from langchain_core.messages.tool import default_tool_chunk_parser, default_tool_parser
    from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
    from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
    from langchain_core.runnables import Runnable, RunnableMap, RunnablePassthrough
    from langchain_core.tools import BaseTool
    from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
    from langchain_core.utils.pydantic import is_basemodel_subclass
    from pydantic import ConfigDict, Field, PrivateAttr, SecretStr
except ImportError as error:
    raise ImportError(
        f"{__name__} requires the `langchain` extra. Run: {format_install_command('langchain')}"
    ) from error

# The fields of an OpenAI-style assistant message that are stored in `additional_kwargs`.
_ADDITIONAL_KWARGS_FIELDS: Final = (
    "reasoning_content",
    "provider_specific_fields",
    "thinking_blocks",
    "images",
    "annotations",
)
_IDENTIFYING_PARAMETER_NAMES: Final = (
    *("model", "temperature", "top_p", "max_tokens", "stop", "seed", "reasoning_effort"),
    *("timeout", "max_retries", "fallbacks"),
)
_REQUEST_FIELD_BY_KEYWORD: Final = {
    "timeout": "timeout_s",
    "max_retries": "retries",
    "extra_headers": "headers",
    "fallbacks": "fallbacks",
}
_ERROR_CLASS_BY_STATUS: Final[Mapping[int, type[Exception]]] = {
    401: exceptions.ModelAuthenticationError,
    403: exceptions.ModelPermissionDeniedError,
    404: exceptions.ModelNotFoundError,
    429: exceptions.ModelRateLimitError,
}
_FILE_BLOCK_TYPES: Final = ("image", "video", "audio", "file", "text-plain")


class ChatModelport(BaseChatModel):
    """A chat model for any provider. Its methods raise the subclasses of LangChain's `ModelError`.

    Args:
        model: `provider/model`. Default: the default model of `llm`.
        llm: An `LLM` or an `AsyncLLM`. Either serves sync and async calls. Default: a `live()` client.
        temperature: The sampling temperature. Default: the model's, as for the next five parameters.
        top_p: The nucleus sampling threshold.
        max_tokens: The output limit in tokens.
        stop: The stop sequences.
        seed: The sampling seed.
        reasoning_effort: `none`, `low`, `medium`, `high` or `max`.
        timeout: The timeout in seconds of a call, or of each read of a stream. Default: `None`.
        max_retries: The maximum retry count. Default: 2.
        fallbacks: The fallback models, in order. Default: none.
        api_key: The key for the provider of `model`. Default: the client's.
        base_url: The URL of the provider of `model`. Default: the client's.
        default_headers: Extra HTTP headers. Default: none.
        model_kwargs: Other Chat Completions parameters and provider options. Default: none.
        streaming: Whether `invoke` reports each token to the callbacks. Default: `False`.
    """

    model_config = ConfigDict(extra="forbid", populate_by_name=True, hide_input_in_errors=True)

    model: str | None = Field(default=None, validation_alias="model_name")
    llm: LLM | AsyncLLM | None = Field(default=None, exclude=True, repr=False)
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = Field(default=None, validation_alias="max_completion_tokens")
    stop: list[str] | str | None = Field(default=None, validation_alias="stop_sequences")
    seed: int | None = None
    reasoning_effort: str | None = None
    timeout: float | None = None
    max_retries: int | None = None
    fallbacks: list[str] | None = None
    api_key: SecretStr | None = Field(default=None, exclude=True, repr=False)
    base_url: str | None = Field(default=None, repr=False)
    default_headers: Mapping[str, str] | None = Field(default=None, exclude=True, repr=False)
    model_kwargs: dict[str, Any] = Field(default_factory=dict)
    streaming: bool = False

    _cached_client: tuple[object, FrameworkClient] | None = PrivateAttr(default=None)

    @property
    def _client(self) -> FrameworkClient:
        """The client for the current field values, which assignment and `model_copy` can change."""
        client_options = {}
        if self.api_key or self.base_url:
            # `model_copy` does not convert a `str`.
            api_key = self.api_key.get_secret_value() if isinstance(self.api_key, SecretStr) else self.api_key
            model = qualify_model_name(self.model)
            client_options = {"api_key": api_key, "base_url": self.base_url, "model": model}
        if self._cached_client is None or self._cached_client[0] != (self.llm, client_options):
            self._cached_client = ((self.llm, client_options), FrameworkClient(self.llm, **client_options))
        return self._cached_client[1]

    @property
    def _llm_type(self) -> str:
        return "modelport"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        parameters = {
            name: value for name in _IDENTIFYING_PARAMETER_NAMES if (value := getattr(self, name)) is not None
        }
        # LangChain's response cache uses these as its key, so they must include the client's default model.
        return {"model": self.llm.session.model if self.llm else None, **self.model_kwargs, **parameters}

    def _create_call(self, messages: list[BaseMessage], stop: list[str] | None, kwargs: JsonDict) -> ChatCall:
        body = {**self._identifying_params, **kwargs, **({} if stop is None else {"stop": stop})}
        body.pop("stream_usage", None)  # A stream always reports its usage.
        body |= body.pop("extra_body", None) or {}
        body["extra_headers"] = {**(self.default_headers or {}), **(body.get("extra_headers") or {})}
        request_fields = {field: body.pop(name, None) for name, field in _REQUEST_FIELD_BY_KEYWORD.items()}
        if isinstance(schema := body.get("response_format"), type):
            body["response_format"] = _build_response_format(schema)
        body["messages"] = [_export_message(message, index) for index, message in enumerate(messages)]
        return self._client.create_call(body, **request_fields)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        with _translate_errors():
            call = self._create_call(messages, stop, kwargs)
            return _import_completion(self._client.create_completion(call), call)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        with _translate_errors():
            call = self._create_call(messages, stop, kwargs)
            return _import_completion(await self._client.create_completion_async(call), call)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        with _translate_errors():
            call = self._create_call(messages, stop, kwargs)
            with closing(self._client.open_stream(call)) as chunks:
                for chunk in chunks:
                    if chunk["choices"]:
                        yield _import_chunk(chunk["choices"][0], call)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        with _translate_errors():
            call = self._create_call(messages, stop, kwargs)
            async with aclosing(self._client.open_async_stream(call)) as chunks:
                async for chunk in chunks:
                    if chunk["choices"]:
                        yield _import_chunk(chunk["choices"][0], call)

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Return this model with `tools`, in any form that LangChain accepts.

        `tool_choice` (default `None`) is `auto`, `none`, a tool name, or `any`, `required` or `True` to force
        a call. `strict` (default `None`) is passed to LangChain's schema conversion. `kwargs` are bound too.
        """
        if tool_choice:
            kwargs["tool_choice"] = "required" if tool_choice in ("any", True) else tool_choice
        return self.bind(tools=[_export_tool(tool, strict) for tool in tools], **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] | None = None,
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Return a runnable whose output matches `schema`: a pydantic class, a `TypedDict` or a JSON Schema.

        `method` is `function_calling` (the default), `json_schema`, or `json_mode`, which needs no schema.
        `include_raw` (default `False`) returns a dict of `raw`, `parsed` and `parsing_error`. `strict` has no
        effect. `kwargs` are bound to the model. Raises `ValueError` for another `method` or a missing schema.
        """
        if method not in (None, "function_calling", "json_schema", "json_mode"):
            raise ValueError(f"`method` must be function_calling, json_schema or json_mode, got {method!r}.")
        if method == "json_mode":
            response_format: JsonDict = {"type": "json_object"}
        elif schema is None:
            raise ValueError(f"`schema` is required unless `method` is json_mode, got None with {method=}.")
        elif method == "json_schema":
            response_format = _build_response_format(schema)
        else:
            return super().with_structured_output(schema, include_raw=include_raw, **kwargs)
        trace_format = {"kwargs": {"method": method}, "schema": schema}
        bound_model = self.bind(
            response_format=response_format, ls_structured_output_format=trace_format, **kwargs
        )
        is_pydantic_class = isinstance(schema, type) and is_basemodel_subclass(schema)
        parser = PydanticOutputParser(pydantic_object=schema) if is_pydantic_class else JsonOutputParser()  # type: ignore[arg-type]
        if not include_raw:
            return bound_model | parser
        parse_runnable = RunnablePassthrough.assign(
            parsed=itemgetter("raw") | parser, parsing_error=lambda _: None
        )
        fallback_runnable = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableMap(raw=bound_model) | parse_runnable.with_fallbacks(
            [fallback_runnable], exception_key="parsing_error"
        )


def _export_tool(tool: Any, strict: bool | None) -> JsonDict:
    """Return the declaration of `tool`. LangChain's converter drops its cache marker."""
    fields = tool if isinstance(tool, dict) else tool.extras if isinstance(tool, BaseTool) else None
    cache_control = (fields or {}).get("cache_control")
    return convert_to_openai_tool(tool, strict=strict) | (
        {"cache_control": cache_control} if cache_control else {}
    )


def _build_response_format(schema: dict[str, Any] | type) -> JsonDict:
    if isinstance(schema, dict) and "title" not in schema and "name" not in schema and "type" in schema:
        schema = {"title": "output", **schema}
    return {"type": "json_schema", "json_schema": {"schema": convert_to_json_schema(schema)}}


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except ModelportError as error:
        langchain_error: Any = _get_error_class(error)(str(error))
        if isinstance(error, Aborted) or not error.retryable:
            langchain_error.is_retryable = False
        raise langchain_error from error


def _get_error_class(error: ModelportError) -> type[Exception]:
    match error:
        case ContextOverflow():
            return exceptions.ContextOverflowError
        case Timeout():
            return exceptions.ModelTimeoutError
        case APIError(status=None):
            return exceptions.ModelConnectionError
    status = 403 if error.status == 403 else build_error(error)[0]
    default_class = exceptions.ModelInvalidRequestError if status < 500 else exceptions.ModelAPIError
    return _ERROR_CLASS_BY_STATUS.get(status, default_class)


def _export_message(message: BaseMessage, index: int) -> JsonDict:
    """Return `message` as an OpenAI-style dict. LangChain's converter drops reasoning and cache markers."""
    common_fields = {"cache_control": message.additional_kwargs.get("cache_control")}
    try:
        if isinstance(message, AIMessage):
            return _export_ai_message(message) | common_fields
        common_fields["content"] = [_export_block(block) for block in message.content_blocks]
    except (KeyError, TypeError, AttributeError) as error:
        raise InvalidRequest(f"messages[{index}] has a malformed content block: {error!r}.") from error
    match message:
        case ToolMessage():
            is_error = message.status == "error"
            return {
                "role": "tool",
                "tool_call_id": message.tool_call_id,
                "is_error": is_error,
                **common_fields,
            }
        case SystemMessage():
            return {"role": "system", **common_fields}
        case ChatMessage():
            role = message.role
        case _:
            role = "function" if isinstance(message, FunctionMessage) else "user"
    return {"role": role, "name": message.name, **common_fields}


def _export_ai_message(message: AIMessage) -> JsonDict:
    blocks: list[Any] = message.content_blocks
    tool_calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
    thinking_blocks = [
        block
        for block in message.content
        if isinstance(block, dict) and block.get("type") in ("thinking", "redacted_thinking")
    ]
    return {
        "role": "assistant",
        # Other block types duplicate the tool calls, or are specific to the provider that generated them.
        "content": [
            _export_block(block) for block in blocks if block["type"] in ("text", *_FILE_BLOCK_TYPES)
        ],
        "tool_calls": [
            {"id": call["id"], "function": {"name": call["name"], "arguments": call["args"]}}
            for call in tool_calls
        ],
        "reasoning_content": "".join(
            [block.get("reasoning", "") for block in blocks if block["type"] == "reasoning"]
        ),
        "thinking_blocks": thinking_blocks,
        **{
            name: value
            for name in _ADDITIONAL_KWARGS_FIELDS
            if (value := message.additional_kwargs.get(name))
        },
    }


def _export_block(block: Any) -> Any:
    block_type, fields = block["type"], {**(block.get("extras") or {}), **block}
    if block_type == "non_standard":
        return block["value"]
    if block_type == "text" or (block_type == "text-plain" and "text" in block):
        return {"type": "text", "text": block["text"], "cache_control": fields.get("cache_control")}
    if block_type not in _FILE_BLOCK_TYPES:
        return block
    url = f"data:{block['mime_type']};base64,{block['base64']}" if "base64" in block else block.get("url")
    if url is None:
        raise InvalidRequest(
            f"A content block of type {block_type!r} must have `base64` or `url`. "
            "A `file_id` refers to one provider's storage."
        )
    part_type = f"{block_type}_url" if block_type in ("image", "video") else "file"
    options = {
        "format": block.get("mime_type"),
        "filename": fields.get("filename") or fields.get("title"),
        "detail": fields.get("detail"),
    }
    file_fields = {"file_data" if part_type == "file" else "url": url, **options}
    return {"type": part_type, part_type: file_fields, "cache_control": fields.get("cache_control")}


def _get_additional_kwargs(message: JsonDict) -> JsonDict:
    return {name: message[name] for name in _ADDITIONAL_KWARGS_FIELDS if name in message}


def _build_reply_metadata(reply: Reply[Any] | None, finish_reason: str) -> JsonDict:
    """Return the `usage_metadata` and `response_metadata` of a message."""
    assert reply is not None
    usage = reply.usage
    return {
        "usage_metadata": UsageMetadata(
            input_tokens=usage.input,
            output_tokens=usage.output,
            total_tokens=usage.input + usage.output,
            input_token_details={"cache_read": usage.cache_read, "cache_creation": usage.cache_write},
            output_token_details={"reasoning": usage.reasoning},
        ),
        "response_metadata": {
            "model_name": str(reply.model.ref),
            "finish_reason": finish_reason,
            "id": reply.response_id,
            "request_id": reply.request_id,
            "cost": None if reply.cost is None else float(reply.cost),
        },
    }


def _import_completion(completion: JsonDict, call: ChatCall) -> ChatResult:
    [choice] = completion["choices"]
    message = choice["message"]
    tool_calls, invalid_tool_calls = default_tool_parser(message.get("tool_calls", []))
    ai_message = AIMessage(
        message["content"] or "",
        additional_kwargs=_get_additional_kwargs(message),
        tool_calls=tool_calls,
        invalid_tool_calls=invalid_tool_calls,
        **_build_reply_metadata(call.reply, choice["finish_reason"]),
    )
    return ChatResult(generations=[ChatGeneration(message=ai_message)])


def _import_chunk(choice: JsonDict, call: ChatCall) -> ChatGenerationChunk:
    delta, message_fields = choice["delta"], {}
    if choice["finish_reason"]:
        message_fields = {
            "chunk_position": "last",
            **_build_reply_metadata(call.reply, choice["finish_reason"]),
        }
    if "tool_calls" in delta:
        tool_calls = [
            {**tool_call, "function": {"name": None, "arguments": "", **tool_call["function"]}}
            for tool_call in delta["tool_calls"]
        ]
        message_fields["tool_call_chunks"] = default_tool_chunk_parser(tool_calls)
    message = AIMessageChunk(
        content=delta.get("content", ""), additional_kwargs=_get_additional_kwargs(delta), **message_fields
    )
    return ChatGenerationChunk(message=message)
