"""The policies for retries, fallbacks, restarts after content and the circuit breaker."""

import re
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from attrs import evolve

from ..changes import Change
from ..errors import Aborted, APIError, ContextOverflow, ModelportError, Timeout
from ..http import is_secret_name
from ..messages import Native
from ..model import Model
from ..reply import Reply, Tried, get_incomplete_reason
from ..request import Request
from ..transforms.normalize import is_paused
from .transient import is_rate_limit, is_spent_quota

INITIAL_BACKOFF_S: Final = 0.5
MAX_BACKOFF_S: Final = 30.0
MAX_TOTAL_WAIT_S: Final = 120.0
_JITTER_FRACTION: Final = 0.25
_MAX_RETRY_AFTER_JITTER_S: Final = 0.25


def compute_retry_delay(
    error: ModelportError, *, attempt: int, retries: int, waited_s: float, jitter: float
) -> float | None:
    """Return the seconds to wait after `attempt` (from 1) failed, or `None` to stop. `jitter` is in [0, 1).

    A server's requested delay is never reduced: if it exceeds `MAX_TOTAL_WAIT_S`, there is no retry.
    """
    if not error.retryable or attempt > retries or (error.status == 404 and attempt > 1):
        return None
    requested_s = error.retry_after_s if isinstance(error, APIError) else None
    if requested_s is None:
        delay_s = min(INITIAL_BACKOFF_S * 2.0 ** min(attempt - 1, 16), MAX_BACKOFF_S)
        max_jitter_s = delay_s * _JITTER_FRACTION
    else:
        delay_s, max_jitter_s = requested_s, min(requested_s * _JITTER_FRACTION, _MAX_RETRY_AFTER_JITTER_S)
    remaining_s = MAX_TOTAL_WAIT_S - waited_s
    return min(delay_s + max_jitter_s * jitter, remaining_s) if delay_s <= remaining_s else None


def should_fall_back(error: ModelportError) -> bool:
    """Return whether `error` is an outage, timeout, rate limit, exhausted quota or context overflow."""
    if isinstance(error, (ContextOverflow, Timeout)):
        return True
    if not isinstance(error, APIError) or error.status == 404:
        return False
    is_outage = error.retryable or error.status is None or error.status >= 500
    return is_outage or is_rate_limit(error) or is_spent_quota(error)


_DROP_AUTH_HEADER_CHANGE: Final = Change(
    "drop-auth-header", "The fallback has another provider, so the request's credential headers were omitted."
)
_DROP_VARIANT_CHANGE: Final = Change(
    "drop-variant", "The fallback model has no variant of that name, so none was used."
)


def select_next_fallback(request: Request[Any], failed_attempts: tuple[Tried, ...]) -> str | None:
    """Return the name of the fallback that follows `failed_attempts`, or `None` to stop."""
    last_attempt = failed_attempts[-1]
    # A fallback that cannot be sent, for example without an API key, must not block the later ones.
    is_unsent_fallback = len(failed_attempts) > 1 and not last_attempt.sent
    if len(failed_attempts) > len(request.fallbacks) or isinstance(last_attempt.error, Aborted):
        return None
    return (
        request.fallbacks[len(failed_attempts) - 1]
        if is_unsent_fallback or should_fall_back(last_attempt.error)
        else None
    )


def build_fallback_request(
    request: Request[Any], fallback_model_name: str, model: Model | None, primary_model_name: str
) -> tuple[Request[Any], tuple[Change, ...]]:
    """Return the request for `fallback_model_name`, and its changes. `model` is `None` if unknown.

    The request's credential headers are sent only to the provider of `primary_model_name`.
    """
    changes: tuple[Change, ...] = ()
    if fallback_model_name.partition("/")[0] != primary_model_name.partition("/")[0] and any(
        map(is_secret_name, request.headers)
    ):
        headers = {key: value for key, value in request.headers.items() if not is_secret_name(key)}
        request, changes = evolve(request, headers=headers), (_DROP_AUTH_HEADER_CHANGE,)
    if request.variant is None or (model is not None and request.variant in model.variants):
        return evolve(request, model=fallback_model_name), changes
    return evolve(request, model=fallback_model_name, variant=None), (*changes, _DROP_VARIANT_CHANGE)


def build_final_error(failed_attempts: tuple[Tried, ...]) -> ModelportError:
    """Return the error of the last model that was called, with a line for each other model."""
    reported_attempt = next(
        (entry for entry in reversed(failed_attempts) if entry.sent or isinstance(entry.error, Aborted)),
        failed_attempts[0],
    )
    other_errors = "".join(
        f"\nAlso tried {entry.model}: {entry.error}"
        for entry in failed_attempts
        if entry is not reported_attempt
    )
    return (
        evolve(reported_attempt.error, message=reported_attempt.error.message + other_errors)
        if other_errors
        else reported_attempt.error
    )


# Any other provider-executed tool, such as code execution or an MCP tool, may have side effects.
_READ_ONLY_TOOL_PATTERN: Final = (
    r"(?:web|file|x|google|tool)_search(?:_call|_preview|_web|_tool_regex|_tool_bm25)?"
    r"|web_fetch|url_context|nova_grounding"
)


def has_side_effects(provider_tool_names: Iterable[str]) -> bool:
    """Return whether any of the provider-executed tools is not known to be read-only."""
    return not all(re.fullmatch(_READ_ONLY_TOOL_PATTERN, name.lower()) for name in provider_tool_names)


def should_regenerate(reply: Reply[Any]) -> bool:
    """Return whether `reply` is an empty completion, or ended with an error such as a malformed tool call."""
    reason = get_incomplete_reason(reply)
    if reason == "empty":
        # A native block may be the response content, for example audio.
        has_native_block = any(isinstance(part, Native) for part in reply.message.parts)
        return not (has_native_block or is_paused(reply.message))
    return reason == "error"


def is_malformed_call_error(error: ModelportError) -> bool:
    """Return whether the server rejected the model's own tool call, as Groq does with HTTP 400."""
    return isinstance(error, APIError) and error.code == "tool_use_failed"


CIRCUIT_FAILURE_THRESHOLD: Final = 3
CIRCUIT_COOLDOWN_S: Final = 30.0


class Circuit(NamedTuple):
    """A model's consecutive failed calls. `probe_at` is the monotonic time at which its cooldown ends."""

    failure_count: int = 0
    probe_at: float = 0.0

    @property
    def is_open(self) -> bool:
        """Whether the model is skipped until `probe_at`."""
        return self.failure_count >= CIRCUIT_FAILURE_THRESHOLD


def is_model_failure(error: ModelportError) -> bool:
    """Return whether `error` predicts that other requests to the same model fail too."""
    return isinstance(error, APIError) and (
        error.retryable or isinstance(error, Timeout) or is_spent_quota(error)
    )


def add_failure(circuit: Circuit, now: float) -> Circuit:
    """Return `circuit` after a call that failed at the monotonic time `now`."""
    return Circuit(circuit.failure_count + 1, now + CIRCUIT_COOLDOWN_S)


def admit_call(circuit: Circuit, now: float) -> Circuit | None:
    """Return `circuit` after it admits a call at `now`, or `None` if the model must be skipped.

    A probe starts another cooldown, so concurrent calls send one probe and an aborted probe blocks nothing.
    """
    if not circuit.is_open:
        return circuit
    return Circuit(circuit.failure_count, now + CIRCUIT_COOLDOWN_S) if now >= circuit.probe_at else None


def build_skip_error(model_name: str, circuit: Circuit, now: float) -> APIError:
    """Return the error for the `Tried` entry of a model that was skipped at `now`."""
    remaining_s = circuit.probe_at - now
    message = (
        f"{model_name} was skipped by the circuit breaker after {circuit.failure_count} consecutive failed "
        f"calls. It is probed again in {remaining_s:.0f} s."
    )
    return APIError(message, retryable=True, code="circuit_open", retry_after_s=remaining_s)
