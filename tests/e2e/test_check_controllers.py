"""`cloudcore check` against Kubernetes' real controllers. The workers are Node objects, with no machine behind them."""

from contextlib import ExitStack

import pytest

from cloudcore.checks.nodes import parse_node
from cloudcore.checks.placement import Placement, required_terms
from lab import busy_cluster
from lab.manifests import is_ready
from lab.site import Installation, Site
from lab.waiting import until, until_equal
from lab.world.world import World
from support.cluster_checks import (
    DEDICATED,
    EDGE_LABEL,
    EVERYTHING,
    NO_KUBELET,
    Report,
    daemon_set,
    edge_node,
    requiring,
    term,
)

pytestmark = pytest.mark.isolated

POD_RANGE = "10.244.0.0/21"  # eight pod CIDRs
NAME_FIELD = {"part": "matchFields"}
NODES = [
    edge_node("plain"),
    edge_node("dedicated", taints=[DEDICATED], labels={"region": "north", "cores": "4"}),
    edge_node("untainted", taints=[], labels={"kubernetes.io/arch": "arm64", "cores": "2"}),
    edge_node("strained", taints=[], unschedulable=True, conditions={"DiskPressure": "True"}),
    edge_node("no-network", taints=[], conditions={"NetworkUnavailable": "True"}),
    edge_node("offline", taints=[], conditions={"Ready": "Unknown"}),
    edge_node(
        "valued",
        taints=[
            {"key": "team", "value": "a", "effect": "NoExecute"},
            {"key": "wish", "effect": "PreferNoSchedule"},
        ],
    ),
]
CONDITION_TAINTS = {"unschedulable", "disk-pressure", "network-unavailable", "unreachable"}
POD_SPECS = {
    "bare": {},
    "host-network": {"hostNetwork": True},
    "everything": {"tolerations": EVERYTHING},
    "any-no-schedule": {"tolerations": [{"operator": "Exists", "effect": "NoSchedule"}]},
    "by-key": {"tolerations": [{"key": NO_KUBELET["key"], "operator": "Exists"}]},
    "by-empty-value": {"tolerations": [DEDICATED]},
    "by-value": {"tolerations": [{"key": "team", "value": "a"}]},
    "wrong-value": {"tolerations": [{"key": "team", "value": "b"}]},
    "wrong-effect": {"tolerations": [{"key": "team", "operator": "Exists", "effect": "NoSchedule"}]},
    "node-name": {"tolerations": EVERYTHING, "nodeName": "dedicated"},
    "selector": {"tolerations": EVERYTHING, "nodeSelector": {"kubernetes.io/arch": "arm64"}},
    "selector-and-affinity": {
        "tolerations": EVERYTHING,
        "nodeSelector": {"kubernetes.io/arch": "amd64"},
        "affinity": requiring(term("cores", "Exists")),
    },
} | {
    name: {"tolerations": EVERYTHING, "affinity": requiring(*terms)}
    for name, terms in {
        "not-edge": [term(EDGE_LABEL, "DoesNotExist")],
        "not-in": [term("region", "NotIn", "north")],
        "either": [term("region", "In", "north"), term("cores", "Lt", "3")],
        "greater": [term("cores", "Gt", "3")],
        "no-number": [term("cores", "Gt", "many"), term("region", "Exists")],
        "field": [term("metadata.name", "In", "plain", **NAME_FIELD)],
        "field-and-label": [
            term("metadata.name", "NotIn", "dedicated", **NAME_FIELD) | term("cores", "Exists")
        ],
        "empty-term": [{}],
    }.items()
}


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    flags = [
        "--allocate-node-cidrs",
        f"--cluster-cidr={POD_RANGE}",
        # No kubelet renews these Nodes' Leases.
        "--node-monitor-grace-period=1h",
    ]
    with World(tmp_path_factory.mktemp("world"), controller_flags=flags) as world:
        yield Installation(world.cluster)


@pytest.fixture
def api(installation):
    api = installation.cluster.api
    yield api
    for kind in ("DaemonSet", "Node"):
        api.delete_all(kind)
    api.request_text("DELETE", api.path("Pod", "", "kube-system"), {"gracePeriodSeconds": 0})
    busy_cluster.remove(api)


def node_of(pod):
    """The controller names it in the affinity, whether or not the scheduler can bind the pod."""
    return pod["spec"].get("nodeName") or required_terms(pod["spec"])[0]["matchFields"][0]["values"][0]


@pytest.mark.parametrize("bound", [False, True], ids=["unscheduled", "bound"])
def test_a_pending_pod_on_a_device_stalls_the_workers_update_until_the_fix(
    installation, api, tmp_path, bound
):
    kubeconfig = installation.cluster.kubeconfig
    workers = ["worker-1", "worker-2"]
    for name in workers:
        busy_cluster.add_worker(api, name)
    busy_cluster.add_system_daemon_set(api, "cni")

    def run_kubelets():
        """Does the work of the workers' kubelets. Returns the version on each Node, and whether it is ready."""
        pods = api.list("Pod", labels="app=cni")
        for pod in pods:
            if pod["spec"].get("nodeName") not in workers:
                continue
            if "deletionTimestamp" in pod["metadata"]:
                path = api.path("Pod", pod["metadata"]["name"], "kube-system")
                api.request("DELETE", path, {"gracePeriodSeconds": 0})
            elif not is_ready(pod):
                busy_cluster.mark_ready(api, pod)
        return sorted((node_of(pod), pod["metadata"]["labels"].get("version"), is_ready(pod)) for pod in pods)

    def update(version):
        changes = {"spec": {"template": {"metadata": {"labels": {"version": version}}}}}
        return api.patch("DaemonSet", "cni", changes, "kube-system")["metadata"]["generation"]

    def on_workers(version):
        return [(name, version, True) for name in workers]

    def progress():
        status = api.get("DaemonSet", "cni", "kube-system")["status"]
        return [
            status.get(field) for field in ("observedGeneration", "updatedNumberScheduled", "numberReady")
        ]

    update("1")
    until_equal(run_kubelets, on_workers("1"), "an update to finish before any device has joined")
    assert Report(kubeconfig).objects("daemonsets") == {"kube-system/cni"}

    with ExitStack() as stack:
        if bound:
            # What cloudcore makes of a dedicated device with a kubelet. It does not serve kube-system.
            till = edge_node("till", annotations=["kubelet", "dedicated"], taints=[DEDICATED])
            till["status"]["allocatable"] = till["status"]["capacity"] = {"cpu": "1", "pods": "10"}
            api.create(till)
            until(lambda: api.list("Pod", fields="spec.nodeName=till"), "the scheduler to bind the pod")
        else:
            stack.enter_context(Site(installation, tmp_path)).add_edge("till")
        until_equal(run_kubelets, [("till", "1", False), *on_workers("1")], "a Pending pod for the device")
        generation = update("2")
        # Nobody confirms the deletion of a bound pod, so it is never replaced.
        stalled = [("till", "1" if bound else "2", False), *on_workers("1")]
        until_equal(run_kubelets, stalled, "the controller to delete the device's pod")
        # The controller writes this status at the end of the pass in which it would have replaced a worker's pod.
        until_equal(progress, [generation, None if bound else 1, 2], "the controller to count the pods")
        report = Report(kubeconfig, "--watch-namespace=shop")
        assert run_kubelets() == stalled
        assert (report.code, report.having("failed")) == (3, {"daemonsets"})
        assert "kube-system/cni gets a pod on 1 edge Node (till)" in report.text("daemonsets")

        assert Report(kubeconfig, "--fix", "--watch-namespace=shop").code == 0
        until_equal(run_kubelets, on_workers("2"), "the update to finish on the workers")
        assert ("stuck terminating" in report.text("daemonsets")) == bound


def test_the_prediction_is_what_the_daemon_set_controller_does(api):
    for node in NODES:
        api.create(node)

    def condition_taints():
        keys = (taint["key"] for node in api.list("Node") for taint in node["spec"].get("taints", ()))
        return {key.partition("/")[2] for key in keys if key.startswith("node.kubernetes.io/")}

    until_equal(condition_taints, CONDITION_TAINTS, "the node controller to taint the Nodes")
    nodes = [parse_node(node) for node in api.list("Node")]
    predicted = {}
    for name, pod_spec in POD_SPECS.items():
        placement = Placement(api.create(daemon_set(name, **pod_spec))["spec"]["template"]["spec"])
        chosen = {node.name for node in nodes if placement.runs_on(node)}
        predicted[name] = (len(chosen), chosen)

    def observed():
        pods = api.list("Pod", "default")
        return {
            (name := found["metadata"]["name"]): (
                found["status"]["desiredNumberScheduled"],
                {node_of(pod) for pod in pods if pod["metadata"]["labels"]["app"] == name},
            )
            for found in api.list("DaemonSet", "default")
            if found["status"].get("observedGeneration")
        }

    until_equal(observed, predicted, "the controller to make the predicted pods")


def test_devices_that_use_up_the_pod_cidrs_are_found(installation, api):
    for number in range(8):
        api.create(edge_node(f"till-{number}"))
    until(lambda: all("podCIDR" in node["spec"] for node in api.list("Node")), "each device's pod CIDR")
    busy_cluster.add_worker(api, "late-worker")
    refusal = "reason=CIDRNotAvailable,involvedObject.name=late-worker"
    until(lambda: api.list("Event", "default", fields=refusal), "the allocator to refuse the worker")

    for flags in ([], [f"--cluster-cidr={POD_RANGE}"]):
        report = Report(installation.cluster.kubeconfig, *flags)
        assert (report.code, report.objects("pod-cidrs")) == (3, {"late-worker"})
    assert "0 of 8 pod CIDRs left, and devices hold 8" in report.text("pod-cidrs")
