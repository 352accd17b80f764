"""`modelport check`."""

import json

from tests.cli.commands import invoke_cli, respond_with_error, respond_with_text
from tests.support.calls import API_KEY
from tests.support.server import Server


def run_check(handler, tmp_path, *args):
    with Server(handler) as server:
        return invoke_cli(server, "check", "fake/m", "--recording", tmp_path / "check.json", *args)


def test_dry_run_prints_estimate_and_sends_nothing(tmp_path):
    requests = []
    result = run_check(requests.append, tmp_path, "--dry-run", "--only", "text")
    assert (result.status, requests) == (0, [])
    assert "up to about $0.0005" in result.stderr


def test_results_distinguish_pass_fail_and_skip(tmp_path):
    result = run_check(respond_with_text("Red"), tmp_path, "--json")
    statuses = {probe["name"]: probe["status"] for probe in json.loads(result.stdout)["probes"]}
    assert [statuses[name] for name in ("streaming", "image", "tools", "caching")] == [
        "pass",
        "pass",
        "fail",
        "skip",
    ]
    assert result.status == 1


def test_provider_error_is_shown_and_recorded_without_key(tmp_path):
    result = run_check(respond_with_error(400, f"Unsupported for {API_KEY}"), tmp_path, "--only", "text")
    recording = (tmp_path / "check.json").read_text()
    assert "Unsupported" in result.stdout
    assert "Unsupported" in recording
    assert API_KEY not in recording + result.stdout
