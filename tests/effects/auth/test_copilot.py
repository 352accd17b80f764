import json
import threading
from decimal import Decimal

import httpx
import pytest
from attrs import evolve, frozen

import modelport as mp
from modelport.testing import FakeClock
from tests.support.calls import CALL_FUNCTIONS, ScriptedTransport, encode_sse
from tests.support.oauth import CLIENT_ID, get_reply_text, get_store_entries, make_auth_store
from tests.support.providers import prepare_request
from tests.support.server import Server, respond_with_body, respond_with_chunks
from tests.support.streams import anthropic_messages, openai_chat, openai_responses
from tests.support.subscriptions import make_subscription_layer

CHAT_MODEL_NAME, RESPONSES_MODEL_NAME, MESSAGES_MODEL_NAME = (
    f"github-copilot/{name}" for name in ("gpt-5-mini", "gpt-5.4", "claude-sonnet-4.6")
)
STREAM_MODULES_BY_PATH = {
    "/chat/completions": openai_chat,
    "/responses": openai_responses,
    "/v1/messages": anthropic_messages,
}
PNG_IMAGE = mp.File(b"\x89PNG\r\n\x1a\n", "image/png")
TOOL_CALL_MESSAGE = mp.assistant(mp.ToolCall("call_1", "look", {}))


def make_model_entry(model_id, *endpoints, is_selectable=True, supported_features=None, **extra_fields):
    limits = {"max_context_window_tokens": 9000, "max_prompt_tokens": 7000, "max_output_tokens": 8000}
    capabilities = {"limits": limits, "supports": {"tool_calls": True, **(supported_features or {})}}
    fields = {
        "supported_endpoints": endpoints,
        "model_picker_enabled": is_selectable,
        "capabilities": capabilities,
    }
    return {"id": model_id, **fields, **extra_fields}


TOKEN_PRICES = {
    "batch_size": 1_000_000,
    "default": {"input_price": 300, "output_price": 1500, "cache_price": 30},
}
MODEL_ENTRIES = [
    make_model_entry("gpt-5.4", "/chat/completions"),
    make_model_entry(
        "new", "/chat/completions", "/responses", supported_features={"reasoning_effort": ["low", "high"]}
    ),
    make_model_entry(
        "claude-sonnet-4.6",
        *STREAM_MODULES_BY_PATH,
        supported_features={"vision": True, "reasoning_effort": ["low"], "max_thinking_budget": 4000},
        billing={"token_prices": TOKEN_PRICES},
    ),
    make_model_entry("gpt-4.1", is_selectable=False),
    make_model_entry("hidden", is_selectable=False),
    make_model_entry("disabled", policy={"state": "disabled"}),
    {"id": "embedding", "model_picker_enabled": True, "capabilities": None},
    "invalid entry",
]


@pytest.fixture
def copilot_api(issuer):
    """Serve the account's API host. `issuer` is the GitHub Enterprise server."""

    def handle_api_request(exchange):
        token = exchange.headers["authorization"].removeprefix("Bearer ")
        if token in server.rejected_tokens:
            return respond_with_body({"message": "unauthorized"}, 401)(exchange)
        if exchange.path == "/models":
            return server.send_model_list(exchange)
        return respond_with_chunks(
            *STREAM_MODULES_BY_PATH[exchange.path].encode_reply(text=[f"{exchange.path} {token}"])
        )(exchange)

    def respond_with_token(exchange):
        fields = {"token": f"tid={len(issuer.http_server.requests)}", "refresh_in": 1500, **account_fields}
        (
            respond_with_body(fields)
            if issuer.has_valid_token(exchange)
            else respond_with_body({"message": "Bad credentials"}, 401)
        )(exchange)

    with Server(handle_api_request) as server:
        account_fields = {"endpoints": {"api": server.url}}
        server.send_model_list, server.rejected_tokens = respond_with_body({"data": MODEL_ENTRIES}), set()
        issuer.routes |= {
            "/login/device/code": issuer.handle_device_request,
            "/login/oauth/access_token": issuer.handle_token_request,
            "/api/v3/copilot_internal/user": respond_with_body(account_fields),
            "/api/v3/copilot_internal/v2/token": respond_with_token,
        }
        yield server


def make_logged_in_client(issuer, auth_store, token_prefix="gho_"):
    issuer.token_generator.access_token_generator = lambda **_: f"{token_prefix}{len(issuer.issued_tokens)}"
    layer = make_subscription_layer(github_copilot={"oauth": {"clientId": CLIENT_ID}})
    llm = mp.LLM(evolve(layer, auth=auth_store, clock=FakeClock(), transport=None))
    inputs = {"deploymentType": "enterprise", "enterpriseUrl": f"{issuer.url}/enterprises/acme/"}
    authorization = mp.unwrap(llm.authorize("github-copilot", 0, inputs))
    issuer.user_decisions[authorization.user_code] = ("user", True)
    mp.unwrap(llm.callback(authorization))
    return llm


def test_device_login_uses_account_host_and_listed_endpoint(issuer, copilot_api, auth_store):
    with make_logged_in_client(issuer, auth_store) as llm:
        assert [
            get_reply_text(llm, model)
            for model in (RESPONSES_MODEL_NAME, "github-copilot/new", MESSAGES_MODEL_NAME)
        ] == [
            "/chat/completions gho_0",
            "/responses gho_0",
            "/v1/messages gho_0",
        ]
    assert get_store_entries(auth_store)["github-copilot"]["enterpriseUrl"] == issuer.url
    assert [request.path for request in copilot_api.requests].count("/models") == 1
    assert "x-api-key" not in copilot_api.requests[-1].headers
    assert [request.path.rpartition("/")[2] for request in issuer.http_server.requests] == [
        "code",
        "access_token",
        "user",
    ]


def test_discovery_returns_models_limits_prices_and_variants(issuer, copilot_api, auth_store):
    with make_logged_in_client(issuer, auth_store) as llm:
        models = mp.unwrap(llm.providers())["github-copilot"].models
    assert set(models) == {"gpt-5.4", "new", "claude-sonnet-4.6", "gpt-4.1"}
    claude_model = models["claude-sonnet-4.6"]
    assert (claude_model.limit.context, claude_model.limit.input, claude_model.limit.output) == (
        9000,
        7000,
        8000,
    )
    assert (claude_model.cost.input, claude_model.cost.output, claude_model.cost.cache.read) == (
        3,
        15,
        Decimal("0.3"),
    )
    assert {name: variant["thinking"]["budgetTokens"] for name, variant in claude_model.variants.items()} == {
        "high": 2000,
        "max": 3999,
    }
    assert (claude_model.capabilities.input.image, models["new"].capabilities.input.image) == (True, False)
    assert list(models["new"].variants) == ["low", "high"]


@pytest.mark.parametrize(
    "send_model_list",
    [respond_with_body({}, 500), respond_with_body(b"<html>"), respond_with_body({"data": []})],
)
def test_failed_discovery_falls_back_to_catalog(issuer, copilot_api, auth_store, send_model_list):
    copilot_api.send_model_list = send_model_list
    with make_logged_in_client(issuer, auth_store) as llm:
        assert get_reply_text(llm, RESPONSES_MODEL_NAME) == "/responses gho_0"


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
@pytest.mark.parametrize("model", [RESPONSES_MODEL_NAME, None])
@pytest.mark.parametrize("error_type", [mp.Aborted, mp.Timeout])
def test_call_can_be_interrupted_during_discovery(
    issuer, copilot_api, auth_store, call_client, model, error_type
):
    abort, release_event, response_sent_event = mp.Abort(), threading.Event(), threading.Event()

    def send_delayed_response(exchange):
        if error_type is mp.Aborted:
            abort.abort()
        release_event.wait(4)
        response_sent_event.set()
        respond_with_body({"data": MODEL_ENTRIES})(exchange)

    copilot_api.send_model_list = send_delayed_response
    request = mp.Request("Hi", model=model, timeout_s=0.05 if error_type is mp.Timeout else None)
    with make_logged_in_client(issuer, auth_store) as llm:
        error = call_client(llm.layer, request, abort=abort)[1].failure()
    assert (type(error), response_sent_event.is_set()) == (error_type, False)
    release_event.set()


def test_app_token_is_exchanged_and_both_tokens_are_refreshed(issuer, copilot_api, auth_store):
    with make_logged_in_client(issuer, auth_store, "ghu_") as llm:
        first_reply_text = get_reply_text(llm, RESPONSES_MODEL_NAME)
        assert first_reply_text == get_reply_text(llm, RESPONSES_MODEL_NAME) == "/chat/completions tid=3"
        llm.layer.clock.advance(1300)
        assert get_reply_text(llm, RESPONSES_MODEL_NAME) == "/chat/completions tid=4"
        copilot_api.rejected_tokens.add("tid=4")
        issuer.revoke_access_tokens()
        assert get_reply_text(llm, RESPONSES_MODEL_NAME) == "/chat/completions tid=7"
    assert issuer.grant_types == ["device_code", "refresh_token"]
    assert get_store_entries(auth_store)["github-copilot"]["access"] == "ghu_1"
    assert copilot_api.requests[-1].headers["editor-version"].startswith("modelport/")


def test_missing_subscription_error_includes_hint(issuer, copilot_api, auth_store):
    issuer.routes["/api/v3/copilot_internal/v2/token"] = respond_with_body({"message": "No access"}, 403)
    with make_logged_in_client(issuer, auth_store, "ghu_") as llm:
        error = llm.generate(mp.Request("Hi", model=RESPONSES_MODEL_NAME)).failure()
    assert "HTTP 403, No access. Check the account's subscription" in str(error)


@pytest.mark.parametrize(
    ("domain", "expected_rest_host", "expected_host"),
    [
        (None, "api.github.com", "api.githubcopilot.com"),
        ("https://Acme.ghe.com/", "api.acme.ghe.com", "copilot-api.acme.ghe.com"),
        ("git.acme.example", "git.acme.example/api/v3", "copilot-api.git.acme.example"),
    ],
)
def test_unsafe_account_host_falls_back_to_domain_default(domain, expected_rest_host, expected_host):
    transport = ScriptedTransport({"endpoints": {"api": "http://plain.example"}})
    login = {"type": "oauth", "refresh": "gho_a", "access": "gho_a", "expires": 0, "enterpriseUrl": domain}
    request = prepare_request(
        make_subscription_layer(logins={"github-copilot": login}, transport=transport), MESSAGES_MODEL_NAME
    )
    assert request.url == f"https://{expected_host}/v1/messages"
    assert [str(lookup_request.url) for lookup_request in transport.requests] == [
        f"https://{expected_rest_host}/copilot_internal/user",
        f"https://{expected_host}/models",
    ]


def test_login_requires_client_id_and_valid_domain(tmp_path):
    with mp.LLM(
        evolve(make_subscription_layer(transport=ScriptedTransport({})), auth=make_auth_store(tmp_path))
    ) as llm:
        assert "github-copilot.oauth.clientId is missing" in str(llm.authorize("github-copilot").failure())
        for domain in ("http://acme.example", "acme.example@other.example", "two words"):
            inputs = {"deploymentType": "enterprise", "enterpriseUrl": domain}
            assert "Enter a domain" in str(llm.authorize("github-copilot", 0, inputs).failure())


def make_layer_with_key(transport=None):
    return make_subscription_layer(github_copilot={"options": {"apiKey": "ghu_given"}}, transport=transport)


def prepare_copilot_request(messages, model, **settings):
    transport = ScriptedTransport(httpx.Response(500))
    with mp.LLM(make_layer_with_key(transport)) as llm:
        request = mp.unwrap(llm.prepare(mp.Request(messages, model=model, **settings)))
    assert transport.requests == []
    return request


@pytest.mark.parametrize(
    ("model", "path"),
    [*zip((CHAT_MODEL_NAME, RESPONSES_MODEL_NAME, MESSAGES_MODEL_NAME), STREAM_MODULES_BY_PATH, strict=True)],
)
def test_configured_key_is_sent_without_token_exchange(model, path):
    request = prepare_copilot_request(
        "Hi", model, session_id="s1", tools=[mp.Tool("look", "Look.", {"type": "object"})]
    )
    assert request.url == f"https://api.githubcopilot.com{path}"
    expected = {
        "authorization": "Bearer ghu_given",
        "openai-intent": "conversation-edits",
        "x-interaction-id": "s1",
    }
    assert request.headers.items() >= expected.items()
    assert b"eager_input_streaming" not in request.body


@pytest.mark.parametrize("model", [CHAT_MODEL_NAME, RESPONSES_MODEL_NAME, MESSAGES_MODEL_NAME])
@pytest.mark.parametrize(
    ("messages", "settings", "expected_initiator", "expected_vision"),
    [
        ([mp.user('{"type":"image"} "type":"image_url" "type":"input_image"')], {}, "user", None),
        ([mp.user("Look", PNG_IMAGE)], {}, "user", "true"),
        ([mp.user("Go"), TOOL_CALL_MESSAGE, mp.tool_result("call_1", "ok")], {}, "agent", None),
        ([mp.user("Go"), TOOL_CALL_MESSAGE, mp.tool_result("call_1", PNG_IMAGE)], {}, "agent", "true"),
        (
            [mp.user("Go"), TOOL_CALL_MESSAGE, mp.tool_result("call_1", "ok"), mp.user("Stop")],
            {},
            "user",
            None,
        ),
        ([mp.user("Go")], {"parent_session_id": "parent"}, "agent", None),
        ([mp.user("Go")], {"agent": mp.Agent("compaction")}, "agent", None),
    ],
)
def test_initiator_and_vision_headers_match_request(
    model, messages, settings, expected_initiator, expected_vision
):
    headers = prepare_copilot_request(messages, model, **settings).headers
    assert (headers["x-initiator"], headers.get("copilot-vision-request")) == (
        expected_initiator,
        expected_vision,
    )


def test_output_correction_is_not_user_initiated():
    @frozen
    class NumberOutput:
        number: int

    transport = ScriptedTransport(
        *(b"".join(openai_chat.encode_reply(text=[text])) for text in ("no", '{"number": 1}'))
    )
    with mp.LLM(make_layer_with_key(transport)) as llm:
        assert mp.unwrap(
            llm.generate(mp.Request("Hi", model=CHAT_MODEL_NAME, output=NumberOutput))
        ).output == NumberOutput(1)
    assert [request.headers["x-initiator"] for request in transport.requests] == ["user", "agent"]


def test_opaque_reasoning_is_replayed_only_to_same_model():
    deltas = [{"reasoning_text": "Hmm"}, {"content": "Hi", "reasoning_opaque": "SEALED"}]
    transport = ScriptedTransport(
        encode_sse(*map(openai_chat.make_chunk, deltas), openai_chat.make_chunk({}, "stop"), "[DONE]")
    )
    with mp.LLM(make_layer_with_key(transport)) as llm:
        history = [
            mp.user("A"),
            mp.unwrap(llm.generate(mp.Request("A", model=CHAT_MODEL_NAME))).message,
            mp.user("B"),
        ]
    assistant_message = json.loads(prepare_copilot_request(history, CHAT_MODEL_NAME).body)["messages"][1]
    assert (assistant_message["reasoning_text"], assistant_message["reasoning_opaque"]) == ("Hmm", "SEALED")
    assert b"SEALED" not in prepare_copilot_request(history, "github-copilot/gemini-3.5-flash").body
