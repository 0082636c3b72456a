"""The store as the event loop sees it.

One thread writes, so that no fsync stalls the loop. Reads use a second connection on the loop itself, a
short piece at a time. No read transaction outlives a call: a reader that needs one version over many calls
gets it by undoing, from the history, whatever has changed since.
"""

import asyncio
import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

from edgecore.store import database
from edgecore.store.errors import Expired, StoreCorrupt, StoreError, store_errors
from edgecore.store.history import Change, History
from edgecore.store.queries import (
    START,
    Held,
    Piece,
    Place,
    Scope,
    read_object,
    read_piece,
    read_report,
    read_stamps,
)
from edgecore.store.schema import Row
from edgecore.store.writer import Committed, Writer
from kubetether.errors import UserError
from proto.changes import Changes
from proto.items import Key, KindInfo, Stamp


class Store:
    """Implements proto.changes.Holdings. Any method may raise StoreError or StoreCorrupt."""

    def __init__(self, path: Path) -> None:
        self.on_corrupt: Callable[[], None] = lambda: None
        self.on_change: list[Callable[[list[Change]], None]] = []
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._reader: sqlite3.Connection | None = None
        self._damage = ""
        self._recovery: asyncio.Future[Writer] | None = None
        # Commits that the reader may already see, but that the loop has yet to add to the history.
        self._unpublished: deque[list[Change]] = deque()
        try:
            writer = Writer(path)
        except StoreCorrupt as error:
            database.set_aside(path, str(error))
            writer = Writer(path)
        self._adopt(writer)

    @property
    def id(self) -> str:
        """Random, and made with the file."""
        return self.state.id

    def kinds(self) -> Iterable[KindInfo]:
        return self._kinds.values()

    def stamps(self, kind: str) -> Iterator[tuple[Key, Stamp]]:
        after = START
        while True:
            with self._reading() as db:
                stamps = read_stamps(db, kind, after)
            if not stamps:
                return
            after = stamps[-1][0][1:]
            yield from stamps

    def body(self, key: Key) -> bytes | None:
        return held.body if (held := self.held(key)) else None

    def held(self, key: Key) -> Held | None:
        with self._reading() as db:
            return read_object(db, key)

    def report(self, key: Key) -> bytes | None:
        with self._reading() as db:
            return read_report(db, key)

    def row(self, key: Key) -> Row | None:
        """One object as of `state.version`."""
        place = key[1:]
        return self.piece(Scope(*key), START, self.state.version).rows.get(place) if key.name else None

    def piece(self, scope: Scope, after: Place, version: int) -> Piece:
        """The next few objects as they were at `version`, or Expired."""
        with self._reading() as db:
            rows, end = read_piece(db, scope, after)
        later = [*self.history.since(scope.kind, version), *chain(*self._unpublished.copy())]
        for change in reversed(later):
            place = change.key[1:]
            if not scope.holds(change.key) or place <= after or (end and place > end):
                continue
            if change.is_forgotten:
                raise Expired(f"too old resource version: {version}")
            if change.old:
                rows[place] = change.old
            else:
                rows.pop(place, None)
        return Piece(dict(sorted(rows.items())) if later else rows, end)

    async def commit(self, changes: Changes) -> None:
        """Durable on return. A commit whose caller is cancelled still ends whole, and reaches watchers."""
        self._require_open()
        announced = False

        def announce(made: list[Change]) -> None:
            nonlocal announced
            announced = True
            self._unpublished.append(made)

        def publish(done: asyncio.Future[Committed]) -> None:
            if announced:
                self._unpublished.popleft()
            if (error := done.exception()) is None:
                self.state, self._kinds, made = done.result()
                self.history.extend(made)
                for listener in self.on_change:
                    listener(made)
            elif isinstance(error, StoreCorrupt):
                self._damage = str(error)

        loop = asyncio.get_running_loop()
        future = loop.run_in_executor(self._thread, self._writer.commit, changes, announce)
        future.add_done_callback(publish)
        await asyncio.shield(future)

    def check(self) -> None:
        """Raise StoreCorrupt if the file was found damaged, or was deleted or replaced under us."""
        self._require_open()
        try:
            self._writer.check()
        except StoreCorrupt as error:
            self._damage = str(error)
            raise

    async def recover(self) -> None:
        """Set the file aside, say so, and start empty. Local watches end with 410.

        After a StoreError, such as a full disk, the store stays corrupt and this can be called again.
        """
        if self._recovery is None:
            self._damage = self._damage or "store.db is corrupt"
            self.history.end()
            reader, self._reader = self._reader, None
            loop = asyncio.get_running_loop()
            self._recovery = loop.run_in_executor(self._thread, self._replace, reader)
            self._recovery.add_done_callback(self._recovered)
        await asyncio.shield(self._recovery)

    def close(self) -> None:
        self._thread.shutdown()
        self._writer.close()
        # A read-only connection that closes last leaves the log's files in place. Their room stays
        # taken, so the store can be opened again on a disk that has filled up meanwhile.
        if self._reader:
            self._reader.close()

    def _replace(self, reader: sqlite3.Connection | None) -> Writer:
        if reader:
            self._writer.close()
            reader.close()
        if reader or database.has_content(self._path):
            database.set_aside(self._path, self._damage)
        try:
            return Writer(self._path)
        except StoreError:
            with store_errors():
                database.remove(self._path)
            raise

    def _recovered(self, done: asyncio.Future[Writer]) -> None:
        self._recovery = None
        if done.exception() is None:
            self._adopt(done.result())

    def _adopt(self, writer: Writer) -> None:
        self._writer = writer
        self.state = writer.state
        self._kinds = writer.kinds
        self.history = History(writer.state.version)
        with store_errors():
            self._reader = database.open_reader(self._path)
        self._damage = ""

    def _require_open(self) -> sqlite3.Connection:
        if self._damage or self._reader is None:
            raise StoreCorrupt(self._damage)
        return self._reader

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        db = self._require_open()
        try:
            with store_errors():
                yield db
        except StoreCorrupt as error:
            self._damage = str(error)
            self.on_corrupt()
            raise


@contextmanager
def open_store(data_dir: Path) -> Iterator[Store]:
    """Open or make D/store.db. The caller holds the data folder's lock."""
    try:
        store = Store(data_dir / database.FILE_NAME)
    except StoreError as error:
        raise UserError(str(error), f"check that {data_dir} can be written and its disk has room") from error
    with closing(store):
        yield store
