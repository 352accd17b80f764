"""A real MCP server for tests: `mcp_server.py DIRECTORY [streamable-http|sse]`. It logs to files."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

LOG_DIRECTORY = Path(sys.argv[1])
server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def echo_text(context: str) -> str:
    with (LOG_DIRECTORY / "calls").open("a") as file:
        file.write(f"{context}\n")
    return context


@server.tool()
def get_image() -> Image:
    return Image(data=b"GIF89a", format="gif")


@server.tool()
def get_token(ctx: Context) -> str:
    return os.environ.get("TOKEN") or ctx.request_context.request.headers["x-token"]


@server.tool()
def raise_error() -> str:
    raise ToolError("Out of range.")


@server.tool()
def exit_process() -> str:
    os._exit(1)


@server.tool()
async def wait_for_cancellation() -> str:
    (LOG_DIRECTORY / "started").touch()
    try:
        await anyio.sleep_forever()
    finally:
        (LOG_DIRECTORY / "cancelled").touch()


(LOG_DIRECTORY / "pid").write_text(str(os.getpid()))
if len(sys.argv) == 2:
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    app = server.sse_app() if sys.argv[2] == "sse" else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
