"""`modelport run`."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import click
from attrs import evolve
from returns.pipeline import is_successful

from ..domain.changes import Change
from ..domain.errors import ModelportError, unwrap
from ..domain.event_json import to_json
from ..domain.events import Event, ReasoningDelta, ReasoningEnd, TextDelta
from ..domain.messages import AssistantMessage, Message, UserMessage
from ..domain.model import Model
from ..domain.reply import Reply
from ..domain.request import Request
from ..domain.wire.fields import UNSUPPORTED_FILE_RULE
from ..layers.blocking import LLM
from ..layers.streams import Stream
from .client import open_client
from .completeness import (
    check_attachments,
    find_reply_error,
    get_output_limit,
    has_content,
    list_file_changes,
)
from .exit_status import defer_signals
from .last_conversation import ConversationStore
from .options import add_turn_options, build_request, parse_settings, read_turn
from .output import (
    StdoutWriter,
    build_billing_record,
    build_error_record,
    build_reply_record,
    escape_single_line,
    format_json_line,
    format_usage,
    is_billed,
    print_diagnostic,
)
lazy from .conversation import derive_session_id, load_conversation, lock_conversation, save_conversation


class TextView:
    """A view that prints the reply to standard output, and structured output only after validation."""

    def __init__(self, show_reasoning: bool, is_structured: bool) -> None:
        self.output = StdoutWriter()
        self._show_reasoning = show_reasoning
        self._is_structured = is_structured

    @property
    def prints_only_text(self) -> bool:
        """Whether only text deltas are printed, so that a step can restart until its first text delta."""
        return not self._show_reasoning

    def print_stream(self, stream: Stream[Any]) -> None:
        if self.prints_only_text and not self._is_structured:
            for text in stream.text():
                self.output.write_text(text)
        else:
            for event in stream:
                self.print_event(event)

    def print_event(self, event: Event) -> None:
        if isinstance(event, TextDelta) and not self._is_structured:
            self.output.write_text(event.text)
        elif self._show_reasoning and isinstance(event, ReasoningDelta):
            print_diagnostic(event.text, end="")
        elif self._show_reasoning and isinstance(event, ReasoningEnd):
            print_diagnostic("\n")

    def print_reply(self, reply: Reply[Any]) -> None:
        if self._is_structured:
            self.output.write_text(format_json_line(reply.output))
        self.output.end_line()

    def print_error(self, _error: ModelportError) -> None:
        self.output.end_line()


class _JsonView(TextView):
    """A view that prints a JSON line for each event, and a final line for the reply or the error."""

    @property
    def prints_only_text(self) -> bool:
        return False

    def print_event(self, event: Event) -> None:
        self.output.write_text(format_json_line(to_json(event)))

    def print_reply(self, reply: Reply[Any]) -> None:
        self.output.write_text(format_json_line({"type": "reply", **build_reply_record(reply)}))

    def print_error(self, error: ModelportError) -> None:
        self.output.write_text(
            format_json_line({"type": "error", **build_error_record(error), **build_billing_record(error)})
        )


@click.command()
@add_turn_options
def run(
    prompt: Sequence[str],
    attachments: Sequence[str],
    conversation: str | None,
    should_resume: bool,
    no_save: bool,
    as_json: bool,
    show_reasoning: bool,
    is_quiet: bool,
    **option_values: Any,
) -> None:
    """Send a prompt to a model, and stream the reply.

    Piped input precedes PROMPT. Standard output receives only the reply, or with --json a line for each
    event. Usage and cost are printed to standard error.

    \b
    modelport run "Why is the sky blue?"
    git diff | modelport run -m openai/gpt-5 --variant high "Review this"
    modelport run -c chat.json -a plot.png "What does it show?"
    """
    view = (_JsonView if as_json else TextView)(
        show_reasoning, is_structured=option_values["schema"] is not None
    )
    with open_client(report_retries=True) as llm:
        try:
            settings, store = parse_settings(option_values), ConversationStore(no_save)
            # Input is read first: it may be piped from another run on the same conversation.
            turn = read_turn(prompt, attachments)
            if should_resume:
                conversation = store.resume_last_conversation(conversation)
            reply = _run_turn(llm, view, turn, conversation, store, settings)
        except ModelportError as error:
            with suppress(BrokenPipeError):
                view.print_error(error)
            if error.partial is not None:
                print_warnings(error.partial)
            if is_billed(error) and not is_quiet:
                print_diagnostic(f"The failed call used {format_usage(error.usage, error.cost)}.")
            raise
        view.print_reply(reply)
        print_warnings(reply)
        if reply.finish == "length":
            print_diagnostic("Warning: the reply reached --max-tokens.")
        if not is_quiet:
            print_diagnostic(
                escape_single_line(f"{reply.model.ref}: {format_usage(reply.usage, reply.cost)}")
            )
        if option_values["model"] and not reply.tried:
            _save_recent_model(llm, reply.model)


def _run_turn(
    llm: LLM,
    view: TextView,
    turn: UserMessage,
    conversation: str | None,
    store: ConversationStore,
    settings: dict[str, Any],
) -> Reply[Any]:
    with ExitStack() as stack:
        path = None
        if conversation is not None:
            path = stack.enter_context(lock_conversation(conversation))
            settings = {**settings, "session_id": derive_session_id(path)}
        request = build_request(load_conversation(path) if path else (), turn, settings)
        check_attachments(llm, request, [turn])
        stream = llm.stream(request, restart=view.prints_only_text)
        reply = None
        try:
            reply = _display_stream(stream, view)
            return _check_reply(llm, request, reply)
        finally:
            with defer_signals():
                # A turn with no reply content is not saved, so that the same command can be run again.
                if has_content(reply) if reply else _has_partial_text(request, stream.messages):
                    if path is None:
                        store.save_run(stream.messages)
                    else:
                        save_conversation(path, stream.messages)
                        store.set_last_path(path)


def _check_reply(llm: LLM, request: Request[Any], reply: Reply[Any]) -> Reply[Any]:
    """Return `reply`, or raise `IncompleteReply`. Only the last message is checked for unsent files."""
    changes: Sequence[Change] = ()
    if any(change.rule == UNSUPPORTED_FILE_RULE for change in reply.changes):
        changes = list_file_changes(llm, evolve(request, model=str(reply.model.ref)), request.messages[-1:])
    if error := find_reply_error(reply, get_output_limit(request), changes):
        raise error
    return reply


def _has_partial_text(request: Request[Any], messages: Sequence[Message]) -> bool:
    """Return whether the reply has text, excluding reasoning and unvalidated structured output."""
    return request.output is None and any(
        isinstance(message, AssistantMessage) and message.text
        for message in messages[len(request.messages) :]
    )


def _display_stream(stream: Stream[Any], view: TextView) -> Reply[Any]:
    with stream:
        view.print_stream(stream)
        return unwrap(stream.result())


def _save_recent_model(llm: LLM, model: Model) -> None:
    """Add `model` to the recent list. A write error does not fail the command."""
    if llm.recent_models().value_or(())[:1] != (model.ref,):
        save_result = llm.remember(str(model.ref))
        if not is_successful(save_result):
            print_diagnostic(f"Warning: {save_result.failure()}")


def print_warnings(reply: Reply[Any]) -> None:
    """Report the fallbacks and the unsent files of `reply` on standard error."""
    for failed_attempt in reply.tried:
        print_diagnostic(
            f"Warning: fell back from {escape_single_line(failed_attempt.model)}. {failed_attempt.error}"
        )
    for detail in {change.detail for change in reply.changes if change.rule == UNSUPPORTED_FILE_RULE}:
        print_diagnostic(f"Warning: {detail}")
