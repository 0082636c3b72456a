"""The bases of an edgecore that once ran with `--images-over-link`. They are released as they would be with it."""

from pathlib import Path

from edgecore.images.disk import disk_errors
from edgecore.images.link.folder import bases_folder
from kubetether.threads import on_thread


class LeftBases:
    """As in `LinkImages`."""

    def __init__(self, data_dir: Path) -> None:
        from edgecore.images.link.store import BaseStore

        self._store = BaseStore(data_dir)

    async def names(self) -> list[str]:
        with disk_errors(self._store.folder):
            return await on_thread(self._store.names)

    async def release(self, name: str) -> None:
        with disk_errors(self._store.folder):
            await on_thread(self._store.release, name)


def left_bases(data_dir: Path) -> LeftBases | None:
    return LeftBases(data_dir) if bases_folder(data_dir).exists() else None
