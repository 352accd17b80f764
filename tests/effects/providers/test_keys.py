import json
import pickle
from types import SimpleNamespace

import pytest
from attrs import evolve
from returns.result import Failure, Success

import modelport as mp
from modelport.adapters.config import FileConfig
from tests.support.providers import (
    get_prepare_error,
    get_provider_sources,
    make_provider_layer,
    prepare_request,
)

GPT_MODEL_NAME = "openai/gpt-5"
CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"
OPENAI_KEY_ENV = {"OPENAI_API_KEY": "from-env"}
STORED_CREDENTIALS = {"openai": {"type": "api", "key": "from-login"}}


def add_config_file(layer, directory, **options):
    (directory / "opencode.json").write_text(json.dumps({"provider": {"openai": {"options": options}}}))
    home_env = {"HOME": str(directory), "XDG_CONFIG_HOME": str(directory)}
    return evolve(layer, config=FileConfig(None, directory, {**layer.env, **home_env}))


def get_key_and_source(layer):
    return prepare_request(layer, GPT_MODEL_NAME).headers["authorization"].removeprefix(
        "Bearer "
    ), get_provider_sources(layer)["openai"]


def test_key_precedence_is_dict_env_login_file(tmp_path):
    dict_config_layer = make_provider_layer(
        OPENAI_KEY_ENV, STORED_CREDENTIALS, openai={"options": {"apiKey": "from-dict"}}
    )
    assert get_key_and_source(dict_config_layer) == ("from-dict", "config")
    assert get_key_and_source(
        add_config_file(make_provider_layer(OPENAI_KEY_ENV, STORED_CREDENTIALS), tmp_path, apiKey="f")
    ) == (
        "from-env",
        "env",
    )
    assert get_key_and_source(
        add_config_file(make_provider_layer({}, STORED_CREDENTIALS), tmp_path, apiKey="f")
    ) == (
        "from-login",
        "api",
    )
    assert get_key_and_source(add_config_file(make_provider_layer(), tmp_path, apiKey="from-file")) == (
        "from-file",
        "config",
    )


def test_config_file_key_takes_precedence_with_custom_url(tmp_path):
    layer = add_config_file(
        make_provider_layer(OPENAI_KEY_ENV), tmp_path, baseURL="https://proxy.example/v1", apiKey="proxy-key"
    )
    assert get_key_and_source(layer) == ("proxy-key", "config")


def test_vendor_key_is_not_sent_to_proxy_with_unset_key_variable(tmp_path):
    layer = add_config_file(
        make_provider_layer(OPENAI_KEY_ENV),
        tmp_path,
        baseURL="https://proxy.example/v1",
        apiKey="{env:PROXY_KEY}",
    )
    assert "PROXY_KEY" in get_prepare_error(layer, GPT_MODEL_NAME, mp.AuthError)


def test_provider_sharing_package_inherits_neither_key_nor_url():
    env = {**OPENAI_KEY_ENV, "OPENAI_BASE_URL": "https://proxy.example/v1"}
    options = {"baseURL": "https://custom.example/v1"}
    provider_config = {"npm": "@ai-sdk/openai", "options": options, "models": {"m": {}}}
    request = prepare_request(make_provider_layer(env, custom=provider_config), "custom/m")
    assert request.url == "https://custom.example/v1/responses"
    assert "authorization" not in request.headers


def test_package_override_preserves_provider_host():
    layer = make_provider_layer({"GROQ_API_KEY": "k"}, groq={"npm": "@ai-sdk/openai", "models": {"m": {}}})
    assert prepare_request(layer, "groq/m").url == "https://api.groq.com/openai/v1/responses"


def test_protocol_without_url_does_not_fall_back_to_vendor_url():
    provider_config = {"protocol": "anthropic-messages", "options": {"apiKey": "k"}, "models": {"m": {}}}
    layer = make_provider_layer(custom=provider_config)
    assert "provider.custom.options.baseURL" in get_prepare_error(layer, "custom/m", mp.InitError)


@pytest.mark.parametrize("env_var_name", ["GOOGLE_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY", "GEMINI_API_KEY"])
def test_key_is_read_from_any_secret_env_var(env_var_name):
    request = prepare_request(make_provider_layer({env_var_name: "the-key"}), "google/gemini-2.5-flash")
    assert request.headers["x-goog-api-key"] == "the-key"


@pytest.mark.parametrize(
    "env_var_name",
    [
        *("AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AZURE_RESOURCE_NAME", "GITHUB_TOKEN"),
        *("CLOUDFLARE_ACCOUNT_ID", "DATABRICKS_HOST", "GOOGLE_VERTEX_PROJECT", "OPENAI_BASE_URL"),
    ],
)
def test_setting_or_generic_token_does_not_activate_provider(env_var_name):
    assert get_provider_sources(make_provider_layer({env_var_name: "value"})) == {}


def test_blank_key_is_treated_as_missing():
    assert get_provider_sources(make_provider_layer({"OPENAI_API_KEY": " \n"})) == {}


def test_missing_key_error_includes_env_var():
    layer = make_provider_layer({"OPENAI_BASE_URL": "https://proxy.example/v1"})
    assert "set OPENAI_API_KEY" in get_prepare_error(layer, GPT_MODEL_NAME, mp.AuthError)
    with mp.LLM(layer) as llm:
        assert isinstance(llm.model(GPT_MODEL_NAME).failure(), mp.AuthError)


@pytest.mark.parametrize("pasted_key", [" sk-1\n", "\ufeffsk-1\r\n", "sk-1\t"])
def test_pasted_key_is_trimmed(pasted_key):
    assert (
        prepare_request(make_provider_layer({"ANTHROPIC_API_KEY": pasted_key}), CLAUDE_MODEL_NAME).headers[
            "x-api-key"
        ]
        == "sk-1"
    )


@pytest.mark.parametrize("key", ["first-half\nsecond-half", "first-half…"])
def test_header_unsafe_key_is_rejected_without_leak(key):
    assert "first-half" not in get_prepare_error(
        make_provider_layer({"OPENAI_API_KEY": key}), GPT_MODEL_NAME, mp.AuthError
    )


def test_anthropic_auth_token_is_sent_as_bearer():
    options_layer = make_provider_layer(
        {"ANTHROPIC_API_KEY": "vendor"}, anthropic={"options": {"authToken": "token"}}
    )
    for layer in (options_layer, make_provider_layer({"ANTHROPIC_AUTH_TOKEN": "token"})):
        headers = prepare_request(layer, CLAUDE_MODEL_NAME).headers
        assert (headers["authorization"], headers.get("x-api-key")) == ("Bearer token", None)


def test_custom_auth_header_is_preserved_and_marked_secret():
    options = {"headers": {"Authorization": "Token my-own-token", "X-Tenant-Key": "tenant-secret"}}
    request = prepare_request(
        make_provider_layer(OPENAI_KEY_ENV, openai={"options": options}), GPT_MODEL_NAME
    )
    assert request.headers["authorization"] == "Token my-own-token"
    assert {"my-own-token", "tenant-secret", "from-env"} <= set(request.secrets)


def test_provider_layer_and_request_reprs_omit_secrets():
    options = {
        "apiKey": "hidden-1",
        "headers": {"X-Api-Key": "hidden-2"},
        "baseURL": "https://me:hidden-3@proxy.example/v1?token=hidden-4",
        "secretAccessKey": "hidden-5",
        "timeout": 5000,
    }
    layer = make_provider_layer(openai={"options": options})
    with mp.LLM(layer) as llm:
        provider = mp.unwrap(llm.providers())["openai"]
        request = mp.unwrap(llm.prepare(mp.Request("Hello", model=GPT_MODEL_NAME)))
    assert "hidden-4" in request.secrets
    assert "hidden" not in f"{provider!r} {provider.options} {layer!r} {request!r}"
    assert b"hidden-" not in pickle.dumps(provider)
    assert provider.options["timeout"] == 5000


def test_login_stored_after_failure_is_loaded():
    stored_entries = {}
    store = SimpleNamespace(entries=lambda: Success(stored_entries))
    with mp.LLM(evolve(make_provider_layer(), auth=store)) as llm:
        request = mp.Request("Hello", model=GPT_MODEL_NAME)
        assert isinstance(llm.prepare(request).failure(), mp.AuthError)
        stored_entries.update(STORED_CREDENTIALS)
        assert mp.unwrap(llm.prepare(request)).headers["authorization"] == "Bearer from-login"


def test_corrupt_store_is_reported_only_for_provider_without_key():
    class CorruptAuthStore:
        def entries(self):
            return Failure(mp.InitError("auth.json is invalid."))

    layer = evolve(make_provider_layer(OPENAI_KEY_ENV), auth=CorruptAuthStore())
    assert prepare_request(layer, GPT_MODEL_NAME).headers["authorization"] == "Bearer from-env"
    assert "auth.json is invalid" in get_prepare_error(layer, CLAUDE_MODEL_NAME, mp.AuthError)


def test_unusable_login_does_not_activate_provider():
    logins = {"groq": {"type": "oauth", "refresh": "r", "access": "a", "expires": 0}, "xai": {"type": "api"}}
    assert get_provider_sources(make_provider_layer(logins=logins)) == {}


def test_key_function_result_is_trimmed_and_sent():
    layer = make_provider_layer(openai={"options": {"apiKey": lambda: "made-now\n"}})
    assert prepare_request(layer, GPT_MODEL_NAME).headers["authorization"] == "Bearer made-now"
