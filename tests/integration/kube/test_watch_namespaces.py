"""The client under `--watch-namespace`, with an account that has rights in single namespaces."""

import asyncio
import time

import pytest

from cloudcore.desired.kinds import KindRef
from cloudcore.desired.source_manager import SourceManager
from cloudcore.desired.state import DesiredState
from cloudcore.kube.api import Api, connect
from cloudcore.kube.errors import ApiError
from cloudcore.kube.informer import Informer
from cloudcore.kube.resources import CONFIG_MAPS, NAMESPACES
from lab import manifests
from lab.waiting import eventually
from proto.items import Key


@pytest.fixture
def names(cluster, namespace):
    """Three namespaces, each with a ConfigMap. The tests watch the first two."""
    names = [f"{namespace}-{letter}" for letter in "abc"]
    for name in names:
        cluster.api.create(manifests.namespace(name))
        cluster.api.within(name).create(manifests.config_map("prices", {}))
    yield names
    for name in names:
        cluster.api.delete_all("ConfigMap", name)


@pytest.fixture
def allow(cluster, namespace):
    def allow(*names):
        for name in names:
            head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "reader"}}
            rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]}
            role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "reader"}
            subjects = [{"kind": "User", "name": namespace}]
            cluster.api.within(name).apply(head | {"kind": "Role", "rules": [rule]})
            cluster.api.within(name).apply(
                head | {"kind": "RoleBinding", "roleRef": role, "subjects": subjects}
            )

    return allow


@pytest.fixture
async def api(cluster, namespace, names):
    async with connect(cluster.kubeconfig_for(namespace), frozenset(names[:2])) as api:
        yield api


@pytest.fixture
def follow(api, start):
    def follow(**options):
        informer = Informer(api, CONFIG_MAPS, lambda obj: obj.get("data"), lambda *_: None, **options)
        start(informer.run())
        return informer

    return follow


def namespaces_in(informer):
    return sorted(namespace for namespace, _ in informer.objects)


async def test_an_informer_follows_each_watched_namespace_and_no_other(cluster, names, allow, follow):
    allow(*names)
    informer = follow()
    await eventually(informer.loaded.is_set)
    assert namespaces_in(informer) == names[:2]
    cluster.api.within(names[0]).delete("ConfigMap", "prices")
    cluster.api.within(names[1]).patch("ConfigMap", "prices", {"data": {"tea": "2"}})
    await eventually(lambda: informer.objects == {(names[1], "prices"): {"tea": "2"}})


async def test_a_relist_covers_every_watched_namespace(names, allow, follow):
    allow(*names)
    informer = follow()
    await eventually(informer.loaded.is_set)
    informer.list_again(asked_at := time.monotonic())
    await eventually(lambda: informer.listed_at > asked_at)
    assert namespaces_in(informer) == names[:2]


async def test_a_namespace_that_the_informer_names_need_not_be_watched(names, allow, follow):
    allow(names[2])
    informer = follow(namespace=names[2])
    await eventually(informer.loaded.is_set)
    assert namespaces_in(informer) == names[2:]


async def test_an_informer_loads_only_once_every_namespace_is_allowed(names, allow, follow):
    allow(names[0])
    informer = follow()
    await eventually(lambda: informer.objects and informer.problem and informer.problem.namespace == names[1])
    assert names[1] in informer.problem.message and not informer.loaded.is_set()
    allow(names[1])
    await eventually(lambda: informer.loaded.is_set() and not informer.problem)


async def test_a_namespace_that_becomes_forbidden_keeps_its_objects(cluster, names, allow, follow):
    allow(*names)
    informer = follow(watch_seconds=1)
    await eventually(informer.loaded.is_set)
    cluster.api.within(names[1]).delete("RoleBinding", "reader")
    await eventually(lambda: informer.problem)
    assert (informer.problem.status, informer.problem.namespace) == (403, names[1])
    assert namespaces_in(informer) == names[:2]


async def test_a_list_spans_the_watched_namespaces(cluster, names):
    async with connect(cluster.kubeconfig, frozenset(names[:2])) as api:
        assert [obj["metadata"]["namespace"] async for obj in api.list_watched(CONFIG_MAPS)] == names[:2]
        assert set(names) <= {obj["metadata"]["name"] async for obj in api.list_watched(NAMESPACES)}


async def test_no_node_is_impersonated(api, namespace):
    review = await api.as_node("till").create("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    assert review["status"]["userInfo"]["username"] == namespace


async def test_a_kind_stays_frozen_until_its_last_namespace_is_listed(api, names, allow, start, monkeypatch):
    """The first namespace recovers from a failed list while the second is still being listed."""
    allow(*names[:2])
    list_page, failed, second_may_answer = Api.list_page, [], asyncio.Event()

    async def slow_or_failing(api, path, params):
        if names[0] in path and not failed:
            failed.append(path)
            raise ApiError(503, "ServiceUnavailable", "busy")
        if names[1] in path:
            await second_may_answer.wait()
        async for part in list_page(api, path, params):
            yield part

    monkeypatch.setattr(Api, "list_page", slow_or_failing)
    desired = DesiredState()
    sources = SourceManager(api, desired, "kubetether")
    sources.use(KindRef("v1", "ConfigMap"))
    start(sources.run())
    await eventually(lambda: Key("v1/ConfigMap", names[0], "prices") in desired.items, "the first list")
    await eventually(lambda: sources.watched("v1/ConfigMap").informer.problem is None, "the error to clear")
    assert desired.frozen == {"v1/ConfigMap"}
    second_may_answer.set()
    await eventually(lambda: not desired.frozen, "the second list")
