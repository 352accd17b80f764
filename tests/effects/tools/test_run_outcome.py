"""Incomplete replies, the totals on errors, and the cost limit."""

import pickle
from decimal import Decimal

import attrs
import pytest

import modelport as mp
from modelport.testing import Call, HttpError, ScriptedModel, Stop
from tests.support.calls import encode_sse
from tests.support.turns import (
    FINAL_TURN,
    encode_turn,
    get_tool_results,
    make_scripted_layer,
    parametrize_run_functions,
    run_loop_sync,
)

MODEL_NAME = "anthropic/claude-sonnet-4-5"
# 0.315 USD on MODEL_NAME.
BILLED_TURN = [Call("get_time"), mp.Usage(input=100_000, output=1000)]
FAILED_ATTEMPT_BODY = encode_sse(
    {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 0}},
    {"error": {"message": "Overloaded.", "code": 503}},
)


def get_time() -> str:
    return "12:00"


def build_request(**fields):
    return mp.Request("Go.", tools=[get_time], **fields)


@parametrize_run_functions
@pytest.mark.parametrize(
    ("text", "finish_reason", "expected"),
    [
        ("The first half", "length", "length"),
        ("", "length", "length"),
        ("I cannot.", "content_filter", "content-filter"),
        ("", "stop", "empty"),
        (" \n", "stop", "empty"),
        ("Done.", "stop", None),
    ],
)
def test_incomplete_final_reply_sets_stopped(run_loop, text, finish_reason, expected):
    layer, _ = make_scripted_layer(encode_turn(text=text, finish=finish_reason))
    assert mp.unwrap(run_loop(layer, build_request())).stopped == expected


@parametrize_run_functions
def test_filtered_reply_executes_no_tool_and_history_can_continue(run_loop):
    layer, transport = make_scripted_layer(encode_turn(("get_time", {}), finish="content_filter"), FINAL_TURN)
    stopped_run = mp.unwrap(run_loop(layer, build_request()))
    assert (stopped_run.stopped, stopped_run.pending) == ("content-filter", ())
    assert get_tool_results(stopped_run.messages) == ["!This call was interrupted, and gave no result."]
    assert mp.unwrap(run_loop(layer, mp.Request(stopped_run.messages, tools=[get_time]))).stopped is None
    assert [message["role"] for message in transport.bodies[1]["messages"]] == ["user", "assistant", "tool"]


@parametrize_run_functions
def test_error_finish_fails_run_and_executes_no_tool(run_loop):
    model = ScriptedModel([*BILLED_TURN, Stop("error")], then="Done.")
    error = run_loop(model.layer(), build_request(model=MODEL_NAME, retries=0)).failure()
    assert (type(error), error.partial.finish, error.cost) == (mp.APIError, "error", Decimal("0.315"))
    assert get_tool_results(error.messages) == ["!This call was interrupted, and gave no result."]


@pytest.mark.parametrize("finish_reason", ["content-filter", "error", "length"])
def test_valid_json_in_incomplete_reply_is_not_output(finish_reason):
    model = ScriptedModel(then=['{"value": 12}', Stop(finish_reason)])
    with mp.LLM(model.layer(), model=MODEL_NAME) as llm:
        assert type(llm.generate(mp.Request("Count.", output=int)).failure()) is mp.InvalidOutput


@parametrize_run_functions
def test_failed_run_reports_totals_after_pickling(run_loop):
    model = ScriptedModel(BILLED_TURN, BILLED_TURN, HttpError(400, "Bad request."))
    error = pickle.loads(pickle.dumps(run_loop(model.layer(), build_request(model=MODEL_NAME)).failure()))
    assert (error.status, error.usage, error.cost) == (400, mp.Usage(200_000, 2000), Decimal("0.63"))


def test_aborted_run_reports_totals():
    abort = mp.Abort()
    tool = mp.Tool("get_time", "", {"type": "object"}, execute=abort.abort)
    request = mp.Request("Go.", model=MODEL_NAME, tools=[tool])
    error = run_loop_sync(ScriptedModel(BILLED_TURN).layer(), request, abort=abort).failure()
    assert (type(error), error.cost) == (mp.Aborted, Decimal("0.315"))


def test_error_totals_include_retries_and_fallbacks():
    layer, transport = make_scripted_layer(FAILED_ATTEMPT_BODY)
    with mp.LLM(layer) as llm:
        error = llm.generate(mp.Request("Go.", retries=1, fallbacks=["custom/m"])).failure()
    assert (len(transport.requests), error.usage, error.cost) == (4, mp.Usage(40), Decimal("0.04"))


def test_run_totals_include_failed_attempts():
    assert mp.unwrap(
        run_loop_sync(make_scripted_layer(FAILED_ATTEMPT_BODY, FINAL_TURN)[0], "Go.")
    ).cost == Decimal("0.03")


def test_failed_map_item_reports_cost_of_corrections():
    with mp.LLM(make_scripted_layer(FINAL_TURN)[0]) as llm:
        (result,) = llm.map([mp.Request("Count.", output=int)])
    assert (result.failure().usage, result.failure().cost) == (mp.Usage(30, 15), Decimal("0.06"))


def test_error_cost_is_none_for_billed_model_without_price():
    assert (
        run_loop_sync(make_scripted_layer(FAILED_ATTEMPT_BODY, model_config={})[0], "Go.").failure().cost
        is None
    )


@parametrize_run_functions
def test_max_cost_rejects_first_step_whose_input_exceeds_it(run_loop):
    model = ScriptedModel(then="Done.")
    error = run_loop(model.layer(), mp.Request("word " * 50_000, model=MODEL_NAME), max_cost=0.01).failure()
    assert (type(error), error.cost, len(model.sent)) == (mp.InvalidRequest, 0, 0)
    assert "`max_cost` is 0.01 USD" in str(error)


@parametrize_run_functions
def test_max_cost_stops_before_large_tool_result_is_sent(run_loop):
    model = ScriptedModel(Call("get_time"), then="Done.")
    tool = mp.Tool("get_time", "", {"type": "object"}, execute=lambda: "word " * 50_000)
    stopped_run = mp.unwrap(
        run_loop(model.layer(), mp.Request("Go.", model=MODEL_NAME, tools=[tool]), max_cost=0.05)
    )
    assert (stopped_run.stopped, len(model.sent), stopped_run.messages[-1].role) == ("max-cost", 1, "tool")


@pytest.mark.parametrize(("cache_read_tokens", "expected"), [(0, "max-cost"), (100_000, None)])
def test_max_cost_prices_cached_input_at_cache_rate(cache_read_tokens, expected):
    usage = attrs.evolve(BILLED_TURN[1], cache_read=cache_read_tokens)
    model = ScriptedModel([Call("get_time"), usage], then="Done.")
    assert (
        mp.unwrap(run_loop_sync(model.layer(), build_request(model=MODEL_NAME), max_cost=0.2)).stopped
        == expected
    )


def test_max_cost_applies_to_fallback():
    model = ScriptedModel(HttpError(503, "Overloaded."), then="Done.")
    request = mp.Request("word " * 50_000, model="openai/gpt-5-nano", retries=0, fallbacks=[MODEL_NAME])
    error = run_loop_sync(model.layer(), request, max_cost=0.05).failure()
    assert (error.status, len(model.sent)) == (503, 1)
    assert "`max_cost`" in str(error)
