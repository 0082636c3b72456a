"""Purges a device whose Node was deleted, so that no file in its data folder keeps a Secret.

A marker file is written before anything is removed, and is deleted last. If a crash interrupts the purge, the
next start finishes it before anything is served or run.
"""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from edgecore.cleanup.reset import remove_purge_marker, remove_secrets_beside_store, write_purge_marker
from edgecore.store import Store, StoreError


class DataFolderPurge:
    def __init__(self, data_dir: Path, store: Store, *stop_writers: Callable[[], Awaitable[None]]) -> None:
        """Each of `stop_writers` makes a part forget what it would write again, such as tokens."""
        self._data_dir = data_dir
        self._store = store
        self._stop_writers = stop_writers

    def begin(self) -> None:
        """Blocks for one fsync, so that the marker is on disk before anything else happens."""
        write_purge_marker(self._data_dir)

    async def finish(self) -> None:
        """No work may be running. After a StoreError it can be called again."""
        for stop in self._stop_writers:
            await stop()
        try:
            await asyncio.to_thread(write_purge_marker, self._data_dir)  # `begin` may have failed
            await asyncio.to_thread(remove_secrets_beside_store, self._data_dir)
            await self._store.erase()
            await asyncio.to_thread(remove_purge_marker, self._data_dir)
        except OSError as error:
            raise StoreError(f"cannot purge {self._data_dir}: {error.strerror}") from error
