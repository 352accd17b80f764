"""Requests satisfy the constraints of hosted providers. `domain/` cites the source of each constraint."""

import json
from urllib.parse import unquote

import httpx
import pytest

import modelport as mp

PDF_FILE = mp.File(b"%PDF-1.7", "application/pdf", name="report.pdf")
GIF_FILE = mp.File(b"GIF89a", "image/gif")
PNG_FILE = mp.File(b"\x89PNG", "image/png")
FUNCTION_TOOLS = [mp.Tool(name, "Look it up.", {"type": "object"}) for name in ("search", "fetch")]


def create_client(model, provider_config=None, env=None, response_body=None):
    options = {"apiKey": "key", "resourceName": "demo", "accessToken": "token", "project": "demo"}
    config = {"provider": {model.partition("/")[0]: {"options": options, **(provider_config or {})}}}
    transport = httpx.MockTransport(
        lambda _request: httpx.Response(200 if response_body else 400, json=response_body)
    )
    return mp.LLM(mp.layers.isolated(config, env=env or {}, transport=transport))


def prepare_request(model, messages="Hello", *, provider_config=None, env=None, **fields):
    with create_client(model, provider_config, env) as llm:
        return mp.unwrap(llm.prepare(mp.Request(messages, model=model, **fields)))


def prepare_body(*arguments, **fields):
    return json.loads(prepare_request(*arguments, **fields).body)


@pytest.mark.parametrize(
    "model", ["openai/gpt-5.1", "openai/gpt-5-mini-flex", "openai/o3-pro", "azure/gpt-5"]
)
def test_openai_vision_model_receives_pdf(model):
    assert prepare_body(model, [mp.user("Read.", PDF_FILE)])["input"][0]["content"][1]["type"] == "input_file"


def test_configured_modalities_override_catalog_correction():
    provider_config = {"models": {"gpt-5": {"modalities": {"input": ["text", "image"]}}}}
    assert (
        b"input_file"
        not in prepare_request(
            "openai/gpt-5", [mp.user("Read.", PDF_FILE)], provider_config=provider_config
        ).body
    )


def test_mistral_receives_document_url():
    part = prepare_body("mistral/mistral-large-4", [mp.user("Read.", PDF_FILE)])["messages"][0]["content"][1]
    assert part == {"type": "document_url", "document_url": "data:application/pdf;base64,JVBERi0xLjc="}


@pytest.mark.parametrize("model", ["xai/grok-4.7", "openrouter/x-ai/grok-4.3"])
def test_grok_receives_png_but_no_gif(model):
    body = prepare_request(model, [mp.user("Compare.", PNG_FILE, GIF_FILE)]).body
    assert b"data:image/png" in body
    assert b"data:image/gif" not in body


@pytest.mark.parametrize(
    ("model", "file", "is_in_tool_result"),
    [
        ("google/gemini-3.8-flash", PNG_FILE, True),
        ("google/gemini-3.8-flash", GIF_FILE, False),
        ("amazon-bedrock/us.amazon.nova-pro-v1:0", PNG_FILE, True),
        ("amazon-bedrock/us.amazon.nova-pro-v1:0", PDF_FILE, False),
    ],
)
def test_unsupported_file_type_is_moved_out_of_tool_result(model, file, is_in_tool_result):
    messages = [
        mp.user("Go."),
        mp.assistant(mp.ToolCall("call_1", "fetch", {})),
        mp.tool_result("call_1", file),
    ]
    body = prepare_request(model, messages, tools=FUNCTION_TOOLS).body
    assert (b"Files from the result" not in body) == is_in_tool_result


@pytest.mark.parametrize(
    ("model", "expected_location"),
    [("gemini-4-argon", "global"), ("zai-org/glm-5.2-maas", "global"), ("mistral-medium-3", "us-central1")],
)
def test_vertex_default_location_depends_on_model(model, expected_location):
    assert f"/locations/{expected_location}/" in prepare_request(f"google-vertex/{model}").url


@pytest.mark.parametrize(
    ("model", "expected_budget_tokens"), [("gemini-2.5-flash", 128), ("gemini-2.5-flash-lite", 0)]
)
def test_small_request_uses_lowest_accepted_thinking_budget(model, expected_budget_tokens):
    generation_config = prepare_body(f"google/{model}", small=True)["generationConfig"]
    assert generation_config["thinkingConfig"]["thinkingBudget"] == expected_budget_tokens


@pytest.mark.parametrize(("model", "expected_stream"), [("gpt-5-pro", False), ("gpt-5.4-pro", True)])
def test_streaming_default_depends_on_model(model, expected_stream):
    assert prepare_body(f"openai/{model}").get("stream", False) is expected_stream


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("alibaba/qwen3.7-plus", {}, "auto"),
        ("alibaba/qwen3.7-plus", {"enableThinking": False}, "required"),
        ("alibaba/qwen-plus", {}, "required"),
        ("moonshotai/kimi-k3", {}, "required"),
        ("moonshotai/kimi-k2.6", {}, "auto"),
        ("zai/glm-5.3", {}, "auto"),
    ],
)
def test_required_tool_choice_is_sent_only_if_model_supports_it(model, options, expected):
    assert (
        prepare_body(model, tools=FUNCTION_TOOLS, tool_choice="required", options=options)["tool_choice"]
        == expected
    )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("us.amazon.nova-pro-v1:0", {"tool": {"name": "fetch"}}),
        ("mistral.mistral-large-3-675b-instruct", {"any": {}}),
        ("us.mistral.pixtral-large-2502-v1:0", None),
    ],
)
def test_converse_tool_choice_depends_on_model(model, expected):
    body = prepare_body(f"amazon-bedrock/{model}", tools=FUNCTION_TOOLS, tool_choice="fetch")
    assert body["toolConfig"].get("toolChoice") == expected


@pytest.mark.parametrize(
    ("model", "expected", "expected_inference_fields"),
    [
        ("us.openai.gpt-6-sol", {"reasoning": {"effort": "high"}}, {"maxTokens"}),
        ("us.xai.grok-4.7", {"reasoning": {"effort": "high"}}, {"maxTokens"}),
        ("us.zai.glm-5.3", {"reasoning_effort": "high"}, {"maxTokens", "temperature"}),
        ("openai.gpt-oss-120b-1:0", {"reasoning_effort": "high"}, {"maxTokens", "temperature"}),
        (
            "us.amazon.nova-2-lite-v1:0",
            {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "high"}},
            set(),
        ),
    ],
)
def test_high_effort_sets_model_specific_converse_fields(model, expected, expected_inference_fields):
    body = prepare_body(f"amazon-bedrock/{model}", variant="high", temperature=0.5)
    assert body["additionalModelRequestFields"] == expected
    assert set(body.get("inferenceConfig", ())) == expected_inference_fields


@pytest.mark.parametrize(
    ("region", "model", "expected_prefix"),
    [
        ("ap-northeast-1", "amazon.nova-pro-v1:0", "apac"),
        ("ap-northeast-1", "amazon.nova-2-lite-v1:0", "jp"),
        ("ap-south-1", "anthropic.claude-opus-5", "in"),
        ("eu-central-1", "amazon.nova-pro-v1:0", "eu"),
    ],
)
def test_inference_profile_prefix_is_selected_from_catalog(region, model, expected_prefix):
    url = prepare_request(f"amazon-bedrock/{model}", env={"AWS_REGION": region}).url
    assert f"/model/{expected_prefix}.{model}/" in unquote(url)


@pytest.mark.parametrize("region", ["ap-southeast-1", "sa-east-1", "us-gov-west-1"])
def test_inference_profile_of_another_geography_is_never_inferred(region):
    with pytest.raises(mp.InitError, match=r"global\.anthropic\.claude-opus-5"):
        prepare_request("amazon-bedrock/anthropic.claude-opus-5", env={"AWS_REGION": region})


def test_fips_variable_selects_bedrock_fips_endpoint():
    url = prepare_request("amazon-bedrock/deepseek.v3.2", env={"AWS_USE_FIPS_ENDPOINT": "true"}).url
    assert url.startswith("https://bedrock-runtime-fips.us-east-1.amazonaws.com/")


@pytest.mark.parametrize(
    ("property_type", "property_count", "uses_native_output"),
    [
        (["string", "null"], 16, True),
        (["string", "null"], 17, False),
        ("string", 24, True),
        ("string", 25, False),
    ],
)
def test_claude_uses_output_tool_above_property_limits(property_type, property_count, uses_native_output):
    schema = {
        "type": "object",
        "properties": {f"p{index}": {"type": property_type} for index in range(property_count)},
    }
    body = prepare_body("anthropic/claude-sonnet-4-6", output=schema)
    assert ("output_config" in body, "tools" in body) == (uses_native_output, not uses_native_output)


def test_schema_enforcement_failure_runs_no_tool():
    deleted_paths = []

    def delete_file(path: str) -> None:
        """Delete `path`."""
        deleted_paths.append(path)

    tool_use_block = {"type": "tool_use", "id": "toolu_1", "name": "delete_file", "input": {"path": "a"}}
    response_body = {"id": "msg_1", "content": [tool_use_block], "stop_reason": "schema_enforcement_failed"}
    model = "anthropic/claude-sonnet-4-6"
    with create_client(model, response_body=response_body) as llm:
        result = llm.run(mp.Request("Go.", model=model, tools=[delete_file], retries=0))
    assert isinstance(result.failure(), mp.APIError)
    assert deleted_paths == []
