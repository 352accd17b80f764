"""History encoding, with a cache of encoded prefixes so that each turn is encoded once."""

from operator import is_
from typing import Any, Final

from msgspec import Raw, Struct

from ..changes import Change
from ..errors import InvalidRequest
from ..jsontext import encode_json
from ..jsonvalue import JsonDict, JsonObject
from ..lru import LruCache
from ..messages import AssistantMessage, File, Message, Native, Reasoning, SystemMessage, Text, ToolCall
from ..transforms.normalize import MessageGroup, find_replay_start, group_messages, repair_group
from .codec import EncodingContext
from .fields import find_breakpoint

_MAX_CACHED_HISTORIES: Final = 512
_MAX_HISTORY_CACHE_BYTES: Final = 64 * 1024 * 1024
_MAX_LOOKBACK_MESSAGES: Final = 64
_MARKED_TURN_COUNT: Final = 2
_RECORD_OVERHEAD_BYTES: Final = 128
_JSON_CONTAINER_TYPES: Final = (dict, list)


class EncodedHistory(Struct, frozen=True):
    """The encoded items of a body's history array, and the changes that made them valid."""

    turns: list[Raw]
    changes: list[Change]
    has_calls: bool
    open_turn: JsonObject
    has_breakpoints: bool


class _EncodedPrefix(Struct, frozen=True):
    """An encoded prefix of complete exchanges, which no later message can alter."""

    messages: tuple[Message, ...] = ()
    json_bytes: bytes = b""
    call_ids: frozenset[str] = frozenset()
    changes: tuple[Change, ...] = ()
    # The memory that `messages` retains, including content that `json_bytes` omits.
    message_bytes: int = 0
    has_breakpoints: bool = False


_EMPTY_PREFIX: Final = _EncodedPrefix()


class HistoryEncoder:
    """History encoder with an LRU cache of encoded prefixes, keyed by message identity."""

    def __init__(self) -> None:
        self._prefix_cache: LruCache[_EncodedPrefix] = LruCache(
            _MAX_CACHED_HISTORIES, _MAX_HISTORY_CACHE_BYTES
        )

    def encode_history(
        self, messages: tuple[Message, ...], context: EncodingContext, *, should_add_markers: bool
    ) -> EncodedHistory:
        """Encode `messages`, with cache markers on the last two turns if `should_add_markers`.

        Raises `InvalidRequest` if `native` data is malformed.
        """
        try:
            return self._encode_messages(messages, context, should_add_markers=should_add_markers)
        except (TypeError, AttributeError, LookupError, ValueError) as error:
            # Only `native` fields and `Native` blocks are unvalidated, and the codecs read them.
            if not any(
                isinstance(message, AssistantMessage) and message.origin == context.origin
                for message in messages
            ):
                raise
            raise InvalidRequest(
                f"A message's `native` data lacks the structure that {context.route.protocol} requires "
                f"({type(error).__name__}: {error!s:.200}). Restore the history as dumps() wrote it, or "
                "remove the edited `native` fields."
            ) from error

    def estimate_size_bytes(self, messages: tuple[Message, ...], context: EncodingContext) -> int:
        """Estimate the bytes of text and files in `messages`. A cached prefix is not traversed."""
        size_bytes = 0
        for reverse_index, message in enumerate(reversed(messages)):
            if reverse_index < _MAX_LOOKBACK_MESSAGES and (
                prefix := self._prefix_cache.get_value((context, id(message)))
            ):
                return size_bytes + len(prefix.json_bytes)
            for part in getattr(message, "parts", ()):
                size_bytes += len(
                    part.text if type(part) is Text else part.data if type(part) is File else ""
                )
        return size_bytes

    def _encode_messages(
        self, messages: tuple[Message, ...], context: EncodingContext, *, should_add_markers: bool
    ) -> EncodedHistory:
        prefix, groups = self._find_cached_prefix(messages, context)
        call_ids = set(prefix.call_ids)
        last_group = groups.pop()
        if groups:
            previous_prefix = prefix
            prefix = _extend_prefix(previous_prefix, groups, messages[: last_group.start], context, call_ids)
            # A turn that follows a refusal alters those before it, which other histories may share.
            if not find_replay_start(messages, last_group.start, context.origin):
                self._cache_prefix(prefix, previous_prefix, context)
        turns = _encode_group(last_group, context, call_ids, is_last=True)
        if should_add_markers and (mark_turn := context.codec.mark_turn):
            for turn in turns[-_MARKED_TURN_COUNT:]:
                mark_turn(turn, context.dialect)
        items = [memoryview(prefix.json_bytes), _encode_items(turns, last_group.changes)]
        changes = sorted([*prefix.changes, *last_group.changes])
        return EncodedHistory(
            [Raw(item) for item in items if item],
            changes,
            bool(call_ids),
            last_group.get_open_turn_fields(),
            prefix.has_breakpoints or _has_breakpoints(messages[len(prefix.messages) :]),
        )

    def _find_cached_prefix(
        self, messages: tuple[Message, ...], context: EncodingContext
    ) -> tuple[_EncodedPrefix, list[MessageGroup]]:
        """Return the longest cached prefix of `messages`, and the message groups after it."""
        for index in range(len(messages) - 1, max(0, len(messages) - _MAX_LOOKBACK_MESSAGES), -1):
            prefix = self._prefix_cache.get_value((context, id(messages[index - 1])))
            if prefix is not None and len(prefix.messages) == index and _is_prefix(prefix.messages, messages):
                if find_replay_start(messages, index, context.origin):
                    break
                preceding_group, *groups = group_messages(messages, index, context.origin, context.dialect)
                if groups and groups[0].start == preceding_group.start:
                    return prefix, groups
        return _EMPTY_PREFIX, group_messages(messages, 0, context.origin, context.dialect)

    def _cache_prefix(
        self, prefix: _EncodedPrefix, replaced_prefix: _EncodedPrefix, context: EncodingContext
    ) -> None:
        # A prefix that ends with an assistant message is not final: the next one may be merged into it.
        if prefix.messages and not isinstance(prefix.messages[-1], AssistantMessage):
            if replaced_prefix.messages:
                self._prefix_cache.discard_key((context, id(replaced_prefix.messages[-1])))
            size_bytes = len(prefix.json_bytes) + prefix.message_bytes
            self._prefix_cache.put_value((context, id(prefix.messages[-1])), prefix, size_bytes)


def _is_prefix(prefix: tuple[Message, ...], messages: tuple[Message, ...]) -> bool:
    """Return whether `messages` starts with `prefix`. `==` ignores key order and 1 vs 1.0 vs True."""
    return all(map(is_, prefix, messages, strict=False)) or all(
        cached_message is message
        or (
            cached_message == message
            and repr(_list_json_objects(cached_message)) == repr(_list_json_objects(message))
        )
        for cached_message, message in zip(prefix, messages, strict=False)
    )


def _list_json_objects(message: Message) -> list[JsonObject]:
    """Return the JSON objects in `message`: tool call arguments and `native` data."""
    if isinstance(message, SystemMessage):
        return []
    json_objects = [message.native] if isinstance(message, AssistantMessage) else []
    for part in message.parts:
        json_objects.append(part.block if isinstance(part, Native) else part.native)
        if isinstance(part, ToolCall):
            json_objects += (part.input, part.attempt)
    return json_objects


def _estimate_message_bytes(message: Message) -> int:
    """Estimate the bytes that `message` retains."""
    if isinstance(message, SystemMessage):
        return _RECORD_OVERHEAD_BYTES + message.text.__sizeof__()
    size_bytes = _RECORD_OVERHEAD_BYTES * (1 + len(message.parts))
    if isinstance(message, AssistantMessage) and message.native:
        size_bytes += _estimate_json_bytes(message.native)
    for part in message.parts:
        if isinstance(part, (Text, Reasoning)):
            size_bytes += part.text.__sizeof__()
        elif isinstance(part, ToolCall):
            size_bytes += _estimate_json_bytes(part.input) + _estimate_json_bytes(part.attempt)
        elif isinstance(part, File):
            size_bytes += part.data.__sizeof__()
        else:
            size_bytes += _estimate_json_bytes(part.block)
            continue
        if part.native:
            size_bytes += _estimate_json_bytes(part.native)
    return size_bytes


def _estimate_json_bytes(value: Any) -> int:
    if not value:
        return 0
    size_bytes: int = value.__sizeof__()
    if isinstance(value, _JSON_CONTAINER_TYPES):
        for child in value.values() if isinstance(value, dict) else value:
            size_bytes += child.__sizeof__() if type(child) is str else _estimate_json_bytes(child)
    return size_bytes


def _extend_prefix(
    previous_prefix: _EncodedPrefix,
    groups: list[MessageGroup],
    messages: tuple[Message, ...],
    context: EncodingContext,
    call_ids: set[str],
) -> _EncodedPrefix:
    turns = [*_encode_group(group, context, call_ids, is_last=False) for group in groups]
    changes = [*previous_prefix.changes, *(*group.changes for group in groups)]
    json_bytes = b",".join(filter(None, [previous_prefix.json_bytes, _encode_items(turns, changes)]))
    message_bytes = previous_prefix.message_bytes + sum(
        map(_estimate_message_bytes, messages[len(previous_prefix.messages) :])
    )
    has_breakpoints = previous_prefix.has_breakpoints or _has_breakpoints(
        messages[len(previous_prefix.messages) :]
    )
    return _EncodedPrefix(
        messages,
        json_bytes,
        frozenset(call_ids),
        tuple(dict.fromkeys(changes)),
        message_bytes,
        has_breakpoints,
    )


def _has_breakpoints(messages: tuple[Message, ...]) -> bool:
    for message in messages:
        if message.cache if isinstance(message, SystemMessage) else find_breakpoint(message.parts):
            return True
    return False


def _encode_items(turns: list[JsonDict], changes: list[Change]) -> memoryview:
    """Encode `turns` as a JSON array without brackets. A view avoids copying large attachments."""
    return memoryview(encode_json(turns, changes))[1:-1]


def _encode_group(
    group: MessageGroup, context: EncodingContext, call_ids: set[str], *, is_last: bool
) -> list[JsonDict]:
    turns = []
    for exchange in repair_group(group, context.dialect, call_ids, is_last=is_last):
        turns += context.codec.encode_exchange(exchange, context.dialect, group.changes)
    return turns
