import json
import os
import signal
import threading

import pytest

import modelport as mp
from tests.cli.commands import (
    echo_prompt,
    encode_delta,
    invoke_cli,
    make_environment,
    respond_with_error,
    start_process,
    wait_for_process,
)
from tests.support.any_provider import handle_any_request, make_provider_env
from tests.support.calls import encode_sse
from tests.support.server import DISCONNECT_STEP, STALL_STEP, Server, respond_with_chunks, wait_until
from tests.support.streams.openai_chat import make_chunk

requires_posix = pytest.mark.skipif(os.name != "posix", reason="Signals, modes and links differ on Windows.")


def load_message_texts(path):
    return [message.text for message in mp.unwrap(mp.loads(path.read_text("utf-8")))]


def test_model_and_system_prompt_persist_until_overridden(tmp_path):
    conversation_path = tmp_path / "chat.json"
    conversation_path.touch()
    with Server(echo_prompt) as server:
        invoke_cli(server, "run", "-c", conversation_path, "-m", "fake/other", "-s", "Old", "One")
        invoke_cli(server, "run", "-c", conversation_path, "Two")
        invoke_cli(server, "run", "-c", conversation_path, "-m", "fake/m", "-s", "New", "Three")
    sent_settings = [
        (request.json["model"], request.json["messages"][0]["content"]) for request in server.requests
    ]
    assert sent_settings == [("other", "Old"), ("other", "Old"), ("m", "New")]
    assert load_message_texts(conversation_path) == [
        "New",
        "One",
        "Re: One",
        "Two",
        "Re: Two",
        "Three",
        "Re: Three",
    ]


def test_conversation_continues_across_protocols(tmp_path):
    with Server(handle_any_request) as server:
        layer = mp.layers.isolated(env=make_provider_env(server.url))
        for model in ("anthropic/claude-sonnet-4-5", "openai/gpt-5", "google/gemini-2.5-flash"):
            assert invoke_cli(layer, "run", "-c", tmp_path / "chat", "-m", model, "Hi").status == 0
    assert [turn["role"] for turn in server.requests[-1].json["contents"]] == ["user", "model"] * 2 + ["user"]
    assert str(tmp_path).encode() not in server.requests[1].body


def test_failed_turn_is_saved_only_with_partial_reply(tmp_path):
    conversation_path = tmp_path / "chat.json"
    with Server(
        echo_prompt, respond_with_error(400), respond_with_chunks(encode_delta("Half"), DISCONNECT_STEP)
    ) as server:
        invoke_cli(server, "run", "-c", conversation_path, "One")
        original_bytes = conversation_path.read_bytes()
        assert invoke_cli(server, "run", "-c", conversation_path, "Two").status == 1
        assert conversation_path.read_bytes() == original_bytes
        assert invoke_cli(server, "run", "-c", conversation_path, "Two").stdout == "Half\n"
    assert load_message_texts(conversation_path) == ["One", "Re: One", "Two", "Half"]


def test_reasoning_only_or_invalid_output_is_not_saved(tmp_path):
    conversation_path, schema_path = tmp_path / "chat.json", tmp_path / "schema.json"
    schema_path.write_text('{"type": "object"}')
    with Server(
        respond_with_chunks(encode_sse(make_chunk({"reasoning_content": "Hmm"})), DISCONNECT_STEP),
        echo_prompt,
    ) as server:
        assert invoke_cli(server, "run", "-c", conversation_path, "--retries", "0", "One").status == 6
        assert (
            "no valid output"
            in invoke_cli(server, "run", "-c", conversation_path, "--schema", schema_path, "One").stderr
        )
    assert list(tmp_path.iterdir()) == [schema_path]


@pytest.mark.parametrize(
    "content", [b"My notes", b"\xff\x00\xfe", b"[]", b'{"kind":"modelport-history","format":9}']
)
def test_unrelated_file_is_not_overwritten(tmp_path, content):
    (conversation_path := tmp_path / "notes").write_bytes(content)
    with Server(echo_prompt) as server:
        result = invoke_cli(server, "run", "-c", conversation_path, "Hi")
    assert (result.status, conversation_path.read_bytes(), server.requests) == (2, content, [])


def test_unwritable_path_is_rejected_before_request(tmp_path):
    with Server(echo_prompt) as server:
        result = invoke_cli(server, "run", "-c", tmp_path / "missing" / "chat.json", "Hi")
        assert "not a regular file" in invoke_cli(server, "run", "-c", "", "Hi").stderr
    assert (result.status, "there is no directory" in result.stderr, server.requests) == (2, True, [])


def test_save_failure_prints_reply_and_error(tmp_path):
    def create_directory_at_output_path(exchange):
        (tmp_path / "chat.json").mkdir()
        echo_prompt(exchange)

    with Server(create_directory_at_output_path) as server:
        result = invoke_cli(server, "run", "-c", tmp_path / "chat.json", "Hi")
    assert (result.status, result.stdout, "was not saved" in result.stderr) == (1, "Re: Hi\n", True)


@requires_posix
def test_new_file_is_private_and_existing_file_preserves_mode_and_links(tmp_path):
    conversation_path, link_path = tmp_path / "chat.json", tmp_path / "link.json"
    with Server(echo_prompt) as server:
        invoke_cli(server, "run", "-c", conversation_path, "One")
        assert conversation_path.stat().st_mode & 0o777 == 0o600
        conversation_path.write_text(
            json.dumps(json.loads(conversation_path.read_text()), indent=2), "utf-16", newline="\r\n"
        )
        conversation_path.chmod(0o640)
        link_path.symlink_to(conversation_path)
        invoke_cli(server, "run", "-c", link_path, "Two")
    assert (
        link_path.is_symlink(),
        conversation_path.stat().st_mode & 0o777,
        len(load_message_texts(conversation_path)),
    ) == (True, 0o640, 4)


@requires_posix
@pytest.mark.parametrize(("signal_name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_signal_saves_partial_reply(tmp_path, signal_name, status):
    conversation_path = tmp_path / "chat.json"
    with (
        Server(respond_with_chunks(encode_delta("So far"), STALL_STEP)) as server,
        start_process(make_environment(tmp_path, server), "run", "-c", conversation_path, "Hi") as process,
    ):
        assert process.stdout.read(6) == b"So far"
        process.send_signal(getattr(signal, signal_name))
        result = wait_for_process(process)
    assert (result.status, result.stderr.strip(), load_message_texts(conversation_path)) == (
        status,
        "",
        ["Hi", "So far"],
    )


def test_concurrent_runs_are_serialized(tmp_path):
    conversation_path, release_event = tmp_path / "chat.json", threading.Event()

    def echo_prompt_after_release(exchange):
        release_event.wait(30)
        echo_prompt(exchange)

    with Server(echo_prompt_after_release, echo_prompt) as server:
        env = make_environment(tmp_path, server)
        with start_process(env, "run", "-c", conversation_path, "One") as first_process:
            assert wait_until(lambda: server.requests, 30)
            with start_process(env, "run", "-c", conversation_path, "Two") as second_process:
                assert b"Waiting for another run" in second_process.stderr.readline()
                release_event.set()
                assert (wait_for_process(first_process).status, wait_for_process(second_process).status) == (
                    0,
                    0,
                )
    assert load_message_texts(conversation_path) == ["One", "Re: One", "Two", "Re: Two"]
    assert len(server.requests[1].json["messages"]) == 3
