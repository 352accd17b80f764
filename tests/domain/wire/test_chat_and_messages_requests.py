import json

import pytest

import modelport as mp
from tests.support.calls import get_request_body, make_custom_layer
from tests.support.history_validation import count_cache_markers
from tests.support.protocols import STREAM_MODULES

STRICT_SCHEMA = {
    "type": "object",
    "properties": {"p": {"type": "string"}},
    "required": ["p"],
    "additionalProperties": False,
}
READ_TOOL = mp.Tool("read", "Reads.", STRICT_SCHEMA)
PNG_FILE, PDF_FILE = mp.File(b"PNG", "image/png"), mp.File(b"%PDF", "application/pdf", "a.pdf")
TOOL_HISTORY = [
    mp.user("Look.", PNG_FILE, PDF_FILE, mp.File("https://example.com/a.png", "image/png")),
    mp.assistant("Reading.", mp.ToolCall("c1", "read", {"p": "a"}), mp.ToolCall("c2", "read", {"p": "b"})),
    mp.tool_result("c1", "A picture.", PNG_FILE),
    mp.tool_result("c2", "No such file.", is_error=True),
    mp.user("So?"),
]
CLAUDE_LAYER = make_custom_layer("anthropic-messages", model_id="claude-sonnet-4-5")


@pytest.mark.parametrize("tool_choice", [None, "auto", "none", "required", "read"])
@pytest.mark.parametrize(
    ("protocol", "model_id"), [("openai-chat", "gpt-4o"), ("anthropic-messages", "claude-sonnet-4-5")]
)
def test_request_with_tools_and_files_matches_vendor_sdk_types(protocol, model_id, tool_choice):
    request = mp.Request(
        TOOL_HISTORY, system="Be brief.", tools=[READ_TOOL], tool_choice=tool_choice, max_output_tokens=50
    )
    STREAM_MODULES[protocol].validate_request(
        get_request_body(make_custom_layer(protocol, model_id=model_id), request)
    )


def test_chat_moves_result_image_to_user_turn_and_marks_tool_error():
    messages = get_request_body(make_custom_layer(), mp.Request(TOOL_HISTORY))["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "tool", "user", "user"]
    assert messages[3]["content"] == "Error: No such file."
    assert messages[4]["content"][1] == {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64,UE5H"},
    }


def test_chat_options_map_to_wire_names_and_unknown_options_pass_through():
    options = {"reasoningEffort": "low", "parallelToolCalls": False, "min_p": 0.1}
    body = get_request_body(make_custom_layer(), mp.Request("Hi", options=options))
    assert (body["reasoning_effort"], body["min_p"], "parallel_tool_calls" in body) == ("low", 0.1, False)


def test_messages_encodes_tool_results_first_in_single_user_turn():
    blocks = get_request_body(CLAUDE_LAYER, mp.Request(TOOL_HISTORY))["messages"][2]["content"]
    assert [block["type"] for block in blocks] == ["tool_result", "tool_result", "text"]
    assert (blocks[0]["content"][1]["source"]["data"], blocks[1]["is_error"]) == ("UE5H", True)


def test_four_cache_markers_are_sent_unless_caller_sets_them():
    three_system_request = mp.Request(
        [mp.SystemMessage("Two."), mp.SystemMessage("Three."), *TOOL_HISTORY], system="One."
    )
    assert count_cache_markers(get_request_body(CLAUDE_LAYER, three_system_request)) == 4
    caller_marked_body = get_request_body(
        CLAUDE_LAYER, mp.Request(TOOL_HISTORY, options={"cacheControl": {"type": "ephemeral", "ttl": "1h"}})
    )
    assert (count_cache_markers(caller_marked_body), caller_marked_body["cache_control"]["ttl"]) == (1, "1h")


def test_beta_headers_merge_and_other_caller_headers_override():
    layer = make_custom_layer("anthropic-messages", headers={"anthropic-beta": "a", "x-team": "config"})
    headers = {"Anthropic-Beta": "c, a", "X-Team": "mine"}
    request = mp.Request("Hi", options={"anthropicBeta": ["b"]}, headers=headers, session_id="s 1\n")
    http_request = mp.unwrap(mp.LLM(layer).prepare(request))
    assert (http_request.headers["anthropic-beta"], http_request.headers["x-team"]) == ("a,b,c", "mine")
    assert http_request.headers["x-session-id"] == "s%201%0A"


def test_thinking_is_disabled_in_tool_loop_started_by_other_model():
    def prepare_request(history):
        options = {"thinking": {"type": "enabled", "budgetTokens": 2000}}
        return mp.unwrap(mp.LLM(CLAUDE_LAYER).prepare(mp.Request(history, options=options)))

    assert json.loads(prepare_request(TOOL_HISTORY).body)["thinking"] == {
        "type": "enabled",
        "budget_tokens": 2000,
    }
    assert "thinking" not in json.loads(prepare_request(TOOL_HISTORY[:-1]).body)
    assert "pause-thinking" in [change.rule for change in prepare_request(TOOL_HISTORY[:-1]).changes]


SEARCH_TOOL = {"type": "web_search"}


@pytest.mark.parametrize("protocol", STREAM_MODULES)
@pytest.mark.parametrize("tools_option", [SEARCH_TOOL, [SEARCH_TOOL], (SEARCH_TOOL,)])
def test_tools_option_accepts_single_tool_or_sequence(protocol, tools_option):
    body = get_request_body(make_custom_layer(protocol), mp.Request("Hi", options={"tools": tools_option}))
    assert body.get("toolConfig", body)["tools"] == [SEARCH_TOOL]


def test_cache_marker_on_single_provider_tool_disables_automatic_markers():
    options = {"tools": {**SEARCH_TOOL, "cache_control": {"type": "ephemeral"}}}
    body = get_request_body(CLAUDE_LAYER, mp.Request(TOOL_HISTORY, system="Be brief.", options=options))
    assert json.dumps(body).count("cache_control") == 1
