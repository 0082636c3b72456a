"""What other teams keep in a cluster: workers, workloads, Helm's Secrets, load balancers and system DaemonSets.

None of it is meant for a device. No kubelet runs on the workers, so the lab writes their status. Every object has
the label `BUSY_LABEL`, by which `remove` finds it.
"""

import base64
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from lab import manifests
from lab.client import Client, Json

BUSY_LABEL = "lab.kubetether.io/busy"
POD_RANGE = "10.244.0.0/16"  # holds the workers' pod CIDRs
SYSTEM_NAMESPACE = "kube-system"
SYSTEM_DAEMON_SETS = ("cloud-cni", "log-shipper")

_IMAGE = "registry.invalid/other-team:1"
_PARALLEL_WRITES = 4
# Owners come first, so that no controller replaces what is deleted.
_REMOVED_KINDS = ("DaemonSet", "Deployment", "ReplicaSet", "Pod", "Service", "Secret", "Node")


@dataclass(frozen=True)
class BusyCluster:
    """The names of what `fill` made."""

    workers: list[str]
    namespaces: list[str]
    daemon_sets: list[str]  # in `SYSTEM_NAMESPACE`


def fill(
    api: Client, *, workers: int = 3, teams: int = 2, helm_secrets: int = 5, secret_bytes: int = 20 << 10
) -> BusyCluster:
    """Adds some of everything. `helm_secrets` is the number in each team's namespace."""
    worker_names = add_workers(api, workers)
    namespaces = [f"team-{number}" for number in range(1, teams + 1)]
    for number, namespace in enumerate(namespaces, 1):
        add_team(api, namespace, worker_names)
        add_helm_secrets(api, namespace, helm_secrets, secret_bytes)
        add_load_balancer(api, namespace, "web", f"203.0.113.{number}")
    for name in SYSTEM_DAEMON_SETS:
        add_system_daemon_set(api, name)
    return BusyCluster(worker_names, namespaces, list(SYSTEM_DAEMON_SETS))


def remove(api: Client) -> None:
    """Deletes all that this module made. The namespaces stay, because without controllers none finishes terminating."""
    namespaces = {SYSTEM_NAMESPACE, *api.names("Namespace", labels=BUSY_LABEL)}
    for kind in _REMOVED_KINDS:
        for scope in namespaces if kind != "Node" else {""}:
            path = f"{api.path(kind, '', scope)}?labelSelector={BUSY_LABEL}"
            api.request_text("DELETE", path, {"gracePeriodSeconds": 0})


@contextmanager
def filled(api: Client, **sizes: int) -> Iterator[BusyCluster]:
    """`fill` for the length of the block, for a cluster that other tests share."""
    try:
        yield fill(api, **sizes)
    finally:
        remove(api)


def add_workers(api: Client, count: int) -> list[str]:
    """Ready Nodes named worker-1 and so on, each with a /24 of `POD_RANGE`."""
    names = [f"worker-{number}" for number in range(1, count + 1)]
    for index, name in enumerate(names):
        add_worker(api, name, f"10.244.{index}.0/24")
    return names


def add_worker(api: Client, name: str, pod_cidr: str = "", labels: Mapping[str, str] | None = None) -> None:
    usual = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
    resources = {"cpu": "8", "memory": "32Gi", "pods": "110"}
    api.create(
        {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": _metadata(name, "", usual | dict(labels or {})),
            "spec": {"providerID": f"lab://{name}", **({"podCIDR": pod_cidr} if pod_cidr else {})},
            "status": {"capacity": resources, "allocatable": resources, "conditions": [_ready()]},
        }
    )
    # Admission taints a new Node as not ready, and only the node controller would lift that.
    api.patch("Node", name, {"spec": {"taints": None}})


def add_team(api: Client, namespace: str, workers: Sequence[str]) -> None:
    """A namespace with the Deployment `web`, and a running pod on each worker. The pods mount a Secret.

    The pods are made here, since most lab clusters run no controllers. The Deployment is paused, so it adds none.
    """
    _use_namespace(api, namespace)
    _add_secret(api, namespace, "web")
    template = _pod_template("web")
    spec = {
        "replicas": len(workers),
        "paused": True,
        "selector": {"matchLabels": {"app": "web"}},
        "template": template,
    }
    api.create(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": _metadata("web", namespace), "spec": spec}
    )
    for worker in workers:
        metadata = _metadata(f"web-{worker}", namespace, {"app": "web"})
        pod_spec = template["spec"] | {"nodeName": worker}
        mark_ready(
            api, api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec})
        )


def add_helm_secrets(api: Client, namespace: str, count: int, size_bytes: int) -> list[str]:
    """Release records as Helm keeps them. Helm compresses its records, so the data is random."""
    _use_namespace(api, namespace)

    def create(revision: int) -> str:
        name = f"sh.helm.release.v1.web.v{revision}"
        labels = {"owner": "helm", "name": "web", "status": "superseded", "version": str(revision)}
        api.create(
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": _metadata(name, namespace, labels),
                "type": "helm.sh/release.v1",
                "data": {"release": base64.b64encode(os.urandom(size_bytes)).decode()},
            }
        )
        return name

    api.path("Secret", api_version="v1")  # the threads would each run discovery
    with ThreadPoolExecutor(_PARALLEL_WRITES) as pool:
        return list(pool.map(create, range(1, count + 1)))


def add_load_balancer(api: Client, namespace: str, name: str, address: str) -> None:
    """A LoadBalancer Service for the pods labelled `app: NAME`, with the address that a cloud would give it."""
    _use_namespace(api, namespace)
    spec = {"type": "LoadBalancer", "selector": {"app": name}, "ports": [{"port": 443, "targetPort": 8443}]}
    api.create({"apiVersion": "v1", "kind": "Service", "metadata": _metadata(name, namespace), "spec": spec})
    status = {"loadBalancer": {"ingress": [{"ip": address}]}}
    api.patch("Service", name, {"status": status}, namespace, subresource="status")


def add_system_daemon_set(api: Client, name: str) -> None:
    """Like a cloud's CNI: it tolerates every taint, and mounts a Secret of the same name."""
    _add_secret(api, SYSTEM_NAMESPACE, name)
    template = _pod_template(name)
    template["spec"] |= {
        "hostNetwork": True,
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
    }
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    metadata = _metadata(name, SYSTEM_NAMESPACE)
    api.create({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec})


def mark_ready(api: Client, pod: Json) -> None:
    """Writes what a worker's kubelet would, once the pod runs."""
    metadata = pod["metadata"]
    status = {"phase": "Running", "conditions": [_ready()]}
    api.patch("Pod", metadata["name"], {"status": status}, metadata["namespace"], subresource="status")


def _use_namespace(api: Client, name: str) -> None:
    """Creates it if need be, and labels it so that `remove` looks there."""
    api.apply(manifests.namespace(name) | {"metadata": _metadata(name, "")})


def _add_secret(api: Client, namespace: str, name: str) -> None:
    api.create(
        manifests.secret(name, {"password": "not for devices"}) | {"metadata": _metadata(name, namespace)}
    )


def _pod_template(name: str) -> Json:
    container = {"name": name, "image": _IMAGE, "volumeMounts": [{"name": "login", "mountPath": "/login"}]}
    return {
        "metadata": {"labels": {"app": name, BUSY_LABEL: ""}},
        "spec": {"containers": [container], "volumes": [{"name": "login", "secret": {"secretName": name}}]},
    }


def _metadata(name: str, namespace: str, labels: Mapping[str, str] | None = None) -> Json:
    scope = {"namespace": namespace} if namespace else {}
    return {"name": name, **scope, "labels": {BUSY_LABEL: "", **(labels or {})}}


def _ready() -> Json:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {"type": "Ready", "status": "True", "lastTransitionTime": now}
