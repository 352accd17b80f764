"""The cost of one response: its service tier, sub-model iterations, special tokens and tool fees.

The tables contain the prices that the catalog lacks. Their source is LiteLLM's price table,
under the key that each comment names, unless the comment names another source.
"""

import re
from collections.abc import Mapping
from decimal import Decimal, localcontext
from typing import Final

from attrs import evolve

from .ids import ModelID
from .model import Cost, Model
from .usage import EXACT_DECIMAL_CONTEXT, Usage, compute_cost, normalize_cost, select_rates

# An entry is a prefix pattern for `provider/wire id`, and its prices. The first match with a price applies.
type PriceTable = tuple[tuple[str, Mapping[str, str]], ...]

_GOOGLE_PROVIDER_PATTERN: Final = r"google(-vertex)?/"
_CLAUDE_MODEL_PATTERN: Final = r".*claude"

# Multiples of the standard price: `input_cost_per_token_priority` and `input_cost_per_token_flex`.
_TIER_PRICE_FACTORS: Final[PriceTable] = (
    (_GOOGLE_PROVIDER_PATTERN + "gemini", {"priority": "1.8", "flex": "0.5"}),
    ("amazon-bedrock/", {"priority": "1.75", "flex": "0.5"}),
    ("openai/", {"flex": "0.5"}),
    # https://console.groq.com/docs/flex-processing
    ("groq/", {"flex": "1"}),
)
# USD per use: `search_context_cost_per_query`. File search is LiteLLM's constant
# `OPENAI_FILE_SEARCH_COST_PER_1K_CALLS`. Anthropic's documentation of web fetch states that it has no fee.
# Code execution is billed by container time, which no response reports, so it has no price.
_TOOL_FEES: Final[PriceTable] = (
    (_CLAUDE_MODEL_PATTERN, {"web_search": "0.01", "web_fetch": "0"}),
    (r"amazon-bedrock/.*amazon\.nova", {"web_search": "0.03"}),
    (r"azure/", {"web_search": "0.014"}),
    (r"openai/gpt-4", {"web_search": "0.025"}),
    (r"openai/", {"web_search": "0.01", "file_search": "0.0025"}),
    (_GOOGLE_PROVIDER_PATTERN + r"gemini-2", {"web_search": "0.035"}),
    (_GOOGLE_PROVIDER_PATTERN + r"gemini-3", {"web_search": "0.014"}),
    (r"groq/openai/gpt-oss", {"web_search": "0.005"}),
)
# These bill one search per grounded prompt, whatever the number of queries: `web_search_billing_unit`.
_PER_PROMPT_SEARCH_PATTERN: Final = _GOOGLE_PROVIDER_PATTERN + "gemini-2"
# These Chat models bill a search on every request, and do not report it.
_IMPLICIT_SEARCH_PATTERN: Final = r"openai/.*-search-(preview|api)"
# USD per million text tokens of image models, whose catalog price is for images: `output_cost_per_token`.
_IMAGE_MODEL_TEXT_PRICES: Final[PriceTable] = (
    (_GOOGLE_PROVIDER_PATTERN + r"gemini-3-pro-image", {"output": "12"}),
    (_GOOGLE_PROVIDER_PATTERN + r"gemini-3\.1-flash-image", {"output": "3"}),
    (_GOOGLE_PROVIDER_PATTERN + r"gemini-3\.1-flash-lite-image", {"output": "1.5"}),
    (_GOOGLE_PROVIDER_PATTERN + r"gemini-2\.5-flash-image", {"output": "2.5"}),
)
# `inference_geo`: https://docs.aws.amazon.com/claude-platform/latest/userguide/data-residency.html
_REGION_PRICE_FACTORS: Final[PriceTable] = ((_CLAUDE_MODEL_PATTERN, {"us": "1.1"}),)
_TOKEN_DETAIL_KEYS: Final = frozenset(
    {"cache_write_1h", "input_audio", "cache_read_audio", "output_audio", "output_image"}
)


def compute_response_cost(usage: Usage, model: Model, models: Mapping[ModelID, Model]) -> Decimal | None:
    """Return the cost of one response in USD, or `None` if a billed item has no known price.

    `models` are the models of the same provider, which have the prices of modes and of sub-models.
    """
    # A mode has the price of its own tier, so any reported tier may differ from it.
    is_default_tier = usage.service_tier is None or (
        usage.service_tier == "standard" and model.id == model.api.id
    )
    if is_default_tier and not (
        usage.details or usage.iterations or usage.region or "-search-" in model.api.id
    ):
        return compute_cost(usage, model.cost)
    total_cost = Decimal(0)
    with localcontext(EXACT_DECIMAL_CONTEXT):
        for iteration in usage.iterations or (usage,):
            is_primary_model = iteration.model in (None, model.api.id)
            billed_model = model if is_primary_model else models.get(ModelID(iteration.model or ""))
            cost = _compute_iteration_cost(iteration, billed_model, models) if billed_model else None
            if cost is None:
                return None
            total_cost += cost
    return normalize_cost(total_cost)


def _compute_iteration_cost(usage: Usage, model: Model, models: Mapping[ModelID, Model]) -> Decimal | None:
    model_name = f"{model.provider_id}/{model.api.id}"
    prices, factor = _select_tier_prices(usage, model_name, model, models)
    if prices is None:
        return None
    token_cost, tool_fees = (
        _compute_token_cost(usage, model_name, prices),
        _compute_tool_fees(usage, model_name),
    )
    if token_cost is None or tool_fees is None:
        return None
    return (
        token_cost * factor * (_find_price(_REGION_PRICE_FACTORS, model_name, usage.region or "") or 1)
        + tool_fees
    )


def _select_tier_prices(
    usage: Usage, model_name: str, model: Model, models: Mapping[ModelID, Model]
) -> tuple[Cost | None, Decimal]:
    """Return the prices of the reported tier and their multiplier. The requested tier may differ."""
    tier, unit_factor = usage.service_tier, Decimal(1)
    options = model.options or {}
    requested_tier = options.get("serviceTier") or options.get("speed")
    is_mode = bool(requested_tier) and model.id != model.api.id
    if tier is None or (is_mode and tier == requested_tier):
        return model.cost, unit_factor
    base_model = models.get(ModelID(model.api.id), model) if is_mode else model
    if tier == "standard" or base_model.cost is None:
        return base_model.cost, unit_factor
    # The catalog names OpenAI's priority tier `fast`.
    for mode_name in (tier, "fast"):
        mode_model = models.get(ModelID(f"{model.api.id}-{mode_name}"))
        mode_options = (mode_model and mode_model.options) or {}
        if (
            mode_model
            and mode_model.cost
            and tier in (mode_options.get("serviceTier"), mode_options.get("speed"))
        ):
            # If the mode lacks the base model's long-context price, it would underprice a long prompt.
            has_applicable_price = (
                mode_model.cost.tiers or select_rates(usage, base_model.cost) is base_model.cost
            )
            if has_applicable_price and mode_model.cost != base_model.cost:
                return mode_model.cost, unit_factor
    factor = _find_price(_TIER_PRICE_FACTORS, model_name, tier)
    return (None, unit_factor) if factor is None else (base_model.cost, factor)


def _compute_token_cost(usage: Usage, model_name: str, prices: Cost) -> Decimal | None:
    """Compute the cost at text prices, then add the price difference for each special token type."""
    rates, details = select_rates(usage, prices), usage.details
    image_price = rates.output
    if "output_image" in details and (
        text_price := _find_price(_IMAGE_MODEL_TEXT_PRICES, model_name, "output")
    ):
        rates = evolve(rates, output=text_price)
    # Google lists an audio price only where it differs from the text price.
    is_gemini = "gemini" in model_name
    audio_input_price = rates.input_audio or prices.input_audio or (rates.input if is_gemini else None)
    audio_output_price = (
        rates.output_audio or prices.output_audio or (rates.output if "-tts" in model_name else None)
    )
    cache_read_price = rates.input if rates.cache.read is None else rates.cache.read
    cache_write_price = rates.input if rates.cache.write is None else rates.cache.write
    # Cached audio has the discount of cached text. An exact `Decimal` division might not terminate.
    discount = Decimal(f"{float(cache_read_price) / float(rates.input):.6f}") if rates.input else Decimal(1)
    special_prices = {
        # `cache_creation_input_token_cost_above_1hr`
        "cache_write_1h": (
            2 * rates.input if re.match(_CLAUDE_MODEL_PATTERN, model_name) else None,
            cache_write_price,
        ),
        "input_audio": (audio_input_price, rates.input),
        "cache_read_audio": (audio_input_price and audio_input_price * discount, cache_read_price),
        "output_audio": (audio_output_price, rates.output),
        "output_image": (image_price if is_gemini else None, rates.output),
    }
    total_cost = compute_cost(usage, evolve(rates, tiers=())) or Decimal(0)
    for kind, (price, text_rate) in special_prices.items():
        if kind in details:
            if price is None:
                return None
            total_cost += (details[kind] * (price - text_rate)).scaleb(-6)
    return total_cost


def _compute_tool_fees(usage: Usage, model_name: str) -> Decimal | None:
    use_counts = {
        kind: use_count for kind, use_count in usage.details.items() if kind not in _TOKEN_DETAIL_KEYS
    }
    if re.match(_IMPLICIT_SEARCH_PATTERN, model_name) or (
        "web_search" in use_counts and re.match(_PER_PROMPT_SEARCH_PATTERN, model_name)
    ):
        use_counts["web_search"] = 1
    total_cost = Decimal(0)
    for kind, use_count in use_counts.items():
        if (fee := _find_price(_TOOL_FEES, model_name, kind)) is None:
            return None
        total_cost += use_count * fee
    return total_cost


def _find_price(table: PriceTable, model_name: str, item_name: str) -> Decimal | None:
    return next(
        (
            Decimal(prices[item_name])
            for pattern, prices in table
            if item_name in prices and re.match(pattern, model_name)
        ),
        None,
    )
