"""The rights that `watchNamespaces` leaves in other namespaces are enough to say why nothing there is served."""

from cloudcore.kube.node_metadata import KUBELET_ANNOTATION
from lab import manifests
from lab.chart_account import chart_account
from lab.waiting import until, until_equal
from support.account_attempts import changed, edge_node, pod

REASON = "NamespaceNotWatched"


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


def test_a_watched_namespace_without_rights_is_named_in_the_log(make_site, cluster):
    flags = ["--watch-namespace=default", "--watch-namespace=shpo"]
    with (
        chart_account(cluster, {"watchNamespaces": ["default"]}) as kubeconfig,
        make_site(kubeconfig=kubeconfig, cloudcore_flags=flags) as site,
    ):
        site.cloud.wait_for_log("may not create ObjectSyncs in the watched namespace shpo:")
        assert "watching only these namespaces: default, shpo" in site.cloud.log()
