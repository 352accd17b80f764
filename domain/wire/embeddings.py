"""The embedding APIs: their request limits, request bodies and responses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Final
from urllib.parse import quote
lazy from array import array
lazy from base64 import b64encode

from attrs import evolve, field, frozen

from ..errors import InvalidRequest
from ..ids import BEDROCK_CONVERSE, COHERE_CHAT, GEMINI_PROTOCOL, LOCAL, OPENAI_CHAT, OPENAI_RESPONSES
from ..jsontext import as_object, as_objects
from ..jsonvalue import JsonDict, JsonObject
from ..model import Route
from ..usage import Usage
from .codec import omit_none


@frozen
class Embeddings:
    """The result of `embed`.

    `vectors` contains one list of floats for each text, in input order. `usage` and `cost` (USD) are the
    totals of all requests. `cost` is `None` if the price or the token count is unknown.
    """

    vectors: list[list[float]] = field(repr=lambda vectors: f"<{len(vectors)} vectors>")
    usage: Usage
    cost: Decimal | None


@frozen
class EmbeddingSettings:
    """The arguments of `embed` that apply to every request. `options` is merged over each body."""

    dimensions: int | None
    input_type: str | None
    options: JsonObject


@frozen
class EmbeddingApi:
    """One embedding API, and the limits of a request.

    `encode_request` returns the path and the body. `decode_response` returns the unvalidated vectors and
    token count. `max_tokens` is compared with UTF-8 bytes, which are an upper bound for any tokenizer.
    """

    encode_request: Callable[[Route, Sequence[str], EmbeddingSettings], tuple[str, JsonDict]]
    decode_response: Callable[[JsonObject], tuple[object, object]]
    max_text_count: int
    max_tokens: int = 300_000


_GOOGLE_TASK_TYPES: Final[Mapping[str | None, str]] = {
    "document": "RETRIEVAL_DOCUMENT",
    "query": "RETRIEVAL_QUERY",
    "classification": "CLASSIFICATION",
    "clustering": "CLUSTERING",
}
# Cohere requires `input_type`, so `None` maps to a default.
_COHERE_INPUT_TYPES: Final[Mapping[str | None, str]] = {
    None: "search_document",
    "document": "search_document",
    "query": "search_query",
}


def _encode_openai_request(
    route: Route, texts: Sequence[str], settings: EmbeddingSettings
) -> tuple[str, JsonDict]:
    body = omit_none(model=route.wire_id, input=list(texts))
    if settings.dimensions is not None:
        body["output_dimension" if route.provider.id == "mistral" else "dimensions"] = settings.dimensions
    # OpenAI's schema has no such field, and strict servers reject it.
    if settings.input_type is not None and route.provider.id == "nvidia":
        body["input_type"] = "passage" if settings.input_type == "document" else settings.input_type
    return "/embeddings", body


def _decode_openai_response(body: JsonObject) -> tuple[object, object]:
    items, usage = as_objects(body.get("data")), as_object(body.get("usage"))
    items_by_index = {index: item for item in items if isinstance(index := item.get("index"), int)}
    if len(items_by_index) == len(items):  # Some servers omit `index`, or always send 0.
        items = [items_by_index[index] for index in sorted(items_by_index)]
    return [item.get("embedding") for item in items], usage.get("prompt_tokens", usage.get("total_tokens"))


def _build_google_model_path(route: Route) -> str:
    return f"models/{quote(route.wire_id.removeprefix('models/'), safe='@')}"


def _build_google_config(settings: EmbeddingSettings) -> JsonDict:
    task_type = _GOOGLE_TASK_TYPES.get(settings.input_type, settings.input_type)
    return omit_none(taskType=task_type, outputDimensionality=settings.dimensions)


def _encode_gemini_request(
    route: Route, texts: Sequence[str], settings: EmbeddingSettings
) -> tuple[str, JsonDict]:
    model_path, config = _build_google_model_path(route), _build_google_config(settings)
    requests = [{"model": model_path, "content": {"parts": [{"text": text}]}, **config} for text in texts]
    return f"/{model_path}:batchEmbedContents", {"requests": requests}


def _encode_vertex_content_request(
    route: Route, texts: Sequence[str], settings: EmbeddingSettings
) -> tuple[str, JsonDict]:
    body = omit_none(
        content={"role": "user", "parts": [{"text": texts[0]}]},
        embedContentConfig=_build_google_config(settings) or None,
    )
    return f"/{_build_google_model_path(route)}:embedContent", body


def _decode_gemini_response(body: JsonObject) -> tuple[object, object]:
    items = as_objects([body["embedding"]] if "embedding" in body else body.get("embeddings"))
    token_count = as_object(body.get("usageMetadata")).get("promptTokenCount")
    return [item.get("values") for item in items], token_count


def _encode_vertex_predict_request(
    route: Route, texts: Sequence[str], settings: EmbeddingSettings
) -> tuple[str, JsonDict]:
    task_type = _build_google_config(settings).get("taskType")
    return f"/{_build_google_model_path(route)}:predict", {
        "instances": [omit_none(content=text, task_type=task_type) for text in texts],
        "parameters": omit_none(autoTruncate=False, outputDimensionality=settings.dimensions),
    }


def _decode_vertex_predict_response(body: JsonObject) -> tuple[object, object]:
    items = [as_object(prediction.get("embeddings")) for prediction in as_objects(body.get("predictions"))]
    token_counts: list[Any] = [as_object(item.get("statistics")).get("token_count") for item in items]
    has_counts = all(isinstance(count, int | float) for count in token_counts)
    return [item.get("values") for item in items], sum(token_counts) if has_counts else None


def _build_cohere_body(texts: Sequence[str], settings: EmbeddingSettings) -> JsonDict:
    return omit_none(
        texts=list(texts),
        input_type=_COHERE_INPUT_TYPES.get(settings.input_type, settings.input_type),
        embedding_types=["float"],
        output_dimension=settings.dimensions,
        truncate="NONE",
    )


def _encode_cohere_request(
    route: Route, texts: Sequence[str], settings: EmbeddingSettings
) -> tuple[str, JsonDict]:
    return "/embed", {"model": route.wire_id, **_build_cohere_body(texts, settings)}


def _decode_cohere_response(body: JsonObject) -> tuple[object, object]:
    vectors = body.get("embeddings")
    billed_units = as_object(as_object(body.get("meta")).get("billed_units"))
    return vectors.get("float") if isinstance(vectors, dict) else vectors, billed_units.get("input_tokens")


def _build_bedrock_path(route: Route) -> str:
    return f"/model/{quote(route.wire_id, safe='')}/invoke"


def _encode_bedrock_cohere_request(
    route: Route, texts: Sequence[str], settings: EmbeddingSettings
) -> tuple[str, JsonDict]:
    return _build_bedrock_path(route), _build_cohere_body(texts, settings)


def _encode_titan_request(
    route: Route, texts: Sequence[str], settings: EmbeddingSettings
) -> tuple[str, JsonDict]:
    return _build_bedrock_path(route), omit_none(inputText=texts[0], dimensions=settings.dimensions)


def _decode_titan_response(body: JsonObject) -> tuple[object, object]:
    return [body["embedding"]] if "embedding" in body else [], body.get("inputTextTokenCount")


def parse_header_usage(headers: Mapping[str, str]) -> Usage | None:
    """Return the token count in Bedrock's response `headers`. Its Cohere models have none in the body."""
    token_count = headers.get("x-amzn-bedrock-input-token-count", "")
    return Usage(int(token_count)) if token_count.isdecimal() else None


# OpenAI accepts 2,048 texts, but their vectors would exceed the size limit of a response body.
_OPENAI_API: Final = EmbeddingApi(_encode_openai_request, _decode_openai_response, 256)
# 32 is the default limit of Hugging Face's Text Embeddings Inference.
_OPENAI_COMPATIBLE_API: Final = evolve(_OPENAI_API, max_text_count=32, max_tokens=100_000)
_OPENAI_API_BY_PROVIDER: Final[Mapping[str, EmbeddingApi]] = {
    "openai": _OPENAI_API,
    "azure": _OPENAI_API,
    "mistral": evolve(_OPENAI_COMPATIBLE_API, max_tokens=16_000),
    "alibaba": evolve(_OPENAI_COMPATIBLE_API, max_text_count=10),
    "alibaba-cn": evolve(_OPENAI_COMPATIBLE_API, max_text_count=10),
}
_GEMINI_API: Final = EmbeddingApi(_encode_gemini_request, _decode_gemini_response, 100)
_VERTEX_PREDICT_API: Final = EmbeddingApi(
    _encode_vertex_predict_request, _decode_vertex_predict_response, 250, 20_000
)
_VERTEX_CONTENT_API: Final = EmbeddingApi(_encode_vertex_content_request, _decode_gemini_response, 1)
_COHERE_API: Final = EmbeddingApi(_encode_cohere_request, _decode_cohere_response, 96, 128_000)
_BEDROCK_COHERE_API: Final = evolve(_COHERE_API, encode_request=_encode_bedrock_cohere_request)
_TITAN_API: Final = EmbeddingApi(_encode_titan_request, _decode_titan_response, 1)


def select_embedding_api(route: Route) -> EmbeddingApi:
    """Return the embedding API of `route`. Raise `InvalidRequest` if it has none."""
    model_names = f"{route.model.id} {route.wire_id}".lower()
    if route.protocol in (OPENAI_CHAT, OPENAI_RESPONSES) and route.provider.id != LOCAL:
        return _OPENAI_API_BY_PROVIDER.get(route.package) or _OPENAI_API_BY_PROVIDER.get(
            route.provider.id, _OPENAI_COMPATIBLE_API
        )
    if route.protocol == COHERE_CHAT:
        return _COHERE_API
    if route.protocol == GEMINI_PROTOCOL:
        if route.package != "google-vertex":
            return _GEMINI_API
        if "gemini-embedding-001" in model_names:
            return evolve(_VERTEX_PREDICT_API, max_text_count=1)
        return (
            _VERTEX_CONTENT_API if "gemini" in model_names or "maas" in model_names else _VERTEX_PREDICT_API
        )
    if route.protocol == BEDROCK_CONVERSE and ("titan" in model_names or "cohere" in model_names):
        return _TITAN_API if "titan" in model_names else _BEDROCK_COHERE_API
    raise InvalidRequest(
        f"{route.model.ref} has no supported embeddings endpoint. Set `model` to an embedding model of an "
        "OpenAI-compatible server, Gemini, Vertex, Cohere or Bedrock (Titan or Cohere), such as "
        "openai/text-embedding-3-small."
    )


def parse_texts(texts: object) -> list[str]:
    """Return `texts` as a list of non-empty strings, or raise `InvalidRequest`."""
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise InvalidRequest(f"`texts` must be a string or a list of strings, got {type(texts).__name__}.")
    text_list = [texts] if isinstance(texts, str) else list(texts)
    if not text_list:
        raise InvalidRequest("`texts` is empty. Pass at least one string.")
    for index, text in enumerate(text_list):
        if not isinstance(text, str):
            hint = " Token arrays are not supported: pass the text." if isinstance(text, int | list) else ""
            raise InvalidRequest(f"texts[{index}] must be a string, got {type(text).__name__}.{hint}")
        if not text:
            raise InvalidRequest(f"texts[{index}] is an empty string, which has no embedding. Remove it.")
    return text_list


def parse_embedding_settings(dimensions: object, input_type: object, options: object) -> EmbeddingSettings:
    """Return the validated settings, or raise `InvalidRequest`."""
    if not (dimensions is None or (type(dimensions) is int and dimensions > 0)):
        raise InvalidRequest(f"`dimensions` must be a positive integer or None, got {dimensions!r:.40}.")
    if not (input_type is None or isinstance(input_type, str)):
        raise InvalidRequest(f"`input_type` must be a string such as 'query', got {input_type!r:.40}.")
    if not (options is None or isinstance(options, Mapping)):
        raise InvalidRequest(f"`options` must be a dict or None, got {type(options).__name__}.")
    return EmbeddingSettings(dimensions, input_type, options or {})


def split_texts(texts: Sequence[str], api: EmbeddingApi) -> list[list[str]]:
    """Split `texts` into consecutive batches within the limits of `api`. An oversized text is one batch."""
    batches: list[list[str]] = []
    batch_bytes = 0
    for text in texts:
        text_bytes = len(text.encode(errors="surrogatepass"))
        if not batches or len(batches[-1]) == api.max_text_count or batch_bytes + text_bytes > api.max_tokens:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(text)
        batch_bytes += text_bytes
    return batches


def parse_vectors(vectors: object, text_count: int, dimensions: int | None) -> list[list[float]]:
    """Return `vectors` as lists of floats. Raise `ValueError` if their count or `dimensions` differ."""
    vector_list = vectors if isinstance(vectors, list) else []
    if len(vector_list) != text_count:
        raise ValueError(
            f"returned {len(vector_list)} vectors for {text_count} texts. "
            "Check that it is an embedding model, and the provider's baseURL."
        )
    for vector in vector_list:
        if not (isinstance(vector, list) and vector and set(map(type, vector)) <= {float, int}):
            raise ValueError(f"returned a vector that is not a list of numbers: {vector!r:.60}.")
        if dimensions not in (None, len(vector)):
            raise ValueError(
                f"returned {len(vector)} dimensions, not dimensions={dimensions}. Omit `dimensions`."
            )
    return [list(map(float, vector)) for vector in vector_list]


def encode_vector(vector: Sequence[float], encoding_format: object) -> str | list[float]:
    """Return `vector` as OpenAI's API does: base64 of float32 values for `base64`, otherwise a list."""
    return b64encode(array("f", vector)).decode() if encoding_format == "base64" else list(vector)
