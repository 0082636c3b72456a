"""Transactions. Once the store is open, everything here runs on its one writer thread."""

import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from edgecore.store import database
from edgecore.store.errors import StoreCorrupt, store_errors
from edgecore.store.history import MAX_BYTES, Change
from edgecore.store.queries import read_object
from edgecore.store.schema import Row, State, read_kinds, read_state, write_state
from proto.changes import Changes
from proto.items import KindInfo, is_frozen

_PUT = """
    INSERT INTO objects VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (kind, namespace, name) DO UPDATE
    SET uid = excluded.uid, hash = excluded.hash, cloud_version = excluded.cloud_version,
        version = excluded.version, body = excluded.body
"""
_REMOVE = "DELETE FROM objects WHERE kind = ? AND namespace = ? AND name = ?"


class Committed(NamedTuple):
    state: State
    kinds: dict[str, KindInfo]
    changes: list[Change]


class Writer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = database.open_writer(path)
        with store_errors():
            self.state = read_state(self._db)
            self.kinds = read_kinds(self._db)
            self._inodes = self._read_inodes()
        # A store restored from a backup would issue again versions that clients saw with other content.
        self._skip = secrets.randbits(24)

    def close(self) -> None:
        """Leave store.db complete by itself, if the disk allows."""
        with suppress(sqlite3.Error):
            self._db.execute("PRAGMA busy_timeout = 0")
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._db.close()

    def check(self) -> None:
        """SQLite goes on writing to a file that has lost its name, and that would not survive a restart."""
        with store_errors():
            try:
                if self._read_inodes() != self._inodes:
                    raise StoreCorrupt("store.db was replaced while in use")
            except FileNotFoundError:
                raise StoreCorrupt("store.db was deleted while in use") from None

    def commit(self, changes: Changes, announce: Callable[[list[Change]], None]) -> Committed:
        """Apply all or nothing. `announce` is called before any other connection can see the result."""
        self.check()
        kinds = {info.kind: info for info in changes.kinds if self.kinds.get(info.kind) != info}
        with store_errors(), self._db as db:
            db.execute("BEGIN IMMEDIATE")
            for info in kinds.values():
                db.execute("REPLACE INTO kinds VALUES (?, ?)", (info.kind, msgspec.json.encode(info)))
            made, size_bytes = [], 0
            for change in self._apply(changes):
                size_bytes += change.size_bytes
                made.append(change if size_bytes <= MAX_BYTES else change._replace(old=None, new=None))
            version = made[-1].version if made else self.state.version
            state = State(self.state.id, version, _still_unloaded(self.state.unloaded, changes.unloaded))
            if state != self.state:
                write_state(db, state)
            announce(made)
        self.state = state
        if kinds:
            self.kinds = self.kinds | kinds
        if made:
            self._skip = 0
        return Committed(state, self.kinds, made)

    def _apply(self, changes: Changes) -> Iterator[Change]:
        version = self.state.version + self._skip
        for key, stamp, body in changes.puts:
            uid, digest, old = read_object(self._db, key) or (None, None, None)
            if digest == stamp.hash:
                continue
            if old and uid != stamp.uid:
                # Two versions, so that a watch can resume between the deletion and the creation.
                version += 1
                yield Change(version, key, old, None)
                old = None
            version += 1
            self._db.execute(_PUT, (*key, *stamp, version, body))
            yield Change(version, key, old, Row(version, body))
        for key, removed_uid in changes.removals:
            uid, _, old = read_object(self._db, key) or (None, None, None)
            if uid == removed_uid:
                version += 1
                self._db.execute(_REMOVE, key)
                yield Change(version, key, old, None)

    def _read_inodes(self) -> tuple[int, int]:
        return self._path.stat().st_ino, database.beside(self._path, "-wal").stat().st_ino


def _still_unloaded(before: frozenset[str] | None, now: frozenset[str] | None) -> frozenset[str] | None:
    """A kind that was once loaded stays served: what the store holds of it is old, but whole."""
    if before is None or now is None:
        return now if before is None else before
    return frozenset(name for name in before | now if is_frozen(name, before) and is_frozen(name, now))
