"""The `batch` command: file handling, resumption and the summary."""

import io
import os
import sqlite3
import stat
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Final, NoReturn, cast

import click

from ...adapters.files import write_atomically
from ...domain.errors import InvalidRequest, unwrap
from ...domain.jsontext import encode_json
from ...domain.request import Request
from ...domain.usage import Usage
from ...layers.blocking import LLM
from ..client import open_client
from ..conversation import get_file_mode, lock_output_file, open_private_file
from ..exit_status import exit_on_signal, handle_stop_signals
from ..options import add_setting_options, parse_settings
from ..output import StdoutWriter, format_json_line, format_usage, is_terminal, print_diagnostic
from .checkpoint import CheckpointStore
from .input import InputLine, compute_digest, read_lines
from .job import MAX_CONSECUTIVE_FAILURES, BatchJob
lazy from .csv_rows import read_csv_lines

# These settings affect whether a call succeeds, but not its reply.
_UNHASHED_SETTING_NAMES: Final = ("retries", "timeout_s", "fallbacks")


@click.command()
@click.argument("source", metavar="INPUT", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False), help="The file of results to write or resume."
)
@click.option(
    "--format",
    "input_format",
    type=click.Choice(["jsonl", "csv"], case_sensitive=False),
    help="The format of INPUT. Default: csv for a .csv or .tsv file, otherwise jsonl.",
)
@add_setting_options
@click.option(
    "--concurrency",
    "-j",
    type=click.IntRange(1, 1024),
    default=8,
    metavar="COUNT",
    help="The maximum number of concurrent calls. Default: 8.",
)
@click.option("--retry-failed", is_flag=True, help="Also run the rows that failed before.")
@click.option(
    "--if-changed",
    "stale_policy",
    type=click.Choice(["stop", "keep", "drop"], case_sensitive=False),
    default="stop",
    help="What to do with results whose row or options changed. Default: stop.",
)
@click.option(
    "--attachment-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory under which rows may attach files. Default: that of INPUT.",
)
@click.option(
    "--progress/--no-progress",
    default=None,
    help="Show a progress bar. Default: on, with --output at a terminal.",
)
def batch(
    source: str,
    output: str | None,
    input_format: str | None,
    concurrency: int,
    retry_failed: bool,
    stale_policy: str,
    attachment_root: Path | None,
    progress: bool | None,
    **option_values: Any,
) -> None:
    """Send a request for each row of the JSONL or CSV file INPUT, or of standard input for `-`.

    A row is {"id": 1, "prompt": "..."}, or has "messages". It can also set "model", "system" and most other
    options. A CSV file has these names in its header. With --output, the same command resumes after any
    interruption.

    \b
    modelport batch questions.jsonl -o results.jsonl -m openai/gpt-5-mini
    """
    output = None if output == "-" else output
    if output is None and retry_failed:
        raise click.UsageError("--retry-failed requires --output, the file of an earlier run.")
    settings = parse_settings(option_values)
    input_directory = Path(source).absolute().parent
    with open_client() as llm, _open_input(source, output, input_format) as lines:
        _resolve_model(llm, settings)
        job = BatchJob(
            llm, settings, input_directory, (attachment_root or input_directory).resolve(), concurrency
        )
        if output is None:
            _run_to_stdout(job, lines, bool(progress))
        else:
            progress = is_terminal(sys.stderr) if progress is None else progress
            options_digest = _hash_options(settings, option_values["base_url"])
            _run_to_file(job, lines, output, options_digest, retry_failed, stale_policy, progress)


@contextmanager
def _open_input(
    input_path: str, output_path: str | None, input_format: str | None
) -> Generator[Iterator[InputLine]]:
    is_csv = input_format == "csv" if input_format else input_path.lower().endswith((".csv", ".tsv"))
    if input_path == "-" and sys.__stdin__ is None:
        raise InvalidRequest("Standard input is closed. Pipe the rows to it, or pass a file as INPUT.")
    with click.open_file(input_path, "rb") as file:
        with suppress(OSError, AttributeError):
            output_stat = os.stat(output_path or sys.stdout.fileno())
            if stat.S_ISREG(output_stat.st_mode) and os.path.samestat(os.fstat(file.fileno()), output_stat):
                raise InvalidRequest("The output is the input file. Choose another output.")
        read_rows = read_csv_lines if is_csv else read_lines
        yield read_rows(cast(io.BufferedReader, file), "standard input" if input_path == "-" else input_path)


def _resolve_model(llm: LLM, settings: dict[str, Any]) -> None:
    """Store the default model in `settings`, and reject options that would fail every row."""
    if "model" in settings:
        unwrap(llm.prepare(Request("Hello", **settings)))
    elif default_model := llm.default_model().value_or(None):
        settings["model"] = str(default_model.ref)


def _run_to_stdout(job: BatchJob, lines: Iterable[InputLine], progress: bool) -> None:
    stdout_writer = StdoutWriter()
    with closing(
        job.iter_results(((line, "") for line in lines), is_ordered=True, progress=progress)
    ) as results:
        for record, _ in results:
            stdout_writer.write_text(format_json_line(record))
    _print_summary(job, job.success_count, job.failure_count, 0)
    raise click.exceptions.Exit(job.compute_exit_status(job.failure_count))


def _hash_options(settings: dict[str, Any], base_url: str | None) -> str:
    """Return a digest of the options that affect replies, including the server that `base_url` selects."""
    options = {name: value for name, value in settings.items() if name not in _UNHASHED_SETTING_NAMES}
    if base_url is not None:
        options["base_url"] = base_url.rstrip("/")
    return compute_digest(options)[:8]


def _run_to_file(
    job: BatchJob,
    lines: Iterable[InputLine],
    output_path: str,
    options_digest: str,
    retry_failed: bool,
    stale_policy: str,
    progress: bool,
) -> None:
    def raise_lock_error() -> NoReturn:
        raise InvalidRequest(f"Another run is writing {output_path}. Wait for it, or choose another output.")

    received_signals: list[int] = []

    def stop_job(signal_number: int) -> None:
        """Stop the job on the first signal, so that finished rows are still written."""
        if received_signals:
            exit_on_signal(signal_number)
        received_signals.append(signal_number)
        job.abort.abort()

    with (
        lock_output_file(output_path, raise_lock_error) as path,
        _open_checkpoint_store(options_digest) as store,
    ):
        store.add_rows(lines, job.hash_attachments)
        end_offset = _resume_job(job, store, path, retry_failed, stale_policy)
        with handle_stop_signals(stop_job):
            _append_results(job, store, path, end_offset, progress)
            write_atomically(path, store.iter_ordered_results(path), get_file_mode(path))
        success_count, failure_count, pending_count = store.count_rows()
    _print_summary(job, success_count, failure_count, pending_count)
    if failure_count:
        print_diagnostic(f'Each failure is in {output_path}, under "error". --retry-failed runs them again.')
    if pending_count:
        print_diagnostic(
            f"Run the same command{', with --retry-failed,' if job.fatal_error else ''} to resume."
        )
    if received_signals:
        exit_on_signal(received_signals[0])
    raise click.exceptions.Exit(job.compute_exit_status(failure_count))


@contextmanager
def _open_checkpoint_store(options_digest: str) -> Generator[CheckpointStore]:
    try:
        with closing(CheckpointStore(options_digest)) as store:
            yield store
    except sqlite3.OperationalError as error:
        hint = "Set TMPDIR to a directory with free space for a copy of the input."
        raise click.ClickException(f"The batch's temporary file failed: {error}. {hint}") from None


def _resume_job(
    job: BatchJob, store: CheckpointStore, path: Path, retry_failed: bool, stale_policy: str
) -> int:
    """Select the earlier results that remain valid, and return the offset for the next result."""
    end_offset = store.add_results(path, job.has_output_limit) if path.exists() else 0
    causes = (
        "to rows that have changed or were removed",
        "to rows whose attachments have changed or are unreadable",
        "generated with another model or other options",
    )
    stale_counts = store.count_stale_results()
    if any(stale_counts) and stale_policy == "stop":
        reasons = [f"{count:,} {cause}" for count, cause in zip(stale_counts, causes, strict=True) if count]
        raise InvalidRequest(
            f"{path} contains results that do not match this run: {', and '.join(reasons)}. "
            "Choose another output, or add --if-changed keep or --if-changed drop."
        )
    store.discard_results(include_stale=stale_policy == "drop", include_failures=retry_failed)
    success_count, failure_count, pending_count = store.count_rows()
    if success_count or failure_count:
        print_diagnostic(
            f"Resuming: {success_count:,} answered, {failure_count:,} failed, {pending_count:,} to run."
        )
    return end_offset


def _append_results(
    job: BatchJob, store: CheckpointStore, path: Path, end_offset: int, progress: bool
) -> None:
    """Append each result immediately, so that SIGKILL loses only the in-flight calls."""
    pending_count = store.count_rows()[2]
    results = job.iter_results(
        store.iter_pending_rows(), is_ordered=False, progress=progress and pending_count
    )
    with open(path, "a+b", opener=open_private_file) as file, closing(results):
        file.truncate(end_offset)
        file.seek(max(end_offset - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            end_offset += file.write(b"\n")
        for record, key in results:
            size_bytes = file.write(encode_json({**record, "key": key}) + b"\n")
            file.flush()
            store.add_result(key, "error" not in record, record["line"], end_offset, size_bytes)
            end_offset += size_bytes


def _print_summary(job: BatchJob, success_count: int, failure_count: int, pending_count: int) -> None:
    for failure_message in job.failure_messages:
        print_diagnostic(failure_message)
    pending_suffix = f", {pending_count:,} not run" if pending_count else ""
    usage_suffix = (
        f" This run: {format_usage(job.usage, job.cost)}."
        if job.success_count or job.usage != Usage()
        else ""
    )
    print_diagnostic(f"{success_count:,} answered, {failure_count:,} failed{pending_suffix}.{usage_suffix}")
    if job.fatal_error is not None:
        print_diagnostic(
            f"Error: stopped after {MAX_CONSECUTIVE_FAILURES} consecutive failures. {job.fatal_error}"
        )
