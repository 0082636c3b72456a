import io
import tarfile

import pytest

from cloudcore.images.recipes.tar_entries import MAX_HEADER_BYTES, tar_entries
from support.recipes import tar_of

LONG = "folder/" * 20 + "file"


def entries(tar):
    return list(tar_entries(io.BytesIO(tar), len(tar)))


def with_bytes(tar, offset, data):
    return tar[:offset] + data + tar[offset + len(data) :]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_entries_are_where_tarfile_finds_them(format):
    link = {"type": tarfile.LNKTYPE, "linkname": "a"}
    tar = tar_of({"a": b"x" * 513, "dir": {"type": tarfile.DIRTYPE}, LONG: b"y", "b": link}, 1.5, format)
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        expected = [(entry.name.encode(), entry.offset, entry.offset_data) for entry in archive]
    *found, padding = entries(tar)
    assert [entry[:3] for entry in found] == expected
    assert (padding.start, padding.end) == (found[-1].end, len(tar))


def test_the_map_of_an_old_sparse_file_is_part_of_its_headers():
    tar = with_bytes(with_bytes(tar_of({"sparse": b"x", "next": b"y"}), 156, b"S"), 482, b"\1")
    sparse, following, _ = entries(tar[:512] + bytes(504) + b"\1" + bytes(7 + 512) + tar[512:])
    assert (sparse.content, following.path) == (3 * 512, b"next")


def test_a_size_may_be_binary_or_in_a_pax_record():
    binary = with_bytes(tar_of({"a": b"x" * 600}), 124, b"\x80" + (600).to_bytes(11))
    recorded = tar_of({"a": {"pax_headers": {"size": "600"}}})
    assert [first.end - first.content for first, _ in map(entries, (binary, recorded))] == [1024, 1024]


@pytest.mark.parametrize(
    "tar",
    [
        with_bytes(tar_of({"a": b"x"}), 124, b"-0000001000\0"),
        with_bytes(tar_of({"a": b"x"}), 124, b"77777777777\0"),
        tar_of({"a" * MAX_HEADER_BYTES: b"x"}),
        b"no tar",
    ],
    ids=["a negative size", "a size past the end", "a huge name", "too short"],
)
def test_what_cannot_be_read_is_one_entry(tar):
    assert entries(tar) == [(b"", 0, 0, len(tar))]
