"""Agent runs against an unreliable loopback server: `python -m benchmarks.recovery`.

Each library runs in a worker process that also runs the server. docs/benchmarks.md describes the method.
"""

import argparse
import asyncio
import json
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from .constants import API_KEY, RESULT_MARKER
from .measurement import read_job, report_measurement, restrict_to_loopback

DEFAULT_RETRY_COUNT = 2
FAILURE_RATE = 0.05
_MODEL_ID = "gpt-4.1"
REPLY_TEXT = "Done."
_STREAM_RESPONSE_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
JSON_RESPONSE_HEAD_TEMPLATE = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
_OVERLOADED_BODY = b'{"error": {"message": "The server is overloaded.", "type": "server_error"}}'
_TOKEN_USAGE = {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 25}


async def serve_connection(build_response, reader, writer):
    """Serve each request. `build_response(body)` returns the response bytes and a keep-alive flag."""
    with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        is_keep_alive = True
        while is_keep_alive:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
            response, is_keep_alive = build_response(body)
            writer.write(response)
    writer.close()


async def start_server(build_response):
    """Return a listener on loopback, and its base URL."""
    listener = await asyncio.start_server(
        partial(serve_connection, build_response), "127.0.0.1", 0, backlog=4096
    )
    return listener, f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"


class UnreliableServer:
    """A Chat Completions server. An injected failure depends only on the run, step and attempt indexes."""

    def __init__(self, step_count):
        self._step_count = step_count
        self.attempt_counts = Counter()

    def build_response(self, body):
        """Return the bytes to send, and whether to keep the connection open."""
        run_index, step_index = int(re.search(rb"RUN#(\d+)", body)[1]), body.count(RESULT_MARKER.encode())
        self.attempt_counts[run_index, step_index] += 1
        random_value = random.Random(
            f"{run_index}/{step_index}/{self.attempt_counts[run_index, step_index]}"
        ).random()
        if random_value < FAILURE_RATE:
            return JSON_RESPONSE_HEAD_TEMPLATE % (
                b"503 Service Unavailable",
                len(_OVERLOADED_BODY),
            ) + _OVERLOADED_BODY, True
        is_last_step = step_index == self._step_count - 1
        function = {"name": "record_step", "arguments": json.dumps({"run": run_index, "step": step_index})}
        tool_call = {"index": 0, "id": f"call_{step_index}", "type": "function", "function": function}
        text_fields = {"role": "assistant", "content": REPLY_TEXT if is_last_step else "Next step."}
        tool_call_fields, finish_reason = (
            ({}, "stop") if is_last_step else ({"tool_calls": [tool_call]}, "tool_calls")
        )
        if json.loads(body).get("stream"):
            first_chunk = _encode_http_chunk(_encode_sse_event(delta=text_fields))
            remaining_events = _encode_sse_event(delta=tool_call_fields) + _encode_sse_event(
                delta={}, finish_reason=finish_reason
            )
            first_part, second_part = (
                _STREAM_RESPONSE_HEAD + first_chunk,
                _encode_http_chunk(remaining_events + b"data: [DONE]\n\n") + b"0\r\n\r\n",
            )
        else:
            response_body = encode_completion(
                "chat.completion", message=text_fields | tool_call_fields, finish_reason=finish_reason
            )
            split_index = len(response_body) // 2
            first_part, second_part = (
                JSON_RESPONSE_HEAD_TEMPLATE % (b"200 OK", len(response_body)) + response_body[:split_index],
                response_body[split_index:],
            )
        return (first_part, False) if random_value < 2 * FAILURE_RATE else (first_part + second_part, True)


def encode_completion(object_type, **choice):
    usage = {"usage": _TOKEN_USAGE} if "finish_reason" in choice else {}
    envelope = {"id": "chatcmpl-1", "object": object_type, "created": 1, "model": _MODEL_ID}
    return json.dumps({**envelope, "choices": [{"index": 0, **choice}], **usage}).encode()


def _encode_sse_event(**choice):
    return b"data: %b\n\n" % encode_completion("chat.completion.chunk", **choice)


def _encode_http_chunk(payload):
    return b"%x\r\n%b\r\n" % (len(payload), payload)


def create_modelport_agent(url, tool, step_count, is_streaming, retry_count=DEFAULT_RETRY_COUNT):
    import modelport as mp

    provider_config = {"options": {"baseURL": url, "apiKey": API_KEY}, "models": {_MODEL_ID: {}}}
    llm = mp.AsyncLLM(
        mp.layers.isolated({"provider": {"local": provider_config}}), model=f"local/{_MODEL_ID}"
    )

    async def run_agent(prompt):
        request = mp.Request(prompt, tools=[tool], retries=retry_count)
        if not is_streaming:
            return mp.unwrap(await llm.run(request, step_count)).reply.text
        async with llm.stream(request, step_count, restart=True) as stream:
            async for _ in stream:
                pass
            return mp.unwrap(await stream.result()).text

    return run_agent


def create_litellm_agent(url, tool, step_count, is_streaming, retry_count=DEFAULT_RETRY_COUNT):
    import litellm

    parameters = {"model": f"openai/{_MODEL_ID}", "api_base": url, "api_key": API_KEY}
    router = litellm.Router(
        [{"model_name": _MODEL_ID, "litellm_params": parameters}], num_retries=retry_count
    )
    schema = {"type": "object", "properties": {"run": {"type": "integer"}, "step": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": tool.__name__, "parameters": schema}}]

    async def run_agent(prompt):
        messages = [{"role": "user", "content": prompt}]
        for _ in range(step_count):
            response = await router.acompletion(_MODEL_ID, messages, stream=is_streaming, tools=tools)
            if is_streaming:
                response = litellm.stream_chunk_builder([chunk async for chunk in response])
            message = response.choices[0].message
            if not message.tool_calls:
                break
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                result = await tool(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return message.content

    return run_agent


def create_pydantic_agent(url, tool, _step_count, is_streaming, retry_count=DEFAULT_RETRY_COUNT):
    from openai import AsyncOpenAI
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(
        openai_client=AsyncOpenAI(base_url=url, api_key=API_KEY, max_retries=retry_count)
    )
    agent = Agent(OpenAIChatModel(_MODEL_ID, provider=provider), tools=[tool], retries=retry_count)

    async def consume_events(_context, events):
        async for _ in events:
            pass

    async def run_agent(prompt):
        return (await agent.run(prompt, event_stream_handler=consume_events if is_streaming else None)).output

    return run_agent


AGENT_FACTORIES = {
    "modelport": create_modelport_agent,
    "litellm": create_litellm_agent,
    "pydantic-ai": create_pydantic_agent,
}


async def measure_agent_runs(library, is_streaming, run_count, step_count):
    """Return the counts of successful runs, requests, repeated tool executions and errors by type."""
    server, execution_counts = UnreliableServer(step_count), Counter()

    async def record_step(run: int, step: int) -> str:
        """Record that a step was reached."""
        execution_counts[run, step] += 1
        return RESULT_MARKER

    listener, url = await start_server(server.build_response)
    run_agent = AGENT_FACTORIES[library](url, record_step, step_count, is_streaming)
    semaphore = asyncio.Semaphore(50)

    async def run_agent_with_semaphore(run_index):
        async with semaphore:
            return await run_agent(f"RUN#{run_index}")

    outcomes = await asyncio.gather(*map(run_agent_with_semaphore, range(run_count)), return_exceptions=True)
    listener.close()
    return {
        "finished": outcomes.count(REPLY_TEXT),
        "requests": server.attempt_counts.total(),
        "repeated_tools": execution_counts.total() - len(execution_counts),
        "errors": Counter(type(outcome).__name__ for outcome in outcomes if outcome != REPLY_TEXT),
    }


def run_cases(module_name, measure_case, cases):
    """Print a JSON line for each library and case. In a worker process, run `measure_case` for its job."""
    if sys.argv[1:] and sys.argv[1].startswith("{"):
        restrict_to_loopback()
        job = read_job()
        del job["server_url"]  # The shared server injects no failures.
        report_measurement(**asyncio.run(measure_case(**job)))
        return
    from .comparison.entries import LIBRARY_ENTRIES
    from .runner import add_environment_option, open_runner

    parser = argparse.ArgumentParser(f"python -m {module_name}")
    parser.add_argument("--libraries", nargs="+", choices=AGENT_FACTORIES, default=list(AGENT_FACTORIES))
    add_environment_option(parser)
    options = parser.parse_args()
    with open_runner(options.use_current_environment) as runner, ThreadPoolExecutor(2) as pool:
        environments = {
            name: runner.build_environment(name, LIBRARY_ENTRIES[name].packages) for name in options.libraries
        }
        jobs = [{"library": name, **case} for case in cases for name in environments]
        results = pool.map(
            lambda job: runner.run_worker(environments[job["library"]], module_name, **job), jobs
        )
        for job, measurements in zip(jobs, results, strict=True):
            for measurement in measurements:
                print(json.dumps(job | measurement), flush=True)


if __name__ == "__main__":
    run_cases(
        __spec__.name,
        measure_agent_runs,
        [
            {"is_streaming": is_streaming, "run_count": 200, "step_count": 20}
            for is_streaming in (True, False)
        ],
    )
