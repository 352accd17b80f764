"""The entries of the config's `mcp`. An entry is validated, and its files are read, only on demand."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from attrs import field, frozen

from ..catalog.models import overlay_entry
from ..errors import InitError
from .parse import ConfigDocument, ConfigError, ReferenceResolver, make_type_error
from .schema import structure_config

_HTTP_SCHEMES: Final = ("http://", "https://")


@frozen
class McpServer:
    """An MCP server in OpenCode's schema: a `command` for stdio or a `url` for HTTP. `timeout` is in ms."""

    type: str | None = None
    command: tuple[str, ...] | None = field(default=None, repr=False)
    cwd: str | None = None
    environment: dict[str, str] | None = field(default=None, repr=False)
    url: str | None = field(default=None, repr=False)
    headers: dict[str, str] | None = field(default=None, repr=False)
    enabled: bool | None = None
    timeout: float | None = None

    @property
    def is_local(self) -> bool:
        """Whether the server is a child process."""
        return self.type == "local" or (self.type is None and self.url is None)


def is_http_url(text: str) -> bool:
    """Return whether `text` starts with an HTTP scheme."""
    return text.lower().startswith(_HTTP_SCHEMES)


def resolve_mcp_server(documents: Sequence[ConfigDocument], name: str, env: Mapping[str, str]) -> McpServer:
    """Merge and validate the entries for `name` in `documents`. Raises `InitError`."""
    server, last_document = McpServer(), None
    server_names: dict[str, None] = {}
    for document in documents:
        entries = document.content["mcp"]
        if not isinstance(entries, Mapping):
            raise document.make_error(make_type_error("an object with one key per server", entries, ("mcp",)))
        server_names |= dict.fromkeys(map(str, entries))
        if entries.get(name) is not None:
            server, last_document = overlay_entry(server, _parse_entry(document, name, env)), document
    if last_document is None:
        raise InitError(
            f"The config has no MCP server {name!r:.100}. "
            f"Its `mcp` has: {', '.join(server_names) or 'no entries'}. "
            "A URL must start with http:// or https://."
        )
    if error_message := _find_server_error(server):
        raise last_document.make_error(ConfigError(error_message, ("mcp", name)))
    return server


def _parse_entry(document: ConfigDocument, name: str, env: Mapping[str, str]) -> McpServer:
    entry: Any = document.content["mcp"][name]
    try:
        entry = ReferenceResolver(env, document.read_file).substitute_references(entry, ())
        # Other clients use these keys. Ignoring one would start a different command, or a disabled one.
        for key, expected_key in (("args", "command"), ("env", "environment")):
            if isinstance(entry, dict) and key in entry:
                raise ConfigError(f'is not a known key. Put its values in "{expected_key}".', (key,))
        if isinstance(entry, dict) and entry.get("disabled"):
            raise ConfigError('is not a known key. Write "enabled": false.', ("disabled",))
        server: McpServer = structure_config(entry, McpServer)
    except ConfigError as error:
        raise document.make_error(error.prepend_key_path("mcp", name)) from None
    return server


def _find_server_error(server: McpServer) -> str | None:
    if server.type not in (None, "local", "remote"):
        return 'must have the "type" "local" or "remote".'
    if server.enabled is False:
        return 'is disabled. Set "enabled" to true.'
    if server.is_local:
        return (
            None if server.command else 'needs a "command", such as ["uvx", "mcp-server-time"], or a "url".'
        )
    return None if is_http_url(server.url or "") else 'needs a "url" that starts with http:// or https://.'
