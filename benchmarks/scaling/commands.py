"""Times the `modelport` command. Imports are minimal, since a child's peak memory includes its parent's."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from ..constants import build_modelport_config, build_script_url
from ..measurement import read_job, report_measurement

_TIME_BUDGET_S = 2.0
_CLI_PATH = str(Path(sys.executable).with_name("modelport"))
_WRITE_HISTORY_SOURCE = (
    "import sys, modelport, {}.cases as c; print(modelport.dumps(c.build_history(int(sys.argv[1]))))"
)


class CommandBuilder:
    """Builds commands whose files are in an empty directory."""

    def __init__(self, server_url, protocol, directory):
        self._server_url, self._protocol, self.directory = server_url, protocol, Path(directory)

    def build_command(self, *arguments, delta_count=10, **sizes):
        """Return a command whose model is on the benchmark server."""
        url = build_script_url(self._server_url, self._protocol, "text", delta_count=delta_count, **sizes)
        config_path = self.directory / "modelport.json"
        config_path.write_text(json.dumps(build_modelport_config(self._protocol, url)))
        return [_CLI_PATH, "--project", config_path, *arguments]


# Each `build_*_command` returns a command and the minimum size of its output in bytes.
def build_help_command(_builder, _size):
    return [_CLI_PATH, "--help"], 100


def build_models_command(_builder, _size):
    return [_CLI_PATH, "models"], 1000


def build_search_command(_builder, _size):
    return [_CLI_PATH, "models", "claude", "--json"], 1000


def build_providers_command(_builder, _size):
    return [_CLI_PATH, "providers"], 100


def build_auth_command(_builder, _size):
    return [_CLI_PATH, "auth", "list"], 0


def build_completion_command(_builder, _size):
    return [_CLI_PATH, "completion", "bash"], 100


def build_import_openai_command(_builder, _size):
    return [sys.executable, "-c", "import openai"], 0


def build_run_command(builder, delta_count):
    return builder.build_command("run", "Hello", delta_count=delta_count), 3 * delta_count


def build_run_json_command(builder, delta_count):
    return builder.build_command("run", "--json", "Hello", delta_count=delta_count), 20 * delta_count


def build_attach_command(builder, size_bytes):
    options = []
    for index in range(8):
        path = builder.directory / f"{index}.png"
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + os.urandom(size_bytes // 8))
        options += ["--attach", path]
    return builder.build_command("run", *options, "Compare these."), 10


def build_explain_command(builder, turn_count):
    path = builder.directory / "conversation.json"
    with path.open("w") as file:
        subprocess.run(
            [sys.executable, "-c", _WRITE_HISTORY_SOURCE.format(__package__), str(turn_count)],
            stdout=file,
            check=True,
        )
    return builder.build_command("explain", "--conversation", path, "Go on."), 100 * turn_count


def build_batch_command(builder, row_count):
    path = builder.directory / "rows.jsonl"
    with path.open("w") as file:
        file.writelines(
            f'{{"id": "{row_index}", "prompt": "Summarise ticket {row_index}."}}\n'
            for row_index in range(row_count)
        )
    return builder.build_command("batch", path), 30 * row_count


def _measure_command(command, min_output_bytes):
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status or output.tell() < min_output_bytes:
            raise ValueError(
                f"Expected status 0 and at least {min_output_bytes} output bytes from {command}, "
                f"got status {status} and {output.tell()} bytes."
            )
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main(server_url, function_suffix, protocol, sizes, repeat_count, **_):
    for size in sizes:
        with tempfile.TemporaryDirectory() as directory:
            command = globals()[f"build_{function_suffix}_command"](
                CommandBuilder(server_url, protocol, directory), size
            )
            measurements = []
            while (
                len(measurements) < repeat_count and sum(cpu_s for cpu_s, _ in measurements) < _TIME_BUDGET_S
            ):
                measurements.append(_measure_command(*command))
        cpu_s, peak_mb = map(median, zip(*measurements, strict=True))
        report_measurement(size=size, cpu_s=cpu_s, memory_mb=peak_mb)


if __name__ == "__main__":
    main(**read_job())
