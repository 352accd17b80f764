import json
import shlex
import sys

import pytest

import modelport as mp
from examples.coding_agent import Workspace, solve_task
from tests.support.calls import ScriptedTransport
from tests.support.streams import anthropic_messages, openai_chat
from tests.support.turns import get_tool_results


def encode_response(stream_module, *calls, **content):
    encoded_calls = [(f"id_{name}", name, [json.dumps(arguments)]) for name, arguments in calls]
    return b"".join(stream_module.encode_reply(**{"text": [], **content}, calls=encoded_calls))


def test_planner_and_editor_models_use_separate_permissions(tmp_path, capsys):
    (tmp_path / "calc.py").write_text("print(2 - 3)\n")
    (tmp_path / ".env").write_text("SECRET=1")
    edit_call = ("edit", {"path": "calc.py", "old_text": "-", "new_text": "+"})
    check_command = f"{shlex.quote(sys.executable)} calc.py"
    transport = ScriptedTransport(
        encode_response(
            anthropic_messages, ("shell", {"command": "ls"}), ("read", {"path": "calc.py"}), reasoning=["Hm."]
        ),
        encode_response(anthropic_messages, edit_call, ("read", {"path": "./.env"})),
        encode_response(anthropic_messages, text=["Plan: use +."]),
        encode_response(openai_chat, edit_call),
        encode_response(openai_chat, ("shell", {"command": check_command})),
        encode_response(openai_chat, text=["Fixed."]),
    )
    layer = mp.layers.isolated(env={"ANTHROPIC_API_KEY": "a", "MISTRAL_API_KEY": "m"}, transport=transport)
    approval_commands = []

    def approve_call(call):
        approval_commands.append(call.input["command"])
        return True

    with mp.LLM(layer) as llm:
        model_names = ("anthropic/claude-sonnet-4-5", "mistral/mistral-large-latest")
        history = solve_task(llm, tmp_path, "Make it add.", *model_names, approve_call)

    assert get_tool_results(history) == [
        "Exit code 0.\ncalc.py\n",
        "print(2 - 3)\n",
        "!There is no tool named 'edit'. The tools are: read, shell.",
        "!Permission denied: a rule forbids this call.",
        "Edited calc.py.",
        "Exit code 0.\n5\n",
    ]
    assert approval_commands == [check_command]
    assert "Plan: use +." in json.dumps(transport.bodies[3]["messages"])
    assert capsys.readouterr().out.endswith("Fixed.\n")


@pytest.mark.parametrize("path", ["../outside.txt", "link", "{outside}"])
def test_tools_are_confined_to_directory(tmp_path, path):
    outside_path, directory = tmp_path / "outside.txt", tmp_path / "project"
    outside_path.write_text("kept")
    directory.mkdir()
    (directory / "link").symlink_to(outside_path)
    workspace, path = Workspace(directory), path.format(outside=outside_path)
    for call_tool in (
        workspace.read_file,
        lambda tool_path: workspace.edit_file(tool_path, "kept", ""),
        lambda tool_path: workspace.run_command(f"ls {tool_path}"),
    ):
        with pytest.raises(PermissionError):
            call_tool(path)
    assert outside_path.read_text() == "kept"
