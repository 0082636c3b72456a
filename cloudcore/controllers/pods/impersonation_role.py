"""Keeps the chart's ClusterRole for impersonation equal to the edge nodes that have a kubelet.

RBAC can limit impersonation only to a list of names. So the chart makes a role without rules, which cloudcore may
write, and admission policies keep every other right out of it. Where the role is absent or forbidden, as without
the chart, nothing is written and nothing is logged.

The leader writes when the nodes change. Any replica writes when its call for a kubelet is refused, which covers a
role that was reset, and an upgrade during which an older release still leads. Each replica also compares
the role once a minute.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from cloudcore.desired.nodes import Node, NodeCache
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.impersonation import node_user
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import CLUSTER_ROLES
from proto.json_struct import Json

log = logging.getLogger(__name__)

ROLE_NAME = "kubetether-impersonation"

_PATH = CLUSTER_ROLES.path(name=ROLE_NAME)
_WRITES_PER_SECOND = 2  # each holds the whole list, and has every change since the last
_RECHECK_SECONDS = 60
_ABSENT_RECHECK_SECONDS = 5
_WAIT_SECONDS = 5
_AUTHORIZER_LAG_SECONDS = 0.05


def impersonation_rules(nodes: set[str]) -> list[Json]:
    """No rule for no nodes, because a rule without names covers every user."""
    if not nodes:
        return []
    names = [node_user(name) for name in sorted(nodes)]
    return [{"apiGroups": [""], "resources": ["users"], "verbs": ["impersonate"], "resourceNames": names}]


class ImpersonationRole:
    def __init__(
        self, api: Api, nodes: NodeCache, devices: DeviceRegistry, is_leader: Callable[[], bool]
    ) -> None:
        self._api = api
        self._nodes = nodes
        self._devices = devices
        self._is_leader = is_leader
        self._is_absent = False
        self._read_at = 0.0
        self._kubelets: set[str] = set()
        self._waiting: dict[str, asyncio.Event] = {}  # by node; set once the role is seen to list it
        self._queue = WorkQueue("impersonation role", self._reconcile, per_second=_WRITES_PER_SECOND)

    async def run(self) -> None:
        if self._api.watch_namespaces:
            return  # nothing is impersonated
        await self._nodes.informer.loaded.wait()
        self._queue.add(ROLE_NAME)
        await self._queue.run()

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if new and new.has_kubelet and new.name not in self._kubelets:
            self._kubelets.add(new.name)
        elif old and old.name in self._kubelets and not (new and new.has_kubelet):
            self._kubelets.remove(old.name)
            self._waiting.pop(old.name, None)
        else:
            return
        if self._is_leader() or (new and new.name in self._waiting):
            self._queue.add(ROLE_NAME, _ABSENT_RECHECK_SECONDS if self._is_absent else 0)

    async def grant(self, node: str) -> bool:
        """Waits until the role lists a node whose impersonation was refused. False if it is not going to.

        A kubelet's first events can arrive before its Node shows that it has a kubelet, so that is awaited too.
        Raises a transient ApiError if the wait is long, so that the device sends its call again.
        """
        if self._is_absent and time.monotonic() - self._read_at < _ABSENT_RECHECK_SECONDS:
            return False
        listed = self._waiting.setdefault(node, asyncio.Event())
        if node in self._kubelets or self._is_absent:
            self._queue.add(ROLE_NAME)
        try:
            await asyncio.wait_for(listed.wait(), _WAIT_SECONDS)
        except TimeoutError:
            if node not in self._kubelets and not self._devices.has_live_kubelet(node):
                self._waiting.pop(node, None)
                return False
            raise ApiError(503, "NotListed", f"ClusterRole {ROLE_NAME} does not list {node} yet") from None
        await asyncio.sleep(_AUTHORIZER_LAG_SECONDS)
        return not self._is_absent

    async def _reconcile(self, _: str) -> None:
        try:
            role = await self._api.find(_PATH)
        except ApiError as error:
            if error.status != 403:
                raise
            role = None
        self._is_absent, self._read_at = role is None, time.monotonic()
        if role is None:
            self._wake(set(self._waiting))
            return
        nodes = set(self._kubelets)
        if (role.get("rules") or []) != (rules := impersonation_rules(nodes)):
            version = {"resourceVersion": role["metadata"]["resourceVersion"]}
            await self._api.patch(_PATH, {"metadata": version, "rules": rules})
            log.debug("ClusterRole %s now lists %d nodes", ROLE_NAME, len(nodes))
        self._wake(nodes)
        self._queue.add(ROLE_NAME, _RECHECK_SECONDS)

    def _wake(self, nodes: set[str]) -> None:
        for node in nodes & self._waiting.keys():
            self._waiting.pop(node).set()
