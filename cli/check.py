"""`modelport check`."""

from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

import click
from attrs import asdict, field, frozen

from ..domain.errors import ModelportError, unwrap
from ..domain.model import Model
from ..domain.probes import PROBES_BY_NAME, Probe, ProbeError, estimate_probe_cost
from ..domain.reply import Reply
from ..domain.usage import Usage, add_costs
from ..layers.blocking import LLM
from ..testing import record
from .output import (
    StdoutWriter,
    escape_single_line,
    format_json_line,
    format_table,
    format_usage,
    print_diagnostic,
    print_output,
)

_HTTP_UNAUTHORIZED_STATUS = 401


@frozen
class ProbeResult:
    """The `status` (`pass`, `fail` or `skip`) of the probe `name`, with its reason and its cost in USD."""

    name: str
    status: str
    detail: str = ""
    usage: Usage = field(factory=Usage)
    cost: Decimal | None = Decimal(0)


@click.command()
@click.argument("model_name", metavar="MODEL")
@click.option(
    "--only",
    "probe_names",
    multiple=True,
    type=click.Choice(list(PROBES_BY_NAME)),
    help="Run this probe only. Repeatable.",
)
@click.option(
    "--recording",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file for the redacted recording. Default: a new modelport-check*.json.",
)
@click.option("--dry-run", is_flag=True, help="Print the estimated cost, and send nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.pass_context
def check(
    ctx: click.Context,
    model_name: str,
    probe_names: tuple[str, ...],
    recording: Path | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Send a few small requests to MODEL, and report which features it supports.

    The requests are billed. The exit status is 1 if a probe fails.
    """
    recording_path = recording or _find_unused_recording_path()
    probes = {name: probe for name, probe in PROBES_BY_NAME.items() if not probe_names or name in probe_names}
    layer = ctx.obj()
    with LLM(layer) as llm:
        model = unwrap(llm.model(model_name))
    estimated_cost = estimate_probe_cost(probes.values(), model)
    cost_text = (
        "unknown, since the model has no price"
        if estimated_cost is None
        else f"up to about ${estimated_cost:.4f}"
    )
    print_diagnostic(escape_single_line(f"Checking {model.ref}. Estimated cost: {cost_text}."))
    if dry_run:
        return
    with LLM(record(recording_path, layer)) as llm:
        results = [_run_probe(llm, model, name, probe) for name, probe in probes.items()]
    usage, cost = (
        sum((result.usage for result in results), Usage()),
        _sum_costs(result.cost for result in results),
    )
    if as_json:
        records = [
            asdict(result, filter=lambda attribute, _: attribute.name != "usage") for result in results
        ]
        report = {"model": str(model.ref), "probes": records, "cost": cost, "recording": str(recording_path)}
        StdoutWriter().write_text(format_json_line(report))
    else:
        rows = [(result.name, result.status, _format_cost(result.cost), result.detail) for result in results]
        print_output(
            format_table(("PROBE", "RESULT", "COST", "DETAIL"), rows, right_aligned_columns=("COST",))
        )
    print_diagnostic(f"Total: {format_usage(usage, cost)}.")
    if recording_path.exists():
        print_diagnostic(f"Recording, with secrets redacted: {recording_path}")
    ctx.exit(int(any(result.status == "fail" for result in results)))


def _find_unused_recording_path() -> Path:
    path, index = Path("modelport-check.json"), 1
    while path.exists():
        index += 1
        path = Path(f"modelport-check-{index}.json")
    return path


def _sum_costs(costs: Iterable[Decimal | None]) -> Decimal | None:
    total_cost: Decimal | None = Decimal(0)
    for cost in costs:
        total_cost = add_costs(total_cost, cost)
    return total_cost


def _format_cost(cost: Decimal | None) -> str:
    return "unknown" if cost is None else f"${cost:.6f}"


def _run_probe(llm: LLM, model: Model, name: str, probe: Probe) -> ProbeResult:
    """Send the requests of `probe`. Raises an authentication error, which would fail every probe."""
    if not probe.is_supported(model):
        return ProbeResult(name, "skip", "The model is not listed with this feature.")
    billed_calls: list[Reply | ModelportError] = []
    request = probe.build_request(model)
    try:
        billed_calls.append(reply := unwrap(llm.generate(request)))
        if probe.build_follow_up:
            billed_calls.append(reply := unwrap(llm.generate(probe.build_follow_up(request, reply))))
        failure_message = probe.check_reply(reply)
    except ProbeError as error:
        failure_message = str(error)
    except ModelportError as error:
        if error.status == _HTTP_UNAUTHORIZED_STATUS:
            raise
        billed_calls.append(error)
        failure_message = str(error)
    usage, cost = (
        sum((call.usage for call in billed_calls), Usage()),
        _sum_costs(call.cost for call in billed_calls),
    )
    return ProbeResult(name, "fail" if failure_message else "pass", failure_message or "", usage, cost)
