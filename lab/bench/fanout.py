"""Workload W: every node holds the same ConfigMaps, and all of them are rewritten.

Rounds through kubetether alternate with rounds in which as many direct watches follow a second, equal set.
"""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from lab.bench.figures import MEBIBYTES, SECONDS, TIMES, Figure, spread
from lab.bench.fixture import SET_LABEL, SYNCED, Fixture, random_text
from lab.bench.memory import EDGECORE_MEBIBYTES
from lab.bench.meters import CpuMeter, Metered, resident_mebibytes
from lab.bench.receivers import ROUND_FIELD, ReceiverProcess, SimulatedNodes, Watches
from proto.limits import KIB

_DIRECT = "direct"
_OBJECT_BYTES = 4 * KIB
# Long enough for acks to arrive, so that the backlog metric includes their receipts.
_PAUSE_SECONDS = 1.0
_ACK_SECONDS = 0.2  # the last acks cost CPU too, and the receipts wait a second


def fanout(fixture: Fixture, node_count: int = 100, objects: int = 20, rounds: int = 5) -> Iterator[Figure]:
    """Simulated nodes, which have no disk and no local API."""
    site, names = fixture.site, [f"{fixture.namespace}-{number}" for number in range(node_count)]
    synced = fixture.create(range(objects), _OBJECT_BYTES, SYNCED)
    simulated = SimulatedNodes(names, site.cloud.url, site.installation.token)
    with ReceiverProcess(site.folder / fixture.namespace, "nodes", simulated, objects) as nodes:
        for name in names:
            fixture.api.patch("Node", name, {"metadata": {"labels": fixture.node_labels}})
        fixture.add_policy()
        ours = _Rounds(fixture, synced, nodes, {"the nodes": nodes})
        theirs, receipts_cpu = _alternate(fixture, ours, node_count, rounds)
    yield _against_watches(f"{node_count} nodes", node_count, 1.0, ours, theirs, receipts_cpu)
    yield Figure(
        "cloudcore's CPU for W, receipts aside",
        ours.cpu.seconds(per=rounds)["cloudcore"],
        0.5,
        SECONDS,
        f"mean of {rounds}; its receipts, afterwards: {receipts_cpu.seconds(per=rounds)['cloudcore']:.2f} s",
    )


def fanout_real(
    fixture: Fixture, node_count: int = 100, objects: int = 20, rounds: int = 7
) -> Iterator[Figure]:
    """Real edgecore processes. A change has arrived when a watcher of the local API has it."""
    synced = fixture.create(range(objects), _OBJECT_BYTES, SYNCED)
    edges = fixture.add_edges(node_count, relay=False)
    fixture.add_policy()
    for edge in edges:
        fixture.wait_stored(edge, objects)
    with _watches(fixture, SYNCED, [edge.kubeconfig for edge in edges], objects) as watches:
        ours = _Rounds(fixture, synced, watches, {"the edgecores": edges, "the watches": watches})
        theirs, receipts_cpu = _alternate(fixture, ours, node_count, rounds)
        resident = [resident_mebibytes(edge) for edge in edges]
    yield _against_watches(f"watchers on {node_count} edgecores", node_count, 2.5, ours, theirs, receipts_cpu)
    peak = max(resident_mebibytes(edge, peak=True) for edge in edges)
    yield Figure(
        f"The largest of those {node_count} edgecores, resident",
        max(resident),
        EDGECORE_MEBIBYTES,
        MEBIBYTES,
        f"median {statistics.median(resident):.1f} MiB; the highest peak: {peak:.1f} MiB",
    )


def _watches(fixture: Fixture, set_name: str, kubeconfigs: list[Path], objects: int) -> ReceiverProcess:
    watches = Watches(list(map(str, kubeconfigs)), fixture.api.path("ConfigMap"), f"{SET_LABEL}={set_name}")
    return ReceiverProcess(fixture.site.folder / fixture.namespace, f"{set_name}-watches", watches, objects)


def _alternate(fixture: Fixture, ours: "_Rounds", count: int, rounds: int) -> tuple["_Rounds", CpuMeter]:
    """Measures `ours` in turn with `count` direct watches. Returns their rounds, and the CPU of the receipts."""
    objects = len(ours.names)
    direct = fixture.create(range(objects), _OBJECT_BYTES, _DIRECT)
    receipts_cpu = CpuMeter(fixture.servers)
    with _watches(fixture, _DIRECT, [fixture.site.cluster.kubeconfig] * count, objects) as watches:
        theirs = _Rounds(fixture, direct, watches, {"the watches": watches})
        for side in (ours, theirs):
            side.run_round(0)
        for number in range(1, rounds + 1):
            _settle(fixture)
            theirs.measure(number)
            _settle(fixture)
            ours.measure(number)
            with receipts_cpu.running():
                _settle(fixture)
    return theirs, receipts_cpu


def _against_watches(
    receivers: str, count: int, limit: float, ours: "_Rounds", theirs: "_Rounds", receipts_cpu: CpuMeter
) -> Figure:
    rounds = len(ours.seconds)
    return Figure(
        f"Workload W: {len(ours.names)} changes to {receivers}, against {count} direct watches",
        statistics.median(ours.seconds) / statistics.median(theirs.seconds),
        limit,
        TIMES,
        f"median of {rounds}: {ours}; direct watches: {theirs}",
        {
            "a round through kubetether": ours.cpu.seconds(per=rounds),
            "its receipts, afterwards": receipts_cpu.seconds(per=rounds),
            "a round of direct watches": theirs.cpu.seconds(per=rounds),
        },
    )


class _Rounds:
    def __init__(
        self, fixture: Fixture, names: list[str], receivers: ReceiverProcess, metered: Metered
    ) -> None:
        self.names = names
        self.seconds: list[float] = []
        self.cpu = CpuMeter({**fixture.servers, **metered})
        self._fixture = fixture
        self._receivers = receivers

    def __str__(self) -> str:
        return spread(self.seconds)

    def run_round(self, number: int) -> float:
        """The time from the start of the first write until every receiver has every object."""
        contents = [{"text": random_text(_OBJECT_BYTES), ROUND_FIELD: str(number)} for _ in self.names]
        started = time.monotonic()
        for name, data in zip(self.names, contents, strict=True):
            self._fixture.write(name, data)
        return self._receivers.wait_for_round(number) - started

    def measure(self, number: int) -> None:
        with self.cpu.running():
            self.seconds.append(self.run_round(number))
            time.sleep(_ACK_SECONDS)


def _settle(fixture: Fixture) -> None:
    time.sleep(_PAUSE_SECONDS)
    fixture.wait_for_receipts()
