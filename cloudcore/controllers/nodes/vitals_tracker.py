"""Gathers the vitals of the nodes that this replica serves.

The handlers run on the delivery path, and cost one dictionary entry for each key. All other work is in
`measure`.
"""

import heapq
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from msgspec.structs import replace
from prometheus_client import Gauge

from cloudcore.controllers.nodes.lag import LAG
from cloudcore.controllers.nodes.traffic_totals import TrafficTotals
from cloudcore.controllers.nodes.vitals import FrozenObjects, PendingObject, PendingRemovals, Vitals
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.hub.change_queue import ChangeQueue
from cloudcore.hub.devices import Device, DeviceRegistry
from cloudcore.hub.pause import PauseState
from cloudcore.hub.served_shards import ServedShards
from kubetether.handlers import Handlers
from kubetether.logs import printable
from proto.capabilities import Capability
from proto.items import Key, is_frozen
from proto.sync.cloud import CloudSync
from proto.work.items import is_work
from proto.work.prepull import PULL_KIND
from proto.work.runs import RUN_KIND

PENDING = Gauge("kubetether_pending_items", "Changes that nodes have yet to ack, offline nodes included.")

_FORMAT = 1
_MAX_NAMED = 10
_MAX_REMOVALS_NAMED = 50
_MAX_RECOUNTED = 50  # pending keys, when nothing has changed
_MAX_ERROR_LENGTH = 300
_MAX_REPORTED_NUMBER = 10**12  # a device can report any number


@dataclass(slots=True)
class _TrackedNode:
    vitals: Vitals  # as last measured, or as read from the Lease
    since: dict[Key, float] = field(default_factory=dict)  # when each pending key changed
    since_sent: dict[Key, float] = field(default_factory=dict)  # keys that changed again while in flight
    sync: CloudSync | None = None
    compared_at: float = 0.0  # used as the time of a change that happened before this session
    lag_seconds: float = 0.0
    fault: str = ""
    changed: bool = False


class VitalsTracker:
    def __init__(
        self,
        nodes: NodeCache,
        devices: DeviceRegistry,
        pause: PauseState,
        traffic: TrafficTotals,
        desired: DesiredState,
        served: ServedShards,
        changes: ChangeQueue,
    ) -> None:
        self._served = served
        self._changes = changes
        self._nodes = nodes
        self._devices = devices
        self._pause = pause
        self._traffic = traffic
        self._desired = desired
        self.changed = Handlers[str]()  # once for a node, until it is measured again
        self.waiting_bytes_of: Callable[[str], int] = lambda _: 0
        self._tracked: dict[str, _TrackedNode] = {}
        self._frozen_kinds = desired.frozen
        self._replica = socket.gethostname()
        PENDING.set_function(lambda: sum(r.vitals.pending or 0 for r in self._tracked.values() if r.sync))

    def restore(self, name: str, stored: Vitals) -> None:
        """Call this before the node's first `measure`."""
        tracked = self._track(name)
        if tracked.vitals.last_error:
            stored = replace(
                stored, last_error=tracked.vitals.last_error, last_error_at=tracked.vitals.last_error_at
            )
        counted_at = None if stored.pending is None else stored.counted_at or stored.written_at
        tracked.vitals = replace(stored, format=_FORMAT, connected=False, counted_at=counted_at)
        tracked.since |= {Key(p.kind, p.namespace, p.name): p.since for p in stored.oldest_pending}

    def forget(self, name: str) -> None:
        """This replica no longer serves the node."""
        self._tracked.pop(name, None)

    def measure(self, name: str) -> Vitals:
        self._changes.catch_up(name)
        tracked, now = self._track(name), time.time()
        # Counting takes time for each pending key, and a large change leaves thousands of nodes waiting.
        recount = tracked.changed or (tracked.vitals.pending or 0) <= _MAX_RECOUNTED
        tracked.changed = False
        if device := self._devices.by_name.get(name):
            self._read_device(tracked, device)
            if device.sync and recount:
                self._count(name, tracked, device.sync)
        vitals = self._traffic.fill_in(name, tracked.vitals)
        work = self._work(name)
        tracked.vitals = replace(
            vitals,
            written_at=int(now),
            replica=self._replica,
            lag_seconds=round(tracked.lag_seconds, 3),
            work=work[:_MAX_NAMED],
            unnamed_work=len(work[_MAX_NAMED:]),
            pause=self._pause.uid,
            waiting_transfer_bytes=self.waiting_bytes_of(name),
            removals=vitals.removals if device and device.sync and not recount else self._removals(name),
        )
        return tracked.vitals

    def written(self, name: str, vitals: Vitals) -> None:
        tracked = self._tracked.get(name)
        if tracked and round(tracked.lag_seconds, 3) <= vitals.lag_seconds:
            tracked.lag_seconds = 0.0

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if old and old.name not in self._nodes.edges:
            self._tracked.pop(old.name, None)
        elif new and not (old and old.fingerprint):
            self._mark_changed(new.name)

    def on_stored(self, name: str, _keys: Iterable[Key]) -> None:
        if not (name in self._tracked and self._tracked[name].changed):
            self._mark_changed(name)

    def on_pause(self) -> None:
        for name in list(self._tracked):
            self._mark_changed(name)

    def on_kinds(self, names: Iterable[str]) -> None:
        before, self._frozen_kinds = self._frozen_kinds, self._desired.frozen
        if before or self._frozen_kinds:
            for name in self._tracked.keys() & names:
                self._mark_changed(name)

    def on_device(self, name: str) -> None:
        if device := self._devices.by_name.get(name):
            tracked = self._track(name)
            if device.sync is not tracked.sync:
                tracked.sync, tracked.compared_at = device.sync, time.time()
                tracked.since_sent.clear()
            self._mark_changed(name)

    def on_keys(self, name: str, changed: Mapping[Key, float]) -> None:
        """Reads the node's sync state, so it follows `ChangeQueue.applied` and not the desired state itself."""
        if (tracked := self._tracked.get(name)) is None:
            return
        if sync := tracked.sync:
            for key, changed_at in changed.items():
                if key.kind in sync.unknown:
                    continue
                if key in sync.in_flight:
                    tracked.since_sent.setdefault(key, changed_at)
                elif sync.is_pending(key) or self._desired.fill_problem(name, key):
                    tracked.since.setdefault(key, changed_at)
                else:
                    tracked.since.pop(key, None)
        if not tracked.changed:
            self._mark_changed(name)

    def on_ack(self, name: str, keys: Iterable[Key]) -> None:
        tracked, now = self._track(name), time.time()
        for key in keys:
            lag_seconds = now - tracked.since.pop(key, tracked.compared_at)
            LAG.observe(lag_seconds)
            if lag_seconds > tracked.lag_seconds:
                tracked.lag_seconds = lag_seconds
        if tracked.since_sent and (sync := tracked.sync):
            # Later batches may still be in flight.
            for key in [key for key in tracked.since_sent if key not in sync.in_flight]:
                since = tracked.since_sent.pop(key)
                if sync.is_pending(key):
                    tracked.since.setdefault(key, since)

    def on_error(self, name: str, error: str) -> None:
        if self._is_served(name):
            _set_last_error(self._track(name), error)
            self._mark_changed(name)

    def _track(self, name: str) -> _TrackedNode:
        if name not in self._tracked:
            self._tracked[name] = _TrackedNode(Vitals(_FORMAT, 0))
        return self._tracked[name]

    def _is_served(self, name: str) -> bool:
        return name in self._nodes.edges and self._served.serves(name)

    def _mark_changed(self, name: str) -> None:
        if self._is_served(name) and not (tracked := self._track(name)).changed:
            tracked.changed = True
            self.changed.notify(name)

    def _read_device(self, tracked: _TrackedNode, device: Device) -> None:
        tracked.vitals = replace(
            tracked.vitals,
            connected=device.connected,
            last_contact=int(device.heard_at),
            heartbeat_seconds=device.terms.heartbeat_seconds,
            pulls_directly=not device.terms.has(Capability.IMAGES_OVER_LINK),
            agent=printable(device.agent, 40),
            certificate_expires=device.certificate_expires,
        )
        if (health := device.health) is None:
            return
        refused = device.sync.refused.items() if device.sync else ()
        fault = next((f"{key} is not delivered: {why}" for key, why in refused), "")
        if health.store_error:
            fault = f"the store is failing: {health.store_error}"
        if fault and fault != tracked.fault:
            _set_last_error(tracked, fault)
        tracked.fault = fault
        tracked.vitals = replace(
            tracked.vitals,
            failing=bool(fault),
            outbox=max(0, min(health.outbox, _MAX_REPORTED_NUMBER)),
            clock_skew_seconds=int(
                max(-_MAX_REPORTED_NUMBER, min(device.clock_skew_seconds + 0.5, _MAX_REPORTED_NUMBER))
            ),
        )

    def _count(self, name: str, tracked: _TrackedNode, sync: CloudSync) -> None:
        if sync.is_comparing():
            tracked.vitals = replace(
                tracked.vitals, in_step=None, pending=None, oldest_pending=(), counted_at=None, frozen=None
            )
            return
        refused = self._refused(name, sync)
        pending = chain(sync.pending(), refused)
        since = tracked.since = {key: tracked.since.get(key, tracked.compared_at) for key in pending}
        # Refused keys come first, because they stay pending until someone acts.
        oldest = heapq.nsmallest(_MAX_NAMED, since, key=lambda key: (key not in refused, since[key]))
        work_kinds = filter(is_work, self._desired.kinds_of(name))
        work_keys = {key for kind in work_kinds for key in self._desired.keys_of(name, kind)}
        frozen_kinds = self._frozen_kinds_of(name, sync)
        frozen = sync.retained.union(
            key for key in (sync.stored if frozen_kinds else ()) if key.kind in frozen_kinds
        )
        frozen.difference_update(since)
        frozen_names = tuple(printable(str(key), 400) for key in heapq.nsmallest(_MAX_NAMED, frozen))
        tracked.vitals = replace(
            tracked.vitals,
            in_step=len(sync.stored) - sum(key in sync.stored for key in work_keys.union(since, frozen)),
            frozen=FrozenObjects(len(frozen), frozen_names, tuple(sorted(frozen_kinds)))
            if frozen or frozen_kinds
            else None,
            pending=len(since),
            oldest_pending=tuple(
                PendingObject(
                    *key,
                    int(since[key]),
                    not self._desired.unfilled(name, key),
                    refused.get(key, ""),
                    sync.transfers.remaining_bytes.get(key),
                )
                for key in oldest
            ),
            counted_at=None,
        )

    def _refused(self, name: str, sync: CloudSync) -> Mapping[Key, str]:
        """With the templates that cannot be filled in for the node, which its session does not know of."""
        problems = ((key, self._desired.fill_problem(name, key)) for key in self._desired.templates_on(name))
        return sync.refused | {key: printable(one.message, _MAX_ERROR_LENGTH) for key, one in problems if one}

    def _frozen_kinds_of(self, name: str, sync: CloudSync) -> set[str]:
        """The frozen kinds that the node stores or should hold."""
        if not (frozen := self._desired.frozen):
            return set()
        kinds = self._desired.kinds_of(name).union(key.kind for key in sync.stored)
        kinds.update(kind for kind in frozen if not sync.knows(kind))
        return {kind for kind in kinds if is_frozen(kind, frozen) and not is_work(kind)}

    def _removals(self, name: str) -> PendingRemovals | None:
        sync = self._devices.sync_of(name)
        if not self._pause.active or sync is None or sync.is_comparing():
            return None
        keys = {key for key in sync.pending() if not self._desired.unfilled(name, key)}
        named = heapq.nsmallest(_MAX_REMOVALS_NAMED, keys, key=lambda key: (is_work(key.kind), key))
        return PendingRemovals(
            len(keys), tuple(printable(str(key), 400) for key in named), not sync.knows_all()
        )

    def _work(self, name: str) -> tuple[str, ...]:
        keys = (key for kind in (PULL_KIND, RUN_KIND) for key in self._desired.keys_of(name, kind))
        owners = {assignment.owner for key in keys for assignment in self._desired.assignments_of(name, key)}
        return tuple(sorted(owners))


def _set_last_error(tracked: _TrackedNode, error: str) -> None:
    text = printable(error, _MAX_ERROR_LENGTH)
    tracked.vitals = replace(tracked.vitals, last_error=text, last_error_at=int(time.time()))
