"""Assigns to each node with a kubelet its pods, what they refer to, and the kinds that it watches.

Each pod has one assignment, with receipts, of itself and all that it refers to. The kinds in
`CLUSTER_WIDE_KINDS` get no receipts, since that would mean an ObjectSync for each node and object. All these
kinds are loaded only while some node has a kubelet.
"""

from collections.abc import Callable

import msgspec

from cloudcore.controllers.pods.account_rights import AccountRightsController
from cloudcore.controllers.pods.missing_dependencies import MissingDependencies
from cloudcore.controllers.pods.references import (
    CONFIG_MAP,
    SECRET,
    VOLUME,
    VOLUME_CLAIM,
    only_for_pulls,
    references,
)
from cloudcore.controllers.pods.relation import Relation
from cloudcore.controllers.pods.withheld import WithheldPods, why_withheld
from cloudcore.desired.kinds import KindRef
from cloudcore.desired.nodes import Node
from cloudcore.desired.source_manager import SourceManager
from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.kube.api import Api
from kubetether.handlers import Handlers
from proto.items import Key, make_item, split_kind
from proto.json_struct import Json
from proto.sync.status_overlay import POD, PODS_COMPLETE
from proto.work.items import make_work, work_info
from proto.work.rights import RIGHTS_KIND

CLUSTER_WIDE_KINDS = (
    "networking.k8s.io/v1/ServiceCIDR",
    "node.k8s.io/v1/RuntimeClass",
    "storage.k8s.io/v1/CSIDriver",
)
_KINDS = (POD, CONFIG_MAP, SECRET, VOLUME_CLAIM, VOLUME, *CLUSTER_WIDE_KINDS)
_KIND_REFS = tuple(KindRef(*split_kind(kind)) for kind in _KINDS)
_REFERRERS = {
    CONFIG_MAP: (POD,),
    RIGHTS_KIND: (POD,),
    VOLUME_CLAIM: (POD,),
    VOLUME: (POD, VOLUME_CLAIM),
    SECRET: (POD, VOLUME_CLAIM, VOLUME),
}


class _PodsComplete(msgspec.Struct):
    pass


class PodDependencies:
    def __init__(
        self,
        api: Api,
        desired: DesiredState,
        sources: SourceManager,
        withheld: WithheldPods,
        rights: AccountRightsController,
        system_namespace: str,
    ) -> None:
        self.pod_changed = Handlers[Key, Json]()  # a pod on an edge node, in its current state
        self.pod_released = Handlers[Key]()  # it is no longer assigned
        # From a pod and its node: the pod as the node is to run it, or why it is withheld.
        self.revise: Callable[[Key, Json, str], Json | str] = lambda _key, pod, _node: pod
        self._desired = desired
        self._sources = sources
        self._withheld = withheld
        self._rights = rights
        self._system_namespace = system_namespace
        self._missing = MissingDependencies(api, desired, sources, system_namespace)
        self._shared = Assignment("its kubelet")
        self._complete = Assignment("its kubelet")  # the marker, which lets a kubelet list its pods
        self._nodes: dict[str, Node] = {}  # those that have a kubelet
        self._without_body = Assignment("a pod that is being read")  # it has no nodes
        self._pods: dict[Key, Assignment] = {}
        self._nodes_of = Relation[Key, str]()  # each pod of the cluster, and the node it is on
        self._consulted = Relation[Key, Key]()  # each pod, and its PVCs and PVs
        desired.register_kind(work_info(PODS_COMPLETE.kind))
        desired.put(make_work(PODS_COMPLETE.kind, PODS_COMPLETE.name, _PodsComplete()))

    async def run(self) -> None:
        await self._missing.run()

    def is_assigned(self, pod: Key) -> bool:
        return pod in self._pods

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if new and new.has_kubelet:
            before, self._nodes[new.name] = self._nodes.get(new.name), new
            if before is None:
                self._add_node(new.name)
            elif before.dedicated != new.dedicated:
                self._reassign(new.name)
            if not new.kubelet_starting:
                self._desired.add_node(self._complete, new.name)
        elif old and old.name in self._nodes:
            self._remove_node(old.name)

    def on_lookup(self, kind_ref: KindRef) -> None:
        if not self._nodes or kind_ref not in _KIND_REFS:
            return
        self._desired.declare_kinds(self._shared, self._sources.resolved_kinds(_KIND_REFS))
        for key in self._sources.keys(kind_ref):
            self.on_item(key)

    def on_item(self, key: Key) -> None:
        if not self._nodes:
            return
        if key.kind == POD:
            source = self._sources.watched(POD)
            self._nodes_of.relate(key, set(source.node_names_of(key)) if source else set())
            self._assign_pod(key)
        elif key.kind in CLUSTER_WIDE_KINDS:
            exists = key in self._desired.items
            (self._desired.add_key if exists else self._desired.remove_key)(self._shared, key)
        elif key.kind in (VOLUME_CLAIM, VOLUME):
            for pod in self._consulted.lefts(key):
                self._assign_pod(pod)

    def _add_node(self, node: str) -> None:
        self._desired.add_node(self._shared, node)
        self._desired.referrers[node] = _REFERRERS
        if len(self._nodes) == 1:
            self._desired.add_key(self._complete, PODS_COMPLETE)
            for kind_ref in _KIND_REFS:
                self._sources.use(kind_ref)
            for kind_ref in _KIND_REFS:
                self.on_lookup(kind_ref)
        else:
            self._reassign(node)

    def _reassign(self, node: str) -> None:
        for key in self._nodes_of.lefts(node):
            self.on_item(key)

    def _remove_node(self, node: str) -> None:
        self._desired.remove_node(self._complete, node)
        self._desired.remove_node(self._shared, node)
        del self._desired.referrers[node], self._nodes[node]
        for key in self._nodes_of.lefts(node):
            self._assign_pod(key)
        if not self._nodes:
            self._desired.release(self._shared)
            self._desired.release(self._complete)
            self._nodes_of = Relation()
            for kind_ref in _KIND_REFS:
                self._sources.stop_using(kind_ref)

    def _assign_pod(self, key: Key) -> None:
        self._withheld.forget(key)
        node = next((self._nodes[name] for name in self._nodes_of.rights(key) if name in self._nodes), None)
        pod = self._read_pod(key) if node else None
        if node is None or pod is None:
            self._release_pod(key)
        elif isinstance(
            sent := why_withheld(pod, node, self._system_namespace) or self.revise(key, pod, node.name), str
        ):
            self._release_pod(key)
            self._withheld.on_withheld(key, pod, sent)
        else:
            needed, consulted = references(sent, self._find)
            if key not in self._pods:
                self._pods[key] = Assignment(f"Pod {key.namespace}/{key.name}", receipts=True, last=key)
            for need in set(needed) - self._pods[key].keys:
                self._missing.expect(need)
            rights = self._rights.require(key, sent, node.name)
            self._set_pull_secrets(self._pods[key], only_for_pulls(sent, self._find))
            self._desired.assign(self._pods[key], {node.name}, {key, *needed, *rights})
            self._desired.set_variant(self._pods[key], key, None if sent is pod else make_item(POD, sent))
            self._consulted.relate(key, consulted)
            self.pod_changed.notify(key, pod)
        if node is None or pod is not None:
            self._desired.remove_key(self._without_body, key)
        # The node may hold that pod and what it needs already, and must delete none of them meanwhile.
        self._desired.freeze({POD} if self._without_body.keys else set(), "pods")

    def _set_pull_secrets(self, assignment: Assignment, keys: frozenset[Key]) -> None:
        """A running pod may come to read one of them, as through an ephemeral container."""
        if changed := assignment.pull_secrets ^ keys:
            assignment.pull_secrets = keys
            if assignment.nodes:
                self._desired.keys_changed.notify(assignment.snapshot_nodes(), changed)

    def _read_pod(self, key: Key) -> Json | None:
        """None while the body is being loaded. It was dropped only if the pod's Node was not an edge node then."""
        source = self._sources.watched(POD)
        item = source and source.item_of(key)
        if source and item and not item.loaded:
            self._desired.add_key(self._without_body, key)
            item = source.item_of(key)
        return msgspec.json.decode(item.body, type=Json) if item and item.loaded else None

    def _release_pod(self, key: Key) -> None:
        if assignment := self._pods.pop(key, None):
            self._rights.release(key)
            self._desired.release(assignment)
            self._consulted.relate(key, set())
            self.pod_released.notify(key)

    def _find(self, key: Key) -> Json | None:
        item = self._desired.items.get(key)
        return msgspec.json.decode(item.body, type=Json) if item else None
