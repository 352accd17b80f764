"""A lossless protocol between a client and a scripted model, which replaces each real protocol."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from attrs import field, frozen

from ...domain.changes import Change
from ...domain.errors import unwrap
from ...domain.http import HttpRequest
from ...domain.ids import ProtocolID
from ...domain.jsontext import decode_json, encode_json
from ...domain.jsonvalue import JsonDict, JsonObject, freeze_value
from ...domain.messages import File, Message, ToolResultMessage
from ...domain.request import Request, Settings
from ...domain.storage.history import dumps, loads
from ...domain.tools.tool import Tool
from ...domain.usage import Usage
from ...domain.wire.codec import Codec, Exchange, WireCall
from ...domain.wire.draft import Draft


@frozen
class Sent:
    """One attempt, after the hooks, permissions, defaults and repairs. `request` is the caller's original.

    `tools` have no `execute`. `output_schema` is set if the model supports one; otherwise structured output
    is declared as the tool `structured_output`.
    """

    model: str
    system: tuple[str, ...]
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = field(repr=lambda tools: repr([tool.name for tool in tools]))
    tool_choice: str | None
    output_schema: JsonObject | None = field(repr=False)
    settings: Settings
    headers: Mapping[str, str] = field(repr=False)
    changes: tuple[Change, ...] = field(repr=False)
    request: Request[Any] = field(repr=False)

    @property
    def text(self) -> str:
        """The text of the last message, which is a user message or a tool result."""
        return self.messages[-1].text if self.messages else ""

    @property
    def tool_names(self) -> list[str]:
        """The names of the tools that were sent to the model, sorted."""
        return [tool.name for tool in self.tools]


@frozen
class ScriptedRequest(HttpRequest):
    """An HTTP request that also contains the model's name and the caller's request."""

    model_name: str = field(kw_only=True)
    original_request: Request[Any] = field(kw_only=True, repr=False)


def build_scripted_codec(protocol: ProtocolID) -> Codec:
    """Return a codec named `protocol`, so that the real model's defaults and repairs apply to requests."""
    return Codec(
        protocol,
        encode_exchange=lambda exchange, _dialect, _changes: [
            {"history": dumps(_list_exchange_messages(exchange))}
        ],
        encode_tool=lambda tool, _dialect, _options: {
            "name": tool.name,
            "description": tool.description,
            "schema": tool.schema,
        },
        encode_body=_encode_body,
        path=lambda _call: "/script",
        decoder=_ScriptDecoder,
        supports_non_streaming=True,  # A script has one response format, which serves both forms.
    )


def _list_exchange_messages(exchange: Exchange) -> list[Message]:
    results = [
        ToolResultMessage(result.call.id, result.parts, result.is_error) for result in exchange.answers
    ]
    return [*([exchange.assistant] if exchange.assistant else []), *results, *exchange.users]


def _encode_body(call: WireCall) -> JsonDict:
    return {
        "system": call.system,
        "turns": call.turns,
        "tools": call.tools,
        "tool_choice": call.tool_choice,
        "output_schema": call.output_schema,
        "settings": call.settings,
    }


def decode_request(http_request: ScriptedRequest) -> Sent:
    """Decode the body of `http_request` into the records that it was encoded from."""
    body = decode_json(http_request.body)
    return Sent(
        model=http_request.model_name,
        system=tuple(body["system"]),
        messages=tuple(message for turn in body["turns"] for message in unwrap(loads(turn["history"]))),
        tools=tuple(Tool(**tool) for tool in body["tools"]),
        tool_choice=body["tool_choice"],
        output_schema=freeze_value(body["output_schema"]),
        settings=Settings(**body["settings"]),
        headers=freeze_value(http_request.headers),
        changes=http_request.changes,
        request=http_request.original_request,
    )


def encode_frame(name: str, value: object) -> bytes:
    """Encode one event for `_ScriptDecoder`."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode_json(value))


class _ScriptDecoder:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def frame(self, name: bytes, data: bytes) -> None:
        draft, value = self._draft, decode_json(data)
        match name:
            case b"text":
                draft.running_text().add(value)
            case b"reasoning":
                draft.running_reasoning().add(value)
            case b"file":
                content = value.get("url") or b64decode(value["data"])
                draft.add(File(content, value["media_type"], value["name"]))
            case b"call":
                call = draft.open_call(value["id"], value["name"])
                call.add(value["arguments"])
                call.close()
            case b"usage":
                draft.usage = Usage(**value)
            case b"end":
                draft.finish, draft.usage, draft.ended = value, draft.usage or Usage(), True

    def whole(self, body: bytes) -> None:
        raise ValueError("A scripted response must be an event stream, got a non-streaming body.")
