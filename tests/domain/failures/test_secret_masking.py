import pytest

from modelport.domain.http import mask_headers, mask_secrets, mask_url


@pytest.mark.parametrize(
    ("text", "secrets", "expected_text"),
    [
        ("key a/b+c=12345, or a%2Fb%2Bc%3D12345", ["a/b+c=12345"], "key ***, or ***"),
        ("long-secret-longer", ["long-secret", "long-secret-longer"], "***"),
        ("bad key sk-1234 in task-12345", ["sk-1234"], "bad key *** in task-12345"),
        ("k tokens for ollama", ["k", "", "ollama"], "k tokens for ollama"),
        ("upstream key sk-proj-" + "Ab1" * 10, [], "upstream key ***"),
        ("sent Bearer " + "x" * 30, [], "sent Bearer ***"),
    ],
)
def test_mask_secrets_redacts_only_secrets(text, secrets, expected_text):
    assert mask_secrets(text, secrets) == expected_text


def test_mask_headers_redacts_credentials_but_not_token_counts():
    secret_names = [
        "Authorization",
        "x-api-key",
        "api-key",
        "x-goog-api-key",
        "x-amz-security-token",
        "cookie",
    ]
    public_headers = {"x-ratelimit-remaining-tokens": "5", "content-type": "text/plain"}
    assert mask_headers({**dict.fromkeys(secret_names, "s"), **public_headers}) == {
        **dict.fromkeys(secret_names, "***"),
        **public_headers,
    }


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("http://me:p@ss@127.0.0.1/v1?key=s&alt=sse", "http://***@127.0.0.1/v1?key=***&alt=sse"),
        (
            "http://127.0.0.1/m@1?api-version=1&accessToken=s",
            "http://127.0.0.1/m@1?api-version=1&accessToken=***",
        ),
        ("http://me:pa/ss@127.0.0.1:9/v1", "http://***@127.0.0.1:9/v1"),
        ("http://me:pa?s@s@127.0.0.1/v1?key=s", "http://***@127.0.0.1/v1?key=***"),
        ("http://me:pass@127.0.0.1/m@1", "http://***@127.0.0.1/m@1"),
        ("http://127.0.0.1:9/m@1", "http://127.0.0.1:9/m@1"),
        ("http://me:123/ss@127.0.0.1:9/v1", "http://***@127.0.0.1:9/v1"),
        ("http://first.last:123?ss@gateway/v1", "http://***@gateway/v1"),
        ("http://me:/ss@gateway.test/v1", "http://***@gateway.test/v1"),
        ("http://gateway.test:9/m@1", "http://gateway.test:9/m@1"),
        ("http://gateway.test:9/run/@cf/m", "http://gateway.test:9/run/@cf/m"),
        ("http://localhost:9/m@default", "http://localhost:9/m@default"),
        ("http://[::1]:9/m@1", "http://[::1]:9/m@1"),
        ("http://[broken", "http://[broken"),
    ],
)
def test_mask_url_redacts_credentials(url, expected_url):
    assert mask_url(url) == expected_url
