"""A small coding agent: one model reads and plans, then another edits, in the same conversation.

    python examples/coding_agent.py DIRECTORY "Fix the failing test" --editor openai/gpt-5

Its file tools are confined to DIRECTORY. Every command but `ls` needs approval, then runs as your user.
"""

import argparse
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import modelport as mp

MAX_STEPS = 200
MAX_OUTPUT_CHARS = 50_000
COMMAND_TIMEOUT_S = 120
READ_TIMEOUT_S = 10

SECRET_FILE_RULES = {"*.env": "deny", "*.env.*": "deny", "*.git/*": "deny"}
PLANNER_AGENT = mp.Agent(
    "planner",
    "You plan changes to a code base. Read what you need, then answer with a short plan.",
    permission={"read": SECRET_FILE_RULES, "edit": "deny", "shell": {"*": "deny", "ls *": "allow"}},
)
EDITOR_AGENT = mp.Agent(
    "editor",
    "You change a code base. Carry out the plan, check your work, and say what you did.",
    permission={
        "read": SECRET_FILE_RULES,
        "edit": SECRET_FILE_RULES,
        "shell": {"*": "ask", "ls *": "allow", "sudo *": "deny"},
    },
)


class Workspace:
    """File and shell tools, confined to `directory`. An exception becomes an error result for the model."""

    def __init__(self, directory: Path) -> None:
        self.root = directory.resolve(strict=True)

    def read_file(self, path: str) -> str:
        """Read a text file.

        Args:
            path: Relative to the project's directory.
        """
        with self._resolve_path(path).open(encoding="utf-8", errors="replace", newline="") as file:
            return _truncate_output(file.read(MAX_OUTPUT_CHARS + 1))

    def edit_file(self, path: str, old_text: str, new_text: str) -> str:
        """Replace one substring in a file, or create a file.

        Args:
            path: Relative to the project's directory.
            old_text: Text that occurs exactly once in the file. Empty to create a new file.
            new_text: The replacement text.
        """
        file_path = self._resolve_path(path)
        if not old_text:
            file_path.parent.mkdir(parents=True, exist_ok=True)
            with file_path.open("xb") as new_file:
                new_file.write(new_text.encode())
            return f"Created {path}."
        content = file_path.read_bytes()
        if (match_count := content.count(old_text.encode())) != 1:
            raise ValueError(f"`old_text` must occur once in {path}, got {match_count} occurrences.")
        file_path.write_bytes(content.replace(old_text.encode(), new_text.encode()))
        return f"Edited {path}."

    def run_command(self, command: str) -> str:
        """Run one program in the project's directory. There are no pipes, redirects or wildcards.

        Args:
            command: The program and its arguments.
        """
        program, *arguments = shlex.split(command)
        if program == "ls":
            self._check_ls_arguments(arguments)
        process = subprocess.run(
            [program, *arguments],
            cwd=self.root,
            env={"PATH": os.environ.get("PATH", os.defpath)},  # The command does not inherit API keys.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=COMMAND_TIMEOUT_S,
        )
        return f"Exit code {process.returncode}.\n{_truncate_output(process.stdout.decode(errors='replace'))}"

    def _check_ls_arguments(self, arguments: Sequence[str]) -> None:
        """Reject `arguments` that access paths outside the workspace, since `ls` runs without approval."""
        for argument in arguments:
            if not argument.startswith("-"):
                self._resolve_path(argument)
            elif argument[1:].strip("1alR"):
                raise PermissionError(f"ls accepts only the options -1, -a, -l and -R, got {argument!r}.")

    def _resolve_path(self, path: str) -> Path:
        """Resolve `path`. Permission rules match only its text, so it must be the canonical path."""
        file_path = self.root / path
        if Path(path).is_absolute() or file_path.resolve() != file_path:
            raise PermissionError(
                f"`path` must be relative to the project, with no `..` or link, got {path}."
            )
        return file_path


def _truncate_output(text: str) -> str:
    return text if len(text) <= MAX_OUTPUT_CHARS else f"{text[:MAX_OUTPUT_CHARS]}\n[Output truncated.]"


def prompt_for_approval(call: mp.ToolCall) -> bool:
    """Prompt on the terminal. `repr` escapes control characters that could hide part of a command."""
    return input(f"\nAllow {call.name} {call.input!r}? [y/N] ").strip().lower() == "y"


def print_event(event: mp.Event) -> None:
    """Print the model's text, and one line for each call and each failure."""
    match event:
        case mp.TextDelta(text=text):
            print("".join(char for char in text if char.isprintable() or char in "\n\t"), end="", flush=True)
        case mp.TextEnd():
            print()
        case mp.ToolCall(name=name, input=arguments):
            print(f"> {name} {arguments!r:.200}")
        case mp.ToolError(message=message):
            print(f"! {message!r:.200}")
        case mp.Compacted():
            print(f"* Compacted the history from {event.tokens_before:,} to {event.tokens_after:,} tokens.")
        case _:
            pass


def solve_task(
    llm: mp.LLM,
    directory: Path,
    task: str,
    planner_model: str | None = None,
    editor_model: str | None = None,
    approve: Callable[[mp.ToolCall], bool] = prompt_for_approval,
) -> tuple[mp.Message, ...]:
    """Plan with `planner_model`, then edit with `editor_model`. Return the compacted history."""
    workspace = Workspace(directory)
    # Reads run in parallel, while edits and commands run sequentially, in call order. `run_command` has its
    # own timeout, which also kills the process.
    tools = [
        mp.tool(workspace.read_file, name="read", timeout_s=READ_TIMEOUT_S),
        mp.tool(workspace.edit_file, name="edit", sequential=True),
        mp.tool(workspace.run_command, name="shell", sequential=True),
    ]
    history: tuple[mp.Message, ...] = ()
    for agent, model, prompt in [
        (PLANNER_AGENT, planner_model, task),
        (EDITOR_AGENT, editor_model, "Now carry out the plan."),
    ]:
        request = mp.Request([*history, mp.user(prompt)], model=model, agent=agent, tools=tools)
        with llm.stream(request, max_steps=MAX_STEPS, approve=approve, compaction=mp.Compaction()) as stream:
            for event in stream:
                print_event(event)
            history = mp.unwrap(stream.run()).context
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description="Plan with one model, and edit with another.")
    parser.add_argument("directory", type=Path)
    parser.add_argument("task")
    parser.add_argument("--planner", help="provider/model; the default model if omitted")
    parser.add_argument("--editor", help="provider/model; the default model if omitted")
    options = parser.parse_args()
    if not options.directory.is_dir():
        parser.error(f"`directory` must be an existing directory, got {options.directory}")
    try:
        with mp.LLM() as llm:
            solve_task(llm, options.directory, options.task, options.planner, options.editor)
    except mp.ModelportError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
