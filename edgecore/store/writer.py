"""Transactions. Once the store is open, everything here runs on its one writer thread."""

import hashlib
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
from edgecore.store.queries import Held, read_object
from edgecore.store.schema import State, read_kinds, read_state, write_state
from proto.changes import Changes
from proto.items import KindInfo, is_frozen
from proto.work import is_work

_PUT = """
    INSERT INTO objects VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL) ON CONFLICT (kind, namespace, name) DO UPDATE
    SET uid = excluded.uid, hash = excluded.hash, cloud_version = excluded.cloud_version,
        version = excluded.version, body = excluded.body
"""
_CLAIM = """
    UPDATE objects SET version = ?4, claim = ?5, claim_hash = ?6 WHERE kind = ?1 AND namespace = ?2 AND name = ?3
"""
_REPORT = """
    REPLACE INTO outbox SELECT kind, namespace, name, ?4 FROM objects WHERE kind = ?1 AND namespace = ?2 AND name = ?3
"""
_SECRET = "v1/Secret"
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
        self._erase_due = False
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
            db.executemany(_REPORT, [(*key, report) for key, report in changes.reports])
            retired = {kind for kind in changes.retired if kind in self.kinds and not self._holds(kind)}
            db.executemany("DELETE FROM kinds WHERE kind = ?", [(kind,) for kind in retired])
            version = made[-1].version if made else self.state.version
            state = State(self.state.id, version, self._unloaded_after(changes.unloaded))
            if state != self.state:
                write_state(db, state)
            announce(made)
        self._erase_due |= any(
            c.key.kind == _SECRET or is_work(c.key.kind) for c in made if c.old or c.is_forgotten
        )
        if self._erase_due:
            self._erase_due = not self._empty_log()
        self.state = state
        if kinds or retired:
            self.kinds = {kind: info for kind, info in (self.kinds | kinds).items() if kind not in retired}
        if made:
            self._skip = 0
        return Committed(state, self.kinds, made)

    def _apply(self, changes: Changes) -> Iterator[Change]:
        version = self.state.version + self._skip
        for key, stamp, body in changes.puts:
            old = read_object(self._db, key)
            if old and old.hash == stamp.hash:
                continue
            if old and old.uid != stamp.uid:
                # Two versions, so that a watch can resume between the deletion and the creation.
                version += 1
                self._db.execute(_CLAIM, (*key, old.version, None, None))
                yield Change(version, key, old.row, None)
                old = None
            version += 1
            self._db.execute(_PUT, (*key, *stamp, version, body))
            new = Held(key.kind, stamp.uid, stamp.hash, version, body, old.claim if old else None)
            yield Change(version, key, old.row if old else None, new.row)
        for key, uid, claim in changes.claims:
            if (old := read_object(self._db, key)) and old.uid == uid:
                version += 1
                self._db.execute(_CLAIM, (*key, version, claim, hashlib.sha256(claim).digest()))
                yield Change(version, key, old.row, old._replace(version=version, claim=claim).row)
        for key, uid in changes.removals:
            if (old := read_object(self._db, key)) and old.uid == uid:
                version += 1
                self._db.execute(_REMOVE, key)
                yield Change(version, key, old.row, None)

    def _empty_log(self) -> bool:
        """Deleted rows are overwritten in the file, but old frames of the log would still hold them."""
        with suppress(sqlite3.Error):
            return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        return False

    def _holds(self, name: str) -> bool:
        """Whether there is an object of this kind, or of any kind of this apiVersion."""
        query = "SELECT 1 FROM objects WHERE kind = ?1 OR (kind > ?1 || '/' AND kind < ?1 || '0') LIMIT 1"
        return self._db.execute(query, (name,)).fetchone() is not None

    def _unloaded_after(self, now: frozenset[str] | None) -> frozenset[str] | None:
        """A kind whose objects were once loaded stays served: they are old, but whole."""
        before = self.state.unloaded
        if before is None or now is None:
            return now if before is None else before
        return frozenset(
            name
            for name in before | now
            if is_frozen(name, now) and (is_frozen(name, before) or not self._holds(name))
        )

    def _read_inodes(self) -> tuple[int, int]:
        return self._path.stat().st_ino, database.beside(self._path, "-wal").stat().st_ino
