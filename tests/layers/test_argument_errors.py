"""An invalid argument's error names the parameter, the expected value and the actual value."""

import asyncio

import pytest
from attrs import evolve

import modelport as mp

MODEL_NAME = "openai/gpt-5"


@pytest.fixture
def isolated_layer():
    return mp.layers.isolated(env={"OPENAI_API_KEY": "sk-test"})


@pytest.mark.parametrize(
    ("call_client", "expected_pattern"),
    [
        (lambda llm: llm.search("gpt"), "`query` must be a ModelQuery.* got str"),
        (lambda llm: llm.small_model(5), "`provider` must be a provider id or None, got int"),
        (lambda llm: llm.resolve_provider_id(5), "`name` must be a provider id, got int"),
        (lambda llm: llm.import_keys("auth.json"), "`entries` must be a dict .* got str"),
        (lambda llm: llm.set_key("openai", 5), "`key` must be a str, got int"),
        (lambda llm: llm.set_key("openai", " "), "`key` must be .* got an empty string"),
        (lambda llm: llm.callback("code"), "`authorization` must be the Authorization .* got str"),
        (lambda llm: llm.authorize("github-copilot", method=9), r"`method` .* 0 \(Device code\).* got 9"),
    ],
)
def test_client_method_returns_failure_for_invalid_argument(isolated_layer, call_client, expected_pattern):
    with mp.LLM(isolated_layer) as llm:
        result = call_client(llm)
    with pytest.raises(mp.InvalidRequest, match=expected_pattern):
        mp.unwrap(result)


@pytest.mark.parametrize(
    ("fields", "expected_pattern"),
    [
        ({"system": 5}, "`Request.system` .* got int"),
        ({"parent_session_id": 5}, "`Request.parent_session_id` .* got int"),
        ({"agent": "coder"}, "`Request.agent` must be an Agent or None, got str"),
        ({"agent": mp.Agent(prompt=["Hi"])}, "`Agent.prompt` must be a str or None, got list"),
        ({"options": [1]}, "`options` must be a dict, got list"),
        ({"headers": [1]}, "`headers` must be a dict, got list"),
        ({"tool_switches": ["edit"]}, "`tool_switches` must be a dict, got list"),
        ({"permission": [5]}, "`permission` must contain rules, got int"),
        ({"stop": 5}, "stop sequence must be a non-empty string, got 5"),
        ({"fallbacks": 5}, "`Request.fallbacks` .* got int"),
        ({"top_p": 2}, "`top_p` must be a number from 0 to 1, .* got 2"),
    ],
)
def test_invalid_request_field_is_named_in_error(isolated_layer, fields, expected_pattern):
    with mp.LLM(isolated_layer, model=MODEL_NAME) as llm, pytest.raises(mp.InvalidRequest) as error_info:
        mp.unwrap(llm.prepare(mp.Request("Hello", **fields)))
    assert error_info.match(expected_pattern)


@pytest.mark.parametrize(
    ("services", "expected_pattern"),
    [
        ({"hooks": mp.Hooks()}, "`Layer.hooks` must be a list of Hooks, got Hooks"),
        ({"hooks": [print]}, "`Layer.hooks` must be a list of Hooks, got .*print"),
        ({"base_prompt": "Be brief."}, "`Layer.base_prompt` must be a function or None, got str"),
        ({"plugins": [mp.Plugin(name="acme")]}, "`Layer.plugins` must be .*FixedPlugins.* got list"),
    ],
)
def test_layer_rejects_service_of_wrong_type(isolated_layer, services, expected_pattern):
    with pytest.raises(TypeError, match=expected_pattern):
        evolve(isolated_layer, **services)


@pytest.mark.parametrize(
    ("construct_value", "expected_pattern"),
    [
        (lambda: mp.layers.isolated(env="KEY=value"), "`env` must be a dict .* got str"),
        (lambda: mp.layers.live(project=True), "`project` must be a path or None, got bool"),
        (lambda: mp.FixedPlugins(mp.Plugin(name="acme")), "`plugins` must be a list .* got Plugin"),
        (lambda: mp.FixedPlugins(["acme"]), "item of `plugins` must be a Plugin, got str"),
        (lambda: mp.Plugin(name="acme", packages={"a": 5}), "value of `Plugin.packages` .* Package, got int"),
    ],
)
def test_constructor_rejects_argument_of_wrong_type(construct_value, expected_pattern):
    with pytest.raises(TypeError, match=expected_pattern):
        construct_value()


@pytest.mark.parametrize(
    ("call_function", "expected_pattern"),
    [
        (lambda: mp.dumps(mp.user("Hi")), "`messages` must be a list of messages, got UserMessage"),
        (lambda: mp.to_openai(mp.user("Hi")), "`messages` must be a list of messages, got UserMessage"),
        (lambda: mp.unwrap(mp.from_openai(None)), "`messages` must be a list of dicts, got NoneType"),
        (lambda: mp.unwrap(mp.parse_model(None)), "`name` must be a str, .* got NoneType"),
        (lambda: mp.Tool("read", "", {}, subject=5), "`subject` must contain argument names, got 5"),
    ],
)
def test_function_rejects_argument_of_wrong_type(call_function, expected_pattern):
    with pytest.raises(mp.InvalidRequest, match=expected_pattern):
        call_function()


def test_unwrap_of_coroutine_reports_missing_await():
    coroutine = asyncio.sleep(0)
    with pytest.raises(TypeError, match=r"`result` must be a Result, got coroutine\. Await"):
        mp.unwrap(coroutine)
    coroutine.close()


def test_message_accepts_a_single_part_and_rejects_other_values():
    assert mp.UserMessage(mp.Text("Hi")) == mp.user("Hi")
    with pytest.raises(mp.InvalidRequest, match=r"parts must be .* got int"):
        mp.UserMessage(5)


def test_boolean_token_budget_is_rejected():
    assert "positive integer, got True" in str(mp.trim_history("Hi", max_input_tokens=True).failure())
