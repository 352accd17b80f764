"""Immutable JSON values for frozen records, and the base class of records that contain secrets."""

from collections.abc import Iterable, Mapping
from typing import Any, Final, NoReturn

from msgspec import Struct

from .errors import InvalidRequest

type JsonObject = Mapping[str, Any]
type JsonDict = dict[str, Any]

MAX_JSON_DEPTH: Final = 200
# Extra depth for the levels that a record adds around a value within `MAX_JSON_DEPTH`.
_RECORD_DEPTH_MARGIN: Final = 8


class RedactedStruct(Struct, frozen=True):
    """An internal record whose fields may contain secrets, so its `repr` omits them."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"


def _reject_mutation(*_args: object, **_kwargs: object) -> NoReturn:
    raise TypeError("This value is part of a frozen record. Use modelport.thaw(value) for a mutable copy.")


class FrozenDict(dict[str, Any]):
    """An immutable, hashable `dict` subclass."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[Any]):
    """An immutable, hashable `list` subclass."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_mutation

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


EMPTY_OBJECT: Final[JsonObject] = FrozenDict()
_IMMUTABLE_TYPES: Final = frozenset({str, int, float, bool, type(None), FrozenDict, FrozenList})


def freeze_value(value: Any, depth: int = 0) -> Any:
    """Return an immutable deep copy of `value`. Raises `InvalidRequest` beyond `MAX_JSON_DEPTH`."""
    if type(value) in _IMMUTABLE_TYPES:
        return value
    if depth > MAX_JSON_DEPTH + _RECORD_DEPTH_MARGIN:
        raise InvalidRequest(f"A JSON value is nested more than {MAX_JSON_DEPTH} levels deep, or is cyclic.")
    if isinstance(value, (dict, Mapping)):
        if _IMMUTABLE_TYPES.issuperset(map(type, value.values())):
            return FrozenDict(value)
        return FrozenDict({key: freeze_value(child, depth + 1) for key, child in value.items()})
    if isinstance(value, (list, tuple)):
        return FrozenList([freeze_value(child, depth + 1) for child in value])
    return value


def freeze_object(value: JsonObject | None, description: str = "A JSON object field") -> JsonObject:
    """Freeze a field that must be a JSON object, or `None` for an empty one. Errors use `description`."""
    if value is EMPTY_OBJECT or value is None:
        return EMPTY_OBJECT
    if not isinstance(value, (dict, Mapping)):
        raise InvalidRequest(f"{description} must be a dict, got {type(value).__name__}.")
    frozen_object: JsonObject = freeze_value(value) if value else EMPTY_OBJECT
    return frozen_object


def freeze_strings(value: str | Iterable[str] | None) -> tuple[str, ...]:
    """Convert a string, an iterable of strings or `None` to a tuple. The caller validates the items."""
    if isinstance(value, str):
        return (value,)
    if not value:
        return ()
    return tuple(value) if isinstance(value, (list, tuple, Iterable)) else (value,)


def thaw(value: Any) -> Any:
    """Return a mutable deep copy of `value`, made of plain dicts and lists."""
    if isinstance(value, (dict, frozendict)):
        return {key: thaw(child) for key, child in value.items()}
    if isinstance(value, (list, tuple)):
        return [thaw(child) for child in value]
    return value


def merge_objects(*objects: JsonObject) -> JsonDict:
    """Merge `objects` recursively. Later values take precedence, and lists are replaced."""
    merged_object: JsonDict = {}
    for json_object in objects:
        for key, value in json_object.items():
            previous_value = merged_object.get(key)
            are_objects = isinstance(previous_value, dict) and isinstance(value, dict)
            merged_object[key] = merge_objects(merged_object[key], value) if are_objects else value
    return merged_object
