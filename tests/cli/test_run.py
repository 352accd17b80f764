import base64
import json

import pytest
from attrs import evolve

import modelport as mp
from modelport.adapters.attachments import MAX_ATTACHMENT_BYTES
from tests.cli.commands import (
    PNG_BYTES,
    echo_prompt,
    encode_delta,
    invoke_cli,
    make_server_layer,
    respond_with_error,
    respond_with_text,
)
from tests.support.any_provider import handle_any_request, make_provider_env
from tests.support.batches import get_prompt
from tests.support.calls import API_KEY
from tests.support.server import DISCONNECT_STEP, Server, respond_with_body, respond_with_chunks


def test_stdout_contains_only_reply():
    with Server(respond_with_text("Hel", "lo", reasoning=["Hmm"])) as server:
        result = invoke_cli(
            server, "run", "Say", "hello", "-s", "Be brief.", "-t", "0.5", "--option", "seed=7"
        )
        reasoning_result = invoke_cli(server, "run", "Hi", "--reasoning", "--quiet")
    assert (result.status, result.stdout, result.stderr) == (
        0,
        "Hello\n",
        "fake/m: 12 tokens in, 7 out, $0.000026\n",
    )
    assert (reasoning_result.stdout, reasoning_result.stderr.strip()) == ("Hello\n", "Hmm")
    body = server.requests[0].json
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Say hello"},
    ]
    assert (body["temperature"], body["seed"]) == (0.5, 7)


def test_piped_output_is_not_escaped():
    with Server(respond_with_text("\x1b[31m\r\n\x9b\u202e", "\ud83d", "\ude00\n")) as server:
        assert invoke_cli(server, "run", "Hi").stdout == "\x1b[31m\r\n\x9b\u202e😀\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stdin_is_prepended_to_prompt(encoding):
    with Server(echo_prompt) as server:
        assert (
            invoke_cli(server, "run", "Sum up", stdin="Café\n".encode(encoding)).stdout
            == "Re: Café\n\nSum up\n"
        )
        assert invoke_cli(server, "run", stdin="Café\n".encode(encoding)).stdout == "Re: Café\n"


@pytest.mark.parametrize(
    ("command_line", "expected_prompt"),
    [("What is 5 - 3", "In\n\nWhat is 5 - 3"), ("- Sum", "In\n\nSum"), ("Sum -", "In\n\nSum")],
)
def test_dash_reads_stdin_only_as_first_or_last_argument(command_line, expected_prompt):
    with Server(echo_prompt) as server:
        assert (
            invoke_cli(server, "run", *command_line.split(), stdin=b"In").stdout == f"Re: {expected_prompt}\n"
        )


def test_non_json_option_value_is_sent_as_string():
    with Server(echo_prompt) as server:
        invoke_cli(
            server, "run", "Hi", "--option", "user=NaN", "--option", "tag=1e999", "--option", "ids=[1]"
        )
    assert [server.requests[0].json[name] for name in ("user", "tag", "ids")] == ["NaN", "1e999", [1]]


@pytest.mark.parametrize("args", [["-v", "run", "Hi"], ["run", "Hi", "-v"]])
def test_verbose_is_accepted_before_or_after_command(args):
    with Server(echo_prompt) as server:
        assert invoke_cli(server, *args).stderr.startswith("attempt.start: model=fake/m attempt=1")


def test_piped_text_that_is_not_utf_8_is_rejected():
    with Server(echo_prompt) as server:
        result = invoke_cli(server, "run", stdin="Café au lait".encode("latin-1"))
    assert (result.status, server.requests) == (2, [])
    assert "not UTF-8" in result.stderr


def test_json_output_emits_events_then_reply_or_error():
    with Server(
        respond_with_text("A", "B"), respond_with_chunks(encode_delta("Half"), DISCONNECT_STEP)
    ) as server:
        success_result, failure_result = (
            invoke_cli(server, "run", "Hi", "--json"),
            invoke_cli(server, "run", "Hi", "--json"),
        )
    assert [row["text"] for row in success_result.rows if row["type"] == "text-delta"] == ["A", "B"]
    assert [row["type"] for row in success_result.rows[-3:]] == ["step-finish", "finish", "reply"]
    assert (success_result.rows[-1]["text"], success_result.rows[-1]["cost"]) == ("AB", 0.000026)
    assert (failure_result.rows[-1]["type"], failure_result.rows[-1]["kind"], failure_result.status) == (
        "error",
        "api_error",
        6,
    )


def test_attachment_type_is_detected_from_content(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(PNG_BYTES)
    (tmp_path / "app.ts").write_text("let é = 1", "utf-16")
    with Server(respond_with_text("Ok")) as server:
        attachment_args = [
            "-a",
            tmp_path / "photo.jpg",
            "-a",
            tmp_path / "app.ts",
            "-a",
            "https://example.com/a.png?v=1",
        ]
        invoke_cli(server, "run", "Look", *attachment_args, stdin=PNG_BYTES)
    photo_part, code_part, url_part, piped_part, prompt_part = get_prompt(server.requests[0])
    assert photo_part == piped_part
    assert photo_part["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(PNG_BYTES).decode()}"
    assert code_part["text"] == "The contents of app.ts:\nlet é = 1"
    assert (url_part["image_url"]["url"], prompt_part["text"]) == ("https://example.com/a.png?v=1", "Look")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["missing"], "No such file"),
        (["."], "Cannot read"),
        (["empty"], "is empty"),
        (["oversized"], "limit of 50 MB"),
        (["half", "half"], "50 MB in total"),
        (["zip"], "is not text"),
    ],
)
def test_invalid_attachment_is_rejected_before_request(tmp_path, names, cause):
    for name, size_bytes in {
        "empty": 0,
        "oversized": MAX_ATTACHMENT_BYTES * 100,
        "half": MAX_ATTACHMENT_BYTES // 2 + 1,
    }.items():
        with (tmp_path / name).open("wb") as file:
            file.write(PNG_BYTES)
            file.truncate(size_bytes)
    (tmp_path / "zip").write_bytes(b"PK\x03\x04\x00\x00")
    with Server(echo_prompt) as server:
        result = invoke_cli(server, "run", "Hi", *(f"--attach={tmp_path / name}" for name in names))
    assert (result.status, result.stdout, server.requests) == (2, "", [])
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("script", "args", "status", "expected_message"),
    [
        (respond_with_error(400, "Bad \x1b]0;title\x07"), [], 1, "Bad "),
        (respond_with_error(401, f"Wrong key {API_KEY}"), [], 3, "Wrong key ***"),
        (
            respond_with_error(400, "This model's maximum context length is 8 tokens."),
            [],
            5,
            "maximum context",
        ),
        (respond_with_error(404, "The model `m` does not exist."), [], 4, "does not exist"),
        (respond_with_error(503), ["--retries", "0"], 6, "HTTP 503"),
        (echo_prompt, ["-m", "fake/othr"], 4, "fake/other"),
        (echo_prompt, ["--variant", "x"], 2, "variant"),
        (echo_prompt, ["--option", "seed"], 2, "NAME=VALUE"),
        (echo_prompt, ["-t", "nan"], 2, "temperature"),
        (echo_prompt, ["--modl", "\x1b[2J"], 2, "--model"),
    ],
)
def test_each_error_kind_has_single_message_and_distinct_exit_code(script, args, status, expected_message):
    with Server(script) as server:
        result = invoke_cli(server, "run", "Hi", *args)
    assert (result.status, result.stdout, result.stderr.count("Error: ")) == (status, "", 1)
    assert expected_message in result.stderr
    assert "\x1b" not in result.stderr


def test_missing_prompt_or_key_error_includes_hint():
    assert "pipe one in" in invoke_cli(mp.layers.isolated(), "run", " ").stderr
    result = invoke_cli(mp.layers.isolated(), "run", "Hi")
    assert (result.status, "ANTHROPIC_API_KEY" in result.stderr) == (3, True)


@pytest.mark.parametrize(
    ("retry_after", "expected_message"),
    [("30", "The call to fake/m failed. Trying again in 30 s.\n"), ("1", "")],
)
def test_long_retry_delay_is_reported(retry_after, expected_message):
    rate_limit_script = respond_with_body(
        {"error": {"message": "Slow down."}}, 429, headers={"retry-after": retry_after}
    )
    with Server(rate_limit_script, echo_prompt) as server:
        result = invoke_cli(
            evolve(make_server_layer(server), clock=mp.testing.FakeClock()), "run", "Hi", "--quiet"
        )
    assert (result.stdout, result.stderr) == ("Re: Hi\n", expected_message)


def test_only_explicit_successful_model_is_added_to_recent_list():
    with Server(echo_prompt, respond_with_error(503), echo_prompt) as server:
        layer = make_server_layer(server)
        invoke_cli(layer, "run", "Hi")
        fallback_result = invoke_cli(
            layer, "run", "Hi", "-m", "fake/text-only", "--fallback", "fake/m", "--retries", "0"
        )
        invoke_cli(layer, "run", "Hi", "-m", "fake/other")
    assert "fell back from fake/text-only" in fallback_result.stderr
    assert [str(ref) for ref in layer.recent.load()] == ["fake/other"]


@pytest.mark.parametrize("model", ["anthropic/claude-sonnet-4-5", "openai/gpt-5", "google/gemini-2.5-flash"])
def test_schema_option_outputs_json(tmp_path, model):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema), "utf-8-sig")
    with Server(handle_any_request) as server:
        layer = mp.layers.isolated(env=make_provider_env(server.url))
        result = invoke_cli(layer, "run", "Where?", "-m", model, "--schema", tmp_path / "schema.json")
    assert (result.status, result.stdout) == (0, '{"city":"Paris"}\n')
