"""Durable approval, step hooks, queued messages and tool scheduling."""

import json
import subprocess
import sys
import threading
from functools import partial

import attrs
import pytest

import modelport as mp
from modelport.testing import Call, ScriptedModel
from tests.support.server import wait_until
from tests.support.turns import parametrize_run_functions, run_loop_sync

ASK_PERMISSION = {"delete_file": "ask"}


def make_file_tools(executed_calls, **options):
    def delete_file(path: str) -> str:
        executed_calls.append(path)
        return f"Deleted {path}."

    def list_files() -> str:
        executed_calls.append("list")
        return "a b"

    return [mp.tool(delete_file, **options), list_files]


def make_paused_run(run_loop, executed_calls, **options):
    turn = [Call("delete_file", {"path": "a"}, "c1"), Call("list_files", {}, "c2")]
    model = ScriptedModel([*turn, Call("delete_file", {"path": "b"}, "c3")], then="Done.")
    request = mp.Request(
        "Clean up.", tools=make_file_tools(executed_calls, **options), permission=ASK_PERMISSION
    )
    paused_run = mp.unwrap(run_loop(model.layer(), request, approve=lambda call: mp.DEFER))
    return (
        model,
        attrs.evolve(request, messages=mp.unwrap(mp.loads(mp.dumps(paused_run.messages)))),
        paused_run,
    )


@parametrize_run_functions
def test_deferred_calls_resume_once_from_stored_history(run_loop):
    executed_calls = []
    model, request, paused_run = make_paused_run(run_loop, executed_calls)
    assert ([call.id for call in paused_run.pending], executed_calls, paused_run.stopped) == (
        ["c1", "c3"],
        ["list"],
        None,
    )

    partial_run = mp.unwrap(run_loop(model.layer(), request, approvals={"c1": True}))
    assert ([call.id for call in partial_run.pending], len(model.sent)) == (["c3"], 1)

    request = attrs.evolve(request, messages=partial_run.messages)
    completed_run = mp.unwrap(run_loop(model.layer(), request, approvals={"c1": True, "c3": "Keep b."}))
    assert (completed_run.reply.text, executed_calls) == ("Done.", ["list", "a"])
    assert completed_run.messages[-2].is_error and "Keep b." in completed_run.messages[-2].text


def test_deferred_sequential_call_defers_subsequent_calls():
    executed_calls = []
    model, request, paused_run = make_paused_run(run_loop_sync, executed_calls, sequential=True)
    assert (len(paused_run.pending), executed_calls) == (3, [])
    mp.unwrap(run_loop_sync(model.layer(), request, approvals={"c1": True, "c3": True}))
    assert executed_calls == ["a", "list", "b"]


@pytest.mark.parametrize("rule_source", ["request", "prepare_step"])
def test_approval_does_not_override_deny_rule(rule_source):
    executed_calls = []
    model, request, _ = make_paused_run(run_loop_sync, executed_calls)
    add_deny_rule = partial(attrs.evolve, permission={"delete_file": {"*": "ask", "a": "deny"}})
    options = (
        {"prepare_step": lambda state: add_deny_rule(state.request)} if rule_source == "prepare_step" else {}
    )
    request = request if options else add_deny_rule(request)
    mp.unwrap(run_loop_sync(model.layer(), request, approvals={"c1": True, "c3": True}, **options))
    assert executed_calls == ["list", "b"]


@pytest.mark.parametrize(
    ("approvals", "expected_pattern"), [({"c9": True}, "'c9'.*c1, c3"), ({"c1": 1}, "got int")]
)
def test_invalid_approval_executes_no_tool(approvals, expected_pattern):
    executed_calls = []
    model, request, _ = make_paused_run(run_loop_sync, executed_calls)
    result = run_loop_sync(model.layer(), request, approvals={"c3": True} | approvals)
    with pytest.raises(mp.InvalidRequest, match=expected_pattern):
        mp.unwrap(result)
    assert (executed_calls, result.failure().messages) == (["list"], request.messages)


def test_approval_does_not_apply_to_a_later_call_with_the_same_id():
    executed_calls = []
    model = ScriptedModel(*[Call("delete_file", {"path": name}, "c1") for name in "ab"], "Done.")
    request = mp.Request("Clean up.", tools=make_file_tools(executed_calls), permission=ASK_PERMISSION)
    paused_run = mp.unwrap(run_loop_sync(model.layer(), request, approve=lambda call: mp.DEFER))
    mp.unwrap(
        run_loop_sync(
            model.layer(), attrs.evolve(request, messages=paused_run.messages), approvals={"c1": True}
        )
    )
    assert executed_calls == ["a"]


RESUMABLE_RUN_SCRIPT = """
import json, pathlib, sys, httpx, modelport as mp
from tests.support.streams.anthropic_messages import encode_reply

def write_file(path: str) -> str:
    return f"Wrote {path}."

def handle_request(request):
    print(request.content.decode())
    calls = [(f"toolu_{name}", "write_file", [json.dumps({"path": name})]) for name in "abc"]
    is_last = b"tool_result" in request.content
    frames = encode_reply(text=["Done."]) if is_last else encode_reply(reasoning=["Hm."], calls=calls)
    return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=b"".join(frames))

mode, path = sys.argv[1], pathlib.Path(sys.argv[2])
options = {
    "uninterrupted": {"approve": lambda call: True},
    "pause": {"approve": lambda call: mp.DEFER},
    "resume": {"approvals": {"toolu_a": True}},
}[mode]
messages = mp.unwrap(mp.loads(path.read_text())) if mode == "resume" else "Write."
permission = {"write_file": {"a": "ask"}}
request = mp.Request(messages, tools=[write_file], tool_choice="required", permission=permission)
layer = mp.layers.isolated(env={"ANTHROPIC_API_KEY": "test"}, transport=httpx.MockTransport(handle_request))
run = mp.unwrap(mp.LLM(layer, "anthropic/claude-sonnet-4-5").run(request, **options))
path.write_text(mp.dumps(run.messages))
"""


def test_run_resumed_in_new_process_sends_same_requests(tmp_path, pytestconfig):
    def collect_request_bodies(mode):
        command = [sys.executable, "-c", RESUMABLE_RUN_SCRIPT, mode, tmp_path / "history.json"]
        return list(map(json.loads, subprocess.check_output(command, cwd=pytestconfig.rootpath).splitlines()))

    uninterrupted_bodies = collect_request_bodies("uninterrupted")
    assert len(uninterrupted_bodies) == 2
    assert collect_request_bodies("pause") + collect_request_bodies("resume") == uninterrupted_bodies


@parametrize_run_functions
def test_prepare_step_changes_one_step_and_stop_when_ends_run(run_loop):
    model, states = ScriptedModel(then=[Call("list_files"), mp.Usage(10, 1)]), []

    def prepare_step(state):
        return attrs.evolve(state.request, system="Be brief.") if state.index == 1 else None

    async def is_third_step(state):
        states.append(state)
        return state.index == 2

    request = mp.Request("List.", tools=make_file_tools([]))
    completed_run = mp.unwrap(
        run_loop(model.layer(), request, prepare_step=prepare_step, stop_when=is_third_step)
    )
    assert [sent_request.system for sent_request in model.sent] == [(), ("Be brief.",), ()]
    assert [(len(state.messages), state.usage.input) for state in states] == [(3, 10), (5, 20), (7, 30)]
    assert (completed_run.stopped, completed_run.context) == ("stop-condition", completed_run.messages)


@pytest.mark.parametrize("hook_name", ["prepare_step", "stop_when"])
@pytest.mark.parametrize(
    ("hook", "expected_message"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: "x", "got str")]
)
def test_failing_hook_fails_run_with_valid_history(hook_name, hook, expected_message):
    request = mp.Request("List.", tools=make_file_tools([]))
    error = run_loop_sync(
        ScriptedModel(then=Call("list_files")).layer(), request, **{hook_name: hook}
    ).failure()
    assert (
        isinstance(error, mp.InvalidRequest)
        and f"`{hook_name}`" in str(error)
        and expected_message in str(error)
    )
    assert [history_message.role for history_message in error.messages] == [
        "user",
        *(["assistant", "tool"] if hook_name == "stop_when" else []),
    ]


@pytest.mark.parametrize(
    ("hook", "expected_text", "is_error"),
    [
        (lambda call, result: f"{call.name}: {result.text.upper()}", "list_files: A B", False),
        (lambda call, result: None, "a b", False),
        (lambda call, result: attrs.evolve(result, is_error=True), "a b", True),
        (lambda call, result: {}["key"], "The tool ran, but `on_tool_result` failed. KeyError: 'key'", True),
    ],
)
def test_result_hook_replaces_tool_result(hook, expected_text, is_error):
    layer = ScriptedModel(Call("list_files"), "Done.").layer()
    run = mp.unwrap(run_loop_sync(layer, mp.Request("List.", tools=make_file_tools([])), on_tool_result=hook))
    assert (run.messages[2].text, run.messages[2].is_error) == (expected_text, is_error)


def test_unknown_option_raises_type_error():
    with pytest.raises(TypeError, match="'stop_if'"):
        run_loop_sync(ScriptedModel().layer(), "Hello", stop_if=None)


def test_sent_message_follows_tool_results_and_extends_a_finished_turn():
    model = ScriptedModel(Call("list_files"), "First.", "Second.")
    with (
        mp.LLM(model.layer()) as llm,
        llm.stream(mp.Request("List.", tools=make_file_tools([])), 5) as stream,
    ):
        for event in stream:
            if event.type == "step-start" and event.index < 2:
                stream.send(f"Note {event.index}.")
        with pytest.raises(mp.InvalidRequest, match="not queued"):
            stream.send("Too late.")
    assert [message.text for message in stream.messages] == [
        "List.",
        "",
        "a b",
        "Note 0.",
        "First.",
        "Note 1.",
        "Second.",
    ]


@parametrize_run_functions
def test_timeout_returns_error_result_and_aborts_tool_context(run_loop):
    contexts = []

    def wait_for_abort(label: str, context: mp.ToolContext) -> None:
        contexts.append(context)
        wait_until(lambda: context.abort.aborted)

    model = ScriptedModel(Call("wait_for_abort", {"label": "x"}, "c1"), "Done.")
    completed_run = mp.unwrap(
        run_loop(model.layer(), mp.Request("Wait.", tools=[mp.tool(wait_for_abort, timeout_s=0.05)]))
    )
    assert completed_run.messages[2].is_error and "timed out after 0.05 s" in completed_run.messages[2].text
    assert [(context.call_id, context.abort.aborted) for context in contexts] == [("c1", True)]
    assert list(model.sent[0].tools[0].schema["properties"]) == ["label"]


@parametrize_run_functions
def test_raw_tool_receives_context_and_its_exception_is_reported(run_loop):
    async def raise_call_id(context: "mp.ToolContext | None" = None):
        raise ValueError(context.call_id)

    tool = mp.Tool("fail", "", {"type": "object"}, raise_call_id, timeout_s=5)
    completed_run = mp.unwrap(
        run_loop(ScriptedModel(Call("fail", {}, "c7"), "Done.").layer(), mp.Request("Go.", tools=[tool]))
    )
    assert completed_run.messages[2].text == "ValueError: c7"


@parametrize_run_functions
def test_sequential_tool_runs_exclusively_between_parallel_calls(run_loop):
    events, barrier = [], threading.Barrier(2, timeout=5)

    def read_file() -> None:
        barrier.wait()
        events.append("read")

    def write_file() -> None:
        events.append("write")

    names = ["read_file", "read_file", "write_file", "read_file", "read_file"]
    request = mp.Request("Edit.", tools=[read_file, mp.tool(write_file, sequential=True)])
    mp.unwrap(run_loop(ScriptedModel(list(map(Call, names)), "Done.").layer(), request))
    assert events == ["read", "read", "write", "read", "read"]


CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


@pytest.mark.parametrize(
    "declaration",
    [
        {"type": "function", "function": {"name": "get_weather", "parameters": CITY_SCHEMA}},
        {"type": "function", "name": "get_weather", "parameters": CITY_SCHEMA},
        {"name": "get_weather", "input_schema": CITY_SCHEMA},
    ],
)
def test_tool_dict_is_accepted(declaration):
    assert mp.Request("Hello", tools=[declaration]).tools == (mp.Tool("get_weather", "", CITY_SCHEMA),)


def test_tool_dict_of_another_type_is_rejected():
    with pytest.raises(mp.InvalidRequest, match="'file_search'"):
        mp.Request("Hello", tools=[{"type": "file_search"}])


@parametrize_run_functions
def test_undecided_call_remains_pending_after_rules_allow_it(run_loop):
    executed_calls = []
    model, request, _ = make_paused_run(run_loop, executed_calls)
    resumed_run = mp.unwrap(
        run_loop(model.layer(), attrs.evolve(request, permission={}), approvals={"c1": True})
    )
    assert ([call.id for call in resumed_run.pending], executed_calls) == (["c3"], ["list", "a"])


@parametrize_run_functions
def test_step_index_continues_after_resume(run_loop):
    model = ScriptedModel(Call("list_files"), Call("delete_file", {"path": "a"}, "c1"), "Done.")
    request = mp.Request("Clean up.", tools=make_file_tools([]), permission=ASK_PERMISSION)
    stop_indexes = []
    hooks = {
        "prepare_step": lambda state: attrs.evolve(state.request, system=f"Step {state.index}."),
        "stop_when": lambda state: stop_indexes.append(state.index),
    }
    paused_run = mp.unwrap(run_loop(model.layer(), request, approve=lambda call: mp.DEFER, **hooks))
    request = attrs.evolve(request, messages=paused_run.messages)
    mp.unwrap(run_loop(model.layer(), request, approvals={"c1": True}, **hooks))
    assert [sent_request.system for sent_request in model.sent] == [("Step 0.",), ("Step 1.",), ("Step 2.",)]
    assert stop_indexes == [0, 1]


@pytest.mark.parametrize("event_type", ["text-end", "step-finish"])
def test_send_during_last_events_of_final_reply_starts_another_step(event_type):
    with mp.LLM(ScriptedModel("One.", "Two.").layer()) as llm, llm.stream("Count.", 5) as stream:
        next(event for event in stream if event.type == event_type)
        stream.send("More.")
        run = mp.unwrap(stream.run())
    assert [message.text for message in run.messages] == ["Count.", "One.", "More.", "Two."]
