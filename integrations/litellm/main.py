"""`completion` and `embedding`, blocking and async."""

import time
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final

from ...domain.chat_completions import build_usage
from ...domain.errors import ModelportError, unwrap
from ...domain.jsonvalue import JsonDict
from ...layers.client import Client
from ..chat import ChatCall
from . import exceptions
from .clients import get_clients
from .exceptions import ContextWindowExceededError, OpenAIError, convert_error
from .names import ModelName
from .parameters import (
    create_chat_call,
    create_fallback,
    derive_client,
    get_retry_count,
    get_timeout_s,
    list_attempts,
    merge_headers,
    merge_settings,
    select_parameters,
)
from .streaming import CustomStreamWrapper
from .types.utils import EmbeddingResponse, ModelResponse, Usage
from .utils import compute_custom_cost
lazy from ...domain.wire.embeddings import encode_vector, parse_texts
lazy from ...layers.asynchronous import AsyncLLM
lazy from ...layers.blocking import LLM

_EMBEDDING_PARAMETER_NAMES: Final = ("dimensions", "encoding_format", "input_type", "extra_body", "user")
_MOCK_USAGE: Final = {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 30}


@contextmanager
def _convert_errors(model_name: ModelName) -> Iterator[None]:
    try:
        yield
    except ModelportError as error:
        raise convert_error(error, model_name.provider, model_name.model) from error


def _build_hidden_params(
    keywords: JsonDict, model_name: ModelName, usage: Usage, cost: Any, service_tier: str | None = None
) -> JsonDict:
    """Return the `_hidden_params` of a response. A custom price also replaces `usage.cost`."""
    if (custom_cost := compute_custom_cost(model_name, usage, keywords, service_tier)) is not None:
        usage.cost = cost = custom_cost
    return {
        "custom_llm_provider": model_name.provider,
        "litellm_model_name": f"{model_name.provider}/{model_name.model}",
        "api_base": keywords.get("api_base"),
        "response_cost": None if cost is None else float(cost),
        "additional_headers": {},
    }


class _CompletionAttempt:
    """A completion on one model."""

    def __init__(self, keywords: JsonDict, model_name: ModelName) -> None:
        self.keywords, self.model_name = keywords, model_name
        self.is_streamed = bool(keywords.get("stream"))
        self.is_mocked = keywords.get("mock_response") is not None or bool(keywords.get("mock_tool_calls"))
        self._started_at = time.monotonic()

    def prepare_call[T: (LLM, AsyncLLM)](self, client_class: type[T]) -> tuple[ChatCall, T]:
        clients = get_clients()
        self._call = create_chat_call(self.keywords, self.model_name, clients.reasoning_store)
        return self._call, derive_client(clients.get_client(client_class), self.keywords, self.model_name)

    def build_response(self, completion: JsonDict) -> ModelResponse:
        hidden_params = self._build_final_hidden_params()
        completion["usage"] = hidden_params.pop("usage")
        return ModelResponse(hidden_params=hidden_params, **completion)

    def wrap_stream(
        self, chunks: Generator[JsonDict] | AsyncGenerator[JsonDict], first_chunk: JsonDict
    ) -> CustomStreamWrapper:
        return CustomStreamWrapper(chunks, first_chunk, self.model_name, self._build_final_hidden_params)

    def _build_final_hidden_params(self) -> JsonDict:
        if self.is_mocked or (reply := self._call.reply) is None:
            usage = Usage(**_MOCK_USAGE)
            return {**_build_hidden_params(self.keywords, self.model_name, usage, None), "usage": usage}
        usage = Usage(
            **build_usage(reply),
            cache_read_input_tokens=reply.usage.cache_read,
            cache_creation_input_tokens=reply.usage.cache_write,
        )
        usage.prompt_tokens_details.cache_creation_tokens = reply.usage.cache_write
        return {
            **_build_hidden_params(
                self.keywords, self.model_name, usage, reply.cost, reply.usage.service_tier
            ),
            "additional_headers": {f"llm_provider-{key}": value for key, value in reply.rate_limits.items()},
            "_response_ms": (time.monotonic() - self._started_at) * 1000,
            "usage": usage,
        }

    def build_mock_response(self) -> ModelResponse:
        mock_response = self.keywords.get("mock_response")
        if (
            isinstance(mock_response, str)
            and mock_response.startswith("litellm.")
            and mock_response.endswith("Error")
        ):
            error_class = getattr(exceptions, mock_response.removeprefix("litellm."))
            mock_response = error_class(
                message="A mock error.", llm_provider=self.model_name.provider, model=self.model_name.model
            )
        if isinstance(mock_response, Exception):
            raise mock_response
        if isinstance(mock_response, ModelResponse | Mapping):
            return ModelResponse.model_validate(mock_response)
        tool_calls = self.keywords.get("mock_tool_calls")
        choice = {"message": {"content": mock_response, "tool_calls": tool_calls}}
        return self.build_response(
            {
                "model": self.model_name.model,
                "choices": [choice | {"finish_reason": "tool_calls" if tool_calls else "stop"}],
            }
        )

    def iter_mock_chunks(self) -> Generator[JsonDict]:
        response = self.build_mock_response()
        envelope = response.model_dump(include=("id", "created", "model"))
        delta = response.choices[0].message.model_dump()
        for index, tool_call in enumerate(delta["tool_calls"] or ()):
            tool_call["index"] = index
        yield {**envelope, "choices": [{"delta": delta, "finish_reason": None}]}
        yield {**envelope, "choices": [{"delta": {}, "finish_reason": response.choices[0].finish_reason}]}
        if (self.keywords.get("stream_options") or {}).get("include_usage"):
            yield {**envelope, "choices": []}

    async def iter_mock_chunks_async(self) -> AsyncGenerator[JsonDict]:
        for chunk in self.iter_mock_chunks():
            yield chunk


class _AttemptQueue:
    """The attempts of one completion. As a context manager, it suppresses an error if a fallback remains."""

    def __init__(self, keywords: JsonDict) -> None:
        self._pending_attempts = list_attempts(keywords)
        self._context_window_fallbacks = dict(keywords.get("context_window_fallback_dict") or {})

    def __enter__(self) -> _CompletionAttempt:
        self._current_attempt = self._pending_attempts.pop(0)
        return _CompletionAttempt(*self._current_attempt)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        keywords, model_name = self._current_attempt
        litellm_error = (
            convert_error(error, model_name.provider, model_name.model)
            if isinstance(error, ModelportError)
            else error
        )
        if (
            isinstance(litellm_error, ContextWindowExceededError)
            and keywords["model"] in self._context_window_fallbacks
        ):
            self._pending_attempts.insert(
                0,
                create_fallback(keywords, model_name, self._context_window_fallbacks.pop(keywords["model"])),
            )
        if not isinstance(litellm_error, OpenAIError):
            return False
        if not self._pending_attempts and litellm_error is not error:
            raise litellm_error from error
        return bool(self._pending_attempts)


def completion(model: str, messages: list[Any] | None = None, **keywords: Any) -> Any:
    """Call a model, as `litellm.completion` does.

    Args:
        model: LiteLLM's or modelport's name for the model.
        messages: OpenAI-style dicts, or the messages of earlier responses.
        **keywords: LiteLLM's keywords, such as `tools`, `stream`, `api_key`, `timeout` (in seconds),
            `num_retries` (default 2) and `fallbacks`.

    Returns:
        A `ModelResponse`, or with `stream=True` a `CustomStreamWrapper` whose first chunk is prefetched.

    Raises:
        OpenAIError: The subclass that LiteLLM raises. `UnsupportedParamsError` names each unsupported
            keyword, unless `drop_params` is set.
    """
    attempts = _AttemptQueue({"model": model, "messages": messages, **keywords})
    while True:
        with attempts as attempt:
            if attempt.is_mocked:
                if not attempt.is_streamed:
                    return attempt.build_mock_response()
                chunks = attempt.iter_mock_chunks()
            else:
                call, llm = attempt.prepare_call(LLM)
                if not attempt.is_streamed:
                    return attempt.build_response(call.create_completion(llm))
                chunks = call.iter_chunks(llm)
            return attempt.wrap_stream(chunks, next(chunks))


async def acompletion(model: str, messages: list[Any] | None = None, **keywords: Any) -> Any:
    """Call a model asynchronously. The parameters, result and errors are those of `completion`."""
    attempts = _AttemptQueue({"model": model, "messages": messages, **keywords})
    while True:
        with attempts as attempt:
            if attempt.is_mocked:
                if not attempt.is_streamed:
                    return attempt.build_mock_response()
                chunks = attempt.iter_mock_chunks_async()
            else:
                call, llm = attempt.prepare_call(AsyncLLM)
                if not attempt.is_streamed:
                    return attempt.build_response(await call.create_completion_async(llm))
                chunks = call.iter_chunks_async(llm)
            return attempt.wrap_stream(chunks, await anext(chunks))


class _EmbeddingCall:
    def __init__(self, texts: str | list[str], keywords: JsonDict) -> None:
        self._keywords, self.model_name = merge_settings(keywords)
        parameters = select_parameters(self._keywords, self.model_name, _EMBEDDING_PARAMETER_NAMES)
        self.texts = [texts] if isinstance(texts, str) else texts
        self.mock_vector = keywords.get("mock_response")
        if self.mock_vector is not None:
            if not isinstance(self.mock_vector, list | tuple):
                raise exceptions.BadRequestError(
                    f"`mock_response` must be a list of numbers, got {type(self.mock_vector).__name__}."
                )
            with _convert_errors(self.model_name):
                self.texts = parse_texts(texts)
        self.options: JsonDict = {
            "model": self.model_name.qualified_name,
            "dimensions": parameters.get("dimensions"),
            "input_type": parameters.get("input_type"),
            "options": parameters.get("extra_body"),
            "headers": merge_headers(self._keywords),
            "retries": get_retry_count(keywords),
            "timeout_s": get_timeout_s(keywords),
        }

    def derive_client[T: Client](self, llm: T) -> T:
        return derive_client(llm, self._keywords, self.model_name)

    def build_response(self, vectors: Any, token_count: int = 0, cost: Any = None) -> EmbeddingResponse:
        encoding_format = self._keywords.get("encoding_format")
        encoded_vectors = [encode_vector(vector, encoding_format) for vector in vectors]
        usage = Usage(prompt_tokens=token_count, total_tokens=token_count)
        return EmbeddingResponse(
            model=self.model_name.model,
            usage=usage,
            hidden_params=_build_hidden_params(self._keywords, self.model_name, usage, cost),
            data=[{"index": index, "embedding": vector} for index, vector in enumerate(encoded_vectors)],
        )


def embedding(model: str, input: str | list[str], **keywords: Any) -> EmbeddingResponse:
    """Embed texts, as `litellm.embedding` does.

    Args:
        model: LiteLLM's or modelport's name for the model.
        input: One text or a list of texts.
        **keywords: `dimensions`, `encoding_format`, `input_type`, `extra_body`, `extra_headers`, and the
            connection keywords of `completion`.

    Returns:
        The embeddings, in input order.

    Raises:
        OpenAIError: The subclass that LiteLLM raises.
    """
    call = _EmbeddingCall(input, {"model": model, **keywords})
    if call.mock_vector is not None:
        return call.build_response([call.mock_vector] * len(call.texts))
    with _convert_errors(call.model_name):
        embeddings = unwrap(
            call.derive_client(get_clients().get_client(LLM)).embed(call.texts, **call.options)
        )
    return call.build_response(embeddings.vectors, embeddings.usage.input, embeddings.cost)


async def aembedding(model: str, input: str | list[str], **keywords: Any) -> EmbeddingResponse:
    """Embed texts asynchronously. The parameters, result and errors are those of `embedding`."""
    call = _EmbeddingCall(input, {"model": model, **keywords})
    if call.mock_vector is not None:
        return call.build_response([call.mock_vector] * len(call.texts))
    with _convert_errors(call.model_name):
        llm = call.derive_client(get_clients().get_client(AsyncLLM))
        embeddings = unwrap(await llm.embed(call.texts, **call.options))
    return call.build_response(embeddings.vectors, embeddings.usage.input, embeddings.cost)
