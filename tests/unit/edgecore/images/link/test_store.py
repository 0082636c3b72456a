"""Which bases and partial payloads are dropped, and when."""

import os

import pytest

from bus.registry.documents import digest_of
from edgecore.images.link.records import Record
from edgecore.images.link.store import ABANDONED_HOURS, BaseStore
from edgecore.images.received import LayerFile
from proto.images.exchange import PlannedLayer

BYTES = 1000


@pytest.fixture
def store(tmp_path):
    return BaseStore(tmp_path)


def diff_id(layer):
    return digest_of(layer.encode())


def pull(store, name, layers, *, finish=True):
    """Each letter of `layers` is a layer of BYTES."""
    record = Record(name, digest_of(b""), name, tuple(map(diff_id, layers)), ())
    store.save_pull(record)
    for layer in set(layers) - set(held(store)):
        (path := store.scratch / "base").write_bytes(bytes(BYTES))
        store.add_base(diff_id(layer), LayerFile(path, digest_of(bytes(BYTES)), BYTES))
    if finish:
        store.finish_pull(record)
    return record


def held(store):
    return "".join(layer for layer in "abcdef" if diff_id(layer) in store.bases())


def start_payload(store, name, layer):
    store.save_pull(Record(name, digest_of(b""), name, (diff_id(layer),), ()))
    store.payloads.start(diff_id(layer), PlannedLayer(0, digest_of(b""), 2 * BYTES, 2 * BYTES))
    store.payloads.append(diff_id(layer), bytes(BYTES))


def test_releasing_a_name_drops_the_bases_that_only_it_has(store):
    pull(store, "one", "ab")
    pull(store, "two", "ac")
    store.release("one")
    assert (held(store), store.names()) == ("ac", ["two"])


def test_releasing_a_name_spares_what_a_running_pull_needs(store):
    pull(store, "one", "ab")
    running = pull(store, "one", "c", finish=False)
    running.recipe_bases.add(diff_id("b"))
    store.save_pull(running)
    store.release("one", active=["one"])
    assert held(store) == "bc"
    store.finish_pull(running)
    assert held(store) == "c"


def test_the_limit_evicts_by_order_of_use_whatever_the_clock_says(store):
    for name, layers in (("one", "ab"), ("two", "cd"), ("three", "e"), ("one", "ab")):
        pull(store, name, layers)
    for path in store.folder.rglob("*"):
        os.utime(path, (0, 0))
    store.trim(4 * BYTES, 0, ())
    assert held(store) == "abde"
    store.trim(2 * BYTES, 0, ())
    assert held(store) == "ab" and store.names() == ["one", "three", "two"]


def test_a_base_that_the_embedded_store_links_to_takes_no_disk_and_stays(store, tmp_path):
    pull(store, "one", "ab")
    os.link(store.bases()[diff_id("a")].path, tmp_path / "blob")
    assert store.usage() == (2, BYTES, 0)
    store.trim(1, 10 * BYTES, ())
    assert held(store) == "a"


def test_only_a_full_disk_drops_an_unfinished_pull_and_never_a_running_one(store):
    pull(store, "running", "a", finish=False)
    pull(store, "stopped", "b", finish=False)
    start_payload(store, "partial", "c")
    store.trim(1, 0, ["running"])
    assert store.usage() == (2, 2 * BYTES, BYTES)
    store.trim(1, 10 * BYTES, ["running"])
    assert (held(store), store.usage().partial_bytes) == ("a", 0)


def test_room_is_made_only_if_it_is_enough(store):
    pull(store, "one", "a")
    pull(store, "two", "b")
    assert not store.make_room(2 * BYTES + 1, ()) and held(store) == "ab"
    assert store.make_room(1, ()) and held(store) == "b"


def test_an_abandoned_payload_expires_by_hours_of_running_across_restarts(store, tmp_path):
    start_payload(store, "abandoned", "a")
    start_payload(store, "running", "b")
    for _ in range(ABANDONED_HOURS):
        assert len(store.payloads.all()) == 2
        BaseStore(tmp_path).count_idle_hour(["running"])
    assert [payload.diff_id for payload in store.payloads.all()] == [diff_id("b")]
    assert store.names() == ["running"]


def test_a_damaged_record_and_a_truncated_base_count_as_absent(store):
    pull(store, "one", "a")
    next((store.folder / "records").iterdir()).write_bytes(b"\xc1")
    pull(store, "two", "bc")
    os.truncate(store.bases()[diff_id("b")].path, 10)
    assert (held(store), store.names()) == ("c", ["two"])


def test_reading_makes_no_folder(store):
    store.release("one")
    assert store.usage() == (0, 0, 0) and store.names() == [] and not store.folder.exists()
