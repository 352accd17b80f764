"""The tool loop: model calls alternate with tool calls until the model returns a final reply."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Final, Literal

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ..domain.errors import (
    Aborted,
    APIError,
    ContextOverflow,
    InvalidOutput,
    InvalidRequest,
    ModelportError,
    unwrap,
)
from ..domain.events import Event, Finish
from ..domain.http import is_descriptor_error
from ..domain.messages import INVALID_TOOL_NAME, AssistantMessage, Message, ToolCall, tool_result
from ..domain.model import Model
from ..domain.output import OutputSpec, build_correction_message
from ..domain.reply import FailedAttempts, Reply, Run, StopReason, get_incomplete_reason
from ..domain.request import Request
from ..domain.tools.limits import RunLimits, RunTotals, estimate_step_input
from ..domain.tools.results import format_exception
from ..domain.tools.steps import (
    Decision,
    RunOptions,
    StepState,
    count_turn_steps,
    find_option_error,
    find_pending_calls,
)
from ..domain.transforms.normalize import INTERRUPTED_CALL_MESSAGE, is_paused
from ..domain.usage import Usage
from .abort import Abort
from .call import ModelCall
from .model_step import ModelStep
from .prepare import prepare_call
from .recovery import ConsumerCapabilities
from .retry import build_descriptor_error
from .services import RunSpan, Tracer
from .session import Session
from .tool_executor import ToolExecutor
from .toolset import Toolset
lazy from .compactor import Compactor
lazy from .tool_executor import list_known_secrets

_MAX_OUTPUT_CORRECTIONS: Final = 2


class ToolLoop:
    """The `EventSource` of a run. Without `max_steps` it runs no tool, and only retries invalid output."""

    def __init__(
        self,
        session: Session,
        request: Request[Any],
        abort: Abort,
        max_steps: int | None,
        options: RunOptions,
        is_batch_item: bool = False,
        consumer: ConsumerCapabilities | None = None,
    ) -> None:
        self._consumer = consumer
        self._failed_usage = Usage()
        self._session = session
        self._request = request
        self._abort = abort
        self._limits = limits = RunLimits(max_steps, options.get("max_cost"))
        self._options = options
        self._is_batch_item = is_batch_item
        self._runs_tools = limits.max_steps is not None
        self._history = list(request.messages)
        self._tool_choice = request.tool_choice
        self._totals = RunTotals()
        self._correction_count = 0
        self._is_over_budget = False
        self._step: ModelStep | None = None
        # A step whose reply has no tool call. It ends after its events are read, to accept `send` until then.
        self._final_step: ModelStep | None = None
        self._step_index_offset = 0  # The number of steps before a pause, for `StepState.index`.
        self._executor: ToolExecutor | None = None
        self._last_reply: Reply[Any] | None = None
        self._step_request = request
        self._approvals = options.get("approvals")
        self._compactor: Compactor | None = None
        self._queued_messages: list[Message] = []
        self._accepts_messages = self._runs_tools
        self._toolset: Toolset | None = None  # The toolset of the step that produced the latest events.
        self.run: Result[Run[Any], ModelportError] | None = None
        if validation_error := find_option_error(options, self._runs_tools) or limits.get_validation_error():
            self._fail_run(InvalidRequest(validation_error))
        elif compaction := options.get("compaction"):
            self._compactor = Compactor(session, compaction, limits, abort)

    @property
    def outcome(self) -> Result[Reply[Any], ModelportError] | None:
        """The last reply or the error, or `None` while it runs."""
        return None if self.run is None else self.run.map(lambda run: run.reply)

    @property
    def messages(self) -> tuple[Message, ...]:
        """The message history so far, which is valid as the `messages` of another request."""
        return (*self._history, *(self._executor.list_messages() if self._executor else ()))

    @property
    def output_spec(self) -> OutputSpec | None:
        """The structured output format of the step that produced the latest events."""
        return self._toolset.output if self._toolset else None

    @property
    def deferred_calls(self) -> tuple[ToolCall, ...]:
        """The pending calls of a finished run that would be executed if they were approved."""
        if not (self._runs_tools and self._toolset and self.run and is_successful(self.run)):
            return ()
        executors = self._toolset.executors
        return tuple([call for call in self.run.unwrap().pending if executors.get(call.name)])

    def send(self, message: Message) -> bool:
        """Queue `message` for the next step, from any thread. Return `False` if there is no next step."""
        with self._session.services.runtime.get_mutex():
            if self._accepts_messages:
                self._queued_messages.append(message)
            return self._accepts_messages

    async def next_events(self) -> list[Event]:
        """Wait for at least one event. Return an empty list at the end."""
        try:
            while self.run is None:
                if self._executor:
                    events = await self._read_tool_events(self._executor)
                elif self._final_step:
                    events = self._end_final_step(self._final_step)
                else:
                    events = await (self._read_model_events(self._step) if self._step else self._start_step())
                if events:
                    return events
        except BaseException as error:
            await self.aclose()
            if not is_descriptor_error(error):
                raise
            self._fail_run(build_descriptor_error())
        return []

    async def aclose(self) -> None:
        """Abort the model call or the tool calls. `messages` retains the completed results."""
        if step := self._step:
            await step.aclose()
            self._end_step(step)
        if self._final_step:
            self._end_final_step(self._final_step)
        if self._executor:
            await self._close_executor(self._executor)
        if self.run is None:
            self._fail_run(Aborted("The stream was closed before its end."))

    async def _start_step(self) -> list[Event]:
        """Resume the pending calls if there are `approvals`, or else run the hooks and create a call."""
        approvals, self._approvals = self._approvals, None
        compactor, events = self._compactor, list[Event]()
        try:
            if approvals is not None and await self._resume_calls(approvals):
                return []
            self._drain_message_queue()
            # The messages are the same objects at each step, so their encodings are reused.
            request = evolve(self._request, messages=self._history, tool_choice=self._tool_choice)
            if compactor is not None:
                state = self._build_step_state(self._totals.step_count, request)
                try:
                    request = await compactor.prepare_step(state, self._totals)
                finally:
                    self._totals = compactor.totals
                events += filter(None, [compactor.compacted_event])
            request = self._step_request = await self._apply_prepare_step(request)
        except ModelportError as error:
            if compactor and compactor.is_over_budget and self._last_reply and self.run is None:
                return self._finish_run("max-cost")
            return events + (self._fail_run(error.with_traceback(None)) if self.run is None else [])
        if self.run is not None:  # It was closed during a hook.
            return events
        check_cost = None if self._limits.max_cost is None else self._check_input_cost
        self._is_over_budget = False
        self._step = ModelStep(
            ModelCall(
                self._session,
                request,
                self._abort,
                self._totals.step_count,
                is_last_step=False,
                check_cost=check_cost,
                is_batch_item=self._is_batch_item,
                consumer=self._consumer,
            )
        )
        return events

    async def _resume_calls(self, approvals: Mapping[str, Decision]) -> bool:
        """Start the calls that the history leaves pending. Return `False` if there is none."""
        message_index, calls = find_pending_calls(self._history, approvals)
        if not calls:
            return False
        # The calls are validated against the tools and permissions of the step that produced them.
        self._step_index_offset = count_turn_steps(self._history[:message_index])
        request = await self._apply_prepare_step(
            evolve(self._request, messages=self._history[: message_index or 1])
        )
        self._step_index_offset += 1
        prepared_call = unwrap(await prepare_call(self._session, request, self._abort))
        message = self._history[message_index]
        assert isinstance(message, AssistantMessage)
        self._last_reply = Reply(
            message, "tool-calls", Usage(), Decimal(0), prepared_call.resolved_model.route.model
        )
        self._tool_choice = None
        toolset = self._toolset = prepared_call.toolset
        repaired_calls = [
            call if call.name == INVALID_TOOL_NAME else toolset.repair_call(call) for call in calls
        ]
        self._start_executor(repaired_calls, toolset, approvals)
        return True

    def _drain_message_queue(self, *, is_last: bool = False) -> None:
        if self._queued_messages or is_last:
            with self._session.services.runtime.get_mutex():
                self._history += self._queued_messages
                self._queued_messages, self._accepts_messages = [], self._accepts_messages and not is_last

    def _build_step_state(self, step_index: int, request: Request[Any]) -> StepState:
        totals, step_index = self._totals, self._step_index_offset + step_index
        return StepState(
            step_index, request, tuple(self._history), self._last_reply, totals.usage, totals.cost
        )

    async def _apply_prepare_step(self, request: Request[Any]) -> Request[Any]:
        if self._options.get("prepare_step") is not None:
            state = self._build_step_state(self._totals.step_count, request)
            request = await self._call_hook("prepare_step", state, Request, "a Request or None") or request
        if self._runs_tools and not request.validate:
            raise InvalidRequest(
                "`validate=False` cannot be used in the tool loop, which would run invalid calls."
            )
        return request

    async def _call_hook[T](
        self,
        hook_name: Literal["prepare_step", "stop_when"],
        state: StepState,
        result_type: type[T],
        expected_description: str,
    ) -> T | None:
        """Return a hook's result. Raise `InvalidRequest` if it raises or returns another type."""
        hook = self._options[hook_name]
        assert hook is not None
        try:
            result = await self._session.services.runtime.call_function(hook, state)
        except ModelportError:
            raise
        except Exception as error:
            raise InvalidRequest(f"`{hook_name}` raised {format_exception(error)}") from error
        if result is not None and not isinstance(result, result_type):
            raise InvalidRequest(
                f"`{hook_name}` must return {expected_description}, got {type(result).__name__}."
            )
        return result

    async def _read_model_events(self, step: ModelStep) -> list[Event]:
        events = await step.next_events()
        self._toolset = step.call.toolset
        return events if step.outcome is None else events + self._end_step(step)

    def _check_input_cost(
        self, request: Request[Any], model: Model, failed_attempts: FailedAttempts
    ) -> InvalidRequest | None:
        """Return the error if `request` would exceed `max_cost`, and update `_is_over_budget`."""
        # After a compaction, the usage of the last reply describes a longer history.
        is_compacted = self._compactor is not None and self._compactor.compacted_event is not None
        estimated_usage = estimate_step_input(request, model, None if is_compacted else self._last_reply)
        totals = self._totals.add_failed_attempts(request, failed_attempts, self._limits)
        error = self._limits.check_input_cost(totals, estimated_usage, model)
        self._is_over_budget = error is not None
        return error

    def _end_step(self, step: ModelStep) -> list[Event]:
        if step is not self._step:  # `aclose` ended it during a read.
            return []
        outcome, self._step = step.outcome, None
        assert outcome is not None
        self._totals = self._totals.add_failed_attempts(
            step.call.request, step.call.failed_attempts, self._limits
        )
        if not is_successful(outcome):
            error = outcome.failure()
            is_overflow = isinstance(error, ContextOverflow) and error.partial is None
            if is_overflow and self._compactor and self._compactor.record_overflow(error):
                return []
            if partial_reply := error.partial:
                self._record_reply(partial_reply)
                self._skip_calls(partial_reply)
            if self._is_over_budget and self._last_reply is not None and isinstance(error, InvalidRequest):
                return self._finish_run("max-cost")
            return self._fail_run(error)
        reply = outcome.unwrap()
        self._failed_usage += step.call.failed_usage
        self._record_reply(reply)
        self._totals = self._totals.add_reply(reply)
        reason = get_incomplete_reason(reply)
        if reason == "content-filter":
            return self._finish_filtered_run(reply)
        # Without tool calls, structured output is requested again.
        if reason == "error" and (reply.tool_calls or self._step_request.output is None):
            return self._fail_on_error_reply(reply)
        if reply.tool_calls:
            return self._start_tool_calls(step, reply)
        if not self._runs_tools:
            return self._end_final_step(step)
        self._final_step = step
        return []

    def _end_final_step(self, step: ModelStep) -> list[Event]:
        reply, self._final_step = self._last_reply, None
        assert reply is not None
        if is_paused(reply.message) or self._queued_messages:
            return self._stop_if_limit_reached()
        reason = get_incomplete_reason(reply)
        if self._step_request.output is not None:
            return self._handle_structured_output(step, reply)
        assert reason != "error"
        return self._finish_run(reason)

    def _finish_filtered_run(self, reply: Reply[Any]) -> list[Event]:
        self._skip_calls(reply)
        if self._step_request.output is None or not self._step_request.validate:
            return self._finish_run("content-filter")
        return self._fail_run(
            InvalidOutput(f"{reply.model.ref} returned a refusal. {reply.text:.500}".strip())
        )

    def _fail_on_error_reply(self, reply: Reply[Any]) -> list[Event]:
        self._skip_calls(reply)
        message = (
            f"{reply.model.ref} ended its reply with an error, such as a malformed tool call. "
            "No tool call of that reply ran. Send `error.messages` to continue."
        )
        return self._fail_run(APIError(message, 200, retryable=True, request_id=reply.request_id))

    def _skip_calls(self, reply: Reply[Any]) -> None:
        """Add an error result for each tool call of `reply`, since every call requires a result."""
        self._history += [
            tool_result(call.id, INTERRUPTED_CALL_MESSAGE, is_error=True) for call in reply.tool_calls
        ]

    def _record_reply(self, reply: Reply[Any]) -> None:
        if self._last_reply is not None:  # Outside the tool loop, its usage is part of the final reply's.
            self._failed_usage += self._last_reply.usage
        self._last_reply = reply
        self._history.append(reply.message)

    def _start_tool_calls(self, step: ModelStep, reply: Reply[Any]) -> list[Event]:
        calls = reply.tool_calls
        if any(call.name != INVALID_TOOL_NAME for call in calls) or not self._step_request.validate:
            if not self._runs_tools:
                self._last_reply = evolve(reply, output=step.parse_structured_output(reply).value_or(None))
                return self._finish_run()
            # A `tool_choice` that forced a call at every step would prevent a final reply.
            self._tool_choice = None
        self._start_executor(calls, step.toolset)
        return []

    def _start_executor(
        self, calls: Sequence[ToolCall], toolset: Toolset, approvals: Mapping[str, Decision] | None = None
    ) -> None:
        services = self._session.services
        self._executor = ToolExecutor(
            calls,
            toolset,
            self._options,
            self._abort,
            runtime=services.runtime,
            log=services.log,
            tracer=services.tracer,
            list_secrets=lambda: list_known_secrets(services),
            approvals=approvals,
        )

    async def _read_tool_events(self, executor: ToolExecutor) -> list[Event]:
        events = await executor.next_events()
        if not (executor.is_done or self._abort.aborted):
            return events
        await self._close_executor(executor)
        if self.run is not None:
            return events
        if not executor.is_done:
            return events + self._fail_run(Aborted())
        if executor.pending_indexes:
            return events + self._finish_run()
        if self._options.get("stop_when") is not None:
            state = self._build_step_state(self._totals.step_count - 1, self._step_request)
            try:
                should_stop = await self._call_hook("stop_when", state, bool, "True or False")
            except ModelportError as error:
                return events + self._fail_run(error.with_traceback(None))
            if self.run is not None:  # It was closed during the hook.
                return events
            if should_stop:
                return events + self._finish_run("stop-condition")
        return events + (
            self._stop_if_limit_reached()
            if self._runs_tools
            else self._retry_structured_output("it made only invalid calls")
        )

    async def _close_executor(self, executor: ToolExecutor) -> None:
        await executor.aclose()
        if executor is self._executor:  # Both `aclose` and the reader may close it.
            self._executor = None
            self._history += executor.list_messages()

    def _handle_structured_output(self, step: ModelStep, reply: Reply[Any]) -> list[Event]:
        parse_result, toolset = step.parse_structured_output(reply), step.toolset
        if is_successful(parse_result) or not self._step_request.validate:
            self._last_reply = evolve(reply, output=parse_result.value_or(None))
            return self._finish_run()
        if toolset.output and self._correction_count < _MAX_OUTPUT_CORRECTIONS:
            self._history.append(
                build_correction_message(parse_result.failure(), toolset.output, toolset.output_tool)
            )
        return self._retry_structured_output(parse_result.failure())

    def _retry_structured_output(self, validation_error: str) -> list[Event]:
        self._correction_count += 1
        if self._correction_count <= _MAX_OUTPUT_CORRECTIONS:
            return self._stop_if_limit_reached()
        message = (
            f"The model returned no valid output in {self._correction_count} attempts. "
            f"The last one failed: {validation_error}"
        )
        return self._fail_run(InvalidOutput(message))

    def _stop_if_limit_reached(self) -> list[Event]:
        limit_result = self._limits.find_reached_limit(self._totals)
        if not is_successful(limit_result):
            return self._fail_run(limit_result.failure())
        if (limit := limit_result.unwrap()) is None:
            return []
        if self._runs_tools:
            return self._finish_run(limit)
        return self._fail_run(
            InvalidOutput(f"The model returned no output in {self._totals.step_count} steps.")
        )

    def _build_final_reply(self) -> Reply[Any] | None:
        """Return the last reply. Outside the tool loop it includes the usage and cost of the corrections."""
        if self._last_reply is None or self._runs_tools:
            return self._last_reply
        usage = self._last_reply.usage
        return evolve(
            self._last_reply,
            # A sum lacks the fields of a single response, such as `service_tier`.
            usage=usage if usage == self._totals.usage else self._totals.usage,
            cost=self._totals.cost,
            failed_usage=self._failed_usage,
        )

    def _finish_run(self, stop_reason: StopReason | None = None) -> list[Event]:
        reply, totals = self._build_final_reply(), self._totals
        assert reply is not None
        self._drain_message_queue(is_last=True)
        messages = self.messages
        context = self._compactor.get_context(messages) if self._compactor else messages
        self.run = Success(Run(reply, messages, totals.usage, totals.cost, stop_reason, context))
        return [Finish(reply.finish, totals.usage)]

    def _fail_run(self, error: ModelportError) -> list[Event]:
        self._drain_message_queue(is_last=True)
        totals = self._totals
        failure = evolve(
            error,
            partial=self._build_final_reply(),
            messages=self.messages,
            usage=totals.usage,
            cost=totals.cost,
        )
        failure.__cause__ = error.__cause__
        self.run = Failure(failure)
        return []


class TracedToolLoop:
    """A `ToolLoop` with a tracing span, which is current only inside the loop, not in the consumer."""

    def __init__(self, loop: ToolLoop, request: Request[Any], tracer: Tracer) -> None:
        self._loop = loop
        self._request = request
        self._tracer = tracer
        self._span: RunSpan | None = None

    @property
    def run(self) -> Result[Run[Any], ModelportError] | None:
        return self._loop.run

    @property
    def outcome(self) -> Result[Reply[Any], ModelportError] | None:
        return self._loop.outcome

    @property
    def messages(self) -> tuple[Message, ...]:
        return self._loop.messages

    @property
    def output_spec(self) -> OutputSpec | None:
        return self._loop.output_spec

    @property
    def deferred_calls(self) -> tuple[ToolCall, ...]:
        return self._loop.deferred_calls

    def send(self, message: Message) -> bool:
        return self._loop.send(message)

    async def next_events(self) -> list[Event]:
        if self._loop.run is not None:
            return await self._loop.next_events()
        span = self._span = self._span or self._tracer.run(self._request)
        try:
            with span.as_parent():
                return await self._loop.next_events()
        finally:
            self._end_span_if_finished()

    async def aclose(self) -> None:
        await self._loop.aclose()
        self._end_span_if_finished()

    def _end_span_if_finished(self) -> None:
        if self._span is not None and self._loop.run is not None:
            span, self._span = self._span, None
            span.end(self._loop.run)
