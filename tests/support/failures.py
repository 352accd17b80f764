"""Helpers that classify an error response with default arguments."""

import json

from modelport.domain.failures.classify import classify_error
from modelport.domain.model import Api, Model, Provider, Route

REQUEST_URL = "http://127.0.0.1:9/v1/chat/completions"
CURRENT_TIMESTAMP = 1_800_000_000.0  # Fri, 15 Jan 2027 08:00:00 GMT


def classify_response(status, body=b"", headers=None, *, provider="acme", url=REQUEST_URL, secrets=()):
    """Classify a response. `body` is bytes, text, or a value to encode as JSON."""
    if not isinstance(body, bytes):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
    route = Route(
        Model("m", provider, Api("m")),
        Provider(provider, provider, "env", ("ACME_API_KEY",)),
        "openai-chat",
        "openai-compatible",
        "http://127.0.0.1:9/v1",
        "m",
    )
    return classify_error(
        status, headers or {}, body, route=route, url=url, now=CURRENT_TIMESTAMP, secrets=secrets
    )


def make_error_body(message, **fields):
    """Return an error body in OpenAI's format."""
    return {"error": {"message": message, **fields}}


def get_classification(error):
    """Return `overflow`, `retry` or `final`."""
    return "overflow" if error.kind == "context_overflow" else "retry" if error.retryable else "final"
