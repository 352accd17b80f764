"""Measure the CPU time per step of a streaming tool loop in modelport, pydantic-ai and openai-agents."""

import argparse
import asyncio
import statistics
import sys
import time

from .constants import (
    API_KEY,
    MODEL_BY_PROTOCOL,
    RESULT_MARKER,
    build_deltas,
    build_modelport_config,
    build_script_url,
)
from .measurement import read_job, report_measurement, restrict_to_loopback, start_cpu_timer

_WIRE_PROTOCOL = "openai-chat"
_MODEL_ID = MODEL_BY_PROTOCOL[_WIRE_PROTOCOL][1]
_USER_PROMPT = "Read the files."
_TARGET_RATIO = 0.25
_OPENAI_AGENTS_PACKAGES = ("openai-agents==0.30.0",)


def create_modelport_agent(url, tool, step_count):
    """Return an async function that streams one run and returns its final text, as each factory does."""
    import modelport as mp

    llm = mp.AsyncLLM(mp.layers.live(build_modelport_config(_WIRE_PROTOCOL, url)))

    async def run_agent():
        async with llm.stream(mp.Request(_USER_PROMPT, tools=[tool]), max_steps=step_count) as stream:
            async for _ in stream:
                pass
            return mp.unwrap(await stream.result()).text

    return run_agent


def create_pydantic_agent(url, tool, step_count):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    Agent.instrument_all(False)
    agent = Agent(
        OpenAIChatModel(_MODEL_ID, provider=OpenAIProvider(base_url=url, api_key=API_KEY)), tools=[tool]
    )

    async def consume_events(_context, events):
        async for _ in events:
            pass

    async def run_agent():
        limits = UsageLimits(request_limit=step_count)
        return (
            await agent.run(_USER_PROMPT, event_stream_handler=consume_events, usage_limits=limits)
        ).output

    return run_agent


def create_openai_agents_agent(url, tool, step_count):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel(_MODEL_ID, AsyncOpenAI(base_url=url, api_key=API_KEY))
    agent = agents.Agent("reader", model=model, tools=[agents.function_tool(tool)])

    async def run_agent():
        result = agents.Runner.run_streamed(agent, _USER_PROMPT, max_turns=step_count)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return run_agent


_AGENT_FACTORIES = {
    "modelport": create_modelport_agent,
    "pydantic-ai": create_pydantic_agent,
    "openai-agents": create_openai_agents_agent,
}


async def measure_step_times_ms(server_url, library, step_count, run_count):
    """Return the CPU time per step, in ms, of each of `run_count` runs that follow a warm-up run."""
    read_paths = []

    async def read_file(path: str) -> str:
        """Read a file."""
        read_paths.append(path)
        return f"{RESULT_MARKER} {path}\n" + "total = add_tax(row)\n" * 30

    url = build_script_url(server_url, _WIRE_PROTOCOL, "loop", step_count=step_count)
    run_agent = _AGENT_FACTORIES[library](url, read_file, step_count)
    step_times_ms = []
    for _ in range(run_count + 1):
        read_paths.clear()
        start_cpu_s = start_cpu_timer()
        text = await run_agent()
        step_times_ms.append((time.process_time() - start_cpu_s) * 1000 / step_count)
        if text != "".join(build_deltas(5)) or len(read_paths) != step_count - 1:
            raise AssertionError(
                f"Expected {step_count - 1} tool calls and the complete text from {library}, "
                f"got {len(read_paths)} tool calls and {text!r}."
            )
    return step_times_ms[1:]


def run_benchmark():
    """Print each library's median. Return 1 if a worker failed. A missed target is only reported."""
    from .comparison.entries import LIBRARY_ENTRIES
    from .runner import open_runner

    parser = argparse.ArgumentParser("python -m benchmarks.tool_loop", description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    median_ms_by_library = {}
    with open_runner() as runner:
        runner.worker_env |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true"}
        for library in _AGENT_FACTORIES:
            packages = (
                LIBRARY_ENTRIES[library].packages if library in LIBRARY_ENTRIES else _OPENAI_AGENTS_PACKAGES
            )
            job = {"library": library, "step_count": options.steps, "run_count": options.runs}
            measurements = runner.run_worker(
                runner.build_environment(library, packages), __spec__.name, **job
            )
            if errors := [measurement["error"] for measurement in measurements if "error" in measurement]:
                print(f"{library}: {errors[0]}", file=sys.stderr)
                return 1
            samples = measurements[0]["samples"]
            median = median_ms_by_library[library] = statistics.median(samples)
            line = f"{library}: {median:.2f} ms per step ({min(samples):.2f} to {max(samples):.2f})"
            if library != "modelport":
                ratio = median_ms_by_library["modelport"] / median
                line += f", ratio {ratio:.3f}, target {'met' if ratio <= _TARGET_RATIO else 'missed'}"
            print(line, flush=True)
    return 0


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):
        restrict_to_loopback()
        report_measurement(samples=asyncio.run(measure_step_times_ms(**read_job())))
    else:
        sys.exit(run_benchmark())
