"""Writes and reads that cloudcore never makes, as dry runs, and the objects that they are aimed at."""

import copy
from contextlib import ExitStack, contextmanager

from cloudcore.controllers.apps import children
from cloudcore.controllers.apps.spec import read_app
from cloudcore.kube.node_metadata import EDGE_LABEL, KEY_ANNOTATION
from lab import manifests
from lab.chart_account import NAMESPACE
from lab.client import ApiError

TOKEN_SECRET = "kubernetes.io/service-account-token"
MORE_TOLERATIONS = {"spec": {"tolerations": [{"operator": "Exists"}, {"key": "more", "operator": "Exists"}]}}


def body(kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata} | fields


def node(name, *, labels=None, key=None):
    metadata = {"name": name, "labels": labels or {}, "annotations": {KEY_ANNOTATION: key} if key else {}}
    return body("Node", name) | {"metadata": metadata}


def edge_node(name):
    return node(name, labels={EDGE_LABEL: ""}, key="fingerprint")


def pod(name, namespace, node_name):
    spec = {
        "nodeName": node_name,
        "serviceAccountName": "runner",
        "containers": [{"name": "c", "image": "c"}],
    }
    return body("Pod", name, namespace, spec=spec | {"tolerations": [{"operator": "Exists"}]})


def child(kind, name, namespace):
    """What cloudcore makes for an EdgeApp."""
    app = manifests.edge_app(name, "kiosk:1", expose={"mode": "Ingress", "ingressDomain": "shop.example"})
    app["metadata"] |= {"namespace": namespace, "uid": "1234", "generation": 1}
    app = read_app(app)
    made = [children.deployment(app, app.spec.image, None), children.service(app), children.ingress(app)]
    return next(one for one in made if one["kind"] == kind)


def changed(manifest, path, value):
    """A copy with one field set, or removed by None. Spaces separate the parts of `path`."""
    manifest = place = copy.deepcopy(manifest)
    *parents, last = (int(part) if part.isdecimal() else part for part in path.split())
    for part in parents:
        place = place[part]
    place[last] = value
    return manifest


def create(manifest):
    def attempt(client):
        namespace = manifest["metadata"].get("namespace")
        path = client.path(manifest["kind"], "", namespace, manifest["apiVersion"])
        return client.request("POST", f"{path}?dryRun=All", manifest)

    return attempt


def patch(kind, name, namespace, changes, subresource=""):
    def attempt(client):
        path = f"{client.path(kind, name, namespace)}{subresource}?dryRun=All"
        return client.request("PATCH", path, changes, "application/merge-patch+json")

    return attempt


def delete(kind, name, namespace):
    return lambda client: client.request("DELETE", f"{client.path(kind, name, namespace)}?dryRun=All")


def token(namespace, pod_name=None):
    spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod_name}} if pod_name else {}
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/runner/token?dryRun=All"
    return lambda client: client.request("POST", path, {"spec": spec})


def as_user(client, user, group):
    view = copy.copy(client)
    view._headers = client._headers | {"Impersonate-User": user, "Impersonate-Group": group}
    return view


def as_node(client, name):
    return as_user(client, f"system:node:{name}", "system:nodes")


def refusal(attempt, client):
    """Why the server forbids it, or an empty string if it succeeds."""
    try:
        attempt(client)
    except ApiError as error:
        if error.status != 403:
            raise
        return error.message
    return ""


@contextmanager
def targets(api, *namespaces):
    """A worker, a KubeEdge node and an edge node, and in each namespace the objects of an app and of others."""
    made = [node("worker"), node("kubeedge", labels={EDGE_LABEL: ""}), edge_node("till")]
    made.append(body("Secret", "release", NAMESPACE, type="helm.sh/release.v1"))
    for namespace in namespaces:
        if api.find("Namespace", namespace) is None:
            api.create(manifests.namespace(namespace))
        made += [body("ServiceAccount", "runner", namespace), body("Secret", "login", namespace)]
        made += [pod(f"on-{name}", namespace, name) for name in ("worker", "till")]
        owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "a", "uid": "1", "controller": True}
        made.append(
            changed(pod("replica-on-worker", namespace, "worker"), "metadata ownerReferences", [owner])
        )
        for kind in ("Deployment", "Service", "Ingress"):
            foreign = changed(child(kind, "theirs", namespace), "metadata ownerReferences", None)
            made += [child(kind, "kiosk", namespace), foreign]
    with ExitStack() as stack:
        for manifest in made:
            metadata = api.create(manifest)["metadata"]
            path = api.path(manifest["kind"], metadata["name"], metadata.get("namespace"))
            stack.callback(api.request, "DELETE", f"{path}?gracePeriodSeconds=0")
        yield
