"""The usage and cost of calls, including their failed attempts."""

from decimal import Decimal

import pytest

import modelport as mp
from modelport.testing import HttpError, Output, ScriptedModel, Stall
from tests.support.calls import ScriptedTransport, encode_sse, make_custom_layer
from tests.support.streams import cohere_chat
from tests.support.turns import FINAL_TURN, PRICED_MODEL_CONFIG, RUN_FUNCTIONS, make_scripted_layer

INITIAL_USAGE_CHUNK = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 0}}
CONTENT_CHUNK = {"choices": [{"index": 0, "delta": {"content": "word " * 100}}]}
OVERLOADED_BODY = {"error": {"message": "Overloaded.", "code": 503}}
PRICED_CONFIG = {
    "model": "p/main",
    "provider": {
        "p": {
            "options": {"baseURL": "https://llm.example/v1"},
            "models": {
                "main": {**PRICED_MODEL_CONFIG, "limit": {"context": 10_000}},
                "fallback": PRICED_MODEL_CONFIG,
            },
        }
    },
}


def test_reply_cost_includes_billed_retry():
    with mp.LLM(make_scripted_layer(encode_sse(INITIAL_USAGE_CHUNK, OVERLOADED_BODY), FINAL_TURN)[0]) as llm:
        reply = mp.unwrap(llm.generate("Go."))
    assert (reply.usage, reply.failed_usage, reply.cost) == (mp.Usage(20, 5), mp.Usage(10), Decimal("0.03"))


@pytest.mark.parametrize("run_loop", RUN_FUNCTIONS)
@pytest.mark.parametrize(
    ("chunks", "expected_cost"),
    [
        ([], 0),
        ([CONTENT_CHUNK], None),
        ([INITIAL_USAGE_CHUNK, CONTENT_CHUNK], None),
        (
            [CONTENT_CHUNK, {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 100}}],
            Decimal("0.21"),
        ),
    ],
)
def test_error_cost_is_unknown_if_usage_does_not_cover_content(run_loop, chunks, expected_cost):
    layer, _ = make_scripted_layer(encode_sse(*chunks, OVERLOADED_BODY))
    assert run_loop(layer, mp.Request("Go.", retries=0)).failure().cost == expected_cost


def test_progress_bar_includes_cost_of_failed_items(capsys):
    with mp.LLM(make_scripted_layer(encode_sse(INITIAL_USAGE_CHUNK, OVERLOADED_BODY))[0]) as llm:
        list(llm.map([mp.Request("Go.", retries=0)], progress=True))
    assert "1 failed, $0.0100" in capsys.readouterr().err


def test_error_cost_is_unknown_if_usage_does_not_cover_tool_arguments():
    function = {"name": "write", "arguments": '{"text": "' + "word " * 100}
    chunk = {"choices": [{"index": 0, "delta": {"tool_calls": [{"id": "a", "function": function}]}}]}
    with mp.LLM(make_scripted_layer(encode_sse(INITIAL_USAGE_CHUNK, chunk, OVERLOADED_BODY))[0]) as llm:
        assert llm.generate(mp.Request("Go.", retries=0)).failure().cost is None


@pytest.mark.parametrize("run_loop", RUN_FUNCTIONS)
@pytest.mark.parametrize(("max_cost", "expected_request_count"), [(1, 1), (2, 2), (10, 6)])
def test_max_cost_counts_failed_attempts_before_retry_and_fallback(
    run_loop, max_cost, expected_request_count
):
    model = ScriptedModel(then=["Half", mp.Usage(900, 1), HttpError(503)])
    request = mp.Request("word " * 500, fallbacks=["p/fallback"])
    error = run_loop(model.layer(PRICED_CONFIG), request, max_cost=max_cost).failure()
    assert (type(error), len(model.sent)) == (mp.APIError, expected_request_count)
    assert error.cost <= max_cost
    assert ("`max_cost`" in str(error)) == (expected_request_count < 6)


@pytest.mark.parametrize("run_loop", RUN_FUNCTIONS)
def test_max_cost_prevents_regeneration_of_empty_reply(run_loop):
    model = ScriptedModel(then=mp.Usage(900, 1))
    run = mp.unwrap(run_loop(model.layer(PRICED_CONFIG), "word " * 500, max_cost=1))
    assert (run.stopped, len(model.sent)) == ("empty", 1)


@pytest.mark.parametrize(("model_name", "reply_text"), [("openai/gpt-5", "END text"), ("p/main", "")])
def test_reply_that_starts_with_stop_sequence_is_billed_once(model_name, reply_text):
    model = ScriptedModel(then=[reply_text, mp.Usage(900, 1)])
    with mp.LLM(model.layer(PRICED_CONFIG), model_name) as llm:
        reply = mp.unwrap(llm.generate(mp.Request("Go.", stop=["END"])))
    assert (reply.text, reply.finish, len(model.sent)) == ("", "stop", 1)


def test_context_used_excludes_corrected_outputs():
    usage = mp.Usage(5990, 10)
    with mp.LLM(ScriptedModel(["No.", usage], [Output(1), usage]).layer(PRICED_CONFIG)) as llm:
        reply = mp.unwrap(llm.generate(mp.Request("Go.", output=int)))
    assert (reply.usage, reply.failed_usage, reply.context_used) == (usage + usage, usage, 0.6)


def test_structured_reply_retains_service_tier():
    choice = {"index": 0, "delta": {"content": "1"}, "finish_reason": "stop"}
    body = encode_sse({"choices": [choice], "usage": {"prompt_tokens": 10}, "service_tier": "flex"})
    with mp.LLM(make_scripted_layer(body)[0]) as llm:
        assert mp.unwrap(llm.generate(mp.Request("Go.", output=int))).usage.service_tier == "flex"


def test_cohere_cost_uses_billed_units():
    transport = ScriptedTransport(b"".join(cohere_chat.encode_reply(text=["Hi."])))
    with mp.LLM(make_custom_layer("cohere-chat", transport, model_config=PRICED_MODEL_CONFIG)) as llm:
        reply = mp.unwrap(llm.generate("Go."))
    # 4 input tokens and 5 output tokens are billed.
    assert (reply.usage.input, reply.usage.output, reply.cost) == (12, 7, Decimal("0.014"))


def test_client_budget_counts_output_before_client_side_stop_sequence():
    # Each reply has 4,000 output tokens, which cost 0.04 USD. Its usage would follow the stop sequence.
    model = ScriptedModel(then=["word" * 4000, "END", Stall(1), mp.Usage(10, 4000)])
    with mp.LLM(model.layer(), "openai/gpt-5", limits=mp.ClientLimits(max_cost=0.1)) as llm:
        results = [llm.generate(mp.Request("Go.", stop=["END"])) for _ in range(4)]
    assert list(map(mp.is_successful, results)) == [True, True, True, False]
