"""Selection of the tools that a request sends to the model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from attrs import evolve
from msgspec import Struct

from ..errors import InvalidRequest
from ..messages import INVALID_TOOL_NAME
from .permissions import Rule, RuleSets, is_tool_hidden, matches_rule, select_tool_rules, validate_tool_names
from .tool import Tool
lazy from .json_schema import find_schema_error
lazy from .provider_tools import ProviderTool

_TOOL_NAME_PATTERN: Final = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Affixes that some models add to a tool name: a namespace or a template token.
_TOOL_NAME_AFFIX_PATTERN: Final = re.compile(r"^(?:functions|default_api|tools?)[.:/]|<\|.*", re.DOTALL)
_MAX_LISTED_NAMES: Final = 40
_TOOL_CHOICE_KEYWORDS: Final = (None, "auto", "none")


class VisibleTools(Struct, frozen=True, eq=False):
    """The visible tools, sorted, as declarations without `execute`, and the names of the hidden tools.

    `provider_tool_names` are the visible provider-executed tools, which are not in `tools`.
    """

    tools: tuple[Tool, ...]
    tools_by_name: Mapping[str, Tool]
    hidden_names: frozenset[str]
    provider_tool_names: frozenset[str] = frozenset()

    def find_tool(self, name: str) -> Tool | None:
        """Return the tool that `name` matches, ignoring case and affixes, or `None` if it is hidden."""
        if name in self.tools_by_name:
            return self.tools_by_name[name]
        base_name = _TOOL_NAME_AFFIX_PATTERN.sub("", name.strip())
        if base_name in self.hidden_names:
            return None
        matches = [tool for tool in self.tools if tool.name.lower() == base_name.lower()]
        return (
            matches[0]
            if len(matches) == 1
            else self.tools_by_name.get(base_name) or self.tools_by_name.get(base_name.lower())
        )

    def format_names(self) -> str:
        """Return a sentence that lists the tool names."""
        if not self.tools:
            return "No tools are available."
        names = ", ".join([tool.name for tool in self.tools[:_MAX_LISTED_NAMES]])
        return f"The tools are: {names}{' and more' if len(self.tools) > _MAX_LISTED_NAMES else ''}."


def select_visible_tools(
    tools: Sequence[Tool],
    rules: Sequence[Rule],
    tool_switches: Mapping[str, bool],
    config_rules: RuleSets = (),
) -> VisibleTools:
    """Filter and sort `tools`. Raises `InvalidRequest` if a visible tool is invalid."""
    for name, value in tool_switches.items():
        if not isinstance(value, bool):
            raise InvalidRequest(f"tool_switches maps {name!r:.80} to {value!r:.80}. Use True or False.")
    _check_unique_names(tools)
    tool_names = [tool.name for tool in tools]
    # An exact name takes precedence over a pattern, in any order.
    sorted_switches = sorted(tool_switches.items(), key=lambda item: "*" not in item[0])
    switch_rules = [
        Rule(name, "*", "allow" if is_enabled else "deny") for name, is_enabled in sorted_switches
    ]
    validate_tool_names("`permission`", rules, tool_names)
    validate_tool_names("`tool_switches`", switch_rules, tool_names)
    for rule_set in config_rules:
        validate_tool_names("`permission` or `tools` in the config", rule_set, tool_names)
    hidden_names = {
        name
        for name in tool_names
        if any(is_tool_hidden(name, rule_set) for rule_set in (rules, *config_rules))
        or _is_disabled(name, switch_rules)
    }
    provider_tool_names = (
        frozenset(tool.name for tool in tools if isinstance(tool, ProviderTool)) - hidden_names
    )
    for name in sorted(provider_tool_names):
        for applied_rules in (rules, *config_rules):
            _check_provider_tool_rules(name, applied_rules)
    excluded_names = hidden_names | provider_tool_names
    declarations = [_to_declaration(tool) for tool in tools if tool.name not in excluded_names]
    return _build_visible_tools(declarations, frozenset(hidden_names), provider_tool_names)


def _check_provider_tool_rules(tool_name: str, rules: Sequence[Rule]) -> None:
    """Raise `InvalidRequest` if `rules` need a decision per call, which the client cannot enforce."""
    for rule in reversed(select_tool_rules(tool_name, rules)):
        if rule.action != "allow":
            raise InvalidRequest(
                f"The provider executes {tool_name}, so the rule {rule.action!r} for {rule.pattern!r:.80} "
                f"cannot be enforced. "
                f"End the rules with {{{tool_name!r}: 'allow'}} or {{{tool_name!r}: 'deny'}}."
            )
        if rule.pattern == "*":
            return


def _is_disabled(tool_name: str, switch_rules: Sequence[Rule]) -> bool:
    actions = [rule.action for rule in switch_rules if matches_rule(rule, rule.permission, tool_name)]
    return actions[-1:] == ["deny"]


def add_tool(visible_tools: VisibleTools, tool: Tool) -> VisibleTools:
    """Return `visible_tools` plus the internal tool `tool`."""
    if tool.name in visible_tools.tools_by_name:
        raise InvalidRequest(
            f"The tool name {tool.name!r} is reserved when `output` is set. Rename the tool."
        )
    return _build_visible_tools(
        [*visible_tools.tools, tool], visible_tools.hidden_names, visible_tools.provider_tool_names
    )


def validate_tool_choice(choice: str | None, visible_tools: VisibleTools) -> str | None:
    """Return the `tool_choice` to send. Raises `InvalidRequest` if it forces an unavailable tool."""
    if choice in _TOOL_CHOICE_KEYWORDS:
        return choice if visible_tools.tools else None
    if isinstance(choice, str):
        has_tools = visible_tools.tools or visible_tools.provider_tool_names
        if choice in visible_tools.tools_by_name or (choice == "required" and has_tools):
            return choice
        if choice in visible_tools.provider_tool_names:
            raise InvalidRequest(
                f"tool_choice cannot name {choice!r}, which the provider executes. Use 'required'."
            )
        if choice in visible_tools.hidden_names:
            raise InvalidRequest(
                f"tool_choice forces {choice!r}, but a permission rule or tool_switches hides that tool."
            )
    raise InvalidRequest(
        "`tool_choice` must be 'auto', 'none', 'required' (with tools) or a tool's name, "
        f"got {choice!r:.80}. {visible_tools.format_names()}"
    )


def _build_visible_tools(
    tools: Iterable[Tool], hidden_names: frozenset[str], provider_tool_names: frozenset[str]
) -> VisibleTools:
    sorted_tools = tuple(sorted(tools, key=lambda tool: (tool.name.lower(), tool.name)))
    return VisibleTools(
        sorted_tools, {tool.name: tool for tool in sorted_tools}, hidden_names, provider_tool_names
    )


def _check_unique_names(tools: Sequence[Tool]) -> None:
    tool_names = set()
    for tool in tools:
        if not isinstance(tool.name, str):
            raise InvalidRequest(f"A tool's name must be a string, got {tool.name!r:.80}.")
        if tool.name in tool_names:
            raise InvalidRequest(f"Duplicate tool name {tool.name!r:.80}. Tool names must be unique.")
        tool_names.add(tool.name)


def _to_declaration(tool: Tool) -> Tool:
    if error_message := _find_tool_error(tool):
        raise InvalidRequest(f"The tool {tool.name!r:.80} is invalid: {error_message}.")
    return evolve(tool, execute=None)


def _find_tool_error(tool: Tool) -> str | None:
    if not _TOOL_NAME_PATTERN.fullmatch(tool.name):
        return "a name must be 1 to 64 letters, digits, `_` or `-`. `modelport.tool(f, name=...)` renames one"
    if tool.name == INVALID_TOOL_NAME:
        return "that name is reserved for calls that cannot be repaired. Rename it"
    if not isinstance(tool.description, str):
        return "its description must be a string"
    if error_message := find_schema_error(tool.schema):
        return f"its schema is not valid JSON Schema: {error_message}"
    schema_type = tool.schema.get("type", "object")
    if "object" not in (schema_type if isinstance(schema_type, list) else [schema_type]):
        return f"its schema must describe an object of the arguments, got the type {schema_type!r}"
    properties = tool.schema.get("properties")
    if properties and (unknown_names := [name for name in tool.subject if name not in properties]):
        return f"its subject {unknown_names[0]!r:.80} is not one of its arguments"
    return None
