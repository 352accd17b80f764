import pytest

import modelport as mp
from tests.support.calls import (
    CALL_FUNCTIONS,
    ScriptedTransport,
    call_sync,
    get_request_body,
    make_custom_layer,
    make_stream_response,
)
from tests.support.streams import bedrock_converse as bedrock
from tests.support.streams.bedrock_converse import encode_block, encode_event, encode_final_events

DECLARED_TOOLS = [mp.Tool("read", "Read a file.", {"type": "object"})]
READ_TOOL_USE = {"toolUse": {"toolUseId": "a1", "name": "read"}}
DOCUMENT_CITATION = {
    "title": "Atlas",
    "location": {"documentPage": {"documentIndex": 0, "start": 1, "end": 2}},
}
SERVER_TOOL_USE = {"toolUseId": "s1", "name": "nova_code_interpreter", "type": "server_tool_use"}
SERVER_TOOL_RESULT = {"toolUseId": "s1", "status": "success", "type": "nova_code_interpreter_result"}


def call_model(response, call_client=call_sync):
    """Return the events and the result for `response`: a list of frames, or a dict for a JSON body."""
    if isinstance(response, list):
        response = make_stream_response(*response, headers={"content-type": bedrock.CONTENT_TYPE})
    return call_client(
        make_custom_layer("bedrock-converse", ScriptedTransport(response)),
        mp.Request("Hi", tools=DECLARED_TOOLS, retries=0),
    )


def decode_reply(response):
    return mp.unwrap(call_model(response)[1])


def make_json_body(*content, stop_reason="end_turn"):
    message = {"role": "assistant", "content": list(content)}
    return {
        "output": {"message": message},
        "stopReason": stop_reason,
        "usage": {"inputTokens": 12, "outputTokens": 5},
    }


def replay_message(reply, validate_body=bedrock.validate_request):
    """Return the blocks that replay the reply's message."""
    request = mp.Request([mp.user("Hi"), reply.message, mp.user("More")], tools=DECLARED_TOOLS)
    body = get_request_body(make_custom_layer("bedrock-converse"), request)
    validate_body(body)
    return [block for block in body["messages"][1]["content"] if "cachePoint" not in block]


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
def test_stream_decodes_reasoning_text_parallel_calls_and_trailing_usage(call_client):
    calls = [("a1", "read", ['{"path"', ':"x"}']), ("a2", "read", [""])]
    reply = mp.unwrap(
        call_model(bedrock.encode_reply(reasoning=["Hm", "m"], text=["A", "B"], calls=calls), call_client)[1]
    )
    assert (reply.reasoning, reply.text, reply.finish) == ("Hmm", "AB", "tool-calls")
    assert [(tool_call.id, tool_call.input) for tool_call in reply.tool_calls] == [
        ("a1", {"path": "x"}),
        ("a2", {}),
    ]
    assert reply.usage == mp.Usage(input=12, output=8)


CONTENT_BLOCKS = [
    {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "AAAABBBB"}}},
    {"reasoningContent": {"reasoningText": {"text": "", "signature": "CCCC"}}},
    {"reasoningContent": {"redactedContent": "YWJj"}},
    {"toolUse": {**SERVER_TOOL_USE, "input": {"snippet": "1+1"}}},
    {"toolResult": {**SERVER_TOOL_RESULT, "content": [{"json": {"stdOut": "2"}}]}},
    {"citationsContent": {"content": [{"text": "Two."}], "citations": [DOCUMENT_CITATION]}},
    {"citationsContent": {"citations": [DOCUMENT_CITATION]}},
    {"image": {"format": "png", "source": {"bytes": "YWJj"}}},
    {"toolUse": {**READ_TOOL_USE["toolUse"], "input": {"path": "x"}}},
]
CONTENT_BLOCK_FRAMES = [
    *encode_block(
        0,
        *(
            {"reasoningContent": delta}
            for delta in [{"text": "Hm"}, {"signature": "AAAA"}, {"signature": "BBBB"}]
        ),
    ),
    *encode_block(1, {"reasoningContent": {"signature": "CCCC"}}),
    *encode_block(2, *({"reasoningContent": {"redactedContent": fragment}} for fragment in ["YQ==", "YmM="])),
    *encode_block(3, {"toolUse": {"input": '{"snippet":"1+1"}'}}, start_fields={"toolUse": SERVER_TOOL_USE}),
    *encode_block(
        4, {"toolResult": [{"json": {"stdOut": "2"}}]}, start_fields={"toolResult": SERVER_TOOL_RESULT}
    ),
    *encode_block(5, {"citation": DOCUMENT_CITATION}, {"text": "Two."}),
    *encode_block(6, {"citation": DOCUMENT_CITATION}),
    *encode_block(
        7,
        *({"image": {"source": {"bytes": fragment}}} for fragment in ["YQ==", "YmM="]),
        start_fields={"image": {"format": "png"}},
    ),
    *encode_block(8, {"toolUse": {"input": '{"path":"x"}'}}, start_fields=READ_TOOL_USE),
    *encode_final_events("tool_use"),
]


def test_json_response_decodes_to_same_events_as_stream():
    events, result = call_model(make_json_body(*CONTENT_BLOCKS, stop_reason="tool_use"))
    streamed_events, streamed_result = call_model(CONTENT_BLOCK_FRAMES)
    assert events == streamed_events
    assert mp.unwrap(result).message == mp.unwrap(streamed_result).message


def test_all_block_types_round_trip():
    assert replay_message(decode_reply(CONTENT_BLOCK_FRAMES)) == CONTENT_BLOCKS


def test_provider_executed_tool_emits_events_without_client_call():
    events, result = call_model(CONTENT_BLOCK_FRAMES)
    call, provider_result, _ = (event for event in events if event.type in ("tool-call", "tool-result"))
    assert (call.name, call.input, call.provider_executed) == (
        SERVER_TOOL_USE["name"],
        {"snippet": "1+1"},
        True,
    )
    assert (provider_result.id, provider_result.name, provider_result.result) == (
        "s1",
        SERVER_TOOL_USE["name"],
        [{"json": {"stdOut": "2"}}],
    )
    assert [tool_call.id for tool_call in mp.unwrap(result).tool_calls] == ["a1"]


def test_unknown_block_type_round_trips():
    unknown_block = {"chart": {"kind": "bar", "data": "1,2"}}
    frames = encode_block(
        0, {"chart": {"data": "1,"}}, {"chart": {"data": "2"}}, start_fields={"chart": {"kind": "bar"}}
    )
    for response in (make_json_body(unknown_block), frames + encode_final_events()):
        assert replay_message(decode_reply(response), validate_body=bool) == [unknown_block]


def test_unknown_events_and_malformed_optional_fields_are_ignored():
    frames = [
        bedrock.encode_frame(bedrock.encode_header(":event-type", "new"), b"\xff not JSON"),
        encode_event("contentBlockStart", {"contentBlockIndex": 0, "start": {"type": "text"}}),
        encode_event("contentBlockDelta", {"contentBlockIndex": 0, "delta": None}),
        *encode_block(0, {"text": "a", "toolUse": None}, {"new": [1]}, {"text": "b", "new": 1}),
        *encode_block(1, start_fields={"new": {"a": 1}, **READ_TOOL_USE}),
        encode_event("metadata", {"usage": "n/a", "metrics": []}),
        encode_event("messageStop", {"stopReason": None, "additionalModelResponseFields": 3}),
    ]
    assert decode_reply(frames).message.parts == (mp.Text("ab"), mp.ToolCall("a1", "read"))


def test_cached_tokens_are_added_to_input():
    frames = encode_block(0, {"text": "a"}) + encode_final_events(
        cacheReadInputTokens=600, cacheWriteInputTokenCount=100
    )
    assert decode_reply(frames).usage == mp.Usage(input=712, output=5, cache_read=600, cache_write=100)


@pytest.mark.parametrize(
    ("stop_reason", "expected_finish"),
    [
        ("stop_sequence", "stop"),
        ("model_context_window_exceeded", "length"),
        ("guardrail_intervened", "content-filter"),
        ("malformed_tool_use", "error"),
        ("new_reason", "other"),
    ],
)
def test_stop_reason_maps_to_finish_reason(stop_reason, expected_finish):
    assert (
        decode_reply(encode_block(0, {"text": "a"}) + encode_final_events(stop_reason)).finish
        == expected_finish
    )


@pytest.mark.parametrize("arguments", ["", '{"cmd":"l'])
def test_truncated_tool_call_is_invalid(arguments):
    reply = decode_reply(
        encode_block(0, {"toolUse": {"input": arguments}}, start_fields=READ_TOOL_USE)
        + encode_final_events("max_tokens")
    )
    assert (reply.finish, [tool_call.name for tool_call in reply.tool_calls]) == ("length", ["invalid"])


def test_stream_truncated_in_usage_returns_complete_reply():
    reply = decode_reply(
        [*encode_block(0, {"text": "All"}), encode_final_events()[0], encode_final_events()[1][:-1]]
    )
    assert (reply.text, reply.finish, reply.cost) == ("All", "stop", None)


@pytest.mark.parametrize("trailing_bytes", [b"", encode_final_events()[1], encode_final_events()[0][:30]])
def test_truncated_stream_is_retryable_and_preserves_partial_text(trailing_bytes):
    error = call_model([*encode_block(0, {"text": "Half"}), trailing_bytes])[1].failure()
    assert (error.retryable, error.partial.text) == (True, "Half")


@pytest.mark.parametrize(
    ("exception_type", "message", "expected_kind", "is_retryable"),
    [
        ("throttlingException", "Too many tokens, please wait.", "api_error", True),
        ("modelStreamErrorException", "The model failed.", "api_error", True),
        ("validationException", "Malformed input.", "api_error", False),
        ("validationException", "Input is too long for requested model.", "context_overflow", False),
    ],
)
def test_exception_frame_is_classified_like_http_error(exception_type, message, expected_kind, is_retryable):
    error = call_model(
        [*encode_block(0, {"text": "a"}), encode_event(exception_type, {"message": message}, "exception")]
    )[1].failure()
    assert (error.kind, error.retryable) == (expected_kind, is_retryable)
    assert message in str(error)


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        ({"message": "No such model."}, "No such model."),
        ({"Output": {"__type": "com.amazon.coral.service#UnknownOperationException"}}, "UnknownOperation"),
        ({"choices": []}, "not bedrock-converse"),
        (encode_block(0, {"text": 5}) + encode_final_events(), "must be a str, got int"),
    ],
)
def test_http_200_without_reply_returns_typed_error(response, expected_message):
    assert expected_message in str(call_model(response)[1].failure())


def test_large_streamed_arguments_are_reassembled():
    frames = bedrock.encode_reply(calls=[("a1", "read", ['{"text":"', *["x" * 100] * 10_000, '"}'])])
    assert decode_reply([b"".join(frames)]).tool_calls[0].input == {"text": "x" * 1_000_000}
