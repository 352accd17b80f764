"""Reasoning, citations and web search in Chat Completions, through the `openai` SDK."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import modelport as mp
from modelport.integrations.openai import create_client
from tests.support.calls import ScriptedTransport
from tests.support.streams import anthropic_messages, openai_chat

USER_MESSAGES = [{"role": "user", "content": "Weather in Oslo?"}]
WEATHER_TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": {"type": "object"}}}]


def create_completion(client, is_streamed, messages=USER_MESSAGES, **parameters):
    response = client.chat.completions.create(messages=messages, stream=is_streamed, **parameters)
    if not is_streamed:
        return response
    stream_state = ChatCompletionStreamState()
    for chunk in response:
        stream_state.handle_chunk(chunk)
    return stream_state.current_completion_snapshot


@pytest.mark.parametrize(
    ("call_id", "is_random_id"),
    [("functions.get_weather:0", False), ("call_0", False), ("call_Zq8xK2mPv9LtR4wYb7NcD1fH", True)],
)
def test_duplicate_call_id_restores_reasoning_of_matching_conversation(call_id, is_random_id):
    response_bodies = [
        b"".join(openai_chat.encode_reply(reasoning=[text], calls=[(call_id, "get_weather", ['{"days":3}'])]))
        for text in ("About Oslo.", "About Rome.")
    ]
    transport = ScriptedTransport(*response_bodies[: 1 if is_random_id else 2])
    client = create_client(mp.LLM(mp.layers.isolated(env={"GROQ_API_KEY": "test"}, transport=transport)))
    parameters = {"model": "groq/openai/gpt-oss-120b", "tools": WEATHER_TOOLS}
    other_messages = [{"role": "user", "content": "Weather in Rome?"}]
    tool_calls = create_completion(client, False, **parameters).choices[0].message.to_dict()["tool_calls"]
    if not is_random_id:
        create_completion(client, False, messages=other_messages, **parameters)
    tool_step_messages = [
        {"role": "assistant", "tool_calls": tool_calls},
        {"role": "tool", "tool_call_id": call_id, "content": "Sun."},
    ]
    # A random id identifies its reasoning even after the framework has edited the history.
    create_completion(
        client,
        False,
        messages=[*(other_messages if is_random_id else USER_MESSAGES), *tool_step_messages],
        **parameters,
    )
    assert transport.bodies[-1]["messages"][1]["reasoning_content"] == "About Oslo."


@pytest.mark.parametrize("is_streamed", [False, True])
def test_citations_are_converted_to_annotations(is_streamed):
    citation = {"url": "https://example.com/oslo", "title": "Oslo", "start_index": 0, "end_index": 5}
    annotations = [{"type": "url_citation", "url_citation": citation}]
    choice = {"index": 0, "delta": {"content": "Sunny.", "annotations": annotations}, "finish_reason": "stop"}
    transport = ScriptedTransport(f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode())
    client = create_client(mp.LLM(mp.layers.isolated(env={"GROQ_API_KEY": "test"}, transport=transport)))
    message = create_completion(client, is_streamed, model="groq/openai/gpt-oss-120b").choices[0].message
    assert message.to_dict()["annotations"] == annotations


def test_web_search_options_enable_the_provider_tool():
    transport = ScriptedTransport(b"".join(anthropic_messages.encode_reply(text=["Sunny."])))
    client = create_client(mp.LLM(mp.layers.isolated(env={"ANTHROPIC_API_KEY": "test"}, transport=transport)))
    create_completion(
        client, False, model="anthropic/claude-sonnet-4-5", tools=WEATHER_TOOLS, web_search_options={}
    )
    assert {tool["name"] for tool in transport.bodies[0]["tools"]} == {"get_weather", "web_search"}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_completion_includes_generated_images(is_streamed):
    images = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}]
    choice = {"index": 0, "delta": {"content": "Done.", "images": images}, "finish_reason": "stop"}
    body = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode()
    layer = mp.layers.isolated(env={"GROQ_API_KEY": "test"}, transport=ScriptedTransport(body))
    completion = create_completion(
        create_client(mp.LLM(layer)), is_streamed, model="groq/openai/gpt-oss-120b"
    )
    assert completion.choices[0].message.to_dict()["images"] == images
