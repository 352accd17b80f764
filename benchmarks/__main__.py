"""Compare modelport with its peers, measure its scaling on large inputs, and write the results."""

import argparse
import json
import sys
from pathlib import Path
from time import monotonic

from .comparison.entries import FRAMEWORK_NAMES, LIBRARY_ENTRIES
from .comparison.run import run_comparison
from .comparison.workloads import COMPARISON_WORKLOADS
from .constants import ALL_PROTOCOLS, CONCURRENCY_MODES
from .report.metadata import collect_metadata
from .report.page import publish_results, render_sections
from .runner import add_environment_option, open_runner
from .scaling.plan import SCALING_CASES
from .scaling.run import measure_budgets, run_scaling

_SUITE_RUNNERS = {"comparison": run_comparison, "scaling": run_scaling, "budgets": measure_budgets}
_FILTER_CHOICES = {
    "parts": _SUITE_RUNNERS,
    "libraries": LIBRARY_ENTRIES,
    "protocols": ALL_PROTOCOLS,
    "modes": CONCURRENCY_MODES,
    "workloads": COMPARISON_WORKLOADS,
    "cases": SCALING_CASES,
}


def _parse_options(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    for option_name, choices in _FILTER_CHOICES.items():
        parser.add_argument(
            f"--{option_name}", nargs="+", choices=choices, metavar="NAME", help=", ".join(choices)
        )
    parser.add_argument("--repeats", type=int, help="the repeat count; 3 by default")
    parser.add_argument(
        "--quick", action="store_true", help="one repeat, smaller inputs, openai-chat only, no frameworks"
    )
    add_environment_option(parser)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write all samples to FILE as JSON")
    parser.add_argument(
        "--load", type=Path, metavar="FILE", help="report the samples in FILE; do not measure"
    )
    parser.add_argument("--publish", action="store_true", help="rewrite the results, tables and chart in git")
    options = parser.parse_args(arguments)
    is_filtered = (
        options.quick
        or options.use_current_environment
        or any(getattr(options, option_name) for option_name in _FILTER_CHOICES)
    )
    if options.publish and is_filtered:
        parser.error("--publish requires a complete run. Remove --quick, --here and the filter options.")
    if options.quick:
        options.protocols = options.protocols or ["openai-chat"]
        options.libraries = options.libraries or [
            library for library in LIBRARY_ENTRIES if library not in FRAMEWORK_NAMES
        ]
    for option_name, choices in _FILTER_CHOICES.items():
        setattr(options, option_name, getattr(options, option_name) or list(choices))
    options.repeats = options.repeats or (1 if options.quick else 3)
    options.scale = 0.1 if options.quick else 1
    return options


def _run_benchmarks(options):
    results = {"metadata": collect_metadata(options), **{suite_name: [] for suite_name in _SUITE_RUNNERS}}
    started_at = monotonic()
    with open_runner(options.use_current_environment) as runner:
        for suite_name in options.parts:
            for sample in _SUITE_RUNNERS[suite_name](runner, options):
                results[suite_name].append(sample)
                if "error" in sample:
                    print(json.dumps(sample), file=sys.stderr)
            print(f"{suite_name}: finished after {monotonic() - started_at:.0f} s", file=sys.stderr)
    return results


def main(arguments=None):
    """Run the selected benchmarks. Return 1 if modelport failed one. A missed target is only reported."""
    options = _parse_options(arguments)
    results = json.loads(options.load.read_text()) if options.load else _run_benchmarks(options)
    if options.save:
        options.save.write_text(json.dumps(results))
    if options.publish:
        publish_results(results)
    print("\n\n".join(filter(None, render_sections(results).values())))
    samples = (sample for suite_name in _SUITE_RUNNERS for sample in results[suite_name])
    return int(any("error" in sample and sample.get("library") in (None, "modelport") for sample in samples))


if __name__ == "__main__":
    sys.exit(main())
