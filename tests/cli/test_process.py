"""Tests that need a subprocess: terminals, pipes, startup and completion."""

import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import threading
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

import modelport as mp
from tests.cli.commands import (
    echo_prompt,
    encode_delta,
    invoke_cli,
    make_environment,
    respond_with_text,
    run_in_terminal,
    run_process,
    start_process,
    wait_for_process,
)
from tests.support.server import STALL_STEP, Server, respond_with_body, respond_with_chunks

requires_posix = pytest.mark.skipif(os.name != "posix", reason="Requires POSIX terminals and pipes.")
CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
ESCAPE_SEQUENCE_CHUNKS = ("a\x1b", "]52;c;aGk=\x07", "\x9b2J\u202e", "\x08\rb\tc\r\né👩‍💻")


@requires_posix
def test_control_characters_are_escaped_on_terminal(tmp_path):
    with Server(respond_with_text(*ESCAPE_SEQUENCE_CHUNKS, reasoning=ESCAPE_SEQUENCE_CHUNKS)) as server:
        env = make_environment(tmp_path, server, PYTHONIOENCODING="utf-8")
        status, terminal_output = run_in_terminal(env, "run", "Hi", "--reasoning")
        _, json_output = run_in_terminal(env, "run", "Hi", "--json", "-q")
    assert (status, CONTROL_CHARACTER_PATTERN.findall((terminal_output + json_output).decode())) == (0, [])
    assert (
        terminal_output.decode().count("a\\u001b]52;c;aGk=\\u0007\\u009b2J\\u202e\\u0008b\tc\né👩‍💻\n") == 2
    )
    assert json.loads(json_output.splitlines()[-1])["text"] == "".join(ESCAPE_SEQUENCE_CHUNKS)


@requires_posix
def test_terminal_uses_stream_encoding_and_pipe_uses_utf8(tmp_path):
    with Server(respond_with_text("é日")) as server:
        env = make_environment(tmp_path, server, PYTHONIOENCODING="latin-1")
        assert run_in_terminal(env, "run", "Hi", "-q") == (0, b"\xe9\\u65e5\n")
        assert run_process(env, "run", "Hi").stdout == "é日\n"


@requires_posix
def test_broken_pipe_exits_silently(tmp_path):
    pipe_closed_event = threading.Event()
    with (
        Server(
            respond_with_chunks(encode_delta("One\n"), pipe_closed_event, encode_delta("Two\n"), 30)
        ) as server,
        start_process(make_environment(tmp_path, server), "run", "Hi") as process,
    ):
        assert process.stdout.readline() == b"One\n"
        process.stdout.close()
        pipe_closed_event.set()
        assert (process.wait(20), process.stderr.read()) == (141, b"")


@requires_posix
def test_ctrl_c_terminates_process_with_sigint(tmp_path):
    master_fd, slave_fd = os.openpty()
    with (
        open(master_fd, "rb"),
        open(slave_fd, "wb") as terminal,
        Server(respond_with_chunks(encode_delta("So far"), STALL_STEP)) as server,
        start_process(
            make_environment(tmp_path, server), "run", "-c", tmp_path / "chat", "Hi", stdin=terminal
        ) as process,
    ):
        assert process.stdout.read(6) == b"So far"
        process.send_signal(signal.SIGINT)
        result = wait_for_process(process)
    assert (result.status, result.stderr.strip()) == (-signal.SIGINT, "")
    assert "So far" in (tmp_path / "chat").read_text()


@requires_posix
def test_unreadable_nohup_stdin_is_treated_as_empty(tmp_path):
    with (
        Server(echo_prompt) as server,
        open(os.devnull, "wb") as write_only_stream,
        start_process(make_environment(tmp_path, server), "run", "Hi", stdin=write_only_stream) as process,
    ):
        assert wait_for_process(process).stdout == "Re: Hi\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="Requires /dev/full.")
def test_full_disk_prints_single_error(tmp_path):
    with (
        open("/dev/full", "wb") as full_device,
        start_process(make_environment(tmp_path), "models", stdout=full_device) as process,
    ):
        result = wait_for_process(process)
    assert (result.status, result.stderr) == (1, "Error: No space left on device.\n")


def test_help_does_not_import_library(tmp_path):
    result = run_process(make_environment(tmp_path, PYTHONPROFILEIMPORTTIME="1"), "--help")
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported_modules
    assert not imported_modules & {"attrs", "returns", "msgspec", "httpx", "pycurl", "modelport.layers"}
    command_names = re.findall(r"^  (\w+)  ", result.stdout, re.MULTILINE)
    assert command_names == [
        "run",
        "chat",
        "explain",
        "batch",
        "check",
        "models",
        "providers",
        "auth",
        "plugin",
        "completion",
    ]
    for command_name in command_names:
        assert invoke_cli(mp.layers.isolated(), command_name, "-h").stdout.startswith(
            f"Usage: modelport {command_name} "
        )
    assert invoke_cli(mp.layers.isolated(), "--version").stdout == f"modelport {version('modelport')}\n"


def test_project_config_is_loaded_only_when_specified(tmp_path):
    with Server(echo_prompt) as server:
        Path(make_environment(tmp_path, server)["MODELPORT_CONFIG"]).rename(tmp_path / "opencode.json")
        env = make_environment(tmp_path)
        assert run_process(env, "run", "-m", "fake/m", "Hi", cwd=tmp_path).status == 4
        assert (
            run_process(env, "--project", ".", "run", "-m", "fake/m", "Hi", cwd=tmp_path).stdout == "Re: Hi\n"
        )
    assert '"fake"' in (tmp_path / ".local/state/modelport/model.json").read_text()
    missing_config_result = run_process(env, "models", "--config", tmp_path / "none.json")
    assert (missing_config_result.status, "none.json" in missing_config_result.stderr) == (7, True)


def test_refresh_fetches_catalog(tmp_path):
    catalog = {"newcomer": {"api": "https://n.example/v1", "env": ["N_KEY"], "models": {"fresh": {}}}}
    with Server(respond_with_body(catalog)) as server:
        env = make_environment(tmp_path, MODELPORT_MODELS_URL=server.url)
        assert "newcomer/fresh" in run_process(env, "models", "--refresh", "-p", "newcomer").stdout


def test_installed_plugin_is_listed(tmp_path):
    files = {
        "modelport_mini.py": "import modelport\n"
        "PLUGIN = modelport.Plugin(name='x', providers={'mini': {'env': ['MINI'], 'models': {'m': {}}}})",
        "modelport_mini-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: modelport-mini\nVersion: 1\n",
        "modelport_mini-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "modelport_mini-1.dist-info/entry_points.txt": "[modelport.providers]\nx=modelport_mini:PLUGIN\n",
        "modelport_mini-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(wheel_path := tmp_path / "modelport_mini-1-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    venv.create(
        venv_directory := tmp_path / "venv", with_pip=not shutil.which("uv"), symlinks=os.name != "nt"
    )
    paths = sysconfig.get_paths("venv", {"base": venv_directory, "platbase": venv_directory})
    Path(paths["purelib"], "ours.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[-1]!r})"
    )
    env, python = (
        make_environment(tmp_path, UV_OFFLINE="1", PIP_NO_INDEX="1"),
        Path(paths["scripts"], "python"),
    )
    assert run_process(env, "plugin", "install", wheel_path, python=python).status == 0
    assert "set MINI" in run_process(env, "providers", "mini", python=python).stdout
    rejected_result = invoke_cli(mp.layers.isolated(), "plugin", "install", "--", "--index-url=x")
    assert (rejected_result.status, "is not a package" in rejected_result.stderr) == (7, True)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("bash"), reason="Requires bash 4.4 or later.")
def test_bash_completes_commands_models_and_variants(tmp_path):
    config = {
        "provider": {"mine": {"options": {"baseURL": "http://127.0.0.1:9"}, "models": {"a": {}, "$(b)": {}}}}
    }
    (tmp_path / "modelport.json").write_text(json.dumps(config))
    script = """
        eval "$(modelport completion bash)"
        tab() { COMP_WORDS=(modelport "$@"); COMP_CWORD=$#; COMPREPLY=(); _modelport_completion modelport
                echo "${COMPREPLY[*]}"; }
        tab p; tab run --project . -m mi; tab run -m anthropic/claude-haiku-4-5-2
        tab run -m openai/gpt-5 --variant h
        tab --project missing run -m ''
    """
    env = make_environment(tmp_path, OPENAI_API_KEY="k")
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    result = subprocess.run(["bash", "-c", script], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "providers plugin",
        "mine/a",
        "anthropic/claude-haiku-4-5-20251001",
        "high",
        "",
    ]
    assert result.stderr == ""


@requires_posix
@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        (["auth", "login", "groq"], 1, "contains no key"),
        (["chat"], 0, "/help"),
        (["batch", "-"], 2, "input is closed"),
        (["run"], 2, "no prompt"),
    ],
)
def test_closed_standard_input_is_read_as_empty(tmp_path, arguments, expected_status, expected_message):
    with (
        Server(respond_with_text("Unused")) as server,
        start_process(
            make_environment(tmp_path, server), *arguments, preexec_fn=lambda: os.close(0)
        ) as process,
    ):
        result = wait_for_process(process)
    assert result.status == expected_status
    assert expected_message in result.stderr and "Traceback" not in result.stderr


def test_oversized_key_error_names_the_size_limit(tmp_path):
    result = run_process(make_environment(tmp_path), "auth", "login", "groq", stdin=b"k" * (2**20 + 1))
    assert (result.status, "exceeds 1,048,576 bytes" in result.stderr) == (1, True)
