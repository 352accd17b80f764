import asyncio
import threading
import time
from contextlib import nullcontext
from decimal import Decimal

import attrs
import httpx
import pytest
from returns.result import Failure, Success

import modelport as mp
from tests.support.calls import CALL_FUNCTIONS, ScriptedTransport, call_sync, make_custom_layer
from tests.support.turns import (
    FINAL_TURN,
    add_numbers,
    encode_turn,
    get_tool_results,
    make_scripted_layer,
    parametrize_run_functions,
    run_loop_sync,
)

ADD_CALL = ("add_numbers", {"a": 1, "b": 2})
FREE_INPUT_MODEL_CONFIG = {"cost": {"input": 0, "output": 2000}}
INTERRUPTED_RESULT_TEXT = "!This call was interrupted, and gave no result."


def make_request(*tools, **fields):
    return mp.Request("Go.", tools=tools, **fields)


@parametrize_run_functions
def test_run_executes_calls_and_sums_step_totals(run_loop):
    layer, transport = make_scripted_layer(encode_turn(ADD_CALL), FINAL_TURN)
    completed_run = mp.unwrap(run_loop(layer, make_request(add_numbers)))
    assert [message.role for message in completed_run.messages] == ["user", "assistant", "tool", "assistant"]
    assert (completed_run.reply.text, completed_run.stopped, completed_run.reply.usage) == (
        "Done.",
        None,
        mp.Usage(10, 5),
    )
    assert (completed_run.usage, completed_run.cost) == (mp.Usage(20, 10), Decimal("0.04"))
    assert transport.bodies[1]["messages"][-1]["content"] == "3"


@pytest.mark.parametrize("call_model", CALL_FUNCTIONS)
def test_streamed_run_emits_single_finish_with_totals(call_model):
    events, result = call_model(
        make_scripted_layer(encode_turn(ADD_CALL), FINAL_TURN)[0], make_request(add_numbers), max_steps=5
    )
    step_events = [event for event in events if not event.type.startswith(("text", "tool-input"))]
    assert [event.type for event in step_events] == [
        *("step-start", "tool-call", "step-finish", "tool-result"),
        *("step-start", "step-finish", "finish"),
    ]
    assert (step_events[3], step_events[4].index) == (mp.ToolResult(step_events[1].id, "add_numbers", 3), 1)
    assert (step_events[-1], mp.unwrap(result).text) == (mp.Finish("stop", mp.Usage(20, 10)), "Done.")


def test_tools_execute_only_in_loop():
    executions = []
    _, result = call_sync(
        make_scripted_layer(encode_turn(("note", {})))[0],
        make_request(mp.Tool("note", "", {}, lambda: executions.append(1))),
    )
    assert ([tool_call.name for tool_call in mp.unwrap(result).tool_calls], executions) == (["note"], [])


@parametrize_run_functions
def test_sync_and_async_tools_run_concurrently_with_ordered_results(run_loop):
    second_call_event = threading.Event()

    def wait_for_second_call():
        return second_call_event.wait(5)

    async def notify_first_call():
        second_call_event.set()
        return "second"

    layer, _ = make_scripted_layer(
        encode_turn(("wait_for_second_call", {}), ("notify_first_call", {})), FINAL_TURN
    )
    assert get_tool_results(
        mp.unwrap(run_loop(layer, make_request(wait_for_second_call, notify_first_call))).messages
    ) == ["true", "second"]


def test_raw_tool_receives_mutable_copy_of_arguments():
    def append_item(**arguments):
        arguments["self"]["items"].append(2)
        return arguments

    layer, _ = make_scripted_layer(encode_turn(("raw", {"self": {"items": [1]}, "function": 0})), FINAL_TURN)
    completed_run = mp.unwrap(
        run_loop_sync(layer, make_request(mp.Tool("raw", None, {"type": "object"}, append_item)))
    )
    assert get_tool_results(completed_run.messages) == ['{"self":{"items":[1,2]},"function":0}']
    assert completed_run.messages[1].tool_calls[0].input["self"] == {"items": [1]}


@pytest.mark.parametrize("call_model", CALL_FUNCTIONS)
def test_tool_errors_are_sent_to_model_and_invalid_calls_are_not_executed(call_model):
    saved_notes = []

    def raise_error():
        raise KeyError("gone")

    def return_object():
        return object()

    def save_note(text: str):
        saved_notes.append(text)

    calls = [
        ("raise_error", {}),
        ("return_object", {}),
        ("save_note", {"text": 1}),
        ("nope", {}),
        ("save_note", '{"text": "cu'),
    ]
    layer, transport = make_scripted_layer(encode_turn(*calls, finish="length"), FINAL_TURN)
    events, result = call_model(layer, make_request(raise_error, return_object, save_note), max_steps=3)
    errors = [event for event in events if event.type == "tool-error"]
    expected_messages = [
        "KeyError: 'gone'",
        "The tool ran, but",
        "do not fit",
        "no tool named 'nope'",
        "cut off",
    ]
    tool_result_texts = [
        message["content"] for message in transport.bodies[1]["messages"] if message["role"] == "tool"
    ]
    assert all(
        expected_message in error.message and expected_message in text
        for expected_message, error, text in zip(expected_messages, errors, tool_result_texts, strict=True)
    )
    assert (type(errors[0].error), saved_notes, mp.unwrap(result).text) == (KeyError, [], "Done.")


async def approve_call_async(call):
    return call.input["a"] == 1


@parametrize_run_functions
@pytest.mark.parametrize(
    ("approve", "expected"),
    [
        (lambda call: True, "3"),
        (approve_call_async, "3"),
        (None, "nobody to ask"),
        (lambda call: False, "did not approve"),
        (lambda call: "Use subtraction.", "did not approve this call. Use subtraction."),
        (lambda call: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_ask_rule_requires_approval(run_loop, approve, expected):
    layer, _ = make_scripted_layer(encode_turn(ADD_CALL), FINAL_TURN)
    (tool_output,) = get_tool_results(
        mp.unwrap(run_loop(layer, make_request(add_numbers, permission="ask"), approve=approve)).messages
    )
    assert (expected in tool_output, tool_output.startswith("!Permission denied")) == (True, expected != "3")


@parametrize_run_functions
def test_approvals_are_sequential_and_skip_denied_calls(run_loop):
    approval_events = []

    def approve_call(call):
        approval_events.append(call.input["a"])
        time.sleep(0.01)
        approval_events.append("decided")
        return True

    layer, _ = make_scripted_layer(
        encode_turn(*[("add_numbers", {"a": a, "b": a}) for a in (1, 2, 3)]), FINAL_TURN
    )
    completed_run = mp.unwrap(
        run_loop(
            layer,
            make_request(add_numbers, permission={"add_numbers": {"*": "ask", "2": "deny"}}),
            approve=approve_call,
        )
    )
    assert approval_events == [1, "decided", 3, "decided"]
    assert get_tool_results(completed_run.messages) == [
        "2",
        "!Permission denied: a rule forbids this call.",
        "6",
    ]


@parametrize_run_functions
def test_tool_without_execute_ends_run_with_pending_call(run_loop):
    layer, transport = make_scripted_layer(encode_turn(("confirm", {}), ADD_CALL), FINAL_TURN)
    completed_run = mp.unwrap(run_loop(layer, make_request(add_numbers, mp.Tool("confirm", "", {}))))
    assert ([call.name for call in completed_run.pending], get_tool_results(completed_run.messages)) == (
        ["confirm"],
        ["3"],
    )
    assert (completed_run.reply.finish, completed_run.stopped, len(transport.requests)) == (
        "tool-calls",
        None,
        1,
    )


@parametrize_run_functions
@pytest.mark.parametrize(
    ("limit_options", "expected_stop_reason"),
    [({"max_steps": 3}, "max-steps"), ({"max_cost": 0.03}, "max-cost")],
)
def test_limit_stops_run_with_results_for_all_calls(run_loop, limit_options, expected_stop_reason):
    layer, transport = make_scripted_layer(encode_turn(ADD_CALL), model_config=FREE_INPUT_MODEL_CONFIG)
    completed_run = mp.unwrap(run_loop(layer, make_request(add_numbers), **limit_options))
    assert (completed_run.stopped, get_tool_results(completed_run.messages), len(transport.requests)) == (
        expected_stop_reason,
        ["3"] * 3,
        3,
    )


def test_final_reply_on_last_step_is_not_marked_stopped():
    layer, _ = make_scripted_layer(FINAL_TURN, model_config=FREE_INPUT_MODEL_CONFIG)
    assert (
        mp.unwrap(run_loop_sync(layer, make_request(add_numbers), max_steps=1, max_cost=0.001)).stopped
        is None
    )


def test_cost_limit_on_unpriced_model_fails_before_second_step():
    layer, transport = make_scripted_layer(encode_turn(ADD_CALL), model_config={})
    error = run_loop_sync(layer, make_request(add_numbers), max_cost=1).failure()
    assert "custom/m has no cost" in str(error)
    assert (get_tool_results(error.messages), len(transport.requests)) == (["3"], 1)
    assert mp.unwrap(run_loop_sync(layer, make_request(add_numbers), max_steps=2)).cost is None


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 0},
        {"max_steps": "3"},
        {"max_steps": 1, "max_cost": -1},
        {"max_steps": 1, "max_cost": float("nan")},
        {"max_steps": 1, "approve": True},
        {"max_cost": 1},
    ],
)
def test_invalid_limit_is_rejected_before_request(options):
    layer, transport = make_scripted_layer(FINAL_TURN)
    events, result = call_sync(layer, make_request(add_numbers), **options)
    assert (events, type(result.failure()), transport.requests) == ([], mp.InvalidRequest, [])


def test_forced_tool_choice_resets_after_call():
    layer, transport = make_scripted_layer(
        encode_turn(("add_numbers", {})), encode_turn(ADD_CALL), FINAL_TURN
    )
    mp.unwrap(run_loop_sync(layer, make_request(add_numbers, tool_choice="required")))
    assert [body.get("tool_choice") for body in transport.bodies] == ["required", "required", None]


@parametrize_run_functions
def test_provider_error_preserves_completed_tool_results(run_loop):
    layer, _ = make_scripted_layer(
        encode_turn(ADD_CALL), httpx.Response(400, json={"error": {"message": "No."}})
    )
    error = run_loop(layer, make_request(add_numbers)).failure()
    assert (type(error), error.status, get_tool_results(error.messages)) == (mp.APIError, 400, ["3"])


@parametrize_run_functions
@pytest.mark.parametrize("blocking_phase", ["tool", "approval"])
def test_abort_returns_immediately_with_completed_results(run_loop, blocking_phase):
    abort, release_event, abort_timestamps = mp.Abort(), threading.Event(), []

    def abort_and_block(*_call):
        time.sleep(0.1)
        abort_timestamps.append(time.monotonic())
        abort.abort()
        return release_event.wait(10)

    calls = (
        [("abort_and_block", {}), ADD_CALL]
        if blocking_phase == "tool"
        else [ADD_CALL, ("abort_and_block", {})]
    )
    request = make_request(
        add_numbers,
        abort_and_block,
        permission={"abort_and_block": "allow" if blocking_phase == "tool" else "ask"},
    )
    layer, transport = make_scripted_layer(encode_turn(*calls), FINAL_TURN)
    error = run_loop(layer, request, abort=abort, approve=abort_and_block).failure()
    elapsed_s = time.monotonic() - abort_timestamps[0]
    release_event.set()
    assert (type(error), len(transport.requests), elapsed_s < 1) == (mp.Aborted, 1, True)
    assert get_tool_results(error.messages) == [
        INTERRUPTED_RESULT_TEXT if name == "abort_and_block" else "3" for name, _ in calls
    ]
    changes = mp.unwrap(mp.LLM(layer).prepare(attrs.evolve(request, messages=error.messages))).changes
    assert changes == ()


def test_closing_stream_before_execution_runs_no_tools():
    executions = []
    layer, _ = make_scripted_layer(encode_turn(("note", {})), FINAL_TURN)
    with mp.LLM(layer).stream(
        make_request(mp.Tool("note", "", {}, lambda: executions.append(1))), max_steps=5
    ) as stream:
        next(event for event in stream if event.type == "step-finish")
    assert (executions, get_tool_results(stream.messages)) == ([], [INTERRUPTED_RESULT_TEXT])
    assert stream.result().failure().messages == stream.messages


def test_task_cancellation_cancels_async_tool_and_keeps_completed_results():
    async def cancel_run_during_tool():
        start_event, cancel_event = asyncio.Event(), asyncio.Event()

        async def return_constant():
            return "return_constant"

        async def wait_for_cancellation():
            start_event.set()
            try:
                await asyncio.sleep(10)
            finally:
                cancel_event.set()

        layer, _ = make_scripted_layer(
            encode_turn(("return_constant", {}), ("wait_for_cancellation", {})), FINAL_TURN
        )
        stream = mp.AsyncLLM(layer).stream(make_request(return_constant, wait_for_cancellation), max_steps=5)
        task = asyncio.create_task(stream.result())
        await start_event.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), cancel_event.is_set(), get_tool_results(stream.messages)

    assert asyncio.run(cancel_run_during_tool()) == (True, True, ["return_constant", INTERRUPTED_RESULT_TEXT])


def test_paused_turn_is_resent_to_continue():
    def make_message(text, stop_reason):
        content = [{"type": "text", "text": text}]
        return {
            "type": "message",
            "content": content,
            "stop_reason": stop_reason,
            "usage": {"input_tokens": 1},
        }

    transport = ScriptedTransport(
        make_message("Searching.", "pause_turn"), make_message("Found.", "end_turn")
    )
    completed_run = mp.unwrap(
        run_loop_sync(make_custom_layer("anthropic-messages", transport), make_request(add_numbers))
    )
    assert (completed_run.reply.text, completed_run.usage.input) == ("Found.", 2)
    assert [message["role"] for message in transport.bodies[1]["messages"]] == ["user", "assistant"]


@parametrize_run_functions
def test_each_tool_execution_ends_one_span_with_its_outcome(run_loop):
    ended_spans = []

    @attrs.frozen
    class RecordingSpan:
        name: str | None

        def end(self, outcome):
            ended_spans.append((self.name, type(outcome)))

        def as_parent(self):
            return nullcontext()

    class RecordingTracer:
        def run(self, request):
            return RecordingSpan(None)

        def call(self, request, route, settings):
            return RecordingSpan(None)

        def tool(self, name, call_id):
            return RecordingSpan(name)

    layer, _ = make_scripted_layer(encode_turn(ADD_CALL), encode_turn(("fail", {})), FINAL_TURN)
    run_loop(
        attrs.evolve(layer, tracer=RecordingTracer()),
        make_request(add_numbers, mp.Tool("fail", "", {}, lambda: 1 / 0)),
    )
    assert [span for span in ended_spans if span[0]] == [
        ("add_numbers", type(None)),
        ("fail", ZeroDivisionError),
    ]


def test_steps_reuse_earlier_message_objects():
    sent_histories = []

    def record_settings(context, settings):
        sent_histories.append(context.request.messages)
        return settings

    layer, _ = make_scripted_layer(encode_turn(ADD_CALL))
    completed_run = mp.unwrap(
        run_loop_sync(
            attrs.evolve(layer, hooks=[mp.Hooks(params=record_settings)]),
            make_request(add_numbers),
            max_steps=200,
        )
    )
    assert get_tool_results(completed_run.messages) == ["3"] * 200
    assert all(
        list(map(id, sent_messages)) == list(map(id, completed_run.messages[: len(sent_messages)]))
        for sent_messages in sent_histories
    )


@parametrize_run_functions
def test_generator_tool_is_consumed_off_caller_thread(run_loop):
    def check_thread():
        yield threading.current_thread() is threading.main_thread()

    async def yield_numbers():
        yield 1
        yield 2

    def raise_error():
        yield 1
        raise OSError("gone")

    layer, _ = make_scripted_layer(
        encode_turn(("check_thread", {}), ("yield_numbers", {}), ("raise_error", {})), FINAL_TURN
    )
    completed_run = mp.unwrap(run_loop(layer, make_request(check_thread, yield_numbers, raise_error)))
    assert get_tool_results(completed_run.messages) == ["[false]", "[1,2]", "!OSError: gone"]


def test_tools_accepts_single_tool():
    layer, _ = make_scripted_layer(encode_turn(ADD_CALL), FINAL_TURN)
    assert get_tool_results(
        mp.unwrap(run_loop_sync(layer, mp.Request("Go.", tools=add_numbers))).messages
    ) == ["3"]


@pytest.mark.parametrize("call_model", CALL_FUNCTIONS)
def test_tool_can_return_result_with_files_in_failure(call_model):
    image_file, error = mp.File(b"GIF89a", "image/gif"), KeyError("k")
    tool_results = [
        Success({"a": 1}),
        Failure("No such page."),
        Failure(["See:", image_file]),
        Failure(error),
    ]

    def get_result(index: int):
        return tool_results[index]

    layer, _ = make_scripted_layer(
        encode_turn(*[("get_result", {"index": index}) for index in range(4)]), FINAL_TURN
    )
    messages = mp.unwrap(run_loop_sync(layer, make_request(get_result))).messages
    assert get_tool_results(messages) == ['{"a":1}', "!No such page.", "!See:", "!KeyError: 'k'"]
    assert messages[4].parts[1] == image_file
    layer, _ = make_scripted_layer(
        encode_turn(*[("get_result", {"index": index}) for index in (1, 3)]), FINAL_TURN
    )
    events, _ = call_model(layer, make_request(get_result), max_steps=2)
    tool_errors = [(event.message, event.error) for event in events if event.type == "tool-error"]
    assert tool_errors == [("No such page.", None), ("KeyError: 'k'", error)]
