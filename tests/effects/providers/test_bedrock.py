import json
import os
import subprocess
import sys
from urllib.parse import unquote

import pytest
from attrs import evolve
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import modelport as mp
from modelport.adapters.cloud.sources import SdkCloudCredentialSource
from modelport.domain.extras import format_install_command
from tests.support.providers import (
    CHAT_REPLY,
    get_prepare_error,
    get_provider_sources,
    make_provider_layer,
    prepare_request,
    resolve_route,
)
from tests.support.server import Server, respond_with_body, respond_with_chunks

HAIKU_MODEL_ID = "anthropic.claude-haiku-4-5-20251001-v1:0"
BEDROCK_MODEL_NAME = f"amazon-bedrock/{HAIKU_MODEL_ID}"
CREDENTIAL_ENV = {"AWS_ACCESS_KEY_ID": "AKIDEXAMPLE", "AWS_SECRET_ACCESS_KEY": "secret/key+1"}
PROFILE_ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/abc123"


def compute_botocore_signature(url, headers, body, credentials, region, service="bedrock"):
    signed_headers = {name: value for name, value in headers.items() if name.startswith("x-amz-")}
    request = AWSRequest("POST", url, signed_headers, body)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(credentials, service, region)
    return signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)


@pytest.fixture
def aws_layer_factory(tmp_path, monkeypatch):
    """Return a factory of layers whose real credential chain reads only the config file `config_text`."""
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))

    def make_layer(config_text, env=None, **options):
        (tmp_path / "config").write_text(config_text)
        env = {"AWS_CONFIG_FILE": str(tmp_path / "config"), **(env or {})}
        return evolve(
            make_provider_layer(env, amazon_bedrock={"options": options, **models}),
            cloud=SdkCloudCredentialSource(env),
        )

    models = {"models": {"chat": {"provider": {"protocol": "openai-chat"}}}}
    return make_layer


@pytest.mark.parametrize("session_token", [None, "session/token=="])
@pytest.mark.parametrize(
    ("model_id", "options", "region", "service"),
    [
        (HAIKU_MODEL_ID, {}, "us-east-1", "bedrock"),
        (PROFILE_ARN, {}, "eu-west-1", "bedrock"),
        ("openai.gpt-5.4", {"region": "us-west-2"}, "us-west-2", "bedrock-mantle"),
        (HAIKU_MODEL_ID, {"endpoint": "https://Proxy.example:443/é?b=2&a=x+y&a-b="}, "us-east-1", "bedrock"),
        (HAIKU_MODEL_ID, {"baseURL": "http://127.0.0.1:9"}, "us-east-1", "bedrock"),
    ],
)
def test_signature_matches_botocore(model_id, options, region, service, session_token):
    env = {**CREDENTIAL_ENV, "AWS_SESSION_TOKEN": session_token or ""}
    request = prepare_request(
        make_provider_layer(env, amazon_bedrock={"options": options}), f"amazon-bedrock/{model_id}"
    )
    credentials = Credentials(*CREDENTIAL_ENV.values(), session_token)
    expected_signature = compute_botocore_signature(
        request.url, request.headers, request.body, credentials, region, service
    )
    assert request.headers["authorization"].endswith(f"Signature={expected_signature}")
    assert f"/{region}/{service}/aws4_request" in request.headers["authorization"]
    assert request.headers.get("x-amz-security-token") == session_token
    assert {*CREDENTIAL_ENV.values(), session_token} - {None} <= set(request.secrets)


def test_bearer_key_overrides_credential_chain():
    layer = make_provider_layer(
        {**CREDENTIAL_ENV, "AWS_BEARER_TOKEN_BEDROCK": "bearer", "AWS_REGION": "eu-north-1"}
    )
    request = prepare_request(layer, BEDROCK_MODEL_NAME)
    assert request.headers["authorization"] == "Bearer bearer"
    assert request.url.startswith("https://bedrock-runtime.eu-north-1.amazonaws.com/model/eu.anthropic.")


@pytest.mark.parametrize(
    ("options", "model_id", "expected_wire_id"),
    [
        ({"region": "us-west-2"}, HAIKU_MODEL_ID, f"us.{HAIKU_MODEL_ID}"),
        ({"region": "us-gov-west-1", "regionPrefix": "us-gov"}, HAIKU_MODEL_ID, f"us-gov.{HAIKU_MODEL_ID}"),
        ({"region": "ap-southeast-2"}, HAIKU_MODEL_ID, f"au.{HAIKU_MODEL_ID}"),
        ({"region": "ap-southeast-2"}, "anthropic.claude-sonnet-4-6", "au.anthropic.claude-sonnet-4-6"),
        ({"region": "ap-southeast-2"}, "amazon.nova-pro-v1:0", "apac.amazon.nova-pro-v1:0"),
        ({"region": "ap-northeast-1"}, HAIKU_MODEL_ID, f"jp.{HAIKU_MODEL_ID}"),
        ({"region": "ap-south-1"}, f"in.{HAIKU_MODEL_ID}", f"in.{HAIKU_MODEL_ID}"),
        ({"region": "eu-west-1"}, f"global.{HAIKU_MODEL_ID}", f"global.{HAIKU_MODEL_ID}"),
        ({}, "openai.gpt-oss-120b-1:0", "openai.gpt-oss-120b-1:0"),
        ({"regionPrefix": "global"}, HAIKU_MODEL_ID, f"global.{HAIKU_MODEL_ID}"),
        ({"regionPrefix": False}, HAIKU_MODEL_ID, HAIKU_MODEL_ID),
    ],
)
def test_region_determines_model_prefix(options, model_id, expected_wire_id):
    layer = make_provider_layer(CREDENTIAL_ENV, amazon_bedrock={"options": options})
    assert resolve_route(layer, f"amazon-bedrock/{model_id}").wire_id == expected_wire_id


def test_arn_is_single_path_segment_and_config_sets_base_model():
    layer = make_provider_layer(
        {**CREDENTIAL_ENV, "AWS_REGION": "us-east-1"},
        amazon_bedrock={"models": {HAIKU_MODEL_ID: {"id": PROFILE_ARN}}},
    )
    request = prepare_request(layer, BEDROCK_MODEL_NAME, system="Be brief.")
    *url_prefix, segment, _ = request.url.split("/")
    assert (url_prefix[2:], unquote(segment)) == (
        ["bedrock-runtime.eu-west-1.amazonaws.com", "model"],
        PROFILE_ARN,
    )
    assert b"cachePoint" in request.body


def test_region_cannot_inject_host():
    assert "AWS_REGION" in get_prepare_error(
        make_provider_layer({**CREDENTIAL_ENV, "AWS_REGION": "x.example/"}), BEDROCK_MODEL_NAME, mp.InitError
    )


@pytest.mark.parametrize(
    "options",
    [{"accessKeyId": "a"}, {"accessKeyId": "a", "secretAccessKey": "hidden\nb"}, {"regionPrefix": 1}],
)
def test_invalid_option_returns_init_error(options):
    assert "hidden" not in get_prepare_error(
        make_provider_layer(CREDENTIAL_ENV, amazon_bedrock={"options": options}),
        BEDROCK_MODEL_NAME,
        mp.InitError,
    )


def test_missing_credential_error_lists_sources():
    message = get_prepare_error(make_provider_layer(), BEDROCK_MODEL_NAME, mp.AuthError)
    assert "AWS_BEARER_TOKEN_BEDROCK" in message
    assert "AWS_PROFILE" in message
    assert get_provider_sources(make_provider_layer({"AWS_PROFILE": "work"})) == {"amazon-bedrock": "env"}


def test_custom_provider_request_is_signed_only_on_opt_in():
    options = {"baseURL": "https://mine.example"}
    provider_config = {"protocol": "bedrock-converse", "options": options, "models": {"m": {}}}
    layer = make_provider_layer(CREDENTIAL_ENV, custom=provider_config)
    assert "authorization" not in prepare_request(layer, "custom/m").headers
    opt_in_config = {**provider_config, "options": {**options, "cloudLogin": True}}
    layer = make_provider_layer(CREDENTIAL_ENV, custom=opt_in_config)
    assert "AKIDEXAMPLE" in prepare_request(layer, "custom/m").headers["authorization"]


def test_profile_provides_keys_and_region(aws_layer_factory):
    config_text = "[profile work]\nregion=eu-west-3\naws_access_key_id=AKIDWORK\naws_secret_access_key=s\n"
    request = prepare_request(
        aws_layer_factory(config_text, CREDENTIAL_ENV, profile="work"), BEDROCK_MODEL_NAME
    )
    assert request.url.startswith("https://bedrock-runtime.eu-west-3.amazonaws.com/model/eu.")
    assert "Credential=AKIDWORK/" in request.headers["authorization"]
    assert "could not be found" in get_prepare_error(
        aws_layer_factory(config_text, profile="wrok"), BEDROCK_MODEL_NAME, mp.AuthError
    )


def test_expired_session_is_refreshed_via_credential_chain(aws_layer_factory, monkeypatch):
    def respond_with_session(access_key_id):
        credential_fields = {
            "AccessKeyId": access_key_id,
            "SecretAccessKey": f"secret-{access_key_id}",
            "Token": f"token-{access_key_id}",
        }
        return respond_with_body({**credential_fields, "Expiration": "2100-01-01T00:00:00Z"})

    expired_token_response = respond_with_body(
        {"message": "The security token included in the request is expired"}, 403
    )
    with (
        Server(respond_with_session("ONE"), respond_with_session("TWO")) as token_server,
        Server(expired_token_response, respond_with_chunks(CHAT_REPLY)) as bedrock_server,
    ):
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", token_server.url)
        with mp.LLM(aws_layer_factory("", baseURL=bedrock_server.url), "amazon-bedrock/chat") as llm:
            assert [mp.unwrap(llm.generate("Hello")).text for _ in range(2)] == ["Hi", "Hi"]
    assert len(token_server.requests) == 2
    retried_request = bedrock_server.requests[1]
    credentials = Credentials("TWO", "secret-TWO", "token-TWO")
    url = f"http://{retried_request.headers['host']}{retried_request.path}"
    expected_signature = compute_botocore_signature(
        url, retried_request.headers, retried_request.body, credentials, "us-east-1"
    )
    assert retried_request.headers["authorization"].endswith(expected_signature)


def test_missing_extra_error_includes_install_command():
    script = """
import json, sys
sys.modules.update(dict.fromkeys(["botocore", "google", "azure"]))
from modelport.adapters.cloud.sources import SdkCloudCredentialSource
cloud = SdkCloudCredentialSource({})
errors = [result.failure() for result in (cloud.aws(None), cloud.google(None), cloud.azure("scope"))]
print(json.dumps([[error.kind, str(error).partition("Run: ")[2]] for error in errors]))
"""
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    extra_names = ("aws", "google", "azure")
    assert json.loads(stdout) == [
        ["init_error", format_install_command(extra_name)] for extra_name in extra_names
    ]
