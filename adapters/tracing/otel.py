"""The Tracer service over OpenTelemetry."""

# Postponed annotations make the signature inspectable without the `otel` extra.
from __future__ import annotations

from typing import Any

lazy from opentelemetry.metrics import MeterProvider
lazy from opentelemetry.trace import TracerProvider

from ...domain.errors import InitError
from ...domain.extras import format_install_command
lazy from ...domain.model import Route
lazy from ...domain.request import Request, Settings
lazy from ...effects.services import CallSpan, RunSpan, ToolSpan


class OtelTracer:
    """A tracer of OpenTelemetry GenAI spans and metrics: `attrs.evolve(layer, tracer=OtelTracer())`.

    `tracer_provider` and `meter_provider` default to the global providers. They are not pickled, so a copy in
    another process uses that process's global providers. `content` (default `False`) also records prompts and
    replies. Raises `InitError` if the `otel` extra is not installed.
    """

    def __init__(
        self,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        try:
            from . import spans
        except ImportError as error:
            raise InitError(f"Tracing needs OpenTelemetry. Run: {format_install_command('otel')}") from error
        self._spans = spans
        self._instruments = spans.Instruments(tracer_provider, meter_provider)
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None, None, self.content)

    def __repr__(self) -> str:
        return f"OtelTracer(content={self.content})"

    def run(self, request: Request[Any]) -> RunSpan:
        """Start and return the span of the tool loop for `request`."""
        return self._spans.OtelRunSpan(self._instruments, request)

    def call(self, request: Request[Any], route: Route, settings: Settings) -> CallSpan:
        """Start and return the span of the model call that sends `request` to `route` with `settings`."""
        return self._spans.OtelCallSpan(self._instruments, request, route, settings, self.content)

    def tool(self, name: str, call_id: str) -> ToolSpan:
        """Start and return the span of the execution of the tool `name` for the call `call_id`."""
        return self._spans.OtelToolSpan(self._instruments, name, call_id)
