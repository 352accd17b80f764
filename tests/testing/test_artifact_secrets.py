"""Pickles, tool errors, recordings and error messages expose no secret."""

import pickle
import stat
import tomllib
from pathlib import Path

import httpx
import pytest

import modelport as mp
from modelport.domain.extras import EXTRA_REQUIREMENTS
from modelport.testing import Call, ScriptedModel, record, replay

SECRET_VALUE = "s3cret-value-1"


def test_pickled_live_client_reads_environment_of_unpickling_process(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET_VALUE)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / SECRET_VALUE))
    with mp.LLM(mp.layers.live(refresh=False), "openai/gpt-5") as llm:
        pickle_bytes = pickle.dumps(llm)
        assert SECRET_VALUE.encode() not in pickle_bytes + pickle.dumps(record("recording.json", llm.layer))
    monkeypatch.setenv("OPENAI_API_KEY", "worker-key")
    with pickle.loads(pickle_bytes) as llm:
        assert mp.unwrap(llm.prepare("Hello")).headers["authorization"] == "Bearer worker-key"


def test_pickled_isolated_layer_keeps_explicit_environment():
    assert pickle.loads(pickle.dumps(mp.layers.isolated(env={"A_KEY": SECRET_VALUE}))).env == {
        "A_KEY": SECRET_VALUE
    }


def test_pickled_model_omits_credentials():
    model_config = {
        "headers": {"x-tenant": "{env:TENANT}"},
        "options": {"servers": [{"authToken": SECRET_VALUE}]},
    }
    config = {
        "provider": {
            "own": {"api": f"https://user:{SECRET_VALUE}@own.example", "models": {"m": model_config}}
        }
    }
    with mp.LLM(mp.layers.isolated(config, {"TENANT": SECRET_VALUE})) as llm:
        pickle_bytes = pickle.dumps([llm.model("own/m"), llm.providers()])
    assert SECRET_VALUE.encode() not in pickle_bytes
    assert str(mp.unwrap(pickle.loads(pickle_bytes)[0]).ref) == "own/m"


def get_tool_error_text(message, config=None):
    def fetch_page() -> None:
        raise RuntimeError(message)

    with mp.LLM(ScriptedModel(Call("fetch_page"), "Done.").layer(config)) as llm:
        return mp.unwrap(llm.run(mp.Request("Fetch.", tools=[fetch_page]))).messages[2].text


@pytest.mark.parametrize(
    "message_template",
    [
        "503 for url 'https://api.example/v1?q=1&api_key={}'",
        "cannot connect to postgres://app:{}@db/app",
        "rejected header Bearer {}",
        "host=db password={} user=app",
        "Server=db;Uid=app;Pwd={};",
        "AccountName=app;AccountKey={};",
        "bad config {{'api_key': '{}'}}",
    ],
)
def test_tool_exception_masks_credential(message_template):
    assert get_tool_error_text(
        message_template.format(SECRET_VALUE)
    ) == f"RuntimeError: {message_template.format('***')}".replace("app:***", "***")


def test_tool_exception_masks_configured_key():
    config = {"provider": {"groq": {"options": {"apiKey": SECRET_VALUE}}}}
    assert get_tool_error_text(f"rejected {SECRET_VALUE}", config) == "RuntimeError: rejected ***"


def test_pickled_prepared_request_omits_key():
    with mp.LLM(mp.layers.isolated(env={"OPENAI_API_KEY": SECRET_VALUE}), "openai/gpt-5") as llm:
        request = mp.unwrap(llm.prepare("Hello"))
    assert SECRET_VALUE.encode() not in pickle.dumps(request)
    assert pickle.loads(pickle.dumps(request)).body == request.body


def test_tool_exception_preserves_non_secret_text():
    message = "Bearer token required: see https://docs.example/a?page=2. Missing key 'name'."
    assert get_tool_error_text(message) == f"RuntimeError: {message}"


@pytest.mark.parametrize(
    "mcp_server_config",
    [
        {"authorizationToken": SECRET_VALUE},
        {"headers": {"X-Service-Key": SECRET_VALUE}},
        {"url": f"https://mcp.example/?key={SECRET_VALUE}"},
    ],
)
def test_recording_masks_nested_credential_and_replays(tmp_path, mcp_server_config):
    path = tmp_path / "recording.json"
    transport = httpx.MockTransport(lambda _: httpx.Response(400, json={"error": {"message": "Rejected."}}))
    layer = mp.layers.isolated(env={"ANTHROPIC_API_KEY": "anthropic-key"}, transport=transport)
    options = {
        "mcpServers": [{"type": "url", "name": "crm", "url": "https://mcp.example", **mcp_server_config}]
    }
    request = mp.Request("Hello", model="anthropic/claude-sonnet-4-5", options=options)
    with mp.LLM(record(path, layer)) as llm:
        llm.generate(request)
    assert SECRET_VALUE not in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with mp.LLM(replay(path)) as llm:
        assert llm.generate(request).failure().status == 400


def test_install_hints_match_declared_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for extra_name, requirements in EXTRA_REQUIREMENTS.items():
        assert list(requirements) == project["optional-dependencies"][extra_name]
