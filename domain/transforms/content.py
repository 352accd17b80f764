"""Adaptation of messages and files to the target model's capabilities."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Final

from attrs import evolve

from ..changes import Change
from ..errors import InvalidRequest
from ..jsontext import encode_lossless
from ..messages import (
    INVALID_TOOL_NAME,
    AssistantMessage,
    File,
    Native,
    Origin,
    Part,
    Reasoning,
    Text,
    ToolCall,
    UserMessage,
    UserPart,
)
from ..wire.codec import ToolCallResult
from ..wire.dialect import Dialect
from ..wire.fields import find_breakpoint, report_dropped_file
from .images import get_image_size_error
lazy from ..text_encoding import decode_text

_DROP_BLANK_TEXT_CHANGE: Final = Change("drop-blank-text", "Blank text was omitted, as providers reject it.")
DROP_EMPTY_MESSAGE_CHANGE: Final = Change(
    "drop-empty-message", "A message with no content that this model supports was omitted."
)
_DROP_FOREIGN_REASONING_CHANGE: Final = Change(
    "drop-foreign-reasoning", "Reasoning is resent only to the model that generated it."
)
_DROP_FOREIGN_BLOCK_CHANGE: Final = Change(
    "drop-foreign-block", "A provider-specific block is resent only to the model that generated it."
)
_DROP_FOREIGN_FIELDS_CHANGE: Final = Change(
    "drop-foreign-fields", "Signatures and citations are resent only to the model that generated them."
)
_RESTORE_INVALID_CALL_CHANGE: Final = Change(
    "restore-invalid-call", "An invalid call was sent under the name that the model used."
)
_NORMALIZE_TOOL_NAME_CHANGE: Final = Change(
    "fit-tool-name", "An earlier tool call's name was normalized to a format that providers accept."
)
_QUOTE_CALL_CHANGE: Final = Change(
    "quote-call", "This model does not support tools, so earlier calls and results were converted to text."
)
_INVALID_NAME_CHARACTER_PATTERN: Final = re.compile(r"[^A-Za-z0-9_-]")


def is_blank(part: Part) -> bool:
    """Return whether `part` is empty or whitespace-only text."""
    return type(part) is Text and (not part.text or part.text.isspace())


def drop_blank_text[P: Part](
    parts: Iterable[P], changes: list[Change], *, keep_signed_text: bool = False
) -> list[P]:
    """Drop blank text, which Claude and Bedrock reject. `keep_signed_text` keeps it if it has a signature."""
    retained_parts = []
    for part in parts:
        if is_blank(part) and not (keep_signed_text and isinstance(part, Text) and part.native):
            changes.append(_DROP_BLANK_TEXT_CHANGE)
        else:
            retained_parts.append(part)
    return retained_parts


def adapt_assistant_message(
    message: AssistantMessage, target_origin: Origin | None, dialect: Dialect, changes: list[Change]
) -> AssistantMessage | None:
    """Return the parts of `message` that `target_origin` accepts, or `None`.

    `target_origin=None` drops opaque parts.
    """
    is_same_origin = message.origin is not None and message.origin.is_readable_by(target_origin)
    if dialect.takes_tools and _needs_no_adaptation(message.parts, is_same_origin):
        is_unchanged = is_same_origin or (message.origin is None and not message.native)
        return message if is_unchanged else AssistantMessage(message.parts)
    # Some models require earlier reasoning to be resent, so keep unsigned reasoning that has no `origin`.
    keep_reasoning = dialect.reasoning_field is not None and message.origin is None
    parts: list[Part] = []
    for part in drop_blank_text(
        _preserve_whitespace(message.parts), changes, keep_signed_text=is_same_origin
    ):
        adapted_part = part if is_same_origin else _adapt_foreign_part(part, keep_reasoning, changes)
        if isinstance(adapted_part, ToolCall):
            adapted_part = _normalize_tool_call(adapted_part, changes)
        # A call that the model generated proves that it supports tools, regardless of the catalog.
        if not (is_same_origin or dialect.takes_tools) and isinstance(adapted_part, ToolCall):
            changes.append(_QUOTE_CALL_CHANGE)
            adapted_part = Text(
                f"\n[I called {adapted_part.name} with {encode_lossless(adapted_part.input)}.]"
            )
        if adapted_part is not None:
            parts.append(adapted_part)
    if all(type(part) is Reasoning or is_blank(part) for part in parts):
        changes.append(DROP_EMPTY_MESSAGE_CHANGE)
        return None
    return (
        AssistantMessage(parts, message.origin, message.native) if is_same_origin else AssistantMessage(parts)
    )


def _needs_no_adaptation(parts: Sequence[Part], allows_native: bool = False) -> bool:
    """Return whether `parts` are only non-blank text and valid tool calls."""
    for part in parts:
        if type(part) is Text:
            if not part.text or part.text.isspace():
                return False
        elif type(part) is not ToolCall or part.provider_executed or not _is_valid_tool_name(part.name):
            return False
        if part.native and not allows_native:
            return False
    return bool(parts)


@lru_cache(maxsize=1024)
def _is_valid_tool_name(name: str) -> bool:
    return name != INVALID_TOOL_NAME and name == _normalize_tool_name(name)


def _normalize_tool_name(name: str) -> str:
    return _INVALID_NAME_CHARACTER_PATTERN.sub("_", name)[:64] or "unknown"


def _preserve_whitespace(parts: tuple[Part, ...]) -> Sequence[Part]:
    """Append whitespace-only text, which Claude sends between cited sentences, to the preceding text."""
    if len(parts) < 3:
        return parts
    merged_parts = list(parts)
    text_index, text_part = 0, None
    for index, (part, next_part) in enumerate(pairwise(parts)):
        if type(part) is not Text:
            text_part = None
        elif not is_blank(part):
            text_index, text_part = index, part
        elif text_part is not None and type(next_part) is Text and not part.native:
            text_part = evolve(
                text_part, text=text_part.text + part.text, cache=part.cache or text_part.cache
            )
            merged_parts[text_index] = text_part
    return merged_parts


def _adapt_foreign_part(part: Part, keep_reasoning: bool, changes: list[Change]) -> Part | None:
    if isinstance(part, Native):
        changes.append(_DROP_FOREIGN_BLOCK_CHANGE)
        return None
    if isinstance(part, Reasoning):
        if keep_reasoning:
            return Reasoning(part.text)
        changes.append(_DROP_FOREIGN_REASONING_CHANGE)
        return None
    if isinstance(part, File):
        changes.append(
            Change(
                "note-generated-file", f"A generated {part.media_type} file was replaced by placeholder text."
            )
        )
        return Text(f"[I made a file of type {part.media_type} here.]")
    if not part.native:
        return part
    changes.append(_DROP_FOREIGN_FIELDS_CHANGE)
    if isinstance(part, Text):
        return Text(part.text, cache=part.cache)
    return ToolCall(part.id, part.name, part.input, part.provider_executed, attempt=part.attempt)


def _normalize_tool_call(call: ToolCall, changes: list[Change]) -> ToolCall | None:
    """Return `call` with a valid name. Restore the name of an `invalid` call, which models would imitate."""
    if call.provider_executed:
        changes.append(_DROP_FOREIGN_BLOCK_CHANGE)
        return None
    name, arguments = call.name, call.input
    if name == INVALID_TOOL_NAME and isinstance(call.input.get("tool"), str):
        changes.append(_RESTORE_INVALID_CALL_CHANGE)
        name, arguments = call.input["tool"], call.attempt
    valid_name = _normalize_tool_name(name)
    if valid_name != name:
        changes.append(_NORMALIZE_TOOL_NAME_CHANGE)
    if valid_name == call.name and arguments is call.input:
        return call
    return ToolCall(call.id, valid_name, arguments, native=call.native)


_IMAGE_SIGNATURE_PATTERN: Final = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL
)
_MOVE_RESULT_FILES_CHANGE: Final = Change(
    "move-result-files", "Files in a tool result were moved to a user turn after the results."
)


def adapt_user_parts(
    parts: tuple[UserPart, ...], dialect: Dialect, changes: list[Change]
) -> tuple[UserPart, ...]:
    """Drop blank text, and replace unsupported files with text, so that they do not fail the request."""
    if _needs_no_adaptation(parts):
        return parts
    nonblank_parts = drop_blank_text(parts, changes)
    return tuple(
        [part if isinstance(part, Text) else _adapt_file(part, dialect, changes) for part in nonblank_parts]
    )


def _adapt_file(file: File, dialect: Dialect, changes: list[Change]) -> UserPart:
    if isinstance(file.data, bytes) and file.is_text:
        changes.append(Change("inline-text-file", f"A {file.media_type} file was sent as UTF-8 text."))
        return Text(
            f"The contents of {file.name or 'a file'}:\n{_decode_text_file(file, file.data)}",
            cache=find_breakpoint((file,)),
        )
    file = _correct_media_type(file, changes)
    reason = _get_unsupported_reason(file, dialect)
    if reason is None:
        return file
    return Text(report_dropped_file(file, reason, changes), cache=find_breakpoint((file,)))


def _decode_text_file(file: File, content_bytes: bytes) -> str:
    try:
        return decode_text(content_bytes, f"The file {file.name or file.media_type!r:.200}")
    except InvalidRequest as error:
        example = f"{file.media_type}; charset=cp1252"
        raise InvalidRequest(f"{error} Or declare its charset in media_type, as in {example!r}.") from None


def _correct_media_type(file: File, changes: list[Change]) -> File:
    """Correct an image's media type from its bytes, because Claude rejects a mismatch."""
    signature_match = (
        isinstance(file.data, bytes)
        and file.modality == "image"
        and _IMAGE_SIGNATURE_PATTERN.match(file.data)
    )
    if not signature_match or (detected_type := f"image/{signature_match.lastgroup}") == file.media_type:
        return file
    changes.append(
        Change("fix-image-type", f"An image labelled {file.media_type} was sent as {detected_type}.")
    )
    return evolve(file, media_type=detected_type)


def _get_unsupported_reason(file: File, dialect: Dialect) -> str | None:
    if not file.data:
        return "it is empty"
    modality = file.modality
    if modality in ("text", "other", "image") and file.media_type not in dialect.media_types:
        return "this model does not support that type of file"
    # A model that supports any document type supports PDF.
    if (required_modality := "pdf" if modality == "other" else modality) not in dialect.modalities:
        return f"this model does not support {required_modality} input"
    scheme = file.data.partition(":")[0].lower() if isinstance(file.data, str) else None
    if scheme and not (scheme in dialect.url_schemes and modality in dialect.url_modalities):
        return f"this provider does not fetch such a file from {scheme}:// URLs"
    return get_image_size_error(file, dialect) if modality == "image" else None


def move_result_files(
    results: list[ToolCallResult], dialect: Dialect, changes: list[Change]
) -> tuple[list[ToolCallResult], list[UserMessage]]:
    """Move files that a tool result cannot contain (Chat, many Bedrock models) to a user message."""
    adapted_results = []
    moved_parts: list[UserPart] = []
    for result in results:
        files = [
            part
            for part in result.parts
            if isinstance(part, File)
            and (
                part.modality not in dialect.result_modalities
                or part.media_type in dialect.result_excluded_types
            )
        ]
        if files:
            changes.append(_MOVE_RESULT_FILES_CHANGE)
            moved_parts += [Text(f"Files from the result of {result.call.name} ({result.call.id}):"), *files]
            remaining_parts = [part for part in result.parts if part not in files]
            result = ToolCallResult(
                result.call,
                (*remaining_parts, Text("[The files follow in the next message.]")),
                result.is_error,
            )
        adapted_results.append(result)
    return adapted_results, [UserMessage(moved_parts)] if moved_parts else []
