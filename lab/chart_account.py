"""The account that the Helm chart gives cloudcore, for a cloudcore or a client that runs outside a pod."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lab.client import Client, Json
from lab.helm import CHART, Helm
from lab.servers.cluster import Cluster
from lab.waiting import until_equal

NAMESPACE = "kubetether"
ACCOUNT = "kubetether-cloudcore"

_REQUIRED_VALUES = {"advertise": {"brokers": ["mqtts://edge.example.com:8883"]}}
_KINDS = ("ServiceAccount", "ClusterRole", "Role", "ClusterRoleBinding", "RoleBinding")


@contextmanager
def chart_account(cluster: Cluster, values: Json | None = None, *, chart: Path = CHART) -> Iterator[Path]:
    """Yields a kubeconfig with the account's token. Its ServiceAccount and RBAC exist only within the block.

    `cloudcore install` must have run, and any `watchNamespaces` must exist.
    """
    with tempfile.TemporaryDirectory() as folder:
        rendered = Helm(Path(folder), NAMESPACE).template(_REQUIRED_VALUES | (values or {}), chart)
    with ExitStack() as stack:
        for kind in _KINDS:
            for manifest in rendered:
                metadata = manifest["metadata"]
                component = metadata["labels"]["app.kubernetes.io/component"]
                if manifest["kind"] == kind and component not in ("install", "mosquitto", "address"):
                    cluster.api.create(manifest)
                    stack.callback(cluster.api.delete, kind, metadata["name"], metadata.get("namespace"))
        kubeconfig = cluster.kubeconfig_for_account(NAMESPACE, ACCOUNT)
        with Client(kubeconfig) as account:
            until_equal(
                lambda: (may(account, "list", "nodes"), may(account, "list", "secrets", NAMESPACE)),
                (True, True),
                "the chart's roles to take effect",
            )
        yield kubeconfig


def may(client: Client, verb: str, resource: str, namespace: str = "", name: str = "") -> bool:
    """Whether RBAC allows it. `resource` is written as for kubectl, such as `deployments.apps` or `pods/status`."""
    resource, _, subresource = resource.partition("/")
    resource, _, group = resource.partition(".")
    asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
    spec = {"resourceAttributes": asked | {"namespace": namespace, "name": name}}
    review = client.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", {"spec": spec})
    return bool(review["status"]["allowed"])
