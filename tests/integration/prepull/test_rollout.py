"""Which nodes pull when, and how their outcomes decide the job's."""

import time
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from lab import manifests
from lab.bench.fleet import SimulatedFleet
from lab.servers.registry import Registry
from lab.servers.relay import Relay
from lab.site import Installation, Site
from lab.waiting import until
from support.job_checks import (
    KIND,
    V1ALPHA1,
    nodes_of,
    phases_of,
    results_of,
    run_job,
    start_job,
    states_of,
    status_of,
    through,
    wait_ended,
    wait_phases,
    work_on,
)


@pytest.fixture
def registry(tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield registry


def stop(site, edge):
    edge.stop()
    until(lambda: not manifests.is_ready(site.api.get("Node", edge.name)), f"{edge.name} to be offline")


def test_failures_are_tolerated_up_to_the_exact_share(site):
    names = [f"till-{number}" for number in range(200)]
    cases = {
        "one-in-ten": (9, 1, "0.1", "Completed"),
        "one-in-ten-by-default": (9, 1, None, "Completed"),
        "two-in-ten": (8, 2, "0.1", "Failure"),
        "none": (10, 0, "0", "Completed"),
        "one-in-201": (200, 1, "0", "Failure"),
        "inexact-as-a-float": (71, 29, "0.29", "Completed"),
    }
    with SimulatedFleet(site, names):
        for name, (real, unknown, share, phase) in cases.items():
            nodes = [*(f"ghost-{number}" for number in range(unknown)), *names[:real]]
            status = run_job(
                site, name, ["registry.invalid/kiosk:2"], *nodes, failureTolerate=share, concurrency=50
            )
            assert (name, status["phase"], status["failed"]) == (name, phase, unknown)
            assert list(phases_of(status).values()).count("Successful") == real


def test_a_node_that_dies_times_out_and_the_others_finish(site, registry):
    edges = site.add_edges("a", "b", "c")
    with Relay(registry.port) as relay:
        image = through(relay, registry.push("kiosk:2"))
        relay.stall()
        start_job(site, "one-by-one", [image], "a", "b", "c", timeoutSeconds=10, failureTolerate="0.5")
        until(lambda: relay.connections_accepted, "the first pull to begin")
        (first,) = (edge for edge in edges if work_on(edge))
        first.kill()
        relay.restore()
        status = wait_ended(site, "one-by-one")
    assert (status["phase"], status["failed"]) == ("Completed", 1)
    assert states_of(status)[first.name]["event"] == "TimeOut"
    assert [edge.images() for edge in edges if edge is not first] == [{image}, {image}]


def test_an_offline_node_does_not_count_towards_the_concurrency_and_pulls_when_it_returns(site, registry):
    away, _ = site.add_edges("away", "here")
    stop(site, away)
    image = registry.push("kiosk:2")
    start_job(site, "patient", [image], "away", "here")
    start_job(site, "hasty", [image], "away", timeoutSeconds=1)
    wait_phases(site, "patient", {"away": "Pending", "here": "Successful"})
    assert "offline" in nodes_of(wait_ended(site, "hasty"))["away"]["reason"]

    edit = {"images": [registry.push("kiosk:3")], "nodeNames": ["here"]}
    site.api.patch(KIND, "patient", {"spec": {"imagePrePullTemplate": edit}})
    site.cloud.restart()
    away.start()
    assert phases_of(wait_ended(site, "patient")) == {"away": "Successful", "here": "Successful"}
    assert away.images() == {image}


def test_a_job_keeps_its_deadlines_when_cloudcore_is_killed(site, registry):
    timeout_seconds = 12
    site.add_edge("till")
    with Relay(registry.port) as relay:
        image = through(relay, registry.push("kiosk:2"))
        relay.stall()
        start_job(site, "short", [image], "till", timeoutSeconds=timeout_seconds)
        start_job(site, "long", [image], "till")
        for name in ("short", "long"):
            wait_phases(site, name, {"till": "InProgress"})
        site.cloud.kill()
        deadline = time.monotonic() + timeout_seconds
        until(lambda: time.monotonic() > deadline, "the deadline to pass")
        site.cloud.start()
        # A deadline that began anew would leave all of its time.
        until(lambda: status_of(site, "short")["phase"] == "Failure", "the old deadline", timeout_seconds - 2)
        assert states_of(status_of(site, "short"))["till"]["event"] == "TimeOut"
        relay.restore()
        assert wait_ended(site, "long")["phase"] == "Completed"


def test_a_continuous_job_serves_absent_and_later_nodes_and_restores_an_image(site, registry):
    away = site.add_edge("away", labels={"region": "north"})
    later = site.add_edge("later")
    stop(site, away)
    image = registry.push("kiosk:2")
    north = {"matchLabels": {"region": "north"}}
    start_job(site, "kept", [image], labelSelector=north, timeoutSeconds=6, annotations={"keep": "true"})
    assert run_job(site, "plain", [image], labelSelector=north, timeoutSeconds=7)["phase"] == "Failure"
    assert phases_of(status_of(site, "kept")) == {"away": "Pending"}

    away.start()
    wait_phases(site, "kept", {"away": "Successful"})
    site.api.patch("Node", "later", {"metadata": {"labels": {"region": "north"}}})
    wait_phases(site, "kept", {"away": "Successful", "later": "Successful"})
    assert away.images() == later.images() == {image}

    assert later.edgecore("images", "rm", image).stdout == f"Removed {image}\n"
    until(lambda: image in later.images(), "the image to be pulled again")


def test_work_is_given_out_only_within_the_window(site, registry):
    def window(from_hours, to_hours):
        tokyo = datetime.now(UTC) + timedelta(hours=9)
        start, end = (tokyo + timedelta(hours=hours) for hours in (from_hours, to_hours))
        return {"window": f"{start:%H:%M}-{end:%H:%M} Asia/Tokyo"}

    edge = site.add_edge("till")
    tonight, now = registry.push("tonight:1"), registry.push("now:1")
    start_job(site, "tonight", [tonight], "till", annotations=window(2, 3), timeoutSeconds=1)
    assert run_job(site, "clock", [now], "ghost", annotations={"window": "at night"})["reason"].count(
        "window"
    )
    assert run_job(site, "now", [now], "till", annotations=window(-1, 1))["phase"] == "Completed"
    stop(site, edge)
    assert run_job(site, "longer", [now], "till", timeoutSeconds=2)["phase"] == "Failure"
    assert phases_of(status_of(site, "tonight")) == {"till": "Pending"}
    assert edge.images() == {now}

    nobody = run_job(site, "nobody", [now], labelSelector={"matchLabels": {"region": "moon"}})
    assert nobody["phase"] == "Failure" and "labelSelector" in nobody["reason"]


def test_jobs_work_under_the_crd_of_kubeedge(kubeedge_crds, private_cluster, registry, tmp_path):
    crd = (kubeedge_crds / "operations_v1alpha2_imageprepulljob.yaml").read_text()
    theirs = private_cluster.api.create(yaml.safe_load(crd))
    image = registry.push("kiosk:2")
    flags = [f"--image-registry=http://{registry.address}"]
    with Site(Installation(private_cluster), tmp_path / "site", cloudcore_flags=flags) as site:
        edge = site.add_edge("till")
        site.add_edge("linked", flags=["--images-over-link", "--max-used-percent=100"])
        pruned = run_job(site, "pruned", [image], "linked")
        assert "bytesMoved" not in pruned and "moved over the link" in results_of(pruned, "linked")[image][1]
        written = site.api.get(KIND, "pruned")
        mistakes = [
            ("labelSelector", {"labelSelector": {}}),
            ("nodeNames", {"nodeNames": None}),
            ("labelSelector", {"nodeNames": None, "labelSelector": {"matchLabels": {"region": "moon"}}}),
            (
                "labelSelector",
                {
                    "nodeNames": None,
                    "labelSelector": {"matchExpressions": [{"key": "a", "operator": "Like"}]},
                },
            ),
            ("checkItems", {"checkItems": ["gpu"]}),
            ("failureTolerate", {"failureTolerate": "10%"}),
            ("failureTolerate", {"failureTolerate": "NaN"}),
            ("concurrency", {"concurrency": -1}),
            ("imageSecrets", {"imageSecrets": "no-namespace"}),
        ]
        for number, (_, fields) in enumerate(mistakes):
            start_job(site, f"bad-{number}", [image], "till", **fields)
        for number, (field, _) in enumerate(mistakes):
            status = wait_ended(site, f"bad-{number}")
            assert (status["phase"], status["state"]) == ("Failure", "Failed") and field in status["reason"]
        assert "images" in run_job(site, "empty", [], "till")["reason"]
        assert edge.images() == set()

        assert phases_of(run_job(site, "new", [image], "till")) == {"till": "Successful"}
        stop(site, edge)
        start_job(site, "old", [image], "till", version=V1ALPHA1)
        wait_phases(site, "old", {"till": "Pending"})
        site.cloud.restart()
        edge.start()
        wait_ended(site, "old")
        old = site.api.request("GET", site.api.path(KIND, "old", api_version=V1ALPHA1))["status"]
        assert old["state"] == states_of(old)["till"]["state"] == "Successful"
        assert edge.images() == {image}
        assert site.api.get(KIND, "pruned") == written
    assert site.api.get("CustomResourceDefinition", theirs["metadata"]["name"])["spec"] == theirs["spec"]
