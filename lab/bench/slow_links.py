"""How long a change takes to reach a real edgecore on a link that is slow, but stays up."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from lab.bench.figures import SECONDS, TIMES, Figure
from lab.bench.fixture import Fixture, random_text
from lab.bench.meters import bytes_once_quiet, open_store
from lab.site import Edge

_BITS_PER_SECOND = 64_000
_LARGE_BYTES = 900_000
_HEAD_START_SECONDS = 3

_SLOWEST_BITS_PER_SECOND = 2400
_TIMEOUT_SECONDS = 240


def overtaking(fixture: Fixture) -> Iterator[Figure]:
    edge, link = fixture.add_limited_edge()
    fixture.add_policy()
    (name,) = fixture.create(range(1), 100)
    fixture.wait_stored(edge, 1)
    link.bits_per_second = _BITS_PER_SECOND

    def time_edit() -> float:
        started, edited = time.monotonic(), fixture.write(name, {"edit": random_text(10)})
        with open_store(edge) as store:
            return store.wait_for(edited, timeout_seconds=_TIMEOUT_SECONDS) - started

    alone_seconds = time_edit()
    for deleted, fate in ((True, "is deleted after 3 s"), (False, "is still wanted")):
        before = bytes_once_quiet(link)
        fixture.create_incompressible("large", _LARGE_BYTES)
        time.sleep(_HEAD_START_SECONDS)
        if deleted:
            fixture.api.delete("ConfigMap", "large")
        seconds = time_edit()
        spent = (bytes_once_quiet(link) if deleted else link.bytes_total) - before
        yield Figure(
            f"A 10-byte edit at 64 kbit/s, behind a 900 KB object that {fate}",
            seconds,
            10,
            SECONDS,
            f"{spent:,} B spent {'in all' if deleted else 'until then'}; the edit alone: {alone_seconds:.2f} s",
        )
    fixture.api.delete("ConfigMap", "large")


def slow_link(fixture: Fixture) -> Iterator[Figure]:
    slowed, slowed_link = fixture.add_limited_edge("slowed")
    fixture.add_policy()
    fixture.create_incompressible("large", _LARGE_BYTES)  # so that the session has seen a fast link
    fixture.wait_stored(slowed, 1)
    fixture.api.delete("ConfigMap", "large")
    first = fixture.create_incompressible("first", 10)

    slow, link = fixture.add_limited_edge("slow", start=False)
    link.bits_per_second = _SLOWEST_BITS_PER_SECOND
    slow.start()
    started = time.monotonic()
    with open_store(slow) as store:
        first_seconds = store.wait_for(first, 0.1, _TIMEOUT_SECONDS) - started
    bytes_once_quiet(link)
    slowed_link.bits_per_second = _SLOWEST_BITS_PER_SECOND

    started = time.monotonic()
    (name,) = fixture.create(range(1), 20_000)
    created = fixture.api.get("ConfigMap", name)

    def figure(edge: Edge, how: str, more: str) -> Figure:
        with open_store(edge) as store:
            seconds = store.wait_for(created, 0.1, _TIMEOUT_SECONDS) - started
            size_bytes = store.compressed_bytes(name)
        needed_seconds = size_bytes * 8 / _SLOWEST_BITS_PER_SECOND
        return Figure(
            f"A 20 KB object at 2,400 bit/s, {how}, against the time that the link needs",
            seconds / needed_seconds,
            1.3,
            TIMES,
            f"{seconds:.1f} s; its {size_bytes:,} B compressed need {needed_seconds:.1f} s{more}",
        )

    with ThreadPoolExecutor(2) as threads:
        yield from threads.map(
            figure,
            (slow, slowed),
            ("slow from the start", "slowed while idle"),
            (f"; connecting and the first sync took {first_seconds:.0f} s", ""),
        )
