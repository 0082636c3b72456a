"""Finds where a tar's entries start and end.

The result only guides the search for similar bytes. The entries cover every byte of any file, so a tar that is read
wrongly, or is none, makes a larger recipe and never a wrong one. `tarfile` would read extended headers of any size.
"""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from proto.limits import KIB

MAX_ENTRIES = 150_000  # with more, two indexes and zstd's tables would not fit in a worker's memory
MAX_HEADER_BYTES = 64 * KIB  # of one entry, with its extended headers
_MAX_PATH_BYTES = 256  # only the end of a longer path is compared
_BLOCK_BYTES = 512
_PAX, _LONG_NAME, _OLD_SPARSE = b"x", b"L", b"S"
_EXTENSIONS = (_PAX, _LONG_NAME, b"g", b"K")
_WITHOUT_CONTENT = (b"1", b"2", b"3", b"4", b"5", b"6")  # links, devices, folders and pipes


class TarEntry(NamedTuple):
    """Its headers are from `start` to `content`, and its content and padding from there to `end`."""

    path: bytes
    start: int
    content: int
    end: int


def tar_entries(tar: BinaryIO, tar_bytes: int) -> Iterator[TarEntry]:
    """What follows the last readable entry, which is usually padding, is one entry without a path."""
    start = 0
    for _ in range(MAX_ENTRIES):
        try:
            entry = _read_entry(tar, start)
        except ValueError:
            break
        if entry.end > tar_bytes:
            break
        yield entry
        start = entry.end
    if start < tar_bytes:
        yield TarEntry(b"", start, start, tar_bytes)


def _read_entry(tar: BinaryIO, start: int) -> TarEntry:
    def read(size_bytes: int) -> bytes:
        if (
            tar.tell() + size_bytes - start > MAX_HEADER_BYTES
            or len(data := tar.read(size_bytes)) < size_bytes
        ):
            raise ValueError("the headers are too large or cut short")
        return data

    tar.seek(start)
    extended: dict[bytes, bytes] = {}
    while (kind := (header := read(_BLOCK_BYTES))[156:157]) in _EXTENSIONS:
        body = read(_padded(_number(header[124:136])))
        if kind == _PAX:
            extended |= _pax_records(body)
        elif kind == _LONG_NAME:
            extended[b"path"] = _text(body)
    more_sparse_blocks = kind == _OLD_SPARSE and header[482]
    while more_sparse_blocks:
        more_sparse_blocks = read(_BLOCK_BYTES)[504]
    size_bytes = int(extended[b"size"]) if b"size" in extended else _number(header[124:136])
    path = extended.get(b"GNU.sparse.name") or extended.get(b"path") or _header_path(header)
    content = tar.tell()
    end = content if kind in _WITHOUT_CONTENT else content + _padded(size_bytes)
    return TarEntry(path.removeprefix(b"./").strip(b"/")[-_MAX_PATH_BYTES:], start, content, end)


def _header_path(header: bytes) -> bytes:
    prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else b""
    return prefix + b"/" + _text(header[:100]) if prefix else _text(header[:100])


def _pax_records(body: bytes) -> dict[bytes, bytes]:
    """Each is `LENGTH KEY=VALUE` on a line. A value with a line break is cut there."""
    records = (line.partition(b" ")[2].partition(b"=") for line in body.split(b"\n"))
    return {key: value for key, _, value in records}


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(_text(field), 8)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _padded(size_bytes: int) -> int:
    if size_bytes < 0:
        raise ValueError("a size is negative")
    return size_bytes + -size_bytes % _BLOCK_BYTES
