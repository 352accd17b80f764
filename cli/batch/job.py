"""A batch job: sending its rows, and counting their costs and failures."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from hashlib import blake2b, file_digest
from itertools import count
from pathlib import Path
from typing import Any, Final

from attrs import define, field
from returns.pipeline import is_successful
from returns.result import Failure, Result, Success

from ...adapters.attachments import MAX_ATTACHMENT_BYTES
from ...domain.errors import Aborted, InvalidRequest, ModelportError
from ...domain.jsonvalue import JsonDict
from ...domain.messages import is_url
from ...domain.request import Request
from ...domain.usage import Usage, add_costs
from ...effects.abort import Abort
from ...effects.batch import Outcome
from ...layers.blocking import LLM
from ..completeness import (
    check_attachments,
    find_reply_error,
    get_output_limit,
)
from ..exit_status import EXIT_AUTH_FAILURE, EXIT_FAILURE, EXIT_TRANSIENT_FAILURE, get_exit_status
from ..output import (
    escape_single_line,
    is_billed,
    print_diagnostic,
)
from .checkpoint import build_result_record
from .input import (
    InputLine,
    InputRow,
    build_row_request,
    compute_digest,
    list_attachment_names,
    parse_line,
    parse_row,
    resolve_attachment,
)

# After this many consecutive failures that are not specific to a row, the remaining rows would fail too.
MAX_CONSECUTIVE_FAILURES: Final = 100
_MAX_REPORTED_FAILURES: Final = 5
_MAX_REPORTED_EXTRA_FIELDS: Final = 20


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, blake2b).hexdigest()


def _check_outcome(outcome: Outcome, output_limit: int | None) -> Outcome:
    """Return `outcome`, or a `Failure` if its reply is incomplete."""
    reply = outcome.value_or(None)
    error = reply and find_reply_error(reply, output_limit, reply.changes)
    return Failure(error) if error else outcome


@define
class BatchJob:
    """One run over a set of rows. `fatal_error` is the error that stopped it early, if any."""

    llm: LLM
    settings: Mapping[str, Any]
    input_directory: Path
    attachment_root: Path
    concurrency: int
    abort: Abort = field(factory=Abort)
    success_count: int = 0
    failure_count: int = 0
    usage: Usage = field(factory=Usage)
    cost: Decimal | None = Decimal(0)
    failure_messages: list[str] = field(factory=list)
    fatal_error: ModelportError | None = None
    _consecutive_failure_count: int = 0
    _last_failure_status: int = EXIT_FAILURE
    _reported_extra_fields: set[str] = field(factory=set)
    # Cached, because many rows can attach the same file.
    _hash_file: Callable[[Path], str] = field(factory=lambda: lru_cache(_hash_file))

    def iter_results(
        self, rows: Iterable[tuple[InputLine, str]], *, is_ordered: bool, progress: bool | int
    ) -> Generator[tuple[JsonDict, str]]:
        """Yield each row's result with its key. An aborted call has no result."""
        in_flight_rows: dict[int, tuple[int, InputRow, str, int | None]] = {}

        def iter_requests() -> Iterator[Request[Any] | ModelportError]:
            for index, (line, result_key) in enumerate(rows):
                if self.fatal_error is not None:
                    return
                row, request_result = self._read_row(line)
                output_limit = request_result.map(get_output_limit).value_or(None)
                in_flight_rows[index] = (
                    line.line_number,
                    InputRow(row.id, {}, row.extra_fields),
                    result_key,
                    output_limit,
                )
                # `map` reports an error among its inputs as that item's failure.
                yield request_result.unwrap() if is_successful(request_result) else request_result.failure()

        map_requests: Callable[..., Any] = self.llm.map if is_ordered else self.llm.map_as_completed
        with map_requests(
            iter_requests(), concurrency=self.concurrency, progress=progress, abort=self.abort
        ) as batch:
            for index, result in zip(count(), batch) if is_ordered else batch:
                line_number, row, result_key, output_limit = in_flight_rows.pop(index)
                outcome = _check_outcome(result, output_limit)
                self._add_usage_and_cost(outcome)
                if is_successful(outcome) or not isinstance(outcome.failure(), Aborted):
                    self._count_outcome(line_number, outcome)
                    yield build_result_record(line_number, row, outcome), result_key

    def hash_attachments(self, row_value: Any) -> str | None:
        """Return a digest of the local files that the row `row_value` attaches, or `None` if it has none."""
        try:
            file_names = [name for name in list_attachment_names(parse_row(row_value)) if not is_url(name)]
        except InvalidRequest:
            return None
        return compute_digest([self._hash_attachment(name) for name in file_names]) if file_names else None

    def has_output_limit(self, line: InputLine) -> bool:
        """Return whether the row on `line` or the command's options set an output limit."""
        request_result = self._parse_request(line)[1]
        return request_result.map(lambda request: get_output_limit(request) is not None).value_or(True)

    def _hash_attachment(self, name: str) -> str | None:
        """Return the digest of the file `name`, or `None` if it cannot be attached, which fails its row."""
        with suppress(InvalidRequest, OSError):
            path = Path(resolve_attachment(name, self.input_directory, self.attachment_root))
            if path.is_file() and path.stat().st_size <= MAX_ATTACHMENT_BYTES:
                return self._hash_file(path)
        return None

    def compute_exit_status(self, failure_count: int) -> int:
        """Return the exit status: that of the error that stopped the run or failed every row, if any."""
        if self.fatal_error is not None:
            return get_exit_status(self.fatal_error)
        if not failure_count:
            return 0
        return (
            self._last_failure_status
            if not self.success_count and self._consecutive_failure_count == self.failure_count
            else EXIT_FAILURE
        )

    def _parse_request(self, line: InputLine) -> tuple[InputRow, Result[Request[Any], ModelportError]]:
        row = InputRow(None, {}, {})
        try:
            row = parse_row(parse_line(line.text))
            request = build_row_request(row, self.settings, self.input_directory, self.attachment_root)
        except InvalidRequest as error:
            return row, Failure(error.with_traceback(None))
        return row, Success(request)

    def _read_row(self, line: InputLine) -> tuple[InputRow, Result[Request[Any], ModelportError]]:
        row, request_result = self._parse_request(line)
        if not is_successful(request_result):
            return row, request_result
        request = request_result.unwrap()
        try:
            check_attachments(self.llm, request, request.messages)
        except InvalidRequest as error:
            return row, Failure(error.with_traceback(None))
        if len(self._reported_extra_fields) < _MAX_REPORTED_EXTRA_FIELDS and (
            new_field_names := [
                name
                for name in row.extra_fields
                if name not in self._reported_extra_fields and name not in row.fields
            ]
        ):
            self._reported_extra_fields.update(new_field_names)
            names_text = escape_single_line(", ".join(new_field_names))
            print_diagnostic(
                f'Line {line.line_number}: these fields are not sent, but copied to "extra": '
                f"{names_text:.200}"
            )
        return row, request_result

    def _add_usage_and_cost(self, outcome: Outcome) -> None:
        reply_or_error = outcome.unwrap() if is_successful(outcome) else outcome.failure()
        if not isinstance(reply_or_error, ModelportError) or is_billed(reply_or_error):
            self.usage += reply_or_error.usage
            self.cost = add_costs(self.cost, reply_or_error.cost)

    def _count_outcome(self, line_number: int, outcome: Outcome) -> None:
        if is_successful(outcome):
            self.success_count += 1
            self._consecutive_failure_count = 0
            return
        error = outcome.failure()
        self.failure_count += 1
        if len(self.failure_messages) < _MAX_REPORTED_FAILURES:
            self.failure_messages.append(escape_single_line(f"Line {line_number}: {error}"))
        if (exit_status := get_exit_status(error)) in (EXIT_AUTH_FAILURE, EXIT_TRANSIENT_FAILURE):
            self._consecutive_failure_count, self._last_failure_status = (
                self._consecutive_failure_count + 1,
                exit_status,
            )
            if self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
                self.fatal_error = error
