import httpx
import pytest

import modelport as mp
from tests.support.calls import API_KEY, CALL_FUNCTIONS, ScriptedTransport, encode_sse, make_custom_layer
from tests.support.failures import make_error_body

TEXT_RESPONSE_BODY = encode_sse(
    {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}, "[DONE]"
)
pytestmark = pytest.mark.parametrize("call_client", CALL_FUNCTIONS)


def test_rate_limit_is_retried_after_delay(call_client):
    transport = ScriptedTransport(httpx.Response(429, headers={"retry-after-ms": "1"}), TEXT_RESPONSE_BODY)
    _, result = call_client(make_custom_layer(transport=transport))
    assert (mp.unwrap(result).text, len(transport.requests)) == ("Hi", 2)


def test_exhausted_quota_is_not_retried_and_key_is_redacted(call_client):
    transport = ScriptedTransport(
        httpx.Response(429, json=make_error_body(f"{API_KEY} has no credits", code="insufficient_quota"))
    )
    _, result = call_client(make_custom_layer(transport=transport))
    assert (str(result.failure()), len(transport.requests)) == ("custom/m (HTTP 429): *** has no credits", 1)


def test_in_stream_overflow_returns_context_overflow(call_client):
    _, result = call_client(
        make_custom_layer(
            transport=ScriptedTransport(
                encode_sse(make_error_body("Context size has been exceeded.", code=500))
            )
        )
    )
    assert (type(result.failure()), result.failure().status) == (mp.ContextOverflow, 200)
