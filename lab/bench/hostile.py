"""What one hostile node costs the other nodes of its replica: their delivery latency, and the replica's memory."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lab import manifests
from lab.bench import hostile_node
from lab.bench.figures import MEBIBYTES, TIMES, Figure
from lab.bench.fixture import Fixture, random_text
from lab.bench.meters import CpuMeter, resident_mebibytes
from lab.bench.node_pool import NodePool, NodeProcess
from proto.limits import KIB

_WITH_WORK = ("status bombs", "report bombs")
_PAUSE_SECONDS = 0.02  # lets one write's acks pass before the next write starts


class _Round(NamedTuple):
    """One attack, and the calm just before it."""

    calm_seconds: list[float]
    attacked_seconds: list[float]
    sent: dict[str, int]
    cpu_seconds: dict[str, float]

    @property
    def slowdown(self) -> float:
        """Of the means, since a median would hide a replica that stalls for seconds at a time."""
        return statistics.mean(self.attacked_seconds) / statistics.mean(self.calm_seconds)


def hostile(
    fixture: Fixture,
    node_count: int = 10,
    attack_seconds: float = 10,
    attacks: Sequence[str] = tuple(hostile_node.ATTACKS),
) -> Iterator[Figure]:
    (name,) = fixture.create(range(1), 4 * KIB)
    fixture.add_policy(receipts=False)
    cloud = fixture.site.cloud
    with NodePool(fixture) as pool, NodeProcess(fixture, "hostile", hostile_node) as attacker:
        pool.grow_to(node_count)
        pool.wait_stored(1)

        def deliveries(seconds: float) -> list[float]:
            """From the start of each write until every other node has it."""
            samples: list[float] = []
            ends_at = time.monotonic() + seconds
            while not samples or time.monotonic() < ends_at:
                time.sleep(_PAUSE_SECONDS)
                data, started = {"text": random_text(4 * KIB)}, time.monotonic()
                samples.append(pool.wait_for(fixture.write(name, data)) - started)
            return samples

        numbers = itertools.count()

        @contextmanager
        def new_attacker(attack: str) -> Iterator[None]:
            node = f"{fixture.namespace}-attacker-{next(numbers)}"
            _prepare(fixture, attacker, node, attack)
            yield
            if node in fixture.api.names("Node"):
                fixture.api.delete("Node", node)

        def peak_under(attack: str) -> float:
            with new_attacker(attack):
                attacker.call("start", attack)
                time.sleep(attack_seconds)
                attacker.call("stop")
            return resident_mebibytes(cloud, peak=True)

        def run_round(attack: str) -> _Round:
            cpu = CpuMeter({"cloudcore": cloud, "the hostile node": attacker})
            with new_attacker(attack):
                calm = deliveries(attack_seconds / 2)
                with cpu.running():
                    attacker.call("start", attack)
                    attacked = deliveries(attack_seconds)
                    sent = attacker.call("stop")
            return _Round(calm, attacked, sent, cpu.seconds())

        deliveries(attack_seconds / 5)
        # Memory comes first, with no writes, because each write adds to the replica's cache of delta bases.
        before = resident_mebibytes(cloud)
        Path(f"/proc/{cloud.pid}/clear_refs").write_text("5")  # resets the peak
        growth = {attack: peak_under(attack) - before for attack in attacks}
        yield Figure(
            "cloudcore, growth of peak memory over all attacks",
            max(growth.values()),
            20,
            MEBIBYTES,
            f"before: {before:.1f} MiB; so far, after "
            + ", ".join(f"{attack} {size:.1f}" for attack, size in growth.items()),
        )
        yield from _latency_figures({attack: run_round(attack) for attack in attacks}, node_count)


def _prepare(fixture: Fixture, attacker: NodeProcess, node: str, attack: str) -> None:
    site, api = fixture.site, fixture.api
    attacker.call("join", node, site.cloud.url, site.installation.token)
    if attack in _WITH_WORK:
        api.create(
            manifests.pipeline(node, [{"module": {"name": "command", "args": ["true"]}}], nodeNames=[node])
        )
        api.create(manifests.prepull_job(node, ["registry.invalid/app:1"], nodeNames=[node]))
        attacker.call("fetch_work")
    elif attack == "sessions after deletion":
        api.delete("Node", node)


def _latency_figures(rounds: dict[str, _Round], node_count: int) -> Iterator[Figure]:
    for attack, one in rounds.items():
        calm_ms, attacked_ms = (
            1000 * statistics.mean(some) for some in (one.calm_seconds, one.attacked_seconds)
        )
        yield Figure(
            f"Mean time to deliver to {node_count} other nodes, under {attack}, against without",
            one.slowdown,
            2,
            TIMES,
            f"{attacked_ms:.1f} ms, at worst {1000 * max(one.attacked_seconds):.0f} ms; without: {calm_ms:.1f} ms; "
            f"it sent {one.sent.get('frames', 0):,} frames, {one.sent.get('bytes', 0) / 1e6:.1f} MB",
            {attack: one.cpu_seconds},
        )
