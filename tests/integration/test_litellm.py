"""The LiteLLM proxy, which translates Chat to Anthropic's protocol for aimock."""

import json

import pytest

import modelport as mp
from tests.support.real_servers import WEATHER_TOOL, make_layer, make_provider_config

TOOL_RESULT_REQUEST = mp.Request(
    [
        mp.user("weather?"),
        mp.assistant(mp.ToolCall("call_1", "get_weather", {"city": "Paris"})),
        mp.tool_result("call_1", "Sunny."),
    ]
)


@pytest.fixture
def layer(litellm_url):
    """Return a layer whose provider id and URL do not identify the server as LiteLLM."""
    return make_layer(work=make_provider_config("openai-chat", f"{litellm_url}/v1", {"chat": {}}))


def get_sent_tool_names(llm):
    body = json.loads(mp.unwrap(llm.prepare(TOOL_RESULT_REQUEST)).body)
    return [tool["function"]["name"] for tool in body.get("tools", ())]


def test_proxy_detection_by_response_headers_adds_dummy_tool(layer):
    with mp.LLM(layer) as llm:
        assert get_sent_tool_names(llm) == []
        assert mp.unwrap(llm.generate("think")).reasoning == "Let me see."
        assert get_sent_tool_names(llm) == ["_noop"]
        assert mp.unwrap(llm.generate(TOOL_RESULT_REQUEST)).text == "It is sunny in Paris."


def test_tool_history_without_tools_succeeds_on_first_call(layer, call_model):
    assert mp.unwrap(call_model(layer, TOOL_RESULT_REQUEST)[1]).text == "It is sunny in Paris."


def test_tool_loop_runs_through_proxy(layer, call_model):
    events, result = call_model(layer, mp.Request("weather?", tools=[WEATHER_TOOL]), max_steps=3)
    assert [event.input for event in events if event.type == "tool-call"] == [{"city": "Paris"}]
    assert mp.unwrap(result).text == "It is sunny in Paris."


def test_rate_limit_is_detected_through_proxy(layer):
    with mp.LLM(layer) as llm:
        error = llm.generate(mp.Request("busy?", retries=0)).failure()
    assert (error.status, mp.is_rate_limit(error)) == (429, True)
    assert "Slow down, please" in str(error)
