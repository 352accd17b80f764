import pytest

from modelport.domain.errors import Aborted, APIError, InvalidRequest, Timeout
from modelport.domain.failures.retry import compute_retry_delay, should_fall_back
from tests.support.failures import classify_response, make_error_body


def compute_delay(error, attempt=1, retries=10, waited_s=0.0, jitter=0.0):
    return compute_retry_delay(error, attempt=attempt, retries=retries, waited_s=waited_s, jitter=jitter)


@pytest.mark.parametrize(
    ("headers", "body", "expected_delay_s"),
    [
        ({"retry-after-ms": "250", "retry-after": "9"}, "", 0.25),
        ({"retry-after-ms": "soon", "retry-after": "1.5"}, "", 1.5),
        ({"retry-after": "0"}, "", 0),
        ({"retry-after": "3, 3"}, "", 3),
        ({"retry-after": "Fri, 15 Jan 2027 08:00:07 GMT"}, "", 7),
        ({"retry-after": "Fri Jan 15 08:00:07 2027"}, "", 7),
        ({"retry-after": "Fri, 15 Jan 2027 09:00:04 GMT", "date": "Fri, 15 Jan 2027 09:00:00 GMT"}, "", 4),
        ({"retry-after": "Fri, 15 Jan 2021 08:00:00 GMT"}, "", None),
        ({"retry-after": "-5"}, "", None),
        ({"retry-after": "nan"}, "", None),
        ({"retry-after": "1e999"}, "", 1e12),
        ({}, make_error_body("No", details=[{"retryDelay": "26.5s"}]), 26.5),
        ({}, make_error_body("Please try again in 644ms."), 0.644),
        ({}, make_error_body("Please try again in 1m2.5s. More?"), 62.5),
        ({}, make_error_body("Please retry after 2 minutes"), 120),
        ({}, make_error_body("Try again in a few minutes"), None),
    ],
)
def test_retry_after_is_parsed_in_all_formats(headers, body, expected_delay_s):
    assert classify_response(429, body, headers).retry_after_s == pytest.approx(expected_delay_s)


def test_backoff_doubles_from_500_ms_to_the_maximum_delay():
    assert [compute_delay(classify_response(500), attempt) for attempt in range(1, 9)] == [
        0.5,
        1,
        2,
        4,
        8,
        16,
        30,
        30,
    ]
    assert compute_delay(classify_response(500), 2, jitter=0.5) == 1.125
    assert compute_delay(classify_response(500), 5000, retries=9000) == 30


def test_retry_after_is_used_unless_it_exceeds_the_total_wait_limit():
    error = classify_response(429, headers={"retry-after": "60"})
    assert [compute_delay(error, waited_s=waited_s) for waited_s in (0, 60, 61)] == [60, 60, None]
    assert compute_delay(error, jitter=0.5) == 60.125


def test_retries_stop_at_limit_and_404_is_retried_once():
    assert [compute_delay(classify_response(500), attempt, retries=2) for attempt in (2, 3)] == [1, None]
    assert [compute_delay(classify_response(404, provider="openai"), attempt) for attempt in (1, 2)] == [
        0.5,
        None,
    ]
    assert compute_delay(classify_response(400)) is None


def test_fallback_applies_only_to_eligible_errors():
    oversized_request_error = classify_response(
        413, make_error_body("Request too large: Limit 6000, Requested 7591")
    )
    eligible_errors = [
        *map(classify_response, (503, 429, 402, 413)),
        oversized_request_error,
        Timeout("Slow"),
        APIError("Refused"),
    ]
    ineligible_errors = [
        *map(classify_response, (400, 401, 404)),
        classify_response(404, provider="openai"),
        Aborted(),
        InvalidRequest("No"),
    ]
    assert [should_fall_back(error) for error in eligible_errors] == [True] * len(eligible_errors)
    assert [should_fall_back(error) for error in ineligible_errors] == [False] * len(ineligible_errors)
