import httpx
import pytest

import modelport as mp
from modelport.domain.config.merge import merge_documents
from modelport.domain.config.parse import ConfigDocument
from modelport.testing import Call, ScriptedModel


def run_scripted_tool_calls(config=None, **request_fields):
    """Run a `delete_file` call and a `bash` call, and return the arguments of those that were executed."""
    executed_arguments = []

    def delete_file(path: str) -> None:
        executed_arguments.append(path)

    def run_command(command: str) -> None:
        executed_arguments.append(command)

    calls = [Call("delete_file", {"path": "a"}), Call("bash", {"command": "git push"})]
    with mp.LLM(ScriptedModel(calls, then="Done.").layer(config)) as llm:
        mp.unwrap(
            llm.run(
                mp.Request("Hi", tools=[delete_file, mp.tool(run_command, name="bash")], **request_fields)
            )
        )
    return sorted(executed_arguments)


def prepare_request(config=None, **request_fields):
    transport = httpx.MockTransport(lambda _: httpx.Response(500))
    with mp.LLM(mp.layers.isolated(config, {"OPENAI_API_KEY": "dummy"}, transport=transport)) as llm:
        return llm.prepare(mp.Request("Hi", model="openai/gpt-5", **request_fields))


@pytest.mark.parametrize("tool_name", ["delete_files", "deleteFile", "delte_file", "dleete_*", "*_fiel"])
@pytest.mark.parametrize("rule_source", ["permission", "agent", "tool_switches", "config", "config_tools"])
def test_misspelled_tool_name_is_rejected(tool_name, rule_source):
    options_by_source = {
        "permission": {"permission": {tool_name: "deny"}},
        "agent": {"agent": mp.Agent(permission={tool_name: "ask"})},
        "tool_switches": {"tool_switches": {tool_name: False}},
        "config": {"config": {"permission": {tool_name: "deny"}}},
        "config_tools": {"config": {"tools": {tool_name: False}}},
    }
    with pytest.raises(mp.InvalidRequest, match="Did you mean 'delete_file'"):
        run_scripted_tool_calls(**options_by_source[rule_source])


@pytest.mark.parametrize(
    "permission",
    [{"webfetch": "deny", "mcp_*": "ask", "hash": "deny"}, {"delete_files": "deny", "delete_file": "allow"}],
)
def test_rule_for_absent_tool_is_valid(permission):
    assert run_scripted_tool_calls(permission=permission) == ["a", "git push"]


def test_tool_switches_match_patterns():
    assert run_scripted_tool_calls(tool_switches={"bash": True, "*": False}) == ["git push"]


@pytest.mark.parametrize(
    "permission",
    [
        {"bash": "deny", "*": "ask"},
        {"write": "deny", "edit": "allow"},
        {"bash": {"git push *": "deny", "git *": "allow"}},
    ],
)
def test_unreachable_rule_is_rejected(permission):
    with pytest.raises(mp.InvalidRequest, match="unreachable"):
        mp.Agent(permission=permission)
    assert "unreachable" in str(prepare_request({"permission": permission}).failure())


@pytest.mark.parametrize(
    "config",
    [
        {"permission": {"bash": "deny"}},
        {"permission": {"bash": {"git push *": "ask"}}},
        {"tools": {"bash": False}, "permission": "allow"},
    ],
)
def test_request_cannot_override_config_restriction(config):
    assert run_scripted_tool_calls(config, permission="allow") == ["a"]


def test_config_cannot_override_request_restriction():
    assert run_scripted_tool_calls({"permission": "allow"}, permission={"bash": "deny"}) == ["a"]


def test_config_layers_append_their_rules():
    layers = [
        {"permission": {"bash": "deny"}, "tools": {"a": False}},
        {"permission": {"edit": "ask"}, "tools": {}},
    ]
    config = mp.unwrap(merge_documents([ConfigDocument("config", layer, str) for layer in layers], {}))
    assert config.permission == (mp.Rule("bash", "*", "deny"), mp.Rule("edit", "*", "ask"))
    assert config.tools == (mp.Rule("a", "*", "deny"),)


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ({"permission": {"bash": "Deny"}}, "permission.bash must be"),
        ({"permissions": {"bash": "deny"}}, '"permission"'),
        ({"tools": {"bash": "false"}}, "tools.bash must be"),
        ({"disabled_providers": ["open-ai"]}, '"openai"'),
        ({"disabled_providers": ["openai/gpt-5"]}, '"openai"'),
        ({"disabled_providers": ["bedrock"]}, '"amazon-bedrock"'),
        ({"enabled_providers": ["openai", "antropic"]}, '"anthropic"'),
        ({"provider": {"opnai": {"blacklist": ["gpt-5"]}}}, '"openai"'),
        ({"provider": {"openai": {"blacklist": ["openai/gpt-5"]}}}, '"gpt-5"'),
        ({"provider": {"openai": {"blacklist": ["GPT5"]}}}, '"gpt-5"'),
        ({"provider": {"openai": {"blacklist": ["gpt-5*"]}}}, "exact ids"),
        ({"provider": {"openai": {"whitelist": ["gpt-5", "gpt-5-mnii"]}}}, '"gpt-5-mini"'),
    ],
)
def test_invalid_config_restriction_is_rejected(config, expected_message):
    error = prepare_request(config).failure()
    assert isinstance(error, mp.InitError)
    assert expected_message in str(error)


def test_unknown_id_without_near_match_is_accepted_in_exclusion_list():
    config = {"disabled_providers": ["company-proxy"], "provider": {"openai": {"blacklist": ["gpt-2"]}}}
    assert mp.is_successful(prepare_request(config))


@pytest.mark.parametrize("model_name", ["antropic/claude-sonnet-4-5", "anthropic/claude-sonet-4-5"])
def test_misspelled_fallback_is_rejected_before_first_request(model_name):
    error = prepare_request(fallbacks=[model_name]).failure()
    assert isinstance(error, mp.InvalidRequest)
    assert "anthropic" in str(error).partition("Did you mean")[2]


@pytest.mark.parametrize("config", [None, {"disabled_providers": ["anthropic"]}])
def test_fallback_without_key_or_disabled_is_valid(config):
    assert mp.is_successful(prepare_request(config, fallbacks=["anthropic/claude-sonnet-4-5"]))
