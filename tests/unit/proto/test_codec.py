from contextlib import suppress

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proto.codec import decode, encode
from proto.errors import ProtocolError
from proto.messages import Ack, Batch, Close, Delete, Hello, Put

quick = settings(max_examples=100, deadline=None, derandomize=True)
numbers = st.integers(0, 2**32 - 1)
words = st.text(max_size=12)
puts = st.builds(Put, words, words, words, st.binary(), st.binary(), st.binary())
deletes = st.builds(Delete, words, words, words, words)
messages = st.one_of(
    st.builds(Hello, numbers, st.binary(max_size=32), words, words),
    st.builds(Close, words, words),
    st.builds(Ack, numbers, st.lists(numbers).map(tuple)),
    st.builds(
        Batch,
        numbers,
        st.lists(puts, max_size=3).map(tuple),
        st.lists(deletes, max_size=3).map(tuple),
        unloaded=st.none() | st.frozensets(words),
    ),
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 20) | words | st.binary(max_size=5),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(words, inner, max_size=3),
)


@quick
@given(messages)
def test_a_message_survives_the_codec_and_is_plain_msgpack(message):
    assert decode(encode(message)) == message
    assert decode(msgpack.packb(msgpack.unpackb(encode(message)))) == message


@quick
@given(numbers, st.lists(values, min_size=1, max_size=3))
def test_fields_and_types_of_a_later_release_are_ignored(number, extra):
    assert decode(msgpack.packb([14, number, [], *extra])) == Ack(number)
    assert decode(msgpack.packb([9999, *extra])) is None


@quick
@given(
    st.binary()
    | st.builds(lambda tag, rest: msgpack.packb([tag, *rest]), st.integers(0, 20), st.lists(values))
)
def test_any_bytes_are_a_message_or_a_protocol_error(data):
    with suppress(ProtocolError):
        message = decode(data)
        assert message is None or decode(encode(message)) == message


def test_nesting_is_bounded():
    with pytest.raises(ProtocolError, match="nested too deeply"):
        decode(b"\x94\x0e\x01\x90" + b"\x91" * 50_000 + b"\xc0")


@pytest.mark.parametrize("array", [b"\x92", b"\xdc\0\2", b"\xdd\0\0\0\2"])
@pytest.mark.parametrize("tag", [b"\x0e", b"\xcc\x0e", b"\xd1\0\x0e", b"\xcf" + (14).to_bytes(8)])
def test_a_tag_is_read_in_any_encoding(array, tag):
    assert decode(array + tag + b"\x07") == Ack(7)


@pytest.mark.parametrize("data", [b"", b"\x90", b"\x91", b"\x91\xc3", b"\x91\xa1x", b"\x91\xcd\0", b"\x0e"])
def test_a_message_must_start_with_its_tag(data):
    with pytest.raises(ProtocolError, match="tag"):
        decode(data)
