import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from returns.result import Failure

import modelport as mp
from modelport.adapters.auth.stores import MemoryAuthStore
from modelport.testing import FakeClock
from tests.support.calls import CALL_FUNCTIONS
from tests.support.oauth import (
    OAuthServer,
    get_reply_text,
    get_store_entries,
    make_auth_store,
    run_in_child_process,
)
from tests.support.server import DISCONNECT_STEP, respond_with_body, respond_with_raw_bytes, wait_until


class SpyAuthStore(MemoryAuthStore):
    """An auth store that counts its reads and can simulate a full disk."""

    read_count = 0
    is_disk_full = False

    def entries(self):
        self.read_count += 1
        return super().entries()

    def update(self, change):
        return Failure(mp.InitError("The disk is full.")) if self.is_disk_full else super().update(change)


def get_authorization_headers(issuer):
    return [
        request.headers["authorization"]
        for request in issuer.http_server.requests
        if request.path.startswith("/v1")
    ]


def test_valid_login_is_read_once(issuer):
    store = SpyAuthStore({"corp": issuer.make_login_entry()})
    with mp.LLM(issuer.make_layer(store)) as llm:
        assert [get_reply_text(llm, model) for model in ("corp/m", "corp/other") * 3] == ["Hi"] * 6
    assert (store.read_count, issuer.grant_types) == (1, [])


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
def test_token_refreshes_before_expiry_and_preserves_other_fields(issuer, tmp_path, call_client):
    store = make_auth_store(tmp_path, corp=issuer.make_login_entry(200) | {"accountId": "7"}, other=[1])
    assert mp.unwrap(call_client(issuer.make_layer(store))[1]).text == "Hi"
    assert get_authorization_headers(issuer) == ["Bearer SECRET-access-1"]
    entries = get_store_entries(store)
    assert (entries["corp"]["refresh"], entries["corp"]["accountId"]) == ("SECRET-refresh-1", "7")
    assert entries["other"] == [1]


def test_short_lived_token_is_not_refreshed_per_call_or_client(tmp_path):
    with OAuthServer(lifetime_s=60) as issuer:
        store, clock = make_auth_store(tmp_path, corp=issuer.make_login_entry(-1)), FakeClock()
        for elapsed_s, expected_refresh_count in [(0, 1), (30, 1), (50, 2), (60, 2)]:
            clock.advance_to(elapsed_s)
            with mp.LLM(issuer.make_layer(store, clock)) as llm:
                assert (get_reply_text(llm), get_reply_text(llm), len(issuer.grant_types)) == (
                    "Hi",
                    "Hi",
                    expected_refresh_count,
                )


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
def test_http_401_triggers_one_refresh(issuer, tmp_path, call_client):
    store = make_auth_store(tmp_path, corp=issuer.make_login_entry())
    issuer.revoke_access_tokens()
    assert mp.unwrap(call_client(issuer.make_layer(store))[1]).text == "Hi"
    issuer.routes["/v1/chat/completions"] = respond_with_body({}, 401)
    assert call_client(issuer.make_layer(store))[1].failure().status == 401
    assert (len(issuer.grant_types), len(get_authorization_headers(issuer))) == (2, 4)


def test_token_rotated_by_other_client_is_reused_without_refresh(issuer, tmp_path):
    store, advanced_clock = make_auth_store(tmp_path, corp=issuer.make_login_entry()), FakeClock()
    advanced_clock.advance(3500)
    with (
        mp.LLM(issuer.make_layer(store)) as llm,
        mp.LLM(issuer.make_layer(store, advanced_clock)) as other_llm,
    ):
        assert [get_reply_text(llm), get_reply_text(other_llm), get_reply_text(llm)] == ["Hi"] * 3
    assert issuer.grant_types == ["refresh_token"]


def test_concurrent_processes_share_one_refresh(issuer, tmp_path):
    with mp.LLM(
        issuer.make_layer(make_auth_store(tmp_path / "warm-up", corp=issuer.make_login_entry(-1)))
    ) as llm:
        get_reply_text(llm)
    issuer.grant_types.clear()
    issuer.on_token_request = lambda: time.sleep(0.2)
    layer = issuer.make_layer(make_auth_store(tmp_path, corp=issuer.make_login_entry(-1)))
    (ready_read_fd, ready_write_fd), (start_read_fd, start_write_fd) = os.pipe(), os.pipe()

    def generate_after_start_signal():
        with mp.LLM(layer) as llm:
            mp.unwrap(llm.providers())
            os.write(ready_write_fd, b".")
            os.read(start_read_fd, 1)
            return get_reply_text(llm) == "Hi"

    child_pids = [run_in_child_process(generate_after_start_signal) for _ in range(16)]
    os.close(ready_write_fd)
    assert all(os.read(ready_read_fd, 1) for _ in child_pids)
    os.write(start_write_fd, b"." * 16)
    assert [os.waitpid(pid, 0)[1] for pid in child_pids] == [0] * 16
    assert issuer.grant_types == ["refresh_token"]
    for descriptor in (ready_read_fd, start_read_fd, start_write_fd):
        os.close(descriptor)


@pytest.mark.parametrize("refresh_trigger", ["expiry", "401"])
def test_threads_and_tasks_share_one_refresh(issuer, tmp_path, refresh_trigger):
    layer = issuer.make_layer(
        make_auth_store(tmp_path, corp=issuer.make_login_entry(-1 if refresh_trigger == "expiry" else 3600))
    )
    issuer.revoke_access_tokens()
    issuer.on_token_request = lambda: time.sleep(0.1)

    async def generate_concurrently():
        async with mp.AsyncLLM(layer) as llm:
            return [mp.unwrap(result).text for result in await asyncio.gather(*map(llm.generate, "abcdefgh"))]

    with mp.LLM(layer) as llm, ThreadPoolExecutor(8) as pool:
        thread_texts = pool.map(lambda model: get_reply_text(llm, model), ["corp/m", "corp/other"] * 4)
        assert [*asyncio.run(generate_concurrently()), *thread_texts] == ["Hi"] * 16
    assert issuer.grant_types == ["refresh_token"]


def test_refresh_lock_is_released_on_process_death(issuer, tmp_path):
    store = make_auth_store(tmp_path, corp=issuer.make_login_entry(-1))
    pid = run_in_child_process(lambda: (store.claim("corp"), os.kill(os.getpid(), signal.SIGKILL)))
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    with mp.LLM(issuer.make_layer(store)) as llm:
        assert get_reply_text(llm) == "Hi"


def test_cancellation_during_refresh_preserves_new_token(issuer, tmp_path):
    store = make_auth_store(tmp_path, corp=issuer.make_login_entry(-1))
    refresh_started_event, cancel_event = threading.Event(), threading.Event()
    issuer.on_token_request = lambda: (refresh_started_event.set(), cancel_event.wait(10))

    async def cancel_task_and_retry():
        async with mp.AsyncLLM(issuer.make_layer(store)) as llm:
            task = asyncio.create_task(llm.generate("Hello"))
            await asyncio.to_thread(refresh_started_event.wait, 10)
            task.cancel()
            await asyncio.wait([task])
            cancel_event.set()
            assert await asyncio.to_thread(
                wait_until, lambda: get_store_entries(store)["corp"]["expires"] > time.time() * 1e3
            )
            return mp.unwrap(await llm.generate("Hello")).text

    assert (asyncio.run(cancel_task_and_retry()), issuer.grant_types) == ("Hi", ["refresh_token"])


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
@pytest.mark.parametrize("error_type", [mp.Aborted, mp.Timeout])
def test_interrupted_call_still_saves_refreshed_token(issuer, tmp_path, call_client, error_type):
    store, abort = make_auth_store(tmp_path, corp=issuer.make_login_entry(-1)), mp.Abort()
    issuer.on_token_request = lambda: (
        time.sleep(0.7) if error_type is mp.Timeout else (abort.abort(), time.sleep(0.2))
    )
    request = mp.Request("Hello", timeout_s=0.5 if error_type is mp.Timeout else None)
    error = call_client(issuer.make_layer(store), request, abort=abort)[1].failure()
    assert type(error) is error_type and (
        error_type is mp.Aborted or "refreshing the credential" in str(error)
    )
    assert (get_store_entries(store)["corp"]["refresh"], get_authorization_headers(issuer)) == (
        "SECRET-refresh-1",
        [],
    )


@pytest.mark.parametrize(
    ("send_response", "is_retryable"),
    [
        (respond_with_body({"error": "invalid_grant"}, 400), False),
        (respond_with_body({"error": "bad_refresh_token"}), False),
        (respond_with_body({"access_token": "a\r\nb"}), False),
        (respond_with_body(b"<html>", 503), True),
        (respond_with_raw_bytes(DISCONNECT_STEP), True),
    ],
)
def test_failed_refresh_preserves_login_and_is_retried(issuer, tmp_path, send_response, is_retryable):
    store = make_auth_store(tmp_path, corp=issuer.make_login_entry(-1))
    original_bytes = store.path.read_bytes()
    issuer.routes["/oauth/token"] = send_response
    with mp.LLM(issuer.make_layer(store, FakeClock())) as llm:
        error = llm.generate("Hello").failure()
        assert (error.kind, error.retryable) == ("auth_error", is_retryable)
        assert is_retryable or "modelport auth login corp" in str(error)
        assert store.path.read_bytes() == original_bytes
        issuer.routes["/oauth/token"] = issuer.handle_token_request
        assert get_reply_text(llm) == "Hi"


def test_unexpired_token_is_used_during_token_server_outage(issuer, tmp_path):
    issuer.routes["/oauth/token"] = respond_with_body({}, 503)
    with mp.LLM(issuer.make_layer(make_auth_store(tmp_path, corp=issuer.make_login_entry(200)))) as llm:
        assert [get_reply_text(llm), get_reply_text(llm), get_reply_text(llm)] == ["Hi"] * 3
    assert [request.path for request in issuer.http_server.requests].count("/oauth/token") == 1


def test_response_without_refresh_token_preserves_stored_refresh_token(issuer, tmp_path):
    store = make_auth_store(tmp_path, corp=issuer.make_login_entry(-1))
    issuer.routes["/oauth/token"] = respond_with_body(
        {"access_token": issuer.make_login_entry()["access"], "expires_in": "3600"}
    )
    with mp.LLM(issuer.make_layer(store)) as llm:
        assert get_reply_text(llm) == "Hi"
    assert get_store_entries(store)["corp"]["refresh"] == "SECRET-refresh-0"


def test_unsaved_token_is_cached_until_store_is_writable(issuer):
    store, clock = SpyAuthStore({"corp": issuer.make_login_entry(-1)}), FakeClock()
    store.is_disk_full = True
    with mp.LLM(issuer.make_layer(store, clock)) as llm:
        assert get_reply_text(llm) == "Hi"
        clock.advance(4000)
        assert get_reply_text(llm) == "Hi"
        store.is_disk_full = False
        clock.advance(10)
        assert get_reply_text(llm) == "Hi"
    assert (len(issuer.grant_types), get_store_entries(store)["corp"]["refresh"]) == (2, "SECRET-refresh-2")


def test_logout_during_refresh_is_not_reverted(issuer, tmp_path):
    store = make_auth_store(tmp_path, corp=issuer.make_login_entry(-1))
    issuer.on_token_request = lambda: store.update(lambda _: {})
    with mp.LLM(issuer.make_layer(store)) as llm:
        assert "was removed" in str(llm.generate("Hello").failure())
    assert get_store_entries(store) == {}


@pytest.mark.parametrize(
    ("entry_overrides", "expected_message"),
    [
        ({"refresh": "", "expires": 1}, "has expired"),
        ({"refresh": None, "access": 7, "expires": "invalid"}, "contains no valid token"),
        ({"issuer": "https://elsewhere.example"}, "from another server"),
    ],
)
def test_unusable_login_returns_hint_without_request(issuer, tmp_path, entry_overrides, expected_message):
    with mp.LLM(
        issuer.make_layer(make_auth_store(tmp_path, corp=issuer.make_login_entry() | entry_overrides))
    ) as llm:
        message = str(llm.generate("Hello").failure())
    assert expected_message in message and "modelport auth login corp" in message
    assert issuer.http_server.requests == []
