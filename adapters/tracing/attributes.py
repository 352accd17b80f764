"""Span attributes in OpenTelemetry's GenAI conventions. Only `build_*_content` includes message content."""

from decimal import Decimal
from typing import Any, Final
from urllib.parse import urlsplit

from ...domain.errors import ModelportError
from ...domain.events import ToolError
from ...domain.jsontext import encode_json
from ...domain.messages import (
    File,
    Message,
    Part,
    Reasoning,
    SystemMessage,
    Text,
    ToolCall,
    ToolResultMessage,
)
from ...domain.model import Route
from ...domain.reply import Reply, Run
from ...domain.request import Request, Settings, build_system_prompt
from ...domain.usage import Usage
from ...domain.wire.codec import omit_none
from ..http.url import DEFAULT_PORTS

type Attributes = dict[str, Any]

# The conventions' provider names by catalog id, for the providers where the two differ.
_PROVIDER_NAMES_BY_ID: Final = {
    "amazon-bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "azure-cognitive-services": "azure.ai.inference",
    "google": "gcp.gemini",
    "google-vertex": "gcp.vertex_ai",
    "google-vertex-anthropic": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "moonshotai": "moonshot_ai",
    "moonshotai-cn": "moonshot_ai",
    "xai": "x_ai",
}
_OPERATION_NAMES_BY_PROTOCOL: Final = {"gemini": "generate_content"}
_FINISH_REASONS: Final = {"tool-calls": "tool_call", "content-filter": "content_filter"}


def build_route_attributes(route: Route) -> Attributes:
    """Return the attributes that spans and metrics share."""
    return {
        "gen_ai.operation.name": _OPERATION_NAMES_BY_PROTOCOL.get(route.protocol, "chat"),
        "gen_ai.provider.name": _get_provider_name(route.provider.id),
        "gen_ai.request.model": route.wire_id,
        **_build_server_attributes(route.base_url),
    }


def build_request_attributes(request: Request[Any], settings: Settings) -> Attributes:
    """Return the attributes of `settings` as sent, after defaults and hooks."""
    return omit_none(
        **{
            "gen_ai.request.stream": request.stream is not False,
            "gen_ai.request.max_tokens": settings.max_output_tokens,
            "gen_ai.request.temperature": _to_float(settings.temperature),
            "gen_ai.request.top_p": _to_float(settings.top_p),
            "gen_ai.request.top_k": _to_float(settings.top_k),
            "gen_ai.output.type": None if request.output is None else "json",
            "gen_ai.conversation.id": request.session_id,
            "modelport.variant": request.variant,
        }
    )


def build_reply_attributes(reply: Reply[Any]) -> Attributes:
    return omit_none(
        **{
            "gen_ai.response.id": reply.response_id,
            "gen_ai.response.finish_reasons": (get_finish_reason(reply),),
            "gen_ai.response.time_to_first_chunk": reply.first_token_s,
            "modelport.request_id": reply.request_id,
            "modelport.cost_usd": _to_float(reply.cost),
            **_build_usage_attributes(reply.usage),
        }
    )


def build_agent_attributes(request: Request[Any]) -> Attributes:
    return omit_none(
        **{
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": request.agent.name if request.agent else None,
            "gen_ai.conversation.id": request.session_id,
        }
    )


def build_run_attributes(run: Run[Any]) -> Attributes:
    """Return a run's totals under separate names, so that summing a trace does not count them twice."""
    return omit_none(
        **{
            "gen_ai.provider.name": _get_provider_name(run.reply.model.provider_id),
            "modelport.run.input_tokens": run.usage.input,
            "modelport.run.output_tokens": run.usage.output,
            "modelport.run.cost_usd": _to_float(run.cost),
            "modelport.run.stopped": run.stopped,
        }
    )


def build_tool_attributes(name: str, call_id: str) -> Attributes:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.type": "function",
    }


def build_error_attributes(error: BaseException | ToolError) -> Attributes:
    """Return `error.type`: the HTTP error status, or else the class name."""
    status = error.status if isinstance(error, ModelportError) else None
    return {"error.type": str(status) if status and status >= 400 else type(error).__name__}


def get_finish_reason(reply: Reply[Any]) -> str:
    return _FINISH_REASONS.get(reply.finish, reply.finish)


def _get_provider_name(provider_id: str) -> str:
    return _PROVIDER_NAMES_BY_ID.get(provider_id, provider_id)


def _build_usage_attributes(usage: Usage) -> Attributes:
    """Return the token counts. Omit a count of 0, which may mean that none was reported."""
    return {
        "gen_ai.usage.input_tokens": usage.input or None,
        "gen_ai.usage.output_tokens": usage.output or None,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read or None,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning or None,
    }


def _build_server_attributes(base_url: str) -> Attributes:
    try:
        url = urlsplit(base_url)
        if url.scheme not in DEFAULT_PORTS or not url.hostname:
            return {}
        return {"server.address": url.hostname, "server.port": url.port or DEFAULT_PORTS[url.scheme]}
    except ValueError:  # The call itself reports a malformed URL.
        return {}


def _to_float(number: Decimal | float | None) -> float | None:
    return None if number is None else float(number)


def build_request_content(request: Request[Any]) -> Attributes:
    """Return the request's messages and system prompt, before hooks and transforms."""
    content = {"gen_ai.input.messages": [_encode_message(message) for message in request.messages]}
    if system_prompts := build_system_prompt(request, ""):
        content["gen_ai.system_instructions"] = [_encode_part(Text(text)) for text in system_prompts]
    return {name: encode_json(value).decode() for name, value in content.items()}


def build_reply_content(reply: Reply[Any]) -> Attributes:
    message = _encode_message(reply.message) | {"finish_reason": get_finish_reason(reply)}
    return {"gen_ai.output.messages": encode_json([message]).decode()}


def _encode_message(message: Message) -> dict[str, Any]:
    if isinstance(message, SystemMessage):
        parts = [_encode_part(Text(message.text))]
    elif isinstance(message, ToolResultMessage):
        parts = [{"type": "tool_call_response", "id": message.call_id, "response": message.text}]
    else:
        parts = [_encode_part(part) for part in message.parts]
    return {"role": message.role, "parts": parts}


def _encode_part(part: Part) -> dict[str, Any]:
    if isinstance(part, (Text, Reasoning)):
        return {"type": "text" if isinstance(part, Text) else "reasoning", "content": part.text}
    if isinstance(part, ToolCall):
        return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.input}
    # A file's bytes are too large for a span, and its URL may be signed.
    if isinstance(part, File):
        return {"type": "attachment", "modality": part.modality, "mime_type": part.media_type}
    return {"type": "native"}
