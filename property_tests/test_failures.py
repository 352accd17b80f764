from decimal import Decimal
from fractions import Fraction

from hypothesis import given, strategies as st

from modelport.domain.errors import APIError
from modelport.domain.failures.retry import MAX_TOTAL_WAIT_S, compute_retry_delay
from modelport.domain.model import Cost
from modelport.domain.usage import Usage, compute_cost
from tests.support.failures import classify_response, make_error_body

FIELD_NAME_STRATEGY = st.sampled_from(
    ["error", "message", "code", "type", "raw", "details", "loc", "msg", "retryDelay"]
)
JSON_VALUE_STRATEGY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(FIELD_NAME_STRATEGY, children, max_size=4)
    ),
    max_leaves=12,
)
HEADER_STRATEGY = st.dictionaries(st.sampled_from(["retry-after", "retry-after-ms", "date"]), st.text())
TOKEN_COUNT_STRATEGY = st.integers(0, 10**9)
PRICE_STRATEGY = st.decimals(0, 1000, places=9)


@given(st.integers(200, 599), JSON_VALUE_STRATEGY | st.binary(), HEADER_STRATEGY)
def test_any_response_returns_printable_error_with_status(status, body, headers):
    error = classify_response(status, body, headers)
    assert error.status == status
    assert str(error).encode().startswith(b"acme/m (")
    assert "\n" not in str(error)
    assert error.retry_after_s is None or 0 <= error.retry_after_s < float("inf")
    assert not (error.retryable and error.kind == "context_overflow")


@given(st.text("abcXYZ019/+=-_", min_size=12), st.text(), st.text())
def test_echoed_secret_is_always_redacted(secret, prefix, suffix):
    error = classify_response(401, make_error_body(prefix + secret + suffix), secrets=(secret,))
    assert secret not in f"{error!r} {error.body}"


@given(st.lists(st.tuples(st.none() | st.floats(0, 1e6), st.floats(0, 1, exclude_max=True)), max_size=30))
def test_delays_respect_retry_after_and_total_cap(retry_inputs):
    total_wait_s = 0.0
    for attempt, (retry_after_s, jitter) in enumerate(retry_inputs, 1):
        error = APIError("No", 429, retryable=True, retry_after_s=retry_after_s)
        delay_s = compute_retry_delay(
            error, attempt=attempt, retries=99, waited_s=total_wait_s, jitter=jitter
        )
        if delay_s is None:
            break
        assert delay_s >= (retry_after_s or 0)
        total_wait_s += delay_s
    assert total_wait_s <= MAX_TOTAL_WAIT_S + 1e-9


@given(TOKEN_COUNT_STRATEGY, TOKEN_COUNT_STRATEGY, TOKEN_COUNT_STRATEGY, PRICE_STRATEGY, PRICE_STRATEGY)
def test_computed_cost_has_no_rounding_error(
    uncached_tokens, cached_tokens, output_tokens, input_price, output_price
):
    total_cost = compute_cost(
        Usage(uncached_tokens + cached_tokens, output_tokens, cache_read=cached_tokens),
        Cost(input_price, output_price),
    )
    assert isinstance(total_cost, Decimal)
    assert Fraction(total_cost) * 10**6 == (uncached_tokens + cached_tokens) * Fraction(
        input_price
    ) + output_tokens * Fraction(output_price)
