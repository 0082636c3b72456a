"""The recent changes, in memory, which let a watch resume and a paged list stay at one version.

Each watcher is only a cursor into this one log, so a thousand watchers use no more memory than one. The log keeps
KEPT_BYTES for clients that reconnect, and up to MAX_BYTES while an open cursor is behind.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from edgecore.store.errors import Expired
from edgecore.store.schema import Row
from proto.items import Key

KEPT_BYTES = 2 * 2**20
MAX_BYTES = 16 * 2**20
_OVERHEAD_BYTES = 512


class Change(msgspec.Struct, gc=False):
    """One change of one key. Both `old` and `new` are None if the commit was too large or the old copy damaged."""

    version: int
    key: Key
    old: Row | None
    new: Row | None
    size_bytes: int = _OVERHEAD_BYTES  # in memory; computed from the rows

    def __post_init__(self) -> None:
        old, new = self.old, self.new
        self.size_bytes = _OVERHEAD_BYTES + (len(old.body) if old else 0) + (len(new.body) if new else 0)

    @property
    def lacks_objects(self) -> bool:
        return self.old is None and self.new is None


class History:
    def __init__(self, version: int) -> None:
        self.version = version
        self._opened_at = version
        self._first: int | None = None
        self._order: deque[Change] = deque()
        self._by_kind: defaultdict[str, deque[Change]] = defaultdict(deque)
        self._size_bytes = 0
        self._compacted_at: dict[str, int] = {}
        self._cursors: defaultdict[str, set[Cursor]] = defaultdict(set)
        self._ended = False

    def extend(self, changes: Sequence[Change]) -> None:
        if not changes:
            return
        self._first = self._first or changes[0].version
        self.version = changes[-1].version
        kinds = set()
        for change in changes:
            kinds.add(kind := change.key.kind)
            if change.new or change.old:
                self._order.append(change)
                self._by_kind[kind].append(change)
                self._size_bytes += change.size_bytes
            else:
                self._compacted_at[kind] = change.version
        for kind in kinds:
            for cursor in self._cursors[kind]:
                cursor.wake.set()
        if self._size_bytes > KEPT_BYTES:
            self._trim()

    def end(self) -> None:
        """Expires every version, because the store is being replaced."""
        self._ended = True
        for cursors in self._cursors.values():
            for cursor in cursors:
                cursor.wake.set()

    def since(self, kind: str, version: int) -> list[Change]:
        """Every change to a kind after `version`, oldest first, or Expired."""
        issued = version == self._opened_at or (self._first and self._first <= version <= self.version)
        if self._ended or not issued or version < self._compacted_at.get(kind, 0):
            raise Expired(f"too old resource version: {version} ({self.version})")
        later = []
        for change in reversed(self._by_kind[kind]):
            if change.version <= version:
                break
            later.append(change)
        return later[::-1]

    @contextmanager
    def follow(self, kind: str, version: int) -> Iterator["Cursor"]:
        """Keeps a kind's changes after `version` for the cursor, as far as MAX_BYTES allows."""
        cursor = Cursor(self, kind, version)
        self._cursors[kind].add(cursor)
        try:
            yield cursor
        finally:
            self._cursors[kind].discard(cursor)

    def _trim(self) -> None:
        needed = {kind: min(c.version for c in cursors) for kind, cursors in self._cursors.items() if cursors}
        while self._size_bytes > KEPT_BYTES:
            oldest = self._order[0]
            kind = oldest.key.kind
            if self._size_bytes <= MAX_BYTES and oldest.version > needed.get(kind, oldest.version):
                return
            self._order.popleft()
            self._by_kind[kind].popleft()
            self._size_bytes -= oldest.size_bytes
            self._compacted_at[kind] = max(oldest.version, self._compacted_at.get(kind, 0))


class Cursor:
    """One reader's position in the history. `wake` is set when there may be more to read."""

    def __init__(self, history: History, kind: str, version: int) -> None:
        self.version = version
        self.wake = asyncio.Event()
        self._history = history
        self._kind = kind

    @property
    def is_behind(self) -> bool:
        return self.version != self._history.version

    def peek(self, limit_bytes: int) -> tuple[list[Change], int]:
        """The next changes, with about `limit_bytes` to send, and the `version` to set once they are dealt with."""
        changes = self._history.since(self._kind, self.version)
        for count, change in enumerate(changes, 1):
            if row := change.new or change.old:
                limit_bytes -= _OVERHEAD_BYTES + len(row.body)
            if limit_bytes <= 0:
                return changes[:count], change.version
        return changes, self._history.version
