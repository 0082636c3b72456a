"""A layer's index: its entries and their chunks, with hashes. It is made once, and kept beside the tar."""

import hashlib
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from cloudcore.images.recipes.chunks import content_chunks
from cloudcore.images.recipes.tar_entries import TarEntry, tar_entries

_HASH_BYTES = 16  # a collision could only fail the device's check of the `diff_id`
_HEAD_BYTES = 32


@dataclass(frozen=True, order=True)
class PlainLayer:
    """`index` is what `write_index` made of `tar`."""

    diff_id: str
    tar: Path
    index: Path


class Chunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`head` is a checksum of its first bytes, which finds it again after a change further on."""

    offset: int
    length: int
    digest: bytes
    head: int


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The offsets are those of `TarEntry`. `chunks` cover the content."""

    path: bytes
    start: int
    content: int
    end: int
    header_digest: bytes
    chunks: tuple[Chunk, ...]


def write_index(tar: Path, index: Path) -> None:
    with tar.open("rb") as file:
        entries = [_indexed(file, entry) for entry in tar_entries(file, tar.stat().st_size)]
    index.write_bytes(msgspec.msgpack.encode(entries))


def read_index(layer: PlainLayer) -> list[Entry]:
    """Raises ValueError or OSError."""
    return msgspec.msgpack.decode(layer.index.read_bytes(), type=list[Entry])


def _indexed(file: BinaryIO, entry: TarEntry) -> Entry:
    file.seek(entry.start)
    header_digest = _digest(file.read(entry.content - entry.start))
    chunks, offset = [], entry.content
    for data in content_chunks(file, entry.end - entry.content):
        chunks.append(Chunk(offset, len(data), _digest(data), zlib.crc32(data[:_HEAD_BYTES])))
        offset += len(data)
    return Entry(*entry, header_digest, tuple(chunks))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_HASH_BYTES]
