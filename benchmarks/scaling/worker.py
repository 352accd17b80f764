"""A worker process that measures one scaling case at both input sizes."""

import tracemalloc
from functools import partial
from statistics import median
from time import monotonic, process_time

from ..comparison.callers import CALLER_BY_MODE
from ..comparison.libraries.modelport_library import ModelportAdapter
from ..comparison.workloads import WorkloadContext
from ..measurement import get_peak_rss_mb, read_job, report_measurement, restrict_to_loopback, start_cpu_timer
from . import cases

_TIME_BUDGET_S = 1.5


async def _measure_cpu_s(prepare_case, repeat_count):
    durations_s, deadline = [], monotonic() + _TIME_BUDGET_S
    while not durations_s or (len(durations_s) < repeat_count and monotonic() < deadline):
        run_case = await prepare_case()
        start_cpu_s = start_cpu_timer()
        measured_s = await run_case()
        durations_s.append(process_time() - start_cpu_s if measured_s is None else measured_s)
        del run_case
    return median(durations_s)


async def _measure_allocated_mb(prepare_case):
    run_case = await prepare_case()
    tracemalloc.start()
    await run_case()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


async def _measure_case(case_factory, context, sizes, repeat_count, uses_tracemalloc):
    # Warm up, because one-time costs would lower the growth ratio.
    await _measure_cpu_s(partial(case_factory, context, sizes[0]), 1)
    for size in sizes:
        prepare_case = partial(case_factory, context, size)
        cpu_s = await _measure_cpu_s(prepare_case, repeat_count)
        report_measurement(
            size=size,
            cpu_s=cpu_s,
            memory_mb=await _measure_allocated_mb(prepare_case) if uses_tracemalloc else get_peak_rss_mb(),
        )


def main(server_url, function_suffix, protocol, mode, sizes, repeat_count, uses_tracemalloc):
    restrict_to_loopback()
    context = WorkloadContext(ModelportAdapter, CALLER_BY_MODE[mode], server_url, protocol, 1)
    context.caller.run_coroutine(
        _measure_case(
            getattr(cases, f"prepare_{function_suffix}"), context, sizes, repeat_count, uses_tracemalloc
        )
    )


if __name__ == "__main__":
    main(**read_job())
