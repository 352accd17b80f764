"""The translation of LiteLLM's keywords and module settings to a client and a request."""

import math
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, Final
lazy import warnings

from attrs import evolve

from ...domain.ids import OPENAI_CHAT, ProviderID
from ...domain.jsonvalue import JsonDict
from ...domain.providers.overrides import ProviderOverrides
from ...layers.client import Client
from ..chat import ChatCall, ReasoningStore
from .exceptions import UnsupportedParamsError
from .names import ModelName, parse_model_name
from .validation import check_argument_types
lazy from ...domain.output import build_output_spec
lazy from .. import litellm as settings

# Chat Completions parameters that are valid for every provider: modelport sends, adapts or omits them.
_PORTABLE_PARAMETERS: Final = (
    *("temperature", "top_p", "max_tokens", "max_completion_tokens", "stop", "seed", "stream"),
    *("stream_options", "tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *("thinking", "user", "service_tier", "extra_headers", "max_retries"),
)
_PENALTY_PARAMETERS: Final = ("frequency_penalty", "presence_penalty")
_OPENAI_PARAMETERS: Final = (
    *("logit_bias", "store", "verbosity", "prediction", "prompt_cache_key", "prompt_cache_retention"),
    *("safety_identifier", "web_search_options"),
)
_GEMINI_PROVIDER_IDS: Final = ("google", "google-vertex")
_PARAMETERS_BY_PROVIDER: Final = {
    "anthropic": (*_PORTABLE_PARAMETERS, "web_search_options"),
    "amazon-bedrock": _PORTABLE_PARAMETERS,
    "cohere": _PORTABLE_PARAMETERS + _PENALTY_PARAMETERS,
    **dict.fromkeys(
        _GEMINI_PROVIDER_IDS, (*_PORTABLE_PARAMETERS, *_PENALTY_PARAMETERS, "web_search_options")
    ),
}
_ALL_PARAMETERS: Final = _PORTABLE_PARAMETERS + _PENALTY_PARAMETERS + _OPENAI_PARAMETERS
_REQUEST_OPTION_BY_KEYWORD: Final = {"top_k": "topK", "safety_settings": "safetySettings"}
_PROVIDER_OPTION_BY_KEYWORD: Final = {
    "aws_region_name": "region",
    "aws_profile_name": "profile",
    "aws_access_key_id": "accessKeyId",
    "aws_secret_access_key": "secretAccessKey",
    "aws_session_token": "sessionToken",
    "vertex_project": "project",
    "vertex_location": "location",
}
# The keywords of any call that are not sent in its body. Those from `api_version` on have no effect.
_CALL_KEYWORDS: Final = frozenset(
    {
        *("model", "custom_llm_provider", "api_key", "api_base", "base_url", *_PROVIDER_OPTION_BY_KEYWORD),
        *("timeout", "request_timeout", "num_retries", "max_retries", "mock_response"),
        *("headers", "extra_headers"),
        *("drop_params", "additional_drop_params", "allowed_openai_params"),
        *("input_cost_per_token", "output_cost_per_token"),
        *("api_version", "metadata", "litellm_metadata", "litellm_call_id", "litellm_trace_id", "tags"),
        *("litellm_session_id", "caching", "cache", "no-log", "retry_strategy", "verbose", "model_info"),
    }
)
_COMPLETION_KEYWORDS: Final = _CALL_KEYWORDS | {
    *("extra_body", "thinking", "stream_timeout", "mock_tool_calls"),
    *("fallbacks", "context_window_fallback_dict", *_REQUEST_OPTION_BY_KEYWORD),
}
# No-op values, which are valid for every provider.
_NO_OP_VALUES: Final[Mapping[str, object]] = {
    **dict.fromkeys((*_PENALTY_PARAMETERS, "top_logprobs", "logprobs", "store"), 0),
    "n": 1,
    "logit_bias": {},
    "functions": [],
    "modalities": ["text"],
}
_REASONING_LEVEL_BY_EFFORT: Final = {"disable": "none", "default": None}
_SELF_HOSTED_PREFIXES: Final = ("hosted_vllm", "litellm_proxy", "openai_like", "custom_openai", "llamafile")


def list_supported_parameters(model_name: ModelName) -> tuple[str, ...]:
    """Return the Chat Completions parameters that a call to the provider of `model_name` accepts."""
    return _PARAMETERS_BY_PROVIDER.get(model_name.provider_id, _ALL_PARAMETERS)


def resolve_model_name(model: str, provider: str | None = None) -> ModelName:
    """Parse `model`, after applying `model_alias_map`."""
    check_argument_types({"model": model, "custom_llm_provider": provider})
    return parse_model_name(settings.model_alias_map.get(model, model), provider)


def get_timeout_s(keywords: JsonDict) -> float | None:
    """Return the call's timeout in seconds. For an `httpx.Timeout`, return its read timeout."""
    timeout: Any = (
        (keywords.get("stream") and keywords.get("stream_timeout"))
        or keywords.get("timeout")
        or keywords.get("request_timeout")
        or settings.request_timeout
    )
    timeout = getattr(timeout, "read", timeout)
    return float(timeout) if isinstance(timeout, str) else timeout


def get_retry_count(keywords: JsonDict) -> int:
    """Return the maximum number of retries."""
    retry_counts = (keywords.get("num_retries"), keywords.get("max_retries"), settings.num_retries, 2)
    return next(retry_count for retry_count in retry_counts if retry_count is not None)


def merge_headers(keywords: JsonDict) -> dict[str, str]:
    """Return the call's `headers` and `extra_headers`. `extra_headers` takes precedence."""
    return {**(keywords.get("headers") or {}), **(keywords.get("extra_headers") or {})}


def select_parameters(
    keywords: JsonDict,
    model_name: ModelName,
    supported_names: Collection[str],
    handled_names: Collection[str] = _CALL_KEYWORDS,
) -> JsonDict:
    """Return the entries of `keywords` that are in `supported_names` or `allowed_openai_params`.

    Raise `UnsupportedParamsError` for any other that is not in `handled_names`, unless `drop_params` is set.
    """
    parameters, unsupported_names = {}, []
    allowed_names = keywords.get("allowed_openai_params") or ()
    for key, value in keywords.items():
        if value is None or key in handled_names or (key in _NO_OP_VALUES and value == _NO_OP_VALUES[key]):
            continue
        if key in supported_names or key in allowed_names:
            parameters[key] = value
        else:
            unsupported_names.append(key)
    drop_params = keywords.get("drop_params")
    if unsupported_names and not (settings.drop_params if drop_params is None else drop_params):
        raise UnsupportedParamsError(
            f"modelport does not support the parameters {unsupported_names} "
            f"for {model_name.provider}/{model_name.model}. "
            "Remove them, set drop_params=True, or send a provider-specific field in extra_body.",
            model_name.provider,
            model_name.model,
        )
    return parameters


def create_chat_call(keywords: JsonDict, model_name: ModelName, reasoning_store: ReasoningStore) -> ChatCall:
    """Return the `ChatCall` for the `keywords` of `completion`."""
    if settings.callbacks or settings.success_callback or settings.failure_callback:
        warnings.warn("modelport does not run LiteLLM's callbacks. Use its hooks or tracing.", stacklevel=1)
    body = select_parameters(
        keywords, model_name, ("messages", *list_supported_parameters(model_name)), _COMPLETION_KEYWORDS
    )
    body["model"] = model_name.qualified_name
    if (response_format := body.get("response_format")) is not None:
        body["response_format"] = _convert_response_format(response_format)
    if effort := body.get("reasoning_effort"):
        if isinstance(effort, Mapping):
            body["reasoningSummary"], effort = effort.get("summary"), effort.get("effort")
        body["reasoning_effort"] = _REASONING_LEVEL_BY_EFFORT.get(str(effort), effort)
    call = ChatCall(body, reasoning_store)
    options = {
        option: keywords[key]
        for key, option in _REQUEST_OPTION_BY_KEYWORD.items()
        if keywords.get(key) is not None
    }
    if thinking := keywords.get("thinking"):
        options |= _convert_thinking(thinking, model_name)
    call.request = evolve(
        call.request,
        options={**call.request.options, **options, **(keywords.get("extra_body") or {})},
        headers=merge_headers(keywords),
        retries=get_retry_count(keywords),
        timeout_s=None if keywords.get("stream") else get_timeout_s(keywords),
    )
    return call


def _convert_response_format(response_format: Any) -> Any:
    if isinstance(response_format, type):
        schema = build_output_spec(response_format).schema
    elif not (isinstance(response_format, Mapping) and (schema := response_format.get("response_schema"))):  # type: ignore[assignment]
        return response_format
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _convert_thinking(thinking: Any, model_name: ModelName) -> JsonDict:
    """Return the options for `thinking`, which has the format of Anthropic's API for every provider."""
    if not isinstance(thinking, Mapping):
        raise UnsupportedParamsError(
            f"`thinking` must be a dict with `type` and `budget_tokens`, got {thinking!r:.60}."
        )
    thinking_config = {
        "budgetTokens" if key == "budget_tokens" else key: value for key, value in thinking.items()
    }
    if model_name.provider_id == "amazon-bedrock":
        return {"reasoningConfig": thinking_config}
    if model_name.provider_id in _GEMINI_PROVIDER_IDS and "claude" not in model_name.model_id:
        budget_tokens = (
            0 if thinking_config.get("type") == "disabled" else thinking_config.get("budgetTokens", -1)
        )
        return {"thinkingConfig": {"thinkingBudget": budget_tokens, "includeThoughts": budget_tokens != 0}}
    return {
        "thinking": thinking_config if model_name.provider_id in ("anthropic", "google-vertex") else thinking
    }


def derive_client[T: Client](llm: T, keywords: JsonDict, model_name: ModelName) -> T:
    """Return `llm` with the key, URL and provider options of one call, sharing its connection pool."""
    env, env_prefix = llm.layer.env, model_name.provider.removesuffix("_chat").upper()
    api_key = keywords.get("api_key") or None
    base_url = (
        keywords.get("api_base") or keywords.get("base_url") or env.get(f"{env_prefix}_API_BASE") or None
    )
    if base_url is not None:
        base_url = _convert_base_url(str(base_url), model_name)
    if api_key is None and model_name.provider in _SELF_HOSTED_PREFIXES:
        api_key = env.get(f"{env_prefix}_API_KEY") or None
    provider_options: JsonDict = {
        option: keywords[key] for key, option in _PROVIDER_OPTION_BY_KEYWORD.items() if keywords.get(key)
    }
    if keywords.get("stream") and (timeout_s := get_timeout_s(keywords)) and timeout_s < math.inf:
        provider_options["chunkTimeout"] = provider_options["headerTimeout"] = round(timeout_s * 1000)
    # For LiteLLM, `openai/` with another URL is any server that implements Chat Completions.
    is_chat_server = (
        model_name.provider == "openai"
        and model_name.model == model_name.model_id
        and "//api.openai.com" not in (base_url or env.get("OPENAI_BASE_URL") or "//api.openai.com")
    )
    if api_key is None and base_url is None and not (provider_options or is_chat_server):
        return llm
    client: T = _create_client(
        llm, model_name, api_key, base_url, tuple(provider_options.items()), is_chat_server
    )
    return client


@lru_cache(maxsize=64)
def _create_client(
    llm: Client,
    model_name: ModelName,
    api_key: str | None,
    base_url: str | None,
    provider_options: tuple[tuple[str, Any], ...],
    is_chat_server: bool,
) -> Any:
    client = llm.with_options(api_key=api_key, base_url=base_url, model=model_name.qualified_name)
    if provider_options or is_chat_server:
        protocol = OPENAI_CHAT if is_chat_server else None
        overrides = ProviderOverrides(
            ProviderID(model_name.provider_id), None, None, provider_options, protocol
        )
        client.session.registry = client.session.registry.derive_registry(overrides)
    return client


def _convert_base_url(url: str, model_name: ModelName) -> str:
    """Return modelport's base URL for LiteLLM's `api_base`, which omits the version for some providers."""
    url = url.rstrip("/").removesuffix("/chat/completions")
    if model_name.provider_id in ("anthropic", "ollama"):
        return url.removesuffix("/v1/messages").removesuffix("/v1") + "/v1"
    return url.removesuffix("/v2/chat") + "/v2" if url.endswith("/v2/chat") else url


def merge_settings(keywords: JsonDict) -> tuple[JsonDict, ModelName]:
    """Return `keywords` with the default `api_key`, `api_base` and `headers`, and the parsed model name.

    The keywords that `additional_drop_params` lists are omitted.
    """
    keywords = {**keywords, "headers": keywords.get("headers") or settings.headers}
    check_argument_types({"request_timeout": settings.request_timeout, "api_key": settings.api_key})
    check_argument_types(keywords)
    model_name = resolve_model_name(keywords["model"], keywords.get("custom_llm_provider"))
    dropped_names = keywords.get("additional_drop_params") or ()
    merged_keywords = {key: value for key, value in keywords.items() if key not in dropped_names}
    provider_api_key = getattr(settings, f"{model_name.provider}_key", None)
    merged_keywords["api_key"] = keywords.get("api_key") or provider_api_key or settings.api_key
    merged_keywords["api_base"] = keywords.get("api_base") or keywords.get("base_url") or settings.api_base
    return merged_keywords, model_name


def list_attempts(keywords: JsonDict) -> list[tuple[JsonDict, ModelName]]:
    """Return the keywords and the model name of the primary attempt, then those of each of `fallbacks`."""
    primary_attempt = merge_settings(keywords)
    fallbacks = keywords.get("fallbacks") or ()
    fallbacks = [fallbacks] if isinstance(fallbacks, str | Mapping) else fallbacks
    return [primary_attempt, *[create_fallback(*primary_attempt, fallback) for fallback in fallbacks]]


def create_fallback(keywords: JsonDict, model_name: ModelName, fallback: Any) -> tuple[JsonDict, ModelName]:
    """Return the attempt for `fallback`, a name or a dict of keywords.

    Credentials and headers are dropped if its provider differs from that of `model_name`. Custom prices are
    dropped if its model differs.
    """
    keyword_overrides = dict(fallback) if isinstance(fallback, Mapping) else {"model": fallback}
    check_argument_types(keyword_overrides)
    fallback_name = model_name
    if "model" in keyword_overrides:
        fallback_name = resolve_model_name(
            keyword_overrides["model"], keyword_overrides.get("custom_llm_provider")
        )
    if fallback_name != model_name:
        keyword_overrides = {"input_cost_per_token": None, "output_cost_per_token": None, **keyword_overrides}
    if fallback_name.provider_id != model_name.provider_id:
        cleared_keywords = dict.fromkeys(
            ("api_base", "base_url", "headers", "extra_headers", *_PROVIDER_OPTION_BY_KEYWORD)
        )
        keyword_overrides = {
            **cleared_keywords,
            "api_key": getattr(settings, f"{fallback_name.provider}_key", None),
            **keyword_overrides,
        }
    return {**keywords, "mock_response": None, **keyword_overrides}, fallback_name
