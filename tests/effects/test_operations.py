"""`embed` and `count_tokens`, on both clients, against a mock transport."""

import asyncio
import json
from decimal import Decimal

import httpx
import pytest

import modelport as mp

CREDENTIAL_ENV = dict.fromkeys(
    (
        "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY", "COHERE_API_KEY",
        "GROQ_API_KEY", "AZURE_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY",
    ),
    "test-credential",
) | {"AZURE_RESOURCE_NAME": "resource", "AWS_REGION": "us-east-1"}  # fmt: skip
VERTEX_CONFIG = {
    "provider": {"google-vertex": {"options": {"accessToken": "test-token", "project": "project"}}}
}
EMBEDDING_MODEL_NAME = "openai/text-embedding-3-small"
CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"


@pytest.fixture(params=["blocking", "async"])
def call_client(request):
    """Return a function that calls one client method, and returns its result and the HTTP requests."""

    def call_method(make_response, method_name, *arguments, limits=None, **keywords):
        sent_requests = []

        def handle_request(http_request):
            sent_requests.append(http_request)
            response = make_response(json.loads(http_request.content))
            return response if isinstance(response, httpx.Response) else httpx.Response(200, json=response)

        layer = mp.layers.isolated(
            config=VERTEX_CONFIG, env=CREDENTIAL_ENV, transport=httpx.MockTransport(handle_request)
        )

        async def call_async_method():
            async with mp.AsyncLLM(layer, limits=limits) as llm:
                return await getattr(llm, method_name)(*arguments, **keywords)

        if request.param == "async":
            return asyncio.run(call_async_method()), sent_requests
        with mp.LLM(layer, limits=limits) as llm:
            return getattr(llm, method_name)(*arguments, **keywords), sent_requests

    return call_method


def make_vector(text):
    return [int(text), 0.5]


def make_openai_body(request_body):
    items = [
        {"index": index, "embedding": make_vector(text)} for index, text in enumerate(request_body["input"])
    ]
    return {"data": items[::-1], "usage": {"prompt_tokens": len(items)}}


def make_gemini_body(request_body):
    texts = [request["content"]["parts"][0]["text"] for request in request_body["requests"]]
    items = [{"values": make_vector(text)} for text in texts]
    return {"embeddings": items, "usageMetadata": {"promptTokenCount": len(items)}}


def make_vertex_predict_body(request_body):
    items = [
        {"values": make_vector(instance["content"]), "statistics": {"token_count": 1}}
        for instance in request_body["instances"]
    ]
    return {"predictions": [{"embeddings": item} for item in items]}


def make_vertex_content_body(request_body):
    vector = make_vector(request_body["content"]["parts"][0]["text"])
    return {"embedding": {"values": vector}, "usageMetadata": {"promptTokenCount": 1}}


def make_cohere_body(request_body):
    vectors = [make_vector(text) for text in request_body["texts"]]
    return {"embeddings": {"float": vectors}, "meta": {"billed_units": {"input_tokens": len(vectors)}}}


def make_titan_body(request_body):
    return {"embedding": make_vector(request_body["inputText"]), "inputTextTokenCount": 1}


@pytest.mark.parametrize(
    ("model", "make_response", "text_count", "expected_request_count", "expected_path", "expected_fragment"),
    [
        (EMBEDDING_MODEL_NAME, make_openai_body, 600, 3, "/v1/embeddings", '"dimensions":2'),
        ("azure/text-embedding-3-small", make_openai_body, 257, 2, "/openai/v1/embeddings", '"dimensions":2'),
        ("groq/unlisted-embedder", make_openai_body, 33, 2, "/v1/embeddings", '"model":"unlisted-embedder"'),
        ("google/gemini-embedding-001", make_gemini_body, 101, 2, "001:batchEmbedContents", "_QUERY"),
        ("google-vertex/text-embedding-005", make_vertex_predict_body, 251, 2, "005:predict", "_QUERY"),
        ("google-vertex/gemini-embedding-001", make_vertex_predict_body, 3, 3, "001:predict", "_QUERY"),
        ("google-vertex/gemini-embedding-2", make_vertex_content_body, 3, 3, ":embedContent", "_QUERY"),
        ("cohere/embed-v4.0", make_cohere_body, 97, 2, "/v2/embed", '"input_type":"search_query"'),
        ("amazon-bedrock/cohere.embed-v4:0", make_cohere_body, 97, 2, "v4:0/invoke", '"output_dimension":2'),
        ("amazon-bedrock/amazon.titan-embed-text-v2:0", make_titan_body, 20, 20, "/invoke", '"dimensions":2'),
    ],
)  # fmt: skip
def test_embed_splits_texts_and_preserves_order(
    call_client,
    model,
    make_response,
    text_count,
    expected_request_count,
    expected_path,
    expected_fragment,
):
    texts = [str(index) for index in range(text_count)]
    result, sent_requests = call_client(
        make_response, "embed", texts, model, dimensions=2, input_type="query"
    )
    embeddings = mp.unwrap(result)
    assert embeddings.vectors == [make_vector(text) for text in texts]
    assert embeddings.usage == mp.Usage(text_count)
    assert len(sent_requests) == expected_request_count
    assert sent_requests[0].url.path.endswith(expected_path)
    assert expected_fragment in sent_requests[0].content.decode()
    assert any("test-" in value for value in sent_requests[0].headers.values())


def test_embed_accepts_one_string_and_computes_cost(call_client):
    result, sent_requests = call_client(
        make_openai_body, "embed", "12", EMBEDDING_MODEL_NAME, options={"user": "tenant"}
    )
    assert mp.unwrap(result) == mp.Embeddings([[12.0, 0.5]], mp.Usage(1), Decimal("0.00000002"))
    assert json.loads(sent_requests[0].content) == {
        "model": "text-embedding-3-small",
        "input": ["12"],
        "user": "tenant",
    }


def test_embed_splits_by_token_limit(call_client):
    result, sent_requests = call_client(
        make_openai_body, "embed", ["1".ljust(20_000)] * 16, EMBEDDING_MODEL_NAME
    )
    assert len(mp.unwrap(result).vectors) == 16
    assert sorted(len(json.loads(request.content)["input"]) for request in sent_requests) == [1, 15]


def test_embed_retries_transient_error(call_client):
    error_responses = [httpx.Response(503, headers={"retry-after-ms": "1"}, json={"error": "overloaded"})]
    result, sent_requests = call_client(
        lambda request_body: error_responses.pop() if error_responses else make_openai_body(request_body),
        "embed",
        "1",
        EMBEDDING_MODEL_NAME,
    )
    assert (mp.unwrap(result).vectors, len(sent_requests)) == ([[1.0, 0.5]], 2)


def test_embed_respects_client_limits(call_client):
    limits = mp.ClientLimits(max_cost=Decimal("0.0000000001"))
    result, sent_requests = call_client(
        make_openai_body, "embed", "1" * 100, EMBEDDING_MODEL_NAME, limits=limits
    )
    assert "max_cost" in str(result.failure())
    assert sent_requests == []


@pytest.mark.parametrize(
    ("response", "error_type", "expected_message"),
    [
        ({"data": [{"embedding": [1, 2]}]}, mp.APIError, "1 vectors for 2 texts"),
        ({"data": [{"embedding": [None, 1]}] * 2}, mp.APIError, "not a list of numbers"),
        ({"data": [{"embedding": [1, 2, 3]}] * 2}, mp.APIError, "3 dimensions, not dimensions=2"),
        ({"error": {"message": "Upstream failed."}}, mp.APIError, "Upstream failed"),
        (httpx.Response(200, text="<html>"), mp.APIError, "not JSON"),
        (httpx.Response(404, text="Not Found"), mp.APIError, "serves embeddings"),
        (httpx.Response(401, json={"error": {"message": "Incorrect key."}}), mp.APIError, "OPENAI_API_KEY"),
    ],
)
def test_embed_reports_invalid_response(call_client, response, error_type, expected_message):
    def copy_response(_body):
        if isinstance(response, dict):
            return response
        return httpx.Response(response.status_code, content=response.content)

    result, _ = call_client(copy_response, "embed", ["1", "2"], EMBEDDING_MODEL_NAME, dimensions=2, retries=0)
    assert isinstance(result.failure(), error_type)
    assert expected_message in str(result.failure())


def test_embed_error_includes_billed_usage_and_cost(call_client):
    result, _ = call_client(
        lambda _: {"data": [], "usage": {"prompt_tokens": 50}}, "embed", "1", EMBEDDING_MODEL_NAME
    )
    assert (result.failure().usage, result.failure().cost) == (mp.Usage(50), Decimal("0.000001"))


@pytest.mark.parametrize(
    ("texts", "keywords", "expected_message"),
    [
        ([], {}, "`texts` is empty"),
        (None, {}, "got NoneType"),
        (b"text", {}, "got bytes"),
        (["1", ""], {}, "texts[1] is an empty string"),
        ([[1, 2]], {}, "Token arrays"),
        ("1", {"dimensions": 0}, "`dimensions`"),
        ("1", {"retries": -1}, "retries"),
        ("1", {"abort": True}, "`abort`"),
        ("1", {"model": None}, "`model` is required"),
        ("1", {"model": CLAUDE_MODEL_NAME}, "no supported embeddings endpoint"),
    ],
)
def test_embed_rejects_invalid_argument(call_client, texts, keywords, expected_message):
    result, sent_requests = call_client(
        make_openai_body, "embed", texts, **{"model": EMBEDDING_MODEL_NAME, **keywords}
    )
    assert isinstance(result.failure(), mp.InvalidRequest)
    assert expected_message in str(result.failure())
    assert sent_requests == []


def test_abort_stops_remaining_requests(call_client):
    abort = mp.Abort()

    def abort_and_make_body(request_body):
        abort.abort()
        return make_titan_body(request_body)

    model = "amazon-bedrock/amazon.titan-embed-text-v2:0"
    result, sent_requests = call_client(abort_and_make_body, "embed", ["1"] * 100, model, abort=abort)
    assert isinstance(result.failure(), mp.Aborted)
    assert len(sent_requests) <= 8


@pytest.mark.parametrize(
    ("model", "count_field", "expected_path", "expected_fields"),
    [
        (CLAUDE_MODEL_NAME, "input_tokens", "/v1/messages/count_tokens", {"model", "messages", "system"}),
        ("openai/gpt-4.1", "input_tokens", "/v1/responses/input_tokens", {"model", "input"}),
        ("google/gemini-2.5-flash", "totalTokens", "flash:countTokens", {"generateContentRequest"}),
        ("google-vertex/gemini-3.5-flash", "totalTokens", ":countTokens", {"contents", "systemInstruction"}),
        (
            "google-vertex/claude-sonnet-5@default", "input_tokens",
            "/anthropic/models/count-tokens:rawPredict", {"model", "messages", "anthropic_version"},
        ),
        (
            "amazon-bedrock/us.anthropic.claude-sonnet-5", "inputTokens",
            "/model/anthropic.claude-sonnet-5/count-tokens", {"input"},
        ),
    ],
)  # fmt: skip
def test_count_tokens_uses_provider_endpoint(call_client, model, count_field, expected_path, expected_fields):
    request = mp.Request("Hello", model=model, system="Be brief.")
    result, [sent_request] = call_client(lambda _: {count_field: 42}, "count_tokens", request)
    assert mp.unwrap(result) == mp.TokenCount(42, exact=True)
    assert sent_request.url.path.endswith(expected_path)
    request_body = json.loads(sent_request.content)
    assert expected_fields <= request_body.keys()
    assert not request_body.keys() & {"stream", "max_tokens", "max_output_tokens", "store"}
    assert b"Be brief." in sent_request.content


@pytest.mark.parametrize(
    ("model", "status", "content", "expected_request_count"),
    [
        ("groq/openai/gpt-oss-120b", 200, "", 0),
        (CLAUDE_MODEL_NAME, 404, "Not Found", 1),
        (CLAUDE_MODEL_NAME, 200, "<html>", 1),
        (CLAUDE_MODEL_NAME, 200, "{}", 1),
        (CLAUDE_MODEL_NAME, 400, '{"message": "The provided model doesn\'t support counting tokens."}', 1),
    ],
)
def test_count_tokens_estimates_without_endpoint(call_client, model, status, content, expected_request_count):
    request = mp.Request("Hello " * 100, model=model)
    result, sent_requests = call_client(
        lambda _: httpx.Response(status, text=content), "count_tokens", request
    )
    assert not mp.unwrap(result).exact
    assert 100 <= mp.unwrap(result).input < 400
    assert len(sent_requests) == expected_request_count


def test_count_tokens_reports_rejected_key(call_client):
    response = httpx.Response(401, json={"error": {"message": "invalid x-api-key"}})
    result, _ = call_client(lambda _: response, "count_tokens", mp.Request("Hello", model=CLAUDE_MODEL_NAME))
    assert result.failure().status == 401


def test_embed_reads_token_count_from_bedrock_header(call_client):
    response = httpx.Response(
        200, json={"embeddings": {"float": [[1, 2]]}}, headers={"X-Amzn-Bedrock-Input-Token-Count": "17"}
    )
    result, _ = call_client(lambda _: response, "embed", "1", "amazon-bedrock/cohere.embed-v4:0")
    assert mp.unwrap(result).usage == mp.Usage(17)
