"""Compaction during a run: a `prepare_step` hook that also stores the compacted history."""

from collections.abc import Awaitable, Sequence
from math import inf
from typing import Any, Final

from attrs import evolve

from ..domain.context.compaction import (
    Compaction,
    build_summary_message,
    build_summary_request,
    find_recent_start_index,
    render_transcript,
    select_kept_indexes,
    truncate_old_results,
    truncate_oversized_results,
)
from ..domain.context.estimate import estimate_fixed_tokens, estimate_message_tokens, get_token_rates
from ..domain.context.trim import get_input_token_budget
from ..domain.errors import Aborted, APIError, ContextOverflow, ModelportError, unwrap
from ..domain.events import Compacted
from ..domain.messages import Message, user
from ..domain.model import Model
from ..domain.providers.servers import LOCAL_SERVER_IDS
from ..domain.reply import FailedAttempts
from ..domain.request import Request
from ..domain.tools.limits import RunLimits, RunTotals, estimate_step_input
from ..domain.tools.steps import StepState
from .abort import Abort
from .call import ModelCall
from .prepare import prepare_call
from .recovery import ConsumerCapabilities
from .session import Session

_MAX_OVERFLOWS_PER_STEP: Final = 5
# After an overflow, the budget is this fraction of the estimate that overflowed.
_OVERFLOW_FACTOR: Final = 0.8
# The fractions of the target size for the newest steps, and for the summary or a retained user message.
_RECENT_STEPS_FRACTION: Final = 0.5
_SUMMARY_FRACTION: Final = 0.25
_MAX_SUMMARY_TOKENS: Final = 8192
_MIN_SUMMARY_TOKENS: Final = 64
_TOKENS_PER_SUMMARY_WORD: Final = 2
# The fraction of the summarizer's input budget for one part of the transcript.
_TRANSCRIPT_FRACTION: Final = 0.6
_MIN_PART_CHARS: Final = 256


def _add_summary_call(totals: RunTotals, call: ModelCall, limits: RunLimits) -> RunTotals:
    """Return `totals` plus the failed attempts and the reply of the finished `call`."""
    totals = totals.add_failed_attempts(call.request, call.failed_attempts, limits)
    reply = call.outcome.value_or(None) if call.outcome else None
    return totals if reply is None else totals.add_reply(reply, is_step=False)


class Compactor:
    """The compactor of one run's history. `totals` are the run's, including the summary requests."""

    def __init__(self, session: Session, settings: Compaction, limits: RunLimits, abort: Abort) -> None:
        self._session = session
        self._settings = settings
        self._limits = limits
        self.totals = RunTotals()
        self._primary_model: Model | None = None
        self._abort = abort
        self._context: list[Message] = []
        self._history_length = 0
        self._token_rates = get_token_rates(None)
        self._token_counts_by_message_id: dict[int, tuple[Message, int]] = {}
        self._fixed_token_count: int | None = None
        self._sent_token_count = 0
        self._token_budget = settings.max_input_tokens or inf
        self._overflow_error: ModelportError | None = None
        self._overflow_count = 0
        self.is_over_budget = False  # Whether `max_cost` prevented the latest summary request.
        self.compacted_event: Compacted | None = None
        self._summary_totals = RunTotals()  # The totals of the latest `prepare_step` call only.

    def get_context(self, history: Sequence[Message]) -> tuple[Message, ...]:
        """Return the compacted messages, followed by those appended to `history` after the compaction."""
        return (*self._context, *history[self._history_length :])

    def record_overflow(self, error: ModelportError) -> bool:
        """Lower the token budget below the size of the last request. Return whether to retry the step."""
        self._overflow_error, self._overflow_count = error, self._overflow_count + 1
        self._token_budget = min(self._token_budget, self._sent_token_count * _OVERFLOW_FACTOR)
        return self._overflow_count <= _MAX_OVERFLOWS_PER_STEP

    async def prepare_step(self, state: StepState, totals: RunTotals) -> Request[Any]:
        """Return the step's request with the compacted history. Raise `ModelportError` on failure."""
        self.compacted_event, self.totals, self._summary_totals = None, totals, RunTotals()
        overflow_error, self._overflow_error = self._overflow_error, None
        model = await self._resolve_model(state.request, state.reply.model if state.reply else None)
        if state.reply is None:
            self._primary_model = model
        if self._fixed_token_count is None:
            self._token_rates = get_token_rates(model)
            self._fixed_token_count = estimate_fixed_tokens(state.request, self._token_rates)
        context = list(self.get_context(state.messages))
        token_count = self._count_total_tokens(context)
        token_budget = min(self._token_budget, get_input_token_budget(state.request, model) or inf)
        if overflow_error is None:
            self._overflow_count = 0
            # The reported input tokens of the previous request calibrate the estimate.
            if state.reply and state.reply.usage.input > self._sent_token_count > 0:
                token_budget *= token_count / (token_count + state.reply.usage.input - self._sent_token_count)
        if token_count > token_budget * self._settings.threshold:
            context, summary = await self._compact_context(context, int(token_budget), state.request, model)
            self._token_counts_by_message_id = {
                id(message): (message, self._count_tokens(message)) for message in context
            }
            if (compacted_token_count := self._count_total_tokens(context)) < token_count:
                usage, cost = self._summary_totals.usage, self._summary_totals.cost
                self.compacted_event = Compacted(token_count, compacted_token_count, summary, usage, cost)
            elif overflow_error is not None:
                raise overflow_error
            token_count = compacted_token_count
        self._context, self._history_length, self._sent_token_count = (
            context,
            len(state.messages),
            token_count,
        )
        return evolve(state.request, messages=context)

    async def _resolve_model(self, request: Request[Any], reply_model: Model | None = None) -> Model:
        model = (
            reply_model
            or unwrap(await prepare_call(self._session, request, self._abort)).resolved_model.route.model
        )
        if model.provider_id in LOCAL_SERVER_IDS:  # Only `get_model` fetches their context window.
            return (await self._session.registry.get_model(str(model.ref))).value_or(model)
        return model

    def _count_tokens(self, message: Message) -> int:
        # The entry retains its message, so that the id is not reused.
        entry = self._token_counts_by_message_id.get(id(message))
        if entry is None:
            entry = self._token_counts_by_message_id[id(message)] = (
                message,
                estimate_message_tokens(message, self._token_rates),
            )
        return entry[1]

    def _count_total_tokens(self, messages: Sequence[Message]) -> int:
        return (self._fixed_token_count or 0) + sum(map(self._count_tokens, messages))

    async def _compact_context(
        self, context: list[Message], token_budget: int, request: Request[Any], model: Model
    ) -> tuple[list[Message], str | None]:
        """Apply each stage until `context` is within the target size. Return it, and the summary if any."""
        settings, count_tokens = self._settings, self._count_tokens
        context = truncate_oversized_results(context, token_budget, count_tokens)
        if self._count_total_tokens(context) <= token_budget * settings.threshold:
            return context, None
        fixed_tokens = self._fixed_token_count or 0
        target_tokens = max(token_budget - fixed_tokens, 0) * settings.target
        start_index = find_recent_start_index(context, target_tokens * _RECENT_STEPS_FRACTION, count_tokens)
        shortened_context = truncate_old_results(context, start_index)
        old_messages = context[:start_index]
        retained_messages = [
            old_messages[index]
            for index in select_kept_indexes(old_messages, target_tokens * _SUMMARY_FRACTION, count_tokens)
        ]
        max_summary_tokens = int(
            min(max(target_tokens * _SUMMARY_FRACTION, _MIN_SUMMARY_TOKENS), _MAX_SUMMARY_TOKENS)
        )
        summary_reduces_size = (
            self._count_total_tokens(shortened_context[:start_index])
            > self._count_total_tokens(retained_messages) + max_summary_tokens
        )
        if (
            self._count_total_tokens(shortened_context) <= fixed_tokens + target_tokens
            or not summary_reduces_size
        ):
            return shortened_context, None
        summary = await self._summarize_transcript(
            render_transcript(old_messages), max_summary_tokens, token_budget, request, model
        )
        return [*retained_messages, build_summary_message(summary), *context[start_index:]], summary

    async def _summarize_transcript(
        self, transcript: str, max_summary_tokens: int, token_budget: int, request: Request[Any], model: Model
    ) -> str:
        """Summarize with `Compaction.model`, or with the small model and then `model` as its fallback."""
        primary_model = self._primary_model or await self._resolve_model(request)

        def request_summary(model_name: str, fallbacks: tuple[str, ...] = ()) -> Awaitable[str]:
            request_template = build_summary_request(
                request, primary_model, model, model_name, self._settings.prompt, max_summary_tokens
            )
            return self._summarize_parts(
                transcript, evolve(request_template, fallbacks=fallbacks), token_budget
            )

        if self._settings.model is not None:
            return await request_summary(self._settings.model)
        small_model = (await self._session.registry.get_small_model(model.provider_id)).value_or(model)
        can_enforce_cost = self._limits.max_cost is None or small_model.cost is not None
        if small_model.ref != model.ref and can_enforce_cost:
            try:
                return await request_summary(str(small_model.ref))
            except Aborted:
                raise
            except ModelportError as error:
                if self._limits.check_cost_is_known(self.totals):
                    raise
                self._session.services.log.info(
                    "compaction.fallback", model=str(small_model.ref), kind=error.kind
                )
        return await request_summary(str(model.ref), request.fallbacks)

    async def _summarize_parts(
        self, transcript: str, request_template: Request[Any], token_budget: int
    ) -> str:
        """Summarize `transcript` in parts that are within `token_budget`, each with the preceding summary."""
        model = await self._resolve_model(request_template)
        part_tokens = (
            min(token_budget, get_input_token_budget(request_template, model) or token_budget)
            * _TRANSCRIPT_FRACTION
        )
        part_chars = max(
            int(len(transcript) * part_tokens / self._count_tokens(user(transcript))), _MIN_PART_CHARS
        )
        # The output limit would otherwise truncate the end of the summary.
        word_count = (request_template.max_output_tokens or _MAX_SUMMARY_TOKENS) // _TOKENS_PER_SUMMARY_WORD
        instruction = f"Summarize in at most {word_count} words."
        summary, start_index = "", 0
        while start_index < len(transcript):
            summary_prefix = f"Summary of the transcript so far:\n{summary}\n\n" if summary else ""
            part = transcript[start_index : start_index + part_chars]
            prompt_text = f"{summary_prefix}<transcript>\n{part}\n</transcript>\n{instruction}"
            try:
                summary = await self._generate_text(evolve(request_template, messages=prompt_text))
                start_index += part_chars
            except ContextOverflow:
                if part_chars <= _MIN_PART_CHARS:
                    raise
                part_chars = min(part_chars, len(transcript)) // 2
        return summary

    def _check_input_cost(
        self, request: Request[Any], model: Model, failed_attempts: FailedAttempts
    ) -> ModelportError | None:
        """Return the error if `request` would exceed `max_cost`, and update `is_over_budget`."""
        totals = self.totals.add_failed_attempts(request, failed_attempts, self._limits)
        error = self._limits.check_input_cost(totals, estimate_step_input(request, model, None), model)
        self.is_over_budget = error is not None
        return error

    async def _generate_text(self, request: Request[Any]) -> str:
        check_cost = None if self._limits.max_cost is None else self._check_input_cost
        call = ModelCall(
            self._session,
            request,
            self._abort,
            is_last_step=False,
            check_cost=check_cost,
            consumer=ConsumerCapabilities(reads_events=False),
        )
        while await call.next_events():
            pass
        assert call.outcome is not None
        self.totals, self._summary_totals = (
            _add_summary_call(totals, call, self._limits) for totals in (self.totals, self._summary_totals)
        )
        reply = unwrap(call.outcome)
        if error := self._limits.check_cost_is_known(self.totals):
            raise error
        if reply.finish in ("content-filter", "error") or not reply.text.strip():
            raise APIError(
                f"Compaction failed: {reply.model.ref} returned no summary (finish reason {reply.finish!r}). "
                "Set `Compaction.model` to another model.",
                200,
            )
        return reply.text.strip()
