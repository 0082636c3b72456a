"""Two stream tables, joined by their multiplexers."""

import pytest

from proto.capabilities import CURRENT_TERMS, Terms
from proto.codec import decode
from proto.errors import ProtocolError
from proto.limits import KIB, MAX_CLOUD_STREAMS, MAX_EDGE_STREAMS, MAX_LOGS, MIB
from proto.messages import OpenLog, StreamCredit, StreamData, StreamEnd, StreamOpen
from proto.streams.budget import StreamBudget
from proto.streams.logs import LOGS_SERVICE, LogRequest, read_log_request
from proto.streams.stream import IDLE_SECONDS, ResetReason, StreamError
from proto.streams.table import StreamTable
from proto.transport.channels import Demultiplexer, Multiplexer

LOG = LogRequest("shop", "web", "uid", "app", 10, True)


class End:
    def __init__(self, terms=CURRENT_TERMS, *, cloud, shared=None):
        self.outgoing, self.incoming = Multiplexer(), Demultiplexer()
        self.table = StreamTable(terms, self.outgoing.offer, cloud=cloud, shared=shared)
        self.served = []
        self.max_streams = MAX_CLOUD_STREAMS if cloud else MAX_EDGE_STREAMS

    def open(self, service="echo", request=b"", interactive=False):
        return self.table.open(service, request, 0, interactive=interactive)

    def take(self, now=0):
        """The messages of the next piece."""
        return [decode(data) for data in self.incoming.feed(self.outgoing.take(16 * KIB, now))]

    def receive(self, *messages, now=0):
        self.served += filter(None, (self.table.receive(message, now) for message in messages))


def settle(one, other, now=0):
    while one.outgoing.has_waiting or other.outgoing.has_waiting:
        other.receive(*one.take(now), now=now)
        one.receive(*other.take(now), now=now)


@pytest.fixture(params=["cloud", "edge"])
def ends(request):
    """The opener, and the other end."""
    return End(cloud=request.param == "cloud"), End(cloud=request.param != "cloud")


def connect(ends, **options):
    near = ends[0].open(**options)
    settle(*ends)
    far = ends[1].served[-1]
    far.accept()
    settle(*ends)
    return near, far


def failure_of(action):
    with pytest.raises(StreamError) as raised:
        action()
    return raised.value.reason, raised.value.cause


def test_each_direction_closes_by_itself_and_the_stream_then_leaves_both_tables(ends):
    near, far = connect(ends, request=b"please")
    near.write(b"question")
    near.close_write()
    settle(*ends)
    assert (far.request, far.read(), far.read(), near.read()) == (b"please", b"question", b"", None)
    far.write(b"answer")
    far.close_write()
    settle(*ends)
    assert (near.read(), near.read(), near.error, far.error) == (b"answer", b"", None, None)
    assert [len(end.table) for end in ends] == [0, 0]


def test_nothing_is_sent_before_the_stream_is_accepted(ends):
    near = ends[0].open()
    near.write(b"early")
    near.close_write()
    assert [type(message) for message in ends[0].take()] == [StreamOpen]


@pytest.mark.parametrize("writer", [0, 1], ids=["the opener writes", "the service writes"])
def test_a_writer_gets_no_further_than_a_window_ahead_of_its_reader(ends, writer):
    streams = connect(ends)
    source, sink, data = streams[writer], streams[1 - writer], bytes(range(256)) * (12 * KIB)
    source.write(data)
    settle(*ends)
    assert source.unsent_bytes == len(data) - sink.window_bytes
    received = b""
    while part := sink.read():
        assert len(part) <= sink.window_bytes
        received += part
        settle(*ends)
    assert received == data


def test_a_reset_gives_its_cause_after_what_came_before_and_drops_what_was_not_sent(ends):
    near, far = connect(ends)
    far.write(b"some")
    settle(*ends)
    far.write(bytes(MIB))
    far.reset(ResetReason.FAILED, "the disk broke" + "!" * 5000)
    settle(*ends)
    assert near.read() == b"some"
    assert failure_of(near.read) == failure_of(lambda: near.write(b"x"))
    assert failure_of(near.read) == ("failed", ("the disk broke" + "!" * 5000)[:1024])
    assert [len(end.table) for end in ends] == [0, 0]


@pytest.mark.parametrize("closed", [(), (0,), (1,)], ids=["open", "opener closed", "service closed"])
@pytest.mark.parametrize("resetting", [(0,), (1,), (0, 1)], ids=["opener", "service", "both at once"])
def test_a_reset_in_any_state_empties_both_tables(ends, closed, resetting):
    streams = connect(ends)
    for side in closed:
        streams[side].close_write()
    settle(*ends)
    for side in resetting:
        ends[side].table.release(streams[side])
    settle(*ends)
    assert [len(end.table) for end in ends] == [0, 0]
    assert all(stream.error for stream in streams)


def test_a_stream_that_is_left_before_its_open_is_sent_costs_nothing(ends):
    for _ in range(1000):
        ends[0].table.release(ends[0].open())
    assert (ends[0].take(), len(ends[0].table)) == ([], 0)


def test_data_beyond_the_credit_resets_the_stream_and_is_not_kept(ends):
    near, far = connect(ends, interactive=True)
    ends[0].receive(StreamData(near.number, bytes(near.window_bytes + 1)))
    settle(*ends)
    assert failure_of(near.read) == failure_of(far.read)
    assert near.error.reason == "bad-protocol"


def test_an_idle_stream_is_reset_and_a_busy_one_is_not(ends):
    (idle, idle_far), (busy, _) = connect(ends), connect(ends)
    busy.write(b"x")
    settle(*ends, now=100)
    assert ends[0].table.deadline == IDLE_SECONDS
    ends[0].table.expire(IDLE_SECONDS)
    settle(*ends, now=IDLE_SECONDS)
    assert failure_of(idle.read) == failure_of(idle_far.read) == ("idle", "the stream was idle for 300 s")
    assert (busy.error, ends[0].table.deadline) == (None, 100 + IDLE_SECONDS)


def test_the_end_of_the_session_fails_every_stream_and_never_looks_like_a_close(ends):
    near, _ = connect(ends)
    ends[0].table.end()
    assert failure_of(near.read)[0] == failure_of(ends[0].open)[0] == "offline"


def test_interactive_data_goes_before_bulk_and_bulk_streams_take_turns(ends):
    (first, _), (second, _), (keys, _) = connect(ends), connect(ends), connect(ends, interactive=True)
    for stream, size_bytes in ((first, MIB), (second, MIB), (keys, 1)):
        stream.write(bytes(size_bytes))
    order = [message.stream for _ in range(5) for message in ends[0].take()]
    assert order[:5] == [keys.number, first.number, second.number, first.number, second.number]


def test_a_stream_counts_against_its_nodes_limit_until_the_peer_has_ended_it_too(ends):
    streams = [connect(ends)[0] for _ in range(ends[0].max_streams)]
    assert failure_of(ends[0].open) == ("busy", f"{len(streams)} streams of this node are open already")
    ends[0].table.release(streams[0])
    resets = ends[0].take()
    assert failure_of(ends[0].open)[0] == "busy"
    ends[1].receive(*resets)
    settle(*ends)
    assert ends[0].open().error is None
    assert ends[1].open().error is None  # each end has its own count


def test_the_windows_of_a_node_add_up_to_a_few_mib(ends):
    assert 4 * MIB <= sum(ends[0].open().window_bytes for _ in range(MAX_CLOUD_STREAMS)) <= 5 * MIB


def test_pods_watches_have_small_windows_and_leave_the_large_ones_to_other_streams():
    edge, cloud = End(cloud=False), End(cloud=True)
    watches = [connect((edge, cloud), service="api") for _ in range(MAX_EDGE_STREAMS)]
    assert {end.window_bytes for watch in watches for end in watch} == {32 * KIB}
    assert [end.window_bytes for end in connect((cloud, edge))] == [2 * MIB, 2 * MIB]


def test_requests_for_images_take_nothing_from_a_replicas_other_streams():
    edge, cloud = End(cloud=False), End(cloud=True, shared=StreamBudget(1, 1, 4 * MIB))
    near, far = connect((edge, cloud), service="images")
    assert (near.window_bytes, far.window_bytes) == (2 * MIB, 32 * KIB)
    assert connect((edge, cloud), service="api")[1].error is None
    assert connect((edge, cloud), service="images")[1].error is None
    assert connect((cloud, edge))[0].window_bytes == 2 * MIB


def test_a_replica_bounds_the_streams_of_all_its_nodes_and_devices_cannot_use_up_its_own():
    shared = StreamBudget(1, 3, 128 * KIB)
    links = [(End(cloud=False), End(cloud=True, shared=shared)) for _ in range(4)]
    opened = [connect(link) for link in links[:3]]
    assert [far.window_bytes for _, far in opened] == [64 * KIB, 32 * KIB, 32 * KIB]
    refused = links[3][0].open()
    settle(*links[3])
    assert failure_of(refused.read) == ("busy", "3 streams of this replica are open already")
    assert links[3][1].open().error is None
    links[0][1].table.release(opened[0][1])
    assert connect(links[3])[0].accepted


def test_a_device_that_opens_streams_without_end_breaks_the_protocol():
    cloud = End(cloud=True)
    with pytest.raises(ProtocolError, match="more streams than it may"):
        cloud.receive(*(StreamOpen(2 * number, "echo", False, 1) for number in range(1000)))
    assert len(cloud.served) == MAX_EDGE_STREAMS


@pytest.mark.parametrize("numbers", [(1,), (2, 2)], ids=["the cloud's", "in use"])
def test_a_device_cannot_take_over_a_number(numbers):
    with pytest.raises(ProtocolError, match="not free"):
        End(cloud=True).receive(*(StreamOpen(number, "echo", False, 1) for number in numbers))


def test_a_request_past_its_limit_is_refused_at_once(ends):
    assert failure_of(lambda: ends[0].open(request=bytes(16 * KIB + 1)))[1] == "the request is over 16 KiB"


@pytest.mark.parametrize(("cloud", "peer"), [(True, "edgecore"), (False, "cloudcore")])
def test_a_released_peer_is_refused_at_once_with_the_version_needed(cloud, peer):
    end = End(Terms(), cloud=cloud)
    cause = f"{peer} is too old for streams: upgrade it to 0.2.0 or later"
    assert (failure_of(end.open), end.take()) == (("unsupported", cause), [])


def test_a_released_edge_is_asked_for_a_log_in_its_own_messages():
    cloud = End(Terms(), cloud=True)
    logs = [cloud.open(LOGS_SERVICE, LOG.encode()) for _ in range(MAX_LOGS)]
    assert failure_of(lambda: cloud.open(LOGS_SERVICE, LOG.encode()))[0] == "busy"
    logs[0].close_write()
    assert cloud.take()[0] == OpenLog(1, 128 * KIB, "shop", "web", "uid", "app", 10, True, False)
    cloud.receive(StreamData(1, b""), StreamData(1, bytes(64 * KIB)), StreamEnd(3, "no log"))
    assert (len(logs[0].read()), failure_of(logs[1].read)) == (64 * KIB, ("failed", "no log"))
    cloud.table.release(logs[2])
    assert cloud.take() == [StreamCredit(1, 64 * KIB), StreamEnd(5)]
    cloud.receive(StreamEnd(1), StreamEnd(5, "the stream was cut short"))
    assert (logs[0].read(), len(cloud.table), cloud.take()) == (b"", MAX_LOGS - 3, [])


def test_a_released_cloud_gets_a_log_in_its_own_messages():
    edge = End(Terms(), cloud=False)
    edge.receive(*(OpenLog(number, 3, "shop", "web", "uid", "app", 10, True) for number in (1, 2, 3)))
    whole, failed, _ = edge.served
    assert read_log_request(whole.request) == LOG
    whole.write(b"line")
    whole.close_write()
    assert edge.take() == [StreamData(1, b""), StreamData(1, b"lin")]
    edge.receive(StreamCredit(1, 3))
    assert edge.take() == [StreamData(1, b"e"), StreamEnd(1)]
    failed.reset(ResetReason.FAILED, "no log")
    edge.receive(StreamEnd(3))
    assert edge.take() == [StreamEnd(2, "no log"), StreamEnd(3, "the stream was cut short")]
    assert len(edge.table) == 0


def test_a_full_piece_holds_one_whole_message(ends):
    near, _ = connect(ends)
    near.write(bytes(100 * KIB))
    for _ in range(3):
        assert len(ends[0].take()) == 1
        assert ends[0].outgoing.queued_bytes == 0


def test_small_large_and_empty_data_is_read_in_order(ends):
    near, far = connect(ends)
    ends[1].receive(StreamData(near.number, b""))
    assert far.read() is None
    parts = [b"a", b"b", b"c" * 2 * KIB, b"", b"d", b"e" * KIB, b"f" * KIB]
    ends[1].receive(*(StreamData(near.number, part) for part in parts))
    assert far.read() == b"".join(parts)


def test_a_stream_that_is_opened_with_a_small_window_can_widen_it_up_to_the_usual_one(ends):
    near = ends[0].table.open("echo", b"", 0, interactive=False, window_bytes=32 * KIB)
    settle(*ends)
    (far := ends[1].served[-1]).write(bytes(3 * MIB))
    for asked_bytes, sent_bytes in (
        (0, 32 * KIB),
        (100 * KIB, 100 * KIB),
        (KIB, 100 * KIB),
        (9 * MIB, 2 * MIB),
    ):
        near.widen(asked_bytes)
        settle(*ends)
        assert far.unsent_bytes == 3 * MIB - sent_bytes
    assert len(near.read()) == 2 * MIB
