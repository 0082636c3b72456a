"""Plans what a node is sent of an image, and reads the payloads.

Nothing that the node says is trusted. Its bases are only names, whose documents are read from their registries.
The same request gives the same payloads on every replica, which is what lets any of them continue a transfer.
A follower takes its plans and payloads from the leader, so that each is made once for the fleet.
"""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Protocol

from bus.registry.errors import ImageError
from bus.registry.transport import TransientImageError
from cloudcore.images.cache import Entry, ImageCache
from cloudcore.images.cache_folder import Facts
from cloudcore.images.descriptions import DescribedImage, ImageDescriptions, Logins
from cloudcore.images.layer_store import (
    PAYLOAD,
    Layer,
    LayerStore,
    LeaderFailed,
    LostBase,
    Payload,
    RecipeFailed,
)
from cloudcore.images.recent import Recent
from cloudcore.images.registries import ListedRegistries
from cloudcore.settings import ImageSettings
from kubetether.errors import UserError
from kubetether.logs import printable
from kubetether.sizes import format_size
from kubetether.threads import on_thread
from proto.images.exchange import LayerPlan, PartialPayload, PlannedLayer, SendLayers
from proto.limits import KIB, MIB
from proto.work.image_names import ImageReference, parse_reference

log = logging.getLogger(__name__)

MAX_BASES = 64  # that one request makes us read
BASE_BYTES = 1024 * MIB  # of their blobs, or `_BASE_FACTOR` times the blobs asked for if that is more

_BASE_FACTOR = 4
_MIN_RECIPE_BLOB_BYTES = KIB  # a smaller blob is not worth the search for bases
_CHUNK_BYTES = 256 * KIB
_MAX_LOGGED = 4096

# Why a layer goes whole. A detail may follow, after a colon.
_SMALL_CACHE = "cloudcore's cache cannot hold it with its bases, so raise --cache-size"
_TOO_MANY_BASES = "the node has more bases than cloudcore reads for one request"
_UNREADABLE_BASE = "cloudcore cannot read a base"
_RECIPE_FAILED = "its recipe failed"
_NO_GAIN = "it has too little in common with the node's bases"


class ImageChanged(ImageError):
    """The tag no longer has the digest that was asked for."""


class Leader(Protocol):
    """The leading replica's planner. What is asked of it raises LeaderFailed."""

    @property
    def is_another_replica(self) -> bool: ...

    async def choose_payloads(self, request: SendLayers, logins: Logins) -> dict[int, Payload]: ...

    async def copy_payload(self, payload: Payload, folder: Path) -> Facts: ...

    async def close(self) -> None: ...


class Transfer:
    """It holds nothing in the cache, but for the payload that is being read."""

    def __init__(
        self,
        hold: Callable[[Payload], AbstractAsyncContextManager[Entry]],
        payloads: dict[int, Payload],
        partial: Sequence[PartialPayload],
    ) -> None:
        self._hold = hold
        self._payloads = payloads
        received = {(part.diff_id, part.digest): part.received_bytes for part in partial}
        planned = []
        for position, (digest, size_bytes, layer, bases, _) in payloads.items():
            offset = received.get((layer.diff_id, digest), 0)
            planned.append(
                PlannedLayer(
                    position,
                    digest,
                    size_bytes,
                    layer.tar_bytes,
                    offset if offset <= size_bytes else 0,
                    tuple(base.diff_id for base in bases),
                )
            )
        self.plan = LayerPlan(tuple(planned))

    @property
    def why_whole(self) -> str:
        """Of the largest layer that goes whole although the node named bases, or empty."""
        whole = [payload for payload in self._payloads.values() if payload.why_whole]
        largest = max(whole, key=lambda payload: payload.size_bytes, default=None)
        return (
            f"a layer of {format_size(largest.size_bytes)} goes whole: {largest.why_whole}" if largest else ""
        )

    async def payload(self, planned: PlannedLayer) -> AsyncGenerator[bytes, None]:
        """From its offset. One that was evicted is made again. Raises ImageError. Use `contextlib.aclosing`."""
        payload, offset = self._payloads[planned.position], planned.offset
        if offset == planned.size_bytes:
            return
        async with self._hold(payload) as entry:
            with (entry.path / PAYLOAD).open("rb") as file:
                while offset < planned.size_bytes:
                    if not (chunk := await on_thread(os.pread, file.fileno(), _CHUNK_BYTES, offset)):
                        raise TransientImageError("a file in cloudcore's --cache-dir was cut short")
                    offset += len(chunk)
                    yield chunk


class ImagePlanner:
    """`describe` and `plan` raise ImageError, or TransientImageError where asking again may help."""

    def __init__(self, settings: ImageSettings, leader: Leader | None = None) -> None:
        self._settings = settings
        self._leader = leader
        self._logged = Recent[tuple[str, str], bool](_MAX_LOGGED)
        registries = ListedRegistries(settings)
        self._cache = ImageCache(settings.cache_folder, settings.cache_bytes)
        self._descriptions = ImageDescriptions(registries)
        self._store = LayerStore(registries, self._cache)

    async def run(self) -> None:
        """Checks the cache's folder, and ends all work when it is cancelled."""
        if not self._settings.registries:
            return
        try:
            try:
                await self._cache.open()
            except OSError as error:
                cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
                raise UserError(
                    f"cannot use --cache-dir {self._settings.cache_folder}: {cause}",
                    "give a folder that cloudcore may write to",
                ) from None
            await asyncio.Event().wait()
        finally:
            await self.close()

    async def close(self) -> None:
        if self._leader:
            await self._leader.close()
        await self._descriptions.close()
        await self._store.close()
        self._cache.close()

    async def describe(
        self, reference: ImageReference, platforms: Sequence[str], logins: Logins
    ) -> DescribedImage:
        return await self._descriptions.describe(reference, platforms, logins)

    async def documents(
        self, reference: ImageReference, platforms: Sequence[str], logins: Logins
    ) -> Sequence[bytes]:
        return (await self.describe(reference, platforms, logins)).documents

    async def plan(self, request: SendLayers, logins: Logins) -> Transfer:
        """The caller has checked that `request.image` is a name, and that the node may have it."""
        return Transfer(self.hold_payload, await self.choose_payloads(request, logins), request.partial)

    def hold_payload(self, payload: Payload) -> AbstractAsyncContextManager[Entry]:
        leader = self._leader
        return self._store.hold_payload(
            payload, leader.copy_payload if leader and leader.is_another_replica else None
        )

    async def choose_payloads(self, request: SendLayers, logins: Logins) -> dict[int, Payload]:
        """By position."""
        reference = parse_reference(request.image)
        image = await self._descriptions.describe(reference, request.platforms, logins, request.digest)
        if image.digest != request.digest:
            raise ImageChanged(f"{reference} is now {image.digest}")
        if any(position >= len(image.layers) for position in request.layers):
            raise ImageError(f"the request names a layer that {reference} does not have")
        if self._leader and self._leader.is_another_replica:
            with suppress(LeaderFailed):
                return await self._leader.choose_payloads(request, logins)
        targets = {at: await self._store.check(_layer(image, at)) for at in dict.fromkeys(request.layers)}
        partial = {part.diff_id: part for part in request.partial if part.received_bytes}
        open_targets = [
            target
            for target in targets.values()
            if target.blob.size >= _MIN_RECIPE_BLOB_BYTES
            and not (target.diff_id in partial and partial[target.diff_id].digest == target.blob.digest)
        ]
        skipped: list[str] = []  # why bases are not used
        bases = await self._bases(request, logins, open_targets, skipped) if open_targets else {}
        payloads = {}
        for position, target in targets.items():
            payloads[position] = Payload(target.blob.digest, target.blob.size, target)
            if target in open_targets and (bases or skipped):
                payloads[position] = await self._best_payload(
                    target, bases, partial.get(target.diff_id), skipped
                )
        return payloads

    async def _best_payload(
        self, target: Layer, bases: dict[str, Layer], partial: PartialPayload | None, skipped: list[str]
    ) -> Payload:
        """It takes the bases that turn out to be lost out of `bases`."""
        while True:
            try:
                recipe = await self._recipe_from(target, bases, partial)
            except LostBase as lost:
                skipped.append(f"{_UNREADABLE_BASE}: {lost}")
                del bases[lost.diff_id]
                continue
            except RecipeFailed as failure:
                return self._whole(target, f"{_RECIPE_FAILED}: {failure}")
            if recipe:
                return recipe
            if len(self._store.fitting_bases(target, list(bases.values()))) < len(bases):
                return self._whole(target, _SMALL_CACHE)
            return self._whole(target, skipped[0] if skipped else _NO_GAIN)

    def _whole(self, target: Layer, cause: str) -> Payload:
        """Logs each kind of cause once for a layer, however many nodes meet it."""
        cause = printable(cause, 400)
        if not self._logged.get(key := (target.blob.digest, cause.partition(":")[0])):
            self._logged.put(key, True)
            level = logging.INFO if cause == _NO_GAIN else logging.WARNING
            log.log(level, "the layer %s of %s goes whole: %s", key[0], target.source.reference, cause)
        return Payload(target.blob.digest, target.blob.size, target, why_whole=cause)

    async def _recipe_from(
        self, target: Layer, bases: dict[str, Layer], partial: PartialPayload | None
    ) -> Payload | None:
        if partial and partial.bases and all(diff_id in bases for diff_id in partial.bases):
            earlier = self._store.fitting_bases(target, [bases[one] for one in dict.fromkeys(partial.bases)])
            with suppress(RecipeFailed):
                if (recipe := await self._recipe(target, earlier)) and recipe.digest == partial.digest:
                    return recipe
        candidates = self._store.fitting_bases(target, list(bases.values()))
        return await self._recipe(target, candidates and await self._store.useful_bases(target, candidates))

    async def _recipe(self, target: Layer, bases: Sequence[Layer]) -> Payload | None:
        if bases and (facts := await self._store.recipe(target, bases)).digest:
            return Payload(facts.digest, facts.size_bytes, target, bases)
        return None

    async def _bases(
        self, request: SendLayers, logins: Logins, targets: Sequence[Layer], skipped: list[str]
    ) -> dict[str, Layer]:
        """By `diff_id`, in the node's order of preference. Those of its partial payloads are always tried."""
        named = await self._named_bases(request, logins, skipped)
        begun = {diff_id for part in request.partial for diff_id in part.bases}
        room_bytes = max(BASE_BYTES, _BASE_FACTOR * sum(target.blob.size for target in targets))
        why_no_room = _SMALL_CACHE if self._cache.max_bytes // 2 < room_bytes else _TOO_MANY_BASES
        room_bytes = min(room_bytes, self._cache.max_bytes // 2)
        checked, tried, unreachable = {}, 0, set()
        for layer in sorted(named.values(), key=lambda layer: layer.diff_id not in begun):
            if tried == MAX_BASES or layer.blob.size > room_bytes or layer.repository in unreachable:
                skipped.append(_TOO_MANY_BASES if tried == MAX_BASES else why_no_room)
                continue
            tried, room_bytes = tried + 1, room_bytes - layer.blob.size
            try:
                checked[layer.diff_id] = await self._store.check(layer)
            except ImageError as error:
                skipped.append(f"{_UNREADABLE_BASE}: {error}")
                if isinstance(error, TransientImageError):
                    unreachable.add(layer.repository)
        return {diff_id: checked[diff_id] for diff_id in named if diff_id in checked}

    async def _named_bases(self, request: SendLayers, logins: Logins, skipped: list[str]) -> dict[str, Layer]:
        registry = parse_reference(request.image).registry

        async def describe(name: str) -> DescribedImage | None:
            try:
                if (reference := parse_reference(name)).digest:
                    allowed = dict.fromkeys([*(logins if reference.registry == registry else ()), None])
                    return await self.describe(reference, request.platforms, list(allowed))
            except (ValueError, ImageError) as error:
                skipped.append(f"{_UNREADABLE_BASE}: {error}")
            return None

        images = await asyncio.gather(*(describe(base.image) for base in request.bases))
        named: dict[str, Layer] = {}
        for base, image in zip(request.bases, images, strict=True):
            for position in base.layers:
                if image and position < len(image.layers):
                    named.setdefault(image.diff_ids[position], _layer(image, position))
        return named


def _layer(image: DescribedImage, position: int) -> Layer:
    return Layer(image.source, image.layers[position], image.diff_ids[position])
