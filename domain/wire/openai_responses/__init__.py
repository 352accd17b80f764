"""OpenAI's Responses API, as OpenAI, Azure, xAI, Copilot, OpenRouter and local servers implement it."""

from typing import Final

from ...ids import OPENAI_RESPONSES
from ..codec import Codec
from .decode import ResponsesDecoder
from .encode import encode_body, encode_exchange, encode_tool

CODEC: Final[Codec] = Codec(
    name=OPENAI_RESPONSES,
    encode_exchange=encode_exchange,
    encode_tool=encode_tool,
    encode_body=encode_body,
    path=lambda _call: "/responses",
    decoder=ResponsesDecoder,
    supports_non_streaming=True,
)
