"""The SAP AI Core plugin, against a loopback server."""

import json
import runpy
import subprocess
from pathlib import Path
from urllib.parse import parse_qs

import pytest
from attrs import evolve

import modelport as mp
from tests.support.calls import encode_sse
from tests.support.plugin_environment import build_wheel, create_offline_venv
from tests.support.server import Server, respond_with_body, respond_with_chunks

PACKAGE_PATH = Path(__file__).parents[3] / "plugins" / "sap_ai_core"
SAP_MODEL_NAME = "sap-ai-core/anthropic--claude-4.5-sonnet"
TOKEN_RESPONSE = respond_with_body({"access_token": "access-token", "expires_in": 3600})
DEPLOYMENTS_RESPONSE = respond_with_body({"count": 1, "resources": [{"id": "d1"}]})
INSTALL_AND_GENERATE_SCRIPT = """
import json, sys
import modelport as mp
config = {"install_plugins": True, "plugin": [sys.argv[2]]}
initial_error = mp.LLM(mp.layers.live(), sys.argv[1]).prepare("Ping.").failure()
reply = mp.unwrap(mp.LLM(mp.layers.live(config), sys.argv[1]).generate("Ping."))
print(json.dumps([initial_error.kind, reply.text]))
"""


def respond_with_deltas(*deltas, finish_reason="stop"):
    choices = [{"index": 0, "delta": delta, "finish_reason": ""} for delta in deltas]
    choices[-1]["finish_reason"] = finish_reason
    events = [{"request_id": "r1", "final_result": {"choices": [choice]}} for choice in choices]
    events[-1]["final_result"]["usage"] = {"prompt_tokens": 9, "completion_tokens": 2}
    return respond_with_chunks(
        encode_sse({"request_id": "r1", "intermediate_results": {}}, *events), b"data: [DONE]\n\n"
    )


def build_service_key(url):
    return json.dumps(
        {"clientid": "id", "clientsecret": "client-secret", "url": url, "serviceurls": {"AI_API_URL": url}}
    )


def create_client(service_key):
    plugin = runpy.run_path(str(PACKAGE_PATH / "modelport_sap_ai_core.py"))["PLUGIN"]
    layer = mp.layers.isolated(env={"AICORE_SERVICE_KEY": service_key})
    return mp.LLM(evolve(layer, plugins=mp.FixedPlugins([plugin])), SAP_MODEL_NAME)


def get_stock(item: str) -> str:
    """Return the stock level of an item."""
    return "7"


def test_tool_loop_fetches_token_once_and_replays_signed_reasoning():
    tool_call = {
        "index": 0,
        "id": "c1",
        "type": "function",
        "function": {"name": "get_stock", "arguments": '{"item":"a"}'},
    }
    reasoning_blocks = [{"content": "Check.", "signature": "signed"}]
    tool_call_response = respond_with_deltas(
        {"reasoning_content": reasoning_blocks}, {"tool_calls": [tool_call]}, finish_reason="tool_calls"
    )
    with (
        Server(
            TOKEN_RESPONSE,
            DEPLOYMENTS_RESPONSE,
            tool_call_response,
            respond_with_deltas({"content": "Seven."}),
        ) as server,
        create_client(build_service_key(server.url)) as llm,
    ):
        run = mp.unwrap(llm.run(mp.Request("Count {{?item}}.", tools=[get_stock])))
    assert (run.messages[-1].text, run.usage.output) == ("Seven.", 4)
    token_request, deployments_request, first_request, second_request = server.requests
    assert (token_request.path, parse_qs(token_request.body.decode())["grant_type"]) == (
        "/oauth/token",
        ["client_credentials"],
    )
    assert deployments_request.path == "/v2/lm/deployments?scenarioId=orchestration&status=RUNNING"
    assert first_request.path == "/v2/inference/deployments/d1/v2/completion"
    assert first_request.headers["authorization"] == "Bearer access-token"
    assert first_request.headers["ai-resource-group"] == "default"
    templating_config = first_request.json["config"]["modules"]["prompt_templating"]
    assert templating_config["model"]["name"] == "anthropic--claude-4.5-sonnet"
    assert templating_config["prompt"]["tools"][0]["function"]["name"] == "get_stock"
    assert templating_config["prompt"]["template"] == [{"role": "user", "content": "{{?text0}}"}]
    assert first_request.json["placeholder_values"] == {"text0": "Count {{?item}}."}
    assert second_request.json["messages_history"][-1]["reasoning_content"] == reasoning_blocks


@pytest.mark.parametrize(
    ("responses", "expected_message"),
    [
        (
            [respond_with_body({"error": "invalid_client", "error_description": "client-secret"}, 401)],
            "invalid_client",
        ),
        (
            [TOKEN_RESPONSE, respond_with_body({"count": 0, "resources": []})],
            "no running orchestration deployment",
        ),
        (
            [
                TOKEN_RESPONSE,
                DEPLOYMENTS_RESPONSE,
                respond_with_chunks(encode_sse({"error": {"code": 400, "message": "Filtered."}})),
            ],
            "Filtered.",
        ),
    ],
)
def test_error_includes_cause_and_omits_client_secret(responses, expected_message):
    with Server(*responses) as server, create_client(build_service_key(server.url)) as llm:
        error = llm.generate(mp.Request("Ping.", retries=0)).failure()
    assert expected_message in str(error)
    assert "client-secret" not in str(error)


def test_malformed_service_key_returns_auth_error():
    assert isinstance(create_client("not json").prepare("Ping.").failure(), mp.AuthError)


def test_plugin_is_installed_on_demand(tmp_path):
    wheel_path = build_wheel(PACKAGE_PATH, tmp_path)
    python_path, env = create_offline_venv(tmp_path)
    command = [
        python_path,
        "-c",
        INSTALL_AND_GENERATE_SCRIPT,
        SAP_MODEL_NAME,
        f"modelport-sap-ai-core @ {wheel_path.as_uri()}",
    ]
    with Server(
        TOKEN_RESPONSE, DEPLOYMENTS_RESPONSE, respond_with_deltas({"content": "po"}, {"content": "ng"})
    ) as server:
        env["AICORE_SERVICE_KEY"] = build_service_key(server.url)
        process = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == ["init_error", "pong"]
