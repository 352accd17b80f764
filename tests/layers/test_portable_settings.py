"""`stop`, `seed`, `reasoning` and `cache` through the public client."""

import json

import httpx
import pytest

import modelport as mp
from tests.support.calls import ScriptedTransport, make_custom_layer

CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"
BEDROCK_MODEL_NAME = "amazon-bedrock/anthropic.claude-sonnet-5"
OPENROUTER_MODEL_NAME = "openrouter/anthropic/claude-sonnet-4.5"
GPT_MODEL_NAME = "openai/gpt-4.1"
GEMINI_MODEL_NAME = "google/gemini-2.5-flash"
API_KEY_ENV_PREFIXES = (
    "ANTHROPIC",
    "OPENAI",
    "GEMINI",
    "OPENROUTER",
    "MISTRAL",
    "AI_GATEWAY",
    "DEEPSEEK",
    "MOONSHOT",
    "DASHSCOPE",
    "ZHIPU",
)
CREDENTIAL_ENV = {f"{name}_API_KEY": "test-key" for name in API_KEY_ENV_PREFIXES} | {
    "AWS_BEARER_TOKEN_BEDROCK": "test-key"
}


def create_client(handler=lambda request: httpx.Response(404)):
    return mp.LLM(mp.layers.isolated(env=CREDENTIAL_ENV, transport=httpx.MockTransport(handler)))


def prepare_request(messages="Hello", model=CLAUDE_MODEL_NAME, **settings):
    with create_client() as llm:
        return mp.unwrap(llm.prepare(mp.Request(messages, model=model, **settings)))


def prepare_body(*arguments, **settings):
    return json.loads(prepare_request(*arguments, **settings).body)


def iter_response_chunks(deltas):
    item = {"type": "message", "id": "msg_1", "role": "assistant", "content": []}
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *(
            {"type": "response.output_text.delta", "output_index": 0, "item_id": "msg_1", "delta": delta}
            for delta in deltas
        ),
        {
            "type": "response.completed",
            "response": {"status": "completed", "usage": {"input_tokens": 9, "output_tokens": 9}},
        },
    ]
    for event in events:
        yield f"data: {json.dumps(event)}\n\n".encode()


@pytest.mark.parametrize(
    ("deltas", "expected", "has_cost"),
    [
        (["one E", "N", "D two", "three"], "one ", False),
        (["E", "ENDx"], "E", False),
        (["one EN", "d E"], "one ENd E", True),
    ],
)
def test_client_applies_stop_sequences_across_deltas(deltas, expected, has_cost):
    with (
        create_client(lambda request: httpx.Response(200, content=iter_response_chunks(deltas))) as llm,
        llm.stream(mp.Request("Count.", model=GPT_MODEL_NAME, stop="END")) as stream,
    ):
        events = list(stream)
        reply = mp.unwrap(stream.result())
    assert "".join(event.text for event in events if event.type == "text-delta") == reply.text == expected
    assert [event.type for event in events].count("text-end") == 1
    assert (reply.finish, reply.cost is not None) == ("stop", has_cost)


def test_stop_and_seed_map_to_protocol_specific_fields():
    assert prepare_body(options={"stop": "END"})["stop_sequences"] == ["END"]
    config = prepare_body(model=GEMINI_MODEL_NAME, stop=["END"], seed=0)["generationConfig"]
    assert (config["stopSequences"], config["seed"]) == (["END"], 0)
    assert prepare_body(model="mistral/mistral-large-latest", seed=7)["random_seed"] == 7


@pytest.mark.parametrize("model", [CLAUDE_MODEL_NAME, GPT_MODEL_NAME, BEDROCK_MODEL_NAME])
@pytest.mark.parametrize("option_name", ["seed", "frequency_penalty", "logit_bias", "n"])
def test_unsupported_standard_option_is_dropped_with_a_change(model, option_name):
    request = prepare_request(model=model, options={option_name: 1})
    assert option_name not in json.loads(request.body)
    assert any(option_name in change.detail for change in request.changes)


@pytest.mark.parametrize(
    "settings",
    [{"stop": [""]}, {"options": {"stop": [""]}}, {"reasoning": "huge"}, {"cache": "2h"}, {"seed": "7"}],
)
def test_invalid_setting_is_rejected(settings):
    with pytest.raises(mp.InvalidRequest):
        prepare_request(**settings)


def test_unsupported_reasoning_level_maps_to_nearest_level():
    assert prepare_body(model="openai/gpt-5", reasoning="max")["reasoning"]["effort"] == "high"
    assert prepare_body(model="openai/gpt-5", reasoning="none")["reasoning"]["effort"] == "minimal"
    assert "thinking" not in prepare_body(reasoning="none")
    assert "reasoning-level" in [
        change.rule for change in prepare_request(model=GPT_MODEL_NAME, reasoning="low").changes
    ]


@pytest.mark.parametrize("model", [CLAUDE_MODEL_NAME, BEDROCK_MODEL_NAME, OPENROUTER_MODEL_NAME])
def test_cache_markers_satisfy_count_limit_and_ttl_order(model):
    parts = [mp.Text(f"Part {index}.", cache="1h" if index == 3 else True) for index in range(5)]
    request = prepare_request([mp.user(*parts, "Why?")], model, system=mp.Text("Rules.", cache=True))
    assert request.body.count(b'"cache_control"') + request.body.count(b'"cachePoint"') == 4
    assert request.body.count(b'"ttl"') == request.body.count(b'"ttl":"1h"') == 3
    assert b"{}" not in request.body
    assert "cache-breakpoint" in [change.rule for change in request.changes]


def test_cache_setting_controls_only_automatic_markers():
    assert prepare_request(system="Rules.", cache="1h").body.count(b'"ttl":"1h"') == 2
    body = prepare_body(system=[mp.Text("Rules.", cache=True), "Today."], cache=False)
    assert [block.get("cache_control") for block in body["system"]] == [{"type": "ephemeral"}, None]
    assert "cache_control" not in json.dumps(body["messages"])


def test_breakpoints_round_trip_through_both_storage_formats():
    history = (mp.SystemMessage("Rules.", cache=True), mp.user(mp.Text("Manual.", cache="1h"), "Why?"))
    assert mp.unwrap(mp.loads(mp.dumps(history))) == history
    assert mp.unwrap(mp.from_openai(mp.to_openai(history))) == history


@pytest.mark.parametrize(
    "model", [CLAUDE_MODEL_NAME, BEDROCK_MODEL_NAME, OPENROUTER_MODEL_NAME, GPT_MODEL_NAME, GEMINI_MODEL_NAME]
)
def test_find_cache_break_reports_the_first_changed_item(model):
    history = [mp.user("One."), mp.assistant("Two."), mp.user("Three.")]
    previous_request = prepare_request(history, model, system="Rules.")
    extended_request = prepare_request(
        [*history, mp.assistant("Four."), mp.user("Five.")], model, system="Rules."
    )
    assert mp.find_cache_break(previous_request, extended_request) is None
    assert (
        mp.find_cache_break(previous_request, prepare_request(history, model, system="Other.")).section
        == "system"
    )
    cache_break = mp.find_cache_break(
        previous_request, prepare_request([*history[:2], mp.user("Six.")], model, system="Rules.")
    )
    assert (cache_break.section, cache_break.index) == ("messages", 2)


def test_cache_false_disables_gateway_automatic_caching():
    model = "vercel/anthropic/claude-sonnet-4.5"
    assert b"caching" in prepare_request(model=model).body
    assert b"caching" not in prepare_request(model=model, cache=False).body


@pytest.mark.parametrize(
    "parts",
    [
        [mp.Text("One.", {"signature": "foreign"}, cache=True), mp.Text("Two.")],
        [mp.Text("One.", cache=True), mp.Text(" "), mp.Text("Two.")],
        [mp.Text("One."), mp.Text(" ", cache=True), mp.Text("Two.")],
    ],
)
def test_breakpoint_is_preserved_when_assistant_message_is_adapted(parts):
    body = prepare_body([mp.user("Count."), mp.AssistantMessage(parts), mp.user("More.")], cache=False)
    assert ["cache_control" in block for block in body["messages"][1]["content"]] == [True, False]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("amazon-bedrock/us.amazon.nova-2-lite-v1:0", {"additionalModelRequestFields": None}),
        ("deepseek/deepseek-v4-pro", {"thinking": {"type": "disabled"}, "reasoning_effort": None}),
        ("moonshotai/kimi-k2.6", {"thinking": {"type": "disabled"}}),
        ("alibaba/qwen3.5-35b-a3b", {"enable_thinking": False}),
        ("zai/glm-4.7", {"thinking": {"type": "disabled"}}),
    ],
)
def test_reasoning_none_sets_model_specific_disable_field(model, expected):
    request = prepare_request(model=model, reasoning="none")
    assert {name: json.loads(request.body).get(name) for name in expected} == expected
    assert "reasoning-level" not in [change.rule for change in request.changes]


def test_request_with_rejected_explicit_reasoning_level_is_not_resent():
    requests = []

    def reject_effort(request):
        requests.append(request)
        return httpx.Response(400, json={"error": {"message": "Unsupported.", "param": "reasoning.effort"}})

    with create_client(reject_effort) as llm:
        error = llm.generate(mp.Request("Hello", model="openai/gpt-5", reasoning="low")).failure()
    assert (error.status, len(requests)) == (400, 1)


def test_client_side_stop_retains_citations_before_the_sequence():
    annotations = [
        {"type": "url_citation", "url": "https://a.example", "start_index": 0, "end_index": 4},
        {"type": "url_citation", "url": "https://b.example", "start_index": 9, "end_index": 13},
    ]
    content = [{"type": "output_text", "text": "fact END rest", "annotations": annotations}]
    body = {"status": "completed", "output": [{"type": "message", "content": content}]}
    with mp.LLM(make_custom_layer("openai-responses", ScriptedTransport(body))) as llm:
        reply = mp.unwrap(llm.generate(mp.Request("Go.", stop=["END"], stream=False)))
    assert [(citation.url, citation.text) for citation in reply.citations] == [("https://a.example", "fact")]
