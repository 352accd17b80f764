import json
import os
import pickle
import signal
import stat
import time
from itertools import count

import httpx
import pytest
from attrs import evolve

import modelport as mp
from modelport.adapters.auth.stores import FileAuthStore, MemoryAuthStore
from tests.support.calls import ScriptedTransport
from tests.support.oauth import get_store_entries, make_auth_store, run_in_child_process
from tests.support.streams import anthropic_messages

# OpenCode's format, with one entry type that is unknown to both OpenCode and modelport.
SAMPLE_AUTH_JSON = """{
  "anthropic": {"type": "api", "key": "sk-ant-sample"},
  "azure": {"type": "api", "key": "az-sample", "metadata": {"resourceName": "acme"}},
  "github-copilot": {"type": "oauth", "refresh": "gho_sample", "access": "gho_sample", "expires": 0,
                     "enterpriseUrl": "acme.ghe.com"},
  "openai": {"type": "oauth", "refresh": "r", "access": "a", "expires": 1767600000000, "accountId": "acct"},
  "https://wiki.example": {"type": "wellknown", "key": "WIKI_TOKEN", "token": "t"},
  "later": [12345678901234567890123, "\\ud800", null]
}"""


def make_client(auth_store, **layer_options):
    return mp.LLM(evolve(mp.layers.isolated(**layer_options), auth=auth_store))


def prepare_request(llm, model):
    return mp.unwrap(llm.prepare(mp.Request("Hi", model=model)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_opencode_file_loads_and_preserves_unknown_entries(auth_store, encoding):
    auth_store.path.write_bytes(SAMPLE_AUTH_JSON.replace("\n", "\r\n").encode(encoding))
    with make_client(auth_store) as llm:
        assert prepare_request(llm, "anthropic/claude-sonnet-4-5").headers["x-api-key"] == "sk-ant-sample"
        assert prepare_request(llm, "azure/gpt-5").url.startswith("https://acme.openai.azure.com/")
        mp.unwrap(llm.set_key("groq", "\ufeff gsk-new\r\n"))
    assert json.loads(auth_store.path.read_text()) == json.loads(SAMPLE_AUTH_JSON) | {
        "groq": {"type": "api", "key": "gsk-new"}
    }


def test_update_restricts_store_permissions_to_owner(auth_store):
    auth_store.path.write_text("{}")
    auth_store.path.chmod(0o644)
    mp.unwrap(auth_store.update(lambda _: {"a": 1}))
    assert stat.S_IMODE(auth_store.path.stat().st_mode) == 0o600
    assert stat.S_IMODE(auth_store.path.parent.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "file_content", [b'{"a": {"key": "SECRET', b"[]", b"\xff\xff{", b"[" * 100_000, b"\0" * 64]
)
def test_unparsable_file_is_reported_and_not_overwritten(auth_store, file_content):
    auth_store.path.write_bytes(file_content)
    with make_client(auth_store) as llm:
        results = [
            llm.set_key("groq", "k"),
            llm.logout("groq"),
            llm.generate(mp.Request("Hi", model="openai/gpt-5")),
        ]
    for result in results:
        assert f"{auth_store.path} cannot be read" in str(result.failure())
        assert "SECRET" not in str(result.failure())
    assert auth_store.path.read_bytes() == file_content


def test_directory_at_store_path_returns_typed_error(auth_store):
    auth_store.path.mkdir()
    assert isinstance(auth_store.update(lambda _: {"a": 1}).failure(), mp.InitError)


def test_read_creates_no_files(tmp_path):
    assert get_store_entries(FileAuthStore({"HOME": str(tmp_path)})) == {}
    assert list(tmp_path.iterdir()) == []


def test_symlinked_store_preserves_link_and_shares_locks(tmp_path):
    target_store, symlink_store = (
        make_auth_store(tmp_path / "real", a=1),
        make_auth_store(tmp_path / "linked"),
    )
    symlink_store.path.symlink_to(target_store.path)
    mp.unwrap(symlink_store.update(lambda entries: {**entries, "b": 2}))
    assert get_store_entries(target_store) == {"a": 1, "b": 2}
    release_lock = mp.unwrap(target_store.claim("a"))
    assert mp.unwrap(symlink_store.claim("a")) is None
    release_lock()


@pytest.mark.parametrize("store_type", ["file", "memory"])
def test_store_is_picklable_and_allows_one_refresh_lock_per_provider(auth_store, store_type):
    auth_store = auth_store if store_type == "file" else MemoryAuthStore()
    mp.unwrap(auth_store.update(lambda _: {"a": {"key": "SECRET"}}))
    auth_store = pickle.loads(pickle.dumps(auth_store))
    assert get_store_entries(auth_store) == {"a": {"key": "SECRET"}} and "SECRET" not in repr(auth_store)
    release_lock = mp.unwrap(auth_store.claim("a"))
    assert mp.unwrap(auth_store.claim("a")) is None
    mp.unwrap(auth_store.claim("../b"))()
    release_lock()
    mp.unwrap(auth_store.claim("a"))()


def test_set_key_and_logout_apply_to_same_client(auth_store):
    with make_client(auth_store) as llm:
        for key in ("first", "second"):
            mp.unwrap(llm.set_key("openai", key))
            assert prepare_request(llm, "openai/gpt-5").headers["authorization"] == f"Bearer {key}"
        assert [mp.unwrap(llm.logout("openai")), mp.unwrap(llm.logout("openai"))] == [True, False]
        assert isinstance(llm.prepare(mp.Request("Hi", model="openai/gpt-5")).failure(), mp.AuthError)


def test_externally_replaced_key_is_reloaded_after_401(auth_store):
    transport = ScriptedTransport(
        httpx.Response(401, json={}), b"".join(anthropic_messages.encode_reply(text=["Hi"]))
    )
    with make_client(auth_store, transport=transport) as llm, make_client(auth_store) as other_llm:
        mp.unwrap(llm.set_key("anthropic", "old"))
        prepare_request(llm, "anthropic/claude-sonnet-4-5")
        mp.unwrap(other_llm.set_key("anthropic", "new"))
        assert mp.unwrap(llm.generate(mp.Request("Hi", model="anthropic/claude-sonnet-4-5"))).text == "Hi"
    assert [request.headers["x-api-key"] for request in transport.requests] == ["old", "new"]


@pytest.mark.parametrize("key", ["", " \n", "a\nb", "clé", None, b"bytes"])
def test_invalid_key_is_not_stored(auth_store, key):
    with make_client(auth_store) as llm:
        assert isinstance(llm.set_key("openai", key).failure(), mp.InvalidRequest)
    assert get_store_entries(auth_store) == {}


@pytest.mark.parametrize(
    ("key", "expected_message"),
    [
        ('"abc123"\r\n', "its quotes"),
        ("Bearer abc123", "Bearer"),
        ("export OPENAI_API_KEY=abc123", "variable's name"),
        ("OPENAI_API_KEY = 'abc123'", "variable's name"),
    ],
)
def test_key_with_quotes_or_prefix_is_rejected_without_leak(auth_store, key, expected_message):
    with make_client(auth_store) as llm:
        message = str(llm.set_key("openai", key).failure())
    assert (expected_message in message, "abc123" in message, get_store_entries(auth_store)) == (
        True,
        False,
        {},
    )


@pytest.mark.parametrize("key", ["AB_CD==", "id=1;exp=2", '{"clientid": "a"}', "bearer-1"])
def test_key_with_special_characters_is_stored_unchanged(auth_store, key):
    with make_client(auth_store) as llm:
        mp.unwrap(llm.set_key("openai", key))
    assert get_store_entries(auth_store)["openai"]["key"] == key


def test_key_passed_as_provider_id_is_not_leaked(auth_store):
    with make_client(auth_store) as llm:
        assert "Ab12" not in str(llm.set_key("sk-proj-" + "Ab12" * 8, "openai").failure())


def test_misspelled_provider_returns_suggestion_and_stores_nothing(auth_store):
    with make_client(auth_store) as llm:
        error = llm.set_key("antropic", "k").failure()
    assert isinstance(error, mp.ModelNotFound) and "anthropic" in str(error)
    assert get_store_entries(auth_store) == {}


def test_concurrent_writers_preserve_all_entries(auth_store):
    def write_entries(worker_index):
        return [
            mp.unwrap(
                auth_store.update(lambda entries, index=index: {**entries, f"{worker_index}-{index}": index})
            )
            for index in range(5)
        ]

    child_pids = [
        run_in_child_process(lambda worker_index=worker_index: write_entries(worker_index))
        for worker_index in range(8)
    ]
    assert [os.waitpid(pid, 0)[1] for pid in child_pids] == [0] * 8
    assert len(get_store_entries(auth_store)) == 40


def test_kill_during_write_preserves_all_entries(tmp_path):
    expected_entries = {f"p{index}": {"type": "api", "key": f"{index}" * 2000} for index in range(20)}
    auth_store, temporary_files = make_auth_store(tmp_path, **expected_entries), set()

    def write_entries_until_killed(name, ack_fd):
        for index in count():
            mp.unwrap(auth_store.update(lambda entries, index=index: {**entries, name: index}))
            os.write(ack_fd, b".")

    for iteration in range(200):
        read_fd, write_fd = os.pipe()
        pid = run_in_child_process(
            lambda name=f"w{iteration}", write_fd=write_fd: write_entries_until_killed(name, write_fd)
        )
        os.close(write_fd)
        with open(read_fd, "rb", buffering=0) as pipe:
            assert pipe.read(1)
            time.sleep(iteration % 20 / 10_000)
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            acknowledged_count = len(pipe.readall())
        entries = get_store_entries(auth_store)
        assert entries[f"w{iteration}"] >= acknowledged_count
        expected_entries[f"w{iteration}"] = entries[f"w{iteration}"]
        assert entries == expected_entries
        temporary_files.update(auth_store.path.parent.glob("*.tmp"))
    assert temporary_files, "no SIGKILL interrupted a write"
    mp.unwrap(auth_store.update(lambda _: {}))
    assert list(auth_store.path.parent.glob("*.tmp")) == []


@pytest.mark.parametrize(
    ("inputs", "expected_resource_name"), [({"resourceName": "acme"}, "acme"), (None, "other")]
)
def test_azure_key_is_stored_with_resource_name(inputs, expected_resource_name):
    with mp.LLM(mp.layers.isolated(env={"AZURE_RESOURCE_NAME": "other"})) as llm:
        mp.unwrap(llm.set_key("azure", "az-sample", inputs))
        assert prepare_request(llm, "azure/gpt-5").url.startswith(
            f"https://{expected_resource_name}.openai.azure.com/"
        )
