"""One model call as an event source: preparation, retries and fallback models."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, Final

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ..domain.changes import Change
from ..domain.errors import Aborted, APIError, ModelportError
from ..domain.events import Event, Finish, StepFinish, StepRestart, StepStart
from ..domain.failures.retry import (
    build_fallback_request,
    build_final_error,
    has_side_effects,
    select_next_fallback,
    should_regenerate,
)
from ..domain.http import is_descriptor_error
from ..domain.messages import Message, tool_result
from ..domain.model import Model
from ..domain.reply import FailedAttempts, Reply, Tried, get_failed_attempt_cost, get_incomplete_reason
from ..domain.request import Request
from ..domain.transforms.normalize import INTERRUPTED_CALL_MESSAGE
from ..domain.usage import Usage, add_costs
from .abort import Abort
from .attempt import Attempt
from .prepare import PreparedCall, prepare_call
from .recovery import CircuitKey, ConsumerCapabilities, build_circuit_key
from .retry import RetryController, build_descriptor_error
from .services import CallSpan
from .session import Session
from .toolset import Toolset

_ZERO_USAGE: Final = Usage()


class ModelCall:
    """An `EventSource` for one step. It retries after content only if `consumer` can discard that content.

    `check_cost` receives the request, its model and the failed attempts, before each retry and each model.
    If it returns an error, that attempt is not sent.
    `prepared_call` is sent instead of the encoding of `request`, which must then have no fallbacks.
    """

    def __init__(
        self,
        session: Session,
        request: Request[Any],
        abort: Abort,
        step_index: int = 0,
        is_last_step: bool = True,
        check_cost: Callable[[Request[Any], Model, FailedAttempts], ModelportError | None] | None = None,
        is_batch_item: bool = False,
        consumer: ConsumerCapabilities | None = None,
        prepared_call: PreparedCall | None = None,
    ) -> None:
        self._prepared_call = prepared_call
        self._consumer = consumer or ConsumerCapabilities()
        self._session = session
        self._original_request = self._request = request
        self._abort = abort
        self._step_index = step_index
        self._is_last_step = is_last_step
        self._check_cost = check_cost
        self._is_batch_item = is_batch_item
        self._retry_controller: RetryController | None = None
        self._attempt: Attempt | None = None
        self._span: CallSpan | None = None
        self._circuit_key: CircuitKey | None = None  # It is set once the current model is resolved.
        self._tried_models: tuple[Tried, ...] = ()
        self._changes: tuple[Change, ...] = ()
        self._has_content = False  # Whether the current attempt has emitted events.
        self._partial_reply: Reply[Any] | None = None  # The last failed attempt that emitted events.
        self._skipped_models: list[tuple[Tried, Request[Any], tuple[Change, ...]]] = []
        self._is_trying_skipped_models = False  # Whether the current model is from `_skipped_models`.
        # The suffix makes block ids unique within a run, and changes at each restart.
        self.block_id_suffix = f"-s{self._step_index}" if self._step_index else ""
        self.toolset: Toolset | None = None
        # The totals of the attempts that failed.
        self.failed_usage = _ZERO_USAGE
        self.failed_cost: Decimal | None = Decimal(0)
        self.failed_attempts: FailedAttempts = []
        self.outcome: Result[Reply[Any], ModelportError] | None = None
        self.messages: tuple[Message, ...] = request.messages

    @property
    def request(self) -> Request[Any]:
        """The request for the current model, which may be a fallback."""
        return self._request

    async def next_events(self) -> list[Event]:
        """Wait for at least one event. Return an empty list at the end."""
        try:
            while self.outcome is None:
                attempt = self._attempt or await self._send_attempt()
                if attempt is None:
                    continue
                has_ended = attempt.error is not None or attempt.finish is not None
                events = [] if has_ended else await attempt.read_events()
                if events and not self._has_content:
                    events.insert(0, self._begin_content())
                if attempt.finish is not None:
                    events += await self._handle_attempt_finish(attempt)
                elif attempt.error is not None:
                    events += await self._handle_attempt_error(attempt, attempt.error, bool(events))
                if events:
                    return events
        except BaseException as error:
            if not is_descriptor_error(error):
                await self.aclose()
                raise
            self.set_failure(build_descriptor_error())
        await self.aclose()
        return []

    async def aclose(self) -> None:
        """Release the connection, aborting the call if it is unfinished."""
        if self.outcome is None:
            self.set_failure(Aborted("The stream was closed before its end."))
        if self._retry_controller is not None:
            self._retry_controller.ticket.release_slot()
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            await attempt.aclose()

    async def _send_attempt(self) -> Attempt | None:
        if self._abort.aborted:
            self.set_failure(Aborted())
            return None
        controller = self._retry_controller or await self._prepare_call()
        if controller is None:
            return None
        attempt_result = await controller.create_attempt()
        if not is_successful(attempt_result):
            if not await controller.wait_for_retry(attempt_result.failure()):
                await self._fall_back_or_fail(attempt_result.failure())
            return None
        attempt = self._attempt = attempt_result.unwrap()
        if self.block_id_suffix:
            attempt.set_block_id_suffix(self.block_id_suffix)
        self.toolset = controller.prepared_call.toolset  # A correction may change the output method.
        attempt.should_batch_reads = not self._consumer.reads_events
        await attempt.send_request(self._abort)
        if attempt.response is not None:
            controller.record_headers(attempt.response.headers)
        return attempt

    async def _prepare_call(self) -> RetryController | None:
        request, changes = self._request, self._changes
        prepare_result = (
            Success(self._prepared_call)
            if self._prepared_call
            else await prepare_call(
                self._session, self._request, self._abort, needs_stream=self._consumer.needs_stream
            )
        )
        if not is_successful(prepare_result):
            await self._fall_back_or_fail(prepare_result.failure())
            return None
        prepared_call = prepare_result.unwrap()
        self._circuit_key = build_circuit_key(prepared_call.resolved_model, request)
        if skip_error := self._check_circuit(self._circuit_key):
            await self._fall_back_or_fail(skip_error)
            self._skipped_models.append((self._tried_models[-1], request, changes))
            return None
        if self._check_cost and (
            error := self._check_cost(request, prepared_call.resolved_model.route.model, self.failed_attempts)
        ):
            await self._fall_back_or_fail(error)
            return None
        self.toolset = prepared_call.toolset
        if (tracer := self._session.services.tracer) is not None and prepared_call.is_generation:
            self._span = tracer.call(
                evolve(request, stream=prepared_call.is_streaming),
                prepared_call.resolved_model.route,
                prepared_call.settings,
            )
        self._retry_controller = RetryController(
            self._session,
            self._request,
            prepared_call,
            self._get_model_name(),
            self._abort,
            self._is_batch_item,
        )
        return self._retry_controller

    def _check_circuit(self, circuit_key: CircuitKey) -> APIError | None:
        """Return the reason to skip the model. A model is skipped only if a fallback remains."""
        if self._is_trying_skipped_models or len(self._tried_models) >= len(self._original_request.fallbacks):
            return None
        return self._session.breaker.request_admission(circuit_key)

    def _begin_content(self) -> Event:
        """Set `_has_content`, and return the `StepStart` or `StepRestart` that precedes the content."""
        self._has_content = True
        return StepStart(self._step_index) if self._partial_reply is None else StepRestart(self._step_index)

    def _can_restart(self, attempt: Attempt, reply: Reply[Any]) -> bool:
        """Return whether `attempt`, which has produced `reply`, can be replaced by another."""
        if not self._has_content:
            return True
        # `consumer` receives a call of the output tool as text.
        has_text = bool(reply.text or (self._request.output is not None and reply.tool_calls))
        return self._consumer.can_discard(has_text=has_text) and not has_side_effects(
            attempt.provider_tool_names
        )

    def _check_retry_cost(self, attempt: Attempt, reply: Reply[Any]) -> ModelportError | None:
        """Return the error of `check_cost` for a retry after `attempt`, which has produced `reply`."""
        if self._check_cost is None:
            return None
        failed_attempts = [*self.failed_attempts, (reply, self._get_attempt_cost(attempt, reply))]
        return self._check_cost(self._request, reply.model, failed_attempts)

    def _get_attempt_cost(self, attempt: Attempt, reply: Reply[Any]) -> Decimal | None:
        return get_failed_attempt_cost(reply, self._has_content, attempt.char_count)

    async def _discard_attempt(self, attempt: Attempt, reply: Reply[Any]) -> None:
        self._record_failed_attempt(attempt, reply)
        if self._has_content:
            self._partial_reply = reply
            self.block_id_suffix = f"-s{self._step_index}-r{len(self.failed_attempts)}"
        self._attempt, self._has_content = None, False
        await attempt.aclose()

    async def _handle_attempt_finish(self, attempt: Attempt) -> list[Event]:
        reply, controller = attempt.build_reply(self._tried_models, self._changes), self._retry_controller
        if (
            controller is not None
            and get_incomplete_reason(reply)
            and controller.prepared_call.is_generation
            and should_regenerate(reply)
            and not attempt.may_have_matched_stop(reply)
            and self._can_restart(attempt, reply)
            and self._check_retry_cost(attempt, reply) is None
            and controller.reserve_retry()
        ):
            self._log_event("attempt.regenerate", reason=get_incomplete_reason(reply))
            await self._discard_attempt(attempt, reply)
            return []
        start_events = [] if self._has_content else [self._begin_content()]
        return start_events + self._finish_call(attempt, reply)

    def _finish_call(self, attempt: Attempt, reply: Reply[Any]) -> list[Event]:
        if self._retry_controller is not None:
            char_count = attempt.char_count if reply.cost is None else 0
            self._retry_controller.ticket.record_usage(reply.usage, reply.cost, char_count)
            self._retry_controller.ticket.release_slot(has_succeeded=True)
            self._retry_controller.save_corrections()
        if self._circuit_key is not None:
            self._session.breaker.record_success(self._circuit_key)
        usage, failed_usage = reply.usage, self.failed_usage
        # A `ToolLoop` adds the failed attempts to its own totals.
        if self._is_last_step and (self.failed_cost != 0 or failed_usage.input or failed_usage.output):
            cost = add_costs(reply.cost, self.failed_cost)
            reply = evolve(reply, usage=usage + failed_usage, failed_usage=failed_usage, cost=cost)
        self._log_event(
            "attempt.finish",
            finish=reply.finish,
            input=usage.input,
            output=usage.output,
            request_id=reply.request_id,
        )
        self.messages = (*self._original_request.messages, reply.message)
        self.outcome = Success(reply)
        self._end_span(self.outcome)
        step_finish = StepFinish(
            self._step_index, reply.finish, usage, cost=reply.cost, model=self._get_model_name()
        )
        return [step_finish, Finish(reply.finish, reply.usage)] if self._is_last_step else [step_finish]

    async def _handle_attempt_error(
        self, attempt: Attempt, error: ModelportError, has_pending_events: bool
    ) -> list[Event]:
        closing_events = attempt.close_open_blocks() if self._has_content else []
        reply = attempt.build_reply(self._tried_models, self._changes)
        can_restart = self._can_restart(attempt, reply)
        if can_restart and (closing_events or has_pending_events):
            return closing_events  # Emit them before the backoff. The next read handles `error` again.
        self._log_event("attempt.fail", kind=error.kind, status=error.status, retryable=error.retryable)
        if not can_restart:
            self._record_model_failure(error)
            self.set_failure(error)
            await self.aclose()
            return closing_events
        cost_error = self._check_retry_cost(attempt, reply) if error.retryable else None
        await self._discard_attempt(attempt, reply)
        if cost_error is not None:
            await self._fall_back_or_fail(evolve(error, message=f"{error.message}\nRetry: {cost_error}"))
        elif not (self._retry_controller and await self._retry_controller.prepare_retry(attempt, error)):
            await self._fall_back_or_fail(error)
        return []

    def _record_failed_attempt(self, attempt: Attempt, reply: Reply[Any]) -> None:
        cost = self._get_attempt_cost(attempt, reply)
        self.failed_attempts.append((reply, cost))
        self.failed_usage += reply.usage
        self.failed_cost = add_costs(self.failed_cost, cost)
        if self._retry_controller is not None:
            self._retry_controller.ticket.record_usage(reply.usage, cost, attempt.char_count)

    def _record_model_failure(self, error: ModelportError) -> None:
        if self._circuit_key is not None:
            self._session.breaker.record_failure(self._circuit_key, error)

    async def _fall_back_or_fail(self, error: ModelportError) -> None:
        tried_models = self._list_tried_models(error)
        if tried_models[-1].sent:
            self._record_model_failure(error)
        fallback_name = (
            None
            if self._is_trying_skipped_models
            else select_next_fallback(self._original_request, tried_models)
        )
        if fallback_name is not None:
            self._end_model_attempts(tried_models, error, fallback_name)
            resolution_result = await self._session.registry.resolve_model(
                fallback_name, self._abort, self._request.timeout_s
            )
            model = resolution_result.map(lambda resolved_model: resolved_model.route.model).value_or(None)
            self._request, self._changes = build_fallback_request(
                self._original_request, fallback_name, model, tried_models[0].model
            )
        elif self._skipped_models and not isinstance(error, Aborted):
            # Every fallback failed, so call a model that the circuit breaker skipped.
            skipped_entry, request, changes = self._skipped_models.pop(0)
            self._end_model_attempts(
                tuple([entry for entry in tried_models if entry is not skipped_entry]),
                error,
                skipped_entry.model,
            )
            self._request, self._changes, self._is_trying_skipped_models = request, changes, True
        else:
            self.set_failure(error)

    def _end_model_attempts(
        self, tried_models: tuple[Tried, ...], error: ModelportError, fallback_name: str
    ) -> None:
        """End the attempts at the current model with `error`, before `fallback_name` is called."""
        self._log_event("fallback", to=fallback_name, kind=error.kind, status=error.status)
        self._end_span(Failure(error))
        if self._retry_controller is not None:
            self._retry_controller.ticket.release_slot()
        self._tried_models, self._retry_controller, self._circuit_key = tried_models, None, None

    def _list_tried_models(self, error: ModelportError) -> tuple[Tried, ...]:
        return (
            *self._tried_models,
            Tried(
                self._get_model_name(),
                error,
                sent=bool(self._retry_controller and self._retry_controller.attempt_count),
            ),
        )

    def set_failure(self, error: ModelportError) -> list[Event]:
        """Set `outcome` to `error` with the totals, and return the events that end the open blocks."""
        closing_events: list[Event] = []
        if self.outcome is not None:  # The call was closed during a read.
            return closing_events
        if self._attempt is not None:
            closing_events = self._attempt.close_open_blocks() if self._has_content else []
            reply = self._attempt.build_reply(self._tried_models, self._changes)
            self._record_failed_attempt(self._attempt, reply)
            if self._has_content:
                self._partial_reply = reply
            self.block_id_suffix = f"-s{self._step_index}-r{len(self.failed_attempts)}"
        if (partial_reply := self._partial_reply) is not None:
            skipped_results = [
                tool_result(call.id, INTERRUPTED_CALL_MESSAGE, is_error=True)
                for call in partial_reply.tool_calls
            ]
            self.messages = (*self._original_request.messages, partial_reply.message, *skipped_results)
        failure = evolve(
            build_final_error(self._list_tried_models(error)),
            partial=partial_reply,
            messages=self.messages,
            usage=self.failed_usage,
            cost=self.failed_cost,
        )
        failure.__cause__ = error.__cause__
        self.outcome = Failure(failure)
        self._end_span(self.outcome)
        return closing_events

    def _end_span(self, outcome: Result[Reply[Any], ModelportError]) -> None:
        span, self._span = self._span, None
        if span is not None:
            span.end(outcome)

    def _get_model_name(self) -> str:
        if self._circuit_key is not None:
            return self._circuit_key.model_name
        return str(self._request.model or self._session.model or "the default model")

    def _log_event(self, event: str, **fields: object) -> None:
        attempt_count = self._retry_controller.attempt_count if self._retry_controller else 0
        self._session.services.log.info(event, model=self._get_model_name(), attempt=attempt_count, **fields)
