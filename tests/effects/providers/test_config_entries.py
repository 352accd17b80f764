"""The effect of a provider's config entry on its requests."""

import json

import pytest
from attrs import evolve

import modelport as mp
from modelport.adapters.config import FileConfig
from tests.support.providers import (
    get_prepare_error,
    get_provider_sources,
    make_provider_layer,
    prepare_request,
)

CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"
PROXY_URL = "http://127.0.0.1:9/v1"


@pytest.fixture
def file_layer_factory(tmp_path):
    def make_layer(provider_config):
        (tmp_path / "opencode.json").write_text(json.dumps({"provider": {"anthropic": provider_config}}))
        env = {"HOME": str(tmp_path), "ANTHROPIC_API_KEY": "vendor"}
        return evolve(make_provider_layer(env), config=FileConfig(None, tmp_path, env))

    return make_layer


@pytest.mark.parametrize("key_option", ["apiKey", "authToken"])
@pytest.mark.parametrize("url_option", ["api", "baseURL", "endpoint"])
def test_vendor_key_is_not_sent_to_proxy_with_unset_key(file_layer_factory, key_option, url_option):
    options = {key_option: "{env:PROXY_KEY}"}
    provider_config = (
        {"api": PROXY_URL, "options": options}
        if url_option == "api"
        else {"options": {url_option: PROXY_URL, **options}}
    )
    assert "set PROXY_KEY" in get_prepare_error(
        file_layer_factory(provider_config), CLAUDE_MODEL_NAME, mp.AuthError
    )


def test_proxy_key_is_not_sent_to_vendor_when_proxy_url_is_unset():
    def make_layer(key):
        provider_config = {"options": {"baseURL": "{env:PROXY_URL}", "apiKey": key}}
        return mp.layers.isolated(
            {"provider": {"anthropic": provider_config}}, {"ANTHROPIC_API_KEY": "vendor"}
        )

    assert "PROXY_URL, which is not set" in get_prepare_error(
        make_layer("proxy-key"), CLAUDE_MODEL_NAME, mp.InitError
    )
    assert "PROXY_URL, which is not set" in get_prepare_error(
        make_layer("{env:ANTHROPIC_API_KEY}"), CLAUDE_MODEL_NAME, mp.InitError
    )


def test_file_auth_token_has_same_precedence_as_key(file_layer_factory):
    direct_headers = prepare_request(
        file_layer_factory({"options": {"authToken": "own"}}), CLAUDE_MODEL_NAME
    ).headers
    assert (direct_headers["x-api-key"], direct_headers.get("authorization")) == ("vendor", None)
    proxy_headers = prepare_request(
        file_layer_factory({"options": {"authToken": "own", "baseURL": PROXY_URL}}), CLAUDE_MODEL_NAME
    ).headers
    assert (proxy_headers.get("x-api-key"), proxy_headers["authorization"]) == (None, "Bearer own")


@pytest.mark.parametrize("model", [None, "antropic/claude-sonnet-4-5"])
def test_misspelled_provider_id_returns_suggestion(model):
    layer = make_provider_layer(antropic={"options": {"apiKey": "k"}})
    assert get_prepare_error(layer, model, mp.InitError).endswith('Did you mean "anthropic"?')


def test_custom_provider_id_similar_to_catalog_id_is_accepted():
    assert get_provider_sources(make_provider_layer(openai2={"api": PROXY_URL, "models": {"m": {}}})) == {
        "openai2": "config"
    }


def test_protocol_override_selects_auth_header_and_options():
    layer = make_provider_layer({"ANTHROPIC_API_KEY": "k"}, anthropic={"protocol": "openai-chat"})
    request = prepare_request(layer, CLAUDE_MODEL_NAME, variant="high")
    assert request.url == "https://api.anthropic.com/v1/chat/completions"
    assert request.headers["authorization"] == "Bearer k"
    assert json.loads(request.body)["reasoning_effort"] == "high"


def test_version_path_is_appended_to_vendor_host_for_any_provider_id():
    options = {"baseURL": "https://api.anthropic.com/", "apiKey": "k"}
    layer = make_provider_layer(
        work={"protocol": "anthropic-messages", "options": options, "models": {"m": {}}}
    )
    assert prepare_request(layer, "work/m").url == "https://api.anthropic.com/v1/messages"


def test_vertex_api_key_defaults_to_supported_model():
    assert (
        "/publishers/google/models/gemini-3"
        in prepare_request(make_provider_layer({"GOOGLE_VERTEX_API_KEY": "k"}), None).url
    )


def test_legacy_experimental_flag_does_not_exclude_model():
    catalog = {"p": {"env": ["P_KEY"], "api": PROXY_URL, "models": {"old": {"experimental": True}}}}
    layer = make_provider_layer(
        {"P_KEY": "k"}, catalog=catalog, p={"models": {"own": {"experimental": True}}}
    )
    with mp.LLM(layer) as llm:
        assert list(mp.unwrap(llm.providers())["p"].models) == ["old", "own"]


@pytest.mark.parametrize(
    ("env_value", "is_listed"), [("1", True), (" Yes", True), ("off", False), ("", False)]
)
def test_boolean_env_var_accepts_common_values(env_value, is_listed):
    catalog = {"p": {"env": ["P_KEY"], "api": PROXY_URL, "models": {"m": {"status": "alpha"}}}}
    env = {"P_KEY": "k", "MODELPORT_ENABLE_EXPERIMENTAL_MODELS": env_value}
    assert ("p" in get_provider_sources(make_provider_layer(env, catalog=catalog))) is is_listed


def test_model_repr_redacts_url_secrets():
    layer = make_provider_layer(
        own={"api": "https://me:hunter2@host.test/v1?key=swordfish", "models": {"m": {}}}
    )
    with mp.LLM(layer) as llm:
        model_repr = repr(mp.unwrap(llm.model("own/m")))
    assert "host.test/v1" in model_repr
    assert "hunter2" not in model_repr and "swordfish" not in model_repr
