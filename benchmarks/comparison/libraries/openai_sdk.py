"""OpenAI's SDK, on its default transport and on aiohttp."""

import openai

from .base import OpenAIStyleAdapter


class OpenAIAdapter(OpenAIStyleAdapter):
    def create_client(self, url, is_async):
        return (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=url)

    def create_completion(self, model, messages, **options):
        return self.client.chat.completions.create(model=model, messages=messages, **options)

    def create_response(self, model, messages, **options):
        return self.client.responses.create(model=model, input=messages, **options)


class AiohttpOpenAIAdapter(OpenAIAdapter):
    def create_client(self, url, is_async):
        return openai.AsyncOpenAI(base_url=url, http_client=openai.DefaultAioHttpClient())
