"""What an EdgeRollout's status says of one node, and of one object on it. No I/O."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from cloudcore.controllers.rollouts.spec import Manifest, RolloutSpec, parse_manifest, title_of
from cloudcore.controllers.rollouts.status import (
    NodeState,
    ObjectStatus,
    Phase,
    RolloutStatus,
    observed_version,
    read_status,
)
from cloudcore.kube.conditions import Readiness, read_readiness
from proto.items import Key, split_kind
from proto.json_struct import Json, JsonStruct

# As `StagedObject.hold_on` words it, in a policy's message.
_HOLD = re.compile(r"[^; ][^;]*: held [^;]*EdgeRollout (?P<namespace>[-a-z0-9]+)/(?P<name>[-.a-z0-9]+)[^;]*")


class NodeRevision(JsonStruct, frozen=True, omit_defaults=False):
    """A node's part in one rollout. It is in the output of `why -o json` and `describe -o json`."""

    namespace: str
    name: str
    phase: str
    revision: int | None  # that the node is given; None if that is not known
    wave: int | None  # None, as is `state`, if the status does not list the node
    state: str | None
    cause: str  # why the node has failed, or what it waits for
    held: tuple[str, ...]  # the objects in which that revision differs from the cluster
    hold: str  # such as "held at revision 3 until wave 2"; empty if nothing is held

    def as_text(self) -> str:
        given = f"revision {self.revision}" if self.revision else "an unknown revision"
        place = f", wave {self.wave}, {self.state}" if self.wave else ""
        return f"{given} of {title_of((self.namespace, self.name))}{place}{self.cause and ': '}{self.cause}"


class Rollout(NamedTuple):
    manifest: Manifest
    status: RolloutStatus

    @classmethod
    def parse(cls, obj: Json) -> "Rollout":
        """A malformed status counts as none, so that one namespace cannot break a command for the whole fleet."""
        try:
            status = read_status(obj)
        except msgspec.ValidationError:
            status = RolloutStatus()
        is_valid = all(number.isdecimal() and len(number) < 10 for number in status.node_revisions)
        return cls(parse_manifest(obj), status if is_valid else RolloutStatus())

    @property
    def title(self) -> str:
        return title_of(self.manifest.name)

    @property
    def readiness(self) -> Readiness | None:
        return read_readiness(self.manifest.status)

    @property
    def has_seen_manifest(self) -> bool:
        """Whether the status follows the latest spec and the latest request."""
        is_answered = self.manifest.request in ("", self.status.request.text)
        return is_answered and self.status.observed_generation == self.manifest.generation

    @property
    def has_failed_revision(self) -> bool:
        """As opposed to being stalled by a fault of its own."""
        return self.readiness is not None and self.readiness.reason in (Phase.ROLLED_BACK, NodeState.FAILED)

    def is_absent_on(self, node: str, key: Key) -> bool:
        """Whether the node's revision is known to lack the object."""
        entry = self.entry_of(key)
        return entry is not None and self.status.revision_of(node) in entry.absent_in

    def entry_of(self, key: Key) -> ObjectStatus | None:
        return next(
            (one for one in self.status.objects if (one.kind, one.name) == (key.kind, key.name)), None
        )

    def members(self) -> list[str]:
        return [name for wave in self.status.waves for names in wave.nodes.values() for name in names]

    def may_have_member(self, node: str) -> bool:
        return self.status.truncated or self.status.place_of(node) is not None

    def held_nodes(self) -> set[str]:
        """The members whose revision differs from the cluster's objects."""
        given = {name: int(number) for number, names in self.status.node_revisions.items() for name in names}
        revisions = {*given.values(), self.status.stable_revision}
        held = {revision for revision in revisions if self._differing(revision)}
        return {name for name in self.members() if given.get(name, self.status.stable_revision) in held}

    def on_node(self, node: str) -> NodeRevision:
        revision = self.status.revision_of(node)
        held = [_title(one.kind, one.name) for one in self._differing(revision)] if revision else []
        return self._on_node(node, held, self._hold(node))

    def object_on_node(self, node: str, key: Key, obj: Json | None) -> NodeRevision:
        """As `on_node`, for one object alone. `obj` is the cluster's, and None if it is deleted."""
        entry, revision, held = (
            self.entry_of(key),
            self.status.revision_of(node),
            [_title(key.kind, key.name)],
        )
        if entry is None or entry.observed != (observed_version(key.kind, obj) if obj else ""):
            at = f" at revision {revision}" if revision else ""
            return self._on_node(node, held, f"held{at} until the latest change is in a revision")
        return self._on_node(
            node, held if revision and revision not in entry.revisions else [], self._hold(node)
        )

    def _on_node(self, node: str, held: list[str], hold: str) -> NodeRevision:
        status = self.status
        wave, state = status.place_of(node) or (None, None)
        return NodeRevision(
            *self.manifest.name,
            status.phase,
            status.revision_of(node),
            wave,
            state,
            status.causes.get(node, ""),
            tuple(held),
            hold if held else "",
        )

    def _differing(self, revision: int) -> list[ObjectStatus]:
        return [one for one in self.status.objects if revision not in one.revisions]

    def _hold(self, node: str) -> str:
        status, revision = self.status, self.status.revision_of(node)
        wave, state = status.place_of(node) or (0, "")
        held, spec = f"held at revision {revision}", self.manifest.spec
        if status.phase == Phase.ROLLED_BACK:
            cause = next((one.message for one in status.history if one.revision == status.revision), "")
            return f"{held}, because revision {status.revision} was rolled back{cause and ': '}{cause}"
        if state == NodeState.OFFLINE and (wave <= status.wave or status.phase == Phase.COMPLETE):
            held += " until the node is back online"
        elif not wave:
            held += " until the node is in an open wave"
        elif wave > status.wave:
            held += f" until wave {wave}"
        elif state == NodeState.PULLING:
            held += " until the node has pulled the new images"
        elif state == NodeState.WAITING and isinstance(spec, RolloutSpec) and spec.window:
            held += f" until the window {spec.window.text} opens"
        return f"{held}; the rollout is paused" if status.phase == Phase.PAUSED else held


def owner_of(key: Key, obj: Json | None, rollouts: Iterable[Rollout]) -> Rollout | None:
    """The one of these rollouts, all of the object's namespace, that stages the object or is about to."""
    oldest_first = sorted(rollouts, key=lambda one: (one.manifest.created_at, one.manifest.name))
    if owner := next((one for one in oldest_first if one.entry_of(key)), None):
        return owner
    labels = (obj["metadata"].get("labels") if obj else None) or {}
    selecting = (
        one
        for one in oldest_first
        for rule in one.manifest.rules
        if obj and str(rule.kind_ref) == key.kind and rule.matches(key, labels)
    )
    return next(selecting, None)


def find_hold(policy_message: str) -> re.Match[str] | None:
    """The clause that says which rollout holds one of a policy's objects."""
    return _HOLD.search(policy_message)


def _title(kind: str, name: str) -> str:
    return f"{split_kind(kind)[1]} {name}"
