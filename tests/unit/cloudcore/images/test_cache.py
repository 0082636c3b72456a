"""The image cache, on a real folder."""

import asyncio
import errno
import shutil

import pytest

from bus.registry.transport import TransientImageError
from cloudcore.images.cache import ImageCache, TooLargeForCache, entry_key
from cloudcore.images.cache_folder import ENTRY_OVERHEAD_BYTES, Facts

FILE_BYTES = 100_000
ENTRY_BYTES = FILE_BYTES + ENTRY_OVERHEAD_BYTES


@pytest.fixture
def new_cache(tmp_path):
    caches = []

    def new_cache(entries=3):
        caches.append(ImageCache(tmp_path / "cache", entries * ENTRY_BYTES))
        return caches[-1]

    yield new_cache
    for cache in caches:
        cache.close()


async def add(cache, names, size_bytes=FILE_BYTES):
    for name in names:

        async def write(folder, name=name):
            (folder / "file").write_bytes(name.encode() * size_bytes)
            return Facts(digest=name)

        await cache.make(entry_key(name), f"the entry {name}", size_bytes, write)


async def use(cache, name):
    async with cache.hold(entry_key(name)) as entry:
        return entry and (entry.path / "file").read_text()[0]


def on_disk(tmp_path):
    return "".join(sorted(path.read_text()[:1] for path in tmp_path.rglob("file")))


async def test_the_least_recently_used_entry_goes_first_and_its_facts_stay(new_cache, tmp_path):
    cache = new_cache()
    await add(cache, "abc")
    await use(cache, "a")
    await add(cache, "d")
    assert on_disk(tmp_path) == "acd"
    assert await use(cache, "b") is None
    assert await cache.facts(entry_key("b")) == Facts(digest="b")


async def test_a_held_entry_is_never_evicted(new_cache, tmp_path):
    cache = new_cache(2)
    await add(cache, "a")
    async with cache.hold(entry_key("a")):
        await add(cache, "bcd")
    assert on_disk(tmp_path) == "ad"


async def test_a_new_entry_waits_for_room_that_is_held(new_cache, tmp_path):
    cache = new_cache(1)
    await add(cache, "a")
    async with cache.hold(entry_key("a")):
        adding = asyncio.create_task(add(cache, "b"))
        await asyncio.sleep(0)
        assert not adding.done()
    await adding
    assert on_disk(tmp_path) == "b"


async def test_a_wait_for_room_ends_with_a_cause_and_evicts_nothing(new_cache, tmp_path, monkeypatch):
    monkeypatch.setattr("cloudcore.images.cache.ROOM_WAIT_SECONDS", 0)
    cache = new_cache(2)
    await add(cache, "ab")
    async with cache.hold(entry_key("a")):
        with pytest.raises(TransientImageError, match="full of layers that other transfers use"):
            await add(cache, "c", 2 * FILE_BYTES)
    assert on_disk(tmp_path) == "ab"


async def test_an_entry_that_can_never_fit_names_the_flag(new_cache):
    with pytest.raises(TooLargeForCache, match=r"the entry a needs 216,384 bytes .* raise --cache-size"):
        await add(new_cache(1), "a", 2 * FILE_BYTES)


async def test_a_full_disk_leaves_no_file_and_makes_room_for_the_next_try(new_cache, tmp_path):
    async def write(folder):
        (folder / "file").write_text("x")
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = new_cache(9)
    await add(cache, "abc")
    with pytest.raises(TransientImageError, match="its disk is full"):
        await cache.make(entry_key("x"), "x", FILE_BYTES, write)
    assert on_disk(tmp_path) == "c"


async def test_a_restart_keeps_whole_entries_and_files_that_are_not_ours(new_cache, tmp_path):
    first = new_cache()
    await add(first, "abc")
    own = (await first.open()).path
    first.close()
    (own / entry_key("b") / "file").write_text("cut short")
    unfinished = own / f"new-{'0' * 32}"
    unfinished.mkdir()
    foreign = [own / "notes", own.parent / "notes", tmp_path / "cache" / entry_key("z")]
    for path in foreign:
        path.write_text("not ours")

    second = new_cache()
    assert [await use(second, name) for name in "abc"] == ["a", None, "c"]
    assert not unfinished.exists()
    await add(second, "defg")
    assert [path.read_text() for path in foreign] == ["not ours"] * 3


async def test_a_restart_with_a_smaller_size_evicts(new_cache, tmp_path):
    first = new_cache()
    await add(first, "abc")
    first.close()
    await new_cache(1).open()
    assert len(on_disk(tmp_path)) == 1


async def test_two_replicas_do_not_evict_each_others_entries(new_cache, tmp_path):
    one, other = new_cache(1), new_cache(1)
    await add(one, "a")
    await add(other, "bc")
    assert on_disk(tmp_path) == "ac"


async def test_a_deleted_folder_starts_empty_even_if_another_replica_made_it_again(new_cache, tmp_path):
    one, other = new_cache(2), new_cache(2)
    await add(one, "ab")
    shutil.rmtree(tmp_path / "cache")
    await add(other, "a")
    assert await use(one, "a") is None
    await add(one, "cde")
    assert on_disk(tmp_path) == "ade"
