"""For `cloudcore why`: what the rollouts say about an object, or about a DaemonSet's pod, on one node."""

from cloudcore.cli.views.explanation import Explanation
from cloudcore.cli.views.rollouts import list_rollouts
from cloudcore.controllers.rollouts.pods import daemon_set_of
from cloudcore.controllers.rollouts.status import observed_version
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import DAEMON_SETS, PODS
from cloudcore.summaries.rollout import Rollout, owner_of
from proto.items import Key
from proto.json_struct import Json

# The DaemonSet controller copies the first to each pod, as the second.
_GENERATION_ANNOTATION = "deprecated.daemonset.template.generation"
_GENERATION_LABEL = "pod-template-generation"


class RolloutExplainer:
    def __init__(self, api: Api, key: Key, explanation: Explanation) -> None:
        self._api = api
        self._key = key
        self._explanation = explanation
        self._rollouts: dict[str, list[Rollout]] = {}  # by namespace

    async def explain(self, node: str, obj: Json | None) -> None:
        """Call this once the reasons are known."""
        key, explanation = self._key, self._explanation
        if not key.namespace or key.kind == PODS.item_kind or not self._api.watches(key.namespace):
            return
        rollout = owner_of(key, obj, await self._within(key.namespace))
        if rollout and (explanation.reasons or rollout.may_have_member(node)):
            explanation.rollout = rollout.object_on_node(node, key, obj)
            if obj is None or rollout.is_absent_on(node, key):
                explanation.held_change = "creation" if obj else "deletion"

    async def why_withheld(self, node: str, pod: Json) -> str:
        """Empty if no rollout is known to keep the pod from the node. It warns if the pod's template is held."""
        key = Key(DAEMON_SETS.item_kind, pod["metadata"]["namespace"], daemon_set_of(pod))
        if not key.name:
            return ""
        try:
            rollouts = await self._within(key.namespace)
            daemon_set = await self._api.find(DAEMON_SETS.path(key.namespace, key.name)) if rollouts else None
        except ApiError as error:
            if error.status != 403:
                raise
            self._explanation.unchecked += {error.message}.difference(self._explanation.unchecked)
            return ""
        if daemon_set is None or (rollout := owner_of(key, daemon_set, rollouts)) is None:
            return ""
        if not (hold := rollout.object_on_node(node, key, daemon_set).hold):
            return ""
        cause = f"in {rollout.title}, the DaemonSet {key.name} is {hold}"
        entry = rollout.entry_of(key)
        is_in_a_revision = (
            entry and entry.revisions and entry.observed == observed_version(key.kind, daemon_set)
        )
        is_unreleased = not is_in_a_revision and _has_latest_template(pod, daemon_set)
        if "startTime" not in pod.get("status", {}) and (is_unreleased or rollout.is_absent_on(node, key)):
            return f"it is withheld, because the node was not given its template: {cause}"
        if self._key.kind == PODS.item_kind:
            self._explanation.warnings.append(
                f"the node runs it with the template of its own revision: {cause}"
            )
        return ""

    async def _within(self, namespace: str) -> list[Rollout]:
        if namespace not in self._rollouts:
            self._rollouts[namespace] = await list_rollouts(self._api, namespace)
        return self._rollouts[namespace]


def _has_latest_template(pod: Json, daemon_set: Json) -> bool:
    latest = (daemon_set["metadata"].get("annotations") or {}).get(_GENERATION_ANNOTATION)
    return latest is not None and latest == (pod["metadata"].get("labels") or {}).get(_GENERATION_LABEL)
