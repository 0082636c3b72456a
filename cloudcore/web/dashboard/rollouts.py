"""The views of EdgeRollouts, built from their status."""

from collections.abc import Set
from typing import NamedTuple

from cloudcore.controllers.rollouts.status import CONFLICT, RolloutStatus, read_status
from cloudcore.kube.conditions import StandardCondition, find_condition
from cloudcore.kube.resources import EDGE_ROLLOUTS
from cloudcore.kube.watch_namespaces import not_watched_message
from cloudcore.summaries.wait_status import NOT_OBSERVED, current_status
from cloudcore.web.dashboard.on_demand import ViewReads
from cloudcore.web.dashboard.snapshot import ViewSnapshot, missing
from proto.json_struct import Json, JsonStruct


class _Rollout(NamedTuple):
    summary: Json
    status: RolloutStatus


class _Member(JsonStruct, frozen=True):
    wave: int
    state: str
    revision: int | None = None  # the one that it is given, if that is known
    cause: str = ""


def _parse(obj: Json) -> _Rollout:
    status, current = read_status(obj), current_status(obj)
    ready, conflict = (find_condition(current, name) for name in (StandardCondition.READY, CONFLICT))
    summary = {
        "phase": status.phase or "Pending",
        "ready": ready.get("status") == "True",
        "message": ready.get("message", "") if current else NOT_OBSERVED.message,
        "conflict": conflict.get("message", "") if conflict.get("status") == "True" else "",
        "revision": status.revision,
        "stableRevision": status.stable_revision,
        "wave": status.wave,
        "waves": len(status.waves),
        "nodes": status.nodes,
        "updated": status.updated,
        "healthy": status.healthy,
        "failed": status.failed,
        "offline": status.offline,
    }
    return _Rollout(summary, status)


class RolloutViews:
    def __init__(self, watch_namespaces: Set[str]) -> None:
        self._watch_namespaces = watch_namespaces

    def rollouts(self, reads: ViewReads, namespace: str = "") -> ViewSnapshot:
        found = reads.read(EDGE_ROLLOUTS, _parse).items()
        rows = {"/".join(name): one.summary for name, one in found if namespace in ("", name[0])}
        return self._not_watched(namespace) or ViewSnapshot({}, rows)

    def rollout(self, reads: ViewReads, namespace: str, name: str) -> ViewSnapshot:
        if (found := reads.read(EDGE_ROLLOUTS, _parse).get((namespace, name))) is None:
            return self._not_watched(namespace) or missing("rollout", f"{namespace}/{name}")
        status = found.status
        given = {node: int(number) for number, nodes in status.node_revisions.items() for node in nodes}
        others = None if status.truncated else status.stable_revision
        rows = {
            node: _Member(number, state, given.get(node, others), status.causes.get(node, ""))
            for number, wave in enumerate(status.waves, 1)
            for state, nodes in wave.nodes.items()
            for node in nodes
        }
        return ViewSnapshot(found.summary | {"history": status.history}, rows)

    def _not_watched(self, namespace: str) -> ViewSnapshot | None:
        if namespace and self._watch_namespaces and namespace not in self._watch_namespaces:
            return ViewSnapshot({"missing": f"{not_watched_message([namespace])}."})
        return None
