"""A policy of 500 objects over 5,000 nodes: how long each step in its life blocks the event loop."""

import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from cloudcore.kube.node_metadata import KEY_ANNOTATION
from lab.bench.figures import COUNT, SECONDS, Figure
from lab.bench.fixture import Fixture, random_text
from lab.bench.handover import wait_balanced
from lab.bench.meters import CpuMeter, resident_mebibytes
from lab.bench.node_pool import NodePool
from lab.bench.node_process import node_manifest
from lab.bench.scale import LEASE_SECONDS, NODES, NODES_PER_PROCESS
from lab.bench.stalls import (
    MAX_TURN_SECONDS,
    RenewalWatcher,
    Ticks,
    longest_turn_seconds,
    read_losses,
    read_ticks,
)
from lab.site import Cloudcore
from lab.waiting import until, until_equal

CONNECTED = 1000  # two cores cannot run three replicas and also be the devices that store 2.5 million objects

_OBJECTS = 500
_OBJECT_BYTES = 64
_TIMEOUT_SECONDS = 900


def one_replica(fixture: Fixture, node_count: int = NODES) -> Iterator[Figure]:
    return _run(fixture, node_count, node_count, _Steps.with_one_replica)


def three_replicas(fixture: Fixture, node_count: int = NODES, connected: int = CONNECTED) -> Iterator[Figure]:
    return _run(fixture, node_count, min(connected, node_count), _Steps.with_three_replicas)


def _run(
    fixture: Fixture, node_count: int, connected: int, measure: Callable[["_Steps", str], Iterator[Figure]]
) -> Iterator[Figure]:
    names = fixture.create(range(_OBJECTS), _OBJECT_BYTES)
    _add_offline_nodes(fixture, node_count - connected)
    with NodePool(fixture, math.ceil(connected / NODES_PER_PROCESS)) as pool:
        pool.grow_to(connected)
        policy = f"a policy of {_OBJECTS} objects over {node_count:,} nodes ({connected:,} connected)"
        for figure in measure(_Steps(fixture, pool, names), policy):
            yield figure if node_count >= NODES else figure._replace(limit=None)


def _add_offline_nodes(fixture: Fixture, count: int) -> None:
    def add(number: int) -> None:
        name = f"{fixture.namespace}-offline-{number}"
        fixture.api.create(node_manifest(name, fixture.node_labels, {KEY_ANNOTATION: secrets.token_hex(32)}))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(count)))


class _Steps:
    def __init__(self, fixture: Fixture, pool: NodePool, names: Sequence[str]) -> None:
        self._fixture = fixture
        self._pool = pool
        self._names = names
        self._replicas: list[Cloudcore] = [fixture.site.cloud]

    def with_one_replica(self, policy: str) -> Iterator[Figure]:
        yield from self._undisturbed(
            {
                f"{policy} is created": self._create,
                "it is narrowed to half in a pause, and delivery resumes": self._narrow_in_pause,
                "it is widened again": self._widen,
            }
        )
        yield self._measure("cloudcore restarts", self._restart, restarts=True)

    def with_three_replicas(self, policy: str) -> Iterator[Figure]:
        self._create()
        yield self._measure(f"two more replicas take their shards under {policy}", self._add_replicas)
        yield from self._undisturbed({"it is deleted": self._delete, "it is created again": self._create})

    def _undisturbed(self, steps: dict[str, Callable[[], None]]) -> Iterator[Figure]:
        """Steps in which nothing may be lost."""
        before = read_losses(self._replicas)
        with RenewalWatcher(self._pool) as renewals:
            for what, step in steps.items():
                yield self._measure(what, step)
        lost = read_losses(self._replicas).since(before)
        yield Figure(
            "Replicas' Leases, replica links and sessions lost meanwhile",
            sum(lost),
            0,
            COUNT,
            f"{lost.leases} Leases, {lost.links} links, {lost.sessions:,} sessions",
        )
        yield Figure(
            "The longest that a node's Lease went without renewal",
            renewals.longest_seconds,
            LEASE_SECONDS,
            SECONDS,
            "one is due every 20 s",
        )

    def _measure(self, what: str, step: Callable[[], None], *, restarts: bool = False) -> Figure:
        before, started = Ticks() if restarts else read_ticks(self._replicas), time.monotonic()
        cpu = CpuMeter({} if restarts else {**self._pool.processes, "cloudcore": list(self._replicas)})
        with cpu.running():
            step()
        seconds, ticks = time.monotonic() - started, read_ticks(self._replicas)
        ticks.subtract(before)
        peak = max(resident_mebibytes(replica, peak=True) for replica in self._replicas)
        return Figure(
            f"The longest turn of the loop, at most: {what}",
            longest_turn_seconds(ticks, "wall"),
            MAX_TURN_SECONDS,
            SECONDS,
            f"in CPU time: {longest_turn_seconds(ticks, 'cpu'):g} s; all in sync after {seconds:.0f} s; "
            f"cloudcore's peak so far: {peak:.0f} MiB",
            {} if restarts else {what: cpu.seconds()},
        )

    def _create(self) -> None:
        """With receipts, which are the default. They would take hours, so nothing waits for them."""
        self._fixture.add_policy()
        self._wait_in_sync(len(self._names))

    def _narrow_in_pause(self) -> None:
        half = self._names[: len(self._names) // 2]
        self._fixture.site.cloudcore("pause")
        self._select(half)
        self._wait_status(len(half), 0)
        self._fixture.site.cloudcore("resume")
        self._wait_in_sync(len(half))

    def _widen(self) -> None:
        self._select(self._names)
        self._wait_in_sync(len(self._names))

    def _restart(self) -> None:
        (cloud,) = self._replicas
        cloud.stop()
        cloud.start()
        self._wait_served()

    def _add_replicas(self) -> None:
        self._replicas += [self._fixture.site.add_replica(), self._fixture.site.add_replica()]
        self._wait_served()

    def _delete(self) -> None:
        self._fixture.api.delete_all("SyncPolicy")
        self._pool.wait_stored(0)

    def _select(self, names: Sequence[str]) -> None:
        rule = {"apiVersion": "v1", "kind": "ConfigMap", "names": list(names)}
        self._fixture.api.patch("SyncPolicy", "bench", {"spec": {"resources": [rule]}})

    def _wait_served(self) -> None:
        """A change reaches a node only once its store has been compared."""
        wait_balanced(self._fixture, self._replicas, len(self._pool.names), _TIMEOUT_SECONDS)
        self._pool.wait_for(self._fixture.write(self._names[0], {"text": random_text(_OBJECT_BYTES)}))
        self._wait_status(len(self._names), len(self._pool.names))
        until(
            lambda: min(self._pool.renewals().values()) > time.time() - 25,
            "renewals",
            _TIMEOUT_SECONDS,
            pause_seconds=5,
        )

    def _wait_in_sync(self, objects: int) -> None:
        self._pool.wait_stored(objects)
        self._wait_status(objects, len(self._pool.names))

    def _wait_status(self, objects: int, nodes_in_sync: int) -> None:
        def counts() -> tuple[int, int]:
            status = self._fixture.api.get("SyncPolicy", "bench")["status"]
            return status["objects"], status["nodesInSync"]

        until_equal(counts, (objects, nodes_in_sync), "the policy's status", _TIMEOUT_SECONDS)
