"""Requests are adapted to a server's limits on schemas, images and message formats."""

import json
import struct

import httpx
import pytest
from hypothesis import given, strategies as st

import modelport as mp
from modelport.domain.tools.json_schema import iter_subschemas
from modelport.domain.transforms.images import read_longest_edge
from modelport.domain.transforms.schemas import SCHEMA_RULES, rewrite_schema
from modelport.domain.transforms.schemas.tree import list_nodes, resolve_reference

CLAUDE_MODEL_ID = "anthropic/claude-haiku-4-5"


def prepare_body(model, messages="Hello", **request_fields):
    provider_id, model_id = model.split("/", 1)
    provider_config = {
        "options": {"baseURL": "http://127.0.0.1:9/v1", "apiKey": "key"},
        "models": {model_id: {}},
    }
    transport = httpx.MockTransport(lambda _request: httpx.Response(404))
    with mp.LLM(mp.layers.isolated({"provider": {provider_id: provider_config}}, transport=transport)) as llm:
        return json.loads(mp.unwrap(llm.prepare(mp.Request(messages, model=model, **request_fields))).body)


def build_tool(properties, name="search"):
    return mp.Tool(name, "Search.", {"type": "object", "properties": properties})


def build_png(height_pixels):
    return mp.File(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1, height_pixels), "image/png")


SCHEMA_STRATEGY = st.recursive(
    st.builds(dict, type=st.sampled_from(["string", "object", "array"])),
    lambda child_strategy: st.one_of(
        st.dictionaries(
            st.sampled_from(["properties", "$defs", "definitions"]),
            st.dictionaries(st.sampled_from(["a", "$top", "ref1"]), child_strategy, min_size=1),
        ),
        st.dictionaries(
            st.sampled_from(["items", "prefixItems", "oneOf", "anyOf", "allOf"]),
            st.lists(child_strategy, min_size=1, max_size=2),
            max_size=2,
        ),
        st.dictionaries(st.sampled_from(["not", "additionalItems", "additionalProperties"]), child_strategy),
    ),
    max_leaves=6,
)


@given(SCHEMA_STRATEGY, st.lists(st.sampled_from(sorted(SCHEMA_RULES)), min_size=1, max_size=3), st.data())
def test_references_are_resolvable_after_every_rewrite(schema, rules, data_source):
    path_strategy = st.sampled_from([path for path, _ in iter_subschemas(schema)])
    data_source.draw(st.sampled_from(list_nodes(schema)))["$ref"] = data_source.draw(path_strategy)
    schema["properties"] = {**schema.get("properties", {}), "link": {"$ref": data_source.draw(path_strategy)}}
    rewritten_schema = rewrite_schema(schema, tuple(rules))
    references = [node["$ref"] for node in list_nodes(rewritten_schema) if "$ref" in node]
    assert [
        reference for reference in references if resolve_reference(rewritten_schema, reference) is None
    ] == []


@pytest.mark.parametrize(
    ("model", "pattern", "is_sent"),
    [
        ("openai/gpt-5", r"^(?!\.)[a-z.]+$", False),
        ("openai/gpt-5", r"\d+", True),
        ("custom/qwen3", "[a-z]+", False),
        ("custom/qwen3", r"^\d+$", False),
        ("custom/qwen3", r"^[^a-z]+\.txt$", True),
    ],
)
def test_rejected_pattern_moves_to_description(model, pattern, is_sent):
    [tool] = prepare_body(model, tools=[build_tool({"name": {"type": "string", "pattern": pattern}})])[
        "tools"
    ]
    property_schema = tool.get("function", tool)["parameters"]["properties"]["name"]
    assert ("pattern" in property_schema, "description" in property_schema) == (is_sent, not is_sent)


def test_history_tool_calls_use_the_schema_property_aliases():
    call = mp.ToolCall("call_1", "search", {"$top": 1, "@top": 2})
    history = [mp.user("Search."), mp.assistant(call), mp.tool_result("call_1", "None.")]
    body = prepare_body(CLAUDE_MODEL_ID, history, tools=[build_tool({"$top": {}, "@top": {}})])
    aliases = list(body["tools"][0]["input_schema"]["properties"])
    assert all(alias.isidentifier() for alias in aliases)
    assert body["messages"][1]["content"][0]["input"] == dict(zip(aliases, [1, 2], strict=True))


@pytest.mark.parametrize(
    ("heights_pixels", "expected_count"),
    [([9000, 8000], 1), ([8] * 100, 100), ([8] * 101, 81), ([3000] * 21, 17), ([3000] + [8] * 30, 30)],
)
def test_images_exceeding_a_limit_are_replaced_by_text(heights_pixels, expected_count):
    [message] = prepare_body(CLAUDE_MODEL_ID, [mp.user(*map(build_png, heights_pixels))])["messages"]
    expected = ["text"] * (len(heights_pixels) - expected_count) + ["image"] * expected_count
    assert [block["type"] for block in message["content"]] == expected


def test_placeholder_keeps_the_cache_breakpoint_of_an_omitted_image():
    marked_image = mp.File(build_png(1).data, "image/png", native={"cache": True})
    history = [mp.user(marked_image, *[build_png(1)] * 600)]
    [message] = prepare_body(CLAUDE_MODEL_ID, history, cache=False)["messages"]
    assert (message["content"][0]["type"], message["content"][0]["cache_control"]) == (
        "text",
        {"type": "ephemeral"},
    )


def test_image_exceeding_byte_limit_is_replaced_by_text():
    [message] = prepare_body(CLAUDE_MODEL_ID, [mp.user(mp.File(bytes(8 << 20), "image/png"))])["messages"]
    assert "must be compressed" in message["content"][0]["text"]


@pytest.mark.parametrize(
    ("image_data", "expected_pixels"),
    [
        (b"GIF89a" + struct.pack("<HH", 9000, 2), 9000),
        (b"\xff\xd8\xff\xe0\0\4ab\xff\xc2\0\x11\x08" + struct.pack(">HH", 2, 9000), 9000),
        (b"RIFF....WEBPVP8X" + bytes(8) + (8999).to_bytes(3, "little") + bytes(3), 9000),
        (b"\xff\xd8\xff", 0),
    ],
)
def test_longest_edge_is_read_from_header(image_data, expected_pixels):
    assert read_longest_edge(image_data) == expected_pixels


def test_consecutive_user_turns_are_merged_for_mistral():
    assert len(prepare_body("custom/Mistral-7B", [mp.user("One."), mp.user("Two.")])["messages"]) == 1


def test_gateway_request_uses_max_completion_tokens_for_gpt_5():
    assert prepare_body("custom/gpt-5.1", max_output_tokens=99)["max_completion_tokens"] == 99


def test_workers_ai_request_has_string_content():
    history = [mp.user("Go."), mp.assistant(mp.ToolCall("call_1", "search")), mp.tool_result("call_1", "No.")]
    assert prepare_body("custom/@cf/qwen/qwen3", history)["messages"][1]["content"] == ""


def test_lm_studio_request_declares_only_the_forced_tool():
    body = prepare_body(
        "lmstudio/qwen3", tools=[build_tool({}), build_tool({}, "fetch")], tool_choice="search"
    )
    assert (body["tool_choice"], [tool["function"]["name"] for tool in body["tools"]]) == (
        "required",
        ["search"],
    )


def generate_with_arguments(arguments, **request_fields):
    """Return the reply in which the model calls the request's first tool with `arguments`."""

    def handle_request(request):
        name = json.loads(request.content)["tools"][0]["function"]["name"]
        call = {"id": "call_1", "function": {"name": name, "arguments": json.dumps(arguments)}}
        choice = {"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
        return httpx.Response(200, json={"choices": [choice]})

    config = {
        "provider": {"own": {"options": {"baseURL": "http://127.0.0.1:9/v1"}, "models": {"claude": {}}}}
    }
    with mp.LLM(mp.layers.isolated(config, transport=httpx.MockTransport(handle_request))) as llm:
        return mp.unwrap(llm.generate(mp.Request("Search.", model="own/claude", **request_fields)))


def test_aliased_string_argument_is_restored_and_coerced():
    tool = build_tool({"$top": {"type": "integer"}})
    [alias] = prepare_body(CLAUDE_MODEL_ID, tools=[tool])["tools"][0]["input_schema"]["properties"]
    assert generate_with_arguments({alias: "5"}, tools=[tool]).tool_calls[0].input == {"$top": 5}
    assert generate_with_arguments({alias: "5"}, output=tool.schema).output == {"$top": 5}


def test_deny_rule_matches_coerced_argument():
    tool = build_tool({"paths": {"type": "array", "items": {"type": "string"}}})
    reply = generate_with_arguments(
        {"paths": '["secrets/a"]'}, tools=[tool], permission={"search": {"secrets/*": "deny"}}
    )
    assert reply.tool_calls[0].input["error"].startswith("Permission denied")
