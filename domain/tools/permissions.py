"""Permission rules: which tools are visible, and whether a call may run."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from posixpath import normpath
from typing import Any, Final, Literal, cast
lazy import shlex
lazy from fnmatch import fnmatchcase

from attrs import frozen

from ..errors import InvalidRequest
from ..jsontext import encode_json
from ..jsonvalue import JsonObject, freeze_value
from .tool import Tool
lazy from ..suggest import find_intended_name
lazy from .shell import ParsedScript, parse_script

type Action = Literal["allow", "ask", "deny"]

# In order of increasing restrictiveness.
PERMISSION_ACTIONS: Final[tuple[Action, ...]] = ("allow", "ask", "deny")
# The rules of a group also apply to these tools.
_PERMISSION_GROUP_BY_TOOL: Final = {
    **dict.fromkeys(("write", "apply_patch", "multiedit"), "edit"),
    **dict.fromkeys(("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"), "read"),
}
# Shared rule sets name OpenCode's permissions, so these are not typos of a similar tool name.
_STANDARD_PERMISSION_NAMES: Final = frozenset(
    {"read", "edit", "write", "patch", "glob", "grep", "list", "bash", "task", "skill", "lsp", "question"}
)
_FORMAT_HINT: Final = (
    'Pass Rule records, or a dict such as {"edit": "deny", "bash": {"*": "ask", "ls *": "allow"}}.'
)


@frozen(cache_hash=True)
class Rule:
    """A permission rule. The last matching rule takes precedence.

    `action` (`allow`, `ask` or `deny`) applies to tools whose name matches the glob `permission`, for calls
    whose arguments match the glob `pattern`. Raises `InvalidRequest` for an invalid field.
    """

    permission: str
    pattern: str
    action: Action

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.permission, str) and isinstance(self.pattern, str)):
            raise InvalidRequest(
                "A permission rule's tool and pattern must be strings, "
                f"got {self.permission!r:.80} and {self.pattern!r:.80}. {_FORMAT_HINT}"
            )
        if self.action not in PERMISSION_ACTIONS:
            raise InvalidRequest(
                f"The permission action for {self.permission!r:.80} must be 'allow', 'ask' or 'deny', "
                f"got {self.action!r:.80}."
            )


# `str`, because type checkers infer no `Action` in a dict variable. `Rule` validates each value.
type Permission = Action | Sequence[Rule] | Mapping[str, str | Mapping[str, str]]


# Independent rule sets. The most restrictive action takes precedence.
type RuleSets = tuple[tuple[Rule, ...], ...]


def as_rules(permission: Permission | None) -> tuple[Rule, ...]:
    """Convert one action, or the config form such as `{"bash": {"ls *": "allow"}}`, to rules."""
    if permission is None or permission == ():
        return ()
    if isinstance(permission, str):
        return (Rule("*", "*", permission),)
    if isinstance(permission, Mapping):
        rules = tuple(
            Rule(name, pattern, cast("Action", action))
            for name, value in permission.items()
            for pattern, action in (value.items() if isinstance(value, Mapping) else [("*", value)])
        )
        _validate_rule_order(rules)
        return rules
    return tuple(map(_convert_rule, permission if isinstance(permission, Iterable) else [permission]))


@lru_cache(maxsize=64)
def _validate_rule_order(rules: tuple[Rule, ...]) -> None:
    """Raise `InvalidRequest` if a later, less restrictive rule matches every call of an earlier rule."""
    for index, rule in enumerate(rules):
        less_restrictive_actions = PERMISSION_ACTIONS[: PERMISSION_ACTIONS.index(rule.action)]
        for later_rule in rules[index + 1 :] if less_restrictive_actions else ():
            if later_rule.action in less_restrictive_actions and _is_shadowed(rule, later_rule):
                raise InvalidRequest(
                    f"The permission rule {_format_rule(rule)} is unreachable: the last matching rule takes "
                    f"precedence, and {_format_rule(later_rule)} follows it. Put the more general rule first."
                )


def _is_shadowed(rule: Rule, later_rule: Rule) -> bool:
    # Only a `*` in `later_rule` matches both expansions of a `*` in `rule`.
    return all(
        select_tool_rules(rule.permission.replace("*", expansion), [later_rule])
        and matches_rule(later_rule, later_rule.pattern, rule.pattern.replace("*", expansion))
        for expansion in ("", "\0\0")
    )


def _format_rule(rule: Rule) -> str:
    return f"({rule.permission!r:.80}, {rule.pattern!r:.80}, {rule.action!r})"


def validate_tool_names(source: str, rules: Sequence[Rule], tool_names: Sequence[str]) -> None:
    """Raise `InvalidRequest` if a restrictive rule from `source` has a misspelled name of `tool_names`."""
    rule_names = {rule.permission for rule in rules}
    groups = [_PERMISSION_GROUP_BY_TOOL[name] for name in tool_names if name in _PERMISSION_GROUP_BY_TOOL]
    # A tool that has its own rule is not the target of a similar name.
    candidates = [name for name in (*tool_names, *groups) if name not in rule_names]
    restrictive_rules = {
        rule.permission: rule for rule in rules if (rule.action, rule.pattern) != ("allow", "*")
    }
    for pattern, rule in restrictive_rules.items():
        if pattern in _STANDARD_PERMISSION_NAMES or any(
            matches_rule(rule, pattern, name) for name in (*tool_names, *groups)
        ):
            continue
        if intended_name := _find_intended_pattern(pattern, candidates):
            raise InvalidRequest(
                f"{source} names {pattern!r:.80}, which matches no tool. Did you mean {intended_name!r:.80}? "
                f"If not, add an entry for {intended_name!r:.80} too."
            )


def _find_intended_pattern(pattern: str, tool_names: Sequence[str]) -> str | None:
    if "*" not in pattern:
        return find_intended_name(pattern, tool_names)
    # The literal part of `pattern` is compared with each sequence of complete words in a tool name.
    tool_name_by_substring: dict[str, str] = {}
    for name in tool_names:
        boundaries = [0, *(index for index, character in enumerate(name) if character in "_-"), len(name)]
        start_indexes = boundaries if pattern.startswith("*") else [0]
        end_indexes = boundaries if pattern.endswith("*") else [len(name)]
        tool_name_by_substring |= {
            name[start:end]: name for start in start_indexes for end in end_indexes if start < end
        }
    return tool_name_by_substring.get(find_intended_name(pattern, tool_name_by_substring) or "")


def _convert_rule(entry: object) -> Rule:
    if isinstance(entry, Mapping) and entry.keys() == {"permission", "pattern", "action"}:
        return Rule(**entry)
    if not isinstance(entry, Rule):
        raise InvalidRequest(f"`permission` must contain rules, got {type(entry).__name__}. {_FORMAT_HINT}")
    return entry


def matches_pattern(pattern: str, text: str) -> bool:
    """Match all of `text`: `*` is any substring, `?` is one character, and a final ` *` is optional."""
    glob = pattern.replace("\\", "/").replace("[", "[[]")
    text = text.replace("\\", "/")
    return fnmatchcase(text, glob) or (glob.endswith(" *") and fnmatchcase(text, glob[:-2]))


def matches_rule(rule: Rule, pattern: str, text: str) -> bool:
    """Match as `matches_pattern` does, but ignore case for `ask` and `deny`, as many file systems do."""
    return (
        matches_pattern(pattern, text)
        if rule.action == "allow"
        else matches_pattern(pattern.lower(), text.lower())
    )


def select_tool_rules(tool_name: str, rules: Sequence[Rule]) -> list[Rule]:
    """Return the `rules` that apply to `tool_name`, in order."""
    names = (
        (tool_name, _PERMISSION_GROUP_BY_TOOL[tool_name])
        if tool_name in _PERMISSION_GROUP_BY_TOOL
        else (tool_name,)
    )
    return [
        rule
        for rule in rules
        if any(matches_rule(rule, rule.permission, permission_name) for permission_name in names)
    ]


def is_tool_hidden(tool_name: str, rules: Sequence[Rule]) -> bool:
    """Return whether the tool's last rule denies every call, so that it is omitted from the request."""
    tool_rules = select_tool_rules(tool_name, rules)
    return bool(tool_rules) and tool_rules[-1].pattern == "*" and tool_rules[-1].action == "deny"


# Arguments that contain content rather than a call's target. Names are compared without `_` or case.
_PAYLOAD_ARGUMENT_NAMES: Final = frozenset(
    {"content", "contents", "text", "body", "description", "reason", "old", "new"}
    | {prefix + suffix for prefix in ("old", "new") for suffix in ("string", "str", "text")}
)
_COMMAND_ARGUMENT_NAMES: Final = frozenset({"command", "cmd"})
_SCRIPT_ARGUMENT_NAMES: Final = _COMMAND_ARGUMENT_NAMES | {
    "commands",
    "commandline",
    "cmdline",
    "shellcommand",
}
_SHELL_TOOL_PATTERN: Final = re.compile(r"(?:^|[_-])(?:bash|sh|zsh|shell|terminal)(?:$|[_-])", re.IGNORECASE)
_SHELL_TOOL_ARGUMENT_NAMES: Final = frozenset({"script", "code", "input", "line"})
# With a command, these only set its working directory, and no command pattern would match them.
_DIRECTORY_ARGUMENT_NAMES: Final = frozenset({"cwd", "workdir", "workingdir", "workingdirectory"})
_SHELL_OPERATOR_PATTERN: Final = re.compile(r"[;&|<>`\r\n]|\$\(")
_STREAM_MERGE_PATTERN: Final = re.compile(r"(?<=\s)[12]?>&[12](?=\s|$)")
_URL_PATTERN: Final = re.compile(r"https?://\S*")
# `./src/a` is `src/a`, but `./ls` is not `ls`.
_CURRENT_DIRECTORY_PATTERN: Final = re.compile(r"^\./(?=[^\s/]+/)")
_REDUNDANT_SEGMENT_PATTERN: Final = re.compile(r"(?<![^/])\./|(?<=[^:]/)/+|(?<=^/)/+")


def decide(tool: Tool, arguments: JsonObject, rules: Sequence[Rule]) -> Action:
    """Return the strictest action of `rules` for any of `arguments`. A `tool` with no rules is allowed."""
    tool_rules = select_tool_rules(tool.name, rules)
    if not tool_rules or tool_rules[-1].pattern == "*":
        return tool_rules[-1].action if tool_rules else "allow"
    subjects, secondary_texts = _collect_match_texts(tool, arguments)
    scripts, argument_vectors = _find_scripts(tool, arguments)
    actions: set[Action] = set()
    for subject in subjects or [""]:
        if subject in scripts and not _is_exact_pattern(subject, tool_rules):
            actions.update(_iter_script_actions(subject, tool_rules))
            continue
        for subcommand in _split_commands(subject, tool_rules):
            actions.update(_iter_subject_actions(subcommand, tool_rules))
        # An argument with any other name may still be passed to a shell.
        if " " in subject and not _is_exact_pattern(subject, tool_rules) and _has_command_pattern(tool_rules):
            secondary_texts |= parse_script(subject).variants
    for vector in argument_vectors:
        secondary_texts |= parse_script(shlex.join(vector)).variants
    actions.update(_iter_specific_actions(secondary_texts | subjects, tool_rules))
    return max(actions, key=PERMISSION_ACTIONS.index)


def _has_command_pattern(rules: Sequence[Rule]) -> bool:
    return any(rule.action != "allow" and " " in rule.pattern for rule in rules)


def _is_exact_pattern(text: str, rules: Sequence[Rule]) -> bool:
    return "*" not in text and any(rule.pattern == text for rule in rules)


def _find_scripts(tool: Tool, arguments: JsonObject) -> tuple[set[str], list[list[str]]]:
    """Return the arguments that are shell scripts, and those that may be argument vectors."""
    script_argument_names = (
        _SCRIPT_ARGUMENT_NAMES | _SHELL_TOOL_ARGUMENT_NAMES
        if _SHELL_TOOL_PATTERN.search(tool.name)
        else _SCRIPT_ARGUMENT_NAMES
    )
    scripts: set[str] = set()
    argument_vectors: list[list[str]] = []
    for name, value in freeze_value(arguments).items():
        strings = [leaf for leaf in _iter_leaves(value) if isinstance(leaf, str)]
        normalized_name = name.replace("_", "").lower()
        if tool.subject and name not in tool.subject:
            continue
        if normalized_name in script_argument_names and (
            isinstance(value, str) or normalized_name == "commands"
        ):
            scripts.update(strings)
        elif isinstance(value, list) and normalized_name in script_argument_names | {"args", "argv"}:
            argument_vectors.append(strings)
    return scripts, argument_vectors


def _get_default_action(rules: Sequence[Rule]) -> Action:
    """Return the action for a text that matches no specific pattern. An allow list implies `ask`."""
    wildcard_actions = [rule.action for rule in rules if rule.pattern == "*"]
    if wildcard_actions:
        return wildcard_actions[-1]
    return "ask" if any(rule.action == "allow" for rule in rules) else "allow"


def _iter_subject_actions(text: str, rules: Sequence[Rule]) -> Iterator[Action]:
    """Yield the actions for `text`, which must be allowed both verbatim and as a normalized path."""
    for variant in {_CURRENT_DIRECTORY_PATTERN.sub("", text), _normalize_path(text)}:
        rule = _find_last_match(rules, variant)
        yield rule.action if rule else _get_default_action(rules)
    variants = {" ".join(text.strip("(){}\"' \t").split())}
    if not _URL_PATTERN.fullmatch(text):
        # `pathlib` opens `.env/` as `.env`.
        variants.add(_normalize_path(text).removesuffix("/.").removesuffix("/"))
    yield from _iter_specific_actions(variants, rules)


def _iter_specific_actions(texts: set[str], rules: Sequence[Rule]) -> Iterator[Action]:
    """Yield the action for each text whose last matching rule has a pattern other than `*`."""
    for text in texts:
        rule = _find_last_match(rules, text)
        if rule and rule.pattern != "*":
            yield rule.action


def _iter_script_actions(text: str, rules: Sequence[Rule]) -> Iterator[Action]:
    """Yield the actions for each command and redirection in the shell script `text`."""
    script = parse_script(text)
    for command in script.commands or {text}:
        yield from _iter_subject_actions(command, rules)
        if ".." in command:
            yield from _iter_subject_actions(re.sub(r"""['"]""", "", command), rules)
        wrapped_command = script.wrapped_commands.get(command)
        if (
            wrapped_command
            and not script.is_opaque
            and _requires_separate_rule(wrapped_command, _find_last_match(rules, command))
        ):
            yield from _iter_script_actions(wrapped_command, rules)
    for path in script.paths:
        rule = _find_last_match(rules, path)
        # `ls *` names a command, so it does not allow `> ls`.
        if rule and rule.action == "allow" and rule.pattern.endswith(" *"):
            yield _get_default_action(rules)
        yield from _iter_subject_actions(path, rules)
    yield from _iter_specific_actions(script.variants, rules)
    if script.is_opaque:
        yield _get_default_action(rules)
        for subcommand in _split_commands(text, rules):
            yield from _iter_specific_actions({subcommand, *parse_script(subcommand).variants}, rules)
    if script.is_opaque or _may_expand_to_restricted_pattern(script, rules):
        yield "ask"


def _requires_separate_rule(wrapped_command: str, rule: Rule | None) -> bool:
    """Return whether a wrapper's `rule` omits the wrapped command, as `env *` does but not `sudo ls *`."""
    if rule is None or rule.pattern == "*" or "*" not in rule.pattern:
        return False
    pattern_words = rule.pattern.split()[1:]
    has_command_name = any(word[0].isalpha() for word in pattern_words)
    return not has_command_name or bool(_SHELL_OPERATOR_PATTERN.search(wrapped_command))


def _may_expand_to_restricted_pattern(script: ParsedScript, rules: Sequence[Rule]) -> bool:
    """Return whether an expansion can complete a restricted pattern: `git $action` for `git push *`."""
    literals = [rule.pattern.lower().partition("*")[0] for rule in rules if rule.action != "allow"]
    return any(literal.startswith(prefix.lower()) for prefix in script.prefixes for literal in literals)


def _find_last_match(rules: Sequence[Rule], text: str) -> Rule | None:
    return next((rule for rule in reversed(rules) if matches_rule(rule, rule.pattern, text)), None)


def _collect_match_texts(tool: Tool, arguments: JsonObject) -> tuple[set[str], set[str]]:
    """Return the texts that must each be allowed, and those checked only against specific patterns."""
    properties = tool.schema.get("properties") or {}
    values = {
        name: schema["default"]
        for name, schema in properties.items()
        if isinstance(schema, dict) and "default" in schema
    }
    values.update(freeze_value(arguments))
    if tool.subject:
        values = {name: values.get(name) for name in tool.subject}
    target_names = tool.subject or _select_target_arguments([*properties, *values])
    target_values = [*_iter_leaves(values.get(name)) for name in set(target_names or values)]
    strings = [leaf for leaf in target_values if isinstance(leaf, str)]
    subjects = set(map(_format_argument, target_values if tool.subject else strings or target_values))
    secondary_texts = {*_iter_argument_texts(value) for value in values.values()}
    return subjects, secondary_texts


def _select_target_arguments(names: Sequence[str]) -> list[str]:
    """Return the names of the arguments that identify a call's target."""
    normalized_names = {name: name.replace("_", "").lower() for name in names}
    excluded_names = (
        _PAYLOAD_ARGUMENT_NAMES
        if _COMMAND_ARGUMENT_NAMES.isdisjoint(normalized_names.values())
        else _PAYLOAD_ARGUMENT_NAMES | _DIRECTORY_ARGUMENT_NAMES
    )
    return [name for name in normalized_names if normalized_names[name] not in excluded_names]


def _format_argument(leaf: Any) -> str:
    return leaf if isinstance(leaf, str) else encode_json(leaf).decode()


def _iter_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, list)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_leaves(child)
    elif value is not None and value != "":
        yield value


def _iter_argument_texts(value: Any) -> Iterator[str]:
    """Yield each value and key inside `value`, and each list of strings joined as a command line."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield _normalize_path(key)
            yield from _iter_argument_texts(child)
    elif isinstance(value, list):
        yield " ".join([child for child in value if isinstance(child, str)])
        for child in value:
            yield from _iter_argument_texts(child)
    elif value is not None:
        yield _format_argument(value)


def _split_commands(text: str, rules: Sequence[Rule]) -> set[str]:
    """Split `text` into commands, so that `ls *` does not allow `ls . && rm -r .`."""
    if _URL_PATTERN.fullmatch(text) or _is_exact_pattern(text, rules):
        return {text}
    subcommands = {
        subcommand.strip()
        for subcommand in _SHELL_OPERATOR_PATTERN.split(_STREAM_MERGE_PATTERN.sub("", text))
    }
    return subcommands - {""} or {text}


def _normalize_path(text: str) -> str:
    """Normalize `text` as a path, so that `src/*` does not allow `src/../.env`."""
    path = text.replace("\\", "/")
    return normpath(path) if ".." in path.split("/") else _REDUNDANT_SEGMENT_PATTERN.sub("", path)
