"""Works out which revision each node of this replica has on disk, for the leader."""

import time
from collections import Counter
from collections.abc import Iterable

from cloudcore.controllers.rollouts.staging import Rollout, Staging
from cloudcore.desired.state import DesiredState
from cloudcore.ha.messages import RevisionReport
from cloudcore.hub.change_queue import ChangeQueue
from cloudcore.hub.devices import Device, DeviceRegistry
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.slices import in_slices
from kubetether.handlers import Handlers
from proto.capabilities import Capability
from proto.items import Key, is_frozen

_BATCH_SECONDS = 0.05
_PROBE_SECONDS = 10  # an earlier probe was for another timeout or soak


class RevisionReporter:
    def __init__(
        self, staging: Staging, desired: DesiredState, devices: DeviceRegistry, changes: ChangeQueue
    ) -> None:
        self.changed = Handlers[str]()
        self._staging = staging
        self._desired = desired
        self._devices = devices
        self._changes = changes
        self._reports: dict[str, dict[str, RevisionReport]] = {}  # by node, and by the rollout's UID
        self._probed_at: dict[str, float] = {}
        self._answered_probes: Counter[str] = Counter()
        self._dirty: set[str] = set()
        self._frozen = desired.frozen
        self._queue: WorkQueue[None] = WorkQueue("revision reports", self._report)

    async def run(self) -> None:
        await self._queue.run()

    def reports_of(self, node: str) -> dict[str, RevisionReport]:
        return self._reports.get(node, {})

    def on_device(self, node: str, _keys: Iterable[Key] = ()) -> None:
        if node not in self._dirty and (node in self._reports or self._staging.has_rollouts):
            self._dirty.add(node)
            self._queue.add(None, _BATCH_SECONDS)

    def on_probe(self, node: str) -> None:
        """The leader asks again each second until it has the answer, so that is when to look for one."""
        device, probed_at = self._devices.by_name.get(node), self._probed_at.pop(node, None)
        if device and probed_at is not None and device.heard_at > probed_at > time.time() - _PROBE_SECONDS:
            self._answered_probes[node] += 1
            self.on_device(node)
        elif device:
            self._probed_at[node] = time.time()

    def on_nodes(self, nodes: Iterable[str]) -> None:
        for node in self._devices.by_name.keys() & nodes:
            self.on_device(node)

    def on_kinds(self, _nodes: Iterable[str]) -> None:
        before, self._frozen = self._frozen, self._desired.frozen
        for node in self._devices.by_name if before != self._frozen else ():
            self.on_device(node)

    async def _report(self, _: None) -> None:
        nodes, self._dirty = self._dirty, set()
        async for node in in_slices(nodes):
            self._changes.catch_up(node)
            before, device = self._reports.pop(node, {}), self._devices.by_name.get(node)
            reports = {
                rollout.state.uid: self._report_on(rollout, node, device)
                for rollout in self._staging.all()
                if device
                and rollout.state
                and (node in rollout.state.nodes or node in self._staging.holders(rollout))
            }
            if reports:
                self._reports[node] = reports
            else:
                del self._answered_probes[node]
                self._probed_at.pop(node, None)
            if reports != before:
                self.changed.notify(node)

    def _report_on(self, rollout: Rollout, node: str, device: Device) -> RevisionReport:
        sync, revision, keys = device.sync, rollout.revisions.of(node), rollout.keys
        holds = (
            (key, self._desired.held_back(node, key)) for key in self._desired.held_keys(node) if key in keys
        )
        refusals = [f"{key}: {hold.message}" for key, hold in holds if hold and hold.failed]
        refusals += [f"{key}: {why}" for key, why in sync.refused.items() if key in keys] if sync else ()
        on_disk = (
            sync is not None
            and revision in rollout.snapshots
            and not refusals
            and all(sync.knows(kind) and not is_frozen(kind, self._frozen) for kind in rollout.state_rules)
            and keys.isdisjoint(sync.pending())
        )
        return RevisionReport(
            revision,
            on_disk,
            min(refusals, default=""),
            self._devices.has_live_kubelet(node),
            device.terms.has(Capability.VOLUME_REFRESH),
            self._answered_probes[node],
            rollout.state.rules_hash if rollout.state else "",
        )
