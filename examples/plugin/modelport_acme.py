"""A plugin for Acme, a fictional provider of text models.

Acme accepts `POST /talk` with `{"model", "rules", "lines"}` and the key in `x-acme-key`. It streams events
that are `{"say": "..."}`, then `{"read": 3, "wrote": 5}`. Install it beside modelport, and set ACME_API_KEY.
"""

import json

from attrs import evolve
from returns.result import Result, Success

from modelport import (
    AssistantMessage,
    Change,
    Codec,
    Dialect,
    Draft,
    Exchange,
    HookContext,
    Hooks,
    Loaded,
    LoaderContext,
    ModelportError,
    Package,
    Plugin,
    ProtocolID,
    Text,
    Usage,
    UserMessage,
    WireCall,
)
from modelport.domain.jsonvalue import JsonDict


def encode_exchange(exchange: Exchange, dialect: Dialect, changes: list[Change]) -> list[JsonDict]:
    """Encode one assistant turn and the following user turns as items of `lines`."""
    turns: list[tuple[str, AssistantMessage | UserMessage]] = (
        [("model", exchange.assistant)] if exchange.assistant else []
    )
    turns += [("user", message) for message in exchange.users]
    if any(not isinstance(part, Text) for _, message in turns for part in message.parts):
        changes.append(Change("acme-text-only", "Acme reads only text, so other parts were omitted."))
    return [
        {"by": role, "text": "".join(part.text for part in message.parts if isinstance(part, Text))}
        for role, message in turns
    ]


def encode_body(call: WireCall) -> JsonDict:
    """Build the request body. `call.turns` is already encoded, and is inserted unchanged."""
    if call.tools:
        call.changes.append(Change("acme-no-tools", "Acme calls no tools, so none was sent."))
    return {"model": call.model_id, "rules": call.system, "lines": call.turns}


class AcmeDecoder:
    """A decoder that writes one response to `draft`, which builds the events and the reply."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft

    def frame(self, name: bytes, data: bytes) -> None:
        self.whole(data)

    def whole(self, body: bytes) -> None:
        event = json.loads(body)
        if "say" in event:
            self.draft.running_text().add(event["say"])
        if "wrote" in event:
            self.draft.usage = Usage(input=event["read"], output=event["wrote"])
            self.draft.finish = "stop"


async def load_acme_provider(context: LoaderContext) -> Result[Loaded, ModelportError]:
    """Add the team to the route, once per model. With no authorizer, the key is sent in `key_header`."""
    team = context.setting("team", "ACME_TEAM") or "everyone"
    return Success(Loaded(evolve(context.route, query={"team": team})))


def add_signature_instruction(context: HookContext, system: tuple[str, ...]) -> tuple[str, ...]:
    """Append an instruction to `system` if the provider is Acme, since hooks run for every provider."""
    return (*system, "Sign as Acme.") if context.provider.id == "acme" else system


PLUGIN = Plugin(
    name="acme",
    providers={
        "acme": {
            "name": "Acme",
            "env": ["ACME_API_KEY"],
            "npm": "acme-sdk",
            "models": {"anvil-1": {"tool_call": False, "cost": {"input": 1, "output": 2}}},
        }
    },
    packages={
        "acme-sdk": Package(ProtocolID("acme-talk"), "https://api.acme.example/v1", key_header="x-acme-key")
    },
    codecs=[
        Codec(
            name=ProtocolID("acme-talk"),
            encode_exchange=encode_exchange,
            encode_tool=lambda tool, dialect, options: {"name": tool.name},
            encode_body=encode_body,
            path=lambda call: "/talk",
            decoder=AcmeDecoder,
        )
    ],
    loaders={"acme": load_acme_provider},
    hooks=Hooks(system=add_signature_instruction),
)
