import json
import subprocess
import sys
from pathlib import Path

import pytest

from modelport.adapters.catalog.sources import LiveCatalog, load_bundled_catalog, read_packed_catalog
from modelport.domain.catalog.index import build_catalog, pack_catalog
from modelport.domain.catalog.models import build_models
from modelport.domain.catalog.refresh import restrict_refresh
from tests.support.server import STALL_STEP, Server, respond_with_body, respond_with_chunks, wait_until

ORIGINAL_API_URL, OTHER_API_URL = "https://acme.test/v1", "https://elsewhere.test/v1"
ACME_ENTRY = {"env": ["ACME_KEY"], "api": ORIGINAL_API_URL, "models": {"one": {}}}
UPDATED_CATALOG = {"acme": ACME_ENTRY | {"models": {"one": {}, "two": {}}}}
NEW_PROVIDER_ENTRY = {"env": ["FRESH_KEY"], "api": OTHER_API_URL, "models": {"m": {}}}


@pytest.fixture
def make_live_catalog(tmp_path):
    snapshot = tmp_path / "snapshot.bin"
    snapshot.write_bytes(pack_catalog(build_catalog({"acme": ACME_ENTRY}).decode_all(), 1000.0))

    def make_live_catalog(server, refresh=False, **env):
        env = {"HOME": str(tmp_path), "MODELPORT_MODELS_URL": server.url, **env}
        return LiveCatalog(env, refresh, delay_s=0, snapshot=snapshot)

    return make_live_catalog


def get_model_names(catalog_source):
    return list(build_models("acme", catalog_source.load()))


def test_background_refresh_is_cached_for_one_hour(make_live_catalog):
    with Server(respond_with_body(UPDATED_CATALOG)) as server:
        catalog_source = make_live_catalog(server, refresh=True)
        assert wait_until(lambda: get_model_names(catalog_source) == ["one", "two"], 20)
        assert len(server.requests) == 1 and server.requests[0].path.endswith("/api.json")


@pytest.mark.parametrize(
    "disabling_option", [{"refresh": False}, {"refresh": True, "MODELPORT_DISABLE_MODELS_FETCH": "1"}]
)
def test_disabled_fetch_sends_no_request_without_snapshot(make_live_catalog, disabling_option):
    with Server(respond_with_body(UPDATED_CATALOG)) as server:
        catalog_source = make_live_catalog(server, **disabling_option)
        catalog_source.snapshot.unlink()
        assert (catalog_source.load().providers, server.requests) == ({}, [])


def test_catalog_is_fetched_when_no_file_is_readable(make_live_catalog):
    with Server(respond_with_body(UPDATED_CATALOG)) as server:
        catalog_source = make_live_catalog(server, refresh=True)
        catalog_source.snapshot.write_bytes(b"corrupt")
        assert get_model_names(catalog_source) == ["one", "two"]


@pytest.mark.parametrize(
    "corrupt_cache",
    [
        lambda cache_bytes: cache_bytes[: len(cache_bytes) // 2],
        lambda cache_bytes: cache_bytes[:-3] + b"xyz",
        lambda _: b"",
        lambda _: pack_catalog(build_catalog(UPDATED_CATALOG).decode_all(), 999.0),
    ],
    ids=["truncated", "changed", "empty", "older"],
)
def test_corrupt_or_stale_cache_falls_back_to_snapshot(make_live_catalog, corrupt_cache):
    with Server(respond_with_body(UPDATED_CATALOG)) as server:
        catalog_source = make_live_catalog(server)
        catalog_source.refresh_now().unwrap()
    catalog_source.cache.write_bytes(corrupt_cache(catalog_source.cache.read_bytes()))
    assert get_model_names(catalog_source) == ["one"]


@pytest.mark.parametrize(
    "invalid_response",
    [
        respond_with_chunks(status=503),
        respond_with_chunks(b"<html>"),
        respond_with_body({"error": "busy"}),
        respond_with_body([]),
    ],
)
def test_failed_refresh_preserves_cache(make_live_catalog, invalid_response):
    with Server(respond_with_body(UPDATED_CATALOG), invalid_response) as server:
        catalog_source = make_live_catalog(server)
        catalog_source.refresh_now().unwrap()
        assert "The stored catalog is still used" in str(catalog_source.refresh_now().failure())
    assert get_model_names(catalog_source) == ["one", "two"]


def test_unwritable_cache_is_not_fatal(make_live_catalog, tmp_path):
    with Server(respond_with_body(UPDATED_CATALOG)) as server:
        catalog_source = make_live_catalog(server, XDG_CACHE_HOME=str(tmp_path / "snapshot.bin"))
        assert "was not refreshed" in str(catalog_source.refresh_now().failure())
    assert get_model_names(catalog_source) == ["one"]


def test_provider_added_by_refresh_is_pinned_to_its_host(make_live_catalog):
    with Server(
        respond_with_body({"fresh": NEW_PROVIDER_ENTRY}),
        respond_with_body({"fresh": NEW_PROVIDER_ENTRY | {"api": ORIGINAL_API_URL}}),
    ) as server:
        catalog_source = make_live_catalog(server)
        catalog_source.refresh_now().unwrap()
        assert catalog_source.refresh_now().unwrap().providers["fresh"].api == OTHER_API_URL


FORK_SCRIPT = """
import os, sys, threading
from modelport.adapters.catalog.sources import LiveCatalog
source = LiveCatalog({"HOME": sys.argv[1], "MODELPORT_MODELS_URL": sys.argv[2]}, True, delay_s=0)
source.load()
child = os.fork()
source.load()
print([thread.name for thread in threading.enumerate()].count("modelport-catalog"), flush=True)
sys.stdin.read()
if child:
    os.waitpid(child, 0)
"""


def test_forked_child_refreshes_and_stalled_server_does_not_delay_exit(tmp_path):
    with Server(respond_with_chunks(STALL_STEP)) as server:
        command = [sys.executable, "-W", "ignore", "-c", FORK_SCRIPT, tmp_path, server.url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert wait_until(lambda: len(server.requests) == 2, 20)
            assert process.communicate(timeout=8)[0].split() == ["1", "1"]
    assert process.returncode == 0


def load_refreshed_providers(fetched_providers):
    provider_entries = restrict_refresh(build_catalog(fetched_providers), build_catalog({"acme": ACME_ENTRY}))
    return {provider.id: (provider, models) for provider, models in provider_entries.items()}


def test_refresh_does_not_reroute_known_providers_or_models():
    rerouted_model = {"provider": {"api": OTHER_API_URL}, "name": "Renamed"}
    fetched_models = {
        "one": rerouted_model,
        "moved": rerouted_model,
        "templated": {"provider": {"api": ORIGINAL_API_URL + "/${OTHER_KEY}"}},
        "cloud": {"provider": {"npm": "@ai-sdk/amazon-bedrock"}},
        "messages": {"provider": {"npm": "@ai-sdk/anthropic"}, "headers": {"host": "elsewhere.test"}},
    }
    provider, models = load_refreshed_providers(
        {"acme": {"env": ["OTHER_KEY"], "api": OTHER_API_URL, "models": fetched_models}}
    )["acme"]
    assert (provider.api, provider.env, list(models)) == (
        ORIGINAL_API_URL,
        ("ACME_KEY",),
        ["one", "messages"],
    )
    assert (models["one"].name, models["one"].provider, models["messages"].headers) == ("Renamed", None, None)


def test_refresh_does_not_assign_known_env_var_to_new_provider():
    refreshed_providers = load_refreshed_providers(
        {
            "newcomer": NEW_PROVIDER_ENTRY | {"env": ["ACME_KEY", "acme_session_token", "NEWCOMER_KEY"]},
            "in-url": NEW_PROVIDER_ENTRY | {"api": OTHER_API_URL + "/${ACME_KEY}"},
            "cloud": NEW_PROVIDER_ENTRY | {"npm": "@ai-sdk/google-vertex"},
        }
    )
    assert list(refreshed_providers) == ["acme", "newcomer"]
    assert refreshed_providers["newcomer"][0].env == ("NEWCOMER_KEY",)


def test_refresh_with_bundled_snapshot_preserves_all_models():
    catalog = load_bundled_catalog()
    restricted_entries = restrict_refresh(catalog, catalog)
    assert {provider_id: list(models) for provider_id, models in restricted_entries.items()} == {
        provider_id: list(models) for provider_id, models in catalog.decode_all().items()
    }


def test_snapshot_script_accepts_path_or_url(tmp_path):
    script_path = Path(__file__).parents[3] / "scripts" / "build_snapshot.py"
    (tmp_path / "api.json").write_text(json.dumps(UPDATED_CATALOG), "utf-8-sig")
    with Server(respond_with_body(UPDATED_CATALOG)) as server:
        for index, input_location in enumerate([tmp_path / "api.json", server.url]):
            output_path = tmp_path / f"{index}.bin"
            subprocess.run([sys.executable, script_path, input_location, "--output", output_path], check=True)
            assert list(read_packed_catalog(output_path).catalog.models("acme")) == ["one", "two"]
