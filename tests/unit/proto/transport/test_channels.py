import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proto.errors import ProtocolError
from proto.limits import MAX_MESSAGE_BYTES
from proto.transport.channels import Demultiplexer, Multiplexer

quick = settings(max_examples=100, deadline=None, derandomize=True)


@quick
@given(st.lists(st.tuples(st.integers(0, 3), st.binary(min_size=1))), st.integers(7, 50), st.integers(1, 50))
def test_channels_keep_their_own_order_and_low_numbers_go_first(sent, piece_bytes, read_bytes):
    out, back, stream = Multiplexer(), Demultiplexer(), b""
    for channel, message in sent:
        out.put(channel, message)
    while out.queued_bytes:
        stream += out.take(piece_bytes)
    received = [
        m for at in range(0, len(stream), read_bytes) for m in back.feed(stream[at : at + read_bytes])
    ]
    assert received == [message for _, message in sorted(sent, key=lambda pair: pair[0])]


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
