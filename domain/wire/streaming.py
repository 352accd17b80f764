"""The choice between a protocol's streaming and non-streaming forms, and the header timeout of each."""

from typing import Any, Final

from attrs import evolve

from ..changes import Change
from ..model import Timeouts
from ..request import Request, Settings
from .codec import EncodingContext, get_builtin_codec

# A reasoning model may send only keep-alives, for at most this multiple of the chunk timeout.
KEEP_ALIVE_TIMEOUT_FACTOR: Final = 3
# The largest output limit of a short reply. At 40 tokens/s it ends within a gateway's 60 s idle timeout.
MAX_SHORT_REPLY_TOKENS: Final = 2048
_DEFAULT_TIMEOUTS: Final = Timeouts()
# With these options the provider executes tools, whose duration and side effects only a stream reports.
_PROVIDER_TOOL_OPTION_NAMES: Final = frozenset({"tools", "mcpServers", "mcp_servers"})
# Options and `extraBody` fields that a server may reject in a non-streaming request.
_STREAM_ONLY_FIELD_NAMES: Final = (
    *("stream", "stream_options", "streamFunctionCallArguments"),
    *("enableThinking", "enable_thinking", "incremental_output"),
)
_STREAM_ONLY_CHANGE: Final = Change(
    "stream-only", "The request streams: this endpoint has no non-streaming form."
)


def select_streaming(
    request: Request[Any],
    settings: Settings,
    context: EncodingContext,
    changes: list[Change],
    required_stream_mode: bool | None = None,
    *,
    needs_stream: bool = True,
) -> tuple[bool, Settings]:
    """Return whether the request streams, and `settings` without the option `stream`.

    In decreasing precedence: `request.stream`, the option `stream`, and `required_stream_mode`, which the
    server has accepted after it rejected the other mode. If none is set and `needs_stream` is false,
    a short reply is not streamed.
    """
    is_streaming = request.stream
    if isinstance(stream_option := settings.options.get("stream"), bool):
        is_streaming = stream_option if is_streaming is None else is_streaming
        options = {name: value for name, value in settings.options.items() if name != "stream"}
        settings = evolve(settings, options=options)
    # ChatGPT's backend, the one that has `system_in_instructions`, rejects `stream: false`.
    is_stream_only = not context.codec.supports_non_streaming or context.dialect.system_in_instructions
    if is_streaming is None:
        is_streaming = required_stream_mode
    if is_streaming is None:
        is_streaming = context.dialect.streams_by_default and (
            needs_stream
            or is_stream_only
            or _is_stream_beneficial(settings, context.route.timeouts)
            or _may_require_stream(settings, context)
        )
    if not is_streaming and is_stream_only:
        changes.append(_STREAM_ONLY_CHANGE)
        is_streaming = True
    return is_streaming, settings


def _is_stream_beneficial(settings: Settings, timeouts: Timeouts) -> bool:
    """Return whether `max_output_tokens` allows a long reply, or a setting or timeout depends on deltas."""
    return (
        settings.max_output_tokens is None
        or settings.max_output_tokens > MAX_SHORT_REPLY_TOKENS
        or bool(settings.client_stop)
        or not _PROVIDER_TOOL_OPTION_NAMES.isdisjoint(settings.options)
        or timeouts.header_s != _DEFAULT_TIMEOUTS.header_s
        or timeouts.chunk_s != _DEFAULT_TIMEOUTS.chunk_s
    )


def _may_require_stream(settings: Settings, context: EncodingContext) -> bool:
    """Return whether a body field, the route's path or a plugin's codec may work only with a stream.

    A codec that is derived from a built-in one inherits `supports_non_streaming`, even if it changes only
    how frames are decoded.
    """
    route = context.route
    return (
        any(map(settings.options.get, _STREAM_ONLY_FIELD_NAMES))
        or any(map(route.body.get, _STREAM_ONLY_FIELD_NAMES))
        or (route.path is not None and route.non_streaming_path is None)
        or context.codec is not get_builtin_codec(route.protocol)
    )


def compute_header_timeout(timeouts: Timeouts, is_streaming: bool) -> float | None:
    """Return the response header timeout in seconds, or `None` for no timeout.

    Non-streaming headers arrive after the complete reply is generated, so the keep-alive limit is added.
    """
    if is_streaming or timeouts.header_s is None:
        return timeouts.header_s
    return (
        None if timeouts.chunk_s is None else timeouts.header_s + KEEP_ALIVE_TIMEOUT_FACTOR * timeouts.chunk_s
    )
