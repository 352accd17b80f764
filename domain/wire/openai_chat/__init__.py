"""OpenAI's Chat Completions, and the many servers that implement a dialect of it."""

from ...ids import OPENAI_CHAT
from ..codec import Codec
from .decode import ChatDecoder
from .encode import add_cache_marker, encode_body, encode_exchange, encode_tool

CODEC: Codec = Codec(
    OPENAI_CHAT,
    encode_exchange,
    encode_tool,
    encode_body,
    lambda _call: "/chat/completions",
    ChatDecoder,
    mark_turn=add_cache_marker,
    supports_non_streaming=True,
)
