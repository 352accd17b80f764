"""The portable settings and `--base-url` in `run`, `explain` and `batch`."""

import json

import pytest

import modelport as mp
from tests.cli.commands import echo_prompt, invoke_cli
from tests.support.server import Server


def test_run_sends_stop_and_seed_to_the_base_url():
    layer = mp.layers.isolated(catalog={})
    with Server(echo_prompt) as server:
        url = f"{server.url}/v1"
        result = invoke_cli(
            layer, "run", "Hi", "-m", "own/m", "--base-url", url, "--stop", "END", "--seed", 0
        )
    assert (result.status, result.stdout) == (0, "Re: Hi\n")
    body = next(request.json for request in server.requests if request.body)
    assert (body["stop"], body["seed"]) == (["END"], 0)


def test_base_url_requires_a_model_and_a_valid_url():
    layer = mp.layers.isolated(catalog={})
    assert "requires --model" in invoke_cli(layer, "explain", "Hi", "--base-url", "http://127.0.0.1:9").stderr
    assert "base_url" in invoke_cli(layer, "explain", "Hi", "-m", "own/m", "--base-url", "no url").stderr


def test_explain_applies_the_reasoning_level_and_the_cache_setting():
    layer = mp.layers.isolated(env={"ANTHROPIC_API_KEY": "test-key"})
    options = ("-m", "anthropic/claude-sonnet-4-5", "--reasoning-level", "high", "--cache", "off", "--json")
    result = invoke_cli(layer, "explain", "Hi", *options)
    assert result.rows[0]["body"]["thinking"]["type"] == "enabled"
    assert "cache_control" not in result.stdout


def test_batch_row_overrides_the_commands_settings(tmp_path):
    row = {"prompt": "a", "stop": ["END"], "seed": 7, "cache": False}
    input_path = tmp_path / "rows.jsonl"
    input_path.write_text(json.dumps(row))
    with Server(echo_prompt) as server:
        result = invoke_cli(server, "batch", input_path, "--seed", 1)
    assert (result.status, "not sent" in result.stderr) == (0, False)
    assert (server.requests[0].json["stop"], server.requests[0].json["seed"]) == (["END"], 7)


@pytest.mark.parametrize("seed", [2**63 - 1, str(2**53 + 1)])
def test_batch_row_sends_a_64_bit_seed_without_rounding(tmp_path, seed):
    input_path = tmp_path / "rows.jsonl"
    input_path.write_text(json.dumps({"messages": [{"role": "user", "content": "a"}], "seed": seed}))
    with Server(echo_prompt) as server:
        assert invoke_cli(server, "batch", input_path).status == 0
    assert server.requests[0].json["seed"] == int(seed)
