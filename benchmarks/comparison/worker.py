"""A worker process that runs the workloads sequentially for one library, protocol and mode."""

import os
from importlib import import_module

from ..measurement import get_peak_rss_mb, read_job, report_measurement, restrict_to_loopback
from .callers import CALLER_BY_MODE
from .workloads import COMPARISON_WORKLOADS, WorkloadContext


async def _run_workloads(context, workload_names):
    for workload_name in workload_names:
        try:
            report_measurement(
                workload=workload_name,
                value=await COMPARISON_WORKLOADS[workload_name].measure_workload(context),
                peak_mb=get_peak_rss_mb(),
            )
        except Exception as error:  # Any exception from a peer is its result for this workload.
            report_measurement(workload=workload_name, error=f"{type(error).__name__}: {error}"[:300])


def main(server_url, class_path, protocol, mode, workloads, scale):
    restrict_to_loopback()
    module_name, class_name = class_path.split(".")
    library_class = getattr(import_module(f".libraries.{module_name}", __package__), class_name)
    CALLER_BY_MODE[mode].run_coroutine(
        _run_workloads(
            WorkloadContext(library_class, CALLER_BY_MODE[mode], server_url, protocol, scale), workloads
        )
    )


if __name__ == "__main__":
    main(**read_job())
    os._exit(0)  # Skip the peer's teardown, which needs up to 1 s and is not measured.
