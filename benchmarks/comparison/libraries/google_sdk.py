"""Google's SDK."""

from google import genai

from .base import EventStreamAdapter


class GoogleAdapter(EventStreamAdapter):
    def create_client(self, url, is_async):
        self._sync_client = genai.Client(http_options={"base_url": url})  # It closes on garbage collection.
        return self._sync_client.aio if is_async else self._sync_client

    def open_stream(self, messages, tools):
        config = {"tools": [{"function_declarations": tools}]} if tools else None
        return self.client.models.generate_content_stream(model=self.model, contents=messages, config=config)

    def get_delta_text(self, chunk):
        return chunk.candidates[0].content.parts[0].text
