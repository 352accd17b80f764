"""The mistral.rs arguments that are built from an encoded request."""

import json

import jsonschema_rs
import pytest

import modelport as mp
from modelport.adapters.local.chat import build_engine_arguments, parse_chat_request
from tests.support.calls import get_request_body, make_custom_layer
from tests.support.real_servers import WEATHER_TOOL

CLOCK_TOOL = mp.Tool("clock", "The time.", {"type": "object", "properties": {}})
TOOL_CALL_HISTORY = [
    mp.user("Weather?"),
    mp.assistant(mp.ToolCall("c1", "get_weather", {"city": "Paris"})),
    mp.tool_result("c1", "Sunny."),
]


def get_engine_arguments(request, template_has_tools=False):
    body = json.dumps(get_request_body(make_custom_layer(), request)).encode()
    return build_engine_arguments(parse_chat_request(body), template_has_tools=template_has_tools)


def test_sampling_and_stop_sequences_are_passed_to_engine():
    request = mp.Request("Hi", top_p=0.5, max_output_tokens=7, options={"stop": "END", "min_p": 0.1})
    assert get_engine_arguments(request) == {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 7,
        "top_p": 0.5,
        "min_p": 0.1,
        "stop_seqs": ["END"],
    }


def test_template_without_tool_support_receives_tools_as_text():
    system_message, *turns = get_engine_arguments(
        mp.Request(TOOL_CALL_HISTORY, system="Be brief.", tools=[WEATHER_TOOL])
    )["messages"]
    assert '"name":"get_weather"' in system_message["content"]
    assert system_message["content"].endswith("Be brief.")
    assert turns[1:] == [
        {"role": "assistant", "content": '{"name": "get_weather", "arguments": {"city":"Paris"}}'},
        {"role": "user", "content": "Tool result: Sunny."},
    ]


def test_template_with_tool_support_receives_tool_schemas():
    engine_arguments = get_engine_arguments(
        mp.Request(TOOL_CALL_HISTORY, tools=[WEATHER_TOOL]), template_has_tools=True
    )
    assert [message["role"] for message in engine_arguments["messages"]] == ["user", "assistant", "tool"]
    assert engine_arguments["messages"][1]["content"] == ""
    assert json.loads(engine_arguments["tool_schemas"][0])["function"]["name"] == "get_weather"


@pytest.mark.parametrize(("choice", "allowed_names"), [("required", [True, True]), ("clock", [False, True])])
def test_forced_tool_call_is_encoded_as_grammar(choice, allowed_names):
    grammar = json.loads(
        get_engine_arguments(mp.Request("Hi", tools=[WEATHER_TOOL, CLOCK_TOOL], tool_choice=choice))[
            "grammar"
        ]
    )
    calls = [{"name": "get_weather", "arguments": {"city": "Paris"}}, {"name": "clock", "arguments": {}}]
    assert [jsonschema_rs.is_valid(grammar, call) for call in calls] == allowed_names
    assert not jsonschema_rs.is_valid(grammar, {"name": "get_weather", "arguments": {}})


def test_tool_choice_none_omits_tools():
    engine_arguments = get_engine_arguments(mp.Request("Hi", tools=[WEATHER_TOOL], tool_choice="none"))
    assert {"tool_schemas", "grammar"}.isdisjoint(engine_arguments)


def test_image_input_is_rejected():
    body = {"model": "m", "messages": [{"role": "user", "content": [{"type": "image_url"}]}]}
    with pytest.raises(mp.InvalidRequest, match="only text"):
        parse_chat_request(json.dumps(body).encode())


def test_grammar_preserves_recursive_schema_references():
    tree_tool = mp.Tool("tree", "A tree.", {"type": "object", "properties": {"child": {"$ref": "#"}}})
    grammar = json.loads(
        get_engine_arguments(mp.Request("Hi", tools=[CLOCK_TOOL, tree_tool], tool_choice="required"))[
            "grammar"
        ]
    )
    assert jsonschema_rs.is_valid(grammar, {"name": "tree", "arguments": {"child": {"child": {}}}})
    assert not jsonschema_rs.is_valid(grammar, {"name": "tree", "arguments": {"child": {"child": 1}}})
