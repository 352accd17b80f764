import pytest

import modelport as mp
from modelport.domain.model import Timeouts
from tests.support.calls import make_custom_layer
from tests.support.providers import (
    get_prepare_error,
    get_provider_sources,
    get_wire_model_id,
    make_provider_layer,
    prepare_request,
    resolve_route,
)

CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"
GEMINI_MODEL_NAME = "google/gemini-2.5-flash"
API_KEY_ENV = {"OPENAI_API_KEY": "k", "ANTHROPIC_API_KEY": "k", "GEMINI_API_KEY": "k"}
CLOUDFLARE_ENV = {
    "CLOUDFLARE_API_TOKEN": "cf-token",
    "CLOUDFLARE_ACCOUNT_ID": "acc",
    "CLOUDFLARE_GATEWAY_ID": "gw",
}


def make_url_template_layer(url, **env):
    catalog = {"p": {"api": url, "env": ["P_API_KEY", *env], "models": {"m": {}}}}
    return make_provider_layer({"P_API_KEY": "the-key", **env}, catalog=catalog)


@pytest.mark.parametrize(
    ("env_var_name", "env_value", "model", "expected_url"),
    [
        ("OPENAI_BASE_URL", "https://h.example/api/", "openai/gpt-5", "https://h.example/api/responses"),
        ("ANTHROPIC_BASE_URL", "https://h.example", CLAUDE_MODEL_NAME, "https://h.example/v1/messages"),
        (
            "ANTHROPIC_BASE_URL",
            "https://h.example/a/v1/",
            CLAUDE_MODEL_NAME,
            "https://h.example/a/v1/messages",
        ),
        (
            "GOOGLE_GEMINI_BASE_URL",
            "https://h.example",
            GEMINI_MODEL_NAME,
            "https://h.example/v1beta/models/gemini-2.5",
        ),
        ("OPENAI_BASE_URL", " ", "openai/gpt-5", "https://api.openai.com/v1/responses"),
    ],
)
def test_base_url_env_var_matches_vendor_sdk_behavior(env_var_name, env_value, model, expected_url):
    assert prepare_request(
        make_provider_layer({**API_KEY_ENV, env_var_name: env_value}), model
    ).url.startswith(expected_url)


def test_config_url_overrides_env_var_and_version_path_is_appended():
    options = {"baseURL": "https://api.anthropic.com/"}
    layer = make_provider_layer(
        {**API_KEY_ENV, "ANTHROPIC_BASE_URL": "https://h.example"}, anthropic={"options": options}
    )
    assert prepare_request(layer, CLAUDE_MODEL_NAME).url == "https://api.anthropic.com/v1/messages"


@pytest.mark.parametrize(
    ("pasted_url", "expected_url"),
    [
        ("http://127.0.0.1:9/v1/", "http://127.0.0.1:9/v1/chat/completions"),
        (" http://127.0.0.1:9/v1/chat/completions\n", "http://127.0.0.1:9/v1/chat/completions"),
        ("http://[::1]:9/v1?tenant=a%26b#top", "http://[::1]:9/v1/chat/completions?tenant=a%26b"),
    ],
)
def test_pasted_url_is_normalized(pasted_url, expected_url):
    assert prepare_request(make_custom_layer(baseURL=pasted_url), None).url == expected_url


def test_url_password_is_sent_as_basic_auth_header():
    request = prepare_request(make_custom_layer(baseURL="http://me:p%40ss@127.0.0.1:9/v1"), None)
    assert request.url == "http://127.0.0.1:9/v1/chat/completions"
    assert request.headers["authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize("url", ["localhost:11434", "ftp://h/v1", "http://", "http://h:port", "http://h/a b"])
def test_malformed_url_returns_init_error(url):
    assert "URL" in get_prepare_error(make_custom_layer(baseURL=url), None, mp.InitError)


@pytest.mark.parametrize(
    ("url_template", "env_value", "expected_url"),
    [
        ("https://h.example/${V}/v1", "a/../b?c#d", "https://h.example/a%2F..%2Fb%3Fc%23d/v1"),
        ("https://h.example/${V}/v1", "${P_API_KEY}", "https://h.example/%24%7BP_API_KEY%7D/v1"),
        ("https://${V}.h.example/v1", "org-1.eu", "https://org-1.eu.h.example/v1"),
        ("https://${V}/v1", "https://work.example/", "https://work.example/v1"),
        ("${V}/v1", "https://work.example/", "https://work.example/v1"),
    ],
)
def test_url_variable_is_substituted_literally(url_template, env_value, expected_url):
    assert (
        prepare_request(make_url_template_layer(url_template, V=env_value), "p/m").url
        == f"{expected_url}/chat/completions"
    )


@pytest.mark.parametrize("env_value", ["other.example/", "other.example#", "me@other.example", "a:1", ""])
def test_url_variable_cannot_inject_host(env_value):
    assert "REGION" in get_prepare_error(
        make_url_template_layer("https://${REGION}.h.example", REGION=env_value), "p/m", mp.InitError
    )


def test_url_template_cannot_reference_key():
    message = get_prepare_error(
        make_url_template_layer("https://h.example/${P_API_KEY}"), "p/m", mp.InitError
    )
    assert "a URL must not contain a key" in message
    assert "the-key" not in message


def test_query_parameters_are_encoded():
    layer = make_custom_layer(queryParams={"a": "x y&z", "b": True, "c": None, "d": "\ud800"})
    assert prepare_request(layer, None).url.endswith("?a=x+y%26z&b=true&d=%EF%BF%BD")


def test_missing_cloudflare_gateway_id_returns_init_error():
    layer = make_provider_layer({**CLOUDFLARE_ENV, "CLOUDFLARE_GATEWAY_ID": ""})
    assert "CLOUDFLARE_GATEWAY_ID" in get_prepare_error(
        layer, "cloudflare-ai-gateway/xai/grok-4.3", mp.InitError
    )


def test_timeout_options_are_in_milliseconds_and_false_disables_timeout():
    assert resolve_route(make_custom_layer(), None).timeouts == Timeouts(300, 300, None)
    layer = make_custom_layer(timeout=1500, chunkTimeout=False, headerTimeout=20)
    assert resolve_route(layer, None).timeouts == Timeouts(0.02, None, 1.5)


def test_beta_headers_merge_and_empty_header_removes_default():
    layer = make_provider_layer(API_KEY_ENV, anthropic={"options": {"headers": {"Anthropic-Beta": "mine"}}})
    beta_features = resolve_route(layer, CLAUDE_MODEL_NAME).headers["anthropic-beta"].split(",")
    assert beta_features == [
        "interleaved-thinking-2025-05-14",
        "fine-grained-tool-streaming-2025-05-14",
        "mine",
    ]
    layer = make_provider_layer(API_KEY_ENV, anthropic={"options": {"headers": {"anthropic-beta": ""}}})
    assert resolve_route(layer, CLAUDE_MODEL_NAME).headers == {}


def test_header_with_newline_is_rejected_without_leak():
    assert "second" not in get_prepare_error(
        make_custom_layer(headers={"x-a": "first\r\nsecond: 1"}), None, mp.InitError
    )


def test_attribution_headers_identify_modelport():
    headers = prepare_request(
        make_provider_layer({"OPENROUTER_API_KEY": "k"}), "openrouter/openai/gpt-5"
    ).headers
    assert headers["x-title"] == "modelport"


def test_catalog_shape_selects_protocol_and_config_overrides_it():
    catalog = {"p": {"api": "https://h.example", "models": {"m": {"provider": {"shape": "responses"}}}}}
    provider_config = {"options": {"apiKey": "k"}}
    layer = make_provider_layer(catalog=catalog, p=provider_config)
    assert resolve_route(layer, "p/m").protocol == "openai-responses"
    layer = make_provider_layer(catalog=catalog, p={**provider_config, "protocol": "gemini"})
    assert resolve_route(layer, "p/m").protocol == "gemini"


def test_unknown_protocol_error_lists_valid_protocols():
    assert "openai-chat" in get_prepare_error(make_custom_layer("openai-chatt"), None, mp.InitError)


@pytest.mark.parametrize(
    ("model_id", "expected_path"),
    [("gpt-5.4", "/responses"), ("gpt-5-mini", "/chat/completions"), ("gpt-12", "/responses")],
)
def test_copilot_routes_by_model_generation(model_id, expected_path):
    copilot_config = {
        "npm": "@ai-sdk/github-copilot",
        "options": {"apiKey": "k"},
        "models": {model_id: {"status": "active"}},
    }
    url = prepare_request(
        make_provider_layer(github_copilot=copilot_config), f"github-copilot/{model_id}"
    ).url
    assert url == f"https://api.githubcopilot.com{expected_path}"


def test_github_token_is_bearer_for_explicit_copilot_model():
    request = prepare_request(make_provider_layer({"GITHUB_TOKEN": "gh"}), "github-copilot/claude-sonnet-4.6")
    assert request.url == "https://api.githubcopilot.com/v1/messages"
    assert (request.headers["authorization"], request.headers.get("x-api-key")) == ("Bearer gh", None)


@pytest.mark.parametrize(
    ("model", "expected_path", "expected_wire_id"),
    [
        ("openai/gpt-5.4", "/openai/responses", "gpt-5.4"),
        ("anthropic/claude-sonnet-4.6", "/anthropic/v1/messages", "claude-sonnet-4-6"),
    ],
)
def test_cloudflare_token_is_not_forwarded_to_vendor(model, expected_path, expected_wire_id):
    layer, name = make_provider_layer(CLOUDFLARE_ENV), f"cloudflare-ai-gateway/{model}"
    request = prepare_request(layer, name)
    assert request.url == f"https://gateway.ai.cloudflare.com/v1/acc/gw{expected_path}"
    assert [name for name, value in request.headers.items() if "cf-token" in value] == [
        "cf-aig-authorization"
    ]
    assert get_wire_model_id(layer, name) == expected_wire_id


def test_other_cloudflare_models_use_native_api_with_gateway_options():
    options = {"skipCache": True, "cacheTtl": 60, "metadata": {"team": "a"}}
    layer = make_provider_layer(
        CLOUDFLARE_ENV, cloudflare_ai_gateway={"options": options, "models": {"@cf/m": {}}}
    )
    request = prepare_request(layer, "cloudflare-ai-gateway/xai/grok-4.3")
    assert request.url == "https://api.cloudflare.com/client/v4/accounts/acc/ai/v1/chat/completions"
    assert {name: value for name, value in request.headers.items() if name.startswith("cf-")} == {
        "cf-aig-gateway-id": "gw",
        "cf-aig-skip-cache": "true",
        "cf-aig-cache-ttl": "60",
        "cf-aig-metadata": '{"team":"a"}',
    }
    assert get_wire_model_id(layer, "cloudflare-ai-gateway/@cf/m") == "workers-ai/@cf/m"


def test_login_metadata_is_substituted_into_url():
    logins = {"cloudflare-workers-ai": {"type": "api", "key": "k", "metadata": {"accountId": "mine"}}}
    layer = make_provider_layer(logins=logins, cloudflare_workers_ai={"models": {"m": {}}})
    assert "/accounts/mine/ai/v1/" in prepare_request(layer, "cloudflare-workers-ai/m").url


def test_opencode_free_models_require_explicit_selection():
    models = {"free": {"cost": {"input": 0, "output": 0}}, "paid": {"cost": {"input": 1, "output": 1}}}
    catalog = {"opencode": {"api": "https://h.example/v1", "env": ["OPENCODE_API_KEY"], "models": models}}
    layer = make_provider_layer(catalog=catalog)
    assert get_provider_sources(layer) == {}
    assert prepare_request(layer, "opencode/free").headers["authorization"] == "Bearer public"
    assert "OPENCODE_API_KEY" in get_prepare_error(layer, "opencode/paid", mp.AuthError)
    assert "No model is available" in get_prepare_error(layer, None, mp.AuthError)
