"""Recovery from a failed attempt: retries, fallbacks, re-encoding and timeouts."""

import asyncio
import time

import httpx
import pytest

import modelport as mp
from tests.support.calls import (
    ScriptedTransport,
    encode_sse,
    make_custom_layer,
    make_stream_response,
    parametrize_clients,
)
from tests.support.server import (
    DISCONNECT_STEP,
    STALL_STEP,
    Server,
    respond_with_body,
    respond_with_chunks,
    respond_with_raw_bytes,
)
from tests.support.streams import anthropic_messages, openai_chat

CHAT_FRAMES = openai_chat.encode_reply(text=["Hel", "lo"])
MESSAGES_BODY = b"".join(anthropic_messages.encode_reply(reasoning=["Hm."], text=["Hello"]))
TOOL_HISTORY = [mp.user("Hi"), mp.assistant(mp.ToolCall("a.1", "read")), mp.tool_result("a.1", "Done.")]


def make_error_handler(status, message, **headers):
    headers = {"retry-after-ms": "1", **headers}
    return lambda: httpx.Response(status, headers=headers, json={"error": {"message": message}})


def make_two_vendor_layer(transport):
    return mp.layers.isolated(
        env={"GROQ_API_KEY": "key-groq", "ANTHROPIC_API_KEY": "key-ant"}, transport=transport
    )


def make_fallback_request(*fallbacks, **fields):
    fallbacks = fallbacks or ["anthropic/claude-sonnet-4-5"]
    return mp.Request(
        TOOL_HISTORY, model="groq/openai/gpt-oss-120b", fallbacks=fallbacks, retries=0, **fields
    )


@parametrize_clients
def test_retry_before_content_emits_no_duplicate_events(call_client):
    transport = ScriptedTransport(make_error_handler(503, "Busy"), b"".join(CHAT_FRAMES))
    events, result = call_client(make_custom_layer(transport=transport))
    assert ([event.type for event in events].count("step-start"), result.unwrap().text) == (1, "Hello")
    assert len(transport.requests) == 2


@parametrize_clients
def test_stream_is_not_retried_after_content(call_client):
    transport = ScriptedTransport(
        b"".join(CHAT_FRAMES[:2]) + encode_sse({"error": {"message": "Overloaded"}})
    )
    error = call_client(make_two_vendor_layer(transport), make_fallback_request())[1].failure()
    assert (error.partial.text, error.retryable, len(transport.requests)) == ("Hel", True, 1)


@parametrize_clients
@pytest.mark.parametrize(
    ("status", "message"), [(503, "Down"), (429, "Slow down"), (400, "prompt is too long")]
)
def test_request_is_reencoded_for_fallback(call_client, status, message):
    transport = ScriptedTransport(make_error_handler(status, message), MESSAGES_BODY)
    reply = mp.unwrap(call_client(make_two_vendor_layer(transport), make_fallback_request(variant="low"))[1])
    assert str(reply.model.ref) == "anthropic/claude-sonnet-4-5"
    assert [(entry.model, entry.error.status) for entry in reply.tried] == [
        ("groq/openai/gpt-oss-120b", status)
    ]
    assert {"fit-call-id", "drop-variant"} <= {change.rule for change in reply.changes}
    assert "key-groq" not in str(dict(transport.requests[1].headers))


def test_caller_error_does_not_trigger_fallback():
    transport = ScriptedTransport(make_error_handler(400, "Bad field"), MESSAGES_BODY)
    assert mp.LLM(make_two_vendor_layer(transport)).generate(make_fallback_request()).failure().status == 400
    assert len(transport.requests) == 1


def test_fallback_without_key_is_skipped_and_all_failures_are_reported():
    request = make_fallback_request("openai/gpt-5", "anthropic/claude-sonnet-4-5")
    error = (
        mp.LLM(
            make_two_vendor_layer(
                ScriptedTransport(make_error_handler(503, "First down"), make_error_handler(529, "Last down"))
            )
        )
        .generate(request)
        .failure()
    )
    assert error.status == 529
    assert all(expected_text in str(error) for expected_text in ("First down", "OPENAI_API_KEY", "Last down"))


def test_outage_error_is_returned_when_last_fallback_cannot_be_prepared():
    error = (
        mp.LLM(make_two_vendor_layer(ScriptedTransport(make_error_handler(503, "Down"))))
        .generate(make_fallback_request("openai/gpt-5"))
        .failure()
    )
    assert (error.status, error.retryable) == (503, True)
    assert "OPENAI_API_KEY" in str(error)


@parametrize_clients
def test_rejected_reasoning_is_dropped_once(call_client):
    rejection_handler = make_error_handler(
        400, "messages.1.content.0: Invalid `signature` in `thinking` block"
    )
    transport = ScriptedTransport(MESSAGES_BODY, rejection_handler, MESSAGES_BODY, rejection_handler)
    layer = make_custom_layer("anthropic-messages", transport)
    history = [mp.user("Hi"), mp.unwrap(call_client(layer)[1]).message, mp.user("More.")]
    assert "drop-refused-reasoning" in [
        change.rule for change in mp.unwrap(call_client(layer, history)[1]).changes
    ]
    assert ["signature" in str(body) for body in transport.bodies] == [False, True, False]
    assert call_client(layer, history)[1].failure().status == 400
    assert len(transport.requests) == 5


def test_rejected_reasoning_is_omitted_from_later_calls_and_newer_reasoning_is_replayed():
    transport = ScriptedTransport(
        MESSAGES_BODY,
        MESSAGES_BODY,
        make_error_handler(400, "Invalid `signature` in `thinking` block"),
        MESSAGES_BODY,
    )
    llm, history = mp.LLM(make_custom_layer("anthropic-messages", transport)), [mp.user("Hi")]
    for _ in range(5):
        history += [mp.unwrap(llm.generate(history)).message, mp.user("More.")]
    assert [str(body).count("signature") for body in transport.bodies] == [0, 1, 2, 0, 1, 2]
    loaded_history = mp.unwrap(mp.loads(mp.dumps(history)))
    assert mp.unwrap(llm.prepare(loaded_history)).body == mp.unwrap(llm.prepare(history)).body
    mp.unwrap(llm.prepare(history[:7]))
    branched_history = [*history[:5], mp.assistant("Another answer."), mp.user("More.")]
    assert mp.unwrap(llm.prepare(branched_history)).body.count(b"signature") == 2


def test_litellm_proxy_is_detected_by_headers_and_receives_dummy_tool():
    transport = ScriptedTransport(
        make_error_handler(400, "tools= is needed", **{"x-litellm-call-id": "1"}), b"".join(CHAT_FRAMES)
    )
    llm = mp.LLM(make_custom_layer(transport=transport))
    assert [mp.unwrap(llm.generate(TOOL_HISTORY)).text for _ in range(2)] == ["Hello", "Hello"]
    assert ["_noop" in str(body) for body in transport.bodies] == [False, True, True]


def test_disconnect_after_finish_reason_returns_complete_reply():
    def generate_truncated_reply(end_index):
        transport = ScriptedTransport(
            make_stream_response(*CHAT_FRAMES[:end_index], httpx.ReadError("reset"))
        )
        return mp.LLM(make_custom_layer(transport=transport)).generate("Hi")

    assert mp.unwrap(generate_truncated_reply(-1)).usage == mp.Usage(12, 7)
    assert (mp.unwrap(generate_truncated_reply(-2)).text, mp.unwrap(generate_truncated_reply(-2)).cost) == (
        "Hello",
        None,
    )
    assert generate_truncated_reply(-3).failure().partial.text == "Hello"


@parametrize_clients
@pytest.mark.parametrize(
    "remaining_steps",
    [[STALL_STEP], [DISCONNECT_STEP], [b" ", 0.02] * 2000],
    ids=["stalled", "disconnected", "slow"],
)
def test_unterminated_error_body_is_classified_from_partial_data(call_client, remaining_steps):
    started_at = time.monotonic()
    with Server(
        respond_with_chunks(b'{"error": {"message": "prompt is too long"}}', *remaining_steps, status=400)
    ) as server:
        error = call_client(make_custom_layer(baseURL=server.url, chunkTimeout=300))[1].failure()
    assert error.kind == "context_overflow"
    assert time.monotonic() - started_at < 20


@parametrize_clients
@pytest.mark.parametrize(
    ("steps", "timeout_options", "expected_message", "is_retryable"),
    [
        ([STALL_STEP], {"chunkTimeout": 300}, "no data for 0.3 s", True),
        ([b": ping\n\n", 0.02] * 200, {"chunkTimeout": 300}, "only keep-alives for 0.9 s", False),
        ([CHAT_FRAMES[2], 0.02] * 200, {"timeout": 500}, "total timeout", False),
    ],
    ids=["idle", "keep-alives", "total"],
)
def test_timeout_error_identifies_timeout_and_includes_partial_text(
    call_client, steps, timeout_options, expected_message, is_retryable
):
    with Server(respond_with_chunks(*CHAT_FRAMES[:2], *steps)) as server:
        error = call_client(make_custom_layer(baseURL=server.url, **timeout_options))[1].failure()
    assert (type(error), error.retryable, error.partial.text[:3]) == (mp.Timeout, is_retryable, "Hel")
    assert expected_message in str(error)


@pytest.mark.parametrize(
    ("script", "expected_partial_text"),
    [
        (respond_with_raw_bytes(STALL_STEP), None),
        (respond_with_body({}, 429, {"retry-after": "60"}), None),
        (respond_with_chunks(*CHAT_FRAMES[:2], STALL_STEP), "Hel"),
    ],
    ids=["headers", "backoff", "body"],
)
def test_closing_stream_aborts_waiting_task_and_preserves_partial_text(script, expected_partial_text):
    async def close_during_read(server):
        async with mp.AsyncLLM(make_custom_layer(baseURL=server.url)) as llm:
            stream = llm.stream("Hi")
            if expected_partial_text:
                await anext(stream)
            result_task = asyncio.create_task(stream.result())
            await asyncio.sleep(0.2)
            await stream.aclose()
            return await asyncio.wait_for(result_task, 10)

    with Server(script) as server:
        error = asyncio.run(close_during_read(server)).failure()
    assert (error.kind, error.partial and error.partial.text) == ("aborted", expected_partial_text)
