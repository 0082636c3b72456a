"""Three replicas with a device each: a pause holds for all of them, and all work outlasts two leaders."""

import pytest

from lab import manifests
from lab.servers.registry import Registry
from lab.waiting import until, until_equal
from support.convergence import assert_no_crash
from support.ha_checks import NODES, SYSTEM_NAMESPACE, kill_leader, wait_sessions
from support.kubelet_checks import announce_kubelet


def leader_among(site, replicas):
    def find():
        lease = site.api.get("Lease", "cloudcore", SYSTEM_NAMESPACE)
        url = lease["spec"]["holderIdentity"] and lease["metadata"]["annotations"]["kubetether.io/url"]
        return next((one for one in replicas if one.url == url), None)

    return until(find, "a leader")


@pytest.fixture
def edges(site):
    """Three nodes on two replicas."""
    site.add_replica()
    yield site.add_edges(*NODES, flags=["--allow-tasks", "--max-used-percent=100"])
    for kind in ("Deployment", "Service"):
        site.api.delete_all(kind, site.namespace)
    assert_no_crash(site)


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield registry


def test_a_pause_holds_for_a_replica_that_starts_during_it(site, edges):
    api = site.api

    def held():
        return [{one["metadata"]["name"]: one["data"]["v"] for one in e.api.list("ConfigMap")} for e in edges]

    def put(**values):
        for name, value in values.items():
            api.apply(manifests.config_map(name, {"v": value}))

    def dry_run():
        result = site.cloudcore("resume", "--dry-run", check=False)
        return result.returncode, result.stdout.count(f"delete v1/ConfigMap {site.namespace}/deleted\n")

    before, after = {"changed": "old", "deleted": "old"}, {"changed": "new", "added": "new"}
    put(**before)
    api.create(manifests.sync_policy("all"))
    until_equal(held, [before] * 3, "the first delivery")
    wait_sessions([site.cloud, *site.replicas], [1, 2])
    astray = site.cloudcore("pause", f"--system-namespace={site.namespace}")
    assert "is not paused: name its namespace with --system-namespace" in astray.stderr
    assert "Warning" not in site.cloudcore("pause").stderr
    put(**after)
    site.add_replica()
    wait_sessions([site.cloud, *site.replicas], [1, 1, 1])

    # Only now, so that the third replica must tell of it itself.
    api.delete("ConfigMap", "deleted")
    until_equal(dry_run, (0, 3), "a dry run that speaks for every node")
    assert held() == [before] * 3
    site.cloudcore("resume")
    until_equal(held, [after] * 3, "the delivery of what was held back")


def test_every_kind_of_work_outlasts_two_changes_of_leader(site, edges, registry, tmp_path):
    site.add_replica()
    api, replicas, far, folder = site.api, [site.cloud, *site.replicas], NODES[1:], tmp_path
    wait_sessions(replicas, [1, 1, 1])

    def task(name, gate, **fields):
        script = (
            f"echo {name}-{{{{ node.name }}}} >> {folder}/ran; "
            f"for i in $(seq 2400); do [ -e {folder}/{gate} ] && exit 0; sleep 0.1; done; exit 1"
        )
        return {"name": name, "module": {"name": "shell", "args": script}, **fields}

    def wait_ran(*names):
        expected = sorted(f"{name}-{node}" for name in names for node in far)
        until_equal(lambda: sorted((folder / "ran").read_text().split()), expected, "each task to run once")

    def pulls():
        return {one["nodeName"]: one["phase"] for one in api.get(*job)["status"]["nodeStatus"]}

    job, image, app_image = ("ImagePrePullJob", "kiosk"), registry.push("kiosk:2"), registry.push("app:1")
    for edge in edges:
        announce_kubelet(site, edge)
    registry.pause()
    api.create(manifests.prepull_job("kiosk", [image], nodeNames=far, checkItems=[], concurrency=2))
    api.create(manifests.edge_app("app", app_image, prepull=True))
    stages = [task("one", "killed"), task("two", "stopped", barrier=True)]
    api.create(manifests.pipeline("count", stages, nodeNames=far, concurrency=2))
    machine = {"create": [task("create", "killed")], "verify": [task("verify", "stopped")]}
    for node in far:
        api.create(manifests.edge_machine(node, **machine))
    wait_ran("one", "create")
    until_equal(pulls, dict.fromkeys(far, "InProgress"), "the pulls to begin")

    kill_leader(site, site.cloud)
    (folder / "killed").touch()
    wait_ran("one", "create", "two", "verify")
    leader = leader_among(site, site.replicas)
    site.cloud.start()
    assert api.find("Deployment", "app") is None

    assert leader.stop() == 0
    (folder / "stopped").touch()
    registry.resume()
    leader_among(site, [one for one in replicas if one is not leader])
    assert site.cloudcore("wait", "imageprepulljob/kiosk", "--timeout=60s").returncode == 0
    assert pulls() == dict.fromkeys(far, "Successful")
    for kind, name, phase in (("Pipeline", "count", "Succeed"), *(("EdgeMachine", n, "Ready") for n in far)):
        until_equal(lambda kind=kind, name=name: api.get(kind, name)["status"]["phase"], phase, name)
    until(lambda: api.find("Deployment", "app"), "the app to roll out")
    assert edges[2].images() == {image, app_image}
    wait_ran("one", "create", "two", "verify")
