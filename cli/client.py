"""Builds the client and the logger for a command."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Final, cast

import click
from attrs import evolve

from ..layers.blocking import LLM
from ..layers.layer import Layer, live
from .output import escape_single_line, print_diagnostic

MIN_REPORTED_DELAY_S: Final = 3


class StderrLog:
    """A standard error logger that prints each distinct warning once.

    `report_retries` adds retry delays of at least `MIN_REPORTED_DELAY_S`, and `is_verbose` adds all events.
    """

    def __init__(self, is_verbose: bool, report_retries: bool) -> None:
        self._is_verbose = is_verbose
        self._report_retries = report_retries
        self._print_unique_diagnostic = lru_cache(print_diagnostic)

    def debug(self, event: str, **fields: object) -> None:
        self.info(event, **fields)

    def info(self, event: str, **fields: object) -> None:
        if self._is_verbose:
            print_diagnostic(_format_log_entry(event, fields))
        elif (
            self._report_retries
            and event == "attempt.retry"
            and cast(float, fields["delay_s"]) >= MIN_REPORTED_DELAY_S
        ):
            print_diagnostic(
                escape_single_line(
                    f"The call to {fields['model']} failed. Trying again in {fields['delay_s']:.0f} s."
                )
            )

    def warning(self, event: str, **fields: object) -> None:
        self._print_unique_diagnostic(f"Warning: {_format_log_entry(event, fields)}")


def _format_log_entry(event: str, fields: Mapping[str, object]) -> str:
    pairs = (f"{name}={value}" for name, value in fields.items() if value is not None)
    return escape_single_line(f"{event}: {' '.join(pairs)}")


def build_command_layer(
    base_layer: Layer | None, project: str | None, is_verbose: bool, report_retries: bool
) -> Layer:
    """Return the layer that the global options select."""
    return evolve(base_layer or live(project=project), log=StderrLog(is_verbose, report_retries))


def open_client(*, report_retries: bool = False) -> LLM:
    """Open a client for the current command. With `report_retries`, it prints long retry delays."""
    context = click.get_current_context()
    base_url, model = context.params.get("base_url"), context.params.get("model")
    if base_url is None:
        return LLM(context.obj(report_retries))
    if model is None:
        raise click.UsageError("--base-url requires --model, which names the provider, such as local/NAME.")
    return context.with_resource(LLM(context.obj(report_retries))).with_options(
        base_url=base_url, model=model
    )
