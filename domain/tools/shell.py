"""The simple commands in a shell script, parsed with tree-sitter's Bash grammar."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Final

import tree_sitter_bash
from attrs import Factory, define, frozen
from tree_sitter import Language, Node, Parser

_BASH_LANGUAGE: Final = Language(tree_sitter_bash.language())
# The bytes examined for one script, in which a nested command counts once per nesting level.
_MAX_SCRIPT_BYTES: Final = 4 << 20
_MAX_NESTING_DEPTH: Final = 16
_SHELL_COMMANDS: Final = frozenset(
    {"sh", "bash", "zsh", "dash", "ksh", "ash", "fish", "csh", "tcsh", "su", "source", "."}
)
# Each program that runs its arguments, and the number of operands that precede the command.
_WRAPPER_COMMANDS: Final = {
    **dict.fromkeys(("env", "sudo", "doas", "command", "builtin", "exec", "time", "nohup", "nice"), 0),
    **dict.fromkeys(("ionice", "setsid", "stdbuf", "xargs", "busybox", "strace", "watch", "parallel"), 0),
    **dict.fromkeys(("eval", "trap", "coproc", "runuser", "unbuffer", "caffeinate", "!", "{"), 0),
    **dict.fromkeys(("if", "then", "elif", "else", "while", "until", "do"), 0),
    **dict.fromkeys(("timeout", "flock", "chroot", "taskset", "chrt", "ssh"), 1),
}
# These wrappers also accept the command as one string.
_EVAL_COMMANDS: Final = frozenset({"eval", "trap", "watch", "parallel", "ssh", "flock", "env", "runuser"})
# Each package manager that runs a command, and the subcommands that do so. Unlike a wrapper, it only adds
# variants: `uv run *` allows `uv run pytest`.
_PACKAGE_RUNNERS: Final = {
    **dict.fromkeys(("uv", "poetry", "pipenv", "pdm", "pipx", "hatch", "pixi", "rye"), ("run",)),
    **dict.fromkeys(("conda", "mamba", "micromamba"), ("run",)),
    **dict.fromkeys(("npm", "pnpm", "yarn", "bundle", "mise"), ("exec", "dlx")),
    **dict.fromkeys(("npx", "uvx", "bunx"), ()),
}
_FIND_ACTIONS: Final = frozenset({"-exec", "-execdir", "-ok", "-okdir"})
_STATEMENT_NODE_TYPES: Final = frozenset(
    {"declaration_command", "unset_command", "test_command", "variable_assignment"}
)
_ASSIGNMENT_PARENT_TYPES: Final = frozenset({"command", "declaration_command"})
_ESCAPE_PATTERN: Final = re.compile(r"\\.", re.DOTALL)
_ASSIGNMENT_PATTERN: Final = re.compile(r"\w+=")
_SCRIPT_OPTION_PATTERN: Final = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*|--command")
_VALUE_OPTION_PATTERN: Final = re.compile(r"-[a-zA-Z]*[oO]|--rcfile|--init-file")
_QUOTED_SPAN_PATTERN: Final = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_LITERAL_SPAN_PATTERN: Final = re.compile(r"""\\.|'[^']*'|"(?:[^"\\$`]|\\.)*+\"""", re.DOTALL)
_EXPANSION_PATTERN: Final = re.compile(r"[$`*?]|\[.|\{[^}]")
_SUBSTITUTION_PATTERN: Final = re.compile(r"`|[$<>]\(")
_CONTROL_CHARACTER_PATTERN: Final = re.compile(r"[\x00-\x08\x0b-\x1f]")
_DESCRIPTOR_COPY_PATTERN: Final = re.compile(r"\d*[<>]&\s*(\d+|-)(\s|$)")


@frozen
class _ShellWord:
    source: str
    value: str
    is_dynamic: bool


@define
class ParsedScript:
    """A parsed shell script, against which permission rules are matched.

    `commands` contains each simple command verbatim, and `paths` each redirection target. `wrapped_commands`
    maps a command such as `env ls` to the command that it runs. `variants` are the commands without quotes,
    assignments, wrappers, directories and leading options. `prefixes` are the variants up to their first
    expansion. `is_opaque` is true if the script may run a command that is not listed.
    """

    commands: set[str] = Factory(set)
    paths: set[str] = Factory(set)
    wrapped_commands: dict[str, str] = Factory(dict)
    variants: set[str] = Factory(set)
    prefixes: set[str] = Factory(set)
    is_opaque: bool = False
    byte_count: int = 0


def parse_script(text: str) -> ParsedScript:
    """Parse `text`. A syntax error or an exceeded limit sets `is_opaque`."""
    script = ParsedScript()
    script.commands = _add_script(script, text, 0)
    return script


def _try_consume_byte_budget(script: ParsedScript, byte_count: int, depth: int) -> bool:
    """Add `byte_count` to `script`, and return whether it and `depth` are within their limits.

    An exceeded limit sets `script.is_opaque`.
    """
    script.byte_count += byte_count
    is_within_limits = script.byte_count <= _MAX_SCRIPT_BYTES and depth <= _MAX_NESTING_DEPTH
    script.is_opaque |= not is_within_limits
    return is_within_limits


def _add_script(script: ParsedScript, text: str, depth: int) -> set[str]:
    """Add the variants and paths of `text` to `script`, and return its commands."""
    commands: set[str] = set()
    # The grammar ends a word at a line continuation. Bash joins the lines, except in a comment.
    for source in {text, _ESCAPE_PATTERN.sub(lambda match: "" if match[0] == "\\\n" else match[0], text)}:
        if not _try_consume_byte_budget(script, len(source), depth):
            break
        root = Parser(_BASH_LANGUAGE).parse(source.encode(errors="replace")).root_node
        script.is_opaque |= root.has_error or bool(_CONTROL_CHARACTER_PATTERN.search(source))
        stack = [(root, "", list[Node]())]
        while stack and _try_consume_byte_budget(script, 0, depth):
            node, parent_type, trailing_arguments = stack.pop()
            if node.type == "command":
                commands.add(_add_command(script, node, trailing_arguments, depth))
            elif node.type in _STATEMENT_NODE_TYPES and parent_type not in _ASSIGNMENT_PARENT_TYPES:
                commands.add(_get_node_text(node))
                _try_consume_byte_budget(script, node.end_byte - node.start_byte, depth)
            elif node.type == "file_redirect":
                _add_redirection(script, node)
            elif _has_unparsed_substitution(node):
                script.is_opaque = True
            children = node.named_children
            # The grammar assigns the arguments after a redirection to the redirection, and attaches that
            # to the entire list or pipeline.
            if node.type == "redirected_statement":
                trailing_arguments = [
                    *_list_trailing_arguments(child) for child in children[1:]
                ] + trailing_arguments
                owner_index = 0
            else:
                owner_index = len(children) - 1 if node.type != "command" else -1
            stack += [
                (child, node.type, trailing_arguments if index == owner_index else [])
                for index, child in enumerate(children)
            ]
    return commands


def _get_node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _list_trailing_arguments(redirection: Node) -> list[Node]:
    nested_arguments = [
        *_list_trailing_arguments(child) for child in redirection.children_by_field_name("redirect")
    ]
    arguments = redirection.children_by_field_name("argument")
    return redirection.children_by_field_name("destination")[1:] + arguments + nested_arguments


def _has_unparsed_substitution(node: Node) -> bool:
    """Return whether Bash would run a command substitution in `node` that the grammar treats as text."""
    if node.type == "heredoc_redirect":
        parts = {child.type: child for child in node.children}
        if "heredoc_body" not in parts or re.search(
            r"['\"\\]", _get_node_text(parts.get("heredoc_start", node))
        ):
            return False
        body = parts["heredoc_body"]
        parsed_substitution_count = sum(
            _get_node_text(child).count("$(") for child in body.named_children if child.children
        )
        text = _ESCAPE_PATTERN.sub("", _get_node_text(body))
        return "`" in text or text.count("$(") > parsed_substitution_count
    if node.type == "command_substitution":
        return node.children[0].type == "`" and "`" in _get_node_text(node)[1:-1]
    if node.type == "expansion":
        # Inside double quotes, the single quotes in `${name:-'...'}` do not prevent a substitution.
        return any(
            _SUBSTITUTION_PATTERN.search(_get_node_text(child))
            for child in node.children
            if child.type == "raw_string"
        )
    if node.type in ("word", "regex", "extglob_pattern"):
        return bool(_SUBSTITUTION_PATTERN.search(_ESCAPE_PATTERN.sub("", _get_node_text(node))))
    return False


def _add_redirection(script: ParsedScript, node: Node) -> None:
    destination = node.child_by_field_name("destination")
    if destination is not None and not _DESCRIPTOR_COPY_PATTERN.match(_get_node_text(node)):
        word = _parse_word(_get_node_text(destination))
        if word.value != "/dev/null":
            script.paths.add(word.value)
            script.variants.add(f"> {word.value}" if ">" in _get_node_text(node) else f"< {word.value}")


def _unquote_span(match: re.Match[str]) -> str:
    span = match[0]
    if span.startswith('"'):
        return re.sub(r'\\([\\"$`])', r"\1", span[1:-1])
    return span[1:-1] if span.startswith("'") else span[1:]


def _parse_word(source: str) -> _ShellWord:
    # The run time of `shlex.split` is quadratic in the length of a word.
    value = _QUOTED_SPAN_PATTERN.sub(_unquote_span, source)
    return _ShellWord(source, value, bool(_EXPANSION_PATTERN.search(_LITERAL_SPAN_PATTERN.sub("_", source))))


def _add_command(script: ParsedScript, node: Node, trailing_arguments: Sequence[Node], depth: int) -> str:
    nodes = [child for child in node.named_children if not child.type.endswith("_redirect")] + list(
        trailing_arguments
    )
    words = [_parse_word(_get_node_text(child)) for child in nodes if child.type != "variable_assignment"]
    # The grammar joins a line that starts with a backslash to the preceding command.
    if any(word.source.startswith("\n") for word in words) or any(
        next_node.start_point.row > previous_node.end_point.row and _get_node_text(next_node).startswith("\\")
        for previous_node, next_node in pairwise(nodes)
    ):
        script.is_opaque = True
    command = " ".join(map(_get_node_text, nodes))
    if wrapped_command := _add_invocation(script, words, depth):
        script.wrapped_commands[command] = wrapped_command
    return command


def _join_word_values(words: Sequence[_ShellWord]) -> str:
    return " ".join([word.value for word in words])


def _iter_operand_indexes(arguments: Sequence[_ShellWord], skip_count: int = 0) -> Iterator[int]:
    """Yield each index at which the operands may start, since any option may or may not have a value."""
    follows_option = False
    for index, word in enumerate(arguments):
        if word.value.startswith("-") or _ASSIGNMENT_PATTERN.match(word.value):
            follows_option = word.value.startswith("-") and word.value != "--" and "=" not in word.value
            continue
        if follows_option or not skip_count:
            yield index
        if not follows_option and (skip_count := skip_count - 1) < 0:
            return
        if follows_option and skip_count and index + 1 < len(arguments):
            yield index + 1
        follows_option = False


def _add_invocation(script: ParsedScript, words: Sequence[_ShellWord], depth: int) -> str | None:
    """Add the variants of one command and of those that it runs. Return the text of the wrapped command."""
    if not words or not _try_consume_byte_budget(script, sum(len(word.source) + 1 for word in words), depth):
        return None
    program, *arguments = words
    program_name = program.value.rpartition("/")[2].lower().removesuffix(".exe")
    script.is_opaque |= program.is_dynamic
    script.variants.add(_join_word_values(words))
    for index in (0, *_iter_operand_indexes(arguments)):
        operands = arguments[index:]
        variant = f"{program_name} {_join_word_values(operands)}".strip()
        if not _try_consume_byte_budget(script, len(variant), depth):
            return None
        script.variants.add(variant)
        dynamic_index = next(
            (word_index for word_index, word in enumerate(operands) if word.is_dynamic), None
        )
        if dynamic_index is not None:
            literal = re.split(r"[$`*?\[{]", operands[dynamic_index].value, maxsplit=1)[0]
            script.prefixes.add(
                " ".join([program_name, *(word.value for word in operands[:dynamic_index]), literal])
            )
    for command in _iter_runner_commands(program_name, arguments):
        _add_invocation(script, command, depth + 1)
    nested_commands = [
        _add_nested_invocation(script, command_words, depth)
        for command_words in _iter_wrapped_commands(program_name, arguments)
    ]
    for source in _list_inline_scripts(script, program_name, arguments):
        commands = _add_script(script, source, depth + 1)
        script.variants |= commands
        nested_commands.append(source)
    # Every `find` action and `sh -c` operand is returned. For other wrappers, only the last candidate is.
    return "\n".join(
        nested_commands if program_name == "find" or program_name in _SHELL_COMMANDS else nested_commands[-1:]
    )


def _add_nested_invocation(script: ParsedScript, words: Sequence[_ShellWord], depth: int) -> str:
    _add_invocation(script, words, depth + 1)
    return "" if script.byte_count > _MAX_SCRIPT_BYTES else " ".join([word.source for word in words]).strip()


def _iter_wrapped_commands(program_name: str, arguments: list[_ShellWord]) -> Iterator[list[_ShellWord]]:
    """Yield each argument list that `program_name` may execute."""
    if program_name == "find":
        yield from (
            arguments[word_index + 1 :]
            for word_index, word in enumerate(arguments)
            if word.value in _FIND_ACTIONS
        )
    elif program_name in _WRAPPER_COMMANDS and not (
        program_name == "command" and arguments and arguments[0].value in ("-v", "-V")
    ):
        # `xargs` appends arguments from its standard input.
        stdin_arguments = [_ShellWord("", "", True)] if program_name == "xargs" else []
        yield from (
            arguments[index:] + stdin_arguments
            for index in _iter_operand_indexes(arguments, _WRAPPER_COMMANDS[program_name])
        )


def _iter_runner_commands(program_name: str, arguments: list[_ShellWord]) -> Iterator[list[_ShellWord]]:
    """Yield each command that the package manager may run, unless its program is an expansion."""
    if program_name not in _PACKAGE_RUNNERS:
        return
    subcommands = _PACKAGE_RUNNERS[program_name]
    start_indexes = (
        index + 1 for index in _iter_operand_indexes(arguments) if arguments[index].value in subcommands
    )
    if (start_index := next(start_indexes, None) if subcommands else 0) is not None:
        operands = arguments[start_index:]
        yield from (
            operands[index:] for index in _iter_operand_indexes(operands) if not operands[index].is_dynamic
        )


def _list_inline_scripts(
    script: ParsedScript, program_name: str, arguments: Sequence[_ShellWord]
) -> list[str]:
    """Return the shell code that `program_name` receives in `arguments`."""
    if program_name in _SHELL_COMMANDS:
        operands = [arguments[index] for index in _iter_operand_indexes(arguments)]
        if any(_SCRIPT_OPTION_PATTERN.fullmatch(word.value) for word in arguments):
            operands = [word for word in arguments if not word.value.startswith("-")]
            script.is_opaque |= not operands or any(word.is_dynamic for word in operands)
            return [word.value for word in operands]
        # Without a script file, a shell executes its standard input.
        reads_stdin = any(word.value == "-s" or word.value.startswith(("/dev/", "<(")) for word in arguments)
        option_value_count = sum(bool(_VALUE_OPTION_PATTERN.fullmatch(word.value)) for word in arguments)
        script.is_opaque |= reads_stdin or len(operands) <= option_value_count
    elif program_name == "alias":
        return [word.value.partition("=")[2] for word in arguments]
    elif program_name in _EVAL_COMMANDS:
        script.is_opaque |= program_name == "eval" and any(word.is_dynamic for word in arguments)
        indexes = list(_iter_operand_indexes(arguments, _WRAPPER_COMMANDS[program_name]))[:_MAX_NESTING_DEPTH]
        if program_name == "env":
            return [
                _join_word_values(arguments[index:]) for index in indexes if " " in arguments[index].value
            ]
        return [_join_word_values(arguments[index:]) for index in indexes]
    return []
