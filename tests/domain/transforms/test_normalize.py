import json

import pytest

import modelport as mp
from modelport.domain.wire.codec import BUILTIN_PROTOCOLS
from tests.support.calls import get_request_body, make_custom_layer

USER_MESSAGE, TOOL_CALL_MESSAGE = mp.user("Hi"), mp.assistant(mp.ToolCall("call_0", "read"))
TOOL_RESULT_MESSAGE = mp.tool_result("call_0", "Done.")
TEXT_ONLY_MODEL_CONFIG = {"modalities": {"input": ["text"], "output": ["text"]}}


def prepare_history(*history, **layer_arguments):
    prepared_request = mp.unwrap(mp.LLM(make_custom_layer(**layer_arguments)).prepare(history))
    return json.loads(prepared_request.body)["messages"], {change.rule for change in prepared_request.changes}


def format_roles(messages):
    return " ".join(message["role"] for message in messages)


@pytest.mark.parametrize(
    ("history", "expected_roles", "expected_rules"),
    [
        ([USER_MESSAGE, TOOL_CALL_MESSAGE, TOOL_RESULT_MESSAGE], "user assistant tool", set()),
        (
            [USER_MESSAGE, TOOL_CALL_MESSAGE, USER_MESSAGE],
            "user assistant tool user",
            {"answer-orphaned-call"},
        ),
        (
            [USER_MESSAGE, TOOL_CALL_MESSAGE, USER_MESSAGE, TOOL_RESULT_MESSAGE],
            "user assistant tool user",
            set(),
        ),
        ([TOOL_RESULT_MESSAGE, USER_MESSAGE], "user user", {"quote-stray-result"}),
        (
            [USER_MESSAGE, TOOL_CALL_MESSAGE, TOOL_RESULT_MESSAGE, TOOL_RESULT_MESSAGE],
            "user assistant tool user",
            {"quote-stray-result"},
        ),
        (
            [USER_MESSAGE, TOOL_CALL_MESSAGE, TOOL_RESULT_MESSAGE, TOOL_CALL_MESSAGE, TOOL_RESULT_MESSAGE],
            "user assistant tool assistant tool",
            {"fit-call-id"},
        ),
        ([TOOL_CALL_MESSAGE, TOOL_RESULT_MESSAGE], "user assistant tool", {"open-with-user"}),
        ([USER_MESSAGE, mp.assistant("Yes.")], "user assistant user", {"follow-with-user"}),
        (
            [USER_MESSAGE, mp.assistant("Yes."), TOOL_CALL_MESSAGE, TOOL_RESULT_MESSAGE],
            "user assistant tool",
            {"join-turns"},
        ),
        (
            [USER_MESSAGE, mp.assistant(" "), USER_MESSAGE],
            "user user",
            {"drop-blank-text", "drop-empty-message"},
        ),
        (
            [USER_MESSAGE, TOOL_CALL_MESSAGE, mp.tool_result("call_0")],
            "user assistant tool",
            {"fill-empty-result"},
        ),
        (
            [mp.SystemMessage("A"), USER_MESSAGE, mp.SystemMessage("B")],
            "system user user",
            {"quote-late-system"},
        ),
        ([mp.SystemMessage("A"), mp.SystemMessage("B")], "system user", {"quote-late-system"}),
        ([mp.user("cut \ud83d")], "user", {"replace-lone-surrogates"}),
    ],
)
def test_invalid_history_is_normalized_and_changes_are_reported(history, expected_roles, expected_rules):
    messages, change_rules = prepare_history(*history)
    assert (format_roles(messages), change_rules) == (expected_roles, expected_rules)


def test_mistral_ids_are_nine_characters_and_unique():
    call_message = mp.assistant(mp.ToolCall("call_1", "read"), mp.ToolCall("call_10", "read"))
    results = [mp.tool_result("call_10", "ten"), mp.tool_result("call_1", "one")]
    messages, _ = prepare_history(
        USER_MESSAGE, call_message, *results, USER_MESSAGE, model_id="mistral-large"
    )
    call_ids = [call["id"] for call in messages[1]["tool_calls"]]
    assert [len(call_id) for call_id in set(call_ids)] == [9, 9]
    assert [(message["tool_call_id"], message["content"]) for message in messages[2:4]] == [
        (call_ids[0], "one"),
        (call_ids[1], "ten"),
    ]
    assert format_roles(messages) == "user assistant tool tool assistant user"


def test_deepseek_request_has_reasoning_field_in_other_model_turns():
    other_model_message = mp.AssistantMessage(
        [mp.Reasoning("Theirs."), *TOOL_CALL_MESSAGE.parts], mp.Origin("a", "b", "openai-chat")
    )
    imported_message = mp.assistant(mp.Reasoning("Mine."), *TOOL_CALL_MESSAGE.parts)
    messages, _ = prepare_history(
        USER_MESSAGE,
        other_model_message,
        TOOL_RESULT_MESSAGE,
        imported_message,
        TOOL_RESULT_MESSAGE,
        model_id="deepseek-v4",
    )
    assert [messages[1]["reasoning_content"], messages[3]["reasoning_content"]] == ["", "Mine."]


@pytest.mark.parametrize(
    ("file", "expected_prefix"),
    [
        (
            mp.File(b"PNG", "image/png", "cat.png"),
            "ERROR: Cannot read cat.png: this model does not support image",
        ),
        (mp.File(b"", "image/png", "cat.png"), "ERROR: Cannot read cat.png: it is empty"),
        (mp.File(b"\xef\xbb\xbfa,b", "Text/CSV; charset=utf-8", "a.csv"), "The contents of a.csv:\na,b"),
    ],
)
def test_unsupported_file_is_replaced_with_text(file, expected_prefix):
    messages, change_rules = prepare_history(mp.user(file), model_config=TEXT_ONLY_MODEL_CONFIG)
    assert messages[0]["content"].startswith(expected_prefix)
    assert len(change_rules) == 1


DOCX_MEDIA_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
MULTIMODAL_MODEL_CONFIG = {"modalities": {"input": ["text", "image", "pdf", "audio"], "output": ["text"]}}


@pytest.mark.parametrize(
    ("file", "supporting_protocols"),
    [
        (mp.File(b"abc", "image/heic"), {"gemini"}),
        (mp.File(b"abc", "audio/wav"), {"gemini", "bedrock-converse", "openai-chat"}),
        (mp.File(b"abc", DOCX_MEDIA_TYPE), {"bedrock-converse"}),
        (mp.File("gs://b/a.png", "image/png"), {"gemini"}),
        (mp.File("S3://b/a.png", "image/png"), {"bedrock-converse"}),
        (mp.File("https://example.com/a.wav", "audio/wav"), {"gemini"}),
        (mp.File("https://example.com/a.png", "image/png"), set(BUILTIN_PROTOCOLS) - {"bedrock-converse"}),
    ],
)
def test_file_is_sent_only_to_protocols_supporting_its_type_and_url(file, supporting_protocols):
    def is_replaced_by_text(protocol):
        layer = make_custom_layer(protocol, model_config=MULTIMODAL_MODEL_CONFIG)
        return "Cannot read" in str(get_request_body(layer, [mp.user("Look.", file)]))

    assert {
        protocol for protocol in BUILTIN_PROTOCOLS if not is_replaced_by_text(protocol)
    } == supporting_protocols


def test_image_type_is_detected_from_bytes():
    messages, change_rules = prepare_history(mp.user(mp.File(b"\x89PNG", "image/jpeg")))
    assert messages[0]["content"][0]["image_url"]["url"] == "data:image/png;base64,iVBORw=="
    assert change_rules == {"fix-image-type"}


def test_tool_history_is_converted_to_text_for_model_without_tools():
    call_message = mp.assistant("Reading.", mp.ToolCall("call_0", "read", {"p": "a"}))
    messages, change_rules = prepare_history(
        USER_MESSAGE, call_message, TOOL_RESULT_MESSAGE, model_config={"tool_call": False}
    )
    assert messages[1:] == [
        {"role": "assistant", "content": 'Reading.\n[I called read with {"p":"a"}.]'},
        {"role": "user", "content": "The result of an earlier tool call:\n\nDone."},
    ]
    assert change_rules == {"quote-call", "quote-stray-result"}


@pytest.mark.parametrize(
    ("turns", "expected_text"),
    [
        ([mp.assistant("One.", " ", "Two.")], "One. Two."),
        ([mp.assistant("One.", "\n", "\n", "Two.")], "One.\n\nTwo."),
        ([mp.assistant("One."), mp.assistant("Two.")], "One.\n\nTwo."),
    ],
)
def test_normalization_preserves_text_separators(turns, expected_text):
    assert prepare_history(USER_MESSAGE, *turns, USER_MESSAGE)[0][1]["content"] == expected_text


def test_merged_assistant_turn_preserves_signatures():
    native_fields = {"reasoning_details": [{"data": "sig"}]}
    signed_message = mp.AssistantMessage(
        TOOL_CALL_MESSAGE.parts, mp.Origin("custom", "m", "openai-chat"), native_fields
    )
    assert prepare_history(USER_MESSAGE, signed_message, mp.assistant("Wait."), TOOL_RESULT_MESSAGE)[0][1][
        "reasoning_details"
    ] == [{"data": "sig"}]


@pytest.mark.parametrize(
    "build_record",
    [lambda: mp.tool_result(None, "x"), lambda: mp.ToolCall(1, "read"), lambda: mp.SystemMessage(["a"])],
)
def test_non_string_text_or_id_is_rejected_at_construction(build_record):
    with pytest.raises(mp.InvalidRequest, match="must be strings"):
        build_record()


def test_unsigned_call_has_skip_signature_for_gemini_3_over_chat():
    messages, change_rules = prepare_history(
        USER_MESSAGE, TOOL_CALL_MESSAGE, TOOL_RESULT_MESSAGE, model_id="gemini-3-pro"
    )
    expected_signature = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    assert (messages[1]["tool_calls"][0]["extra_content"], change_rules) == (
        expected_signature,
        {"waive-thought-signature"},
    )
