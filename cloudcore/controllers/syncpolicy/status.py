"""Counts how many of each policy's nodes are in sync, and writes the policy's status.

The handlers run on the delivery path, so they only mark a node as dirty. Once a second the dirty nodes are
recounted from their pending keys, a few in each turn of the event loop. A node is in sync only if it was counted
after the policy's selection last changed, so a status that is written meanwhile never claims too much. No keys
are kept for a node that is in sync. Each replica counts the nodes that it serves. The leader adds up the counts
and writes the status.
"""

import asyncio
import heapq
import time
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from functools import partial

from cloudcore.controllers.sync_conditions import (
    STATUS_DELAY_SECONDS,
)
from cloudcore.controllers.syncpolicy.owners import StatusOwners
from cloudcore.controllers.syncpolicy.policy import Policy
from cloudcore.controllers.syncpolicy.selection import NODES_PART, VALUES_PART, values_digest
from cloudcore.controllers.syncpolicy.status_rights import StatusRights
from cloudcore.controllers.syncpolicy.status_text import build_status
from cloudcore.desired.kind_source import withheld_problem
from cloudcore.desired.staged import Hold
from cloudcore.desired.state import DesiredState
from cloudcore.ha.policy_counts import (
    MAX_LAGGING_SHOWN,
    MAX_REFUSALS_SHOWN,
    PolicyCounts,
    ReplicaCounts,
)
from cloudcore.hub.change_queue import ChangeQueue
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.api import Api
from cloudcore.kube.events import EventRecorder
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.slices import in_slices
from cloudcore.kube.status import write_status
from cloudcore.templates.values import Lookup
from proto.capabilities import Capability, why_missing
from proto.items import Key
from proto.json_struct import Json
from proto.names import shard_of_name
from proto.sync.cloud import CloudSync

_WRITES_PER_SECOND = 50


@dataclass(slots=True)
class _Delivery:
    nodes: dict[int, set[str]] = field(default_factory=dict)  # all that are selected, by shard
    in_sync: set[str] = field(default_factory=set)  # among the nodes that this replica serves
    outdated: bool = False  # the selection has changed, and the next recount must cover all its nodes
    deselected: set[Key] = field(default_factory=set)  # since the last recount began
    recounted: set[Key] = field(default_factory=set)  # the deselected keys that the running recount looks for
    removals: dict[str, frozenset[Key]] = field(
        default_factory=dict
    )  # by node: deletes that are not acked yet
    refusals: dict[str, str] = field(default_factory=dict)  # by node: why one of its objects is refused
    status_refusals: dict[str, str] = field(default_factory=dict)  # the same for a status that it owns
    holds: dict[str, str] = field(default_factory=dict)  # by node: why one of its objects is held back
    stalled_holds: dict[str, str] = field(default_factory=dict)  # the same for a rollout that has failed
    values: tuple[object, str] = (None, "")  # what the digest of the values is made from, and that digest
    status: Json = field(default_factory=dict)

    def nodes_in(self, shards: Set[int]) -> set[str]:
        return set[str]().union(*(nodes for shard, nodes in self.nodes.items() if shard in shards))


class PolicyStatusWriter:
    def __init__(
        self,
        desired: DesiredState,
        devices: DeviceRegistry,
        served: ServedShards,
        changes: ChangeQueue,
        counts: ReplicaCounts,
        owners: StatusOwners,
        rights: StatusRights,
        system_namespace: str,
    ) -> None:
        self._changes = changes
        self._counts = counts
        self._owners = owners
        self._rights = rights
        self._desired = desired
        self._devices = devices
        self._served = served
        self._withheld = withheld_problem(system_namespace)
        self._deliveries: dict[Policy, _Delivery] = {}
        self._shards = served.current
        self._by_node: dict[str, set[Policy]] = {}  # of the nodes in those shards
        self._dirty_nodes: set[str] = set()
        self._dirty_policies: set[Policy] = set()
        self._recounts: WorkQueue[None] = WorkQueue("policy counts", self._recount)
        self._leader_writers: tuple[WorkQueue[Policy], EventRecorder] | None = None

    async def run(self) -> None:
        await self._recounts.run()

    async def lead(self, api: Api) -> None:
        """Writes each policy's status. Only the leader runs this."""
        write = partial(self._write, api)
        writes, events = self._leader_writers = (
            WorkQueue("policy status", write, workers=2, per_second=_WRITES_PER_SECOND),
            EventRecorder(api),
        )
        self.mark_all()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(events.run(), name="policy events")
                await writes.run()
        finally:
            self._leader_writers = None

    def policy_changed(self, policy: Policy) -> None:
        if policy not in self._deliveries:
            self._deliveries[policy] = _Delivery()
        self._dirty_policies.add(policy)
        self._recounts.add(None, STATUS_DELAY_SECONDS)

    def policy_deleted(self, policy: Policy) -> None:
        for node in self._deliveries.pop(policy).nodes_in(self._shards):
            self._unindex(policy, node)
        self._dirty_policies.discard(policy)
        self._counts.set_own(policy.manifest.reference.uid, None)

    def selection_changed(self, policy: Policy, deselected: Iterable[Key] = ()) -> None:
        """The policy's kinds, its keys or their versions have changed."""
        self.policy_changed(policy)
        delivery = self._deliveries[policy]
        delivery.in_sync.clear()
        delivery.outdated = True
        delivery.deselected.update(deselected)

    def nodes_selected(self, policy: Policy, nodes: Iterable[str]) -> None:
        self.policy_changed(policy)
        by_shard = self._deliveries[policy].nodes
        for node in nodes:
            shard = shard_of_name(node)
            by_shard.setdefault(shard, set()).add(node)
            if shard in self._shards:
                self._index(policy, node)

    def nodes_deselected(self, policy: Policy, nodes: Iterable[str]) -> None:
        self.policy_changed(policy)
        by_shard = self._deliveries[policy].nodes
        for node in nodes:
            shard = shard_of_name(node)
            by_shard[shard].remove(node)
            if shard in self._shards:
                self._forget_node(self._deliveries[policy], node)
                self._unindex(policy, node)

    def on_shards(self) -> None:
        before, self._shards = self._shards, self._served.current
        for policy, delivery in self._deliveries.items():
            for node in delivery.nodes_in(before - self._shards):
                self._forget_node(delivery, node)
                self._unindex(policy, node)
            for node in delivery.nodes_in(self._shards - before):
                self._index(policy, node)
        self.mark_all()

    def _index(self, policy: Policy, node: str) -> None:
        self._by_node.setdefault(node, set()).add(policy)
        self._dirty_nodes.add(node)

    def _unindex(self, policy: Policy, node: str) -> None:
        self._by_node[node].remove(policy)
        if not self._by_node[node]:
            del self._by_node[node]

    def mark_node(self, node: str, _keys: object = None) -> None:
        if node not in self._dirty_nodes and node in self._by_node:
            self._dirty_nodes.add(node)
            self._recounts.add(None, STATUS_DELAY_SECONDS)

    def on_values(self, node: str) -> None:
        """The node is not in sync until it is counted again, since the digest of the values changes at once."""
        for policy, delivery in self._deliveries.items():
            if node in policy.assignment.nodes and self._lookups(policy):
                delivery.in_sync.discard(node)
                self.policy_changed(policy)
        self.mark_node(node)

    def mark_all(self) -> None:
        self._dirty_nodes.update(self._by_node)
        self._dirty_policies.update(self._deliveries)
        self._recounts.add(None, STATUS_DELAY_SECONDS)

    def on_counts(self, uids: Set[str]) -> None:
        """Adds up a follower's counts at once, because the selection may change again within a second."""
        self._dirty_policies.update(p for p in self._deliveries if p.manifest.reference.uid in uids)
        self._recounts.add(None)

    def mark_policies(self) -> None:
        self._dirty_policies.update(self._deliveries)
        self._recounts.add(None, STATUS_DELAY_SECONDS)

    async def _recount(self, _: None) -> None:
        nodes, self._dirty_nodes = self._dirty_nodes, set()
        outdated = [delivery for delivery in self._deliveries.values() if delivery.outdated]
        for delivery in outdated:
            nodes |= delivery.nodes_in(self._shards)
            delivery.recounted |= delivery.deselected
            delivery.outdated, delivery.deselected = False, set()
        shared: dict[frozenset[Key], frozenset[Key]] = {}  # most nodes have the same removals
        publish_at = time.monotonic() + STATUS_DELAY_SECONDS
        async for node in in_slices(nodes):
            self._changes.catch_up(node)
            self._dirty_nodes.discard(node)
            sync = self._devices.sync_of(node)
            pending = frozenset(sync.pending() if sync else ())
            for policy in self._by_node.get(node, ()):
                self._count_node(policy, node, sync, pending, shared)
                self._dirty_policies.add(policy)
            if time.monotonic() >= publish_at:
                await self._publish()
                publish_at = time.monotonic() + STATUS_DELAY_SECONDS
        for delivery in outdated:
            delivery.recounted.clear()
        await self._publish()

    async def _publish(self) -> None:
        """Each policy's status is built in one turn, so it describes the generation that was in force then."""
        policies, self._dirty_policies = self._dirty_policies, set()
        async for policy in in_slices(policies):
            if delivery := self._deliveries.get(policy):
                counts = _own_counts(policy, delivery, self._shards, self._digests(policy, delivery))
                self._counts.set_own(policy.manifest.reference.uid, counts)
                if self._leader_writers:
                    self._queue_write(policy, *self._leader_writers)

    def _digests(self, policy: Policy, delivery: _Delivery) -> dict[str, str]:
        digests = {part: policy.selection.digest(part) for part in (NODES_PART, *policy.rules)}
        if lookups := self._lookups(policy):
            templates = self._desired.templates
            if delivery.values[0] != (source := (lookups, digests[NODES_PART], templates.values_generation)):
                nodes = map(templates.values_of, policy.assignment.nodes)
                delivery.values = source, values_digest(lookups, nodes)
            digests[VALUES_PART] = delivery.values[1]
        return digests

    def _lookups(self, policy: Policy) -> set[Lookup]:
        """Of the cluster's versions of the policy's templates, which are those that `cloudcore wait` sees."""
        templates, items = self._desired.templates, self._desired.items
        keys = (key for key in templates.by_key if key in items and key in policy.selection)
        return {lookup for key in keys for lookup in templates.lookups(items[key])}

    def _queue_write(self, policy: Policy, writes: WorkQueue[Policy], events: EventRecorder) -> None:
        delivery, uid = self._deliveries[policy], policy.manifest.reference.uid
        total = self._counts.total(uid, delivery.nodes)
        delivery.status = build_status(
            policy,
            total,
            delivery.status,
            self._withheld,
            self._rights.problems_of(policy),
            self._owners.disputed,
        )
        if delivery.status != policy.manifest.status:
            writes.add(policy)
        if policy.withheld:
            events.record(policy.manifest.reference, *self._withheld)

    def _count_node(
        self,
        policy: Policy,
        node: str,
        sync: CloudSync | None,
        pending: frozenset[Key],
        shared: dict[frozenset[Key], frozenset[Key]],
    ) -> None:
        delivery, keys = self._deliveries[policy], policy.assignment.keys
        placed = policy.placement.keys_on(node)
        removals = (pending & delivery.deselected) | (pending & delivery.recounted)
        removals |= pending.intersection(delivery.removals.get(node, ()))
        self._forget_node(delivery, node)
        if hold := gravest_hold(self._desired, node, keys, placed):
            holds = delivery.stalled_holds if hold.stalled else delivery.holds
            (delivery.refusals if hold.failed else holds)[node] = hold.message
        if removals:
            delivery.removals[node] = shared.setdefault(removals, removals)
        elif (
            sync
            and not hold
            and pending.isdisjoint(keys)
            and pending.isdisjoint(placed)
            and all(map(sync.knows, policy.rules))
        ):
            delivery.in_sync.add(node)
        if sync and (
            refused := min((key for key in sync.refused if key in keys or key in placed), default=None)
        ):
            delivery.refusals[node] = f"{refused} cannot go to {node}: {sync.refused[refused]}"
        if placed and (refusal := self._status_refusal(policy, node, placed)):
            delivery.status_refusals[node] = refusal

    def _status_refusal(self, policy: Policy, node: str, placed: Set[Key]) -> str:
        device = self._devices.by_name.get(node)
        if device and device.agent and not device.terms.has(Capability.DEVICE_STATUS):
            owners = (owner for key in placed for owner in policy.placement.targets[key].owners)
            if any(owner.node == node for owner in owners):
                return f"{node}: {why_missing(Capability.DEVICE_STATUS, 'edgecore')}"
        refusals = self._owners.refusals_of(node)
        return min((message for key, message in refusals.items() if key in placed), default="")

    @staticmethod
    def _forget_node(delivery: _Delivery, node: str) -> None:
        delivery.in_sync.discard(node)
        delivery.removals.pop(node, None)
        delivery.refusals.pop(node, None)
        delivery.status_refusals.pop(node, None)
        delivery.holds.pop(node, None)
        delivery.stalled_holds.pop(node, None)

    async def _write(self, api: Api, policy: Policy) -> None:
        delivery = self._deliveries.get(policy)
        if delivery is None or delivery.status == policy.manifest.status:
            return
        manifest = policy.manifest
        resource, namespace, name, _ = manifest.reference
        await write_status(
            api,
            resource,
            namespace,
            name,
            delivery.status,
            resource_version=manifest.resource_version,
            versions=policy.versions,
        )


def gravest_hold(desired: DesiredState, node: str, keys: Set[Key], placed: Set[Key]) -> Hold | None:
    """With the object and the node in its message. A hold that needs a person comes before one that ends by itself."""
    holds = [
        hold._replace(message=f"{key} on {node}: {hold.message}")
        for key in desired.held_keys(node)
        if (key in keys or key in placed) and (hold := desired.held_back(node, key))
    ]
    return min(holds, key=lambda hold: (not hold.failed, not hold.stalled, hold.message)) if holds else None


def _own_counts(
    policy: Policy, delivery: _Delivery, shards: frozenset[int], digests: dict[str, str]
) -> PolicyCounts:
    return PolicyCounts(
        policy.manifest.generation,
        digests,
        shards,
        len(delivery.in_sync),
        heapq.nsmallest(MAX_LAGGING_SHOWN, delivery.nodes_in(shards) - delivery.in_sync),
        heapq.nsmallest(MAX_REFUSALS_SHOWN, delivery.refusals.values()),
        heapq.nsmallest(MAX_REFUSALS_SHOWN, delivery.status_refusals.values()),
        heapq.nsmallest(1, delivery.holds.values()),
        heapq.nsmallest(1, delivery.stalled_holds.values()),
    )
