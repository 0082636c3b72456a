"""One ImagePrePullJob over a large fleet whose pulls take no time, to measure the controller's overhead."""

import time
from collections.abc import Iterator

from lab import manifests
from lab.bench.figures import COUNT, SECONDS, Figure
from lab.bench.fixture import Fixture
from lab.bench.fleet import SimulatedFleet
from lab.bench.meters import CpuMeter, api_writes
from lab.waiting import LabError, until


def prepull(fixture: Fixture, node_count: int = 1000) -> Iterator[Figure]:
    names = [f"{fixture.namespace}-{number}" for number in range(node_count)]
    with SimulatedFleet(fixture.site, names) as fleet:
        fixture.wait_for_receipts()
        cpu = CpuMeter(fixture.servers | {"the nodes": fleet})
        writes_before = api_writes(fixture.api, "imageprepulljobs", "status")
        with cpu.running():
            seconds = run_job(fixture, fixture.namespace, node_count)
        writes = (api_writes(fixture.api, "imageprepulljobs", "status") - writes_before).total()
    if not writes:
        raise LabError("the API server's metrics show no write of the job's status")
    yield Figure(
        f"A pre-pull job over {node_count:,} nodes, all at once",
        seconds,
        10,
        SECONDS,
        "one image; every node succeeded",
        {"the job": cpu.seconds()},
    )
    yield Figure("Its status writes", writes, 50, COUNT, "as the API server counted them")


def run_job(fixture: Fixture, name: str, node_count: int, poll_seconds: float | None = None) -> float:
    """The seconds until every node has pulled an image of that name."""
    job = manifests.prepull_job(
        name, [f"registry.invalid/{name}:2"], labelSelector={}, concurrency=node_count
    )
    started = time.monotonic()
    fixture.api.create(job)
    status = until(
        lambda: manifests.ended_status(fixture.api.get(job["kind"], name)),
        "the job to end",
        pause_seconds=poll_seconds,
    )
    seconds = time.monotonic() - started
    if (status["done"], status["failed"]) != (f"{node_count}/{node_count}", 0):
        raise LabError(f"not every node pulled: {status['done']} are done; {status.get('reason')}")
    return seconds
