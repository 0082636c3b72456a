"""The cache of ObjectSyncs, indexed by node and by target so that no change needs a scan.

It has all pins, because they are part of the desired state, and the receipts of this replica's shards. A receipt
assigns nothing, so nodes are served before their receipts are loaded.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from functools import lru_cache

import msgspec

from cloudcore.controllers.annotations import with_annotation_warnings
from cloudcore.controllers.objectsync.pins import NO_UID, ObjectSyncTarget, Pins, spec_problem
from cloudcore.controllers.objectsync.resource import (
    Address,
    ObjectSync,
    is_receipt,
    node_and_uid,
    object_sync_name,
    parse_object_sync,
)
from cloudcore.desired.kinds import CrdDeleted, KindRef, Problem
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.hub.pause import PauseState
from cloudcore.kube.api import Api
from cloudcore.kube.events import EventRecorder
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import CLUSTER_OBJECT_SYNCS, OBJECT_SYNCS
from cloudcore.kube.slices import in_slices
from kubetether.handlers import Handlers
from proto.items import Key
from proto.json_struct import Json
from proto.names import shard_of_name

FROZEN_PIN_NOTE = "; if the node holds the object, it is frozen there until the pin is corrected or deleted"

_LIST_CHECK_SECONDS = 0.1


class IndexEntry(msgspec.Struct, frozen=True, gc=False):
    object_sync: ObjectSync
    target: ObjectSyncTarget

    @property
    def is_frozen_pin(self) -> bool:
        """Whether it is a pin whose target cannot be resolved. The node retains the object of its UID."""
        problem = self.target.problem
        unresolved = self.target.key is None and problem is not None and not isinstance(problem, CrdDeleted)
        return unresolved and problem is not NO_UID and not self.object_sync.is_receipt

    @property
    def problem(self) -> Problem | None:
        """The problem as it appears in the Event and the conditions."""
        problem = self.target.problem
        if problem and self.is_frozen_pin:
            return Problem(problem.reason, problem.message + FROZEN_PIN_NOTE)
        return problem


class ObjectSyncIndex:
    def __init__(
        self,
        api: Api,
        nodes: NodeCache,
        pause: PauseState,
        desired: DesiredState,
        pins: Pins,
        events: EventRecorder,
    ) -> None:
        self.entries: dict[Address, IndexEntry] = {}
        self.informers = [
            Informer(
                api,
                resource,
                with_annotation_warnings(events, resource, parse_object_sync),
                self._object_sync_changed,
                keep=self._keeps,
            )
            for resource in (OBJECT_SYNCS, CLUSTER_OBJECT_SYNCS)
        ]
        self.changed = Handlers[IndexEntry | None, IndexEntry | None]()  # (old, new)
        self.loaded_shards: frozenset[int] = frozenset()  # those whose receipts are all in `entries`
        self.shards_loaded = Handlers[()]()
        self._nodes = nodes
        self._pause = pause
        self._desired = desired
        self._pins = pins
        self._by_node: dict[str, dict[Key | None, tuple[Address, ...]]] = {}  # and by target
        self._pin_counts: Counter[str] = Counter()  # by node
        self._orphans: set[str] = set()  # the UIDs of those that existed when their Node was deleted
        self._shards: frozenset[int] = frozenset()  # those whose receipts the informers keep
        self._shards_set_at = -math.inf
        self._list_due = asyncio.Event()
        # A list may change very many receipts, which are then indexed a few at a time.
        self._listed: dict[Address, ObjectSync | None] = {}
        self._indexing_due = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._load_shards(), name="receipts of new shards")
            while await self._indexing_due.wait():
                self._indexing_due.clear()
                async for address, receipt in in_slices(self._take_listed()):
                    self._update(address, receipt)

    def on_expected_shards(self, shards: frozenset[int]) -> None:
        """Comes before the shards are served, so the list that a handover needs anyway brings their receipts."""
        if self._shards - shards:
            self._list_due.set()
        self._shards, self._shards_set_at = shards, time.monotonic()
        self.loaded_shards &= shards

    def on_shards(self) -> None:
        self._list_due.set()

    def addresses_for(self, node: str, key: Key) -> tuple[Address, ...]:
        return by_key.get(key, ()) if (by_key := self._by_node.get(node)) else ()

    def addresses_of(self, node: str) -> list[Address]:
        return [address for addresses in self._by_node.get(node, {}).values() for address in addresses]

    def nodes(self) -> Set[str]:
        """The nodes that have ObjectSyncs, whether or not they exist."""
        return self._by_node.keys()

    def has_pins(self, node: str) -> bool:
        return node in self._pin_counts

    def is_orphan(self, object_sync: ObjectSync) -> bool:
        """Whether its Node is gone, according to the cache. A new Node of that name does not inherit it."""
        return object_sync.uid in self._orphans or not self._nodes.exists(object_sync.node)

    def outlived_a_node(self, object_sync: ObjectSync) -> bool:
        return object_sync.uid in self._orphans

    def adopt(self, object_sync: ObjectSync) -> None:
        """It is no orphan: it was created for the current Node, and the two watches were out of order."""
        self._orphans.discard(object_sync.uid)
        self._update_all([object_sync.address])

    def retains(self, node: str, key: Key, uid: str) -> bool:
        entry = self.entries.get((key.namespace, object_sync_name(node, uid)))
        if entry is None:
            return False
        if entry.target.key is None:
            return entry.is_frozen_pin
        if entry.target.key == key or not entry.object_sync.is_edited_pin:
            return False
        # The pin's name holds the object's UID. An edit that points at no object with that UID is a mistake,
        # so the node retains its copy.
        named = self._desired.get(node, entry.target.key)
        return named is None or named.object_version.uid != uid

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if old and new and bool(old.fingerprint) == bool(new.fingerprint):
            return
        if node := new or old:
            addresses = self.addresses_of(node.name)
            # A Node that is deleted during a pause may be restored, and then gets its pins back.
            if new is None and not self._pause.active:
                self._orphans.update(self.entries[address].object_sync.uid for address in addresses)
            self._update_all(addresses)

    def on_lookup(self, kind_ref: KindRef) -> None:
        self._update_all(self._pins.of_kind(kind_ref))

    def _object_sync_changed(self, old: ObjectSync | None, new: ObjectSync | None) -> None:
        if old and not (new and new.uid == old.uid):
            self._orphans.discard(old.uid)
        if (object_sync := new or old) is None:
            return
        informer = self.informers[0 if object_sync.namespace else 1]
        if informer.relisting and object_sync.is_receipt and (old is None or old.is_receipt):
            self._listed[object_sync.address] = new
            self._indexing_due.set()
        else:
            self._listed.pop(object_sync.address, None)
            self._update(object_sync.address, new)

    def _keeps(self, obj: Json) -> bool:
        metadata = obj["metadata"]
        return not is_receipt(metadata) or shard_of_name(node_and_uid(metadata)[0]) in self._shards

    def _take_listed(self) -> Iterator[tuple[Address, ObjectSync | None]]:
        while self._listed:
            yield self._listed.popitem()
        self._listed = {}  # an emptied dictionary keeps its size

    async def _load_shards(self) -> None:
        """Only a list brings the receipts of new shards, and takes away those of lost ones."""
        while await self._list_due.wait():
            self._list_due.clear()
            while self._listed or any(one.listed_at <= self._shards_set_at for one in self.informers):
                for informer in self.informers:
                    informer.list_again(self._shards_set_at)
                await asyncio.sleep(_LIST_CHECK_SECONDS)
            self.loaded_shards = self._shards
            self.shards_loaded.notify()

    def _update_all(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            if entry := self.entries.get(address):
                self._update(address, entry.object_sync)

    def _update(self, address: Address, object_sync: ObjectSync | None) -> None:
        old, new = self.entries.pop(address, None), None
        if old:
            self._unindex(old)
        if object_sync:
            new = self.entries[address] = IndexEntry(object_sync, self._target(object_sync))
            by_key, key = self._by_node.setdefault(object_sync.node, {}), new.target.key
            by_key[key] = (*by_key.get(key, ()), address)
            if not object_sync.is_receipt:
                self._pin_counts[object_sync.node] += 1
        else:
            self._pins.release(address)
        pins = (one for one in (old, new) if one and (one.is_frozen_pin or one.object_sync.is_edited_pin))
        for node in {pin.object_sync.node for pin in pins}:
            self._desired.recheck_retained(node=node)
        self.changed.notify(old, new)

    def _target(self, object_sync: ObjectSync) -> ObjectSyncTarget:
        # A node name may contain dots, so a bare node name can look like <node>.<objectUID>.
        problem = (
            NO_UID
            if not object_sync.node or self._nodes.exists(object_sync.name)
            else spec_problem(object_sync)
        )
        if (
            not (problem or object_sync.is_receipt or self.is_orphan(object_sync))
            and object_sync.node in self._nodes.edges
        ):
            return self._pins.assign(object_sync)
        self._pins.release(object_sync.address)
        if problem:
            return ObjectSyncTarget(None, problem)
        return _literal_target(
            object_sync.api_version, object_sync.kind, object_sync.namespace, object_sync.object_name
        )

    def _unindex(self, entry: IndexEntry) -> None:
        node, address, key = entry.object_sync.node, entry.object_sync.address, entry.target.key
        by_key = self._by_node[node]
        if others := tuple(other for other in by_key.pop(key) if other != address):
            by_key[key] = others
        elif not by_key:
            del self._by_node[node]
        if not entry.object_sync.is_receipt:
            self._pin_counts[node] -= 1
            if not self._pin_counts[node]:
                del self._pin_counts[node]


@lru_cache(maxsize=4096)  # so that the receipts of one object share their target
def _literal_target(api_version: str, kind: str, namespace: str, name: str) -> ObjectSyncTarget:
    """Receipts use canonical kind names, so they need no lookup and keep no informer running."""
    return ObjectSyncTarget(Key(f"{api_version}/{kind}", namespace, name))
