import random
import tracemalloc

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from proto.compression import compress
from proto.items import make_item
from proto.limits import MAX_OBJECT_BYTES
from proto.messages import Put
from proto.sync.packing import Packer, unpack

quick = settings(max_examples=100, deadline=None, derandomize=True)
KIND = "v1/ConfigMap"


def item(data, **metadata):
    return make_item(KIND, {"metadata": {"name": "a", "uid": "u", **metadata}, "data": data})


@quick
@given(st.text(), st.text(), st.text())
def test_a_delta_gives_the_new_body_from_its_own_base_only(kept, before, after):
    kept += random.Random(1).randbytes(500).hex()
    old, new, packer = item(kept + before), item(kept + after + "!"), Packer()
    packer.remember_base(old)
    put = packer.pack(new, old.object_version.hash)
    assert unpack(put, old.body) == new
    assert unpack(packer.pack(new, b""), None) == new
    for wrong in (None, old.body + b" "):
        with pytest.raises(ValueError, match="base"):
            unpack(put, wrong)


@pytest.mark.parametrize("size_bytes", [4096, 65536, 1_000_000])
@pytest.mark.parametrize("where", [0.01, 0.5, 0.99])
def test_a_small_edit_makes_a_small_delta_at_any_size(size_bytes, where):
    text, place = random.Random(1).randbytes(size_bytes // 2).hex(), int(size_bytes * where)
    old, new, packer = item(text), item(text[:place] + "twenty other bytes.." + text[place + 20 :]), Packer()
    packer.remember_base(old)
    assert len(packer.pack(new, old.object_version.hash).data) < 100 + size_bytes // 5000


def test_a_body_that_unpacks_past_the_limit_or_to_another_hash_is_refused():
    bomb = zstandard.compress(bytes(MAX_OBJECT_BYTES + 1))
    with pytest.raises(ValueError, match="4 MiB"):
        unpack(Put(KIND, "", "a", bytes(32), bomb), None)
    with pytest.raises(ValueError, match="hash"):
        unpack(Put(KIND, "", "a", bytes(32), zstandard.compress(item("x").body)), None)


def secret(name, password):
    metadata = {"name": name, "uid": name}
    return make_item(
        "v1/Secret", {"metadata": metadata, "data": {"key": random.Random(0).randbytes(500).hex() + password}}
    )


def test_another_object_is_never_the_base_of_a_delta():
    packer, theirs, old, new = Packer(), secret("theirs", "1"), secret("ours", "1"), secret("ours", "2")
    packer.remember_base(theirs)
    packer.remember_base(old)
    assert packer.pack(new, theirs.object_version.hash).base == b""
    assert packer.pack(new, old.object_version.hash).base


def test_a_hash_that_a_device_makes_up_is_not_cached():
    packer, item = Packer(), secret("ours", "1")
    for number in range(100):
        packer.pack(item, number.to_bytes(32))
    assert len(packer._puts._entries) == 1


def test_a_small_delta_does_not_keep_a_buffer_as_large_as_its_object():
    base = random.Random(1).randbytes(2**20)
    tracemalloc.start()
    try:
        kept = compress(base + b"x", base), compress(bytes(2**20))
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept_bytes < sum(map(len, kept)) + 10_000
