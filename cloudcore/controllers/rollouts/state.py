"""What the leader has decided for one rollout: its revisions, and the revision of each node. No I/O.

It is stored, and every replica delivers from the stored copy. So fields may only be added, each with a default.
"""

import hashlib
from enum import StrEnum

import msgspec

from cloudcore.controllers.rollouts.status import Answer, Outcome
from proto.json_struct import Json

MAX_CAUSES = 100
_SHORT_CAUSE_CHARS = 60


class Step(StrEnum):
    WAITING = "Waiting"
    PULLING = "Pulling"
    UPDATING = "Updating"  # until it has soaked
    HEALTHY = "Healthy"
    REVERTING = "Reverting"


class Revision(msgspec.Struct, omit_defaults=True):
    number: int
    created_at: str
    outcome: Outcome
    snapshot: str  # the id of its objects
    pod_hashes: dict[str, str] = {}  # by DaemonSet: the controller-revision-hash of the pods of its template
    changes: tuple[str, ...] = ()
    message: str = ""
    moved_bytes: int = 0  # these two are the totals of the pulls that succeeded
    saved_bytes: int = 0


class Pull(msgspec.Struct, frozen=True, array_like=True):
    images: tuple[str, ...]
    secrets: tuple[str, ...]
    round: int  # a new one makes a node that has failed try again


class NodeRecord(msgspec.Struct, omit_defaults=True):
    """A node without a record has the stable revision, and nothing left to do."""

    given: int  # the revision that it is sent
    goal: int = 0  # the one that it is moving to, if any
    step: Step = Step.WAITING
    earlier: tuple[int, ...] = ()  # those that it was given since it was last healthy, and its pods may have
    pull: Pull | None = None
    old_pods: frozenset[str] | None = None  # the pods that it had when `given` reached its disk
    restarted_pods: frozenset[str] = frozenset()  # those of them whose containers have started since
    awaited: frozenset[str] = frozenset()  # the controllers whose pods were deleted there, as Kind/name

    def give(self, revision: int, step: Step) -> None:
        if revision != self.given:
            self.earlier = tuple(dict.fromkeys((*self.earlier, self.given)))
        self.given, self.goal, self.step, self.pull, self.old_pods = revision, revision, step, None, None
        self.restarted_pods = frozenset()


class RolloutState(msgspec.Struct, omit_defaults=True):
    uid: str  # of the EdgeRollout
    created_at: str
    rules: list[Json]  # as in spec.resources, with the exact kinds. The revisions have what these select.
    revisions: list[Revision]  # oldest first
    revision: int  # the one that the phase is about
    stable: int
    wave: int = 0  # the last that is open
    waves: dict[str, int] = {}  # of the nodes that a wave has taken for good
    nodes: dict[str, NodeRecord] = {}
    failures: dict[str, str] = {}  # the cause, by node
    halted: bool = False  # by failures, until a resume
    pull_round: int = 0
    # After a rollback, by DaemonSet: its digest and authors as cloudcore left it. Any other is the user's doing.
    restored: dict[str, str] = {}
    is_restoring: bool = False  # templates may have been restored that `restored` lacks
    answer: Answer = Answer("", False, "")

    def find(self, number: int) -> Revision | None:
        return next((one for one in self.revisions if one.number == number), None)

    def get(self, number: int) -> Revision:
        """The revision must be in use, or be `revision`."""
        return next(one for one in self.revisions if one.number == number)

    @property
    def current(self) -> Revision:
        return self.get(self.revision)

    @property
    def in_progress(self) -> bool:
        return self.current.outcome is Outcome.PROGRESSING

    @property
    def rules_hash(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.rules, order="deterministic")).hexdigest()[:12]

    @property
    def failure(self) -> str:
        """Empty unless the cluster's objects reach no further node until a person acts."""
        if self.current.outcome is Outcome.ROLLED_BACK:
            return f"revision {self.revision} was rolled back"
        return f"revision {self.revision} is paused by failures" if self.halted else ""

    def given_to(self, node: str) -> int:
        return record.given if (record := self.nodes.get(node)) else self.stable

    def fail(self, node: str, cause: str) -> None:
        """A cause has text from the device, so only the first few are kept in full."""
        self.failures[node] = cause if len(self.failures) < MAX_CAUSES else cause[:_SHORT_CAUSE_CHARS]

    def in_use(self) -> set[int]:
        """The revisions that some node is sent, or is about to be."""
        numbers = {self.stable, *(record.given for record in self.nodes.values())}
        return numbers | {self.revision} if self.in_progress else numbers

    def may_run(self, node: str, daemon_set: str, pod_hash: str) -> bool:
        """Whether the node has been given the template that a pod was made from, and it was not taken back."""
        record = self.nodes.get(node)
        numbers = [self.stable]
        if record and record.step is not Step.REVERTING:
            numbers += [record.given, *record.earlier]
        given = (
            one for one in self.revisions if one.number in numbers and one.outcome is not Outcome.ROLLED_BACK
        )
        return any(one.pod_hashes.get(daemon_set) == pod_hash for one in given)

    def revision_of_pod(self, daemon_set: str, pod_hash: str) -> Revision | None:
        return next((one for one in self.revisions if one.pod_hashes.get(daemon_set) == pod_hash), None)
