"""The interface through which a workload calls a library."""

import json

from ...constants import MODEL_BY_PROTOCOL
from ..builders import BUILDER_BY_PROTOCOL

STREAM_MAX_TOKENS = 4096
GENERATE_MAX_TOKENS = 1000


class LibraryAdapter:
    """One client, reused for all requests of a workload.

    `create_client` returns the library's client. `iter_deltas` and `iter_deltas_async` accept messages and
    tools from `builder`, and yield the text of each delta. `generate_reply` returns the library's complete
    reply or an awaitable of it, and `get_reply_text` extracts that reply's text.
    """

    def __init__(self, protocol, url, is_async):
        self.protocol = protocol
        self.model = MODEL_BY_PROTOCOL[protocol][1]
        self.builder = BUILDER_BY_PROTOCOL[protocol]
        self.client = self.create_client(url, is_async)

    def join_text(self, received_deltas):
        """Return the text of a stream's deltas. This is not timed."""
        return "".join(filter(None, received_deltas))

    def dump_history(self, messages):
        """Return `messages` as JSON text, in the library's stored form."""
        return json.dumps(messages)

    def load_history(self, history_json):
        """Return the messages in the output of `dump_history`."""
        return json.loads(history_json)


def omit_empty_arguments(**arguments):
    """Return the arguments that are not empty."""
    return {name: value for name, value in arguments.items() if value}


def get_chat_delta_text(chunk):
    """Return the text of a Chat chunk."""
    return chunk.choices[0].delta.content if chunk.choices else None


def get_responses_delta_text(event):
    """Return the text of a Responses event."""
    return event.delta if event.type == "response.output_text.delta" else None


class EventStreamAdapter(LibraryAdapter):
    """A library whose `open_stream` returns events, from which `get_delta_text` extracts the text."""

    def iter_deltas(self, messages, tools):
        get_text = self.get_delta_text
        for event in self.open_stream(messages, tools):
            yield get_text(event)

    async def iter_deltas_async(self, messages, tools):
        get_text = self.get_delta_text
        async for event in await self.open_stream(messages, tools):
            yield get_text(event)


class OpenAIStyleAdapter(EventStreamAdapter):
    """A library with OpenAI's two APIs, as `create_completion` and `create_response`."""

    def __init__(self, protocol, url, is_async):
        super().__init__(protocol, url, is_async)
        self.uses_responses = protocol == "openai-responses"
        self.builder = BUILDER_BY_PROTOCOL[protocol if self.uses_responses else "openai-chat"]
        self.get_delta_text = get_responses_delta_text if self.uses_responses else get_chat_delta_text

    def open_stream(self, messages, tools):
        if self.uses_responses:
            return self.create_response(
                self.model, messages, stream=True, **omit_empty_arguments(tools=tools)
            )
        return self.create_completion(self.model, messages, stream=True, **omit_empty_arguments(tools=tools))

    def generate_reply(self, messages):
        return self.create_completion(self.model, messages, max_tokens=GENERATE_MAX_TOKENS)

    def get_reply_text(self, reply):
        return reply.choices[0].message.content
