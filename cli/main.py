"""The entry point. A command's module is imported only when that command is invoked."""

import atexit
import gc
import io
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, Final, NoReturn

import click

from ..domain.version import PACKAGE_VERSION
from .exit_status import EXIT_BROKEN_PIPE, exit_process, raise_on_signals, report_error
lazy from ..layers.layer import Layer
lazy from .auth import auth as auth_command
lazy from .batch.command import batch as batch_command
lazy from .chat import chat as chat_command
lazy from .check import check as check_command
lazy from .client import build_command_layer
lazy from .completion import completion as completion_command
lazy from .explain import explain as explain_command
lazy from .models import models as models_command
lazy from .plugin import plugin as plugin_command
lazy from .providers import providers as providers_command
lazy from .run import run as run_command

# Each command's summary and loader. Reading a lazy name imports its module, hence the lambdas.
_COMMANDS_BY_NAME: Final[dict[str, tuple[str, Callable[[], click.Command]]]] = {
    "run": ("Send a prompt to a model, and stream the reply.", lambda: run_command),
    "chat": ("Start an interactive conversation.", lambda: chat_command),
    "explain": ("Show the request that `run` would send.", lambda: explain_command),
    "batch": ("Send a request for each row of a JSONL or CSV file.", lambda: batch_command),
    "check": ("Test which features a model supports, with live requests.", lambda: check_command),
    "models": ("List and search models.", lambda: models_command),
    "providers": ("Show which providers are set up, or what to set.", lambda: providers_command),
    "auth": ("Log in to providers, and manage the stored logins.", lambda: auth_command),
    "plugin": ("Install provider plugins.", lambda: plugin_command),
    "completion": ("Print the completion script for a shell.", lambda: completion_command),
}


def _store_global_option(ctx: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        ctx.meta[option.name] = value


# These options are accepted before or after the command name.
_GLOBAL_OPTIONS: Final[tuple[click.Parameter, ...]] = (
    click.Option(
        ["--project", "--config"],
        type=click.Path(),
        callback=_store_global_option,
        expose_value=False,
        help="A config file, or a directory that contains one, to trust. Also MODELPORT_CONFIG.",
    ),
    click.Option(
        ["--verbose", "-v"],
        is_flag=True,
        callback=_store_global_option,
        expose_value=False,
        help="Log attempts and retries on standard error.",
    ),
)


def _add_global_options(command: click.Command) -> click.Command:
    command = copy(command)
    command.params = [*command.params, *_GLOBAL_OPTIONS]
    if isinstance(command, click.Group):
        command.commands = {
            name: _add_global_options(subcommand) for name, subcommand in command.commands.items()
        }
    return command


class _LazyGroup(click.Group):
    """A group that imports commands lazily. Help, completion and suggestions use placeholders."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, _, remaining_args = super().resolve_command(ctx, args)
        if name is None:
            return None, None, remaining_args
        _, load_command = _COMMANDS_BY_NAME[name]
        return name, _add_global_options(load_command()), remaining_args

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with the generic failure status.
            ctx.exit(EXIT_BROKEN_PIPE)


@click.group(
    cls=_LazyGroup,
    commands=[click.Command(name, short_help=summary) for name, (summary, _) in _COMMANDS_BY_NAME.items()],
    params=list(_GLOBAL_OPTIONS),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(PACKAGE_VERSION, message="modelport %(version)s")
@click.pass_context
def modelport(ctx: click.Context) -> None:
    """Call any LLM. Start with: modelport run "Hello"."""
    ctx.obj = partial(_build_layer, ctx.obj, ctx.meta)


def _build_layer(base_layer: Layer | None, options: Mapping[str, Any], report_retries: bool = False) -> Layer:
    return build_command_layer(base_layer, options.get("project"), "verbose" in options, report_retries)


def main(args: Sequence[str] | None = None, layer: Layer | None = None) -> NoReturn:
    """Run a command and exit. `layer` replaces the real environment, files and network."""
    if args is None:
        # The CLI owns the process. Imports and the catalog create no reference cycles, but garbage collection
        # would use a third of a short command's time to scan them, and would scan them again at exit.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    # A standard input that was closed at startup is `None`. Commands read it as empty.
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    try:
        with raise_on_signals():
            # On Windows click would expand `*` and `$NAME` inside a prompt.
            exit_status = modelport.main(
                args, "modelport", standalone_mode=False, windows_expand_args=False, obj=layer
            )
    except (Exception, KeyboardInterrupt) as error:
        exit_status = report_error(error)
    (exit_process if args is None else sys.exit)(exit_status or 0)
