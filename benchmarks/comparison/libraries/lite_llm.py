"""LiteLLM's SDK, which caches its HTTP clients internally."""

import litellm

from .base import OpenAIStyleAdapter

_PROVIDER_BY_PROTOCOL = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "anthropic-messages": "anthropic",
    "gemini": "gemini",
    "bedrock-converse": "bedrock",
}


class LiteLLMAdapter(OpenAIStyleAdapter):
    def create_client(self, url, is_async):
        self.model = f"{_PROVIDER_BY_PROTOCOL[self.protocol]}/{self.model}"
        self._url = url
        self._completion_function = litellm.acompletion if is_async else litellm.completion
        self._responses_function = litellm.aresponses if is_async else litellm.responses

    def create_completion(self, model, messages, **options):
        return self._completion_function(model=model, messages=messages, api_base=self._url, **options)

    def create_response(self, model, messages, **options):
        return self._responses_function(model=model, input=messages, api_base=self._url, **options)
