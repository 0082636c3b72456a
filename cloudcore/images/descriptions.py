"""The documents of an image. What one login has read is never given to a request with other logins."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from bus.registry.documents import Descriptor
from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.images.recent import Recent
from cloudcore.images.registries import ImageSource, ListedRegistries
from cloudcore.images.shared_work import SharedWork
from kubetether.logs import printable
from proto.images.exchange import MAX_ANSWER_BYTES, MAX_LAYER_BYTES, MAX_LAYERS, Digest
from proto.limits import KIB, MIB
from proto.work.image_names import ImageReference
from proto.work.prepull import RegistryLogin

TAG_SECONDS = 2.0  # for which a tag's documents, or a failure, answer later requests
DIGEST_SECONDS = 300.0  # only the login's right to them can change
OUTAGE_SECONDS = 24 * 3600.0  # for which documents stand in for a registry that is down

_PATIENCE_SECONDS = 10.0  # before they do so
_MAX_KEPT_BYTES = 32 * MIB
_MAX_FAILURES = 1024
_MAX_READS = 16  # at once, from one registry

Logins = Sequence[RegistryLogin | None]
_Key = tuple[ImageSource, tuple[str, ...]]


class DescribedImage(NamedTuple):
    digest: str  # of the first document
    documents: tuple[bytes, ...]  # any indexes, the manifest, and then the config
    diff_ids: tuple[str, ...]
    layers: tuple[Descriptor, ...]
    source: ImageSource


class _RootFs(msgspec.Struct):
    diff_ids: tuple[Digest, ...] | None = None


class _Config(msgspec.Struct):
    rootfs: _RootFs


class ImageDescriptions:
    def __init__(self, registries: ListedRegistries, clock: Callable[[], float] = time.monotonic) -> None:
        self._registries = registries
        self._clock = clock
        self._images = Recent[_Key, tuple[float, DescribedImage]](_MAX_KEPT_BYTES)
        self._failures = Recent[_Key, tuple[float, type[ImageError], str]](_MAX_FAILURES)
        self._reads = SharedWork[DescribedImage]()
        self._turns: dict[str, asyncio.Semaphore] = {}

    async def close(self) -> None:
        await self._reads.close()

    async def describe(
        self, reference: ImageReference, platforms: Sequence[str], logins: Logins, expected_digest: str = ""
    ) -> DescribedImage:
        """Tries each login in turn. While the registry is down, earlier documents of `expected_digest` will do."""
        self._registries.require(reference)
        errors: list[ImageError] = []
        for login in logins or [None]:
            key = ImageSource(reference, login), tuple(platforms)
            try:
                return await self._describe(key, reference.digest or expected_digest)
            except ImageError as error:
                errors.append(error)
        raise next((error for error in errors if isinstance(error, TransientImageError)), errors[0])

    async def _describe(self, key: _Key, expected_digest: str) -> DescribedImage:
        if (kept := self._images.get(key)) is None:
            return await self._read_once(key)
        age_seconds, image = self._clock() - kept[0], kept[1]
        if age_seconds < (DIGEST_SECONDS if image.source.reference.digest else TAG_SECONDS):
            return image
        if image.digest != expected_digest or age_seconds > OUTAGE_SECONDS:
            return await self._read_once(key)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await self._read_once(key)
        except (TransientImageError, TimeoutError):
            return image

    async def _read_once(self, key: _Key) -> DescribedImage:
        if failure := self._failures.get(key):
            failed_at, error_type, cause = failure
            if self._clock() - failed_at < TAG_SECONDS:
                raise error_type(cause)
        return await self._reads.result(key, partial(self._read_and_keep, key))

    async def _read_and_keep(self, key: _Key) -> DescribedImage:
        try:
            async with self._turns.setdefault(key[0].reference.registry, asyncio.Semaphore(_MAX_READS)):
                image = await self._read(key)
        except ImageError as error:
            self._failures.put(key, (self._clock(), type(error), str(error)))
            if not isinstance(error, TransientImageError):
                self._images.drop(key)
            raise
        self._images.put(key, (self._clock(), image), 4 * KIB + 2 * sum(map(len, image.documents)))
        return image

    async def _read(self, key: _Key) -> DescribedImage:
        source, platforms = key
        async with self._registries.open(source) as repository:
            resolved = await repository.resolve(platforms)
            if (kept := self._images.get(key)) and kept[1].digest == resolved.source_digest:
                return kept[1]
            config, *layers = resolved.blobs
            documents = (*resolved.indexes, resolved.manifest, await repository.read_config(config))
        if sum(map(len, documents)) > MAX_ANSWER_BYTES // 2:
            raise ImageError(f"the image's manifests and config are over {MAX_ANSWER_BYTES // 2:,} bytes")
        diff_ids = _read_diff_ids(documents[-1], layers)
        return DescribedImage(resolved.source_digest, documents, diff_ids, tuple(layers), source)


def _read_diff_ids(config: bytes, layers: Sequence[Descriptor]) -> tuple[str, ...]:
    try:
        diff_ids = msgspec.json.decode(config, type=_Config).rootfs.diff_ids or ()
    except (ValueError, RecursionError) as error:
        raise ImageError(f"the config is not that of a container image: {printable(str(error))}") from None
    if len(diff_ids) != len(layers):
        raise ImageError(f"the manifest has {len(layers)} layers, but the config names {len(diff_ids)}")
    if len(layers) > MAX_LAYERS:
        raise ImageError(f"the image has over {MAX_LAYERS} layers")
    if any(layer.size > MAX_LAYER_BYTES for layer in layers):
        raise ImageError(f"the image has a layer of over {MAX_LAYER_BYTES:,} bytes")
    return diff_ids
