"""Normalization of any history into exchanges that a provider accepts."""

import re
from collections.abc import Sequence
from typing import Final
lazy from hashlib import blake2b

from attrs import evolve
from msgspec import Struct, field

from ..changes import Change
from ..errors import InvalidRequest
from ..ids import ANTHROPIC_MESSAGES
from ..jsonvalue import EMPTY_OBJECT, JsonDict, JsonObject
from ..messages import (
    AssistantMessage,
    Message,
    Origin,
    Part,
    Reasoning,
    SystemMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    UserPart,
)
from ..request import Settings
from ..wire.codec import EncodingContext, Exchange, ToolCallResult
from ..wire.dialect import Dialect
from .content import DROP_EMPTY_MESSAGE_CHANGE, adapt_assistant_message, adapt_user_parts, move_result_files

# Key in a message's `native`: its model rejected the opaque parts of the preceding turns.
AFTER_REJECTION_KEY: Final = "after_refusal"


def find_replay_start(messages: Sequence[Message], start_index: int, target_origin: Origin | None) -> int:
    """Return the index of the last turn that `target_origin` generated after a rejection, or 0.

    Only the messages from `start_index` on are searched.
    """
    for index in range(len(messages) - 1, start_index - 1, -1):
        message = messages[index]
        if (
            type(message) is AssistantMessage
            and AFTER_REJECTION_KEY in message.native
            and message.origin == target_origin
        ):
            return index
    return 0


_CALL_ID_PATTERNS: Final = {
    "any": re.compile(r"[!-~]+"),
    "word": re.compile(r"[A-Za-z0-9_-]+"),
    "alnum9": re.compile(r"[A-Za-z0-9]{9}"),
}
_CALL_ID_ALPHABET: Final = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"


def normalize_call_id(call_id: str, dialect: Dialect, used_ids: set[str]) -> str:
    """Return `call_id` if it is valid and unused, otherwise a digest of it. Add the result to `used_ids`.

    It depends only on earlier ids, so a longer history sends the same ids for the same turns.
    """
    normalized_id, salt = call_id, len(used_ids)
    is_valid = len(call_id) <= dialect.id_length and bool(
        _CALL_ID_PATTERNS[dialect.id_format].fullmatch(call_id)
    )
    while not is_valid or normalized_id in used_ids:
        digest = blake2b(f"{salt}:{call_id}".encode(errors="replace"), digest_size=9).digest()
        normalized_id = "".join([_CALL_ID_ALPHABET[byte % len(_CALL_ID_ALPHABET)] for byte in digest])
        if dialect.id_format != "alnum9":
            normalized_id = f"call_{normalized_id}"
        is_valid, salt = True, salt + 1
    used_ids.add(normalized_id)
    return normalized_id


INTERRUPTED_CALL_MESSAGE: Final = "This call was interrupted, and gave no result."

_ADD_MISSING_RESULT_CHANGE: Final = Change(
    "answer-orphaned-call", "An error result was added for a tool call that had no result."
)
_QUOTE_UNMATCHED_RESULT_CHANGE: Final = Change(
    "quote-stray-result", "A tool result with no preceding call was converted to user text."
)
_NORMALIZE_CALL_ID_CHANGE: Final = Change(
    "fit-call-id", "A tool call id was a duplicate, or invalid for this provider, and was replaced."
)
_FILL_EMPTY_RESULT_CHANGE: Final = Change(
    "fill-empty-result", "An empty tool result was replaced by placeholder text."
)
_QUOTE_SYSTEM_MESSAGE_CHANGE: Final = Change(
    "quote-late-system", "A system message in mid-conversation, or with no later turn, was sent as user text."
)
_PREPEND_USER_TURN_CHANGE: Final = Change(
    "open-with-user", "A user turn was added before the first assistant turn."
)
_APPEND_USER_TURN_CHANGE: Final = Change(
    "follow-with-user", "A user turn was added after an assistant turn that had none."
)
_INSERT_ASSISTANT_TURN_CHANGE: Final = Change(
    "bridge-results-and-user", "An assistant turn was added between tool results and a user turn."
)
_MERGE_TURNS_CHANGE: Final = Change("join-turns", "Consecutive turns of the same role were merged.")


class MessageGroup(Struct):
    """The messages of one exchange. `start` is the index of its first one in the history."""

    start: int
    assistant: AssistantMessage | None
    following_messages: list[Message] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    def get_open_turn_fields(self) -> JsonObject:
        """Return the assistant turn's `native` fields if no user turn follows it, or else an empty object."""
        turn = self.assistant
        if turn is None or not turn.native or not (self.following_messages or is_paused(turn)):
            return EMPTY_OBJECT
        return (
            turn.native
            if all(type(message) is ToolResultMessage for message in self.following_messages)
            else EMPTY_OBJECT
        )


def is_paused(message: AssistantMessage) -> bool:
    """Return whether the provider paused its tools. It resumes if `message` is resent as the last turn."""
    return bool(message.native.get("paused"))


def group_messages(
    messages: Sequence[Message], start_index: int, target_origin: Origin | None, dialect: Dialect
) -> list[MessageGroup]:
    """Split `messages` from `start_index` before each assistant turn. The first group has no such turn."""
    groups = [group := MessageGroup(start_index, None)]
    replay_start_index = find_replay_start(messages, start_index, target_origin)
    # The assistant turns to merge, by group index.
    turns_by_group_index: dict[int, list[AssistantMessage]] = {}
    for index in range(start_index, len(messages)):
        message = messages[index]
        if not isinstance(message, AssistantMessage):
            group.following_messages.append(message)
            continue
        changes: list[Change] = []
        turn = adapt_assistant_message(
            message, target_origin if index >= replay_start_index else None, dialect, changes
        )
        previous_turn = None if group.following_messages else group.assistant
        if (
            turn is not None
            and previous_turn is not None
            and (message.origin is None or is_paused(previous_turn))
        ):
            turns_by_group_index.setdefault(len(groups) - 1, [previous_turn]).append(turn)
            group.assistant = turn
            changes.append(_MERGE_TURNS_CHANGE)
        elif turn is not None:
            groups.append(group := MessageGroup(index, turn))
        group.changes += changes
    for group_index, turns in turns_by_group_index.items():
        groups[group_index].assistant = _merge_assistant_turns(turns)
    return groups


def _merge_assistant_turns(turns: list[AssistantMessage]) -> AssistantMessage:
    """Merge `turns`, preserving native fields and separating adjacent texts with a blank line."""
    parts: list[Part] = []
    native_fields: JsonDict = {}
    for turn in turns:
        if parts and type(last_part := parts[-1]) is Text and type(turn.parts[0]) is Text:
            parts[-1] = (
                last_part
                if last_part.text[-1:].isspace()
                else evolve(last_part, text=f"{last_part.text}\n\n")
            )
        parts += turn.parts
        native_fields.pop("paused", None)
        native_fields |= turn.native
    return AssistantMessage(parts, next((turn.origin for turn in turns if turn.origin), None), native_fields)


def repair_group(
    group: MessageGroup, dialect: Dialect, used_call_ids: set[str], *, is_last: bool
) -> list[Exchange]:
    """Convert `group` to valid exchanges, usually one. Updates its `changes` and `used_call_ids`."""
    changes = group.changes
    results, user_messages = _partition_messages(group, dialect)
    if group.assistant is None:
        if is_last and not user_messages:
            raise InvalidRequest("`messages` is empty or contains only blank text. Add a user message.")
        if not user_messages:
            changes.append(_PREPEND_USER_TURN_CHANGE)
        return [
            Exchange(
                None,
                (),
                _merge_user_turns(user_messages, dialect, changes) or (UserMessage("(No message.)"),),
            )
        ]
    turn, call_results = _pair_calls_with_results(group.assistant, results, dialect, used_call_ids, changes)
    call_results, file_turns = move_result_files(call_results, dialect, changes)
    user_turns = (
        _merge_user_turns(file_turns + user_messages, dialect, changes) if file_turns or user_messages else ()
    )
    if not call_results and not user_turns and not (is_last and is_paused(turn)):
        changes.append(_APPEND_USER_TURN_CHANGE)
        user_turns = (UserMessage("Continue."),)
    if call_results and user_turns and dialect.assistant_after_results:
        changes.append(_INSERT_ASSISTANT_TURN_CHANGE)
        return [Exchange(turn, tuple(call_results)), Exchange(AssistantMessage("Done."), (), user_turns)]
    return [Exchange(turn, tuple(call_results), user_turns)]


def _partition_messages(
    group: MessageGroup, dialect: Dialect
) -> tuple[dict[int, ToolResultMessage], list[UserMessage]]:
    """Return the results, keyed by their call's part index, and the user turns. Ids match within a group."""
    pending_indexes_by_call_id: dict[str, list[int]] = {}
    parts: Sequence[Part] = group.assistant.parts if group.assistant else ()
    for index in range(len(parts) - 1, -1, -1):  # Reversed, so that `pop` returns the earliest call.
        if isinstance(call := parts[index], ToolCall):
            pending_indexes_by_call_id.setdefault(call.id, []).append(index)
    results, user_messages = {}, []
    for message in group.following_messages:
        if isinstance(message, ToolResultMessage) and pending_indexes_by_call_id.get(message.call_id):
            results[pending_indexes_by_call_id[message.call_id].pop()] = message
        elif adapted_parts := adapt_user_parts(
            _as_user_parts(message, group.changes), dialect, group.changes
        ):
            user_messages.append(UserMessage(adapted_parts))
        elif isinstance(message, UserMessage) and not message.parts:
            group.changes.append(DROP_EMPTY_MESSAGE_CHANGE)
    return results, user_messages


def _as_user_parts(message: Message, changes: list[Change]) -> tuple[UserPart, ...]:
    if isinstance(message, UserMessage):
        return message.parts
    if isinstance(message, ToolResultMessage):
        changes.append(_QUOTE_UNMATCHED_RESULT_CHANGE)
        return (
            Text(f"The {'error from' if message.is_error else 'result of'} an earlier tool call:"),
            *message.parts,
        )
    if isinstance(message, SystemMessage):
        changes.append(_QUOTE_SYSTEM_MESSAGE_CHANGE)
        return (Text(message.text, cache=message.cache),)
    raise InvalidRequest(
        f"`messages` must contain Message records, got {type(message).__name__}. Build them with user(), "
        "assistant() and tool_result(), append reply.message, or convert OpenAI-style dicts with "
        "from_openai()."
    )


def _pair_calls_with_results(
    turn: AssistantMessage,
    results: dict[int, ToolResultMessage],
    dialect: Dialect,
    used_call_ids: set[str],
    changes: list[Change],
) -> tuple[AssistantMessage, list[ToolCallResult]]:
    renamed_calls: dict[int, Part] = {}
    call_results = []
    for index, call in enumerate(turn.parts):
        if isinstance(call, ToolCall):
            if (normalized_id := normalize_call_id(call.id, dialect, used_call_ids)) != call.id:
                changes.append(_NORMALIZE_CALL_ID_CHANGE)
                call = renamed_calls[index] = ToolCall(
                    normalized_id, call.name, call.input, native=call.native
                )
            call_results.append(_build_call_result(call, results.get(index), dialect, changes))
    if renamed_calls:
        parts = [renamed_calls.get(index, part) for index, part in enumerate(turn.parts)]
        turn = AssistantMessage(parts, turn.origin, turn.native)
    return turn, call_results


def _build_call_result(
    call: ToolCall, result: ToolResultMessage | None, dialect: Dialect, changes: list[Change]
) -> ToolCallResult:
    if result is None:
        changes.append(_ADD_MISSING_RESULT_CHANGE)
        return ToolCallResult(call, (Text(INTERRUPTED_CALL_MESSAGE),), is_error=True)
    parts = adapt_user_parts(result.parts, dialect, changes)
    if not parts:
        changes.append(_FILL_EMPTY_RESULT_CHANGE)
    return ToolCallResult(call, parts or (Text("(No output.)"),), result.is_error)


def _merge_user_turns(
    user_messages: list[UserMessage], dialect: Dialect, changes: list[Change]
) -> tuple[UserMessage, ...]:
    if len(user_messages) < 2 or not dialect.merge_user_turns:
        return tuple(user_messages)
    changes.append(_MERGE_TURNS_CHANGE)
    return (UserMessage([*message.parts for message in user_messages]),)


_PAUSE_THINKING_CHANGE: Final = Change(
    "pause-thinking",
    "Thinking is disabled until the next user turn: this tool loop started without signed thinking.",
)


def pause_thinking(
    settings: Settings, messages: Sequence[Message], target: EncodingContext, changes: list[Change]
) -> Settings:
    """Disable budgeted thinking if the tool loop started without signed thinking, as Claude requires."""
    option_name = "thinking" if target.codec.name == ANTHROPIC_MESSAGES else "reasoningConfig"
    option = settings.options.get(option_name)
    if not isinstance(option, dict) or option.get("type") != "enabled":
        return settings
    if option_name == "reasoningConfig" and target.dialect.vendor != "anthropic":
        return settings
    index = _find_tool_loop_start(messages)
    if index is None or (
        _has_replayable_reasoning(messages[index], target.origin)
        and not find_replay_start(messages, index + 1, target.origin)
    ):
        return settings
    changes.append(_PAUSE_THINKING_CHANGE)
    return evolve(
        settings, options={key: value for key, value in settings.options.items() if key != option_name}
    )


def _find_tool_loop_start(messages: Sequence[Message]) -> int | None:
    """Return the index of the first assistant turn of the current tool loop, or `None`."""
    start_index = None
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        if isinstance(message, AssistantMessage):
            start_index = index if start_index is not None or message.tool_calls else None
        elif not isinstance(message, ToolResultMessage):
            break
    return start_index


def _has_replayable_reasoning(message: Message, target_origin: Origin | None) -> bool:
    if not isinstance(message, AssistantMessage) or not (
        message.origin and message.origin.is_readable_by(target_origin)
    ):
        return False
    return any(isinstance(part, Reasoning) for part in message.parts)
