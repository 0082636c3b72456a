"""Makes bases, and checks files against their digests.

The work runs on a thread, one layer at a time, so memory does not grow with the number of pulls. A cancelled caller
stops it within one chunk.
"""

import asyncio
import contextlib
import errno
import hashlib
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

from bus.registry.errors import ImageError
from edgecore.images.embedded.layout import OciLayout
from edgecore.images.held import HeldBlob
from edgecore.images.link.base_file import BaseFile, write_base
from edgecore.images.link.payloads import Payload
from edgecore.images.link.rebuild import rebuilt_chunks
from edgecore.images.link.store import BaseStore
from edgecore.images.received import LayerFile
from edgecore.system.memory import release_free_memory
from kubetether.logs import printable
from kubetether.threads import on_thread
from proto.images.layers import tar_chunks
from proto.limits import KIB

log = logging.getLogger(__name__)

T = TypeVar("T")

_CHUNK_BYTES = 256 * KIB


class DamagedPayload(Exception):
    """The file does not have the digest that its plan gives."""


class FailedRecipe(Exception):
    """A base is lost or damaged, or the recipe does not give the layer."""


class _Stopped(Exception):
    pass


class BaseBuilder:
    def __init__(self, store: BaseStore, embedded: OciLayout) -> None:
        self._store = store
        self._embedded = embedded
        self._turn = asyncio.Lock()
        self._stop = threading.Event()

    async def adopt(self, diff_ids: Iterable[str], blobs: Mapping[str, HeldBlob]) -> None:
        """Makes bases of those that are among `blobs`. One that is gone or damaged is left out."""
        for diff_id in blobs.keys() & diff_ids:
            await self._run(partial(self._adopt, diff_id, blobs[diff_id]))

    async def build(self, payload: Payload) -> None:
        """Raises DamagedPayload, FailedRecipe, or ImageError if the registry's blob is not the layer."""
        await self._run(partial(self._build, payload))

    async def sound_bases(self, diff_ids: Collection[str]) -> dict[str, LayerFile]:
        """Those that are there and match their digests. The damaged ones are dropped."""
        return await self._run(lambda: self._drop_damaged(self._bases(diff_ids)))

    async def clear_scratch(self) -> None:
        await self._run(self._clear_scratch)

    async def _run(self, work: Callable[[], T]) -> T:
        def run() -> T:
            try:
                return work()
            finally:
                release_free_memory()

        async with self._turn:
            self._stop.clear()
            running = asyncio.create_task(on_thread(run))
            try:
                return await asyncio.shield(running)
            finally:
                self._stop.set()
                running.cancel()
                while not running.done():
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.wait([running])

    def _build(self, payload: Payload) -> None:
        plan = payload.plan
        if not self._has_digest(payload.path, plan.digest):
            raise DamagedPayload
        bases = self._bases(plan.bases)
        if lost := [diff_id for diff_id in plan.bases if diff_id not in bases]:
            raise FailedRecipe(f"the base {lost[0]} is lost")
        try:
            with payload.path.open("rb") as file:
                if plan.bases:
                    files = [BaseFile(bases[diff_id].path) for diff_id in plan.bases]
                    chunks = rebuilt_chunks(file, files, plan.tar_bytes)
                else:
                    chunks = tar_chunks(file)
                self._write(payload.diff_id, chunks, plan.tar_bytes)
        except (ValueError, FileNotFoundError) as error:
            cause = printable(str(error))
            if not plan.bases:
                raise ImageError(
                    f"the blob {plan.digest} is not the layer that the config names: {cause}"
                ) from None
            self._drop_damaged(bases)
            raise FailedRecipe(cause) from None

    def _bases(self, diff_ids: Collection[str]) -> dict[str, LayerFile]:
        return {diff_id: file for diff_id, file in self._store.bases().items() if diff_id in diff_ids}

    def _adopt(self, diff_id: str, blob: HeldBlob) -> None:
        if diff_id in self._store.bases():
            return
        try:
            with contextlib.suppress(FileNotFoundError), blob.open() as file:
                self._write(diff_id, tar_chunks(file), None)
        except ValueError as error:
            log.warning("the stored blob of the layer %s is no base: %s", diff_id, printable(str(error)))
            blob.reject()

    def _write(self, diff_id: str, chunks: Iterable[bytes], tar_bytes: int | None) -> None:
        self._store.scratch.mkdir(exist_ok=True)
        try:
            file = write_base(self._until_stopped(chunks), self._store.scratch / "base", diff_id, tar_bytes)
            self._store.add_base(diff_id, file)
        finally:
            self._clear_scratch()

    def _drop_damaged(self, bases: Mapping[str, LayerFile]) -> dict[str, LayerFile]:
        """Returns the others. A file that still has its digest is as it was when its `diff_id` was checked."""
        sound = {}
        for diff_id, file in bases.items():
            if self._has_digest(file.path, file.digest):
                sound[diff_id] = file
                continue
            log.warning("dropped the damaged base %s", diff_id)
            with contextlib.suppress(FileNotFoundError):
                if (linked := self._embedded.blob_path(file.digest)).samefile(file.path):
                    linked.unlink()
            file.path.unlink(missing_ok=True)
        return sound

    def _has_digest(self, path: Path, digest: str) -> bool:
        algorithm, _, expected = digest.partition(":")
        found = hashlib.new(algorithm)
        try:
            with path.open("rb") as file:
                for chunk in self._until_stopped(iter(partial(file.read, _CHUNK_BYTES), b"")):
                    found.update(chunk)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
        return found.hexdigest() == expected

    def _until_stopped(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            if self._stop.is_set():
                raise _Stopped
            yield chunk

    def _clear_scratch(self) -> None:
        for path in list(self._store.scratch.glob("*")):
            path.unlink(missing_ok=True)
