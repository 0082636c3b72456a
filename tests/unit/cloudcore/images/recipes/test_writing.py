"""Every recipe here is also applied, and must give the tar byte for byte."""

import io
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cloudcore.images.recipes import PlainLayer, tar_entries, write_recipe
from proto.images.recipe import MAX_SEGMENT_BYTES, Range, read_operations
from proto.limits import KIB, MIB
from support.recipes import checked_recipe, noise, plain_layer, tar_of

FILES = {f"app/module{number}.py": noise(700 + 37 * number, number) for number in range(200)}
LARGE = noise(3 * MIB)


def changed(data, every_bytes):
    edited = bytearray(data)
    edited[every_bytes // 2 :: every_bytes] = bytes(len(edited[every_bytes // 2 :: every_bytes]))
    return bytes(edited)


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_new_timestamp_costs_a_few_bytes_for_each_entry(tmp_path, format):
    files = {f"{'deep/' * 25}{path}": content for path, content in FILES.items()}
    old, new = (tar_of(files, mtime, format) for mtime in (1_600_000_000.25, 1_700_000_123.5))
    assert len(checked_recipe(tmp_path, new, old)) < 25 * len(files)


def test_an_unchanged_layer_is_one_copy(tmp_path):
    tar = tar_of(FILES | {"zeros": bytes(MIB), "large": LARGE})
    recipe = checked_recipe(tmp_path, tar, tar)
    assert list(read_operations(io.BytesIO(recipe), [len(tar)], len(tar))) == [Range(0, 0, len(tar))]


def test_moved_files_are_found_by_their_content_in_any_base(tmp_path):
    new = tar_of({"opt/a": LARGE, "opt/b": FILES["app/module150.py"]})
    assert len(checked_recipe(tmp_path, new, tar_of(FILES), tar_of({"model": LARGE}))) < 500


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lib/libz-4f9a01bc.so.1.2.13", "lib/libz-a07e33d1.so.1.3"),
        ("python3.11/shop-1.9.dist-info/RECORD", "python3.12/shop-1.10.dist-info/RECORD"),
        ("assets/index-BxK3_aQz.js", "assets/index-Cd9TTmwp.js"),
        ("usr/bin/till", "opt/till"),
    ],
)
def test_a_changed_file_is_found_under_its_earlier_name(tmp_path, old, new):
    content = noise(10 * KIB)
    base = tar_of(FILES | {old: content})
    assert len(checked_recipe(tmp_path, tar_of({new: changed(content, 2 * KIB)}), base)) < 500


@pytest.mark.parametrize("inserted", [b"x", bytes(2 * MIB)], ids=["a byte", "megabytes"])
def test_an_insertion_leaves_the_rest_of_a_large_file_in_reach(tmp_path, inserted):
    new = tar_of({"data": LARGE[:1000] + inserted + LARGE[1000:]})
    assert len(checked_recipe(tmp_path, new, tar_of({"data": LARGE}))) < KIB


def test_a_file_with_changes_everywhere_is_followed_past_a_long_removal(tmp_path):
    old = tar_of({"data": noise(2 * MAX_SEGMENT_BYTES, 1) + LARGE[:MIB]})
    new = tar_of({"data": changed(LARGE[:MIB], 8 * KIB)})
    assert len(checked_recipe(tmp_path, new, old)) < 0.15 * MIB


def test_a_block_from_another_file_does_not_hide_the_rest_of_the_old_version(tmp_path):
    shared, own = LARGE[:MIB], noise(MIB, 1)
    old = tar_of({"other": shared, "data": noise(MIB, 2) + own})
    new = tar_of({"data": shared + changed(own, 30)})
    assert len(checked_recipe(tmp_path, new, old)) < 0.4 * MIB


def test_a_file_larger_than_a_segment_goes_in_several(tmp_path):
    content = noise(MAX_SEGMENT_BYTES + MIB)
    old, new = tar_of({"data": content}), tar_of({"data": changed(content, 8 * KIB)})
    recipe = checked_recipe(tmp_path, new, old)
    assert len(list(read_operations(io.BytesIO(recipe), [len(old)], len(new)))) == 2
    assert len(recipe) < 10 * KIB


def test_a_blob_that_is_no_tar_is_still_matched(tmp_path):
    assert len(checked_recipe(tmp_path, LARGE[:MIB] + b"new" + LARGE[MIB:], LARGE)) < KIB


def test_entries_past_the_limit_are_still_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_entries, "MAX_ENTRIES", 10)
    new = tar_of(FILES, mtime=5)
    assert len(checked_recipe(tmp_path, new, tar_of(FILES))) < len(new) / 20


def test_paths_and_links_that_leave_the_root_touch_no_file(tmp_path):
    work = tmp_path / "a" / "b"
    work.mkdir(parents=True)
    files = {
        "../escaped": b"one",
        str(tmp_path / "absolute"): b"two",
        "out": {"type": tarfile.SYMTYPE, "linkname": str(tmp_path)},
        "out/through-link": b"three",
        "hard": {"type": tarfile.LNKTYPE, "linkname": "../../target"},
    }
    checked_recipe(work, tar_of(files, mtime=9), tar_of(files))
    assert {path for path in tmp_path.rglob("*") if path.parent != work} == {work.parent, work}
    assert {path.suffix for path in work.iterdir()} == {".tar", ".index", ".base", ""}


def test_the_same_layers_give_the_same_recipe(tmp_path):
    old, new = tar_of(FILES), tar_of(FILES | {"app/module7.py": b"pass", "new": LARGE[:MIB]}, mtime=1)
    (tmp_path / "other").mkdir()
    assert checked_recipe(tmp_path, new, old) == checked_recipe(tmp_path / "other", new, old)


def test_an_index_of_another_tar_is_refused(tmp_path):
    layer, other = plain_layer(tmp_path, tar_of(FILES)), plain_layer(tmp_path, tar_of({"a": b"b"}))
    with pytest.raises(ValueError, match="not that of its tar"):
        write_recipe(PlainLayer(layer.diff_id, layer.tar, other.index), [], tmp_path / "recipe")


_contents = st.builds(
    lambda start, length, tail: LARGE[start : start + length] + tail,
    st.sampled_from([0, 1, 40_000]),
    st.sampled_from([0, 511, 512, 20_000, 300_000]),
    st.binary(max_size=20),
)
_links = st.fixed_dictionaries(
    {
        "type": st.sampled_from([tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE]),
        "linkname": st.just("../x" * 30),
    }
)
_tars = st.builds(
    tar_of,
    st.dictionaries(st.sampled_from(["a", "b-1.0", "b-2.0", "../c", "é/" * 70 + "d"]), _contents | _links),
    st.sampled_from([0, 1.5, 2**40]),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
_damaged_tars = st.builds(
    lambda tar, at, removed, added: tar[:at] + added + tar[at + removed :],
    _tars,
    st.integers(0, 2000) | st.integers(120, 160),
    st.sampled_from([0, 1, 12, MIB]),
    st.binary(max_size=12) | st.sampled_from([b"-", b"x", b"S", b"L", b"\x80", b"77777777777\0"]),
)


@settings(max_examples=60, deadline=None)
@given(_tars | _damaged_tars, st.lists(_tars | _damaged_tars, max_size=3))
def test_any_blob_is_rebuilt_from_any_bases(tmp_path_factory, new, old):
    assert checked_recipe(tmp_path_factory.mktemp("recipe"), new, *old)
