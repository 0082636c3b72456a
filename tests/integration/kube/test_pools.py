"""Lease renewals while every connection for other calls is busy."""

import pytest

from cloudcore.ha.leases import LeaseHolder, Leases
from cloudcore.kube import transport
from cloudcore.kube.api import connect
from cloudcore.kube.resources import CONFIG_MAPS
from lab.servers.relay import Relay
from lab.waiting import eventually

CONNECTIONS = 3


@pytest.fixture
def relay(cluster):
    with Relay(cluster.port) as relay:
        yield relay


@pytest.fixture
async def api(cluster, relay, monkeypatch):
    monkeypatch.setattr(transport, "_POOL_CONNECTIONS", CONNECTIONS)
    async with connect(cluster.kubeconfig_for("far", groups=["system:masters"], port=relay.port)) as api:
        yield api


async def fill_pool(api, relay, namespace, start):
    """A call that asks for a watch is not answered in full, like a write behind a webhook that hangs."""
    before = relay.connections_accepted
    for _ in range(2 * CONNECTIONS):
        start(api.get(CONFIG_MAPS.path(namespace), watch="true"))
    await eventually(lambda: relay.connections_accepted == before + CONNECTIONS)


async def test_slow_calls_do_not_cost_a_replica_its_lease(api, relay, namespace, start):
    await fill_pool(api, relay, namespace, start)
    leases = Leases(api, namespace)
    holder = LeaseHolder(leases, "")
    assert await holder.take(leases.get("member"), "me", ""), holder.problem
    taken = holder.lease.version
    start(holder.keep_renewing())
    holder.annotate("example.com/renew", "now")
    await eventually(lambda: holder.lease.version != taken)


async def test_slow_heartbeats_do_not_cost_a_replica_its_lease(api, relay, namespace, start):
    await fill_pool(api.with_pool("node leases"), relay, namespace, start)
    leases = Leases(api, namespace)
    assert await LeaseHolder(leases, "").take(leases.get("member"), "me", "")
