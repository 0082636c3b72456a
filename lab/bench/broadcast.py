"""One change to a large fleet, against as many bare messages and replies through the same client and broker."""

import statistics
import time
from collections.abc import Iterator

from lab.bench.figures import TIMES, Figure, spread
from lab.bench.fixture import Fixture, random_text
from lab.bench.meters import CpuMeter
from lab.bench.node_pool import NodePool, NodeProcess
from lab.waiting import until
from proto.limits import KIB

_OBJECT_BYTES = 4 * KIB
_PAUSE_SECONDS = 2.0  # lets the last round's delayed acks and the check of each node's vitals finish
_IDLE_SECONDS = 0.5
_ACKED = "kubetether_delivery_lag_seconds_count"
_STOCK_ROUNDS = 5


class _Changes:
    """Rounds through kubetether. Each lasts from the API request until cloudcore's metrics show every ack."""

    def __init__(self, fixture: Fixture, pool: NodePool, name: str) -> None:
        self.seconds: list[float] = []
        self.cloud_seconds: list[float] = []  # of CPU, without what the scrapes cost
        self.cpu = CpuMeter(pool.processes)
        self.scrapes_cpu = CpuMeter({"cloudcore": fixture.site.cloud})
        self._fixture = fixture
        self._pool = pool
        self._name = name

    def measure(self) -> None:
        cloud, data = self._fixture.site.cloud, {"text": random_text(_OBJECT_BYTES)}
        all_acked, scrapes = cloud.metric(_ACKED) + len(self._pool.names), 0

        def has_every_ack() -> bool:
            nonlocal scrapes
            scrapes += 1
            return cloud.metric(_ACKED) >= all_acked

        with self.cpu.running():
            started = time.monotonic()
            self._pool.wait_for(self._fixture.write(self._name, data))
            until(has_every_ack, "cloudcore to have every ack")
            self.seconds.append(time.monotonic() - started)
        with self.scrapes_cpu.running():
            for _ in range(scrapes):
                cloud.get("/metrics")
        self.cloud_seconds.append(self.cpu.latest["cloudcore"] - self.scrapes_cpu.latest["cloudcore"])


def broadcast(fixture: Fixture, node_count: int = 1000, rounds: int = 21) -> Iterator[Figure]:
    (name,) = fixture.create(range(1), _OBJECT_BYTES)
    fixture.add_policy(receipts=False)
    with (
        NodePool(fixture) as pool,
        NodeProcess(fixture, "echoes") as echoes,
        NodeProcess(fixture, "caller") as caller,
    ):
        pool.grow_to(node_count)
        pool.wait_stored(1)
        bare_parts = {"Mosquitto": fixture.site.broker, "the sender": caller, "the clients": echoes}
        bare_cpu, stock_cpu = CpuMeter(bare_parts), CpuMeter(bare_parts)
        pause_cpu, idle_cpu = (CpuMeter({"cloudcore": fixture.site.cloud}) for _ in range(2))

        time.sleep(_PAUSE_SECONDS)
        before = pool.counters()
        _Changes(fixture, pool, name).measure()
        after = pool.counters()
        size_bytes = (after.received_bytes - before.received_bytes) // node_count
        reply_bytes = (after.sent_bytes - before.sent_bytes) // node_count

        def call(client_kind: str) -> float:
            return float(caller.call("call_echoes", client_kind, pool.names, size_bytes))

        echoes.call("add_echoes", "lean", pool.names, reply_bytes)
        call("lean")
        time.sleep(_PAUSE_SECONDS)
        ours, bare, sender_seconds, stock = _Changes(fixture, pool, name), [], [], []
        for _ in range(rounds):
            with bare_cpu.running():
                bare.append(call("lean"))
            sender_seconds.append(bare_cpu.latest["the sender"])
            ours.measure()
            with pause_cpu.running():
                time.sleep(_PAUSE_SECONDS)
            with idle_cpu.running():
                time.sleep(_IDLE_SECONDS)
        # These are added only now, since more idle clients would slow the rounds above.
        echoes.call("add_echoes", "stock", pool.names, reply_bytes)
        call("stock")
        for _ in range(_STOCK_ROUNDS):
            time.sleep(_PAUSE_SECONDS)
            with stock_cpu.running():
                stock.append(call("stock"))
    yield Figure(
        f"cloudcore's CPU for one change to {node_count:,} nodes, against a sender of bare messages",
        statistics.median(ours.cloud_seconds) / statistics.median(sender_seconds),
        5,
        TIMES,
        f"median of {rounds}: {spread(ours.cloud_seconds, 3)}; the bare sender: {spread(sender_seconds, 3)}",
        {
            "a change": ours.cpu.seconds(per=rounds),
            "of that, the scrapes": ours.scrapes_cpu.seconds(per=rounds),
            f"the {_PAUSE_SECONDS:g} s after it": pause_cpu.seconds(per=rounds),
            f"the next {_IDLE_SECONDS:g} s, with only heartbeats": idle_cpu.seconds(per=rounds),
            "a bare round": bare_cpu.seconds(per=rounds),
        },
    )
    yield Figure(
        "The time of that change, against as many bare messages and replies",
        statistics.median(ours.seconds) / statistics.median(bare),
        None,
        TIMES,
        f"median of {rounds}: {spread(ours.seconds)}; "
        f"bare, {size_bytes:,} B and {reply_bytes} B back: {spread(bare)}",
    )
    yield Figure(
        "The same, against bare messages through aiomqtt's public API",
        statistics.median(ours.seconds) / statistics.median(stock),
        None,
        TIMES,
        f"bare: {spread(stock)}",
        {"a bare round through aiomqtt's public API": stock_cpu.seconds(per=_STOCK_ROUNDS)},
    )
