"""A base on disk: a layer's tar in zstd's seekable format.

That is a row of independent frames, and then a table of their sizes in a skippable frame. A runtime reads it as any
other tar+zstd layer, and a recipe reads it at any offset. All of this blocks.
"""

import hashlib
import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import zstandard

from edgecore.images.received import LayerFile
from kubetether.files import fsync_folder
from proto.images.exchange import MAX_LAYER_BYTES
from proto.limits import KIB

FRAME_BYTES = 512 * KIB  # of the tar, in every frame but the last
_LEVEL = 3
_MAX_FRAMES = MAX_LAYER_BYTES // FRAME_BYTES
_TABLE_START = struct.Struct("<II")  # the magic number of a skippable frame, and the size of the rest
_TABLE_ROW = struct.Struct("<II")  # a frame's size, and that of its content
_TABLE_END = struct.Struct("<IBI")  # the number of frames, flags, and the format's magic number
_SKIPPABLE_MAGIC = 0x184D2A5E
_SEEKABLE_MAGIC = 0x8F92EAB1


class DamagedBase(ValueError):
    """The file is missing, unreadable, or not what `write_base` wrote."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"the base {path} cannot be read: {cause}")
        self.path = path


def write_base(chunks: Iterable[bytes], path: Path, diff_id: str, tar_bytes: int | None) -> LayerFile:
    """`path` appears only once the tar is verified and on disk. Raises ValueError or OSError.

    Until then the file is `path` plus `.tmp`, which a crash leaves behind and the next attempt overwrites.
    `tar_bytes` is None if nothing states the size.
    """
    unfinished = path.with_name(path.name + ".tmp")
    digest = hashlib.sha256()
    try:
        with open(unfinished, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            for part in _file_parts(_verified(chunks, diff_id, tar_bytes)):
                digest.update(part)
                file.write(part)
            file.flush()
            os.fsync(file.fileno())
            size_bytes = file.tell()
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    fsync_folder(path.parent)
    return LayerFile(path, f"sha256:{digest.hexdigest()}", size_bytes)


def _verified(chunks: Iterable[bytes], diff_id: str, tar_bytes: int | None) -> Iterator[bytes]:
    algorithm = diff_id.partition(":")[0]
    digest, seen_bytes = hashlib.new(algorithm), 0
    for chunk in chunks:
        seen_bytes += len(chunk)
        if tar_bytes is not None and seen_bytes > tar_bytes:
            raise ValueError(f"the layer unpacks past its stated size of {tar_bytes} bytes")
        if seen_bytes > MAX_LAYER_BYTES:
            raise ValueError(f"the layer unpacks to more than {MAX_LAYER_BYTES} bytes")
        digest.update(chunk)
        yield chunk
    if tar_bytes is not None and seen_bytes < tar_bytes:
        raise ValueError(f"the layer has {seen_bytes} bytes, and not the stated {tar_bytes}")
    if (found := f"{algorithm}:{digest.hexdigest()}") != diff_id:
        raise ValueError(f"the layer's diff_id is {found}, and the image's config says {diff_id}")


def _file_parts(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True)
    rows = []
    for content in _frame_contents(chunks):
        frame = compressor.compress(content)
        rows.append(_TABLE_ROW.pack(len(frame), len(content)))
        yield frame
    table = b"".join(rows) + _TABLE_END.pack(len(rows), 0, _SEEKABLE_MAGIC)
    yield _TABLE_START.pack(_SKIPPABLE_MAGIC, len(table)) + table


def _frame_contents(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """At least one, so that even an empty layer starts with zstd's magic number."""
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) > FRAME_BYTES:
            yield bytes(pending[:FRAME_BYTES])
            del pending[:FRAME_BYTES]
    yield bytes(pending)


class BaseFile:
    """Keeps no file open. The constructor and the methods raise DamagedBase."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            rows = _read_table(path)
        except (OSError, ValueError) as error:
            raise DamagedBase(path, error) from None
        self._offsets = [0, *itertools.accumulate(frame_bytes for frame_bytes, _ in rows)]
        self.tar_bytes = sum(content_bytes for _, content_bytes in rows)

    def frame(self, number: int) -> bytes:
        """The tar from `number * FRAME_BYTES` on, checked against the frame's checksum."""
        start, end = self._offsets[number : number + 2]
        try:
            with self.path.open("rb") as file:
                frame = os.pread(file.fileno(), end - start, start)
            if zstandard.frame_content_size(frame) != min(FRAME_BYTES, self.tar_bytes - number * FRAME_BYTES):
                raise DamagedBase(self.path, f"frame {number} has the wrong size")
            return zstandard.ZstdDecompressor().decompress(frame)
        except (OSError, zstandard.ZstdError) as error:
            raise DamagedBase(self.path, error) from None

    def chunks(self) -> Iterator[bytes]:
        """The whole tar."""
        return map(self.frame, range(len(self._offsets) - 1))


def _read_table(path: Path) -> list[tuple[int, int]]:
    with path.open("rb") as file:
        size_bytes = os.fstat(file.fileno()).st_size
        if size_bytes < _TABLE_END.size:
            raise ValueError("it is cut short")
        file.seek(size_bytes - _TABLE_END.size)
        count, _, magic = _TABLE_END.unpack(file.read())
        rows_start = size_bytes - _TABLE_END.size - count * _TABLE_ROW.size
        if magic != _SEEKABLE_MAGIC or not 0 < count <= _MAX_FRAMES or rows_start < 0:
            raise ValueError("it does not end with a table of frames")
        file.seek(rows_start)
        rows = list(_TABLE_ROW.iter_unpack(file.read(count * _TABLE_ROW.size)))
    frames, contents = zip(*rows, strict=True)
    if (
        sum(frames) + _TABLE_START.size != rows_start
        or max(frames) > 2 * FRAME_BYTES
        or set(contents[:-1]) - {FRAME_BYTES}
        or contents[-1] > FRAME_BYTES
    ):
        raise ValueError("its table of frames is wrong")
    return rows
