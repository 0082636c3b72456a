"""What a join writes on the Node, and which names a device cannot take."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from cloudcore.kube.api import connect
from cloudcore.trust.tokens import TokenUsage, find_token
from edgecore.identity.first_boot import ensure_joined
from kubetether.errors import UserError
from lab.waiting import eventually
from proto.names import node_id
from support.edge_nodes import DEFAULT_LABELS, bound_pod, grant_in, restrictions, taint_keys, wait_allowed
from support.join_server import serving

HOSTNAME, OS, ARCH = (f"kubernetes.io/{name}" for name in ("hostname", "os", "arch"))
AZURE = "kubernetes.azure.com/managed"
LONG_NAME = "till." + "a" * 60


def labels_of(cluster, name):
    return cluster.api.get("Node", name)["metadata"]["labels"]


@pytest.fixture
def platform(monkeypatch):
    """Sets what the device says about itself."""

    def say(system, machine):
        monkeypatch.setattr("platform.system", lambda: system)
        monkeypatch.setattr("platform.machine", lambda: machine)

    return say


async def test_a_new_node_has_the_defaults_unless_the_token_says_otherwise(cloud, cluster, tmp_path):
    await cloud.join("till", tmp_path / "a", await cloud.mint(labels={AZURE: "true"}))
    assert cluster.api.get("Node", "till")["spec"]["providerID"] == "kubetether://till"
    assert labels_of(cluster, "till").items() >= (DEFAULT_LABELS | {AZURE: "true"}).items()


async def test_a_replacement_brings_back_no_default_that_was_removed(cloud, cluster, tmp_path):
    await cloud.join("till", tmp_path / "old")
    assert AZURE in labels_of(cluster, "till")
    before = cluster.api.patch("Node", "till", {"metadata": {"labels": {AZURE: None}}})
    await cloud.join("till", tmp_path / "new", await cloud.mint(node="till", replace=True))
    assert labels_of(cluster, "till") == before["metadata"]["labels"]
    assert cluster.api.get("Node", "till")["spec"] == before["spec"]


@pytest.mark.parametrize(
    ("options", "annotations", "taints"),
    [
        ({}, set(), {"no-kubelet"}),
        ({"dedicated": True}, {"dedicated"}, {"no-kubelet", "edge"}),
        ({"no_kubelet": True}, {"no-kubelet"}, {"no-kubelet"}),
        ({"dedicated": True, "no_kubelet": True}, {"dedicated", "no-kubelet"}, {"no-kubelet", "edge"}),
    ],
)
async def test_a_node_is_restricted_from_its_creation(cloud, cluster, tmp_path, options, annotations, taints):
    await cloud.join("till", tmp_path / "a", await cloud.mint(**options))
    node = cluster.api.get("Node", "till")
    assert (restrictions(node), taint_keys(node)) == (annotations, taints)


@pytest.mark.parametrize("folder", ["old", "new"], ids=["repeated", "replaced"])
async def test_a_later_join_adds_its_restrictions_and_lifts_none(cloud, cluster, tmp_path, folder):
    await cloud.join("till", tmp_path / "old", await cloud.mint(dedicated=True))
    with_kubelet = {"annotations": {"kubetether.io/kubelet": "true"}}
    own_taint = {"key": "example.com/repair", "effect": "NoSchedule"}
    cluster.api.patch("Node", "till", {"metadata": with_kubelet, "spec": {"taints": [own_taint]}})

    await cloud.join("till", tmp_path / folder, await cloud.mint(node="till", replace=True, no_kubelet=True))
    node = cluster.api.get("Node", "till")
    assert (restrictions(node), taint_keys(node)) == ({"dedicated", "no-kubelet"}, {"edge", "no-kubelet"})
    assert own_taint in node["spec"]["taints"]
    assert "kubetether.io/kubelet" not in node["metadata"]["annotations"]


async def test_a_platform_that_go_lacks_becomes_no_label(cloud, cluster, tmp_path, platform):
    platform("payments", "canary")
    await cloud.join("till", tmp_path / "a")
    assert labels_of(cluster, "till").items() >= {OS: "unknown", ARCH: "unknown"}.items()


async def test_a_token_fixes_the_platform(cloud, cluster, tmp_path, platform):
    platform("Linux", "s390x")
    await cloud.join("till", tmp_path / "a", await cloud.mint(labels={ARCH: "arm64"}))
    assert labels_of(cluster, "till").items() >= {OS: "linux", ARCH: "arm64"}.items()


async def test_only_a_replacement_changes_the_platform(cloud, cluster, tmp_path, platform):
    token = await cloud.mint(node="till", replace=True)
    for folder, machine, label in [("a", "x86_64", "amd64"), ("a", "s390x", "amd64"), ("b", "i686", "386")]:
        platform("Linux", machine)
        await cloud.join("till", tmp_path / folder, token)
        assert labels_of(cluster, "till")[ARCH] == label


async def test_a_name_that_is_another_nodes_hostname_label_is_refused(cloud, cluster, tmp_path):
    metadata = {"name": "worker.internal", "labels": {HOSTNAME: "worker"}}
    cluster.api.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
    with pytest.raises(UserError, match="hostname label of another Node"):
        await cloud.join("worker", tmp_path / "a")
    assert cluster.api.names("Node") == {"worker.internal"}


async def test_the_short_id_of_a_long_name_is_refused_even_before_that_node_joins(cloud, cluster, tmp_path):
    with pytest.raises(UserError, match="form of a short id"):
        await cloud.join(node_id(LONG_NAME), tmp_path / "a")
    await cloud.join(LONG_NAME, tmp_path / "b")
    assert cluster.api.names("Node", labels=f"{HOSTNAME}={node_id(LONG_NAME)}") == {LONG_NAME}


async def test_a_name_with_pods_needs_a_token_that_names_it(cloud, cluster, namespace, tmp_path):
    cluster.api.within(namespace).create(bound_pod("payroll", "gone"))
    token = await cloud.mint(uses=1)
    with pytest.raises(UserError, match=r"pods are bound to the name gone.*token --node gone") as refused:
        await cloud.join("gone", tmp_path / "a", token)
    assert "payroll" not in str(refused.value) and cluster.api.names("Node") == set()
    assert (await find_token(cloud.api, "kubetether", token.id)).usage == TokenUsage(0)

    await cloud.join("gone", tmp_path / "a", await cloud.mint(node="gone"))
    # Its own pods do not keep a device from repeating its join.
    await cloud.join("gone", tmp_path / "a", token)


async def test_an_unattended_join_waits_until_the_pods_are_gone(cloud, cluster, namespace, tmp_path, caplog):
    api = cluster.api.within(namespace)
    api.create(bound_pod("agent", "reborn"))
    (tmp_path / "token").write_text((await cloud.mint(uses=1)).reveal())
    async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
        tasks.create_task(ensure_joined(cloud.url, tmp_path / "token", "reborn", tmp_path / "a", None))
        await eventually(lambda: "pods are bound" in caplog.text, "the refusal in the device's log", 60)
        api.delete("Pod", "agent")
    assert api.names("Node") == {"reborn"}


@pytest.fixture
def podless_kubeconfig(cluster):
    """Of a cloudcore that may enroll devices, and may list no pods."""
    cluster.grant("podless", [{"apiGroups": [""], "resources": ["nodes", "secrets"], "verbs": ["*"]}])
    wait_allowed(cluster, "podless", "create", "nodes")
    return cluster.kubeconfig_for("podless")


async def test_a_cloudcore_that_may_list_no_pods_enrolls_and_is_refused_only_once(
    cloud, cluster, podless_kubeconfig, tmp_path
):
    def refusals():
        return REGISTRY.get_sample_value("kubetether_api_errors_total", {"status": "403"}) or 0

    before = refusals()
    async with connect(podless_kubeconfig) as api, serving(cloud.replica_routes(api), cloud.authority) as url:
        for name in ("till-1", "till-2"):
            await cloud.join(name, tmp_path / name, url=url)
    assert cluster.api.names("Node") == {"till-1", "till-2"}
    assert refusals() == before + 1


async def test_pods_are_found_with_rights_in_only_the_watched_namespaces(
    cloud, cluster, namespace, podless_kubeconfig, tmp_path
):
    cluster.api.within(namespace).create(bound_pod("payroll", "gone"))
    grant_in(cluster, namespace, "podless", {"resources": ["pods"], "verbs": ["list"]})
    async with connect(podless_kubeconfig) as api:
        api.watch_namespaces = frozenset({"default", namespace})
        async with serving(cloud.replica_routes(api), cloud.authority) as url:
            with pytest.raises(UserError, match="pods are bound"):
                await cloud.join("gone", tmp_path / "a", url=url)
            await cloud.join("free", tmp_path / "a", url=url)
