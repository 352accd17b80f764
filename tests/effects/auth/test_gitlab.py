import json

import httpx
import pytest
from attrs import evolve

import modelport as mp
from modelport.testing import FakeClock
from tests.support.calls import ScriptedTransport
from tests.support.oauth import CLIENT_ID, get_reply_text, get_store_entries, visit_url
from tests.support.providers import get_prepare_error, prepare_request
from tests.support.server import Server, respond_with_body, respond_with_chunks
from tests.support.streams import anthropic_messages
from tests.support.subscriptions import make_subscription_layer

DUO_MODEL_NAME = "gitlab/duo-chat-sonnet-4-5"
DIRECT_ACCESS_PATH = "/api/v4/ai/third_party_agents/direct_access"
DIRECT_ACCESS_BODY = {"token": "gateway-token", "headers": {"X-Gitlab-Realm": "saas", "X-Api-Key": "theirs"}}
TEXT_RESPONSE = respond_with_chunks(*anthropic_messages.encode_reply(text=["Hi"]))


@pytest.fixture
def gitlab_server(issuer):
    def handle_direct_access_request(exchange):
        is_authorized = (
            issuer.has_valid_token(exchange) or exchange.headers["authorization"] == "Bearer glpat-1"
        )
        send_grant = respond_with_body(
            {**DIRECT_ACCESS_BODY, "token": f"gateway-{len(get_token_exchanges(issuer))}"}
        )
        (send_grant if is_authorized else respond_with_body({"message": "401 Unauthorized"}, 401))(exchange)

    issuer.routes[DIRECT_ACCESS_PATH] = handle_direct_access_request
    return issuer


def get_token_exchanges(gitlab_server):
    return [request for request in gitlab_server.http_server.requests if request.path == DIRECT_ACCESS_PATH]


def make_client(auth_store, gitlab_server, gateway, **options):
    env = {"GITLAB_INSTANCE_URL": gitlab_server.url, "GITLAB_AI_GATEWAY_URL": gateway.url}
    config = {"options": options, "oauth": {"redirectURI": "http://127.0.0.1/callback"}}
    layer = make_subscription_layer({**env, "GITLAB_OAUTH_CLIENT_ID": CLIENT_ID}, gitlab=config)
    return mp.LLM(evolve(layer, auth=auth_store, clock=FakeClock(), transport=None))


def test_token_exchange_is_cached_and_token_is_not_sent_to_gateway(gitlab_server, auth_store):
    options = {"featureFlags": {"mine": True}, "aiGatewayHeaders": {"X-Gitlab-Realm": "own"}}
    with (
        Server(TEXT_RESPONSE) as gateway,
        make_client(auth_store, gitlab_server, gateway, apiKey="glpat-1", **options) as llm,
    ):
        for elapsed_s, model in [
            (0, DUO_MODEL_NAME),
            (1490, "gitlab/duo-chat-opus-4-6"),
            (1510, DUO_MODEL_NAME),
        ]:
            llm.layer.clock.advance_to(elapsed_s)
            assert get_reply_text(llm, model) == "Hi"
    sent_headers = [request.headers for request in gateway.requests]
    assert [headers["authorization"] for headers in sent_headers] == ["Bearer gateway-1"] * 2 + [
        "Bearer gateway-2"
    ]
    assert (
        sent_headers[0]["x-gitlab-realm"] == "own"
        and "x-api-key" not in sent_headers[0]
        and "glpat" not in str(sent_headers)
    )
    assert (
        get_token_exchanges(gitlab_server)[0].json["feature_flags"].items()
        >= {"mine": True, "duo_agent_platform": True}.items()
    )


def test_oauth_token_is_refreshed_on_rejection(gitlab_server, auth_store):
    with Server(TEXT_RESPONSE) as gateway, make_client(auth_store, gitlab_server, gateway) as llm:
        authorization = mp.unwrap(llm.authorize("gitlab"))
        assert "scope=api" in authorization.url
        visit_url(authorization.url)
        mp.unwrap(llm.callback(authorization))
        gitlab_server.revoke_access_tokens()
        assert get_reply_text(llm, DUO_MODEL_NAME) == "Hi"
    assert gitlab_server.grant_types == ["authorization_code", "refresh_token"]
    assert get_store_entries(auth_store)["gitlab"]["enterpriseUrl"] == gitlab_server.url


@pytest.mark.parametrize(
    "send_rejection",
    [respond_with_body({}, 401), respond_with_body({"error": {"message": "Token has expired"}}, 403)],
)
def test_rejected_gateway_token_is_replaced_once(gitlab_server, auth_store, send_rejection):
    with (
        Server(send_rejection, TEXT_RESPONSE) as gateway,
        make_client(auth_store, gitlab_server, gateway, apiKey="glpat-1") as llm,
    ):
        assert get_reply_text(llm, DUO_MODEL_NAME) == "Hi"
    with (
        Server(send_rejection) as gateway,
        make_client(auth_store, gitlab_server, gateway, apiKey="glpat-1") as llm,
    ):
        assert llm.generate(mp.Request("Hi", model=DUO_MODEL_NAME)).failure().kind == "api_error"
    assert (len(get_token_exchanges(gitlab_server)), len(gateway.requests)) == (4, 2)


@pytest.mark.parametrize(
    ("send_response", "expected_message"),
    [
        (respond_with_body({}, 403), "needs GitLab Duo"),
        (respond_with_body({}, 401), "auth login gitlab"),
        (respond_with_body(b"<html>"), "instance URL"),
    ],
)
def test_failed_token_exchange_error_includes_hint(
    gitlab_server, auth_store, send_response, expected_message
):
    gitlab_server.routes[DIRECT_ACCESS_PATH] = send_response
    with (
        Server(TEXT_RESPONSE) as gateway,
        make_client(auth_store, gitlab_server, gateway, apiKey="glpat-1") as llm,
    ):
        error = llm.generate(mp.Request("Hi", model=DUO_MODEL_NAME)).failure()
    assert isinstance(error, mp.AuthError) and expected_message in str(error)
    assert gateway.requests == []


@pytest.mark.parametrize("second_client_env", [{}, {"GITLAB_INSTANCE_URL": "https://gitlab.com"}])
@pytest.mark.parametrize(
    ("env", "inputs"),
    [
        ({"GITLAB_INSTANCE_URL": "https://acme.example/git/"}, {}),
        ({}, {"instanceUrl": "acme.example/git/api/v4"}),
    ],
)
def test_self_managed_token_is_sent_only_to_its_instance(auth_store, env, inputs, second_client_env):
    with mp.LLM(evolve(make_subscription_layer(env), auth=auth_store)) as llm:
        mp.unwrap(llm.set_key("gitlab", "glpat-1", inputs))
    transport = ScriptedTransport(DIRECT_ACCESS_BODY)
    prepare_request(
        evolve(make_subscription_layer(second_client_env, transport=transport), auth=auth_store),
        DUO_MODEL_NAME,
    )
    assert [str(request.url) for request in transport.requests] == [
        f"https://acme.example/git{DIRECT_ACCESS_PATH}"
    ]


def test_new_instance_token_is_not_sent_to_previous_instance(auth_store):
    transport, clock = ScriptedTransport(DIRECT_ACCESS_BODY, httpx.Response(401)), FakeClock()
    layer = evolve(make_subscription_layer(transport=transport), auth=auth_store, clock=clock)
    with mp.LLM(layer) as llm, mp.LLM(layer) as other_llm:
        mp.unwrap(llm.set_key("gitlab", "public-token"))
        mp.unwrap(llm.prepare(mp.Request("Hi", model=DUO_MODEL_NAME)))
        mp.unwrap(other_llm.set_key("gitlab", "private-token", {"instanceUrl": "acme.example"}))
        for elapsed_s in (2000, 2001):
            clock.advance_to(elapsed_s)
            error = llm.generate(mp.Request("Hi", model=DUO_MODEL_NAME)).failure()
    assert "Create a new client" in str(error)
    assert {request.headers["authorization"] for request in transport.requests} == {"Bearer public-token"}


def make_layer_with_token(**config):
    return make_subscription_layer(
        {"GITLAB_TOKEN": "glpat-1"}, transport=ScriptedTransport(DIRECT_ACCESS_BODY), gitlab=config
    )


@pytest.mark.parametrize(
    ("model_suffix", "expected_path", "expected_model_id"),
    [
        ("sonnet-4-5", "anthropic/v1/messages", "claude-sonnet-4-5-20250929"),
        ("fable-5-1", "anthropic/v1/messages", "claude-fable-5-1"),
        ("gpt-5-1", "openai/v1/chat/completions", "gpt-5.1-2025-11-13"),
        ("gpt-5-mini", "openai/v1/chat/completions", "gpt-5-mini-2025-08-07"),
        ("gpt-5-4-nano", "openai/v1/chat/completions", "gpt-5.4-nano"),
        ("gpt-5-2-codex", "openai/v1/responses", "gpt-5.2-codex"),
        ("gpt-5-6-sol", "openai/v1/responses", "gpt-5.6-sol"),
        ("gpt-6-1-sol", "openai/v1/responses", "gpt-6.1-sol"),
    ],
)
def test_model_routes_to_vendor_api(model_suffix, expected_path, expected_model_id):
    request = prepare_request(make_layer_with_token(), f"gitlab/duo-chat-{model_suffix}")
    assert request.url == f"https://cloud.gitlab.com/ai/v1/proxy/{expected_path}"
    assert json.loads(request.body)["model"] == expected_model_id


@pytest.mark.parametrize(
    ("config", "model", "expected_message"),
    [
        ({"models": {"duo-workflow-x": {}}}, "gitlab/duo-workflow-x", "has no route"),
        ({"options": {"instanceUrl": "http://acme.example"}}, DUO_MODEL_NAME, "https:// URL"),
        ({"options": {"featureFlags": ["a"]}}, DUO_MODEL_NAME, "featureFlags must be an object"),
    ],
)
def test_invalid_settings_return_init_error(config, model, expected_message):
    assert expected_message in get_prepare_error(make_layer_with_token(**config), model, mp.InitError)
