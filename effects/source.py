"""The `EventSource` protocol, and the selection of its implementation for a request."""

from typing import Any, Protocol

from returns.result import Result

from ..domain.errors import ModelportError
from ..domain.events import Event
from ..domain.http import is_descriptor_error
from ..domain.messages import Message
from ..domain.reply import Reply
from ..domain.request import Request
from .abort import Abort
from .call import ModelCall
from .recovery import ConsumerCapabilities
from .retry import build_descriptor_error
from .session import Session
lazy from ..domain.tools.steps import RunOptions
lazy from .loop import ToolLoop, TracedToolLoop


class EventSource(Protocol):
    """A pull-based event stream.

    It is not an async generator: an event loop closes those on shutdown, which would drop the remaining
    events of a blocking stream.
    """

    @property
    def outcome(self) -> Result[Reply[Any], ModelportError] | None:
        """The result, or `None` while running. Events may still be pending when it is set."""

    @property
    def messages(self) -> tuple[Message, ...]:
        """The message history so far, which is valid as the `messages` of another request."""

    async def next_events(self) -> list[Event]:
        """Wait for at least one event. Return an empty list at the end, when `outcome` is set."""

    async def aclose(self) -> None:
        """Release the connection. If the source is unfinished, `outcome` becomes `Aborted`."""


def open_source(
    session: Session,
    request: Request[Any],
    abort: Abort,
    max_steps: int | None = None,
    options: RunOptions | None = None,
    *,
    is_batch_item: bool = False,
    consumer: ConsumerCapabilities | None = None,
) -> EventSource:
    """Return the source for one model call or, with `max_steps` or `request.output`, for a loop.

    For a batch item, time in the rate limiter's queue does not count toward `timeout_s`.
    """
    if max_steps is None and request.output is None and not options:
        return ModelCall(session, request, abort, is_batch_item=is_batch_item, consumer=consumer)
    try:
        loop = ToolLoop(session, request, abort, max_steps, options or {}, is_batch_item, consumer)
    except OSError as error:  # `ToolLoop` is a lazy import.
        if not is_descriptor_error(error):
            raise
        call = ModelCall(session, request, abort)
        call.set_failure(build_descriptor_error())
        return call
    if max_steps is None or (tracer := session.services.tracer) is None:
        return loop
    return TracedToolLoop(loop, request, tracer)
