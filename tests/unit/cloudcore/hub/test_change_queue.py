"""A change to many nodes reaches their sync states a few at a time, and nobody acts on half of it."""

import asyncio
from unittest.mock import Mock

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from cloudcore.controllers.nodes import vitals_tracker
from cloudcore.controllers.syncpolicy.policy import parse_manifest
from cloudcore.desired.kinds import KindRef
from cloudcore.desired.node_view import NodeView
from cloudcore.desired.nodes import parse_node
from cloudcore.hub import change_queue
from cloudcore.hub.devices import Device
from cloudcore.hub.peer import Peer
from cloudcore.kube import slices
from cloudcore.kube.discovery import ServedKind
from cloudcore.kube.node_metadata import KEY_ANNOTATION
from cloudcore.kube.resources import CONFIG_MAPS
from lab.manifests import sync_policy
from lab.waiting import eventually
from proto.messages import Ack, Summary
from proto.names import SHARDS, shard_of_name
from proto.sync.cloud import CloudSync
from proto.transport.listener import Authenticated
from proto.transport.pieces import NEVER
from support.replica import make_replica

NODES = [f"till-{number}" for number in range(20)]
MENUS = [f"menu-{number}" for number in range(10)]


class Fleet:
    """A replica whose nodes have each acked their own Node, and ten ConfigMaps that no policy selects yet."""

    def __init__(self, api, monkeypatch):
        replica = self.replica = make_replica(api)
        config_maps = ServedKind(CONFIG_MAPS, "configmap", (), watchable=True)
        monkeypatch.setattr(replica.sources.kinds, "resolve", lambda _: config_maps)
        replica.served.update(frozenset(range(SHARDS)))
        replica.sources.use(KindRef("v1", "ConfigMap"))
        self._source = replica.sources.lookup(KindRef("v1", "ConfigMap")).source
        self._source.informer.loaded.set()
        self._source._state_changed()
        self.write("1")
        for name in NODES:
            metadata = {"name": name, "uid": name, "annotations": {KEY_ANNOTATION: "0" * 64}}
            replica.nodes._apply(None, parse_node({"metadata": metadata}))
            sync = CloudSync(NodeView(replica.desired, name), replica.desired.packer, Summary("store", ()))
            replica.devices.by_name[name] = Device(sync, connected=True)
            replica.devices.changed.notify(name)
        self.deliver()
        self.applied, self._manifest = [], None
        replica.changes.applied.add(lambda node, keys: self.applied.append((node, len(keys))))

    def write(self, version):
        for name in MENUS:
            metadata = {"namespace": "shop", "name": name, "uid": name, "resourceVersion": version}
            self._source._changed(None, self._source._parse({"metadata": metadata}))

    def select(self, names):
        """Creates or edits the policy. None deletes it."""
        old, self._manifest = self._manifest, None
        if names is not None:
            policy = sync_policy("all", {"apiVersion": "v1", "kind": "ConfigMap", "names": names})
            generation = old.generation + 1 if old else 1
            policy["metadata"] |= {
                "namespace": "shop",
                "uid": "1",
                "resourceVersion": "1",
                "generation": generation,
            }
            self._manifest = parse_manifest(policy)
        self.replica.policies._manifest_changed(old, self._manifest)

    def deliver(self, nodes=NODES):
        for name in nodes:
            self.replica.changes.catch_up(name)
            sync = self.replica.devices.sync_of(name)
            while sent := sync.step():
                sync.receive(Ack(sent[0].number, ()))
            self.replica.devices.stored.notify(name, sync.take_confirmed() or ())

    async def count(self):
        await self.replica.policy_status._recount(None)
        return self.replica.policy_counts.own["1"].in_step


@pytest.fixture
async def fleet(offline_api, monkeypatch):
    monkeypatch.setattr(slices, "_SLICE_SECONDS", 0)  # one node in each turn
    return Fleet(offline_api, monkeypatch)


@pytest.mark.parametrize("change", ["create", "relist", "narrow", "delete", "end of the grace period"])
async def test_a_change_reaches_one_node_in_each_slice_and_each_node_once(fleet, change):
    if change != "create":
        fleet.select(MENUS)
        fleet.deliver()
    if change == "end of the grace period":
        fleet.select(None)
        fleet.deliver()
    fleet.applied.clear()
    if change == "relist":
        fleet.write("2")
    elif change == "end of the grace period":
        await fleet.replica.retention._end_grace_period("1")
    else:
        fleet.select({"create": MENUS, "narrow": ["another"], "delete": None}[change])
    assert fleet.applied == []

    task = asyncio.create_task(fleet.replica.changes.run())
    await asyncio.sleep(0)
    assert len(fleet.applied) == 1
    await eventually(lambda: len(fleet.applied) >= len(NODES), "all nodes")
    task.cancel()
    assert sorted(fleet.applied) == [(node, len(MENUS)) for node in sorted(NODES)]


@pytest.fixture
async def large_fleet(fleet, monkeypatch):
    """Its queue runs, and a change to all of it waits an hour for the next."""
    fleet.select(MENUS)
    fleet.deliver()
    task = asyncio.create_task(fleet.replica.changes.run())
    await asyncio.sleep(0)
    fleet.applied.clear()
    monkeypatch.setattr(change_queue, "_MANY_NODES", len(NODES))
    for name in ("_GAP_SECONDS_PER_NODE", "_MAX_GAP_SECONDS", "_MAX_BURST_SECONDS"):
        monkeypatch.setattr(change_queue, name, 3600)
    yield fleet
    task.cancel()


async def write_in_turns(fleet, versions):
    for version in versions:
        fleet.write(str(version))
        for _ in range(2 * len(NODES)):  # enough turns to reach every node
            await asyncio.sleep(0)


async def test_a_burst_of_changes_to_many_nodes_reaches_each_node_once(large_fleet, monkeypatch):
    await write_in_turns(large_fleet, range(2, 6))
    assert large_fleet.applied == []
    monkeypatch.setattr(change_queue, "_MAX_GAP_SECONDS", 0.001)
    large_fleet.write("6")
    await eventually(lambda: len(large_fleet.applied) >= len(NODES), "all nodes")
    assert sorted(large_fleet.applied) == [(node, len(MENUS)) for node in sorted(NODES)]


async def test_changes_that_never_stop_are_still_delivered(large_fleet, monkeypatch):
    monkeypatch.setattr(change_queue, "_MAX_BURST_SECONDS", 0.02)
    versions = map(str, range(2, 10**6))
    await eventually(
        lambda: large_fleet.write(next(versions)) or len(large_fleet.applied) >= 3 * len(NODES),
        "three rounds",
        pause_seconds=0.001,
    )


async def test_a_change_to_few_nodes_does_not_wait(large_fleet, monkeypatch):
    await write_in_turns(large_fleet, [2])
    monkeypatch.setattr(change_queue, "_MANY_NODES", len(NODES) + 1)
    await write_in_turns(large_fleet, [3])
    assert len(large_fleet.applied) == len(NODES)


async def test_a_node_does_not_look_in_sync_while_a_burst_waits(large_fleet):
    assert await large_fleet.count() == len(NODES)
    await write_in_turns(large_fleet, [2])
    assert await large_fleet.count() == 0


async def test_the_hub_sends_all_of_a_pass_although_the_queue_has_not_reached_the_node(fleet):
    name, sent = NODES[-1], []
    session = Mock(send=sent.append, has_unread=False, silence_deadline=NEVER, pieces=Mock(deadline=NEVER))
    session.poll.return_value, session.probe_deadline.return_value = (), NEVER
    session.pieces.overdue, session.batch_bytes.return_value = False, NEVER
    key = ec.generate_private_key(ec.SECP256R1()).public_key()
    certificate = x509.load_pem_x509_certificate(fleet.replica.keyring.authority.issue_node(name, key))
    authenticated = Authenticated(session, Mock(node=name), certificate.public_bytes(Encoding.DER))
    peer = Peer(name, authenticated, lambda _: None)
    peer.admitted, peer.sync = True, fleet.replica.devices.sync_of(name)

    fleet.select(MENUS)
    fleet.replica.hub._serve(peer)
    assert [sorted(put.name for put in batch.puts) for batch in sent] == [MENUS]


async def test_the_vitals_count_changes_that_are_still_queued_from_when_they_were_made(fleet, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 2_000_000_000.0)
    fleet.select(MENUS)
    monkeypatch.setattr("time.time", lambda: 2_000_000_060.0)
    vitals = fleet.replica.vitals.measure(NODES[0])
    assert (vitals.pending, {one.since for one in vitals.oldest_pending}) == (len(MENUS), {2_000_000_000})


async def test_a_long_backlog_is_counted_again_only_when_it_changes(fleet, monkeypatch):
    monkeypatch.setattr(vitals_tracker, "_MAX_RECOUNTED", 2)
    name, measure = NODES[0], fleet.replica.vitals.measure
    sync = fleet.replica.devices.sync_of(name)
    monkeypatch.setattr(sync, "pending", Mock(wraps=sync.pending))
    fleet.select(MENUS)
    assert [measure(name).pending for _ in range(3)] == [len(MENUS)] * 3
    assert sync.pending.call_count == 1
    fleet.select(MENUS[:5])
    assert measure(name).pending == 5
    fleet.deliver([name])
    assert measure(name).pending == 0


@pytest.mark.parametrize("change", ["edit", "narrow"])
async def test_a_node_with_a_queued_change_is_not_in_sync(fleet, change):
    fleet.select(MENUS)
    fleet.deliver()
    assert await fleet.count() == len(NODES)
    fleet.write("2") if change == "edit" else fleet.select(MENUS[:5])
    assert await fleet.count() == 0
    fleet.deliver(NODES[:3])
    assert await fleet.count() == 3


@pytest.mark.parametrize("change", ["edit", "narrow"])
async def test_a_change_during_a_recount_cancels_the_nodes_that_were_counted_before_it(fleet, change):
    fleet.select(MENUS)
    fleet.deliver()
    recount = asyncio.create_task(fleet.count())
    for _ in range(len(NODES) // 2):
        await asyncio.sleep(0)
    fleet.write("2") if change == "edit" else fleet.select(MENUS[:5])
    assert await recount == 0
    assert await fleet.count() == 0
    fleet.deliver()
    assert await fleet.count() == len(NODES)


async def test_a_bug_in_one_nodes_changes_ends_its_session_and_spares_the_others(fleet, monkeypatch, caplog):
    failed = []
    fleet.replica.changes.failed.add(failed.append)
    monkeypatch.setattr(fleet.replica.devices.sync_of(NODES[0]), "touch", lambda _: 1 / 0)
    fleet.select(MENUS)
    fleet.deliver()
    assert (failed, len(fleet.applied)) == (NODES[:1], len(NODES) - 1)
    assert "internal error in the changes for till-0" in caplog.text
    caplog.clear()


async def test_nothing_is_kept_for_the_nodes_of_another_replica(fleet):
    replica, shards = fleet.replica, frozenset(range(SHARDS // 3)) - {shard_of_name("till-new")}
    fleet.select(MENUS[:5])
    fleet.deliver()
    replica.served.update(shards)
    fleet.select(MENUS)
    metadata = {"name": "till-new", "uid": "new", "annotations": {KEY_ANNOTATION: "0" * 64}}
    replica.nodes._apply(None, parse_node({"metadata": metadata}))
    own = {name for name in NODES if shard_of_name(name) in shards}
    assert own

    fleet.deliver(own)
    assert await fleet.count() == len(own)
    for state in (replica.desired._index.by_node, replica.vitals._tracked, replica.policy_status._by_node):
        assert state.keys() == own
    assert not replica.changes._queues
    # The dashboard may ask any replica about any node.
    assert replica.desired.kinds_of("till-new") == {"v1/Node", "v1/ConfigMap"}
