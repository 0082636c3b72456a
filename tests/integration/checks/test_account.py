"""`cloudcore check` and the account that the Helm chart really gives cloudcore."""

from contextlib import contextmanager

import pytest

from cloudcore.checks.result import CheckName
from lab import manifests
from lab.chart_account import ACCOUNT, NAMESPACE, chart_account
from lab.helm import Helm
from lab.waiting import until, until_equal
from support.cluster_checks import DEDICATED, Report, check_in_process, edge_node

ACCOUNT_CHECKS = {CheckName.RIGHTS, CheckName.IMPERSONATION}
KUBELET = edge_node("till", annotations=["kubelet"], taints=[DEDICATED])


@pytest.fixture
def admin(installation, cluster, namespace):
    def sweep():
        for kind in ("Node", "SyncPolicy", "ClusterSyncPolicy", "EdgeApp", "EdgeRollout"):
            cluster.api.delete_all(kind)

    sweep()
    yield cluster.api.within(namespace)
    sweep()


@pytest.fixture
def release(cluster, admin, tmp_path):
    """The chart's account and its Deployment, which no controller starts."""

    @contextmanager
    def release(**values):
        rendered = Helm(tmp_path, NAMESPACE).template(values | {"advertise": {"brokers": ["mqtts://b:8883"]}})
        with chart_account(cluster, values):
            admin.create(
                next(m for m in rendered if (m["kind"], m["metadata"]["name"]) == ("Deployment", ACCOUNT))
            )
            try:
                yield
            finally:
                admin.delete("Deployment", ACCOUNT, NAMESPACE)

    return release


@pytest.fixture
def expect(cluster):
    """Waits for one finding for each text, and no other, since RBAC takes effect with a delay."""

    def expect(*texts):
        def findings():
            results = [check_in_process(cluster, name) for name in sorted(ACCOUNT_CHECKS, reverse=True)]
            assert not [result for result in results if result.skipped or result.refusal]
            messages = [finding.message for result in results for finding in result.findings]
            return [next((text for text in texts if text in message), message) for message in messages]

        until_equal(findings, list(texts), "the findings")

    return expect


def revoke(admin, role, verb, resource):
    rules = admin.get("ClusterRole", role)["rules"]
    (rule,) = (rule for rule in rules if resource in rule["resources"] and verb in rule["verbs"])
    rules.append(
        rule | {"resources": [resource], "verbs": [other for other in rule["verbs"] if other != verb]}
    )
    rule["resources"].remove(resource)
    admin.patch(
        "ClusterRole", role, {"rules": [rule for rule in rules if rule["resources"] and rule["verbs"]]}
    )


def test_the_default_account_passes_until_a_right_is_removed(admin, release, expect):
    with release():
        expect()
        revoke(admin, ACCOUNT, "patch", "nodes/status")
        revoke(admin, ACCOUNT, "watch", "endpointslices")
        revoke(admin, ACCOUNT, "delete", "ingresses")
        revoke(admin, ACCOUNT, "list", "controllerrevisions")
        revoke(admin, ACCOUNT, "escalate", "clusterroles")
        expect(
            "always needs: patch nodes/status.",
            "kubelets need: watch endpointslices.discovery.k8s.io.",
            "EdgeApps need: delete ingresses.networking.k8s.io.",
            "rollouts of DaemonSets need: list controllerrevisions.apps.",
            "escalate clusterroles.rbac.authorization.k8s.io named kubetether-impersonation.",
        )


def test_the_replicas_leases_and_the_address_are_needed(admin, release, expect):
    removed = {"cloudcore-seat-0", "cloudcore-shard-31"}
    with release():
        rules = admin.get("Role", ACCOUNT, NAMESPACE)["rules"]
        for rule in rules:
            if rule["resources"] == ["configmaps"]:
                rule["verbs"].remove("create")
            if "resourceNames" in rule:
                rule["resourceNames"] = sorted(set(rule["resourceNames"]) - removed)
        admin.patch("Role", ACCOUNT, {"rules": rules}, NAMESPACE)
        lacking = [f"get+update leases.coordination.k8s.io named {name}" for name in sorted(removed)]
        lacking.append("create configmaps named kubetether-address")
        expect(f"always needs: {', '.join(f'{right} in {NAMESPACE}' for right in lacking)}.")


def test_with_watched_namespaces_it_needs_rights_only_there(admin, namespace, release, expect):
    admin.create(KUBELET)
    admin.create(manifests.sync_policy("served"))
    unserved = manifests.sync_policy("unserved", {"apiVersion": "batch/v1", "kind": "Job", "selector": {}})
    admin.within("default").create(unserved)
    with release(watchNamespaces=[namespace]):
        expect()
        revoke(admin, "kubetether-watched", "create", "serviceaccounts/token")
        expect(f"kubelets need: create serviceaccounts/token in {namespace}.")


def test_a_feature_that_is_turned_off_is_a_finding_only_once_it_is_used(admin, release, expect):
    with release(pods={"enabled": False}, apps={"enabled": False}):
        expect()
        admin.create(manifests.edge_app("web", "registry.invalid/web:1"))
        admin.create(KUBELET)
        expect("kubelets need", "EdgeApps need", "(till)", "groups named system:nodes")


def test_a_rollout_needs_the_rights_for_its_kinds(admin, namespace, release, expect):
    with release(rollouts={"daemonSets": False}):
        admin.create(manifests.edge_rollout("prices", {"apiVersion": "v1", "kind": "ConfigMap"}))
        expect()
        admin.create(manifests.edge_rollout("tills", {"apiVersion": "apps/v1", "kind": "ds"}))
        admin.create(manifests.edge_rollout("limits", {"apiVersion": "v1", "kind": "LimitRange"}))
        expect(
            f"DaemonSets need (EdgeRollout {namespace}/tills): get+list+watch+patch daemonsets.apps, list",
            f"EdgeRollout {namespace}/limits: get+list+watch limitranges.",
        )


def test_a_signer_needs_the_rights_that_the_chart_grants_with_it(admin, release, expect):
    with release(kubectl={"signer": "example.com/serving", "selfApprove": True}):
        expect()
        revoke(admin, ACCOUNT, "approve", "signers")
        expect("--kubelet-signer needs: approve signers.certificates.k8s.io named example.com/serving.")
    with release(
        cloudcore={"extraEnv": [{"name": "CLOUDCORE_KUBELET_SIGNER", "value": "example.com/serving"}]}
    ):
        expect(
            "--kubelet-signer needs: create certificatesigningrequests.certificates.k8s.io, list+watch+delete"
        )


def test_a_kind_that_a_policy_names_must_be_granted(admin, namespace, release, expect):
    kinds = [("batch/v1", "cronjobs"), ("v1", "ConfigMap"), ("example.com/v1", "Typo")]
    entries = ({"apiVersion": version, "kind": kind, "selector": {}} for version, kind in kinds)
    admin.create(manifests.sync_policy("nightly", *entries))
    with release():
        expect(f"SyncPolicy {namespace}/nightly: list+watch cronjobs.batch.")


def test_a_kubelet_s_node_that_may_not_be_impersonated_is_named(admin, release, expect):
    for node in (KUBELET, edge_node("listed", annotations=["kubelet"]), edge_node("sensor")):
        admin.create(node)
    with release(pods={"nodeNames": ["listed"]}):
        expect("may not impersonate 1 node with a kubelet (till)")


def test_an_account_that_may_impersonate_anyone_is_a_finding(cluster, admin):
    cluster.grant("wide", [{"apiGroups": [""], "resources": ["users"], "verbs": ["impersonate"]}])
    until(
        lambda: cluster.kubectl("auth", "can-i", "impersonate", "users", "--as=wide"),
        "the role to take effect",
    )
    assert "wide may impersonate any user" in Report(cluster.kubeconfig, "--user=wide").text("impersonation")


def test_a_user_s_groups_count(cluster, admin):
    report = Report(cluster.kubeconfig, "--user=someone", "--group=system:masters")
    assert ("rights" in report.having("passed"), "impersonation" in report.having("failed")) == (True, True)


def test_with_no_account_the_rights_are_not_passed(cluster, admin):
    report = Report(cluster.kubeconfig)
    assert report.having("skipped") == {*ACCOUNT_CHECKS, CheckName.KUBELET_PORT}
    assert "--user" in report.checks["rights"]["summary"]


def test_an_account_that_reads_every_secret_passes_with_a_note(cluster, release, expect):
    with release():
        expect()
        result = check_in_process(cluster, CheckName.RIGHTS)
    (note,) = result.notes
    assert "every Secret" in note.message and "watchNamespaces" in note.remedy
    assert "in every namespace" in result.summary


def test_the_deployment_s_namespaces_apply_to_its_account_by_name_too(cluster, namespace, release, expect):
    with release(watchNamespaces=[namespace]):
        expect()
        result = check_in_process(
            cluster, CheckName.RIGHTS, user=f"system:serviceaccount:{NAMESPACE}:{ACCOUNT}"
        )
    assert (result.findings, result.notes) == ([], [])
    assert f"in the namespace {namespace}." in result.summary


def test_a_wrong_watched_namespace_is_not_blamed_on_the_chart(cluster, namespace, release):
    with release(watchNamespaces=[namespace]):
        mistyped, other = (
            check_in_process(cluster, CheckName.RIGHTS, watch_namespaces=frozenset([name])).findings
            for name in ("shpo", "default")
        )
    assert [finding.message for finding in mistyped] == ["There is no namespace shpo."]
    assert {finding.remedy for finding in other} == {
        f"Leave out --watch-namespace: cloudcore's Deployment watches the namespace {namespace}."
    }


def test_each_finding_for_a_user_without_a_deployment_hints_at_the_flag(cluster, admin):
    admin.create(manifests.sync_policy("all"))
    findings = check_in_process(cluster, CheckName.RIGHTS, user="nobody").findings
    assert ["--watch-namespace" in finding.remedy for finding in findings] == [True, True]


def test_a_mistyped_system_namespace_is_not_taken_for_a_missing_install(cluster, admin):
    (finding,) = check_in_process(cluster, CheckName.ADMISSION, "kubetehter").findings
    assert "no namespace kubetehter" in finding.message and "install" not in finding.remedy
