"""`modelport explain`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

import click
from attrs import asdict

from ..domain.errors import unwrap
from ..domain.http import SECRET_MASK, HttpRequest, is_secret_name, mask_headers, mask_secrets, mask_url
from ..domain.jsontext import decode_json
from ..domain.jsonvalue import JsonDict
from .client import open_client
from .conversation import derive_session_id, load_conversation
from .last_conversation import ConversationStore
from .options import add_turn_options, build_request, parse_settings, read_turn
from .output import StdoutWriter, escape_single_line, format_json_line, print_output

_ENCODED_FILE_PATTERN: Final = re.compile(
    r"((?:data:[\w/.+-]+;base64,)?[A-Za-z0-9+/]{32})[A-Za-z0-9+/]{1000,}={0,2}"
)
# These body keys match `is_secret_name`, but contain a reasoning signature, a cache key or source code.
_NON_SECRET_NAME_PATTERN: Final = re.compile(r"(?i)signature|cache|^code$")


@click.command()
@add_turn_options
def explain(
    prompt: Sequence[str],
    attachments: Sequence[str],
    conversation: str | None,
    should_resume: bool,
    no_save: bool,
    as_json: bool,
    show_reasoning: bool,
    is_quiet: bool,
    **option_values: Any,
) -> None:
    """Show the request that `run` would send, and each change made to it.

    It accepts the arguments of `run`. Secrets are masked, no request is sent to the model, and nothing is
    saved. Encoded files are truncated, except with --json.
    """
    settings, turn = parse_settings(option_values), read_turn(prompt, attachments)
    if should_resume:
        conversation = ConversationStore(no_save).find_last_path(conversation)
    history = load_conversation(Path(conversation)) if conversation else ()
    if conversation:
        settings["session_id"] = derive_session_id(Path(conversation))
    with open_client() as llm:
        masked_request = _mask_request(unwrap(llm.prepare(build_request(history, turn, settings))))
    if as_json:
        StdoutWriter().write_text(format_json_line(masked_request))
        return
    header_lines = [
        f"{masked_request['method']} {masked_request['url']}",
        *(f"{name}: {value}" for name, value in masked_request["headers"].items()),
    ]
    body = json.dumps(_truncate_encoded_files(masked_request["body"]), indent=2, ensure_ascii=False)
    changes = [
        escape_single_line(f"{change['rule']}: {change['detail']}") for change in masked_request["changes"]
    ]
    changes_text = "\n  ".join(["Changes:", *changes]) if changes else "Changes: none"
    print_output("\n".join([*map(escape_single_line, header_lines), "", body, "", changes_text]))


def _mask_request(http_request: HttpRequest) -> JsonDict:
    return {
        "method": http_request.method,
        "url": mask_secrets(mask_url(http_request.url), http_request.secrets),
        "headers": {
            name: mask_secrets(value, http_request.secrets)
            for name, value in mask_headers(http_request.headers).items()
        },
        "body": _mask_value(decode_json(http_request.body), http_request.secrets),
        "changes": [asdict(change) for change in http_request.changes],
    }


def _mask_value(value: Any, secrets: Sequence[str], name: str = "") -> Any:
    """Mask the credentials that options can put in the body, such as an MCP server's token."""
    if isinstance(value, dict):
        return {key: _mask_value(child, secrets, key) for key, child in value.items()}
    if isinstance(value, list):
        return [_mask_value(child, secrets) for child in value]
    if not isinstance(value, str) or _ENCODED_FILE_PATTERN.fullmatch(value):
        return value
    if is_secret_name(name) and not _NON_SECRET_NAME_PATTERN.search(name):
        return SECRET_MASK
    return mask_secrets(mask_url(value) if re.fullmatch(r"\w+://\S+", value) else value, secrets)


def _truncate_encoded_files(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _truncate_encoded_files(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_truncate_encoded_files(child) for child in value]
    file_match = _ENCODED_FILE_PATTERN.fullmatch(value) if isinstance(value, str) else None
    return f"{file_match[1]}... ({len(value):,} characters)" if file_match else value
