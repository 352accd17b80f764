"""The tables of the comparison."""

from collections import defaultdict

from ..comparison.entries import LIBRARY_ENTRIES, MODELPORT_ENTRY_NAME, VENDOR_SDK_NAMES
from ..comparison.summary import find_fastest_peer
from ..comparison.workloads import COMPARISON_WORKLOADS
from .markdown import format_number, format_table, mark_missed_target

TIMED_WORKLOADS = {name: workload for name, workload in COMPARISON_WORKLOADS.items() if workload.unit}


def format_speedups(summary):
    """Tabulate the fastest peer's CPU time divided by modelport's, for every scenario and workload."""

    def format_speedup_cell(workload_name, scenario):
        speedup = summary.compute_speedup(workload_name, scenario)
        return (
            mark_missed_target(
                f"{speedup:.1f}x", round(speedup, 1) >= (TIMED_WORKLOADS[workload_name].target_speedup or 0)
            )
            if speedup
            else ""
        )

    rows = [
        [
            ", ".join(scenario),
            *(format_speedup_cell(workload_name, scenario) for workload_name in TIMED_WORKLOADS),
        ]
        for scenario in summary.scenarios
    ]
    target_row = [
        "Target",
        *(
            f"{workload.target_speedup}x" if workload.target_speedup else "none"
            for workload in TIMED_WORKLOADS.values()
        ),
    ]
    return (
        format_table(["", *TIMED_WORKLOADS], [target_row, *rows]) if any(any(row[1:]) for row in rows) else ""
    )


def format_measurements(summary):
    """Return a table for each workload."""
    sections = [
        (f"{name}: {workload.unit}", _format_workload_table(summary, summary.cpu_times, name))
        for name, workload in TIMED_WORKLOADS.items()
    ]
    sections.append(
        (
            "Peak memory after the first reply: MB",
            _format_workload_table(summary, summary.peak_memory_mb, "cold"),
        )
    )
    sections.append(
        (
            "Peak memory after every workload: MB",
            _format_workload_table(summary, summary.peak_memory_mb, "concurrent"),
        )
    )
    return "\n\n".join(f"### {title}\n\n{text}" for title, text in sections if text)


def _format_workload_table(summary, measurements, workload):
    """Tabulate one workload. The vendor SDKs share a column, because each protocol has one."""
    libraries_by_column = defaultdict(list)
    for library in LIBRARY_ENTRIES:
        if library in summary.libraries:
            libraries_by_column["vendor SDK" if library in VENDOR_SDK_NAMES else library].append(library)
    rows = []
    for scenario in summary.scenarios:
        if values_by_library := measurements[workload, scenario]:
            fastest_peer = find_fastest_peer(values_by_library, workload)
            cells = [
                "".join(
                    f"*{format_number(values_by_library[library])}*"
                    if library == fastest_peer
                    else format_number(values_by_library[library])
                    for library in column_libraries
                    if library in values_by_library
                )
                for column_libraries in libraries_by_column.values()
            ]
            rows.append([", ".join(scenario), *cells])
    return format_table(["", *libraries_by_column], rows)


def format_failures(summary):
    """List the libraries that delayed a delta or failed a workload."""
    buffering_results = {
        (library, scenario): is_unbuffered
        for scenario in summary.scenarios
        for library, is_unbuffered in summary.cpu_times["unbuffered", scenario].items()
    }
    workloads_by_failure = defaultdict(lambda: defaultdict(list))
    for (library, scenario), is_unbuffered in buffering_results.items():
        if not is_unbuffered:
            workloads_by_failure[library, "It buffered a delta until more arrived."][
                ", ".join(scenario)
            ].append("unbuffered")
    for (library, *scenario, workload), error in summary.failures.items():
        workloads_by_failure[library, " ".join(error.split())[:110]][", ".join(scenario)].append(
            workload or "all"
        )
    lines = [
        f"- {library} ({_format_scenarios(workloads_by_scenario)}): {message}"
        for (library, message), workloads_by_scenario in workloads_by_failure.items()
    ]
    modelport_results = [
        is_unbuffered
        for (library, _), is_unbuffered in buffering_results.items()
        if library == MODELPORT_ENTRY_NAME
    ]
    sentence = (
        "modelport yielded each delta as it arrived "
        f"in {sum(modelport_results):.0f} of {len(modelport_results)} scenarios."
        if modelport_results
        else ""
    )
    return "\n\n".join(filter(None, [sentence, "\n".join(lines)]))


def _format_scenarios(workloads_by_scenario):
    return "; ".join(
        f"{scenario}: {', '.join(workload_names)}"
        for scenario, workload_names in workloads_by_scenario.items()
    )
