"""The list of recently used models, and its stored form."""

from collections.abc import Sequence
from typing import Final

from attrs import frozen

from ..ids import ModelID, ModelRef, ProviderID
from ..jsontext import decode_json, encode_json

MAX_RECENT_MODELS: Final = 10
_FORMAT_VERSION: Final = 1


@frozen
class NewerFormatError(Exception):
    """The stored list has a later format version, and must not be overwritten."""


def promote_model(recent_models: Sequence[ModelRef], model: ModelRef) -> tuple[ModelRef, ...]:
    """Return `recent_models` with `model` moved to the front."""
    return tuple(dict.fromkeys((model, *recent_models)))[:MAX_RECENT_MODELS]


def dump_recent_models(recent_models: Sequence[ModelRef]) -> bytes:
    """Serialize `recent_models` as OpenCode's `model.json`, with a version field."""
    entries = [{"providerID": ref.provider, "modelID": ref.model} for ref in recent_models]
    return encode_json({"version": _FORMAT_VERSION, "recent": entries}) + b"\n"


def load_recent_models(json_bytes: bytes) -> tuple[ModelRef, ...]:
    """Return the valid entries in `json_bytes`. Raises `NewerFormatError` for another version."""
    try:
        document = decode_json(json_bytes)
    except ValueError:
        return ()
    if isinstance(document, dict) and document.get("version", _FORMAT_VERSION) != _FORMAT_VERSION:
        raise NewerFormatError
    match document:
        case {"recent": [*entries]}:
            return tuple(ref for entry in entries if (ref := _parse_entry(entry)))[:MAX_RECENT_MODELS]
    return ()


def _parse_entry(entry: object) -> ModelRef | None:
    match entry:
        case {"providerID": str(provider), "modelID": str(model)} if provider and model:
            return ModelRef(ProviderID(provider), ModelID(model))
    return None
