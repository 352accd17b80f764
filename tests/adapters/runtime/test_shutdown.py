"""Closing a client, stream or batch, and exiting the process, while work is in progress."""

import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import modelport as mp
from modelport.testing import Call, HttpError, ScriptedModel

EXIT_SCRIPT = """
import asyncio, sys, time
import modelport as mp
from modelport.testing import Call, ScriptedModel
abort = mp.Abort()
def save_file() -> None:
    abort.abort()
    time.sleep(0.5)
    print("saved")
layer, request = ScriptedModel(Call("save_file")).layer(), mp.Request("Save.", tools=[save_file])
if sys.argv[1] == "LLM":
    mp.LLM(layer).run(request, abort=abort)
else:
    asyncio.run(mp.AsyncLLM(layer).run(request, abort=abort))
"""


def build_transaction_tool(cleanup_log, on_start):
    async def write_record() -> None:
        try:
            on_start()
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.05)
            cleanup_log.append("rollback")

    return write_record


async def raise_cancelled_error(*_arguments):
    raise asyncio.CancelledError


@pytest.mark.parametrize("client_name", ["LLM", "AsyncLLM"])
def test_exit_waits_for_a_running_sync_tool(client_name):
    command = [sys.executable, "-c", EXIT_SCRIPT, client_name]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.stdout, process.stderr) == ("saved\n", "")


def test_blocking_close_aborts_a_run_and_waits_for_tool_cleanup():
    cleanup_log, start_event = [], threading.Event()
    model = ScriptedModel(Call("write_record"), "Done.")
    request = mp.Request("Write.", tools=[build_transaction_tool(cleanup_log, start_event.set)])
    with ThreadPoolExecutor() as pool, mp.LLM(model.layer()) as llm:
        future = pool.submit(llm.run, request)
        assert start_event.wait(10)
        llm.close()
        assert cleanup_log == ["rollback"]
    assert (type(future.result().failure()), len(model.sent)) == (mp.Aborted, 1)


@pytest.mark.parametrize("should_close_stream", [False, True])
def test_async_close_aborts_the_reader_and_waits_for_tool_cleanup(should_close_stream):
    cleanup_log, start_event = [], asyncio.Event()
    model = ScriptedModel(Call("write_record"), "Done.")
    request = mp.Request("Write.", tools=[build_transaction_tool(cleanup_log, start_event.set)])

    async def close_client_during_tool():
        async with mp.AsyncLLM(model.layer()) as llm:
            stream = llm.stream(request, max_steps=3)
            reader_task = asyncio.create_task(stream.result())
            await start_event.wait()
            if should_close_stream:
                await stream.aclose()
        assert cleanup_log == ["rollback"]
        return (await reader_task).failure()

    error = asyncio.run(close_client_during_tool())
    assert (type(error), len(error.messages), len(model.sent)) == (mp.Aborted, 3, 1)


def test_close_aborts_a_retry_backoff():
    model = ScriptedModel(HttpError(503, "Unavailable.", retry_after_s=10), "Done.")
    with mp.LLM(model.layer()) as llm:
        model.clock.after(5, llm.close)
        assert (type(llm.generate("Hello").failure()), len(model.sent)) == (mp.Aborted, 1)


def test_batch_of_a_closed_client_raises_and_sends_nothing():
    model = ScriptedModel(then="Done.")
    with mp.LLM(model.layer()) as llm:
        batch = llm.map(["One.", "Two."])
    with pytest.raises(mp.Aborted, match="client was closed"):
        list(batch)
    assert not model.sent


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("permission", ["allow", "ask"])
def test_cancelled_error_from_a_tool_or_approval_is_a_tool_error(is_async, permission):
    async def fetch_page() -> None:
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    layer = ScriptedModel(Call("fetch_page"), "Done.").layer()
    request = mp.Request("Fetch.", tools=[fetch_page], permission={"fetch_page": permission})
    result = (mp.AsyncLLM if is_async else mp.LLM)(layer).run(request, approve=raise_cancelled_error)
    run = mp.unwrap(asyncio.run(result) if is_async else result)
    assert run.messages[-2].is_error
    assert "raised CancelledError" in run.messages[-2].text


def test_cancelled_error_from_the_input_is_raised_after_the_results():
    async def generate_prompts():
        yield "One."
        await raise_cancelled_error()

    async def read_batch():
        batch = mp.AsyncLLM(ScriptedModel("Done.").layer()).map(generate_prompts())
        assert mp.unwrap(await anext(batch)).text == "Done."
        with pytest.raises(mp.ModelportError, match="raised CancelledError"):
            await anext(batch)

    asyncio.run(read_batch())


def test_garbage_collected_streams_and_batches_unsubscribe_from_a_shared_abort():
    abort = mp.Abort()

    async def abandon_stream_and_batch():
        async with mp.AsyncLLM(ScriptedModel(then="Done.").layer()) as llm:
            await anext(llm.stream("Hello", abort=abort))
            await anext(llm.map(["One.", "Two."], abort=abort))
            gc.collect()
            return len(abort._listeners)

    assert asyncio.run(abandon_stream_and_batch()) == 0


def test_retry_after_above_the_total_wait_limit_does_not_pause_a_batch():
    model = ScriptedModel(HttpError(503, "Unavailable.", retry_after_s=3600), then="Done.")
    results = list(mp.LLM(model.layer()).map(["One.", "Two."], concurrency=1))
    assert (list(map(mp.is_successful, results)), model.clock.monotonic()) == ([False, True], 0)
