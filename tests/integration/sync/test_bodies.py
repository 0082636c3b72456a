"""cloudcore keeps the body of an object only while it is assigned. Its parts run in this process."""

import asyncio

import pytest

from cloudcore.desired import bodies
from cloudcore.kube.api import Api
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_metadata import KEY_ANNOTATION, KUBELET_ANNOTATION
from cloudcore.startup import Startup
from lab import busy_cluster
from lab.manifests import secret, sync_policy
from lab.waiting import eventually
from proto.items import Key
from proto.names import SHARDS
from proto.sync.status_overlay import POD
from support.replica import SETTINGS, make_replica
from support.sync_checks import rule


@pytest.fixture
def admin(cluster, namespace, make_site):
    """`make_site` clears the cluster of Nodes and policies, before and after."""
    return cluster.api.within(namespace)


@pytest.fixture
def lists(monkeypatch):
    """The field selector of each list that is not an informer's, with a gate that holds those lists back."""

    class Lists(list):
        gate = asyncio.Event()

    selectors, list_all = Lists(), Api.list_all

    async def logged(api, path, **params):
        selectors.append(params.get("fieldSelector"))
        await selectors.gate.wait()
        async for obj in list_all(api, path, **params):
            yield obj

    selectors.gate.set()
    monkeypatch.setattr(Api, "list_all", logged)
    return selectors


@pytest.fixture
async def desired(admin, api, start, lists, monkeypatch):
    monkeypatch.setattr(bodies, "_CACHE_BYTES", 0)
    replica = make_replica(api)
    replica.served.update(frozenset(range(SHARDS)))
    add_node(admin, "till", {KEY_ANNOTATION: "0" * 64})
    start(replica.nodes.informer.run())
    start(Startup(api, SETTINGS, replica).run_sync())
    return replica.desired


def add_node(admin, name, annotations):
    admin.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "annotations": annotations}})


def select(admin, *names, kind="Secret", api_version="v1"):
    policy = sync_policy("some", rule(kind, api_version, names=list(names)))
    policy["spec"]["receipts"] = False
    admin.apply(policy)


async def wait_bodies(desired, admin, kind, expected):
    """`expected` says for each object in the namespace whether cloudcore has its body."""

    def bodies_held():
        items = (item for key, item in desired.items.items() if key[:2] == (kind, admin.namespace))
        return {item.key.name: bool(item.body) for item in items}

    await eventually(lambda: bodies_held() == expected, f"the bodies to be {expected}")


async def select_after_the_list(desired, admin, *names, kind="Secret", api_version="v1"):
    select(admin, "absent", kind=kind, api_version=api_version)
    keys = {Key(f"{api_version}/{kind}", admin.namespace, name) for name in names}
    await eventually(lambda: keys <= desired.items.keys(), "the kind to be listed")
    select(admin, *names, kind=kind, api_version=api_version)


async def test_a_body_comes_and_goes_with_its_assignment(admin, desired, lists):
    for name in ("login", "other"):
        admin.create(secret(name, {"k": name}))
    select(admin, "login")
    await wait_bodies(desired, admin, "v1/Secret", {"login": True, "other": False})
    select(admin, "other")
    await wait_bodies(desired, admin, "v1/Secret", {"login": False, "other": True})
    assert lists == ["metadata.name=other"]


async def test_what_a_policy_selects_is_read_only_once(admin, desired, lists):
    *listed, unwanted = busy_cluster.add_helm_secrets(admin, admin.namespace, 3, 100)
    select(admin, *listed, "watched")
    expected = dict.fromkeys(listed, True) | {unwanted: False}
    await wait_bodies(desired, admin, "v1/Secret", expected)
    admin.create(secret("watched", {"k": "v"}))
    await wait_bodies(desired, admin, "v1/Secret", expected | {"watched": True})
    assert lists == []


async def test_an_edit_of_an_assigned_object_needs_no_read(admin, desired, lists):
    admin.create(secret("login", {"k": "first"}))
    select(admin, "login")
    await wait_bodies(desired, admin, "v1/Secret", {"login": True})
    version = admin.patch("Secret", "login", {"stringData": {"k": "second"}})["metadata"]["resourceVersion"]
    key = Key("v1/Secret", admin.namespace, "login")
    await eventually(lambda: desired.items[key].object_version.version == version, "the edit")
    assert desired.items[key].body
    assert lists == []


async def test_many_bodies_are_read_with_one_list(admin, desired, lists, monkeypatch):
    monkeypatch.setattr(bodies, "_MAX_SINGLE_READS", 3)
    *wanted, unwanted = busy_cluster.add_helm_secrets(admin, admin.namespace, 6, 100)
    await select_after_the_list(desired, admin, *wanted)
    await wait_bodies(desired, admin, "v1/Secret", dict.fromkeys(wanted, True) | {unwanted: False})
    assert lists == [None]


async def test_a_name_with_the_punctuation_of_a_selector_is_read(admin, desired):
    name, group = "a,b=c\\d", "rbac.authorization.k8s.io/v1"
    admin.create({"apiVersion": group, "kind": "Role", "metadata": {"name": name}})
    await select_after_the_list(desired, admin, name, kind="Role", api_version=group)
    await wait_bodies(desired, admin, f"{group}/Role", {name: True})


async def test_a_server_that_cannot_list_by_name_is_listed_whole(admin, desired, lists, monkeypatch):
    list_all = Api.list_all

    def without_selectors(api, path, **params):
        if params:
            raise ApiError(400, "BadRequest", "field selectors are not supported")
        return list_all(api, path)

    monkeypatch.setattr(Api, "list_all", without_selectors)
    admin.create(secret("login", {"k": "v"}))
    await select_after_the_list(desired, admin, "login")
    await wait_bodies(desired, admin, "v1/Secret", {"login": True})


def add_pod(admin, name, node):
    container = {"name": "main", "image": "busybox"}
    spec = {"nodeName": node, "containers": [container], "imagePullSecrets": [{"name": name}]}
    admin.create(secret(name, {"k": "v"}))
    metadata = {"name": name}
    admin.create(
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": metadata,
            "spec": spec | {"terminationGracePeriodSeconds": 0},
        }
    )


@pytest.fixture
async def two_pods(admin, desired):
    """One on a device with a kubelet, and one on a Node that is not an edge node."""
    add_node(admin, "worker", {})
    add_pod(admin, "ours", "till")
    add_pod(admin, "theirs", "worker")
    admin.patch("Node", "till", {"metadata": {"annotations": {KUBELET_ANNOTATION: "true"}}})
    await wait_bodies(desired, admin, "v1/Secret", {"ours": True, "theirs": False})


async def test_the_pods_of_other_nodes_have_no_body(admin, desired, two_pods):
    await wait_bodies(desired, admin, POD, {"ours": True, "theirs": False})


async def test_pods_are_frozen_while_those_of_a_restored_edge_node_are_read(admin, desired, two_pods, lists):
    await eventually(lambda: POD not in desired.frozen, "the pods to be listed")
    lists.gate.clear()
    restored = {KEY_ANNOTATION: "1" * 64, KUBELET_ANNOTATION: "true"}
    admin.patch("Node", "worker", {"metadata": {"annotations": restored}})
    await eventually(lambda: POD in desired.frozen, "the pods to be frozen")

    lists.gate.set()
    await wait_bodies(desired, admin, "v1/Secret", {"ours": True, "theirs": True})
    assert desired.get("worker", Key(POD, admin.namespace, "theirs")).body
    assert POD not in desired.frozen
