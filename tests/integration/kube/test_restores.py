"""Informers that run while etcd is restored from a snapshot."""

from types import SimpleNamespace

import pytest

from cloudcore.ha.leases import LeaseHolder, Leases
from cloudcore.kube import reflector
from lab import manifests
from lab.manifests import config_map
from lab.servers.relay import Relay
from lab.waiting import eventually, until
from support.informers import fill, rearrange, running_informer, warnings

pytestmark = pytest.mark.staged


@pytest.fixture(scope="module")
def cluster(make_cluster):
    with make_cluster() as cluster:
        yield cluster


@pytest.fixture
def scene(cluster, namespace, tmp_path):
    """A namespace that is filled before the snapshot, and a link to the API server that the test controls."""
    client = cluster.api.within(namespace)
    fill(client)
    with Relay(cluster.port) as relay:
        kubeconfig = cluster.kubeconfig_for("far", groups=["system:masters"], port=relay.port)
        yield SimpleNamespace(
            client=client, relay=relay, kubeconfig=kubeconfig, snapshot=tmp_path / "snapshot.db"
        )


def values(client):
    return {
        (client.namespace, one["metadata"]["name"]): one["data"]["value"] for one in client.list("ConfigMap")
    }


def revision(client):
    return int(client.request("GET", client.path("ConfigMap"))["metadata"]["resourceVersion"])


def advance(cluster, to):
    """Raises the revision with writes to another kind."""
    for _ in range(1000):
        if (now := revision(cluster.api)) > to:
            return
        cluster.api.apply(manifests.secret("filler", {"revision": str(now)}))
    raise AssertionError("the revision does not advance")


async def lose_changes(cluster, scene, informer):
    """Returns the revision that the informer has reached, which is well past the snapshot's."""
    await eventually(informer.loaded.is_set)
    cluster.etcd.snapshot(scene.snapshot)
    advance(cluster, to=revision(scene.client) + 30)
    rearrange(scene.client)
    await eventually(lambda: (None, "new") in informer.changes)
    return revision(scene.client)


def restores_in(caplog):
    return [message for message in warnings(caplog) if "restored" in message]


@pytest.mark.parametrize("overtaken", [False, True])
async def test_a_restore_is_noticed_when_the_watch_resumes(cluster, namespace, scene, caplog, overtaken):
    async with running_informer(scene.kubeconfig, namespace) as informer:
        reached = await lose_changes(cluster, scene, informer)
        scene.relay.refuse()
        cluster.restore(scene.snapshot)
        if overtaken:
            advance(cluster, to=reached)
        scene.relay.restore()
        await eventually(lambda: informer.objects == values(scene.client) and not informer.problem)
    [message] = restores_in(caplog)
    assert ("is gone" if overtaken else "went back") in message


async def test_a_lost_lease_renewal_shows_a_restore_that_lost_no_change_of_the_kind(
    cluster, namespace, scene, caplog, start
):
    """The informer lists after the snapshot, and the new history changes an object before that version."""
    async with running_informer(scene.kubeconfig, namespace) as informer:
        leases = Leases(informer.api, namespace)
        holder = LeaseHolder(leases, "")
        assert await holder.take(leases.get("member"), "me", "")
        cluster.etcd.snapshot(scene.snapshot)
        advance(cluster, to=revision(scene.client) + 30)
        await holder._renew()
        informer.list_again(holder.lease.seen_at)
        await eventually(lambda: informer.listed_at > holder.lease.seen_at)
        reached = revision(scene.client)

        scene.relay.refuse()
        await eventually(lambda: informer.problem)
        cluster.restore(scene.snapshot)
        scene.client.create(config_map("missed", {"value": "missed"}))
        advance(cluster, to=reached)
        scene.relay.restore()
        await eventually(lambda: not informer.problem)
        assert "missed" not in informer.objects.values()

        await holder._renew()
        await eventually(lambda: informer.objects == values(scene.client))
    assert ["Lease member" in message for message in restores_in(caplog)] == [True]


async def test_a_restore_under_a_running_api_server_is_noticed_and_its_cache_is_not_trusted(
    cluster, namespace, scene, monkeypatch
):
    """The last test of this cluster, whose other watch caches stay wrong."""
    monkeypatch.setattr(reflector, "_WATCHES_PER_CHECK", 1)
    async with running_informer(scene.kubeconfig, namespace, watch_seconds=1) as informer:
        reached = await lose_changes(cluster, scene, informer)
        cluster.etcd.restore(scene.snapshot)
        until(lambda: revision(scene.client), "the API server to reach etcd")
        await eventually(lambda: informer.problem and "restart every API server" in informer.problem.message)
        assert informer.objects == values(scene.client)

        advance(cluster, to=reached + 30)
        scene.client.create(config_map("later", {"value": "later"}))
        await eventually(lambda: not informer.problem)
        await eventually(lambda: informer.objects == values(scene.client))
