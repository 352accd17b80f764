import base64
import json

import httpx
import pytest

import modelport as mp
from tests.support.calls import (
    CALL_FUNCTIONS,
    ScriptedTransport,
    call_sync,
    get_request_body,
    make_custom_layer,
)
from tests.support.streams import gemini
from tests.support.streams.gemini import encode_event, make_chunk

DECLARED_TOOLS = [mp.Tool("read", "Read a file.", {"type": "object"})]
STOP_CHUNK = make_chunk({"text": ""}, finishReason="STOP")


def encode_stream(*chunks):
    return b"".join(chunk if isinstance(chunk, bytes) else encode_event(chunk) for chunk in chunks)


def make_json_response(json_body):
    return httpx.Response(200, json=json_body)


def call_model(response, call_client=call_sync):
    return call_client(
        make_custom_layer("gemini", ScriptedTransport(response)),
        mp.Request("Hi", tools=DECLARED_TOOLS, retries=0),
    )


def decode_reply(*chunks):
    return mp.unwrap(call_model(encode_stream(*chunks))[1])


def replay_message(reply):
    """Return the parts that replay the reply's message."""
    body = get_request_body(
        make_custom_layer("gemini"), mp.Request([mp.user("Hi"), reply.message, mp.user("More")])
    )
    gemini.validate_request(body)
    return body["contents"][1]["parts"]


def make_call_chunk(**call_fields):
    return make_chunk({"functionCall": call_fields})


def make_partial_args_chunk(json_path, will_continue=True, **value_fields):
    return make_call_chunk(
        partialArgs=[{"jsonPath": json_path, **value_fields}],
        **({"willContinue": True} if will_continue else {}),
    )


CALL_START_CHUNK = make_call_chunk(name="read", willContinue=True)


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
def test_stream_decodes_reasoning_text_and_parallel_calls_in_order(call_client):
    calls = [("a1", "read", ['{"path":"x"}']), ("a2", "read", [])]
    events, result = call_model(
        b"".join(gemini.encode_reply(reasoning=["Hm", "m"], text=["A", "B"], calls=calls)), call_client
    )
    reply = mp.unwrap(result)
    assert (reply.reasoning, reply.text, reply.finish) == ("Hmm", "AB", "tool-calls")
    assert [(tool_call.id, tool_call.input) for tool_call in reply.tool_calls] == [
        ("a1", {"path": "x"}),
        ("a2", {}),
    ]
    assert [event.type for event in events[1:13]] == [
        *["reasoning-start", "reasoning-delta", "reasoning-delta", "reasoning-end"],
        *["text-start", "text-delta", "text-delta", "text-end"],
        *["tool-input-start", "tool-input-delta", "tool-input-end", "tool-call"],
    ]


def test_json_object_and_array_responses_match_stream():
    chunks = [make_chunk({"text": "Hm", "thought": True}), make_chunk({"text": "Yes"}, finishReason="STOP")]
    complete_response = make_chunk({"text": "Hm", "thought": True}, {"text": "Yes"}, finishReason="STOP")
    events = call_model(encode_stream(*chunks))[0]
    assert call_model(complete_response)[0] == events
    assert call_model(make_json_response(chunks))[0] == events


def test_usage_includes_thoughts_and_tool_prompts_from_last_totals():
    token_counts = {
        "promptTokenCount": 100,
        "toolUsePromptTokenCount": 20,
        "cachedContentTokenCount": 60,
        "candidatesTokenCount": 7,
        "thoughtsTokenCount": 30,
    }
    first_chunk = make_chunk({"text": "a"}, usage={"promptTokenCount": 169})
    reply = decode_reply(
        first_chunk,
        STOP_CHUNK,
        {"usageMetadata": token_counts},
        {"usageMetadata": {"trafficType": "ON_DEMAND"}},
    )
    assert reply.usage == mp.Usage(input=120, output=37, reasoning=30, cache_read=60)


@pytest.mark.parametrize(
    ("finish_reason", "expected_finish"),
    [
        ("MAX_TOKENS", "length"),
        ("SAFETY", "content-filter"),
        ("IMAGE_RECITATION", "content-filter"),
        ("MALFORMED_FUNCTION_CALL", "error"),
        ("NEW_REASON", "other"),
        (7, "other"),
    ],
)
def test_gemini_finish_reason_maps_to_normalized_reason(finish_reason, expected_finish):
    assert decode_reply(make_chunk({"text": "a"}, finishReason=finish_reason)).finish == expected_finish


def test_blocked_prompt_returns_filtered_reply_with_reason():
    reply = decode_reply({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}})
    assert (reply.text, reply.finish) == ("", "content-filter")
    assert reply.message.native == {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}


@pytest.mark.parametrize("candidate_fields", [{}, {"finishReason": "FINISH_REASON_UNSPECIFIED"}])
def test_stream_without_finish_reason_is_truncated(candidate_fields):
    error = call_model(
        encode_stream(make_chunk({"text": "Half"}, usage={"promptTokenCount": 9}, **candidate_fields))
    )[1].failure()
    assert (error.retryable, error.partial.text, error.partial.usage.input) == (True, "Half", 9)


OVERLOADED_ERROR_BODY = {
    "error": {"code": 503, "message": "The model is overloaded.", "status": "UNAVAILABLE"}
}


@pytest.mark.parametrize(
    "response",
    [
        encode_stream(make_chunk({"text": "a"}), OVERLOADED_ERROR_BODY),
        encode_stream(make_chunk({"text": "a"}), json.dumps(OVERLOADED_ERROR_BODY, indent=2).encode()),
        make_json_response([make_chunk({"text": "a"}), OVERLOADED_ERROR_BODY]),
        OVERLOADED_ERROR_BODY,
    ],
)
def test_error_in_http_200_fails_call(response):
    error = call_model(response)[1].failure()
    assert "The model is overloaded." in str(error)
    assert error.retryable


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": {"content": "Hi"}}]},
        make_json_response([]),
        b"data: <html>\n\n",
        encode_stream({"candidates": "no"}, STOP_CHUNK),
        encode_stream(make_chunk({"text": 5}), STOP_CHUNK),
        encode_stream(make_chunk({"functionCall": "read"}), STOP_CHUNK),
        encode_stream(CALL_START_CHUNK, make_call_chunk(partialArgs=[3]), STOP_CHUNK),
        encode_stream(CALL_START_CHUNK, make_partial_args_chunk("$", stringValue="x"), STOP_CHUNK),
        encode_stream(
            CALL_START_CHUNK, make_partial_args_chunk("$" + ".a" * 5000, stringValue="x"), STOP_CHUNK
        ),
    ],
)
def test_invalid_body_returns_typed_error(response):
    assert isinstance(call_model(response)[1].failure(), mp.APIError)


def test_unknown_events_and_malformed_optional_fields_are_ignored():
    malformed_chunk = {
        **make_chunk({"text": "a", "thought": None, "functionCall": None}, None, {}),
        "usageMetadata": "n/a",
    }
    other_candidate = make_chunk({"text": "second"}, index=1)
    unknown_events = [b"event: ping\ndata: hello\n\n", {"new": 1}, {"candidates": None, "responseId": 4}]
    reply = decode_reply(
        malformed_chunk,
        *unknown_events,
        other_candidate,
        make_chunk(groundingMetadata=[1]),
        b"data: [DONE]\n\n",
    )
    assert (reply.message.parts, reply.finish) == ((mp.Text("a"),), "stop")


def test_signatures_are_replayed_on_original_parts():
    parts = [
        {"text": "Hm", "thought": True, "thoughtSignature": "AAAA"},
        {"text": "One", "thoughtSignature": "BBBB"},
        {"text": "Two", "thoughtSignature": "CCCC"},
        {"functionCall": {"id": "x1", "name": "read", "args": {"a": 1}}, "thoughtSignature": "DDDD"},
        {"functionCall": {"name": "read", "args": {}}},
        {"text": "", "thoughtSignature": "EEEE"},
    ]
    assert replay_message(decode_reply(*map(make_chunk, parts), STOP_CHUNK)) == parts


def test_trailing_signature_attaches_to_preceding_text():
    reply = decode_reply(*gemini.encode_reply(text=["A", "B"]))
    assert replay_message(reply) == [{"text": "AB", "thoughtSignature": gemini.REASONING_SIGNATURE}]


def test_provider_executed_tools_emit_events_and_round_trip():
    parts = [
        {"executableCode": {"language": "PYTHON", "code": "1+1"}, "thoughtSignature": "AAAA"},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "2"}},
        {"toolCall": {"id": "s1", "toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["q"]}}},
        {"toolResponse": {"id": "s1", "toolType": "GOOGLE_SEARCH_WEB", "response": {"hits": 1}}},
        {"fileData": {"mimeType": "video/mp4", "fileUri": "gs://bucket/a.mp4"}},
        {"text": "Two."},
    ]
    events, result = call_model(encode_stream(*map(make_chunk, parts), STOP_CHUNK))
    code_call, code_result, search_call, search_result = (
        event for event in events if event.type in ("tool-call", "tool-result")
    )
    assert (code_call.name, code_call.input["code"], code_call.provider_executed) == (
        "code_execution",
        "1+1",
        True,
    )
    assert (code_result.id, code_result.result["output"], code_result.provider_executed) == (
        code_call.id,
        "2",
        True,
    )
    assert (search_call.name, search_call.input) == ("google_search_web", {"queries": ["q"]})
    assert (search_result.id, search_result.result) == ("s1", {"hits": 1})
    reply = mp.unwrap(result)
    assert (reply.tool_calls, reply.finish) == ((), "stop")
    assert replay_message(reply) == parts


def test_generated_image_decodes_to_file_and_replays_with_signature():
    image_bytes = b"\xff\xfe\xfd\xfb"
    blob = {"mimeType": "image/png", "data": base64.b64encode(image_bytes).decode()}
    unpadded_blob = {**blob, "data": base64.urlsafe_b64encode(image_bytes).decode().rstrip("=")}
    thought_image = {"inlineData": blob, "thought": True}
    reply = decode_reply(
        make_chunk(thought_image),
        make_chunk({"inlineData": unpadded_blob, "thoughtSignature": "AAAA"}),
        STOP_CHUNK,
    )
    assert [part.data for part in reply.message.parts if isinstance(part, mp.File)] == [image_bytes]
    assert replay_message(reply) == [thought_image, {"inlineData": blob, "thoughtSignature": "AAAA"}]


def test_sources_are_deduplicated_across_chunks():
    first_chunk = make_chunk(
        {"text": "a"}, groundingMetadata={"groundingChunks": [1], "webSearchQueries": ["q"]}
    )
    second_chunk = make_chunk(
        {"text": "b"}, groundingMetadata={"groundingChunks": [2], "webSearchQueries": ["q"]}
    )
    citation_chunk = make_chunk(citationMetadata={"citationSources": [{"uri": "u"}]}, groundingMetadata={})
    assert decode_reply(first_chunk, second_chunk, citation_chunk, STOP_CHUNK).message.native == {
        "groundingMetadata": {"groundingChunks": [1, 2], "webSearchQueries": ["q"]},
        "citationMetadata": {"citationSources": [{"uri": "u"}]},
    }


def test_streamed_arguments_emit_incremental_json_deltas():
    fragments = [
        make_partial_args_chunk("$.path", stringValue='a"', willContinue=True),
        make_partial_args_chunk("$.path", stringValue="\ud83d", willContinue=True),
        make_partial_args_chunk("$.path", stringValue="\ude00"),
        make_call_chunk(willContinue=True),
        make_partial_args_chunk("$.edits[0].line", numberValue=3),
        make_partial_args_chunk("$.edits[1]['a.b']", boolValue=False),
        make_partial_args_chunk("$.note", nullValue=None),
    ]
    events, result = call_model(
        encode_stream(
            CALL_START_CHUNK,
            *fragments,
            make_call_chunk(),
            CALL_START_CHUNK,
            make_call_chunk(),
            make_call_chunk(),
            STOP_CHUNK,
        )
    )
    first_call, second_call = mp.unwrap(result).tool_calls
    assert first_call.input == {"path": 'a"😀', "edits": [{"line": 3}, {"a.b": False}], "note": None}
    assert (second_call.input, second_call.id != first_call.id) == ({}, True)
    assert [event.text for event in events if event.type == "tool-input-delta"][:2] == [
        '{"path":"a\\"',
        '😀"',
    ]


def test_out_of_order_streamed_arguments_are_merged():
    fragments = [
        make_partial_args_chunk(path, numberValue=index)
        for index, path in enumerate(["$.a.x", "$.b[1]", "$.a.y", "$.b[0]"])
    ]
    assert decode_reply(CALL_START_CHUNK, *fragments, STOP_CHUNK).tool_calls[0].input == {
        "a": {"x": 0, "y": 2},
        "b": [3, 1],
    }


@pytest.mark.parametrize("last_part", [{"text": ""}, {"functionCall": {}}])
@pytest.mark.parametrize(
    "fragments", [[], [make_partial_args_chunk("$.cmd", stringValue="rm -r /tm", willContinue=True)]]
)
def test_truncated_streamed_arguments_make_call_invalid(fragments, last_part):
    reply = decode_reply(CALL_START_CHUNK, *fragments, make_chunk(last_part, finishReason="MAX_TOKENS"))
    assert (reply.finish, [tool_call.name for tool_call in reply.tool_calls]) == ("length", ["invalid"])


def test_large_streamed_arguments_are_reassembled():
    fragment = encode_event(make_partial_args_chunk("$.text", stringValue="x" * 100, willContinue=True))
    assert decode_reply(CALL_START_CHUNK, fragment * 10_000, make_call_chunk(), STOP_CHUNK).tool_calls[
        0
    ].input == {"text": "x" * 1_000_000}
