"""Hypothesis strategies for messages, histories and models. They require the `hypothesis` package."""

from decimal import Decimal
from typing import Any

from hypothesis import strategies as st

from ..domain.ids import ModelID, ProviderID
from ..domain.messages import (
    AssistantMessage,
    File,
    Message,
    Native,
    Origin,
    Reasoning,
    SystemMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    invalidate_call,
)
from ..domain.model import Api, Capabilities, Cost, Limit, Modalities, Model
from ..domain.wire.codec import BUILTIN_PROTOCOLS

# Ids in the formats of real providers, with near-duplicates that a lossy mapping would merge.
_CALL_IDS = ("call_0", "call_1", "call_10", "list_dir:0", "a.b", "a:b", "abc123XYZ", "", "fc_" + "9" * 80)
_MEDIA_TYPES = ("image/png", "image/jpeg", "application/pdf", "audio/wav", "application/zip")
_NAME_STRATEGY = st.sampled_from(["read", "write", "list_dir", "a", "b2", "type"])


def texts() -> st.SearchStrategy[str]:
    """Generate arbitrary text, often blank, and sometimes with a lone surrogate."""
    return st.text(max_size=20) | st.sampled_from(["", " \n", "Hello.", "cut \ud83d"])


def json_objects() -> st.SearchStrategy[dict[str, Any]]:
    """Generate small JSON objects."""
    leaves = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e9, 1e9) | texts()
    values = st.recursive(
        leaves, lambda children: st.lists(children) | st.dictionaries(_NAME_STRATEGY, children), max_leaves=4
    )
    return st.dictionaries(_NAME_STRATEGY, values, max_size=3)


def files() -> st.SearchStrategy[File]:
    """Generate files of several types, some empty. A text file is valid UTF-8."""
    names = st.none() | _NAME_STRATEGY
    utf8_bytes = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8).map(str.encode)
    binary_files = st.builds(File, st.binary(max_size=8), st.sampled_from(_MEDIA_TYPES), names)
    return binary_files | st.builds(File, utf8_bytes, st.just("text/plain"), names)


def tool_calls() -> st.SearchStrategy[ToolCall]:
    """Generate tool calls whose ids often repeat. Some are marked invalid."""
    calls = st.builds(ToolCall, st.sampled_from(_CALL_IDS), _NAME_STRATEGY, json_objects())
    return calls | calls.map(lambda call: invalidate_call(call, "The arguments were truncated."))


def _build_content_strategy() -> st.SearchStrategy[list[str | Text | File]]:
    return st.lists(texts() | files(), max_size=3)


def assistant_messages() -> st.SearchStrategy[AssistantMessage]:
    """Generate assistant messages with no origin, or from `elsewhere/other` with opaque provider data."""
    signature_data = st.just({"signature": "foreign-signature"})
    opaque_parts = (
        st.builds(Reasoning, texts(), signature_data)
        | st.builds(Text, texts(), signature_data)
        | st.builds(Native, signature_data)
    )
    origins = st.builds(Origin, st.just("elsewhere"), st.just("other"), st.sampled_from(BUILTIN_PROTOCOLS))
    messages_without_origin = st.builds(AssistantMessage, st.lists(texts() | tool_calls(), max_size=3))
    return messages_without_origin | st.builds(
        AssistantMessage, st.lists(texts() | tool_calls() | opaque_parts, max_size=4), origins
    )


def messages() -> st.SearchStrategy[Message]:
    """Generate a message of any role."""
    results = st.builds(
        ToolResultMessage, st.sampled_from(_CALL_IDS), _build_content_strategy(), st.booleans()
    )
    return (
        st.builds(UserMessage, _build_content_strategy())
        | assistant_messages()
        | results
        | st.builds(SystemMessage, texts())
    )


@st.composite
def histories(draw: st.DrawFn, *, damaged: bool = True, max_steps: int = 4) -> list[Message]:
    """Generate histories of up to `max_steps` steps. `damaged` drops, repeats and reorders messages."""
    history: list[Message] = [UserMessage(["Begin.", *draw(_build_content_strategy())])]
    for turn in draw(st.lists(assistant_messages(), max_size=max_steps)):
        results = [
            ToolResultMessage(call.id, draw(_build_content_strategy()), draw(st.booleans()))
            for call in turn.tool_calls
        ]
        history += [turn, *results]
        if not results or draw(st.booleans()):
            history.append(UserMessage(["Go on.", *draw(_build_content_strategy())]))
    if damaged:
        dropped_indexes = draw(st.sets(st.integers(0, len(history) - 1), max_size=2))
        history = [message for index, message in enumerate(history) if index not in dropped_indexes]
        for extra_message in draw(st.lists(messages(), max_size=2)):
            history.insert(draw(st.integers(0, len(history))), extra_message)
    return history


def models() -> st.SearchStrategy[Model]:
    """Generate models with arbitrary capabilities and limits, with or without prices."""
    prices = st.decimals(Decimal(0), Decimal(100), places=2)
    flags = st.booleans()
    input_modalities = st.builds(Modalities, image=flags, audio=flags, video=flags, pdf=flags)
    return st.builds(
        Model,
        id=_NAME_STRATEGY.map(ModelID),
        provider_id=_NAME_STRATEGY.map(ProviderID),
        api=st.builds(Api, _NAME_STRATEGY),
        capabilities=st.builds(
            Capabilities, temperature=flags, reasoning=flags, toolcall=flags, input=input_modalities
        ),
        cost=st.none() | st.builds(Cost, prices, prices),
        limit=st.builds(Limit, st.sampled_from([0, 4096, 200_000]), st.sampled_from([0, 1024, 64_000])),
    )
