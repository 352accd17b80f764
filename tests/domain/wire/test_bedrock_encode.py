import json

import pytest
from botocore.exceptions import ParamValidationError

import modelport as mp
from modelport import File, Tool, ToolCall, assistant, user
from modelport.domain.messages import Native, Reasoning, Text
from modelport.domain.request import Settings
from modelport.domain.wire.bedrock_converse import CODEC
from modelport.domain.wire.codec import Exchange, ToolCallResult, WireCall
from modelport.domain.wire.dialect import Dialect
from tests.support.calls import get_request_body, make_custom_layer
from tests.support.exchanges import encode_request
from tests.support.streams.bedrock_converse import validate_request

USER_EXCHANGE = Exchange(None, (), (user("Hello"),))
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ_TOOL = Tool("read", "Read a file.", PATH_SCHEMA)
READ_TOOL_SPEC = {
    "toolSpec": {"name": "read", "description": "Read a file.", "inputSchema": {"json": PATH_SCHEMA}}
}
READ_CALLS = (ToolCall("a", "read", {"path": "x"}), ToolCall("b", "read"))
TOOL_RESULTS = (
    ToolCallResult(READ_CALLS[0], (Text("One"), File(b"abc", "image/png"))),
    ToolCallResult(READ_CALLS[1], (Text("No."),), True),
)
TOOL_EXCHANGE = Exchange(assistant(*READ_CALLS), TOOL_RESULTS)
CACHE_POINT = {"cachePoint": {"type": "default"}}


def encode_validated_request(*exchanges, **fields):
    body, change_rules = encode_request(CODEC, exchanges or [USER_EXCHANGE], **fields)
    validate_request(body)
    return body, change_rules


def make_user_exchange(*parts):
    return Exchange(None, (), (user(*parts),))


def make_pdf_file(name=None):
    return File(b"%PDF", "application/pdf", name)


def get_document_names(body):
    blocks = [block for turn in body["messages"] for block in turn["content"]]
    blocks = [
        nested_block
        for block in blocks
        for nested_block in block.get("toolResult", {}).get("content", [block])
    ]
    return [block["document"]["name"] for block in blocks if "document" in block]


def test_minimal_request_contains_only_messages():
    assert encode_validated_request() == (
        {"messages": [{"role": "user", "content": [{"text": "Hello"}]}]},
        [],
    )


def test_tool_results_and_user_text_share_one_turn():
    body, _ = encode_validated_request(
        USER_EXCHANGE,
        Exchange(assistant(*READ_CALLS), TOOL_RESULTS, (user("And"), user("then?"))),
        tools=[READ_TOOL],
    )
    image = {"image": {"format": "png", "source": {"bytes": "YWJj"}}}
    assert body["messages"][2]["content"] == [
        {"toolResult": {"toolUseId": "a", "content": [{"text": "One"}, image]}},
        {"toolResult": {"toolUseId": "b", "content": [{"text": "No."}], "status": "error"}},
        {"text": "And"},
        {"text": "then?"},
    ]


def test_tool_error_is_sent_as_text_when_status_is_unsupported():
    body, _ = encode_validated_request(
        USER_EXCHANGE, TOOL_EXCHANGE, tools=[READ_TOOL], dialect=Dialect(vendor="writer")
    )
    result = {"toolUseId": "b", "content": [{"text": "Error: No."}]}
    assert body["messages"][2]["content"][1] == {"toolResult": result}


def test_unsupported_assistant_blocks_are_dropped_and_reported():
    incomplete_server_call = Native(
        {"toolUse": {"toolUseId": "s", "name": "n", "type": "server_tool_use", "input": {}}}
    )
    turn = assistant(Reasoning("Hm"), Text(" ", {"citations": [{}]}), incomplete_server_call)
    body, change_rules = encode_validated_request(USER_EXCHANGE, Exchange(turn, (), (user("More"),)))
    assert body["messages"][1]["content"] == [{"text": "(no answer)"}]
    assert change_rules == [
        "drop-unsigned-reasoning",
        "drop-blank-text",
        "drop-unanswered-server-call",
        "fill-empty-turn",
    ]


def test_media_types_map_to_formats_and_unsupported_files_to_text():
    files = [File(b"abc", "audio/mpeg"), File("s3://bucket/v.mov", "video/quicktime")]
    body, change_rules = encode_validated_request(
        make_user_exchange(*files, File(b"abc", "video/x-msvideo", "a.avi"))
    )
    audio, video, placeholder = body["messages"][0]["content"]
    assert audio == {"audio": {"format": "mp3", "source": {"bytes": "YWJj"}}}
    assert video == {"video": {"format": "mov", "source": {"s3Location": {"uri": "s3://bucket/v.mov"}}}}
    assert "a.avi" in placeholder["text"]
    assert change_rules == ["note-unsupported-file"]


@pytest.mark.parametrize(
    ("file_name", "expected_name"),
    [
        ("Q3 [draft]", "Q3 [draft]"),
        ('../Résumé_v2  "x".pdf', "Resume v2 x pdf"),
        ("報告", "document"),
        ("a" * 300, "a" * 180),
    ],
)
def test_document_name_is_sanitized(file_name, expected_name):
    body, change_rules = encode_validated_request(make_user_exchange("Read.", make_pdf_file(file_name)))
    assert (get_document_names(body), change_rules) == (
        [expected_name],
        [] if file_name == expected_name else ["document-name"],
    )


def test_document_names_are_unique_and_stable_across_turns():
    call_with_document_input = ToolCall(
        "a", "read", {"document": {"format": "pdf", "name": "a", "tab": '\t"a"'}}
    )
    tool_exchange = Exchange(
        assistant(call_with_document_input),
        (ToolCallResult(call_with_document_input, (make_pdf_file("a"),)),),
        (user("And", make_pdf_file("A"), make_pdf_file()),),
    )
    first_exchange = make_user_exchange("Read.", make_pdf_file("a"), make_pdf_file("a (2)"), make_pdf_file())
    body, _ = encode_validated_request(first_exchange, tool_exchange, tools=[READ_TOOL])
    assert get_document_names(body) == ["a", "a (2)", "document", "a (3)", "A (4)", "document (2)"]
    assert body["messages"][0] == encode_validated_request(first_exchange)[0]["messages"][0]
    assert body["messages"][1]["content"][0]["toolUse"]["input"] == call_with_document_input.input


def test_caption_is_added_to_document_without_text():
    body, change_rules = encode_validated_request(make_user_exchange(make_pdf_file()))
    assert [next(iter(block)) for block in body["messages"][0]["content"]] == ["text", "document"]
    assert change_rules == ["caption-documents"]


@pytest.mark.parametrize(
    ("block_types", "expected_types"),
    [
        (["text", "image"], ["text", "image", "cachePoint"]),
        (["text", "document", "document"], ["text", "cachePoint", "document", "document"]),
        (["reasoningContent"], ["reasoningContent"]),
    ],
)
def test_cache_point_never_follows_document_or_reasoning(block_types, expected_types):
    turn = {"role": "user", "content": [{block_type: {}} for block_type in block_types]}
    CODEC.mark_turn(turn, Dialect())
    assert [next(iter(block)) for block in turn["content"]] == expected_types


def test_claude_request_has_cache_points_after_system_prompt_and_last_turns():
    layer = make_custom_layer("bedrock-converse", model_id="us.anthropic.claude-sonnet-4-6")
    body = get_request_body(layer, mp.Request([user("A"), assistant("B"), user("C")], system="Be brief."))
    validate_request(body)
    assert body["system"] == [{"text": "Be brief."}, CACHE_POINT]
    assert [turn["content"][-1] for turn in body["messages"]] == [{"text": "A"}, CACHE_POINT, CACHE_POINT]


@pytest.mark.parametrize(
    ("tool_choice", "expected_config"),
    [
        ("auto", {"tools": [READ_TOOL_SPEC]}),
        ("required", {"tools": [READ_TOOL_SPEC], "toolChoice": {"any": {}}}),
        ("read", {"tools": [READ_TOOL_SPEC], "toolChoice": {"tool": {"name": "read"}}}),
        ("none", None),
    ],
)
def test_tool_choice_maps_to_tool_config(tool_choice, expected_config):
    assert (
        encode_validated_request(tools=[READ_TOOL], tool_choice=tool_choice)[0].get("toolConfig")
        == expected_config
    )


def test_tool_choice_none_with_tool_history_sends_only_dummy_tool():
    body, change_rules = encode_validated_request(
        USER_EXCHANGE, TOOL_EXCHANGE, tools=[READ_TOOL], tool_choice="none"
    )
    assert [tool["toolSpec"]["name"] for tool in body["toolConfig"]["tools"]] == ["_noop"]
    assert change_rules == ["tool-choice-none", "add-dummy-tool"]


def test_settings_options_and_output_schema_map_to_body_fields():
    system_tool = {"systemTool": {"name": "nova_grounding"}}
    options = {
        "tools": [system_tool],
        "stopSequences": ["END"],
        "serviceTier": "flex",
        "anthropicBeta": ["beta"],
        "additionalModelRequestFields": {"new": 1},
        "performanceConfig": {"latency": "optimized"},
    }
    settings = Settings(0, 0.9, 40, 1000, options)
    tool_without_description = Tool("bare", " ", PATH_SCHEMA)
    body, _ = encode_validated_request(
        tools=[tool_without_description],
        settings=settings,
        output=PATH_SCHEMA,
        dialect=Dialect(vendor="anthropic"),
    )
    assert (
        json.loads(body.pop("outputConfig")["textFormat"]["structure"]["jsonSchema"]["schema"]) == PATH_SCHEMA
    )
    assert body == {
        "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
        "inferenceConfig": {"maxTokens": 1000, "temperature": 0, "topP": 0.9, "stopSequences": ["END"]},
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "bare", "inputSchema": {"json": PATH_SCHEMA}}}, system_tool]
        },
        "additionalModelRequestFields": {"top_k": 40, "anthropic_beta": ["beta"], "new": 1},
        "serviceTier": {"type": "flex"},
        "performanceConfig": {"latency": "optimized"},
    }


REASONING_EFFORT_CONFIG = {"type": "enabled", "maxReasoningEffort": "high"}
REASONING_BUDGET_CONFIG = {"type": "enabled", "budgetTokens": 16000}


@pytest.mark.parametrize(
    ("vendor", "reasoning_config", "expected_fields", "expected_rules"),
    [
        ("anthropic", REASONING_BUDGET_CONFIG, {"thinking": {"type": "enabled", "budget_tokens": 16000}}, []),
        ("anthropic", {"type": "enabled"}, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, []),
        ("anthropic", {"type": "disabled"}, {"thinking": {"type": "disabled"}}, []),
        ("anthropic", REASONING_EFFORT_CONFIG, {"output_config": {"effort": "high"}}, []),
        (
            "anthropic",
            {"type": "adaptive", "display": "summarized", "maxReasoningEffort": "max"},
            {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": "max"}},
            [],
        ),
        ("openai", REASONING_EFFORT_CONFIG, {"reasoning_effort": "high"}, []),
        ("openai", REASONING_BUDGET_CONFIG, None, ["drop-option"]),
        ("amazon", REASONING_EFFORT_CONFIG, {"reasoningConfig": REASONING_EFFORT_CONFIG}, []),
        ("amazon", "high", None, ["drop-option"]),
    ],
)
def test_reasoning_uses_vendor_specific_format(vendor, reasoning_config, expected_fields, expected_rules):
    settings = Settings(options={"reasoningConfig": reasoning_config})
    dialect = Dialect(vendor=vendor, effort_field="reasoning_effort" if vendor == "openai" else None)
    body, actual_rules = encode_validated_request(settings=settings, dialect=dialect)
    assert (body.get("additionalModelRequestFields"), actual_rules) == (expected_fields, expected_rules)


@pytest.mark.parametrize(
    ("vendor", "expected_fields", "expected_rules"),
    [("amazon", {"inferenceConfig": {"topK": 5}}, []), (None, None, ["drop-top-k"])],
)
def test_top_k_maps_to_vendor_field_or_is_reported(vendor, expected_fields, expected_rules):
    body, actual_rules = encode_validated_request(settings=Settings(top_k=5), dialect=Dialect(vendor=vendor))
    assert (body.get("additionalModelRequestFields"), actual_rules) == (expected_fields, expected_rules)


def test_arn_is_percent_encoded_as_single_path_segment():
    call = WireCall("arn:aws:bedrock:us-east-1:1:profile/a?b", Dialect(), (), (), (), None, Settings())
    assert CODEC.path(call) == "/model/arn%3Aaws%3Abedrock%3Aus-east-1%3A1%3Aprofile%2Fa%3Fb/converse-stream"


@pytest.mark.parametrize(
    "block",
    [
        {"txt": "a"},
        {"image": {"format": "heic", "source": {"bytes": "YWJj"}}},
        {"toolUse": {"toolUseId": "a b", "name": "read", "input": {}}},
    ],
)
def test_sdk_validation_rejects_invalid_body(block):
    with pytest.raises((ParamValidationError, AssertionError)):
        validate_request({"messages": [{"role": "user", "content": [block]}]})
