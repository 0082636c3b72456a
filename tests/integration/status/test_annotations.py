"""An annotation of ours on a kind that it does not apply to gets a Warning Event."""

from lab import manifests
from lab.waiting import until, until_equal
from support.kubelet_checks import announce_kubelet
from support.status_checks import ALLOW, annotated, shell, wait_condition

WINDOW = "00:00-24:00"


def test_each_kind_warns_of_the_annotations_that_it_does_not_take(site, registry):
    def warnings():
        found = site.cluster.api.list("Event", fields="reason=AnnotationIgnored,type=Warning")
        return {(one["involvedObject"]["kind"], one["message"]) for one in found}

    announce_kubelet(site, site.add_edge("till", flags=ALLOW))
    long_name = ".".join(["n" * 60] * 4)
    site.add_edge(long_name, start=False)  # its receipts name it in an annotation
    menu = site.api.create(manifests.config_map("menu", {}))
    missing = f"{registry.address}/missing:1"
    job = manifests.prepull_job("job", [missing], nodeNames=["till"])
    bodies = [
        annotated(manifests.sync_policy("all"), window=WINDOW),
        annotated(
            manifests.sync_policy("all", {"apiVersion": "v1", "kind": "Node"}, kind="ClusterSyncPolicy"),
            keep="true",
        ),
        annotated(manifests.pin("till", menu), pause="true"),
        annotated(manifests.pin("till", site.api.get("Namespace", site.namespace)), pause="true"),
        annotated(job, pause="true", window=WINDOW, keep="false"),
        annotated(
            manifests.pipeline("run", shell("true"), nodeNames=["till"]),
            windwo="",
            window=WINDOW,
            pause="false",
        ),
        annotated(manifests.edge_machine("till", create=shell("true")), window=WINDOW),
        annotated(manifests.edge_app("kiosk", missing, prepull=True), **{"evict-after": "1h"}),
        annotated(manifests.edge_rollout("menus", {"apiVersion": "v1", "kind": "ConfigMap"}), window=WINDOW),
    ]
    for body in bodies:
        site.api.create(body)
    (task,) = until(lambda: site.api.names("Task"), "the Task")
    site.api.patch("Task", task, {"metadata": {"annotations": {"kubetether.io/pause": "true"}}})

    # cloudcore has annotated a machine, a receipt and an app's job by the end of these.
    wait_condition(site, "EdgeMachine", "till", "Ready", "Applied")
    for kind in ("ObjectSync", "ImagePrePullJob"):
        until(
            lambda kind=kind: sum("annotations" in one["metadata"] for one in site.api.list(kind)) > 1, kind
        )
    site.api.patch("Task", task, {"metadata": {"annotations": {"kubetether.io/keep": "true"}}})
    kinds = sorted([*(body["kind"] for body in bodies), "Task", "Task"])
    until_equal(lambda: sorted(kind for kind, _ in warnings()), kinds, "the warnings")
    said = dict(warnings())
    assert said["SyncPolicy"] == (
        "the annotation kubetether.io/window does not apply to this SyncPolicy; it is for ImagePrePullJob, Pipeline"
    )
    assert said["Pipeline"].endswith("did you mean kubetether.io/window?")
    assert "kubetether.io/pause" in said["ImagePrePullJob"] and "Pod" in said["EdgeApp"]
