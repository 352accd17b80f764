"""The tables of large inputs, and of budgets."""

from collections import defaultdict

from ..comparison.entries import MODELPORT_ENTRY_NAME
from ..scaling.plan import SCALING_CASES
from .markdown import format_number, format_table, mark_missed_target

_MAX_GROWTH_RATIO = 12


def _group_by_case(samples):
    samples_by_case = defaultdict(list)
    for sample in samples:
        samples_by_case[sample["case"], sample["mode"]].append(sample)
    return samples_by_case


def format_scaling(samples):
    """Tabulate each case at its larger size, with its growth from a tenth of that size."""
    rows = []
    for (case_name, mode), case_samples in _group_by_case(samples).items():
        small_sample, large_sample = case_samples[0], case_samples[-1]
        cells = ["failed", "", "", ""]
        if not any("error" in sample for sample in case_samples):
            cells = []
            for key, scale in (("cpu_s", 1e3), ("memory_mb", 1)):
                growth_ratio = large_sample[key] / small_sample[key]
                growth_cell = (
                    mark_missed_target(f"{growth_ratio:.1f}x", round(growth_ratio, 1) <= _MAX_GROWTH_RATIO)
                    if large_sample["size"]
                    else ""
                )
                cells += [format_number(large_sample[key] * scale), growth_cell]
        rows.append([SCALING_CASES[case_name].label, mode, *cells])
    return format_table(["Input", "Through", "CPU, ms", "Growth", "Memory, MB", "Growth"], rows)


def format_budgets(results, summary):
    """Tabulate each budget that was measured."""
    measurements = {name: value for sample in results["budgets"] for name, value in sample.items()}
    largest_samples = {
        name: case_samples[-1]
        for (name, _), case_samples in _group_by_case(results["scaling"]).items()
        if "size" in case_samples[-1]
    }
    rows = [
        *_iter_library_budgets(measurements, summary),
        *_iter_command_budgets(measurements, largest_samples),
        *_iter_install_budgets(measurements),
    ]
    return format_table(
        ["What", "Measured", "Budget"],
        [
            [label, mark_missed_target(measurement_text, is_target_met), budget_text]
            for label, measurement_text, is_target_met, budget_text in rows
        ],
    )


def _iter_library_budgets(measurements, summary):
    if "resolve_s" in measurements:
        modelport_s, parse_s, resolve_mb = (
            measurements["resolve_s"],
            measurements["parse_s"],
            measurements["resolve_mb"],
        )
        measurement_text = f"{format_number(modelport_s * 1e3)} ms, {resolve_mb:.2f} MB"
        budget_text = f"a fifth of `json.loads` of the catalog ({format_number(parse_s * 1e3)} ms), 5 MB"
        yield (
            "A new client resolves one model",
            measurement_text,
            modelport_s < parse_s / 5 and resolve_mb < 5,
            budget_text,
        )
    if login_ratio := measurements.get("login_ratio"):
        yield "A stored login, on a small request", f"{login_ratio - 1:+.1%}", login_ratio < 1.05, "+5%"
    history_time_pairs = [
        [summary.cpu_times[name, scenario].get(MODELPORT_ENTRY_NAME) for name in ("history-1000", "history")]
        for scenario in summary.scenarios
    ]
    if max_ratio := max(
        (
            long_history_time / short_history_time
            for long_history_time, short_history_time in history_time_pairs
            if long_history_time and short_history_time
        ),
        default=None,
    ):
        yield (
            "1,000 turns against 100, in the worst scenario",
            f"{max_ratio:.1f}x",
            max_ratio <= _MAX_GROWTH_RATIO,
            "12x",
        )


def _iter_command_budgets(measurements, largest_samples):
    for case_name in ("cli-help", "cli-models"):
        if case_name in largest_samples and (import_openai_s := measurements.get("import_openai_s")):
            modelport_s, budget_text = (
                largest_samples[case_name]["cpu_s"],
                f"half of `import openai` ({format_number(import_openai_s * 1e3)} ms)",
            )
            yield (
                f"The command {SCALING_CASES[case_name].label}",
                f"{format_number(modelport_s * 1e3)} ms",
                modelport_s < import_openai_s / 2,
                budget_text,
            )
    if batch_sample := largest_samples.get("cli-batch"):
        yield (
            f"A batch of {batch_sample['size']:,} rows",
            f"{format_number(batch_sample['memory_mb'])} MB",
            batch_sample["memory_mb"] < 150,
            "150 MB",
        )


def _iter_install_budgets(measurements):
    if modelport_footprint := measurements.get(MODELPORT_ENTRY_NAME):
        measurement_text, litellm_text = (
            "{packages} packages, {mb:.0f} MB".format(**footprint)
            for footprint in (modelport_footprint, measurements["litellm"])
        )
        is_target_met = (
            modelport_footprint["packages"] <= 30
            and modelport_footprint["mb"] <= measurements["litellm"]["mb"] / 5
        )
        yield (
            "The base install, with bytecode",
            measurement_text,
            is_target_met,
            f"30 packages, a fifth of LiteLLM's size ({litellm_text})",
        )
