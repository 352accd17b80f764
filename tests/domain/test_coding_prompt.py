"""The selection of a prompt by model family in `get_coding_prompt`."""

import json

from attrs import evolve

import modelport as mp


def test_each_model_family_has_a_distinct_prompt():
    model_ids = ["claude-opus-9", "gpt-5-codex", "gpt-4.1", "gpt-5", "gemini-3-pro", "kimi-k2", "qwen3"]
    assert len({mp.get_coding_prompt(f"acme/{name}") for name in model_ids}) == len(model_ids)


def test_family_does_not_depend_on_the_provider():
    assert mp.get_coding_prompt("openrouter/openai/o3") == mp.get_coding_prompt("openai/gpt-4o")
    assert mp.get_coding_prompt("kimi-proxy/qwen3") == mp.get_coding_prompt("ollama/qwen3")


def test_get_coding_prompt_is_accepted_as_layer_base_prompt():
    model_name = "anthropic/claude-sonnet-4-5"
    layer = evolve(mp.layers.isolated(env={"ANTHROPIC_API_KEY": "key"}), base_prompt=mp.get_coding_prompt)
    body = json.loads(mp.unwrap(mp.LLM(layer, model_name).prepare("Ping.")).body)
    assert body["system"][0]["text"] == mp.get_coding_prompt(model_name)
