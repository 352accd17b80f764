"""The pytest-recording plugin, which `langchain-tests` installs, replaces `pycurl.Curl` in every test run."""

import asyncio

import pycurl
from pytest_recording.network import Curl

import modelport as mp
from tests.support.server import Server, respond_with_chunks
from tests.support.streams.openai_chat import encode_reply


def test_both_clients_generate_with_proxied_curl_class(monkeypatch):
    monkeypatch.setattr(pycurl, "Curl", Curl)

    async def generate_reply_async(layer):
        async with mp.AsyncLLM(layer) as llm:
            return await llm.generate("Hello")

    with Server(respond_with_chunks(*encode_reply(text=["Done."]))) as server:
        provider = {"options": {"baseURL": server.url, "apiKey": "key"}, "models": {"m": {}}}
        layer = mp.layers.isolated({"model": "p/m", "provider": {"p": provider}})
        with mp.LLM(layer) as llm:
            results = [llm.generate("Hello"), asyncio.run(generate_reply_async(layer))]
    assert [mp.unwrap(result).text for result in results] == ["Done.", "Done."]
