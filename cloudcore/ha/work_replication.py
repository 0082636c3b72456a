"""Copies the work that the leader's controllers plan into each replica's desired state. No I/O.

The controllers write to a `DesiredState` of their own, and only work that is already saved in the cluster. The
leader serves its own nodes from a copy too, so a follower that becomes leader needs no special case.
"""

from collections import Counter
from collections.abc import Iterable

from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.ha.messages import WORK_KINDS, Placement, WorkUpdate
from proto.items import Item, Key
from proto.work.items import work_info


class WorkPublisher:
    """The planned work as a snapshot and as changes. They hold only items that are assigned to some node."""

    def __init__(self, planned_work: DesiredState) -> None:
        self._planned_work = planned_work
        self._frozen = planned_work.frozen
        self._items: dict[Key, Item] = {}
        self._nodes: dict[str, list[Placement]] = {}
        self._node_counts: Counter[Key] = Counter()
        self._dirty_nodes: set[str] = set()

    def snapshot(self) -> WorkUpdate:
        """The planned work as of the last call of `changes`."""
        return WorkUpdate(
            self._frozen, snapshot=True, items=list(self._items.values()), nodes=dict(self._nodes)
        )

    def changes(self) -> WorkUpdate | None:
        work, touched = WorkUpdate(self._planned_work.frozen), set[Key]()
        for node in self._dirty_nodes:
            before, placements = self._nodes.pop(node, []), self._placements(node)
            if placements:
                self._nodes[node] = placements
            if placements != before:
                work.nodes[node] = placements
            self._node_counts.subtract(one.key for one in before)
            self._node_counts.update(one.key for one in placements)
            touched.update(one.key for one in (*before, *placements))
        self._dirty_nodes.clear()
        for key in touched:
            if not self._node_counts[key]:
                del self._node_counts[key], self._items[key]
                work.gone.append(key)
            elif (item := self._planned_work.items[key]) is not self._items.get(key):
                self._items[key] = item
                work.items.append(item)
        changed, self._frozen = work != WorkUpdate(self._frozen), work.frozen
        return work if changed else None

    def mark(self, nodes: Iterable[str]) -> None:
        self._dirty_nodes.update(nodes)

    def _placements(self, node: str) -> list[Placement]:
        planned_work = self._planned_work
        return [
            Placement(key, assignments[0].owner, tuple(planned_work.prerequisites(node, key)))
            for key in sorted(
                key for kind in planned_work.kinds_of(node) for key in planned_work.keys_of(node, kind)
            )
            if (assignments := planned_work.assignments_of(node, key))
        ]


class WorkSubscriber:
    """One replica's copy. It changes only what differs, so a new leader's snapshot interrupts no work."""

    def __init__(self, desired: DesiredState) -> None:
        self._desired = desired
        self._keys: set[Key] = set()
        self._assignments: dict[str, dict[Placement, Assignment]] = {}

    def apply(self, work: WorkUpdate) -> None:
        desired, nodes, gone = self._desired, work.nodes, set(work.gone)
        if work.snapshot:
            nodes = {node: [] for node in self._assignments} | nodes
            gone = self._keys - {item.key for item in work.items}
        for item in work.items:
            if item.key.kind in WORK_KINDS:
                desired.register_kind(work_info(item.key.kind))
                desired.put(item)
                self._keys.add(item.key)
        for node, placements in nodes.items():
            self._place(node, placements)
        for key in gone & self._keys:
            desired.drop(key)
        self._keys -= gone

    def _place(self, node: str, placements: list[Placement]) -> None:
        before, assignments = self._assignments.pop(node, {}), {}
        for one in placements:
            if one.key in self._keys:
                assignment = before.pop(one, None) or Assignment(
                    one.owner, last=one.key if one.needs else None
                )
                self._desired.assign(assignment, {node}, {one.key, *one.needs})
                assignments[one] = assignment
        for assignment in before.values():
            self._desired.release(assignment)
        if assignments:
            self._assignments[node] = assignments
