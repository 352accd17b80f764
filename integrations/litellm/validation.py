"""Type checks of the LiteLLM arguments that this package reads before modelport validates a request."""

import math
import re
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, Final, NamedTuple

from .exceptions import BadRequestError
from .types.utils import Record

PRICE_KEYS: Final = (
    *("input_cost_per_token", "output_cost_per_token"),
    *("cache_read_input_token_cost", "cache_creation_input_token_cost"),
)
_NON_NEGATIVE_NUMBER_PATTERN: Final = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class _TypeRule(NamedTuple):
    expected_description: str
    is_valid: Callable[[Any], bool]


def _is_list_of(value: object, item_type: Any) -> bool:
    return isinstance(value, list | tuple | set) and all(isinstance(item, item_type) for item in value)


def _is_price(value: object) -> bool:
    return _NON_NEGATIVE_NUMBER_PATTERN.fullmatch(str(value)) is not None


def _is_timeout(value: object) -> bool:
    timeout_s = getattr(value, "read", value)
    return timeout_s in (None, math.inf) or _NON_NEGATIVE_NUMBER_PATTERN.fullmatch(str(timeout_s)) is not None


_TYPE_RULE_BY_NAME: Final[Mapping[str, _TypeRule]] = {
    **dict.fromkeys(
        (
            *("model", "custom_llm_provider", "api_key", "service_tier", "vertex_location"),
            *("aws_region_name", "aws_profile_name", "aws_access_key_id", "aws_secret_access_key"),
            "aws_session_token",
        ),
        _TypeRule("a string", lambda value: isinstance(value, str)),
    ),
    "vertex_project": _TypeRule("a project id or number", lambda value: isinstance(value, str | int)),
    **dict.fromkeys(
        (
            *("headers", "extra_headers", "extra_body", "stream_options", "context_window_fallback_dict"),
            "custom_cost_per_token",
        ),
        _TypeRule("a dict", lambda value: isinstance(value, Mapping)),
    ),
    **dict.fromkeys(
        ("additional_drop_params", "allowed_openai_params"),
        _TypeRule("a list of strings", lambda value: _is_list_of(value, str)),
    ),
    **dict.fromkeys(
        ("text", "prompt", "completion"),
        _TypeRule(
            "a string or a list of strings", lambda value: isinstance(value, str) or _is_list_of(value, str)
        ),
    ),
    "fallbacks": _TypeRule(
        "a list of model names or dicts",
        lambda value: isinstance(value, str | Mapping) or _is_list_of(value, str | Mapping),
    ),
    "mock_tool_calls": _TypeRule("a list of dicts", lambda value: _is_list_of(value, Mapping | Record)),
    **dict.fromkeys(
        ("timeout", "request_timeout", "stream_timeout"),
        _TypeRule("a non-negative number of seconds or an httpx.Timeout", _is_timeout),
    ),
    **dict.fromkeys(
        [key + suffix for key in PRICE_KEYS for suffix in ("", "_flex", "_priority")],
        _TypeRule("a non-negative number of USD per token", _is_price),
    ),
    **dict.fromkeys(
        ("prompt_tokens", "completion_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
        _TypeRule("a number of tokens", lambda value: isinstance(value, Number)),
    ),
    **dict.fromkeys(
        ("usage_object", "completion_response"),
        _TypeRule("a dict or one of LiteLLM's response types", lambda value: hasattr(value, "get")),
    ),
}


def check_argument_types(arguments: Mapping[str, Any]) -> None:
    """Raise `BadRequestError` for the first invalid entry of `arguments`. `None` is always valid.

    Unless the value is a negative number, the message includes only its type, because it can be a secret.
    """
    for name, value in arguments.items():
        if value is not None and (rule := _TYPE_RULE_BY_NAME.get(name)) and not rule.is_valid(value):
            actual_description = value if type(value) in (int, float) and value < 0 else type(value).__name__
            raise BadRequestError(f"`{name}` must be {rule.expected_description}, got {actual_description}.")
