"""The stored results of a batch job: its result lines, and the database from which it resumes."""

import sqlite3
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Final

import msgspec
from returns.pipeline import is_successful
from returns.result import Result

from ...domain.errors import InvalidRequest, ModelportError
from ...domain.jsontext import encode_json
from ...domain.jsonvalue import JsonDict
from ...domain.reply import Reply
from ..completeness import IncompleteReply, describe_incompleteness
from ..output import build_billing_record, build_error_record, build_reply_record
from .input import InputLine, InputRow, compute_digest, parse_line

# Results of version 1 have no `version` field.
FORMAT_VERSION: Final = 2
_RESULT_LINE_PREFIX: Final = b'{"line":'


class _VersionHeader(msgspec.Struct):
    version: int = 1


class _StoredError(msgspec.Struct):
    kind: str = ""


class StoredResult(msgspec.Struct):
    """The fields of a result that resuming reads.

    `key` joins, with colons, the row's identity, the options' digest and, if any, the attachments' digest.
    """

    line: int | None
    key: str
    version: int = 1
    error: _StoredError | None = None
    finish: str = "stop"
    text: msgspec.Raw = msgspec.Raw(b"null")
    output: msgspec.Raw = msgspec.Raw(b"null")

    @property
    def is_success(self) -> bool:
        """Whether the row succeeded."""
        return self.error is None

    def is_incomplete(self, has_user_limit: Callable[[], bool]) -> bool:
        """Return whether the reply was incomplete. Version 1 stored such a reply without an error."""
        if self.error is not None:
            return self.error.kind == IncompleteReply.kind
        if self.version > 1:
            return False
        cause = describe_incompleteness(
            self.finish,
            has_content=bytes(self.text) != b'""' or bytes(self.output) != b"null",
            has_user_limit=self.finish == "length" and has_user_limit(),
        )
        return cause is not None


_decode_version: Final = msgspec.json.Decoder(_VersionHeader).decode
_decode_result: Final = msgspec.json.Decoder(StoredResult).decode
_decode_fields: Final = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def build_result_record(
    line_number: int, row: InputRow, outcome: Result[Reply[Any], ModelportError]
) -> JsonDict:
    """Return the output record for a row: its reply or error, and its reference to the input."""
    record: JsonDict = {"line": line_number, "id": row.id}
    if is_successful(outcome):
        record |= build_reply_record(outcome.unwrap())
    else:
        error = outcome.failure()
        record["error"] = {**build_error_record(error), "message": f"Line {line_number}: {error}"}
        record |= build_billing_record(error)
    if row.extra_fields:
        record["extra"] = row.extra_fields
    return {**record, "version": FORMAT_VERSION}


def update_result(result_line: bytes, fields: JsonDict) -> bytes:
    """Return `result_line` with `fields` replaced."""
    return encode_json({**_decode_fields(result_line), **fields}) + b"\n"


def read_results(path: Path) -> Iterator[tuple[StoredResult, int, int]]:
    """Yield each complete result with its offset and size, skipping a truncated last line.

    Raises `InvalidRequest` for any other invalid line, since `path` may be an unrelated file.
    """
    with path.open("rb") as file:
        end_offset = len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0
        file.seek(end_offset)
        for line_number, line in enumerate(file, 1):
            end_offset += len(line)
            try:
                if line.strip():
                    if (version := _decode_version(line).version) > FORMAT_VERSION:
                        raise InvalidRequest(
                            f"Line {line_number} of {path} has version {version}, but this modelport reads "
                            f"batch results up to version {FORMAT_VERSION}. Upgrade modelport, or choose "
                            "another output."
                        )
                    yield _decode_result(line), end_offset - len(line), len(line)
            except ValueError, RecursionError:
                # After a power failure, some file systems replace the last bytes with zeros.
                if line.endswith(b"\n") or not _RESULT_LINE_PREFIX.startswith(
                    line.rstrip(b"\0")[: len(_RESULT_LINE_PREFIX)]
                ):
                    raise InvalidRequest(
                        f"Line {line_number} of {path} is not a result that `modelport batch` wrote, so the "
                        "file is unchanged. Choose another output, or remove that line."
                    ) from None


_DATABASE_SCHEMA: Final = """
PRAGMA journal_mode = OFF;
CREATE TABLE seen (digest TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID;
CREATE TABLE rows (line INTEGER PRIMARY KEY, identity TEXT UNIQUE, text BLOB, attachments TEXT);
CREATE TABLE results (identity TEXT PRIMARY KEY, options TEXT, ok INTEGER, line INTEGER, start INTEGER,
                      size INTEGER, attachments TEXT, incomplete INTEGER) WITHOUT ROWID;
"""
_ORPHANED_CONDITION: Final = "identity NOT IN (SELECT identity FROM rows)"
# A result of version 1 has no digest of its attachments, and a comparison with NULL selects no row.
_ATTACHMENTS_CHANGED_CONDITION: Final = (
    "EXISTS (SELECT 1 FROM rows WHERE rows.identity = results.identity "
    "AND rows.attachments != results.attachments)"
)
_STALE_CONDITION: Final = (
    f"(options != :options OR {_ORPHANED_CONDITION} OR {_ATTACHMENTS_CHANGED_CONDITION})"
)


def _build_key(identity: str, options_digest: str, attachments_digest: str | None) -> str:
    return (
        f"{identity}:{options_digest}:{attachments_digest}"
        if attachments_digest
        else f"{identity}:{options_digest}"
    )


def _load_line(line_number: int, stored_line: bytes | None) -> InputLine:
    return InputLine(line_number, None if stored_line is None else stored_line.decode(errors="surrogatepass"))


class CheckpointStore:
    """A copy of the input, and an index of the output. `options_digest` identifies the settings."""

    def __init__(self, options_digest: str) -> None:
        self._options_digest = options_digest
        self._database = sqlite3.connect("")
        self._database.executescript(_DATABASE_SCHEMA)

    def close(self) -> None:
        """Delete the database."""
        self._database.close()

    def add_rows(self, lines: Iterable[InputLine], hash_attachments: Callable[[Any], str | None]) -> None:
        """Copy `lines` into the database. `hash_attachments` returns the digest of a row's files.

        A row is identified by its content and the number of equal rows before it, so the input can be
        extended, reordered or re-encoded between runs.
        """
        for line_number, text in lines:
            try:
                row_value = parse_line(text)
                row_identity, attachments_digest = compute_digest(row_value), hash_attachments(row_value)
            except InvalidRequest:
                row_identity, attachments_digest = compute_digest([text, "is not JSON"]), None
            is_first_occurrence = self._database.execute(
                "INSERT OR IGNORE INTO seen VALUES (?, 1)", (row_identity,)
            ).rowcount
            if not is_first_occurrence:
                self._database.execute("UPDATE seen SET times = times + 1 WHERE digest = ?", (row_identity,))
                row_identity += (
                    f"-{self._query_integer('SELECT times FROM seen WHERE digest = :d', d=row_identity)}"
                )
            stored_text = None if text is None else text.encode(errors="surrogatepass")
            self._database.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?)",
                (line_number, row_identity, stored_text, attachments_digest),
            )

    def add_results(self, path: Path, has_output_limit: Callable[[InputLine], bool]) -> int:
        """Index an earlier run's output, and return the offset at which its last complete result ends.

        `has_output_limit` returns whether the user set an output limit for a row.
        """

        def has_user_limit(key: str) -> bool:
            query = "SELECT line, text FROM rows WHERE identity = ?"
            database_row = self._database.execute(query, (key.partition(":")[0],)).fetchone()
            return database_row is None or has_output_limit(_load_line(*database_row))

        end_offset = 0
        for stored_result, start_offset, size_bytes in read_results(path):
            is_incomplete_reply = stored_result.is_incomplete(partial(has_user_limit, stored_result.key))
            self.add_result(
                stored_result.key,
                stored_result.is_success,
                stored_result.line,
                start_offset,
                size_bytes,
                is_incomplete=is_incomplete_reply,
            )
            end_offset = start_offset + size_bytes
        return end_offset

    def add_result(
        self,
        key: str,
        is_success: bool,
        line_number: int | None,
        start_offset: int,
        size_bytes: int,
        *,
        is_incomplete: bool = False,
    ) -> None:
        """Index the result with `key`, replacing an earlier result of the same row."""
        identity, _, digests = key.partition(":")
        options_digest, _, attachments_digest = digests.partition(":")
        self._database.execute(
            "INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (
                identity,
                options_digest,
                is_success,
                line_number,
                start_offset,
                size_bytes,
                attachments_digest or None,
                is_incomplete,
            ),
        )

    def count_stale_results(self) -> tuple[int, int, int]:
        """Count the successful results with a removed row, changed attachments, and changed options."""
        count_query = "SELECT count(*) FROM results WHERE ok AND "
        orphan_count = self._query_integer(count_query + _ORPHANED_CONDITION)
        changed_attachment_count = self._query_integer(count_query + _ATTACHMENTS_CHANGED_CONDITION)
        return (
            orphan_count,
            changed_attachment_count,
            self._query_integer(count_query + _STALE_CONDITION) - orphan_count - changed_attachment_count,
        )

    def discard_results(self, *, include_stale: bool, include_failures: bool) -> None:
        """Mark rows as pending again, always including stale failures and incomplete replies."""
        self._database.execute(
            f"DELETE FROM results WHERE CASE WHEN {_STALE_CONDITION} THEN NOT ok OR :stale "
            "ELSE incomplete OR (NOT ok AND :failures) END",
            {"options": self._options_digest, "stale": include_stale, "failures": include_failures},
        )

    def count_rows(self) -> tuple[int, int, int]:
        """Return the numbers of succeeded, failed and pending rows."""
        counts_by_status = dict(
            self._database.execute(
                "SELECT ok, count(*) FROM rows LEFT JOIN results USING (identity) GROUP BY ok"
            )
        )
        return counts_by_status.get(1, 0), counts_by_status.get(0, 0), counts_by_status.get(None, 0)

    def iter_pending_rows(self) -> Iterator[tuple[InputLine, str]]:
        """Yield each row that has no result, with the key for its result."""
        query = (
            "SELECT line, identity, text, attachments FROM rows WHERE line > ? "
            "AND identity NOT IN (SELECT identity FROM results) ORDER BY line LIMIT 1"
        )
        line_number = 0
        while database_row := self._database.execute(query, (line_number,)).fetchone():
            line_number, identity, stored_text, attachments_digest = database_row
            yield (
                _load_line(line_number, stored_text),
                _build_key(identity, self._options_digest, attachments_digest),
            )

    def iter_ordered_results(self, path: Path) -> Iterator[bytes]:
        """Yield the results in input order, then those whose rows were removed from the input."""
        query = (
            "SELECT rows.line, results.line, start, size, identity, options, "
            "CASE WHEN results.attachments IS NULL THEN rows.attachments END "
            "FROM results LEFT JOIN rows USING (identity) "
            "ORDER BY rows.line IS NULL, rows.line, start"
        )
        with path.open("rb") as file:
            for (
                line_number,
                written_line_number,
                start_offset,
                size_bytes,
                identity,
                options_digest,
                new_attachments_digest,
            ) in self._database.execute(query):
                file.seek(start_offset)
                result_line = file.read(size_bytes)
                updated_fields: dict[str, Any] = (
                    {} if line_number == written_line_number else {"line": line_number}
                )
                if (
                    new_attachments_digest
                ):  # Add the digest to a version 1 result, so that later changes are detected.
                    updated_fields["key"] = _build_key(identity, options_digest, new_attachments_digest)
                yield (
                    update_result(result_line, updated_fields)
                    if updated_fields
                    else result_line.strip() + b"\n"
                )

    def _query_integer(self, query: str, **parameters: str) -> int:
        return int(
            self._database.execute(query, {"options": self._options_digest, **parameters}).fetchone()[0]
        )
