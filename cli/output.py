"""Terminal output, tables and JSON records."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, Final, TextIO

lazy from ..domain.errors import ModelportError
lazy from ..domain.jsontext import encode_json
lazy from ..domain.jsonvalue import JsonDict
lazy from ..domain.reply import Reply
lazy from ..domain.usage import Usage, build_usage_record

# C0 without tab and newline, DEL, C1, and the bidirectional embeddings, overrides and isolates. Every escape
# sequence starts with one of these, so escaping is safe wherever the text is split into chunks.
_CONTROL_CHARACTER_PATTERN: Final = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Replace each control character with its JSON escape, and drop carriage returns."""
    return _CONTROL_CHARACTER_PATTERN.sub(
        lambda match: "" if match[0] == "\r" else f"\\u{ord(match[0]):04x}", text
    )


def escape_single_line(text: str) -> str:
    """Escape control characters and collapse newlines, so that `text` is a single line."""
    return text if text.isprintable() else " ".join(escape_control_characters(text).split())


class StdoutWriter:
    """An unbuffered writer for standard output."""

    def __init__(self) -> None:
        self._stream = sys.stdout
        self.is_terminal = is_terminal(self._stream)
        self._is_line_open = False

    def write_text(self, text: str) -> None:
        """Write `text`. Raises `BrokenPipeError` if the reader has closed the pipe."""
        if not text:
            return
        self._is_line_open = not text.endswith("\n")
        if self.is_terminal:
            _write_stream(self._stream, escape_control_characters(text), self._stream.encoding)
        else:
            _write_stream(self._stream, text, "utf-8")

    def end_line(self) -> None:
        """Write a newline if the last line is unterminated."""
        if self._is_line_open:
            self.write_text("\n")


def print_output(text: str) -> None:
    """Write a line to standard output."""
    StdoutWriter().write_text(f"{text}\n")


def print_diagnostic(text: str, end: str = "\n") -> None:
    """Write `text` to standard error, escaping control characters and ignoring write errors."""
    with suppress(OSError):
        _write_stream(
            sys.stderr, escape_control_characters(text) + end, getattr(sys.stderr, "encoding", "utf-8")
        )


def is_terminal(stream: TextIO | None) -> bool:
    """Return whether `stream` is a TTY. A standard stream is `None` if it was closed at startup."""
    return stream is not None and stream.isatty()


def _write_stream(stream: TextIO | None, text: str, encoding: str) -> None:
    if stream is None:
        raise BrokenPipeError
    try:
        stream.buffer.write(text.encode(encoding, "backslashreplace"))
        stream.buffer.flush()
    except OSError:
        # Python flushes again at exit, and would report an error for the buffered data.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


# A longer cell misaligns only its own row.
_MAX_COLUMN_WIDTH: Final = 60


def format_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], right_aligned_columns: Collection[str] = ()
) -> str:
    """Format `rows` as a table without truncation. `right_aligned_columns` contains names from `headers`."""
    lines = [headers, *([escape_single_line(cell) for cell in row] for row in rows)]
    column_widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*lines, strict=True)]
    row_format = "  ".join(
        f"{{:{'>' if name in right_aligned_columns else '<'}{width}}}"
        for name, width in zip(headers, column_widths, strict=True)
    )
    return "\n".join(row_format.format(*line).rstrip() for line in lines)


def format_json_line(value: Any) -> str:
    """Format `value` as one JSONL line."""
    return f"{encode_json(value).decode()}\n"


def format_json_list(values: Iterable[Any]) -> str:
    """Format `values` as a JSON array with one value per line, for line-based tools such as grep."""
    lines = b",\n".join(map(encode_json, values)).decode()
    return f"[\n{lines}\n]" if lines else "[]"


def build_reply_record(reply: Reply[Any]) -> JsonDict:
    """Return the JSON record of `reply`. `cost` is in USD; absent `reasoning` and `output` are omitted."""
    record = {
        "text": reply.text,
        "model": str(reply.model.ref),
        "finish": reply.finish,
        "usage": build_usage_record(reply.usage),
        "cost": reply.cost,
    }
    if reply.reasoning:
        record["reasoning"] = reply.reasoning
    if reply.output is not None:
        record["output"] = reply.output
    return record


def build_error_record(error: ModelportError) -> JsonDict:
    """Return the JSON record of `error`, with the fields that a script needs to decide on a retry."""
    return {"kind": error.kind, "message": str(error), "status": error.status, "retryable": error.retryable}


def is_billed(error: ModelportError) -> bool:
    """Return whether the failed call used any tokens, or has a nonzero or unknown cost."""
    return error.cost != 0 or error.usage != Usage()


def build_billing_record(error: ModelportError) -> JsonDict:
    """Return the `usage` and `cost` of a failed call, and the fields of its partial reply, if it has any."""
    record: JsonDict = {}
    if (reply := error.partial) is not None:
        record = {"partial_text": reply.text, "model": str(reply.model.ref), "finish": reply.finish}
    if record or is_billed(error):
        record |= {"usage": build_usage_record(error.usage), "cost": error.cost}
    return record


def format_usage(usage: Usage, cost: Decimal | None) -> str:
    """Format `usage` and `cost` for display."""
    cache_suffix = f" ({usage.cache_read:,} cached)" if usage.cache_read else ""
    reasoning_suffix = f" ({usage.reasoning:,} reasoning)" if usage.reasoning else ""
    cost_text = "cost unknown" if cost is None else f"${cost:,.{2 if cost >= 1 or not cost else 6}f}"
    return f"{usage.input:,} tokens in{cache_suffix}, {usage.output:,} out{reasoning_suffix}, {cost_text}"
