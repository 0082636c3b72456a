"""One replica's part of --cache-dir, on disk. All of it blocks.

    kubetether-images-v1/N/KEY/         an entry: its files, and `entry.json` with their sizes and a checksum
    kubetether-images-v1/N/new-XXXX/    an entry that is being made, or deleted

A replica locks the first N that no other process has, so a restart finds its entries again. It deletes only
folders with such names.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from proto.limits import KIB

_ROOT = "kubetether-images-v1"
_MAX_REPLICAS = 256
_RECORD = "entry.json"
_CHUNK_BYTES = 256 * KIB
_OWN_NAME = re.compile(r"[0-9a-f]{64}|new-[0-9a-f]{32}")

ENTRY_OVERHEAD_BYTES = 16 * KIB  # the folder, the record, and the last block of each file


class Facts(msgspec.Struct, frozen=True, omit_defaults=True):
    """What was found out while an entry was made. Each kind of entry sets some of them."""

    digest: str = ""
    size_bytes: int = 0
    diff_id: str = ""
    tar_bytes: int = 0
    repository: str = ""
    bases: tuple[str, ...] = ()


class EntryRecord(msgspec.Struct, frozen=True):
    facts: Facts
    file_bytes: dict[str, int]
    checksum: int  # of the facts and the files

    @property
    def size_bytes(self) -> int:
        return ENTRY_OVERHEAD_BYTES + sum(self.file_bytes.values())


class CacheFolder:
    def __init__(self, cache_folder: Path) -> None:
        """Raises OSError."""
        cache_folder.mkdir(parents=True, exist_ok=True)
        root = cache_folder / _ROOT
        root.mkdir(mode=0o700, exist_ok=True)  # layers may be private
        if root.lstat().st_uid != os.geteuid():
            raise PermissionError(0, f"its folder {_ROOT} belongs to another user")
        for number in range(_MAX_REPLICAS):
            self.path = root / str(number)
            self.path.mkdir(exist_ok=True)
            self._lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except OSError as error:
                os.close(self._lock)
                if not isinstance(error, BlockingIOError):
                    raise
        raise BlockingIOError(0, f"{_MAX_REPLICAS} other processes use it")

    def close(self) -> None:
        os.close(self._lock)

    def is_lost(self) -> bool:
        """Another replica may have made a folder of the same name since."""
        try:
            return not os.path.samestat(os.fstat(self._lock), self.path.stat())
        except OSError:
            return True

    def load(self) -> dict[str, EntryRecord]:
        """The least recently used first. It deletes what is unfinished or damaged."""
        found = []
        for path in self.path.iterdir():
            if not _OWN_NAME.fullmatch(path.name):
                continue
            with contextlib.suppress(OSError, ValueError):
                record = msgspec.json.decode((path / _RECORD).read_bytes(), type=EntryRecord)
                if not path.name.startswith("new-") and self.is_whole(path.name, record):
                    found.append((path.stat().st_mtime_ns, path.name, record))
                    continue
            self.delete(path)
        return {key: record for _, key, record in sorted(found, key=lambda entry: entry[0])}

    def is_whole(self, key: str, record: EntryRecord) -> bool:
        try:
            return all((self.path / key / name).stat().st_size == n for name, n in record.file_bytes.items())
        except OSError:
            return False

    def is_undamaged(self, key: str, record: EntryRecord) -> bool:
        """Reads all of it."""
        try:
            return _checksum(record.facts, self.path / key, record.file_bytes) == record.checksum
        except OSError:
            return False

    def mark_used(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path / key)

    def new_path(self) -> Path:
        return self.path / f"new-{secrets.token_hex(16)}"

    def set_aside(self, key: str) -> Path:
        """Frees the entry's name at once. Deleting large files takes longer."""
        path = self.new_path()
        with contextlib.suppress(OSError):
            if not self.is_lost():
                (self.path / key).rename(path)
        return path

    def publish(self, made: Path, key: str, facts: Facts) -> EntryRecord:
        """The files reach the disk before their name does, so a power cut leaves no damaged entry."""
        file_bytes = {}
        for path in made.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                file_bytes[path.name] = os.fstat(file.fileno()).st_size
        record = EntryRecord(facts, file_bytes, _checksum(facts, made, file_bytes))
        (made / _RECORD).write_bytes(msgspec.json.encode(record))
        self.delete(self.set_aside(key))
        made.rename(self.path / key)
        return record

    @staticmethod
    def delete(path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)


def _checksum(facts: Facts, folder: Path, names: Iterable[str]) -> int:
    checksum = zlib.crc32(msgspec.json.encode(facts))
    for name in sorted(names):
        with (folder / name).open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                checksum = zlib.crc32(chunk, checksum)
    return checksum
