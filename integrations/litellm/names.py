"""LiteLLM's provider prefixes and unqualified model names."""

import re
from functools import lru_cache
from typing import Final, NamedTuple

from ...domain.chat_completions import qualify_model_name
from .exceptions import BadRequestError

# LiteLLM's prefixes that differ from modelport's provider ids. The first prefix of each id is canonical.
_PROVIDER_ID_BY_PREFIX: Final = {
    "gemini": "google",
    "vertex_ai": "google-vertex",
    "vertex_ai_beta": "google-vertex",
    "bedrock": "amazon-bedrock",
    "bedrock_converse": "amazon-bedrock",
    "azure_ai": "azure-cognitive-services",
    "cohere_chat": "cohere",
    "together_ai": "togetherai",
    "fireworks_ai": "fireworks-ai",
    "moonshot": "moonshotai",
    "github_copilot": "github-copilot",
    "github": "github-models",
    "lm_studio": "lmstudio",
    "ollama": "ollama",
    "ollama_chat": "ollama",
    "nvidia_nim": "nvidia",
    "dashscope": "alibaba",
    "cloudflare": "cloudflare-workers-ai",
    "vercel_ai_gateway": "vercel",
    "meta_llama": "llama",
    "novita": "novita-ai",
    "friendliai": "friendli",
    "codestral": "mistral",
}
_PREFIX_BY_PROVIDER_ID: Final = {
    provider_id: prefix for prefix, provider_id in reversed(_PROVIDER_ID_BY_PREFIX.items())
}
_UNQUALIFIED_NAME_RULES: Final = (
    (r"claude-[^/]*@[^/]*|gemini-[^/]*", "vertex_ai"),
    (r"claude-[^/]*", "anthropic"),
    (r"command[^/]*", "cohere_chat"),
    (r"embed-[^/]*", "cohere"),
    (r"deepseek-[^/]*", "deepseek"),
    (r"(\w+\.)?(ai21|amazon|anthropic|cohere|deepseek|meta|mistral|openai|qwen)\.[^/]*", "bedrock"),
)
# A path segment with which LiteLLM selects an API. modelport selects it from the model.
_ROUTE_PREFIXES: Final = {
    "bedrock": ("converse/", "invoke/"),
    "openai": ("responses/",),
    "azure": ("responses/",),
}


class ModelName(NamedTuple):
    """LiteLLM's `provider` and `model`, and modelport's `provider_id` and `model_id`."""

    provider: str
    model: str
    provider_id: str
    model_id: str

    @property
    def qualified_name(self) -> str:
        """modelport's `provider/model`."""
        return f"{self.provider_id}/{self.model_id}"


@lru_cache(maxsize=1024)
def parse_model_name(name: str, provider: str | None = None) -> ModelName:
    """Parse a LiteLLM or modelport `name`. Raise `BadRequestError` if it identifies no provider."""
    if not isinstance(name, str) or not name:
        raise BadRequestError(f"`model` must be a name such as 'openai/gpt-5', got {name!r:.60}.")
    if provider:
        model = name.removeprefix(f"{provider}/")
    elif provider := _infer_provider(name):
        model = name
    else:
        provider, _, model = name.partition("/")
    if not (provider and model):
        raise BadRequestError(
            f"LLM Provider NOT provided for the model {name!r}. "
            "Write it as 'provider/model', or pass custom_llm_provider.",
            name,
        )
    provider_id = _PROVIDER_ID_BY_PREFIX.get(provider, provider)
    model_id = model.partition("/")[2] if model.startswith(_ROUTE_PREFIXES.get(provider, ())) else model
    if provider_id == "fireworks-ai" and "/" not in model_id:
        model_id = f"accounts/fireworks/models/{model_id}"
    return ModelName(provider, model, provider_id, model_id)


def _infer_provider(name: str) -> str | None:
    if qualify_model_name(name) == f"openai/{name}":
        return "openai"
    return next(
        (provider for pattern, provider in _UNQUALIFIED_NAME_RULES if re.fullmatch(pattern, name)), None
    )


def get_provider_prefix(provider_id: str) -> str:
    """Return LiteLLM's name for modelport's `provider_id`."""
    return "cohere" if provider_id == "cohere" else _PREFIX_BY_PROVIDER_ID.get(provider_id, provider_id)


def format_model_name(provider_id: str, model_id: str) -> str:
    """Return a model's key in LiteLLM's price table: only `model_id` if it implies `provider_id`."""
    inferred_provider = _infer_provider(model_id)
    is_implied = (
        inferred_provider is not None
        and _PROVIDER_ID_BY_PREFIX.get(inferred_provider, inferred_provider) == provider_id
    )
    return model_id if is_implied else f"{get_provider_prefix(provider_id)}/{model_id}"
