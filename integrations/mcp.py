"""The tools of an MCP server, for `LLM` and `AsyncLLM`, through the official `mcp` SDK."""

import asyncio
import os
import re
import signal
import threading
from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from hashlib import blake2b
from os import SEEK_END
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Final, TextIO, cast
from urllib.parse import urlsplit

from returns.result import Failure

from ..adapters.config import make_code_document
from ..domain.config.mcp import McpServer, is_http_url, resolve_mcp_server
from ..domain.errors import APIError, InitError, InvalidRequest, ModelportError, Timeout, unwrap
from ..domain.extras import format_install_command
from ..domain.http import SECRET_MASK, mask_free_text, mask_url
from ..domain.jsontext import encode_json
from ..domain.media_types import get_extension_media_type
from ..domain.messages import File, Text
from ..domain.tools.tool import Tool, ToolContext
from ..effects.abort import Signal
from ..layers.layer import Layer, live

try:
    import anyio
    import httpx2
    from mcp import Client, StdioServerParameters, types
    from mcp.client.sse import sse_client
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import streamable_http_client
except ImportError as error:
    raise ImportError(f"{__name__} requires the `mcp` extra. Run: {format_install_command('mcp')}") from error

__all__ = ["Connection", "connect"]

_START_TIMEOUT_S: Final = 60.0
_CALL_TIMEOUT_S: Final = 300.0
_CLOSE_TIMEOUT_S: Final = 5.0
_MAX_TOOL_NAME_LENGTH: Final = 64
_STDERR_TAIL_BYTES: Final = 2000
_MIN_SECRET_LENGTH: Final = 8


def connect(
    server: str | Mapping[str, Any],
    *,
    prefix: str | None = None,
    timeout_s: float | None = None,
    layer: Layer | None = None,
) -> Connection:
    """Return a sync and async context manager that connects to `server` and yields its tools.

    Args:
        server: A URL, an entry of `opencode.json`'s `mcp`, or the name of an entry in the config.
        prefix: Prepended to each tool name, with an underscore. Default: `server`, if it is an entry name.
        timeout_s: The timeout in seconds for startup and for each call. Default: the entry's `timeout`,
            else 60 for startup and 300 for a call.
        layer: Supplies the config and the values of `{env:...}`. Default: `layers.live()`.

    Returns:
        A `Connection`. The server starts when the `with` block is entered, and stops when it exits.

    Raises:
        InvalidRequest: An argument has the wrong type or range.
        InitError: The entry is missing, invalid or disabled.
    """
    if not isinstance(server, (str, Mapping)):
        raise InvalidRequest(f"`server` must be a URL, a name or a dict, got {type(server).__name__}.")
    if timeout_s is not None and not (type(timeout_s) in (int, float) and timeout_s > 0):
        raise InvalidRequest(
            f"`timeout_s` must be a positive number of seconds or None, got {timeout_s!r:.50}."
        )
    layer = layer or live()
    if isinstance(server, str) and is_http_url(server):
        entry = McpServer(url=server)
    elif isinstance(server, str):
        entry = resolve_mcp_server(unwrap(layer.config.load()).mcp_documents, server, layer.env)
        prefix = server if prefix is None else prefix
    else:
        document = make_code_document("The `server` dict", {"mcp": {"server": server}}, layer.env)
        entry = resolve_mcp_server([document], "server", layer.env)
    return Connection(entry, prefix or "", timeout_s or (entry.timeout or 0) / 1000 or None)


class _ProcessGroupEventLoop(asyncio.EventLoop):
    """An event loop that kills a server's process group on exit. The SDK kills it only after a timeout."""

    async def subprocess_exec(self, *arguments: Any, **options: Any) -> Any:
        transport, protocol = await super().subprocess_exec(*arguments, **options)
        if options.get("start_new_session"):  # On Windows, the SDK's job object kills the subprocesses.
            notify_exit, group_id = protocol.process_exited, transport.get_pid()

            def kill_process_group() -> None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group_id, signal.SIGKILL)
                notify_exit()

            protocol.process_exited = kill_process_group
        return transport, protocol


class Connection:
    """A single-use connection to an MCP server. Entering it returns a list of `Tool`.

    `instructions` is the server's text for the system prompt, or `None`; it is set on entry. Entering raises
    `InitError` if the command fails, `APIError` if the connection fails, and `Timeout` on a startup timeout.
    """

    def __init__(self, server: McpServer, prefix: str, timeout_s: float | None) -> None:
        self.instructions: str | None = None
        self._server = server
        self._prefix = prefix
        self._start_timeout_s = timeout_s or _START_TIMEOUT_S
        self._call_timeout_s = timeout_s or _CALL_TIMEOUT_S
        # The SDK's task groups run in a dedicated thread, so they neither wrap nor cancel the caller's code.
        self._thread = threading.Thread(target=self._run_thread, name="modelport-mcp", daemon=True)
        self._tools_future: Future[list[Tool]] = Future()
        self._tools_future.set_running_or_notify_cancel()
        self._stop_signal = Signal()

    def __enter__(self) -> list[Tool]:
        self._start_thread()
        try:
            return self._tools_future.result()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_exception: object) -> None:
        self._stop_signal.set()
        self._thread.join()

    async def __aenter__(self) -> list[Tool]:
        self._start_thread()
        try:
            return await asyncio.wrap_future(self._tools_future)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_exception: object) -> None:
        self._stop_signal.set()
        await asyncio.to_thread(self._thread.join)

    def _start_thread(self) -> None:
        if self._thread.ident is not None:
            raise InvalidRequest("This MCP connection was already entered. Call `connect` again.")
        self._thread.start()

    def _run_thread(self) -> None:
        with TemporaryFile() as stderr:
            try:
                asyncio.run(self._serve_calls(stderr), loop_factory=_ProcessGroupEventLoop)
            except Exception as error:
                if not self._tools_future.done():
                    self._tools_future.set_exception(self._make_start_error(error, stderr))
            finally:
                self._stop_signal.set()

    async def _serve_calls(self, stderr: IO[bytes]) -> None:
        loop, stop_event = asyncio.get_running_loop(), asyncio.Event()
        with anyio.fail_after(self._start_timeout_s) as cancel_scope:

            def stop_session() -> None:
                stop_event.set()
                cancel_scope.deadline = loop.time() + (_CLOSE_TIMEOUT_S if self._tools_future.done() else 0)

            def on_stop() -> None:
                with suppress(RuntimeError):  # The loop is already closed.
                    loop.call_soon_threadsafe(stop_session)

            self._stop_signal.subscribe(on_stop)
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(Client(await self._open_transport(stack, stderr)))
                declarations = await _list_tools(client)
                assigned_names = _assign_tool_names(declarations, self._prefix)
                tools = [
                    Tool(
                        assigned_names[name],
                        declaration.description or declaration.title or "",
                        declaration.input_schema,
                        self._make_tool_executor(client, loop, name),
                    )
                    for name, declaration in declarations.items()
                ]
                self.instructions = client.instructions
                cancel_scope.deadline = float("inf")
                self._tools_future.set_result(tools)
                await stop_event.wait()

    async def _open_transport(self, stack: AsyncExitStack, stderr: IO[bytes]) -> Any:
        server = self._server
        if server.is_local:
            command, *arguments = server.command or ()
            parameters = StdioServerParameters(
                command=command,
                args=arguments,
                env=server.environment,
                cwd=server.cwd and os.path.expanduser(server.cwd),
            )
            return stdio_client(parameters, cast(TextIO, stderr))
        url = server.url or ""
        if urlsplit(url).path.rstrip("/").endswith("/sse"):
            return sse_client(url, server.headers, self._start_timeout_s, sse_read_timeout=1e9)
        http_client = await stack.enter_async_context(
            httpx2.AsyncClient(headers=server.headers, timeout=None)
        )
        return streamable_http_client(url, http_client=http_client, keep_open_on_network_error=True)

    def _make_tool_executor(
        self, client: Client, loop: asyncio.AbstractEventLoop, tool_name: str
    ) -> Callable[..., Any]:
        async def call_tool(arguments: dict[str, Any]) -> object:
            try:
                with anyio.fail_after(self._call_timeout_s):
                    return _convert_result(await client.call_tool(tool_name, arguments))
            except TimeoutError:
                return Failure(
                    f"The MCP call timed out after {self._call_timeout_s:g} s. It may have had side effects."
                )
            except Exception as error:
                return Failure(f"The MCP call failed: {self._mask_secrets(_describe_error(error))}")

        # The parameter's name must differ from every argument of the server's tools, such as `context`.
        def execute_tool(*, _modelport_context: ToolContext | None = None, **arguments: Any) -> object:
            if self._stop_signal.aborted:
                return Failure("The connection to the MCP server is closed.")
            completion_event = threading.Event()
            future = asyncio.run_coroutine_threadsafe(call_tool(arguments), loop)
            future.add_done_callback(lambda _future: completion_event.set())
            self._stop_signal.subscribe(completion_event.set)
            if _modelport_context is not None:
                _modelport_context.abort.subscribe(completion_event.set)
            try:
                completion_event.wait()
            finally:
                self._stop_signal.unsubscribe(completion_event.set)
                future.cancel()  # The SDK notifies the server.
            if future.cancelled():
                return Failure("The MCP call was cancelled. It may have had side effects.")
            return future.result()

        return execute_tool

    def _make_start_error(self, error: Exception, stderr: IO[bytes]) -> ModelportError:
        server = self._server
        # Arguments, and a URL's path and query, can contain a key.
        host = re.split(r"[/?#]", mask_url(server.url or "").partition("//")[2])[0].rpartition("@")[2]
        server_label = Path(server.command[0]).name if server.is_local and server.command else host
        subject = f"The MCP server {self._prefix or server_label!r}"
        stderr.seek(max(0, stderr.seek(0, SEEK_END) - 2 * _STDERR_TAIL_BYTES))
        stderr_tail = self._mask_secrets(stderr.read().decode(errors="replace")).strip()[-_STDERR_TAIL_BYTES:]
        stderr_suffix = f"\nIts standard error ends with:\n{stderr_tail}" if stderr_tail else ""
        if isinstance(error, TimeoutError):
            return Timeout(
                f"{subject} did not list its tools within {self._start_timeout_s:g} s. "
                f"Check the server, or increase its timeout.{stderr_suffix}"
            )
        cause = self._mask_secrets(_describe_error(error)).rstrip(".")
        if server.is_local:
            return InitError(f"{subject} failed to start: {cause}. Check its command.{stderr_suffix}")
        return APIError(f"{subject} failed to connect: {cause}. Check its URL and headers.")

    def _mask_secrets(self, text: str) -> str:
        server = self._server
        secret_values = [
            server.url or "",
            *(server.environment or {}).values(),
            *(server.headers or {}).values(),
        ]
        for secret in (*secret_values, *(word for value in secret_values for word in value.split())):
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, SECRET_MASK)
        return mask_free_text(text)  # A server's output can repeat a key or a database URL from `command`.


def _describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__


async def _list_tools(client: Client) -> dict[str, types.Tool]:
    """Return the server's tools by name, from all pages. The result is empty without the tools capability."""
    tools: dict[str, types.Tool] = {}
    cursor: str | None = None
    seen_cursors: set[str | None] = set()
    while client.server_capabilities.tools is not None and cursor not in seen_cursors:
        seen_cursors.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        cursor = page.next_cursor or None
    return tools


def _assign_tool_names(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Map each name to a unique name that is valid for all providers, regardless of the order of `names`."""
    full_names = {name: f"{prefix}_{name}" if prefix else name for name in names}
    candidates = {name: _sanitize_tool_name(full_name) for name, full_name in full_names.items()}
    assigned_names: dict[str, str] = {}
    # `invalid` is the name of a call that could not be repaired.
    used_names = {"invalid"}
    # An already valid name has precedence, so that permission rules still match its tool.
    for name in sorted(candidates, key=lambda name: (candidates[name] != full_names[name], name)):
        candidate = candidates[name]
        while candidate in used_names or len(candidate) > _MAX_TOOL_NAME_LENGTH:
            digest = blake2b(f"{candidate}:{name!a}".encode(), digest_size=4).hexdigest()
            candidate = f"{candidate[: _MAX_TOOL_NAME_LENGTH - len(digest) - 1]}_{digest}"
        used_names.add(candidate)
        assigned_names[name] = candidate
    return assigned_names


def _sanitize_tool_name(name: str) -> str:
    """Replace unsupported characters. Gemini also requires a letter or an underscore at the start."""
    return re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-]|$)", "_", name)


def _convert_result(result: types.CallToolResult) -> object:
    parts = [_convert_block(block) for block in result.content]
    has_text = any(isinstance(block, types.TextContent) and block.text.strip() for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.insert(0, Text(encode_json(result.structured_content).decode()))
    return Failure(parts or "The tool failed.") if result.is_error else parts or ""


def _convert_block(block: types.ContentBlock) -> Text | File:
    if isinstance(block, types.TextContent):
        return Text(block.text)
    if isinstance(block, types.ImageContent | types.AudioContent):
        return File(b64decode(block.data), block.mime_type)
    if isinstance(block, types.ResourceLink):
        return Text(f"{block.name}: {block.uri}\n{block.description or ''}".rstrip())
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return Text(resource.text)
    media_type = (
        resource.mime_type or get_extension_media_type(str(resource.uri)) or "application/octet-stream"
    )
    return File(b64decode(resource.blob), media_type)
