"""A client's rate limiter: each attempt waits in the queue of its model and key.

This module does not retry. `RetryController` does, and each retry waits in the same queue.
"""

from bisect import insort
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from copy import replace
from decimal import Decimal
from math import inf
from typing import Any, Final

from ..domain.errors import Aborted, APIError, ModelportError, Timeout
from ..domain.failures.retry import MAX_TOTAL_WAIT_S
from ..domain.failures.transient import is_rate_limit
from ..domain.http import HttpRequest
from ..domain.model import Model
from ..domain.rate_limits import (
    RATE_LIMIT_PERIOD_S,
    ConcurrencyLimit,
    Quota,
    compute_quota_delay,
    decrease_limit,
    extend_pause,
    increase_limit,
    is_throttling_error,
    merge_quota,
    parse_quotas,
)
from ..domain.request import Request
from ..domain.usage import Usage
from .abort import Abort, Signal
from .services import Clock, Log, Runtime
lazy from ..domain.client_limits import ClientLimits, ClientUsage, Reservation, estimate_reservation
lazy from ..domain.context.estimate import estimate_tokens

# Releasing a slot notifies the head of the queue, so this only bounds a single wait.
_MAX_WAIT_S: Final = 3600.0
# A single rejection does not indicate a per-minute limit.
_MIN_REJECTIONS_TO_EXTEND_PAUSE: Final = 2
# If no slot is released within this time, the concurrency limit is a poor approximation of the rate.
_SLOT_TIMEOUT_S: Final = 1.0
# A new queue has no measured limit. During this period, it bounds the requests without response headers.
_SLOW_START_S: Final = 0.5
_SLOW_START_REQUEST_COUNT: Final = 64
# `acquire_slot` runs for every request, so it approximates tokens from the body size in constant time. Only
# a request that must wait imports and runs `estimate_tokens`, which traverses the history.
_BYTES_PER_TOKEN: Final = 4
_MAX_QUEUE_COUNT: Final = 1024
_NO_CONCURRENCY_LIMIT: Final = ConcurrencyLimit()


class _ModelQueue:
    """The observed limits of one model and key, its attempts in progress, and its waiting tickets."""

    def __init__(self, now: float) -> None:
        self.limit = _NO_CONCURRENCY_LIMIT
        self.slow_start_until = now + _SLOW_START_S
        self.quotas: dict[str, Quota] = {}
        self.waiting_tickets: list[RateLimitTicket] = []
        self.active_count = 0
        # The requests that have no response headers yet, and their estimated tokens.
        self.pending_count = self.pending_token_count = 0
        self.last_sent_at = self.last_success_at = -inf

    def is_idle(self, now: float) -> bool:
        """Return whether the queue has no tickets, and the limit derived from rejections has expired."""
        return (
            not (self.active_count or self.waiting_tickets)
            and now > self.limit.paused_until + RATE_LIMIT_PERIOD_S
        )

    def enqueue_ticket(self, ticket: RateLimitTicket) -> None:
        if not ticket.is_queued:
            ticket.is_queued = True
            insort(self.waiting_tickets, ticket, key=lambda entry: -entry.rejection_count)

    def dequeue_ticket(self, ticket: RateLimitTicket) -> None:
        if ticket.is_queued:
            ticket.is_queued = False
            self.waiting_tickets.remove(ticket)

    @property
    def head(self) -> RateLimitTicket:
        """The ticket with the most rejections or, while probing the limit, the fewest."""
        return self.waiting_tickets[-1 if self.limit.is_probing else 0]

    def compute_send_delay(self, token_count: int, now: float) -> float:
        """Return the seconds until the pause has ended and every quota has capacity for a request."""
        wait_s = self.limit.paused_until - now
        if self.pending_count >= _SLOW_START_REQUEST_COUNT:
            wait_s = max(wait_s, self.slow_start_until - now)
        for quota in self.quotas.values():
            amounts = (
                (token_count, self.pending_token_count) if quota.is_token_quota else (1, self.pending_count)
            )
            wait_s = max(wait_s, compute_quota_delay(quota, *amounts, now))
        return max(wait_s, 0.0)

    def notify_head(self) -> None:
        if self.waiting_tickets and (wakeup := self.head.wakeup) is not None:
            wakeup.set()


class RateLimiter:
    """The queues that all calls and batches of a client share. A limit on one does not delay another."""

    def __init__(self, runtime: Runtime, clock: Clock, log: Log, limits: ClientLimits | None) -> None:
        self.runtime = runtime
        self.clock = clock
        self.log = log
        self.usage = None if limits is None else ClientUsage(limits)
        self._mutex = runtime.get_mutex()
        self._queues: dict[Hashable, _ModelQueue] = {}

    def get_mutex(self) -> AbstractContextManager[object]:
        """Return the limiter's lock. In a forked child, first discard the parent's requests."""
        mutex = self.runtime.get_mutex()
        if mutex is not self._mutex:
            self._mutex, self._queues = mutex, {}
            if self.usage is not None:
                self.usage.active_reservations.clear()
        return mutex

    def get_or_create_queue(self, key: Hashable, now: float) -> _ModelQueue:
        queue = self._queues.get(key)
        if queue is None:
            if len(self._queues) >= _MAX_QUEUE_COUNT and not len(self._queues) % _MAX_QUEUE_COUNT:
                self._queues = {
                    queue_key: entry for queue_key, entry in self._queues.items() if not entry.is_idle(now)
                }
            queue = self._queues[key] = _ModelQueue(now)
        elif queue.limit.round and queue.is_idle(now):
            queue.limit = _NO_CONCURRENCY_LIMIT
        return queue

    def notify_queue_heads(self) -> None:
        """Notify the head of every queue, since `ClientLimits` apply to all queues."""
        for queue in list(self._queues.values()):
            queue.notify_head()


class RateLimitTicket:
    """One call's entry in the limiter, for one model.

    For each attempt, call `acquire_slot`, `record_headers`, `record_usage`, and then `release_slot` or
    `record_failure`. `release_slot` also releases the queue position that a rejected call keeps.
    """

    def __init__(
        self, limiter: RateLimiter, request: Request[Any], model: Model, is_batch_item: bool
    ) -> None:
        self._limiter = limiter
        self._request = request
        self._model = model
        self._is_batch_item = is_batch_item
        self._queue: _ModelQueue | None = None
        self._sent_round: int | None = None
        self._sent_at = 0.0
        self._pending_token_count: int | None = None
        self._reservation: Reservation | None = None
        self.rejection_count = 0
        self.is_queued = False
        self.wakeup: Signal | None = None

    def acquire_slot(self, http_request: HttpRequest) -> bool:
        """Join the queue for the key of `http_request`. Return `False` if `wait_for_slot` is required."""
        limiter = self._limiter
        now = limiter.clock.monotonic()
        # A hash of the key, so that the limiter retains no secret.
        queue_key = (
            self._model.provider_id,
            self._model.id,
            http_request.url.split("/", 3)[2],
            hash(http_request.secrets[:1]),
        )
        with limiter.get_mutex():
            queue = limiter.get_or_create_queue(queue_key, now)
            if self._queue is not None:
                self._release_resources(keeps_position=queue is self._queue)
            self._queue = queue
            token_count = len(http_request.body) // _BYTES_PER_TOKEN
            # The adaptive size limits only a backlog or batch, so one rejection does not serialize calls.
            has_capacity = not self._is_batch_item or queue.active_count < int(min(queue.limit.size, 1e9))
            if has_capacity and not (
                queue.waiting_tickets or limiter.usage or queue.compute_send_delay(token_count, now)
            ):
                self._occupy_slot(queue, token_count, now)
                return True
            queue.enqueue_ticket(self)
            return False

    async def wait_for_slot(
        self, abort: Abort, max_output_tokens: int | None, max_wait_s: float, deadline: float | None
    ) -> None:
        """Wait until the attempt may be sent, and occupy a slot.

        Raise `Aborted`, `Timeout` at `deadline`, `APIError` if the provider's limits would delay the attempt
        by over `max_wait_s`, or `InvalidRequest` if it exceeds the client's budget.
        """
        limiter, queue = self._limiter, self._queue
        assert queue is not None
        token_count = estimate_tokens(self._request, self._model)
        reservation = (
            estimate_reservation(self._model, token_count, max_output_tokens) if limiter.usage else None
        )
        started_at = limiter.clock.monotonic()
        try:
            while not abort.aborted:
                with limiter.get_mutex():
                    now = limiter.clock.monotonic()
                    provider_wait_s, client_wait_s = self._update_limit_and_compute_waits(
                        queue, token_count, reservation, now
                    )
                    if not (provider_wait_s or client_wait_s):
                        queue.dequeue_ticket(self)
                        self._occupy_slot(queue, token_count, now)
                        if limiter.usage and reservation:
                            limiter.usage.record_request(reservation, now)
                            self._reservation = reservation
                        queue.notify_head()
                        return
                    wakeup = self.wakeup = Signal()
                wait_s = max(provider_wait_s, client_wait_s)
                remaining_s = inf if deadline is None else deadline - now
                self._check_deadline(wait_s, remaining_s)
                if provider_wait_s:
                    allowed_wait_s = self._compute_allowed_wait(queue, started_at, max_wait_s, now)
                    self._check_total_wait(provider_wait_s, allowed_wait_s)
                    # Batch items and `ClientLimits` also wait for other calls, which is not counted.
                    if not (self._is_batch_item or limiter.usage):
                        remaining_s = min(remaining_s, allowed_wait_s)
                await self._wait_for_wakeup(wait_s, remaining_s, wakeup, abort)
            raise Aborted
        except BaseException:
            self.release_slot()
            raise

    def _update_limit_and_compute_waits(
        self, queue: _ModelQueue, token_count: int, reservation: Reservation | None, now: float
    ) -> tuple[float, float]:
        """Return the waits for the provider's limits and for `ClientLimits`. `inf` means until a wakeup."""
        usage = self._limiter.usage
        if usage and reservation:
            usage.check_budget(reservation)
        if queue.head is not self:
            return inf, 0.0
        wait_s = queue.compute_send_delay(token_count, now)
        if not wait_s and queue.active_count + 1 > queue.limit.size:
            wait_s = inf if self._is_batch_item else max(0.0, queue.last_sent_at + _SLOT_TIMEOUT_S - now)
            if not wait_s:
                queue.limit = replace(queue.limit, size=2 * queue.active_count)
        return wait_s, usage.compute_send_delay(reservation, now) if usage and reservation else 0.0

    def _compute_allowed_wait(
        self, queue: _ModelQueue, started_at: float, max_wait_s: float, now: float
    ) -> float:
        """Return the remaining wait limit in seconds. A success resets it for batches and `ClientLimits`."""
        if (self._is_batch_item or self._limiter.usage) and queue.last_success_at > started_at:
            return queue.last_success_at + MAX_TOTAL_WAIT_S - now
        return started_at + max_wait_s - now

    def _check_deadline(self, wait_s: float, remaining_s: float) -> None:
        if remaining_s <= 0 or remaining_s <= wait_s < inf:
            raise Timeout(
                f"{self._model.ref} was not called: a rate limit would delay it past the total timeout. "
                "Increase `timeout_s`, or send fewer requests."
            )

    def _check_total_wait(self, wait_s: float, allowed_wait_s: float) -> None:
        is_unbounded = wait_s == inf and (self._is_batch_item or self._limiter.usage)
        if not is_unbounded and (allowed_wait_s <= 0 or allowed_wait_s < wait_s < inf):
            raise APIError(
                f"{self._model.ref} was not called: its rate limit would delay it past the total wait limit "
                f"of {MAX_TOTAL_WAIT_S:g} s. Send fewer requests, or use `llm.map`.",
                status=429,
                retryable=True,
                retry_after_s=None if wait_s == inf else wait_s,
            )

    async def _wait_for_wakeup(self, wait_s: float, max_wait_s: float, wakeup: Signal, abort: Abort) -> None:
        limiter = self._limiter
        abort.subscribe(wakeup.set)
        try:
            if wait_s == inf:
                await limiter.runtime.wait(min(max_wait_s, _MAX_WAIT_S), wakeup)
            else:
                await limiter.clock.sleep(wait_s, limiter.runtime, wakeup)
        finally:
            abort.unsubscribe(wakeup.set)

    def _occupy_slot(self, queue: _ModelQueue, token_count: int, now: float) -> None:
        queue.active_count += 1
        queue.pending_count += 1
        queue.pending_token_count += token_count
        queue.last_sent_at = self._sent_at = now
        self._sent_round, self._pending_token_count = queue.limit.round, token_count

    def record_headers(self, headers: Mapping[str, str]) -> None:
        """Update the remaining quotas from the response `headers`."""
        limiter, queue = self._limiter, self._queue
        if queue is None:
            return
        quotas = parse_quotas(headers, limiter.clock.monotonic(), limiter.clock.time())
        with limiter.get_mutex():
            self._clear_pending_request(queue)
            for name, quota in quotas.items():
                queue.quotas[name] = merge_quota(queue.quotas.get(name), quota, self._sent_at)
            queue.notify_head()

    def record_usage(self, usage: Usage, cost: Decimal | None, char_count: int = 0) -> None:
        """Count an attempt's `usage`, `cost` and received `char_count` against the client's own limits."""
        limiter, reservation = self._limiter, self._reservation
        if reservation is not None and limiter.usage is not None:
            with limiter.get_mutex():
                self._reservation = None
                limiter.usage.record_usage(reservation, usage, cost, char_count)
                limiter.notify_queue_heads()

    def record_failure(self, error: ModelportError, *, will_retry: bool) -> None:
        """Release the slot. A throttling error pauses the queue, and a retry then keeps its position."""
        limiter, queue, sent_round = self._limiter, self._queue, self._sent_round
        fallbacks, model_name = self._request.fallbacks, str(self._model.ref)
        # A call that falls back to another model does not benefit from pausing this queue.
        will_fall_back = not will_retry and fallbacks and fallbacks[-1] != model_name
        if queue is None or sent_round is None or will_fall_back or not is_throttling_error(error):
            self.release_slot()
            return
        with limiter.get_mutex():
            now = limiter.clock.monotonic()
            retry_after_s = error.retry_after_s if isinstance(error, APIError) else None
            limit = decrease_limit(
                queue.limit,
                sent_round=sent_round,
                active_count=queue.active_count,
                retry_after_s=retry_after_s,
                now=now,
            )
            self.rejection_count += 1
            if will_retry:
                is_last_retry = self.rejection_count >= max(
                    self._request.retries, _MIN_REJECTIONS_TO_EXTEND_PAUSE
                )
                if self._is_batch_item and is_last_retry and retry_after_s is None and is_rate_limit(error):
                    limit = extend_pause(limit)
                queue.enqueue_ticket(self)
            queue.limit = limit
            self._release_resources(keeps_position=will_retry)
        event_name = "batch.slow" if self._is_batch_item else "rate_limit.pause"
        limiter.log.info(
            event_name,
            model=model_name,
            concurrency=int(limit.size),
            pause_s=round(limit.paused_until - now, 3),
        )

    def release_slot(self, *, has_succeeded: bool = False) -> None:
        """Release the slot and the queue position. If `has_succeeded` is true, increase the limit."""
        if (queue := self._queue) is None:
            return
        with self._limiter.get_mutex():
            if has_succeeded and self._sent_round is not None:
                queue.limit = increase_limit(queue.limit, sent_round=self._sent_round)
                queue.last_success_at = self._limiter.clock.monotonic()
            self._release_resources(keeps_position=False)
            self._queue = None

    def _release_resources(self, *, keeps_position: bool) -> None:
        queue = self._queue
        assert queue is not None
        if self._reservation is not None:
            self.record_usage(Usage(), Decimal(0))
        self._clear_pending_request(queue)
        if self._sent_round is not None:
            self._sent_round = None
            queue.active_count -= 1
        if not keeps_position:
            queue.dequeue_ticket(self)
        if not (queue.active_count or queue.waiting_tickets):
            queue.slow_start_until = -inf
        queue.notify_head()

    def _clear_pending_request(self, queue: _ModelQueue) -> None:
        if self._pending_token_count is not None:
            queue.pending_count -= 1
            queue.pending_token_count -= self._pending_token_count
            self._pending_token_count = None
