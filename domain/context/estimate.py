"""Input token estimates from character counts, with no tokenizer."""

from collections.abc import Mapping
from contextlib import suppress
from math import ceil
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any, Final

from attrs import evolve, frozen

from ..errors import InvalidRequest
from ..jsontext import encode_json
from ..messages import (
    AssistantMessage,
    File,
    Message,
    Native,
    Part,
    Reasoning,
    SystemMessage,
    Text,
    ToolResultMessage,
    UserMessage,
)
from ..model import Model
from ..request import Request, RequestLike, as_request, build_system_prompt
from ..tools.tool import Tool
from ..transforms.family import contains_any, get_match_name, parse_claude_version, parse_gpt_version
from .media import count_image_pixels, count_pdf_pages, estimate_audio_seconds
lazy from ..output import build_output_spec
lazy from ..text_encoding import decode_text
lazy from ..tools.functions import tool

# The weights are a regression on real tokenizers, calibrated to overestimate 90% of texts.


# A pair of character classes marks a token boundary. Rare letters indicate non-English words.
_CHARACTER_CLASSES: Final = {
    "p": bytes(range(128)),
    "c": ascii_lowercase.encode(),
    "v": b"aiou",
    "k": b"jkqvz",
    "U": ascii_uppercase.encode(),
    "d": digits.encode(),
    "s": b" \t",
    "n": b"\r\n",
    "L": b"\xc2\xc3",  # The first bytes of U+0080 to U+00FF.
}
_CLASS_BY_BYTE: Final = {
    byte: ord(character_class) for character_class, members in _CHARACTER_CLASSES.items() for byte in members
}
_CLASS_TRANSLATION_TABLE: Final = bytes([_CLASS_BY_BYTE.get(byte, 0) for byte in range(256)])

# Hundredths of a token: under cl100k_base, then under o200k_base.
_PATTERN_WEIGHTS: Final = {
    b"v": (45, 38),
    b"k": (100, 96),
    b"c": (17, 10),
    b"U": (65, 64),
    b"d": (34, 34),
    b"s": (7, 12),
    b"n": (25, 25),
    b"p": (30, 30),
    b"L": (200, 103),
    b"ps": (108, 106),
    b"pc": (63, 38),
    b"pd": (168, 146),
    b"sv": (35, 97),
    b"sd": (80, 99),
    b"cd": (177, 187),
    b"kd": (200, 200),
    b"dU": (200, 200),
}
# Tenths of a token per UTF-16 unit, by its high byte. Other blocks, including emoji, use the default.
_BLOCK_WEIGHTS: Final = {
    range(0x01, 0x03): (17, 10),  # Extended Latin
    range(0x03, 0x04): (11, 4),  # Greek
    range(0x04, 0x05): (9, 4),  # Cyrillic
    range(0x05, 0x06): (22, 5),  # Armenian, Hebrew
    range(0x06, 0x07): (12, 7),  # Arabic
    range(0x09, 0x0A): (15, 4),  # Devanagari, Bengali
    range(0x0A, 0x0E): (20, 6),  # Gurmukhi to Sinhala
    range(0x0E, 0x0F): (10, 5),  # Thai, Lao
    range(0x10, 0x11): (22, 5),  # Myanmar, Georgian
    range(0x12, 0x14): (30, 22),  # Ethiopic
    range(0x17, 0x18): (29, 6),  # Khmer
    range(0x1E, 0x1F): (18, 2),  # Vietnamese
    range(0x30, 0x31): (9, 7),  # Kana
    range(0x4E, 0xA0): (15, 10),  # Han
    range(0xAC, 0xD8): (11, 7),  # Hangul
}
_DEFAULT_BLOCK_WEIGHTS: Final = (22, 15)


@frozen
class VocabularyWeights:
    """A tokenizer's weights: hundredths of a token per class pattern, and tenths per Unicode block."""

    pattern_weights: tuple[tuple[bytes, int], ...]
    block_weights: bytes

    def count_tokens(self, text: str) -> float:
        """Estimate the tokens in `text`. Each step is one pass in C, with no per-character Python code."""
        character_classes = text.encode("utf-8", "replace").translate(_CLASS_TRANSLATION_TABLE)
        token_hundredths = sum(
            [character_classes.count(pattern) * weight for pattern, weight in self.pattern_weights]
        )
        if not text.isascii():
            high_bytes = text.encode("utf-16-be", "surrogatepass")[::2]
            token_hundredths += 10 * sum(high_bytes.translate(self.block_weights, b"\0"))
        return token_hundredths / 100


def _build_vocabulary_weights(column_index: int, overrides: Mapping[bytes, int]) -> VocabularyWeights:
    block_weights = {
        byte: weights[column_index] for block, weights in _BLOCK_WEIGHTS.items() for byte in block
    }
    return VocabularyWeights(
        tuple(
            [
                (pattern, overrides.get(pattern, weights[column_index]))
                for pattern, weights in _PATTERN_WEIGHTS.items()
            ]
        ),
        bytes([block_weights.get(byte, _DEFAULT_BLOCK_WEIGHTS[column_index]) for byte in range(256)]),
    )


CL100K_VOCABULARY: Final = _build_vocabulary_weights(0, {})
O200K_VOCABULARY: Final = _build_vocabulary_weights(1, {})
# Gemini, Qwen, Mistral and others encode each digit as a separate token.
PER_DIGIT_VOCABULARY: Final = _build_vocabulary_weights(0, {b"d": 100})


@frozen
class TokenRates:
    """The token costs of a model family.

    `preamble_tokens` is the overhead per prompt, and `tool_preamble_tokens` the overhead if there are tools.
    `image_token_range` is the minimum and maximum token count of one image.
    """

    vocabulary: VocabularyWeights = PER_DIGIT_VOCABULARY
    scale: float = 1.0
    preamble_tokens: int = 10
    tool_preamble_tokens: int = 600
    image_token_range: tuple[int, int] = (1100, 4800)
    pdf_page_tokens: int = 3000


_DEFAULT_RATES: Final = TokenRates()
_GPT_RATES: Final = TokenRates(O200K_VOCABULARY, tool_preamble_tokens=120, image_token_range=(800, 3000))
_CLAUDE_RATES: Final = TokenRates(
    CL100K_VOCABULARY, scale=1.1, preamble_tokens=40, image_token_range=(100, 1700)
)
# From Opus 4.7, the tokenizer produces about a third more tokens, and the maximum image size is larger.
_CLAUDE_4_7_RATES: Final = evolve(_CLAUDE_RATES, scale=1.45, image_token_range=(100, 4800))
_RATES_BY_MODEL_NAME: Final = (
    (("gpt-oss",), evolve(_GPT_RATES, preamble_tokens=90, tool_preamble_tokens=180)),
    (("gemini",), TokenRates(tool_preamble_tokens=40, image_token_range=(1150, 3400), pdf_page_tokens=1200)),
    (("command",), TokenRates(preamble_tokens=600, tool_preamble_tokens=950)),
    (("gpt-3", "gpt-4-"), evolve(_GPT_RATES, vocabulary=CL100K_VOCABULARY)),
    (("gpt", "codex", "o1-", "o3-", "o4-"), _GPT_RATES),
)


def get_token_rates(model: Model | None) -> TokenRates:
    """Return the rates of the family of `model`, or conservative defaults."""
    if model is None:
        return _DEFAULT_RATES
    if not isinstance(model, Model):
        raise InvalidRequest(
            f"model must be a Model, got {type(model).__name__}. Use unwrap(llm.model(name))."
        )
    model_name = get_match_name(model)
    if version := parse_claude_version(model_name):
        return _CLAUDE_4_7_RATES if version >= (4, 7) else _CLAUDE_RATES
    if parse_gpt_version(model_name) >= (5, 5):
        return evolve(_GPT_RATES, image_token_range=(800, 15000))  # These models do not downscale images.
    delimited_name = model_name.replace(" ", "- ") + "-"
    return next(
        (rates for substrings, rates in _RATES_BY_MODEL_NAME if contains_any(delimited_name, *substrings)),
        _DEFAULT_RATES,
    )


_TOKENS_PER_MESSAGE: Final = 5
# The overhead of the markup and id around each tool call, result and declaration.
_TOKENS_PER_TOOL_BLOCK: Final = 20
_OPAQUE_BYTES_PER_TOKEN: Final = 3.5
_PIXELS_PER_TOKEN: Final = 750
_BASE_IMAGE_TOKENS: Final = 100
_AUDIO_TOKENS_PER_S: Final = 32
# About 300 tokens a second, at 500 kbit/s.
_VIDEO_BYTES_PER_TOKEN: Final = 200
_PDF_BYTES_PER_PAGE: Final = 30_000
# The assumed size of a file that is referenced by URL: ten pages, or about a minute of video.
_URL_FILE_PAGES: Final = 10
_URL_FILE_TOKEN_ESTIMATE: Final = 20_000


def estimate_tokens(request: RequestLike[Any], model: Model | None = None) -> int:
    """Return the input token count of a request, history or string, slightly overestimated.

    It counts the messages, files, system prompt, tools and output schema at the rates of the family of
    `model` (default: conservative rates). Raises `InvalidRequest` if `request` is invalid.
    """
    normalized_request, rates = as_request(request), get_token_rates(model)
    return estimate_fixed_tokens(normalized_request, rates) + sum(
        [estimate_message_tokens(message, rates) for message in normalized_request.messages]
    )


def estimate_fixed_tokens(request: Request[Any], rates: TokenRates) -> int:
    """Estimate the tokens of the system prompt, tools and output schema."""
    tools = _collect_tools(request)
    overhead_tokens = rates.preamble_tokens + (rates.tool_preamble_tokens if tools else 0)
    texts = [
        *build_system_prompt(request, ""),
        *[_to_json([entry.name, entry.description, entry.schema]) for entry in tools],
    ]
    return (
        overhead_tokens
        + ceil(sum([_estimate_text_tokens(text, rates) for text in texts]))
        + _TOKENS_PER_TOOL_BLOCK * len(tools)
    )


def estimate_message_tokens(message: Message, rates: TokenRates) -> int:
    """Estimate the tokens of `message`, independently of the adjacent messages."""
    if isinstance(message, SystemMessage):
        return _TOKENS_PER_MESSAGE + ceil(_estimate_text_tokens(message.text, rates))
    if not isinstance(message, (UserMessage, AssistantMessage, ToolResultMessage)):
        raise InvalidRequest(
            f"Expected a message, got {type(message).__name__}. Build messages with user(), assistant() and "
            "tool_result(), or convert OpenAI-style dicts with from_openai()."
        )
    overhead_tokens = (
        _TOKENS_PER_TOOL_BLOCK if isinstance(message, ToolResultMessage) else _TOKENS_PER_MESSAGE
    )
    return overhead_tokens + ceil(sum([_estimate_part_tokens(part, rates) for part in message.parts]))


def _collect_tools(request: Request[Any]) -> list[Tool]:
    tools = [entry if isinstance(entry, Tool) else tool(entry) for entry in request.tools]
    return tools if request.output is None else [*tools, build_output_spec(request.output).tool]


def _estimate_text_tokens(text: str, rates: TokenRates) -> float:
    return rates.vocabulary.count_tokens(text) * rates.scale


def _to_json(value: object) -> str:
    return encode_json(value).decode()


def _estimate_part_tokens(part: Part, rates: TokenRates) -> float:
    if isinstance(part, Text):
        return _estimate_text_tokens(part.text, rates)
    if isinstance(part, File):
        return _estimate_file_tokens(part, rates)
    if isinstance(part, Native):
        return len(encode_json(part.block)) / _OPAQUE_BYTES_PER_TOKEN * rates.scale
    if isinstance(part, Reasoning):
        # The provider counts the decrypted reasoning, and `part.text` may be only its summary.
        return max(
            _estimate_text_tokens(part.text, rates), len(encode_json(part.native)) / _OPAQUE_BYTES_PER_TOKEN
        )
    return _TOKENS_PER_TOOL_BLOCK + _estimate_text_tokens(part.name + _to_json(part.input), rates)


def _estimate_file_tokens(file: File, rates: TokenRates) -> float:
    content, modality = file.data, "text" if file.is_text else file.modality
    if modality == "image":
        min_tokens, max_tokens = rates.image_token_range
        pixel_count = count_image_pixels(content) if isinstance(content, bytes) else None
        return (
            min(max_tokens, max(min_tokens, _BASE_IMAGE_TOKENS + pixel_count / _PIXELS_PER_TOKEN))
            if pixel_count
            else max_tokens
        )
    if isinstance(content, str):
        return _URL_FILE_PAGES * rates.pdf_page_tokens if modality == "pdf" else _URL_FILE_TOKEN_ESTIMATE
    if modality == "pdf":
        return (count_pdf_pages(content) or ceil(len(content) / _PDF_BYTES_PER_PAGE)) * rates.pdf_page_tokens
    if modality == "text":
        # `prepare` rejects a file that does not decode, so it is only estimated by its size.
        with suppress(InvalidRequest):
            return _TOKENS_PER_TOOL_BLOCK + _estimate_text_tokens(decode_text(content, "The file"), rates)
    if modality == "audio":
        return estimate_audio_seconds(content) * _AUDIO_TOKENS_PER_S
    return len(content) / (_VIDEO_BYTES_PER_TOKEN if modality == "video" else _OPAQUE_BYTES_PER_TOKEN)
