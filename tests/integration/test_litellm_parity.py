"""The LiteLLM-compatible module, compared with LiteLLM and as its replacement in mini-swe-agent."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import Server, respond_with_body, respond_with_chunks
from tests.support.streams import anthropic_messages, openai_chat

LITELLM_PYTHON_PATH = Path(__file__).parents[2] / ".servers/litellm/env/bin/python"
INSTALL_ALIAS_SOURCE = "from modelport.integrations import litellm\nlitellm.install_alias()\n"
OFFLINE_VARIABLES = {
    **dict.fromkeys(("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"), "True"),
    **dict.fromkeys(("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"), "true"),
    **dict.fromkeys(("MODELPORT_DISABLE_MODELS_FETCH", "HF_HUB_OFFLINE", "MSWEA_SILENT_STARTUP"), "1"),
}
REPLY_BY_PROMPT = {
    "return-text": {"text": ["Héllo", " there"]},
    "call-tool": {"reasoning": ["Hm."], "calls": [("call_1", "look", ['{"city"', ': "Oslo"}'])]},
}

PARITY_PROGRAM = """
import json, sys
import litellm

def describe_response(response):
    choice, usage = response.choices[0], response["usage"]
    message = choice.message
    return {
        "object": response.object,
        "finish_reason": choice.finish_reason,
        "message": [message.role, message.content or None, message.get("reasoning_content") or None],
        "thinking_blocks": message.get("thinking_blocks") or None,
        "calls": [
            [call.id, call.type, call["function"]["name"], json.loads(call.function.arguments)]
            for call in message.tool_calls or ()
        ],
        "usage": [usage.prompt_tokens, usage.completion_tokens, usage.total_tokens],
        "cached_tokens": usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens or 0,
        "keys": sorted({"id", "created", "model", "choices", "usage"} & response.model_dump().keys()),
    }

def describe_call(model, prompt, stream):
    messages = [{"role": "user", "content": prompt}]
    response = litellm.completion(
        model, messages, api_base=sys.argv[1], api_key="test-key", max_retries=0,
        tools=[{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}],
        **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
    )
    if stream:
        response = litellm.stream_chunk_builder(list(response), messages)
    return describe_response(response) | {"cost": round(litellm.completion_cost(response, model), 10)}

results = {}
for model in ("claude-sonnet-4-6", "openai/gpt-4.1"):
    for prompt in ("return-text", "call-tool", "fail-401", "fail-404", "fail-429", "fail-500"):
        for stream in (False, True):
            try:
                result = describe_call(model, prompt, stream)
            except Exception as error:
                result = [type(error).__name__, error.status_code, error.llm_provider]
            results[f"{model} {prompt} stream={stream}"] = result
    info = litellm.get_model_info(model)
    prices = [info[f"{kind}_cost_per_token"] for kind in ("input", "output")]
    provider = litellm.get_llm_provider(model)[:2]
    results[model] = [provider, info["mode"], prices, litellm.supports_vision(model)]
print(json.dumps(results))
"""

AGENT_PROGRAM = """
import json, sys, yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models import get_model

config = yaml.safe_load((package_dir / "config/mini.yaml").read_text())
config["model"]["model_kwargs"] |= {"api_base": sys.argv[1], "api_key": "test-key"}
model = get_model("anthropic/claude-sonnet-4-5", config["model"])
templates = {key: value for key, value in config["agent"].items() if key.endswith("_template")}
agent = DefaultAgent(model, LocalEnvironment(), step_limit=4, **templates)
print(json.dumps(agent.run("Create greeting.txt.") | {"cost": agent.cost}))
"""


def run_program(python_path, source, server, directory, **env_variables):
    env = {"PATH": os.defpath, "HOME": str(directory), **OFFLINE_VARIABLES, **env_variables}
    process = subprocess.run(
        [python_path, "-c", source, server.url],
        cwd=directory,
        env=env,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def build_response_body(is_anthropic_protocol, text=(), reasoning=(), calls=()):
    """Return the non-streaming response with the content and usage of `encode_reply`."""
    if is_anthropic_protocol:
        thinking_block = {
            "type": "thinking",
            "thinking": "".join(reasoning),
            "signature": anthropic_messages.REASONING_SIGNATURE,
        }
        blocks = [thinking_block] if reasoning else [{"type": "text", "text": "".join(text)}]
        blocks += [
            {"type": "tool_use", "id": call_id, "name": name, "input": json.loads("".join(fragments))}
            for call_id, name, fragments in calls
        ]
        start_message = anthropic_messages.MESSAGE_START_EVENT["message"]
        usage = start_message["usage"] | read_final_usage(anthropic_messages.encode_reply(text=["a"]))
        return start_message | {
            "content": blocks,
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": usage,
        }
    message = {"role": "assistant", "content": "".join(text) or None, "reasoning_content": "".join(reasoning)}
    message["tool_calls"] = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": "".join(fragments)}}
        for call_id, name, fragments in calls
    ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    return openai_chat.CHUNK_ENVELOPE | {
        "object": "chat.completion",
        "choices": [choice],
        "usage": openai_chat.SAMPLE_USAGE,
    }


def read_final_usage(frames):
    return next(
        json.loads(frame.partition(b"data:")[2])["usage"] for frame in frames if b"message_delta" in frame
    )


def handle_request(exchange):
    is_anthropic_protocol = exchange.path.endswith("/messages")
    prompt = exchange.json["messages"][0]["content"]
    prompt = prompt if isinstance(prompt, str) else prompt[0]["text"]
    json_headers = {"content-type": "application/json"}
    if prompt not in REPLY_BY_PROMPT:
        respond_to_request = respond_with_body(
            {"error": {"message": "Rejected."}}, int(prompt[-3:]), json_headers
        )
    elif exchange.json.get("stream"):
        respond_to_request = respond_with_chunks(
            *(anthropic_messages if is_anthropic_protocol else openai_chat).encode_reply(
                **REPLY_BY_PROMPT[prompt]
            )
        )
    else:
        respond_to_request = respond_with_body(
            build_response_body(is_anthropic_protocol, **REPLY_BY_PROMPT[prompt]), headers=json_headers
        )
    respond_to_request(exchange)


@pytest.mark.usefixtures("litellm_url")
def test_module_and_litellm_return_the_same_fields(tmp_path):
    with Server(handle_request) as server:
        expected = run_program(LITELLM_PYTHON_PATH, PARITY_PROGRAM, server, tmp_path)
        actual = run_program(sys.executable, INSTALL_ALIAS_SOURCE + PARITY_PROGRAM, server, tmp_path)
    assert expected["claude-sonnet-4-6 return-text stream=False"]["message"][1] == "Héllo there"
    assert actual == expected


def test_mini_swe_agent_completes_task(mini_swe_agent_directory, tmp_path):
    commands = ("echo hello > greeting.txt", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat greeting.txt")
    scripts = [
        respond_with_chunks(
            *anthropic_messages.encode_reply(
                reasoning=["Hm."], calls=[(f"call_{index}", "bash", [json.dumps({"command": command})])]
            )
        )
        for index, command in enumerate(commands)
    ]
    with Server(*scripts) as server:
        source, packages_directory = (
            INSTALL_ALIAS_SOURCE + AGENT_PROGRAM,
            f"{mini_swe_agent_directory}/packages",
        )
        result = run_program(sys.executable, source, server, tmp_path, PYTHONPATH=packages_directory)
    assert (result["exit_status"], result["submission"]) == ("Submitted", "hello\n")
    assert result["cost"] > 0
    assert (
        server.requests[1].json["messages"][1]["content"][0]["signature"]
        == anthropic_messages.REASONING_SIGNATURE
    )
