import json

import pytest
from pydantic import ValidationError

import modelport as mp
from tests.support.calls import CALL_FUNCTIONS, ScriptedTransport, call_sync, encode_sse, make_custom_layer
from tests.support.streams.cohere_chat import SAMPLE_USAGE, encode_reply, make_event, validate_request

DECLARED_TOOLS = [
    mp.Tool(name, "A tool.", {"type": "object", "properties": {}}) for name in ("read", "write")
]
MESSAGE_START_EVENT = {"type": "message-start"}
READ_CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
DOCUMENT_CITATION = {"start": 0, "end": 1, "text": "A", "sources": [{"type": "document", "id": "d"}]}


def call_model(body, call_client=call_sync):
    return call_client(
        make_custom_layer("cohere-chat", ScriptedTransport(body)),
        mp.Request("Hi", tools=DECLARED_TOOLS, retries=0),
    )


def decode_reply(body):
    return mp.unwrap(call_model(body)[1])


def make_message_end_event(finish_reason, **fields):
    return {"type": "message-end", "delta": {"finish_reason": finish_reason, **fields}}


def encode_validated_request(messages="Hi", **fields):
    """Return the body, validated against the SDK's types, and the `rule` of each `Change`."""
    model_config = {"temperature": True, "modalities": {"input": ["text", "image"], "output": ["text"]}}
    with mp.LLM(make_custom_layer("cohere-chat", model_config=model_config)) as llm:
        http_request = mp.unwrap(llm.prepare(mp.Request(messages, **fields)))
    assert http_request.url.endswith("/v1/chat")
    body = json.loads(http_request.body)
    validate_request(body)
    return body, [change.rule for change in http_request.changes]


def replay_message(message):
    next_messages = [mp.tool_result(call.id, "Done.") for call in message.tool_calls] or [mp.user("More.")]
    return encode_validated_request([mp.user("Hi"), message, *next_messages], tools=DECLARED_TOOLS)[0][
        "messages"
    ][1:-1]


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
def test_stream_decodes_reasoning_text_and_parallel_calls(call_client):
    calls = [("c1", "read", ['{"a"', ":1}"]), ("c2", "write", [])]
    events, result = call_model(
        b"".join(encode_reply(reasoning=["H", "m."], text=["Hé", "!"], calls=calls)), call_client
    )
    reply = mp.unwrap(result)
    assert (reply.reasoning, reply.text, reply.finish) == ("Hm.", "Hé!", "tool-calls")
    assert [(call.id, call.name, call.input) for call in reply.tool_calls] == [
        ("c1", "read", {"a": 1}),
        ("c2", "write", {}),
    ]
    assert reply.usage == mp.Usage(input=12, output=7, cache_read=2)
    assert [event.type for event in events[4:6]] == ["reasoning-end", "text-start"]


def test_json_response_decodes_to_same_reply_as_stream():
    content = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A"}]
    json_reply = decode_reply(
        {
            "message": {"content": content, "tool_calls": [READ_CALL]},
            "finish_reason": "TOOL_CALL",
            "usage": SAMPLE_USAGE,
        }
    )
    streamed_reply = decode_reply(
        b"".join(encode_reply(reasoning=["Hm."], text=["A"], calls=[("c1", "read", ["{}"])]))
    )
    assert (json_reply.message, json_reply.usage, json_reply.finish) == (
        streamed_reply.message,
        streamed_reply.usage,
        streamed_reply.finish,
    )


def test_tool_plan_and_thinking_are_replayed_in_separate_fields():
    reply = decode_reply(
        encode_sse(
            MESSAGE_START_EVENT,
            make_event("content-delta", content={"thinking": "Hm."}),
            make_event("tool-plan-delta", tool_plan="I will "),
            make_event("tool-plan-delta", tool_plan="read."),
            make_event("tool-call-start", tool_calls=READ_CALL),
            make_message_end_event("TOOL_CALL"),
        )
    )
    assert reply.reasoning == "Hm.I will read."
    thinking_blocks = [{"type": "thinking", "thinking": "Hm."}]
    assert replay_message(reply.message) == [
        {
            "role": "assistant",
            "content": thinking_blocks,
            "tool_plan": "I will read.",
            "tool_calls": [READ_CALL],
        }
    ]


def test_citations_are_replayed():
    text_event = make_event("content-delta", content={"text": "A"})
    reply = decode_reply(
        encode_sse(
            MESSAGE_START_EVENT,
            text_event,
            make_event("citation-start", citations=DOCUMENT_CITATION),
            make_message_end_event("COMPLETE"),
        )
    )
    content = [{"type": "text", "text": "A"}]
    assert replay_message(reply.message) == [
        {"role": "assistant", "content": content, "citations": [DOCUMENT_CITATION]}
    ]


def test_text_with_tool_calls_is_sent_in_separate_turn():
    turn = mp.assistant("Looking.", mp.ToolCall("c1", "read"))
    body, change_rules = encode_validated_request(
        [mp.user("Hi"), turn, mp.tool_result("c1", "Done.")], tools=DECLARED_TOOLS
    )
    assert "split-text-from-calls" in change_rules
    assert body["messages"][1:-1] == [
        {"role": "assistant", "content": [{"type": "text", "text": "Looking."}]},
        {"role": "assistant", "tool_calls": [READ_CALL]},
    ]


@pytest.mark.parametrize(
    ("finish_reason", "expected_finish"),
    [
        ("STOP_SEQUENCE", "stop"),
        ("MAX_TOKENS", "length"),
        ("ERROR_TOXIC", "content-filter"),
        ("NEW", "other"),
    ],
)
def test_cohere_finish_reason_maps_to_normalized_reason(finish_reason, expected_finish):
    assert (
        decode_reply(
            encode_sse(
                MESSAGE_START_EVENT,
                make_event("content-delta", content={"text": "A"}),
                make_message_end_event(finish_reason),
            )
        ).finish
        == expected_finish
    )


def test_truncated_tool_call_is_invalid():
    call_start_event = make_event("tool-call-start", tool_calls={"id": "c1", "function": {"name": "read"}})
    reply = decode_reply(
        encode_sse(
            MESSAGE_START_EVENT,
            call_start_event,
            {"type": "tool-call-end", "index": 0},
            make_message_end_event("MAX_TOKENS"),
        )
    )
    assert reply.tool_calls[0].name == "invalid"


def test_unknown_events_and_malformed_fields_are_ignored():
    unknown_block = {"type": "picture", "url": "u"}
    reply = decode_reply(
        encode_sse(
            {**MESSAGE_START_EVENT, "id": 5, "delta": "x"},
            {"type": "debug", "delta": {"message": 3}, "index": {}},
            {"type": "ping"},
            make_event("content-start", content=unknown_block),
            make_event("content-delta", None, content=[{"text": "A", "thinking": None}]),
            make_message_end_event("COMPLETE", usage={"tokens": None, "billed_units": {"input_tokens": 3.0}}),
        )
    )
    assert (reply.text, reply.usage.input, reply.message.parts[0].block) == ("A", 3, unknown_block)


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (encode_sse(MESSAGE_START_EVENT, make_message_end_event("ERROR", error="It broke.")), "It broke."),
        (encode_sse(MESSAGE_START_EVENT, {"message": "It broke."}), "It broke."),
        ({"id": "1", "message": "It broke."}, "It broke."),
        ({"choices": []}, "not cohere-chat"),
        (encode_sse({"choices": []}, "[DONE]"), "no event of this protocol"),
        (
            encode_sse(MESSAGE_START_EVENT, make_event("content-delta", content={"text": 5})),
            "must be a str, got int",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_body_returns_api_error(body, expected_message):
    error = call_model(body)[1].failure()
    assert isinstance(error, mp.APIError)
    assert expected_message in str(error)


def test_settings_and_options_map_to_body_fields():
    options = {"thinking": {"tokenBudget": 500}, "stopSequences": ["END"], "seed": 1}
    body, change_rules = encode_validated_request(
        system="Be brief.", temperature=0.2, top_p=1, options=options
    )
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert body["thinking"] == {"type": "enabled", "token_budget": 500}
    assert (body["temperature"], body["p"], body["stop_sequences"], body["seed"]) == (0.2, 0.99, ["END"], 1)
    assert "clamp-sampling" in change_rules


@pytest.mark.parametrize(
    ("tool_choice", "expected_wire_choice", "expected_tool_count"),
    [("auto", None, 2), ("required", "REQUIRED", 2), ("none", "NONE", 2), ("write", "REQUIRED", 1)],
)
def test_named_tool_choice_sends_only_that_tool(tool_choice, expected_wire_choice, expected_tool_count):
    body, change_rules = encode_validated_request(tools=DECLARED_TOOLS, tool_choice=tool_choice)
    assert (body.get("tool_choice"), len(body["tools"])) == (expected_wire_choice, expected_tool_count)
    assert body["tools"][-1]["function"]["name"] == "write"
    assert ("narrow-tools" in change_rules) == (expected_tool_count == 1)


def test_image_is_sent_as_data_url():
    body, _ = encode_validated_request(mp.user("See", mp.File(b"IMG", "image/png")))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,SU1H"}}
    assert body["messages"][0]["content"] == [{"type": "text", "text": "See"}, image]


def test_sdk_validation_rejects_unknown_keys():
    with pytest.raises(ValidationError, match="extra"):
        validate_request(
            {"model": "m", "stream": True, "messages": [{"role": "user", "content": "A", "x": 1}]}
        )
