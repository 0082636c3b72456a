"""`cloudcore run --watch-namespace`, under an account that has full rights in the watched namespaces only."""

import json
from types import SimpleNamespace

import pytest

from lab import manifests
from lab.manifests import condition, config_map, ended_status, sync_policy
from lab.waiting import until, until_equal

USER = "namespaced-cloudcore"
REASON = "NamespaceNotWatched"
OURS = ["kubetether.io", "reliablesyncs.kubeedge.io", "operations.kubeedge.io"]
CLUSTER_SCOPED = [
    "clustersyncpolicies",
    "clusterobjectsyncs",
    "imageprepulljobs",
    "pipelines",
    "tasks",
    "edgemachines",
]

pytestmark = pytest.mark.staged


def rule(groups, resources, verbs=("*",)):
    return {"apiGroups": groups, "resources": resources, "verbs": list(verbs)}


REQUIRED = [
    rule(OURS, [f"{plural}{part}" for plural in CLUSTER_SCOPED for part in ("", "/status")]),
    rule([""], ["nodes", "nodes/status", "namespaces", "persistentvolumes"]),
    rule(["apiextensions.k8s.io", "authentication.k8s.io", "authorization.k8s.io"], ["*"]),
]
FOR_MESSAGES = [
    rule([*OURS, ""], ["syncpolicies", "objectsyncs", "edgeapps", "edgerollouts", "pods"], ["list", "watch"]),
    rule(
        OURS,
        ["syncpolicies/status", "objectsyncs/status", "edgeapps/status", "edgerollouts/status"],
        ["patch"],
    ),
    rule([""], ["events"], ["create", "patch"]),
]


def binding(role_kind, role):
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": USER},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": role_kind, "name": role},
        "subjects": [{"kind": "User", "name": USER}],
    }


def pod(name, node):
    spec = {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


@pytest.fixture(scope="module")
def shop(module_site):
    """The node `till` got a ConfigMap from each of two namespaces. Then cloudcore stopped watching `outside`."""
    site, cluster = module_site, module_site.cluster
    inside, outside = site.api, cluster.api.within(f"{site.namespace}-outside")
    missing = f"{site.namespace}-missing"
    cluster.api.create(manifests.namespace(outside.namespace))
    till = site.add_edge("till")
    for api in (inside, outside):
        api.create(config_map("prices", {}))
        api.create(sync_policy("all"))
    for api in (inside, outside):
        until(lambda api=api: is_synced(api), "the policy to be synced")

    cluster.grant(USER, REQUIRED + FOR_MESSAGES)
    for name in (site.namespace, "kubetether", "kube-node-lease"):
        cluster.api.within(name).apply(binding("ClusterRole", "cluster-admin"))
    cluster.api.within("kube-system").apply(binding("Role", "extension-apiserver-authentication-reader"))
    command = site.cloud.command

    def restart(*watched, limited=True, wait=True):
        site.cloud.stop()
        flags = [f"--kubeconfig={cluster.kubeconfig_for(USER)}"] if limited else []
        site.cloud.command = [*command, *flags, *(f"--watch-namespace={name}" for name in watched)]
        site.cloud.start(wait=wait)

    restart(site.namespace)
    yield SimpleNamespace(
        site=site, till=till, inside=inside, outside=outside, missing=missing, restart=restart
    )
    for kind in ("ConfigMap", "Pod"):
        outside.delete_all(kind, outside.namespace)


def is_synced(api, name="all", kind="SyncPolicy"):
    return condition(api.get(kind, name), "Synced").get("status") == "True"


def stalled(api, kind, name):
    """The message of the object's Stalled condition, once that has our reason."""
    until_equal(lambda: condition(api.get(kind, name), "Stalled").get("reason"), REASON, f"{kind} {name}")
    assert condition(api.get(kind, name), "Ready")["status"] == "False"
    return condition(api.get(kind, name), "Stalled")["message"]


def warned(api):
    events = (one for one in api.list("Event", api.namespace) if one["reason"] == REASON)
    return {one["involvedObject"]["name"] for one in events if one["type"] == "Warning"}


def stored(shop, api):
    return shop.till.api.names("ConfigMap", api.namespace)


def test_only_a_watched_namespace_syncs_and_the_other_is_retained(shop):
    shop.outside.create(config_map("new", {}))
    shop.inside.create(config_map("new", {}))
    until_equal(lambda: stored(shop, shop.inside), {"prices", "new"}, "the watched namespace")
    assert stored(shop, shop.outside) == {"prices"}


def test_a_policy_outside_says_why_it_is_not_served(shop):
    message = stalled(shop.outside, "SyncPolicy", "all")
    assert shop.outside.namespace in message and "--watch-namespace" in message
    status = shop.outside.get("SyncPolicy", "all")["status"]
    assert not is_synced(shop.outside) and "nodesInSync" not in status and status["appliedResources"]


def test_an_app_outside_says_why_it_is_not_served(shop):
    shop.outside.create(manifests.edge_app("menu", "menu:1"))
    assert "--watch-namespace" in stalled(shop.outside, "EdgeApp", "menu")
    assert not shop.outside.names("Deployment", shop.outside.namespace)


def test_a_rollout_outside_says_why_it_is_not_served(shop):
    shop.outside.create(
        manifests.edge_rollout("menu", {"apiVersion": "v1", "kind": "ConfigMap", "names": ["menu"]})
    )
    assert "--watch-namespace" in stalled(shop.outside, "EdgeRollout", "menu")
    before = {"stableRevision": 3, "nodes": 5, "healthy": 5}
    shop.outside.patch("EdgeRollout", "menu", {"status": before}, subresource="status")
    until_equal(
        lambda: shop.outside.get("EdgeRollout", "menu")["status"].keys() & before.keys(),
        {"stableRevision"},
        "the counts to go",
    )


def test_a_pin_and_an_edge_pod_outside_get_a_warning(shop):
    shop.outside.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "worker"}})
    shop.outside.create(pod("on-worker", "worker"))
    shop.outside.create(pod("on-till", "till"))
    pin = shop.outside.create(manifests.pin("till", shop.outside.create(config_map("pinned", {}))))
    until_equal(lambda: warned(shop.outside), {"on-till", pin["metadata"]["name"]}, "the Events")
    assert stalled(shop.outside, "ObjectSync", pin["metadata"]["name"])


def test_a_cluster_policy_names_its_unwatched_namespace_and_syncs_the_other(shop):
    shop.inside.create(manifests.secret("key", {}))
    entry = {
        "apiVersion": "v1",
        "kind": "Secret",
        "namespaces": [shop.inside.namespace, shop.outside.namespace],
    }
    shop.inside.create(sync_policy("both", entry, kind="ClusterSyncPolicy"))
    assert shop.outside.namespace in stalled(shop.inside, "ClusterSyncPolicy", "both")
    until(lambda: shop.till.api.get("Secret", "key"), "the watched namespace's Secret")


def test_a_pull_secret_outside_is_not_read(shop):
    secret = f"{shop.outside.namespace}/login"
    shop.inside.create(manifests.prepull_job("pull", ["app:1"], nodeNames=["till"], imageSecrets=secret))
    status = until(lambda: ended_status(shop.inside.get("ImagePrePullJob", "pull")), "the job to end")
    assert f"does not watch the namespace {shop.outside.namespace}" in json.dumps(status)


@pytest.mark.parametrize(
    "command", [("why", "configmap/prices", "--node=till"), ("wait", "syncpolicy/all"), ("logs", "app")]
)
def test_a_command_says_that_the_namespace_is_not_watched(shop, command):
    stalled(shop.outside, "SyncPolicy", "all")
    shown = shop.site.cloudcore(*command, f"--namespace={shop.outside.namespace}", check=False)
    assert shown.returncode not in (0, 4)
    assert f"does not watch the namespace {shop.outside.namespace}" in shown.stdout + shown.stderr


def test_why_gives_the_cause_once_and_only_policies_that_could_assign_the_object(shop):
    stalled(shop.outside, "SyncPolicy", "all")

    def why(target):
        flags = ("--node=till", f"--namespace={shop.outside.namespace}")
        return shop.site.cloudcore("why", target, *flags, check=False).stdout

    selected, other_kind = why("configmap/prices"), why("service/web")
    policy = f"SyncPolicy {shop.outside.namespace}/all"
    assert (selected.count("does not watch"), selected.count(policy)) == (1, 1)
    assert (other_kind.count("does not watch"), other_kind.count(policy)) == (1, 0)


def test_pin_warns_only_outside_the_watched_namespaces(shop):
    for api in (shop.inside, shop.outside):
        done = shop.site.cloudcore("pin", "configmap/prices", "--node=till", f"--namespace={api.namespace}")
        api.delete("ObjectSync", done.stdout.rpartition("/")[2].rstrip(")\n"))
        assert ("does not watch the namespace" in done.stderr) == (api is shop.outside)


def test_a_wait_for_a_cluster_policy_counts_only_the_watched_namespaces(shop):
    entry = {"apiVersion": "v1", "kind": "ConfigMap", "names": ["prices"]}
    shop.inside.create(sync_policy("prices", entry, kind="ClusterSyncPolicy"))
    assert (
        "1 object selected" in shop.site.cloudcore("wait", "clustersyncpolicy/prices", "--timeout=60s").stdout
    )


def test_the_account_was_refused_nothing(shop):
    assert shop.site.cloud.metric("kubetether_api_errors_total", status="403") == 0


def test_without_rights_outside_cloudcore_works_and_is_refused_nothing(shop):
    shop.site.cluster.grant(USER, REQUIRED)
    shop.restart(shop.inside.namespace)
    shop.inside.create(config_map("later", {}))
    until(lambda: "later" in stored(shop, shop.inside), "a new ConfigMap")
    assert shop.site.cloud.metric("kubetether_api_errors_total", status="403") == 0


@pytest.mark.after("test_without_rights_outside_cloudcore_works_and_is_refused_nothing")
def test_a_forbidden_namespace_is_named_and_deletes_nothing(shop):
    before = stored(shop, shop.inside), stored(shop, shop.outside)
    shop.restart(shop.inside.namespace, shop.outside.namespace, wait=False)
    cause = f'in the namespace "{shop.outside.namespace}"'
    shop.site.cloud.wait_for_log(cause)
    shop.site.cloud.wait_not_ready(cause)
    assert (stored(shop, shop.inside), stored(shop, shop.outside)) == before


def test_the_status_recovers_once_the_namespace_is_watched(shop):
    stalled(shop.outside, "SyncPolicy", "all")
    shop.restart(shop.inside.namespace, shop.outside.namespace, shop.missing, limited=False)
    until(lambda: is_synced(shop.outside), "the policy to be synced")
    assert stored(shop, shop.outside) == shop.outside.names("ConfigMap", shop.outside.namespace)
    for kind in ("EdgeApp", "EdgeRollout", "ObjectSync"):
        until(
            lambda kind=kind: REASON not in json.dumps(shop.outside.list(kind, shop.outside.namespace)), kind
        )


@pytest.mark.after("test_the_status_recovers_once_the_namespace_is_watched")
def test_a_watched_namespace_that_does_not_exist_is_named(shop):
    shop.site.cloud.wait_for_log(f"not a namespace yet: {shop.missing}")
