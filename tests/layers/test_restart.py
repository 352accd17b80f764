"""Retries after content, regeneration of invalid replies, and the circuit breaker."""

import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import attrs
import httpx
import pytest

import modelport as mp
from modelport.domain.failures.retry import CIRCUIT_COOLDOWN_S, CIRCUIT_FAILURE_THRESHOLD
from modelport.testing import Call, FakeClock, HttpError, Output, ScriptedModel, Stop
from tests.support.calls import (
    ScriptedTransport,
    encode_sse,
    make_custom_layer,
    parametrize_clients,
)
from tests.support.turns import FINAL_TURN, RUN_FUNCTIONS, encode_turn, make_scripted_layer

PRIMARY_MODEL_NAME, FALLBACK_MODEL_NAME = "anthropic/claude-sonnet-4-5", "openai/gpt-5"
OUTAGE_ERROR = HttpError(503, "Unavailable.")
INTERRUPTED_TURN = ["Half", OUTAGE_ERROR]


def create_client(*turns, **options):
    return mp.LLM(ScriptedModel(*turns, **options).layer(), model=PRIMARY_MODEL_NAME)


def create_counting_tool():
    executions = []
    return mp.Tool("count", "Count.", {"type": "object"}, lambda: executions.append(1) or "ok"), executions


def test_generate_and_map_retry_after_content():
    with create_client(INTERRUPTED_TURN, "One.", INTERRUPTED_TURN, "Two.") as llm:
        assert mp.unwrap(llm.generate("Go.")).text == "One."
        assert [mp.unwrap(result).text for result in llm.map(["Go."])] == ["Two."]


def test_generate_falls_back_after_content():
    with create_client(INTERRUPTED_TURN, INTERRUPTED_TURN, "Done.") as llm:
        reply = mp.unwrap(llm.generate(mp.Request("Go.", retries=1, fallbacks=[FALLBACK_MODEL_NAME])))
    assert (reply.text, str(reply.model.ref), len(reply.tried)) == ("Done.", FALLBACK_MODEL_NAME, 1)


def test_partial_reply_is_preserved_when_later_attempts_fail_before_content():
    with create_client(INTERRUPTED_TURN, then=OUTAGE_ERROR) as llm:
        error = llm.generate(mp.Request("Go.", fallbacks=[FALLBACK_MODEL_NAME])).failure()
    assert (error.partial.text, error.messages[-1].text) == ("Half", "Half")


@pytest.mark.parametrize("run_loop", RUN_FUNCTIONS)
def test_run_does_not_execute_call_of_failed_attempt(run_loop):
    tool, executions = create_counting_tool()
    model = ScriptedModel([Call("count"), OUTAGE_ERROR], Call("count"), INTERRUPTED_TURN, "Done.")
    completed_run = mp.unwrap(
        run_loop(model.layer(), mp.Request("Go.", model=PRIMARY_MODEL_NAME, tools=[tool]))
    )
    assert [message.role for message in completed_run.messages] == ["user", "assistant", "tool", "assistant"]
    assert executions == [1]


@parametrize_clients
def test_stream_restarts_only_if_restart_is_true(call_client):
    request = mp.Request("Go.", model=PRIMARY_MODEL_NAME)
    assert call_client(ScriptedModel(INTERRUPTED_TURN).layer(), request)[1].failure().partial.text == "Half"
    events, result = call_client(
        ScriptedModel(INTERRUPTED_TURN, OUTAGE_ERROR, "Done.").layer(), request, restart=True
    )
    block_event_types = ["text-start", "text-delta", "text-end"]
    expected = ["step-start", *block_event_types, "step-restart", *block_event_types, "step-finish", "finish"]
    assert ([event.type for event in events], mp.unwrap(result).text) == (expected, "Done.")
    assert mp.StepRestart(0) in events


def test_text_iterator_restarts_only_before_text():
    with create_client([mp.Reasoning("Hm."), OUTAGE_ERROR], INTERRUPTED_TURN) as llm:
        stream = llm.stream("Go.", restart=True)
        text_iterator = stream.text()
        assert next(text_iterator) == "Half"
        with pytest.raises(mp.APIError):
            next(text_iterator)


def test_structured_output_ignores_failed_attempt():
    with create_client([Output(1), OUTAGE_ERROR], Output(2)) as llm:
        assert mp.unwrap(llm.generate(mp.Request("Count.", output=int))).output == 2


@pytest.mark.parametrize(
    ("tool_name", "expected_request_count"), [("web_search", 3), ("bash_code_execution", 1)]
)
def test_provider_tool_with_side_effects_prevents_retry(tool_name, expected_request_count):
    block = {"type": "server_tool_use", "id": "srvtoolu_1", "name": tool_name, "input": {}}
    transport = ScriptedTransport(
        encode_sse(
            {"type": "content_block_start", "index": 0, "content_block": block}, include_event_names=True
        )
    )
    with mp.LLM(attrs.evolve(make_custom_layer("anthropic-messages", transport), clock=FakeClock())) as llm:
        assert not mp.is_successful(llm.generate("Go."))
    assert len(transport.requests) == expected_request_count


def test_usage_includes_failed_attempts_but_context_does_not():
    layer, _ = make_scripted_layer(encode_turn(), FINAL_TURN)
    with mp.LLM(layer) as llm:
        reply = mp.unwrap(llm.generate("Go."))
    assert (reply.usage, reply.failed_usage, reply.cost) == (
        mp.Usage(20, 10),
        mp.Usage(10, 5),
        Decimal("0.04"),
    )
    model = attrs.evolve(reply.model, limit=attrs.evolve(reply.model.limit, context=100))
    assert attrs.evolve(reply, model=model).context_used == 0.15


@pytest.mark.parametrize(("max_cost", "expected"), [(10, None), (1.55, "max-cost")])
def test_max_cost_estimates_interrupted_attempt(max_cost, expected):
    interrupted_body = encode_sse({"choices": [{"index": 0, "delta": {"content": "word " * 100}}]})
    tool = mp.Tool("read", "Read.", {"type": "object"}, lambda: "word " * 600)
    layer, _ = make_scripted_layer(interrupted_body, encode_turn(("read", {})), FINAL_TURN)
    with mp.LLM(attrs.evolve(layer, clock=FakeClock())) as llm:
        run = mp.unwrap(llm.run(mp.Request("Go.", tools=[tool]), max_cost=max_cost))
    assert (run.stopped, run.cost) == (expected, None)


@pytest.mark.parametrize(
    "response",
    [
        encode_turn(),
        encode_turn(text="Half", finish="error"),
        lambda: httpx.Response(400, json={"error": {"message": "Bad call.", "code": "tool_use_failed"}}),
    ],
    ids=["empty", "error_finish", "tool_use_failed"],
)
def test_invalid_reply_is_regenerated_within_retry_limit(response):
    with mp.LLM(make_scripted_layer(response, response, FINAL_TURN)[0]) as llm:
        assert mp.unwrap(llm.run("Go.")).reply.text == "Done."
    layer, transport = make_scripted_layer(response)
    with mp.LLM(layer) as llm:
        assert llm.run("Go.").map(lambda run: run.stopped).value_or("failed") is not None
    assert len(transport.requests) == 3


@pytest.mark.parametrize("finish_reason", ["length", "content-filter"])
def test_truncated_or_filtered_reply_is_not_regenerated(finish_reason):
    with create_client(Stop(finish_reason)) as llm:
        assert mp.unwrap(llm.generate("Go.")).finish == finish_reason


class TwoModelServer:
    """A server for the models `a` and `b`. `statuses` maps a model to its error status."""

    def __init__(self, **statuses):
        self.statuses, self.requested_models, self.clock = statuses, [], FakeClock()
        provider = {"options": {"baseURL": "http://127.0.0.1:9/v1"}, "models": {"a": {}, "b": {}}}
        layer = mp.layers.isolated({"provider": {"local": provider}}, transport=httpx.MockTransport(self))
        self.llm = mp.LLM(attrs.evolve(layer, clock=self.clock), model="local/a")

    def __call__(self, request):
        self.requested_models.append(model := json.loads(request.content)["model"])
        if status := self.statuses.get(model):
            return httpx.Response(status, json={"error": {"message": "Failed."}})
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=FINAL_TURN)

    def generate_reply(self, fallbacks=("local/b",)):
        return self.llm.generate(mp.Request("Go.", retries=0, fallbacks=fallbacks))


@pytest.fixture
def open_circuit_server():
    """Yield a server whose model `a` has an open circuit."""
    open_circuit_server = TwoModelServer(a=503)
    with open_circuit_server.llm:
        for _ in range(CIRCUIT_FAILURE_THRESHOLD):
            assert mp.unwrap(open_circuit_server.generate_reply()).tried[0].sent
        open_circuit_server.requested_models.clear()
        yield open_circuit_server


def test_open_circuit_skips_model(open_circuit_server):
    (skipped_entry,) = mp.unwrap(open_circuit_server.generate_reply()).tried
    assert (
        open_circuit_server.requested_models,
        skipped_entry.model,
        skipped_entry.sent,
        skipped_entry.error.code,
    ) == (
        ["b"],
        "local/a",
        False,
        "circuit_open",
    )


def test_concurrent_calls_send_one_probe_after_cooldown(open_circuit_server):
    open_circuit_server.clock.advance(CIRCUIT_COOLDOWN_S)
    with ThreadPoolExecutor(8) as pool:
        assert all(map(mp.is_successful, pool.map(lambda _: open_circuit_server.generate_reply(), range(16))))
    assert open_circuit_server.requested_models.count("a") == 1


def test_successful_probe_closes_circuit(open_circuit_server):
    open_circuit_server.statuses.clear()
    open_circuit_server.clock.advance(CIRCUIT_COOLDOWN_S)
    assert [mp.unwrap(open_circuit_server.generate_reply()).tried for _ in range(2)] == [(), ()]


def test_open_circuit_does_not_affect_call_without_fallback(open_circuit_server):
    open_circuit_server.statuses.clear()
    assert mp.unwrap(open_circuit_server.generate_reply(())).text == "Done."


@pytest.mark.parametrize("status", [401, 503])
def test_skipped_model_is_called_if_fallback_fails(open_circuit_server, status):
    open_circuit_server.statuses = {"b": status}
    assert [entry.model for entry in mp.unwrap(open_circuit_server.generate_reply()).tried] == ["local/b"]
    assert open_circuit_server.requested_models == ["b", "a"]


def test_rejected_requests_do_not_open_circuit():
    server = TwoModelServer(a=400)
    with server.llm:
        for _ in range(CIRCUIT_FAILURE_THRESHOLD + 1):
            assert server.generate_reply().failure().status == 400
    assert set(server.requested_models) == {"a"}


@pytest.mark.parametrize("uses_header", [False, True])
def test_open_circuit_of_one_tenant_does_not_affect_another(uses_header):
    server = TwoModelServer(a=503)

    def list_sent_flags(api_key):
        llm = server.llm if uses_header else server.llm.with_options(api_key=api_key)
        headers = {"authorization": f"Bearer {api_key}"} if uses_header else {}
        reply = mp.unwrap(llm.generate(mp.Request("Go.", retries=0, fallbacks=["local/b"], headers=headers)))
        return [entry.sent for entry in reply.tried]

    with server.llm:
        for _ in range(CIRCUIT_FAILURE_THRESHOLD):
            list_sent_flags("first-key")
        assert (list_sent_flags("first-key"), list_sent_flags("second-key")) == ([False], [True])


def test_skipped_default_model_is_named_in_tried():
    model = ScriptedModel(
        then=lambda request: OUTAGE_ERROR if request.model == PRIMARY_MODEL_NAME else "Done."
    )
    request = mp.Request("Go.", retries=0, fallbacks=[FALLBACK_MODEL_NAME])
    with mp.LLM(model.layer({"model": PRIMARY_MODEL_NAME})) as llm:
        replies = [mp.unwrap(llm.generate(request)) for _ in range(CIRCUIT_FAILURE_THRESHOLD + 1)]
    assert [(entry.model, entry.sent) for entry in replies[-1].tried] == [(PRIMARY_MODEL_NAME, False)]
