from prometheus_client import REGISTRY

from cloudcore.kube import reflector
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import CONFIG_MAPS
from kubetether.handlers import FAILURE_PREFIX
from lab.manifests import config_map
from lab.servers.cluster import Cluster
from lab.servers.relay import Relay
from lab.waiting import eventually
from support.informers import DIFFERENCES, EVENTS, fill, rearrange, running_informer, value_of, warnings


async def test_it_lists_in_pages_then_follows_changes(cluster, namespace, monkeypatch, caplog):
    monkeypatch.setattr(reflector, "_PAGE_OBJECTS", 3)
    client = cluster.api.within(namespace)
    fill(client)
    async with running_informer(cluster.kubeconfig, namespace) as informer:
        await eventually(informer.loaded.is_set)
        assert set(informer.objects) == {(namespace, name) for name in client.names("ConfigMap")}
        informer.changes.clear()
        rearrange(client)
        await eventually(lambda: (None, "new") in informer.changes)
        assert informer.changes == EVENTS
        informer.changes.clear()
        informer.replay()
        assert informer.changes == [(value, value) for value in informer.objects.values()]
    assert informer.states == [None]
    assert not warnings(caplog)


async def test_a_watch_that_ends_on_time_goes_on_without_a_list(cluster, namespace):
    async with running_informer(cluster.kubeconfig, namespace, watch_seconds=1) as informer:
        await eventually(informer.loaded.is_set)
        calls = []
        for name in ("watch", "list_page"):
            real = getattr(informer._api, name)
            setattr(informer._api, name, lambda *args, n=name, real=real: calls.append(n) or real(*args))
        await eventually(lambda: len(calls) >= 3)
    assert set(calls) == {"watch"}


async def test_a_megabyte_of_control_characters_arrives(cluster, namespace):
    value = "\x01" * ((1 << 20) - 100)
    async with running_informer(cluster.kubeconfig, namespace) as informer:
        await eventually(informer.loaded.is_set)
        # Escaped, it is more than one request may carry, so it is put together by three.
        third = value[: len(value) // 3]
        client = cluster.api.within(namespace)
        client.create(config_map("large", {"value": third}))
        client.patch("ConfigMap", "large", {"data": {"b": third}})
        client.patch("ConfigMap", "large", {"data": {"c": third}})
        client.create(config_map("small", {"value": "small"}))
        await eventually(lambda: (None, "small") in informer.changes)
    assert len(client.request_text("GET", client.path("ConfigMap", "large"))) > 5.9 * (1 << 20)
    assert informer.changes == [(None, third), (third, third), (third, third), (None, "small")]
    assert informer.states == [None]


async def test_a_silent_stall_is_found_and_made_up_for(cluster, namespace):
    client = cluster.api.within(namespace)
    fill(client)
    with Relay(cluster.port) as relay:
        kubeconfig = cluster.kubeconfig_for("far", groups=["system:masters"], port=relay.port)
        async with running_informer(kubeconfig, namespace, watch_seconds=1) as informer:
            await eventually(informer.loaded.is_set)
            client.patch("ConfigMap", "kept", {"data": {"value": "seen on the watch"}})
            await eventually(lambda: ("kept", "seen on the watch") in informer.changes)
            informer.changes.clear()
            relay.stall()
            rearrange(client)
            await eventually(lambda: informer.problem)
            assert informer.problem.status == 0
            assert len(informer.objects) == 4
            relay.restore()
            await eventually(lambda: (None, "new") in informer.changes)
    assert (informer.changes, informer.problem) == (EVENTS, None)


async def test_an_expired_watch_lists_again_quietly(tmp_path, caplog):
    def expiries():
        return REGISTRY.get_sample_value("kubetether_api_errors_total", {"status": "410"}) or 0

    with Cluster(tmp_path, apiserver_flags=["--watch-cache=false"]) as cluster:
        fill(cluster.api)
        before = expiries()
        async with running_informer(cluster.kubeconfig, "default", watch_seconds=1) as informer:
            await eventually(informer.loaded.is_set)
            informer.changes.clear()
            # This holds the event loop until the informer's watch has run out, so it misses what follows.
            cluster.api.request_text("GET", f"{cluster.api.path('Secret')}?watch=true&timeoutSeconds=1")
            rearrange(cluster.api)
            cluster.etcd.compact()
            await eventually(lambda: (None, "new") in informer.changes)
    assert expiries() == before + 1
    assert sorted(informer.changes, key=str) == sorted(DIFFERENCES, key=str)
    assert informer.states == [None]
    assert not warnings(caplog)


async def test_a_forbidden_kind_is_not_empty_and_loads_once_allowed(cluster, namespace, caplog):
    def allow(*verbs):
        cluster.grant(namespace, [{"apiGroups": [""], "resources": ["configmaps"], "verbs": verbs}])

    fill(cluster.api.within(namespace))
    async with running_informer(cluster.kubeconfig_for(namespace), namespace) as informer:
        await eventually(lambda: informer.problem)
        assert 'cannot list resource "configmaps"' in informer.problem.message
        assert not informer.loaded.is_set()
        allow("list")
        await eventually(lambda: informer.problem and "cannot watch" in informer.problem.message)
        allow("list", "watch")
        await eventually(lambda: informer.problem is None)
    assert len(informer.objects) == 4
    assert "cannot list" in warnings(caplog)[0]


async def test_one_bad_object_harms_no_other(cluster, namespace, api, start, caplog):
    client = cluster.api.within(namespace)
    client.create(config_map("a-unreadable", {}, {"app": "till"}))
    client.create(config_map("b-unwelcome", {"value": "unwelcome"}, {"app": "till"}))
    client.create(config_map("c-fine", {"value": "fine"}, {"app": "till"}))
    client.create(config_map("d-unselected", {"value": "unselected"}))
    seen = []

    def on_change(old, new):
        assert new != "unwelcome"
        seen.append((new, len(informer.objects)))

    informer = Informer(api, CONFIG_MAPS, value_of, on_change, namespace=namespace, label_selector="app=till")
    start(informer.run())
    await eventually(informer.loaded.is_set)
    assert seen == [("fine", 2)]

    client.patch("ConfigMap", "c-fine", {"data": None})
    await eventually(lambda: len(warnings(caplog)) == 3)
    assert informer.objects[namespace, "c-fine"] == "fine"
    assert [message.startswith(FAILURE_PREFIX) for message in warnings(caplog)] == [False, True, False]
    caplog.clear()
