"""An account's rights follow its pods with `kubetether.io/api: local`. cloudcore has the chart's account."""

import asyncio
import math
import re
import time
from unittest.mock import Mock

import pytest

from cloudcore.checks.result import CheckName
from cloudcore.controllers.pods import account_rights
from cloudcore.controllers.pods.rbac_cache import RbacCache
from cloudcore.desired.state import DesiredState
from cloudcore.kube.api import connect
from cloudcore.kube.node_metadata import KUBELET_ANNOTATION
from cloudcore.kube.queue import WorkQueue
from cloudcore.startup import Startup
from lab import manifests
from lab.chart_account import ACCOUNT, chart_account
from lab.site import Installation, Site
from lab.waiting import eventually, until, until_equal
from proto.items import Key
from proto.sync.status_overlay import POD, PODS_COMPLETE
from proto.work.items import read_work
from proto.work.rights import API_ANNOTATION, RIGHTS_KIND, AccountRights, Attributes
from support.cluster_checks import check_in_process
from support.deletion_checks import flush
from support.local_reads import (
    LOCAL,
    account_subject,
    allow,
    binding,
    role,
    service_account,
    stored_kinds,
    stored_rights,
    stored_rows,
)
from support.sync_checks import restart_cloudcore, rule, wait_event

READER = role("reader", allow("get", "configmaps"))
READ_MENU = Attributes("get", "", "configmaps", namespace="default", name="menu")
VALUES = {"syncedKinds": [{"apiGroup": "", "resources": ["limitranges"]}]}


@pytest.fixture(scope="module")
def cluster_site(make_cluster, tmp_path_factory):
    with make_cluster() as cluster:
        installation = Installation(cluster)
        with (
            chart_account(cluster, VALUES) as kubeconfig,
            Site(installation, tmp_path_factory.mktemp("site"), kubeconfig=kubeconfig) as site,
        ):
            site.add_edge("till")
            declare_kubelet(site, "till")
            yield site


@pytest.fixture
def site(cluster_site):
    """The account `till` may get ConfigMaps, and has no pod yet."""
    site = cluster_site
    for manifest in (service_account("till"), READER, binding("reader", READER, account_subject("till"))):
        site.api.apply(manifest)
    yield site
    site.api.delete_all("Pod")
    until_equal(lambda: stored_rights(site.edges["till"]), {}, "the rights to leave with the last pod")


@pytest.fixture
def edge(site):
    return site.edges["till"]


def declare_kubelet(site, name):
    site.api.patch("Node", name, {"metadata": {"annotations": {KUBELET_ANNOTATION: "true"}}})


def add_pod(site, name, annotations=LOCAL, node="till", account="till"):
    spec = {
        "nodeName": node,
        "serviceAccountName": account,
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": "busybox"}],
    }
    metadata = {"name": name, "annotations": annotations}
    return site.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def wait_may_read(edge, expected):
    until_equal(
        lambda: stored_rights(edge)["default:till"].allows(READ_MENU), expected, "the account's right"
    )


def rbac_watches(site):
    page = site.api.request_text("GET", "/metrics")
    pattern = r'apiserver_longrunning_requests\{.*resource="(?:cluster)?role.*verb="WATCH".*\} (\d+)'
    return sum(map(int, re.findall(pattern, page)))


def test_rights_are_stored_before_the_first_pod_and_rbac_is_watched_only_until_the_last(site, edge):
    add_pod(site, "plain", {})
    add_pod(site, "in-the-cloud", node="worker")
    until(lambda: stored_rows(edge, POD)["plain"], "the plain pod")
    until_equal(lambda: rbac_watches(site), 4, "only the API server's own watches")
    assert stored_rights(edge) == {}

    for name in ("first", "second"):
        add_pod(site, name)
        until(lambda name=name: stored_rows(edge, POD)[name], "the pod")
        assert stored_rows(edge, RIGHTS_KIND)["default:till"][0] < stored_rows(edge, POD)[name][0]
    until_equal(lambda: rbac_watches(site), 8, "cloudcore's watches too")
    until(lambda: len(site.api.list("ObjectSync")) == 3, "the pods' receipts")
    assert site.api.list("ClusterObjectSync") == []

    site.api.delete("Pod", "first")
    until(lambda: "first" not in stored_rows(edge, POD), "the pod to leave")
    wait_may_read(edge, True)
    site.api.delete("Pod", "second")
    until_equal(lambda: (stored_rights(edge), rbac_watches(site)), ({}, 4), "the rights and watches to end")


def test_rights_follow_the_annotation_of_a_running_pod_and_a_wrong_value_is_reported(site, edge):
    pod = add_pod(site, "app", {})
    site.api.patch("Pod", "app", {"metadata": {"annotations": LOCAL}})
    wait_may_read(edge, True)
    site.api.patch("Pod", "app", {"metadata": {"annotations": {API_ANNOTATION: "Local"}}})
    assert 'can only be "local", not "Local"' in wait_event(site, pod, "AnnotationIgnored")
    until_equal(lambda: stored_rights(edge), {}, "the rights to leave")


@pytest.mark.parametrize(
    ("metadata", "warning"),
    [
        ({"annotations": {"kubetheter.io/api": "local"}}, f"did you mean {API_ANNOTATION}?"),
        ({"annotations": {"kubetether.io/apis": "local"}}, f"did you mean {API_ANNOTATION}?"),
        ({"labels": LOCAL}, "has no effect as a label"),
    ],
)
def test_a_mistyped_or_misplaced_annotation_is_reported(site, edge, metadata, warning):
    pod = add_pod(site, "app", {})
    site.api.patch("Pod", "app", {"metadata": metadata})
    assert warning in wait_event(site, pod, "AnnotationIgnored")


def test_unrelated_changes_and_a_restart_send_nothing(site, edge):
    add_pod(site, "app")
    wait_may_read(edge, True)
    before = stored_rows(edge, RIGHTS_KIND)
    other = role("other", allow("get", "secrets"))
    site.api.create(other)
    site.api.create(binding("other", other, account_subject("other")))
    site.api.apply(role("reader", allow("create", "events"), *READER["rules"], labels={"edited": "yes"}))
    # Once this account has its right, cloudcore has seen the changes above.
    site.api.create(service_account("other"))
    add_pod(site, "other", account="other")
    asked = Attributes("get", "", "secrets", namespace="default")
    until(lambda: stored_rights(edge)["default:other"].allows(asked), "the other account's right")
    restart_cloudcore(site)
    flush(site, edge)
    assert stored_rows(edge, RIGHTS_KIND)["default:till"] == before["default:till"]


def test_a_deleted_account_has_no_rights_and_a_new_one_has_those_of_its_name(site, edge):
    add_pod(site, "app")
    wait_may_read(edge, True)
    site.api.delete("ServiceAccount", "till")
    wait_may_read(edge, False)
    assert stored_rights(edge)["default:till"].uid == ""
    made = site.api.create(service_account("till"))
    wait_may_read(edge, True)
    assert stored_rights(edge)["default:till"].uid == made["metadata"]["uid"]


def test_while_rbac_is_forbidden_a_device_keeps_its_rights_and_no_pod_is_held_back(site, edge):
    def findings():
        return [finding.message for finding in check_in_process(site.cluster, CheckName.RIGHTS).findings]

    pod = add_pod(site, "app")
    wait_may_read(edge, True)
    assert findings() == []
    rules = site.api.get("ClusterRole", ACCOUNT)["rules"]
    fewer = [one | {"resources": ["roles"]} if "rolebindings" in one["resources"] else one for one in rules]
    site.api.patch("ClusterRole", ACCOUNT, {"rules": fewer})
    try:
        (finding,) = until(findings, "cloudcore check to notice")
        assert "list+watch rolebindings" in finding and "default/app" in finding
        restart_cloudcore(site)
        site.api.delete("RoleBinding", "reader")
        assert "forbidden to read rolebindings" in wait_event(site, pod, "RightsUnknown")

        fresh = site.add_edge("fresh")
        add_pod(site, "new", node="fresh")
        declare_kubelet(site, "fresh")
        until(lambda: stored_rows(fresh, PODS_COMPLETE.kind), "a new node's pods to be complete")
        assert (set(stored_rows(fresh, POD)), stored_rights(fresh)) == ({"new"}, {})
        flush(site, edge)
        wait_may_read(edge, True)
    finally:
        site.api.patch("ClusterRole", ACCOUNT, {"rules": rules})
    for device in (edge, fresh):
        wait_may_read(device, False)


def test_a_role_that_is_too_large_is_left_out_and_reported(site, edge):
    large = role("large", allow("get", "secrets", resourceNames=[f"secret-{n}" for n in range(20_000)]))
    site.api.create(large)
    site.api.create(binding("large", large, account_subject("till")))
    assert "256 KiB" in wait_event(site, add_pod(site, "app"), "RightsTooLarge")
    wait_may_read(edge, True)
    assert stored_rights(edge)["default:till"].is_partial
    site.api.delete("RoleBinding", "large")
    until(lambda: not stored_rights(edge)["default:till"].is_partial, "the rights to be complete")


async def test_a_pod_waits_for_the_first_lists_only_for_a_while(cluster_site, monkeypatch):
    monkeypatch.setattr(account_rights, "_FIRST_LISTS_SECONDS", 0.01)
    monkeypatch.setattr(RbacCache, "run", lambda _: asyncio.Event().wait())
    desired, events = DesiredState(), Mock()
    pod = {"metadata": {"namespace": "default", "uid": "uid", "annotations": LOCAL}, "spec": {}}
    async with connect(cluster_site.cluster.kubeconfig) as api, asyncio.TaskGroup() as tasks:
        controller = account_rights.AccountRightsController(api, desired, events)
        assert controller.require(Key(POD, "default", "app"), pod, "till") == desired.unconfirmed != set()
        running = tasks.create_task(controller.run())
        await eventually(lambda: not desired.unconfirmed, "the pod to be free to go")
        running.cancel()
    assert (events.record.call_args.args[1], desired.items) == ("RightsUnknown", {})


async def test_a_replica_that_takes_over_a_shard_first_learns_of_a_revoked_right(site, monkeypatch):
    monkeypatch.setattr(WorkQueue, "run", lambda _: asyncio.Event().wait())  # as when it is behind
    desired, spec = DesiredState(), {"serviceAccountName": "till"}
    pod = {"metadata": {"namespace": "default", "uid": "uid", "annotations": LOCAL}, "spec": spec}
    async with connect(site.cluster.kubeconfig) as api, asyncio.TaskGroup() as tasks:
        controller = account_rights.AccountRightsController(api, desired, Mock())
        (key,) = controller.require(Key(POD, "default", "app"), pod, "till")
        running = tasks.create_task(controller.run())
        await eventually(controller.informers, "RBAC to be watched")
        fresh = Mock(listed_at=math.inf)
        replica = Mock(
            account_rights=controller, nodes=Mock(informer=fresh), pause_watcher=Mock(informer=fresh)
        )
        replica.sources.informers = replica.staging.informers = list
        startup = Mock(_replica=replica, _caches=list, _sync_informers=list)

        async def may_read_after_a_handover():
            await Startup._relist_for_new_shards(startup, released_at := time.monotonic())
            assert all(informer.listed_at > released_at for informer in controller.informers())
            return read_work(desired.items[key].body, AccountRights).allows(READ_MENU)

        assert await may_read_after_a_handover()
        site.api.delete("RoleBinding", "reader")
        assert not await may_read_after_a_handover()
        running.cancel()


def test_rights_are_kept_with_a_pod_of_an_unwatched_namespace(site, edge):
    add_pod(site, "app")
    wait_may_read(edge, True)
    site.api.create(manifests.namespace("elsewhere"))
    restart_cloudcore(site, "--watch-namespace=elsewhere")
    try:
        flush(site, edge)
        wait_may_read(edge, True)
    finally:
        restart_cloudcore(site)


@pytest.mark.parametrize("names", [[], ["limits"]], ids=["with no object", "with an object"])
def test_a_kind_is_held_from_when_a_policy_selects_it_until_none_does(site, edge, names):
    add_pod(site, "app")
    wait_may_read(edge, True)
    for name in names:
        site.api.create({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": name}})
    policy = manifests.sync_policy(
        "limits", rule("LimitRange", names=["limits"]), node_labels={"limits": "yes"}
    )
    site.api.apply(policy)
    for label, expected in (("yes", (True, names)), (None, (False, []))):
        site.api.patch("Node", "till", {"metadata": {"labels": {"limits": label}}})
        until_equal(
            lambda: ("v1/LimitRange" in stored_kinds(edge), list(stored_rows(edge, "v1/LimitRange"))),
            expected,
            "whether the kind is held, and its objects",
        )
    site.api.delete_all("LimitRange")
