"""The pods that are bound to a node with a kubelet, and that are not sent to it."""

from cloudcore.desired.nodes import Node
from cloudcore.hub.served_shards import ServedShards
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.events import EventRecorder, ObjectReference
from cloudcore.kube.node_metadata import EDGE_TAINT
from cloudcore.kube.queue import WorkQueue
from cloudcore.kube.resources import PODS
from proto.items import Key
from proto.json_struct import Json


def why_withheld(pod: Json, node: Node, system_namespace: str) -> str:
    """Empty if the pod may go to the node."""
    if pod["metadata"]["namespace"] == system_namespace:
        # The pod could use cloudcore's service account, whose token can read the CA's key.
        return f"pods in cloudcore's own namespace, {system_namespace}, never go to an edge node"
    tolerated = {toleration.get("key") for toleration in pod["spec"].get("tolerations") or ()}
    if node.dedicated and EDGE_TAINT["key"] not in tolerated:
        return f"{node.name} is dedicated, so it is sent only pods with a toleration for the key {EDGE_TAINT['key']}"
    return ""


class WithheldPods:
    """Says why a pod is withheld, and completes its deletion, which no kubelet would confirm.

    A pod that was running before it was withheld is left to an administrator: its device may be offline, and
    still running it.
    """

    def __init__(self, api: Api, served: ServedShards, events: EventRecorder) -> None:
        self._api = api
        self._served = served
        self._events = events
        self._terminating: dict[Key, tuple[str, str]] = {}  # each with its node and UID
        self._queue = WorkQueue("withheld pods", self._delete, workers=4, per_second=100)

    async def run(self) -> None:
        await self._queue.run()

    def on_withheld(self, key: Key, pod: Json, cause: str) -> None:
        metadata, node = pod["metadata"], pod["spec"]["nodeName"]
        if "deletionTimestamp" not in metadata:
            reference = ObjectReference(PODS, key.namespace, key.name, metadata["uid"])
            self._events.record(reference, "PodWithheld", cause)
        elif metadata.get("deletionGracePeriodSeconds") and "startTime" not in pod.get("status", {}):
            self._terminating[key] = node, metadata["uid"]
            self._queue.add(key)

    def forget(self, key: Key) -> None:
        """The pod is gone, or has changed."""
        self._terminating.pop(key, None)

    def on_shards(self) -> None:
        for key in self._terminating:
            self._queue.add(key)

    async def _delete(self, key: Key) -> None:
        if key not in self._terminating:
            return
        node, uid = self._terminating[key]
        if self._served.serves(node):
            try:
                await self._api.as_node(node).delete(
                    PODS.path(key.namespace, key.name), uid=uid, at_once=True
                )
            except ApiError as error:
                if not error.gone and error.status != 409:
                    raise
