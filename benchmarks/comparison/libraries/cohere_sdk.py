"""Cohere's SDK."""

import cohere

from .base import EventStreamAdapter, omit_empty_arguments


class CohereAdapter(EventStreamAdapter):
    def create_client(self, url, is_async):
        return (cohere.AsyncClientV2 if is_async else cohere.ClientV2)(base_url=url)

    def open_stream(self, messages, tools):
        return self.client.chat_stream(
            model=self.model, messages=messages, **omit_empty_arguments(tools=tools)
        )

    async def iter_deltas_async(self, messages, tools):
        async for event in self.open_stream(messages, tools):
            yield self.get_delta_text(event)

    def get_delta_text(self, event):
        return event.delta.message.content.text if event.type == "content-delta" else None
