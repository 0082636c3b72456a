"""A ConfigMap that is filled in for each node, beside the same one without the annotation."""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lab import manifests
from lab.bench.figures import BYTES, MEBIBYTES, SECONDS, Figure
from lab.bench.fixture import SET_LABEL, SYNCED, Fixture, random_text
from lab.bench.meters import CpuMeter, PeakMemoryMeter, bytes_once_quiet
from lab.bench.node_pool import NodePool
from lab.bench.scale import NODES, NODES_PER_PROCESS
from lab.bench.stalls import MAX_TURN_SECONDS, longest_turn_seconds, read_ticks
from lab.client import Json
from lab.waiting import until_equal
from proto.limits import KIB, MIB

_SIZE_BYTES = 64 * KIB
_MAX_EDIT_BYTES = 600  # as for any ConfigMap
_PLAIN_ROUNDS = 3  # cloudcore's peak rises in the first few deliveries of any large object
_MAX_SHARE = 0.1  # of what a copy for each node would take


class _Cost(NamedTuple):
    added_mebibytes: float
    edit_seconds: float
    edit_cpu_seconds: float
    turn_seconds: float


def _create(fixture: Fixture, name: str, expression: str, *, is_template: bool) -> Json:
    text = random_text(_SIZE_BYTES // 2) + expression + random_text(_SIZE_BYTES // 2)
    make = manifests.template if is_template else manifests.config_map
    return fixture.api.create(make(name, {"text": text, "note": random_text(20)}, {SET_LABEL: SYNCED}))


def edit(fixture: Fixture) -> Iterator[Figure]:
    (edge,) = fixture.add_edges()
    fixture.add_policy()

    def label(key: str, value: str) -> None:
        fixture.api.patch("Node", edge.name, {"metadata": {"labels": {key: value}}})

    def cost(change: Callable[[], object], has_arrived: Callable[[], bool]) -> int:
        before = bytes_once_quiet(edge.link)
        change()
        until_equal(has_arrived, True, "the change to arrive")
        return bytes_once_quiet(edge.link) - before

    def data(name: str) -> Json:
        return dict(edge.api.get("ConfigMap", name, fixture.namespace)["data"])

    def cost_of_edit(name: str) -> int:
        note = random_text(20)
        return cost(lambda: fixture.write(name, {"note": note}), lambda: data(name)["note"] == note)

    label("currency", "EUR")
    for name in ("plain", "template"):
        _create(fixture, name, "<{{ node.labels.currency }}>", is_template=name == "template")
    fixture.wait_stored(edge, 2)
    baseline = f"without the annotation: {cost_of_edit('plain'):,} B"
    yield Figure(
        "A 20-byte edit of a 64 KiB template", cost_of_edit("template"), _MAX_EDIT_BYTES, BYTES, baseline
    )
    unused = cost(
        lambda: label("unused", "CHF"),
        lambda: "unused" in edge.api.get("Node", edge.name)["metadata"]["labels"],
    )
    used = cost(lambda: label("currency", "CHF"), lambda: "<CHF>" in data("template")["text"])
    context = f"{used:,} B in all; a label that it does not use, which changes only the Node: {unused:,} B"
    yield Figure(
        "What that template adds to a change of its label", used - unused, _MAX_EDIT_BYTES, BYTES, context
    )


def fleet(fixture: Fixture, node_count: int = NODES) -> Iterator[Figure]:
    fixture.add_policy(receipts=False)
    with NodePool(fixture, math.ceil(node_count / NODES_PER_PROCESS)) as pool:
        pool.grow_to(node_count)
        memory = PeakMemoryMeter({"cloudcore": fixture.site.cloud})
        *_, plain = [_deliver(fixture, pool, memory, is_template=False) for _ in range(_PLAIN_ROUNDS)]
        filled = _deliver(fixture, pool, memory, is_template=True)
    copies = node_count * _SIZE_BYTES / MIB
    yield Figure(
        f"Further memory at cloudcore's peak, for a 64 KiB template that differs on {node_count:,} nodes",
        filled.added_mebibytes - plain.added_mebibytes,
        _MAX_SHARE * copies if node_count >= NODES else None,
        MEBIBYTES,
        f"in all {filled.added_mebibytes:.1f} MiB, and without the annotation {plain.added_mebibytes:.1f} MiB; "
        f"a copy for each node: {copies:.0f} MiB",
    )
    yield Figure(
        "An edit of it reaches them all",
        filled.edit_seconds,
        None,
        SECONDS,
        f"cloudcore's CPU: {filled.edit_cpu_seconds:.1f} s; "
        f"without the annotation: {plain.edit_seconds:.1f} s, and {plain.edit_cpu_seconds:.1f} s of CPU",
    )
    yield Figure(
        "The longest turn of the loop, at most, in CPU time, in its delivery and that edit",
        filled.turn_seconds,
        MAX_TURN_SECONDS,
        SECONDS,
        f"without the annotation: {plain.turn_seconds:g} s",
    )


def _deliver(fixture: Fixture, pool: NodePool, memory: PeakMemoryMeter, *, is_template: bool) -> _Cost:
    cloud = fixture.site.cloud
    ticks = read_ticks([cloud])
    pool.wait_for(_create(fixture, "prices", "{{ node.name }}", is_template=is_template))
    cpu = CpuMeter({"cloudcore": cloud})
    with cpu.running():
        started = time.monotonic()
        seconds = pool.wait_for(fixture.write("prices", {"note": random_text(20)})) - started
    added = memory.added_mebibytes()["cloudcore"]
    turn_seconds = longest_turn_seconds(read_ticks([cloud]) - ticks, "cpu")
    fixture.api.delete("ConfigMap", "prices")
    pool.wait_stored(0)
    return _Cost(added, seconds, cpu.seconds()["cloudcore"], turn_seconds)
