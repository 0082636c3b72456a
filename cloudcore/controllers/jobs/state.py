"""The state of a running job.

It is stored, so a field is only ever added, with a default. A field that was renamed keeps its stored `name`.
"""

from collections import Counter
from enum import StrEnum
from typing import Generic, TypeVar

import msgspec

from cloudcore.controllers.jobs.options import JobOptions

S = TypeVar("S")  # a job kind's parsed spec
P = TypeVar("P")  # a job kind's record of one node's progress


class NodePhase(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"  # it had work left when too many others had failed


class JobNode(msgspec.Struct, Generic[P], omit_defaults=True):
    """One node of a job. Depending on the phase, `since` is when it was found offline, dispatched, or ended."""

    phase: NodePhase = NodePhase.WAITING
    since: float | None = None
    round: int = 0  # goes up with each dispatch, and is part of the name of its work item
    reason: str = ""
    timed_out: bool = False
    progress: P | None = None
    store: str = ""  # for work that runs once: the store that it was first sent to
    stage: int = 0  # of its latest dispatch
    # The totals of the images in `progress`, which a state that is too large drops.
    moved_bytes: int = 0
    saved_bytes: int = 0
    # Set while it waits for its budget: how much of its timeout had passed. `reason` then has the cause.
    spent_seconds: float | None = None

    @property
    def waits_for_budget(self) -> bool:
        return self.spent_seconds is not None

    @property
    def ended(self) -> bool:
        return self.phase in (NodePhase.SUCCEEDED, NodePhase.FAILED, NodePhase.STOPPED)

    def end(self, now: float, failure: str | None, *, timed_out: bool = False) -> None:
        """The node has succeeded if `failure` is None."""
        self.phase = NodePhase.SUCCEEDED if failure is None else NodePhase.FAILED
        self.since, self.reason, self.timed_out = now, failure or "", timed_out
        self.spent_seconds = None

    def wait_again(self) -> None:
        self.phase, self.since, self.reason, self.timed_out, self.progress = (
            NodePhase.WAITING,
            None,
            "",
            False,
            None,
        )
        self.moved_bytes, self.saved_bytes, self.spent_seconds = 0, 0, None


class JobState(msgspec.Struct, Generic[S, P]):
    options: JobOptions = msgspec.field(name="terms")
    spec: S
    started_at: float
    nodes: dict[str, JobNode[P]] = msgspec.field(default_factory=dict, name="slots")
    first_round: int = 0  # for a node that joins a continuous job; at least that of any node that has left
    stage: int = 0
    paused_at: float | None = None  # by the job's annotation
    # `cloudcore pause` was in effect, and the deadlines have not restarted yet.
    delivery_paused: bool = msgspec.field(default=False, name="stalled")
    clock_ahead_seconds: float = 0.0  # how far the clock of these times was ahead of the API server's

    @property
    def counts(self) -> Counter[NodePhase]:
        return Counter(slot.phase for slot in self.nodes.values())

    @property
    def has_later_stage(self) -> bool:
        return self.stage + 1 < self.options.stages

    @property
    def stage_ended(self) -> bool:
        return bool(self.nodes) and all(slot.ended for slot in self.nodes.values())

    @property
    def ended(self) -> bool:
        return self.stage_ended and not (self.has_later_stage and self.counts[NodePhase.SUCCEEDED])

    @property
    def within_tolerance(self) -> bool:
        """Whether the failures so far are within the tolerance."""
        return self.options.tolerates(self.counts[NodePhase.FAILED], len(self.nodes))
