import pytest

from edgecore.cleanup.reset import reset_device
from edgecore.store import StoreError
from edgecore.store.transfer_files import TransferFiles
from proto.limits import MAX_TRANSFERS
from proto.messages import Part

ID = bytes(range(16))


def part(offset, data, transfer=ID):
    return Part("v1/Secret", transfer, offset, data)


def test_parts_add_up_outlast_the_process_and_only_their_owner_can_read_them(tmp_path):
    for one in (part(0, b"abc"), part(3, b"def")):
        TransferFiles(tmp_path).write(one)
    files = TransferFiles(tmp_path)
    assert (files.sizes(), files.read(ID)) == ({ID: 6}, b"abcdef")
    (path,) = files.paths()
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    files.discard([ID, bytes(16)])
    assert (files.sizes(), files.read(ID)) == ({}, b"")


def test_a_part_replaces_what_follows_its_offset_and_one_after_a_gap_is_dropped(tmp_path):
    files = TransferFiles(tmp_path)
    for one in (part(0, b"abcdef"), part(2, b"X"), part(2**62, b"far")):
        files.write(one)
    assert files.read(ID) == b"abX"


def test_the_number_of_files_is_bounded(tmp_path):
    files = TransferFiles(tmp_path)
    for number in range(3 * MAX_TRANSFERS):
        files.write(part(0, b"x", bytes([number]) * 16))
    assert len(files.sizes()) == MAX_TRANSFERS


def test_a_folder_that_cannot_be_written_is_a_store_error(tmp_path):
    (tmp_path / "transfers").write_text("someone else's file")
    assert TransferFiles(tmp_path).sizes() == {}
    with pytest.raises(StoreError, match="transfers/ cannot be written"):
        TransferFiles(tmp_path).write(part(0, b"x"))


def test_a_reset_removes_the_parts_and_no_other_file(tmp_path):
    TransferFiles(tmp_path).write(part(0, b"a password"))
    (tmp_path / "transfers/notes.part").write_text("mine")
    assert reset_device(tmp_path, lambda: None).anything
    assert [path.name for path in (tmp_path / "transfers").iterdir()] == ["notes.part"]
