"""`modelport auth`. A key is read from a hidden prompt or standard input, never from an argument."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Final

import click

from ..domain.errors import unwrap
from ..domain.text_encoding import decode_text
from .completion import complete_provider_names
from .output import escape_single_line, is_terminal, print_diagnostic, print_output
lazy from ..adapters.auth.stores import FileAuthStore
lazy from ..domain.auth.prompts import Prompt
lazy from ..effects.auth.method import LoginMethod
lazy from ..layers.blocking import LLM
lazy from .client import open_client

_MAX_KEY_BYTES: Final = 1024 * 1024
# click's error for an unexpected argument or option would echo a key that was passed as one.
_ALLOW_EXTRA_ARGS_SETTINGS: Final = {"allow_extra_args": True, "ignore_unknown_options": True}


@click.group()
def auth() -> None:
    """Log in to providers, and manage the stored logins."""


@auth.command(context_settings=_ALLOW_EXTRA_ARGS_SETTINGS)
@click.argument("provider", shell_complete=complete_provider_names)
@click.option("--method", "-m", help="A method's number or label, or `oauth` or `api`.")
@click.option(
    "--input",
    "-i",
    "input_pairs",
    multiple=True,
    metavar="NAME=VALUE",
    help="Set a login input without a prompt.",
)
@click.option("--no-browser", is_flag=True, help="Print the URL without opening a browser.")
def login(provider: str, method: str | None, input_pairs: tuple[str, ...], no_browser: bool) -> None:
    """Store an API key for PROVIDER, or log in through OAuth.

    The key is prompted for without echo, or is read from standard input if that is a pipe or a file.
    """
    if click.get_current_context().args or provider.startswith("-"):
        raise click.UsageError(
            "Unknown option or extra argument. A key is never an argument, because the process list and the "
            "shell history would expose it. Enter it at the prompt, or pipe it to standard input."
        )
    if not all("=" in pair for pair in input_pairs):
        raise click.UsageError("--input must be in the format NAME=VALUE.")
    with open_client() as llm:
        methods = unwrap(llm.login_methods(provider))
        method_index = _select_method(methods, method)
        inputs = _collect_inputs(
            methods[method_index].prompts, dict(pair.split("=", 1) for pair in input_pairs)
        )
        if methods[method_index].type == "api":
            unwrap(llm.set_key(provider, _read_secret(methods[method_index].label), inputs))
        else:
            _run_oauth_login(
                llm, provider, method_index, inputs, open_browser=is_terminal(sys.stdin) and not no_browser
            )
        print_output(f"Logged in to {provider}.")
        if override_note := _list_logins(llm).get(provider, ("", ""))[1]:
            print_diagnostic(f"Note: the login is {override_note}.")


@auth.command(name="list")
def list_command() -> None:
    """Show the stored logins, without their secrets."""
    with open_client() as llm:
        logins_by_provider = _list_logins(llm)
    column_width = max(map(len, logins_by_provider), default=0)
    for provider, (login_type, override_note) in logins_by_provider.items():
        suffix = f"; {override_note}" if override_note else ""
        print_output(f"{escape_single_line(provider):<{column_width}}  {login_type}{suffix}")
    if not logins_by_provider:
        print_diagnostic("No stored logins. Add one with `modelport auth login PROVIDER`.")


@auth.command()
@click.argument("provider", shell_complete=complete_provider_names)
def logout(provider: str) -> None:
    """Remove the stored login of PROVIDER. Its token is not revoked at the provider."""
    with open_client() as llm:
        if not unwrap(llm.logout(provider)):
            raise click.ClickException("PROVIDER has no stored login. See `modelport auth list`.")
    print_output(f"Logged out of {provider}.")


@auth.command(name="import")
@click.option("--replace", is_flag=True, help="Replace the logins that modelport already has.")
def import_command(replace: bool) -> None:
    """Copy the API keys in OpenCode's auth.json. That file is never changed."""
    with open_client() as llm:
        opencode_store = FileAuthStore(llm.layer.env, "opencode")
        outcomes = unwrap(llm.import_keys(unwrap(opencode_store.entries()), replace=replace))
    for provider, outcome in outcomes.items():
        print_output(escape_single_line(f"{provider}: {outcome}"))
    if not outcomes:
        print_diagnostic(f"There are no logins in {opencode_store.path}.")


def _list_logins(llm: LLM) -> Mapping[str, tuple[str, str]]:
    return unwrap(llm.list_logins())


def _prompt_for_input(message: str, **options: Any) -> Any:
    return click.prompt(escape_single_line(message), err=True, **options)


def _select_method(methods: tuple[LoginMethod, ...], requested_method: str | None) -> int:
    """Select a login method. The default without a terminal is an API key from standard input."""
    method_lines = [f"{method_number}. {method.label}" for method_number, method in enumerate(methods, 1)]
    if requested_method is None and (len(methods) == 1 or not is_terminal(sys.stdin)):
        return next((method_index for method_index, method in enumerate(methods) if method.type == "api"), 0)
    if requested_method is None:
        for line in method_lines:
            print_diagnostic(line)
        return int(_prompt_for_input("Method", type=click.IntRange(1, len(methods)), default=1)) - 1
    for method_index, method in enumerate(methods):
        if requested_method.strip().lower() in (str(method_index + 1), method.label.lower(), method.type):
            return method_index
    raise click.UsageError(escape_single_line(f"Unknown --method. Choose from: {'; '.join(method_lines)}."))


def _collect_inputs(prompts: Sequence[Prompt], provided_inputs: dict[str, str]) -> dict[str, str]:
    input_values = dict(provided_inputs)
    for prompt in prompts if is_terminal(sys.stdin) else ():
        while prompt.key not in input_values and prompt.applies(input_values):
            for choice in prompt.options:
                print_diagnostic(
                    f"  {choice.value}: {choice.label}{f' ({choice.hint})' if choice.hint else ''}"
                )
            example_suffix = f", such as {prompt.placeholder}" if prompt.placeholder else ""
            input_value = _prompt_for_input(
                prompt.message + example_suffix, default=prompt.default, show_default=bool(prompt.default)
            )
            if validation_error := prompt.get_validation_error(input_value.strip()):
                print_diagnostic(validation_error)
            else:
                input_values[prompt.key] = input_value.strip()
    return input_values


def _read_secret(label: str) -> str:
    if is_terminal(sys.stdin):
        return str(_prompt_for_input(label, hide_input=True))
    key_bytes = sys.stdin.buffer.read(_MAX_KEY_BYTES + 1)
    if len(key_bytes) > _MAX_KEY_BYTES:
        raise click.ClickException(
            f"Standard input exceeds {_MAX_KEY_BYTES:,} bytes. Pipe only the key to it."
        )
    if not key_bytes.strip():
        raise click.ClickException(
            "Standard input contains no key. Pipe a key to it, or select a login with --method."
        )
    return decode_text(key_bytes, "Standard input")


def _run_oauth_login(
    llm: LLM, provider: str, method_index: int, inputs: dict[str, str], *, open_browser: bool
) -> None:
    with unwrap(llm.authorize(provider, method_index, inputs)) as authorization:
        print_diagnostic(f"Open {authorization.url}")
        print_diagnostic(authorization.instructions)
        if open_browser and authorization.url.startswith(("https://", "http://")):
            click.launch(authorization.url)
        code = None
        if authorization.method == "code":
            code = _read_secret("Code") if is_terminal(sys.stdin) else sys.stdin.readline(_MAX_KEY_BYTES)
        unwrap(llm.callback(authorization, code))
