"""What tests share that play a kubelet."""

from cloudcore.kube.node_metadata import NO_KUBELET_TAINT
from lab.waiting import until

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


def announce_kubelet(site, edge):
    """Writes a kubelet's Lease, which lasts ten minutes, and waits until the Node takes pods."""
    spec = {"holderIdentity": edge.name, "leaseDurationSeconds": 600}
    edge.api.request("POST", LEASES, {"metadata": {"name": edge.name}, "spec": spec})
    until(
        lambda: NO_KUBELET_TAINT not in site.api.get("Node", edge.name)["spec"].get("taints", ()),
        "the Node to show its kubelet",
    )
    return edge
