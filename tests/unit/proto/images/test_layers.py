import gzip
import hashlib
import io

import pytest
import zstandard

from proto.images.layers import chain_ids, tar_chunks

TAR = b"name".ljust(512, b"\0") * 1200
SKIPPABLE = b"\x50\x2a\x4d\x18\x02\x00\x00\x00ab"


def unpacked(blob):
    return b"".join(tar_chunks(io.BufferedReader(io.BytesIO(blob))))


@pytest.mark.parametrize(
    "blob",
    [
        TAR,
        gzip.compress(TAR),
        gzip.compress(TAR[:700]) + gzip.compress(TAR[700:]),
        zstandard.compress(TAR),
        SKIPPABLE + zstandard.compress(TAR[:700]) + SKIPPABLE + zstandard.compress(TAR[700:]),
    ],
    ids=["plain", "gzip", "gzip members", "zstd", "zstd frames"],
)
def test_every_compression_gives_the_tar(blob):
    assert unpacked(blob) == TAR


def test_a_truncated_blob_is_named():
    with pytest.raises(ValueError, match="cannot be decompressed"):
        unpacked(gzip.compress(TAR)[:-20])


def test_a_chain_id_covers_the_layers_below():
    second = "sha256:" + hashlib.sha256(b"sha256:a sha256:b").hexdigest()
    assert chain_ids(["sha256:a", "sha256:b"]) == ["sha256:a", second]
