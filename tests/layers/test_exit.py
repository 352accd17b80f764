"""Exiting with open streams. Imports fail at interpreter shutdown, so closing must use no lazy import."""

import subprocess
import sys

import pytest

from tests.support.server import STALL_STEP, Server, respond_with_chunks
from tests.support.streams.openai_chat import encode_reply

SCRIPT_PRELUDE = """
import asyncio, sys
import modelport as mp
options = {"baseURL": sys.argv[1], "apiKey": "key"}
provider = {"protocol": "openai-chat", "options": options, "models": {"m": {}}}
layer = mp.layers.isolated(config={"model": "p/m", "provider": {"p": provider}})
def get_value() -> str: ...
"""
REPLY_FRAMES = encode_reply(text=["Hel", "lo"])
UNCLOSED_RESOURCE_SCRIPTS = {
    "stream": "stream = mp.LLM(layer).stream('Hi'); print(next(stream.text()))",
    "loop": "stream = mp.LLM(layer).stream(mp.Request('Hi', tools=[get_value]), max_steps=3)\n"
    "print(next(stream.text()))",
    "async": "stream = mp.AsyncLLM(layer).stream('Hi')\n"
    "async def main(): print(await anext(stream.text()))\n"
    "asyncio.run(main())",
    "batch": "batch = mp.LLM(layer).map(['Complete', 'Hi']); print(mp.unwrap(next(batch)).text[:3])",
}


def handle_request(exchange):
    (
        respond_with_chunks(*REPLY_FRAMES)
        if b"Complete" in exchange.body
        else respond_with_chunks(*REPLY_FRAMES[:2], STALL_STEP)
    )(exchange)


@pytest.mark.parametrize("script_name", UNCLOSED_RESOURCE_SCRIPTS)
def test_process_exits_without_error_while_stream_is_open(script_name):
    with Server(handle_request) as server:
        command = [sys.executable, "-c", SCRIPT_PRELUDE + UNCLOSED_RESOURCE_SCRIPTS[script_name], server.url]
        completed_process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (completed_process.returncode, completed_process.stdout, completed_process.stderr) == (
        0,
        "Hel\n",
        "",
    )
