"""Reply formats of open-weight models and config options of their gateways, tested through the client."""

import json

import httpx
import pytest

import modelport as mp

FIND_TOOL = mp.Tool("find", "Find records.", {"type": "object"})


def create_client(*deltas, model_id="qwen3", options=None, **provider_fields):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    sse_text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    transport = httpx.MockTransport(lambda _: httpx.Response(200, text=sse_text))
    options = {"baseURL": "http://127.0.0.1:9/v1", **(options or {})}
    config = {"provider": {"custom": {"options": options, "models": {model_id: {}}, **provider_fields}}}
    return mp.LLM(mp.layers.isolated(config, transport=transport), model=f"custom/{model_id}")


@pytest.mark.parametrize(
    ("model_id", "tool_choice", "expected_call_count"),
    [("qwen3", None, 1), ("qwen3", "none", 0), ("gpt-4o", None, 0)],
)
def test_tool_markup_is_parsed_only_for_open_model_with_tools_enabled(
    model_id, tool_choice, expected_call_count
):
    llm = create_client({"content": '<tool_call>{"name": "find"}</tool_call>'}, model_id=model_id)
    reply = mp.unwrap(llm.generate(mp.Request("Find.", tools=[FIND_TOOL], tool_choice=tool_choice)))
    assert len(reply.tool_calls) == expected_call_count
    assert [change.rule for change in reply.changes].count("markup-tool-call") == expected_call_count


def test_extra_body_is_sent_and_api_name_is_ignored_with_base_url():
    llm = create_client(options={"extraBody": {"provider": {"zdr": True}}}, api="openai")
    assert json.loads(mp.unwrap(llm.prepare("Hi")).body)["provider"] == {"zdr": True}


def test_tagged_reasoning_is_replayed_between_its_tags():
    llm = create_client({"content": "<think>Plan.</think>\n\nHi."})
    history = [mp.user("Hi"), mp.unwrap(llm.generate("Hi")).message, mp.user("Continue.")]
    messages = json.loads(mp.unwrap(llm.prepare(mp.Request(history))).body)["messages"]
    assert messages[1] == {"role": "assistant", "content": "<think>Plan.</think>\n\nHi."}


@pytest.mark.parametrize(
    "fragments",
    [
        ['{"a', '{"a": {"a', '{"a": {"a": 1}}'],
        ['{"a":', '{"a": {"a"', '{"a": {"a": 1}}'],
        ['{"a":', '{"a": 1}', "}"],
    ],
)
def test_cumulative_and_incremental_fragments_produce_same_arguments(fragments):
    functions = [{"name": "find"}, *({"arguments": fragment} for fragment in fragments)]
    llm = create_client(*({"tool_calls": [{"index": 0, "function": function}]} for function in functions))
    reply = mp.unwrap(llm.generate(mp.Request("Find.", tools=[FIND_TOOL])))
    assert [mp.thaw(call.input) for call in reply.tool_calls] == [{"a": {"a": 1}}]
