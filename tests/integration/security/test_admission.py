"""Nobody can have cloudcore send a Secret that they may not read, or do for a rollout what they may not do."""

from contextlib import ExitStack
from functools import partial
from itertools import count

import pytest

from cloudcore.controllers.annotations import NODE_ANNOTATION, REQUEST_ANNOTATION
from cloudcore.controllers.objectsync.resource import RECEIPT_LABEL
from cloudcore.install.admission import load_admission_policies
from lab import manifests
from lab.client import ApiError, Client
from lab.servers.cluster import Cluster
from lab.site import Installation
from lab.waiting import until

GROUPS = ["reliablesyncs.kubeedge.io", "kubetether.io", "operations.kubeedge.io"]
OWN = [f"own-{number}" for number in range(25)]


def object_sync(name, kind="Secret", **metadata):
    body = manifests.pin("till", {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "uid": "1"}})
    return body | {"kind": "ObjectSync", "metadata": body["metadata"] | metadata}


def policy(*entries, kind="SyncPolicy"):
    resources = [{"apiVersion": "v1", "kind": "Secret"} | entry for entry in entries]
    return manifests.sync_policy("guarded", *resources, kind=kind)


def cluster_policy(*entries):
    return policy(*entries, kind="ClusterSyncPolicy")


def rollout(*entries, **spec):
    return manifests.edge_rollout("guarded", *policy(*entries)["spec"]["resources"], **spec)


def request(text):
    return {"metadata": {"annotations": {REQUEST_ANNOTATION: text}}}


def job(secrets, version="v1alpha2"):
    body = manifests.prepull_job("guarded", ["app:1"], nodeNames=["till"], imageSecrets=secrets)
    return body | {"apiVersion": f"operations.kubeedge.io/{version}"}


def refusal(author, body, changes=None, by="secret-readers"):
    """Why a dry run of the creation, or of the changes, is refused. Empty if it is not."""
    name = body["metadata"]["name"] if changes else ""
    path = f"{author.path(body['kind'], name, api_version=body['apiVersion'])}?dryRun=All"
    try:
        if changes:
            author.request("PATCH", path, changes, "application/merge-patch+json")
        else:
            author.request("POST", path, body)
    except ApiError as error:
        assert error.status == 403 and by in error.message, error
        return error.message
    return ""


@pytest.fixture
def author_who(make_site, cluster, namespace):
    """Makes a user who may write all our kinds, and has these verbs on Secrets in the namespace, and `also` rules."""

    def make(*verbs, names=(), also=()):
        user = f"{namespace}-{'-'.join(verbs)}-{len(names)}-{next(numbers)}"
        cluster.grant(user, [{"apiGroups": GROUPS, "resources": ["*"], "verbs": ["*"]}])
        rule = {"apiGroups": [""], "resources": ["secrets"], "verbs": verbs, "resourceNames": names}
        head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": user}}
        admin.create(head | {"kind": "Role", "rules": [rule, *also]})
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": user}
        admin.create(
            head | {"kind": "RoleBinding", "roleRef": role, "subjects": [{"kind": "User", "name": user}]}
        )
        author = stack.enter_context(Client(cluster.kubeconfig_for(user), kinds_from=admin)).within(namespace)
        until(lambda: author.list("SyncPolicy") == [], "the grant to take effect")
        until(
            lambda: author.list("Secret") == [] if "list" in verbs else not author.find("Secret", OWN[0]),
            "the role",
        )
        until(lambda: refusal(author, job("elsewhere/other")), "the policy to be in force")
        return author

    admin, numbers = cluster.api.within(namespace), count()
    with ExitStack() as stack:
        yield make


def test_a_named_secret_needs_get_however_it_is_spelled(author_who, namespace):
    author = author_who("get", names=OWN)

    def naming(name):
        for kind in ("Secret", "secret", "SECRETS", "sEcReTs"):
            yield object_sync(name, kind)
            yield policy({"kind": "ConfigMap"}, {"kind": kind, "names": [OWN[1], name]})
            yield rollout({"kind": "ConfigMap"}, {"kind": kind, "names": [OWN[1], name]})
            yield cluster_policy({"kind": kind, "names": [name], "namespaces": [namespace]})
        yield policy({"names": [name], "selector": {"matchLabels": {"a": "b"}}})
        yield policy({"names": [*OWN[:19], name]})
        yield job(",".join(f"{namespace}/{one}" for one in [*OWN[:19], name]))
        for space in ("", " ", "\n\t", "\x1f", "\u00a0"):
            yield job(f"{namespace}/{OWN[1]},,{space}{namespace}/{name}{space},")
        yield job(f"{namespace}/{name}", "v1alpha1")

    for body in naming(OWN[0]):
        assert not refusal(author, body), body
    for body in naming("other"):
        assert f"`get` on the Secret other in the namespace {namespace}" in refusal(author, body), body
    for position in range(20):
        assert "Secret other" in refusal(
            author, policy({"names": [*OWN[:position], "other", *OWN[position:19]]})
        )
    assert "in all namespaces" in refusal(author, cluster_policy({"names": [OWN[0]]}))
    assert "namespace default" in refusal(
        author, cluster_policy({"names": [OWN[0]], "namespaces": [namespace, "default"]})
    )
    assert "over 20" in refusal(author, policy({"names": [*OWN[:20], "other"]}))
    # The receipt's label exempts only an ObjectSync.
    labelled = policy({"names": ["other"]}) | {"metadata": {"name": "x", "labels": {RECEIPT_LABEL: "true"}}}
    assert refusal(author, labelled)
    for body in (object_sync("other", "ConfigMap"), policy({"apiVersion": "example.com/v1"}), job("")):
        assert not refusal(author, body), body
    assert not refusal(author, {key: value for key, value in object_sync("").items() if key != "spec"})


def test_a_selector_or_a_whole_kind_needs_list(author_who, cluster, namespace):
    getter, lister = author_who("get"), author_who("list")
    for entry in ({}, {"selector": {}}, {"selector": {"matchLabels": {"app": "till"}}}):
        for body in (policy(entry), rollout(entry), cluster_policy(entry | {"namespaces": [namespace]})):
            assert f"`list` on the Secrets in the namespace {namespace}" in refusal(getter, body)
            assert not refusal(lister, body)
        assert "in all namespaces" in refusal(lister, cluster_policy(entry))
    many = [f"name-{number}" for number in range(500)]
    assert not refusal(getter, policy({"names": many}))
    assert not refusal(cluster.api, cluster_policy({"names": many, "namespaces": many}))


def test_only_an_update_that_could_send_something_is_checked(author_who, cluster, namespace):
    author, admin = author_who("get", names=OWN), cluster.api.within(namespace)
    receipt = author.create(object_sync("other", labels={RECEIPT_LABEL: "true"}))
    author.patch("ObjectSync", "till.1", {"status": {"objectResourceVersion": "7"}}, subresource="status")
    assert refusal(author, receipt, {"metadata": {"labels": {RECEIPT_LABEL: None}}})
    admin.patch("ObjectSync", "till.1", {"metadata": {"labels": None}})
    author.patch("ObjectSync", "till.1", {"status": {"objectResourceVersion": "8"}}, subresource="status")
    moved = {"spec": {"nodeSelector": {"matchLabels": {"shop": "mine"}}}}
    for body, changes in [
        (receipt, {"spec": {"objectName": "another"}}),
        (receipt, {"metadata": {"annotations": {NODE_ANNOTATION: "mine"}}}),
        (admin.create(policy({})), moved),
        (admin.create(cluster_policy({})), moved),
        (
            pull := admin.create(job("default/other")),
            {"spec": {"imagePrePullTemplate": {"nodeNames": ["mine"]}}},
        ),
        (staged := admin.create(rollout({})), {"spec": {"soakSeconds": 0}}),
        (staged, request("undo=1")),
        (pull, {"metadata": {"annotations": {"kubetether.io/keep": "true"}}}),
    ]:
        assert refusal(author, body, changes), changes
        harmless = {"labels": {"a": "b"}, "annotations": {"a": "b"}, "finalizers": ["example.com/hold"]}
        assert not refusal(author, body, {"metadata": harmless})
    assert not refusal(author, receipt, {"spec": {"objectName": OWN[0]}})


def test_a_rollout_replaces_pods_and_templates_only_for_an_author_who_may(author_who, cluster, namespace):
    pods = {"apiGroups": [""], "resources": ["pods"], "verbs": ["delete"]}
    sets = {"apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["patch"]}
    nobody, deleter, patcher, owner = (
        author_who("get", also=rules) for rules in ([], [pods], [sets], [pods, sets])
    )
    why = partial(refusal, by="rollout-authors")
    maps = {"kind": "ConfigMap"}
    no_delete, no_patch = (
        f"{right} in the namespace {namespace}" for right in ("`delete` on pods", "`patch` on daemonsets")
    )

    assert not why(nobody, rollout(maps))
    assert no_delete in why(patcher, rollout(maps, restartPods=True))
    assert not why(deleter, rollout(maps, restartPods=True))
    for kind in ("DaemonSet", "daemonset", "DAEMONSETS", "ds", "Ds"):
        body = rollout(maps, {"apiVersion": "apps/v1", "kind": kind})
        assert no_patch in why(deleter, body)
        assert no_delete in why(patcher, body)
        assert not why(owner, body)

    cluster.api.within(namespace).create(body)
    owner.patch("EdgeRollout", "guarded", request("resume 1"))
    for changes in (request("undo 2"), {"spec": {"onFailure": "Pause"}}):
        assert no_patch in why(deleter, body, changes)
        assert not why(owner, body, changes)
    for changes in (request(None), {"metadata": {"annotations": {"kubetether.io/pause": "true"}}}):
        assert not why(nobody, body, changes)


def test_an_apps_status_cannot_name_another_image_to_run_with_its_secrets(author_who, cluster, namespace):
    author, admin = author_who("get", names=OWN), cluster.api.within(namespace)
    env = [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "other", "key": "key"}}}]
    admin.create(manifests.edge_app("kiosk", "kiosk:1", prepull=True, environments=env))

    def set_status(**status):
        author.patch("EdgeApp", "kiosk", {"status": status}, subresource="status")

    set_status(image="kiosk:1")
    admin.patch("EdgeApp", "kiosk", {"spec": {"image": "kiosk:2"}})
    set_status(image="kiosk:1", phase="Prepull")
    with pytest.raises(ApiError, match="`get` on the Secret other"):
        set_status(image="mine:1")
    set_status(image=None)


def test_a_second_install_changes_no_policy(installation):
    lines = [line for line in installation.cloudcore("install").stdout.splitlines() if "Admission" in line]
    assert [line.split()[-1] for line in lines] == ["unchanged"] * len(load_admission_policies("kubetether"))


def test_install_goes_on_where_the_cluster_has_no_admission_policies(tmp_path):
    group = "admissionregistration.k8s.io/v1"
    flags = [
        f"--runtime-config={group}/validatingadmissionpolicies=false,{group}/validatingadmissionpolicybindings=false",
        "--disable-admission-plugins=ValidatingAdmissionPolicy",
    ]
    with Cluster(tmp_path, apiserver_flags=flags) as cluster:
        assert "Admission policies: skipped" in Installation(cluster).cloudcore("install").stdout
        assert cluster.api.list("SyncPolicy") == []
