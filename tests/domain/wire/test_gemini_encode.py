import pytest
from attrs import evolve

from modelport import File, Tool, ToolCall, assistant, user
from modelport.domain.messages import Text
from modelport.domain.request import Settings
from modelport.domain.wire.codec import Exchange, ToolCallResult, WireCall
from modelport.domain.wire.dialect import Dialect
from modelport.domain.wire.gemini import CODEC
from tests.support.exchanges import encode_request
from tests.support.streams.gemini import validate_request

USER_EXCHANGE = Exchange(None, (), (user("Hello"),))
PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ_TOOL = Tool("read", "Read a file.", PATH_SCHEMA)
READ_CALLS = (ToolCall("a", "read", {"path": "x"}), ToolCall("b", "read"))
TOOL_RESULTS = (
    ToolCallResult(READ_CALLS[0], (Text("One"), Text("Two"))),
    ToolCallResult(READ_CALLS[1], (Text("No such file"),), True),
)


def encode_validated_request(*exchanges, **fields):
    body, change_rules = encode_request(CODEC, exchanges or [USER_EXCHANGE], **fields)
    validate_request(body)
    return body, change_rules


def test_minimal_request_contains_only_contents():
    assert encode_validated_request() == ({"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}, [])


def test_tool_results_share_one_turn_before_user_text():
    body, _ = encode_validated_request(
        USER_EXCHANGE, Exchange(assistant(*READ_CALLS), TOOL_RESULTS, (user("And"), user("then?")))
    )
    assert body["contents"][2:] == [
        {
            "role": "user",
            "parts": [
                {"functionResponse": {"name": "read", "response": {"output": "One\nTwo"}}},
                {"functionResponse": {"name": "read", "response": {"error": "No such file"}}},
            ],
        },
        {"role": "user", "parts": [{"text": "And"}, {"text": "then?"}]},
    ]


def test_only_gemini_issued_call_ids_are_sent():
    gemini_call = ToolCall("g1", "read", native={"id": "g1"})
    tool_results = (ToolCallResult(gemini_call, (Text("ok"),)), TOOL_RESULTS[0])
    _, call_turn, result_turn = encode_validated_request(
        USER_EXCHANGE, Exchange(assistant(gemini_call, READ_CALLS[0]), tool_results)
    )[0]["contents"]
    assert [part["functionCall"].get("id") for part in call_turn["parts"]] == ["g1", None]
    assert [part["functionResponse"].get("id") for part in result_turn["parts"]] == ["g1", None]


@pytest.mark.parametrize(
    ("sign_calls", "native_fields", "expected_signature", "expected_rules"),
    [
        (True, {}, "skip_thought_signature_validator", ["waive-thought-signature"]),
        (True, {"thoughtSignature": "AAAA"}, "AAAA", []),
        (False, {}, None, []),
    ],
)
def test_only_first_call_per_step_requires_signature(
    sign_calls, native_fields, expected_signature, expected_rules
):
    tool_exchange = Exchange(
        assistant("Reading.", evolve(READ_CALLS[0], native=native_fields), READ_CALLS[1]), TOOL_RESULTS
    )
    body, actual_rules = encode_validated_request(
        USER_EXCHANGE, tool_exchange, dialect=Dialect(sign_calls=sign_calls)
    )
    assert [part.get("thoughtSignature") for part in body["contents"][1]["parts"]] == [
        None,
        expected_signature,
        None,
    ]
    assert actual_rules == expected_rules


def test_files_are_sent_inline_or_by_url():
    video_file = File("gs://b/v.mp4", "video/mp4", native={"videoMetadata": {"fps": 2}})
    file_message = user(File(b"abc", "audio/wav"), video_file)
    body, change_rules = encode_validated_request(Exchange(None, (), (file_message,)))
    inline_part, url_part = body["contents"][0]["parts"]
    assert inline_part == {"inlineData": {"mimeType": "audio/wav", "data": "YWJj"}}
    assert url_part == {"fileData": {"mimeType": "video/mp4", "fileUri": "gs://b/v.mp4"}, **video_file.native}
    assert change_rules == []


def test_result_files_are_nested_in_function_response():
    parts = (Text("Shot."), File(b"abc", "image/png"))
    body, _ = encode_validated_request(
        USER_EXCHANGE, Exchange(assistant(READ_CALLS[0]), (ToolCallResult(READ_CALLS[0], parts),))
    )
    ((result,),) = (part.values() for part in body["contents"][2]["parts"])
    assert result["parts"] == [{"inlineData": {"mimeType": "image/png", "data": "YWJj"}}]
    assert result["response"] == {"output": "Shot."}


@pytest.mark.parametrize(
    ("tool_choice", "expected_config"),
    [
        ("auto", {"mode": "AUTO"}),
        ("none", {"mode": "NONE"}),
        ("required", {"mode": "ANY"}),
        ("read", {"mode": "ANY", "allowedFunctionNames": ["read"]}),
    ],
)
def test_tool_choice_maps_to_mode(tool_choice, expected_config):
    assert encode_validated_request(tools=[READ_TOOL], tool_choice=tool_choice)[0]["toolConfig"] == {
        "functionCallingConfig": expected_config
    }


def test_settings_options_and_output_schema_map_to_body_fields():
    options = {
        "thinkingConfig": {"includeThoughts": True, "thinkingLevel": "high"},
        "stopSequences": ["END"],
        "generationConfig": {"seed": 7},
        "cachedContent": "cachedContents/1",
        "includeServerSideToolInvocations": True,
        "tools": [{"googleSearch": {}}],
    }
    settings = Settings(0, 0.95, 64, 32000, options)
    body, _ = encode_validated_request(
        system=("A", "B"), tools=[READ_TOOL], tool_choice="auto", settings=settings, output=PATH_SCHEMA
    )
    declaration = {"name": "read", "description": "Read a file.", "parametersJsonSchema": PATH_SCHEMA}
    assert body == {
        "contents": [{"role": "user", "parts": [{"text": "Hello"}]}],
        "systemInstruction": {"parts": [{"text": "A"}, {"text": "B"}]},
        "tools": [{"functionDeclarations": [declaration]}, {"googleSearch": {}}],
        "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}, "includeServerSideToolInvocations": True},
        "cachedContent": "cachedContents/1",
        "generationConfig": {
            "maxOutputTokens": 32000,
            "temperature": 0,
            "topP": 0.95,
            "topK": 64,
            "seed": 7,
            "responseMimeType": "application/json",
            "responseJsonSchema": PATH_SCHEMA,
            "thinkingConfig": options["thinkingConfig"],
            "stopSequences": ["END"],
        },
    }


@pytest.mark.parametrize(
    ("model_id", "expected_prefix"),
    [
        ("gemini-2.5-flash", "/models/gemini-2.5-flash"),
        ("models/gemini-2.5-flash", "/models/gemini-2.5-flash"),
        ("tunedModels/mine", "/tunedModels/mine"),
        ("../files?x=1#y", "/models/..%2Ffiles%3Fx%3D1%23y"),
    ],
)
def test_model_id_is_percent_encoded_as_single_path_segment(model_id, expected_prefix):
    call = WireCall(model_id, Dialect(), (), (), (), None, Settings())
    assert CODEC.path(call) == f"{expected_prefix}:streamGenerateContent?alt=sse"


@pytest.mark.parametrize(
    "invalid_fields",
    [{"contents": [{"role": "user", "parts": [{"txt": "a"}]}]}, {"topK": 1}, {"tools": [{"x": {}}]}],
)
def test_sdk_validation_rejects_invalid_body(invalid_fields):
    with pytest.raises((ValueError, AssertionError)):
        validate_request({**encode_validated_request()[0], **invalid_fields})
