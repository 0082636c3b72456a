"""The controller's bookkeeping against the rule that it stands for, over random changes in any order."""

import random
from unittest.mock import Mock

import msgspec
import pytest

from cloudcore.controllers.services.controller import ServiceController
from cloudcore.desired.kind_source import KindSource
from cloudcore.desired.kinds import KindRef
from cloudcore.desired.node_view import NodeView
from cloudcore.desired.nodes import parse_node
from cloudcore.desired.placement import node_names_of
from cloudcore.desired.source_manager import KindLookup, SourceManager
from cloudcore.desired.state import Assignment, DesiredState
from cloudcore.kube.node_metadata import KEY_ANNOTATION, KUBELET_ANNOTATION, SITE_LABEL
from proto.items import Key, make_item
from proto.sync.services import KUBERNETES_SERVICE, SERVICE, SERVICE_NAME_LABEL
from proto.sync.status_overlay import ENDPOINT_SLICE, POD

NODES = "a", "b", "c", "d"
NAMESPACES = "default", "shop"
SERVICES = [Key(SERVICE, namespace, name) for namespace in NAMESPACES for name in ("kubernetes", "web")]
SLICES = [Key(ENDPOINT_SLICE, namespace, name) for namespace in NAMESPACES for name in "xyz"]


class Cluster:
    """Stands in for the SourceManager, and keeps the plain facts from which `expected` applies the rule."""

    def __init__(self):
        self.desired = DesiredState()
        self.controller = ServiceController(self.desired, self)
        self.desired.coverage_changed.add(self._on_coverage)
        self.desired.kinds_changed.add(self.controller.on_kinds)
        self.desired.retainers.append(self.controller.retains)
        self.desired.keys_changed.add(
            lambda nodes, keys: self.notified.update((n, k) for n in nodes for k in keys)
        )
        self.notified, self.failures = set(), []
        self.nodes, self.pods, self.objects = {}, {}, {}
        self.policy = Assignment("a policy")
        self.use = self.stop_using = Mock()
        self._version = 0
        self._sources = {kind: KindSource(Mock(item_kind=kind), Mock()) for kind in (SERVICE, ENDPOINT_SLICE)}
        self._sources[ENDPOINT_SLICE].node_names_of = lambda key: node_names_of(
            key.kind, self.objects.get(key, {})
        )

    def _on_coverage(self, *arguments):
        try:
            self.controller.on_coverage(*arguments)
        except Exception as error:  # Handlers would only log it
            self.failures.append(error)

    resolved_kinds, keys = SourceManager.resolved_kinds, SourceManager.keys

    def watched(self, kind):
        return self._sources[kind]

    def lookup(self, kind_ref: KindRef):
        return KindLookup(self._sources[str(kind_ref)], None)

    def set_node(self, name, site, *, kubelet=True, exists=True):
        annotations = {KEY_ANNOTATION: "key", KUBELET_ANNOTATION: "true"} if kubelet else {}
        labels = {} if site is None else {SITE_LABEL: site}
        metadata = {"name": name, "uid": name, "labels": labels, "annotations": annotations}
        old = self.nodes.pop(name, None)
        if exists:
            self.nodes[name] = parse_node({"metadata": metadata})
        self.controller.on_node(old, self.nodes.get(name))
        for pod in [pod for pod, node in self.pods.items() if node == name and not (exists and kubelet)]:
            self.set_pod(pod, None)

    def set_pod(self, key, node):
        self.pods.pop(key, None)
        if node in self.kubelets():
            self.pods[key] = node
            self.controller.on_pod(key, {"spec": {"nodeName": node}})
        else:
            self.controller.on_pod_released(key)

    def put(self, key, service=None, nodes=(), uid="1"):
        self._version += 1
        labels = {SERVICE_NAME_LABEL: service} if service else {}
        metadata = {"name": key.name, "namespace": key.namespace, "uid": uid, "labels": labels}
        metadata |= {"resourceVersion": str(self._version), "generation": self._version}
        metadata["annotations"] = {"endpoints.kubernetes.io/last-change-trigger-time": str(self._version)}
        endpoints = [{"addresses": [node or "plc"]} | ({"nodeName": node} if node else {}) for node in nodes]
        self.objects[key] = {"metadata": metadata, "endpoints": endpoints or None}
        self.desired.put(make_item(key.kind, self.objects[key]))
        self._sources[key.kind].set_labels(key, labels)
        self.controller.on_item(key)

    def delete(self, key):
        self.objects.pop(key, None)
        self.desired.drop(key)
        self._sources[key.kind].set_labels(key, None)
        self.controller.on_item(key)

    def kubelets(self):
        return [name for name, node in self.nodes.items() if node.has_kubelet]

    def items(self):
        return {
            (n, key): item for n in NODES for key in SERVICES + SLICES if (item := self.desired.get(n, key))
        }

    def held(self, node):
        return {
            key: addresses(msgspec.json.decode(item.body))
            for (n, key), item in self.items().items()
            if n == node
        }

    def expected(self, node):
        selected = self.policy.keys & self.objects.keys() if node in self.policy.nodes else set()
        if node not in self.kubelets():
            return {key: addresses(self.objects[key]) for key in selected}
        label = self.nodes[node].labels.get(SITE_LABEL)
        site = {node} | {
            name for name, one in self.nodes.items() if label and one.labels.get(SITE_LABEL) == label
        }
        slices = {key: obj for key, obj in self.objects.items() if key.kind == ENDPOINT_SLICE}
        owners = {
            key: Key(SERVICE, key.namespace, obj["metadata"]["labels"].get(SERVICE_NAME_LABEL))
            for key, obj in slices.items()
        }
        here = {key for key, obj in slices.items() if site & set(addresses(obj))}
        namespaces = {pod.namespace for pod, its in self.pods.items() if its == node}
        services = {KUBERNETES_SERVICE, *(owners[key] for key in here if owners[key].name)}
        services |= {key for key in self.objects if key.kind == SERVICE and key.namespace in namespaces}
        services |= {key for key in self.policy.keys if key.kind == SERVICE and node in self.policy.nodes}
        following = {
            key
            for key, obj in slices.items()
            if owners[key] == KUBERNETES_SERVICE or (owners[key] in services and "plc" in addresses(obj))
        }
        return {
            key: [one for one in addresses(self.objects[key]) if one in site | {"plc"}]
            for key in (services | here | following | selected) & self.objects.keys()
        }


def addresses(obj):
    return sorted(endpoint["addresses"][0] for endpoint in obj["endpoints"] or ())


def change(cluster, choose):
    def some(values):
        return choose.sample(list(values), choose.randint(0, min(len(values), 3)))

    match choose.randrange(8):
        case 0 | 1:
            site, kubelet = choose.choice([None, "", "north", "north", "a"]), choose.random() < 0.7
            cluster.set_node(choose.choice(NODES), site, kubelet=kubelet, exists=choose.random() < 0.85)
        case 2:
            cluster.set_pod(
                Key(POD, choose.choice(NAMESPACES), choose.choice("pq")), choose.choice([*NODES, None])
            )
        case 3:
            cluster.put(choose.choice(SERVICES))
        case 4 | 5:
            service = choose.choice(["web", "web", "kubernetes", None])
            cluster.put(choose.choice(SLICES), service, some([*NODES, None]), choose.choice("1112"))
        case 6:
            cluster.delete(choose.choice(SERVICES + SLICES))
        case 7:
            cluster.desired.assign(cluster.policy, set(some(NODES)), set(some(SERVICES + SLICES)))


@pytest.mark.parametrize("seed", range(20))
def test_each_node_is_assigned_what_the_rule_says_and_hears_of_each_change(seed):
    cluster, choose = Cluster(), random.Random(seed)
    for _ in range(150):
        before = cluster.items()
        cluster.notified.clear()
        change(cluster, choose)
        assert cluster.failures == []
        assert {node: cluster.held(node) for node in NODES} == {
            node: cluster.expected(node) for node in NODES
        }
        assert {pair for pair, _ in before.items() ^ cluster.items().items()} <= cluster.notified


def two_shops():
    cluster = Cluster()
    cluster.set_node("a", None)
    cluster.set_node("b", None)
    cluster.put(SLICES[0], "web", ["a", None, "b"])
    return cluster


def test_another_sites_change_or_a_new_order_leaves_a_node_alone():
    cluster = two_shops()
    item = cluster.desired.get("a", SLICES[0])
    cluster.notified.clear()

    cluster.put(SLICES[0], "web", [None, "c", "a"])

    assert cluster.desired.get("a", SLICES[0]) == item
    assert {node for node, _ in cluster.notified} == {"b"}


def test_a_changed_variant_is_sent_as_a_delta():
    cluster = two_shops()
    stored = cluster.desired.get("a", SLICES[0])

    cluster.put(SLICES[0], "web", ["a", "b"])

    assert cluster.desired.packer.pack(cluster.desired.get("a", SLICES[0]), stored.object_version.hash).base


def test_a_slice_whose_body_is_being_loaded_is_neither_sent_nor_removed():
    cluster = two_shops()
    whole = cluster.desired.items[SLICES[0]]
    cluster.desired.items[SLICES[0]] = whole._replace(body=b"")
    cluster.controller.on_item(SLICES[0])
    assert not cluster.desired.get("a", SLICES[0]).loaded

    cluster.desired.put(whole)
    cluster.controller.on_item(SLICES[0])
    assert cluster.held("a") == {SLICES[0]: ["a", "plc"]}


def test_a_slice_that_no_node_wants_is_not_assigned_so_that_its_body_can_be_dropped():
    cluster = two_shops()
    cluster.put(SLICES[0], "web", ["worker", None])
    assert not cluster.desired.is_assigned(SLICES[0])


@pytest.mark.parametrize("kind", [POD, SERVICE, ENDPOINT_SLICE])
def test_nothing_is_removed_while_a_reason_to_hold_it_is_not_loaded(kind):
    cluster = two_shops()
    view, keys = NodeView(cluster.desired, "a"), (SERVICES[-1], SLICES[-1])
    cluster.desired.freeze({kind})
    assert all(view.is_retained(key, "1") for key in keys)
    cluster.desired.freeze(set())
    assert not any(view.is_retained(key, "1") for key in keys)
