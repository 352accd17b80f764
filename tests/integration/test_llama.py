"""llama.cpp's server and a real model, over Chat, Messages and Responses."""

import itertools
import time

import httpx
import pytest

import modelport as mp
from tests.support.real_servers import (
    CAPITAL_PROMPT,
    SERVER_API_KEY,
    WEATHER_TOOL,
    Capital,
    get_text_deltas,
    make_layer,
    make_provider_config,
    make_request,
)

PROTOCOL_BY_PROVIDER = {
    "chat": "openai-chat",
    "messages": "anthropic-messages",
    "responses": "openai-responses",
}
parametrize_protocols = pytest.mark.parametrize("model", [f"{name}/smol" for name in PROTOCOL_BY_PROVIDER])
# Few-shot examples make the small model's output independent of the CPU's floating-point rounding.
FEW_SHOT_HISTORY = [
    *(mp.user("What is the capital of Italy?"), mp.assistant("It is Rome.")),
    *(mp.user("What is the capital of Spain?"), mp.assistant("It is Madrid.")),
    mp.user(CAPITAL_PROMPT),
]
IGNORE_EOS_OPTIONS = {"ignore_eos": True}
TOOL_CALL_PROMPT = "Call get_weather for Paris."


@pytest.fixture
def layer(llama_url):
    return make_layer(
        **{
            name: make_provider_config(protocol, f"{llama_url}/v1", {"smol": {}})
            for name, protocol in PROTOCOL_BY_PROVIDER.items()
        }
    )


@pytest.fixture
def llm(layer):
    with mp.LLM(layer) as llm:
        yield llm


@parametrize_protocols
def test_text_streams_in_deltas_with_usage(layer, call_model, model):
    events, result = call_model(layer, make_request(FEW_SHOT_HISTORY, model=model))
    reply = mp.unwrap(result)
    assert (reply.text, reply.finish) == ("It is Paris.", "stop")
    assert len(get_text_deltas(events)) > 3
    assert "".join(get_text_deltas(events)) == reply.text
    assert (reply.usage.input, reply.usage.output) == (60, 5)


@parametrize_protocols
def test_forced_tool_call_streams_input(layer, call_model, model):
    events, result = call_model(
        layer, make_request(TOOL_CALL_PROMPT, model=model, tools=[WEATHER_TOOL], tool_choice="required")
    )
    reply = mp.unwrap(result)
    assert [(tool_call.name, tool_call.input) for tool_call in reply.tool_calls] == [
        ("get_weather", {"city": "Paris"})
    ]
    assert reply.finish == "tool-calls"
    assert {"tool-input-start", "tool-input-delta", "tool-input-end"} <= {event.type for event in events}


@parametrize_protocols
def test_oversized_prompt_returns_context_overflow(llm, model):
    error = llm.generate(make_request("word " * 3000, model=model)).failure()
    assert (error.kind, error.status, error.retryable) == ("context_overflow", 400, False)
    assert "exceeds the available context size" in str(error)


@parametrize_protocols
def test_truncated_reply_has_length_finish_reason(llm, model):
    reply = mp.unwrap(
        llm.generate(
            make_request(CAPITAL_PROMPT, model=model, max_output_tokens=16, options=IGNORE_EOS_OPTIONS)
        )
    )
    assert (reply.usage.output, reply.finish) == (16, "length")


@pytest.mark.parametrize(
    ("source_provider", "target_provider"), list(itertools.permutations(PROTOCOL_BY_PROVIDER, 2))
)
def test_stored_tool_history_continues_on_another_protocol(llm, source_provider, target_provider):
    question = mp.user(TOOL_CALL_PROMPT)
    forced_tool_request = make_request(
        [question], model=f"{source_provider}/smol", tools=[WEATHER_TOOL], tool_choice="required"
    )
    tool_call_reply = mp.unwrap(llm.generate(forced_tool_request))
    history = [
        question,
        tool_call_reply.message,
        mp.tool_result(tool_call_reply.tool_calls[0].id, "Sunny."),
        mp.user(CAPITAL_PROMPT),
    ]
    restored_history = mp.unwrap(mp.loads(mp.dumps(history)))

    same_protocol_reply, other_protocol_reply = (
        mp.unwrap(
            llm.generate(
                make_request(
                    restored_history, model=f"{name}/smol", tools=[WEATHER_TOOL], max_output_tokens=4
                )
            )
        )
        for name in (source_provider, target_provider)
    )

    # Both protocols produce the same prompt token count, so no content was dropped.
    assert (
        other_protocol_reply.usage.input == same_protocol_reply.usage.input > tool_call_reply.usage.input + 20
    )


@parametrize_protocols
def test_structured_output_is_typed(llm, model):
    history = [
        mp.user("Call structured_output for Rome."),
        mp.assistant(mp.ToolCall("c1", "structured_output", {"city": "Rome", "continent": "Europe"})),
        mp.tool_result("c1", "Done."),
        mp.user("Call structured_output for Paris."),
    ]
    request = make_request(history, model=model, output=Capital)
    assert mp.unwrap(llm.generate(request)).output == Capital("Paris", "Europe")


def test_native_structured_output_is_enforced_over_chat(llama_url):
    models = {"smol": {"structured_output": True}}
    with mp.LLM(
        make_layer(own=make_provider_config("openai-chat", f"{llama_url}/v1", models)), "own/smol"
    ) as llm:
        request = make_request(CAPITAL_PROMPT, output=Capital)
        assert b'"response_format"' in mp.unwrap(llm.prepare(request)).body
        assert mp.unwrap(llm.generate(request)).output == Capital("Paris", "Europe")


@parametrize_protocols
def test_non_streaming_reply_equals_streamed_reply(llm, model):
    streamed_reply, non_streamed_reply = (
        mp.unwrap(llm.generate(make_request(FEW_SHOT_HISTORY, model=model, stream=stream)))
        for stream in (True, False)
    )
    assert (
        (non_streamed_reply.text, non_streamed_reply.finish)
        == (streamed_reply.text, streamed_reply.finish)
        == ("It is Paris.", "stop")
    )
    assert (non_streamed_reply.usage.input, non_streamed_reply.usage.output) == (
        streamed_reply.usage.input,
        streamed_reply.usage.output,
    )


def test_rejected_output_tool_is_corrected(llm):
    """llama.cpp rejects tools with a grammar. The caller sets the grammar, and modelport adds the tool."""
    grammar = r'''root ::= "{\"city\": \"Paris\", \"continent\": \"Europe\"}"'''
    request = make_request(CAPITAL_PROMPT, model="chat/smol", output=Capital, options={"grammar": grammar})
    assert b'"tools"' in mp.unwrap(llm.prepare(request)).body
    reply = mp.unwrap(llm.generate(request))
    assert reply.output == Capital("Paris", "Europe")
    assert "rejected-default" in [change.rule for change in reply.changes]
    assert b'"tools"' not in mp.unwrap(llm.prepare(request)).body


def test_provider_without_models_discovers_them_from_server(llama_url):
    with mp.LLM(make_layer(own=make_provider_config("openai-chat", f"{llama_url}/v1", {}))) as llm:
        assert list(mp.unwrap(llm.providers())["own"].models) == ["smol"]
        assert "Paris" in mp.unwrap(llm.generate(make_request(FEW_SHOT_HISTORY))).text


def test_invalid_key_is_rejected_without_leak(llama_url):
    invalid_key_config = make_provider_config(
        "openai-chat", f"{llama_url}/v1", {"smol": {}}, key="sk-wrong-0123456789"
    )
    with mp.LLM(make_layer(own=invalid_key_config)) as llm:
        error = llm.generate(make_request(CAPITAL_PROMPT)).failure()
    assert (error.status, error.retryable) == (401, False)
    assert "Invalid API Key" in str(error)
    assert "sk-wrong" not in f"{error} {error!r}"


@parametrize_protocols
def test_abort_keeps_partial_reply_and_stops_generation(llm, llama_url, model):
    long_request = make_request(
        CAPITAL_PROMPT, model=model, max_output_tokens=1900, options=IGNORE_EOS_OPTIONS
    )
    with llm.stream(long_request) as stream:
        first_delta = next(stream.text())
        stream.abort()
        error = stream.result().failure()
    assert error.kind == "aborted"
    assert error.partial.text.startswith(first_delta)

    with httpx.Client(headers={"authorization": f"Bearer {SERVER_API_KEY}"}, trust_env=False) as http_client:
        while (slot := http_client.get(f"{llama_url}/slots").json()[0])["is_processing"]:
            time.sleep(0.05)
    assert slot["next_token"][0]["n_decoded"] < 200
