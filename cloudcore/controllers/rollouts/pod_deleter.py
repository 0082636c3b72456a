"""Deletes the pods that a rollout replaces. Their controllers make the new ones."""

import asyncio
from collections.abc import Sequence

from cloudcore.controllers.rollouts.pods import Pod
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
