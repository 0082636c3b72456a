"""Only cloudcore, and those who are allowed to, can write the annotations that make a Node an edge node."""

from contextlib import ExitStack

import pytest

from cloudcore.kube import node_metadata
from lab.client import ApiError, Client
from lab.servers.cluster import kubectl
from lab.waiting import until
from support.edge_nodes import grant_in, wait_allowed

POLICY = "node-annotations.kubetether.io"
KEY = "kubetether.io/key-fingerprint"
GUARDED = [value for name, value in vars(node_metadata).items() if name.endswith("_ANNOTATION")]
WRITES_NODES = {"apiGroups": [""], "resources": ["nodes", "nodes/status"], "verbs": ["*"]}


def node(name, annotations=None):
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "annotations": annotations}}


def is_refused(client, method, path, body):
    """Whether the policy refuses a dry run. Any other refusal raises."""
    content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
    try:
        client.request(method, f"/api/v1/nodes{path}?dryRun=All", body, content_type)
    except ApiError as error:
        if error.status != 403 or POLICY not in error.message:
            raise
        return True
    return False


def may_annotate(client, path, annotations):
    return not is_refused(client, "PATCH", path, {"metadata": {"annotations": annotations}})


def may_create(client, name):
    return not is_refused(client, "POST", "", node(name, dict.fromkeys(GUARDED, "restored")))


@pytest.fixture(scope="module")
def log_in(installation, cluster):
    """In a cluster with the Node `worker`, and the Node `till` that has every guarded annotation."""

    def as_user(user, *rules, groups=()):
        if rules:
            cluster.grant(user, rules)
            wait_allowed(cluster, user, "patch", "nodes")
        return stack.enter_context(Client(cluster.kubeconfig_for(user, groups=groups)))

    cluster.api.delete_all("Node")
    cluster.api.create(node("worker"))
    cluster.api.create(node("till", dict.fromkeys(GUARDED, "old")))
    with ExitStack() as stack:
        agent = as_user("node-agent", WRITES_NODES)
        until(lambda: not may_create(agent, "new"), "the policy to be in force")
        yield as_user
    cluster.api.delete_all("Node")


@pytest.mark.parametrize("subresource", ["", "/status"])
def test_an_agent_that_may_write_every_node_cannot_set_change_or_remove_one(log_in, subresource):
    agent = log_in("node-agent")
    for key in GUARDED:
        for name, value in [("worker", "new"), ("worker", ""), ("till", "new"), ("till", None)]:
            assert not may_annotate(agent, f"/{name}{subresource}", {key: value}), (key, name, value)
    assert not may_annotate(agent, f"/till{subresource}", None)


def test_a_kubelet_cannot_make_its_node_an_edge_node(log_in):
    kubelet = log_in("system:node:worker", groups=["system:nodes"])
    for path in ("/worker", "/worker/status"):
        assert may_annotate(kubelet, path, {"example.com/mine": "1"})
        assert not may_annotate(kubelet, path, {KEY: "0" * 64})
    assert not may_create(log_in("system:node:new", groups=["system:nodes"]), "new")


def test_an_impersonated_edge_node_cannot_lift_its_restrictions(log_in, cluster):
    as_node = ["--as=system:node:till", "--as-group=system:nodes", "--dry-run=server"]
    done = kubectl(
        cluster.kubeconfig, "annotate", "node/till", "kubetether.io/dedicated-", *as_node, check=False
    )
    assert POLICY in done.stderr and "kubetether.io/dedicated" in done.stderr and "enroll" in done.stderr


def test_the_clusters_controllers_still_update_an_edge_node(log_in, cluster):
    controller = log_in("system:serviceaccount:kube-system:node-controller")
    tainted = cluster.api.get("Node", "till")
    tainted["spec"]["taints"] = [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]
    tainted["status"]["conditions"] = [{"type": "Ready", "status": "Unknown"}]
    assert not is_refused(controller, "PUT", "/till", tainted)
    assert not is_refused(controller, "PUT", "/till/status", tainted)
    collector = log_in("system:serviceaccount:kube-system:generic-garbage-collector")
    assert not is_refused(collector, "PATCH", "/till", {"metadata": {"finalizers": None}})


def test_other_annotations_are_free(log_in):
    assert may_annotate(log_in("node-agent"), "/till", {"kubetether.io/budget": "200MB/month"})


def test_a_cluster_admin_can_restore_an_edge_node(log_in, cluster):
    cluster.kubectl(
        "create", "clusterrolebinding", "restorer", "--clusterrole=cluster-admin", "--user=restorer"
    )
    try:
        wait_allowed(cluster, "restorer", "create", "nodes")
        assert may_create(log_in("restorer"), "restored")
    finally:
        cluster.api.delete("ClusterRoleBinding", "restorer")


def test_the_verb_enroll_allows_it_for_the_nodes_that_it_names(log_in):
    enroll = {"apiGroups": ["kubetether.io"], "resources": ["nodes"], "verbs": ["enroll"]}
    operator = log_in("enroller", WRITES_NODES, enroll | {"resourceNames": ["till", "restored"]})
    assert may_annotate(operator, "/till", {"kubetether.io/dedicated": None})
    assert may_create(operator, "restored")
    assert not may_annotate(operator, "/worker", {KEY: "0" * 64})


def test_an_account_that_reads_the_ca_is_allowed_and_one_that_reads_a_namesake_is_not(
    log_in, cluster, namespace
):
    account = log_in("own-account", WRITES_NODES)
    reads_ca = {"resources": ["secrets"], "resourceNames": ["kubetether-ca"], "verbs": ["get"]}
    grant_in(cluster, namespace, "own-account", reads_ca)
    assert not may_create(account, "new")
    grant_in(cluster, "kubetether", "own-account", reads_ca)
    assert may_create(account, "new")


def test_a_node_is_refused_even_if_it_can_read_the_ca(log_in):
    reads_secrets = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}
    assert not may_create(
        log_in("system:node:reader", WRITES_NODES, reads_secrets, groups=["system:nodes"]), "reader"
    )
