import asyncio
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from edgecore.store import Expired, StoreCorrupt, StoreError, history, open_store, schema
from edgecore.store.queries import START, Scope
from edgecore.store.writer import Writer
from kubetether.errors import UserError
from proto.items import KindInfo, make_item
from proto.sync.changes import Changes, Removal
from support.edge_objects import CONFIG_MAP, WIDGETS, config_map, put, remove

A, B = config_map("a", "the-first-value"), config_map("b")
SECRET = make_item("v1/Secret", {"metadata": {"name": "s", "uid": "u"}, "data": "hunter2"})


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names(store):
    return [key.name for key, _ in store.object_versions(CONFIG_MAP)]


@pytest.fixture
async def folder(tmp_path):
    """A closed store that holds A and B."""
    with open_store(tmp_path) as store:
        await store.commit(Changes((WIDGETS,), (A, B), unloaded=frozenset()))
    return tmp_path


def test_everything_survives_a_restart_and_is_private(folder, caplog):
    (folder / "store.db").chmod(0o644)
    with open_store(folder) as store:
        assert dict(store.object_versions(CONFIG_MAP)) == {A.key: A.object_version, B.key: B.object_version}
        assert store.body(A.key) == A.body
        assert list(store.kinds()) == [WIDGETS]
        assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 4
    assert not caplog.records


async def test_a_commit_that_changes_nothing_writes_nothing(folder):
    with open_store(folder) as store:
        late = remove(config_map("a", uid="an-earlier-one"), config_map("absent")).removals
        await store.commit(Changes((WIDGETS,), (A,), late, frozenset({"v1"})))
        assert (folder / "store.db-wal").stat().st_size == 0
        await store.commit(remove(A))
        assert names(store) == ["b"]


async def test_a_kind_is_unloaded_only_if_no_objects_of_it_were_loaded(tmp_path):
    with open_store(tmp_path) as store:
        await store.commit(put(A))
        assert not store.state.is_loaded(CONFIG_MAP)
        await store.commit(Changes(unloaded=frozenset({"apps/v1", "v1/Secret", "v1/Pod"})))
        await store.commit(Changes(unloaded=frozenset({"apps/v1/Deployment", "v1", "batch/v1"})))
        await store.commit(put(B))
        assert store.state.unloaded == {"apps/v1/Deployment", "v1/Secret", "v1/Pod", "batch/v1"}
        await store.commit(Changes(unloaded=frozenset({CONFIG_MAP, "v1/Service"})))
        assert store.state.unloaded == {"v1/Service"}


async def test_a_kind_is_forgotten_only_once_it_is_empty(folder):
    with open_store(folder) as store:
        await store.commit(Changes((KindInfo(CONFIG_MAP, "configmaps", True),)))
        await store.commit(Changes(retired=(CONFIG_MAP,)))
        stored = tuple(
            Removal(key, object_version.uid) for key, object_version in store.object_versions(CONFIG_MAP)
        )
        assert stored and CONFIG_MAP in {info.kind for info in store.kinds()}
        await store.commit(Changes(removals=stored, retired=(CONFIG_MAP,)))
    with open_store(folder) as store:
        assert CONFIG_MAP not in {info.kind for info in store.kinds()}


async def test_a_cancelled_commit_still_reaches_readers(folder):
    with open_store(folder) as store:
        before = store.state.version
        task = asyncio.create_task(store.commit(remove(A)))
        await asyncio.sleep(0)
        task.cancel()
        await store.commit(remove(B))
        assert [change.key for change in store.history.since(CONFIG_MAP, before)] == [A.key, B.key]


async def test_a_read_does_not_run_ahead_of_its_version(folder):
    with open_store(folder) as store:
        task = asyncio.create_task(store.commit(remove(A)))
        await asyncio.sleep(0)
        while store.body(A.key):  # Holds the loop until the commit is on disk but not yet published.
            pass
        assert store.row(A.key).body == A.body
        await task
        assert store.row(A.key) is None


async def test_history_is_bounded_and_waits_only_so_long_for_a_reader(folder):
    with open_store(folder) as store:
        start = store.state.version
        with store.history.follow(CONFIG_MAP, start):
            for number in range(history.MAX_BYTES // 2**20):
                await store.commit(put(config_map(f"big-{number}", "x" * 2**20)))
                if number == 4:
                    assert len(store.history.since(CONFIG_MAP, start)) == 5
            with pytest.raises(Expired):
                store.chunk(Scope(CONFIG_MAP), START, start)
        assert store.history.since("v1/Pod", start) == []


async def test_a_restored_backup_does_not_reissue_versions(folder):
    backup = (folder / "store.db").read_bytes()
    with open_store(folder) as store:
        await store.commit(remove(A))
        seen = store.state.version
    (folder / "store.db").write_bytes(backup)
    with open_store(folder) as store:
        await store.commit(remove(B))
        with pytest.raises(Expired):
            store.history.since(CONFIG_MAP, seen)


@pytest.mark.parametrize("loss", ["deleted", "restored"])
async def test_versions_keep_rising_when_the_store_is_lost(folder, loss):
    backup, seen = (folder / "store.db").read_bytes(), []
    for number in range(12):
        with open_store(folder) as store:
            await store.commit(put(config_map("a", str(number))))
            seen.append(store.row(A.key).version)
        for path in folder.glob("store.db*"):
            path.unlink()
        if loss == "restored":
            (folder / "store.db").write_bytes(backup)
    assert seen == sorted(set(seen))


def test_an_older_schema_is_migrated_and_a_newer_one_left_untouched(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "CREATE TABLE later (x);"])
        with open_store(folder) as store:
            assert names(store) == ["a", "b"]
    before = files(folder)
    with pytest.raises(UserError, match="newer edgecore"), open_store(folder):
        pass
    assert files(folder) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"garbage" * 999,
        lambda data: data[:5000],
        lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
    ],
    ids=["replaced", "truncated", "overwritten"],
)
async def test_a_corrupt_file_is_set_aside_and_few_copies_are_kept(folder, caplog, damage):
    for _ in range(3):
        damaged = damage((folder / "store.db").read_bytes())
        (folder / "store.db").write_bytes(damaged)
        with open_store(folder) as store:
            assert (names(store), store.state.unloaded) == ([], None)
            await store.commit(put(A))
        assert (folder / "store.db.corrupt").read_bytes() == damaged
    assert caplog.text.count("set it aside") == 3
    assert len([name for name in files(folder) if "corrupt" in name and "-wal" not in name]) == 2


async def test_damage_met_while_running_is_reported_and_recovered_from(folder):
    with open_store(folder) as store:
        calls, old_id = [], store.id
        store.found_corrupt.add(lambda: calls.append(1))
        with closing(sqlite3.connect(folder / "store.db")) as db, db:
            db.execute("DROP TABLE objects")
        with pytest.raises(StoreCorrupt):
            store.body(A.key)
        assert calls
        await asyncio.gather(store.recover(), store.recover())
        await store.commit(put(A))
        assert (names(store), store.id != old_id) == (["a"], True)
        assert not (folder / "store.db.corrupt.1").exists()


async def test_nothing_is_committed_to_a_deleted_file(folder):
    with open_store(folder) as store:
        store.check()
        (folder / "store.db").unlink()
        with pytest.raises(StoreCorrupt, match="deleted"):
            await store.commit(remove(A))
        with pytest.raises(StoreCorrupt, match="deleted"):
            store.check()
        await store.recover()
        await store.commit(put(B))
    with open_store(folder) as store:
        assert names(store) == ["b"]


@pytest.mark.parametrize(("lost", "stored"), [("", ["a"]), ("store.db-shm", ["a"]), ("store.db", [])])
async def test_opening_what_a_crash_left(tmp_path, caplog, lost, stored):
    (tmp_path / "live").mkdir()
    with open_store(tmp_path / "live") as store:
        await store.commit(put(A))
        shutil.copytree(tmp_path / "live", tmp_path / "crashed", ignore=lambda *_: [lost])
    with open_store(tmp_path / "crashed") as store:
        assert names(store) == stored
    assert not caplog.records


def test_a_full_disk_applies_nothing_and_passes(tmp_path):
    script = 'mount -t tmpfs -o size=1m tmpfs "$1" && shift && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", tmp_path]
    if (
        not shutil.which("unshare")
        or subprocess.run([*on_small_disk, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs a private mount namespace for a small disk")
    with_support = ["env", f"PYTHONPATH={os.pathsep.join(sys.path)}"]
    subprocess.run([*on_small_disk, *with_support, sys.executable, __file__, tmp_path], check=True)


async def fill_the_disk(folder):
    big = put(B, config_map("big", "x" * 200_000))
    with open_store(folder) as store:
        await store.commit(put(A))
    with pytest.raises(OSError, match="No space"):
        (folder / "filler").write_bytes(bytes(2**21))
    with open_store(folder) as store:
        with pytest.raises(StoreError, match="disk is full") as caught:
            await store.commit(big)
        assert not isinstance(caught.value, StoreCorrupt)
        assert names(store) == ["a"]
        (folder / "filler").unlink()
        await store.commit(big)
        assert names(store) == ["a", "b", "big"]


if __name__ == "__main__":
    asyncio.run(fill_the_disk(Path(sys.argv[1])))


async def test_a_removed_secret_is_in_no_file(tmp_path):
    with open_store(tmp_path) as store:
        await store.commit(put(SECRET))
        assert any(b"hunter2" in content for content in files(tmp_path).values())
        await store.commit(remove(SECRET))
        assert not any(b"hunter2" in content for content in files(tmp_path).values())


async def test_a_secret_removed_just_before_a_crash_is_in_no_file_after_the_next_start(tmp_path, monkeypatch):
    live, crashed = tmp_path / "live", tmp_path / "crashed"
    live.mkdir()
    with open_store(live) as store, monkeypatch.context() as patch:
        await store.commit(put(SECRET))
        patch.setattr(Writer, "_empty_log", lambda _: shutil.copytree(live, crashed))
        await store.commit(remove(SECRET))
    assert any(b"hunter2" in content for content in files(crashed).values())
    with open_store(crashed):
        assert not any(b"hunter2" in content for content in files(crashed).values())


async def test_corrupt_copies_are_removed_once_the_new_store_is_in_sync(tmp_path):
    for _ in range(2):
        with open_store(tmp_path) as store:
            await store.commit(put(SECRET))
        with (tmp_path / "store.db").open("r+b") as file:
            file.write(b"damaged")
    with open_store(tmp_path) as store:
        await store.commit(put(A))
        assert sum(b"hunter2" in content for content in files(tmp_path).values()) == 2
        await store.commit(Changes(unloaded=frozenset()))
        assert not any(b"hunter2" in content for content in files(tmp_path).values())
