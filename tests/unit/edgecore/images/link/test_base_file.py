import hashlib

import pytest

from edgecore.images.link.base_file import FRAME_BYTES, BaseFile, DamagedBase, write_base
from proto.images.layers import tar_chunks
from support.recipes import base_file, diff_id, noise

TAR = noise(2 * FRAME_BYTES + 100)


@pytest.mark.parametrize("size_bytes", [0, 1, FRAME_BYTES, len(TAR)])
def test_a_base_is_a_zstd_layer_that_can_also_be_read_by_frames(tmp_path, size_bytes):
    tar = TAR[:size_bytes]
    file = write_base([tar[:7], tar[7:]], tmp_path / "base", diff_id(tar), len(tar))
    with file.path.open("rb") as blob:
        assert b"".join(tar_chunks(blob)) == tar
    assert b"".join(BaseFile(file.path).chunks()) == tar
    assert (file.digest, file.size_bytes) == (diff_id(file.path.read_bytes()), file.path.stat().st_size)


def test_a_diff_id_may_be_sha512(tmp_path):
    file = write_base([b"tar"], tmp_path / "base", "sha512:" + hashlib.sha512(b"tar").hexdigest(), 3)
    assert BaseFile(file.path).frame(0) == b"tar"


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [([b"other"], "diff_id is"), ([b"lay"], "has 3 bytes"), ([b"layer", b"s"], "past its")],
)
def test_a_wrong_tar_leaves_no_file(tmp_path, chunks, cause):
    with pytest.raises(ValueError, match=cause):
        write_base(chunks, tmp_path / "base", diff_id(b"layer"), 5)
    assert not list(tmp_path.iterdir())


def flipped(offset):
    return lambda data: data[:offset] + bytes([data[offset] ^ 1]) + data[offset:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda data: data[:-1],
        lambda data: data[1:],
        *map(flipped, (0, 6, 5000, -7, -13, -17, -21)),
    ],
)
def test_a_damaged_base_is_named(tmp_path, damage):
    path = base_file(tmp_path, TAR).path
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedBase) as caught:
        list(BaseFile(path).chunks())
    assert caught.value.path == path


def test_a_base_that_is_removed_while_in_use_is_named(tmp_path):
    base = base_file(tmp_path, TAR)
    base.path.unlink()
    with pytest.raises(DamagedBase, match="No such file"):
        base.frame(1)
