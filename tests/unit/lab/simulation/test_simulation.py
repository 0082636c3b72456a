from itertools import product

import pytest

from lab.simulation.campaign import simulate
from lab.simulation.fakes import Disk, InvariantViolation
from lab.simulation.peers import SimulatedEdge
from lab.simulation.world import KINDS, Simulation
from proto.items import Key, make_item
from proto.streams.stream import Stream
from proto.sync import batch_builder, cloud, dirty_keys, key_states, transfers
from proto.transport.frames import NO_SESSION, Frame, FrameType


def key(name, kind=KINDS[0]):
    return Key(kind, "shop", str(name))


def world_in_sync(objects):
    world = Simulation(1)
    for number in range(objects):
        world.write(key(number))
    world.converge(30)
    world.run(1)
    return world


def violations(seeds):
    for seed in seeds:
        try:
            simulate(seed)
        except InvariantViolation as violation:
            yield str(violation)


def link_bytes(world):
    return world.up.bytes_sent + world.down.bytes_sent


def test_a_seed_replays_exactly():
    one, two = simulate(7), simulate(7)
    assert (one.now, link_bytes(one), one.objects) == (two.now, link_bytes(two), two.objects)


class AcksEarly(SimulatedEdge):
    def begin(self, batch):
        commit = super().begin(batch)
        self.send_ack(commit.ack)
        return commit

    def finish(self, commit):
        self.disk.apply(commit.changes)


class NeverDeletes(SimulatedEdge):
    def finish(self, commit):
        super().finish(commit._replace(changes=commit.changes._replace(removals=())))


@pytest.mark.parametrize(
    ("edge", "complaint"), [(AcksEarly, "had not stored"), (NeverDeletes, "not in sync")]
)
def test_the_simulation_catches_a_broken_edge(edge, complaint):
    with pytest.raises(InvariantViolation, match=complaint):
        for seed in range(50):
            simulate(seed, edge)


def test_the_simulation_catches_a_cloud_that_takes_unloaded_for_empty(monkeypatch):
    for module in (batch_builder, cloud, dirty_keys, key_states, transfers):
        monkeypatch.setattr(module, "is_frozen", lambda kind, unloaded: False)
    assert any("never deleted" in violation for violation in violations(range(100)))


def test_the_simulation_catches_a_cloud_that_sends_a_pod_before_what_it_needs(monkeypatch):
    monkeypatch.setattr(batch_builder.BatchBuilder, "_send_first", lambda *_: True)
    assert any("which it needs" in violation for violation in violations(range(100)))


def test_the_simulation_catches_a_stream_that_looks_complete_after_a_reset(monkeypatch):
    read = Stream.read
    monkeypatch.setattr(Stream, "read", lambda stream: b"" if stream.error else read(stream))
    assert any("looked complete" in violation for violation in violations(range(100)))


def test_the_seeds_mix_both_versions_with_transfers_and_streams():
    seen = set()
    for seed in range(40):
        world = simulate(seed)
        seen.add((bool(world.edge.dialer.offer.capabilities), bool(world.cloud.capabilities)))
        seen.update(world.cloud.streams.outcomes, world.edge.streams.outcomes)
        seen.update("part" for sent in world.cloud.messages_sent if getattr(sent, "part", None))
    assert seen >= {*product((False, True), repeat=2), "part", "complete", "unsupported", "offline"}


def cost_of_restart(world):
    before = link_bytes(world)
    world.restart_edge()
    world.converge(5)
    world.run(2)
    return link_bytes(world) - before


def test_a_reconnect_costs_the_same_bytes_at_any_size():
    assert cost_of_restart(world_in_sync(10)) == cost_of_restart(world_in_sync(3000))


def test_one_difference_among_many_is_found_without_listing_them():
    world = world_in_sync(3000)
    del world.edge.disk.items[key(17)]
    assert cost_of_restart(world) < 3000


def test_a_large_object_crosses_a_slow_lossy_link_in_one_session_with_little_waste():
    world = world_in_sync(1)
    for pipe in (world.up, world.down):
        pipe.bytes_per_second, pipe.delay_seconds, pipe.loss = 8000, 0.3, 0.05
    world.write(key("large"), 2_000_000)  # hex, so about 1 MiB on the wire
    assert world.converge(400) < 200
    assert world.cloud.sessions_opened == 1
    assert world.down.bytes_sent < 1_250_000


def test_forged_resets_end_no_healthy_session():
    world = world_in_sync(1)
    for _ in range(50):
        for session in (NO_SESSION, world.cloud.session.id):
            world.down.send(Frame(FrameType.RESET, session).encode(), world.now)
        world.run(0.7)
    assert world.cloud.sessions_opened == 1


def test_an_idle_session_lasts_and_a_cut_one_ends():
    world = world_in_sync(1)
    world.run(3600)
    assert world.cloud.sessions_opened == 1
    world.up.cut = True
    world.run(46)
    assert world.cloud.session is None
    assert world.edge.dialer.session is None


def test_a_store_is_not_called_synced_until_it_has_everything():
    world = world_in_sync(1500)
    world.restart_edge(Disk())
    while not world.edge.disk.synced:
        world.run(0.01)
    assert len(world.edge.disk.items) == 1500


def test_an_unloaded_kind_keeps_its_objects_while_others_go_on():
    world = world_in_sync(3)
    world.restart_cloud(frozenset({KINDS[0]}))
    world.delete(key(0))
    world.write(key("other", KINDS[1]))
    world.run(10)
    assert set(world.edge.disk.items) == {key(0), key(1), key(2), key("other", KINDS[1])}
    world.load(world.desired.frozen)
    world.converge(5)
    assert key(0) not in world.edge.disk.items


def test_an_object_past_the_limit_is_refused_and_its_last_version_stays():
    world = world_in_sync(2)
    old = world.edge.disk.items[key(0)]
    world.write(key(0), 5_000_000, recreate=True)
    world.write(key(1))
    world.run(5)
    assert "4 MiB" in world.cloud.sync.refused[key(0)]
    assert world.edge.disk.items == {key(0): old, key(1): world.objects[key(1)]}


def test_a_full_node_takes_a_refused_object_once_there_is_room(monkeypatch):
    monkeypatch.setattr(batch_builder, "MAX_OBJECTS", 3)
    world = world_in_sync(3)
    world.write(key("more"))
    world.run(5)
    assert "limit" in world.cloud.sync.refused[key("more")]
    world.delete(key(0))
    world.converge(5)


def test_a_delta_whose_base_has_rotted_is_sent_again_whole():
    world = world_in_sync(1)
    stored = world.edge.disk.items[key(0)]
    world.edge.disk.items[key(0)] = stored._replace(body=stored.body + b" ")
    world.write(key(0))
    world.converge(5)
    assert world.cloud.sessions_opened == 1


def test_an_object_too_deep_to_encode_is_refused_and_never_deleted():
    world = world_in_sync(1)
    old, deep = world.objects[key(0)], []
    for _ in range(20_000):
        deep = [deep]
    world.restore(
        make_item(KINDS[0], {"metadata": {"namespace": "shop", "name": "0", "uid": "u"}, "data": deep})
    )
    world.restart_cloud()
    world.run(10)
    assert "nested" in world.cloud.sync.refused[key(0)]
    assert world.edge.disk.items == {key(0): old}


def test_a_kind_that_nothing_names_is_forgotten_in_the_next_session():
    world = world_in_sync(1)
    world.delete(key(0))
    world.converge(5)
    world.restart_cloud()
    world.run(10)
    assert world.edge.disk.described == {}
