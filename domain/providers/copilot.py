"""GitHub Copilot's hosts, routes, headers and model list."""

import re
from typing import Any, Final

from attrs import evolve, frozen
from msgspec import to_builtins

from ..auth.keys import is_valid_header_value
from ..auth.oauth import get_origin, is_secure_url, parse_site_url
from ..auth.tokens import parse_positive_number
from ..catalog.entries import ModelEntry
from ..catalog.index import Catalog
from ..http import HttpRequest
from ..ids import ANTHROPIC_MESSAGES, OPENAI_CHAT, OPENAI_RESPONSES, ModelID, ProviderID
from ..jsontext import as_count, as_list, as_object, as_objects, as_text
from ..jsonvalue import JsonDict, JsonObject
from ..messages import SystemMessage, UserMessage
from ..model import Route
from ..output import CORRECTION_MESSAGE_PREFIX
from ..request import Request
from ..version import USER_AGENT
from .urls import append_api_version

PUBLIC_API_URL: Final = "https://api.githubcopilot.com"
API_VERSION_HEADERS: Final = {"x-github-api-version": "2026-06-01"}
# Copilot rejects an exchanged token without this header.
EDITOR_HEADERS: Final = {"editor-version": USER_AGENT}

_GITHUB_URL: Final = "https://github.com"
# Quotes inside strings are escaped, so these match only JSON structure, never message text.
_IMAGE_MARKERS: Final[dict[str, bytes]] = {
    OPENAI_CHAT: b'"type":"image_url"',
    OPENAI_RESPONSES: b'"type":"input_image"',
    ANTHROPIC_MESSAGES: b'"type":"image"',
}


@frozen
class CopilotHosts:
    """The base URLs of an account's login site, REST API and default Copilot API."""

    site_url: str
    rest_api_url: str
    copilot_api_url: str

    @property
    def login_fields(self) -> JsonObject:
        """The fields to store with a login."""
        return (
            {} if self.site_url == _GITHUB_URL else {"enterpriseUrl": self.site_url.removeprefix("https://")}
        )


def parse_hosts(enterprise_domain: str) -> CopilotHosts | None:
    """Return the hosts for an enterprise domain, github.com's if it is empty, or `None` if it is invalid."""
    url = parse_site_url(enterprise_domain or _GITHUB_URL)
    if url is None or not is_secure_url(url):
        return None
    scheme, _, host = (site := get_origin(url)).partition("://")
    if host in ("github.com", "www.github.com"):
        return CopilotHosts(_GITHUB_URL, "https://api.github.com", PUBLIC_API_URL)
    rest_api_url = f"{scheme}://api.{host}" if host.endswith(".ghe.com") else f"{site}/api/v3"
    return CopilotHosts(site, rest_api_url, f"{scheme}://copilot-api.{host}")


def needs_token_exchange(token: str) -> bool:
    """Return whether `token` is a GitHub App's, which must be exchanged. An OAuth App's is sent as is."""
    return token.startswith("ghu_")


def parse_account_api_url(response: JsonObject) -> str | None:
    """Return the account's API URL from `response`. Business accounts fail on the public host."""
    url = as_text(as_object(response.get("endpoints")).get("api")).rstrip("/")
    return url if is_secure_url(url) else None


def replace_origin(http_request: HttpRequest, base_url: str) -> HttpRequest:
    """Return `http_request` with its origin replaced by `base_url`."""
    url = f"{base_url}/{http_request.url.split('/', 3)[3]}"
    return HttpRequest(
        url,
        http_request.headers,
        http_request.body,
        http_request.changes,
        http_request.method,
        http_request.secrets,
    )


def build_copilot_route(route: Route) -> Route:
    """Route GPT-5 and later to Responses, except gpt-5-mini, unless the model list selects a protocol."""
    headers = {"openai-intent": "conversation-edits", **API_VERSION_HEADERS, **route.headers}
    if route.protocol == ANTHROPIC_MESSAGES:
        headers = {"anthropic-beta": "interleaved-thinking-2025-05-14", **headers}
        return evolve(
            route, headers=headers, base_url=append_api_version(route.base_url, f"{PUBLIC_API_URL}/v1")
        )
    version_match = re.match(r"gpt-(?!5-mini)(\d{1,4})", route.wire_id)
    has_default_protocol = route.protocol == OPENAI_CHAT and route.model.api.shape is None
    if has_default_protocol and version_match and int(version_match[1]) >= 5:
        return evolve(route, headers=headers, protocol=OPENAI_RESPONSES)
    return evolve(route, headers=headers)


def build_call_headers(request: Request[Any], body: bytes, protocol: str) -> dict[str, str]:
    """Return the headers that report the initiator, image use, session and interaction type of `request`."""
    agent_name = request.agent.name if request.agent else ""
    is_user_initiated = (
        agent_name != "compaction"
        and request.parent_session_id is None
        and _is_last_message_from_user(request)
    )
    headers = {"x-initiator": "user" if is_user_initiated else "agent"}
    if (marker := _IMAGE_MARKERS.get(protocol)) and marker in body:
        headers["copilot-vision-request"] = "true"
    if request.session_id and is_valid_header_value(request.session_id):
        headers["x-interaction-id"] = request.session_id
    if agent_name == "title":
        headers["x-interaction-type"] = "agent-session-name-generation"
    return headers


def _is_last_message_from_user(request: Request[Any]) -> bool:
    """Return whether the user wrote the last message. On the wire, a tool result can be a user turn too."""
    last_message = next(
        (message for message in reversed(request.messages) if type(message) is not SystemMessage), None
    )
    return isinstance(last_message, UserMessage) and not last_message.text.startswith(
        CORRECTION_MESSAGE_PREFIX
    )


# The first endpoint that a model supports is used.
_ENDPOINT_OVERRIDES: Final = {
    "/v1/messages": {"npm": "@ai-sdk/anthropic", "api": f"{PUBLIC_API_URL}/v1"},
    "/responses": {"npm": "@ai-sdk/github-copilot", "shape": "responses"},
    "/chat/completions": {"npm": "@ai-sdk/github-copilot", "shape": "completions"},
}
# `model_picker_enabled` is false for these, but they are used for titles and summaries.
_SMALL_MODEL_IDS: Final = ("gpt-5.4-nano", "gpt-4.1", "gpt-4o", "gpt-4o-mini")
_COPILOT_PRICE_FIELDS: Final = {"input": "input_price", "output": "output_price", "cache_read": "cache_price"}


def build_account_catalog(model_list: Any, provider: ProviderID, base_catalog: Catalog) -> Catalog | None:
    """Merge usable models in `/models` over their `base_catalog` entries. Return `None` if there is none."""
    entries = base_catalog.models(provider)
    model_entries = {
        model_id: to_builtins(entries.get(ModelID(model_id)) or ModelEntry(name=model_id, temperature=True))
        | _convert_to_catalog_entry(model_json)
        for model_json in as_objects(model_list)
        if (model_id := as_text(model_json.get("id")))
        and model_id.isprintable()
        and _is_usable_model(model_json)
    }
    return Catalog(base_catalog.providers, lambda _: model_entries) if model_entries else None


def _is_usable_model(model_json: JsonObject) -> bool:
    limits, supported_features = _get_limits_and_features(model_json)
    return bool(
        as_object(model_json.get("policy")).get("state") != "disabled"
        and (model_json.get("model_picker_enabled") or model_json["id"] in _SMALL_MODEL_IDS)
        and as_count(limits.get("max_output_tokens"))
        and as_count(limits.get("max_prompt_tokens"))
        and supported_features.get("tool_calls") is not None
    )


def _get_limits_and_features(model_json: JsonObject) -> tuple[JsonObject, JsonObject]:
    capabilities = as_object(model_json.get("capabilities"))
    return as_object(capabilities.get("limits")), as_object(capabilities.get("supports"))


def _convert_to_catalog_entry(model_json: JsonObject) -> JsonDict:
    """Convert one model of the account's list to the catalog's schema."""
    limits, supported_features = _get_limits_and_features(model_json)
    endpoint = next(
        (path for path in _ENDPOINT_OVERRIDES if path in as_list(model_json.get("supported_endpoints"))), ""
    )
    media_types = [
        as_text(media_type)
        for media_type in as_list(as_object(limits.get("vision")).get("supported_media_types"))
    ]
    has_vision = bool(supported_features.get("vision")) or any(
        media_type.startswith("image/") for media_type in media_types
    )
    input_modalities = [
        "text",
        *(["image"] if has_vision else []),
        *(["pdf"] if "application/pdf" in media_types else []),
    ]
    max_prompt_tokens = as_count(limits["max_prompt_tokens"])
    reasoning_options = _build_reasoning_options(
        supported_features, uses_messages_api=endpoint == "/v1/messages"
    )
    entry = {
        "name": as_text(model_json.get("name")) or None,
        "status": "active",
        "provider": _ENDPOINT_OVERRIDES.get(endpoint),
        "tool_call": bool(supported_features["tool_calls"]),
        "structured_output": True if supported_features.get("structured_outputs") else None,
        "attachment": len(input_modalities) > 1,
        "modalities": {"input": input_modalities, "output": ["text"]},
        "limit": {
            "context": as_count(limits.get("max_context_window_tokens")) or max_prompt_tokens,
            "input": max_prompt_tokens,
            "output": as_count(limits["max_output_tokens"]),
        },
        "reasoning": True if reasoning_options else None,
        "reasoning_options": reasoning_options,
        "cost": _convert_prices(as_object(as_object(model_json.get("billing")).get("token_prices"))),
    }
    return {key: value for key, value in entry.items() if value is not None}


def _build_reasoning_options(supported_features: JsonObject, *, uses_messages_api: bool) -> list[JsonDict]:
    """Return the reasoning controls. Messages accepts an effort only with adaptive thinking."""
    efforts = [
        effort for effort in as_list(supported_features.get("reasoning_effort")) if isinstance(effort, str)
    ]
    if efforts and (not uses_messages_api or supported_features.get("adaptive_thinking")):
        return [{"type": "effort", "values": efforts}]
    budget_tokens = as_count(supported_features.get("max_thinking_budget"))
    return [{"type": "budget_tokens", "max": budget_tokens - 1}] if budget_tokens else []


def _convert_prices(prices: JsonObject) -> JsonDict | None:
    """Convert prices from cents per batch of tokens to USD per million."""
    batch_size, default_prices = (
        parse_positive_number(prices.get("batch_size")),
        as_object(prices.get("default")),
    )
    if batch_size is None or not default_prices:
        return None
    return {
        field_name: round((parse_positive_number(default_prices[copilot_name]) or 0) * 10_000 / batch_size, 9)
        for field_name, copilot_name in _COPILOT_PRICE_FIELDS.items()
        if default_prices.get(copilot_name) is not None
    }
