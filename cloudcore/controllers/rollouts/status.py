"""An EdgeRollout's status, as the leader writes it and as the commands and the dashboard read it. No I/O."""

from enum import StrEnum

import msgspec

from cloudcore.desired.staged import content_digest, template_authors
from cloudcore.kube.resources import SECRETS
from proto.json_struct import Json, JsonStruct

CONFLICT = "Conflict"  # a condition, and the reason of the rollout that does not get the object
COLLECTING = "Collecting"
NOTHING_SELECTED = "NothingSelected"


class Phase(StrEnum):
    PROGRESSING = "Progressing"
    PAUSED = "Paused"
    COMPLETE = "Complete"
    ROLLED_BACK = "RolledBack"


class Outcome(StrEnum):
    PROGRESSING = "Progressing"
    COMPLETE = "Complete"
    ROLLED_BACK = "RolledBack"
    SUPERSEDED = "Superseded"


class NodeState(StrEnum):
    WAITING = "Waiting"  # for its wave, the window or a resume
    PULLING = "Pulling"
    UPDATING = "Updating"  # it was given the revision, and it or its pods are not ready with it
    SOAKING = "Soaking"
    HEALTHY = "Healthy"
    FAILED = "Failed"  # also after the rollback that it caused
    OFFLINE = "Offline"
    REVERTING = "Reverting"  # after a rollback, until it is back at the stable revision
    REVERTED = "Reverted"


class WaveStatus(JsonStruct, frozen=True):
    nodes: dict[str, list[str]] = msgspec.field(default_factory=dict)  # by `NodeState`


class ObjectStatus(JsonStruct, frozen=True):
    kind: str  # as in a key
    name: str
    observed: str = ""  # `observed_version` of the cluster's object; empty if it is deleted
    revisions: tuple[int, ...] = ()  # those in use that agree with the cluster on this object
    absent_in: tuple[int, ...] = ()  # those in use that lack it


class HistoryEntry(JsonStruct, frozen=True):
    revision: int
    created_at: str
    outcome: str  # an `Outcome`
    changes: tuple[str, ...] = ()  # such as "ConfigMap prices changed"
    message: str = ""
    bytes_moved: int = 0
    bytes_saved: int = 0


class Answer(JsonStruct, frozen=True, omit_defaults=False):
    text: str
    accepted: bool
    message: str


class RolloutStatus(JsonStruct, frozen=True, omit_defaults=False):
    """The CRD describes each field. `phase` is empty, and the numbers 0, until there is a first revision.

    The kstatus conditions say whether it is done. They are Reconciling from the moment that an edit is seen, while
    `objects` still describes the last revision.
    """

    observed_generation: int = 0
    phase: str = ""
    revision: int = 0
    stable_revision: int = 0
    wave: int = 0
    nodes: int = 0
    updated: int = 0
    healthy: int = 0
    failed: int = 0
    offline: int = 0
    waves: tuple[WaveStatus, ...] = ()
    node_revisions: dict[str, list[str]] = msgspec.field(default_factory=dict)
    causes: dict[str, str] = msgspec.field(default_factory=dict)
    truncated: bool = False
    objects: tuple[ObjectStatus, ...] = ()
    history: tuple[HistoryEntry, ...] = ()
    request: Answer = Answer("", False, "")
    conditions: list[Json] = msgspec.field(default_factory=list)

    def place_of(self, node: str) -> tuple[int, str] | None:
        """The node's wave, from 1, and its `NodeState`. None if it is no member, or is left out."""
        for number, wave in enumerate(self.waves, 1):
            for state, names in wave.nodes.items():
                if node in names:
                    return number, state
        return None

    def revision_of(self, node: str) -> int | None:
        """The revision that the node is given. None if that is not known."""
        listed = (int(number) for number, names in self.node_revisions.items() if node in names)
        return next(listed, None if self.truncated else self.stable_revision or None)


def read_status(rollout: Json) -> RolloutStatus:
    return msgspec.convert(rollout.get("status") or {}, RolloutStatus)


def observed_version(kind: str, obj: Json) -> str:
    """Changes with every edit that makes a revision."""
    digest = content_digest(kind, obj) + template_authors(kind, obj)
    return observed_from(kind, obj["metadata"]["resourceVersion"], digest)


def observed_from(kind: str, resource_version: str, digest: str) -> str:
    """A Secret's digest would help a reader of the status to guess its data."""
    return resource_version if kind == SECRETS.item_kind else digest
