"""Images over the link, as the rest of edgecore sees them."""

import asyncio
import logging
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from bus.registry.blobs import RateLimiter
from bus.registry.errors import ImageError
from bus.streams import AsyncStream, Service
from edgecore.agent.streams import CloudStreams
from edgecore.images.choice import ImageOptions, embedded_folder
from edgecore.images.disk import disk_errors, room_bytes
from edgecore.images.embedded.layout import OciLayout
from edgecore.images.link.builder import BaseBuilder
from edgecore.images.link.cloud import CloudImages
from edgecore.images.link.describing import Describer, stored_image
from edgecore.images.link.destination import choose_destination
from edgecore.images.link.hand_over import hand_over
from edgecore.images.link.in_flight import LayersInFlight
from edgecore.images.link.inventory import read_holdings
from edgecore.images.link.pull import Pull, PullParts
from edgecore.images.link.records import PulledImage
from edgecore.images.link.retries import Interrupted, Obstacle
from edgecore.images.link.store import BaseStore
from kubetether.logs import WarnOnce
from kubetether.threads import on_thread
from proto.images.exchange import INVENTORY_SERVICE, MAX_INVENTORY_DIGESTS, pack_with_length
from proto.streams.stream import ResetReason, StreamError
from proto.transport.dialer import SessionEnded, SessionOpened
from proto.work.image_names import ImageReference

_warnings = WarnOnce(logging.getLogger(__name__))

_HOUR_SECONDS = 3600


@dataclass
class _SharedPull:
    task: asyncio.Task[PulledImage]
    pull: Pull
    callers: int = 0


class LinkImages:
    """Every method raises ImageError when it fails."""

    def __init__(self, options: ImageOptions, streams: CloudStreams) -> None:
        self.services = {INVENTORY_SERVICE: Service(self._send_inventory)}
        self._options = options
        self._pulls: dict[str, _SharedPull] = {}
        store = self._store = BaseStore(options.data_dir)
        cloud = CloudImages(streams)
        self._parts = PullParts(
            options,
            cloud,
            Describer(cloud, store),
            store,
            BaseBuilder(store, OciLayout(embedded_folder(options))),
            LayersInFlight(),
            RateLimiter(options.pull_bytes_per_second),
            self._pulls,
        )

    def on_session_changed(self, event: SessionOpened | SessionEnded) -> None:
        self._parts.cloud.on_session_changed(event)

    async def pull(self, reference: ImageReference, job: str = "") -> PulledImage:
        """Waits through cuts and budget waits. Callers for one name share a pull, which ends with the last of them.

        `job` names the caller to `pulled_for`.
        """
        name = str(reference)
        while (shared := self._pulls.get(name)) and not shared.callers:  # it is being cancelled
            await asyncio.wait([shared.task])
        if shared is None:
            pull = Pull(reference, choose_destination(self._options), self._parts)
            task = asyncio.create_task(self._run_pull(pull), name=f"pull {name}")
            task.add_done_callback(lambda _: self._pulls.pop(name))
            shared = self._pulls[name] = _SharedPull(task, pull)
        if job:
            shared.pull.jobs.add(job)
        shared.callers += 1
        try:
            await asyncio.wait([shared.task])
        finally:
            shared.callers -= 1
            if not shared.callers and shared.task.cancel():
                await asyncio.wait([shared.task])
        if shared.task.cancelled():
            raise ImageError("the pull was stopped")
        return shared.task.result()

    def why_waiting(self, reference: ImageReference) -> str:
        """The cause, while a pull waits for the link, the budget or its next try."""
        shared = self._pulls.get(str(reference))
        return shared.pull.why_waiting if shared else ""

    async def restore(self, reference: ImageReference) -> bool:
        """Hands an image over again without the link. Returns False if its record or a layer is missing."""
        with disk_errors(self._store.folder):
            if not (image := await on_thread(stored_image, self._store.records, reference)):
                return False
            destination = choose_destination(self._options)
            holdings = await read_holdings(self._store, destination, self._options)
            return await hand_over(reference, image, holdings, self._parts.builder, destination)

    async def pulled_for(self, reference: ImageReference, job: str) -> PulledImage | None:
        """What `pull` returned, or was about to when edgecore stopped, if that job was the last to pull the name."""
        with disk_errors(self._store.folder):
            record = await on_thread(self._store.records.get, str(reference))
        return record.pulled if record and job in record.jobs else None

    async def describe(self, reference: ImageReference) -> tuple[bytes, ...]:
        """The verified documents. It tries once, and raises Interrupted at once when offline or past the budget."""
        with disk_errors(self._store.folder):
            image, _ = await self._parts.describer.describe(reference, _refuse_to_wait)
        return image.documents

    async def stored_documents(self, reference: ImageReference) -> tuple[bytes, ...] | None:
        """Of an image that was handed over."""
        with disk_errors(self._store.folder):
            image = await on_thread(stored_image, self._store.records, reference)
        return image.documents if image else None

    async def names(self) -> list[str]:
        with disk_errors(self._store.folder):
            return await on_thread(self._store.names)

    async def release(self, name: str) -> None:
        """Drops the name's record, and the bases that only it needs. A pull of it that is running goes on."""
        with disk_errors(self._store.folder):
            await on_thread(self._store.release, name, self._pulls)

    async def stop_pulls(self) -> None:
        if tasks := [shared.task for shared in self._pulls.values()]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def run(self) -> None:
        await self._tidy(an_hour_has_passed=False)
        while True:
            await asyncio.sleep(_HOUR_SECONDS)
            await self._tidy(an_hour_has_passed=True)

    async def _run_pull(self, pull: Pull) -> PulledImage:
        with disk_errors(self._store.folder):
            pulled = await pull.run()
        await self._tidy(an_hour_has_passed=False)
        return pulled

    async def _tidy(self, *, an_hour_has_passed: bool) -> None:
        store, options = self._store, self._options

        def tidy() -> None:
            if store.folder.exists():
                missing_bytes = -room_bytes(store.folder, options.max_used_percent)
                store.trim(options.base_limit_bytes, missing_bytes, self._pulls)
                if an_hour_has_passed:  # last, because it writes, which fails on a full disk
                    store.count_idle_hour(self._pulls)

        try:
            with disk_errors(store.folder):
                if not self._pulls:
                    await self._parts.builder.clear_scratch()
                await on_thread(tidy)
        except ImageError as error:
            _warnings.report(f"old bases cannot be dropped: {error}")

    async def _send_inventory(self, stream: AsyncStream) -> None:
        try:
            with disk_errors(self._store.folder):
                holdings = await read_holdings(self._store, choose_destination(self._options), self._options)
        except ImageError as error:
            raise StreamError(ResetReason.FAILED, str(error)) from None
        bases = frozenset(sorted(holdings.inventory.bases)[:MAX_INVENTORY_DIGESTS])
        inventory = msgspec.structs.replace(
            holdings.inventory,
            bases=bases,
            adoptable={key: size for key, size in holdings.inventory.adoptable.items() if key in bases},
            unpacked=frozenset(sorted(holdings.inventory.unpacked)[:MAX_INVENTORY_DIGESTS]),
        )
        await stream.write(pack_with_length(inventory))


def _refuse_to_wait(cause: str) -> NoReturn:
    raise Interrupted(Obstacle.BUDGET, cause)
