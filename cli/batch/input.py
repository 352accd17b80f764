"""The rows of a batch input file."""

import io
import json
import math
import re
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any, Final, NamedTuple, TextIO

from attrs import frozen

from ...domain.errors import InvalidRequest, unwrap
from ...domain.jsonvalue import JsonDict, freeze_value, merge_objects
from ...domain.messages import Message, SystemMessage, UserMessage, is_url
from ...domain.request import REASONING_LEVELS, Request
from ...domain.storage.openai import from_openai
from ...domain.text_encoding import detect_encoding
from ..attachments import read_attachments
from ..output import print_diagnostic

MAX_LINE_LENGTH: Final = 64 * 1024 * 1024
# The first line of a multi-line JSON document.
_MULTILINE_JSON_START_PATTERN: Final = re.compile(r"\[\s*(\{(.*,)?)?|\{")
_CSV_HEADER_PATTERN: Final = re.compile(
    r'(?i)^sep=.$|^prompt$|(^|[,;\t] ?)"?prompt"?[,;\t].|[,;\t] ?"?prompt"?$'
)
# No JSON text starts with these. The last three are a BOM in concatenated files, and two record terminators.
_BLANK_CHARACTERS: Final = " \t\n\xa0\ufeff\x1a\x1e"


class InputLine(NamedTuple):
    """An input line. `line_number` is 1-based. `text` is `None` if the line exceeds the size limit."""

    line_number: int
    text: str | None


def read_lines(source: io.BufferedReader, source_name: str) -> Iterator[InputLine]:
    """Return the lines except blanks, comments and code fences. Invalid UTF-8 fails only its line."""
    encoding = detect_encoding(source.peek(4)[:4], source_name)
    row_count = 0
    try:
        with io.TextIOWrapper(source, encoding, "surrogateescape") as text_stream:
            for row_count, line in enumerate(_iter_nonblank_lines(text_stream), 1):
                if row_count == 1 and line.text is not None:
                    _check_first_line(line.text, source_name)
                yield line
    except UnicodeError:
        raise InvalidRequest(f"{source_name} is not valid {encoding} text. Save it as UTF-8.") from None
    if not row_count:
        print_diagnostic(f"Warning: {source_name} has no rows.")


def _iter_nonblank_lines(text_stream: TextIO) -> Iterator[InputLine]:
    line_number = 0
    while line := text_stream.readline(MAX_LINE_LENGTH + 1):
        line_number += 1
        if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
            yield InputLine(line_number, None)
            while line and not line.endswith("\n"):
                line = text_stream.readline(MAX_LINE_LENGTH)
        elif (line := line.strip(_BLANK_CHARACTERS)) and not line.startswith(("#", "//", "```")):
            yield InputLine(line_number, line)


def _has_json_prefix(text: str) -> bool:
    """Return whether `text` starts a JSON object or array, or is one JSON string."""
    return text.startswith(("{", "[")) or re.fullmatch(r'"(?:[^"\\]|\\.)*+",?', text) is not None


def _check_first_line(text: str, source_name: str) -> None:
    if _MULTILINE_JSON_START_PATTERN.fullmatch(text):
        jq_filter = ".[]" if text.startswith("[") else "."
        raise InvalidRequest(
            f"{source_name} is multi-line JSON, but a batch requires one row per line. "
            f"Convert it with: jq -c '{jq_filter}'"
        )
    if _CSV_HEADER_PATTERN.search(text[:1000]) and not _has_json_prefix(text):
        raise InvalidRequest(
            f"{source_name} starts with a CSV header, but is read as JSONL. Pass --format csv."
        )
    if "\0" in text[:1000] and not text.startswith(("{", '"')):
        raise InvalidRequest(
            f"{source_name} is not text. Save a spreadsheet as CSV, and pipe a compressed file in: "
            "zcat FILE | modelport batch -"
        )


_NUMBER_TYPE_SPEC: Final = ((int, float), "a number")
_STRING_TYPE_SPEC: Final = ((str,), "a string")
_STRING_LIST_TYPE_SPEC: Final = ((str, list), "a string or a list of strings")
_OBJECT_TYPE_SPEC: Final = ((dict,), "an object")
_TYPE_SPECS_BY_FIELD: Final[Mapping[str, tuple[tuple[type, ...], str]]] = {
    "prompt": _STRING_TYPE_SPEC,
    "messages": ((list,), "a list of messages"),
    "attachments": _STRING_LIST_TYPE_SPEC,
    "system": _STRING_LIST_TYPE_SPEC,
    "model": _STRING_TYPE_SPEC,
    "variant": _STRING_TYPE_SPEC,
    "temperature": _NUMBER_TYPE_SPEC,
    "top_p": _NUMBER_TYPE_SPEC,
    "max_output_tokens": ((int,), "an integer"),
    "options": _OBJECT_TYPE_SPEC,
    "output": _OBJECT_TYPE_SPEC,
    "fallbacks": _STRING_LIST_TYPE_SPEC,
    "stop": _STRING_LIST_TYPE_SPEC,
    "seed": ((int,), "an integer"),
    "reasoning": _STRING_TYPE_SPEC,
    "cache": ((str, bool), '"5m", "1h" or false'),
}
# `output` is a common column of data sets, so the field of `Request` that has that name is `schema` here.
_FIELD_NAMES_BY_KEY: Final = {
    **{name.replace("_", ""): name for name in _TYPE_SPECS_BY_FIELD if name != "output"},
    "id": "id",
    "customid": "id",
    "schema": "output",
    "systemprompt": "system",
    "maxtokens": "max_output_tokens",
    "maxcompletiontokens": "max_output_tokens",
}
# Normalized request parameter names of provider APIs. Ignoring one would change the reply.
_REQUEST_PARAMETER_NAMES: Final = frozenset({
    "responseformat", "responseschema", "responsemimetype", "jsonschema", "toolchoice", "toolconfig",
    "functioncall", "paralleltoolcalls", "frequencypenalty", "presencepenalty", "repetitionpenalty",
    "logitbias", "toplogprobs", "topk", "minp", "stopsequences", "maxnewtokens", "reasoningeffort",
    "websearchoptions", "servicetier", "generationconfig", "inferenceconfig", "outputconfig",
    "safetysettings", "systeminstruction", "extrabody", "chattemplatekwargs",
})  # fmt: skip
# These are also data column names, so they are parameters only in a row with `messages`.
_CHAT_PARAMETER_NAMES: Final = frozenset(
    {"tools", "functions", "n", "logprobs", "store", "modalities", "verbosity"}
)
# In a row with `messages`, these are parameters only if the value is an object.
_CHAT_OBJECT_PARAMETER_NAMES: Final = frozenset({"reasoning", "thinking", "audio", "prediction"})
_GROUPED_DIGITS_PATTERN: Final = re.compile(r"\s*\d{1,3}[.,]\d{3}\s*")
_NON_ALPHANUMERIC_PATTERN: Final = re.compile(r"[\W_]")
_UNDECODED_BYTE_PATTERN: Final = re.compile("[\udc80-\udcff]")


@frozen
class InputRow:
    """A parsed row. `fields` has the known fields by `Request` name, and `extra_fields` the unknown ones."""

    id: Any
    fields: JsonDict
    extra_fields: JsonDict


def compute_digest(value: Any) -> str:
    """Return a digest of the JSON `value` that ignores whitespace, key order and escaping."""
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def parse_line(text: str | None) -> Any:
    """Parse `text` as JSON. Raises `InvalidRequest`."""
    if text is None:
        raise InvalidRequest(f"The line exceeds the limit of {MAX_LINE_LENGTH >> 20} MB.")
    if not text.isascii() and _UNDECODED_BYTE_PATTERN.search(text):
        raise InvalidRequest("The line is not UTF-8. Save the file as UTF-8.")
    try:
        return freeze_value(json.loads(text.removesuffix(","), strict=False))
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except ValueError, RecursionError:
        cause = "a value exceeds the length or nesting limit"
    raise InvalidRequest(f'The line is not JSON: {cause}. Write a row as {{"prompt": "..."}}, on one line.')


def get_field_name(key: str) -> str | None:
    """Return the field that `key` names in any letter case or spacing, or `None` for an unknown key."""
    return _FIELD_NAMES_BY_KEY.get(key) or _FIELD_NAMES_BY_KEY.get(_normalize_key(key))


def _normalize_key(key: str) -> str:
    return _NON_ALPHANUMERIC_PATTERN.sub("", key.lower())


def parse_row(row_value: Any) -> InputRow:
    """Parse a prompt string, a row object, or an OpenAI batch line with its fields under `body`."""
    if isinstance(row_value, str):
        return InputRow(None, {"prompt": row_value}, {})
    if not isinstance(row_value, dict):
        hint = (
            "Write one item per line: jq -c '.[]'"
            if isinstance(row_value, list)
            else 'Write {"prompt": "..."}.'
        )
        raise InvalidRequest(f"The row must be an object or a string, got {type(row_value).__name__}. {hint}")
    if "custom_id" in row_value and isinstance(row_value.get("body"), dict):
        return _from_openai_batch(row_value)
    fields, extra_fields = {}, {}
    for key, field_value in row_value.items():
        field_name = get_field_name(key)
        if (
            field_name is None
            or field_name in fields
            or _is_data_column(field_name, field_value, "messages" in row_value)
        ):
            extra_fields[key] = field_value
        elif field_value is not None and (field_value != "" or field_name in ("id", "prompt")):
            fields[field_name] = field_value
            if field_name in _DATA_COLUMN_NAMES and "messages" not in row_value:
                extra_fields[key] = field_value
    return InputRow(fields.pop("id", None), fields, extra_fields)


# Data sets use these names too, so the result includes their values even if they are sent.
_DATA_COLUMN_NAMES: Final = frozenset({"stop", "seed", "reasoning", "cache"})


def _is_data_column(field_name: str, value: Any, has_messages: bool) -> bool:
    """Return whether `value` is data, in a column that has the name of a setting, such as a rationale."""
    if field_name == "reasoning":
        return value not in REASONING_LEVELS
    if field_name == "cache":
        return value is not False and value not in ("5m", "1h")
    if field_name == "seed":
        return not has_messages and type(value) is not int
    return field_name == "stop" and not has_messages and not isinstance(value, list)


def _from_openai_batch(batch_entry: JsonDict) -> InputRow:
    row = parse_row(batch_entry["body"])
    # In this format every field is a provider parameter, so an unknown field must fail the row.
    return InputRow(batch_entry["custom_id"], {**row.fields, **dict.fromkeys(row.extra_fields)}, {})


def build_row_request(
    row: InputRow, settings: Mapping[str, Any], input_directory: Path, attachment_root: Path
) -> Request[Any]:
    """Build a request in which the fields of `row` override `settings`. Raises `InvalidRequest`.

    An unqualified model name uses the command's provider. Attachment paths are relative to `input_directory`,
    and must be under `attachment_root`.
    """
    _check_extra_fields(row)
    fields = {name: _validate_field(name, value) for name, value in row.fields.items()}
    messages: list[Message] = list(unwrap(from_openai(fields.pop("messages", ()))))
    prompt = fields.pop("prompt", "")
    files = read_attachments(
        resolve_attachment(name, input_directory, attachment_root) for name in fields.pop("attachments", ())
    )
    if prompt.strip() or files:
        messages.append(UserMessage([*files, prompt] if prompt.strip() else files))
    if not messages:
        extra_fields_hint = (
            f" Its other fields are: {', '.join(row.extra_fields):.200}." if row.extra_fields else ""
        )
        raise InvalidRequest(f'The row has no "prompt" or "messages", or they are empty.{extra_fields_hint}')
    if isinstance(messages[0], SystemMessage):
        fields.setdefault("system", ())
    if "/" not in fields.get("model", "/") and "model" in settings:
        fields["model"] = f"{settings['model'].partition('/')[0]}/{fields['model']}"
    fields["options"] = merge_objects(settings.get("options", {}), fields.get("options", {}))
    return Request(messages, **{**settings, **fields})


def list_attachment_names(row: InputRow) -> list[str]:
    """Return the paths and URLs that `row` attaches. Raises `InvalidRequest`."""
    return list(_validate_field("attachments", row.fields.get("attachments", [])))


def _check_extra_fields(row: InputRow) -> None:
    """Raise `InvalidRequest` if a field that would not be sent is a request parameter."""
    for key, value in row.extra_fields.items():
        normalized_key = _normalize_key(key)
        is_chat_parameter = normalized_key in _CHAT_PARAMETER_NAMES or (
            normalized_key in _CHAT_OBJECT_PARAMETER_NAMES and isinstance(value, dict)
        )
        if value in (None, "", []):
            continue
        if normalized_key in _REQUEST_PARAMETER_NAMES or (is_chat_parameter and "messages" in row.fields):
            raise InvalidRequest(
                f'"{key:.80}" is a request parameter, but not a field of a row. Put it under "options" to '
                'send it unchanged, use "schema" for structured output, or rename it if it is data.'
            )
        if (field_name := get_field_name(key)) in row.fields and row.fields[field_name] != value:
            raise InvalidRequest(f'"{key:.80}" conflicts with another spelling of that field. Remove one.')


def _validate_field(field_name: str, value: Any) -> Any:
    if field_name not in _TYPE_SPECS_BY_FIELD:
        raise InvalidRequest(
            f'"{field_name:.80}" is not a field of a row. Put provider parameters in "options".'
        )
    accepted_types, expected_type = _TYPE_SPECS_BY_FIELD[field_name]
    if accepted_types == (int,) and isinstance(value, str) and _GROUPED_DIGITS_PATTERN.fullmatch(value):
        raise InvalidRequest(
            f'"{field_name}" is "{value}", which is ambiguous. Write it without a separator.'
        )
    if int in accepted_types:
        value = _as_number(value)
    if _TYPE_SPECS_BY_FIELD[field_name] is _STRING_LIST_TYPE_SPEC:
        value = [value] if isinstance(value, str) else value
        is_valid_type = isinstance(value, list) and all(isinstance(item, str) for item in value)
    else:
        is_valid_type = isinstance(value, accepted_types) and (
            bool in accepted_types or not isinstance(value, bool)
        )
    if not is_valid_type:
        display_name = "schema" if field_name == "output" else field_name
        raise InvalidRequest(f'"{display_name}" must be {expected_type}, got {json.dumps(value):.60}.')
    return value


def _as_number(value: Any) -> Any:
    """Convert `value` to a number if possible. Spreadsheets write 100 as "100" or 100.0."""
    try:
        number = float(value) if type(value) in (str, float, int) else math.nan
    except ValueError, OverflowError:
        return str(value)
    if not math.isfinite(number):
        return str(value) if type(value) is float else value
    if not number.is_integer():
        return number
    try:
        return int(value)  # `number` is rounded above 2**53, which would change a 64-bit seed.
    except ValueError:
        return int(number)


def resolve_attachment(name: str, input_directory: Path, attachment_root: Path) -> str:
    """Return the URL or absolute path for `name`. Raise `InvalidRequest` if outside `attachment_root`.

    Rows can be untrusted data, so they must not attach arbitrary local files.
    """
    if is_url(name):
        return name
    try:
        path = (input_directory / name).resolve()
    except OSError, ValueError, RuntimeError:
        raise InvalidRequest(f"The attachment {name!r:.200} is not a valid path.") from None
    if not path.is_relative_to(attachment_root):
        raise InvalidRequest(
            f"The attachment {name} is outside {attachment_root}. Allow its directory with --attachment-root."
        )
    return str(path)
