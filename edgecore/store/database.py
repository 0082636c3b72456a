"""Opens store.db, and moves it aside when it is corrupt."""

import logging
import os
import sqlite3
from contextlib import closing, suppress
from operator import methodcaller
from pathlib import Path

from edgecore.store.errors import StoreCorrupt, store_errors
from edgecore.store.schema import migrate, schema_version
from kubetether.files import fsync_folder
from kubetether.logs import printable

log = logging.getLogger(__name__)

FILE_NAME = "store.db"
CORRUPT_SUFFIXES = (".corrupt", ".corrupt.1")  # the newer copy first
_MAGIC = b"SQLite format 3\0"
_CACHE_KIB = 512
_KEPT_LOG_BYTES = 8 * 2**20


def with_suffix(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
    # A damaged name must reach the checks, which can work out the right one.
    db.text_factory = methodcaller("decode", "utf-8", "replace")
    return db


def can_write(path: Path) -> bool:
    """Checked before opening, because SQLite silently opens a file read-only when it cannot write to it."""
    files = (path, with_suffix(path, "-wal"), with_suffix(path, "-shm"))
    for file in files:
        # SQLite gives the files that it makes the mode of the main one.
        with suppress(OSError):
            if file.stat().st_mode & 0o777 != 0o600:
                file.chmod(0o600)
    return all(os.access(file if file.exists() else path.parent, os.W_OK) for file in files)


def open_reader(path: Path, *, writable: bool) -> sqlite3.Connection:
    """A read connection of the process that owns the store."""
    db = connect(path, "mode=ro") if writable else open_without_writing(path)
    db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
    return db


def open_without_writing(path: Path) -> sqlite3.Connection:
    """Read without creating or changing any file, which a plain read-only connection to a WAL would do."""
    if with_suffix(path, "-wal").exists() and with_suffix(path, "-shm").exists():
        return connect(path, "mode=ro&readonly_shm=1")
    if not has_content(with_suffix(path, "-wal")):
        return connect(path, "mode=ro&immutable=1")
    # A log with no index has no writer. In exclusive mode SQLite builds the index in memory.
    db = connect(path, "mode=ro&vfs=unix-none")
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    return db


def open_writer(path: Path, first_version: int) -> sqlite3.Connection:
    """Open the file at the current schema, making it if it is missing."""
    with store_errors():
        if has_content(path):
            _refuse_foreign(path)
        else:
            # A log left by a deleted store must never be replayed into the new one.
            remove(path)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            fsync_folder(path.parent)
        db = connect(path, "mode=rw")
        try:
            db.executescript(f"""
                PRAGMA synchronous = FULL;
                PRAGMA journal_mode = WAL;
                PRAGMA journal_size_limit = {_KEPT_LOG_BYTES};
                PRAGMA cache_size = -{_CACHE_KIB};
                PRAGMA secure_delete = ON;
            """)
            migrate(db, first_version)
        except BaseException:
            db.close()
            raise
        return db


def set_aside(path: Path, cause: str) -> None:
    """Move the file out of the way, keeping it and the one before it for diagnosis until the next sync."""
    newest, older = (with_suffix(path, suffix) for suffix in CORRUPT_SUFFIXES)
    with store_errors():
        if has_content(path):
            for source, target in ((newest, older), (path, newest)):
                remove(target)
                for suffix in ("", "-wal"):
                    if with_suffix(source, suffix).exists():
                        with_suffix(source, suffix).rename(with_suffix(target, suffix))
            log.warning("%s; set it aside as %s, and will sync afresh", printable(cause), newest)
        else:
            log.warning("%s; will sync afresh", printable(cause))
        remove(path)


def remove_corrupt_copies(path: Path) -> None:
    """They may hold Secrets that the node no longer has."""
    try:
        for suffix in CORRUPT_SUFFIXES:
            remove(with_suffix(path, suffix))
    except OSError as error:
        log.warning("cannot remove %s, which may hold Secrets: %s", error.filename, error.strerror)


def remove(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        with_suffix(path, suffix).unlink(missing_ok=True)


def _refuse_foreign(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise StoreCorrupt("store.db is corrupt: it is not an SQLite file")
    # A hot journal means that making the file was interrupted, and only a writer can roll that back.
    if not with_suffix(path, "-journal").exists():
        with closing(open_without_writing(path)) as db:
            schema_version(db)
