"""The run, model call and tool spans, and the metrics that a model call records."""

from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, Final

from opentelemetry import context, metrics, trace
from returns.pipeline import is_successful
from returns.result import Result

from ...domain.errors import ModelportError
from ...domain.events import ToolError
from ...domain.model import Route
from ...domain.reply import Reply, Run
from ...domain.request import Request, Settings
from ...domain.version import PACKAGE_VERSION
from . import attributes, attributes as content

# The histogram bucket boundaries that the conventions specify.
_DURATION_BUCKETS_S: Final = [0.01 * 2**power for power in range(14)]
_TOKEN_COUNT_BUCKETS: Final = [4**power for power in range(14)]


class Instruments:
    """The tracer and histograms. A provider of `None` selects the global one, even if it is set later."""

    def __init__(
        self, tracer_provider: trace.TracerProvider | None, meter_provider: metrics.MeterProvider | None
    ) -> None:
        self.tracer = trace.get_tracer("modelport", PACKAGE_VERSION, tracer_provider)
        create_histogram = metrics.get_meter("modelport", PACKAGE_VERSION, meter_provider).create_histogram
        self.duration_histogram = create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "GenAI operation duration.",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS_S,
        )
        self.first_chunk_histogram = create_histogram(
            "gen_ai.client.operation.time_to_first_chunk",
            "s",
            "Time to receive the first chunk.",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS_S,
        )
        self.token_histogram = create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Number of input and output tokens used.",
            explicit_bucket_boundaries_advisory=_TOKEN_COUNT_BUCKETS,
        )


class OtelCallSpan:
    """A model call's span. It is never made current, because user code runs between stream events."""

    def __init__(
        self,
        instruments: Instruments,
        request: Request[Any],
        route: Route,
        settings: Settings,
        include_content: bool,
    ) -> None:
        self._instruments = instruments
        self._route_attributes = route_attributes = attributes.build_route_attributes(route)
        self._start_time = perf_counter()
        self._span = instruments.tracer.start_span(
            f"{route_attributes['gen_ai.operation.name']} {route_attributes['gen_ai.request.model']}",
            kind=trace.SpanKind.CLIENT,
            attributes=route_attributes | attributes.build_request_attributes(request, settings),
        )
        self._include_content = include_content and self._span.is_recording()
        if self._include_content:
            self._span.set_attributes(content.build_request_content(request))

    def end(self, outcome: Result[Reply[Any], ModelportError]) -> None:
        """Record the metrics and attributes of `outcome`, and end the span."""
        error = None if is_successful(outcome) else outcome.failure()
        reply = outcome.unwrap() if error is None else error.partial
        span_context = trace.set_span_in_context(self._span)
        metric_attributes = (
            self._route_attributes
            if error is None
            else self._route_attributes | attributes.build_error_attributes(error)
        )
        self._instruments.duration_histogram.record(
            perf_counter() - self._start_time, metric_attributes, span_context
        )
        if reply is not None:
            self._record_reply(reply, span_context)
        _end_span(self._span, error)

    def _record_reply(self, reply: Reply[Any], span_context: context.Context) -> None:
        self._span.set_attributes(attributes.build_reply_attributes(reply))
        if self._include_content:
            self._span.set_attributes(content.build_reply_content(reply))
        if reply.first_token_s is not None:
            self._instruments.first_chunk_histogram.record(
                reply.first_token_s, self._route_attributes, span_context
            )
        for token_type, token_count in (("input", reply.usage.input), ("output", reply.usage.output)):
            if token_count:
                self._instruments.token_histogram.record(
                    token_count, self._route_attributes | {"gen_ai.token.type": token_type}, span_context
                )


class OtelToolSpan:
    """A tool's span, current until it ends. Each tool has its own context, so other code is unaffected."""

    def __init__(self, instruments: Instruments, name: str, call_id: str) -> None:
        self._span = instruments.tracer.start_span(
            f"execute_tool {name}", attributes=attributes.build_tool_attributes(name, call_id)
        )
        self._context_token = context.attach(trace.set_span_in_context(self._span))

    def end(self, error: BaseException | ToolError | None) -> None:
        """Restore the previous context and end the span, with an error status if `error` is set."""
        context.detach(self._context_token)
        _end_span(self._span, error)


class OtelRunSpan:
    """The parent span of a tool loop's calls and tools."""

    def __init__(self, instruments: Instruments, request: Request[Any]) -> None:
        span_name = f"invoke_agent {request.agent.name}" if request.agent else "invoke_agent"
        self._span = instruments.tracer.start_span(
            span_name, attributes=attributes.build_agent_attributes(request)
        )

    def as_parent(self) -> AbstractContextManager[object]:
        return trace.use_span(self._span, record_exception=False, set_status_on_exception=False)

    def end(self, outcome: Result[Run[Any], ModelportError]) -> None:
        """Record the totals or the error of `outcome`, and end the span."""
        if is_successful(outcome):
            self._span.set_attributes(attributes.build_run_attributes(outcome.unwrap()))
        _end_span(self._span, None if is_successful(outcome) else outcome.failure())


def _end_span(span: trace.Span, error: BaseException | ToolError | None) -> None:
    if error is not None:
        # Omit the message, in which providers and tools quote their input.
        span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        span.set_attributes(attributes.build_error_attributes(error))
    span.end()
