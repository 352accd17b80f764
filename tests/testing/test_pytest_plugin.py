"""Tests of the pytest fixtures, in a project whose only dependency is modelport."""

import os
import subprocess
import sys

from tests.support.any_provider import OFFLINE_ENV, handle_any_request, make_provider_env
from tests.support.server import Server

TEST_MODULE_SOURCE = """
import sys
import pytest

def test_startup_imports_only_plugin_modules():
    module_names = {name for name in sys.modules if name.startswith("modelport")}
    assert module_names == {"modelport", "modelport.testing", "modelport.testing.pytest_plugin"}

def test_scripted(scripted_model):
    import modelport as mp
    assert mp.unwrap(mp.LLM(scripted_model.add("Hi").layer()).generate("Hello")).text == "Hi"

@pytest.mark.parametrize("prompt", ["../a", "../A"])
def test_recorded(recorded_layer, prompt):
    import modelport as mp
    reply = mp.unwrap(mp.LLM(recorded_layer, "openai/gpt-5").generate(prompt))
    assert reply.text == "Hello from the fake model."
"""


def run_python(directory, *arguments, **env):
    env = {"HOME": str(directory), "PATH": os.environ["PATH"], **OFFLINE_ENV, **env}
    process = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=env, capture_output=True, text=True
    )
    return process.stdout + process.stderr


def test_project_records_once_then_replays_without_key(tmp_path):
    (tmp_path / "test_agent.py").write_text(TEST_MODULE_SOURCE)
    pytest_arguments = ("-m", "pytest", "-q", "--tb=short", "-p", "no:hypothesispytest", "-p", "no:anyio")
    assert "Create it with: pytest --modelport-record" in run_python(
        tmp_path, *pytest_arguments, "-k", "recorded"
    )
    with Server(handle_any_request) as server:
        assert "4 passed" in run_python(
            tmp_path, *pytest_arguments, "--modelport-record", **make_provider_env(server.url)
        )
    assert len(list((tmp_path / "recordings" / "test_agent").glob("test_recorded-a-*.json"))) == 2
    assert "4 passed" in run_python(tmp_path, *pytest_arguments)


def test_testing_package_imports_neither_pytest_nor_hypothesis(tmp_path):
    code = "import sys; from modelport.testing import *; print({'pytest', 'hypothesis'} & set(sys.modules))"
    assert run_python(tmp_path, "-c", code) == "set()\n"
