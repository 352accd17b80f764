"""Gemini and Cohere over real sockets, against the third-party mock server aimock."""

import pytest

import modelport as mp
from tests.support.real_servers import WEATHER_TOOL, get_text_deltas, make_layer, make_provider_config

GEMINI_MODEL = "gemini/gemini-2.5-flash"


@pytest.fixture(params=[GEMINI_MODEL, "cohere/command-a"])
def model(request):
    return request.param


@pytest.fixture
def layer(aimock_url):
    return make_layer(
        gemini=make_provider_config("gemini", f"{aimock_url}/v1beta", {"gemini-2.5-flash": {}}),
        cohere=make_provider_config("cohere-chat", f"{aimock_url}/v2", {"command-a": {}}),
    )


def test_text_streams_in_deltas(layer, call_model, model):
    events, result = call_model(layer, mp.Request("greet me", model=model))
    reply = mp.unwrap(result)
    assert reply.text == "Bonjour à tous, 世界! This reply is long enough for several chunks."
    assert reply.finish == "stop"
    assert len(get_text_deltas(events)) > 1


def test_gemini_reasoning_is_separate_from_text(layer, call_model):
    reply = mp.unwrap(call_model(layer, mp.Request("think", model=GEMINI_MODEL))[1])
    assert (reply.reasoning, reply.text) == ("Let me see.", "Yes.")


def test_tool_call_is_fully_decoded(layer, call_model, model):
    reply = mp.unwrap(call_model(layer, mp.Request("weather?", model=model, tools=[WEATHER_TOOL]))[1])
    assert [(tool_call.name, tool_call.input) for tool_call in reply.tool_calls] == [
        ("get_weather", {"city": "Paris"})
    ]
    assert reply.finish == "tool-calls"


def test_server_accepts_tool_result(layer, call_model, model):
    events, result = call_model(layer, mp.Request("weather?", model=model, tools=[WEATHER_TOOL]), max_steps=3)
    assert mp.unwrap(result).text == "It is sunny in Paris."
    assert [event.type for event in events].count("tool-result") == 1


def test_rate_limit_error_includes_server_message(layer, model):
    with mp.LLM(layer) as llm:
        error = llm.generate(mp.Request("busy?", model=model, retries=0)).failure()
    assert (error.status, error.retryable, mp.is_rate_limit(error)) == (429, True, True)
    assert "Slow down, please" in str(error)
