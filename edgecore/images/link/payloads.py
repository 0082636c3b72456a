"""The payloads that are arriving, or wait to be rebuilt. Every call here blocks.

A layer has at most one. The file's length is the offset to resume at, and its plan is in a file beside it. Only the
digest of the complete file is trusted, since a power cut can leave a file with the right length and wrong data.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from edgecore.images.link.folder import digest_in, file_name
from kubetether.files import write_private
from proto.images.exchange import PartialPayload, PlannedLayer
from proto.limits import MIB

_SYNC_BYTES = 4 * MIB  # bounds both what a power cut loses and how long one fsync takes
_PLAN = ".plan"


class Payload(NamedTuple):
    diff_id: str
    plan: PlannedLayer
    path: Path
    received_bytes: int

    @property
    def is_complete(self) -> bool:
        return self.received_bytes >= self.plan.size_bytes

    @property
    def partial(self) -> PartialPayload:
        received_bytes = min(self.received_bytes, self.plan.size_bytes)
        return PartialPayload(self.diff_id, self.plan.digest, received_bytes, self.plan.bases)


class PayloadFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[Payload]:
        found = (self.get(digest_in(path.stem)) for path in sorted(self._folder.glob(f"sha*{_PLAN}")))
        return [payload for payload in found if payload]

    def get(self, diff_id: str) -> Payload | None:
        path = self._path(diff_id)
        try:
            plan = msgspec.msgpack.decode(path.with_suffix(_PLAN).read_bytes(), type=PlannedLayer)
            return Payload(diff_id, plan, path, path.stat().st_size)
        except (FileNotFoundError, ValueError):
            return None

    def start(self, diff_id: str, plan: PlannedLayer) -> None:
        """Replaces any earlier payload of the layer."""
        path = self._path(diff_id)
        path.write_bytes(b"")
        write_private(path.with_suffix(_PLAN), msgspec.msgpack.encode(plan))

    def append(self, diff_id: str, data: bytes) -> None:
        with self._path(diff_id).open("ab") as file:
            file.write(data)
            file.flush()
            if file.tell() % _SYNC_BYTES < len(data):
                os.fsync(file.fileno())

    def remove(self, diff_id: str) -> None:
        self._path(diff_id).with_suffix(_PLAN).unlink(missing_ok=True)
        self._path(diff_id).unlink(missing_ok=True)

    def keep_only(self, diff_ids: Collection[str]) -> None:
        for path in list(self._folder.iterdir()):
            if digest_in(path.name.lstrip(".").partition(".")[0]) not in diff_ids:
                path.unlink(missing_ok=True)

    def _path(self, diff_id: str) -> Path:
        return self._folder / file_name(diff_id)
