"""Runs the scaling benchmarks, and measures the budgets that have a baseline."""

from ..comparison.entries import LIBRARY_ENTRIES, MODELPORT_ENTRY_NAME
from .plan import INPUT_SIZE_RATIO, SCALING_CASES


def run_scaling(runner, options):
    """Yield each case's measurements at each size."""
    for case_name in options.cases:
        case = SCALING_CASES[case_name]
        smaller_size = case.size and max(1, round(case.size * options.scale / INPUT_SIZE_RATIO))
        for mode in case.modes:
            measurements = runner.run_worker(
                runner.build_environment(MODELPORT_ENTRY_NAME),
                f"{__package__}.{'commands' if mode == 'cli' else 'worker'}",
                function_suffix=case.function_suffix,
                protocol=case.protocol,
                mode=mode,
                uses_tracemalloc=case.uses_tracemalloc,
                sizes=[smaller_size, smaller_size * INPUT_SIZE_RATIO] if smaller_size else [None],
                repeat_count=2 * options.repeats - 1,
            )
            yield from ({"case": case_name, "mode": mode, **measurement} for measurement in measurements)


def measure_budgets(runner, options):
    """Yield the measurements that no other suite provides. Two of the baselines require a peer library."""
    yield from runner.run_worker(
        runner.build_environment(MODELPORT_ENTRY_NAME),
        f"{__package__}.overheads",
        repeat_count=options.repeats,
    )
    if "openai" in options.libraries:
        environment = runner.build_environment("openai", LIBRARY_ENTRIES["openai"].packages)
        job = {
            "function_suffix": "import_openai",
            "protocol": None,
            "sizes": [None],
            "repeat_count": 2 * options.repeats - 1,
        }
        for measurement in runner.run_worker(environment, f"{__package__}.commands", **job):
            yield {"import_openai_s": measurement["cpu_s"]} if "cpu_s" in measurement else measurement
    if "litellm" in options.libraries:
        yield {
            name: _measure_installation(runner.build_environment(name, LIBRARY_ENTRIES[name].packages))
            for name in (MODELPORT_ENTRY_NAME, "litellm")
        }


def _measure_installation(environment):
    (site_packages,) = environment.glob("lib/*/site-packages")
    size_bytes = sum(path.stat().st_size for path in site_packages.rglob("*") if path.is_file())
    return {"packages": len(list(site_packages.glob("*.dist-info"))), "mb": size_bytes / 1e6}
