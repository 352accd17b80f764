"""A backoff that would exceed `timeout_s` is skipped, and the provider's error is returned."""

import attrs
import httpx
import pytest

import modelport as mp
from modelport.testing import FakeClock
from tests.support.calls import CALL_FUNCTIONS, make_custom_layer

pytestmark = pytest.mark.parametrize("call_client", CALL_FUNCTIONS)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("timeout_s", "expected_request_count"),
    [(5, 1), (10, 1), (15, 2), (25, 3), (None, 4)],
    ids=["first-exceeds", "first-equals", "second-exceeds", "third-exceeds", "no-deadline"],
)
def test_backoff_that_would_exceed_deadline_is_skipped(
    call_client, status, timeout_s, expected_request_count
):
    requests = []

    def reject_request(request):
        requests.append(request)
        return httpx.Response(status, headers={"retry-after": "10"}, json={"error": {"message": "Busy."}})

    clock = FakeClock()
    layer = attrs.evolve(make_custom_layer(transport=httpx.MockTransport(reject_request)), clock=clock)
    events, result = call_client(layer, mp.Request("Hello", retries=3, timeout_s=timeout_s))

    error = result.failure()
    assert (events, error.status, error.retry_after_s) == ([], status, 10)
    assert not isinstance(error, mp.Timeout)
    assert len(requests) == expected_request_count
    assert len(clock.sleeps) == expected_request_count - 1
    assert timeout_s is None or sum(clock.sleeps) < timeout_s
