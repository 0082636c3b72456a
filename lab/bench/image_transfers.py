"""Images over the link into real edgecores' embedded stores: through cuts, to many nodes, and at a large size."""

import secrets
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.bench.figures import COUNT, MEBIBYTES, PERCENT, SECONDS, TIMES, Figure
from lab.bench.fixture import Fixture, random_text
from lab.bench.image_jobs import (
    OVER_LINK,
    PULL_SECONDS,
    changed_in_the_middle,
    list_registry,
    pull,
    start_pull,
    wait_pulled,
)
from lab.bench.meters import bytes_once_quiet, open_store, resident_mebibytes
from lab.images import Layer
from lab.servers.registry import Registry
from lab.servers.relay import RateLimitedRelay, Relay
from lab.site import Edge
from lab.waiting import LabError, until

# The lab's disk is not a device's, and may be nearly full.
_EDGE_FLAGS = (OVER_LINK, "--max-used-percent=100")
_MEGABIT = 1_000_000
_EDITS = 15
_SMALL_FILES = 5000


class _CountedRegistry:
    """cloudcore reads it through `relay`."""

    def __init__(self, registry: Registry, relay: Relay) -> None:
        self._registry = registry
        self.relay = relay
        self.address = registry.address.replace(f":{registry.port}", f":{relay.port}")

    def push(self, name: str, layer: Layer) -> str:
        del self._registry.images[self._registry.push(name, [layer])]
        return f"{self.address}/{name}"


@contextmanager
def _listed_registry(fixture: Fixture) -> Iterator[_CountedRegistry]:
    with Registry(fixture.site.folder / fixture.namespace) as registry, Relay(registry.port) as relay:
        counted = _CountedRegistry(registry, relay)
        list_registry(fixture.site, counted.address)
        yield counted


def _add_edges(fixture: Fixture, count: int, relay: Relay | bool = False) -> list[Edge]:
    names = (f"{fixture.namespace}-{number}" for number in range(count))
    return fixture.site.add_edges(*names, labels=fixture.node_labels, relay=relay, flags=_EDGE_FLAGS)


def cuts(fixture: Fixture, layer_bytes: int = 20_000_000) -> Iterator[Figure]:
    with _listed_registry(fixture) as registry:
        link = fixture.site.add_rate_limited_relay()
        (edge,) = _add_edges(fixture, 1, link)
        whole, interrupted = (
            registry.push(f"{name}:1", {name: secrets.token_bytes(layer_bytes)}) for name in ("whole", "cut")
        )
        needed, edits = _pull_beside_edits(fixture, edge, link, whole, layer_bytes)
        yield edits
        before, down_before = bytes_once_quiet(link), link.bytes_down
        job = start_pull(fixture.api, interrupted, [edge])
        for quarters, process in enumerate((None, edge, fixture.site.cloud), 1):
            _wait_for_bytes(link, down_before + quarters * layer_bytes // 4)
            if process:
                process.kill()
                process.start()
            else:
                link.cut()
        wait_pulled(fixture.api, job)
        sent = bytes_once_quiet(link) - before
    yield Figure(
        f"A {layer_bytes / 1e6:.0f} MB layer at 8 Mbit/s across a cut and a kill of each program: bytes sent twice",
        100 * (sent / needed - 1),
        5,
        PERCENT,
        f"{sent:,} B of TCP payload; with no interruption: {needed:,} B",
    )


def _pull_beside_edits(
    fixture: Fixture, edge: Edge, link: RateLimitedRelay, image: str, layer_bytes: int
) -> tuple[int, Figure]:
    """Returns the pull's bytes too. The link is at 1 Mbit/s during the edits, and from then on at 8 Mbit/s."""
    fixture.add_policy()
    (name,) = fixture.create(range(1), 100)
    fixture.wait_stored(edge, 1)

    def time_edit() -> float:
        time.sleep(0.2)
        with open_store(edge) as store:
            started = time.monotonic()
            return store.wait_for(fixture.write(name, {"edit": random_text(10)})) - started

    link.bits_per_second = _MEGABIT
    alone = [time_edit() for _ in range(_EDITS)]
    before, down_before = bytes_once_quiet(link), link.bytes_down
    job = start_pull(fixture.api, image, [edge])
    _wait_for_bytes(link, down_before + layer_bytes // 50)
    started, down_at_start = time.monotonic(), link.bytes_down
    beside = [time_edit() for _ in range(_EDITS)]
    busy_share = 8 * (link.bytes_down - down_at_start) / (time.monotonic() - started) / _MEGABIT
    if link.bytes_down - down_before >= layer_bytes:
        raise LabError("the layer arrived before the edits beside it")
    link.bits_per_second = 8 * _MEGABIT
    wait_pulled(fixture.api, job)
    context = (
        f"worst of {_EDITS}, median {statistics.median(beside):.2f} s; alone: {statistics.median(alone):.3f} s; "
        f"the layer took {busy_share:.0%} of the link"
    )
    figure = Figure("A 10-byte edit beside a layer that fills 1 Mbit/s", max(beside), 1, SECONDS, context)
    return bytes_once_quiet(link) - before, figure


def _wait_for_bytes(link: Relay, goal: int) -> None:
    until(lambda: link.bytes_down >= goal, "more of the layer to be sent", PULL_SECONDS, pause_seconds=0.02)


def fleet(fixture: Fixture, node_count: int = 50, layer_bytes: int = 100_000_000) -> Iterator[Figure]:
    cloud, content = fixture.site.cloud, secrets.token_bytes(layer_bytes)
    with _listed_registry(fixture) as registry:
        edges = _add_edges(fixture, node_count)
        pull(fixture.api, registry.push("app:1", content), edges)
        first_bytes = registry.relay.bytes_down
        pull(fixture.api, registry.push("app:2", changed_in_the_middle(content)), edges)
        second_bytes = registry.relay.bytes_down - first_bytes
    recipes = cloud.metric("kubetether_image_recipes_total")
    recipe_bytes = cloud.metric("kubetether_image_sent_bytes_total", payload="recipe")
    if not recipes or not recipe_bytes:
        raise LabError("the second version was not sent as a recipe")
    yield Figure(
        f"A new {layer_bytes / 1e6:.0f} MB image to {node_count} nodes: bytes from the registry, against its size",
        second_bytes / layer_bytes,
        1.01,
        TIMES,
        f"{second_bytes:,} B; for its first version, which no node had: {first_bytes:,} B",
    )
    yield Figure(
        "Recipes made for it", recipes, 1, COUNT, f"{recipe_bytes / node_count:,.0f} B sent to each node"
    )


def memory(fixture: Fixture, layer_bytes: int = 1_000_000_000) -> Iterator[Figure]:
    cloud = fixture.site.cloud
    with _listed_registry(fixture) as registry:
        (edge,) = _add_edges(fixture, 1)
        small, large = (_push_versions(registry, size) for size in (layer_bytes // 100, layer_bytes))
        idle = resident_mebibytes(edge)
        # The small ones make cloudcore load its code for images.
        for image in small:
            pull(fixture.api, image, [edge])
        cloud_before = resident_mebibytes(cloud)
        Path(f"/proc/{cloud.pid}/clear_refs").write_text("5")  # resets the peak
        pull(fixture.api, large[0], [edge])
        earlier_peak = resident_mebibytes(edge, peak=True)
        blob_bytes = cloud.metric("kubetether_image_sent_bytes_total", payload="blob")
        started = time.monotonic()
        pull(fixture.api, large[1], [edge])
        seconds = time.monotonic() - started
    if cloud.metric("kubetether_image_sent_bytes_total", payload="blob") != blob_bytes:
        raise LabError("the second version was not sent as a recipe")
    yield Figure(
        f"edgecore's peak while a {layer_bytes / 1e6:,.0f} MB layer with a {layer_bytes / 2e6:,.0f} MB file is rebuilt",
        resident_mebibytes(edge, peak=True),
        150,
        MEBIBYTES,
        f"idle: {idle:.1f} MiB; the peak before that job: {earlier_peak:.1f} MiB; the job took {seconds:.0f} s",
    )
    yield Figure(
        "Memory added to cloudcore's main process at its peak, by both versions",
        resident_mebibytes(cloud, peak=True) - cloud_before,
        16,
        MEBIBYTES,
        f"after two versions of a hundredth of the size: {cloud_before:.1f} MiB",
    )


def _push_versions(registry: _CountedRegistry, layer_bytes: int) -> tuple[str, str]:
    """The second has an insertion and a change every 8 KB in the large file, so that none of it can be copied."""
    folder, small_bytes = f"size-{layer_bytes}", layer_bytes // 2 // _SMALL_FILES
    files = {f"{folder}/{number}": secrets.token_bytes(small_bytes) for number in range(_SMALL_FILES)}
    large = bytearray(secrets.token_bytes(layer_bytes // 2))
    old = registry.push(f"{folder}:1", files | {f"{folder}/large": bytes(large)})
    large[::8000] = secrets.token_bytes(len(large[::8000]))
    large[1000:1000] = secrets.token_bytes(layer_bytes // 1000)
    return old, registry.push(f"{folder}:2", files | {f"{folder}/large": bytes(large)})
