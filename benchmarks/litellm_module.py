"""Benchmark of the LiteLLM-compatible module against LiteLLM. docs/benchmarks.md describes the method."""

import sys
from functools import partial
from importlib import import_module
lazy import argparse

from .constants import MAIN_PROTOCOLS, MODEL_BY_PROTOCOL, build_deltas, build_script_url
from .measurement import measure_cpu_s, read_job, report_measurement, restrict_to_loopback, start_cpu_timer
lazy from .comparison.entries import LIBRARY_ENTRIES
lazy from .runner import open_runner

_USER_MESSAGES = [{"role": "user", "content": "Hello"}]
_SHORT_DELTA_COUNT, _LONG_DELTA_COUNT = 5, 1005
_ROUND_COUNT = 3
_MIN_SPEEDUP_BY_METRIC = {"import": 10, "request": 5, "streamed request": 5, "delta": 5}


def _request_completion(litellm, server_url, protocol, delta_count, is_streamed):
    # The `generation` script supports non-streaming responses, but it sleeps between deltas.
    script_name = "text" if is_streamed else "generation"
    url = build_script_url(server_url, protocol, script_name, delta_count=delta_count)
    response = litellm.completion(
        "/".join(MODEL_BY_PROTOCOL[protocol]), _USER_MESSAGES, api_base=url, stream=is_streamed
    )
    if is_streamed:
        text = "".join([chunk.choices[0].delta.content or "" for chunk in response])
    else:
        text = response.choices[0].message.content
    if text != "".join(build_deltas(delta_count)):
        raise ValueError(f"Expected the text of {delta_count} deltas, got {text!r:.100}.")


def _measure_cpu_s_per_call(send_request, call_count):
    """Return the CPU time of one call in the fastest round, after a warm-up call."""
    send_request()
    start_cpu_timer()
    round_times_s = [
        measure_cpu_s(lambda: [send_request() for _ in range(call_count)]) for _ in range(_ROUND_COUNT)
    ]
    return min(round_times_s) / call_count


def _run_worker(module_name, server_url):
    restrict_to_loopback()
    import_s = measure_cpu_s(lambda: import_module(module_name))
    report_measurement(metric="import", protocol="", seconds=import_s)
    for protocol in MAIN_PROTOCOLS:
        request_completion = partial(_request_completion, sys.modules[module_name], server_url, protocol)
        short_stream_s = _measure_cpu_s_per_call(partial(request_completion, _SHORT_DELTA_COUNT, True), 20)
        long_stream_s = _measure_cpu_s_per_call(partial(request_completion, _LONG_DELTA_COUNT, True), 1)
        for metric, seconds in {
            "request": _measure_cpu_s_per_call(partial(request_completion, 1, False), 40),
            "streamed request": short_stream_s,
            "delta": (long_stream_s - short_stream_s) / (_LONG_DELTA_COUNT - _SHORT_DELTA_COUNT),
        }.items():
            report_measurement(metric=metric, protocol=protocol, seconds=seconds)


def main():
    """Print a Markdown table, and return 1 if a speedup is below its entry in `_MIN_SPEEDUP_BY_METRIC`."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    with open_runner() as runner:
        modelport_rows, litellm_rows = [
            runner.run_worker(runner.build_environment(name, packages), __spec__.name, module_name=module)
            for name, packages, module in (
                ("litellm-module", (), "modelport.integrations.litellm"),
                ("litellm", LIBRARY_ENTRIES["litellm"].packages, "litellm"),
            )
        ]
    if errors := [row["error"] for row in modelport_rows + litellm_rows if "error" in row]:
        return "\n".join(errors)
    print("| CPU time, ms | Protocol | modelport | LiteLLM | Ratio | Minimum |\n|---|---|--:|--:|--:|--:|")
    exit_code = 0
    for modelport_row, litellm_row in zip(modelport_rows, litellm_rows, strict=True):
        speedup, min_speedup = (
            litellm_row["seconds"] / modelport_row["seconds"],
            _MIN_SPEEDUP_BY_METRIC[modelport_row["metric"]],
        )
        time_cells = " | ".join(
            [f"{float(f'{row["seconds"] * 1000:.3g}'):g}" for row in (modelport_row, litellm_row)]
        )
        print(
            f"| {modelport_row['metric']} | {modelport_row['protocol']} "
            f"| {time_cells} | {speedup:.1f} | {min_speedup} |"
        )
        exit_code |= speedup < min_speedup
    return exit_code


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):
        _run_worker(**read_job())
    else:
        sys.exit(main())
