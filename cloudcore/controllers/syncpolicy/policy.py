"""A SyncPolicy or ClusterSyncPolicy: its parsed manifest, and the controller's state for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cloudcore.controllers.syncpolicy.applied import AppliedRules
from cloudcore.controllers.syncpolicy.placement import Placement
from cloudcore.controllers.syncpolicy.rules import ResourceRule, parse_rule, parse_selector
from cloudcore.controllers.syncpolicy.selection import SelectionDigests
from cloudcore.desired.kind_source import KindSource
from cloudcore.desired.kinds import KindRef, Problem
from cloudcore.desired.state import Assignment
from cloudcore.kube.events import ObjectReference
from cloudcore.kube.resources import CLUSTER_SYNC_POLICIES, SYNC_POLICIES
from cloudcore.kube.status import VersionTracker
from proto.items import Key
from proto.json_struct import Json
from proto.selectors import Selector


class PolicySpec(NamedTuple):
    nodes: Selector
    rules: tuple[ResourceRule, ...]
    receipts: bool


class PolicyManifest(NamedTuple):
    """A policy as the API server has it."""

    reference: ObjectReference
    resource_version: str
    generation: int
    spec: PolicySpec | Problem
    status: Json


@dataclass(eq=False, slots=True)
class Policy:
    manifest: PolicyManifest
    assignment: Assignment  # the selected nodes, and the objects that go to all of them
    placement: Placement
    versions: VersionTracker = field(default_factory=VersionTracker)
    spec: PolicySpec | None = None  # the last one that was valid
    applied: AppliedRules = field(default_factory=AppliedRules)
    kind_refs: frozenset[KindRef] = frozenset()  # the kinds in use, from the spec and from `applied`
    rules: dict[str, list[ResourceRule]] = field(default_factory=dict)  # the rules that resolved, by kind
    sources: dict[str, KindSource] = field(default_factory=dict)  # of those kinds
    placed_kinds: set[str] = field(default_factory=set)  # those of them that have a rule with a `nodeField`
    problems: list[Problem] = field(default_factory=list)  # of the other rules, and of frozen kinds
    # Secrets that match but never sync.
    withheld: set[Key] = field(default_factory=set)
    selection: SelectionDigests = field(
        default_factory=SelectionDigests
    )  # of the assignment's keys and nodes

    def __str__(self) -> str:
        return self.assignment.owner

    @property
    def namespace(self) -> str:
        """Empty for a ClusterSyncPolicy."""
        return self.manifest.reference.namespace

    def matches(self, key: Key, labels: Mapping[str, str]) -> bool:
        """The object must be in the policy's scope."""
        return any(rule.matches(key, labels) for rule in self.rules.get(key.kind, ()))

    def rules_for(self, key: Key) -> list[ResourceRule]:
        """Those that match the object, which must be in the policy's scope."""
        labels = source.labels_of(key) if (source := self.sources.get(key.kind)) else None
        return [] if labels is None else [rule for rule in self.rules[key.kind] if rule.matches(key, labels)]


def parse_manifest(obj: Json) -> PolicyManifest:
    metadata = obj["metadata"]
    namespace = metadata.get("namespace", "")
    resource = SYNC_POLICIES if namespace else CLUSTER_SYNC_POLICIES
    spec: PolicySpec | Problem
    try:
        spec = _parse_spec(obj["spec"])
    except ValueError as error:
        spec = Problem("InvalidSpec", str(error))
    reference = ObjectReference(resource, namespace, metadata["name"], metadata["uid"])
    return PolicyManifest(
        reference, metadata["resourceVersion"], metadata["generation"], spec, obj.get("status") or {}
    )


def _parse_spec(spec: Json) -> PolicySpec:
    rules = tuple(parse_rule(entry, f"spec.resources[{at}]") for at, entry in enumerate(spec["resources"]))
    return PolicySpec(
        parse_selector(spec["nodeSelector"], "spec.nodeSelector"), rules, spec.get("receipts", True)
    )
