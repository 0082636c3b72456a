"""`edgecore run --metered`. The simulation shows its hours of idling, and `make bench` its bytes."""

import json
import subprocess

import pytest

from lab import manifests
from lab.site import EDGECORE
from lab.waiting import until, until_equal


def heartbeat_of(edge):
    return json.loads(edge.edgecore("status", "-o", "json", check=False).stdout)["heartbeatSeconds"]


def test_the_heartbeat_is_granted_and_a_change_or_a_restart_of_the_cloud_does_not_wait_for_it(site):
    metered = site.add_edge("ship", flags=["--metered"])
    slowest = site.add_edge("buoy", flags=["--metered", "--heartbeat=10m"])
    assert [heartbeat_of(edge) for edge in (metered, slowest)] == [220, 600]
    assert "as ship (p2, c1, k230," in site.broker.log()  # MQTT's own keep-alive is longer still
    site.api.create(manifests.sync_policy("all"))
    site.api.create(manifests.config_map("prices", {"tea": "3"}))
    until_equal(lambda: slowest.api.names("ConfigMap"), {"prices"}, "the change")

    assert site.cloud.stop() == 0
    site.api.delete("ConfigMap", "prices")
    site.cloud.start()
    until_equal(lambda: slowest.api.names("ConfigMap"), set(), "the change")
    until(lambda: manifests.is_ready(site.api.get("Node", "buoy")), "the Node to be Ready")


@pytest.mark.parametrize("value", ["19s", "11m", "120"])
@pytest.mark.parametrize("command", [["run"], ["service", "--"]], ids=["run", "service"])
def test_a_heartbeat_out_of_range_is_refused_also_in_a_unit(tmp_path, command, value):
    arguments = [*EDGECORE, *command, f"--data-dir={tmp_path}", f"--heartbeat={value}"]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"'{value}' is not a duration from 20s to 10m" in result.stderr
