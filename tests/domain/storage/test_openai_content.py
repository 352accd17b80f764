"""`from_openai` and `to_openai` preserve content or reject it."""

import pytest

import modelport as mp
from tests.support.calls import get_request_body, make_custom_layer


def import_message(**fields):
    return mp.unwrap(mp.from_openai([fields]))[0]


def import_part(part_type, **fields):
    return import_message(role="user", content=[{"type": part_type, part_type: fields}]).parts[0]


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_participant_name_is_prepended_to_text(role):
    assert import_message(role=role, name="reviewer", content="Yes.").text == "reviewer: Yes."


def test_tool_message_name_is_not_prepended_to_text():
    assert import_message(role="tool", name="read", tool_call_id="1", content="a") == mp.tool_result("1", "a")


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
    ],
)
def test_reasoning_is_read_from_each_field(fields):
    assert import_message(role="assistant", **fields).reasoning == "Hm."


def test_audio_reply_keeps_its_transcript_and_data():
    message = import_message(role="assistant", audio={"id": "a", "transcript": "Hi.", "data": "UklGRg=="})
    assert message == mp.assistant("Hi.", mp.File(b"RIFF", "audio/wav"))


def test_media_type_of_url_is_inferred_from_extension():
    assert import_part("image_url", url="https://files.test/a.png?v=1").media_type == "image/png"
    assert import_part("image_url", url="https://files.test/a.html").media_type == "image/jpeg"
    assert import_part("file", file_data="https://files.test/a.csv").media_type == "text/csv"


def test_url_safe_base64_is_decoded_completely():
    assert import_part("image_url", url="data:image/png;base64,-_-_\nAAAA").data == b"\xfb\xff\xbf\0\0\0"


@pytest.mark.parametrize(
    ("message", "expected_cause"),
    [
        (
            {"role": "system", "content": [{"type": "image_url", "image_url": "https://a.test/a"}]},
            "only text",
        ),
        ({"role": "user", "tool_calls": [{"id": "1"}]}, "`tool_calls`"),
        ({"role": "user", "content": [{"type": "file", "file": {"file_id": "file-1"}}]}, "`file_data`"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": "data:;base64,AA**AA"}]}, "valid"),
        ({"role": "assistant", "audio": {"id": "a"}}, "`transcript`"),
        ({"role": "assistant", "tool_calls": [{"id": "1", "type": "custom"}]}, "'custom'"),
    ],
)
def test_content_that_cannot_be_imported_is_rejected(message, expected_cause):
    assert expected_cause in str(mp.from_openai([message]).failure())


@pytest.mark.parametrize(
    "message",
    [
        mp.assistant("Here.", mp.File(b"PNG", "image/png")),
        mp.assistant("Here.", mp.File(b"ID3", "audio/mpeg")),
        mp.assistant(mp.ToolCall("1", "files.read", {"path": "a"})),
        mp.assistant(mp.Reasoning("Hm.")),
        mp.user("half \ud83d", mp.File(b"a,b", "text/csv", "a.csv")),
    ],
)
def test_round_trip_is_lossless(message):
    assert mp.unwrap(mp.from_openai(mp.to_openai([message]))) == (message,)


def test_unnamed_document_is_named_by_its_media_type():
    (message,) = mp.to_openai([mp.user(mp.File(b"a,b", "text/csv"))])
    assert message["content"][0]["file"]["filename"] == "document.csv"


def test_audio_url_is_rejected():
    with pytest.raises(mp.InvalidRequest, match="audio URL"):
        mp.to_openai([mp.user(mp.File("https://files.test/a.mp3", "audio/mpeg"))])


@pytest.mark.parametrize(
    ("protocol", "is_detail_sent"), [("openai-chat", True), ("openai-responses", True), ("gemini", False)]
)
def test_image_detail_is_sent_only_if_protocol_supports_it(protocol, is_detail_sent):
    image_url = {"url": "data:image/png;base64,UE5H", "detail": "low"}
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": image_url}]}]
    history = mp.unwrap(mp.from_openai(messages))
    assert mp.to_openai(history) == messages
    layer = make_custom_layer(
        protocol, model_config={"modalities": {"input": ["text", "image"], "output": ["text"]}}
    )
    body = repr(get_request_body(layer, mp.Request(history)))
    assert "UE5H" in body
    assert ("'detail': 'low'" in body) is is_detail_sent
