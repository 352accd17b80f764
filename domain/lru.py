"""A least-recently-used cache, bounded by entry count and total weight."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress


class LruCache[V]:
    """An LRU cache of at most `max_entries` values and `max_weight` in total, thread-safe without a lock."""

    __slots__ = ("_items", "_max_entries", "_max_weight")

    def __init__(self, max_entries: int, max_weight: int | None = None) -> None:
        self._items: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._max_entries = max_entries
        self._max_weight = max_weight

    def get_value(self, key: Hashable) -> V | None:
        """Return the value for `key` and mark it most recently used, or return `None`."""
        if key not in self._items:  # Cache misses are common, and raising `KeyError` is slow.
            return None
        try:
            self._items.move_to_end(key)
            return self._items[key][0]
        except KeyError:
            return None

    def discard_key(self, key: Hashable) -> None:
        """Remove `key` if present."""
        self._items.pop(key, None)

    def put_value(self, key: Hashable, value: V, weight: int = 0) -> V:
        """Store and return `value`, evicting the least recently used entries."""
        items = self._items
        if self._max_weight is not None and weight > self._max_weight:
            self.discard_key(key)
            return value
        items[key] = (value, weight)
        excess_weight = 0
        if weight and self._max_weight is not None:
            excess_weight = sum([item[1] for item in list(items.values())]) - self._max_weight
        with suppress(KeyError):
            while excess_weight > 0 or len(items) > self._max_entries:
                excess_weight -= items.popitem(last=False)[1][1]
        return value
