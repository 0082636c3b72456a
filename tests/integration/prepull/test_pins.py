"""Pins on a real containerd: set again when they have gone, and released, as bases are, when nothing needs them."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from edgecore.images.cri import CriBackend
from edgecore.images.link.store import BaseStore
from edgecore.images.pins.records import load_records
from edgecore.images.pins.sandbox import sandbox_images
from lab import manifests
from lab.servers.containerd import Containerd, why_unavailable
from lab.servers.registry import Registry
from lab.waiting import until, until_equal
from proto.work.image_names import parse_reference
from support.job_checks import KIND, nodes_of, run_job
from support.kubelet_checks import announce_kubelet
from support.rollouts import add_agent, create_rollout, set_template, wait_rollout
from support.sync_checks import rule

PIN, OURS = "io.cri-containerd.pinned=pinned", "kubetether.io/pinned=true"
SOON = "--release-images-after=1s"


@pytest.fixture(scope="module")
def shop(module_site, tmp_path_factory):
    if reason := why_unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("pins")
    with Containerd(folder / "containerd") as containerd, Registry(folder / "registry") as registry:
        module_site.cloud.command += [f"--image-registry=http://{registry.address}"]
        module_site.cloud.restart()
        flags = [f"--cri-endpoint={containerd.endpoint}", SOON]
        till = module_site.add_edge("till", flags=flags, labels={"region": "north"})
        yield SimpleNamespace(site=module_site, containerd=containerd, registry=registry, till=till)


def labels_of(shop, name):
    row = shop.containerd.ctr("images", "list", f"name=={name}").stdout.splitlines()[1]
    return set(row.split()[-1].split(",")) & {PIN, OURS}


def pull(shop, job, *names):
    """Returns the images' full names."""
    images = [shop.registry.push(name, [name.encode()]) for name in names]
    assert run_job(shop.site, job, images, "till")["phase"] == "Completed"
    return images


def wait_released(shop, image):
    """Whatever became unneeded no later than it has been released by then too."""
    until(lambda: image not in load_records(shop.till.data_dir).pins, f"the release of {image}")


def test_a_pin_that_the_runtime_drops_is_set_again_after_the_job_has_finished(shop):
    (image,) = pull(shop, "finished", "again:1")
    assert PIN in labels_of(shop, image)
    shop.containerd.ctr("images", "label", "--replace-all", image, "io.cri-containerd.image=managed")
    until(lambda: PIN in labels_of(shop, image), "the pin to come back", 20)


def test_only_our_pins_that_nothing_needs_are_released_and_the_images_stay(shop):
    api, ctr = shop.site.api, shop.containerd.ctr
    announce_kubelet(shop.site, shop.till)
    foreign = shop.registry.push("foreign:1", [b"foreign:1"])
    run_job(shop.site, "unpinned", [foreign], "till", annotations={"pin-images": "false"})
    assert labels_of(shop, foreign) == set()
    ctr("images", "label", foreign, PIN)
    api.delete(KIND, "unpinned")
    names = "foreign:1", "old:1", "job:1", "pod:1", "digest:1", "app:1", "elsewhere:1"
    _, old, of_job, of_pod, of_digest, of_app, elsewhere = pull(shop, "all", *names)

    run_job(shop.site, "kept", [of_job], labelSelector={"matchLabels": {"region": "north"}})
    by_digest = f"{shop.registry.address}/digest@{shop.registry.images[of_digest].top.digest}"
    containers = [{"name": "a", "image": of_pod}, {"name": "b", "image": by_digest}]
    spec = {"nodeName": "till", "containers": containers, "automountServiceAccountToken": False}
    api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kiosk"}, "spec": spec})
    api.create(manifests.edge_app("here", of_app, nodeSelector={"region": "north"}))
    api.create(manifests.edge_app("there", elsewhere, nodeSelector={"region": "south"}))
    until(lambda: shop.till.api.find("Pod", "kiosk"), "the pod on its node")
    api.delete(KIND, "all")

    for image in (old, elsewhere, foreign):
        wait_released(shop, image)
    assert [labels_of(shop, image) for image in (old, elsewhere, foreign)] == [set(), set(), {PIN}]
    assert [labels_of(shop, image) for image in (of_job, of_pod, of_digest, of_app)] == [{PIN, OURS}] * 4
    status = json.loads(shop.site.cloudcore("status", "-o", "json").stdout)
    assert "NeededImages" not in json.dumps(status)

    api.delete("EdgeApp", "here")
    wait_released(shop, of_app)
    assert labels_of(shop, of_app) == set()


def test_the_sandbox_image_is_always_needed(shop):
    (source,) = pull(shop, "source", "pause:1")
    (sandbox,) = asyncio.run(sandbox_images(shop.containerd.endpoint))
    shop.containerd.ctr("images", "tag", source, sandbox)
    shop.containerd.ctr("images", "label", "--replace-all", sandbox, "io.cri-containerd.image=managed")
    backend = CriBackend(shop.containerd.endpoint)
    # Its registry is outside the lab, so the job must find it present.
    until(lambda: asyncio.run(backend.has(parse_reference(sandbox))), "CRI to see the name")
    other = shop.registry.push("other:1", [b"other:1"])
    run_job(shop.site, "sandbox", [sandbox, other], "till")
    for job in ("source", "sandbox"):
        shop.site.api.delete(KIND, job)
    wait_released(shop, other)
    assert labels_of(shop, sandbox) == {PIN, OURS}


def test_a_rollout_needs_the_revision_that_it_may_go_back_to(shop):
    site = shop.site
    stable, new, other = pull(shop, "versions", "agent:1", "agent:2", "agent:0")
    add_agent(site, stable)
    create_rollout(site.api, "agents", rule("DaemonSet", "apps/v1", names=["agent"]))
    set_template(site, 2, new)
    wait_rollout(site.api, "agents", revision=2, stableRevision=1)
    site.api.delete(KIND, "versions")
    wait_released(shop, other)
    assert labels_of(shop, stable) == labels_of(shop, new) == {PIN, OURS}
    site.api.delete("EdgeRollout", "agents")
    wait_released(shop, stable)


def test_bases_are_dropped_and_the_embedded_store_keeps_the_image(shop):
    site = shop.site
    linked = site.add_edge("linked", flags=["--images-over-link", "--max-used-percent=100", SOON])
    old, kept = (shop.registry.push(name, [name.encode()]) for name in ("base:1", "base:2"))
    status = run_job(site, "both", [old, kept], "linked")
    node = nodes_of(status)["linked"]
    assert status["bytesMoved"] == node["bytesMoved"] == sum(one["bytesMoved"] for one in node["imageStatus"])
    assert "moved over the link" in site.cloudcore("wait", "imageprepulljob/both").stdout
    run_job(site, "one", [kept], "linked")
    site.api.delete(KIND, "both")
    until_equal(BaseStore(linked.data_dir).names, [kept], "the names that have bases")
    assert linked.images() == {old, kept}
