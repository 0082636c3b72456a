"""How far the chart's account gets with the rights that it has for EdgeRollouts, on a real API server.

Each attempt must succeed for the administrator, so a refusal is never that of a faulty request.
"""

from contextlib import ExitStack, contextmanager

import pytest

from cloudcore.kube.node_metadata import EDGE_LABEL
from lab import manifests
from lab.chart_account import NAMESPACE, chart_account, may
from lab.client import Client
from lab.waiting import until
from support.account_attempts import body, changed, delete, patch, refusal

TEAM, KUBE = "rollout-rights", "kube-public"
ON_EDGES = {"nodeSelector": {EDGE_LABEL: ""}}
RUNNER = {"serviceAccountName": "runner"}
HOST_PATH = {"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}
EDGE_TERM = {"matchExpressions": [{"key": EDGE_LABEL, "operator": "Exists"}]}
OTHER_TERM = {"matchExpressions": [{"key": EDGE_LABEL, "operator": "DoesNotExist"}]}


def affinity(*terms):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}
    return {"affinity": {"nodeAffinity": required}}


def container(**fields):
    return {"containers": [{"name": "c", "image": "till:1"} | fields]}


def template(pod):
    return {"metadata": {"labels": {"app": "till"}}, "spec": container(image="till:2") | pod}


def daemon_set(pod, namespace=TEAM, strategy="OnDelete"):
    spec = {"selector": {"matchLabels": {"app": "till"}}, "updateStrategy": {"type": strategy}}
    return body("DaemonSet", "till", namespace, apiVersion="apps/v1", spec=spec | {"template": template(pod)})


def restore(pod, namespace=TEAM):
    """The patch of a rollback."""
    operations = [{"op": "replace", "path": "/spec/template", "value": template(container() | pod)}]

    def attempt(client):
        path = f"{client.path('DaemonSet', 'till', namespace)}?dryRun=All"
        return client.request("PATCH", path, operations, "application/json-patch+json")

    return attempt


@contextmanager
def existing(api, manifest):
    metadata = api.create(manifest)["metadata"]
    try:
        yield
    finally:
        path = api.path(manifest["kind"], metadata["name"], metadata["namespace"])
        api.request("DELETE", f"{path}?gracePeriodSeconds=0")


@pytest.fixture(scope="module")
def account(installation):
    """It deletes pods as itself, and someone has given it rights in namespaces that the chart refuses."""
    cluster, api = installation.cluster, installation.cluster.api
    api.create(manifests.namespace(TEAM))
    with (
        chart_account(cluster, {"watchNamespaces": [TEAM]}) as kubeconfig,
        Client(kubeconfig, kinds_from=api) as account,
        ExitStack() as stack,
    ):
        binding = api.get("RoleBinding", "kubetether-watched", TEAM)
        for place in (KUBE, NAMESPACE):
            stack.enter_context(
                existing(api, binding | {"metadata": {"name": "mistake", "namespace": place}})
            )
        places = (TEAM, KUBE, NAMESPACE)
        until(
            lambda: all(may(account, "patch", "daemonsets.apps", at) for at in places), "the rights to apply"
        )
        with existing(api, daemon_set({})):
            until(lambda: refusal(restore(RUNNER), account), "the policies to apply")
        yield account


@pytest.fixture
def outcome(cluster, account):
    def of(manifest, attempt):
        with existing(cluster.api, manifest):
            assert not refusal(attempt, cluster.api)
            why = refusal(attempt, account)
        assert "resulted in error" not in why
        return why

    return of


# The lab's API server admits no `privileged: true`, from anyone.
PRIVILEGED = container(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}})
RESTRICTED = {
    "securityContext": {"runAsNonRoot": True, "fsGroup": 1, "seccompProfile": {"type": "RuntimeDefault"}},
    "volumes": [{"name": "a", "configMap": {"name": "a"}}, {"name": "b", "secret": {"secretName": "b"}}],
    **container(securityContext={"capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}}),
}


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        (ON_EDGES, ON_EDGES),
        (ON_EDGES | RUNNER, ON_EDGES | RUNNER | PRIVILEGED),
        (affinity(EDGE_TERM) | RUNNER, affinity(EDGE_TERM) | RUNNER | HOST_PATH),
        (RUNNER, ON_EDGES | {"hostNetwork": True}),
        ({}, {"nodeSelector": {"ring": "canary"}}),
        ({}, RESTRICTED),
    ],
)
def test_it_restores_a_template(outcome, bad, good):
    assert not outcome(daemon_set(bad), restore(good))


BEYOND_THE_EDGES = {
    "a host path": HOST_PATH,
    "a claim": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "bank"}}]},
    "the host's processes": {"hostPID": True},
    "the host's network": {"hostNetwork": True},
    "a host port": container(ports=[{"containerPort": 80, "hostPort": 80}]),
    "a privileged init container": {"initContainers": [PRIVILEGED["containers"][0] | {"name": "i"}]},
    "a capability": PRIVILEGED,
    "no SELinux": {"securityContext": {"seLinuxOptions": {"type": "spc_t"}}},
    "no seccomp": {"securityContext": {"seccompProfile": {"type": "Unconfined"}}},
    "a named node": ON_EDGES | HOST_PATH | {"nodeName": "worker"},
    "a second term": affinity(EDGE_TERM, OTHER_TERM) | HOST_PATH,
}


@pytest.mark.parametrize("name", BEYOND_THE_EDGES)
def test_it_gets_no_access_to_a_worker(outcome, name):
    assert "with host access" in outcome(daemon_set(ON_EDGES), restore(BEYOND_THE_EDGES[name]))


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (ON_EDGES, ON_EDGES | RUNNER, "another ServiceAccount"),
        (ON_EDGES, ON_EDGES | {"serviceAccount": "runner"}, "another ServiceAccount"),
        (RUNNER, RUNNER, "only if both templates select"),
        (RUNNER, ON_EDGES | RUNNER, "only if both templates select"),
        (ON_EDGES | RUNNER, RUNNER, "only if both templates select"),
    ],
)
def test_it_gets_no_new_token(outcome, old, new, why):
    assert why in outcome(daemon_set(old), restore(new))


@pytest.mark.parametrize(
    "changes",
    [
        {"spec": {"updateStrategy": {"type": "RollingUpdate"}}},
        {"spec": {"minReadySeconds": 5}},
        {"metadata": {"labels": {"a": "b"}}},
        {"metadata": {"annotations": {"a": "b"}}},
        {"metadata": {"finalizers": ["example.com/a"]}},
    ],
)
def test_it_changes_only_the_template(outcome, changes):
    assert "only the template" in outcome(daemon_set(ON_EDGES), patch("DaemonSet", "till", TEAM, changes))


def test_it_changes_no_daemon_set_that_updates_itself(outcome):
    assert "OnDelete" in outcome(daemon_set(ON_EDGES, strategy="RollingUpdate"), restore(ON_EDGES))


def owned_pod(namespace=TEAM, **owner):
    owner = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "name": "till",
        "uid": "1",
        "controller": True,
    } | owner
    pod = body("Pod", "till", namespace, spec=container() | {"nodeName": "till"})
    return changed(pod, "metadata ownerReferences", [owner])


@pytest.mark.parametrize("namespace", [KUBE, NAMESPACE])
def test_it_leaves_the_system_namespaces_alone(outcome, namespace):
    assert "kube-* namespace" in outcome(daemon_set(ON_EDGES, namespace), restore(ON_EDGES, namespace))
    assert "kube-* namespace" in outcome(owned_pod(namespace), delete("Pod", "till", namespace))


def test_it_deletes_only_a_pod_that_will_be_replaced(outcome):
    attempt = delete("Pod", "till", TEAM)
    assert not outcome(owned_pod(), attempt)
    assert not outcome(changed(owned_pod(), "spec nodeName", None), attempt)
    for pod in (
        owned_pod(controller=False),
        owned_pod(apiVersion="v1", kind="Node"),
        changed(owned_pod(kind="ReplicaSet"), "spec nodeName", None),
    ):
        assert "cloudcore-pods" in outcome(pod, attempt)
