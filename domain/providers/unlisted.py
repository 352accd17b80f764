"""Models that the catalog lacks: fine-tunes, dated snapshots and new releases."""

import re
from itertools import takewhile
from typing import Final

from msgspec.structs import replace

from ..catalog.entries import ModelEntry, ProviderEntry
from ..catalog.index import Catalog, ModelEntries
from ..catalog.models import build_default_entry, build_models
from ..changes import Change
from ..errors import APIError, ModelNotFound, ModelportError
from ..ids import ModelID
from ..model import Model
from ..suggest import find_intended_name
from .state import ProviderState, make_model_not_found_error, suggest_similar_models

UNLISTED_MODEL_CHANGE: Final = Change(
    "unlisted-model",
    "The catalog does not list this model, so it has its model family's settings and no known cost.",
)
_MAX_MODEL_ID_LENGTH: Final = 512
_DATE_PATTERN: Final = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d\d-\d{4}|\d{8}|\d{4})\b")
_MODEL_NOT_FOUND_PATTERN: Final = re.compile(
    r"model_?not_?found|deploymentnotfound|(no such|unknown|invalid|not a valid) model\b"
    r"|model identifier is invalid|not_found_error.{0,40}model: "
    r"|\bmodels?\b.{0,200}\b(not found|not exist|doesn't exist)",
    re.IGNORECASE,
)


def build_unlisted_model(state: ProviderState, model_id: ModelID) -> Model:
    """Return the model `model_id` with the settings of the most similar catalog model, and no cost.

    Raises `ModelNotFound` if `model_id` misspells a listed model, or if a list or a status excludes it.
    """
    provider_id = state.provider.id
    entries = state.catalog.models(provider_id)
    if (
        not model_id.isprintable()
        or model_id != model_id.strip()
        or len(model_id) > _MAX_MODEL_ID_LENGTH
        or state.models.get_exclusion_reason(model_id)
        or is_misspelled(model_id, state)
    ):
        raise make_model_not_found_error(state, model_id)
    nearest_entry = _find_nearest_entry(model_id, entries) or build_default_entry(ModelEntry())
    entry = replace(
        nearest_entry, id=None, name=None, cost=None, status=None, release_date=None, experimental=None
    )
    models = build_models(
        provider_id,
        Catalog({provider_id: state.entry or ProviderEntry(provider_id)}, lambda _: {model_id: entry}),
        state.config,
    )
    if reason := models.get_exclusion_reason(model_id):
        suggestions = suggest_similar_models(state, model_id)
        raise ModelNotFound(f"{f'{provider_id}/{model_id}'!r:.200} {reason}", suggestions=suggestions)
    return models[model_id]


def is_misspelled(model_id: str, state: ProviderState) -> bool:
    """Return whether `model_id` is one of the provider's models with a typo in its letters."""
    listed_ids = (*state.catalog.models(state.provider.id).list_ids(), *state.config.models)
    intended_id = find_intended_name(model_id, listed_ids)
    # A letter after a version number names another model, as in `gpt-4o` and `glm-4.5v`.
    return intended_id is not None and not (
        intended_id[-1].isdigit() and model_id[:-1] == intended_id and model_id[-1].isalpha()
    )


def _parse_model_name(name: str) -> tuple[list[str], list[int]]:
    """Return the words and the version numbers of a name, without its vendor, date or fine-tune suffix."""
    base_name = name.lower().removeprefix("ft:").rpartition("/")[2].partition(":")[0].partition(".ft-")[0]
    base_name = _DATE_PATTERN.sub("", base_name)
    return re.findall(r"[a-z]+", base_name), [int(number) for number in re.findall(r"[0-9]+", base_name)]


def _find_nearest_entry(name: str, entries: ModelEntries) -> ModelEntry | None:
    """Return the chat model with the longest common word prefix, and the closest version, older first."""
    name_words, version = _parse_model_name(name)
    candidates = []
    for model_id in entries.list_ids():
        candidate_words, candidate_version = _parse_model_name(model_id)
        common_word_count = sum(takewhile(bool, map(str.__eq__, name_words, candidate_words, strict=False)))
        if common_word_count and (entry := entries.get(model_id)) and entry.type in (None, "chat"):
            is_older = candidate_version <= version
            rank = (
                common_word_count,
                name_words == candidate_words,
                is_older,
                candidate_version if is_older else [-number for number in candidate_version],
                -len(candidate_words),
                entry.release_date or "",
            )
            candidates.append((rank, entry))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def convert_missing_model_error(state: ProviderState, name: ModelID, error: ModelportError) -> ModelportError:
    """Return `ModelNotFound` with suggestions if `error` reports that the provider has no such model."""
    if not (
        isinstance(error, APIError)
        and error.status in (400, 404, 422)
        and _MODEL_NOT_FOUND_PATTERN.search(f"{error.code} {error.body[:2000]}")
    ):
        return error
    suggestions = suggest_similar_models(state, name)
    hint = f" Did you mean {', '.join(suggestions)}?" if suggestions else ""
    return ModelNotFound(f"{error.message}{hint}", suggestions=suggestions)
