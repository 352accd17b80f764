"""Anthropic's SDK through its lowest-overhead call, which yields raw events and builds no message."""

import anthropic

from .base import GENERATE_MAX_TOKENS, STREAM_MAX_TOKENS, EventStreamAdapter, omit_empty_arguments


class AnthropicAdapter(EventStreamAdapter):
    def create_client(self, url, is_async):
        return (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(base_url=url)

    def open_stream(self, messages, tools):
        return self.client.messages.create(
            model=self.model,
            max_tokens=STREAM_MAX_TOKENS,
            messages=messages,
            stream=True,
            **omit_empty_arguments(tools=tools),
        )

    def get_delta_text(self, event):
        return event.delta.text if event.type == "content_block_delta" else None

    def generate_reply(self, messages):
        return self.client.messages.create(
            model=self.model, max_tokens=GENERATE_MAX_TOKENS, messages=messages
        )

    def get_reply_text(self, reply):
        return reply.content[0].text
