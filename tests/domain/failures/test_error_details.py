import json
import pickle

import pytest

from modelport.domain.errors import Aborted
from modelport.domain.failures.classify import get_rate_limit_headers, get_request_id, is_reasoning_rejection
from modelport.domain.failures.transient import MAX_ERROR_BYTES, is_rate_limit, is_spent_quota
from tests.support.failures import REQUEST_URL, classify_response, make_error_body

HTML_ERROR_PAGE = (
    "<!DOCTYPE html><html><head><title>Bad\n gateway &amp; more</title></head><body>...</body></html>"
)


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (make_error_body("Boom"), "Boom"),
        (b'\xef\xbb\xbf{"message": "Boom"}', "Boom"),
        (
            make_error_body("Provider returned error", metadata={"raw": json.dumps(make_error_body("Boom"))}),
            "Boom",
        ),
        (
            make_error_body("UpstreamError - b'" + json.dumps(make_error_body("Boom")) + "'"),
            "UpstreamError: Boom",
        ),
        ([make_error_body("Boom", errors=[{"message": "Boom"}])], "Boom"),
        ('data: {"error": "Boom"}\n\n', "Boom"),
        ({"error": {"code": "boom"}}, "boom"),
        ({"odd": 1}, '{"odd": 1}'),
        ("Two\r\nlines \x1b[31mred", "Two lines red"),
        (HTML_ERROR_PAGE, "Bad gateway & more"),
        (make_error_body(f"Upstream said: {HTML_ERROR_PAGE}"), "Upstream said: Bad gateway & more"),
        ("<html><body></body></html>", "Bad Gateway"),
        (b"", "Bad Gateway"),
        (b"\x1f\x8b\x08\x00\xff", "(5 bytes that are not text)"),
        (b'{"message": "half \\ud83d"}', "half \ufffd"),
    ],
)
def test_error_message_includes_model_and_provider_message(body, expected_message):
    assert str(classify_response(502, body)) == f"acme/m (HTTP 502): {expected_message}"


@pytest.mark.parametrize(
    ("status", "body", "hint"),
    [
        (401, "", "ACME_API_KEY"),
        (403, "", "may use this model"),
        (403, HTML_ERROR_PAGE, "proxy"),
        (404, "", "baseURL"),
    ],
)
def test_rejection_error_includes_hint_and_url(status, body, hint):
    message = str(classify_response(status, body))
    assert hint in message
    assert REQUEST_URL in message


def test_error_preserves_response_details():
    body = {**make_error_body("Slow", type="tokens", code="rate_limit_exceeded"), "request_id": "req_1"}
    error = pickle.loads(
        pickle.dumps(classify_response(429, body, {"retry-after": "3", "set-cookie": "a=b"}))
    )
    assert (error.code, error.request_id, error.retry_after_s) == ("rate_limit_exceeded", "req_1", 3)
    assert (json.loads(error.body), error.headers, error.url) == (body, {"retry-after": "3"}, REQUEST_URL)


def test_bedrock_error_code_is_read_from_header():
    error = classify_response(400, {"message": "No"}, {"x-amzn-errortype": "ThrottlingException:http://x/"})
    assert (error.code, error.retryable) == ("ThrottlingException", True)


def test_echoed_key_is_redacted():
    api_key = "abc/123+secret=="
    body = json.dumps(make_error_body(f"Bad key {api_key}", code=api_key)).replace("/", "\\/")
    error = classify_response(
        401, body, {"x-request-id": api_key}, url=f"{REQUEST_URL}?k={api_key}", secrets=(api_key,)
    )
    assert "Bad key ***" in str(error)
    assert "secret" not in f"{error} {error!r} {error.body} {error.headers} {error.url}"


@pytest.mark.parametrize(
    "repeated_text", ["[", '{"error":', "<title ", "1", "prompt ", " ", "sk-", "{'", "image ", "\\"]
)
def test_large_or_deeply_nested_body_is_truncated(repeated_text):
    error = classify_response(500, repeated_text * (2 * MAX_ERROR_BYTES // len(repeated_text)))
    assert error.retryable
    assert len(str(error)) < 2000
    assert len(error.body) <= MAX_ERROR_BYTES


def test_rate_limit_is_distinguished_from_exhausted_quota():
    errors = [
        classify_response(429),
        classify_response(200, make_error_body("No", type="rate_limit_error")),
        classify_response(429, make_error_body("No", code="insufficient_quota")),
        classify_response(429, headers={"retry-after": "86400"}),
        classify_response(500),
        Aborted(),
    ]
    assert [is_rate_limit(error) for error in errors] == [True, True, False, False, False, False]
    assert [is_spent_quota(error) for error in errors] == [False, False, True, True, False, False]


@pytest.mark.parametrize(
    ("status", "message", "expected"),
    [
        (400, "messages.1.content.0: Invalid `signature` in `thinking` block", True),
        (400, "The encrypted content for item rs_1 could not be verified.", True),
        (400, "Corrupted thought signature.", True),
        (400, "`thinking` or `redacted_thinking` blocks in the latest message cannot be modified.", True),
        (400, "Item 'rs_1' of type 'reasoning' was provided without its required following item.", True),
        (404, "Item with id 'rs_1' not found. Items are not persisted when `store` is set to false.", True),
        (400, "messages.1.content.0.thinking.signature: Field required", True),
        (
            400,
            "for 'role:assistant' the following must be satisfied: property 'reasoning' is unsupported",
            True,
        ),
        (400, "`web_search` tool use with id `srvtoolu_1` was found without a corresponding result", True),
        (500, "Upstream said: Invalid `signature` in `thinking` block", True),
        (503, "The signature service is down", False),
        (403, "The request signature we calculated does not match the signature you provided.", False),
        (400, "Invalid value for thinking.budget_tokens", False),
    ],
)
def test_reasoning_rejection_is_detected(status, message, expected):
    assert is_reasoning_rejection(classify_response(status, make_error_body(message))) is expected


def test_request_id_and_rate_limits_are_parsed_from_headers():
    rate_limit_headers = {"anthropic-ratelimit-tokens-remaining": "5", "x-ratelimit-reset-requests": "1s"}
    headers = {"request-id": "req_1", "server": "x", **rate_limit_headers}
    assert (get_request_id(headers), get_rate_limit_headers(headers)) == ("req_1", rate_limit_headers)
    assert (get_request_id({}), get_rate_limit_headers({})) == (None, {})
