from decimal import Decimal, Inexact, localcontext

from attrs import evolve

from modelport.domain.model import CacheCost, Cost
from modelport.domain.usage import Usage, add_costs, compute_cost

BASE_COST = Cost(Decimal(3), Decimal(15))
COST_WITH_CACHE = evolve(BASE_COST, cache=CacheCost(Decimal("0.3"), Decimal("3.75")))
SAMPLE_USAGE = Usage(input=1000, output=200, reasoning=50, cache_read=600, cache_write=100)


def test_each_token_is_priced_once():
    assert str(compute_cost(SAMPLE_USAGE, COST_WITH_CACHE)) == "0.004455"


def test_cost_is_none_without_price_and_zero_with_zero_price():
    assert compute_cost(SAMPLE_USAGE, None) is None
    assert str(compute_cost(SAMPLE_USAGE, Cost(Decimal(0), Decimal(0)))) == "0"


def test_integer_cost_is_formatted_without_exponent():
    assert str(compute_cost(Usage(output=2_000_000), BASE_COST)) == "30"


def test_cache_price_defaults_to_input_price_only_if_missing():
    assert compute_cost(SAMPLE_USAGE, BASE_COST) == Decimal("0.006")
    assert compute_cost(SAMPLE_USAGE, evolve(BASE_COST, cache=CacheCost(Decimal(0), Decimal(0)))) == Decimal(
        "0.0039"
    )


def test_total_prompt_size_selects_tier_for_all_tokens():
    cost = evolve(
        COST_WITH_CACHE, tiers=((200_000, Cost(Decimal(6), Decimal(30), CacheCost(Decimal("0.6")))),)
    )
    assert compute_cost(Usage(input=200_000), cost) == Decimal("0.6")
    assert compute_cost(Usage(input=205_000, output=100, cache_read=195_000), cost) == Decimal("0.18")


def test_reasoning_price_applies_unless_zero():
    usage = Usage(output=200, reasoning=50)
    assert compute_cost(usage, evolve(BASE_COST, reasoning=Decimal(3))) == Decimal("0.0024")
    assert compute_cost(usage, evolve(BASE_COST, reasoning=Decimal(0))) == Decimal("0.003")


def test_cost_is_independent_of_decimal_context():
    with localcontext(prec=2, traps=[Inexact]):
        assert add_costs(compute_cost(SAMPLE_USAGE, COST_WITH_CACHE), Decimal(1)) == Decimal("1.004455")
    assert add_costs(Decimal(1), None) is None
