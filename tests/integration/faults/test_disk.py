"""The edge's disk fails: the store is lost, damaged or full, or two processes want it."""

import resource
import secrets

from lab.manifests import condition, config_map, is_ready, sync_policy
from lab.waiting import until, until_equal
from support.convergence import (
    acked,
    assert_no_crash,
    assert_refused,
    complaints,
    on_disk,
    served,
    wait_in_sync,
)


def edge_with_objects(site):
    edge = site.add_edge("till")
    site.api.create(sync_policy("all"))
    for number in range(10):
        site.api.create(config_map(f"stock-{number}", {"text": secrets.token_hex(1000)}))
    wait_in_sync(site, edge)
    return edge


def test_a_lost_or_corrupt_store_comes_back_unprompted(site):
    edge = edge_with_objects(site)
    store, aside = edge.data_dir / "store.db", edge.data_dir / "store.db.corrupt"
    objects = served(edge)

    edge.kill()  # which leaves the write-ahead log behind
    store.unlink()
    edge.start()
    wait_in_sync(site, edge)

    store.unlink()
    edge.wait_for_log("WARNING.*store.db was deleted")
    until(store.exists, "a new store")
    wait_in_sync(site, edge)
    edge.kill()
    assert on_disk(edge) == objects
    edge.start()

    for kept_bytes in (0, 4096):  # no SQLite file at all, then one with a sound first page
        assert edge.stop() == 0
        sound = store.read_bytes()
        damaged = sound[:kept_bytes] + b"\xa5" * (len(sound) - kept_bytes)
        store.write_bytes(damaged)
        site.broker.pause()
        edge.start()
        edge.wait_for_log("WARNING.*corrupt.*set it aside as .*store.db.corrupt")
        assert aside.read_bytes() == damaged
        site.broker.resume()
        wait_in_sync(site, edge)
        until(lambda: not aside.exists(), "the copy to be removed")
    assert_no_crash(site)


def test_a_full_disk_is_reported_acks_nothing_and_heals(site):
    edge = edge_with_objects(site)
    objects, acked_versions = served(edge), acked(site, edge)

    def store_failing():
        return condition(site.api.get("Node", "till"), "StoreFailing")

    # A limit on the size of files needs no root. It leaves room for the log, and none for the new object.
    limits = resource.prlimit(edge.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(edge.pid, resource.RLIMIT_FSIZE, (32 * 1024, limits[1]))
    site.api.create(config_map("large", {"text": secrets.token_hex(100_000)}))
    site.api.patch("ConfigMap", "stock-0", {"data": {"text": "edited"}})
    edge.wait_for_log("WARNING.*disk.*full.*nothing is acked")
    until_equal(lambda: store_failing()["status"], "True", "StoreFailing")
    assert "full" in store_failing()["message"]

    # A new cloudcore compares the store again, and the edge must not report an object that it failed to
    # store.
    site.api.patch("Node", "till", {"status": {"conditions": None}}, subresource="status")
    assert site.cloud.stop() == 0
    site.cloud.start()
    until_equal(lambda: site.cloud.metric("kubetether_sessions"), 1, "a new session")
    until_equal(lambda: store_failing()["status"], "True", "StoreFailing to be reported again")
    until(lambda: is_ready(site.api.get("Node", "till")), "the Node to be Ready")
    assert served(edge) == on_disk(edge) == objects
    assert acked(site, edge) == acked_versions

    resource.prlimit(edge.pid, resource.RLIMIT_FSIZE, limits)
    wait_in_sync(site, edge)
    until_equal(lambda: store_failing()["status"], "False", "StoreFailing")
    assert len(complaints(edge.log())) == 1
    assert_no_crash(site)


def test_a_delete_gets_past_an_object_that_does_not_fit(site):
    edge = edge_with_objects(site)
    resource.prlimit(edge.pid, resource.RLIMIT_FSIZE, (600_000, resource.RLIM_INFINITY))
    site.api.create(config_map("large", {"text": secrets.token_hex(450_000)}))
    edge.wait_for_log("nothing is acked")
    site.api.delete("ConfigMap", "stock-0")
    until(lambda: "stock-0" not in served(edge), "the delete to arrive")
    site.api.delete("ConfigMap", "large")
    wait_in_sync(site, edge)
    until(
        lambda: condition(site.api.get("Node", "till"), "StoreFailing").get("status") != "True",
        "a sound store",
    )


def test_a_second_edgecore_on_one_folder_is_refused(site):
    edge = edge_with_objects(site)
    kubeconfig = edge.kubeconfig.read_text()
    second = edge.edgecore("run", f"--broker={site.broker.url}", "--listen=127.0.0.1:0", check=False)
    assert_refused(second, "another edgecore", str(edge.data_dir))
    assert edge.kubeconfig.read_text() == kubeconfig
    site.api.create(config_map("afterwards", {}))
    wait_in_sync(site, edge)
    assert not complaints(edge.log())
