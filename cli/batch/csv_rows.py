"""A reader of spreadsheet CSV exports, which converts each row to a JSON line."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, Final, NamedTuple

from ...domain.errors import InvalidRequest
from ...domain.text_encoding import decode_text
from ..output import print_diagnostic
from .input import MAX_LINE_LENGTH, InputLine, get_field_name

MAX_CSV_BYTES: Final = 1024 * 1024 * 1024
MAX_TITLE_ROWS: Final = 50
_CANDIDATE_DELIMITERS: Final = ",;\t|"
# A file with one column has no delimiter, so its commas and semicolons are text.
_NO_DELIMITER: Final = "\0"
_SEPARATOR_LINE_PATTERN: Final = re.compile(r'(?i)"?sep=([^"\r\n])"?[,;\t ]*(?=[\r\n])')
_LINE_PATTERN: Final = re.compile(r"([^\r\n]*)(?:\r*\n|\r)|([^\r\n]+)")
_DECIMAL_COMMA_PATTERN: Final = re.compile(r"\d,\d+")
# A token count is an integer, so 1,200 and 1.200 are both 1200. Only 1,000 and 1.000 can also be 1.
_GROUPED_INTEGER_PATTERN: Final = re.compile(r"(?!\d+[.,]000$)[1-9]\d{0,2}([.,' ])\d{3}(?:\1\d{3})*")
_CODE_FENCE_PATTERN: Final = re.compile(r"\s*```\w*[\r\n]")
_JSON_LIST_PATTERN: Final = re.compile(r'\[\s*["\]]')


class _CsvHeader(NamedTuple):
    line_number: int
    cells: list[str]
    delimiter: str


def read_csv_lines(source: BinaryIO, source_name: str) -> Iterator[InputLine]:
    """Return a JSON line for each data row of `source`, numbered by the line on which the row starts.

    Raises `InvalidRequest` before the first row if the file is malformed, since one misplaced quote or
    delimiter can shift every later cell.
    """
    text = _read_text(source, source_name)
    csv.field_size_limit(MAX_LINE_LENGTH)
    row_count = 0
    if text and not text.isspace():
        header = _find_header(text, source_name)
        row_count = sum(1 for _ in _iter_rows(text, header, source_name))
    if not row_count:
        print_diagnostic(f"Warning: {source_name} has no rows.")
        return
    for line_number, row in _iter_rows(text, header, source_name):
        yield InputLine(line_number, json.dumps(row))


def _read_text(source: BinaryIO, source_name: str) -> str:
    file_bytes = bytearray()
    while chunk := source.read(1 << 20):
        file_bytes += chunk
        if len(file_bytes) > MAX_CSV_BYTES:
            raise InvalidRequest(
                f"{source_name} exceeds the CSV limit of {MAX_CSV_BYTES >> 20} MB. Use JSONL."
            )
    text = decode_text(file_bytes, source_name)
    if "\0" in text:
        raise InvalidRequest(f"{source_name} contains NUL bytes, so it is not text. Save it as CSV UTF-8.")
    if _CODE_FENCE_PATTERN.match(text):
        text = re.sub(r"```\w*", "", text, count=1).rstrip().removesuffix("```")
    return text.removesuffix("\x1a")  # The end-of-file marker of DOS.


def _iter_records(
    text: str,
    delimiter: str,
    source_name: str,
    *,
    first_line_number: int = 1,
    skip_spaces: bool,
    is_strict: bool,
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each record from `first_line_number` on, omitting blank records."""
    lines = (
        f"{match[1] or match[2] or ''}\n".removeprefix("\ufeff") for match in _LINE_PATTERN.finditer(text)
    )
    reader = csv.reader(
        islice(lines, first_line_number - 1, None),
        delimiter=delimiter,
        skipinitialspace=skip_spaces,
        strict=is_strict,
    )
    line_number = first_line_number
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line_number, cells
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        cause = "text follows a closing quote" if "expected after" in str(error) else str(error)
        raise InvalidRequest(
            f"Line {line_number} of {source_name} is not valid CSV: {cause}. Enclose the entire cell in "
            f'double quotes, escape each quote in it as "", and limit it to {MAX_LINE_LENGTH >> 20} MB.'
        ) from None


def _count_nonblank_cells(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _iter_header_candidates(text: str, source_name: str) -> Iterator[_CsvHeader]:
    separator_match = _SEPARATOR_LINE_PATTERN.match(text)
    for delimiter in separator_match[1] if separator_match else _CANDIDATE_DELIMITERS:
        records = _iter_records(text, delimiter, source_name, skip_spaces=delimiter != " ", is_strict=False)
        with suppress(InvalidRequest):  # A wrong delimiter can merge the file into one oversized cell.
            for line_number, cells in islice(records, MAX_TITLE_ROWS + 1):
                if {"prompt", "messages"} & {get_field_name(cell) for cell in cells if len(cell) < 100}:
                    yield _CsvHeader(line_number, cells, delimiter)


def _find_header(text: str, source_name: str) -> _CsvHeader:
    """Return the first record with a `prompt` or `messages` cell, and the delimiter that produces it."""
    candidates = sorted(
        _iter_header_candidates(text, source_name),
        key=lambda candidate: (candidate.line_number, -len(candidate.cells)),
    )
    if not candidates:
        first_line = text.lstrip()[:100].splitlines()[0]
        raise InvalidRequest(
            f'{source_name} has no header with a "prompt" or "messages" column: it starts with '
            f'{first_line!r}. Name the column of prompts "prompt", or pass --format jsonl if the file is '
            "JSONL."
        )
    header = candidates[0]
    if _count_nonblank_cells(header.cells) == 1:
        # A title can be the single word "Prompt".
        header = next(
            (candidate for candidate in candidates if _count_known_fields(candidate.cells) > 1), header
        )
    _check_title_rows(text, header, source_name)
    column_names = [get_field_name(cell) or cell.strip() for cell in header.cells if cell.strip()]
    if len(set(column_names)) < len(column_names):
        duplicate_name = next(
            column for index, column in enumerate(column_names) if column in column_names[:index]
        )
        raise InvalidRequest(
            f"The header on line {header.line_number} of {source_name} has two columns for "
            f"{duplicate_name!r:.80}. Rename or remove one."
        )
    return header._replace(delimiter=_NO_DELIMITER) if len(header.cells) == 1 else header


def _count_known_fields(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if get_field_name(cell))


def _check_title_rows(text: str, header: _CsvHeader, source_name: str) -> None:
    """Report the records above `header` as skipped. Raise `InvalidRequest` if the header is ambiguous."""
    first_line_number = 2 if _SEPARATOR_LINE_PATTERN.match(text) else 1
    records = _iter_records(
        text,
        header.delimiter,
        source_name,
        first_line_number=first_line_number,
        skip_spaces=False,
        is_strict=False,
    )
    has_title = False
    for line_number, cells in records:
        if line_number >= header.line_number:
            break
        if not has_title and _count_nonblank_cells(cells) >= _count_nonblank_cells(header.cells) > 1:
            raise InvalidRequest(
                f"Line {line_number} of {source_name} is as wide as line {header.line_number}, so either can "
                f'be the header. Name the column of prompts "prompt" on line {line_number}, or remove the '
                "title."
            )
        has_title = True
    if has_title:
        print_diagnostic(
            f"The header of {source_name} is on line {header.line_number}. The lines above it are skipped."
        )


def _iter_rows(text: str, header: _CsvHeader, source_name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    raw_header = next(islice(_LINE_PATTERN.finditer(text), header.line_number - 1, None))[0]
    records = _iter_records(
        text,
        header.delimiter,
        source_name,
        first_line_number=header.line_number,
        # A space after a delimiter is padding only if the header has it too. Otherwise it is indentation.
        skip_spaces=f"{header.delimiter} " in raw_header,
        is_strict=True,
    )
    labels = _drop_trailing_blank_cells([cell.strip() for cell in header.cells])
    columns = [(label or f"column {index}", get_field_name(label)) for index, label in enumerate(labels, 1)]
    for line_number, record in islice(records, 1, None):
        cells = _drop_trailing_blank_cells(record)
        if len(cells) > len(columns):
            raise InvalidRequest(
                f"Line {line_number} of {source_name} has {len(cells)} cells, but the header names "
                f"{len(columns)}. Quote each cell that contains {header.delimiter!r}, or add a column name "
                f"for {cells[-1]!r:.60}."
            )
        if len(labels) > 1 and [cell.strip() for cell in cells] == labels:
            continue  # Concatenated exports repeat the header.
        yield line_number, _build_row(columns, cells)


def _drop_trailing_blank_cells(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _build_row(columns: Sequence[tuple[str, str | None]], cells: Sequence[str]) -> dict[str, Any]:
    """Return the row as a JSON object. An empty cell is omitted, so its field is unset."""
    row = {}
    for (label, field_name), cell in zip(columns, cells, strict=False):
        if cell.strip():
            key = "schema" if field_name == "output" else field_name or label
            row[key] = _parse_cell(field_name, cell)
    return row


def _parse_cell(field_name: str | None, cell: str) -> Any:
    if field_name in (None, "prompt", "system"):
        return cell
    cell = cell.strip()
    if field_name in ("temperature", "top_p", "max_output_tokens"):
        number_text = unicodedata.normalize("NFKC", cell)
        if field_name == "max_output_tokens":
            return (
                re.sub(r"\D", "", number_text)
                if _GROUPED_INTEGER_PATTERN.fullmatch(number_text)
                else number_text
            )
        return number_text.replace(",", ".") if _DECIMAL_COMMA_PATTERN.fullmatch(number_text) else number_text
    is_list = field_name in ("attachments", "fallbacks") and _JSON_LIST_PATTERN.match(cell)
    if is_list or field_name in ("messages", "options", "output"):
        # Invalid JSON remains a string, so its row fails with an error that names the field.
        with suppress(ValueError, RecursionError):
            return json.loads(cell, strict=False)
    return cell
