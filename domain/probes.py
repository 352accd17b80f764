"""The probes of `modelport check`: the requests of each, and the validation of its last reply."""

from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, Final

from attrs import evolve, frozen

from .messages import File, Reasoning, tool_result, user
from .model import Model
from .reply import Reply
from .request import Request
from .tools.tool import Tool
from .usage import Usage, add_costs, compute_cost

_MAX_OUTPUT_TOKENS: Final = 256
_MAX_REASONING_OUTPUT_TOKENS: Final = 2048
_PROBE_TIMEOUT_S: Final = 120
_GREETING_PROMPT: Final = "Say hello in one short sentence."
_CITY_SCHEMA: Final = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
_WEATHER_TOOL: Final = Tool(
    name="get_weather", description="Return the weather in a city.", schema=_CITY_SCHEMA
)
_TOOL_PROMPT: Final = "Call get_weather for Paris."
# A red square of 64 by 64 pixels.
_RED_PNG: Final = b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAIAAAAlC+aJAAAAS0lEQVR42u3PQQkAAAgAsetfWiP4FgYrsKZeS0BAQEBAQEBA"
    "QEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEDgsqnc8OJg6Ln3AAAAAElFTkSuQmCC"
)
# About 5,000 tokens: the largest minimum size of a cache entry is 4,096.
_CACHEABLE_SYSTEM_PROMPT: Final = "The following text is only here to fill the prompt cache. " * 420


class ProbeError(Exception):
    """The first reply of a probe lacks the content that its follow-up request requires."""


@frozen
class Probe:
    """One feature test: a request with `prompt` and `settings`, then the one from `build_follow_up`, if any.

    `check_reply` returns an error message for the last reply, or `None`. `input_tokens` is per request.
    """

    prompt: Any
    settings: Mapping[str, Any]
    check_reply: Callable[[Reply[Any]], str | None]
    is_supported: Callable[[Model], bool] = lambda _: True
    build_follow_up: Callable[[Request[Any], Reply[Any]], Request[Any]] | None = None
    input_tokens: int = 600

    def build_request(self, model: Model) -> Request[Any]:
        """Return the first request."""
        output_limit = _get_output_limit(model)
        return Request(
            self.prompt,
            model=str(model.ref),
            max_output_tokens=output_limit,
            timeout_s=_PROBE_TIMEOUT_S,
            **self.settings,
        )


def _get_output_limit(model: Model) -> int:
    return _MAX_REASONING_OUTPUT_TOKENS if model.capabilities.reasoning else _MAX_OUTPUT_TOKENS


def _check_reply_text(reply: Reply[Any]) -> str | None:
    return None if reply.text.strip() else f"The reply has no text (finish: {reply.finish})."


def _build_tool_follow_up(request: Request[Any], reply: Reply[Any]) -> Request[Any]:
    if not reply.tool_calls:
        raise ProbeError(f"The reply has no call to {_WEATHER_TOOL.name} (finish: {reply.finish}).")
    results = [tool_result(call.id, "Sunny, 21 C") for call in reply.tool_calls]
    return evolve(request, messages=(*request.messages, reply.message, *results), tool_choice=None)


def _build_reasoning_follow_up(request: Request[Any], reply: Reply[Any]) -> Request[Any]:
    if not (reply.usage.reasoning or any(isinstance(part, Reasoning) for part in reply.message.parts)):
        raise ProbeError("The reply has no reasoning to replay.")
    if reply.tool_calls:
        return _build_tool_follow_up(request, reply)
    return evolve(request, messages=(*request.messages, reply.message, user("Continue.")))


def _check_follow_up_reply(reply: Reply[Any]) -> str | None:
    return None if reply.tool_calls else _check_reply_text(reply)


PROBES_BY_NAME: Final[Mapping[str, Probe]] = {
    "text": Probe(_GREETING_PROMPT, {"stream": False}, _check_reply_text, input_tokens=20),
    "streaming": Probe(_GREETING_PROMPT, {"stream": True}, _check_reply_text, input_tokens=20),
    "tools": Probe(
        _TOOL_PROMPT,
        {"tools": [_WEATHER_TOOL]},
        _check_follow_up_reply,
        lambda model: model.capabilities.toolcall,
        _build_tool_follow_up,
    ),
    "reasoning": Probe(
        "Call get_weather for Paris if 391 is composite, and for Rome if it is prime.",
        {"tools": [_WEATHER_TOOL], "reasoning": "medium"},
        _check_follow_up_reply,
        lambda model: model.capabilities.reasoning and model.capabilities.toolcall,
        _build_reasoning_follow_up,
    ),
    "structured-output": Probe(
        "Name the capital of France.",
        {"output": _CITY_SCHEMA},
        lambda reply: "The reply has no structured output." if reply.output is None else None,
    ),
    "image": Probe(
        [user("Name the color of this image in one English word.", File(_RED_PNG, "image/png"))],
        {},
        lambda reply: None if "red" in reply.text.lower() else f"Expected 'red', got {reply.text[:60]!r}.",
        lambda model: model.capabilities.input.image,
    ),
    "caching": Probe(
        _GREETING_PROMPT,
        {"system": _CACHEABLE_SYSTEM_PROMPT, "session_id": "modelport-check"},
        lambda reply: None if reply.usage.cache_read else "A repeated prompt read no tokens from the cache.",
        lambda model: model.cost is not None and bool(model.cost.cache.read),
        lambda request, _: request,
        input_tokens=6500,
    ),
}


def estimate_probe_cost(probes: Iterable[Probe], model: Model) -> Decimal | None:
    """Return the cost in USD if every reply reaches its output limit, or `None` if `model` has no price."""
    total_cost: Decimal | None = Decimal(0)
    for probe in probes:
        if probe.is_supported(model):
            request_count = 2 if probe.build_follow_up else 1
            usage = Usage(request_count * probe.input_tokens, request_count * _get_output_limit(model))
            total_cost = add_costs(total_cost, compute_cost(usage, model.cost))
    return total_cost
