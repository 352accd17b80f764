import json
import pickle
import subprocess
import sys

import attrs
import httpx
import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from returns.result import Failure

import modelport as mp
from tests.support.batches import MAP_FUNCTIONS
from tests.support.calls import (
    API_KEY,
    CALL_FUNCTIONS,
    ScriptedTransport,
    encode_sse,
    make_custom_layer,
    make_stream_response,
)
from tests.support.turns import FINAL_TURN, encode_turn, make_scripted_layer, parametrize_run_functions


class TelemetryCollector:
    """The OpenTelemetry SDK with in-memory exporters."""

    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meter_provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.start_span = self.tracer_provider.get_tracer("app").start_as_current_span

    def attach_tracer(self, layer, **options):
        return attrs.evolve(layer, tracer=mp.OtelTracer(self.tracer_provider, self.meter_provider, **options))

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def get_parent_names(self):
        names = {span.context.span_id: span.name for span in self.spans}
        return sorted((span.name, names[span.parent.span_id]) for span in self.spans if span.parent)

    def get_metrics(self):
        (resource,) = self.reader.get_metrics_data().resource_metrics
        return {metric.name: metric for metric in resource.scope_metrics[0].metrics}


@pytest.fixture
def telemetry():
    return TelemetryCollector()


def make_error_response_factory(status, message="No."):
    return lambda: httpx.Response(status, json={"error": {"message": message}}, headers={"retry-after": "0"})


def run_python_script(code, **options):
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, **options)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout.decode().strip()


@pytest.mark.parametrize("call", CALL_FUNCTIONS)
def test_call_span_follows_semantic_conventions(telemetry, call):
    layer, _ = make_scripted_layer(
        FINAL_TURN, model_config={"cost": {"input": 1000, "output": 2000}, "temperature": True}
    )
    call(
        telemetry.attach_tracer(layer), mp.Request("Hi", temperature=1, max_output_tokens=50, session_id="s1")
    )
    (span,) = telemetry.spans
    attributes = dict(span.attributes)
    assert (span.name, span.kind, span.status.is_ok) == ("chat m", trace.SpanKind.CLIENT, True)
    assert {name for name in attributes if name.startswith("gen_ai.")} <= set(
        filter(lambda value: isinstance(value, str), vars(gen_ai_attributes).values())
    )
    assert attributes.pop("gen_ai.response.time_to_first_chunk") >= 0
    assert attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "custom",
        "gen_ai.request.model": "m",
        "gen_ai.request.stream": True,
        "gen_ai.request.max_tokens": 50,
        "gen_ai.request.temperature": 1.0,
        "gen_ai.conversation.id": "s1",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "server.address": "127.0.0.1",
        "server.port": 9,
        "modelport.cost_usd": 0.02,
    }


def test_metrics_follow_semantic_conventions(telemetry):
    layer = telemetry.attach_tracer(
        make_scripted_layer(FINAL_TURN, FINAL_TURN, make_error_response_factory(400))[0]
    )
    with mp.LLM(layer) as llm:
        assert [mp.is_successful(llm.generate("Hi")) for _ in range(3)] == [True, True, False]
    metrics = telemetry.get_metrics()
    token_metric = metrics[gen_ai_metrics.GEN_AI_CLIENT_TOKEN_USAGE]
    duration_metric = metrics[gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION]
    first_chunk_metric = metrics[gen_ai_metrics.GEN_AI_CLIENT_OPERATION_TIME_TO_FIRST_CHUNK]
    assert (token_metric.unit, duration_metric.unit, first_chunk_metric.data.data_points[0].count) == (
        "{token}",
        "s",
        2,
    )
    token_sums = {point.attributes["gen_ai.token.type"]: point.sum for point in token_metric.data.data_points}
    assert token_sums == {"input": 20, "output": 10}
    call_counts = {
        point.attributes.get("error.type"): point.count for point in duration_metric.data.data_points
    }
    assert call_counts == {None: 2, "400": 1}
    assert token_metric.data.data_points[0].explicit_bounds[-1] == 67108864
    assert duration_metric.data.data_points[0].explicit_bounds[-1] == pytest.approx(81.92)


def test_known_provider_uses_semantic_convention_name(telemetry):
    layer = mp.layers.isolated(
        env={"GEMINI_API_KEY": API_KEY}, transport=ScriptedTransport(make_error_response_factory(400))
    )
    assert (
        mp.LLM(telemetry.attach_tracer(layer), "google/gemini-2.5-flash").generate("Hi").failure().status
        == 400
    )
    (span,) = telemetry.spans
    assert span.name == "generate_content gemini-2.5-flash"
    assert (span.attributes["gen_ai.provider.name"], span.attributes["server.port"]) == ("gcp.gemini", 443)


@pytest.mark.parametrize("call", CALL_FUNCTIONS)
def test_retries_share_span_and_fallback_has_own_span(telemetry, call):
    layer, transport = make_scripted_layer(
        make_error_response_factory(503), make_error_response_factory(503), FINAL_TURN
    )
    call(telemetry.attach_tracer(layer), mp.Request("Hi", retries=1, fallbacks=["custom/m"]))
    assert len(transport.requests) == 3
    assert [(span.status.is_ok, span.attributes.get("error.type")) for span in telemetry.spans] == [
        (False, "503"),
        (True, None),
    ]


@parametrize_run_functions
def test_tool_loop_forms_single_trace_across_threads_and_tasks(telemetry, run_loop):
    def run_sync_query() -> str:
        with telemetry.start_span("query"):
            return mp.unwrap(
                mp.LLM(
                    telemetry.attach_tracer(
                        make_custom_layer(transport=ScriptedTransport(FINAL_TURN), model_id="inner")
                    )
                ).generate("x")
            ).text

    async def run_async_query() -> str:
        with telemetry.start_span("fetch"):
            raise KeyError("private")

    layer = telemetry.attach_tracer(
        make_scripted_layer(encode_turn(("run_sync_query", {}), ("run_async_query", {})), FINAL_TURN)[0]
    )
    with telemetry.start_span("app") as app_span:
        mp.unwrap(
            run_loop(
                layer, mp.Request("Go", tools=[run_sync_query, run_async_query], agent=mp.Agent("coder"))
            )
        )
        assert trace.get_current_span() is app_span
    assert telemetry.get_parent_names() == [
        ("chat inner", "query"),
        ("chat m", "invoke_agent coder"),
        ("chat m", "invoke_agent coder"),
        ("execute_tool run_async_query", "invoke_agent coder"),
        ("execute_tool run_sync_query", "invoke_agent coder"),
        ("fetch", "execute_tool run_async_query"),
        ("invoke_agent coder", "app"),
        ("query", "execute_tool run_sync_query"),
    ]
    attributes_by_span_name = {span.name: span.attributes for span in telemetry.spans}
    assert attributes_by_span_name["execute_tool run_async_query"]["error.type"] == "KeyError"
    assert attributes_by_span_name["invoke_agent coder"]["modelport.run.input_tokens"] == 20


@pytest.mark.parametrize("max_steps", [None, 3])
def test_stream_preserves_caller_span_and_early_exit_ends_call_span(telemetry, max_steps):
    delta = encode_sse({"choices": [{"delta": {"content": "a"}}]})
    layer = telemetry.attach_tracer(
        make_scripted_layer(lambda: make_stream_response(delta, delta, FINAL_TURN))[0]
    )
    with telemetry.start_span("app") as app_span, mp.LLM(layer).stream("Hi", max_steps) as stream:
        next(iter(stream))
        assert trace.get_current_span() is app_span
    assert [span.attributes.get("error.type") for span in telemetry.spans[:-1]] == ["Aborted"] * (
        2 if max_steps else 1
    )


@pytest.mark.parametrize("run_batch", MAP_FUNCTIONS)
def test_batch_item_spans_are_children_of_caller_span(telemetry, run_batch):
    with telemetry.start_span("app"):
        run_batch(telemetry.attach_tracer(make_scripted_layer(FINAL_TURN)[0]), list("abc"))
    assert telemetry.get_parent_names() == [("chat m", "app")] * 3


def export_sensitive_run(telemetry, **options):
    def look_up_name(name: str) -> str:
        raise ValueError("private failure")

    transport = ScriptedTransport(
        encode_turn(("look_up_name", {"name": "private name"})),
        make_error_response_factory(400, f"private echo {API_KEY}"),
    )
    layer = telemetry.attach_tracer(
        make_custom_layer(transport=transport, baseURL="http://127.0.0.1:9/v1?token=secret-value"), **options
    )
    user_message = mp.user(
        "private question", mp.File("https://files.test/a.png?sig=secret-value", "image/png")
    )
    request = mp.Request(
        user_message, system="private system", tools=[look_up_name], headers={"x-token": "secret-value"}
    )
    assert mp.LLM(layer).run(request).failure().status == 400
    return "".join(span.to_json() for span in telemetry.spans) + telemetry.reader.get_metrics_data().to_json()


def test_no_content_or_secret_is_exported_by_default(telemetry):
    exported_json = export_sensitive_run(telemetry)
    assert "execute_tool look_up_name" in exported_json
    assert [word for word in ("private", "secret-value", API_KEY) if word in exported_json] == []


def test_content_export_is_opt_in_and_excludes_secrets(telemetry):
    exported_json = export_sensitive_run(telemetry, content=True)
    assert [word for word in ("secret-value", API_KEY) if word in exported_json] == []
    first_attributes, second_attributes = [
        span.attributes for span in telemetry.spans if span.name == "chat m"
    ]
    assert json.loads(first_attributes["gen_ai.system_instructions"]) == [
        {"type": "text", "content": "private system"}
    ]
    (output,) = json.loads(first_attributes["gen_ai.output.messages"])
    assert (output["finish_reason"], output["parts"][0]["arguments"]) == (
        "tool_call",
        {"name": "private name"},
    )
    input_messages = json.loads(second_attributes["gen_ai.input.messages"])
    assert [[part["type"] for part in message["parts"]] for message in input_messages] == [
        ["text", "attachment"],
        ["tool_call"],
        ["tool_call_response"],
    ]


def test_unpickled_tracer_uses_global_provider(telemetry):
    code = """
import pickle, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
tracer = pickle.load(sys.stdin.buffer).tracer
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
trace.set_tracer_provider(provider)
assert tracer.content
tracer.tool("t", "c1").end(None)
"""
    span_json = run_python_script(
        code, input=pickle.dumps(telemetry.attach_tracer(make_custom_layer(), content=True))
    )
    assert json.loads(span_json)["name"] == "execute_tool t"


def test_missing_extra_allows_calls_and_tracer_error_includes_install_command():
    code = f"""
import sys
sys.modules["opentelemetry"] = None
import httpx, modelport as mp
transport = httpx.MockTransport(lambda _: httpx.Response(200, content={FINAL_TURN!r}))
layer = mp.layers.isolated(env={{"GROQ_API_KEY": "k"}}, transport=transport)
run = mp.unwrap(mp.LLM(layer).run("Hi"))
print(run.reply.text, [name for name in sys.modules if "adapters.tracing" in name])
try:
    mp.OtelTracer()
except mp.InitError as error:
    print(error)
"""
    assert run_python_script(code).splitlines() == [
        "Done. []",
        'Tracing needs OpenTelemetry. Run: pip install "opentelemetry-api>=1.46.2"',
    ]


def test_response_id_is_distinct_from_request_id(telemetry):
    body = encode_sse(
        {"id": "chatcmpl-1", "choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}
    )
    layer = make_custom_layer(
        transport=ScriptedTransport(make_stream_response(body, headers={"x-request-id": "req-1"}))
    )
    reply = mp.unwrap(mp.LLM(telemetry.attach_tracer(layer)).generate("Hi"))
    attributes = telemetry.spans[0].attributes
    assert (reply.response_id, reply.request_id) == ("chatcmpl-1", "req-1")
    assert (attributes["gen_ai.response.id"], attributes["modelport.request_id"]) == ("chatcmpl-1", "req-1")


@pytest.mark.parametrize(("value", "error_type"), [(Failure("No."), "ToolError"), (object(), "TypeError")])
def test_tool_returning_failure_has_error_span(telemetry, value, error_type):
    layer, _ = make_scripted_layer(encode_turn(("return_value", {})), FINAL_TURN)
    mp.unwrap(
        mp.LLM(telemetry.attach_tracer(layer)).run(
            mp.Request("Go", tools=[mp.Tool("return_value", "", {}, lambda: value)])
        )
    )
    (span,) = [span for span in telemetry.spans if span.name == "execute_tool return_value"]
    assert (span.status.is_ok, span.attributes["error.type"]) == (False, error_type)
