"""Cuts a file at places that its content chooses, so that an insertion changes only the chunks around it.

A rolling hash in Python would take minutes for a large layer. Instead each byte is mapped to one bit, and a chunk
ends where those bits spell a fixed pattern. `bytes.translate` and `bytes.find` do both.
"""

import hashlib
from collections.abc import Iterator
from typing import BinaryIO

from proto.limits import KIB, MIB

MIN_CHUNK_BYTES = 16 * KIB  # but for a file's last chunk
MAX_CHUNK_BYTES = 256 * KIB
_READ_BYTES = 4 * MIB
# Neighbours get different bits, so that even a file of digits has both.
_BITS = bytes((hashlib.sha256(bytes([byte // 2])).digest()[0] ^ byte) & 1 for byte in range(256))
_PATTERN = bytes([0, 0, 1, 0, 1, 1, 1, 0, 0, 1, 1, 0, 1, 0, 1])  # once in 32 KiB of random data


def content_chunks(file: BinaryIO, size_bytes: int) -> Iterator[bytes]:
    """The next `size_bytes` of the file."""
    data = b""
    while size_bytes:
        more = file.read(min(size_bytes, _READ_BYTES))
        if not more:
            raise ValueError("the layer is shorter than it was")
        size_bytes -= len(more)
        data += more
        bits, start = data.translate(_BITS), 0
        while len(data) - start >= (MAX_CHUNK_BYTES if size_bytes else 1):
            found = bits.find(_PATTERN, start + MIN_CHUNK_BYTES, start + MAX_CHUNK_BYTES)
            end = found if found >= 0 else start + MAX_CHUNK_BYTES
            yield data[start:end]
            start = end
        data = data[start:]
