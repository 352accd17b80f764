"""Token counts in one convention for every provider, and their cost."""

from collections.abc import Iterable, Mapping
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any, Final

from attrs import asdict, field, frozen

from .record import Record
lazy from .model import Cost


def _to_token_count(value: float | None) -> int:
    return int(value) if value is not None and 0 < value < float("inf") else 0


def _drop_zero_counts(counts: Mapping[str, int]) -> Mapping[str, int]:
    return {kind: count for kind, count in counts.items() if count > 0} if counts else {}


def _convert_iterations(values: Iterable[Any]) -> tuple[Any, ...]:
    return (
        tuple([value if isinstance(value, Usage) else Usage(**value) for value in values]) if values else ()
    )


@frozen(eq=False, repr=False)
class Usage(Record):
    """Token counts, each 0 by default. `+` sums two records.

    `input` includes `cache_read` and `cache_write`. `output` includes `reasoning`. Equality compares these
    five counts only.

    `details` (default empty) counts the items that have their own price: tokens within the counts above
    (`cache_write_1h`, uncached `input_audio`, `cache_read_audio`, `output_audio`, `output_image`), and uses
    of provider-executed tools (`web_search`, `code_execution` and others).

    The other fields describe one response, default to `None` or empty, and are dropped by `+`.
    `service_tier` and `region` are those that the provider reported. `iterations` splits the counts if the
    provider ran a compaction or a sub-model, which an iteration's `model` names. `context` is then the
    final context size in tokens.
    The tokens of a sub-model are in `iterations` only, not in the five counts.
    """

    input: int = field(default=0, converter=_to_token_count)
    output: int = field(default=0, converter=_to_token_count)
    reasoning: int = field(default=0, converter=_to_token_count)
    cache_read: int = field(default=0, converter=_to_token_count)
    cache_write: int = field(default=0, converter=_to_token_count)
    details: Mapping[str, int] = field(
        factory=dict, converter=_drop_zero_counts, kw_only=True, eq=False, repr=False
    )
    service_tier: str | None = field(default=None, kw_only=True, eq=False, repr=False)
    region: str | None = field(default=None, kw_only=True, eq=False, repr=False)
    model: str | None = field(default=None, kw_only=True, eq=False, repr=False)
    context: int | None = field(default=None, kw_only=True, eq=False, repr=False)
    iterations: tuple[Usage, ...] = field(
        default=(), converter=_convert_iterations, kw_only=True, eq=False, repr=False
    )

    def __add__(self, other: Usage) -> Usage:
        details = {kind: count + self.details.get(kind, 0) for kind, count in other.details.items()}
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.reasoning + other.reasoning,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            details={**self.details, **details},
        )


def build_usage_record(usage: Usage) -> dict[str, Any]:
    """Return the JSON form of `usage`: the five counts, and the other fields that are set."""
    record: dict[str, Any] = asdict(usage, filter=lambda field, value: bool(field.eq or value))
    return record


_STANDARD_TIER_NAMES: Final = frozenset({"default", "auto", "on_demand", "standard"})


def parse_service_tier(value: object) -> str | None:
    """Return the reported service tier `value` in lower case, with `standard` for each default tier name."""
    if not isinstance(value, str) or not value or value.lower().endswith("unspecified"):
        return None
    tier = value.lower().removeprefix("service_tier_").removeprefix("on_demand_")
    return "standard" if tier in _STANDARD_TIER_NAMES else tier


# The caller's decimal context may round or trap. Sums and products in this context are exact.
EXACT_DECIMAL_CONTEXT: Final = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, clamp=0, traps=[])


def compute_cost(usage: Usage, cost: Cost | None) -> Decimal | None:
    """Return the exact cost of `usage` in USD, or `None` if `cost` is `None`.

    The total prompt size selects the tier for all token types. Cached tokens with no price of their own
    are billed at the input price.
    """
    if cost is None:
        return None
    rates = select_rates(usage, cost)
    cache_read_price, cache_write_price = rates.cache.read, rates.cache.write
    uncached_tokens = max(usage.input - usage.cache_read - usage.cache_write, 0)
    total_cost = EXACT_DECIMAL_CONTEXT.fma(uncached_tokens, rates.input, _compute_output_cost(usage, rates))
    if usage.cache_read:
        total_cost = EXACT_DECIMAL_CONTEXT.fma(
            usage.cache_read, rates.input if cache_read_price is None else cache_read_price, total_cost
        )
    if usage.cache_write:
        total_cost = EXACT_DECIMAL_CONTEXT.fma(
            usage.cache_write, rates.input if cache_write_price is None else cache_write_price, total_cost
        )
    return normalize_cost(EXACT_DECIMAL_CONTEXT.scaleb(total_cost, -6))


def select_rates(usage: Usage, cost: Cost) -> Cost:
    """Return the member of `cost.tiers` for the prompt size, or `cost` itself."""
    rates = cost
    for threshold_tokens, tier in cost.tiers:
        if usage.input > threshold_tokens:
            rates = tier
    return rates


def normalize_cost(cost: Decimal) -> Decimal:
    """Remove the trailing zeros of the fraction of `cost`."""
    # Adding zero converts the exponent form that `normalize` returns, such as 3E+1, to 30.
    return EXACT_DECIMAL_CONTEXT.add(EXACT_DECIMAL_CONTEXT.normalize(cost), 0)


def add_costs(first_cost: Decimal | None, second_cost: Decimal | None) -> Decimal | None:
    """Return the exact sum, or `None` if either cost is `None`."""
    return (
        None
        if first_cost is None or second_cost is None
        else EXACT_DECIMAL_CONTEXT.add(first_cost, second_cost)
    )


def _compute_output_cost(usage: Usage, rates: Cost) -> Decimal:
    """Return the output token cost. If the reasoning price is missing or 0, the output price applies."""
    if not (usage.reasoning and rates.reasoning):
        return EXACT_DECIMAL_CONTEXT.multiply(usage.output, rates.output)
    reasoning_tokens = min(usage.reasoning, usage.output)
    return EXACT_DECIMAL_CONTEXT.fma(
        reasoning_tokens,
        rates.reasoning,
        EXACT_DECIMAL_CONTEXT.multiply(usage.output - reasoning_tokens, rates.output),
    )
