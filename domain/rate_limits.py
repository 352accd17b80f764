"""Client-side state of a provider's rate limits: an adaptive concurrency limit and quotas."""

from collections.abc import Mapping
from copy import replace
from math import inf
from typing import Final
lazy from datetime import datetime

from msgspec import Struct

from .errors import APIError, ModelportError
from .failures.error_body import parse_duration
from .failures.retry import INITIAL_BACKOFF_S, MAX_TOTAL_WAIT_S
from .failures.transient import is_rate_limit

_OVERLOADED_STATUS: Final = 529
# Providers count requests and tokens per minute.
RATE_LIMIT_PERIOD_S: Final = 60.0
# Decay slowly: an excessive pause only adds latency, but an insufficient one exhausts a call's retries.
_PAUSE_DECAY_FACTOR: Final = 0.75
# Each increase risks a pause, so the limit grows by 1 only after this many responses per slot.
_RESPONSES_PER_SLOT: Final = 2


class ConcurrencyLimit(Struct, frozen=True):
    """An adaptive limit: `size` concurrent requests, from the time `paused_until`.

    `round` counts the pauses, which distinguishes the rejections of consecutive bursts. `default_pause_s`
    applies if the provider specifies no delay, and `is_probing` is true from such a pause until the next
    success. `success_round` is the last round with a success. `limited_since` is the time of the first
    rejection since the last success.
    """

    size: float = inf
    paused_until: float = -inf
    round: int = 0
    default_pause_s: float = INITIAL_BACKOFF_S
    success_round: int | None = None
    is_probing: bool = False
    limited_since: float | None = None


def is_throttling_error(error: ModelportError) -> bool:
    """Return whether lower concurrency would avoid `error`. An exhausted quota does not count."""
    if not (isinstance(error, APIError) and error.retryable):
        return False
    return error.retry_after_s is not None or error.status == _OVERLOADED_STATUS or is_rate_limit(error)


def decrease_limit(
    limit: ConcurrencyLimit, *, sent_round: int, active_count: int, retry_after_s: float | None, now: float
) -> ConcurrencyLimit:
    """Pause, and halve the limit. `active_count` includes the rejected request; the limit falls below it.

    A `retry_after_s` above the total wait limit causes no pause, because its call fails immediately.
    """
    if retry_after_s is not None and retry_after_s > MAX_TOTAL_WAIT_S:
        retry_after_s = 0.0
    size, pause_s = limit.size, limit.default_pause_s
    is_current_round = sent_round == limit.round
    if is_current_round:
        size = min(size, active_count) / 2
        # A model with no successful response may be unavailable, so longer pauses only delay the failures.
        if limit.success_round == limit.round:
            pause_s = max(pause_s * _PAUSE_DECAY_FACTOR, INITIAL_BACKOFF_S)
        elif limit.success_round is not None:
            pause_s = min(pause_s * 2, RATE_LIMIT_PERIOD_S)
    return replace(
        limit,
        size=max(1, min(size, active_count - 1)),
        paused_until=max(limit.paused_until, now + (pause_s if retry_after_s is None else retry_after_s)),
        round=limit.round + is_current_round,
        default_pause_s=pause_s,
        is_probing=retry_after_s is None,
        limited_since=now if limit.limited_since is None else limit.limited_since,
    )


def extend_pause(limit: ConcurrencyLimit) -> ConcurrencyLimit:
    """Pause until a per-minute limit has reset, so that an item's last retry is not sent before that."""
    assert limit.limited_since is not None
    return replace(limit, paused_until=max(limit.paused_until, limit.limited_since + RATE_LIMIT_PERIOD_S))


def increase_limit(limit: ConcurrencyLimit, *, sent_round: int) -> ConcurrencyLimit:
    """Increase `limit.size` additively, unless `sent_round` precedes the last pause."""
    if sent_round != limit.round:
        return limit if limit.success_round is not None else replace(limit, success_round=sent_round)
    if limit.size == inf and limit.success_round == sent_round:
        return limit
    size = limit.size + 1 / (limit.size * _RESPONSES_PER_SLOT)
    return replace(limit, size=size, success_round=sent_round, is_probing=False, limited_since=None)


class Quota(Struct, frozen=True):
    """A reported `remaining_count` of requests or tokens, which resets to `limit` at `resets_at`."""

    is_token_quota: bool
    remaining_count: float
    limit: float
    resets_at: float
    observed_at: float


# The headers for the remaining amount, the limit and the reset time, and whether they count tokens.
_QUOTA_HEADERS: Final = {
    template.format("remaining"): (template.format("limit"), template.format("reset"), "tokens" in template)
    for template in (
        "x-ratelimit-{}-requests",
        "x-ratelimit-{}-tokens",
        "x-ratelimit-{}-tokens-minute",
        "anthropic-ratelimit-requests-{}",
        "anthropic-ratelimit-tokens-{}",
        "anthropic-ratelimit-input-tokens-{}",
        "x-ratelimit-{}",
        "ratelimit-{}",
    )
}
# A reset header above this number is a Unix time, in milliseconds if it is 1,000 times larger.
_MIN_UNIX_TIME_S: Final = 1e9


def parse_quotas(headers: Mapping[str, str], now: float, unix_time: float) -> dict[str, Quota]:
    """Return the quotas in the response `headers`, by header name. `now` is on the monotonic clock.

    A quota is ignored if its reset time is missing or exceeds `MAX_TOTAL_WAIT_S`, the longest allowed wait.
    """
    quotas = {}
    for name in _QUOTA_HEADERS.keys() & headers.keys():
        limit_name, reset_name, is_token_quota = _QUOTA_HEADERS[name]
        try:
            remaining_count, limit_count = float(headers[name]), float(headers.get(limit_name, inf))
            reset_s = _parse_reset_delay(headers[reset_name], unix_time)
        except KeyError, ValueError:
            continue
        if remaining_count >= 0 and limit_count > 0 and reset_s <= MAX_TOTAL_WAIT_S:
            quotas[name] = Quota(is_token_quota, remaining_count, limit_count, now + reset_s, now)
    return quotas


def _parse_reset_delay(text: str, unix_time: float) -> float:
    """Return the seconds until the reset in `text`: `6m0s`, an RFC 3339 time, seconds or a Unix time."""
    if "T" in text:
        return datetime.fromisoformat(text).timestamp() - unix_time
    if text[-1:].isalpha() and (duration_s := parse_duration(text)) is not None:
        return duration_s
    seconds = float(text)
    if seconds < _MIN_UNIX_TIME_S:
        return seconds
    return (seconds / 1000 if seconds > 1000 * _MIN_UNIX_TIME_S else seconds) - unix_time


def merge_quota(previous_quota: Quota | None, reported_quota: Quota, sent_at: float) -> Quota:
    """Return the more recent quota. Among concurrent responses, that is the lowest `remaining_count`."""
    is_concurrent = (
        previous_quota is not None
        and sent_at <= previous_quota.observed_at < reported_quota.observed_at < previous_quota.resets_at
    )
    return (
        previous_quota
        if previous_quota
        and is_concurrent
        and previous_quota.remaining_count < reported_quota.remaining_count
        else reported_quota
    )


def compute_quota_delay(quota: Quota, amount: float, pending_amount: float, now: float) -> float:
    """Return the seconds until `quota` has capacity for `amount` plus the in-flight `pending_amount`.

    Infinity means that an in-flight request must complete first.
    """
    if now < quota.resets_at:
        return 0.0 if amount + pending_amount <= quota.remaining_count else quota.resets_at - now
    return inf if pending_amount and amount + pending_amount > quota.limit else 0.0
