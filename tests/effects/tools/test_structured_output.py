import dataclasses
import json
import subprocess
import sys
from decimal import Decimal
from typing import Literal

import attrs
import pydantic
import pytest

import modelport as mp
from tests.support.calls import (
    CALL_FUNCTIONS,
    ScriptedTransport,
    call_sync,
    get_request_body,
    make_custom_layer,
)
from tests.support.turns import (
    FINAL_TURN,
    RUN_FUNCTIONS,
    encode_turn,
    get_tool_results,
    make_scripted_layer,
    run_loop_sync,
)

CITY_OUTPUT = {"name": "Paris", "population": 2}


@attrs.frozen
class City:
    name: str
    population: int = attrs.field(validator=attrs.validators.ge(0))


@dataclasses.dataclass
class DataclassCity:
    name: str
    population: int


class PydanticCity(pydantic.BaseModel):
    name: str
    population: int


@dataclasses.dataclass
class Node:
    children: list["Node"]


def encode_output_turn(arguments):
    return encode_turn(("structured_output", arguments))


def generate_output(output, *turns, **fields):
    layer, transport = make_scripted_layer(*turns)
    return call_sync(layer, mp.Request("Go.", output=output, **fields))[1], transport


def make_openai_layer(*turns):
    config = {"model": "openai/gpt-4.1", "provider": {"openai": {"protocol": "openai-chat"}}}
    transport = ScriptedTransport(*turns)
    return mp.layers.isolated(config, {"OPENAI_API_KEY": "key"}, transport=transport), transport


def get_population(city: str) -> int:
    return 2


@pytest.mark.parametrize(
    ("output", "arguments", "expected"),
    [
        (City, CITY_OUTPUT, City(**CITY_OUTPUT)),
        (DataclassCity, CITY_OUTPUT, DataclassCity(**CITY_OUTPUT)),
        (PydanticCity, CITY_OUTPUT, PydanticCity(**CITY_OUTPUT)),
        (PydanticCity.model_json_schema(), CITY_OUTPUT, CITY_OUTPUT),
        (Node, {"children": [{"children": []}]}, Node([Node([])])),
        (list[PydanticCity], {"value": [CITY_OUTPUT]}, [PydanticCity(**CITY_OUTPUT)]),
        (Literal["yes", "no"], {"value": "no"}, "no"),
        (City | None, {"value": None}, None),
        ({"type": "array", "items": {"$ref": "#"}}, {"value": [[], [[]]]}, [[], [[]]]),
        ({"$ref": "#/$defs/n", "$defs": {"n": {"type": "integer"}}}, {"value": 0}, 0),
    ],
)
def test_output_is_converted_to_requested_type(output, arguments, expected):
    result, transport = generate_output(output, encode_output_turn(arguments))
    actual = mp.unwrap(result).output
    assert (actual, type(actual)) == (expected, type(expected))
    (body,) = transport.bodies
    assert body["tools"][0]["function"]["parameters"]["type"] == "object"
    assert [declaration["function"]["name"] for declaration in body["tools"]] == ["structured_output"]
    assert body["tool_choice"] == "required"


@pytest.mark.parametrize("call_model", CALL_FUNCTIONS)
def test_output_tool_call_is_converted_to_text(call_model):
    layer, _ = make_scripted_layer(encode_output_turn(CITY_OUTPUT))
    events, result = call_model(layer, mp.Request("Go.", output=City))
    reply = mp.unwrap(result)
    expected_types = ["step-start", "text-start", "text-delta", "text-end", "step-finish", "finish"]
    assert [event.type for event in events] == expected_types
    assert (reply.tool_calls, reply.finish, events[-2].reason) == ((), "stop", "stop")
    assert reply.text == events[2].text == json.dumps(CITY_OUTPUT)
    assert mp.unwrap(mp.LLM(layer).prepare([mp.user("Go."), reply.message, mp.user("More.")])).changes == ()


def test_native_structured_output_adds_no_tool():
    layer, transport = make_openai_layer(
        encode_turn(("get_population", {"city": "Paris"})), encode_turn(text=json.dumps(CITY_OUTPUT))
    )
    completed_run = mp.unwrap(run_loop_sync(layer, mp.Request("Go.", output=City, tools=[get_population])))
    assert completed_run.reply.output == City(**CITY_OUTPUT)
    for body in transport.bodies:
        assert [declaration["function"]["name"] for declaration in body["tools"]] == ["get_population"]
        assert body["response_format"]["json_schema"]["schema"]["required"] == ["name", "population"]


@pytest.mark.parametrize("output", [dict[str, int], Node, {"type": "object"}])
def test_schema_unsupported_by_constrained_decoding_uses_output_tool(output):
    body = get_request_body(make_openai_layer()[0], mp.Request("Go.", output=output))
    assert ("response_format" in body, body["tools"][0]["function"]["name"]) == (False, "structured_output")


@pytest.mark.parametrize("run_loop", RUN_FUNCTIONS)
def test_output_is_accepted_only_after_other_tool_results(run_loop):
    premature_output_turn = encode_turn(
        ("structured_output", {"name": "Paris", "population": 0}), ("get_population", {"city": "Paris"})
    )
    layer, transport = make_scripted_layer(premature_output_turn, encode_output_turn(CITY_OUTPUT))
    completed_run = mp.unwrap(run_loop(layer, mp.Request("Go.", output=City, tools=[get_population])))
    assert (completed_run.reply.output, get_tool_results(completed_run.messages), completed_run.usage) == (
        City(**CITY_OUTPUT),
        ["2"],
        mp.Usage(20, 10),
    )
    assert [body["tool_choice"] for body in transport.bodies] == ["required", "required"]


def test_other_tool_calls_are_returned_to_caller_outside_loop():
    reply = mp.unwrap(
        generate_output(City, encode_turn(("get_population", {"city": "Paris"})), tools=[get_population])[0]
    )
    assert (reply.output, [call.name for call in reply.tool_calls]) == (None, ["get_population"])


@pytest.mark.parametrize(
    "reply_template",
    [
        "%s",
        "Here:\n```json\n%s\n```\nAnything {else}?",
        "```\r\n%s\r\n```",
        "The answer is %s.",
        '<think>Perhaps {"name": "Lyon", "population": 1}</think>%s',
    ],
)
def test_json_in_text_reply_is_accepted(reply_template):
    assert mp.unwrap(
        generate_output(City, encode_turn(text=reply_template % json.dumps(CITY_OUTPUT)))[0]
    ).output == City(**CITY_OUTPUT)


def test_output_is_parsed_from_last_text_block():
    blocks = [
        {"type": "text", "text": json.dumps({**CITY_OUTPUT, "population": population})}
        for population in (1, 2)
    ]
    transport = ScriptedTransport({"type": "message", "content": blocks, "stop_reason": "end_turn"})
    _, result = call_sync(make_custom_layer("anthropic-messages", transport), mp.Request("Go.", output=City))
    assert (mp.unwrap(result).output, len(transport.requests)) == (City(**CITY_OUTPUT), 1)


def test_text_reply_may_omit_wrapper_object():
    assert mp.unwrap(generate_output(list[int], encode_turn(text="[1, 2]"))[0]).output == [1, 2]


def test_schema_is_in_prompt_for_model_without_tools():
    layer, transport = make_scripted_layer(
        encode_turn(text=json.dumps(CITY_OUTPUT)), model_config={"tool_call": False}
    )
    assert mp.unwrap(call_sync(layer, mp.Request("Go.", output=City))[1]).output == City(**CITY_OUTPUT)
    (body,) = transport.bodies
    assert ("tools" in body, '"required":["name","population"]' in body["messages"][0]["content"]) == (
        False,
        True,
    )


def test_thinking_model_receives_instruction_instead_of_forced_tool():
    layer = mp.layers.isolated(env={"ANTHROPIC_API_KEY": "key"})
    request = mp.Request("Go.", model="anthropic/claude-sonnet-4-5", variant="high", output=dict[str, int])
    body = get_request_body(layer, request)
    assert body.get("tool_choice", {"type": "auto"})["type"] == "auto"
    assert (body["thinking"]["type"], "structured_output" in json.dumps(body["system"])) == ("enabled", True)


@pytest.mark.parametrize(
    ("invalid_turn", "expected_message"),
    [
        (encode_output_turn({"name": "Paris"}), '"population" is a required property'),
        (encode_output_turn({"name": "Paris", "population": -1}), "must be >= 0"),
        (encode_output_turn('{"name": '), "not valid JSON"),
        (encode_output_turn('{"name": NaN}'), "not valid JSON"),
        (encode_turn(text=json.dumps(CITY_OUTPUT), finish="length"), "cut off"),
        (
            encode_turn(
                ("structured_output", CITY_OUTPUT), ("structured_output", {**CITY_OUTPUT, "population": 3})
            ),
            "several calls",
        ),
        (encode_turn(("nope", {})), "no tool named"),
        (FINAL_TURN, "not valid JSON"),
    ],
)
def test_invalid_output_is_retried_and_correction_is_counted(invalid_turn, expected_message):
    result, transport = generate_output(City, invalid_turn, encode_output_turn(CITY_OUTPUT))
    reply = mp.unwrap(result)
    assert (reply.output, reply.usage, reply.cost) == (City(**CITY_OUTPUT), mp.Usage(20, 10), Decimal("0.04"))
    assert expected_message in transport.bodies[1]["messages"][-1]["content"]


def test_invalid_output_fails_after_two_corrections():
    result, transport = generate_output(City, encode_output_turn({"name": 1}))
    error = result.failure()
    assert (type(error), len(transport.requests), error.partial.usage) == (
        mp.InvalidOutput,
        3,
        mp.Usage(30, 15),
    )
    assert "is not of type" in str(error)
    assert [message.role for message in error.messages] == ["user", "assistant"] * 3


def test_refusal_is_not_retried():
    result, transport = generate_output(City, encode_turn(text="I cannot.", finish="content_filter"))
    assert ("returned a refusal. I cannot." in str(result.failure()), len(transport.requests)) == (True, 1)


@pytest.mark.parametrize(
    "output", ["json", [City], City("a", 1), {"name": "string"}, {"type": "str"}, {"a": str}]
)
def test_invalid_output_type_is_rejected_before_request(output):
    result, transport = generate_output(output, FINAL_TURN)
    assert (type(result.failure()), transport.requests) == (mp.InvalidRequest, [])


def test_prepare_does_not_import_validator_or_pydantic():
    script = (
        "import sys, modelport as mp\n"
        "def add(a: int): ...\n"
        "llm = mp.LLM(mp.layers.isolated(env={'OPENAI_API_KEY': 'k'}))\n"
        "mp.unwrap(llm.prepare(mp.Request('Go.', tools=[add], output=list[int])))\n"
        "print({'pydantic', 'jsonschema_rs'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_empty_object_without_argument_deltas_is_returned_as_text():
    with mp.LLM(make_scripted_layer(encode_turn(("structured_output", "")))[0]) as llm:
        stream = llm.stream(mp.Request("Go.", output={"type": "object"}))
        assert list(stream.partial_output()) == [{}]
        reply = mp.unwrap(stream.result())
    assert (reply.text, reply.output) == ("{}", {})
