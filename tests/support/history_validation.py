"""Parses a request body of any protocol into turns, and asserts the providers' constraints on them."""

import re

from attrs import define, field

CACHE_MARKER_KEYS = ("cache_control", "cachePoint", "copilot_cache_control")


@define
class Turn:
    role: str
    text_blocks: list = field(factory=list)
    call_ids: list = field(factory=list)
    result_call_ids: list = field(factory=list)


def iter_json_nodes(value):
    yield value
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from iter_json_nodes(child)


def count_cache_markers(body):
    return sum(
        name in node for node in iter_json_nodes(body) if isinstance(node, dict) for name in CACHE_MARKER_KEYS
    )


def get_history(body):
    items = body.get("messages") or body.get("contents") or body["input"]
    return [item for item in items if item.get("role") not in ("system", "developer")]


def _parse_turn(item):
    item_type = item.get("type")
    if item_type == "function_call":
        return Turn("assistant", call_ids=[item["call_id"]])
    if item_type == "function_call_output" or item.get("role") == "tool":
        return Turn("user", result_call_ids=[item.get("call_id") or item["tool_call_id"]])
    turn = Turn("user" if item["role"] == "user" else "assistant")
    turn.call_ids += [call["id"] for call in item.get("tool_calls", ())]
    content = item.get("content") or item.get("parts") or []
    assert content or turn.call_ids, "The message has no content and no tool calls."
    for block in [{"text": content}] if isinstance(content, str) else content:
        _add_block_to_turn(block, turn)
    return turn


def _add_block_to_turn(block, turn):
    result_call_id = block.get("tool_use_id") or block.get("toolResult", {}).get("toolUseId")
    if result_call_id := result_call_id or block.get("functionResponse", {}).get("name"):
        assert not turn.text_blocks, "Tool results must precede text in a message."
        turn.result_call_ids.append(result_call_id)
    elif block.get("type") == "tool_use" or "toolUse" in block or "functionCall" in block:
        turn.call_ids.append(
            block.get("id") or block.get("toolUse", {}).get("toolUseId") or block["functionCall"]["name"]
        )
    elif "text" in block:
        turn.text_blocks.append(block["text"])


def parse_turns(body):
    turns = []
    for turn in map(_parse_turn, get_history(body)):
        if turns and turns[-1].role == turn.role:
            assert not (turn.result_call_ids and turns[-1].text_blocks), (
                "Tool results must precede text in a turn."
            )
            for name in ("text_blocks", "call_ids", "result_call_ids"):
                getattr(turns[-1], name).extend(getattr(turn, name))
        else:
            turns.append(turn)
    return turns


def assert_valid_history(body, id_pattern):
    turns = parse_turns(body)
    assert (turns[0].role, turns[0].result_call_ids, turns[-1].role) == ("user", [], "user")
    assert [turn.call_ids for turn in turns[:-1]] == [turn.result_call_ids for turn in turns[1:]]
    assert all(text.strip() for turn in turns for text in turn.text_blocks)
    assert count_cache_markers(body) <= 4
    call_ids = [call_id for turn in turns for call_id in turn.call_ids]
    if id_pattern is not None:
        assert len(set(call_ids)) == len(call_ids)
        assert all(re.fullmatch(id_pattern, call_id, re.ASCII) for call_id in call_ids)
