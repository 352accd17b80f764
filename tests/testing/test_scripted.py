"""Tests of `ScriptedModel` through the public clients."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

import pydantic
import pytest
from attrs import evolve

import modelport as mp
from modelport.testing import Call, FakeClock, HttpError, Output, ScriptedModel, ScriptExhausted, Stall, Stop
from tests.support.calls import parametrize_clients
from tests.support.server import wait_until
from tests.support.turns import add_numbers, parametrize_run_functions

CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"


@dataclass
class City:
    name: str
    population: int


class Town(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")


@parametrize_clients
def test_each_step_emits_one_delta_and_reply_is_priced(call_client):
    model = ScriptedModel([mp.Reasoning("Hm."), "Hel", "lo", mp.Usage(1000, 100), Stop("length")])
    events, result = call_client(model.layer(), mp.Request("Hi", model=CLAUDE_MODEL_NAME))
    reply = mp.unwrap(result)
    assert [event.text for event in events if event.type.endswith("delta")] == ["Hm.", "Hel", "lo"]
    assert (reply.text, reply.reasoning, reply.finish) == ("Hello", "Hm.", "length")
    assert reply.cost == Decimal("0.0045")
    assert (model.remaining, model.open_streams) == (0, 0)


@pytest.mark.parametrize(
    "model_name",
    [
        CLAUDE_MODEL_NAME,
        "openai/gpt-5",
        "openai/not-released-yet",
        "google/gemini-2.5-flash",
        "google-vertex/gemini-2.5-pro",
        "amazon-bedrock/anything",
        "azure/gpt-5",
        "github-copilot/gpt-5",
        "lmstudio/qwen",
        "local/some/directory",
        "my-company/router/v2",
    ],
)
def test_any_model_responds_without_key(model_name):
    model = ScriptedModel("Yes.")
    reply = mp.unwrap(mp.LLM(model.layer()).generate(mp.Request("Hi", model=model_name)))
    assert (reply.text, str(reply.model.ref), model.sent[0].model) == ("Yes.", model_name, model_name)


def test_all_catalog_providers_can_be_scripted():
    llm = mp.LLM(ScriptedModel(then="Yes.").layer())
    model_names = [
        f"{name}/{next(iter(provider.models))}" for name, provider in mp.unwrap(llm.providers()).items()
    ]
    results = {
        name: llm.generate(mp.Request("Hi", model=name)).map(lambda reply: reply.text) for name in model_names
    }
    assert len(model_names) > 50
    assert {name: result for name, result in results.items() if result.value_or("") != "Yes."} == {}


def test_catalog_model_metadata_is_preserved():
    real_llm = mp.LLM(mp.layers.isolated(env={"OPENAI_API_KEY": "k"}))
    scripted_llm = mp.LLM(ScriptedModel().layer())
    for model in mp.unwrap(real_llm.providers())["openai"].models.values():
        assert mp.unwrap(scripted_llm.model(str(model.ref))) == model


@parametrize_run_functions
def test_tool_loop_requests_are_recorded_per_step(run_loop):
    model = ScriptedModel(
        ["Adding.", Call("add_numbers", {"a": 1, "b": 2})], lambda sent_request: f"It is {sent_request.text}."
    )
    request = mp.Request(
        "1 + 2?", system="Be brief.", tools=[add_numbers], temperature=0.25, max_output_tokens=50
    )
    assert mp.unwrap(run_loop(model.layer(), request)).reply.text == "It is 3."
    first_request, second_request = model.sent
    assert (first_request.model, first_request.system, first_request.messages) == (
        "scripted/model",
        ("Be brief.",),
        request.messages,
    )
    assert (first_request.tool_names, first_request.tools[0].description) == (
        ["add_numbers"],
        "Add two numbers.",
    )
    assert (first_request.settings.temperature, first_request.settings.max_output_tokens) == (0.25, 50)
    assert second_request.messages[1].tool_calls == (mp.ToolCall("call_1", "add_numbers", {"a": 1, "b": 2}),)
    assert second_request.messages[2] == mp.tool_result("call_1", "3")


def test_recorded_request_reflects_hooks_permissions_variants_and_files():
    model = ScriptedModel("Seen.")
    hooks = mp.Hooks(system=lambda _, system: [*system, "Hooked."], headers=lambda *_: {"x-team": "a"})
    message = mp.user("Look.", mp.File(b"\x89PNG\r\n\x1a\n", "image/png"))
    request = mp.Request(
        [message],
        model="openai/gpt-5",
        variant="high",
        tools=[add_numbers],
        permission={"add_numbers": "deny"},
    )
    mp.unwrap(mp.LLM(evolve(model.layer(), hooks=[hooks])).generate(request))
    (sent_request,) = model.sent
    assert (sent_request.system, sent_request.tools, sent_request.messages) == (("Hooked.",), (), (message,))
    assert (sent_request.settings.options["reasoningEffort"], sent_request.headers["x-team"]) == ("high", "a")
    assert sent_request.request is request


def test_malformed_arguments_and_files_match_real_model_behavior():
    image_file = mp.File(b"\xff\x00", "image/png", "a.png")
    model = ScriptedModel([image_file, Call("add_numbers", '{"a": 1,', id="mine")])
    reply = mp.unwrap(mp.LLM(model.layer()).generate(mp.Request("Go", tools=[add_numbers])))
    assert reply.message.parts[0] == image_file
    assert [(call.id, call.name) for call in reply.tool_calls] == [("mine", "invalid")]


@pytest.mark.parametrize("model_name", [None, CLAUDE_MODEL_NAME, "openai/gpt-5", "amazon-bedrock/anything"])
@pytest.mark.parametrize("output_value", [City("Oslo", 7), Town(fullName="Ely"), [1, 2], 5])
def test_structured_output_matches_requested_mode(model_name, output_value):
    output_type = list[int] if isinstance(output_value, list) else type(output_value)
    llm = mp.LLM(ScriptedModel(Output(output_value)).layer())
    assert (
        mp.unwrap(llm.generate(mp.Request("Go", model=model_name, output=output_type))).output == output_value
    )


@parametrize_clients
def test_http_errors_are_typed_and_retried_on_fake_clock(call_client):
    model = ScriptedModel(HttpError(503), HttpError(429, "Slow down.", retry_after_s=40), "At last.")
    assert mp.unwrap(call_client(model.layer())[1]).text == "At last."
    assert (model.clock.sleeps, model.clock.monotonic(), len(model.sent)) == ([0.5, 40], 40.5, 3)


@pytest.mark.parametrize(
    ("step", "expected_type", "expected_status"),
    [
        (HttpError(401, "Bad key."), mp.APIError, 401),
        (HttpError(400, "prompt is too long: 9 tokens > 8 maximum"), mp.ContextOverflow, 400),
        (mp.ContextOverflow("Too long."), mp.ContextOverflow, None),
        (mp.AuthError("No key."), mp.AuthError, None),
    ],
)
@parametrize_clients
def test_error_before_stream_leaves_no_open_stream(call_client, step, expected_type, expected_status):
    model = ScriptedModel(step)
    events, result = call_client(model.layer())
    error = result.failure()
    assert (type(error), error.status, error.partial, events) == (expected_type, expected_status, None, [])
    assert step.message in str(error)
    assert model.open_streams == 0


@pytest.mark.parametrize("step", [HttpError(529, "Broke."), mp.APIError("Broke.", retryable=True)])
@parametrize_clients
def test_mid_stream_error_keeps_partial_reply_without_retry(call_client, step):
    error = call_client(ScriptedModel(["So far", step, "never"]).layer())[1].failure()
    assert (type(error), error.retryable, error.partial.text) == (mp.APIError, True, "So far")
    assert "Broke." in str(error)


def test_fallback_consumes_next_turn():
    model = ScriptedModel(HttpError(529), "From the second.")
    request = mp.Request("Hi", model=CLAUDE_MODEL_NAME, fallbacks=["openai/gpt-5"], retries=0)
    assert mp.unwrap(mp.LLM(model.layer()).generate(request)).text == "From the second."
    assert [sent_request.model for sent_request in model.sent] == [CLAUDE_MODEL_NAME, "openai/gpt-5"]


@pytest.mark.parametrize(
    ("turn", "timeout_s", "expected_elapsed_s", "expected_message"),
    [
        (["a", Stall()], None, 2, "sent no data for 2 s"),
        (["a", Stall(1.5), Stall(1.5), "b"], None, 2, "sent no data for 2 s"),
        ([Stall(), "a"], None, 300, "headerTimeout"),
        (["a", Stall(1.5), "b", Stall(1.5), "c"], 2.5, 2.5, "total timeout"),
    ],
)
@parametrize_clients
def test_stall_ends_at_earliest_timeout(call_client, turn, timeout_s, expected_elapsed_s, expected_message):
    model = ScriptedModel(turn)
    layer = model.layer({"provider": {"scripted": {"options": {"chunkTimeout": 2000}}}})
    error = call_client(layer, mp.Request("Hi", retries=0, timeout_s=timeout_s))[1].failure()
    assert (type(error), model.clock.monotonic(), model.open_streams) == (mp.Timeout, expected_elapsed_s, 0)
    assert expected_message in str(error)


@parametrize_clients
def test_short_stall_only_delays_reply(call_client):
    reply = mp.unwrap(call_client(ScriptedModel([Stall(4), "a", Stall(200), "b"]).layer())[1])
    assert (reply.text, reply.first_token_s) == ("ab", 4)


@parametrize_clients
def test_scheduled_abort_interrupts_stall(call_client):
    model, abort = ScriptedModel(["So far", Stall(60), "never"]), mp.Abort()
    model.clock.after(5, abort.abort)
    error = call_client(model.layer(), abort=abort)[1].failure()
    assert (type(error), error.partial.text, model.clock.monotonic()) == (mp.Aborted, "So far", 5)


@pytest.mark.parametrize("real_time", [True, False])
@parametrize_clients
def test_stall_without_timeout_waits_for_cross_thread_abort(call_client, real_time):
    model, abort = ScriptedModel(["So far", Stall()]), mp.Abort()
    layer = model.layer({"provider": {"scripted": {"options": {"chunkTimeout": 0}}}}, real_time=real_time)
    threading.Thread(target=lambda: wait_until(lambda: model.open_streams) and abort.abort()).start()
    assert type(call_client(layer, abort=abort)[1].failure()) is mp.Aborted


def test_stalls_of_concurrent_tasks_overlap():
    model = ScriptedModel(then=[Stall(10), "Done."])

    async def gather_replies():
        llm = mp.AsyncLLM(model.layer())
        return await asyncio.gather(*(llm.generate("Hi") for _ in range(3)))

    assert [mp.unwrap(result).text for result in asyncio.run(gather_replies())] == ["Done."] * 3
    assert model.clock.monotonic() == 10


@parametrize_clients
def test_exhausted_script_raises_without_retry_or_fallback(call_client):
    with pytest.raises(ScriptExhausted, match=r"request 2, to scripted/model.*'Hi'.*retries=0"):
        call_client(ScriptedModel(HttpError(500)).layer(), mp.Request("Hi", fallbacks=[CLAUDE_MODEL_NAME]))


@pytest.mark.parametrize("turn", [{"name": "Oslo"}, None, [["nested"]], mp.Timeout])
def test_invalid_turn_is_rejected_at_construction(turn):
    with pytest.raises(TypeError, match="A script"):
        ScriptedModel(turn)


def test_scripted_output_for_request_without_output_raises():
    with pytest.raises(AssertionError, match="sets no `output`"):
        mp.LLM(ScriptedModel(Output(1)).layer()).generate("Hi")


def test_threads_consume_each_turn_once():
    model = ScriptedModel(*map(str, range(60)))
    with mp.LLM(model.layer()) as llm, ThreadPoolExecutor(6) as pool:
        texts = [mp.unwrap(result).text for result in pool.map(llm.generate, ["Hi"] * 60)]
    assert sorted(map(int, texts)) == list(range(60))


def test_pickled_layer_has_independent_script():
    model = ScriptedModel("First.", "Second.")
    mp.unwrap(mp.LLM(model.layer()).generate("Hi"))
    layer_copy = pickle.loads(pickle.dumps(model.layer()))
    assert (mp.unwrap(mp.LLM(layer_copy).generate("Hi")).text, model.remaining) == ("Second.", 1)


def test_fake_clock_runs_scheduled_actions_in_order():
    clock, action_times = FakeClock(now=100), []
    for delay_s in (3, 1, 9):
        clock.after(delay_s, lambda: action_times.append(clock.time()))
    clock.advance(2)
    clock.advance_to(5)
    assert (action_times, clock.time()) == ([101, 103], 105)
    with pytest.raises(ValueError, match="`seconds` must be >= 0, got -1"):
        clock.advance(-1)
