"""Jobs and apps on nodes that are past their budgets."""

import socket

import pytest

from lab import manifests
from lab.manifests import condition
from lab.ports import LOOPBACK
from lab.servers.registry import Registry
from lab.waiting import until, until_equal
from support.app_checks import CHILDREN, roll_out, spec_of, wait_reasons
from support.job_checks import nodes_of, phases_of, start_job, status_of, wait_ended, wait_phases, work_on
from support.kubelet_checks import announce_kubelet, report_status
from support.rollouts import add_agent, create_rollout, set_template
from support.rollouts import status_of as rollout_status
from support.sync_checks import rule

BUDGET = "kubetether.io/budget"
ANY_DISK = "--max-used-percent=100"
NO_DEADLINE = 2**31 - 1


@pytest.fixture(scope="module")
def registry(module_site, tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        module_site.cloud.command += [f"--image-registry=http://{registry.address}"]
        module_site.cloud.restart()
        module_site.add_edge("spent", flags=[ANY_DISK, "--allow-tasks"])
        module_site.add_edge("linked", flags=[ANY_DISK, "--images-over-link"])
        yield registry


@pytest.fixture
def site(module_site, registry):
    """The node `spent`, which pulls from the registry, is past its budget."""
    set_budget(module_site, "1KB/month", "True")
    yield module_site
    for kind in ("EdgeApp", *CHILDREN):
        module_site.api.delete_all(kind, module_site.namespace)


def set_budget(site, budget, is_exhausted, node="spent"):
    def shown():
        return condition(site.api.get("Node", node), "BudgetExhausted").get("status")

    site.api.patch("Node", node, {"metadata": {"annotations": {BUDGET: budget}}})
    until_equal(shown, is_exhausted, "the node's condition")


def test_a_job_sends_no_direct_pull_past_the_budget_and_goes_on_with_the_others(site, registry):
    image = registry.push("kiosk:1")
    start_job(site, "waits", [image], "spent", "linked")
    wait_phases(site, "waits", {"spent": "Pending", "linked": "Successful"})
    status = status_of(site, "waits")
    assert (status["phase"], phases_of(status)["spent"]) == ("InProgress", "Pending")
    assert status["reason"].startswith("1 node waits for its budget (spent: the budget of 1KB/month is used")
    assert nodes_of(status)["spent"]["reason"].startswith("waiting for its budget: the budget of 1KB/month")
    assert work_on(site.edges["spent"]) == []

    set_budget(site, "1GB/month", "False")
    status = wait_ended(site, "waits")
    assert status["phase"] == "Completed" and "reason" not in status | nodes_of(status)["spent"]


def test_a_transfer_that_waits_does_not_time_out_even_across_a_restart(site, registry):
    set_budget(site, "1KB/month", "True", "linked")
    image = registry.push("kiosk:4", [b"new"])
    for name, seconds in (("short", 1), ("long", 600)):
        start_job(site, name, [image], "linked", timeoutSeconds=seconds)
        wait_phases(site, name, {"linked": "InProgress"})
    site.cloud.restart()
    with socket.create_server((LOOPBACK, 0)) as silent:  # a later deadline that does pass
        set_budget(site, "1GB/month", "False")
        start_job(site, "late", [f"{LOOPBACK}:{silent.getsockname()[1]}/a:1"], "spent", timeoutSeconds=2)
        assert "timed out" in wait_ended(site, "late")["reason"]
    status = status_of(site, "short")
    assert phases_of(status) == {"linked": "InProgress"} and "waits for its budget" in status["reason"]
    set_budget(site, "1GB/month", "False", "linked")
    assert wait_ended(site, "long")["bytesMoved"] > 0


def test_a_pipeline_does_not_wait(site):
    site.api.create(
        manifests.pipeline("runs", [{"module": {"name": "shell", "args": "true"}}], nodeNames=["spent"])
    )
    status = until(lambda: manifests.ended_status(site.api.get("Pipeline", "runs")), "the Pipeline to end")
    assert status["phase"] == "Succeed"


def test_an_apps_image_does_not_roll_out_before_the_node_has_it(site, registry):
    for edge in site.edges.values():
        announce_kubelet(site, edge)
    site.api.create(manifests.edge_app("kiosk", registry.push("kiosk:2"), prepull=True))
    app = wait_reasons(site, Prepull="WaitingForBudget", Deployment="WaitingForImage")
    assert "spent: the budget of 1KB/month is used" in app["status"]["message"]
    set_budget(site, "1GB/month", "False")
    wait_reasons(site, Prepull="Released")
    (event,) = until(
        lambda: site.api.list("Event", fields="involvedObject.kind=EdgeApp,reason=Pulled"), "the Event"
    )
    assert "moved over the link" in event["message"]


def add_waiting_pod(site, node, name, image, **metadata):
    """Its kubelet cannot get the image."""
    edge = announce_kubelet(site, site.edges[node])
    spec = {"nodeName": node, "containers": [{"name": "main", "image": image}]}
    spec["automountServiceAccountToken"] = False
    site.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata | {"name": name}, "spec": spec})
    until(lambda: edge.api.find("Pod", name), "the pod on its node")
    container = {"name": "main", "image": image, "imageID": "", "ready": False, "restartCount": 0}
    waiting = container | {"state": {"waiting": {"reason": "ImagePullBackOff"}}}
    report_status(edge, "Pod", name, {"containerStatuses": [waiting]})
    until(lambda: site.api.get("Pod", name)["status"].get("containerStatuses"), "the pod's status")


def test_an_apps_deployment_has_no_deadline_while_a_pod_waits_for_its_image_over_the_link(site):
    """No budget holds back the kubelet of `spent`, so its pod has another fault."""
    set_budget(site, "1KB/month", "True", "linked")
    for node in ("spent", "linked"):
        add_waiting_pod(site, node, f"kiosk-{node}", "kiosk:3", labels={"kubetether.io/app": "kiosk"})

    site.api.create(manifests.edge_app("kiosk", "kiosk:3"))
    assert (
        until(lambda: spec_of(site, "Deployment"), "the Deployment")["progressDeadlineSeconds"] == NO_DEADLINE
    )
    late = {"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}
    roll_out(site, readyReplicas=0, availableReplicas=0, conditions=[late])
    app = wait_reasons(site, Deployment="WaitingForBudget")
    assert condition(app, "Stalled")["status"] == "False"
    assert "1 node waits for its budget (linked: the budget" in app["status"]["message"]

    set_budget(site, "1GB/month", "False", "linked")
    until_equal(lambda: spec_of(site, "Deployment")["progressDeadlineSeconds"], 600, "the deadline")


def test_a_rollouts_pull_waits_for_the_budget_and_then_goes_on(site, registry):
    old, new = (registry.push(f"agent:{number}") for number in (1, 2))
    agent = add_agent(site, old)
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": agent["metadata"]["uid"]}
    labels = {"controller-revision-hash": "hash-1"}
    add_waiting_pod(
        site, "linked", "agent", old, labels=labels, ownerReferences=[owner | {"controller": True}]
    )
    create_rollout(site.api, "agents", rule("DaemonSet", "apps/v1", names=["agent"]))
    set_budget(site, "1KB/month", "True", "linked")
    set_template(site, 2, new)
    until(lambda: work_on(site.edges["linked"]), "the pull")
    cause = until(lambda: rollout_status(site.api, "agents")["causes"]["linked"], "the node's cause")
    assert cause.startswith("waiting for its budget: the budget of 1KB/month is used")
    assert new not in site.edges["linked"].images()

    set_budget(site, "1GB/month", "False", "linked")
    until(
        lambda: any(one.get("bytesMoved") for one in rollout_status(site.api, "agents")["history"]),
        "the pull to end",
    )
    assert new in site.edges["linked"].images()
    site.api.delete("EdgeRollout", "agents")
