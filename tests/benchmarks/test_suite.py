"""Smoke tests of the benchmark suite and its detection of incorrect clients, without peers or timings."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

if sys.platform != "linux":
    pytest.skip("The suite reads /proc.", allow_module_level=True)

import modelport as mp
from benchmarks.__main__ import main
from benchmarks.comparison.callers import CALLER_BY_MODE
from benchmarks.comparison.libraries.modelport_library import ModelportAdapter
from benchmarks.comparison.summary import ComparisonSummary
from benchmarks.comparison.workloads import COMPARISON_WORKLOADS, WorkloadContext
from benchmarks.constants import ALL_PROTOCOLS, API_KEY, build_modelport_config
from benchmarks.report.comparison_tables import format_failures, format_speedups
from benchmarks.report.page import publish_results
from benchmarks.server import REPOSITORY_ROOT, start_server


class IsolatedAdapter(ModelportAdapter):
    def build_layer(self, url):
        api_key_variables = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "COHERE_API_KEY")
        env = dict.fromkeys([*api_key_variables, "AWS_BEARER_TOKEN_BEDROCK"], API_KEY)
        return mp.layers.isolated(build_modelport_config(self.protocol, url), env)


class BufferingAdapter(IsolatedAdapter):
    def iter_deltas(self, messages, tools):
        return list(super().iter_deltas(messages, tools))


class TruncatingAdapter(IsolatedAdapter):
    def iter_deltas(self, messages, tools):
        return list(super().iter_deltas(messages, tools))[:-1]


class HistoryDroppingAdapter(IsolatedAdapter):
    def iter_deltas(self, messages, tools):
        return super().iter_deltas([messages[0], *messages[5:]], tools)


@pytest.fixture(scope="module")
def run_workload():
    with start_server() as server_url:

        def run_selected_workload(library_class, workload_name, protocol="openai-chat"):
            caller = CALLER_BY_MODE["sync"]
            return caller.run_coroutine(
                COMPARISON_WORKLOADS[workload_name].measure_workload(
                    WorkloadContext(library_class, caller, server_url, protocol, 0.1)
                )
            )

        yield run_selected_workload


@pytest.mark.parametrize("protocol", ALL_PROTOCOLS)
def test_modelport_yields_deltas_without_buffering(run_workload, protocol):
    assert run_workload(IsolatedAdapter, "unbuffered", protocol) == 1


def test_buffering_client_is_detected(run_workload):
    assert run_workload(BufferingAdapter, "unbuffered") == 0


def test_truncated_reply_is_detected(run_workload):
    with pytest.raises(ValueError, match="reply of 30 characters, got 27"):
        run_workload(TruncatingAdapter, "small")


def test_incomplete_history_is_rejected(run_workload):
    with pytest.raises(mp.APIError, match="fewer than 100 turns"):
        run_workload(HistoryDroppingAdapter, "history")


def build_sample(library, value, **fields):
    scenario = {"protocol": "gemini", "mode": "sync", "workload": "burst"}
    return {"library": library, **scenario, "value": value, "peak_mb": 30, **fields}


def test_speedup_is_ratio_of_medians_and_marks_missed_target():
    modelport_samples = [build_sample("modelport", value) for value in (1, 2, 50)]
    summary = ComparisonSummary(
        [
            *modelport_samples,
            build_sample("floor", 1),
            build_sample("google-genai", 7),
            build_sample("litellm", 90),
        ]
    )
    assert "| gemini, sync |  |  |  |  | **3.5x** † |" in format_speedups(summary)


def test_peer_failure_is_reported_with_error():
    summary = ComparisonSummary([build_sample("litellm", 0, error="KeyError: 'text'")])
    assert format_failures(summary) == "- litellm (gemini, sync: burst): KeyError: 'text'"


def test_command_measures_each_part_and_rewrites_marked_sections(tmp_path, capsys):
    samples_path = tmp_path / "samples.json"
    comparison_options = "--libraries modelport floor --modes async --workloads cold small stored"
    scaling_options = "--cases dumps cli-help"
    assert (
        main([*f"--quick --here {comparison_options} {scaling_options} --save".split(), str(samples_path)])
        == 0
    )
    assert "A stored login" in capsys.readouterr().out

    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "docs").mkdir()
    page_path = tmp_path / "docs/benchmarks.md"
    shutil.copy(REPOSITORY_ROOT / "docs/benchmarks.md", page_path)
    results = json.loads(samples_path.read_text())
    publish_results(results, tmp_path)
    first_page_text = page_path.read_text("utf-8")
    publish_results(results, tmp_path)
    assert page_path.read_text("utf-8") == first_page_text
    assert (
        "## Method" in first_page_text
        and "`dumps`, 2,000 turns" in first_page_text
        and "| gemini, sync" not in first_page_text
    )
    assert json.loads((tmp_path / "benchmarks/results.json").read_text()) == results
    assert "modelport" in ElementTree.parse(tmp_path / "docs/benchmarks.svg").getroot().itertext()
