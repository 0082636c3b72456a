"""What `helm --wait` and Argo CD make of our kinds."""

from concurrent.futures import ThreadPoolExecutor

import yaml

from cloudcore.install.crds import load_crds
from lab import argocd, manifests
from lab.servers.relay import Relay
from lab.waiting import until
from support.kubelet_checks import announce_kubelet
from support.status_checks import ALLOW, gate, shell, wait_condition

UNKNOWN_KIND = {"apiVersion": "v1", "kind": "ConfigMpa"}


def name_of(manifest):
    return manifest["metadata"]["name"]


def assert_fails(result, manifest, kstatus):
    assert result.returncode, "Helm reported success"
    assert any(
        name_of(manifest) in line and manifest["kind"] in line and f"status: {kstatus}" in line
        for line in result.stderr.splitlines()
    ), result.stderr


def test_nothing_looks_done_while_cloudcore_is_down(make_site, cluster, namespace, helm):
    api = cluster.api.within(namespace)
    task = {"apiVersion": "kubetether.io/v1alpha1", "kind": "Task", "metadata": {"name": "new"}, "spec": {}}
    bodies = [
        manifests.sync_policy("new"),
        manifests.sync_policy("new", kind="ClusterSyncPolicy"),
        manifests.pin("till", api.create(manifests.config_map("menu", {}))),
        manifests.pin("till", api.get("Namespace", namespace)),
        manifests.prepull_job("new", ["kiosk:2"], nodeNames=["till"]),
        manifests.pipeline("new", shell("true"), nodeNames=["till"]),
        manifests.edge_machine("new"),
        manifests.edge_app("new", "kiosk:2"),
        manifests.edge_rollout("new", {"apiVersion": "v1", "kind": "ConfigMap"}),
        task,
    ]
    assert {body["kind"] for body in bodies} == {crd["spec"]["names"]["kind"] for crd in load_crds()}
    result = helm.deploy("all", *bodies, timeout_seconds=8)
    for body in bodies:
        assert_fails(result, body, "InProgress")
        created = api.get(body["kind"], name_of(body))
        assert manifests.condition(created, "Reconciling")["status"] == "True"
        assert argocd.health(created)["status"] == "Progressing"


def test_an_install_fails_for_work_that_fails(site, helm, registry):
    site.add_edge("till", flags=ALLOW)
    missing = f"{registry.address}/missing:1"
    stalled = [
        (manifests.sync_policy("typo", UNKNOWN_KIND), "UnknownKind", "ConfigMpa"),
        (manifests.sync_policy("typo", UNKNOWN_KIND, kind="ClusterSyncPolicy"), "UnknownKind", "ConfigMpa"),
        (manifests.edge_rollout("typo", UNKNOWN_KIND), "UnknownKind", "ConfigMpa"),
        (manifests.pipeline("broken", shell("exit 7"), nodeNames=["till"]), "Failed", "7"),
        (manifests.prepull_job("missing", [missing], nodeNames=["till"], checkItems=[]), "Failed", missing),
        (manifests.edge_machine("till", create=shell("exit 7")), "CreateFailed", "7"),
    ]
    pin = manifests.pin("till", site.api.create(manifests.config_map("menu", {})))
    pin["spec"]["objectKind"] = "ConfigMpa"
    stalled.append((pin, "UnknownKind", "ConfigMpa"))
    result = helm.deploy("stalled", *(body for body, _, _ in stalled))
    assert "deadline exceeded" not in result.stderr
    for body, reason, cause in stalled:
        assert_fails(result, body, "Failed")
        assert cause in wait_condition(site, body["kind"], name_of(body), "Stalled", reason)["message"]
    (task,) = site.api.names("Task")
    wait_condition(site, "Task", task, "Stalled", "Failed")

    # A pull is tried again without end, so this one fails by Helm's time-out.
    announce_kubelet(site, site.edges["till"])
    app = manifests.edge_app("kiosk", missing, prepull=True)
    assert_fails(helm.deploy("app", app, timeout_seconds=8), app, "InProgress")
    ready = until(
        lambda: (
            (one := manifests.condition(site.api.get("EdgeApp", "kiosk"), "Prepull"))["reason"]
            == "PullFailed"
            and one
        ),
        "the pull to fail",
    )
    assert missing in ready["message"]
    wait_condition(site, "EdgeApp", "kiosk", "Reconciling", "WaitingForImage")


def test_an_install_succeeds_only_once_the_work_is_done(site, helm, registry, tmp_path):
    _, store = site.add_edge("till", flags=ALLOW), site.add_edge("store", labels={"role": "store"})
    menu = site.api.create(manifests.config_map("menu", {}))
    with Relay(registry.port) as relay, ThreadPoolExecutor(5) as threads:
        image = registry.push("kiosk:2").replace(f":{registry.port}/", f":{relay.port}/")
        releases = {
            "policy": (
                manifests.sync_policy("menus", node_labels={"role": "store"}),
                "NodesLagging",
                "InSync",
            ),
            "pin": (manifests.pin("store", menu), "NotDelivered", "Delivered"),
            "pipeline": (
                manifests.pipeline("gated", shell(gate(tmp_path / "open")), nodeNames=["till"]),
                "Running",
                "Succeeded",
            ),
            "machine": (
                manifests.edge_machine("till", create=shell(gate(tmp_path / "open"))),
                "Running",
                "Applied",
            ),
            "job": (
                manifests.prepull_job("slow", [image], nodeNames=["till"], checkItems=[]),
                "Running",
                "Succeeded",
            ),
        }
        store.stop()
        relay.stall()
        try:
            installs = [threads.submit(helm.deploy, name, body) for name, (body, _, _) in releases.items()]
            for body, waiting, _ in releases.values():
                wait_condition(site, body["kind"], name_of(body), "Reconciling", waiting)
            (task,) = until(lambda: site.api.names("Task"), "the Task")
            wait_condition(site, "Task", task, "Reconciling", "Running")
            store.start()
            for install in installs[:2]:
                assert install.result().returncode == 0, install.result().stderr
            assert store.api.find("ConfigMap", "menu")
            assert not any(install.done() for install in installs[2:])
        finally:
            (tmp_path / "open").touch()
            relay.restore()
        for install in installs:
            assert install.result().returncode == 0, install.result().stderr
    for body, _, done in releases.values():
        wait_condition(site, body["kind"], name_of(body), "Ready", done)
    wait_condition(site, "Task", task, "Ready", "Success")


def test_the_health_checks_patch_the_settings_of_argo_cd(cluster, namespace):
    api = cluster.api.within(namespace)
    api.create(manifests.config_map("argocd-cm", {"url": "https://argocd.example"}))
    cluster.kubectl(
        "-n", namespace, "patch", "configmap", "argocd-cm", f"--patch-file={argocd.HEALTH_CHECKS}"
    )
    settings = api.get("ConfigMap", "argocd-cm")["data"]
    assert settings.pop("url") and settings == yaml.safe_load(argocd.HEALTH_CHECKS.read_text())["data"]
    assert set(settings) == {
        f"resource.customizations.health.{crd['spec']['group']}_{crd['spec']['names']['kind']}"
        for crd in load_crds()
    }
