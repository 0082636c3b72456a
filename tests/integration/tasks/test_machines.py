"""EdgeMachines on a real device. Every command adds a line to a file, so one that ran twice shows."""

import json

import pytest
import yaml

from cloudcore.controllers.annotations import NAME_ANNOTATION, RECORD_ANNOTATION
from cloudcore.controllers.machines.machine import FINALIZER
from lab.bundle import ROOT
from lab.manifests import condition, edge_machine, is_ready
from lab.waiting import until, until_equal
from support.failure_notices import failure_notices

NODE = "till-1"  # as in the example
ALLOW = ["--allow-tasks"]


class MachineUnderTest:
    def __init__(self, site, folder, name):
        self.name = name
        self.api = site.api
        self.folder = folder
        self.log = folder / "ran"
        self.log.touch()
        self.seen = 0

    def step(self, name, then="true", **fields):
        """A task that logs one line, and then waits while that line is blocked."""
        line = name + "-{{ config.version }}-{{ previous.version | default('none') }}"
        wait = f"for i in $(seq 1200); do [ -e {self.folder}/{line} ] || break; sleep 0.05; done"
        script = f"echo {line} >> {self.log}; {wait}; {then}"
        return {"name": name, "module": {"name": "shell", "args": script}, **fields}

    def block(self, line):
        (self.folder / line).touch()

    def unblock(self, line):
        (self.folder / line).unlink()

    def ran(self, *lines):
        """Waits until exactly these commands have started since the last call."""
        until_equal(lambda: self.log.read_text().split()[self.seen :], list(lines), "the commands")
        self.seen += len(lines)

    def get(self):
        return self.api.get("EdgeMachine", self.name)

    def create(self, **spec):
        self.api.create(edge_machine(self.name, **spec))

    def edit(self, **spec):
        self.api.patch("EdgeMachine", self.name, {"spec": spec})

    def annotate(self, annotations):
        self.api.patch("EdgeMachine", self.name, {"metadata": {"annotations": annotations}})

    def reaches(self, phase, reason):
        def observed():
            nonlocal machine
            machine = self.get()
            status = machine["status"]
            current = status["observedGeneration"] == machine["metadata"]["generation"]
            return status["phase"], condition(machine, "Ready")["reason"], current or status

        machine = None
        until_equal(observed, (phase, reason, True), "the machine")
        return machine

    def delete(self):
        self.api.delete("EdgeMachine", self.name)

    def is_gone(self):
        until_equal(lambda: self.api.find("EdgeMachine", self.name), None, "the machine to go")


def record_of(machine):
    return json.loads(machine["metadata"]["annotations"][RECORD_ANNOTATION])


@pytest.fixture(scope="module")
def site(module_site):
    return module_site


@pytest.fixture(scope="module")
def till(site):
    return site.add_edge(NODE, flags=ALLOW)


@pytest.fixture
def subject(site, till, tmp_path):
    """For a machine on the shared device. A test that harms its device adds one of its own."""
    subject = MachineUnderTest(site, tmp_path, NODE)
    yield subject
    if site.api.find("EdgeMachine", NODE):
        subject.delete()
        subject.is_gone()


def spec_at(subject, version):
    """The version "bad" fails its verification."""
    return {
        "config": {"version": version},
        "create": [subject.step("create"), subject.step("second", barrier=True)],
        "update": [subject.step("update")],
        "verify": [subject.step("verify", "echo unwell; [ {{ config.version }} != bad ]")],
        "delete": [subject.step("delete")],
    }


def provision(subject, version):
    spec = spec_at(subject, version)
    subject.create(**spec)
    subject.ran(*(f"{step}-{version}-none" for step in ("create", "second", "verify")))
    subject.reaches("Ready", "Applied")
    return spec


def test_a_machine_waits_for_its_node_and_is_provisioned_once_across_a_crash(site, tmp_path):
    subject = MachineUnderTest(site, tmp_path, "late")
    spec = spec_at(subject, "1")
    manifest = edge_machine("late", **spec)
    manifest["metadata"]["annotations"] = {"example.com/owner": "shops"}
    site.api.create(manifest)
    subject.reaches("Provisioning", "NodeMissing")

    # cloudcore dies in the first stage, which ends without it.
    subject.block("create-1-none")
    site.add_edge("late", flags=ALLOW)
    subject.ran("create-1-none")
    assert RECORD_ANNOTATION not in subject.get()["metadata"]["annotations"]
    site.cloud.kill()
    subject.unblock("create-1-none")
    site.cloud.start()
    site.cluster.kubectl("wait", "--for=condition=Ready", "edgemachine/late", "--timeout=60s")
    subject.ran("second-1-none", "verify-1-none")
    machine = subject.reaches("Ready", "Applied")
    assert (record_of(machine)["uid"], record_of(machine)["spec"]) == (machine["metadata"]["uid"], spec)
    annotations = machine["metadata"]["annotations"]
    assert (annotations["example.com/owner"], annotations[NAME_ANNOTATION]) == ("shops", "late")


def test_an_edit_waits_for_the_run_and_a_rollback_outlasts_a_crash(site, subject):
    spec = provision(subject, "1")
    subject.block("update-2-1")
    subject.block("update-2-bad")
    subject.edit(config={"version": "2"})
    subject.ran("update-2-1")
    subject.edit(
        config={"version": "bad"}, update=[subject.step("newer")], delete=[subject.step("unapplied")]
    )
    subject.reaches("Updating", "Running")
    subject.unblock("update-2-1")
    subject.ran("verify-2-1", "newer-bad-2", "verify-bad-2", "update-2-bad")
    site.cloud.kill()
    site.cloud.start()
    subject.unblock("update-2-bad")
    machine = subject.reaches("RolledBack", "RolledBack")
    failure = machine["status"]["failure"]
    assert (failure["path"], failure["rc"], failure["stdout"].strip()) == ("spec.verify[0]", 1, "unwell")
    assert record_of(machine)["spec"]["config"] == {"version": "2"}

    # The applied spec again runs nothing.
    subject.edit(config={"version": "2"}, update=spec["update"], delete=spec["delete"])
    machine = subject.reaches("Ready", "Applied")
    assert "failure" not in machine["status"]
    subject.ran()


def test_a_tasks_error_is_in_the_status_but_not_in_events_or_the_lease(site, subject):
    leaky = {"module": {"name": "shell", "args": "{{ node.labels[config.password] }}"}}
    subject.create(config={"password": "hunter2"}, create=[leaky])
    assert "hunter2" in subject.reaches("Failed", "CreateFailed")["status"]["failure"]["message"]
    uid = subject.get()["metadata"]["uid"]
    for text in failure_notices(site, uid, "CreateFailed", NODE, "spec.create[0]"):
        assert "spec.create[0] failed" in text and "hunter2" not in text


def test_nothing_is_written_when_the_node_leaves_and_cloudcore_restarts(site, tmp_path):
    subject, edge = MachineUnderTest(site, tmp_path, "leaving"), site.add_edge("leaving", flags=ALLOW)
    provision(subject, "1")
    machine = subject.get()
    edge.kill()
    site.cloud.kill()
    site.cloud.start()
    site.api.create(edge_machine("other"))
    MachineUnderTest(site, tmp_path, "other").reaches("Provisioning", "NodeMissing")
    assert subject.get() == machine


def test_an_offline_node_is_waited_for_and_one_that_loses_its_store_repeats_nothing(site, tmp_path):
    subject, edge = MachineUnderTest(site, tmp_path, "wiped"), site.add_edge("wiped", flags=ALLOW)
    provision(subject, "2")
    edge.stop()
    until(lambda: not is_ready(site.api.get("Node", "wiped")), "the node to be offline")
    subject.block("update-3-2")
    subject.edit(config={"version": "3"})
    subject.reaches("Updating", "NodeOffline")
    edge.start()
    subject.ran("update-3-2")
    edge.kill()
    subject.unblock("update-3-2")
    for path in edge.data_dir.glob("store.db*"):
        path.unlink()
    edge.start()
    assert "store" in subject.reaches("RolledBack", "RolledBack")["status"]["failure"]["message"]
    subject.ran("update-2-3")


def test_deletion_runs_the_applied_list_and_not_an_invalid_one(subject):
    provision(subject, "2")
    subject.edit(delete=[{"module": {"name": "no-such"}}])
    assert "spec.delete[0]" in condition(subject.reaches("Failed", "InvalidSpec"), "Ready")["message"]
    subject.delete()
    subject.is_gone()
    subject.ran("delete-2-2")


def test_the_example_installs_updates_rolls_back_and_uninstalls(site, subject, tmp_path):
    root = tmp_path / "till"
    example = (ROOT / "examples/edgemachine.yaml").read_text().replace("/opt/till", str(root))
    for version, phase, installed in (
        ("2.4", "Ready", "2.4"),
        ("2.5", "Ready", "2.5"),
        ("broken", "RolledBack", "2.5"),
    ):
        site.cluster.kubectl("apply", "--validate=strict", "-f-", stdin=example.replace("2.4", version))
        machine = subject.reaches(phase, "Applied" if phase == "Ready" else phase)
        assert (root / "current/version").read_text() == f"{installed}\n"
    assert machine["status"]["failure"]["task"] == "health check"
    subject.delete()
    subject.is_gone()
    assert not list(root.iterdir())


def test_a_copy_is_provisioned_anew_and_a_failed_delete_can_be_edited(site, subject):
    provision(subject, "2")
    subject.edit(config={"version": "bad"})
    machine = subject.reaches("RolledBack", "RolledBack")
    subject.delete()
    subject.is_gone()
    subject.ran("update-bad-2", "verify-bad-2", "update-2-bad", "delete-2-2")

    # A copy, with the record, finalizer and status of the original. Its `create` fails halfway.
    del machine["metadata"]["resourceVersion"], machine["metadata"]["uid"]
    assert machine["metadata"]["finalizers"] == [FINALIZER]
    machine["spec"] = {
        "config": {"version": "1"},
        "create": [subject.step("create", "false")],
        "delete": [subject.step("delete", "false")],
    }
    site.cluster.kubectl("create", "-f-", stdin=yaml.safe_dump(machine))
    subject.reaches("Failed", "CreateFailed")
    subject.delete()
    subject.reaches("Deleting", "DeleteFailed")
    subject.edit(delete=[subject.step("mended")])
    subject.is_gone()
    subject.ran("create-1-none", "delete-1-none", "mended-1-none")


def test_a_corrupt_record_runs_nothing_until_it_is_removed(subject):
    subject.create(config={"version": "1"}, create=[subject.step("create")], delete=[subject.step("delete")])
    subject.reaches("Ready", "Applied")
    subject.annotate({RECORD_ANNOTATION: "{"})
    assert condition(subject.reaches("Failed", "CorruptRecord"), "RecordCorrupt")["status"] == "True"
    subject.ran("create-1-none")
    subject.annotate({RECORD_ANNOTATION: None})
    assert not condition(subject.reaches("Ready", "Applied"), "RecordCorrupt")
    subject.ran("create-1-none")


def test_another_device_that_takes_the_name_must_be_provisioned(site, tmp_path):
    subject, edge = MachineUnderTest(site, tmp_path, "replaced"), site.add_edge("replaced", flags=ALLOW)
    provision(subject, "1")
    edge.kill()
    site.api.delete("Node", "replaced")
    subject.reaches("Provisioning", "NodeMissing")
    edge.data_dir.rename(tmp_path / "retired")
    del site.edges["replaced"]
    site.add_edge("replaced")  # without --allow-tasks
    assert "--allow-tasks" in subject.reaches("Failed", "CreateFailed")["status"]["failure"]["message"]
    subject.delete()
    subject.is_gone()
    subject.ran()
