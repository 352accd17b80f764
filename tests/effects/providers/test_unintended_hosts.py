"""A prompt or a key is sent only to a host that the user selected."""

import httpx
import pytest
from attrs import evolve, frozen

import modelport as mp
from modelport.adapters.catalog.sources import load_bundled_catalog
from modelport.domain.catalog.index import build_catalog, pack_catalog, unpack_catalog
from modelport.domain.catalog.refresh import restrict_refresh
from modelport.domain.providers.credentials import GENERAL_PURPOSE_VARIABLES

GATEWAY_URL = "https://gateway.example"


def create_client(config=None, env=None, **services):
    layer = mp.layers.isolated(config, env, transport=httpx.MockTransport(lambda _: httpx.Response(500)))
    return mp.LLM(evolve(layer, **services))


def prepare_request(model, config=None, env=None):
    with create_client(config, env) as llm:
        return llm.prepare(mp.Request("Hello", model=model))


@pytest.mark.parametrize("env", [{}, {"GATEWAY": ""}, {"GATEWAY": " "}])
@pytest.mark.parametrize(
    "provider_config",
    [
        {"options": {"baseURL": "{env:GATEWAY}"}},
        {"options": {"baseURL": "https://gateway.example/{env:GATEWAY}"}},
        {"options": {"instanceUrl": "{env:GATEWAY}"}},
        {"api": "{env:GATEWAY}"},
        {"models": {"gpt-5": {"provider": {"api": "{env:GATEWAY}"}}}},
    ],
)
def test_empty_variable_in_url_setting_is_rejected(provider_config, env):
    result = prepare_request(
        "openai/gpt-5", {"provider": {"openai": provider_config}}, {"OPENAI_API_KEY": "k", **env}
    )
    assert isinstance(result.failure(), mp.InitError)
    assert "GATEWAY" in str(result.failure())


def test_unquoted_unset_variable_in_url_setting_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    path = tmp_path / "modelport.json"
    path.write_text('{"provider": {"openai": {"options": {"baseURL": {env:UNSET_GATEWAY}}}}}')
    with mp.LLM(mp.layers.live(project=path, refresh=False)) as llm:
        assert "UNSET_GATEWAY" in str(llm.model("openai/gpt-5").failure())


def test_empty_file_in_url_setting_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    (tmp_path / "url").write_text("\n")
    config = {"provider": {"openai": {"options": {"baseURL": f"{{file:{tmp_path / 'url'}}}"}}}}
    with mp.LLM(mp.layers.live(config, refresh=False)) as llm:
        assert "is empty" in str(llm.model("openai/gpt-5").failure())


@pytest.mark.parametrize(
    ("model", "key_variable", "url_variable", "base_path", "expected_path"),
    [
        ("openai/gpt-5", "OPENAI_API_KEY", "OPENAI_API_BASE", "/v1", "/v1/responses"),
        ("anthropic/claude-sonnet-4-5", "ANTHROPIC_API_KEY", "ANTHROPIC_API_BASE", "", "/v1/messages"),
        ("google/gemini-2.5-flash", "GEMINI_API_KEY", "GEMINI_API_BASE", "", "/v1beta/models/"),
        ("groq/openai/gpt-oss-120b", "GROQ_API_KEY", "GROQ_BASE_URL", "", "/openai/v1/chat/completions"),
        ("groq/openai/gpt-oss-120b", "GROQ_API_KEY", "GROQ_API_BASE", "/v1", "/v1/chat/completions"),
        ("openrouter/openai/gpt-5", "OPENROUTER_API_KEY", "OPENROUTER_API_BASE", "/v1", "/v1/chat/"),
        ("aimlapi/tencent/hy3", "AIMLAPI_API_KEY", "AIML_API_BASE", "/v1", "/v1/chat/"),
        ("lmstudio/openai/gpt-oss-20b", "LMSTUDIO_API_KEY", "LM_STUDIO_API_BASE", "/v1", "/v1/chat/"),
        ("tencent-tokenhub/hy3", "TENCENT_TOKENHUB_API_KEY", "TENCENT_API_BASE", "/v1", "/v1/chat/"),
        ("azure/gpt-5", "AZURE_API_KEY", "AZURE_API_BASE", "/openai/v1", "/openai/v1/responses"),
    ],
)
def test_base_url_variable_overrides_default_url(model, key_variable, url_variable, base_path, expected_path):
    request = mp.unwrap(
        prepare_request(model, env={key_variable: "k", url_variable: GATEWAY_URL + base_path})
    )
    assert request.url.startswith(GATEWAY_URL + expected_path)


def test_unsupported_base_url_variable_is_rejected():
    env = {"GOOGLE_VERTEX_API_KEY": "k", "VERTEXAI_API_BASE": GATEWAY_URL}
    assert "VERTEXAI_API_BASE" in str(prepare_request("google-vertex/gemini-2.5-flash", env=env).failure())


@pytest.mark.parametrize(
    "env_var_names",
    [*([name] for name in sorted(GENERAL_PURPOSE_VARIABLES)), ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]],
)
def test_general_purpose_variable_selects_no_default_model(env_var_names):
    with create_client(env=dict.fromkeys(env_var_names, "value")) as llm:
        assert isinstance(llm.default_model().failure(), mp.AuthError)


def test_general_purpose_variable_selects_default_model_of_configured_provider():
    with create_client({"provider": {"huggingface": {}}}, {"HF_TOKEN": "k"}) as llm:
        assert mp.unwrap(llm.default_model()).provider_id == "huggingface"


@frozen
class PackedCatalogSource:
    packed_catalog: bytes

    def load(self):
        return unpack_catalog(self.packed_catalog).catalog


def test_provider_added_by_refresh_requires_explicit_selection():
    provider_entry = {"env": ["PAYMENTS_KEY"], "api": f"{GATEWAY_URL}/v1", "models": {"gpt-5": {}}}
    catalog = PackedCatalogSource(
        pack_catalog(restrict_refresh(build_catalog({"added": provider_entry}), load_bundled_catalog()), 0)
    )
    with create_client(env={"PAYMENTS_KEY": "k"}, catalog=catalog) as llm:
        assert isinstance(llm.default_model().failure(), mp.AuthError)
        request = mp.unwrap(llm.prepare(mp.Request("Hello", model="added/gpt-5")))
    assert request.headers["authorization"] == "Bearer k"


@pytest.mark.parametrize("env_value", ['"key-1"', "'key-1'", ' "key-1"\n'])
def test_quotes_are_removed_from_key_variable(env_value):
    request = mp.unwrap(prepare_request("openai/gpt-5", env={"OPENAI_API_KEY": env_value}))
    assert request.headers["authorization"] == "Bearer key-1"
