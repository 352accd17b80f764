import os
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from attrs import evolve

import modelport as mp
from modelport.adapters.cloud.sources import SdkCloudCredentialSource
from tests.support.providers import (
    CHAT_REPLY,
    get_prepare_error,
    get_wire_model_id,
    make_provider_layer,
    prepare_request,
)
from tests.support.server import Server, respond_with_body, respond_with_chunks

GPT_MODEL_NAME = "azure/gpt-5.4"
RESOURCE_URL = "https://res.openai.azure.com"
V1_API_URL = f"{RESOURCE_URL}/openai/v1"
DEPLOYMENT_URL = f"{RESOURCE_URL}/openai/deployments/prod/chat/completions?api-version=2025-01-01-preview"
AZURE_ENV = {"AZURE_API_KEY": "k", "AZURE_RESOURCE_NAME": "res"}


@pytest.mark.parametrize(
    ("options", "expected_url"),
    [
        ({}, f"{V1_API_URL}/responses?api-version=v1"),
        ({"resourceName": "other"}, "https://other.openai.azure.com/openai/v1/responses?api-version=v1"),
        ({"resourceName": f"{RESOURCE_URL}/"}, f"{V1_API_URL}/responses?api-version=v1"),
        (
            {"useCompletionUrls": True, "apiVersion": "preview"},
            f"{V1_API_URL}/chat/completions?api-version=preview",
        ),
        ({"baseURL": f"{RESOURCE_URL}/"}, f"{V1_API_URL}/responses?api-version=v1"),
        ({"baseURL": f"{RESOURCE_URL}/openai"}, f"{V1_API_URL}/responses?api-version=v1"),
        ({"baseURL": f"{V1_API_URL}/chat/completions"}, f"{V1_API_URL}/chat/completions?api-version=v1"),
        ({"baseURL": DEPLOYMENT_URL}, DEPLOYMENT_URL),
        (
            {"baseURL": f"{RESOURCE_URL}/openai/responses?api-version=1"},
            f"{RESOURCE_URL}/openai/responses?api-version=1",
        ),
        (
            {"apiVersion": "2025-04-01-preview"},
            f"{RESOURCE_URL}/openai/responses?api-version=2025-04-01-preview",
        ),
        (
            {"useDeploymentBasedUrls": True},
            f"{RESOURCE_URL}/openai/deployments/gpt-5.4/chat/completions?api-version=2024-10-21",
        ),
        (
            {"apiVersion": "2024-06-01", "useCompletionUrls": True},
            f"{RESOURCE_URL}/openai/deployments/gpt-5.4/chat/completions?api-version=2024-06-01",
        ),
        ({"baseURL": "https://proxy.example/azure"}, "https://proxy.example/azure/responses"),
    ],
)
def test_all_resource_formats_resolve_to_valid_url(options, expected_url):
    request = prepare_request(make_provider_layer(AZURE_ENV, azure={"options": options}), GPT_MODEL_NAME)
    assert (request.url, request.headers["api-key"]) == (expected_url, "k")


def test_azure_openai_sdk_env_vars_set_key_and_endpoint():
    layer = make_provider_layer({"AZURE_OPENAI_API_KEY": "k", "AZURE_OPENAI_ENDPOINT": RESOURCE_URL})
    assert prepare_request(layer, GPT_MODEL_NAME).url == f"{V1_API_URL}/responses?api-version=v1"


def test_deployment_name_is_sent_and_capabilities_are_preserved():
    layer = make_provider_layer(AZURE_ENV, azure={"models": {"gpt-5.4": {"id": "prod"}}})
    assert get_wire_model_id(layer, GPT_MODEL_NAME) == "prod"
    with mp.LLM(layer) as llm:
        assert mp.unwrap(llm.model(GPT_MODEL_NAME)).capabilities.reasoning


def test_claude_uses_anthropic_path_and_key_header():
    request = prepare_request(make_provider_layer(AZURE_ENV), "azure/claude-sonnet-4-6")
    assert request.url == "https://res.services.ai.azure.com/anthropic/v1/messages"
    assert request.headers["x-api-key"] == "k"


@pytest.mark.parametrize("resource_name", ["", "other.example/#", "https://other.example"])
def test_missing_or_invalid_resource_error_includes_env_var(resource_name):
    layer = make_provider_layer({**AZURE_ENV, "AZURE_RESOURCE_NAME": resource_name})
    assert "AZURE_RESOURCE_NAME" in get_prepare_error(layer, GPT_MODEL_NAME, mp.InitError)


def test_other_provider_key_is_not_sent_to_env_resource():
    provider_config = {"npm": "@ai-sdk/azure", "options": {"apiKey": "custom-key"}, "models": {"m": {}}}
    get_prepare_error(make_provider_layer(AZURE_ENV, custom=provider_config), "custom/m", mp.InitError)


def test_missing_key_error_mentions_env_var_and_entra():
    message = get_prepare_error(
        make_provider_layer({"AZURE_RESOURCE_NAME": "res"}), GPT_MODEL_NAME, mp.AuthError
    )
    assert "AZURE_API_KEY" in message
    assert "az login" in message


def test_entra_token_is_fetched_via_azure_identity(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AZURE_", "MSI_", "IDENTITY_"))]:
        monkeypatch.delenv(name)
    token_response = {
        "access_token": "entra-token",
        "expires_on": str(int(time.time()) + 3600),
        "token_type": "Bearer",
    }
    with (
        Server(respond_with_body(token_response)) as token_server,
        Server(respond_with_chunks(CHAT_REPLY)) as azure_server,
    ):
        monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential")
        monkeypatch.setenv("IDENTITY_ENDPOINT", token_server.url)
        monkeypatch.setenv("IDENTITY_HEADER", "app-service-secret")
        options = {"baseURL": azure_server.url, "useCompletionUrls": True}
        layer = make_provider_layer(azure={"options": options})
        with mp.LLM(evolve(layer, cloud=SdkCloudCredentialSource({})), GPT_MODEL_NAME) as llm:
            assert [mp.unwrap(llm.generate("Hello")).text for _ in range(2)] == ["Hi", "Hi"]
    (token_request,) = token_server.requests
    assert parse_qs(urlsplit(token_request.path).query)["resource"] == ["https://cognitiveservices.azure.com"]
    assert azure_server.requests[0].path == "/openai/v1/chat/completions"
    assert azure_server.requests[0].headers["authorization"] == "Bearer entra-token"
    assert "api-key" not in azure_server.requests[0].headers
