"""The `openai` SDK on modelport: its HTTP transport calls a modelport client in process."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Final, overload
from urllib.parse import unquote

from attrs import evolve

from ..domain.chat_completions import build_error, qualify_model_name
from ..domain.errors import APIError, ModelportError, ProviderError, Timeout, unwrap
from ..domain.extras import format_install_command
from ..domain.jsontext import decode_json, encode_json
from ..domain.jsonvalue import JsonDict
from ..domain.model import Model
from ..domain.wire.sse import DONE_EVENT, encode_data_event
from ..layers.asynchronous import AsyncLLM
from ..layers.blocking import LLM
from .bridge import AsyncChunkReader, ChunkReader
from .chat import ChatCall, ReasoningStore, get_reasoning_store
lazy from ..domain.wire.embeddings import encode_vector

try:
    import httpx2
    import openai
except ImportError as error:
    raise ImportError(
        f"{__name__} requires the `openai` extra. Run: {format_install_command('openai')}"
    ) from error

# Requests are handled in process. As a safeguard, the reserved `.invalid` domain never resolves.
_PLACEHOLDER_BASE_URL: Final = "http://modelport.invalid/v1"
_SDK_DEFAULT_TIMEOUT_S: Final = openai.DEFAULT_TIMEOUT.read
# Headers that the SDK adds, which are not forwarded to the provider.
_SDK_HEADER_PREFIXES: Final = (
    *("accept", "authorization", "api-key", "connection", "content-", "cookie", "host", "idempotency-key"),
    *("openai-organization", "openai-project", "user-agent", "x-stainless-"),
)
_EMBED_ARGUMENT_NAMES: Final = ("model", "dimensions", "input_type")
# Any other field is from `extra_body`, and is forwarded. Most providers reject `user`.
_EMBEDDING_FIELDS: Final = (*_EMBED_ARGUMENT_NAMES, "input", "encoding_format", "user")
_SSE_HEADERS: Final = {"content-type": "text/event-stream"}


@overload
def create_client(llm: LLM) -> openai.OpenAI: ...
@overload
def create_client(llm: AsyncLLM) -> openai.AsyncOpenAI: ...
def create_client(llm: LLM | AsyncLLM) -> openai.OpenAI | openai.AsyncOpenAI:
    """Return an SDK client that calls `llm`: `OpenAI` for an `LLM`, or `AsyncOpenAI` for an `AsyncLLM`."""
    options: dict[str, Any] = {"api_key": "unused", "base_url": _PLACEHOLDER_BASE_URL, "max_retries": 0}
    client_class = openai.AsyncOpenAI if isinstance(llm, AsyncLLM) else openai.OpenAI
    return client_class(**options, http_client=create_http_client(llm))  # type: ignore[arg-type]


@overload
def create_http_client(llm: LLM) -> httpx2.Client: ...
@overload
def create_http_client(llm: AsyncLLM) -> httpx2.AsyncClient: ...
def create_http_client(llm: LLM | AsyncLLM) -> httpx2.Client | httpx2.AsyncClient:
    """Return the `http_client` for an SDK client that another library constructs. It calls `llm`."""
    if isinstance(llm, AsyncLLM):
        return httpx2.AsyncClient(
            transport=_AsyncTransport(llm), timeout=openai.DEFAULT_TIMEOUT, trust_env=False
        )
    if isinstance(llm, LLM):
        return httpx2.Client(transport=_SyncTransport(llm), timeout=openai.DEFAULT_TIMEOUT, trust_env=False)
    raise TypeError(f"`llm` must be a modelport.LLM or AsyncLLM, got {type(llm).__name__}.")


class _SdkRequest:
    """A request of the SDK: its endpoint, its JSON body and its timeout."""

    def __init__(self, request: httpx2.Request) -> None:
        self._request = request
        self._path = path = request.url.raw_path.partition(b"?")[0].decode()
        self.endpoint, self.model_name = "", None
        if request.method == "POST":
            self.endpoint = next(
                (suffix for suffix in ("chat/completions", "embeddings") if path.endswith(suffix)), ""
            )
        elif request.method == "GET" and "/models/" in f"{path}/":
            self.endpoint, self.model_name = "models", unquote(path.partition("/models")[2][1:]) or None
        timeout_s = request.extensions.get("timeout", {}).get("read")
        self.timeout_s: float | None = None if timeout_s == _SDK_DEFAULT_TIMEOUT_S else timeout_s

    def parse_body(self) -> JsonDict:
        body: JsonDict = decode_json(self._request.content)
        return {**body, "model": qualify_model_name(body.get("model"))}

    def _get_forwarded_headers(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self._request.headers.items()
            if not name.startswith(_SDK_HEADER_PREFIXES)
        }

    def create_call(self, reasoning_store: ReasoningStore) -> tuple[ChatCall, bool]:
        """Return the chat call, and whether it is streamed."""
        body = self.parse_body()
        call, is_streamed = ChatCall(body, reasoning_store), bool(body.get("stream"))
        headers = self._get_forwarded_headers()
        if headers or self.timeout_s:
            call.request = evolve(
                call.request, headers=headers, timeout_s=None if is_streamed else self.timeout_s
            )
        return call, is_streamed

    def parse_embedding_arguments(self) -> tuple[list[str], dict[str, Any]]:
        body = self.parse_body()
        texts = body.get("input")
        options = {name: body.get(name) for name in _EMBED_ARGUMENT_NAMES}
        options["timeout_s"], options["headers"] = self.timeout_s, self._get_forwarded_headers()
        options["options"] = {name: value for name, value in body.items() if name not in _EMBEDDING_FIELDS}
        return [texts] if isinstance(texts, str) else texts, options  # type: ignore[return-value]

    def encode_embeddings(self, embeddings: Any) -> httpx2.Response:
        body = self.parse_body()
        encoding_format = body.get("encoding_format")
        items = [
            {"object": "embedding", "index": index, "embedding": encode_vector(vector, encoding_format)}
            for index, vector in enumerate(embeddings.vectors)
        ]
        usage = {"prompt_tokens": embeddings.usage.input, "total_tokens": embeddings.usage.input}
        usage["cost"] = None if embeddings.cost is None else float(embeddings.cost)
        return _encode_json_response(
            {"object": "list", "data": items, "model": body["model"], "usage": usage}
        )

    def encode_unsupported_endpoint_error(self) -> httpx2.Response:
        message = (
            f"modelport does not serve {self._request.method} {self._path}. "
            "It serves chat completions, embeddings and the model list. "
            "If a framework uses the Responses API by default, select its Chat Completions model."
        )
        return self.encode_error(APIError(message, 404, code="unsupported_endpoint"))

    def encode_error(self, error: ModelportError) -> httpx2.Response:
        """Return the error response, or raise the SDK's error if the provider sent no response."""
        # The SDK retries neither its own exceptions nor a response with this header, so only modelport does.
        headers = {"x-should-retry": "false"}
        if isinstance(error, Timeout):
            raise openai.APITimeoutError(self._request) from error
        if isinstance(error, APIError) and error.status is None:
            raise openai.APIConnectionError(message=str(error), request=self._request) from error
        if isinstance(error, ProviderError):
            header_values = {"x-request-id": error.request_id, "retry-after": error.retry_after_s}
            headers |= {name: str(value) for name, value in header_values.items() if value is not None}
        status, body = build_error(error)
        return _encode_json_response(body, status, headers)

    def encode_stream_error(self, error: ModelportError) -> bytes:
        if isinstance(error, Timeout):
            raise openai.APITimeoutError(self._request) from error
        return encode_data_event(build_error(error)[1])


def _encode_json_response(
    body: JsonDict, status: int = 200, headers: dict[str, str] | None = None
) -> httpx2.Response:
    headers = {"content-type": "application/json", **(headers or {})}
    return httpx2.Response(status, headers=headers, content=encode_json(body))


def _encode_completion(call: ChatCall, completion: JsonDict) -> httpx2.Response:
    request_id = call.reply and call.reply.request_id
    return _encode_json_response(completion, headers={"x-request-id": request_id} if request_id else None)


def _encode_model(model: Model) -> JsonDict:
    return {"id": str(model.ref), "object": "model", "created": 0, "owned_by": model.provider_id}


def _encode_model_list(providers: Any) -> httpx2.Response:
    models = [_encode_model(model) for provider in providers.values() for model in provider.models.values()]
    return _encode_json_response({"object": "list", "data": models})


class _ChunkStream(httpx2.SyncByteStream):
    """A streamed response. The first chunk is prefetched, so that an error before it sets the HTTP status."""

    def __init__(self, request: _SdkRequest, call: ChatCall, llm: LLM) -> None:
        self._request, self._chunks = request, ChunkReader(call, llm, request.timeout_s)
        self._first_chunk = next(self._chunks)

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield encode_data_event(self._first_chunk)
            yield from map(encode_data_event, self._chunks)
            yield DONE_EVENT
        except ModelportError as error:
            yield self._request.encode_stream_error(error)

    def close(self) -> None:
        self._chunks.close()


class _AsyncChunkStream(httpx2.AsyncByteStream):
    """The async counterpart of `_ChunkStream`. Await `prefetch_first_chunk` before iterating."""

    def __init__(self, request: _SdkRequest, call: ChatCall, llm: AsyncLLM) -> None:
        self._request, self._chunks = request, AsyncChunkReader(call, llm, request.timeout_s)

    async def prefetch_first_chunk(self) -> _AsyncChunkStream:
        self._first_chunk = await anext(self._chunks)
        return self

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            yield encode_data_event(self._first_chunk)
            async for chunk in self._chunks:
                yield encode_data_event(chunk)
            yield DONE_EVENT
        except ModelportError as error:
            yield self._request.encode_stream_error(error)

    async def aclose(self) -> None:
        await self._chunks.aclose()


class _SyncTransport(httpx2.BaseTransport):
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        llm, sdk_request = self._llm, _SdkRequest(request)
        try:
            match sdk_request.endpoint:
                case "chat/completions":
                    call, is_streamed = sdk_request.create_call(get_reasoning_store(llm))
                    if is_streamed:
                        return httpx2.Response(
                            200, headers=_SSE_HEADERS, stream=_ChunkStream(sdk_request, call, llm)
                        )
                    return _encode_completion(call, call.create_completion(llm))
                case "embeddings":
                    texts, options = sdk_request.parse_embedding_arguments()
                    return sdk_request.encode_embeddings(unwrap(llm.embed(texts, **options)))
                case "models" if name := qualify_model_name(sdk_request.model_name):
                    return _encode_json_response(_encode_model(unwrap(llm.model(name))))
                case "models":
                    return _encode_model_list(unwrap(llm.providers()))
        except ModelportError as error:
            return sdk_request.encode_error(error)
        return sdk_request.encode_unsupported_endpoint_error()


class _AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        llm, sdk_request = self._llm, _SdkRequest(request)
        try:
            match sdk_request.endpoint:
                case "chat/completions":
                    call, is_streamed = sdk_request.create_call(get_reasoning_store(llm))
                    if is_streamed:
                        stream = await _AsyncChunkStream(sdk_request, call, llm).prefetch_first_chunk()
                        return httpx2.Response(200, headers=_SSE_HEADERS, stream=stream)
                    return _encode_completion(call, await call.create_completion_async(llm))
                case "embeddings":
                    texts, options = sdk_request.parse_embedding_arguments()
                    return sdk_request.encode_embeddings(unwrap(await llm.embed(texts, **options)))
                case "models" if name := qualify_model_name(sdk_request.model_name):
                    return _encode_json_response(_encode_model(unwrap(await llm.model(name))))
                case "models":
                    return _encode_model_list(unwrap(await llm.providers()))
        except ModelportError as error:
            return sdk_request.encode_error(error)
        return sdk_request.encode_unsupported_endpoint_error()
