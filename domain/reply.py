"""The results of a model call and of a tool loop."""

from collections.abc import Mapping
from decimal import Decimal
from itertools import takewhile
from typing import Any, Final, Literal

from attrs import Factory, field, frozen

from .changes import Change
from .errors import ModelportError
from .events import FinishReason
from .jsonvalue import EMPTY_OBJECT
from .messages import AssistantMessage, File, Message, ToolCall, ToolResultMessage
from .model import Model
from .record import Record
from .usage import Usage
lazy from .citations import Citation, parse_citations

type IncompleteReason = Literal["length", "content-filter", "error", "empty"]
type StopReason = Literal["max-steps", "max-cost", "stop-condition", "length", "content-filter", "empty"]


@frozen(eq=False, repr=False)
class Tried(Record):
    """A `model` that failed with `error` before a fallback. `sent` is false if no request was sent."""

    model: str
    error: ModelportError
    sent: bool = True


@frozen(eq=False, repr=False)
class Reply[T = Any](Record):
    """The response of one model call. Append `message` to the history to continue.

    `finish` is the finish reason, `usage` the token counts, and `model` the model that responded.
    `cost` is in USD, or `None` if an item has no price. `output` is the structured output, or `None`.
    `changes` lists the changes made to the request, and `tried` the models that failed before this one.
    `first_token_s` is the time to first token in seconds. `rate_limits` contains the rate limit headers.
    `request_id` and `response_id` are the provider's ids, or `None`.
    `failed_usage` is the part of `usage` that failed attempts used.
    """

    message: AssistantMessage
    finish: FinishReason
    usage: Usage
    cost: Decimal | None
    model: Model = field(repr=lambda model: repr(str(model.ref)))
    changes: tuple[Change, ...] = ()
    output: T | None = None
    request_id: str | None = None
    rate_limits: Mapping[str, str] = field(default=EMPTY_OBJECT, repr=False)
    first_token_s: float | None = field(default=None, eq=False)
    tried: tuple[Tried, ...] = ()
    response_id: str | None = None
    failed_usage: Usage = field(default=Usage(), repr=False, kw_only=True)

    @property
    def text(self) -> str:
        """The text of the response."""
        return self.message.text

    @property
    def reasoning(self) -> str:
        """The reasoning text that the provider returned."""
        return self.message.reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls that the client must execute."""
        return self.message.tool_calls

    @property
    def citations(self) -> tuple[Citation, ...]:
        """The sources that the response cites. They are parsed from `message` on each access."""
        return parse_citations(self.message)

    @property
    def context_used(self) -> float | None:
        """The fraction of the context window in use, or `None` if unknown."""
        context_window = self.model.limit.context
        input_tokens = self.usage.input - self.failed_usage.input
        output_tokens = self.usage.output - self.failed_usage.output
        token_count = self.usage.context or input_tokens + output_tokens
        return token_count / context_window if context_window and input_tokens else None


def get_incomplete_reason(reply: Reply[Any]) -> IncompleteReason | None:
    """Return why `reply` is incomplete, or `None` if it ended normally with text, a file or a tool call."""
    match reply.finish:
        case "length" | "content-filter" | "error":
            return reply.finish
    if reply.text.strip() or reply.tool_calls:
        return None
    return None if any(isinstance(part, File) for part in reply.message.parts) else "empty"


@frozen(eq=False, repr=False)
class Run[T = Any](Record):
    """The result of a tool loop: the last `reply`, all `messages`, and the total `usage` and `cost` (USD).

    `stopped` is the reason for an early stop: `None` only if `reply` is complete or has `pending` calls.
    `context` is the history to continue from: `messages`, unless it was compacted.
    """

    reply: Reply[T]
    messages: tuple[Message, ...] = field(repr=False)
    usage: Usage
    cost: Decimal | None
    stopped: StopReason | None = None
    context: tuple[Message, ...] = field(
        default=Factory(lambda run: run.messages, takes_self=True), repr=False
    )

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The last reply's calls that have no result: they were deferred, or their tool has no `execute`."""
        trailing_messages = takewhile(
            lambda message: message is not self.reply.message, reversed(self.messages)
        )
        completed_call_ids = {
            message.call_id for message in trailing_messages if isinstance(message, ToolResultMessage)
        }
        return tuple([call for call in self.reply.tool_calls if call.id not in completed_call_ids])


# The partial reply and the cost of each failed attempt.
type FailedAttempts = list[tuple[Reply[Any], Decimal | None]]

# No tokenizer averages this many characters per token.
_MAX_CHARS_PER_TOKEN: Final = 32


def is_usage_final(usage: Usage, char_count: int) -> bool:
    """Return whether `usage.output` is plausible for `char_count` characters, not a mid-stream count."""
    return char_count <= _MAX_CHARS_PER_TOKEN * max(usage.output, 1)


def get_failed_attempt_cost(partial_reply: Reply[Any], has_content: bool, char_count: int) -> Decimal | None:
    """Return the cost of a failed attempt of `char_count` characters, or `None` if the amount is unknown."""
    if not has_content and partial_reply.usage == Usage():
        return partial_reply.cost or Decimal(0)
    return partial_reply.cost if is_usage_final(partial_reply.usage, char_count) else None
