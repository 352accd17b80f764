"""Chat Completions calls on a modelport client, as plain dicts. The other integrations build on these."""

import os
import re
import time
from collections.abc import AsyncGenerator, Generator, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, Final
from weakref import WeakKeyDictionary

from ..domain.chat_completions import ChunkEncoder, build_completion, parse_chat_request
from ..domain.errors import unwrap
from ..domain.jsontext import encode_json
from ..domain.jsonvalue import JsonDict, JsonObject
from ..domain.lru import LruCache
from ..domain.messages import AssistantMessage, Message, ToolCall
from ..domain.reply import Reply
from ..domain.request import Request
from ..domain.storage.openai import export_call, has_opaque_data, restore_opaque_data
from ..effects.abort import Abort
lazy from ..layers.asynchronous import AsyncLLM
lazy from ..layers.blocking import LLM

_MAX_STORED_MESSAGE_COUNT: Final = 10_000
_MAX_STORE_SIZE_BYTES: Final = 64 << 20
# Some servers use sequential call ids, as in `functions.search:0`, which repeat across conversations.
_RANDOM_CALL_ID_PATTERN: Final = re.compile(r"(?!.*(?::|0{6})).*(?:[0-9A-Za-z]{12}|[0-9a-f]{8}-[0-9a-f]{4}-)")


def _extend_history_hash(history_hash: int, message: Message) -> int:
    """Add `message` to `history_hash`. Assistant messages are skipped, because frameworks rewrite them."""
    return history_hash if type(message) is AssistantMessage else hash((history_hash, message.text))


def _build_store_key(call: ToolCall, history_hash: int) -> tuple[str, str, int]:
    """Return the key of `call`. It includes `history_hash` unless the call id is random."""
    tool_name = export_call(call)["function"]["name"]
    return (
        call.id,
        tool_name,
        0 if _RANDOM_CALL_ID_PATTERN.match(call.id.replace(tool_name, "_")) else history_hash,
    )


class ReasoningStore:
    """A cache of the signed reasoning of recent tool calls, for frameworks that drop it from the history."""

    def __init__(self) -> None:
        self._message_cache: LruCache[AssistantMessage] = LruCache(
            _MAX_STORED_MESSAGE_COUNT, _MAX_STORE_SIZE_BYTES
        )
        self._is_empty = True

    def record_message(self, message: AssistantMessage, history: Sequence[Message]) -> None:
        """Cache `message`, the reply to `history`, under each of its tool calls, if it has opaque data."""
        if message.tool_calls and has_opaque_data(message):
            self._is_empty = False
            history_hash = reduce(_extend_history_hash, history, 0)
            size_bytes = sum([len(encode_json(getattr(part, "native", None))) for part in message.parts])
            size_bytes += len(message.reasoning) + len(message.text)
            for call in message.tool_calls:
                arguments = export_call(call)["function"]["arguments"]
                self._message_cache.put_value(
                    _build_store_key(call, history_hash), message, size_bytes + len(arguments)
                )

    def restore_messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Return `messages` with their original opaque data, where the cache contains it."""
        if self._is_empty:
            return messages
        history_hashes = accumulate(messages, _extend_history_hash, initial=0)
        return list(map(self._restore_message, messages, history_hashes, strict=False))

    def _restore_message(self, message: Message, history_hash: int) -> Message:
        if type(message) is AssistantMessage and (message.origin is None or not message.origin.provider):
            for call in message.tool_calls[:1]:
                cached_message = self._message_cache.get_value(_build_store_key(call, history_hash))
                if cached_message is not None:
                    return restore_opaque_data(message, cached_message)
        return message


_REASONING_STORES: Final[WeakKeyDictionary[object, ReasoningStore]] = WeakKeyDictionary()


def get_reasoning_store(client: object) -> ReasoningStore:
    """Return the `ReasoningStore` of `client`, which is released when `client` is garbage-collected."""
    return _REASONING_STORES.get(client) or _REASONING_STORES.setdefault(client, ReasoningStore())


class ChatCall:
    """One Chat Completions call. `request` may be replaced before sending, and `reply` is set on completion.

    Each method raises the `ModelportError` of a failed call. The constructor raises `InvalidRequest`.
    """

    def __init__(self, body: JsonObject, reasoning_store: ReasoningStore) -> None:
        self._reasoning_store = reasoning_store
        self._completion_id, self._created_at = f"chatcmpl-{os.urandom(12).hex()}", int(time.time())
        stream_options = body.get("stream_options")
        self._includes_usage = isinstance(stream_options, dict) and bool(stream_options.get("include_usage"))
        self.request: Request[Any] = parse_chat_request(body, reasoning_store.restore_messages)
        self.reply: Reply[Any] | None = None

    def create_completion(self, llm: LLM, abort: Abort | None = None) -> JsonDict:
        """Call `llm.generate` with `request`, and return the reply as a `chat.completion`."""
        return build_completion(
            self._record_reply(unwrap(llm.generate(self.request, abort=abort))),
            self._completion_id,
            self._created_at,
        )

    async def create_completion_async(self, llm: AsyncLLM) -> JsonDict:
        """Await `llm.generate` with `request`, and return the reply as a `chat.completion`."""
        reply = unwrap(await llm.generate(self.request))
        return build_completion(self._record_reply(reply), self._completion_id, self._created_at)

    def iter_chunks(self, llm: LLM, abort: Abort | None = None) -> Generator[JsonDict]:
        """Yield each `chat.completion.chunk`. Closing the generator closes the connection."""
        encoder = ChunkEncoder(self.request, self._completion_id, self._created_at)
        with llm.stream(self.request, abort=abort) as stream:
            yield from filter(None, map(encoder.encode_event, stream))
            reply = unwrap(stream.result())
        yield from encoder.encode_end(self._record_reply(reply), self._includes_usage)

    async def iter_chunks_async(self, llm: AsyncLLM, abort: Abort | None = None) -> AsyncGenerator[JsonDict]:
        """Yield each `chat.completion.chunk`. Closing the generator closes the connection."""
        encoder = ChunkEncoder(self.request, self._completion_id, self._created_at)
        async with llm.stream(self.request, abort=abort) as stream:
            async for event in stream:
                if chunk := encoder.encode_event(event):
                    yield chunk
            reply = unwrap(await stream.result())
        for chunk in encoder.encode_end(self._record_reply(reply), self._includes_usage):
            yield chunk

    def _record_reply(self, reply: Reply[Any]) -> Reply[Any]:
        self.reply = reply
        self._reasoning_store.record_message(reply.message, self.request.messages)
        return reply
