"""The rights that `watchNamespaces` leaves in other namespaces are enough to say why nothing there is served."""

import json
from contextlib import ExitStack

from cloudcore.kube.node_metadata import KUBELET_ANNOTATION
from lab import manifests
from lab.chart_account import chart_account
from lab.servers.registry import Registry
from lab.waiting import until, until_equal
from proto.images.exchange import RefusalReason
from proto.messages import KubeletHealth
from support.account_attempts import changed, edge_node, pod
from support.edge_nodes import bound_pod
from support.untrusted_device import connected

REASON = "NamespaceNotWatched"
LOGIN = ("fleet", "sesame")


def test_a_policy_and_a_pod_outside_are_told_why(make_site, cluster):
    with (
        chart_account(cluster, {"watchNamespaces": ["default"]}) as kubeconfig,
        make_site(kubeconfig=kubeconfig, cloudcore_flags=["--watch-namespace=default"]) as site,
    ):
        api = site.api
        api.create(changed(edge_node("till"), f"metadata annotations {KUBELET_ANNOTATION}", "true"))
        api.create(manifests.sync_policy("all"))
        api.create(changed(pod("web", site.namespace, "till"), "spec terminationGracePeriodSeconds", 0))

        until_equal(
            lambda: manifests.condition(api.get("SyncPolicy", "all"), "Synced").get("reason"),
            REASON,
            "the status",
        )
        until(lambda: api.list("Event", fields=f"involvedObject.name=web,reason={REASON}"), "the pod's Event")
        assert "forbidden" not in site.cloud.log()


def check_that_only_a_watched_pod_grants_its_image(site, registry):
    config = json.dumps(
        {"auths": {registry.address: dict(zip(("username", "password"), LOGIN, strict=True))}}
    )
    secret = manifests.secret("pull", {".dockerconfigjson": config})
    apis = {"outside": site.api, "inside": site.api.within("default")}
    images = {place: registry.push(f"private:{place}") for place in apis}
    with connected(site, "puller", KubeletHealth.ALIVE) as device, ExitStack() as made:
        for place, api in apis.items():
            manifest = bound_pod("pulls", "puller", imagePullSecrets=[{"name": "pull"}])
            manifest["spec"]["containers"][0]["image"] = images[place]
            for one in (secret | {"type": "kubernetes.io/dockerconfigjson"}, manifest):
                made.callback(api.delete, one["kind"], api.create(one)["metadata"]["name"])
        documents = until(lambda: getattr(device.describe(images["inside"]), "documents", None), "the image")
        assert documents[0] == registry.images[images["inside"]].top.content
        assert device.describe(images["outside"]).reason == RefusalReason.DENIED


def test_a_watched_namespace_has_its_images_and_one_without_rights_is_named(make_site, cluster, tmp_path):
    flags = ["--watch-namespace=default", "--watch-namespace=shpo"]
    with (
        Registry(tmp_path / "registry", LOGIN) as registry,
        chart_account(cluster, {"watchNamespaces": ["default"]}) as kubeconfig,
        make_site(
            kubeconfig=kubeconfig, cloudcore_flags=[*flags, f"--image-registry=http://{registry.address}"]
        ) as site,
    ):
        check_that_only_a_watched_pod_grants_its_image(site, registry)
        site.cloud.wait_for_log("may not create ObjectSyncs in the watched namespace shpo:")
        assert "watching only these namespaces: default, shpo" in site.cloud.log()
