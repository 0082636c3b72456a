"""What the chart's account is refused with `watchNamespaces`, on a real API server."""

import pytest

from lab.chart_account import NAMESPACE, chart_account, may
from lab.client import Client
from lab.waiting import until
from support.account_attempts import (
    MORE_TOLERATIONS,
    as_node,
    child,
    create,
    delete,
    patch,
    refusal,
    targets,
    token,
)

WATCHED, OTHER = "watching-account", "watching-account-not"


def attempts(namespace):
    return {
        "get the Namespace": lambda client: client.get("Namespace", namespace),
        "get a Secret": lambda client: client.get("Secret", "login", namespace),
        "list Secrets": lambda client: client.list("Secret", namespace),
        "list ConfigMaps": lambda client: client.list("ConfigMap", namespace),
        "create a Deployment": create(child("Deployment", "new", namespace)),
        "change a Deployment": patch("Deployment", "kiosk", namespace, {"spec": {"replicas": 0}}),
        "create a Service": create(child("Service", "new", namespace)),
        "delete an Ingress": delete("Ingress", "kiosk", namespace),
        "change a pod": patch("Pod", "on-till", namespace, MORE_TOLERATIONS),
        "write a pod's status": patch("Pod", "on-till", namespace, {"status": {"message": "x"}}, "/status"),
        "request a pod's token": token(namespace, "on-till"),
    }


@pytest.fixture(scope="module")
def account(installation):
    cluster = installation.cluster
    with (
        targets(cluster.api, WATCHED, OTHER, NAMESPACE),
        chart_account(cluster, {"watchNamespaces": [WATCHED]}) as kubeconfig,
        Client(kubeconfig, kinds_from=cluster.api) as account,
    ):
        until(lambda: may(account, "list", "secrets", WATCHED), "the RoleBinding to apply")
        until(lambda: refusal(token(WATCHED), account), "the policies to apply")
        yield account


@pytest.mark.parametrize("name", attempts(WATCHED))
def test_it_is_allowed_only_in_a_watched_namespace(account, name):
    assert not refusal(attempts(WATCHED)[name], account)
    assert "cannot" in refusal(attempts(OTHER)[name], account)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda client: client.list("Secret"),
        lambda client: as_node(client, "till").request("GET", "/api"),
        patch("ClusterRole", "view", None, {}),
        patch("Node", "worker", None, {"spec": {"unschedulable": True}}),
        token(WATCHED),
        token(NAMESPACE, "on-till"),
        delete("Pod", "on-worker", WATCHED),
        delete("Pod", "on-till", OTHER),
        patch("Pod", "on-till", WATCHED, {"spec": {"containers": [{"name": "c", "image": "other"}]}}),
    ],
    ids=[
        "list all Secrets",
        "impersonate a node",
        "write a role",
        "cordon a worker",
        "a token without a pod",
        "a token of its own namespace",
        "delete a running pod",
        "delete a pod elsewhere",
        "change an image",
    ],
)
def test_it_is_refused(cluster, account, attempt):
    assert not refusal(attempt, cluster.api)
    assert refusal(attempt, account)


@pytest.mark.parametrize(
    "metadata", [{"labels": {"app": "bank"}}, {"annotations": {"a": "b"}}, {"finalizers": ["example.com/a"]}]
)
def test_a_pod_s_metadata_cannot_be_changed_through_its_status(cluster, account, metadata):
    attempt = patch("Pod", "on-worker", WATCHED, {"metadata": metadata}, "/status")
    assert not refusal(attempt, cluster.api)
    assert "only the tolerations" in refusal(attempt, account)


def test_it_may_escalate_no_role(account):
    assert not may(
        account, "escalate", "clusterroles.rbac.authorization.k8s.io", name="kubetether-impersonation"
    )


def test_a_binding_in_its_own_namespace_gives_no_token(cluster, account):
    binding = cluster.api.get("RoleBinding", "kubetether-watched", WATCHED)
    cluster.api.create(binding | {"metadata": {"name": "mistake", "namespace": NAMESPACE}})
    try:
        until(lambda: may(account, "create", "serviceaccounts/token", NAMESPACE), "the binding to apply")
        assert "cloudcore-pods" in refusal(token(NAMESPACE, "on-till"), account)
    finally:
        cluster.api.delete("RoleBinding", "mistake", NAMESPACE)
