"""After its Node is deleted, no file of a device holds a Secret, even if the purge meets a fault."""

import os
import sqlite3
from contextlib import closing

from edgecore.tasks.orphans import identify
from lab.chaos.faults import full_disk
from lab.manifests import pipeline, secret, sync_policy
from lab.waiting import until, until_equal
from support.convergence import assert_no_crash
from support.secret_search import PASSWORD, files_with_the_secret


def test_a_deleted_node_leaves_no_secret_even_on_a_full_disk_or_after_a_crash(site, tmp_path):
    edges = healthy, full, killed = site.add_edges("healthy", "full", "killed", flags=["--allow-tasks"])
    site.api.create(sync_policy("all", {"apiVersion": "v1", "kind": "Secret", "selector": {}}))
    site.api.create(secret("password", {"text": PASSWORD}))
    copies = {}
    for edge in edges:
        until(lambda edge=edge: edge.api.get("Secret", "password"), "the Secret")
        assert edge.stop() == 0
        copies[edge] = (edge.data_dir / "store.db").read_bytes()
        (edge.data_dir / "store.db").write_bytes(b"damaged")
        edge.start()
    tasks = [
        {"module": {"name": "shell", "args": f"echo {PASSWORD}"}, "register": "password"},
        {"module": {"name": "shell", "args": f"echo $$ >> {tmp_path}/pids; exec sleep 600"}},
    ]
    for edge in edges:
        edge.wait_synced()
        # A copy is kept until the next sync, which a purge may precede.
        (edge.data_dir / "store.db.corrupt").write_bytes(copies[edge])
    site.api.create(pipeline("reads", tasks, nodeNames=["healthy", "full"], concurrency=2))
    until_equal(lambda: len((tmp_path / "pids").read_text().split()), 2, "the commands to start")
    for edge in (healthy, full):
        assert {".corrupt", ".journal"} <= {
            os.path.splitext(name)[1] for name in files_with_the_secret(edge.data_dir)
        }

    with full_disk(full):
        for edge in (healthy, full):
            site.api.delete("Node", edge.name)
            until_equal(lambda edge=edge: files_with_the_secret(edge.data_dir), set(), "no Secret to be left")
    assert not any(identify(int(pid)) for pid in (tmp_path / "pids").read_text().split())

    # While this holds the store's write lock, the purge cannot get past its first commit.
    with closing(sqlite3.connect(killed.data_dir / "store.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        site.api.delete("Node", "killed")
        killed.wait_for_log("was deleted")
        killed.kill()
    assert files_with_the_secret(killed.data_dir)
    killed.start()
    assert files_with_the_secret(killed.data_dir) == set()
    for edge in edges:
        until(lambda edge=edge: not (edge.data_dir / "emptying").exists(), "the purge to end")
    assert_no_crash(site)
