"""A released edgecore under today's cloudcore, and today's edgecore under a released cloudcore."""

import pytest

from lab import manifests
from lab.chaos.damage import damage_byte
from lab.releases import TODAY
from lab.site import Installation, Site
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
from support.container_logs import append, record
from support.deletion_checks import flush
from support.device_status import chiller_kind, refusal, wait_acceptance, write
from support.kubelet_checks import announce_kubelet
from support.kubelet_events import POD_LIFE, add_pods, events_of, post_life
from support.local_reads import LOCAL, service_account, stored_rights
from support.templates import set_labels, wait_text

# Its shard is in the upper half, which a second replica takes over.
NODE = "till-1"


@pytest.fixture(scope="module", params=["released-edgecore", "released-cloudcore"])
def mixed(request, released, make_cluster, tmp_path_factory):
    """A site with one device, which has joined and stores every ConfigMap. Each test leaves it so."""
    cloud, device = (TODAY, released) if request.param == "released-edgecore" else (released, TODAY)
    with (
        make_cluster() as cluster,
        Site(
            Installation(cluster, cloud.cloudcore),
            tmp_path_factory.mktemp("site"),
            edge_program=device.edgecore,
        ) as site,
    ):
        flags = [*ALLOW_TASKS, f"--pod-logs-dir={site.folder / 'pods'}", *["--metered"] * (device is TODAY)]
        edge = site.add_edge(NODE, relay=True, flags=flags)
        assert runs(site.cloud, cloud) and runs(edge, device)
        site.api.create(large_config_map("large"))
        site.api.create(manifests.sync_policy("all"))
        wait_in_sync(site, edge)
        yield site, edge
        assert_no_traceback(site)


def test_an_object_is_created_changed_and_deleted(mixed):
    site, edge = mixed
    site.api.create(manifests.config_map("prices", {"tea": "3"}))
    wait_in_sync(site, edge)
    site.api.patch("ConfigMap", "prices", {"data": {"tea": "4"}})
    wait_in_sync(site, edge)
    assert contents(edge.api)["prices"][1] == {"tea": "4"}
    site.api.delete("ConfigMap", "prices")
    wait_in_sync(site, edge)
    assert "prices" not in contents(edge.api)


def test_a_small_edit_travels_as_a_delta(mixed):
    site, edge = mixed
    before = edge.link.bytes_total
    site.api.patch("ConfigMap", "large", {"data": {"note": "edited"}})
    wait_in_sync(site, edge)
    assert 0 < edge.link.bytes_total - before < NO_RESEND_BYTES


def test_a_template_is_filled_in_unless_cloudcore_is_the_released_one(mixed):
    site, edge = mixed
    text = "{{ node.labels.currency }}"
    fills = runs(site.cloud, TODAY)
    set_labels(site, NODE, currency="EUR")
    site.api.create(
        manifests.template("own", {"text": text, "filler": large_config_map("own")["data"]["text"]})
    )
    wait_text(edge, "own", "EUR" if fills else text)
    before = edge.link.bytes_total
    set_labels(site, NODE, currency="CHF")
    wait_text(edge, "own", "CHF" if fills else text)
    assert edge.link.bytes_total - before < NO_RESEND_BYTES
    site.api.delete("ConfigMap", "own")
    wait_in_sync(site, edge)


def test_a_damaged_object_is_sent_again(mixed):
    site, edge = mixed
    assert damage_byte(edge.data_dir, "v1/ConfigMap", "large")
    desired = site.api.get("ConfigMap", "large")["data"]
    until(lambda: edge.api.get("ConfigMap", "large")["data"] == desired, "the object to be served again")
    assert "store.db" in edge.log()
    wait_in_sync(site, edge)


def test_a_pin_brings_a_secret_and_takes_it_away(mixed):
    site, edge = mixed
    secret = site.api.create(manifests.secret("key", {"value": "s3cret"}))
    site.cloudcore("pin", "secret/key", f"--node={NODE}")
    until_equal(lambda: edge.api.get("Secret", "key")["data"], secret["data"], "the Secret to arrive")
    site.api.delete("ObjectSync", f"{NODE}.{secret['metadata']['uid']}")
    until_equal(lambda: edge.api.names("Secret"), set(), "the Secret to leave")


def test_a_prepull_reports_each_image(mixed, registry):
    site, edge = mixed
    image, absent = registry.push("kiosk:1"), f"{registry.address}/absent:1"
    site.api.create(prepull_job("kiosk", image, nodeNames=[NODE]))
    site.api.create(prepull_job("absent", absent, nodeNames=[NODE]))
    assert wait_ended(site, "ImagePrePullJob", "kiosk")["phase"] == "Completed"
    assert edge.images() == {image}
    [result] = wait_ended(site, "ImagePrePullJob", "absent")["nodeStatus"][0]["imageStatus"]
    assert (result["image"], result["status"]) == (absent, "False")


def test_a_pipeline_runs_its_stages_and_reports_a_failure(mixed, tmp_path):
    site, _ = mixed
    tasks = [
        shell("ask", "printf 42", register="answer"),
        shell("note", f"echo {{{{ item }}}}-{{{{ answer.stdout }}}} >> {tmp_path}/ran", loop=["a", "b"]),
        shell("fail", "echo {{ answer.stdout }}-{{ word }} >&2; exit 3", barrier=True),
    ]
    site.api.create(manifests.pipeline("staged", tasks, nodeNames=[NODE], vars={"word": "sorry"}))
    status = wait_ended(site, "Pipeline", "staged")
    assert (tmp_path / "ran").read_text().split() == ["a-42", "b-42"]
    [failure] = status["failedDetail"]
    assert (status["phase"], failure["task"]) == ("Failed", "fail")
    assert failure["hosts"][0]["stdErr"].strip() == "42-sorry"


def test_a_machine_is_provisioned(mixed, tmp_path):
    site, _ = mixed
    create = [shell("create", f"echo {{{{ config.version }}}} >> {tmp_path}/ran")]
    site.api.create(manifests.edge_machine(NODE, config={"version": "1"}, create=create))
    until_equal(lambda: site.api.get("EdgeMachine", NODE)["status"]["phase"], "Ready", "the machine")
    assert (tmp_path / "ran").read_text() == "1\n"


def test_a_log_is_read_whole_and_a_missing_one_gives_its_cause(mixed):
    site, edge = mixed
    spec = {"nodeName": NODE, "containers": [{"name": name, "image": "none"} for name in ("app", "silent")]}
    pod = site.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec})
    site.api.create(manifests.sync_policy("pods", {"apiVersion": "v1", "kind": "Pod", "names": ["web"]}))
    lines = [b"%d %s" % (number, b"x" * 1000) for number in range(1000)]  # many windows of credit
    append(site.folder / f"pods/{site.namespace}_web_{pod['metadata']['uid']}/app/0.log", *map(record, lines))
    until_equal(lambda: edge.api.names("Pod"), {"web"}, "the pod to reach the node")
    assert site.cloudcore("logs", "web", "-c", "app").stdout.encode().splitlines() == lines
    assert "container silent has no log" in site.cloudcore("logs", "web", "-c", "silent", check=False).stderr


def test_a_kubelets_events_arrive(mixed):
    site, _ = mixed
    edge = announce_kubelet(site, site.add_edge("with-kubelet"))
    (pod,) = add_pods(site.api, edge, ["eventful"])
    post_life(edge, pod)
    until_equal(lambda: len(events_of(site.api, pod)), len(POD_LIFE), "the pod's Events")
    edge.stop()
    site.api.delete("Pod", "eventful")
    site.api.delete("Node", edge.name)


def test_a_pod_with_local_reads_arrives_and_only_a_current_cloud_sends_its_rights(mixed, released):
    site, _ = mixed
    edge = announce_kubelet(site, site.add_edge("with-local-pod"))
    account = "a" * 253  # a released edgecore names the item in its report that it does not know the kind
    site.api.create(service_account(account))
    add_pods(site.api, edge, ["local"], serviceAccountName=account)
    site.api.patch("Pod", "local", {"metadata": {"annotations": LOCAL}})
    until_equal(lambda: len(stored_rights(edge)), int(not runs(site.cloud, released)), "the rights")
    flush(site, edge)
    assert "work.kubetether.io" not in edge.api.request_text("GET", "/apis")
    assert "session closed" not in edge.log()
    edge.stop()
    site.api.delete("Pod", "local")
    site.api.delete("Node", edge.name)


def test_only_a_released_cloud_refuses_the_slow_heartbeat_and_the_device_names_the_version(mixed):
    site, edge = mixed
    refusal = "cloudcore is too old for a slow heartbeat: upgrade it to 0.2.0 or later"
    is_refused = not runs(site.cloud, TODAY)
    assert (refusal in edge.log(), refusal in edge.edgecore("status").stdout) == (is_refused, is_refused)


def test_a_status_write_is_refused_at_once_and_the_new_end_names_the_version(mixed):
    site, edge = mixed
    with chiller_kind(site.api):
        site.api.create(manifests.chiller("a", NODE))
        site.api.create(manifests.sync_policy("chillers", manifests.chiller_rule()))
        until(lambda: edge.api.get("Chiller", "a"), "the object")
        error = refusal(lambda: write(edge.api, "a", celsius=1))
        if runs(site.cloud, TODAY):
            assert error.status == 405
            cause = wait_acceptance(site, "chillers", "False")["message"]
            assert cause == f"{NODE}: edgecore is too old for deviceStatus: upgrade it to 0.2.0 or later"
        else:
            assert error.status == 403 and "cloudcore is too old for deviceStatus" in error.message
        site.api.delete("Chiller", "a")
        until(lambda: edge.api.find("Chiller", "a") is None, "the object to go")
        site.api.delete("SyncPolicy", "chillers")


def test_the_doctor_gets_its_answer_from_the_cloud(mixed):
    _, edge = mixed
    report = json_of(lambda *arguments: edge.edgecore(*arguments, check=False), "doctor")
    # The checks of the device itself, such as its disk, say nothing about the versions.
    verdicts = {check["check"]: check["verdict"] for check in report["checks"]}
    assert verdicts["session"] == verdicts["clock"] == "ok", report


@pytest.mark.parametrize("side", ["edgecore", "cloudcore"])
def test_a_restart_sends_nothing_again(mixed, side):
    site, edge = mixed
    process = edge if side == "edgecore" else site.cloud
    before = edge.link.bytes_total
    assert process.stop() == 0
    site.api.create(manifests.config_map(f"while-{side}-was-down", {"a": "b"}))
    process.start()
    wait_in_sync(site, edge)
    until(lambda: manifests.is_ready(site.api.get("Node", NODE)), "the Node to be Ready")
    assert edge.link.bytes_total - before < NO_RESEND_BYTES


def test_a_replica_of_the_other_version_serves_the_node_as_in_a_rolling_upgrade(mixed, released, tmp_path):
    site, edge = mixed
    other = released if runs(site.cloud, TODAY) else TODAY
    follower = site.add_replica(start=False)
    follower.use_program(other.cloudcore)
    with follower:
        until_equal(lambda: follower.metric("kubetether_sessions"), 1, "the follower to take the node")
        site.api.create(manifests.config_map("by-the-follower", {"a": "b"}))
        site.api.create(
            manifests.pipeline(
                "replicated", [shell("note", f"echo once >> {tmp_path}/ran")], nodeNames=[NODE]
            )
        )
        wait_in_sync(site, edge)
        assert wait_ended(site, "Pipeline", "replicated")["phase"] == "Succeed"
        assert follower.stop() == 0
    site.api.delete("ConfigMap", "by-the-follower")
    wait_in_sync(site, edge)
    assert (tmp_path / "ran").read_text() == "once\n"
