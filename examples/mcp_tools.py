"""An MCP server's tools in modelport's tool loop, through the official `mcp` package.

    pip install mcp
    python examples/mcp_tools.py --demo "Count these four words"
    python examples/mcp_tools.py --server "uvx mcp-server-time" --model openai/gpt-5 "The time in Oslo?"

With no --server it starts examples/mcp_server.py. The model may call any of a server's tools without
approval: to restrict that, set `permission=` on the request and pass `approve=` to the run.
"""

import argparse
import asyncio
import shlex
import sys
from pathlib import Path

import modelport as mp
from modelport.integrations.mcp import connect

DEMO_SERVER_COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


async def run_tool_loop(llm: mp.AsyncLLM, server_command: list[str], question: str) -> mp.Run:
    """Start the server, run the loop, and stop the server. Raises `ModelportError`."""
    connection = connect({"type": "local", "command": server_command})
    async with connection as tools:
        return mp.unwrap(await llm.run(mp.Request(question, system=connection.instructions, tools=tools)))


def build_demo_layer() -> mp.Layer:
    """Return a layer with a scripted model, which needs no key. The server and its tool are real."""
    return mp.testing.ScriptedModel(
        lambda sent_request: mp.testing.Call("count_words", {"text": sent_request.text}),
        lambda sent_request: f"Word count: {sent_request.text}",
    ).layer()


async def main() -> None:
    parser = argparse.ArgumentParser(description="Run a prompt with an MCP server's tools.")
    parser.add_argument("question")
    parser.add_argument("--server", type=shlex.split, help="the command that starts a stdio server")
    parser.add_argument("--model", help="provider/model; the default model if omitted")
    parser.add_argument("--demo", action="store_true", help="use a scripted model, with no key")
    options = parser.parse_args()
    async with mp.AsyncLLM(build_demo_layer() if options.demo else None, options.model) as llm:
        run = await run_tool_loop(llm, options.server or DEMO_SERVER_COMMAND, options.question)
    print(f"Stopped early: {run.stopped}" if run.stopped else run.reply.text)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except mp.ModelportError as error:
        sys.exit(str(error))
