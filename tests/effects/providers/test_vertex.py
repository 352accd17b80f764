import asyncio
import json
import threading
from urllib.parse import parse_qs

import pytest
import trustme
from attrs import evolve
from google.auth import jwt
from returns.result import Success

import modelport as mp
from modelport.adapters.cloud.sources import SdkCloudCredentialSource
from modelport.effects.services import CredentialProvider, TemporaryCredential
from tests.support.calls import CALL_FUNCTIONS, encode_sse
from tests.support.providers import (
    get_prepare_error,
    get_provider_sources,
    make_provider_layer,
    prepare_request,
)
from tests.support.server import Server, respond_with_body, respond_with_chunks

GEMINI_MODEL_NAME = "google-vertex/gemini-3.5-flash"
CLAUDE_MODEL_NAME = "google-vertex/claude-sonnet-5@default"
GEMINI_REPLY = encode_sse({"candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}]})


class FakeGoogleCredentials:
    """A Google credential source that returns numbered tokens and records the calling threads."""

    def __init__(self, lifetime_s=3600):
        self.lifetime_s, self.caller_threads = lifetime_s, []

    def google(self, key_file):
        return Success(
            CredentialProvider(
                self.refresh_credential, project="login-project", headers={"x-goog-user-project": "billed"}
            )
        )

    def refresh_credential(self, was_rejected):
        self.caller_threads.append(threading.current_thread())
        return Success(TemporaryCredential((f"token-{len(self.caller_threads)}",), self.lifetime_s))


def make_logged_in_layer(env=None, cloud=None, **providers):
    return evolve(make_provider_layer(env, **providers), cloud=cloud or FakeGoogleCredentials())


def make_service_account_layer(directory, token_url, **options):
    private_key_pem = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    account_info = {"type": "service_account", "project_id": "file-project", "client_email": "me@p.example"}
    account_info |= {"private_key": private_key_pem, "token_uri": token_url}
    (directory / "key.json").write_text(json.dumps(account_info), encoding="utf-8-sig")
    env = {"GOOGLE_APPLICATION_CREDENTIALS": str(directory / "key.json")}
    return make_logged_in_layer(env, SdkCloudCredentialSource(env), google_vertex={"options": options})


@pytest.mark.parametrize(
    ("location", "expected_host"),
    [
        ("europe-west4", "europe-west4-aiplatform.googleapis.com"),
        ("global", "aiplatform.googleapis.com"),
        ("eu", "aiplatform.eu.rep.googleapis.com"),
    ],
)
def test_location_determines_host(location, expected_host):
    request = prepare_request(
        make_logged_in_layer({"GOOGLE_CLOUD_PROJECT": "p", "GOOGLE_CLOUD_LOCATION": location}),
        GEMINI_MODEL_NAME,
    )
    location_url = f"https://{expected_host}/v1beta1/projects/p/locations/{location}"
    assert (
        request.url
        == f"{location_url}/publishers/google/models/gemini-3.5-flash:streamGenerateContent?alt=sse"
    )
    assert request.headers["authorization"] == "Bearer token-1"


def test_claude_model_id_is_in_path_not_body():
    request = prepare_request(make_logged_in_layer(), CLAUDE_MODEL_NAME)
    location_url = "https://aiplatform.googleapis.com/v1/projects/login-project/locations/global"
    assert (
        request.url == f"{location_url}/publishers/anthropic/models/claude-sonnet-5@default:streamRawPredict"
    )
    body = json.loads(request.body)
    assert (body["anthropic_version"], "model" in body) == ("vertex-2023-10-16", False)
    assert request.headers["x-goog-user-project"] == "billed"
    assert "x-api-key" not in request.headers


def test_other_publishers_share_credentials():
    assert prepare_request(make_logged_in_layer(), "google-vertex/codestral-2").url.endswith(
        "/codestral-2:streamRawPredict"
    )
    request = prepare_request(make_logged_in_layer(), "google-vertex/openai/gpt-oss-120b-maas")
    assert request.url.endswith("/locations/us-central1/endpoints/openapi/chat/completions")
    assert request.headers["authorization"] == "Bearer token-1"


def test_api_key_uses_express_mode():
    request = prepare_request(make_provider_layer({"GOOGLE_VERTEX_API_KEY": "k"}), GEMINI_MODEL_NAME)
    assert request.url.startswith("https://aiplatform.googleapis.com/v1/publishers/google/models/")
    assert request.headers["x-goog-api-key"] == "k"


def test_invalid_settings_error_includes_hint():
    assert "gcloud auth" in get_prepare_error(
        make_provider_layer({"GOOGLE_VERTEX_PROJECT": "p"}), GEMINI_MODEL_NAME, mp.AuthError
    )
    layer = make_logged_in_layer({"GOOGLE_VERTEX_LOCATION": "x.example/"})
    assert "GOOGLE_VERTEX_LOCATION" in get_prepare_error(layer, GEMINI_MODEL_NAME, mp.InitError)


def test_credential_lookup_runs_once_off_event_loop():
    async def prepare_requests(layer):
        async with mp.AsyncLLM(layer) as llm:
            requests = [
                mp.Request("Hello", model=model) for model in (GEMINI_MODEL_NAME, CLAUDE_MODEL_NAME) * 10
            ]
            return await asyncio.gather(*map(llm.prepare, requests))

    cloud = FakeGoogleCredentials()
    results = asyncio.run(prepare_requests(make_logged_in_layer(cloud=cloud)))
    assert {mp.unwrap(result).headers["authorization"] for result in results} == {"Bearer token-1"}
    assert threading.main_thread() not in cloud.caller_threads


def test_expiring_token_is_refreshed():
    with mp.LLM(make_logged_in_layer(cloud=FakeGoogleCredentials(lifetime_s=0)), GEMINI_MODEL_NAME) as llm:
        first_header, second_header = (
            mp.unwrap(llm.prepare("Hello")).headers["authorization"] for _ in range(2)
        )
    assert first_header != second_header


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
def test_service_account_uses_google_auth_and_refreshes_after_401(call_client, tmp_path):
    token_responses = [
        respond_with_body({"access_token": name, "expires_in": 3600}) for name in ("first", "second")
    ]
    with (
        Server(*token_responses) as token_server,
        Server(respond_with_body({"error": {}}, 401), respond_with_chunks(GEMINI_REPLY)) as vertex_server,
    ):
        url = vertex_server.url + "/projects/${GOOGLE_VERTEX_PROJECT}"
        _, result = call_client(
            make_service_account_layer(tmp_path, token_server.url, baseURL=url),
            mp.Request("Hello", model=GEMINI_MODEL_NAME),
        )
    assert mp.unwrap(result).text == "Hi"
    assert [request.headers["authorization"] for request in vertex_server.requests] == [
        "Bearer first",
        "Bearer second",
    ]
    assert vertex_server.requests[1].path.startswith("/projects/file-project/models/")
    assertion = parse_qs(token_server.requests[0].body.decode())["assertion"][0]
    assert jwt.decode(assertion, verify=False)["scope"] == "https://www.googleapis.com/auth/cloud-platform"


def test_rejected_grant_returns_auth_error_and_is_not_cached(tmp_path):
    rejection_response = respond_with_body(
        {"error": "invalid_grant", "error_description": "Account disabled."}, 400
    )
    with Server(
        rejection_response, respond_with_body({"access_token": "valid", "expires_in": 3600})
    ) as token_server:
        layer = make_service_account_layer(tmp_path, token_server.url)
        with mp.LLM(layer, GEMINI_MODEL_NAME) as llm:
            error = llm.prepare("Hello").failure()
            assert mp.unwrap(llm.prepare("Hello")).headers["authorization"] == "Bearer valid"
    assert isinstance(error, mp.AuthError)
    assert "Account disabled." in str(error)
    assert get_provider_sources(layer) == {"google-vertex": "env", "google-vertex-anthropic": "env"}


@pytest.mark.parametrize(
    "file_content", [None, "", "[1]", '{"type": "service_account", "private_key": "hidden"}']
)
def test_invalid_key_file_returns_auth_error(file_content, tmp_path):
    if file_content is not None:
        (tmp_path / "key.json").write_text(file_content)
    env = {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "key.json")}
    assert "hidden" not in get_prepare_error(
        make_logged_in_layer(env, SdkCloudCredentialSource(env)), GEMINI_MODEL_NAME, mp.AuthError
    )
