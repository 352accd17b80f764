"""One model call of a tool loop, and the parsing of its structured output."""

from functools import partial
from typing import Any

from attrs import evolve
from returns.pipeline import is_successful
from returns.result import Failure, Result

from ..domain.errors import ModelportError
from ..domain.events import Event, StepRestart
from ..domain.messages import Text
from ..domain.output import OutputToolConverter, parse_output
from ..domain.reply import Reply
from .call import ModelCall
from .toolset import Toolset


class ModelStep:
    """A `ModelCall` wrapper that normalizes structured output, which arrives as text or as a tool call."""

    def __init__(self, call: ModelCall) -> None:
        self.call = call
        # A bound method would create a reference cycle, which retains the request body until a GC pass.
        self._output_relay = OutputToolConverter(partial(_is_output_tool, call), call.block_id_suffix)

    @property
    def toolset(self) -> Toolset:
        """The tools of the model that replied, which may be a fallback."""
        assert self.call.toolset is not None
        return self.call.toolset

    @property
    def outcome(self) -> Result[Reply[Any], ModelportError] | None:
        """The result, or `None` while running."""
        outcome = self.call.outcome
        return (
            None
            if outcome is None
            else outcome.map(self._output_relay.convert_reply).alt(self._convert_partial_reply)
        )

    async def next_events(self) -> list[Event]:
        """Return the next events. Once `outcome` is set there are no more, and the connection is released."""
        events = await self.call.next_events()
        while self.call.outcome is not None and (remaining_events := await self.call.next_events()):
            events += remaining_events
        if events and type(events[0]) is StepRestart:
            self._output_relay = OutputToolConverter(
                partial(_is_output_tool, self.call), self.call.block_id_suffix
            )
        return self._output_relay.convert_events(events) if events and self.toolset.output_tool else events

    async def aclose(self) -> None:
        """Release the connection."""
        await self.call.aclose()

    def parse_structured_output(self, reply: Reply[Any]) -> Result[Any, str]:
        """Return the structured output of `reply`, or the validation error to send to the model."""
        spec = self.toolset.output
        assert spec is not None
        if reply.finish == "length":
            return Failure("it was cut off by the output limit, so it must be shorter")
        if reply.finish == "error":
            return Failure("the provider ended it with an error")
        if len(set(self._output_relay.output_texts)) > 1:
            return Failure("it came in several calls, but must be one")
        validate_output = partial(self.toolset.validators.get_validation_error, None, spec.schema)
        if self._output_relay.output_texts:
            return parse_output(self._output_relay.output_texts[0], spec, validate_output)
        parse_result = parse_output(reply.text, spec, validate_output)
        text_blocks = [part.text for part in reply.message.parts if isinstance(part, Text)]
        # Some models emit a draft or a comment as a separate block, before the output.
        return (
            parse_result
            if is_successful(parse_result) or len(text_blocks) < 2
            else parse_output(text_blocks[-1], spec, validate_output)
        )

    def _convert_partial_reply(self, error: ModelportError) -> ModelportError:
        if error.partial is None:
            return error
        return evolve(error, partial=self._output_relay.convert_reply(error.partial))


def _is_output_tool(call: ModelCall, name: str) -> bool:
    assert call.toolset is not None
    tool = call.toolset.visible_tools.find_tool(name)
    return tool is not None and tool.name == call.toolset.output_tool
