"""A cluster and data folders that a release wrote, in the middle of their work, opened by today's code.

Every command adds a line to a file, so one that ran twice shows.
"""

import json

import pytest

from lab import manifests
from lab.process import run
from lab.releases import TODAY
from lab.site import Edge, Installation, Site
from lab.waiting import until, until_equal
from support.compat_work import (
    ALLOW_TASKS,
    NO_RESEND_BYTES,
    assert_no_traceback,
    contents,
    json_of,
    large_config_map,
    prepull_job,
    runs,
    shell,
    wait_ended,
    wait_in_sync,
)
from support.edge_nodes import DEFAULT_LABELS

NORTH = {"region": "north"}
STORED_KINDS = (
    "Node",
    "SyncPolicy",
    "ClusterSyncPolicy",
    "ObjectSync",
    "ClusterObjectSync",
    "ImagePrePullJob",
    "Pipeline",
    "Task",
    "EdgeMachine",
    "EdgeApp",
    "Deployment",
    "Service",
)


class UpgradedSite:
    """Two devices: `till` is in the middle of a Pipeline, and `waiter` waits for its turn."""

    def __init__(self, site, folder, registry):
        self.site, self.api, self.folder = site, site.api, folder
        self.image = registry.push("kiosk:1")
        self.token = site.cloudcore("token", "--uses=3", "--label=region=north").stdout.strip()
        self.revoked_token = site.cloudcore("token").stdout.strip()
        site.cloudcore("token", "revoke", self.revoked_token)
        site.installation.token = self.token
        self.till, self.waiter = site.add_edges("till", "waiter", relay=True, flags=ALLOW_TASKS)
        self._add_objects()
        self._add_work()
        self.stored_before = self.stored()
        self.tokens_before = json_of(site.cloudcore, "token", "list")["tokens"]
        self.served_before = self.served()
        self.bytes_before = self.till.link.bytes_total

    def _add_objects(self):
        api = self.api
        api.create(large_config_map("large"))
        api.create(manifests.sync_policy("all", node_labels=NORTH))
        namespaces = {"apiVersion": "v1", "kind": "Namespace", "names": ["default"]}
        api.create(manifests.sync_policy("namespaces", namespaces, kind="ClusterSyncPolicy"))
        api.create(manifests.secret("key", {"value": "s3cret"}))
        self.site.cloudcore("pin", "secret/key", "--node=till")
        api.create(manifests.edge_app("kiosk", self.image, expose={"mode": "nodeport"}))
        for edge in (self.till, self.waiter):
            wait_in_sync(self.site, edge)
        until_equal(lambda: len(api.list("ClusterObjectSync")), 2, "the receipts of the Namespace")
        until(lambda: self.till.api.get("Secret", "key"), "the pinned Secret")
        until(lambda: api.get("Deployment", "kiosk") and api.get("Service", "kiosk"), "the app's objects")

    def _add_work(self):
        api = self.api
        continuous = prepull_job("continuous", self.image, labelSelector={"matchLabels": NORTH})
        continuous["metadata"]["annotations"] = {"kubetether.io/keep": "true"}
        api.create(continuous)
        api.create(prepull_job("ended", self.image, nodeNames=["till"]))
        api.create(manifests.pipeline("ended", [self.task("ended", "once")], nodeNames=["till"]))
        lists = {
            "create": [self.task("machine", "create-{{ config.version }}")],
            "update": [self.task("machine", "update-{{ previous.version }}-{{ config.version }}")],
        }
        api.create(manifests.edge_machine("till", config={"version": "1"}, **lists))
        self.wait_machine()
        self.wait_pulled({"till", "waiter"})
        for kind in ("ImagePrePullJob", "Pipeline"):
            wait_ended(self.site, kind, "ended")

        for blocker in ("till-cut", "till-held"):
            (self.folder / blocker).touch()
        tasks = [
            self.task("running", "{{ node.name }}-first", then="printf kept", register="first"),
            self.task("running", "{{ node.name }}-cut", onInterrupt="Continue"),
            self.task("running", "{{ node.name }}-held"),
            self.task("running", "{{ node.name }}-{{ first.stdout }}", barrier=True),
        ]
        api.create(manifests.pipeline("running", tasks, nodeNames=["till", "waiter"]))
        until_equal(lambda: self.ran("running"), ["till-first", "till-cut"], "the Pipeline to be under way")

    def task(self, log, line, then="true", **fields):
        """It adds `line` to the log, and waits while a file of that name exists."""
        wait = f"for i in $(seq 3000); do [ -e {self.folder}/{line} ] || break; sleep 0.1; done"
        return shell(log, f"echo {line} >> {self.folder}/{log}.log; {wait}; {then}", **fields)

    def ran(self, log):
        return (self.folder / f"{log}.log").read_text().split()

    def stored(self):
        """What users or the release declared in the cluster. The status is cloudcore's to write again."""
        return {
            (kind, found["metadata"]["name"]): (found["metadata"]["uid"], found["spec"])
            for kind in STORED_KINDS
            for found in self.api.list(kind)
        }

    def served(self):
        api = self.till.api
        return contents(api), contents(api, "Secret"), api.names("Namespace"), api.names("Node")

    def wait_machine(self):
        def state():
            machine = self.api.get("EdgeMachine", "till")
            status = machine["status"]
            return status["phase"], status["observedGeneration"] == machine["metadata"]["generation"]

        until_equal(state, ("Ready", True), "the machine")

    def wait_pulled(self, nodes):
        def phases():
            status = self.api.get("ImagePrePullJob", "continuous")["status"]
            return {node["nodeName"]: node["phase"] for node in status["nodeStatus"]}

        until_equal(phases, dict.fromkeys(nodes, "Successful"), "the continuous pre-pull")

    def install(self):
        self.site.installation.program = TODAY.cloudcore
        self.site.cloudcore("install")

    def upgrade_cloudcore(self):
        self._restart_as_today(self.site.cloud, TODAY.cloudcore)
        self.site.installation.program = TODAY.cloudcore
        self._sync_an_edit("cloudcore")

    def upgrade_devices(self):
        """`till` has no link as it starts, so all that it serves then is from its own folder."""
        self.till.link.refuse()
        for edge in (self.till, self.waiter):
            self._restart_as_today(edge, TODAY.edgecore)
        self.site.edge_program = TODAY.edgecore
        self.desired_offline = contents(self.api)
        self.served_offline, self.images_offline = self.served(), self.till.images()
        self.till.link.restore()
        self._sync_an_edit("devices")

    def _restart_as_today(self, process, program):
        assert not runs(process, TODAY)
        assert process.stop() == 0
        process.use_program(program)
        process.start()
        assert runs(process, TODAY)

    def _sync_an_edit(self, step):
        self.api.patch("ConfigMap", "large", {"data": {"upgraded": step}})
        for edge in (self.till, self.waiter):
            wait_in_sync(self.site, edge)


ORDERS = {
    "as-documented": (UpgradedSite.install, UpgradedSite.upgrade_cloudcore, UpgradedSite.upgrade_devices),
    "devices-first-and-old-crds": (UpgradedSite.upgrade_devices, UpgradedSite.upgrade_cloudcore),
}


@pytest.fixture(scope="module", params=ORDERS)
def upgraded(request, released, make_cluster, registry, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upgrade")
    with (
        make_cluster() as cluster,
        Site(Installation(cluster, released.cloudcore), folder, edge_program=released.edgecore) as site,
    ):
        try:
            upgraded = UpgradedSite(site, folder, registry)
            for step in ORDERS[request.param]:
                step(upgraded)
            upgraded.stored_after = upgraded.stored()
            upgraded.tokens_after = json_of(site.cloudcore, "token", "list")["tokens"]
            upgraded.bytes_after = upgraded.till.link.bytes_total
            yield upgraded
            assert_no_traceback(site)
        finally:
            for blocker in folder.glob("till-*"):
                blocker.unlink()


def test_a_data_folder_is_served_whole_without_a_link(upgraded):
    config_maps, *others = upgraded.served_offline
    assert config_maps == upgraded.desired_offline
    assert others == list(upgraded.served_before[1:])
    assert all(upgraded.served_offline)
    assert upgraded.images_offline == {upgraded.image}


def test_nothing_is_sent_again(upgraded):
    assert upgraded.bytes_after - upgraded.bytes_before < NO_RESEND_BYTES


def test_no_node_policy_pin_receipt_or_job_is_lost_or_replaced(upgraded):
    before, after = upgraded.stored_before, upgraded.stored_after
    assert {kind for kind, _ in before} == set(STORED_KINDS)
    assert {key: after.get(key, [None])[0] for key in before} == {
        key: uid for key, (uid, _) in before.items()
    }
    # cloudcore writes the other kinds' specs, and may add to them.
    declared = [key for key in before if key[0] not in ("Node", "Deployment", "Service", "Task")]
    assert {key: after[key][1] | before[key][1] for key in declared} == {
        key: after[key][1] for key in declared
    }


def test_the_nodes_get_a_provider_id_and_the_default_labels(upgraded):
    for name in ("till", "waiter"):
        until(lambda name=name: upgraded.api.get("Node", name)["spec"]["providerID"], "the providerID")
        node = upgraded.api.get("Node", name)
        assert node["spec"]["providerID"] == f"kubetether://{name}"
        assert node["metadata"]["labels"].items() >= (DEFAULT_LABELS | NORTH).items()


def test_each_version_reads_the_bytes_that_the_other_has_counted(upgraded, released):
    def vitals(program):
        command = [*program, "status", "-o", "json", f"--kubeconfig={upgraded.site.cluster.kubeconfig}"]
        rows = json.loads(run(command).stdout)["nodes"]
        return next(row["vitals"] for row in rows if row["name"] == upgraded.till.name)

    month = until(
        lambda: (month := vitals(TODAY.cloudcore)["ipBytesThisMonth"])["sessions"] and month, "a split"
    )
    assert 0 < month["unknown"] < vitals(released.cloudcore)["bytesThisMonth"]


def test_a_pin_still_follows_its_object(upgraded):
    secret = upgraded.api.patch("Secret", "key", {"stringData": {"value": "changed"}})
    until_equal(lambda: upgraded.till.api.get("Secret", "key")["data"], secret["data"], "the pinned Secret")
    assert upgraded.waiter.api.names("Secret") == set()


def test_a_running_pipeline_finishes_and_runs_no_command_twice(upgraded):
    until_equal(lambda: upgraded.ran("running"), ["till-first", "till-cut", "till-held"], "the commands")
    assert upgraded.api.get("Pipeline", "running")["status"]["phase"] == "Running"
    (upgraded.folder / "till-held").unlink()
    assert wait_ended(upgraded.site, "Pipeline", "running")["phase"] == "Succeed"
    first_stage = [f"{node}-{word}" for node in ("till", "waiter") for word in ("first", "cut", "held")]
    assert upgraded.ran("running") == [*first_stage, "till-kept", "waiter-kept"]


def test_what_had_ended_stays_done(upgraded):
    for name in ("pipeline/ended", "imageprepulljob/ended", "syncpolicy/all"):
        upgraded.site.cloudcore("wait", name, "--timeout=60s")
    assert upgraded.ran("ended") == ["once"]


def test_a_machine_is_not_provisioned_again_and_remembers_its_spec(upgraded):
    upgraded.api.patch("EdgeMachine", "till", {"spec": {"config": {"version": "2"}}})
    upgraded.wait_machine()
    assert upgraded.ran("machine") == ["create-1", "update-1-2"]


def test_a_continuous_prepull_brings_back_a_removed_image(upgraded):
    upgraded.till.edgecore("images", "rm", upgraded.image)
    index = upgraded.till.data_dir / "images" / "index.json"
    until(lambda: json.loads(index.read_text())["manifests"], "the image to be pulled again")
    assert upgraded.till.images() == {upgraded.image}


def test_a_join_token_keeps_its_limits_and_its_device_gets_the_continuous_jobs(upgraded):
    site = upgraded.site
    for before, after in zip(upgraded.tokens_before, upgraded.tokens_after, strict=True):
        assert after | before == after
    late = site.add_edge("late")
    wait_in_sync(site, late)
    upgraded.wait_pulled({"till", "waiter", "late"})

    fourth = Edge(site, "fourth", None, [])
    for token in (upgraded.token, upgraded.revoked_token):
        assert fourth.join(token=token, check=False).returncode == 1
    states = {token["state"] for token in json_of(site.cloudcore, "token", "list")["tokens"]}
    assert states == {"UsedUp", "Revoked"}
    assert site.api.names("Node") == {"till", "waiter", "late"}
