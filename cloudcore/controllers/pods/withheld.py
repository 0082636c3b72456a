"""The pods that are bound to a node with a kubelet, and that are not sent to it."""

from collections.abc import Awaitable, Callable
from functools import partial

from cloudcore.desired.nodes import Node
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.api import Api
from cloudcore.kube.conditions import set_condition
from cloudcore.kube.errors import ApiError
from cloudcore.kube.events import EventRecorder, ObjectReference
from cloudcore.kube.node_metadata import EDGE_TAINT
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import PODS
from cloudcore.kube.status import write_status
from proto.items import Key
from proto.json_struct import Json

_REASON = "PodWithheld"
_READY_CONDITIONS = ("Ready", "ContainersReady")


def tolerates_edge(pod_spec: Json) -> bool:
    """A toleration for every taint does not count."""
    return any(toleration.get("key") == EDGE_TAINT["key"] for toleration in pod_spec.get("tolerations") or ())


def why_withheld(pod: Json, node: Node, system_namespace: str) -> str:
    """Empty if the pod may go to the node."""
    if pod["metadata"]["namespace"] == system_namespace:
        # The pod could use cloudcore's service account, whose token can read the CA's key.
        return f"pods in cloudcore's own namespace, {system_namespace}, never go to an edge node"
    if node.dedicated and not tolerates_edge(pod["spec"]):
        return f"{node.name} is dedicated, so it is sent only pods with a toleration for the key {EDGE_TAINT['key']}"
    return ""


class WithheldPods:
    """Says why a pod is withheld, and completes its deletion, which no kubelet would confirm.

    A pod that was running before it was withheld is marked as not ready. Its deletion is left to an
    administrator: its device may be offline, and still running it.
    """

    def __init__(self, api: Api, served: ServedShards, events: EventRecorder) -> None:
        self._api = api
        self._served = served
        self._events = events
        self._writes: dict[Key, tuple[str, Callable[[], Awaitable[object]]]] = {}  # each with its node
        self._queue = WorkQueue("withheld pods", self._write, workers=4, per_second=100)

    async def run(self) -> None:
        await self._queue.run()

    def on_withheld(self, key: Key, pod: Json, cause: str) -> None:
        metadata, node, status = pod["metadata"], pod["spec"]["nodeName"], pod.get("status", {})
        if "deletionTimestamp" not in metadata:
            reference = ObjectReference(PODS, key.namespace, key.name, metadata["uid"])
            self._events.record(reference, _REASON, cause)
        if metadata.get("deletionGracePeriodSeconds") and "startTime" not in status:
            path = PODS.path(key.namespace, key.name)
            write = partial(self._api.as_node(node).delete, path, uid=metadata["uid"], at_once=True)
            self._writes[key] = node, write
        elif conditions := _not_ready(status.get("conditions") or [], cause):
            self._writes[key] = (
                node,
                partial(self._set_conditions, key, node, metadata["resourceVersion"], conditions),
            )
        else:
            return
        self._queue.add(key)

    def forget(self, key: Key) -> None:
        """The pod is gone, or has changed."""
        self._writes.pop(key, None)

    def on_shards(self) -> None:
        for key in self._writes:
            self._queue.add(key)

    async def _write(self, key: Key) -> None:
        if key not in self._writes:
            return
        node, write = self._writes[key]
        if self._served.serves(node):
            try:
                await write()
            except ApiError as error:
                # After a conflict, the informer delivers the newer pod.
                if not error.gone and error.status != 409:
                    raise

    async def _set_conditions(self, key: Key, node: str, version: str, conditions: list[Json]) -> None:
        api, status = self._api.as_node(node), {"conditions": conditions}
        await write_status(api, PODS, key.namespace, key.name, status, resource_version=version, mode="merge")


def _not_ready(conditions: list[Json], cause: str) -> list[Json] | None:
    """None if no condition says that the pod is ready."""
    ready = [c["type"] for c in conditions if c["type"] in _READY_CONDITIONS and c["status"] == "True"]
    for type in ready:
        conditions = set_condition(conditions, type, False, _REASON, cause)
    return conditions if ready else None
