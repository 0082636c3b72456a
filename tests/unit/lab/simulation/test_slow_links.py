"""Every contact makes progress, on simulated time. `make bench` has the same cases on real processes."""

import pytest

from cloudcore.desired.node_view import NodeView
from lab.simulation.peers import NODE
from lab.simulation.world import KINDS, Simulation
from proto.capabilities import ALL_CAPABILITIES, CURRENT_TERMS, NO_CAPABILITIES, Terms
from proto.compression import compress
from proto.items import Key
from proto.limits import METERED_HEARTBEAT_SECONDS
from proto.messages import Batch, Inspect
from proto.sync.cloud import CloudSync
from proto.sync.edge import EdgeSync

KBIT_64, MBIT_1, BIT_2400 = 8000, 125_000, 300
# The simulation's objects are hexadecimal text, so they take half their size on the wire.
SMALL, LARGE = 8000, 1_800_000
RECONNECT_SECONDS = 2  # the wait for the next attempt, and TLS with the broker
METERED = Terms(ALL_CAPABILITIES, METERED_HEARTBEAT_SECONDS)


def key(name, kind=KINDS[0]):
    return Key(kind, "shop", str(name))


def set_link(world, bytes_per_second, round_trip_seconds=0.1):
    for pipe in (world.up, world.down):
        pipe.bytes_per_second, pipe.delay_seconds = bytes_per_second, round_trip_seconds / 2
        pipe.overhead_bytes = 80


def world_on(bytes_per_second, round_trip_seconds=0.1, *, was_fast=False, offer=CURRENT_TERMS):
    """With `was_fast`, the session has measured a fast link just before."""
    world = Simulation(1)
    world.edge_offer = offer
    world.restart_edge()
    set_link(world, 1e9 if was_fast else bytes_per_second, 0.002 if was_fast else round_trip_seconds)
    world.write(key("edited"), LARGE if was_fast else 1000)
    world.converge(60)
    world.run(5)
    set_link(world, bytes_per_second, round_trip_seconds)
    return world


@pytest.fixture(params=[False, True], ids=["slow from the start", "fast until now"])
def was_fast(request):
    return request.param


def wire_bytes(items):
    return sum(len(compress(item.body)) for item in items)


def seconds_until(world, condition, limit_seconds=300):
    started = world.now
    while not condition():
        assert world.now < started + limit_seconds
        world.run(0.02)
    return world.now - started


def seconds_to_edit(world):
    world.write(key("edited"))
    return seconds_until(world, lambda: is_stored(world, key("edited")))


def is_stored(world, one):
    return world.edge.disk.items.get(one) == world.objects.get(one)


def contact(world, seconds=30, away_seconds=47):
    world.run(RECONNECT_SECONDS)
    world.reconnect()
    world.run(seconds - RECONNECT_SECONDS)
    world.disconnect()
    world.run(away_seconds)


def parts_sent(world):
    return [one.part for one in world.cloud.messages_sent if isinstance(one, Batch) and one.part]


def test_a_contact_of_30_s_keeps_80_percent_of_its_capacity():
    world = world_on(KBIT_64)
    world.disconnect()
    for number in range(160):
        world.write(key(number), SMALL)
    world.run(47)
    for _ in range(3):
        before = wire_bytes(world.edge.disk.items.values())
        contact(world)
        assert wire_bytes(world.edge.disk.items.values()) - before >= 0.8 * 30 * KBIT_64


def test_a_contact_needs_no_scan_to_learn_what_the_last_one_stored():
    world = world_on(KBIT_64)
    for number in range(160):
        world.write(key(number), SMALL)
    for seconds in (11, 12.3, 13.6, 14.9):
        contact(world, seconds)
    assert world.cloud.sessions_opened == 4
    assert not any(isinstance(message, Inspect) for message in world.cloud.messages_sent)


def test_a_backlog_fills_a_link_with_a_long_round_trip():
    world = world_on(KBIT_64, round_trip_seconds=0.7)
    for number in range(100):
        world.write(key(number), SMALL)
    assert world.converge(120) < 1.2 * wire_bytes(world.objects.values()) / KBIT_64


@pytest.mark.parametrize("restart", [None, Simulation.restart_edge, Simulation.restart_cloud])
@pytest.mark.parametrize("is_update", [False, True])
def test_a_large_object_resumes_with_under_10_percent_sent_twice(restart, is_update):
    world = world_on(KBIT_64, was_fast=is_update)
    large, before = key("edited" if is_update else "large"), world.down.bytes_delivered
    world.write(large, LARGE, recreate=True)
    for _ in range(5):
        assert not is_stored(world, large)
        contact(world)
        if restart:
            restart(world)
    assert is_stored(world, large) and not world.edge.disk.parts
    assert world.down.bytes_delivered - before < 1.1 * wire_bytes([world.objects[large]])


def test_an_edit_does_not_wait_for_a_large_object_that_was_deleted(was_fast):
    world = world_on(KBIT_64, was_fast=was_fast)
    before = world.down.bytes_sent
    world.write(key("large"), LARGE)
    world.run(3)
    world.delete(key("large"))
    assert seconds_to_edit(world) < 10
    world.converge(5)  # its parts are gone too
    assert world.down.bytes_sent - before < 80_000


@pytest.mark.parametrize("link", ["a trickle since it was fast", "a token bucket"])
def test_a_burst_or_an_old_measurement_does_not_make_that_edit_wait(link):
    world = world_on(1e9)
    if link == "a token bucket":
        world.down.burst_bytes = 64 * 1024
    else:
        world.write(key("edited"), 4_000_000, recreate=True)
        world.converge(10)
    set_link(world, KBIT_64)
    for _ in range(60):
        world.write(key("trickle"))
        world.run(0.5)
    world.write(key("large"), LARGE)
    world.run(3)
    world.delete(key("large"))
    assert seconds_to_edit(world) < 10


def test_each_large_object_starts_at_once():
    world = world_on(MBIT_1, offer=METERED)
    for number in range(4):
        world.write(key(number), 200_000 + 50_000 * number)
        assert world.converge(5) < 3
        world.run(3)


@pytest.mark.parametrize(("count", "size_bytes"), [(1, LARGE), (100, SMALL), (2000, 40)])
def test_deletes_and_small_changes_overtake_bulk(count, size_bytes):
    world = world_on(KBIT_64)
    world.write(key("deleted"))
    world.converge(5)
    for number in range(count):
        world.write(key(number), size_bytes)
    world.run(3)
    assert seconds_to_edit(world) < 5
    world.delete(key("deleted"))
    assert seconds_until(world, lambda: is_stored(world, key("deleted"))) < 5
    assert not is_stored(world, key(count - 1))


def test_a_small_edit_overtakes_rewritten_objects_and_a_small_new_object_overtakes_large_ones():
    world = world_on(1e9)
    for _ in range(2):
        world.run(5)
        for number in range(100):
            world.write(key(number), SMALL, recreate=True)
    set_link(world, KBIT_64)
    world.run(12)
    assert seconds_to_edit(world) < 5
    world.write(key("new"))
    assert seconds_until(world, lambda: is_stored(world, key("new"))) < 5
    assert not is_stored(world, key(99))


def test_the_shortest_transfer_goes_first_and_the_other_then_continues():
    world = world_on(KBIT_64)
    world.write(key("large"), LARGE)
    world.run(30)
    world.write(key("medium"), 80_000)
    assert seconds_until(world, lambda: is_stored(world, key("medium"))) < 10
    world.converge(120)
    assert world.down.bytes_sent < 1.1 * wire_bytes(world.objects.values())


def test_endless_shorter_transfers_do_not_starve_a_long_one():
    world = world_on(KBIT_64)
    world.write(key("large"), 600_000)
    for _ in range(36):
        for number in range(2):
            world.rewrite(key(number), 60_000)
        world.run(5)
    assert is_stored(world, key("large"))


def test_endless_small_changes_do_not_starve_bulk():
    world = world_on(KBIT_64)
    for number in range(100):
        world.write(key(number))
    world.converge(30)
    world.write(key("large"), 200_000)
    world.write(key("medium"), SMALL)
    for _ in range(60):
        for number in range(100):
            world.write(key(number))
        for _ in range(20):
            world.write(key(world.rng.random()))
        world.run(1)
    assert is_stored(world, key("large")) and is_stored(world, key("medium"))


@pytest.mark.parametrize(("count", "size_bytes"), [(1, 600_000), (600, 40)])
def test_endless_edits_do_not_keep_a_new_object_from_a_released_edge(count, size_bytes):
    world = world_on(1e9, 0.6, offer=Terms())
    for step in range(20):
        for number in range(count):
            world.write(key(number), size_bytes)
        if step == 10:
            world.write(key("new"))
        world.run(0.5)
    assert is_stored(world, key("new"))


@pytest.mark.parametrize("has_contacts", [False, True])
def test_an_object_that_is_rewritten_faster_than_it_crosses_arrives_in_some_version(has_contacts):
    world = world_on(KBIT_64)
    world.write(key("large"), 200_000)
    for _ in range(6):
        world.rewrite(key("large"), 200_000)
        contact(world, 10) if has_contacts else world.run(10)
    assert key("large") in world.edge.disk.items


def test_a_first_sync_is_not_complete_without_the_pod_that_waits_for_a_transfer(monkeypatch):
    monkeypatch.setattr("proto.sync.cloud._MAX_UNACKED_BATCHES", 1)
    world, pod = Simulation(1), key("pod", KINDS[2])
    set_link(world, KBIT_64)
    world.needs[pod] = key("large")
    world.write(key("large"), 200_000)
    world.write(pod)
    seconds_until(world, lambda: world.edge.disk.synced)
    assert is_stored(world, pod)


def test_a_failing_store_is_told_first_to_drop_the_parts_of_an_earlier_session():
    world = world_on(KBIT_64)
    world.write(key("large"), LARGE)
    contact(world)
    world.delete(key("large"))
    for number in range(30):
        world.write(key(number), SMALL)
    world.restart_cloud()
    summary = EdgeSync(world.edge.disk, world.edge.disk).summary("disk")
    for fails_at_first in (True, False):
        sync = CloudSync(NodeView(world.desired, NODE), world.desired.packer, summary, has_transfers=True)
        sync.store_failing = fails_at_first
        while isinstance(sent := sync.step(wire_bytes=16_000)[-1], Inspect):
            sync.receive(EdgeSync(world.edge.disk).inspect(sent))
        sync.store_failing = True
        assert (set(sent.abandoned), sync.is_stuck()) == (
            (set(world.edge.disk.parts), False) if fails_at_first else (set(), True)
        )


@pytest.mark.parametrize("has_contacts", [False, True])
def test_a_large_object_that_is_edited_all_the_time_still_arrives(has_contacts):
    world = world_on(KBIT_64)
    for _ in range(6):
        world.write(key("large"), LARGE)
        contact(world) if has_contacts else world.run(25)
    assert is_stored(world, key("large"))
    assert world.down.bytes_delivered < 1.1 * wire_bytes(world.objects.values())


def test_a_version_that_is_replaced_stops_being_sent_and_is_never_stored():
    world = world_on(KBIT_64)
    world.write(key("large"), LARGE)
    world.run(20)
    world.rewrite(key("large"), 100_000)
    assert seconds_until(world, lambda: key("large") in world.edge.disk.items) < 12
    assert is_stored(world, key("large"))
    world.converge(3)


def test_the_parts_of_an_object_that_was_deleted_between_sessions_are_removed():
    world = world_on(KBIT_64)
    world.write(key("large"), LARGE)
    contact(world)
    assert world.edge.disk.parts
    world.delete(key("large"))
    world.restart_cloud()
    contact(world, 5)
    assert not world.edge.disk.parts


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: bytes(len(data))], ids=["lost", "zeroed"])
def test_a_transfer_whose_parts_are_damaged_is_sent_again_and_its_pod_waits(damage):
    world, pod = world_on(KBIT_64), key("pod", KINDS[2])
    world.needs[pod] = key("large")
    world.write(key("large"), 200_000)
    world.write(pod)
    world.run(5)
    ((transfer, data),) = world.edge.disk.parts.items()
    world.edge.disk.parts[transfer] = damage(data)
    world.converge(40)  # the simulation checks at each step that the pod does not come first
    assert [part.offset for part in parts_sent(world)].count(0) == 2


@pytest.mark.parametrize("size_bytes", [SMALL, LARGE])
def test_a_pod_never_precedes_what_it_refers_to_and_other_changes_pass_both(size_bytes):
    world, pod = world_on(KBIT_64), key("pod", KINDS[2])
    world.needs[pod] = key("needed")
    for number in range(20):
        world.write(key(number), SMALL)
    world.write(key("needed"), size_bytes)
    world.write(pod)
    assert seconds_to_edit(world) < 5
    seconds_until(world, lambda: pod in world.edge.disk.items)
    assert is_stored(world, key("needed"))


def test_20_kb_cross_2400_bits_a_second_in_1_3_times_what_the_link_needs(was_fast):
    world = world_on(BIT_2400, was_fast=was_fast)
    world.run(14.9)  # the last frame is now as old as it gets
    world.write(key("one"), 40_000)
    needed_seconds = wire_bytes([world.objects[key("one")]]) / BIT_2400
    assert seconds_until(world, lambda: is_stored(world, key("one"))) < 1.3 * needed_seconds
    assert world.cloud.sessions_opened == 1


def test_a_large_status_crosses_2400_bits_a_second_in_one_session(was_fast):
    world = world_on(BIT_2400, was_fast=was_fast)
    world.edge.set_status("pod", world.rng.randbytes(20_000))
    assert seconds_until(world, lambda: "pod" in world.cloud.statuses) < 1.3 * 20_000 / BIT_2400
    assert world.cloud.sessions_opened == 1


def test_a_connection_that_is_reset_every_5_s_keeps_its_session_and_each_edit_arrives():
    world = world_on(KBIT_64)
    for _ in range(22):
        world.disconnect()
        world.write(key("edited"))
        world.run(RECONNECT_SECONDS)
        world.reconnect()
        world.run(5 - RECONNECT_SECONDS)
        assert is_stored(world, key("edited"))
    assert world.cloud.sessions_opened == 1


def test_statuses_faster_than_the_uplink_starve_neither_acks_nor_streams_nor_each_other():
    world = world_on(KBIT_64)
    log = world.cloud.streams.open_log(100_000, world.now)
    for _ in range(30):
        for number in range(20):
            world.edge.set_status(f"pod-{number}", world.rng.randbytes(2000))
        world.write(key("edited"))
        assert seconds_until(world, lambda: not world.cloud.sync.is_pending(key("edited"))) < 3
        world.run(1)
    assert len(world.cloud.statuses) == 20 and log.completed_at < world.now
    assert world.converge(30) < 1.3 * 20 * 2000 / KBIT_64  # only the latest of each was waiting


@pytest.mark.parametrize("opener", ["cloud", "edge"])
def test_beside_a_bulk_stream_that_fills_1_mbit_an_echo_or_an_edit_takes_at_most_1_s(opener, was_fast):
    world = world_on(MBIT_1, 0.05, was_fast=was_fast)
    streams = getattr(world, opener).streams
    bulk, started = streams.open_echo(4_000_000, world.now, interactive=False), world.now
    echo = streams.open_echo(0, world.now, interactive=True, stays_open=True)
    world.run(2)
    for _ in range(12):
        streams.write(echo, b"x")
        assert seconds_until(world, lambda: echo.read_bytes == len(echo.expected)) < 1
        assert seconds_to_edit(world) < 1
        world.run(0.37)
    assert 0.8 * MBIT_1 * (world.now - started - 1) < bulk.read_bytes < 4_000_000


def test_streams_wait_behind_sync():
    world = world_on(MBIT_1)
    bulk = world.cloud.streams.open_echo(4_000_000, world.now, interactive=False)
    world.run(3)
    world.write(key("large"), LARGE)
    needed_seconds = wire_bytes([world.objects[key("large")]]) / MBIT_1
    assert seconds_until(world, lambda: is_stored(world, key("large"))) < 1.3 * needed_seconds
    assert 0 < bulk.read_bytes < 4_000_000


def test_a_full_uplink_leaves_a_faster_downlink_a_third_of_its_rate():
    world = world_on(MBIT_1)
    world.up.bytes_per_second = KBIT_64
    log = world.cloud.streams.open_log(1_000_000, world.now)
    world.run(5)
    world.write(key("large"), 3_600_000)
    needed_seconds = wire_bytes([world.objects[key("large")]]) / MBIT_1
    assert seconds_until(world, lambda: is_stored(world, key("large"))) < 3 * needed_seconds
    assert 0.7 * KBIT_64 * (world.now - 10) < log.read_bytes < 1_000_000


def test_a_few_changes_just_over_the_window_are_one_commit():
    world = world_on(1e9, 0.002, was_fast=True)
    before = len(world.cloud.messages_sent)
    for number in range(18):
        world.write(key(number), SMALL)
    assert wire_bytes(world.objects[key(number)] for number in range(18)) > 68_000
    world.converge(5)
    assert [len(one.puts) for one in world.cloud.messages_sent[before:] if isinstance(one, Batch)] == [18]


@pytest.mark.parametrize(("round_trip_seconds", "waits"), [(0.002, True), (0.1, False)])
def test_after_a_pause_only_a_short_path_waits_for_the_ack_of_the_first_piece(round_trip_seconds, waits):
    world = world_on(1e9, round_trip_seconds)
    world.write(key("large"), LARGE)
    world.converge(30)
    world.run(5)
    set_link(world, BIT_2400)
    before = world.down.bytes_sent
    world.write(key("next"), 100_000)
    world.run(0.5)
    sent_bytes = world.down.bytes_sent - before
    assert 6000 < sent_bytes < 7000 if waits else sent_bytes > 45_000


def test_the_window_recovers_when_the_path_becomes_longer():
    world = world_on(MBIT_1, 0.02)
    world.write(key("large"), 4_000_000)
    world.run(2)
    set_link(world, MBIT_1, 1.2)
    assert world.converge(200) < 45


def test_a_metered_session_idles_on_its_slow_heartbeat_and_a_change_arrives_at_once():
    world = world_on(KBIT_64, offer=METERED)
    before = world.up.bytes_sent
    world.run(10 * METERED_HEARTBEAT_SECONDS)
    assert world.up.bytes_sent - before == 10 * 34  # the size of a probe
    assert seconds_to_edit(world) < 1
    assert world.cloud.sessions_opened == 1


@pytest.mark.parametrize(("has_change", "seconds"), [(False, 245), (True, 45)])
def test_a_dead_metered_node_is_noticed_after_245_s_or_45_s_after_a_change(has_change, seconds):
    world = world_on(KBIT_64, offer=METERED)
    world.disconnect()
    heard_at = world.cloud.session.pieces.received_at
    if has_change:
        world.write(key("edited"))
    since = world.now if has_change else heard_at
    seconds_until(world, lambda: world.cloud.session is None)
    assert world.now - since == pytest.approx(seconds, abs=0.1)


def test_a_released_cloud_keeps_a_metered_edge_on_the_usual_heartbeat():
    world = world_on(KBIT_64, offer=METERED)
    world.cloud_capabilities = NO_CAPABILITIES
    world.restart_cloud()
    world.run(3600)
    assert (world.cloud.sessions_opened, world.edge.dialer.session.terms) == (1, Terms())


def test_a_released_edge_gets_a_large_object_whole_and_no_stream_but_a_log():
    world = world_on(MBIT_1, offer=Terms())
    world.write(key("large"), LARGE)
    world.cloud.streams.open_echo(10, world.now, interactive=True)
    world.edge.streams.open_echo(10, world.now, interactive=True)
    world.cloud.streams.open_log(500_000, world.now)
    world.converge(30)
    assert not parts_sent(world)
    assert world.cloud.streams.outcomes == {"unsupported": 1, "complete": 1}
    assert world.edge.streams.outcomes == {"unsupported": 1}
