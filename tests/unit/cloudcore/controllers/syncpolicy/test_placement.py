"""A policy with a `nodeField`, on a replica whose informers the test feeds."""

import asyncio

import pytest

from cloudcore.controllers.syncpolicy.policy import parse_manifest
from cloudcore.desired.node_view import NodeView
from cloudcore.desired.nodes import parse_node
from cloudcore.kube import slices
from cloudcore.kube.discovery import ServedKind
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from cloudcore.kube.resources import Resource
from lab.manifests import chiller, chiller_rule, sync_policy
from proto.items import Key, make_item
from support.replica import make_replica

CHILLERS = Resource("lab.example/v1", "Chiller", "chillers", True)
KEY = Key(CHILLERS.item_kind, "shop", "a")


def stored(obj):
    metadata = {"namespace": "shop", "uid": obj["metadata"]["name"], "resourceVersion": "1", "generation": 1}
    return obj | {"metadata": obj["metadata"] | metadata}


def add_policy(replica, name, rule):
    replica.policies._manifest_changed(None, parse_manifest(stored(sync_policy(name, rule))))


@pytest.fixture
async def replica(offline_api, monkeypatch):
    """It has listed the Chiller `a`, which names the node `north`, and has dropped its body."""
    replica = make_replica(offline_api)
    kind = ServedKind(CHILLERS, "chiller", (), watchable=True, has_custom_status=True)
    monkeypatch.setattr(replica.sources.kinds, "resolve", lambda _: kind)
    for name in ("north", "south"):
        node = stored({"metadata": {"name": name, "annotations": {KEY_ANNOTATION: "0" * 64}}})
        replica.nodes._apply(None, parse_node(node))
    add_policy(replica, "none", chiller_rule(names=["absent"]))
    source = replica.sources.watched(KEY.kind)
    listed = {KEY[1:]: source._parse(stored(chiller("a", "north")))}
    source.informer._stores[0].replace({}, listed, 0, can_watch=True)
    replica.sources._context.cache.discard(KEY)
    return replica


async def test_a_node_keeps_an_object_until_its_field_has_been_read(replica):
    def state_on(node):
        view = NodeView(replica.desired, node)
        return "assigned" if view.get(KEY) else "retained" if view.is_retained(KEY, "a") else "deleted"

    add_policy(replica, "chillers", chiller_rule())
    assert (state_on("north"), state_on("south")) == ("retained", "retained")
    replica.desired.put(make_item(KEY.kind, stored(chiller("a", "north"))))
    replica.sources.item_changed.notify(KEY)
    assert (state_on("north"), state_on("south")) == ("assigned", "deleted")


async def test_the_owner_is_found_by_the_objects_path(replica):
    def owner():
        return replica.status_owners.node_of("lab.example", "chillers", "shop", "a")

    replica.desired.put(make_item(KEY.kind, stored(chiller("a", "north") | {"other": "south"})))
    assert owner() is None
    add_policy(replica, "chillers", chiller_rule())
    assert owner() == "north"
    add_policy(replica, "disputing", chiller_rule(nodeField="other"))
    assert owner() == ""


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_a_resync_places_the_objects_in_turns_while_the_policy_exists(replica, monkeypatch, is_deleted):
    def owners():
        return [replica.status_owners.node_of("lab.example", "chillers", "shop", name) for name in "ab"]

    monkeypatch.setattr(slices, "_SLICE_SECONDS", 0)
    replica.sources.watched(KEY.kind).set_labels(KEY._replace(name="b"), {})
    for name in "ab":
        replica.desired.put(make_item(KEY.kind, stored(chiller(name, "north"))))
    add_policy(replica, "chillers", chiller_rule())
    for name in "ab":  # changes that the policy has missed
        replica.desired.put(make_item(KEY.kind, stored(chiller(name, "south"))))
    policy = replica.policies.all()[-1]
    resync = asyncio.create_task(replica.policies.resync(policy))
    await asyncio.sleep(0)
    assert sorted(owners()) == ["north", "south"]
    if is_deleted:
        replica.policies._manifest_changed(policy.manifest, None)
    await resync
    assert owners() == [None if is_deleted else "south"] * 2
