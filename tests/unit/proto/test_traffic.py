"""Two real sessions exchange messages, and the cloud's account sees what cloudcore would show it."""

from collections import Counter

import pytest

from proto.images.exchange import IMAGES_SERVICE, INVENTORY_SERVICE
from proto.limits import KIB
from proto.messages import (
    Ack,
    Batch,
    Delete,
    Health,
    ObjectStatus,
    Part,
    Put,
    Reply,
    Report,
    Request,
    Status,
    StatusAnswer,
    StreamData,
    StreamOpen,
    Summary,
)
from proto.rpc import EVENTS_CALL, TOKEN_CALL
from proto.traffic import TrafficAccount, ip_bytes, publish_bytes
from proto.transport.frames import Frame, FrameType, parse
from proto.transport.session import Session
from proto.work.runs import RUN_KIND

MAP, SECRET = "v1/ConfigMap", "v1/Secret"
TOPIC_BYTES = 20


class PaddingCipher:
    """As long as TLS's records, and no more."""

    def encrypt(self, plain):
        return plain + bytes(22)

    def decrypt(self, records):
        return records[:-22]


class Link:
    def __init__(self):
        self.now, self.cost_bytes, self.read = 0.0, 0, Counter()
        self.account = TrafficAccount({MAP, SECRET})
        self.open()

    def open(self):
        self.cloud, self.edge = (
            Session(b"session1", PaddingCipher(), bytes(32), self.now, cloud=cloud) for cloud in (True, False)
        )
        self.account.on_session()
        self.cloud.on_message = self.account.on_message

    def step(self):
        self.now += 0.6
        for sender, receiver in ((self.cloud, self.edge), (self.edge, self.cloud)):
            for frame in sender.poll(self.now):
                self.account.on_frame(TOPIC_BYTES, frame, down=sender is self.cloud)
                self.cost_bytes += ip_bytes(publish_bytes(TOPIC_BYTES, len(frame)))
                receiver.receive(parse(frame), self.now)

    def take(self, **options):
        reading = self.account.take(self.now, **options).ip_bytes
        self.read.update(reading)
        return reading

    def finish(self):
        """Takes a reading after every step, so a large message spans several."""
        for _ in range(40):
            self.step()
            self.take()
        assert self.cloud.all_acked and self.edge.all_acked
        assert self.read.total() == self.cost_bytes
        return self.read


@pytest.fixture
def link():
    return Link()


def put(kind, size_bytes):
    return Put(kind, "shop", "menu", bytes(32), bytes(size_bytes))


def test_the_estimate_adds_records_headers_and_acks():
    assert publish_bytes(20, 34) == 58 and publish_bytes(20, 200) == 225
    assert ip_bytes(58) == 58 + 22 + 52 + 52
    assert ip_bytes(20_000) == 20_000 + 2 * 22 + 14 * 52 + 7 * 52


@pytest.mark.parametrize(("number", "service"), [(2, IMAGES_SERVICE), (1, INVENTORY_SERVICE)])
def test_an_image_stream_counts_as_images_until_its_session_ends(link, number, service):
    (link.cloud if number % 2 else link.edge).send(StreamOpen(number, service, False, 1000))
    link.step()
    link.cloud.send(StreamData(number, bytes(5000)))
    assert link.finish().keys() == {"images"}
    link.open()
    link.cloud.send(StreamData(number, bytes(5000)))
    assert link.finish().keys() == {"images", "streams" if number % 2 else "api"}


def test_an_alarm_rings_once_when_its_bytes_have_moved(link):
    rung_at = []
    link.account.set_alarm(10_000, lambda: rung_at.append(link.cost_bytes))
    link.cloud.send(StreamData(1, bytes(50_000)))
    link.finish()
    assert len(rung_at) == 1 and 3000 < rung_at[0] < 10_000  # without the frame that rang it


def test_a_probe_and_its_answer_are_a_heartbeat(link):
    link.edge.pieces.probe(0)
    link.step()
    link.step()
    assert link.take() == {"heartbeats": 2 * (58 + 22) + 3 * 52}


@pytest.mark.parametrize("frame", [Frame(FrameType.HELLO, bytes(8), bytes(300)).encode(), b"", b"x"])
def test_handshakes_and_junk_belong_to_sessions(link, frame):
    link.account.on_frame(TOPIC_BYTES, frame, down=False)
    mqtt_bytes = publish_bytes(TOPIC_BYTES, len(frame))
    assert link.account.take(0) == (mqtt_bytes, {"sessions": ip_bytes(mqtt_bytes)})


@pytest.mark.parametrize(
    ("down", "up", "cause"),
    [
        (Batch(1, puts=(put(MAP, 900 * KIB),)), Ack(1), MAP),
        (Batch(1, deletes=(Delete(SECRET, "shop", "key", "1"),)), Ack(1), SECRET),
        (Batch(1, part=Part(SECRET, bytes(16), 0, bytes(KIB))), Ack(1), SECRET),
        (Batch(1, puts=(put(RUN_KIND, 100),)), Report(RUN_KIND, "run", bytes(900 * KIB)), "work"),
        (Batch(1, deletes=(Delete("made/Up", "", "x", "1"),)), Ack(1), "other"),
        (Batch(1), Summary("store", ()), "sessions"),
        (None, Status("v1/Pod", "shop", "web", "1", bytes(500)), "status"),
        (None, Health(), "status"),
        (StatusAnswer(1, "refused"), ObjectStatus(1, bytes(50)), "readings"),
        (StreamData(1, bytes(200 * KIB)), None, "streams"),
        (None, StreamData(1, bytes(200 * KIB)), "streams"),
        (StreamData(2, bytes(200 * KIB)), StreamData(2, bytes(KIB)), "api"),
    ],
)
def test_a_message_and_its_acks_have_one_cause(link, down, up, cause):
    for session, message in ((link.cloud, down), (link.edge, up)):
        if message:
            session.send(message)
    assert link.finish().keys() == {cause}


@pytest.mark.parametrize(
    ("call", "cause"), [(EVENTS_CALL, "events"), (TOKEN_CALL, "calls"), ("new", "calls")]
)
def test_a_reply_has_the_cause_of_its_request(link, call, cause):
    link.edge.send(Request(7, call, bytes(100)))
    link.step()
    link.cloud.send(Reply(7, 200, bytes(900)))
    assert link.finish().keys() == {cause}


def test_a_batch_is_shared_among_its_kinds_by_size(link):
    link.cloud.send(Batch(1, puts=(put(MAP, 300 * KIB), put(SECRET, 100 * KIB))))
    read = link.finish()
    assert read[MAP] / read[SECRET] == pytest.approx(3, rel=0.01)


def test_a_small_message_does_not_pay_for_a_large_one_that_is_half_received(link):
    link.edge.send(Report(RUN_KIND, "run", bytes(900 * KIB)))
    link.step()
    link.edge.send(Health())
    read = link.finish()
    assert read["status"] < 200 and read["work"] > 900 * KIB


@pytest.mark.parametrize("end", ["final", "time", "session"])
def test_a_message_that_is_never_finished_is_still_counted(link, end):
    link.edge.send(Report(RUN_KIND, "run", bytes(900 * KIB)))
    link.step()
    assert not link.take()
    if end == "session":
        link.open()
    link.now += 61 if end == "time" else 0
    assert sum(link.take(final=end == "final").values()) == link.cost_bytes


def test_what_an_ended_session_never_sent_is_not_charged_later(link):
    link.cloud.send(Batch(1, puts=(put(MAP, 900 * KIB),)))
    link.step()
    sent_bytes = link.cost_bytes
    link.open()
    link.cloud.send(Batch(1, puts=(put(SECRET, 10 * KIB),)))
    assert link.finish()[MAP] == sent_bytes
