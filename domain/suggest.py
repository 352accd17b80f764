"""Suggestions for names that were not found, and the detection of typos."""

import re
from collections.abc import Iterable
from typing import Final

lazy from rapidfuzz import fuzz, process
lazy from rapidfuzz.distance import OSA

from .config.parse import normalize_key

_SEPARATORS_PATTERN: Final = re.compile(r"[\W_]+")
_MAX_NAME_CHARS: Final = 200
STRICT_SIMILARITY_CUTOFF: Final = 82
MEDIUM_SIMILARITY_CUTOFF: Final = 72
LOOSE_SIMILARITY_CUTOFF: Final = 55


def suggest_names(
    name: str, candidates: Iterable[str], cutoff: int = LOOSE_SIMILARITY_CUTOFF
) -> tuple[str, ...]:
    """Return up to three most similar candidates, best first, ignoring case and separators.

    `cutoff` is the minimum similarity, from 0 to 100. Ties keep the order of `candidates`.
    """
    names = list(dict.fromkeys(candidates))
    query, choices = _normalize_name(name), [_normalize_name(candidate) for candidate in names]
    # WRatio matches a substring, but scores all names that contain it equally.
    matches = process.extract(query, choices, scorer=fuzz.WRatio, limit=None, score_cutoff=cutoff)
    scored_indexes = [
        (-(2 * (100 if query in choice else partial_score) + fuzz.ratio(query, choice)) / 3, index)
        for choice, partial_score, index in matches
    ]
    return tuple(names[index] for score, index in sorted(scored_indexes)[:3] if -score >= cutoff)


def _normalize_name(name: str) -> str:
    return _SEPARATORS_PATTERN.sub("", name[:_MAX_NAME_CHARS].lower())


_DIGIT_PATTERN: Final = re.compile(r"\d")
_MIN_NAME_LENGTH_FOR_ONE_EDIT: Final = 4
_MIN_NAME_LENGTH_FOR_TWO_EDITS: Final = 12


def find_intended_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that `name` misspells, preferring one that differs only in case and separators."""
    query = normalize_key(name)
    candidate_by_key = {normalize_key(candidate): candidate for candidate in candidates}
    if query in candidate_by_key:
        return candidate_by_key[query]
    return next(
        (candidate for valid_name, candidate in candidate_by_key.items() if _is_typo(query, valid_name)), None
    )


def _is_typo(query: str, valid_name: str) -> bool:
    max_distance = 2 if len(valid_name) >= _MIN_NAME_LENGTH_FOR_TWO_EDITS else 1
    if abs(len(query) - len(valid_name)) > max_distance:
        return False
    is_transposition = sorted(query) == sorted(valid_name)
    if max(len(query), len(valid_name)) < _MIN_NAME_LENGTH_FOR_ONE_EDIT and not is_transposition:
        return False
    # `gpt-4` and `gpt-5` are distinct names, as are `set_user` and `get_user`, and `unlock` and `lock`.
    if _DIGIT_PATTERN.findall(query) != _DIGIT_PATTERN.findall(valid_name):
        return False
    if query[:1] != valid_name[:1] and not (
        is_transposition or query == valid_name[1:] or query[1:] == valid_name
    ):
        return False
    # A second edit counts only if it changes the length or the order: `..._add_user` is not `..._set_user`.
    if len(query) == len(valid_name) and not is_transposition:
        max_distance = 1
    return bool(OSA.distance(query, valid_name, score_cutoff=max_distance) <= max_distance)
