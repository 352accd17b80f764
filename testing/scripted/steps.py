"""The steps of a script, and the response built from them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

import msgspec
from attrs import field, frozen
from attrs.validators import ge, in_, instance_of, le

from ...domain.errors import ModelportError
from ...domain.events import FinishReason
from ...domain.jsontext import encode_json
from ...domain.jsonvalue import EMPTY_OBJECT, JsonDict, JsonObject
from ...domain.messages import File, Reasoning, Text, ToolCall
from ...domain.output import OUTPUT_TOOL_NAME, WRAPPER_PROPERTY_NAME, build_output_spec
from ...domain.usage import Usage
from ..playback import PlaybackItem, Stall
from .codec import Sent, encode_frame


@frozen
class Call:
    """A tool call. `input` may be raw text, such as invalid JSON. Default ids increment from `call_1`."""

    name: str = field(validator=instance_of(str))
    input: JsonObject | str = field(default=EMPTY_OBJECT, validator=instance_of((Mapping, str)))
    id: str | None = None


@frozen
class Output:
    """Structured output for a request with `output=`: an instance of its class, or a JSON value."""

    value: Any


@frozen
class HttpError:
    """An error response, classified like a real one. After content, it is sent inside the stream."""

    status: int = field(validator=[ge(400), le(599)])
    message: str = ""
    retry_after_s: float | None = None


@frozen
class Stop:
    """A step that sets the reply's finish `reason`, such as `length`."""

    reason: FinishReason = field(validator=in_(get_args(FinishReason)))


Step = (
    str
    | Text
    | Reasoning
    | File
    | Call
    | ToolCall
    | Output
    | Usage
    | Stop
    | Stall
    | HttpError
    | ModelportError
)
# A function also returns one or more steps, but mypy infers `list[object]` for a lambda's mixed list.
type Turn = Step | Sequence[Step] | Callable[[Sent], object]


def to_steps(turn: object) -> tuple[Step, ...]:
    """Convert one step or several to a tuple. Raises `TypeError` for any other value."""
    steps = tuple(turn) if isinstance(turn, (list, tuple)) else (turn,)
    for step in steps:
        if not isinstance(step, Step):
            type_names = ", ".join(step_type.__name__ for step_type in get_args(Step))
            raise TypeError(
                f"A script cannot contain {step!r:.80}. A turn is one of {type_names}; a list of those; "
                "or a function that returns one. For structured output, use Output(value)."
            )
    return steps


@frozen
class ScriptedResponse:
    status: int
    headers: dict[str, str]
    playback_items: list[PlaybackItem]


def build_response(
    steps: Sequence[Step], sent_request: Sent, generate_call_id: Callable[[], str]
) -> ScriptedResponse:
    """Build the response for `steps`. An `HttpError` preceded only by stalls sets the HTTP status."""
    stall_count = next((index for index, step in enumerate(steps) if not isinstance(step, Stall)), len(steps))
    playback_items = list(_iter_chunks(steps, sent_request, generate_call_id))
    if stall_count < len(steps) and isinstance(http_error := steps[stall_count], HttpError):
        retry_headers = (
            {} if http_error.retry_after_s is None else {"retry-after": str(http_error.retry_after_s)}
        )
        headers = {"content-type": "application/json", **retry_headers}
        return ScriptedResponse(
            http_error.status,
            headers,
            [*playback_items[:stall_count], encode_json(_encode_error(http_error))],
        )
    return ScriptedResponse(200, {"content-type": "text/event-stream"}, playback_items)


def _iter_chunks(
    steps: Sequence[Step], sent_request: Sent, generate_call_id: Callable[[], str]
) -> Iterator[PlaybackItem]:
    finish_reason = "stop"
    for scripted_step in steps:
        step = _as_output(scripted_step, sent_request) if isinstance(scripted_step, Output) else scripted_step
        if isinstance(step, Stop):
            finish_reason = step.reason
        elif isinstance(step, (Stall, ModelportError)):
            yield step
        else:
            yield _encode_step(step, generate_call_id)
    yield encode_frame("end", finish_reason)


def _encode_step(
    step: str | Text | Reasoning | File | Call | ToolCall | Usage | HttpError,
    generate_call_id: Callable[[], str],
) -> bytes:
    match step:
        case str():
            return encode_frame("text", step)
        case Text() | Reasoning():
            return encode_frame("text" if isinstance(step, Text) else "reasoning", step.text)
        case File():
            content_key = "url" if isinstance(step.data, str) else "data"
            return encode_frame(
                "file", {content_key: step.data, "media_type": step.media_type, "name": step.name}
            )
        case Call() | ToolCall():
            arguments = step.input if isinstance(step.input, str) else _encode_json(dict(step.input))
            return encode_frame(
                "call", {"id": step.id or generate_call_id(), "name": step.name, "arguments": arguments}
            )
        case Usage():
            return encode_frame("usage", step)
        case HttpError():
            return encode_frame("error", _encode_error(step))


def _encode_error(http_error: HttpError) -> JsonDict:
    return {"error": {"message": http_error.message, "status": http_error.status}}


def _as_output(output: Output, sent_request: Sent) -> str | Call:
    """Convert `output` to the structured output form that the request uses."""
    output_type = sent_request.request.output
    if output_type is None:
        raise AssertionError(f"The script has {output!r:.200}, but the request sets no `output`.")
    output_json = _encode_json(
        {WRAPPER_PROPERTY_NAME: output.value} if build_output_spec(output_type).is_wrapped else output.value
    )
    return Call(OUTPUT_TOOL_NAME, output_json) if OUTPUT_TOOL_NAME in sent_request.tool_names else output_json


def _encode_json(value: object) -> str:
    return encode_json(msgspec.to_builtins(value, enc_hook=_dump_value)).decode()


def _dump_value(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"A script cannot encode a {type(value).__name__} as JSON.")
