import json

import attrs
import pytest

import modelport as mp
from tests.support.calls import CALL_FUNCTIONS, get_request_body, make_custom_layer
from tests.support.turns import FINAL_TURN, make_scripted_layer


def get_system_prompts(body):
    return [message["content"] for message in body["messages"] if message["role"] == "system"]


def test_agent_prompt_replaces_base_prompt():
    layer_with_base_prompt = attrs.evolve(
        make_custom_layer(), base_prompt=lambda model: f"Base for {model.id}."
    )
    request = mp.Request("Hi", system=["One.", " ", "Two."])
    assert get_system_prompts(get_request_body(make_custom_layer(), "Hi")) == []
    assert get_system_prompts(get_request_body(layer_with_base_prompt, request)) == [
        "Base for m.\nOne.\nTwo."
    ]
    assert get_system_prompts(
        get_request_body(layer_with_base_prompt, attrs.evolve(request, agent=mp.Agent(prompt="Own.")))
    ) == ["Own.\nOne.\nTwo."]


@pytest.mark.parametrize("call_model", CALL_FUNCTIONS)
def test_hooks_run_in_order_and_modify_request(call_model):
    async def append_prompt(context, system):
        return [*system, f"For {context.model.id}."]

    layer, transport = make_scripted_layer(FINAL_TURN)
    hooks = [
        mp.Hooks(system=append_prompt, headers=lambda context, headers: {"X-Run": "1"}),
        mp.Hooks(
            system=lambda context, system: [*system, "Last."],
            params=lambda context, settings: attrs.evolve(settings, max_output_tokens=77),
            headers=lambda context, headers: {**headers, "x-seen": headers["x-run"]},
        ),
    ]
    call_model(attrs.evolve(layer, hooks=hooks), mp.Request("Hi", system="First."))
    (sent_request,) = transport.requests
    body = json.loads(sent_request.content)
    assert "\n".join(get_system_prompts(body)).split("\n")[-2:] == ["For m.", "Last."]
    assert (body["max_tokens"], sent_request.headers["x-run"], sent_request.headers["x-seen"]) == (
        77,
        "1",
        "1",
    )


@pytest.mark.parametrize(
    ("hooks", "expected_message"),
    [
        (mp.Hooks(system=lambda context, system: 1 / 0), "raised ZeroDivisionError"),
        (mp.Hooks(system=lambda context, system: None), "must return a list of strings"),
        (mp.Hooks(params=lambda context, settings: {"temperature": 1}), "must return Settings"),
        (mp.Hooks(params=lambda context, settings: mp.Settings(temperature="1")), "must return Settings"),
        (mp.Hooks(headers=lambda context, headers: {"x": 1}), "must return a dict of strings"),
    ],
)
def test_failing_hook_returns_typed_error_before_request(hooks, expected_message):
    layer, transport = make_scripted_layer(FINAL_TURN)
    error = mp.LLM(attrs.evolve(layer, hooks=[hooks])).generate("Hi").failure()
    assert (type(error), expected_message in str(error), transport.requests) == (mp.InvalidRequest, True, [])
