"""The stored format. Devices have it on disk, so it changes only by a new entry in MIGRATIONS."""

import secrets
import sqlite3

import msgspec

from edgecore.store.errors import StoreCorrupt
from kubetether.errors import UserError
from proto.items import KindInfo, is_frozen

# Entry N takes a file from schema N to N + 1. PRAGMA user_version counts those that have run.
MIGRATIONS = [
    """
    CREATE TABLE state (only INTEGER PRIMARY KEY CHECK (only = 1), json BLOB NOT NULL);
    CREATE TABLE kinds (kind TEXT PRIMARY KEY, json BLOB NOT NULL);
    CREATE TABLE objects (
        kind TEXT NOT NULL,
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        uid TEXT NOT NULL,
        hash BLOB NOT NULL,
        cloud_version TEXT NOT NULL,
        version INTEGER NOT NULL,
        body BLOB NOT NULL,
        claim BLOB,
        claim_hash BLOB,
        UNIQUE (kind, namespace, name)
    );
    CREATE TABLE outbox (
        kind TEXT NOT NULL,
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        report BLOB NOT NULL,
        UNIQUE (kind, namespace, name)
    );
    CREATE TRIGGER withdrawn AFTER DELETE ON objects BEGIN
        DELETE FROM outbox WHERE kind = old.kind AND namespace = old.namespace AND name = old.name;
    END;
    """,
]


class StoreState(msgspec.Struct, frozen=True):
    """`version` counts local changes. `unloaded` is None until the first sync."""

    id: str
    version: int
    unloaded: frozenset[str] | None = None

    def is_loaded(self, kind: str) -> bool:
        return self.unloaded is not None and not is_frozen(kind, self.unloaded)


class Row(msgspec.Struct, frozen=True, gc=False):
    """An object as it is served, with any status overlay applied, and the local version of its last change."""

    version: int
    body: bytes


def schema_version(db: sqlite3.Connection) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise UserError(
            f"store.db has schema {version}, and this edgecore knows schemas up to {len(MIGRATIONS)}",
            "run a newer edgecore, or delete store.db to sync afresh",
        )
    if version < 0:
        raise StoreCorrupt("store.db is corrupt: its schema version is negative")
    return version


def migrate(db: sqlite3.Connection, first_version: int) -> None:
    """Bring the file to the current schema in one transaction. A current file is not written."""
    found = schema_version(db)
    if found == len(MIGRATIONS):
        return
    with db:
        db.executescript(f"BEGIN; {''.join(MIGRATIONS[found:])} PRAGMA user_version = {len(MIGRATIONS)};")
        if found == 0:
            write_state(db, StoreState(new_store_id(), first_version))


def new_store_id() -> str:
    return secrets.token_hex(16)


def read_state(db: sqlite3.Connection) -> StoreState:
    row = db.execute("SELECT CAST(json AS BLOB) FROM state").fetchone()
    if row is None or row[0] is None:
        raise StoreCorrupt("store.db is corrupt: its state is missing")
    return msgspec.json.decode(row[0], type=StoreState)


def write_state(db: sqlite3.Connection, state: StoreState) -> None:
    db.execute("REPLACE INTO state VALUES (1, ?)", (msgspec.json.encode(state),))


def read_kinds(db: sqlite3.Connection) -> dict[str, KindInfo]:
    rows = db.execute("SELECT CAST(json AS BLOB) FROM kinds").fetchall()
    return {info.kind: info for info in (msgspec.json.decode(row[0] or b"", type=KindInfo) for row in rows)}
