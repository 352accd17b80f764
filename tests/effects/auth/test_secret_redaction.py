"""Secret redaction: every credential contains `SECRET`, and every server echoes the request."""

import logging
import traceback

import httpx
import pytest
from attrs import evolve
from click.testing import CliRunner

import modelport as mp
from modelport.adapters.auth.stores import MemoryAuthStore
from modelport.adapters.runtime.workers import run_sync
from modelport.cli.main import modelport as command
from modelport.testing import FakeClock
from tests.support.calls import CALL_FUNCTIONS
from tests.support.oauth import MANUAL_REDIRECT_URI
from tests.support.subscriptions import make_subscription_layer

ISSUER_URL = "https://corp.example"
OAUTH_CONFIG = {
    "clientId": "id",
    "clientSecret": "SECRET/client",
    "tokenURL": f"{ISSUER_URL}/token",
    "authorizationURL": f"{ISSUER_URL}/authorize",
    "deviceAuthorizationURL": f"{ISSUER_URL}/device",
    "redirectURI": MANUAL_REDIRECT_URI,
}
GPT_MODEL_NAME, COPILOT_MODEL_NAME, GITLAB_MODEL_NAME = (
    "openai/gpt-5",
    "github-copilot/gpt-5.4",
    "gitlab/duo-chat-sonnet-4-5",
)
TOKEN_RESPONSE_BODY = {
    "access_token": "SECRET-new-access",
    "refresh_token": "SECRET-new-refresh",
    "token": "SECRET-exchanged",
    "device_code": "SECRET-device",
    "user_code": "ABCD",
    "verification_uri": ISSUER_URL,
}


def make_oauth_entry(access_token="SECRET-access", expires_at_ms=0):
    return {"type": "oauth", "access": access_token, "refresh": "SECRET-refresh", "expires": expires_at_ms}


def make_key_config(api_key):
    return {"openai": {"options": {"apiKey": api_key}}}


def raise_secret_error():
    raise RuntimeError("SECRET-raised")


CREDENTIAL_CASES = {
    "variable": (GPT_MODEL_NAME, {"env": {"OPENAI_API_KEY": "SECRET-env"}}),
    "config": (GPT_MODEL_NAME, make_key_config("SECRET-config")),
    "list": (GPT_MODEL_NAME, make_key_config(["SECRET-one", "SECRET-two"])),
    "function": (GPT_MODEL_NAME, make_key_config(lambda: ("SECRET-function", 60))),
    "function that raises": (GPT_MODEL_NAME, make_key_config(raise_secret_error)),
    "function that returns a dict": (GPT_MODEL_NAME, make_key_config(lambda: {"key": "SECRET-function"})),
    "command": (GPT_MODEL_NAME, make_key_config({"command": "echo SECRET-command"})),
    "command that fails": (
        GPT_MODEL_NAME,
        make_key_config({"command": ["sh", "-c", "echo SECRET-out; echo SECRET-err >&2; exit 1"]}),
    ),
    "stored key": (GPT_MODEL_NAME, {"logins": {"openai": {"type": "api", "key": "SECRET-stored"}}}),
    "oauth": (GPT_MODEL_NAME, {"logins": {"openai": make_oauth_entry()}, "openai": {"oauth": OAUTH_CONFIG}}),
    "expired oauth": (
        GPT_MODEL_NAME,
        {"logins": {"openai": make_oauth_entry(expires_at_ms=1)}, "openai": {"oauth": OAUTH_CONFIG}},
    ),
    "copilot": (
        COPILOT_MODEL_NAME,
        {"logins": {"github-copilot": make_oauth_entry("gho_SECRET") | {"clientId": "id"}}},
    ),
    "copilot app": (
        COPILOT_MODEL_NAME,
        {"logins": {"github-copilot": make_oauth_entry("ghu_SECRET") | {"clientId": "id"}}},
    ),
    "gitlab token": (GITLAB_MODEL_NAME, {"env": {"GITLAB_TOKEN": "SECRET-gitlab"}}),
    "gitlab oauth": (
        GITLAB_MODEL_NAME,
        {"logins": {"gitlab": make_oauth_entry(expires_at_ms=1) | {"clientId": "id"}}},
    ),
}


def make_secret_echo_transport(status, token_path_suffixes=()):
    def echo_request(request):
        if request.url.path.endswith(token_path_suffixes):
            return httpx.Response(200, json=TOKEN_RESPONSE_BODY)
        echoed_text = f"{request.headers.get('authorization')} {request.content.decode()[-200:]}"
        return httpx.Response(
            status, json={"error": "rejected", "error_description": echoed_text, "message": echoed_text}
        )

    return httpx.MockTransport(echo_request)


def render_error_texts(error):
    with pytest.raises(mp.ModelportError) as exception_info:
        raise error
    traceback_exception = traceback.TracebackException.from_exception(exception_info.value)
    return [
        repr(error),
        *traceback_exception.format(),
        *(str(getattr(error, name, "")) for name in ("body", "headers", "url")),
    ]


@pytest.mark.parametrize("token_path_suffixes", [(), ("token", "direct_access")])
@pytest.mark.parametrize("case_name", CREDENTIAL_CASES)
def test_credentials_are_absent_from_logs_reprs_errors_and_listings(
    case_name, token_path_suffixes, caplog, capfd
):
    caplog.set_level(logging.DEBUG, "modelport")
    model, layer_options = CREDENTIAL_CASES[case_name]
    rendered_texts = []
    for call_client, status in zip(CALL_FUNCTIONS, (401, 503), strict=True):
        layer = evolve(
            make_subscription_layer(
                **layer_options, transport=make_secret_echo_transport(status, token_path_suffixes)
            ),
            clock=FakeClock(),
        )
        rendered_texts += render_error_texts(call_client(layer, mp.Request("Hi", model=model))[1].failure())
    with mp.LLM(layer) as llm:
        resolved_model = run_sync(llm.session.registry.resolve_model(model))
        inspected_objects = [
            layer,
            llm,
            resolved_model,
            llm.providers(),
            llm.prepare(mp.Request("Hi", model=model)),
        ]
    rendered_texts += [
        *map(repr, inspected_objects),
        CliRunner().invoke(command, ["auth", "list"], obj=layer, catch_exceptions=False).output,
    ]
    assert caplog.text or "function" in case_name
    assert [text for text in (*rendered_texts, caplog.text, *capfd.readouterr()) if "SECRET" in text] == []


@pytest.mark.parametrize("method_index", [0, 1])
def test_failed_login_does_not_leak_code(method_index, caplog):
    caplog.set_level(logging.DEBUG, "modelport")
    layer = make_subscription_layer(
        openai={"oauth": OAUTH_CONFIG}, transport=make_secret_echo_transport(400, ("device",))
    )
    with mp.LLM(evolve(layer, auth=MemoryAuthStore(), clock=FakeClock())) as llm:
        authorization = mp.unwrap(llm.authorize("openai", method_index))
        error = llm.callback(authorization, "SECRET-code").failure()
    assert "grant_type" in str(error) or "client_id" in str(error)
    assert "SECRET" not in str(
        [repr(authorization), authorization.url, *render_error_texts(error), caplog.text]
    )
