"""Writes each node's Lease. The vitals go with every renewal, and also soon after an important change.

A change is checked a second later. A delivery that has finished by then, and left the counts as they were,
causes no write. The bytes since the last write are saved before a shard is released, and before the replica stops.
"""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress

import msgspec

from cloudcore.controllers.nodes.traffic_totals import TrafficTotals, without_bytes
from cloudcore.controllers.nodes.vitals import (
    LEASE_NAMESPACE,
    VITALS_ANNOTATION,
    Vitals,
    as_of,
    vitals_by_uid,
)
from cloudcore.controllers.nodes.vitals_tracker import VitalsTracker
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import micro_timestamp
from cloudcore.kube.errors import ApiError
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import LEASES
from cloudcore.kube.slices import in_slices
from kubetether.backoff import Backoff
from kubetether.handlers import Handlers
from kubetether.logs import WarnOnce, printable
from kubetether.waiting import wait_at_most
from proto.json_struct import Json
from proto.names import shard_of_name

log = logging.getLogger(__name__)

_DEBOUNCE_SECONDS = 1.0
_OFFLINE_SAVE_SECONDS = 60.0
_PAGE_OBJECTS = 500
_UNREAD_RETRY_SECONDS = 5.0
_WORKERS = 4
_WRITES_PER_SECOND = 100
_RECONNECT_SECONDS = 15.0  # how long a node gets to reconnect after a restart or handover
_LEASE_SECONDS = 40
_SAVE_SECONDS = 1.0  # the nodes have no replica meanwhile
_SAVERS = 16
# The node controller ignores renewals of a Lease that it first saw without a renewTime.
_NEVER_RENEWED = "1970-01-01T00:00:01.000000Z"


def _urgent_part(vitals: Vitals) -> Vitals:
    """The vitals without the fields that can wait for the next renewal, such as a transfer's progress."""
    return msgspec.structs.replace(
        without_bytes(vitals),
        written_at=0,
        replica="",
        last_contact=None if vitals.connected else vitals.last_contact,
        lag_seconds=0.0,
        oldest_pending=tuple(
            msgspec.structs.replace(entry, unsent_bytes=entry.unsent_bytes and 1)
            for entry in vitals.oldest_pending
        ),
    )


def _lease(node: Node, vitals: Vitals, renew_time: str) -> Json:
    return {
        "apiVersion": LEASES.api_version,
        "kind": LEASES.kind,
        "metadata": {
            "name": node.name,
            "namespace": LEASE_NAMESPACE,
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}],
            "annotations": {VITALS_ANNOTATION: msgspec.json.encode(vitals).decode()},
        },
        "spec": {
            "holderIdentity": node.name,
            "leaseDurationSeconds": _LEASE_SECONDS,
            "renewTime": renew_time,
        },
    }


class NodeLeaseWriter:
    def __init__(
        self,
        api: Api,
        nodes: NodeCache,
        devices: DeviceRegistry,
        served: ServedShards,
        tracker: VitalsTracker,
        traffic: TrafficTotals,
    ) -> None:
        self._api = api
        self._nodes = nodes
        self._devices = devices
        self._served = served
        self._queue = WorkQueue("node vitals", self._write_if_changed, workers=_WORKERS, per_second=2000)
        self._tracker = tracker
        self._traffic = traffic
        self.restored = Handlers[str, Vitals | None]()  # this replica continues from the node's stored vitals
        self.forgotten = Handlers[str]()  # it no longer counts the node's bytes
        self._stored: dict[str, Vitals] = {}  # as last read or sent
        self._saved: dict[str, Vitals] = {}  # as last read, or written with success
        self._unconfirmed: set[str] = set()  # their Leases may lack what was last measured
        # The nodes with a budget whose Leases could not be read. Their stored vitals stay as they are.
        self._unread: set[str] = set()
        self._warnings = WarnOnce(log)
        # The nodes that are no longer served, each with what `_stored` had, until their bytes are saved.
        self._released: dict[str, Vitals | None] = {}
        self._write_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # keep writes in order
        self._restored = asyncio.Event()
        # Those whose vitals have been read from the Leases.
        self._restored_shards: frozenset[int] = frozenset()
        self._shards_gained = asyncio.Event()
        self._shards: frozenset[int] = frozenset()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run(), name=self._queue.name)
            tasks.create_task(self._save_offline_bytes(), name="offline bytes")
            while True:
                if await wait_at_most(self._shards_gained, _UNREAD_RETRY_SECONDS):
                    self._shards_gained.clear()
                    await self._restore_shards(self._served.current - self._restored_shards)
                elif self._unread:
                    await self._restore_unread()

    async def heartbeat(self, name: str, *, renew: bool) -> None:
        """The periodic write for a connected node. It advances `renewTime` only if `renew` is set."""
        await self._restored.wait()
        await self._write(name, renew=renew, always=True)

    async def save(self, name: str) -> None:
        """Writes the node's present vitals now. Raises ApiError."""
        await self._write(name, renew=False, always=True)

    def save_soon(self, name: str) -> None:
        """Has the counts written with the next change, and within a second."""
        self._unconfirmed.add(name)
        self._queue.add(name, _DEBOUNCE_SECONDS)

    def unsaved_bytes(self, name: str) -> int:
        """The IP bytes that the node's Lease may lack."""
        stored = self._saved.get(name)
        saved_bytes = as_of(stored, time.time()).ip_bytes_this_month.total if stored else 0
        return self._traffic.this_month(name).total - saved_bytes

    async def _save_offline_bytes(self) -> None:
        """A node without a session has no renewals to carry its counts, and its failing handshakes cost bytes."""
        while True:
            await asyncio.sleep(_OFFLINE_SAVE_SECONDS)
            async for name in in_slices(
                [name for name in self._stored if not self._devices.is_connected(name)]
            ):
                stored = self._stored.get(name)
                if stored and self._traffic.this_month(name).total > stored.ip_bytes_this_month.total:
                    self._unconfirmed.add(name)
                    self._queue.add(name)

    async def save_released(self) -> None:
        """Saves the bytes of the nodes that are no longer served. Their next replica must not have started yet."""
        released, self._released = self._released, {}
        try:
            await self._save_bytes({name: stored for name, stored in released.items() if stored})
        finally:
            for name in released:
                self._forget(name)

    async def save_all(self) -> None:
        """Call it once the hub has stopped, and while the shards are still held."""
        self._released |= self._stored
        await self.save_released()

    async def _save_bytes(self, stored: dict[str, Vitals]) -> None:
        """Changes only the counts of bytes. The largest go first, since a large fleet takes longer than there is."""
        unsaved: list[tuple[int, str, Vitals]] = []
        async for name, before in in_slices(stored.items()):
            vitals = self._traffic.fill_in(name, before)
            new_bytes = vitals.ip_bytes_this_month.total - before.ip_bytes_this_month.total
            if vitals.ip_bytes_this_month.total and (new_bytes or name in self._unconfirmed):
                unsaved.append((abs(new_bytes), name, vitals))
        unsaved.sort(key=lambda entry: entry[0])
        left = len(unsaved)

        async def save() -> None:
            nonlocal left
            while unsaved:
                _, name, vitals = unsaved.pop()
                with suppress(ApiError):
                    async with self._write_locks[name]:
                        if node := self._nodes.edges.get(name):
                            await self._store(node, vitals, None)
                    left -= 1

        with suppress(TimeoutError):
            async with asyncio.timeout(_SAVE_SECONDS), asyncio.TaskGroup() as savers:
                for _ in range(min(_SAVERS, left)):
                    savers.create_task(save(), name="saving bytes")
        if left:
            log.info("the latest bytes of %d nodes could not be saved, and are not counted", left)

    def _forget(self, name: str) -> None:
        self._stored.pop(name, None)
        self._saved.pop(name, None)
        self._released.pop(name, None)
        self._unconfirmed.discard(name)
        self._unread.discard(name)
        self._traffic.forget(name)
        self.forgotten.notify(name)
        if name in self._write_locks and not self._write_locks[name].locked():
            del self._write_locks[name]

    def on_vitals(self, name: str) -> None:
        self._queue.add(name, _DEBOUNCE_SECONDS)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if new and not new.budget:
            self._unread.discard(new.name)
        if old and old.name not in self._nodes.edges:
            self._forget(old.name)
            self._write_locks.pop(old.name, None)

    def on_shards(self) -> None:
        lost, self._shards = self._shards - self._served.current, self._served.current
        for name in self._nodes.edges_in(lost):
            self._released[name] = self._stored.pop(name, None)
        self._restored_shards &= self._served.current
        if self._restored_shards != self._served.current:
            self._restored.clear()
            self._shards_gained.set()

    async def _restore_shards(self, shards: frozenset[int]) -> None:
        """Reads the vitals that the shards' previous replica wrote, and continues from them."""
        found = await self._read_stored(shards)
        shards &= self._served.current
        self._restored_shards |= shards
        for name in self._nodes.edges_in(shards):
            node = self._nodes.edges[name]
            if found is None and node.budget:
                self._unread.add(name)
            if vitals := found.get(node.uid) if found else None:
                self._stored[name] = self._saved[name] = vitals
                self._tracker.restore(name, vitals)
                self._traffic.restore(name, vitals)
            self.restored.notify(name, vitals)
            self._queue.add(name, _DEBOUNCE_SECONDS)
        if self._restored_shards == self._served.current:
            self._restored.set()

    async def _restore_unread(self) -> None:
        if (found := await self._read_stored(frozenset(map(shard_of_name, self._unread)))) is None:
            return
        for name in list(filter(self.is_restored, self._unread)):
            self._unread.remove(name)
            self._saved.pop(name, None)
            if vitals := found.get(self._nodes.edges[name].uid):
                self._traffic.add_stored(name, vitals)
            self.restored.notify(name, vitals)
            self.save_soon(name)

    def is_unread(self, name: str) -> bool:
        return name in self._unread

    def is_restored(self, name: str) -> bool:
        """Whether this replica serves the node, and has asked what its Lease had. Only then may it write that."""
        return name in self._nodes.edges and shard_of_name(name) in self._restored_shards

    async def _read_stored(self, shards: frozenset[int]) -> dict[str, Vitals] | None:
        """None if the API server refuses."""
        backoff = Backoff(0.2, 2.0)
        while True:
            try:
                found: dict[str, Vitals] = {}
                async for lease in self._api.list_all(LEASES.path(LEASE_NAMESPACE), limit=_PAGE_OBJECTS):
                    if shard_of_name(lease["metadata"]["name"]) in shards:
                        found |= vitals_by_uid([lease])
                self._warnings.clear("the nodes' Leases can be read again")
                return found
            except ApiError as error:
                if not error.transient and error.status != 410:
                    self._warnings.report(
                        "the nodes' byte counts start again from 0, and nodes with a budget wait: "
                        + printable(error.message, 600)
                    )
                    return None
            await asyncio.sleep(backoff.next())

    async def _write_if_changed(self, name: str) -> None:
        if not self.is_restored(name):
            return
        stored, wait_seconds = self._stored.get(name), _RECONNECT_SECONDS - self._served.served_seconds(name)
        if wait_seconds > 0 and stored and stored.connected and name not in self._devices.by_name:
            self._queue.add(name, min(wait_seconds, _DEBOUNCE_SECONDS))
        elif await self._write(name, renew=False, always=False):
            await asyncio.sleep(_WORKERS / _WRITES_PER_SECOND)

    async def _write(self, name: str, *, renew: bool, always: bool) -> bool:
        if not self.is_restored(name):
            return False
        async with self._write_locks[name]:
            if not self.is_restored(name):
                return False
            node = self._nodes.edges[name]
            vitals, stored = self._tracker.measure(name), self._stored.get(name)
            may_skip = not always and name not in self._unconfirmed
            if may_skip and stored and _urgent_part(stored) == _urgent_part(vitals):
                return False
            self._stored[name] = vitals
            self._unconfirmed.add(name)
            await self._store(node, vitals, micro_timestamp() if renew and vitals.connected else None)
            if self.is_restored(name) and self._nodes.edges[name].uid == node.uid:
                self._unconfirmed.discard(name)
                self._saved[name] = vitals
                self._tracker.written(name, vitals)
            return True

    async def _store(self, node: Node, vitals: Vitals, renew_time: str | None) -> None:
        lease = _lease(node, vitals, renew_time or _NEVER_RENEWED)
        if node.name in self._unread:
            del lease["metadata"]["annotations"]
        # These writes are most of an idle fleet's load on the API server. Clearing managedFields makes them a
        # third cheaper.
        changes = {"metadata": lease["metadata"] | {"managedFields": [{}]}}
        if renew_time:
            changes["spec"] = lease["spec"]
        try:
            await self._api.patch(LEASES.path(LEASE_NAMESPACE, node.name), changes)
        except ApiError as error:
            if not error.gone:
                raise
            await self._api.create(LEASES.path(LEASE_NAMESPACE), lease)
