import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proto.codec import decode
from proto.errors import ProtocolError
from proto.limits import MAX_MESSAGE_BYTES
from proto.messages import Channel, Reply
from proto.transport.channels import Demultiplexer, Multiplexer

quick = settings(max_examples=100, deadline=None, derandomize=True)


def taken(out, piece_bytes=1000):
    back, messages = Demultiplexer(), []
    while out.has_waiting:
        messages += back.feed(out.take(piece_bytes))
    return messages


@quick
@given(st.lists(st.tuples(st.sampled_from(Channel), st.binary())), st.integers(7, 50), st.integers(1, 50))
def test_channels_keep_their_own_order_and_their_priorities(sent, piece_bytes, read_bytes):
    out, back, stream = Multiplexer(), Demultiplexer(), b""
    messages = [bytes([channel]) + body for channel, body in sent]
    for message in messages:
        out.put(message[0], message)
    while out.queued_bytes:
        stream += out.take(piece_bytes)
    received = [
        m for at in range(0, len(stream), read_bytes) for m in back.feed(stream[at : at + read_bytes])
    ]
    assert len(received) == len(messages)
    ranked = (Channel.SYNC, Channel.INTERACTIVE, Channel.BULK)
    for others in (ranked, *([channel] for channel in Channel)):
        channels = (Channel.CONTROL, *others)
        expected = sorted((m for m in messages if m[0] in channels), key=lambda m: m[0])
        assert [m for m in received if m[0] in channels] == expected


def test_busy_channels_share_the_link_by_bytes_whatever_the_size_of_their_messages():
    out, sizes = Multiplexer(), {Channel.STATUSES: 100, Channel.REPORTS: 5000, Channel.BULK: 1000}
    for channel, size_bytes in sizes.items():
        for _ in range(100_000 // size_bytes):
            out.put(channel, bytes([channel]) * size_bytes)
    while out.queued_bytes > 150_000:
        out.take(1000)
    assert [out.queued_bytes_on(channel) for channel in sizes] == [pytest.approx(50_000, abs=2000)] * 3


def test_a_source_is_asked_only_when_there_is_room_and_until_it_has_nothing():
    out, waiting = Multiplexer(), [Reply(number, 200, bytes(600)) for number in range(5)]
    out.offer(Channel.CALLS, lambda *_: waiting.pop(0) if waiting else None)
    back = Demultiplexer()
    messages = back.feed(out.take(1000))
    assert len(waiting) == 3
    while out.has_waiting:
        messages += back.feed(out.take(1000))
    assert [decode(message).number for message in messages] == list(range(5))


def test_the_sources_of_a_channel_take_turns():
    out = Multiplexer()
    for code in (1, 2):
        replies = iter([Reply(0, code)] * 2)
        out.offer(Channel.CALLS, lambda *_, replies=replies: next(replies, None))
    assert [decode(message).code for message in taken(out)] == [1, 2, 1, 2]


def test_a_small_message_overtakes_a_large_one_that_has_begun():
    out, back = Multiplexer(), Demultiplexer()
    out.put(2, bytes(10_000))
    assert back.feed(out.take(1000)) == []
    out.put(0, b"urgent")
    assert back.feed(out.take(1000)) == [b"urgent"]


def test_an_endless_message_is_refused():
    back, chunk = Demultiplexer(), b"\x00\x02\x80\x01\x00\x00" + bytes(65536)
    with pytest.raises(ProtocolError, match="8 MiB"):
        for _ in range(MAX_MESSAGE_BYTES // 65536 + 1):
            back.feed(chunk)


@pytest.mark.parametrize(("channels", "chunk_bytes"), [(17, 1), (3, 400)])
def test_unfinished_messages_are_bounded_together(channels, chunk_bytes):
    back = Demultiplexer(room_bytes=1000)
    chunks = [
        struct.pack("!HI", channel, 1 << 31 | chunk_bytes) + bytes(chunk_bytes) for channel in range(channels)
    ]
    assert back.feed(b"".join(chunks[:-1])) == []
    with pytest.raises(ProtocolError, match="unfinished"):
        back.feed(chunks[-1])
