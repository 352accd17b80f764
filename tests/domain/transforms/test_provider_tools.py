"""`WebSearch` and `CodeExecution` in each provider's request format."""

import json
import pickle

import pytest
from attrs import evolve, frozen

import modelport as mp
from modelport.testing import ScriptedModel

CLAUDE_MODEL_ID = "anthropic/claude-sonnet-4-5"
GPT_MODEL_ID = "openai/gpt-5"
GEMINI_2_MODEL_ID = "google/gemini-2.5-flash"
GEMINI_3_MODEL_ID = "google/gemini-3-flash-preview"
NOVA_MODEL_ID = "amazon-bedrock/us.amazon.nova-2-lite-v1:0"
WEB_SEARCH_TOOL = mp.WebSearch(allowed_domains=["python.org"], max_uses=3)
BLOCKLIST_WEB_SEARCH_TOOL = mp.WebSearch(blocked_domains="example.com")
CODE_EXECUTION_TOOL = mp.CodeExecution()
WEATHER_TOOL = mp.Tool("weather", "Returns the forecast.", {"type": "object"})
KEY_VARIABLE_PREFIXES = (
    "ANTHROPIC",
    "OPENAI",
    "GEMINI",
    "XAI",
    "GROQ",
    "OPENROUTER",
    "PERPLEXITY",
    "MISTRAL",
)
CREDENTIAL_ENV = {
    **{f"{name}_API_KEY": "test-key" for name in KEY_VARIABLE_PREFIXES},
    "AWS_BEARER_TOKEN_BEDROCK": "test-key",
    "AWS_REGION": "us-east-1",
}


@frozen
class CityOutput:
    city: str


@pytest.fixture(scope="module")
def llm():
    config = {"provider": {"perplexity": {"models": {"sonar": {"status": "active"}}}}}
    with mp.LLM(mp.layers.isolated(config=config, env=CREDENTIAL_ENV)) as client:
        yield client


def prepare_body(llm, model, tools, **request_fields):
    prepared_request = mp.unwrap(llm.prepare(mp.Request("Hi", model=model, tools=tools, **request_fields)))
    return json.loads(prepared_request.body), [change.rule for change in prepared_request.changes]


TOOL_FORMAT_CASES = [
    (
        CLAUDE_MODEL_ID,
        [WEB_SEARCH_TOOL, CODE_EXECUTION_TOOL],
        {
            "tools": [
                {
                    "type": "web_search_20250305",
                    "name": "web_search",
                    "allowed_domains": ["python.org"],
                    "max_uses": 3,
                },
                {"type": "code_execution_20250825", "name": "code_execution"},
            ]
        },
        0,
    ),
    (
        GPT_MODEL_ID,
        [WEB_SEARCH_TOOL],
        {
            "tools": [{"type": "web_search", "filters": {"allowed_domains": ["python.org"]}}],
            "max_tool_calls": 3,
        },
        0,
    ),
    (
        GPT_MODEL_ID,
        [CODE_EXECUTION_TOOL, mp.WebSearch(max_uses=1)],
        {
            "tools": [{"type": "code_interpreter", "container": {"type": "auto"}}, {"type": "web_search"}],
            "include": ["code_interpreter_call.outputs", "reasoning.encrypted_content"],
            "max_tool_calls": None,
        },
        1,
    ),
    (
        GEMINI_2_MODEL_ID,
        [WEB_SEARCH_TOOL, CODE_EXECUTION_TOOL],
        {"tools": [{"googleSearch": {}}, {"codeExecution": {}}], "toolConfig": None},
        2,
    ),
    (GEMINI_3_MODEL_ID, [CODE_EXECUTION_TOOL], {"toolConfig": {"includeServerSideToolInvocations": True}}, 0),
    (
        NOVA_MODEL_ID,
        [mp.WebSearch(), CODE_EXECUTION_TOOL],
        {
            "toolConfig": {
                "tools": [
                    {"systemTool": {"name": "nova_grounding"}},
                    {"systemTool": {"name": "nova_code_interpreter"}},
                ]
            }
        },
        0,
    ),
    (
        "openrouter/anthropic/claude-sonnet-4.5",
        [WEB_SEARCH_TOOL],
        {
            "tools": [
                {
                    "type": "openrouter:web_search",
                    "parameters": {"allowed_domains": ["python.org"], "max_uses": 3},
                }
            ]
        },
        0,
    ),
    (
        "xai/grok-4.3",
        [BLOCKLIST_WEB_SEARCH_TOOL, CODE_EXECUTION_TOOL],
        {
            "tools": [
                {"type": "web_search", "filters": {"excluded_domains": ["example.com"]}},
                {"type": "code_interpreter"},
            ]
        },
        0,
    ),
    (
        "groq/openai/gpt-oss-120b",
        [WEB_SEARCH_TOOL, CODE_EXECUTION_TOOL],
        {"tools": [{"type": "browser_search"}, {"type": "code_interpreter"}]},
        2,
    ),
    (
        "groq/groq/compound",
        [BLOCKLIST_WEB_SEARCH_TOOL, CODE_EXECUTION_TOOL],
        {
            "compound_custom": {"tools": {"enabled_tools": ["web_search", "code_interpreter"]}},
            "search_settings": {"exclude_domains": ["example.com"]},
        },
        0,
    ),
    (
        "perplexity/sonar",
        [BLOCKLIST_WEB_SEARCH_TOOL],
        {"search_domain_filter": ["-example.com"], "tools": None},
        0,
    ),
]


@pytest.mark.parametrize(("model", "tools", "expected", "dropped_count"), TOOL_FORMAT_CASES)
def test_tools_use_the_provider_format(llm, model, tools, expected, dropped_count):
    body, change_rules = prepare_body(llm, model, tools)
    assert {key: body.get(key) for key in expected} == expected
    assert change_rules.count("drop-tool-setting") == dropped_count


def test_chat_search_model_request_has_web_search_options():
    provider_config = {
        "options": {"baseURL": "http://127.0.0.1:1/v1", "apiKey": "k"},
        "models": {"gpt-5-search-api": {}},
    }
    with mp.LLM(mp.layers.isolated(config={"provider": {"proxy": provider_config}})) as client:
        assert prepare_body(client, "proxy/gpt-5-search-api", [mp.WebSearch()])[0]["web_search_options"] == {}


def test_claude_on_vertex_supports_only_web_search():
    scripted_model, model = ScriptedModel("Done."), "google-vertex-anthropic/claude-sonnet-4-5@20250929"
    with mp.LLM(scripted_model.layer()) as client:
        assert (
            mp.unwrap(client.generate(mp.Request("Hi", model=model, tools=[WEB_SEARCH_TOOL]))).text == "Done."
        )
        assert "CodeExecution()" in str(
            client.generate(mp.Request("Hi", model=model, tools=[CODE_EXECUTION_TOOL])).failure()
        )


@pytest.mark.parametrize(
    ("model", "tools", "request_fields", "expected_message"),
    [
        ("mistral/mistral-large-latest", [WEB_SEARCH_TOOL], {}, r"does not support WebSearch\(\)"),
        ("perplexity/sonar", [CODE_EXECUTION_TOOL], {}, r"does not support CodeExecution\(\)"),
        (GEMINI_2_MODEL_ID, [WEB_SEARCH_TOOL, WEATHER_TOOL], {}, "together with function tools"),
        (CLAUDE_MODEL_ID, [WEB_SEARCH_TOOL, mp.WebSearch()], {}, "Duplicate tool name"),
        (CLAUDE_MODEL_ID, [WEB_SEARCH_TOOL], {"tool_choice": "web_search"}, "Use 'required'"),
        (CLAUDE_MODEL_ID, [WEB_SEARCH_TOOL], {"permission": {"*": "ask"}}, "cannot be enforced"),
        (
            CLAUDE_MODEL_ID,
            [CODE_EXECUTION_TOOL],
            {"permission": {"code_execution": {"rm *": "deny"}}},
            "cannot be enforced",
        ),
        (CLAUDE_MODEL_ID, [mp.WebSearch], {}, r"WebSearch\(\)"),
    ],
)
def test_unsupported_provider_tool_request_is_rejected(llm, model, tools, request_fields, expected_message):
    with pytest.raises(mp.InvalidRequest, match=expected_message):
        prepare_body(llm, model, tools, **request_fields)


@pytest.mark.parametrize(
    "search_settings",
    [
        {"allowed_domains": ["https://python.org"]},
        {"blocked_domains": 3},
        {"allowed_domains": "a.org", "blocked_domains": "b.org"},
        {"max_uses": 0},
        {"max_uses": True},
    ],
)
def test_invalid_web_search_settings_are_rejected(search_settings):
    with pytest.raises(mp.InvalidRequest):
        mp.WebSearch(**search_settings)


@pytest.mark.parametrize(
    "request_fields",
    [{"permission": {"web_search": "deny"}}, {"tool_switches": {"web_*": False}}, {"tool_choice": "none"}],
)
def test_disabled_tool_is_omitted(llm, request_fields):
    body, _ = prepare_body(llm, CLAUDE_MODEL_ID, [WEB_SEARCH_TOOL, WEATHER_TOOL], **request_fields)
    assert [tool["name"] for tool in body["tools"]] == ["weather"]


def test_function_tools_and_option_tools_are_kept(llm):
    fetch_tool = {"type": "web_fetch_20250910", "name": "web_fetch"}
    permission = {"*": "ask", "web_search": "allow"}
    body, _ = prepare_body(
        llm,
        CLAUDE_MODEL_ID,
        [WEB_SEARCH_TOOL, WEATHER_TOOL],
        options={"tools": [fetch_tool]},
        permission=permission,
    )
    assert [tool["name"] for tool in body["tools"]] == ["weather", "web_search", "web_fetch"]


def test_toolset_cache_distinguishes_web_search_settings(llm):
    bodies = [prepare_body(llm, CLAUDE_MODEL_ID, [mp.WebSearch(max_uses=count)])[0] for count in (1, 2)]
    assert [body["tools"][0]["max_uses"] for body in bodies] == [1, 2]


def test_required_tool_choice_is_sent_or_change_is_reported(llm):
    assert (
        prepare_body(llm, GPT_MODEL_ID, [WEB_SEARCH_TOOL], tool_choice="required")[0]["tool_choice"]
        == "required"
    )
    assert (
        "forced-tool"
        in prepare_body(llm, GEMINI_3_MODEL_ID, [CODE_EXECUTION_TOOL], tool_choice="required")[1]
    )


def test_structured_output_does_not_disable_provider_tools(llm):
    body, _ = prepare_body(llm, GPT_MODEL_ID, [WEB_SEARCH_TOOL], output=CityOutput)
    assert body["text"]["format"]["type"] == "json_schema"
    body, _ = prepare_body(llm, GEMINI_2_MODEL_ID, [WEB_SEARCH_TOOL], output=CityOutput)
    assert body["tools"] == [{"googleSearch": {}}]
    assert "responseJsonSchema" not in body["generationConfig"]
    assert "city" in json.dumps(body["systemInstruction"])
    body, _ = prepare_body(llm, NOVA_MODEL_ID, [CODE_EXECUTION_TOOL], output=CityOutput)
    assert "tool" not in body["toolConfig"].get("toolChoice", {})


def test_scripted_model_accepts_both_tools():
    scripted_model = ScriptedModel("Done.")
    request = mp.Request("Hi", tools=[WEB_SEARCH_TOOL, CODE_EXECUTION_TOOL])
    with mp.LLM(scripted_model.layer()) as client:
        assert mp.unwrap(client.run(request)).reply.text == "Done."
    assert mp.estimate_tokens(request) > mp.estimate_tokens(mp.Request("Hi"))


def test_fallback_without_the_tool_is_skipped():
    scripted_model = ScriptedModel(mp.APIError("Overloaded.", status=503), "Done.")
    fallbacks = ["mistral/mistral-large-latest", GPT_MODEL_ID]
    with mp.LLM(scripted_model.layer()) as client:
        request = mp.Request(
            "Hi", model=CLAUDE_MODEL_ID, tools=[WEB_SEARCH_TOOL], fallbacks=fallbacks, retries=0
        )
        reply = mp.unwrap(client.generate(request))
    assert str(reply.model.ref) == GPT_MODEL_ID
    assert [attempt.sent for attempt in reply.tried] == [True, False]


def test_provider_tools_support_pickle_equality_and_repr():
    assert pickle.loads(pickle.dumps(WEB_SEARCH_TOOL)) == evolve(WEB_SEARCH_TOOL)
    assert repr(CODE_EXECUTION_TOOL) == "CodeExecution()"
