"""Non-streaming requests: tokens and model lists."""

from collections.abc import Mapping
from typing import Any, Final
from urllib.parse import urlencode

from attrs import evolve, field, frozen
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ..domain.errors import APIError, InitError, ModelportError, returns_result, unwrap
from ..domain.http import HttpRequest
from ..domain.ids import ANTHROPIC_MESSAGES, ProviderID
from ..domain.jsontext import decode_json, encode_json
from ..domain.providers.servers import parse_context_window, parse_ollama_context_window
from ..domain.request import Request
from .abort import Abort
from .plugin import ResolvedModel
from .services import Http, HttpResponse

MAX_FETCH_BYTES = 64 * 1024 * 1024


@frozen
class FetchedResponse:
    """A complete response of any status. `repr` omits the headers and body, which may contain tokens."""

    status: int
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)


async def read_body(
    response: HttpResponse, limit_bytes: int, timeout_s: float | None
) -> Result[bytes, ModelportError]:
    """Read the body, truncated to `limit_bytes`. `timeout_s` bounds each read. `response` is left open."""
    body = bytearray()
    while len(body) < limit_bytes:
        read_result = await response.read(timeout_s)
        if not is_successful(read_result):
            return read_result
        if not (chunk := read_result.unwrap()):
            break
        body += chunk[: limit_bytes - len(body)]
    return Success(body.take_bytes())


@returns_result
async def fetch_response(
    http: Http, request: HttpRequest, timeout_s: float | None = 30, abort: Abort | None = None
) -> FetchedResponse:
    """Send `request` and read the complete response. `timeout_s` bounds the headers and each read."""
    response = unwrap(await http.send(request, timeout_s=timeout_s, abort=abort))
    try:
        body = unwrap(await read_body(response, MAX_FETCH_BYTES + 1, timeout_s))
    finally:
        await response.aclose()
    if len(body) > MAX_FETCH_BYTES:
        message = f"The response exceeds the limit of {MAX_FETCH_BYTES >> 20} MB. Check the URL."
        raise APIError(message, status=response.status)
    return FetchedResponse(response.status, response.headers, body)


_QUERY_TIMEOUT_S: Final = 5.0


@returns_result
async def list_models(resolved_model: ResolvedModel, http: Http) -> Mapping[str, int | None]:
    """Return the model ids from the provider's `/models` endpoint, with their context windows if reported."""
    url = f"{resolved_model.route.base_url}/models"
    return unwrap(
        _parse_model_list(
            await _query_server(resolved_model, http, url), resolved_model.route.provider.id, url
        )
    )


@returns_result
async def fetch_context_window(resolved_model: ResolvedModel, http: Http) -> int | None:
    """Return the context window from the native API of Ollama or LM Studio. `/v1/models` omits it."""
    route = resolved_model.route
    root_url, is_ollama = route.base_url.removesuffix("/v1"), route.provider.id == "ollama"
    url = f"{root_url}/api/ps" if is_ollama else f"{root_url}/api/v0/models"
    list_result = _parse_model_list(await _query_server(resolved_model, http, url), route.provider.id, url)
    context_window = list_result.map(lambda context_windows: context_windows.get(route.wire_id)).value_or(
        None
    )
    if context_window or not is_ollama:
        return context_window
    body = encode_json({"model": route.wire_id})
    return parse_ollama_context_window(
        _decode_body(await _query_server(resolved_model, http, f"{root_url}/api/show", body))
    )


async def _query_server(
    resolved_model: ResolvedModel, http: Http, url: str, body: bytes = b""
) -> FetchedResponse:
    route = resolved_model.route
    headers = {"accept": "application/json", **route.headers}
    if body:
        headers["content-type"] = "application/json"
    if route.protocol == ANTHROPIC_MESSAGES:
        headers.setdefault("anthropic-version", "2023-06-01")
    url = f"{url}?{urlencode(route.query)}" if route.query else url
    request = HttpRequest(url, headers, body, method="POST" if body else "GET")
    authorized_request = unwrap(await resolved_model.authorizer.authorize(request, Request(())))
    request = evolve(authorized_request, connect_timeout_s=route.timeouts.connect_s)
    return unwrap(await fetch_response(http, request, _QUERY_TIMEOUT_S))


def _decode_body(response: FetchedResponse) -> Any:
    try:
        return decode_json(response.body)
    except ValueError:
        return None


def _parse_model_list(
    response: FetchedResponse, provider: ProviderID, url: str
) -> Result[Mapping[str, int | None], ModelportError]:
    message_prefix = f"The provider {provider!r} could not list its models: {url}"
    hint = f"Check its `baseURL`, or declare its models under provider.{provider}.models in the config."
    if response.status != 200:
        hint = "Check its API key." if response.status in (401, 403) else hint
        message = f"{message_prefix} returned HTTP {response.status}. {hint}"
        return Failure(APIError(message, response.status, retryable=response.status >= 500, url=url))
    document = _decode_body(response)
    # OpenAI and Anthropic list under `data`, Gemini and Cohere under `models`, and Together in a bare array.
    model_list = document.get("data", document.get("models")) if isinstance(document, dict) else document
    if not isinstance(model_list, list) and not (isinstance(document, dict) and "data" in document):
        return Failure(InitError(f"{message_prefix} returned no list of models. {hint}"))
    items = model_list if isinstance(model_list, list) else ()
    return Success({name: parse_context_window(item) for item in items if (name := _parse_model_id(item))})


def _parse_model_id(item: Any) -> str | None:
    if isinstance(item, dict):
        name = item.get("name")
        item = item.get("id") or (name.removeprefix("models/") if isinstance(name, str) else None)
    return item if isinstance(item, str) and item.isprintable() else None
