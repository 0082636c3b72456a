"""A scan of a store that lists far more than its node should hold."""

import itertools

import pytest

from cloudcore.desired.node_view import NodeView
from cloudcore.desired.state import Assignment, DesiredState
from lab.simulation.fakes import Disk
from proto.codec import UPWARD, encode
from proto.errors import ProtocolError
from proto.items import Key, KindInfo, make_item
from proto.limits import KIB
from proto.messages import Ack, Batch, Branch, Branches, Delete, Inspect, KindSummary, Leaf, Summary
from proto.sync import digests, surplus
from proto.sync.cloud import CloudSync
from proto.sync.edge import EdgeSync
from proto.sync.status_overlay import POD

KIND = "v1/ConfigMap"
MOST_KEPT = 1200  # the 100 entries of `small_limit`, and one full reply


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(surplus, "_WAIT_AT_BYTES", 72 * KIB)


def item(name, kind=KIND):
    return make_item(kind, {"metadata": {"name": str(name), "uid": str(name)}})


def disk_with(*items):
    disk = Disk()
    disk.items = {one.key: one for one in items}
    disk.described = {one.key.kind: KindInfo(one.key.kind, "objects", False) for one in items}
    return disk


def kept(sync):
    return len(sync.stored) + len(sync._surplus.unreported)


def converge(desired, disk, *, paused=False, failing=False, meanwhile=lambda: None):
    """Returns the sync, and the most entries that it kept at a time."""
    edge = EdgeSync(disk)
    sync = CloudSync(NodeView(desired, "n"), desired.packer, edge.summary("store"))
    sync.store_failing = failing
    return sync, exchange(sync, edge, disk, paused=paused, meanwhile=meanwhile)


def exchange(sync, edge, disk, *, paused=False, meanwhile=lambda: None):
    """Until the cloud has nothing to send."""
    most = 0
    while sent := sync.step(paused=paused):
        meanwhile()
        for message in sent:
            if isinstance(message, Inspect):
                sync.receive(UPWARD.decode(encode(edge.inspect(message))))
            else:
                commit = edge.prepare(message)
                unloaded = commit.changes.unloaded
                assert unloaded is None or all(map(sync.knows, disk.described.keys() - unloaded))
                disk.apply(commit.changes)
                sync.receive(commit.ack)
            most = max(most, kept(sync))
    return most


@pytest.mark.parametrize("failing", [False, True])
def test_a_store_full_of_unassigned_objects_is_emptied_a_part_at_a_time(failing):
    desired, wanted = DesiredState(), [item("new"), item(7)]
    assign_all(desired, wanted)
    disk = disk_with(*map(item, range(6000)))
    sync, most = converge(desired, disk, failing=failing)
    assert disk.items.keys() == sync.stored.keys() == {one.key for one in wanted}
    assert disk.synced and most < MOST_KEPT


def test_objects_that_pods_may_need_do_not_stall_the_scan():
    desired = DesiredState()
    desired.referrers["n"] = {KIND: (POD,)}
    disk = disk_with(*map(item, range(6000)), item("pod", POD))
    _, most = converge(desired, disk)
    assert not disk.items and most < MOST_KEPT


def test_a_kubelet_that_appears_during_the_scan_does_not_lift_the_bound():
    desired, disk = DesiredState(), disk_with(*map(item, range(6000)), item("pod", POD))
    _, most = converge(desired, disk, meanwhile=lambda: desired.referrers.update(n={KIND: (POD,)}))
    assert not disk.items and most < 2 * MOST_KEPT


def test_retained_objects_are_all_found_and_kept():
    desired, disk = DesiredState(), disk_with(*map(item, range(3000)))
    desired.retainers.append(lambda _node, key, _uid: int(key.name) % 2)
    sync, _ = converge(desired, disk)
    assert sync.retained == disk.items.keys() == {Key(KIND, "", str(name)) for name in range(1, 3000, 2)}


def test_a_pause_counts_every_removal_and_makes_none():
    disk = disk_with(*map(item, range(3000)))
    sync, _ = converge(DesiredState(), disk, paused=True)
    assert sync.knows_all() and len(set(sync.pending())) == len(disk.items) == 3000


def lie(branch_at, *, kinds=1, acks=False):
    """Answers each Inspect with made-up branches, until the cloud stops asking."""
    desired = DesiredState()
    summary = Summary("store", tuple(KindSummary(f"v1/Kind{n}", b"differs", 0) for n in range(kinds)))
    sync = CloudSync(NodeView(desired, "n"), desired.packer, summary)
    for _ in range(1000):
        for message in sync.step():
            if isinstance(message, Inspect):
                sync.receive(Branches(message.kind, tuple(map(branch_at, message.paths))))
            elif isinstance(message, Batch) and acks:
                sync.receive(Ack(message.number))
    return sync


def made_up(*, endless):
    names = map(str, itertools.count())

    def branch_at(path):
        leaves = tuple(Leaf("", next(names), "uid", bytes(32), "1") for _ in range(8))
        return Branch((b"differs",) * 16 if endless and len(path) < 16 else (), leaves)

    return branch_at


@pytest.mark.parametrize("kinds", [1, 500])
def test_a_device_that_never_deletes_is_asked_no_further(kinds):
    sync = lie(made_up(endless=kinds == 1), kinds=kinds)
    assert sync.is_comparing() and 100 <= kept(sync) < (MOST_KEPT if kinds == 1 else 120)


def test_a_scan_of_endless_objects_is_ended(monkeypatch):
    monkeypatch.setattr(surplus, "_MAX_BYTES", 4096 * KIB)
    with pytest.raises(ProtocolError, match="more objects than a node may hold"):
        lie(made_up(endless=True), acks=True)


def test_a_scan_of_endless_empty_branches_is_ended(monkeypatch):
    monkeypatch.setattr(digests, "_MAX_SCAN_PATHS", 5000)
    with pytest.raises(ProtocolError, match="more objects than a node may hold"):
        lie(lambda path: Branch((b"differs",) * 16 if len(path) < 16 else ()))


def test_an_object_whose_name_the_node_could_not_report_is_not_sent():
    desired, long = DesiredState(), item("n" * 4097)
    desired.put(long)
    desired.assign(Assignment("a test"), {"n"}, {long.key})
    sync, _ = converge(desired, Disk())
    assert "name is longer" in sync.refused[long.key]


def assign_all(desired, items):
    for one in items:
        desired.put(one)
    desired.assign(Assignment("a test"), {"n"}, {one.key for one in items})


def test_objects_that_are_assigned_again_after_an_abandoned_scan_are_sent_again():
    """The summary's digest is from before the deletes, and so matches again."""
    desired, items = DesiredState(), [item(number) for number in range(1500)]
    disk = disk_with(*items)
    edge = EdgeSync(disk)
    sync = CloudSync(NodeView(desired, "n"), desired.packer, edge.summary("store"))
    exchange(sync, edge, disk, meanwhile=lambda: len(disk.items) < len(items) and desired.freeze({KIND}))
    assert not sync.knows(KIND) and len(disk.items) < len(items)

    assign_all(desired, items)
    desired.freeze(set())
    exchange(sync, edge, disk)
    assert len(disk.items) == len(sync.stored) == len(items)


def test_a_new_scan_does_not_list_what_an_earlier_one_deleted():
    gone = item("gone")
    disk = disk_with(gone, item("kept"))
    edge = EdgeSync(disk)
    edge.inspect(Inspect(KIND, ("",)))
    disk.apply(edge.prepare(Batch(1, (), (Delete(*gone.key, "gone"),))).changes)
    (root,) = edge.inspect(Inspect(KIND, ("",))).branches
    assert [leaf.name for leaf in root.leaves] == ["kept"]


def test_objects_outside_the_watched_namespaces_are_kept_on_the_node_and_take_bounded_memory():
    desired = DesiredState()
    desired.is_unwatched = lambda key: True
    disk = disk_with(*map(item, range(6000)), item("other", POD))
    sync, most = converge(desired, disk)
    assert len(disk.items) == 6001 and disk.described.keys() == {KIND, POD}
    assert disk.synced and most < 200 and sync.retained == sync.stored.keys()
