"""Runs worker processes, with a virtual environment per library, an empty home directory and the server."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from .constants import API_KEY
from .server import REPOSITORY_ROOT, start_server

# With the versions in `comparison/entries.py`, this date pins every package that a peer installs.
_MAX_RELEASE_DATE = "2027-01-07T00:00:00Z"
_CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelport-benchmarks"
_API_KEY_VARIABLES = (
    "OPENAI_API_KEY ANTHROPIC_API_KEY GEMINI_API_KEY COHERE_API_KEY CO_API_KEY AWS_SECRET_ACCESS_KEY"
)
_WORKER_ENV = {
    **dict.fromkeys(_API_KEY_VARIABLES.split(), API_KEY),
    "AWS_ACCESS_KEY_ID": "AKIABENCHMARK0000000",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    # Each of these disables a request to an external host.
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
    "MODELPORT_DISABLE_MODELS_FETCH": "1",
    "LANG": "C.UTF-8",
}
_WORKER_TIMEOUT_S = 240


class WorkerRunner:
    """Runs benchmark workers. With `use_current_environment`, it installs no packages."""

    def __init__(self, server_url, home_directory, use_current_environment):
        self.server_url = server_url
        self.home_directory = home_directory
        self.worker_env = {**_WORKER_ENV, "HOME": str(home_directory), "PATH": os.defpath}
        self._use_current_environment = use_current_environment
        self._built_environment_names = set()

    def build_environment(self, environment_name, packages=()):
        """Return the directory of a virtual environment with `packages`, or else with this tree's wheel."""
        if self._use_current_environment:
            return Path(sys.prefix)
        directory = _CACHE_DIRECTORY / f"{environment_name}-{sys.implementation.cache_tag}"
        if environment_name not in self._built_environment_names:
            requirements = (
                ["--exclude-newer", _MAX_RELEASE_DATE, *packages]
                if packages
                else ["--reinstall-package", "modelport", REPOSITORY_ROOT]
            )
            _run_uv("venv", "--allow-existing", "--python", sys.executable, directory)
            _run_uv("pip", "install", "--python", directory, "--exact", "--compile-bytecode", *requirements)
            self._built_environment_names.add(environment_name)
        return directory

    def run_worker(self, environment_directory, worker_module_name, **job):
        """Run `worker_module_name` in a new process with the arguments `job`. Return its measurements."""
        command = [
            environment_directory / "bin/python",
            "-m",
            worker_module_name,
            json.dumps({"server_url": self.server_url, **job}),
        ]
        try:
            process = subprocess.run(
                command,
                cwd=self.home_directory,
                env=self.worker_env,
                capture_output=True,
                text=True,
                timeout=_WORKER_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            return [{"error": f"The worker timed out after {_WORKER_TIMEOUT_S} s."}]
        lines = [line for line in process.stdout.splitlines() if line.startswith("MEASUREMENT ")]
        measurements = [json.loads(line.removeprefix("MEASUREMENT ")) for line in lines]
        if process.returncode:
            print(process.stderr[-3000:], file=sys.stderr)
            measurements.append({"error": f"The worker exited with status {process.returncode}."})
        return measurements


def add_environment_option(parser):
    """Add `--here` to `parser`, stored as `use_current_environment`."""
    parser.add_argument(
        "--here",
        action="store_true",
        dest="use_current_environment",
        help="use the current environment and install no packages",
    )


@contextmanager
def open_runner(use_current_environment=False):
    """Yield a `WorkerRunner` whose processes start in a temporary home directory with only this package."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with start_server() as server_url, tempfile.TemporaryDirectory() as home_directory:
        Path(home_directory, __package__).symlink_to(REPOSITORY_ROOT / __package__)
        yield WorkerRunner(server_url, Path(home_directory), use_current_environment)


def _run_uv(*arguments):
    subprocess.run(["uv", "--quiet", *arguments], check=True, cwd=tempfile.gettempdir())
