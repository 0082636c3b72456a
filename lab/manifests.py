"""Manifests that the tour, the tests and the benchmark share. The client supplies the namespace."""

from collections.abc import Mapping, Sequence

from lab.client import Json


def namespace(name: str) -> Json:
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}


def kubelet_client_binding(user: str) -> Json:
    """Gives the user of an API server's --kubelet-client-certificate the rights that kubelets ask for."""
    group = "rbac.authorization.k8s.io"
    return {
        "apiVersion": f"{group}/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "kubelet-client"},
        "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "system:kubelet-api-admin"},
        "subjects": [{"kind": "User", "name": user}],
    }


def config_map(name: str, data: Mapping[str, str], labels: Mapping[str, str] | None = None) -> Json:
    metadata = {"name": name, "labels": dict(labels or {})}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": dict(data)}


def template(name: str, data: Mapping[str, str], labels: Mapping[str, str] | None = None) -> Json:
    body = config_map(name, data, labels)
    body["metadata"]["annotations"] = {"kubetether.io/template": "true"}
    return body


def secret(name: str, data: Mapping[str, str], labels: Mapping[str, str] | None = None) -> Json:
    metadata = {"name": name, "labels": dict(labels or {})}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": dict(data)}


def service(name: str, **spec: object) -> Json:
    """Its port 80 leads to port 8080."""
    ports = [{"port": 80, "targetPort": 8080}]
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name},
        "spec": {"ports": ports} | spec,
    }


def endpoint_slice(name: str, service_name: str, nodes: Mapping[str, str | None], port: int = 8080) -> Json:
    """A hand-written one. `nodes` has each address, and the node that it names."""
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service_name}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": port, "protocol": "TCP"}],
        "endpoints": [
            {"addresses": [ip]} | ({"nodeName": node} if node else {}) for ip, node in nodes.items()
        ],
    }


def sync_policy(
    name: str, *resources: Json, node_labels: Mapping[str, str] | None = None, kind: str = "SyncPolicy"
) -> Json:
    """With no `resources` it selects every ConfigMap, and with no `node_labels` every edge."""
    spec = {
        "nodeSelector": {"matchLabels": dict(node_labels)} if node_labels else {},
        "resources": list(resources) or [{"apiVersion": "v1", "kind": "ConfigMap", "selector": {}}],
    }
    return {"apiVersion": "kubetether.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def chiller_crd() -> Json:
    """A custom kind whose status a device can own."""
    number, text = {"type": "number"}, {"type": "string"}
    free = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    status = {"celsius": number | {"maximum": 50}, "door": text, "readAt": text, "details": free}
    schema = {
        "type": "object",
        "properties": {"spec": free, "status": {"type": "object", "properties": status}},
    }
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "chillers.lab.example"},
        "spec": {
            "group": "lab.example",
            "scope": "Namespaced",
            "names": {"kind": "Chiller", "plural": "chillers"},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }


def chiller(name: str, node: object) -> Json:
    spec = {"nodeName": node}
    return {"apiVersion": "lab.example/v1", "kind": "Chiller", "metadata": {"name": name}, "spec": spec}


def chiller_rule(**fields: object) -> Json:
    """An entry of a policy that hands each Chiller, and its status, to the node that it names."""
    rule = {"apiVersion": "lab.example/v1", "kind": "Chiller", "nodeField": "spec.nodeName"}
    return rule | {"deviceStatus": True, **fields}


def pin(node: str, target: Json) -> Json:
    """The ObjectSync that pins `target`, an object as the API server returned it, to a node."""
    metadata = target["metadata"]
    scope = {"namespace": metadata["namespace"]} if "namespace" in metadata else {}
    return {
        "apiVersion": "reliablesyncs.kubeedge.io/v1alpha1",
        "kind": "ObjectSync" if scope else "ClusterObjectSync",
        "metadata": {"name": f"{node}.{metadata['uid']}", **scope},
        "spec": {
            "objectAPIVersion": target["apiVersion"],
            "objectKind": target["kind"],
            "objectName": metadata["name"],
        },
    }


def prepull_job(name: str, images: Sequence[str], **template: object) -> Json:
    """`template` holds the other fields of `imagePrePullTemplate`."""
    return {
        "apiVersion": "operations.kubeedge.io/v1alpha2",
        "kind": "ImagePrePullJob",
        "metadata": {"name": name},
        "spec": {"imagePrePullTemplate": {"images": list(images), **template}},
    }


def edge_app(name: str, image: str, port: int = 8080, **spec: object) -> Json:
    """`spec` holds its other fields."""
    return {
        "apiVersion": "kubetether.io/v1alpha1",
        "kind": "EdgeApp",
        "metadata": {"name": name},
        "spec": {"image": image, "port": port, **spec},
    }


def edge_rollout(name: str, *resources: Json, **spec: object) -> Json:
    head = {"apiVersion": "kubetether.io/v1alpha1", "kind": "EdgeRollout", "metadata": {"name": name}}
    return head | {"spec": {"resources": list(resources), **spec}}


def edge_machine(name: str, **spec: object) -> Json:
    """`name` is the node's."""
    return {
        "apiVersion": "kubetether.io/v1alpha1",
        "kind": "EdgeMachine",
        "metadata": {"name": name},
        "spec": spec,
    }


def pipeline(name: str, tasks: Sequence[Json], **spec: object) -> Json:
    """`spec` holds its other fields."""
    return {
        "apiVersion": "kubetether.io/v1alpha1",
        "kind": "Pipeline",
        "metadata": {"name": name},
        "spec": {"tasks": list(tasks), **spec},
    }


def limited_rules(*core_resources: str) -> list[Json]:
    """The RBAC rules of a cloudcore that can run, but can read only these core resources and the essential ones."""
    groups = ["kubetether.io", "reliablesyncs.kubeedge.io", "apiextensions.k8s.io", "coordination.k8s.io"]
    always = ["nodes", "nodes/status", "events", "namespaces", "secrets"]
    return [
        {"apiGroups": groups, "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": [*always, *core_resources], "verbs": ["*"]},
    ]


def ended_status(job: Json) -> Json:
    """The status of an ImagePrePullJob or a Pipeline, or {} while it runs."""
    status: Json = job.get("status", {})
    return status if status.get("phase") in ("Completed", "Failure", "Succeed", "Failed") else {}


def condition(target: Json, kind: str) -> Json:
    """The status condition of that type, or {} while there is none."""
    conditions = target.get("status", {}).get("conditions") or ()
    return next((found for found in conditions if found["type"] == kind), {})


def is_ready(node: Json) -> bool:
    return condition(node, "Ready").get("status") == "True"
