import base64
import copy
import json
from decimal import Decimal, localcontext

import pytest

import modelport as mp
from tests.support.calls import CALL_FUNCTIONS, ScriptedTransport, call_sync, encode_sse, make_custom_layer
from tests.support.streams.openai_responses import REASONING_SIGNATURE, encode_reply

DECLARED_TOOLS = [mp.Tool(name, "A tool.", {"type": "object"}) for name in ("read", "write")]


def call_model(body, call_client=call_sync):
    return call_client(
        make_custom_layer("openai-responses", ScriptedTransport(body)),
        mp.Request("Hi", tools=DECLARED_TOOLS, retries=0),
    )


def decode_reply(*events):
    emitted_events, result = call_model(encode_sse(*events))
    return emitted_events, mp.unwrap(result)


def make_event(event_type, **fields):
    return {"type": f"response.{event_type}", **fields}


def make_completed_event(*output, **fields):
    return make_event("completed", response={"status": "completed", "output": list(output), **fields})


def make_message_item(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


def make_call_item(call_id, arguments="", name="read", **fields):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, **fields}


SAMPLE_FRAMES = encode_reply(
    reasoning=["Let me ", "see."],
    text=["Héllo", " there"],
    calls=[("c1", "read", ['{"a"', ":1}"]), ("c2", "write", ['{"b":2}'])],
)
SAMPLE_EVENTS = [json.loads(frame.partition(b"data: ")[2]) for frame in SAMPLE_FRAMES]


def assert_complete_reply(reply):
    assert (reply.reasoning, reply.text, reply.finish) == ("Let me see.", "Héllo there", "tool-calls")
    calls = [(call.id, call.name, call.input) for call in reply.tool_calls]
    assert calls == [("c1", "read", {"a": 1}), ("c2", "write", {"b": 2})]
    assert reply.usage == mp.Usage(input=12, output=7, reasoning=3, cache_read=2)
    assert reply.message.parts[0].native["item"]["encrypted_content"] == REASONING_SIGNATURE


@pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
def test_stream_emits_blocks_in_order(call_client):
    events, result = call_model(b"".join(SAMPLE_FRAMES), call_client)
    assert_complete_reply(mp.unwrap(result))
    assert [event.type for event in events[1:9]] == [
        *["reasoning-start", "reasoning-delta", "reasoning-delta", "reasoning-end"],
        *["text-start", "text-delta", "text-delta", "text-end"],
    ]


def test_json_response_decodes_to_same_message_as_stream():
    assert (
        mp.unwrap(call_model(SAMPLE_EVENTS[-1]["response"])[1]).message
        == decode_reply(*SAMPLE_EVENTS)[1].message
    )


def make_event_filter(*type_suffixes):
    return lambda events: [event for event in events if not event["type"].endswith(type_suffixes)]


def make_key_rewriter(
    *,
    map_index=lambda original_value: original_value,
    map_item_id=lambda original_value, event_index: original_value,
):
    def rewrite_events(events):
        for event_index, event in enumerate(events):
            containers = [(event, "item_id"), (event.get("item", {}), "id")]
            containers += [(item, "id") for item in event.get("response", {}).get("output", [])]
            for container, key in containers:
                if key in container:
                    container[key] = map_item_id(container[key], event_index)
            if "output_index" in event:
                event["output_index"] = map_index(event["output_index"])
        return events

    return rewrite_events


def clear_final_output(events):
    events[-1]["response"]["output"] = []
    return events


DIALECT_TRANSFORMS = {
    "all events": make_event_filter("nothing"),
    "no deltas": make_event_filter(".delta"),
    "no added events": make_event_filter(".added"),
    "no done events": make_event_filter(".done"),
    "only item done events": make_event_filter(
        ".delta", ".added", "text.done", "part.done", "arguments.done"
    ),
    "only deltas": make_event_filter(".added", ".done"),
    "only the final response": make_event_filter(".delta", ".added", ".done"),
    "an empty final response": clear_final_output,
    "duplicate done events": lambda events: [
        event for event in events for _ in range(1 + event["type"].endswith(".done"))
    ],
}
KEY_TRANSFORMS = {
    "unchanged keys": make_key_rewriter(),
    "a new id in each event": make_key_rewriter(
        map_item_id=lambda original_value, event_index: f"{original_value}-{event_index}"
    ),
    "one id for all": make_key_rewriter(map_item_id=lambda original_value, event_index: "same"),
    "no index": make_key_rewriter(map_index=lambda original_value: None),
    "one index for all": make_key_rewriter(map_index=lambda original_value: 0),
}


@pytest.mark.parametrize("key_transform_name", KEY_TRANSFORMS)
@pytest.mark.parametrize("dialect_name", DIALECT_TRANSFORMS)
def test_content_is_emitted_once_when_events_are_omitted(dialect_name, key_transform_name):
    events, reply = decode_reply(
        *DIALECT_TRANSFORMS[dialect_name](KEY_TRANSFORMS[key_transform_name](copy.deepcopy(SAMPLE_EVENTS)))
    )
    assert_complete_reply(reply)
    assert "".join(event.text for event in events if event.type == "text-delta") == reply.text


def test_interleaved_calls_have_separate_arguments():
    _, reply = decode_reply(
        make_event("output_item.added", item=make_call_item("c1", id="fc_1")),
        make_event("output_item.added", item=make_call_item("c2", id="fc_2")),
        *[
            make_event("function_call_arguments.delta", item_id=item_id, delta=delta)
            for item_id, delta in [("fc_1", '{"a":'), ("fc_2", '{"a":'), ("fc_1", "1}"), ("fc_2", "2}")]
        ],
        make_completed_event(),
    )
    assert [call.input for call in reply.tool_calls] == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("initial_arguments", "delta", "final_arguments"),
    [("{}", '{"a":1}', ""), ('{"a":1}', "", ""), ("", '{"a":', '{"a":1}'), ("", '{"a"}', {"a": 1})],
)
def test_most_complete_arguments_take_precedence(initial_arguments, delta, final_arguments):
    _, reply = decode_reply(
        make_event("output_item.added", output_index=0, item=make_call_item("c1", initial_arguments)),
        make_event("function_call_arguments.delta", output_index=0, delta=delta),
        make_event("output_item.done", output_index=0, item=make_call_item("c1", final_arguments)),
        make_completed_event(),
    )
    assert reply.tool_calls[0].input == {"a": 1}


def test_large_streamed_arguments_are_reassembled():
    fragments = ['{"a":"', *["x" * 50] * 20_000, '"}']
    _, result = call_model(b"".join(encode_reply(calls=[("c1", "write", fragments)])))
    assert mp.unwrap(result).tool_calls[0].input == {"a": "x" * 1_000_000}


@pytest.mark.parametrize("arguments", ["", '{"a":'])
@pytest.mark.parametrize("status", ["incomplete", "completed"])
def test_truncated_tool_call_is_invalid(arguments, status):
    item = make_call_item("c1", arguments, status=status)
    incomplete_response = {"incomplete_details": {"reason": "max_output_tokens"}, "output": [item]}
    _, reply = decode_reply(
        make_event("output_item.done", item=item), make_event("incomplete", response=incomplete_response)
    )
    assert (reply.finish, reply.tool_calls[0].name) == ("length", "invalid")


@pytest.mark.parametrize(
    ("reason", "expected_finish"), [("content_filter", "content-filter"), ("steered", "other")]
)
def test_incomplete_response_maps_to_finish_reason(reason, expected_finish):
    body = {
        "status": "incomplete",
        "incomplete_details": {"reason": reason},
        "output": [make_message_item("A")],
    }
    assert mp.unwrap(call_model(body)[1]).finish == expected_finish


def test_refusal_decodes_to_text_with_content_filter_finish():
    _, reply = decode_reply(
        make_event("refusal.delta", delta="No"),
        make_event("refusal.done", refusal="No."),
        make_completed_event(),
    )
    assert (reply.text, reply.finish) == ("No.", "content-filter")


def test_each_summary_is_separate_block_without_duplicating_raw_text():
    summary = [{"type": "summary_text", "text": text} for text in ("One.", "Two.")]
    events, reply = decode_reply(
        make_completed_event({"type": "reasoning", "summary": summary}, make_message_item("A"))
    )
    assert [event.type for event in events].count("reasoning-start") == 2
    item_with_both_forms = {"type": "reasoning", "summary": summary, "content": summary}
    _, reply = decode_reply(
        make_event("reasoning_text.delta", delta="One."), make_completed_event(item_with_both_forms)
    )
    assert reply.reasoning == "One.Two."


def test_surrogate_pair_split_across_deltas_is_joined():
    deltas = [make_event("output_text.delta", delta=fragment) for fragment in ("a\ud83d", "\ude00")]
    _, reply = decode_reply(
        *deltas, make_event("output_text.done", text="a😀"), make_completed_event(make_message_item("a😀"))
    )
    assert reply.text == "a😀"


def test_event_only_citations_are_preserved():
    annotation = {"type": "url_citation", "url": "https://example.com"}
    annotation_event = make_event("output_text.annotation.added", annotation=annotation)
    _, reply = decode_reply(
        make_event("output_text.delta", delta="A"),
        annotation_event,
        make_completed_event(make_message_item("A")),
    )
    assert reply.message.parts[0].native["annotations"] == [annotation]


def test_provider_executed_tool_emits_events_without_client_call():
    search_item = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "q"}}
    events, reply = decode_reply(make_completed_event(search_item, make_message_item("Found.")))
    call, result = (event for event in events if event.type in ("tool-call", "tool-result"))
    assert (call.name, call.input, call.provider_executed) == ("web_search", {"action": {"query": "q"}}, True)
    assert (result.id, result.result, result.provider_executed) == ("ws_1", {"status": "completed"}, True)
    assert (reply.tool_calls, reply.finish, reply.message.parts[0].block) == ((), "stop", search_item)


def test_separate_result_item_is_paired_with_call():
    search_item = {"type": "tool_search_call", "id": "tsc_1", "execution": "server", "arguments": {"q": 1}}
    events, _ = decode_reply(
        make_completed_event(search_item, {"type": "tool_search_output", "id": "tso_1", "tools": []})
    )
    assert [(event.id, event.name) for event in events if event.type == "tool-result"] == [
        ("tsc_1", "tool_search")
    ]


def test_generated_image_decodes_to_file():
    item = {
        "type": "image_generation_call",
        "output_format": "webp",
        "result": base64.b64encode(b"IMG").decode(),
    }
    image = decode_reply(make_completed_event(item))[1].message.parts[0]
    assert (image.data, image.media_type) == (b"IMG", "image/webp")


@pytest.mark.parametrize(
    ("usage", "extra_fields", "expected_cost"),
    [
        ({"cost": 0.25}, {}, "0.25"),
        ({"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, {}, "0.21"),
        ({"cost_in_usd_ticks": 1721250}, {}, "0.000172125"),
        ({}, {"copilot_usage": {"total_nano_aiu": 150325000}}, "0.00150325"),
    ],
)
def test_reported_cost_is_parsed_without_rounding(usage, extra_fields, expected_cost):
    with localcontext(prec=1):
        assert decode_reply({**make_completed_event(make_message_item("A"), usage=usage), **extra_fields})[
            1
        ].cost == Decimal(expected_cost)


@pytest.mark.parametrize(
    "cache_fields",
    [
        {"input_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 2}},
        {"prompt_tokens_details": {"cache_creation_input_tokens": 2}, "prompt_cache_hit_tokens": 3},
        {"cache_read_input_tokens": 3, "cache_creation_input_tokens": 2},
    ],
)
def test_all_cached_token_field_names_are_parsed(cache_fields):
    usage = decode_reply(
        make_completed_event(make_message_item("A"), usage={"input_tokens": 9, **cache_fields})
    )[1].usage
    assert usage == mp.Usage(input=9, cache_read=3, cache_write=2)


def test_separately_counted_reasoning_is_added_to_output():
    usage = {"input_tokens": 1, "output_tokens": "2", "total_tokens": 7, "reasoning_tokens": 4.0}
    assert decode_reply(make_completed_event(make_message_item("A"), usage=usage))[1].usage == mp.Usage(
        1, 6, 4
    )


def test_unknown_events_and_malformed_fields_are_ignored():
    unknown_events = [
        make_event("unknown_part.delta", delta={"a": 1}, response="x", output_index=[1]),
        make_event("created", response=None),
        make_event("output_text.delta", delta=None),
        {"type": "keepalive"},
        {"cost": "0"},
        make_event("output_text.delta", delta="A", item_id=7, output_index="x", logprobs=3),
        make_completed_event(
            make_message_item("A", phase=5), usage=[], error={"code": None}, incomplete_details=3
        ),
    ]
    assert mp.unwrap(call_model(b"event: ping\ndata: ping\n\n" + encode_sse(*unknown_events))[1]).text == "A"


SERVER_ERROR = {"code": "server_error", "message": "It broke."}


@pytest.mark.parametrize(
    "final_event",
    [
        {"type": "error", **SERVER_ERROR},
        {"error": SERVER_ERROR},
        make_event("failed", response={"error": SERVER_ERROR}),
        make_event("completed", response={"status": "failed", "error": SERVER_ERROR}),
    ],
)
def test_in_stream_error_fails_call_and_preserves_partial_text(final_event):
    error = call_model(encode_sse(make_event("output_text.delta", delta="So far"), final_event))[1].failure()
    assert "It broke." in str(error)
    assert error.partial.text == "So far"


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"error": SERVER_ERROR}, "It broke."),
        ({"status": "failed", "output": [], "error": SERVER_ERROR}, "It broke."),
        ({"status": "queued", "output": []}, "queued"),
        ({"status": "cancelled", "output": [make_message_item("A")]}, "cancelled"),
        ({"choices": []}, "not openai-responses"),
        (encode_sse({"choices": [{"delta": {"content": "A"}}]}, "[DONE]"), "no event of this protocol"),
        (encode_sse(make_event("output_text.delta", delta=5)), "must be a string"),
        (encode_sse(make_completed_event({"type": "new", "a": json.loads("[" * 300 + "]" * 300)})), "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_or_unfinished_body_returns_api_error(body, expected_message):
    error = call_model(body)[1].failure()
    assert isinstance(error, mp.APIError)
    assert expected_message in str(error)


def test_stream_without_final_response_is_truncated():
    error = call_model(b"".join(SAMPLE_FRAMES[:-1]))[1].failure()
    assert (error.retryable, error.partial.text) == (True, "Héllo there")
