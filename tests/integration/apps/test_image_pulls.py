"""An EdgeApp with `prepull`, on real devices and with only the chart's rights."""

import base64
import json

import pytest

from lab import manifests
from lab.chart_account import chart_account
from lab.manifests import condition, edge_app
from lab.servers.registry import Registry
from lab.waiting import until, until_equal
from support.app_checks import CHILDREN, container_of, edit, roll_out, wait_reasons
from support.kubelet_checks import announce_kubelet

JOB = "ImagePrePullJob"
NORTH = {"region": "north"}
ANY_DISK = "--max-used-percent=100"


@pytest.fixture
def site(make_site, cluster, namespace):
    with chart_account(cluster) as kubeconfig, make_site(kubeconfig=kubeconfig) as site:
        yield site
    for kind in CHILDREN:
        cluster.api.delete_all(kind, namespace)


@pytest.fixture
def registry(site, tmp_path):
    """It has kiosk:1, which an app wants on the nodes of the north. The node `till` is not among them yet."""
    with Registry(tmp_path / "registry", login=("fleet", "sesame")) as registry:
        config = {"auths": {registry.address: {"auth": base64.b64encode(b"fleet:sesame").decode()}}}
        login = manifests.secret("login", {".dockerconfigjson": json.dumps(config)})
        site.api.create(login | {"type": "kubernetes.io/dockerconfigjson"})
        image = registry.push("kiosk:1")
        site.api.create(
            edge_app("kiosk", image, prepull=True, nodeSelector=NORTH, imagePullSecrets=[{"name": "login"}])
        )
        announce_kubelet(site, site.add_edge("till", flags=[ANY_DISK]))
        yield registry


def release_first_image(site, registry):
    site.api.patch("Node", "till", {"metadata": {"labels": NORTH}})
    wait_reasons(site, Deployment="RollingOut", Prepull="Released")
    first = f"{registry.address}/kiosk:1"
    assert container_of(site)["image"] == first
    until_equal(lambda: site.api.names(JOB), set(), "the job to go")
    return first


def test_an_image_rolls_out_only_once_it_is_on_the_online_nodes(site, registry):
    wait_reasons(site, Deployment="WaitingForImage", Service="Applied", Prepull="NoNodeOnline")
    assert site.api.find("Deployment", "kiosk") is None
    assert release_first_image(site, registry) in site.edges["till"].images()


def test_a_bad_image_holds_back_nothing_but_itself_and_is_tried_again(site, registry):
    first, late = release_first_image(site, registry), f"{registry.address}/kiosk:3"
    edit(site, image=late, replicas=2)
    message = condition(wait_reasons(site, Prepull="PullFailed"), "Prepull")["message"]
    assert "till: " in message and late in message
    site.api.delete("Deployment", "kiosk")
    assert until(lambda: container_of(site), "a new Deployment")["image"] == first
    roll_out(site)
    status = wait_reasons(site, Deployment="RolledOut", Ready="PullFailed")["status"]
    assert (status["phase"], status["image"], status["replicas"]) == ("Prepull", first, 2)
    registry.push("kiosk:3")
    until_equal(lambda: container_of(site)["image"], late, "the retry")


def test_a_node_is_waited_for_while_it_is_online_and_no_longer(site, registry, tmp_path):
    api, first, second = site.api, release_first_image(site, registry), registry.push("kiosk:2")
    broken = site.add_edge("broken", labels=NORTH, flags=[f"--cri-endpoint=unix://{tmp_path}/none"])
    announce_kubelet(site, broken)
    edit(site, image=second)
    until(lambda: "1 of 2" in condition(api.get("EdgeApp", "kiosk"), "Prepull")["message"], "one pull")
    assert container_of(site)["image"] == first
    broken.stop()
    until_equal(lambda: container_of(site)["image"], second, "the rollout")


def test_the_job_of_an_app_that_was_deleted_while_cloudcore_was_down_is_removed(site, registry):
    api, first = site.api, release_first_image(site, registry)
    api.create(manifests.prepull_job("other", [first], nodeNames=["till"]))
    edit(site, image=f"{registry.address}/kiosk:4")
    wait_reasons(site, Prepull="PullFailed")
    site.cloud.stop()
    api.delete("EdgeApp", "kiosk")
    assert len(api.names(JOB)) > 1
    site.cloud.start()
    until_equal(lambda: api.names(JOB), {"other"}, "the app's job to go")


def test_an_app_pulls_only_to_nodes_that_could_run_its_pods(site, registry):
    api, till = site.api, site.edges["till"]
    plain = site.add_edge("plain", labels=NORTH, flags=[ANY_DISK])
    api.patch("Node", "plain", {"spec": {"taints": None}})
    api.patch("Node", "till", {"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}})
    api.patch("Node", "till", {"metadata": {"labels": NORTH}})
    until(
        lambda: "region" in till.api.get("Node", "till")["metadata"]["labels"], "cloudcore to see the label"
    )
    edit(site, args=["a new generation"])
    wait_reasons(site, Prepull="NoNodeOnline")
    api.patch("Node", "till", {"spec": {"taints": [{"key": "kubetether.io/edge", "effect": "NoSchedule"}]}})
    assert {release_first_image(site, registry)} == till.images()
    assert plain.images() == set()


def test_an_app_with_no_replicas_pulls_nothing(site, registry):
    first, second = release_first_image(site, registry), registry.push("kiosk:2")
    edit(site, image=second, replicas=0)
    until_equal(lambda: container_of(site)["image"], second, "the new image")
    assert site.edges["till"].images() == {first}


def test_an_app_pulls_nothing_onto_a_disk_that_is_too_full(site, registry):
    full = announce_kubelet(site, site.add_edge("full", labels=NORTH, flags=["--max-used-percent=0.001"]))
    message = condition(wait_reasons(site, Prepull="PullFailed"), "Prepull")["message"]
    assert "full: disk check failed" in message
    assert full.images() == set()


def test_an_apps_image_is_left_to_the_kubelets_garbage_collection(site, registry, containerd):
    flags = [ANY_DISK, f"--cri-endpoint={containerd.endpoint}"]
    announce_kubelet(site, site.add_edge("shop", labels=NORTH, flags=flags))
    wait_reasons(site, Prepull="Released")
    row = containerd.ctr("images", "list", f"name=={container_of(site)['image']}").stdout
    assert "io.cri-containerd.image=managed" in row and "pinned" not in row
