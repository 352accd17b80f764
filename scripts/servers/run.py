"""Run a command while real servers listen on loopback.

    python scripts/servers/run.py [--only NAME]... [--] COMMAND...

Each server is installed under `.servers/` on first use, and stopped when the command exits.
MODELPORT_TEST_<NAME> contains its URL or, for a package with no start command, its directory.
"""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
SERVERS_DIRECTORY = SCRIPT_DIRECTORY.parents[1] / ".servers"
START_TIMEOUT_S = 180
OFFLINE_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}


@dataclass(frozen=True)
class ServerSpec:
    """How to install and start a server.

    Commands run in the server's directory. `{here}` expands to the directory of this script.
    """

    name: str
    install_commands: tuple[str, ...]
    start_command: str = ""
    health_path: str = ""


SERVER_SPECS = (
    ServerSpec(
        "llama",
        (
            "micromamba create -y -q -p ./env --override-channels -c conda-forge llama.cpp=9222=cpu*",
            "uv run -q --script {here}/to_gguf.py f16.gguf",
            "env/bin/llama-quantize f16.gguf smol.gguf Q8_0 1",
            "rm f16.gguf",
        ),
        "env/bin/llama-server --host 127.0.0.1 --port {port} --offline -m smol.gguf --alias smol "
        "-t 1 -c 2048 -np 1 --api-key sk-integration-key --chat-template-file {here}/tools.jinja "
        "--embeddings --pooling mean",
        "/health",
    ),
    ServerSpec(
        "aimock",
        ("npm install --prefix . --no-audit --no-fund --ignore-scripts @copilotkit/aimock@1.60.0",),
        "node_modules/.bin/llmock --host 127.0.0.1 --port {port} --fixtures {here}/aimock.json",
        "/health",
    ),
    # It forwards to aimock, which must be started first.
    ServerSpec(
        "litellm",
        ("uv venv -q --no-project env", "uv pip install -q --python env litellm[proxy]==1.116.0"),
        "env/bin/litellm --host 127.0.0.1 --port {port} --config {here}/litellm.yaml",
        "/health/liveliness",
    ),
    # Installed without LiteLLM, which modelport's compatible module replaces.
    ServerSpec(
        "mini_swe_agent",
        (
            "uv pip install -q --python {python} --target packages --no-deps mini-swe-agent==3.1.0",
            "uv pip install -q --python {python} --target packages "
            "jinja2 platformdirs pydantic python-dotenv pyyaml requests rich tenacity",
        ),
    ),
    # The clients that read the streams of `vercel_ui` and `ag_ui`.
    ServerSpec(
        "ai",
        ("npm install --prefix . --no-audit --no-fund --ignore-scripts ai@7.1.25 @ag-ui/client@1.0.7",),
    ),
)


def split_command(command: str, port: int = 0) -> list[str]:
    placeholders = {"here": SCRIPT_DIRECTORY, "port": port, "python": sys.executable}
    return [argument.format(**placeholders) for argument in command.split()]


def install_server(server_spec: ServerSpec) -> Path:
    """Return the server's directory, after reinstalling the server if `install_commands` has changed."""
    server_directory = SERVERS_DIRECTORY / server_spec.name
    marker_path, install_script = server_directory / "installed", "\n".join(server_spec.install_commands)
    if marker_path.exists() and marker_path.read_text() == install_script:
        return server_directory
    print(f"Installing {server_spec.name} in {server_directory}", file=sys.stderr)
    shutil.rmtree(server_directory, ignore_errors=True)
    server_directory.mkdir(parents=True)
    for command in map(split_command, server_spec.install_commands):
        try:
            subprocess.run(
                command, cwd=server_directory, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except FileNotFoundError:
            sys.exit(
                f"{server_spec.name} requires {command[0]}. Install it, or select other servers with --only."
            )
        except subprocess.CalledProcessError as error:
            sys.exit(f"{error}\n{error.output.decode(errors='replace')}")
    marker_path.write_text(install_script)
    return server_directory


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_healthy(url: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
            return True
    except OSError:
        return False


@contextmanager
def start_server(server_spec: ServerSpec, env: dict[str, str]) -> Iterator[str]:
    """Start the server and yield its URL once it is healthy. With no `start_command`, yield its directory."""
    if not server_spec.start_command:
        yield str(install_server(server_spec))
        return
    server_directory, port = install_server(server_spec), find_free_port()
    url, log_path = f"http://127.0.0.1:{port}", server_directory / "server.log"
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            split_command(server_spec.start_command, port),
            cwd=server_directory,
            env=env,
            stdout=log_file,
            stderr=log_file,
        )
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not is_healthy(url + server_spec.health_path):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{server_spec.name} did not start:\n{log_path.read_text(errors='replace')[-4000:]}")
            time.sleep(0.25)
        yield url
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=[server_spec.name for server_spec in SERVER_SPECS])
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    if options.only and "litellm" in options.only:
        options.only.append("aimock")
    signal.signal(signal.SIGTERM, lambda signal_number, _frame: sys.exit(128 + signal_number))
    env = {**os.environ, **OFFLINE_VARIABLES}
    with ExitStack() as stack:
        for server_spec in SERVER_SPECS:
            if not options.only or server_spec.name in options.only:
                env[f"MODELPORT_TEST_{server_spec.name.upper()}"] = stack.enter_context(
                    start_server(server_spec, env)
                )
        return subprocess.call(options.command, env=env)


if __name__ == "__main__":
    sys.exit(main())
