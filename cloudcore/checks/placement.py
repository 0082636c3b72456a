"""Whether Kubernetes' DaemonSet controller gives a Node a pod. No I/O."""

from typing import NamedTuple

from cloudcore.checks.nodes import NodeFacts, Taint
from cloudcore.controllers.pods.eviction import NOT_READY, UNREACHABLE
from proto.json_struct import Json
from proto.selectors import Requirement

REQUIRED_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"

# The controller adds a toleration for each of these to every pod that it makes.
_ALWAYS_TOLERATED = {
    (NOT_READY, "NoExecute"),
    (UNREACHABLE, "NoExecute"),
    ("node.kubernetes.io/disk-pressure", "NoSchedule"),
    ("node.kubernetes.io/memory-pressure", "NoSchedule"),
    ("node.kubernetes.io/pid-pressure", "NoSchedule"),
    ("node.kubernetes.io/unschedulable", "NoSchedule"),
}
_TOLERATED_ON_HOST_NETWORK = ("node.kubernetes.io/network-unavailable", "NoSchedule")


class _Term(NamedTuple):
    on_labels: list[Requirement]
    on_fields: list[Requirement]

    def matches(self, node: NodeFacts) -> bool:
        """An empty term matches no Node."""
        return (
            bool(self.on_labels or self.on_fields)
            and all(requirement.matches(node.labels) for requirement in self.on_labels)
            and all(requirement.matches({"metadata.name": node.name}) for requirement in self.on_fields)
        )


class Placement:
    """The rules of one pod template."""

    def __init__(self, pod_spec: Json) -> None:
        self._tolerations: list[Json] = pod_spec.get("tolerations") or []
        self._node_name: str = pod_spec.get("nodeName", "")
        self._node_selector: dict[str, str] = pod_spec.get("nodeSelector") or {}
        self._host_network = bool(pod_spec.get("hostNetwork"))
        terms = required_terms(pod_spec)
        self._terms = None if terms is None else [_parse_term(term) for term in terms]

    def runs_on(self, node: NodeFacts) -> bool:
        return self.selects(node) and all(self._tolerates(taint) for taint in node.taints if taint.repels)

    def selects(self, node: NodeFacts) -> bool:
        """Like `runs_on`, without regard to taints."""
        return (
            self._node_name in ("", node.name)
            and all(node.labels.get(key) == value for key, value in self._node_selector.items())
            and (self._terms is None or any(term.matches(node) for term in self._terms))
        )

    def _tolerates(self, taint: Taint) -> bool:
        pair = (taint.key, taint.effect)
        if pair in _ALWAYS_TOLERATED or (self._host_network and pair == _TOLERATED_ON_HOST_NETWORK):
            return True
        return any(
            toleration.get("effect", "") in ("", taint.effect)
            and toleration.get("key", "") in ("", taint.key)
            and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.value)
            for toleration in self._tolerations
        )


def required_terms(pod_spec: Json) -> list[Json] | None:
    """The terms of the required node affinity, of which a Node must match one. None if there is no such affinity."""
    required = ((pod_spec.get("affinity") or {}).get("nodeAffinity") or {}).get(REQUIRED_AFFINITY)
    return None if required is None else required.get("nodeSelectorTerms") or []


def _parse_term(term: Json) -> _Term:
    on_labels, on_fields = (
        [
            Requirement(entry["key"], entry["operator"], frozenset(entry.get("values") or ()))
            for entry in term.get(part) or ()
        ]
        for part in ("matchExpressions", "matchFields")
    )
    # The API server accepts a bound that is no number. The controller then ignores the term.
    bounds = [value for found in on_labels if found.operator in ("Gt", "Lt") for value in found.values]
    if not all(_is_integer(bound) for bound in bounds):
        return _Term([], [])
    return _Term(on_labels, on_fields)


def _is_integer(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 19
