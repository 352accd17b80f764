"""`modelport chat` on a pseudo-terminal, and `--continue`."""

import contextlib
import json
import os
import select
import signal
import sys
from pathlib import Path

import pytest

import modelport as mp
from tests.cli.commands import (
    echo_prompt,
    encode_delta,
    invoke_cli,
    make_config,
    make_environment,
    respond_with_error,
    respond_with_text,
    run_process,
    start_process,
)
from tests.support.server import SSE_HEADERS, STALL_STEP, Server, respond_with_body, respond_with_chunks
from tests.support.streams.openai_chat import encode_reply

MCP_SERVER_PATH = str(Path(__file__).parents[1] / "support" / "mcp_server.py")


class TerminalSession:
    def __init__(self, descriptor, process):
        self.descriptor, self.process, self.unread_bytes = descriptor, process, b""

    def read_until(self, text):
        while text.encode() not in self.unread_bytes:
            assert select.select([self.descriptor], [], [], 60)[0], self.unread_bytes
            self.unread_bytes += os.read(self.descriptor, 65536)
        self.unread_bytes = self.unread_bytes.partition(text.encode())[2]

    def send_line(self, text, prompt="> "):
        self.read_until(prompt)
        os.write(self.descriptor, f"{text}\n".encode())


@contextlib.contextmanager
def start_chat(env, *args):
    master_fd, slave_fd = os.openpty()
    with start_process(env, "chat", *args, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd) as process:
        yield (terminal := TerminalSession(master_fd, process))
        terminal.send_line("/exit")
        terminal.read_until("Saved in")
        assert process.wait(60) == 0
    os.close(master_fd)
    os.close(slave_fd)


def get_conversation_directory(home_directory):
    return home_directory / ".local/state/modelport/conversations"


def load_last_conversation(home_directory):
    return mp.unwrap(
        mp.loads(Path((get_conversation_directory(home_directory) / "last").read_text()).read_text())
    )


def list_message_texts(home_directory):
    return [message.text for message in load_last_conversation(home_directory)]


def respond_with_tool_calls(*context_values):
    calls = [
        (f"id_{context_value}", "local_echo_text", [json.dumps({"context": context_value})])
        for context_value in context_values
    ]
    return respond_with_body(b"".join(encode_reply(calls=calls)), headers=SSE_HEADERS)


def test_chat_saves_history_across_model_switch_interrupt_and_resume(tmp_path):
    stall_script = respond_with_chunks(encode_delta("Partial\x1b[2J"), STALL_STEP)
    with Server(echo_prompt, stall_script, respond_with_error(400), echo_prompt) as server:
        env = make_environment(tmp_path, server, TERM="xterm")
        with start_chat(env, "-s", "Brief") as terminal:
            terminal.send_line("ne\x01O")  # Ctrl-A moves to the start of the line.
            terminal.send_line("/model fake/other")
            terminal.send_line("/model unknown/model")
            terminal.send_line("Two")
            terminal.read_until("Partial\\u001b")
            terminal.process.send_signal(signal.SIGINT)
            terminal.send_line("Rejected")
            terminal.send_line("Three")
        with start_chat(env, "--continue") as terminal:
            terminal.send_line("Four")
    assert [request.json["model"] for request in server.requests] == ["m", *["other"] * 4]
    assert list_message_texts(tmp_path) == [
        *("Brief", "One", "Re: One", "Two", "Partial\x1b[2J"),
        *("Three", "Re: Three", "Four", "Re: Four"),
    ]


def test_mcp_calls_run_only_after_approval(tmp_path):
    tool_call_scripts = [
        respond_with_tool_calls("a", "b"),
        respond_with_tool_calls("c"),
        respond_with_tool_calls("d"),
    ]
    with Server(*tool_call_scripts, respond_with_tool_calls("e"), respond_with_text("Done.")) as server:
        env = make_environment(tmp_path, server)
        mcp_entries = {
            "local": {"command": [sys.executable, MCP_SERVER_PATH, str(tmp_path)]},
            "unused": {"command": ["touch", str(tmp_path / "unused")]},
        }
        (tmp_path / "config.json").write_text(json.dumps({**make_config(server), "mcp": mcp_entries}))
        with start_chat(env, "--mcp", "local") as terminal:
            terminal.send_line("Go")
            terminal.send_line("y", "to deny: ")
            terminal.send_line("Too risky", "to deny: ")
            terminal.read_until("to deny: ")
            terminal.process.send_signal(signal.SIGINT)
            terminal.send_line("Again")
            terminal.send_line("a", "to deny: ")
    assert (tmp_path / "calls").read_text().split() == ["a", "d", "e"]
    results = [message for message in load_last_conversation(tmp_path) if message.role == "tool"]
    assert [result.is_error for result in results] == [False, True, True, False, False]
    assert "Too risky" in results[1].text
    assert not (tmp_path / "unused").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_compaction_shortens_requests_and_saves_full_history(tmp_path):
    prompts = [f"{index} " + "word " * 800 for index in range(12)]
    with Server(respond_with_text("Yes.")) as server:
        config = make_config(server)
        config["provider"]["fake"]["models"]["m"]["limit"] = {"context": 8000, "output": 500}
        layer = mp.layers.isolated(config=config, catalog={})
        result = invoke_cli(layer, "chat", "-c", tmp_path / "c.json", stdin="\n".join(prompts).encode())
    assert (result.status, result.stdout) == (0, "Yes.\n" * 12)
    assert "Compacted from" in result.stderr
    assert len(server.requests[-1].json["messages"]) < 23
    saved_messages = mp.unwrap(mp.loads((tmp_path / "c.json").read_text()))
    assert [message.text for message in saved_messages[::2]] == prompts


def test_run_continue_resumes_the_last_saved_run(tmp_path):
    with Server(echo_prompt) as server:
        env = make_environment(tmp_path, server)
        assert run_process(env, "run", "--continue", "None").status == 2
        run_process(env, "run", "Replaced")
        run_process(env, "run", "One")
        run_process(env, "run", "--no-save", "Private")
        run_process(env, "run", "--continue", "Two")
    assert list_message_texts(tmp_path) == ["One", "Re: One", "Two", "Re: Two"]
    assert get_conversation_directory(tmp_path).stat().st_mode & 0o077 == 0
    for path in get_conversation_directory(tmp_path).iterdir():
        assert path.stat().st_mode & 0o077 == 0
        assert "Replaced" not in path.read_text() and "Private" not in path.read_text()


def test_piped_input_accepts_bom_crlf_and_final_backslash(tmp_path):
    with Server(echo_prompt) as server:
        result = run_process(make_environment(tmp_path, server), "chat", stdin=b"\xef\xbb\xbfa\\\r\nb\r\nc\\")
    assert (result.status, result.stdout) == (0, "Re: a\nb\nRe: c\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_piped_input_in_other_encoding_is_rejected(tmp_path, encoding):
    with Server(echo_prompt) as server:
        result = run_process(make_environment(tmp_path, server), "chat", stdin="café\n".encode(encoding))
    assert (result.status, server.requests) == (2, [])
    assert "Standard input is not UTF-8 text" in result.stderr
