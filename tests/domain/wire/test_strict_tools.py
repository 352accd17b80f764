"""The encoding of a tool's `strict` flag in OpenAI's two protocols."""

import json

import pytest

import modelport as mp

OPEN_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CLOSED_SCHEMA = {**OPEN_SCHEMA, "required": ["city"], "additionalProperties": False}


@pytest.mark.parametrize("model_ref", ["openai/gpt-4.1", "deepseek/deepseek-chat"])
def test_strict_is_sent_only_if_requested_and_supported_by_schema(model_ref):
    llm = mp.LLM(mp.layers.isolated(env={"OPENAI_API_KEY": "key", "DEEPSEEK_API_KEY": "key"}), model_ref)

    def encode_strict_flag(schema, is_strict):
        tool = {
            "type": "function",
            "function": {"name": "weather", "parameters": schema, "strict": is_strict},
        }
        (declaration,) = json.loads(mp.unwrap(llm.prepare(mp.Request("Hello", tools=[tool]))).body)["tools"]
        return declaration.get("function", declaration).get("strict", False)

    cases = [(CLOSED_SCHEMA, False), (CLOSED_SCHEMA, True), (OPEN_SCHEMA, True), (CLOSED_SCHEMA, False)]
    assert [encode_strict_flag(*case) for case in cases] == [False, True, False, False]
