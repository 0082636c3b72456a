"""What the tests of an edge Node's labels, annotations and taints share."""

from lab.waiting import until

PREFIX = "kubetether.io/"
DEFAULT_LABELS = {
    "node.kubernetes.io/exclude-from-external-load-balancers": "true",
    "node.kubernetes.io/exclude-disruption": "true",
    "kubernetes.azure.com/managed": "false",
}


def restrictions(node):
    return {name for name in ("dedicated", "no-kubelet") if PREFIX + name in node["metadata"]["annotations"]}


def taint_keys(node):
    """Of kubetether's NoSchedule taints, without the prefix."""
    keys = (taint["key"] for taint in node["spec"].get("taints", ()) if taint["effect"] == "NoSchedule")
    return {key.removeprefix(PREFIX) for key in keys if key.startswith(PREFIX)}


def bound_pod(name, node, **spec):
    """A deletion removes it at once, with no kubelet's help."""
    spec |= {"nodeName": node, "terminationGracePeriodSeconds": 0}
    spec["containers"] = [{"name": "main", "image": "none"}]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def wait_allowed(cluster, user, verb, resource, **attributes):
    spec = {"user": user, "resourceAttributes": {"verb": verb, "resource": resource, **attributes}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    until(lambda: cluster.api.request("POST", path, {"spec": spec})["status"]["allowed"], f"{user}'s role")


def grant_in(cluster, namespace, user, rule):
    """Gives a user a rule for the core API group in one namespace, and waits until it is in force."""
    head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": user, "namespace": namespace}}
    cluster.api.apply(head | {"kind": "Role", "rules": [{"apiGroups": [""], **rule}]})
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": user}
    subjects = [{"kind": "User", "name": user}]
    cluster.api.apply(head | {"kind": "RoleBinding", "roleRef": role, "subjects": subjects})
    name = rule.get("resourceNames", [""])[0]
    wait_allowed(cluster, user, rule["verbs"][0], rule["resources"][0], namespace=namespace, name=name)
