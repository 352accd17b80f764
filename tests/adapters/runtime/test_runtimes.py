import asyncio
import contextvars
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from modelport.adapters.runtime.tasks import TaskRuntime
from modelport.adapters.runtime.threads import ThreadRuntime
from modelport.adapters.runtime.workers import run_sync
from modelport.effects.abort import Abort
from tests.support.server import wait_until

USER_CONTEXT_VARIABLE = contextvars.ContextVar("user", default=None)


@pytest.fixture(params=[ThreadRuntime, TaskRuntime])
def runtime(request):
    runtime = request.param()
    yield runtime
    run_coroutine(runtime, runtime.aclose())


def run_coroutine(runtime, coroutine):
    return (run_sync if isinstance(runtime, ThreadRuntime) else asyncio.run)(coroutine)


async def get_user_async(suffix=""):
    await asyncio.sleep(0)
    return USER_CONTEXT_VARIABLE.get() + suffix


def test_run_sync_rejects_suspending_coroutine():
    with pytest.raises(RuntimeError, match="AsyncLLM"):
        run_sync(asyncio.sleep(0))


def test_all_function_kinds_run_in_caller_context(runtime):
    functions = [
        get_user_async,
        lambda suffix: USER_CONTEXT_VARIABLE.get() + suffix,
        lambda suffix: get_user_async(suffix),
    ]

    async def run_scenario():
        USER_CONTEXT_VARIABLE.set("me")
        return await runtime.gather_results(
            [partial(runtime.call_function, function, suffix="!") for function in functions]
        )

    assert contextvars.copy_context().run(run_coroutine, runtime, run_scenario()) == ["me!"] * 3


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_exception_propagates_to_caller(runtime, error):
    def raise_error():
        raise error

    async def raise_error_async():
        raise_error()

    for function in (raise_error, raise_error_async):
        with pytest.raises(error):
            run_coroutine(runtime, runtime.call_function(function))


def test_blocking_functions_run_concurrently(runtime):
    barrier = threading.Barrier(20, timeout=10)
    assert sorted(
        run_coroutine(runtime, runtime.gather_results([partial(runtime.call_function, barrier.wait)] * 20))
    ) == list(range(20))


def test_nested_job_groups_complete_without_deadlock(runtime):
    async def count_leaves(depth):
        return (
            sum(await runtime.gather_results([partial(count_leaves, depth - 1)] * (40 if depth == 2 else 3)))
            if depth
            else 1
        )

    assert run_coroutine(runtime, count_leaves(2)) == 120


def test_group_respects_limit_and_returns_all_results(runtime):
    running_job_indexes, concurrency_samples = set(), []

    async def run_job(job_index):
        running_job_indexes.add(job_index)
        await runtime.wait(0.01)
        concurrency_samples.append(len(running_job_indexes))
        running_job_indexes.remove(job_index)
        return job_index

    async def run_scenario():
        job_group, results = runtime.create_job_group(3), []
        for job_index in range(12):
            job_group.start_job(partial(run_job, job_index))
        while len(results) < 12:
            results += await job_group.wait_for_job()
        return sorted(results)

    assert run_coroutine(runtime, run_scenario()) == list(range(12))
    assert 1 < max(concurrency_samples) <= 3


def test_group_wait_ends_on_timeout_or_abort_and_close_drops_pending_jobs(runtime):
    abort, start_markers = Abort(), []

    async def run_job():
        start_markers.append(1)
        await runtime.wait(0.2)

    async def run_scenario():
        job_group = runtime.create_job_group(1)
        job_group.start_job(run_job)
        job_group.start_job(run_job)
        timeout_results = await job_group.wait_for_job(timeout_s=0.01)
        abort.abort()
        abort_results = await job_group.wait_for_job(abort)
        await job_group.aclose()
        await runtime.wait(0.25)
        return timeout_results, abort_results

    assert (run_coroutine(runtime, run_scenario()), start_markers) == (([], []), [1])


def test_cross_thread_abort_interrupts_wait(runtime):
    abort = Abort()
    threading.Timer(0.01, abort.abort).start()
    run_coroutine(runtime, runtime.wait(3600, abort))
    assert abort.aborted


def test_lock_is_exclusive_across_jobs_threads_and_loops(runtime):
    lock, counter = runtime.create_lock(), [0]

    async def increment_counter():
        async with lock:
            previous_count = counter[0]
            await runtime.wait(0.001)
            counter[0] = previous_count + 1

    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda _: run_coroutine(runtime, runtime.gather_results([increment_counter] * 5)), range(4)
            )
        )
    assert counter == [20]


def test_sync_runtime_runs_nested_async_tools_inside_running_loop():
    runtime = ThreadRuntime()

    async def count_leaf_calls(depth):
        await asyncio.sleep(0)
        return (
            sum(
                run_sync(
                    runtime.gather_results([partial(runtime.call_function, count_leaf_calls, depth - 1)] * 2)
                )
            )
            if depth
            else 1
        )

    assert asyncio.run(count_leaf_calls(3)) == 8


def test_async_tools_share_event_loop_closed_with_runtime():
    async def get_current_loop():
        return asyncio.get_running_loop()

    runtime = ThreadRuntime()
    first_loop, second_loop = (run_sync(runtime.call_function(get_current_loop)) for _ in range(2))
    assert first_loop is second_loop
    run_sync(runtime.aclose())
    assert wait_until(first_loop.is_closed)


BLOCKED_WORKERS_SCRIPT = """
import asyncio, time
from modelport.adapters.runtime import tasks, threads, workers

runtime = threads.ThreadRuntime()
group = runtime.create_job_group(2)
group.start_job(lambda: runtime.call_function(time.sleep, 600))
group.start_job(lambda: runtime.call_function(asyncio.sleep, 600))
print(workers.run_sync(group.wait_for_job(timeout_s=0.05)))
try:
    asyncio.run(asyncio.wait_for(tasks.TaskRuntime().call_function(time.sleep, 600), 0.01))
except TimeoutError:
    print("timed-out")
"""


def test_blocked_workers_do_not_delay_exit():
    process = subprocess.run(
        [sys.executable, "-c", BLOCKED_WORKERS_SCRIPT], capture_output=True, text=True, timeout=30
    )
    assert (process.stdout.split(), process.stderr) == (["[]", "timed-out"], "")
