"""cloudcore's peak memory in a cluster full of other teams' Secrets, of which a node needs one or none."""

from collections.abc import Iterator

from cloudcore.kube.node_metadata import KUBELET_ANNOTATION
from lab import busy_cluster, manifests
from lab.bench.figures import MEBIBYTES, Figure
from lab.bench.fixture import Fixture
from lab.bench.meters import resident_mebibytes
from lab.site import Edge
from lab.waiting import until_equal
from proto.limits import KIB

_LIMIT_MEBIBYTES = 50
_WANTED = "a-login"  # listed first, so its body is long gone from any cache when the list ends
_WAIT_SECONDS = 300


def unwanted(fixture: Fixture, count: int = 1000, size_bytes: int = 300 * KIB) -> Iterator[Figure]:
    """Each case has a process of its own, because a process's peak cannot be reset."""
    api, cloud = fixture.api, fixture.site.cloud
    (edge,) = fixture.add_edges(relay=False)
    empty = resident_mebibytes(cloud)
    among = f"{count:,} unwanted Secrets of {size_bytes // KIB} KiB"

    def figure(case: str) -> Figure:
        peak = resident_mebibytes(cloud, peak=True)
        context = f"peak {peak:.1f} MiB, then {resident_mebibytes(cloud):.1f} MiB; empty: {empty:.1f} MiB"
        return Figure(
            f"cloudcore's peak above empty: {case}", peak - empty, _LIMIT_MEBIBYTES, MEBIBYTES, context
        )

    api.create(manifests.secret(_WANTED, {"password": "first"}))
    rule = {"apiVersion": "v1", "kind": "Secret", "names": [_WANTED]}
    api.create(manifests.sync_policy("login", rule, node_labels=fixture.node_labels))
    _wait_holds(fixture, edge, "Secret", {_WANTED})
    busy_cluster.add_helm_secrets(api, fixture.namespace, count, size_bytes)
    api.delete("Secret", _WANTED)  # the watch shows this after all the others
    _wait_holds(fixture, edge, "Secret", set())
    yield figure(f"one wanted Secret, while {among} are created")

    cloud.stop()
    api.create(manifests.secret(_WANTED, {"password": "second"}))
    cloud.start()
    _wait_holds(fixture, edge, "Secret", {_WANTED})
    yield figure(f"one wanted Secret, among {among}")

    api.delete("SyncPolicy", "login")
    cloud.restart()
    api.patch("Node", edge.name, {"metadata": {"annotations": {KUBELET_ANNOTATION: "true"}}})
    # The pod is sent only once the Secrets are listed, since it might need the one that it names.
    container = {"name": "main", "image": "busybox"}
    spec = {"nodeName": edge.name, "containers": [container], "imagePullSecrets": [{"name": "absent"}]}
    api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "till"}, "spec": spec})
    _wait_holds(fixture, edge, "Pod", {"till"})
    yield figure(f"a node with a kubelet and no policy, among {among}")


def _wait_holds(fixture: Fixture, edge: Edge, kind: str, names: set[str]) -> None:
    what = f"the {kind}s on {edge.name}"
    until_equal(lambda: edge.api.names(kind, fixture.namespace), names, what, _WAIT_SECONDS)
