"""`with_options`, and requests that have their own auth header."""

import asyncio
import json
import pickle

import httpx
import pytest

import modelport as mp

GROQ_MODEL_NAME, CLAUDE_MODEL_NAME = "groq/openai/gpt-oss-120b", "anthropic/claude-sonnet-4-5"
OPERATOR_ENV = {"GROQ_API_KEY": "operator-groq", "ANTHROPIC_API_KEY": "operator-anthropic"}


def create_layer(requests, config=None, env=OPERATOR_ENV):
    def handle_request(request):
        requests.append(request)
        if request.url.host == "api.anthropic.com":
            return httpx.Response(503)
        chunk = {"choices": [{"delta": {"content": "pong"}, "finish_reason": "stop"}]}
        return httpx.Response(
            200, text=f"data: {json.dumps(chunk)}\n\n", headers={"content-type": "text/event-stream"}
        )

    return mp.layers.isolated(config, env=env, transport=httpx.MockTransport(handle_request))


def get_request_headers(llm, model=None):
    return mp.unwrap(llm.prepare(mp.Request("Ping.", model=model))).headers


def test_each_tenant_sends_its_own_key():
    llm = mp.LLM(create_layer([]), GROQ_MODEL_NAME)
    clients = [llm.with_options(api_key="tenant-a"), llm.with_options(api_key="tenant-b"), llm]
    assert [get_request_headers(client)["authorization"] for client in clients * 2] == [
        "Bearer tenant-a",
        "Bearer tenant-b",
        "Bearer operator-groq",
    ] * 2


def test_key_overrides_a_configured_key_and_header():
    options = {"apiKey": "configured", "headers": {"Authorization": "Bearer configured"}}
    llm = mp.LLM(create_layer([], {"model": GROQ_MODEL_NAME, "provider": {"groq": {"options": options}}}))
    assert get_request_headers(llm.with_options(api_key="tenant"))["authorization"] == "Bearer tenant"


def test_key_applies_only_to_original_provider_after_model_change():
    tenant_client = (
        mp.LLM(create_layer([]))
        .with_options(api_key="tenant", model=GROQ_MODEL_NAME)
        .with_options(model=CLAUDE_MODEL_NAME)
    )
    assert get_request_headers(tenant_client)["x-api-key"] == "operator-anthropic"
    assert get_request_headers(tenant_client, GROQ_MODEL_NAME)["authorization"] == "Bearer tenant"


@pytest.mark.parametrize("uses_header", [False, True])
def test_key_is_not_sent_to_fallback_provider(uses_header):
    requests = []
    llm = mp.LLM(create_layer(requests), CLAUDE_MODEL_NAME)
    client, headers = (
        (llm, {"X-Api-Key": "tenant"}) if uses_header else (llm.with_options(api_key="tenant"), {})
    )
    fallbacks = ["anthropic/claude-haiku-4-5", GROQ_MODEL_NAME]
    mp.unwrap(client.generate(mp.Request("Ping.", fallbacks=fallbacks, retries=0, headers=headers)))
    assert [request.headers.get("x-api-key") for request in requests] == ["tenant", "tenant", None]
    assert requests[-1].headers["authorization"] == "Bearer operator-groq"


def test_unknown_provider_with_base_url_uses_openai_compatible_protocol():
    requests = []

    async def generate_text():
        async with mp.AsyncLLM(create_layer(requests)) as llm:
            tenant_client = llm.with_options(base_url="https://llm.example/v1", model="acme/tiny")
            return mp.unwrap(await tenant_client.generate("Ping.")).text

    assert asyncio.run(generate_text()) == "pong"
    assert [str(request.url) for request in requests] == ["https://llm.example/v1/chat/completions"]
    assert "authorization" not in requests[0].headers


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"base_url": url}
            for url in ("", "llm.example", "ftp://llm.example", "https://llm.example/${HOME}", 7)
        ),
        *({"api_key": key} for key in ("", " ", "one\ntwo", 7)),
    ],
)
def test_invalid_option_is_rejected(options):
    with pytest.raises(mp.InvalidRequest, match=next(iter(options))):
        mp.LLM(create_layer([]), GROQ_MODEL_NAME).with_options(**options)


def test_key_without_model_is_not_sent():
    result = mp.LLM(create_layer([])).with_options(api_key="tenant").prepare("Ping.")
    assert isinstance(result.failure(), mp.InvalidRequest)


def test_close_propagates_only_from_parent_to_child():
    llm = mp.LLM(create_layer([]), GROQ_MODEL_NAME)
    tenant_client = llm.with_options(api_key="tenant")
    parent_stream, tenant_stream = llm.stream("Ping."), tenant_client.stream("Ping.")
    tenant_client.close()
    assert isinstance(tenant_stream.result().failure(), mp.Aborted)
    assert mp.unwrap(parent_stream.result()).text == "pong"
    stream = llm.with_options(api_key="other").stream("Ping.")
    llm.close()
    assert isinstance(stream.result().failure(), mp.Aborted)


def test_pickled_client_preserves_options():
    tenant_client = mp.LLM(mp.layers.isolated(env=OPERATOR_ENV)).with_options(
        api_key="tenant", model=GROQ_MODEL_NAME
    )
    assert get_request_headers(pickle.loads(pickle.dumps(tenant_client)))["authorization"] == "Bearer tenant"


def test_auth_header_replaces_the_key_only_for_its_request():
    llm = mp.LLM(create_layer([], env={}), CLAUDE_MODEL_NAME)
    http_request = mp.unwrap(llm.prepare(mp.Request("Ping.", headers={"X-Api-Key": "tenant"})))
    assert http_request.headers["x-api-key"] == "tenant"
    assert isinstance(llm.prepare("Ping.").failure(), mp.AuthError)
