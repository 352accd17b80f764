"""Self-hosted servers: their default ports, and the context windows that they report."""

import re
from collections.abc import Mapping
from typing import Any, Final

from ..catalog.index import build_catalog

# Callable by name with no config. They are contacted only when named, and never supply the default model.
LOCAL_SERVER_IDS: Final = frozenset({"ollama", "lmstudio"})
# models.dev lists LM Studio, but only the hosted Ollama service.
OLLAMA_CATALOG: Final = build_catalog(
    {"ollama": {"name": "Ollama", "api": "http://127.0.0.1:11434/v1", "models": {}}}
)

# The context window of the loaded model takes precedence over the maximum that the model supports.
_CONTEXT_WINDOW_FIELDS: Final = (
    "loaded_context_length",  # LM Studio
    "max_model_len",  # vLLM, SGLang
    "n_ctx",  # llama.cpp, under `meta`. Its `n_ctx_train` is not the server's window.
    "context_length",  # Ollama's /api/ps, Together, OpenRouter
    "context_window",  # Groq
    "max_context_length",  # LM Studio, Mistral
)
_NUM_CTX_PATTERN: Final = re.compile(r"^num_ctx\s+([0-9]{1,9})\s*$", re.MULTILINE)


def parse_context_window(model_json: Any) -> int | None:
    """Return the context window in tokens from `model_json`, an item of a model list, or `None`."""
    if not isinstance(model_json, Mapping):
        return None
    fields = {**meta, **model_json} if isinstance(meta := model_json.get("meta"), Mapping) else model_json
    return next(
        (
            token_count
            for name in _CONTEXT_WINDOW_FIELDS
            if type(token_count := fields.get(name)) is int and token_count > 0
        ),
        None,
    )


def parse_ollama_context_window(response_json: Any) -> int | None:
    """Return `num_ctx` from a response of Ollama's `/api/show`, or else the model's maximum."""
    if not isinstance(response_json, Mapping):
        return None
    if match := _NUM_CTX_PATTERN.search(str(response_json.get("parameters"))):
        return int(match[1])
    model_info = response_json.get("model_info")
    if not isinstance(model_info, Mapping):
        return None
    context_lengths = (
        token_count
        for name, token_count in model_info.items()
        if re.fullmatch(r"[^.]+\.context_length", name)
    )
    return parse_context_window({"context_length": next(context_lengths, None)})
