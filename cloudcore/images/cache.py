"""The bounded cache of blobs, tars and recipes. It evicts what was least recently used, and never what is held.

Room is reserved before an entry is written, so the folder stays within its size at all times. An entry's `Facts`
outlive it in memory, so a plan needs no file that was evicted.
"""

import asyncio
import errno
import hashlib
import logging
import math
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import Counter, Gauge

from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.images.cache_folder import ENTRY_OVERHEAD_BYTES, CacheFolder, EntryRecord, Facts
from cloudcore.images.recent import Recent
from kubetether.threads import on_thread
from kubetether.waiting import wait_at_most

log = logging.getLogger(__name__)

CACHE_BYTES = Gauge("kubetether_image_cache_bytes", "What the image cache holds, and has reserved.")
EVICTIONS = Counter("kubetether_image_cache_evictions_total", "Entries that made room for others.")

ROOM_WAIT_SECONDS = 30.0
CHECK_SECONDS = 60.0  # after which an entry is compared with its checksum again, before it is used

_MAX_ENTRIES = 20_000
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class TooLargeForCache(ImageError):
    pass


class CacheBusy(TransientImageError):
    """There is room once other transfers have ended."""


class CacheLost(TransientImageError):
    """Something else has deleted files in the cache. The next try makes them again."""


def entry_key(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


@dataclass
class Entry:
    path: Path
    record: EntryRecord
    checked_at: float = -math.inf  # on the monotonic clock
    holders: int = 0
    is_damaged: bool = False
    checking: asyncio.Lock = field(default_factory=asyncio.Lock)


class ImageCache:
    def __init__(self, cache_folder: Path, max_bytes: int) -> None:
        """It touches no file before it is used."""
        self.max_bytes = max_bytes
        self._cache_folder = cache_folder
        self._folder: CacheFolder | None = None
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._facts = Recent[str, Facts](_MAX_ENTRIES)
        self._used_bytes = 0
        self._is_closed = False
        self._changing = asyncio.Lock()  # while the folder is opened, or entries are deleted
        self._released = asyncio.Event()

    async def open(self) -> CacheFolder:
        """Opens the folder again if it was deleted. Raises OSError."""
        if self._folder and not self._folder.is_lost():
            return self._folder
        async with self._changing:
            if self._folder is None or self._folder.is_lost():
                if self._folder:
                    log.warning("the image cache in %s was deleted, and starts empty", self._cache_folder)
                if self._is_closed:
                    raise OSError(errno.ESHUTDOWN, "this replica is stopping")
                self._leave_folder()
                return await self._load()
            return self._folder

    async def _load(self) -> CacheFolder:
        folder = CacheFolder(self._cache_folder)
        try:
            records = await on_thread(folder.load)
        except BaseException:
            folder.close()
            raise
        self._folder = folder
        for key, record in records.items():
            self._add(key, Entry(folder.path / key, record))
        await self._evict(folder, self.max_bytes)
        return folder

    def close(self) -> None:
        self._is_closed = True
        self._leave_folder()

    def _leave_folder(self) -> None:
        self._count(-sum(entry.record.size_bytes for entry in self._entries.values()))
        self._entries.clear()
        if self._folder:
            self._folder.close()
            self._folder = None

    async def facts(self, key: str) -> Facts | None:
        async with self._translating_errors():
            await self.open()
        return entry.record.facts if (entry := self._entries.get(key)) else self._facts.get(key)

    @asynccontextmanager
    async def hold(self, key: str) -> AsyncIterator[Entry | None]:
        """Yields None if there is no such entry, or it was damaged. An OSError of the block becomes an ImageError."""
        async with self._translating_errors():
            folder = await self.open()
            if (entry := self._entries.get(key)) is None:
                yield None
                return
            self._entries.move_to_end(key)
            folder.mark_used(key)
            entry.holders += 1
            try:
                yield entry if await self._check(folder, key, entry) else None
            finally:
                entry.holders -= 1
                self._released.set()

    async def _check(self, folder: CacheFolder, key: str, entry: Entry) -> bool:
        """Drops an entry that is damaged, which would otherwise cost every node its bytes."""

        def read() -> None:  # the result is kept even if the caller has left
            entry.is_damaged = not folder.is_undamaged(key, entry.record)
            entry.checked_at = time.monotonic()

        async with entry.checking:
            if not folder.is_whole(key, entry.record):
                entry.is_damaged = True
            if not entry.is_damaged and time.monotonic() - entry.checked_at >= CHECK_SECONDS:
                await on_thread(read)
            if entry.is_damaged and self._entries.get(key) is entry:
                log.warning("the image cache's entry %s is damaged, and is made again", entry.path)
                await self.drop(key)
        return not entry.is_damaged

    async def drop(self, key: str) -> None:
        """For an entry that is damaged. Those who hold it keep the files that they have open."""
        self._facts.drop(key)
        async with self._changing:
            if self._folder and key in self._entries:
                await self._delete(self._folder, key)

    async def make(
        self, key: str, what: str, size_bytes: int, write: Callable[[Path], Awaitable[Facts]]
    ) -> Facts:
        """`write` puts at most `size_bytes` in the folder that it is given. `what` names the entry in an error."""
        size_bytes += ENTRY_OVERHEAD_BYTES
        if size_bytes > self.max_bytes:
            raise TooLargeForCache(
                f"{what} needs {size_bytes:,} bytes in cloudcore's cache, which has {self.max_bytes:,}; "
                "raise --cache-size"
            )
        async with self._translating_errors():
            folder = await self._reserve(size_bytes)
            path = folder.new_path()
            try:
                path.mkdir()
                facts = await write(path)
                record = await on_thread(folder.publish, path, key, facts)
            except BaseException as error:
                await on_thread(folder.delete, path)
                if isinstance(error, OSError) and error.errno in _DISK_FULL:
                    async with self._changing:  # the disk is smaller than the cache may be
                        await self._evict(folder, self._used_bytes - 2 * size_bytes)
                raise
            finally:
                self._count(-size_bytes)
                self._released.set()
        if folder is self._folder:
            self._add(key, Entry(folder.path / key, record, time.monotonic()))
        return facts

    async def _reserve(self, size_bytes: int) -> CacheFolder:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + ROOM_WAIT_SECONDS
        while True:
            folder = await self.open()
            async with self._changing:
                self._released.clear()
                free_bytes = sum(e.record.size_bytes for e in self._entries.values() if not e.holders)
                most_bytes = self.max_bytes - size_bytes
                if self._used_bytes - free_bytes <= most_bytes and await self._evict(folder, most_bytes):
                    self._count(size_bytes)
                    return folder
            if loop.time() >= deadline or not await wait_at_most(self._released, deadline - loop.time()):
                raise CacheBusy(
                    "cloudcore's cache is full of layers that other transfers use; raise --cache-size"
                )

    async def _evict(self, folder: CacheFolder, most_bytes: int) -> bool:
        while self._used_bytes > most_bytes or len(self._entries) > _MAX_ENTRIES:
            key = next((key for key, entry in self._entries.items() if not entry.holders), None)
            if key is None or folder is not self._folder:
                return False
            self._facts.put(key, self._entries[key].record.facts)
            EVICTIONS.inc()
            await self._delete(folder, key)
        return True

    async def _delete(self, folder: CacheFolder, key: str) -> None:
        size_bytes = self._entries.pop(key).record.size_bytes
        try:
            await on_thread(folder.delete, folder.set_aside(key))
        finally:
            self._count(-size_bytes)

    def _add(self, key: str, entry: Entry) -> None:
        replaced = self._entries.pop(key, None)
        self._entries[key] = entry
        self._count(entry.record.size_bytes - (replaced.record.size_bytes if replaced else 0))

    def _count(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes
        CACHE_BYTES.inc(size_bytes)

    @asynccontextmanager
    async def _translating_errors(self) -> AsyncIterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise CacheLost("files in cloudcore's --cache-dir were deleted while they were in use") from None
        except OSError as error:
            cause = "its disk is full" if error.errno in _DISK_FULL else error.strerror
            raise TransientImageError(f"cloudcore cannot use its --cache-dir: {cause}") from None
