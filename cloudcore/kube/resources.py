"""The resources that cloudcore uses, and their paths on the API server."""

import re
from typing import NamedTuple
from urllib.parse import quote


class Resource(NamedTuple):
    api_version: str
    kind: str
    plural: str
    namespaced: bool

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def item_kind(self) -> str:
        """The kind as it is written in an item's key, such as `apps/v1/Deployment`."""
        return f"{self.api_version}/{self.kind}"

    def __str__(self) -> str:
        """The name that kubectl and RBAC errors use, such as `deployments.apps`."""
        return f"{self.plural}.{self.group}" if self.group else self.plural

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        """Without a namespace, the path spans all of them. A cluster-scoped kind ignores it."""
        parts = ["apis" if self.group else "api", *self.api_version.split("/")]
        if self.namespaced and namespace:
            parts += ["namespaces", namespace]
        parts += [self.plural, name, subresource]
        return "".join(f"/{_segment(part)}" for part in parts if part)


def _segment(text: str) -> str:
    return text.replace(".", "%2E") if text in (".", "..") else quote(text, safe="")


CONFIG_MAPS = Resource("v1", "ConfigMap", "configmaps", True)
EVENTS = Resource("v1", "Event", "events", True)
NAMESPACES = Resource("v1", "Namespace", "namespaces", False)
NODES = Resource("v1", "Node", "nodes", False)
PODS = Resource("v1", "Pod", "pods", True)
SECRETS = Resource("v1", "Secret", "secrets", True)
SERVICE_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts", True)
DAEMON_SETS = Resource("apps/v1", "DaemonSet", "daemonsets", True)
CONTROLLER_REVISIONS = Resource("apps/v1", "ControllerRevision", "controllerrevisions", True)
DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments", True)
CLUSTER_ROLES = Resource("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles", False)
CLUSTER_ROLE_BINDINGS = Resource(
    CLUSTER_ROLES.api_version, "ClusterRoleBinding", "clusterrolebindings", False
)
ROLES = Resource(CLUSTER_ROLES.api_version, "Role", "roles", True)
ROLE_BINDINGS = Resource(CLUSTER_ROLES.api_version, "RoleBinding", "rolebindings", True)
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases", True)
CRDS = Resource("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", False)
CSRS = Resource("certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests", False)
SELF_ACCESS_REVIEWS = Resource(
    "authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews", False
)

OBJECT_SYNCS = Resource("reliablesyncs.kubeedge.io/v1alpha1", "ObjectSync", "objectsyncs", True)
CLUSTER_OBJECT_SYNCS = Resource(OBJECT_SYNCS.api_version, "ClusterObjectSync", "clusterobjectsyncs", False)
SYNC_POLICIES = Resource("kubetether.io/v1alpha1", "SyncPolicy", "syncpolicies", True)
CLUSTER_SYNC_POLICIES = Resource(SYNC_POLICIES.api_version, "ClusterSyncPolicy", "clustersyncpolicies", False)
PRE_PULL_JOBS = Resource("operations.kubeedge.io/v1alpha2", "ImagePrePullJob", "imageprepulljobs", False)
PIPELINES = Resource(SYNC_POLICIES.api_version, "Pipeline", "pipelines", False)
TASKS = Resource(SYNC_POLICIES.api_version, "Task", "tasks", False)
EDGE_MACHINES = Resource("kubetether.io/v1alpha1", "EdgeMachine", "edgemachines", False)
EDGE_APPS = Resource("kubetether.io/v1alpha1", "EdgeApp", "edgeapps", True)
EDGE_ROLLOUTS = Resource("kubetether.io/v1alpha1", "EdgeRollout", "edgerollouts", True)

_OWN_GROUPS = "|".join(re.escape(resource.group) for resource in (OBJECT_SYNCS, SYNC_POLICIES, PRE_PULL_JOBS))
_OWN_PATH = re.compile(rf"/apis/((?:{_OWN_GROUPS})/[^/]+)/(?:namespaces/[^/]+/)?([^/]+)")


def own_crd_at(path: str) -> tuple[str, str] | None:
    """The apiVersion and the plural, if the path is of a kind that `cloudcore install` defines."""
    return (match[1], match[2]) if (match := _OWN_PATH.match(path)) else None
