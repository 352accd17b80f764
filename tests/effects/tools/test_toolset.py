import attrs
import pytest

import modelport as mp
from modelport.adapters.schemas import JsonSchemaCompiler
from modelport.adapters.system import StructLog
from modelport.domain.wire.dialect import Dialect
from modelport.effects.toolset import ToolsetCache

PATH_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


class WarningRecorder(list):
    def warning(self, event, **fields):
        self.append(fields)


def make_tools(*names, schema=PATH_SCHEMA):
    return [mp.Tool(name, "A tool.", schema) for name in names]


def build_toolset(tools, toolset_cache=None, **fields):
    request = mp.Request("Hi", tools=tools, **fields)
    return mp.unwrap(
        (toolset_cache or ToolsetCache(JsonSchemaCompiler(), StructLog())).get_toolset(request, Dialect())
    )


def test_tools_are_filtered_and_sorted_and_request_overrides_agent():
    toolset = build_toolset(
        make_tools("read", "Zip", "bash", "edit", "grep"),
        agent=mp.Agent(permission={"edit": "deny", "read": "deny"}),
        permission={"read": "allow"},
        tool_switches={"grep": False, "edit": True, "absent": False},
    )
    assert [tool.name for tool in toolset.tools] == ["bash", "read", "Zip"]


def make_tools_with_property(property_schema):
    return make_tools("a", schema={"type": "object", "properties": {"x": property_schema}})


@pytest.mark.parametrize(
    ("tools", "fields", "expected_message"),
    [
        (make_tools("a", "a"), {}, "Duplicate tool name 'a'"),
        (make_tools("invalid"), {}, "reserved"),
        (make_tools("a b"), {}, "1 to 64 letters"),
        (make_tools("a" * 65), {}, "1 to 64 letters"),
        (make_tools(None), {}, "must be a string"),
        ([lambda: 1], {}, "<lambda>"),
        ([42], {}, "Tool or a function"),
        ([mp.Tool("a", "", PATH_SCHEMA, "run")], {}, "must be callable or None, got str"),
        ([mp.Tool("a", "", PATH_SCHEMA, subject="file")], {}, "subject 'file'"),
        (make_tools("a", schema="object"), {}, "'a'.*must be a dict"),
        (make_tools("a", schema={"type": "string"}), {}, "must describe an object"),
        (make_tools("b") + make_tools_with_property({"type": str}), {}, "'a' has no valid JSON Schema"),
        (make_tools_with_property({"type": "str"}), {}, "#/properties/x/type"),
        (make_tools_with_property("string"), {}, "#/properties/x must be a schema"),
        (make_tools_with_property({"$ref": "#/$defs/gone"}), {}, "not in the schema"),
        (make_tools_with_property({"$ref": "http://127.0.0.1:9/x.json"}), {}, "Nothing is fetched"),
        (make_tools_with_property({"$ref": "file:///x.json"}), {}, "Nothing is fetched"),
        (make_tools("a"), {"tool_choice": "b"}, "The tools are: a."),
        (make_tools("a"), {"tool_choice": {"type": "function"}}, "`tool_choice` must be"),
        (make_tools("a"), {"tool_choice": "a", "permission": "deny"}, "hides that tool"),
        ([], {"tool_choice": "required"}, "No tools"),
        (make_tools("a"), {"tool_switches": {"a": "false"}}, "True or False"),
        (make_tools("structured_output"), {"output": int}, "reserved"),
    ],
)
def test_invalid_tools_are_rejected_with_cause(tools, fields, expected_message):
    with pytest.raises(mp.InvalidRequest, match=expected_message):
        build_toolset(tools, **fields)


def test_invalid_tool_can_be_disabled():
    assert build_toolset(make_tools("a.b"), tool_switches={"a.b": False}).tools == ()


@pytest.mark.parametrize("tool_name", ["READFILE", "readfile", "functions.readFile", "readFile<|channel|>x"])
def test_near_match_tool_name_is_repaired(tool_name):
    call = build_toolset(make_tools("readFile")).repair_call(mp.ToolCall("1", tool_name, {"path": "a"}))
    assert call == mp.ToolCall("1", "readFile", {"path": "a"})


@pytest.mark.parametrize(
    ("tool_name", "arguments", "fields", "expected_message"),
    [
        ("write", {}, {}, "The tools are: read."),
        ("invalid", {}, {}, "no tool named"),
        ("read", {"path": 1}, {}, 'path: 1 is not of type "string"'),
        ("read", {}, {}, "required"),
        ("read", {"path": "a"}, {"tool_switches": {"read": False}}, "no tool named"),
        ("read", {"path": "a"}, {"tool_choice": "none"}, "switched off"),
        ("read", {"path": ".env"}, {"permission": {"read": {"*.env": "deny"}}}, "Permission denied"),
    ],
)
def test_non_executable_call_is_marked_invalid(tool_name, arguments, fields, expected_message):
    call = build_toolset(make_tools("read"), **fields).repair_call(mp.ToolCall("1", tool_name, arguments))
    assert (call.name, call.input["tool"], call.attempt) == ("invalid", tool_name, arguments)
    assert expected_message in call.input["error"]


def test_hidden_tool_name_is_not_repaired_to_visible_tool():
    toolset = build_toolset(make_tools("Run", "run"), tool_switches={"Run": False})
    assert toolset.repair_call(mp.ToolCall("1", "Run", {"path": "a"})).name == "invalid"


def test_recursive_schema_is_validated_at_all_depths():
    toolset = build_toolset(make_tools_with_property({"$ref": "#"}))
    assert toolset.repair_call(mp.ToolCall("1", "a", {"x": {"x": {}}})).name == "a"
    assert toolset.repair_call(mp.ToolCall("1", "a", {"x": {"x": 1}})).name == "invalid"


def test_uncompilable_schema_uses_basic_validation_and_warns_once():
    log = WarningRecorder()
    toolset = build_toolset(
        make_tools_with_property({"type": "string", "pattern": "("}),
        ToolsetCache(JsonSchemaCompiler(), log),
    )
    assert log == []
    assert toolset.repair_call(mp.ToolCall("1", "a", {"x": "text"})).name == "a"
    assert toolset.repair_call(mp.ToolCall("1", "a", {"x": 1})).name == "invalid"
    assert [fields["tool"] for fields in log] == ["a"]


def test_equal_tools_share_declaration_but_not_executors():
    toolset_cache = ToolsetCache(JsonSchemaCompiler(), StructLog())
    min_toolset, max_toolset = (
        build_toolset([mp.Tool("a", "", PATH_SCHEMA, execute)], toolset_cache) for execute in (min, max)
    )
    assert min_toolset.tools is max_toolset.tools
    assert (min_toolset.executors["a"], max_toolset.executors["a"]) == (min, max)


def test_cache_key_distinguishes_integer_1_from_true():
    toolset_cache = ToolsetCache(JsonSchemaCompiler(), StructLog())
    assert (
        build_toolset(make_tools_with_property({"const": 1}), toolset_cache).tools
        is not build_toolset(make_tools_with_property({"const": True}), toolset_cache).tools
    )


def test_methods_of_equal_objects_keep_their_instance():
    @attrs.frozen
    class Account:
        def get_owner(self):
            return self

    toolset_cache = ToolsetCache(JsonSchemaCompiler(), StructLog())
    for account in [Account(), Account()]:
        assert build_toolset([account.get_owner], toolset_cache).executors["get_owner"]() is account
        assert (
            build_toolset([account.get_owner], toolset_cache).tools
            is build_toolset([account.get_owner], toolset_cache).tools
        )


@pytest.mark.parametrize(("amount", "expected_name"), [(100, "pay"), (101, "invalid"), ("x", "invalid")])
def test_invalid_pattern_does_not_disable_other_constraints(amount, expected_name):
    schema = {
        "type": "object",
        "properties": {"account": {"type": "string", "pattern": "("}, "amount": {"$ref": "#/$defs/Amount"}},
        "$defs": {"Amount": {"type": "integer", "maximum": 100}},
    }
    call = mp.ToolCall("1", "pay", {"account": "main", "amount": amount})
    assert build_toolset(mp.Tool("pay", "", schema)).repair_call(call).name == expected_name
