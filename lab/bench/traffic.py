"""Bytes on a real edgecore's link: TCP payload through the relay, in both directions, acks included."""

import time
from collections.abc import Iterator, Sequence

from lab.bench.figures import BYTES, MEGABYTES_A_DAY, Figure, megabytes_a_day
from lab.bench.fixture import Fixture, random_text
from lab.bench.meters import CpuMeter, bytes_once_quiet, open_store
from lab.manifests import is_ready
from lab.site import Edge
from lab.waiting import until
from proto.limits import HEARTBEAT_SECONDS, KIB

_EDIT_BYTES = 20


def edit(fixture: Fixture, edits: int = 5) -> Iterator[Figure]:
    (edge,) = fixture.add_edges()
    fixture.add_policy()
    (name,) = fixture.create(range(1), 0)
    fixture.wait_stored(edge, 1)
    bytes_once_quiet(edge.link)
    text = random_text(64 * KIB)
    whole_bytes = _cost_of_write(fixture, edge, name, text)
    costs = []
    for number in range(edits):
        at = len(text) * (number + 1) // (edits + 1)
        text = text[:at] + random_text(_EDIT_BYTES) + text[at + _EDIT_BYTES :]
        costs.append(_cost_of_write(fixture, edge, name, text))
    context = f"worst of {edits}, best {min(costs):,} B; all 64 KiB replaced: {whole_bytes:,} B"
    yield Figure(f"A {_EDIT_BYTES}-byte edit inside a 64 KiB ConfigMap", max(costs), 600, BYTES, context)


def reconnect(fixture: Fixture, counts: Sequence[int] = (100, 10_000)) -> Iterator[Figure]:
    (edge,) = fixture.add_edges()
    # Receipts never cross the link, and writing 10,000 would only make the wait longer.
    fixture.add_policy(receipts=False)
    names: list[str] = []
    delivery_bytes = 0
    for count in counts:
        before = bytes_once_quiet(edge.link)
        names += fixture.create(range(len(names), count), 256)
        fixture.wait_stored(edge, count)
        delivery_bytes += bytes_once_quiet(edge.link) - before
        for how, interrupt in (("edgecore restarted", _restart), ("connection cut", _cut)):
            before = edge.link.bytes_total
            interrupt(fixture, edge)
            cost = bytes_once_quiet(edge.link) - before
            # A link that is quiet because it is broken would look cheap, so sync must be shown to work.
            next_bytes = _cost_of_write(fixture, edge, names[0], random_text(256))
            context = f"first delivery: {delivery_bytes:,} B; the next change: {next_bytes:,} B"
            yield Figure(f"Reconnect with {count:,} objects, {how}", cost, 5000, BYTES, context)


def idle(fixture: Fixture, heartbeats: int = 3) -> Iterator[Figure]:
    (edge,) = fixture.add_edges()
    fixture.add_policy()
    names = fixture.create(range(20), 4 * KIB)
    fixture.wait_stored(edge, len(names))
    before = bytes_once_quiet(edge.link)
    window_seconds = heartbeats * HEARTBEAT_SECONDS
    cpu = CpuMeter({"edgecore": edge})
    with cpu.running():
        time.sleep(window_seconds)
    cost = edge.link.bytes_total - before
    _cost_of_write(fixture, edge, names[0], "the link still works")
    yield Figure(
        "Idle link, in TCP payload without the broker's TLS",
        megabytes_a_day(cost, window_seconds),
        1,
        MEGABYTES_A_DAY,
        f"{cost:,} B in {window_seconds:.0f} s",
        {f"{window_seconds:.0f} s idle": cpu.seconds()},
    )


def _cost_of_write(fixture: Fixture, edge: Edge, name: str, text: str) -> int:
    before = edge.link.bytes_total
    with open_store(edge) as store:
        store.wait_for(fixture.write(name, {"text": text}))
    return bytes_once_quiet(edge.link) - before


def _restart(fixture: Fixture, edge: Edge) -> None:
    """Stays down until the cluster has noticed, so that the change to the node's own Node is counted too."""
    edge.stop()
    until(lambda: not is_ready(fixture.api.get("Node", edge.name)), f"Node {edge.name} to be not Ready")
    edge.start()
    edge.wait_for_log("session open")
    edge.wait_synced()


def _cut(fixture: Fixture, edge: Edge) -> None:
    accepted = edge.link.connections_accepted
    edge.link.cut()
    until(lambda: edge.link.connections_accepted > accepted, f"{edge.name} to connect again")
