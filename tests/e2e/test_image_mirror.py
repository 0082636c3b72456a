"""Pods on two devices that have no route to a registry. Only the containerd of `till` uses edgecore as its mirror."""

import asyncio
import base64
import json
import random
import re
import socket
import ssl
from contextlib import closing
from http.client import HTTPSConnection

import pytest

from bus.registry.errors import ImageError
from edgecore.images.containerd.snapshots import cri_snapshotter, unpacked_chain_ids
from edgecore.images.cri import CriBackend
from edgecore.images.cri_queries import image_status
from edgecore.images.link.store import BaseStore
from lab import manifests
from lab.images import NATIVE_PLATFORM
from lab.ports import LOOPBACK
from lab.servers.registry import Registry
from lab.waiting import until, until_equal
from lab.world.device import DeviceSpec
from lab.world.shop import Shop
from lab.world.world import push_busybox
from proto.work.image_names import parse_reference
from support.job_checks import create_pull_secret, run_job
from support.rollouts import create_rollout, wait_rollout
from support.sync_checks import rule

pytestmark = pytest.mark.isolated
after = pytest.mark.after

USER, PASSWORD = "shop", "only-in-the-cloud"
SERVE = "httpd -f -p 8080 -h /www"
DATA = random.Random(1).randbytes(1_000_000)
MIRROR = "127.0.0.1:10560"  # not the default, so `kubelet-config` has to ask the running edgecore
ON_SPARE = {"kubernetes.io/hostname": "spare"}


class LinkShop(Shop):
    @property
    def till(self):
        return self.devices["till"]

    @property
    def spare(self):
        return self.devices["spare"]

    def push_app(self, name, version):
        """Its versions differ by a few bytes in the middle of a large file."""
        data = DATA[:500_000] + f"{name.partition(':')[0]} {version}".encode() + DATA[500_000:]
        return push_busybox(self.world.registry, name, SERVE, {"data": data})

    def by_digest(self, name):
        return f"{name.rpartition(':')[0]}@{self.world.registry.images[name].top.digest}"

    def start_pod(self, name, node, image, policy="IfNotPresent", **spec):
        pod = self.pod(name, node, **spec)
        pod["spec"]["containers"][0] |= {"image": image, "imagePullPolicy": policy}
        self.api.create(pod)

    def running_images(self, device, prefix):
        """Of its ready pods whose names begin so, as the device itself knows them."""
        pods = [pod for pod in device.api.list("Pod") if pod["metadata"]["name"].startswith(prefix)]
        return {pod["status"]["containerStatuses"][0]["imageID"] for pod in pods if manifests.is_ready(pod)}

    def wait_running(self, device, prefix, name):
        until_equal(
            lambda: self.running_images(device, prefix), {self.by_digest(name)}, f"{prefix} to run {name}"
        )

    def events(self, pod):
        return "\n".join(e["message"] for e in self.api.list("Event") if e["involvedObject"]["name"] == pod)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with (
        Registry(folder / "private", (USER, PASSWORD)) as private,
        LinkShop(
            folder, serves_images=True, cloudcore_flags=[f"--image-registry=http://{private.address}"]
        ) as shop,
    ):
        shop.private = private
        till = DeviceSpec(
            "till",
            [f"--mirror-listen={MIRROR}", "--release-images-after=4s"],
            images_over_link=True,
            mirror=True,
        )
        shop.add_devices(till, DeviceSpec("spare", images_over_link=True))
        yield shop


def pull(device, name):
    """As the kubelet does for `imagePullPolicy: Always`. Returns the image's names by digest."""
    endpoint = device.machine.containerd.endpoint
    asyncio.run(CriBackend(endpoint).pull(parse_reference(name), None))
    return asyncio.run(image_status(endpoint, name)).digests


def snapshots(device):
    return asyncio.run(unpacked_chain_ids(device.machine.containerd.endpoint))


def mirror_finding(device):
    checks = json.loads(device.edgecore("doctor", "-o", "json", check=False).stdout)["checks"]
    return next(f"{check['verdict']}: {check['detail']}" for check in checks if check["check"] == "mirror")


def test_the_sandbox_and_pods_come_through_the_mirror_and_containerd_fetches_no_layer(shop):
    till, image = shop.till, shop.push_app("kiosk:latest", 1)
    with till.machine.link.inside(), socket.socket() as probe:
        probe.settimeout(0.2)
        assert probe.connect_ex((LOOPBACK, shop.world.registry.port)) != 0

    shop.start_pod("kiosk", "till", image, "Always")
    shop.start_pod("exact", "till", shop.by_digest(shop.world.busybox_image))

    shop.wait_running(till, "kiosk", image)
    shop.wait_running(till, "exact", shop.world.busybox_image)
    built = shop.world.registry.images[image]
    status = asyncio.run(image_status(till.machine.containerd.endpoint, image))
    assert status == (built.configs[NATIVE_PLATFORM].digest, [image], [shop.by_digest(image)])
    assert shop.world.pause_image in till.machine.containerd.images()
    blobs = till.machine.containerd.ctr("content", "ls", "--quiet").stdout.split()
    assert len(blobs) == 6  # a manifest and a config for each of the three images


@after("test_the_sandbox_and_pods_come_through_the_mirror_and_containerd_fetches_no_layer")
def test_always_costs_few_bytes_and_follows_a_moved_tag_with_a_delta(shop):
    link, image = shop.till.machine.link, f"{shop.world.registry.address}/kiosk:latest"
    before = link.bytes_total
    for _ in range(5):
        assert pull(shop.till, image) == [shop.by_digest(image)]
    assert (link.bytes_total - before) / 5 < 4000  # with room for the pods' statuses

    shop.push_app("kiosk:latest", 2)
    before = link.bytes_total
    # cloudcore asks the registry about a tag at most every 2 s.
    until(lambda: pull(shop.till, image) == [shop.by_digest(image)], "the new version", pause_seconds=0.5)
    assert link.bytes_total - before < len(DATA) / 20


def test_a_private_image_runs_and_its_pull_secret_stays_in_the_cloud(shop):
    till, image = shop.till, push_busybox(shop.private, "private:1", SERVE, {"private": b"1"})
    create_pull_secret(
        shop.site, "login", {"auths": {shop.private.address: {"username": USER, "password": PASSWORD}}}
    )

    shop.start_pod("private", "till", image, imagePullSecrets=[{"name": "login"}])

    shop.wait_pod_ready("private")
    events = until(
        lambda: "Started container" in (text := shop.events("private")) and text, "the pod's Events"
    )
    assert "pull secrets" not in events  # The kubelet warns of one that is missing.
    login = base64.b64decode(shop.api.get("Secret", "login")["data"][".dockerconfigjson"])
    on_device = base64.b64decode(till.api.get("Secret", "login")["data"][".dockerconfigjson"])
    assert PASSWORD.encode() in login and json.loads(on_device) == {"auths": {}}
    assert re.search(r"\nBases +[\d.]+ MiB on disk", till.edgecore("status").stdout)
    assert image in BaseStore(till.data_dir).names()
    shop.api.delete("Pod", "private")


def test_the_cause_of_a_failed_pull_is_in_the_pods_events(shop):
    shop.start_pod("absent", "till", f"{shop.world.registry.address}/absent:1")
    shop.start_pod("unlisted", "till", "registry.invalid/app:1")
    until(lambda: "edgecore: the image was not found" in shop.events("absent"), "the registry's answer")
    until(lambda: "--image-registry" in shop.events("unlisted"), "cloudcore's refusal")
    for pod in ("absent", "unlisted"):
        shop.api.delete("Pod", pod)


def test_an_image_comes_only_once_a_pod_of_the_node_names_it(shop):
    image = shop.push_app("unused:1", 1)
    with pytest.raises(ImageError, match="edgecore: no job or pod of till names"):
        pull(shop.till, image)
    # Its init container never ends, so no container uses the image.
    shop.start_pod(
        "unused", "till", image, initContainers=[{"name": "init", "image": shop.world.busybox_image}]
    )
    until(lambda: image in shop.till.machine.containerd.images(), "the transfer to go on without a request")
    assert pull(shop.till, image) == [shop.by_digest(image)]


def test_only_containerd_is_answered_and_never_with_a_blob(shop):
    till, registry = shop.till, shop.world.registry
    built = registry.images[shop.world.pause_image]
    context = ssl.create_default_context(cafile=till.data_dir / "local-api.pem")

    def status(path, method="GET"):
        with (
            till.machine.link.inside(),
            closing(HTTPSConnection(MIRROR, context=context)) as mirror,
        ):
            mirror.request(method, f"/v2/pause/{path}")
            return mirror.getresponse().status

    manifest = f"manifests/lab?ns={registry.address}"
    with pytest.raises(OSError):
        status(manifest)
    context.load_cert_chain(till.data_dir / "kubelet-client.pem")
    assert (status(manifest), status(manifest, "PUT"), status("manifests/lab")) == (200, 405, 400)
    for blob in (*built.layers, *built.configs.values()):
        assert status(f"blobs/{blob.digest}?ns={registry.address}") == 403


def test_doctor_tells_whether_containerd_uses_the_mirror(shop):
    assert mirror_finding(shop.till) == f"ok: the kubelet's pulls go through {MIRROR} and over the link"
    assert mirror_finding(shop.spare).startswith(
        "warning: the runtime does not reach the mirror at 127.0.0.1:10552"
    )


def test_a_prepull_job_needs_no_mirror_and_a_pod_runs_by_digest(shop):
    image = shop.push_app("scale:1", 1)
    ended = run_job(shop.site, "first", [shop.world.pause_image, image], "spare")
    assert ended["phase"] == "Completed", ended

    shop.start_pod("scale", "spare", shop.by_digest(image))
    shop.wait_running(shop.spare, "scale", image)


@after("test_a_prepull_job_needs_no_mirror_and_a_pod_runs_by_digest")
def test_an_edge_app_and_a_rollout_bring_their_second_versions_as_deltas(shop):
    spare, labels = shop.spare, {"app": "daemon"}
    first = f"{shop.world.registry.address}/scale:1"
    app, daemon = shop.push_app("scale:2", 2), shop.push_app("scale:3", 3)
    pod = {"nodeSelector": ON_SPARE, "containers": [{"name": "main", "image": first}]}
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"selector": {"matchLabels": labels}, "updateStrategy": {"type": "OnDelete"}, "template": template}
    shop.api.create(
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "daemon"}, "spec": spec}
    )
    shop.api.create(manifests.edge_app("app", first, prepull=True, nodeSelector=ON_SPARE))
    create_rollout(shop.api, "daemon", rule("DaemonSet", "apps/v1", names=["daemon"]), soakSeconds=0)
    shop.wait_running(spare, "app-", first)
    shop.wait_running(spare, "daemon-", first)
    before = spare.machine.link.bytes_total

    shop.api.patch("EdgeApp", "app", {"spec": {"image": app}})
    pod["containers"][0]["image"] = daemon
    shop.api.patch("DaemonSet", "daemon", {"spec": {"template": template}})

    shop.wait_running(spare, "app-", app)
    shop.wait_running(spare, "daemon-", daemon)
    wait_rollout(shop.api, "daemon", phase="Complete", revision=2)
    # Whole, the two layers would be twice DATA. This includes the pods, their statuses and their Events.
    assert spare.machine.link.bytes_total - before < len(DATA) / 4


def test_an_image_that_containerd_pulled_itself_is_a_base_and_the_cost_says_so(shop):
    registry, containerd = shop.world.registry, shop.spare.machine.containerd
    content, added = random.Random(2).randbytes(2_000_000), random.Random(3).randbytes(200_000)
    old, new = (
        registry.push(f"earlier:{tag}", [{"earlier": data}], platforms=["linux/s390x", NATIVE_PLATFORM])
        for tag, data in enumerate((content, content + added))
    )
    snapshotter = asyncio.run(cri_snapshotter(containerd.endpoint))
    containerd.ctr("images", "pull", "--plain-http", f"--snapshotter={snapshotter}", old)

    answer = shop.site.cloudcore("image", "cost", new, "-l", "kubernetes.io/hostname=spare", "-o", "json")
    (cost,) = json.loads(answer.stdout)["nodes"]
    ended = run_job(shop.site, "later", [new], "spare")

    assert ended["phase"] == "Completed", ended
    assert len(added) < ended["bytesMoved"] < 1.05 * len(added)
    assert ended["bytesMoved"] < cost["bytes"] < 1.15 * ended["bytesMoved"]  # the cost is in IP bytes


@after("test_a_private_image_runs_and_its_pull_secret_stays_in_the_cloud")
def test_the_bases_that_came_through_the_mirror_go_with_their_last_pod(shop):
    store, image = BaseStore(shop.till.data_dir), f"{shop.private.address}/private:1"
    config = shop.private.images[image].configs[NATIVE_PLATFORM]
    own_layer = json.loads(config.content)["rootfs"]["diff_ids"][-1]
    until(lambda: image not in store.names() and own_layer not in store.bases(), "the release")
    assert shop.world.pause_image in store.names() and image in shop.till.machine.containerd.images()


@after("test_always_costs_few_bytes_and_follows_a_moved_tag_with_a_delta")
def test_past_the_budget_always_works_and_a_new_image_waits_with_that_cause(shop):
    def set_budget(budget):
        shop.api.patch("Node", "till", {"metadata": {"annotations": {"kubetether.io/budget": budget}}})

    present, new = f"{shop.world.registry.address}/kiosk:latest", shop.push_app("waiting:1", 1)
    set_budget("1MB/month")
    until(
        lambda: manifests.condition(shop.api.get("Node", "till"), "BudgetExhausted").get("status") == "True",
        "the condition",
    )
    assert pull(shop.till, present) == [shop.by_digest(present)]
    shop.start_pod("waiting", "till", new)
    until(lambda: re.search("edgecore: .*budget", shop.events("waiting")), "the cause in the pod's Events")

    set_budget(None)
    until(lambda: new in shop.till.machine.containerd.images(), "the transfer to go on")
    shop.api.delete("Pod", "waiting")


@after("test_always_costs_few_bytes_and_follows_a_moved_tag_with_a_delta")
def test_a_container_with_always_restarts_while_the_link_is_silently_dead(shop):
    till = shop.till

    def container():
        return till.api.get("Pod", "kiosk")["status"]["containerStatuses"][0]

    till.machine.link.cut()
    till.machine.containerd.ctr("tasks", "kill", container()["containerID"].removeprefix("containerd://"))

    until(lambda: container()["restartCount"] == 1 and container()["ready"], "the container to restart")
    assert container()["imageID"] == shop.by_digest(f"{shop.world.registry.address}/kiosk:latest")


@after("test_an_image_comes_only_once_a_pod_of_the_node_names_it")
def test_offline_it_serves_what_containerd_pulled_itself_and_imports_a_collected_image_again(shop):
    till, containerd = shop.till, shop.till.machine.containerd
    till.machine.link.cut()
    till.restart()

    collected, unpacked = f"{shop.world.registry.address}/unused:1", snapshots(till)
    asyncio.run(CriBackend(containerd.endpoint).remove(parse_reference(collected)))
    until(lambda: snapshots(till) < unpacked, "containerd to collect its layer")
    assert pull(till, collected) == [shop.by_digest(collected)] and snapshots(till) == unpacked

    own = shop.push_app("own:1", 1)
    # ctr does the downloading, from outside the device.
    snapshotter = asyncio.run(cri_snapshotter(containerd.endpoint))
    containerd.ctr("images", "pull", "--plain-http", f"--snapshotter={snapshotter}", own)
    until(lambda: asyncio.run(image_status(containerd.endpoint, own)).id, "CRI to list the image")
    assert pull(till, own) == [shop.by_digest(own)]

    new = shop.push_app("new:1", 1)
    with pytest.raises(ImageError, match="edgecore: there is no link to the cloud"):
        pull(till, new)
    assert f"Mirror       {MIRROR}, bringing {new}\n" in till.edgecore("status").stdout
