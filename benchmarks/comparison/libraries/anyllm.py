"""any-llm through its provider class, which reuses a client."""

import any_llm

from .base import OpenAIStyleAdapter

_PROVIDER_BY_PROTOCOL = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "anthropic-messages": "anthropic",
    "gemini": "gemini",
    "bedrock-converse": "bedrock",
    "cohere-chat": "cohere",
}


class AnyLLMAdapter(OpenAIStyleAdapter):
    def create_client(self, url, is_async):
        provider = _PROVIDER_BY_PROTOCOL[self.protocol]
        # Its Cohere provider ignores `api_base`, and passes other keywords to the SDK.
        client = any_llm.AnyLLM.create(provider, **{"base_url" if provider == "cohere" else "api_base": url})
        self._completion_function = client.acompletion if is_async else client.completion
        self._responses_function = client.aresponses if is_async else client.responses
        return client

    def create_completion(self, model, messages, **options):
        return self._completion_function(model=model, messages=messages, **options)

    def create_response(self, model, messages, **options):
        return self._responses_function(model=model, input_data=messages, **options)
