"""One pull: describe the image, fetch the payloads that are missing, make bases of them, and hand the image over.

Each round starts from what is on disk. So a cut, a restart and a lost file all continue in the same way.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import msgspec

from bus.registry.blobs import RateLimiter
from bus.registry.errors import ImageError
from edgecore.images.choice import ImageOptions
from edgecore.images.disk import DISK_FULL
from edgecore.images.link.builder import BaseBuilder, DamagedPayload, FailedRecipe
from edgecore.images.link.cloud import CloudImages, Response
from edgecore.images.link.describing import Describer
from edgecore.images.link.destination import Destination
from edgecore.images.link.hand_over import hand_over
from edgecore.images.link.in_flight import LayersInFlight
from edgecore.images.link.inventory import Holdings, make_room, read_holdings
from edgecore.images.link.payloads import Payload
from edgecore.images.link.records import PulledImage, Record
from edgecore.images.link.retries import Interrupted, Obstacle, Retries
from edgecore.images.link.store import BaseStore
from edgecore.images.link.verification import VerifiedImage
from kubetether.threads import on_thread
from proto.images.exchange import LayerPlan, PlannedLayer, SendLayers
from proto.images.needs import layers_request
from proto.work.image_names import ImageReference

log = logging.getLogger(__name__)

_MAX_TRIES = 4  # for one layer: a damaged payload, a failed recipe, a damaged payload again, and the blob


class PullParts(NamedTuple):
    """What all pulls share. `active` has the names that are being pulled."""

    options: ImageOptions
    cloud: CloudImages
    describer: Describer
    store: BaseStore
    builder: BaseBuilder
    in_flight: LayersInFlight
    limiter: RateLimiter
    active: Collection[str]


class Pull:
    _image: VerifiedImage
    _record: Record

    def __init__(self, reference: ImageReference, destination: Destination, parts: PullParts) -> None:
        self.jobs: set[str] = set()  # that have asked for it
        self.why_waiting = ""
        self._reference = reference
        self._destination = destination
        self._parts = parts
        self._store = parts.store
        self._retries = Retries()
        self._tries = Counter[str]()

    async def run(self) -> PulledImage:
        """Raises ImageError or OSError."""
        described = False
        while True:
            try:
                if not described:
                    await self._describe()
                    described = True
                while not await self._round():
                    pass
                return self._record.pulled
            except Interrupted as interrupted:
                log.debug("%s: %s", self._reference, interrupted)
                self.why_waiting = str(interrupted)
                described &= interrupted.obstacle is not Obstacle.CHANGED
                await asyncio.sleep(self._retries.seconds_after(interrupted))
                await self._parts.cloud.wait_for_session()
                self.why_waiting = ""
            except OSError as error:
                if error.errno in DISK_FULL and described:
                    # The device needs the space more than a retry needs to resume.
                    await on_thread(self._store.abandon_pull, self._record.name)
                raise

    async def _describe(self) -> None:
        reference, name = self._reference, str(self._reference)
        image, answer_bytes = await self._parts.describer.describe(reference, self._on_budget_wait)
        record = await on_thread(self._store.pulls.get, name)
        if record is None or record.digest != image.digest:
            record = await on_thread(self._store.records.get, name)
            if record and record.jobs.isdisjoint(
                self.jobs
            ):  # otherwise its job was cut off before it reported
                record = None
        if record is None or record.digest != image.digest:
            manifest = f"{reference.full_repository}@{image.manifest_digest}"
            record = Record(name, image.digest, manifest, image.diff_ids, image.documents)
        record.documents, record.diff_ids = image.documents, image.diff_ids
        record.document_bytes += answer_bytes
        self._image, self._record = image, record
        await self._save()

    async def _round(self) -> bool:
        """Returns whether the image was handed over."""
        in_flight, diff_ids = self._parts.in_flight, self._image.diff_ids
        another_has_ended = in_flight.next_end
        holdings = await read_holdings(self._store, self._destination, self._parts.options)
        request = layers_request(holdings.inventory, self._reference, self._image.digest, diff_ids)
        if not request.layers:
            return await self._hand_over(holdings)
        positions = [position for position in request.layers if diff_ids[position] not in in_flight.diff_ids]
        if not positions or another_has_ended.is_set():  # if it is set, the holdings are stale
            await another_has_ended.wait()
            return False
        with in_flight.fetching([diff_ids[position] for position in positions]) as leave_to_others:
            if not await self._build_complete(positions, holdings):
                await self._fetch(self._narrowed(request, positions), holdings, leave_to_others)
                await self._build_complete(positions, holdings)
        return False

    def _narrowed(self, request: SendLayers, positions: Sequence[int]) -> SendLayers:
        """A layer comes whole if the request names no base, so such layers have a request of their own."""
        diff_ids = self._image.diff_ids
        whole = [position for position in positions if diff_ids[position] in self._record.whole]
        asked = {diff_ids[position] for position in whole or positions}
        partial = [p for p in request.partial if p.diff_id in asked and not (whole and p.bases)]
        return msgspec.structs.replace(
            request,
            layers=tuple(whole or positions),
            bases=() if whole else request.bases,
            partial=tuple(partial),
        )

    async def _fetch(
        self, request: SendLayers, holdings: Holdings, leave_to_others: Callable[[], None]
    ) -> None:
        def on_budget_wait(cause: str) -> None:
            self._on_budget_wait(cause)
            leave_to_others()

        # Payloads follow a plan unasked, so a plan that did not fit is not fetched again until it would.
        if earlier := [layer for layer in self._record.too_large if layer.position in request.layers]:
            await self._make_room(earlier, holdings)
        async with self._parts.cloud.ask(request, on_budget_wait) as response:
            if not isinstance(plan := response.answer, LayerPlan):
                raise ImageError("cloudcore did not answer with a plan")
            self._check_plan(plan, request)
            self._record.recipe_bases.update(base for layer in plan.layers for base in layer.bases)
            self._record.too_large = ()
            await self._save()
            await self._make_room(plan.layers, holdings)
            response.expect(sum(layer.size_bytes for layer in plan.layers))
            for layer in plan.layers:
                await self._receive(layer, response)

    async def _make_room(self, plan: Sequence[PlannedLayer], holdings: Holdings) -> None:
        layers = [(layer, self._image.layers[layer.position].size) for layer in plan]
        percent = self._parts.options.max_used_percent
        try:
            await on_thread(make_room, self._store, layers, holdings, percent, self._parts.active)
        except ImageError:
            self._record.too_large = tuple(plan)
            await self._save()
            raise

    def _check_plan(self, plan: LayerPlan, request: SendLayers) -> None:
        if sorted(layer.position for layer in plan.layers) != sorted(request.layers):
            raise ImageError("cloudcore planned other layers than were asked for")
        for layer in plan.layers:
            blob, diff_id = self._image.layers[layer.position], self._image.diff_ids[layer.position]
            if not layer.bases and (layer.digest, layer.size_bytes) != (blob.digest, blob.size):
                raise ImageError(f"cloudcore planned another blob than the manifest's {blob.digest}")
            if layer.bases and diff_id in self._record.whole:
                raise ImageError(f"cloudcore planned a recipe for {diff_id}, which was asked for whole")
            resumable = {(p.digest, p.received_bytes) for p in request.partial if p.diff_id == diff_id}
            if layer.offset and (layer.digest, layer.offset) not in resumable:
                raise ImageError(f"cloudcore planned to resume {diff_id} where this node has not stopped")

    async def _receive(self, layer: PlannedLayer, response: Response) -> None:
        payloads, limiter = self._store.payloads, self._parts.limiter
        diff_id = self._image.diff_ids[layer.position]
        if not layer.offset:
            if (earlier := await on_thread(payloads.get, diff_id)) and earlier.received_bytes:
                await self._count_lost(earlier)
            await on_thread(payloads.start, diff_id, layer)
        left_bytes = layer.size_bytes - layer.offset
        while left_bytes > 0:
            data = await response.read(left_bytes)
            await on_thread(payloads.append, diff_id, data)
            left_bytes -= len(data)
            self._retries.reset()
            await limiter.consume(len(data))
        if not (payload := await on_thread(payloads.get, diff_id)) or not payload.is_complete:
            self._count_try(diff_id)  # something else has removed the file

    async def _build_complete(self, positions: Sequence[int], holdings: Holdings) -> bool:
        """Returns whether any payload was complete."""
        found = False
        for position in positions:
            payload = await on_thread(self._store.payloads.get, self._image.diff_ids[position])
            if payload and payload.is_complete:
                await self._build(payload, self._image.layers[position].size, holdings)
                found = True
        return found

    async def _build(self, payload: Payload, blob_bytes: int, holdings: Holdings) -> None:
        record, diff_id = self._record, payload.diff_id
        await self._parts.builder.adopt(payload.plan.bases, holdings.blobs)
        self._count_try(diff_id)
        record.payload_bytes[payload.plan.digest] = payload.received_bytes
        record.blob_bytes[diff_id] = blob_bytes
        await self._save()
        try:
            await self._parts.builder.build(payload)
        except DamagedPayload:
            log.warning("%s: what arrived of %s is damaged, so it comes again", self._reference, diff_id)
            del record.payload_bytes[payload.plan.digest]
            await self._count_lost(payload)
        except FailedRecipe as error:
            log.warning("%s: %s comes whole, since its recipe failed: %s", self._reference, diff_id, error)
            record.whole.add(diff_id)
            await self._save()
        except ImageError:
            await on_thread(self._store.payloads.remove, diff_id)
            raise
        await on_thread(self._store.payloads.remove, diff_id)

    async def _hand_over(self, holdings: Holdings) -> bool:
        if not await hand_over(
            self._reference, self._image, holdings, self._parts.builder, self._destination
        ):
            self._count_try("the image")
            return False
        self._record.jobs.update(self.jobs)
        await on_thread(self._store.finish_pull, self._record)
        return True

    def _count_try(self, what: str) -> None:
        self._tries[what] += 1
        if self._tries[what] > _MAX_TRIES:
            raise ImageError(f"files of {what} were damaged or lost {_MAX_TRIES} times; check the disk")

    async def _count_lost(self, payload: Payload) -> None:
        counts = self._record.payload_bytes
        counts["lost"] = counts.get("lost", 0) + payload.received_bytes
        await self._save()

    async def _save(self) -> None:
        self._record.jobs.update(self.jobs)
        await on_thread(self._store.save_pull, self._record)

    def _on_budget_wait(self, cause: str) -> None:
        self.why_waiting = cause
        log.info("%s waits: %s", self._reference, cause)
