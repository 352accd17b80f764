"""The usage totals of a run, and its step and cost limits."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Final, Literal

from attrs import evolve, field, frozen
from returns.result import Failure, Result, Success

from ..errors import InvalidRequest
from ..messages import Message
from ..model import Model
from ..reply import FailedAttempts, Reply
from ..request import Request
from ..usage import Usage, add_costs, compute_cost
lazy from ..context.estimate import estimate_message_tokens, estimate_tokens, get_token_rates

type RunLimitKind = Literal["max-steps", "max-cost"]

# Without a tool loop, only corrections and paused turns add steps.
_MAX_STEPS_WITHOUT_TOOL_LOOP: Final = 10


@frozen
class RunTotals:
    """A run's totals. `cost` is `None` after a step with no cost, whose model is `unpriced_model`.

    `estimated_cost` replaces `cost` for `max_cost` if only a failed attempt's cost is unknown.
    """

    step_count: int = 0
    usage: Usage = field(factory=Usage)
    cost: Decimal | None = Decimal(0)
    unpriced_model: str | None = None
    estimated_cost: Decimal | None = None

    @property
    def enforced_cost(self) -> Decimal | None:
        """The amount that is compared with `max_cost`, or `None` if it is unknown."""
        return self.estimated_cost if self.cost is None else self.cost

    def add_reply(self, reply: Reply[Any], *, is_step: bool = True) -> RunTotals:
        """Return the totals plus `reply`. If `is_step` is false, `step_count` is unchanged."""
        unpriced_model = str(reply.model.ref) if reply.cost is None else self.unpriced_model
        cost, estimated_cost = add_costs(self.cost, reply.cost), add_costs(self.enforced_cost, reply.cost)
        step_count = self.step_count + is_step
        return RunTotals(step_count, self.usage + reply.usage, cost, unpriced_model, estimated_cost)

    def add_failed_attempts(
        self, request: Request[Any], attempts: FailedAttempts, limits: RunLimits
    ) -> RunTotals:
        """Return the totals plus the failed `attempts` of `request`, each a partial reply and its cost.

        If `limits` has a `max_cost`, a cost of `None` is estimated for `estimated_cost`.
        """
        totals = self
        for partial_reply, cost in attempts:
            needs_estimate = cost is None and limits.max_cost is not None
            attempt_cost = _estimate_attempt_cost(request, partial_reply) if needs_estimate else cost
            totals = RunTotals(
                totals.step_count,
                totals.usage + partial_reply.usage,
                add_costs(totals.cost, cost),
                str(partial_reply.model.ref) if attempt_cost is None else totals.unpriced_model,
                add_costs(totals.enforced_cost, attempt_cost),
            )
        return totals


@frozen
class RunLimits:
    """A run's limits. Without `max_steps` there is no tool loop. `max_cost` is in USD."""

    max_steps: int | None = None
    max_cost: Decimal | float | None = None

    def get_validation_error(self) -> str | None:
        """Return an error message if a limit is invalid, otherwise `None`."""
        max_steps, max_cost = self.max_steps, self.max_cost
        if max_steps is not None and (type(max_steps) is not int or max_steps < 1):
            return f"max_steps must be an integer of 1 or more, got {max_steps!r:.80}."
        is_number = isinstance(max_cost, (int, float, Decimal)) and not isinstance(max_cost, bool)
        if max_cost is not None and (not is_number or Decimal(max_cost).is_nan() or max_cost < 0):
            return f"max_cost must be a USD amount of 0 or more, got {max_cost!r:.80}."
        return None

    def find_reached_limit(self, totals: RunTotals) -> Result[RunLimitKind | None, InvalidRequest]:
        """Return the limit that prevents another step. An unenforceable cost limit is a failure."""
        cost = totals.enforced_cost
        if self.max_cost is not None and cost and cost >= Decimal(str(self.max_cost)):
            return Success("max-cost")
        if totals.step_count >= (self.max_steps or _MAX_STEPS_WITHOUT_TOOL_LOOP):
            return Success("max-steps")
        error = self.check_cost_is_known(totals)
        return Success(None) if error is None else Failure(error)

    def check_cost_is_known(self, totals: RunTotals) -> InvalidRequest | None:
        """Return an error if `max_cost` is set and the cost of `totals` is unknown."""
        if self.max_cost is None or totals.enforced_cost is not None:
            return None
        return InvalidRequest(
            f"max_cost cannot be enforced, because {totals.unpriced_model} has no cost: it has no price, or "
            "reported no usage. Set the model's `cost` in the config, or omit max_cost."
        )

    def check_input_cost(
        self, totals: RunTotals, estimated_usage: Usage, model: Model
    ) -> InvalidRequest | None:
        """Return an error if the input cost of `estimated_usage`, plus `totals`, exceeds `max_cost`."""
        input_cost = compute_cost(estimated_usage, model.cost)
        total_cost = add_costs(totals.enforced_cost, input_cost)
        if self.max_cost is None or total_cost is None or total_cost <= Decimal(str(self.max_cost)):
            return None
        return InvalidRequest(
            f"The request was not sent: its input of about {estimated_usage.input:,} tokens costs "
            f"{input_cost:f} USD on {model.ref}, `max_cost` is {self.max_cost} USD, and the cost so far is "
            f"{totals.enforced_cost:f} USD. Increase `max_cost` or shorten the input."
        )


def estimate_step_input(request: Request[Any], model: Model, previous_reply: Reply[Any] | None) -> Usage:
    """Estimate the input tokens of `request`, whose history may continue from `previous_reply`.

    The usage of `previous_reply` provides the token count of the history up to it, and its cached part.
    """
    if previous_reply is not None and previous_reply.usage.input and previous_reply.model.ref == model.ref:
        usage, rates = previous_reply.usage, get_token_rates(model)
        if (added_messages := _get_history_suffix(request.messages, previous_reply.message)) is not None:
            added_tokens = sum([estimate_message_tokens(message, rates) for message in added_messages])
            return Usage(usage.input + added_tokens, cache_read=usage.cache_read + usage.cache_write)
    return Usage(estimate_tokens(request, model))


def _estimate_attempt_cost(request: Request[Any], partial_reply: Reply[Any]) -> Decimal | None:
    """Estimate the cost of a failed attempt of `request` whose `partial_reply` has no final usage."""
    model, usage = partial_reply.model, partial_reply.usage
    output_tokens = max(usage.output, estimate_message_tokens(partial_reply.message, get_token_rates(model)))
    input_tokens = usage.input or estimate_tokens(request, model)
    return compute_cost(evolve(usage, input=input_tokens, output=output_tokens), model.cost)


def _get_history_suffix(messages: Sequence[Message], first_message: Message) -> Sequence[Message] | None:
    for index in reversed(range(len(messages))):
        if messages[index] is first_message:
            return messages[index:]
    return None
