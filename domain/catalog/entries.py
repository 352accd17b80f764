"""Catalog entries in the schema of models.dev. The config describes a model in the same schema."""

from decimal import Decimal
from functools import lru_cache
from math import inf
from typing import Any, Final

from msgspec import Struct

from ..ids import ProviderID
from ..jsonvalue import RedactedStruct
from ..model import OPENAI_COMPATIBLE_PACKAGE, CacheCost, Cost

# `None` means unset, so that one entry can be merged over another.


class ProviderEntry(Struct, frozen=True):
    """A provider without its models. `api` is empty if the package defines the URL."""

    id: ProviderID
    name: str = ""
    env: tuple[str, ...] = ()
    npm: str = OPENAI_COMPATIBLE_PACKAGE
    api: str = ""
    doc: str = ""
    # Whether the bundled snapshot lacks the provider. Its `env` is read only after the user names it.
    added_by_refresh: bool = False


class TierThreshold(Struct, frozen=True):
    """The prompt size at which a price tier starts."""

    size: int
    type: str = "context"


class PriceEntry(Struct, frozen=True):
    """USD per million tokens. `tier` is set on the members of `tiers`."""

    input: float | None = None
    output: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None
    reasoning: float | None = None
    tier: TierThreshold | None = None
    tiers: tuple[PriceEntry, ...] | None = None
    context_over_200k: PriceEntry | None = None
    input_audio: float | None = None
    output_audio: float | None = None


class LimitEntry(Struct, frozen=True):
    """A model's context window, input limit and output limit, in tokens."""

    context: int | None = None
    input: int | None = None
    output: int | None = None


class ModalitiesEntry(Struct, frozen=True):
    """The input and output modalities of a model."""

    input: tuple[str, ...] | None = None
    output: tuple[str, ...] | None = None


class ProviderOverride(RedactedStruct, frozen=True):
    """A model's overrides of its provider's settings. A mode sets `body` and `headers`."""

    npm: str | None = None
    api: str | None = None
    shape: str | None = None
    protocol: str | None = None
    body: dict[str, Any] | None = None
    headers: dict[str, str] | None = None


class ModeEntry(Struct, frozen=True):
    """An alternative configuration of a model, such as `fast`, with separate prices."""

    cost: PriceEntry | None = None
    provider: ProviderOverride | None = None


class ExperimentalEntry(Struct, frozen=True):
    """The `experimental` field of a models.dev entry, which contains the model's modes."""

    modes: dict[str, ModeEntry] | None = None


class ModelEntry(RedactedStruct, frozen=True):
    """A model's catalog entry. `id` is its wire id, and its key in the catalog is its id in modelport."""

    id: str | None = None
    name: str | None = None
    family: str | None = None
    type: str | None = None
    release_date: str | None = None
    status: str | None = None
    disable: bool | None = None
    attachment: bool | None = None
    reasoning: bool | None = None
    temperature: bool | None = None
    tool_call: bool | None = None
    structured_output: bool | None = None
    interleaved: bool | str | dict[str, str] | None = None
    reasoning_options: list[dict[str, Any]] | None = None
    modalities: ModalitiesEntry | None = None
    cost: PriceEntry | None = None
    limit: LimitEntry | None = None
    provider: ProviderOverride | None = None
    # Older catalogs have a boolean in this field.
    experimental: ExperimentalEntry | bool | None = None
    options: dict[str, Any] | None = None
    headers: dict[str, str] | None = None
    variants: dict[str, dict[str, Any]] | None = None
    # Overrides of `Dialect` fields. Only the config's value is read.
    dialect: dict[str, Any] | None = None


_LONG_CONTEXT_THRESHOLD_TOKENS: Final = 200_000


def build_cost(prices: PriceEntry | None) -> Cost | None:
    """Return the cost, or `None` if the input or output price is missing, to avoid an underestimate."""
    if prices is None:
        return None
    prices_by_threshold = {
        tier_prices.tier.size: tier_prices
        for tier_prices in prices.tiers or ()
        if tier_prices.tier and tier_prices.tier.type == "context"
    }
    # models.dev repeats a tier as `context_over_200k` even if it starts at 272,000, so `tiers` overrides it.
    if not prices_by_threshold and prices.context_over_200k:
        prices_by_threshold = {_LONG_CONTEXT_THRESHOLD_TOKENS: prices.context_over_200k}
    tiers = tuple(
        (threshold_tokens, cost)
        for threshold_tokens in sorted(prices_by_threshold)
        if (cost := _build_tier_cost(prices_by_threshold[threshold_tokens]))
    )
    return _build_tier_cost(prices, tiers)


def _build_tier_cost(prices: PriceEntry, tiers: tuple[tuple[int, Cost], ...] = ()) -> Cost | None:
    input_price, output_price = _parse_price(prices.input), _parse_price(prices.output)
    if input_price is None or output_price is None:
        return None
    cache = CacheCost(_parse_price(prices.cache_read), _parse_price(prices.cache_write))
    audio_prices = _parse_price(prices.input_audio), _parse_price(prices.output_audio)
    return Cost(input_price, output_price, cache, _parse_price(prices.reasoning), tiers, *audio_prices)


@lru_cache(maxsize=1024)
def _parse_price(price: float | None) -> Decimal | None:
    """Convert `price` to a `Decimal`. Routers write -1 for a price that depends on the selected model."""
    return Decimal(repr(price).removesuffix(".0")) if price is not None and 0 <= price < inf else None
