"""Watches that end. The API server's own metrics count what it serves, for a kind that nothing else reads."""

import asyncio
import re
from contextlib import asynccontextmanager

import pytest

from cloudcore.kube import outages
from cloudcore.kube.api import connect
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import Resource
from lab.servers.relay import Relay
from lab.waiting import eventually

TEMPLATES = Resource("v1", "PodTemplate", "podtemplates", True)


def template(name, **labels):
    spec = {"spec": {"containers": [{"name": "app", "image": "app"}]}}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": metadata, "template": spec}


def served_lists(cluster):
    pattern = r'^apiserver_request_total\{.*resource="podtemplates",scope="namespace".*verb="LIST".* (\d+)$'
    return sum(map(int, re.findall(pattern, cluster.api.request_text("GET", "/metrics"), re.MULTILINE)))


@pytest.fixture
def client(cluster, namespace):
    client = cluster.api.within(namespace)
    client.create(template("first"))
    return client


@pytest.fixture
def relay(cluster):
    with Relay(cluster.port) as relay:
        yield relay


@pytest.fixture
async def api(cluster, relay):
    """`api.watched` has the parameters of each watch that the server accepted, and `api.checks` counts its reads."""
    async with connect(cluster.kubeconfig_for("far", groups=["system:masters"], port=relay.port)) as api:
        watch, api.watched, api.overrides = api.watch, [], {}

        @asynccontextmanager
        async def noting_watch(path, params, deadline_seconds):
            async with watch(path, params | api.overrides, deadline_seconds) as events:
                api.watched.append(params)
                yield events

        async def counting_get(path, **params):
            assert params["fieldSelector"].startswith("metadata.name=")
            page = await get(path, **params)
            api.checks += 1
            return page

        get, api.checks = api.get, 0
        api.watch, api.get = noting_watch, counting_get
        yield api


@pytest.fixture
def follow(api, cluster, namespace, client, start):
    async def follow(**options):
        before = served_lists(cluster)
        informer = Informer(api, TEMPLATES, dict, lambda *_: None, namespace=namespace, **options)
        informer.lists = lambda: served_lists(cluster) - before - api.checks
        start(informer.run())
        await eventually(lambda: api.watched)
        return informer

    return follow


def names_in(informer):
    return {name for _, name in informer.objects}


async def test_a_cut_watch_resumes(api, relay, client, follow):
    informer = await follow()
    for watches in (2, 3, 4):
        relay.cut()
        client.create(template(f"after-{watches}"))
        await eventually(lambda count=watches: len(informer.objects) == count)
    assert (informer.lists(), len(api.watched)) == (1, 4)


async def test_a_watch_that_the_server_closes_early_resumes(api, follow):
    api.overrides = {"timeoutSeconds": 1}
    informer = await follow()
    await eventually(lambda: len(api.watched) >= 2)
    assert (informer.lists(), informer.problem) == (1, None)


@pytest.mark.parametrize("change", ["edited", "deleted"])
async def test_a_change_to_the_newest_object_in_an_outage_is_no_restore(api, relay, client, follow, change):
    informer = await follow()
    relay.refuse()
    if change == "edited":
        client.apply(template("first", size="large"))
    else:
        client.delete("PodTemplate", "first")
    client.create(template("second"))
    await eventually(lambda: informer.problem)
    relay.restore()
    await eventually(lambda: "second" in names_in(informer))
    assert (informer.lists(), api.checks, len(api.watched), informer.problem) == (1, 2, 2, None)
    assert names_in(informer) == client.names("PodTemplate")


async def test_the_end_of_an_outage_ends_a_long_back_off(api, relay, follow, monkeypatch):
    monkeypatch.setattr(outages, "backoff_seconds", lambda *_: 3600)
    informer = await follow()
    relay.refuse()
    await eventually(lambda: api.outages._down)
    relay.restore()
    await eventually(lambda: informer.problem is None)
    assert informer.lists() == 1


async def test_the_deadline_of_a_watch_counts_from_its_admission(api, relay, namespace):
    relay.stall()
    asyncio.get_running_loop().call_later(1.5, relay.restore)
    async with api.watch(TEMPLATES.path(namespace), {"timeoutSeconds": 600}, 1):
        assert api.watched
