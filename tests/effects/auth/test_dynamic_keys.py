import asyncio
import json
import shlex
from datetime import timedelta
from itertools import count

import httpx
import pytest
from attrs import evolve

import modelport as mp
from modelport.adapters.system import SubprocessRunner
from modelport.testing import FakeClock
from tests.support.calls import CALL_FUNCTIONS, make_custom_layer, make_stream_response
from tests.support.oauth import get_reply_text
from tests.support.streams import openai_chat

RATE_LIMIT_RESPONSE = (429, {"error": {"message": "Rate limit reached for requests per min."}})
QUOTA_EXHAUSTED_RESPONSE = (
    429,
    {"error": {"message": "You exceeded your current quota.", "code": "insufficient_quota"}},
)


class FakeProvider(httpx.MockTransport):
    """A provider that records each key, and rejects those in `rejections_by_key` (status, body)."""

    def __init__(self, **rejections_by_key):
        super().__init__(self._handle_request)
        self.rejections_by_key = rejections_by_key
        self.received_keys = []
        self.clock = FakeClock()

    def _handle_request(self, request):
        self.received_keys.append(key := request.headers["authorization"].removeprefix("Bearer "))
        if key in self.rejections_by_key:
            return httpx.Response(self.rejections_by_key[key][0], json=self.rejections_by_key[key][1])
        return make_stream_response(*openai_chat.encode_reply(text=["Hi"]))

    def make_layer(self, key):
        return evolve(make_custom_layer(transport=self, apiKey=key), clock=self.clock)


def make_key_function(lifetime=None):
    counter = count()
    return lambda: f"k{next(counter)}" if lifetime is None else (f"k{next(counter)}", lifetime)


def test_key_function_without_ttl_is_called_per_request():
    provider = FakeProvider()
    with mp.LLM(provider.make_layer(make_key_function())) as llm:
        get_reply_text(llm), get_reply_text(llm)
    assert provider.received_keys == ["k0", "k1"]


@pytest.mark.parametrize("lifetime", [100, timedelta(seconds=100)])
def test_key_with_ttl_is_cached_until_expiry_or_rejection(lifetime):
    provider = FakeProvider(k1=(401, {}))
    with mp.LLM(provider.make_layer(make_key_function(lifetime))) as llm:
        for elapsed_s in (0, 70, 90, 90):
            provider.clock.advance_to(elapsed_s)
            assert get_reply_text(llm) == "Hi"
    assert provider.received_keys == ["k0", "k0", "k1", "k2", "k2"]


def test_concurrent_tasks_call_async_key_function_once():
    provider, generate_key = FakeProvider(), make_key_function(100)

    async def get_key():
        await asyncio.sleep(0.01)
        return generate_key()

    async def generate_concurrently():
        async with mp.AsyncLLM(provider.make_layer(get_key)) as llm:
            await asyncio.gather(*map(llm.generate, "abcde"))

    asyncio.run(generate_concurrently())
    assert provider.received_keys == ["k0"] * 5


@pytest.mark.parametrize("function_result", [None, "", "a\nb", ("k", "invalid"), (None, 5), 7])
def test_invalid_key_function_result_sends_no_request(function_result):
    provider = FakeProvider()
    with mp.LLM(provider.make_layer(lambda: function_result)) as llm:
        assert "`apiKey` function of 'custom' returned" in str(llm.generate("Hi").failure())
    assert provider.received_keys == []


@pytest.mark.parametrize(
    ("format_output", "cache_lifetime_s"),
    [
        (lambda key, now: f"\ufeff{key}\r\n", 50),
        (lambda key, now: json.dumps({"access_token": key, "expires_in": 1000}), 1000),
        (lambda key, now: json.dumps({"token": key, "expires_at": (now + 1000) * 1000}), 1000),
        (lambda key, now: json.dumps({"key": key, "expires_at": "2999-01-01T00:00:00Z"}), None),
    ],
)
def test_key_command_reruns_on_expiry(tmp_path, format_output, cache_lifetime_s):
    provider, key_path = FakeProvider(), tmp_path / "a key; $HOME"
    with mp.LLM(provider.make_layer({"command": f"cat {shlex.quote(str(key_path))}", "ttl": 50_000})) as llm:
        for key, lifetime_fraction in [("k0", 0), ("k1", 0.5), ("k2", 0.9)]:
            provider.clock.advance_to(lifetime_fraction * (cache_lifetime_s or 1e6))
            key_path.write_text(format_output(key, provider.clock.time()))
            get_reply_text(llm)
    assert provider.received_keys == ["k0", "k0", "k2" if cache_lifetime_s else "k0"]


@pytest.mark.parametrize(
    ("key_config", "error_type", "expected_message"),
    [
        ({"command": ["no-such-program"]}, mp.AuthError, "could not be started (No such file"),
        ({"command": ["sh", "-c", "exit 3"]}, mp.AuthError, "ended with status 3"),
        ({"command": ["true"]}, mp.AuthError, "returned no key"),
        ({"command": ["echo", "{oops"]}, mp.AuthError, "printed invalid JSON"),
        ({"command": ["yes"]}, mp.AuthError, "printed more than 1 MB"),
        ({"command": "echo 'a"}, mp.InitError, "unclosed quote"),
        ({"command": []}, mp.InitError, 'requires a "command"'),
        ({"command": "true", "ttl": -1}, mp.InitError, '"ttl" in milliseconds'),
        ({"command": "true", "tll": 1}, mp.InitError, "has the key 'tll'"),
    ],
)
def test_invalid_key_command_returns_typed_error(key_config, error_type, expected_message):
    with mp.LLM(FakeProvider().make_layer(key_config)) as llm:
        error = llm.generate("Hi").failure()
    assert isinstance(error, error_type) and expected_message in str(error)


def test_key_command_times_out():
    assert SubprocessRunner({}).output(["sleep", "30"], 0.05).failure() == "did not finish in 0.05 s"


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
def test_rotation_skips_limited_exhausted_and_revoked_keys_without_sleep(call_client):
    provider = FakeProvider(a=RATE_LIMIT_RESPONSE, b=QUOTA_EXHAUSTED_RESPONSE, c=(401, {}))
    assert mp.unwrap(call_client(provider.make_layer(["a", "b", "c", "d"]))[1]).text == "Hi"
    assert (provider.received_keys, provider.clock.sleeps) == (["a", "b", "c", "d"], [])


def test_rotation_retains_valid_key_and_reuses_key_after_cooldown():
    provider = FakeProvider(a=QUOTA_EXHAUSTED_RESPONSE, b=RATE_LIMIT_RESPONSE)
    with mp.LLM(provider.make_layer(["a", "b", "c"])) as llm:
        get_reply_text(llm), get_reply_text(llm)
        provider.rejections_by_key = {"a": QUOTA_EXHAUSTED_RESPONSE, "c": RATE_LIMIT_RESPONSE}
        provider.clock.advance_to(120)
        get_reply_text(llm)
    assert provider.received_keys == ["a", "b", "c", "c", "c", "b"]


def test_concurrent_failures_start_cooldown_only_for_sent_key():
    provider = FakeProvider(a=RATE_LIMIT_RESPONSE)

    async def send_delayed_response(request):
        await asyncio.sleep(0.01)
        return provider.handler(request)

    async def generate_concurrently():
        async with mp.AsyncLLM(
            evolve(provider.make_layer(["a", "b", "c"]), transport=httpx.MockTransport(send_delayed_response))
        ) as llm:
            await asyncio.gather(*map(llm.generate, "xyz"))

    asyncio.run(generate_concurrently())
    assert provider.received_keys == ["a"] * 3 + ["b"] * 3


@pytest.mark.parametrize(
    ("rejection", "expected_request_count", "expected_sleep_count"),
    [(RATE_LIMIT_RESPONSE, 4, 2), (QUOTA_EXHAUSTED_RESPONSE, 2, 0), ((400, {}), 1, 0)],
)
def test_retry_policy_applies_when_all_keys_fail(rejection, expected_request_count, expected_sleep_count):
    provider = FakeProvider(a=rejection, b=rejection)
    with mp.LLM(provider.make_layer(["a", "b"])) as llm:
        assert llm.generate("Hi").failure().status == rejection[0]
    assert (len(provider.received_keys), len(provider.clock.sleeps)) == (
        expected_request_count,
        expected_sleep_count,
    )


def test_key_list_accepts_commands_functions_and_strings():
    provider = FakeProvider(k0=RATE_LIMIT_RESPONSE)
    with mp.LLM(provider.make_layer([{"command": "false"}, make_key_function(100), "plain"])) as llm:
        assert get_reply_text(llm) == "Hi"
    assert provider.received_keys == ["k0", "plain"]


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
def test_single_call_skips_all_revoked_keys(call_client):
    provider = FakeProvider(**dict.fromkeys(["a", "b", "k0", "k1"], (401, {})))
    assert (
        mp.unwrap(call_client(provider.make_layer(["a", "b", make_key_function(900), "backup"]))[1]).text
        == "Hi"
    )
    assert provider.received_keys == ["a", "b", "k0", "k1", "backup"]


def test_each_revoked_key_is_sent_once():
    provider = FakeProvider(**dict.fromkeys("abc", (401, {})))
    assert mp.LLM(provider.make_layer(list("abc"))).generate("Hi").failure().status == 401
    assert provider.received_keys == list("abc")


def test_stale_key_rejection_does_not_start_backup_key_cooldown():
    provider = FakeProvider(
        k0=QUOTA_EXHAUSTED_RESPONSE, k1=QUOTA_EXHAUSTED_RESPONSE, k2=QUOTA_EXHAUSTED_RESPONSE
    )

    async def send_delayed_response(request):
        await asyncio.sleep(0.05)
        return provider.handler(request)

    async def generate_concurrently():
        layer = evolve(
            provider.make_layer([make_key_function(), "backup"]),
            transport=httpx.MockTransport(send_delayed_response),
        )
        async with mp.AsyncLLM(layer) as llm:
            return await asyncio.gather(*map(llm.generate, "xyz"))

    assert [mp.unwrap(result).text for result in asyncio.run(generate_concurrently())] == ["Hi"] * 3
