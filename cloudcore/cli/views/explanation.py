"""The answer of `cloudcore why`. Its strings are values in `-o json`, so they must not change."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cloudcore.summaries.rollout import NodeRevision

KUBELET = "its kubelet"
OWN_NODE = "its own Node"
WOULD_ASSIGN = "it would put it there"
BY_RECEIPT = "by its receipt"


class NearMiss(NamedTuple):
    source: str
    cause: str


@dataclass
class Explanation:
    reasons: list[str] = field(default_factory=list)  # what assigns the object to the node
    obstacles: list[str] = field(default_factory=list)  # why nothing can assign it
    near_misses: list[NearMiss] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # what the caller may not read
    frozen: list[str] = field(default_factory=list)  # why the node gets no update of it
    warnings: list[str] = field(default_factory=list)  # why it may not work although the node has it
    current: bool | None = None  # whether the node's disk has the present version; None if not known
    delivery: str = ""
    rollout: NodeRevision | None = None  # if one stages the object
    held_change: str = "change"  # what `rollout` holds, if anything: a change, a creation or a deletion
