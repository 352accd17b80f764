"""Tests that record from a loopback server or a transport, then replay without either or an API key."""

import json
import pickle
from base64 import b64decode
from pathlib import Path

import httpx
import pytest
from attrs import evolve
from returns.result import Success

import modelport as mp
from modelport.adapters.auth.stores import MemoryAuthStore
from modelport.effects.services import CredentialProvider, TemporaryCredential
from modelport.testing import ReplayMismatch, record, replay
from tests.support.any_provider import handle_any_request, make_provider_env
from tests.support.calls import (
    API_KEY,
    CALL_FUNCTIONS,
    ScriptedTransport,
    call_sync,
    make_custom_layer,
    make_stream_response,
)
from tests.support.protocols import STREAM_MODULES, make_protocol_layer
from tests.support.server import STALL_STEP, Server, respond_with_chunks
from tests.support.streams import gemini, openai_chat
from tests.support.turns import RUN_FUNCTIONS, add_numbers, parametrize_run_functions, run_loop_sync

SAMPLE_RECORDING_PATH = Path(__file__).with_name("format_1.json")
SAMPLE_CONFIG = {
    "provider": {
        name: {"protocol": protocol, "options": {"baseURL": "http://127.0.0.1:9/v1"}, "models": {"m": {}}}
        for name, protocol in [("text", "openai-chat"), ("binary", "bedrock-converse")]
    }
}
CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"


@pytest.fixture
def recording_path(tmp_path):
    return tmp_path / "new directory" / "recording.json"


def encode_chat_reply(*text_deltas):
    return b"".join(openai_chat.encode_reply(text=text_deltas))


def read_decoded_recording(recording_path):
    exchanges = json.loads(recording_path.read_text())["exchanges"]
    binary_bodies = b"".join(
        b64decode(exchange.get("response", {}).get("base64", "")) for exchange in exchanges
    )
    return recording_path.read_text() + binary_bodies.decode("latin-1")


@pytest.mark.parametrize("model_name", [CLAUDE_MODEL_NAME, "openai/gpt-5", "google/gemini-2.5-flash"])
@parametrize_run_functions
def test_recorded_tool_loop_replays_without_key_or_server(run_loop, model_name, recording_path):
    request = mp.Request("2 + 2?", model=model_name, tools=[add_numbers])
    with Server(handle_any_request) as server:
        layer = mp.layers.isolated(env=make_provider_env(server.url))
        recorded_run = mp.unwrap(run_loop(record(recording_path, layer), request))
    assert "fake-key" not in recording_path.read_text()
    assert len(recorded_run.messages) == 4
    for run_replay_loop in RUN_FUNCTIONS:
        assert mp.unwrap(run_replay_loop(replay(recording_path), request)) == recorded_run


@pytest.mark.parametrize("protocol", STREAM_MODULES)
def test_echoed_key_is_redacted_across_chunk_boundaries(protocol, recording_path):
    text_deltas = [
        "Whole: ",
        f"{API_KEY}, split: {API_KEY[:5]}",
        API_KEY[5:9],
        f"{API_KEY[9:]} é.",
        " sk-Ab12",
        "cd34" * 6,
        " End.",
    ]
    body = b"".join(STREAM_MODULES[protocol].encode_reply(text=text_deltas))
    layer = make_protocol_layer(protocol, *(body[offset : offset + 7] for offset in range(0, len(body), 7)))
    assert mp.unwrap(call_sync(record(recording_path, layer), f"Say {API_KEY}")[1]).text == "".join(
        text_deltas
    )
    assert not any(
        fragment in read_decoded_recording(recording_path) for fragment in (API_KEY, API_KEY[9:], "cd34cd34")
    )
    replay_result = call_sync(replay(recording_path, make_custom_layer(protocol)), f"Say {API_KEY}")[1]
    assert mp.unwrap(replay_result).text == "Whole: ***, split: *** é. *** End."


def test_secrets_are_redacted_from_headers_urls_errors_and_prompts(recording_path):
    secrets = ["query-secret-1", "header-secret-2", "cookie-secret-3", "other-secret-4", "org-private-5"]
    headers = {"set-cookie": secrets[2], "openai-organization": secrets[4], "x-echo": secrets[1]}
    error_response = httpx.Response(
        401, headers=headers, json={"error": {"message": f"Not {API_KEY} or {secrets[0]}"}}
    )
    layer = make_custom_layer(transport=ScriptedTransport(error_response), queryParams={"key": secrets[0]})
    request = mp.Request(f"The env has {secrets[3]}", headers={"x-my-token": secrets[1]})
    call_sync(record(recording_path, evolve(layer, env={"DATABASE_PASSWORD": secrets[3]})), request)
    assert [secret for secret in (API_KEY, *secrets) if secret in recording_path.read_text()] == []
    error = call_sync(replay(recording_path, make_custom_layer()), "The env has ***")[1].failure()
    assert error.status == 401
    assert "Not *** or ***" in str(error)


def test_refreshed_token_is_not_recorded_and_replay_preserves_login(recording_path):
    login = {"type": "oauth", "access": "old-access-1", "refresh": "old-refresh-2", "expires": 1}
    tokens = {"access_token": "new-access-3", "refresh_token": "new-refresh-4", "id_token": "identity-5"}
    oauth_config = {
        "clientId": "app",
        "clientSecret": "client-secret-6",
        "tokenURL": "http://127.0.0.1:9/token",
    }
    oauth_config["deviceAuthorizationURL"] = "http://127.0.0.1:9/device"
    provider_config = {
        "options": {"baseURL": "http://127.0.0.1:9/v1"},
        "models": {"m": {}},
        "oauth": oauth_config,
    }
    transport = ScriptedTransport({**tokens, "expires_in": 3600}, encode_chat_reply("You are new-access-3."))
    base_layer = mp.layers.isolated(
        {"model": "sso/m", "provider": {"sso": provider_config}}, transport=transport
    )
    mp.unwrap(call_sync(record(recording_path, evolve(base_layer, auth=MemoryAuthStore({"sso": login}))))[1])
    assert [request.url.path for request in transport.requests] == ["/token", "/v1/chat/completions"]
    secrets = [*tokens.values(), "old-access-1", "old-refresh-2", "client-secret-6"]
    assert [secret for secret in secrets if secret in recording_path.read_text()] == []
    store = MemoryAuthStore({"sso": login})
    assert (
        mp.unwrap(call_sync(replay(recording_path, evolve(base_layer, auth=store)))[1]).text == "You are ***."
    )
    assert (store.entries().unwrap(), len(transport.requests)) == ({"sso": login}, 2)


class FakeCloudCredentials:
    def aws(self, _profile):
        credential = TemporaryCredential(("cloud-secret-1", "cloud-secret-2", "cloud-secret-3"), 3600)
        return Success(CredentialProvider(lambda _was_rejected: Success(credential)))

    google = azure = aws


@pytest.mark.parametrize(
    ("model_name", "protocol", "env"),
    [
        ("amazon-bedrock/amazon.nova-pro-v1:0", "bedrock-converse", {"AWS_REGION": "eu-west-1"}),
        ("google-vertex/gemini-3.1-pro-preview", "gemini", {"GOOGLE_CLOUD_PROJECT": "my-project"}),
        ("azure/gpt-5", "openai-responses", {"AZURE_RESOURCE_NAME": "my-resource"}),
    ],
)
def test_replay_succeeds_without_cloud_credentials(model_name, protocol, env, recording_path):
    stream_module = STREAM_MODULES[protocol]
    response = make_stream_response(
        *stream_module.encode_reply(text=["Hi"]), headers={"content-type": stream_module.CONTENT_TYPE}
    )
    layer = mp.layers.isolated(
        env={**env, "OTHER_URL": "http://unrelated"}, transport=ScriptedTransport(response)
    )
    request = mp.Request("Hello", model=model_name)
    mp.unwrap(call_sync(record(recording_path, evolve(layer, cloud=FakeCloudCredentials())), request)[1])
    assert "cloud-secret" not in recording_path.read_text()
    assert json.loads(recording_path.read_text())["env"] == env
    assert mp.unwrap(call_sync(replay(recording_path), request)[1]).text == "Hi"


def test_replay_matches_despite_generated_call_and_session_ids(recording_path):
    call_event = gemini.encode_event(
        gemini.make_chunk(
            {"functionCall": {"name": "add_numbers", "args": {"a": 1, "b": 2}}}, finishReason="STOP"
        )
    )
    layer = make_custom_layer(
        "gemini", ScriptedTransport(call_event, b"".join(gemini.encode_reply(text=["3"])))
    )
    recorded_run = mp.unwrap(
        run_loop_sync(record(recording_path, layer), mp.Request("Add", tools=[add_numbers], session_id="one"))
    )
    replayed_run = mp.unwrap(
        run_loop_sync(replay(recording_path, layer), mp.Request("Add", tools=[add_numbers], session_id="two"))
    )
    assert replayed_run.reply.text == "3"
    assert replayed_run.messages[2].call_id != recorded_run.messages[2].call_id


def test_requests_match_in_any_order_and_duplicates_in_recorded_order(recording_path):
    llm = mp.LLM(
        record(
            recording_path,
            make_custom_layer(
                transport=ScriptedTransport(
                    encode_chat_reply("a1"), encode_chat_reply("b"), encode_chat_reply("a2")
                )
            ),
        )
    )
    for prompt in "aba":
        mp.unwrap(llm.generate(prompt))
    llm = pickle.loads(
        pickle.dumps(mp.LLM(replay(recording_path, make_custom_layer(baseURL="http://127.0.0.1:77/v1"))))
    )
    assert [mp.unwrap(llm.generate(prompt)).text for prompt in "baa"] == ["b", "a1", "a2"]
    with pytest.raises(ReplayMismatch, match=r"more often than it was recorded \(2\)"):
        llm.generate("a")


@pytest.mark.parametrize("call_model", CALL_FUNCTIONS)
def test_mismatch_error_shows_location_and_fields_can_be_ignored(call_model, recording_path):
    long_prefix = "Some instructions. " * 50
    call_model(
        record(recording_path, make_protocol_layer("openai-chat", encode_chat_reply("Hi"))),
        mp.Request(f"{long_prefix}On Monday.", temperature=0.5),
    )
    with pytest.raises(ReplayMismatch) as exception_info:
        call_model(
            replay(recording_path, make_custom_layer()),
            mp.Request(f"{long_prefix}On Friday.", temperature=0.5),
        )
    assert str(exception_info.value).splitlines()[1:4] == [
        "  body.messages[0].content",
        '    recorded: …ctions. Some instructions. On Monday."',
        '    sent:     …ctions. Some instructions. On Friday."',
    ]
    replay_layer = replay(recording_path, make_custom_layer(), ignore=["temperature"])
    assert mp.unwrap(call_model(replay_layer, f"{long_prefix}On Monday.")[1]).text == "Hi"


@pytest.mark.parametrize("call_model", CALL_FUNCTIONS)
def test_failures_replay_without_real_delays(call_model, recording_path):
    def raise_connect_error():
        raise httpx.ConnectError("refused")

    rate_limit_response = httpx.Response(429, headers={"retry-after": "90"}, json={})
    truncated_response = make_stream_response(
        *openai_chat.encode_reply(text=["So far ", API_KEY[:12]])[:3], httpx.ReadError("reset")
    )
    layer = evolve(
        make_custom_layer(
            transport=ScriptedTransport(raise_connect_error, rate_limit_response, truncated_response)
        ),
        clock=mp.testing.FakeClock(),
    )
    recorded_error = call_model(record(recording_path, layer))[1].failure()
    replay_layer = replay(recording_path, make_custom_layer())
    error = call_model(replay_layer)[1].failure()
    assert (type(error), str(error), error.partial.text) == (mp.APIError, str(recorded_error), "So far ***")
    assert replay_layer.clock.sleeps == [0.5, 90]


def test_abandoned_stream_replays_only_recorded_part(recording_path):
    with Server(respond_with_chunks(*openai_chat.encode_reply(text=["First"])[:2], STALL_STEP)) as server:
        layer = make_custom_layer(baseURL=server.url)
        with mp.LLM(record(recording_path, layer)) as llm, llm.stream("Hi") as stream:
            assert next(stream.text()) == "First"
    with mp.LLM(replay(recording_path, layer)).stream("Hi") as stream:
        assert next(stream.text()) == "First"
        with pytest.raises(ReplayMismatch, match="stopped reading"):
            stream.result()


def test_existing_recording_is_replaced_at_first_exchange_without_temp_files(tmp_path):
    recording_path = tmp_path / "recording.json"
    recording_path.write_text("old")
    layer = record(recording_path, make_protocol_layer("openai-chat", encode_chat_reply("Hi \ud83d")))
    assert recording_path.read_text() == "old"
    call_sync(layer)
    assert len(json.loads(recording_path.read_text())["exchanges"]) == 1
    assert list(tmp_path.iterdir()) == [recording_path]


def test_recording_is_valid_and_in_request_order_after_each_write(recording_path):
    def read_prompts():
        exchanges = json.loads(recording_path.read_text())["exchanges"]
        return "".join(exchange["request"]["body"]["messages"][0]["content"] for exchange in exchanges)

    llm = mp.LLM(
        record(recording_path, make_custom_layer(transport=ScriptedTransport(encode_chat_reply("Hé"))))
    )
    mp.unwrap(llm.generate("a"))
    with recording_path.open("rb") as first_file:
        with llm.stream("b") as slow_stream:
            next(slow_stream.text())
            mp.unwrap(llm.generate("c")), mp.unwrap(llm.generate("d"))
            assert read_prompts() == "acd"
            mp.unwrap(slow_stream.result())
        assert (read_prompts(), first_file.read()) == ("abcd", recording_path.read_bytes())
    recording_path.write_text("corrupted")
    mp.unwrap(llm.generate("e"))
    assert read_prompts() == "abcde"


def test_unwritable_path_raises_init_error(tmp_path):
    with pytest.raises(mp.InitError, match="cannot be written"):
        mp.LLM(record(tmp_path, make_protocol_layer("openai-chat", encode_chat_reply("Hi")))).generate("Hi")


@pytest.mark.parametrize(("byte_order_mark", "newline"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_format_1_sample_replays_after_editor_reformatting(byte_order_mark, newline, tmp_path):
    recording_path = tmp_path / "saved.json"
    recording_path.write_bytes(byte_order_mark + SAMPLE_RECORDING_PATH.read_bytes().replace(b"\n", newline))
    llm = mp.LLM(replay(recording_path, mp.layers.isolated(SAMPLE_CONFIG, catalog={})))
    assert mp.unwrap(llm.generate(mp.Request("Hello", model="text/m"))).text == "Héllo"
    assert mp.unwrap(llm.generate(mp.Request("Hello", model="binary/m"))).text == "Héllo"


@pytest.mark.parametrize(
    ("file_content", "expected_message"),
    [
        (None, "cannot be read"),
        ("", "is corrupt"),
        ("[]", "not a modelport recording"),
        ('{"kind": "modelport-recording", "format": 2}', "Upgrade modelport"),
        ('{"kind": "modelport-recording", "format": 1, "exchanges": [{"request": 1}]}', r"exchanges\[0\]"),
        (SAMPLE_RECORDING_PATH.read_text().replace('"base64": "', '"base64": "!'), "is corrupt"),
    ],
    ids=["missing", "empty", "other", "newer", "shape", "base64"],
)
def test_invalid_recording_error_includes_cause(file_content, expected_message, tmp_path):
    if file_content is not None:
        (tmp_path / "bad.json").write_text(file_content)
    with pytest.raises(mp.InitError, match=expected_message):
        replay(tmp_path / "bad.json")
