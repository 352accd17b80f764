"""`ChatModelport`, with each client class, against a loopback server."""

import asyncio
import base64
import json
import operator
from functools import reduce

import pydantic
import pytest
from langchain.agents import create_agent
from langchain_core import exceptions
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    messages_from_dict,
    messages_to_dict,
)
from langgraph.checkpoint.memory import InMemorySaver

import modelport as mp
from modelport.integrations.langchain import ChatModelport
from modelport.testing import Call, Output, ScriptedModel
from tests.support.any_provider import make_provider_env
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
from tests.support.server import Server, wait_until


async def collect_chunks(chunks):
    return [chunk async for chunk in chunks]


CALL_METHODS = {
    "invoke": lambda model, messages: model.invoke(messages),
    "ainvoke": lambda model, messages: asyncio.run(model.ainvoke(messages)),
    "stream": lambda model, messages: reduce(operator.add, model.stream(messages)),
    "astream": lambda model, messages: reduce(
        operator.add, asyncio.run(collect_chunks(model.astream(messages)))
    ),
}
parametrize_call_methods = pytest.mark.parametrize("call_model", CALL_METHODS.values(), ids=CALL_METHODS)


@parametrize_call_methods
@pytest.mark.parametrize("output_version", [None, "v1"])
def test_signed_reasoning_is_preserved_by_serialization(start_provider, call_model, output_version):
    server, llm = start_provider(respond_with_tool_call(), TEXT_RESPONSE)
    settings = {"model": CLAUDE_MODEL_NAME, "reasoning_effort": "high", "output_version": output_version}
    message = call_model(ChatModelport(llm=llm, **settings).bind_tools([get_stock]), "Count.")
    assert message.content_blocks[0]["reasoning"] == "Check it."
    assert message.usage_metadata["total_tokens"] == 19
    assert message.response_metadata["cost"] == 0.000141
    history = [HumanMessage("Count."), message, ToolMessage("7 of bolt", tool_call_id="toolu_1")]
    restored_history = messages_from_dict(json.loads(json.dumps(messages_to_dict(history))))
    other_model = ChatModelport(llm=llm.with_options(), **settings).bind_tools([get_stock])
    assert call_model(other_model, restored_history).text == "There are 7 bolts."
    assert_tool_turn_was_replayed(server.requests[1])


def test_langgraph_agent_completes_streamed_tool_loop(start_provider):
    server, llm = start_provider(respond_with_tool_call(), TEXT_RESPONSE)
    model = ChatModelport(model=CLAUDE_MODEL_NAME, llm=llm, reasoning_effort="high")
    agent = create_agent(model, [get_stock], checkpointer=InMemorySaver())
    events = agent.stream(
        {"messages": "Count."}, {"configurable": {"thread_id": "1"}}, stream_mode="messages"
    )
    assert [chunk.text for chunk, _ in events if chunk.text] == ["7 of bolt", "There are ", "7 bolts."]
    assert_tool_turn_was_replayed(server.requests[1])


def test_files_cache_markers_and_tool_errors_are_sent(start_provider):
    server, llm = start_provider(TEXT_RESPONSE)
    cache_marker = {"type": "ephemeral", "ttl": "1h"}
    document = {
        "type": "file",
        "base64": base64.b64encode(PDF_BYTES).decode(),
        "mime_type": "application/pdf",
    }
    messages = [
        SystemMessage([{"type": "text", "text": "A manual.", "cache_control": cache_marker}]),
        HumanMessage([document, {"type": "image", "url": "https://example.com/chart"}]),
        AIMessage("", tool_calls=[{"id": "toolu_1", "name": "get_stock", "args": {}}]),
        ToolMessage("No item.", tool_call_id="toolu_1", status="error"),
    ]
    model = ChatModelport(
        model=CLAUDE_MODEL_NAME, llm=llm, max_tokens=99, stop=["END"], default_headers={"x-team": "a"}
    )
    model.bind_tools([get_stock], parallel_tool_calls=False).invoke(messages)
    body = server.requests[0].json
    sent_document, sent_image = body["messages"][0]["content"]
    assert body["system"][0]["cache_control"] == cache_marker
    assert (sent_document["type"], sent_document["source"]["data"]) == ("document", document["base64"])
    assert sent_image["source"] == {"type": "url", "url": "https://example.com/chart"}
    assert body["messages"][2]["content"][0]["is_error"] is True
    assert (body["max_tokens"], body["stop_sequences"]) == (99, ["END"])
    assert body["tool_choice"]["disable_parallel_tool_use"] is True
    assert server.requests[0].headers["x-team"] == "a"


@pytest.mark.parametrize("model_name", [CLAUDE_MODEL_NAME, "anthropic/claude-sonnet-4-0", "gpt-5"])
def test_json_schema_output_is_parsed(model_name):
    class Stock(pydantic.BaseModel):
        count: int

    llm = mp.LLM(ScriptedModel(Output({"count": 7}), Output({"count": 7})).layer())
    model = ChatModelport(model=model_name, llm=llm).with_structured_output(Stock, method="json_schema")
    assert model.invoke("Count.") == list(model.stream("Count."))[-1] == Stock(count=7)


def test_malformed_arguments_are_reported_as_invalid_tool_call():
    llm = mp.LLM(ScriptedModel(Call("get_stock", '{"item": bolt}', "call_1")).layer())
    message = ChatModelport(model=CLAUDE_MODEL_NAME, llm=llm).bind_tools([get_stock]).invoke("Count.")
    assert (message.tool_calls, message.invalid_tool_calls[0]["args"]) == ([], '{"item": bolt}')


@parametrize_call_methods
@pytest.mark.parametrize(
    ("status", "error_message", "error_class"),
    [
        (400, "prompt is too long: 300000 tokens > 200000 maximum", exceptions.ContextOverflowError),
        (401, "Invalid key.", exceptions.ModelAuthenticationError),
        (429, "Rate limit.", exceptions.ModelRateLimitError),
        (500, "Internal error.", exceptions.ModelAPIError),
    ],
)
def test_provider_error_is_converted_to_langchain_error(
    start_provider, call_model, status, error_message, error_class
):
    server, llm = start_provider(respond_with_error(status, error_message))
    with pytest.raises(error_class, match=error_message[:-1]) as error_info:
        call_model(ChatModelport(model=CLAUDE_MODEL_NAME, llm=llm, max_retries=0), "Count.")
    assert isinstance(error_info.value.__cause__, mp.ModelportError)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("content", "parameters", "error_message"),
    [
        ("Count.", {"n": 2}, "`n` is not supported"),
        ([{"type": "hologram"}], {}, "hologram"),
        ([{"type": "file", "file_id": "file-1"}], {}, "file_id"),
    ],
)
def test_invalid_input_error_includes_cause(content, parameters, error_message):
    model = ChatModelport(model=CLAUDE_MODEL_NAME, llm=mp.LLM(ScriptedModel().layer()))
    with pytest.raises(exceptions.ModelInvalidRequestError, match=error_message):
        model.invoke([HumanMessage(content)], **parameters)


@parametrize_call_methods
def test_stalled_call_raises_langchain_timeout_error(start_provider, call_model):
    _, llm = start_provider(STALLED_RESPONSE)
    with pytest.raises(exceptions.ModelTimeoutError):
        call_model(ChatModelport(model=CLAUDE_MODEL_NAME, llm=llm, timeout=0.1, max_retries=0), "Count.")


def test_closing_stream_closes_connection(start_provider):
    server, llm = start_provider(STALLED_RESPONSE)
    chunks = ChatModelport(model=CLAUDE_MODEL_NAME, llm=llm).stream("Count.")
    assert next(chunks).text == "There are "
    chunks.close()
    assert wait_until(lambda: not server.open_connections)


def test_closing_async_stream_or_cancelling_closes_connection(start_provider):
    server, llm = start_provider(STALLED_RESPONSE)
    model = ChatModelport(model=CLAUDE_MODEL_NAME, llm=llm)

    async def main():
        chunks = model.astream("Count.")
        assert (await anext(chunks)).text == "There are "
        await chunks.aclose()
        await asyncio.to_thread(wait_until, lambda: not server.open_connections)
        task = asyncio.create_task(model.ainvoke("Count."))
        await asyncio.to_thread(wait_until, lambda: len(server.requests) == 2)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: not server.open_connections)

    asyncio.run(main())


@parametrize_call_methods
def test_default_client_reads_environment_and_api_key_overrides_it(call_model, monkeypatch, tmp_path):
    with Server(TEXT_RESPONSE) as server:
        directories = {f"XDG_{kind}_HOME": str(tmp_path) for kind in ("CONFIG", "DATA", "CACHE", "STATE")}
        for name, value in (make_provider_env(server.url) | directories).items():
            monkeypatch.setenv(name, value)
        model = ChatModelport(model=CLAUDE_MODEL_NAME, api_key="tenant-key")
        assert call_model(model, "Count.").text == "There are 7 bolts."
    assert server.requests[0].headers["x-api-key"] == "tenant-key"
    assert "tenant-key" not in repr(model)


def test_model_copy_uses_updated_api_key(start_provider):
    server, llm = start_provider(TEXT_RESPONSE)
    model = ChatModelport(model=CLAUDE_MODEL_NAME, llm=llm, api_key="first-key")
    model.invoke("Count.")
    model.model_copy(update={"api_key": "second-key"}).invoke("Count.")
    model.invoke("Count.")
    assert [request.headers["x-api-key"] for request in server.requests] == [
        "first-key",
        "second-key",
        "first-key",
    ]
