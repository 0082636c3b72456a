"""What a kubelet's watches are sent when a mounted object changes. tests/e2e/test_workloads.py has a real kubelet."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from edgecore.kubelet import volume_refresh
from edgecore.kubelet.volume_refresh import VolumeRefresher
from proto.items import KindInfo
from proto.sync.changes import Changes
from proto.sync.status_overlay import POD
from support.edge_objects import CONFIG_MAP, config_map, item, put
from support.local_edge import MAPS, event, events, serve_local_edge

PODS = "/api/v1/pods"
KINDS = KindInfo(POD, "pods", True), KindInfo(CONFIG_MAP, "configmaps", True)
RUNNING = {"phase": "Running", "podIP": "10.0.0.2"}
TWICE = ["MODIFIED till"] * 2


def pod(name, mounts, status=RUNNING, node="till-1"):
    spec = {"nodeName": node, "schedulerName": "default", "volumes": [{"configMap": {"name": mounts}}]}
    return item(POD, name, spec=spec, status=status)


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(volume_refresh, "_CACHE_SECONDS", 0)
    monkeypatch.setattr(volume_refresh, "_GAP_SECONDS", 0)


@asynccontextmanager
async def edgecore(folder):
    async def hook(*arguments):
        await refresher.on_kubelet_watch(*arguments)

    async with serve_local_edge(folder, on_kubelet_watch=hook) as edge, asyncio.TaskGroup() as tasks:
        refresher = VolumeRefresher(edge.store)
        running = tasks.create_task(refresher.run())
        objects = pod("till", "prices"), pod("sign", "slogan"), config_map("prices"), config_map("slogan")
        await edge.commit(Changes(puts=objects, kinds=KINDS, unloaded=frozenset()))
        yield edge
        running.cancel()


async def watch(edge, path, fields, client="kubelet/v1.34.0"):
    query = {"watch": "true", "fieldSelector": fields, "resourceVersion": await edge.version()}
    return await edge.http.get(path, params=query, headers={"User-Agent": client})


async def watch_pods(edge, **options):
    return await watch(edge, PODS, "spec.nodeName=till-1", **options)


async def watch_map(edge, name="prices", **options):
    return await watch(edge, MAPS, f"metadata.name={name}", **options)


async def assert_nothing_else_is_due(edge, pods):
    """Another pod is refreshed after whatever was due before."""
    async with await watch_map(edge, "slogan"):
        assert await events(pods, 2) == ["MODIFIED sign"] * 2


async def test_only_the_kubelet_gets_the_pod_again_and_each_time_with_another_spec(tmp_path):
    async with edgecore(tmp_path) as edge:
        pods, others = await watch_pods(edge), await watch_pods(edge, client="kubectl/v1.34.0")
        prices = await watch_map(edge)
        sent = [(await event(pods))[1] for _ in TWICE]
        await edge.commit(put(config_map("prices", "two")))
        assert await events(prices, 1) == ["MODIFIED prices"]
        sent += [(await event(pods))[1] for _ in TWICE]

        stored = await edge.get("/api/v1/namespaces/shop/pods/till")
        assert len({one["spec"].pop("schedulerName") for one in (stored, *sent)}) == 5
        assert sent[-1]["metadata"]["resourceVersion"] == await edge.version()
        for one in (stored, *sent):
            del one["metadata"]["resourceVersion"]
        assert sent == [stored] * 4
        await assert_nothing_else_is_due(edge, pods)
        await edge.commit(put(pod("last", "none")))
        assert await events(others, 1) == ["ADDED last"]


async def test_the_pod_waits_until_the_kubelet_itself_has_the_object(tmp_path):
    async with edgecore(tmp_path) as edge:
        pods, others = await watch_pods(edge), await watch_map(edge, client="kubectl/v1.34.0")
        await edge.commit(put(config_map("prices", "two")))
        assert await events(others, 1) == ["MODIFIED prices"]
        await assert_nothing_else_is_due(edge, pods)
        async with await watch_map(edge):
            assert await events(pods, 2) == TWICE


@pytest.mark.parametrize("is_edited", [False, True])
async def test_a_renewed_watch_causes_a_sync_only_after_an_edit(tmp_path, is_edited):
    async with edgecore(tmp_path) as edge:
        pods = await watch_pods(edge)
        async with await watch_map(edge):
            assert await events(pods, 2) == TWICE
        if is_edited:
            await edge.commit(put(config_map("prices", "two")))
        async with await watch_map(edge):
            if is_edited:
                assert await events(pods, 2) == TWICE
            await assert_nothing_else_is_due(edge, pods)


async def test_a_refresh_outlasts_a_restart_and_waits_for_the_watch_of_pods(tmp_path):
    async with edgecore(tmp_path) as edge, await watch_map(edge):
        pass
    async with edgecore(tmp_path) as edge, await watch_map(edge), await watch_pods(edge) as pods:
        assert await events(pods, 1) == ["MODIFIED till"]


async def test_pods_that_do_not_run_here_are_left_alone(tmp_path):
    async with edgecore(tmp_path) as edge:
        ended = pod("ended", "prices", RUNNING | {"phase": "Succeeded"})
        await edge.commit(put(ended, pod("new", "prices", {}), pod("copy", "prices", node="till-2")))
        async with await watch_pods(edge) as pods, await watch_map(edge):
            assert await events(pods, 2) == TWICE


async def test_a_damaged_pod_neither_ends_the_watch_nor_holds_back_another(tmp_path):
    async with edgecore(tmp_path) as edge:
        await edge.commit(put(damaged := pod("damaged", "prices")))
        edge.store.withheld.add(damaged.key)
        async with await watch_pods(edge) as pods, await watch_map(edge):
            assert await events(pods, 2) == TWICE
