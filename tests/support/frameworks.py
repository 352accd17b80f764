"""Claude responses for the tests of agent frameworks."""

import json

from .server import STALL_STEP, respond_with_body, respond_with_chunks
from .streams import anthropic_messages

CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"
PNG_BYTES = b"\x89PNG\r\n\x1a\n" + bytes(16)
PDF_BYTES = b"%PDF-1.4\n%%EOF"
TEXT_FRAMES = anthropic_messages.encode_reply(text=["There are ", "7 bolts."])
TEXT_RESPONSE = respond_with_chunks(*TEXT_FRAMES)
STALLED_RESPONSE = respond_with_chunks(*TEXT_FRAMES[:4], STALL_STEP)


def get_stock(item: str) -> str:
    """Return the stock level of an item.

    Args:
        item: The name of the item.
    """
    return f"7 of {item}"


def respond_with_tool_call(name="get_stock", arguments=None, call_id="toolu_1"):
    text = json.dumps({"item": "bolt"} if arguments is None else arguments)
    calls = [(call_id, name, [text[:5], text[5:]])]
    return respond_with_chunks(*anthropic_messages.encode_reply(reasoning=["Check ", "it."], calls=calls))


def respond_with_error(status, message):
    body = {"type": "error", "error": {"type": "error", "message": message}}
    return respond_with_body(body, status)


def assert_tool_turn_was_replayed(exchange):
    """Assert that the request replays the reasoning, call and result of `respond_with_tool_call`."""
    _, assistant, result = exchange.json["messages"][:3]
    thinking, call = assistant["content"]
    assert (thinking["thinking"], thinking["signature"]) == (
        "Check it.",
        anthropic_messages.REASONING_SIGNATURE,
    )
    assert (call["name"], call["input"]) == ("get_stock", {"item": "bolt"})
    assert "7 of bolt" in json.dumps(result)
