"""`connect` against real MCP servers in other processes."""

import asyncio
import os
import re
import select
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mcp import types

import modelport as mp
from modelport.integrations.mcp import _convert_result, connect
from modelport.testing import Call, ScriptedModel
from tests.support.server import wait_until

SERVER_SCRIPT_PATH = str(Path(__file__).parents[1] / "support" / "mcp_server.py")
MODEL_NAME = "anthropic/claude-sonnet-4-5"
TOOL_NAMES = ["a.b", "a_b", "a b", "x" * 100, "x" * 101, "1st", "invalid", "é"]
PAGINATED_SERVER_SOURCE = f"""
import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

async def list_tools(_context, params):
    index = int(params and params.cursor or 0)
    tool = types.Tool(name={TOOL_NAMES!r}[index], input_schema={{"type": "object"}})
    cursor = str(index + 1) if index < {len(TOOL_NAMES) - 1} else None
    return types.ListToolsResult(tools=[tool], next_cursor=cursor)

async def call_tool(_context, params):
    return types.CallToolResult(content=[types.TextContent(type="text", text=params.name)])

async def main():
    server = Server("pages", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

anyio.run(main)
"""


@pytest.fixture(params=["stdio", "streamable-http"])
def server_entry(request, tmp_path):
    command = [sys.executable, SERVER_SCRIPT_PATH, str(tmp_path)]
    if request.param == "stdio":
        yield {"type": "local", "command": command, "environment": {"TOKEN": "secret"}}
        assert_process_exited(tmp_path)
        return
    with subprocess.Popen([*command, request.param], stdout=subprocess.PIPE) as process:
        url = (
            f"http://127.0.0.1:{int(process.stdout.readline())}/{'sse' if request.param == 'sse' else 'mcp'}"
        )
        yield {"type": "remote", "url": url, "headers": {"x-token": "secret"}}
        process.kill()


def assert_process_exited(directory):
    with pytest.raises(ProcessLookupError):
        os.kill(int((directory / "pid").read_text()), 0)


def run_tool_calls(tools, *steps, **options):
    llm = mp.LLM(ScriptedModel(*steps, "Done.").layer(), MODEL_NAME)
    run = mp.unwrap(llm.run(mp.Request("Go", tools=tools), **options))
    return [message for message in run.messages if message.role == "tool"]


@pytest.mark.parametrize("server_entry", ["stdio", "streamable-http", "sse"], indirect=True)
def test_results_tool_errors_and_server_crash_are_returned_as_tool_messages(server_entry):
    with connect(server_entry) as tools:
        calls = [
            Call("echo_text", {"context": "hi"}),
            Call("get_image"),
            Call("get_token"),
            Call("raise_error"),
        ]
        text_result, image_result, token_result, error_result, *results_after_crash = run_tool_calls(
            tools, calls, Call("exit_process"), Call("get_image")
        )
    assert (text_result.text, text_result.is_error, token_result.text) == ("hi", False, "secret")
    assert [(part.media_type, part.data) for part in image_result.parts] == [("image/gif", b"GIF89a")]
    assert error_result.is_error and "Out of range." in error_result.text
    assert [result.is_error for result in results_after_crash] == [True, True]
    assert "is closed" in run_tool_calls(tools, Call("get_image"))[0].text


def test_abort_cancels_the_call_on_the_server(server_entry, tmp_path):
    abort = mp.Abort()
    thread = threading.Thread(target=lambda: (wait_until((tmp_path / "started").exists), abort.abort()))
    with connect(server_entry) as tools:
        thread.start()
        with pytest.raises(mp.Aborted):
            run_tool_calls(tools, Call("wait_for_cancellation"), abort=abort)
        wait_until((tmp_path / "cancelled").exists)
        assert run_tool_calls(tools, Call("echo_text", {"context": "alive"}))[0].text == "alive"


def test_task_cancellation_propagates_to_server(server_entry, tmp_path):
    async def cancel_run():
        llm = mp.AsyncLLM(ScriptedModel(Call("wait_for_cancellation")).layer(), MODEL_NAME)
        async with connect(server_entry) as tools:
            task = asyncio.create_task(llm.run(mp.Request("Go", tools=tools)))
            await asyncio.to_thread(wait_until, (tmp_path / "started").exists)
            task.cancel()
            await asyncio.to_thread(wait_until, (tmp_path / "cancelled").exists)
            await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_run())


@pytest.mark.parametrize("server_entry", ["streamable-http"], indirect=True)
def test_call_exceeding_timeout_s_returns_error_result(server_entry):
    with connect(server_entry["url"], timeout_s=4) as tools:
        [result] = run_tool_calls(tools, Call("wait_for_cancellation"))
    assert result.is_error and "timed out after 4 s" in result.text


def test_paginated_tools_are_listed_with_valid_unique_names():
    with connect({"command": [sys.executable, "-c", PAGINATED_SERVER_SOURCE]}) as tools:
        assert [
            result.text for result in run_tool_calls(tools, [Call(tool.name) for tool in tools])
        ] == TOOL_NAMES
    assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", tool.name, re.ASCII) for tool in tools)
    assert tools[1].name == "a_b"


def test_startup_timeout_kills_server_process(tmp_path):
    command = ["sh", "-c", "trap '' TERM; echo $$ > pid; exec sleep 100"]
    with pytest.raises(mp.Timeout), connect({"command": command, "cwd": str(tmp_path), "timeout": 1000}):
        pass
    assert_process_exited(tmp_path)


def test_startup_error_includes_masked_standard_error():
    server_entry = {"command": ["sh", "-c", "echo rejected $KEY >&2"], "environment": {"KEY": "{env:KEY}"}}
    layer = mp.layers.isolated(env={"KEY": "long-secret"})
    with pytest.raises(mp.InitError, match="rejected") as error_info, connect(server_entry, layer=layer):
        pass
    assert "long-secret" not in str(error_info.value)


@pytest.mark.parametrize(
    ("entry_name", "expected_message"),
    [
        ("other", "no MCP server 'other'"),
        ("off", "is disabled"),
        ("text", "mcp.text.command"),
        ("empty", 'needs a "command"'),
        ("missing", "failed to start"),
    ],
)
def test_invalid_entry_raises_init_error(entry_name, expected_message, tmp_path):
    entries = {
        "off": {"command": ["true"], "enabled": False},
        "text": {"command": "true"},
        "empty": {},
        "missing": {"command": [str(tmp_path / "missing")]},
    }
    layer = mp.layers.isolated(config={"mcp": entries})
    with pytest.raises(mp.InitError, match=expected_message), connect(entry_name, layer=layer):
        pass


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups and a FIFO")
@pytest.mark.parametrize("tool_name", ["get_image", "exit_process"])
def test_server_subprocess_is_terminated_with_server(tmp_path, tool_name):
    os.mkfifo(fifo := tmp_path / "fifo")
    script = 'sleep 100 > "$0" < /dev/null & exec "$@"'
    command = ["sh", "-c", script, str(fifo), sys.executable, SERVER_SCRIPT_PATH, str(tmp_path)]
    with connect({"type": "local", "command": command}) as tools:
        reader = fifo.open("rb")
        run_tool_calls(tools, Call(tool_name, {}))
    with reader:  # EOF indicates that the FIFO's only writer has exited.
        assert select.select([reader], [], [], 20)[0] == [reader]


@pytest.mark.parametrize(
    ("block", "expected_part"),
    [
        ({"type": "text", "text": ""}, mp.Text("")),
        (
            {"type": "resource_link", "name": "log", "uri": "file:///a", "description": "Today's."},
            mp.Text("log: file:///a\nToday's."),
        ),
        (
            {"type": "resource", "resource": {"uri": "file:///a.pdf", "blob": "JVBERg=="}},
            mp.File(b"%PDF", "application/pdf"),
        ),
    ],
)
def test_result_without_text_block_includes_structured_content(block, expected_part):
    result = types.CallToolResult.model_validate({"content": [block], "structuredContent": {"count": 1}})
    assert _convert_result(result) == [mp.Text('{"count":1}'), expected_part]


def test_entry_with_disabled_key_is_rejected():
    with pytest.raises(mp.InitError, match='Write "enabled": false'):
        connect({"command": [sys.executable], "disabled": True}, layer=mp.layers.isolated())


def test_start_error_masks_password_in_argument():
    command = [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", "postgres://me:hunter2@db/shop"]
    with (
        pytest.raises(mp.InitError, match=r"postgres://\*\*\*@db/shop"),
        connect({"command": command, "cwd": "~"}, layer=mp.layers.isolated()),
    ):
        pass
