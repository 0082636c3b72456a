"""Blobs, tars and recipes in the cache. Each is made once for all who ask, and again if it is lost.

A config may claim any `diff_id`, and a manifest any digest. So all that comes from a layer is kept under its
blob's digest, and `check` must pass before anything of a layer is used.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from prometheus_client import Counter

from bus.registry.blobs import RateLimiter, fetch_blob
from bus.registry.documents import Descriptor
from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.images.cache import CacheBusy, CacheLost, Entry, ImageCache, entry_key
from cloudcore.images.cache_folder import ENTRY_OVERHEAD_BYTES, Facts
from cloudcore.images.recent import Recent
from cloudcore.images.registries import ImageSource, ListedRegistries
from cloudcore.images.shared_work import SharedWork
from cloudcore.images.workers import WorkerFailed, WorkerPool
from kubetether import __version__
from proto.limits import KIB

DOWNLOADS = Counter("kubetether_image_downloads_total", "Layers that were downloaded from a registry.")
DOWNLOAD_BYTES = Counter("kubetether_image_download_bytes_total", "The bytes of layers from registries.")
RECIPES = Counter("kubetether_image_recipes_total", "Recipes that were attempted.", ["result"])
for _result in ("made", "no_gain", "failed"):
    RECIPES.labels(_result)

PAYLOAD = "payload"  # the file of a blob's entry, or of a recipe's

_TRIES = 3
_MAX_DOWNLOADS = 4  # at once, from one registry
_MAX_REMEMBERED = 8192
_FAILURE_SECONDS = 600.0  # for which a recipe that failed is not tried again
_BASE_NAME_BYTES = 80  # what each base adds to a plan, and to the request that resumes it


class Layer(NamedTuple):
    source: ImageSource
    blob: Descriptor
    diff_id: str
    tar_bytes: int = 0  # known once it is checked

    @property
    def repository(self) -> str:
        return self.source.reference.full_repository

    @property
    def max_index_bytes(self) -> int:
        return 16 * KIB + self.tar_bytes // 4


class Payload(NamedTuple):
    """A recipe, or without bases the layer's blob."""

    digest: str
    size_bytes: int
    layer: Layer
    bases: Sequence[Layer] = ()
    why_whole: str = ""  # set for a blob that is sent although the node named bases


# Puts the leader's copy of a payload in a folder. Raises LeaderFailed.
CopyPayload = Callable[[Payload, Path], Awaitable[Facts]]


class LeaderFailed(Exception):
    """The leader has not done what this replica asked, so this replica does it."""


class RecipeFailed(Exception):
    """It cannot be made, and is not worth waiting for."""


class LostBase(TransientImageError):
    """It was checked and then evicted, and its registry no longer gives it."""

    def __init__(self, diff_id: str, error: ImageError) -> None:
        super().__init__(f"the base {diff_id} cannot be had: {error}")
        self.diff_id = diff_id


class _Wanted(NamedTuple):
    key: str
    make: Callable[[], Awaitable[Facts]]


class _BlobFile:
    def __init__(self, file: BinaryIO) -> None:
        self.size_bytes = 0
        self._file = file

    def append(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self._file.flush()
        self.size_bytes += len(chunk)
        DOWNLOAD_BYTES.inc(len(chunk))


class LayerStore:
    def __init__(self, registries: ListedRegistries, cache: ImageCache) -> None:
        self._registries = registries
        self._cache = cache
        self._workers = WorkerPool()
        self._work = SharedWork[Facts]()
        self._downloads: dict[str, asyncio.Semaphore] = {}
        # One at a time, since two that each hold some tars could wait for each other's room in the cache.
        self._comparing = asyncio.Lock()
        self._found_in = Recent[tuple[str, str], Facts](_MAX_REMEMBERED)
        self._failures = Recent[str, tuple[float, str]](_MAX_REMEMBERED)

    async def close(self) -> None:
        await self._work.close()
        await self._workers.close()

    async def check(self, layer: Layer) -> Layer:
        """Its repository has the blob, and the blob has its `diff_id`. Returns it with `tar_bytes`."""
        wanted = self._blob(layer)
        is_others = self._work.is_running(wanted.key)
        try:
            facts = await self._facts(wanted)
        except ImageError:
            if not is_others:
                raise
            facts = await self._facts(wanted)  # the failure may be that of another login or repository
        place = layer.repository, layer.blob.digest
        if facts.repository != layer.repository and not self._found_in.get(place):
            await self._work.result((*place, layer.source.login), partial(self._find, layer, facts))
        if facts.diff_id != layer.diff_id:
            raise ImageError(f"the layer {layer.blob.digest} does not match its diff_id in the config")
        return layer._replace(tar_bytes=facts.tar_bytes)

    def fitting_bases(self, target: Layer, candidates: Sequence[Layer]) -> list[Layer]:
        """Those that the cache can hold while a recipe is made: each tar, and one blob or the recipe."""
        chosen: list[Layer] = []
        for candidate in candidates:
            layers = target, *chosen, candidate
            needed_bytes = max(layer.blob.size for layer in layers) + ENTRY_OVERHEAD_BYTES
            needed_bytes += sum(one.tar_bytes + one.max_index_bytes + ENTRY_OVERHEAD_BYTES for one in layers)
            if needed_bytes <= self._cache.max_bytes:
                chosen.append(candidate)
        return chosen

    async def useful_bases(self, target: Layer, candidates: Sequence[Layer]) -> list[Layer]:
        async def choose(paths: list[tuple[str, Path, Path]], _: Path) -> Facts:
            return Facts(bases=tuple(await self._workers.call("choose_bases", paths[0], paths[1:])))

        facts = await self._compared(self._comparison("bases", target, candidates, 0, choose))
        by_diff_id = {candidate.diff_id: candidate for candidate in candidates}
        return [by_diff_id[diff_id] for diff_id in facts.bases]

    async def recipe(self, target: Layer, bases: Sequence[Layer]) -> Facts:
        """Its digest is empty if there is none that is smaller than the blob."""
        return await self._compared(self._recipe(target, bases))

    @asynccontextmanager
    async def hold_payload(self, payload: Payload, copy: CopyPayload | None = None) -> AsyncIterator[Entry]:
        """One that is not in the cache is copied, or else made."""
        key, make = self._recipe(payload.layer, payload.bases) if payload.bases else self._blob(payload.layer)

        async def copy_or_make() -> Facts:
            if copy:
                what = f"the layer {payload.layer.blob.digest}"
                with suppress(LeaderFailed):
                    return await self._cache.make(key, what, payload.size_bytes, partial(copy, payload))
            return await make()

        async with self._hold(_Wanted(key, copy_or_make)) as entry:
            if entry.record.facts.digest != payload.digest:
                await self._cache.drop(key)
                raise TransientImageError("a recipe that was made again is not the one that was planned")
            yield entry

    async def _find(self, layer: Layer, facts: Facts) -> Facts:
        async with self._registries.open(layer.source) as repository:
            await repository.require_blob(layer.blob.digest)
        self._found_in.put((layer.repository, layer.blob.digest), facts)
        return facts

    def _blob(self, layer: Layer) -> _Wanted:
        blob, algorithm = layer.blob, layer.diff_id.partition(":")[0]

        async def download(folder: Path) -> Facts:
            with (folder / PAYLOAD).open("wb") as file:
                async with self._registries.open(layer.source) as repository:
                    await fetch_blob(repository, blob, _BlobFile(file), RateLimiter(None))
            DOWNLOADS.inc()
            try:
                diff_id, tar_bytes = await self._workers.call(
                    "check_blob", folder / PAYLOAD, blob.digest, algorithm
                )
            except ValueError as error:
                raise ImageError(f"what the registry sent for {blob.digest} is refused: {error}") from None
            except WorkerFailed as error:
                raise TransientImageError(f"cloudcore could not check {blob.digest}: {error}") from None
            return Facts(blob.digest, blob.size, diff_id, tar_bytes, layer.repository)

        async def make() -> Facts:
            registry = layer.source.reference.registry
            async with self._downloads.setdefault(registry, asyncio.Semaphore(_MAX_DOWNLOADS)):
                return await self._cache.make(key, f"the layer {blob.digest}", blob.size, download)

        key = entry_key("blob", blob.digest, str(blob.size), algorithm)
        return _Wanted(key, make)

    def _tar(self, layer: Layer) -> _Wanted:
        async def unpack(blob: Path, folder: Path) -> Facts:
            paths = _tar_paths(layer, folder)
            await self._workers.call("unpack_blob", blob, paths, layer.tar_bytes, layer.max_index_bytes)
            return Facts()

        async def make() -> Facts:
            size_bytes, source = layer.tar_bytes + layer.max_index_bytes, self._blob(layer)
            try:
                async with self._hold(source) as blob:
                    return await self._cache.make(
                        key, "a tar", size_bytes, partial(unpack, blob.path / PAYLOAD)
                    )
            except ValueError:
                await self._cache.drop(source.key)
                raise

        key = entry_key("tar", __version__, layer.blob.digest, layer.diff_id)
        return _Wanted(key, make)

    def _recipe(self, target: Layer, bases: Sequence[Layer]) -> _Wanted:
        max_bytes = max(target.blob.size - _BASE_NAME_BYTES * len(bases), 1)

        async def write(paths: list[tuple[str, Path, Path]], folder: Path) -> Facts:
            facts = Facts(
                *await self._workers.call("make_recipe", paths[0], paths[1:], folder / PAYLOAD, max_bytes)
            )
            RECIPES.labels("made" if facts.digest else "no_gain").inc()
            return facts

        return self._comparison("recipe", target, bases, max_bytes, write)

    def _comparison(
        self,
        kind: str,
        target: Layer,
        others: Sequence[Layer],
        size_bytes: int,
        write: Callable[[list[tuple[str, Path, Path]], Path], Awaitable[Facts]],
    ) -> _Wanted:
        """An entry that is made from the tars of `target` and `others`."""

        async def make() -> Facts:
            try:
                async with self._comparing, AsyncExitStack() as held:
                    paths = []
                    for layer in (target, *others):
                        try:
                            entry = await held.enter_async_context(self._hold(self._tar(layer)))
                        except ImageError as error:
                            if layer is target or isinstance(error, CacheBusy | CacheLost):
                                raise
                            raise LostBase(layer.diff_id, error) from None
                        paths.append(_tar_paths(layer, entry.path))
                    return await self._cache.make(key, "a recipe", size_bytes, partial(write, paths))
            except (WorkerFailed, ValueError) as error:
                RECIPES.labels("failed").inc()
                self._failures.put(key, (time.monotonic(), str(error)))
                raise ImageError(str(error)) from None

        key = entry_key(kind, __version__, target.blob.digest, *(layer.diff_id for layer in others))
        return _Wanted(key, make)

    async def _compared(self, wanted: _Wanted) -> Facts:
        if (failure := self._failures.get(wanted.key)) and time.monotonic() - failure[0] < _FAILURE_SECONDS:
            raise RecipeFailed(failure[1])
        try:
            return await self._facts(wanted)
        except TransientImageError:
            raise
        except ImageError as error:
            raise RecipeFailed(str(error)) from None

    async def _facts(self, wanted: _Wanted) -> Facts:
        facts = await self._cache.facts(wanted.key)
        return await self._make(wanted) if facts is None else facts

    async def _make(self, wanted: _Wanted) -> Facts:
        async def make_despite_losses() -> Facts:
            for _ in range(_TRIES - 1):
                try:
                    return await wanted.make()
                except CacheLost:
                    pass
            return await wanted.make()

        return await self._work.result(wanted.key, make_despite_losses)

    @asynccontextmanager
    async def _hold(self, wanted: _Wanted) -> AsyncIterator[Entry]:
        for tries in range(_TRIES + 1):
            if tries:
                await self._make(wanted)
            async with self._cache.hold(wanted.key) as entry:
                if entry:
                    yield entry
                    return
        raise CacheBusy("cloudcore's cache evicts layers before they are used; raise --cache-size")


def _tar_paths(layer: Layer, folder: Path) -> tuple[str, Path, Path]:
    return layer.diff_id, folder / "tar", folder / "index"
