"""A node's byte budget, with real image transfers. The tests share a node, and its count."""

import json
import math
import os
import re
import time
import uuid
import zlib
from contextlib import contextmanager

import pytest

from cloudcore.controllers.nodes.vitals import read_vitals
from cloudcore.kube.node_budget import BUDGET_ANNOTATION
from lab.bench.estimates import Estimates
from lab.bench.fixture import random_text
from lab.clocks import WallClock
from lab.manifests import condition, config_map, sync_policy
from lab.servers.registry import Registry
from lab.waiting import until, until_equal
from proto.messages import KubeletHealth, StreamClose, StreamData, StreamOpen
from proto.streams.api import DEFLATE_WINDOW_BITS
from proto.sync.status_edits import digest
from proto.traffic import stream_ip_bytes
from support.api_relay import ApiRelay
from support.ha_checks import FAR, wait_sessions
from support.job_checks import KIND, nodes_of, run_job, start_job, status_of, wait_ended
from support.metric_pages import series
from support.untrusted_device import connected, numbers, own_pod

MB = 1_000_000
CONDITION = "BudgetExhausted"


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="module")
def site(module_site, registry):
    module_site.cloud.command.append(f"--image-registry=http://{registry.address}")
    module_site.cloud.restart()
    flags = ["--images-over-link", "--max-used-percent=100"]
    module_site.add_edge(FAR, relay=module_site.add_rate_limited_relay(), flags=flags)
    return module_site


@pytest.fixture(scope="module")
def estimates(site):
    return Estimates(site)


@pytest.fixture(autouse=True)
def no_budget_left_over(site):
    yield
    site.edges[FAR].link.bits_per_second = math.inf
    site.api.delete_all(KIND, site.namespace)
    set_budget(site, None)
    until(lambda: budget_condition(site).get("status") != "True", "the condition to clear")


def set_budget(site, text, node=FAR):
    site.api.patch("Node", node, {"metadata": {"annotations": {BUDGET_ANNOTATION: text}}})


def leave_room(site, estimates, room_bytes, node=FAR):
    limit_bytes = until(lambda: estimates.of(node).total(), "the node's count") + room_bytes
    set_budget(site, f"{limit_bytes}B/month", node)
    return limit_bytes


def budget_condition(site, node=FAR):
    return condition(site.api.get("Node", node), CONDITION)


def wait_reason(site, reason, node=FAR):
    until_equal(lambda: budget_condition(site, node).get("reason"), reason, "the condition's reason")
    return budget_condition(site, node)


def stored(site, node=FAR):
    return read_vitals(site.api.get("Lease", node, "kube-node-lease"))


def new_image(registry, size_bytes):
    return registry.push(f"app-{uuid.uuid4().hex[:8]}:1", [os.urandom(size_bytes)])


def layer_bytes(registry, image):
    return sum(len(layer.content) for layer in registry.images[image].layers)


def status_line(site, node):
    result = site.cloudcore("status")
    return next(line for line in result.stdout.splitlines() if line.startswith(f"{node} ")), result.stderr


def times_told_to_wait(cloud):
    return cloud.metric("kubetether_image_requests_total", answer="budget")


def test_a_transfer_that_does_not_fit_waits_everywhere_and_starts_when_the_budget_grows(
    site, estimates, registry
):
    assert run_job(site, "first", [new_image(registry, 2 * MB)], FAR)["phase"] == "Completed"
    image, before = new_image(registry, 2 * MB), estimates.of(FAR)
    limit_bytes = leave_room(site, estimates, MB)
    start_job(site, "waits", [image], FAR)
    message = wait_reason(site, "TransferWaiting")["message"]
    assert re.match(r"a transfer of 2\.[01] MiB ", message)
    until(lambda: message in nodes_of(status_of(site, "waits"))[FAR].get("reason", ""), "the job to say so")
    assert (estimates.of(FAR) - before)["images"] < 10_000

    line, notices = status_line(site, FAR)
    assert re.search(rf" \d+% of {limit_bytes}B/month, a transfer ", line) and message in notices
    described = json.loads(site.cloudcore("describe", FAR, "-o", "json").stdout)
    assert (described["budget"]["limitBytes"], described["budget"]["wait"]) == (limit_bytes, message)
    assert described["budget"]["usedBytes"] == described["vitals"]["ipBytesThisMonth"]["total"] > 0
    assert described["vitals"]["pullsDirectly"] is False
    page = series(estimates.page())
    assert page["kubetether_node_budget_bytes", FAR, "month"] == limit_bytes
    assert 0 < page["kubetether_node_budget_used_bytes", FAR, "month"] < limit_bytes
    assert page["kubetether_node_budget_exhausted", "TransferWaiting", FAR] == 1
    assert site.cloud.metric("kubetether_budget_exhausted_nodes", reason="TransferWaiting") == 1

    before = estimates.of(FAR)
    set_budget(site, " 1 gib per Month")
    assert wait_ended(site, "waits")["phase"] == "Completed"
    assert wait_reason(site, "WithinBudget")["status"] == "False"
    moved = estimates.of(FAR) - before
    assert moved["images"] == pytest.approx(stream_ip_bytes(layer_bytes(registry, image)), rel=0.03)
    assert moved["api"] == 0


def test_of_two_transfers_only_the_one_that_fits_starts(site, estimates, registry):
    leave_room(site, estimates, 1_500_000)
    site.edges[FAR].link.bits_per_second = 4 * MB
    before = estimates.of(FAR)
    for name in ("one", "other"):
        start_job(site, name, [new_image(registry, MB)], FAR)
    wait_reason(site, "TransferWaiting")
    until(
        lambda: any(status_of(site, name).get("phase") == "Completed" for name in ("one", "other")), "one job"
    )
    assert (estimates.of(FAR) - before)["images"] == pytest.approx(stream_ip_bytes(MB), rel=0.06)
    assert budget_condition(site)["status"] == "True"
    site.api.delete_all(KIND, site.namespace)
    wait_reason(site, "WithinBudget")


def test_a_transfer_stops_past_the_budget_and_a_crash_forgets_little_of_it(site, estimates, registry):
    limit_bytes = leave_room(site, estimates, 4 * MB)
    site.edges[FAR].link.bits_per_second = 2 * MB
    before = estimates.of(FAR)
    start_job(site, "stops", [new_image(registry, 3 * MB)], FAR)
    saved = {stored(site).ip_bytes_this_month.images}  # renewals alone would be 20 s apart
    until(lambda: saved.add(stored(site).ip_bytes_this_month.images) or len(saved) > 3, "three saves")
    waits = times_told_to_wait(site.cloud)
    set_budget(site, f"{limit_bytes - 4 * MB}B/month")
    past = wait_reason(site, "BudgetUsed")
    until(lambda: times_told_to_wait(site.cloud) > waits, "the node to ask again")
    counted_bytes = estimates.of(FAR)["images"]
    assert counted_bytes - before["images"] < 2.5 * MB

    site.cloud.kill()
    site.cloud.start()
    until(lambda: times_told_to_wait(site.cloud), "the node to ask again")
    assert estimates.of(FAR)["images"] == pytest.approx(counted_bytes, abs=50_000)
    assert budget_condition(site)["lastTransitionTime"] == past["lastTransitionTime"]

    site.edges[FAR].link.bits_per_second = math.inf
    set_budget(site, None)
    assert wait_ended(site, "stops")["phase"] == "Completed"
    assert (estimates.of(FAR) - before)["images"] < 1.08 * stream_ip_bytes(3 * MB)


def test_the_condition_is_not_written_again_over_a_reconnect_or_a_handover(site, estimates, registry):
    limit_bytes = leave_room(site, estimates, 200_000)
    start_job(site, "large", [new_image(registry, limit_bytes)], FAR)
    first = wait_reason(site, "TransferTooLarge")
    assert "can never fit" in first["message"]

    waits = times_told_to_wait(site.cloud)
    site.edges[FAR].restart()
    until(lambda: times_told_to_wait(site.cloud) > waits, "the node to ask in its new session")
    replica = site.add_replica(start=False)
    replica.command.append(site.cloud.command[-1])
    replica.start()
    wait_sessions([site.cloud, replica], [0, 1])
    until(lambda: times_told_to_wait(replica), "the node to ask the other replica")
    waits = times_told_to_wait(site.cloud)
    assert replica.stop() == 0
    until(lambda: times_told_to_wait(site.cloud) > waits, "the node to come back")
    assert budget_condition(site) == first


def test_objects_go_on_past_the_budget_and_take_a_node_there(site, estimates):
    site.api.create(sync_policy("all"))
    leave_room(site, estimates, 50_000)
    for name in ("before", "after"):
        site.api.create(config_map(name, {"text": random_text(100_000)}))
        until(lambda name=name: site.edges[FAR].api.get("ConfigMap", name), "the ConfigMap")
        wait_reason(site, "BudgetUsed")
    site.api.delete("SyncPolicy", "all")


def test_a_mistake_in_the_annotation_is_shown_and_is_not_taken_for_no_limit(site, registry):
    waits = times_told_to_wait(site.cloud)
    set_budget(site, "200MB/week")
    assert (
        "'200MB/week', but the period must be day or month" in wait_reason(site, "InvalidBudget")["message"]
    )
    start_job(site, "held", [new_image(registry, 1000)], FAR)
    until(lambda: times_told_to_wait(site.cloud) > waits, "the node to be told to wait")
    line, notices = status_line(site, FAR)
    assert line.endswith(" invalid") and "the period must be day or month" in notices

    changes = {BUDGET_ANNOTATION: None, "kubetether.io/bugdet": "1MB/day"}
    site.api.patch("Node", FAR, {"metadata": {"annotations": changes}})
    assert wait_ended(site, "held")["phase"] == "Completed"
    wait_reason(site, "NoBudget")
    until(
        lambda: (
            f"did you mean {BUDGET_ANNOTATION}?" in site.cluster.kubectl("get", "events", "-n", "default")
        ),
        "a Warning Event",
    )


def test_direct_pulls_are_shown_apart_and_each_is_counted_once(site, registry):
    edge = site.add_edge("direct", flags=["--max-used-percent=100"])
    image = new_image(registry, MB)
    with Registry(site.folder / "stalled") as stalled:
        # The second image keeps the job running, so the node repeats its report on the first.
        second = stalled.push("second:1")
        stalled.pause()
        start_job(site, "direct", [image, second], "direct")
        first_bytes = until(lambda: stored(site, "direct").direct_bytes_this_month, "the first image")
        assert first_bytes == pytest.approx(MB, rel=0.01)
        site.cloud.restart()
        wait_sessions([site.cloud], [2])
        stalled.resume()
        assert wait_ended(site, "direct")["phase"] == "Completed"
    until(lambda: stored(site, "direct").direct_bytes_this_month > first_bytes, "the second image")
    vitals = stored(site, "direct")
    assert (
        vitals.direct_bytes_this_month < first_bytes + 50_000 and vitals.ip_bytes_this_month.total < MB / 10
    )

    line, notices = status_line(site, "direct")
    assert re.search(r"KiB\+9\d\d\.\dKiB +-$", line)
    assert "Images pulled directly from registries are not counted, on direct." in notices
    assert not budget_condition(site, "direct")
    edge.stop()


@contextmanager
def device_with_pod(site):
    """Its pod may read ConfigMaps. Yields the device, and a function that opens a GET of that pod."""
    if not site.api.find("ServiceAccount", "app"):
        site.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "app"}})
    rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["watch"]}
    site.cluster.grant(f"system:serviceaccount:{site.namespace}:app", [rule])
    with connected(site, "shop", KubeletHealth.ALIVE) as device:
        own_pod(site, device, "client")
        spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": "client"}}
        path = f"{site.api.path('ServiceAccount', 'app')}/token"
        token = site.api.request("POST", path, {"spec": spec})["status"]["token"]
        yield device, lambda target: Response(device, json.dumps(["GET", target, token]).encode())
    site.api.delete("Pod", "client")


class Response:
    def __init__(self, device, request):
        self._device, self._number = device, 2 * next(numbers)
        device.session.send(StreamOpen(self._number, "api", False, 2**20, request))
        self.head = json.loads(device.until(lambda: self._data().partition(b"\n")[0], "the response's head"))

    def _messages(self, kind):
        return [one for one in self._device.received(kind) if one.stream == self._number]

    def _data(self):
        return b"".join(message.data for message in self._messages(StreamData))

    def body(self):
        return zlib.decompressobj(DEFLATE_WINDOW_BITS).decompress(self._data().partition(b"\n")[2])

    def is_closed(self):
        return bool(self._messages(StreamClose))


def test_past_the_budget_a_pods_request_is_refused_and_its_watch_pauses(site):
    with device_with_pod(site) as (device, get):
        version = site.api.create(config_map("watched", {"tea": "first"}))["metadata"]["resourceVersion"]
        target = f"{site.api.path('ConfigMap')}?watch=true&resourceVersion={version}"
        watch = until(lambda: (response := get(target)).head[0] == 200 and response, "the pod's right")
        set_budget(site, "1KB/day", "shop")
        device.until(lambda: budget_condition(site, "shop").get("reason") == "BudgetUsed", "the condition")

        site.api.patch("ConfigMap", "watched", {"data": {"tea": "second"}})
        refused = get("/version")
        status, _, cause, over_budget = refused.head
        assert (status, over_budget) == (429, True) and "the budget of 1KB/day is used" in cause
        assert device.ask_token(site.api.get("Pod", "client")) == 200
        device.report_ready()
        assert not watch.body() and not refused.is_closed()

        set_budget(site, None, "shop")
        device.until(lambda: b"second" in watch.body() and refused.is_closed(), "the wait to end")
        assert get("/version").head[0] == 200


def test_a_device_cannot_change_its_budget_or_the_condition(site):
    with connected(site, "forger", KubeletHealth.ALIVE) as device:
        forged = {"type": CONDITION, "status": "True", "reason": "BudgetUsed"}
        node = device.report_ready(edits=[["conditions", CONDITION, forged, [digest(None)]]])
        assert not condition(node, CONDITION)
        set_budget(site, "0/day", "forger")
        real = device.until(lambda: budget_condition(site, "forger"), "the condition")
        for more in (
            {"edits": [["conditions", CONDITION, None, [digest(real)]]]},
            {"annotations": {BUDGET_ANNOTATION: "9GB/day"}},
        ):
            node = device.report_ready(**more)
            assert condition(node, CONDITION) == real
            assert node["metadata"]["annotations"][BUDGET_ANNOTATION] == "0/day"


def test_a_count_that_cannot_be_read_gives_no_bytes_away_and_is_not_overwritten(site, estimates, registry):
    limit_bytes = leave_room(site, estimates, 200_000)
    command = site.cloud.command
    assert site.cloud.stop() == 0
    before = stored(site)
    with ApiRelay(site.cluster) as relay:
        site.cloud.command = [*command, f"--kubeconfig={relay.kubeconfig(site.folder)}"]
        try:
            with relay.forbidding(r"^GET \S*/kube-node-lease/leases\?"):
                renewed_at = site.api.get("Lease", FAR, "kube-node-lease")["spec"]["renewTime"]
                site.cloud.start()
                start_job(site, "unread", [new_image(registry, 300_000)], FAR)
                assert "list Leases" in wait_reason(site, "UsageUnknown")["message"]
                until(lambda: times_told_to_wait(site.cloud), "the node to be told to wait")
                until(
                    lambda: site.api.get("Lease", FAR, "kube-node-lease")["spec"]["renewTime"] > renewed_at,
                    "a heartbeat",
                )
                assert stored(site) == before
                meanwhile_bytes = estimates.of(FAR).total()
            until(lambda: budget_condition(site)["reason"].startswith("Transfer"), "the count to be read")
            total_bytes = stored(site).ip_bytes_this_month.total
            assert before.ip_bytes_this_month.total + meanwhile_bytes <= total_bytes < limit_bytes
        finally:
            site.cloud.command = command
            site.cloud.restart()


def test_a_new_day_clears_the_condition_of_an_offline_node(site, faketime, tmp_path):
    edge, clock = site.edges[FAR], WallClock(faketime, tmp_path / "clock")
    set_budget(site, "1KB/day")
    wait_reason(site, "BudgetUsed")
    edge.stop()
    site.cloud.environment |= clock.environment
    site.cloud.restart()
    clock.set(f"+{86400 - int(time.time()) % 86400 - 3}")
    set_budget(site, "2KB/day")  # cloudcore reads the clock only once a minute, unless something changes
    wait_reason(site, "WithinBudget")

    clock.set("+0")
    site.cloud.kill()
    site.cloud.environment.clear()
    site.cloud.start()
    edge.start()
    edge.wait_synced()
