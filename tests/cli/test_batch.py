import json
import os
import signal

import pytest

from modelport.cli.batch.job import MAX_CONSECUTIVE_FAILURES
from tests.cli.commands import (
    PNG_BYTES,
    echo_prompt,
    invoke_cli,
    make_environment,
    respond_with_error,
    run_process,
    start_process,
    wait_for_process,
)
from tests.support.batches import get_prompt
from tests.support.server import STALL_STEP, Server, respond_with_raw_bytes, wait_until


class BatchFiles:
    def __init__(self, directory):
        self.input, self.output = directory / "in.jsonl", directory / "out.jsonl"
        self.args = ("batch", self.input, "-o", self.output)

    def write_rows(self, *rows):
        self.input.write_text("".join(f"{json.dumps(row)}\n" for row in rows))

    def read_results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def read_reply_texts(self):
        return [(row["line"], row.get("text")) for row in self.read_results()]


@pytest.fixture
def files(tmp_path):
    return BatchFiles(tmp_path)


@pytest.fixture
def server():
    with Server(echo_prompt) as server:
        yield server


def pop_received_prompts(server):
    """Return the prompts received since the previous call."""
    prompts = sorted(map(get_prompt, server.requests))
    server.requests.clear()
    return prompts


def test_row_fields_override_options(files, server):
    row_messages = [{"role": "system", "content": "Own"}, {"role": "user", "content": "b"}]
    files.write_rows(
        {"id": 7, "prompt": "a", "label": "cat", "options": {"user": "u"}},
        {"messages": row_messages, "Model": "other", "maxTokens": "50", "temperature": 0, "variant": None},
        {"custom_id": "r3", "method": "POST", "body": {"model": "other", "messages": row_messages[1:]}},
    )
    result = invoke_cli(server, "batch", files.input, "-j1", "-s", "Shared", "-t", "1", "--option", "seed=3")
    first_body, second_body, _ = (request.json for request in server.requests)
    assert (first_body["messages"][0]["content"], first_body["seed"], first_body["user"]) == (
        "Shared",
        3,
        "u",
    )
    assert (second_body["messages"], second_body["max_tokens"], second_body["temperature"]) == (
        row_messages,
        50,
        0,
    )
    assert [(row["id"], row["model"], row["text"]) for row in result.rows] == [
        (7, "fake/m", "Re: a"),
        (None, "fake/other", "Re: b"),
        ("r3", "fake/other", "Re: b"),
    ]
    assert (result.status, result.rows[0]["extra"], "label" in result.stderr) == (0, {"label": "cat"}, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "truncated', "not JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "nesting limit"),
        (b'{"prompt": "a", "x": ' + b"[" * 300 + b"]" * 300 + b"}", "levels deep"),
        (b"[1]", "must be an object"),
        (b"null", "must be an object"),
        (b'{"promt": "a"}', "promt"),
        (b'{"prompt": 5}', '"prompt" must be a string'),
        (b'{"prompt": "a", "temperature": NaN}', "must be a number"),
        (b'{"prompt": "a", "max_tokens": true}', "integer"),
        (b'{"prompt": "a", "system": [1]}', "list of strings"),
        (b'{"messages": [{"role": "wizard"}]}', "wizard"),
        (b'{"prompt": "a", "model": "fake/none"}', "none"),
        (b'{"prompt": "a", "schema": {"type": 5}}', "JSON Schema"),
        (b'{"prompt": "a", "attachments": "missing.png"}', "No such file"),
        (b'{"prompt": "a", "attachments": "a\\u0000"}', "valid path"),
        (b'{"custom_id": "c", "body": {"prompt": "a", "tools": []}}', '"tools" is not a field'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_row_fails_in_isolation_with_line_number(files, server, line, cause):
    files.input.write_bytes(b'"a"\n\n' + line + b'\n"b"\n')
    result = invoke_cli(server, *files.args)
    assert (result.status, files.read_reply_texts()) == (1, [(1, "Re: a"), (3, None), (4, "Re: b")])
    message = files.read_results()[1]["error"]["message"]
    assert (message.startswith("Line 3: "), cause in message, "Line 3: " in result.stderr) == (
        True,
        True,
        True,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_input_parsing_is_independent_of_encoding(files, server, encoding, newline):
    files.write_rows({"id": 1, "prompt": "é\u2028x"}, "b")
    invoke_cli(server, *files.args)
    files.input.write_text('# Questions\n {"prompt":"é\u2028x" , "id":1},\n \n"b"', encoding, newline=newline)
    assert invoke_cli(server, *files.args).status == 0
    assert (pop_received_prompts(server), files.read_reply_texts()) == (
        ["b", "é\u2028x"],
        [(2, "Re: é\u2028x"), (4, "Re: b")],
    )


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (b'[\n  "a",\n  "b"\n]', "jq -c '.[]'"),
        (b'{\n"prompt":\n"a"\n}', "jq -c '.'"),
        (b"\x1f\x8b\x08\x00\x01", "zcat"),
    ],
)
def test_non_jsonl_input_is_rejected(files, server, content, hint):
    files.input.write_bytes(content)
    result = invoke_cli(server, *files.args)
    assert (result.status, hint in result.stderr, pop_received_prompts(server), files.output.exists()) == (
        2,
        True,
        [],
        False,
    )


def test_invalid_options_are_rejected_before_any_row(files, server):
    files.write_rows("a")
    assert (invoke_cli(server, *files.args, "-m", "fake/none").status, files.output.exists()) == (4, False)


def test_attachments_are_restricted_to_root(tmp_path, server):
    (tmp_path / "data").mkdir()
    files = BatchFiles(tmp_path / "data")
    for name in ("data/in.png", "private.png"):
        (tmp_path / name).write_bytes(PNG_BYTES)
    files.write_rows(*({"prompt": "a", "attachments": [name]} for name in ("in.png", "../private.png")))
    invoke_cli(server, *files.args)
    assert (len(server.requests), "--attachment-root" in files.read_results()[1]["error"]["message"]) == (
        1,
        True,
    )
    assert invoke_cli(server, *files.args, "--retry-failed", "--attachment-root", tmp_path).status == 0


def test_truncated_output_resumes_without_lost_or_duplicate_rows(files, server):
    files.write_rows("a", "é", "a")
    invoke_cli(server, *files.args)
    full_output = files.output.read_bytes()
    newline_offset = full_output.index(b"\n")
    for size_bytes in (
        0,
        1,
        9,
        newline_offset - 1,
        newline_offset,
        newline_offset + 1,
        full_output.index("é".encode()) + 1,
        len(full_output) - 2,
    ):
        pop_received_prompts(server)
        files.output.write_bytes(full_output[:size_bytes] + b"\0" * 4 * (size_bytes == 1))
        assert invoke_cli(server, *files.args).status == 0
        assert (files.output.read_bytes(), len(pop_received_prompts(server))) == (
            full_output,
            3 - full_output[: size_bytes + 1].count(b"\n"),
        )


def test_rows_can_be_added_reordered_and_edited_between_runs(files, server):
    files.write_rows("a", {"promt": "b"}, "c")
    invoke_cli(server, *files.args)
    pop_received_prompts(server)
    files.write_rows("new", "c", {"prompt": "b"}, "a", "a")
    assert invoke_cli(server, *files.args).status == 0
    assert pop_received_prompts(server) == ["a", "b", "new"]
    assert files.read_reply_texts() == list(enumerate(["Re: new", "Re: c", "Re: b", "Re: a", "Re: a"], 1))


def test_stale_results_require_the_if_changed_option(files, server):
    files.write_rows("a", "b")
    invoke_cli(server, *files.args)
    original_bytes = files.output.read_bytes()
    assert (
        "2 generated with another model or other options"
        in invoke_cli(server, *files.args, "-m", "fake/other").stderr
    )
    files.write_rows("a", "B")
    assert (
        invoke_cli(server, *files.args).status,
        files.output.read_bytes(),
        pop_received_prompts(server),
    ) == (
        2,
        original_bytes,
        ["a", "b"],
    )
    invoke_cli(server, *files.args, "--if-changed", "keep", "-s", "New")
    assert (pop_received_prompts(server), files.read_reply_texts()) == (
        ["B"],
        [(1, "Re: a"), (2, "Re: B"), (None, "Re: b")],
    )
    invoke_cli(server, *files.args, "--if-changed", "drop", "-s", "New")
    assert (pop_received_prompts(server), files.read_reply_texts()) == (["a"], [(1, "Re: a"), (2, "Re: B")])


def test_failed_row_reruns_only_with_retry_failed(files):
    files.write_rows("a", "b")
    with Server(respond_with_error(400), echo_prompt) as server:
        statuses = [
            invoke_cli(server, *files.args, "-j1", *extra_args).status
            for extra_args in ([], [], ["--retry-failed"])
        ]
    assert (statuses, pop_received_prompts(server)) == ([1, 1, 0], ["a", "a", "b"])
    assert files.read_reply_texts() == [(1, "Re: a"), (2, "Re: b")]


def test_rejected_key_stops_batch_early(files):
    files.write_rows(*map(str, range(MAX_CONSECUTIVE_FAILURES * 5)))
    with Server(respond_with_error(401)) as server:
        result = invoke_cli(server, *files.args)
    assert (result.status, "not run" in result.stderr) == (3, True)
    assert (
        MAX_CONSECUTIVE_FAILURES
        <= len(files.read_results())
        == len(server.requests)
        < MAX_CONSECUTIVE_FAILURES * 2
    )
    assert result.stderr.endswith("with --retry-failed, to resume.\n")


@pytest.mark.parametrize(
    ("scripts", "status"),
    [
        ([respond_with_error(401)], 3),
        ([respond_with_error(503)], 6),
        ([respond_with_error(400), respond_with_error(401)], 1),
        ([echo_prompt, respond_with_error(401)], 1),
    ],
)
def test_auth_failure_and_outage_have_distinct_exit_codes(files, scripts, status):
    files.write_rows("a", "b")
    with Server(*scripts) as server:
        assert invoke_cli(server, *files.args, "-j1", "--retries", "0").status == status
    assert sorted(files.input.parent.iterdir()) == [files.input, files.output]


@pytest.mark.parametrize("content", [b"My notes", b'{"line":1}\n', b'{"prompt": "a"}', b'{"line":1,\n'])
def test_unrelated_output_file_is_not_modified(files, server, content):
    files.write_rows("a")
    files.output.write_bytes(content)
    assert (
        invoke_cli(server, *files.args).status,
        files.output.read_bytes(),
        pop_received_prompts(server),
    ) == (
        2,
        content,
        [],
    )


def test_output_aliasing_input_is_rejected(files, server, tmp_path):
    files.write_rows("a")
    os.link(files.input, files.output)
    assert "is the input" in invoke_cli(server, *files.args).stderr
    with files.input.open("ab") as append_stream:
        assert (
            run_process(make_environment(tmp_path, server), "batch", files.input, stdout=append_stream).status
            == 2
        )
    assert files.input.read_text() == '"a"\n'


def test_piped_input_resumes(files, server, tmp_path):
    files.write_rows("a")
    invoke_cli(server, *files.args)
    result = run_process(
        make_environment(tmp_path, server), "batch", "-", "-o", files.output, "--progress", stdin=b'"a"\n"b"'
    )
    assert (result.status, pop_received_prompts(server), "1/1" in result.stderr) == (0, ["a", "b"], True)


@pytest.mark.skipif(os.name != "posix", reason="Signals differ on Windows.")
@pytest.mark.parametrize(("signal_name", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_interrupted_run_preserves_rows_and_concurrent_run_is_rejected(
    files, server, tmp_path, signal_name, status
):
    prompts = [f"{index:02}" for index in range(30)]
    files.write_rows(*prompts)
    server.scripts = [
        lambda exchange: (
            respond_with_raw_bytes(STALL_STEP) if get_prompt(exchange) in ("00", "07") else echo_prompt
        )(exchange)
    ]
    with start_process(make_environment(tmp_path, server), *files.args) as process:
        assert wait_until(lambda: files.output.exists() and files.output.read_bytes().count(b"\n") == 28, 30)
        assert "Another run is writing" in invoke_cli(server, *files.args).stderr
        process.send_signal(getattr(signal, signal_name))
        result = wait_for_process(process)
    assert (result.status, "Traceback" in result.stderr, pop_received_prompts(server)) == (
        status,
        False,
        prompts,
    )
    server.scripts = [echo_prompt]
    assert (invoke_cli(server, *files.args).status, pop_received_prompts(server)) == (0, ["00", "07"])
    assert files.read_reply_texts() == [
        (line_number, f"Re: {prompt}") for line_number, prompt in enumerate(prompts, 1)
    ]


def test_resume_detects_a_changed_base_url(files, server):
    files.write_rows("a")
    args = (*files.args, "-m", "local/m", "--base-url")
    assert invoke_cli(server, *args, f"{server.url}/v1").status == 0
    assert invoke_cli(server, *args, f"{server.url}/v1/").status == 0
    assert (
        "1 generated with another model or other options"
        in invoke_cli(server, *args, f"{server.url}/v2").stderr
    )
    assert pop_received_prompts(server) == ["a"]
