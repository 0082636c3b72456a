"""The file itself: opening it, proving it sound, and setting it aside when it is not."""

import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from edgecore.store.errors import StoreCorrupt, store_errors
from edgecore.store.queries import has_hash
from edgecore.store.schema import migrate, read_kinds, read_state, schema_version, write_state
from kubetether.files import sync_folder
from kubetether.logs import printable
from proto.items import Key, read_item

log = logging.getLogger(__name__)

FILE_NAME = "store.db"
_MAGIC = b"SQLite format 3\0"
_CACHE_KIB = 512
_KEPT_LOG_BYTES = 8 * 2**20


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


def open_reader(path: Path) -> sqlite3.Connection:
    """The read connection of the process that also writes."""
    db = connect(path, "mode=ro")
    db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
    return db


def open_untouched(path: Path) -> sqlite3.Connection:
    """Read without creating or changing any file, which a plain read-only connection to a WAL would do."""
    if beside(path, "-wal").exists() and beside(path, "-shm").exists():
        return connect(path, "mode=ro&readonly_shm=1")
    if not has_content(beside(path, "-wal")):
        return connect(path, "mode=ro&immutable=1")
    # A log with no index has no writer. In exclusive mode SQLite builds the index in memory.
    db = connect(path, "mode=ro&vfs=unix-none")
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    return db


def open_writer(path: Path) -> sqlite3.Connection:
    """Open a sound file of the current schema, making it if it is missing."""
    with store_errors():
        if has_content(path):
            _refuse_foreign(path)
        else:
            # A log left by a deleted store must never be replayed into the new one.
            remove(path)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            sync_folder(path.parent)
        # SQLite gives the files that it makes the mode of the main one.
        for file in (path, beside(path, "-wal"), beside(path, "-shm")):
            if file.exists() and file.stat().st_mode & 0o777 != 0o600:
                file.chmod(0o600)
        db = connect(path, "mode=rw")
        try:
            db.executescript(f"""
                PRAGMA synchronous = FULL;
                PRAGMA journal_mode = WAL;
                PRAGMA journal_size_limit = {_KEPT_LOG_BYTES};
                PRAGMA cache_size = -{_CACHE_KIB};
                PRAGMA secure_delete = ON;
            """)
            if (verdict := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise StoreCorrupt(f"store.db is corrupt: {' '.join(verdict.split())}")
            migrate(db)
            read_state(db)
            read_kinds(db)
            _drop_damaged_objects(db)
            _drop_damaged_claims(db)
        except BaseException:
            db.close()
            raise
        return db


def set_aside(path: Path, cause: str) -> None:
    """Move the file out of the way, keeping it and the one before it for diagnosis."""
    newest, older = beside(path, ".corrupt"), beside(path, ".corrupt.1")
    with store_errors():
        if has_content(path):
            for source, target in ((newest, older), (path, newest)):
                remove(target)
                for suffix in ("", "-wal"):
                    if beside(source, suffix).exists():
                        beside(source, suffix).rename(beside(target, suffix))
            log.warning("%s; set it aside as %s, and will sync afresh", printable(cause), newest)
        else:
            log.warning("%s; will sync afresh", printable(cause))
        remove(path)


def remove(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        beside(path, suffix).unlink(missing_ok=True)


def _refuse_foreign(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise StoreCorrupt("store.db is corrupt: it is not an SQLite file")
    # A hot journal means that making the file was interrupted, and only a writer can roll that back.
    if not beside(path, "-journal").exists():
        with closing(open_untouched(path)) as db:
            schema_version(db)


def _drop_damaged_objects(db: sqlite3.Connection) -> None:
    """SQLite checks its structure, not our bytes. A dropped object comes back with the next sync."""
    rows = db.execute(
        "SELECT rowid, kind, namespace, name, uid, hash, cloud_version, CAST(body AS BLOB) FROM objects"
    )
    damaged = {row[0]: row[1] for row in rows if not _is_sound(Key(*row[1:4]), row[4:7], row[7])}
    if not damaged:
        return
    state = read_state(db)
    # A kind that lacks an object is not served: a kubelet would take the gap for a deletion.
    unloaded = None if state.unloaded is None else state.unloaded | set(damaged.values())
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.executemany("DELETE FROM objects WHERE rowid = ?", ((rowid,) for rowid in damaged))
        write_state(db, msgspec.structs.replace(state, version=state.version + 1, unloaded=unloaded))
    kinds = printable(", ".join(sorted(set(damaged.values()))))
    log.warning("dropped %d corrupt object(s) from store.db; %s must sync again", len(damaged), kinds)


def _drop_damaged_claims(db: sqlite3.Connection) -> None:
    """The kubelet sees that the status differs from its own, and writes it again."""
    rows = db.execute("SELECT rowid, claim, claim_hash FROM objects WHERE claim IS NOT NULL")
    damaged = [rowid for rowid, claim, digest in rows if not has_hash(claim, digest)]
    if not damaged:
        return
    state = read_state(db)
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.executemany(
            "UPDATE objects SET claim = NULL, claim_hash = NULL, version = ? WHERE rowid = ?",
            ((state.version + 1, rowid) for rowid in damaged),
        )
        write_state(db, msgspec.structs.replace(state, version=state.version + 1))
    log.warning("dropped the kubelet's corrupt status of %d object(s) from store.db", len(damaged))


def _is_sound(key: Key, stamp: tuple[object, ...], body: bytes) -> bool:
    try:
        return read_item(key, body).stamp == stamp
    except ValueError:
        return False
