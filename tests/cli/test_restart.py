"""`modelport run` retries after content only if it has printed nothing."""

import pytest

from tests.cli.commands import encode_sse, invoke_cli, make_chunk, respond_with_text
from tests.support.server import DISCONNECT_STEP, Server, respond_with_chunks


@pytest.mark.parametrize(
    ("delta", "options", "expected"),
    [
        ({"reasoning_content": "Hmm"}, [], (0, "{}\n", 2)),
        ({"content": '{"a'}, ["--schema", "schema.json"], (0, "{}\n", 2)),
        ({"reasoning_content": "Hmm"}, ["--reasoning"], (6, "", 1)),
        ({"content": "Half"}, [], (6, "Half\n", 1)),
    ],
)
def test_run_retries_unless_content_was_printed(tmp_path, monkeypatch, delta, options, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text('{"type": "object"}')
    interrupted_script = respond_with_chunks(encode_sse(make_chunk(delta)), DISCONNECT_STEP)
    with Server(interrupted_script, respond_with_text("{}")) as server:
        result = invoke_cli(server, "run", "Hi", *options)
    assert (result.status, result.stdout, len(server.requests)) == expected
