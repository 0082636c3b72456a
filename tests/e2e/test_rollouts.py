"""EdgeRollouts in three shops with real pods. One of them runs a released edgecore.

Each app is a DaemonSet with a price list and a rollout of its own, so several stories run at the same time.
"""

import json
from contextlib import ExitStack, contextmanager

import pytest

from lab import manifests, releases
from lab.waiting import until, until_equal
from lab.world.device import DeviceSpec
from lab.world.shop import Shop
from support.ha_checks import SYSTEM_NAMESPACE, kill_leader
from support.rollouts import (
    CANARY,
    LONG_SOAK,
    Watcher,
    create_rollout,
    edit_spec,
    price_on,
    request,
    set_price,
    status_of,
    wait_prices,
    wait_rollout,
)
from support.sync_checks import rule, wait_event

pytestmark = [pytest.mark.isolated, pytest.mark.timeout(600)]

SHOPS = ("canary", "old", "far")
APPS = ("till", "kiosk", "scale")
WORKS = "touch /works; sleep 2147483647"
STOPS_AT_ONCE = ["sh", "-c", f"trap exit TERM; {WORKS} & wait"]


class Apps(Shop):
    def add_app(self, name, **container):
        self.api.create(manifests.config_map(name, {"price": "1"}))
        self.add_daemon_set(name, **container)
        self.add_rollout(name)

    def add_daemon_set(self, name, **container):
        self.api.create(self.daemon_set(name, **container))

    def daemon_set(self, name, **container):
        probe = {"exec": {"command": ["sh", "-c", "test -e /works && ! grep -q bad /prices/price"]}}
        container = {
            "name": "main",
            "image": self.first_image,
            "volumeMounts": [{"name": "prices", "mountPath": "/prices"}],
            "readinessProbe": probe | {"periodSeconds": 2, "timeoutSeconds": 30, "failureThreshold": 1},
        } | container
        labels = {"app": name}
        pod = {"containers": [container], "volumes": [{"name": "prices", "configMap": {"name": name}}]}
        spec = {
            "selector": {"matchLabels": labels},
            "updateStrategy": {"type": "OnDelete"},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec}

    def add_rollout(self, name):
        resources = rule("ConfigMap", names=[name]), rule("DaemonSet", "apps/v1", names=[name])
        create_rollout(self.api, name, *resources, waves=[CANARY], soakSeconds=LONG_SOAK)

    def set_image(self, app, image):
        self.kubectl(
            "set", "image", f"daemonset/{app}", f"main={image}", f"--namespace={self.site.namespace}"
        )

    def template_image(self, app):
        return self.api.get("DaemonSet", app)["spec"]["template"]["spec"]["containers"][0]["image"]

    def pods(self, app):
        return {pod["spec"].get("nodeName"): pod for pod in self.api.list("Pod", labels=f"app={app}")}

    def uids(self, app):
        return {node: pod["metadata"]["uid"] for node, pod in self.pods(app).items()}

    def wait_running(self, app, **images):
        """Waits until the pod of each of these nodes is Ready, and by the kubelet's word runs this image."""

        def read():
            pods = {
                node: pod
                for node, pod in self.pods(app).items()
                if "deletionTimestamp" not in pod["metadata"]
            }
            ready = {node: pods[node] for node in images if manifests.is_ready(pods[node])}
            return {node: pod["status"]["containerStatuses"][0]["image"] for node, pod in ready.items()}

        until_equal(read, images, f"the pods of {app}", 120)

    def wait_cause(self, app, text, node="canary"):
        until(lambda: text in status_of(self.api, app)["causes"][node], f"{app} to say {text!r}", 120)

    def kill_and_restart_leader(self):
        def leader():
            lease = self.api.get("Lease", "cloudcore", SYSTEM_NAMESPACE)
            url = lease["spec"]["holderIdentity"] and lease["metadata"]["annotations"]["kubetether.io/url"]
            return next((one for one in replicas if url.endswith(f":{one.port}")), None)

        replicas = [self.site.cloud, *self.site.replicas]
        killed = until(leader, "a leader")
        kill_leader(self.site, killed)
        killed.start()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    if reason := releases.why_not_installable(releases.RELEASES[0]):
        pytest.skip(reason)
    released = releases.install(releases.RELEASES[0])
    with Apps(tmp_path_factory.mktemp("shop")) as shop:
        shop.add_devices("canary", DeviceSpec("old", program=released.edgecore), "far")
        shop.api.patch("Node", "canary", {"metadata": {"labels": {"ring": "canary"}}})
        shop.first_image = shop.world.push_busybox("app:1", WORKS)
        shop.broken_image = shop.world.push_busybox("app:broken", "sleep 2147483647")
        shop.missing_image = shop.first_image.replace("app:1", "app:missing")
        for app in APPS:
            shop.add_app(app)
        for app in APPS:
            shop.wait_running(app, **dict.fromkeys(SHOPS, shop.first_image))
        yield shop


@contextmanager
def other_shops_see_nothing(shop):
    with ExitStack() as stack:
        others = [shop.devices[name] for name in ("old", "far")]
        prices, pods = (
            [stack.enter_context(Watcher(one, kind)) for one in others] for kind in ("ConfigMap", "Pod")
        )
        yield
    assert {price for watcher in prices for app in APPS for price in watcher.prices(app)} == {"1"}
    images = {
        event["object"]["spec"]["containers"][0]["image"] for watcher in pods for event in watcher.events
    }
    assert images == {shop.first_image}


def all_uids(shop):
    return {app: shop.uids(app) for app in APPS}


def fail_and_roll_back(shop, before, after_each_step=lambda: None):
    """Three bad revisions are on their way: a price list, an image that cannot be pulled, and one that is broken.

    `before` is `all_uids` from before they started.
    """
    after_each_step()
    for app in APPS:
        until(lambda app=app: status_of(shop.api, app)["history"][1], f"the second revision of {app}")
    after_each_step()
    wait_prices("till", {shop.devices["canary"]: "bad"})
    until(lambda: shop.uids("scale")["canary"] != before["scale"]["canary"], "the canary's new pod", 120)
    after_each_step()
    for app in ("till", "scale"):
        shop.wait_cause(app, "is not Ready: container main: its probes have not passed")
        edit_spec(shop.api, app, timeoutSeconds=1)
    statuses = {
        app: wait_rollout(shop.api, app, 120, phase="RolledBack", failed=1, revision=2) for app in APPS
    }
    after_each_step()

    assert "canary: not healthy within 1 s: pod till-" in statuses["till"]["history"][1]["message"]
    assert statuses["kiosk"]["causes"]["canary"].startswith("the pull failed")
    wait_prices("till", {shop.devices["canary"]: "1"})
    for app in APPS:
        until_equal(lambda app=app: shop.template_image(app), shop.first_image, f"the template of {app}")
        shop.wait_running(app, **dict.fromkeys(SHOPS, shop.first_image))
        edit_spec(shop.api, app, timeoutSeconds=600)
        wait_rollout(shop.api, app, phase="RolledBack", reason="RolledBack", stableRevision=1, updated=0)
    # Only the pod that ran the broken image was ever replaced.
    after = all_uids(shop)
    assert after == before | {"scale": before["scale"] | {"canary": after["scale"]["canary"]}}


def test_a_bad_price_list_and_bad_images_stop_at_the_canary_and_are_taken_back(shop):
    before = all_uids(shop)
    with other_shops_see_nothing(shop):
        set_price(shop.api, "till", "bad")
        shop.set_image("kiosk", shop.missing_image)
        shop.set_image("scale", shop.broken_image)
        fail_and_roll_back(shop, before)


@pytest.mark.after("test_a_bad_price_list_and_bad_images_stop_at_the_canary_and_are_taken_back")
def test_a_rejected_template_that_is_applied_again_is_restored_and_reaches_no_node(shop):
    with other_shops_see_nothing(shop), Watcher(shop.devices["canary"], "Pod") as watcher:
        shop.set_image("scale", shop.broken_image)
        for node in ("canary", "old"):  # Kubernetes makes their next pods from the rejected template
            shop.api.delete("Pod", shop.pods("scale")[node]["metadata"]["name"])
        until_equal(lambda: shop.template_image("scale"), shop.first_image, "the template")
        shop.wait_running("scale", **dict.fromkeys(SHOPS, shop.first_image))
        until_equal(
            lambda: {pod["spec"]["containers"][0]["image"] for pod in shop.pods("scale").values()},
            {shop.first_image},
            "pods of the stable template",
        )
        shop.wait_running("scale", **dict.fromkeys(SHOPS, shop.first_image))
    assert {event["object"]["spec"]["containers"][0]["image"] for event in watcher.events} == {
        shop.first_image
    }
    wait_rollout(shop.api, "scale", phase="RolledBack", revision=2)


@pytest.mark.after("test_a_bad_price_list_and_bad_images_stop_at_the_canary_and_are_taken_back")
def test_the_same_with_three_replicas_whose_leader_is_killed_at_each_step(shop):
    for _ in range(2):
        shop.site.add_replica()
    before = all_uids(shop)
    with other_shops_see_nothing(shop):
        for app in APPS:
            assert "tried again" in request(shop.api, app, "resume")["message"]
        fail_and_roll_back(shop, before, shop.kill_and_restart_leader)


def test_a_good_revision_passes_an_offline_shop_which_catches_up(shop):
    canary, old, far = (shop.devices[name] for name in SHOPS)
    second = shop.world.push_busybox("app:2", f"{WORKS} ")
    far.machine.link.cut()
    far.stop()
    shop.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "kiosk"}})
    set_price(shop.api, "kiosk", "2")
    changed = shop.daemon_set("kiosk", image=second)
    changed["spec"]["template"]["spec"]["serviceAccountName"] = "kiosk"
    shop.api.patch("DaemonSet", "kiosk", changed)
    shop.wait_running("kiosk", canary=second)

    # A shop that loses its pod before its wave gets one of the stable template, and a token for it.
    lost = shop.pods("kiosk")["old"]["metadata"]
    shop.api.delete("Pod", lost["name"])
    until(lambda: shop.uids("kiosk")["old"] != lost["uid"], "the next pod")
    shop.wait_running("kiosk", old=shop.first_image)
    assert price_on(old, "kiosk") == "1"

    edit_spec(shop.api, "kiosk", soakSeconds=1)
    wait_rollout(shop.api, "kiosk", 120, phase="Complete", healthy=2, offline=1, failed=0)
    shop.wait_running("kiosk", canary=second, old=second)
    far.machine.link.restore()
    far.start()
    shop.wait_running("kiosk", far=second)
    wait_prices("kiosk", {canary: "2", old: "2", far: "2"})
    wait_rollout(shop.api, "kiosk", healthy=3, updated=3, offline=0)


def test_a_pod_that_reads_its_prices_at_the_start_pauses_the_rollout_until_pods_are_restarted(shop):
    def price_in(node):
        name = shop.pods("label")[node]["metadata"]["name"]
        return shop.site.cloudcore("logs", name).stdout.strip()

    script = f"trap exit TERM; echo $price; {WORKS} & wait"
    shop.add_app("label", envFrom=[{"configMapRef": {"name": "label"}}], command=["sh", "-c", script])
    shop.wait_running("label", **dict.fromkeys(SHOPS, shop.first_image))
    before = shop.uids("label")
    set_price(shop.api, "label", "2")
    shop.wait_cause("label", "only when it starts: set restartPods")
    edit_spec(shop.api, "label", onFailure="Pause", timeoutSeconds=1, soakSeconds=0)
    wait_rollout(shop.api, "label", phase="Paused", reason="Failed", failed=1)
    assert shop.uids("label") == before

    edit_spec(shop.api, "label", restartPods=True, timeoutSeconds=600)
    request(shop.api, "label", "resume")
    wait_rollout(shop.api, "label", 120, phase="Complete", healthy=3)
    assert [price_in(node) for node in ("canary", "far")] == ["2", "2"]
    assert shop.uids("label")["old"] != before["old"]


def test_a_rollout_that_is_created_over_outdated_pods_names_them(shop):
    daemon_set = shop.daemon_set("late", command=STOPS_AT_ONCE)
    daemon_set["spec"]["template"]["spec"]["nodeSelector"] = {"ring": "canary"}
    shop.api.create(manifests.config_map("late", {"price": "1"}))
    shop.api.create(daemon_set)
    shop.wait_running("late", canary=shop.first_image)
    shop.kubectl("set", "env", "daemonset/late", "A=1", f"--namespace={shop.site.namespace}")
    shop.add_rollout("late")
    note = "the pod of the DaemonSet late is out of date on canary"
    until(lambda: note in status_of(shop.api, "late")["message"], "the note")


@pytest.fixture(scope="module")
def new_app(shop):
    """A DaemonSet that was created under its rollout, and has reached the canary."""
    shop.api.create(manifests.config_map("new", {"price": "1"}))
    shop.add_rollout("new")
    shop.add_daemon_set("new", command=STOPS_AT_ONCE)
    shop.wait_running("new", canary=shop.first_image)
    return "new"


def test_a_new_daemon_set_that_is_undone_stops_at_the_canary_and_never_ran_elsewhere(shop, new_app):
    first = shop.uids(new_app)["canary"]
    request(shop.api, new_app, "undo")
    until(lambda: shop.uids(new_app)["canary"] != first, "the canary's pod to end")
    until(lambda: "Reverted" in status_of(shop.api, new_app)["waves"][0]["nodes"], "the canary to be back")
    assert not any("startTime" in pod["status"] for pod in shop.pods(new_app).values())


@pytest.fixture(scope="module")
def lamp(shop):
    shop.add_app("lamp", command=STOPS_AT_ONCE)
    shop.wait_running("lamp", **dict.fromkeys(SHOPS, shop.first_image))
    return "lamp"


def test_a_rollback_replaces_a_pod_that_could_not_be_scheduled(shop, lamp):
    namespace = f"--namespace={shop.site.namespace}"
    shop.kubectl("set", "resources", f"daemonset/{lamp}", "--requests=cpu=1000", namespace)
    until(lambda: "canary" not in shop.pods(lamp) and shop.pods(lamp)[None], "a pod that fits on no node")
    request(shop.api, lamp, "undo")
    shop.wait_running(lamp, canary=shop.first_image)


def test_pods_still_run_when_kubernetes_gives_the_same_template_another_hash(shop, lamp):
    """As after an upgrade of Kubernetes, or for a DaemonSet that was restored without its history."""
    shop.api.patch("DaemonSet", lamp, {"status": {"collisionCount": 1}}, subresource="status")
    namespace = f"--namespace={shop.site.namespace}"
    shop.kubectl("delete", "controllerrevisions", f"--selector=app={lamp}", namespace)
    lost = shop.pods(lamp)["far"]["metadata"]
    shop.api.delete("Pod", lost["name"])
    until(lambda: shop.uids(lamp)["far"] != lost["uid"], "the next pod")
    shop.wait_running(lamp, far=shop.first_image)
    label = "controller-revision-hash"
    assert shop.pods(lamp)["far"]["metadata"]["labels"][label] != lost["labels"][label]


def test_a_reverted_image_counts_although_the_rollback_has_restored_it_already(shop):
    """Each app stands for one way of applying. The last rollout has only its DaemonSet."""
    apps = {"client": ["apply"], "server": ["apply", "--server-side"], "only": ["apply"]}
    namespace = f"--namespace={shop.site.namespace}"

    def apply(app, image, *flags):
        daemon_set = shop.daemon_set(app, image=image)
        daemon_set["spec"]["template"]["spec"]["nodeSelector"] = {"ring": "canary"}
        shop.kubectl(*apps.get(app, ["apply"]), *flags, namespace, "-f", "-", stdin=json.dumps(daemon_set))

    everyone, with_prices = [*apps, "unseen"], ["client", "server", "unseen"]
    for app in everyone:
        shop.api.create(manifests.config_map(app, {"price": "1"}))
        apply(app, shop.first_image)
        prices = [rule("ConfigMap", names=[app])] * (app in with_prices)
        create_rollout(shop.api, app, *prices, rule("DaemonSet", "apps/v1", names=[app]), soakSeconds=0)
    for app in everyone:
        wait_rollout(shop.api, app, 120, nodes=1, updated=1, healthy=1)
    for app in everyone:
        set_price(shop.api, app, "2")
        apply(app, shop.missing_image)
    for app in everyone:
        wait_rollout(shop.api, app, 120, phase="RolledBack")
        until_equal(lambda app=app: shop.template_image(app), shop.first_image, f"the template of {app}")

    wait_event(shop.site, shop.api.get("EdgeRollout", "server"), "TemplateRestored")
    apply("server", shop.broken_image, "--dry-run=server")  # cloudcore owns no field that it has restored
    for app in apps:
        apply(app, shop.first_image)
    shop.site.cloudcore("rollout", "resume", "--current", "unseen", namespace)
    for app in everyone:
        shop.site.cloudcore("wait", f"edgerollout/{app}", namespace, "--timeout=2m")
    canary = shop.devices["canary"]
    assert [price_on(canary, app) for app in with_prices] == ["2"] * 3
    assert status_of(shop.api, "only")["revision"] == 1
    assert {shop.template_image(app) for app in everyone} == {shop.first_image}
