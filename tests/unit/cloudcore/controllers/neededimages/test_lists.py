"""Which list a replica gives a node, with the caches filled by the test."""

import pytest

from cloudcore.controllers.neededimages.needs import job_need
from cloudcore.controllers.rollouts.store import StoredState, _prefix, _Record
from cloudcore.desired.nodes import parse_node
from cloudcore.hub.devices import Device
from cloudcore.kube.errors import ApiError
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from lab import manifests
from proto.capabilities import CURRENT_TERMS, Terms
from proto.names import SHARDS
from proto.work.items import read_work
from proto.work.needed_images import NEEDED_IMAGES, NeededImages
from support.replica import make_replica

NORTH = {"region": "north"}


def node(name, labels):
    metadata = {"name": name, "uid": name, "labels": labels, "annotations": {KEY_ANNOTATION: "0" * 64}}
    return parse_node({"metadata": metadata})


@pytest.fixture
async def replica(offline_api):
    """`till` and `kiosk` are in the north, where a job needs app:1."""
    replica = make_replica(offline_api)
    replica.served.update(frozenset(range(SHARDS)))
    for name in ("till", "kiosk"):
        replica.nodes._apply(None, node(name, NORTH))
        replica.devices.by_name[name] = Device(connected=True, terms=CURRENT_TERMS)
    for cache in replica.needed_images._caches:
        cache.loaded.set()
    job = manifests.prepull_job("job", ["app:1"], labelSelector={"matchLabels": NORTH})
    replica.needed_images._informers[0]._apply((), {("", "job"): job_need(job)}, from_list=False)
    return replica


def list_of(replica, name="till"):
    item = replica.desired.get(name, NEEDED_IMAGES)
    return item and read_work(item.body, NeededImages)


async def test_only_a_node_that_asks_gets_a_list_and_equal_lists_are_kept_once(replica):
    assert await replica.needed_images.answer("till", b"") == NeededImages(("app:1",)).digest
    assert (list_of(replica).images, list_of(replica, "kiosk")) == (("app:1",), None)
    await replica.needed_images.answer("kiosk", b"")
    assert replica.desired.get("kiosk", NEEDED_IMAGES) is replica.desired.get("till", NEEDED_IMAGES)


async def test_the_list_of_an_offline_node_changes_only_when_it_is_back(replica):
    for name in ("till", "kiosk"):
        await replica.needed_images.answer(name, b"")
    replica.devices.by_name["till"].connected = False
    for name in ("till", "kiosk"):
        replica.nodes._apply(node(name, NORTH), node(name, {}))
    assert (list_of(replica).images, list_of(replica, "kiosk").images) == (("app:1",), ())
    await replica.needed_images.answer("till", b"")
    assert list_of(replica).images == ()


async def test_a_node_that_returns_with_an_earlier_release_is_sent_no_list(replica):
    await replica.needed_images.answer("till", b"")
    replica.devices.by_name["till"].terms = Terms()
    replica.devices.changed.notify("till")
    assert list_of(replica) is None and not replica.desired.is_assigned(NEEDED_IMAGES)


def pause(replica):
    replica.pause.uid = "1"


def unlisted_apps(replica):
    replica.needed_images._informers[1].loaded.clear()


def damaged_rollout(replica):
    name = ("shop", "tills")
    record = _Record(name, _prefix(name), StoredState(None, "1"))
    cache = replica.staging.cache
    cache.informer._apply((), {(cache._namespace, record.name): record}, from_list=False)


@pytest.mark.parametrize("doubt", [pause, unlisted_apps, damaged_rollout])
async def test_in_doubt_the_list_says_so(replica, doubt):
    doubt(replica)
    assert await replica.needed_images.answer("till", b"") == b""
    assert list_of(replica) == NeededImages(None)


async def test_a_list_is_not_confirmed_while_the_api_server_cannot_be_read(replica):
    replica.needed_images._informers[0].problem = ApiError(0, "", "connection refused")
    assert await replica.needed_images.answer("till", b"") == b""
    assert list_of(replica).images == ("app:1",)
