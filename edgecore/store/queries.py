"""Reads, each in a short piece: memory does not grow with the store, and no reader holds up a checkpoint."""

import hashlib
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import msgspec

from edgecore.store.errors import StoreCorrupt
from edgecore.store.schema import Row
from proto.items import Key, Stamp
from proto.status import ENDPOINT_SLICE, Claimed, merge, merge_endpoints

_PIECE_ROWS = 500
_PIECE_BYTES = 256 * 1024
_HELD = "kind, uid, hash, version, body, claim, claim_hash"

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


class Held(NamedTuple):
    """All that is stored of one object. `body` is the cloud's, verbatim."""

    kind: str
    uid: str
    hash: bytes
    version: int
    body: bytes
    claim: bytes | None

    @property
    def claimed(self) -> Claimed | None:
        return msgspec.json.decode(self.claim, type=Claimed) if self.claim else None

    @property
    def row(self) -> Row:
        if (claimed := self.claimed) is None:
            return Row(self.version, self.body)
        obj = msgspec.json.decode(self.body)
        shown = (
            merge_endpoints(obj, claimed) if self.kind == ENDPOINT_SLICE else merge(self.kind, obj, claimed)
        )
        return Row(self.version, msgspec.json.encode(shown))


def read_object(db: sqlite3.Connection, key: Key) -> Held | None:
    query = f"SELECT {_HELD} FROM objects WHERE kind = ? AND namespace = ? AND name = ?"
    found = db.execute(query, key).fetchall()
    return _checked(found[0]) if found else None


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
    query = f"SELECT namespace, name, {_HELD} FROM objects WHERE kind = ? AND {where}"
    rows, size_bytes = {}, 0
    with closing(db.execute(f"{query} ORDER BY namespace, name", arguments)) as cursor:
        for namespace, name, *columns in cursor:
            rows[namespace, name] = row = _checked(columns).row
            size_bytes += len(row.body)
            if len(rows) >= _PIECE_ROWS or size_bytes >= _PIECE_BYTES:
                return Piece(rows, (namespace, name))
    return Piece(rows, None)


def has_hash(data: object, digest: object) -> bool:
    return isinstance(data, bytes) and hashlib.sha256(data).digest() == digest


def _checked(columns: Sequence[Any]) -> Held:
    held = Held(*columns[:-1])
    if not has_hash(held.body, held.hash) or not (held.claim is None or has_hash(held.claim, columns[-1])):
        raise StoreCorrupt("store.db is corrupt: an object does not match its hash")
    return held
