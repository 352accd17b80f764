"""The list of recently used models, in a file and in memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from modelport.adapters.files import write_atomically
from modelport.adapters.recent import FileRecentStore, MemoryRecentStore
from modelport.domain.ids import ModelRef

STORED_RECENT_JSON = (
    b'{"version":1,"recent":[{"providerID":"openrouter","modelID":"a/b"},{"providerID":"x","modelID":"y"}]}\n'
)


@pytest.fixture
def recent_store(tmp_path):
    return FileRecentStore({"HOME": str(tmp_path)})


def test_recent_list_format_is_stable(recent_store):
    refs = (ModelRef("openrouter", "a/b"), ModelRef("x", "y"))
    for ref in (refs[0], refs[1], refs[0]):
        recent_store.remember(ref).unwrap()
    assert (recent_store.path.read_bytes(), recent_store.load()) == (STORED_RECENT_JSON, refs)


def test_recent_list_is_limited_to_ten_entries():
    recent_store = MemoryRecentStore()
    for index in range(12):
        recent_store.remember(ModelRef("p", str(index)))
    assert [ref.model for ref in recent_store.load()] == [str(index) for index in range(11, 1, -1)]


def test_concurrent_writers_preserve_all_entries(recent_store):
    refs = {ModelRef("p", str(index)) for index in range(8)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(recent_store.remember, refs))
    assert set(recent_store.load()) == refs


@pytest.mark.parametrize(
    "stored_content", [STORED_RECENT_JSON[:30], b"[]", b'{"recent": [1, {"providerID": 2}]}']
)
def test_corrupt_recent_list_loads_empty_and_is_writable(recent_store, stored_content):
    write_atomically(recent_store.path, stored_content)
    assert recent_store.load() == ()
    recent_store.remember(ModelRef("a", "b")).unwrap()
    assert recent_store.load() == (ModelRef("a", "b"),)


def test_newer_version_recent_list_is_not_overwritten(recent_store):
    write_atomically(recent_store.path, b'{"version": 2}')
    assert "later modelport" in str(recent_store.remember(ModelRef("a", "b")).failure())
    assert recent_store.path.read_bytes() == b'{"version": 2}'


def test_unwritable_recent_list_error_includes_hint(tmp_path):
    (tmp_path / "file").touch()
    recent_store = FileRecentStore({"XDG_STATE_HOME": str(tmp_path / "file")})
    assert "XDG_STATE_HOME" in str(recent_store.remember(ModelRef("a", "b")).failure())
