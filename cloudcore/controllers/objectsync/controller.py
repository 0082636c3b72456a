"""Creates and deletes receipts, and updates the status of every ObjectSync, about a second after delivery.

The handlers run on the delivery path, so they only mark a (node, key) pair as dirty, and only if it has or
needs an ObjectSync. A node with many dirty keys is marked as a whole. A second later the dirty pairs are checked
against the caches, and those that need a write go to a rate-limited queue. The checks of receipts wait while
that queue is long, so a policy that needs millions of them costs no memory until they exist. A check makes no
API call, so a restart or a resync writes nothing if nothing has changed.

An ObjectSync belongs to the shard of its node's name, whether or not that Node exists.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Set
from functools import partial
from itertools import islice

from prometheus_client import Gauge

from cloudcore.controllers.objectsync.decision import Decision, ObjectSyncDecider, needs_receipt
from cloudcore.controllers.objectsync.index import IndexEntry, ObjectSyncIndex
from cloudcore.controllers.objectsync.resource import Address, object_sync_name
from cloudcore.controllers.objectsync.writer import ObjectSyncWriter
from cloudcore.controllers.sync_conditions import STATUS_DELAY_SECONDS
from cloudcore.desired.kinds import LOADING
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.hub.change_queue import ChangeQueue
from cloudcore.hub.pause import PauseState
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.api import Api
from cloudcore.kube.events import EventRecorder
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.slices import in_slices
from proto.items import Key
from proto.names import shard_of_name

_WRITES_PER_SECOND = 200
_WRITERS = 8
_MAX_DIRTY_KEYS = 64  # of one node
# The checks wait while this many writes are queued. Those of whole nodes wait sooner, so small changes pass them.
_MAX_WRITES_FOR_KEYS = 400
_MAX_WRITES_FOR_NODES = 200
_ROOM_CHECK_SECONDS = 0.1
_DELETIONS = (Decision.DELETE, Decision.DELETE_IF_OBJECT_GONE, Decision.DELETE_IF_NODE_GONE)

_backlog = Gauge("kubetether_receipt_backlog", "ObjectSyncs that wait to be checked or written.")


class ObjectSyncReconciler:
    def __init__(
        self,
        api: Api,
        nodes: NodeCache,
        served: ServedShards,
        pause: PauseState,
        desired: DesiredState,
        changes: ChangeQueue,
        index: ObjectSyncIndex,
        decider: ObjectSyncDecider,
        events: EventRecorder,
    ) -> None:
        self._nodes = nodes
        self._served = served
        self._pause = pause
        self._desired = desired
        self._changes = changes
        self._index = index
        self._decider = decider
        self._events = events
        self._writer = ObjectSyncWriter(api, pause, desired, index, decider, events)
        self._dirty_keys: dict[str, set[Key]] = {}  # by node
        self._dirty_nodes: dict[str, int] = {}  # with about how many of its receipts need a check
        self._key_checks = WorkQueue("ObjectSync keys", self._check_dirty_keys)
        self._whole_node_checks = WorkQueue("ObjectSyncs of a node", self._check_whole_node)
        self._object_checks = WorkQueue("ObjectSync checks", self._check_object_sync)
        self._node_checks = WorkQueue("ObjectSyncs that await a node", self._check_node)
        self._writes = WorkQueue(
            "ObjectSync writes", self._write, workers=_WRITERS, per_second=_WRITES_PER_SECOND
        )
        self._shard_checks: WorkQueue[None] = WorkQueue("ObjectSync shards", self._check_due_shards)
        self._shards: frozenset[int] = frozenset()  # served, and with their receipts loaded
        self._shards_to_check: set[int] = set()
        self._missing_receipts: dict[Address, tuple[str, Key]] = {}  # receipts that `_writes` is to create
        # No handler is called for a key that is neither desired nor stored, so these are indexed by node.
        self._awaiting_node: dict[str, set[Address]] = {}
        self._awaiting_unfreeze: dict[str, set[Address]] = {}
        self._frozen = desired.frozen
        _backlog.set_function(self._count_backlog)

    async def run(self) -> None:
        """Start this only once all assignments are made. Before that, every receipt would look obsolete."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._index.run(), name="ObjectSync index")
            for queue in (
                self._key_checks,
                self._whole_node_checks,
                self._object_checks,
                self._node_checks,
                self._writes,
                self._shard_checks,
            ):
                tasks.create_task(queue.run(), name=queue.name)

    async def replay(self) -> None:
        await self._check_all(self._served.current)

    def on_shards(self) -> None:
        """Call this when the served shards change, and when the index has loaded some."""
        before, self._shards = self._shards, self._served.current & self._index.loaded_shards
        for waiting in (self._awaiting_node, self._awaiting_unfreeze):
            for node in [node for node in waiting if not self._served.serves(node)]:
                del waiting[node]
        self._shards_to_check |= self._shards - before
        if self._shards_to_check:
            self._shard_checks.add(None, STATUS_DELAY_SECONDS)

    def on_pause(self) -> None:
        if not self._pause.active:
            self._shards_to_check |= self._served.current
            self._shard_checks.add(None, STATUS_DELAY_SECONDS)

    def on_keys(self, node: str, keys: Collection[Key]) -> None:
        if self._is_relevant(node) and self._served.serves(node):
            index, desired = self._index, self._desired
            self._check_later(
                node, keys, lambda key: index.addresses_for(node, key) or needs_receipt(desired, node, key)
            )

    def on_stored(self, node: str, keys: Iterable[Key]) -> None:
        if node in self._index.nodes():
            self._check_later(node, list(keys), partial(self._index.addresses_for, node))
        if node in self._awaiting_node:
            self._node_checks.add(node, STATUS_DELAY_SECONDS)

    def on_kinds(self, _nodes: Iterable[str]) -> None:
        unfrozen, self._frozen = self._frozen - self._desired.frozen, self._desired.frozen
        if unfrozen:
            for node in self._awaiting_unfreeze:
                self._node_checks.add(node, STATUS_DELAY_SECONDS)

    def on_entry(self, old: IndexEntry | None, new: IndexEntry | None) -> None:
        if old:
            self._stop_waiting(old)
            self._writer.on_cached(old.object_sync.address, new.object_sync.version if new else None)
            if new is None and old.target.key:
                self.on_keys(old.object_sync.node, [old.target.key])
        if new and self._served.serves(new.object_sync.node):
            # The API server ignores the status in a create, so a new receipt needs its status at once.
            half_written = new.object_sync.is_receipt and not new.object_sync.stored_version
            if half_written:
                self._object_checks.add(new.object_sync.address)
            else:
                self._check_entry_later(new)

    def _count_backlog(self) -> int:
        dirty = sum(map(len, self._dirty_keys.values())) + sum(self._dirty_nodes.values())
        queues = self._key_checks, self._whole_node_checks
        # A check that is running has taken its keys already.
        running = sum(map(len, queues)) - len(self._dirty_keys) - len(self._dirty_nodes)
        return dirty + max(running, 0) + len(self._object_checks) + len(self._writes)

    def _is_relevant(self, node: str) -> bool:
        """Whether the node has an ObjectSync, or may need one."""
        return node in self._index.nodes() or self._desired.has_receipts(node)

    def _check_later(self, node: str, keys: Collection[Key], is_relevant: Callable[[Key], object]) -> None:
        """Pins are checked one by one, so that they never wait behind receipts."""
        for key in keys if self._index.has_pins(node) else ():
            for address in self._index.addresses_for(node, key):
                if not self._index.entries[address].object_sync.is_receipt:
                    self._object_checks.add(address, STATUS_DELAY_SECONDS)
        if node not in self._dirty_keys or not self._dirty_keys[node].issuperset(keys):
            self._mark_keys(node, list(islice(filter(is_relevant, keys), _MAX_DIRTY_KEYS + 1)), len(keys))

    def _check_entry_later(self, entry: IndexEntry) -> None:
        if entry.object_sync.is_receipt and entry.target.key:
            self._mark_keys(entry.object_sync.node, [entry.target.key], 1)
        else:
            self._object_checks.add(entry.object_sync.address, STATUS_DELAY_SECONDS)

    def _mark_keys(self, node: str, keys: list[Key], count: int) -> None:
        """`keys` may be only the first of `count`, if they are too many to keep."""
        # A shard is checked as a whole once its receipts are loaded.
        if not keys or shard_of_name(node) not in self._shards:
            return
        dirty = self._dirty_keys.get(node, set())
        if len(dirty) + len(keys) > _MAX_DIRTY_KEYS:
            self._mark_node(node, max(count, len(dirty)))
        else:
            self._dirty_keys[node] = dirty.union(keys)
            self._key_checks.add(node, STATUS_DELAY_SECONDS)

    def _mark_node(self, node: str, count: int, delay_seconds: float = STATUS_DELAY_SECONDS) -> None:
        self._dirty_nodes[node] = max(self._dirty_nodes.get(node, 0), count)
        self._whole_node_checks.add(node, delay_seconds)

    async def _check_due_shards(self, _: None) -> None:
        shards, self._shards_to_check = self._shards_to_check, set()
        await self._check_all(shards)

    async def _check_all(self, shards: Set[int]) -> None:
        async for node in in_slices({*self._nodes.edges, *self._index.nodes()}):
            if shard_of_name(node) in shards and self._is_relevant(node):
                self._mark_node(node, 1, delay_seconds=0)
                async for address in in_slices(
                    self._index.addresses_of(node) if self._index.has_pins(node) else ()
                ):
                    if (entry := self._index.entries.get(address)) and not entry.object_sync.is_receipt:
                        self._object_checks.add(address)

    def _stop_waiting(self, entry: IndexEntry) -> None:
        node = entry.object_sync.node
        for waiting in (self._awaiting_node, self._awaiting_unfreeze):
            if node in waiting:
                waiting[node].discard(entry.object_sync.address)
                if not waiting[node]:
                    del waiting[node]

    async def _check_node(self, node: str) -> None:
        waiting = [*self._awaiting_node.pop(node, ()), *self._awaiting_unfreeze.pop(node, ())]
        async for address in in_slices(waiting):
            if entry := self._index.entries.get(address):
                if entry.object_sync.is_receipt:
                    self._check_entry_later(entry)
                else:
                    self._object_checks.add(address)

    async def _check_dirty_keys(self, node: str) -> None:
        await self._wait_for_room(_MAX_WRITES_FOR_KEYS)
        for key in self._dirty_keys.pop(node, ()):
            for address in self._index.addresses_for(node, key):
                self._check_receipt(address)
            self._check_missing(node, key)

    async def _check_whole_node(self, node: str) -> None:
        await self._wait_for_room(_MAX_WRITES_FOR_NODES)
        self._dirty_nodes.pop(node, None)
        async for address in in_slices(self._index.addresses_of(node)):
            if self._check_receipt(address):
                await self._wait_for_room(_MAX_WRITES_FOR_NODES)
        wanted = set[Key]().union(*(one.keys for one in set(self._desired.receipt_assignments(node))))
        async for key in in_slices(wanted):
            if self._check_missing(node, key):
                await self._wait_for_room(_MAX_WRITES_FOR_NODES)

    async def _wait_for_room(self, max_writes: int) -> None:
        """Writes that keep failing do not count, or they would hold up all others."""
        while self._writes.first_attempts >= max_writes:
            await asyncio.sleep(_ROOM_CHECK_SECONDS)

    def _check_receipt(self, address: Address) -> bool:
        """Returns whether it queued a write."""
        entry = self._index.entries.get(address)
        if entry is None or not entry.object_sync.is_receipt or not self._needs_write(entry):
            return False
        self._writes.add(address)
        return True

    def _check_missing(self, node: str, key: Key) -> bool:
        """Returns whether it queued a write."""
        if shard_of_name(node) not in self._shards or (item := self._desired.get(node, key)) is None:
            return False
        # A pin of this object would have the same name, and then no receipt is needed.
        address = key.namespace, object_sync_name(node, item.object_version.uid)
        if address in self._index.entries or not needs_receipt(self._desired, node, key):
            return False
        self._missing_receipts[address] = node, key
        self._writes.add(address)
        return True

    async def _check_object_sync(self, address: Address) -> None:
        if (entry := self._index.entries.get(address)) and self._needs_write(entry):
            self._writes.add(address)

    def _needs_write(self, entry: IndexEntry) -> bool:
        object_sync = entry.object_sync
        self._stop_waiting(entry)
        if not self._served.serves(object_sync.node):
            return False
        self._changes.catch_up(object_sync.node)
        decision, problem = self._decider.decide(entry), self._decider.problem_of(entry)
        if decision is Decision.AWAIT_NODE:
            self._awaiting_node.setdefault(object_sync.node, set()).add(object_sync.address)
        elif decision is Decision.AWAIT_UNFREEZE:
            self._awaiting_unfreeze.setdefault(object_sync.node, set()).add(object_sync.address)
        if problem and problem.reason != LOADING and decision is not Decision.IGNORE:
            self._events.record(object_sync.reference, *problem)
        return decision in _DELETIONS or bool(self._writer.status_to_write(entry))

    async def _write(self, address: Address) -> None:
        pair = self._missing_receipts.get(address)
        if entry := self._index.entries.get(address):
            if self._needs_write(entry):
                await self._writer.apply_decision(entry)
        elif pair and self._served.serves(pair[0]):
            await self._writer.create_receipt(*pair)
        # The pair may have been queued again during the call.
        if self._missing_receipts.get(address) is pair:
            self._missing_receipts.pop(address, None)
