"""A cache with a bound on its bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

_ENTRY_OVERHEAD_BYTES = 400


class LruCache(Generic[V]):
    """Keeps the most recently used values, up to a total size."""

    def __init__(self, capacity_bytes: int) -> None:
        self._room_bytes = capacity_bytes
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()

    def get(self, key: Hashable) -> V | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def discard(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            self._room_bytes += entry[1]

    def add(self, key: Hashable, value: V, size_bytes: int) -> None:
        if self.get(key) is None:
            self._entries[key] = value, size_bytes + _ENTRY_OVERHEAD_BYTES
            self._room_bytes -= size_bytes + _ENTRY_OVERHEAD_BYTES
            while self._room_bytes < 0:
                self._room_bytes += self._entries.popitem(last=False)[1][1]
