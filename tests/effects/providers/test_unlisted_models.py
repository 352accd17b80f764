"""Models absent from the catalog, and local servers on their default ports (on a mock transport)."""

import json

import httpx
import pytest

import modelport as mp

API_KEY_ENV = {"OPENAI_API_KEY": "test-key", "ANTHROPIC_API_KEY": "test-key"}


def create_client(handler=lambda request: httpx.Response(404), config=None, env=API_KEY_ENV):
    return mp.LLM(mp.layers.isolated(config, env=env, transport=httpx.MockTransport(handler)))


def create_request_handler(bodies_by_path, requested_urls):
    def handle_request(request):
        requested_urls.append(str(request.url))
        response_body = bodies_by_path.get(request.url.path)
        return httpx.Response(404) if response_body is None else httpx.Response(200, json=response_body)

    return handle_request


@pytest.mark.parametrize(
    ("model_name", "base_model_name"),
    [
        ("openai/ft:gpt-4.1-mini:example::a1b2", "openai/gpt-4.1-mini"),
        ("openai/gpt-5-mini-2031-01-01", "openai/gpt-5-mini"),
        ("anthropic/claude-haiku-4-5-20310101", "anthropic/claude-haiku-4-5"),
    ],
)
def test_unlisted_model_inherits_base_model_settings(model_name, base_model_name):
    llm = create_client()
    actual, expected = (
        mp.unwrap(llm.prepare(mp.Request("Ping.", model=model))) for model in (model_name, base_model_name)
    )
    assert json.loads(actual.body) == {**json.loads(expected.body), "model": model_name.partition("/")[2]}
    assert "unlisted-model" in [change.rule for change in actual.changes]
    assert isinstance(llm.model(model_name).failure(), mp.ModelNotFound)


def test_unlisted_fallback_is_called_and_has_no_cost():
    def handle_request(request):
        if json.loads(request.content)["model"] != "llama-9-70b":
            return httpx.Response(503)
        choice = {"message": {"content": "pong"}, "finish_reason": "stop"}
        return httpx.Response(
            200, json={"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}
        )

    request = mp.Request("Ping.", model="openai/gpt-5", fallbacks=["groq/llama-9-70b"], retries=0)
    reply = mp.unwrap(
        create_client(handle_request, env={**API_KEY_ENV, "GROQ_API_KEY": "test-key"}).generate(request)
    )
    assert (reply.text, reply.cost) == ("pong", None)


@pytest.mark.parametrize(
    ("model_name", "provider_config"),
    [
        ("claude-sonet-4-5", {}),
        ("claude-sonnet-4.5", {}),
        ("claude-sonnet-12", {"whitelist": ["claude-sonnet-4-5"]}),
        ("claude-sonnet-12", {"blacklist": ["claude-sonnet-12"]}),
    ],
)
def test_misspelled_or_excluded_model_fails_offline(model_name, provider_config):
    llm = create_client(config={"provider": {"anthropic": provider_config}})
    assert isinstance(
        llm.prepare(mp.Request("Ping.", model=f"anthropic/{model_name}")).failure(), mp.ModelNotFound
    )


def test_missing_model_response_is_converted_to_model_not_found():
    body = {"type": "error", "error": {"type": "not_found_error", "message": "model: claude-sonnet-12"}}
    llm = create_client(lambda request: httpx.Response(404, json=body))
    error = llm.generate(mp.Request("Ping.", model="anthropic/claude-sonnet-12")).failure()
    assert isinstance(error, mp.ModelNotFound)
    assert error.suggestions[0].startswith("anthropic/claude-sonnet")


@pytest.mark.parametrize(
    ("provider_id", "env", "expected_root_url"),
    [
        ("ollama", {}, "http://127.0.0.1:11434"),
        ("ollama", {"OLLAMA_HOST": "gpu.example"}, "http://gpu.example:11434"),
        ("lmstudio", {}, "http://127.0.0.1:1234"),
    ],
)
def test_local_server_is_queried_only_when_selected(provider_id, env, expected_root_url):
    requested_urls = []
    llm = create_client(
        create_request_handler({"/v1/models": {"data": [{"id": "tiny"}]}}, requested_urls), env=env
    )
    assert provider_id not in mp.unwrap(llm.providers())
    llm.default_model()
    assert requested_urls == []
    assert (
        mp.unwrap(llm.prepare(mp.Request("Ping.", model=f"{provider_id}/tiny"))).url
        == f"{expected_root_url}/v1/chat/completions"
    )


@pytest.mark.parametrize(
    ("provider_id", "bodies_by_path"),
    [
        ("custom", {"/v1/models": {"data": [{"id": "tiny", "max_model_len": 2048}]}}),
        ("custom", {"/v1/models": {"data": [{"id": "tiny", "meta": {"n_ctx_train": 9000, "n_ctx": 2048}}]}}),
        ("ollama", {"/api/ps": {"models": [{"name": "tiny", "context_length": 2048}]}}),
        (
            "ollama",
            {"/api/show": {"parameters": "num_ctx  2048", "model_info": {"llama.context_length": 9000}}},
        ),
        ("ollama", {"/api/show": {"model_info": {"llama.context_length": 2048}}}),
        (
            "lmstudio",
            {
                "/api/v0/models": {
                    "data": [{"id": "tiny", "max_context_length": 9000, "loaded_context_length": 2048}]
                }
            },
        ),
    ],
)
def test_context_window_is_read_from_server(provider_id, bodies_by_path):
    handler = create_request_handler({"/v1/models": {"data": [{"id": "tiny"}]}, **bodies_by_path}, [])
    llm = create_client(handler, {"provider": {"custom": {"options": {"baseURL": "https://llm.example/v1"}}}})
    assert mp.unwrap(llm.model(f"{provider_id}/tiny")).limit.context == 2048
