"""Helpers that run the CLI against a loopback server: in process, in a subprocess, or on a pty."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass

from click.testing import CliRunner

import modelport as mp
from modelport.cli.main import main
from tests.support.batches import get_prompt
from tests.support.calls import API_KEY, encode_sse
from tests.support.server import SSE_HEADERS, respond_with_body
from tests.support.streams.openai_chat import encode_reply, make_chunk

PNG_BYTES = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 8


def respond_with_text(*fragments, reasoning=()):
    return respond_with_body(b"".join(encode_reply(text=fragments, reasoning=reasoning)), headers=SSE_HEADERS)


def encode_delta(text):
    return encode_sse(make_chunk({"content": text}))


def respond_with_error(status, message="No."):
    return respond_with_body({"error": {"message": message}}, status)


def echo_prompt(exchange):
    respond_with_text(f"Re: {get_prompt(exchange)}")(exchange)


def make_config(server):
    models = {
        "m": {"cost": {"input": 1, "output": 2}},
        "other": {},
        "text-only": {"modalities": {"input": ["text"]}},
    }
    options = {"baseURL": f"{server.url}/v1", "apiKey": API_KEY}
    return {
        "model": "fake/m",
        "provider": {"fake": {"protocol": "openai-chat", "options": options, "models": models}},
    }


def make_server_layer(server):
    return mp.layers.isolated(config=make_config(server), catalog={})


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.split("\n") if line]


def invoke_cli(layer, *args, stdin=b""):
    """Run the CLI in process. If `layer` is a server, it is used as the provider `fake`."""
    layer = layer if isinstance(layer, mp.Layer) else make_server_layer(layer)
    with CliRunner().isolation(input=stdin) as (stdout, stderr, _):
        try:
            main([str(arg) for arg in args], layer)
        except SystemExit as exit_error:
            sys.stdout.flush()
            return CommandResult(exit_error.code, stdout.getvalue().decode(), stderr.getvalue().decode())


def make_environment(home_directory, server=None, **extra_variables):
    """Return an environment without the user's keys or files."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name in ("PATH", "SYSTEMROOT") or "PYTHON" in name
    }
    env |= {
        "HOME": str(home_directory),
        "MODELPORT_DISABLE_MODELS_FETCH": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    if server is not None:
        (home_directory / "config.json").write_text(json.dumps(make_config(server)))
        env["MODELPORT_CONFIG"] = str(home_directory / "config.json")
    return env | {"NO_GCE_CHECK": "true"} | extra_variables


@contextlib.contextmanager
def start_process(env, *args, python=sys.executable, **streams):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen([python, "-m", "modelport.cli", *map(str, args)], env=env, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_process(process, stdin=None):
    stdout, stderr = process.communicate(stdin, timeout=60)
    return CommandResult(process.returncode, (stdout or b"").decode(), (stderr or b"").decode())


def run_process(env, *args, stdin=b"", **options):
    with start_process(env, *args, stdin=subprocess.PIPE, **options) as process:
        return wait_for_process(process, stdin)


def run_in_terminal(env, *args):
    """Return the exit status, and the bytes that the terminal receives from both streams."""
    master_fd, slave_fd = os.openpty()
    terminal_output = b""
    with start_process(env, *args, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd) as process:
        os.close(slave_fd)
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
            while chunk := os.read(master_fd, 65536):
                terminal_output += chunk
        os.close(master_fd)
        return process.wait(60), terminal_output.replace(b"\r\n", b"\n")
