"""The user's limits on all calls of a client, and the usage that counts against them."""

from collections import deque
from decimal import Decimal
from math import inf
from typing import Final

from attrs import define, evolve, field, fields_dict, frozen

from .errors import InvalidRequest
from .model import Model
from .rate_limits import RATE_LIMIT_PERIOD_S
from .reply import is_usage_final
from .usage import Usage, compute_cost

_CHARS_PER_TOKEN: Final = 4


@frozen(kw_only=True)
class ClientLimits:
    """Limits on all the calls and batches of one client, whichever model they use. `None` is no limit.

    Attributes:
        concurrency: The maximum number of requests in progress.
        requests_per_minute: The maximum number of requests, retries included, in any 60 s.
        tokens_per_minute: The maximum number of input and output tokens in any 60 s.
        max_cost: The budget in USD. A request whose input would exceed it fails with `InvalidRequest`.

    Raises:
        InvalidRequest: A limit is not a number above 0, or a count is not an integer.
    """

    concurrency: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_cost: Decimal | float | None = None

    def __attrs_post_init__(self) -> None:
        for name in fields_dict(ClientLimits):
            value = getattr(self, name)
            allowed_types, expected_type = (
                ((int, float, Decimal), "a number") if name == "max_cost" else ((int,), "an integer")
            )
            if value is not None and not (type(value) in allowed_types and float(value) > 0):
                raise InvalidRequest(f"`ClientLimits.{name}` must be {expected_type} > 0, got {value!r:.50}.")


@define(eq=False)
class Reservation:
    """The capacity reserved for one request. Its tokens and costs are estimates until usage is reported."""

    model: Model
    token_count: int
    input_cost: Decimal
    max_cost: Decimal
    sent_at: float = inf


def estimate_reservation(model: Model, input_tokens: int, max_output_tokens: int | None) -> Reservation:
    """Return the reservation for a request, whose `max_cost` assumes `max_output_tokens` of output."""
    max_usage = Usage(input_tokens, max_output_tokens or model.limit.output)
    input_cost, max_cost = (
        compute_cost(usage, model.cost) or Decimal(0) for usage in (Usage(input_tokens), max_usage)
    )
    return Reservation(model, input_tokens, input_cost, max_cost)


@define
class ClientUsage:
    """A client's active requests, its requests of the last 60 s, and its total cost in USD."""

    limits: ClientLimits
    total_cost: Decimal = Decimal(0)
    active_reservations: set[Reservation] = field(factory=set)
    _recent_reservations: deque[Reservation] = field(factory=deque)
    _recent_token_count: int = 0
    _unpriced_models: set[str] = field(factory=set)

    def check_budget(self, reservation: Reservation) -> None:
        """Raise `InvalidRequest` if the request would exceed `max_cost`, or if its cost cannot be counted."""
        budget, model_name = self.limits.max_cost, str(reservation.model.ref)
        if budget is None:
            return
        if model_name in self._unpriced_models:
            raise InvalidRequest(
                f"`ClientLimits.max_cost` cannot be enforced, because {model_name} has no price. "
                "Set its `cost` in the config."
            )
        if self.total_cost + reservation.input_cost >= Decimal(str(budget)):
            raise InvalidRequest(
                f"The request was not sent: `ClientLimits.max_cost` is {budget} USD, "
                f"the cost so far is {self.total_cost:f} USD, "
                f"and its input costs about {reservation.input_cost:f} USD. Increase `max_cost`."
            )

    def compute_send_delay(self, reservation: Reservation, now: float) -> float:
        """Return the delay in seconds before sending, or infinity if an active request must finish first."""
        limits, recent_reservations = self.limits, self._recent_reservations
        while recent_reservations and recent_reservations[0].sent_at + RATE_LIMIT_PERIOD_S <= now:
            expired_reservation = recent_reservations.popleft()
            self._recent_token_count -= expired_reservation.token_count
            expired_reservation.sent_at = inf
        if len(self.active_reservations) >= (limits.concurrency or inf):
            return inf
        if limits.max_cost is not None and self.active_reservations:
            committed_cost = self.total_cost + sum(
                active_reservation.max_cost for active_reservation in self.active_reservations
            )
            if committed_cost + reservation.input_cost >= Decimal(str(limits.max_cost)):
                return inf
        is_limit_reached = len(recent_reservations) >= (limits.requests_per_minute or inf) or (
            self._recent_token_count + reservation.token_count > (limits.tokens_per_minute or inf)
        )
        return (
            recent_reservations[0].sent_at + RATE_LIMIT_PERIOD_S - now
            if recent_reservations and is_limit_reached
            else 0.0
        )

    def record_request(self, reservation: Reservation, now: float) -> None:
        """Count `reservation` as active and as sent at the monotonic time `now`."""
        reservation.sent_at = now
        self.active_reservations.add(reservation)
        self._recent_reservations.append(reservation)
        self._recent_token_count += reservation.token_count

    def record_usage(
        self, reservation: Reservation, usage: Usage, cost: Decimal | None, char_count: int
    ) -> None:
        """Replace the estimates with the reported `usage` and `cost` of a reply of `char_count` characters.

        An unknown cost is estimated, and so is the usage of an interrupted reply.
        """
        self.active_reservations.discard(reservation)
        if cost is None and not is_usage_final(usage, char_count):
            input_tokens = usage.input or reservation.token_count
            usage = evolve(usage, input=input_tokens, output=char_count // _CHARS_PER_TOKEN)
        if token_count := usage.input + usage.output:
            if reservation.sent_at != inf:
                self._recent_token_count += token_count - reservation.token_count
            reservation.token_count = token_count
        if cost is None:
            if reservation.model.cost is None:
                self._unpriced_models.add(str(reservation.model.ref))
            cost = max(reservation.input_cost, compute_cost(usage, reservation.model.cost) or Decimal(0))
        self.total_cost += cost
