"""Model information, prices and token counts under LiteLLM's names, from modelport's catalog."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from decimal import Decimal
from math import ceil
from typing import Any, Final

from attrs import evolve

from ...adapters.runtime.workers import run_sync
from ...domain.chat_completions import parse_chat_request
from ...domain.errors import ModelportError, unwrap
from ...domain.ids import ModelID, ProviderID
from ...domain.jsonvalue import JsonDict
from ...domain.model import CacheCost, Cost, Model
from ...domain.pricing import compute_response_cost
from ...domain.usage import Usage as TokenUsage, compute_cost, parse_service_tier
from .clients import get_clients
from .exceptions import BadRequestError, NotFoundError, convert_error
from .names import ModelName, format_model_name, get_provider_prefix
from .parameters import list_supported_parameters, resolve_model_name
from .types.utils import (
    ChatCompletionMessageToolCall as ChatCompletionMessageToolCall,
    Choices as Choices,
    Delta as Delta,
    EmbeddingResponse as EmbeddingResponse,
    Function as Function,
    Message as Message,
    ModelResponse as ModelResponse,
    ModelResponseStream as ModelResponseStream,
    StreamingChoices as StreamingChoices,
    Usage as Usage,
)
from .validation import PRICE_KEYS, check_argument_types
lazy from ...domain.context.estimate import estimate_tokens, get_token_rates
lazy from ...layers.blocking import LLM
lazy from .streaming import CustomStreamWrapper as CustomStreamWrapper

# The entries of `register_model`, by modelport's name for the model if the key identifies a provider.
_registered_models: Final[dict[str, JsonDict]] = {}


def _get_provider_models(model_name: ModelName) -> Mapping[ModelID, Model]:
    """Return the provider's models from the catalog and the config, without credentials or requests."""
    provider_index = unwrap(run_sync(get_clients().get_client(LLM).session.registry.load_index()))
    provider_state = provider_index.get_state(ProviderID(model_name.provider_id))
    return provider_state.provider.models if provider_state else {}


def _find_model(model_name: ModelName) -> Model | None:
    return _get_provider_models(model_name).get(ModelID(model_name.model_id))


def _find_registered_model(model_name: ModelName) -> JsonDict:
    return _registered_models.get(model_name.qualified_name) or _registered_models.get(model_name.model) or {}


def _build_model_info(model: Model) -> JsonDict:
    capabilities, cost, limit = model.capabilities, model.cost, model.limit
    prices = (cost.input, cost.output, cost.cache.read, cost.cache.write) if cost else (None,) * 4
    return {
        "key": format_model_name(model.provider_id, model.id),
        "litellm_provider": get_provider_prefix(model.provider_id),
        "mode": model.type,
        "max_tokens": limit.output or None,
        "max_input_tokens": limit.input or limit.context or None,
        "max_output_tokens": limit.output or None,
        **{
            key: None if price is None else float(price.scaleb(-6))
            for key, price in zip(PRICE_KEYS, prices, strict=True)
        },
        "supports_function_calling": capabilities.toolcall,
        "supports_parallel_function_calling": capabilities.toolcall,
        "supports_tool_choice": capabilities.toolcall,
        "supports_response_schema": capabilities.structured_output or capabilities.toolcall,
        "supports_system_messages": model.type == "chat",
        "supports_reasoning": capabilities.reasoning,
        "supports_prompt_caching": prices[2] is not None,
        "supports_vision": capabilities.input.image,
        "supports_pdf_input": capabilities.input.pdf,
        "supports_audio_input": capabilities.input.audio,
        "supports_audio_output": capabilities.output.audio,
    }


def get_model_info(model: str, custom_llm_provider: str | None = None, **_options: Any) -> JsonDict:
    """Return the limits, prices in USD per token and `supports_*` flags of `model`.

    `custom_llm_provider` (default: from the name) is its provider. Raise `NotFoundError` if it is unknown.
    """
    check_argument_types({"model": model, "custom_llm_provider": custom_llm_provider})
    model_info = _registered_models.get(model, {})
    with suppress(BadRequestError):
        model_name = resolve_model_name(model, custom_llm_provider)
        catalog_model = _find_model(model_name)
        model_info = {
            **(_build_model_info(catalog_model) if catalog_model else {}),
            **(
                {"supported_openai_params": list(list_supported_parameters(model_name))}
                if catalog_model
                else {}
            ),
            **(_find_registered_model(model_name) or model_info),
        }
    if not model_info:
        raise NotFoundError(f"This model isn't mapped yet: {model!r}. Add it with register_model.", model)
    return model_info


class _ModelCostEntry(dict[str, Any]):
    """A value of `model_cost`. Setting a field registers it, as in `model_cost[name][key] = price`."""

    def __init__(self, model: str) -> None:
        super().__init__(get_model_info(model))
        self._model = model

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *mappings: Any, **fields: Any) -> None:
        changed_fields = dict(*mappings, **fields)
        model_cost[self._model] = changed_fields
        super().update(changed_fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _ModelCostTable(MutableMapping[str, JsonDict]):
    """`get_model_info` by model name. It reads the catalog on demand. Setting a key registers a model."""

    def __getitem__(self, model: str) -> JsonDict:
        try:
            return _ModelCostEntry(model)
        except NotFoundError:
            raise KeyError(model) from None

    def __setitem__(self, model: str, model_info: JsonDict) -> None:
        if not isinstance(model_info, Mapping):
            raise BadRequestError(f"`model_cost[{model!r}]` must be a dict, got {type(model_info).__name__}.")
        check_argument_types({"model": model, **model_info})
        _registered_models.setdefault(_get_registration_key(model), {}).update(model_info)

    def __delitem__(self, model: str) -> None:
        del _registered_models[_get_registration_key(model)]

    def __iter__(self) -> Iterator[str]:
        providers = unwrap(get_clients().get_client(LLM).list_all_providers())
        model_names = [
            format_model_name(provider_id, model_id)
            for provider_id, provider in providers.items()
            for model_id in provider.models
        ]
        return iter([name for name in dict.fromkeys([*model_names, *_registered_models]) if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        return True

    def copy(self) -> dict[str, JsonDict]:
        return dict(self.items())


def _get_registration_key(model: str) -> str:
    try:
        return resolve_model_name(model).qualified_name
    except BadRequestError:
        return model


model_cost: Final = _ModelCostTable()


def register_model(model_cost: Mapping[str, JsonDict]) -> None:
    """Add or override prices and limits. `model_cost` maps a model name to fields of `get_model_info`."""
    if not isinstance(model_cost, Mapping):
        raise BadRequestError(f"`model_cost` must be a dict by model name, got {type(model_cost).__name__}.")
    _ModelCostTable().update(model_cost)


def get_max_tokens(model: str) -> int | None:
    """Return the maximum output tokens of `model`. Raise `NotFoundError` for an unknown model."""
    model_info = get_model_info(model)
    return model_info.get("max_output_tokens") or model_info.get("max_tokens")


def get_llm_provider(
    model: str,
    custom_llm_provider: str | None = None,
    api_base: str | None = None,
    api_key: str | None = None,
) -> tuple[str, str, str | None, str | None]:
    """Return `(model, provider, api_key, api_base)`. Raise `BadRequestError` if `model` has no provider."""
    model_name = resolve_model_name(model, custom_llm_provider)
    return model_name.model, model_name.provider, api_key, api_base


def get_supported_openai_params(
    model: str, custom_llm_provider: str | None = None, request_type: str = "chat_completion"
) -> list[str] | None:
    """Return the OpenAI parameters that a call to `model` accepts, or `None` if it has no provider."""
    if request_type == "embeddings":
        return ["dimensions", "encoding_format", "user"]
    try:
        return list(list_supported_parameters(resolve_model_name(model, custom_llm_provider)))
    except BadRequestError:
        return None


def _create_capability_predicate(capability_key: str) -> Callable[..., bool]:
    def has_capability(model: str, custom_llm_provider: str | None = None) -> bool:
        """Return whether `model` has the capability. Return `False` for an unknown `model`."""
        try:
            return bool(get_model_info(model, custom_llm_provider).get(capability_key))
        except NotFoundError:
            return False

    return has_capability


supports_function_calling = _create_capability_predicate("supports_function_calling")
supports_parallel_function_calling = _create_capability_predicate("supports_parallel_function_calling")
supports_tool_choice = _create_capability_predicate("supports_tool_choice")
supports_response_schema = _create_capability_predicate("supports_response_schema")
supports_system_messages = _create_capability_predicate("supports_system_messages")
supports_reasoning = _create_capability_predicate("supports_reasoning")
supports_prompt_caching = _create_capability_predicate("supports_prompt_caching")
supports_vision = _create_capability_predicate("supports_vision")
supports_pdf_input = _create_capability_predicate("supports_pdf_input")
supports_audio_input = _create_capability_predicate("supports_audio_input")
supports_audio_output = _create_capability_predicate("supports_audio_output")
supports_web_search = _create_capability_predicate("supports_web_search")


def token_counter(
    model: str = "",
    *,
    text: str | list[str] | None = None,
    messages: list[Any] | None = None,
    tools: list[Any] | None = None,
    **_options: Any,
) -> int:
    """Estimate the token count of `text`, or of `messages` and `tools`, for `model`.

    The result is a slight overestimate. Raise `BadRequestError` for a malformed message, and `ValueError`
    unless exactly one of `text` and `messages` is set.
    """
    if (text is None) == (messages is None):
        raise ValueError(f"Pass either `text` or `messages`, got {'neither' if text is None else 'both'}.")
    check_argument_types({"model": model, "text": text})
    catalog_model = None
    with suppress(BadRequestError):
        catalog_model = _find_model(resolve_model_name(model))
    if text is not None:
        rates = get_token_rates(catalog_model)
        return ceil(
            rates.vocabulary.count_tokens(text if isinstance(text, str) else "".join(text)) * rates.scale
        )
    try:
        return estimate_tokens(parse_chat_request({"messages": messages, "tools": tools}), catalog_model)
    except ModelportError as error:
        raise convert_error(error, "", model) from error


def _convert_usage(usage: Any) -> TokenUsage:
    prompt_details = usage.get("prompt_tokens_details") or {}
    return TokenUsage(
        usage.get("prompt_tokens"),
        usage.get("completion_tokens"),
        (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"),
        prompt_details.get("cached_tokens") or usage.get("cache_read_input_tokens"),
        prompt_details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens"),
    )


def _get_custom_prices(
    model_name: ModelName, price_overrides: Mapping[str, Any], service_tier: str | None
) -> Cost | None:
    """Return the prices of `price_overrides` and `register_model`, or `None` if neither sets one.

    A key with the suffix of `service_tier`, such as `input_cost_per_token_flex`, overrides the plain key.
    """
    custom_prices = {
        key: source[source_key]
        for source in (_find_registered_model(model_name), price_overrides)
        for key in PRICE_KEYS
        for source_key in (key, f"{key}_{service_tier or 'standard'}")
        if source.get(source_key) is not None
    }
    if not custom_prices:
        return None
    catalog_model = _find_model(model_name)
    model_info = _build_model_info(catalog_model) if catalog_model else {}
    # The catalog's cache prices are unrelated to a call's own input price, which then applies to the cache.
    inherited_keys = PRICE_KEYS if price_overrides.get(PRICE_KEYS[0]) is None else PRICE_KEYS[:2]
    prices_per_token = [
        custom_prices.get(key, model_info.get(key) if key in inherited_keys else None) for key in PRICE_KEYS
    ]
    prices_per_million = [
        None if price is None else Decimal(str(price)).scaleb(6) for price in prices_per_token
    ]
    return Cost(
        prices_per_million[0] or Decimal(0),
        prices_per_million[1] or Decimal(0),
        CacheCost(prices_per_million[2], prices_per_million[3]),
    )


def compute_custom_cost(
    model_name: ModelName, usage: Any, price_overrides: Mapping[str, Any], service_tier: str | None
) -> float | None:
    """Return the cost of `usage` in USD at custom prices, or `None` if no custom price is set."""
    prices = _get_custom_prices(model_name, price_overrides, service_tier)
    return None if prices is None else float(compute_cost(_convert_usage(usage), prices) or 0)


def _parse_non_standard_tier(service_tier: str | None) -> str | None:
    check_argument_types({"service_tier": service_tier})
    parsed_tier = parse_service_tier(service_tier)
    return None if parsed_tier == "standard" else parsed_tier


def _compute_catalog_cost(model_name: ModelName, usage: TokenUsage) -> Decimal | None:
    """Return the cost of `usage` at the catalog's prices for `usage.service_tier`, or `None` if unknown."""
    models = _get_provider_models(model_name)
    if (model := models.get(ModelID(model_name.model_id))) is None:
        return None
    return (
        compute_response_cost(usage, model, models) if usage.service_tier else compute_cost(usage, model.cost)
    )


def cost_per_token(
    model: str = "",
    prompt_tokens: int = 0,
    completion_tokens: int = 0,
    *,
    custom_llm_provider: str | None = None,
    custom_cost_per_token: Mapping[str, float] | None = None,
    usage_object: Any = None,
    service_tier: str | None = None,
    **token_counts: Any,
) -> tuple[float, float]:
    """Return the input cost and the output cost in USD of the token counts, or of `usage_object`.

    `custom_cost_per_token` overrides the prices of `model`. `service_tier`, such as `flex` or `priority`,
    selects that tier's prices (default: the standard tier). Raise `NotFoundError` if there is no price.
    """
    token_counts |= {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    check_argument_types(
        {
            **token_counts,
            "model": model,
            "custom_llm_provider": custom_llm_provider,
            "custom_cost_per_token": custom_cost_per_token,
            "usage_object": usage_object,
        }
    )
    check_argument_types(custom_cost_per_token or {})
    try:
        model_name = resolve_model_name(model, custom_llm_provider)
    except BadRequestError:
        model_name = ModelName("", model, "", model)
    service_tier = _parse_non_standard_tier(service_tier)
    custom_prices = _get_custom_prices(model_name, custom_cost_per_token or {}, service_tier)
    total_usage = evolve(_convert_usage(usage_object or token_counts), service_tier=service_tier)
    total_cost, input_cost = [
        compute_cost(usage, custom_prices) if custom_prices else _compute_catalog_cost(model_name, usage)
        for usage in (total_usage, evolve(total_usage, output=0, reasoning=0))
    ]
    if total_cost is None or input_cost is None:
        tier_suffix = f" for {service_tier=}" if service_tier else ""
        raise NotFoundError(
            f"This model isn't mapped yet: {model!r} has no price{tier_suffix}. Use register_model.", model
        )
    return float(input_cost), float(total_cost - input_cost)


def completion_cost(
    completion_response: Any = None,
    model: str | None = None,
    prompt: str = "",
    messages: list[Any] | None = None,
    completion: str = "",
    *,
    custom_llm_provider: str | None = None,
    custom_cost_per_token: Mapping[str, float] | None = None,
    service_tier: str | None = None,
    **_options: Any,
) -> float:
    """Return the cost of a call in USD.

    Args:
        completion_response: A response or its dict. Without it, the token counts are estimated from
            `prompt` or `messages`, and `completion`.
        model: The model whose prices apply if the response has no cost. Default: the response's.
        prompt: The input text. Default: empty.
        messages: The input messages. Default: none.
        completion: The output text. Default: empty.
        custom_llm_provider: The provider of `model`. Default: from the name.
        custom_cost_per_token: `input_cost_per_token` and `output_cost_per_token`, in USD. Default: none.
        service_tier: The tier whose prices apply, such as `flex` or `priority`. Default: the response's.

    Raises:
        NotFoundError: The model has no price for the service tier.
    """
    check_argument_types(
        {"completion_response": completion_response, "prompt": prompt, "completion": completion}
    )
    service_tier = _parse_non_standard_tier(service_tier)
    if completion_response is None:
        input_token_count = token_counter(
            model or "", text=None if messages else prompt, messages=messages or None
        )
        usage = {
            "prompt_tokens": input_token_count,
            "completion_tokens": token_counter(model or "", text=completion),
        }
    else:
        hidden_params = getattr(completion_response, "_hidden_params", {})
        usage = completion_response.get("usage") or {}
        cost = hidden_params.get("response_cost", usage.get("cost"))
        if cost is not None and custom_cost_per_token is None and service_tier is None:
            return float(cost)
        service_tier = service_tier or completion_response.get("service_tier")
        model = model or hidden_params.get("litellm_model_name") or completion_response.get("model")
    return sum(
        cost_per_token(
            model or "",
            custom_llm_provider=custom_llm_provider,
            custom_cost_per_token=custom_cost_per_token,
            usage_object=usage,
            service_tier=service_tier,
        )
    )
