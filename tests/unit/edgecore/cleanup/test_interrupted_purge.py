"""A purge or a reset leaves no Secret in any file, at whichever step it is interrupted."""

import asyncio
import itertools
import os
import shutil

import pytest

from edgecore.cleanup.purge import DataFolderPurge
from edgecore.cleanup.reset import reset_device, resume_purge
from edgecore.store import open_store
from proto.items import KindInfo, make_item
from proto.sync.changes import Changes
from proto.sync.edge import EdgeSync
from support.secret_search import PASSWORD, files_with_the_secret

SECRETS = KindInfo("v1/Secret", "secrets", True)
SECRET = make_item(SECRETS.kind, {"metadata": {"name": "s", "uid": "u"}, "data": PASSWORD * 1000})
LEFTOVERS = (
    "store.db.corrupt",
    "store.db.corrupt.1-wal",
    "runs/a.journal",
    "runs/.a.journal.new",
    f"tokens/{'a' * 24}-{'b' * 24}.jwt",
    "image-bases/layers/base",
    "image-bases/payloads/payload",
)


@pytest.fixture
def data_dir(tmp_path):
    folder = tmp_path / "device"
    for name in (*LEFTOVERS, "node.key"):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(PASSWORD if name in LEFTOVERS else "key")

    async def fill_store():
        with open_store(folder) as store:
            await store.commit(Changes((SECRETS,), (SECRET,)))

    asyncio.run(fill_store())
    return folder


def purge(folder, keep_copies):
    async def run():
        with open_store(folder) as store:
            files = DataFolderPurge(folder, store, lambda: asyncio.sleep(0))
            keep_copies()
            files.begin()
            await store.commit(EdgeSync(store).purge())
            await files.finish()

    asyncio.run(run())


def reset(folder, keep_copies):
    reset_device(folder, keep_copies)


@pytest.mark.parametrize("clear", [purge, reset])
def test_a_purge_that_is_interrupted_at_any_step_is_finished_at_the_next_start(data_dir, monkeypatch, clear):
    copies, numbers = [], itertools.count()

    def copy_after(step):
        def do(*arguments, **options):
            step(*arguments, **options)
            copies.append(shutil.copytree(data_dir, data_dir.with_name(f"cut-{next(numbers)}")))

        return do

    def keep_copies():
        for name in ("fsync", "unlink"):
            monkeypatch.setattr(os, name, copy_after(getattr(os, name)))

    clear(data_dir, keep_copies)
    monkeypatch.undo()
    assert files_with_the_secret(data_dir) == set()
    assert len([copy for copy in copies if files_with_the_secret(copy)]) >= len(LEFTOVERS)
    # A reset first syncs the folder's parent as it takes its lock, and has removed nothing by then.
    for copy in copies[1:] if clear is reset else copies:
        resume_purge(copy)
        assert files_with_the_secret(copy) == set(), copy
