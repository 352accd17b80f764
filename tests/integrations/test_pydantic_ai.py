"""`ModelportModel`, with each client class, against a loopback server."""

import asyncio
import base64

import pydantic
import pytest
from pydantic_ai import Agent, ModelRetry, NativeOutput, PromptedOutput, exceptions
from pydantic_ai.messages import BinaryContent, CachePoint, ImageUrl, ModelMessagesTypeAdapter, UploadedFile
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.usage import UsageLimits

import modelport as mp
from modelport.integrations.pydantic_ai import ModelportModel
from modelport.testing import Call, Output, ScriptedModel
from tests.support.any_provider import handle_any_request
from tests.support.frameworks import (
    CLAUDE_MODEL_NAME,
    PDF_BYTES,
    STALLED_RESPONSE,
    TEXT_RESPONSE,
    assert_tool_turn_was_replayed,
    get_stock,
    respond_with_error,
    respond_with_tool_call,
)
from tests.support.server import respond_with_body, wait_until


class Stock(pydantic.BaseModel):
    count: int


async def consume_events(_context, events):
    async for _ in events:
        pass


def run_agent(agent, is_streamed, prompt="Count.", **options):
    return asyncio.run(
        agent.run(prompt, event_stream_handler=consume_events if is_streamed else None, **options)
    )


parametrize_streaming = pytest.mark.parametrize("is_streamed", [False, True])


def test_agent_completes_streamed_tool_loop(start_provider):
    server, llm = start_provider(respond_with_tool_call(), TEXT_RESPONSE)
    agent = Agent(
        ModelportModel(CLAUDE_MODEL_NAME, llm), tools=[get_stock], model_settings={"thinking": "high"}
    )

    async def main():
        async with agent.run_stream("Count.") as result:
            return [text async for text in result.stream_text(delta=True, debounce_by=None)]

    assert asyncio.run(main()) == ["There are ", "7 bolts."]
    assert_tool_turn_was_replayed(server.requests[1])
    assert server.requests[1].json["thinking"]["type"] == "enabled"


@parametrize_streaming
def test_signed_reasoning_is_preserved_by_serialization(start_provider, is_streamed):
    server, llm = start_provider(respond_with_tool_call(), TEXT_RESPONSE)
    settings = {"tools": [get_stock], "model_settings": {"thinking": True}}
    result = run_agent(Agent(ModelportModel(CLAUDE_MODEL_NAME, llm), **settings), is_streamed)
    history = ModelMessagesTypeAdapter.validate_json(result.all_messages_json())
    response = history[1]
    assert (response.thinking, response.finish_reason) == ("Check it.", "tool_call")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (12, 7)
    assert float(response.usage.cost) == 0.000141
    other_agent = Agent(ModelportModel(CLAUDE_MODEL_NAME, llm.with_options()), **settings)
    assert run_agent(other_agent, is_streamed, message_history=history).output == "There are 7 bolts."
    assert_tool_turn_was_replayed(server.requests[2])


@parametrize_streaming
@pytest.mark.parametrize("model_name", [CLAUDE_MODEL_NAME, "anthropic/claude-sonnet-4-0", "gpt-5"])
@pytest.mark.parametrize(
    ("output_type", "turns"),
    [
        (Stock, [Call("final_result", {"count": "many"}), Call("final_result", {"count": 7})]),
        (NativeOutput(Stock), [Output({"count": "many"}), Output({"count": 7})]),
        (PromptedOutput(Stock), ["Seven.", '{"count": 7}']),
    ],
)
def test_invalid_output_is_retried_by_the_agent(is_streamed, model_name, output_type, turns):
    model = ModelportModel(model_name, mp.AsyncLLM(ScriptedModel(*turns).layer()))
    result = run_agent(Agent(model, output_type=output_type), is_streamed)
    assert result.output == Stock(count=7)
    assert len(result.all_messages()) >= 4


def test_files_settings_and_tool_errors_are_sent(start_provider):
    def get_stock(item: str) -> str:
        raise ModelRetry(f"No {item}.")

    server, llm = start_provider(respond_with_tool_call(), TEXT_RESPONSE)
    settings = {"max_tokens": 99, "top_k": 5, "stop_sequences": ["END"], "extra_headers": {"x-team": "a"}}
    agent = Agent(
        ModelportModel(CLAUDE_MODEL_NAME, llm, settings=settings), instructions="Be brief.", tools=[get_stock]
    )
    files = [BinaryContent(PDF_BYTES, media_type="application/pdf"), ImageUrl("https://example.com/chart")]
    run_agent(agent, False, ["A manual.", CachePoint(ttl="1h"), *files])
    body = server.requests[1].json
    text, document, image = body["messages"][0]["content"]
    assert text["cache_control"] == {"type": "ephemeral", "ttl": "1h"}
    assert document["source"]["data"] == base64.b64encode(PDF_BYTES).decode()
    assert image["source"] == {"type": "url", "url": "https://example.com/chart"}
    assert body["messages"][2]["content"][0]["is_error"] is True
    assert "Be brief." in body["system"][0]["text"]
    assert (body["max_tokens"], body["top_k"], body["stop_sequences"]) == (99, 5, ["END"])
    assert server.requests[1].headers["x-team"] == "a"


@parametrize_streaming
@pytest.mark.parametrize(
    ("status", "error_message", "error_class"),
    [
        (
            400,
            "prompt is too long: 300000 tokens > 200000 maximum",
            exceptions.ModelContextWindowExceededError,
        ),
        (401, "Invalid key.", exceptions.ModelAuthenticationError),
        (429, "Rate limit.", exceptions.ModelRateLimitError),
        (500, "Internal error.", exceptions.ModelServerError),
        (529, "Overloaded.", exceptions.ModelOverloadedError),
    ],
)
def test_provider_error_is_converted_to_pydantic_ai_error(
    start_provider, is_streamed, status, error_message, error_class
):
    _, llm = start_provider(respond_with_error(status, error_message))
    with pytest.raises(error_class, match=error_message[:-1]) as error_info:
        run_agent(Agent(ModelportModel(CLAUDE_MODEL_NAME, llm, settings={"max_retries": 0})), is_streamed)
    assert error_info.value.status_code == status


@parametrize_streaming
def test_fallback_model_calls_second_model_after_error(start_provider, is_streamed):
    _, llm = start_provider(respond_with_error(400, "Rejected."), TEXT_RESPONSE)
    model = FallbackModel(
        ModelportModel(CLAUDE_MODEL_NAME, llm), ModelportModel("anthropic/claude-haiku-4-5", llm)
    )
    assert run_agent(Agent(model), is_streamed).response.model_name == "claude-haiku-4-5"


def test_unsupported_content_raises_user_error():
    agent = Agent(ModelportModel(CLAUDE_MODEL_NAME, mp.AsyncLLM(ScriptedModel().layer())))
    with pytest.raises(exceptions.UserError, match="UploadedFile"):
        run_agent(agent, False, [UploadedFile("file-1", "anthropic")])


@pytest.mark.parametrize("should_cancel", [False, True])
def test_ending_stream_early_closes_connection(start_provider, should_cancel):
    server, llm = start_provider(STALLED_RESPONSE)

    async def main():
        async with Agent(ModelportModel(CLAUDE_MODEL_NAME, llm)).run_stream("Count.") as result:
            assert await anext(result.stream_text(delta=True, debounce_by=None)) == "There are "
            if should_cancel:
                await result.cancel()
                await asyncio.to_thread(wait_until, lambda: not server.open_connections)
        await asyncio.to_thread(wait_until, lambda: not server.open_connections)

    asyncio.run(main())


def test_claude_thinking_remains_enabled_with_output_type(start_provider):
    server, llm = start_provider(handle_any_request)
    agent = Agent(
        ModelportModel(CLAUDE_MODEL_NAME, llm), output_type=Stock, model_settings={"thinking": "high"}
    )
    assert run_agent(agent, False).output == Stock(count=2)
    assert server.requests[0].json["thinking"]["type"] == "enabled"


def test_token_limit_is_checked_before_the_request(start_provider):
    server, llm = start_provider(respond_with_body({"input_tokens": 1234}))
    limits = UsageLimits(input_tokens_limit=1000, count_tokens_before_request=True)
    with pytest.raises(exceptions.UsageLimitExceeded, match="1234"):
        run_agent(Agent(ModelportModel(CLAUDE_MODEL_NAME, llm)), False, usage_limits=limits)
    assert [request.path for request in server.requests] == ["/v1/messages/count_tokens"]
