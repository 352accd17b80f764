import json
from decimal import Decimal

import pytest

import modelport as mp
from tests.support.calls import ScriptedTransport, call_sync, encode_sse, get_request_body, make_custom_layer
from tests.support.streams.openai_chat import make_chunk

DECLARED_TOOLS = [mp.Tool(name, "A tool.", {"type": "object"}) for name in ("read", "list")]
TOOL_REQUEST = mp.Request("Hi", tools=DECLARED_TOOLS, retries=0)


def decode_result(body):
    return call_sync(make_custom_layer(transport=ScriptedTransport(body)), TOOL_REQUEST)[1]


def decode_reply(*deltas, finish_reason="stop"):
    return mp.unwrap(
        decode_result(encode_sse(*map(make_chunk, deltas), make_chunk({}, finish_reason), "[DONE]"))
    )


def replay_message(reply):
    next_messages = [mp.tool_result(call.id, "Done.") for call in reply.tool_calls] or [mp.user("More.")]
    return get_request_body(make_custom_layer(), mp.Request([mp.user("Hi"), reply.message, *next_messages]))[
        "messages"
    ][1]


def make_call_delta(arguments, name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


FIRST_ARGUMENTS_JSON, SECOND_ARGUMENTS_JSON = '{"p":"a"}', '{"p":"b"}'
PARALLEL_CALL_DELTAS = {
    "interleaved": [
        make_call_delta(FIRST_ARGUMENTS_JSON[:4], "read", index=0, id="1"),
        make_call_delta(SECOND_ARGUMENTS_JSON[:4], "read", index=1, id="2"),
        make_call_delta(FIRST_ARGUMENTS_JSON[4:], index=0),
        make_call_delta(SECOND_ARGUMENTS_JSON[4:], index=1),
    ],
    "no index": [
        make_call_delta("", "read", id="1"),
        make_call_delta(FIRST_ARGUMENTS_JSON),
        make_call_delta("", "read", id="2"),
        make_call_delta(SECOND_ARGUMENTS_JSON),
    ],
    "one index": [
        make_call_delta(FIRST_ARGUMENTS_JSON, "read", index=0, id="1"),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=0, id="2"),
    ],
    "one id": [
        make_call_delta(FIRST_ARGUMENTS_JSON, "read", index=0, id="1"),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=1, id="1"),
    ],
    "one id and index": [
        make_call_delta(FIRST_ARGUMENTS_JSON, "read", index=0, id="1"),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=0, id="1"),
    ],
    "no id or index": [
        make_call_delta(FIRST_ARGUMENTS_JSON, "read", id=""),
        make_call_delta("", "read", id=""),
        make_call_delta(SECOND_ARGUMENTS_JSON),
    ],
    "name after arguments": [
        make_call_delta(FIRST_ARGUMENTS_JSON, index=0, id="1"),
        make_call_delta("", "read", index=0),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=1),
    ],
    "name in fragments": [
        make_call_delta("", "re", index=0, id="1"),
        make_call_delta("", "r", index=1, id="2"),
        make_call_delta(FIRST_ARGUMENTS_JSON, "ad", index=0),
        make_call_delta(None, "ea", index=1, id="2"),
        make_call_delta("", "d", index=1),
        make_call_delta(SECOND_ARGUMENTS_JSON, index=1),
    ],
    "cumulative name": [
        make_call_delta("", "re", index=0, id="1"),
        make_call_delta("", "read", index=0),
        make_call_delta(FIRST_ARGUMENTS_JSON, "read", index=0),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=1, id="2"),
    ],
    "name on every fragment": [
        make_call_delta(FIRST_ARGUMENTS_JSON[:4], "read", index=0, id="1"),
        make_call_delta(FIRST_ARGUMENTS_JSON[4:], "read", index=0, id="1"),
        make_call_delta("", "read", index=0, id="1"),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=1, id="2"),
    ],
    "name on every fragment, id on the first": [
        make_call_delta(FIRST_ARGUMENTS_JSON, "read", index=0, id="1"),
        make_call_delta("", "read", index=0),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=1, id="2"),
    ],
    "an id for every fragment": [
        make_call_delta(FIRST_ARGUMENTS_JSON[:4], "read", index=0, id="1"),
        make_call_delta(FIRST_ARGUMENTS_JSON[4:], index=0, id="x"),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=1, id="2"),
    ],
    "an index for every fragment": [
        make_call_delta("", "read", index=0, id="1"),
        make_call_delta(FIRST_ARGUMENTS_JSON[:4], index=1),
        make_call_delta(FIRST_ARGUMENTS_JSON[4:], index=2),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=3, id="2"),
    ],
    "duplicate complete call": [
        *[make_call_delta(FIRST_ARGUMENTS_JSON, "read", index=0, id="1")] * 2,
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=1, id="2"),
    ],
    "string index": [
        make_call_delta("", "read", index="0"),
        make_call_delta("", "read", index="1"),
        make_call_delta(FIRST_ARGUMENTS_JSON, index="0"),
        make_call_delta(SECOND_ARGUMENTS_JSON, index="1"),
    ],
    "index only on the first fragment": [
        make_call_delta("", "read", index=0, id="1"),
        make_call_delta("", "read", index=1, id="2"),
        make_call_delta(FIRST_ARGUMENTS_JSON, id="1"),
        make_call_delta(SECOND_ARGUMENTS_JSON, id="2"),
    ],
    "placeholders": [
        make_call_delta("{}", "read", index=0, id="1"),
        make_call_delta(FIRST_ARGUMENTS_JSON, index=0),
        make_call_delta("{}", "read", index=1, id="2"),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=1, id="2"),
    ],
    "object arguments": [
        make_call_delta(json.loads(FIRST_ARGUMENTS_JSON), "read", index=0),
        make_call_delta(json.loads(SECOND_ARGUMENTS_JSON), "read", index=1),
    ],
    "double-encoded arguments": [
        make_call_delta(json.dumps(FIRST_ARGUMENTS_JSON), "read", index=0),
        make_call_delta(SECOND_ARGUMENTS_JSON, "read", index=1),
    ],
}


@pytest.mark.parametrize("deltas", PARALLEL_CALL_DELTAS.values(), ids=PARALLEL_CALL_DELTAS)
def test_parallel_calls_are_decoded_separately_for_any_indexing(deltas):
    reply = decode_reply(*deltas)
    assert [(call.name, call.input) for call in reply.tool_calls] == [
        ("read", {"p": "a"}),
        ("read", {"p": "b"}),
    ]
    assert len({call.id for call in reply.tool_calls if call.id}) == 2
    assert reply.finish == "tool-calls"


@pytest.mark.parametrize(
    ("arguments", "call_ids"), [("", (None, None)), ("", ("1", "2")), ("{}", ("1", None)), ("{}", ("1", "1"))]
)
def test_calls_without_arguments_have_separate_names(arguments, call_ids):
    reply = decode_reply(
        make_call_delta(arguments, "read", index=0, id=call_ids[0]),
        make_call_delta(arguments, "list", index=0, id=call_ids[1]),
    )
    assert [call.name for call in reply.tool_calls] == ["read", "list"]


@pytest.mark.parametrize("number_literal", ["NaN", "Infinity", "-Infinity", "1e999"])
@pytest.mark.parametrize("text", ["plain", "a raw\nnewline"])
def test_arguments_with_non_json_number_are_invalid(number_literal, text):
    (call,) = decode_reply(
        make_call_delta(f'{{"text":"{text}","amount":{number_literal}}}', "read", id="1")
    ).tool_calls
    assert call.name == "invalid"


def test_infinite_logprob_does_not_fail_frame():
    frame = '{"choices":[{"delta":{"content":"Hi"},"logprobs":{"p":-Infinity},"finish_reason":"stop"}]}'
    assert mp.unwrap(decode_result(encode_sse(frame))).text == "Hi"


@pytest.mark.parametrize("arguments", ['{"cmd":"l', ""])
def test_truncated_call_is_invalid_and_replays_with_original_name(arguments):
    reply = decode_reply(make_call_delta(arguments, "read", index=0, id="1"), finish_reason="length")
    assert (reply.finish, reply.tool_calls[0].name) == ("length", "invalid")
    assert replay_message(reply)["tool_calls"][0]["function"] == {"name": "read", "arguments": "{}"}


@pytest.mark.parametrize("arguments", ["", "null", " "])
def test_blank_arguments_decode_to_empty_object(arguments):
    assert decode_reply(make_call_delta(arguments, "list", id="1")).tool_calls == (
        mp.ToolCall("1", "list", {}),
    )


@pytest.mark.parametrize("field_name", ["reasoning_content", "reasoning"])
def test_reasoning_is_replayed_in_original_field(field_name):
    reply = decode_reply({field_name: "Hm"}, {field_name: "m."}, {"content": "Yes."})
    assert replay_message(reply) == {"role": "assistant", "content": "Yes.", field_name: "Hmm."}


def test_signed_reasoning_details_are_merged_emitted_once_and_replayed():
    def make_reasoning_details(**fields):
        return [{"type": "reasoning.text", "index": 0, **fields}]

    reply = decode_reply(
        {"reasoning": "a", "reasoning_details": make_reasoning_details(text="a")},
        {"reasoning": "b", "reasoning_details": make_reasoning_details(text="b")},
        {"reasoning_details": make_reasoning_details(signature="sig")},
        {"content": "Yes."},
    )
    assert reply.reasoning == "ab"
    assert replay_message(reply) == {
        "role": "assistant",
        "content": "Yes.",
        "reasoning_details": make_reasoning_details(text="ab", signature="sig"),
    }


def test_thinking_parts_are_replayed_as_parts():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    reply = decode_reply({"content": [thinking]}, {"content": "Yes."})
    assert replay_message(reply)["content"] == [thinking, {"type": "text", "text": "Yes."}]


def test_tool_call_signature_is_replayed():
    signature_content = {"google": {"thought_signature": "sig"}}
    assert (
        replay_message(
            decode_reply(
                make_call_delta(FIRST_ARGUMENTS_JSON, "read", id="1", extra_content=signature_content)
            )
        )["tool_calls"][0]["extra_content"]
        == signature_content
    )


def test_generated_image_is_preserved():
    reply = decode_reply({"images": [{"image_url": {"url": "data:image/png;base64,UE5H"}}]})
    assert reply.message.parts == (mp.File(b"PNG", "image/png"),)


def test_trailing_usage_is_read_and_reported_cost_takes_precedence():
    usage = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_cache_hit_tokens": 5, "cost": 0.25}
    body = encode_sse(
        {"choices": []}, make_chunk({"content": "Hi"}, "stop"), {"choices": [], "x_groq": {"usage": usage}}
    )
    reply = mp.unwrap(decode_result(body))
    assert (reply.usage, reply.cost) == (mp.Usage(9, 4, cache_read=5), Decimal("0.25"))


def test_reply_without_usage_has_no_cost():
    layer = make_custom_layer(
        transport=ScriptedTransport(encode_sse(make_chunk({"content": "Hi"}, "stop"))),
        model_config={"cost": {"input": 1, "output": 1}},
    )
    assert mp.unwrap(call_sync(layer)[1]).cost is None


@pytest.mark.parametrize(
    "event",
    [
        {"error": {"message": "Upstream died"}},
        {"choices": [{"delta": {}, "finish_reason": "error", "error": {"message": "Upstream died"}}]},
        {"object": "error", "message": "Upstream died"},
    ],
)
def test_in_stream_error_preserves_partial_text(event):
    error = decode_result(encode_sse(make_chunk({"content": "Hel"}), event, "[DONE]")).failure()
    assert "Upstream died" in str(error)
    assert (error.kind, error.partial.text) == ("api_error", "Hel")


@pytest.mark.parametrize(
    "body",
    [
        {"data": []},
        encode_sse({"type": "response.created"}, "[DONE]"),
        encode_sse("hello", "[DONE]"),
        b"<html>",
    ],
)
def test_error_for_other_protocol_response_names_expected_protocol(body):
    assert "not openai-chat" in str(decode_result(body).failure())


def test_json_exceeding_depth_limit_is_rejected():
    nested_arrays = json.loads("[" * 300 + "]" * 300)
    assert "200 levels" in str(
        decode_result(encode_sse(make_chunk({"extra_content": nested_arrays}, "stop"))).failure()
    )
    assert decode_reply({"content": "[" * 300}).text == "[" * 300
    assert (
        decode_reply(make_call_delta('{"a":' * 5000 + "1" + "}" * 5000, "read")).tool_calls[0].name
        == "invalid"
    )


def encode_indexed_choices(*fragments):
    return encode_sse(
        *[{"choices": [{"index": index, "delta": {"content": text}}]} for index, text in fragments], "[DONE]"
    )


def test_incrementing_choice_index_preserves_all_text():
    assert mp.unwrap(decode_result(encode_indexed_choices((0, "a"), (1, "b"), (2, "c")))).text == "abc"


def test_first_of_multiple_choices_is_decoded():
    layer = make_custom_layer(
        transport=ScriptedTransport(encode_indexed_choices((1, "x"), (0, "a"), (1, "y"), (0, "b")))
    )
    assert mp.unwrap(call_sync(layer, mp.Request("Hi", options={"n": 2}))[1]).text == "ab"


def test_null_string_finish_reason_does_not_end_reply():
    assert decode_result(encode_sse(make_chunk({"content": "Hel"}, "null"))).failure().partial.text == "Hel"


def test_error_with_empty_fields_is_ignored():
    body = encode_sse({**make_chunk({"content": "Hi"}, "stop"), "error": {"code": 0, "message": ""}})
    assert mp.unwrap(decode_result(body)).text == "Hi"


def test_zero_counts_do_not_reset_usage_and_input_includes_cache():
    nonzero_usage = {"prompt_tokens": 3, "completion_tokens": 1, "cache_read_input_tokens": 100}
    zero_usage_chunk = {"choices": [], "usage": {"prompt_tokens": 0, "completion_tokens": 0}}
    body = encode_sse({**make_chunk({"content": "Hi"}, "stop"), "usage": nonzero_usage}, zero_usage_chunk)
    assert mp.unwrap(decode_result(body)).usage == mp.Usage(103, 1, cache_read=100)


def test_reasoning_tokens_only_in_total_count_as_output():
    usage = {"prompt_tokens": 20, "completion_tokens": 198, "total_tokens": 623}
    reply = mp.unwrap(decode_result(encode_sse({**make_chunk({"content": "36"}, "stop"), "usage": usage})))
    assert reply.usage == mp.Usage(input=20, output=603, reasoning=405)
