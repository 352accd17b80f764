"""Amazon Bedrock's `ConverseStream` protocol."""

from typing import Final

from ...ids import BEDROCK_CONVERSE
from ..codec import Codec
from .decode import ConverseDecoder
from .encode import add_cache_marker, build_path, encode_body, encode_exchange, encode_tool
from .eventstream import EventStreamParser

CODEC: Final[Codec] = Codec(
    BEDROCK_CONVERSE,
    encode_exchange,
    encode_tool,
    encode_body,
    build_path,
    ConverseDecoder,
    framer=EventStreamParser,
    mark_turn=add_cache_marker,
    supports_non_streaming=True,
)
