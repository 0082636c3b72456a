"""Checks of the edge Nodes themselves: their taints, and what keeps a cloud's controllers away from them."""

from cloudcore.checks.nodes import NodeFacts
from cloudcore.checks.result import Finding, Result, some_of
from cloudcore.checks.survey import Survey, full_name
from cloudcore.controllers.pods.withheld import tolerates_edge
from cloudcore.kube.node_metadata import (
    DEDICATED_ANNOTATION,
    DEFAULT_LABELS,
    EDGE_LABEL,
    EDGE_TAINT,
    NO_KUBELET_ANNOTATION,
    NO_KUBELET_TAINT,
)
from cloudcore.summaries.wait_status import plural
from proto.sync.status_overlay import has_ended

_NO_EDGES = "No device has joined."
# Kubernetes sets and lifts the taints with this prefix as a Node's state changes.
_PASSING_TAINTS = "node.kubernetes.io/"
_DEDICATE = f"kubectl annotate node NAME {DEDICATED_ANNOTATION}=true"
_AZURE_LABEL = "kubernetes.azure.com/managed"
_HARM_WITHOUT_LABEL = {
    EDGE_LABEL: "so the affinity that keeps pods off devices does not apply",
    "node.kubernetes.io/exclude-from-external-load-balancers": "so load balancers take them as targets",
    "node.kubernetes.io/exclude-disruption": "so their outages can slow evictions from failed workers",
    _AZURE_LABEL: "so Azure's controller takes them for its own machines",
}


async def check_taints(survey: Survey, result: Result) -> None:
    edges = await survey.edges()
    may_run_pods = [node for node in edges if not node.refuses_kubelet]
    if untainted := [node.name for node in may_run_pods if not _lasting_taints(node)]:
        message = (
            f"Any pod can be scheduled on {plural(len(untainted), 'untainted device')} ({some_of(untainted)}), "
            "which is then sent the pod's Secrets."
        )
        remedy = (
            f"Make sure that each pod that should stay there has a toleration for {EDGE_TAINT['key']}, "
            f"and only then run `{_DEDICATE}`. "
            "Join new devices with `cloudcore token --dedicated`."
        )
        result.findings.append(Finding(message, remedy, untainted))
    else:
        result.summary = "No device is open to every pod." if edges else _NO_EDGES
    # Every plain token makes such a Node, and it draws no pod until its device says that it has a kubelet.
    if open_to_claim := [n.name for n in may_run_pods if _lasting_taints(n) == {NO_KUBELET_TAINT["key"]}]:
        message = (
            f"{plural(len(open_to_claim), 'device')} ({some_of(open_to_claim)}) would lose the taint "
            f"{NO_KUBELET_TAINT['key']} by reporting a kubelet, and could then draw any pod."
        )
        remedy = (
            f"Run `kubectl annotate node NAME {NO_KUBELET_ANNOTATION}=true`, or `{_DEDICATE}` if it will run pods. "
            "Join new devices with `cloudcore token --no-kubelet` or `--dedicated`."
        )
        result.notes.append(Finding(message, remedy, open_to_claim))
    await _check_intolerant_pods(survey, set(untainted), result)


async def _check_intolerant_pods(survey: Survey, nodes: set[str], result: Result) -> None:
    names = [
        full_name(pod)
        async for pod in survey.pods_on(nodes)
        if not (tolerates_edge(pod["spec"]) or has_ended(pod))
    ]
    if names:
        message = (
            f"Making those devices dedicated now would stop {plural(len(names), 'pod')} without that toleration "
            f"({some_of(names)})."
        )
        remedy = (
            "For an EdgeApp that release 0.1.0 deployed, run `kubectl rollout restart deployment NAME`, "
            "which adds the toleration. Add it to your own pods' templates, and move the other pods away."
        )
        result.findings.append(Finding(message, remedy, names))


async def check_cloud_provider(survey: Survey, result: Result) -> None:
    edges = await survey.edges()
    if names := [node.name for node in edges if not node.provider_id]:
        message = (
            f"The providerID is missing on {plural(len(names), 'edge Node')} ({some_of(names)}), "
            "so a cloud's node controller may delete such a Node when it is offline."
        )
        remedy = "Run this version of cloudcore, which sets spec.providerID to kubetether://NAME."
        result.findings.append(Finding(message, remedy, names))
    for key, value in {EDGE_LABEL: "", **DEFAULT_LABELS}.items():
        if names := [node.name for node in edges if not _has_label(node, key, value)]:
            label = f"{key}={value}"
            message = (
                f"The label {label} is missing on {plural(len(names), 'edge Node')} ({some_of(names)}), "
                f"{_HARM_WITHOUT_LABEL[key]}."
            )
            result.findings.append(
                Finding(message, f"Run `kubectl label node NAME {label} --overwrite`.", names)
            )
    if not result.findings:
        result.summary = "Every edge Node has its providerID and labels." if edges else _NO_EDGES


def _has_label(node: NodeFacts, key: str, value: str) -> bool:
    """Only Azure's label is read for its value."""
    return node.labels.get(key) == value if key == _AZURE_LABEL else key in node.labels


def _lasting_taints(node: NodeFacts) -> set[str]:
    return {taint.key for taint in node.taints if taint.repels and not taint.key.startswith(_PASSING_TAINTS)}
