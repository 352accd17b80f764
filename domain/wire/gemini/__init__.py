"""Google's `generateContent` protocol, as the Gemini API and Vertex AI implement it."""

from typing import Final

from ...ids import GEMINI_PROTOCOL
from ..codec import Codec
from .decode import GeminiDecoder
from .encode import build_path, encode_body, encode_exchange, encode_tool

CODEC: Final[Codec] = Codec(
    GEMINI_PROTOCOL,
    encode_exchange,
    encode_tool,
    encode_body,
    build_path,
    GeminiDecoder,
    supports_non_streaming=True,
)
