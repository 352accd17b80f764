"""Version 2 of Cohere's Chat API."""

from typing import Final

from ...ids import COHERE_CHAT
from ..codec import Codec
from .decode import CohereDecoder
from .encode import encode_body, encode_exchange, encode_tool

CODEC: Final[Codec] = Codec(
    name=COHERE_CHAT,
    encode_exchange=encode_exchange,
    encode_tool=encode_tool,
    encode_body=encode_body,
    path=lambda _call: "/chat",
    decoder=CohereDecoder,
    supports_non_streaming=True,
)
