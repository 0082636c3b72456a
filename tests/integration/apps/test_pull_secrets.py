"""An EdgeApp's pod on an API server that adds the default ServiceAccount's pull Secrets, as real ones do."""

from lab import manifests
from lab.servers.cluster import Cluster
from lab.site import Installation, Site
from lab.waiting import until
from support.app_checks import spec_of
from support.kubelet_checks import announce_kubelet


def test_the_default_accounts_pull_secret_is_not_sent_for_an_apps_pod(tmp_path):
    with (
        Cluster(
            tmp_path / "cluster", apiserver_flags=["--enable-admission-plugins=ServiceAccount"]
        ) as cluster,
        Site(Installation(cluster), tmp_path / "site") as site,
    ):
        api, edge = site.api, announce_kubelet(site, site.add_edge("till"))
        api.create(manifests.secret("login", {"key": "value"}))
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        api.create(account | {"imagePullSecrets": [{"name": "login"}]})
        api.create(manifests.edge_app("kiosk", "kiosk:1"))
        template = until(lambda: spec_of(site, "Deployment"), "the Deployment")["template"]

        def run_pod(name, metadata):
            """Returns the Secrets on the device, which arrive no later than the pod."""
            spec = template["spec"] | {"nodeName": "till"}
            pod = api.create(
                {"apiVersion": "v1", "kind": "Pod", "metadata": metadata | {"name": name}, "spec": spec}
            )
            assert pod["spec"]["imagePullSecrets"] == [{"name": "login"}]
            until(lambda: edge.api.get("Pod", name), "the pod")
            return edge.api.names("Secret")

        assert run_pod("of-the-app", template["metadata"]) == set()
        assert run_pod("of-someone-who-may-create-pods", {}) == {"login"}
