"""The medians of the comparison's samples."""

from collections import defaultdict
from statistics import median

from .entries import BASELINE_ENTRY_NAME, MODELPORT_ENTRY_NAME

_UNITS_PER_SECOND = {"cold": 1e3, "unbuffered": 1}


class ComparisonSummary:
    """Medians by workload and scenario (a protocol and a mode). `cpu_times` is in each workload's unit."""

    def __init__(self, samples):
        successful_samples = defaultdict(list)
        self.failures = {}
        for sample in samples:
            scenario = sample["protocol"], sample["mode"]
            if "error" in sample:
                self.failures[sample["library"], *scenario, sample.get("workload")] = sample["error"]
            else:
                successful_samples[sample["workload"], scenario, sample["library"]].append(sample)
        self.scenarios = list(dict.fromkeys(scenario for _, scenario, _ in successful_samples))
        self.libraries = list(dict.fromkeys(library for *_, library in successful_samples))
        self.cpu_times = defaultdict(dict)
        self.peak_memory_mb = defaultdict(dict)
        for (workload, scenario, library), library_samples in successful_samples.items():
            scale = _UNITS_PER_SECOND.get(workload, 1e6)
            self.cpu_times[workload, scenario][library] = (
                median(sample["value"] for sample in library_samples) * scale
            )
            self.peak_memory_mb[workload, scenario][library] = median(
                sample["peak_mb"] for sample in library_samples
            )

    def compute_speedup(self, workload, scenario):
        """Return the fastest peer's CPU time divided by modelport's, or `None` if either is missing."""
        cpu_times = self.cpu_times[workload, scenario]
        peer = find_fastest_peer(cpu_times, workload)
        return (
            cpu_times[peer] / cpu_times[MODELPORT_ENTRY_NAME]
            if peer and MODELPORT_ENTRY_NAME in cpu_times
            else None
        )


def find_fastest_peer(measurements, workload):
    """Return the peer with the lowest value in `measurements`, or `None`. `cold` excludes aimux (Rust)."""
    excluded_names = (
        (MODELPORT_ENTRY_NAME, BASELINE_ENTRY_NAME, "aimux")
        if workload == "cold"
        else (MODELPORT_ENTRY_NAME, BASELINE_ENTRY_NAME)
    )
    return min(
        (name for name in measurements if name not in excluded_names), key=measurements.get, default=None
    )
