"""Saves the count of a node that has a budget as it moves bytes, and writes its BudgetExhausted condition.

The vitals are saved before the condition that follows from them. So the next replica comes to the same condition,
even after a crash. A node without a budget causes no write.
"""

import math
import time
from functools import partial

import msgspec
from prometheus_client import Gauge

from cloudcore.controllers.annotations import annotation_warnings, warning_for
from cloudcore.controllers.budgets.budgets import NodeBudgets
from cloudcore.controllers.budgets.waits import Obstacle
from cloudcore.controllers.nodes.lease_writer import NodeLeaseWriter
from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.hub.traffic import TrafficMeter
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import set_condition, timestamp
from cloudcore.kube.events import EventRecorder, ObjectReference
from cloudcore.kube.node_budget import BUDGET_ANNOTATION, Budget, WaitReason
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import NODES
from cloudcore.kube.status import write_status
from proto.limits import KIB
from proto.sync.status_conditions import BUDGET_CONDITION

WAITING_NODES = Gauge(
    "kubetether_budget_exhausted_nodes", "Nodes whose BudgetExhausted condition is true.", ["reason"]
)

# A crash forgets at most this share of a budget, and what moved since the last check.
_UNSAVED_SHARE = 0.01
_MIN_UNSAVED_BYTES = 32 * KIB
_CHECK_GAP_SECONDS = 0.5


def _max_unsaved_bytes(budget: Budget) -> int:
    return max(int(budget.limit_bytes * _UNSAVED_SHARE), _MIN_UNSAVED_BYTES)


def _resembles_budget(annotation: str) -> bool:
    return warning_for(NODES, annotation).endswith(f"{BUDGET_ANNOTATION}?")


def _is_shown(node: Node, obstacle: Obstacle | None) -> bool:
    if obstacle is None:
        return not node.budget_wait
    return node.budget_reason == obstacle.reason and node.budget_wait.startswith(obstacle.cause)


class BudgetWriter:
    def __init__(
        self,
        api: Api,
        nodes: NodeCache,
        budgets: NodeBudgets,
        leases: NodeLeaseWriter,
        meter: TrafficMeter,
        events: EventRecorder,
    ) -> None:
        self._api = api
        self._nodes = nodes
        self._budgets = budgets
        self._leases = leases
        self._meter = meter
        self._queue = WorkQueue("node budgets", self._reconcile, workers=4, per_second=200)
        self._events = events
        for reason in WaitReason:
            WAITING_NODES.labels(reason).set_function(partial(self._count_waiting, reason))

    async def run(self) -> None:
        await self._queue.run()

    def on_node(self, _: Node | None, new: Node | None) -> None:
        if new:
            self.check(new.name)

    def check(self, name: str, *_: object) -> None:
        if not self._leases.is_restored(name):
            return
        node = self._nodes.edges[name]
        if node.budget or node.budget_wait:
            self._queue.add(name)
        # A Node has other annotations of ours, and any that a template reads.
        for warning in annotation_warnings(NODES, filter(_resembles_budget, node.annotations)):
            self._events.record(ObjectReference(NODES, "", name, node.uid), "AnnotationIgnored", warning)

    def _count_waiting(self, reason: str) -> int:
        nodes = self._nodes.edges.values()
        return sum(node.budget_reason == reason and self._leases.is_restored(node.name) for node in nodes)

    async def _reconcile(self, name: str) -> None:
        if not self._leases.is_restored(name):
            return
        node, obstacle = self._nodes.edges[name], self._budgets.obstacle(name)
        is_shown, checked_at = _is_shown(node, obstacle), time.monotonic()
        if obstacle:
            self._queue.add(name, self._budgets.seconds_to_check(name))
        if budget := node.budget:
            if not is_shown or self._leases.unsaved_bytes(name) >= _max_unsaved_bytes(budget):
                await self._leases.save(name)
            if not self._leases.is_restored(name):
                return
            self._set_alarm(name, budget, obstacle, checked_at)
        if not is_shown:
            await self._write_condition(node, obstacle)

    def _set_alarm(self, name: str, budget: Budget, obstacle: Obstacle | None, checked_at: float) -> None:
        """For when the count must be saved, or the budget is used. Either may have come about during a write."""
        left_bytes = budget.limit_bytes - self._budgets.used_bytes(name, budget)
        is_known_past = left_bytes <= 0 and obstacle == self._budgets.obstacle(name)
        unsaved_room_bytes = _max_unsaved_bytes(budget) - self._leases.unsaved_bytes(name)
        room_bytes = min(unsaved_room_bytes, math.inf if is_known_past else left_bytes)
        self._meter.set_alarm(name, room_bytes, partial(self._check_after_gap, name, checked_at))

    def _check_after_gap(self, name: str, checked_at: float) -> None:
        self._queue.add(name, checked_at + _CHECK_GAP_SECONDS - time.monotonic())

    async def _write_condition(self, node: Node, obstacle: Obstacle | None) -> None:
        reason = obstacle.reason if obstacle else "WithinBudget" if node.budget else "NoBudget"
        present = msgspec.json.decode(node.item.body).get("status", {}).get("conditions")
        message = obstacle.message if obstacle else ""
        own = [
            one | {"lastHeartbeatTime": timestamp()}
            for one in set_condition(present, BUDGET_CONDITION, bool(obstacle), reason, message)
            if one["type"] == BUDGET_CONDITION
        ]
        await write_status(
            self._api,
            NODES,
            "",
            node.name,
            {"conditions": own},
            resource_version=node.version,
            mode="strategic",
        )
