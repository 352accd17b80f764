import json
from pathlib import Path

import pytest

import modelport as mp
from modelport.domain.messages import invalidate_call

FORMAT_1_SAMPLE_PATH = Path(__file__).with_name("format-1.json")
SAMPLE_HISTORY = (
    mp.SystemMessage("Be brief."),
    mp.user(
        "Look: é",
        mp.File(b"\x89PNG", "image/png", "a.png"),
        mp.File("https://example.com/a.pdf", "application/pdf"),
    ),
    mp.AssistantMessage(
        [
            mp.Reasoning("Hm.", {"signature": "sig"}),
            mp.Native({"type": "compaction", "content": "So far."}),
            mp.Text("Reading.", {"citations": [{"url": "u"}]}),
            mp.ToolCall("c1", "read", {"path": "a.py", "lines": [1, 2.5, None]}, native={"caller": "x"}),
            invalidate_call(mp.ToolCall("c2", "rd", {"path": 1}), "No such tool."),
        ],
        mp.Origin("anthropic", "claude-sonnet-4-5", "anthropic-messages"),
        {"paused": True},
    ),
    mp.tool_result("c1", "print()"),
    mp.tool_result("c2", "No such tool.", is_error=True),
)


def test_format_1_sample_round_trips():
    assert mp.unwrap(mp.loads(FORMAT_1_SAMPLE_PATH.read_bytes())) == SAMPLE_HISTORY
    assert json.loads(mp.dumps(SAMPLE_HISTORY)) == json.loads(FORMAT_1_SAMPLE_PATH.read_bytes())


def test_file_with_bom_and_crlf_loads():
    text = "\ufeff" + FORMAT_1_SAMPLE_PATH.read_text("utf-8").replace("\n", "\r\n")
    assert mp.unwrap(mp.loads(text)) == mp.unwrap(mp.loads(text.encode())) == SAMPLE_HISTORY


@pytest.mark.parametrize(
    ("original_text", "corrupt_text", "expected_cause"),
    [
        ('"format":1', '"format":2', "Upgrade modelport"),
        ('"format":1', '"format":"1"', "corrupt"),
        ("modelport-history", "other", "from_openai"),
        ('"role":"user"', '"role":"robot"', "message 2"),
        ('"type":"reasoning"', '"type":"novel"', "message 3"),
        ('"call_id":"c1"', '"call_id":1', "message 4"),
        ('"is_error":true', '"is_error":"no"', "message 5"),
        ('"name":"a.png"', '"nome":"a.png"', "nome"),
        ('"base64":"iV', '"base64":"!V', "message 2"),
        ('"call_id":"c1",', "", "message 4: 'call_id' is missing"),
        ('"call_id":"c1"', '"call_id":null', "message 4: expected str, got NoneType"),
        ('"role":"user"', '"role":["user"]', "message 2"),
        ('"role":"user"', '"role":"user","text":"Hi"', "message 2: UserMessage has no field text"),
        ("}]}", "", "not JSON"),
    ],
)
def test_corrupt_history_error_includes_cause(original_text, corrupt_text, expected_cause):
    assert expected_cause in str(
        mp.loads(mp.dumps(SAMPLE_HISTORY).replace(original_text, corrupt_text)).failure()
    )


def test_invalid_utf8_is_rejected():
    assert "not UTF-8" in str(mp.loads(mp.dumps(SAMPLE_HISTORY).encode("latin-1")).failure())


OPENAI_MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Look."},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,UE5H"}},
        ],
    },
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"p":"a"}'}}
        ],
        "reasoning_content": "Hm.",
    },
    {"role": "tool", "tool_call_id": "c1", "content": "Done."},
]


def test_openai_dicts_round_trip():
    history = mp.unwrap(mp.from_openai(OPENAI_MESSAGES))
    assert history[1] == mp.user("Look.", mp.File(b"PNG", "image/png"))
    assert history[2] == mp.assistant(mp.Reasoning("Hm."), mp.ToolCall("c1", "read", {"p": "a"}))
    assert mp.to_openai(history) == OPENAI_MESSAGES


def test_sdk_messages_convert_and_malformed_arguments_are_marked_invalid():
    from openai.types.chat import ChatCompletionMessage

    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"p":'}}
    (message,) = mp.unwrap(mp.from_openai([ChatCompletionMessage(role="assistant", tool_calls=[call])]))
    assert (message.tool_calls[0].name, message.tool_calls[0].input["tool"]) == ("invalid", "read")


@pytest.mark.parametrize(
    ("message", "expected_cause"),
    [
        ("Hi", "expected a dict, got str"),
        ({"content": "Hi"}, "lacks 'role'"),
        ({"role": "user", "content": [{"type": "odd"}]}, "'odd'"),
    ],
)
def test_invalid_dict_error_includes_message_number_and_cause(message, expected_cause):
    error_message = str(mp.from_openai([OPENAI_MESSAGES[0], message]).failure())
    assert "Message 2" in error_message
    assert expected_cause in error_message


def test_wrong_argument_type_error_names_the_actual_type():
    assert "got NoneType" in str(mp.loads(None).failure())
    with pytest.raises(mp.InvalidRequest, match="got dict"):
        mp.to_openai([{"role": "user"}])
