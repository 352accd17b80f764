"""Runs the comparison, with a new process per library, interleaved so that noise affects all equally."""

from itertools import product

from .entries import BASELINE_ENTRY_NAME, FRAMEWORK_NAMES, LIBRARY_ENTRIES, MODELPORT_ENTRY_NAME
from .summary import ComparisonSummary, find_fastest_peer
from .workloads import COMPARISON_WORKLOADS

# Framework requests are slow, so fewer requests suffice for a stable measurement.
_FRAMEWORK_REQUEST_COUNT_SCALE = 0.3


def run_comparison(runner, options):
    """Yield each sample. The order of the libraries rotates with each repeat."""
    samples = []
    for repeat_index, protocol, mode in product(range(options.repeats), options.protocols, options.modes):
        summary = ComparisonSummary(samples) if repeat_index else None
        libraries = [
            library
            for library in options.libraries
            if protocol in LIBRARY_ENTRIES[library].protocols and mode in LIBRARY_ENTRIES[library].modes
        ]
        for library in libraries[repeat_index:] + libraries[:repeat_index]:
            workloads = [
                workload
                for workload in COMPARISON_WORKLOADS
                if workload in options.workloads
                and _should_run_workload(library, workload, (protocol, mode), summary)
            ]
            if not workloads:
                continue
            entry = LIBRARY_ENTRIES[library]
            for measurement in runner.run_worker(
                runner.build_environment(
                    MODELPORT_ENTRY_NAME if library == BASELINE_ENTRY_NAME else library, entry.packages
                ),
                f"{__package__}.worker",
                class_path=entry.class_path,
                protocol=protocol,
                mode=mode,
                workloads=workloads,
                scale=options.scale * (_FRAMEWORK_REQUEST_COUNT_SCALE if library in FRAMEWORK_NAMES else 1),
            ):
                samples.append({"library": library, "protocol": protocol, "mode": mode, **measurement})
                yield samples[-1]


def _should_run_workload(library, workload, scenario, summary):
    """Return whether to run `workload`. A framework is slow, so it repeats only where it is the fastest peer.

    No target depends on the libcurl baseline, which runs once.
    """
    if scenario[0] not in COMPARISON_WORKLOADS[workload].protocols:
        return False
    if workload == "unbuffered":
        return summary is None and library != BASELINE_ENTRY_NAME
    if library not in FRAMEWORK_NAMES:
        return library != BASELINE_ENTRY_NAME or summary is None
    if workload == "concurrent" and scenario[1] == "sync":
        return False
    return summary is None or find_fastest_peer(summary.cpu_times[workload, scenario], workload) == library
