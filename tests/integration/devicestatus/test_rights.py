"""Who may hand a status to a node, and the right that cloudcore needs to write it."""

from contextlib import closing

from lab.chart_account import chart_account, may
from lab.client import ApiError, Client
from lab.manifests import chiller, chiller_rule, limited_rules, sync_policy
from lab.waiting import until
from support.api_relay import ApiRelay
from support.device_status import quick_rule, wait_acceptance, wait_owns, wait_reading, write
from support.sync_checks import wait_event, wait_status

POLICIES = {
    "apiGroups": ["kubetether.io"],
    "resources": ["syncpolicies", "clustersyncpolicies"],
    "verbs": ["*"],
}
READ = {"apiGroups": ["lab.example"], "resources": ["chillers"], "verbs": ["get", "list", "watch"]}
WRITE_STATUS = {"apiGroups": ["lab.example"], "resources": ["chillers/status"], "verbs": ["patch"]}
STATUS_WRITE = r"^PATCH \S*/chillers/a/status"


def denial(author, *entries, kind="SyncPolicy"):
    try:
        author.request("POST", f"{author.path(kind)}?dryRun=All", sync_policy("twins", *entries, kind=kind))
    except ApiError as error:
        return error.message if "status-writers" in error.message else f"another error: {error}"
    return ""


def test_an_author_can_hand_over_only_a_status_that_they_may_write(installation, cluster, namespace):
    cluster.grant(namespace, [POLICIES, READ])
    with closing(Client(cluster.kubeconfig_for(namespace), kinds_from=cluster.api)) as client:
        author, admin = client.within(namespace), cluster.api.within(namespace)
        until(lambda: "`patch` on chillers/status" in denial(author, chiller_rule()), "the denial")
        assert denial(author, chiller_rule(deviceStatus=False)) == ""

        head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "status"}}
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "status"}
        admin.create(head | {"kind": "Role", "rules": [WRITE_STATUS]})
        admin.create(
            head | {"kind": "RoleBinding", "roleRef": role, "subjects": [{"kind": "User", "name": namespace}]}
        )
        until(lambda: denial(author, chiller_rule()) == "", "the grant to take effect")
        assert denial(author, *[chiller_rule(kind="chillers")] * 10) == ""
        assert "in all namespaces" in denial(author, chiller_rule(), kind="ClusterSyncPolicy")
        assert "batteries/status" in denial(author, *[chiller_rule()] * 9, chiller_rule(kind="Battery"))
        assert "over 10 entries" in denial(author, *[chiller_rule()] * 11)
        assert denial(admin, *[chiller_rule()] * 100) == ""


def test_a_missing_right_is_shown_and_the_status_is_written_once_it_is_granted(cluster, make_site):
    cluster.grant("status-limited", [*limited_rules(), READ])
    with make_site(kubeconfig=cluster.kubeconfig_for("status-limited")) as site:
        edge = site.add_edge("till")
        obj = site.api.create(chiller("a", "till"))
        site.api.create(sync_policy("chillers", quick_rule()))
        remedy = 'grant it patch on the resource "chillers/status" in the API group "lab.example"'
        assert remedy in wait_status(site, "chillers", reason="Forbidden", status="False")["message"]
        wait_owns(edge, "a")
        write(edge.api, "a", celsius=1)
        assert remedy in wait_event(site, obj, "StatusRefused")

        cluster.grant("status-limited", [*limited_rules(), READ, WRITE_STATUS])
        wait_reading(site.api, "a", celsius=1)
        wait_status(site, "chillers", status="True")
        wait_acceptance(site, "chillers", "True")


def test_a_right_that_is_granted_just_after_a_refused_write_gets_the_status_written(
    cluster, make_site, tmp_path
):
    """The write lacks the right, and the access review that follows it finds the right."""
    with ApiRelay(cluster) as relay, make_site(kubeconfig=relay.kubeconfig(tmp_path)) as site:
        edge = site.add_edge("till")
        site.api.create(chiller("a", "till"))
        site.api.create(sync_policy("chillers", quick_rule()))
        wait_owns(edge, "a")
        with relay.forbidding(STATUS_WRITE):
            write(edge.api, "a", celsius=1)
            until(lambda: relay.has_seen(STATUS_WRITE), "the write to be refused")
        wait_reading(site.api, "a", celsius=1)


def test_the_chart_grants_the_right_in_the_watched_namespaces(cluster, namespace, make_site):
    kinds = [{"apiGroup": "lab.example", "resources": ["chillers"], "deviceStatus": True}]
    with (
        chart_account(cluster, {"syncedKinds": kinds, "watchNamespaces": [namespace]}) as kubeconfig,
        make_site(kubeconfig=kubeconfig, cloudcore_flags=[f"--watch-namespace={namespace}"]) as site,
        Client(kubeconfig) as account,
    ):
        edge = site.add_edge("till")
        site.api.create(chiller("a", "till"))
        site.api.create(sync_policy("chillers", quick_rule(), kind="ClusterSyncPolicy"))
        wait_status(site, "chillers", "ClusterSyncPolicy", status="True")
        write(edge.api, "a", celsius=1)
        wait_reading(site.api, "a", celsius=1)
        assert not may(account, "patch", "chillers.lab.example/status", "default")
        assert not may(account, "patch", "chillers.lab.example", namespace)
