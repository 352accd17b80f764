"""`modelport chat`."""

import importlib
import io
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Final

import click
from attrs import evolve

from ..domain.context.compaction import Compaction
from ..domain.errors import InitError, InvalidRequest, ModelportError, unwrap
from ..domain.events import Compacted, Event, ToolError
from ..domain.jsontext import encode_json
from ..domain.messages import AssistantMessage, Message, ToolCall, ToolResultMessage, tool_result, user
from ..domain.reply import Run
from ..domain.request import Request
from ..domain.tools.permissions import Rule
from ..domain.tools.steps import DEFER, Decision
from ..domain.tools.tool import Tool
from ..domain.transforms.normalize import INTERRUPTED_CALL_MESSAGE
from ..layers.blocking import LLM
from ..layers.layer import Layer
from .client import open_client
from .completeness import find_reply_error, get_output_limit
from .conversation import derive_session_id, load_conversation, lock_conversation, save_conversation
from .exit_status import defer_signals
from .last_conversation import ConversationStore
from .options import add_conversation_options, add_setting_options, build_request, parse_settings
from .output import escape_single_line, format_usage, is_billed, is_terminal, print_diagnostic
from .run import TextView, print_warnings
lazy from ..integrations.mcp import connect

_MAX_STEPS_PER_TURN: Final = 100
_HELP_TEXT: Final = """\
/model [PROVIDER/MODEL]  Show or switch the model.
/tools                   List the tools.
/help                    Show these commands.
/exit                    Exit, as Ctrl-D does.
End a line with \\ to continue it. Start a message with // to send one slash. Ctrl-C aborts a reply."""


class _ChatView(TextView):
    """A `TextView` that also prints tool calls and compactions to standard error."""

    @property
    def prints_only_text(self) -> bool:
        return False

    def print_event(self, event: Event) -> None:
        if isinstance(event, ToolCall):
            self.print_status(f"Tool call: {event.name}")
        elif isinstance(event, ToolError):
            self.print_status(f"Tool error: {event.name}: {event.message:.300}")
        elif isinstance(event, Compacted):
            self.print_status(f"Compacted from {event.tokens_before:,} to {event.tokens_after:,} tokens.")
        else:
            super().print_event(event)

    def print_status(self, text: str) -> None:
        self.output.end_line()
        print_diagnostic(escape_single_line(text))


class _ChatSession:
    """A conversation. `_messages` is the full history, and `_context` the compacted one that is sent."""

    def __init__(
        self,
        llm: LLM,
        view: _ChatView,
        settings: dict[str, Any],
        history: Sequence[Message],
        save_callback: Callable[[Sequence[Message]], None],
    ) -> None:
        self._llm = llm
        self._view = view
        self._save_callback = save_callback
        # This applies --system and the conversation's last model.
        self._request = build_request(history, user("."), settings)
        self._messages = self._context = tuple(self._request.messages[:-1])
        self._approved_tools: set[str] = set()
        self._is_saved = True

    def run_loop(self) -> None:
        """Read and handle input until `/exit` or the end of input."""
        self._switch_model(self._request.model)
        print_diagnostic("Type /help for commands.")
        while True:
            try:
                text = _read_message()
                if text.strip() in ("/exit", "/quit"):
                    break
                self._handle_input(text)
            except EOFError:
                break
            except KeyboardInterrupt:
                self._view.output.end_line()
                print_diagnostic("\nInterrupted. Ctrl-D exits.")
            except ModelportError as error:
                if not is_terminal(sys.stdin):  # A script must not continue as if the turn had succeeded.
                    raise
                self._view.print_status(f"Error: {error}")
                if is_billed(error):
                    print_diagnostic(f"The failed call used {format_usage(error.usage, error.cost)}.")
        self._save_messages()

    def _handle_input(self, text: str) -> None:
        match text.split():
            case []:
                pass
            case ["/help"]:
                print_diagnostic(_HELP_TEXT)
            case ["/tools"]:
                tool_names = [tool.name for tool in self._request.tools if isinstance(tool, Tool)]
                print_diagnostic("\n".join(tool_names) or "There are no tools. Start with --mcp NAME.")
            case ["/model"]:
                self._switch_model(self._request.model)
            case ["/model", model_name]:
                self._switch_model(model_name)
            case [command_name, *_] if command_name.startswith("/") and command_name[1:].isalpha():
                raise InvalidRequest(
                    f"Invalid command {command_name}. See /help, or write /{command_name} to send it as text."
                )
            case _:
                self._run_turn(text[1:] if text.startswith("//") else text)

    def _switch_model(self, model_name: str | None) -> None:
        model = unwrap(self._llm.model(model_name) if model_name else self._llm.default_model())
        request = self._request
        variant = (
            request.variant if model_name == request.model or request.variant in model.variants else None
        )
        self._request = evolve(request, model=str(model.ref), variant=variant)
        self._view.print_status(f"Model: {model.ref}")

    def _run_turn(self, text: str) -> None:
        try:
            run = self._stream_steps((user(text),), None)
            while run.pending:
                run = self._stream_steps((), {call.id: self._request_approval(call) for call in run.pending})
        finally:
            with defer_signals():
                self._close_pending_calls()
                self._save_messages()
        if error := find_reply_error(run.reply, get_output_limit(self._request), ()):
            self._view.print_status(f"Warning: {error}")
        elif run.stopped:
            self._view.print_status(f"Warning: the reply stopped early ({run.stopped}).")

    def _stream_steps(
        self, turn_messages: tuple[Message, ...], approvals: dict[str, Decision] | None
    ) -> Run[Any]:
        """Stream steps until the final reply or a deferred approval, which the main thread prompts for.

        Only the main thread receives SIGINT.
        """
        request: Request[Any] = evolve(self._request, messages=(*self._context, *turn_messages))
        # Resuming can reorder the results of the paused step, so they are replaced too.
        result_count = len(_list_trailing_tool_results(request.messages))
        start_index = len(self._context) - result_count
        options: dict[str, Any] = {"approvals": approvals} if approvals else {}
        stream = self._llm.stream(
            request,
            _MAX_STEPS_PER_TURN,
            approve=self._approve_or_defer_call,
            compaction=Compaction(),
            **options,
        )
        run = None
        try:
            with stream:
                self._view.print_stream(stream)
                run = unwrap(stream.run())
        finally:
            with defer_signals():
                new_messages = stream.messages[start_index:]
                # A prompt with no reply is dropped, so that a rejected prompt does not fail later turns.
                if approvals or any(_has_reply_content(message) for message in new_messages):
                    self._messages = (*self._messages[: len(self._messages) - result_count], *new_messages)
                    self._context = run.context if run else stream.messages
                    self._is_saved = False
        self._view.output.end_line()
        print_warnings(run.reply)
        if not click.get_current_context().params["is_quiet"]:
            self._view.print_status(f"{run.reply.model.ref}: {format_usage(run.usage, run.cost)}")
        return run

    def _approve_or_defer_call(self, call: ToolCall) -> Any:
        return call.name in self._approved_tools or DEFER

    def _request_approval(self, call: ToolCall) -> Decision:
        if call.name in self._approved_tools:
            return True
        if not is_terminal(sys.stdin):
            return "Approval requires a terminal, or an allow rule in the config's `permission`."
        self._save_messages()
        print_diagnostic(f"{call.name} {encode_json(call.input).decode()}")
        user_input = input("Allow? [y]es, [N]o, [a]lways for this tool, or a reason to deny: ").strip()
        if user_input.lower() in ("a", "always"):
            self._approved_tools.add(call.name)
        if user_input.lower() in ("y", "yes", "a", "always"):
            return True
        return False if user_input.lower() in ("", "n", "no") else user_input

    def _close_pending_calls(self) -> None:
        """Add an error result for each call whose approval prompt was interrupted."""
        results = _list_trailing_tool_results(self._messages)
        completed_call_ids = {result.call_id for result in results}
        for message in self._messages[-len(results) - 1 :][:1]:
            for call in message.tool_calls if isinstance(message, AssistantMessage) else ():
                if call.id not in completed_call_ids and not call.provider_executed:
                    result = tool_result(call.id, INTERRUPTED_CALL_MESSAGE, is_error=True)
                    self._messages, self._context = (*self._messages, result), (*self._context, result)
                    self._is_saved = False

    def _save_messages(self) -> None:
        if not self._is_saved:
            self._save_callback(self._messages)
            self._is_saved = True


def _list_trailing_tool_results(messages: Sequence[Message]) -> list[ToolResultMessage]:
    trailing_messages = takewhile(lambda message: message.role == "tool", reversed(messages))
    return [message for message in trailing_messages if isinstance(message, ToolResultMessage)]


def _has_reply_content(message: Message) -> bool:
    return isinstance(message, AssistantMessage) and bool(message.text.strip() or message.tool_calls)


def _read_message() -> str:
    """Read one message. A trailing backslash continues it on the next line. Raises `EOFError`."""
    is_interactive = is_terminal(sys.stdin)
    lines: list[str] = []
    try:
        lines.append(input("> " if is_interactive else ""))
        while lines[-1].endswith("\\"):
            lines[-1] = lines[-1][:-1]
            lines.append(input(". " if is_interactive else ""))
    except EOFError:
        if is_interactive or not lines:
            raise
    except UnicodeDecodeError as error:
        raise InvalidRequest(
            f"Standard input is not {error.encoding.upper()} text. Convert it to that encoding."
        ) from None
    return "\n".join(lines)


def _enable_line_editing() -> None:
    with suppress(ImportError):  # Windows has no readline; its console edits lines itself.
        readline = importlib.import_module("readline")
        if readline.backend == "readline":
            readline.parse_and_bind("set enable-bracketed-paste on")


def _connect_mcp_servers(stack: ExitStack, server_names: Sequence[str], layer: Layer) -> dict[str, Any]:
    """Start the MCP servers `server_names`, and return the `Request` arguments for their tools."""
    # The SDK logs tracebacks with the server's raw output. Failures are also raised as errors.
    logging.getLogger("mcp").addHandler(logging.NullHandler())
    try:
        connections = [connect(name, layer=layer) for name in dict.fromkeys(server_names)]
    except ImportError as error:
        raise InitError(str(error)) from None
    tools = [tool for connection in connections for tool in stack.enter_context(connection)]
    return {"tools": tools, "permission": [Rule("*", "*", "ask"), *unwrap(layer.config.load()).permission]}


@click.command()
@add_conversation_options
@click.option(
    "--mcp", "server_names", multiple=True, metavar="NAME", help="An MCP server of the config, or a URL."
)
@add_setting_options
@click.option(
    "--reasoning", "show_reasoning", is_flag=True, help="Show the model's reasoning on standard error."
)
@click.option("--quiet", "-q", "is_quiet", is_flag=True, help="Do not show usage and cost.")
def chat(
    conversation: str | None,
    should_resume: bool,
    no_save: bool,
    server_names: Sequence[str],
    show_reasoning: bool,
    is_quiet: bool,
    **option_values: Any,
) -> None:
    """Start an interactive conversation. Type /help in it for commands.

    \b
    modelport chat -m anthropic/claude-sonnet-4-5 --mcp time
    modelport chat --continue
    """
    settings, store = parse_settings(option_values), ConversationStore(no_save)
    if "output" in settings:
        raise InvalidRequest("`chat` does not support --schema. Use `run`.")
    if should_resume:
        conversation = store.resume_last_conversation(conversation)
    elif conversation is None and store.is_writable:
        conversation = store.make_path()
    with ExitStack() as stack:
        path: Path | None = None
        if conversation is not None:
            path = stack.enter_context(lock_conversation(conversation))
            settings["session_id"] = derive_session_id(path)

        def save_messages(messages: Sequence[Message]) -> None:
            if path is not None:
                save_conversation(path, messages)
                store.set_last_path(path)

        history = load_conversation(path) if path else ()
        if server_names:
            settings |= _connect_mcp_servers(stack, server_names, click.get_current_context().obj())
        if is_terminal(sys.stdin):
            _enable_line_editing()
        elif isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
        llm = stack.enter_context(open_client(report_retries=True))
        _ChatSession(
            llm, _ChatView(show_reasoning, is_structured=False), settings, history, save_messages
        ).run_loop()
        if path is not None and path.exists() and not is_quiet:
            print_diagnostic(f"Saved in {path}.")
