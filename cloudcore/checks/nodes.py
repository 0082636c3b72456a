"""The parts of a Node that the checks read."""

from collections.abc import Mapping
from typing import NamedTuple

from cloudcore.kube.node_metadata import (
    KEY_ANNOTATION,
    KUBELET_ANNOTATION,
    NO_KUBELET_ANNOTATION,
)
from proto.json_struct import Json


class Taint(NamedTuple):
    key: str
    effect: str
    value: str = ""

    @property
    def repels(self) -> bool:
        """False for PreferNoSchedule, which is only a wish."""
        return self.effect in ("NoSchedule", "NoExecute")


class NodeFacts(NamedTuple):
    name: str
    labels: Mapping[str, str]
    taints: tuple[Taint, ...] = ()
    is_edge: bool = False
    has_kubelet: bool = False  # of an edge Node
    refuses_kubelet: bool = False  # it joined with --no-kubelet
    ready: bool = False
    provider_id: str = ""
    pod_cidrs: tuple[str, ...] = ()


def parse_node(node: Json) -> NodeFacts:
    metadata, spec = node["metadata"], node.get("spec") or {}
    annotations = metadata.get("annotations") or {}
    conditions = (node.get("status") or {}).get("conditions") or ()
    refuses_kubelet = NO_KUBELET_ANNOTATION in annotations
    return NodeFacts(
        name=metadata["name"],
        labels=metadata.get("labels") or {},
        taints=tuple(
            Taint(taint["key"], taint["effect"], taint.get("value", "")) for taint in spec.get("taints") or ()
        ),
        is_edge=KEY_ANNOTATION in annotations,
        has_kubelet=KUBELET_ANNOTATION in annotations and not refuses_kubelet,
        refuses_kubelet=refuses_kubelet,
        ready=any(found["type"] == "Ready" and found["status"] == "True" for found in conditions),
        provider_id=spec.get("providerID", ""),
        pod_cidrs=tuple(spec.get("podCIDRs") or ()),
    )
