"""Joins in the middle of an upgrade: today's `cloudcore install` has run, and a released replica still serves."""

import base64

import pytest
import yaml

from lab.helm import CHART, Helm
from lab.releases import TODAY
from lab.servers.cluster import kubectl
from lab.site import Edge, Installation, Site
from lab.waiting import until, until_equal
from proto.token import JoinToken
from support.edge_nodes import DEFAULT_LABELS, grant_in

ACCOUNT = "system:serviceaccount:kubetether:kubetether-cloudcore"


def apply_released_rbac(cluster, released, folder):
    """With the least rights that the released chart can give: it may list no pods."""
    values = {"advertise": {"brokers": ["mqtts://b.example"]}, "pods": {"enabled": False}}
    chart = released.source / CHART.relative_to(TODAY.source)
    only = "--show-only=templates/cloudcore-rbac.yaml"
    text = Helm(folder, "kubetether")("template", "kubetether", chart, only, values=values).stdout
    for manifest in filter(None, yaml.safe_load_all(text)):
        cluster.api.apply(manifest)


@pytest.fixture(scope="module")
def site(released, make_cluster, tmp_path_factory):
    """`cloud` is released, and the one replica is today's. Both run under the released chart's account."""
    folder = tmp_path_factory.mktemp("site")
    with make_cluster() as cluster:
        installation = Installation(cluster, released.cloudcore)
        apply_released_rbac(cluster, released, folder / "helm")
        with Site(installation, folder, kubeconfig=cluster.kubeconfig_for(ACCOUNT)) as site:
            installation.program = TODAY.cloudcore
            # An install with the wrong namespace comes last, and must lock neither replica out.
            for namespace in ("kubetether", "mistaken"):
                site.cloudcore("install", f"--system-namespace={namespace}")
            until(lambda: names_other_namespace(cluster), "the policy to be in force")
            site.add_replica()
            yield site


def names_other_namespace(cluster):
    """Whether the policy in force refuses a user who only reads the CA in `kubetether`."""
    cluster.grant("reader", [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["create"]}])
    grant_in(cluster, "kubetether", "reader", {"resources": ["secrets"], "verbs": ["get"]})
    metadata = {"name": "probe", "annotations": {"kubetether.io/key-fingerprint": "0"}}
    manifest = yaml.safe_dump({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
    create = ["create", "-f-", "--dry-run=server", "--as=reader"]
    return "node-annotations" in kubectl(cluster.kubeconfig, *create, stdin=manifest, check=False).stderr


def join(site, replica, name, token):
    edge = Edge(site, name, None, ())
    return edge.edgecore("join", replica.url, f"--token={token}", f"--node={name}", check=False)


def stored_format(site, token):
    secret = site.api.get("Secret", f"join-token-{JoinToken.parse(token).id}", "kubetether")
    return base64.b64decode(secret["data"]["format"])


def test_a_node_that_the_released_replica_joins_gets_the_defaults(site):
    token = site.cloudcore("token", "--label=region=north").stdout.strip()
    assert stored_format(site, token) == b"1"
    # Its shard is in the upper half, which the second replica takes over.
    assert join(site, site.cloud, "till-1", token).returncode == 0
    until_equal(
        lambda: site.api.get("Node", "till-1")["spec"]["providerID"], "kubetether://till-1", "the providerID"
    )
    assert site.api.get("Node", "till-1")["metadata"]["labels"].items() >= DEFAULT_LABELS.items()


@pytest.mark.parametrize("flag", ["--dedicated", "--no-kubelet", "--label=kubernetes.io/arch=arm64"])
def test_only_todays_replica_takes_a_token_with_a_new_restriction(site, flag):
    token, name = site.cloudcore("token", flag).stdout.strip(), flag[2:7]
    assert "try again" in join(site, site.cloud, name, token).stderr
    assert "upgrade cloudcore" in site.cloud.log() and not site.api.find("Node", name)
    assert join(site, site.replicas[0], name, token).returncode == 0
