"""The events of a stream. Match on the class, or read `event.type`."""

from decimal import Decimal
from typing import Any, ClassVar, Literal

from attrs import field, frozen

from .messages import ToolCall
from .record import Record
from .usage import Usage

FinishReason = Literal["stop", "length", "tool-calls", "content-filter", "error", "other"]


@frozen(eq=False, repr=False)
class StepStart(Record):
    """The start of the model call `index` (from 0)."""

    type: ClassVar[Literal["step-start"]] = "step-start"

    index: int


@frozen(eq=False, repr=False)
class StepRestart(Record):
    """The model call `index` (from 0) failed and is retried: discard the events since its `StepStart`.

    Only a stream with `restart=True` yields it.
    """

    type: ClassVar[Literal["step-restart"]] = "step-restart"

    index: int


@frozen(eq=False, repr=False)
class TextStart(Record):
    """The start of the text block `id`."""

    type: ClassVar[Literal["text-start"]] = "text-start"

    id: str


@frozen(eq=False, repr=False)
class TextDelta(Record):
    """A fragment, `text`, of the text block `id`."""

    type: ClassVar[Literal["text-delta"]] = "text-delta"

    id: str
    text: str


@frozen(eq=False, repr=False)
class TextEnd(Record):
    """The end of the text block `id`."""

    type: ClassVar[Literal["text-end"]] = "text-end"

    id: str


@frozen(eq=False, repr=False)
class ReasoningStart(Record):
    """The start of the reasoning block `id`."""

    type: ClassVar[Literal["reasoning-start"]] = "reasoning-start"

    id: str


@frozen(eq=False, repr=False)
class ReasoningDelta(Record):
    """A fragment, `text`, of the reasoning block `id`."""

    type: ClassVar[Literal["reasoning-delta"]] = "reasoning-delta"

    id: str
    text: str


@frozen(eq=False, repr=False)
class ReasoningEnd(Record):
    """The end of the reasoning block `id`."""

    type: ClassVar[Literal["reasoning-end"]] = "reasoning-end"

    id: str


@frozen(eq=False, repr=False)
class ToolInputStart(Record):
    """The start of the arguments of the call `id` to the tool `name`."""

    type: ClassVar[Literal["tool-input-start"]] = "tool-input-start"

    id: str
    name: str


@frozen(eq=False, repr=False)
class ToolInputDelta(Record):
    """A fragment, `text`, of the JSON arguments of the call `id` to the tool `name`."""

    type: ClassVar[Literal["tool-input-delta"]] = "tool-input-delta"

    id: str
    name: str
    text: str


@frozen(eq=False, repr=False)
class ToolInputEnd(Record):
    """The end of the arguments of the call `id` to the tool `name`. Its `ToolCall` follows."""

    type: ClassVar[Literal["tool-input-end"]] = "tool-input-end"

    id: str
    name: str


@frozen(eq=False, repr=False)
class ToolResult(Record):
    """The `result` of the call `id` to the tool `name`.

    `provider_executed` (default `False`) is true if the provider ran the tool.
    """

    type: ClassVar[Literal["tool-result"]] = "tool-result"

    id: str
    name: str
    result: Any
    provider_executed: bool = False


@frozen(eq=False, repr=False)
class ToolError(Record):
    """The call `id` to the tool `name` failed or was denied.

    `message` is sent to the model. `error` is the exception, or `None` (the default).
    """

    type: ClassVar[Literal["tool-error"]] = "tool-error"

    id: str
    name: str
    message: str
    error: BaseException | None = None


@frozen(eq=False, repr=False)
class StepFinish(Record):
    """The end of the model call `index` (from 0), with its finish `reason` and token `usage`.

    `cost` is the cost of the step in USD, or `None` if unknown. `model` names the model that responded.
    """

    type: ClassVar[Literal["step-finish"]] = "step-finish"

    index: int
    reason: FinishReason
    usage: Usage
    cost: Decimal | None = field(default=None, kw_only=True, eq=False)
    model: str | None = field(default=None, kw_only=True, eq=False)


@frozen(eq=False, repr=False)
class Compacted(Record):
    """The history was compacted, from `tokens_before` to `tokens_after` estimated input tokens.

    `summary` replaces the oldest turns, or is `None` if only tool results were truncated. `usage` and
    `cost` (USD) are those of the summary request.
    """

    type: ClassVar[Literal["compaction"]] = "compaction"

    tokens_before: int
    tokens_after: int
    summary: str | None
    usage: Usage
    cost: Decimal | None


@frozen(eq=False, repr=False)
class Finish(Record):
    """The last event of a successful stream, with the finish `reason` and the total token `usage`."""

    type: ClassVar[Literal["finish"]] = "finish"

    reason: FinishReason
    usage: Usage


Event = (
    StepStart
    | StepRestart
    | TextStart
    | TextDelta
    | TextEnd
    | ReasoningStart
    | ReasoningDelta
    | ReasoningEnd
    | ToolInputStart
    | ToolInputDelta
    | ToolInputEnd
    | ToolCall
    | ToolResult
    | ToolError
    | StepFinish
    | Compacted
    | Finish
)
