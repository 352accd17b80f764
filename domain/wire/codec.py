"""The interface of a wire protocol. A codec does no IO: it encodes records and decodes into a `Draft`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Protocol

from attrs import field, frozen
from msgspec import Raw, Struct

from ..changes import Change
from ..ids import (
    ANTHROPIC_MESSAGES,
    BEDROCK_CONVERSE,
    COHERE_CHAT,
    GEMINI_PROTOCOL,
    OPENAI_CHAT,
    OPENAI_RESPONSES,
    ProtocolID,
)
from ..jsonvalue import EMPTY_OBJECT, JsonDict, JsonObject
from ..messages import AssistantMessage, Origin, Text, ToolCall, UserMessage, UserPart
from ..model import Route
from ..record import Record
from ..request import Settings
from ..tools.tool import Tool
from .dialect import Dialect
from .draft import Draft
from .sse import Frame, SseParser
lazy from .anthropic_messages import CODEC as ANTHROPIC_MESSAGES_CODEC
lazy from .bedrock_converse import CODEC as BEDROCK_CONVERSE_CODEC
lazy from .cohere_chat import CODEC as COHERE_CHAT_CODEC
lazy from .gemini import CODEC as GEMINI_CODEC
lazy from .openai_chat import CODEC as OPENAI_CHAT_CODEC
lazy from .openai_responses import CODEC as OPENAI_RESPONSES_CODEC


@frozen(eq=False, repr=False)
class ToolCallResult(Record):
    """A tool call with its result, which has at least one part."""

    call: ToolCall
    parts: tuple[UserPart, ...]
    is_error: bool = False

    def get_parts_with_error_prefix(self) -> tuple[UserPart, ...]:
        """Return `parts`, with an error prefix if `is_error`, for protocols that have no error flag."""
        if not self.is_error:
            return self.parts
        first_part = self.parts[0] if self.parts else None
        if not isinstance(first_part, Text):
            return (Text("Error."), *self.parts)
        return (
            self.parts
            if first_part.text[:5].lower() == "error"
            else (Text(f"Error: {first_part.text}"), *self.parts[1:])
        )


@frozen(eq=False, repr=False)
class Exchange(Record):
    """An assistant turn and the messages up to the next one, normalized for the target model.

    `assistant` is `None` only in the first exchange of a history. `answers` has one result per tool call,
    in order. `users` contains the user messages that follow. Ids and files are valid for the dialect, and
    no message is empty. `Reasoning`, `Native` and `native` fields are present only if the target model
    generated them. Text is blank only if it has such fields.
    """

    assistant: AssistantMessage | None
    answers: tuple[ToolCallResult, ...] = ()
    users: tuple[UserMessage, ...] = ()


@frozen(eq=False, repr=False)
class WireCall(Record):
    """The inputs of one request body.

    `model_id` is the provider's id of the model, and `system` contains the system prompts. `turns` and
    `tools` are pre-encoded JSON array items, which a codec inserts without parsing. `tool_choice` is `None`,
    `auto`, `required`, `none` or a tool name. `settings` contains the sampling values and options, and
    `output_schema` the JSON Schema of structured output. A codec reports unsupported input in `changes`.
    """

    model_id: str
    dialect: Dialect
    system: tuple[str, ...]
    turns: Sequence[Raw]
    tools: Sequence[Raw]
    tool_choice: str | None
    settings: Settings
    output_schema: JsonObject | None = None
    # The number of leading system entries that get a cache marker.
    marked_system: int = 0
    changes: list[Change] = field(factory=list)
    # Whether `tools` contains exactly one tool, so that `required` is equivalent to its name.
    single_tool: bool = False
    # The `native` fields of the model's last turn, if this request continues that turn.
    open_turn: JsonObject = EMPTY_OBJECT
    # `False` selects the non-streaming form, and only if `Codec.supports_non_streaming`.
    stream: bool = field(default=True, kw_only=True)
    # The `cache` value of each system entry that has an explicit breakpoint, by index.
    system_breakpoints: Mapping[int, bool | str] = field(factory=dict, kw_only=True)


class Framer(Protocol):
    """Splits a response body into frames, at any chunk boundary. Raises `ValueError` if it is malformed."""

    def feed(self, chunk: bytes) -> list[Frame]:
        """Return the frames that `chunk` completes."""

    def flush(self) -> list[Frame]:
        """Return the buffered frames at the end of the body."""


class Decoder(Protocol):
    """Decodes one response into its `Draft`. Raises `ValueError` for data that violates the protocol."""

    def frame(self, name: bytes, data: bytes) -> None:
        """Decode the frame with the event name `name` and the payload `data`. The caller handles `error`."""

    def whole(self, body: bytes) -> None:
        """Decode `body`, a non-streaming response that is one JSON document."""


def _get_no_headers(_call: WireCall) -> Mapping[str, str]:
    return EMPTY_OBJECT


@frozen(eq=False, repr=False)
class Codec(Record):
    """A wire protocol, identified by `name`.

    `encode_exchange` returns new items for the body's history array, and appends a `Change` for each dropped
    part. `encode_tool` returns one tool declaration, given the call's options. `encode_body` returns the
    request body. `path` returns the path after the base URL, with a leading slash. `decoder` creates the
    decoder of one response, and `framer` its framer (default: server-sent events). `headers` returns extra
    request headers (default: none). `mark_turn` mutates a history item to add a cache marker (optional).
    `supports_non_streaming` (default `False`) declares that `encode_body` and `path` read `WireCall.stream`.
    """

    name: ProtocolID
    encode_exchange: Callable[[Exchange, Dialect, list[Change]], list[JsonDict]]
    encode_tool: Callable[[Tool, Dialect, JsonObject], JsonDict]
    encode_body: Callable[[WireCall], JsonDict]
    path: Callable[[WireCall], str]
    decoder: Callable[[Draft], Decoder]
    framer: Callable[[], Framer] = SseParser
    headers: Callable[[WireCall], Mapping[str, str]] = _get_no_headers
    mark_turn: Callable[[JsonDict, Dialect], None] | None = None
    supports_non_streaming: bool = field(default=False, kw_only=True)


def omit_none(**fields: Any) -> JsonDict:
    """Return the `fields` that are not `None`."""
    return {name: value for name, value in fields.items() if value is not None}


# Reading a lazy name imports its package, so each name is wrapped in a lambda.
_CODEC_LOADERS: Final[Mapping[str, Callable[[], Codec]]] = {
    OPENAI_CHAT: lambda: OPENAI_CHAT_CODEC,
    OPENAI_RESPONSES: lambda: OPENAI_RESPONSES_CODEC,
    ANTHROPIC_MESSAGES: lambda: ANTHROPIC_MESSAGES_CODEC,
    GEMINI_PROTOCOL: lambda: GEMINI_CODEC,
    BEDROCK_CONVERSE: lambda: BEDROCK_CONVERSE_CODEC,
    COHERE_CHAT: lambda: COHERE_CHAT_CODEC,
}
BUILTIN_PROTOCOLS: Final = tuple(map(ProtocolID, _CODEC_LOADERS))


def get_builtin_codec(name: str) -> Codec | None:
    """Return the built-in codec of the protocol `name`, or `None`."""
    load_codec = _CODEC_LOADERS.get(name)
    return load_codec() if load_codec else None


class EncodingContext(Struct, frozen=True, eq=False):
    """The inputs that determine a history's encoding. Encodings are cached by its identity.

    Opaque parts are replayed only if their origin equals `origin`, and never if it is `None`.
    """

    route: Route
    codec: Codec
    dialect: Dialect
    origin: Origin | None
