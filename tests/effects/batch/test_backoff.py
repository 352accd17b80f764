import threading
import time
from collections import Counter

import attrs
import httpx
import pytest

import modelport as mp
from modelport.testing import FakeClock
from tests.support.batches import (
    MAP_FUNCTIONS,
    echo_prompt,
    get_prompt,
    get_text_or_error_kind,
    make_server_layer,
    map_async,
)
from tests.support.calls import make_custom_layer, make_stream_response
from tests.support.server import Server, respond_with_body, wait_until
from tests.support.turns import FINAL_TURN

parametrize_map_functions = pytest.mark.parametrize("run_batch", MAP_FUNCTIONS)


def respond_with_rate_limit(retry_after_ms=None, message="Rate limit reached."):
    return respond_with_body(
        {"error": {"message": message}},
        429,
        {} if retry_after_ms is None else {"retry-after-ms": retry_after_ms},
    )


@parametrize_map_functions
def test_concurrency_adapts_to_rate_limit_without_losing_items(run_batch):
    semaphore = threading.Semaphore(3)

    def handle_request(exchange):
        if not semaphore.acquire(blocking=False):
            return respond_with_rate_limit(20)(exchange)
        time.sleep(0.03)
        semaphore.release()
        return echo_prompt(exchange)

    prompts = list(map(str, range(60)))
    with Server(handle_request) as server:
        assert [
            get_text_or_error_kind(result)
            for result in run_batch(make_server_layer(server), prompts, concurrency=24)
        ] == prompts
    assert len(server.requests) < 60 + 24 + 15


@parametrize_map_functions
def test_retry_after_pauses_all_workers_and_rejected_item_retries_first(run_batch):
    received_requests, barrier = [], threading.Barrier(4)

    def handle_request(exchange):
        received_requests.append((time.monotonic(), get_prompt(exchange)))
        if len(received_requests) <= 4:
            barrier.wait(10)
            if get_prompt(exchange) == "2":
                return respond_with_rate_limit(600)(exchange)
            time.sleep(0.3)
        else:
            # The two requests that the halved concurrency limit allows may arrive in either order.
            wait_until(lambda: len(received_requests) >= 6)
        return echo_prompt(exchange)

    with Server(handle_request) as server:
        assert all(
            map(mp.is_successful, run_batch(make_server_layer(server), map(str, range(8)), concurrency=4))
        )
    assert received_requests[4][0] - received_requests[3][0] >= 0.6
    assert "2" in (received_requests[4][1], received_requests[5][1])


@parametrize_map_functions
def test_concurrency_recovers_after_rate_limit(run_batch):
    barrier = threading.Barrier(4)

    def handle_request(exchange):
        if int(get_prompt(exchange)) >= 40:
            barrier.wait(10)
        echo_prompt(exchange)

    with Server(*[respond_with_rate_limit(1)] * 2, handle_request) as server:
        assert all(
            map(mp.is_successful, run_batch(make_server_layer(server), map(str, range(44)), concurrency=4))
        )


@parametrize_map_functions
@pytest.mark.parametrize("retries", [0, 2])
def test_item_attempts_are_bounded_by_retries(run_batch, retries):
    with Server(respond_with_rate_limit(1)) as server:
        results = run_batch(
            make_server_layer(server), [mp.Request(text, retries=retries) for text in "abcde"]
        )
    assert [result.failure().status for result in results] == [429] * 5
    assert Counter(map(get_prompt, server.requests)) == dict.fromkeys("abcde", retries + 1)


@pytest.mark.parametrize("initial_request_count", [0, 40])
@pytest.mark.parametrize("concurrency", [32, 8, 4, 3, 2, 1])
def test_batch_recovers_from_rate_limit_without_retry_after(concurrency, initial_request_count):
    """Use tasks and no socket, so that the fake clock never advances during a request."""
    clock, request_counts = FakeClock(), Counter({0: initial_request_count})

    async def enforce_request_limit(_request):
        request_counts[minute := clock.monotonic() // 60] += 1
        return (
            make_stream_response(FINAL_TURN) if request_counts[minute] <= 40 else httpx.Response(429, json={})
        )

    layer = attrs.evolve(make_custom_layer(transport=httpx.MockTransport(enforce_request_limit)), clock=clock)
    results = map_async(layer, map(str, range(200)), concurrency=concurrency)
    assert sum(not mp.is_successful(result) for result in results) == 0


@parametrize_map_functions
def test_exhausted_quota_fails_items_without_backoff(run_batch):
    clock = FakeClock()
    with Server(
        respond_with_rate_limit(message="You exceeded your current quota, check your billing.")
    ) as server:
        results = run_batch(attrs.evolve(make_server_layer(server), clock=clock), list("abcd"))
    assert all(mp.is_spent_quota(result.failure()) for result in results)
    assert (len(server.requests), clock.monotonic()) == (4, 0)


@parametrize_map_functions
def test_queue_time_is_excluded_from_item_timeout(run_batch):
    clock = FakeClock()
    with Server(respond_with_rate_limit(30_000), echo_prompt) as server:
        items = [mp.Request("a", retries=0), mp.Request("b", timeout_s=10)]
        results = run_batch(attrs.evolve(make_server_layer(server), clock=clock), items, concurrency=1)
    assert ([get_text_or_error_kind(result) for result in results], clock.monotonic()) == (
        ["api_error", "b"],
        30,
    )


def make_two_model_layer(server):
    options = {"baseURL": server.url, "apiKey": "k"}
    provider = {"protocol": "openai-chat", "options": options, "models": {"busy": {}, "free": {}}}
    return mp.layers.isolated(config={"provider": {"p": provider}}, catalog={})


@parametrize_map_functions
@pytest.mark.parametrize("fallbacks", [(), ("p/free",)])
def test_rate_limit_does_not_block_other_models_or_fallbacks(run_batch, fallbacks):
    first_request = mp.Request("a", model="p/busy", retries=0, fallbacks=fallbacks)
    second_request = attrs.evolve(first_request, model="p/busy" if fallbacks else "p/free")
    clock = FakeClock()
    with Server(
        lambda exchange: (
            respond_with_rate_limit(60_000) if exchange.json["model"] == "busy" else echo_prompt
        )(exchange)
    ) as server:
        results = run_batch(
            attrs.evolve(make_two_model_layer(server), clock=clock),
            [first_request, second_request],
            concurrency=1,
        )
    assert (get_text_or_error_kind(results[1]), clock.monotonic()) == ("a", 0)


@parametrize_map_functions
def test_abort_interrupts_backoff(run_batch):
    abort = mp.Abort()
    with Server(respond_with_rate_limit(100_000)) as server:

        def abort_after_first_request():
            wait_until(lambda: server.requests)
            time.sleep(0.1)
            abort.abort()

        threading.Thread(target=abort_after_first_request).start()
        results = run_batch(make_server_layer(server), list("abc"), concurrency=3, abort=abort)
    assert [get_text_or_error_kind(result) for result in results] == ["aborted"] * 3
