"""Provider-specific behaviour as data. Transforms and codecs read these fields, never a provider's name."""

from typing import Final, Literal, TypedDict

from attrs import frozen

from ..model import MODALITIES

IMAGE_TYPES: Final = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
OFFICE_FORMATS: Final = {
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
}


@frozen(cache_hash=True)
class Dialect:
    """The protocol variant of one model on one provider. The defaults match an OpenAI-compatible server."""

    # History.
    # `any` preserves ids, `word` allows [A-Za-z0-9_-], and `alnum9` is exactly nine letters or digits.
    id_format: Literal["any", "word", "alnum9"] = "any"
    # The maximum length of a tool call id, in characters.
    id_length: int = 40
    # The `File.modality` values that both the model and the protocol support.
    modalities: frozenset[str] = MODALITIES
    # The supported media types of images and office documents.
    media_types: frozenset[str] = IMAGE_TYPES
    # The URLs that the provider fetches, and the modalities that it fetches them for.
    url_schemes: frozenset[str] = frozenset({"http", "https"})
    url_modalities: frozenset[str] = MODALITIES | {"other"}
    # The modalities that a tool result supports. Other files move to a user turn after the results.
    result_modalities: frozenset[str] = frozenset()
    # Image limits, where 0 is unlimited: the bytes and the longest edge of one image, the images per
    # request, and the longest edge in a request with more than 20 images.
    max_image_bytes: int = 0
    max_image_pixels: int = 0
    max_images: int = 0
    max_pixels_with_many_images: int = 0
    # Whether a Chat message with only tool calls has `""` as its content, instead of null.
    string_content: bool = False
    # Media types that move out of a tool result, although their modality is in `result_modalities`.
    result_excluded_types: frozenset[str] = frozenset()
    # The type of the Chat content part that contains a PDF.
    document_part: Literal["file", "document_url"] = "file"
    # Whether an assistant message is inserted between tool results and a following user message.
    assistant_after_results: bool = False
    # Whether consecutive user messages are merged into one.
    merge_user_turns: bool = False
    # Whether the system messages are joined into one.
    single_system: bool = False
    # The Chat field that must be on every assistant message, even when it is empty. Over Messages, it
    # means that thinking is replayed even without a signature.
    reasoning_field: str | None = None
    # Whether a step's first call requires a thought signature, or the marker that skips validation.
    sign_calls: bool = False
    # Whether the server stores Responses items, so that their ids can be replayed.
    stored_items: bool = False

    # Caching. `cache_marker` is the marker's key, and `None` sends no markers.
    cache_marker: str | None = None
    # Whether a Chat cache marker is set on a message's last content part, or on the message itself.
    cache_on: Literal["part", "message"] = "part"

    # Tools.
    # Whether the model supports function calling.
    takes_tools: bool = True
    # Whether a history with tool calls requires at least one tool declaration.
    dummy_tool: bool = False
    # The wire value of `tool_choice="required"`.
    required_choice: str = "required"
    # The most specific tool choice that the model accepts: a tool's name, `required`, or only `auto`.
    strictest_tool_choice: Literal["named", "required", "auto"] = "named"
    # Whether `tool_choice` can name a tool. Otherwise only that tool is declared, and a call is required.
    named_choice: bool = True
    # The names of the schema rewrites to apply, in order.
    schema_rules: tuple[str, ...] = ()
    # The names of the rewrites for the schema of native structured output.
    output_rules: tuple[str, ...] = ()
    # Whether each tool declares `strict: false`.
    loose_tools: bool = False
    # Whether native structured output is supported without tools, and with tools.
    native_output: bool = False
    native_output_with_tools: bool = False
    # Whether native structured output accepts at most 16 union and 24 optional properties.
    limits_output_properties: bool = False

    # Body.
    # The Chat field that contains `max_output_tokens`.
    output_limit_field: str = "max_tokens"
    # The `role` of system messages.
    system_role: str = "system"
    # Whether system text is sent in the Responses `instructions` field instead of in messages.
    system_in_instructions: bool = False
    # Whether a Chat stream requests `stream_options.include_usage`.
    stream_usage: bool = True
    # Whether a request streams unless it sets `stream`.
    streams_by_default: bool = True
    # The dotted path of the reasoning effort in Converse's model fields. `None` sends `reasoningConfig`.
    effort_field: str | None = None
    # Whether the model generates reasoning, which the Responses API returns encrypted on request.
    reasoning_model: bool = False
    # The model's vendor, for a host that forwards vendor-specific fields: `anthropic`, `openai`,
    # `amazon` or `writer`.
    vendor: str | None = None


class DialectOverrides(TypedDict, total=False):
    """Replacement values for some fields of `Dialect`."""

    id_format: Literal["any", "word", "alnum9"]
    id_length: int
    modalities: frozenset[str]
    media_types: frozenset[str]
    url_schemes: frozenset[str]
    url_modalities: frozenset[str]
    result_modalities: frozenset[str]
    max_image_bytes: int
    max_image_pixels: int
    max_images: int
    max_pixels_with_many_images: int
    string_content: bool
    result_excluded_types: frozenset[str]
    document_part: Literal["file", "document_url"]
    assistant_after_results: bool
    merge_user_turns: bool
    single_system: bool
    reasoning_field: str | None
    sign_calls: bool
    stored_items: bool
    cache_marker: str | None
    cache_on: Literal["part", "message"]
    takes_tools: bool
    dummy_tool: bool
    required_choice: str
    strictest_tool_choice: Literal["named", "required", "auto"]
    named_choice: bool
    schema_rules: tuple[str, ...]
    output_rules: tuple[str, ...]
    loose_tools: bool
    native_output: bool
    native_output_with_tools: bool
    limits_output_properties: bool
    output_limit_field: str
    system_role: str
    system_in_instructions: bool
    stream_usage: bool
    streams_by_default: bool
    effort_field: str | None
    reasoning_model: bool
    vendor: str | None
