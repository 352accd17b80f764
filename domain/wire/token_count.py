"""The providers' token counting endpoints. Each accepts a subset of a non-streaming request."""

import re
from typing import Final
lazy from urllib.parse import quote

from attrs import evolve, frozen

from ..errors import APIError, ModelportError
from ..http import HttpRequest
from ..ids import ANTHROPIC_MESSAGES, BEDROCK_CONVERSE, GEMINI_PROTOCOL, OPENAI_RESPONSES
from ..jsontext import decode_json, encode_json
from ..jsonvalue import JsonDict, JsonObject
from ..model import Route
from .encoder import build_url
lazy from ..providers.bedrock import PROFILE_PREFIX_PATTERN


@frozen
class TokenCount:
    """The `input` tokens of a request. `exact` is `False` if that is an estimate."""

    input: int
    exact: bool


_MESSAGES_FIELD_NAMES: Final = "messages system tools tool_choice thinking output_config cache_control"
_RESPONSES_FIELD_NAMES: Final = (
    "model input instructions tools tool_choice parallel_tool_calls reasoning text truncation "
    "conversation previous_response_id"
)
_VERTEX_FIELD_NAMES: Final = "contents systemInstruction tools generationConfig"
_CONVERSE_FIELD_NAMES: Final = "messages system toolConfig additionalModelRequestFields"
_TOKEN_COUNT_FIELD_NAMES: Final = ("input_tokens", "inputTokens", "totalTokens")
_UNSUPPORTED_ENDPOINT_PATTERN: Final = (
    r"(?i)(n't|not|un) ?(support|implement)|(unknown|invalid|no such) (url|path|route|endpoint|operation)"
)


def _select_fields(body: JsonObject, field_names: str) -> JsonDict:
    return {name: body[name] for name in field_names.split() if name in body}


def build_count_request(route: Route, http_request: HttpRequest) -> HttpRequest | None:
    """Return the token counting request for `http_request`, or `None` if the protocol has none."""
    if route.protocol not in (ANTHROPIC_MESSAGES, OPENAI_RESPONSES, GEMINI_PROTOCOL, BEDROCK_CONVERSE):
        return None
    body = decode_json(http_request.body)
    url_without_query, separator, query = http_request.url.partition("?")
    if route.protocol == ANTHROPIC_MESSAGES:
        body = {"model": route.wire_id, **_select_fields(body, f"{_MESSAGES_FIELD_NAMES} anthropic_version")}
        if url_without_query.endswith(":rawPredict"):  # Vertex has one endpoint for all models.
            url = f"{url_without_query.rpartition('/')[0]}/count-tokens:rawPredict{separator}{query}"
        else:
            url = f"{url_without_query}/count_tokens{separator}{query}"
    elif route.protocol == OPENAI_RESPONSES:
        url, body = (
            f"{url_without_query}/input_tokens{separator}{query}",
            _select_fields(body, _RESPONSES_FIELD_NAMES),
        )
    elif route.protocol == GEMINI_PROTOCOL:
        url = f"{url_without_query.rpartition(':')[0]}:countTokens{separator}{query}"
        if route.package == "google-vertex":
            body = _select_fields(body, _VERTEX_FIELD_NAMES)
        else:
            model_path = f"models/{route.wire_id.removeprefix('models/')}"
            body = {"generateContentRequest": {**body, "model": model_path}}
    else:
        # CountTokens accepts a foundation model's id, not an inference profile's.
        model_id = quote(PROFILE_PREFIX_PATTERN.sub("", route.wire_id), safe="")
        url = build_url(route, f"/model/{model_id}/count-tokens")
        body = {"input": {"converse": _select_fields(body, _CONVERSE_FIELD_NAMES)}}
    return evolve(http_request, url=url, body=encode_json(body))


def parse_token_count(body: JsonObject) -> int | None:
    """Return the input token count in the response `body`, or `None` if it has none."""
    return next(
        (count for name in _TOKEN_COUNT_FIELD_NAMES if type(count := body.get(name)) is int and count > 0),
        None,
    )


def is_endpoint_missing(error: ModelportError) -> bool:
    """Return whether `error` means that the server, often a proxy, cannot count tokens for the model."""
    if type(error) is not APIError:
        return False
    return error.status in (200, 404, 405, 501) or (
        error.status in (400, 403) and re.search(_UNSUPPORTED_ENDPOINT_PATTERN, error.message) is not None
    )
