"""Classification as overflow, retryable or permanent. Every label in these tables is model-labelled.

`reported.jsonl` contains messages from public issue reports, each with its URL. Some are truncated, and
where a report included only the message, the status and the enclosing JSON are inferred.
"""

import json
from pathlib import Path

import pytest

from tests.support.failures import classify_response, get_classification, make_error_body

TEST_DIRECTORY = Path(__file__).parent
REPORTED_ERROR_CASES = [
    json.loads(line) for line in (TEST_DIRECTORY / "reported.jsonl").read_text("utf-8").splitlines()
]
ERROR_MESSAGE_CASES = [
    line.split(" ", 2) for line in (TEST_DIRECTORY / "error_messages.txt").read_text("utf-8").splitlines()[1:]
]


@pytest.mark.parametrize("case", REPORTED_ERROR_CASES, ids=lambda case: case["source"])
def test_reported_error_bodies_are_classified(case):
    assert get_classification(classify_response(case["status"], case["body"])) == case["verdict"]


@pytest.mark.parametrize(("expected", "status", "message"), ERROR_MESSAGE_CASES)
def test_classification_is_independent_of_body_format(expected, status, message):
    gateway_body = make_error_body(
        "Provider returned error", metadata={"raw": json.dumps(make_error_body(message))}
    )
    bodies = [
        message,
        make_error_body(message),
        {"error": message},
        {"detail": message},
        [make_error_body(message)],
        gateway_body,
    ]
    assert [get_classification(classify_response(int(status), body)) for body in bodies] == [expected] * len(
        bodies
    )


@pytest.mark.parametrize(
    ("expected", "body"),
    [
        ("retry", {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
        ("final", {"type": "error", "error": {"type": "invalid_request_error", "message": "No."}}),
        ("final", {"type": "error", "error": {"type": "billing_error", "message": "No."}}),
        ("retry", {"type": "response.failed", "response": make_error_body("Oops", code="server_error")}),
        (
            "overflow",
            {"type": "response.failed", "response": make_error_body("No.", code="context_length_exceeded")},
        ),
        ("final", {"type": "error", "code": "insufficient_quota", "message": "No."}),
        ("final", {"type": "error", "code": "usage_not_included", "message": "No."}),
        ("final", {"type": "error", "code": "invalid_prompt", "message": "No."}),
        ("retry", {"choices": [{"delta": {"content": ""}}], **make_error_body("Gone", code=502)}),
        ("final", {"choices": [make_error_body("No.", code=403)]}),
        ("retry", make_error_body("Later", code=503, status="UNAVAILABLE")),
        ("retry", make_error_body("Too many tokens", type="throttlingException")),
        ("retry", make_error_body("Broke", type="modelStreamErrorException", originalStatusCode=424)),
        ("retry", {"internalServerException": {"message": "Broke"}}),
        ("final", make_error_body("No.", type="validationException")),
        ("overflow", make_error_body("Input is too long for requested model.", type="validationException")),
        ("retry", {"type": "message-end", "delta": {"finish_reason": "ERROR", "error": "Broke"}}),
        ("overflow", {"code": 400, "message": "No.", "type": "exceed_context_size_error"}),
        ("retry", "Broke"),
    ],
)
def test_in_stream_error_is_classified_by_its_code(expected, body):
    error = classify_response(200, body, {"x-should-retry": "false"})
    assert (get_classification(error), error.status) == (expected, 200)
    assert "{" not in str(error)


def test_echoed_user_text_does_not_affect_classification():
    text = "Why do I get 'prompt is too long' and 'rate limit'?"
    structured_body = {"detail": [{"loc": ["body", "messages", 0], "msg": "Field required", "input": text}]}
    stringified_body = make_error_body(f"1 validation error: {[{'msg': 'Field required', 'input': text}]}")
    assert [
        get_classification(classify_response(422, body)) for body in (structured_body, stringified_body)
    ] == [
        "final",
        "final",
    ]
    assert str(classify_response(422, structured_body)).endswith("body.messages.0: Field required")


@pytest.mark.parametrize(("window", "expected"), [("PerMinute", "retry"), ("PerDay", "final")])
def test_gemini_quota_id_determines_retryability(window, expected):
    quota_ids = ["GenerateContentInputTokensPerModelPerMinute", f"GenerateRequests{window}PerProjectPerModel"]
    details = [{"violations": [{"quotaId": quota_id} for quota_id in quota_ids]}, {"retryDelay": "26s"}]
    body = make_error_body("You exceeded your current quota.", status="RESOURCE_EXHAUSTED", details=details)
    assert get_classification(classify_response(429, body)) == expected


def test_retry_header_overrides_status_except_for_quota_and_overflow():
    retry_headers, no_retry_headers = {"x-should-retry": "true"}, {"x-should-retry": "false"}
    assert get_classification(classify_response(400, make_error_body("Odd"), retry_headers)) == "retry"
    assert get_classification(classify_response(500, make_error_body("Odd"), no_retry_headers)) == "final"
    assert (
        get_classification(
            classify_response(429, make_error_body("No.", code="insufficient_quota"), retry_headers)
        )
        == "final"
    )
    assert (
        get_classification(classify_response(500, make_error_body("prompt is too long"), retry_headers))
        == "overflow"
    )


def test_404_is_retryable_only_from_openai_and_without_a_resource_name():
    assert classify_response(404, provider="openai").retryable
    assert not classify_response(404).retryable
    assert not classify_response(
        404, make_error_body("The model `x` does not exist"), provider="openai"
    ).retryable
    assert not classify_response(
        404, make_error_body("Item with id 'rs_1' not found."), provider="openai"
    ).retryable


@pytest.mark.parametrize(("status", "expected"), [(400, "final"), (408, "retry"), (413, "overflow")])
def test_empty_body_is_classified_by_status(status, expected):
    assert get_classification(classify_response(status)) == expected
