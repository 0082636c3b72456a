"""Downloads one blob in chunks, resuming from whatever an earlier attempt left on disk.

The partial file is the only state: its length is the offset to resume at, and its lock makes a second pull of
the same blob wait for the first. It becomes a blob only after its digest is verified.
"""

import asyncio
import contextlib
import hashlib
import os
import re
import time
from collections.abc import AsyncIterator
from typing import BinaryIO

from bus.registry.documents import Descriptor
from bus.registry.errors import ImageError
from bus.registry.repository import Repository
from bus.registry.transport import TransientImageError, read_some
from edgecore.images.embedded.layout import OciLayout, try_lock
from kubetether.backoff import backoff_seconds
from kubetether.files import fsync_folder
from kubetether.threads import on_thread

MAX_RETRIES = 3  # in a row, counted from the last attempt that received any bytes
FIRST_RETRY_SECONDS = 0.8

_MAX_RETRY_SECONDS = 3.0
_CHUNK_BYTES = 1 << 18
# Bounds both what a power cut loses and how long one fsync takes.
_SYNC_BYTES = 8 << 20
_LOCK_POLL_SECONDS = 0.1
_BURST_SECONDS = 0.1


class RateLimiter:
    """A download rate limit that all pulls share. Reading slowly is enough: TCP then slows the sender."""

    def __init__(self, bytes_per_second: int | None) -> None:
        self._bytes_per_second = bytes_per_second
        self._free_at = 0.0
        self.chunk_bytes = min(_CHUNK_BYTES, bytes_per_second // 10 + 1) if bytes_per_second else _CHUNK_BYTES

    async def consume(self, size_bytes: int) -> None:
        if self._bytes_per_second:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _BURST_SECONDS) + size_bytes / self._bytes_per_second
            await asyncio.sleep(self._free_at - now)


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
            await _fetch_with_retries(repository, blob, partial, limiter)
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


async def _fetch_with_retries(
    repository: Repository, blob: Descriptor, partial: _PartialBlob, limiter: RateLimiter
) -> None:
    failures = 0
    while partial.size_bytes < blob.size:
        before_bytes = partial.size_bytes
        try:
            await _fetch_rest(repository, blob, partial, limiter)
        except TransientImageError:
            failures = 1 if partial.size_bytes > before_bytes else failures + 1
            if failures > MAX_RETRIES:
                raise
            await asyncio.sleep(backoff_seconds(failures, FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS))


async def _fetch_rest(
    repository: Repository,
    blob: Descriptor,
    partial: _PartialBlob,
    limiter: RateLimiter,
    *,
    ranged: bool = True,
) -> None:
    # The range names its end, because some registries refuse an open range.
    span = f"bytes={partial.size_bytes}-{blob.size - 1}"
    headers = {"Range": span} if ranged and partial.size_bytes else {}
    async with repository.get(f"blobs/{blob.digest}", headers) as response:
        if response.status in (200, 206):
            # A server that ignores the range starts earlier, so the bytes that we already have are skipped.
            start = re.match(r"bytes (\d{1,18})-", response.headers.get("Content-Range", ""))
            position = int(start[1]) if start and response.status == 206 else 0
            if position > partial.size_bytes:
                raise ImageError(f"the registry sent another part of {blob.digest} than was asked for")
            while chunk := await read_some(response, limiter.chunk_bytes):
                if position + len(chunk) > blob.size:
                    raise ImageError(
                        f"the registry sent more of {blob.digest} than its size, {blob.size:,} bytes"
                    )
                if new := chunk[partial.size_bytes - position :]:
                    await on_thread(partial.append, new)
                position += len(chunk)
                await limiter.consume(len(chunk))
            if position < blob.size:
                raise TransientImageError(
                    f"the registry sent less of {blob.digest} than its size, {blob.size:,} bytes"
                )
            return
        if response.status != 416 or not headers:
            raise repository.error_for_status(response.status, f"the blob {blob.digest}")
    await _fetch_rest(repository, blob, partial, limiter, ranged=False)
