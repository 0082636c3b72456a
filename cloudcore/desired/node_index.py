"""The assignments of each node, by kind.

The index covers only some shards. Questions about any other node get the same answers, more slowly.
"""

from collections.abc import Iterable

from cloudcore.desired.assignment import Assignment
from proto.names import shard_of_name

ByKind = dict[str, dict[Assignment, None]]  # one node's assignments, under each kind that they have keys of


class NodeIndex:
    def __init__(self, shards: frozenset[int]) -> None:
        self.by_node: dict[str, ByKind] = {}
        self.with_keys: dict[Assignment, None] = {}  # all that have a key, whatever their nodes
        self._shards = shards

    def set_shards(self, shards: frozenset[int]) -> None:
        gained, self._shards = shards - self._shards, shards
        self.by_node = {node: kinds for node, kinds in self.by_node.items() if self.covers(node)}
        for assignment in self.with_keys if gained else ():
            for node in assignment.nodes:
                if shard_of_name(node) in gained:
                    self.add(assignment, (node,), assignment.by_kind)

    def covers(self, node: str) -> bool:
        return shard_of_name(node) in self._shards

    def assignments_on(self, node: str) -> ByKind:
        if node in self.by_node:
            return self.by_node[node]
        if self.covers(node):
            return {}
        found: ByKind = {}
        for assignment in self.with_keys:
            if node in assignment.nodes:
                for kind in assignment.by_kind:
                    found.setdefault(kind, {})[assignment] = None
        return found

    def add(self, assignment: Assignment, nodes: Iterable[str], kinds: Iterable[str]) -> None:
        for node in filter(self.covers, nodes):
            by_kind = self.by_node.setdefault(node, {})
            for kind in kinds:
                by_kind.setdefault(kind, {})[assignment] = None

    def remove(self, assignment: Assignment, nodes: Iterable[str], kinds: Iterable[str]) -> None:
        for node in filter(self.covers, nodes):
            by_kind = self.by_node[node]
            for kind in kinds:
                del by_kind[kind][assignment]
                if not by_kind[kind]:
                    del by_kind[kind]
            if not by_kind:
                del self.by_node[node]
