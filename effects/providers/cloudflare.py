"""Cloudflare AI Gateway. Its token is sent in a header that the gateway does not forward."""

import json
from typing import Final

from attrs import evolve
from returns.result import Failure, Result, Success

from ...domain.errors import InitError, ModelportError
from ...domain.ids import ANTHROPIC_MESSAGES, OPENAI_CHAT, OPENAI_RESPONSES
from ...domain.providers.urls import is_https_url_in_domains
from ..plugin import Loaded, LoaderContext

_GATEWAY_HOST: Final = "gateway.ai.cloudflare.com"
_GATEWAY_URL: Final = f"https://{_GATEWAY_HOST}/v1/${{CLOUDFLARE_ACCOUNT_ID}}/${{CLOUDFLARE_GATEWAY_ID}}"
_UNIFIED_API_URL: Final = "https://api.cloudflare.com/client/v4/accounts/${CLOUDFLARE_ACCOUNT_ID}/ai/v1"
_TOKEN_HEADER_NAME: Final = "cf-aig-authorization"
# The protocol and path for each vendor whose native API the gateway proxies.
_NATIVE_ROUTES_BY_VENDOR: Final = {
    "openai": (OPENAI_RESPONSES, "/openai"),
    "anthropic": (ANTHROPIC_MESSAGES, "/anthropic/v1"),
}
_HEADER_NAMES_BY_OPTION: Final = {
    "metadata": "cf-aig-metadata",
    "cacheTtl": "cf-aig-cache-ttl",
    "cacheKey": "cf-aig-cache-key",
    "skipCache": "cf-aig-skip-cache",
    "collectLog": "cf-aig-collect-log",
}


async def load_cloudflare(context: LoaderContext) -> Result[Loaded, ModelportError]:
    """Route OpenAI and Anthropic models to their native APIs, and all others to Cloudflare's Chat API."""
    route = context.route
    headers = {
        header: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
        for option, header in _HEADER_NAMES_BY_OPTION.items()
        if (value := context.options.get(option)) is not None
    }
    route = evolve(route, headers={**headers, **route.headers})
    if context.own_url:
        return Success(
            Loaded(
                route,
                key_headers=(_TOKEN_HEADER_NAME,)
                if is_https_url_in_domains(route.base_url, (_GATEWAY_HOST,))
                else (),
            )
        )
    vendor, _, model_id = route.wire_id.partition("/")
    if vendor in _NATIVE_ROUTES_BY_VENDOR:
        protocol, path = _NATIVE_ROUTES_BY_VENDOR[vendor]
        model_id = model_id.replace(".", "-") if protocol == ANTHROPIC_MESSAGES else model_id
        route = evolve(
            route, base_url=_GATEWAY_URL + path, protocol=protocol, package=vendor, wire_id=model_id
        )
        return Success(Loaded(route, key_headers=(_TOKEN_HEADER_NAME,)))
    if vendor in ("workers-ai", "@cf"):
        # Cloudflare operates Workers AI, so the gateway token is also the upstream API key.
        wire_id = "workers-ai/" + route.wire_id.removeprefix("workers-ai/")
        route = evolve(route, base_url=f"{_GATEWAY_URL}/compat", protocol=OPENAI_CHAT, wire_id=wire_id)
        return Success(Loaded(route, key_headers=(_TOKEN_HEADER_NAME, "authorization")))
    gateway_id = context.setting("gatewayId", "CLOUDFLARE_GATEWAY_ID")
    if gateway_id is None and context.credential.source:
        # Cloudflare would accept the request, but bypass the gateway's limits and logs.
        return Failure(InitError("Cloudflare AI Gateway requires `gatewayId`. Set CLOUDFLARE_GATEWAY_ID."))
    route = evolve(route, headers={"cf-aig-gateway-id": gateway_id or "", **route.headers})
    return Success(
        Loaded(evolve(route, base_url=_UNIFIED_API_URL, protocol=OPENAI_CHAT), key_headers=("authorization",))
    )
