"""How many of a policy's nodes are in sync: as one replica counts them, and summed over all replicas. No I/O."""

import heapq
from collections.abc import Hashable, Iterable, Mapping, Set
from itertools import chain

import msgspec

from kubetether.handlers import Handlers

MAX_LAGGING_SHOWN = 20
MAX_REFUSALS_SHOWN = 3


class PolicyCounts(msgspec.Struct, frozen=True):
    """What a policy's status needs to know about the nodes of some shards."""

    generation: int
    digests: dict[str, str]  # of the selection that was counted
    shards: frozenset[int]
    in_step: int
    lagging: list[str]  # the first few, as are the refusals
    refusals: list[str]
    status_refusals: list[str] = []  # why a status that a node owns does not reach the cloud
    holds: list[str] = []  # why a node is not sent the version that the cluster has
    stalled_holds: list[str] = []  # those that last until a person acts


def merge(
    own: PolicyCounts, others: Iterable[PolicyCounts], nodes_by_shard: Mapping[int, Set[str]]
) -> PolicyCounts:
    """Adds the counts that are for the same selection and for distinct shards. A node in none of them is lagging."""
    counted, shards = [own], own.shards
    for counts in others:
        same = (counts.generation, counts.digests) == (own.generation, own.digests)
        if same and shards.isdisjoint(counts.shards):
            counted.append(counts)
            shards |= counts.shards
    uncounted = (nodes for shard, nodes in nodes_by_shard.items() if shard not in shards)
    return PolicyCounts(
        own.generation,
        own.digests,
        shards,
        sum(counts.in_step for counts in counted),
        heapq.nsmallest(MAX_LAGGING_SHOWN, chain(*(counts.lagging for counts in counted), *uncounted)),
        heapq.nsmallest(MAX_REFUSALS_SHOWN, chain(*(counts.refusals for counts in counted))),
        heapq.nsmallest(MAX_REFUSALS_SHOWN, chain(*(counts.status_refusals for counts in counted))),
        heapq.nsmallest(1, chain(*(counts.holds for counts in counted))),
        heapq.nsmallest(1, chain(*(counts.stalled_holds for counts in counted))),
    )


class ReplicaCounts:
    """Every replica's counts, by the policy's UID. The leader has those of the followers too."""

    def __init__(self) -> None:
        self.own: dict[str, PolicyCounts] = {}
        self.own_changed = Handlers[str]()
        self.received = Handlers[Set[str]]()  # a follower sent its counts of these policies
        self.follower_lost = Handlers[()]()
        self._of_followers: dict[Hashable, dict[str, PolicyCounts]] = {}

    def set_own(self, uid: str, counts: PolicyCounts | None) -> None:
        before = self.own.pop(uid, None)
        if counts:
            self.own[uid] = counts
        if counts != before:
            self.own_changed.notify(uid)

    def receive(self, follower: Hashable, changes: Mapping[str, PolicyCounts | None]) -> None:
        if changes:
            known = self._of_followers.get(follower, {}) | dict(changes)
            self._of_followers[follower] = {uid: counts for uid, counts in known.items() if counts}
            self.received.notify(changes.keys())

    def forget(self, follower: Hashable) -> None:
        if self._of_followers.pop(follower, None):
            self.follower_lost.notify()

    def total(self, uid: str, nodes_by_shard: Mapping[int, Set[str]]) -> PolicyCounts:
        others = (counts[uid] for counts in self._of_followers.values() if uid in counts)
        return merge(self.own[uid], others, nodes_by_shard)
