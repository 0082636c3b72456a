"""The interface between the job engine and one kind of job. The package's docstring lists the other steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple

import msgspec

from cloudcore.controllers.jobs.dispatch import WorkItem, item_key
from cloudcore.controllers.jobs.options import JobOptions, is_continuous
from cloudcore.controllers.jobs.state import JobNode, JobState, NodePhase, P, S
from cloudcore.controllers.jobs.state_secret import without_progress
from cloudcore.kube.events import ObjectReference
from cloudcore.kube.resources import Resource
from proto.json_struct import Json
from proto.messages import Report


class Job(NamedTuple):
    """A job object, as the engine's informer caches it."""

    reference: ObjectReference
    annotations: dict[str, str]
    spec: Json
    ended: bool  # according to its status
    started: bool  # cloudcore has written its status
    deleting: bool
    generation: int
    digest: str  # of the spec
    status: Json  # without the nodes' results
    version: str  # the resourceVersion

    def has_same_request(self, other: "Job") -> bool:
        """Whether the spec and the annotations are the same."""
        same_spec = (self.generation, self.digest) == (other.generation, other.digest)
        return same_spec and self.annotations == other.annotations


class JobWork(NamedTuple):
    """What a node is sent, as the kind and the spec of a work item."""

    running: tuple[str, msgspec.Struct]  # while the node runs the job
    after_success: tuple[str, msgspec.Struct] | None = None  # from then on, in a continuous job
    failure: str = ""  # if set, each node that is dispatched now fails with this reason


class JobKind(ABC, Generic[S, P]):
    """`S` is the kind's parsed spec, and `P` is one node's progress. Both are saved, so msgspec must encode them.

    A subclass sets the first three attributes and implements the abstract methods. The rest is optional.
    """

    resource: Resource  # cluster-scoped, with a status subresource
    state_type: type[JobState[S, P]]  # `JobState[YourSpec, YourProgress]`
    work_kinds: frozenset[str]  # the kinds of its work items
    # True if the work is not safe to repeat; see `run_once`. Such a job is never continuous, and if its saved
    # state is lost it fails instead of starting again.
    once: bool = False
    needs_budget: bool = False  # its work moves bulk data, so it waits for a node's budget

    @abstractmethod
    def read(self, job: Job) -> tuple[JobOptions, S]:
        """Parses the job's spec; `read_options` parses the shared fields. Raises InvalidJob."""

    @abstractmethod
    async def work(self, spec: S) -> JobWork:
        """Builds the work. It is called again for each dispatch, so it may read Secrets that change."""

    @abstractmethod
    def apply_report(self, spec: S, node: JobNode[P], report: Report, now: float) -> None:
        """Gives `node.progress` a new value, without changing the old, and calls `node.end` when the node has finished.

        The report is about the node's current round. It may be a repeat, or malformed. Earlier reports may
        have been skipped, so one that has progress must have all of it.
        """

    @abstractmethod
    def status(self, state: JobState[S, P], blocked_by: str) -> Json:
        """The job's status, as a merge patch with at least `phase`. The engine adds the conditions.

        `blocked_by` says why no node may start now, or is empty.
        """

    @abstractmethod
    def invalid_status(self, cause: str) -> Json:
        """The status of a job that cannot start."""

    @abstractmethod
    def outcome(self, status: Json, /) -> bool | None:
        """Whether the job succeeded, read from one of those statuses. None until it has ended."""

    def is_continuous(self, job: Job) -> bool:
        return not self.once and is_continuous(job.annotations)

    def work_items(self, job: Job, state: JobState[S, P], work: JobWork) -> list[WorkItem]:
        """The items that the nodes should hold now. By default, the nodes of one round share an item."""
        by_phase = {NodePhase.RUNNING: work.running}
        if work.after_success and is_continuous(job.annotations):
            by_phase[NodePhase.SUCCEEDED] = work.after_success
        groups: dict[tuple[NodePhase, int], set[str]] = {}
        for name, node in state.nodes.items():
            if node.phase in by_phase:
                groups.setdefault((node.phase, node.round), set()).add(name)
        return [
            WorkItem(item_key(by_phase[phase][0], job.reference.uid, number), by_phase[phase][1], names)
            for (phase, number), names in groups.items()
        ]

    def public_reason(self, spec: S, node: JobNode[P]) -> str:
        """Why the node failed, for Events and the node's Lease, which more people may read than the job."""
        return node.reason

    def smaller_states(self, state: JobState[S, P]) -> Iterator[JobState[S, P]]:
        """Ever smaller forms of a state that is too large to save."""
        return without_progress(state)

    async def publish(self, job: Job, state: JobState[S, P]) -> bool:
        """Starts to update any other objects that show the job, such as Tasks. Returns whether they are current."""
        return True

    async def abandon(self, job: Job) -> None:
        """Marks those objects as failed, because the job's saved state is lost."""
        return

    def forget(self, uid: str) -> None:
        """Frees what is kept in memory for a job that has ended or was deleted."""
        return
