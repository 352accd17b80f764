"""Properties of the portable history, for one model of each dialect."""

import json
from functools import cache

from attrs import evolve
from hypothesis import assume, given, note, strategies as st

import modelport as mp
from modelport.domain.jsontext import repair_surrogates
from modelport.domain.transforms.normalize import group_messages, repair_group
from modelport.domain.wire.dialect import Dialect
from modelport.testing.strategies import histories, messages
from tests.support.calls import make_custom_layer
from tests.support.history_validation import (
    CACHE_MARKER_KEYS,
    assert_valid_history,
    get_history,
    iter_json_nodes,
)
from tests.support.protocols import STREAM_MODULES

DEFAULT_CALL_ID_PATTERN = r"[\w-]{1,64}"
CALL_ID_PATTERN_BY_MODEL = {
    ("anthropic-messages", "claude-sonnet-4-5"): DEFAULT_CALL_ID_PATTERN,
    ("anthropic-messages", "kimi-k2.5"): DEFAULT_CALL_ID_PATTERN,
    ("bedrock-converse", "us.anthropic.claude-sonnet-4-6"): DEFAULT_CALL_ID_PATTERN,
    ("bedrock-converse", "meta.llama4-scout"): DEFAULT_CALL_ID_PATTERN,
    ("bedrock-converse", "mistral.pixtral-large"): r"[A-Za-z0-9]{9}",
    ("gemini", "gemini-3-flash"): None,
    ("openai-responses", "gpt-5"): r".{1,64}",
    ("openai-chat", "gpt-4o"): r".{1,40}",
    ("openai-chat", "claude-sonnet-4-5"): r"[\w-]{1,40}",
    ("openai-chat", "mistral-large"): r"[A-Za-z0-9]{9}",
    ("openai-chat", "deepseek-v4"): r".{1,40}",
    ("openai-chat", "gemini-3-pro"): r".+",
    ("openai-chat", "gemma-3"): r".{1,40}",
    ("cohere-chat", "command-a"): r".+",
}
FOLLOW_UP_MESSAGE = mp.user("And now?")


def make_client(protocol_and_model):
    return mp.LLM(make_custom_layer(protocol_and_model[0], model_id=protocol_and_model[1]))


get_cached_client = cache(make_client)


def prepare_request(llm, history):
    result = llm.prepare(mp.Request(history, system=["One.", "Two.", "Three."]))
    assume(mp.is_successful(result) or "messages" not in str(result.failure()))
    return mp.unwrap(result)


@given(histories())
def test_any_history_satisfies_protocol_rules_and_preserves_text(history):
    for protocol_and_model in CALL_ID_PATTERN_BY_MODEL:
        note(protocol_and_model)
        http_request = prepare_request(get_cached_client(protocol_and_model), history)
        body = json.loads(http_request.body)
        assert_valid_history(body, CALL_ID_PATTERN_BY_MODEL[protocol_and_model])
        assert b"foreign-signature" not in http_request.body
        body_text = "\n".join(node for node in iter_json_nodes(body) if isinstance(node, str))
        for message in history:
            for part in getattr(message, "parts", ()):
                if isinstance(part, mp.Text) and part.text.strip():
                    assert repair_surrogates(part.text) in body_text


@given(histories())
def test_vendor_sdk_types_accept_any_history(history):
    for protocol_and_model in [("openai-chat", "gpt-4o"), ("anthropic-messages", "claude-sonnet-4-5")]:
        STREAM_MODULES[protocol_and_model[0]].validate_request(
            json.loads(prepare_request(get_cached_client(protocol_and_model), history).body)
        )


def strip_cache_markers(node):
    """Remove cache markers, and unwrap the list that a marked string becomes."""
    if isinstance(node, list):
        items = [
            strip_cache_markers(child)
            for child in node
            if not (isinstance(child, dict) and "cachePoint" in child)
        ]
        only_item = items[0] if len(items) == 1 and isinstance(items[0], dict) else {}
        return only_item["text"] if only_item.get("type") == "text" else items
    if isinstance(node, dict):
        return {
            key: strip_cache_markers(child) for key, child in node.items() if key not in CACHE_MARKER_KEYS
        }
    return node


@given(histories())
def test_new_turn_does_not_change_encoded_prefix(history):
    # In a history of only system messages, the last one is sent as the user turn, so the prefix changes.
    assume(not all(isinstance(message, mp.SystemMessage) for message in history))
    for protocol_and_model in CALL_ID_PATTERN_BY_MODEL:
        note(protocol_and_model)
        reply = mp.AssistantMessage(["Sure.", mp.ToolCall("call_0", "read")], mp.Origin("a", "b", "gemini"))
        original_items, extended_items = (
            strip_cache_markers(
                get_history(
                    json.loads(prepare_request(get_cached_client(protocol_and_model), messages_to_send).body)
                )
            )
            for messages_to_send in (
                history,
                [*history, reply, mp.tool_result("call_0", "Done."), FOLLOW_UP_MESSAGE],
            )
        )
        assert extended_items[: len(original_items)] == original_items


@given(histories(), st.lists(st.lists(messages(), max_size=3), max_size=3))
def test_client_cache_does_not_change_request(history, continuations):
    for protocol_and_model in CALL_ID_PATTERN_BY_MODEL:
        note(protocol_and_model)
        cached_client = make_client(protocol_and_model)
        for prefix_length in range(1, len(history)):
            cached_client.prepare(history[:prefix_length])
        for continuation in [[], *continuations]:
            assert prepare_request(cached_client, history + continuation) == prepare_request(
                make_client(protocol_and_model), history + continuation
            )


def normalize_history(history, dialect):
    groups, call_ids, normalized_messages = group_messages(history, 0, None, dialect), set(), []
    for group in groups:
        for exchange in repair_group(group, dialect, call_ids, is_last=group is groups[-1]):
            normalized_messages += [exchange.assistant] if exchange.assistant else []
            normalized_messages += [
                mp.ToolResultMessage(result.call.id, result.parts, result.is_error)
                for result in exchange.answers
            ]
            normalized_messages += exchange.users
    return normalized_messages, [change for group in groups for change in group.changes]


DIALECT_STRATEGY = st.builds(
    Dialect,
    id_format=st.sampled_from(["any", "word", "alnum9"]),
    modalities=st.frozensets(st.sampled_from(["image", "pdf", "audio"])),
    result_modalities=st.frozensets(st.just("image")),
    assistant_after_results=st.booleans(),
    merge_user_turns=st.booleans(),
)


@given(histories(), DIALECT_STRATEGY)
def test_normalization_is_idempotent(history, dialect):
    normalized_messages, _ = normalize_history([*history, FOLLOW_UP_MESSAGE], dialect)
    assert normalize_history(normalized_messages, dialect) == (normalized_messages, [])


@given(histories(), DIALECT_STRATEGY)
def test_history_changes_are_always_reported(history, dialect):
    input_messages = [
        evolve(message, origin=None) if message.role == "assistant" else message
        for message in [*history, FOLLOW_UP_MESSAGE]
    ]
    normalized_messages, changes = normalize_history(input_messages, dialect)
    assert changes or sorted(map(repr, normalized_messages)) == sorted(map(repr, input_messages))


@given(histories())
def test_stored_history_round_trips(history):
    history_json = mp.dumps(history)
    loaded_messages = mp.unwrap(mp.loads(history_json.encode()))
    assert loaded_messages == tuple(history)
    assert mp.dumps(loaded_messages) == history_json


@given(histories())
def test_openai_dicts_round_trip(history):
    message_dicts = mp.to_openai(history)
    assert [message["role"] for message in message_dicts] == [message.role for message in history]
    assert [message["role"] for message in mp.to_openai(mp.unwrap(mp.from_openai(message_dicts)))] == [
        message.role for message in history
    ]
