"""The parts of unfinished transfers, one file for each. They are beside the store, so a part costs one small write."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from edgecore.store.errors import StoreError
from kubetether.files import fsync_folder
from proto.limits import MAX_MESSAGE_BYTES, MAX_TRANSFERS
from proto.messages import Part

_OURS = re.compile(r"[0-9a-f]{32}\.part")


class TransferFiles:
    """Implements proto.sync.changes.TransferReader. What cannot be read counts as absent, and is sent again."""

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "transfers"

    def sizes(self) -> dict[bytes, int]:
        try:
            return {bytes.fromhex(path.stem): path.stat().st_size for path in self.paths()}
        except OSError:
            return {}

    def read(self, transfer: bytes) -> bytes:
        try:
            with self._path(transfer).open("rb") as file:
                return file.read(MAX_MESSAGE_BYTES)
        except OSError:
            return b""

    def write(self, part: Part) -> None:
        """Durable on return. Raises StoreError. A part after a gap is dropped, and its put will be rejected."""
        path = self._path(part.transfer)
        with self._errors():
            if is_new := not path.exists():
                self._make_room()
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                if part.offset <= file.seek(0, os.SEEK_END):
                    file.truncate(file.seek(part.offset))
                    file.write(part.data)
                    file.flush()
                    os.fsync(file.fileno())
            if is_new:
                fsync_folder(self._folder)

    def discard(self, transfers: Iterable[bytes]) -> None:
        """Raises StoreError."""
        with self._errors():
            for transfer in transfers:
                self._path(transfer).unlink(missing_ok=True)

    def paths(self) -> list[Path]:
        """Raises OSError."""
        found = self._folder.iterdir() if self._folder.is_dir() else ()
        return [path for path in found if _OURS.fullmatch(path.name)]

    def remove(self) -> None:
        """Durable on return. Raises OSError."""
        if paths := self.paths():
            for path in paths:
                path.unlink()
            fsync_folder(self._folder)
        # It stays if it holds other files.
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _make_room(self) -> None:
        if not self._folder.is_dir():
            self._folder.mkdir(mode=0o700, parents=True)
            fsync_folder(self._folder.parent)
        for path in self.paths()[MAX_TRANSFERS - 1 :]:  # cloudcore keeps to the limit by itself
            path.unlink()

    def _path(self, transfer: bytes) -> Path:
        return self._folder / f"{transfer.hex()}.part"

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{self._folder.name}/ cannot be written: {error.strerror}"
            raise StoreError(f"{cause} (is the disk full or failing?)") from error
