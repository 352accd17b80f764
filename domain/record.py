"""The base class of the records that are imported on the first call."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from reprlib import recursive_repr
from typing import Any

from attrs import fields


class Record:
    """Equality, hashing and `repr` by attrs fields, for a class with `@frozen(eq=False, repr=False)`.

    They behave like the methods that attrs generates, and follow each field's `eq` flag and `repr`. attrs
    compiles those for every class on import, which nearly doubles the time to define it.
    """

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return _get_comparison_key(self) == _get_comparison_key(other)

    def __hash__(self) -> int:
        return hash(_get_comparison_key(self))

    @recursive_repr()
    def __repr__(self) -> str:
        record_type: Any = type(self)
        items = (
            f"{field.name}={(repr if field.repr is True else field.repr)(getattr(self, field.name))}"
            for field in fields(record_type)
            if field.repr
        )
        return f"{record_type.__qualname__.rpartition('>.')[2]}({', '.join(items)})"


def _get_comparison_key(record: Any) -> object:
    return _build_key_getter(record.__class__)(record)


@cache
def _build_key_getter(record_type: Any) -> Callable[[object], object]:
    """Return a function that returns a record's class and the values of its compared fields."""
    return attrgetter("__class__", *[field.name for field in fields(record_type) if field.eq])
