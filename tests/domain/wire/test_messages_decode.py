import pytest

import modelport as mp
from modelport.domain.wire.anthropic_messages import CODEC
from modelport.domain.wire.draft import Draft
from modelport.domain.wire.parser import ResponseParser
from tests.support.calls import ScriptedTransport, call_sync, encode_sse, get_request_body, make_custom_layer
from tests.support.streams.anthropic_messages import (
    MESSAGE_START_EVENT,
    REASONING_SIGNATURE,
    encode_frames,
    encode_reply,
)

MESSAGES_PROTOCOL = "anthropic-messages"
SEARCH_CALL_BLOCK = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}
SEARCH_QUERY_DELTAS = [{"type": "input_json_delta", "partial_json": '{"query":"x"}'}]
SEARCH_RESULT_BLOCK = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": [{"url": "u"}]}


def call_model(*chunks):
    request = mp.Request("Hi", tools=[mp.Tool("read", "Reads.", {"type": "object"})], retries=0)
    return call_sync(make_custom_layer(MESSAGES_PROTOCOL, ScriptedTransport(b"".join(chunks))), request)


def encode_messages(*history):
    request = mp.Request([mp.user("Hi"), *history], options={"cacheControl": {"type": "ephemeral"}})
    return get_request_body(make_custom_layer(MESSAGES_PROTOCOL), request)["messages"]


def test_signed_and_redacted_thinking_round_trip_in_order():
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "only-a-signature"},
        {"type": "redacted_thinking", "data": "secret"},
        {"type": "text", "text": "Yes."},
    ]
    message = mp.unwrap(call_model(*encode_frames([(block, []) for block in blocks]))[1]).message
    assert encode_messages(message, mp.user("More."))[1]["content"] == blocks


def test_server_search_emits_events_and_history_without_client_call():
    cited_text_deltas = [
        {"type": "citations_delta", "citation": {"url": "u"}},
        {"type": "text_delta", "text": "Found."},
    ]
    events, result = call_model(
        *encode_frames(
            [
                (SEARCH_CALL_BLOCK, SEARCH_QUERY_DELTAS),
                (SEARCH_RESULT_BLOCK, []),
                ({"type": "text", "text": ""}, cited_text_deltas),
            ]
        )
    )
    assert (result.unwrap().tool_calls, result.unwrap().finish) == ((), "stop")
    assert mp.ToolCall("srv_1", "web_search", {"query": "x"}, provider_executed=True) in events
    assert mp.ToolResult("srv_1", "web_search", [{"url": "u"}], provider_executed=True) in events
    assert encode_messages(result.unwrap().message, mp.user("More."))[1]["content"] == [
        {**SEARCH_CALL_BLOCK, "input": {"query": "x"}},
        SEARCH_RESULT_BLOCK,
        {"type": "text", "text": "Found.", "citations": [{"url": "u"}]},
    ]


def test_paused_turn_is_replayed_and_pending_search_is_dropped_after_user_message():
    message = mp.unwrap(
        call_model(
            *encode_frames(
                [({"type": "text", "text": "Wait."}, []), (SEARCH_CALL_BLOCK, SEARCH_QUERY_DELTAS)],
                "pause_turn",
            )
        )[1]
    ).message
    assert [block["type"] for block in encode_messages(message)[-1]["content"]] == ["text", "server_tool_use"]
    assert [block["type"] for block in encode_messages(message, mp.user("Stop."))[1]["content"]] == ["text"]


def test_thinking_truncated_before_signature_is_not_replayed():
    frames = encode_reply(reasoning=["Hm."], text=["Yes."])
    error = call_model(
        *frames[: next(index for index, frame in enumerate(frames) if REASONING_SIGNATURE.encode() in frame)]
    )[1].failure()
    assert (error.partial.reasoning, error.retryable) == ("Hm.", True)
    assert "thinking" not in str(encode_messages(*error.messages[1:], mp.user("Again.")))


def test_call_truncated_before_arguments_is_invalid():
    tool_use_block = {"type": "tool_use", "id": "t1", "name": "read", "input": {}}
    assert (
        mp.unwrap(call_model(*encode_frames([(tool_use_block, [])], "max_tokens"))[1]).tool_calls[0].name
        == "invalid"
    )
    assert (
        mp.unwrap(call_model(*encode_frames([(tool_use_block, [])], "tool_use"))[1]).tool_calls[0].name
        == "read"
    )


def test_cumulative_usage_is_replaced_and_cached_tokens_count_as_input():
    def decode_usage(initial_usage, final_usage):
        start_event = {
            **MESSAGE_START_EVENT,
            "message": {**MESSAGE_START_EVENT["message"], "usage": initial_usage},
        }
        end_event = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": final_usage}
        return mp.unwrap(
            call_model(
                encode_sse(start_event, end_event, {"type": "message_stop"}, include_event_names=True)
            )[1]
        ).usage

    initial_usage = {
        "input_tokens": 27,
        "cache_read_input_tokens": 100,
        "cache_creation_input_tokens": 3,
        "output_tokens": 1,
    }
    assert decode_usage(initial_usage, {**initial_usage, "output_tokens": 9}) == mp.Usage(130, 9, 0, 100, 3)
    assert decode_usage(initial_usage, {"input_tokens": 0, "output_tokens": 9}) == mp.Usage(130, 9, 0, 100, 3)


def test_unknown_events_and_blocks_do_not_fail_stream():
    unknown_block = (
        {"type": "compaction", "content": None},
        [{"type": "compaction_delta", "content": "So far."}],
    )
    frames = encode_frames(
        [unknown_block, ({"type": "text", "text": "Yes."}, [{"type": "novel_delta", "novel": 1}])]
    )
    message = mp.unwrap(
        call_model(
            frames[0],
            b"event: novel\ndata: plain\n\n",
            encode_sse({"type": "novel", "delta": 1}),
            *frames[1:],
        )[1]
    ).message
    assert message.parts == (mp.Native({"type": "compaction", "content": "So far."}), mp.Text("Yes."))


def test_pending_code_execution_reuses_container_until_user_message():
    code_call = {"type": "server_tool_use", "id": "srv_1", "name": "code_execution", "input": {}}
    caller = {"type": "code_execution_20250825", "tool_id": "srv_1"}
    tool_use = {"type": "tool_use", "id": "t1", "name": "read", "input": {}}
    complete_message = {
        "content": [code_call, {**tool_use, "caller": caller}],
        "stop_reason": "tool_use",
        "container": {"id": "c"},
    }
    message = mp.unwrap(
        call_model(encode_sse({"type": "message_start", "message": complete_message}))[1]
    ).message
    history = [mp.user("Hi"), message, mp.tool_result("t1", "Done.")]

    def build_body(*extra_messages, **options):
        request = mp.Request(
            [*history, *extra_messages], options={"cacheControl": {"type": "ephemeral"}, **options}
        )
        return get_request_body(make_custom_layer(MESSAGES_PROTOCOL), request)

    assert (build_body()["container"], build_body()["messages"][1]["content"]) == (
        "c",
        complete_message["content"],
    )
    assert build_body(container={"skills": []})["container"] == {"id": "c", "skills": []}
    next_turn_body = build_body(mp.user("Stop."))
    assert ("container" in next_turn_body, next_turn_body["messages"][1]["content"]) == (False, [tool_use])


@pytest.mark.parametrize(
    ("model_id", "expected_first_type"), [("kimi-k2.5", "thinking"), ("claude-sonnet-4-5", "text")]
)
def test_unsigned_thinking_is_replayed_to_non_signing_vendors(model_id, expected_first_type):
    blocks = [({"type": "thinking", "thinking": "Hm."}, []), ({"type": "text", "text": "Yes."}, [])]
    layer = make_custom_layer(
        MESSAGES_PROTOCOL, ScriptedTransport(b"".join(encode_frames(blocks))), model_id=model_id
    )
    history = [mp.user("Hi"), mp.unwrap(call_sync(layer)[1]).message, mp.user("More.")]
    assert get_request_body(layer, history)["messages"][1]["content"][0]["type"] == expected_first_type


def test_empty_delta_does_not_count_as_progress():
    empty_delta, text_delta = ({"type": "text_delta", "text": text} for text in ("", "a"))
    *start_frames, empty_delta_frame, text_delta_frame = encode_frames(
        [({"type": "text", "text": ""}, [empty_delta, text_delta])]
    )[:5]
    parser = ResponseParser(CODEC, Draft(), "text/event-stream")
    assert [
        parser.parse_chunk(chunk) for chunk in (b"".join(start_frames), empty_delta_frame, text_delta_frame)
    ] == [
        True,
        False,
        True,
    ]
