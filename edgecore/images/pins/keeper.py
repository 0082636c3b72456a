"""Pins the images of jobs, pins them again, and releases the pins and bases that nothing needs.

An image's time runs only between two checks that both find it unneeded. It is released only after cloudcore has
confirmed that the stored list is current, so never while offline.
"""

import asyncio
import logging
import math
import time
from collections.abc import Set
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from bus.registry.errors import ImageError
from bus.uplink import Uplink
from edgecore.agent.calls import CallFailed, CloudCaller
from edgecore.images.choice import NO_RUNTIME, ImageOptions, choose_backend, runtime_endpoint
from edgecore.images.pins.left_bases import left_bases
from edgecore.images.pins.needed import Needed, normalised, read_needed, unneeded
from edgecore.images.pins.records import FILE_NAME, PinRecords, load_records, save_records
from edgecore.store import Store
from kubetether.durations import duration_in_words
from kubetether.logs import WarnOnce
from kubetether.threads import on_thread
from kubetether.waiting import wait_at_most
from proto.capabilities import Capability
from proto.transport.dialer import SessionOpened
from proto.work.image_names import ImageReference
from proto.work.needed_images import NEEDED_IMAGES_CALL
from proto.work.prepull import PullWork

if TYPE_CHECKING:
    from edgecore.images.link.images import LinkImages

log = logging.getLogger(__name__)

_MAX_CHECK_SECONDS = 60  # a kubelet looks for images to collect every 5 minutes
_MIN_CHECKS = 4  # in the time until a release
_CHECKS_PER_SAVE = 10  # a power cut loses the time since, which only delays a release
_CHECKS_PER_CONFIRMATION = 10  # after one has failed


class PinKeeper:
    def __init__(
        self,
        options: ImageOptions,
        store: Store,
        uplink: Uplink,
        caller: CloudCaller,
        link: "LinkImages | None",
    ) -> None:
        self._options = options
        self._store = store
        self._uplink = uplink
        self._caller = caller
        self._bases = link or left_bases(options.data_dir)
        loaded = load_records(options.data_dir)
        self._records = loaded or PinRecords()
        self._lost_records = loaded is None  # the labels then say which pins are ours
        self._saved = msgspec.json.encode(self._records, order="sorted")
        self._check_seconds = min(_MAX_CHECK_SECONDS, options.release_after_seconds / _MIN_CHECKS)
        self._counted_at: float | None = None  # None if the last check was in doubt
        self._save_at = self._confirm_at = 0.0
        self._has_asked = False  # in this session
        self._due = asyncio.Event()
        self._lock = asyncio.Lock()  # a job's pin must not come between a decision and its release
        self._warnings = WarnOnce(log)

    def on_session_opened(self, _: SessionOpened) -> None:
        self._has_asked, self._confirm_at = False, 0.0
        self._due.set()

    async def on_present(self, reference: ImageReference, spec: PullWork) -> None:
        """A job has pulled or found the image. A pin that fails is tried again at the next check."""
        name, endpoint = str(reference), runtime_endpoint(self._options)
        async with self._lock:
            self._records.unneeded_seconds.pop(name, None)
            if spec.pin and endpoint != NO_RUNTIME:
                self._records.pins.add(name)
            await self._save()
            try:
                await self._pin_again(endpoint, except_for=self._records.unneeded_seconds.keys(), new=name)
            except ImageError as error:
                log.warning("%s is not pinned yet, so the kubelet may remove it: %s", name, error)
        self._due.set()

    async def run(self) -> None:
        try:
            while True:
                self._due.clear()
                await self.check()
                # The mirror adds bases without a job.
                is_idle = not (self._records.pins or self._lost_records or self._bases)
                await wait_at_most(self._due, math.inf if is_idle else self._check_seconds)
        finally:
            await self._save()

    async def check(self) -> None:
        counted_at, self._counted_at = self._counted_at, None
        try:
            bases = set(await self._bases.names()) if self._bases else set()
            if not (bases or self._records.pins or self._lost_records):
                return
            if not self._has_asked:
                await self._ask_cloud()
            async with self._lock:
                needed = await self._count(bases, counted_at)
            if needed and self._expired() and await self._is_current(needed):
                async with self._lock:
                    await self._release(bases, needed)
        except ImageError as error:
            self._warnings.report(f"pins and bases cannot be checked: {error}")
        else:
            self._warnings.clear("pins and bases are checked again")

    async def _count(self, bases: Set[str], counted_at: float | None) -> Needed | None:
        """Also pins again. Returns None, and counts no time, if it is not known what is needed."""
        records, endpoint = self._records, runtime_endpoint(self._options)
        needed, before = read_needed(self._store), records.unneeded_seconds
        spare = await self._unneeded(records.pins | bases, needed, endpoint) if needed else set()
        await self._pin_again(endpoint, except_for=spare)
        now = time.monotonic()
        if needed:
            elapsed = 0 if counted_at is None else min(now - counted_at, 2 * self._check_seconds)
            records.unneeded_seconds = {
                name: before[name] + elapsed if name in before else 0 for name in spare
            }
            self._counted_at = now
        if now >= self._save_at or before.keys() != records.unneeded_seconds.keys():
            await self._save()
        return needed

    async def _unneeded(self, held: Set[str], needed: Needed, endpoint: str) -> set[str]:
        if held <= needed.names:
            return set()
        names = needed.names
        if endpoint != NO_RUNTIME:
            from edgecore.images.pins.sandbox import sandbox_images

            names |= normalised(await sandbox_images(endpoint))
        return unneeded(held, names, await choose_backend(self._options).images())

    async def _pin_again(self, endpoint: str, *, except_for: Set[str], new: str = "") -> None:
        """From 2.1 on, containerd drops an image's labels whenever it is pulled."""
        records = self._records
        if endpoint == NO_RUNTIME or not (records.pins or self._lost_records):
            self._lost_records = False
            return
        from edgecore.images.pins import labels

        pins, self._lost_records = await labels.read_pins(endpoint), False
        if pins is None:
            records.pins.clear()
            return
        records.pins.update(name for name, pin in pins.items() if pin is labels.Pin.OURS)
        for name in sorted(records.pins.difference(except_for)):
            if pins.get(name) is labels.Pin.NONE:
                await labels.add_pin(endpoint, name)
                if name != new:
                    log.info("%s had lost its pin, and is pinned again", name)

    def _expired(self) -> list[str]:
        limit_seconds = self._options.release_after_seconds
        return sorted(
            name for name, spent in self._records.unneeded_seconds.items() if spent >= limit_seconds
        )

    async def _is_current(self, needed: Needed) -> bool:
        if time.monotonic() < self._confirm_at:
            return False
        if await self._ask_cloud() == needed.digest:
            return True
        self._confirm_at = time.monotonic() + _CHECKS_PER_CONFIRMATION * self._check_seconds
        return False

    async def _ask_cloud(self) -> bytes:
        """Has cloudcore send the list from now on. Returns its digest, or nothing if that is not known."""
        session = self._uplink.session
        if session and session.terms.has(Capability.NEEDED_IMAGES):
            with suppress(CallFailed):
                digest = await self._caller.call(NEEDED_IMAGES_CALL, b"")
                self._has_asked = self._uplink.session is session
                return digest
        return b""

    async def _release(self, bases: Set[str], confirmed: Needed) -> None:
        records, endpoint = self._records, runtime_endpoint(self._options)
        for name in self._expired():
            if read_needed(self._store) != confirmed:  # a pod or a job has come since
                break
            if name in records.pins and endpoint != NO_RUNTIME:
                await _remove_own_pin(endpoint, name)
            if self._bases and name in bases:
                await self._bases.release(name)
            records.pins.discard(name)
            spent = duration_in_words(records.unneeded_seconds.pop(name))
            log.info("%s is released, because nothing has needed it for %s", name, spent)
        await self._save()

    async def _save(self) -> None:
        self._save_at = time.monotonic() + _CHECKS_PER_SAVE * self._check_seconds
        if (encoded := msgspec.json.encode(self._records, order="sorted")) != self._saved:
            try:
                await on_thread(save_records, self._options.data_dir, encoded)
                self._saved = encoded
            except OSError as error:
                log.warning("cannot write %s: %s", FILE_NAME, error.strerror)


async def _remove_own_pin(endpoint: str, name: str) -> None:
    from edgecore.images.pins import labels

    if (await labels.read_pins(endpoint) or {}).get(name) is labels.Pin.OURS:
        await labels.remove_pin(endpoint, name)
