"""Layers with in-memory responses, and helpers that make a call through either client."""

import asyncio
import json

import httpx
import pytest

import modelport as mp
from tests.support.server import SSE_HEADERS

API_KEY = "test-key-0123456789"
CUSTOM_MODEL_ID = "custom/m"


class ChunkStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A response body that yields `chunks`, and raises any that is an exception."""

    def __init__(self, chunks):
        self.chunks = chunks
        self.is_closed = False

    def __iter__(self):
        for chunk in self.chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    async def __aiter__(self):
        for chunk in self:
            yield chunk

    def close(self):
        self.is_closed = True

    async def aclose(self):
        self.is_closed = True


def encode_sse(*events, include_event_names=False):
    """Encode JSON objects as server-sent events. A string, such as `[DONE]`, is sent unchanged."""
    lines = []
    for event in events:
        name = f"event: {event['type']}\n" if include_event_names else ""
        lines.append(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(lines).encode()


def make_stream_response(*chunks, status=200, headers=SSE_HEADERS):
    return httpx.Response(status, headers=headers, stream=ChunkStream(chunks))


class ScriptedTransport(httpx.MockTransport):
    """A transport that returns `responses` in order, repeats the last one, and records the requests.

    A response is an `httpx.Response`, the bytes of an event stream, a dict for a JSON body, or a function
    that returns one of those.
    """

    def __init__(self, *responses):
        super().__init__(self._handle_request)
        self.responses = responses
        self.requests = []

    @property
    def bodies(self):
        return [json.loads(request.content) for request in self.requests]

    def _handle_request(self, request):
        response = self.responses[min(len(self.requests), len(self.responses) - 1)]
        self.requests.append(request)
        if callable(response):
            response = response()
        if isinstance(response, bytes):
            return make_stream_response(response)
        return httpx.Response(200, json=response) if isinstance(response, dict) else response


def make_custom_layer(protocol="openai-chat", transport=None, *, model_config=None, model_id="m", **options):
    """Return a layer with the provider `custom` and its model `m`, whose config is `model_config`."""
    provider = {
        "protocol": protocol,
        "options": {"baseURL": "http://127.0.0.1:9/v1", "apiKey": API_KEY, **options},
        "models": {"m": {"id": model_id, "reasoning": True, **(model_config or {})}},
    }
    config = {"model": CUSTOM_MODEL_ID, "provider": {"custom": provider}}
    return mp.layers.isolated(config=config, catalog={}, transport=transport)


def get_request_body(layer, request):
    """Return the JSON body that `request` would send."""
    with mp.LLM(layer) as llm:
        return json.loads(mp.unwrap(llm.prepare(request)).body)


def call_sync(layer, request="Hello", **options):
    """Stream `request`, and return the events and the final `Result`."""
    events = []
    with mp.LLM(layer) as llm, llm.stream(request, **options) as stream:
        try:
            for event in stream:
                events.append(event)  # noqa: PERF402
        except mp.ModelportError:
            pass
        return events, stream.result()


def call_async(layer, request="Hello", **options):
    """Run the equivalent of `call_sync` through the async client."""

    async def collect_events():
        events = []
        async with mp.AsyncLLM(layer) as llm, llm.stream(request, **options) as stream:
            try:
                async for event in stream:
                    events.append(event)  # noqa: PERF401
            except mp.ModelportError:
                pass
            return events, await stream.result()

    return asyncio.run(collect_events())


CALL_FUNCTIONS = [call_sync, call_async]
parametrize_clients = pytest.mark.parametrize("call_client", CALL_FUNCTIONS)
