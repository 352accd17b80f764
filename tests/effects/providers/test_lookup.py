import asyncio
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from attrs import evolve

import modelport as mp
from modelport.adapters.plugins.fixed import FixedPlugins
from modelport.adapters.runtime.workers import run_sync
from tests.support.calls import CALL_FUNCTIONS, ScriptedTransport
from tests.support.providers import (
    CHAT_REPLY,
    get_prepare_error,
    get_provider_sources,
    get_wire_model_id,
    make_provider_layer,
    prepare_request,
)
from tests.support.server import Server, respond_with_body, respond_with_chunks

API_KEY_ENV = {"ANTHROPIC_API_KEY": "k"}
CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"
OLLAMA_CONFIG = {"options": {"baseURL": "http://127.0.0.1:9/v1"}}


def make_model_list(*model_ids):
    return {"data": [{"id": model_id} for model_id in model_ids]}


def enable_local_model(layer):
    return evolve(layer, plugins=FixedPlugins(local_model=True))


def get_default_model_name(layer):
    with mp.LLM(layer) as llm:
        return str(mp.unwrap(llm.default_model()).ref)


class LoadCountingSource:
    def __init__(self, source):
        self.source, self.load_count = source, 0

    def load(self):
        self.load_count += 1
        return self.source.load()


def test_sources_are_loaded_lazily_once():
    layer = make_provider_layer(API_KEY_ENV)
    config_source = LoadCountingSource(layer.config)
    with mp.LLM(evolve(layer, config=config_source)) as llm, ThreadPoolExecutor(8) as pool:
        assert config_source.load_count == 0
        resolved_models = list(
            pool.map(
                lambda _: run_sync(llm.session.registry.resolve_model(CLAUDE_MODEL_NAME)).unwrap(), range(16)
            )
        )
        mp.unwrap(llm.providers())
    assert config_source.load_count == 1
    assert len(set(resolved_models)) == 1


@pytest.mark.parametrize(
    "model_name", ["anthropic/claude-sonet-4-5", "antropic/claude-sonnet-4-5", "claude-sonnet-4-5"]
)
def test_unknown_model_returns_suggestions(model_name):
    with mp.LLM(make_provider_layer(API_KEY_ENV)) as llm:
        error = llm.model(model_name).failure()
    assert isinstance(error, mp.ModelNotFound)
    assert error.suggestions[0] == CLAUDE_MODEL_NAME
    assert len(error.suggestions) <= 3


@pytest.mark.parametrize("model_name", ["", "/", "anthropic/", 7, ["a/b"]])
def test_malformed_model_name_returns_invalid_request(model_name):
    with mp.LLM(make_provider_layer(API_KEY_ENV)) as llm:
        assert isinstance(llm.model(model_name).failure(), mp.InvalidRequest)


def test_model_excluded_by_config_error_includes_reason():
    assert "disabled_providers" in get_prepare_error(
        make_provider_layer(API_KEY_ENV, config={"disabled_providers": ["anthropic"]}),
        CLAUDE_MODEL_NAME,
        mp.ModelNotFound,
    )
    blacklist_layer = make_provider_layer(API_KEY_ENV, anthropic={"blacklist": ["claude-sonnet-4-5"]})
    assert "blacklist" in get_prepare_error(blacklist_layer, CLAUDE_MODEL_NAME, mp.ModelNotFound)
    assert get_provider_sources(make_provider_layer(API_KEY_ENV, anthropic={"whitelist": []})) == {}


def test_invalid_provider_config_does_not_affect_other_providers():
    layer = make_provider_layer(
        {**API_KEY_ENV, "OPENAI_API_KEY": "k"}, openai={"options": {"timeout": "soon"}}
    )
    assert "timeout" in get_prepare_error(layer, "openai/gpt-5", mp.InitError)
    assert get_provider_sources(layer) == {"anthropic": "env"}
    assert get_default_model_name(layer).startswith("anthropic/claude-sonnet-4")


def test_default_model_prefers_config_then_recent_then_ranking():
    assert (
        get_default_model_name(make_provider_layer(API_KEY_ENV, config={"model": CLAUDE_MODEL_NAME}))
        == CLAUDE_MODEL_NAME
    )
    with mp.LLM(make_provider_layer({**API_KEY_ENV, "OPENAI_API_KEY": "k"})) as llm:
        assert mp.unwrap(llm.prepare("Hello")).url.startswith("https://api.openai.com/")
        mp.unwrap(llm.remember(CLAUDE_MODEL_NAME))
        assert mp.unwrap(llm.prepare("Hello")).url.startswith("https://api.anthropic.com/")


def test_default_model_skips_unusable_provider():
    layer = make_provider_layer({**API_KEY_ENV, "AICORE_SERVICE_KEY": "k"}, openai={"name": "No key"})
    assert get_provider_sources(layer) == {"anthropic": "env", "openai": "config", "sap-ai-core": "env"}
    assert get_default_model_name(layer).startswith("anthropic/")


@pytest.mark.parametrize("env_var_name", ["CLOUDFLARE_API_TOKEN", "AZURE_API_KEY", "AWS_PROFILE"])
def test_default_model_prefers_fully_configured_provider(env_var_name):
    assert get_default_model_name(make_provider_layer({**API_KEY_ENV, env_var_name: "value"})).startswith(
        "anthropic/"
    )


def test_small_model_uses_config_then_provider_default():
    with mp.LLM(make_provider_layer(API_KEY_ENV)) as llm:
        assert mp.unwrap(llm.small_model()).family == "claude-haiku"
        assert isinstance(llm.small_model("openai").failure(), mp.AuthError)
        assert llm.small_model("antropic").failure().suggestions[0] == "anthropic"
    with mp.LLM(make_provider_layer(API_KEY_ENV, config={"small_model": CLAUDE_MODEL_NAME})) as llm:
        assert str(mp.unwrap(llm.small_model()).ref) == CLAUDE_MODEL_NAME


def test_search_returns_only_models_of_available_providers():
    with mp.LLM(make_provider_layer(API_KEY_ENV)) as llm:
        models = mp.unwrap(llm.search(mp.ModelQuery("sonnet")))
    assert {model.provider_id for model in models} == {"anthropic"}


def test_provider_status_reports_credential_source_or_setup_hint():
    with mp.LLM(make_provider_layer(API_KEY_ENV)) as llm:
        statuses = {status.id: status for status in mp.unwrap(run_sync(llm.session.registry.list_statuses()))}
    assert (statuses["anthropic"].source, statuses["anthropic"].variable) == ("env", "ANTHROPIC_API_KEY")
    assert (statuses["groq"].source, statuses["groq"].advice) == (None, "set GROQ_API_KEY")
    assert statuses["local"].advice.startswith('pip install "huggingface-hub')
    assert "does not bundle" in statuses["watsonx"].problem


def test_missing_credential_and_extra_error_includes_hint():
    message = get_prepare_error(make_provider_layer(), None, mp.AuthError)
    assert "ANTHROPIC_API_KEY" in message
    assert "mistralrs" in message
    assert "mistralrs" in get_prepare_error(make_provider_layer(), "local/some/repo", mp.InitError)


def test_local_model_is_default_only_without_credential():
    assert (
        get_default_model_name(enable_local_model(make_provider_layer()))
        == "local/HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    assert (
        get_default_model_name(enable_local_model(make_provider_layer(local={"models": {"my/model": {}}})))
        == "local/my/model"
    )
    assert get_default_model_name(
        enable_local_model(make_provider_layer(API_KEY_ENV, local={"models": {"my/model": {}}}))
    ).startswith("anthropic/")


def test_local_model_does_not_mask_misconfigured_provider():
    layer = enable_local_model(make_provider_layer(openai={"options": {"apiKey": "{env:WORK_KEY}"}}))
    assert "WORK_KEY" in get_prepare_error(layer, None, mp.AuthError)


def test_local_provider_accepts_any_repository_or_directory():
    layer = enable_local_model(make_provider_layer())
    assert prepare_request(layer, None).url == "local://model/chat/completions"
    assert get_wire_model_id(layer, "local//models/my model") == "/models/my model"


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
@pytest.mark.parametrize("provider_id", ["ollama", "local"])
def test_models_are_discovered_when_not_configured(call_client, provider_id):
    with Server(
        respond_with_body(make_model_list("llama3:latest")), respond_with_chunks(CHAT_REPLY)
    ) as server:
        layer = make_provider_layer(
            **{provider_id: {"options": {"baseURL": f"{server.url}/v1", "apiKey": "k"}}}
        )
        _, result = call_client(layer, mp.Request("Hello", model=f"{provider_id}/llama3"))
    list_request, chat_request = server.requests
    assert (list_request.method, list_request.path, list_request.headers["authorization"]) == (
        "GET",
        "/v1/models",
        "Bearer k",
    )
    assert (chat_request.json["model"], mp.unwrap(result).text) == ("llama3:latest", "Hi")


def test_discovery_reruns_only_for_unknown_model():
    transport = ScriptedTransport(make_model_list("a"), make_model_list("a", "b"))
    with mp.LLM(make_provider_layer(transport=transport, vllm=OLLAMA_CONFIG)) as llm:
        assert list(mp.unwrap(llm.providers())["vllm"].models) == ["a"]
        assert mp.unwrap(llm.model("vllm/a")).id == "a"
        assert len(transport.requests) == 1
        assert mp.unwrap(llm.model("vllm/b")).id == "b"


def test_failed_discovery_is_retried_and_does_not_affect_other_providers():
    transport = ScriptedTransport(httpx.Response(503), make_model_list("a"))
    with mp.LLM(make_provider_layer(API_KEY_ENV, transport=transport, ollama=OLLAMA_CONFIG)) as llm:
        assert list(mp.unwrap(llm.providers())) == ["anthropic"]
        assert list(mp.unwrap(llm.providers())) == ["anthropic", "ollama"]


@pytest.mark.parametrize("response", [httpx.Response(404), httpx.Response(200, text="<html>"), {"error": 1}])
def test_missing_model_list_error_includes_config_hint(response):
    with mp.LLM(make_provider_layer(transport=ScriptedTransport(response), ollama=OLLAMA_CONFIG)) as llm:
        assert "provider.ollama.models" in str(llm.model("ollama/a").failure())


def test_concurrent_calls_share_one_discovery_request():
    async def look_up_models(layer):
        async with mp.AsyncLLM(layer) as llm:
            return await asyncio.gather(*[llm.model("vllm/a") for _ in range(20)])

    with Server(respond_with_body(make_model_list("a"))) as server:
        results = asyncio.run(look_up_models(make_provider_layer(vllm={"options": {"baseURL": server.url}})))
    assert {mp.unwrap(model).id for model in results} == {"a"}
    assert len(server.requests) == 1


def test_unconfigured_server_is_not_queried():
    transport = ScriptedTransport(make_model_list("a"))
    assert get_provider_sources(make_provider_layer({"LMSTUDIO_API_KEY": "k"}, transport=transport)) == {
        "lmstudio": "env"
    }
    assert transport.requests == []
    assert get_wire_model_id(make_provider_layer(transport=transport, lmstudio={}), "lmstudio/a") == "a"


def test_provider_table_is_up_to_date():
    script_globals = runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "provider_table.py"))
    assert script_globals["PAGE_PATH"].read_text(encoding="utf-8") == script_globals["render_page"](), (
        "Run scripts/provider_table.py."
    )
