"""The keys that wait for a batch, ordered so that what is cheap to send does not wait behind bulk."""

from collections.abc import Iterator
from enum import IntEnum

from proto.items import Key, is_frozen


class Priority(IntEnum):
    CHANGE = 0  # a delete, or an update that has not turned out to be large
    SMALL = 1  # a new object with a small body
    BULK = 2


CHANGE, SMALL, BULK = Priority  # an enum is slow to look a member up


class DirtyKeys:
    __slots__ = ("_by_priority",)

    def __init__(self) -> None:
        # By kind, oldest first. A key is in at most one.
        self._by_priority: tuple[dict[str, dict[Key, None]], ...] = ({}, {}, {})

    def __bool__(self) -> bool:
        return any(self._by_priority)

    def __contains__(self, key: Key) -> bool:
        for by_kind in self._by_priority:  # noqa: SIM110 - a generator takes twice as long
            if by_kind and key in by_kind.get(key.kind, ()):
                return True
        return False

    def __iter__(self) -> Iterator[Key]:
        for by_kind in self._by_priority:
            for keys in by_kind.values():
                yield from keys

    def at_most(self, count: int) -> list[Key]:
        """All the keys, or none if there are more than that."""
        found: list[Key] = []
        for by_kind in self._by_priority:
            for keys in by_kind.values() if by_kind else ():
                if (count := count - len(keys)) < 0:
                    return []
                found += keys
        return found

    def clear(self) -> None:
        for by_kind in self._by_priority:
            by_kind.clear()

    def has(self, priority: Priority) -> bool:
        return bool(self._by_priority[priority])

    def of_kind(self, kind: str) -> Iterator[Key]:
        for by_kind in self._by_priority:
            yield from by_kind.get(kind, ())

    def sendable(self, priority: Priority, frozen: frozenset[str]) -> Iterator[Key]:
        for kind, keys in self._by_priority[priority].items():
            if not is_frozen(kind, frozen):
                yield from keys

    def add(self, key: Key, priority: Priority) -> None:
        """A key that is already there keeps its place, so one that changes often still gets its turn."""
        kind = key.kind
        for by_kind in self._by_priority:
            if kind in by_kind and key in by_kind[kind]:
                return
        self._by_priority[priority].setdefault(kind, {})[key] = None

    def move(self, key: Key, priority: Priority) -> None:
        if key not in self._by_priority[priority].get(key.kind, ()):
            self.discard(key)
            self._by_priority[priority].setdefault(key.kind, {})[key] = None

    def discard(self, key: Key) -> None:
        for by_kind in self._by_priority:
            if by_kind and key in (keys := by_kind.get(key.kind, {})):
                del keys[key]
                if not keys:
                    del by_kind[key.kind]
                return

    def end_turn(self, kind: str, priority: Priority) -> None:
        """Moves the kind to the back, so that a busy kind starves no other."""
        if kind in (by_kind := self._by_priority[priority]):
            by_kind[kind] = by_kind.pop(kind)
