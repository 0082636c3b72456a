"""Fetches the rest of a blob in chunks, and resumes after a cut. The caller checks the digest."""

import asyncio
import re
import time
from typing import Protocol

from bus.registry.documents import Descriptor
from bus.registry.errors import ImageError
from bus.registry.repository import Repository
from bus.registry.transport import TransientImageError, read_some
from kubetether.backoff import backoff_seconds
from kubetether.threads import on_thread

MAX_RETRIES = 3  # in a row, counted from the last attempt that received any bytes
FIRST_RETRY_SECONDS = 0.8

_MAX_RETRY_SECONDS = 3.0
_CHUNK_BYTES = 1 << 18
_BURST_SECONDS = 0.1


class PartialBlob(Protocol):
    size_bytes: int

    def append(self, chunk: bytes) -> None:
        """It may block."""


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


async def fetch_blob(
    repository: Repository, blob: Descriptor, partial: PartialBlob, limiter: RateLimiter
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
    partial: PartialBlob,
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
