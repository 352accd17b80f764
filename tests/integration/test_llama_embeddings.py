"""Embeddings and token counts from llama.cpp's server."""

import math

import pytest

import modelport as mp
from tests.support.real_servers import make_layer, make_provider_config, make_request


@pytest.fixture
def llm(llama_url):
    protocol_by_provider = {
        "chat": "openai-chat",
        "messages": "anthropic-messages",
        "responses": "openai-responses",
    }
    providers = {
        name: make_provider_config(protocol, f"{llama_url}/v1", {"smol": {}})
        for name, protocol in protocol_by_provider.items()
    }
    with mp.LLM(make_layer(**providers)) as llm:
        yield llm


def test_vectors_are_in_input_order_across_requests(llm):
    texts = ["Paris is in France.", *["x = 1"] * 32, "The cat sleeps."]
    embeddings = mp.unwrap(llm.embed(texts, "chat/smol"))
    assert [len(vector) for vector in embeddings.vectors] == [576] * len(texts)
    assert embeddings.usage.input > len(texts)
    for index in (0, len(texts) - 1):
        [expected] = mp.unwrap(llm.embed(texts[index], "chat/smol")).vectors
        similarities = [math.sumprod(expected, vector) for vector in embeddings.vectors]
        assert similarities.index(max(similarities)) == index


def test_dimensions_ignored_by_server_return_error(llm):
    assert "576 dimensions" in str(llm.embed("Hello", "chat/smol", dimensions=8).failure())


def test_token_count_equals_billed_input(llm):
    request = make_request("What is the capital of France?", model="messages/smol", max_output_tokens=2)
    expected = mp.TokenCount(mp.unwrap(llm.generate(request)).usage.input, exact=True)
    assert mp.unwrap(llm.count_tokens(request)) == expected


@pytest.mark.parametrize("model", ["chat/smol", "responses/smol"])
def test_token_count_is_estimated_without_endpoint(llm, model):
    assert not mp.unwrap(llm.count_tokens(make_request("Hello", model=model))).exact
