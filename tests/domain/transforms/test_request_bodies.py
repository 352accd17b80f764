import json

import pytest

import modelport as mp
from tests.support.calls import API_KEY, get_request_body, make_custom_layer

API_KEY_ENV = dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"], API_KEY)
ISOLATED_LAYER = mp.layers.isolated(env=API_KEY_ENV)


def test_claude_request_has_thinking_budget_without_temperature():
    request = mp.Request("Hi", model="anthropic/claude-sonnet-4-5", variant="high", temperature=0)
    with mp.LLM(ISOLATED_LAYER) as llm:
        prepared_request = mp.unwrap(llm.prepare(request))
    body = json.loads(prepared_request.body)
    assert (body["thinking"], body["max_tokens"]) == ({"type": "enabled", "budget_tokens": 16_000}, 48_000)
    assert "temperature" not in body
    assert [change.rule for change in prepared_request.changes] == ["sampling"]


def test_request_body_has_only_the_selected_provider_options():
    options = {"openai": {"textVerbosity": "low"}, "google": {"thinkingConfig": {"thinkingBudget": 0}}}
    openai_body = get_request_body(ISOLATED_LAYER, mp.Request("Hi", model="openai/gpt-5", options=options))
    gemini_body = get_request_body(
        ISOLATED_LAYER, mp.Request("Hi", model="google/gemini-2.5-flash", options=options)
    )
    assert openai_body["text"] == {"verbosity": "low"}
    assert gemini_body["generationConfig"]["thinkingConfig"] == {"thinkingBudget": 0}
    assert {"openai", "google"}.isdisjoint([*openai_body, *gemini_body])


@pytest.mark.parametrize("request_fields", [{"temperature": float("nan")}, {"variant": "unknown"}])
def test_invalid_settings_fail_before_request(request_fields):
    with mp.LLM(make_custom_layer()) as llm:
        assert isinstance(llm.generate(mp.Request("Hi", **request_fields)).failure(), mp.InvalidRequest)


def test_claude_forbids_additional_properties_only_in_output_schema():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    tools = [mp.Tool("count", "Counts.", schema)]
    body = get_request_body(
        ISOLATED_LAYER, mp.Request("Hi", model="anthropic/claude-sonnet-4-5", tools=tools, output=schema)
    )
    assert body["tools"][0]["input_schema"] == schema
    assert body["output_config"]["format"]["schema"]["additionalProperties"] is False
