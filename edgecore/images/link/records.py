"""What a device remembers of each image name. Every call here blocks, and a write is on disk when it returns."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import msgspec

from kubetether.files import write_private
from proto.images.exchange import PlannedLayer


class PulledImage(NamedTuple):
    """As in `ImageResult`."""

    moved_bytes: int = 0
    saved_bytes: int = 0


class Record(msgspec.Struct):
    """A stored format. Its counts have keys, so a step that is repeated after a crash is counted once."""

    name: str
    digest: str  # of the first document
    manifest: str  # as `BaseImage.image`
    diff_ids: tuple[str, ...]
    documents: tuple[bytes, ...]
    use: int = 0  # the image that was pulled last has the highest
    jobs: set[str] = set()  # that the counts belong to
    document_bytes: int = 0
    payload_bytes: dict[str, int] = {}  # by the payload's digest
    blob_bytes: dict[str, int] = {}  # by `diff_id`: the registry's blobs that the payloads stood for
    # The rest is for an unfinished pull.
    recipe_bases: set[str] = set()
    whole: set[str] = set()  # the `diff_id`s whose recipe has failed
    idle_hours: int = 0
    too_large: tuple[PlannedLayer, ...] = ()  # the last plan, if the disk had no room for it

    @property
    def needed(self) -> set[str]:
        return {*self.diff_ids, *self.recipe_bases}

    @property
    def pulled(self) -> PulledImage:
        payload_bytes = sum(self.payload_bytes.values())
        return PulledImage(
            self.document_bytes + payload_bytes, max(0, sum(self.blob_bytes.values()) - payload_bytes)
        )


class RecordFiles:
    """A damaged record counts as absent, which costs only bytes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[Record]:
        """The latest first, and without their documents."""
        found = map(_read, self._folder.glob("[0-9a-f]*"))
        records = [msgspec.structs.replace(record, documents=()) for record in found if record]
        return sorted(records, key=lambda record: (-record.use, record.name))

    def get(self, name: str) -> Record | None:
        return _read(self._path(name))

    def put(self, record: Record) -> None:
        write_private(self._path(record.name), msgspec.msgpack.encode(record))

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / hashlib.sha256(name.encode()).hexdigest()


def _read(path: Path) -> Record | None:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=Record)
    except (FileNotFoundError, ValueError):
        return None
