"""Unmodified agent frameworks that use the `openai` SDK, on Claude."""

import asyncio
import subprocess
import sys

import agents
import pytest
import smolagents

import modelport as mp
from modelport.integrations.openai import create_client
from tests.support.any_provider import handle_any_request, make_provider_env
from tests.support.frameworks import (
    CLAUDE_MODEL_NAME,
    TEXT_RESPONSE,
    assert_tool_turn_was_replayed,
    get_stock,
    respond_with_tool_call,
)
from tests.support.server import Server


def create_layer(server):
    return mp.layers.isolated(env=make_provider_env(server.url))


def test_openai_agents_completes_streamed_tool_loop():
    async def main(server):
        async with mp.AsyncLLM(create_layer(server)) as llm:
            agent = agents.Agent(
                "stock",
                model=agents.OpenAIChatCompletionsModel(CLAUDE_MODEL_NAME, create_client(llm)),
                model_settings=agents.ModelSettings(reasoning={"effort": "high"}, include_usage=True),
                tools=[agents.function_tool(get_stock)],
            )
            result = agents.Runner.run_streamed(
                agent, "Count.", run_config=agents.RunConfig(tracing_disabled=True)
            )
            events = [
                event.data async for event in result.stream_events() if event.type == "raw_response_event"
            ]
        assert [event.delta for event in events if event.type == "response.output_text.delta"] == [
            "There are ",
            "7 bolts.",
        ]
        assert (result.final_output, result.context_wrapper.usage.total_tokens) == ("There are 7 bolts.", 38)

    with Server(respond_with_tool_call(), TEXT_RESPONSE) as server:
        asyncio.run(main(server))
    assert_tool_turn_was_replayed(server.requests[1])


def test_smolagents_completes_streamed_tool_loop():
    final_response = respond_with_tool_call("final_answer", {"answer": "7 bolts"}, "toolu_2")
    with Server(respond_with_tool_call(), final_response) as server, mp.LLM(create_layer(server)) as llm:
        model = smolagents.OpenAIModel(CLAUDE_MODEL_NAME, api_key="unused")
        model.client = create_client(llm)
        agent = smolagents.ToolCallingAgent(
            [smolagents.tool(get_stock)], model, stream_outputs=True, verbosity_level=-1
        )
        assert agent.run("Count.") == "7 bolts"
    assert b"7 of bolt" in server.requests[1].body


@pytest.mark.parametrize("texts", ["bolt", ["bolt", "nut"]])
def test_sdk_embeddings_have_vectors_and_usage(start_provider, texts):
    _, llm = start_provider(handle_any_request)
    response = create_client(llm).embeddings.create(model="text-embedding-3-small", input=texts, dimensions=2)
    if isinstance(llm, mp.AsyncLLM):
        response = asyncio.run(response)
    text_count = 1 if isinstance(texts, str) else len(texts)
    assert [item.embedding for item in response.data] == [[0.0625, 0.0625]] * text_count
    assert response.usage.prompt_tokens == text_count


def test_plain_call_imports_no_integration():
    program_template = """
import sys
import modelport as mp

with mp.LLM(mp.layers.isolated(env={env!r}), {model!r}) as llm:
    print(mp.unwrap(llm.generate("Count.")).text)
prefixes = ("modelport.integrations", "openai", "httpx2", "langchain", "pydantic", "litellm", "mcp")
print([name for name in sys.modules if name.startswith(prefixes)])
"""
    with Server(TEXT_RESPONSE) as server:
        command = [
            sys.executable,
            "-c",
            program_template.format(env=make_provider_env(server.url), model=CLAUDE_MODEL_NAME),
        ]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output == "There are 7 bolts.\n[]\n"
