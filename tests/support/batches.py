"""A provider that echoes each prompt, and helpers that run a batch through either client."""

import asyncio

import modelport as mp

from .calls import make_custom_layer
from .server import SSE_HEADERS, respond_with_body
from .turns import PRICED_MODEL_CONFIG, encode_turn


def get_prompt(exchange):
    return exchange.json["messages"][-1]["content"]


def echo_prompt(exchange):
    respond_with_body(encode_turn(text=get_prompt(exchange)), headers=SSE_HEADERS)(exchange)


def make_server_layer(server):
    return make_custom_layer(model_config=PRICED_MODEL_CONFIG, baseURL=server.url)


def get_text_or_error_kind(result):
    """Return the reply's text, or the error's kind."""
    return result.unwrap().text if mp.is_successful(result) else result.failure().kind


def map_sync(layer, items, on_result=None, method_name="map", **options):
    """Return all results. `on_result` receives each result, and stops the loop by returning `True`."""
    results = []
    with mp.LLM(layer) as llm:
        for result in getattr(llm, method_name)(items, **options):
            results.append(result)
            if on_result and on_result(result):
                break
    return results


def map_async(layer, items, on_result=None, method_name="map", **options):
    async def collect_results():
        results = []
        async with mp.AsyncLLM(layer) as llm:
            async for result in getattr(llm, method_name)(items, **options):
                results.append(result)
                if on_result and on_result(result):
                    break
        return results

    return asyncio.run(collect_results())


MAP_FUNCTIONS = [map_sync, map_async]
