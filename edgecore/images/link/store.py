"""The bases on a device, and when they are dropped. Every call here blocks, and may raise OSError.

A base stays while a record names it, and is evicted earlier if the bases pass their limit or the disk is short.
Nothing here reads a clock. Changes are made under a file lock, so `edgecore images rm` can run beside the daemon.
"""

import contextlib
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from edgecore.images.file_lock import locked
from edgecore.images.link.folder import LOCK_FILE, SUBFOLDERS, bases_folder, digest_in, file_name
from edgecore.images.link.payloads import PayloadFiles
from edgecore.images.link.records import Record, RecordFiles
from edgecore.images.received import LayerFile
from kubetether.files import fsync_folder
from proto.images.exchange import MAX_INVENTORY_IMAGES

ABANDONED_HOURS = 48

# A base's name has its `diff_id`, and the file's own digest and size. So one rename stores all of it.
_BASE_NAME = re.compile(r"(sha\d+-[0-9a-f]+)_(sha\d+-[0-9a-f]+)_(\d+)")


class BaseUsage(NamedTuple):
    """`size_bytes` leaves out the bases that are also layers in the embedded store, since they take no more disk."""

    bases: int
    size_bytes: int
    partial_bytes: int


class BaseStore:
    """`active` is always the names that are being pulled now. What they need is never dropped."""

    def __init__(self, data_dir: Path) -> None:
        self.folder = bases_folder(data_dir)
        self.scratch = self.folder / "scratch"
        self.records = RecordFiles(self.folder / "records")
        self.pulls = RecordFiles(self.folder / "pulls")
        self.payloads = PayloadFiles(self.folder / "payloads")
        self._layers = self.folder / "layers"

    def bases(self) -> dict[str, LayerFile]:
        """By `diff_id`. A file of the wrong size is left out."""
        found = {}
        for path in self._layers.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if (name := _BASE_NAME.fullmatch(path.name)) and path.stat().st_size == int(name[3]):
                    found[digest_in(name[1])] = LayerFile(path, digest_in(name[2]), int(name[3]))
        return found

    def usage(self) -> BaseUsage:
        bases = self.bases()
        partial_bytes = sum(payload.received_bytes for payload in self.payloads.all())
        return BaseUsage(len(bases), sum(map(_own_bytes, bases.values())), partial_bytes)

    def names(self) -> list[str]:
        return sorted({record.name for record in (*self.records.all(), *self.pulls.all())})

    def add_base(self, diff_id: str, file: LayerFile) -> None:
        """Moves a complete file here."""
        with self._locked():
            file.path.replace(
                self._layers / f"{file_name(diff_id)}_{file_name(file.digest)}_{file.size_bytes}"
            )
            fsync_folder(self._layers)

    def save_pull(self, record: Record) -> None:
        with self._locked():
            record.use, record.idle_hours = self._next_use(), 0
            self.pulls.put(record)

    def finish_pull(self, record: Record) -> None:
        """The record replaces that of the image which had the name."""
        with self._locked():
            record.use, record.recipe_bases, record.whole = self._next_use(), set(), set()
            record.too_large = ()
            self.records.put(record)
            self.pulls.remove(record.name)
            for oldest in self.records.all()[MAX_INVENTORY_IMAGES:]:
                self.records.remove(oldest.name)
            self._collect()

    def abandon_pull(self, name: str) -> None:
        with self._locked():
            self.pulls.remove(name)
            self._collect()

    def release(self, name: str, active: Collection[str] = ()) -> None:
        if self.folder.exists():
            with self._locked():
                self.records.remove(name)
                if name not in active:
                    self.pulls.remove(name)
                self._collect()

    def count_idle_hour(self, active: Collection[str]) -> None:
        """Drops an unfinished pull that nothing has continued for ABANDONED_HOURS calls."""
        with self._locked():
            for name in [pull.name for pull in self.pulls.all() if pull.name not in active]:
                if (pull := self.pulls.get(name)) and pull.idle_hours + 1 < ABANDONED_HOURS:
                    pull.idle_hours += 1
                    self.pulls.put(pull)
                else:
                    self.pulls.remove(name)
            self._collect()

    def trim(self, limit_bytes: int, missing_bytes: int, active: Collection[str]) -> None:
        """Brings the bases within their limit, and frees `missing_bytes` of the disk as far as it can.

        An unfinished pull may be about to resume, so only the disk is a reason to drop it.
        """
        with self._locked():
            unfinished = [pull.name for pull in self.pulls.all()]
            over_bytes = sum(size_bytes for size_bytes, _ in self._evictable(unfinished)) - limit_bytes
            freed_bytes = self._evict(max(over_bytes, missing_bytes), unfinished)
            self._evict(missing_bytes - freed_bytes, active)

    def make_room(self, missing_bytes: int, active: Collection[str]) -> bool:
        """Frees that much of the disk. If it cannot, it drops nothing."""
        with self._locked():
            if sum(size_bytes for size_bytes, _ in self._evictable(active)) < missing_bytes:
                return False
            self._evict(missing_bytes, active)
            return True

    def _evict(self, wanted_bytes: int, spared: Collection[str]) -> int:
        freed_bytes = 0
        for size_bytes, path in self._evictable(spared):
            if freed_bytes >= wanted_bytes:
                break
            path.unlink(missing_ok=True)
            freed_bytes += size_bytes
        return freed_bytes

    def _evictable(self, spared: Collection[str]) -> list[tuple[int, Path]]:
        """The least recently used first. Of one image the lowest layers go first, since they change least often."""
        pulls = self.pulls.all()
        needed = {diff_id for pull in pulls if pull.name in spared for diff_id in pull.needed}
        last_use = {
            diff_id: (record.use, position)
            for record in sorted((*self.records.all(), *pulls), key=lambda record: record.use)
            for position, diff_id in enumerate(record.diff_ids)
        }
        files = [(diff_id, _own_bytes(file), file.path) for diff_id, file in self.bases().items()]
        files += [(payload.diff_id, payload.received_bytes, payload.path) for payload in self.payloads.all()]
        files.sort(key=lambda file: last_use.get(file[0], (-math.inf, 0)))
        return [
            (size_bytes, path) for diff_id, size_bytes, path in files if size_bytes and diff_id not in needed
        ]

    def _collect(self) -> None:
        pulls = self.pulls.all()
        needed = {diff_id for record in (*self.records.all(), *pulls) for diff_id in record.needed}
        kept = {file.path for diff_id, file in self.bases().items() if diff_id in needed}
        for path in set(self._layers.iterdir()) - kept:
            path.unlink(missing_ok=True)
        self.payloads.keep_only({diff_id for pull in pulls for diff_id in pull.diff_ids})

    def _next_use(self) -> int:
        return 1 + max((record.use for record in (*self.records.all(), *self.pulls.all())), default=0)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if not all((self.folder / name).is_dir() for name in SUBFOLDERS):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            for name in SUBFOLDERS:
                (self.folder / name).mkdir(mode=0o700, exist_ok=True)
            fsync_folder(self.folder)
            fsync_folder(self.folder.parent)
        with locked(self.folder / LOCK_FILE):
            yield


def _own_bytes(file: LayerFile) -> int:
    try:
        return file.size_bytes if file.path.stat().st_nlink == 1 else 0
    except FileNotFoundError:
        return 0
