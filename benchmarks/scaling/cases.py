"""Large inputs. A case accepts a size and returns the function to time, which checks its own result.

Each timing uses a new client and new records, so all caches are cold. If the function returns a duration
in seconds, that is reported instead of its CPU time.
"""

import asyncio
import os
from dataclasses import dataclass
from functools import cache
from inspect import isawaitable
from time import perf_counter

import msgspec

import modelport as mp
from modelport.adapters.catalog.sources import load_bundled_catalog

from .. import conversation
from ..comparison.libraries.modelport_library import MessageBuilder
from ..comparison.workloads import check_replies
from ..constants import RESULT_MARKER

_MESSAGE_BUILDER = MessageBuilder()
_DELTA_COUNT = 10


async def _unwrap_result(result):
    return mp.unwrap(await result if isawaitable(result) else result)


def _check_case_result(is_expected_result):
    if not is_expected_result:
        raise ValueError("The benchmark case returned an unexpected result.")


def build_history(turn_count):
    """Return a question followed by `turn_count` tool turns."""
    turn_messages = (
        message
        for index in range(turn_count)
        for message in _MESSAGE_BUILDER.build_turn(conversation.build_turn(index))
    )
    return [mp.user(conversation.USER_PROMPT), *turn_messages]


def _build_tools(tool_count):
    return [_MESSAGE_BUILDER.build_tool(conversation.build_tool_spec(index)) for index in range(tool_count)]


async def _create_warm_client(context, script_name, **sizes):
    """Return a client that has resolved its model, since that fixed cost would lower the growth ratio."""
    library, prompt = context.create_client(script_name, **sizes)
    await _unwrap_result(library.client.prepare(prompt))
    return library, prompt


async def _prepare_request(context, request, **sizes):
    library, _ = await _create_warm_client(context, "text", delta_count=_DELTA_COUNT, **sizes)

    async def run_case():
        _check_case_result((await _unwrap_result(library.client.generate(request))).finish == "stop")

    return run_case


async def prepare_arguments(context, path_length):
    library, prompt = await _create_warm_client(context, "arguments", path_length=path_length)

    async def run_case():
        reply = await _unwrap_result(library.client.generate(mp.Request(prompt, tools=_build_tools(1))))
        _check_case_result(len(reply.tool_calls[0].input["path"]) == path_length)

    return run_case


async def prepare_attachments(context, size_bytes):
    """Return a case that sends `size_bytes` as eight images, because providers limit the size of each."""
    images = [mp.File(b"\x89PNG\r\n\x1a\n" + os.urandom(size_bytes // 8), "image/png") for _ in range(8)]
    return await _prepare_request(context, mp.Request([mp.user("Compare these.", *images)]))


async def prepare_event_loop_stall(context, size_bytes):
    """Return a case that measures the longest event loop stall while a call sends a file of `size_bytes`."""
    document = mp.File(b"%PDF-1.4\n" + os.urandom(size_bytes), "application/pdf")
    send_request = await _prepare_request(context, mp.Request([mp.user("Summarize this.", document)]))

    async def run_case():
        task, max_interval_s = asyncio.create_task(send_request()), 0.0
        while not task.done():
            started_at = perf_counter()
            await asyncio.sleep(0.001)
            max_interval_s = max(max_interval_s, perf_counter() - started_at)
        task.result()
        return max_interval_s

    return run_case


async def prepare_tools(context, tool_count):
    return await _prepare_request(
        context, mp.Request("Hello", tools=_build_tools(tool_count)), tool_count=tool_count
    )


async def prepare_turns(context, turn_count):
    return await _prepare_request(
        context,
        mp.Request(build_history(turn_count), tools=_build_tools(conversation.TOOL_COUNT)),
        turn_count=turn_count,
    )


async def prepare_loop(context, step_count):
    library, prompt = await _create_warm_client(context, "loop", step_count=step_count)

    def read_file(path: str) -> str:
        """Read a file."""
        return f"{RESULT_MARKER} {path}\n" + "total = add_tax(row)\n" * 30

    async def run_case():
        run = await _unwrap_result(library.client.run(mp.Request(prompt, tools=[read_file]), step_count))
        _check_case_result(len(run.messages) == 2 * step_count and run.stopped is None)

    return run_case


@dataclass
class OutputRow:
    name: str
    price: float
    tags: list[str]


@dataclass
class OutputTable:
    rows: list[OutputRow]


async def prepare_structured_output(context, row_count):
    library, prompt = await _create_warm_client(context, "rows", row_count=row_count)

    async def run_case():
        reply = await _unwrap_result(library.client.generate(mp.Request(prompt, output=OutputTable)))
        _check_case_result(len(reply.output.rows) == row_count)

    return run_case


async def prepare_dumps(_context, turn_count):
    messages = build_history(turn_count)

    async def run_case():
        _check_case_result(mp.dumps(messages).count(RESULT_MARKER) == turn_count)

    return run_case


async def prepare_loads(_context, turn_count):
    history_json = mp.dumps(build_history(turn_count))

    async def run_case():
        _check_case_result(len(mp.unwrap(mp.loads(history_json))) == 2 * turn_count + 1)

    return run_case


@cache
def build_catalog_json(copy_count=1):
    """Return the bundled snapshot in the shape of `api.json`, with `copy_count` copies of each provider."""

    def omit_none_values(value):
        if isinstance(value, dict):
            return {key: omit_none_values(child) for key, child in value.items() if child is not None}
        return value

    catalog = load_bundled_catalog()
    entries = {
        name: omit_none_values(
            {**msgspec.to_builtins(entry), "models": msgspec.to_builtins(catalog.models(name).decode_all())}
        )
        for name, entry in catalog.providers.items()
    }
    return {
        f"{name}{copy_index or ''}": entry
        for copy_index in range(copy_count)
        for name, entry in entries.items()
    }


def _create_client_with_all_keys(context, copy_count):
    catalog = build_catalog_json(copy_count)
    env = {name: "key" for entry in catalog.values() for name in entry["env"]}
    layer = mp.layers.isolated(env=env, catalog=catalog)
    return (mp.AsyncLLM if context.caller.is_async else mp.LLM)(layer)


async def prepare_listing(context, catalog_copy_count):
    llm = _create_client_with_all_keys(context, catalog_copy_count)

    async def run_case():
        providers = await _unwrap_result(llm.providers())
        _check_case_result(
            len([model for provider in providers.values() for model in provider.models.values()])
            > 1000 * catalog_copy_count
        )

    return run_case


async def prepare_search(context, catalog_copy_count):
    llm = _create_client_with_all_keys(context, catalog_copy_count)

    async def run_case():
        _check_case_result(
            await _unwrap_result(llm.search(mp.ModelQuery("claude", capabilities=["toolcall"])))
        )

    return run_case


async def prepare_suggestions(context, catalog_copy_count):
    llm = _create_client_with_all_keys(context, catalog_copy_count)

    async def run_case():
        try:
            await _unwrap_result(llm.model("antropic/claude-sonet-4-5"))
        except mp.ModelNotFound as error:
            _check_case_result(error.suggestions)
        else:
            _check_case_result(False)

    return run_case


async def prepare_streams(context, stream_count):
    """Return a case that opens `stream_count` streams. The server replies only once all are open."""
    library, prompt = await _create_warm_client(
        context, "paced_stream", delta_count=_DELTA_COUNT, concurrent_count=stream_count
    )

    async def run_case():
        check_replies(
            library, await context.caller.call_concurrently(library, prompt, stream_count), _DELTA_COUNT
        )

    return run_case
