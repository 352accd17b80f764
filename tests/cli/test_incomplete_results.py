"""`run` and `batch` report incomplete replies, unsent input and the cost of failures."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.cli.commands import (
    PNG_BYTES,
    echo_prompt,
    encode_delta,
    invoke_cli,
    respond_with_error,
    respond_with_text,
)
from tests.support.batches import get_prompt
from tests.support.calls import encode_sse
from tests.support.server import Server, respond_with_chunks
from tests.support.streams.openai_chat import make_chunk

FIXTURE_DIRECTORY = Path(__file__).parent / "batch_v1"
BATCH_ARGUMENTS = ("batch", "in.jsonl", "-o", "out.jsonl", "-j1")
INCOMPLETE_REPLIES = [("Half", "length"), ("Half", "content_filter"), ("", "stop"), (" \n", "stop")]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_finish_script(text, finish):
    return respond_with_chunks(encode_delta(text), encode_sse(make_chunk({}, finish), "[DONE]"))


def write_rows(*rows):
    Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def read_results():
    return [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize(("text", "finish"), INCOMPLETE_REPLIES)
def test_run_fails_on_incomplete_reply(text, finish):
    with Server(build_finish_script(text, finish)) as server:
        text_result, json_result = invoke_cli(server, "run", "Hi"), invoke_cli(server, "run", "Hi", "--json")
    assert (text_result.status, text_result.stdout.strip(), json_result.status) == (1, text.strip(), 1)
    assert (json_result.rows[-1]["type"], json_result.rows[-1]["kind"]) == ("error", "incomplete_reply")


@pytest.mark.parametrize(("text", "expected_status"), [("Half", 0), ("", 1)])
@pytest.mark.parametrize("command", [("run", "Hi"), BATCH_ARGUMENTS])
def test_user_output_limit_is_success_if_there_is_text(command, text, expected_status):
    write_rows("Hi")
    with Server(build_finish_script(text, "length")) as server:
        assert invoke_cli(server, *command, "--max-tokens", "5").status == expected_status


def test_empty_reply_is_not_saved_to_conversation():
    with Server(respond_with_text()) as server:
        assert invoke_cli(server, "run", "-c", "chat.json", "Hi").status == 1
    assert not Path("chat.json").exists()


@pytest.mark.parametrize(("text", "finish"), INCOMPLETE_REPLIES)
def test_incomplete_row_fails_and_runs_again_on_resume(text, finish):
    write_rows("a", "b")
    with Server(build_finish_script(text, finish), echo_prompt) as server:
        assert invoke_cli(server, *BATCH_ARGUMENTS, "--retries", "0").status == 1
        result = read_results()[0]
        assert (result["error"]["kind"], "text" in result) == ("incomplete_reply", False)
        assert result["partial_text"].strip() == text.strip()
        assert invoke_cli(server, *BATCH_ARGUMENTS, "--retries", "0").status == 0
    assert list(map(get_prompt, server.requests)) == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("command", "expected_status"), [(("run", "Hi", "-a", "a.png"), 2), (BATCH_ARGUMENTS, 1)]
)
def test_attachment_that_the_model_does_not_support_fails(command, expected_status):
    Path("a.png").write_bytes(PNG_BYTES)
    write_rows({"prompt": "Hi", "attachments": "a.png"})
    with Server(respond_with_error(503), respond_with_text("Ok")) as server:
        result = invoke_cli(server, *command, "-m", "fake/text-only")
        assert (result.status, server.requests) == (expected_status, [])
        assert "does not support image" in result.stderr
        result = invoke_cli(server, *command, "--fallback", "fake/text-only", "--retries", "0")
    assert (result.status, len(server.requests), "cannot be sent" in result.stderr) == (1, 2, True)


def test_image_of_earlier_turn_does_not_fail_text_model():
    with Server(respond_with_text("Ok")) as server:
        invoke_cli(server, "run", "-c", "chat.json", "Hi", stdin=PNG_BYTES)
        result = invoke_cli(server, "run", "-c", "chat.json", "-m", "fake/text-only", "More")
    assert (result.status, "does not support image" in result.stderr) == (0, True)


@pytest.mark.parametrize("fields", [{"response_format": {"type": "json_object"}}, {"n": 2}, {"topK": 3}])
def test_request_parameter_with_messages_fails_row(fields):
    write_rows({"id": 1, "messages": [{"role": "user", "content": "a"}], **fields})
    with Server(echo_prompt) as server:
        assert (invoke_cli(server, *BATCH_ARGUMENTS).status, server.requests) == (1, [])
    assert f'"{next(iter(fields))}" is a request parameter' in read_results()[0]["error"]["message"]


def test_data_column_named_like_parameter_is_copied_to_extra():
    write_rows({"prompt": "a", "seed": 7, "reasoning": "Because."})
    with Server(echo_prompt) as server:
        assert invoke_cli(server, *BATCH_ARGUMENTS).status == 0
    assert read_results()[0]["extra"] == {"seed": 7, "reasoning": "Because."}


def test_resume_detects_changed_attachment():
    write_rows({"prompt": "Total?", "attachments": "a.txt"}, "b")
    Path("a.txt").write_text("10")
    with Server(respond_with_text("Ok")) as server:
        assert [invoke_cli(server, *BATCH_ARGUMENTS).status for _ in range(2)] == [0, 0]
        Path("a.txt").write_text("99")
        result = invoke_cli(server, *BATCH_ARGUMENTS)
        assert (result.status, "1 to rows whose attachments have changed" in result.stderr) == (2, True)
        assert invoke_cli(server, *BATCH_ARGUMENTS, "--if-changed", "drop").status == 0
    assert (len(server.requests), b"99" in server.requests[-1].body) == (3, True)


def test_failures_report_their_cost():
    Path("schema.json").write_text('{"type": "object", "required": ["name"]}')
    write_rows("a")
    with Server(respond_with_text("Not JSON.")) as server:
        batch_result = invoke_cli(server, *BATCH_ARGUMENTS, "--schema", "schema.json")
        expected_cost = round(0.000026 * len(server.requests), 6)
        run_result = invoke_cli(server, "run", "a", "--schema", "schema.json", "--json")
    assert (read_results()[0]["cost"], run_result.rows[-1]["cost"]) == (expected_cost, expected_cost)
    assert f"${expected_cost:.6f}" in batch_result.stderr
    assert f"${expected_cost:.6f}" in run_result.stderr


@pytest.mark.skipif(os.name != "posix", reason="File modes are POSIX.")
def test_new_batch_output_is_private():
    write_rows("a")
    with Server(echo_prompt) as server:
        invoke_cli(server, *BATCH_ARGUMENTS)
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("content", ["pinned versions", ""])
def test_conversation_lock_does_not_modify_an_existing_lock_file(content):
    Path("deps.lock").write_text(content)
    with Server(echo_prompt) as server:
        assert invoke_cli(server, "run", "-c", "deps", "Hi").status == 0
    assert (Path("deps.lock").read_text(), sorted(os.listdir())) == (content, ["deps", "deps.lock"])


@pytest.mark.parametrize("suffix", ["\n", ""])
def test_newer_output_version_is_rejected(suffix):
    write_rows("a")
    Path("out.jsonl").write_text(content := '{"line":{"start":1},"version":3}' + suffix)
    with Server(echo_prompt) as server:
        result = invoke_cli(server, *BATCH_ARGUMENTS)
    assert (result.status, server.requests, Path("out.jsonl").read_text()) == (2, [], content)
    assert "Upgrade modelport" in result.stderr


def test_version_1_output_resumes():
    shutil.copytree(FIXTURE_DIRECTORY, ".", dirs_exist_ok=True)
    with Server(echo_prompt) as server:
        assert invoke_cli(server, *BATCH_ARGUMENTS).status == 1
        assert list(map(get_prompt, server.requests)) == ["truncated", "empty", "pending"]
        assert [result.get("text") for result in read_results()] == [
            *("Complete", "Attached", None, "Limited"),
            *("Re: truncated", "Re: empty", "Re: pending"),
        ]
        Path("notes.txt").write_text("Changed")
        assert invoke_cli(server, *BATCH_ARGUMENTS).status == 2
