"""A stock kubelet's first pod, and the status that it shares with other writers, beside a direct kubelet.

The tests share one shop and run in order; see tests/support/grouping.py.
"""

import json
import re
import socket
from contextlib import contextmanager

import pytest

from lab.manifests import condition, is_ready
from lab.ports import LOOPBACK
from lab.process import run
from lab.waiting import until, until_equal
from lab.world.device import DeviceSpec
from lab.world.shop import Shop
from support.kubelet_checks import readiness, report_status

pytestmark = pytest.mark.isolated
after = pytest.mark.after

DONGLE = "example.com/dongle"
GATE = "example.com/gate"
LOG_PATCHES = {"logging": {"vmodule": [{"filePattern": "status_manager", "verbosity": 3}]}}
REMOVES_MESSAGE = re.escape(r"\"status\":{\"message\":null}}")
FIRST_POD = "test_a_pod_that_is_bound_before_a_slow_kubelets_first_start_runs_with_its_host_ip"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("shop")) as shop:
        often = {"nodeStatusUpdateFrequency": "2s", "nodeStatusReportFrequency": "5m"}
        shop.add_devices(DeviceSpec("till", start_kubelet=False, kubelet_overrides=often | LOG_PATCHES))
        yield shop


@pytest.fixture
def direct(shop):
    return shop.world.add_machine("direct", configuration=json.dumps(LOG_PATCHES))


@pytest.fixture
def till(shop):
    return shop.devices["till"]


@contextmanager
def silent_resolver(device):
    """Takes the machine's DNS queries and answers none, as when its resolver is behind a link that is down."""
    with device.machine.link.inside():
        resolver = socket.socket(type=socket.SOCK_DGRAM)
    with resolver:
        resolver.bind((LOOPBACK, 53))
        resolver.settimeout(60)
        yield resolver


def host_ip_pod(shop, name, node):
    """It is bound already, and logs the hostIP of its downward API."""
    pod = shop.pod(name, node, "echo host=$HOST_IP; trap exit TERM; sleep 9999 & wait", nodeName=node)
    source = {"fieldRef": {"fieldPath": "status.hostIP"}}
    pod["spec"]["containers"][0]["env"] = [{"name": "HOST_IP", "valueFrom": source}]
    return pod


def logged_host_ips(device, pod):
    files = sorted((device.machine.folder / "log" / "pods").glob(f"*_{pod}_*/main/*.log"))
    return [file.read_text().partition("host=")[2].strip() for file in files]


def allocatable_dongles(shop, node):
    return shop.api.get("Node", node)["status"]["allocatable"].get(DONGLE)


def test_a_pod_that_is_bound_before_a_slow_kubelets_first_start_runs_with_its_host_ip(shop, till):
    version = shop.api.create(host_ip_pod(shop, "first", "till"))["metadata"]["resourceVersion"]
    with silent_resolver(till) as resolver:
        till.start_kubelet()
        assert b"\x04till" in resolver.recv(512)
        until(lambda: till.api.get("Pod", "first"), "the pod to be stored")
        assert readiness(shop.site, "till") == ("False", "KubeletStarting", True)
    for event in shop.api.watch(
        f"{shop.api.path('Pod')}?watch=1&timeoutSeconds=60&resourceVersion={version}"
    ):
        status = event["object"]["status"]
        assert status["phase"] != "Failed", status
        if "startTime" in status:
            break
    assert status["hostIP"] == till.machine.address
    until_equal(lambda: logged_host_ips(till, "first"), [till.machine.address], "the pod's log")
    till.wait_schedulable()


@after(FIRST_POD)
def test_with_the_printed_hosts_line_a_kubelet_reports_without_asking_dns(shop, till):
    (command,) = re.findall(r"^# +(.* /etc/hosts)$", till.edgecore("kubelet-config").stdout, re.MULTILINE)
    till.machine.kubelet.kill()
    till.machine.run(["sh", "-c", command])
    with silent_resolver(till) as resolver:
        till.start_kubelet("--max-pods=99")
        until_equal(lambda: shop.api.get("Node", "till")["status"]["capacity"]["pods"], "99", "its report")
        resolver.setblocking(False)
        with pytest.raises(BlockingIOError):
            resolver.recv(512)
    assert till.api.get("Node", "till")["status"]["addresses"][0]["address"] == till.machine.address


@after(FIRST_POD)
def test_an_extended_resource_that_is_added_offline_runs_a_pod_and_can_be_removed(shop, till):
    till.machine.link.cut()
    report_status(shop.site, "Node", "till", {"capacity": {DONGLE: "2"}})
    pod = shop.pod("dongle", "till")
    pod["spec"]["containers"][0]["resources"] = {"limits": {DONGLE: "1"}}
    shop.api.create(pod)
    till.machine.link.restore()
    shop.wait_pod_ready("dongle")
    assert allocatable_dongles(shop, "till") == "2"
    shop.api.delete("Pod", "dongle")
    report_status(shop.site, "Node", "till", {"capacity": {DONGLE: None}})
    until_equal(lambda: allocatable_dongles(shop, "till"), None, "the kubelet to drop the resource")
    assert DONGLE not in shop.api.get("Node", "till")["status"]["capacity"]


def pod_after_a_gate_and_a_message(shop, node, kubelet):
    """The gate makes the kubelet sync the pod within a second, and so adopt the message.

    Every 10 s a kubelet also puts back the status that it last made. If that comes first, it removes the message
    itself, which its log shows, and another pod is tried.
    """
    for name in (f"on-{node}-{number}" for number in range(4)):
        shop.api.create(shop.pod(name, node, readinessGates=[{"conditionType": GATE}]))
        until_equal(lambda name=name: shop.api.get("Pod", name)["status"]["phase"], "Running", name)
        assert not is_ready(shop.api.get("Pod", name))
        status = {"message": "noted", "conditions": [{"type": GATE, "status": "True"}]}
        report_status(shop.site, "Pod", name, status)
        shop.wait_pod_ready(name)
        pod = shop.api.get("Pod", name)
        if not re.search(rf'"Patch status for pod" pod="default/{name}".*{REMOVES_MESSAGE}', kubelet.log()):
            return pod
    pytest.fail(f"the kubelet of {node} removed the message of every pod")


@after(FIRST_POD)
def test_a_gate_and_a_message_fare_as_on_a_direct_node(shop, till, direct):
    on_till = pod_after_a_gate_and_a_message(shop, "till", till.machine.kubelet)
    on_direct = pod_after_a_gate_and_a_message(shop, "direct", direct.kubelet)
    assert condition(on_till, GATE) == condition(on_direct, GATE)
    assert [pod["status"].get("message") for pod in (on_till, on_direct)] == ["noted", "noted"]


@after(FIRST_POD)
def test_after_a_reboot_offline_pods_run_and_every_writers_part_reaches_the_cloud(shop, till):
    till.machine.link.cut()
    report_status(till, "Node", "till", {"conditions": [{"type": "KernelDeadlock", "status": "True"}]})
    theirs = [{"type": "Audited", "status": "True"}, {"type": "Ready", "status": "Unknown", "reason": "Lost"}]
    report_status(shop.site, "Node", "till", {"conditions": theirs})
    report_status(shop.site, "Pod", "first", {"conditions": [{"type": "Ready", "status": "False"}]})
    till.machine.power_off()
    till.machine.power_on()
    until_equal(lambda: logged_host_ips(till, "first"), [till.machine.address] * 2, "the pod to run again")
    till.machine.link.restore()
    till.wait_schedulable()
    shop.wait_pod_ready("first")
    node = shop.api.get("Node", "till")
    assert [condition(node, name)["status"] for name in ("KernelDeadlock", "Audited")] == ["True", "True"]


@after(FIRST_POD)
def test_after_a_reboot_without_a_default_route_pods_run_with_the_last_host_ip(shop, till, monkeypatch):
    machine, plug = till.machine, till.machine.link.plug
    shop.api.create(host_ip_pod(shop, "unrouted", "till"))
    shop.wait_pod_ready("unrouted")
    route = machine.run(["ip", "route", "show", "default"]).stdout.split()

    def plug_without_route():
        plug()
        run([*machine.link.enter, "ip", "route", "del", *route])

    monkeypatch.setattr(machine.link, "plug", plug_without_route)
    machine.power_off()
    machine.power_on()
    until_equal(lambda: logged_host_ips(till, "unrouted"), [machine.address] * 2, "the pod to run again")
    machine.kubelet.wait_for_log("can't get ip address of node")
    machine.run(["ip", "route", "add", *route])


@after(FIRST_POD)
def test_after_the_store_is_wiped_the_running_kubelet_gets_its_pods_again(shop, till):
    (till.data_dir / "store.db").unlink()
    until(lambda: "store.db was deleted" in till.log(), "edgecore to notice")
    shop.api.create(host_ip_pod(shop, "later", "till"))
    until_equal(lambda: logged_host_ips(till, "later"), [till.machine.address], "a new pod")
