"""Recipes that are written by hand. Those that cloudcore makes are in its own tests."""

import contextlib
import io
import tracemalloc

import msgpack
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from edgecore.images.link.base_file import FRAME_BYTES
from edgecore.images.link.rebuild import rebuilt_chunks
from proto.compression import compress
from proto.images.recipe import MAX_RANGES, MAX_SEGMENT_BYTES
from proto.limits import MIB
from support.recipes import base_file, noise

OLD = noise(MIB)
COPY, PATCH, DATA = 1, 2, 3
TEN = compress(b"0123456789")
# It declares 10 bytes, and holds 200.
UNDERSTATED = TEN[:6] + compress(bytes(200))[6:]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return [base_file(tmp_path_factory.mktemp("bases"), tar) for tar in (OLD, b"second")]


def stream(*values):
    return b"".join(map(msgpack.packb, values))


def rebuilt(recipe, bases, tar_bytes):
    return b"".join(rebuilt_chunks(io.BytesIO(recipe), bases, tar_bytes))


def test_format_1_stays_readable(bases):
    dictionary = OLD[100:400] + b"second"
    recipe = stream(1, 333, COPY, 0, FRAME_BYTES - 5, 15, DATA, TEN)
    recipe += stream(PATCH, 2, 0, 100, 300, 1, 0, 6, compress(b"<" + dictionary + b">", dictionary))
    expected = OLD[FRAME_BYTES - 5 :][:15] + b"0123456789<" + dictionary + b">"
    assert rebuilt(recipe, bases, 333) == expected


REFUSED = {
    "a later format": (stream(2, 10, DATA, TEN), "has format 2"),
    "another size": (stream(1, 11, DATA, TEN), "states a size of 11"),
    "nothing": (b"", "ends short"),
    "too little": (stream(1, 10, COPY, 0, 0, 9), "ends short"),
    "half a frame": (stream(1, 10, DATA, TEN)[:-3], "ends short"),
    "a long copy": (stream(1, 10, COPY, 0, 0, MIB), "unpacks past"),
    "a long frame": (stream(1, 10, DATA, compress(bytes(MAX_SEGMENT_BYTES))), "unpacks past"),
    "one more operation": (stream(1, 10, DATA, TEN, DATA, TEN), "goes on past"),
    "a frame that understates": (stream(1, 10, DATA, UNDERSTATED), "cannot be decompressed"),
    "a huge frame": (stream(1, 10, DATA, compress(bytes(MAX_SEGMENT_BYTES + 1))), "more than 4 MiB"),
    "a frame of no size": (
        stream(1, 10, DATA, zstandard.ZstdCompressor(write_content_size=False).compress(bytes(10))),
        "declares no size",
    ),
    "an unknown base": (stream(1, 10, COPY, 2, 0, 10), "outside its bases"),
    "past a base's end": (stream(1, 10, COPY, 1, 0, 10), "outside its bases"),
    "a negative offset": (stream(1, 10, COPY, 0, -10, 10), "where a number must be"),
    "a path": (stream(1, 10, COPY, b"../../etc/passwd", 0, 10), "where a number must be"),
    "an empty copy": (stream(1, 10, COPY, 0, 0, 0), "empty range"),
    "a huge dictionary": (stream(1, 10, PATCH, 13, *[0, 0, MIB] * 13, TEN), "larger than 12 MiB"),
    "too many ranges": (stream(1, 10, PATCH, MAX_RANGES + 1), "ranges"),
    "an unknown operation": (stream(1, 10, 9), "unknown operation 9"),
    "a number for a frame": (stream(1, 10, DATA, 5), "where a frame must be"),
    "a huge array": (stream(1, 10) + b"\xdd\x0f\xff\xff\xff", "malformed or too large"),
    "nested arrays": (stream(1, 10) + b"\x91" * 5000, "malformed or too large"),
}


@pytest.mark.parametrize(("recipe", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_bad_recipe_is_refused_before_memory_is_spent(bases, recipe, cause):
    assert refusal_peak_bytes(recipe, bases, cause) < 3 * MIB


def test_a_huge_value_is_refused_once_it_fills_the_buffer(bases):
    recipe = stream(1, 10, DATA, bytes(40 * MIB))
    assert refusal_peak_bytes(recipe, bases, "too large") < 12 * MIB


def refusal_peak_bytes(recipe, bases, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            rebuilt(recipe, bases, 10)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@given(st.lists(st.integers(-1, 10).map(stream) | st.just(stream(TEN)) | st.binary(max_size=3), max_size=12))
def test_any_recipe_gives_the_stated_size_or_a_value_error(bases, parts):
    with contextlib.suppress(ValueError):
        assert len(rebuilt(stream(1, 10) + b"".join(parts), bases, 10)) == 10
