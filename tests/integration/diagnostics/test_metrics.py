"""The metrics of both programs after some activity, and the alert rules."""

import re
import shutil
from pathlib import Path

import pytest

from lab import manifests
from lab.bench.estimates import Estimates
from lab.process import run
from lab.waiting import until
from support.metric_pages import edge_metric, series

ROOT = Path(__file__).parents[3]
# Their labels are few and fixed, but a series appears only with its first event.
LAZY = ("kubetether_api_errors_total", "kubetether_dropped_frames_total", "kubetether_resyncs_total")


def metric_names(page):
    return set(re.findall(r"^# TYPE (\S+)", page, re.MULTILINE))


def names_in(path):
    return {name.removesuffix("_bucket") for name in re.findall(r"kubetether_\w+", (ROOT / path).read_text())}


class Fleet:
    """One node fails two jobs. Then a second node joins, and both get ten ConfigMaps."""

    def __init__(self, site):
        self.cloud, self.edge = site.cloud, site.add_edge("till-1")
        # This edge takes no tasks, so both fail.
        tasks = [{"name": "greet", "module": {"name": "command", "args": ["true"]}}]
        site.api.create(manifests.edge_machine("till-1", create=tasks))
        site.api.create(manifests.pipeline("till-job", tasks, nodeNames=["till-1"]))
        for kind in ("EdgeMachine", "Pipeline"):
            until(lambda k=kind: self.cloud.metric("kubetether_jobs_total", kind=k, outcome="failed"), kind)

        self.series_before = self.steady_series()
        self.received_before = self.on_edge("kubetether_link_bytes_total", "received")
        site.add_edge("till-2")
        site.api.create(manifests.sync_policy("till-policy"))
        for number in range(10):
            site.api.create(manifests.config_map(f"till-map-{number}", {"n": str(number)}))
        until(lambda: len(self.edge.api.names("ConfigMap")) == 10, "the ConfigMaps")
        assert self.edge.api.find("ConfigMap", "till-absent") is None

    def pages(self):
        return self.cloud.get("/metrics"), self.edge.api.request_text("GET", "/metrics")

    def on_edge(self, *key):
        return edge_metric(self.edge, *key)

    def steady_series(self):
        return [{key for key in series(page) if key[0] not in LAZY} for page in self.pages()]


@pytest.fixture(scope="module")
def fleet(module_site):
    return Fleet(module_site)


def test_failed_jobs_are_counted_at_both_ends(fleet):
    assert fleet.cloud.metric("kubetether_jobs_total") == 2
    assert fleet.on_edge("kubetether_jobs_total", "failed", "stage") == 2


def test_more_nodes_and_objects_add_no_series(fleet):
    assert fleet.steady_series() == fleet.series_before


def test_sessions_resyncs_and_api_errors_are_counted(fleet):
    assert (fleet.cloud.metric("kubetether_sessions"), fleet.on_edge("kubetether_sessions")) == (2, 1)
    assert fleet.on_edge("kubetether_api_errors_total", "404") >= 1
    assert fleet.on_edge("kubetether_resyncs_total", "session") >= 1


def test_link_bytes_are_counted_in_both_directions(fleet):
    assert fleet.received_before < fleet.on_edge("kubetether_link_bytes_total", "received")
    for here, there in (("received", "sent"), ("sent", "received")):
        counted = fleet.on_edge("kubetether_link_bytes_total", here)
        assert 0 < counted < fleet.cloud.metric("kubetether_link_bytes_total", direction=there)


def test_a_page_has_only_our_metrics_and_names_no_node_or_object(fleet):
    for page in fleet.pages():
        assert not [
            n for n in metric_names(page) if not n.startswith("kubetether_") or n.endswith("_created")
        ]
        assert "till" not in page
        assert series(page)["kubetether_process_resident_memory_bytes",] > 0
        assert series(page)["kubetether_broker_connected",] == 1


def test_the_docs_and_the_alerts_name_the_metrics_that_are_served(fleet, module_site):
    served = set().union(*map(metric_names, (*fleet.pages(), Estimates(module_site).page())))
    assert names_in("deploy/alerts.yaml") <= served
    assert names_in("docs/reference/metrics.md") <= served
    assert {name for name in served if "_process_" not in name} <= names_in("docs/reference/metrics.md")


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_alert_rules_and_their_cases():
    run(["promtool", "check", "rules", ROOT / "deploy/alerts.yaml"])
    run(["promtool", "test", "rules", ROOT / "deploy/alerts-test.yaml"])
