"""One replica serves a large fleet for a long time, and then the broker restarts under it."""

import math
import time
from collections.abc import Iterator

from lab.bench.figures import COUNT, MEBIBYTES, SECONDS, Figure
from lab.bench.fixture import Fixture, random_text
from lab.bench.meters import CpuMeter, resident_mebibytes
from lab.bench.node_pool import NodePool
from lab.bench.stalls import RenewalWatcher, read_losses
from proto.limits import KIB

HOLD_SECONDS = 600.0
NODES = 5000
NODES_PER_PROCESS = 1250
LEASE_SECONDS = 40

_AFTERMATH_SECONDS = 12.0  # longer than cloudcore waits before it gives up on a session


def crowd(
    fixture: Fixture, node_count: int = NODES, objects: int = 100, hold_seconds: float = HOLD_SECONDS
) -> Iterator[Figure]:
    for figure in _measure(fixture, node_count, objects, hold_seconds):
        yield figure if node_count >= NODES else figure._replace(limit=None)


def _measure(fixture: Fixture, node_count: int, objects: int, hold_seconds: float) -> Iterator[Figure]:
    cloud = fixture.site.cloud
    empty = resident_mebibytes(cloud)
    names = fixture.create(range(objects), KIB)
    fixture.add_policy(receipts=False)
    with NodePool(fixture, math.ceil(node_count / NODES_PER_PROCESS)) as pool:
        filling = CpuMeter(pool.processes)
        with filling.running():
            started = time.monotonic()
            pool.grow_to(node_count)
            fill_seconds = pool.wait_stored(objects) - started
        yield Figure(
            f"Making {node_count:,} nodes, and sending each {objects} objects",
            fill_seconds,
            None,
            SECONDS,
            f"cloudcore then holds {resident_mebibytes(cloud):.0f} MiB",
            {"making and filling the nodes": filling.seconds()},
        )
        yield from _hold(fixture, pool, hold_seconds)
        yield Figure(
            f"cloudcore, resident at its peak, holding {node_count:,} nodes of {objects} objects",
            resident_mebibytes(cloud, peak=True),
            600,
            MEBIBYTES,
            f"at the end: {resident_mebibytes(cloud):.1f} MiB; empty: {empty:.1f} MiB",
        )
        yield from _restart_broker(fixture, pool, names[0])
    yield _caches_alone(fixture, node_count, empty)


def _hold(fixture: Fixture, pool: NodePool, seconds: float) -> Iterator[Figure]:
    cpu, has_target = CpuMeter(pool.processes), seconds >= HOLD_SECONDS
    sessions, disconnects = pool.counters().sessions, _disconnects(fixture)
    with cpu.running(), RenewalWatcher(pool) as renewals:
        time.sleep(seconds)
    sessions, disconnects = pool.counters().sessions - sessions, _disconnects(fixture) - disconnects
    yield Figure(
        f"Nodes that dropped out in {seconds:g} s",
        max(sessions, disconnects),
        0 if has_target else None,
        COUNT,
        f"cloudcore lost {disconnects:,} sessions, and the nodes opened {sessions:,} new ones",
        {f"{seconds:g} s of holding them": cpu.seconds()},
    )
    yield Figure(
        "The longest that a node's Lease went without renewal",
        renewals.longest_seconds,
        LEASE_SECONDS if has_target else None,
        SECONDS,
        "one is due every 20 s",
    )


def _restart_broker(fixture: Fixture, pool: NodePool, object_name: str) -> Iterator[Figure]:
    cpu, before, broker = CpuMeter(pool.processes), pool.counters(), fixture.site.broker
    started = time.monotonic()
    broker.kill()
    pool.wait_connected(connected=False)
    restarted = time.monotonic()
    broker.start()
    with cpu.running():  # only now, since the broker's CPU time restarted at zero
        connected_seconds = pool.wait_connected() - started
        frame_seconds = pool.wait_for_frame(restarted) - started
        seconds = pool.wait_for(fixture.write(object_name, {"text": random_text(KIB)})) - started
    time.sleep(_AFTERMATH_SECONDS)
    pool.wait_ready()
    after, count = pool.counters(), len(pool.names)
    yield Figure(
        f"All {count:,} in step after a broker restart",
        seconds,
        60,
        SECONDS,
        f"all were on the broker after {connected_seconds:.1f} s, and had heard cloudcore after {frame_seconds:.1f} s",
        {"the restart": cpu.seconds()},
    )
    yield Figure(
        "Object bodies sent because of it",
        after.bodies - before.bodies - count,
        0,
        COUNT,
        f"{after.sessions - before.sessions:,} nodes needed a new session; "
        f"cloudcore's peak is now {resident_mebibytes(fixture.site.cloud, peak=True):.0f} MiB",
    )


def _caches_alone(fixture: Fixture, node_count: int, empty: float) -> Figure:
    """The memory that a replica uses for nodes even when another replica serves them."""
    cloud = fixture.site.cloud
    cloud.kill()
    started = time.monotonic()
    cloud.start()
    seconds = time.monotonic() - started
    return Figure(
        f"cloudcore, resident, restarted with all {node_count:,} nodes offline",
        resident_mebibytes(cloud),
        None,
        MEBIBYTES,
        f"ready after {seconds:.1f} s; empty: {empty:.1f} MiB",
    )


def _disconnects(fixture: Fixture) -> int:
    return read_losses([fixture.site.cloud]).sessions
