"""What a release left running meets today's cloudcore: a kubelet's status, and an EdgeApp's Deployment."""

from datetime import datetime, timedelta

from cloudcore.kube.conditions import timestamp
from lab import manifests
from lab.manifests import condition
from lab.site import CLOUDCORE
from lab.waiting import until, until_equal
from support.app_checks import CHILDREN, edit, spec_of
from support.kubelet_checks import announce_kubelet

STRATEGIC = "application/strategic-merge-patch+json"


def test_a_released_edgecore_does_not_keep_sending_what_cloudcore_drops(site, released):
    site.edge_program = released.edgecore
    name = "till." + ".".join(["a" * 40] * 2)  # too long to be the value of a label
    edge = announce_kubelet(site, site.add_edge(name))
    spec = {"nodeName": name, "containers": [{"name": "main", "image": "none"}]}
    spec["terminationGracePeriodSeconds"] = 0
    site.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec})
    labels = site.api.get("Node", name)["metadata"]["labels"]

    def report(kind, name, body):
        until(lambda: edge.api.request("PATCH", f"{edge.api.path(kind, name)}/status", body, STRATEGIC), kind)

    ready = {"type": "Ready", "status": "True", "reason": "KubeletReady"}
    status = {"conditions": [ready], "future": "field", "capacity": {"memory": "1024Mi"}}
    claimed = {"kubernetes.io/hostname": name, "beta.kubernetes.io/os": "linux"}
    report("Node", name, {"metadata": {"labels": claimed}, "status": status})
    until_equal(
        lambda: condition(site.api.get("Node", name), "Ready")["reason"], "KubeletReady", "the status"
    )
    node = site.api.get("Node", name)
    assert node["metadata"]["labels"] == labels

    # The edge repeats a status a second after each new copy of its Node. The pod's status comes after that.
    written = datetime.fromisoformat(condition(node, "Ready")["lastHeartbeatTime"])
    until(lambda: timestamp() > timestamp(written + timedelta(seconds=2)), "the edge to repeat the status")
    report("Pod", "web", {"status": {"phase": "Running"}})
    until_equal(lambda: site.api.get("Pod", "web")["status"]["phase"], "Running", "the pod's status")
    assert site.api.get("Node", name) == node
    site.api.delete("Pod", "web")


def test_an_upgrade_leaves_an_apps_pods_alone_until_their_next_change(site, released):
    def restart_as(program):
        site.cloud.stop()
        site.cloud.use_program(program)
        site.cloud.start()

    restart_as(released.cloudcore)
    site.api.create(manifests.edge_app("kiosk", "kiosk:1"))
    template = until(lambda: spec_of(site, "Deployment"), "the Deployment")["template"]
    restart_as(CLOUDCORE)
    for replicas in (2, 3):
        edit(site, replicas=replicas)
        until_equal(lambda: spec_of(site, "Deployment")["replicas"], replicas, "the new scale")
        assert spec_of(site, "Deployment")["template"] == template

    site.cluster.kubectl("-n", site.namespace, "rollout", "restart", "deployment/kiosk")
    until(lambda: spec_of(site, "Deployment")["template"]["spec"].get("tolerations"), "the toleration")
    for kind in ("EdgeApp", *CHILDREN):
        site.api.delete_all(kind, site.namespace)
