"""The `usage` object of OpenAI's two protocols, with the cost that some hosts add to it."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Final

from ..jsontext import as_count, as_object, as_text
from ..jsonvalue import JsonObject
from ..usage import Usage, add_costs, parse_service_tier

_CACHE_READ_FIELD_NAMES: Final = (
    "cached_tokens",
    "num_cached_tokens",
    "prompt_cache_hit_tokens",
    "cache_read_input_tokens",
)
_CACHE_WRITE_FIELD_NAMES: Final = (
    "cache_write_tokens",
    "cache_creation_input_tokens",
    "cache_creation_tokens",
)
# The types of Responses output items, and of Groq's `executed_tools`, that have a fee.
_BILLED_TOOL_BY_ITEM_TYPE: Final = {
    "web_search_call": "web_search",
    "x_search_call": "x_search",
    "file_search_call": "file_search",
    "code_interpreter_call": "code_execution",
    "image_generation_call": "image_generation",
    "search": "web_search",
    "browser_search": "web_search",
    "browser.search": "web_search",
    "browser.open": "web_fetch",
    "visit": "web_fetch",
    "python": "code_execution",
}


def _iter_billed_tool_names(items: Iterable[JsonObject]) -> Iterator[str]:
    """Yield the name of each billed tool use. OpenAI does not bill a search item that only reads a page."""
    return (
        tool_name
        for item in items
        if (tool_name := _BILLED_TOOL_BY_ITEM_TYPE.get(as_text(item.get("type"))))
        and as_object(item.get("action")).get("type") not in ("open_page", "find", "find_in_page")
    )


def parse_usage(usage: JsonObject, service_tier: object = None, items: Iterable[JsonObject] = ()) -> Usage:
    """Parse the token counts, under the field names of either protocol, and the tool uses in `items`."""
    input_details = as_object(usage.get("input_tokens_details") or usage.get("prompt_tokens_details"))
    output_details = as_object(usage.get("output_tokens_details") or usage.get("completion_tokens_details"))
    input_tokens = as_count(usage.get("input_tokens") or usage.get("prompt_tokens"))
    output_tokens = as_count(usage.get("output_tokens") or usage.get("completion_tokens"))
    reasoning_tokens = as_count(output_details.get("reasoning_tokens") or usage.get("reasoning_tokens"))
    cache_read_tokens = _find_token_count(input_details, _CACHE_READ_FIELD_NAMES) or _find_token_count(
        usage, _CACHE_READ_FIELD_NAMES
    )
    cache_write_tokens = _find_token_count(input_details, _CACHE_WRITE_FIELD_NAMES) or _find_token_count(
        usage, _CACHE_WRITE_FIELD_NAMES
    )
    # A Claude proxy may report an input count that excludes cached tokens.
    if max(cache_read_tokens, cache_write_tokens) > input_tokens:
        input_tokens += cache_read_tokens + cache_write_tokens
    # xAI excludes reasoning from the output count, and Gemini's Chat endpoint includes it only in the total.
    unattributed_tokens = as_count(usage.get("total_tokens")) - input_tokens - output_tokens
    if (
        not reasoning_tokens
        and input_tokens
        and unattributed_tokens > 0
        and unattributed_tokens != cache_read_tokens + cache_write_tokens
    ):
        reasoning_tokens = unattributed_tokens
    if reasoning_tokens > output_tokens or unattributed_tokens == reasoning_tokens:
        output_tokens += reasoning_tokens
    details = (
        _parse_token_details(input_details, output_details)
        if any(input_details.values()) or any(output_details.values())
        else {}
    )
    for tool_name in _iter_billed_tool_names(items) if items else ():
        details[tool_name] = details.get(tool_name, 0) + 1
    tier = parse_service_tier(service_tier or usage.get("service_tier"))
    return Usage(
        input_tokens,
        output_tokens,
        reasoning_tokens,
        cache_read_tokens,
        cache_write_tokens,
        details=details,
        service_tier=tier,
    )


def _parse_token_details(input_details: JsonObject, output_details: JsonObject) -> dict[str, int]:
    """Return the separately priced token counts in `input_details` and `output_details`."""
    cached_audio_tokens = as_count(as_object(input_details.get("cached_tokens_details")).get("audio_tokens"))
    return {
        "cache_write_1h": as_count(
            as_object(input_details.get("cache_creation_token_details")).get("ephemeral_1h_input_tokens")
        ),
        "input_audio": as_count(input_details.get("audio_tokens")) - cached_audio_tokens,
        "cache_read_audio": cached_audio_tokens,
        "output_audio": as_count(output_details.get("audio_tokens")),
    }


def parse_reported_cost(usage: JsonObject, copilot_usage: object = None) -> Decimal | None:
    """Return the cost that the provider reports, in USD, or `None`."""
    if copilot_usage is None and "cost" not in usage and "cost_in_usd_ticks" not in usage:
        return None
    if (cost := _parse_cost(as_object(copilot_usage).get("total_nano_aiu"), -11)) is not None:
        return cost
    if (cost := _parse_cost(usage.get("cost_in_usd_ticks"), -10)) is not None:
        return cost
    cost_field = usage.get("cost")
    cost = _parse_cost(cost_field.get("total_cost") if isinstance(cost_field, dict) else cost_field)
    # With the caller's own upstream key, OpenRouter's `cost` is only its fee.
    upstream_cost = _parse_cost(as_object(usage.get("cost_details")).get("upstream_inference_cost"))
    if cost is not None and upstream_cost is not None and usage.get("is_byok") is True:
        return add_costs(cost, upstream_cost)
    return cost


def _find_token_count(counts: JsonObject, field_names: tuple[str, ...]) -> int:
    for name in field_names:
        if name in counts and (count := as_count(counts[name])):
            return count
    return 0


def _parse_cost(value: object, decimal_exponent: int = 0) -> Decimal | None:
    """Return `value * 10**decimal_exponent` from its digits, so that no decimal context rounds it."""
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < 2**63:
        return None
    digits, _, exponent = repr(value).partition("e")
    return Decimal(f"{digits}e{int(exponent or 0) + decimal_exponent}")
