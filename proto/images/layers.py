"""A layer's tar, whichever way its blob is compressed, and the ids that OCI derives from it."""

import gzip
import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader

import zstandard

from proto.limits import KIB

_CHUNK_BYTES = 256 * KIB
_GZIP_MAGIC = b"\x1f\x8b\x08"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_SKIPPABLE_MAGIC = b"\x2a\x4d\x18"  # after a byte from 0x50 to 0x5f


def tar_chunks(blob: BufferedReader) -> Iterator[bytes]:
    """The caller bounds the size and checks the `diff_id`. Raises ValueError.

    As in containerd, the first bytes name the compression, because media types are often wrong.
    """
    start = blob.peek(4)[:4]
    read: Callable[[int], bytes] = blob.read
    if start.startswith(_GZIP_MAGIC):
        read = gzip.GzipFile(fileobj=blob).read
    elif start == _ZSTD_MAGIC or (start[1:] == _SKIPPABLE_MAGIC and start[0] >> 4 == 5):
        read = zstandard.ZstdDecompressor().stream_reader(blob, read_across_frames=True).read
    try:
        while chunk := read(_CHUNK_BYTES):
            yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise ValueError(f"the layer cannot be decompressed: {error}") from None


def chain_ids(diff_ids: Iterable[str]) -> list[str]:
    """For each layer, the id of the file system that it and those below it make. Runtimes name snapshots so."""

    def above(below: str, diff_id: str) -> str:
        return "sha256:" + hashlib.sha256(f"{below} {diff_id}".encode()).hexdigest()

    return list(itertools.accumulate(diff_ids, above))
