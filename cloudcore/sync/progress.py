"""How far each policy's nodes have got, and the status that says so.

The listeners run on the delivery path, and note only a node's name. Once a second the noted nodes are judged
from their pending keys, so the cost follows what is outstanding, and nothing is kept for a node in step.
"""

import asyncio
import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from cloudcore.kube.api import Api, ApiError, Json
from cloudcore.kube.conditions import set_condition
from cloudcore.kube.events import Events
from cloudcore.kube.queue import WorkQueue
from cloudcore.nodes.fleet import Fleet
from cloudcore.sync.bookkeeper import BEHIND_SECONDS
from cloudcore.sync.kinds import LOADING, Problem
from cloudcore.sync.policy import Policy
from cloudcore.sync.selection import NODES_PART
from cloudcore.sync.source import withheld_problem
from cloudcore.sync.wanted import Wanted
from cloudcore.sync.writer import object_missing
from proto.cloud_sync import CloudSync
from proto.items import Key

NODES_LAGGING = "NodesLagging"
OBJECT_REFUSED = "ObjectRefused"

_MAX_LAGGING_SHOWN = 20
_MAX_REFUSALS_SHOWN = 3
_WRITES_PER_SECOND = 50


@dataclass(slots=True)
class _Tally:
    lagging: set[str] = field(default_factory=set)
    left: set[Key] = field(default_factory=set)  # no longer selected, since the last round
    removals: dict[str, set[Key]] = field(default_factory=dict)  # those still to be taken off each node
    refusals: dict[str, str] = field(default_factory=dict)  # one for each node that has any
    status: Json = field(default_factory=dict)


class Share(NamedTuple):
    """The judgement of some nodes, all that a status needs of them. Shares of equal digests can be added up."""

    digests: dict[str, str]  # of the selection that they were judged against
    in_step: int
    lagging: list[str]  # the first few, as are the refusals
    refusals: list[str]


class Progress:
    def __init__(self, api: Api, fleet: Fleet, wanted: Wanted, events: Events, system_namespace: str) -> None:
        self._api = api
        self._fleet = fleet
        self._events = events
        self._withheld = withheld_problem(system_namespace)
        self._tallies: dict[Policy, _Tally] = {}
        self._by_node: dict[str, set[Policy]] = {}
        self._noted_nodes: set[str] = set()
        self._noted_policies: set[Policy] = set()
        self._rounds: WorkQueue[None] = WorkQueue("policy progress", self._round)
        self._writes = WorkQueue("policy status", self._write, workers=2, per_second=_WRITES_PER_SECOND)
        wanted.on_key.append(self._note_node)
        fleet.on_held.append(self._note_node)
        fleet.on_device.append(self._note_node)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for queue in (self._rounds, self._writes):
                tasks.create_task(queue.run(), name=queue.name)

    def policy_changed(self, policy: Policy) -> None:
        if policy not in self._tallies:
            self._tallies[policy] = _Tally()
        self._noted_policies.add(policy)
        self._rounds.add(None, BEHIND_SECONDS)

    def policy_gone(self, policy: Policy) -> None:
        for node in policy.claim.nodes:
            self.node_left(policy, node)
        self._noted_policies.discard(policy)
        del self._tallies[policy]

    def keys_left(self, policy: Policy, keys: Iterable[Key]) -> None:
        self.policy_changed(policy)
        self._tallies[policy].left.update(keys)

    def nodes_selected(self, policy: Policy, nodes: Iterable[str]) -> None:
        self.policy_changed(policy)
        for node in nodes:
            self._by_node.setdefault(node, set()).add(policy)
            self._noted_nodes.add(node)

    def node_left(self, policy: Policy, node: str) -> None:
        self.policy_changed(policy)
        self._forget(self._tallies[policy], node)
        self._by_node[node].remove(policy)
        if not self._by_node[node]:
            del self._by_node[node]

    def _note_node(self, node: str, _keys: object = None) -> None:
        if node not in self._noted_nodes and node in self._by_node:
            self._noted_nodes.add(node)
            self._rounds.add(None, BEHIND_SECONDS)

    async def _round(self, _: None) -> None:
        """Never yields, so a status describes one moment, and the generation that was in force at it."""
        nodes, self._noted_nodes = self._noted_nodes, set()
        policies, self._noted_policies = self._noted_policies, set()
        for node in nodes & self._by_node.keys():
            sync = self._fleet.sync_of(node)
            pending = set(sync.pending()) if sync else set()
            for policy in self._by_node[node]:
                self._judge(policy, node, sync, pending)
                policies.add(policy)
        for policy in policies:
            tally = self._tallies[policy]
            tally.left.clear()
            tally.status = _status(policy, _share(policy, tally), tally.status, self._withheld)
            if tally.status != policy.manifest.status:
                self._writes.add(policy)
            if policy.withheld:
                self._events.record(policy.manifest.reference, *self._withheld)

    def _judge(self, policy: Policy, node: str, sync: CloudSync | None, pending: set[Key]) -> None:
        tally, keys = self._tallies[policy], policy.claim.keys
        removals = (pending & tally.left) | (pending & tally.removals.get(node, set()))
        self._forget(tally, node)
        if removals:
            tally.removals[node] = removals
        if sync is None or removals or not pending.isdisjoint(keys) or not all(map(sync.knows, policy.rules)):
            tally.lagging.add(node)
        if sync and (refused := min((key for key in sync.refused if key in keys), default=None)):
            tally.refusals[node] = f"{refused} cannot go to {node}: {sync.refused[refused]}"

    @staticmethod
    def _forget(tally: _Tally, node: str) -> None:
        tally.lagging.discard(node)
        tally.removals.pop(node, None)
        tally.refusals.pop(node, None)

    async def _write(self, policy: Policy) -> None:
        tally = self._tallies.get(policy)
        if tally is None or tally.status == policy.manifest.status:
            return
        resource, namespace, name, uid = policy.manifest.reference
        # The test keeps this status off a policy that has taken the name since.
        patch: list[Json] = [
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "add", "path": "/status", "value": tally.status},
        ]
        try:
            await self._api.patch(resource.path(namespace, name, "status"), patch, "json")
        except ApiError as error:
            if not object_missing(error):
                raise


def _share(policy: Policy, tally: _Tally) -> Share:
    return Share(
        {part: policy.selection.digest(part) for part in (NODES_PART, *policy.rules)},
        len(policy.claim.nodes) - len(tally.lagging),
        heapq.nsmallest(_MAX_LAGGING_SHOWN, tally.lagging),
        heapq.nsmallest(_MAX_REFUSALS_SHOWN, tally.refusals.values()),
    )


def _status(policy: Policy, share: Share, last: Json, withheld: Problem) -> Json:
    manifest, nodes = policy.manifest, len(policy.claim.nodes)
    count = f"{share.in_step} of {nodes} nodes are in step"
    problems = _problems(policy, share) or ([Problem(NODES_LAGGING, count)] if share.in_step < nodes else [])
    reason = problems[0].reason if problems else "InSync"
    messages = [problem.message for problem in problems] or [count]
    if policy.withheld:
        messages.append(withheld.message)
    conditions = set_condition(
        (last or manifest.status).get("conditions"),
        "Synced",
        not problems,
        reason,
        "; ".join(messages),
        generation=manifest.generation,
    )
    return {
        "observedGeneration": manifest.generation,
        "digests": share.digests,
        "objects": len(policy.claim.keys),
        "nodes": nodes,
        "nodesInSync": share.in_step,
        "laggingNodes": share.lagging,
        "conditions": conditions,
    }


def _problems(policy: Policy, share: Share) -> list[Problem]:
    """Those that a person must mend come first."""
    invalid = [policy.manifest.spec] if isinstance(policy.manifest.spec, Problem) else []
    problems = [*invalid, *policy.problems, *(Problem(OBJECT_REFUSED, cause) for cause in share.refusals)]
    return sorted(problems, key=lambda problem: problem.reason == LOADING)
