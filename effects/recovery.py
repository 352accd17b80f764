"""The mutable state of recovery: what a call's consumer accepts, and a client's circuit breaker."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from ..domain.errors import APIError, ModelportError
from ..domain.failures.retry import (
    CIRCUIT_FAILURE_THRESHOLD,
    Circuit,
    add_failure,
    admit_call,
    build_skip_error,
    is_model_failure,
)
from ..domain.http import is_secret_name
from ..domain.request import Request
from .plugin import ResolvedModel
from .services import Clock, Log


class ConsumerCapabilities:
    """The capabilities of the code that receives a call's events.

    `reads_events` is false if it uses only the result and discards the deltas. `accepts_restart` is true if
    it handles `StepRestart`. `reads_text_only` is true if it receives text deltas and no `StepRestart`.
    `needs_stream` is true if it reads events, or if it `has_abort` and so may receive a partial reply.
    """

    __slots__ = ("accepts_restart", "needs_stream", "reads_events", "reads_text_only")

    def __init__(
        self, *, reads_events: bool = True, accepts_restart: bool = False, has_abort: bool = False
    ) -> None:
        self.needs_stream = reads_events or has_abort
        self.reads_events = reads_events
        self.accepts_restart = accepts_restart
        self.reads_text_only = False

    def can_discard(self, *, has_text: bool) -> bool:
        """Return whether a failed attempt's events can be discarded. `has_text` is true if any is text."""
        return not self.reads_events or (self.accepts_restart and not (self.reads_text_only and has_text))


class CircuitKey(NamedTuple):
    """A circuit's identity. Each key and URL has its own `resolved_model`, so tenants share no circuit."""

    resolved_model: ResolvedModel
    model_name: str
    credential_hash: int


def build_circuit_key(resolved_model: ResolvedModel, request: Request[Any]) -> CircuitKey:
    """Return the circuit key of `request`, whose headers may contain a credential."""
    credentials = [value for name, value in request.headers.items() if is_secret_name(name)]
    return CircuitKey(resolved_model, str(resolved_model.route.model.ref), hash(tuple(credentials)))


class CircuitBreaker:
    """The failure state of each `CircuitKey`. Only a model whose last call failed has an entry."""

    def __init__(self, clock: Clock, log: Log, get_mutex: Callable[[], AbstractContextManager[Any]]) -> None:
        self._clock = clock
        self._log = log
        self._get_mutex = get_mutex
        self._circuits: dict[CircuitKey, Circuit] = {}

    def request_admission(self, circuit_key: CircuitKey) -> APIError | None:
        """Return `None` if the call may be sent, possibly as the probe, or else the reason to skip it."""
        if circuit_key not in self._circuits:
            return None
        now = self._clock.monotonic()
        with self._get_mutex():
            if (circuit := self._circuits.get(circuit_key)) is None:
                return None
            if (updated_circuit := admit_call(circuit, now)) is not None:
                self._circuits[circuit_key] = updated_circuit
                return None
        error = build_skip_error(circuit_key.model_name, circuit, now)
        self._log.info(
            "circuit.skip", model=circuit_key.model_name, remaining_s=round(circuit.probe_at - now, 3)
        )
        return error

    def record_success(self, circuit_key: CircuitKey) -> None:
        """Close the model's circuit."""
        if circuit_key in self._circuits:
            with self._get_mutex():
                circuit = self._circuits.pop(circuit_key, None)
            if circuit is not None and circuit.is_open:
                self._log.info("circuit.close", model=circuit_key.model_name)

    def record_failure(self, circuit_key: CircuitKey, error: ModelportError) -> None:
        """Count a failed call in the circuit of `circuit_key`, unless `error` was caused by the request."""
        if not is_model_failure(error):
            return
        now = self._clock.monotonic()
        with self._get_mutex():
            circuit = add_failure(self._circuits.get(circuit_key, Circuit()), now)
            self._circuits[circuit_key] = circuit
        if circuit.failure_count == CIRCUIT_FAILURE_THRESHOLD:
            self._log.info("circuit.open", model=circuit_key.model_name, failure_count=circuit.failure_count)
