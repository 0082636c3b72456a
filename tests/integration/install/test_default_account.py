"""What the account of the chart's default values is refused, on a real API server.

Each attempt must succeed for the administrator, so a refusal is never that of a faulty request.
"""

import base64

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cloudcore.controllers.pods.impersonation_role import ROLE_NAME, impersonation_rules
from cloudcore.kube.node_metadata import EDGE_LABEL, KEY_ANNOTATION
from lab.chart_account import NAMESPACE, chart_account, may
from lab.client import Client
from lab.waiting import until
from support.account_attempts import (
    MORE_TOLERATIONS,
    TOKEN_SECRET,
    as_node,
    as_user,
    body,
    changed,
    child,
    create,
    delete,
    edge_node,
    node,
    patch,
    pod,
    refusal,
    targets,
    token,
)

TEAM = "default-account"
NEG = "cloud.google.com/neg"
POD, CONTAINER = "spec template spec", "spec template spec containers 0"
(RULE,) = impersonation_rules({"till"})


def role(**fields):
    return patch("ClusterRole", ROLE_NAME, None, fields)


def new(kind, path, value):
    return create(changed(child(kind, "new", TEAM), path, value))


def adopt(kind):
    return patch(kind, "theirs", TEAM, {"metadata": child(kind, "theirs", TEAM)["metadata"]})


def install_jobs_token():
    secret = body("Secret", "token", NAMESPACE, type=TOKEN_SECRET)
    annotations = {"kubernetes.io/service-account.name": "kubetether-install"}
    return create(changed(secret, "metadata annotations", annotations))


# By the policy that must refuse them.
ATTEMPTS = {
    "cloudcore-impersonation": {
        "every user": role(rules=[RULE | {"resourceNames": []}]),
        "another user": role(rules=[RULE | {"resourceNames": ["system:node:till", "system:kube-scheduler"]}]),
        "a group": role(rules=[RULE | {"resources": ["users", "groups"]}]),
        "another verb": role(rules=[RULE | {"verbs": ["*"]}]),
        "a second rule": role(rules=[RULE, {"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]),
        "a URL": role(rules=[{"nonResourceURLs": ["*"], "verbs": ["impersonate"]}]),
        "aggregation": role(aggregationRule={"clusterRoleSelectors": [{"matchLabels": {"a": "b"}}]}),
        "a label": role(metadata={"labels": {"rbac.authorization.k8s.io/aggregate-to-view": "true"}}),
    },
    "cloudcore-workers": {
        "a worker": role(rules=impersonation_rules({"till", "worker"})),
        "a worker in a second rule": role(rules=[RULE, *impersonation_rules({"worker"})]),
        "another project's edge": role(rules=impersonation_rules({"kubeedge"})),
    },
    "cloudcore-nodes": {
        "make a worker an edge": patch("Node", "worker", None, edge_node("worker")),
        "the same through its status": patch("Node", "worker", None, edge_node("worker"), "/status"),
        "cordon a worker": patch("Node", "worker", None, {"spec": {"unschedulable": True}}),
        "create a worker": create(node("new")),
        "create an edge without its label": create(node("new", key="fingerprint")),
        "remove the label": patch("Node", "till", None, {"metadata": {"labels": {EDGE_LABEL: None}}}),
        "remove the key": patch("Node", "till", None, {"metadata": {"annotations": {KEY_ANNOTATION: None}}}),
    },
    "cloudcore-secrets": {
        "the install Job's token": install_jobs_token(),
        "change Helm's record": patch("Secret", "release", NAMESPACE, {"stringData": {"release": "x"}}),
        "delete Helm's record": delete("Secret", "release", NAMESPACE),
    },
    "cloudcore-pods": {
        "an image": patch(
            "Pod", "on-till", TEAM, {"spec": {"containers": [{"name": "c", "image": "other"}]}}
        ),
        "a deadline": patch("Pod", "on-till", TEAM, {"spec": {"activeDeadlineSeconds": 1}}),
        "a label": patch("Pod", "on-till", TEAM, {"metadata": {"labels": {"app": "bank"}}}),
        "a worker's pod": patch("Pod", "on-worker", TEAM, MORE_TOLERATIONS),
        "the deletion of a worker's pod": delete("Pod", "replica-on-worker", TEAM),
    },
    "cloudcore-apps": {
        "no owner": new("Deployment", "metadata ownerReferences", None),
        "another account": new("Deployment", f"{POD} serviceAccountName", "runner"),
        "the same by the old field": new("Deployment", f"{POD} serviceAccount", "runner"),
        "a token": new("Deployment", f"{POD} automountServiceAccountToken", None),
        "any node": new("Deployment", f"{POD} nodeSelector", None),
        "a named node": new("Deployment", f"{POD} nodeName", "worker"),
        "a volume": new("Deployment", f"{POD} volumes", [{"name": "v", "hostPath": {"path": "/"}}]),
        "the host's network": new("Deployment", f"{POD} hostNetwork", True),
        "the host's processes": new("Deployment", f"{POD} hostPID", True),
        "an init container": new("Deployment", f"{POD} initContainers", [{"name": "i", "image": "i"}]),
        "a host port": new("Deployment", f"{CONTAINER} ports 0 hostPort", 443),
        "a capability": new("Deployment", f"{CONTAINER} securityContext", {"capabilities": {"add": ["ALL"]}}),
        "an edit of our own": patch(
            "Deployment", "kiosk", TEAM, {"spec": {"template": {"spec": {"serviceAccountName": "runner"}}}}
        ),
        "adopt a Deployment": adopt("Deployment"),
        "adopt a Service": adopt("Service"),
        "adopt an Ingress": adopt("Ingress"),
        "delete an Ingress": delete("Ingress", "theirs", TEAM),
        "an external address": new("Service", "spec externalIPs", ["192.0.2.1"]),
        "a load balancer": new("Service", "spec type", "LoadBalancer"),
        "others' pods": new("Service", "spec selector", {"app": "bank"}),
        "another backend": new("Ingress", "spec rules 0 http paths 0 backend service name", "theirs"),
        "a TLS Secret": new("Ingress", "spec tls", [{"secretName": "login"}]),
        "an annotation": new("Ingress", "metadata annotations", {"example.com/snippet": "x"}),
        "a Service's annotation": new("Service", "metadata annotations", {"example.com/hostname": "x"}),
        "a named endpoint group": new(
            "Service", "metadata annotations", {NEG: '{"exposed_ports":{"80":{}}}'}
        ),
    },
}
# What a webhook may have added to a Deployment, and whether a new image may run with it.
ADDED = {
    "a runtime class": (f"{POD} runtimeClassName", "sandbox", True),
    "AppArmor": (f"{POD} securityContext", {"appArmorProfile": {"type": "RuntimeDefault"}}, True),
    "an SELinux level": (f"{CONTAINER} securityContext", {"seLinuxOptions": {"level": "s0:c1,c2"}}, True),
    "a hook": (f"{CONTAINER} lifecycle", {"preStop": {"exec": {"command": ["true"]}}}, True),
    "an empty volume": (f"{POD} volumes", [{"name": "v", "emptyDir": {}}], True),
    "an init container": (f"{POD} initContainers", [{"name": "i", "image": "i"}], True),
    "no AppArmor": (f"{POD} securityContext", {"appArmorProfile": {"type": "Unconfined"}}, False),
    "no SELinux": (f"{CONTAINER} securityContext", {"seLinuxOptions": {"type": "spc_t"}}, False),
    "a host path": (f"{POD} volumes", [{"name": "v", "hostPath": {"path": "/"}}], False),
    "a Secret": (f"{POD} volumes", [{"name": "v", "secret": {"secretName": "login"}}], False),
    "the host's network": (f"{POD} hostNetwork", True, False),
    "another account": (f"{POD} serviceAccountName", "runner", False),
    "a privileged init container": (
        f"{POD} initContainers",
        [{"name": "i", "image": "i", "securityContext": {"capabilities": {"add": ["ALL"]}}}],
        False,
    ),
}


@pytest.fixture(scope="module")
def account(installation):
    cluster = installation.cluster
    with (
        targets(cluster.api, TEAM, NAMESPACE),
        chart_account(cluster) as kubeconfig,
        Client(kubeconfig, kinds_from=cluster.api) as account,
    ):
        account.patch("ClusterRole", ROLE_NAME, {"rules": [RULE]})
        until(lambda: may(account, "impersonate", "users", name="system:node:till"), "the rule to apply")
        until(lambda: refusal(create(node("new")), as_node(account, "till")), "the policies to apply")
        until(lambda: refusal(role(rules=impersonation_rules({"kubeedge"})), account), "the Nodes to load")
        yield account


@pytest.mark.parametrize(
    ("policy", "name"), [(key, name) for key, names in ATTEMPTS.items() for name in names]
)
def test_a_policy_refuses(cluster, account, policy, name):
    attempt = ATTEMPTS[policy][name]
    assert not refusal(attempt, cluster.api)
    why = refusal(attempt, account)
    assert "denied request" in why and "resulted in error" not in why
    # Of several policies that refuse a write, the server names any one.
    assert policy in why or (policy, "node-annotations" in why) == ("cloudcore-nodes", True)


@pytest.mark.parametrize(
    "attempt",
    [
        role(rules=[]),
        role(rules=impersonation_rules({f"till-{number}" for number in range(5000)})),
        create(edge_node("new")),
        patch("Node", "till", None, {"spec": {"taints": []}}),
        patch("Pod", "on-till", TEAM, MORE_TOLERATIONS),
        create(body("Secret", "new", NAMESPACE, type="kubetether.io/join-token")),
        *(create(child(kind, "new", TEAM)) for kind in ("Deployment", "Service", "Ingress")),
        new("Deployment", f"{CONTAINER} securityContext", {"capabilities": {"drop": ["ALL"]}}),
        new("Deployment", f"{POD} priorityClassName", "shop"),
        new("Service", "metadata annotations", {NEG: '{"ingress":true}'}),
        delete("Ingress", "kiosk", TEAM),
        lambda client: delete("Pod", "on-till", TEAM)(as_node(client, "till")),
    ],
)
def test_what_cloudcore_writes_is_allowed(account, attempt):
    assert not refusal(attempt, account)


@pytest.mark.parametrize("name", ADDED)
def test_an_update_keeps_what_a_webhook_added_unless_a_new_image_could_misuse_it(cluster, account, name):
    path, value, harmless = ADDED[name]
    manifest = changed(child("Deployment", "added", TEAM), path, value)

    def update(path, value):
        return patch("Deployment", "added", TEAM, changed(manifest, path, value))

    assert "denied request" in refusal(create(manifest), account)
    cluster.api.create(manifest)
    try:
        assert not refusal(update("spec replicas", 7), account)
        why = refusal(update(f"{CONTAINER} image", "kiosk:2"), account)
        assert (not why, "resulted in error" in why) == (harmless, False), why
        assert "denied request" in refusal(update(f"{POD} runtimeClassName", "other"), account)
    finally:
        cluster.api.delete("Deployment", "added", TEAM)


@pytest.mark.parametrize(
    ("user", "group", "allowed"),
    [
        ("system:node:till", "system:nodes", True),
        ("system:node:worker", "system:nodes", False),
        ("system:kube-controller-manager", "system:nodes", False),
        ("system:serviceaccount:kube-system:default", "system:nodes", False),
        ("system:node:till", "system:masters", False),
    ],
)
def test_it_impersonates_only_listed_nodes(account, user, group, allowed):
    why = refusal(lambda client: client.request("GET", "/api"), as_user(account, user, group))
    assert not why if allowed else "cannot impersonate" in why


def test_it_writes_no_other_role(account):
    assert "cannot patch" in refusal(patch("ClusterRole", "kubetether-cloudcore", None, {}), account)
    assert "cannot patch" in refusal(patch("ClusterRoleBinding", ROLE_NAME, None, {}), account)


def certificate_request(_):
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    signed = request.sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    spec = {
        "request": base64.b64encode(signed.public_bytes(serialization.Encoding.PEM)).decode(),
        "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
        "usages": ["client auth"],
    }
    return create(body("CertificateSigningRequest", "new", spec=spec, apiVersion="certificates.k8s.io/v1"))


@pytest.mark.parametrize(
    "attempt_of",
    [
        lambda name: create(node(f"{name}-again")),
        lambda name: create(pod("mirror", TEAM, name)),
        lambda name: token(NAMESPACE, f"on-{name}"),
        certificate_request,
    ],
    ids=["a Node", "a pod", "a token of cloudcore's namespace", "a certificate"],
)
def test_an_impersonated_node_creates_less_than_a_workers_kubelet(cluster, account, attempt_of):
    assert not refusal(attempt_of("worker"), as_node(cluster.api, "worker"))
    assert "impersonated-nodes" in refusal(attempt_of("till"), as_node(account, "till"))


def test_an_impersonated_node_gets_the_token_of_its_own_pod_only(account):
    assert not refusal(token(TEAM, "on-till"), as_node(account, "till"))
    assert refusal(token("kube-system", "on-worker"), as_node(account, "till"))


def test_an_exemption_in_a_binding_outlasts_an_install(installation, account):
    api, kind, name = (
        installation.cluster.api,
        "ValidatingAdmissionPolicyBinding",
        "cloudcore-apps.kubetether.io",
    )
    others = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [TEAM]}
    attempt = ATTEMPTS["cloudcore-apps"]["an annotation"]
    api.patch(kind, name, {"spec": {"matchResources": {"namespaceSelector": {"matchExpressions": [others]}}}})
    try:
        installation.cloudcore("install")
        assert "matchResources" in api.get(kind, name)["spec"]
        until(lambda: not refusal(attempt, account), "the exemption to apply")
    finally:
        api.patch(kind, name, {"spec": {"matchResources": None}})
        until(lambda: refusal(attempt, account), "the exemption to end")
