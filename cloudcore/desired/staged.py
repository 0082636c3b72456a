"""An object under an EdgeRollout: its version in each revision, and which revision each node has. No I/O."""

import hashlib
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from cloudcore.kube.resources import DAEMON_SETS
from proto.items import LAST_APPLIED, STATUS_OWNER, Item, canonical_json
from proto.json_struct import Json
from proto.sync.device_status import owner_of, with_owner


def content_digest(kind: str, obj: Json) -> str:
    """Covers what makes a new revision: of a DaemonSet the pod template, and of any other object all but its status.

    Rollouts store it, so its format must not change.
    """
    if kind == DAEMON_SETS.item_kind:
        template = obj["spec"]["template"]
        # Before Kubernetes 1.34, every template has an empty creationTimestamp.
        metadata = {name: value for name, value in template["metadata"].items() if value is not None}
        content = template | {"metadata": metadata}
    else:
        metadata, annotations = obj["metadata"], obj["metadata"].get("annotations") or {}
        content = {name: value for name, value in obj.items() if name not in ("apiVersion", "kind", "status")}
        content["metadata"] = [
            metadata.get("labels") or {},
            {name: value for name, value in annotations.items() if name not in (LAST_APPLIED, STATUS_OWNER)},
        ]
    return hashlib.sha256(canonical_json(content)).hexdigest()[:32]


def template_authors(kind: str, obj: Json) -> str:
    """Changes when a DaemonSet is applied with another template, even the one that it has. Empty for other kinds."""
    if kind != DAEMON_SETS.item_kind:
        return ""
    metadata = obj["metadata"]
    owned = {
        f"{entry.get('manager')}/{entry.get('operation')}": fields
        for entry in metadata.get("managedFields") or ()
        if (fields := entry.get("fieldsV1", {}).get("f:spec", {}).get("f:template"))
    }
    applied = (metadata.get("annotations") or {}).get(LAST_APPLIED)
    return hashlib.sha256(canonical_json({"owned": owned, "applied": applied})).hexdigest()[:16]


class Hold(NamedTuple):
    """Why a node does not get the version that the cluster has."""

    message: str
    failed: bool = False  # it cannot get the version that it is assigned either
    stalled: bool = False  # a revision has failed, so the hold lasts until a person acts


@dataclass(eq=False, slots=True)
class Version:
    """One content of an object. `item` is the latest that has had it, so a change of status reaches the nodes."""

    digest: str
    labels: Mapping[str, str]
    item: Item
    authors: str = ""  # its `template_authors`, which an item does not show

    @classmethod
    def of(cls, item: Item) -> "Version":
        obj = msgspec.json.decode(item.body)
        return cls(content_digest(item.key.kind, obj), obj["metadata"].get("labels") or {}, item)


@dataclass(slots=True)
class NodeRevisions:
    """Shared by the objects of one rollout."""

    owner: str  # for people, such as "EdgeRollout shop/tills"
    stable: int = 0
    given: Mapping[str, int] = field(default_factory=dict)  # of the nodes that may have another one
    moved: Set[str] = frozenset()  # those that are changing revision, and so delete what theirs lacks
    failure: str = ""  # why no wave goes on, such as "revision 4 was rolled back"

    def of(self, node: str) -> int:
        return self.given.get(node, self.stable)


@dataclass(eq=False, slots=True)
class StagedObject:
    """`versions` has None for a revision that lacks the object, and no entry for one that is not known."""

    revisions: NodeRevisions
    versions: dict[int, Version | None]
    live_digest: str = ""  # of the cluster's object; empty if there is none, or its body is not loaded
    is_deleted: bool = False  # in the cluster. `DesiredState.items` has a version in its place.

    def version_on(self, node: str) -> Version | None:
        return self.versions.get(self.revisions.of(node))

    def known_versions(self) -> list[Version]:
        """Oldest first."""
        return list(dict.fromkeys(filter(None, map(self.versions.get, sorted(self.versions)))))

    def is_kept_by(self, node: str) -> bool:
        """Whether a node with no version keeps what it has. It may have had the object before the rollout did."""
        return self.revisions.of(node) not in self.versions or node not in self.revisions.moved

    @property
    def is_settled(self) -> bool:
        """Whether every node gets what the cluster has."""
        return bool(self.versions) and all(map(self._is_live, self.versions.values()))

    def hold_on(self, node: str) -> Hold | None:
        revision, owner = self.revisions.of(node), self.revisions.owner
        if revision not in self.versions:
            return Hold(f"held until {owner} has loaded a revision with it")
        if self._is_live(self.versions[revision]):
            return None
        held, failure = f"held at revision {revision} by {owner}", self.revisions.failure
        # A node that is on its way to the stable revision may still get the cluster's version.
        if failure and not self._is_live(self.versions.get(self.revisions.stable)):
            return Hold(f"{held}, whose {failure}", stalled=True)
        return Hold(held)

    def observe(self, live: Item) -> None:
        """Takes the cluster's object."""
        self.live_digest = Version.of(live).digest if live.body else ""
        owner = owner_of(live.body)
        for version in self.known_versions() if live.body else ():
            version.item = live if version.digest == self.live_digest else with_owner(version.item, owner)

    def _is_live(self, version: Version | None) -> bool:
        if self.is_deleted or version is None:
            return self.is_deleted and version is None
        return version.digest == self.live_digest
