"""`modelport providers`."""

from collections.abc import Sequence
from typing import Final

import click
from attrs import asdict
from returns.pipeline import is_successful
from returns.result import Result

from ..domain.errors import ModelportError, unwrap
from ..domain.jsonvalue import JsonDict
from ..domain.model import Model
from ..domain.providers.state import ProviderStatus
from .client import open_client
from .completion import complete_provider_names
from .output import escape_single_line, format_json_list, format_table, print_diagnostic, print_output

_DEFAULT_LISTED_PROVIDER_IDS: Final = (
    *("amazon-bedrock", "anthropic", "azure", "deepseek", "github-copilot", "google", "google-vertex"),
    *("groq", "local", "mistral", "openai", "openrouter", "xai"),
)
_SOURCE_LABELS: Final = {
    "env": "from the environment",
    "config": "from the config",
    "api": "from a stored login",
    "custom": "built in",
}


@click.command()
@click.argument("names", nargs=-1, shell_complete=complete_provider_names)
@click.option("--all", "include_all", is_flag=True, help="List every known provider.")
@click.option("--json", "as_json", is_flag=True, help="Write a JSON array.")
def providers(names: Sequence[str], include_all: bool, as_json: bool) -> None:
    """Show which providers are set up and from where, and what to set for the others.

    Without NAMES or --all, it lists configured and common providers. No key is printed or tested.
    """
    with open_client() as llm:
        statuses = unwrap(llm.list_provider_statuses())
        requested_ids = [unwrap(llm.resolve_provider_id(name)) for name in names]
        configured_providers = unwrap(llm.layer.config.load()).provider
        has_ready_provider = any(_format_state(status) == "ready" for status in statuses)
        default_model = llm.default_model() if has_ready_provider and not (names or as_json) else None
    if requested_ids:
        listed_statuses = [status for status in statuses if status.id in requested_ids]
    else:
        default_ids = {*configured_providers, *_DEFAULT_LISTED_PROVIDER_IDS}
        listed_statuses = [
            status for status in statuses if include_all or status.source or status.id in default_ids
        ]
    listed_statuses.sort(key=lambda status: _format_state(status) != "ready")
    if as_json:
        print_output(format_json_list(map(_build_provider_record, listed_statuses)))
        return
    print_output(
        format_table(
            ("PROVIDER", "STATE", "DETAIL"),
            [(status.id, _format_state(status), _format_detail(status)) for status in listed_statuses],
        )
    )
    if default_model is not None:
        print_diagnostic(escape_single_line(_describe_default_model(default_model)))
    if not requested_ids and len(listed_statuses) < len(statuses):
        print_diagnostic(f"--all lists {len(statuses) - len(listed_statuses)} more.")


def _describe_default_model(default_model: Result[Model, ModelportError]) -> str:
    if is_successful(default_model):
        return f"The default model is {default_model.unwrap().ref}."
    return f"No model is the default. {default_model.failure()}"


def _format_state(status: ProviderStatus) -> str:
    if status.problem:
        return "unusable"
    return "ready" if status.source and not status.advice else "unset"


def _format_detail(status: ProviderStatus) -> str:
    source = f"from {status.variable}" if status.variable else _SOURCE_LABELS.get(status.source or "", "")
    return status.problem or status.advice or source


def _build_provider_record(status: ProviderStatus) -> JsonDict:
    return {**asdict(status), "state": _format_state(status)}
