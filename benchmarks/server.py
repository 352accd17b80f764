"""The loopback server, in a separate process. `/<protocol>/<script>/<sizes>/...` emulates a provider."""

import asyncio
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from .scripts import SERVER_SCRIPTS, IncompleteRequestError, load_stream_builders

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
_CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_RESPONSE_HEAD_TEMPLATE = (
    "HTTP/1.1 200 OK\r\ncontent-type: {}\r\ntransfer-encoding: chunked\r\nx-request-id: req_1\r\n\r\n"
)


@contextmanager
def start_server():
    """Start the server, and yield its URL."""
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(
        command, cwd=REPOSITORY_ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


@cache
def _resolve_route(protocol, script_name, sizes_segment):
    arguments = {name: int(size) for name, size in re.findall(r"([a-z][a-z_]*)-(\d+)", sizes_segment)}
    return load_stream_builders(protocol).CONTENT_TYPE, SERVER_SCRIPTS[script_name](protocol, **arguments)


async def _handle_request(reader, writer):
    request_head = await reader.readuntil(b"\r\n\r\n")
    length_match = _CONTENT_LENGTH_PATTERN.search(request_head)
    body = await reader.readexactly(int(length_match[1])) if length_match else b""
    stream_content_type, handle_request = _resolve_route(
        *request_head.split(b" ")[1].decode().split("/")[1:4]
    )
    is_head_sent = False

    def send_bytes(payload, content_type=stream_content_type):
        nonlocal is_head_sent
        if writer.is_closing():
            raise ConnectionResetError
        writer.write(
            payload if is_head_sent else _RESPONSE_HEAD_TEMPLATE.format(content_type).encode() + payload
        )
        is_head_sent = True

    try:
        await handle_request(body, send_bytes)
    except (IncompleteRequestError, TimeoutError) as error:
        reason = repr(error).encode()
        writer.write(b"HTTP/1.1 400 Bad Request\r\ncontent-length: %d\r\n\r\n%b" % (len(reason), reason))


async def _handle_connection(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        while True:
            await _handle_request(reader, writer)
    writer.close()


async def _serve_requests():
    """Serve until standard input closes, so that the server exits with its parent process."""
    server = await asyncio.start_server(_handle_connection, "127.0.0.1", 0, backlog=4096, limit=1 << 20)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve_requests())
