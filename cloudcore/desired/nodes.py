"""The cache of the cluster's Nodes. It also assigns each edge node its own Node object."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.kube.api import Api
from cloudcore.kube.informer import Informer
from cloudcore.kube.node_addresses import KubeletEndpoint, device_item, published_endpoint
from cloudcore.kube.node_budget import Budget, read_budget, read_wait
from cloudcore.kube.node_metadata import (
    DEDICATED_ANNOTATION,
    DEFAULTS_ANNOTATION,
    KEY_ANNOTATION,
    KUBELET_ANNOTATION,
    KUBELET_STARTING,
    NO_KUBELET_ANNOTATION,
)
from cloudcore.kube.resources import NODES
from cloudcore.templates.values import NodeValues, readable_annotations
from kubetether.handlers import Handlers
from proto.items import Item, KindInfo, make_item
from proto.json_struct import Json
from proto.names import node_id, shard_of

NODE_KIND = KindInfo("v1/Node", "nodes", namespaced=False, short_names=("no",))


class Node(NamedTuple):
    name: str
    uid: str
    labels: dict[str, str]
    fingerprint: str  # of the device's key; empty unless this is an edge node
    item: Item  # the device's copy
    has_kubelet: bool = False
    ready: bool = False
    dedicated: bool = False
    no_kubelet: bool = False  # it may not run a kubelet, so `has_kubelet` is false
    has_defaults: bool = False
    version: str = ""  # the resourceVersion for a write. The item's may be older.
    endpoint: KubeletEndpoint | None = None  # set if the Node names cloudcore as its kubelet
    kubelet_starting: bool = False
    annotations: Mapping[str, str] = {}  # of an edge node: those that a template may read
    budget: Budget | None = None
    budget_wait: str = ""  # the message of a true BudgetExhausted condition
    budget_reason: str = ""  # and its reason

    @property
    def values(self) -> NodeValues:
        return NodeValues(self.name, self.labels, self.annotations)

    @property
    def is_dialed(self) -> bool:
        """Whether the Node must name the kubelet port. One that has lost its kubelet keeps its addresses."""
        return self.has_kubelet or self.endpoint is not None


def parse_node(obj: Json) -> Node:
    metadata = obj["metadata"]
    annotations = metadata.get("annotations") or {}
    fingerprint = annotations.get(KEY_ANNOTATION, "")
    no_kubelet = NO_KUBELET_ANNOTATION in annotations
    conditions = (obj.get("status") or {}).get("conditions") or ()
    endpoint = published_endpoint(obj) if fingerprint else None
    wait = read_wait(obj)
    return Node(
        metadata["name"],
        metadata["uid"],
        metadata.get("labels") or {},
        fingerprint,
        device_item(obj) if endpoint else make_item(NODE_KIND.kind, obj),
        has_kubelet=bool(fingerprint) and KUBELET_ANNOTATION in annotations and not no_kubelet,
        ready=any(one.get("type") == "Ready" and one.get("status") == "True" for one in conditions),
        dedicated=DEDICATED_ANNOTATION in annotations,
        no_kubelet=no_kubelet,
        has_defaults=DEFAULTS_ANNOTATION in annotations,
        version=metadata.get("resourceVersion", ""),
        endpoint=endpoint,
        kubelet_starting=annotations.get(KUBELET_ANNOTATION) == KUBELET_STARTING,
        annotations=readable_annotations(annotations) if fingerprint else {},
        budget=read_budget(obj) if fingerprint else None,
        budget_wait=wait.message,
        budget_reason=wait.reason,
    )


def synced_item(obj: Json) -> Item:
    """What a node is sent of any object that was read from the API server."""
    kind = f"{obj['apiVersion']}/{obj['kind']}"
    return parse_node(obj).item if kind == NODE_KIND.kind else make_item(kind, obj)


class NodeCache:
    def __init__(self, api: Api, desired: DesiredState) -> None:
        self.edges: dict[str, Node] = {}  # by name: the Nodes that belong to a kubetether device
        self.names_by_id: dict[str, str] = {}  # of the edge nodes, by the id in their MQTT topics
        self.informer = Informer(api, NODES, parse_node, self._apply)
        # (old, new) of any Node, after the cache is updated. A Node with a new UID is a delete and an add.
        self.changed = Handlers[Node | None, Node | None]()
        self._desired = desired
        self._assignments: dict[str, Assignment] = {}
        desired.register_kind(NODE_KIND)

    def exists(self, name: str) -> bool:
        return ("", name) in self.informer.objects

    def edges_in(self, shards: Set[int]) -> list[str]:
        return [name for known_id, name in self.names_by_id.items() if shard_of(known_id) in shards]

    def fingerprint_of(self, name: str) -> str | None:
        return node.fingerprint if (node := self.edges.get(name)) else None

    def _apply(self, old: Node | None, new: Node | None) -> None:
        if old and new and old.uid != new.uid:
            self._apply(old, None)
            old = None
        if old and old.fingerprint and not (new and new.fingerprint):
            del self.edges[old.name], self.names_by_id[node_id(old.name)]
            self._desired.release(self._assignments.pop(old.name))
            self._desired.templates.forget_node(old.name)
        if new:
            self._desired.put(new.item)
            if new.fingerprint:
                self._store_edge(new)
        elif old:
            self._desired.drop(old.item.key)
        self.changed.notify(old, new)

    def _store_edge(self, node: Node) -> None:
        self.edges[node.name] = node
        self._desired.set_values(node.values)
        if node.name not in self._assignments:
            self.names_by_id[node_id(node.name)] = node.name
            assignment = self._assignments[node.name] = Assignment("its own Node")
            self._desired.assign(assignment, {node.name}, {node.item.key})
