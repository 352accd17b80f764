"""Invariants of a tool loop under random sequences of injected failures."""

import json

import httpx
from attrs import evolve
from hypothesis import given, settings, strategies as st

import modelport as mp
from modelport.domain.corrections import MAX_CORRECTIONS
from modelport.testing import FakeClock

RETRY_COUNT = 2
TOOL_STEP_COUNT = 2
REJECTED_FIELDS = ("stream_options", "top_p", "temperature", "seed", "stream")
FAILURE_KINDS = (None, "overload", "rate-limit", "connection", "truncation", "empty", *REJECTED_FIELDS)


def build_response(body, failure_kind):
    """Return the response to the Chat request `body`: the failure `failure_kind`, or else the next step."""
    if failure_kind == "connection":
        raise httpx.ConnectError("The connection failed.")
    if failure_kind in ("overload", "rate-limit"):
        return httpx.Response(
            503 if failure_kind == "overload" else 429, json={"error": {"message": "Try later."}}
        )
    if failure_kind in REJECTED_FIELDS:
        return httpx.Response(
            400, json={"error": {"message": f"Unsupported: {failure_kind}", "param": failure_kind}}
        )
    step_index = sum(message["role"] == "tool" for message in body["messages"])
    function = {"name": "record_step", "arguments": json.dumps({"step": step_index})}
    message = {
        "tool_calls": [{"index": 0, "id": f"call_{step_index}", "type": "function", "function": function}]
    }
    finish_reason = "tool_calls"
    if failure_kind == "empty" or step_index == TOOL_STEP_COUNT:
        message, finish_reason = {"content": "" if failure_kind == "empty" else "Done."}, "stop"
    if failure_kind != "truncation" and not body.get("stream"):
        return httpx.Response(200, json={"choices": [{"message": message, "finish_reason": finish_reason}]})
    content = f"data: {json.dumps({'choices': [{'delta': message}]})}\n\n"
    if failure_kind != "truncation":
        content += f"data: {json.dumps({'choices': [{'finish_reason': finish_reason}]})}\n\ndata: [DONE]\n\n"
    return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=content)


@settings(max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(FAILURE_KINDS), min_size=1, max_size=12))
def test_run_preserves_invariants_under_any_failure_sequence(failure_kinds):
    request_bodies, executed_steps = [], []

    def record_step(step: int) -> str:
        """Record a step."""
        executed_steps.append(step)
        return "ok"

    def handle_request(request):
        request_bodies.append(json.loads(request.content))
        return build_response(
            request_bodies[-1], failure_kinds[(len(request_bodies) - 1) % len(failure_kinds)]
        )

    layer = evolve(mp.layers.isolated(transport=httpx.MockTransport(handle_request)), clock=FakeClock())
    request = mp.Request("Start.", tools=[record_step], temperature=0.25, seed=7, retries=RETRY_COUNT)
    with mp.LLM(layer) as llm:
        result = llm.with_options(base_url="http://127.0.0.1:9/v1", model="local/qwen3").run(request)
    messages = (mp.unwrap(result) if mp.is_successful(result) else result.failure()).messages

    message_counts = [len(body["messages"]) for body in request_bodies]
    assert max(map(message_counts.count, message_counts)) <= 1 + RETRY_COUNT + MAX_CORRECTIONS
    assert executed_steps == list(range(len(executed_steps)))
    assert all((body["temperature"], body["seed"]) == (0.25, 7) for body in request_bodies)
    history = mp.to_openai(messages)
    call_ids = [call["id"] for message in history for call in message.get("tool_calls", ())]
    result_ids = [message["tool_call_id"] for message in history if message["role"] == "tool"]
    assert call_ids == result_ids
    # A truncated call is not executed, and has an error result.
    tool_results = [message for message in messages if isinstance(message, mp.ToolResultMessage)]
    assert sum(not message.is_error for message in tool_results) == len(executed_steps)
