"""Invariants of a tool loop under random sequences of provider failures."""

import json
from collections import Counter

import attrs
import httpx
from hypothesis import given, strategies as st

import modelport as mp
from modelport.testing import FakeClock
from tests.support.calls import encode_sse, make_stream_response
from tests.support.turns import FINAL_TURN, encode_turn, run_loop_async, run_loop_sync

STEP_COUNT = 3
MAX_CORRECTION_COUNT = 3
CALLER_FIELDS = {"temperature": 0.25, "store": False, "user": "caller"}
REJECTED_FIELDS = ["stream_options", "stream", "max_tokens", "tools", *CALLER_FIELDS]
FAILURE_MODES = [
    503,
    429,
    401,
    "drop",
    "drop-in-call",
    "stream-error",
    "empty",
    "error-finish",
    "malformed-call",
]


def build_error_response(status, message="Failed.", **fields):
    return httpx.Response(status, json={"error": {"message": message, **fields}})


def build_response(failure_mode, step_index):
    """Return the response with `failure_mode`, or the correct response for `None`."""
    call = ("record_step", {"index": step_index})
    function_json = {"name": call[0], "arguments": json.dumps(call[1])}
    text_chunk = {"choices": [{"index": 0, "delta": {"content": "Half"}}]}
    call_chunk = {
        "choices": [{"delta": {"tool_calls": [{"index": 0, "id": "lost", "function": function_json}]}}]
    }
    if isinstance(failure_mode, int):
        return build_error_response(failure_mode)
    if failure_mode in REJECTED_FIELDS:
        return build_error_response(400, f"Unsupported parameter: '{failure_mode}'", param=failure_mode)
    if failure_mode == "malformed-call":
        return build_error_response(400, code="tool_use_failed")
    body_by_failure_mode = {
        None: encode_turn(call) if step_index < STEP_COUNT - 1 else FINAL_TURN,
        "drop": encode_sse(text_chunk),
        "drop-in-call": encode_sse(call_chunk),
        "stream-error": encode_sse(
            text_chunk, call_chunk, {"error": {"message": "Overloaded.", "code": 503}}
        ),
        "empty": encode_turn(),
        "error-finish": encode_turn(call, finish="error"),
    }
    return make_stream_response(body_by_failure_mode[failure_mode])


@given(
    st.lists(
        st.none() | st.sampled_from(FAILURE_MODES) | st.sampled_from(REJECTED_FIELDS), min_size=1, max_size=20
    ),
    st.integers(0, 3),
    st.sampled_from([[], ["local/b"]]),
    st.sampled_from([run_loop_sync, run_loop_async]),
)
def test_tool_loop_invariants_are_preserved_under_repeated_failures(
    failure_modes, retries, fallbacks, run_loop
):
    request_bodies, attempt_counts, executed_steps = [], Counter(), []

    def handle_request(request):
        assert request.url.netloc == b"127.0.0.1:9"
        request_bodies.append(body := json.loads(request.content))
        step_index = sum(message["role"] == "tool" for message in body["messages"])
        attempt_counts[step_index, body["model"]] += 1
        return build_response(failure_modes[(len(request_bodies) - 1) % len(failure_modes)], step_index)

    def record_step(index: int) -> str:
        """Record a step."""
        executed_steps.append(index)
        return "Recorded."

    provider_config = {"options": {"baseURL": "http://127.0.0.1:9/v1"}, "models": {"a": {}, "b": {}}}
    layer = mp.layers.isolated(
        {"provider": {"local": provider_config}}, transport=httpx.MockTransport(handle_request)
    )
    request = mp.Request(
        "Go.",
        model="local/a",
        tools=[record_step],
        retries=retries,
        fallbacks=fallbacks,
        temperature=0.25,
        options={"store": False, "user": "caller"},
    )
    result = run_loop(attrs.evolve(layer, clock=FakeClock()), request)

    assert max(attempt_counts.values()) <= 1 + retries + MAX_CORRECTION_COUNT
    assert executed_steps == list(range(len(executed_steps)))
    assert all(body.items() >= CALLER_FIELDS.items() and body["tools"] for body in request_bodies)
    outcome = result.unwrap() if mp.is_successful(result) else result.failure()
    pending_ids = []
    for message in outcome.messages:
        if message.role == "tool":
            assert message.call_id == pending_ids.pop(0)
        else:
            assert not pending_ids
            pending_ids = [call.id for call in message.tool_calls] if message.role == "assistant" else []
    assert not pending_ids
    if mp.is_successful(result) and outcome.stopped is None:
        assert [message.text for message in outcome.messages[1:]] == [
            "",
            "Recorded.",
            "",
            "Recorded.",
            "Done.",
        ]
