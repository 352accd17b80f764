"""SAP AI Core's orchestration service: Chat Completions in an envelope, with OAuth client credentials."""

import json
from typing import Any, Final
from urllib.parse import quote, urlencode

from attrs import evolve, field, frozen

import modelport as mp
from modelport.domain.auth.keys import is_valid_header_value
from modelport.domain.auth.tokens import AccessToken, compute_refresh_time, parse_positive_number
from modelport.domain.errors import returns_result
from modelport.domain.ids import ProtocolID
from modelport.domain.jsontext import encode_json
from modelport.domain.jsonvalue import JsonDict
from modelport.domain.providers.urls import parse_base_url
from modelport.domain.wire.codec import WireCall
from modelport.domain.wire.draft import Draft
from modelport.domain.wire.openai_chat import CODEC as CHAT_CODEC
from modelport.effects.auth.oauth import fetch_json, fetch_json_authorized
from modelport.effects.auth.refresh import TokenAuthorizer, TokenCache

_PROTOCOL_ID: Final = ProtocolID("sap-orchestration")
_LOADER_NAME: Final = "sap-ai-core"
# The catalog's package name, and the names used in OpenCode configs.
_PACKAGE_NAMES: Final = (
    "@jerome-benoit/sap-ai-provider-v2",
    "@jerome-benoit/sap-ai-provider",
    "@mymediset/sap-ai-provider",
)
_DEFAULT_TOKEN_LIFETIME_S: Final = 3600


def _encode_body(call: WireCall) -> JsonDict:
    """Encode a `CompletionRequestConfiguration`. The last message becomes the mandatory `template`."""
    # The body has pre-encoded fragments, which must be decoded before they can be rearranged.
    params = json.loads(encode_json(CHAT_CODEC.encode_body(call)))
    messages = [_convert_message(message) for message in params.pop("messages")]
    placeholder_values: dict[str, str] = {}
    prompt = {
        "template": [
            {**last_message, "content": _escape_content(last_message.get("content", ""), placeholder_values)}
            for last_message in messages[-1:]
        ]
    }
    prompt |= {name: params.pop(name) for name in ("tools", "response_format") if name in params}
    name, is_streaming = params.pop("model"), params.pop("stream")
    modules = {"prompt_templating": {"prompt": prompt, "model": {"name": name, "params": params}}}
    body = {
        "config": {"modules": modules, "stream": {"enabled": is_streaming}},
        "messages_history": messages[:-1],
        "placeholder_values": placeholder_values,
    }
    return {key: value for key, value in body.items() if value}


def _convert_message(message: JsonDict) -> JsonDict:
    """Return `message` with only the fields of SAP's schema, whose reasoning is a list of blocks."""
    field_names = ("role", "content", "tool_calls", "tool_call_id")
    sap_message = {name: message[name] for name in field_names if message.get(name) is not None}
    if details := message.get("reasoning_details"):
        sap_message["reasoning_content"] = [
            {"content": detail.get("text", ""), "signature": detail.get("signature", "")}
            for detail in details
        ]
    return sap_message


def _escape_content(content: Any, placeholder_values: dict[str, str]) -> Any:
    """Move text with template syntax to `placeholder_values`, so that the service does not interpret it."""
    if isinstance(content, list):
        return [
            {**part, "text": _escape_content(part["text"], placeholder_values)} if "text" in part else part
            for part in content
        ]
    if "{{" not in content:
        return content
    placeholder_name = f"text{len(placeholder_values)}"
    placeholder_values[placeholder_name] = content
    return "{{?" + placeholder_name + "}}"


class OrchestrationDecoder:
    """A decoder that passes each `final_result` to the Chat Completions decoder."""

    def __init__(self, draft: Draft) -> None:
        self._decoder = CHAT_CODEC.decoder(draft)

    def frame(self, name: bytes, data: bytes) -> None:
        """Decode one server-sent event."""
        self._decoder.frame(name, _extract_result(data) if data.lstrip().startswith(b"{") else data)

    def whole(self, body: bytes) -> None:
        """Decode the non-streaming response `body`."""
        self._decoder.whole(_extract_result(body))


def _extract_result(payload: bytes) -> bytes:
    """Return the Chat Completions document in `payload`, or `payload` itself if it is an error."""
    match json.loads(payload):
        case {"error": error} if error:
            return payload
        case {"final_result": dict(result)}:
            for choice in result.get("choices") or ():
                message = choice.get("delta") or choice.get("message") or {}
                if isinstance(message.get("reasoning_content"), list):
                    message["reasoning_details"] = [
                        {"text": block.get("content", ""), "signature": block.get("signature", "")}
                        for block in message.pop("reasoning_content")
                    ]
            return json.dumps(result).encode()
        case {"request_id": _}:  # Only the intermediate results of other modules.
            return b'{"choices": []}'
        case _:
            return payload


@frozen
class ServiceKey:
    """The fields of a service key that the client credentials grant requires."""

    client_id: str
    client_secret: str = field(repr=False)
    token_url: str
    api_url: str


def _parse_service_key(key_json: object) -> ServiceKey:
    """Parse the JSON `key_json`. Raise an `AuthError` that omits `key_json` if it is invalid."""
    try:
        document = json.loads(key_json) if isinstance(key_json, str) else None
    except ValueError:
        document = None
    match document.get("credentials", document) if isinstance(document, dict) else None:
        case {
            "clientid": str(client_id),
            "clientsecret": str(secret),
            "url": str(auth_url),
            "serviceurls": {"AI_API_URL": str(api_url)},
        } if all(mp.is_successful(parse_base_url(url)) for url in (auth_url, api_url)):
            return ServiceKey(client_id, secret, _append_path(auth_url, "/oauth/token"), api_url)
    raise mp.AuthError(
        "Set AICORE_SERVICE_KEY to the JSON of an SAP AI Core service key that has `clientid`, "
        "`clientsecret`, `url` and `serviceurls.AI_API_URL`."
    )


def _append_path(url: str, path: str) -> str:
    return url.strip().rstrip("/").removesuffix(path) + path


def _create_authorizer(service_key: ServiceKey, context: mp.LoaderContext) -> TokenAuthorizer:
    services = context.services
    form = {
        "grant_type": "client_credentials",
        "client_id": service_key.client_id,
        "client_secret": service_key.client_secret,
    }
    headers = {"content-type": "application/x-www-form-urlencoded", "accept": "application/json"}
    request = mp.HttpRequest(
        service_key.token_url, headers, urlencode(form).encode(), secrets=(service_key.client_secret,)
    )

    @returns_result
    async def fetch_token(_rejected_token: AccessToken | None) -> AccessToken:
        response = mp.unwrap(await fetch_json(services.http, request))
        token: Any = response.fields.get("access_token")
        if response.status != 200 or not is_valid_header_value(token):
            message = f"SAP AI Core issued no token ({response.error_message}). Check AICORE_SERVICE_KEY."
            raise mp.AuthError(message, retryable=response.is_transient)
        now = services.clock.time()
        expires_at = now + (
            parse_positive_number(response.fields.get("expires_in")) or _DEFAULT_TOKEN_LIFETIME_S
        )
        return AccessToken(
            token, (token, service_key.client_secret), compute_refresh_time(now, expires_at), expires_at
        )

    return TokenAuthorizer(TokenCache(fetch_token, services.runtime, services.clock, services.log))


async def _find_deployment_id(context: mp.LoaderContext, authorizer: TokenAuthorizer, route: mp.Route) -> str:
    url = f"{route.base_url}/lm/deployments?scenarioId=orchestration&status=RUNNING"
    request = mp.HttpRequest(url, route.headers, method="GET")
    response = mp.unwrap(await fetch_json_authorized(authorizer, context.services.http, request))
    if response.status != 200:
        message = f"Failed to list the SAP AI Core deployments ({response.error_message})."
        raise mp.APIError(message, response.status, retryable=response.is_transient)
    match response.fields.get("resources"):
        case [{"id": str(deployment_id)}, *_]:
            return deployment_id
    raise mp.InitError(
        f"The resource group {route.headers['ai-resource-group']!r} has no running orchestration deployment. "
        "Create one, or set AICORE_RESOURCE_GROUP or AICORE_DEPLOYMENT_ID."
    )


@returns_result
async def load_sap_ai_core(context: mp.LoaderContext) -> mp.Loaded:
    """Return the route to the orchestration deployment. The provider's models share it and the token."""
    service_key, shared_state = _parse_service_key(context.credential.key), context.shared
    authorizer = shared_state.setdefault(
        f"token {hash(service_key)}", _create_authorizer(service_key, context)
    )
    resource_group = context.setting("resourceGroup", "AICORE_RESOURCE_GROUP") or "default"
    route = evolve(
        context.route,
        base_url=_append_path(context.route.base_url if context.own_url else service_key.api_url, "/v2"),
        headers={"ai-resource-group": resource_group, **context.route.headers},
    )
    deployment_id = context.setting("deploymentId", "AICORE_DEPLOYMENT_ID") or shared_state.get(
        route.base_url
    )
    if deployment_id is None:
        deployment_id = shared_state[route.base_url] = await _find_deployment_id(context, authorizer, route)
    url = f"{route.base_url}/inference/deployments/{quote(deployment_id, safe='')}"
    return mp.Loaded(evolve(route, base_url=url), authorizer)


PLUGIN: Final = mp.Plugin(
    name="sap-ai-core",
    packages=dict.fromkeys(_PACKAGE_NAMES, mp.Package(_PROTOCOL_ID, loader=_LOADER_NAME)),
    loaders={_LOADER_NAME: load_sap_ai_core},
    codecs=[
        evolve(
            CHAT_CODEC,
            name=_PROTOCOL_ID,
            encode_body=_encode_body,
            path=lambda _call: "/v2/completion",
            decoder=OrchestrationDecoder,
        )
    ],
)
