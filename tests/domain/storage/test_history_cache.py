"""The history cache's invalidation and size limit, and the validation of `native` data."""

import gc
import weakref

import pytest

import modelport as mp
from modelport.domain.lru import LruCache
from modelport.domain.messages import Origin
from modelport.domain.wire import history_encoder
from tests.support.calls import make_custom_layer

PROTOCOL_IDS = [
    "openai-chat",
    "openai-responses",
    "anthropic-messages",
    "gemini",
    "bedrock-converse",
    "cohere-chat",
]
NATIVE_FIELD_NAMES = [
    *("item", "field", "signature", "data", "citations", "redactedContent", "annotations", "id", "type"),
    *("toolUse", "toolResult", "container", "paused", "reasoning_details", "content", "caller", "call_id"),
]


def prepare_body(llm, messages):
    return mp.unwrap(llm.prepare(mp.Request(messages))).body


@pytest.mark.parametrize("edited_arguments", [{"a": True, "b": 2}, {"a": 1.0, "b": 2}, {"b": 2, "a": 1}])
def test_equal_arguments_with_different_json_are_a_cache_miss(edited_arguments):
    history = [mp.user("Go."), None, mp.tool_result("1", "Set."), mp.assistant("Done."), mp.user("Thanks.")]
    with mp.LLM(make_custom_layer()) as llm, mp.LLM(make_custom_layer()) as uncached_llm:
        history[1] = mp.assistant(mp.ToolCall("1", "set", {"a": 1, "b": 2}))
        original_body = prepare_body(llm, history)
        history[1] = mp.assistant(mp.ToolCall("1", "set", edited_arguments))
        assert original_body != prepare_body(llm, history) == prepare_body(uncached_llm, history)


def test_cache_size_limit_includes_unsent_files(monkeypatch):
    monkeypatch.setattr(history_encoder, "_MAX_HISTORY_CACHE_BYTES", 250_000)
    weak_references = []
    with mp.LLM(make_custom_layer()) as llm:
        for _ in range(10):
            file = mp.File(bytes(100_000), "font/ttf")
            assert len(prepare_body(llm, [mp.user(file), mp.assistant("Noted."), mp.user("Go.")])) < 1000
            weak_references.append(weakref.ref(file))
        gc.collect()
        assert sum(reference() is not None for reference in weak_references) == 2


def test_oversized_value_evicts_the_previous_value_of_its_key():
    cache = LruCache(2, 10)
    cache.put_value("key", "old", 1)
    cache.put_value("key", "new", 11)
    assert cache.get_value("key") is None


@pytest.mark.parametrize("protocol", PROTOCOL_IDS)
@pytest.mark.parametrize("value", ["text", 1, None, [1], [{}], {"id": [1], "type": [1], "toolUseId": {}}])
def test_wrong_type_in_native_data_does_not_raise(protocol, value):
    origin = Origin("custom", "m", protocol)
    layer = make_custom_layer(protocol, model_id="claude-sonnet-4-5")
    with mp.LLM(layer) as llm:
        for native_fields in [{key: value} for key in NATIVE_FIELD_NAMES]:
            for part in [
                mp.Text("a", native_fields),
                mp.Reasoning("a", native_fields),
                mp.File(b"a", "image/png", native=native_fields),
                mp.ToolCall("1", "read", native=native_fields),
                mp.Native(native_fields),
                mp.Native({"type": "server_tool_use", **native_fields}),
            ]:
                message = mp.AssistantMessage([part, "b"], origin, native_fields)
                for next_messages in ([mp.user("Next.")], [mp.tool_result("1", "c")], []):
                    result = llm.prepare(mp.Request([mp.user("Go."), message, *next_messages]))
                    assert mp.is_successful(result) or isinstance(result.failure(), mp.InvalidRequest)
