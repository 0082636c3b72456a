"""Words a failed first call to the API server as a fault in the kubeconfig."""

from cloudcore.kube.errors import UNTRUSTED_CERTIFICATE, ApiError
from cloudcore.kube.kubeconfig import ClusterConfig
from kubetether.errors import UserError


def kubeconfig_fault(cluster: ClusterConfig, error: ApiError) -> UserError | None:
    """None for a transient error."""
    server, source = cluster.server, cluster.source
    if error.status == 403 and cluster.impersonation:
        return UserError(
            f"the API server at {server} refuses the impersonation in {source}: {error.message}",
            "remove its `as` fields, or ask an administrator for that right",
        )
    if error.status in (401, 403):
        return UserError(
            f"the API server at {server} rejects the credentials of {source}",
            "renew them, or pass another kubeconfig with --kubeconfig",
        )
    if error.reason == UNTRUSTED_CERTIFICATE:
        return UserError(error.message, f"correct the server or certificate-authority in {source}")
    if error.status == 404 or not error.transient:
        return UserError(
            f"{server} does not answer as a Kubernetes API server: {error.message}",
            f"correct the server in {source}",
        )
    return None
