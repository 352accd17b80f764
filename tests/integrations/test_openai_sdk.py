"""The `openai` SDK, with a modelport client as its transport."""

import asyncio
import json

import httpx
import openai
import pydantic
import pytest

import modelport as mp
from modelport.integrations.openai import create_client, create_http_client
from modelport.testing import Call, HttpError, Output, ScriptedModel, Stall
from tests.support.calls import ScriptedTransport
from tests.support.streams import anthropic_messages

CLAUDE_MODEL_NAME = "anthropic/claude-sonnet-4-5"
USER_MESSAGES = [{"role": "user", "content": "Weather in Oslo?"}]
WEATHER_SCHEMA = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
WEATHER_TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": WEATHER_SCHEMA}}]


def create_scripted_client(*turns, real_time=False, **options):
    model = ScriptedModel(*turns, **options)
    return model, create_client(mp.LLM(model.layer(real_time=real_time)))


def create_completion(client, is_streamed, **parameters):
    parameters = {"model": CLAUDE_MODEL_NAME, "messages": USER_MESSAGES} | parameters
    if not is_streamed:
        return client.chat.completions.create(**parameters)
    stream_state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        **parameters, stream=True, stream_options={"include_usage": True}
    ):
        stream_state.handle_chunk(chunk)
    return stream_state.current_completion_snapshot


parametrize_streaming = pytest.mark.parametrize("is_streamed", [False, True])


@parametrize_streaming
def test_completion_sends_settings_and_returns_text_and_usage(is_streamed):
    model, client = create_scripted_client(["It is ", "sunny.", mp.Usage(100, 10, cache_read=40)])
    completion = create_completion(
        client, is_streamed, temperature=0.5, max_tokens=99, extra_headers={"x-team": "a"}
    )
    choice, usage, sent_request = completion.choices[0], completion.usage, model.sent[0]
    assert (choice.message.content, choice.finish_reason) == ("It is sunny.", "stop")
    assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens, usage.cost) == (110, 40, 0.000342)
    assert (sent_request.settings.temperature, sent_request.settings.max_output_tokens) == (0.5, 99)
    assert dict(sent_request.request.headers) == {"x-team": "a"}


@parametrize_streaming
@pytest.mark.parametrize(
    ("tool_name", "arguments"),
    [("get_weather", '{"days":"3"}'), ("get_weather", '{"days": 3'), ("Other", "{}")],
)
def test_tool_call_is_returned_verbatim(is_streamed, tool_name, arguments):
    _, client = create_scripted_client(Call(tool_name, arguments, "call_1"))
    choice = create_completion(client, is_streamed, tools=WEATHER_TOOLS).choices[0]
    [call] = choice.message.tool_calls
    assert (call.id, call.function.name, call.function.arguments) == ("call_1", tool_name, arguments)
    assert choice.finish_reason == "tool_calls"


@parametrize_streaming
@pytest.mark.parametrize("keeps_extra_fields", [False, True])
def test_signed_reasoning_is_replayed_to_claude(is_streamed, keeps_extra_fields):
    frames = anthropic_messages.encode_reply(
        reasoning=["Hm."], calls=[("toolu_1", "get_weather", ['{"days": 3}'])]
    )
    transport = ScriptedTransport(b"".join(frames))
    layer = mp.layers.isolated(env={"ANTHROPIC_API_KEY": "test"}, transport=transport)
    client = create_client(mp.LLM(layer))
    message = (
        create_completion(client, is_streamed, tools=WEATHER_TOOLS, reasoning_effort="high")
        .choices[0]
        .message.to_dict()
    )
    if keeps_extra_fields:
        client = create_client(mp.LLM(layer))
    else:
        message = {"role": "assistant", "tool_calls": message["tool_calls"]}
    history = [*USER_MESSAGES, message, {"role": "tool", "tool_call_id": "toolu_1", "content": "Sunny."}]
    create_completion(client, is_streamed, messages=history, tools=WEATHER_TOOLS, reasoning_effort="high")
    body = transport.bodies[1]
    assert body["messages"][1]["content"][0]["signature"] == anthropic_messages.REASONING_SIGNATURE
    assert body["thinking"]["type"] == "enabled"


@pytest.mark.parametrize("model_name", [CLAUDE_MODEL_NAME, "openai/gpt-5"])
def test_litellm_thinking_blocks_are_sent_only_to_claude(model_name):
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}]
    messages = [
        *USER_MESSAGES,
        {"role": "assistant", "content": "Sunny.", "thinking_blocks": blocks},
        *USER_MESSAGES,
    ]
    layer = mp.layers.isolated(env={"ANTHROPIC_API_KEY": "test", "OPENAI_API_KEY": "test"})
    prepared_request = mp.LLM(layer, model_name).prepare(mp.unwrap(mp.from_openai(messages)))
    assert (b"c2ln" in mp.unwrap(prepared_request).body) == (model_name == CLAUDE_MODEL_NAME)


def test_edited_message_preserves_new_content_and_signature():
    origin = mp.Origin("anthropic", "claude-sonnet-4-5", "anthropic-messages")
    original_message = mp.AssistantMessage([mp.Reasoning("Hm.", {"signature": "c2ln"}), "Secret."], origin)
    [exported_message] = json.loads(json.dumps(mp.to_openai([original_message])))
    assert mp.unwrap(mp.from_openai([exported_message])) == (original_message,)
    [edited_message] = mp.unwrap(mp.from_openai([exported_message | {"content": "Redacted."}]))
    assert edited_message == mp.AssistantMessage([original_message.parts[0], "Redacted."], origin)


@pytest.mark.parametrize("model_name", [CLAUDE_MODEL_NAME, "gpt-5", "mistral/mistral-large-latest"])
def test_parse_returns_instance_of_response_format(model_name):
    class Forecast(pydantic.BaseModel):
        days: int

    _, client = create_scripted_client(Output({"days": 3}))
    completion = client.chat.completions.parse(
        model=model_name, messages=USER_MESSAGES, response_format=Forecast
    )
    assert completion.choices[0].message.parsed == Forecast(days=3)


@parametrize_streaming
@pytest.mark.parametrize(
    ("turn", "parameters", "error_class", "expected_message"),
    [
        (HttpError(429, "Rate limit."), {}, openai.RateLimitError, "Rate limit"),
        (HttpError(401, "Invalid key."), {}, openai.AuthenticationError, "Invalid key"),
        (HttpError(503, "Unavailable."), {}, openai.InternalServerError, "Unavailable"),
        (HttpError(400, "prompt is too long"), {}, openai.BadRequestError, "too long"),
        ("Unused.", {"n": 2}, openai.BadRequestError, "`n` is not supported"),
        ("Unused.", {"messages": [{"role": "robot"}]}, openai.BadRequestError, "Message 1"),
        ("Unused.", {"model": "claude"}, openai.APIStatusError, "provider"),
    ],
)
def test_failure_raises_the_sdk_error(is_streamed, turn, parameters, error_class, expected_message):
    _, client = create_scripted_client(then=turn)
    with pytest.raises(error_class, match=expected_message):
        create_completion(client, is_streamed, **parameters)


def test_unsupported_endpoint_raises_not_found():
    with pytest.raises(openai.NotFoundError, match="does not serve POST /v1/responses"):
        create_scripted_client()[1].responses.create(model=CLAUDE_MODEL_NAME, input="Hello")


@pytest.mark.parametrize("is_connection_error", [False, True])
def test_sdk_adds_no_retries_to_modelport_retries(is_connection_error):
    def fail_request():
        if is_connection_error:
            raise httpx.ConnectError("Refused.")
        return httpx.Response(500, json={"error": {"message": "Down."}}, headers={"retry-after": "0"})

    transport = ScriptedTransport(fail_request)
    layer = mp.layers.isolated(env={"ANTHROPIC_API_KEY": "test"}, transport=transport)
    client = openai.OpenAI(api_key="sdk-key", max_retries=2, http_client=create_http_client(mp.LLM(layer)))
    with pytest.raises(openai.APIConnectionError if is_connection_error else openai.InternalServerError):
        create_completion(client, False)
    assert len(transport.requests) == 3
    assert "sdk-key" not in str(transport.requests[0].headers.raw)


def test_error_after_content_is_raised_by_the_stream():
    _, client = create_scripted_client(["So far", HttpError(500, "Internal error.")])
    with pytest.raises(openai.APIError, match="Internal error"):
        create_completion(client, True)


@parametrize_streaming
def test_stalled_call_raises_sdk_timeout_error(is_streamed):
    _, client = create_scripted_client(then=["So far", Stall()], real_time=True)
    with pytest.raises(openai.APITimeoutError):
        create_completion(client, is_streamed, timeout=0.05)


def test_closing_the_stream_closes_the_connection():
    model, client = create_scripted_client(["So far", Stall()], real_time=True)
    with client.chat.completions.create(
        model=CLAUDE_MODEL_NAME, messages=USER_MESSAGES, stream=True
    ) as stream:
        assert next(stream).choices[0].delta.content == "So far"
        assert model.open_streams == 1
    assert model.open_streams == 0


def test_async_client_streams_closes_and_lists_models():
    model = ScriptedModel("Sunny.", ["So far", Stall()])

    async def call_async_client():
        client = create_client(mp.AsyncLLM(model.layer(real_time=True)))
        completion = await client.chat.completions.create(model=CLAUDE_MODEL_NAME, messages=USER_MESSAGES)
        async with await client.chat.completions.create(
            model=CLAUDE_MODEL_NAME, messages=USER_MESSAGES, stream=True
        ) as stream:
            chunk = await anext(stream)
        texts = (completion.choices[0].message.content, chunk.choices[0].delta.content)
        return texts, model.open_streams, (await client.models.retrieve(CLAUDE_MODEL_NAME)).id

    assert asyncio.run(call_async_client()) == (("Sunny.", "So far"), 0, CLAUDE_MODEL_NAME)


def test_model_list_contains_only_models_of_configured_providers():
    client = create_client(mp.LLM(mp.layers.isolated(env={"ANTHROPIC_API_KEY": "test"})))
    models = client.models.list().data
    assert CLAUDE_MODEL_NAME in [model.id for model in models] and {model.owned_by for model in models} == {
        "anthropic"
    }


def test_tool_loop_rejects_unvalidated_calls():
    error = mp.LLM(ScriptedModel().layer()).run(mp.Request("Hello", validate=False)).failure()
    assert "`validate=False`" in str(error)
