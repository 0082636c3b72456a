"""The steps of "If a device is stolen" in docs/guides/trust.md, against a device that stays online."""

import json

from lab import manifests
from lab.site import Edge
from lab.waiting import until, until_equal
from support.edge_nodes import bound_pod

NORTH = {"region": "north"}


def add_pod_with_token(site, edge):
    """Returns the service account token that the device holds for it."""
    site.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "till"}})
    site.api.create(manifests.secret("database", {"password": "old"}))
    spec = {"holderIdentity": edge.name, "leaseDurationSeconds": 600}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": spec}
    edge.api.create(lease | {"metadata": {"name": edge.name, "namespace": "kube-node-lease"}})
    sources = [
        {"serviceAccountToken": {"path": "token", "audience": "vault", "expirationSeconds": 3607}},
        {"secret": {"name": "database"}},
    ]
    pod = bound_pod(
        "web",
        edge.name,
        serviceAccountName="till",
        volumes=[{"name": "token", "projected": {"sources": sources}}],
        tolerations=[{"key": "kubetether.io/edge", "operator": "Exists"}],
    )
    pod["spec"]["terminationGracePeriodSeconds"] = 3600
    bound = {"apiVersion": "v1", "kind": "Pod", "name": "web", "uid": site.api.create(pod)["metadata"]["uid"]}
    request = {"spec": {"audiences": ["vault"], "expirationSeconds": 3607, "boundObjectRef": bound}}
    path = f"{site.api.path('ServiceAccount', 'till')}/token"
    return until(lambda: edge.api.request("POST", path, request), "the pod's token")["status"]["token"]


def is_valid(site, token, audience):
    """The API server caches its answer for each list of audiences, so each review names another."""
    review = {"spec": {"token": token, "audiences": ["vault", audience]}}
    status = site.api.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", review)["status"]
    return status.get("authenticated", False)


def test_the_steps_leave_the_thief_no_way_in_and_no_new_secret(site):
    kubectl = site.cluster.kubectl
    join_token = site.cloudcore("token", "--dedicated", "--label=region=north").stdout.strip()
    stolen, honest = (site.own(Edge(site, name, None, ())) for name in ("till-1", "till-2"))
    for edge in (stolen, honest):
        edge.join(token=join_token)
        edge.start()
        edge.wait_synced()
    site.api.create(manifests.secret("payments", {"key": "old"}))
    rule = {"apiVersion": "v1", "kind": "Secret", "names": ["payments"]}
    site.api.create(manifests.sync_policy("north", rule, node_labels=NORTH))
    for name in ("quiet", "unsent"):
        site.api.create(manifests.secret(name, {"key": "old"}))
    quiet = manifests.sync_policy("quiet", rule | {"names": ["quiet"]}, node_labels=NORTH)
    quiet["spec"]["receipts"] = False
    site.api.create(quiet)
    until(lambda: stolen.api.find("Secret", "quiet"), "the Secret that has no receipt")
    pod_token = add_pod_with_token(site, stolen)

    # 1. Revoke the tokens.
    listed = json.loads(site.cloudcore("token", "list", "-o", "json").stdout)["tokens"]
    (token_id,) = [token["id"] for token in listed if token["id"] in join_token]
    site.cloudcore("token", "revoke", token_id)

    # 2. Record what the device has.
    def recorded_secrets():
        rows = (line.split() for line in kubectl("get", "objectsyncs", "-A").splitlines())
        return {row[3] for row in rows if row[1].startswith("till-1.") and row[2] == "Secret"}

    until_equal(recorded_secrets, {"payments", "database"}, "the receipts")
    on_node = "--field-selector=spec.nodeName=till-1"
    assert "serviceAccountName: till" in kubectl("get", "pods", "-A", on_node, "-o", "yaml")
    assert "receipts: false" in kubectl("get", "syncpolicies,clustersyncpolicies", "-A", "-o", "yaml")
    why = ("--node=till-1", f"--namespace={site.namespace}")
    codes = [
        site.cloudcore("why", f"secret/{name}", *why, check=False).returncode for name in ("quiet", "unsent")
    ]
    assert codes == [0, 3]

    # 3. Delete the Node. The device can join neither under its name nor under another.
    kubectl("delete", "node", "till-1")
    for thief in (stolen, Edge(site, "other", None, ())):
        assert "revoked" in thief.join(token=join_token, check=False).stderr

    # 4. Delete its pods. Until then their tokens work, and no other device is given the name.
    assert is_valid(site, pod_token, "before")
    assert "pods are bound" in stolen.join(check=False).stderr
    kubectl("delete", "pods", "-A", on_node, "--force")
    until(lambda: not is_valid(site, pod_token, "after"), "the pod's token to be refused")

    # 5. Change the Secrets.
    changed = site.api.patch("Secret", "payments", {"stringData": {"key": "new"}})["data"]
    until_equal(lambda: honest.api.get("Secret", "payments")["data"], changed, "the new Secret")
    assert (stolen.api.find("Secret", "payments") or {}).get("data") != changed
    assert site.api.names("Node") == {"till-2"}
