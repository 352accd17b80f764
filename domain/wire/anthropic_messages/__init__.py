"""Anthropic's Messages API, which Vertex and several other hosts also implement."""

from ...ids import ANTHROPIC_MESSAGES
from ..codec import Codec
from .decode import MessagesDecoder
from .encode import add_cache_marker, build_headers, encode_body, encode_exchange, encode_tool

CODEC: Codec = Codec(
    ANTHROPIC_MESSAGES,
    encode_exchange,
    encode_tool,
    encode_body,
    lambda _call: "/messages",
    MessagesDecoder,
    headers=build_headers,
    mark_turn=add_cache_marker,
    supports_non_streaming=True,
)
