"""Each node's bytes by cause: where they are shown, and that they outlast a restart and a handover."""

import json
import re

import pytest

from cloudcore.controllers.nodes.vitals import read_vitals
from lab.bench.estimates import PATH, Estimates
from lab.bench.fixture import random_text
from lab.manifests import config_map, sync_policy
from lab.waiting import until, until_equal
from support.ha_checks import FAR, wait_sessions

MAP = "v1/ConfigMap"
TEXT_CHARS = 100_000
# Three quarters of the text remain after compression, and headers add a twentieth.
EDIT_BYTES = range(77_000, 85_000)


@pytest.fixture(scope="module")
def site(module_site):
    module_site.api.create(sync_policy("all"))
    module_site.api.create(config_map("menu", {}))
    module_site.add_edge(FAR, flags=["--metered"])
    until(lambda: (vitals := stored(module_site)).pending == 0 and vitals.in_step >= 2, "the first sync")
    wait_renewed(module_site, "1970")
    return module_site


@pytest.fixture(scope="module")
def estimates(site):
    return Estimates(site)


def stored(site):
    return until(lambda: read_vitals(site.api.get("Lease", FAR, "kube-node-lease")), "the vitals")


def renew_time(site):
    return site.api.get("Lease", FAR, "kube-node-lease")["spec"]["renewTime"]


def wait_renewed(site, since):
    """The next periodic write is then 20 s away, so it does not save the bytes that a test is about."""
    until(lambda: not renew_time(site).startswith(since), "the Lease to be renewed")


def deliver_edit(site):
    text = random_text(TEXT_CHARS)
    site.api.patch("ConfigMap", "menu", {"data": {"text": text}})
    until_equal(lambda: site.edges[FAR].api.get("ConfigMap", "menu").get("data"), {"text": text}, "the edit")


def wait_served(estimates, replica=None):
    return until(lambda: (found := estimates.of(FAR, replica))[MAP] and found, "the counts to be served")


def test_an_edit_is_counted_for_its_kind(site, estimates):
    before = wait_served(estimates)
    deliver_edit(site)
    assert (estimates.of(FAR) - before)[MAP] in EDIT_BYTES
    assert site.cloud.metric("kubetether_ip_bytes_total", cause="objects") >= EDIT_BYTES.start
    assert {"sessions", "status", "v1/Node"} <= before.keys()


def test_the_metrics_that_name_nodes_need_the_right_to_list_them(site):
    site.api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "nobody"}})
    powerless = site.cluster.kubectl("create", "token", "nobody", "-n", site.namespace).strip()
    for token, status in (("", 401), (powerless, 403)):
        with pytest.raises(OSError, match=f"answered {status} ") as refusal:
            site.cloud.get(PATH, token)
        assert FAR not in str(refusal.value)


def test_the_commands_show_causes_that_add_up(site):
    until(lambda: MAP in stored(site).ip_bytes_this_month.objects, "the Lease to have the ConfigMap's bytes")
    (row,) = json.loads(site.cloudcore("status", "-o", "json").stdout)["nodes"]
    month = row["vitals"]["ipBytesThisMonth"]
    total, objects = month.pop("total"), month.pop("objects")
    assert total == sum(month.values()) + sum(objects.values()) > row["vitals"]["bytesThisMonth"] > 0
    assert {"heartbeats", "status", "events", "streams"} <= month.keys()
    described = site.cloudcore("describe", FAR).stdout
    assert "estimated IP bytes" in described
    assert re.search(rf"^ +objects: {MAP} +[\d.]+K?i?B +[\d.]+K?i?B$", described, re.MULTILINE)


def test_the_commands_show_the_negotiated_heartbeat(site):
    assert (
        json.loads(site.cloudcore("describe", FAR, "-o", "json").stdout)["vitals"]["heartbeatSeconds"] == 220
    )


def test_a_graceful_stop_loses_no_bytes(site, estimates):
    before = wait_served(estimates)[MAP]
    deliver_edit(site)
    assert site.cloud.stop() == 0
    saved, since = stored(site).ip_bytes_this_month.objects[MAP], renew_time(site)
    site.cloud.start()
    assert saved - before in EDIT_BYTES
    assert wait_served(estimates)[MAP] == saved
    wait_renewed(site, since)


def test_a_handover_loses_no_bytes(site, estimates):
    wait_sessions([site.cloud], [1])
    before = wait_served(estimates)[MAP]
    deliver_edit(site)
    replica = site.add_replica()
    wait_sessions([site.cloud, replica], [0, 1])
    assert wait_served(estimates, replica)[MAP] - before in EDIT_BYTES
    assert FAR not in estimates.page()
    assert replica.stop() == 0
