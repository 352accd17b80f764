import base64
import json

import pytest
from attrs import evolve

import modelport as mp
from modelport.domain.jsontext import encode_json
from modelport.domain.messages import Native
from modelport.domain.request import Settings
from modelport.domain.wire.codec import Exchange, ToolCallResult, WireCall
from modelport.domain.wire.dialect import Dialect
from modelport.domain.wire.draft import Draft
from modelport.domain.wire.fields import is_strict_compatible
from modelport.domain.wire.openai_responses import CODEC
from tests.support.calls import ScriptedTransport, make_custom_layer
from tests.support.streams.openai_responses import REASONING_SIGNATURE, encode_reply, validate_request

READ_TOOL = mp.Tool("read", "Read a file.", {"type": "object", "properties": {}})
DEFAULT_DIALECT = Dialect()
STORED_ITEMS_DIALECT = Dialect(stored_items=True)
REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
FUNCTION_CALL_ITEM = {
    "type": "function_call",
    "id": "fc_1",
    "call_id": "c1",
    "name": "read",
    "arguments": "{}",
}


def make_message_item(*texts, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []} for text in texts]
    return {
        "type": "message",
        "id": "msg_1",
        "role": "assistant",
        "status": "completed",
        "content": content,
        **fields,
    }


def omit_id(item):
    return {name: value for name, value in item.items() if name != "id"}


def decode_items(*output_items):
    draft = Draft()
    CODEC.decoder(draft).whole(json.dumps({"output": output_items}).encode())
    draft.complete()
    return draft.to_message(None)


def encode_exchange(exchange, dialect=DEFAULT_DIALECT):
    """Return the encoded items as JSON, and the `rule` of each `Change`."""
    changes = []
    items = json.loads(encode_json(CODEC.encode_exchange(exchange, dialect, changes)))
    validate_request({"model": "m", "stream": True, "input": items})
    return items, [change.rule for change in changes]


def replay_items(*output_items, dialect=DEFAULT_DIALECT):
    return encode_exchange(Exchange(decode_items(*output_items)), dialect)


def build_body(
    *, dialect=DEFAULT_DIALECT, system=(), tools=(), tool_choice=None, output_schema=None, **settings
):
    declarations = [CODEC.encode_tool(tool, dialect, {}) for tool in tools]
    call = WireCall("m", dialect, system, [], declarations, tool_choice, Settings(**settings), output_schema)
    body = json.loads(encode_json(CODEC.encode_body(call)))
    validate_request(body)
    return body, [change.rule for change in call.changes]


def test_tool_loop_replays_encrypted_reasoning_without_item_ids():
    first_response = b"".join(
        encode_reply(reasoning=["Hm."], text=["Looking."], calls=[("c1", "read", ["{}"])])
    )
    transport = ScriptedTransport(first_response, b"".join(encode_reply(text=["Done."])))
    with mp.LLM(make_custom_layer("openai-responses", transport)) as llm:
        run = mp.unwrap(llm.run(mp.Request("Hi", tools=[evolve(READ_TOOL, execute=lambda: "Text.")])))
    body = transport.bodies[1]
    validate_request(body)
    summary = [{"type": "summary_text", "text": "Hm."}]
    assert body["input"] == [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": summary, "encrypted_content": REASONING_SIGNATURE},
        {"type": "message", "role": "assistant", "content": "Looking."},
        omit_id(FUNCTION_CALL_ITEM),
        {"type": "function_call_output", "call_id": "c1", "output": "Text."},
    ]
    assert (body["store"], run.reply.text, transport.requests[1].url.path) == (
        False,
        "Done.",
        "/v1/responses",
    )


def test_stored_items_round_trip():
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": []},
        make_message_item("One.", "Two.", phase="commentary"),
        FUNCTION_CALL_ITEM,
    ]
    assert replay_items(*output, dialect=STORED_ITEMS_DIALECT) == (output, [])


def test_phase_citations_and_refusals_are_replayed_in_original_fields():
    annotation = {
        "type": "url_citation",
        "url": "https://example.com",
        "title": "T",
        "start_index": 0,
        "end_index": 1,
    }
    cited_item = make_message_item(
        content=[{"type": "output_text", "text": "A", "annotations": [annotation]}], phase="final_answer"
    )
    refusal_item = make_message_item(content=[{"type": "refusal", "refusal": "No."}], id="msg_2")
    assert replay_items(cited_item, refusal_item) == ([omit_id(cited_item), omit_id(refusal_item)], [])


def test_unreplayable_reasoning_is_dropped():
    unencrypted_item = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [{"type": "summary_text", "text": "Hm."}],
    }
    assert replay_items(unencrypted_item, FUNCTION_CALL_ITEM) == (
        [omit_id(FUNCTION_CALL_ITEM)],
        ["drop-unreplayable-reasoning"],
    )


@pytest.mark.parametrize("dialect", [DEFAULT_DIALECT, STORED_ITEMS_DIALECT])
def test_trailing_reasoning_is_dropped(dialect):
    items, change_rules = replay_items(make_message_item("A"), REASONING_ITEM, dialect=dialect)
    assert ([item["type"] for item in items], change_rules) == (["message"], ["drop-lone-reasoning"])


def test_plaintext_reasoning_round_trips():
    plaintext_item = {
        "type": "reasoning",
        "id": "r",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Hm."}],
    }
    assert replay_items({**plaintext_item, "encrypted_content": "", "status": None}, FUNCTION_CALL_ITEM) == (
        [plaintext_item, omit_id(FUNCTION_CALL_ITEM)],
        [],
    )


def test_search_and_compaction_items_are_replayed_without_ids():
    search_item = {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "q"},
    }
    output = [
        REASONING_ITEM,
        search_item,
        {"type": "compaction", "id": "cmp_1", "encrypted_content": "short"},
    ]
    assert replay_items(*output) == ([omit_id(item) for item in output], [])


def test_item_requiring_id_preserves_all_ids_in_turn():
    image_base64 = base64.b64encode(b"IMG").decode()
    image_item = {
        "type": "image_generation_call",
        "id": "ig_1",
        "status": "completed",
        "result": image_base64,
    }
    assert replay_items(REASONING_ITEM, image_item, make_message_item("A")) == (
        [REASONING_ITEM, image_item, make_message_item("A")],
        [],
    )


def test_unknown_item_and_part_types_are_replayed():
    audio_item = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_audio", "data": "AA=="}],
    }
    output = [{"type": "new_item", "a": [1]}, audio_item]
    assert CODEC.encode_exchange(Exchange(decode_items(*output)), DEFAULT_DIALECT, []) == output


def test_tool_result_includes_caller():
    caller = {"type": "program", "caller_id": "p1"}
    message = decode_items({**FUNCTION_CALL_ITEM, "caller": caller, "namespace": "files"})
    (call, result), _ = encode_exchange(
        Exchange(message, (ToolCallResult(message.tool_calls[0], mp.user("A").parts),))
    )
    assert (call["caller"], call["namespace"], result["caller"]) == (caller, "files", caller)


@pytest.mark.parametrize(
    ("call", "expected_result_type"),
    [
        ({"type": "custom_tool_call", "name": "sql", "input": "SELECT 1"}, "custom_tool_call_output"),
        ({"type": "shell_call", "action": {"commands": ["ls"]}}, "shell_call_output"),
        ({"type": "tool_search_call", "execution": "client", "arguments": {}}, "tool_search_output"),
        (
            {
                "type": "apply_patch_call",
                "status": "completed",
                "operation": {"type": "delete_file", "path": "a"},
            },
            "apply_patch_call_output",
        ),
    ],
)
def test_builtin_call_without_result_is_declined(call, expected_result_type):
    items, change_rules = replay_items({**call, "call_id": "c1"})
    assert [(item["type"], item["call_id"]) for item in items] == [
        (call["type"], "c1"),
        (expected_result_type, "c1"),
    ]
    assert change_rules == ["answer-built-in-call"]


def test_approval_request_is_declined_without_caller_response():
    approval_request = {
        "type": "mcp_approval_request",
        "id": "r1",
        "name": "f",
        "arguments": "{}",
        "server_label": "s",
    }
    approval_response = {"type": "mcp_approval_response", "approval_request_id": "r1", "approve": True}
    assert replay_items(approval_request)[0] == [approval_request, {**approval_response, "approve": False}]
    message = decode_items(approval_request)
    assert encode_exchange(Exchange(evolve(message, parts=[*message.parts, Native(approval_response)]))) == (
        [approval_request, approval_response],
        [],
    )


def test_builtin_call_without_result_type_is_dropped_with_its_reasoning():
    items, change_rules = replay_items(
        make_message_item("A"), REASONING_ITEM, {"type": "computer_call", "id": "cu_1", "call_id": "c1"}
    )
    assert (len(items), change_rules) == (1, ["drop-built-in-call", "drop-lone-reasoning"])


def test_text_between_calls_is_moved_before_calls():
    items, change_rules = encode_exchange(
        Exchange(mp.assistant(mp.ToolCall("a", "read"), "And", mp.ToolCall("b", "read")))
    )
    assert ([item.get("call_id") for item in items], change_rules) == (
        [None, "a", "b"],
        ["move-text-before-calls"],
    )


def test_files_are_encoded_in_user_messages_and_results():
    message = mp.user(
        "See",
        mp.File(b"IMG", "image/png"),
        mp.File(b"PDF", "application/pdf"),
        mp.File("https://example.com/a.pdf", "application/pdf"),
    )
    (result, user_item), _ = encode_exchange(
        Exchange(None, (ToolCallResult(mp.ToolCall("c1", "read"), message.parts),), (message,))
    )
    assert result["output"] == user_item["content"]
    assert user_item["content"][1:] == [
        {"type": "input_image", "image_url": "data:image/png;base64,SU1H", "detail": "auto"},
        {"type": "input_file", "filename": "file.pdf", "file_data": "data:application/pdf;base64,UERG"},
        {"type": "input_file", "file_url": "https://example.com/a.pdf"},
    ]


def test_options_map_to_body_fields():
    options = {
        "reasoningEffort": "high",
        "reasoningSummary": "auto",
        "textVerbosity": "low",
        "promptCacheKey": "s",
        "serviceTier": "priority",
        "parallelToolCalls": False,
        "truncation": "auto",
    }
    body, change_rules = build_body(options=options, temperature=0, top_k=5, max_output_tokens=99)
    assert body == {
        "model": "m",
        "input": [],
        "store": False,
        "stream": True,
        "temperature": 0,
        "max_output_tokens": 99,
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "s",
        "service_tier": "priority",
        "parallel_tool_calls": False,
        "truncation": "auto",
    }
    assert change_rules == ["drop-top-k"]


def test_encrypted_reasoning_is_requested_only_when_store_is_false():
    reasoning_dialect, include_field = Dialect(reasoning_model=True), "file_search_call.results"
    body, _ = build_body(dialect=reasoning_dialect, options={"include": [include_field]})
    assert body["include"] == [include_field, "reasoning.encrypted_content"]
    body, _ = build_body(dialect=reasoning_dialect, options={"store": True})
    assert (body["store"], "include" in body) == (True, False)


def test_provider_tools_follow_function_tools():
    body, _ = build_body(tools=[READ_TOOL], tool_choice="read", options={"tools": [{"type": "web_search"}]})
    assert [(tool["type"], tool.get("strict")) for tool in body["tools"]] == [
        ("function", False),
        ("web_search", None),
    ]
    assert body["tool_choice"] == {"type": "function", "name": "read"}


def test_system_prompt_field_follows_dialect():
    body, _ = build_body(dialect=Dialect(system_role="developer"), system=("A",))
    assert body["input"] == [{"type": "message", "role": "developer", "content": "A"}]
    body, _ = build_body(dialect=Dialect(system_in_instructions=True), system=("A", "B"))
    assert (body["instructions"], body["input"]) == ("A\nB", [])


def make_strict_object_schema(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def test_structured_output_and_verbosity_share_text_field():
    body, _ = build_body(output_schema=make_strict_object_schema(), options={"textVerbosity": "low"})
    text_format = {
        "type": "json_schema",
        "name": "output",
        "schema": make_strict_object_schema(),
        "strict": True,
    }
    assert body["text"] == {"format": text_format, "verbosity": "low"}


@pytest.mark.parametrize(
    ("schema", "is_compatible"),
    [
        (
            make_strict_object_schema(
                a={"type": ["string", "null"]}, b={"type": "array", "items": make_strict_object_schema()}
            ),
            True,
        ),
        (
            {
                **make_strict_object_schema(a={"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}]}),
                "$defs": {"A": make_strict_object_schema()},
            },
            True,
        ),
        ({**make_strict_object_schema(a={"type": "string"}), "required": []}, False),
        (make_strict_object_schema(a={"type": "object"}), False),
        (make_strict_object_schema(a={"type": "array"}), False),
        (make_strict_object_schema(a={}), False),
        (make_strict_object_schema(a={"type": "string", "format": "uri"}), False),
        (make_strict_object_schema(a={"oneOf": [make_strict_object_schema()]}), False),
        (make_strict_object_schema(a={"$ref": "#", "description": "Itself."}), False),
        ({"type": "array", "items": make_strict_object_schema()}, False),
    ],
)
def test_strict_mode_is_enabled_only_for_compatible_schemas(schema, is_compatible):
    assert is_strict_compatible(schema) is is_compatible


@pytest.mark.parametrize(
    "item",
    [
        {**FUNCTION_CALL_ITEM, "extra": 1},
        omit_id({**FUNCTION_CALL_ITEM, "arguments": {}}),
        {"role": "tool", "content": ""},
    ],
)
def test_sdk_validation_rejects_invalid_items(item):
    with pytest.raises(AssertionError, match=r"body.input\[0\]"):
        validate_request({"model": "m", "stream": True, "input": [item]})
