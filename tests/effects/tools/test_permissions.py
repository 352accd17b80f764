import pytest

import modelport as mp
from modelport.domain.tools.permissions import as_rules, decide, is_tool_hidden, matches_pattern


def get_permission_action(rules, arguments, properties=None, subject=()):
    schema_properties = properties or {name: {} for name in arguments}
    tool = mp.Tool("t", "", {"type": "object", "properties": schema_properties}, subject=subject)
    return decide(tool, arguments, as_rules({"t": rules}))


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("*", "a/b\nc", True),
        ("ls *", "ls", True),
        ("ls *", "lsof", False),
        ("a?c", "abc", True),
        ("a.c", "abc", False),
        ("[id].tsx", "[id].tsx", True),
        ("[id].tsx", "i.tsx", False),
        ("src/*", "src\\a.py", True),
        ("a", "a\n", False),
        ("*a" * 30 + "*b", "a" * 100_000, False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_wildcard_matches_full_string(pattern, text, expected):
    assert matches_pattern(pattern, text) is expected


@pytest.mark.parametrize(
    ("permission", "tool_name", "expected"),
    [
        ({"bash": "deny"}, "bash", True),
        ({"bash": {"*": "deny", "ls *": "allow"}}, "bash", False),
        ({"*": "deny", "read": "allow"}, "read", False),
        ({"mcp_*": "deny"}, "mcp_search", True),
        ({"edit": "deny"}, "apply_patch", True),
        ({"write": "deny"}, "write", True),
        ({"write": "deny"}, "edit", False),
        ("deny", "anything", True),
        ([{"permission": "a", "pattern": "*", "action": "deny"}], "a", True),
    ],
)
def test_tool_is_hidden_when_last_rule_denies_all(permission, tool_name, expected):
    assert is_tool_hidden(tool_name, as_rules(permission)) is expected


@pytest.mark.parametrize("permission", [{"bash": "Deny"}, {"bash": False}, {"bash": {1: "ask"}}, ["deny"], 3])
def test_misspelled_rule_is_rejected(permission):
    with pytest.raises(mp.InvalidRequest, match="permission"):
        mp.Request("Hi", permission=permission)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("ls", "allow"),
        ("ls -l src 2>&1", "allow"),
        ("ls a && ls b", "allow"),
        ("make && make test", "allow"),
        ("make", "ask"),
        ("LS", "ask"),
        ("./ls", "ask"),
        ("make /../ls", "ask"),
        ("", "ask"),
        ("ls . ; make", "ask"),
        ("ls $(make)", "ask"),
        ("ls `make`", "ask"),
        ("ls .\nmake", "ask"),
        ("ls > notes", "ask"),
        ("ls . | git  push", "deny"),
        ("(git push)", "deny"),
        (["git", "push", "origin"], "deny"),
    ],
)
def test_each_chained_command_requires_permission(command, expected):
    rules = {"*": "ask", "ls *": "allow", "make && make test": "allow", "git push *": "deny"}
    assert get_permission_action(rules, {"command": command, "description": "ls", "timeout": 5}) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("src/a.py", "allow"),
        ("./src/a.py", "allow"),
        ("src/(auth)/a.py", "allow"),
        ("src/../a.py", "ask"),
        ("src\\..\\a.py", "ask"),
        ("src/.ENV", "deny"),
        ("src//./keys/a", "deny"),
        ("src/x/../keys/a", "deny"),
    ],
)
def test_path_is_normalized_before_matching(path, expected):
    rules = {"src/*": "allow", "*.env": "deny", "src/keys/*": "deny"}
    assert get_permission_action(rules, {"path": path, "content": "x = 1; y = 2"}) == expected


def test_all_non_text_arguments_must_be_allowed():
    rules = {"*": "deny", "src/*": "allow"}
    assert get_permission_action(rules, {"source": "src/a", "destination": "src/b"}) == "allow"
    assert get_permission_action(rules, {"source": "src/a", "destination": "b"}) == "deny"
    assert get_permission_action(rules, {"paths": ["src/a", "b"]}) == "deny"
    assert get_permission_action(rules, {"path": "b", "content": "src/a"}) == "deny"
    assert get_permission_action(rules, {"text": "src/a"}) == "allow"
    assert get_permission_action(rules, {"description": "src/a"}, {"path": {}, "description": {}}) == "deny"


def test_subject_selects_matched_argument():
    arguments = {"path": "src/a", "encoding": "utf-8", "content": "a.env"}
    assert (
        get_permission_action({"*": "deny", "src/*": "allow", "*.env": "deny"}, arguments, subject="path")
        == "allow"
    )


def test_deny_pattern_matches_defaults_numbers_and_keys():
    assert get_permission_action({"prod": "deny"}, {}, {"stage": {"default": "prod"}}) == "deny"
    assert get_permission_action({"1": "deny"}, {"pid": 1, "signal": "TERM"}) == "deny"
    assert get_permission_action({"*.env": "deny"}, {"files": {".env": "x"}}) == "deny"
    assert get_permission_action({"*.env": "deny"}, {"path": "a.py"}) == "allow"


def test_url_is_not_split_at_query():
    rules = {"*": "deny", "https://example.com/*": "allow"}
    assert get_permission_action(rules, {"url": "https://example.com/?a=1&b=2"}) == "allow"


def test_command_is_matched_separately_from_working_directory():
    def run_shell(command: str, workdir: str = "."): ...

    def read_file(path: str, workdir: str = "."): ...

    rules = mp.Agent(permission={"*": {"*": "ask", "ls *": "allow", "/etc*": "deny"}}).permission
    assert mp.decide(mp.tool(run_shell), {"command": "ls"}, rules) == "allow"
    assert mp.decide(mp.tool(run_shell), {"command": "ls", "workdir": "src"}, rules) == "allow"
    assert mp.decide(mp.tool(run_shell), {"command": "make", "workdir": "ls"}, rules) == "ask"
    assert mp.decide(mp.tool(run_shell), {"command": "ls", "workdir": "/etc"}, rules) == "deny"
    assert mp.decide(mp.tool(read_file), {"path": "ls", "workdir": "/home"}, rules) == "ask"


@pytest.mark.parametrize("path", [".env/", ".env/.", "./.env//", ".env/./", ".env\\"])
def test_trailing_slash_does_not_bypass_deny_rule(path):
    rules = mp.Agent(permission={"read": {".env": "deny"}}).permission
    assert mp.decide(mp.Tool("read", "", {}), {"path": path}, rules) == "deny"


@pytest.mark.parametrize("nested_argument", [frozendict(command="rm x"), ("rm", "x")])
def test_rules_match_inside_immutable_arguments(nested_argument):
    assert get_permission_action({"*": "allow", "rm *": "deny"}, {"what": nested_argument}) == "deny"
