"""Deletes the pods that a rollout replaces. Their controllers make the new ones."""

import asyncio
from collections.abc import Mapping, Sequence

from cloudcore.controllers.rollouts.pods import POD_HASH_LABEL, Pod, daemon_set_of, pod_hash_of
from cloudcore.desired.kind_source import FORBIDDEN
from cloudcore.desired.kinds import UNREADABLE, Problem
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.resources import PODS

_AT_ONCE = 20


class PodDeleter:
    def __init__(self, api: Api) -> None:
        self.problem: Problem | None = None  # of the last call
        self._api = api
        self._deleted: set[str] = set()  # the UIDs of pods that the cache may still show as running

    async def delete_some(self, pods: Sequence[tuple[str, Pod]]) -> bool:
        """Each pod comes with its node. Returns whether to call again at once, for the others."""
        self._deleted &= {pod.uid for _, pod in pods}
        due = list({pod.uid: (node, pod) for node, pod in pods if pod.uid not in self._deleted}.values())
        self.problem = None
        await asyncio.gather(*(self._delete(*one) for one in due[:_AT_ONCE]))
        return len(due) > _AT_ONCE and self.problem is None

    async def _delete(self, node: str, pod: Pod) -> None:
        try:
            await self._api.as_node(node).delete(PODS.path(pod.key.namespace, pod.key.name), uid=pod.uid)
        except ApiError as error:
            if not error.gone and error.status != 409:
                reason = FORBIDDEN if error.status == 403 else UNREADABLE
                self.problem = Problem(reason, f"cannot replace pod {pod.key.name}: {error.message}")
                return
        self._deleted.add(pod.uid)


async def delete_unscheduled(api: Api, namespace: str, pod_hashes: Mapping[str, str]) -> None:
    """Deletes the pods of these DaemonSets that have another hash and no node.

    With OnDelete, one that fits nowhere would leave its node without a pod, even after a rollback. No cache has
    its body, and no node may delete it.
    """
    unscheduled = api.list_all(
        PODS.path(namespace), labelSelector=POD_HASH_LABEL, fieldSelector="spec.nodeName="
    )
    outdated = [
        pod["metadata"]
        async for pod in unscheduled
        if pod_hashes.get(daemon_set_of(pod)) not in (None, pod_hash_of(pod))
    ]
    for metadata in outdated:
        try:
            await api.delete(PODS.path(namespace, metadata["name"]), version=metadata["resourceVersion"])
        except ApiError as error:
            if not error.gone:
                raise  # after a conflict the rollout is reconciled again, since the pod may have a node by now
