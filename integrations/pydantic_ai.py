"""A pydantic-ai model that calls a modelport client."""

import base64
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, Final

from ..domain.chat_completions import build_error, qualify_model_name
from ..domain.errors import Aborted, APIError, InvalidRequest, ModelportError, ProviderError, Timeout
from ..domain.extras import format_install_command
from ..domain.jsonvalue import JsonDict
from ..domain.messages import File
from ..domain.reply import Reply
from ..domain.storage.openai import OPAQUE_FIELD_NAME
from ..layers.asynchronous import AsyncLLM
from ..layers.blocking import LLM
from .bridge import AsyncChunkReader, FrameworkClient
from .chat import ChatCall

try:
    from pydantic_ai import exceptions, messages as parts
    from pydantic_ai.messages import ModelMessage, ModelResponse, ModelResponseStreamEvent
    from pydantic_ai.models import (
        Model,
        ModelRequestParameters,
        StreamedResponse,
        check_allow_model_requests,
        download_item,
    )
    from pydantic_ai.models._tool_choice import resolve_tool_choice
    from pydantic_ai.profiles import ModelProfile
    from pydantic_ai.settings import ModelSettings
    from pydantic_ai.usage import RequestUsage
except ImportError as error:
    raise ImportError(
        f"{__name__} requires the `pydantic-ai` extra. Run: {format_install_command('pydantic-ai')}"
    ) from error

# modelport adapts each of these features to the model, so pydantic-ai must forward them.
_BASE_MODEL_PROFILE: Final = ModelProfile(
    supports_json_schema_output=True,
    supports_json_object_output=True,
    supports_thinking=True,
    supports_cache=True,
    supported_cache_retentions=("5m", "1h"),
)
_BODY_SETTING_NAMES: Final = (
    *("max_tokens", "temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "parallel_tool_calls", "service_tier"),
)
_REASONING_LEVEL_BY_THINKING: Final[Mapping[object, str]] = {True: "medium", False: "none"}
_ERROR_CLASS_BY_CODE_OR_STATUS: Final[Mapping[int | str, Any]] = {
    "context_length_exceeded": exceptions.ModelContextWindowExceededError,
    "insufficient_quota": exceptions.ModelQuotaExceededError,
    401: exceptions.ModelAuthenticationError,
    403: exceptions.ModelAuthenticationError,
    404: exceptions.ModelNotFoundError,
    429: exceptions.ModelRateLimitError,
    503: exceptions.ModelUnavailableError,
    529: exceptions.ModelOverloadedError,
}


class ModelportModel(Model[Any]):
    """A model for any provider. A failed request raises pydantic-ai's `ModelAPIError` or `UserError`.

    Args:
        model: `provider/model`.
        llm: An `LLM` or an `AsyncLLM`. Default: a `live()` client.
        settings: The default `ModelSettings`. Default: none.
        profile: Overrides of the `ModelProfile`. Default: none.

    Raises:
        TypeError: If `model` is not a string or `llm` is not a client.
    """

    def __init__(
        self,
        model: str,
        llm: LLM | AsyncLLM | None = None,
        *,
        settings: ModelSettings | None = None,
        profile: ModelProfile | None = None,
    ) -> None:
        if not isinstance(model, str):
            raise TypeError(f"`model` must be a string such as 'provider/model', got {type(model).__name__}.")
        self._model, self._client = model, FrameworkClient(llm)
        provider_id, separator, model_id = (qualify_model_name(model) or model).partition("/")
        self._system, self._model_name = (provider_id, model_id) if separator else ("modelport", model)
        # With reasoning enabled, this selects native structured output instead of a forced tool call.
        model_profile = ModelProfile(forced_tool_choice_disables_thinking="claude" in model.lower())
        super().__init__(settings=settings, profile=_BASE_MODEL_PROFILE | model_profile | (profile or {}))

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    @property
    def model_name(self) -> str:
        """The model's id at its provider."""
        return self._model_name

    @property
    def system(self) -> str:
        """The provider's id."""
        return self._system

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        """Send `messages` and return the complete response."""
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        with _translate_errors(self.model_name):
            call = await self._create_call(messages, settings or {}, parameters)
            [choice] = (await self._client.create_completion_async(call))["choices"]
        assert call.reply is not None
        message, provider_id = choice["message"], call.reply.model.provider_id
        response_parts: list[parts.ModelResponsePart] = []
        if reasoning := message.get("reasoning_content"):
            signature = _get_reasoning_signature(message)
            response_parts.append(
                parts.ThinkingPart(reasoning, signature=signature, provider_name=provider_id)
            )
        if message["content"]:
            response_parts.append(parts.TextPart(message["content"]))
        response_parts += _import_files(call.reply)
        response_parts += [
            parts.ToolCallPart(
                tool_call["function"]["name"], tool_call["function"]["arguments"], tool_call["id"]
            )
            for tool_call in message.get("tool_calls", ())
        ]
        return ModelResponse(
            response_parts,
            usage=_import_usage(call.reply),
            model_name=call.reply.model.id,
            provider_name=provider_id,
            provider_response_id=call.reply.response_id,
            provider_details=_get_provider_details(message),
            finish_reason=_import_finish_reason(choice),
        )

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncGenerator[StreamedResponse]:
        """Send `messages` and yield the streamed response. Exiting the context closes the connection."""
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        with _translate_errors(self.model_name):
            call = await self._create_call(messages, settings or {}, parameters)
        async with aclosing(self._client.open_async_stream(call)) as chunks:
            # `FallbackModel` handles only the errors that occur before the stream is returned.
            with _translate_errors(self.model_name):
                first_chunk = await anext(chunks)
            yield _StreamedChatResponse(parameters, call, chunks, first_chunk, self.model_name, self.system)

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        """Return the input token count of `messages`, from the provider if supported, else estimated."""
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        with _translate_errors(self.model_name):
            call = await self._create_call(messages, settings or {}, parameters)
            return RequestUsage(input_tokens=await self._client.count_tokens_async(call))

    async def _create_call(
        self, messages: list[ModelMessage], settings: ModelSettings, parameters: ModelRequestParameters
    ) -> ChatCall:
        check_allow_model_requests()
        history = [chat_message for message in messages for chat_message in await _export_message(message)]
        system_message_count = len(list(takewhile(lambda message: message["role"] == "system", history)))
        instructions = self._get_instruction_parts(messages, parameters) or ()
        history[system_message_count:system_message_count] = [
            {"role": "system", "content": instruction.content} for instruction in instructions
        ]
        extra_body = settings.get("extra_body") or {}
        if not isinstance(extra_body, Mapping):
            raise InvalidRequest(f"`extra_body` must be a dict, got {type(extra_body).__name__}.")
        body = {
            **{name: settings.get(name) for name in _BODY_SETTING_NAMES},
            **_export_tools(settings, parameters),
            "model": self._model,
            "messages": history,
            "stop": settings.get("stop_sequences"),
            "reasoning_effort": _REASONING_LEVEL_BY_THINKING.get(parameters.thinking, parameters.thinking),
            "response_format": _export_response_format(parameters),
            **extra_body,
        }
        timeout, cache = settings.get("timeout"), parameters.cache
        return self._client.create_call(
            body,
            timeout_s=getattr(timeout, "read", timeout),
            retries=settings.get("max_retries"),
            headers=settings.get("extra_headers"),
            cache=cache.get("retention", True) if isinstance(cache, dict) else cache,
        )


@dataclass
class _StreamedChatResponse(StreamedResponse):
    _call: ChatCall
    _chunks: AsyncChunkReader
    _first_chunk: JsonDict
    _model_name: str
    _provider_name: str
    _timestamp: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def model_name(self) -> str:
        return self._model_name

    @property
    def provider_name(self) -> str:
        return self._provider_name

    @property
    def provider_url(self) -> None:
        return None

    @property
    def timestamp(self) -> datetime:
        return self._timestamp

    async def close_stream(self) -> None:
        await self._chunks.aclose()

    def get_stream_cancel_errors(self) -> tuple[type[BaseException], ...]:
        return (Aborted,)

    async def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        chunk: JsonDict | None = self._first_chunk
        with _translate_errors(self._model_name):
            while chunk is not None:
                for choice in chunk["choices"]:
                    for event in self._import_choice(choice):
                        yield event
                chunk = await anext(self._chunks, None)

    def _import_choice(self, choice: JsonDict) -> Iterator[ModelResponseStreamEvent]:
        delta, parts_manager = choice["delta"], self._parts_manager
        if text := delta.get("content"):
            yield from parts_manager.handle_text_delta(vendor_part_id=None, content=text)
        elif text := delta.get("reasoning_content"):
            yield from parts_manager.handle_thinking_delta(
                vendor_part_id="reasoning", content=text, provider_name=self._provider_name
            )
        for tool_call in delta.get("tool_calls", ()):
            yield from parts_manager.handle_tool_call_delta_events(
                vendor_part_id=tool_call["index"],
                tool_name=tool_call["function"].get("name"),
                args=tool_call["function"].get("arguments"),
                tool_call_id=tool_call.get("id"),
            )
        if choice["finish_reason"] and (reply := self._call.reply):
            if reply.reasoning and (signature := _get_reasoning_signature(delta)):
                # The events are discarded, because the part has ended and its text is unchanged.
                list(parts_manager.handle_thinking_delta(vendor_part_id="reasoning", signature=signature))
            for part in _import_files(reply):
                yield parts_manager.handle_part(vendor_part_id=None, part=part)
            self._usage, self.finish_reason = _import_usage(reply), _import_finish_reason(choice)
            self._model_name, self._provider_name = reply.model.id, reply.model.provider_id
            self.provider_response_id, self.provider_details = reply.response_id, _get_provider_details(delta)


@contextmanager
def _translate_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except ModelportError as error:
        raise _convert_error(error, model_name) from error


def _convert_error(error: ModelportError, model_name: str) -> Exception:
    match error:
        case InvalidRequest():
            return exceptions.UserError(str(error))
        case Timeout():
            return exceptions.ModelTimeoutError(model_name, str(error))
        case APIError(status=None) | Aborted():
            return exceptions.ModelConnectionError(model_name, str(error))
    status, body = build_error(error)
    default_class = exceptions.ModelRequestRejectedError if status < 500 else exceptions.ModelServerError
    return exceptions.ModelHTTPError.for_category(
        _ERROR_CLASS_BY_CODE_OR_STATUS.get(body["error"]["code"])
        or _ERROR_CLASS_BY_CODE_OR_STATUS.get(status, default_class),
        status_code=status,
        model_name=model_name,
        body=body["error"],
        provider_error_code=body["error"]["code"],
        retry_after=error.retry_after_s if isinstance(error, ProviderError) else None,
    )


def _export_tools(settings: ModelSettings, parameters: ModelRequestParameters) -> JsonDict:
    tool_choice: Any = resolve_tool_choice(settings, parameters)
    tools = list(parameters.declared_tool_defs.values())
    if isinstance(tool_choice, tuple):
        tool_choice, allowed_tool_names = tool_choice
        tools = [tool for tool in tools if tool.name in allowed_tool_names]
    functions = [
        {
            "name": tool.name,
            "description": tool.description or "",
            "parameters": tool.parameters_json_schema,
            "strict": tool.strict,
        }
        for tool in tools
    ]
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": tool_choice if tools and tool_choice != "auto" else None,
    }


def _export_response_format(parameters: ModelRequestParameters) -> JsonDict | None:
    if parameters.output_mode == "native" and (output := parameters.output_object):
        definition = {"schema": output.json_schema, "description": output.description}
        return {"type": "json_schema", "json_schema": definition}
    return None


async def _export_message(message: ModelMessage) -> list[JsonDict]:
    if isinstance(message, ModelResponse):
        return [await _export_response(message)] if message.parts else []
    chat_messages: list[JsonDict] = []
    for part in message.parts:
        match part:
            case parts.SystemPromptPart():
                chat_messages.append({"role": "system", "content": part.content})
            case parts.UserPromptPart():
                items = [part.content] if isinstance(part.content, str) else part.content
                chat_messages.append({"role": "user", "content": await _export_content(items)})
            case parts.ToolReturnPart():
                text = part.model_response_str(wrap_if_error=False)
                chat_messages.append(
                    {
                        "role": "tool",
                        "tool_call_id": part.tool_call_id,
                        "content": await _export_content([text, *part.files] if text else part.files),
                        "is_error": part.outcome in ("failed", "retried"),
                    }
                )
            case parts.ModelSettingsDeltaPart():
                pass  # This part records a change that the request's settings already contain.
            case _:
                raise InvalidRequest(f"A request part of type {type(part).__name__} is not supported.")
    return chat_messages


async def _export_response(response: ModelResponse) -> JsonDict:
    thinking_parts = [part for part in response.parts if isinstance(part, parts.ThinkingPart)]
    items = [part.content for part in response.parts if isinstance(part, parts.TextPart | parts.FilePart)]
    return {
        "role": "assistant",
        "content": await _export_content(items),
        "tool_calls": [
            {"id": call.tool_call_id, "function": {"name": call.tool_name, "arguments": call.args}}
            for call in response.tool_calls
        ],
        "reasoning_content": "".join([part.content for part in thinking_parts]),
        # pydantic-ai's own Anthropic model stores the data of a redacted block as its signature.
        "thinking_blocks": [
            {
                "thinking": part.content,
                "data" if part.id == "redacted_thinking" else "signature": part.signature,
            }
            for part in thinking_parts
            if part.signature and part.provider_name == "anthropic"
        ],
        OPAQUE_FIELD_NAME: (response.provider_details or {}).get(OPAQUE_FIELD_NAME),
    }


async def _export_content(items: Sequence[Any]) -> list[JsonDict]:
    blocks: list[JsonDict] = []
    for item in items:
        match item:
            case str(text) | parts.TextContent(content=text):
                blocks.append({"type": "text", "text": text})
            case parts.CachePoint():
                for block in blocks[-1:]:
                    block["cache_control"] = {"type": "ephemeral", "ttl": item.ttl}
            case parts.BinaryContent():
                blocks.append(_export_file(item, item.data))
            case parts.FileUrl():
                file_bytes = (
                    (await download_item(item, data_format="bytes"))["data"] if item.force_download else None
                )
                blocks.append(_export_file(item, file_bytes))
            case _:
                raise InvalidRequest(
                    f"Content must be text, BinaryContent or a file URL, got {type(item).__name__}."
                )
    return blocks


def _export_file(item: Any, file_bytes: bytes | None) -> JsonDict:
    detail = (item.vendor_metadata or {}).get("detail")
    if file_bytes is None and isinstance(item, parts.ImageUrl):
        # `media_type` raises an error for a URL without an extension, which is common for images.
        return {"type": "image_url", "image_url": {"url": item.url, "detail": detail}}
    url = (
        item.url
        if file_bytes is None
        else f"data:{item.media_type};base64,{base64.b64encode(file_bytes).decode()}"
    )
    return {"type": "file", "file": {"file_data": url, "format": item.media_type, "detail": detail}}


def _get_reasoning_signature(message: JsonDict) -> str | None:
    """Return the signature that covers all the reasoning text of `message`, if there is one."""
    match message.get("thinking_blocks"):
        case [{"signature": str(signature)}]:
            return signature
    return None


def _get_provider_details(message: JsonDict) -> JsonDict | None:
    return {OPAQUE_FIELD_NAME: message[OPAQUE_FIELD_NAME]} if OPAQUE_FIELD_NAME in message else None


def _import_finish_reason(choice: JsonDict) -> Any:
    return "tool_call" if choice["finish_reason"] == "tool_calls" else choice["finish_reason"]


def _import_files(reply: Reply[Any]) -> list[parts.FilePart]:
    return [
        parts.FilePart(
            parts.BinaryContent.narrow_type(parts.BinaryContent(part.data, media_type=part.media_type))
        )
        for part in reply.message.parts
        if isinstance(part, File) and isinstance(part.data, bytes)
    ]


def _import_usage(reply: Reply[Any]) -> RequestUsage:
    return RequestUsage(
        input_tokens=reply.usage.input,
        output_tokens=reply.usage.output,
        cache_read_tokens=reply.usage.cache_read,
        cache_write_tokens=reply.usage.cache_write,
        output_reasoning_tokens=reply.usage.reasoning,
        cost=reply.cost,
    )
