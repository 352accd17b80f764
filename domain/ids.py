"""Branded id types, so that a provider id cannot be passed where a model id is expected."""

from typing import Final, NewType

from attrs import frozen
from returns.result import Failure, Result, Success

from .errors import InvalidRequest

ProviderID = NewType("ProviderID", str)
ModelID = NewType("ModelID", str)
ProtocolID = NewType("ProtocolID", str)

AMAZON_BEDROCK: Final = ProviderID("amazon-bedrock")
ANTHROPIC: Final = ProviderID("anthropic")
AZURE: Final = ProviderID("azure")
GITHUB_COPILOT: Final = ProviderID("github-copilot")
GITLAB: Final = ProviderID("gitlab")
GOOGLE: Final = ProviderID("google")
GOOGLE_VERTEX: Final = ProviderID("google-vertex")
LOCAL: Final = ProviderID("local")
MISTRAL: Final = ProviderID("mistral")
OPENAI: Final = ProviderID("openai")
OPENCODE: Final = ProviderID("opencode")
OPENROUTER: Final = ProviderID("openrouter")

ANTHROPIC_MESSAGES: Final[ProtocolID] = ProtocolID("anthropic-messages")
BEDROCK_CONVERSE: Final[ProtocolID] = ProtocolID("bedrock-converse")
COHERE_CHAT: Final[ProtocolID] = ProtocolID("cohere-chat")
GEMINI_PROTOCOL: Final[ProtocolID] = ProtocolID("gemini")
OPENAI_CHAT: Final[ProtocolID] = ProtocolID("openai-chat")
OPENAI_RESPONSES: Final[ProtocolID] = ProtocolID("openai-responses")


@frozen
class ModelRef:
    """A `provider` id and a `model` id. `str()` returns `provider/model`."""

    provider: ProviderID
    model: ModelID

    def __str__(self) -> str:
        return f"{self.provider}/{self.model}"


def parse_model(name: str) -> Result[ModelRef, InvalidRequest]:
    """Split `name` at its first slash. Return `Success(ModelRef)`, or `Failure` if either side is empty."""
    if not isinstance(name, str):
        return Failure(InvalidRequest(f"`name` must be a str, 'provider/model', got {type(name).__name__}."))
    provider, _, model = (segment.strip() for segment in name.partition("/"))
    if not provider or not model:
        return Failure(
            InvalidRequest(
                f"{name!r:.200} is not a model name. Write it as provider/model, such as "
                "'anthropic/claude-sonnet-4-5'. `modelport models` lists the names."
            )
        )
    return Success(ModelRef(ProviderID(provider), ModelID(model)))
