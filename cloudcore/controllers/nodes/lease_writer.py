"""Writes each node's Lease. The vitals go with every renewal, and also soon after an important change.

A change is checked a second later. A delivery that has finished by then, and left the counts as they were,
causes no write.
"""

import asyncio
import logging
from collections import defaultdict

import msgspec

from cloudcore.controllers.nodes.vitals import LEASE_NAMESPACE, VITALS_ANNOTATION, Vitals, vitals_by_uid
from cloudcore.controllers.nodes.vitals_tracker import VitalsTracker
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import micro_timestamp
from cloudcore.kube.errors import ApiError
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import LEASES
from kubetether.backoff import Backoff
from kubetether.logs import printable
from proto.json_struct import Json
from proto.names import shard_of_name

log = logging.getLogger(__name__)

_DEBOUNCE_SECONDS = 1.0
_PAGE_OBJECTS = 500
_WORKERS = 4
_WRITES_PER_SECOND = 100
_RECONNECT_SECONDS = 15.0  # how long a node gets to reconnect after a restart or handover
_LEASE_SECONDS = 40
# The node controller ignores renewals of a Lease that it first saw without a renewTime.
_NEVER_RENEWED = "1970-01-01T00:00:01.000000Z"


def _urgent_part(vitals: Vitals) -> Vitals:
    """The vitals without the fields that can wait for the next renewal."""
    return msgspec.structs.replace(
        vitals,
        written_at=0,
        replica="",
        last_contact=None if vitals.connected else vitals.last_contact,
        day="",
        bytes_today=0,
        bytes_this_month=0,
        lag_seconds=0.0,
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
    ) -> None:
        self._api = api
        self._nodes = nodes
        self._devices = devices
        self._served = served
        self._queue = WorkQueue("node vitals", self._write_if_changed, workers=_WORKERS, per_second=2000)
        self._tracker = tracker
        self._stored: dict[str, Vitals] = {}
        self._write_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # keep writes in order
        self._restored = asyncio.Event()
        # Those whose vitals have been read from the Leases.
        self._restored_shards: frozenset[int] = frozenset()
        self._shards_gained = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run(), name=self._queue.name)
            while await self._shards_gained.wait():
                self._shards_gained.clear()
                await self._restore_shards(self._served.current - self._restored_shards)

    async def heartbeat(self, name: str, *, renew: bool) -> None:
        """The periodic write for a connected node. It advances `renewTime` only if `renew` is set."""
        await self._restored.wait()
        await self._write(name, renew=renew, always=True)

    def on_vitals(self, name: str) -> None:
        self._queue.add(name, _DEBOUNCE_SECONDS)

    def on_node(self, old: Node | None, _: Node | None) -> None:
        if old and old.name not in self._nodes.edges:
            self._stored.pop(old.name, None)
            self._write_locks.pop(old.name, None)

    def on_shards(self) -> None:
        for name in self._nodes.edges_in(self._restored_shards - self._served.current):
            self._stored.pop(name, None)
            if name in self._write_locks and not self._write_locks[name].locked():
                del self._write_locks[name]
        self._restored_shards &= self._served.current
        if self._restored_shards != self._served.current:
            self._restored.clear()
            self._shards_gained.set()

    async def _restore_shards(self, shards: frozenset[int]) -> None:
        """Reads the vitals that the shards' previous replica wrote, and continues from them."""
        found = await self._read_stored(shards)
        shards &= self._served.current
        for name in self._nodes.edges_in(shards):
            if vitals := found.get(self._nodes.edges[name].uid):
                self._stored[name] = vitals
                self._tracker.restore(name, vitals)
            self._queue.add(name, _DEBOUNCE_SECONDS)
        self._restored_shards |= shards
        if self._restored_shards == self._served.current:
            self._restored.set()

    def _may_write(self, name: str) -> bool:
        return name in self._nodes.edges and shard_of_name(name) in self._restored_shards

    async def _read_stored(self, shards: frozenset[int]) -> dict[str, Vitals]:
        backoff = Backoff(0.2, 2.0)
        while True:
            try:
                found: dict[str, Vitals] = {}
                async for lease in self._api.list_all(LEASES.path(LEASE_NAMESPACE), limit=_PAGE_OBJECTS):
                    if shard_of_name(lease["metadata"]["name"]) in shards:
                        found |= vitals_by_uid([lease])
                return found
            except ApiError as error:
                if not error.transient and error.status != 410:
                    log.warning(
                        "the nodes' byte counts start again from 0: %s", printable(error.message, 600)
                    )
                    return {}
            await asyncio.sleep(backoff.next())

    async def _write_if_changed(self, name: str) -> None:
        if not self._may_write(name):
            return
        stored, wait_seconds = self._stored.get(name), _RECONNECT_SECONDS - self._served.served_seconds(name)
        if wait_seconds > 0 and stored and stored.connected and name not in self._devices.by_name:
            self._queue.add(name, min(wait_seconds, _DEBOUNCE_SECONDS))
        elif await self._write(name, renew=False, always=False):
            await asyncio.sleep(_WORKERS / _WRITES_PER_SECOND)

    async def _write(self, name: str, *, renew: bool, always: bool) -> bool:
        if not self._may_write(name):
            return False
        async with self._write_locks[name]:
            if not self._may_write(name):
                return False
            node = self._nodes.edges[name]
            vitals, stored = self._tracker.measure(name), self._stored.get(name)
            if not always and stored and _urgent_part(stored) == _urgent_part(vitals):
                return False
            self._stored.pop(name, None)  # a write that fails may still have been applied
            await self._store(node, vitals, micro_timestamp() if renew and vitals.connected else None)
            if self._may_write(name) and self._nodes.edges[name].uid == node.uid:
                self._stored[name] = vitals
                self._tracker.written(name, vitals)
            return True

    async def _store(self, node: Node, vitals: Vitals, renew_time: str | None) -> None:
        lease = _lease(node, vitals, renew_time or _NEVER_RENEWED)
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
