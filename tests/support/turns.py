"""Scripted model turns for the tool loop, and helpers that run the loop through either client."""

import asyncio
import json
from itertools import count

import pytest

import modelport as mp

from .calls import ScriptedTransport, encode_sse, make_custom_layer

PRICED_MODEL_CONFIG = {"cost": {"input": 1000, "output": 2000}}
_call_ids = count()


def encode_turn(*calls, text=None, finish=None):
    """Encode a Chat reply with 10 input and 5 output tokens. A call is `(name, dict or raw text)`."""
    tool_calls = [
        {
            "index": index,
            "id": f"call_{next(_call_ids)}",
            "function": {
                "name": name,
                "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
            },
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    finish_reason = finish or ("tool_calls" if calls else "stop")
    choice = {
        "index": 0,
        "delta": {"content": text, "tool_calls": tool_calls},
        "finish_reason": finish_reason,
    }
    return encode_sse({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}, "[DONE]")


FINAL_TURN = encode_turn(text="Done.")


def make_scripted_layer(*turns, model_config=PRICED_MODEL_CONFIG):
    """Return a layer that serves `turns` in order and repeats the last, and its transport."""
    transport = ScriptedTransport(*turns)
    return make_custom_layer(transport=transport, model_config=model_config), transport


def run_loop_sync(layer, request, **options):
    with mp.LLM(layer) as llm:
        return llm.run(request, **options)


def run_loop_async(layer, request, **options):
    async def run_request():
        async with mp.AsyncLLM(layer) as llm:
            return await llm.run(request, **options)

    return asyncio.run(run_request())


RUN_FUNCTIONS = [run_loop_sync, run_loop_async]
parametrize_run_functions = pytest.mark.parametrize("run_loop", RUN_FUNCTIONS)


def add_numbers(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def get_tool_results(messages):
    """Return the text of each tool result, prefixed with `!` if it is an error."""
    return ["!" * message.is_error + message.text for message in messages if message.role == "tool"]
