"""cloudcore keeps the list of the nodes that it may impersonate. It runs under the chart's default account."""

import re

import pytest

from cloudcore.controllers.pods.impersonation_role import ROLE_NAME, ImpersonationRole
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.kube.api import connect
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_metadata import KUBELET_ANNOTATION
from lab.chart_account import chart_account, may
from lab.client import Client
from lab.waiting import eventually, until, until_equal
from support.account_attempts import changed, edge_node
from support.kubelet_calls import call_as_kubelet, wait_event


def listed(api):
    """The names of each rule."""
    return [rule.get("resourceNames") for rule in api.get("ClusterRole", ROLE_NAME)["rules"] or ()]


def add_kubelet_node(api, name):
    api.create(changed(edge_node(name), f"metadata annotations {KUBELET_ANNOTATION}", "true"))


@pytest.fixture
def kubeconfig(make_site, cluster):
    with chart_account(cluster) as kubeconfig:
        yield kubeconfig


@pytest.fixture
def site(make_site, kubeconfig):
    with make_site(kubeconfig=kubeconfig) as site:
        yield site


def test_the_role_follows_the_nodes_with_a_kubelet(site):
    site.api.create(edge_node("sensor"))
    for name in ("till", "any.other-name"):
        add_kubelet_node(site.api, name)
    until_equal(lambda: listed(site.api), [["system:node:any.other-name", "system:node:till"]], "both names")

    site.api.delete("Node", "till")
    until_equal(lambda: listed(site.api), [["system:node:any.other-name"]], "one name")

    site.api.delete("Node", "any.other-name")
    until_equal(lambda: listed(site.api), [], "no rule, as one without names would cover everyone")


def test_no_event_is_lost_by_a_new_kubelet_or_after_a_reset_of_the_role(site, kubeconfig):
    edge = site.add_edge("till")
    call_as_kubelet(edge, "first")
    wait_event(site, "first")

    site.api.patch("ClusterRole", ROLE_NAME, {"rules": None})
    with Client(kubeconfig) as account:
        until(lambda: not may(account, "impersonate", "users", name="system:node:till"), "the reset to apply")
    call_as_kubelet(edge, "second")
    wait_event(site, "second")

    assert listed(site.api) == [["system:node:till"]]
    assert not re.search("impersonat|dropped", "".join(site.logs().values()))


async def start_role(api, start, *, is_leader):
    nodes = NodeCache(api, DesiredState())
    role = ImpersonationRole(api, nodes, DeviceRegistry(), lambda: is_leader)
    nodes.changed.add(role.on_node)
    start(nodes.informer.run())
    start(role.run())
    await nodes.informer.loaded.wait()
    return role


async def test_a_follower_lists_a_node_whose_call_is_refused(cluster, kubeconfig, start):
    """As during an upgrade, while the leader is of a release that keeps no list."""
    add_kubelet_node(cluster.api, "old")
    async with connect(kubeconfig) as api:
        role = await start_role(api, start, is_leader=False)
        await eventually(lambda: listed(cluster.api) == [["system:node:old"]], "the list of its start")
        add_kubelet_node(cluster.api, "new")

        await api.granted_by(role.grant).as_node("new").get("/api/v1/nodes/new")


async def test_a_node_without_a_kubelet_is_never_listed(cluster, kubeconfig, start, monkeypatch):
    monkeypatch.setattr("cloudcore.controllers.pods.impersonation_role._WAIT_SECONDS", 0.5)
    cluster.api.create(edge_node("sensor"))
    async with connect(kubeconfig) as api:
        role = await start_role(api, start, is_leader=True)
        with pytest.raises(ApiError, match="cannot impersonate"):
            await api.granted_by(role.grant).as_node("sensor").get("/api")
    assert listed(cluster.api) == []


async def test_a_call_fails_as_transient_while_the_role_cannot_be_written(
    cluster, kubeconfig, start, monkeypatch
):
    monkeypatch.setattr("cloudcore.controllers.pods.impersonation_role._WAIT_SECONDS", 0.5)
    add_kubelet_node(cluster.api, "till")
    async with connect(kubeconfig) as api:
        role = await start_role(api.writing_while(lambda: False), start, is_leader=True)
        with pytest.raises(ApiError, match="does not list till yet") as refused:
            await api.granted_by(role.grant).as_node("till").get("/api")
    assert refused.value.transient


async def test_a_fixed_list_is_left_alone_and_its_refusals_stand(make_site, cluster, start, caplog):
    for name in ("till", "other"):
        add_kubelet_node(cluster.api, name)
    with chart_account(cluster, {"pods": {"nodeNames": ["till"]}}) as kubeconfig:
        async with connect(kubeconfig) as api:
            role = await start_role(api, start, is_leader=True)
            api = api.granted_by(role.grant)
            await api.as_node("till").get("/api")
            with pytest.raises(ApiError, match="cannot impersonate"):
                await api.as_node("other").get("/api")
            assert not caplog.messages


async def test_a_role_that_comes_later_is_found_by_the_next_refused_call(
    cluster, kubeconfig, start, monkeypatch
):
    monkeypatch.setattr("cloudcore.controllers.pods.impersonation_role._ABSENT_RECHECK_SECONDS", 0)
    empty = cluster.api.get("ClusterRole", ROLE_NAME) | {"metadata": {"name": ROLE_NAME}}
    cluster.api.delete("ClusterRole", ROLE_NAME)
    add_kubelet_node(cluster.api, "till")
    async with connect(kubeconfig) as api:
        role = await start_role(api, start, is_leader=False)
        assert not await role.grant("till")

        cluster.api.create(empty)

        await api.granted_by(role.grant).as_node("till").get("/api")
