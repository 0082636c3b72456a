"""A stock kubelet and kube-proxy on edgecore, under a real control plane.

A World is slow to start, so the tests share one and run in order; see tests/support/grouping.py. `till` runs the
workloads. `spare` loses its kubelet meanwhile, and is Ready again during till's outage, because Kubernetes evicts
nothing while every node is down.
"""

import re
from collections import Counter
from functools import partial

import pytest

from lab import manifests
from lab.bench.estimates import Estimates
from lab.chaos.damage import INDEX, damage_byte
from lab.manifests import condition, is_ready
from lab.process import Process
from lab.site import CLOUDCORE
from lab.waiting import until, until_equal
from support.kubectl_shop import device_addresses
from support.shop import (
    EVICTION_SECONDS,
    NODE_PORT,
    ON_TILL,
    TOKEN_PATH,
    kiosk_pods,
    lasting_pods,
    open_shop,
)
from support.templates import set_labels

pytestmark = pytest.mark.isolated
after = pytest.mark.after

EITHER_NODE = {
    "nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [
                {
                    "matchExpressions": [
                        {"key": "kubernetes.io/hostname", "operator": "In", "values": ["till"]}
                    ]
                },
                {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["spare"]}]},
            ]
        }
    }
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with open_shop(tmp_path_factory.mktemp("shop")) as shop:
        yield shop


def test_kubelets_are_noticed(shop):
    machine = shop.till.machine
    for node in (shop.till, shop.spare):
        assert ("kubetether.io/no-kubelet", "NoSchedule") in shop.taints(node.name)
        node.start_kubelet()
    shop.till.start_proxy()
    for node in (shop.till, shop.spare):
        node.wait_schedulable()
    assert device_addresses(shop.api.get("Node", "till"))["InternalIP"] == machine.address


@after("test_kubelets_are_noticed")
@pytest.mark.parametrize("own_affinity", [{}, EITHER_NODE], ids=["no affinity", "an affinity for the edges"])
def test_the_charts_pods_are_not_scheduled_to_an_edge(shop, own_affinity):
    values = {"affinity": own_affinity, "tolerations": [{"operator": "Exists"}]}
    rendered = shop.helm.template(values | {"advertise": {"brokers": ["mqtts://edge.example.com"]}})
    specs = [one["spec"]["template"]["spec"] for one in rendered if one["kind"] in ("Deployment", "Job")]

    def scheduling(spec):
        """Of a pod that is placed like one of the chart's."""
        placement = {field: spec[field] for field in ("affinity", "tolerations")} | {"nodeSelector": {}}
        pod = shop.pod_spec("true") | placement | {"terminationGracePeriodSeconds": 0}
        # It is deleted at once, so the API server might refuse its token.
        shop.create("v1", "Pod", "placed", pod | {"automountServiceAccountToken": False})
        scheduled = until(lambda: condition(shop.api.get("Pod", "placed"), "PodScheduled"), "the scheduler")
        shop.api.delete("Pod", "placed")
        return scheduled.get("reason", "Scheduled")

    assert [scheduling(spec) for spec in specs] == ["Unschedulable"] * 3
    assert scheduling(values) == "Scheduled"


@after("test_kubelets_are_noticed")
def test_a_daemon_set_completes(shop):
    labels = {"app": "agent"}
    spec = {"containers": [{"name": "main", "image": shop.world.busybox_image}]}
    template = {"metadata": {"labels": labels}, "spec": spec}
    shop.create("apps/v1", "DaemonSet", "agent", {"selector": {"matchLabels": labels}, "template": template})
    until_equal(lambda: shop.api.get("DaemonSet", "agent")["status"]["numberReady"], 2, "a pod on each node")
    # A dead kubelet takes most of a minute to show, and the next tests use that time.
    shop.spare.machine.kubelet.kill()


@after("test_kubelets_are_noticed")
def test_workloads_start(shop):
    shop.api.create(manifests.config_map("settings", {"text": "first"}))
    keeper = shop.pod_spec(
        "echo run $(cat /proc/sys/kernel/random/uuid); echo serving; httpd -p 8080 -h /; "
        "while sleep 1; do cat /settings/text; echo; done",
        volumeMounts=[{"name": "settings", "mountPath": "/settings"}],
    )
    keeper["volumes"] = [{"name": "settings", "configMap": {"name": "settings"}}]
    shop.create("v1", "Pod", "keeper", keeper)

    polite = shop.pod_spec(
        "trap 'sleep 1; touch /disk/said-goodbye; exit' TERM; touch /disk/listening; sleep 9999 & wait",
        volumeMounts=[{"name": "disk", "mountPath": "/disk"}],
    )
    polite["volumes"] = [{"name": "disk", "hostPath": {"path": "/var/lib"}}]
    shop.create("v1", "Pod", "polite", polite)

    once = shop.pod_spec("true") | {"restartPolicy": "Never"}
    shop.create("batch/v1", "Job", "once", {"template": {"spec": once}})

    spec = {"nodeSelector": ON_TILL, "prepull": True, "expose": {"mode": "nodeport", "nodePort": NODE_PORT}}
    installed = shop.helm.deploy("kiosk", manifests.edge_app("kiosk", shop.world.busybox_image, **spec))
    assert installed.returncode == 0, installed.stderr
    (pod,) = kiosk_pods(shop.api)
    assert is_ready(pod)
    until_equal(shop.kiosk, pod["metadata"]["name"], "the app to answer on its node port")
    until(lambda: condition(shop.api.get("Job", "once"), "Complete")["status"] == "True", "the Job to end")

    opt_in = {"kubetether.io/evict-after": f"{EVICTION_SECONDS + 2}s"}
    shop.create("v1", "Pod", "mover", shop.pod_spec("trap exit TERM; sleep 9999 & wait"), annotations=opt_in)
    for name in ("keeper", "polite", "mover"):
        shop.wait_pod_ready(name)


@after("test_workloads_start")
def test_events_reach_the_cloud(shop):
    def seen():
        events = shop.api.list("Event", fields="involvedObject.name=keeper,reason=Started")
        return [event["source"] for event in events]

    until_equal(seen, [{"component": "kubelet", "host": "till"}], "the kubelet's event")


@after("test_workloads_start")
def test_an_edit_reaches_the_file_and_the_followed_log(shop):
    command = [*CLOUDCORE, "logs", "keeper", "-f", "--kubeconfig", shop.world.cluster.kubeconfig]
    with Process(command, shop.site.folder / "followed.log") as follower:
        follower.wait_for_log(r"\Arun \S+\nserving\nfirst$")
        shop.edit_settings("second")
        follower.wait_for_log("^second$")
    assert shop.keepers_log("-c", "main", "--tail=1") == ["second"]


@after("test_an_edit_reaches_the_file_and_the_followed_log")
def test_a_stored_edit_reaches_the_file_while_the_link_is_cut(shop, link_restored_afterwards):
    till = shop.till
    shop.edit_settings("online")
    with till.machine.kubelet_stopped():
        shop.api.patch("ConfigMap", "settings", {"data": {"text": "second"}})
        until_equal(lambda: till.api.get("ConfigMap", "settings")["data"]["text"], "second", "the disk")
        till.machine.link.cut()
        assert shop.keepers_file("/settings/text") == "online"
    until_equal(lambda: shop.keepers_file("/settings/text"), "second", "the edit to reach the file")


@after("test_kubelets_are_noticed")
def test_every_kind_of_volume_follows_its_object_and_nothing_else_changes(shop):
    annotations = {"path": "text", "fieldRef": {"fieldPath": "metadata.annotations"}}
    sources = {
        "secret": {"secret": {"secretName": "password"}},
        "projected-map": {"projected": {"sources": [{"configMap": {"name": "part"}}]}},
        "projected-secret": {"projected": {"sources": [{"secret": {"name": "part"}}]}},
        "optional": {"configMap": {"name": "offers", "optional": True}},
        "downward": {"downwardAPI": {"items": [annotations]}},
    }
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in sources]
    spec = shop.pod_spec("httpd -f -p 8080 -h /", volumeMounts=mounts)
    spec["volumes"] = [{"name": name} | source for name, source in sources.items()]
    objects = {
        "secret": partial(manifests.secret, "password"),
        "projected-map": partial(manifests.config_map, "part"),
        "projected-secret": partial(manifests.secret, "part"),
    }
    for make in objects.values():
        shop.api.create(make({"text": "first"}))
    shop.create("v1", "Pod", "reader", spec | {"terminationGracePeriodSeconds": 0})
    shop.wait_pod_ready("reader")
    before = shop.api.get("Pod", "reader")

    def read(volume):
        try:
            return shop.page(before["status"]["podIP"], 8080, f"/{volume}/text")
        except OSError as error:
            return str(error)

    until_equal(lambda: read("secret"), "first", "the pod to serve")
    shown = read("downward")
    assert "kubernetes.io/config.seen" in shown
    for volume, make in objects.items():
        shop.api.replace(make({"text": "second"}))
        until_equal(partial(read, volume), "second", f"the edit to reach /{volume}")
    for number in range(20):
        shop.api.apply(manifests.config_map("offers", {"text": str(number)}))
    until_equal(lambda: read("optional"), "19", "the last edit of a new, optional ConfigMap")
    shop.api.delete("ConfigMap", "offers")
    until_equal(lambda: read("optional"), "/optional/text answered 404", "its file to go")

    assert read("downward") == shown
    for api in (shop.api, shop.till.api):
        now = api.get("Pod", "reader")
        assert now["spec"] == before["spec"]
        assert now["status"]["containerStatuses"] == before["status"]["containerStatuses"]
    shop.api.delete("Pod", "reader")


@after("test_kubelets_are_noticed")
def test_a_pods_template_follows_the_nodes_label_although_it_is_immutable(shop):
    set_labels(shop.site, "till", currency="EUR")
    shop.api.create(manifests.template("money", {"text": "{{ node.labels.currency }}"}) | {"immutable": True})
    spec = shop.pod_spec(
        "httpd -f -p 8080 -h /money", volumeMounts=[{"name": "money", "mountPath": "/money"}]
    )
    spec["volumes"] = [{"name": "money", "configMap": {"name": "money"}}]
    shop.create("v1", "Pod", "cashier", spec | {"terminationGracePeriodSeconds": 0})
    shop.wait_pod_ready("cashier")
    read = partial(shop.page, shop.api.get("Pod", "cashier")["status"]["podIP"], 8080, "/text")
    until_equal(read, "EUR", "the pod to serve")
    set_labels(shop.site, "till", currency="CHF")
    until_equal(read, "CHF", "the new value to reach the file")
    shop.api.delete("Pod", "cashier")


@after("test_events_reach_the_cloud", "test_an_edit_reaches_the_file_and_the_followed_log")
def test_a_kubelets_bytes_are_split_by_cause(shop):
    causes = {"status", "events", "streams", "calls", "sessions", "v1/Pod", "v1/ConfigMap"}
    assert causes <= Estimates(shop.site).of("till").keys()


@after("test_workloads_start")
def test_a_deleted_pod_ends_gracefully(shop):
    disk = shop.till.machine.folder / "lib"
    until((disk / "listening").exists, "the pod to handle SIGTERM")
    shop.api.delete("Pod", "polite")
    until(lambda: shop.api.find("Pod", "polite") is None, "the pod to leave the API")
    assert (disk / "said-goodbye").exists()
    until(lambda: shop.till.api.find("Pod", "polite") is None, "the pod to leave the local API")


@after("test_kubelets_are_noticed")
def test_an_app_with_a_missing_image_fails_its_install(shop):
    image = shop.world.busybox_image.rpartition("/")[0] + "/missing:1"
    app = manifests.edge_app("absent", image, nodeSelector=ON_TILL)
    installed = shop.helm.deploy("absent", app, timeout_seconds=5)
    assert installed.returncode and "status: InProgress" in installed.stderr, installed.stderr
    until(lambda: shop.api.list("Event", fields="reason=Failed"), "the kubelet to fail the pull")
    assert condition(shop.api.get("EdgeApp", "absent"), "Reconciling")["status"] == "True"
    shop.helm("uninstall", "absent")
    until(lambda: not shop.api.list("Pod", labels="kubetether.io/app=absent"), "its pod to go")


@after("test_workloads_start")
def test_an_update_is_pulled_and_rolls_out(shop):
    image = shop.world.push_busybox(
        "kiosk:2", "mkdir /v2; echo two > /v2/index.html; httpd -f -p 8080 -h /v2"
    )
    generation = shop.api.patch("EdgeApp", "kiosk", {"spec": {"image": image}})["metadata"]["generation"]

    def readiness():
        ready = condition(shop.api.get("EdgeApp", "kiosk"), "Ready")
        return ready["status"], ready["observedGeneration"]

    until_equal(readiness, ("True", generation), "the update to roll out")
    until(lambda: len(kiosk_pods(shop.api)) == 1, "the old pod to go")
    until_equal(shop.kiosk, "two", "the new version to answer")
    fields = f"involvedObject.name={kiosk_pods(shop.api)[0]['metadata']['name']},reason=Pulled"
    (pulled,) = until(lambda: shop.api.list("Event", fields=fields), "the kubelet to report on the image")
    assert "already present" in pulled["message"]


@after("test_workloads_start")
def test_no_call_to_the_local_api_keeps_failing(shop):
    """So far nothing was broken. A call may still lose a race, as with a pod's deletion."""
    machine = shop.till.machine
    callers = (
        "reflector|status_manager|event|event_broadcaster|controller|nodelease|kubelet_node_status|projected"
    )
    log = machine.kubelet.log() + machine.proxy.log()
    # cloudcore sends a kubelet's kinds only after its first call, so the first list of each kind may be too
    # early. Those lists are different calls that log from one place, so they are counted by kind.
    too_early = r"(?:.*failed to list (\S+): .* have not been loaded from the cloud yet)?"
    counts = Counter(re.findall(rf"^[EW]\d.*? ((?:{callers})\.go:\d+)\]{too_early}", log, re.MULTILINE))
    assert {place: count for place, count in counts.items() if count > 3} == {}


@after("test_an_edit_reaches_the_file_and_the_followed_log", "test_an_update_is_pulled_and_rolls_out")
def test_pods_come_back_offline(shop):
    till = shop.till
    shop.keepers_first_log_line = shop.keepers_log()[0]
    before = lasting_pods(shop.api)
    till.machine.link.cut()
    till.machine.power_off()
    till.machine.power_on()

    def restarted():
        return {
            name: (pod["ready"], pod["restarts"], pod["address"] != before[name]["address"])
            for name, pod in lasting_pods(till.api).items()
        }

    until_equal(restarted, dict.fromkeys(before, (True, 1, True)), "the pods to run at new addresses")
    (kiosk,) = kiosk_pods(till.api)
    until_equal(lambda: shop.page(kiosk["status"]["podIP"], 8080), "two", "the app at its new address")
    until_equal(shop.kiosk, "two", "the app to answer on its node port")
    until_equal(lambda: shop.keepers_file("/settings/text"), "second", "the ConfigMap to be mounted")
    assert shop.user_of(shop.keepers_file(TOKEN_PATH))["extra"]["authentication.kubernetes.io/pod-name"] == [
        "keeper"
    ]


@after("test_kubelets_are_noticed")
def test_a_dead_kubelet_shows_and_recovers(shop):
    def readiness():
        ready = condition(shop.api.get("Node", "spare"), "Ready")
        return ready["status"], ready["reason"]

    shop.spare.machine.kubelet.kill()  # unless an earlier test did
    until_equal(readiness, ("False", "KubeletSilent"), "the dead kubelet to show", 90)
    assert shop.spare.running
    shop.spare.machine.kubelet.start()
    shop.spare.wait_schedulable()


@after("test_pods_come_back_offline", "test_a_dead_kubelet_shows_and_recovers")
def test_only_the_pod_that_opted_in_is_evicted(shop):
    unreachable = ("node.kubernetes.io/unreachable", "NoExecute")
    until(lambda: unreachable in shop.taints("till"), "the node to be tainted as unreachable", 90)
    # Its toleration is longer than the cluster's default, so any other pod would have gone first.
    until(lambda: shop.api.get("Pod", "mover")["metadata"]["deletionTimestamp"], "the eviction")
    assert [pod["deleted"] for pod in lasting_pods(shop.api).values()] == [False, False]


@after("test_only_the_pod_that_opted_in_is_evicted")
def test_the_cloud_catches_up(shop):
    on_the_edge = lasting_pods(shop.till.api)
    assert lasting_pods(shop.api) != on_the_edge
    shop.till.machine.link.restore()
    until_equal(lambda: lasting_pods(shop.api), on_the_edge, "the cloud to show the true status")
    shop.till.wait_schedulable()
    until(lambda: shop.api.find("Pod", "mover") is None, "the evicted pod to end")
    until_equal(shop.kiosk, "two", "the app to answer on its node port")
    assert shop.keepers_log("--previous")[0] == shop.keepers_first_log_line != shop.keepers_log()[0]
    assert lasting_pods(shop.till.api) == on_the_edge


@pytest.fixture
def link_restored_afterwards(shop):
    """So that a failure during an outage does not fail the next test too."""
    yield
    shop.till.machine.link.restore()


def delete_store(node):
    (node.data_dir / "store.db").unlink()
    for path in node.data_dir.glob("store.db-*"):
        path.unlink(missing_ok=True)


@after("test_a_daemon_set_completes", "test_a_deleted_pod_ends_gracefully", "test_the_cloud_catches_up")
def test_a_lost_store_stops_no_container(shop, link_restored_afterwards):
    machine = shop.till.machine
    pods = lasting_pods(shop.api)
    # A sandbox and a container for each of these, and for the DaemonSet's pod.
    until_equal(lambda: len(machine.running_containers()), 2 * (len(pods) + 1), "the others to have ended")
    containers = machine.running_containers()

    def heals(text):
        shop.edit_settings(text)
        # A new pod runs only once the kubelet has listed its pods again.
        shop.create("v1", "Pod", text, shop.pod_spec("true") | {"restartPolicy": "Never"})
        until_equal(lambda: shop.api.get("Pod", text)["status"]["phase"], "Succeeded", "a new pod to run")
        assert containers <= machine.running_containers()
        until_equal(lambda: lasting_pods(shop.api), pods, "the status to be as it was")

    delete_store(shop.till)
    heals("online")
    assert (shop.till.data_dir / "store.db").exists()

    machine.link.cut()
    known = len(machine.kubelet.log())
    shop.till.kill()
    delete_store(shop.till)
    shop.till.start()
    until(
        lambda: re.search(r'have not arrived.*type="\*v1\.Pod"', machine.kubelet.log()[known:]),
        "the kubelet to ask the empty store for its pods",
    )
    assert shop.kiosk() == "two"
    machine.link.restore()
    heals("offline")


@after("test_a_daemon_set_completes", "test_a_deleted_pod_ends_gracefully", "test_the_cloud_catches_up")
def test_a_damaged_byte_stops_no_container(shop, link_restored_afterwards):
    till, machine = shop.till, shop.till.machine
    pods = lasting_pods(shop.api)
    until_equal(lambda: len(machine.running_containers()), 2 * (len(pods) + 1), "the others to have ended")
    containers = machine.running_containers()

    def refuses_the_kubelets_list(restart):
        known = len(machine.kubelet.log())
        restart()
        until(
            lambda: re.search(r'keeper is damaged.*type="\*v1\.Pod"', machine.kubelet.log()[known:]),
            "the kubelet to list its pods",
        )
        assert containers <= machine.running_containers()
        assert shop.kiosk() == "two"
        assert till.api.get("Node", "till") and len(kiosk_pods(till.api)) == 1

    machine.link.cut()
    damage_byte(till.data_dir, "v1/Pod", "keeper")
    damage_byte(till.data_dir, "v1/ConfigMap", "settings", "hash")
    refuses_the_kubelets_list(machine.kubelet.restart)
    till.kill()
    damage_byte(till.data_dir, "v1/Pod", next(name for name in pods if name != "keeper"), INDEX)
    till.start()
    refuses_the_kubelets_list(machine.kubelet.restart)

    machine.link.restore()
    till.wait_for_log("no object in store.db is withheld")
    # The file changes only once the kubelet has its pods again.
    shop.edit_settings("healed")
    assert containers <= machine.running_containers()
    until_equal(lambda: lasting_pods(shop.api), pods, "the status to be as it was")
    assert not (till.data_dir / "store.db.corrupt").exists()


@after("test_kubelets_are_noticed")
def test_a_pod_runs_and_ends_with_the_rights_of_watch_namespaces(shop):
    namespace = shop.site.namespace
    shop.restart_cloudcore(f"--watch-namespace={namespace}", chart_values={"watchNamespaces": [namespace]})

    shop.create("v1", "Pod", "watched", shop.pod_spec("trap exit TERM; httpd -f -p 8080 -h / & wait"))

    shop.wait_pod_ready("watched")
    address = shop.api.get("Pod", "watched")["status"]["podIP"]
    token = until(lambda: shop.page(address, 8080, TOKEN_PATH), "the pod's token")
    assert shop.user_of(token)["extra"]["authentication.kubernetes.io/pod-name"] == ["watched"]
    until(lambda: shop.api.list("Event", fields="involvedObject.name=watched,reason=Started"), "its event")
    shop.api.delete("Pod", "watched")
    until(lambda: shop.api.find("Pod", "watched") is None, "the pod to leave the API")


@after("test_kubelets_are_noticed")
def test_cloudcore_never_lacked_a_right(shop):
    assert not re.findall(".*(?:forbidden|impersonat).*", shop.site.cloud.log(), re.IGNORECASE)


@after("test_kubelets_are_noticed")
def test_no_daemon_logs_a_traceback_or_keeps_repeating_a_warning(shop):
    lines = [line for log in shop.site.logs().values() for line in log.splitlines()]
    assert not [line for line in lines if "Traceback" in line]
    counts = Counter(re.sub(r"\d+", "", line) for line in lines if re.search(r"\b(WARNING|ERROR)\b", line))
    assert {line: count for line, count in counts.items() if count > 5} == {}
