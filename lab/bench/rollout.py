"""An EdgeRollout of four waves over a large fleet, against a pre-pull job over the same nodes."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lab import manifests
from lab.bench.figures import COUNT, SECONDS, TIMES, Figure, spread
from lab.bench.fixture import Fixture, random_text
from lab.bench.meters import CpuMeter, api_writes
from lab.bench.node_pool import NodePool
from lab.bench.prepull import run_job
from lab.bench.scale import NODES_PER_PROCESS
from lab.bench.stalls import Ticks, longest_turn_seconds, read_ticks
from lab.client import Json
from lab.waiting import LabError, until

_KIND = "EdgeRollout"
_WAVES = [{"limit": "1%"}, {"limit": "10%"}, {"limit": "50%"}]  # the fourth is implied
_OBJECT_BYTES = 4096
_TIMEOUT_SECONDS = 300
_POLL_SECONDS = 0.1


class _Round(NamedTuple):
    seconds: float
    status_writes: int
    secret_writes: Counter[str]  # by verb
    ticks: Ticks


def rollout(fixture: Fixture, node_count: int = 1000, rounds: int = 3) -> Iterator[Figure]:
    with NodePool(fixture, math.ceil(node_count / NODES_PER_PROCESS)) as pool:
        pool.grow_to(node_count)
        (name,) = fixture.create(range(1), _OBJECT_BYTES)
        fixture.add_policy()
        pool.wait_stored(1)
        rule = {"apiVersion": "v1", "kind": "ConfigMap", "names": [name]}
        fixture.api.create(manifests.edge_rollout(name, rule, waves=_WAVES, soakSeconds=0))
        _wait_complete(fixture, name, 1)
        job_cpu, cpu = CpuMeter(pool.processes), CpuMeter(pool.processes)
        jobs, ours = [], []
        for number in range(rounds):
            fixture.wait_for_receipts()
            with job_cpu.running():
                jobs.append(run_job(fixture, f"{fixture.namespace}-{number}", node_count, _POLL_SECONDS))
            ours.append(_edit(fixture, pool, name, number + 2, cpu))

    seconds, ticks = [one.seconds for one in ours], sum((one.ticks for one in ours), Ticks())
    yield Figure(
        f"Four waves over {node_count:,} nodes, against a pre-pull job over the same nodes",
        statistics.median(seconds) / statistics.median(jobs),
        5,
        TIMES,
        f"median of {rounds}: {spread(seconds)}; the job: {spread(jobs)}",
        {"a rollout": cpu.seconds(rounds), "a pre-pull job": job_cpu.seconds(rounds)},
    )
    most = f"the most of {rounds}, as the API server counted them"
    yield Figure("Its status writes", max(one.status_writes for one in ours), 100, COUNT, most)
    secrets = max((one.secret_writes for one in ours), key=Counter.total)
    verbs = ", ".join(f"{count} {verb}" for verb, count in sorted(secrets.items()))
    yield Figure("Its writes of Secrets, for its state and the revision", secrets.total(), None, COUNT, verbs)
    yield Figure(
        "The longest turn of the loop, at most: during a rollout",
        longest_turn_seconds(ticks, "wall"),
        None,
        SECONDS,
        f"in CPU time: {longest_turn_seconds(ticks, 'cpu'):g} s",
    )


def _edit(fixture: Fixture, pool: NodePool, name: str, revision: int, cpu: CpuMeter) -> _Round:
    api, replicas = fixture.api, [fixture.site.cloud]
    statuses, secrets = api_writes(api, "edgerollouts", "status"), api_writes(api, "secrets")
    ticks = read_ticks(replicas)
    with cpu.running():
        started = time.monotonic()
        edited = fixture.write(name, {"text": random_text(_OBJECT_BYTES)})
        status = _wait_complete(fixture, name, revision)
        seconds = time.monotonic() - started
    if lacking := pool.count_lacking(edited):
        raise LabError(f"revision {revision} is Complete, but {lacking} nodes lack the new version")
    if (status["healthy"], len(status["waves"])) != (len(pool.names), len(_WAVES) + 1):
        raise LabError(f"{status['healthy']} nodes are healthy, in {len(status['waves'])} waves")
    ticks = read_ticks(replicas) - ticks
    fixture.wait_for_receipts()  # so that a write that follows the phase is counted too
    if not (status_writes := (api_writes(api, "edgerollouts", "status") - statuses).total()):
        raise LabError("the API server's metrics show no write of the rollout's status")
    return _Round(seconds, status_writes, api_writes(api, "secrets") - secrets, ticks)


def _wait_complete(fixture: Fixture, name: str, revision: int) -> Json:
    def complete_status() -> Json:
        status = fixture.api.get(_KIND, name)["status"]
        return status if (status.get("phase"), status.get("revision")) == ("Complete", revision) else {}

    what = f"revision {revision} to be Complete"
    return until(complete_status, what, _TIMEOUT_SECONDS, pause_seconds=_POLL_SECONDS)
