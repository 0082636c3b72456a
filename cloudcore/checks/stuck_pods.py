"""Finds the DaemonSet pods on edge Nodes whose deletion nobody will confirm, and deletes those that never started.

The DaemonSet controller counts the Node of such a pod as unavailable, even once the DaemonSet is kept off that Node.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cloudcore.checks.account import ServedNamespaces
from cloudcore.checks.nodes import NodeFacts
from cloudcore.checks.placement import Placement
from cloudcore.checks.result import Finding, Fix, some_of
from cloudcore.checks.survey import Survey, full_name
from cloudcore.controllers.pods.withheld import tolerates_edge
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import DAEMON_SETS, PODS
from cloudcore.summaries.wait_status import plural
from proto.json_struct import Json

_REVISION_LABEL = "controller-revision-hash"  # every DaemonSet's pods have it
_OVERDUE = timedelta(minutes=1)  # counted from the end of the grace period
_FIX_REMEDY = "Run `cloudcore check --fix`, which deletes such a pod if it never started."
_FORCE_REMEDY = (
    "The device may still run it. If the device is offline, bring it back. Otherwise, or if that cannot wait, "
    "run `kubectl delete pod NAME --namespace NAMESPACE --force`."
)


class _Pod(NamedTuple):
    pod: Json
    daemon_set: str
    is_stuck: bool
    is_started: bool
    is_selected: bool  # its DaemonSet's template still selects its Node


async def findings(survey: Survey, served: ServedNamespaces, strays: Collection[str]) -> list[Finding]:
    """`strays` names the DaemonSets that `--fix` would keep off edge Nodes."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    async for found in _daemon_set_pods(survey, served):
        if found.is_stuck:
            is_fixable = not found.is_started and (not found.is_selected or found.daemon_set in strays)
            names[_FIX_REMEDY if is_fixable else _FORCE_REMEDY, found.daemon_set].append(full_name(found.pod))
    return [
        Finding(
            f"DaemonSet {daemon_set} has {plural(len(pods), 'pod')} stuck terminating on edge Nodes "
            f"({some_of(pods)}). Such a pod counts as unavailable, which stalls the DaemonSet's updates.",
            remedy,
            pods,
        )
        for (remedy, daemon_set), pods in sorted(names.items())
    ]


async def fix(survey: Survey, served: ServedNamespaces, changed: Collection[str]) -> AsyncIterator[Fix]:
    """`changed` names the DaemonSets that were just kept off edge Nodes, whose pods may not be terminating yet."""
    due = [
        (found.daemon_set, found.pod["metadata"], found.pod["spec"]["nodeName"])
        async for found in _daemon_set_pods(survey, served)
        if (found.is_stuck or found.daemon_set in changed) and not (found.is_started or found.is_selected)
    ]
    for daemon_set, metadata, node in due:
        name, path = full_name({"metadata": metadata}), PODS.path(metadata["namespace"], metadata["name"])
        try:
            # The version keeps a pod that has started since it was read.
            await survey.api.delete(path, version=metadata["resourceVersion"], at_once=True)
        except ApiError as error:
            if error.transient:
                raise
            if not error.gone:
                yield Fix(daemon_set, False, error.message, name)
        else:
            yield Fix(daemon_set, True, f"It had not started on {node}.", name)


async def _daemon_set_pods(survey: Survey, served: ServedNamespaces) -> AsyncIterator[_Pod]:
    """Those on edge Nodes. The pod of a deleted DaemonSet stalls nothing, and is left out."""
    edges = {node.name: node for node in await survey.edges()}
    owners = {
        found["metadata"]["uid"]: (full_name(found), Placement(found["spec"]["template"]["spec"]))
        async for found in survey.api.list_all(DAEMON_SETS.path())
    }
    async for pod in survey.pods_on(edges.keys(), _REVISION_LABEL):
        node, is_started = edges[pod["spec"]["nodeName"]], "startTime" in pod.get("status", {})
        for reference in pod["metadata"].get("ownerReferences") or ():
            if reference.get("controller") and reference["uid"] in owners:
                name, placement = owners[reference["uid"]]
                is_stuck = _is_stuck(pod, node, served, is_started)
                yield _Pod(pod, name, is_stuck, is_started, placement.selects(node))


def _is_stuck(pod: Json, node: NodeFacts, served: ServedNamespaces, is_started: bool) -> bool:
    metadata = pod["metadata"]
    # With no grace period left, only a finalizer holds the pod, and that is not the device's to remove.
    if not metadata.get("deletionGracePeriodSeconds"):
        return False
    # cloudcore confirms the deletion of a withheld pod, but only of one that never started.
    is_abandoned = is_started and node.dedicated and not tolerates_edge(pod["spec"])
    if is_abandoned or not (node.has_kubelet and node.ready and served.includes(metadata["namespace"])):
        return True
    return datetime.fromisoformat(metadata["deletionTimestamp"]) + _OVERDUE < datetime.now(UTC)
