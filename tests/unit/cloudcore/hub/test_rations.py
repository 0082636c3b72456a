"""What a replica takes from one device, over a real session and on a simulated clock."""

from contextlib import ExitStack
from functools import partial

import msgpack
import pytest

from cloudcore.desired.state import Assignment
from cloudcore.hub.rations import RATIONED, RATIONS
from cloudcore.hub.streams import NodeService
from lab.simulation.replica import NODE, SimulatedReplica
from proto.capabilities import CURRENT_TERMS, Terms
from proto.codec import UPWARD, encode
from proto.compression import compress
from proto.items import KindInfo, make_item
from proto.limits import KIB, MIB
from proto.messages import (
    Ack,
    Batch,
    Close,
    Health,
    KindSummary,
    Report,
    Request,
    StreamData,
    StreamEnd,
    StreamOpen,
    StreamReset,
    Summary,
    Welcome,
)
from proto.streams.logs import LOGS_SERVICE, LogRequest
from proto.work.runs import RUN_KIND

KIND = "v1/ConfigMap"


@pytest.fixture
def replica():
    with SimulatedReplica() as replica:
        yield replica


@pytest.fixture
def handled(replica, monkeypatch):
    """The messages that have reached the router."""
    messages, dispatch = [], replica.parts.router.dispatch
    monkeypatch.setattr(
        replica.parts.router, "dispatch", lambda *args: messages.append(args[0]) or dispatch(*args)
    )
    return messages


@pytest.fixture
def waits():
    """Returns the rations that a node has had to wait for since the test began."""

    def counts():
        return {name: RATIONED.labels(name)._value.get() for name in RATIONS}

    before = counts()
    return lambda: {name for name, count in counts().items() if count > before[name]}


def got(replica, kind):
    return [message for message in replica.received if isinstance(message, kind)]


def assign(replica, count):
    def put_all():
        desired, names = replica.parts.desired, map(str, range(count))
        desired.register_kind(KindInfo(KIND, "configmaps", True))
        items = [make_item(KIND, {"metadata": {"name": name, "uid": name}}) for name in names]
        for item in items:
            desired.put(item)
        desired.assign(Assignment("a test"), {NODE}, {item.key for item in items})

    replica.call(put_all)


def test_a_node_past_its_ration_is_slowed_down_and_loses_nothing(replica, handled, waits, caplog):
    per_second, burst = RATIONS["messages"]
    sent = [StreamEnd(number, "x" * 200) for number in range(burst + 120 * per_second)]
    replica.connect(*sent[:-5000])
    replica.run_for(10)
    replica.send(*sent[-5000:])
    assert burst <= len(handled) <= burst + 11 * per_second
    replica.run_for(200)
    assert handled == sent
    assert waits() == {"messages"} and replica.dropped["rationed"]
    assert not got(replica, Close) and NODE in replica.parts.peers.admitted
    assert caplog.text.count("till has used up its ration of messages") == 1


def test_messages_of_unknown_types_count_too(replica, handled, waits):
    replica.connect()
    replica.send(*[msgpack.packb([99])] * 10_000, Health())
    replica.run_for(10)
    assert (handled, waits()) == ([], {"messages"})


def test_bytes_are_rationed_across_sessions(replica, handled, waits):
    for _ in range(10):
        assert replica.connect(*[StreamData(1, bytes(256 * KIB))] * 8)
        replica.run_for(0.5)
    assert 14 <= len(handled) <= 16 + 6
    assert waits() == {"bytes"}


def test_a_report_counts_at_the_size_that_it_unpacks_to(replica, handled, waits):
    replica.connect(*[Report(RUN_KIND, "run", compress(bytes(3 * MIB)))] * 10)
    replica.run_for(1)
    assert (len(handled), waits()) == (2, {"bytes"})


def test_reports_have_a_ration_of_their_own(replica, handled, waits):
    per_second, burst = RATIONS["reports"]
    replica.connect(*[Report(RUN_KIND, "run")] * 2 * burst)
    replica.run_for(5)
    assert burst <= len(handled) <= burst + 6 * per_second
    assert waits() == {"reports"}


def test_frames_without_a_message_are_rationed(replica, waits):
    replica.connect()
    for _ in range(RATIONS["frames"][1] + 100):
        replica.session.pieces.probe(replica.now)
        replica.publish(*replica.session.poll(replica.now))
    replica.run_for(0.01)
    assert replica.dropped["rationed"] > 90 and waits() == {"frames"}


def test_forged_and_replayed_frames_cost_the_node_nothing(replica, handled, waits, monkeypatch):
    monkeypatch.setitem(RATIONS, "bytes", (KIB, MIB))
    replica.connect()
    replica.session.send(StreamData(1, bytes(3 * KIB)))
    (frame,) = replica.session.poll(replica.now)
    for _ in range(500):
        replica.publish(frame)
        replica.publish(frame[:-1] + bytes([frame[-1] ^ 1]))
    replica.send(Health())
    assert (len(handled), waits()) == (2, set())


def test_only_the_latest_of_many_changes_of_health_is_written(replica, waits):
    replica.connect()
    errors, device = set(), replica.parts.devices.by_name[NODE]
    replica.parts.devices.changed.add(lambda _: errors.add(device.health.store_error))
    replica.send(*(Health(f"error {number}") for number in range(1000)))
    replica.run_for(6)
    assert len(errors) == RATIONS["health"][1] + 2
    assert device.health.store_error == "error 999"
    assert waits() == {"health"} and not replica.dropped


def test_a_kubelet_that_keeps_changing_holds_the_node(replica, handled):
    replica.connect(*[Health(kubelet="alive"), Health(kubelet="silent")] * 100)
    replica.run_for(1)
    assert len(handled) == RATIONS["health"][1] + 2


def test_a_long_error_is_not_kept_whole(replica):
    replica.connect(Health("e" * 100_000))
    replica.run_for(1)
    assert replica.parts.devices.by_name[NODE].health.store_error == "e" * 1024


def test_new_sessions_are_rationed(replica, waits):
    per_second, burst = RATIONS["sessions"]
    for _ in range(120):
        replica.connect()
        replica.run_for(0.5)
    assert burst <= len(got(replica, Welcome)) <= burst + 63 * per_second
    assert waits() == {"sessions"}


def test_each_comparison_of_the_store_counts_its_objects(replica, handled, waits, monkeypatch):
    monkeypatch.setitem(RATIONS, "objects", (10, 2500))
    assign(replica, 1000)
    for _ in range(6):
        replica.connect(Summary("store", ()))
        replica.run_for(0.5)
    assert (len(handled), waits()) == (3, {"objects"})


def test_acks_of_delivery_are_not_rationed(replica, waits, monkeypatch):
    for ration in ("frames", "messages"):
        monkeypatch.setitem(RATIONS, ration, (1, 20))
    monkeypatch.setattr("proto.sync.batch_builder._BATCH_KEYS", 5)
    assign(replica, 1000)
    replica.on_message = lambda one: isinstance(one, Batch) and replica.session.send(Ack(one.number))
    replica.connect(Summary("store", ()))
    assert (len(replica.parts.devices.sync_of(NODE).stored), waits()) == (1001, set())


@pytest.mark.parametrize(
    ("offer", "puts"), [(Terms(), 500), (CURRENT_TERMS, 200)], ids=["released", "current"]
)
def test_batches_are_small_only_while_the_replica_has_much_unacked(replica, offer, puts):
    assign(replica, 1000)
    sizes = replica.parts.peers.batch_sizes
    sizes.set_unacked("another node", 16 * MIB)
    replica.connect(Summary("store", ()), offer=offer)
    (small,) = got(replica, Batch)
    sizes.set_unacked("another node", 0)
    replica.send(Ack(1))
    full = got(replica, Batch)[1]
    assert len(encode(small)) < 9 * KIB and len(full.puts) >= puts


def test_the_batch_of_an_ended_session_no_longer_counts(replica, monkeypatch):
    monkeypatch.setattr("cloudcore.hub.batch_sizes._BUSY_BYTES", 1)
    replica.connect(Summary("store", ()))
    assert replica.parts.peers.batch_sizes.limit_bytes == 8 * KIB
    replica.delete_node()
    assert replica.parts.peers.batch_sizes.limit_bytes > MIB


@pytest.mark.parametrize("offer", [Terms(), CURRENT_TERMS], ids=["released", "current"])
def test_a_log_that_is_being_read_is_not_rationed(replica, waits, monkeypatch, offer):
    for ration in ("frames", "messages"):
        monkeypatch.setitem(RATIONS, ration, (1, 50))
    replica.connect(offer=offer)
    with ExitStack() as stack:
        opening = partial(
            replica.parts.streams.open, NODE, LOGS_SERVICE, LogRequest("a", "b", "c", "d").encode()
        )
        log = replica.call(lambda: stack.enter_context(opening()))
        for _ in range(3 * RATIONS["bytes"][1] // (128 * KIB)):
            replica.send(*[StreamData(1, bytes(32 * KIB))] * 4)
            with pytest.raises(StopIteration) as read:
                log.read().send(None)
            assert len(read.value.value) == 128 * KIB
    assert waits() == set()


@pytest.mark.parametrize(
    ("service", "expected"), [("bulk", set()), ("plain", {"bytes"}), ("unknown", {"bytes"})]
)
def test_a_stream_that_the_node_opens_is_rationed_unless_its_service_takes_bulk_data(
    replica, waits, service, expected
):
    async def drain(node, stream):
        while await stream.read():
            pass

    replica.parts.streams._services = {
        "bulk": NodeService(drain, rationed=False),
        "plain": NodeService(drain),
    }
    replica.connect(StreamOpen(2, service, False, KIB))
    for _ in range(2 * RATIONS["bytes"][1] // (128 * KIB)):
        replica.send(StreamData(2, bytes(128 * KIB)))
        replica.run_for(0.01)
    assert waits() == expected
    replica.send(StreamReset(2, "cancelled"))
    replica.run_for(60)  # for the service's task to end


def test_stream_data_that_nobody_asked_for_is_rationed(replica, waits):
    replica.connect(*[StreamData(1, bytes(256 * KIB))] * 20)
    assert waits() == {"bytes"}


def test_replies_do_not_pile_up_for_a_node_that_never_acks(replica):
    replica.connect()
    replica.session.receive = lambda *_: []
    replica.session.pieces._window.size_bytes = 64 * KIB  # for all its requests
    for first in range(0, 2000, 200):
        replica.send(*(Request(number, "unknown") for number in range(first, first + 200)))
        replica.run_for(0.2)
    assert "the send queue is full" in replica.parts.vitals.measure(NODE).last_error
    assert NODE not in replica.parts.peers.admitted


@pytest.mark.parametrize("message", [Summary("x" * 65, ()), Summary("s", (KindSummary("k", bytes(17), 0),))])
def test_a_message_beyond_its_bounds_ends_the_session_and_is_not_kept(replica, message):
    replica.connect(message)
    assert [close.reason for close in got(replica, Close)] == ["bad-protocol"]
    assert replica.parts.devices.by_name[NODE].store_id == ""


def test_nothing_is_decoded_for_a_device_whose_node_is_deleted(replica, monkeypatch):
    decoded, decode = [], UPWARD.decode
    monkeypatch.setattr(UPWARD, "decode", lambda data: decoded.append(len(data)) or decode(data))
    replica.delete_node()
    replica.connect(Health())
    replica.run_for(3)
    assert len(decoded) == 1  # its Hello
    assert [close.reason for close in got(replica, Close)] == ["node-missing"]


def test_only_a_few_bytes_are_taken_before_admission(replica):
    replica.delete_node()
    replica.connect(*[StreamData(1, bytes(256 * KIB))] * 4)
    (peer,) = replica.parts.peers.by_session.values()
    assert replica.dropped["not-admitted"] and not peer.session.has_unread


def test_nothing_is_handled_once_the_node_is_deleted_in_a_session(replica, handled):
    replica.connect()
    replica.delete_node()
    replica.send(Health())
    assert handled == [] and got(replica, Close)


def test_a_deleted_device_leaves_the_handshakes_of_other_unknown_ids(replica):
    replica.delete_node()
    assert sum(replica.connect() for _ in range(30)) == 12
