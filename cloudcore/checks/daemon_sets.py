"""Finds the DaemonSets that put a pod on edge Nodes without being meant for them, and keeps them off.

Such a pod stays Pending on a device that has no kubelet or is offline. It counts against `maxUnavailable`, so it
stalls the DaemonSet's updates on the workers. A device with a kubelet is sent the pod's Secrets.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from cloudcore.checks import stuck_pods
from cloudcore.checks.account import ServedNamespaces, find_served_namespaces
from cloudcore.checks.nodes import NodeFacts, Taint
from cloudcore.checks.placement import REQUIRED_AFFINITY, Placement, required_terms
from cloudcore.checks.result import Finding, Fix, Result, some_of
from cloudcore.checks.survey import Survey, full_name
from cloudcore.controllers.pods.eviction import NOT_READY, UNREACHABLE
from cloudcore.controllers.pods.withheld import tolerates_edge
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_metadata import (
    ARCH_LABEL,
    DEFAULT_LABELS,
    EDGE_LABEL,
    EDGE_TAINT,
    HOSTNAME_LABEL,
    NO_KUBELET_TAINT,
    OS_LABEL,
)
from cloudcore.kube.resources import DAEMON_SETS
from cloudcore.summaries.wait_status import plural
from proto.json_struct import Json

_NOT_AN_EDGE = {"key": EDGE_LABEL, "operator": "DoesNotExist"}
_PLATFORM_LABELS = (OS_LABEL, ARCH_LABEL, f"beta.{OS_LABEL}", f"beta.{ARCH_LABEL}")
_UNNAMED = "a-new-device"
_MAX_TRIES = 8
_CONTROLLER_WAIT_SECONDS = 10
_POLL_SECONDS = 0.2


class Stray(NamedTuple):
    """A DaemonSet that reaches edge Nodes by accident."""

    name: str  # with its namespace
    edges: list[str]  # empty if none has joined yet
    # Other Nodes that have the edge label and run its pod. The fix would take the pod from them too.
    labelled_workers: list[str]
    is_served: bool  # whether cloudcore sends the pods of its namespace to devices


class Fleet:
    """The Nodes against which a DaemonSet is judged."""

    def __init__(self, nodes: list[NodeFacts], served: ServedNamespaces) -> None:
        self._served = served
        self._workers = [node for node in nodes if not node.is_edge]
        self._joined = [_when_ready(node) for node in nodes if node.is_edge]

    def stray(self, daemon_set: Json) -> Stray | None:
        metadata, pod_spec = daemon_set["metadata"], daemon_set["spec"]["template"]["spec"]
        is_served = self._served.includes(metadata["namespace"])
        if (is_served and tolerates_edge(pod_spec)) or metadata.get("deletionTimestamp"):
            return None
        placement = Placement(pod_spec)
        # A Node that is selected for its edge label is wanted.
        reached = [
            node
            for node in self._joined or _NEW_NODES
            if placement.runs_on(node) and placement.selects(_without_edge_label(node))
        ]
        if reached and not any(map(placement.selects, self._workers)):
            # So is one that is selected by its name or by an administrator's label, if no worker is.
            reached = [node for node in reached if placement.selects(_anonymous(node))]
        if not reached:
            return None
        return Stray(
            full_name(daemon_set),
            [node.name for node in reached] if self._joined else [],
            [node.name for node in self._workers if EDGE_LABEL in node.labels and placement.selects(node)],
            is_served,
        )


async def check(survey: Survey, result: Result) -> None:
    served = await find_served_namespaces(survey)
    strays = [stray async for _, stray in _strays(survey.api, Fleet(await survey.nodes(), served))]
    for stray in strays:
        where = f"gets a pod on {plural(len(stray.edges), 'edge Node')} ({some_of(stray.edges)})"
        message = (
            f"DaemonSet {stray.name} {where if stray.edges else 'would get a pod on each device that joins'}. "
            "A Pending pod there stalls its updates on the workers, and a device that runs one gets its Secrets."
        )
        remedy = (
            f"Run `cloudcore check --fix`, or give it the required node affinity `{EDGE_LABEL} DoesNotExist`. "
            "Either replaces its pods on every worker, as any update of it does. "
        )
        if stray.is_served:
            remedy += f"If it is meant for devices, give it a toleration with the key {EDGE_TAINT['key']}."
        else:
            remedy += "Its pods cannot start on a device, because cloudcore does not serve its namespace."
        result.findings.append(Finding(message, remedy, [stray.name]))
    result.findings += await stuck_pods.findings(survey, served, {stray.name for stray in strays})
    if not result.findings:
        result.summary = "No DaemonSet reaches edge Nodes unless it is meant for them."


async def fix(survey: Survey) -> AsyncIterator[Fix]:
    """Changes each DaemonSet that `check` names, and then deletes the stuck pods. A refusal stops no other change."""
    served = await find_served_namespaces(survey)
    fleet = Fleet(await survey.nodes(), served)
    paths = [(path, stray.name) async for path, stray in _strays(survey.api, fleet)]
    changed = set()
    for path, name in paths:
        try:
            if outcome := await _fix_one(survey.api, fleet, path):
                yield outcome
                if outcome.fixed:
                    changed.add(name)
                    await _wait_for_controller(survey.api, path)
        except ApiError as error:
            if error.transient:
                raise
            if not error.gone:
                yield Fix(name, False, error.message)
    async for outcome in stuck_pods.fix(survey, served, changed):
        yield outcome


def terms_without_edges(pod_spec: Json) -> list[Json]:
    """The required node affinity, narrowed. A Node need match only one term, so each term gets the condition."""
    terms = required_terms(pod_spec)
    if terms is None:
        return [{"matchExpressions": [_NOT_AN_EDGE]}]
    return [_narrowed(term) for term in terms]


def _narrowed(term: Json) -> Json:
    expressions = term.get("matchExpressions") or []
    # An empty term matches nothing, and with the condition it would match every worker.
    is_empty = not (expressions or term.get("matchFields"))
    decided = any(
        found["key"] == EDGE_LABEL and found["operator"] in ("DoesNotExist", "Exists", "In")
        for found in expressions
    )
    return term if is_empty or decided else term | {"matchExpressions": [*expressions, _NOT_AN_EDGE]}


async def _strays(api: Api, fleet: Fleet) -> AsyncIterator[tuple[str, Stray]]:
    """Each with its path on the API server."""
    async for daemon_set in api.list_all(DAEMON_SETS.path()):
        if stray := fleet.stray(daemon_set):
            yield DAEMON_SETS.path(daemon_set["metadata"]["namespace"], daemon_set["metadata"]["name"]), stray


async def _fix_one(api: Api, fleet: Fleet, path: str) -> Fix | None:
    """None if someone else has fixed it meanwhile."""
    tries = 0
    while True:
        tries += 1
        daemon_set = await api.get(path)
        if (stray := fleet.stray(daemon_set)) is None:
            return None
        if stray.labelled_workers:
            cause = (
                f"Its pod would also leave {some_of(stray.labelled_workers)}, "
                f"which did not join through kubetether but have the label {EDGE_LABEL}."
            )
            return Fix(stray.name, False, cause)
        pod_spec = daemon_set["spec"]["template"]["spec"]
        if (terms := terms_without_edges(pod_spec)) == required_terms(pod_spec):
            cause = (
                f"It avoids the label {EDGE_LABEL} already. Put that label back on {some_of(stray.edges)}."
            )
            return Fix(stray.name, False, cause)
        affinity = {"nodeAffinity": {REQUIRED_AFFINITY: {"nodeSelectorTerms": terms}}}
        changes = {
            "metadata": {"resourceVersion": daemon_set["metadata"]["resourceVersion"]},
            "spec": {"template": {"spec": {"affinity": affinity}}},
        }
        try:
            await api.patch(path, changes)
        except ApiError as error:
            if error.status != 409 or tries == _MAX_TRIES:
                raise
        else:
            return Fix(stray.name, True, _consequence(daemon_set))


async def _wait_for_controller(api: Api, path: str) -> None:
    """Until it has seen the change, the controller would replace a pod that is deleted."""
    for _ in range(round(_CONTROLLER_WAIT_SECONDS / _POLL_SECONDS)):
        daemon_set = await api.get(path)
        # One that the controller has never seen has no pods.
        if daemon_set["status"].get("observedGeneration") in (None, daemon_set["metadata"]["generation"]):
            return
        await asyncio.sleep(_POLL_SECONDS)


def _consequence(daemon_set: Json) -> str:
    if daemon_set["spec"].get("updateStrategy", {}).get("type") == "OnDelete":
        return "Its pods leave the edge Nodes. The others stay until you delete them, as its strategy is OnDelete."
    return "Its pods leave the edge Nodes, and those on the workers are replaced in a rolling update."


def _when_ready(node: NodeFacts) -> NodeFacts:
    """An offline device loses these taints, and gets its pods, when it connects."""
    return node._replace(taints=tuple(t for t in node.taints if t.key not in (NOT_READY, UNREACHABLE)))


def _without_edge_label(node: NodeFacts) -> NodeFacts:
    return node._replace(labels={key: value for key, value in node.labels.items() if key != EDGE_LABEL})


def _anonymous(node: NodeFacts) -> NodeFacts:
    """Another device of the same platform, with no labels from an administrator."""
    labels = {key: node.labels[key] for key in _PLATFORM_LABELS if key in node.labels}
    return _new_node(labels)


def _new_node(platform: dict[str, str]) -> NodeFacts:
    """What a join makes with a plain token."""
    labels = {**DEFAULT_LABELS, **platform, EDGE_LABEL: "", HOSTNAME_LABEL: _UNNAMED}
    return NodeFacts(_UNNAMED, labels, (Taint(**NO_KUBELET_TAINT),), is_edge=True)


# The node controller copies the platform's labels to their beta names.
_NEW_NODES = [
    _new_node(dict(zip(_PLATFORM_LABELS, ("linux", arch) * 2, strict=True))) for arch in ("amd64", "arm64")
]
