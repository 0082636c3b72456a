"""Reads, each in a short piece: memory does not grow with the store, and no reader holds up a checkpoint."""

import hashlib
import sqlite3
from contextlib import closing
from typing import NamedTuple

from edgecore.store.errors import StoreCorrupt
from edgecore.store.schema import Row
from proto.items import Key, Stamp

_PIECE_ROWS = 500
_PIECE_BYTES = 256 * 1024

Place = tuple[str, str]
START: Place = ("", "")


class Scope(NamedTuple):
    """A kind, narrowed to a namespace or a name where those are not empty."""

    kind: str
    namespace: str = ""
    name: str = ""

    def holds(self, key: Key) -> bool:
        return key.kind == self.kind and self.namespace in ("", key.namespace) and self.name in ("", key.name)


class Piece(NamedTuple):
    """Objects by namespace and name, in order. `end` is where the next piece starts; None after the last."""

    rows: dict[Place, Row]
    end: Place | None


def read_object(db: sqlite3.Connection, key: Key) -> tuple[str, bytes, Row] | None:
    """The UID, hash and row at a key."""
    found = db.execute(
        "SELECT uid, hash, version, body FROM objects WHERE kind = ? AND namespace = ? AND name = ?", key
    ).fetchall()
    return (found[0][0], found[0][1], _checked(*found[0][1:])) if found else None


def read_report(db: sqlite3.Connection, key: Key) -> bytes | None:
    query = "SELECT CAST(report AS BLOB) FROM outbox WHERE kind = ? AND namespace = ? AND name = ?"
    found = db.execute(query, key).fetchall()
    return found[0][0] if found else None


def read_stamps(db: sqlite3.Connection, kind: str, after: Place) -> list[tuple[Key, Stamp]]:
    rows = db.execute(
        "SELECT namespace, name, uid, hash, cloud_version FROM objects"
        " WHERE kind = ? AND (namespace, name) > (?, ?) ORDER BY namespace, name LIMIT ?",
        (kind, *after, _PIECE_ROWS),
    )
    return [(Key(kind, *row[:2]), Stamp(*row[2:])) for row in rows]


def read_piece(db: sqlite3.Connection, scope: Scope, after: Place) -> Piece:
    where = "namespace = ? AND name > ?" if scope.namespace else "(namespace, name) > (?, ?)"
    arguments = [scope.kind, scope.namespace or after[0], after[1]]
    if scope.name:
        where += " AND name = ?"
        arguments.append(scope.name)
    query = f"SELECT namespace, name, hash, version, body FROM objects WHERE kind = ? AND {where}"
    rows, size_bytes = {}, 0
    with closing(db.execute(f"{query} ORDER BY namespace, name", arguments)) as cursor:
        for namespace, name, digest, version, body in cursor:
            rows[namespace, name] = _checked(digest, version, body)
            size_bytes += len(body)
            if len(rows) >= _PIECE_ROWS or size_bytes >= _PIECE_BYTES:
                return Piece(rows, (namespace, name))
    return Piece(rows, None)


def _checked(digest: bytes, version: int, body: object) -> Row:
    if not isinstance(body, bytes) or hashlib.sha256(body).digest() != digest:
        raise StoreCorrupt("store.db is corrupt: an object does not match its hash")
    return Row(version, body)
