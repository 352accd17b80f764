"""The tool calls of one step, from approval to result."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Final

from attrs import evolve, frozen
from returns.result import Failure, Success

from ..domain.events import Event, ToolError, ToolResult
from ..domain.http import is_secret_name
from ..domain.jsonvalue import thaw
from ..domain.messages import INVALID_TOOL_NAME, ToolCall, ToolResultMessage, tool_result
from ..domain.providers.credentials import MIN_SECRET_LENGTH, list_environment_secrets
from ..domain.tools.functions import get_context_parameter
from ..domain.tools.results import format_exception, to_result_parts
from ..domain.tools.steps import DEFER, Decision, RunOptions
from ..domain.tools.tool import ToolContext
from ..domain.transforms.normalize import INTERRUPTED_CALL_MESSAGE
from .abort import Abort
from .services import Log, Runtime, StaticServices, Tracer
from .toolset import Toolset

_MAX_CONCURRENT_CALLS: Final = 32

# Returns the credentials to mask in an exception message. It reads files, so it is called only on errors.
type SecretLister = Callable[[], set[str]]


@frozen
class _ToolOutcome:
    """The outcome of a tool call: an `event` for the caller and a `message` for the model."""

    event: Event
    message: ToolResultMessage


def _make_error_outcome(call: ToolCall, message: str, error: BaseException | None = None) -> _ToolOutcome:
    return _ToolOutcome(
        ToolError(call.id, call.name, message, error), tool_result(call.id, message, is_error=True)
    )


def _convert_failure(call: ToolCall, reason: Any, list_secrets: SecretLister) -> _ToolOutcome:
    """Convert the value of a tool's `Failure`, which is an exception or any valid tool result."""
    if isinstance(reason, BaseException):
        return _make_error_outcome(call, format_exception(reason, list_secrets()), reason)
    message = tool_result(call.id, *to_result_parts(reason), is_error=True)
    return _ToolOutcome(ToolError(call.id, call.name, message.text), message)


def _convert_return_value(call: ToolCall, value: Any, list_secrets: SecretLister) -> _ToolOutcome:
    try:
        if isinstance(value, Failure):
            return _convert_failure(call, value.failure(), list_secrets)
        return _ToolOutcome(
            ToolResult(call.id, call.name, value), tool_result(call.id, *to_result_parts(value))
        )
    except Exception as error:  # Serialization executes the value's own code.
        return _make_error_outcome(
            call, f"The tool ran, but its result cannot be sent: {format_exception(error)}", error
        )


async def _collect_items(items: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in items]


class ToolExecutor:
    """An executor that runs tool calls concurrently, serializes approvals, and reports in call order.

    Each job stores its own outcome, so a result is retained even if the consumer was cancelled.
    `approvals` is set when a paused step resumes, and takes precedence over the `approve` callback.
    """

    def __init__(
        self,
        calls: Sequence[ToolCall],
        toolset: Toolset,
        options: RunOptions,
        abort: Abort,
        *,
        runtime: Runtime,
        log: Log,
        tracer: Tracer | None,
        list_secrets: SecretLister,
        approvals: Mapping[str, Decision] | None = None,
    ) -> None:
        self._calls = calls
        self._toolset = toolset
        self._runtime = runtime
        self._log = log
        self._tracer = tracer
        self._list_secrets = list_secrets
        self._approve = options.get("approve")
        self._on_tool_result = options.get("on_tool_result")
        self._approvals = approvals
        self._abort = abort
        self._job_group = runtime.create_job_group(_MAX_CONCURRENT_CALLS)
        self._outcomes: dict[int, _ToolOutcome] = {}
        self._decided_indexes: set[int] = set()
        self._approval_index: int | None = None
        self._started_count = 0
        self._reported_count = 0
        self._is_closed = False
        # Pairs of a parent signal and the `ToolContext` signal that is subscribed to it.
        self._context_aborts: list[tuple[Abort, Abort]] = []
        self._running_indexes: set[int] = set()
        self._deferred_indexes: set[int] = set()
        # The indexes of the calls that the caller must handle: deferred, or of a tool with no `execute`.
        self.pending_indexes: set[int] = set()

    @property
    def is_done(self) -> bool:
        """Whether every call has been reported or is in `pending_indexes`."""
        return self._reported_count == len(self._calls)

    def list_messages(self) -> list[ToolResultMessage]:
        """Return the results in call order. Until `is_done`, unfinished calls are marked as interrupted."""
        outcomes = self._outcomes
        return [
            outcomes[index].message
            if index in outcomes
            else tool_result(call.id, INTERRUPTED_CALL_MESSAGE, is_error=True)
            for index, call in enumerate(self._calls)
            if not (self.is_done and index in self.pending_indexes)
        ]

    async def next_events(self) -> list[Event]:
        """Wait for at least one outcome. After an abort, return every finished outcome not yet reported."""
        while not self._abort.aborted:
            self._start_calls()
            events = self._collect_events()
            if events or self.is_done:
                return events
            await self._job_group.wait_for_job(self._abort)
        completed_outcomes = self._outcomes.copy()
        return [
            completed_outcomes[index].event
            for index in sorted(completed_outcomes)
            if index >= self._reported_count
        ]

    async def aclose(self) -> None:
        """Start no more calls, and cancel those that support cancellation."""
        self._is_closed = True
        # Task cancellation closes the executor without an abort, and cannot interrupt a sync tool.
        for parent_abort, call_abort in self._context_aborts.copy():
            parent_abort.unsubscribe(call_abort.abort)
            if not self.is_done:
                call_abort.abort()
        await self._job_group.aclose()

    def _collect_events(self) -> list[Event]:
        events = []
        while self._reported_count in self._outcomes or self._reported_count in self.pending_indexes:
            if self._reported_count in self._outcomes:
                events.append(self._outcomes[self._reported_count].event)
            self._reported_count += 1
        return events

    def _start_calls(self) -> None:
        while (index := self._started_count) < len(self._calls):
            call = self._calls[index]
            if call.name == INVALID_TOOL_NAME:
                self._outcomes[index] = _make_error_outcome(call, call.input["error"])
            elif index not in self._decided_indexes and self._is_ordered_after(index, self._running_indexes):
                return
            elif index not in self._decided_indexes and self._is_ordered_after(index, self._deferred_indexes):
                self._defer_call(index)
            elif index not in self._decided_indexes and self._needs_approval(index):
                if self._approval_index != index:
                    self._approval_index = index
                    self._job_group.start_job(partial(self._resolve_approval, index))
                return
            elif index not in self._outcomes and index not in self._deferred_indexes:
                if execute := self._toolset.executors[call.name]:
                    self._running_indexes.add(index)
                    self._job_group.start_job(partial(self._run_call, index, execute))
                else:
                    self.pending_indexes.add(index)
            self._started_count += 1

    def _is_ordered_after(self, index: int, earlier_indexes: set[int]) -> bool:
        """Return whether a sequential tool makes the call `index` wait for one of `earlier_indexes`."""
        unfinished_indexes = [
            call_index
            for call_index in earlier_indexes.copy()
            if call_index < index and call_index not in self._outcomes
        ]
        tools = self._toolset.visible_tools.tools_by_name
        return bool(unfinished_indexes) and any(
            tools[self._calls[call_index].name].sequential for call_index in (index, *unfinished_indexes)
        )

    def _defer_call(self, index: int) -> None:
        self._deferred_indexes.add(index)
        self.pending_indexes.add(index)

    def _needs_approval(self, index: int) -> bool:
        call = self._calls[index]
        return (
            self._approval_index == index
            or call.id in (self._approvals or ())
            or self._toolset.get_action(call) != "allow"
            or self._was_deferred(index)
        )

    def _was_deferred(self, index: int) -> bool:
        """Return whether the resumed call `index` was deferred, although the rules may now allow it."""
        if self._approvals is None or not self._toolset.executors[self._calls[index].name]:
            return False
        tools = self._toolset.visible_tools.tools_by_name
        preceding_tools = [tools.get(call.name) for call in self._calls[: index + 1]]
        return index == 0 or not any(tool and tool.sequential for tool in preceding_tools)

    async def _resolve_approval(self, index: int) -> None:
        if self._is_closed or self._abort.aborted:
            return
        call = self._calls[index]
        try:
            decision = await self._request_decision(call)
        except Exception as error:
            self._log.warning("approval.fail", tool=call.name, error=type(error).__name__)
            cause = format_exception(error, self._list_secrets())
            message = f"Permission denied: asking for approval failed. {cause}"
            self._outcomes[index] = _make_error_outcome(call, message, error)
        else:
            if decision is DEFER:
                self._defer_call(index)
            elif decision is not True:  # Only `True` approves: the "n" that a prompt returns is truthy.
                self._outcomes[index] = _make_error_outcome(call, self._describe_denial(decision))
        self._decided_indexes.add(index)

    async def _request_decision(self, call: ToolCall) -> object:
        if self._approvals is not None and (call.id in self._approvals or self._approve is None):
            return self._approvals.get(call.id, DEFER)
        return None if self._approve is None else await self._runtime.call_function(self._approve, call)

    def _describe_denial(self, decision: object) -> str:
        if decision is None and self._approve is None:
            return "Permission denied: this call needs approval, and there is nobody to ask."
        reason = f" {decision}" if isinstance(decision, str) else ""
        return f"Permission denied: the user did not approve this call.{reason}"

    async def _run_call(self, index: int, execute: Callable[..., Any]) -> None:
        if self._is_closed or self._abort.aborted:
            return
        call, tracer = self._calls[index], self._tracer
        span = tracer.tool(call.name, call.id) if tracer else None
        failure: BaseException | ToolError | None = None
        try:
            try:
                outcome = _convert_return_value(
                    call, await self._invoke_tool_with_timeout(execute, call), self._list_secrets
                )
            except Exception as error:
                outcome = _make_error_outcome(call, format_exception(error, self._list_secrets()), error)
            if isinstance(outcome.event, ToolError):
                failure = outcome.event.error or outcome.event
            self._outcomes[index] = await self._apply_result_hook(call, outcome)
        except BaseException as error:
            failure = error
            raise
        finally:
            if span:
                span.end(failure)

    async def _apply_result_hook(self, call: ToolCall, outcome: _ToolOutcome) -> _ToolOutcome:
        """Return `outcome` as transformed by `on_tool_result`, or an error outcome if the hook raises."""
        if self._on_tool_result is None:
            return outcome
        try:
            value = await self._runtime.call_function(self._on_tool_result, call, outcome.message)
        except Exception as error:
            cause = format_exception(error, self._list_secrets())
            return _make_error_outcome(call, f"The tool ran, but `on_tool_result` failed. {cause}", error)
        if value is None or value is outcome.message:
            return outcome
        if isinstance(value, ToolResultMessage):
            message = evolve(value, call_id=call.id)
            event = (ToolError if message.is_error else ToolResult)(call.id, call.name, message.text)
            return _ToolOutcome(event, message)
        return _convert_return_value(
            call, Failure(value) if outcome.message.is_error else value, self._list_secrets
        )

    async def _invoke_tool_with_timeout(self, execute: Callable[..., Any], call: ToolCall) -> Any:
        timeout_s = self._toolset.visible_tools.tools_by_name[call.name].timeout_s
        if timeout_s is None:
            return await self._invoke_tool(execute, call, self._abort)
        abort, job_group = Abort(), self._runtime.create_job_group(1)
        self._abort.subscribe(abort.abort)
        results = []
        try:
            job_group.start_job(partial(self._invoke_tool, execute, call, abort))
            results = await job_group.wait_for_job(timeout_s=timeout_s)
        finally:
            self._abort.unsubscribe(abort.abort)
            if not results:
                abort.abort()
                await job_group.aclose()
        if not results:
            raise TimeoutError(f"The tool timed out after {timeout_s:g} s. It may have had side effects.")
        return results[0]

    async def _invoke_tool(self, execute: Callable[..., Any], call: ToolCall, abort: Abort) -> Any:
        """Call `execute`. A generator executes lazily, so it is also consumed through `call_tool`."""
        runtime = self._runtime
        arguments = thaw(call.input)
        if context_parameter := get_context_parameter(execute):
            arguments[context_parameter] = ToolContext(call.id, call_abort := Abort())
            self._context_aborts.append((abort, call_abort))
            abort.subscribe(call_abort.abort)
        value = await runtime.call_tool(execute, **arguments)
        if isinstance(value, Success):
            value = value.unwrap()
        if isinstance(value, AsyncIterator):
            return await runtime.call_tool(_collect_items, value)
        return await runtime.call_tool(list, value) if isinstance(value, Iterator) else value


def list_known_secrets(services: StaticServices) -> set[str]:
    """Return the keys in the environment, config and stored logins. This reads files: call it on errors."""
    providers = services.config.load().map(lambda config: list(config.provider.values())).value_or([])
    documents = [
        *(provider.options for provider in providers),
        *services.auth.entries().value_or({}).values(),
    ]
    return list_environment_secrets(services.env).union(*map(_find_secrets, documents))


def _find_secrets(value: Any, field_name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _find_secrets(child, key)
    elif isinstance(value, list):
        for child in value:
            yield from _find_secrets(child, field_name)
    elif isinstance(value, str) and len(value) >= MIN_SECRET_LENGTH and _is_credential_field(field_name):
        yield value


def _is_credential_field(name: str) -> bool:
    """Return whether `name` is a secret field. `access` and `refresh` are stored OAuth tokens."""
    return is_secret_name(name) or name in ("access", "refresh")
