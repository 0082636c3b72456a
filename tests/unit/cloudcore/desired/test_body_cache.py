"""The cache of dropped bodies, and what a session does with an item that has none."""

import pytest

from cloudcore.controllers.pods.references import SECRET
from cloudcore.desired import bodies
from cloudcore.desired.bodies import BodyCache
from cloudcore.desired.state import Assignment, DesiredState
from proto.sync.status_overlay import POD
from support.sessions import connect, drain, make, names


def without_body(item):
    return BodyCache().unload(item)


def test_the_oldest_bodies_leave_a_full_cache(monkeypatch):
    items = [make(SECRET, name) for name in "abc"]
    monkeypatch.setattr(bodies, "_CACHE_BYTES", 2 * len(items[0].body))
    cache = BodyCache()
    unloaded = [cache.unload(item) for item in items]
    assert [item.body for item in unloaded] == [b""] * 3
    assert [cache.load(item) for item in unloaded] == [unloaded[0], *items[1:]]


def test_the_body_of_another_version_is_not_taken():
    cache = BodyCache()
    cache.unload(make(SECRET, "a", "1"))
    assert not cache.load(without_body(make(SECRET, "a", "2"))).loaded


@pytest.fixture
def desired():
    return DesiredState()


def assign(desired, *items, last=None):
    for item in items:
        desired.put(item)
    desired.assign(Assignment("test", last=last), {"n"}, {item.key for item in items})


def test_an_item_is_pending_until_its_body_is_loaded_and_the_first_sync_waits_for_it(desired):
    late = make(SECRET, "late")
    assign(desired, without_body(late), make(SECRET, "ready"))
    sync = connect(desired)
    batches = drain(sync)
    assert names(batches) == ["ready"]
    assert [batch.unloaded for batch in batches] == [None]
    assert sync.is_pending(late.key) and list(sync.pending()) == [late.key] and not sync.refused

    desired.put(late)
    batches = drain(sync)
    assert names(batches) == ["late"]
    assert batches[-1].unloaded == frozenset()


def test_a_node_that_stores_the_item_needs_no_body(desired):
    stored = make(SECRET, "stored")
    assign(desired, without_body(stored))
    sync = connect(desired, stored)
    assert [(batch.puts, batch.deletes) for batch in drain(sync)] == [((), ())]
    assert not sync.is_pending(stored.key)


def test_a_new_pod_waits_for_the_body_of_its_secret(desired):
    login, pod = make(SECRET, "login"), make(POD, "till")
    sync = connect(desired)
    assign(desired, without_body(login), pod, last=pod.key)
    assert names(drain(sync)) == []
    desired.put(login)
    assert names(drain(sync)) == ["login", "till"]
