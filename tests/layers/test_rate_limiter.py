"""All calls of a client share one rate limiter."""

import asyncio
import pickle
import threading
from decimal import Decimal

import attrs
import httpx
import pytest

import modelport as mp
from modelport.domain.rate_limits import parse_quotas
from modelport.testing import FakeClock, HttpError, ScriptedModel, Stall
from tests.support.server import SSE_HEADERS, wait_until
from tests.support.streams.openai_chat import encode_reply

PRICED_MODEL_NAME = "anthropic/claude-sonnet-4-5"
REPLY_BODY = b"".join(encode_reply(text=["Done."]))
CURRENT_TIMESTAMP = 1_800_000_000


class FixedWindowServer:
    """A server that accepts `request_limit` requests per key in each 10 s window of a fake clock."""

    def __init__(self, request_limit, has_quota_headers=True):
        self.request_limit, self.has_quota_headers = request_limit, has_quota_headers
        self.clock = FakeClock()
        self.accepted_requests, self.rejection_count = [], 0

    async def handle_async_request(self, request):
        response = self.handle_request(request)
        await asyncio.sleep(0)
        return response

    def handle_request(self, request):
        window_index, elapsed_s = divmod(self.clock.monotonic(), 10)
        quota_key = (window_index, request.headers["authorization"])
        remaining_count = self.request_limit - self.accepted_requests.count(quota_key)
        if not remaining_count:
            self.rejection_count += 1
            error_body = {"error": {"message": "Rate limit reached."}}
            return httpx.Response(429, json=error_body, headers={"retry-after": str(10 - elapsed_s)})
        self.accepted_requests.append(quota_key)
        quota_headers = {
            "x-ratelimit-limit-requests": str(self.request_limit),
            "x-ratelimit-remaining-requests": str(remaining_count - 1),
            "x-ratelimit-reset-requests": f"{10 - elapsed_s}s",
        }
        return httpx.Response(
            200,
            headers=SSE_HEADERS | quota_headers if self.has_quota_headers else SSE_HEADERS,
            content=REPLY_BODY,
        )

    def make_layer(self, is_async=False, key="key-one"):
        provider = {"options": {"baseURL": "https://llm.example/v1", "apiKey": key}, "models": {"m": {}}}
        transport = httpx.MockTransport(self.handle_async_request if is_async else self.handle_request)
        layer = mp.layers.isolated({"model": "p/m", "provider": {"p": provider}}, transport=transport)
        return attrs.evolve(layer, clock=self.clock)


async def generate_concurrently(layer, call_count, warmup_count=0, **options):
    async with mp.AsyncLLM(layer, **options) as llm:
        for _ in range(warmup_count):
            mp.unwrap(await llm.generate("Hello"))
        return await asyncio.gather(*(llm.generate("Hello") for _ in range(call_count)))


def test_quota_headers_prevent_rejections_of_sequential_calls():
    server = FixedWindowServer(3)
    with mp.LLM(server.make_layer()) as llm:
        texts = [mp.unwrap(llm.generate(mp.Request("Hello", retries=0))).text for _ in range(7)]
    assert (texts, server.rejection_count, server.clock.monotonic()) == (["Done."] * 7, 0, 20)


def test_quota_headers_prevent_rejections_of_concurrent_calls():
    server = FixedWindowServer(20)
    results = asyncio.run(generate_concurrently(server.make_layer(is_async=True), 199, warmup_count=1))
    assert (sum(map(mp.is_successful, results)), server.rejection_count) == (199, 0)


@pytest.mark.parametrize("has_quota_headers", [True, False])
def test_initial_burst_succeeds_with_default_retries(has_quota_headers):
    server = FixedWindowServer(20, has_quota_headers)
    results = asyncio.run(generate_concurrently(server.make_layer(is_async=True), 200))
    assert sum(map(mp.is_successful, results)) == 200
    assert server.rejection_count < 230


def test_quota_is_tracked_per_api_key():
    server, keys = FixedWindowServer(1), iter(["key-one", "key-two", "key-one"])
    with mp.LLM(server.make_layer(key=lambda: next(keys, "key-one"))) as llm:
        for _ in range(2):
            mp.unwrap(llm.generate("Hello"))
        assert server.clock.monotonic() == 0
        mp.unwrap(llm.generate("Hello"))
    assert (server.clock.monotonic(), server.rejection_count) == (10, 0)


def test_retry_after_pauses_later_calls_and_batches_of_that_model_only():
    model = ScriptedModel(HttpError(429, "Rate limit.", retry_after_s=30), then="Done.")
    with mp.LLM(model.layer(), PRICED_MODEL_NAME) as llm:
        assert llm.generate(mp.Request("Hello", retries=0)).failure().status == 429
        mp.unwrap(llm.generate(mp.Request("Hello", model="openai/gpt-5")))
        assert model.clock.monotonic() == 0
        mp.unwrap(next(llm.map([mp.Request("Hello", timeout_s=5)])))
    assert model.clock.monotonic() == 30


def test_pause_exceeding_timeout_fails_without_request_and_falls_back():
    model = ScriptedModel(HttpError(429, "Rate limit.", retry_after_s=30), then="Done.")
    with mp.LLM(model.layer(), PRICED_MODEL_NAME) as llm:
        llm.generate(mp.Request("Hello", retries=0))
        assert isinstance(llm.generate(mp.Request("Hello", timeout_s=5)).failure(), mp.Timeout)
        reply = mp.unwrap(llm.generate(mp.Request("Hello", timeout_s=5, fallbacks=["openai/gpt-5"])))
    assert (reply.model.id, len(model.sent), model.clock.monotonic()) == ("gpt-5", 2, 0)


def test_abort_interrupts_rate_limit_wait():
    model, abort = ScriptedModel(HttpError(429, "Rate limit.", retry_after_s=30), then="Done."), mp.Abort()
    with mp.LLM(model.layer()) as llm:
        llm.generate(mp.Request("Hello", retries=0))
        model.clock.after(5, abort.abort)
        assert isinstance(llm.generate("Hello", abort=abort).failure(), mp.Aborted)
        assert (model.clock.monotonic(), len(model.sent)) == (5, 1)
        assert mp.unwrap(llm.generate("Hello")).text == "Done."


def test_queue_longer_than_the_total_wait_limit_fails_the_excess_calls():
    server = FixedWindowServer(1)
    results = asyncio.run(generate_concurrently(server.make_layer(is_async=True), 20, warmup_count=1))
    errors = [result.failure() for result in results if not mp.is_successful(result)]
    assert (len(errors), server.clock.monotonic(), server.rejection_count) == (8, 120, 0)
    assert all(mp.is_rate_limit(error) for error in errors)


def test_one_rejection_does_not_serialize_later_streams():
    model = ScriptedModel(HttpError(429, "Rate limit.", retry_after_s=1), then=["One", "Two"])
    with mp.LLM(model.layer()) as llm:
        mp.unwrap(llm.generate("Hello"))
        streams = [llm.stream("Hello") for _ in range(5)]
        assert [next(stream.text()) for stream in streams] == ["One"] * 5
    assert model.clock.sleeps == [1]


@pytest.mark.parametrize(
    ("name_template", "reset_value", "expected_reset_s"),
    [
        ("x-ratelimit-{}-tokens", "1m0.5s", 60.5),
        ("x-ratelimit-{}-requests", "20ms", 0.02),
        ("anthropic-ratelimit-requests-{}", "2027-01-15T08:00:07Z", 7),
        ("x-ratelimit-{}", str(CURRENT_TIMESTAMP + 9), 9),
        ("x-ratelimit-{}", str(CURRENT_TIMESTAMP * 1000 + 9000), 9),
        ("ratelimit-{}", "3", 3),
        ("x-ratelimit-{}-requests", "7h12m", None),
        ("x-ratelimit-{}-requests", "soon", None),
        ("x-ratelimit-{}-requests", "nan", None),
    ],
)
def test_reset_header_is_parsed_or_ignored(name_template, reset_value, expected_reset_s):
    quotas = parse_quotas(
        {name_template.format("remaining"): "0", name_template.format("reset"): reset_value},
        0,
        CURRENT_TIMESTAMP,
    )
    assert [quota.resets_at for quota in quotas.values()] == (
        [] if expected_reset_s is None else [expected_reset_s]
    )


def test_requests_per_minute_applies_across_models():
    model = ScriptedModel(then="Done.")
    with mp.LLM(model.layer(), limits=mp.ClientLimits(requests_per_minute=2)) as llm:
        for name in [PRICED_MODEL_NAME, "openai/gpt-5"] * 4:
            mp.unwrap(llm.generate(mp.Request("Hello", model=name)))
    assert model.clock.monotonic() == 180


def test_tokens_per_minute_counts_reported_usage():
    model = ScriptedModel(then=["Done.", mp.Usage(input=10, output=990)])
    with mp.LLM(model.layer(), limits=mp.ClientLimits(tokens_per_minute=2000)) as llm:
        for _ in range(3):
            mp.unwrap(llm.generate("Hello"))
    assert model.clock.sleeps == [60]


def test_concurrency_limit_blocks_call_until_stream_closes():
    model, results = ScriptedModel(["One", Stall()], "Two"), []
    with mp.LLM(model.layer(real_time=True), limits=mp.ClientLimits(concurrency=1)) as llm:
        stream = llm.stream("Hello")
        next(stream.text())
        assert isinstance(llm.generate(mp.Request("Hello", timeout_s=0.05)).failure(), mp.Timeout)
        threading.Thread(target=lambda: results.append(llm.generate("Hello")), daemon=True).start()
        assert len(model.sent) == 1
        stream.close()
        wait_until(lambda: results)
    assert mp.unwrap(results[0]).text == "Two"


def test_concurrent_calls_exceed_max_cost_by_at_most_one_reply():
    model = ScriptedModel(then=["Done.", mp.Usage(input=10, output=20_000)])  # 0.30003 USD
    options = {"model": PRICED_MODEL_NAME, "limits": mp.ClientLimits(max_cost=1)}
    results = asyncio.run(generate_concurrently(model.layer(), 50, **options))
    costs = [result.unwrap().cost for result in results if mp.is_successful(result)]
    assert (sum(costs), len(model.sent)) == (Decimal("1.20012"), 4)
    assert "`ClientLimits.max_cost` is 1 USD" in str(results[-1].failure())


def test_max_cost_rejects_model_without_price():
    with mp.LLM(FixedWindowServer(9).make_layer(), limits=mp.ClientLimits(max_cost=1)) as llm:
        assert mp.unwrap(llm.generate("Hello")).cost is None
        assert "p/m has no price" in str(llm.generate("Hello").failure())


@pytest.mark.parametrize(
    "fields",
    [{"concurrency": 0}, {"requests_per_minute": 1.5}, {"max_cost": float("nan")}, {"max_cost": "5"}],
)
def test_invalid_limit_is_rejected(fields):
    with pytest.raises(mp.InvalidRequest, match=f"`ClientLimits.{next(iter(fields))}` must be"):
        mp.ClientLimits(**fields)


def test_pickled_client_preserves_limits():
    limits = mp.ClientLimits(concurrency=3)
    assert pickle.loads(pickle.dumps(mp.LLM(mp.layers.isolated(), limits=limits))).layer.limits == limits


class FrozenClock(FakeClock):
    """A clock whose `sleep` returns only when `wakeup` is set."""

    async def sleep(self, _seconds, runtime, wakeup):
        await runtime.wait(30, wakeup)


@pytest.mark.parametrize(("clock_type", "expected_burst_size"), [(FrozenClock, 64), (FakeClock, 200)])
def test_first_burst_is_bounded_until_slow_start_ends(clock_type, expected_burst_size):
    server, pending_requests, pending_counts = FixedWindowServer(1000), set(), []
    server.clock, burst_complete_event = clock_type(), asyncio.Event()

    async def wait_for_burst_and_respond(request):
        pending_requests.add(request)
        pending_counts.append(len(pending_requests))
        if len(pending_requests) == expected_burst_size:
            asyncio.get_running_loop().call_soon(burst_complete_event.set)
        await asyncio.wait_for(burst_complete_event.wait(), 30)
        pending_requests.remove(request)
        return server.handle_request(request)

    server.handle_async_request = wait_for_burst_and_respond
    results = asyncio.run(generate_concurrently(server.make_layer(is_async=True), 200))
    assert (sum(map(mp.is_successful, results)), max(pending_counts)) == (200, expected_burst_size)
