"""The options of a tool loop, the state that its hooks receive, and its resumption from a stored history."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from itertools import takewhile
from typing import Any, Final, TypedDict

from attrs import field, frozen

from ..context.compaction import Compaction
from ..errors import InvalidRequest
from ..messages import AssistantMessage, Message, ToolCall, ToolResultMessage, UserMessage
from ..reply import Reply
from ..request import Request
from ..usage import Usage


class Deferral(Enum):
    """The type of `DEFER`, which `approve` returns to leave a call in `run.pending`."""

    DEFER = "defer"


DEFER: Final = Deferral.DEFER

# `True` allows a call and `DEFER` defers it. A string denies it, and is sent to the model as the reason.
type Decision = bool | str | Deferral
type MaybeAwaitable[T] = T | Awaitable[T]


@frozen
class StepState:
    """The state of a run, as `prepare_step` and `stop_when` receive it.

    Attributes:
        index: The index of the step, from 0: the next one for `prepare_step`, the last one for `stop_when`.
            A resumed run continues from the number of replies since the last user message.
        request: The request of that step. Its `messages` are what the model receives, after compaction.
        messages: The complete history, without compaction.
        reply: The latest reply, or `None` before the first.
        usage: The run's total token usage.
        cost: The run's total cost in USD, or `None` if it is unknown.
    """

    index: int
    request: Request[Any] = field(repr=False)
    messages: tuple[Message, ...] = field(repr=False)
    reply: Reply[Any] | None
    usage: Usage
    cost: Decimal | None


class RunOptions(TypedDict, total=False):
    """The keyword options of `run`, and of `stream` with `max_steps`. Each callback may be sync or async.

    Attributes:
        approve: Receives each call whose permission is `ask`. Returns `True`, `False`, a reason for the
            denial, or `DEFER`. By default such calls are denied.
        approvals: Decisions by call id for the history's pending calls, which the run resumes.
        max_cost: The maximum total cost in USD. Default: no limit.
        prepare_step: Runs before each step. Returns the `Request` for that step only, or `None` to keep it.
        stop_when: Runs after each step's tools. `True` ends the run with `stopped == "stop-condition"`.
        on_tool_result: Receives each executed call and its result. Returns a replacement, or `None`.
        compaction: Compacts the history to within the context window. Default: no compaction.
    """

    approve: Callable[[ToolCall], MaybeAwaitable[Decision]] | None
    approvals: Mapping[str, Decision] | None
    max_cost: Decimal | float | None
    prepare_step: Callable[[StepState], MaybeAwaitable[Request[Any] | None]] | None
    stop_when: Callable[[StepState], MaybeAwaitable[bool]] | None
    on_tool_result: Callable[[ToolCall, ToolResultMessage], object] | None
    compaction: Compaction | None


_CALLBACK_OPTION_TYPE: Final = (Callable, "a function")
_OPTION_TYPES: Final[Mapping[str, tuple[Any, str]]] = {
    "approve": (Callable, "a function from a ToolCall to a bool"),
    "approvals": (Mapping, "a dict of decisions by call id"),
    "max_cost": (object, "a number"),
    "prepare_step": _CALLBACK_OPTION_TYPE,
    "stop_when": _CALLBACK_OPTION_TYPE,
    "on_tool_result": _CALLBACK_OPTION_TYPE,
    "compaction": (Compaction, "a Compaction"),
}


def find_option_error(options: RunOptions, runs_tools: bool) -> str | None:
    """Return the message for the first invalid option. Raise `TypeError` for an unknown keyword."""
    for name, value in options.items():
        if name not in _OPTION_TYPES:
            raise TypeError(f"Unexpected keyword argument {name!r}. Expected: {', '.join(_OPTION_TYPES)}.")
        expected_type, description = _OPTION_TYPES[name]
        if value is not None and not runs_tools:
            return f"`{name}` requires the tool loop. Pass max_steps, or use run()."
        if value is not None and not isinstance(value, expected_type):
            return f"`{name}` must be {description}, got {type(value).__name__}."
    return None


def count_turn_steps(messages: Sequence[Message]) -> int:
    """Return the number of assistant messages since the last user message."""
    turn_messages = takewhile(lambda message: not isinstance(message, UserMessage), reversed(messages))
    return sum(isinstance(message, AssistantMessage) for message in turn_messages)


def find_pending_calls(
    messages: Sequence[Message], approvals: Mapping[str, Decision]
) -> tuple[int, tuple[ToolCall, ...]]:
    """Return the index of the last assistant message, and its calls that have no result.

    Raise `InvalidRequest` if `approvals` has an invalid decision, or a call id from another step.
    """
    completed_call_ids = set()
    index, calls = 0, tuple[ToolCall, ...]()
    for index in reversed(range(len(messages))):
        message = messages[index]
        if isinstance(message, ToolResultMessage):
            completed_call_ids.add(message.call_id)
        elif isinstance(message, AssistantMessage):
            calls = message.tool_calls
            break
    pending_calls = tuple([call for call in calls if call.id not in completed_call_ids])
    for call_id, decision in approvals.items():
        if not (pending_calls and any(call.id == call_id for call in calls)):
            raise InvalidRequest(
                f"`approvals` has the call id {call_id!r:.100}, which is not pending. The pending ids are: "
                f"{', '.join([call.id for call in pending_calls]) or 'none'}. "
                "Send the paused run's `messages`."
            )
        if not isinstance(decision, (bool, str, Deferral)):
            raise InvalidRequest(
                f"`approvals[{call_id!r}]` must be True, False or a reason, got {type(decision).__name__}."
            )
    return index, pending_calls
