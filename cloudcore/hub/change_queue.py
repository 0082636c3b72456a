"""Brings each node's sync state up to date with the desired state, a few nodes in each turn of the event loop.

A change of many keys on many nodes is kept once, and each node's queue refers to it. Whoever acts on a node's
sync state calls `catch_up` first. That applies all of the node's queue, so a node never gets part of what a
controller did in one pass, and never looks in sync because a change is still queued.

A change to many nodes first waits a few milliseconds for the next one. Changes often come in bursts, and each
batch costs every device a wake-up and an fsync, however little it holds. No other change waits for it.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.slices import in_slices
from kubetether.handlers import Handlers, report_failure
from kubetether.logs import WarnOnce
from proto.items import Key
from proto.sync.cloud import CloudSync

log = logging.getLogger(__name__)

_MANY_NODES = 50
# How long a change to many nodes waits for another: less than it takes to send one batch to each of them.
_GAP_SECONDS_PER_NODE = 0.0001
_MAX_GAP_SECONDS = 0.01
_MAX_BURST_SECONDS = 0.2  # from the first change, so that a stream of changes is still delivered


@dataclass
class _Change:
    nodes: Collection[str] | None  # None stands for every device
    at: float  # on the wall clock
    keys: list[Collection[Key]]
    # Keys that may have started or ceased to be retained. None stands for all.
    retention: set[Key | None]

    @cached_property
    def changed_at(self) -> Mapping[Key, float]:
        """Shared by its nodes. Read it only once the change is in their queues, and so gets no more keys."""
        return dict.fromkeys(chain.from_iterable(self.keys), self.at)


class ChangeQueue:
    def __init__(self, devices: DeviceRegistry, served: ServedShards) -> None:
        # After a served node's sync state, if it has one, has taken these keys. Each has the time of its change.
        self.applied = Handlers[str, Mapping[Key, float]]()
        self.failed = Handlers[str]()  # a bug has left this node's sync state incomplete
        self._devices = devices
        self._served = served
        # Those that are in no node's queue yet, by the identity of their nodes: comparing two sets is slow.
        self._latest: dict[int, _Change] = {}
        self._queues: OrderedDict[str, list[_Change]] = OrderedDict()
        self._due = asyncio.Event()
        self._burst_timer: asyncio.TimerHandle | None = None
        self._burst_ends_at = 0.0
        self._warnings = WarnOnce(log)

    async def run(self) -> None:
        while await self._due.wait():
            self._due.clear()
            if self._burst_timer:
                self._burst_timer.cancel()
                self._burst_timer = None
            async for node in in_slices(self._nodes_behind()):
                self.catch_up(node)

    def on_keys(self, nodes: Collection[str], keys: Collection[Key]) -> None:
        if len(nodes) == len(keys) == 1:  # it need not wait behind a change to the whole fleet
            (node,) = nodes
            if self._served.serves(node):
                self._apply(node, [_Change(nodes, time.time(), [keys], set())])
        else:
            self._change_for(nodes).keys.append(keys)
            self._schedule(min(len(nodes), len(self._devices.by_name)))

    def on_retention(self, node: str | None, key: Key | None) -> None:
        """Looks again at the keys that a node stores but is not assigned. None means all nodes, or all keys."""
        self._change_for(None if node is None else (node,)).retention.add(key)
        self._due.set()

    def catch_up(self, node: str) -> None:
        if self._latest:
            self._fill_queues()
        if node in self._queues:
            changes = self._queues.pop(node)
            if self._served.serves(node):
                self._apply(node, changes)

    def _change_for(self, nodes: Collection[str] | None) -> _Change:
        if (change := self._latest.get(id(nodes))) is None:
            change = self._latest[id(nodes)] = _Change(nodes, time.time(), [], set())
        return change

    def _schedule(self, node_count: int) -> None:
        if node_count < _MANY_NODES or self._due.is_set():
            self._due.set()
            return
        loop = asyncio.get_running_loop()
        if self._burst_timer:
            self._burst_timer.cancel()
        else:
            self._burst_ends_at = loop.time() + _MAX_BURST_SECONDS
        gap_seconds = min(node_count * _GAP_SECONDS_PER_NODE, _MAX_GAP_SECONDS)
        self._burst_timer = loop.call_at(min(loop.time() + gap_seconds, self._burst_ends_at), self._due.set)

    def _fill_queues(self) -> None:
        latest, self._latest = self._latest, {}
        for change in latest.values():
            nodes = change.nodes
            for node in self._devices.by_name if nodes is None else filter(self._served.serves, nodes):
                self._queues.setdefault(node, []).append(change)

    def _nodes_behind(self) -> Iterator[str]:
        self._fill_queues()
        while self._queues:
            yield next(iter(self._queues))

    def _apply(self, node: str, changes: list[_Change]) -> None:
        sync = self._devices.sync_of(node)
        try:
            only = changes[0] if len(changes) == 1 and not changes[0].retention else None
            changed = only.changed_at if only else _changed_keys(changes, sync)
            if sync:
                for key in changed:
                    sync.touch(key)
        except Exception as error:
            report_failure(self._warnings, f"the changes for {node}", error)
            self.failed.notify(node)
            return
        if changed:
            self.applied.notify(node, changed)


def _changed_keys(changes: list[_Change], sync: CloudSync | None) -> dict[Key, float]:
    """Each key, with the time of its first change."""
    changed: dict[Key, float] = {}
    retention: set[Key | None] = set()
    for change in reversed(changes):
        retention |= change.retention
        for keys in change.keys:
            changed.update(dict.fromkeys(keys, change.at))
    if sync and retention:
        unassigned = sync.unassigned_keys() if None in retention else sync.retained & retention
        return dict.fromkeys(unassigned, time.time()) | changed
    return changed
