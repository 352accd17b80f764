"""The messages of a conversation, and their parts."""

from collections.abc import Iterable
from typing import Any, ClassVar, Final, Literal, Protocol

from attrs import field, frozen

from .errors import InvalidRequest
from .ids import ANTHROPIC_MESSAGES, BEDROCK_CONVERSE, ModelID, ProtocolID, ProviderID
from .jsonvalue import EMPTY_OBJECT, JsonObject, freeze_object
from .record import Record
lazy from ..adapters.attachments import load_file
lazy from .media_types import build_url_file
lazy from .text_encoding import decode_text, parse_charset

# A part's `native` contains protocol-specific fields, such as a signature. They are replayed only to the
# model that produced them.


INVALID_TOOL_NAME: Final = "invalid"
_URL_SCHEMES: Final = ("http://", "https://", "gs://", "s3://")


def is_url(text: str) -> bool:
    """Return whether `text` is a URL that the provider fetches."""
    return text[:8].lower().startswith(_URL_SCHEMES)


def require_text(value: str) -> str:
    """Return `value`. Raises `InvalidRequest` if it is not a string, before any request is encoded."""
    if not isinstance(value, str):
        raise InvalidRequest(f"A message's text, ids and names must be strings, got {value!r:.80}.")
    return value


type CacheSetting = bool | Literal["5m", "1h"] | None


def require_cache_setting(value: bool | str | None) -> bool | str | None:
    """Return `value`. Raises `InvalidRequest` if it is not a bool, a supported TTL or `None`."""
    if value is None or isinstance(value, bool) or value in ("5m", "1h"):
        return value
    raise InvalidRequest(f"cache must be True, False, None or the TTL '5m' or '1h', got {value!r:.40}.")


def _convert_breakpoint(value: bool | str | None) -> bool | str:
    return value is not False and (require_cache_setting(value) or False)


@frozen(eq=False, repr=False)
class Text(Record):
    """A text part. `native` (default empty) contains protocol-specific fields.

    `cache` (default `False`) sets a prompt cache breakpoint after this part: `True`, or the TTL `5m` or `1h`.
    Raises `InvalidRequest` for any other TTL.
    """

    text: str = field(converter=require_text)
    native: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    cache: bool | str = field(default=False, converter=_convert_breakpoint, kw_only=True, repr=False)


@frozen(eq=False, repr=False)
class Reasoning(Record):
    """A reasoning part. `text` is empty if the provider hides it. `native` contains its signature."""

    text: str = field(converter=require_text)
    native: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)


def _convert_file_data(data: bytes | bytearray | memoryview | str) -> bytes | str:
    if isinstance(data, (bytes, bytearray, memoryview)):
        return bytes(data)
    if isinstance(data, str) and is_url(data):
        return data
    raise InvalidRequest(
        "File data must be bytes, such as Path(name).read_bytes(), or a URL for the provider to fetch, "
        f"got {type(data).__name__}. For a path, use File.from_path."
    )


def _normalize_media_type(content_type: str) -> str:
    media_type = content_type.partition(";")[0].strip().lower() if isinstance(content_type, str) else ""
    if "/" not in media_type:
        raise InvalidRequest(
            f"`media_type` {content_type!r:.80} is not a media type. Pass one such as 'image/png'."
        )
    return "image/jpeg" if media_type == "image/jpg" else media_type


class _PathLike(Protocol):
    def __fspath__(self) -> str: ...


@frozen(init=False, eq=False, repr=False)
class File(Record):
    """An image, PDF, audio, video or text file.

    `data` is its bytes, or a URL that the provider fetches. `media_type` is its MIME type, and `name`
    (default `None`) its file name. `native` (default empty) contains protocol-specific fields.
    Raises `InvalidRequest` if `data` or `media_type` is invalid.

    Text whose `media_type` declares a charset, as in `text/csv; charset=cp1252`, is converted to UTF-8.
    """

    data: bytes | str = field(converter=_convert_file_data, repr=False)
    media_type: str = field(converter=_normalize_media_type)
    name: str | None = None
    native: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)

    def __init__(
        self,
        data: bytes | bytearray | memoryview | str,
        media_type: str,
        name: str | None = None,
        native: JsonObject | None = EMPTY_OBJECT,
    ) -> None:
        self.__attrs_init__(data, media_type, name, native)
        # The `media_type` field has no parameters, so the charset must be applied here.
        if isinstance(self.data, bytes) and self.is_text and (charset := parse_charset(media_type)):
            text = decode_text(self.data, f"The file {name or self.media_type!r:.200}", charset)
            object.__setattr__(self, "data", text.encode(errors="surrogatepass"))

    @staticmethod
    def from_path(path: str | _PathLike, media_type: str | None = None) -> File:
        """Read a local file of up to 50 MB.

        Args:
            path: The path of the file.
            media_type: Its MIME type. Default: from the content's signature, else from the extension,
                else `text/plain`.

        Returns:
            A file with the content and the base name of `path`.

        Raises:
            InvalidRequest: If the file is unreadable, empty, too large, or binary data of an unknown type.
        """
        return load_file(path, media_type)

    @staticmethod
    def from_url(url: str, media_type: str | None = None) -> File:
        """Refer to a file that the provider fetches. Nothing is downloaded.

        Args:
            url: An `http`, `https`, `gs` or `s3` URL.
            media_type: Its MIME type. Default: from the extension of the URL's path.

        Returns:
            A file whose `data` is `url`.

        Raises:
            InvalidRequest: If `url` is invalid, or its extension is unknown and `media_type` is `None`.
        """
        return build_url_file(url, media_type)

    @property
    def is_text(self) -> bool:
        """Whether the content is sent as text, which includes SVG."""
        return self.modality == "text" or self.media_type == "image/svg+xml"

    @property
    def modality(self) -> str:
        """`image`, `audio`, `video`, `pdf`, `text` or `other`."""
        top_level_type, _, subtype = self.media_type.partition("/")
        if top_level_type in ("image", "audio", "video", "text"):
            return top_level_type
        if subtype.endswith(("json", "/xml", "+xml", "yaml", "toml")) or subtype == "xml":
            return "text"
        return "pdf" if subtype == "pdf" else "other"


@frozen(eq=False, repr=False)
class ToolCall(Record):
    """A tool call (function call). It is both an event and a message part.

    `id` links it to its result, `name` is the tool, and `input` contains the arguments.
    `provider_executed` (default `False`) is true if the provider ran it. `native` contains protocol fields.
    A call that could not be repaired is named `invalid`, with `input={"tool", "error"}`. `attempt` then
    contains the original arguments if they parsed, and `raw_input` their text if not. It is not stored.
    """

    type: ClassVar[Literal["tool-call"]] = "tool-call"

    id: str = field(converter=require_text)
    name: str = field(converter=require_text)
    input: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object)
    provider_executed: bool = False
    native: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    attempt: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)
    raw_input: str = field(default="", eq=False, repr=False)


@frozen(eq=False, repr=False)
class Native(Record):
    """A `block` in the provider's own format, such as a server-side search or a compaction item."""

    block: JsonObject = field(converter=freeze_object)


UserPart = Text | File
Part = Text | Reasoning | File | ToolCall | Native


def invalidate_call(call: ToolCall, error: str, raw_input: str = "") -> ToolCall:
    """Return `call` as a call of the `invalid` tool, which is never executed."""
    return ToolCall(
        call.id,
        INVALID_TOOL_NAME,
        {"tool": call.name, "error": error},
        False,
        call.native,
        call.input,
        raw_input,
    )


def _validate_parts(allowed_types: tuple[type, ...], parts: Iterable[Any]) -> tuple[Any, ...]:
    validated_parts = []
    for part in parts if hasattr(parts, "__iter__") and not isinstance(parts, str) else (parts,):
        if isinstance(part, str):
            part = Text(part)
        elif not isinstance(part, allowed_types):
            type_names = ", ".join(part_type.__name__ for part_type in allowed_types)
            raise InvalidRequest(f"Message parts must be str, {type_names}, got {type(part).__name__}.")
        validated_parts.append(part)
    return tuple(validated_parts)


def _convert_user_parts(parts: Iterable[str | UserPart]) -> tuple[UserPart, ...]:
    return _validate_parts((Text, File), parts)


def _convert_assistant_parts(parts: Iterable[str | Part]) -> tuple[Part, ...]:
    return _validate_parts((Text, Reasoning, ToolCall, File, Native), parts)


def join_text(parts: Iterable[Part], separator: str = "") -> str:
    """Join the text of the `Text` parts with `separator`."""
    return separator.join([part.text for part in parts if isinstance(part, Text)])


@frozen(eq=False, repr=False)
class Origin(Record):
    """The `provider`, `model` and `protocol` that produced a message and can read its `native` fields."""

    provider: ProviderID
    model: ModelID
    protocol: ProtocolID

    def is_readable_by(self, target_origin: Origin | None) -> bool:
        """Return whether `target_origin` can read this origin's `native` fields."""
        if target_origin is None or self.provider:
            return self == target_origin
        return (
            target_origin.protocol in (ANTHROPIC_MESSAGES, BEDROCK_CONVERSE)
            and "claude" in target_origin.model.lower()
        )


# The origin of imported thinking blocks, which do not specify the Claude model that signed them.
UNKNOWN_CLAUDE_ORIGIN: Final = Origin(ProviderID(""), ModelID(""), ANTHROPIC_MESSAGES)


@frozen(eq=False, repr=False)
class SystemMessage(Record):
    """Instructions in `text`. At the start of a history they are added to the system prompt.

    `cache` (default `False`) sets a prompt cache breakpoint after them, as in `Text`.
    """

    role: ClassVar[Literal["system"]] = "system"

    text: str = field(converter=require_text)
    cache: bool | str = field(default=False, converter=_convert_breakpoint, kw_only=True, repr=False)


@frozen(eq=False, repr=False)
class UserMessage(Record):
    """A user message, whose `parts` are text and files."""

    role: ClassVar[Literal["user"]] = "user"

    parts: tuple[UserPart, ...] = field(converter=_convert_user_parts)

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return join_text(self.parts)


@frozen(eq=False, repr=False)
class AssistantMessage(Record):
    """An assistant message made of `parts`.

    `origin` is the model that produced it (default `None`). `native` contains message-level protocol fields.
    """

    role: ClassVar[Literal["assistant"]] = "assistant"

    parts: tuple[Part, ...] = field(converter=_convert_assistant_parts)
    origin: Origin | None = None
    native: JsonObject = field(default=EMPTY_OBJECT, converter=freeze_object, repr=False)

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return join_text(self.parts)

    @property
    def reasoning(self) -> str:
        """The reasoning parts, joined."""
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls that the client must execute."""
        return tuple(
            [part for part in self.parts if isinstance(part, ToolCall) and not part.provider_executed]
        )


@frozen(eq=False, repr=False)
class ToolResultMessage(Record):
    """The result of the tool call `call_id`, in `parts`. `is_error` (default `False`) marks a failure."""

    role: ClassVar[Literal["tool"]] = "tool"

    call_id: str = field(converter=require_text)
    parts: tuple[UserPart, ...] = field(converter=_convert_user_parts)
    is_error: bool = False

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return join_text(self.parts)


Message = SystemMessage | UserMessage | AssistantMessage | ToolResultMessage


def check_message_iterable(messages: object) -> None:
    """Raise `InvalidRequest` if `messages` is not iterable. The caller validates the items."""
    if not isinstance(messages, Iterable):
        raise InvalidRequest(f"`messages` must be a list of messages, got {type(messages).__name__}.")


def user(*parts: str | UserPart) -> UserMessage:
    """Return a user message of `parts`, which are strings, `Text` or `File`."""
    return UserMessage(parts)


def assistant(*parts: str | Part) -> AssistantMessage:
    """Return an assistant message of `parts`. To keep a model's response, append `reply.message` instead."""
    return AssistantMessage(parts)


def tool_result(call_id: str, *parts: str | UserPart, is_error: bool = False) -> ToolResultMessage:
    """Return the result message for the call `call_id`. `is_error` (default `False`) marks a failure."""
    return ToolResultMessage(call_id, parts, is_error)
