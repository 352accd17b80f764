"""Cache breakpoints, search options and other Chat Completions input reach the provider or cause a change."""

import json

import pytest
from langchain_core.messages import HumanMessage, SystemMessage
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent, CachePoint, NativeOutput, Tool

import modelport as mp
from modelport.domain.chat_completions import parse_chat_request
from modelport.integrations.langchain import ChatModelport
from modelport.integrations.pydantic_ai import ModelportModel
from tests.support.any_provider import handle_any_request
from tests.support.calls import ScriptedTransport

CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"
BEDROCK_MODEL = "amazon-bedrock/us.anthropic.claude-sonnet-5"
CACHE_MARKER = {"type": "ephemeral", "ttl": "1h"}
CACHE_POINT = {"cachePoint": {"type": "default", "ttl": "1h"}}
QUESTION_PART = {"type": "text", "text": "Why?"}
USER_MESSAGE = {"role": "user", "content": "Why?"}
PDF_PART = {"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERi0xLjQ="}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
TEXT_FILE_PART = {"type": "file", "file": {"file_data": "data:text/plain;base64,SGk="}}
FUNCTION_TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
SEARCH_OPTIONS = {
    "search_context_size": "low",
    "user_location": {"type": "approximate", "approximate": {"city": "Oslo"}},
}


@pytest.fixture(scope="module")
def offline_llm():
    api_key_variables = (
        "ANTHROPIC_API_KEY",
        "OPENAI_API_KEY",
        "GEMINI_API_KEY",
        "OPENROUTER_API_KEY",
        "AWS_BEARER_TOKEN_BEDROCK",
    )
    env = {**dict.fromkeys(api_key_variables, "test-key-0123456789"), "AWS_REGION": "us-east-1"}
    with mp.LLM(mp.layers.isolated(env=env, transport=ScriptedTransport())) as llm:
        yield llm


@pytest.fixture
def prepare_body(offline_llm):
    """Return a function that returns the provider's body and the change rules for Chat parameters."""

    def prepare_chat_request(model, messages=(USER_MESSAGE,), **parameters):
        request = parse_chat_request({"model": model, "messages": messages, **parameters})
        http_request = mp.unwrap(offline_llm.prepare(request))
        return json.loads(http_request.body), [change.rule for change in http_request.changes]

    return prepare_chat_request


def add_cache_marker(fields):
    return {**fields, "cache_control": CACHE_MARKER}


def make_file_messages(file_part):
    return [{"role": "user", "content": [add_cache_marker(file_part), QUESTION_PART]}]


@pytest.mark.parametrize("model", [CLAUDE_MODEL_NAME, "openrouter/anthropic/claude-sonnet-4.5"])
@pytest.mark.parametrize("file_part", [PDF_PART, IMAGE_PART, TEXT_FILE_PART])
def test_file_breakpoint_is_sent(prepare_body, model, file_part):
    body, _ = prepare_body(model, make_file_messages(file_part))
    assert body["messages"][0]["content"][0]["cache_control"] == CACHE_MARKER


def test_bedrock_sends_image_breakpoint_and_reports_document_breakpoint(prepare_body):
    body, _ = prepare_body(BEDROCK_MODEL, make_file_messages(IMAGE_PART))
    assert body["messages"][0]["content"][1] == CACHE_POINT
    body, change_rules = prepare_body(BEDROCK_MODEL, make_file_messages(PDF_PART))
    document_block, text_block, _ = body["messages"][0]["content"]
    assert (document_block["document"].keys(), text_block) == ({"format", "source", "name"}, {"text": "Why?"})
    assert "cache-breakpoint" in change_rules


def test_file_breakpoint_round_trips():
    messages = [add_cache_marker({"role": "user", "content": [IMAGE_PART]})]
    history = mp.unwrap(mp.loads(mp.dumps(mp.unwrap(mp.from_openai(messages)))))
    assert mp.to_openai(history)[0]["content"] == [add_cache_marker(IMAGE_PART)]


def test_tool_breakpoint_is_sent_only_for_marked_declaration(prepare_body):
    for tool, expected_marker in ((FUNCTION_TOOL, None), (add_cache_marker(FUNCTION_TOOL), CACHE_MARKER)) * 2:
        body, _ = prepare_body(CLAUDE_MODEL_NAME, tools=[tool])
        assert body["tools"][0].get("cache_control") == expected_marker
    body, _ = prepare_body(BEDROCK_MODEL, tools=[add_cache_marker(FUNCTION_TOOL)])
    assert body["toolConfig"]["tools"][1] == CACHE_POINT


@pytest.mark.parametrize(
    "model", ["openai/gpt-5", "google/gemini-2.5-flash", "amazon-bedrock/us.amazon.nova-pro-v1:0"]
)
@pytest.mark.parametrize(
    "parameters", [{"tools": [add_cache_marker(FUNCTION_TOOL)]}, {"messages": make_file_messages(PDF_PART)}]
)
def test_unsupported_breakpoint_is_reported(prepare_body, model, parameters):
    body, change_rules = prepare_body(model, **parameters)
    assert "cache-breakpoint" in change_rules
    assert "1h" not in json.dumps(body)


def test_system_breakpoint_excludes_later_text(prepare_body):
    content = [
        add_cache_marker({"type": "text", "text": "Manual."}),
        {"type": "text", "text": "It is 12:00."},
    ]
    body, _ = prepare_body(CLAUDE_MODEL_NAME, [{"role": "system", "content": content}, USER_MESSAGE])
    assert body["system"][0] == content[0]
    assert body["system"][1]["text"] == "It is 12:00."


@pytest.mark.parametrize("is_call_marked", [False, True])
def test_tool_call_breakpoint_moves_to_result(prepare_body, is_call_marked):
    call = {"id": "call_1", "function": {"name": "look", "arguments": "{}"}}
    message = {"role": "assistant", "tool_calls": [add_cache_marker(call) if is_call_marked else call]}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Sun."}
    messages = [USER_MESSAGE, message if is_call_marked else add_cache_marker(message), result]
    body, _ = prepare_body(CLAUDE_MODEL_NAME, messages, tools=[FUNCTION_TOOL])
    assert body["messages"][2]["content"][0]["cache_control"] == CACHE_MARKER


def test_search_options_are_sent_or_reported(prepare_body):
    location = {"type": "approximate", "city": "Oslo"}
    body, _ = prepare_body("openai/gpt-5", web_search_options=SEARCH_OPTIONS)
    assert body["tools"] == [{"type": "web_search", "user_location": location, "search_context_size": "low"}]
    body, change_rules = prepare_body(CLAUDE_MODEL_NAME, web_search_options=SEARCH_OPTIONS)
    assert (body["tools"][0]["user_location"], change_rules.count("drop-tool-setting")) == (location, 1)
    _, change_rules = prepare_body("google/gemini-2.5-flash", web_search_options=SEARCH_OPTIONS)
    assert change_rules.count("drop-tool-setting") == 2


@pytest.mark.parametrize(
    "parameters",
    [
        {"web_search_options": True},
        {"web_search_options": {"filters": {}}},
        {"web_search_options": {"user_location": "Oslo"}},
        {"tools": [{**FUNCTION_TOOL, "cache_control": True}]},
    ],
)
def test_malformed_parameter_is_rejected(prepare_body, parameters):
    with pytest.raises(mp.InvalidRequest, match=r"`(web_search_options|cache_control)` must be"):
        prepare_body(CLAUDE_MODEL_NAME, **parameters)


@pytest.mark.parametrize(
    ("model", "effort", "expected_effort"),
    [("gpt-5", "minimal", "minimal"), ("gpt-5.1", "minimal", "low"), ("gpt-5", "xhigh", "high")],
)
def test_reasoning_effort_selects_nearest_level(prepare_body, model, effort, expected_effort):
    body, change_rules = prepare_body(f"openai/{model}", reasoning_effort=effort)
    assert body["reasoning"]["effort"] == expected_effort
    assert ("reasoning-level" in change_rules) == (effort != expected_effort)


def test_langchain_sends_breakpoints(start_provider):
    server, llm = start_provider(handle_any_request)
    tool = add_cache_marker({"name": "look", "description": "Look.", "input_schema": {"type": "object"}})
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0xLjQ="}
    document = add_cache_marker({"type": "document", "source": source, "title": "Manual"})
    messages = [
        SystemMessage("Be brief.", additional_kwargs=add_cache_marker({})),
        HumanMessage([document, QUESTION_PART]),
    ]
    ChatModelport(model=CLAUDE_MODEL_NAME, llm=llm).bind_tools([tool]).invoke(messages)
    body = server.requests[0].json
    assert body["tools"][0]["cache_control"] == body["system"][0]["cache_control"] == CACHE_MARKER
    assert body["messages"][0]["content"][0] == document


def test_pydantic_ai_sends_cache_point_after_file(start_provider):
    server, llm = start_provider(handle_any_request)
    prompt = [BinaryContent(b"%PDF-1.4", media_type="application/pdf"), CachePoint(ttl="1h"), "Why?"]
    Agent(ModelportModel(CLAUDE_MODEL_NAME, llm)).run_sync(prompt)
    assert server.requests[0].json["messages"][0]["content"][0]["cache_control"] == CACHE_MARKER


def test_pydantic_ai_sends_strict_flag_and_output_description(start_provider):
    class Location(BaseModel):
        city: str

    def get_weather(city: str) -> str:
        return "Sun."

    server, llm = start_provider(handle_any_request)
    output_type = NativeOutput(Location, description="Use the local spelling.")
    Agent(
        ModelportModel("gpt-5", llm), tools=[Tool(get_weather, strict=True)], output_type=output_type
    ).run_sync("Why?")
    body = server.requests[0].json
    assert body["tools"][0]["strict"] is True
    assert body["text"]["format"]["schema"]["description"] == "Use the local spelling."
