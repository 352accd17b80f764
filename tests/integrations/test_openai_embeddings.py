"""Embeddings through the `openai` SDK, from a provider that is not OpenAI."""

import asyncio
import json

import httpx
import openai
import pytest

import modelport as mp
from modelport.integrations.openai import create_client
from tests.support.any_provider import handle_any_request

MODEL_NAME = "cohere/embed-v4.0"
EXPECTED_VECTORS = [[0.5, -1.0], [0.25, 2.0]]
RESPONSE_BODY = {"embeddings": {"float": EXPECTED_VECTORS}, "meta": {"billed_units": {"input_tokens": 7}}}
MOCK_LAYER = mp.layers.isolated(
    env={"COHERE_API_KEY": "test-key"},
    transport=httpx.MockTransport(lambda _request: httpx.Response(200, json=RESPONSE_BODY)),
)


@pytest.mark.parametrize("keywords", [{}, {"encoding_format": "float", "dimensions": 2}])
def test_sdk_returns_vectors_and_usage(keywords):
    with mp.LLM(MOCK_LAYER) as llm:
        response = create_client(llm).embeddings.create(model=MODEL_NAME, input=["a", "b"], **keywords)
    assert [item.embedding for item in response.data] == EXPECTED_VECTORS
    assert response.usage.prompt_tokens == 7


def test_async_sdk_returns_vectors():
    async def create_embeddings():
        async with mp.AsyncLLM(MOCK_LAYER) as llm:
            return await create_client(llm).embeddings.create(model=MODEL_NAME, input=["a", "b"])

    assert [item.embedding for item in asyncio.run(create_embeddings()).data] == EXPECTED_VECTORS


@pytest.mark.parametrize("tokens", [[1, 2], [[1, 2], [3]]])
def test_token_arrays_are_rejected(tokens):
    with (
        mp.LLM(MOCK_LAYER) as llm,
        pytest.raises(openai.BadRequestError, match="Token arrays are not supported"),
    ):
        create_client(llm).embeddings.create(model=MODEL_NAME, input=tokens)


def test_extra_body_is_forwarded_to_provider():
    request_bodies = []

    def record_request(request):
        request_bodies.append(json.loads(request.content))
        return httpx.Response(200, json=RESPONSE_BODY)

    layer = mp.layers.isolated(env={"COHERE_API_KEY": "key"}, transport=httpx.MockTransport(record_request))
    with mp.LLM(layer) as llm:
        create_client(llm).embeddings.create(
            model=MODEL_NAME,
            input=["a", "b"],
            user="ann",
            extra_body={"input_type": "query", "truncate": "END"},
        )
    [body] = request_bodies
    assert (body["input_type"], body["truncate"]) == ("search_query", "END")
    assert not body.keys() & {"user", "input", "encoding_format"}


def test_extra_headers_are_forwarded_without_sdk_headers(start_provider):
    server, llm = start_provider(handle_any_request)
    response = create_client(llm).embeddings.create(
        model="text-embedding-3-small", input="a", extra_headers={"x-team": "a"}
    )
    if isinstance(llm, mp.AsyncLLM):
        asyncio.run(response)
    headers = server.requests[0].headers
    assert headers["x-team"] == "a"
    assert headers["authorization"] != "Bearer unused" and "x-stainless-lang" not in headers
