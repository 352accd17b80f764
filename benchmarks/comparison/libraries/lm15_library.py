"""lm15, a pure Python library with its own HTTP transport."""

import json

import lm15
from lm15 import serde

from ...constants import API_KEY
from .base import GENERATE_MAX_TOKENS, EventStreamAdapter

_CLIENT_CLASS_NAME_BY_PROTOCOL = {
    "openai-chat": "OpenAIChatLM",
    "openai-responses": "OpenAILM",
    "anthropic-messages": "AnthropicLM",
    "gemini": "GeminiLM",
}


class MessageBuilder:
    """A conversation in lm15's types."""

    def build_user_message(self, text):
        return lm15.Message.user(text)

    def build_turn(self, turn):
        call = lm15.ToolCallPart(turn.call_id, turn.tool_name, turn.arguments)
        return [
            lm15.Message.assistant([lm15.TextPart(turn.text), call]),
            lm15.Message.tool(turn.call_id, turn.result),
        ]

    def build_tool(self, tool_spec):
        return lm15.FunctionTool(*tool_spec)


class Lm15Adapter(EventStreamAdapter):
    def create_client(self, url, is_async):
        self.builder = MessageBuilder()
        return getattr(lm15, "Async" * is_async + _CLIENT_CLASS_NAME_BY_PROTOCOL[self.protocol])(
            api_key=API_KEY, base_url=url
        )

    def open_stream(self, messages, tools):
        return self.client.stream(lm15.Request(self.model, tuple(messages), tools=tuple(tools)))

    async def iter_deltas_async(self, messages, tools):
        async for event in self.open_stream(messages, tools):
            yield self.get_delta_text(event)

    def get_delta_text(self, event):
        return getattr(event.delta, "text", None) if event.type == "delta" else None

    def generate_reply(self, messages):
        config = lm15.Config(max_tokens=GENERATE_MAX_TOKENS)
        return self.client.complete(lm15.Request(self.model, tuple(messages), config=config))

    def get_reply_text(self, reply):
        return reply.text

    def dump_history(self, messages):
        return json.dumps(serde.messages_to_json(messages))

    def load_history(self, text):
        return serde.messages_from_json(json.loads(text))
