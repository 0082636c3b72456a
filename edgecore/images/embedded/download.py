"""Downloads one blob in chunks, resuming from whatever an earlier attempt left on disk.

The partial file is the only state: its length is the offset to resume at, and its lock makes a second pull of
the same blob wait for the first. It becomes a blob only after its digest is verified.
"""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import AsyncIterator
from typing import BinaryIO

from bus.registry.blobs import RateLimiter, fetch_blob
from bus.registry.documents import Descriptor
from bus.registry.errors import ImageError
from bus.registry.repository import Repository
from edgecore.images.embedded.layout import OciLayout
from edgecore.images.file_lock import try_lock
from kubetether.files import fsync_folder
from kubetether.threads import on_thread

_CHUNK_BYTES = 1 << 18
# Bounds both what a power cut loses and how long one fsync takes.
_SYNC_BYTES = 8 << 20
_LOCK_POLL_SECONDS = 0.1


class _PartialBlob:
    """A locked file, and the hash of its first `size_bytes`. Its methods block."""

    def __init__(self, file: BinaryIO, digest: str) -> None:
        self.file = file
        self.size_bytes = 0
        self._hash = hashlib.new(digest.partition(":")[0])

    @property
    def digest(self) -> str:
        return f"{self._hash.name}:{self._hash.hexdigest()}"

    def hash_next_chunk(self) -> bool:
        """Hashes the next chunk of what is already in the file. Returns False at the end of the file."""
        chunk = os.pread(self.file.fileno(), _CHUNK_BYTES, self.size_bytes)
        self._count(chunk)
        return bool(chunk)

    def append(self, chunk: bytes) -> None:
        self.file.write(chunk)
        self.file.flush()
        self._count(chunk)
        if self.size_bytes % _SYNC_BYTES < len(chunk):
            os.fsync(self.file.fileno())

    def truncate(self) -> None:
        self.file.truncate(0)
        self.size_bytes = 0
        self._hash = hashlib.new(self._hash.name)

    def _count(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self.size_bytes += len(chunk)


async def download(repository: Repository, blob: Descriptor, layout: OciLayout, limiter: RateLimiter) -> None:
    async with _locked_partial_file(blob, layout) as file:
        if file is None:
            return
        partial = _PartialBlob(file, blob.digest)
        while await on_thread(partial.hash_next_chunk):
            pass
        # Try twice if there was a partial file: a power cut may have corrupted it.
        for _ in range(2 if partial.size_bytes else 1):
            await fetch_blob(repository, blob, partial, limiter)
            if (partial.digest, partial.size_bytes) == (blob.digest, blob.size):
                await on_thread(_publish, file, blob, layout)
                return
            await on_thread(partial.truncate)
        raise ImageError(f"what the registry sent for {blob.digest} does not match that digest and its size")


@contextlib.asynccontextmanager
async def _locked_partial_file(blob: Descriptor, layout: OciLayout) -> AsyncIterator[BinaryIO | None]:
    """Yields the partial file once no other pull has locked it, or None if the blob is complete by then."""
    path = layout.incoming_path(blob.digest)
    while not await on_thread(layout.has_blob, blob):
        with contextlib.ExitStack() as opened:
            file = await on_thread(lambda: opened.enter_context(path.open("a+b")))
            if await on_thread(_try_acquire, file, blob, layout):
                yield file
                return
        await asyncio.sleep(_LOCK_POLL_SECONDS)
    yield None


def _try_acquire(file: BinaryIO, blob: Descriptor, layout: OciLayout) -> bool:
    path = layout.incoming_path(blob.digest)
    # The pull that last held the lock may have published this same file since we opened it.
    try:
        if not try_lock(file) or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return False
    except FileNotFoundError:
        return False
    if layout.has_blob(blob):
        path.unlink()
        return False
    return True


def _publish(file: BinaryIO, blob: Descriptor, layout: OciLayout) -> None:
    os.fsync(file.fileno())
    path = layout.incoming_path(blob.digest).replace(layout.blob_path(blob.digest))
    fsync_folder(path.parent)
