"""The rights that cloudcore needs, by feature. A test checks that the Helm chart grants them."""

from collections.abc import Iterable, Mapping

from cloudcore.checks.account import Right
from cloudcore.checks.survey import KUBE_SYSTEM
from cloudcore.install.address_readers import ADDRESS_MAP
from cloudcore.kube.resources import CSRS
from cloudcore.settings import Signer
from cloudcore.trust.signed_certificate import request_name
from proto.names import SHARDS

_Table = Mapping[str, str]  # the verbs of each resource

_SYNCS = "reliablesyncs.kubeedge.io"
_JOBS = "imageprepulljobs.operations.kubeedge.io"
_LEASES = "leases.coordination.k8s.io"
_LEASE_NAMES = ["cloudcore", *(f"cloudcore-{kind}-{n}" for kind in ("seat", "shard") for n in range(SHARDS))]

_BASIC = {
    "nodes": "get list watch create patch",
    "nodes/status": "patch",
    "events": "get create patch",
    "customresourcedefinitions.apiextensions.k8s.io": "list watch",
    f"objectsyncs.{_SYNCS}": "list watch",
    f"objectsyncs.{_SYNCS}/status": "patch",
    f"clusterobjectsyncs.{_SYNCS}": "list watch create delete",
    f"clusterobjectsyncs.{_SYNCS}/status": "patch",
    "syncpolicies.kubetether.io": "list watch",
    "syncpolicies.kubetether.io/status": "patch",
    "clustersyncpolicies.kubetether.io": "list watch",
    "clustersyncpolicies.kubetether.io/status": "patch",
    _JOBS: "list watch",
    f"{_JOBS}/status": "get patch",
    "edgemachines.kubetether.io": "get list watch patch",
    "edgemachines.kubetether.io/status": "patch",
    "pipelines.kubetether.io": "list watch",
    "pipelines.kubetether.io/status": "get patch",
    "tasks.kubetether.io": "list watch create patch",
    "tasks.kubetether.io/status": "patch",
    "edgeapps.kubetether.io": "get list watch",
    "edgeapps.kubetether.io/status": "patch",
    "edgerollouts.kubetether.io": "get list watch",
    "edgerollouts.kubetether.io/status": "patch",
    "tokenreviews.authentication.k8s.io": "create",
    "subjectaccessreviews.authorization.k8s.io": "create",
}
_BASIC_WHERE_SERVED = {f"objectsyncs.{_SYNCS}": "create delete", "pods": "get"}
_IN_OWN_NAMESPACE = {"secrets": "get list watch create patch delete", _LEASES: "create list watch"}

_KUBELETS = {
    "pods": "list watch",
    "persistentvolumes": "get list watch",
    "servicecidrs.networking.k8s.io": "list watch",
    "runtimeclasses.node.k8s.io": "list watch",
    "csidrivers.storage.k8s.io": "list watch",
}
_KUBELETS_WHERE_SERVED = {
    "pods": "patch",
    "configmaps": "get list watch",
    "secrets": "get list watch",
    "persistentvolumeclaims": "get list watch",
    "services": "get list watch",
    "endpointslices.discovery.k8s.io": "list watch",
}
_INSTEAD_OF_IMPERSONATION = {"pods": "delete", "pods/status": "patch", "serviceaccounts/token": "create"}

_RBAC = "rbac.authorization.k8s.io"
_LOCAL_READS = dict.fromkeys((f"clusterroles.{_RBAC}", f"clusterrolebindings.{_RBAC}"), "list watch")
_LOCAL_READS_WHERE_SERVED = dict.fromkeys(
    (f"roles.{_RBAC}", f"rolebindings.{_RBAC}", "serviceaccounts"), "list watch"
)

_APPS_WHERE_SERVED = {
    "deployments.apps": "get list watch create patch",
    "services": "get list watch create patch",
    "ingresses.networking.k8s.io": "get list watch create patch delete",
}

_DAEMON_SETS_WHERE_SERVED = {
    "daemonsets.apps": "get list watch patch",
    "controllerrevisions.apps": "list",
    "pods": "delete",
}


def basic_rights(system_namespace: str, watched: frozenset[str]) -> list[Right]:
    return [
        *rights_in(_BASIC),
        *rights_in(_BASIC_WHERE_SERVED, watched),
        *rights_in(_IN_OWN_NAMESPACE, [system_namespace]),
        *(
            right
            for name in _LEASE_NAMES
            for right in rights_in({_LEASES: "get update"}, [system_namespace], name)
        ),
        *rights_in({"configmaps": "get create patch"}, [system_namespace], ADDRESS_MAP),
        *rights_in({_LEASES: "list watch create patch"}, ["kube-node-lease"]),
        *rights_in({"configmaps": "list watch"}, [KUBE_SYSTEM], "extension-apiserver-authentication"),
    ]


def kubelet_rights(watched: frozenset[str]) -> list[Right]:
    """Without `watched`, cloudcore must also impersonate the nodes."""
    return [
        *rights_in(_KUBELETS),
        *rights_in(_KUBELETS_WHERE_SERVED, watched),
        *(rights_in(_INSTEAD_OF_IMPERSONATION, watched) if watched else ()),
    ]


def local_read_rights(watched: frozenset[str]) -> list[Right]:
    return [*rights_in(_LOCAL_READS), *rights_in(_LOCAL_READS_WHERE_SERVED, watched)]


def app_rights(watched: frozenset[str]) -> list[Right]:
    return [*rights_in({_JOBS: "create delete"}), *rights_in(_APPS_WHERE_SERVED, watched)]


def daemon_set_rights(watched: frozenset[str]) -> list[Right]:
    """For an EdgeRollout, beside `kubelet_rights`."""
    return rights_in(_DAEMON_SETS_WHERE_SERVED, watched)


def signer_rights(signer: Signer) -> list[Right]:
    by_name = {str(CSRS): "list watch delete"} | (
        {f"{CSRS}/approval": "update"} if signer.self_approve else {}
    )
    return [
        Right("create", str(CSRS)),
        *([Right("approve", f"signers.{CSRS.group}", name=signer.name)] if signer.self_approve else ()),
        *(right for replica in range(SHARDS) for right in rights_in(by_name, name=request_name(replica))),
    ]


def rights_in(table: _Table, namespaces: Iterable[str] = (), name: str = "") -> list[Right]:
    """With no namespaces, in the whole cluster."""
    return [
        Right(verb, resource, namespace, name)
        for namespace in sorted(namespaces) or [""]
        for resource, verbs in table.items()
        for verb in verbs.split()
    ]
