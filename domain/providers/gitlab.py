"""GitLab Duo's instances, its direct-access exchange, and the routes through its gateway."""

import re
from collections.abc import Mapping
from typing import Final

from attrs import evolve

from ..auth.keys import is_valid_header_value
from ..auth.oauth import JSON_REQUEST_HEADERS, OAuthResponse, is_secure_url, parse_site_url
from ..auth.tokens import AccessToken, compute_refresh_time, parse_positive_number
from ..http import HttpRequest
from ..ids import ANTHROPIC_MESSAGES, OPENAI_CHAT, OPENAI_RESPONSES
from ..jsontext import as_object, as_text, encode_json
from ..jsonvalue import JsonObject
from ..model import Route

DEFAULT_INSTANCE_URL: Final = "https://gitlab.com"
AI_GATEWAY_URL: Final = "https://cloud.gitlab.com"

_MAX_TOKEN_LIFETIME_S: Final = 1800.0
_FEATURE_FLAGS: Final = dict.fromkeys(
    ("DuoAgentPlatformNext", "duo_agent_platform", "duo_agent_platform_agentic_chat"), True
)
# The gateway accepts these models only by their dated names.
_SNAPSHOT_DATE_BY_MODEL: Final = {
    "claude-opus-4-5": "20251101",
    "claude-sonnet-4-5": "20250929",
    "claude-haiku-4-5": "20251001",
    "gpt-5.1": "2025-11-13",
    "gpt-5.2": "2025-12-11",
    "gpt-5.4": "2026-03-05",
    "gpt-5.5": "2026-04-23",
    "gpt-5-mini": "2025-08-07",
}
_RESPONSES_MODEL_PATTERN: Final = r"codex|^gpt-(?:5\.[6-9]|[6-9])"
_EXPIRED_TOKEN_PATTERN: Final = (
    r"(?i)(?:expired|revoked|invalid)[ _](?:\w+ )?token\b|\btoken (?:\w+ ){0,2}(?:expired|revoked)"
)


def parse_instance_url(raw_url: str) -> str | None:
    """Return an instance's URL without its API path, or `None` if a token must not be sent there."""
    url = parse_site_url(raw_url)
    return url.removesuffix("/api/v4") if url and is_secure_url(url) else None


def get_stored_instance_url(login_entry: JsonObject) -> str:
    """Return the instance URL of `login_entry`, or an empty string."""
    return as_text(
        login_entry.get("enterpriseUrl") or as_object(login_entry.get("metadata")).get("instanceUrl")
    )


def build_gitlab_route(route: Route, gateway_url: str, headers: Mapping[str, str]) -> Route | None:
    """Return the route to the vendor's API behind the gateway, or `None` if the model has none."""
    model_name = route.wire_id.removeprefix("duo-chat-")
    if model_name.startswith("gpt-"):
        model_name = re.sub(r"^(gpt-\d)-(\d)(?!\d)", r"\1.\2", model_name)
        vendor, protocol = (
            "openai",
            OPENAI_RESPONSES if re.search(_RESPONSES_MODEL_PATTERN, model_name) else OPENAI_CHAT,
        )
    elif model_name.startswith("claude-") or (
        model_name != route.wire_id and re.match(r"[a-z]+-\d", model_name)
    ):
        model_name, vendor, protocol = (
            f"claude-{model_name.removeprefix('claude-')}",
            "anthropic",
            ANTHROPIC_MESSAGES,
        )
        headers = {"anthropic-beta": "context-1m-2025-08-07", **headers}
    else:
        return None
    return evolve(
        route,
        protocol=protocol,
        package=vendor,
        base_url=f"{gateway_url}/ai/v1/proxy/{vendor}/v1",
        wire_id=f"{model_name}-{_SNAPSHOT_DATE_BY_MODEL[model_name]}"
        if model_name in _SNAPSHOT_DATE_BY_MODEL
        else model_name,
        headers={**headers, **route.headers},
    )


def build_access_request(instance_url: str, feature_flags: JsonObject) -> HttpRequest:
    """Build the request for a gateway token from `instance_url`."""
    return HttpRequest(
        f"{instance_url}/api/v4/ai/third_party_agents/direct_access",
        {**JSON_REQUEST_HEADERS, "content-type": "application/json"},
        encode_json({"feature_flags": {**_FEATURE_FLAGS, **feature_flags}}),
    )


def parse_gateway_token(response: OAuthResponse, now: float) -> AccessToken | None:
    """Return the gateway's token with the headers that must accompany it, or `None`."""
    token = as_text(response.fields.get("token"))
    if response.status >= 300 or not is_valid_header_value(token):
        return None
    response_headers = {
        name.lower(): str(value) for name, value in as_object(response.fields.get("headers")).items()
    }
    headers = {
        name: value
        for name, value in response_headers.items()
        if name != "x-api-key" and is_valid_header_value(value)
    }
    remaining_s = (
        parse_positive_number((parse_positive_number(response.fields.get("expires_at")) or 0) - now)
        or _MAX_TOKEN_LIFETIME_S
    )
    expires_at = now + min(remaining_s, _MAX_TOKEN_LIFETIME_S)
    return AccessToken(
        token, (token, *response.secrets), compute_refresh_time(now, expires_at), expires_at, headers
    )


def is_expired_token_message(message: str) -> bool:
    """Return whether `message` reports an expired token, for which the gateway does not always send 401."""
    return re.search(_EXPIRED_TOKEN_PATTERN, message) is not None
