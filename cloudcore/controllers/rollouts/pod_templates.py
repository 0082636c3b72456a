"""Keeps a DaemonSet's new template from the nodes that have not been given it. It runs on every replica.

Kubernetes makes every new pod from the latest template, also for a node that has just joined or has lost its
pod. Such a node is sent that pod with the template of its own revision instead. The leader replaces it later.
"""

from typing import Any, NamedTuple

from cloudcore.controllers.rollouts.pods import daemon_set_of, pod_hash_of
from cloudcore.controllers.rollouts.snapshots import DAEMON_SET, template_of, updates_on_delete
from cloudcore.controllers.rollouts.staging import Staging
from cloudcore.desired.state import DesiredState
from cloudcore.kube.informer import Name
from kubetether.handlers import Handlers
from proto.items import Key
from proto.json_struct import Json
from proto.sync.status_overlay import POD

_MERGE_KEYS = ("mountPath", "name")  # the first that all members of a list have identifies them
# The pod keeps its own: it is bound already, and the API server issues its tokens only for the account that it names.
_FIXED_FIELDS = ("affinity", "nodeSelector", "tolerations", "serviceAccount", "serviceAccountName")


def rebase(value: Any, made_from: Any, wanted: Any) -> Any:
    """`value` as if it were made from `wanted`, with what admission and controllers added. None means absent."""
    if made_from == wanted:
        return value
    parts = [one for one in (value, made_from, wanted) if one is not None]
    if value == made_from:
        return wanted
    if all(isinstance(one, dict) for one in parts):
        merged = _rebase_members(value or {}, made_from or {}, wanted or {})
        return merged if merged or wanted is not None else None
    if all(isinstance(one, list) for one in parts) and (key := _merge_key(parts)):
        value, made_from, wanted = (
            {one[key]: one for one in some or ()} for some in (value, made_from, wanted)
        )
        kept = {name: one for name, one in value.items() if name in wanted or name not in made_from}
        return list(_rebase_members(kept, made_from, wanted).values())
    return wanted


def _rebase_members(value: Json, made_from: Json, wanted: Json) -> Json:
    merged = {name: rebase(value.get(name), made_from.get(name), wanted.get(name)) for name in wanted | value}
    return {name: member for name, member in merged.items() if member is not None}


def _merge_key(lists: list[list[Any]]) -> str | None:
    members = [member for some in lists for member in some]
    return next((key for key in _MERGE_KEYS if all(isinstance(m, dict) and key in m for m in members)), None)


def with_template(pod: Json, made_from: Json, wanted: Json) -> Json:
    revised = _rebase_members(pod, made_from, wanted)
    spec = {name: value for name, value in revised["spec"].items() if name not in _FIXED_FIELDS}
    return revised | {
        "spec": spec | {name: pod["spec"][name] for name in _FIXED_FIELDS if name in pod["spec"]}
    }


class _DaemonPod(NamedTuple):
    node: str
    daemon_set: Key
    pod_hash: str
    has_started: bool


_Decision = tuple[Json, Json] | str  # the pod's template and the node's; or why it is withheld; or empty


class PodTemplates:
    def __init__(self, staging: Staging, desired: DesiredState) -> None:
        self.outdated = Handlers[Key]()  # `revise` would now give another answer for this pod
        self._staging = staging
        self._desired = desired
        self._pods: dict[str, dict[Key, _DaemonPod]] = {}  # by namespace
        self._decisions: dict[Key, _Decision] = {}  # those that are not empty

    def revise(self, key: Key, pod: Json, node: str) -> Json | str:
        """The pod as the node is to run it, or why the node is not sent it."""
        self._forget(key)
        if not (name := daemon_set_of(pod)):
            return pod
        known = _DaemonPod(
            node, Key(DAEMON_SET, key.namespace, name), pod_hash_of(pod), "startTime" in pod["status"]
        )
        self._pods.setdefault(key.namespace, {})[key] = known
        if decision := self._decide(known):
            self._decisions[key] = decision
        return with_template(pod, *decision) if isinstance(decision, tuple) else decision or pod

    def on_item(self, key: Key) -> None:
        if key.kind == DAEMON_SET:
            self._recheck(
                [pod for pod in self._decisions if self._pods[pod.namespace][pod].daemon_set == key]
            )
        elif key.kind == POD and key not in self._desired.items:
            self._forget(key)

    def on_state(self, rollout: Name) -> None:
        self._recheck(list(self._pods.get(rollout[0], ())))

    def _forget(self, key: Key) -> None:
        self._decisions.pop(key, None)
        if (pods := self._pods.get(key.namespace)) and pods.pop(key, None) and not pods:
            del self._pods[key.namespace]

    def _recheck(self, keys: list[Key]) -> None:
        for key in keys:
            pod = self._pods.get(key.namespace, {}).get(key)
            if pod and self._decide(pod) != self._decisions.get(key, ""):
                self._forget(key)
                self.outdated.notify(key)

    def _decide(self, pod: _DaemonPod) -> _Decision:
        node, key, pod_hash, has_started = pod
        name, rollout, staged = key.name, self._staging.owner_of(key), self._desired.staged.get(key)
        if rollout is None or staged is None:
            is_unseen = not has_started and self._staging.may_select_unseen(key)
            return f"cloudcore has not seen its DaemonSet {name} yet" if is_unseen else ""
        if (state := rollout.state) is None or not staged.versions or state.may_run(node, name, pod_hash):
            return ""
        if (live := self._desired.items.get(key)) and live.body and not updates_on_delete(live.body):
            return ""
        revision, own = state.revision_of_pod(name, pod_hash), staged.version_on(node)
        # It is older than the rollout, or the node's revision lacks the DaemonSet. If a rollback took that away,
        # the leader deletes the pod, and only a kubelet that still has the pod can confirm its end.
        if has_started and not (revision and own):
            return ""
        snapshot = self._staging.cache.snapshot(rollout.name, revision.snapshot) if revision else None
        if own and snapshot and key in snapshot:
            return template_of(snapshot[key]), template_of(own)
        return f"{rollout.revisions.owner} has not given this template of the DaemonSet {name} to {node} yet"
