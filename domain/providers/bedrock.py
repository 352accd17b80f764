"""Amazon Bedrock's regions, inference profiles and Signature Version 4."""

import hmac
import re
from collections.abc import Container, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from typing import Final
from urllib.parse import quote, urlsplit

from attrs import field, frozen

from ..errors import InitError

_PROFILE_PREFIXES: Final = ("us", "us-gov", "eu", "jp", "apac", "au", "ca", "in", "global")
PROFILE_PREFIX_PATTERN: Final = re.compile(rf"({'|'.join(_PROFILE_PREFIXES)})\.")
_PROFILE_MODEL_PATTERN: Final = "claude|nova-(micro|lite|pro|premier|2)"
# Each rule has a region pattern, a pattern of the ids that need a profile there, and the prefixes that keep a
# call in the region's geography, in order of preference. The first matching rule applies.
_PROFILE_RULES: Final = (
    ("us-gov-.*", "claude", ("us-gov",)),
    ("us-(?!gov).*", rf"{_PROFILE_MODEL_PATTERN}|deepseek\.r1|llama4|pixtral", ("us",)),
    ("eu-.*", f"{_PROFILE_MODEL_PATTERN}|llama3|pixtral", ("eu",)),
    ("ap-southeast-[24]", _PROFILE_MODEL_PATTERN, ("au", "apac")),
    ("ap-northeast-[13]", _PROFILE_MODEL_PATTERN, ("jp", "apac")),
    ("ap-south-[12]", _PROFILE_MODEL_PATTERN, ("in", "apac")),
    ("ap-.*", _PROFILE_MODEL_PATTERN, ("apac",)),
    ("ca-.*", _PROFILE_MODEL_PATTERN, ("ca",)),
    (".*", "claude", ()),
)


def resolve_profile_id(
    model_id: str, region: str, catalog_ids: Container[str], prefix: str | bool | None = None
) -> str:
    """Return the id under which `region` serves a model. `catalog_ids` contains the catalog's ids.

    A `prefix` overrides the rules, and `False` disables them. Raises `InitError` if every profile
    in `catalog_ids` is for another geography, because selecting one would change where the data is processed.
    """
    if prefix in (False, "") or model_id.startswith("arn:") or PROFILE_PREFIX_PATTERN.match(model_id):
        return model_id
    if isinstance(prefix, str):
        return f"{prefix.rstrip('.')}.{model_id}"
    for region_pattern, id_pattern, local_prefixes in _PROFILE_RULES:
        if re.fullmatch(region_pattern, region) and re.search(id_pattern, model_id):
            return _select_profile_id(model_id, region, catalog_ids, local_prefixes)
    return model_id


def _select_profile_id(
    model_id: str, region: str, catalog_ids: Container[str], local_prefixes: tuple[str, ...]
) -> str:
    listed_ids = [
        f"{prefix}.{model_id}" for prefix in _PROFILE_PREFIXES if f"{prefix}.{model_id}" in catalog_ids
    ]
    local_ids = [f"{prefix}.{model_id}" for prefix in local_prefixes]
    if not listed_ids:
        return local_ids[-1] if local_ids else model_id
    for profile_id in local_ids:
        if profile_id in listed_ids:
            return profile_id
    raise InitError(
        f"{model_id} requires an inference profile, but the catalog has none for the geography of {region}. "
        f"Use one of {', '.join(listed_ids)}, which may process data in other regions, or set the option "
        "`regionPrefix` to a prefix, or to false for none."
    )


def parse_arn_region(model_id: str) -> str | None:
    """Return the region of the ARN `model_id`, which no other region serves, or `None`."""
    match = re.match(r"arn:[\w-]+:[\w-]+:([\w-]+):", model_id)
    return match[1] if match else None


def build_default_url(region: str, *, is_mantle: bool, use_fips: bool = False) -> str:
    """Return the base URL, with a placeholder for the region."""
    if is_mantle:
        return "https://bedrock-mantle.${AWS_REGION}.api.aws/v1"
    # Source: botocore's endpoint rules for bedrock-runtime.
    service = "bedrock-runtime-fips" if use_fips else "bedrock-runtime"
    return f"https://{service}.${{AWS_REGION}}.amazonaws.com" + (".cn" if region.startswith("cn-") else "")


@frozen
class AwsKeys:
    """An AWS access key id and secret key, and the session token if they are temporary."""

    secret_key: str = field(repr=False)
    access_key: str = field(repr=False)
    session_token: str | None = field(default=None, repr=False)


def sign_request(
    keys: AwsKeys, *, method: str, url: str, body: bytes, region: str, service: str, now: float
) -> Mapping[str, str]:
    """Return the headers that sign a request.

    Only the host, the date and the session token are signed with the body, so a proxy or a transport may
    add or rewrite the other headers.
    """
    timestamp = datetime.fromtimestamp(now, UTC).strftime("%Y%m%dT%H%M%SZ")
    auth_headers = {"x-amz-date": timestamp}
    if keys.session_token:
        auth_headers["x-amz-security-token"] = keys.session_token
    url_parts = urlsplit(url)
    host = url_parts.netloc.lower().removesuffix(":443" if url_parts.scheme == "https" else ":80")
    signed_headers = {"host": host, **auth_headers}
    header_names = ";".join(signed_headers)
    query_pairs = sorted(pair.partition("=")[::2] for pair in url_parts.query.split("&") if pair)
    canonical_request = (
        method,
        # The path is already percent-encoded, and the standard requires encoding it twice.
        quote(url_parts.path or "/"),
        "&".join(f"{name}={value}" for name, value in query_pairs),
        "".join(f"{name}:{value}\n" for name, value in signed_headers.items()),
        header_names,
        sha256(body).hexdigest(),
    )
    scope = (timestamp[:8], region, service, "aws4_request")
    signing_key = f"AWS4{keys.secret_key}".encode()
    for component in scope:
        signing_key = hmac.digest(signing_key, component.encode(), "sha256")
    request_digest = sha256("\n".join(canonical_request).encode()).hexdigest()
    scope_path = "/".join(scope)
    signature = hmac.digest(
        signing_key, f"AWS4-HMAC-SHA256\n{timestamp}\n{scope_path}\n{request_digest}".encode(), "sha256"
    ).hex()
    auth_headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope_path}, "
        f"SignedHeaders={header_names}, Signature={signature}"
    )
    return auth_headers
