import pytest

import modelport as mp

DENY_RULES = {"git push *": "deny", "rm *": "deny"}
ALLOW_RULES = dict.fromkeys(
    ("ls *", "git commit *", "env *", "find *", "bash -c *", "sudo apt *", "cat src/*", "out/*", "uv run *"),
    "allow",
)


def get_command_action(command, actions_by_pattern, argument_name="command"):
    rules = mp.Agent(permission={"run": actions_by_pattern}).permission
    return mp.decide(mp.Tool("run", "", {}), {argument_name: command}, rules)


@pytest.mark.parametrize(
    "command",
    [
        "X=1 git push",
        "if true; then git push; fi",
        "case a in a) git push;; esac",
        "f() { git push; }; f",
        "! git push",
        "(cd a && git push)",
        'echo "$(git push)"',
        "echo `git push`",
        "X=$(git push)",
        "cat <(git push)",
        "cat <<END\n$(git push)\nEND",
        "'git' pu\"sh\"",
        "\\git push",
        "gi\\\nt push",
        "ls # a\\\ngit push",
        "ls\n\\git push",
        ">log git push",
        "git 2>/dev/null push",
        "ls && git >log push",
        "/usr/bin/git push",
        "git -C repository --no-pager push",
        "env -i X=1 git push",
        "env -S 'git push'",
        "sudo -u root nice -n 5 git push",
        "time -p { git push; }",
        "timeout -s KILL 5 git push",
        "timeout --foreground 5 git push",
        "ls | xargs -n 1 rm",
        "find . -exec rm {} +",
        "bash -lc 'X=1 git push'",
        "sudo sh -c \"eval 'git push'\"",
        "ssh host 'git push'",
        "uv run --with a git push",
        "conda run -n base rm a",
        "npx git push",
        "git push 'unterminated",
        ["bash", "-c", "X=1 git push"],
    ],
)
def test_deny_rule_matches_command_in_any_syntax(command):
    assert get_command_action(command, DENY_RULES) == "deny"


def test_deny_rule_matches_command_in_argument_with_other_name():
    assert get_command_action("X=1 git push", DENY_RULES, "instruction") == "deny"


@pytest.mark.parametrize(
    "command",
    [
        "$PROGRAM push",
        "git $action",
        "git pu{s,}h",
        "$'\\x67it' push",
        "/usr/bin/g?t push",
        "echo push | xargs git",
        "echo git push | sh",
        "echo git push | bash -o errexit",
        "echo \"${x:-'$(git push)'}\"",
        'eval "$code"',
        "echo ${x:-`git push`}",
        "echo `echo \\`git push\\``",
        "cat <<END\n`git push`\nEND",
        "ls 'unterminated",
        "env " * 100 + "ls",
    ],
    ids=lambda command: command[:30],
)
def test_unresolvable_command_is_not_allowed(command):
    assert get_command_action(command, DENY_RULES) != "allow"


@pytest.mark.parametrize(
    "command",
    [
        "git commit -m 'a; git push'",
        "git log $revision",
        "echo git push",
        "timeout 5 git rm a",
        "ls *.py | xargs grep rm",
        "command -v rm",
        "uv run pytest $options",
        "npm rm left-pad",
        "[ -f a ] && bash build.sh",
        "source .venv/bin/activate && pytest \\\n  -q",
        "cat > a.md <<'END'\n`git push`\nEND",
    ],
)
def test_deny_rule_does_not_match_other_commands(command):
    assert get_command_action(command, DENY_RULES) == "allow"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("git commit -m 'a; b > c'", "allow"),
        ("for name in a b; do ls $name; done 2>/dev/null", "allow"),
        ("ls > out/a", "allow"),
        ("env ls", "allow"),
        ("uv run pytest", "allow"),
        ("sudo apt update", "allow"),
        ("find . -name a", "allow"),
        ("ls > ls", "deny"),
        ("ls > out/../a", "deny"),
        ("PATH=. ls", "deny"),
        ("export PATH=.; ls", "deny"),
        ("/tmp/ls", "deny"),
        ("env make", "deny"),
        ("find . -exec make {} +", "deny"),
        ("find . -exec make {} + -exec ls {} +", "deny"),
        ("bash -c 'ls; make'", "deny"),
        ("bash -c make ls", "deny"),
        ("cat src/'..'/a", "deny"),
        ("ls 'unterminated", "deny"),
    ],
)
def test_allow_rule_applies_only_to_matching_commands(command, expected):
    assert get_command_action(command, {"*": "deny", **ALLOW_RULES}) == expected
