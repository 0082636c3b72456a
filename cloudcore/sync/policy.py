"""A SyncPolicy or ClusterSyncPolicy: what it says, and what it has selected."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cloudcore.kube.api import Json
from cloudcore.kube.events import Reference
from cloudcore.kube.resources import CLUSTER_SYNC_POLICIES, SYNC_POLICIES, Resource
from cloudcore.sync.kinds import Problem, Spelling
from cloudcore.sync.selection import Selection
from cloudcore.sync.source import is_withheld, withheld_problem
from cloudcore.sync.wanted import Claim
from proto.items import Key
from proto.selectors import Selector


class Rule(NamedTuple):
    """One entry of `spec.resources`."""

    spelling: Spelling
    selector: Selector
    names: frozenset[str] | None
    namespaces: frozenset[str] | None

    def matches(self, key: Key, labels: Mapping[str, str]) -> bool:
        return (
            (self.names is None or key.name in self.names)
            and (self.namespaces is None or key.namespace in self.namespaces)
            and self.selector.matches(labels)
        )

    def refusal(self, namespace: str, resource: Resource, system_namespace: str) -> Problem | None:
        """Why it may not act in a policy of this namespace."""
        if namespace and not resource.namespaced:
            message = f"{resource.kind} is cluster-scoped: select it with a ClusterSyncPolicy"
            return Problem("WrongScope", message)
        if self.namespaces and not resource.namespaced:
            return Problem("WrongScope", f"{resource.kind} is cluster-scoped: leave out `namespaces`")
        if is_withheld(Key(resource.item_kind, namespace, ""), system_namespace):
            return withheld_problem(system_namespace)
        return None


class Spec(NamedTuple):
    nodes: Selector
    rules: tuple[Rule, ...]
    receipts: bool


class Manifest(NamedTuple):
    """A policy as the API server has it."""

    reference: Reference
    generation: int
    spec: Spec | Problem
    status: Json


@dataclass(eq=False, slots=True)
class Policy:
    manifest: Manifest
    claim: Claim
    spec: Spec | None = None  # the last one that was valid
    rules: dict[str, list[Rule]] = field(default_factory=dict)  # those that may act, by their kind
    problems: list[Problem] = field(default_factory=list)  # of the others, and of frozen kinds
    withheld: set[Key] = field(default_factory=set)  # Secrets that match, and never sync
    selection: Selection = field(default_factory=Selection)  # of the claim's keys and nodes

    def __str__(self) -> str:
        return self.claim.owner

    @property
    def namespace(self) -> str:
        """Empty for a ClusterSyncPolicy."""
        return self.manifest.reference.namespace


def parse_manifest(obj: Json) -> Manifest:
    metadata = obj["metadata"]
    namespace = metadata.get("namespace", "")
    resource = SYNC_POLICIES if namespace else CLUSTER_SYNC_POLICIES
    spec: Spec | Problem
    try:
        spec = _parse_spec(obj["spec"])
    except ValueError as error:
        spec = Problem("InvalidSpec", str(error))
    reference = Reference(resource, namespace, metadata["name"], metadata["uid"])
    return Manifest(reference, metadata["generation"], spec, obj.get("status") or {})


def _parse_spec(spec: Json) -> Spec:
    rules = tuple(
        Rule(
            Spelling(entry["apiVersion"], entry["kind"]),
            _selector(entry.get("selector") or {}, f"spec.resources[{position}].selector"),
            frozenset(entry["names"]) if "names" in entry else None,
            frozenset(entry["namespaces"]) if "namespaces" in entry else None,
        )
        for position, entry in enumerate(spec["resources"])
    )
    return Spec(_selector(spec["nodeSelector"], "spec.nodeSelector"), rules, spec.get("receipts", True))


def _selector(spec: Json, where: str) -> Selector:
    try:
        return Selector.from_spec(spec)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from error
