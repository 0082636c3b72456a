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


@pytest.mark.parametrize(
    ("value", "cause"), [("19s", "from 20s to 10m"), ("11m", "from 20s to 10m"), ("120", "not a duration")]
)
def test_a_heartbeat_out_of_range_is_refused(tmp_path, value, cause):
    command = [*EDGECORE, "run", f"--data-dir={tmp_path}", f"--heartbeat={value}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0 and cause in result.stderr and "Traceback" not in result.stderr
